"""Each row's chance of each of several causes by a time, and the time of its first event.

The causes' posteriors are independent, so the incidences of their mean survival curves are the
posterior means of the incidences. An interval is found on the scale of the log hazards, by the
delta method, and is carried from there to the chance without approximation.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from linbayes.common.arrays import Array, Indices, Mask, Matrix, Vector, capped_exp, or_one, runs
from linbayes.core.fits.causes import CompetingFit
from linbayes.core.inference.cause_coupling import Features, covariances
from linbayes.core.inference.cause_hazards import CauseHazard, cells_of
from linbayes.core.inference.first_cell import FirstCell
from linbayes.core.integration.mixture import t_quantile
from linbayes.core.predictive.hazards import by_stratum
from linbayes.core.predictive.incidence import BEFORE_START, Cells, Endings
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.bounds import ROUNDING

_CELLS_AT_ONCE = 2**15  # rows times cells, which then stay in the cache
_ROUNDS = 3  # of the search for an end of the median's interval, each with the last one's error
_LOOSE = 0.05  # the variance of a row's η, above which its interval takes second-order terms


class _Errors(NamedTuple):
    """The errors of a weighted sum of log increments, by row. Matrices are (causes, rows)."""

    sd: Vector
    shifts: Matrix  # of each cause's weighted mean log increment, as the sum moves by its sd
    sds: Matrix  # of those means


@dataclass(frozen=True)
class CompetingHazards:
    """A fit of several causes, with the cells of each stratum that it has been asked about."""

    fit: CompetingFit
    for_areas: bool = False  # the cells are to serve an integral over time
    _cells: dict[int, Cells] = field(default_factory=dict, compare=False)

    def cells(self, stratum: int) -> Cells:
        if stratum not in self._cells:
            self._cells[stratum] = cells_of(self.fit.fits, stratum, for_areas=self.for_areas)
        return self._cells[stratum]

    def tiles(self, rows: Block) -> Iterator[tuple[Indices, Incidences]]:
        """Yield the places of a few rows of one stratum at a time, and their incidences."""
        fit = self.fit
        dof = min(own.require_posteriors()[0].dof for own in fit.fits)
        for stratum, members in by_stratum(rows.stratum):
            cells = self.cells(stratum)
            for chosen in runs(members, max(_CELLS_AT_ONCE // len(cells), 16)):
                tile = rows.take(chosen).piece(slice(None))
                # An average has numbered the groups, or taken them out, in the whole block alone.
                hazards = tuple(
                    CauseHazard.of(own, replace(block, groups=tile.groups), cells, cause)
                    for cause, (own, block) in enumerate(zip(fit.fits, tile.further, strict=True))
                )
                of_rows = None if fit.coupling is None else Features.of(fit, tile).in_cells(cells)
                yield chosen, Incidences(cells, hazards, dof, of_rows, fit.coupling)


@dataclass(frozen=True)
class Incidences:
    """The prediction for some rows of one stratum.

    Each answer is given no event until `since`, where 0 sets no condition, and is NaN past the
    last time that was watched. A time is given for each row, or once for all.
    """

    cells: Cells
    hazards: tuple[CauseHazard, ...]
    dof: float
    features: Features | None
    coupling: Matrix | None

    @property
    def is_capped(self) -> Mask:
        """Mark the rows that are too far out for the causes' hazards to be compared."""
        return np.asarray(np.any([hazard.is_capped for hazard in self.hazards], axis=0))

    @cached_property
    def _averaged(self) -> Array:
        return np.array([hazard.expected() for hazard in self.hazards])

    @cached_property
    def _expected(self) -> Array:
        return self.cells.with_ties(self._averaged)

    @cached_property
    def _typical(self) -> Array:
        return self.cells.with_ties(np.array([hazard.typical for hazard in self.hazards]))

    def _window(self, since: Vector, time: Vector) -> Array:
        return self.cells.window(np.where(since > 0, since, BEFORE_START), time)

    def _if_watched(self, values: Array, since: Vector, time: Vector) -> Array:
        is_watched = np.maximum(since, time) <= self.cells.times[-1] * (1 + ROUNDING)
        return np.where(is_watched, values, np.nan)

    def chances(self, since: Vector, time: Vector) -> Matrix:
        """Return the chance of each cause by a time, and last of none: (causes + 1, rows)."""
        window, increments = self._window(since, time), self._expected
        no_populations = [None] * len(self.hazards)
        first = FirstCell.of(self.cells, self.hazards, self._averaged, window, no_populations)
        if len(first.rows):
            increments = self.cells.with_ties(self._averaged, first.raced(self._averaged))
        endings = Endings(increments * window)
        chances = np.array([*map(endings.incidence, range(len(self.hazards))), endings.survival])
        return self._if_watched(chances, since, time)

    def _errors(self, weights: Array, window: Array) -> _Errors:
        """Return the errors of each row's Σ weight × log increment, over all causes and cells.

        A cause's weights must all have one sign.
        """
        size = np.abs(weights.sum(axis=2)).max(axis=0)
        weights = weights / or_one(size)[:, None]  # or the squares of a tiny chance would be lost
        sums = weights.sum(axis=2)
        parts = zip(self.hazards, weights, window, strict=True)
        variances = np.array([hazard.variances(*of_cause) for hazard, *of_cause in parts])
        on_features = None if self.features is None else self.features.gradients(weights)
        with_whole = covariances(variances, on_features, self.coupling).sum(axis=2).T
        sd = np.sqrt(np.maximum(with_whole.sum(axis=0), 0.0))
        shifts = with_whole / np.where(sums * sd == 0, np.inf, sums * sd)
        return _Errors(sd * size, shifts, np.sqrt(variances) / or_one(np.abs(sums)))

    @property
    def _is_posterior(self) -> bool:
        return self.hazards[0].scatter is not None

    def _factors_on_total(self, window: Array, moves: Vector) -> Matrix:
        """Return what takes each row's typical total hazard to some of its normal quantiles."""
        increments = self._typical * window
        totals = increments.sum(axis=2)
        errors, total = self._errors(increments, window), or_one(totals.sum(axis=0))
        sd = errors.sd / total
        # The log of a sum of uncertain hazards is above the log of the sum of their medians.
        lift = ((totals * errors.sds**2).sum(axis=0) / total - sd**2) / 2 * self._is_posterior
        return capped_exp(lift + np.outer(moves, sd))

    def intervals(self, since: Vector, time: Vector, level: float) -> Array:
        """Return the ends of the interval for each of the `chances`: (2, causes + 1, rows).

        Those of an incidence are its values when the causes' hazards have moved by ± z standard
        errors, in the likeliest way that changes it. With one cause that is log H ± z errors.
        """
        window, moves = self._window(since, time), self._moves(level)
        increments = self._typical * window
        endings = Endings(increments)
        displaced = endings.displaced()
        loosest = np.max([hazard.eta_variances for hazard in self.hazards], axis=0)
        loose = np.flatnonzero((loosest > _LOOSE) & self._is_posterior)
        ends = np.empty((2, len(increments) + 1, increments.shape[1]))
        for cause in range(len(increments)):
            weights = -displaced[cause] * increments
            # A cause gains what the others and the survival lose, and this sum keeps its digits.
            lost = np.delete(displaced, cause, axis=0).sum(axis=0) + endings.survival[:, None]
            weights[cause] = lost * increments[cause]
            _, shifts, sds = self._errors(weights, window)
            for side, move in enumerate(moves):
                moved = _moved(increments, move * shifts)
                ends[side, cause] = Endings(moved).incidence(cause)
                if len(loose):
                    ends[side, cause, loose] = _over_other_errors(
                        moved[:, loose], cause, shifts[:, loose], sds[:, loose]
                    )
        ends[:, -1] = np.exp(-increments.sum(axis=(0, 2)) * self._factors_on_total(window, moves))
        return self._if_watched(np.sort(ends, axis=0), since, time)

    def _moves(self, level: float) -> Vector:
        """Return the two ends of an interval, in standard errors."""
        return float(t_quantile((1 + level) / 2, self.dof)) * np.array([-1.0, 1.0])

    def quantile(self, since: Vector, probability: float) -> Vector:
        """Return the first time by which an event of any cause has this probability."""
        start = np.where(since > 0, since, BEFORE_START)
        return self.cells.first_times(self._expected, start, -math.log1p(-probability))

    def median_interval(self, since: Vector, level: float) -> tuple[Vector, Vector]:
        """Return the times at which the ends of the survival's interval pass a half."""
        start, last = np.where(since > 0, since, BEFORE_START), self.cells.times[-1]
        ends = []
        for move in self._moves(level)[::-1, None]:
            time = self.cells.first_times(self._typical, start, math.log(2))
            for _ in range(_ROUNDS):
                (factors,) = self._factors_on_total(self._window(since, np.fmin(time, last)), move)
                wanted = math.log(2) / np.maximum(factors, 1e-300)
                time = self.cells.first_times(self._typical, start, wanted)
            ends.append(time)
        return ends[0], ends[1]


def _moved(increments: Array, logs: Matrix) -> Array:
    """Multiply each cause's increments in each row by exp(log), short of overflow."""
    return np.minimum(increments, 1e140) * np.exp(np.minimum(logs, 300.0))[:, :, None]


def _over_other_errors(increments: Array, cause: int, shifts: Matrix, sds: Matrix) -> Vector:
    """Return an incidence, with its log odds averaged over the errors that are not along `shifts`.

    Those don't move it to first order. But they do to second, which matters for a new group.
    """

    def log_odds(move: Matrix) -> Vector:
        chance = Endings(_moved(increments, move)).incidence(cause)
        return logit(np.clip(chance, 1e-300, 1 - 1e-16))

    total = centre = log_odds(np.zeros_like(shifts))
    for other, sd in enumerate(sds):
        move = -shifts * shifts[other] / or_one(sd)
        move[other] += sd
        total = total + (log_odds(move) + log_odds(-move)) / 2 - centre
    return np.where(increments[cause].any(axis=1), expit(total), 0.0)
