"""A survival table and a series, as people and spreadsheets save them."""

from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest

import linbayes as lb
from tests.io.helpers import saved
from tests.support import close

RNG = np.random.default_rng(0)
ENTERED = pl.Series([date(2019, 1, 14) + timedelta(11 * at) for at in range(40)])
TRIAL = pl.DataFrame(
    {
        "entry_date": ENTERED,
        "time": (RNG.exponential(900, 40) + 1).round(1),
        "died": RNG.random(40) < 0.6,
        "site": RNG.choice(["Lima", "São Paulo"], 40),
        "note": [None, None, None, "moved away"] * 10,
    }
)
SALES = pl.DataFrame(
    {
        "month": pl.date_range(date(2019, 1, 1), date(2021, 12, 1), "1mo", eager=True),
        "sales": (1500 + 90 * RNG.normal(size=36).cumsum()).round(2),
    }
)


def german(frame):
    text = frame.write_csv(separator=";", decimal_comma=True, date_format="%d.%m.%Y")
    return text.replace("true", "WAHR").replace("false", "FALSCH").encode("cp1252")


WAYS = {
    "german excel": german,
    "unicode text": lambda frame: frame.write_csv(separator="\t").encode("utf-16"),
    "title": lambda frame: "Exported today\n\n" + frame.write_csv(line_terminator="\r\n"),
    "no empty ends": lambda frame: frame.write_csv().replace(",\n", "\n"),
    "dates in digits": lambda frame: frame.write_csv(date_format="%Y%m%d"),
    "short years": lambda frame: frame.write_csv(date_format="%d-%b-%y"),
}


@pytest.mark.filterwarnings("ignore:.*is not UTF-8")
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "formula, frame",
    [("Surv(time, died) ~ site + entry_date", TRIAL), ("sales ~ ar1(month)", SALES)],
)
def test_they_give_the_clean_result(formula, frame, way, tmp_path):
    model, clean = lb.fit(formula, saved(tmp_path, WAYS[way](frame))), lb.fit(formula, frame)
    assert model.stats["n_rows"] == frame.height
    close(model.coefficients()["upper"], clean.coefficients()["upper"])


def test_first_days_of_months_in_doubt_name_the_option(tmp_path):
    with pytest.raises(lb.InputError, match="date_format"):
        lb.fit("sales ~ ar1(month)", saved(tmp_path, SALES.write_csv(date_format="%d/%m/%Y")))
