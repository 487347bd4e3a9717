"""Tables that are read into memory at once, as their formats require."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import polars as pl

from linbayes.core.common.labels import label_of
from linbayes.core.common.notices import Notice
from linbayes.sources.kinds import SAMPLE_ROWS, Schema, infer_schema
from linbayes.sources.reading import Reading
from linbayes.sources.value_labels import ValueLabels


@dataclass
class WholeFile:
    frame: pl.DataFrame
    options: tuple[str, ...]  # of reading, which its format takes
    notices: list[Notice] = field(default_factory=list)
    typed: bool = True  # so that digits which are stored as text were meant as text
    labels: Mapping[str, Mapping[float | str, str]] = field(default_factory=dict)  # of codes
    unordered: set[str] = field(default_factory=set)
    row_labels: set[str] = field(default_factory=set)

    @property
    def sample(self) -> pl.DataFrame:
        return self.frame.head(SAMPLE_ROWS)

    def frames(self, columns: list[str], floats: set[str]) -> Iterator[pl.DataFrame]:
        yield self.frame

    def schema(self, reading: Reading) -> Schema:
        schema = infer_schema(self.sample, reading, typed=self.typed)
        schema.unordered |= self.unordered
        schema.row_labels |= self.row_labels
        for written, names in self.labels.items():
            values = self.frame.to_series(self.frame.columns.index(name := label_of(written)))
            if names and (values.dtype.is_numeric() or values.dtype == pl.String):
                labels = schema.value_labels[name] = ValueLabels.of(values, names, reading.marks)
                if labels.are_levels:
                    schema.kinds[name], schema.orders[name] = "text", list(labels.present)
                    schema.digits_as_text.discard(name)
        return schema
