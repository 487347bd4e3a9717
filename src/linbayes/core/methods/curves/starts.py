"""How a named curve starts itself, in any units.

The rows are averaged in narrow bins of the input. For each shape on a grid over the inputs' range,
the levels that fit those averages best have a closed form, and the best of them all is the start.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, cast

import numpy as np

from linbayes.common.arrays import Array, Indices, Matrix, Vector
from linbayes.core.families.curves.named import NamedCurve, Plausible
from linbayes.core.families.curves.tangent import CurveBlock, CurvePoint
from linbayes.core.methods.curves.rows import CurveRows, cells_of, greater
from linbayes.core.priors.default import SLOPE_SD
from linbayes.core.summaries.blocks import Block
from linbayes.errors import InputError

_BINS = 64
_CROWDED = 0.505  # the share of the rows in one bin, from which that is looked into
_INSIDE = 0.02  # the share of its range by which a bounded level starts clear of its bound
_LOGIT_SD = 3.0


class _Cell(NamedTuple):
    """Weighted sums over the rows that have one combination of the parameters' categories."""

    by_bin: Matrix  # (3, bins): of 1, of the input and of the response
    columns: Vector  # of each plain column


_Cells = dict[bytes, _Cell]


@dataclass(frozen=True)
class SelfStart:
    """What the ranges of the rows suggest of a named curve's parameters."""

    rows: CurveRows
    function: NamedCurve
    low: float  # of the input or, for doses, of the logs of those above 0
    high: float
    plausible: Mapping[str, Plausible]

    @staticmethod
    def of(rows: CurveRows) -> SelfStart:
        """Describe each parameter. The levels' grids are empty, as they need no search."""
        function, ranges = cast(NamedCurve, rows.curve.function), rows.ranges
        low, high = float(ranges.lows[0]), float(ranges.highs[0])
        if function.of_doses and high > 0:
            low, high = math.log(ranges.least_positive[0]), math.log(high)
        if not low < high:
            what = "doses above 0" if function.of_doses else "values of its column"
            raise InputError(
                f"{function.name}() needs rows at several {what}, and these have fewer than two. "
                "Its parameters can't be told apart."
            )
        plausible = dict(zip(function.shapes, function.plausible(low, high), strict=True))
        for name in function.levels:
            plausible[name] = _plausible_level(rows, function, name)
        return SelfStart(rows, function, low, high, plausible)

    def each(self, what: str) -> Vector:
        """Return one field of `Plausible` for each parameter that is fitted."""
        return np.array([getattr(self.plausible[name], what) for name in self.function.names])

    def points(self, given: Mapping[str, float]) -> list[CurvePoint]:
        """Return a start from all the rows and, with categories, another from each one's own.

        Values that the user has `given` are in the parameters' own units.
        """
        rows, function, curve = self.rows, self.function, self.rows.curve
        indicators = rows.indicators
        work = partial(_cells, function.of_doses, self.low, self.high, indicators, curve.n_plain)
        cells = list(rows.source.fold(work, _merged).values())
        origin = self._best(by_bin := np.sum([cell.by_bin for cell in cells], axis=0))
        for name, value in given.items():
            origin[function.names.index(name)] = _on_scale(function, name, value)
        pooled = rows.point(origin, self.each("unit"))
        closer = [] if given else self._closer(by_bin[0], pooled)
        if len(cells) == 1:
            return [pooled, *closer]
        sign = 0.0 if function.mirrored is None else float(np.sign(origin[function.mirrored]))
        enough = len(function.names) - 1
        by_cell = np.array(
            [
                self._best(cell.by_bin, sign)
                if np.count_nonzero(cell.by_bin[0]) >= enough
                else origin
                for cell in cells
            ]
        )
        weights = np.array([cell.by_bin[0].sum() for cell in cells])[:, None]
        x = np.array([cell.columns for cell in cells]) / weights - pooled.shift[: curve.n_plain]
        coefficients = np.zeros(len(curve.owners))
        is_category = rows.ranges.is_indicator[: curve.n_plain] > 0
        for parameter, gaps in zip(curve.parameters, (by_cell - origin).T, strict=True):
            places = np.arange(curve.n_plain)[parameter.plain][is_category[parameter.plain]]
            roots = np.sqrt(weights)
            coefficients[places] = np.linalg.lstsq(roots * x[:, places], roots[:, 0] * gaps, None)[
                0
            ]
        return [replace(pooled, coefficients=coefficients), pooled, *closer]

    def _closer(self, weights: Vector, pooled: CurvePoint) -> list[CurvePoint]:
        """Return starts from the range of one bin, if a few far inputs have put most rows in it."""
        if weights.max() < _CROWDED * weights.sum():
            return []
        function, curve = self.function, self.rows.curve
        work = partial(_ends_of_bin, function.of_doses, self.low, self.high, int(weights.argmax()))
        low, high = self.rows.source.fold(work, greater) * [-1, 1]
        if not high - low > 1e-9 * max(abs(low), abs(high)):
            return []
        shapes = dict(zip(function.shapes, function.plausible(low, high), strict=True))
        within = replace(self, low=low, high=high, plausible={**self.plausible, **shapes})
        points = within.points({})
        for point in points:  # all the starts share one origin, from which the prior is measured
            point.coefficients[: curve.n_plain] += (point.origin - pooled.origin) @ curve.constants
        return [replace(pooled, coefficients=point.coefficients) for point in points]

    def _best(self, by_bin: Matrix, sign: float = 0.0) -> Vector:
        """Return the parameters that fit some bins best. A `sign` is that of a mirrored slope."""
        function = self.function
        weight, x, y = by_bin[:, by_bin[0] > 0]
        x, y = x / weight, y / weight
        grids = [
            np.array([function.fixed_shapes[name]])
            if name in function.fixed
            else self.plausible[name].grid
            for name in function.shapes
        ]
        if function.mirrored is not None:
            grids[-1] = grids[-1][grids[-1] * (sign or 1.0) > 0]
        shapes = [values.reshape(-1, 1) for values in np.meshgrid(*grids)]
        with np.errstate(all="ignore"):
            s = function.shape(x, *shapes, slopes=False)[0]
            levels, misfit = _levels(function, s, y, weight)
        if not np.isfinite(misfit).any():
            raise InputError(
                f"{function.name}() starts from 0, and these rows lie too far from there. Count "
                f"from their start, as in {function.name}(t - {self.low:.15g})."
            )
        best = int(np.nanargmin(misfit))
        values = {name: float(of_grid[best]) for name, of_grid in levels.items()}
        values |= {
            name: float(grid[best, 0]) for name, grid in zip(function.shapes, shapes, strict=True)
        }
        if function.mirrored is not None and not sign and values["top"] < values["bottom"]:
            values |= {"top": values["bottom"], "bottom": values["top"], "slope": -values["slope"]}
        return _within_range(function, values, float(np.abs(y).max()))


