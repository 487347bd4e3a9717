"""The evidence when only a few of the prior's sds change, without a new factor.

Let those sds be multiplied by r, and let u have the posterior mean m and covariance C in their
coordinates. With Δ = diag(1 / r² - 1), the log evidence gains

    -Σ log r - log|I + CΔ| / 2 - mᵀΔ(I + CΔ)⁻¹m / 2.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from linbayes.common.arrays import Indices, Matrix, Vector
from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.factors.protocol import Factor
from linbayes.core.latent.problem import HyperparameterDensity

_FEW = 0.25  # of the plain coordinates; where more of them change, a new factor is as quick


class Held(NamedTuple):
    """The posterior of u at one point, and the weight that its log evidence has in a density."""

    factor: Factor
    mean: Coefficients
    weight: float = 1.0

    def gain(self, coordinates: Indices, ratios: Vector) -> float:
        root, mean = self.factor.plain_root(coordinates)[0], self.mean.plain(coordinates)[0]
        change = ratios**-2 - 1
        widened = np.eye(len(mean)) + root @ root.T * change
        deviance = np.linalg.slogdet(widened)[1] + (mean * change) @ np.linalg.solve(widened, mean)
        return self.weight * float(-np.log(ratios).sum() - deviance / 2)


def log_density_about_first(
    problem: HyperparameterDensity,
    held_at: Callable[[Matrix], tuple[float, list[Held]]],
    points: Matrix,
) -> Vector:
    """Return the log density at some points, of which many may differ from the first in one sd.

    `held_at` gives the log density at one point, and the posteriors that it comes from.
    """
    roots, dispersions = problem.roots(points), problem.dispersions(points)
    ratios = roots.columns.values / roots.columns.values[0]
    is_near = ((ratios != 1).sum(axis=1) < _FEW * ratios.shape[1]) & (dispersions == dispersions[0])
    for group in roots.groups:
        is_near &= (group.parameters == group.parameters[0]).reshape(len(points), -1).all(axis=1)
    if problem.cheap or not is_near[1:].any():
        return problem.log_density(points)
    height, held = held_at(points[:1])
    values = problem.log_prior(points)
    values += height - values[0]
    for at in np.flatnonzero(is_near)[1:]:
        changed = np.flatnonzero(ratios[at] != 1)
        values[at] += sum(part.gain(changed, ratios[at, changed]) for part in held)
    if not is_near.all():
        values[~is_near] = problem.log_density(points[~is_near])
    return values
