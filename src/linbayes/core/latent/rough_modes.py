"""The search for a second mode in a smooth's sd, at which it follows what had passed for noise.

With the other hyperparameters held, one eigendecomposition of the smooth's posterior gives the
evidence at every value of its sd. So a second search is made only where that shows another peak.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from linbayes.common.arrays import Matrix, Vector
from linbayes.core.factors.protocol import Factor
from linbayes.core.priors.learned import LearnedPrior, scale_names_of

_LOG_FACTORS = np.arange(0.5, 12.0, 0.5)  # the logs of the factors on the sd that are tried
_SHORTFALL = 3.0  # in log evidence, which moving the other hyperparameters too may make up
_OFF_ZERO = 1.0  # the least classical coordinate of an sd at which a factor sees its smooth


def _smooths(prior: LearnedPrior) -> Iterator[tuple[list[int], list[int]]]:
    """Yield the places of each smooth's sds in θ, and of its coordinates in u."""
    first = prior.predictors[0]
    owners = first.dense.owners
    n_smooth = sum(smooth.root.shape[1] for smooth in first.layout.smooths)
    by_names = defaultdict(list)
    for coordinate in range(len(owners) - n_smooth, len(owners)):
        by_names[scale_names_of(owners[coordinate])].append(coordinate)
    for names, coordinates in by_names.items():
        if first.dense.vanishing.isdisjoint(names):  # whose prior is rough already
            yield list(map(first.dense.scale_names.index, names)), coordinates


def _gains(mean: Vector, root: Matrix, n: float | None) -> Vector:
    """Return the rise in log evidence at each factor, with the noise at its best for `n` rows.

    `mean` and `root` describe the posterior of the smooth's part of u. Along an axis where that has
    mean m and variance v, a factor r on the prior variance adds ((1 - 1/r) m² / p - log(r p)) / 2,
    where p = 1 - v + v / r.
    """
    variances, axes = np.linalg.eigh(root @ root.T)
    variances = np.clip(variances, 0.0, 1.0)
    ratios = np.exp(2 * _LOG_FACTORS)
    precisions = 1 - variances + variances / ratios[:, None]
    fits = (1 - 1 / ratios) * ((mean @ axes) ** 2 / precisions).sum(axis=1)
    if n is not None:
        fits = -n * np.log(np.maximum(1 - fits / n, 1e-6))
    return (fits - np.log(precisions * ratios[:, None]).sum(axis=1)) / 2


def rougher_by(prior: LearnedPrior, factor: Factor, u: Vector, n: float | None) -> Vector:
    """Return the log of the factor on each sd that leads to another peak, or 0 for none.

    `u` is the flat posterior mean. Give the rows' weight `n` if a dispersion is learned.
    """
    moves = np.zeros(len(prior.is_sd))
    for sds, coordinates in _smooths(prior):
        gains = _gains(u[coordinates], factor.plain_root()[0, coordinates], n)
        middle = gains[1:-1]
        is_peak = (middle > gains[:-2]) & (middle >= gains[2:]) & (middle > -_SHORTFALL)
        if is_peak.any():
            moves[sds] = _LOG_FACTORS[1 + np.where(is_peak, middle, -np.inf).argmax()]
    return moves


def off_zero(prior: LearnedPrior, theta: Vector) -> Vector:
    """Return a classical fit's θ with no smooth's sd near 0, where its factor is blind."""
    theta = theta.copy()
    for sds, _ in _smooths(prior):
        theta[sds] = np.maximum(np.abs(theta[sds]), _OFF_ZERO)
    return theta


def scaled_by(theta: Vector, moves: Vector) -> Vector:
    """Return a classical fit's θ, which holds asinh of its sds, after `rougher_by`."""
    return np.where(moves > 0, np.arcsinh(np.sinh(theta) * np.exp(moves)), theta)
