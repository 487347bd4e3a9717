"""Terms that are defined here alone fit, predict and are saved, as dense Gaussian algebra says.

The dense side knows only each process's covariance function, and none of its matrices.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl
import pytest
from scipy.optimize import brentq, minimize
from scipy.special import ndtr, ndtri, softmax
from scipy.stats import qmc, t

import linbayes as lb
from linbayes.core.posterior.forecast import Forecast
from linbayes.core.posterior.hyperparameters import scale_values
from linbayes.core.priors.groups import GroupColumns
from linbayes.core.priors.hyperparameters import Positive, Sd
from linbayes.core.priors.registry import PROCESSES
from linbayes.core.priors.state_space import StateSpace, matrices
from linbayes.core.summaries.layout import Grouping
from linbayes.core.summaries.timeline import Timeline, as_points
from linbayes.model.fitted import state_of
from tests.support import close, same_tables

pytestmark = pytest.mark.filterwarnings("ignore:.*new level")


class Drifting(StateSpace):
    """A level that takes Gaussian steps, and follows a fading slope and a constant drift."""

    name = "drifting"
    sentences = ("A slope's memory is in steps.",)
    states = {"level": 1.0, "slope": 0.0, "drift": 0.0}  # noqa: RUF012
    reversal = np.diag([1.0, -1.0, -1.0])

    def hyperparameters(self, timeline):
        return Sd("step", 0.2), Sd("slope", 0.1), Positive("memory", 8.0, 0.7), Sd("drift", 0.05)

    def transition(self, values, gaps):
        step, slope, memory, _ = values
        lost = -np.expm1(-gaps / memory)
        of_level = step**2 * gaps + (slope * memory) ** 2 * (2 * gaps / memory - 2 * lost - lost**2)
        of_both, of_slope = slope**2 * memory * lost**2, slope**2 * lost * (2 - lost)
        return (
            matrices([[1, memory * lost, gaps], [0, 1 - lost, 0], [0, 0, 1]]),
            matrices([[of_level, of_both, 0], [of_both, of_slope, 0], [0, 0, 0]]),
        )

    def start(self, values):
        step, slope, _, drift = values
        return matrices([[step**2, 0, 0], [0, slope**2, 0], [0, 0, drift**2]])


@dataclass(frozen=True)
class Wave(StateSpace):
    """A sinusoid whose two coefficients are random walks. It takes its period as an argument."""

    period: float

    name = "wave"
    mimics_noise = False
    states = {"cosine": 1.0, "sine": 0.0}  # noqa: RUF012
    reversal = np.diag([1.0, -1.0])

    def __post_init__(self):
        if self.period <= 2:
            raise lb.InputError("the period must be over 2 steps.")

    def hyperparameters(self, timeline):
        return Sd("size"), Sd("change", 0.1)

    def transition(self, values, gaps):
        cos, sin = np.cos(2 * np.pi * gaps / self.period), np.sin(2 * np.pi * gaps / self.period)
        variance = values[1] ** 2 * gaps
        return matrices([[cos, sin], [-sin, cos]]), matrices([[variance, 0], [0, variance]])

    def start(self, values):
        return matrices([[values[0] ** 2, 0], [0, values[0] ** 2]])


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(PROCESSES, "drifting", Drifting)
    monkeypatch.setitem(PROCESSES, "wave", Wave)


def drifting_kernel(rows, step, slope, memory, drift):
    """Return the level's covariance between rows, for series that start at time 0."""
    series, times = rows["g"].to_numpy(), rows["t"].to_numpy()
    a, b = times[:, None], times
    fading = np.exp(-a / memory) + np.exp(-b / memory) - np.exp(-np.abs(a - b) / memory) - 1
    integrated = (slope * memory) ** 2 * (2 * np.minimum(a, b) / memory + fading)
    kernel = step**2 * (1 + np.minimum(a, b)) + integrated + drift**2 * a * b
    return kernel * (series[:, None] == series)


def wave_kernel(rows, size, change):
    a, b = rows["t"].to_numpy()[:, None], rows["t"].to_numpy()
    return (size**2 + change**2 * np.minimum(a, b)) * np.cos(2 * np.pi * (a - b) / 7)


TRUTH = 0.5, 0.4, 5.0, 0.3


def panel(n_series, length, seed=0):
    """Return series with missing and uneven times, whose median gap is 1."""
    rng = np.random.default_rng(seed)
    g, times = np.indices((n_series, length)).reshape(2, -1)
    rows = pl.DataFrame({"g": g, "t": times + 0.5 * (times == 7), "x": rng.normal(size=len(g))})
    rows = rows.filter((rng.random(len(g)) < 0.85) | (times == 0) | (times == length - 1))
    level = np.linalg.cholesky(drifting_kernel(rows, *TRUTH)) @ rng.normal(size=len(rows))
    return rows.with_columns(y=3 + rows["x"] + level + 0.6 * rng.normal(size=len(rows)))


