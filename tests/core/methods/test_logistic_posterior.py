import mpmath as mp
import numpy as np
import polars as pl
import pytest
from scipy import stats
from scipy.special import expit, log_expit, logsumexp, softmax

import linbayes as lb
from linbayes.core.inference.importance import smooth_weights
from linbayes.core.integration.sigmoid import (
    log_mean_power,
    log_mean_sigmoid,
    rough_mean_sigmoid,
    rough_sigmoid_terms,
)
from tests.references import averaged_softmax, sampled_posterior, spread_rows
from tests.support import cases, classification, close, shared, table

BAYES = cases("real/reference.json", lambda reference: reference["bayes_logistic"])


def standardised(case, file):
    data = pl.read_csv(shared("real") / case[file])
    x = (data.select(case["predictors"]).to_numpy() - case["centre"]) / case["scale"]
    return x, (data[case["response"]].cast(pl.String) == case["positive"]).to_numpy()


@pytest.mark.parametrize("case", BAYES)
def test_laplace_reference(case):
    model = lb.BayesianLogisticRegression(method="laplace").fit(*standardised(case, "file"))
    close(model.coefficients()["estimate"], case["laplace"]["mode"], 1e-8)
    close(model.coefficients()["std_error"], case["laplace"]["sd"], 1e-8)
    close(model.log_evidence_, case["laplace"]["log_marginal_likelihood"], 1e-9)


@pytest.mark.parametrize("case", BAYES)
def test_the_default_is_as_good_as_four_million_draws(case):
    truth, path = case["posterior"], shared("real") / case["file"]
    model = lb.fit(f"{case['response']} ~ {' + '.join(case['predictors'])}", path, check=True)
    raw = model.coefficients()["estimate"].to_numpy()
    mean = np.append(raw[0] + raw[1:] @ case["centre"], raw[1:] * case["scale"])
    close((mean - truth["mean"]) / truth["sd"], 0, 0, 0.02)
    proba = model.predict(shared("real") / case["predict_file"])[f"p_{case['positive']}"]
    close(proba[case["predict_rows"]], truth["proba"], 0, 0.005)
    close(model.stats["log_evidence"], truth["log_marginal_likelihood"], 0, 0.05)
    close(model.stats["check"]["log_evidence"], truth["log_marginal_likelihood"], 0, 0.03)
    assert model.stats["check"]["reliable"]


@pytest.mark.parametrize("sd", [0.01, 0.25, 0.9, 1.5, 1.51, 4, 30, 1000])
def test_quadrature_in_both_tails(sd):
    for mean in (-900, -40, -8, -1, 0, 5):

        def density(a, mean=mean):
            return mp.npdf(a, mean, sd) / (1 + mp.exp(-a))

        peak = min(mean + sd**2, max(mean, 0))
        edges = {peak + k * sd for k in (-14, -7, -3, -1, 0, 1, 3, 7, 14)} | {
            -60,
            -20,
            -5,
            0,
            5,
            20,
            60,
        }
        size = density(peak)
        exact = float(mp.log(size * mp.quad(lambda a, size=size: density(a) / size, sorted(edges))))
        close(
            log_mean_sigmoid(np.array([mean], float), np.array([sd**2], float))[0], exact, 0, 2e-9
        )


def test_the_three_averages_agree_with_one_another():
    mean, variance = np.array([-6, -1, 0.5, 4, 20.0]), np.array([9, 0.01, 1, 100, 900.0])
    found = log_mean_sigmoid(mean, variance)
    close(log_mean_power(mean, variance, np.ones(5)), found, 1e-6, 1e-9)
    mean, variance = (a.ravel() for a in np.meshgrid(np.arange(-60.0, 20), [0, 0.5, 3, 20, 400]))
    found, (value, slope) = log_mean_sigmoid(mean, variance), rough_sigmoid_terms(mean, variance)
    close(value, np.exp(found[0]), 2e-4)
    close(rough_mean_sigmoid(mean, variance), np.exp(found[0]), 2e-4)
    close(slope / value, found[1], 0, 1e-3)


