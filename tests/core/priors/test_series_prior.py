"""Paths that wander or alternate, against the dense Gaussian process on a grid of its scales."""

from datetime import date, timedelta
from functools import cache
from itertools import product

import numpy as np
import polars as pl
import pytest
from scipy.optimize import brentq
from scipy.special import expit, ndtr, softmax

import linbayes as lb
from linbayes.core.integration.lattice import weighted_quantiles
from tests.core.priors.test_series import AHEAD, panel
from tests.support import close, same_tables, shared

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")


def series(rng, length, correlation, n_series=1):
    """Return paths by row. Random walks start together, and the others have an sd of 1."""
    paths = rng.normal(size=(n_series, length))
    if correlation == 1:
        return 0.5 * paths.cumsum(axis=1)
    for at in range(1, length):
        paths[:, at] = correlation * paths[:, at - 1] + np.sqrt(1 - correlation**2) * paths[:, at]
    return paths


def with_gaps(correlation, n_series, length, seed=0):
    rng = np.random.default_rng(seed)
    y = series(rng, length, correlation, n_series) + 0.5 * rng.normal(size=(n_series, length))
    g, t = np.indices(y.shape).reshape(2, -1)
    kept = (rng.random(y.size) < 0.85) | (t == 0) | (t == length - 1)
    return pl.DataFrame({"g": g, "t": t * 1.0, "y": y.ravel()}).filter(kept)


def kernels(times, span):
    """Yield each covariance for steps of sd 1, with its prior mass."""
    gaps, earlier = np.abs(times[:, None] - times), np.minimum.outer(times, times)
    for log_odds in np.arange(-7.25, 9, 0.5):
        mass, rho = 0.25 * expit(log_odds) * expit(-log_odds), np.tanh(log_odds / 2)
        waves = np.cos(np.pi * gaps) if rho < 0 else 1.0
        yield abs(rho) ** gaps * waves / (1 - rho**2), mass
    for log_odds in np.arange(-9.0, 8):
        yield span * np.exp(log_odds) + earlier, 0.5 * expit(log_odds) * expit(-log_odds)


def exact_laws(data, new, sums):
    """Return the weights, means and variances of a mixture, for sums of the new responses."""
    both, y, n = pl.concat([data["g", "t"], new]), data["y"].to_numpy(), len(data)
    same = both["g"].to_numpy()[:, None] == both["g"].to_numpy()
    grid = np.exp(np.array(list(product(np.arange(-5, 1.3, 0.15), repeat=2))))
    log_prior = (np.log(grid) - 2 * np.log1p(grid**2 / 3)).sum(axis=1)
    steps, noises = (grid * y.std(ddof=1)).T[:, :, None] ** 2
    logs, means, variances = [], [], []
    for kernel, mass in kernels(both["t"].to_numpy(), data["t"].max()):
        kernel = kernel * same
        values, axes = np.linalg.eigh(kernel[:n, :n])
        precisions, ones, turned = 1 / (steps * values + noises), axes.sum(axis=0), y @ axes
        information = precisions @ ones**2
        level = precisions @ (ones * turned) / information
        left, cross = turned - np.outer(level, ones), sums @ kernel[n:, :n] @ axes
        fit = np.log(precisions).sum(1) - np.log(information) - (precisions * left**2).sum(1)
        logs.append(fit / 2 + log_prior + np.log(mass))
        means.append(np.outer(level, sums.sum(1)) + steps * (precisions * left) @ cross.T)
        unexplained = sums.sum(1) - steps * (precisions * ones) @ cross.T
        prior = steps * np.diag(sums @ kernel[n:, n:] @ sums.T) + noises * sums.sum(1)
        learned = steps**2 * precisions @ cross.T**2
        variances.append(prior - learned + unexplained**2 / information[:, None])
    return softmax(np.hstack(logs)), np.vstack(means).T, np.vstack(variances).T


def interval(weights, means, variances):
    def miss(at, probability):
        return ndtr((at - means) / np.sqrt(variances)) @ weights - probability

    return np.array([brentq(miss, -1e4, 1e4, args=(p,)) for p in (0.025, 0.975)])


SHAPES = [(1, 1, 60), (0.7, 1, 60), (-0.8, 1, 60), (1, 5, 20), (-0.6, 5, 20)]


def new_rows(n_series, length):
    """Return a seen time, forecasts, and for a panel the rows of a new series."""
    times = [length - 1, length, length + 1, length + 4, 2 * length]
    rows = [(0, t) for t in times] + [(99, t) for t in (3, 4, length) if n_series > 1]
    return pl.DataFrame(rows, {"g": pl.Int64, "t": pl.Float64}, orient="row")


