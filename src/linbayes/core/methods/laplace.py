"""Maximum likelihood in all of a model's parameters at once, with their observed information.

Groups and smooths are integrated out by Laplace's approximation, or more closely if it is biased.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from linbayes.common.arrays import Indices, Matrix, row_squares
from linbayes.common.notices import Notice, dependent_columns
from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.fits.regression import RegressionFit, ResponseFit
from linbayes.core.fits.strategy import Approximation
from linbayes.core.integration.lattice import Proposal
from linbayes.core.latent.carried import Maxima, carried_or_sought
from linbayes.core.latent.criterion import Ml
from linbayes.core.latent.drafts import is_draft, remember, resumed
from linbayes.core.latent.family_evidence import conditionals_of
from linbayes.core.latent.integral import scale_notices
from linbayes.core.latent.maximum import Maximum, clear_of_zero, find_maximum, highest_maximum
from linbayes.core.latent.profile import Profile, ProfiledSolution
from linbayes.core.latent.sd_intervals import (
    confidence_scales,
    likelihood_sample,
    with_estimates,
)
from linbayes.core.latent.sites import Solution
from linbayes.core.latent.thin_profile import closer_maximum
from linbayes.core.latent.variance_errors import (
    MANY_DEGREES,
    has_loose_groups,
    with_variance_errors,
)
from linbayes.core.methods.finite import UNBOUNDED, FlatDesign
from linbayes.core.methods.latent import LatentModel
from linbayes.core.methods.latent_prior import (
    constant_response,
    summarise_columns,
    with_smooths_and_shift,
)
from linbayes.core.methods.method import BY_LAPLACE, scale_sentences
from linbayes.core.methods.response_summary import response_size
from linbayes.core.methods.scale_errors import averaged_sentences, with_scale_errors
from linbayes.core.posterior.classical import ClassicalEstimate, is_maximum_likelihood
from linbayes.core.posterior.components import VarianceComponents
from linbayes.core.posterior.hyperparameters import Hyperparameters
from linbayes.core.posterior.shared_basis import SharedBasis
from linbayes.core.priors.learned import DensePrior, PredictorPrior
from linbayes.core.solvers.problem import LeastSquaresProblem
from linbayes.core.summaries.blocks import Source
from linbayes.core.summaries.layout import Layout, labelled
from linbayes.errors import InputError, counted

# Gains at which the coefficients have settled: for a likelihood ratio, and for a node's weight.
_ROUGH_GAIN, _SAMPLE_GAIN = 1e-8, 5e-3
_MOVE, _TINY_MOVE = 4e-3, 1e-6  # of differences of fits and of formulas, in standard errors

_CLOSER: dict[str, str] = {
    Approximation.QUADRATURE: "adaptive quadrature",
    Approximation.EP: "expectation propagation",
}

Formulas = Mapping[int, tuple[str, FlatDesign]]
"""Each formula's label and plain columns, by the place of its intercept. The mean's is at 0."""


def flat_prior(source: Source, *, in_units: bool = False) -> tuple[PredictorPrior, FlatDesign]:
    """Return a flat prior on the plain coefficients that the rows span, and their design.

    With `in_units`, the linear predictor has the response's unit.
    """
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
    return with_smooths_and_shift(flat, layout, columns, source.sparse, unit), design


def likelihood_statistics(value: float, n_parameters: float, n: float) -> dict[str, float]:
    return {
        "n_parameters": n_parameters,
        "log_likelihood": value,
        "aic": 2 * n_parameters - 2 * value,
        "bic": math.log(n) * n_parameters - 2 * value,
    }


def maximise_likelihood(
    model: LatentModel,
    *,
    integrated: int = 0,
    errors: str = "",
    exact: float | None = None,
    integral: str = "auto",
) -> Maxima:
    """Find the maximum, which for "classical" errors is always that of Laplace's approximation.

    The first `integrated` plain coordinates are integrated out, as in REML. `exact` is a floor on
    the dispersion's coordinate, and `integral` is as for `closer_maximum`.
    """
    problem = model.problem
    n, n_flat = problem.n, problem.prior.n_flat
    dispersion = problem.family.dispersion_parameter
    if dispersion and n <= n_flat:
        rows = "1 row (one sample)" if n == 1 else counted(n, "row")  # as scikit-learn expects
        raise InputError(
            f"{rows} is too few for {counted(n_flat, 'coefficient')} and {dispersion.name}. Use a "
            "Bayesian model."
        )
    criterion = Ml(n, unit=problem.prior.predictors[0].unit, integrated=integrated)
    floor = problem.exact if exact is None else exact
    profile = problem.as_kind(Profile, criterion=criterion, exact=floor)

    def search(likelihood: Profile) -> Maxima:
        laplace = highest_maximum(likelihood)
        closer = closer_maximum(laplace, "laplace" if errors == "classical" else integral)
        return Maxima(closer or laplace, laplace)

    return carried_or_sought(replace(profile, gain=_ROUGH_GAIN) if is_draft() else profile, search)


def likelihood_fit(maxima: Maxima, name: str, formulas: Formulas, errors: str) -> RegressionFit:
    """Return the fit at the maximum, or refuse one whose estimates are not finite."""
    maximum, (_, design) = maxima.reported, formulas[0]
    problem, mode = maximum.likelihood, maximum.mode
    first = problem.prior.predictors[0]
    dispersion_parameter = problem.family.dispersion_parameter
    axes = Proposal.around(mode, problem.is_sd).axes
    (((value,), solution),) = problem.solved(maximum.points)
    posterior = _at_maximum(maxima, solution, axes, formulas)
    root = posterior.root(classical=True)
    notices = _checked(maximum, solution, root, name, formulas)

    # Where a further formula has no finite estimate, its information is only rounding.
    has_unbounded_rest = _has_unbounded_rest(design, root, first.unit)
    for_errors = maximum
    if _has_few_groups(problem) or has_loose_groups(problem.prior, mode.point, axes):
        n_adjusted = _n_flat(design) if has_unbounded_rest else problem.prior.n_flat
        for_errors = _restricted_maximum(maxima, n_adjusted)
        posterior = replace(posterior, restricted=_with_variance_errors(for_errors))
    if not has_unbounded_rest:
        # The twin rests on Laplace's approximation, so it is of no use where that one failed.
        for_groups = errors != "classical" and maxima.laplace is maximum
        posterior = with_scale_errors(
            posterior, problem, mode, _n_flat(design), for_groups=for_groups
        )

    if maxima.laplace is not maximum:
        value = maxima.laplace.height()
    value -= maxima.laplace.likelihood.log_prior(maxima.laplace.points)[0]  # that of the floor
    stats = (
        {dispersion_parameter.name: float(dispersion_parameter.value(posterior.dispersions[0]))}
        if dispersion_parameter
        else {}
    )
    stats |= likelihood_statistics(float(value), problem.prior.n_flat + len(mode.point), problem.n)
    centred = first.dense.mean + posterior.mean.plain(len(first.dense.mean))[0]
    closer = _CLOSER.get(posterior.integral)
    return RegressionFit(
        first.shift,
        (ResponseFit(centred, first.layout.raw(centred, first.shift), stats, posterior),),
        None,
        problem.family,
        method=f"maximum likelihood by {closer}" if closer else "maximum likelihood",
        strategy=problem.strategy,
        dispersion_root=np.pad(2 * axes[0], (root.shape[1] - len(axes), 0))
        if dispersion_parameter
        else None,
        scales=with_estimates(_intervals(for_errors, maxima), problem, mode.point, solution.factor),
        null_space=design.null_space,
        n_rows=first.column_summary.moments.n_rows,
        weight=first.column_summary.moments.weight,
        notices=tuple(dict.fromkeys(notices)),
        classical=True,
    )


def _at_maximum(
    maxima: Maxima, solution: Solution, axes: Matrix, formulas: Formulas
) -> ClassicalEstimate:
    """Return the result with the observed information's errors, for these axes of θ's error."""
    maximum, known = maxima.reported, maxima.at_anchor
    problem = maximum.likelihood
    shifts = None
    if known.moves is None and len(axes):
        points = maximum.mode.point + _MOVE * np.vstack([axes.T, -axes.T])
        known.moves, shifts = _moves(replace(problem, ample_gain=0.0), solution, points)
    unknown = [start + _undetermined(design) for start, (_, design) in formulas.items()]
    return ClassicalEstimate(
        structure=problem.structure,
        weights=np.ones(1),
        dispersions=problem.dispersions(maximum.points),
        nodes=replace(conditionals_of(solution), moves=known.moves),
        components=_components(maximum, axes),
        unknown=np.concatenate(unknown),
        integral=problem.strategy.approximation.value,
        skew_shifts=shifts,
    )


def _moves(
    problem: Profile, solution: Solution, points: Matrix
) -> tuple[Matrix, Coefficients | None]:
    """Return how the coefficients move, as θ does by one standard error along each axis.

    The `points` lie a little either way along those. With the moves come any `skew_shifts`.
    """
    is_at_modes = isinstance(solution, ProfiledSolution) and bool(problem.layout.groups)
    means, shifts = [], []
    for _, near in problem.solved(points):
        means.append(conditionals_of(near).mean)
        shifts += [problem.skew_shift(near)] if is_at_modes else []

    def changes(parts: list[Coefficients]) -> Coefficients:
        differences = np.kron([1.0, -1.0], np.eye(len(points) // 2)) / (2 * _MOVE)
        return Coefficients.joined(parts).combined(differences)

    moves = np.ascontiguousarray(changes(means).flat.T)
    # About an sd of 0 the two sides are equal but for rounding, and its effects must stay exact.
    up, down = np.hsplit(Coefficients.joined(means).flat.T, 2)
    moves[np.isclose(up, down, rtol=1e-12, atol=0)] = 0.0
    if not is_at_modes:
        return moves, None
    return moves, Coefficients.joined([problem.skew_shift(solution), changes(shifts)])


def _components(maximum: Maximum[Profile], axes: Matrix) -> VarianceComponents:
    """Return the variances' estimates, and their tangents one standard error along each axis."""
    problem = maximum.likelihood
    points = maximum.mode.point + _TINY_MOVE * np.vstack([np.zeros(len(axes)), axes.T])
    groups = tuple(root @ root.swapaxes(1, 2) for root in problem.group_roots(points))
    near = VarianceComponents(problem.dispersions(points), groups)
    return near.take(slice(1)).towards(near, 1 / _TINY_MOVE)