def test_the_predictive_rules():
    x, y = classification(30, 2)
    rows = np.column_stack([np.ones(4), 6 * x[:4]])
    for rule in ("plugin", "probit", "quadrature"):
        model = lb.BayesianLogisticRegression(predictive=rule).fit(x, y)
        mean = rows @ np.append(model.intercept_, model.coef_)
        sd = np.sqrt((rows @ model.covariance_ * rows).sum(axis=1))
        expected = {
            "plugin": expit(mean),
            "probit": expit(mean / np.sqrt(1 + np.pi * sd**2 / 8)),
            "quadrature": [stats.norm(m, s).expect(expit) for m, s in zip(mean, sd, strict=True)],
        }[rule]
        close(model.predict_proba(rows[:, 1:])[:, 1], expected, 1e-7)
        close(expit(model.decision_function(rows[:, 1:])), expected, 1e-7)
        close(
            model.predict_proba_interval(rows[:, 1:], 0.9)[:, 1, 0],
            expit(stats.norm.ppf(0.05, mean, sd)),
        )


@pytest.mark.slow
def test_multinomial_against_importance_sampling():
    x, y = classification(300, 3, 3)
    model = lb.BayesianLogisticRegression().fit(x, y)
    truth = sampled_posterior(x, y, 60_000)
    close((model.coefficients()["estimate"] - truth.mean) / truth.sd, 0, 0, 0.03)
    close(model.predict_proba(x[spread_rows(x)]), truth.proba, 0, 0.003)
    close(model.log_evidence_, truth.log_evidence, 0, 0.1)


def test_multinomial_predictions_match_draws_and_ignore_labels_and_other_rows():
    x, y = classification(40, 2, 4)
    model, new = lb.BayesianLogisticRegression().fit(x, y), 3 * x[:6]
    draws = softmax(model.sample(400_000, seed=0) @ np.column_stack([np.ones(6), new]).T, axis=1)
    close(model.predict_proba(new), draws.mean(axis=0).T, 0, 2e-3)
    close(model.predict_proba_interval(new, 0.8), np.quantile(draws, [0.1, 0.9], axis=0).T, 0, 0.01)
    close(model.predict_proba(new[2:3]), model.predict_proba(new)[2:3], 1e-12)
    relabelled = lb.BayesianLogisticRegression().fit(x, np.array([2, 0, 3, 1])[y])
    close(relabelled.predict_proba(new)[:, [2, 0, 3, 1]], model.predict_proba(new), 1e-7)


@pytest.mark.slow
def test_a_rare_flag_of_one_class_does_not_overshoot():
    rng, n = np.random.default_rng(0), 100_000
    flag, y = np.arange(n) < 5, rng.random(n) < 0.3
    y[:5] = True
    model = lb.BayesianLogisticRegression().fit(flag[:, None], y)
    # The intercept is all but known, so the flag's posterior is one-dimensional.
    slope = np.linspace(-50, 3000, 200_000)
    density = softmax(
        5 * log_expit(model.intercept_[0] + slope) - (slope * flag.std() / 2.5) ** 2 / 2
    )
    mean = density @ slope
    assert abs(model.coef_[0, 0] - mean) < 0.5 * np.sqrt(density @ (slope - mean) ** 2)
    close(model.predict_proba([[1]])[0, 1], density @ expit(model.intercept_[0] + slope), 0, 0.01)
    assert not model.check(flag[:, None], y, draws=400).reliable


@pytest.mark.parametrize("weight", [0.3, 1.0, 2.5])
def test_a_stated_prior_and_weights_against_quadrature(weight):
    x, y = classification(30, 1)
    prior = lb.Prior.from_covariance(["Intercept", "x0"], [-1, 0.5], [[2, -0.3], [-0.3, 0.25]])
    model = lb.BayesianLogisticRegression(prior=prior).fit(x + 3, y, np.full(30, weight))
    grid = np.stack(np.meshgrid(np.linspace(-9, 7, 401), np.linspace(-2.5, 3.5, 401)), -1).reshape(
        -1, 2
    )
    logs = weight * log_expit((grid[:, :1] + grid[:, 1:] * (x.T + 3)) * (2 * y - 1)).sum(axis=1)
    logs += stats.multivariate_normal(prior.mean, prior.covariance).logpdf(grid)
    close(model.coefficients()["estimate"], softmax(logs) @ grid, 0, 2e-3)
    close(model.log_evidence_, logsumexp(logs) + np.log(0.04 * 0.015), 0, 0.01)


