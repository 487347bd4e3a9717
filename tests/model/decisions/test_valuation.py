"""`value=` and `data=`, against brute force: every row of the data at every draw."""

import numpy as np
import polars as pl
import pytest
from scipy.special import expit

import linbayes as lb
from tests.support import close, run

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.errors.DataWarning")

PRICES = [60.0, 75.0, 85.0, 100.0]
PROFIT = "(price - unit_cost) * {}"
AIMS = {"goal": "max"}, {"value": "bought"}


def customers(n, seed):
    rng = np.random.default_rng(seed)
    price, income = rng.uniform(45, 125, n), rng.normal(size=n)
    tier, shop = rng.choice(["basic", "plus"], n), rng.integers(0, 6, n)
    eta = 2.2 - 0.027 * price + 0.8 * income + 0.5 * (tier == "plus") + 0.4 * np.sin(3 * shop)
    columns = {"price": price, "income": income, "tier": tier, "shop": shop}
    return pl.DataFrame(columns).with_columns(
        unit_cost=40 + 4 * income,
        w=rng.integers(0, 4, n),
        sales=rng.poisson(np.exp(eta)),
        bought=rng.random(n) < expit(eta),
        spend=np.exp(eta + rng.normal(size=n) / 3),
        units=4 + eta + rng.normal(size=n),
    )


DATA, OWN = customers(120, 0), customers(700, 1)


def drawn_profits(model, rows, n=3000):
    """Return each price's mean profit at posterior draws, as (prices, draws)."""
    every = pl.concat([rows.with_columns(price=price) for price in PRICES])
    means = model.sample(n, 5, data=every).sort("row", "draw")["mean"].to_numpy()
    margins = (every["price"] - every["unit_cost"]).to_numpy()[:, None]
    return (margins * means.reshape(len(every), n)).reshape(len(PRICES), len(rows), n).mean(axis=1)


@pytest.mark.parametrize(
    ("formula", "name"),
    [
        ("sales ~ price + income + tier", "bayes-poisson"),
        ("bought ~ price * income + (1 | shop)", "auto"),
    ],
)
def test_best_agrees_with_every_row_at_every_draw(formula, name):
    model, rows = lb.fit(formula, DATA, name), OWN[:400]
    value = PROFIT.format(formula.split()[0])
    table = model.best({"price": PRICES}, value=value, data=rows).sort("price")
    profits = drawn_profits(model, rows, 1500)
    sds, top = profits.std(axis=1), profits.max(axis=0)
    close((table["estimate"].to_numpy() - profits.mean(axis=1)) / sds, 0, 0, 0.1)
    for end, tail in ("lower", 0.025), ("upper", 0.975):
        close((table[end].to_numpy() - np.quantile(profits, tail, axis=1)) / sds, 0, 0, 0.25)
    close(table["p_best"], (profits == top).mean(axis=1), 0, 0.04)
    close(table["regret"], (top - profits).mean(axis=1), 0.1, 0.01 * sds.min())


def test_a_range_finds_the_price_of_the_closed_form():
    model = lb.fit("sales ~ price + income", DATA, "poisson")
    _, of_price, of_income = model.coefficients()["estimate"]
    demand = np.exp(of_income * OWN["income"].to_numpy())
    optimum = np.average(OWN["unit_cost"], weights=demand) - 1 / of_price
    first = model.best({"price": (45, 125)}, value=PROFIT.format("sales"), data=OWN).row(0)
    close(first[0], optimum, 0.01)
    at_first = OWN.with_columns(price=first[0])
    close(first[1], (model.predict(at_first)["mean"] * (first[0] - OWN["unit_cost"])).mean(), 1e-9)


def test_data_alone_gives_the_table_of_means_by_its_weights_in_any_order():
    model = lb.fit("log(spend) ~ price + income + tier", DATA, weights="w", weight_type="count")
    expected = model.means("tier", OWN, units="original")
    for rows in OWN, OWN.reverse().drop("tier"):
        table = model.best({"tier": ["basic", "plus"]}, data=rows).sort("tier")
        for column in "estimate", "lower", "upper":
            close(table[column], expected[column], 3e-3)


def test_the_mean_itself_as_the_value_changes_nothing():
    model, options = lb.fit("bought ~ poly(price, 2)", DATA[:40]), {"price": [45, 55, 65, 75]}
    plain = model.best(options)
    for name in "bought", "p_True", "mean":
        close(model.best(options, value=name)[:, :6], plain[:, :6], 0.02, 2e-3)
    gains = [model.plan(options, [2, 30], options=options, **aim)["gain"] for aim in AIMS]
    close(*gains, 0.01)
    close(*(model.suggest(options, 3, **aim)[:, :2] for aim in AIMS), 0.02)


def test_a_value_may_read_a_table_of_options_and_have_a_target_and_a_cost():
    model = lb.fit("units ~ price", DATA, "ols")
    options = {"price": [60, 100], "size": [1, -3], "fee": [0, 100]}
    table = model.best(options, value="size * units", goal=-10, cost="fee")
    close(table["estimate"], model.predict(options)["mean"] * pl.Series([1, -3]))
    close(table["regret"][1], 100 + np.diff(abs(table["estimate"] + 10))[0], 0.01)