def written_start(rows: CurveRows, start: Mapping[str, float]) -> CurvePoint:
    """Return the point that the user has given for a written curve."""
    curve = rows.curve
    values = np.array([start[name] for name in curve.function.names], float)
    # From an origin of 0, a parameter keeps its digits however far it shrinks.
    point = rows.point(0 * values, np.ones(len(values)))
    point.coefficients[: curve.n_plain] = values @ curve.constants
    return point


def _plausible_level(rows: CurveRows, function: NamedCurve, name: str) -> Plausible:
    """Describe a level. A curve with one level has its other end at 0, which counts as seen."""
    ranges, scale, none = rows.ranges, function.scale_of(name), np.zeros(0)
    low, high, sd = float(ranges.lows[-1]), float(ranges.highs[-1]), rows.response_sd
    if scale.name == "log":
        return Plausible(none, math.log(ranges.means[0]), SLOPE_SD, 1.0)
    if scale.name == "logit":
        return Plausible(none, 0.0, _LOGIT_SD, 1.0)
    if len(function.levels) == 1:
        low, high = min(low, 0.0), max(high, 0.0)
    centre = (low + high) / 2 if function.levels[name].is_mean else 0.0
    return Plausible(none, centre, SLOPE_SD * (high - low), sd)


def _on_scale(function: NamedCurve, name: str, value: float) -> float:
    """Return a starting value on its parameter's scale, and refuse one that is out of range."""
    scale = function.scale_of(name)
    if not scale.linear and not 0 < value < (1.0 if scale.name == "logit" else math.inf):
        wanted = "between 0 and 1" if scale.name == "logit" else "above 0"
        raise InputError(f"The start of {name} must be {wanted}.")
    return float(scale(np.array(value)))


