"""Regression on sparse designs too wide to factorise: only products with the rows."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from linbayes.core.common.notices import Notice
from linbayes.core.fits.regression import RegressionFit, ResponseFit
from linbayes.core.linalg.arrays import Indices, Matrix, Vector, or_one, shifted
from linbayes.core.summaries.blocks import Block, Source, weighted_sum
from linbayes.core.summaries.moments import Moments, block_moments, column_moments, without_response
from linbayes.engine.threads import serial_blas

_WIDEST_SPARSE_FACTOR = 2000
_TOLERANCE = 1e-10


def is_too_wide(source: Source) -> bool:
    return source.sparse and source.layout.n_slopes > _WIDEST_SPARSE_FACTOR


@dataclass(frozen=True)
class WideProblem:
    source: Source  # with large offsets already taken out of its columns
    centre: Vector  # of the original columns
    offset: Vector  # what is left of it
    norms: Vector
    responses: Moments
    column_moments: tuple[Vector, Vector]  # the mean and the sd of each original column

    @staticmethod
    def of(source: Source) -> WideProblem:
        source = source.kept()
        mean, sd = column_moments(source)
        responses = source.fold(_response_moments, Moments.merge)
        centre = np.where(source.layout.intercept, mean, 0.0)
        norms = math.sqrt(responses.weight) * np.hypot(sd, mean - centre)
        shift = np.where(np.abs(centre) > 2 * sd, centre, 0.0)
        if shift.any():
            source = source.map(lambda block: replace(block, x=shifted(block.x, shift))).kept()
        return WideProblem(source, centre, centre - shift, norms, responses, (mean, sd))

    def response_mean(self, response: int) -> float:
        return float(self.responses.mean[response]) if self.source.layout.intercept else 0.0

    def total_squares(self, response: int) -> float:
        root = self.responses.root(centred=self.source.layout.intercept)
        return float(np.sum(root[:, response] ** 2))

    def residual_sums(self, slopes: Vector, response: int | None) -> tuple[float, Vector]:
        """With r = centred x @ slopes - centred y (no y if `response` is None): r·r and x.T @ r."""
        level = float(self.offset @ slopes) - (
            0 if response is None else self.response_mean(response)
        )
        squares, total, products = self.source.total(partial(_products, slopes, level, response))
        return squares, products - total * self.offset

    def gram(self, columns: Indices) -> Matrix:
        def of_block(block: Block) -> Moments:
            return block_moments((), without_response(replace(block, x=block.x[:, columns])))

        root = self.source.fold(of_block, Moments.merge).root(centred=self.source.layout.intercept)
        return root.T @ root

    def result(
        self, slopes: list[Vector], stats: list[dict[str, float]], notices: list[Notice], why: str
    ) -> RegressionFit:
        responses = []
        for at, found in enumerate(slopes):
            centred = np.append(self.response_mean(at), found)
            unexplained = self.residual_sums(found, at)[0] / (self.total_squares(at) or math.nan)
            raw = self.source.layout.raw(centred, self.centre)
            responses.append(ResponseFit(centred, raw, stats[at] | {"r_squared": 1 - unexplained}))
        n_rows, weight = self.responses.n_rows, self.responses.weight
        reasons: dict[str, Any] = {
            "no_intervals": why,
            "no_evidence": why,
            "notices": tuple(notices),
        }
        return RegressionFit(
            self.centre, tuple(responses), None, n_rows=n_rows, weight=weight, **reasons
        )


def _response_moments(block: Block) -> Moments:
    return block_moments((), Block(np.empty((len(block), 0)), block.y, block.weight))


def _products(
    slopes: Vector, level: float, response: int | None, block: Block
) -> tuple[float, float, Vector]:
    x = block.read()
    residual = x @ slopes - level
    if response is not None:
        residual -= block.y[:, response]
    weighted = residual if block.weight is None else block.weight * residual
    return weighted_sum(residual**2, block.weight), weighted.sum(), x.T @ weighted


@serial_blas()  # idle BLAS threads spin, and would take a core from the sparse products
def ridge_by_passes(problem: WideProblem, alpha: Vector | float) -> RegressionFit:
    """Minimise RSS + Σ alpha slope², with one alpha for all the slopes or one for each."""
    source = problem.source
    solved = [_conjugate_gradients(problem, alpha, at) for at in range(len(source.layout.outcomes))]
    notices = []
    if not all(converged for _, converged in solved):
        text = "The iterative solver did not converge. A larger alpha makes the problem easier."
        notices.append(Notice("convergence", text))
    why = (
        f"With {source.layout.n_slopes:,} sparse columns the fit was found without a covariance "
        "matrix, which would be too large. It has point estimates, but no intervals."
    )
    if not np.any(alpha):
        notices.append(Notice("data", f"{why} Dependent columns were not looked for."))
    return problem.result([slopes for slopes, _ in solved], [{}] * len(solved), notices, why)


def _conjugate_gradients(
    problem: WideProblem, alpha: Vector | float, response: int
) -> tuple[Vector, bool]:
    """In scaled columns, so that the tolerance has no units."""
    from scipy.sparse.linalg import LinearOperator, cg

    scale = or_one(problem.norms**2 + alpha) ** -0.5

    def product(z: Vector) -> Vector:
        return scale * (problem.residual_sums(scale * z, None)[1] + alpha * scale * z)

    right_side = -scale * problem.residual_sums(0 * scale, response)[1]
    gram = LinearOperator((len(scale),) * 2, product, dtype=np.float64)
    z, failed = cg(gram, right_side, rtol=_TOLERANCE, maxiter=10_000)
    return scale * z, not failed