def test_the_gain_of_a_plan_is_what_simulated_trials_give():
    prior = lb.Prior({"Intercept": (6, 1), "price": (-0.05, 0.01), "income": (0.8, 0.5)})
    model = lb.fit("units ~ price + income", None, prior=prior, sigma=1.0)
    aim = {"options": {"price": PRICES}, "value": PROFIT.format("units"), "data": OWN}
    gain = model.plan({"price": [60, 100]}, 20, **aim)["gain"][0]
    rng, mean, variances = np.random.default_rng(0), np.array([6, -0.05, 0.8]), [1, 1e-4, 0.25]
    designs = [np.c_[np.ones(700), np.full(700, price), OWN["income"]] for price in PRICES]
    worth = np.array([(x[:, 1] - OWN["unit_cost"].to_numpy()) @ x / 700 for x in designs])
    rises = []
    for _ in range(300):
        x = np.vstack([designs[at][rng.integers(0, 700, 20)] for at in (0, 3)])
        y = x @ rng.normal(mean, np.sqrt(variances), (100, 3)).T + rng.normal(size=(40, 100))
        precision = x.T @ x + np.diag(1 / np.array(variances))
        values = worth @ np.linalg.solve(precision, x.T @ y + (mean / variances)[:, None])
        rises.append(values.max(axis=0) - values[(worth @ mean).argmax()])
    close(gain, np.mean(rises), 0.03)


def test_the_gain_of_endless_rows_is_the_least_regret_under_a_curved_link():
    model = lb.fit("bought ~ price + income + tier", customers(400, 2))
    aim = {"value": PROFIT.format("bought"), "data": OWN}
    options = {"price": [90, 100, 110, 120]}
    gain = model.plan(options, 10**7, options=options, **aim)["gain"][0]
    close(gain, model.best(options, **aim)["regret"][0], 0.1)


def test_suggest_chooses_among_the_options_and_its_gain_is_that_of_a_plan():
    model = lb.fit("sales ~ price + income + (1 | shop)", DATA, "bayes-poisson")
    for aim in {"value": PROFIT.format("sales"), "data": OWN}, {"data": OWN}:
        runs = model.suggest({"price": PRICES}, **aim)
        assert runs.columns == ["price", "gain", "outside"]
        plans = [model.plan({"price": p}, 1, options={"price": PRICES}, **aim) for p in PRICES]
        close(runs["gain"], max(plan["gain"][0] for plan in plans), 0.05)


def test_incomplete_rows_are_imputed_or_else_counted():
    holed = OWN[:60].with_columns(pl.when(pl.int_range(60) > 9).then("income"))
    model = lb.fit("units ~ price + income", DATA)
    with pytest.warns(lb.DataWarning, match="incomplete: 10 rows"):
        close(*(model.best({"price": 60}, data=rows)["estimate"] for rows in (holed, holed[10:])))
    model = lb.fit("units ~ price + income", DATA, impute=True)
    expected = model.means("price", holed.drop("price"), at=[60])["estimate"]
    close(model.best({"price": 60}, data=holed)["estimate"], expected, 1e-3)


@pytest.mark.parametrize(
    ("aim", "message"),
    [
        ({"value": "price * 2", "data": OWN}, "must use the mean response.*units or mean"),
        ({"value": "units * margin", "data": OWN}, 'no column "margin"'),
        ({"value": "__import__('os')", "data": OWN}, "no function"),
        ({"value": "scale(price) * units", "data": OWN}, "arithmetic"),
        ({"value": "log(units - 100)", "data": OWN}, "undefined"),
        ({"value": "units * tier", "data": OWN}, "tier"),
        ({"value": 3, "data": OWN}, "in text"),
        ({"value": "units"}, "lack income.*data="),
        ({"data": OWN.drop("income")}, "lack income"),
    ],
)
def test_a_bad_value_is_refused(aim, message):
    with pytest.raises(lb.InputError, match=message):
        lb.fit("units ~ price + income", DATA).best({"price": PRICES}, **aim)


def test_the_command_line_has_both(tmp_path):
    model = lb.fit("units ~ price + income", DATA)
    model.save(path := tmp_path / "m.json")
    OWN.write_csv(own := tmp_path / "own.csv")
    aim = {"value": PROFIT.format("units"), "data": own}
    flags = "price=60,85", "--value", aim["value"], "--data", own
    printed = pl.read_csv(run("best", path, *flags).stdout.encode())
    close(printed["estimate"], model.best({"price": [60, 85]}, **aim)["estimate"])
    assert "income" in run("suggest", path, *flags).stdout
    assert "gain" in run("plan", path, *flags, "--copies", 5, "--options", flags[0]).stdout
    assert "overwritten" in run("suggest", path, *flags, "-o", own, status=2).stderr
