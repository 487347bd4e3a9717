"""Imputation in groups, clusters and series, under weights, and of columns far from Gaussian."""

import json

import numpy as np
import polars as pl
import pytest
from scipy import stats
from scipy.signal import lfilter
from scipy.special import expit

import linbayes as lb
from linbayes.model.imputation import imputer
from tests.support import close, same_tables, wide_table

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")


@pytest.fixture
def few_imputations(monkeypatch):
    """Ten in place of forty, for tests whose bounds allow for that."""
    monkeypatch.setattr(imputer.Imputer.fitted, "__defaults__", (10,))


def autoregression(rng, n, rho):
    return lfilter([np.sqrt(1 - rho**2)], [1, -rho], rng.normal(size=n + 200))[200:]


def test_a_series_is_filled_from_its_neighbours(monkeypatch, few_imputations):
    """A step of x has an sd of 0.5, so the two neighbours of a hole give it to within 0.35."""
    rng, t = np.random.default_rng(0), np.arange(120)
    x, lost = 5 * autoregression(rng, 120, 0.995), t % 3 == 1
    data = {"t": t, "x": np.where(lost, np.nan, x), "y": x + 3 * autoregression(rng, 120, 0.5)}
    tables, model = imputed_tables(monkeypatch, "y ~ x + ar1(t)", data, "reml")
    drawn = np.array([table["x"][np.argsort(table["t"])][lost] for table in tables])
    close(drawn.std(axis=0).mean(), 0.35, 0.3)
    assert (drawn.mean(axis=0) - np.interp(t[lost], t[~lost], x[~lost])).std() < 0.2
    slope = model.coefficients()["estimate"][1]
    ahead = model.explain({"t": [120, 10**5], "x": [None, None]})["x"] / slope
    close(ahead, [x[-1] - x.mean(), 0], 0, 0.35 * x.std())


def patients(n=60):
    rng, g = np.random.default_rng(0), np.repeat(np.arange(n), 5)
    age, sex = rng.normal(50, 10, n)[g], rng.choice(["f", "m"], n)[g]
    dose = rng.normal(size=n)[g] + rng.normal(0, 0.3, 5 * n)
    smokes = rng.random(5 * n) < expit(rng.normal(0, 3, n))[g]
    y = age / 10 + (sex == "m") + dose + smokes + rng.normal(0, 0.3, n)[g]
    y, visit = y + rng.normal(0, 0.2, 5 * n), np.tile(range(5), n)
    predictors = {"age": age, "sex": sex, "dose": dose, "smokes": smokes}
    return pl.DataFrame(predictors | {"g": g, "visit": visit, "y": y, "e": rng.random(5 * n) < 0.3})


@pytest.mark.parametrize(
    "formula, name, options",
    [
        ("y ~ age + sex + dose + (1 | g)", "reml", {}),
        ("y ~ age + sex + dose", "ols", {"cluster": "g"}),
        ("Surv(visit, visit + 1, e) ~ age + sex + dose", "cox", {"cluster": "g"}),
    ],
)
def test_a_trait_is_taken_from_its_groups_other_rows(formula, name, options):
    data = patients()
    at_first_visit = data.with_columns(pl.when(pl.col("visit") == 0).then(pl.col("age", "sex")))
    model = lb.fit(formula, at_first_visit, name, impute=True, **options)
    same_tables(model.coefficients(), lb.fit(formula, data, name, **options).coefficients(), 1e-5)
    assert model.stats["n_imputed"] == {"age": 240, "sex": 240}


def imputed_tables(monkeypatch, *arguments, **options):
    """The last ten completed tables, before the one that is fitted again, and the model."""
    tables, completed_rows = [], imputer.Imputer.completed_rows

    def noting(self, filled):
        if filled.columns is not self.start.filled.columns:
            tables.append(filled.columns)
        return completed_rows(self, filled)

    monkeypatch.setattr(imputer.Imputer, "completed_rows", noting)
    model = lb.fit(*arguments, impute=True, **options)
    return tables[-11:-1], model


