"""Deviance, Gini and actual against expected, against scikit-learn and by hand."""

import numpy as np
import polars as pl
import pytest
from sklearn import metrics
from statsmodels.genmod.families import NegativeBinomial

import linbayes as lb
from tests.support import close

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.errors.DataWarning")


def policies(n, seed):
    rng = np.random.default_rng(seed)
    age, zone, years = rng.normal(size=n), rng.choice(list("abc"), n), rng.uniform(0.1, 2, n)
    claims = rng.poisson(years * np.exp(0.5 * age + 0.5 * (zone == "b")) * rng.gamma(4, 1 / 4, n))
    cost = rng.gamma(2.0 * claims, 150)
    columns = {"age": age, "zone": zone, "years": years, "claims": claims, "premium": cost / years}
    return pl.DataFrame(columns | {"size": rng.gamma(2, np.exp(age / 3)), "w": 1 + claims % 3})


DATA, NEW = policies(500, 0), policies(300, 1)
COUNTED = {"weights": "w", "weight_type": "count"}


def lorenz_gini(amounts, rates, exposure):
    """Return the Gini coefficient from the area under the curve, where equal rates are pooled."""
    codes = np.unique(np.round(np.log(rates), 8), return_inverse=True)[1]
    x, y = (np.append(0, np.bincount(codes, each).cumsum()) for each in (exposure, amounts))
    return 1 - 2 * metrics.auc(x / x[-1], y / y[-1])


@pytest.mark.parametrize(
    ("formula", "name", "options"),
    [
        ("claims ~ age + zone + offset(log(years))", "poisson", {}),
        ("claims ~ zone + offset(log(years))", "bayes-poisson", COUNTED),
        ("claims ~ age + offset(log(years))", "negbin", {}),
        ("size ~ age", "gamma", COUNTED),
        ("premium ~ age + zone", "tweedie", {"weights": "years", "weight_type": "precision"}),
    ],
)
def test_the_scores_are_those_of_peers(formula, name, options):
    model = lb.fit(formula, DATA, name, **options)
    scores, mean = model.evaluate(NEW), model.predict(NEW)["mean"].to_numpy()
    y = NEW[formula.split()[0]].to_numpy()
    weight = NEW[options["weights"]].to_numpy() if options else np.ones(len(NEW))
    years = NEW["years"].to_numpy() if "offset" in formula else np.ones(len(NEW))
    if name == "negbin":
        deviance = NegativeBinomial(alpha=1 / model.stats["theta"]).deviance(y, mean) / len(y)
    else:
        power = model.stats.get("power", 2 if name == "gamma" else 1)
        deviance = metrics.mean_tweedie_deviance(y, mean, sample_weight=weight, power=power)
    close(scores["deviance"], deviance, 1e-8)
    close(scores["gini"], lorenz_gini(weight * y, mean / years, weight * years), 1e-8)
    close(scores["actual_to_expected"], weight @ y / (weight @ mean))
    bands = pl.DataFrame(scores["lift"])
    close(bands[:, :3].sum().row(0), [weight @ years, weight @ y, weight @ mean])
    assert (bands["expected"] / bands["exposure"]).is_sorted()
    assert len(bands) == (10 if "age" in formula else 3)
    assert "Gini" in scores._repr_html_()


def test_validation_finds_no_order_where_there_is_none():
    model = lb.fit("claims ~ offset(log(years))", DATA, "poisson")
    for options in {}, {"folds": 5}, {"folds": 200}:
        scores = model.validate(DATA, **options)
        close(scores["gini"], 0, 0, 1e-12)
        assert scores["deviance"] > model.evaluate(DATA)["deviance"]


def test_validation_gives_the_deviance_of_refits_and_nearly_the_gini_of_the_fit():
    data, formula = DATA.with_columns(half=pl.int_range(500) % 2), "claims ~ age + zone"
    model, (a, b) = lb.fit(formula, data, "poisson"), data.partition_by("half")
    apart = [lb.fit(formula, p, "poisson").evaluate(q)["deviance"] for p, q in ((a, b), (b, a))]
    close(model.validate(data, by="half")["deviance"], np.mean(apart))
    close(model.validate(data)["gini"], model.evaluate(data)["gini"], 0.15)


def test_leaving_one_out_ranks_the_ranges_of_a_number_too():
    assert lb.fit("claims ~ age", DATA, "poisson").validate(DATA, cuts=[0])["auc"] > 0.55


def test_only_counts_and_amounts_have_them_and_a_hurdle_has_no_deviance():
    assert "gini" not in lb.fit("age ~ zone", DATA).evaluate(NEW)
    hurdle = lb.fit("premium ~ age", DATA, "gamma", hurdle="~ age").evaluate(NEW)
    logged = lb.fit("log(size) ~ age", DATA).evaluate(NEW, units="original")
    for scores in hurdle, logged:
        assert scores["deviance"] is None and scores["gini"] > 0.1
