"""A slip in a formula or a table is refused, with what to write instead."""

import numpy as np
import polars as pl
import pytest

import linbayes as lb
from tests.support import table

DATA = table(40)["y", "a", "b", "g"]


@pytest.mark.parametrize("formula", ["y ~ body mass", "body mass ~ a", "y ~ log(dose-1 (mg))"])
def test_a_name_that_needs_backticks_is_told_so(formula):
    data = DATA.with_columns(**{"body mass": pl.col("b"), "dose-1 (mg)": pl.col("b").exp()})
    with pytest.raises(lb.InputError, match=r"goes in backticks: `(body mass|dose-1 \(mg\))`"):
        lb.fit(formula, data)


@pytest.mark.parametrize("formula", ["y ~ a - b", "y ~ -b + a", "y ~ a + b - a:b"])
def test_removing_a_term_that_is_not_there_is_an_error(formula):
    with pytest.raises(lb.InputError, match=r"is not among those before it.*I\(a - b\)"):
        lb.fit(formula, DATA)


@pytest.mark.parametrize("formula", ["y ~ . - b - g - a:b", "y ~ a * b - a:b - b"])
def test_a_removal_stands_after_a_dot_or_its_term(formula):
    assert lb.fit(formula, DATA).coefficients()["term"].to_list() == ["Intercept", "a"]


def test_a_value_below_a_limit_is_pointed_to_between():
    data = DATA.with_columns(
        y=pl.when(pl.col("y") > -4).then(pl.col("y").cast(str)).otherwise(pl.lit("<-4"))
    )
    with pytest.raises(lb.InputError, match=r"which is a limit.*between\(lo, hi\)"):
        lb.fit("y ~ a", data)


def test_no_rows_left_names_the_emptiest_columns():
    rows = np.arange(40)
    data = DATA.with_columns(a=np.where(rows < 35, np.nan, 1), b=np.where(rows > 30, np.nan, rows))
    with pytest.raises(lb.InputError, match=r"in 40 rows, are a \(35\) and b \(9\)"):
        lb.fit("y ~ b + a + g", data)


def test_a_level_may_hold_a_slash_in_arviz():
    data = DATA.with_columns(g=pl.col("g") + " mg/kg")
    posterior = lb.fit("y ~ g", data).to_arviz(data, draws=10).posterior
    assert "g[T.north mg∕kg]" in posterior
