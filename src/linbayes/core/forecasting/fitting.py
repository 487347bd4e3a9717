"""This module fits some series: it alternates between their nodes and what is taken out of them.

The nodes are chosen for the response less its regressors, and with its outliers filled in. Those
are found at the best node alone, so that series can share a filter whatever their regressors are.
A forecast then conditions on the rows exactly, with the coefficients unknown and no outlier.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from linbayes.common.arrays import Indices, Mask, Matrix, Vector
from linbayes.core.forecasting import kalman, regression
from linbayes.core.forecasting.counts import filtered_counts
from linbayes.core.forecasting.nodes import Nodes, Scores, around_mode, from_prior, gaussian_scores
from linbayes.core.forecasting.outliers import gross_rows, outlying_rows
from linbayes.core.forecasting.scales import ROOT, Scales
from linbayes.core.forecasting.seasons import LEAST_CYCLES, MANY_ZEROS
from linbayes.core.forecasting.structure import Structure, System

_MOST_SHARED_ROWS, _MOST_SHARED_STATES = 400, 18  # beyond which seeking the mode is quicker
_SEARCHED_ROWS = 3000  # the latest, which fix the hyperparameters well enough
_ROUNDS = 2
_SIZES_FOR_SEASONS = 24  # with fewer, a season would only widen the intervals
_RARE_COUNT = 4  # below this median, a Gaussian search for outliers would take true counts


@dataclass(frozen=True)
class Rows:
    """The rows of one series, in the order of their positions."""

    steps: Vector
    y: Vector
    x: Matrix
    kinds: Indices  # of the columns of x, as `regression` numbers them

    def __getitem__(self, rows: Mask | Indices) -> Rows:
        return Rows(self.steps[rows], self.y[rows], self.x[rows], self.kinds)

    def in_two_parts(self) -> tuple[Rows, Rows]:
        """Return whether each row has any amount, and the rows that have.

        A lone amount is given twice, a step apart, so that it is a series that never changes.
        """
        sizes = self[self.y > 0]
        if len(sizes.y) == 1:
            sizes = replace(sizes[np.zeros(2, np.intp)], steps=sizes.steps - [1, 0])
        return replace(self, y=(self.y > 0).astype(np.float64)), sizes


@dataclass(frozen=True)
class SeriesFit:
    """All that was learned of a series. With its rows, it gives the forecasts."""

    structure: Structure
    values: Matrix  # of the hyperparameters, at equally probable nodes
    scales: Indices  # of the response at each
    column_sds: Vector  # the prior sds of the coefficients
    outliers: Indices  # the rows that are left out
    sizes: SeriesFit | None = None  # of an intermittent series, where it is not 0

    @property
    def system(self) -> System:
        return System(self.structure, self.values)

    @property
    def main_scale(self) -> int:
        """The scale that the most nodes have."""
        return int(np.bincount(self.scales).argmax())

    def kept(self, n_rows: int) -> Mask:
        return ~np.isin(np.arange(n_rows), self.outliers)


class _Cleaned(NamedTuple):
    """A series as the search for its nodes sees it."""

    outlying: Mask
    column_sds: Vector
    columns: Matrix  # the response on each scale, or for counts the offset that regressors give
    jacobians: Vector


def _cleaned_amounts(system: System, rows: Rows, scale: int | None) -> _Cleaned:
    """Find the outliers and the regressors' effects at one node, and take both out."""
    moves = list(kalman.updates(system, rows.steps))

    def whiten(columns: Matrix) -> Matrix:
        return kalman.whitened(moves, columns).innovations[0]

    scales, x = Scales.of(rows.y), whiten(rows.x)
    columns = scales.columns(rows.y)
    innovations = whiten(columns)
    if scale is None or np.isinf(scales.log_jacobians[scale]):
        evidence = kalman.log_evidence(np.sum(innovations**2, axis=0), np.zeros(1), len(x))
        scale = int(np.argmax(evidence + scales.log_jacobians))
    sds = regression.learned_sds(x, innovations[:, scale], rows.kinds)
    outlying = np.zeros(len(rows.y), bool)
    if system.structure.response == "sizes":  # of which a few large ones are to be expected
        outlying = gross_rows(rows.y)
    elif np.mean(rows.y == 0) < MANY_ZEROS:  # or else it is the other values that would stand out
        periods = [season.period for season in system.structure.seasons]
        ridge = np.vstack([x, np.diag(1 / sds)])
        outlying = outlying_rows(whiten, columns[:, scale], ridge, periods)
    pulses = 1.0 * (np.arange(len(rows.y))[:, None] == np.flatnonzero(outlying))
    if outlying.any():
        scales = Scales.of(rows.y[~outlying])
        columns = scales.columns(np.where(outlying, np.median(rows.y), rows.y))
        basis, triangle = np.linalg.qr(whiten(pulses))
        innovations, whole_x = whiten(columns), x
        fills = np.linalg.solve(triangle, basis.T @ np.hstack([innovations, whole_x]))
        innovations, x = (part - basis @ (basis.T @ part) for part in (innovations, whole_x))
        sds = regression.learned_sds(x, innovations[:, scale], rows.kinds)
    else:
        fills = np.zeros((0, columns.shape[1] + x.shape[1]))
    means = regression.coefficients(x[None], innovations[None], sds).means[0]
    filled, filled_x = np.hsplit(np.hstack([columns, rows.x]) - pulses @ fills, [columns.shape[1]])
    jacobians = scales.log_jacobians * (len(rows.y) - 1) / (np.sum(~outlying) - 1)
    return _Cleaned(outlying, sds, filled - filled_x @ means, jacobians)


