"""Refusing a classical fit whose `noise=` gives a dispersion to a level that has no scatter.

Its likelihood grows without end as that dispersion falls, and the search then loses the other
levels.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from linbayes.common.arrays import Vector
from linbayes.common.columns import Chunk
from linbayes.core.methods.method import Method
from linbayes.errors import SeparationError, listing, quoted
from linbayes.formula.design import Design
from linbayes.formula.terms.term import Term
from linbayes.model.data.complete_rows import UsableRows

_TIED_BY_CHANCE = 2  # rows, up to which a level with no mean of its own may be constant


@dataclass(frozen=True)
class _Cell:
    """Some rows, whose responses could all be one value if `low` doesn't pass `high`."""

    count: float = 0.0
    low: float = -math.inf  # the greatest lower bound
    high: float = math.inf  # the least upper bound

    def merge(self, other: _Cell) -> _Cell:
        return _Cell(self.count + other.count, max(self.low, other.low), min(self.high, other.high))

    @property
    def is_constant(self) -> bool:
        return -math.inf < self.low <= self.high < math.inf


# By the values of a term's factors. It is None where a number takes over two values.
_Cells: TypeAlias = dict[tuple[float, ...], _Cell] | None


def require_scatter(design: Design, method: Method[Any], rows: UsableRows) -> None:
    """Refuse a level, a flag's value or a cell of `noise=` in which the response is constant."""
    family = method.response_family
    if "noise" not in design.further or family.response.whole or len(design.layout.outcomes) > 1:
        return
    terms = [
        term
        for term in design.of_further["noise"].coding.terms
        if all(factor.levels or type(factor) is Term for factor in term)
    ]
    if not terms:
        return
    work = partial(_cells_of_terms, design, terms, rows.weights if rows.row_design.copies else None)
    by_term = rows.pieces(design, family).fold(work, partial(_merged, terms)) or []
    for term, cells in zip(terms, by_term, strict=False):
        nodes = {factor.node for factor in term}
        has_own_mean = any(nodes <= set(other) for other in design.formula.terms)
        # A restricted likelihood takes nothing from a row that has a mean to itself.
        allowed = int(method.entry.restricted) if has_own_mean else _TIED_BY_CHANCE
        for values, cell in sorted((cells or {}).items()):
            if cell.is_constant and cell.count > allowed:
                raise _no_scatter(design.layout.outcomes[0], method.name, term, values)


def _no_scatter(
    response: str, model: str, term: tuple[Term, ...], values: tuple[float, ...]
) -> SeparationError:
    """Return the refusal of the cell in which a term's factors have these values."""
    labels = (
        quoted(factor.levels[int(value)]) if factor.levels else f"{value:g}"
        for factor, value in zip(term, values, strict=True)
    )
    where = listing(
        f"{factor.node.name} is {label}" for factor, label in zip(term, labels, strict=True)
    )
    return SeparationError(
        f"{response} does not vary where {where}, so {model} has no finite estimate for the log of "
        "its spread there. Leave those rows out, join them to another level, take that term out "
        "of noise=, or use a Bayesian model."
    )


def _cells_of_terms(
    design: Design, terms: list[tuple[Term, ...]], copies: str | None, chunk: Chunk
) -> list[_Cells]:
    """Return each term's cells. `copies` is the column of weights, if those are counts."""
    if (bounds := design.bounds(chunk)) is None:
        low = high = design.response(chunk)[:, 0]
    else:
        low, high = bounds["low"], bounds["high"]
    counts = np.ones(len(chunk)) if copies is None else np.asarray(chunk.columns[copies])
    if "hurdle" in design.further:  # the zeros have no part in the dispersion
        counts = counts * (high > 0)
    return [_cells(term, chunk, counts, low, high) for term in terms]


def _cells(
    term: tuple[Term, ...], chunk: Chunk, counts: Vector, low: Vector, high: Vector
) -> _Cells:
    """Divide the rows that count by the values of a term's factors."""
    keep = counts > 0
    codes = np.zeros(len(chunk), np.intp)
    columns = []
    for factor in term:
        entries = factor.entries(chunk)
        columns.append((entries.places if factor.levels else entries.values)[:, 0])
        distinct, places = np.unique(columns[-1], return_inverse=True)
        if not factor.levels and len(distinct) > 2:
            return None
        codes = codes * len(distinct) + places
    _, firsts, codes = np.unique(codes[keep], return_index=True, return_inverse=True)
    lows, highs = np.full(len(firsts), -np.inf), np.full(len(firsts), np.inf)
    np.maximum.at(lows, codes, low[keep])
    np.minimum.at(highs, codes, high[keep])
    keys = map(tuple, np.column_stack(columns)[keep][firsts].tolist())
    return dict(zip(keys, map(_Cell, np.bincount(codes, counts[keep]), lows, highs), strict=True))


def _merged(
    terms: list[tuple[Term, ...]], first: list[_Cells], second: list[_Cells]
) -> list[_Cells]:
    return list(map(_merged_cells, terms, first, second))


def _merged_cells(term: tuple[Term, ...], first: _Cells, second: _Cells) -> _Cells:
    if first is None or second is None:
        return None
    cells = first | {key: cell.merge(first.get(key, _Cell())) for key, cell in second.items()}
    numbers = (place for place, factor in enumerate(term) if not factor.levels)
    return None if any(len({key[place] for key in cells}) > 2 for place in numbers) else cells
