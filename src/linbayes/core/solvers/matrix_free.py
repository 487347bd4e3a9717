"""Regression on a sparse design that is too wide to factorise, using only products with it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from linbayes.common.arrays import Indices, Matrix, Vector, or_one, shifted
from linbayes.common.notices import Notice
from linbayes.core.fits.regression import RegressionFit, ResponseFit
from linbayes.core.summaries.blocks import Block, Source, weighted_sum
from linbayes.core.summaries.moments import Moments, block_moments, column_moments, without_response
from linbayes.parallel.threads import serial_blas

_WIDEST_SPARSE_FACTOR = 2000  # columns; a factor of that many takes 32 MB
_TOLERANCE = 1e-10  # of conjugate gradients, on the relative residual


def is_too_wide(source: Source) -> bool:
    """Say whether a penalised regression should use passes over the rows in place of a factor."""
    return source.sparse and source.layout.n_slopes > _WIDEST_SPARSE_FACTOR


@dataclass(frozen=True)
class WideProblem:
    """A regression that keeps its rows, and makes a pass over them for each product.

    Centring would fill sparse columns in, so most of it is done by algebra after each pass.
    """

    source: Source  # with far centres already subtracted from its columns
    centre: Vector  # the original columns' means, or zeros if there is no intercept
    remaining_centre: Vector  # the part of that which `source` still has
    norms: Vector  # of the weighted, centred columns
    responses: Moments
    column_moments: tuple[Vector, Vector]  # the mean and the sd of each original column

    @staticmethod
    def of(source: Source) -> WideProblem:
        """Summarise the columns, and subtract the centres that are over two sds from zero."""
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
        """Return what a response is centred on: its mean, or 0 if there is no intercept."""
        return float(self.responses.mean[response]) if self.source.layout.intercept else 0.0

    def total_squares(self, response: int) -> float:
        """Return the weighted sum of squares of a centred response."""
        root = self.responses.root(centred=self.source.layout.intercept)
        return float(np.sum(root[:, response] ** 2))

    def residual_sums(self, slopes: Vector, response: int | None) -> tuple[float, Vector]:
        """Return rᵀWr and XᵀWr for r = X slopes - y, where X and y are centred.

        With no response y is 0, so that the second result is the Gram matrix times the slopes.
        """
        level = float(self.remaining_centre @ slopes)
        if response is not None:
            level -= self.response_mean(response)
        squares, total, products = self.source.total(partial(_products, slopes, level, response))
        return squares, products - total * self.remaining_centre

    def gram(self, columns: Indices) -> Matrix:
        """Return XᵀWX for a few of the centred columns."""

        def of_block(block: Block) -> Moments:
            return block_moments((), without_response(replace(block, x=block.x[:, columns])))

        root = self.source.fold(of_block, Moments.merge).root(centred=self.source.layout.intercept)
        return root.T @ root

    def result(
        self, slopes: list[Vector], stats: list[dict[str, float]], notices: list[Notice], why: str
    ) -> RegressionFit:
        """Return a fit with each response's slopes. `why` explains its lack of intervals."""
        responses = []
        for response, estimate in enumerate(slopes):
            centred = np.append(self.response_mean(response), estimate)
            raw = self.source.layout.raw(centred, self.centre)
            rss, _ = self.residual_sums(estimate, response)
            total = self.total_squares(response)
            r_squared = 1 - rss / total if total > 0 else math.nan
            responses.append(ResponseFit(centred, raw, stats[response] | {"r_squared": r_squared}))
        return RegressionFit(
            self.centre,
            tuple(responses),
            None,
            n_rows=self.responses.n_rows,
            weight=self.responses.weight,
            notices=tuple(notices),
            no_intervals=why,
            no_evidence=why,
        )


def _response_moments(block: Block) -> Moments:
    return block_moments((), Block(np.empty((len(block), 0)), block.y, block.weight))


def _products(
    slopes: Vector, level: float, response: int | None, block: Block
) -> tuple[float, float, Vector]:
    """Return a block's Σ w r², Σ w r and Σ w r x, for r = x @ slopes - level - y."""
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
    responses = range(len(source.layout.outcomes))
    solved = [_conjugate_gradients(problem, alpha, response) for response in responses]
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
    """Solve (XᵀWX + diag(alpha)) slopes = XᵀWy, and say whether the solver converged.

    The system is scaled to a diagonal of ones (Jacobi's preconditioner), so that the tolerance has
    no units.
    """
    from scipy.sparse.linalg import LinearOperator, cg

    scale = or_one(problem.norms**2 + alpha) ** -0.5

    def product(z: Vector) -> Vector:
        return scale * (problem.residual_sums(scale * z, None)[1] + alpha * scale * z)

    right_side = -scale * problem.residual_sums(0 * scale, response)[1]
    gram = LinearOperator((len(scale),) * 2, product, dtype=np.float64)
    z, failed = cg(gram, right_side, rtol=_TOLERANCE, maxiter=10_000)
    return scale * z, not failed
