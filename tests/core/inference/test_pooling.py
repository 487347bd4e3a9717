import numpy as np
import pytest

import linbayes as lb
from linbayes.core.inference.pooling import by_typicality, pooled
from linbayes.core.latent.drafts import Drafts


def test_a_large_category_with_several_nodes_follows_rubins_rules():
    rng = np.random.default_rng(0)
    x, levels = rng.normal(size=2400), np.char.add("l", (np.arange(2400) % 520).astype(str))
    y = x + rng.normal(size=2400)
    tables = ({"x": x, "g": levels, "y": y + 0.3 * rng.normal(size=2400)} for _ in range(3))
    states = [lb.fit("y ~ x + g", table, "bayes-linear")._state for table in tables]
    layout, fits = states[0].layout, [state.fit for state in states]
    (posterior,) = fits[0].require_posteriors()
    assert posterior.has_large_root and len(posterior.weights) > 1
    estimates, errors = (
        np.array([fit.coefficients(layout, 0.9)[key] for fit in fits])
        for key in ("estimate", "std_error")
    )
    expected = np.sqrt((errors**2).mean(axis=0) + 4 / 3 * estimates.var(axis=0, ddof=1))
    result = pooled(fits, layout).coefficients(layout, 0.9)
    np.testing.assert_allclose(result["estimate"], estimates.mean(axis=0), atol=1e-10)
    np.testing.assert_allclose(result["std_error"], expected, rtol=0.01)


@pytest.mark.parametrize(
    ("formula", "model", "options"),
    [
        ("y ~ x + (1 | g)", "bayes-linear", {}),
        ("y ~ x + (1 | g)", "reml", {}),
        ("count ~ x + (1 | g)", "negbin", {}),
        ("count ~ x + (1 | g)", "bayes-negbin", {}),
        ("count ~ x", "bayes-poisson", {"zeros": "~ 1"}),
    ],
)
@pytest.mark.filterwarnings("ignore::linbayes.DataWarning")
def test_drafts_about_one_whole_fit_pool_as_whole_fits_do(formula, model, options):
    rng, g = np.random.default_rng(0), np.arange(120) % 8
    x = rng.normal(size=120)
    eta = 1 + x / 2 + rng.normal(0, 0.5, 8)[g]
    data = {
        "g": g,
        "y": eta + rng.normal(size=120),
        "count": rng.poisson(rng.gamma(3, np.exp(eta) / 3)),
    }
    tables = [data | {"x": x + (x > 0.8) * rng.normal(0, 0.6, 120)} for _ in range(6)]
    states = [lb.fit(formula, table, model, **options)._state for table in tables]
    with Drafts().drafting():
        drafts = [lb.fit(formula, table, model, **options)._state.fit for table in tables]
    layout, wholes = states[0].layout, [state.fit for state in states]
    place = by_typicality(drafts)[0]
    found, expected = pooled(drafts, layout, chosen=(place, wholes[place])), pooled(wholes, layout)
    ours, theirs = (fit.coefficients(layout, 0.95) for fit in (found, expected))
    for key in "estimate", "std_error", "lower", "upper":
        np.testing.assert_allclose((ours[key] - theirs[key]) / theirs["std_error"], 0, atol=0.06)
    for row in range(len(expected.scales.values) if "g" in formula else 0):
        ours, theirs = (fit.scales.quantiles(row, [0.025, 0.5, 0.975]) for fit in (found, expected))
        np.testing.assert_allclose(ours, theirs, atol=0.04 * np.ptp(theirs))
