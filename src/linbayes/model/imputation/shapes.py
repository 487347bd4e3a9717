"""Finding each predictor's shape, which its imputations keep, and a first filling to start from."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from linbayes.common.arrays import Indices, Vector, or_one
from linbayes.common.columns import Categories, Chunk
from linbayes.common.labels import sorted_labels
from linbayes.common.notices import Notice
from linbayes.core.integration.points import golden_points
from linbayes.errors import InputError, counted
from linbayes.formula import evaluate
from linbayes.formula.design import Design
from linbayes.formula.expressions import column_node
from linbayes.formula.fillable import Fillable, Fillables
from linbayes.formula.terms.term import standardised

if TYPE_CHECKING:
    from linbayes.core.methods.level_index import LevelIndex

_FEW_VALUES = 6  # up to which a number is filled as a category is
_SKEWED = 1.0  # the least skewness that is clear
_LEAST_VALUES = 3  # that a column needs, for its holes to be filled
_MOSTLY_EMPTY = 0.6  # the share of holes above which a column gets a notice
_COMMON, _MANY_ZEROS = 0.02, 0.15  # shares of the rows: at any one value, and at a count's zero
# What a curved scale must add to the log likelihood: in all, and by row. The second is the gain
# at a skewness of 0.7, which is more than holes at random leave in a Gaussian column.
_LEAST_GAIN, _LEAST_GAIN_BY_ROW = 6.0, 0.04


def fillables_of(
    design: Design, rows: Chunk, names: Sequence[str], traits: Mapping[str, LevelIndex]
) -> Fillables:
    """Find each column's shape. A trait counts once for each group."""
    no_holes = bool(rows.complete(names).all())
    columns = []
    for name in names:
        seen = np.flatnonzero(rows.complete([name]))
        if len(seen) < min(_LEAST_VALUES, len(rows)):
            raise InputError(
                f"{name} has a value in {len(seen)} of {counted(len(rows), 'row')}, too few to "
                "fill the others from. Drop it from the formula."
            )
        # A column that only informs others stays straight if it can, as they may follow it so.
        only_informs = len(seen) == len(rows) and not no_holes
        if name in traits:
            seen = seen[np.unique(traits[name].codes[seen], return_index=True)[1]]
        columns.append(_fillable(design, rows.take(seen), name, only_informs))
    return Fillables(tuple(sorted(columns, key=lambda column: column.is_number)))


def _fillable(design: Design, seen: Chunk, name: str, only_informs: bool) -> Fillable:
    """Find one column's shape from the rows that have it: its levels, or heap, bounds and scale."""
    column = seen.columns[name]
    if isinstance(column, Categories):
        return Fillable(name, labels=tuple(sorted_labels(column.present())))
    evaluate.require_finite(column_node(name), column, seen)
    parts = (part for node in design.factors for part in node.walk() if len(part.children) == 1)
    uses = [part for part in parts if part.children[0].bare == column_node(name)]
    as_category = any(use.makes_category for use in uses)
    distinct, counts = np.unique(column, return_counts=True)
    if len(distinct) <= min(_FEW_VALUES, max(len(seen) / 4, 2)) or as_category:
        return Fillable(name, values=tuple(distinct.tolist()))
    whole = not (distinct % 1).any()
    if (heap := _heap(distinct, counts, whole)) is not None:
        off_heap = distinct != heap
        column = column[column != heap]
        distinct, counts = distinct[off_heap], counts[off_heap]
    low, high = _bounds(distinct, counts, whole)
    shape = Fillable(name, low=low, high=high, whole=whole, heap=heap)
    if any(use.is_log for use in uses) and distinct[0] > 0:
        shape = replace(shape, side=1.0)
    else:
        # Whole numbers are spread over what rounds to them, or ties would pass for density.
        spread = (golden_points(len(column)) - 0.5) * 0.99 if whole else 0.0
        shape = _on_best_scale(shape, column + spread, only_informs)
    scaled = shape.scaled(column)
    return replace(shape, mean=float(scaled.mean()), sd=float(scaled.std()))


def _is_common(count: int, counts: Indices) -> bool:
    return bool(count >= max(_LEAST_VALUES, _COMMON * counts.sum()))


def _heap(distinct: Vector, counts: Indices, whole: bool) -> float | None:
    """Find a value that far more rows have than its neighbours do, which is most often zero."""
    if len(distinct) <= _LEAST_VALUES:
        return None
    if whole and distinct[0] == 0 and counts[0] >= _MANY_ZEROS * counts.sum():
        return 0.0
    zero = np.flatnonzero(distinct == 0).tolist()
    for at in *zero, int(counts.argmax()):
        nearby = np.concatenate([counts[max(at - 3, 0) : at], counts[at + 1 : at + 4]])
        if _is_common(counts[at], counts) and counts[at] > 3 * nearby.max():
            return float(distinct[at])
    return None


