"""Calendar terms read a time by its own clock, however its zone is stored."""

from datetime import UTC, datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import linbayes as lb

CLOCKS = [datetime(2024, month, 9, hour) for month in (1, 8) for hour in (0, 9, 23)] * 2
Y = [at.hour + 0.1 * row for row, at in enumerate(CLOCKS)]
NAMED, OFFSET = ZoneInfo("America/New_York"), timezone(timedelta(hours=5, minutes=30))
FORMULA = "y ~ hour(when) + weekday(when)"


def columns(zone):
    return {"when": [at.replace(tzinfo=zone) for at in CLOCKS], "y": Y}


def written(path, data):
    frame = pd.DataFrame(data)
    frame.to_csv(path, index=False) if path.suffix == ".csv" else frame.to_parquet(path)
    return path


SOURCES = {
    "dict": lambda data, folder: data,
    "records": lambda data, folder: [
        {"when": at, "y": y} for at, y in zip(*data.values(), strict=True)
    ],
    "pandas": lambda data, folder: pd.DataFrame(data),
    "index": lambda data, folder: pd.DataFrame(data).set_index("when"),
    "dask": lambda data, folder: dd.from_pandas(pd.DataFrame(data), npartitions=2),
    "arrow": lambda data, folder: pa.table(data),
    "csv": lambda data, folder: written(folder / "rows.csv", data),
    "parquet": lambda data, folder: written(folder / "rows.parquet", data),
}


@pytest.mark.parametrize("zone", [NAMED, OFFSET], ids=["named", "offset"])
@pytest.mark.parametrize("source", SOURCES)
def test_a_zone_changes_no_calendar_term(source, zone, tmp_path):
    data, plain = SOURCES[source](columns(zone), tmp_path), lb.fit(FORMULA, columns(None), "ols")
    found, expected = lb.fit(FORMULA, data, "ols").coefficients(), plain.coefficients()
    assert list(found["term"]) == list(expected["term"])
    np.testing.assert_allclose(found["estimate"], expected["estimate"], atol=1e-9)
    means = plain.predict(data)["mean"]
    np.testing.assert_allclose(np.asarray(means), plain.predict(columns(None))["mean"])


def test_a_value_that_a_question_sets_is_local_too():
    model = lb.fit(FORMULA, pl.DataFrame(columns(NAMED)), "ols")
    means = model.means("when", columns(None), at=["2024-08-09 09:00-04:00", "2024-08-09 09:00"])
    assert means["estimate"][0] == means["estimate"][1]


def test_without_calendar_terms_times_stay_in_utc():
    utc = {
        "when": [at.astimezone(UTC).replace(tzinfo=None) for at in columns(NAMED)["when"]],
        "y": Y,
    }
    zoned, plain = (lb.fit("y ~ when", data, "ols") for data in (columns(NAMED), utc))
    assert zoned.coefficients().equals(plain.coefficients())


def test_what_needs_both_clocks_is_refused():
    data = pl.DataFrame(columns(NAMED)).with_columns(end=pl.col("when").reverse())
    with pytest.raises(lb.InputError, match="end - when needs it in UTC"):
        lb.fit("y ~ hour(when) + I(end - when)", data)
    lb.fit("y ~ hour(copy) + I(end - when)", data.with_columns(copy="when"))
    mixed = [at.astimezone(timezone(at.utcoffset())) for at in columns(NAMED)["when"]]
    with pytest.raises(lb.InputError, match="several zones"):
        lb.fit(FORMULA, {"when": mixed, "y": Y})
