"""The sum of new rows' responses."""

from functools import partial

import numpy as np
import polars as pl
import pytest
from scipy import stats

import linbayes as lb
from linbayes.core.families.composed import composed
from linbayes.core.methods import registry
from tests.support import close, run, same_tables, wide_table

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")
DATA = wide_table(80)


def test_least_squares_gives_the_textbook_t_law():
    model, new = lb.fit("y ~ a", DATA, "ols"), DATA[:7]
    x, weights = np.column_stack([np.ones(80), DATA["a"]]), np.array([7, new["a"].sum()])
    scale = model.stats["sigma"] * np.sqrt(7 + weights @ np.linalg.solve(x.T @ x, weights))
    law = stats.t(78, model.predict(new)["mean"].sum(), scale)
    found = model.predict(new, total=True, cuts=[1], loss=lb.UnitLoss(3, 1))
    expected = law.mean(), law.std(), *law.interval(0.95), law.cdf(1), law.ppf(0.75)
    close(found["mean", "std", "lower", "upper", "p_to_1", "action"].row(0), expected)


def test_a_total_of_counts_is_the_count_of_the_whole_exposure():
    model = lb.fit("m ~ a + offset(log(v)) + (1 | h)", DATA, "bayes-poisson", errors="classical")
    asked = {"quantiles": [0.1, 0.5, 0.9], "loss": lb.UnitLoss(4, 1)}
    parts = {"a": [0.5] * 3, "v": [10, 20, 30], "h": ["new"] * 3}
    whole = model.predict({"a": [0.5], "v": [60], "h": ["new"]}, **asked)
    found = model.predict(parts, total=True, **asked)
    close(found["mean"], whole["mean"])
    close(found.drop("std").to_numpy(), whole.drop("std").to_numpy(), 0.02)


@pytest.mark.parametrize(
    "name, further",
    [
        *((name, ()) for name in ("poisson", "negbin", "gamma", "beta", "tweedie", "weibull")),
        *((name, ("noise",)) for name in ("bayes-student", "lognormal")),
        *((name, ("hurdle",)) for name in ("poisson", "negbin", "gamma")),
        ("negbin", ("zeros",)),
        ("beta", ("0|between", "between|1")),
    ],
)
def test_simulated_responses_follow_their_family(name, further):
    family = composed(registry.make_method(name, {}).response_family.at(0.4), further)
    eta = np.array([0.2, 0.7, -1.5])[: 1 + len(further), None]
    drawn = family.simulated(np.repeat(eta, 20_000, axis=1), np.random.default_rng(0))
    at = np.quantile(drawn, np.linspace(0.05, 0.95, 10), method="lower")
    at = at[at < family.response.high]
    close((drawn[:, None] <= at).mean(axis=0), family.cdf(at, eta + 0 * at), 0, 0.012)


@pytest.mark.parametrize("formula, name", [("y ~ a + (1 | h)", "reml"), ("v ~ a", "bayes-gamma")])
def test_by_order_and_weights(formula, name):
    model, new = (
        lb.fit(formula, DATA, name, weights="w", weight_type="count"),
        DATA[:12].filter(pl.col("w") > 0),
    )
    found = model.predict(new, total=True, by="g")
    assert found["g"].to_list() == ["east", "north", "south"]
    same_tables(model.predict(new.reverse(), total=True, by="g"), found)
    copies = new[np.repeat(np.arange(len(new)), new["w"])].drop("w")
    means = copies[["g"]].with_columns(model.predict(copies)["mean"]).group_by("g").sum().sort("g")
    close(found["mean"], means["mean"])
    same_tables(model.predict(copies, total=True, by="g"), found, 0.02)
    same_tables(model.predict(copies[:1], total=True), model.predict(copies[:1]))


def test_a_logged_response_is_summed_in_its_own_units():
    model, new = lb.fit("log(v) ~ a", DATA), DATA[:5]
    found = model.predict(new, total=True, units="original")
    close(found["mean"], [model.predict(new, units="original")["mean"].sum()])
    assert found["lower"][0] < found["mean_lower"][0] < found["mean"][0] < found["upper"][0]
    with pytest.warns(lb.DataWarning, match="sum of logs"):
        model.predict(new, total=True)


def test_an_incomplete_row_leaves_its_total_unknown():
    model = lb.fit("y + v ~ a", DATA)
    with pytest.warns(lb.DataWarning, match="incomplete: 1 row"):
        found = model.predict(
            {"a": [1, None, 2, 3, 4], "k": [1, 1, 2, 2, None]}, total=True, by="k"
        )
    assert found["k", "response"].rows() == [(k, r) for k in (1, 2, None) for r in "yv"]
    assert found["mean"].is_null().to_list() == [True] * 2 + [False] * 4


@pytest.mark.parametrize(
    "formula, asked, message",
    [
        ("k ~ a", {"total": True}, "regression of numbers"),
        ("y ~ a", {"by": "g"}, "needs total"),
        ("y ~ a", {"total": True, "keep": ["g"]}, "give by"),
        ("y ~ a", {"total": True, "loss": lb.UnitLoss("v", 1)}, "one value of the cost v"),
    ],
)
def test_what_has_no_total_is_refused(formula, asked, message):
    with pytest.raises(lb.InputError, match=message):
        lb.fit(formula, DATA).predict(DATA, **asked)


@pytest.mark.parametrize("n", [2000, 8000])
def test_a_classical_total_over_many_groups_is_centred_on_its_mean(n):
    rng, g = np.random.default_rng(0), np.arange(n) // 5
    data = pl.DataFrame({"y": rng.poisson(np.exp(0.5 + rng.normal(0, 0.7, n // 5)[g])), "g": g})
    total = lb.fit("y ~ 1 + (1 | g)", data, "poisson").predict(data, total=True).row(0, named=True)
    # The rows' own total fixes the mean to its root, and the new rows' noise adds as much again.
    for ends, variance in ((("lower", "upper"), 2), (("mean_lower", "mean_upper"), 1)):
        sd = np.sqrt(variance * data["y"].sum())
        assert [(total[end] - total["mean"]) / sd for end in ends] == pytest.approx(
            [-1.96, 1.96], abs=0.3
        )


@pytest.mark.parametrize("grouping", ["h", "g/h"])
def test_rows_whose_group_is_empty_are_in_a_new_one(grouping):
    model, rows = lb.fit(f"y ~ a + (1 | {grouping})", DATA), DATA[:4]
    empty, new = (rows.with_columns(h=pl.lit(label, pl.String)) for label in (None, "new"))
    for ask in model.predict, model.explain, partial(model.predict, total=True):
        same_tables(ask(empty), ask(new), 1e-12)
    assert model.sample(5, 0, data=empty)["mean"].null_count() == 0


def test_the_command_line(tmp_path):
    DATA.write_csv(data := tmp_path / "rows.csv")
    (model := lb.fit("y ~ a + ar1(w)", DATA)).save(saved := tmp_path / "model.json")
    run("predict", saved, data, "--total", "--by", "g", "-o", tmp_path / "totals.csv")
    same_tables(pl.read_csv(tmp_path / "totals.csv"), model.predict(DATA, total=True, by="g"))
