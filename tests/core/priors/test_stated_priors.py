"""Priors on whole terms, posteriors as priors, priors alone, and logistic boundaries."""

import numpy as np
import polars as pl
import pytest
from scipy import stats
from scipy.special import expit, logit

import linbayes as lb
from tests.support import (
    WITH_SCALES,
    close,
    formula_for,
    same_models,
    same_tables,
    table,
)

DATA = table()
BAYESIAN = [name for name in WITH_SCALES if name != "reml"]
pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")


@pytest.mark.parametrize("model", BAYESIAN)
def test_a_whole_term_stands_for_each_of_its_coefficients(model):
    short = {"g": (0.2, 0.1), "g[T.south]": (-1, 2), "poly(a,2)": (0, 0.3)}
    long = {"g[T.north]": (0.2, 0.1), "g[T.south]": (-1, 2)} | {
        f"poly(a, 2)[{at}]": (0, 0.3) for at in (1, 2)
    }
    one, other = (
        lb.fit(formula_for(model, "poly(a, 2) + g"), DATA, model, prior=lb.Prior(p))
        for p in (short, long)
    )
    same_models(one, other, DATA, 1e-7)
    with pytest.raises(lb.InputError, match="learns its own scale"):
        lb.fit(formula_for(model, "s(a)"), DATA, model, prior=lb.Prior({"s(a)": (0, 1)}))


@pytest.mark.parametrize("model", BAYESIAN)
def test_a_posterior_is_the_next_prior(model):
    formula, data = formula_for(model), table(600)
    options = {"prior": lb.Prior(dict.fromkeys("abg", (0, 3)))} | (
        {"sigma": 1} if model == "bayes-linear" else {}
    )
    whole = lb.fit(formula, data, model, **options).coefficients()
    prior = lb.fit(formula, data[:300], model, **options).posterior
    found = lb.fit(formula, data[300:], model, **options | {"prior": prior}).coefficients()
    slack = 1e-9 if model == "bayes-linear" else 0.25
    close((found["estimate"] - whole["estimate"]) / whole["std_error"], np.zeros(5), 0, slack)
    close(found["std_error"], whole["std_error"], slack / 4)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ a + (1 | h)", {}, "learned"),
        ("y ~ a", {"prior": "shrink"}, "learned"),
        ("k ~ a", {}, "two classes"),
        ("y ~ a", {"model": "ols"}, "Bayesian"),
    ],
)
def test_some_posteriors_are_no_prior(formula, options, message):
    model = lb.fit(formula, DATA, **options)
    assert not hasattr(model, "posterior")
    with pytest.raises(lb.InputError, match=message):
        _ = model.posterior


PRIOR = lb.Prior({"Intercept": (1, 0.5), "a": (0.5, 0.3)})


@pytest.mark.parametrize("model", BAYESIAN)
@pytest.mark.parametrize("data", [None, DATA.clear()])
def test_a_prior_alone_predicts_and_then_learns(model, data, tmp_path):
    formula = "I(b > 0) ~ a" if model == "bayes-logistic" else formula_for(model, "a")
    lb.fit(formula, data, model, prior=PRIOR).save(tmp_path / "m.json")
    found = lb.load(tmp_path / "m.json")
    assert "prior alone" in found.summary() and found.stats["n_rows"] == 0
    table = found.coefficients()
    link = logit if "odds_ratio" in table else np.log if "ratio" in table else np.array
    ends = found.predict({"a": [2]}, level=0.9)[:, -2:].to_numpy()[0]
    close(link(ends), stats.norm(2, np.hypot(0.5, 0.6)).interval(0.9), 1e-7)
    close(found.sample(20_000, 0)["a"].std(), 0.3, 0.02)
    same_models(found.update(DATA), lb.fit(formula, DATA, model, prior=PRIOR), DATA)


def test_a_prior_alone_needs_every_term_and_level():
    known = lb.fit("y ~ a", None, prior=PRIOR, sigma=2).predict({"a": [0]})
    close(known["std"], [np.hypot(2, 0.5)])
    assert lb.fit("y ~ a", None, prior=PRIOR).predict({"a": [0]})["lower"][0] is None
    conjugate = lb.fit("y ~ a", None, prior=lb.NormalInverseGamma([1, 2], 4, 3, 6)).predict(
        {"a": [1]}
    )
    close(conjugate["lower", "upper"].row(0), stats.t(6, 3, np.sqrt(2 * 1.5)).interval(0.95))
    declared = pl.DataFrame(schema={"y": float, "g": pl.Enum(["u", "v"])})
    prior = lb.Prior({"Intercept": (0, 1), "g": (3, 1)})
    close(
        lb.fit("y ~ g", declared, prior=prior, sigma=1).predict({"g": ["u", "v"]})["mean"], [0, 3]
    )
    for formula, data, message in [
        ("y ~ a + b", None, "lacks b"),
        ("y ~ scale(a)", None, "learned from rows"),
        ("y ~ g", DATA.clear(), "levels of g are unknown"),
    ]:
        with pytest.raises(lb.InputError, match=message):
            lb.fit(formula, data, prior=PRIOR)


@pytest.mark.parametrize("model", ["logistic", "bayes-logistic"])
@pytest.mark.parametrize("classes", "ck")
def test_a_logistic_boundary_is_where_classes_tie(model, classes):
    found = lb.fit(
        f"{classes} ~ a + b", DATA, model, **{"predictive": "plugin"} if model != "logistic" else {}
    )
    first, second = found.classes[-2:]
    boundary, p = found.boundary(first, second), found.predict(DATA)
    assert boundary.kind == "line"
    close(boundary(DATA["a", "b"]), (p[f"p_{first}"] / p[f"p_{second}"]).log(), 1e-8)
    close(boundary(boundary.x0), [0], 0, 1e-12)


def test_a_loss_moves_a_logistic_boundary():
    model, loss = lb.fit("c ~ a", DATA, "logistic"), {"no": {0: 0, 1: 1}, "yes": {0: 4, 1: 0}}
    close(model.predict({"a": model.boundary(loss=loss).roots})["p_yes"], [0.2])


@pytest.mark.parametrize("terms", ["a", "a + (1 | h)"])
def test_other_class_priors_move_an_interval(terms):
    model = lb.fit(f"c ~ {terms}", DATA)
    plain, moved = (model.predict(DATA, level=0.9, priors=p) for p in (None, [0.9, 0.1]))
    shift = logit(0.1) - logit((DATA["c"] == "yes").mean())
    close(moved["upper_yes"], expit(logit(plain["upper_yes"].to_numpy()) + shift))
    three = lb.fit("k ~ a", DATA)
    shares = [(DATA["k"] == name).mean() for name in "pqr"]
    same_tables(three.predict(DATA, level=0.9, priors=shares), three.predict(DATA, level=0.9))


@pytest.mark.parametrize("named", ["polyps", "Intercept"])
@pytest.mark.parametrize("response", ["y", "c"])
def test_a_prior_leaves_powers_centred(named, response):
    data = DATA.with_columns(year=2000 + 8 * pl.col("a"), polyps="b")
    # A raw intercept, at the year 0, is pinned only by a prior that is as vague as this.
    prior = lb.Prior({named: (0, 1e22 if named == "Intercept" else 1e3)})
    found = lb.fit(f"{response} ~ poly(year, 6) + polyps", data, prior=prior).predict(data)
    expected = lb.fit(f"{response} ~ poly(a, 6) + b", data, prior=lb.Prior({"b": (0, 1e3)}))
    same_tables(found, expected.predict(data), 1e-8 if named == "polyps" else 0.01)