def _checked(
    maximum: Maximum[Profile], solution: Solution, root: Matrix, name: str, formulas: Formulas
) -> list[Notice]:
    """Refuse coefficients that have no finite estimate, and return the fit's notices."""
    problem, converged = maximum.likelihood, bool(np.all(solution.converged))
    notices = scale_notices(problem, maximum.mode, converged=converged)
    for start, (label, design) in formulas.items():
        if label != "zeros":  # where a rate of 0 is a finding
            unit = 1.0 if start else problem.prior.predictors[0].unit
            design.require_finite(name, root[start:], unit, label, converged=converged)
        if design.span.directions is not None:
            columns = np.array(design.layout.names)[design.span.dependent]
            notices.append(dependent_columns(np.array([labelled(label, c) for c in columns])))
    return notices


def _has_unbounded_rest(design: LeastSquaresProblem, root: Matrix, unit: float) -> bool:
    """Say whether any coefficient after the design's own has no finite estimate."""
    further = row_squares(root[design.layout.n_slopes + 1 :])
    return bool((further > (UNBOUNDED * max(unit, 1.0)) ** 2).any())


def _n_flat(design: LeastSquaresProblem) -> int:
    return design.span.rank + design.layout.intercept


def _has_few_groups(problem: Profile) -> bool:
    fewest = min((group.n_levels for group in problem.layout.plain_groups), default=math.inf)
    return fewest - problem.prior.n_flat < MANY_DEGREES


