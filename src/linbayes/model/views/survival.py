"""The share of the rows that lasts, by the model and by the rows themselves."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from linbayes.common import checks
from linbayes.common.arrays import Array, Indices, Matrix, Vector
from linbayes.common.columns import Categories, Chunk
from linbayes.common.labels import sorted_labels
from linbayes.core.decision.cause_scores import aalen_johansen
from linbayes.core.decision.survival_scores import product_limit
from linbayes.core.factors.kept_levels import levels_in
from linbayes.core.fits.fit import linear
from linbayes.core.fits.hazards import Baseline
from linbayes.core.inference.averages import MeanResponse, WeightedRows
from linbayes.core.inference.lifetimes import Horizon
from linbayes.core.inference.mean_incidence import MeanIncidence
from linbayes.core.inference.quantities import Quantity
from linbayes.core.inference.stacked_means import mean_response
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.bounds import Bounds, bounds_of, is_exact, with_ties
from linbayes.display.figure_text import label
from linbayes.errors import InputError
from linbayes.io.interop import Data
from linbayes.model.data.complete_rows import label_kind
from linbayes.model.data.subsample import sample_rows
from linbayes.model.predicting.request import Request
from linbayes.model.responses.causes import CompetingTimes
from linbayes.model.responses.options import require_times
from linbayes.model.scoring.evaluation import labelled_rows
from linbayes.model.state import State
from linbayes.model.subjects.spans import as_subjects
from linbayes.model.views.sample import MOST_CURVES

_MOST_ROWS = 200_000
_AVERAGED_ROWS = 400
_STEPS = 40


@dataclass(frozen=True)
class Observed:
    """What some rows show of their own survival."""

    steps: Matrix  # the times, over the share that lasts beyond each or has had a cause by then
    at_risk: Vector | None  # at each tick, scaled to the whole table; once for several causes


@dataclass(frozen=True)
class SurvivalCurve:
    """The model's mean chance of lasting over some rows, or of one cause, with its band."""

    name: str
    times: Vector
    mean: Vector
    lower: Vector
    upper: Vector
    observed: Observed | None  # None if any time is known only to lie within an interval


@dataclass(frozen=True)
class SurvivalCurves:
    """A curve for each value of `by`, between the first and the last time that were seen."""

    time_name: str
    first_time: float  # 0, unless a hazard model's rows all entered late
    last_time: float
    ticks: Vector
    curves: list[SurvivalCurve]
    are_incidences: bool  # there is then one for each cause too


def time_name(state: State) -> str:
    """Return the name of the time at which a row ends."""
    response = state.design.formula.responses[0]
    return response.children[-2].name if response.is_survival else response.name


def baseline_of(state: State) -> Baseline | None:
    """Return a hazard model's baseline, or its first cause's, which has the others' rows."""
    regression = (state.causes[0] if state.causes else state).fit.regression
    return None if regression is None else regression.outcome.baseline


def survival_curves(
    state: State,
    data: Data,
    by: str | None,
    level: float,
    ticks_between: Callable[[float, float], Vector],
) -> SurvivalCurves:
    """Return the curves. `ticks_between` chooses the times at which the rows are counted."""
    level = checks.interval_level(level)
    require_times(state, "plot.survival")
    table = state.table(data)
    also = {}
    if by is not None:
        by, kind = label_kind(table, by, state.design.kinds, "by")
        also[by] = kind
    usable = as_subjects(labelled_rows(Request(state), table, also))
    sample = sample_rows(usable.pieces(state.design, state.method.response_family), _MOST_ROWS)
    if sample is None:
        raise usable.none_left()
    chunk, n_read = sample
    rows_by_curve = _rows_by_curve(state, chunk, by)
    bounds = _bounds(state, chunk)
    counts = None if state.precisions else usable.weights
    weight = np.asarray(chunk.columns[counts]) if counts else np.ones(len(chunk))
    last_time = float(np.max(np.where(np.isinf(bounds["high"]), bounds["low"], bounds["high"])))
    first_time = min(_first_time(state, chunk), last_time)
    ticks = ticks_between(first_time, last_time)
    # Those at risk are the rows that were seen, and not the population that they stand for.
    copies = np.ones(len(chunk)) if state.row_design.sampled else weight
    # Such rows have no steps, and no one knows which of them are at risk.
    interval_censored = (~is_exact(bounds) & np.isfinite(bounds["high"])).any()

    def observed_in(rows: Indices, cause: int) -> Observed:
        if state.causes:
            is_of_cause = CompetingTimes(state).categories(chunk.take(rows)) == 1 + cause
            start, steps = 0.0, aalen_johansen(bounds[rows], weight[rows], is_of_cause)
        else:
            start, steps = 1.0, product_limit(bounds[rows], weight[rows])
        entries, exits = bounds["entry"][rows], bounds["low"][rows]
        at_risk = np.array([copies[rows] @ ((entries <= t) & (t <= exits)) for t in ticks])
        steps = np.hstack([[[_first_time(state, chunk.take(rows))], [start]], steps])
        return Observed(steps, None if cause else at_risk * n_read / len(chunk))

    curves = []
    for name, rows in rows_by_curve.items():
        times, by_cause = _mean_survival(state, chunk.take(rows), weight[rows], last_time, level)
        causes = [label(cause, 16) for cause in state.cause_names]
        names = [f"{cause}, {name}" if by else cause for cause in causes] or [name]
        for cause, (mean, lower, upper) in enumerate(by_cause):
            observed = None if interval_censored else observed_in(rows, cause)
            curves.append(SurvivalCurve(names[cause], times, mean, lower, upper, observed))
    return SurvivalCurves(
        time_name(state), first_time, last_time, ticks, curves, bool(state.causes)
    )


