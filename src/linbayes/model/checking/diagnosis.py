"""`diagnose`: where the rows show that a model is wrong, and what to change."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import cast

import numpy as np
import polars as pl

from linbayes.core.common.columns import Chunk, Kind, match_name
from linbayes.core.common.notices import Notice, announce, kept_notices
from linbayes.core.fits.fit import Columns, Fit, linear, of_classes
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.inference.misfit import Residuals, bends
from linbayes.core.linalg.arrays import Matrix, Vector, or_one
from linbayes.core.posterior.posterior import Posterior
from linbayes.core.posterior.predictor import Predictor
from linbayes.core.summaries.blocks import Block, one_response
from linbayes.engine.parts import LocalParts
from linbayes.errors import InputError, counted, quoted
from linbayes.formula import trials
from linbayes.model.checking import omissions, scatter
from linbayes.model.checking.collinearity import collinearity
from linbayes.model.checking.completed_rows import completed
from linbayes.model.checking.examination import MOST_COLUMNS, Examination, cluster_codes
from linbayes.model.checking.findings import CHANCE, Finding
from linbayes.model.checking.hazards import martingale_residuals, proportional_hazards, risk_sums
from linbayes.model.checking.neighbours import kept_together
from linbayes.model.checking.odds import proportional_odds
from linbayes.model.checking.probabilities import calibration
from linbayes.model.checking.scoring import cluster_kinds, labelled_rows
from linbayes.model.checking.serial import serial, times_among, unused_orders
from linbayes.model.checking.training_rows import from_training
from linbayes.model.checking.zeros import zeros
from linbayes.model.predicting.request import Request
from linbayes.model.rows import UsableRows
from linbayes.model.sampling import SampledTable
from linbayes.model.state import State
from linbayes.model.subjects.asking import sample_of_subjects, subject_kinds
from linbayes.sources.tables import Table

MOST_ROWS = 20_000


def unused_text(state: State, table: Table) -> dict[str, Kind]:
    """The columns of labels that the model leaves out."""
    used = dict.fromkeys([*state.design.kinds, *state.row_design.columns])
    kinds = table.schema.kinds.items()
    found = [
        (name, kind)
        for name, kind in kinds
        if kind in ("text", "code") and not match_name(name, used)
    ]
    return dict(found[:MOST_COLUMNS])


def sampled(request: Request, table: Table, also: dict[str, Kind] | None = None) -> SampledTable:
    if isinstance(table, SampledTable):
        return table
    state = request.state
    needed = request.present(state.labelled_kinds(request.weights_in(table)), table)
    kinds = unused_text(state, table) | request.cost_kinds(table) | needed | (also or {})
    kinds |= subject_kinds(state, table) | cluster_kinds(state, table)
    orders = unused_orders(state, table)
    # No one asked for those columns, so one that can't be read is only passed over.
    for tried in orders, {name: kind for name, kind in orders.items() if kind == "date"}:
        with suppress(InputError), kept_notices() as notices:
            found = sample_of_subjects(state, table, tried | kinds, MOST_ROWS)
            break
    else:
        return sample_of_subjects(state, table, kinds, MOST_ROWS)
    announce(notices)
    return found


def _examinations(
    state: State, rows: Chunk, weights: str | None, own: bool
) -> Iterator[Examination]:
    design, fit = state.design, state.fit
    block = design.encode(rows, weights, labelled=not design.has_trials)
    plain = block.weight is None or state.precisions or design.proportion
    counts = np.ones(len(rows)) if plain else np.asarray(block.weight)
    predictors = [] if fit.no_intervals or not own or state.method.sandwiched else _predictors(fit)

    def leverage(at: int, sharpness: Vector) -> Vector | None:
        if not predictors:
            return None
        posterior, centre = cast(Posterior, predictors[at].posterior), predictors[at].centre
        spreads = (posterior.of_rows(piece, centre) for piece in block.pieces(width=fit.width))
        variances = [(each.squares + each.offsets**2) @ each.weights for each in spreads]
        return np.nan_to_num(np.concatenate(variances)) * sharpness**2 * np.minimum(counts, 1.0)

    if design.classes:
        priors = fit.class_weights / fit.weight if own and fit.densities else None
        proba, n = np.exp(of_classes(fit).log_proba(block, priors)).clip(1e-9, 1 - 1e-9), None
        if design.has_trials:
            n = trials.total(design.formula.responses[0], rows, design.extents, weights)
        if state.has_ratings:
            yield _of_ordered(state, rows, block, proba, counts)
            return
        examined = [1] if len(design.classes) == 2 else range(len(design.classes))
        for at in examined:
            p, size = proba[:, at], 1.0 if n is None else n
            seen = design.observed_share(rows) if n is not None else block.y == at
            sharpness = np.sqrt(size * p * (1 - p))
            residuals = Residuals(
                size * (seen - p) / sharpness, sharpness, counts, least_variance=1.0
            )
            subject = f"The chance of {quoted(design.classes[at])}"
            yield Examination(state, rows, block, subject, residuals, p, leverage(0, sharpness), n)
        return
    if state.method.has_baseline:
        if (sums := risk_sums(state, block)) is not None:
            yield Examination(
                state, rows, block, "The hazard", martingale_residuals(sums), sums.eta, None
            )
        return
    if linear(fit).n_predictors > 1:
        residuals, fitted = _of_compound(linear(fit), one_response(block, 0), counts)
        yield Examination(state, rows, block, state.layout.outcomes[0], residuals, fitted, None)
        return
    for at, predictor in enumerate(linear(fit).predictors()):
        if fit.no_intervals or not getattr(predictor.family, "dispersion", 1.0) > 0:
            predictor = replace(predictor, family=predictor.family.at(1.0))
        slopes, information = predictor.row_terms(one_response(block, at))
        sharpness = np.sqrt(information[:, 0, 0])
        residuals = Residuals(-slopes[:, 0] / or_one(sharpness), sharpness, counts)
        subject, fitted = state.layout.outcomes[at], predictor.eta(block)[0]
        yield Examination(state, rows, block, subject, residuals, fitted, leverage(at, sharpness))


def _of_ordered(
    state: State, rows: Chunk, block: Block, proba: Matrix, counts: Vector
) -> Examination:
    """By the score in η: the chance of a lower class than the row's, less that of a higher one."""
    at, sharpness = (np.arange(len(block)), block.y), np.sqrt((1 - (proba**3).sum(axis=1)) / 3)
    score = 2 * proba.cumsum(axis=1)[at] - proba[at] - 1
    residuals, fitted = (
        Residuals(score / sharpness, sharpness, counts, least_variance=1.0),
        proba @ np.arange(proba.shape[1]),
    )
    return Examination(state, rows, block, state.layout.response, residuals, fitted, None)