def _restricted_maximum(maxima: Maxima, n_adjusted: int) -> Maximum[Profile]:
    """Maximise the likelihood that allows for so many plain coefficients being estimated."""
    problem, point, known = maxima.reported.likelihood, maxima.mode.point, maxima.at_anchor
    if known.restricted is not None and maxima.step is not None:
        return maxima.moved(known.restricted)
    start = clear_of_zero(problem, point + resumed("restriction", np.zeros(len(point))))
    criterion = replace(problem.criterion, adjusted=n_adjusted)
    # Errors take the expected information, so this curvature only places the nodes of intervals.
    restricted = find_maximum(replace(problem, criterion=criterion), start, exact_curvature=False)
    remember("restriction", replace(restricted.mode, point=restricted.mode.point - point))
    if maxima.step is None:
        known.restricted = restricted
    return restricted


def _with_variance_errors(maximum: Maximum[Profile]) -> ClassicalEstimate:
    estimate = conditionals_of(maximum.likelihood.solve(maximum.points, np.zeros(1)))
    return with_variance_errors(maximum.likelihood, maximum.mode.point, estimate)


def _intervals(maximum: Maximum[Profile], maxima: Maxima) -> Hyperparameters:
    """Return the confidence distributions of the sds, correlations and dispersion."""
    problem = replace(maximum.likelihood, gain=_ROUGH_GAIN)
    known = maxima.at_anchor
    if known.sample is not None and maxima.step is not None:
        sample = replace(known.sample, points=known.sample.points + maxima.step)
        return confidence_scales(problem, sample, problem, maximum.mode.point)
    first = problem.prior.predictors[0]
    typical = problem.family.starting_eta(first.column_summary.moments.mean[-1:])
    family = problem.family.at(problem.dispersions(maximum.points))
    row_sd = math.sqrt(float(np.mean(family.link_variance(typical)))) / first.unit
    sample = likelihood_sample(replace(problem, ample_gain=_SAMPLE_GAIN), maximum.mode, row_sd)
    if maxima.step is None:
        known.sample = sample
    return confidence_scales(problem, sample, problem, maximum.mode.point)


