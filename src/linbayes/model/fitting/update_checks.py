"""Refusing new rows that an update would get wrong, as they lie past the range of a basis."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from functools import partial

import numpy as np

from linbayes.common.columns import Chunk
from linbayes.errors import InputError, counted, listing
from linbayes.formula import evaluate
from linbayes.formula.design import Design
from linbayes.formula.terms.basis import Bumps
from linbayes.formula.terms.smooth import Smooth
from linbayes.model.data.complete_rows import UsableRows
from linbayes.model.state import State

_MARGIN = 0.1  # the most of its range that a basis is trusted past either end


@dataclass(frozen=True)
class Beyond:
    """The rows that lie further past the range of a basis than its functions are spaced."""

    n_rows: int = 0
    n_far: int = 0  # those that are past it by more than its whole width
    columns: frozenset[str] = frozenset()

    def __add__(self, other: Beyond) -> Beyond:
        return Beyond(
            self.n_rows + other.n_rows, self.n_far + other.n_far, self.columns | other.columns
        )


def _ranged_bases(design: Design) -> list[Smooth | Bumps]:
    """Return the bases whose functions were placed over the range of the first fit's rows."""
    parts = (part for term in design.factors.values() for part in term.parts())
    return [
        part
        for part in parts
        if isinstance(part, Smooth | Bumps) and not part.node.options.keys() & {"period", "centres"}
    ]


def _beyond(design: Design, chunk: Chunk) -> Beyond:
    """Count these rows that lie past any basis, and name the columns in which they do."""
    outside, far = np.zeros((2, len(chunk)), bool)
    columns: set[str] = set()
    for basis in _ranged_bases(design):
        x = evaluate.term_values(basis.argument(), chunk, design.extents)
        low, high = basis.extent.low, basis.extent.high
        distance = np.maximum(low - x, x - high)
        n_functions = basis.k if isinstance(basis, Smooth) else basis.width
        past = distance > (high - low) * min(1 / max(n_functions, 1), _MARGIN)
        outside |= past
        far |= distance > high - low
        if past.any():
            columns.update(basis.argument().columns())
    return Beyond(int(outside.sum()), int(far.sum()), frozenset(columns))


def rows_beyond(state: State, rows: UsableRows) -> Beyond:
    """Find the new rows past the bases, and refuse more of them than a tail would bring."""
    design, batches = state.design, state.batches
    if not (bases := _ranged_bases(design)):
        return Beyond()
    rows.keep()
    beyond = rows.parts.fold(partial(_beyond, design), operator.add) or Beyond()
    n_first = batches.sizes[0] if batches.sizes else state.fit.n_rows
    n_added = sum(batches.sizes[1:]) + (rows.parts.fold(len, operator.add) or 0)
    # A new row like the first n lies outside their range with probability 2 / (n + 1).
    expected = n_added * 2 * len(bases) / (n_first + 1)
    allowed = min(3 + 3 * expected, 3 + 0.1 * (n_first + n_added))
    if beyond.n_far or (beyond.n_rows and batches.n_beyond + beyond.n_rows > allowed):
        raise InputError(
            f"The curve in {listing(sorted(beyond.columns))} was laid out over the range of the "
            "first fit's rows, and can't bend beyond it. With this update, "
            f"{counted(batches.n_beyond + beyond.n_rows, 'row')} would lie there. Refit on all "
            "the rows."
        )
    return beyond
