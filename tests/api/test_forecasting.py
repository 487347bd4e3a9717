"""`forecast`, `Forecaster` and `backtest`, as a user calls them."""

import datetime as dt
import json
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import linbayes as lb
from linbayes.model.forecasting import state
from linbayes.parallel import processes

pytestmark = pytest.mark.filterwarnings("error::linbayes.DataWarning")

NUMBERS = ["mean", "median", "lower", "upper"]
LOSS = lb.UnitLoss(under=4, over=1)


def months(n):
    return pl.date_range(dt.date(2010, 1, 1), dt.date(2060, 1, 1), "1mo", eager=True)[:n]


def days(n):
    return pl.date_range(dt.date(2021, 1, 4), dt.date(2040, 1, 1), eager=True)[:n]


def monthly(n=60, seed=0):
    rng, t = np.random.default_rng(seed), np.arange(n)
    y = 100 + 0.4 * t + 12 * np.sin(t * np.pi / 6) + rng.normal(0, 0.7, n).cumsum()
    return pl.DataFrame({"t": months(n), "y": y + rng.normal(0, 2, n)})


def shops(lengths=(60, 60, 60)):
    parts = (
        monthly(n, seed).with_columns(shop=pl.lit("abcdef"[seed])) for seed, n in enumerate(lengths)
    )
    return pl.concat(parts)


def daily(n=200, seed=0):
    rng, t = np.random.default_rng(seed), np.arange(n)
    return pl.DataFrame({"t": days(n), "y": 100 + 25.0 * (t % 7 == 5) + rng.normal(0, 4, n)})


def changed(rows, places, values):
    y = rows["y"].to_numpy().copy()
    y[places] = values
    return rows.with_columns(y=y)


def forecast(rows, response="y", ahead=6, **options):
    return lb.forecast(rows, response, time="t", ahead=ahead, **options)


def same(left, right, tolerance=1e-7):
    np.testing.assert_allclose(left[NUMBERS], right[NUMBERS], rtol=tolerance)


def test_the_table_has_the_next_steps_of_each_series():
    rows = shops((60, 48))
    table = forecast(rows, by="shop", quantiles=[0.8], loss=LOSS, naive=True)
    assert table.columns == ["shop", "t", *NUMBERS, "q_0.8", "action", "risk", "naive"]
    assert table["t"].to_list() == [*months(66)[60:], *months(54)[48:]]
    assert table["naive"].to_list() == [*rows["y"][48:54], *rows["y"][96:102]]
    np.testing.assert_allclose(table["action"], table["q_0.8"])
    truth = 100 + 0.4 * np.arange(60, 66) + 12 * np.sin(np.arange(6) * np.pi / 6)
    assert np.ptp(table["median"][:6].to_numpy() - truth) < 5
    assert isinstance(forecast(rows.to_pandas(), by="shop"), pd.DataFrame)


