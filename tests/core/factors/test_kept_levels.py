"""Leaving out the levels that a question is not about changes none of its answers."""

import numpy as np
import polars as pl
import pytest
from scipy.signal import lfilter

import linbayes as lb
from linbayes.core.factors import kept_levels
from linbayes.core.factors.cholesky.state_blocks import StateBlocks
from linbayes.core.linalg.stacks import DenseStack
from linbayes.core.posterior.scale_errors import for_new_rows
from linbayes.model.fitted import state_of
from linbayes.model.questions import averaging
from tests.support import close, same_tables

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.errors.DataWarning")


def panel():
    rng, n = np.random.default_rng(0), 240
    site, x = np.arange(n) // 40, rng.normal(size=n)
    path = lfilter([0.5], [1, -0.8], rng.normal(size=n))
    eta = 0.4 * x + path + 0.7 * rng.normal(size=6)[site]
    columns = {
        "site": site,
        "plot": np.arange(n) // 4,
        "rater": rng.integers(0, 7, n),
        "t": np.arange(n) % 40,
        "x": x,
        "holed": np.where(rng.random(n) < 0.1, np.nan, x),
        "y": eta + 0.4 * rng.normal(size=n),
        "swing": lfilter([1], [1, 0.8], rng.normal(size=n)) + 0.3 * rng.normal(size=n),
        "count": rng.poisson(np.exp(1 + eta / 2)),
    }
    return pl.DataFrame(columns)


PANEL = panel()
# Seen rows, a time between two, two later times, and a new site.
ASKED = pl.concat(
    [
        PANEL[[3, 4, 17, 39, 130, 131, 238]].with_columns(pl.col("t").cast(float)),
        PANEL[[50, 79, 79, 0]].with_columns(
            t=pl.Series([10.5, 41, 43, 5]),
            site=pl.Series([1, 1, 1, 9]),
            plot=pl.Series([12, 70, 70, 71]),
        ),
    ]
).with_columns(x=np.linspace(-1, 1, 11), holed=np.linspace(-1, 1, 11))
MODELS = {
    "path": ("y ~ x + ar1(t | site)", "bayes-linear", {}),
    "path in groups": ("y ~ x + (1 | site) + ar1(t | site)", "bayes-linear", {}),
    "two paths": ("y ~ x + ar1(t) + ar1(t | site)", "bayes-linear", {}),
    "alternating": ("swing ~ x + ar1(t | site)", "bayes-linear", {}),
    "classical path": ("y ~ x + ar1(t | site)", "reml", {}),
    "nested slopes": ("y ~ x + (1 + x | site/plot) + (1 | rater)", "reml", {}),
    "maximised": ("count ~ x + (1 | plot) + (1 | rater)", "poisson", {}),
    "few groups": ("count ~ x + (1 | site)", "poisson", {}),
    "imputed": ("y ~ holed + (1 | plot)", "reml", {"impute": True}),
    "two predictors": ("count ~ x + (1 | site)", "poisson", {"hurdle": "~ (1 | site)"}),
}


@pytest.fixture(scope="module", params=MODELS)
def model(request):
    formula, name, options = MODELS[request.param]
    return lb.fit(formula, PANEL, name, **options)


def keep_few(monkeypatch):
    monkeypatch.setattr(kept_levels, "MOST_DRAWN_CELLS", 0)


def test_the_marginal_has_the_whole_posteriors_means_and_covariances(model, monkeypatch):
    state = state_of(model)
    rows = state.table(ASKED).chunks(state.design.predictors).fold(lambda chunk: chunk, max)
    block, (predictor,) = state.design.encode(rows), state.fit.predictors()

    def moments():
        asked = predictor.for_rows(block)
        eta = asked.eta(block)
        weights = asked.gradient_of(block, np.eye(eta.size).reshape(eta.size, *eta.shape))
        dense, *groups = asked.split(weights)
        covariance = for_new_rows(asked.posterior).covariance_of_sums(dense, groups)
        return (
            len(asked.mean),
            eta,
            covariance,
            asked.error_distribution(weights).interval(0.9, eta.ravel()),
        )

    size, *expected = moments()
    keep_few(monkeypatch)
    fewer, *found = moments()
    assert fewer < size
    for actual, wanted in zip(found, expected, strict=True):
        close(actual, wanted, 1e-8, 1e-10)


def test_questions_get_the_same_answers(model, monkeypatch):
    options = ASKED.drop("y", "swing", "count")

    def answers():
        return [
            model.suggest(options, 3),
            model.plan(options, [1, 4], options=options),
            model.means(
                "holed" if "holed" in model.formula else "x",
                ASKED,
                at=[0],
                by="rater",
                groups="known",
            ),
        ]

    expected = answers()
    keep_few(monkeypatch)
    monkeypatch.setattr(averaging, "_MOST_GRADIENTS", 1)
    for actual, wanted in zip(answers(), expected, strict=True):
        same_tables(actual, wanted, 1e-6)


def test_draws_have_the_same_joint_law(model, monkeypatch):
    def drawn(responses):
        table = model.sample(8000, 0, data=ASKED, responses=responses)
        means = table["mean"].to_numpy().reshape(8000, -1)
        return np.log(means) if model.kind == "poisson" else means

    def quartiles(means):
        """Of each row and each difference of two. A new series' tails are too long for moments."""
        first, second = np.triu_indices(means.shape[1], 1)
        both = np.hstack([means, means[:, first] - means[:, second]])
        return np.quantile(both, [0.25, 0.5, 0.75], axis=0)

    monkeypatch.setattr(kept_levels, "MOST_DRAWN_CELLS", 2**40)
    expected = quartiles(drawn(True))
    keep_few(monkeypatch)
    for responses in [True, False] if model.kind.startswith("bayes") else [True]:
        gaps = (quartiles(drawn(responses)) - expected) / (expected[2] - expected[0])
        close(gaps, 0, atol=0.075)  # about 4.5 standard errors


@pytest.mark.parametrize("sds", [(1, 1), (1e-6, 1e3), (1, 0), (0, 0)])
def test_a_shortened_chain_of_two_terms_has_the_long_ones_moments(sds):
    rng, n, kept = np.random.default_rng(0), 12, np.array([0, 1, 5, 10])
    sds = np.array(sds, float)[:, None, None]
    root, steps = sds * rng.normal(size=(1, 2, 2, n)), np.eye(2)[None, :, :, None] * rng.random(n)
    to_dense, to_outer = DenseStack(rng.normal(size=(1, 3, 2 * n))), rng.normal(size=(1, 1, 2, n))
    long = StateBlocks(root, to_dense, to_outer, steps, np.zeros_like(steps))

    def moments(chain, levels):
        """The effects' covariance, and how they follow the dense block and the outer effects."""
        size = chain.root.shape[3]
        inputs = np.eye(2 * size), chain.to_dense.filled()[0], chain.to_outer.reshape(1, -1)
        effects = (chain.times(z.reshape(len(z), 2, size))[..., levels] for z in inputs)
        noise, *means = ((z / np.maximum(sds[:, 0], 1e-9)).reshape(len(z), -1) for z in effects)
        return np.vstack([noise.T @ noise, *means])

    close(moments(long.of_levels(kept), slice(None)), moments(long, kept), 1e-9, 1e-12)