def _first_time(state: State, rows: Chunk) -> float:
    """Return the earliest time from which the model knows the hazard of any of these rows."""
    if (baseline := baseline_of(state)) is None:
        return 0.0
    strata = state.design.strata_of(rows)
    return float(baseline.first_times[0 if strata is None else strata].min())


def _bounds(state: State, chunk: Chunk) -> Bounds:
    if (bounds := state.design.bounds(chunk)) is not None:
        return with_ties(bounds)
    times = state.design.response(chunk)[:, 0]
    return bounds_of(times, times)


def _rows_by_curve(state: State, chunk: Chunk, by: str | None) -> dict[str, Indices]:
    """Return the rows at each level of `by`, or in each third of a number, by their legend."""
    if by is None:
        return {"The model": np.arange(len(chunk))}
    values = chunk.columns[by]
    name = label(by, 14)
    categories = Categories.of(values, boolean=state.design.kinds.get(by) == "boolean")
    if len(present := categories.present()) <= MOST_CURVES:
        in_order = dict.fromkeys([*state.design.levels.get(by, ()), *sorted_labels(present)])
        codes = {text: categories.labels.index(text) for text in in_order if text in present}
        return {
            f"{name} = {label(text, 16)}": np.flatnonzero(categories.codes == code)
            for text, code in codes.items()
        }
    if isinstance(values, Categories):
        raise InputError(
            f"by takes at most {MOST_CURVES} levels here, and {by} has {len(present):,}."
        )
    third_of_row = np.searchsorted(np.quantile(values, [1 / 3, 2 / 3]), values)
    thirds = (np.flatnonzero(third_of_row == third) for third in np.unique(third_of_row))
    return {f"{name} {values[rows].min():.4g} to {values[rows].max():.4g}": rows for rows in thirds}


def _mean_survival(
    state: State, chunk: Chunk, weight: Vector, last_time: float, level: float
) -> tuple[Vector, Array]:
    """Average the chance of lasting, or of each cause, over these rows in their own groups.

    Return the times, and the estimate and its interval's two ends there: (curves, 3, times).
    """
    fit = state.fit
    chosen = np.unique(np.linspace(0, len(chunk) - 1, _AVERAGED_ROWS).round().astype(np.intp))
    sample = chunk.take(chosen)
    rows = state.with_precisions(state.design.encode(sample), sample)
    mean_at = _mean_by_time(state, rows)
    if fit.last_times is not None:
        last_time = min(last_time, float(fit.last_times[rows.stratum].min()))
    shares = np.linspace(0, 1, _STEPS + 1) ** 1.5  # closer early, where curves are steep
    times = np.interp(shares, [0, 1], [min(_first_time(state, sample), last_time), last_time])
    part = WeightedRows(rows, weight[chosen] / weight[chosen].sum())
    by_time = [np.zeros((3, len(state.causes))) if state.causes else np.ones((3, 1))]
    for time in times[1:]:
        mean = mean_at(Horizon(time))
        table = Quantity.of(mean.summed([part]), mean, mean.link).table(mean.predictor, level)
        by_time.append(np.array([table[key] for key in ("estimate", "lower", "upper")]))
    return times, np.transpose(by_time)


def _mean_by_time(state: State, rows: Block) -> Callable[[Horizon], MeanResponse]:
    """Return what gives these rows' mean response at any time."""
    fit = state.fit
    if fit.competing is not None:
        new = [group.new for group in rows.groups]
        incidence = MeanIncidence.asked(fit.competing, Horizon(1.0), new, levels_in(rows))
        return lambda horizon: replace(incidence, horizon=horizon)
    (predictor,) = linear(fit).predictors()
    return partial(mean_response, fit, predictor.for_rows(rows), lambda: 10**6)
