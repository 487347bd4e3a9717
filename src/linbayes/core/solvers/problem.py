"""The least-squares problem that the means and the scatter matrix of some rows define."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from linbayes.common.arrays import EPS, Indices, Matrix, Vector, column_norms, row_squares
from linbayes.common.notices import Notice
from linbayes.core.fits.regression import RegressionFit, ResponseFit
from linbayes.core.linalg.span import OUTSIDE, Span, find_span, varies
from linbayes.core.posterior.shared_basis import NullSpace
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.moments import Moments
from linbayes.errors import counted


@dataclass(frozen=True)
class LeastSquaresProblem:
    """A regression reduced to a few rows, for which RSS = |targets[:, response] - root @ slopes|².

    [root, targets] is a square root of the scatter matrix of [x, y]. If the model has an intercept
    then that is the scatter about the means, so only the slopes are left to find.
    """

    moments: Moments
    layout: Layout
    precisions: bool = False  # whether weights are precisions, and not counts

    @cached_property
    def _factor(self) -> Matrix:
        return self.moments.root(centred=self.layout.intercept)

    @property
    def root(self) -> Matrix:
        """Return the reduced design, with a column for each slope."""
        return self._factor[:, : self.layout.n_slopes]

    @cached_property
    def targets(self) -> Matrix:
        """Return the reduced responses by column, with zeros for one that is only rounding."""
        targets = self._factor[:, self.layout.n_slopes :]
        return targets * varies(targets, self._offsets[self.layout.n_slopes :])

    @cached_property
    def _means(self) -> Vector:
        """Return what [x, y] is centred on: its means, or zeros if there is no intercept."""
        return np.where(self.layout.intercept, self.moments.mean, 0.0)

    @cached_property
    def _offsets(self) -> Vector:
        """Return the norm that centring took from each column, which bounds its digits."""
        return self._means * math.sqrt(self.moments.weight)

    @property
    def centre(self) -> Vector:
        """Return the point in x at which centred coefficients give their first value."""
        return self._means[: self.layout.n_slopes]

    @property
    def column_moments(self) -> tuple[Vector, Vector]:
        """Return the mean and the sd of each slope's column."""
        return self.moments.mean[: self.layout.n_slopes], self.moments.sd[: self.layout.n_slopes]

    @cached_property
    def span(self) -> Span:
        """Return the design's numerical rank and column space."""
        return find_span(self.root, self._offsets[: self.layout.n_slopes])

    @property
    def null_space(self) -> NullSpace | None:
        """Return the directions of the slopes that the rows say nothing of, if there are any."""
        return NullSpace.beyond(self.span, self.moments.weight)

    @property
    def n(self) -> float:
        """Return the number of observations, which is the total weight if weights are counts."""
        n_rows, weight = self.moments.n_rows, self.moments.weight
        # Sampling weights add up to the rows, and their rounding must not pass for a spare row.
        if self.precisions:
            return n_rows
        return float(n_rows) if math.isclose(weight, n_rows, rel_tol=1e-12) else weight

    @property
    def dimensions(self) -> float:
        """Return the degrees of freedom that are left once a flat intercept is integrated out."""
        dof = self.n - int(self.layout.intercept)
        return 0.0 if dof < 1e-9 else dof

    @property
    def log_jacobian(self) -> float:
        """Return Σ log(weight) / 2, which precision weights add to a Gaussian log likelihood."""
        return self.moments.log_weights / 2 if self.precisions else 0.0

    def response_mean(self, response: int) -> float:
        """Return what a response is centred on: its mean, or 0 if there is no intercept."""
        return float(self._means[self.layout.n_slopes + response])

    def centred(self, response: int, slopes: Vector, extra: float = 0.0) -> Vector:
        """Return [value at the centre, slopes] for the line through the means, plus `extra`."""
        # The centre is the rounded mean, and `mean_low` is what that rounding lost.
        low = np.where(self.layout.intercept, self.moments.mean_low, 0.0)
        correction = low[self.layout.n_slopes + response] - low[: len(slopes)] @ slopes + extra
        return np.append(self.response_mean(response) + correction, slopes)

    def with_intercept(self, slope_basis: Matrix) -> Matrix:
        """Extend a root of the slopes' covariance, at σ = 1, to the centred coefficients.

        The value at the centre gets a first row. With an intercept it gets a first column too,
        since it is independent of the slopes and has the variance 1 / total weight.
        """
        n_intercepts = int(self.layout.intercept)
        basis = np.zeros((len(slope_basis) + 1, slope_basis.shape[1] + n_intercepts))
        basis[1:, n_intercepts:] = slope_basis
        basis[0, :n_intercepts] = 1 / math.sqrt(self.moments.weight)
        return basis

    def rss(self, response: int, slopes: Vector) -> float:
        """Return the weighted residual sum of squares of the line through the means."""
        residual = self.targets[:, response] - self.root @ slopes
        return float(residual @ residual)

    def fits_exactly(self, response: int, slopes: Vector, rss: float, slack: float) -> bool:
        """Say whether rounding alone could explain the residuals.

        It allows one rounding of the columns' offsets, and `slack` roundings of the centred values.
        """
        n_slopes = self.layout.n_slopes
        sizes, offsets = abs(slopes), abs(self._offsets)
        of_centred = np.linalg.norm(self.targets[:, response]) + column_norms(self.root) @ sizes
        of_offsets = offsets[n_slopes + response] + offsets[:n_slopes] @ sizes
        return bool(math.sqrt(rss) <= EPS * (slack * of_centred + of_offsets))

    def _about_means(self) -> LeastSquaresProblem:
        """Return the same regression with an intercept."""
        return LeastSquaresProblem(self.moments, replace(self.layout, intercept=True))

    @cached_property
    def spans_constant(self) -> bool:
        """Say whether there is an intercept, or columns that add up to one as levels do.

        A curve's tangent, whose layout has a `response_unit`, is taken to have a level of its own.
        """
        if self.layout.intercept or self.layout.response_unit:
            return True
        return self._about_means().span.rank < self.span.rank

    def total_squares(self, response: int) -> float:
        """Return a response's squares about its mean, or about 0 if no constant can be fitted."""
        if self.spans_constant and not self.layout.intercept:
            return self._about_means().total_squares(response)
        return float(self.targets[:, response] @ self.targets[:, response])

    def r_squared(self, response: int, rss: float) -> float:
        """Return R² = 1 - rss / total squares, or NaN for a constant response."""
        total = self.total_squares(response)
        return 1 - rss / total if total > 0 else math.nan

    def response(self, centred: Vector, stats: dict[str, float], **fields: Any) -> ResponseFit:
        """Return one response's result, with its raw coefficients. `fields` go to `ResponseFit`."""
        return ResponseFit(centred, self.layout.raw(centred, self.centre), stats, **fields)

    def result(
        self, responses: list[ResponseFit], notices: list[Notice], **fields: Any
    ) -> RegressionFit:
        """Return the fit, with each distinct notice once. `fields` go to `RegressionFit`."""
        moments = self.moments
        return RegressionFit(
            self.centre,
            tuple(responses),
            moments,
            n_rows=moments.n_rows,
            weight=moments.weight,
            notices=tuple(dict.fromkeys(notices)),
            precisions=self.precisions,
            spans_constant=self.spans_constant,
            **fields,
        )

    def too_few_rows(self, n_terms: int) -> Notice:
        """Return the notice for a fit that has no degrees of freedom left to estimate σ."""
        moments = self.moments
        if not self.precisions and moments.weight < moments.n_rows:
            text = (
                f"Weights are counts, and these total {counted(moments.weight, 'row')}: too few "
                "for inference. If they are relative precisions, set "
                'weight_type="precision" (--weight-type precision).'
            )
            return Notice("data", text, "small weights")
        text = (
            f"{counted(self.n, 'row')} for {counted(n_terms, 'coefficient')} is too few to "
            "estimate the noise, so there are no standard errors or intervals."
        )
        return Notice("data", text)


def undetermined(design: LeastSquaresProblem) -> Indices:
    """Return the positions of the raw coefficients that a design of deficient rank can't estimate.

    A coefficient is a linear function of the centred ones. It is estimable only if its weights on
    the slopes lie in the span of the rows.
    """
    span = design.span
    assert span.directions is not None
    is_undetermined = np.append(False, span.dependent)
    # The intercept, and the coefficients of raw powers, each mix several centred coefficients.
    positions, mixtures = design.layout.mixed_rows(design.centre)
    on_slopes = mixtures[:, 1:] * (math.sqrt(design.moments.weight) / span.scale)
    squares = row_squares(on_slopes)
    outside = squares - row_squares(on_slopes @ span.directions)
    is_undetermined[positions] = outside > OUTSIDE * (squares + mixtures[:, 0] ** 2)
    return np.flatnonzero(is_undetermined)
