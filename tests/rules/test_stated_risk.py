"""What a classifier states is what happens on new rows, and its check says when it isn't."""

import numpy as np
import polars as pl
import pytest
from scipy import stats

import linbayes as lb
from linbayes.core.methods import registry
from tests.support import close, quick_and_long, shared

CLASSIFIERS = [name for name, entry in registry.MODELS.items() if entry.classifies]
# The log losses of scikit-learn's best Gaussian classifier and logistic regression, tuned in folds.
PEERS = {
    "leaves": (0.426, 0.302),
    "oils": (0.149, 0.181),
    "wine": (0.037, 0.092),
    "spam": (0.495, 0.454),
    "alzheimer": (0.557, 0.369),
    "pima": (0.489, 0.493),
}


def classes(n, seed, *, gap=1.5, count=2, width=3):
    """Gaussian classes along a line, which every classifier has right if there are two."""
    rng = np.random.default_rng(seed)
    x, y = (
        rng.normal(size=(n, width)),
        rng.choice(count, n, p=np.arange(count, 0, -1) / sum(range(count + 1))),
    )
    x[:, 0] += gap * y
    return pl.DataFrame(x).with_columns(y=y, site=pl.Series(rng.choice(list("abcdef"), n)))


def logistic(n, seed, slope, width=3):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, width))
    return pl.DataFrame(x).with_columns(y=rng.logistic(size=n) < slope * x[:, 0] - slope / 2)


def failed(model, rows):
    found = model.diagnose(rows).filter(~pl.col("passed"))
    return dict(found["check", "remedy"].rows())


def halves(name):
    data = pl.read_parquet(shared(f"classes/{name}.parquet"))
    return tuple(data.filter(pl.col("held") == held).drop("held") for held in (False, True))


def stated_and_real(model, rows, loss):
    return model.predict(rows, loss=loss)["risk"].mean(), model.evaluate(rows, loss)["loss"]


@pytest.mark.parametrize(
    ("model", "count"),
    [
        (name, count)
        for name in CLASSIFIERS
        for count in (2, 4)
        if count == 2 or "ordinal" not in name
    ],
)
def test_a_stated_risk_is_the_real_cost(model, count):
    matrix = np.column_stack([5 * (1 - np.eye(count)), np.ones(count)])
    loss = lb.Loss(matrix, classes=range(count), actions=[*range(count), "refer"])
    new = classes(10_000, 100, count=count)
    fits = (lb.fit("C(y) ~ . - site", classes(800, seed, count=count), model) for seed in range(4))
    stated, real = np.mean([stated_and_real(fit, new, loss) for fit in fits], axis=0)
    close(stated, real, 0.04)


@pytest.mark.calibration
@pytest.mark.parametrize("model", ["bayes-logistic", "bayes-ordinal", "gaussian"])
def test_the_defaults_are_not_too_sure_of_a_wide_table(model):
    gaps = []
    for seed in range(20):
        fit = lb.fit("y ~ . - site", classes(90, seed, width=60), model)
        new = classes(500, 100 + seed, width=60)
        gaps.append(np.subtract(*stated_and_real(fit, new, lb.Loss(1 - np.eye(2), [0, 1]))))
    assert abs(np.mean(gaps)) < 0.05


@pytest.mark.slow
@pytest.mark.parametrize(("model", "most", "mean"), [("gaussian", 1.05, 0.7), ("auto", 1.15, 1.04)])
def test_the_defaults_on_real_tables(model, most, mean):
    ratios = []
    for name, peers in PEERS.items():
        train, new = halves(name)
        fit = lb.fit("y ~ .", train, model)
        scores, proba = fit.evaluate(new), fit.predict(new).select(pl.selectors.starts_with("p_"))
        top = proba.to_numpy().max(axis=1).mean()
        assert abs(top - scores["accuracy"]) < (0.1 if name == "leaves" else 0.05), name
        ratios.append(scores["log_loss"] / peers[model == "auto"])
    assert max(ratios) < most and stats.gmean(ratios) < mean


def test_on_spam_the_chosen_gaussians_hold_and_the_textbooks_are_caught():
    train, new = halves("spam")
    loss = lb.Loss([[0, 1, 10], [4, 1, 0]], ["c00", "c01"], ["keep", "ask", "bin"])
    close(*stated_and_real(lb.fit("y ~ .", train, "gaussian"), new, loss), 0.1)
    assert "calibration" in failed(lb.fit("y ~ .", train, "qda"), train)


@pytest.mark.calibration
@pytest.mark.parametrize(
    ("model", "count", "repeats"),
    [
        *((model, count, 20) for model in ("lda", "qda") for count in (2, 3)),
        ("bayes-logistic", 2, 8),
        ("bayes-logistic", 3, 3),  # whose check takes ten refits
    ],
)
def test_true_models_pass_at_any_separation(model, count, repeats):
    alarms = []
    for gap in (0.5, 2, 4, 6, 10):
        for seed in range(repeats):
            rows = classes(300, seed, gap=gap, count=count)
            alarms.append(bool(failed(lb.fit("C(y) ~ . - site", rows, model), rows)))
    assert np.mean(alarms) < 0.08


@pytest.mark.parametrize("slope", [0.5, 2.5])
@quick_and_long("repeats", (20,), (100,))
def test_doubled_log_odds_are_found(slope, repeats):
    too_sure = lb.fit("y ~ .", logistic(20_000, 10**6, 2 * slope), "logistic")
    found = [
        "calibration" in failed(too_sure, logistic(1000, seed, slope)) for seed in range(repeats)
    ]
    assert np.mean(found) >= 0.9


@pytest.mark.parametrize(
    ("model", "remedy", "options"),
    [
        ("qda", 'model="gaussian"', {"model": "gaussian"}),
        ("logistic", 'prior="shrink", with model="bayes-logistic"', {"prior": "shrink"}),
    ],
)
def test_confidence_that_its_own_rows_hide_is_found_and_mended(model, remedy, options):
    rows = logistic(300, 0, 1.0, width=50 if model == "logistic" else 20)
    assert failed(lb.fit("y ~ .", rows, model), rows)["calibration"] == remedy
    assert "calibration" not in failed(lb.fit("y ~ .", rows, **options), rows)


def test_stated_class_priors_are_no_fault():
    rows = classes(1000, 0)
    assert not failed(lb.fit("y ~ . - site", rows, "lda", priors=[0.97, 0.03]), rows)


@pytest.mark.calibration
@pytest.mark.parametrize(("model", "repeats"), [("lda", 13), ("gaussian", 3)])
def test_a_true_model_of_thirty_classes_passes(model, repeats):
    alarms = []
    for seed in range(repeats):
        rng = np.random.default_rng(seed)
        means, y = rng.normal(size=(30, 8)) * 1.5, rng.integers(30, size=3000)
        rows = pl.DataFrame(means[y] + rng.normal(size=(3000, 8))).with_columns(y=y)
        alarms.append(bool(failed(lb.fit("C(y) ~ .", rows, model), rows)))
    assert np.mean(alarms) <= 0.08
