"""Several formulas on the same rows, in one table."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from linbayes.common.arrays import Matrix, Vector, dense, log_softmax
from linbayes.common.columns import Chunk
from linbayes.common.labels import label_of
from linbayes.common.notices import announce
from linbayes.core.methods import registry
from linbayes.core.methods.laplace import likelihood_statistics
from linbayes.core.summaries.blocks import add_each, weighted_sum
from linbayes.errors import InputError, SeparationError
from linbayes.formula.jacobian import slope
from linbayes.io.tables import Table
from linbayes.model.data.complete_rows import UsableRows
from linbayes.model.fitting.binding import bind_together
from linbayes.model.fitting.first_fit import open_rows
from linbayes.model.fitting.fit import fit
from linbayes.model.predicting.request import Request
from linbayes.model.scoring.dealing import Clusters
from linbayes.model.scoring.evaluation import require_one_to_decide
from linbayes.model.spec import Options, Spec
from linbayes.model.state import State
from linbayes.model.subjects.asking import subject_kinds
from linbayes.model.subjects.spans import joined
from linbayes.workflows.nested import MaximisedLikelihood, likelihood_of, p_values
from linbayes.workflows.row_scores import LeftOutScores, scores_by_row


def specs_to_compare(
    pairs: Sequence[tuple[str, str]], weights: str | None, options: Options
) -> list[Spec]:
    """Return a specification for each pair of a formula and a model's name.

    An option goes to the models that take it. One that none takes goes to all, to be refused.
    """
    models = {model for _, model in pairs}
    takers = {name: models.intersection(registry.owners(name)) or models for name in options}
    specs = []
    for formula, model in pairs:
        taken = {name: value for name, value in options.items() if model in takers[name]}
        specs.append(Spec.of(formula, model, weights, taken))
    if any(spec.impute for spec in specs):
        raise InputError(
            "compare needs the same complete rows for each formula. With impute, use validate."
        )
    return specs


def comparison(
    specs: Sequence[Spec], table: Table, times: object, *, name_models: bool
) -> pl.DataFrame:
    """Fit each specification to the rows that are complete for all, and give each a row."""
    states, rows = _fitted_together(specs, table)
    log_jacobians, unlike = _jacobians(states, rows)
    requests = [Request.checked(state, times=times) for state in states]
    require_one_to_decide(requests[0])
    for state in {state.design.formula.responses: state for state in states}.values():
        subject_kinds(state, table)  # refuses spans whose subjects are unknown
    # A model of visits predicts whole new subjects, so the others must face the same task.
    subjects = next((Clusters.of(state, rows) for state in states if state.design.visits), None)
    by_model = [
        scores_by_row(request, joined(request.state.design, rows), subjects) for request in requests
    ]
    jacobians = _summed_over_rows(log_jacobians, rows)
    log_scores, squares = np.array(list(map(_mean_scores, by_model))).T
    log_scores = log_scores + jacobians / np.array([state.fit.n for state in states])

    # An error in log(y) and one in y are in different units, and no Jacobian mends that.
    same_scale = len({frozenset(state.design.formula.responses) for state in states}) == 1
    evidence, probability, remarks = _evidence(states, jacobians, unlike, same_scale=same_scale)
    likelihoods = [likelihood_of(state, rows) for state in states]
    no_criteria = [_unlike_likelihood(states, state) for state in states]
    criteria = np.array(list(map(_criteria, states, likelihoods))) - 2 * jacobians[:, None]
    criteria[[reason is not None for reason in no_criteria]] = np.nan
    notes = [
        " ".join(filter(None, sentences)) for sentences in zip(remarks, no_criteria, strict=True)
    ]
    tests = {"p_value": p_values(states, likelihoods, rows)}
    return pl.DataFrame(
        {
            "formula": [state.design.text for state in states],
            **({"model": [state.name for state in states]} if name_models else {}),
            "n_terms": [len(state.design.layout.terms) for state in states],
            "n_rows": list(map(_n_rows, states)),
            "log_evidence": evidence,
            "probability": probability,
            "loo_rmse": np.sqrt(squares) if same_scale else np.full(len(states), np.nan),
            "loo_log_score": log_scores,
            "aic": criteria[:, 0],
            "bic": criteria[:, 1],
            "note": pl.Series([note or None for note in notes], dtype=pl.String),
            **_differences(by_model, log_jacobians, log_scores),
            **_of_censored(requests[0], by_model),
            **(tests if any(state.fit.classical for state in states) else {}),
        },
        nan_to_null=True,
    )


def _fitted_together(specs: Sequence[Spec], table: Table) -> tuple[list[State], UsableRows]:
    """Fit each model and give its warnings. Return the models, and the rows that they share."""
    bounds = bind_together(specs, table)
    states = []
    for bound in bounds:
        try:
            states.append(fit(bound.spec, *open_rows(bound)))
        except SeparationError as error:  # which says nothing else of the formula
            raise SeparationError(f"{bound.spec.formula}: {error}") from None
    of_rows = (notice for state in states for notice in state.notices)
    announce(dict.fromkeys(notice for notice in of_rows if notice not in table.notices))
    for state in states:
        announce(
            replace(notice, text=f"{state.design.text}: {notice.text}")
            for notice in state.fit.notices
        )
    # Where two formulas read one column differently, the shared rows follow the later.
    rows = UsableRows(table, bounds[-1].needed, bounds[0].row_design, nullable=bounds[0].nullable)
    rows.keep()
    return states, rows


def _summed_over_rows(log_jacobians: Matrix, rows: UsableRows) -> Vector:
    """Add up each model's log Jacobians, with each row as often as it counts."""
    counts, column = None, rows.weights
    if column is not None and len(log_jacobians) > 1 and not rows.row_design.precisions:
        by_part = rows.parts.fold(lambda chunk: [dense(chunk.columns[column])], operator.add)
        counts = np.concatenate(by_part or [])
    return np.asarray(weighted_sum(log_jacobians, counts))


