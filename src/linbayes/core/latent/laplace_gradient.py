"""The exact gradient of Laplace's approximation to the log evidence, in the hyperparameters.

With β = L(θ) u, the log dispersion s and the rows' information H(β, s), that approximation is

    V = ℓ(β, s) - uᵀDu / 2 - log|A| / 2,    A = LᵀHL + D,

at the mode of u. The first two terms are level in u there, but the determinant is not. Its gradient
in β is r = -∇ trace(HΣ) / 2, which takes the third derivatives of ℓ. So V's gradient has an
explicit part, at a fixed mode, and an implicit one, rᵀ dβ. The second needs only the one solve
δ = A⁻¹Lᵀr, however many hyperparameters there are. TMB does the same (Kristensen and others, 2016).
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from linbayes.common.arrays import Indices, Matrix, Vector
from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.factors.protocol import Gaussians, Information
from linbayes.core.families.family import LOG_DISPERSION, Family
from linbayes.core.families.joint import JointFamily
from linbayes.core.families.univariate import OnePredictor
from linbayes.core.latent.correction import skew_gradient
from linbayes.core.latent.designs import Designs
from linbayes.core.latent.problem import HyperparameterDensity, chained
from linbayes.core.latent.rows import LatentRows
from linbayes.core.latent.sites import Solution
from linbayes.core.summaries.blocks import Block


@dataclass(frozen=True)
class RowDerivatives:
    """The sums over the rows that the gradient needs, by node. Σ is held fixed in them."""

    of_determinant: Coefficients  # r
    in_dispersion: Vector | None = None  # ∂ℓ/∂s - trace(Σ ∂H/∂s) / 2
    mixed: Coefficients | None = None  # ∂²ℓ/∂β∂s
    # The loss's Hessian, where H is not that: alone, a family leaves out rows that curve upwards.
    hessian: Information | None = None

    @staticmethod
    def of(
        rows: LatentRows, family: Family, gaussians: Gaussians, *, in_dispersion: bool
    ) -> RowDerivatives:
        """Make one pass over the rows, at the mean of `gaussians` and with their covariance Σ."""
        if in_dispersion:
            work = partial(_with_dispersion, family, gaussians)
            return RowDerivatives(*rows.total(gaussians.n_nodes, work))
        skew = partial(skew_gradient, family, gaussians, True)
        return RowDerivatives(*rows.total(gaussians.n_nodes, skew))


def _with_dispersion(
    family: Family, gaussians: Gaussians, designs: Designs, rows: Block
) -> tuple[Coefficients | Vector | Information, ...]:
    """Return the fields of `RowDerivatives` for some rows."""
    eta = designs.eta(rows, gaussians.mean)
    covariances = designs.covariances(rows, gaussians)
    hessian = []
    if isinstance(family, OnePredictor) and not family.log_concave:
        _, second = family.derivatives(rows.y, eta[0])
        covariances = covariances * (second > 0)[..., None, None]
        hessian.append(designs.cross(rows, family, second[None]))
    derivatives = family.evidence_derivatives(rows.y, eta)
    in_eta = np.einsum("nrijk,nrjk->inr", derivatives.hessian_in_eta, covariances) / 2
    traces = np.einsum("nrjk,nrjk->nr", derivatives.hessian_in_dispersion, covariances)
    in_dispersion = derivatives.log_density_in_dispersion + traces / 2
    mixed = np.moveaxis(derivatives.gradient_in_dispersion, 2, 0)
    return (
        designs.summed(rows, rows.weighted(in_eta)),
        rows.weighted(in_dispersion).sum(axis=-1),
        designs.summed(rows, rows.weighted(mixed)),
        *hessian,
    )


def dispersion_score(
    family: Family, coefficients: Coefficients, designs: Designs, rows: Block
) -> tuple[Vector]:
    """Return ∂ℓ/∂s for some rows, which is the whole gradient where nothing is integrated out."""
    eta = designs.eta(rows, coefficients)
    if isinstance(family, JointFamily):
        jet = family.log_density(rows.y, eta, 1, in_dispersion=True)
    else:
        assert isinstance(family, OnePredictor)
        jet = family.log_density_jet(rows.y, eta[0], 1)
    scores = np.broadcast_to(jet.derivative(LOG_DISPERSION), eta.shape[1:])
    return (rows.weighted(scores).sum(axis=-1),)


def evidence_gradient(
    problem: HyperparameterDensity,
    points: Matrix,
    mode: Solution,
    derivatives: RowDerivatives,
    *,
    fixed: Indices | None = None,
    outside_determinant: Indices | None = None,
) -> Matrix:
    """Return the gradient of V at each point, with shape (nodes, hyperparameters).

    If `derivatives` has those in the dispersion, the first hyperparameter is s / 2 plus a constant.
    In maximum likelihood some flat coordinates of u are parameters. Those that are `fixed` don't
    follow the mode. Those `outside_determinant` are left out of A, and Σ is conditional on them.
    """
    factor, r = mode.factor, derivatives.of_determinant
    of_mode = factor  # whose matrix says how the mode moves
    if derivatives.hessian is not None:
        of_mode = derivatives.hessian.factor(problem.structure, factor.roots)
    if fixed is None or not len(fixed):
        shift = of_mode.solve(r).move
    else:  # this takes from A⁻¹Lᵀr all that the fixed coordinates would bring
        origin = mode.point.scaled(np.zeros(len(points)))
        shift = of_mode.solve_profiled(r, origin, r.scaled(-np.ones(len(points))), fixed).move
    # With H held, the gradient E(u) is linear in uuᵀ, plus a constant. The implicit part adds
    # uδᵀ + δuᵀ to that, and the sum is (u + δ)(u + δ)ᵀ - δδᵀ.
    shifted = (mode.point + shift).scaled(np.full(len(points), math.sqrt(0.5)))
    of_shifted = factor.evidence_gradients(shifted, outside_determinant)
    of_shift = factor.evidence_gradients(shift, outside_determinant)
    in_roots = [2 * whole - excess for whole, excess in zip(of_shifted, of_shift, strict=True)]
    gradient = chained(problem.roots, points, in_roots)
    if derivatives.in_dispersion is not None and derivatives.mixed is not None:
        implicit = derivatives.mixed.dot(factor.prior.coefficients(shift))
        gradient[:, 0] += 2 * (derivatives.in_dispersion + implicit)
    return gradient
