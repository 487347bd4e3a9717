"""Maximum likelihood in all of a model's parameters at once, with their observed information.

Groups and smooths are integrated out by Laplace's approximation, or more closely if it is biased.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from linbayes.core.common.notices import Notice, dependent_columns
from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.fits.regression import RegressionFit, ResponseFit
from linbayes.core.integration.lattice import Nodes, Proposal
from linbayes.core.integration.mode import Mode
from linbayes.core.latent.criterion import MaximumLikelihood
from linbayes.core.latent.family_scales import conditionals_of
from linbayes.core.latent.integral import by_smooth, reported_scales, scale_notices
from linbayes.core.latent.profile import SPACING, Profile
from linbayes.core.latent.scale_intervals import confidence_scales, likelihood_sample
from linbayes.core.latent.sites import Solution
from linbayes.core.latent.thin_levels import QUADRATURE
from linbayes.core.latent.thin_profile import closer_maximum
from linbayes.core.latent.variance_errors import with_variance_errors
from linbayes.core.linalg.arrays import Indices, Matrix, row_squares
from linbayes.core.methods.finite import UNBOUNDED, FlatDesign
from linbayes.core.methods.latent import LatentModel, constant_response, placed, summarise_columns
from linbayes.core.methods.method import BY_LAPLACE, scale_sentences
from linbayes.core.methods.response_summary import response_size
from linbayes.core.methods.scale_errors import with_scale_errors
from linbayes.core.posterior.classical import Estimated, Maximised
from linbayes.core.posterior.components import VarianceComponents
from linbayes.core.posterior.scales import Scales
from linbayes.core.posterior.shared_basis import SharedBasis
from linbayes.core.priors.learned import DensePrior, PredictorPrior
from linbayes.core.solvers.problem import Problem
from linbayes.core.summaries.blocks import Source
from linbayes.core.summaries.layout import Layout, labelled
from linbayes.errors import InputError, counted

_ZERO = 2e-3  # of the least scale that the rows could show
_MANY_GROUPS = 200  # degrees of freedom, past which allowing for them widens an interval by 1%
_ROUGH_GAIN = 1e-8  # which is enough for the quantiles of the scales
_OFF_ZERO = 0.3  # the least θ to start from, since an sd of 0 is always a stationary point

_CLOSER = {QUADRATURE: "adaptive quadrature", "ep": "expectation propagation"}
_CLOSER_BY_METHOD = {f"maximum likelihood by {way}": way for way in _CLOSER.values()}


def flat_prior(source: Source, *, in_units: bool = False) -> tuple[PredictorPrior, FlatDesign]:
    """On the plain coefficients that the rows span. `in_units`, η has the response's."""
    layout, columns = source.layout, summarise_columns(source)
    design = FlatDesign(columns.moments, layout.plain, source=source)
    unit = response_size(columns, layout) if in_units else 1.0
    if not unit:
        raise constant_response(layout)
    basis = design.with_intercept(design.span.basis) * math.sqrt(design.moments.weight)
    mean, size = np.zeros(len(basis)), basis.shape[1]
    if in_units and layout.intercept:  # which saves digits
        mean[0] = columns.moments.mean[-1]
    flat = DensePrior(mean, basis, np.zeros(size), (None,) * size)
    return placed(flat, layout, columns, source.sparse, unit), design


def likelihood_statistics(value: float, n_parameters: float, n: float) -> dict[str, float]:
    return {
        "n_parameters": n_parameters,
        "log_likelihood": value,
        "aic": 2 * n_parameters - 2 * value,
        "bic": math.log(n) * n_parameters - 2 * value,
    }


def _has_unbounded_rest(design: Problem, root: Matrix, unit: float) -> bool:
    """Say whether any coefficient after the design's own has no finite estimate."""
    further = row_squares(root[design.layout.n_slopes + 1 :])
    return bool((further > (UNBOUNDED * max(unit, 1.0)) ** 2).any())


def _n_flat(design: Problem) -> int:
    return design.span.rank + design.layout.intercept


