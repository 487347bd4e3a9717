"""Some of a table's usable rows, as a table that a search can start afresh from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from linbayes.common.columns import Chunk, Kind
from linbayes.formula.responses import trials
from linbayes.io.tables import Table
from linbayes.model.data.complete_rows import UsableRows
from linbayes.parallel.parts import Parts


class FoldTable(Table):
    """A table of rows that are read already, in the kinds that they were read as."""

    def __init__(self, rows: UsableRows, kinds: Mapping[str, Kind]) -> None:
        """Take the rows, and the kinds that their columns had in the table that was searched."""
        self.parts, self.reading, self.remote = rows.parts, rows.table.reading, rows.table.remote
        read = {name: kinds.get(name, kind) for name, kind in rows.kinds.items()}
        self.schema = replace(rows.table.schema, kinds=read, maybe_dates=set())

    def chunks(self, kinds: Mapping[str, Kind], keep: Sequence[str] = ()) -> Parts[Chunk]:
        return self.parts.map(partial(_only, [*kinds, trials.COUNT, trials.CLASS]))


def _only(names: Sequence[str], chunk: Chunk) -> Chunk:
    return replace(chunk, columns={n: chunk.columns[n] for n in names if n in chunk.columns})
