"""Beyond its range, a grown smooth goes on along its slow trend, and not along its last wiggle.

Each end has columns of its own after the B-splines, which are 0 within the range. Two stand for
the unknown fine part, close to the end and further out. The others are the level and the slope of
lines through the last stretch of the curve, which the prior ties to the B-splines' coefficients.
A cycle that stands out goes on with each line, as it may have taken the place of a periodic term.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.linalg import block_diag

from linbayes.common.arrays import Indices, Matrix, Vector
from linbayes.formula.terms.term import Entries

N_POINTS = 1201  # at which a curve is read, evenly along its knots
N_UNKNOWN = 4  # the columns for the fine part
UNLEARNED_ENDS = [1 / 3, 1.0] * 2  # each end's stretch, and its fine part's size in units of τ
_HORIZON = N_POINTS // 10  # of a trial forecast
_ORIGINS = range(2 * N_POINTS // 3, N_POINTS - _HORIZON // 2, 13)
# The trials flatter a short stretch, as the curve at their start was fitted to later rows too.
_LONGER_IS_WORTH = 1.25  # times the least error
# The prior makes a fitted cycle regular, so the trials can't show how the real one may change.
_CYCLE_DOUBT = 0.5  # of its size
DRIFT = 4.0  # how many times the fine part's size a trend may stray by, over a whole range


@dataclass(frozen=True)
class Continuation:
    """A continuation holds the extra columns that carry one smooth beyond its range."""

    x: Vector  # the points, as shares of the range
    splines: Matrix  # by point
    stretches: tuple[float, ...]  # that a trend may be taken over, as shares of the knots
    cycles: float  # the turns over the range of the cycle that goes on, or 0

    def _shapes(self, distance: Vector) -> Matrix:
        """Return the functions that a trend is a sum of, at these distances from its start."""
        angles = 2 * np.pi * self.cycles * distance
        waves = [np.cos(angles), np.sin(angles)] if self.cycles else []
        return np.column_stack([np.ones(len(distance)), distance, *waves])

    def _trend(self, x: Vector, stop: int, stretch: float) -> Matrix:
        """Return the weights that give the trend at the last of the first `stop` points."""
        n = min(round(stretch * len(x)), stop)
        # Weights that taper to 0 at both ends keep the wiggles out of the line.
        taper = np.sin(np.pi * (np.arange(n) + 0.5) / n)
        shapes = self._shapes(x[stop - n : stop] - x[stop - 1])
        weights = np.linalg.pinv(taper[:, None] * shapes) * taper
        return np.pad(weights, ((0, 0), (stop - n, len(x) - stop)))

    def _forecast_error(self, x: Vector, curves: Matrix, stretch: float) -> float:
        """Return the root mean square error of trends that start within the curves' last third."""
        errors = []
        for stop in _ORIGINS:
            ahead = slice(stop, stop + _HORIZON)
            trend = self._trend(x, stop, stretch) @ curves
            errors.append(curves[ahead] - self._shapes(x[ahead] - x[stop - 1]) @ trend)
        return float(np.sqrt(np.mean(np.vstack(errors) ** 2)))

    @property
    def n_columns(self) -> int:
        """The number of its columns: each end's trend over each stretch, and the fine part's."""
        return 2 * len(self.stretches) * (4 if self.cycles else 2) + N_UNKNOWN

    @property
    def _ends(self) -> list[tuple[Vector, Matrix]]:
        """The points and the splines, in the order that leads to each end."""
        return [(1 - self.x[::-1], self.splines[::-1]), (self.x, self.splines)]

    def extended(self, root: Matrix) -> Matrix:
        """Return a root of the prior covariance of all the columns, from the B-splines' root."""
        lines = [
            self._trend(x, len(x), stretch) @ splines
            for x, splines in self._ends
            for stretch in self.stretches
        ]
        return block_diag(np.vstack([root, np.vstack(lines) @ root]), np.eye(N_UNKNOWN))

    def learned(self, coefficients: Matrix) -> list[float]:
        """Return the longest stretch that forecasts well and its error, for each end in turn.

        `coefficients` are those of the columns, by curve.
        """
        choices = []
        for x, splines in self._ends:
            curves = splines @ coefficients[:, : splines.shape[1]].T
            half = len(x) // 2
            errors = {length: self._forecast_error(x, curves, length) for length in self.stretches}
            allowed = _LONGER_IS_WORTH * min(errors.values())
            stretch = max(length for length, error in errors.items() if error <= allowed)
            # In a long tail the trials reach much further than the curve itself ever strays.
            powers = np.vander(x[half:], 2)
            strays = curves[half:] - powers @ np.linalg.lstsq(powers, curves[half:], rcond=None)[0]
            error = min(errors[stretch], 2 * strays.std())
            doubt = _CYCLE_DOUBT * strays.std() if self.cycles else 0.0
            choices += [stretch, float(np.hypot(error, doubt))]
        return choices

    def places(self, choices: list[float]) -> tuple[Indices, Indices, Vector]:
        """Return, by end, the first column of its trend and of its fine part, and its size."""
        k, ends = self.splines.shape[1], np.arange(2)
        stretches, sizes = np.reshape(choices, (2, 2)).T
        chosen = np.abs(stretches[:, None] - self.stretches).argmin(axis=1)
        trends = k + (4 if self.cycles else 2) * (ends * len(self.stretches) + chosen)
        return trends, k + self.n_columns - N_UNKNOWN + 2 * ends, sizes

    def entries(self, splines: Entries, x: Vector, past: Vector, choices: list[float]) -> Entries:
        """Blend the splines into the trend. `past` counts the intervals beyond the nearer end."""
        trends, unknowns, sizes = self.places(choices)
        end = (x > 0.5).astype(np.intp)  # 0 for the lower end, and 1 for the upper
        distance = np.maximum(np.maximum(-x, x - 1), 0)
        trend_weight = -np.expm1(-((2 * past) ** 2))
        fine_sd = trend_weight * sizes[end] * np.hypot(1, DRIFT * distance)
        # The rows that an update adds just past an end say nothing of the fine part further out.
        turn = np.pi / 2 * np.clip(past - 1, 0, 1)
        shapes = self._shapes(distance)
        values = [trend_weight[:, None] * shapes, fine_sd * np.cos(turn), fine_sd * np.sin(turn)]
        trend = trends[end, None] + np.arange(shapes.shape[1])
        unknown = unknowns[end]
        return Entries(
            np.column_stack([splines.values * (1 - trend_weight)[:, None], *values]),
            np.column_stack([splines.places, trend, unknown, unknown + 1]),
        )
