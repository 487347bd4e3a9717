"""How the error of the REML estimates spreads to everything else, by their observed information."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from linbayes.common.arrays import Matrix, Vector, row_squares
from linbayes.core.factors.protocol import joined_information
from linbayes.core.integration.lattice import Proposal
from linbayes.core.integration.mixture import Satterthwaite
from linbayes.core.integration.mode import Mode
from linbayes.core.latent.gaussian_evidence import GaussianEvidence, GaussianRows
from linbayes.core.latent.heteroscedastic import Heteroscedastic
from linbayes.core.latent.maximum import ZERO, Maximum
from linbayes.core.latent.restricted import Restricted, Solved
from linbayes.core.latent.variance_errors import MANY_DEGREES
from linbayes.core.posterior.classical import ClassicalEstimate, SatterthwaiteNodes
from linbayes.core.posterior.conditionals import Conditionals

STEP = 1e-5  # in standard errors of the hyperparameters, for the derivatives of a variance


@dataclass(frozen=True)
class Perturbations:
    """Fits at the REML estimate and beside it, whose differences give Satterthwaite's derivatives.

    The first node is the estimate. Then comes a short step along each independent axis of its
    error, with σ following. The last node is a step in σ alone.
    """

    maximum: Maximum[Restricted]
    axes: Matrix  # as columns, each one standard error long
    points: Matrix
    sigmas: Vector
    estimate: Solved
    rows: list[GaussianRows]  # at each node, or once for all
    variances: Matrix  # of the raw coefficients for a σ of 1: (coefficients, nodes)

    @staticmethod
    def around(maximum: Maximum[Restricted]) -> Perturbations:
        """Fit at each node. An estimate that is all but 0 is taken as 0."""
        likelihood, mode = maximum.likelihood, maximum.mode
        prior = likelihood.problem.prior.predictors[0]
        is_zero = (np.abs(mode.point) < ZERO) & (np.arange(len(mode.point)) >= likelihood.n_noise)
        axes = Proposal.around(mode, likelihood.is_signed_sd).axes
        points = np.where(is_zero, 0.0, mode.point) + STEP * np.pad(axes.T, ((1, 1), (0, 0)))
        estimate = likelihood.solve(points[:1])
        rows, sigmas, variances = [], [], []
        for node in range(len(points)):
            is_moved = 0 < node < len(points) - 1
            solved = likelihood.solve(points[node : node + 1]) if is_moved else estimate
            root = prior.dense.basis @ solved.factor.basis_root()[0]
            rows.append(solved.rows)
            sigmas.append(solved.sigma[0])
            variances.append(row_squares(prior.layout.raw(root, prior.shift)))
        if likelihood.problem.learns_dispersion:
            sigmas[-1] *= 1 + STEP / math.sqrt(2 * likelihood.dof)
        return Perturbations(
            maximum=maximum,
            axes=axes,
            points=points,
            sigmas=np.array(sigmas),
            estimate=estimate,
            rows=rows if likelihood.noise else [likelihood.problem.rows],
            variances=np.array(variances).T,
        )

    @cached_property
    def noise_changes(self) -> Vector:
        """The change in log σ² over one standard error, along each axis."""
        return ((self.sigmas[1:] / self.sigmas[0]) ** 2 - 1) / STEP

    def degrees_of_freedom(self) -> Vector:
        """Return Satterthwaite's degrees of freedom of each raw coefficient."""
        squares = self.sigmas**2 * self.variances
        changes = (squares[:, 1:] - squares[:, :1]) / STEP
        return np.asarray(Satterthwaite.of(squares[:, 0], changes, self.noise_changes).dof)

    def conditionals(self, count: int) -> Conditionals:
        """Return the first `count` nodes, which all take the estimate's mean."""
        likelihood = self.maximum.likelihood
        crosses = [rows.sites.cross for rows in self.rows[:count]]
        prior = likelihood.problem.structure.prior(likelihood.roots(self.points[:1]))
        return Conditionals(
            joined_information(crosses) if len(crosses) > 1 else crosses[0],
            likelihood.roots(self.points[:count]),
            self.sigmas[:count],
            prior.coefficients(self.estimate.point),
        )

    def posterior(self, degrees: Vector) -> ClassicalEstimate:
        """Return the result of the fit. `degrees` is NaN for a coefficient that is undetermined."""
        likelihood = self.maximum.likelihood
        problem = likelihood.problem
        least = np.nanmin(degrees[problem.layout.reported], initial=np.inf)
        # A fit that is too large to keep every node mostly has no need of them.
        keeps_all = problem.most_nodes > 2 * len(self.points) or least < MANY_DEGREES
        of_smooths = self.axes[likelihood.n_noise :][~problem.prior.of_groups]
        between = [group.n_levels - 1 for group in problem.layout.plain_groups]
        return ClassicalEstimate(
            structure=problem.structure,
            weights=np.ones(1),
            # With a formula for the noise, its own fit holds σ.
            dispersions=np.ones(1) if likelihood.noise else self.sigmas[:1] ** 2,
            nodes=self.conditionals(len(self.points) if keeps_all else 1),
            satterthwaite=SatterthwaiteNodes(
                step=STEP,
                noise_changes=self.noise_changes,
                degrees=degrees,
                smooth_moves=np.pad(of_smooths, ((0, 0), (0, 1))),
                least_dof=float(min([least, *between]))
                if between or problem.layout.smooths
                else None,
            ),
        )

    def noise_slopes(self) -> tuple[Vector, Matrix]:
        """Return the centred coefficients of log σ, and their change along each axis."""
        noise = self.maximum.likelihood.noise
        assert isinstance(noise, Heteroscedastic)
        basis, count = noise.columns.basis, noise.n_slopes
        centred = np.append(math.log(self.sigmas[0]), basis @ self.points[0, :count])
        of_slopes = basis @ np.pad(self.axes[:count], ((0, 0), (0, 1)))
        return centred, np.vstack([self.noise_changes / 2, of_slopes])

    @cached_property
    def with_sigma(self) -> tuple[GaussianEvidence, Mode]:
        """The likelihood in log σ and θ, and its mode, with the noise's slopes held."""
        likelihood = self.maximum.likelihood
        problem, count = likelihood.problem, likelihood.n_noise
        point = self.points[0, count:]
        root = np.pad(self.axes[count:], ((0, 0), (0, 1)))
        if problem.learns_dispersion:
            point = np.append(math.log(self.sigmas[0] / problem.unit), point)
            root = np.vstack([self.noise_changes / 2, root])
        curvature = np.asarray(np.linalg.inv(root @ root.T), float)
        mode = Mode(point, curvature, self.maximum.mode.converged)
        return replace(problem, rows=self.rows[0]), mode