@pytest.mark.parametrize(
    ("frequency", "n", "step"),
    [
        ("15min", 150, "15 minutes"),
        ("h", 40, "hour"),
        ("D", 30, "day"),
        ("B", 30, "day, 5 of every 7"),
        ("bh", 130, "hour, 40 of every 168"),
        ("W-SUN", 80, "week"),
        ("28D", 30, "4 weeks"),
        ("MS", 30, "month"),
        ("ME", 30, "month"),
        ("BME", 30, "month"),
        ("BMS", 30, "month"),
        ("QE", 12, "quarter"),
        ("YS", 9, "year"),
    ],
)
def test_the_next_times_are_those_of_the_calendar(frequency, n, step):
    times = pd.date_range("2019-11-04", periods=n + 12, freq=frequency)
    rows = pd.DataFrame({"t": times[:n], "y": np.random.default_rng(0).normal(size=n)})
    fitted = lb.Forecaster(rows.drop(index=n // 2), "y", time="t")
    assert fitted.choices()[["step", "missing"]].to_numpy().tolist() == [[step, 1]]
    assert fitted.predict(12)["t"].tolist() == times[n:].tolist()


@pytest.mark.parametrize("frequency", ["D", "h"])
def test_times_keep_their_zone_across_summer_time(frequency):
    times = pd.date_range(
        end="2024-11-04" if frequency == "h" else "2024-11-20",
        periods=130,
        freq=frequency,
        tz="America/New_York",
    )
    rows = pd.DataFrame({"t": times[:90], "y": np.random.default_rng(0).normal(size=90)})
    assert forecast(rows, ahead=40)["t"].tolist() == times[90:].tolist()
    assert forecast(pl.from_pandas(rows), ahead=40)["t"].to_list() == times[90:].tolist()


def test_plain_numbers_show_their_own_season_and_uneven_times_their_usual_step():
    t = np.arange(70)
    y = np.array([3, 0, 1, -2, 4])[t % 5] + np.random.default_rng(0).normal(0, 0.5, 70)
    fitted = lb.Forecaster({"t": 2 * t, "y": y}, "y", time="t")
    assert fitted.choices().select("step", "seasons").row(0) == ("2", "5 steps")
    table = fitted.predict(5)
    assert table["t"].to_list() == [140, 142, 144, 146, 148]
    np.testing.assert_allclose(table["mean"], [3, 0, 1, -2, 4], atol=0.6)
    uneven = np.random.default_rng(1).uniform(0.5, 1.5, 70).cumsum()
    table = forecast({"t": uneven, "y": 2 * uneven + y / 100})
    np.testing.assert_allclose(table["mean"], 2 * table["t"], rtol=0.003)


def test_the_evidence_decides_the_scale_and_the_seasons():
    rng, t = np.random.default_rng(0), np.arange(120)
    growing = np.exp(t / 30 + 0.3 * np.sin(t * np.pi / 6) + rng.normal(0, 0.03, 120))
    both = {
        "t": [*months(120)] * 2,
        "y": [*growing, *rng.normal(size=120)],
        "g": np.repeat([1, 2], 120),
    }
    fitted = lb.Forecaster(both, "y", time="t", by="g")
    assert fitted.choices().select("g", "seasons", "scale").rows() == [
        (1, "year", "log 100%"),
        (2, "none", "plain 100%"),
    ]
    assert "log 100%" in fitted.summary() and list(fitted) == [1, 2]


@pytest.mark.parametrize("rows", [monthly(), daily(450)], ids=["short", "long"])
def test_units_origins_and_row_order_change_nothing(rows):
    plain = forecast(rows)
    same(forecast(rows.sample(fraction=1, shuffle=True, seed=0)), plain, 0)
    for unit in 1e-9, 1e7 / 3:
        same(forecast(rows.with_columns(pl.col("y") * unit))[NUMBERS] / unit, plain, 1e-6)
    same(forecast(rows.with_columns(pl.col("t").dt.offset_by("-28y"))), plain)
    numbered = rows.with_columns(t=np.arange(len(rows)), y=-pl.col("y"))
    moved = numbered.with_columns(t=0.1 * pl.col("t") + 1e4, y=pl.col("y") - 1e6)
    same(forecast(moved)[NUMBERS] + 1e6, forecast(numbered), 1e-6)


def test_other_series_sources_and_workers_change_nothing(tmp_path):
    rows = shops((60, 41, 75))
    plain = forecast(rows, by="shop")
    same(forecast(rows.filter(shop="b")), plain.filter(shop="b"))
    rows.write_csv(tmp_path / "rows.csv")
    assert_frame_equal(forecast(tmp_path / "rows.csv", by="shop"), plain)
    frames = pytest.importorskip("dask.dataframe")
    same(forecast(frames.from_pandas(rows.to_pandas(), npartitions=4), by="shop"), plain)


@pytest.mark.slow
def test_processes_give_the_same_forecasts(monkeypatch):
    plain = forecast(shops(), by="shop")
    monkeypatch.setattr(state, "_SHARING", 1)
    monkeypatch.setattr(processes, "_WORTH_PROCESSES", 0.0)
    monkeypatch.setattr(processes, "thread_count", lambda: 2)
    same(forecast(shops(), by="shop"), plain)


@pytest.mark.parametrize(
    ("rows", "places", "factor", "told"),
    [
        (monthly(), 30, 100, "2012-07-01"),
        (monthly(), 2, 10, "2010-03-01"),
        (monthly(), 59, 0.1, "2014-12-01. That includes its latest row"),
        (monthly(), 50, -1, "2014-03-01"),
        (daily(), slice(180, 192), 0, "2021-07-03 to 2021-07-14"),
        (daily(500), 490, 1000, "2022-05-09"),
    ],
)
def test_a_typing_error_or_a_strike_is_named_and_ruins_nothing(rows, places, factor, told):
    clean = forecast(rows)
    with pytest.warns(lb.DataWarning, match=f"Outliers .* at {told}"):
        table = forecast(changed(rows, places, rows["y"].to_numpy()[places] * factor))
    width = (clean["upper"] - clean["lower"]).to_numpy()[:, None]
    assert (np.abs(table[NUMBERS].to_numpy() - clean[NUMBERS].to_numpy()) < 0.25 * width).all()


def test_a_shift_of_the_level_is_followed_and_is_no_outlier():
    rows = daily()
    table = forecast(changed(rows, slice(190, None), rows["y"][190:] + 60))
    np.testing.assert_allclose(table["median"], forecast(rows)["median"] + 60, atol=12)


def test_a_day_that_is_always_closed_is_forecast_as_nothing():
    table = forecast(changed(daily(196), slice(6, None, 7), 0), ahead=7, loss=LOSS)
    assert table.row(6)[1:] == (0.0,) * 6
    assert (table["upper"] - table["lower"])[:6].is_between(13, 22).all()


def test_counts_are_whole_and_never_negative():
    rng = np.random.default_rng(0)
    kinds = {"none": [0] * 60, "rare": rng.poisson(0.1, 60), "many": rng.poisson(300, 60)}
    kinds["lumpy"] = (rng.random(60) < 0.3) * rng.integers(20, 90, 60)
    rows = pl.concat(pl.DataFrame({"t": months(60), "y": y, "g": g}) for g, y in kinds.items())
    for total in False, True:
        table = forecast(rows, by="g", loss=LOSS, total=total)
        whole = table.select("lower", "median", "upper", "action").to_numpy()
        assert (whole >= 0).all() and not (whole % 1).any()
    means = dict(table.select("g", pl.col("mean") / 6).rows())
    assert means.pop("none") < 0.05
    assert means == pytest.approx({g: np.mean(kinds[g]) for g in means}, rel=0.6)
    with pytest.warns(lb.DataWarning, match="Outliers .* 2013-05-01"):
        assert forecast(changed(rows.filter(g="rare"), 40, 500))["upper"].max() <= 2


def test_a_response_of_yes_or_no_is_never_more_than_one():
    happened = np.random.default_rng(0).random(90) < 0.4
    table = forecast({"t": days(90), "y": happened}, level=0.999)
    assert (table["upper"] == 1).all() and table["mean"].is_between(0.2, 0.55).all()


def test_intermittent_amounts_have_their_zeros_and_their_sizes(tmp_path):
    rng = np.random.default_rng(0)
    y = (rng.random(240) < 0.3) * rng.gamma(20, 0.3, 240)
    fitted = lb.Forecaster({"t": months(240), "y": y}, "y", time="t")
    table = fitted.predict(3, quantiles=[0.85], loss=LOSS)
    assert (table["median"] == 0).all() and fitted.choices()["scale"][0] == "intermittent"
    np.testing.assert_allclose(table["q_0.85"], np.quantile(y, 0.85), rtol=0.2)
    cost = np.maximum(4 * (y - table["action"][0]), table["action"][0] - y).mean()
    assert table["risk"][0] == pytest.approx(cost, rel=0.15)
    total = fitted.predict(1, total=True, quantiles=[0.85], loss=LOSS)
    np.testing.assert_allclose(total["q_0.85", "risk"], table["q_0.85", "risk"][:1], rtol=0.03)
    fitted.save(tmp_path / "f.json")
    assert_frame_equal(lb.load(tmp_path / "f.json").predict(3), fitted.predict(3), check_exact=True)


@pytest.mark.parametrize("places", [[7], [3, 40]])
@pytest.mark.parametrize("size", [40, 0.25, 1e18])
def test_one_or_two_lumps_among_zeros_keep_their_mean(places, size):
    rows = changed(monthly().with_columns(y=0.0), places, size)
    mean = forecast(rows, total=True)["mean"].item() / 6
    assert 0.7 < mean / rows["y"].mean() < 2


def test_a_filter_that_fails_costs_only_its_own_series(monkeypatch):
    def failing(problems, fit=state.fit_series):
        if any(len(rows.y) == 41 for _, rows in problems):
            raise np.linalg.LinAlgError
        return fit(problems)

    monkeypatch.setattr(state, "fit_series", failing)
    with pytest.warns(lb.DataWarning, match='For shop "b", its values or times span'):
        assert set(forecast(shops((60, 41, 50)), by="shop")["shop"]) == {"a", "c"}


def with_price(counts):
    rng = np.random.default_rng(1)
    price, deal = rng.uniform(2, 4, 306), rng.choice(["none", "half"], 306, p=[0.8, 0.2])
    mean = 30 * price**-1.5 * np.where(deal == "half", 2, 1)
    y = 1.0 * rng.poisson(mean) if counts else mean * np.exp(rng.normal(0, 0.05, 306))
    rows = pl.DataFrame({"t": days(306), "price": price, "deal": deal, "y": y})
    return changed(rows, slice(300, None), np.nan), mean[300:]


@pytest.mark.parametrize("counts", [False, True])
def test_regressors_take_their_future_values(counts, tmp_path):
    rows, truth = with_price(counts)
    table = forecast(rows, "y ~ log(price) + deal")
    np.testing.assert_allclose(table["mean"], truth, rtol=0.25 if counts else 0.03)
    lb.Forecaster(rows[:300], "y ~ log(price) + deal", time="t").save(tmp_path / "f.json")
    fitted = lb.load(tmp_path / "f.json")
    assert_frame_equal(fitted.predict(6, data=rows[300:].drop("y")), table, check_exact=True)
    with pytest.raises(
        lb.InputError, match=r"no future value of log\(price\) or deal at 2021-10-31"
    ):
        fitted.predict(6)
    with pytest.raises(lb.InputError, match='deal has a level "free"'):
        fitted.predict(6, data=rows.with_columns(deal=pl.lit("free")))


def test_holidays_are_learned_and_saved(tmp_path):
    rows = daily(1075)
    is_christmas = (rows["t"].dt.strftime("%m-%d") == "12-25").to_numpy()
    fitted = lb.Forecaster(changed(rows, is_christmas, 20), "y", time="t", holidays="US")
    table = fitted.predict(14)
    assert table.filter(t=dt.date(2023, 12, 25))["mean"].item() == pytest.approx(20, abs=8)
    assert table.filter(t=dt.date(2023, 12, 26))["mean"].item() == pytest.approx(100, abs=5)
    fitted.save(tmp_path / "f.json")
    assert_frame_equal(lb.load(tmp_path / "f.json").predict(14), table, check_exact=True)


def test_a_saved_forecaster_says_the_same_and_an_edited_one_is_refused(tmp_path):
    fitted, path = lb.Forecaster(shops(), "y", time="t", by="shop"), tmp_path / "f.json"
    fitted.save(path)
    assert lb.load(path).summary() == fitted.summary()
    content = json.loads(path.read_text())
    content["model"]["series"][0]["y"]["values"][0] += 1
    path.write_text(json.dumps(content))
    with pytest.raises(lb.InputError, match="edited or damaged"):
        lb.load(path)


def weekly_with_holidays():
    weeks = pl.date_range(dt.date(2021, 1, 3), dt.date(2022, 3, 6), "1w", eager=True)
    return pl.DataFrame({"t": weeks, "y": np.random.default_rng(0).normal(size=len(weeks))})


@pytest.mark.parametrize(
    ("rows", "options", "formula"),
    [
        (changed(monthly(), 30, 9e3), {}, 'y ~ trend(t) + season(t, "year")'),
        (monthly().with_columns(t=2 * pl.int_range(60)), {}, "y ~ trend(t) + season(t, 24.0)"),
        (
            with_price(False)[0][200:],
            {"response": "y ~ log(price) + deal"},
            "log(y) ~ trend(t) + ar1(t) + log(price) + deal",
        ),
        (
            weekly_with_holidays(),
            {"holidays": "US"},
            'y ~ trend(t) + ar1(t) + holiday(t, "US", before=0, after=0, span=-7)',
        ),
    ],
)
def test_a_series_as_a_model_describes_its_past_and_leaves_its_future(rows, options, formula):
    with warnings.catch_warnings(action="ignore", category=lb.DataWarning):
        fitted = lb.Forecaster(rows, **{"response": "y"} | options, time="t")
        model, table, past = fitted["y"], fitted.predict(6), rows.drop_nans("y")
        units = {"units": "original"} if formula.startswith("log") else {}
        own, later = model.predict(past, **units), table.select("t").join(rows, "t", "left")
        assert past["y"].is_between(own["lower"], own["upper"]).mean() > 0.9
        for ask in model.predict, lambda data: model.sample(2, data=data, responses=True):
            with pytest.raises(lb.InputError, match="use the forecaster's predict"):
                ask(later[:1])
        # The remedy of fitting that formula forecasts much the same.
        own = lb.fit(formula, past.filter(pl.col("y") < 9e3)).predict(later, **units)
    assert model.formula == formula and "describes the past" in " ".join(model.summary().split())
    width = table["upper"] - table["lower"]
    assert ((own["mean"] - table["mean"]).abs() < 0.1 * width).all()
    np.testing.assert_allclose(own["upper"] - own["lower"], width, rtol=0.35)
    with pytest.raises(KeyError, match='no series "z"'):
        fitted["z"]


def test_a_series_as_a_model_reaches_a_last_row_that_was_left_out_and_no_further(tmp_path):
    rows = changed(monthly(), 59, 9e3)
    with warnings.catch_warnings(action="ignore", category=lb.DataWarning):
        lb.Forecaster(rows, "y", time="t")["y"].save(tmp_path / "m.json")
        model = lb.load(tmp_path / "m.json")
        assert len(model.predict(rows)) == 60 and len(model.diagnose(rows))
        assert lb.plot.curve(model, rows, "t").get_xlabel() == "t"
        with pytest.raises(lb.InputError, match="after its end"):
            model.predict({"t": months(61)[60:]})


def test_costs_may_be_columns():
    rows = shops().with_columns(margin=pl.when(shop="a").then(9).otherwise(1))
    table = forecast(rows, by="shop", loss=lb.UnitLoss("margin", 1), quantiles=[0.9])
    expected = table.select(pl.when(shop="a").then("q_0.9").otherwise("median"))
    np.testing.assert_allclose(table["action"], expected.to_series())
    with pytest.raises(lb.InputError, match="one value of each cost"):
        forecast(rows, by="shop", loss=lb.UnitLoss("margin", 1), total="shop")


def test_totals_agree_with_the_steps_and_follow_the_correlation():
    fitted = lb.Forecaster(shops(), "y", time="t", by="shop")
    steps = fitted.predict(6)
    for total, kept in (True, ["shop"]), ("shop", ["t"]), (["t", "shop"], []):
        table = fitted.predict(6, total=total)
        assert table.columns == [*kept, *NUMBERS]
        sums = steps.group_by(kept or pl.lit(0), maintain_order=True).agg(pl.sum(*NUMBERS))
        np.testing.assert_allclose(table["mean"], sums["mean"])
        assert (table["upper"] < sums["upper"]).all()
    same(fitted.predict(1, total=True), fitted.predict(1), 0.004)
    twins = pl.concat(monthly().with_columns(shop=pl.lit(name)) for name in "ab")
    same(forecast(twins, by="shop", total="shop"), forecast(monthly())[NUMBERS] * 2, 0.006)


def test_a_total_over_series_starts_after_the_latest_and_refuses_one_that_ended():
    table = forecast(shops((60, 59)), by="shop", total="shop")
    assert table["t"].to_list() == months(66)[60:].to_list()
    with pytest.raises(lb.InputError, match='shop "b" ended at 2012-06-01'):
        forecast(shops((60, 30)), by="shop", total="shop")


@pytest.mark.parametrize(
    ("spoil", "told"),
    [
        (lambda rows: pl.concat([rows, rows[7]]), "two rows at 2010-08-01"),
        (lambda rows: rows[:2], "2 complete rows"),
        (lambda rows: changed(rows, slice(None), np.nan), "0 complete rows"),
        (lambda rows: changed(rows, 3, np.inf), "y is inf at 2010-04-01"),
    ],
)
def test_a_bad_series_is_named_and_loses_no_other(spoil, told):
    good, bad = shops().filter(shop="a"), spoil(shops().filter(shop="b"))
    with pytest.warns(lb.DataWarning, match=f'no forecast for 1 series. For shop "b", .*{told}'):
        fitted = lb.Forecaster(pl.concat([good, bad]), "y", time="t", by="shop")
    assert_frame_equal(fitted.predict(6), forecast(good, by="shop"))
    assert told in fitted.choices()["failure"][1]
    with pytest.raises(lb.InputError, match=f'A total needs every series. For shop "b", .*{told}'):
        fitted.predict(6, total="shop")
    with pytest.raises(lb.InputError, match=told):
        forecast(bad)


@pytest.mark.parametrize(
    ("rows", "told"),
    [
        (monthly(14), "A season needs .* For y, it spans 14 steps, and a year has 12"),
        (monthly().with_columns(y=2.5), "never changes .* For y, it is 2.5"),
        (monthly().with_columns(pl.col("t").shift()), "For y, t is missing in 1 row"),
        (
            daily()
            .with_columns(y=np.random.default_rng(0).poisson(1, 200))
            .filter(pl.col("y") > 0),
            "add a row of 0",
        ),
    ],
)
def test_a_doubtful_series_is_forecast_with_a_warning(rows, told):
    with pytest.warns(lb.DataWarning, match=told):
        table = forecast(rows)
    assert (table["lower"] <= rows["y"].max()).all() and (table["upper"] >= rows["y"].min()).all()


@pytest.mark.parametrize("y", [np.arange(40.0) - 7, np.arange(40) % 4 - 0.5, 1.1 ** np.arange(40)])
def test_a_series_without_noise_is_continued(y):
    np.testing.assert_allclose(forecast({"t": range(34), "y": y[:34]})["mean"], y[34:], rtol=0.01)


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({"ahead": 0}, "ahead must be a whole number"),
        ({"level": 95}, "level must be"),
        ({"quantiles": [0.5, 1]}, "A quantile must be"),
        ({"loss": {"a": 1}}, "is a UnitLoss"),
        ({"total": "region"}, "total can't be"),
        ({"horizon": 3}, "has no option"),
        ({"by": "store"}, 'no column "store"'),
        ({"by": "t"}, "must be different columns"),
        ({"by": None}, "two rows at 2010-01-01"),
        ({"response": "log(y) ~ 1"}, "finds the scale itself"),
        ({"response": "y ~ s(t)"}, "regressors are columns"),
        ({"response": "shop", "by": None}, "not a number"),
        ({"holidays": "US"}, "by the week, the day or less"),
        ({"holidays": "Atlantis"}, "Atlantis"),
    ],
)
def test_bad_options_are_refused(options, told):
    with pytest.raises(lb.InputError, match=told):
        forecast(shops(), **{"by": "shop"} | options)


