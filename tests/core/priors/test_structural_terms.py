"""trend() and season() in formulas: against dense Gaussian algebra, statsmodels and simulation."""

from datetime import date, datetime, timedelta
from functools import cache

import numpy as np
import polars as pl
import pytest
from scipy.linalg import block_diag, expm
from scipy.optimize import minimize
from scipy.special import ndtri, softmax
from scipy.stats import binom, qmc

import linbayes as lb
from linbayes.core.linalg.span_stack import SpanStack
from linbayes.core.methods import multilevel
from linbayes.core.posterior.hyperparameters import scale_values
from linbayes.core.priors.season import Season
from linbayes.core.priors.trend import Trend
from linbayes.core.summaries.timeline import Timeline
from linbayes.model.fitted import state_of
from linbayes.model.imputation.missing_values import groupings_and_paths
from tests.core.priors.test_state_space import drifting_kernel, ends_of_mixture, kriged
from tests.support import close, quick_and_long, same_tables

pytestmark = pytest.mark.filterwarnings("ignore:.*(new level|can't be told from)")

MONTHLY = "y ~ x + trend(t) + season(t, 12)"


def season_kernel(rows, period, size, change, smoothness):
    series, times = rows["g"].to_numpy(), rows["t"].to_numpy()
    orders = np.arange(1, period // 2 + 1)
    shares = orders ** (-2.0 * smoothness) * np.where(2 * orders == period, 0.5, 1.0)
    cycle = (
        np.cos(2 * np.pi * np.subtract.outer(times, times)[..., None] * orders / period) @ shares
    )
    walks = size**2 + change**2 * np.minimum.outer(times, times)
    return walks * cycle / shares.sum() * (series[:, None] == series)


def kernel_of(rows, step, slope, memory, drift, *of_season, period=12):
    return drifting_kernel(rows, step, slope, memory, drift) + season_kernel(
        rows, period, *of_season
    )


TRUTH = 0.4, 0.08, 20.0, 0.1, 2.0, 0.06, 0.6


def simulated(times, seed=0, n_series=1, truth=TRUTH, noise=0.5):
    rng = np.random.default_rng(seed)
    rows = pl.DataFrame(
        {"g": np.repeat(np.arange(n_series), len(times)), "t": np.tile(times, n_series) * 1.0}
    )
    root = np.linalg.cholesky(kernel_of(rows, *truth) + noise**2 * np.eye(len(rows)))
    x = rng.normal(size=len(rows))
    return rows.with_columns(x=x, y=5 + x + root @ rng.normal(size=len(rows)))


def design_of(rows):
    return np.column_stack([np.ones(len(rows)), rows["x"]])


UNEVEN = np.array([t + 0.25 * (t == 41) for t in range(76) if t % 11 != 7])
# Seen, between seen times, and ahead.
NEW = pl.DataFrame(
    {"g": [0] * 7, "t": [3.0, 7.0, 50.2, 50.7, 76.0, 77.0, 99.0], "x": np.linspace(-1, 1, 7)}
)


@cache
def uneven_fit(model):
    return lb.fit(MONTHLY, simulated(UNEVEN), model)


def test_reml_finds_the_dense_maximum_and_its_predictions():
    data, model = simulated(UNEVEN), uneven_fit("reml")
    both = pl.concat([data["g", "t", "x"], NEW])

    def at(values):
        kernel = kernel_of(both, *values[1:])
        return kriged(kernel, values[0], design_of(both), data["y"].to_numpy())

    value, means, _ = at([model.stats["sigma"], *model.scales()["estimate"].fill_null(1.0)])
    close(model.predict(NEW)["mean"], means, 0, 1e-6)
    logs = np.log([0.5, *TRUTH])
    bounds = [(log - 8, log + 3) for log in logs]
    assert value > -minimize(lambda x: -at(np.exp(x))[0], logs, bounds=bounds).fun - 1e-3


def test_predictions_and_totals_are_the_dense_mixture_over_the_nodes():
    data = simulated(UNEVEN, n_series=2)
    new = pl.concat([NEW, NEW[-3:].with_columns(g=pl.lit(1, NEW["g"].dtype))])
    model = lb.fit("y ~ trend(t | g) + season(t, 12 | g) + ar1(t | g)", data)
    state = state_of(model)
    posterior = state.fit.posterior
    assert len(posterior.structure.eliminated) == 3
    values = scale_values(state.layout, posterior.group_roots, posterior.nodes.series)
    both = pl.concat([data["g", "t", "x"], new], how="vertical_relaxed")
    times, same = both["t"].to_numpy(), np.equal.outer(both["g"].to_numpy(), both["g"].to_numpy())
    sums, by_node = np.vstack([np.eye(len(new)), np.ones(len(new))]), []
    for node, of_node in enumerate(np.transpose(values)):
        step, slope, memory, drift, start, *of_season, sd, _ = of_node
        rate, first, limiting = (part[node] for part in posterior.nodes.series[2].dynamics)
        ages = -2 * rate * np.minimum.outer(times, times)
        path = (first**2 * np.exp(ages) - limiting**2 * np.expm1(ages)) * sd**2
        kernel = kernel_of(both, step, slope, memory, drift, *of_season)
        kernel += same * (start**2 - step**2 + path * np.exp(-rate * abs(times[:, None] - times)))
        noise, ones = np.sqrt(posterior.dispersions[node]), np.ones((len(both), 1))
        _, mean, covariance = kriged(kernel, noise, ones, data["y"].to_numpy())
        by_node.append([sums @ mean, np.sqrt(np.diag(sums @ covariance @ sums.T))])
    means, sds = np.transpose(by_node, (1, 2, 0))
    ends = [ends_of_mixture(posterior.weights, *row) for row in zip(means, sds, strict=True)]
    table = model.predict(new)
    close(table["mean"], means[:-1] @ posterior.weights, 0, 1e-7)
    close(table["lower", "upper"], ends[:-1], 0, 1e-5)
    total = model.predict(new, total=True)
    close(total["lower", "upper"], ends[-1:], 0, 0.03 * np.ptp(ends[-1]))


def test_it_filters_as_statsmodels_does():
    from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother

    data = simulated(np.arange(100)).filter(pl.col("t") % 17 != 5)
    model = lb.fit("y ~ 0 + trend(t) + season(t, 7)", data, "reml")
    step, slope, memory, drift, size, change, smoothness = model.scales()["estimate"].fill_null(1.0)
    # The trend's matrices over one step, by Van Loan's method from its differential equation.
    rates = np.array([[0, 1, 1], [0, -1 / memory, 0], [0, 0, 0]])
    diffusion = np.diag([step**2, 2 * slope**2 / memory, 0])
    blocks = expm(np.block([[-rates, diffusion], [0 * rates, rates.T]]))
    angles, shares = 2 * np.pi * np.arange(1, 4) / 7, np.arange(1.0, 4) ** (-2 * smoothness)
    shares = np.diag(np.repeat(shares / shares.sum(), 2))
    turns = ([[np.cos(a), np.sin(a)], [-np.sin(a), np.cos(a)]] for a in angles)

    y = np.full(124, np.nan)
    y[data["t"].cast(int)] = data["y"]
    peer = KalmanSmoother(1, 9, 9)
    peer.bind(y)
    peer["design"], peer["obs_cov"] = [[1.0, 0, 0, 1, 0, 1, 0, 1, 0]], [[model.stats["sigma"] ** 2]]
    peer["transition"], peer["selection"] = block_diag(blocks[3:, 3:].T, *turns), np.eye(9)
    peer["state_cov"] = block_diag(blocks[3:, 3:].T @ blocks[:3, 3:], change**2 * shares)
    start = block_diag(np.diag([step, slope, drift]) ** 2, size**2 * shares)
    peer.initialize_known(np.zeros(9), start)
    smoothed = peer.smooth()

    rows = pl.DataFrame({"t": np.arange(124.0)})
    states = smoothed.smoothed_state
    close(model.predict(rows)["mean"], peer["design"][0] @ states, 0, 1e-6)
    parts = model.explain(rows)
    for name, expected in ("trend(t)", states[0]), ("season(t, 7)", states[3::2].sum(axis=0)):
        close(parts[name] - parts[name][0], expected - expected[0], 0, 1e-6)
    close(model.stats["reml_log_likelihood"], smoothed.llf, 0, 1e-5)


def test_the_integral_over_eight_hyperparameters_is_that_of_many_more_nodes(monkeypatch):
    problems, integrate = [], multilevel.integrate_scales
    monkeypatch.setattr(
        multilevel, "integrate_scales", lambda p, mode: problems.append(p) or integrate(p, mode)
    )
    data = simulated(np.arange(48), seed=3).with_columns(y=pl.col("y") - pl.col("x"))
    model = lb.fit("y ~ trend(t) + season(t, 12)", data)
    (problem,) = problems
    centre, root = problem.mode().point, np.eye(8)
    for size in (1024, 1024, 4096):
        normals = ndtri(qmc.Sobol(8, seed=size).random(size))
        points = centre + normals @ root.T
        logs = problem.log_density(points) + (normals**2).sum(axis=1) / 2
        weights, volume = softmax(logs), np.linalg.slogdet(root)[1] + 4 * np.log(2 * np.pi)
        centre = weights @ points
        root = np.linalg.cholesky(
            1.5 * np.cov(points.T, aweights=weights, ddof=0) + 0.01 * np.eye(8)
        )
    assert 1 / (weights @ weights) > 400
    close(model.stats["log_evidence"], np.logaddexp.reduce(logs) - np.log(size) + volume, 0, 0.15)

    points = points[np.searchsorted(weights.cumsum(), (np.arange(600) + 0.5) / 600)]
    sigmas, roots = np.sqrt(problem.dispersions(points)), problem.roots(points)
    values = scale_values(
        problem.layout, problem.group_roots(points), dict(enumerate(roots.groups))
    )
    for estimate, sample in zip(model.scales()["estimate"], values, strict=True):
        close((sample < estimate).mean(), 0.5, 0, 0.08)
    new = pl.DataFrame({"g": 0, "t": [48.0, 71.0]})
    both = pl.concat([data["g", "t"], new], how="vertical_relaxed")
    by_node = [
        kriged(kernel_of(both, *at), sigma, np.ones((50, 1)), data["y"].to_numpy())
        for sigma, *at in zip(sigmas, *values, strict=True)
    ]
    for at, row in enumerate(model.predict(new).rows(named=True)):
        means, variances = np.transpose([(mean[at], spread[at, at]) for _, mean, spread in by_node])
        ends = ends_of_mixture(np.full(600, 1 / 600), means, np.sqrt(variances))
        close([row["lower"], row["upper"]], ends, 0, 0.02 * np.ptp(ends))


@quick_and_long("n_fits", [12], [400])
def test_forecasts_and_totals_cover(n_fits):
    check_coverage("bayes-linear", n_fits)


@pytest.mark.calibration
def test_those_of_counts_cover():
    check_coverage("bayes-poisson", 150)


def check_coverage(model, n_fits):
    """Each series draws the proportions of its scales from the terms' priors, so 90% means 90%."""
    rng, hits = np.random.default_rng(0), []
    timeline = Timeline(np.zeros(72, np.intp), np.arange(72.0), 1.0)
    priors = [*Trend().hyperparameters(timeline), *Season(12).hyperparameters(timeline)]
    for seed in range(n_fits):
        truth = [p.median * rng.lognormal(0, p.log_sd) * (0.5 if p.is_sd else 1) for p in priors]
        rows = simulated(
            np.arange(96), seed, truth=truth, noise=0.5 if model == "bayes-linear" else 1e-3
        )
        if model == "bayes-poisson":
            eta = (rows["y"] - rows["y"][:72].mean()) / rows["y"][:72].std() / 2
            rows = rows.with_columns(y=rng.poisson(np.exp(4 + eta.to_numpy())))
        fitted, later = lb.fit(MONTHLY, rows[:72], model), rows[72:]
        actual = np.array([later["y"][0], later["y"][-1], later["y"].sum()])
        by_level = []
        for level in (0.5, 0.9):
            each = fitted.predict(later[[0, -1]], level=level)["lower", "upper"]
            total = fitted.predict(later, total=True, level=level)["lower", "upper"]
            lower, upper = np.vstack([each.to_numpy(), total.to_numpy()]).T
            # A count on an end of its interval is half within it.
            by_level.append((np.sign(actual - lower) + np.sign(upper - actual)) / 2)
        hits.append(by_level)
    for level, counts in zip((0.5, 0.9), np.sum(hits, axis=0), strict=True):
        least, most = binom.interval(0.999, n_fits, level)
        assert (least <= counts).all() and (counts <= most).all()


def test_times_before_the_first_go_on_with_the_season_and_widen():
    pattern = np.array([3.0, -1, 0, -2])
    y = (
        10
        + 0.1 * np.arange(40)
        + np.tile(pattern, 10)
        + np.random.default_rng(0).normal(0, 0.05, 40)
    )
    model = lb.fit("y ~ trend(t) + season(t, 4)", {"t": np.arange(40), "y": y})
    table = model.predict({"t": np.arange(-8, 0)})
    close(table["mean"], 10 + 0.1 * np.arange(-8, 0) + np.tile(pattern, 2), 0, 0.15)
    assert table["std"][0] > table["std"][4]


def months(n, every=1):
    return [date(2015 + every * k // 12, every * k % 12 + 1, 1) for k in range(n)]


@pytest.mark.parametrize(
    "times, period, steps",
    [
        (months(60), "year", 12),
        (months(60, 3), "year", 4),
        (months(60), "6 months", 6),
        ([date(2020, 2, 1) + timedelta(k) for k in range(60)], "week", 7),
        ([date(2020, 2, 1) + timedelta(k) for k in range(60)], 7, 7),
        ([date(2020, 2, 1) + timedelta(7 * k) for k in range(60)], "4 weeks", 4),
        ([datetime(2020, 2, 1) + timedelta(hours=k) for k in range(60)], "day", 24),
        ([datetime(2020, 2, 1) + timedelta(minutes=10 * k) for k in range(60)], "hour", 6),
        (1949 + np.arange(60) / 12, 1, 12),
        (1.7e9 + 3600 * np.arange(60), 4 * 3600, 4),
    ],
)
def test_a_period_in_any_units_is_one_in_steps(times, period, steps):
    cycle = np.sin(2 * np.pi * np.arange(60) / steps + 1)
    data = pl.DataFrame({"when": times, "y": cycle + np.random.default_rng(0).normal(0, 0.05, 60)})
    model = lb.fit(f"y ~ season(when, {period!r}, k=1)", data[:45])
    root = state_of(model).fit.posterior.nodes.series[0]
    assert root.process.period == steps
    assert (root.gaps[1:] == 1).all()
    close(model.predict(data)["mean"], cycle, 0, 0.1)


def test_arguments_go_before_or_after_the_series():
    data = simulated(np.arange(24), n_series=2)
    for term in "season(t, 12, k=2 | g)", "season(t | g, 12, k=2)", "season(t, 12 | g, k=2)":
        (series,) = state_of(lb.fit(f"y ~ {term}", data)).layout.paths
        assert series.name == "season(t, 12, k=2 | g)"
        assert len(series.terms) == 4


@pytest.mark.parametrize(
    "term, message",
    [
        ("season(t)", "needs a period"),
        ("season(t, 0)", "needs a period"),
        ("season(t, [3, 4])", "needs a period"),
        ("season(month, 'fortnight')", 'for dates "minute"'),
        ("season(t, 'year')", "needs a column of dates, and t is not one"),
        ("season(month, 12)", "could count days or steps"),
        ("season(month, 'week')", "a step is 30.44 days, a season must last at least 2 steps"),
        ("season(t, 12, k=7)", "harmonics from 1 to 6"),
        ("season(t, 12, k=1.5)", "whole number from 1 to 50"),
        ("season(t, 12 | g, period=4)", "takes a column of times"),
        ("trend(t, 12)", r"as in trend\(t\)"),
    ],
)
def test_a_wrong_term_is_refused(term, message):
    data = simulated(np.arange(24)).with_columns(month=pl.Series(months(24)))
    with pytest.raises(lb.InputError, match=message):
        lb.fit(f"y ~ {term}", data)


def test_a_long_season_beside_larger_series_is_refused_with_a_remedy():
    g, t = np.indices((5, 600)).reshape(2, -1)
    with pytest.raises(
        lb.InputError, match=r"7,200 coefficients in season\(t, 12\).*never changes"
    ):
        lb.fit("y ~ trend(t | g) + season(t, 12)", {"g": g, "t": t, "y": np.sin(t + g)})


@pytest.mark.parametrize("noise", [1e-1, 1e-3])
def test_a_line_and_a_pattern_with_hardly_any_noise_go_on(noise):
    times = np.arange(150)
    exact = 100 + 2 * times + np.tile([30.0, -10, 0, -20, 5, -5], 25)
    y = exact[:120] + noise * np.random.default_rng(0).normal(size=120)
    table = lb.fit("y ~ trend(t) + season(t, 6)", {"t": times[:120], "y": y}).predict({"t": times})
    close(table["mean"], exact, 0, 5 * noise)
    assert (table["lower"].to_numpy() < exact).all() and (table["upper"].to_numpy() > exact).all()
    close(table["std"][:120], noise, 0.5)


def test_one_with_none_goes_on_too_and_says_so():
    times = np.arange(60)
    exact = 100 + 2 * times + np.tile([30.0, -10, 0, -20, 5, -5], 10)
    with pytest.warns(lb.DataWarning, match="fitted exactly"):
        model = lb.fit("y ~ trend(t) + season(t, 6)", {"t": times[:48], "y": exact[:48]})
    close(model.predict({"t": times})["mean"], exact, 0, 1e-3)


def test_it_is_summarised_saved_and_updated(tmp_path):
    data, model = simulated(UNEVEN), uneven_fit("bayes-linear")
    assert all(word in str(model.summary()) for word in ("trend(t)", "memory", "smoothness"))
    model.save(tmp_path / "model.json")
    same_tables(lb.load(tmp_path / "model.json").predict(NEW), model.predict(NEW))
    close(model.explain(NEW).sum_horizontal(), model.predict(NEW)["mean"])
    same_tables(lb.fit(MONTHLY, data[:40]).update(data[40:]).predict(NEW), model.predict(NEW), 1e-5)


def test_means_and_effects_keep_the_trend_and_the_season():
    """They are part of the mean, so averaging them out would give the level at the start."""
    rng, times = np.random.default_rng(0), np.arange(80)
    sale = rng.random(80) < 0.5
    y = rng.poisson(np.exp(2 + times / 30 + np.sin(np.pi * times / 2) + 0.4 * sale))
    data = pl.DataFrame({"t": times, "sale": sale, "y": y})
    model = lb.fit("y ~ sale + trend(t) + season(t, 4)", data, "bayes-poisson")
    expected = [model.predict(data.with_columns(sale=on))["mean"].mean() for on in (False, True)]
    close(model.means("sale", data)["estimate"], expected, 0.01)
    close(model.effects("sale", data)["estimate"], np.diff(expected), 0.02)


def test_a_season_alone_is_checked_for_serial_correlation():
    def check(truth):
        data = simulated(np.arange(200), truth=truth)
        table = lb.fit("y ~ x + season(t, 12)", data).diagnose(data)
        return table.row(by_predicate=pl.col("check") == "serial correlation", named=True)

    assert "ar1(t)" in check(TRUTH)["remedy"]
    assert check((0, 0, 1, 0, *TRUTH[4:]))["passed"]


def test_many_groups_beside_a_trend_give_the_dense_mixture():
    rng = np.random.default_rng(0)
    rows = simulated(np.arange(150), truth=(*TRUTH[:4], 0, 0, 1))
    h = np.append(rng.permutation(150) % 64, [3, 3, 5, 7, 9, 9, 11])
    data = rows.with_columns(h=h[:150], y=pl.col("y") - pl.col("x") + rng.normal(size=64)[h[:150]])
    new = NEW.with_columns(h=h[150:], t=2 * pl.col("t"))
    model = lb.fit("y ~ trend(t) + (1 | h)", data)
    state = state_of(model)
    posterior = state.fit.posterior
    assert isinstance(posterior.gaussians.tree.blocks[0].to_dense, SpanStack)
    values = scale_values(state.layout, posterior.group_roots, posterior.nodes.series)
    both, by_node = pl.concat([data["g", "t"], new["g", "t"]]), []
    for sigma, *of_trend, sd in zip(np.sqrt(posterior.dispersions), *values, strict=True):
        kernel = drifting_kernel(both, *of_trend) + sd**2 * np.equal.outer(h, h)
        _, mean, covariance = kriged(kernel, sigma, np.ones((157, 1)), data["y"].to_numpy())
        by_node.append([mean, np.sqrt(covariance.diagonal())])
    by_row = np.transpose(by_node, (2, 1, 0))
    ends = [ends_of_mixture(posterior.weights, *row) for row in by_row]
    close(model.predict(new)["lower", "upper"], ends, 0, 1e-5)


def test_a_column_with_holes_follows_a_trend_and_its_season_as_one_path():
    data = simulated(np.arange(30))
    design = state_of(lb.fit("y ~ x + trend(t) + season(t, 3)", data)).design
    assert list(groupings_and_paths(design)[1]) == ["trend(t)"]


def test_the_noise_may_have_a_season():
    times = np.arange(160)
    sds = np.exp(np.cos(np.pi * times / 2))
    data = {"t": times, "y": sds * np.random.default_rng(0).normal(size=160)}
    table = lb.fit("y ~ 1", data, noise="~ season(t, 4, k=1)").predict({"t": [160, 161, 162]})
    close(table["std"], sds[:3], 0.25)
