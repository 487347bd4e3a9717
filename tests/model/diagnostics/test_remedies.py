"""Each remedy of `diagnose` names a model that fits, passes, and still finds the effect."""

import numpy as np
import polars as pl
import pytest
from scipy.signal import lfilter
from scipy.special import expit

import linbayes as lb
from linbayes.model.diagnostics.diagnosis import findings_of
from linbayes.model.fitted import state_of
from tests.support import shared

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")

N = 900
RNG = np.random.default_rng(4)
ARM, X, E = RNG.integers(0, 2, N), RNG.normal(size=N), RNG.normal(size=N)
SITE = RNG.integers(0, 30, N)
UNIFORM, GAMMA, BY_SITE = RNG.random(N), RNG.gamma(2, 0.5, N), RNG.normal(size=30)
BASE = pl.DataFrame({"arm": np.where(ARM, "b", "a"), "x": X})
SITES = {"site": np.char.add("s", SITE.astype(str))}


def remedies(model, data):
    state = state_of(model)
    return {f.check: f.remedy for f in findings_of(state, state.table(data)) if not f.passed}


def refitted(remedy, formula, data, options):
    kept = {name: value for name, value in options.items() if name not in remedy.without}
    return lb.fit(remedy.applied_to(formula), data, **kept | dict(remedy.options))


def case(check, y, effect, formula="y ~ arm + x", more=None, **options):
    data = BASE.with_columns(y=y, **(more or {}))
    return pytest.param(check, data, formula, options, effect, id=f"{check}, {effect:.2g}")


POSITIVE = UNIFORM < 0.5 + 0.3 * ARM
CASES = [
    case("log", np.exp(0.4 * ARM + 0.6 * X + 0.5 * E), np.expm1(0.4) * np.exp(0.305)),
    case("curve", ARM + X**2 + E, 1.0),
    case("uneven noise", ARM + np.exp(0.5 * X) * E, 1.0),
    case("heavy tails", ARM + E / np.sqrt(GAMMA), 1.0),
    case("heavy tails", (2 + 3 * ARM) * RNG.gamma(0.5, 2, N), 3.0, "y ~ arm"),
    case("zeros", POSITIVE * 100 * GAMMA, 30.0, "y ~ arm"),
    case("zeros", POSITIVE * RNG.poisson(5, N), 1.5, model="bayes-poisson"),
    case("zeros by predictor", POSITIVE * 10 * GAMMA, 3.0, model="bayes-gamma", hurdle="~ 1"),
    case("overdispersion", RNG.poisson((3 + 2 * ARM) * GAMMA), 2.0, model="poisson"),
    case("groups", ARM + BY_SITE[SITE] + E, 1.0, more=SITES),
    case("slopes", ARM + BY_SITE[SITE] * X + E, 1.0, "y ~ arm + x + (1 | site)", SITES),
    case("interaction", ARM * (1 + X) + E, 1 + X.mean()),
    case("serial correlation", ARM + lfilter([1], [1, -0.6], E), 1.0, more={"day": np.arange(N)}),
    case(
        "serial correlation", 2 * ARM + lfilter([1], [1, 0.6], E), 2.0, more={"day": np.arange(N)}
    ),
    case("collinearity", ARM + X + E, 1.0, "y ~ arm + x + z", {"z": X + (UNIFORM - 0.5) / 30}),
    case(
        "curve",
        expit(ARM + X**2 - 1) > UNIFORM,
        np.mean(expit(X**2) - expit(X**2 - 1)),
        model="logistic",
    ),
]


@pytest.mark.parametrize("check, data, formula, options, effect", CASES)
def test_a_remedy_mends_its_fault_and_keeps_the_effect(check, data, formula, options, effect):
    mended = refitted(
        remedies(lb.fit(formula, data, **options), data)[check], formula, data, options
    )
    assert mended.diagnose(data).filter(~pl.col("passed"))["finding"].to_list() == []
    units = {"units": "original"} if check == "log" else {}
    (row,) = mended.effects("arm", data, level=0.995, **units).to_dicts()
    assert 0 < row["lower"] < effect < row["upper"]


