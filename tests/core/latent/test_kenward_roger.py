"""Kenward and Roger's errors, against R, Hotelling's test, and their paper's own formulas."""

import numpy as np
import polars as pl
import pytest
from scipy import stats
from statsmodels.tools.numdiff import approx_hess

import linbayes as lb
from tests.support import close, same_tables
from tests.trials import FORMULA, dummies, gls, trial


def fit(formula, data, **options):
    return lb.fit(formula, data, "reml", errors="kenward-roger", **options)


def grouped(n=70, n_a=9, n_b=5):
    rng = np.random.default_rng(3)
    a, b = rng.integers(n_a, size=n), rng.integers(n_b, size=n)
    x, k = rng.normal(size=n), rng.choice(list("pqr"), n)
    y = x * (1 + 0.7 * rng.normal(size=n_a)[a]) + rng.normal(size=n_a)[a] + rng.normal(size=n_b)[b]
    y, z, w = y + rng.normal(size=n), rng.normal(size=n), rng.uniform(0.5, 2, n)
    return pl.DataFrame({"a": a, "b": b, "x": x, "k": k, "y": y, "z": z, "w": w})


# The errors of the intercept and x, their degrees of freedom, and the F of k with its own.
PBKRTEST = {
    "y ~ x + k + (1 | a)": [0.41421388, 0.1790154, 14.980892, 62.379656, 0.0731093, 60.58633],
    "y ~ x + k + (x | a)": [0.41674936, 0.2373825, 14.174094, 6.8891595, 0.2095164, 57.37792],
    "y ~ x + k + (1 | a/b)": [0.4129516, 0.1827463, 14.80256, 62.32276, 0.32818396, 56.33633],
    "y ~ x + k + (1|a) + (1|b)": [0.6108677, 0.1485561, 6.423718, 59.68114, 0.4129189, 57.5041],
    "y ~ x + k + (x||a) + (1|b)": [0.6330102, 0.2546086, 6.391252, 7.747324, 0.851779, 50.49335],
    # Here the variance of b is estimated as 0.
    "z ~ x + k + (1|a) + (1|b)": [0.2066383, 0.1176276, 13.15386, 65.44457, 2.0772006, 63.57453],
}


@pytest.mark.filterwarnings("ignore::linbayes.DataWarning")
@pytest.mark.parametrize("formula", PBKRTEST)
def test_groups_match_pbkrtest(formula):
    model = fit(formula, grouped())
    table, test = model.coefficients()[:2], model.anova()["statistic", "df_error"].row(-1)
    close([*table["std_error"], *table["df"], *test], PBKRTEST[formula], 1e-4)


@pytest.mark.parametrize(
    ("options", "errors", "test"),
    [
        ({}, [0.19678244, 0.92744796, 1.28645971], [0.75195781, 19.171387]),
        (
            {"weights": "w", "weight_type": "precision"},
            [0.16384446, 0.88782133, 1.37770077],
            [0.74674775, 18.669697],
        ),
    ],
)
def test_visits_match_the_linear_form_of_mmrm(options, errors, test):
    model = fit(FORMULA, trial(30, holes=0.1), **options)
    close(model.coefficients()["std_error"][[1, 2, 8]], errors, 1e-5)
    close(model.anova()["statistic", "df_error"].row(-1), test, 1e-4)


@pytest.mark.parametrize(("n", "n_visits"), [(10, 3), (16, 6)])
def test_a_balanced_design_gives_hotellings_test(n, n_visits):
    data = trial(n, n_visits, dropout=0)
    changes = np.diff(data["y"].to_numpy().reshape(n, n_visits))
    control, treated, df = changes[::2], changes[1::2], n_visits - 1
    gap, pooled = treated.mean(0) - control.mean(0), (np.cov(control.T) + np.cov(treated.T)) / 2
    f = n / 4 * gap @ np.linalg.solve(pooled, gap) * (n - df - 1) / ((n - 2) * df)
    found = fit("y ~ arm * visit + us(visit | id)", data).anova().filter(term="arm:visit")
    expected = f, n - df - 1, stats.f.sf(f, df, n - df - 1)
    close(found["statistic", "df_error", "p_value"].row(0), expected, 1e-4)


def by_the_paper(x, y, v, changes, *, observed=False, information=None):
    """Return the adjusted errors, for the rows' covariance v and its derivatives `changes`."""
    precision = np.linalg.inv(v)
    phi = np.linalg.inv(x.T @ precision @ x)
    weighted = precision @ x
    left = precision - weighted @ phi @ weighted.T
    products = [left @ change for change in changes]
    if information is None:
        information = np.array([[(a * b.T).sum() / 2 for a in products] for b in products])
    if observed:
        moved = np.array([change @ left @ y for change in changes])
        information = moved @ left @ moved.T - information
    moves = np.array([change @ weighted for change in changes])
    spread = np.einsum("ij,ira,jrb->ab", np.linalg.inv(information), moves, left @ moves)
    return np.sqrt((phi + 2 * phi @ spread @ phi).diagonal())


