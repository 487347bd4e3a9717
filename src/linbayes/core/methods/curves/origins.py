"""A decay whose rows don't begin at a time of 0, where its parameter `initial` is.

The half-life and the plateau are the same from any origin, so their posterior must be too. The
default prior of `initial` is therefore put on the mean at the first time, which the rows show.
Where the way back to 0 is too long for that, the fit is refused, with the origin that would serve.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import cast

import numpy as np

from linbayes.common.arrays import Matrix, Vector, row_squares
from linbayes.core.families.curves.named import Decay
from linbayes.core.families.curves.tangent import Curve, CurveBlock, CurvePoint
from linbayes.core.fits.curves import CurveFit
from linbayes.core.methods.curves.priors import CurvePrior
from linbayes.core.methods.curves.rows import CurveRows, greater
from linbayes.core.methods.curves.search import Penalty, Search, Trial
from linbayes.core.methods.curves.starts import SelfStart
from linbayes.core.summaries.blocks import Block
from linbayes.errors import InputError

# The log of the factor by which a decay shrinks from 0 to its first row is called its lapse. Beyond
# these, `initial` would overflow, or would be lost in the rounding of the plateau.
_LAPSES = -9.0, 100.0
_LONG = 2.0  # a lapse from which a prior at 0 would overrule the rows
# The greatest sd of the lapse that can be allowed for, with one half-life and with several.
_DOUBT, _DOUBT_OF_SEVERAL = 1.0, 0.25
_LOOSE = 20.0  # prior sds at the estimated half-life, to which `initial` is kept at any other
_DRAWS = 400
_CLEAR = 11.0  # a χ² that chance seldom gives


def first_time(rows: CurveRows) -> float:
    """Return the first time of a decay whose `initial` is fitted, and 0 for any other curve."""
    function = rows.curve.function
    is_fitted = isinstance(function, Decay) and "initial" in function.names
    return float(rows.ranges.lows[0]) if is_fitted else 0.0


def count_from(time: float) -> str:
    """Return the remedy of moving the origin to this time."""
    sign = "-" if time > 0 else "+"
    return f"Count from the first time, as in decay(x {sign} {abs(time):.15g})."


def _too_far(time: float) -> InputError:
    return InputError(
        f"The initial of decay() is its mean at a time of 0, and these rows begin at {time:.15g}, "
        f"too far from there to tell it. {count_from(time)}"
    )


def _is_far(rows: CurveRows) -> bool:
    """Say whether the rows begin further from 0 than half their span."""
    return bool(2 * abs(first_time(rows)) > rows.ranges.highs[0] - rows.ranges.lows[0])


def _earlier(time: float, block: Block) -> Block:
    rows = cast(CurveBlock, block)
    return replace(rows, inputs=rows.inputs - time)


def from_first_time(rows: CurveRows) -> CurveRows:
    """Return the rows of a decay with their times counted from the first."""
    return replace(rows, source=rows.source.map(partial(_earlier, first_time(rows))).kept())


def _log_half_life(curve: Curve, theta: Matrix) -> Vector:
    fixed = cast(Decay, curve.function).fixed_shapes
    return np.full(theta.shape[1:], fixed["half_life"]) if fixed else theta[-1]


def require_near_origin(rows: CurveRows) -> None:
    """Refuse a decay whose mean at 0 is beyond what floating point can hold."""
    if _is_far(rows):
        time, origin = first_time(rows), SelfStart.of(from_first_time(rows)).points({})[-1].origin
        lapse = time * math.log(2) / math.exp(_log_half_life(rows.curve, origin[:, None])[0])
        if not _LAPSES[0] < lapse < _LAPSES[1]:
            raise _too_far(time)


def require_possible_origin(rows: CurveRows, point: CurvePoint, shifted: CurvePoint) -> None:
    """Refuse rows that clearly prefer a decay whose mean at 0 is out of range, as below 0.

    `point` is the best that stays in range, and `shifted` the best from the first time on.
    """
    time, curve = first_time(rows), rows.curve
    theta = _typical(curve, shifted.origin, shifted.coefficients[None, : curve.n_plain])
    if not np.isfinite(curve.function.eta(theta, [np.array([-time])])).all():
        held, free = Search(rows).trial(point), Search(from_first_time(rows)).trial(shifted)
        if 2 * (held.sums.loss - free.sums.loss) > _CLEAR * free.dispersion:
            raise InputError(
                f"These rows begin at {time:.15g}, and a decay through them would have an "
                f"impossible mean at a time of 0, which is its initial. {count_from(time)}"
            )


def _typical(curve: Curve, origin: Vector, coefficients: Matrix) -> Matrix:
    """Return the parameters at the centre of their columns, for rows of coefficients."""
    averages = curve.constants / curve.constants.sum(axis=1, keepdims=True)
    return averages @ coefficients.T + origin[:, None]


@dataclass(frozen=True)
class _AtOneHalfLife(CurvePrior):
    """A Gaussian prior that is carried back to 0 by the estimated half-life alone."""


@dataclass(frozen=True)
class _AtFirstTime(CurvePrior):
    """A prior that is `there` in the mean at the first time, and so not Gaussian in `initial`.

    Its own Gaussian is what that comes to at the estimated half-life.
    """

    there: CurvePrior
    curve: Curve
    origin: Vector
    time: float

    @cached_property
    def envelope(self) -> Penalty:
        root, own = self.default_root.copy(), self.curve.parameters[0].plain
        root[own] = _LOOSE * (root if self.time > 0 else self.there.default_root)[own]
        return CurvePrior(self.default_mean, root, self.stated).penalty

    def log_density(self, coefficients: Matrix) -> Vector:
        initial, theta = self.curve.parameters[0], _typical(self.curve, self.origin, coefficients)
        mean, (factor, *_) = self.curve.function.tangent(theta, [np.array([self.time])])
        own, moved = initial.plain, coefficients.copy()
        moved[:, own] -= np.outer(theta[0] - self.origin[0], initial.constant)
        moved[:, own] *= factor[:, None]
        moved[:, own] += np.outer(mean - self.origin[0], initial.constant)
        # Without this, the rare draw of a very short half-life would swamp the mean of `initial`.
        beyond = self.envelope.target[own] - coefficients @ self.envelope.rows[own].T
        jacobian = len(initial.constant) * np.log(factor)
        return self.there.log_density(moved) + jacobian - row_squares(beyond) / 2


def _lapses(curve: Curve, point: CurvePoint, time: float, root: Matrix, block: Block) -> Vector:
    """Return the greatest lapse of these rows, the greatest in size, and the greatest sd of one."""
    rows, size = cast(CurveBlock, block), curve.n_plain
    lapses = time * math.log(2) * np.exp(-_log_half_life(curve, rows.theta(point)))
    is_own = (curve.owners[:size] == len(point.origin) - 1) & ("half_life" in curve.function.names)
    sds = np.sqrt(row_squares((rows.own_x - point.shift)[:, :size][:, is_own] @ root[is_own]))
    return np.array([lapses.max(), np.abs(lapses).max(), np.abs(lapses * sds).max()])


def carried_back(
    rows: CurveRows, best: Trial, prior: CurvePrior
) -> tuple[CurvePoint, CurvePrior] | None:
    """Return the mode and its prior, given the `best` fit with `initial` free of its prior.

    The result is None where the rows say too little for the origin to matter.
    """
    curve, point, time = rows.curve, best.point, first_time(rows)
    with np.errstate(all="ignore"):
        work = partial(_lapses, curve, point, time, best.root)
        lapse, size, doubt = rows.source.fold(work, greater)
    has_several = rows.layout.has_scales or any(
        parameter.name == "half_life" and parameter.layout for parameter in curve.parameters
    )
    # The search has taken any groups for noise, so their doubt is judged again after the fit.
    is_final = has_several and not rows.layout.has_scales
    if not doubt <= (_DOUBT_OF_SEVERAL if is_final else _DOUBT):
        is_clear = rows.ranges.squares[0] > (rows.n + _CLEAR * 2) * best.dispersion
        if (size > _LONG and is_clear) or (_is_far(rows) and not doubt <= _DOUBT):
            raise _too_far(time)
        return None
    if has_several and size <= _LONG:
        return None
    own, factor = curve.parameters[0].plain, math.exp(lapse)
    mean, root, units = prior.default_mean.copy(), prior.default_root.copy(), point.units.copy()
    mean[own] = point.coefficients[own]
    root[own] *= factor
    units[0] *= factor
    point = replace(rows.point(point.origin, units), coefficients=point.coefficients)
    if has_several:
        return point, _AtOneHalfLife(mean, root, prior.stated)
    return point, _AtFirstTime(mean, root, prior.stated, prior, curve, point.origin, time)


def require_known_lapse(
    rows: CurveRows, fit: CurveFit, point: CurvePoint, prior: CurvePrior | None
) -> None:
    """Refuse a fit whose prior was carried back to 0 by a half-life that is too uncertain."""
    if isinstance(prior, _AtOneHalfLife):
        offsets = fit.predictors()[0].draws(_DRAWS, np.random.default_rng(0))[0]
        root = offsets[1 : 1 + rows.curve.n_plain] / math.sqrt(_DRAWS)
        work = partial(_lapses, rows.curve, point, first_time(rows), root)
        if not rows.source.fold(work, greater)[2] <= _DOUBT_OF_SEVERAL:
            raise _too_far(first_time(rows))