@dataclass(frozen=True)
class Maximum:
    problem: Profile
    mode: Mode
    # After a closer integral: Laplace's maximum, whose value compares with those of other formulas.
    laplace: Maximum | None = None

    @staticmethod
    def of(model: LatentModel, integrated: int = 0, *, errors: str = "", **changed: Any) -> Maximum:
        """Find the maximum, which for "classical" errors is always that of Laplace's method."""
        first, n = model.problem.prior.predictors[0], model.problem.n
        criterion = MaximumLikelihood(n, unit=first.unit, integrated=integrated)
        problem = model.problem.as_kind(Profile, criterion=criterion, **changed)
        if (spread := problem.family.spread) and n <= problem.prior.n_flat:
            raise InputError(
                f"{counted(n, 'row')} is too few for "
                f"{counted(problem.prior.n_flat, 'coefficient')} and {spread.name}. Use a Bayesian "
                "model."
            )
        laplace = Maximum(*problem.highest_maximum())
        if errors == "classical":
            return laplace
        problem, mode = closer_maximum(laplace.problem, laplace.mode)
        return laplace if problem is laplace.problem else Maximum(problem, mode, laplace)

    def fit(self, name: str, designs: Mapping[int, tuple[str, FlatDesign]]) -> RegressionFit:
        """`designs` has each formula's label and plain columns, by the place of its intercept."""
        problem, mode = self.problem, self.mode
        first, spread, at = problem.prior.predictors[0], problem.family.spread, mode.point[None]
        axes, found = Proposal.around(mode, problem.is_sd).axes, problem.solve(at, np.zeros(1))
        nodes = replace(conditionals_of(found), moves=self._moves(axes))
        unknown = np.concatenate([start + _unknown(own) for start, (_, own) in designs.items()])
        parts = np.ones(1), problem.dispersions(at), nodes, self._components(axes), unknown
        posterior = Maximised(problem.structure, *parts)
        root = posterior.root(classical=True)
        converged = bool(np.all(found.converged))
        notices = scale_notices(problem, mode, converged=converged)
        for start, (label, design) in designs.items():
            if label != "zeros":  # where a rate of 0 is a finding
                unit = 1.0 if start else first.unit
                design.require_finite(name, root[start:], unit, label, converged=converged)
            notices += _dependent(label, design)
        for_errors = self
        if self._has_few_groups:
            for_errors = self._restricted(designs[0][1], root)
            posterior = replace(posterior, restricted=for_errors._with_variance_errors())
        design = designs[0][1]
        if not _has_unbounded_rest(design, root, first.unit):
            posterior = with_scale_errors(posterior, problem, mode, _n_flat(design))
        value = self._log_likelihood(found)
        stats = {spread.name: float(spread.value(posterior.dispersions[0]))} if spread else {}
        stats |= likelihood_statistics(value, problem.prior.n_flat + len(mode.point), problem.n)
        centred = first.dense.mean + posterior.mean.plain(len(first.dense.mean))[0]
        moments = first.column_summary.moments
        method = "maximum likelihood"
        if self.laplace:
            method += f" by {_CLOSER[problem.method]}"
        return RegressionFit(
            first.shift,
            (ResponseFit(centred, first.layout.raw(centred, first.shift), stats, posterior),),
            None,
            problem.family,
            method=method,
            dispersion_root=np.pad(2 * axes[0], (root.shape[1] - len(axes), 0)) if spread else None,
            scales=self._scales(found, for_errors),
            null_space=designs[0][1].null_space,
            n_rows=moments.n_rows,
            weight=moments.weight,
            notices=tuple(dict.fromkeys(notices)),
            classical=True,
        )

    def _log_likelihood(self, solution: Solution) -> float:
        problem, at = self.problem, self.mode.point[None]
        if self.laplace is not None:
            problem, at = self.laplace.problem, self.laplace.mode.point[None]
            solution = problem.solve(at, np.zeros(1))
        flat = problem.criterion.flat_volume(problem.prior, solution.factor)
        return float((solution.log_mass + problem.constant(at) + flat)[0])

    @property
    def _has_few_groups(self) -> bool:
        problem = self.problem
        fewest = min((group.n_levels for group in problem.layout.plain_groups), default=math.inf)
        return fewest - problem.prior.n_flat < _MANY_GROUPS

    def _restricted(self, design: Problem, root: Matrix) -> Maximum:
        """Maximise the likelihood that allows for the plain coefficients being estimated."""
        problem, point = self.problem, self.mode.point
        count, unit = problem.prior.n_flat, problem.prior.predictors[0].unit
        if _has_unbounded_rest(design, root, unit):  # their information is rounding
            count = _n_flat(design)
        criterion = replace(cast(MaximumLikelihood, problem.criterion), adjusted=count)
        is_scale = problem.is_sd & (np.arange(len(point)) >= problem.learns_dispersion)
        point = np.where(is_scale & (np.abs(point) < _OFF_ZERO), _OFF_ZERO, point)
        return Maximum(*replace(problem, criterion=criterion).maximum(point))

    @property
    def _row_sd(self) -> float:
        """The error with which a typical row measures η, in the unit of the scales."""
        problem, first = self.problem, self.problem.prior.predictors[0]
        typical = problem.family.starting_eta(first.column_summary.moments.mean[-1:])
        family = problem.family.at(problem.dispersions(self.mode.point[None]))
        return math.sqrt(float(np.mean(family.link_variance(typical)))) / first.unit

    def _with_variance_errors(self) -> Estimated:
        estimate = conditionals_of(self.problem.solve(self.mode.point[None], np.zeros(1)))
        return with_variance_errors(self.problem, self.mode.point, estimate)

    def _moves(self, axes: Matrix) -> Matrix | None:
        """How the estimates move, as the scales do by one standard error on each axis."""
        if not len(axes):
            return None
        points = self.mode.point + SPACING * np.vstack([axes.T, -axes.T])
        each = [found.gaussians.mean for _, found in self.problem.solved(points)]
        up, down = np.hsplit(self.problem.structure.root_columns(Coefficients.joined(each)), 2)
        return np.ascontiguousarray((up - down) / (2 * SPACING))

    def _components(self, axes: Matrix) -> VarianceComponents:
        """The estimate, and then each move as a straight line from it."""
        points = self.mode.point + 1e-6 * np.vstack([np.zeros(len(axes)), axes.T])
        groups = tuple(root @ root.swapaxes(1, 2) for root in self.problem.group_roots(points))
        near = VarianceComponents(self.problem.dispersions(points), groups)
        return near.take(slice(1)).towards(near, 1e6)

    def _scales(self, found: Solution, for_errors: Maximum) -> Scales:
        problem, point = self.problem, self.mode.point.copy()
        layout, factor = problem.layout, found.factor
        edf = by_smooth(layout, np.nan_to_num(factor.learned_shares()[0]))
        ranks = by_smooth(layout, factor.test_shares()[0]) if layout.smooths else {}
        theta = problem.theta(point[None])
        theta[np.abs(theta) < _ZERO] = 0.0
        nodes = Nodes(point[None], np.ones(1), 0.0)
        estimates, shares = reported_scales(problem, nodes)
        rough, mode = replace(for_errors.problem, gain=_ROUGH_GAIN), for_errors.mode
        sample = likelihood_sample(rough, mode, for_errors._row_sd)
        scales = confidence_scales(rough, mode, sample)
        return replace(scales, estimates=estimates[:, 0], edf=edf, shares=shares, test_ranks=ranks)


