"""Exact decimals, as databases give them."""

from decimal import Decimal

import pandas as pd
import polars as pl
import pytest

import linbayes as lb
from tests.support import close

Y = [1.0, 2.5, 2.0, 4.5, 4.0, 7.0]


def records(columns):
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


@pytest.mark.filterwarnings("ignore::linbayes.DataWarning")
@pytest.mark.parametrize("container", [dict, pd.DataFrame, records])
@pytest.mark.parametrize("last", ["NaN", "1e45", "1e-45", "7"])
def test_any_decimal_is_its_float(container, last):
    texts = ["1", "2.125", "3.5", "4", "5.001", last]
    ours, plain = (
        lb.fit("y ~ x", container({"x": list(map(kind, texts)), "y": Y}), "ols").coefficients()
        for kind in (Decimal, float)
    )
    close(ours["estimate"], plain["estimate"])


@pytest.mark.parametrize("container", [dict, pl.DataFrame])
def test_long_identifiers_stay_apart(container):
    data = container({"id": [Decimal(10**20 + at % 3) for at in range(6)], "y": Y})
    close(lb.fit("y ~ C(id)", data, "ols").predict(data)["mean"], [2.75, 3.25, 4.5] * 2)
