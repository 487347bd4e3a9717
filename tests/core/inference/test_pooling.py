import numpy as np

import linbayes as lb
from linbayes.core.inference.pooling import pooled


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
