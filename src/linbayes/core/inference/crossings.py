"""Where a curve of means crosses a value, and the stretch over which its band holds that value.

That stretch is the interval for the crossing. For a straight line it is Fieller's, and for a
Bayesian curve that surely rises or falls its ends are the crossing's posterior quantiles.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np

from linbayes.common.arrays import Array, Indices, Mask, Matrix, Vector
from linbayes.core.integration.roots import narrowed_brackets

Bands = Callable[[Vector], Array]
"""It takes points to each curve's estimate, lower end and upper end there: (3, curves, points).

The ends are NaN where they are unknown. All three are NaN where the curves are undefined.
"""

_EVEN_POINTS, _GEOMETRIC_POINTS = 41, 20  # at which the range is scanned
_LEAST_SHARE = 1e-6  # of the range's top, from which the geometric points start
# Distances past the range, in its widths. The last is as good as infinite.
_OUTWARD = 2.0 ** np.array([-3, -2, -1, 0, 1, 2, 4, 6, 9, 12, 16, 20, 26, 32, 40])
# A crossing within so many widths hides any further out, where a Bayesian mean turns back towards
# the chance that its slope has the other sign.
_NEAR = 4.0
_EDGE_HALVINGS = 40
_MOST_JUMP = 1e-3  # the share of a scanned step's rise that may be left at a crossing


@dataclass(frozen=True)
class Crossing:
    """What was found of one value on one curve. Without a single crossing, the numbers are NaN."""

    places: tuple[float, ...]  # every crossing
    reach: tuple[float, float]  # the least and the greatest of the curve, where it was scanned
    lower: float = math.nan
    upper: float = math.nan
    is_open: tuple[bool, bool] = (False, False)  # the band still holds the value at that end

    @property
    def estimate(self) -> float:
        return self.places[0] if len(self.places) == 1 else math.nan


@dataclass(frozen=True)
class _Scan:
    """The bands at some points, in order."""

    points: Vector
    bands: Array
    limits: tuple[float, float]  # how far the search that they stand for reaches


@dataclass
class _Brackets:
    """Pairs of points, each with a root between them, that are narrowed all together."""

    tasks: list[int] = field(default_factory=list)
    ends: list[Vector] = field(default_factory=list)
    misses: list[Vector] = field(default_factory=list)

    def add(self, task: int, ends: Vector, misses: Vector) -> None:
        self.tasks.append(task)
        self.ends.append(ends)
        self.misses.append(misses)

    def narrowed(self, miss: Callable[[Vector, Indices], Vector]) -> tuple[Matrix, Matrix]:
        """Return the narrowed ends and `miss` at them, each of shape (brackets, 2)."""
        tasks = np.array(self.tasks, np.intp)
        ends, misses = (np.reshape(pairs, (-1, 2)) for pairs in (self.ends, self.misses))
        return narrowed_brackets(lambda x, active: miss(x, tasks[active]), ends, misses)


def crossings(
    bands: Bands, values: Vector, low: float, high: float, *, extends: bool, is_smooth: bool
) -> list[list[Crossing]]:
    """Find where each curve crosses each value: a list by curve, of lists by value.

    The search is from `low` to `high`. If it `extends`, it goes on past them for a value that isn't
    crossed there, and for an interval that reaches them. `is_smooth` says that the curve's two
    sides are independent out there.
    """
    inner = _scanned(bands, low, high)
    whole = cache(lambda: _extended(bands, inner) if extends else inner)
    curves = np.repeat(np.arange(inner.bands.shape[1]), len(values))
    targets = np.tile(values, inner.bands.shape[1])

    def at(x: Vector, tasks: Indices) -> Matrix:
        return bands(x)[:, curves[tasks], np.arange(len(x))] - targets[tasks]

    found = _estimates(
        at, [lambda: inner, lambda: _near(whole(), low, high), whole], curves, targets
    )
    brackets = _Brackets()
    for task, crossing in enumerate(found):
        if len(crossing.places) != 1 or np.isnan(inner.bands[1, curves[task]]).all():
            continue
        excess = _excess(inner.bands[:, curves[task]] - targets[task])
        is_within = low < crossing.estimate < high and not (excess[[0, -1]] <= 0).any()
        scan = inner if is_within else whole()
        excess = _excess(scan.bands[:, curves[task]] - targets[task])
        place = int(np.searchsorted(scan.points, crossing.estimate))
        points = np.insert(scan.points, place, crossing.estimate)
        excess = np.insert(excess, place, -np.inf)
        counts = (min(low, crossing.estimate) <= points) & (points <= max(high, crossing.estimate))
        first, last = _stretch(excess <= 0, counts)
        if not is_smooth and _runs_off(excess, first, last):
            # The slope may have either sign, and Fieller's set then has a part on each side.
            first, last = _stretch(excess <= 0, np.ones(len(points), dtype=bool))
        for inside, outside in ((first, first - 1), (last, last + 1)):
            if 0 <= outside < len(points):
                brackets.add(task, points[[inside, outside]], excess[[inside, outside]])
        found[task] = replace(
            crossing, lower=scan.limits[0], upper=scan.limits[1], is_open=(True, True)
        )
    narrowed = brackets.narrowed(lambda x, tasks: _excess(at(x, tasks)))
    for task, start, ends, misses in zip(brackets.tasks, brackets.ends, *narrowed, strict=True):
        if misses.max() == np.inf:  # the band held the value for as long as it was known
            continue
        crossing, end = found[task], float(ends[np.abs(misses).argmin()])
        if start[1] < start[0]:
            found[task] = replace(crossing, lower=end, is_open=(False, crossing.is_open[1]))
        else:
            found[task] = replace(crossing, upper=end, is_open=(crossing.is_open[0], False))
    return [found[start : start + len(values)] for start in range(0, len(found), len(values))]


def _estimates(
    at: Callable[[Vector, Indices], Matrix],
    scans: Sequence[Callable[[], _Scan]],
    curves: Indices,
    targets: Vector,
) -> list[Crossing]:
    """Find each task's crossings, in the first of the scans that has any. A jump is no crossing."""
    brackets, reaches = _Brackets(), []
    for task, (curve, target) in enumerate(zip(curves, targets, strict=True)):
        for scan in (make() for make in scans):
            gaps = scan.bands[0, curve] - target
            sided = np.flatnonzero(np.abs(gaps) > 0)
            changes = np.flatnonzero(np.diff(gaps[sided] > 0))
            if len(changes):
                break
        for change in changes:
            pair = sided[change : change + 2]
            brackets.add(task, scan.points[pair], gaps[pair])
        heights = scans[0]().bands[0, curve]
        reaches.append((float(np.fmin.reduce(heights)), float(np.fmax.reduce(heights))))
    places: list[list[float]] = [[] for _ in targets]
    narrowed = brackets.narrowed(lambda x, tasks: at(x, tasks)[0])
    for task, start, ends, gaps in zip(brackets.tasks, brackets.misses, *narrowed, strict=True):
        if np.abs(gaps).min() <= _MOST_JUMP * np.abs(start).max():
            places[task].append(float(ends[np.abs(gaps).argmin()]))
    return [Crossing(tuple(found), reach) for found, reach in zip(places, reaches, strict=True)]