def _cleaned_counts(system: System, rows: Rows) -> _Cleaned:
    """Find the outliers of counts by their roots, and the regressors' effects at one node."""
    if np.median(rows.y) < _RARE_COUNT:  # which finds none among zeros and ones
        outlying = gross_rows(rows.y)
    else:
        gaussian = replace(system.structure, response="amounts")
        outlying = _cleaned_amounts(_at(gaussian, None), rows, ROOT).outlying
    sds, offsets = regression.first_sds(rows.kinds, counts=True), np.zeros(len(rows.y))
    if len(sds):
        kept = rows[~outlying]
        means = filtered_counts(system, kept.steps, kept.y, offsets[~outlying], kept.x, sds).means
        offsets = rows.x @ means[0, system.n_states :]
    return _Cleaned(outlying, sds, offsets[:, None], np.zeros(1))


def _at(structure: Structure, nodes: Nodes | None) -> System:
    """Return the system at the best of some nodes or, before there are any, the prior's median."""
    point = np.zeros(structure.n_hyperparameters) if nodes is None else nodes.best
    present = np.ones(len(structure.seasons), bool) if nodes is None else nodes.present
    return System(structure, structure.values(point[None], present))


def _cleaned(structure: Structure, rows: Rows, nodes: Nodes | None) -> _Cleaned:
    if structure.counts:
        return _cleaned_counts(_at(structure, nodes), rows)
    scale = None if nodes is None else int(np.bincount(nodes.scales).argmax())
    return _cleaned_amounts(_at(structure, nodes), rows, scale)


def _count_scores(rows: Rows, offsets: Vector, system: System) -> Scores:
    """Score counts. The outer product of the rows' gradients stands for the information."""
    no_columns = rows.x[:, :0]
    logs = filtered_counts(
        system, rows.steps, rows.y, offsets, no_columns, np.zeros(0)
    ).log_densities
    return Scores(logs.sum(axis=1, keepdims=True), lambda _: logs)


def _sought(structure: Structure, rows: Rows, cleaned: _Cleaned, nodes: Nodes | None) -> Nodes:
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


def shares_prior(structure: Structure, n_rows: int) -> bool:
    """Say whether a series is short and simple enough to weigh the prior's own points."""
    is_small = n_rows <= _MOST_SHARED_ROWS and len(structure.loading) <= _MOST_SHARED_STATES
    return is_small and not structure.counts


def fit_series(problems: Sequence[tuple[Structure, Rows]]) -> list[SeriesFit]:
    """Fit each series. Its fit is the same, but for rounding, whichever others come with it.

    An intermittent one is two series, as in Croston's method: whether it has any amount, and how
    large that then is.
    """
    parts = []
    for structure, rows in problems:
        if structure.intermittent:
            occurrences, sizes = rows.in_two_parts()
            seasons = structure.seasons if len(sizes.y) >= _SIZES_FOR_SEASONS else ()
            of_sizes = Structure(structure.steps_a_year, seasons, "sizes")
            parts += [(structure, occurrences), (of_sizes, sizes)]
        else:
            parts.append((structure, rows))
    found, fits = iter(_fit_parts(parts)), []
    for structure, rows in problems:
        fits.append(fit := next(found))
        if structure.intermittent:
            second = next(found)
            outliers = np.flatnonzero(rows.y)[second.outliers]
            fits[-1] = replace(fit, outliers=outliers, sizes=replace(second, outliers=outliers[:0]))
    return fits


def _fit_parts(problems: Sequence[tuple[Structure, Rows]]) -> list[SeriesFit]:
    nodes: dict[int, Nodes] = {}
    cleaned = [_cleaned(structure, rows, None) for structure, rows in problems]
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
            columns, jacobians = zip(*(cleaned[number][2:] for number in numbers), strict=True)
            weighed = from_prior(structure, steps - steps[0], columns, jacobians)
            for number, (found, suffices) in zip(numbers, weighed, strict=True):
                nodes[number] = found
                if not suffices:
                    nodes[number] = _sought(*problems[number], cleaned[number], found)
        if attempt == _ROUNDS - 1:
            break
        again = {number: _cleaned(*problems[number], nodes[number]) for number in unsettled}
        unsettled = [
            number
            for number, new in again.items()
            if (new.outlying != cleaned[number].outlying).any() or _has_regressors(problems[number])
        ]
        cleaned = [again.get(number, old) for number, old in enumerate(cleaned)]
    return [
        SeriesFit(structure, *nodes[number][:2], clean.column_sds, np.flatnonzero(clean.outlying))
        for number, ((structure, _), clean) in enumerate(zip(problems, cleaned, strict=True))
    ]


def _has_regressors(problem: tuple[Structure, Rows]) -> bool:
    """Say whether it has columns whose effects may be large enough to move the nodes."""
    return bool((problem[1].kinds == regression.REGRESSOR).any())
