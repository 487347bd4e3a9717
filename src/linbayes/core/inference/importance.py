"""This module checks an approximate posterior by Pareto-smoothed importance sampling.

Coefficients are drawn from a multivariate t about the approximation, and weighted by likelihood ×
prior / proposal. The weighted means and sds are then compared with those that the fit claims. The
method is that of Vehtari, Simpson, Gelman, Yao and Gabry.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from linbayes.common import checks
from linbayes.common.arrays import (
    Mask,
    Matrix,
    Vector,
    column_norms,
    log_softmax,
    log_sum_exp,
    or_one,
    row_squares,
    runs,
)
from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.factors.protocol import Factor
from linbayes.core.factors.registry import structure_for
from linbayes.core.fits.classes import gaussian_root
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.inference.check import MOST_PARETO_K, PosteriorCheck
from linbayes.core.inference.thinned_rows import N_TRIALS, ThinnedRows
from linbayes.core.integration.lattice import Nodes
from linbayes.core.integration.mixture import t_log_density
from linbayes.core.latent.designs import Designs, OneDesign, SharedDesign
from linbayes.core.latent.family_evidence import FamilyEvidence
from linbayes.core.latent.rows import LatentRows
from linbayes.core.posterior.predictor import Predictor
from linbayes.core.priors.learned import PredictorPrior
from linbayes.core.solvers.start import ClassTally
from linbayes.core.summaries.blocks import Source
from linbayes.errors import InputError

OTHER_ROWS = "The check needs the same rows and weights that the model was fitted on."
_PROPOSAL_DOF = 7.0  # so that the proposal's tails are heavier than the posterior's
_MOST_MEAN_SHIFT = 0.2  # in posterior sds, for a reliable approximation
_MOST_SD_ERROR = 0.2  # relative, for the same
_DRAWS_AT_ONCE = 2000
_FEW_DRAWS = 12  # at a node, which cost less on every row than preparing a sample does
_SAME_ROWS = 1e-7  # in sds: how far a column's mean may differ between two readings of the rows
_LOST_IN_MEAN = 1e-13  # an sd, relative to its mean, that leaves a draw only three digits


def _checked_count(draws: int) -> int:
    return checks.whole_number("draws", draws, low=100, high=1e7)


def _t_factors(dof: float, n: int, rng: np.random.Generator) -> Vector:
    """Draw the factors √(dof / χ²) that turn standard normal vectors into multivariate t's."""
    return np.sqrt(dof / rng.chisquare(dof, n))


def check_posterior(
    fit: RegressionFit, source: Source, draws: int, seed: int | None
) -> PosteriorCheck:
    """Check a classifier that has no hyperparameters, and so one Gaussian, mean + root @ z.

    `source` must hold the rows that the model was fitted on. The draws come in antithetic pairs.
    """
    n_pairs = _checked_count(draws) // 2
    assert fit.classes.prior is not None
    prior = fit.classes.prior.whole()
    root = gaussian_root(fit)
    (predictor,) = fit.predictors()
    source = source.kept()
    if not np.allclose(ClassTally.of(source).weights, fit.class_weights, rtol=1e-9, atol=0):
        raise InputError(OTHER_ROWS)
    rng = np.random.default_rng(seed)
    size = root.shape[1]
    z = rng.standard_normal((n_pairs, size))
    z *= _t_factors(_PROPOSAL_DOF, n_pairs, rng)[:, None]
    z = np.vstack([z, -z])
    offsets = z @ root.T

    # Both densities are of the prior's own coordinates, in which it is standard normal. Any of
    # those that move no coefficient are drawn as they are, so that the Jacobian is square.
    prior_sds = or_one(column_norms(prior.root.T))[:, None]
    prior_root = prior.root / prior_sds
    moves = np.column_stack([predictor.mean - prior.mean, root]) / prior_sds
    whitened = np.linalg.lstsq(prior_root, moves, rcond=None)[0]
    jacobian = whitened[:, 1:] + (np.eye(size) - np.linalg.pinv(prior_root) @ prior_root)
    log_prior = t_log_density(row_squares(whitened[:, 0] + z @ jacobian.T), math.inf, size)
    log_proposal = t_log_density(row_squares(z), _PROPOSAL_DOF, size)
    log_proposal -= np.linalg.slogdet(jacobian)[1]

    log_likelihood = _log_likelihoods(predictor, source, root, offsets)
    return _judged(log_likelihood + log_prior - log_proposal, offsets, column_norms(root.T))


