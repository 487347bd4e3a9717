"""Decisions about a number, against SciPy's laws and brute force over draws."""

import io
import json

import numpy as np
import polars as pl
import pytest
from scipy import stats

import linbayes as lb
from tests.references import RESPONSES
from tests.support import REGRESSIONS, close, formula_for, run, same_tables, table

DATA = table()
STOCK = lb.UnitLoss(under=5, over=1)
RANGES = {"cuts": [2, 6], "labels": ["low", "ok", "high"]}
SORTING = {
    "low": {"ship": 9, "scrap": 1},
    "ok": {"ship": 0, "scrap": 1},
    "high": {"ship": 3, "scrap": 1},
}
pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")


def new_rows(model, row, n=400_000):
    """Draws of a response, from the posterior's draws and NumPy's own laws."""
    rng, found = np.random.default_rng(1), model.sample(n, 0)
    mean = model.sample(n, 0, data=row)["mean"].to_numpy()
    if "theta" in found:
        return rng.poisson(mean * rng.gamma(found["theta"], 1 / found["theta"]))
    if "shape" in found:
        return mean * rng.gamma(found["shape"], 1 / found["shape"])
    if "precision" in found:
        return rng.beta(
            mean * found["precision"].to_numpy(), (1 - mean) * found["precision"].to_numpy()
        )
    if "sigma" not in found:
        return rng.poisson(mean)
    noise = rng.standard_t(4, n) if model.kind == "bayes-student" else rng.normal(size=n)
    return mean + found["sigma"].to_numpy() * noise


def agrees_with_draws(found, y, rtol=0.015):
    def cost(amount):
        return np.mean(np.where(y > amount, 5 * (y - amount), amount - y))

    close(found["risk"], [cost(found["action"][0])], rtol)
    assert cost(found["action"][0]) < 1.001 * cost(np.quantile(y, 5 / 6, method="inverted_cdf"))
    close(
        found["p_low", "p_ok", "p_high"].row(0),
        np.bincount(np.searchsorted([2, 6], y), minlength=3) / len(y),
        0,
        0.004,
    )
    assert np.mean(y < found["q_0.1"][0]) - 0.003 < 0.1 < np.mean(y <= found["q_0.1"][0]) + 0.003


@pytest.mark.parametrize("model", [name for name in REGRESSIONS if name.startswith("bayes")])
@pytest.mark.parametrize("terms", ["a + b", "a + (1 | h)"])
def test_actions_and_risks_against_draws(model, terms):
    found, row = (
        lb.fit(formula_for(model, terms), DATA[:80], model),
        {"a": [1.0], "b": [0.0], "h": ["new"]},
    )
    agrees_with_draws(
        found.predict(row, loss=STOCK, quantiles=[0.1], **RANGES), new_rows(found, row)
    )


@pytest.mark.parametrize("model", ["ols", "reml"])
def test_a_t_law_exactly(model):
    fitted = lb.fit("y ~ a", DATA[:8], model)
    found = fitted.predict(DATA[9], loss=STOCK, quantiles=[1e-9, 0.9], cuts=[0, 1e4]).row(
        0, named=True
    )
    law = stats.t(6, found["mean"], (found["upper"] - found["mean"]) / stats.t.ppf(0.975, 6))
    rtol = 1e-8 if model == "ols" else 2e-3
    close([found["q_1e-09"], found["q_0.9"], found["action"]], law.ppf([1e-9, 0.9, 5 / 6]), rtol)
    close([found["p_to_0"], found["p_above_10000"]], [law.cdf(0), law.sf(1e4)], rtol)
    a = found["action"]
    close(
        found["risk"],
        law.expect(lambda y: a - y, ub=a) + 5 * law.expect(lambda y: y - a, lb=a),
        max(rtol, 1e-7),
    )


@pytest.mark.parametrize(("response", "shift"), [("log(v)", 0), ("log(v + 1)", 1)])
def test_original_units_against_draws(response, shift):
    model, row = lb.fit(f"{response} ~ a + b", DATA), {"a": [1.0], "b": [0.0]}
    found = model.predict(row, loss=STOCK, quantiles=[0.1], units="original", **RANGES)
    agrees_with_draws(found, y := np.exp(new_rows(model, row)) - shift)
    close(found["mean", "std"].row(0), [y.mean(), y.std()], 0.01)
    sigma = model.sample(100_000, 0)["sigma"].to_numpy()
    means = np.exp(model.sample(100_000, 0, data=row)["mean"].to_numpy() + sigma**2 / 2) - shift
    close(found["mean_lower", "mean_upper"].row(0), np.quantile(means, [0.025, 0.975]), 0.005)
    logs, plain = model.evaluate(DATA), model.evaluate(DATA, units="original")
    close(plain["log_score"], logs["log_score"] - (DATA["v"] + shift).log().mean())
    assert plain["coverage"] == logs["coverage"] and "on the log scale" in model.summary()
    assert "log scale" in lb.plot.curve(model, DATA).get_ylabel()


def test_stock_for_simulated_demand_costs_what_the_best_would():
    rng = np.random.default_rng(0)
    x = rng.normal(size=22_000)
    rows = pl.DataFrame({"x": x, "y": RESPONSES["negbin"](2 + x / 2, rng)})
    model, new = lb.fit("y ~ x", rows[:2000], "bayes-negbin"), rows[2000:]
    gap = new["y"].to_numpy() - stats.nbinom.ppf(5 / 6, 3, 3 / (3 + np.exp(2 + x[2000:] / 2)))
    scores = model.evaluate(new, STOCK)
    close(scores["loss"], np.mean(np.maximum(5 * gap, -gap)), 0.02)
    close(scores["risk"], scores["loss"], 0.05)
    assert scores["loss_at_mean"] > 1.15 * scores["loss"]


