"""The posterior of a model of repeated visits, against sums over a grid and a closed form."""

from functools import partial

import numpy as np
import polars as pl
import pytest
from scipy import stats
from scipy.special import logsumexp

import linbayes as lb
from linbayes.core.latent import visit_posterior
from tests.support import close
from tests.trials import FORMULA, trial

PRIOR = {"Intercept": (9.0, 3.0), "arm[T.treated]": (0.0, 2.0)}


def on_a_grid(data):
    """Return the log evidence, and the grid's weights, Fisher's z and normals of the arm.

    With two visits the prior is plain: the correlation is uniform, the mean log variance is flat,
    and each log sd has a prior sd of 2 about their mean.
    """
    log_sds, zs = np.linspace(-0.6, 3.0, 45), np.arange(-15, 40) / 10
    first, second, z = (axis.ravel() for axis in np.meshgrid(log_sds, log_sds, zs))
    rho = np.tanh(z)
    log_prior = stats.norm.logpdf(first - second, 0, 2 * np.sqrt(2)) + np.log(2 * 0.5)
    log_cell = np.log((log_sds[1] - log_sds[0]) ** 2 * (1 - rho**2) / 10)
    sds = np.exp([first, second]).T
    covariances = (
        sds[:, :, None] * sds[:, None] * (np.eye(2) + rho[:, None, None] * (1 - np.eye(2)))
    )

    means, prior_sds = np.array(list(PRIOR.values())).T
    products = np.zeros((len(rho), 3, 3)) + np.diag([*prior_sds**-2, 0])
    deviance = len(data) * np.log(2 * np.pi) + 2 * np.log(prior_sds).sum()
    for _, rows in data.group_by("id"):
        x = np.column_stack([np.ones(len(rows)), rows["arm"] == "treated"])
        values, own = (
            np.column_stack([x, rows["y"] - x @ means]),
            covariances[:, : len(x), : len(x)],
        )
        products += values.T @ np.linalg.inv(own) @ values
        deviance += np.linalg.slogdet(own)[1]
    spread = np.linalg.inv(products[:, :2, :2])
    moves = np.einsum("nij,nj->ni", spread, products[:, :2, 2])
    deviance += products[:, 2, 2] - (moves * products[:, :2, 2]).sum(axis=1)
    logs = log_prior + log_cell - (deviance - np.linalg.slogdet(spread)[1]) / 2
    arm = stats.norm(means[1] + moves[:, 1], np.sqrt(spread[:, 1, 1]))
    return logsumexp(logs), np.exp(logs - logsumexp(logs)), z, arm


@pytest.mark.parametrize("proposal", ["usual", "few subjects"])
def test_two_visits_match_a_sum_over_a_grid(proposal, monkeypatch):
    if proposal == "few subjects":
        of_few = partial(visit_posterior._of_few_subjects, n=4096, share=0.9)
        monkeypatch.setattr(visit_posterior, "_best_sample", of_few)
    data = trial(14, 2, seed=1)
    assert len(data) < 28
    model = lb.fit("y ~ arm + us(visit | id)", data, prior=lb.Prior(PRIOR))
    log_evidence, weights, z, arm = on_a_grid(data)
    close(model.stats["log_evidence"], log_evidence, 0, 0.02)
    found = model.coefficients().row(1, named=True)
    close(found["estimate"], mean := weights @ arm.mean(), 0, 0.01)
    close(found["std_error"] ** 2, weights @ (arm.var() + (arm.mean() - mean) ** 2), 0.01)
    # The interval is symmetric, and the posterior of so few subjects is a little skewed.
    low, high = (weights @ arm.cdf(found[end]) for end in ("lower", "upper"))
    close(high - low, 0.95, 0, 0.002)
    close([low, high], [0.025, 0.975], 0, 0.005)
    # Each value of the grid stands for a cell, across which its weight is spread.
    ends = model.scales()["lower", "estimate", "upper"].row(2)
    below = [weights @ np.clip((np.arctanh(end) - z) * 10 + 0.5, 0, 1) for end in ends]
    close(below, [0.025, 0.5, 0.975], 0, 0.01)


def test_with_plenty_of_subjects_it_agrees_with_reml():
    data = trial(600, 6, holes=0.05).with_columns(pl.col("y") + pl.col("before").sin())
    formula = FORMULA.replace("before", "s(before)") + " + (1 | site)"
    bayesian, classical = (lb.fit(formula, data, name) for name in ("bayes-linear", "reml"))
    found, expected = (model.effects("arm", data, by="visit") for model in (bayesian, classical))
    close(found["estimate"], expected["estimate"], 0, 0.02)
    close(found["std_error"], expected["std_error"], 0.02)
    found, expected = (model.scales().filter(group="id") for model in (bayesian, classical))
    close(found["lower", "estimate", "upper"], expected["lower", "estimate", "upper"], 0.01, 0.015)


def test_the_names_of_the_visits_hardly_move_the_sds_of_few_subjects():
    data = trial(14, 11, dropout=0)
    backwards = data.with_columns(visit=12 - pl.col("visit").str.slice(1).cast(int))
    first, second = (
        lb.fit("y ~ arm * C(visit) + us(visit | id)", rows) for rows in (data, backwards)
    )
    close(first.scales()[:11]["lower", "upper"], second.scales()[:11]["lower", "upper"][::-1], 0.08)
    close(first.stats["log_evidence"], second.stats["log_evidence"], 0, 0.1)


def test_a_sample_of_few_effective_nodes_is_named(monkeypatch):
    monkeypatch.setattr(visit_posterior, "_WANTED", 0.0)
    with pytest.warns(lb.ConvergenceWarning, match="are rough, as only"):
        lb.fit("y ~ arm * visit + us(visit | id)", trial(14, 11, dropout=0))


def test_check_does_not_call_it_exact():
    with pytest.raises(lb.InputError, match="was found so already"):
        lb.fit(FORMULA, data := trial(30)).check(data)