def _log_likelihoods(predictor: Predictor, source: Source, root: Matrix, offsets: Matrix) -> Vector:
    """Return the log likelihood at each row of offsets from a classifier's posterior mean."""
    structure = structure_for(source.layout, source.sparse)
    shift = 0 * predictor.centre if structure.sparse else predictor.centre
    origin = np.zeros_like(predictor.centred)
    designs: Designs = OneDesign(structure, shift, origin[0])
    if len(origin) > 1:
        designs = SharedDesign(structure, shift, origin)

    def about_shift(flat: Matrix) -> Coefficients:
        by_predictor = flat.reshape(len(flat), *origin.shape).copy()
        by_predictor[:, :, 0] += by_predictor[:, :, 1:] @ (shift - predictor.centre)
        return Coefficients.of_plain(by_predictor.reshape(flat.shape))

    normals = np.random.default_rng(0).standard_normal((2, N_TRIALS, root.shape[1]))
    centre, (moves, others) = about_shift(predictor.mean[None]), map(about_shift, normals @ root.T)
    rows = ThinnedRows.of(LatentRows(source, designs), predictor.family, centre, moves)
    log_likelihood = rows.log_likelihood(predictor.family, centre, others)
    batches = runs(predictor.mean + offsets, _DRAWS_AT_ONCE)
    return np.concatenate([log_likelihood(about_shift(batch)) for batch in batches])


def _trial_moves(factor: Factor, point: Coefficients, rng: np.random.Generator) -> Coefficients:
    """Return a few draws of the coefficients from a node's Gaussian, less its centre."""
    moved = point + factor.random_steps(N_TRIALS, rng).move
    return factor.prior.coefficients(moved) - factor.prior.coefficients(point)


