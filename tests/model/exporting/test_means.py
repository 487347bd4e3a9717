"""A scorer, its Python and its SQL agree with each other, and with `predict` and `explain`."""

from datetime import date, datetime

import numpy as np
import polars as pl
import pytest
from scipy.special import expit

import linbayes as lb
from linbayes.core.families.registry import PROBABILITY_LINKS
from linbayes.formula.exporting.row import VALUES
from linbayes.formula.exporting.terms import AXES
from linbayes.formula.functions import FUNCTIONS
from linbayes.formula.terms.kinds import TERMS
from linbayes.formula.terms.series import Times
from linbayes.formula.terms.varying import Varying
from linbayes.model.exporting.averages import MEANS
from linbayes.model.fitted import state_of
from tests.export.engines import in_sqlite, scores
from tests.support import close

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.errors.DataWarning")


def rows_of(n, seed):
    rng = np.random.default_rng(seed)
    x, z, site = rng.uniform(-2, 2, n), rng.normal(size=n), rng.integers(0, 12, n)
    g = rng.choice(list("abc"), n)
    eta = 0.6 * x + 0.4 * (g == "b") + 0.7 * np.sin(2.0 * site) + 0.3 * z * np.cos(3.0 * site)
    latent, mean = eta + rng.logistic(size=n), np.exp(eta / 2)
    amount = mean * rng.gamma(3, 1 / 3, n)
    columns = {
        "x": x,
        "z": z,
        "k": rng.integers(1, 6, n),
        "skewed": rng.lognormal(0, 1.5, n),
        "holed": np.where(rng.random(n) < 0.2, np.nan, z + x),
        "g": g,
        "h": np.where(rng.random(n) < 0.2, None, rng.choice(list("uv"), n)).tolist(),
        "site": site,
        "flag": rng.random(n) < 0.5,
        "day": np.datetime64("2019-01-01") + rng.integers(0, 1100, n).astype("m8[D]"),
        "time": np.datetime64("1965-01-01", "ms") + 15 * rng.integers(0, 10**6, n).astype("m8[m]"),
        "y": eta + np.sin(3 * x) + rng.normal(size=n) / 3,
        "wavy": np.sin(14 * x) + x + rng.normal(size=n) / 5,
        "ill": latent > 0,
        "rating": np.digitize(latent, [-1, 0, 1.5]),
        "count": rng.poisson(2 * amount) * (rng.random(n) < expit(1 + z)),
        "amount": amount,
        "lognormal": np.exp(eta + rng.normal(size=n) / 2),
        "claim": amount * (rng.random(n) < expit(z)),
        "share": expit(latent / 2),
        "capped": np.clip(expit(latent / 2) * 1.4 - 0.2, 0, 1),
        "seen": rng.random(n) < 0.8,
        "w": rng.uniform(0.5, 2, n),
    }
    return pl.DataFrame(columns, nan_to_null=True)


DATA = rows_of(400, 0)
# These reach beyond the training rows, and have new sites and some empty cells.
NEW = rows_of(30, 1).with_columns(
    pl.when(pl.int_range(30) != 3).then(1.4 * pl.col("x")),
    pl.when(pl.int_range(30) != 4).then("g"),
    pl.when(pl.int_range(30) != 5).then("day"),
    pl.when(pl.int_range(30) != 6).then("flag"),
    pl.col("site") + 4,
    skewed=pl.col("skewed") ** 3,
)


def fitted(formula, name="auto", data=DATA, **options):
    return lb.fit(formula, data, name, **options)


def linear_predictor(model, rows):
    return model.explain(rows).select(pl.sum_horizontal(pl.selectors.float(), ignore_nulls=False))


