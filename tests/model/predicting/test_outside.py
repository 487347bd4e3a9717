"""A prediction far outside the training rows gets a warning, and no other does."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest

import linbayes as lb
from tests.support import no_warnings, table

DAYS = table().with_columns(day=pl.date(2024, 1, 1) + pl.duration(days=pl.int_range(150)))


@pytest.mark.parametrize("law", ["normal", "uniform", "exponential", "lognormal", "logistic"])
@pytest.mark.parametrize(("n_train", "n_new"), [(30, 30), (200, 1), (200, 200), (200, 20_000)])
def test_rows_like_the_training_rows_get_no_warning(law, n_train, n_new):
    rng = np.random.default_rng(0)
    for _ in range(10):
        x = getattr(rng, law)(size=n_train + n_new)
        model = lb.fit("y ~ x", {"x": x[:n_train], "y": rng.normal(size=n_train)}, "ols")
        with no_warnings():
            model.predict({"x": x[n_train:]})


def test_far_dates_are_named_as_dates_and_an_update_widens_the_range():
    model = lb.fit("y ~ day", DAYS)
    later = DAYS.with_columns(pl.col("day") + timedelta(1000))
    with pytest.warns(lb.DataWarning, match="day ran from 2024-01-01 to 2024-05-29: 1 row of 1"):
        model.predict({"day": [datetime(2026, 10, 1)]})
    with no_warnings():
        model.update(later).predict(later)