def check_integrated(
    problem: FamilyEvidence, nodes: Nodes, mean: Vector, sd: Vector, draws: int, seed: int | None
) -> PosteriorCheck:
    """Check a latent model's claimed mean and sd of the dense coefficients.

    The hyperparameters' nodes share the draws by their weights. Each node's proposal is a t about
    its Gaussian, and its weights are divided by the evidence that the approximation gave it.
    """
    rng = np.random.default_rng(seed)
    prior = problem.prior.predictors[0]
    counts = rng.multinomial(_checked_count(draws), nodes.weights)
    trial_rng = np.random.default_rng(0)
    likeliest = nodes.points[[nodes.weights.argmax()]]
    solution = problem.solve(likeliest, problem.constant(likeliest))
    rows = ThinnedRows.of(
        problem.rows,
        problem.family.at(problem.dispersions(likeliest)),
        solution.factor.prior.coefficients(solution.point),
        _trial_moves(solution.factor, solution.point, trial_rng),
    )
    log_weights, offsets = [], []
    for node, count in zip(nodes.points[counts > 0, None], counts[counts > 0], strict=True):
        constant = problem.constant(node)
        solution = problem.solve(node, constant)
        factor = solution.factor
        family = problem.family.at(problem.dispersions(node))
        log_likelihood: Callable[[Coefficients], Vector] = partial(
            problem.rows.log_likelihoods, family
        )
        if count > _FEW_DRAWS:
            centre = factor.prior.coefficients(solution.point)
            moves = _trial_moves(factor, solution.point, trial_rng)
            log_likelihood = rows.log_likelihood(family, centre, moves)
        dimensions = solution.point.flat.size
        dof = max(_PROPOSAL_DOF, 2.0 * dimensions)
        # The flat coefficients' volume is in both the joint density and the evidence.
        log_evidence = solution.log_mass + constant + dimensions * math.log(math.tau) / 2
        for run in runs(range(count), 2**19 // dimensions):
            steps = factor.random_steps(len(run), rng)
            t_factors = _t_factors(dof, len(run), rng)
            point = solution.point + steps.move.scaled(t_factors)
            coefficients = factor.prior.coefficients(point)
            log_joint = log_likelihood(coefficients) - factor.prior.penalty(point)
            log_proposal = t_log_density(steps.squared_length * t_factors**2, dof, dimensions)
            log_proposal += factor.log_determinant / 2
            log_weights.append(log_joint - log_proposal - log_evidence)
            offsets.append(coefficients.plain(len(mean)) + prior.dense.mean - mean)
    judged = _judged(
        np.concatenate(log_weights) + nodes.log_integral,
        np.concatenate(offsets),
        np.where(_is_pinned(prior, mean, sd), 0.0, sd),
    )
    structure = problem.structure
    return replace(judged, n_effects=int(np.dot(structure.n_levels, structure.n_terms)))


def _is_pinned(prior: PredictorPrior, mean: Vector, sd: Vector) -> Mask:
    """Mark the coefficients whose posterior sd is zero but for rounding, whatever their units.

    Such an sd is lost in the coefficient's own mean. Or it moves η next to nothing beside those of
    the other plain terms, like the intercept that cut points replace: that takes a trace of the
    slopes' sds when the columns' means are summed in another order.
    """
    n_plain, moments = prior.layout.n_plain, prior.column_summary.moments
    column_sizes = np.hypot(moments.sd[:n_plain], moments.mean[:n_plain] - prior.shift[:n_plain])
    in_eta = sd[: n_plain + 1] * np.append(1.0, column_sizes)
    is_pinned = sd <= _LOST_IN_MEAN * np.abs(mean)
    is_pinned[: n_plain + 1] |= in_eta <= _SAME_ROWS * in_eta.sum()
    return is_pinned


def _judged(log_weights: Vector, offsets: Matrix, claimed_sds: Vector) -> PosteriorCheck:
    """Compare weighted draws with a fit's claims. A coefficient with an sd of 0 is not judged.

    `offsets` are the draws less the claimed mean, with shape (draws, coefficients).
    """
    log_weights, pareto_k = smooth_weights(log_weights)
    weights = np.exp(log_softmax(log_weights))
    is_free = claimed_sds > 0
    shift = weights @ offsets
    sds = or_one(np.sqrt(weights @ (offsets - shift) ** 2))
    mean_shift = float(np.abs(shift / sds)[is_free].max(initial=0.0))
    sd_error = float(np.abs(claimed_sds / sds - 1)[is_free].max(initial=0.0))
    is_close = mean_shift <= _MOST_MEAN_SHIFT and sd_error <= _MOST_SD_ERROR
    return PosteriorCheck(
        pareto_k=pareto_k,
        effective_draws=float(1 / (weights @ weights)),
        log_evidence=float(log_sum_exp(log_weights)) - math.log(len(offsets)),
        mean_shift=mean_shift,
        sd_error=sd_error,
        reliable=pareto_k <= MOST_PARETO_K and is_close,
    )


def smooth_weights(log_weights: Vector) -> tuple[Vector, float]:
    """Replace the largest weights by quantiles of a generalised Pareto fit, and give its shape k.

    The fit is Zhang and Stephens's: a posterior mean over a grid of the rate -k / scale, under the
    profile likelihood. Vehtari and others then shrink k towards 0.5, as by ten more draws.
    """
    top, n = log_weights.max(), len(log_weights)
    n_tail = math.ceil(min(n / 5, 3 * math.sqrt(n)))
    order = np.argsort(log_weights)
    cutoff = math.exp(log_weights[order[-n_tail - 1]] - top)
    excess = np.exp(log_weights[order[-n_tail:]] - top) - cutoff
    quartile = excess[int(n_tail / 4 + 0.5) - 1]
    if quartile <= 1e-300:
        return log_weights, math.inf
    n_grid = 30 + int(math.sqrt(n_tail))
    rates = 1 / excess[-1] + (1 - np.sqrt(n_grid / (np.arange(n_grid) + 0.5))) / (3 * quartile)
    shapes = np.log1p(-rates[:, None] * excess).mean(axis=1)
    rate = float(np.exp(log_softmax(n_tail * (np.log(-rates / shapes) - shapes - 1))) @ rates)
    shape = float(np.log1p(-rate * excess).mean())
    scale = -shape / rate
    shape = (n_tail * shape + 5) / (n_tail + 10)
    survival = 1 - (np.arange(n_tail) + 0.5) / n_tail
    smoothed = log_weights.copy()
    tail = cutoff + scale * np.expm1(-shape * np.log(survival)) / shape
    smoothed[order[-n_tail:]] = np.log(np.minimum(tail, 1.0)) + top
    return smoothed, shape