@pytest.mark.parametrize(
    "right",
    [
        "1",
        "0 + g + x:g + flag * z + C(k):flag",
        "I(k / 2) + I(1 / k) + I(k ** -1.5) + I(x ** 3) + I(k ** z) + I(-x * (z - (k - x)))",
        "log(skewed) + sqrt(k) + exp(x) + abs(z) + sin(pi * x) + cos(z) + scale(x):center(z)",
        'I(x > 0) + I(k <= 3) + I(g == "a"):z + I(x * (h != "u")) + I(flag * k)',
        'fill(holed) + isna(holed) + fill(h, "missing") + fill(flag, "?") + isna(day)',
        'coalesce(holed, x, 0) + clip(z, -1, 1) + cut(k, [2, 4]) + fill(cut(holed, [0]), "no")',
        'month(day) + weekday(day) + year(day) + I(day >= "2020-03-01") + I(day - "2019-01-01")',
        'hour(time) + month(time) + C(year(time)) + I(weekday(time) == "Sun"):x',
        "poly(x, 7) + poly(z, 2):g + gauss(skewed, 3) + sigmoid(k, 2) + offset(log(k))",
        "s(x) + s(skewed) + s(fill(holed), k=6)",
        "s(x, by=g, k=6) + s(z, period=2, k=5) + s(k, k=5):z",
        "te(x, skewed, k=5)",
        "flex(x) + flex(log(skewed)) + flex(holed) + flex(h) + flex(flag) + flex(month(day))",
        "fixed(x) + fixed(holed) + fixed(g) + flex(sqrt(holed + 9)) + flex(day)",
        "flex(x, holed) + flex(z, h) + flex(k, g, flag) + fixed(skewed, seen)",
        'x + holiday(day, "US")',
        "x + (1 + z | site) + (0 + flag || g)",
        'x + (1 | site / fill(h, "none"):flag)',
    ],
)
def test_every_term_gives_the_mean_of_predict(right):
    rows = NEW
    if "(flag, " in right:
        data = DATA.with_columns(pl.when(pl.col("k") > 1).then("flag"), pl.when("seen").then("day"))
    else:
        data = DATA
    if "|" in right:
        rows = NEW.drop_nulls(["g", "flag"])
    model = fitted(f"y ~ {right}", data=data)
    close(scores(model, rows), model.predict(rows, unseen="null")["mean"], 1e-9, 1e-9)


def test_a_monotone_smooth_stays_so_beyond_its_range():
    data = DATA.with_columns(stairs=(3 * pl.col("x")).floor() + pl.col("z") / 30)
    rows = pl.DataFrame({"x": np.linspace(-4, 4, 81)})
    grown, plain = (fitted(f'{y} ~ s(x, shape="increasing")', data=data) for y in ("stairs", "y"))
    assert state_of(grown).design.basis_sizes
    for model in grown, plain:
        answers = scores(model, rows)
        close(answers, model.predict(rows)["mean"], 1e-9, 1e-9)
        assert np.diff(answers).min() > -1e-9


def test_a_grown_smooth_goes_on_along_its_trend():
    model = fitted("wavy ~ s(x)")
    assert state_of(model).design.smooths[0].continuation is not None
    rows = pl.DataFrame({"x": np.r_[np.linspace(-2.2, 2.2, 45), -30, 2.01, 2.03, 50]})
    past = DATA[:40].with_columns(x=2 + pl.col("x").abs() / 20)
    for each in model, model.update(past):
        close(scores(each, rows), each.predict(rows)["mean"], 1e-9, 1e-9)


def test_a_searched_model_answers_every_row():
    model = lb.search("y ~ x + z + holed + g + h + site + flag + day", DATA)
    rows = NEW.with_columns(pl.col("g").replace("c", "new"))
    close(scores(model, rows), model.predict(rows)["mean"].to_list(), 1e-9, 1e-9)
    assert np.isfinite(scores(model, rows)).all()


def test_nothing_lacks_an_export():
    assert set(TERMS.values()) - AXES.keys() == {
        Times,
        Varying,
    }  # which have no one value for a row
    assert FUNCTIONS.keys() - VALUES.keys() == {"I", "coalesce", "fill", "isna"}
    assert MEANS.keys() >= PROBABILITY_LINKS.keys()


