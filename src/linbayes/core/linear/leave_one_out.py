"""Exact leave-one-out from one more pass over the rows, with no refitting."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

import numpy as np

from linbayes.core.arrays import Matrix, Vector, affine, log_softmax, log_sum_exp
from linbayes.core.blocks import Block, Source, weighted_sum
from linbayes.core.linear.fit import LinearFit, ResponseFit
from linbayes.core.linear.mixture import Mixture, t_log_density
from linbayes.core.linear.spread import Spread


def removed_weight(weight: Vector | None, weight_type: str) -> Matrix | float:
    """Leaving a row out removes one count, or all of a precision."""
    if weight is None:
        return 1.0
    return (np.minimum(weight, 1.0) if weight_type == "count" else weight)[:, None]


def with_leave_one_out(fit: LinearFit, source: Source, weight_type: str) -> LinearFit:
    """Add `press`, `loo_rmse` and `loo_log_score`. They are NaN if some row alone fixes a term."""
    n = fit.weight if weight_type == "count" else fit.n_rows
    responses = []
    for at, response in enumerate(fit.responses):
        press = log_score = math.nan
        if response.spread is not None and response.spread.sigma > 0:
            sums = partial(_sums, fit.centre, response, response.spread, at, weight_type)
            press, log_score = source.total(sums)
        stats = {
            "press": press,
            "loo_rmse": math.sqrt(press / fit.weight),
            "loo_log_score": log_score / n,
        }
        responses.append(replace(response, stats=response.stats | stats))
    return replace(fit, responses=tuple(responses))


def _sums(
    centre: Vector, fit: ResponseFit, spread: Spread, at: int, weight_type: str, block: Block
) -> tuple[float, float]:
    press = log_score = 0.0
    for span, x in block.tiles(width=len(centre) + 1):
        weight = block.weight_of(span)
        residuals = block.y[span, at] - affine(x, centre, fit.centred)
        errors, log_densities = _left_out(
            residuals,
            spread.of_rows(x, centre),
            spread,
            removed_weight(weight, weight_type),
            weight_type,
        )
        press += weighted_sum(errors**2, weight)
        log_score += weighted_sum(log_densities, weight if weight_type == "count" else None)
    return press, log_score


def _left_out(
    residuals: Vector,
    mixture: Mixture,
    spread: Spread,
    removed: Matrix | float,
    weight_type: str,
) -> tuple[Vector, Vector]:
    """Each row's error and log density under the posterior from the other rows."""
    residual = residuals[:, None] - mixture.offsets
    leverage = mixture.squares / spread.noise
    slack = 1 - removed * leverage
    # In a mixture, components that interpolate the rows have next to no weight.
    slack = np.where(slack > 1e-11, slack, np.nan if len(spread.weights) == 1 else 1e-11)
    errors = residual / slack
    noise, dof = spread.noise, spread.dof
    with np.errstate(divide="ignore", invalid="ignore"):
        if math.isfinite(dof):
            remaining = dof * noise - removed * residual * errors
            noise, dof = np.maximum(remaining, 1e-11 * noise) / (dof - 1), dof - 1
        own = 1.0 if weight_type == "count" else 1 / removed
        square = noise * (own + leverage / slack)
        densities = np.full_like(errors, np.nan)
        if dof > 0:
            densities = t_log_density(errors**2 / square, dof) - np.log(square) / 2
    if len(spread.weights) == 1:
        return errors[:, 0], densities[:, 0]
    # Without the row, each component's weight loses the density that it gave the row.
    reweighted = np.log(spread.weights) - densities
    return (np.exp(log_softmax(reweighted)) * errors).sum(axis=1), -log_sum_exp(reweighted)
