"""Several formulas on the same rows, in one table."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from linbayes.core.common.columns import Chunk, Kind
from linbayes.core.common.labels import label_of
from linbayes.core.common.notices import announce
from linbayes.core.linalg.arrays import Matrix, Vector, dense, log_softmax
from linbayes.core.methods import registry
from linbayes.core.methods.laplace import likelihood_statistics
from linbayes.core.summaries.blocks import add_each, weighted_sum
from linbayes.formula.jacobian import slope
from linbayes.formula.nulls import Nullable
from linbayes.model.checking.by_row import RowScores, scores_by_row
from linbayes.model.checking.nested import Likelihood, likelihood_of, p_values
from linbayes.model.checking.scoring import require_one_to_decide
from linbayes.model.fitting.fit import fit_plan, plan_for
from linbayes.model.predicting.request import Request
from linbayes.model.rows import UsableRows
from linbayes.model.state import State
from linbayes.model.subjects.asking import subject_kinds
from linbayes.model.subjects.spans import joined
from linbayes.sources.tables import Table


def comparison(
    pairs: Sequence[tuple[str, str]],
    table: Table,
    weights: str | None,
    options: Mapping[str, Any],
    *,
    name_models: bool,
) -> pl.DataFrame:
    """One row for each pair of a formula and a model's name."""
    names, options = [name for _, name in pairs], dict(options)
    times = options.pop("times", None)
    given = [_options_for(name, names, options) for name in names]
    plans = [
        plan_for(text, table, weights, own) for (text, _), own in zip(pairs, given, strict=True)
    ]
    needed: dict[str, Kind] = {name: kind for plan in plans for name, kind in plan.needed.items()}
    nullable = Nullable.shared([(plan.nullable, plan.needed) for plan in plans])
    for plan in plans:
        plan.nullable = nullable
    states = [fit_plan(*each, needed) for each in zip(plans, names, given, strict=True)]
    announce(
        dict.fromkeys(
            notice for state in states for notice in state.notices if notice not in table.notices
        )
    )
    for state in states:
        announce(
            replace(notice, text=f"{state.design.text}: {notice.text}")
            for notice in state.fit.notices
        )

    rows = UsableRows(table, needed, plans[0].row_design, nullable=nullable)
    rows.keep()
    by_row, unlike = _jacobians(states, rows)
    requests = [Request.checked(state, times=times) for state in states]
    require_one_to_decide(requests[0])
    for state in {state.design.formula.responses: state for state in states}.values():
        subject_kinds(state, table)  # refuses spans whose subjects are unknown
    each = [scores_by_row(request, joined(request.state.design, rows)) for request in requests]
    weight, name = None, rows.weights
    if name is not None and len(by_row) > 1 and not states[0].precisions:
        weight = np.concatenate(
            rows.parts.fold(lambda c: [dense(c.columns[name])], operator.add) or []
        )
    jacobians = weighted_sum(by_row, weight)
    mismatch = unlike or _mismatch(states)
    evidence = np.array([math.nan if mismatch else _total(s, "log_evidence") for s in states])
    evidence += jacobians
    counts = np.array([state.fit.n for state in states])
    # A flat prior has the units of its response. This gives back the one row's worth that it took.
    flat = np.array(["flat" in state.fit.improper for state in states])
    odds = evidence - np.where(flat, jacobians / counts, 0.0)
    known, probability = np.isfinite(evidence), np.full(len(states), np.nan)
    overstated = _overstated(states, odds) if known.any() else None
    if known.any() and not overstated:
        probability[known] = np.exp(log_softmax(odds[known]))
    # An error in log(y) and one in y are in different units, and no Jacobian mends that.
    alike = len({frozenset(state.design.formula.responses) for state in states}) == 1
    rescaled = None if alike else "Scores include the Jacobian of each response's transform."
    remarks = [
        (rescaled, overstated) if ok else (mismatch or _why_none(state),)
        for state, ok in zip(states, known, strict=True)
    ]
    unlike_likelihoods = list(map(partial(_unlike_likelihood, states), states))
    no_criteria = np.array([np.nan if why else 0.0 for why in unlike_likelihoods])
    likelihoods = [likelihood_of(state, rows) for state in states]
    aic, bic = np.array(list(map(_criteria, states, likelihoods))).T
    tests = {"p_value": p_values(states, likelihoods, rows)}
    scores, squares = np.array(list(map(_left_out, each))).T
    return pl.DataFrame(
        {
            "formula": [state.design.text for state in states],
            **({"model": [state.name for state in states]} if name_models else {}),
            "n_terms": [len(state.design.layout.terms) for state in states],
            "n_rows": list(map(_n_rows, states)),
            "log_evidence": evidence,
            "probability": probability,
            "loo_rmse": np.sqrt(squares) if alike else np.full(len(states), np.nan),
            "loo_log_score": scores + jacobians / counts,
            "aic": aic - 2 * jacobians + no_criteria,
            "bic": bic - 2 * jacobians + no_criteria,
            "note": pl.Series(
                [
                    " ".join(filter(None, [*own, why])) or None
                    for own, why in zip(remarks, unlike_likelihoods, strict=True)
                ],
                dtype=pl.String,
            ),
            **_differences(each, by_row, scores + jacobians / counts),
            **_of_censored(requests[0], [own.of_censored if own else {} for own in each]),
            **(tests if any(state.fit.classical for state in states) else {}),
        },
        nan_to_null=True,
    )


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
    return int(state.fit.statistics(state.layout)[0].get("n_subjects", state.fit.n_rows))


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


