"""Telling the user when the rows never reach a named curve's plateau, or show no change at all."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

import numpy as np

from linbayes.common.arrays import Array, Indices, Vector, or_one
from linbayes.common.notices import Notice
from linbayes.core.families.curves.named import Decay, Level, NamedCurve
from linbayes.core.families.curves.tangent import Curve, CurveBlock, CurvePoint
from linbayes.core.fits.curves import CurveFit
from linbayes.core.methods.curves.rows import CurveRows, Working, cells_of
from linbayes.core.summaries.blocks import Block
from linbayes.errors import listing

# Shares of the way to a plateau. Past the first at the estimate, the rows have reached it. They
# have not, if there is one chance in ten that they stop short of the second.
_REACHED, _SHORT, _CHANCE = 0.93, 0.75, 0.1
# The ratio of that share's two deciles, below which precise rows fix the plateau anyway.
_VAGUE = 1.3
_CLEAR_CHANGE = 11.3  # the 1% point of χ² on 3 degrees of freedom
_DRAWS = 200


class _Cell(NamedTuple):
    """What the rows in one cell of a plateau's categories show."""

    share: float  # of the way to the plateau, in the nearest row
    row: CurveBlock | None  # that row, unless it has reached the plateau
    # Sums of the rows' information times 1, d and d², where d is η less η at the greatest input.
    changes: Vector

    def merge(self, other: _Cell) -> _Cell:
        nearer = other if other.share > self.share else self
        return nearer._replace(changes=self.changes + other.changes)

    @property
    def explained(self) -> float:
        """The sum of squares that the input accounts for."""
        weight, first, second = self.changes
        return float(second - first**2 / (weight or 1.0))


class _Seen(NamedTuple):
    """The cells, by plateau and by key, and the sum of all the rows' squared Pearson residuals."""

    cells: dict[tuple[str, bytes], _Cell]
    squares: float

    def merge(self, other: _Seen) -> _Seen:
        both = {k: cell.merge(other.cells[k]) for k, cell in self.cells.items() if k in other.cells}
        return _Seen(self.cells | other.cells | both, self.squares + other.squares)


def _progress(function: NamedCurve, point: CurvePoint, theta: Array, x: Vector) -> Array:
    """Return the curve's shape at x. A decay with a fitted start counts from the first time."""
    is_free = isinstance(function, Decay) and "initial" in function.names
    return function.progress(theta, [x - point.input_ranges[0, 0] if is_free else x])[0]


def _seen(
    working: Working,
    curve: Curve,
    point: CurvePoint,
    plateaus: dict[str, tuple[Level, Indices]],
    block: Block,
) -> _Seen:
    rows, function = cast(CurveBlock, block), cast(NamedCurve, curve.function)
    theta, inputs = rows.theta(point), list(rows.inputs.T)
    with np.errstate(all="ignore"):
        s, eta = _progress(function, point, theta, inputs[0]), function.eta(theta, inputs)
        _, score, information = working.terms(rows, eta)
        change = eta - function.eta(theta, [point.input_ranges[0, 2:]])
        changes = np.array([information, information * change, information * change**2])
        squares = float(score @ (score / or_one(information)))
    cells = {}
    for name, (level, indicators) in plateaus.items():
        keys, places = cells_of(rows.own_x[:, indicators])
        shares = level.at_start + level.rise * s
        for place, key in enumerate(keys):
            at = int(np.where(places == place, shares, -1.0).argmax())
            row = rows.piece(slice(at, at + 1)) if shares[at] < _REACHED else None
            cells[name, key] = _Cell(float(shares[at]), row, changes @ (places == place))
    return _Seen(cells, squares)


def with_plateau_notices(rows: CurveRows, fit: CurveFit, point: CurvePoint) -> CurveFit:
    """Warn where the rows, or those of some category, stay level or stop short of a plateau."""
    curve = rows.curve
    function = cast(NamedCurve, curve.function)
    is_indicator = rows.ranges.is_indicator * rows.ranges.sds[1 : 1 + len(curve.owners)] > 0
    plateaus = {
        name: (level, np.flatnonzero(is_indicator & (curve.owners == function.names.index(name))))
        for name, level in function.levels.items()
        if level.is_plateau and name not in function.fixed
    }
    if not plateaus or fit.no_intervals:
        return fit
    cells, squares = rows.source.fold(
        partial(_seen, rows.working, curve, point, plateaus), _Seen.merge
    )
    dispersion = rows.known_dispersion or squares / max(rows.n - curve.n_plain, 1.0)
    level = {key for key, cell in cells.items() if cell.explained < _CLEAR_CHANGE * dispersion}
    short: dict[str, list[float]] = {}
    for (name, key), cell in cells.items():
        if cell.row is not None and (name, key) not in level:
            tangent = cell.row.tangent(point, curve)
            short.setdefault(name, []).extend(_if_short(fit, tangent, name))
    by_category = {name for name, (_, indicators) in plateaus.items() if len(indicators)}
    notices = list(fit.notices)
    if level:
        if curve.n_plain == len(function.names):  # a level tangent is all that aliases these
            notices = [notice for notice in notices if notice.kind != "rank"]
        notices.append(_no_change(function, len(level) < len(cells)))
    notices += [
        _notice(function, name, min(shares), name in by_category)
        for name, shares in short.items()
        if shares
    ]
    return replace(fit, notices=tuple(notices)) if level or short else fit


def _if_short(fit: CurveFit, row: CurveBlock, name: str) -> Iterator[float]:
    """Yield a row's median share of the way to a plateau, if it may well be far short."""
    function = cast(NamedCurve, row.curve.function)
    (predictor,) = fit.predictors()
    offsets = predictor.draws(_DRAWS, np.random.default_rng(0))[0]
    with np.errstate(all="ignore"):
        s = _progress(function, row.fitted_point, predictor.theta_at(row, offsets), row.inputs[0])
    shares = function.levels[name].at_start + function.levels[name].rise * s
    low, median, high = np.quantile(shares, [_CHANCE, 0.5, 1 - _CHANCE])
    if low < _SHORT and high > _VAGUE * low:
        yield float(median)


def _notice(function: NamedCurve, name: str, share: float, is_by_category: bool) -> Notice:
    position = next(iter(function.shapes))
    whose = "of some category " if is_by_category else ""
    uncertain = name if position in function.fixed else f"{name}, and {position} with it,"
    return Notice(
        "data",
        f"The rows {whose}never reach the plateau at {name}: the curve gets about {share:.0%} of "
        f"the way there. So {uncertain} can only be guessed from the curve's shape, and the "
        f"intervals are wide. Measure further along the curve, or fix {name} if it is known, as in "
        f"{function.name}(x, {name}=...).",
    )


def _no_change(function: NamedCurve, is_by_category: bool) -> Notice:
    whose = "of some category " if is_by_category else ""
    shapes = [name for name in function.shapes if name not in function.fixed]
    unknown = f", so they say little of {listing(shapes)}" if shapes else ""
    return Notice(
        "data",
        f"The rows {whose}show no clear change along the curve{unknown}. If a change is expected, "
        "measure over a wider range or with more rows.",
    )
