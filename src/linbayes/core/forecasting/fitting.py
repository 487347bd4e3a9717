"""This module fits some series: it alternates between their nodes and what is taken out of them.

The nodes are chosen for the response less its regressors and shifts, and with its outliers filled
in. Those are found at the best node alone, so series can share a filter whatever their columns are.
A forecast then conditions on the rows exactly, with the coefficients unknown and no outlier.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from linbayes.common.arrays import Indices, Mask, Matrix, Vector
from linbayes.core.forecasting import regression
from linbayes.core.forecasting.cleaning import Cleaned, cleaned_again, first_cleaned
from linbayes.core.forecasting.counts import filtered_counts
from linbayes.core.forecasting.nodes import (
    NO_SEASON,
    Nodes,
    Scores,
    around_mode,
    from_prior,
    gaussian_scores,
)
from linbayes.core.forecasting.rows import Rows
from linbayes.core.forecasting.scales import Scales
from linbayes.core.forecasting.seasons import LEAST_CYCLES
from linbayes.core.forecasting.structure import SeriesStructure, System

_MOST_SHARED_ROWS, _MOST_SHARED_STATES = 400, 18  # beyond which seeking the mode is quicker
_SEARCHED_ROWS = 3000  # the latest, which fix the hyperparameters well enough
_ROUNDS = 2
_BY_CHANCE = 0.01
SIZES_FOR_TREND = 8  # with fewer, a trend would only follow the latest of them
_SIZES_FOR_SEASONS = 24  # with fewer, a season would only widen the intervals


@dataclass(frozen=True)
class SeriesFit:
    """All that was learned of a series. With its rows, it gives the forecasts."""

    structure: SeriesStructure
    values: Matrix  # of the hyperparameters, at equally probable nodes
    scales: Indices  # of the response at each
    column_sds: Vector  # the prior sds of the coefficients, with those of the shifts last
    outliers: Indices  # the rows that are left out
    sizes: SeriesFit | None = None  # of an intermittent series, where it is not 0
    shifts: Vector = field(default_factory=lambda: np.zeros(0))  # the first position at each level

    @property
    def system(self) -> System:
        return System(self.structure, self.values)

    @property
    def main_scale(self) -> int:
        """The scale that the most nodes have."""
        return int(np.bincount(self.scales).argmax())

    @property
    def shown_seasons(self) -> Mask:
        """Mark the seasons whose probability the rows have raised."""
        return np.asarray(self.structure.presence(self.values).mean(axis=0) > 1 - NO_SEASON / 2)

    def kept(self, n_rows: int) -> Mask:
        return ~np.isin(np.arange(n_rows), self.outliers)


def _count_scores(rows: Rows, offsets: Vector, system: System) -> Scores:
    """Score counts. The outer product of the rows' gradients stands for the information."""
    no_columns = rows.x[:, :0]
    logs = filtered_counts(
        system, rows.steps, rows.y, offsets, no_columns, np.zeros(0)
    ).log_densities
    return Scores(logs.sum(axis=1, keepdims=True), lambda _: logs)


def _sought(structure: SeriesStructure, rows: Rows, cleaned: Cleaned, nodes: Nodes | None) -> Nodes:
    """Return nodes around the mode, which is sought from the best of any earlier ones."""
    searched = np.arange(len(rows.y)) >= len(rows.y) - _SEARCHED_ROWS
    if structure.counts:
        searched &= ~cleaned.outlying
        score = partial(_count_scores, rows[searched], cleaned.columns[searched, 0])
    else:
        jacobians = cleaned.jacobians
        if not searched.all():
            latest = rows.y[searched & ~cleaned.outlying]
            in_unit = Scales.of(latest, Scales.of(rows.y[~cleaned.outlying]).unit).log_jacobians
            jacobians = np.where(np.isinf(jacobians), jacobians, in_unit)
            jacobians *= (searched.sum() - 1) / (len(latest) - 1)
        score = partial(
            gaussian_scores,
            steps=rows.steps[searched],
            columns=cleaned.columns[searched],
            jacobians=jacobians,
        )
    span = np.ptp(rows.steps[searched]) + 1
    testable = np.array([span >= LEAST_CYCLES * s.period for s in structure.seasons], bool)
    start = np.zeros(structure.n_hyperparameters) if nodes is None else nodes.best
    return around_mode(structure, score, start, testable)


def shares_prior(structure: SeriesStructure, n_rows: int) -> bool:
    """Say whether a series is short and simple enough to weigh the prior's own points."""
    is_small = n_rows <= _MOST_SHARED_ROWS and len(structure.loading) <= _MOST_SHARED_STATES
    return is_small and not structure.counts


