"""A uniform sample of rows, the same however they are split, and a table that holds one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from linbayes.core.common.columns import Categories, Chunk, Column, Kind
from linbayes.core.common.hashing import mixed
from linbayes.core.linalg.arrays import Indices
from linbayes.engine.parts import LocalParts, Parts
from linbayes.errors import InputError
from linbayes.sources.tables import Table


def tickets(places: Indices, seed: int = 0) -> Any:
    """Random whole numbers that depend only on the places and the seed: SplitMix64."""
    x = (places.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    x += np.random.SeedSequence(seed).generate_state(1, np.uint64)
    return mixed(x)


def _joined(*parts: Column) -> Column:
    labelled = [part for part in parts if isinstance(part, Categories)]
    if not labelled:
        return np.concatenate([np.asarray(part) for part in parts])
    labels = sorted({label for part in labelled for label in part.labels})
    places = {label: at for at, label in enumerate(labels)}
    codes = (
        np.array([*map(places.get, part.labels), -1], np.intp)[part.codes] for part in labelled
    )
    return Categories(np.concatenate(list(codes)), tuple(labels))


def _lowest(most: int, chunk: Chunk) -> Chunk:
    if len(chunk) <= most:
        return chunk
    return chunk.take(np.sort(np.argpartition(tickets(chunk.numbers), most)[:most]))


def _renumbered(chunk: Chunk, before: int) -> Chunk:
    return Chunk(chunk.columns, before + 1 + np.arange(len(chunk)))


def sample_rows(parts: Parts[Chunk], most: int) -> tuple[Chunk, int] | None:
    """In order, and numbered through all the parts. Also how many there were."""

    def merge(left: tuple[Chunk, int], right: tuple[Chunk, int]) -> tuple[Chunk, int]:
        columns = {name: _joined(v, right[0].columns[name]) for name, v in left[0].columns.items()}
        both = Chunk(columns, np.append(left[0].numbers, right[0].numbers))
        return _lowest(most, both), left[1] + right[1]

    return parts.numbered(len, _renumbered).fold(lambda c: (_lowest(most, c), len(c)), merge)


def all_rows(parts: Parts[Chunk], most: int, purpose: str) -> Chunk:
    """In one chunk, for what needs them together."""

    def merge(left: list[Chunk], right: list[Chunk]) -> list[Chunk]:
        if sum(map(len, left + right)) > most:
            raise InputError(f"{purpose} holds the rows in memory, and takes at most {most:,}.")
        return left + right

    chunks = parts.fold(lambda chunk: merge([chunk], []), merge)
    if not chunks or not any(map(len, chunks)):
        raise InputError("The data has no rows.")
    if len(chunks) == 1:
        return chunks[0]
    columns = {name: _joined(*(c.columns[name] for c in chunks)) for name in chunks[0].columns}
    return Chunk(columns, np.arange(1, sum(map(len, chunks)) + 1))


def in_own_order(rows: Chunk) -> Indices:
    """An order that the rows' values alone decide, so that random numbers find the same rows."""

    def key(values: Column) -> Any:
        if not isinstance(values, Categories):
            return values
        return np.append(np.argsort(np.argsort(np.array(values.labels, object))), -1)[values.codes]

    keys = [key(values) for values in rows.columns.values()]
    return np.lexsort(keys[::-1]) if keys else np.arange(len(rows))


class SampledTable(Table):
    """Some of a table's rows, in the columns and kinds that later questions will ask for."""

    def __init__(self, table: Table, kinds: Mapping[str, Kind], most: int) -> None:
        found = sample_rows(table.chunks(kinds), most)
        self.rows, self.n_read = found or (Chunk({}, np.zeros(0, np.intp)), 0)
        self.reading, self.paths = table.reading, table.paths
        self.schema = replace(table.schema, kinds=dict(kinds))

    def chunks(self, kinds: Mapping[str, Kind], keep: Sequence[str] = ()) -> Parts[Chunk]:
        columns = {name: self.rows.columns[name] for name in kinds if len(self.rows)}
        return LocalParts.of([replace(self.rows, columns=columns)])