def test_the_default_prior_puts_the_same_sd_on_any_two_levels():
    data = table().with_columns(w=pl.lit(1e-9))
    with pytest.warns(lb.DataWarning, match="Weights are counts"):
        draws = lb.fit("c ~ g", data, weights="w", weight_type="count", method="laplace").sample(
            100_000, seed=0
        )
    north, south = draws["g[T.north]"], draws["g[T.south]"]
    close([north.std(), south.std(), (north - south).std()], 2.5, 0.01)


@pytest.mark.parametrize("classes", [2, 3])
def test_updates_stay_near_the_batch_fit(classes):
    x, y = classification(2000, 4, classes)
    x[:200, 3] = 0  # a column that only starts to vary later
    model = lb.BayesianLogisticRegression()
    for rows in np.array_split(np.arange(2000), 10):
        model.partial_fit(x[rows], y[rows], classes=range(classes))
    batch = lb.BayesianLogisticRegression().fit(x, y)
    found, expected = model.coefficients(), batch.coefficients()
    close((found["estimate"] - expected["estimate"]) / expected["std_error"], 0, 0, 0.15)
    close(found["std_error"], expected["std_error"], 0.05)
    assert model.check(x, y, draws=2000).reliable


@pytest.mark.parametrize("shape", [0.3, 0.9])
def test_pareto_shape_is_recovered(shape):
    draws = stats.genpareto(shape).rvs(200_000, random_state=0)
    close(smooth_weights(np.log(draws))[1], shape, 0, 0.1)


def test_the_check_rejects_laplace_on_separated_classes():
    x = np.linspace(-1, 1, 40)[:, None]
    model = lb.BayesianLogisticRegression(method="laplace", prior=lb.Prior({"x0": (0, 100)}))
    assert "Don't trust" in str(model.fit(x, x[:, 0] > 0).check(x, x[:, 0] > 0))


@pytest.mark.parametrize(("n", "width", "classes"), [(30, 6, 3), (40, 3, 6), (100, 8, 5)])
def test_multinomial_evidence_on_few_rows(n, width, classes):
    x, y = classification(n, width, classes)
    y = np.unique(y, return_inverse=True)[1]
    truth = sampled_posterior(x, y, 60_000).log_evidence
    close(lb.BayesianLogisticRegression().fit(x, y).log_evidence_, truth, 0, 0.15)
    assert (
        abs(lb.BayesianLogisticRegression(method="laplace").fit(x, y).log_evidence_ - truth) > 0.3
    )


@pytest.mark.parametrize("n", [25, 200, 2000])
def test_multinomial_predictions_hold_their_tolerance_at_any_spread(n):
    x, y = classification(n, 6, 5)
    model = lb.BayesianLogisticRegression().fit(x, y)
    rows = x[:24] * np.repeat([0.3, 1, 2], 8)[:, None]
    close(model.predict_proba(rows), averaged_softmax(model, rows), 0, 1e-3)


@pytest.mark.parametrize("positives", [1, 3])
def test_rare_events_reach_the_averaged_optimum(positives):
    x, y = classification(20_000, 3)[0], np.arange(20_000) < positives
    z = np.column_stack([np.ones(len(x)), (x - x.mean(axis=0)) / x.std(axis=0)])
    model = lb.BayesianLogisticRegression().fit(z[:, 1:], y)
    mean, covariance = model.coefficients()["estimate"].to_numpy(), model.covariance_
    p = np.exp(log_mean_sigmoid(z @ mean, ((z @ covariance) * z).sum(axis=1))[0])
    gradient = (p - y) @ z + mean / np.array([10, 2.5, 2.5, 2.5]) ** 2
    assert gradient @ covariance @ gradient < 1e-3**2