def _of_compound(fit: RegressionFit, rows: Block, counts: Vector) -> tuple[Residuals, Vector]:
    """Pearson's or, where the noise alone has a formula, those of each row's own family."""
    (predictor,) = fit.predictors()
    eta, family = predictor.eta(rows), fit.whole_family.with_precisions(predictor.precision(rows))
    if fit.stacking.names == ("noise",):
        own = family.scalar(eta)
        slope, sharpness = (
            own.for_responses(rows.y).derivatives(rows.y, eta[0])[0],
            np.sqrt(own.information(eta[0])),
        )
        return Residuals(-slope / sharpness, sharpness, counts), eta[0]
    (mean, variance), step = family.moments(eta), 1e-4 * np.eye(len(eta), 1)
    slope, sd = (family.moments(eta + step)[0] - mean) / 1e-4, or_one(np.sqrt(variance))
    return Residuals((rows.y - mean) / sd, slope / sd, counts), eta[0]


def _predictors(fit: Fit) -> list[Predictor]:
    """Return the predictors whose leverage is known: those that stand alone for a response."""
    regression = fit.regression
    return regression.predictors() if regression and regression.n_predictors == 1 else []


def _of_one_response(one: Examination) -> list[Finding | None]:
    """Make the checks that any random sample of the rows can serve."""
    return [
        scatter.needs_log(one),
        omissions.curve(one),
        scatter.uneven_noise(one),
        scatter.heavy_tails(one),
        *zeros(one),
        scatter.overdispersion(one),
        scatter.studies(one),
        omissions.interaction(one),
        collinearity(one),
        scatter.influence(one),
        omissions.outcomes(one),
    ]


def _of_related_rows(one: Examination, dates: set[str]) -> list[Finding | None]:
    """Make the checks that need a group's rows, or neighbours in time, to be together."""
    return [omissions.groups(one), omissions.slopes(one), serial(one, dates)]


def _dispersion_of_trials(one: Examination) -> float:
    """Return the variance of rows of several trials, over the model's, beyond any smooth fault."""
    if one.trials is None or not (one.trials > 1).any():
        return 1.0
    residuals = one.raw_residuals
    given = residuals.span(bends(one.fitted, one.counts, 3))
    left = residuals.z * np.sqrt(one.counts)
    left = left - given @ (left @ given)
    free = one.counts.sum() - given.shape[1]
    return max(float(left @ left) / free, 1.0) if free >= 3 else 1.0


