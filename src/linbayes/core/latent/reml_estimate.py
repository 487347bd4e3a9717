"""The REML estimate of the scales, and how its error spreads to everything else."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from linbayes.core.common.notices import Notice
from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.factors.protocol import Factor, joined_information
from linbayes.core.fits.regression import RegressionFit, ResponseFit
from linbayes.core.integration.lattice import Nodes, Proposal, weighted_quantiles
from linbayes.core.integration.mixture import Satterthwaite
from linbayes.core.integration.mode import Mode
from linbayes.core.latent.gaussian_scales import GaussianRows, GaussianScales
from linbayes.core.latent.integral import by_smooth, reported_scales, scale_notices
from linbayes.core.latent.meta_analysis import of_studies
from linbayes.core.latent.restricted import Restricted
from linbayes.core.latent.scale_intervals import confidence_scales, likelihood_sample
from linbayes.core.latent.variance_errors import coordinates_of
from linbayes.core.linalg.arrays import Matrix, Vector, row_squares
from linbayes.core.posterior.classical import Estimated
from linbayes.core.posterior.conditionals import Conditionals
from linbayes.core.posterior.scales import Scales
from linbayes.core.posterior.shared_basis import NullSpace, SharedBasis
from linbayes.core.summaries.layout import Layout

_ZERO = 2e-3  # of the least scale that the rows could show
_STEP = 1e-5  # in standard errors of the scales, for the derivatives of a variance


@dataclass(frozen=True)
class RemlEstimate:
    """Its nodes are the estimate, each independent move of it with σ following, and σ's own."""

    likelihood: Restricted
    mode: Mode
    axes: Matrix  # those moves, each of one standard error
    points: Matrix
    sigmas: Vector
    value: float
    rows: list[GaussianRows]  # at each node, or once for all
    mean: Coefficients
    factor: Factor  # at the estimate
    variances: Matrix  # of the raw coefficients for a σ of 1, by node

    @staticmethod
    def of(likelihood: Restricted) -> RemlEstimate:
        mode, prior = likelihood.mode(), likelihood.problem.prior.predictors[0]
        zero = (np.abs(mode.point) < _ZERO) & (np.arange(len(mode.point)) >= likelihood.n_noise)
        point = np.where(zero, 0.0, mode.point)
        axes = Proposal.around(mode, likelihood.is_sd).axes
        points = point + _STEP * np.pad(axes.T, ((1, 1), (0, 0)))
        first, each = likelihood.solve(points[:1]), []
        for at in range(len(points) - 1):
            own = likelihood.solve(points[at : at + 1]) if at else first
            root = prior.dense.basis @ own.factor.basis_root()[0]
            each.append((own.rows, own.sigma[0], row_squares(prior.layout.raw(root, prior.shift))))
        rows, sigmas, variances = map(list, zip(*each, each[0], strict=True))
        if likelihood.problem.learns_dispersion:
            sigmas[-1] *= 1 + _STEP / math.sqrt(2 * likelihood.dof)
        return RemlEstimate(
            likelihood,
            mode,
            axes,
            points,
            np.array(sigmas),
            float(first.value[0]),
            rows if likelihood.noise else [likelihood.problem.rows],
            likelihood.problem.structure.prior(likelihood.roots(points[:1])).coefficients(
                first.point
            ),
            first.factor,
            np.array(variances).T,
        )

    @cached_property
    def noise_changes(self) -> Vector:
        """In the log of σ², by move."""
        return ((self.sigmas[1:] / self.sigmas[0]) ** 2 - 1) / _STEP

    def degrees_of_freedom(self) -> Vector:
        squares = self.sigmas**2 * self.variances
        changes = (squares[:, 1:] - squares[:, :1]) / _STEP
        return np.asarray(Satterthwaite.of(squares[:, 0], changes, self.noise_changes).dof)

    def posterior(self, degrees: Vector) -> Estimated:
        likelihood, problem = self.likelihood, self.likelihood.problem
        least = np.nanmin(degrees[problem.layout.reported], initial=np.inf)
        # A fit too large to keep the moves has scales that are well known.
        moves = problem.most_nodes > 2 * len(self.points) or least < 200
        count = len(self.points) if moves else 1
        crosses = [rows.sites.cross for rows in self.rows[:count]]
        nodes = Conditionals(
            joined_information(crosses) if len(crosses) > 1 else crosses[0],
            likelihood.roots(self.points[:count]),
            self.sigmas[:count],
            self.mean,
        )
        smooths = self.axes[likelihood.n_noise :][~problem.prior.of_groups]
        # With a formula for the noise, its own fit holds σ.
        dispersions = np.ones(1) if likelihood.noise else self.sigmas[:1] ** 2
        parts = _STEP, self.noise_changes, degrees, np.pad(smooths, ((0, 0), (0, 1)))
        return Estimated(
            problem.structure, np.ones(1), dispersions, nodes, *parts, tests_by_axis=True
        )

    def posterior_of_studies(self, degrees: Vector) -> Estimated:
        """Return the posterior of a meta-analysis. `degrees` is NaN for what is undetermined."""
        problem, sample, theta = self.likelihood.problem, self._sample, self.points[0]
        medians = [weighted_quantiles(each, sample.weights, 0.5) for each in sample.points.T]
        uncorrelated = coordinates_of(problem.prior, lambda group: bool(group.is_sd.all()))
        plausible = np.where(uncorrelated, medians, 0.0)
        roots = self.likelihood.roots(theta[None])
        estimate = Conditionals(self.rows[0].sites.cross, roots, np.ones(1), self.mean)
        posterior = of_studies(problem, theta, plausible, estimate)
        return replace(posterior, degrees=np.where(np.isnan(degrees), np.nan, posterior.degrees))

    def noise_fit(self, layout: Layout, null_space: NullSpace | None) -> RegressionFit:
        """Of log σ. The columns of its root are the same moves."""
        noise, count = self.likelihood.noise, self.likelihood.n_noise
        assert noise is not None
        centred = np.append(math.log(self.sigmas[0]), noise.basis @ self.points[0, :count])
        slopes = noise.basis @ np.pad(self.axes[:count], ((0, 0), (0, 1)))
        root = np.vstack([self.noise_changes / 2, slopes])
        spread = SharedBasis.single(root, 1.0, self.likelihood.dof, null_space)
        moments = self.likelihood.problem.prior.predictors[0].column_summary.moments
        return RegressionFit(
            noise.centre,
            (ResponseFit(centred, layout.raw(centred, noise.centre), {}, spread),),
            None,
            scales=Scales(np.ones(1), np.ones((1, 1)), np.ones(1), {}, {}),
            n_rows=moments.n_rows,
            weight=moments.weight,
            classical=True,
        )

    @cached_property
    def _joint(self) -> tuple[GaussianScales, Mode]:
        """In σ and θ, with the slopes of the noise at their estimates."""
        problem, count = self.likelihood.problem, self.likelihood.n_noise
        theta = self.points[0, count:]
        point = np.append(math.log(self.sigmas[0] / problem.unit), theta)
        moves = np.vstack([self.noise_changes / 2, np.pad(self.axes[count:], ((0, 0), (0, 1)))])
        if not problem.learns_dispersion:
            point, moves = point[1:], moves[1:]
        problem = replace(problem, rows=self.rows[0])
        return problem, Mode(
            point, np.asarray(np.linalg.inv(moves @ moves.T), float), self.mode.converged
        )

    @cached_property
    def _sample(self) -> Nodes:
        return likelihood_sample(*self._joint)

    def notices(self) -> list[Notice]:
        problem, mode = self._joint
        return problem.unresolved(mode) or scale_notices(problem, mode)

    def scales(self) -> Scales:
        problem, mode = self._joint
        edf, ranks = {}, {}
        if problem.layout.smooths:
            edf = by_smooth(problem.layout, np.nan_to_num(self.factor.learned_shares()[0]))
            ranks = by_smooth(problem.layout, self.factor.test_shares()[0])
        nodes = Nodes(mode.point[None], np.ones(1), 0.0)
        estimates, shares = reported_scales(problem, nodes)
        scales = confidence_scales(problem, mode, self._sample)
        return replace(scales, estimates=estimates[:, 0], edf=edf, shares=shares, test_ranks=ranks)
