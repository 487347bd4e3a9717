"""This module holds what is particular to Parquet among the columnar files."""

from __future__ import annotations

import base64
from collections.abc import Iterator
from importlib import import_module
from itertools import islice
from typing import TYPE_CHECKING

import polars as pl

from linbayes.errors import InputError
from linbayes.io.formats.columnar import ColumnarFile

if TYPE_CHECKING:
    import pyarrow as pa

_LAST_NANOSECOND = 2**63 - 1  # the latest time that a 64-bit count of nanoseconds holds


class ParquetFile(ColumnarFile):
    """A Parquet file. One that Arrow didn't write may hold times in the old INT96 type."""

    format = "Parquet"

    def _scanned(self) -> pl.LazyFrame:
        """Return a lazy query for the whole file, and keep the file's metadata."""
        scan = pl.scan_parquet(self._source, glob=False)
        self._metadata = pl.read_parquet_metadata(self._source)
        if "ARROW:schema" in self._metadata:
            return scan
        # INT96 has years that nanoseconds can't reach.
        coarse = {
            name: pl.Datetime("us") if dtype == pl.Datetime("ns") else dtype
            for name, dtype in scan.collect_schema().items()
        }
        casts = pl.ScanCastOptions(datetime_cast="nanosecond-downcast")
        return pl.scan_parquet(self._source, glob=False, schema=coarse, cast_options=casts)

    def _pandas_notes(self) -> str:
        return self._metadata.get("pandas", "{}")

    def _may_be_ordered(self) -> list[str]:
        by_polars = b"_PL_" in base64.b64decode(self._metadata.get("ARROW:schema", ""))
        return [] if by_polars else super()._may_be_ordered()

    def _arrow_parts(self, fields: list[str]) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
        file = import_module("pyarrow.parquet").ParquetFile(self._arrow_source())
        groups = (
            file.iter_batches(1, [group_number], fields)
            for group_number in range(file.num_row_groups)
        )
        return file.schema_arrow, (batch for group in groups for batch in islice(group, 1))

    def rows(self, columns: list[str] | None, start: int, count: int) -> pl.DataFrame:
        frame = super().rows(columns, start, count)
        if "ARROW:schema" not in self._metadata:
            self._refuse_clipped_times(frame)
        return frame

    def _refuse_clipped_times(self, frame: pl.DataFrame) -> None:
        """Refuse times at the very limit of nanoseconds, to which polars has clipped them."""
        for times in frame.select(pl.col(pl.Datetime("us", "*"), pl.Datetime("us"))):
            if (times.to_physical().abs() - _LAST_NANOSECOND // 1000).is_between(0, 1).any():
                raise InputError(
                    f"{times.name} in {self.name} has times outside the years 1678 to 2261, which "
                    f"polars {pl.__version__} can't read from INT96. Upgrade polars."
                )
