"""This module finds the Fisher information that a new row is expected to give about its predictors.

Where no formula serves, the response's range is cut into many bins. Which bin it falls in tells
nearly all that it does, censored or not, and needs only the family's distribution function.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias, cast

import numpy as np

from linbayes.common.arrays import Array, Matrix, Vector
from linbayes.core.families.binomial import Binomial
from linbayes.core.families.family import Family
from linbayes.core.families.joint import CompoundFamily
from linbayes.core.families.univariate import OnePredictor
from linbayes.core.inference.influence import typical_dispersion
from linbayes.core.integration.rules import hermite
from linbayes.core.posterior.predictor import Predictor
from linbayes.core.summaries.blocks import Block

_Chances: TypeAlias = Callable[[Matrix], Matrix]
"""It takes parameters, (parameters, rows), to the outcomes' probabilities, (outcomes, rows)."""

_N_BINS = 48  # about equally likely
_DRAWS_IN_BIN = 6  # the simulated responses from which the bins' edges are taken
_STEP = 1e-4  # of forward differences in a parameter
_BEFORE_THE_END = np.linspace(0, 2.5, 26) ** 2  # in sds of a response on the scale of its link


def information_roots(
    predictor: Predictor, rows: Block, variances: Vector, dispersion: float, watched: float | None
) -> Array:
    """Return for each row a matrix R whose RᵀR is its information: (rows, any, predictors).

    `variances` are the posterior's, of the first predictor. A time is censored at `watched`.
    """
    family = predictor.family.at(dispersion)
    eta = predictor.eta(rows)
    if predictor.n_predictors == 1 and watched is None:
        nodes, weights = hermite(9)
        by_node = _expected_curvatures(family, eta[0] + nodes[:, None] * np.sqrt(variances))
        precision = np.reshape(predictor.precision(rows), (-1, 1, 1))
        return np.sqrt(precision * (weights @ by_node)[:, None, None])
    # A family of one predictor has the same methods, but for that axis of η.
    of_rows = cast(CompoundFamily, family.with_precisions(predictor.precision(rows)))
    steps = _steps(of_rows, eta, len(eta))
    if not hasattr(of_rows, "cdf"):
        return _root_of_information(lambda moved: _of_classes(of_rows.means(moved)), eta, steps)
    edges = _bin_edges(of_rows, eta, watched)
    return _root_of_information(lambda moved: _of_bins(of_rows, edges, moved), eta, steps)


def roots_with_scale(predictor: Predictor, rows: Block, dispersion: float, watched: float) -> Array:
    """Return the same roots for a single predictor and the log of the dispersion together."""
    family = predictor.family.at(dispersion).with_precisions(predictor.precision(rows))
    of_rows = cast(CompoundFamily, family)
    eta = predictor.eta(rows)
    edges = _bin_edges(of_rows, eta, watched)

    def chances(moved: Matrix) -> Matrix:
        moved_family = of_rows.at(typical_dispersion(family) * np.exp(moved[1, 0]))
        return _of_bins(moved_family, edges, moved[:1])

    parameters = np.vstack([eta, np.zeros(len(rows))])
    return _root_of_information(chances, parameters, _steps(of_rows, eta, 2))


def _expected_curvatures(family: Family, eta: Matrix) -> Matrix:
    """Return the expectation of the loss's second derivative, at each value of a single η."""
    if isinstance(family, OnePredictor | Binomial):
        return np.broadcast_to(family.information(eta), eta.shape)
    # Under a canonical link, the curvature is free of the response.
    curvatures = family.terms(np.zeros(eta.size), eta.reshape(1, -1), True)[2]
    assert curvatures is not None
    return curvatures.reshape(eta.shape)


def _steps(family: CompoundFamily, eta: Matrix, n_parameters: int) -> Matrix:
    """Return the steps of the differences. That of a mean in the response's units follows those."""
    steps = np.full((n_parameters, eta.shape[1]), _STEP)
    if family.link.linear:
        steps[0] *= family.bending_distance(eta)
    return steps


def _repeated(eta: Matrix, n: int) -> Array:
    """Return n copies of the rows' η, without the predictors' axis if there is only one."""
    repeated = np.repeat(eta[:, None], n, axis=1)
    return repeated if len(eta) > 1 else repeated[0]


def _of_classes(means: Matrix) -> Matrix:
    """Return every class's probability, from a family that gives only the event's if it has two."""
    return np.vstack([1 - means, means]) if len(means) == 1 else means


def _of_bins(family: CompoundFamily, edges: Matrix, eta: Matrix) -> Matrix:
    """Return each bin's probability, by row. The first and the last bin are unbounded."""
    below = family.cdf(edges, _repeated(eta, len(edges)))
    return np.diff(below, axis=0, prepend=0.0, append=1.0)


def _bin_edges(family: CompoundFamily, eta: Matrix, watched: float | None) -> Matrix:
    """Return edges, (edges, rows), that cut each row's response into bins, finer in the tails."""
    drawn = family.simulated(_repeated(eta, _N_BINS * _DRAWS_IN_BIN), np.random.default_rng(0))
    drawn = np.sort(drawn, axis=0)
    edges = drawn[np.r_[0, 2, _DRAWS_IN_BIN : len(drawn) - 3 : _DRAWS_IN_BIN, -3, -1]]
    if family.response.high == 1:  # a share of exactly 1 is an outcome of its own
        edges = np.minimum(edges, 1 - 1e-12)
    if watched is not None:
        # Under heavy censoring few draws come so early, yet the events' times tell of the scale.
        low, high = family.link(drawn[[len(drawn) // 6, -len(drawn) // 6]])
        last = family.link(np.full(edges.shape[1], watched))
        early = family.link.inverse(last - _BEFORE_THE_END[:, None] * (high - low) / 2)
        edges = np.sort(np.minimum(np.vstack([edges, early]), watched), axis=0)
    return np.asarray(edges)


def _root_of_information(chances: _Chances, parameters: Matrix, steps: Matrix) -> Array:
    """Return each row's triangular root of the information in a discrete outcome.

    The information is Σ ∇p ∇pᵀ / p over the outcomes, which is 4 Σ ∇√p ∇√pᵀ.
    """
    roots = np.sqrt(np.maximum(chances(parameters), 0.0))
    gradients = np.empty((parameters.shape[1], len(roots), len(parameters)))
    for number, axis in enumerate(np.eye(len(parameters))[:, :, None]):
        moved = np.sqrt(np.maximum(chances(parameters + axis * steps), 0.0))
        gradients[:, :, number] = np.where(roots > 1e-6, 2 * (moved - roots) / steps[number], 0.0).T
    return np.asarray(np.linalg.qr(gradients, "r"))