@cache
def exact_rows_and_total(correlation, n_series, length):
    data, new = with_gaps(correlation, n_series, length), new_rows(n_series, length)
    return exact_laws(data, new, np.vstack([np.eye(len(new)), np.ones(len(new))]))


@pytest.mark.parametrize("correlation, n_series, length", SHAPES)
def test_forecasts_and_totals_are_the_exact_ones(correlation, n_series, length):
    data, new = with_gaps(correlation, n_series, length), new_rows(n_series, length)
    model = lb.fit("y ~ ar1(t | g)" if n_series > 1 else "y ~ ar1(t)", data)
    weights, means, variances = exact_rows_and_total(correlation, n_series, length)
    table = pl.concat([model.predict(new), model.predict(new, total=True)])
    for row, mean, variance in zip(table.rows(named=True), means, variances, strict=True):
        ends = interval(weights, mean, variance)
        close([row["lower"], row["upper"]], ends, 0, 0.03 * np.ptp(ends))
        close(row["mean"], weights @ mean, 0, 0.01 * np.ptp(ends))


@pytest.mark.parametrize("correlation, n_series, length", SHAPES)
def test_reml_errs_by_its_exact_distance_from_new_rows(correlation, n_series, length):
    data, new = with_gaps(correlation, n_series, length), new_rows(n_series, length)
    model = lb.fit("y ~ ar1(t | g)" if n_series > 1 else "y ~ ar1(t)", data, "reml")
    weights, means, variances = exact_rows_and_total(correlation, n_series, length)
    table = pl.concat([model.predict(new), model.predict(new, total=True)])
    for row, mean, variance in zip(table.rows(named=True), means, variances, strict=True):
        gap = weights @ mean - row["mean"]
        ends = interval(weights, mean - gap, variance + gap**2)
        close([row["lower"], row["upper"]], ends, 0, 0.03 * np.ptp(ends))


def test_a_time_between_alternating_steps_has_its_exact_law():
    data = with_gaps(-0.8, 1, 60)
    new = pl.DataFrame({"g": 0, "t": [10.25, 10.5, 59.75, 60.5]}).cast({"g": pl.Int64})
    weights, means, variances = exact_laws(data, new, np.eye(4))
    table = lb.fit("y ~ ar1(t)", data).predict(new)
    for ends, mean, variance in zip(table["lower", "upper"].rows(), means, variances, strict=True):
        close(ends, interval(weights, mean, variance), 0, 0.03 * np.ptp(ends))


@pytest.mark.parametrize("name", ["bayes-linear", "reml"])
@pytest.mark.parametrize("correlation", [1, -0.8])
def test_draws_means_saving_and_updates_agree_with_predictions(name, correlation, tmp_path):
    data, new = with_gaps(correlation, 4, 30), new_rows(4, 30)
    model = lb.fit("y ~ ar1(t | g)", data, name)
    each, total = model.predict(new), model.predict(new, total=True)
    draws = model.sample(20_000, 0, data=new, responses=True)["response"].to_numpy()
    draws = draws.reshape(-1, len(new))
    draws = np.column_stack([draws, draws.sum(axis=1)])
    lower, upper = pl.concat([each, total])["lower", "upper"].to_numpy().T
    close([(draws < lower).mean(axis=0), (draws > upper).mean(axis=0)], 0.025, 0, 0.004)
    held = model.means("t", new[3], at=[34], groups="known")
    close(held["lower", "upper"].row(0), each["mean_lower", "mean_upper"].row(3), 1e-6)
    model.save(tmp_path / "model.json")
    same_tables(lb.load(tmp_path / "model.json").predict(new), each, 1e-10)
    early = pl.col("t") < 20
    updated = lb.fit("y ~ ar1(t | g)", data.filter(early), name).update(data.filter(~early))
    same_tables(updated.predict(new), each, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["poisson", "bayes-poisson", "bayes-gamma", "negbin"])
def test_other_families_learn_a_negative_correlation(name):
    rng = np.random.default_rng(1)
    path = series(rng, 200, -0.8)[0]
    path[-1] = 2
    y = rng.poisson(np.exp(4 + path / 2))
    model = lb.fit("y ~ ar1(t)", {"t": np.arange(200), "y": y}, name)
    close(model.scales()["estimate"][1], seen := np.corrcoef(path[1:], path[:-1])[0, 1], 0, 0.06)
    close(np.log(model.predict({"t": [200, 201]})["mean"]), [4 + seen, 4 + seen**2], 0, 0.25)


