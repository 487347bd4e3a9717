"""Reference data, generated data and comparisons that several test files use."""

import json
import warnings
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner

from linbayes.cli.app import commands

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared" / "data"
BAMBOO = ROOT / "src" / "linbayes" / "data" / "bamboo.csv"
_ABSENT = "the reference data is not in ../shared/data"

LINEAR = ["ols", "ridge", "lasso", "bayes-linear"]
COUNTS = ["poisson", "negbin", "bayes-poisson", "bayes-negbin"]
AMOUNTS = ["gamma", "bayes-gamma"]
SHARES = ["beta", "bayes-beta"]
REGRESSIONS = [*LINEAR, "reml", "bayes-student", *COUNTS, *AMOUNTS, *SHARES]
GAUSSIAN_CLASSIFIERS = ["gaussian", "lda", "qda"]
CLASSIFIERS = ["logistic", "bayes-logistic", *GAUSSIAN_CLASSIFIERS]
MODELS = REGRESSIONS + CLASSIFIERS
HAZARDS = ["cox", "bayes-hazard"]
TIMES = [*HAZARDS, "weibull", "bayes-weibull", "lognormal", "bayes-lognormal"]
CENSORED = [*TIMES, "tobit"]
WITH_SCALES = [name for name in MODELS if name.startswith("bayes-") or name == "reml"]


def shared(name):
    if not SHARED.is_dir():
        pytest.skip(_ABSENT)
    return SHARED / name


def cases(file, choose=list):
    """Parameters from a reference file, or one skipped parameter where it is absent."""
    if not SHARED.is_dir():
        return [pytest.param(None, marks=pytest.mark.skip(reason=_ABSENT))]
    found = choose(json.loads((SHARED / file).read_text()))
    assert found
    return [pytest.param(case, id=case.get("id", case["file"])) for case in found]


def r_cases(*models, status="ok"):
    def choose(reference):
        return [c for c in reference["cases"] if c["model"] in models and c["status"] == status]

    return cases("real/reference.json", choose)


def quick_and_long(names, quick, long):
    """Two sizes of one simulation: `make test` runs the quick, `make calibrate` the long."""
    sizes = [
        pytest.param(*quick, id="quick"),
        pytest.param(*long, id="long", marks=pytest.mark.calibration),
    ]
    return pytest.mark.parametrize(names, sizes)


def close(actual, expected, rtol=1e-9, atol=0.0):
    actual, expected = np.asarray(actual, dtype=float), np.asarray(expected, dtype=float)
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol)


def numbers(frame):
    return frame.select(pl.selectors.float()).to_numpy()


def same_tables(actual, expected, rtol=1e-8):
    """Each column agrees, relative to its own largest value."""
    assert actual.columns == expected.columns
    assert actual.drop(pl.selectors.float()).equals(expected.drop(pl.selectors.float()))
    scale = np.abs(np.nan_to_num(numbers(expected))).max(axis=0) + 1e-300
    close(numbers(actual) / scale, numbers(expected) / scale, rtol=0, atol=rtol)


def same_models(actual, expected, data, rtol=1e-8):
    same_tables(actual.coefficients(), expected.coefficients(), rtol)
    same_tables(actual.predict(data), expected.predict(data), rtol)


