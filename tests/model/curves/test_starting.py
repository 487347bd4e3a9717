"""Named curves start themselves, their intervals cover, and a fit that fails says why."""

import warnings

import numpy as np
import polars as pl
import pytest
from scipy.special import expit

import linbayes as lb
from tests.model.curves.assays import BY_PLATE, DATA
from tests.rates import assert_covers, holds
from tests.support import close, quick_and_long

DOSES = np.repeat(np.append(0, 3.0 ** np.arange(6)), 3)
TIMES = np.repeat(np.arange(7.0), 3)


def assay(name, rng):
    """Return 21 wells in units of up to six decades either way, and the curve's position."""
    ed50, middle = np.exp(rng.uniform(np.log(7), np.log(30))), rng.uniform(2, 4)
    half_life, rate = rng.uniform(0.7, 2), rng.uniform(1, 2)
    power = rng.uniform(0.8, 1.6) if name == "hill" else 1
    x, term, position, share = {
        "logistic": (TIMES, "midpoint", middle, expit(rate * (TIMES - middle))),
        "gompertz": (TIMES, "inflection", middle, np.exp(-np.exp(rate * (middle - TIMES) / 1.5))),
        "decay": (TIMES, "half_life", half_life, 2 ** (-TIMES / half_life)),
        "michaelis": (DOSES, "km", ed50, DOSES / (DOSES + ed50)),
    }.get(name, (DOSES, "ed50", ed50, DOSES**power / (DOSES**power + ed50**power)))
    base = rng.uniform(-2, 2) if name in ("hill", "emax", "decay") else 0
    y = base + rng.choice([-1, 1]) * share + rng.normal(0, 0.04, 21)
    x_unit, y_unit = 10 ** rng.uniform(-6, 6, 2)
    return {"x": x * x_unit, "y": y * y_unit}, term, position * x_unit


@quick_and_long(("n", "level"), (40, 0.8), (1000, 0.95))
@pytest.mark.parametrize("model", ["ols", "bayes-linear"])
@pytest.mark.parametrize("name", ["hill", "emax", "michaelis", "logistic", "gompertz", "decay"])
@pytest.mark.filterwarnings("ignore:The rows never reach")
def test_a_named_curve_starts_in_any_units_and_covers_its_position(name, model, n, level):
    rng, held = np.random.default_rng(1), []
    for _ in range(n):
        rows, term, truth = assay(name, rng)
        table = lb.fit(f"y ~ {name}(x)", rows, model).coefficients(level=level)
        held.append(holds(table.filter(term=term), truth))
    assert_covers(held, level, confidence=0.999)


def test_without_a_plateau_the_posterior_is_skewed_as_on_a_grid():
    x = np.repeat(np.linspace(0, 6, 7), 3)
    y = 10 * x / (x + 20) + np.random.default_rng(0).normal(0, 0.2, 21)
    prior = lb.Prior({"vmax": (0, 20), "log(km)": (2, 2)})
    with pytest.warns(lb.DataWarning, match="never reach the plateau at vmax"):
        km = lb.fit("y ~ michaelis(x)", {"x": x, "y": y}, prior=prior).coefficients()[1]
    vmax, log_km = np.linspace(0, 100, 2000)[:, None], np.linspace(0, 7, 700)
    s = x / (x + np.exp(log_km)[:, None])
    squares = y @ y - 2 * vmax * (s @ y) + vmax**2 * (s**2).sum(axis=1)
    density = (squares**-10.5 * np.exp(-(vmax**2) / 800 - (log_km - 2) ** 2 / 8)).sum(axis=0)
    ends = np.interp([0.025, 0.975], (density.cumsum() - density / 2) / density.sum(), log_km)
    close(np.log([km["lower"][0], km["upper"][0]]), ends, 0, 0.06)


@pytest.mark.filterwarnings("ignore:The rows (never reach|show no clear)")
def test_a_drug_that_does_nothing_has_a_posterior_and_a_wide_ed50():
    for seed in range(12):
        rows = {"x": DOSES, "y": np.random.default_rng(seed).normal(size=21)}
        ed50 = lb.fit("y ~ hill(x)", rows).coefficients().filter(term="ed50")
        assert ed50["upper"][0] > 100 * ed50["lower"][0] > 0


