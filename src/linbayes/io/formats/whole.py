"""Some formats require that a table be read into memory at once."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from linbayes.common.labels import label_of
from linbayes.common.notices import Notice
from linbayes.io.columns.infer import SAMPLE_ROWS, Schema, infer_schema
from linbayes.io.options import Reading


@dataclass
class WholeFile:
    """A reader of a file whose rows are all in `frame`."""

    frame: pl.DataFrame
    options: tuple[str, ...]  # the options of reading that its format takes
    notices: list[Notice] = field(default_factory=list)
    typed: bool = True  # so that digits which are stored as text were meant as text
    labels: Mapping[str, Mapping[Any, str]] = field(default_factory=dict)  # value labels
    unordered: set[str] = field(default_factory=set)
    row_labels: set[str] = field(default_factory=set)
    hints: tuple[str, ...] = ()  # guesses at the encoding or the header

    @property
    def sample(self) -> pl.DataFrame:
        return self.frame.head(SAMPLE_ROWS)

    def frames(self, columns: list[str], floats: set[str]) -> Iterator[pl.DataFrame]:
        yield self.frame

    def schema(self, reading: Reading) -> Schema:
        """Infer the schema from the first rows, and add what the file declares of its columns."""
        from linbayes.io.columns.value_labels import ValueLabels

        schema = infer_schema(self.sample, reading, typed=self.typed)
        schema.unordered |= self.unordered
        schema.row_labels |= self.row_labels
        for written, names in self.labels.items():
            name = label_of(written)
            values = self.frame.to_series(self.frame.columns.index(name))
            if names and (values.dtype.is_numeric() or values.dtype == pl.String):
                labels = schema.value_labels[name] = ValueLabels.of(values, names, reading.marks)
                if labels.are_levels:
                    schema.kinds[name] = "text"
                    schema.orders[name] = list(labels.present)
                    schema.digits_as_text.discard(name)
        return schema