def test_a_backtest_scores_the_forecasts_that_earlier_rows_would_give():
    rows, options = shops((60, 54)), {"time": "t", "by": "shop", "ahead": 4, "loss": LOSS}
    parts = []
    for held in 8, 4:
        past = rows.filter(pl.int_range(pl.len()).over("shop") < pl.len().over("shop") - held)
        units = past.group_by("shop").agg(unit=pl.col("y").diff(12).abs().mean())
        table = lb.forecast(past, "y", naive=True, **options).with_columns(
            h=np.tile([1, 2, 3, 4], 2)
        )
        parts.append(table.join(rows, ["shop", "t"]).join(units, "shop"))
    y, action = pl.col("y"), pl.col("action")
    expected = (
        pl.concat(parts)
        .group_by("h")
        .agg(
            mase=((y - pl.col("median")).abs() / pl.col("unit")).mean(),
            naive_mase=((y - pl.col("naive")).abs() / pl.col("unit")).mean(),
            coverage=y.is_between("lower", "upper").mean(),
            cost=pl.max_horizontal(4 * (y - action), action - y).mean(),
        )
        .sort("h")
        .drop("h")
    )
    scores = lb.backtest(rows, "y", origins=2, **options)
    assert scores["n"].to_list() == [4] * 4
    np.testing.assert_allclose(scores[expected.columns], expected)


def test_a_backtest_takes_stated_origins_and_totals():
    options = {"time": "t", "by": "shop", "ahead": 3, "total": ["shop", "t"]}
    row = lb.backtest(shops(), "y", origins=["2013-12-01"], detail=True, **options)
    same(row, lb.forecast(shops().filter(pl.col("t").dt.year() < 2014), "y", **options))
    later = shops().filter(pl.col("t").is_between(dt.date(2014, 1, 1), dt.date(2014, 3, 1)))
    assert row["actual"].item() == pytest.approx(later["y"].sum())
    with pytest.raises(lb.InputError, match="no origin has rows"):
        lb.backtest(shops(), "y", origins=["2030-01-01"], **options)
