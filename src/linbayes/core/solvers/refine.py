"""Iterative refinement of least squares, with residuals in double-double precision.

Each pass over the rows computes g = ΦᵀW(y - Φβ) to about 32 digits. The correction to β is then
B Bᵀg, where B is the `basis` that the first fit found, for which B Bᵀ is close to (ΦᵀWΦ)⁻¹.
Coefficient vectors hold the intercept, or the value at the centre, and then the slopes.
"""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from linbayes.common.arrays import EPS, Indices, Matrix, Vector, column_norms, row_squares
from linbayes.core.linalg import doubled
from linbayes.core.solvers.problem import LeastSquaresProblem
from linbayes.core.summaries.blocks import Block, Source

_CHEAP_CELLS = 200_000  # rows × coefficients, up to which a pass is made for a smaller gain
_Doubled = tuple[Vector, Vector]  # high and low parts


class _ResidualSums(NamedTuple):
    """The products g of [1, x] with the weighted residuals, and their weighted sum of squares."""

    high: Vector
    low: Vector  # g is high + low
    rss: float

    def merge(self, other: _ResidualSums) -> _ResidualSums:
        high, error = doubled.add(self.high, other.high)
        return _ResidualSums(high, self.low + other.low + error, self.rss + other.rss)


def needs_refining(
    problem: LeastSquaresProblem, raw: Vector, slopes: Vector, basis: Matrix, rss: float
) -> bool:
    """Say whether rounding may have cost digits that are worth another pass over the rows.

    It estimates each raw coefficient's error from the usual perturbation bound of least squares,
    which has one term for the fitted values and one for the condition number times the residual.
    """
    condition = problem.span.condition
    unit_errors = np.sqrt(row_squares(problem.layout.raw(basis, problem.centre)))  # if σ were 1
    signal = column_norms(problem.root) @ np.abs(slopes)
    error = EPS * unit_errors * (signal + condition * math.sqrt(rss))
    error[0] += EPS * np.abs(problem.centre) @ np.abs(slopes)  # from undoing the centring
    is_cheap = problem.moments.n_rows * len(raw) <= _CHEAP_CELLS
    if problem.layout.recoding is not None or condition > (20 if is_cheap else 1e4):
        return True
    # A coefficient that is lost in its own standard error has no digits worth keeping.
    size = np.maximum(np.abs(raw), unit_errors * math.sqrt(rss / problem.n))
    return bool((error > (2e-13 if is_cheap else 1e-10) * size).any())


def refine(
    source: Source, problem: LeastSquaresProblem, response: int, centred: Vector, basis: Matrix
) -> tuple[Vector, Vector, float]:
    """Return the centred coefficients, the raw ones and the RSS, each correct to rounding."""
    centre, layout = problem.centre, source.layout
    recoding = layout.recoding
    recoded = np.zeros(0, np.intp) if recoding is None else recoding.positions[1:] - 1
    high, low = centred.copy(), np.zeros_like(centred)
    last_gain = np.inf
    for _ in range(8):
        of_block = partial(_residual_sums, _uncentred(high, low, centre), response, recoded)
        sums = source.fold(of_block, _ResidualSums.merge)
        rss = sums.rss
        z = basis.T @ _centred_products(sums, centre)
        gain = float(z @ z)  # the fall in the RSS that the step will bring
        if gain > last_gain / 4:  # the steps no longer halve, so they are rounding
            break
        step = basis @ z
        high, low = doubled.add(high, low + step)
        rss = max(rss - gain, 0.0)
        last_gain = gain
        # A step leaves an error of at most about condition² × EPS times itself.
        remaining = 100 * problem.span.condition**2 * EPS * np.abs(layout.raw(step, centre))
        if (remaining <= EPS * np.abs(layout.raw(high, centre))).all():
            break
    raw_high, raw_low = _uncentred(high, low, centre)
    raw = raw_high + raw_low if recoding is None else recoding.apply_doubled(raw_high, raw_low)
    return high, raw, rss


def _uncentred(high: Vector, low: Vector, centre: Vector) -> _Doubled:
    """Replace the value at the centre by the intercept, which is that less centre @ slopes."""
    products, errors = doubled.multiply(-centre, high[1:])
    terms = [high[0], low[0] + errors.sum() - centre @ low[1:], *products.tolist()]
    high, low = high.copy(), low.copy()
    high[0] = math.fsum(terms)
    low[0] = math.fsum([*terms, -high[0]])
    return high, low


def _centred_products(sums: _ResidualSums, centre: Vector) -> Vector:
    """Convert the residuals' products with [1, x] to those with [1, x - centre], and round them."""
    high, low = sums.high, sums.low
    product, error = doubled.multiply(centre, high[0])
    of_slopes = (high[1:] - product) + (low[1:] - error - centre * low[0])
    return np.append(high[0] + low[0], of_slopes)


def _residual_sums(
    coefficients: _Doubled, response: int, recoded: Indices, block: Block
) -> _ResidualSums:
    """Sum over one block, at coefficients that are not centred.

    The `recoded` columns hold powers, and `block.x_low` has what rounding took from those.
    """
    high, low = coefficients
    sums = _ResidualSums(np.zeros_like(high), np.zeros_like(high), 0.0)
    for span, x in block.dense_tiles(2**14):
        design = np.column_stack([np.ones(len(x)), x])
        fitted, fitted_low = doubled.dot(design.T, high)
        fitted_low += design @ low
        if block.x_low is not None:
            fitted_low += block.x_low[span] @ high[1 + recoded]
        residual, residual_low = doubled.add(block.y[span, response], -fitted)
        residual, residual_low = doubled.add(residual, residual_low - fitted_low)
        weighted, weighted_low = residual, residual_low
        if block.weight is not None:
            weighted, weighted_low = doubled.multiply(block.weight[span], residual)
            weighted_low += block.weight[span] * residual_low
        products, products_low = doubled.dot(design, weighted)
        products_low += weighted_low @ design
        if block.x_low is not None:
            products_low[1 + recoded] += weighted @ block.x_low[span]
        sums = sums.merge(_ResidualSums(products, products_low, float(weighted @ residual)))
    return sums
