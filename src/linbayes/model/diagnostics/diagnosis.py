"""`diagnose`: where the rows show that a model is wrong, and what to change."""

from __future__ import annotations

import operator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np
import polars as pl

from linbayes.common.columns import Chunk, Kind, match_name
from linbayes.common.notices import Notice, announce, kept_notices
from linbayes.core.fits.causes import about
from linbayes.core.fits.fit import Columns, linear
from linbayes.core.inference.hat import hat_form, leverages
from linbayes.core.inference.residual_tests import bends
from linbayes.core.summaries.visits import VisitRows
from linbayes.errors import InputError, counted
from linbayes.io.tables import Table
from linbayes.model.data.complete_rows import UsableRows
from linbayes.model.data.subsample import NumberedTable, SampledTable
from linbayes.model.diagnostics import omissions, scatter
from linbayes.model.diagnostics.collinearity import collinearity
from linbayes.model.diagnostics.completed_rows import completed
from linbayes.model.diagnostics.examination import MOST_COLUMNS, Examination, cluster_codes
from linbayes.model.diagnostics.findings import Finding, chance_for
from linbayes.model.diagnostics.hazards import proportional_hazards
from linbayes.model.diagnostics.influence import CooksDistances, influence
from linbayes.model.diagnostics.neighbours import kept_together
from linbayes.model.diagnostics.odds import proportional_odds
from linbayes.model.diagnostics.probabilities import calibration
from linbayes.model.diagnostics.serial import serial, times_among, unused_orders
from linbayes.model.diagnostics.shared_groups import shared_groups
from linbayes.model.diagnostics.zeros import zeros
from linbayes.model.predicting.request import Request
from linbayes.model.responses.kind import ScoreResiduals
from linbayes.model.responses.registry import response_of
from linbayes.model.scoring.evaluation import cluster_kinds, labelled_rows
from linbayes.model.scoring.training_rows import from_training
from linbayes.model.state import State
from linbayes.model.subjects.asking import sample_of_subjects, subject_kinds
from linbayes.parallel.parts import LocalParts

MOST_ROWS = 20_000


def unused_text(state: State, table: Table) -> dict[str, Kind]:
    """Return how to read the columns of labels that the model leaves out."""
    used = dict.fromkeys([*state.design.kinds, *state.row_design.columns])
    kinds = table.schema.kinds.items()
    unused = [
        (name, kind)
        for name, kind in kinds
        if kind in ("text", "code") and not match_name(name, used)
    ]
    return dict(unused[:MOST_COLUMNS])


def sampled(request: Request, table: Table, also: dict[str, Kind] | None = None) -> SampledTable:
    """Hold a sample of the table, with the unused columns that a check may point to."""
    if isinstance(table, SampledTable):
        return table
    state = request.state
    needed = request.present(state.labelled_kinds(request.weights_in(table)), table)
    kinds = unused_text(state, table) | request.cost_kinds(table) | needed | (also or {})
    kinds |= subject_kinds(state, table) | cluster_kinds(state, table)
    candidates = state.findings.candidates if state.findings else {}  # for folds to search among
    kinds = {name: candidates[name] for name in candidates if match_name(name, table.names)} | kinds
    orders = unused_orders(state, table)
    # No one asked for those columns, so one that can't be read is only passed over.
    for tried in orders, {name: kind for name, kind in orders.items() if kind == "date"}:
        with suppress(InputError), kept_notices() as notices:
            sample = sample_of_subjects(state, table, tried | kinds, MOST_ROWS)
            break
    else:
        return sample_of_subjects(state, table, kinds, MOST_ROWS)
    announce(notices)
    return sample


def _with_leverage(exam: Examination, scores: ScoreResiduals) -> Examination:
    """Add what the fit's hat matrix says of its own rows, where that is known."""
    fit, block, residuals = exam.state.fit, exam.block, scores.residuals
    regression = fit.regression
    if scores.predictor is None or regression is None or regression.n_predictors > 1:
        return exam
    predictor = regression.predictors()[scores.predictor]
    leverage = leverages(predictor, block, residuals.sharpness, fit.width)
    if exam.state.layout.has_scales:
        sharpness = residuals.sharpness * np.sqrt(residuals.counts)
        residuals = replace(residuals, hat=partial(hat_form, predictor, block, sharpness))
    # A row that counts for more than one has the leverage of each of its copies.
    return replace(
        exam, raw_residuals=residuals, leverage=leverage * np.minimum(residuals.counts, 1.0)
    )


