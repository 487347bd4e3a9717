"""A category of many levels is taken by number. The answers are those of a column for each."""

import re
import tracemalloc

import numpy as np
import polars as pl
import pytest

import linbayes as lb
from linbayes.core.methods.registry import MODELS
from tests.support import HAZARDS, close, same_tables

TERMS = "a + site + h + poly(b, 2)"


def rows(n=6000, levels=520, seed=0):
    rng = np.random.default_rng(seed)
    site = rng.permutation(np.append(np.arange(levels), rng.integers(levels, size=n - levels)))
    (a, b), h = rng.normal(size=(2, n)), rng.integers(3, size=n)
    score = 0.5 * a - 0.2 * b**2 + 0.3 * h + rng.normal(0, 0.6, levels)[site]
    return pl.DataFrame(
        {
            "a": 1e4 + a,
            "b": b,
            "h": np.char.add("h", h.astype(str)),
            "site": np.char.add("s", site.astype(str)),
            "w": rng.integers(1, 4, n),
            "y": 50 + score + rng.normal(size=n),
            "z": rng.normal(size=n),
            "event": score > rng.logistic(size=n),
            "count": rng.poisson(np.exp(score + 1.5)),
            "cost": rng.gamma(4, np.exp(score)),
        }
    )


@pytest.fixture
def both(monkeypatch):
    def fit(formula, data, model, **options):
        found = lb.fit(formula, data, model, **options)
        assert found._state.layout.large
        with monkeypatch.context() as patched:
            patched.setattr("linbayes.formula.terms.coding._LARGE", 10**6)
            return found, lb.fit(formula, data, model, **options)

    return fit


def assert_same(found, expected, data, tolerance=1e-7):
    same_tables(found.coefficients(), expected.coefficients(), tolerance)
    same_tables(found.predict(data[:40]), expected.predict(data[:40]), tolerance)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("ols", {"loo": True}),
        ("ols", {"weights": "w", "weight_type": "precision"}),
        ("ols", {"cluster": "site"}),
        ("ols", {"errors": "robust", "weights": "w", "weight_type": "count"}),
        ("bayes-linear", {"weights": "w", "weight_type": "count", "loo": True}),
        ("bayes-linear", {"weights": "w", "weight_type": "precision"}),
        ("bayes-linear", {"sigma": 1.5}),
    ],
)
def test_a_gaussian_response_gives_the_dense_answer(model, options, both):
    data = rows()
    found, expected = both(f"y ~ {TERMS}", data, model, **options)
    assert found._state.fit.levels
    assert_same(found, expected, data, 1e-6)
    assert found.stats.keys() == expected.stats.keys()
    close(*(np.array(list(m.stats.values()), float) for m in (found, expected)), 1e-7)
    same_tables(found.effects("h", data), expected.effects("h", data), 1e-6)
    ours, theirs = (m.covariance().drop("term").to_numpy() for m in (found, expected))
    close(ours, theirs, 1e-6, 1e-9)


@pytest.mark.parametrize("model", ["ols", "bayes-linear"])
def test_updates_several_responses_and_files(model, both, tmp_path):
    data, more = rows(), rows(700, seed=1)[:300]
    found, expected = both("y + z ~ site + a", data, model)
    found.save(tmp_path / "m.json")
    assert (tmp_path / "m.json").stat().st_size < 2e6
    assert_same(lb.load(tmp_path / "m.json").update(more), expected.update(more), data, 1e-6)


@pytest.mark.filterwarnings("ignore::linbayes.errors.RankWarning")
@pytest.mark.parametrize("formula", ["y ~ site + a + size", "I(2 * a) ~ site + a", "y ~ site"])
def test_dependent_columns_exact_fits_and_no_other_term(formula, both):
    data = rows().with_columns(size=pl.col("site").str.slice(1).cast(float) / 7 + 1e3)
    assert_same(*both(formula, data, "ols"), data, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "response"),
    [("logistic", "event"), ("poisson", "count"), ("gamma", "cost"), ("student", "y")],
)
def test_other_families_give_the_dense_answer(model, response, both, tmp_path):
    data = rows(12_000)
    found, expected = both(f"{response} ~ {TERMS}", data, f"bayes-{model}", method="laplace")
    found.save(tmp_path / "m.json")
    found = lb.load(tmp_path / "m.json")
    ours, theirs = found.coefficients(), expected.coefficients()
    close((ours["estimate"] - theirs["estimate"]) / theirs["std_error"], 0, 0, 0.005)
    close(ours["std_error"], theirs["std_error"], 0.005)
    close(found.stats["log_evidence"], expected.stats["log_evidence"], 0, 0.02)
    same_tables(found.predict(data[:40], level=0.9), expected.predict(data[:40], level=0.9), 0.005)
    draws = found.sample(4000, seed=0)
    close(draws.select(ours["term"].to_list()).std().row(0), ours["std_error"], 0.06)
    assert all(draws[name].n_unique() > 1000 for name in draws.columns[-2:])
    assert str(found.summary())


@pytest.mark.slow
@pytest.mark.parametrize(("model", "response"), [("logistic", "event"), ("poisson", "count")])
def test_other_families_update_as_the_dense_model_does(model, response, both, tmp_path):
    data = rows(12_000)
    found, expected = both(
        f"{response} ~ a + site + h + b + I(b**2)", data, f"bayes-{model}", method="laplace"
    )
    found.save(tmp_path / "m.json")
    # An update refuses the same rows, and rows whose sites have other effects.
    more = data[:700].with_columns(pl.col("a") + 1e-3)
    ours, theirs = (m.update(more).coefficients() for m in (lb.load(tmp_path / "m.json"), expected))
    close((ours["estimate"] - theirs["estimate"]) / theirs["std_error"], 0, 0, 0.005)


@pytest.mark.parametrize(("model", "response"), [("logistic", "event"), ("poisson", "count")])
def test_the_check_samples_the_same_evidence(model, response):
    data = rows(20_000).with_columns(w=20)
    found = lb.fit(
        f"{response} ~ a + site", data, f"bayes-{model}", weights="w", weight_type="count"
    )
    close(found.check(data, draws=400, seed=0).log_evidence, found.stats["log_evidence"], 0, 5)
    with pytest.raises(lb.InputError, match="same rows"):
        found.check(data[1:])


@pytest.mark.parametrize("model", ["ols", "bayes-linear", "bayes-logistic"])
def test_no_square_of_the_levels_is_made(model):
    data = rows(60_000, 15_000)
    tracemalloc.start()
    found = lb.fit(f"{'event' if 'logistic' in model else 'y'} ~ a + site", data, model)
    assert found.coefficients()["std_error"].is_finite().all()
    found.predict(data, level=0.9)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 15_000**2 * 8 / 10


@pytest.mark.filterwarnings("ignore::linbayes.errors.DataWarning")
@pytest.mark.parametrize("model", MODELS)
def test_crossed_categories_on_few_rows_are_small_or_refused_by_name(model):
    rng = np.random.default_rng(0)
    a, b = (rng.permutation(np.arange(300) % 95).astype(str) for _ in "ab")
    y = rng.integers(2, size=300) if MODELS[model].classifies else rng.integers(1, 20, 300)
    formula = "Surv(y, y > 0) ~ a * b" if model in HAZARDS else "y ~ a * b"
    tracemalloc.start()
    try:
        assert lb.fit(formula, {"a": a, "b": b, "y": y}, model).coefficients().height > 9000
    except lb.InputError as error:
        assert re.search(r"limit is 288 MB.* from a:b \(8,836\).* \(1 \| a:b\)", str(error))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4e8
