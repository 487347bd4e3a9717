"""Known standard errors, against the formulas of meta-analysis."""

import numpy as np
import polars as pl
import pytest
from matplotlib.figure import Figure
from scipy.optimize import minimize

import linbayes as lb
from tests.support import close, run, same_tables

FORMULA = "y ~ x + (1 | study)"


def studies(seed=0, n=16, spread=0.4):
    rng = np.random.default_rng(seed)
    s, x, paper = rng.uniform(0.05, 0.5, n), rng.normal(size=n), np.arange(n) // 2
    y = 0.3 * x + spread * (rng.normal(size=n) + rng.normal(size=n)[paper]) + s * rng.normal(size=n)
    names = [f"study {at}" for at in range(n)]
    return pl.DataFrame({"y": y, "x": x, "s": s, "study": names, "paper": paper})


def generalised(data, covariance):
    x, y = np.column_stack([np.ones(len(data)), data["x"]]), data["y"].to_numpy()
    inverse = np.linalg.inv(covariance + np.diag(data["s"].to_numpy() ** 2))
    spread = np.linalg.inv(x.T @ inverse @ x)
    left = inverse - inverse @ x @ spread @ x.T @ inverse
    value = np.linalg.slogdet(inverse)[1] + np.linalg.slogdet(spread)[1] - y @ left @ y
    return value / 2, spread @ x.T @ inverse @ y, np.sqrt(np.diag(spread)), left


def test_nested_studies_maximise_the_restricted_likelihood():
    data = studies(1, n=30)
    same = data["paper"].to_numpy()[:, None] == data["paper"].to_numpy()

    def at(sds):
        return generalised(data, sds[0] ** 2 * same + sds[1] ** 2 * np.eye(30))

    best = minimize(lambda sds: -at(sds)[0], [0.3, 0.3], tol=1e-10).x
    model = lb.fit("y ~ x + (1 | paper / study)", data, "reml", se="s")
    close(model.scales()["estimate"], np.abs(best), 1e-4, 1e-6)
    close(model.coefficients()["estimate", "std_error"].to_numpy().T, at(best)[1:3], 1e-4)


def test_the_share_of_the_variance_is_i_squared():
    data = studies()
    model = lb.fit(FORMULA, data, "reml", se="s")
    between, typical = model.scales()["estimate"][0] ** 2, 14 / np.trace(generalised(data, 0)[3])
    close(model.stats["variance_share"]["study"], between / (between + typical))
    assert "sigma" not in model.stats


def test_no_spread_gives_the_common_effect_error_and_never_less():
    data = studies().with_columns(y=0.3 * pl.col("x") + 0.01 * pl.int_range(16).sin())
    _, estimates, errors, _ = generalised(data, 0)
    for formula in FORMULA, "y ~ x":
        found = lb.fit(formula, data, "reml", se="s").coefficients()
        close(found["std_error"], errors)
        close(found["upper"], estimates + 1.959964 * errors, 1e-6)
    assert (lb.fit(FORMULA, data, se="s").coefficients()["std_error"] > errors).all()


@pytest.mark.parametrize("formula", [FORMULA, "y ~ x"])
def test_two_spellings_an_update_and_other_units_agree(formula):
    data = studies().with_columns(w=pl.col("s") ** -2)
    model = lb.fit(formula, data, se="s")
    spelled = lb.fit(formula, data, sigma=1, weights="w", weight_type="precision")
    same_tables(spelled.predict(data), model.predict(data))
    same_tables(
        lb.fit(formula, data[:9], se="s").update(data[9:]).predict(data), model.predict(data), 1e-6
    )
    scaled = data.with_columns(pl.col("y", "s") * 1e-6)
    same_tables(lb.fit(formula, scaled, se="s").predict(scaled) * 1e6, model.predict(data), 1e-6)


@pytest.mark.filterwarnings("ignore:.*new group")
@pytest.mark.parametrize("name", ["reml", "bayes-linear"])
def test_a_row_without_an_error_is_a_true_value_and_the_summary_gives_a_new_one(name):
    data = studies()
    model = lb.fit(FORMULA, data, name, se="s")
    x = data["x"].mean()
    true, empty = model.predict({"x": [x]}), model.predict({"x": [x, x], "s": [None, 0.5]})
    close(true["lower", "upper"].row(0), true["mean_lower", "mean_upper"].row(0))
    close(empty.row(0), true.row(0))
    assert empty["upper"][1] > empty["upper"][0]
    shown = model.summary().tables[-1].columns
    close([shown["lower"][1], shown["upper"][1]], true["lower", "upper"].row(0))


def test_diagnose_says_when_the_studies_disagree():
    def finding(data):
        return lb.fit("y ~ x", data, se="s").diagnose(data).filter(check="heterogeneity").row(0)[:4]

    data = studies()
    y, (_, passed, text, remedy) = data["y"].to_numpy(), finding(data)
    assert (passed, remedy) == (False, "(1 | study)")
    assert f"Q = {y @ generalised(data, 0)[3] @ y:.3g})" in text and "on 14 degrees" in text
    assert sum(finding(studies(seed, spread=0))[1] for seed in range(35)) >= 30


@pytest.mark.parametrize("value", [0.0, -0.1, np.inf])
def test_a_bad_error_is_named(value):
    data = studies()
    bad = data.with_columns(data["s"].clone().scatter(2, value))
    with pytest.raises(lb.InputError, match=r"standard error must be .* row 3"):
        lb.fit(FORMULA, bad, se="s")
    with pytest.raises(lb.InputError, match="standard error must be"):
        lb.fit(FORMULA, data, se="s").predict(bad)


@pytest.mark.parametrize("other", [{"sigma": 1}, {"noise": "~ x"}, {"weights": "paper"}])
def test_a_second_noise_is_refused(other):
    with pytest.raises(lb.InputError, match=r"^se "):
        lb.fit(FORMULA, studies(), se="s", **other)


def test_the_command_line_and_the_forest_plot(tmp_path):
    studies().write_csv(data := tmp_path / "studies.csv")
    run("fit", data, FORMULA, "--se", "s", "-o", tmp_path / "model.json")
    model = lb.load(tmp_path / "model.json")
    same_tables(model.predict(data), lb.fit(FORMULA, data, se="s").predict(data))
    ax, ordered = lb.plot.groups(model, ax=Figure().add_subplot()), studies().sort("y")
    labels = [text.get_text() for text in ax.get_yticklabels()]
    assert labels == ["A new study", "The mean", *ordered["study"]]
    close(np.sort(ax.collections[1].get_offsets()[:, 0]), ordered["y"])