def table(n=150, seed=0):
    """Predictors a, b and g; a response y, two classes c, three classes k; counts w.

    With more: Poisson counts m, overdispersed counts o, amounts v, groups h and shares s.
    """
    rng = np.random.default_rng(seed)
    a, g = rng.normal(size=n), rng.choice(["east", "north", "south"], n)
    b = 0.5 * a + rng.normal(size=n)
    signal = a - 0.7 * b + 0.5 * (g == "north")
    return pl.DataFrame(
        {
            "a": a,
            "b": b,
            "g": g,
            "y": 3 * signal + rng.normal(size=n),
            "c": np.where(signal + rng.logistic(size=n) > 0, "yes", "no"),
            "k": np.array(["p", "q", "r"])[np.digitize(signal + rng.logistic(size=n), [-0.6, 0.8])],
            "w": rng.integers(0, 4, n),
            "m": rng.poisson(mean := np.exp(1 + signal / 2)),
            "o": rng.poisson(mean * rng.gamma(2, 1 / 2, n)),
            "v": mean * rng.gamma(5, 1 / 5, n),
            "h": np.char.add(
                "h", (np.argsort(np.argsort(signal + rng.normal(size=n))) * 10 // n).astype(str)
            ),
            "s": rng.beta(12 * mean / (3 + mean), 36 / (3 + mean)),
        }
    )


def with_bounds(data, seed=0):
    """Adds Weibull times u that end in an event e, of the cause in end; and bounds on y: lo and hi,
    and their exp."""
    rng, y = np.random.default_rng([seed, 2]), pl.col("y")
    signal = (data["a"] - 0.7 * data["b"] + 0.5 * (data["g"] == "north")).to_numpy()
    time = np.exp(1 + signal / 2) * rng.weibull(2, len(data))
    watched = rng.uniform(0, 10, len(data))
    return (
        data.with_columns(
            u=np.minimum(time, watched),
            e=time < watched,
            end=np.where(time < watched, rng.choice(["death", "relapse"], len(data)), "alive"),
            lo=pl.when(y > 2).then(y.floor()).when(y > -3).then(y),
            hi=pl.when(y > 5).then(None).when(y > 2).then(y.ceil()).otherwise(y.clip(-3)),
        )
        .with_columns(
            lo=pl.when(y > 5).then(5.0).otherwise("lo"),
        )
        .with_columns(least=(pl.col("lo") / 6).exp().fill_null(0), most=(pl.col("hi") / 6).exp())
    )


def with_extras(data, seed=0):
    """Adds mz, oz and vz with extra zeros; shares se that reach 0 and 1; and ratings r."""
    rng = np.random.default_rng([seed, 3])
    kept = pl.Series(rng.logistic(size=len(data)) > data["b"].to_numpy() - 1)
    signal = pl.col("a") - 0.7 * pl.col("b") + 0.5 * (pl.col("g") == "north")
    return data.with_columns(
        (pl.col("m", "o", "v") * kept).name.suffix("z"),
        se=((pl.col("s") - 0.2) / 0.55).clip(0, 1),
        r=((signal + rng.logistic(size=len(data))) / 1.5).round().clip(-2, 2).cast(int),
    )


def wide_table(n=150, seed=0):
    return with_extras(with_bounds(table(n, seed), seed), seed)


# By name: the response, any further terms, the model and its options. One for each route.
SEVERAL = {
    "ordinal": ("r", "", "ordinal", {}),
    "bayes-ordinal": ("r", "", "bayes-ordinal", {}),
    "judges": ("r", " + (1 | h)", "bayes-ordinal", {}),
    "inflated": ("mz", "", "bayes-poisson", {"zeros": "~ b"}),
    "hurdle": ("oz", "", "negbin", {"hurdle": "~ b"}),
    "sites": ("vz", "", "bayes-gamma", {"hurdle": "~ b + (1 | h)"}),
    "tweedie": ("vz", "", "tweedie", {}),
    "ends": ("se", "", "beta", {}),
    "spread": ("y", "", "bayes-student", {"noise": "~ b"}),
    "kinds": ("k", " + (1 | h)", "bayes-logistic", {}),
    "probit": ("c", "", "logistic", {"link": "probit"}),
    "probit-groups": ("c", " + (1 | h)", "bayes-logistic", {"link": "probit"}),
    "probit-ratings": ("r", "", "bayes-ordinal", {"link": "probit"}),
    "probit-ends": ("se", "", "beta", {"link": "probit"}),
    "cloglog": ("c", "", "bayes-logistic", {"link": "cloglog"}),
    "additive": ("v", "", "bayes-gamma", {"link": "identity"}),
    "additive-tweedie": ("v", "", "tweedie", {"link": "identity", "power": 1.7}),
    "log-link": ("v", "", "bayes-linear", {"link": "log"}),
    "fixed-power": ("vz", "", "tweedie", {"power": 1.4}),
    "laplace": ("m", " + (1 | h)", "poisson", {}),
}


# The same for competing risks, which not every test of those can be asked of.
COMPETING = {
    "cox-causes": ("Surv(u, end)", "", "cox", {"censored": "alive"}),
    "bayes-causes": ("Surv(u, end)", "", "bayes-hazard", {"censored": "alive"}),
}


def response_for(model, classes="c"):
    if model in CENSORED:
        bounded = {"tobit": "between(lo, hi)", "lognormal": "between(least, most)"}
        return bounded.get(model.removeprefix("bayes-"), "Surv(u, e)")
    by_family = {"poisson": "m", "negbin": "o", "gamma": "v", "beta": "s"}
    return by_family.get(model.removeprefix("bayes-"), "y") if model in REGRESSIONS else classes


def formula_for(model, terms="a + b + g", classes="c"):
    return f"{response_for(model, classes)} ~ {terms}"


def regression(n, p, seed=0, noise=1.0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, p)) + 0.5 * rng.normal(size=(n, 1))
    return x, 1 + x @ rng.normal(size=p) + noise * rng.normal(size=n)


def classification(n, p, classes=2, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, p)) + 0.5 * rng.normal(size=(n, 1))
    scores = x @ rng.normal(size=(p, classes)) / np.sqrt(p)
    return x, (scores + rng.gumbel(size=scores.shape)).argmax(axis=1)


@contextmanager
def no_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        yield


def run(*arguments, status=0):
    # Before 8.2, click mixes the two streams unless told not to.
    apart = {"mix_stderr": False} if hasattr(CliRunner(), "mix_stderr") else {}
    result = CliRunner(**apart).invoke(commands, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result