def _levels(
    function: NamedCurve, s: Matrix, y: Vector, weight: Vector
) -> tuple[dict[str, Vector], Vector]:
    """Return the free levels by least squares for each row of shapes, and the squares left."""
    columns = {name: level.at_start + level.rise * s for name, level in function.levels.items()}
    rest: Array = y + np.zeros_like(s)
    for name in columns.keys() & function.fixed.keys():
        rest -= function.fixed[name] * columns.pop(name)
    levels = {}
    if len(columns) == 2:  # the second is fitted to what the first leaves of it
        (_, first), (name, second) = columns.items()
        own = second - first * ((first * second) @ weight / (first**2 @ weight))[:, None]
        sizes = own**2 @ weight
        levels[name] = (
            (own * rest) @ weight / np.where(sizes > 1e-12 * (second**2 @ weight), sizes, np.nan)
        )
        rest -= levels[name][:, None] * columns.pop(name)
    for name, column in columns.items():
        levels[name] = (column * rest) @ weight / (column**2 @ weight)
        rest -= levels[name][:, None] * column
    return levels, rest**2 @ weight


def _within_range(function: NamedCurve, values: dict[str, float], largest: float) -> Vector:
    """Return the parameters on their scales, with the curve's two ends inside the mean's range."""
    if not function.link.linear:
        ends = (_INSIDE * (largest or 1.0), math.inf)
        ends = (_INSIDE / 2, 1 - _INSIDE / 2) if function.link.name == "logit" else ends
        first = 0.0
        for name, level in function.levels.items():
            if name in function.fixed:
                first = function.fixed[name]
            elif level.is_mean:
                first = float(np.clip(values[name], *ends))
                values[name] = float(function.link(np.array(first)))
            else:
                values[name] = float(np.clip(first + values[name], *ends)) - first
    return np.array([values[name] for name in function.names])


def _binned(in_logs: bool, low: float, high: float, x: Vector) -> tuple[Vector, Indices]:
    """Return some inputs on the scale of the bins, and the bin of each."""
    with np.errstate(divide="ignore"):
        x = np.log(x) if in_logs else x
    # The ends and the usual fractions of the range lie within bins, and not at their edges.
    places = (x - low) / (high - low) * (_BINS - 3) + 1.618
    return x, np.clip(places, 0, _BINS - 1).astype(np.intp)


def _ends_of_bin(in_logs: bool, low: float, high: float, number: int, block: Block) -> Vector:
    """Return minus the least input in one bin, and the greatest."""
    x, bins = _binned(in_logs, low, high, cast(CurveBlock, block).inputs[:, 0])
    x = x[(bins == number) & (low <= x) & (x <= high)]
    return np.array([(-x).max(initial=-np.inf), x.max(initial=-np.inf)])


def _cells(
    in_logs: bool, low: float, high: float, indicators: Indices, n_plain: int, block: Block
) -> _Cells:
    """Sum a block's rows by cell and bin. Doses of 0 have a bin of their own."""
    rows = cast(CurveBlock, block)
    x = rows.inputs[:, 0]
    bins = _binned(in_logs, low, high, x)[1]
    keys, places = cells_of(rows.own_x[:, indicators])
    weight = np.ones(len(rows)) if rows.weight is None else rows.weight
    sums = [
        np.bincount(places * _BINS + bins, values, len(keys) * _BINS).reshape(-1, _BINS)
        for values in (weight, weight * x, weight * rows.y.reshape(len(rows)))
    ]
    columns = np.zeros((len(keys), n_plain))
    if len(indicators):
        np.add.at(columns, places, weight[:, None] * rows.own_x[:, :n_plain])
    return dict(zip(keys, map(_Cell, np.stack(sums, axis=1), columns), strict=True))


def _merged(left: _Cells, right: _Cells) -> _Cells:
    both = {
        key: _Cell(left[key].by_bin + cell.by_bin, left[key].columns + cell.columns)
        for key, cell in right.items()
        if key in left
    }
    return left | right | both
