"""From a table to the rows that a fit uses, and from those to blocks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from linbayes.core.common.columns import Chunk, Kind
from linbayes.core.linalg.arrays import Vector
from linbayes.core.summaries.blocks import Source
from linbayes.core.summaries.scatter import ColumnScatter
from linbayes.engine.parts import Parts, merge_all
from linbayes.errors import InputError, listing
from linbayes.formula.design import Design
from linbayes.sources.tables import Table


@dataclass(frozen=True)
class Census:
    """The rows that were read, those that were incomplete and why, and the extent of the rest."""

    n_read: int = 0
    n_dropped: int = 0
    missing: Counter[str] = field(default_factory=Counter)  # dropped rows, by the empty column
    extents: dict[str, ColumnScatter] = field(default_factory=dict)

    def merge(self, other: Census) -> Census:
        both = {
            name: tally.merge(other.extents[name])
            for name, tally in self.extents.items()
            if other.extents
        }
        return Census(
            self.n_read + other.n_read,
            self.n_dropped + other.n_dropped,
            self.missing + other.missing,
            self.extents | other.extents | both,
        )


def usable(weights: str | None, chunk: Chunk) -> Chunk | None:
    """The complete rows of positive weight."""
    wanted = chunk.complete()
    if weights is not None:
        wanted &= checked_weights(weights, chunk) > 0
    return chunk.filter(wanted) if wanted.any() else None


def checked_weights(name: str, chunk: Chunk) -> Vector:
    weight = np.asarray(chunk.columns[name])
    if (bad := (weight < 0) | np.isinf(weight)).any():
        at = int(bad.argmax())
        raise InputError(
            f"Weights must be finite and not negative, but {name} is {weight[at]:g} in "
            f"{chunk.row(at)}."
        )
    return weight


def _sift(weights: str | None, measure: bool, chunk: Chunk) -> tuple[Chunk | None, Census]:
    rows, census = usable(weights, chunk), Census(len(chunk))
    if rows is not chunk:
        incomplete = ~chunk.complete()
        if weights is not None:
            incomplete &= np.asarray(chunk.columns[weights]) != 0
        lost = chunk.filter(incomplete)
        missing = Counter({name: int((~lost.complete([name])).sum()) for name in lost.columns})
        census = Census(len(chunk), len(lost), +missing)
    if rows is not None and measure:
        numeric = ((name, v) for name, v in rows.columns.items() if isinstance(v, np.ndarray))
        census.extents.update({name: ColumnScatter.of(values) for name, values in numeric})
    return rows, census


@dataclass
class UsableRows:
    """The usable rows of a table, and a count of the others."""

    table: Table
    kinds: Mapping[str, Kind]
    weights: str | None
    measure: bool = False  # also find the extent of each numeric column
    _counts: dict[tuple[str, int], Census] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._chunks = self.table.chunks(self.kinds)
        if self.table.remote:
            self._chunks = self._chunks.kept()
        # Local rows are counted as they pass, so that a file is read only once.
        prepare = partial(usable, self.weights) if self.table.remote else self._counted
        self.parts: Parts[Chunk] = self._chunks.map(prepare)

    def _counted(self, chunk: Chunk) -> Chunk | None:
        if not len(chunk):
            return None
        key = chunk.where, int(chunk.numbers[0])
        rows, self._counts[key] = _sift(self.weights, self.measure, chunk)
        return rows

    def keep(self) -> None:
        if not self.table.remote:
            self.parts = self.parts.kept()

    def census(self) -> Census:
        """For a local table, this is known once a pass has been made."""
        if self.table.remote:
            sift = partial(_sift, self.weights, self.measure)
            return self._chunks.fold(lambda chunk: sift(chunk)[1], Census.merge) or Census()
        return merge_all(Census.merge, map(self._counts.get, sorted(self._counts))) or Census()

    def none_left(self) -> InputError:
        census = self.census()
        if not census.n_read:
            return InputError("The data has no rows.")
        if empty := sorted(name for name, n in census.missing.items() if n == census.n_read):
            return InputError(f"No row is complete: there are no values in {listing(empty)}.")
        return InputError("No rows are left: each one is incomplete or has zero weight.")

    def pieces(self, design: Design) -> Parts[Chunk]:
        return self.parts.split(partial(Chunk.pieces, most_rows=design.block_rows))

    def source(self, design: Design) -> Source:
        blocks = self.pieces(design).map(
            partial(design.encode, weights=self.weights, labelled=True)
        )
        return Source(blocks, design.layout, design.sparse, self.none_left)