def _evidence(
    states: list[State], jacobians: Vector, unlike: str | None, *, same_scale: bool
) -> tuple[Vector, Vector, list[str]]:
    """Return each model's log evidence, its posterior probability, and a remark on those.

    `unlike` is the reason why the responses can't be compared, if there is one.
    """
    mismatch = unlike or _unlike_priors(states)
    totals = [math.nan if mismatch else _total(state, "log_evidence") for state in states]
    evidence = np.array(totals) + jacobians
    # A flat prior has the units of its response. This gives back the one row's worth that it took.
    is_flat = np.array(["flat" in state.fit.improper for state in states])
    per_row = jacobians / np.array([state.fit.n for state in states])
    log_odds = evidence - np.where(is_flat, per_row, 0.0)
    known = np.isfinite(evidence)
    probability = np.full(len(states), np.nan)
    overstated = _overstated(states, log_odds) if known.any() else None
    if known.any() and not overstated:
        probability[known] = np.exp(log_softmax(log_odds[known]))
    rescaled = None if same_scale else "Scores include the Jacobian of each response's transform."
    if_known = " ".join(filter(None, [rescaled, overstated]))
    remarks = [
        if_known if is_known else mismatch or _why_no_evidence(state)
        for state, is_known in zip(states, known, strict=True)
    ]
    return evidence, probability, remarks


def _overstated(states: list[State], odds: Vector) -> str | None:
    """Say why the evidence can't choose terms, if the best model's errors are not its own."""
    best = states[int(np.nanargmax(odds))]
    doubted = best.method.sandwiched or best.fit.is_widened
    if not doubted or sum(state.name == best.name for state in states) < 2:
        return None
    return (
        "There are no probabilities, because the evidence takes the rows to be independent and to "
        "vary as the family says, and so would favour noise. Go by loo_difference and its error."
    )


def _n_rows(state: State) -> int:
    """Count subjects where there are any, as formulas may join their spans differently."""
    stats = state.fit.statistics(state.layout)[0]
    return int(stats["n_subjects"] if "n_spans" in stats else state.fit.n_rows)


def _unlike_likelihood(states: list[State], state: State) -> str | None:
    """Say why a model's AIC and BIC can't be set beside the others', if they can't."""
    if len({_modelled(other) for other in states}) == 1 or not state.fit.classical:
        return None
    if state.fit.densities is not None:
        return "Its BIC is of the columns as well as the classes, so it can't be compared here."
    if state.method.has_baseline:
        return "Its partial likelihood is of other orderings, so its AIC can't be compared here."
    return None


def _modelled(state: State) -> object:
    """Return what a model's likelihood is of, besides the response or in place of it."""
    if state.fit.densities is not None:
        return frozenset(state.layout.names)
    return state.design.strata if state.method.has_baseline else None


def _criteria(state: State, likelihood: MaximisedLikelihood) -> tuple[float, float]:
    """Return the AIC and the BIC. Those of `reml` are of its refit by maximum likelihood."""
    if not state.method.entry.restricted:
        return _total(state, "aic"), _total(state, "bic")
    stats = likelihood_statistics(likelihood.value, likelihood.n_parameters, state.fit.n)
    return stats["aic"], stats["bic"]


def _of_censored(request: Request, by_model: list[LeftOutScores | None]) -> dict[str, Vector]:
    """Return the columns that only a censored response has."""
    if not request.state.design.censored:
        return {}
    causes = request.state.cause_names
    names = ["concordance", *(f"concordance_{cause}" for cause in causes)]
    for time in map(label_of, request.times):
        names += [f"brier_{time}", *(f"brier_{cause}_by_{time}" for cause in causes)]
    figures = [scores.of_censored if scores else {} for scores in by_model]
    return {f"loo_{name}": np.array([row.get(name) for row in figures], float) for name in names}


