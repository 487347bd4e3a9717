"""What the report promises, and how it words and draws it."""

import datetime as dt
import html
import re
import warnings
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import matplotlib as mpl
import numpy as np
import polars as pl
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from scipy import stats

import linbayes as lb
from linbayes.display.rounding import number
from tests.support import close, table, wide_table

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")


@pytest.fixture
def words(tmp_path, monkeypatch):
    monkeypatch.setattr("linbayes.report.page.pictures", lambda *_: [])

    def of(model, data, **options):
        model.report(data, tmp_path / "page.html", **options)
        return html.unescape(re.sub("<[^>]*>", "", (tmp_path / "page.html").read_text("utf-8")))

    return of


@pytest.mark.slow
def test_the_cost_for_later_rows_and_a_new_group_is_that_of_validate(words):
    rng, loss = np.random.default_rng(0), lb.UnitLoss(under=4, over=1)
    week, shop = np.tile(np.arange(40), 5), np.repeat(np.arange(5), 40)
    data = pl.DataFrame(
        {
            "day": [dt.date(2025, 1, 6) + dt.timedelta(7 * int(each)) for each in week],
            "shop": shop,
            "sold": 50 + 6 * np.sin(week / 8) + 3 * shop + rng.normal(size=200),
        }
    )
    model = lb.fit("sold ~ day + (1 | shop)", data, "reml")
    text = words(model, data, loss=loss, title="Stock <for> 2026")
    for opening, split in ("For later rows", {"after": "day"}), ("For a new shop", {"by": "shop"}):
        scores = model.validate(data, loss=loss, **split)
        assert f"{opening}, expect that to cost {number(scores['loss'])} a row" in text
        assert f"{opening}, predictions of sold typically miss by {scores['rmse']:.3g}" in text
    assert "Stock <for> 2026" in text
    plain = lb.fit("sold ~ 1", data, "ols")
    assert "For later rows" not in words(plain, data)
    assert "For later rows" in words(plain, data, after="day", by="shop")


def test_a_probable_effect_is_called_probable(words):
    noise, x = np.tile(stats.norm.ppf((np.arange(50) + 0.5) / 50), 2), np.repeat([0, 1], 50)
    for gap, phrase in (0.34, "probably higher, with a chance of 95%"), (0.05, "may well be"):
        data = {"x": x, "y": gap * x + noise}
        assert phrase in words(lb.fit("y ~ x", data), data)


@pytest.mark.slow
def test_ratings_are_told_by_their_upper_classes(words):
    data = wide_table().with_columns(high=pl.col("a") > 0)
    model = lb.fit("r ~ high", data, "bayes-ordinal")
    first, size = re.search(
        r'r is "(\d)" or above is ([\d.]+) percentage', words(model, data)
    ).groups()
    by_class = model.effects("high", data).filter(pl.col("class") >= int(first))
    close(float(size), 100 * by_class["estimate"].sum(), rtol=0.005)


def test_effects_are_ranked_over_like_spans(words):
    data = table(400).with_columns(y=1.3 * pl.col("a") + pl.col("b") / 1.1 + pl.col("s") / 10)
    assert re.findall(r"Where (\w) is", words(lb.fit("y ~ a + s(b)", data), data)) == ["a", "b"]


def test_plots_say_what_they_show():
    data = table().with_columns(site=pl.format("site {}", pl.int_range(150) % 50))
    for terms, per_sd in ("a + s(b)", True), ("a * b", False), ("a + I(a**2)", False):
        ax = lb.plot.coefficients(lb.fit(f"y ~ {terms}", data), data)
        assert ("Effect" in ax.get_xlabel(), "not the effects" in ax.get_title("left")) == (
            per_sd,
            not per_sd,
        )
    model = lb.fit("y ~ a + b + g + (1 | site)", data)
    title = " ".join(lb.plot.curve(model, data, "a", by="g").get_title("left").split())
    assert f"b = {np.sort(data['b'])[75]:.3g}" in title and "adjusted" in title
    names = [text.get_text() for text in lb.plot.groups(model).get_yticklabels()]
    assert [names[0], names[-1]] == model.groups().sort("estimate")["level"].gather(
        [0, -1]
    ).to_list()


@pytest.mark.parametrize("column", ["price", "place"])
def test_ticks_do_not_collide(column):
    data = table().with_columns(
        price=5e5 + 1e5 * pl.col("a"), place="the far " + pl.col("g") + "ern end"
    )
    figure = Figure((4.7, 3.8), layout="constrained")
    ax = lb.plot.curve(lb.fit("y ~ price + place", data), data, column, ax=figure.add_subplot())
    FigureCanvasAgg(figure).draw()
    boxes = [text.get_window_extent() for text in ax.get_xticklabels()]
    assert len(boxes) >= 3 and all(left.x1 + 4 < right.x0 for left, right in pairwise(boxes))


@pytest.mark.slow
def test_reports_in_threads_agree_and_leave_the_settings_as_they_were(tmp_path):
    data = table(60)
    model = lb.fit("y ~ a", data, "ols")

    def settings():
        return list(warnings.filters), warnings.showwarning, dict(dict.items(mpl.rcParams))

    model.report(data, tmp_path / "alone.html")
    before = settings()
    with ThreadPoolExecutor(3) as pool:
        jobs = [pool.submit(model.report, data, tmp_path / f"{at}.html") for at in range(3)]
    assert settings() == before and [job.result() for job in jobs] == [None] * 3
    assert len({path.read_bytes() for path in tmp_path.iterdir()}) == 1
