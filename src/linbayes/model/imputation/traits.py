"""A table in which a group's trait, such as a patient's sex, fills that group's other rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from linbayes.common.columns import Chunk, Kind, match_name
from linbayes.common.hashing import Hashes
from linbayes.io.tables import Table
from linbayes.model.data.batches import row_hashes
from linbayes.model.data.complete_rows import label_kind
from linbayes.model.data.subsample import concatenated
from linbayes.parallel.parts import Parts

Traits = Mapping[str, Sequence[str]]
"""For each trait, the columns that label its groups."""


@dataclass(frozen=True)
class _Donors:
    """The values that one trait has in each group, in the order of the groups' hashes."""

    name: str
    labels: Sequence[str]
    rows: Chunk
    groups: Hashes

    @staticmethod
    def of(name: str, labels: Sequence[str], chunk: Chunk) -> _Donors:
        columns = {column: chunk.columns[column] for column in (name, *labels)}
        rows = Chunk(columns, chunk.numbers).filter(chunk.complete(columns))
        groups, values = row_hashes(rows, list(labels)), row_hashes(rows, [name])
        order = np.lexsort((values, groups))
        distinct = np.ones(len(rows), dtype=bool)
        distinct[1:] = (np.diff(groups[order]) != 0) | (np.diff(values[order]) != 0)
        return _Donors(name, labels, rows.take(order[distinct]), groups[order[distinct]])

    def merge(self, other: _Donors) -> _Donors:
        return _Donors.of(self.name, self.labels, concatenated([self.rows, other.rows]))

    def filled(self, chunk: Chunk) -> Chunk:
        """Fill the holes of each group that has just one value."""
        holes = np.flatnonzero(~chunk.complete([self.name]) & chunk.complete(self.labels))
        if not len(holes):
            return chunk
        groups = row_hashes(chunk.take(holes), list(self.labels))
        first = np.searchsorted(self.groups, groups)
        agreed = np.searchsorted(self.groups, groups, "right") - first == 1
        with_holes = Chunk({self.name: chunk.columns[self.name]}, chunk.numbers)
        both = concatenated([with_holes, self.rows.take(first[agreed])]).columns[self.name]
        places = np.arange(len(chunk))
        places[holes[agreed]] = len(chunk) + np.arange(agreed.sum())
        return replace(chunk, columns={**chunk.columns, self.name: both[places]})


@dataclass(frozen=True)
class Sharing:
    """What to read for some columns, and the traits' values to fill those with."""

    wanted: Sequence[str]
    kinds: Mapping[str, Kind]  # with the labels of the groups
    donors: Sequence[_Donors] = ()

    def applied(self, chunk: Chunk) -> Chunk:
        for trait in self.donors:
            chunk = trait.filled(chunk)
        return replace(chunk, columns={name: chunk.columns[name] for name in self.wanted})


class TraitTable(Table):
    """A table whose holes in a trait are filled from its own rows of the same group."""

    def __init__(self, table: Table, traits: Traits, known: Mapping[str, Kind]) -> None:
        self.table, self.schema, self.reading = table, table.schema, table.reading
        self.paths, self.remote, self.notices = table.paths, table.remote, table.notices
        self.hints = table.hints
        self._known = known
        self._traits = {
            name: labels
            for name, labels in traits.items()
            if all(match_name(label, table.schema.kinds) for label in labels)
        }

    def _with_labels(self, kinds: Mapping[str, Kind]) -> dict[str, Kind]:
        """Add, to these columns' kinds, those of the columns that label their traits' groups."""
        labels = (label for name in kinds for label in self._traits.get(name, ()))
        return dict(kinds) | {
            label: label_kind(self.table, label, self._known, "the groups")[1]
            for label in labels
            if label not in kinds
        }

    def _sharing(self, kinds: Mapping[str, Kind], parts: Parts[Chunk]) -> Sharing:
        """Gather the donors of each trait that has holes in these parts."""
        holed = (name for name in kinds if name in self._traits)
        donors = (
            parts.fold(partial(_Donors.of, name, self._traits[name]), _Donors.merge)
            for name in holed
            if parts.fold(partial(_has_holes, name), max)
        )
        return Sharing(list(kinds), self._with_labels(kinds), list(filter(None, donors)))

    def sharing(self, kinds: Mapping[str, Kind]) -> Sharing:
        """Gather the traits among these columns, for one who converts the rows elsewhere."""
        traits = {name: kind for name, kind in kinds.items() if name in self._traits}
        return self._sharing(kinds, self.table.chunks(self._with_labels(traits) or kinds))

    def chunks(self, kinds: Mapping[str, Kind], keep: Sequence[str] = ()) -> Parts[Chunk]:
        parts = self.table.chunks(self._with_labels(kinds), keep)
        if self._traits.keys().isdisjoint(kinds):
            return parts
        parts = parts.kept()
        return parts.map(self._sharing(kinds, parts).applied)

    def head(self, kinds: Mapping[str, Kind]) -> Chunk | None:
        return self.table.head(kinds)


def _has_holes(name: str, chunk: Chunk) -> bool:
    return not chunk.complete([name]).all()


def sharing_of(table: Table, kinds: Mapping[str, Kind]) -> Sharing:
    """Return how to fill these columns from their groups. A table without traits fills nothing."""
    return table.sharing(kinds) if isinstance(table, TraitTable) else Sharing(list(kinds), kinds)