def fit_series(problems: Sequence[tuple[SeriesStructure, Rows]]) -> list[SeriesFit]:
    """Fit each series. Its fit is the same, but for rounding, whichever others come with it.

    An intermittent one is two series, as in Croston's method: whether it has any amount, and how
    large that then is.
    """
    parts = []
    for structure, rows in problems:
        if structure.intermittent:
            occurrences, sizes = rows.in_two_parts()
            seasons = structure.seasons if len(sizes.y) >= _SIZES_FOR_SEASONS else ()
            of_sizes = SeriesStructure(structure.steps_a_year, seasons, "sizes")
            parts += [(structure, occurrences), (of_sizes, sizes)]
        else:
            parts.append((structure, rows))
    found, fits = iter(_fit_parts(parts)), []
    for structure, rows in problems:
        fits.append(fit := next(found))
        if structure.intermittent:
            second = _with_shown_seasons(next(found))
            if np.count_nonzero(rows.y) < SIZES_FOR_TREND:
                second = _without_trend(second)
            outliers = np.flatnonzero(rows.y)[second.outliers]
            fit = _with_shift_of(second, fit, rows)
            fits[-1] = replace(fit, outliers=outliers, sizes=replace(second, outliers=outliers[:0]))
    return fits


def _with_shift_of(sizes: SeriesFit, fit: SeriesFit, rows: Rows) -> SeriesFit:
    """Let the chance of any amount shift with the sizes, if it has been certain ever since."""
    if len(fit.shifts) or not len(sizes.shifts):
        return fit
    before, since = np.split(rows.y > 0, rows.steps.searchsorted(sizes.shifts[-1:]))
    if not since.all() or before.mean() ** len(since) > _BY_CHANCE:
        return fit
    kinds = rows.shifted(sizes.shifts[-1:]).kinds
    return replace(
        fit, shifts=sizes.shifts[-1:], column_sds=regression.count_sds(kinds, log_odds=True)
    )


def _with_shown_seasons(fit: SeriesFit) -> SeriesFit:
    """Drop the other seasons. Among a few sizes, those would be waves that follow chance."""
    values = fit.values.copy()
    for part, is_shown in zip(fit.structure.season_parts, fit.shown_seasons, strict=True):
        fit.structure.scale_sds(values, part, float(is_shown))
    return replace(fit, values=values)


def _without_trend(fit: SeriesFit) -> SeriesFit:
    """Make a fit that has no seasons all noise, about a level that moves only at its shifts."""
    values = fit.values.copy()
    for part in fit.structure.parts:
        fit.structure.scale_sds(values, part, 0.0)
    values[:, 0] = 1.0
    return replace(fit, values=values)


def _fit_parts(problems: Sequence[tuple[SeriesStructure, Rows]]) -> list[SeriesFit]:
    nodes: dict[int, Nodes] = {}
    cleaned = [first_cleaned(structure, rows) for structure, rows in problems]
    unsettled = list(range(len(problems)))
    for attempt in range(_ROUNDS):
        groups = defaultdict(list)
        for number in unsettled:
            structure, rows = problems[number]
            if shares_prior(structure, len(rows.y)):
                steps = rows.steps - rows.steps[0]
                has_gaps = (steps != np.arange(len(steps))).any()
                groups[structure, steps.tobytes() if has_gaps else b""].append(number)
            else:
                nodes[number] = _sought(structure, rows, cleaned[number], nodes.get(number))
        for (structure, _), numbers in groups.items():
            steps = max((problems[number][1].steps for number in numbers), key=len)
            columns, jacobians = zip(*(cleaned[number][3:] for number in numbers), strict=True)
            weighed = from_prior(structure, steps - steps[0], columns, jacobians)
            for number, (found, suffices) in zip(numbers, weighed, strict=True):
                nodes[number] = found
                if not suffices:
                    nodes[number] = _sought(*problems[number], cleaned[number], found)
        if attempt == _ROUNDS - 1:
            break
        again = {
            number: cleaned_again(*problems[number], cleaned[number], nodes[number])
            for number in unsettled
        }
        unsettled = [
            number
            for number, new in again.items()
            if not new.has_rows_of(cleaned[number])
            or len(new.shifts)
            or _has_regressors(problems[number])
        ]
        cleaned = [again.get(number, old) for number, old in enumerate(cleaned)]
    return [
        SeriesFit(
            structure,
            *nodes[number][:2],
            clean.column_sds,
            np.flatnonzero(clean.outlying),
            shifts=clean.shifts,
        )
        for number, ((structure, _), clean) in enumerate(zip(problems, cleaned, strict=True))
    ]


def _has_regressors(problem: tuple[SeriesStructure, Rows]) -> bool:
    """Say whether it has columns whose effects may be large enough to move the nodes."""
    return bool(np.isin(problem[1].kinds, [regression.REGRESSOR, regression.RECURRING]).any())
