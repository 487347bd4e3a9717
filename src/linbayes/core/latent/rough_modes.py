"""Finding a second mode in a smooth's scale, at which it follows a pattern that passed for noise.

With the other scales held, one eigendecomposition of the smooth's posterior gives the evidence
at every value of its own. So a second search is made only where that shows another peak.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from linbayes.core.factors.protocol import Factor
from linbayes.core.linalg.arrays import Matrix, Vector
from linbayes.core.priors.learned import Blend, LearnedPrior

_LOG_FACTORS = np.arange(0.5, 12.0, 0.5)  # on the scale
_SHORTFALL = 3.0  # in log evidence, which moving the other scales too may make up
_OFF_ZERO = 1.0  # the least asinh of a classical scale at which a factor sees its smooth


def _smooths(prior: LearnedPrior) -> Iterator[tuple[list[int], list[int]]]:
    """Yield the places of each smooth's scales in θ, and of its coordinates in u."""
    first, places = prior.predictors[0], defaultdict(list)
    n_smooth = sum(smooth.root.shape[1] for smooth in first.layout.smooths)
    for at in range(len(first.dense.owners) - n_smooth, len(first.dense.owners)):
        owner = first.dense.owners[at]
        places[owner.names if isinstance(owner, Blend) else (owner,)].append(at)
    for names, coordinates in places.items():
        yield [first.dense.scale_names.index(str(name)) for name in names], coordinates


def _gains(mean: Vector, root: Matrix, n: float | None) -> Vector:
    """Return the rise in log evidence at each factor, with the noise at its best for `n` rows."""
    variances, axes = np.linalg.eigh(root @ root.T)
    variances, ratios = np.clip(variances, 0.0, 1.0), np.exp(2 * _LOG_FACTORS)
    precisions = 1 - variances + variances / ratios[:, None]
    fits = (1 - 1 / ratios) * ((mean @ axes) ** 2 / precisions).sum(axis=1)
    if n is not None:
        fits = -n * np.log(np.maximum(1 - fits / n, 1e-6))
    return (fits - np.log(precisions * ratios[:, None]).sum(axis=1)) / 2


def rougher_by(prior: LearnedPrior, factor: Factor, u: Vector, n: float | None) -> Vector:
    """Return the log of the factor on each scale that leads to another peak, or 0 for none.

    `u` is the flat posterior mean. Give the rows' weight `n` if a dispersion is learned.
    """
    moves = np.zeros(len(prior.is_sd))
    for scales, coordinates in _smooths(prior):
        gains = _gains(u[coordinates], factor.plain_root()[0, coordinates], n)
        middle = gains[1:-1]
        is_peak = (middle > gains[:-2]) & (middle >= gains[2:]) & (middle > -_SHORTFALL)
        if is_peak.any():
            moves[scales] = _LOG_FACTORS[1 + np.where(is_peak, middle, -np.inf).argmax()]
    return moves


def off_zero(prior: LearnedPrior, theta: Vector) -> Vector:
    """Return a classical fit's θ with no smooth's scale near 0, where its factor is blind."""
    theta = theta.copy()
    for scales, _ in _smooths(prior):
        theta[scales] = np.maximum(np.abs(theta[scales]), _OFF_ZERO)
    return theta


def scaled_by(theta: Vector, moves: Vector) -> Vector:
    """Return a classical fit's θ, which holds asinh of its scales, after `rougher_by`."""
    return np.where(moves > 0, np.arcsinh(np.sinh(theta) * np.exp(moves)), theta)
