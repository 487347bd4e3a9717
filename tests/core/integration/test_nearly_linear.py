import numpy as np
import pytest
from scipy.special import expit, logit

import linbayes as lb
from linbayes.core.integration.nearly_linear import nearly_linear_interval
from linbayes.core.integration.several import RowGaussians
from tests.support import close, wide_table

FUNCTIONS = {
    "log odds": lambda v: -np.log(np.exp(v).sum(axis=0)),
    "between": lambda v: np.log(expit(v[0] + 3) - expit(v[0] + v[1] / 3 - 3) + expit(v[2] - 9)),
    "product": lambda v: (v[0] + 1) * np.exp(v[1]) + v[1] * v[2],
}


def random_rows(rng, weights, n_rows=12):
    roots = rng.normal(size=(n_rows, 3, 3)) * np.geomspace(0.01, 0.5, n_rows)[:, None, None]
    roots = roots * np.linspace(1, 1.6, len(weights))[:, None, None, None]
    means = rng.normal(size=(n_rows, 3)) + roots[..., 0] * rng.normal(size=(len(weights), 1, 1))
    return RowGaussians(np.array(weights), means, roots @ roots.swapaxes(2, 3)), roots


@pytest.mark.parametrize("weights", [[1.0], [0.7, 0.3]])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_trusted_ends_are_those_of_many_draws(name, weights):
    rng = np.random.default_rng(0)
    variables, roots = random_rows(rng, weights)
    ends, is_trusted = nearly_linear_interval(FUNCTIONS[name], variables, 0.025)
    assert is_trusted.sum() >= 3
    z = rng.standard_normal((3, 400_000))
    edges = np.rint(np.cumsum(weights) * z.shape[1]).astype(int)[:-1]
    for row in np.flatnonzero(is_trusted):
        parts = zip(variables.means[:, row], roots[:, row], np.split(z, edges, 1), strict=True)
        values = FUNCTIONS[name](np.hstack([m[:, None] + root @ part for m, root, part in parts]))
        close(ends[:, row], np.quantile(values, [0.025, 0.975]), 0, 0.025 * values.std())


@pytest.mark.parametrize(
    "function",
    [lambda v: v[0] ** 2, lambda v: v[0] + v[1] ** 2, lambda v: v[0] * (1 + v[1]), np.log],
)
def test_a_function_that_bends_is_not_trusted(function):
    standard = RowGaussians(np.ones(1), np.zeros((1, 1, 2)), np.eye(2)[None, None])
    of_rows = lambda v: function(v).reshape(-1, *v.shape[1:])[0]  # noqa: E731
    assert not nearly_linear_interval(of_rows, standard, 0.025)[1].any()


@pytest.mark.parametrize(
    ("formula", "model", "options"),
    [
        ("k ~ a + b", "bayes-logistic", {}),
        ("r ~ a + b", "bayes-ordinal", {}),
        ("r ~ a + (1 | h)", "bayes-ordinal", {}),
        ("vz ~ a", "bayes-gamma", {"hurdle": "~ b"}),
    ],
)
def test_intervals_are_the_quantiles_of_a_models_own_draws(formula, model, options):
    data = wide_table(2500)
    fitted, rows = lb.fit(formula, data, model, **options), data[:6]
    state, table = fitted._state, fitted.predict(rows, level=0.9)
    (predictor,) = state.fit.predictors()
    (chunk,) = state.table(rows).chunks(state.design.predictors)
    offsets = predictor.draws(200_000, np.random.default_rng(0))[0]
    means = predictor.family.means(predictor.eta_at(state.design.encode(chunk), offsets))
    names = [(f"lower_{k}", f"upper_{k}") for k in fitted.classes or ()]
    scale = logit if names else np.log
    for draws, pair in zip(scale(means), names or [("mean_lower", "mean_upper")], strict=True):
        gaps = scale(table.select(pair).to_numpy().T) - np.quantile(draws, [0.05, 0.95], axis=1)
        assert np.abs(gaps / draws.std(axis=1)).max() < 0.04
