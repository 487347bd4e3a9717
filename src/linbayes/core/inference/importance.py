"""Pareto-smoothed importance sampling: how far the Gaussian is from the true posterior."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from linbayes.core.common import checks
from linbayes.core.families.family import Family
from linbayes.core.fits.classes import gaussian_root
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.inference.check import PosteriorCheck
from linbayes.core.integration.lattice import Nodes
from linbayes.core.integration.mixture import t_log_density
from linbayes.core.latent.family_scales import FamilyScales
from linbayes.core.linalg.arrays import (
    Array,
    Matrix,
    Vector,
    affine,
    column_norms,
    log_softmax,
    log_sum_exp,
    or_one,
    row_squares,
    runs,
)
from linbayes.core.solvers.start import Tally
from linbayes.core.summaries.blocks import Block, Source
from linbayes.errors import InputError

OTHER_ROWS = "The check needs the same rows and weights that the model was fitted on."
_PROPOSAL_DOF = 7.0
_MOST_SHIFT, _MOST_STRETCH = 0.2, 0.2


def check_posterior(
    fit: RegressionFit, source: Source, draws: int, seed: int | None
) -> PosteriorCheck:
    """`source` must hold the rows that the model was fitted on."""
    draws = checks.whole_number("draws", draws, low=100, high=1e7)
    assert fit.classes.prior is not None
    root, prior = gaussian_root(fit), fit.classes.prior.whole()
    (predictor,) = fit.predictors()
    source = source.kept()
    if not np.allclose(Tally.of(source).weights, fit.class_weights, rtol=1e-9, atol=0):
        raise InputError(OTHER_ROWS)
    rng, size = np.random.default_rng(seed), root.shape[1]
    z = rng.standard_normal((draws // 2, size))
    z *= np.sqrt(_PROPOSAL_DOF / rng.chisquare(_PROPOSAL_DOF, (draws // 2, 1)))
    z = np.vstack([z, -z])
    offsets = z @ root.T
    # In the prior's own coordinates, where it is standard normal.
    scale = or_one(column_norms(prior.root.T))[:, None]
    moves = np.column_stack([predictor.mean - prior.mean, root]) / scale
    whitened = np.linalg.lstsq(prior.root / scale, moves, rcond=None)[0]
    unmoved = np.eye(size) - np.linalg.pinv(prior.root / scale) @ (prior.root / scale)
    spread = whitened[:, 1:] + unmoved
    log_prior = t_log_density(row_squares(whitened[:, 0] + z @ spread.T), math.inf, size)
    log_proposal = t_log_density(row_squares(z), _PROPOSAL_DOF, size) - np.linalg.slogdet(spread)[1]
    coefficients = (predictor.mean + offsets).reshape(len(z), *predictor.centred.shape)
    log_likelihood = source.total(
        partial(_log_likelihoods, predictor.family, predictor.centre, coefficients.T)
    )[0]

    return judged(log_likelihood + log_prior - log_proposal, offsets, column_norms(root.T))


def judged(log_weights: Vector, offsets: Matrix, claimed: Vector) -> PosteriorCheck:
    """From weighted draws about the claimed mean, and the claimed sds."""
    log_weights, pareto_k = smooth_weights(log_weights)
    weights = np.exp(log_softmax(log_weights))
    shift = weights @ offsets
    sd = np.sqrt(weights @ (offsets - shift) ** 2)
    live = claimed > 0
    mean_shift = float(np.abs(shift[live] / or_one(sd[live])).max())
    sd_error = float(np.abs(claimed[live] / or_one(sd[live]) - 1).max())
    return PosteriorCheck(
        pareto_k,
        float(1 / (weights @ weights)),
        float(log_sum_exp(log_weights)) - math.log(len(offsets)),
        mean_shift,
        sd_error,
        pareto_k <= 0.7 and mean_shift <= _MOST_SHIFT and sd_error <= _MOST_STRETCH,
    )


def _log_likelihoods(family: Family, centre: Vector, draws: Array, block: Block) -> tuple[Vector]:
    size, n_predictors, n_draws = draws.shape
    flat, total = draws.reshape(size, -1), np.zeros(n_draws)
    for rows in block.pieces(width=flat.shape[1]):
        eta = rows.plus_offset(affine(rows.x, centre, flat))
        eta = eta.reshape(-1, n_predictors, n_draws).transpose(1, 2, 0)
        total += rows.weighted(family.log_likelihood(rows.y, eta)).sum(axis=1)
    return (total,)


def smooth_weights(log_weights: Vector) -> tuple[Vector, float]:
    """Replace the largest weights by quantiles of a generalised Pareto fit, and give its shape.

    The fit is Zhang and Stephens's, with the weak prior on the shape that Vehtari et al. add.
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
    scale, shape = -shape / rate, (n_tail * shape + 5) / (n_tail + 10)
    survival = 1 - (np.arange(n_tail) + 0.5) / n_tail
    smoothed = log_weights.copy()
    tail = cutoff + scale * np.expm1(-shape * np.log(survival)) / shape
    smoothed[order[-n_tail:]] = np.log(np.minimum(tail, 1.0)) + top
    return smoothed, shape


def check_integrated(
    problem: FamilyScales, nodes: Nodes, mean: Vector, sd: Vector, draws: int, seed: int | None
) -> PosteriorCheck:
    """Sample each node's Gaussian, and judge this mean and sd of the dense coefficients."""
    rng, first = np.random.default_rng(seed), problem.prior.predictors[0]
    counts = rng.multinomial(checks.whole_number("draws", draws, low=100, high=1e7), nodes.weights)
    logs, values = [], []
    for at, count in zip(nodes.points[:, None], counts, strict=True):
        constant = problem.constant(at)
        found, dispersion = problem.solve(at, constant), problem.dispersions(at)
        factor, centre = found.factor, found.point
        dimensions = centre.flat.size
        dof = max(_PROPOSAL_DOF, 2.0 * dimensions)
        # The flat coefficients' volume is in both the joint density and the evidence.
        claimed = found.log_mass + constant + dimensions * math.log(math.tau) / 2
        for run in runs(range(count), 2**19 // dimensions):
            z = factor.random_steps(len(run), rng)
            stretch = np.sqrt(dof / rng.chisquare(dof, len(run)))
            point = centre + z.move.scaled(stretch)
            coefficients = factor.prior.coefficients(point)
            likelihood = problem.rows.log_likelihoods(problem.family.at(dispersion), coefficients)
            proposal = t_log_density(z.squared_length * stretch**2, dof, dimensions)
            proposal += factor.log_determinant / 2
            logs.append(likelihood - factor.prior.penalty(point) - proposal - claimed)
            values.append(coefficients.plain(len(mean)) + first.dense.mean - mean)
    return judged(np.concatenate(logs) + nodes.log_integral, np.concatenate(values), sd)
