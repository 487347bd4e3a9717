"""A smooth as a cubic in each interval between its knots, with what continues it beyond them."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
from scipy.optimize import brentq

from linbayes.common.arrays import Array, Indices, Matrix, Vector
from linbayes.export import tree
from linbayes.export.tree import Expression, call, where
from linbayes.formula.exporting.parts import Axis, Part, weighing
from linbayes.formula.exporting.row import Row
from linbayes.formula.knots import SmoothRank
from linbayes.formula.terms.continuation import DRIFT, UNLEARNED_ENDS, Continuation
from linbayes.formula.terms.smooth import Smooth, b_splines
from linbayes.formula.terms.term import Entries

_WITHIN = np.linspace(0.0, 1.0, 4)  # the points of an interval that determine its cubic


def _dense(entries: Entries, width: int) -> Matrix:
    columns = np.zeros((len(entries.values), width))
    np.add.at(columns, (np.arange(len(columns))[:, None], entries.places), entries.values)
    return columns


def _rank(rank: SmoothRank, x: Expression) -> Expression:
    """Return the smooth rank of x, which goes on along its tangent beyond the range."""
    low, high = rank.quantiles[0], rank.quantiles[-1]
    steps = (call("atan", (x - centre) / width) for centre, width in zip(*rank.steps, strict=True))
    inside = tree.total([-rank.ends[0], *steps]) / np.ptp(rank.ends)
    below, above = rank.slope(np.array([low, high]))
    return where(
        call("<", x, low),
        (x - low) * below,
        where(call(">", x, high), 1 + (x - high) * above, inside),
    )


def _cubics(smooth: Smooth, n_intervals: int) -> Array:
    """Return the columns' cubics in the position within each interval: (intervals, 4, columns)."""
    shares = (np.arange(n_intervals)[:, None] + _WITHIN).ravel() / n_intervals
    values = _dense(b_splines(shares, smooth.k, cyclic=bool(smooth.period)), smooth.n_columns)
    to_powers = np.linalg.inv(np.vander(_WITHIN, increasing=True))
    return to_powers @ values.reshape(n_intervals, len(_WITHIN), -1)


def _lines(smooth: Smooth, n_intervals: int) -> Array:
    """Return the lines that the columns follow beyond each end, in the layout of `_cubics`."""
    low, high = smooth.extent.low, smooth.extent.high
    x = np.array([low, 2 * low - high, high, 2 * high - low])
    shares = smooth.share(x)
    entries = b_splines(shares, smooth.k, cyclic=False) if smooth.continuation else smooth.at(x, 0)
    values = _dense(entries, smooth.n_columns)
    slopes = (values[1::2] - values[::2]) / (n_intervals * (shares[1::2] - shares[::2]))[:, None]
    return np.stack([values[::2], slopes, 0 * slopes, 0 * slopes], axis=1)


def _knots(smooth: Smooth, shares: Vector) -> list[float]:
    """Return the values of x that lie these shares of the way along, from the first to the last."""
    low, high = smooth.extent.low, smooth.extent.high
    if smooth.rank is None:
        return [*(low + shares[:-1] * (high - low)), high]

    def excess(x: float, share: float) -> float:
        return float(smooth.share(np.array([x]))[0] - share)

    inner = (brentq(excess, low, high, (share,), 1e-300, maxiter=2000) for share in shares[1:-1])
    return [low, *inner, high]


def spline_axis(row: Row, smooth: Smooth) -> Axis:
    """Return the columns of one curve."""
    x, extent = row.number(smooth.argument()), smooth.extent
    n_intervals = smooth.k if smooth.period else smooth.k - 3
    cubics = _cubics(smooth, n_intervals)
    for_nulls = np.zeros_like(cubics[:1])
    if smooth.period:
        position = tree.modulo((x - extent.low) / smooth.period, 1.0) * n_intervals
        index = tree.interval(position, range(1, n_intervals))
        t = position - tree.table([index], range(n_intervals + 1))
        return Axis(smooth.k, [Part(weighing(np.vstack([cubics, for_nulls])), index, t)])
    starts = np.arange(n_intervals + 1)
    knots = _knots(smooth, starts / n_intervals)
    index = tree.interval(x, knots)
    along = (x - extent.low) / (extent.high - extent.low)
    if smooth.rank is None:
        share = along
        spacing = (extent.high - extent.low) / n_intervals
        t = (x - tree.table([index], [knots[0], *knots, 0.0])) / spacing
    else:
        share = _rank(smooth.rank, x)
        t = share * n_intervals - tree.table([index], [0, *starts, 0])
    below, above = _lines(smooth, n_intervals)
    tables = np.vstack([below[None], cubics, above[None], for_nulls])
    splines = Part(weighing(tables), index, t, is_short=smooth.rank is None)
    if (continuation := smooth.continuation) is None:
        return Axis(smooth.n_columns, [splines])
    past = call("max", call("abs", share - 0.5) - 0.5, 0) * n_intervals
    of_splines = tree.exp(-4 * past * past)
    choices = smooth.learned.continuations.get(smooth.node.text, UNLEARNED_ENDS)
    beyond = _continued(continuation, choices, along, past, 1 - of_splines, smooth.n_columns)
    return Axis(smooth.n_columns, [splines._replace(factor=of_splines), *beyond])


def _continued(
    continuation: Continuation,
    choices: list[float],
    along: Expression,
    past: Expression,
    weight: Expression,
    n_columns: int,
) -> Iterator[Part]:
    """Yield the trend that a grown smooth blends into, and its fine part, as `entries` has them."""
    trends, unknowns, sizes = continuation.places(choices)
    end = tree.interval(along, [0.5], edge_is_below=True)
    distance = call("max", call("abs", along - 0.5) - 0.5, 0)

    def of_columns(places: Indices, scales: Vector | float = 1.0) -> Array:
        """Return the tables that take the coefficient in these places, by end and power."""
        tables = np.eye(n_columns)[places.reshape(2, -1)] * np.reshape(scales, (-1, 1, 1))
        return np.pad(tables, ((0, 1), (0, 0), (0, 0)))

    yield Part(weighing(of_columns(trends[:, None] + np.arange(2))), end, distance, weight)
    turn = math.pi / 2 * tree.clip(past - 1, 0, 1)
    spread = weight * tree.sqrt(1 + DRIFT**2 * distance * distance)
    for at, wave in enumerate(("cos", "sin")):
        if continuation.cycles:
            cycle = call(wave, math.tau * continuation.cycles * distance)
            yield Part(weighing(of_columns(trends + 2 + at)), end, factor=weight * cycle)
        fine = spread * call(wave, turn)
        yield Part(weighing(of_columns(unknowns + at, sizes)), end, factor=fine)
