"""Exact leave-one-out from one more pass over the rows, with no refitting."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

import numpy as np

from linbayes.core.fits.regression import RegressionFit
from linbayes.core.linalg.arrays import Matrix, Vector
from linbayes.core.posterior.posterior import Posterior
from linbayes.core.summaries.blocks import Block, Source, weighted_sum


def removed_weight(weight: Vector | None, precisions: bool) -> Matrix | float:
    """Leaving a row out removes one count, or all of a precision."""
    if weight is None:
        return 1.0
    return (weight if precisions else np.minimum(weight, 1.0))[:, None]


def with_leave_one_out(fit: RegressionFit, source: Source) -> RegressionFit:
    """Add `press`, `loo_rmse` and `loo_log_score`. They are NaN if some row alone fixes a term."""
    responses = []
    for at, response in enumerate(fit.responses):
        press = log_score = math.nan
        if response.posterior is not None and response.posterior.dispersions.any():
            press, log_score = source.total(partial(_sums, fit, response.posterior, at))
        stats = {
            "press": press,
            "loo_rmse": math.sqrt(press / fit.weight),
            "loo_log_score": log_score / fit.n,
        }
        responses.append(replace(response, stats=response.stats | stats))
    return replace(fit, responses=tuple(responses))


def _sums(fit: RegressionFit, posterior: Posterior, at: int, block: Block) -> tuple[float, float]:
    press = log_score = 0.0
    for rows in block.pieces(width=len(fit.centre) + 1):
        removed = removed_weight(rows.weight, fit.precisions)
        errors, log_densities = fit.family.left_out(
            rows.y[:, at] - fit.score(rows, at),
            posterior.of_rows(rows, fit.centre),
            posterior.dispersions,
            removed,
            1 / removed if fit.precisions else 1.0,
        )
        press += weighted_sum(errors**2, rows.weight)
        log_score += weighted_sum(log_densities, None if fit.precisions else rows.weight)
    return press, log_score
