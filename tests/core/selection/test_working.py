"""The working model's quick updates agree with the Gaussian marginal likelihood itself."""

import numpy as np
from scipy.stats import multivariate_normal

from linbayes.core.selection.responses import WorkingResponse
from linbayes.core.selection.working import WorkingModel
from tests.support import close

RNG = np.random.default_rng(0)
A, B, C = (RNG.normal(size=(width, 90)) for width in (3, 2, 4))
B += A[:2]
Y = A[0] + B[1] / 2 + C[3] + RNG.choice([-1.0, 1.0], 90)


def model_of(**terms):
    ones = np.ones(len(Y))
    model = WorkingModel(WorkingResponse(Y, ones, ones, 0 * ones))
    for name, (columns, sd) in terms.items():
        model.add(name, columns, sd)
    return model


def log_evidence(model, **extra):
    """The density of the response, from its whole covariance."""
    terms = [(model.columns[model.places(name)], term.sd) for name, term in model.terms.items()]
    covariance = np.diag(1 / model.weights)
    for columns, sd in [*terms, *extra.values()]:
        covariance = covariance + sd**2 * columns.T @ columns
    return multivariate_normal(cov=covariance).logpdf(model.response.y)


def test_a_new_term_gains_what_the_marginal_likelihood_does():
    model = model_of(a=(A, 0.4), b=(B, 0.2))
    (tried,) = model.tried([C])
    close(tried.gain, log_evidence(model, c=(C, tried.sd)) - log_evidence(model), 1e-6)
    others = (log_evidence(model, c=(C, tried.sd * factor)) for factor in (0.7, 1.4))
    assert max(others) < log_evidence(model) + tried.gain


def test_a_present_term_is_worth_what_dropping_it_loses():
    model, without = model_of(a=(A, 0.4), b=(B, 0.2), c=(C, 0.3)), model_of(a=(A, 0.4), c=(C, 0.3))
    close(model.gain_of("b"), log_evidence(model) - log_evidence(without), 1e-6)
    (swapped,) = model.tried([B], instead_of="b")
    close(swapped.gain, log_evidence(without, b=(B, swapped.sd)) - log_evidence(without), 1e-6)
    model.drop("b")
    close(model.mean, without.mean, 1e-7, 1e-10)
    close(model.covariance, without.covariance, 1e-7, 1e-10)


def test_one_wild_row_is_no_evidence():
    y, alone = RNG.normal(size=90), np.eye(90)[:1]
    y[0] = 9
    model = WorkingModel(WorkingResponse(y, np.ones(90), np.ones(90), np.zeros(90)))
    assert model.tried([alone - alone.mean()])[0].gain < 0.1