def _of_one_response(exam: Examination, cooks: CooksDistances | None) -> list[Finding | None]:
    """Make the checks that any random sample of the rows can serve."""
    return [
        scatter.needs_log(exam),
        omissions.curve(exam),
        scatter.uneven_noise(exam),
        scatter.heavy_tails(exam),
        *zeros(exam),
        scatter.overdispersion(exam),
        scatter.studies(exam),
        omissions.interaction(exam),
        collinearity(exam),
        influence(exam, cooks),
        omissions.outcomes(exam),
    ]


def _of_related_rows(exam: Examination, dates: set[str]) -> list[Finding | None]:
    """Make the checks that need a group's rows, or neighbours in time, to be together."""
    return [omissions.groups(exam), omissions.slopes(exam), serial(exam, dates)]


def _dispersion_of_trials(exam: Examination) -> float:
    """Return the variance of rows of several trials, over the model's, beyond any smooth fault."""
    if exam.trials is None or not (exam.trials > 1).any():
        return 1.0
    residuals = exam.raw_residuals
    given = residuals.span(bends(exam.fitted, exam.counts, 3))
    unexplained = residuals.z * np.sqrt(exam.counts)
    unexplained = unexplained - given @ (unexplained @ given)
    dof = exam.counts.sum() - given.shape[1]
    return max(float(unexplained @ unexplained) / dof, 1.0) if dof >= 3 else 1.0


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
    rows = request.response.with_a_response(rows)
    return completed(state, rows, usable.weights), usable


def _innovations(state: State, visits: VisitRows, scores: ScoreResiduals) -> ScoreResiduals:
    """Take from each residual what its subject's earlier visits foretold, as checks need."""
    noise = linear(state.fit).outcome.visit_noise
    assert noise is not None
    z = noise.covariance.innovations(visits, scores.residuals.z)
    return scores._replace(residuals=replace(scores.residuals, z=z))


def _examined(
    state: State, rows: Chunk, weights: str | None, in_training: bool
) -> list[Examination]:
    """Return an examination of each response or class. They share the chance of a false fault."""
    response = response_of(state)
    block = response.encode(rows, weights)
    examined = response.score_residuals(rows, block, weights, in_training=in_training)
    has_leverage = in_training and not (state.fit.no_intervals or state.method.sandwiched)
    if block.visits is not None:
        examined, has_leverage = [_innovations(state, block.visits, examined[0])], False
    clusters = cluster_codes(state, rows)
    examinations = [
        Examination(
            state,
            rows,
            block,
            scores.subject,
            scores.residuals,
            scores.fitted,
            trials=scores.trials,
            clusters=clusters,
            chance=chance_for(state) / len(examined),
        )
        for scores in examined
    ]
    return list(map(_with_leverage, examinations, examined)) if has_leverage else examinations


def _distances(examinations: list[Examination], table: SampledTable) -> list[CooksDistances | None]:
    """Return Cook's distances for each examination, from all the rows, as any one may matter."""
    state = examinations[0].state
    of_sample = [CooksDistances.of(exam, exam.residual_scale) for exam in examinations]
    if table.n_read <= len(table.rows) or not any(of_sample):
        return of_sample
    request = Request(state)
    usable = labelled_rows(request, NumberedTable(table.source))
    scales = [exam.residual_scale for exam in examinations]
    pieces = usable.parts.split(operator.methodcaller("pieces", state.design.block_rows))
    summarise = partial(_distances_of_rows, state, usable.weights, scales)
    return pieces.fold(summarise, _merged_distances) or of_sample


def _distances_of_rows(
    state: State, weights: str | None, scales: list[float], rows: Chunk
) -> list[CooksDistances | None] | None:
    rows = response_of(state).with_a_response(rows)
    if not len(rows):
        return None
    examinations = _examined(state, rows, weights, in_training=True)
    return list(map(CooksDistances.of, examinations, scales))


def _merged_distances(
    some: list[CooksDistances | None], others: list[CooksDistances | None]
) -> list[CooksDistances | None]:
    return [a and b and a.merge(b) for a, b in zip(some, others, strict=True)]