def with_errors(fit: RegressionFit, errors: str) -> RegressionFit:
    """Return the fit itself or, for "classical" errors, with those of its own scales and z."""
    if errors != "classical" or not isinstance(fit.posterior, Maximised):
        return fit
    return fit.with_posterior(replace(fit.posterior, restricted=None))


def estimated_scale_sentences(
    fit: RegressionFit, layout: Layout, how: str = BY_LAPLACE
) -> list[str]:
    """Return what a summary says of how the scales were estimated, and of the errors."""
    if way := _CLOSER_BY_METHOD.get(fit.method):
        how = f"maximise the likelihood, by {way}, as their rows say little"
    sentences = scale_sentences(layout, how)
    if getattr(fit.posterior, "restricted", None):
        sentences.append(
            "Errors are at the scales' restricted estimates, and tests take Satterthwaite's t."
        )
    return sentences


def _unknown(design: Problem) -> Indices:
    if design.null_space is None:
        return np.zeros(0, np.intp)
    any_root = SharedBasis.single(
        np.eye(design.layout.n_slopes + 1), 1.0, math.inf, design.null_space
    )
    return np.flatnonzero(
        np.isnan(any_root.of_coefficients(design.layout, design.centre).squares[:, 0])
    )


def _dependent(label: str, design: Problem) -> list[Notice]:
    if design.span.directions is None:
        return []
    names = np.array(design.layout.names)[design.span.dependent]
    return [dependent_columns(np.array([labelled(label, name) for name in names]))]


def without_scales(fit: RegressionFit) -> RegressionFit:
    """Return a fit of one predictor with a single Gaussian, as it has no groups or smooths."""
    posterior = fit.posterior
    plain = SharedBasis.single(posterior.root(classical=True), 1.0, math.inf, fit.null_space)
    fit = fit.with_posterior(replace(plain, dispersions=posterior.dispersions))
    return replace(fit, scales=None, null_space=None)