def _undetermined(design: LeastSquaresProblem) -> Indices:
    """Return the raw coefficients of one formula that its rows can't determine."""
    if design.null_space is None:
        return np.zeros(0, np.intp)
    size = design.layout.n_slopes + 1
    any_posterior = SharedBasis.single(np.eye(size), 1.0, math.inf, design.null_space)
    errors = any_posterior.of_coefficients(design.layout, design.centre)
    return np.flatnonzero(np.isnan(errors.squares[:, 0]))


def with_errors(fit: RegressionFit, errors: str) -> RegressionFit:
    """Return the fit itself or, for "classical" errors, with z at its own estimates."""
    if errors != "classical" or not is_maximum_likelihood(fit.posterior):
        return fit
    return fit.with_posterior(replace(fit.posterior, restricted=None))


def estimated_scale_sentences(
    fit: RegressionFit, layout: Layout, how: str = BY_LAPLACE
) -> list[str]:
    """Return what a summary says of how the hyperparameters were estimated, and of the errors."""
    posterior = fit.responses[0].posterior
    if not isinstance(posterior, ClassicalEstimate):
        return scale_sentences(layout, how)
    if closer := _CLOSER.get(posterior.integral):
        how = f"maximise the likelihood, by {closer}, as their rows say little"
    sentences = scale_sentences(layout, how)
    if posterior.restricted is not None:
        sentences.append(
            "Errors are at the scales' restricted estimates, and tests take Satterthwaite's t."
        )
    return sentences + averaged_sentences(posterior, layout)


def without_scales(fit: RegressionFit) -> RegressionFit:
    """Return a fit of one predictor with a single Gaussian, as it has no groups or smooths."""
    posterior = fit.posterior
    plain = SharedBasis.single(posterior.root(classical=True), 1.0, math.inf, fit.null_space)
    fit = fit.with_posterior(replace(plain, dispersions=posterior.dispersions))
    return replace(fit, scales=None, null_space=None)
