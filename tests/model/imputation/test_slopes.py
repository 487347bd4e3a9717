"""Imputed slopes against the truth, and against those of the same table without its holes."""

import numpy as np
import polars as pl
import pytest
from scipy import stats
from scipy.signal import lfilter
from scipy.special import expit

import linbayes as lb
from linbayes.model.imputation import imputer
from tests.rates import assert_covers, holds
from tests.support import close

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")
LEVELS = 0.5, 0.8, 0.95


def impute_at_most(monkeypatch, count):
    monkeypatch.setattr(imputer.Imputer.fitted, "__defaults__", (count,))


def autoregression(rng, n, rho):
    return lfilter([np.sqrt(1 - rho**2)], [1, -rho], rng.normal(size=n + 200))[200:]


def mostly_where_high(rng, y):
    """A third of the rows, nearly all of them among the highest."""
    return rng.random(len(y)) < expit(7 * (stats.rankdata(y) / len(y) - 0.68))


def in_groups(kind, rng, size):
    n_groups = 40 * size
    g = np.repeat(np.arange(n_groups), 6)
    z, effects = rng.normal(size=len(g)), rng.normal(0, 0.8, n_groups)[g]
    x = rng.normal(size=n_groups)[g] + 0.3 * z + rng.normal(0, 0.5, len(g))
    if kind == "between":
        z = z[:n_groups][g]
        x = 0.5 * z + rng.normal(0, 0.85, n_groups)[g]
    y = x + z / 2 + effects + rng.normal(0, 0.5, len(g))
    lost = mostly_where_high(rng, y if kind == "within" else np.bincount(g, y))
    return {"x": x, "z": z, "y": y, "g": g}, {"x": lost if kind == "within" else lost[g]}