def new_rows(length):
    """Return a seen time, times between seen ones, forecasts, and a series that is new."""
    points = [(0, 0), (0, 6.6), (0, 6.8), (1, length), (1, length + 1), (1, length + 9)]
    points += [(99, 2), (99, length + 2)]
    rows = pl.DataFrame(points, {"g": pl.Int64, "t": pl.Float64}, orient="row")
    return rows.with_columns(x=np.linspace(-1, 1, len(rows)))


def kriged(kernel, noise, x, y):
    """Return the restricted log likelihood, and the mean and covariance of the rows after y's."""
    n = len(y)
    precision = np.linalg.inv(kernel[:n, :n] + noise**2 * np.eye(n))
    information = x[:n].T @ precision @ x[:n]
    slopes = np.linalg.solve(information, x[:n].T @ precision @ y)
    residuals, weights = y - x[:n] @ slopes, kernel[n:, :n] @ precision
    misfit = residuals @ precision @ residuals + (n - x.shape[1]) * np.log(2 * np.pi)
    value = (np.linalg.slogdet(precision)[1] - np.linalg.slogdet(information)[1] - misfit) / 2
    unexplained = x[n:] - weights @ x[:n]
    covariance = kernel[n:, n:] - weights @ kernel[:n, n:] + noise**2 * np.eye(len(x) - n)
    covariance += unexplained @ np.linalg.solve(information, unexplained.T)
    return value, x[n:] @ slopes + weights @ residuals, covariance


def with_intercept(rows):
    return np.column_stack([np.ones(len(rows)), rows["x"]])


def prior_of(rows):
    timeline = Timeline.of(as_points(rows["g"].to_numpy(), rows["t"].to_numpy()))
    grouping = Grouping("", ("",), tuple(Drifting.states), (), np.zeros(3), timeline=timeline)
    return Drifting().prior(grouping, GroupColumns(np.eye(3)[0], np.zeros(3))), timeline


def root_at(prior, values):
    step, slope, memory, drift = np.log(values) - np.log([0.2, 0.1, 8.0, 0.05])
    return prior.root(np.array([[step, slope, memory / 0.7, drift]]), 1.0, np.ones(1))


def dense(root):
    return root.times(np.eye(root.shape[0])[None])[0]


def test_the_root_and_its_derivatives_are_the_dense_ones():
    rows, rng = panel(2, 12), np.random.default_rng(1)
    prior, n = prior_of(rows)[0], len(rows)
    root, weights = root_at(prior, TRUTH), rng.normal(size=n)
    matrix, kernel = dense(root), drifting_kernel(rows, *TRUTH)
    close((matrix @ matrix.T)[:n, :n], kernel, 0, 1e-10)

    # The evidence of y = level + standard normal noise, and the posterior of u.
    y, precision = rows["y"].to_numpy(), np.linalg.inv(kernel + np.eye(n))
    posterior = np.linalg.inv(np.eye(3 * n) + matrix[:n].T @ matrix[:n])
    (gradient,) = root.gradient(
        y[None] @ matrix[:n] @ posterior, np.linalg.cholesky(posterior)[None]
    )
    for move in 1e-5 * np.eye(4):
        up, down = np.multiply(TRUTH, 1 + move), np.multiply(TRUTH, 1 - move)
        change = (root_at(prior, up).parameters - root_at(prior, down).parameters) / 2e-5
        of_kernel = (drifting_kernel(rows, *up) - drifting_kernel(rows, *down)) / 2e-5
        expected = (y @ precision @ of_kernel @ precision @ y - np.sum(precision * of_kernel)) / 2
        close(np.sum(gradient * change), expected, 1e-6)
        (stretched,) = root.stretched(change, weights[None] @ matrix[:n])
        close(matrix[:n] @ stretched, of_kernel @ weights, 0, 1e-6)


def forecast_of_levels(rows, new):
    """Return the new levels' loadings on the seen states, and the covariance that is left."""
    prior, timeline = prior_of(rows)
    root, m = root_at(prior, TRUTH), len(new)
    points = timeline.beside(as_points(new["g"].to_numpy(), new["t"].to_numpy()))
    forecast = Forecast(points, root.process, root.dynamics)
    levels = np.eye(3 * m)[:m].reshape(m, 3, m)
    loadings = root.values[0].T @ forecast.transposed_deviations(levels)
    deviations = forecast.deviations(root.values @ np.eye(3 * m).reshape(-1, 3, m))[:, 0]
    close(deviations.T, loadings.reshape(m, -1), 0, 1e-12)
    covariance = deviations.T @ deviations
    alone = forecast.row_loadings(np.arange(m), np.tile([1.0, 0, 0], (m, 1))) @ root.values
    close((alone[0] ** 2).sum(axis=1), covariance.diagonal())
    return forecast.onto_known(levels, len(rows)).reshape(m, -1), covariance, dense(root)