def test_a_varying_ratio_keeps_the_effect_on_survival():
    rng, times = np.random.default_rng(0), np.arange(1, 3)
    data = BASE.with_columns(t=np.where(ARM, rng.weibull(2.5, N), rng.exponential(size=N)), e=1)
    formula = "Surv(t, e) ~ arm + x"
    (remedy,) = remedies(lb.fit(formula, data, "cox"), data).values()
    mended = refitted(remedy, formula, data, {"model": "cox"})
    assert remedy.written() == "tv(arm)"
    assert mended.diagnose(data)["passed"].all()
    for time in times * 0.7:
        (row,) = mended.effects("arm", data, time=time, level=0.995).to_dicts()
        assert row["lower"] < np.exp(-(time**2.5)) - np.exp(-time) < row["upper"]


def test_every_remedy_for_a_training_trial_keeps_the_difference_in_mean_earnings():
    data = pl.read_csv(shared("designs/training.csv"))["arm", "earnings"]
    means = data.group_by("arm").mean().sort("arm")["earnings"]
    advised = remedies(lb.fit("earnings ~ arm", data), data)
    assert advised["zeros"].written(as_flags=True) == "--hurdle '~ arm' --model bayes-gamma"
    for remedy in advised.values():
        effect = refitted(remedy, "earnings ~ arm", data, {}).effects("arm", data)["estimate"][0]
        assert effect == pytest.approx(means[1] - means[0], rel=0.05)


def test_skewed_errors_that_can_be_negative_get_robust_errors():
    data = BASE.with_columns(y=ARM - RNG.lognormal(size=N))
    tails = lb.fit("y ~ arm", data).diagnose(data).filter(check="heavy tails")
    assert tails["remedy"][0] == 'errors="robust"'
    mended = lb.fit("y ~ arm", data, errors="robust").diagnose(data).filter(check="heavy tails")
    assert mended["passed"][0] and "a new row's interval doesn't" in mended["finding"][0]


SERIES = {"day": np.arange(N) % 30, "site": np.char.add("s", (np.arange(N) // 30).astype(str))}
ALIKE = ARM + lfilter([1], [1, -0.7], E)
WEIGHTS = {"w": 1.0 + np.arange(N) % 3}
SAMPLED, PRECISE = ({"weights": "w", "weight_type": kind} for kind in ("sampling", "precision"))
RATING = np.digitize(ARM + X * (1 + 2 * (E > 0)) + E, [-1, 1])


@pytest.mark.parametrize(
    ("y", "more", "options"),
    [
        (ARM + BY_SITE[SITE] + E, SITES, {"model": "ols", "errors": "robust"}),
        (ARM + BY_SITE[SITE] + E, SERIES | SITES, {"cluster": "day"}),
        (ALIKE, SERIES, {"model": "ols", "errors": "robust"}),
        (ALIKE, {"day": np.arange(N)}, {"model": "ols", "errors": "robust"}),
        (ALIKE, SERIES | WEIGHTS, {"model": "ols", **SAMPLED}),
        (POSITIVE * RNG.poisson(30 * GAMMA), WEIGHTS, {"model": "ols", **PRECISE}),
        (ARM + X**2 + E, {}, {"model": "lasso", "alpha": 0.01}),
        (expit(ARM + X**2 - 1) > UNIFORM, {}, {"model": "logistic", "C": 10.0}),
        (ARM + X**2 + np.exp(X / 2) * E, {}, {"prior": "shrink"}),
        (ARM + np.exp(X / 2) * E, {}, {"sigma": 1.3}),
        (RATING, {}, {"model": "ordinal", "order": [0, 1, 2], "link": "probit"}),
    ],
    ids=range(11),
)
def test_a_remedy_can_be_applied_beside_the_other_options(y, more, options):
    data = BASE.with_columns(y=y, **more)
    found = remedies(lb.fit("y ~ arm + x", data, **options), data)
    changes = [remedy for remedy in found.values() if not remedy.advice]
    assert changes
    for remedy in changes:
        assert refitted(remedy, "y ~ arm + x", data, options).stats["n_rows"] == N