def test_a_loss_over_ranges_and_a_cut_on_a_count():
    model = lb.fit("m ~ a + b", DATA, "poisson")
    found = model.predict(DATA, loss=SORTING, **RANGES)
    close(found["risk"], np.minimum(9 * found["p_low"] + 3 * found["p_high"], 1))
    same_tables(model.predict(DATA, loss=SORTING, **RANGES | {"cuts": [2.5, 6.9]}), found)
    truth = np.array(RANGES["labels"])[np.searchsorted([2, 6], DATA["m"])]
    costs = [SORTING[true][action] for true, action in zip(truth, found["action"], strict=True)]
    close(model.evaluate(DATA, SORTING, **RANGES)["loss"], np.mean(costs))
    assert model.predict(DATA, cuts=[-1])["p_to_-1"].max() == 0


def test_costs_may_be_arithmetic_of_columns():
    data = DATA.with_columns(
        price=pl.when(pl.int_range(150) > 0).then(pl.col("v") + 3), margin=pl.col("v") + 1
    )
    model, classes = lb.fit("y ~ a", DATA), lb.fit("c ~ a", DATA)
    found = model.predict(data, loss=lb.UnitLoss("price - 2", '1 + (g == "east")'))
    assert found["action"][0] is None and found["mean"][0] is not None
    row = data.row(77, named=True)
    same_tables(
        found[77],
        model.predict(data[77], loss=lb.UnitLoss(row["margin"], 1 + (row["g"] == "east"))),
    )
    one, other = ({"no": {0: 0, 1: 2}, "yes": {0: cost, 1: 0}} for cost in ("price - 2", "margin"))
    same_tables(classes.predict(data[1:], loss=one), classes.predict(data[1:], loss=other))
    ax = lb.plot.thresholds(classes, data[1:], one)
    close(ax.lines[1].get_ydata()[0], classes.evaluate(data[1:], one)["loss"])
    close(ax.lines[0].get_ydata()[0], 2 * (data["c"][1:] == "no").mean())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cuts": [3, 1]}, "must rise"),
        ({"cuts": [1, 3], "labels": ["a", "b"]}, "3 ranges"),
        ({"cuts": [1], "labels": ["a", "a"]}, "different names"),
        ({"labels": ["a"]}, "no cuts"),
        ({"cuts": [1, 3], "loss": SORTING}, 'names "low"'),
        ({"loss": SORTING}, "UnitLoss"),
        ({"quantiles": [10, 90]}, "between 0 and 1"),
        ({"units": "original"}, r"log\(y\)"),
        ({"loss": lb.UnitLoss("a", 1)}, "above zero, but a is .* in row 2"),
        ({"loss": lb.UnitLoss("__import__('os')", 1)}, "nor arithmetic"),
        ({"loss": lb.UnitLoss("scale(a)", 1)}, "own values"),
    ],
)
def test_a_bad_request_is_named(options, message):
    with pytest.raises(lb.InputError, match=message):
        lb.fit("y ~ a", DATA).predict(DATA, **options)


def test_a_model_or_cost_that_cannot_decide():
    with pytest.raises(lb.InputError, match="under must be a number above zero"):
        lb.UnitLoss(-1, 1)
    for formula, model, message in [
        ("y ~ a", "lasso", "has none"),
        ("c ~ a", "auto", "classifier"),
    ]:
        with pytest.raises(lb.InputError, match=message):
            lb.fit(formula, DATA, model).predict(DATA, loss=STOCK)


def test_from_the_command_line(tmp_path):
    DATA.write_csv(data := tmp_path / "rows.csv")
    (model := lb.fit("log(v) ~ a", DATA)).save(saved := tmp_path / "m.json")
    flags = ["--under", 5, "--over", 1, "--units", "original"]
    shown = run(
        "predict",
        saved,
        data,
        *flags,
        "--quantiles",
        "0.1,0.9",
        "--cuts",
        "2,6",
        "--labels",
        "low,ok,high",
    )
    expected = model.predict(DATA, loss=STOCK, quantiles=[0.1, 0.9], units="original", **RANGES)
    same_tables(pl.read_csv(io.StringIO(shown.stdout)), expected)
    assert "Least-risk amount" in run("evaluate", saved, data, *flags).stdout
    scores = json.loads(
        run("validate", saved, data, "--folds", 5, "--by", "h", "--json", *flags).stdout
    )
    close(
        scores["loss"], model.validate(DATA, folds=5, by="h", loss=STOCK, units="original")["loss"]
    )
    assert "Try: " in run("diagnose", saved, data).stdout
    assert "together" in run("predict", saved, data, "--under", 5, status=2).stderr


def test_results_show_in_a_notebook():
    data = DATA.with_columns(pl.col("c").replace("yes", "<i>"))
    model, loss = (
        lb.fit("c ~ a", data, "logistic"),
        lb.Loss({"no": {"<b>": 0, 1: 1}, "<i>": {"<b>": "v", 1: 0}}),
    )
    for shown in (loss, model.boundary(), model.evaluate(data, loss), model.validate(data)):
        page = shown._repr_html_()
        assert "&lt;i&gt;" in page and "<i>" not in page and "<b>" not in page