def test_new_points_have_the_joint_covariance_of_the_whole_process():
    rows, new = panel(2, 12), new_rows(12)[1:]
    on_seen, left, matrix = forecast_of_levels(rows, new)
    through_seen, n = on_seen @ matrix, len(rows)
    kernel = drifting_kernel(pl.concat([rows["g", "t"], new["g", "t"]]), *TRUTH)
    close(through_seen @ matrix[:n].T, kernel[n:, :n], 0, 1e-9)
    close(through_seen @ through_seen.T + left, kernel[n:, n:], 0, 1e-9)


def test_times_before_the_first_mirror_those_after_the_last():
    rows, gaps = panel(1, 12), np.array([1.0, 2.5, 6.0])
    after = pl.DataFrame({"g": 0, "t": 11 + gaps})
    on_last, later, _ = forecast_of_levels(rows, after)
    on_first, earlier, _ = forecast_of_levels(rows, after.with_columns(t=-gaps[::-1]))
    close(earlier[::-1, ::-1], later)
    close(on_first.reshape(3, 3, -1)[::-1, :, 0], on_last.reshape(3, 3, -1)[..., -1] * [1, -1, -1])


def test_reml_finds_the_dense_maximum_and_its_predictions():
    data, new = panel(5, 24), new_rows(24)
    model = lb.fit("y ~ x + drifting(t | g)", data, "reml")
    assert model.scales()["term"].to_list() == ["step", "slope", "memory", "drift"]
    estimates = np.array([model.stats["sigma"], *model.scales()["estimate"]])
    both, y = pl.concat([data["g", "t", "x"], new]), data["y"].to_numpy()

    def at(values):
        return kriged(drifting_kernel(both, *values[1:]), values[0], with_intercept(both), y)

    value, means, _ = at(estimates)
    close(model.predict(new)["mean"], means, 0, 1e-6)
    best = minimize(lambda logs: -at(np.exp(logs))[0], np.log([0.6, *TRUTH]), method="L-BFGS-B")
    close(value, -best.fun, 0, 1e-4)
    close(estimates, np.exp(best.x), 0.02)


def test_two_terms_add_up_and_one_takes_an_argument():
    data, new = panel(1, 60, seed=2), new_rows(60).with_columns(g=pl.lit(0, pl.Int64))
    wave = np.linalg.cholesky(wave_kernel(data, 2.0, 0.3) + 1e-9 * np.eye(len(data)))
    data = data.with_columns(y=data["y"] + wave @ np.random.default_rng(3).normal(size=len(data)))
    model = lb.fit("y ~ x + drifting(t) + wave(t, period=7)", data, "reml")
    assert model.scales()["group"].to_list() == ["drifting(t)"] * 4 + ["wave(t, period=7)"] * 2
    *of_trend, size, change = model.scales()["estimate"]
    both = pl.concat([data["g", "t", "x"], new])
    kernel = drifting_kernel(both, *of_trend) + wave_kernel(both, size, change)
    means = kriged(kernel, model.stats["sigma"], with_intercept(both), data["y"].to_numpy())[1]
    close(model.predict(new)["mean"], means, 0, 1e-6)


def ends_of_mixture(weights, means, sds):
    def miss(end, probability):
        return ndtr((end - means) / sds) @ weights - probability

    return [brentq(miss, -1e4, 1e4, args=(p,)) for p in (0.025, 0.975)]


def at_draws(draws, data, new):
    """Return the log likelihoods of y ~ drifting(t | g), and the moments of new rows and their sum.

    A draw is the noise's sd, and then the term's hyperparameters.
    """
    both, y = pl.concat([data["g", "t", "x"], new]), data["y"].to_numpy()
    ones, sums = np.ones((len(both), 1)), np.vstack([np.eye(len(new)), np.ones(len(new))])
    by_draw = (kriged(drifting_kernel(both, *draw[1:]), draw[0], ones, y) for draw in draws)
    logs, means, covariances = map(np.array, zip(*by_draw, strict=True))
    return logs, sums @ means.T, np.sqrt(np.einsum("si,dij,sj->sd", sums, covariances, sums))