def test_a_trait_that_a_group_lacks_is_drawn_once_for_it(monkeypatch, few_imputations):
    data = patients().with_columns(pl.when(pl.col("g") % 4 > 0).then(pl.col("age", "sex")))
    tables, _ = imputed_tables(monkeypatch, "y ~ age + sex + dose", data, "ols", cluster="g")
    frames = [
        pl.DataFrame({"g": t["g"].codes, "age": t["age"], "sex": t["sex"].codes}) for t in tables
    ]
    assert all(len(frame.unique()) == 60 for frame in frames)
    assert pl.concat(frames)["age"].n_unique() == 45 + 15 * 10


def test_a_rare_value_that_agrees_by_chance_is_no_trait(monkeypatch, few_imputations):
    rng, g = np.random.default_rng(0), np.arange(40) // 2
    x = np.where(np.arange(40) % 8 == 3, np.nan, g == 0)
    data = {"g": g, "x": x, "y": rng.normal(size=40)}
    assert lb.fit("y ~ x", data, "ols", cluster="g", impute=True).stats["n_imputations"] == 10


def test_imputations_keep_each_columns_shape(monkeypatch, few_imputations):
    rng, n = np.random.default_rng(0), 1500
    columns = {
        "spent": (rng.random(n) < 0.3) * rng.lognormal(3, 1, n),
        "visits": 1.0 * rng.poisson(2.5, n),
        "share": rng.beta(0.7, 0.7, n),
        "size": np.abs(rng.normal(size=n)),
        "debt": -rng.gamma(1.5, 2, n),
        "score": np.clip(np.rint(rng.normal(7, 3, n)), 0, 10),
    }
    y = sum(map(stats.zscore, columns.values())) + rng.normal(0, 2, n)
    holed = {name: np.where(rng.random(n) < 0.4, np.nan, x) for name, x in columns.items()}
    tables, model = imputed_tables(monkeypatch, "y ~ .", holed | {"y": y}, "ols")
    for name, x in columns.items():
        filled = np.concatenate([table[name] for table in tables])
        assert stats.ks_2samp(filled, x).statistic < 0.045, name
        assert (filled % 1).any() == (x % 1).any() and (filled * np.sign(x.mean())).min() >= 0
    assert max(table["share"].max() for table in tables) <= 1
    assert max(table["score"].max() for table in tables) == 10
    nothing = model.predict({name: [None] for name in columns})
    close(nothing["mean", "std"].row(0), [y.mean(), y.std()], 0, 0.2)


def test_a_new_row_may_lack_an_amount_that_is_often_zero(tmp_path):
    rng, n = np.random.default_rng(0), 20_000
    z = rng.normal(size=n)
    x = (rng.random(n) < 0.3) * rng.lognormal(0.5 * z, 0.4)
    y = 3 * (x > 0) + x + z + rng.normal(0, 0.1, n)
    model = lb.fit("y ~ I(x > 0) + x + z", {"x": x, "y": y, "z": z}, "ols", impute=True)
    model.save(tmp_path / "m.json")
    new = {"x": [None, 0.0, 2.0], "z": [1.0, None, None]}
    predicted = lb.load(tmp_path / "m.json").predict(new, cuts=[2.5], labels=["none", "some"])
    assert predicted.equals(model.predict(new, cuts=[2.5], labels=["none", "some"]))
    given_two = (np.log(2) * 0.5) / (0.25 + 0.16)
    close(predicted["mean"], [1 + 0.3 * (3 + np.exp(0.58)), 0, 5 + given_two], 0, 0.05)
    close(predicted["p_some"][0], 0.3, 0, 0.01)
    loss = {"none": {"none": 0, "some": 1}, "some": {"none": 1, "some": 0}}
    worth = model.predict(new, cuts=[2.5], labels=["none", "some"], loss=loss, worth="x")
    close(worth["worth_x"], [0.3, 0, 0], 0, 0.01)


