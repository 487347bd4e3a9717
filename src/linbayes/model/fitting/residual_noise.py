"""A Gaussian model with flexible terms takes its noise from its residuals, as it does its mean."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from linbayes.core.families.gaussian import Gaussian
from linbayes.core.fits.fit import Fit, linear
from linbayes.core.fits.outcome import Outcome
from linbayes.core.methods.method import Method
from linbayes.formula.design import Design
from linbayes.model.data.complete_rows import UsableRows
from linbayes.model.data.subsample import sample_rows

_MOST_ROWS = 20_000  # whose residuals are looked at


def learns_noise(method: Method[Any], design: Design) -> bool:
    """Say whether a model leaves its noise open: it is Gaussian, and has no σ or formula for it."""
    is_plain = isinstance(method.response_family, Gaussian) and not design.censored
    return is_plain and method.bayesian and not (method.known_sigma or design.further)


def learned_noise(
    fit: Fit, previous: Fit | None, method: Method[Any], design: Design, rows: UsableRows
) -> Outcome | None:
    """Return the noise of such a fit's residuals. An update keeps that of the first rows."""
    regression = fit.regression
    if regression is None or not (regression.strategy and regression.strategy.takes_mode):
        return None
    if not learns_noise(method, design) or design.layout.paths:
        return None
    if previous is not None:
        return linear(previous).outcome
    from linbayes.core.methods.residual_noise import residual_noise

    sampled = sample_rows(rows.parts, _MOST_ROWS)
    assert sampled is not None
    block = design.encode(sampled[0], rows.weights, labelled=True)
    copies = np.ones(len(block))
    copies = copies if rows.row_design.precisions else block.weighted(copies)
    n_inputs = sum(len(node.children) for node in design.formula.factors() if node.is_penalised)
    return residual_noise(regression, design.layout, block, copies, n_inputs)


def with_noise(fit: Fit, noise: Outcome | None) -> Fit:
    return fit if noise is None else replace(linear(fit), outcome=noise)
