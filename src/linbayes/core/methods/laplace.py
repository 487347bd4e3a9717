"""Maximum likelihood in all of a family's parameters at once, with their observed information.

Groups and smooths are integrated out by Laplace's approximation.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from linbayes.core.common.notices import dependent_columns
from linbayes.core.families.censored import Location
from linbayes.core.families.family import Family
from linbayes.core.fits.regression import RegressionFit, ResponseFit
from linbayes.core.fits.scaled import ScaledFit
from linbayes.core.integration.lattice import Nodes, Proposal
from linbayes.core.integration.mode import Mode
from linbayes.core.latent.criterion import MaximumLikelihood
from linbayes.core.latent.family_scales import conditionals_of
from linbayes.core.latent.gaussian_scales import require_replicates
from linbayes.core.latent.integral import by_smooth, reported_scales, scale_notices
from linbayes.core.latent.profile import SPACING, Profile
from linbayes.core.latent.sites import Solution
from linbayes.core.linalg.arrays import Matrix, row_squares
from linbayes.core.methods.glm import FamilyMethod
from linbayes.core.methods.latent import (
    LatentModel,
    constant_response,
    placed,
    response_size,
    summarise_columns,
)
from linbayes.core.methods.method import Method, count_events, refuse_update, scale_sentences
from linbayes.core.posterior.factored import Factored
from linbayes.core.posterior.scales import Scales
from linbayes.core.posterior.shared_basis import SharedBasis
from linbayes.core.priors.learned import DensePrior, PredictorPrior
from linbayes.core.solvers.problem import Problem
from linbayes.core.summaries.blocks import Source, less_offset
from linbayes.core.summaries.layout import Layout
from linbayes.errors import InputError, SeparationError, counted, listing

_ZERO = 2e-3  # of the least scale that the rows could show
_UNBOUNDED = 300.0  # a standard error, for one sd of a column and in the unit of η


@dataclass(frozen=True)
class JointLikelihood(FamilyMethod):
    def takes_scales(self) -> bool:
        return True

    def centres_powers(self, layout: Layout) -> bool:
        return True

    def for_censored(self, written: str) -> Method[Any]:
        return self if isinstance(self.family, Location) else super().for_censored(written)

    def describe(self, fit: RegressionFit, layout: Layout) -> list[str]:
        how = "maximise the likelihood, by Laplace's approximation"
        return [*super().describe(fit, layout), *scale_sentences(layout, how)]

    def fit(self, source: Source, previous: RegressionFit | None = None) -> RegressionFit:
        if previous is not None:
            raise refuse_update(self.name, "each parameter is")
        in_units = source.layout.offset and self.family.link.linear
        source = (source.map(less_offset) if in_units else source).kept()
        self.checked_sums(source)
        counts, family = count_events(source), self.likelihood_family(source.layout)
        prior, design = flat_prior(family, source)
        if self.family.link.linear:
            require_replicates(source.layout, design.moments.weight)
        model = LatentModel.under(family, source, [prior], "laplace")
        fit = maximum_likelihood(self.name, model, design)
        return replace(fit, family=self.family).with_statistics([counts])


def flat_prior(family: Family, source: Source) -> tuple[PredictorPrior, Problem]:
    """On the plain coefficients that the rows span."""
    layout, columns = source.layout, summarise_columns(source)
    design = Problem(columns.moments, layout.plain)
    unit = response_size(columns, layout) if family.link.linear else 1.0
    if not unit:
        raise constant_response(layout)
    basis = design.with_intercept(design.span.basis) * math.sqrt(design.moments.weight)
    mean, size = np.zeros(len(basis)), basis.shape[1]
    if family.link.linear and layout.intercept:  # which saves digits
        mean[0] = columns.moments.mean[-1]
    flat = DensePrior(mean, basis, np.zeros(size), (None,) * size)
    return placed(flat, layout, columns, source.sparse, unit), design


def likelihood_statistics(value: float, n_parameters: int, n: float) -> dict[str, float]:
    return {
        "n_parameters": n_parameters,
        "log_likelihood": value,
        "aic": 2 * n_parameters - 2 * value,
        "bic": math.log(n) * n_parameters - 2 * value,
    }


def require_finite(name: str, design: Problem, root: Matrix, unit: float) -> None:
    """Towards an infinite maximum the information vanishes, and so the errors tell it."""
    layout = design.layout
    sds = design.moments.sd[: layout.n_slopes]
    errors = np.sqrt(row_squares(root[1 : len(sds) + 1])) * sds / unit
    if (loose := ~(errors < _UNBOUNDED)).any():
        twin = "bayes-hazard" if layout.relative and layout.censored else "a Bayesian model"
        names = np.array(layout.names)[loose]
        raise SeparationError(
            f"The {name} model has no finite estimate for {listing(names)}: the rows are fitted "
            f"ever better as it grows, or say nothing of it. Drop it, or use {twin}."
        )


def maximum_likelihood(name: str, model: LatentModel, design: Problem) -> RegressionFit:
    parts: dict[str, Any] = {
        part.name: getattr(model.problem, part.name) for part in fields(model.problem)
    }
    first, n = model.problem.prior.predictors[0], model.problem.n
    problem = Profile(**parts | {"criterion": MaximumLikelihood(n, unit=first.unit)})
    layout, spread = first.layout, problem.family.spread
    if spread and n <= problem.prior.n_flat:
        raise InputError(
            f"{counted(n, 'row')} is too few for {counted(problem.prior.n_flat, 'coefficient')} "
            f"and {spread.name}. Use a Bayesian model."
        )
    problem, mode = problem.maximum()
    axes = Proposal.around(mode, problem.is_sd).axes
    at = mode.point[None]
    found = problem.solve(at, np.zeros(1))
    nodes = replace(conditionals_of(found), moves=_moves(problem, mode, axes))
    posterior = Factored(problem.structure, np.ones(1), problem.dispersions(at), nodes)
    root = posterior.root(classical=True)
    require_finite(name, design, root, first.unit)
    value = (
        found.log_mass
        + problem.constant(at)
        + problem.criterion.flat_volume(problem.prior, found.factor)
    )
    stats = {spread.name: float(spread.value(posterior.dispersions[0]))} if spread else {}
    stats |= likelihood_statistics(float(value[0]), problem.prior.n_flat + len(mode.point), n)
    centred = first.dense.mean + posterior.mean.border[0, : len(first.dense.mean)]
    response = ResponseFit(centred, layout.raw(centred, first.shift), stats, posterior)
    notices = scale_notices(problem, mode, converged=bool(np.all(found.converged)))
    if design.span.directions is not None:
        notices.append(dependent_columns(np.array(design.layout.names)[design.span.dependent]))
    shared: dict[str, Any] = {
        "family": problem.family,
        "method": "maximum likelihood",
        "dispersion_root": np.pad(2 * axes[0], (root.shape[1] - len(axes), 0)) if spread else None,
        "n_rows": design.moments.n_rows,
        "weight": n,
        "notices": tuple(notices),
        "classical": True,
    }
    if not layout.has_scales:
        plain = SharedBasis.single(root, 1.0, math.inf, design.null_space)
        plain = replace(plain, dispersions=posterior.dispersions)
        return RegressionFit(first.shift, (replace(response, posterior=plain),), None, **shared)
    scales = _scales(problem, mode, found)
    return ScaledFit(
        first.shift, (response,), None, scales=scales, null_space=design.null_space, **shared
    )


def _moves(problem: Profile, mode: Mode, axes: Matrix) -> Matrix | None:
    """How the border's estimates move, as the scales do by one standard error along each axis."""
    if not len(axes):
        return None
    steps = SPACING * np.vstack([axes.T, -axes.T])
    each = [found.gaussians.mean.border for _, found in problem.solved(mode.point + steps)]
    up, down = np.split(np.vstack(each), 2)
    return np.ascontiguousarray((up - down).T / (2 * SPACING))


def _scales(problem: Profile, mode: Mode, found: Solution) -> Scales:
    """Their intervals take θ as Gaussian."""
    layout, factor, dense = problem.layout, found.factor, found.factor.roots.border[0][2]
    edf = by_smooth(layout, np.nan_to_num(factor.learned_shares(dense)[0]))
    ranks = by_smooth(layout, factor.test_shares(dense)[0]) if layout.smooths else {}
    point = mode.point.copy()
    theta = problem.theta(point[None])
    theta[np.abs(theta) < _ZERO] = 0.0
    nodes = Nodes(point[None], np.ones(1), 0.0)
    estimates, shares = reported_scales(problem, nodes)
    fine = replace(Proposal.around(mode, problem.is_sd), n_free=0).filled_in(nodes)
    scales = Scales.of_sample(reported_scales(problem, fine)[0], fine.weights, edf, shares)
    return replace(scales, estimates=estimates[:, 0], test_ranks=ranks)