def _complete_rows(request: Request, table: SampledTable) -> tuple[Chunk, UsableRows]:
    """Return the sample's usable rows, with its unused columns too and any holes filled."""
    state, design = request.state, request.state.design
    holes = state.fit.regression is not None
    usable = labelled_rows(request, table, holes=holes, effective=True)
    chunks = usable.parts.fold(lambda chunk: [chunk], operator.add)
    if not chunks:
        raise usable.none_left()
    # This pass is only to check the responses.
    usable.pieces(design, state.method.response_family).fold(len, operator.add)
    rows = table.rows.take(np.searchsorted(table.rows.numbers, chunks[0].numbers))
    rows = replace(rows, columns={**rows.columns, **chunks[0].columns})
    if design.has_trials:
        sizes = trials.total(design.formula.responses[0], rows, design.extents, usable.weights)
        rows = rows.filter(sizes > 0)
    return completed(state, rows, usable.weights), usable


def _examined(state: State, rows: Chunk, weights: str | None, own: bool) -> list[Examination]:
    """Return an examination of each response or class. They share the chance of a false fault."""
    examinations, clusters = (
        list(_examinations(state, rows, weights, own)),
        cluster_codes(state, rows),
    )
    return [
        replace(one, clusters=clusters, chance=CHANCE / len(examinations)) for one in examinations
    ]


def _samples_of_related_rows(
    first: Examination, table: SampledTable, dates: set[str], own: bool
) -> list[list[Examination]]:
    """Examine samples of whole groups and of runs in time, where the table is too large to hold."""
    state = first.state
    if table.n_read <= len(table.rows) or state.row_design.subject:
        return []
    in_model = (
        group.levels.node.columns()[0] for group in state.design.groups if not group.is_path
    )
    groupings = [name for name in (*in_model, *first.unused) if name in table.rows.columns]
    examined = []
    for sample in kept_together(table, groupings, times_among(first, dates)):
        with suppress(InputError), kept_notices():  # such as a sample with no complete row
            rows, usable = _complete_rows(Request(state), sample)
            examined.append(_examined(state, rows, usable.weights, own))
    return examined


def _of_the_whole_model(
    examinations: list[Examination], usable: UsableRows, table: SampledTable, own: bool
) -> list[Finding | None]:
    first = examinations[0]
    state, rows, findings = first.state, first.rows, []
    if state.design.classes:
        complete, whole = usable.within(LocalParts.of([rows])), table.n_read == len(table.rows)
        dispersion = _dispersion_of_trials(first)
        findings.append(calibration(state, complete, own=own, whole=whole, dispersion=dispersion))
    if state.design.censored and (sums := risk_sums(state, first.block)) is not None:
        findings.append(proportional_hazards(state, rows, first.block, sums))
    if state.ordinal:
        findings.append(proportional_odds(state, first.block))
    return findings


def findings_of(state: State, table: Table) -> list[Finding]:
    """Return the worst finding of each check that applies."""
    # The checks are of the family itself, since one that suits the rows uses them better.
    state = replace(state, fit=state.fit.before_widening())
    sample = sampled(Request(state), table)
    rows, usable = _complete_rows(Request(state), sample)
    if dropped := usable.census().n_dropped:
        text = f"Left out of the diagnosis as incomplete: {counted(dropped, 'row')}."
        announce([Notice("data", text)])
    own = from_training(state, sample)
    examinations = _examined(state, rows, usable.weights, own)
    if not examinations:
        return []
    dates = {name for name, kind in sample.schema.kinds.items() if kind == "date"}
    findings = [finding for one in examinations for finding in _of_one_response(one)]
    samples = [examinations, *_samples_of_related_rows(examinations[0], sample, dates, own)]
    for one in chain(*samples):
        findings += _of_related_rows(replace(one, chance=one.chance / len(samples)), dates)
    findings += _of_the_whole_model(examinations, usable, sample, own)
    by_check: dict[str, list[Finding]] = {}
    for finding in filter(None, findings):
        by_check.setdefault(finding.check, []).append(finding)
    return [max(same, key=lambda finding: finding.badness) for same in by_check.values()]


def diagnose(state: State, table: Table, *, as_flags: bool = False) -> Columns:
    rows = [
        (
            f.check,
            f.passed,
            f.text,
            f.remedy and f.remedy.written(as_flags=as_flags),
            f.statistic,
            f.p_value,
        )
        for f in findings_of(state, table)
    ]
    schema = {"check": pl.String, "passed": pl.Boolean, "finding": pl.String, "remedy": pl.String}
    numbers = {"statistic": pl.Float64, "p_value": pl.Float64}
    return pl.DataFrame(rows, schema | numbers, orient="row").to_dict()
