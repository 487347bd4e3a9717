import numpy as np
import pytest
from scipy import sparse
from sklearn import linear_model
from sklearn.model_selection import KFold, PredefinedSplit

import linbayes as lb
from tests.support import close, r_cases, regression, shared


@pytest.mark.parametrize("case", r_cases("glmnet"))
def test_r_glmnet(case):
    for point in case["result"]["path"]:
        strength = point["l1"] + point["l2"]
        if case["result"]["family"] == "gaussian":
            options = {"model": "lasso", "alpha": strength}
        else:
            options = {"model": "logistic", "C": 1 / (strength * case["n"])}
        model = lb.fit(
            case["formula"],
            shared("real") / case["file"],
            l1_ratio=point["l1"] / strength,
            **options,
        )
        close(model.coefficients()["estimate"], list(point["coef_refined"].values()), 1e-8)


def assert_optimal(model, x, y, alpha, l1_ratio=1.0):
    slopes, residual = model.coef_, y - model.predict(x)
    pull = x.T @ (residual - residual.mean()) / len(y) - alpha * (1 - l1_ratio) * slopes
    slack = 1e-9 * np.std(y) * np.sqrt((x * x).mean(axis=0))
    assert (np.abs(pull - alpha * l1_ratio * np.sign(slopes)) <= slack)[slopes != 0].all()
    assert (np.abs(pull) <= alpha * l1_ratio + slack).all()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("shape", [(200, 30), (25, 60), (40, 900)])
@pytest.mark.parametrize("l1_ratio", [1.0, 0.4])
def test_lasso_is_optimal_on_unscaled_correlated_and_repeated_columns(seed, shape, l1_ratio):
    x, y = regression(*shape, seed)
    rng = np.random.default_rng(seed)
    x = (0.01 * x + x[:, :1]) * 10 ** rng.uniform(-3, 3, shape[1])
    x[:, 1] = x[:, 2]
    for alpha in (10, 1e-1, 1e-3):
        assert_optimal(lb.Lasso(alpha=alpha, l1_ratio=l1_ratio).fit(x, y), x, y, alpha, l1_ratio)


@pytest.mark.parametrize("cv", [5, KFold(4)])
def test_lasso_cv_and_path_match_scikit_learn(cv):
    x, y = regression(120, 8, noise=4)
    ours = lb.Lasso(alpha="cv", cv=cv).fit(x, y)
    alphas, slopes = ours.path()
    folds = PredefinedSplit(np.arange(120) % 5) if cv == 5 else cv
    theirs = linear_model.LassoCV(cv=folds, tol=1e-13, max_iter=10**5).fit(x, y)
    close(alphas, theirs.alphas_)
    close(ours.alpha_, theirs.alpha_)
    close(ours.stats_["cv_rmse"] ** 2, theirs.mse_path_.mean(axis=1).min(), 1e-7)
    expected = linear_model.lasso_path(x - x.mean(axis=0), y - y.mean(), alphas=alphas, tol=1e-13)[
        1
    ]
    close(slopes, expected.T, 0, 1e-7)
    assert not hasattr(ours, "partial_fit")


@pytest.mark.parametrize("shape", [(50, 5), (20, 50), (20, 700)])
def test_ridge_is_the_posterior_mode_and_matches_scikit_learn(shape):
    x, y = regression(*shape)
    ours = lb.Ridge(alpha=2.0 * 0.25).fit(x, y)
    close(ours.coef_, linear_model.Ridge(alpha=0.5).fit(x, y).coef_, 1e-8)
    prior = lb.Prior({f"x{at}": (0, 2.0**-0.5) for at in range(shape[1])})
    close(lb.BayesianLinearRegression(prior=prior, sigma=0.5).fit(x, y).coef_, ours.coef_, 1e-8)
    # The conjugate update counts the flat intercept's dimension, which a shape of 0 can't undo.
    flat = lb.NormalInverseGamma(0, [0] + [0.5] * shape[1], 0, 0)
    conjugate = lb.BayesianLinearRegression(prior=flat).fit(x, y)
    close(conjugate.coef_, ours.coef_, 1e-8)
    n = shape[0]
    close(
        conjugate.predict(x + 1, True)[1] ** 2 * (n - 2),
        ours.predict(x + 1, True)[1] ** 2 * (n - 3),
        1e-8,
    )


@pytest.mark.parametrize("shape", [(60, 10), (30, 50), (60_000, 40)])
def test_ridge_loo_is_as_good_as_a_fine_grid(shape):
    x, y = regression(*shape, seed=1, noise=8)
    ours = lb.Ridge(alpha="loo", loo=True).fit(x, y)
    grid = linear_model.RidgeCV(alphas=np.geomspace(0.01, 1e4, 60 if shape[0] > 100 else 400)).fit(
        x, y
    )
    assert ours.stats_["loo_rmse"] ** 2 <= -grid.best_score_ * (1 + 1e-9)
    close(ours.alpha_, grid.alpha_, 0.15)


@pytest.mark.parametrize("width", [300, 2500])
def test_sparse_input_equals_dense(width):
    rng = np.random.default_rng(0)
    x = sparse.random_array((900, width), density=0.02, random_state=rng).toarray()
    x[:, 0] = 1e6 + rng.normal(size=900)
    y, weight = x[:, 1:20].sum(axis=1) + x[:, 0] + rng.normal(size=900), rng.integers(0, 3, 900)
    for model in (lb.Ridge(), lb.Lasso(alpha=0.003)):
        expected = model.fit(x, y, weight).coef_
        close(model.fit(sparse.csc_matrix(x), y, weight).coef_, expected, 0, 1e-8)


def test_a_fit_without_a_covariance_says_why_there_are_no_intervals():
    x = sparse.random_array((3000, 20_000), density=0.001, random_state=np.random.default_rng(0))
    model = lb.Ridge().fit(x, np.arange(3000.0))
    with pytest.raises(lb.InputError, match="without a covariance"):
        model.predict_interval(x)


@pytest.mark.parametrize("model", [lb.Ridge(alpha=-1), lb.Lasso(alpha=-0.1)])
def test_a_negative_penalty_is_refused(model):
    with pytest.raises(lb.InputError, match=r"alpha.*not negative"):
        model.fit(*regression(10, 2))