def _excess(gaps: Matrix) -> Vector:
    """Return how far outside the band a value is, given the bands less it. Unknown is infinite."""
    excess = np.maximum(gaps.min(axis=0), -gaps.max(axis=0))
    # A count's band can end on the value over a whole stretch, all of which holds it.
    return np.where(np.isnan(excess), np.inf, np.where(excess, excess, -math.ulp(0.0)))


def _stretch(holds: Mask, counts: Mask) -> tuple[int, int]:
    """Return the first and last of the points that hold and count, and of any that adjoin those."""
    first, last = np.flatnonzero(holds & counts)[[0, -1]].tolist()
    while first > 0 and holds[first - 1]:
        first -= 1
    while last + 1 < len(holds) and holds[last + 1]:
        last += 1
    return first, last


def _runs_off(excess: Vector, first: int, last: int) -> bool:
    """Say whether a stretch goes on, at either end, for as long as the band is known."""
    return bool(np.isinf(excess[:first]).all() or np.isinf(excess[last + 1 :]).all())


def _scanned(bands: Bands, low: float, high: float) -> _Scan:
    """Scan a range evenly, and by equal ratios too if it spans decades, as doses do."""
    points = np.linspace(low, high, _EVEN_POINTS)
    if 0 <= 10 * low < high:
        geometric = np.geomspace(max(low, _LEAST_SHARE * high), high, _GEOMETRIC_POINTS)
        points = np.union1d(points, geometric[1:-1])
    found = bands(points)
    # Two crossings close to a peak could both fall between points, so each peak is scanned too.
    slopes = np.diff(found[0]) / np.diff(points)
    middles = (points[1:] + points[:-1]) / 2
    curve, turn = np.nonzero(np.sign(slopes[:, :-1]) * np.sign(slopes[:, 1:]) < 0)
    share = slopes[curve, turn] / (slopes[curve, turn] - slopes[curve, turn + 1])
    peaks = np.setdiff1d(middles[turn] + share * np.diff(middles)[turn], points)
    return _with_points(bands, _Scan(points, found, (low, high)), peaks)