@pytest.mark.parametrize("base", [0, 100])
@pytest.mark.parametrize("name", ["hill", "emax", "michaelis", "logistic", "gompertz", "decay"])
@quick_and_long("n", (6,), (50,))
def test_level_rows_are_fitted_and_called_level(name, base, n):
    x, said = DOSES + 1 if name in ("hill", "emax", "michaelis") else TIMES, []
    for seed in range(n):
        rows = {"x": x, "y": base + np.random.default_rng(seed).normal(size=21)}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            lb.fit(f"y ~ {name}(x)", rows)
        said.append([str(warning.message)[:29] for warning in caught])
    assert said.count(["The rows show no clear change"]) >= 0.8 * n


@pytest.mark.filterwarnings("ignore:The rows show no clear")
def test_level_rows_have_each_mode_of_their_posterior_as_on_a_grid():
    """The curve may have risen before the rows, or be about to fall after them, or be shallow."""
    y = 100 + np.random.default_rng(1).normal(size=21)
    prior = lb.Prior({"capacity": (100, 50), "midpoint": (3, 6), "rate": (0, 5)})
    draws = lb.fit("y ~ logistic(x)", {"x": TIMES, "y": y}, prior=prior).sample(4000, 0)
    midpoint, rate = np.meshgrid(np.linspace(-24, 30, 200), np.linspace(-22, 22, 600))
    s = expit(rate[..., None] * (TIMES - midpoint[..., None]))
    sizes = (s**2).sum(axis=2) + 1e-300
    best = s @ y / sizes  # the capacity, whose prior hardly changes over its narrow posterior
    with np.errstate(over="ignore"):
        logs = -(((best - 100) / 50) ** 2 + ((midpoint - 3) / 6) ** 2 + (rate / 5) ** 2) / 2
    density = np.exp(logs) * (y @ y - best * (s @ y)) ** -10.0 / np.sqrt(sizes)
    expected = [np.average(each, weights=density) for each in (rate > 0, np.abs(rate) > 4)]
    close([(draws["rate"] > 0).mean(), (draws["rate"].abs() > 4).mean()], expected, 0, 0.04)


def test_a_drug_that_does_nothing_beside_one_that_acts_is_called_level():
    noise = 10 + 4 * pl.col("u")
    rows = DATA.with_columns(y=pl.when(drug="a").then("y").otherwise(noise))
    with pytest.warns(lb.DataWarning, match="of some category show no clear change"):
        lb.fit("y ~ emax(dose)", rows, "ols", parameters={"emax": "~ drug"})


def test_a_search_goes_on_down_a_long_valley():
    x = np.arange(0, 330, 10.0)
    y = 0.375 + 1.94 * np.exp(-0.0129 * x) - 1.46 * np.exp(-0.0221 * x) + np.sin(x) / 1000
    formula, rows = "y ~ a + b * exp(-x * p) + c * exp(-x * q)", {"x": x, "y": y}
    far = lb.fit(formula, rows, "ols", start={"a": 50, "b": 150, "c": -100, "p": 1, "q": 2})
    near = lb.fit(formula, rows, "ols", start={"a": 0.5, "b": 1.5, "c": -1, "p": 0.01, "q": 0.02})
    close(far.stats["sigma"], near.stats["sigma"], 1e-8)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ a * exp(-b * dose)", {}, "If a and b are the parameters of a curve.*start="),
        ("y ~ a * exp(-b * dose)", {"start": {"a": 1}}, '"b" is neither a column nor in start'),
        ("y ~ a * dose", {"start": {"a": 1, "c": 2}}, "start names c"),
        ("y ~ a * dose", {"start": {"a": np.nan}}, "start of a must be a number"),
        ("y ~ a * log(dose - b)", {"start": {"a": 1, "b": 1}}, "not finite in row 1"),
        ("y ~ a * b * dose", {"start": {"a": 1, "b": 1}}, "a and b can't be told apart"),
        ("line ~ emax(dose)", {}, "ended at a bound"),
        ("y ~ hill(u)", {}, "doses of 0 or more"),
        ("y ~ hill(dose) + drug", {}, "a curve is the whole right side"),
        ("y ~ hill(dose)", {"parameters": {"ec50": "~ drug"}}, 'Did you mean "ed50"'),
        ("y ~ hill(dose)", {"parameters": BY_PLATE}, "Use reml"),
        ("y ~ hill(dose)", {"impute": True}, "takes no impute"),
        ("y ~ hill(dose)", {"model": "lasso"}, "takes no curve"),
        ("y ~ dose", {"parameters": {"a": "~ drug"}}, "this formula is none"),
    ],
)
def test_bad_input_is_named(formula, options, message):
    rows = DATA.with_columns(line=pl.col("dose") ** 1.1 + pl.col("u"))
    with pytest.raises(lb.InputError, match=message):
        lb.fit(formula, rows, **{"model": "ols"} | options)
