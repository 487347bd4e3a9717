"""Deciding on which scale each predictor is filled in, and a first filling to start from."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from linbayes.core.common.columns import Categories, Chunk
from linbayes.core.common.labels import sorted_labels
from linbayes.core.common.notices import Notice
from linbayes.core.linalg.arrays import Vector
from linbayes.errors import InputError, counted
from linbayes.formula import evaluate
from linbayes.formula.design import Design
from linbayes.formula.expressions import LABELLERS, column_node
from linbayes.formula.terms.term import standardised
from linbayes.model.holes import Fillable, Fillables

_FEW_VALUES, _SKEWED = 6, 1.0
_LEAST_VALUES, _MOSTLY_EMPTY = 3, 0.6


def fillables_of(design: Design, rows: Chunk, names: Sequence[str]) -> Fillables:
    columns = [
        _fillable(design, rows.filter(rows.complete([name])), name, len(rows)) for name in names
    ]
    return Fillables(tuple(sorted(columns, key=lambda column: not column.n_levels)))


def _fillable(design: Design, seen: Chunk, name: str, n_rows: int) -> Fillable:
    column = seen.columns[name]
    if len(seen) < min(_LEAST_VALUES, n_rows):
        raise InputError(
            f"{name} has a value in {len(seen)} of {counted(n_rows, 'row')}, too few to fill the "
            "others from. Drop it from the formula."
        )
    if isinstance(column, Categories):
        return Fillable(name, labels=tuple(sorted_labels(column.present())))
    evaluate.require_finite(column_node(name), column, seen)
    parts = (part for node in design.factors for part in node.walk() if len(part.children) == 1)
    uses = {part.op for part in parts if part.children[0].bare == column_node(name)}
    distinct = np.unique(column)
    if len(distinct) <= min(_FEW_VALUES, max(len(seen) / 4, 2)) or uses & set(LABELLERS):
        return Fillable(name, values=tuple(distinct.tolist()))
    origin, side = (0.0, 1.0) if "log" in uses and distinct[0] > 0 else _log_scale(column)
    scaled = np.log(side * (column - origin)) if side else column
    return Fillable(
        name, origin=origin, side=side, mean=float(scaled.mean()), sd=float(scaled.std())
    )


def _log_scale(x: Vector) -> tuple[float, float]:
    """For a clearly skewed column: the origin from which its log is most nearly Gaussian."""
    skew = float((((x - x.mean()) / x.std()) ** 3).mean())
    if abs(skew) < max(_SKEWED, 3 * (6 / len(x)) ** 0.5):
        return 0.0, 0.0
    side = np.sign(skew)
    gaps = side * x - (side * x).min()
    # No nearer than the next value lies, or a heap of rows at the end would draw it in.
    tried = np.geomspace(max(gaps[gaps > 0].min(), 1e-3 * np.median(gaps)), 3 * gaps.std(), 12)
    misfits = [np.log((logs := np.log(gaps + away)).std()) + logs.mean() for away in tried]
    return float(side * ((side * x).min() - tried[np.argmin(misfits)])), float(side)


def mostly_empty(n_filled: dict[str, int], n_rows: int) -> Iterator[Notice]:
    for name, count in n_filled.items():
        if count > _MOSTLY_EMPTY * n_rows:
            text = (
                f"{name} is empty in {count:,} of {counted(n_rows, 'row')}, so what is said of it "
                "leans on how it was filled in."
            )
            yield Notice("data", text)


def first_filling(
    design: Design, rows: Chunk, names: Sequence[str], rng: np.random.Generator
) -> Chunk:
    """Each hole takes a value from another row, for which the formula is defined."""
    nodes = [node for node in design.partial_functions if not standardised(node)]
    donors = {name: np.arange(len(rows)) for name in names}
    found, waiting = rows, np.ones(len(rows), dtype=bool)
    for _ in range(50):
        for name, own in donors.items():
            holes = waiting & ~(seen := rows.complete([name]))
            own[holes] = rng.choice(np.flatnonzero(seen), holes.sum())
        found = replace(
            rows, columns={**rows.columns, **{n: rows.columns[n][at] for n, at in donors.items()}}
        )
        if not (waiting := ~evaluate.defined(nodes, found, {})).any():
            break
    return found