CLASSICAL = [
    ("y ~ x + g", "ridge", {}),
    ("y ~ x + g", "lasso", {}),
    ("y ~ x + g", "reml", {"noise": "~ z"}),
    ("y ~ x + I(2 * x) + g", "ols", {}),
    ("count ~ x + offset(log(k)) + (1 + z | site)", "poisson", {}),
    ("count ~ x + g", "negbin", {"zeros": "~ z"}),
    ("count ~ x + g", "negbin", {"hurdle": "~ z", "noise": "~ flag"}),
    ("count ~ x + (1 | site)", "poisson", {"hurdle": "~ z + (1 | site)"}),
    ("claim ~ x", "gamma", {"hurdle": "~ z"}),
    ("claim ~ x", "tweedie", {}),
    ("share ~ x", "beta", {"link": "probit"}),
    ("capped ~ x + (1 | site)", "beta", {}),
    ("lognormal ~ x", "lognormal", {"weights": "w", "weight_type": "precision"}),
    ("Surv(amount, seen) ~ x", "weibull", {}),
    ("Surv(amount, seen) ~ x", "weibull", {"noise": "~ z"}),
    ("y ~ x", "tobit", {}),
    ("ill ~ x + g", "logistic", {}),
    ("ill ~ x + (1 + z | site)", "logistic", {}),
    ("ill ~ x + (1 | site)", "logistic", {"link": "probit"}),
    ("cbind(count, k) ~ x", "logistic", {}),
]


@pytest.mark.parametrize(("formula", "name", "options"), CLASSICAL)
def test_a_classical_model_gives_the_numbers_of_predict(formula, name, options):
    model = fitted(formula, name, **options)
    predicted = model.predict(NEW)
    expected = predicted[:, -1] if model.classes else predicted["mean"]
    close(scores(model, NEW), expected, 1e-6 if "|" in formula else 1e-9)


@pytest.mark.parametrize(
    ("formula", "name"),
    [("rating ~ x + g", "logistic"), ("rating ~ poly(x, 2) + (1 | site)", "ordinal")],
)
def test_each_of_several_classes_has_its_probability(formula, name):
    model = fitted(formula, name)
    for label in 0, 2, 3:
        close(scores(model, NEW, outcome=label), model.predict(NEW)[f"p_{label}"], 1e-6)
    with pytest.raises(lb.InputError, match=r'outcome.*"0", "1", "2" or "3"'):
        model.scorer()
    parts = linear_predictor(model, NEW)
    if name == "ordinal":
        close(scores(model, NEW, link=True), parts.to_series(), 1e-9, 1e-9)
    else:
        close(scores(model, NEW, link=True, outcome=2), parts.to_series()[1::3], 1e-9, 1e-9)


def test_each_of_several_responses_has_its_mean():
    model = fitted("y + amount ~ x + g")
    expected = model.predict(NEW).filter(pl.int_range(60) % 2 == 1)["mean"]
    close(scores(model, NEW, outcome="amount"), expected, 1e-9)


@pytest.mark.parametrize(
    ("formula", "name", "inverse"),
    [
        ("ill ~ s(x) + g + (1 | site)", "auto", expit),
        ("count ~ x + g + offset(log(k))", "bayes-negbin", np.exp),
        ("Surv(amount, seen) ~ x + g", "cox", None),
    ],
)
def test_the_parts_of_explain_add_up_to_the_linear_predictor(formula, name, inverse):
    model, rows = fitted(formula, name), NEW.filter(pl.col("site") < 12)
    eta = scores(model, rows, link=True)
    close(eta, linear_predictor(model, rows).to_series(), 1e-9, 1e-9)
    if inverse is not None:
        close(scores(model, rows), inverse(eta), 1e-9)


def test_a_new_or_empty_group_is_averaged_over_as_in_predict():
    model = fitted("ill ~ x + (1 | site)", data=rows_of(4000, 2))
    rows = pl.DataFrame({"x": [2.0, 2.0], "site": [99, None]})
    new, empty = scores(model, rows)
    assert new == empty == model.scorer()({"x": 2})
    assert model.predict(rows).n_unique() == model.predict(rows.cast({"site": str})).n_unique() == 1
    predicted, at_zero = model.predict(rows)["p_True"][0], expit(scores(model, rows, link=True)[0])
    assert abs(new - predicted) < 0.2 * abs(at_zero - predicted)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("log(lognormal) ~ x + g + (1 | site)", {}),
        ("log(amount) ~ x + C(site)", {}),
        ("log(amount) ~ x + C(site)", {"noise": "~ flag"}),
    ],
)
def test_a_logged_response_has_its_mean_in_either_unit(formula, options):
    model, rows = fitted(formula, data=rows_of(6000, 3), **options), NEW.filter(pl.col("site") < 12)
    close(scores(model, rows), model.predict(rows)["mean"], 1e-9)
    expected = model.predict(rows, units="original")["mean"]
    close(scores(model, rows, units="original"), expected, 2e-3)