def _bounds(distinct: Vector, counts: Indices, whole: bool) -> tuple[float, float]:
    """Return the bounds that a column's imputations must keep to.

    A column keeps its sign, a share or a percentage its range, and any other a common end.
    """
    least, most = float(distinct[0]), float(distinct[-1])
    low, high = -math.inf, math.inf
    if least >= 0:
        low = min(least, 1.0) if whole else 0.0
        high = next((top for top in (1.0, 100.0) if 0.9 * top < most <= top), high)
    elif most <= 0:
        high = max(most, -1.0) if whole else 0.0
    # The ends of a bell of whole numbers are common in a small table, but less so than the next.
    if _is_common(counts[0], counts) and 2 * counts[0] > counts[1]:
        low = least
    if _is_common(counts[-1], counts) and 2 * counts[-1] > counts[-2]:
        high = most
    return low, high


def _misfit(shape: Fillable, x: Vector) -> float:
    """Return minus a row's mean log density if x is Gaussian on this scale, but for a constant."""
    scaled = shape.scaled(x)
    log_jacobian = 0.0  # the mean of log |dx / d scaled|
    if shape.side:
        log_jacobian = scaled.mean()
    elif shape.width:
        log_jacobian = math.log(shape.width / math.sqrt(math.tau)) - (scaled**2).mean() / 2
    return float(np.log(scaled.std()) + log_jacobian)


def skewness(x: Vector) -> float:
    """Return the sample skewness, which is 0 for a constant."""
    return float((((x - x.mean()) / or_one(x.std())) ** 3).mean())


def _on_best_scale(shape: Fillable, x: Vector, only_if_skewed: bool) -> Fillable:
    """Take a log or a probit, where the column is clearly skewed or pressed against a bound."""
    skew = skewness(x)
    skewed = abs(skew) >= max(_SKEWED, 3 * (6 / len(x)) ** 0.5)
    if only_if_skewed and not skewed:
        return shape
    side = math.copysign(1.0, skew)
    curved = []
    if skewed or math.isfinite(shape.low if side > 0 else shape.high):
        end = (side * x).min()
        gaps = side * x - end
        # No nearer than the next value lies, or many rows at the end would draw it in.
        nearest = max(gaps[gaps > 0].min(), 1e-3 * np.median(gaps))
        for away in np.geomspace(nearest, 3 * gaps.std(), 12):
            curved.append(replace(shape, side=side, origin=float(side * (end - away))))
    if math.isfinite(span := shape.high - shape.low):
        for margin in [0.5] if shape.whole else span * np.array([1e-4, 1e-3, 1e-2]):
            origin, width = float(shape.low - margin), float(span + 2 * margin)
            curved.append(replace(shape, origin=origin, width=width))
    best = min(curved, key=lambda candidate: _misfit(candidate, x), default=shape)
    gain = _misfit(shape, x) - _misfit(best, x)
    return best if skewed or gain > max(_LEAST_GAIN / len(x), _LEAST_GAIN_BY_ROW) else shape


def mostly_empty(n_filled: dict[str, int], n_rows: int) -> Iterator[Notice]:
    """Yield a notice for each column that is empty in most of the rows."""
    for name, count in n_filled.items():
        if count > _MOSTLY_EMPTY * n_rows:
            text = (
                f"{name} is empty in {count:,} of {counted(n_rows, 'row')}, so what is said of it "
                "leans on how it was filled in."
            )
            yield Notice("data", text)


def first_filling(
    design: Design,
    rows: Chunk,
    names: Sequence[str],
    traits: Mapping[str, LevelIndex],
    rng: np.random.Generator,
) -> Chunk:
    """Fill each hole from another row at random (a hot deck), so that the formula is defined.

    The rows of a group that lacks a trait all take the same value.
    """
    nodes = [node for node in design.partial_functions if not standardised(node)]
    donors = {name: np.arange(len(rows)) for name in names}
    filled = rows
    waiting = np.ones(len(rows), dtype=bool)
    for _ in range(50):
        for name, donor_rows in donors.items():
            seen = rows.complete([name])
            holes = waiting & ~seen
            donor_rows[holes] = rng.choice(np.flatnonzero(seen), holes.sum())
            if (groups := traits.get(name)) is not None:
                drawn = np.full(len(groups), -1)
                drawn[groups.codes[holes]] = donor_rows[holes]
                np.copyto(donor_rows, drawn[groups.codes], where=drawn[groups.codes] >= 0)
        donated = {name: rows.columns[name][at] for name, at in donors.items()}
        filled = replace(rows, columns={**rows.columns, **donated})
        waiting = ~evaluate.defined(nodes, filled, {})
        if not waiting.any():
            break
    return filled
