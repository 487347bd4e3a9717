"""From a table to the rows that a fit uses, and from those to blocks."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from linbayes.core.blocks import Block, Source
from linbayes.core.columns import Chunk, Kind
from linbayes.engine.parts import Parts, merge_all
from linbayes.errors import InputError, listing
from linbayes.formula.design import Design
from linbayes.sources.tables import Table


@dataclass(frozen=True)
class Dropped:
    """The rows that were read and those that were incomplete, and the columns that were empty."""

    n_read: int
    n_dropped: int
    empty: frozenset[str]

    @staticmethod
    def of(chunk: Chunk, weights: str | None) -> Dropped:
        incomplete = ~chunk.complete()
        if weights is not None:
            incomplete &= np.asarray(chunk.columns[weights]) != 0
        n_dropped = int(incomplete.sum())
        suspects = chunk.columns if n_dropped == len(chunk) else ()
        return Dropped(
            len(chunk), n_dropped, frozenset(n for n in suspects if not chunk.complete([n]).any())
        )

    def merge(self, other: Dropped) -> Dropped:
        return Dropped(
            self.n_read + other.n_read, self.n_dropped + other.n_dropped, self.empty & other.empty
        )


def usable(weights: str | None, chunk: Chunk) -> Chunk | None:
    """The complete rows of positive weight."""
    wanted = chunk.complete()
    if weights is not None:
        weight = np.asarray(chunk.columns[weights])
        if (bad := (weight < 0) | np.isinf(weight)).any():
            at = int(bad.argmax())
            raise InputError(
                f"Weights must be finite and not negative, but {weights} is {weight[at]:g} in "
                f"{chunk.row(at)}."
            )
        wanted &= weight > 0
    return chunk.filter(wanted) if wanted.any() else None


@dataclass
class Rows:
    """The usable rows of a table, and a count of the others."""

    table: Table
    kinds: Mapping[str, Kind]
    weights: str | None
    _dropped: dict[tuple[str, int], Dropped] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._chunks = self.table.chunks(self.kinds)
        if self.table.remote:
            self._chunks = self._chunks.kept()
        # Local rows are counted as they pass, so that a file is read only once.
        prepare = partial(usable, self.weights) if self.table.remote else self._counted
        self.parts: Parts[Chunk] = self._chunks.map(prepare)

    def _counted(self, chunk: Chunk) -> Chunk | None:
        if len(chunk):
            self._dropped[chunk.where, int(chunk.numbers[0])] = Dropped.of(chunk, self.weights)
        return usable(self.weights, chunk)

    def keep(self) -> None:
        if not self.table.remote:
            self.parts = self.parts.kept()

    def dropped(self) -> Dropped | None:
        """For a local table, this is known once a pass has been made."""
        if self.table.remote:
            return self._chunks.fold(partial(Dropped.of, weights=self.weights), Dropped.merge)
        return merge_all(Dropped.merge, self._dropped.values())

    @property
    def n_dropped(self) -> int:
        return dropped.n_dropped if (dropped := self.dropped()) else 0

    def none_left(self) -> InputError:
        dropped = self.dropped()
        if dropped is None or not dropped.n_read:
            return InputError("The data has no rows.")
        if dropped.empty:
            return InputError(
                f"No row is complete: there are no values in {listing(sorted(dropped.empty))}."
            )
        return InputError("No rows are left: each one is incomplete or has zero weight.")

    def pieces(self, design: Design) -> Parts[Chunk]:
        return self.parts.split(partial(Chunk.pieces, most_rows=design.block_rows))

    def source(self, design: Design) -> Source:
        blocks = self.pieces(design).map(partial(encode_block, design, self.weights))
        return Source(blocks, design.layout, design.sparse, self.none_left)


def encode_block(design: Design, weights: str | None, chunk: Chunk) -> Block:
    x, x_low = design.encode(chunk)
    weight = None if weights is None else np.asarray(chunk.columns[weights])
    return Block(x, design.response(chunk), weight, x_low=x_low)
