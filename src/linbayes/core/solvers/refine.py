"""Iterative refinement of least squares, with residuals in doubled precision."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from linbayes.core.linalg import doubled
from linbayes.core.linalg.arrays import EPS, Indices, Matrix, Vector, column_norms, row_squares
from linbayes.core.solvers.problem import Problem
from linbayes.core.summaries.blocks import Block, Source

_CHEAP_CELLS = 200_000
_Doubled = tuple[Vector, Vector]


def needs_refining(
    problem: Problem, raw: Vector, slopes: Vector, basis: Matrix, rss: float
) -> bool:
    """Whether rounding may have cost digits that are worth another pass over the rows."""
    condition = problem.span.condition
    reach = np.sqrt(row_squares(problem.layout.raw(basis, problem.centre)))
    signal = column_norms(problem.root) @ np.abs(slopes)
    error = EPS * reach * (signal + condition * math.sqrt(rss))
    error[0] += EPS * np.abs(problem.centre) @ np.abs(slopes)
    cheap = problem.moments.n_rows * len(raw) <= _CHEAP_CELLS
    if problem.layout.recoding is not None or condition > (20 if cheap else 1e4):
        return True
    # A coefficient that is lost in its own standard error has no digits worth keeping.
    size = np.maximum(np.abs(raw), reach * math.sqrt(rss / problem.n))
    return bool((error > (2e-13 if cheap else 1e-10) * size).any())


def refine(
    source: Source, problem: Problem, response: int, centred: Vector, basis: Matrix
) -> tuple[Vector, Vector, float]:
    """The centred coefficients, the raw ones and the RSS, each correct to rounding."""
    centre, recoding = problem.centre, source.layout.recoding
    recoded = np.zeros(0, np.intp) if recoding is None else recoding.positions[1:] - 1
    high, low = centred.copy(), np.zeros_like(centred)
    last_gain = np.inf
    for _ in range(8):
        uncentred = _uncentre(high, low, centre)
        gradient, rss = source.fold(partial(_residual_sums, uncentred, response, recoded), _merge)
        z = basis.T @ _centre_gradient(gradient, centre)
        gain = float(z @ z)
        if gain > last_gain / 4:
            break
        step = basis @ z
        high, low = doubled.add(high, low + step)
        rss, last_gain = max(rss - gain, 0.0), gain
        # Each step leaves about condition x eps of itself behind.
        left = 100 * problem.span.condition**2 * EPS * np.abs(source.layout.raw(step, centre))
        if (left <= EPS * np.abs(source.layout.raw(high, centre))).all():
            break
    raw_high, raw_low = _uncentre(high, low, centre)
    raw = raw_high + raw_low if recoding is None else recoding.apply_doubled(raw_high, raw_low)
    return high, raw, rss


def _uncentre(high: Vector, low: Vector, centre: Vector) -> _Doubled:
    products, errors = doubled.multiply(-centre, high[1:])
    parts = [high[0], low[0] + errors.sum() - centre @ low[1:], *products.tolist()]
    high, low = high.copy(), low.copy()
    high[0] = math.fsum(parts)
    low[0] = math.fsum([*parts, -high[0]])
    return high, low


def _centre_gradient(gradient: _Doubled, centre: Vector) -> Vector:
    high, low = gradient
    product, error = doubled.multiply(centre, high[0])
    slopes = (high[1:] - product) + (low[1:] - error - centre * low[0])
    return np.append(high[0] + low[0], slopes)


def _merge(a: tuple[_Doubled, float], b: tuple[_Doubled, float]) -> tuple[_Doubled, float]:
    high, error = doubled.add(a[0][0], b[0][0])
    return (high, a[0][1] + b[0][1] + error), a[1] + b[1]


def _residual_sums(
    coefficients: _Doubled, response: int, recoded: Indices, block: Block
) -> tuple[_Doubled, float]:
    """[1, x].T @ (w r) in doubled precision, and the weighted sum of r²."""
    high, low = coefficients
    sums = (np.zeros_like(high), np.zeros_like(high)), 0.0
    for span, x in block.dense_tiles(2**14):
        design = np.column_stack([np.ones(len(x)), x])
        fitted, error = doubled.dot(design.T, high)
        error += design @ low
        if block.x_low is not None:
            error += block.x_low[span] @ high[1 + recoded]
        residual, rest = doubled.add(block.y[span, response], -fitted)
        residual, rest = doubled.add(residual, rest - error)
        weighted, weighted_low = residual, rest
        if block.weight is not None:
            weighted, weighted_low = doubled.multiply(block.weight[span], residual)
            weighted_low += block.weight[span] * rest
        gradient, gradient_low = doubled.dot(design, weighted)
        gradient_low += weighted_low @ design
        if block.x_low is not None:
            gradient_low[1 + recoded] += weighted @ block.x_low[span]
        sums = _merge(sums, ((gradient, gradient_low), float(weighted @ residual)))
    return sums