def _criteria(state: State, own: Likelihood) -> tuple[float, float]:
    """AIC and BIC. Those of `reml` are of its refit."""
    if not state.method.entry.restricted:
        return _total(state, "aic"), _total(state, "bic")
    found = likelihood_statistics(own.value, own.n_parameters, state.fit.n)
    return found["aic"], found["bic"]


def _of_censored(request: Request, each: list[dict[str, Any]]) -> dict[str, Vector]:
    if not request.state.design.censored:
        return {}
    names = ["concordance", *(f"brier_{label_of(time)}" for time in request.times)]
    return {f"loo_{name}": np.array([own.get(name) for own in each], float) for name in names}


def _options_for(name: str, names: list[str], options: Mapping[str, Any]) -> dict[str, Any]:
    """One that none of the models takes stays, to be refused."""
    theirs = {key: set(registry.owners(key)) & set(names) for key in options}
    return {key: value for key, value in options.items() if name in theirs[key] or not theirs[key]}


def _total(state: State, name: str) -> float:
    """Summed over the responses."""
    return float(sum(stats.get(name, math.nan) for stats in state.fit.statistics(state.layout)))


def _left_out(scores: RowScores | None) -> tuple[float, float]:
    """The mean log score and squared error, summed over the responses."""
    if scores is None:
        return math.nan, math.nan
    return float(scores.mean_logs.sum()), float(scores.mean_squares.sum())


def _differences(
    each: list[RowScores | None], jacobians: Matrix, scores: Vector
) -> dict[str, Vector]:
    errors, best = np.full(len(each), np.nan), int(np.nan_to_num(scores, nan=-np.inf).argmax())
    top = each[best]
    for at, own in enumerate(each):
        if own is not None and top is not None and np.isfinite(scores[at]):
            gaps = (
                own.logs.sum(axis=1) - top.logs.sum(axis=1) + jacobians[:, at] - jacobians[:, best]
            )
            counts, n = own.counts, own.counts.sum()
            gaps -= counts @ gaps / n
            if own.units is None:
                errors[at] = math.sqrt(counts @ gaps**2 / (n * max(n - 1, 1e-9)))
            else:
                sums = np.bincount(np.unique(own.units, return_inverse=True)[1], counts * gaps)
                errors[at] = math.sqrt(sums @ sums * len(sums) / max(len(sums) - 1, 1)) / n
    return {"loo_difference": scores - scores[best], "loo_difference_se": errors}


def _why_none(state: State) -> str:
    return (
        state.fit.no_evidence
        or f"This {state.method.name} fit has no evidence. Use a Bayesian model."
    )


def _jacobians(states: list[State], rows: UsableRows) -> tuple[Matrix, str | None]:
    """What puts each row's log density on the scale of the column that the responses share.

    It has a column for each model, and one row for all where they are alike.
    """
    responses = [state.design.formula.responses for state in states]
    # A zero, or an end of a share, may have a probability beside the other rows' densities.
    masses = ({"n_zeros", "n_at_ends"} & s.fit.statistics(s.layout)[0].keys() for s in states)
    wholes = (s.method.response_family.response.whole for s in states)
    if len({(whole, whole or bool(own)) for whole, own in zip(wholes, masses, strict=True)}) > 1:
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
    shared = set.intersection(*(set(each[0].columns()) for each in responses))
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


def _mismatch(states: list[State]) -> str | None:
    parts = dict.fromkeys(s.fit.improper or "none" for s in states if not s.fit.classical)
    if len(parts) > 1:
        return (
            "Evidence can't be compared, because the priors' improper parts differ: "
            f"{'; '.join(parts)}."
        )
    return None
