"""A short frame is converted without polars' queries, and a typed one without a schema."""

from datetime import date
from decimal import Decimal

import numpy as np
import polars as pl
import pytest

import linbayes as lb
from linbayes.io import tables
from linbayes.io.options import Reading
from tests.support import table

COLUMNS = [
    pl.Series(["b", None, " a", "É", "", "a", "Z", "1.0", "1"]),
    pl.Series([2.5, None, np.nan, -0.0, 0.0, 1e20, -np.inf]),
    pl.Series([0.1, np.nan, 3.0], dtype=pl.Float32),
    pl.Series([10, None, 9, 2**62]),
    pl.Series([True, None, False]),
    pl.Series([date(2024, 2, 1), None, date(1999, 1, 1)]),
    pl.Series([Decimal("1.50"), None, Decimal("12345678901234567890")]),
    pl.Series([None, None]),
    pl.Series(["y", "x", None], dtype=pl.Enum(["y", "x"])),
]


@pytest.mark.parametrize("kind", ["text", "code"])
@pytest.mark.parametrize("values", COLUMNS, ids=lambda values: str(values.dtype))
def test_a_short_column_has_the_levels_of_a_long_one(values, kind):
    short, long = (
        tables.FrameTable(pl.concat([values] * copies).to_frame("x"), Reading())
        .head({"x": kind})
        .columns["x"]
        for copies in (1, 100)
    )
    assert short.labels == long.labels
    assert short.codes.tolist() == long.codes[: len(values)].tolist()


def test_columns_that_are_stored_as_the_model_reads_them_need_no_inference(monkeypatch):
    data = table()
    model = lb.fit("y ~ a + w + g + (1 | h)", data)
    in_text = model.predict(data.cast({"a": pl.String}))
    monkeypatch.setattr(tables, "infer_schema", None)
    assert model.predict(data).equals(in_text)