def _samples_of_related_rows(
    first: Examination, table: SampledTable, dates: set[str], in_training: bool
) -> list[list[Examination]]:
    """Examine samples of whole groups and of runs in time, where the table is too large to hold."""
    state = first.state
    if table.n_read <= len(table.rows) or state.row_design.subject or state.design.visits:
        return []
    in_model = (
        group.levels.node.columns()[0] for group in state.design.groups if not group.is_series
    )
    groupings = [name for name in (*in_model, *first.unused) if name in table.rows.columns]
    examined = []
    for sample in kept_together(table, groupings, times_among(first, dates)):
        with suppress(InputError), kept_notices():  # such as a sample with no complete row
            rows, usable = _complete_rows(Request(state), sample)
            examined.append(_examined(state, rows, usable.weights, in_training))
    return examined


def _of_the_whole_model(
    examinations: list[Examination], usable: UsableRows, table: SampledTable, in_training: bool
) -> list[Finding | None]:
    """Make the checks of what the kind of model assumes, which are not of one response."""
    first = examinations[0]
    state, rows = first.state, first.rows
    findings = []
    if first.response.has_classes:
        complete = usable.within(LocalParts.of([rows]))
        whole = table.n_read == len(table.rows)
        dispersion = _dispersion_of_trials(first)
        findings.append(
            calibration(
                state, complete, in_training=in_training, whole=whole, dispersion=dispersion
            )
        )
    if (sums := first.response.risk_sums(first.block)) is not None:
        findings.append(proportional_hazards(state, rows, first.block, sums))
    if state.ordinal:
        findings.append(proportional_odds(state, first.block))
    return findings


def _of_causes(state: State, table: Table) -> list[Finding]:
    """Return each cause's findings, and then those about the causes together."""
    sample = sampled(Request(state), table)
    with kept_notices() as notices:
        findings = [
            replace(finding, text=about(name, finding.text), cause=name)
            for name, cause in zip(state.cause_names, state.causes, strict=True)
            for finding in findings_of(cause, sample)
        ]
    announce(dict.fromkeys(notices))
    return [*findings, *filter(None, [shared_groups(state)])]


def findings_of(state: State, table: Table) -> list[Finding]:
    """Return the worst finding of each check that applies, for each cause if there are several."""
    if state.causes:
        return _of_causes(state, table)
    # The checks are of the family itself, since one that suits the rows uses them better.
    state = replace(state, fit=state.fit.with_family_variance())
    sample = sampled(Request(state), table)
    rows, usable = _complete_rows(Request(state), sample)
    if dropped := usable.census().n_dropped:
        text = f"Left out of the diagnosis as incomplete: {counted(dropped, 'row')}."
        announce([Notice("data", text)])
    in_training = from_training(state, sample)
    examinations = _examined(state, rows, usable.weights, in_training)
    if not examinations:
        return []
    dates = {name for name, kind in sample.schema.kinds.items() if kind == "date"}
    findings = []
    for exam, cooks in zip(examinations, _distances(examinations, sample), strict=True):
        findings += _of_one_response(exam, cooks)
    samples = [examinations, *_samples_of_related_rows(examinations[0], sample, dates, in_training)]
    for exam in chain(*samples):
        findings += _of_related_rows(replace(exam, chance=exam.chance / len(samples)), dates)
    findings += _of_the_whole_model(examinations, usable, sample, in_training)
    by_check: dict[str, list[Finding]] = {}
    for finding in filter(None, findings):
        by_check.setdefault(finding.check, []).append(finding)
    worst = (max(same, key=lambda finding: finding.badness) for same in by_check.values())
    return [
        replace(finding, remedy=finding.remedy and finding.remedy.for_model(state))
        for finding in worst
    ]


def diagnose(state: State, table: Table, *, as_flags: bool = False) -> Columns:
    """Return the findings as a table. With `as_flags`, remedies are for the command line."""
    findings = findings_of(state, table)
    rows = [
        (
            finding.check,
            finding.passed,
            finding.text,
            finding.remedy and finding.remedy.written(as_flags=as_flags),
            finding.statistic,
            finding.p_value,
        )
        for finding in findings
    ]
    schema = {"check": pl.String, "passed": pl.Boolean, "finding": pl.String, "remedy": pl.String}
    numbers = {"statistic": pl.Float64, "p_value": pl.Float64}
    columns: Columns = pl.DataFrame(rows, schema | numbers, orient="row").to_dict()
    if state.causes:
        columns["cause"] = pl.Series([finding.cause for finding in findings], dtype=pl.String)
    return columns