def test_a_row_that_predict_refuses_is_null():
    model = fitted(
        'amount ~ log(k) + I(1 / x) + coalesce(holed, sqrt(z + 9)) + g + holiday(day, "US")'
    )
    good = {"k": 1, "x": 1.0, "holed": 0.0, "z": -20.0, "g": "a", "day": date(2020, 7, 4)}
    changes = [{"k": 0}, {"x": 0.0}, {"x": np.nan}, {"x": np.inf}, {"holed": None}, {"g": "A"}]
    changes += [{"g": " "}, {"day": date(1900, 1, 1)}]
    first, *others = scores(model, pl.DataFrame([good | change for change in [{}, *changes]]))
    close(first, model.predict(good)["mean"][0], 1e-9)
    assert np.isnan(others).all()


def test_far_rows_overflow_nowhere():
    rows = pl.DataFrame({"x": [-1e6, 1e6], "site": [99, 99]})
    close(scores(fitted("ill ~ x", "logistic"), rows), [0, 1], 0, 1e-100)
    close(scores(fitted("ill ~ x + (1 | site)", "logistic"), rows), [0, 1], 0, 1e-15)
    assert np.isfinite(scores(fitted("count ~ x", "poisson"), rows)).all()


def test_a_far_origin_costs_no_digits():
    data, rows = (each.with_columns(pl.col("x") + 1e9) for each in (DATA, NEW))
    model = fitted("y ~ x + poly(I(z + 1e6), 2)", "ols", data)
    close(scores(model, rows), model.predict(rows)["mean"], 1e-9, 1e-9)


def test_a_time_with_a_zone_is_read_as_predict_reads_it():
    rows = pl.DataFrame({"time": ["1970-03-01 23:30:00-08:00", "1971-01-01 00:15:00+05:30"]})
    for right in "hour(time)", "time":
        model = fitted(f"y ~ {right}", "ols")
        score, expected = model.scorer(), model.predict(rows)["mean"]
        close(list(map(score, rows.to_dicts())), expected, 1e-9)
        close(score({"time": datetime.fromisoformat(rows["time"][0])}), expected[0], 1e-9)
        close(in_sqlite(model.to_sql("sqlite"), rows), expected, 1e-9)


@pytest.mark.parametrize(
    ("formula", "name", "options", "message"),
    [
        ("y ~ x + ar1(k)", "reml", {}, "ar1.*depend on the rows around it"),
        ("Surv(amount, seen) ~ x", "cox", {}, "cox model can't be exported.*link=True"),
        ("ill ~ x", "lda", {}, "Gaussian classifier"),
        ("rating ~ x + (1 | g)", "bayes-logistic", {"outcome": 1}, "three or more classes"),
        ("y ~ x", "ols", {"units": "original"}, "log"),
        ("ill ~ x", "logistic", {"outcome": "maybe"}, '"False" or "True"'),
    ],
)
def test_what_has_no_export_is_refused_by_name(formula, name, options, message):
    with pytest.raises(lb.InputError, match=message):
        fitted(formula, name, DATA[:150]).scorer(**options)


def test_a_model_that_imputes_says_that_its_export_does_not():
    model = fitted("y ~ holed", impute=True)
    with pytest.warns(lb.DataWarning, match="doesn't impute.*holed"):
        close(
            scores(model, NEW), model.predict(NEW)["mean"].to_numpy() + 0 * NEW["holed"].to_numpy()
        )


def test_a_ratio_that_varies_is_refused_with_a_remedy_that_works():
    data = rows_of(200, 0)
    model = lb.fit("Surv(amount, seen) ~ tv(x)", data, "cox")
    for link in (False, True):
        with pytest.raises(lb.InputError, match=r"With tv\(x\).*fit with x in place of that"):
            model.to_sql("sqlite", link=link)
    assert lb.fit("Surv(amount, seen) ~ x", data, "cox").to_sql("sqlite", link=True)
