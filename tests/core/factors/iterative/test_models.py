"""Whole models with crossed groupings: the same answers as by elimination, and at any size."""

from dataclasses import replace

import dask.dataframe as dd
import numpy as np
import polars as pl
import pytest

import linbayes as lb
from linbayes.core.factors.iterative import kind
from linbayes.core.inference.leave_one_out import left_out
from linbayes.core.latent.strategy import forced
from tests.support import close


def table(n=1600, n_users=160, n_items=120, seed=0):
    rng = np.random.default_rng(seed)
    user, item = rng.integers(n_users, size=n), rng.integers(n_items, size=n)
    x, z = rng.normal(size=(2, n))
    effects = rng.normal(0, 0.7, n_users), rng.normal(0, 0.5, n_items)
    eta = 0.5 * x + effects[0][user] + effects[1][item]
    life, watched = rng.exponential(size=n) * np.exp(-eta), rng.exponential(3, n)
    columns = {
        "user": np.char.add("u", user.astype(str)),
        "item": np.char.add("i", item.astype(str)),
        "shelf": np.char.add("s", (item // 4).astype(str)),
        "x": x,
        "z": z,
        "holes": np.where(rng.random(n) < 0.1, np.nan, x),
        "eta": eta,
        "y": eta + rng.normal(size=n),
        "flag": (rng.logistic(size=n) < eta).astype(int),
        "count": rng.poisson(np.exp(1 + eta)) * (rng.random(n) > 0.2),
        "amount": rng.gamma(3, np.exp(eta) / 3),
        "rating": np.searchsorted([-1.0, 0.0, 1.0], eta + rng.logistic(size=n)),
        "choice": np.argmax(rng.gumbel(size=(n, 3)) + np.outer(eta, [1, 0, -1]), axis=1),
        "time": np.minimum(life, watched),
        "event": (life < watched).astype(int),
    }
    return pl.DataFrame(columns)


CROSSED = "x + (1 | user) + (1 | item)"
MODELS = {
    "gaussian": (f"y ~ {CROSSED}", "bayes-linear", {}),
    "slopes": (
        "y ~ x + (1 | user) + (1 + x | item) + (1 | shelf)",
        "reml",
        {"errors": "classical"},
    ),
    "noise": (f"y ~ {CROSSED}", "reml", {"noise": "~ z"}),
    "imputed": ("y ~ holes + (1 | user) + (1 | item)", "bayes-linear", {"impute": True}),
    "binary": (f"flag ~ {CROSSED}", "bayes-logistic", {}),
    "classical": (f"amount ~ {CROSSED}", "gamma", {}),
    "zeros": (f"count ~ {CROSSED}", "bayes-poisson", {"zeros": "~ z"}),
    "ordinal": (f"rating ~ {CROSSED}", "bayes-ordinal", {}),
    "classes": (f"choice ~ {CROSSED}", "bayes-logistic", {}),
    "hazard": (f"Surv(time, event) ~ {CROSSED}", "bayes-hazard", {}),
}


def factor_of(model):
    return model._state.fit.strategy.factor


def assert_agree(found, exact, most=0.05):
    """Estimates are within `most` sds, and the widths of their intervals within 5%."""
    widths = (exact["upper"] - exact["lower"]).to_numpy()
    name = "estimate" if "estimate" in exact.columns else "median"
    name = name if name in exact.columns else "mean"
    assert (np.abs((found[name] - exact[name]).to_numpy()) <= most * widths / 3.92).all()
    np.testing.assert_allclose(found["upper"] - found["lower"], widths, rtol=0.05)


@pytest.mark.parametrize("case", MODELS)
def test_every_family_gives_the_answers_of_the_exact_factor(case, tmp_path):
    (formula, name, options), data = MODELS[case], table()
    models = []
    for factor in "elimination", "iterative":
        # The same few nodes for both, so that only the factor differs.
        with forced(factor=factor, most_nodes=1.0, cheap_factors=False):
            models.append(lb.fit(formula, data, name, **options))
    exact, found = models
    assert factor_of(found) == "iterative"
    for question in "coefficients", "scales", "groups":
        assert_agree(getattr(found, question)(), getattr(exact, question)())
    new_pairs = data.head(30).with_columns(data.tail(30)["item", "shelf"])
    rows = pl.concat([data.head(30), new_pairs, new_pairs.with_columns(user=pl.lit("new"))])
    found.save(tmp_path / "model.json")
    with pytest.warns(lb.DataWarning, match="new level"):
        tables = [model.predict(rows) for model in (exact, found, lb.load(tmp_path / "model.json"))]
    # Their limits are whole numbers for counts, and so may differ by one.
    numbers = pl.selectors.float() - pl.selectors.by_name("lower", "upper", require_all=False)
    expected, predicted, loaded = (
        table.select(numbers).fill_null(0).to_numpy() for table in tables
    )
    assert (
        np.abs(predicted - expected) < 0.02 * expected.std(axis=0) + 0.02 * np.abs(expected)
    ).all()
    close(loaded, predicted, 1e-9)


@pytest.mark.parametrize("n_items", [20, 120], ids=["drawn by a root", "drawn whole"])
def test_questions_about_levels_agree_with_the_exact_factor(n_items, monkeypatch):
    monkeypatch.setattr("linbayes.core.factors.iterative.gaussians._FEW_EFFECTS", 50)
    monkeypatch.setattr("linbayes.core.factors.kept_levels.MOST_DRAWN_CELLS", 2**18)
    data, answers = table(), []
    items = pl.DataFrame({"item": [f"i{item}" for item in range(n_items)], "x": 0.0})
    for factor in "elimination", "iterative":
        with forced(factor=factor, most_nodes=1.0):
            model = lb.fit(f"y ~ {CROSSED}", data)
        means = model.means("item", data, at=["i1", "i2"])
        answers.append((means, model.effects("x", data), model.best(items).sort("item")))
    for found, exact in zip(answers[1], answers[0], strict=True):
        assert_agree(found, exact)
    np.testing.assert_allclose(answers[1][2]["p_best"], answers[0][2]["p_best"], atol=0.015)


@pytest.fixture(scope="module")
def large():
    data = table(60_000, 8000, 7000)
    return data, lb.fit(f"y ~ {CROSSED}", data)


def test_groupings_past_the_dense_limit_recover_the_truth(large):
    data, model = large
    assert factor_of(model) == "iterative"
    assert "conjugate gradients" in str(model.summary())
    for truth, row in zip((0.7, 0.5), model.scales().iter_rows(named=True), strict=False):
        assert abs(row["estimate"] - truth) < (row["upper"] - row["lower"]) * 0.75
    predicted = model.predict(data)
    covered = (predicted["mean_lower"] < data["eta"]) & (data["eta"] < predicted["mean_upper"])
    assert 0.94 < covered.mean() < 0.96


@pytest.mark.parametrize("how", ["shuffled", "dask", "updated"])
def test_the_source_and_order_of_the_rows_change_nothing(how, large):
    data, model = large
    formula = f"y ~ {CROSSED}"
    if how == "updated":
        other = lb.fit(formula, data.head(40_000)).update(data.tail(20_000))
    elif how == "dask":
        other = lb.fit(formula, dd.from_pandas(data.to_pandas(), npartitions=3))
    else:
        other = lb.fit(formula, data.sample(fraction=1.0, shuffle=True, seed=0))
    # An update numbers its new levels last, so they meet other probes. That is 0.01 sd.
    tolerance = 3e-3 if how == "updated" else 1e-6
    for found, expected in (other.scales(), model.scales()), (other.groups(), model.groups()):
        found = found if isinstance(found, pl.DataFrame) else pl.from_pandas(found)
        np.testing.assert_allclose(
            found["lower", "upper"], expected["lower", "upper"], atol=tolerance
        )


@pytest.mark.parametrize("beside", ["", " + (1 + z | shelf)", " + (1 | shelf) + C(event)"])
def test_an_update_that_brings_many_levels_changes_the_factor(beside):
    data, formula = table(20_000, 3000, 1600), f"y ~ {CROSSED}{beside}"
    is_early = pl.col("item").str.len_chars() <= 3
    first = lb.fit(formula, data.filter(is_early), "reml")
    updated, refitted = first.update(data.filter(~is_early)), lb.fit(formula, data, "reml")
    assert (factor_of(first), factor_of(updated)) == ("elimination", "iterative")
    close(updated.coefficients()["estimate"], refitted.coefficients()["estimate"], 2e-3)
    assert_agree(updated.predict(data.head(50)), refitted.predict(data.head(50)))


def test_leaving_out_a_row_that_all_but_fixes_its_levels_takes_a_refit():
    data = table(1500, 500, 300).with_columns(y=pl.col("eta") + 0.03 * pl.col("z"))
    with forced(factor="iterative"):
        model = lb.fit(f"y ~ {CROSSED}", data, "reml")
    state = model._state
    (chunk,) = state.table(data).chunks(state.design.predictors)
    rows = replace(state.design.encode(chunk), y=data["y"].to_numpy()[:, None])
    result = left_out(state.fit, rows)
    assert 0 < result.unsafe.sum() == (result.leverage > 0.9).sum()


def test_large_counts_in_thin_levels_agree_with_the_exact_factor():
    """Each row all but fixes its own η, so an estimate of its variance can leave it no cavity."""
    data = table(1500, 560, 410)
    data = data.with_columns(
        y=np.random.default_rng(0).poisson(np.exp(3 + 2 * data["eta"].to_numpy()))
    )
    models = []
    for factor in "elimination", "iterative":
        with forced(factor=factor, most_nodes=1.0, cheap_factors=False, holds_sites=True):
            models.append(lb.fit(f"y ~ {CROSSED}", data, "bayes-poisson", errors="classical"))
    assert_agree(models[1].scales(), models[0].scales())
    assert_agree(models[1].groups(), models[0].groups(), most=0.1)  # as the manual says of these


def test_a_check_of_many_effects_says_that_it_cannot_judge():
    data = table(4000, 1500, 1100)
    verdict = str(
        lb.fit(f"count ~ {CROSSED}", data, "bayes-poisson").check(data, draws=400, seed=0)
    )
    assert "can't judge this fit: over 2," in verdict


def test_the_quicker_factor_is_chosen():
    sizes = {"elimination": (4000, 2000, 900), "iterative": (20_000, 3000, 1500)}
    for factor, size in sizes.items():
        assert factor_of(lb.fit(f"y ~ {CROSSED}", table(*size), "reml")) == factor
    # With many plain columns, each iterative factor would take a solve for each.
    data = table(10_000, 3000, 1100).with_columns(day=np.arange(10_000) % 150)
    assert factor_of(lb.fit(f"y ~ C(day) + {CROSSED}", data, "reml")) == "elimination"


def test_too_many_effects_are_refused_with_the_limit(monkeypatch):
    monkeypatch.setattr(kind, "MOST_CROSSED_EFFECTS", 10_000)
    with pytest.raises(lb.InputError, match=r"have 14,9\d\d effects, and the limit is 10,000"):
        lb.fit(f"count ~ {CROSSED}", table(60_000, 8000, 7000), "bayes-poisson")
