"""A classical fit's intervals for its groups, where their sd is in doubt or is estimated as 0."""

import numpy as np
import polars as pl
import pytest
from scipy import stats

import linbayes as lb
from tests.rates import assert_covers, holds
from tests.support import close, same_tables

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")


def world(seed, n_groups, size, sd, slope_sd=0.0):
    """Return some rows, and each group's true intercept and slope."""
    rng = np.random.default_rng(seed)
    g, x = np.repeat(np.arange(n_groups), size), rng.normal(size=n_groups * size)
    intercepts, slopes = rng.normal(size=(2, n_groups)) * [[sd], [slope_sd]]
    eta = intercepts[g] + (0.3 + slopes[g]) * x
    columns = {"y": eta + rng.normal(size=len(g)), "count": rng.poisson(np.exp(1 + eta))}
    return pl.DataFrame({"g": g, "x": x, **columns}), intercepts, slopes


def fitted_at_zero(formula, kind, n_groups, errors):
    """Return a model whose groups' sd is estimated as 0, as half are if it is 0, and its rows."""
    for seed in range(20):
        rows = world(seed, n_groups, 4, 0.0)[0]
        model = lb.fit(formula, rows, kind, errors=errors)
        if model.scales()["estimate"][0] < 1e-4:
            return model, rows
    raise AssertionError("No estimate was 0.")


@pytest.mark.parametrize(
    "n_fits", [50, pytest.param(400, marks=pytest.mark.calibration)], ids=["quick", "long"]
)
@pytest.mark.parametrize(
    ("n_groups", "size", "terms"), [(30, 3, "1"), (10, 5, "1"), (8, 6, "1 + x")]
)
def test_reml_covers_each_groups_mean_and_effect(n_groups, size, terms, n_fits):
    """The true sds span a range, since no interval covers exactly at every one of them."""
    means, effects = [], []
    for seed, sd in enumerate(np.linspace(0.05, 0.9, n_fits)):
        rows, intercepts, slopes = world(seed, n_groups, size, sd, 0.7 * sd * ("x" in terms))
        model = lb.fit(f"y ~ x + ({terms} | g)", rows, "reml")
        at_one = model.predict({"g": range(n_groups), "x": np.ones(n_groups)})
        means.append(holds(at_one, intercepts + 0.3 + slopes, "mean_"))
        of_intercepts = model.groups().filter(pl.col("term") != "x")
        effects.append(holds(of_intercepts, intercepts[of_intercepts["level"].cast(int)]))
    assert_covers(means)
    assert_covers(effects)


@pytest.mark.parametrize("design", [(8, 8, 0.4), (300, 2, 0.3)], ids=str)
def test_poisson_covers_each_groups_effect(design):
    effects = []
    for seed in range(40):
        rows, intercepts, _ = world(seed, *design)
        table = lb.fit("count ~ x + (1 | g)", rows, "poisson").groups(level=0.8)
        effects.append(holds(table, intercepts[table["level"].cast(int)]))
    assert_covers(effects, 0.8)


@pytest.mark.parametrize("n_groups", [12, 300])
@pytest.mark.parametrize(
    ("response", "kind", "errors"),
    [("y", "reml", "auto"), ("y", "reml", "kenward-roger"), ("count", "poisson", "auto")],
)
def test_an_sd_of_zero_does_not_make_the_groups_surely_equal(response, kind, errors, n_groups):
    model, _ = fitted_at_zero(f"{response} ~ x + (1 | g)", kind, n_groups, errors)
    table = model.groups()
    close(table["estimate"], 0, 0, 1e-6)
    # An effect's interval is of the order of the largest sd that the rows allow.
    largest = model.scales()["upper"][0]
    assert table["upper"].is_between(largest / 2, 5 * largest).all()


def test_classical_errors_take_the_sd_as_known():
    model, rows = fitted_at_zero("y ~ (1 | g)", "reml", 12, "classical")
    close(model.groups()["upper"], 0, 0, 1e-4)
    table, y = model.predict({"g": [0]}), rows["y"]
    close(table["mean_upper"] - table["mean"], stats.t.ppf(0.975, 47) * stats.sem(y), 1e-3)


def test_the_coefficients_keep_their_errors_and_each_question_agrees(tmp_path):
    rows = world(0, 8, 4, 0.3)[0]
    model, textbook = (
        lb.fit("y ~ x + (1 | g)", rows, "reml", errors=errors) for errors in ("auto", "classical")
    )
    same_tables(model.coefficients(), textbook.coefficients())
    slope, effect = model.coefficients().filter(term="x"), model.effects("x", rows)
    close(effect["lower", "upper"], slope["lower", "upper"], 1e-6)
    new = {"g": range(8), "x": np.zeros(8)}
    predicted = model.predict(new)
    assert not np.allclose(predicted["mean_upper"], textbook.predict(new)["mean_upper"], 0.01)
    close(model.means(None, new, by="g")["lower", "upper"], predicted["mean_lower", "mean_upper"])
    model.save(tmp_path / "m.json")
    same_tables(lb.load(tmp_path / "m.json").groups(), model.groups())


@pytest.mark.parametrize(("response", "kind"), [("y", "reml"), ("count", "poisson")])
def test_every_question_allows_for_an_sd_that_is_estimated_as_zero(response, kind):
    model, rows = fitted_at_zero(f"{response} ~ (1 | g)", kind, 12, "auto")
    assert "in doubt" in " ".join(str(model.summary()).split())
    levels = {"g": list(range(12))}
    ends = model.predict(levels)["mean_lower", "mean_upper"]
    best = model.best(levels).sort("g")
    close(best["lower", "upper"], ends, 1e-3)
    assert best["p_best"].is_between(1 / 48, 1 / 3).all()
    assert model.suggest(levels, 2, goal="max")["gain"].min() > 1e-4

    one, two = (model.predict({"g": [99] * n}, total=n > 1) for n in (1, 2))
    widths = [table["mean_upper"] - table["mean_lower"] for table in (one, two)]
    close(widths[1], 2 * widths[0], 0.1)

    each, together = (model.effects("g", rows, simultaneous=flag) for flag in (False, True))
    assert ((together["upper"] - together["lower"]) > 1.3 * (each["upper"] - each["lower"])).all()

    drawn = model.sample(4000, seed=0)["Intercept | g[0]"].to_numpy()
    close(np.sqrt(np.mean(drawn**2)), model.groups()["std_error"][0], 0.1)


def test_a_curve_and_a_line_agree_on_a_new_group():
    line, rows = fitted_at_zero("y ~ x + (1 | g)", "reml", 12, "auto")
    options = {"start": {"a": 0.1, "b": 0.3}, "parameters": {"a": "~ (1 | g)"}}
    curve, new = lb.fit("y ~ a + b * x", rows, "reml", **options), {"g": [0, 99], "x": [0, 0]}
    widths = [
        np.diff(model.predict(new)["mean_lower", "mean_upper"].to_numpy())
        for model in (curve, line)
    ]
    close(*widths, 0.1)
