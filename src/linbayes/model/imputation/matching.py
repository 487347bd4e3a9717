"""Predictive mean matching (Little, 1988), for rows that deny a Gaussian model of the response.

A hole is usually drawn from its column's distribution times the model's likelihood. If the model is
wrong and the column is far from Gaussian, that lets the holes absorb the misfit: a few vast values
of a skewed column explain the large residuals, and can reverse its slope. Each hole then borrows
from a row that has a value, and that is like it in the other predictors and the response.
"""

from __future__ import annotations

import math

import numpy as np
from scipy.special import ndtr

from linbayes.common.arrays import Indices, Mask, Matrix, Vector
from linbayes.common.columns import Chunk
from linbayes.core.inference.residual_tests import Residuals, bends
from linbayes.formula.design import Design
from linbayes.formula.expressions import column_node
from linbayes.model.imputation.joint_moves import Responses
from linbayes.model.imputation.likelihood import RowLikelihood
from linbayes.model.imputation.shapes import skewness

_CHANCE = 0.01  # that the rows of a sound model deny it, after which matching does little harm
_FEWEST_ROWS = 20  # that can deny it, as the test of kurtosis needs so many
_DONORS_ON_A_SIDE = 3


def is_main_effect(design: Design, name: str) -> bool:
    """Say whether the formula has this column just once: as it is, as a category or by its log.

    Matching would flatten any curve or interaction of it.
    """
    uses = [node for node in design.factors if name in node.columns()]
    if len(uses) != 1:
        return False
    (use,) = uses
    argument = use.children[0].bare if use.is_log or use.makes_category else use
    sizes = [len(term) for term in design.coding.terms if any(f.node == use for f in term)]
    varies_by_group = any(
        factor.node == use
        for group in design.groups
        for coding, _ in group.parts
        for term in coding.terms
        for factor in term
    )
    return argument == column_node(name) and sizes == [1] and not varies_by_group


def denies_gaussian_noise(
    design: Design, responses: Responses, filled: Chunk, is_complete: Mask
) -> bool:
    """Say whether the residuals at one draw deny it, in all the rows and in the complete ones.

    Either alone can mislead: holes far out in a tail are slow to settle, and the complete rows may
    have been chosen by their responses.
    """
    return all(
        _is_denied(design, responses.likelihood, responses.shifts[:, chosen], filled.filter(chosen))
        for chosen in (np.ones(len(filled), bool), is_complete)
    )


def _is_denied(
    design: Design, likelihood: RowLikelihood, all_shifts: Matrix, filled: Chunk
) -> bool:
    """Say whether these rows' residuals are skewed, heavy in the tails, or bent."""
    if len(filled) < _FEWEST_ROWS:
        return False
    encoded = likelihood.encoded(filled)
    if (block := encoded.block) is None:
        return False
    sharpness, counts = np.sqrt(block.weighted(np.ones(len(block)))), np.ones(len(block))
    numbers = [np.asarray(filled.columns[name])[encoded.owners] for name in design.measured]
    numbers = [values for values in numbers if np.isfinite(values).all()]
    p_values = []
    for which, shifts in enumerate(all_shifts):
        errors = block.y[:, which] - (encoded.eta(which) + shifts)[encoded.owners]
        residuals = Residuals(errors * sharpness, sharpness, counts)
        constant = residuals.span(np.zeros((len(block), 0)))
        p_values += [_p_value_of_skew(residuals.z), residuals.kurtosis()[0].p_value]
        p_values += [residuals.pattern(bends(x, counts, 3), constant).test.p_value for x in numbers]
    return min(p_values) * len(p_values) < _CHANCE


def _p_value_of_skew(z: Vector) -> float:
    """Test the sample skewness from both sides. Under a Gaussian its variance is about 6 / n."""
    return float(2 * ndtr(-abs(skewness(z)) / math.sqrt(6 / len(z))))


def donors(of_holes: Vector, of_donors: Vector, rng: np.random.Generator) -> Indices:
    """Return, for each hole's predicted mean, the place of one of the few nearest donors' means."""
    shuffled = rng.permutation(len(of_donors))  # so that ties are broken at random
    order = shuffled[np.argsort(of_donors[shuffled], kind="stable")]
    first, last = (np.searchsorted(of_donors[order], of_holes, side) for side in ("left", "right"))
    n_donors = min(2 * _DONORS_ON_A_SIDE, len(order))
    low = np.clip(first - _DONORS_ON_A_SIDE, 0, len(order) - n_donors)
    high = np.clip(last + _DONORS_ON_A_SIDE, n_donors, len(order))
    return order[rng.integers(low, high)]