def plain_columns(data):
    return np.column_stack([np.ones(len(data)), data["x"]]), data["y"].to_numpy()


def shared_by(column):
    return dummies(column) @ dummies(column).T


def test_many_crossed_levels_follow_the_paper():
    data = grouped(1200, 600, 550)
    model = fit("y ~ x + (1 | a) + (1 | b)", data, weights="w", weight_type="precision")
    changes = [shared_by(data["a"]), shared_by(data["b"]), np.diag(1 / data["w"])]
    sds = [*model.scales()["estimate"][:2], model.stats["sigma"]]
    v = np.tensordot(np.square(sds), changes, 1)
    plain = lb.fit(model.formula, data, "reml", weights="w", weight_type="precision")
    errors = plain.coefficients()["std_error"].to_numpy()
    expected = by_the_paper(*plain_columns(data), v, changes)
    close(model.coefficients()["std_error"] - errors, expected - errors, 0.02)


def test_a_model_of_the_noise_follows_the_paper():
    data = grouped()
    model = fit("y ~ x + (1 | a)", data, noise="~ k")
    noise = model.coefficients(part="noise")["estimate"].to_numpy()
    changes = [shared_by(data["a"]), *map(np.diag, dummies(data["k"]).T)]
    sds = [model.scales()["estimate"][0], *np.exp(noise[0] + np.append(0, noise[1:]))]
    v = np.tensordot(np.square(sds), changes, 1)
    expected = by_the_paper(*plain_columns(data), v, changes, observed=True)
    close(model.coefficients()["std_error"][:2], expected, 1e-3)


def test_a_series_follows_the_paper():
    wandering = 6 * pl.col("z").ewm_mean(alpha=0.2)
    data = grouped(150).with_columns(t=pl.int_range(150), y=pl.col("y") + wandering)
    model, (x, y) = fit("y ~ x + ar1(t)", data), plain_columns(data)
    lags = np.abs(np.arange(150) - np.arange(150)[:, None])

    def v(point):
        return point[0] ** 2 * point[1] ** lags + point[2] ** 2 * np.eye(150)

    point = np.append(model.scales()["estimate"], model.stats["sigma"])
    changes = [(v(point + step) - v(point - step)) / 2e-6 for step in 1e-6 * np.eye(3)]
    information = -approx_hess(point, lambda point: gls(x, y, v(point))[2])
    expected = by_the_paper(x, y, v(point), changes, information=information)
    close(model.coefficients()["std_error"][:2], expected, 1e-3)


def test_with_one_variance_it_is_least_squares():
    data = grouped()
    same_tables(fit("y ~ x + k", data).anova(), lb.fit("y ~ x + k", data, "reml").anova(), 1e-4)


@pytest.mark.parametrize("more", ["(x | a) + (1 | b)", "s(z, k=5) + (1 | a)"])
def test_every_question_takes_the_same_errors(more, tmp_path):
    fit(formula := f"y ~ x + k + {more}", data := grouped()).save(tmp_path / "m.json")
    model, names = lb.load(tmp_path / "m.json"), ("estimate", "std_error", "df", "p_value")
    expected = model.coefficients().filter(term="k[T.q]")[names]
    plain = lb.fit(formula, data, "reml").coefficients().filter(term="k[T.q]")
    assert expected["std_error"].item() > 1.002 * plain["std_error"].item()
    same_tables(model.contrast({"k[T.q]": 1})[names], expected, 1e-6)
    same_tables(model.effects("k", data)[names][0], expected, 1e-6)
    close(model.anova().filter(term="x")["p_value"], model.coefficients()["p_value"][1], 1e-6)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("bayes-linear", {}, "are for the model reml"),
        ("reml", {"cluster": "a"}, "kenward-roger"),
        ("reml", {"noise": "~ (1 | b)"}, "Give noise plain terms"),
    ],
)
def test_refusals(name, options, message):
    with pytest.raises(lb.InputError, match=message):
        lb.fit("y ~ x + (1 | a)", grouped(), name, errors="kenward-roger", **options)


def test_the_test_of_a_nearly_straight_smooth_keeps_its_power():
    rng, ratios, edfs = np.random.default_rng(0), [], []
    for _ in range(25):
        g, x = np.repeat(np.arange(8), 7), rng.uniform(0, 1, 56)
        data = {"g": g, "x": x, "y": 1.8 * x + rng.normal(size=8)[g] + rng.normal(size=56)}
        adjusted = fit("y ~ s(x) + (1 | g)", data).anova()
        plain = lb.fit("y ~ s(x) + (1 | g)", data, "reml").anova()
        ratios.append(adjusted["statistic"].item() / plain["statistic"].item())
        edfs.append(plain["df"].item())
    assert any(1.2 < edf < 1.8 for edf in edfs)
    assert 0.7 < min(ratios) < 0.99 and max(ratios) < 1.01
