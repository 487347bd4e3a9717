"""The search for the maximum of Cox's partial likelihood, with any smooths penalised."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from linbayes.common.arrays import Matrix, Vector
from linbayes.core.fits.history import History
from linbayes.core.linalg.factor import invert
from linbayes.core.priors.learned import DensePrior
from linbayes.core.solvers.newton import newton
from linbayes.core.solvers.partial_likelihood import (
    PartialLikelihood,
    PenalisedEvaluation,
    PenalisedLikelihood,
    RiskEvaluation,
)
from linbayes.core.summaries.risk_sets import RiskSets, RiskSums
from linbayes.core.summaries.varying_risk_sets import VaryingRiskSets

_MOST_STEPS = 60  # of Newton's method
_DECREMENT = 4e-10  # the relative Newton decrement at which it stops
_MOST_ROUNDS = 30  # of a step and a new choice of the scales, after which those stay as they are
_SETTLED = 1e-3  # in standard errors, a step after which the scales need no new choice


class Smooths(NamedTuple):
    """What a penalised maximum knows besides."""

    information: Matrix  # without the penalty
    shares: Matrix  # by slope: its degrees of freedom, and its part in the rank of a test


class Maximum(NamedTuple):
    """Where the search ended."""

    slopes: Vector
    sums: RiskSums  # at those slopes
    root: Matrix  # of their covariance
    log_likelihood: float  # with the penalised slopes integrated out, by Laplace's approximation
    null_log_likelihood: float  # with all the slopes at 0
    n_parameters: int  # the other slopes, and the scales
    converged: bool
    smooths: Smooths | None = None


def maximise(
    sets: RiskSets | VaryingRiskSets, offset: Vector, prior: DensePrior, history: History
) -> Maximum:
    """Maximise by Newton's method, from slopes of 0. They are the coordinates of `prior`."""
    start = np.zeros(sets.n_slopes)
    likelihood = PartialLikelihood(sets, offset, sets.with_slopes(offset, start))
    if prior.scale_names:
        return _penalised(likelihood, prior, history)
    optimum = newton(likelihood, start, history, _DECREMENT, _MOST_STEPS)
    last, null = optimum.evaluation, likelihood.null.log_likelihood
    assert isinstance(last, RiskEvaluation) and optimum.factor is not None
    root = invert(optimum.factor)
    return Maximum(last.point, last.sums, root, -last.loss, null, len(start), optimum.converged)


def _penalised(likelihood: PartialLikelihood, prior: DensePrior, history: History) -> Maximum:
    """Choose the scales for the likelihood's quadratic expansion at each step, until they settle.

    This is Gu's performance iteration, with the restricted likelihood as its criterion.
    """
    from linbayes.core.solvers.smoothness import Smoothness

    def expanded(at: RiskEvaluation) -> Smoothness:
        assert at.hessian is not None
        return Smoothness(prior, at.hessian, at.hessian @ at.point - at.gradient)

    here, theta = likelihood.at(np.zeros(likelihood.sets.n_slopes), hessian=True), None
    for n_rounds in range(1, _MOST_ROUNDS + 1):
        smoothness = expanded(here)
        # The first expansion may be far from the last, so the second search starts afresh too.
        theta = smoothness.best(theta if n_rounds > 2 else None)
        objective = PenalisedLikelihood(likelihood, smoothness.precision(theta), here)
        last = newton(objective, here.point, History(), _DECREMENT, 1).evaluation
        assert isinstance(last, PenalisedEvaluation)
        step, here = last.point - here.point, last.free
        if step @ smoothness.information @ step < _SETTLED**2:
            break
    assert theta is not None
    objective = PenalisedLikelihood(likelihood, objective.precision, here)
    optimum = newton(objective, here.point, history, _DECREMENT, _MOST_STEPS)
    last = optimum.evaluation
    assert isinstance(last, PenalisedEvaluation)
    smoothness = expanded(last.free)
    penalty = float(objective.precision @ last.point**2) / 2
    return Maximum(
        last.point,
        last.sums,
        smoothness.root(theta),
        log_likelihood=-last.loss - penalty + smoothness.log_volume(theta),
        null_log_likelihood=likelihood.null.log_likelihood,
        n_parameters=int((~smoothness.is_penalised).sum()) + len(theta),
        converged=optimum.converged,
        smooths=Smooths(smoothness.information, np.array(smoothness.shares(theta))),
    )