def in_series(kind, rng, size):
    n = 200 * size
    z = rng.normal(size=n)
    x = autoregression(rng, n, 0.9) + 0.2 * z
    y = x + z / 2 + autoregression(rng, n, 0.8) + rng.normal(0, 0.3, n)
    lost = np.repeat(rng.random(n // 8) < 0.3, 8) if kind == "gaps" else mostly_where_high(rng, y)
    return {"x": x, "z": z, "y": y, "t": np.arange(n)}, {"x": lost}


def four_in_series(kind, rng, size):
    """Two columns lack the times at which the response is high, and two lack runs of eight."""
    n = 200 * size
    z = rng.normal(size=n)
    x = np.array([autoregression(rng, n, 0.9) + 0.2 * z for _ in range(4)])
    y = x.sum(axis=0) + z / 2 + 1.5 * autoregression(rng, n, 0.8) + rng.normal(0, 0.4, n)
    lost = [mostly_where_high(rng, y) for _ in range(2)]
    lost += [np.repeat(rng.random(n // 8) < 0.3, 8) for _ in range(2)]
    names = ["x", "x2", "x3", "x4"]
    columns = dict(zip(names, x, strict=True)) | {"z": z, "y": y, "t": np.arange(n)}
    return columns, dict(zip(names, lost, strict=True))


def shaped(kind, rng, size):
    z = rng.normal(size=(n := 400 * size))
    if kind == "zeros":
        x = (rng.logistic(size=n) < 0.7 * z - 1) * rng.lognormal(0.3 * z, 0.7)
    elif kind == "count":
        x = 1.0 * rng.poisson(np.exp(0.8 + 0.4 * z))
    else:
        x = 3 * stats.norm.cdf(0.5 * z + rng.normal(0, 0.85, n))
    y = x + z / 2 + rng.normal(0, 1.5, n)
    return {"x": x, "z": z, "y": y}, {"x": mostly_where_high(rng, y)}


def overdispersed(kind, rng, size):
    z = rng.normal(size=(n := 400 * size))
    x = 0.2 * z + rng.normal(0, 0.45, n)
    y = rng.poisson(np.exp(2 + x + z / 5) * rng.gamma(2, 0.5, n))
    return {"x": x, "z": z, "y": y}, {"x": rng.random(n) < 1 / 3}


def gaussian_column(kind, rng, size):
    z = rng.normal(size=(n := 400 * size))
    x, noise = 0.4 * z + 0.9 * rng.normal(size=n), rng.normal(size=n)
    g = np.arange(n) % (40 * size)
    time = rng.exponential(size=n) * np.exp(-0.7 * x - 0.3 * z)
    y = {
        "line": x + z / 2 + noise,
        "square": x + 0.7 * x**2 + noise,
        "interaction": x + 0.8 * x * z + noise,
        "logistic": x + z / 2 > rng.logistic(size=n),
        "time": np.minimum(time, 2),
        "groups": x + z / 2 + noise + rng.normal(size=40 * size)[g],
    }[kind]
    lost = mostly_where_high(rng, 2 * y + z if kind == "logistic" else y)
    return {"x": x, "z": z, "y": y, "e": time < 2, "g": g}, {"x": lost}


GROUPED, PLAIN = "y ~ x + z + (1 | g)", "y ~ x + z"
DESIGNS = {
    "between groups": (in_groups, "between", GROUPED, "reml", {}),
    "within groups": (in_groups, "within", GROUPED, "reml", {}),
    "whole groups": (in_groups, "whole", GROUPED, "reml", {}),
    "between clusters": (in_groups, "between", PLAIN, "ols", {"cluster": "g"}),
    "within clusters": (in_groups, "within", PLAIN, "ols", {"cluster": "g"}),
    "series": (four_in_series, "", "y ~ x + x2 + x3 + x4 + z + ar1(t)", "reml", {}),
    "points": (in_series, "points", "y ~ x + z + ar1(t)", "reml", {}),
    "gaps": (in_series, "gaps", "y ~ x + z + ar1(t)", "bayes-linear", {}),
    "zeros": (shaped, "zeros", PLAIN, "ols", {}),
    "count": (shaped, "count", PLAIN, "ols", {}),
    "bounded": (shaped, "bounded", PLAIN, "ols", {}),
    "overdispersed": (overdispersed, "", PLAIN, "poisson", {"errors": "robust"}),
    "line": (gaussian_column, "line", PLAIN, "bayes-linear", {}),
    "rubin": (gaussian_column, "line", PLAIN, "ols", {}),
    "square": (gaussian_column, "square", "y ~ x + I(x ** 2)", "bayes-linear", {}),
    "interaction": (gaussian_column, "interaction", "y ~ x * z", "bayes-linear", {}),
    "logistic": (gaussian_column, "logistic", PLAIN, "bayes-logistic", {}),
    "cox": (gaussian_column, "time", "Surv(y, e) ~ x + z", "cox", {}),
    "hazard": (gaussian_column, "time", "Surv(y, e) ~ x + z", "bayes-hazard", {}),
    "groups": (gaussian_column, "groups", GROUPED, "bayes-linear", {}),
}
# In the other designs, each column with holes has a slope of 1.
TRUTHS = {"square": {"I(x ** 2)": 0.7}, "interaction": {"x:z": 0.8}, "cox": {"x": 0.7}}


def tables(design, seed, size=1):
    """Return the complete table, the same with holes, and the names of the columns with those."""
    make, kind, *_ = DESIGNS[design]
    data, lost = make(kind, np.random.default_rng(seed), size)
    holed = data | {column: np.where(rows, np.nan, data[column]) for column, rows in lost.items()}
    return pl.DataFrame(data), pl.DataFrame(holed), list(lost)


def slopes(design, seed, size=1):
    """Return a row for each judged coefficient, from both tables, in the unit of its true value."""
    _, _, formula, name, options = DESIGNS[design]
    data, holed, names = tables(design, seed, size)
    truths = TRUTHS.get(design, dict.fromkeys(names, 1.0))
    imputed = lb.fit(formula, holed, name, impute=True, **options)
    complete = lb.fit(formula, data, name, **options)
    columns, truth = {"seed": seed}, np.array(list(truths.values()))
    for prefix, model in ("", imputed), ("complete_", complete):
        for level in LEVELS:
            table = model.coefficients(level=level).filter(pl.col("term").is_in(list(truths)))
            columns[f"{prefix}covers_{level}"] = holds(table, truth)
        columns |= {
            prefix + key: table[key].to_numpy() / truth for key in ("estimate", "std_error")
        }
    return pl.DataFrame(columns)


def assert_mean_square(ratio, count):
    low, high = np.array(stats.chi2.interval(0.998, count)) / count
    assert low < ratio < high, f"{ratio:.2f} times the stated variance, not {low:.2f} to {high:.2f}"


def assert_agrees_with_complete_tables(rows):
    """The two estimates of a table differ by 0 on average, with the difference of their variances.

    That is Hausman's test. It judges only what the holes add, so it needs few tables.
    """
    gaps = rows["estimate"] - rows["complete_estimate"]
    by_table = rows.with_columns(gap=gaps).group_by("seed").agg(pl.col("gap").mean())["gap"]
    error = by_table.std() / np.sqrt(len(by_table))
    missing = 1 - (rows["complete_std_error"] / rows["std_error"]) ** 2
    ratio = ((gaps / rows["std_error"]) ** 2).sum() / missing.sum()
    print(f"A bias of {gaps.mean():.3f} ± {error:.3f}; holes add {ratio:.2f} x the stated variance")
    assert abs(gaps.mean()) < stats.t.ppf(0.999, len(by_table) - 1) * error
    assert_mean_square(ratio, len(rows))


def assert_honest_intervals(each_table):
    rows = pl.concat(each_table)
    ratio = (((rows["estimate"] - 1) / rows["std_error"]) ** 2).mean()
    shares = ", ".join(f"{rows[f'covers_{level}'].mean():.1%}" for level in LEVELS)
    print(f"{len(rows)} slopes err by {np.sqrt(ratio):.2f} stated errors, and cover {shares}")
    assert_mean_square(ratio, len(rows))
    for level in 0.5, 0.8:
        assert_covers([table[f"covers_{level}"].to_numpy() for table in each_table], level)


@pytest.mark.calibration
@pytest.mark.parametrize(
    ("design", "n_tables"),
    [("between groups", 40), ("within groups", 30), ("series", 12), ("zeros", 25)],
)
def test_a_slope_is_unbiased_and_covers(design, n_tables, monkeypatch):
    if design == "series":  # whose fits are slow, so it gets the fewest that any model does
        impute_at_most(monkeypatch, 20)
    each_table = [slopes(design, seed) for seed in range(n_tables)]
    assert_agrees_with_complete_tables(pl.concat(each_table))
    assert_honest_intervals(each_table)


@pytest.mark.calibration
def test_slopes_of_a_gaussian_column_are_unbiased_and_cover_in_any_model():
    """The models share their chain and their pooling, so their intervals are counted together."""
    each_table = []
    designs = "line", "rubin", "square", "interaction", "logistic", "cox", "groups"
    for number, design in enumerate(designs):
        each_table += [slopes(design, 100 * number + seed) for seed in range(8)]
        assert_agrees_with_complete_tables(pl.concat(each_table[-8:]))
    assert_honest_intervals(each_table)


@pytest.mark.calibration
@pytest.mark.parametrize("design", [d for d in DESIGNS if d not in ("series", "hazard", "rubin")])
def test_no_bias_is_left_in_a_large_table(design, monkeypatch):
    """A fault in the imputation doesn't shrink with the rows, as chance does."""
    if design not in ("zeros", "square", "interaction"):  # whose memories outlast a short chain
        impute_at_most(monkeypatch, 12)
    (row,) = slopes(design, 1, 50 if design == "square" else 25).to_dicts()
    gap = row["estimate"] - row["complete_estimate"]
    error = np.sqrt(max(row["std_error"] ** 2 - row["complete_std_error"] ** 2, 0.0))
    print(f"{design}: a bias of {gap:.3f} ± {error:.3f}")
    assert abs(gap) < max(0.03, 3 * error) and error < 0.03


@pytest.mark.parametrize(
    "design",
    [
        *("between groups", "within groups", "whole groups", "between clusters"),
        *("within clusters", "zeros", "count", "bounded", "overdispersed"),
    ],
)
def test_a_slope_from_many_rows_is_that_of_the_complete_table(design, monkeypatch):
    impute_at_most(monkeypatch, 10)
    (row,) = slopes(design, 0, 8).to_dicts()
    close(row["estimate"], row["complete_estimate"], 0, 2 * row["std_error"])
    assert row["std_error"] < 2.5 * row["complete_std_error"]


def cox_by_em(data):
    """The slope that maximises the likelihood of what is seen, with x given z on a fine rule."""
    x, z, event = data.sort("y")["x", "z", "e"].to_numpy().T
    nodes, prior = np.polynomial.hermite_e.hermegauss(30)
    given, slopes, hazard = np.column_stack([np.ones(len(z)), z]), np.zeros(2), np.zeros(len(z))
    centre, sd = np.zeros((len(z), 1)), 1.0

    def at_risk(values):
        return values.sum(axis=-1)[..., ::-1].cumsum(axis=-1)[..., ::-1]

    for _ in range(100):
        tried = np.where(np.isnan(x)[:, None], centre + sd * nodes, x[:, None])
        columns = np.stack(np.broadcast_arrays(tried, z[:, None]))
        eta = np.tensordot(slopes, columns, 1)
        chances = prior * np.exp(event[:, None] * eta - hazard[:, None] * np.exp(eta))
        chances /= chances.sum(axis=1, keepdims=True)
        expected, risks = (chances * columns).sum(axis=2), chances * np.exp(eta)
        centre = (given @ np.linalg.lstsq(given, expected[0], rcond=None)[0])[:, None]
        sd = np.sqrt((chances * (tried - centre) ** 2).sum(axis=1).mean())
        means = at_risk(columns * risks) / at_risk(risks)
        squares = at_risk(columns[:, None] * columns * risks) / at_risk(risks)
        information = (squares - means[:, None] * means) @ event
        slopes = slopes + np.linalg.solve(information, (expected - means) @ event)
        hazard = np.cumsum(event / at_risk(chances * np.exp(np.tensordot(slopes, columns, 1))))
    return slopes[0]


@pytest.mark.parametrize(
    ("kind", "seeds"),
    [
        ("cox", [4]),
        pytest.param("cox", range(8), marks=pytest.mark.calibration),
        pytest.param("hazard", [0], marks=pytest.mark.calibration),
    ],
)
def test_a_chain_with_a_long_memory_still_finds_the_answer(kind, seeds):
    """Each sweep keeps 0.7 of the last, so 40 in a row would be up to 0.9 errors off."""
    gaps = []
    for seed in seeds:
        data, (_, _, formula, name, _) = tables(kind, seed)[1], DESIGNS[kind]
        found = lb.fit(formula, data, name, impute=True).coefficients().row(0, named=True)
        gaps.append((found["estimate"] - cox_by_em(data)) / found["std_error"])
    typical, worst = np.sqrt(np.mean(np.square(gaps))), np.abs(gaps).max()
    print(f"From the exact answer by {typical:.2f} errors, and at worst by {worst:.2f}")
    assert worst < 0.35 and (len(seeds) == 1 or typical < 0.15)


def test_a_line_has_the_estimate_and_error_of_the_observed_likelihood():
    """With x alone missing, that likelihood factors into one of y, and one of x given y."""
    data = tables("line", 0, 5)[1]
    y, seen = data["y"].to_numpy(), data.drop_nans()
    x = np.column_stack([np.ones(len(seen)), seen["y"]])
    solved, (rss,), *_ = np.linalg.lstsq(x, seen["x"].to_numpy())
    rng, n = np.random.default_rng(0), 100_000
    noise, spread = rss / rng.chisquare(len(x) - 2, n), len(y) * y.var() / rng.chisquare(len(y), n)
    b = solved[1] + np.sqrt(noise * np.linalg.inv(x.T @ x)[1, 1]) * rng.normal(size=n)
    slopes = b * spread / (noise + b**2 * spread)
    found = lb.fit("y ~ x", data, "ols", impute=True).coefficients().row(1, named=True)
    close(found["estimate"], slopes.mean(), 0, 0.4 * slopes.std())
    close(found["std_error"], slopes.std(), 0.12)
    assert (
        lb.fit("y ~ x", data, "ols").coefficients()["estimate"][1]
        < slopes.mean() - 4 * slopes.std()
    )