def _total(state: State, name: str) -> float:
    """Sum a statistic over the responses."""
    return float(sum(stats.get(name, math.nan) for stats in state.fit.statistics(state.layout)))


def _mean_scores(scores: LeftOutScores | None) -> tuple[float, float]:
    """Return the mean log score and the mean squared error, each summed over the responses."""
    if scores is None:
        return math.nan, math.nan
    return float(scores.mean_logs.sum()), float(scores.mean_squares.sum())


def _differences(
    by_model: list[LeftOutScores | None], log_jacobians: Matrix, log_scores: Vector
) -> dict[str, Vector]:
    """Return how far each mean log score is below the best, with a paired standard error."""
    best = int(np.nan_to_num(log_scores, nan=-np.inf).argmax())
    of_best, errors = by_model[best], np.full(len(by_model), np.nan)
    for model, scores in enumerate(by_model):
        if scores is not None and of_best is not None and np.isfinite(log_scores[model]):
            gaps = scores.logs.sum(axis=1) - of_best.logs.sum(axis=1)
            gaps = gaps + log_jacobians[:, model] - log_jacobians[:, best]
            errors[model] = _error_of_mean(gaps, scores.counts, scores.units)
    gaps = log_scores - (log_scores[best] if np.isfinite(log_scores[best]) else np.nan)
    return {"loo_difference": gaps, "loo_difference_se": errors}


def _error_of_mean(values: Vector, counts: Vector, units: Vector | None) -> float:
    """Return the standard error of a weighted mean, clustered by `units` if there are any."""
    n = counts.sum()
    deviations = values - counts @ values / n
    if units is None:
        return math.sqrt(counts @ deviations**2 / (n * max(n - 1, 1e-9)))
    sums = np.bincount(np.unique(units, return_inverse=True)[1], counts * deviations)
    return float(math.sqrt(sums @ sums * len(sums) / max(len(sums) - 1, 1)) / n)


def _why_no_evidence(state: State) -> str:
    return (
        state.fit.no_evidence
        or f"This {state.method.name} fit has no evidence. Use a Bayesian model."
    )


def _kind_of_scores(state: State) -> tuple[bool, bool]:
    """Say whether all of a model's scores are probabilities, and whether any is."""
    is_whole = state.method.response_family.response.whole
    # A zero, or an end of a share, may have a probability beside the other rows' densities.
    masses = {"n_zeros", "n_at_ends"} & state.fit.statistics(state.layout)[0].keys()
    return is_whole, is_whole or bool(masses)


def _jacobians(states: list[State], rows: UsableRows) -> tuple[Matrix, str | None]:
    """Return the logs that put each row's density on the scale of the responses' shared column.

    They are (rows, models), or one row of zeros where the responses are alike. If the responses
    can't be compared they are NaN, and the reason comes with them.
    """
    responses = [state.design.formula.responses for state in states]
    if len(set(map(_kind_of_scores, states))) > 1:
        return np.full((1, len(states)), np.nan), (
            "Scores can't be compared, because some of these models give probabilities and others "
            "give densities."
        )
    same_classes = len({frozenset(state.design.classes) for state in states}) == 1
    if same_classes and len(set(map(frozenset, responses))) == 1:
        return np.zeros((1, len(states))), None
    unlike = (
        np.full((1, len(states)), np.nan),
        "Scores can't be compared, because the responses differ.",
    )
    shared = set.intersection(*(set(nodes[0].columns()) for nodes in responses))
    shared -= {name for state in states for name in state.design.predictors}
    if any(state.design.censored for state in states):
        return unlike
    if len(shared) != 1 or any(
        s.method.response_family.response.whole or len(s.layout.outcomes) > 1 for s in states
    ):
        return unlike
    column = min(shared)
    transforms = [(state.design.formula.responses[0], state.design.extents) for state in states]

    def of_chunk(chunk: Chunk) -> tuple[list[Matrix], Vector, Vector]:
        slopes = np.column_stack(
            [slope(node, column, chunk, extents) for node, extents in transforms]
        )
        with np.errstate(divide="ignore", invalid="ignore"):
            logs = [np.log(np.abs(slopes))]
        return logs, (slopes > 0).sum(axis=0), (slopes < 0).sum(axis=0)

    logs, rising, falling = rows.parts.fold(of_chunk, add_each) or ()
    logs = np.vstack(logs)
    if not np.isfinite(logs).all() or np.minimum(rising, falling).any():
        return unlike[0], f"{unlike[1]} A transform of {column} is not smooth and one-to-one here."
    return logs, None


def _unlike_priors(states: list[State]) -> str | None:
    """Say why the evidence can't be compared, if the priors' improper parts differ."""
    parts = dict.fromkeys(s.fit.improper or "none" for s in states if not s.fit.classical)
    if len(parts) > 1:
        return (
            "Evidence can't be compared, because the priors' improper parts differ: "
            f"{'; '.join(parts)}."
        )
    return None
