"""A date in a formula is compared with a column of dates, or is refused."""

from datetime import date

import polars as pl
import pytest

import linbayes as lb
from tests.support import close, no_warnings, table

DAYS = table().with_columns(day=pl.date(2024, 1, 1) + pl.duration(days=pl.int_range(150)))


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ('I(day >= "2024-03-01")', pl.col("day") >= date(2024, 3, 1)),
        ("I('2024-03-01T12:00' < day)", pl.col("day") > date(2024, 3, 1)),
        ('I(day == "2024-03-01")', pl.col("day") == date(2024, 3, 1)),
        ('I(day - "2024-03-01")', pl.int_range(150) - 60),
    ],
)
@pytest.mark.parametrize("from_file", [False, True])
def test_a_date_column_meets_a_quoted_date(term, expected, from_file, tmp_path):
    DAYS.write_csv(path := tmp_path / "days.csv")
    found = lb.fit(f"y ~ {term}", path if from_file else DAYS, "ols").coefficients()
    plain = lb.fit("y ~ z", DAYS.with_columns(z=expected), "ols").coefficients()
    close(found["estimate"], plain["estimate"])


@pytest.mark.parametrize(
    "term",
    [
        "I(day >= 2024-03-01)",
        "I(2024/3/1 < day)",
        "I(day > 01/03/2024)",
        "I(day >= 2024-03)",
        "I(day - 2024-03-01)",
        'I(day >= "01/03/2024")',
        'I(a >= "2024-03-01")',
    ],
)
def test_a_date_that_would_be_misread_is_refused(term):
    with pytest.raises(lb.InputError, match='"2024-03-01"'):
        lb.fit(f"y ~ {term}", DAYS)


def test_a_year_beside_a_date_gets_a_warning_and_a_count_of_days_does_not():
    with pytest.warns(lb.DataWarning, match="2024 counts days"):
        lb.fit("y ~ I(day >= 2024)", DAYS)
    with no_warnings():
        lb.fit("y ~ I(day >= 19783) + I((day - 19783) / 7)", DAYS)