def test_a_new_row_of_a_known_group_is_filled_as_that_group(tmp_path):
    data = patients()
    model = lb.fit("y ~ age + sex + dose + smokes + (1 | g)", data, "reml", impute=True)
    model.save(tmp_path / "m.json")
    for name, most in ("age", 0.3), ("dose", 0.5), ("smokes", 0.75):
        new = data.with_columns(pl.lit(None, data[name].dtype).alias(name))
        known, unknown = model.predict(new), model.predict(new.with_columns(g=-1))
        assert known.equals(lb.load(tmp_path / "m.json").predict(new))
        errors = (known["mean"] - model.predict(data)["mean"]).std()
        assert errors < most * (unknown["mean"] - model.predict(data.drop("g"))["mean"]).std()
        assert 0.92 < data["y"].is_between(known["lower"], known["upper"]).mean() < 0.995
    new = data.with_columns(pl.when(pl.col("visit") == 0).then(pl.col("age", "dose")))
    close(*(model.means("sex", data=rows)["estimate"] for rows in (new, data)), 0, 0.05)


def test_a_model_file_keeps_no_groups_own_value(tmp_path):
    lb.fit("y ~ age + sex + (1 | g)", patients(), "reml", impute=True).save(tmp_path / "m.json")
    saved = json.loads((tmp_path / "m.json").read_text())
    (kept,) = saved["model"]["imputation"]["groups"].values()
    assert not (np.array(kept["means"]["values"]) % 0.5).any()
    assert [tilts["values"] for tilts in kept["tilts"]] == [[]]


def test_row_order_and_source_change_nothing_in_clusters(tmp_path, few_imputations):
    data = patients(20).with_columns(
        pl.when(pl.col("g") % 4 > 0).then(pl.col("age", "sex")),
        pl.when(pl.col("visit") != 2).then("dose"),
        g=pl.format("p{}", "g"),
    )
    data.sample(fraction=1, shuffle=True, seed=0).write_csv(tmp_path / "rows.csv")
    each = (
        lb.fit("e ~ age + sex + dose", table, "logistic", cluster="g", impute=True).coefficients()
        for table in (data, tmp_path / "rows.csv")
    )
    same_tables(*each)


def test_sampling_weights_weight_the_law_and_not_a_rows_likelihood(few_imputations):
    """Rows of a high x are sampled five times as often, so the sample's own law is wrong."""
    rng, n = np.random.default_rng(0), 12_000
    x = rng.normal(size=n)
    chance = np.where(x > 0, 0.5, 0.1)
    data = pl.DataFrame({"x": x, "y": x + rng.normal(size=n), "w": 1 / chance})
    data = data.filter(rng.random(n) < chance)
    options = {"weights": "w", "weight_type": "sampling", "impute": True}
    close(lb.fit("y ~ x", data, "ols", **options).predict({"x": [None]})["mean"], [0], 0, 0.08)
    # Here the weights follow the response, so that a hole's law is the population's.
    y = x + rng.normal(size=n)
    chance = np.where(y > 0, 0.5, 0.1)
    data = pl.DataFrame({"x": np.where(rng.random(n) < 0.5, np.nan, x), "y": y, "w": 1 / chance})
    model = lb.fit("y ~ x", data.filter(rng.random(n) < chance), "ols", **options)
    close(model.coefficients()["estimate"], [0, 1], 0, 0.08)
    close(model.predict({"x": [None]})["mean"], [0], 0, 0.08)


IN_CLUSTERS = {
    "cox": ("Surv(u, e) ~ a + g", "cox", {}),
    "weibull": ("Surv(u, e) ~ a + g", "weibull", {}),
    "classes": ("k ~ a + g", "logistic", {}),
    "gamma": ("v ~ a + g", "gamma", {}),
    "hurdle": ("m ~ a + g", "poisson", {"hurdle": "~ a"}),
    "precisions": ("y + v ~ a + g", "ols", {"weights": "u", "weight_type": "precision"}),
}


@pytest.mark.parametrize("case", IN_CLUSTERS)
def test_other_families_impute_in_clusters(case, monkeypatch):
    monkeypatch.setattr(imputer.Imputer.fitted, "__defaults__", (3,))
    formula, name, options = IN_CLUSTERS[case]
    data = wide_table(120)
    holed = data.with_columns(pl.when(pl.int_range(120) % 7 > 0).then(pl.col("a", "g")))
    ours, theirs = (
        lb.fit(formula, table, name, cluster="h", impute=True, **options).coefficients()
        for table in (holed, data)
    )
    assert ((ours["estimate"] - theirs["estimate"]).abs() < 2 * ours["std_error"]).all()