def test_the_mean_of_wandering_counts_stays_near_the_rows():
    rng = np.random.default_rng(0)
    y = rng.poisson(np.exp(3 + series(rng, 150, 1)[0] / 4))
    data = {"t": np.arange(150), "x": rng.normal(size=150), "y": y}
    row = lb.fit("y ~ x + ar1(t)", data, "bayes-poisson").means("x", data, at=[0])
    assert y.min() < row["lower"][0] < row["upper"][0] < 10 * y.max()


@pytest.mark.parametrize("months", [1, 3, 12])
@pytest.mark.parametrize("at_end", [False, True])
def test_calendar_months_count_as_equal(months, at_end, tmp_path):
    def dated(rows):
        counts = (int(t) * months for t in rows["t"])
        days = [date(1990 + n // 12, 1 + n % 12, 1) - timedelta(at_end) for n in counts]
        return rows.with_columns(t=pl.Series(days))

    data, new = with_gaps(-0.8, 1, 60), new_rows(1, 60)
    lb.fit("y ~ ar1(t)", dated(data)).save(tmp_path / "model.json")
    model, counted = lb.load(tmp_path / "model.json"), lb.fit("y ~ ar1(t)", data)
    assert model.scales()["upper"][1] < 0
    same_tables(model.predict(dated(new)), counted.predict(new), 1e-6)


@pytest.mark.parametrize("name", ["bayes-linear", "reml"])
def test_uneven_times_keep_the_correlation_positive(name):
    data = with_gaps(-0.8, 1, 60)
    data = data.with_columns(t=data["t"] + np.random.default_rng(0).uniform(0, 0.6, len(data)))
    assert lb.fit("y ~ ar1(t)", data, name).scales()["lower"][1] >= 0


def test_two_paths_keep_their_answers_when_their_terms_change_places():
    one, other = (
        lb.fit(f"y ~ x + {terms}", panel()).predict(AHEAD)
        for terms in ("ar1(t) + ar1(t | g)", "ar1(t | g) + ar1(t)")
    )
    close(one["lower", "upper"].to_numpy(), other["lower", "upper"].to_numpy(), 0, 0.1)


@pytest.mark.slow
def test_counts_have_the_posterior_that_sampling_each_node_gives():
    data = pl.read_csv(shared("wider/discoveries.csv"))
    y, times = data["count"].to_numpy(), np.arange(100.0)
    rng, prior, logs, etas = np.random.default_rng(0), np.append(0.0, np.ones(len(y))), [], []
    stationary = list(kernels(times, 99))[12:33]  # the others have no posterior mass
    walk = 1 + np.minimum.outer(times, times), 0.5
    for step, (kernel, mass) in product(np.exp(np.arange(-3.6, 0, 0.3)), [*stationary, walk]):
        x, u = np.column_stack([np.ones(len(y)), step * np.linalg.cholesky(kernel)]), 1 - prior
        for _ in range(10):
            precision = x.T * np.exp(x @ u) @ x + np.diag(prior)
            move = np.linalg.solve(precision, x.T @ (y - np.exp(x @ u)) - prior * u)
            u = u + move / max(1, np.abs(x @ move).max())
        spread = np.linalg.cholesky(np.linalg.inv(precision))
        z = rng.standard_normal((1000, len(u)))
        draws = u + z @ spread.T
        eta = draws @ x.T
        fit = (y * eta - np.exp(eta)).sum(axis=1) - draws**2 @ prior / 2
        fit += (z**2).sum(axis=1) / 2 + np.log(spread.diagonal()).sum()
        logs.append(fit + np.log(step * mass) - 2 * np.log1p(step**2 / 3))
        etas.append(np.column_stack([draws[:, 0], eta[:, [0, 25, 60, 99]]]))
    model = lb.fit("count ~ ar1(year)", data, "bayes-poisson")
    rows = np.log(model.predict(data[[0, 25, 60, 99]])["mean_lower", "mean_upper"].to_numpy())
    ours = [model.coefficients()["lower", "upper"].row(0), *rows]
    for ends, values in zip(ours, np.vstack(etas).T, strict=True):
        exact = weighted_quantiles(values, softmax(np.ravel(logs)), [0.025, 0.975])
        close(ends, exact, 0, 0.04 * np.ptp(exact))