def _with_points(bands: Bands, scan: _Scan, more: Vector) -> _Scan:
    if not len(more):
        return scan
    points = np.append(scan.points, more)
    order = np.argsort(points)
    found = np.concatenate([scan.bands, bands(more)], axis=2)
    return replace(scan, points=points[order], bands=found[:, :, order])


def _extended(bands: Bands, inner: _Scan) -> _Scan:
    """Add points ever further out, or ever nearer to where the curves end, as a log does at 0."""

    def is_defined(x: float) -> bool:
        return bool(np.isfinite(bands(np.array([x]))[0]).any())

    low, high = inner.limits
    more, limits = [], []
    for end, sign in ((low, -1), (high, 1)):
        points = end + sign * (high - low) * _OUTWARD
        if sign * end < 0:  # a curve in 1 / x is defined on both sides of 0, and yet ends there
            points = sign * np.union1d(sign * points, [0.0])
        edge = sign * math.inf
        if not (defined := np.isfinite(bands(points)[0]).any(axis=0)).all():
            count = int(defined.argmin())
            last = points[count - 1] if count else end
            edge = _edge(is_defined, float(last), float(points[count]))
            nearer = edge + (last - edge) / (1 + _OUTWARD)
            points = np.append(points[:count], nearer[(nearer != edge) & (nearer != last)])
        more.append(points)
        limits.append(edge + 0.0)
    return _with_points(bands, replace(inner, limits=(limits[0], limits[1])), np.concatenate(more))


def _near(scan: _Scan, low: float, high: float) -> _Scan:
    """Return the part of a scan that is not far from a range."""
    is_near = np.abs(scan.points - (low + high) / 2) < (_NEAR + 1) * (high - low)
    return replace(scan, points=scan.points[is_near], bands=scan.bands[:, :, is_near])


def _edge(is_defined: Callable[[float], bool], inside: float, outside: float) -> float:
    """Return where the curves stop being defined. That is usually at one of these two points."""
    nudge = (outside - inside) * 2.0**-_EDGE_HALVINGS
    if is_defined(outside - nudge):
        return outside
    if not is_defined(inside + nudge):
        return inside
    for _ in range(_EDGE_HALVINGS):
        middle = (inside + outside) / 2
        inside, outside = (middle, outside) if is_defined(middle) else (inside, middle)
    return inside