def test_predictions_are_the_dense_mixture_over_the_posteriors_nodes():
    data, new = panel(2, 16), new_rows(16)
    model = lb.fit("y ~ drifting(t | g)", data)
    state = state_of(model)
    posterior = state.fit.posterior
    values = scale_values(state.layout, posterior.group_roots, posterior.nodes.series)
    _, means, sds = at_draws(np.array([np.sqrt(posterior.dispersions), *values]).T, data, new)
    table = model.predict(new)
    close(table["mean"], means[:-1] @ posterior.weights, 0, 1e-8)
    ends = [ends_of_mixture(posterior.weights, *row) for row in zip(means, sds, strict=True)]
    close(table["lower", "upper"], ends[:-1], 0, 1e-5)


def test_the_posterior_is_that_of_dense_importance_sampling():
    """Each time has two rows, which tell the noise from the level's steps."""
    once, new = panel(2, 12).with_columns(y=pl.col("y") - pl.col("x")), new_rows(12)
    errors = 0.4 * np.random.default_rng(1).normal(size=2 * len(once))
    data = pl.concat([once, once]).with_columns(y=pl.col("y") + errors)
    model = lb.fit("y ~ drifting(t | g)", data)
    units = data["y"].std(ddof=0) * np.array([1, 0.2, 0.1, 1, 0.05])

    # Adaptive importance sampling of the prior's normal scores. The sds are half-t.
    centre, root = np.zeros(5), np.eye(5)
    for size in (256, 256, 1024):
        normals = ndtri(qmc.Sobol(5, seed=0).random(size))
        scores = centre + normals @ root.T
        draws = t.isf(ndtr(-scores) / 2, 3) * units + 1e-6
        draws[:, 3] = 8 * np.exp(0.7 * scores[:, 3])
        logs, means, sds = at_draws(draws, data, new)
        weights = softmax(logs + (normals**2 - scores**2).sum(axis=1) / 2)
        centre = weights @ scores
        root = np.linalg.cholesky(
            1.5 * np.cov(scores.T, aweights=weights, ddof=0) + 0.1 * np.eye(5)
        )
    assert 1 / (weights @ weights) > 200

    table = pl.concat([model.predict(new), model.predict(new, total=True)])
    for row, mean, sd in zip(table.rows(named=True), means, sds, strict=True):
        ends = ends_of_mixture(weights, mean, sd)
        close([row["lower"], row["upper"]], ends, 0, 0.03 * np.ptp(ends))
        close(row["mean"], weights @ mean, 0, 0.01 * np.ptp(ends))
    for estimate, values in zip(model.scales()["estimate"], draws.T[1:], strict=True):
        close(weights @ (values < estimate), 0.5, 0, 0.07)


def test_it_is_summarised_drawn_from_and_saved(tmp_path):
    data, new = panel(3, 16), new_rows(16)
    model = lb.fit("y ~ x + drifting(t | g)", data)
    text = str(model.summary())
    assert all(words in text for words in ("drifting(t | g)", "memory", "memory is in steps."))
    assert "correlation" not in text
    assert "memory(drifting(t | g))" in model.sample(5, 0).columns
    table = model.predict(new)
    parts = model.explain(new)
    close(parts["baseline"] + parts["x"] + parts["drifting(t | g)"], table["mean"])
    model.save(tmp_path / "model.json")
    same_tables(lb.load(tmp_path / "model.json").predict(new), table)


@pytest.mark.parametrize("name", ["bayes-poisson", "poisson"])
def test_counts_follow_a_wave_into_the_future(name, tmp_path):
    times = np.arange(70.0)
    sine, cosine = np.sin(2 * np.pi * times / 7), np.cos(2 * np.pi * times / 7)
    counts = np.random.default_rng(0).poisson(np.exp(3 + sine))
    rows = pl.DataFrame({"t": times, "y": counts, "sine": sine, "cosine": cosine})
    lb.fit("y ~ wave(t, 7)", rows[:56], name).save(tmp_path / "model.json")
    # This wave doesn't change, so the forecasts are near those of a regression on it.
    fixed = lb.fit("y ~ sine + cosine", rows[:56], "poisson").predict(rows[56:])
    close(lb.load(tmp_path / "model.json").predict(rows[56:])["mean"], fixed["mean"], 0.1)


@pytest.mark.parametrize(
    "term, message",
    [
        ("wave(t)", "needs a period"),
        ("wave(t, 'week')", "needs a column of dates"),
        ("wave(t, 2)", "must be over 2"),
        ("wave(t, size=3)", "takes a column of times, period"),
        ("drifting(t, 3)", r"as in drifting\(t\)"),
        ("log(drifting(t))", "a term of its own"),
        ("drifitng(t)", 'Did you mean "drifting"'),
    ],
)
def test_a_wrong_term_is_refused(term, message):
    with pytest.raises(lb.InputError, match=message):
        lb.fit(f"y ~ {term}", panel(1, 12))
