"""A summary, read as a regression problem."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from linbayes.core.common.notices import Notice
from linbayes.core.fits.regression import RegressionFit, ResponseFit
from linbayes.core.linalg.arrays import EPS, Indices, Matrix, Vector, column_norms, row_squares
from linbayes.core.linalg.span import OUTSIDE, Span, find_span, varies
from linbayes.core.posterior.shared_basis import NullSpace
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.moments import Moments
from linbayes.errors import counted


@dataclass(frozen=True)
class Problem:
    """RSS = |target - root @ slopes|², with the intercept (if any) already taken out."""

    moments: Moments
    layout: Layout
    precisions: bool = False

    @cached_property
    def _factor(self) -> Matrix:
        return self.moments.root(centred=self.layout.intercept)

    @property
    def root(self) -> Matrix:
        return self._factor[:, : self.layout.n_slopes]

    @cached_property
    def targets(self) -> Matrix:
        """One column for each response. One that is constant to rounding is exactly so."""
        targets = self._factor[:, self.layout.n_slopes :]
        return targets * varies(targets, self._offsets[self.layout.n_slopes :])

    @cached_property
    def _means(self) -> Vector:
        return np.where(self.layout.intercept, self.moments.mean, 0.0)

    @cached_property
    def _offsets(self) -> Vector:
        return self._means * math.sqrt(self.moments.weight)

    @property
    def centre(self) -> Vector:
        return self._means[: self.layout.n_slopes]

    @property
    def column_moments(self) -> tuple[Vector, Vector]:
        """The mean and the sd of each slope's column."""
        return self.moments.mean[: self.layout.n_slopes], self.moments.sd[: self.layout.n_slopes]

    @cached_property
    def span(self) -> Span:
        return find_span(self.root, self._offsets[: self.layout.n_slopes])

    @property
    def null_space(self) -> NullSpace | None:
        return NullSpace.beyond(self.span, self.moments.weight)

    @property
    def n(self) -> float:
        """The number of observations."""
        return self.moments.n_rows if self.precisions else self.moments.weight

    @property
    def dimensions(self) -> float:
        """Those left once a flat intercept is integrated out."""
        left = self.n - self.layout.intercept
        return 0.0 if left < 1e-9 else left

    @property
    def log_jacobian(self) -> float:
        """What precision weights add to a log density."""
        return self.moments.log_weights / 2 if self.precisions else 0.0

    def response_mean(self, response: int) -> float:
        return float(self._means[self.layout.n_slopes + response])

    def centred(self, response: int, slopes: Vector, extra: float = 0.0) -> Vector:
        """[value at the centre, slopes] for the line through the means, raised by `extra`."""
        low = np.where(self.layout.intercept, self.moments.mean_low, 0.0)
        nudge = low[self.layout.n_slopes + response] - low[: len(slopes)] @ slopes + extra
        return np.append(self.response_mean(response) + nudge, slopes)

    def with_intercept(self, slope_basis: Matrix) -> Matrix:
        """Give a basis for the slopes a first row, and a first coordinate for a flat intercept."""
        n_intercepts = int(self.layout.intercept)
        basis = np.zeros((len(slope_basis) + 1, slope_basis.shape[1] + n_intercepts))
        basis[1:, n_intercepts:] = slope_basis
        basis[0, :n_intercepts] = 1 / math.sqrt(self.moments.weight)
        return basis

    def rss(self, response: int, slopes: Vector) -> float:
        residual = self.targets[:, response] - self.root @ slopes
        return float(residual @ residual)

    def fits_exactly(self, response: int, slopes: Vector, rss: float, slack: float) -> bool:
        """Whether rounding could explain the residuals: the data's, and `slack` times ours."""
        n_slopes = self.layout.n_slopes
        spread = np.linalg.norm(self.targets[:, response]) + column_norms(self.root) @ abs(slopes)
        offset = abs(self._offsets[n_slopes + response]) + abs(self._offsets[:n_slopes]) @ abs(
            slopes
        )
        return bool(math.sqrt(rss) <= EPS * (slack * spread + offset))

    @cached_property
    def spans_constant(self) -> bool:
        """Whether there is an intercept, or columns that add up to one, as every level's do."""
        if self.layout.intercept:
            return True
        return (
            Problem(self.moments, replace(self.layout, intercept=True)).span.rank < self.span.rank
        )

    def total_squares(self, response: int) -> float:
        """Of the response: about its mean if the model can fit a constant, and else about zero."""
        if self.spans_constant and not self.layout.intercept:
            return Problem(self.moments, replace(self.layout, intercept=True)).total_squares(
                response
            )
        return float(self.targets[:, response] @ self.targets[:, response])

    def r_squared(self, response: int, rss: float) -> float:
        total = self.total_squares(response)
        return 1 - rss / total if total > 0 else math.nan

    def response(self, centred: Vector, stats: dict[str, float], **more: Any) -> ResponseFit:
        return ResponseFit(centred, self.layout.raw(centred, self.centre), stats, **more)

    def result(
        self, responses: list[ResponseFit], notices: list[Notice], **more: Any
    ) -> RegressionFit:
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
            **more,
        )

    def too_few_rows(self, n_terms: int) -> Notice:
        moments = self.moments
        if not self.precisions and moments.weight < moments.n_rows:
            text = (
                f"Weights are counts, and these total {counted(moments.weight, 'row')}: too few "
                "for inference. If they are relative precisions, set "
                'weight_type="precision" (--weight-type precision).'
            )
        else:
            text = (
                f"{counted(self.n, 'row')} for {counted(n_terms, 'coefficient')} is too few to "
                "estimate the noise, so there are no standard errors or intervals."
            )
        return Notice("data", text)


def undetermined(design: Problem) -> Indices:
    """The places of the raw coefficients that change along a direction the rows don't span."""
    span = design.span
    assert span.directions is not None
    positions, rows = design.layout.mixed_rows(design.centre)
    scaled = rows[:, 1:] * (math.sqrt(design.moments.weight) / span.scale)
    whole = row_squares(scaled)
    loose = np.append(False, span.dependent)
    loose[positions] = whole - row_squares(scaled @ span.directions) > OUTSIDE * (
        whole + rows[:, 0] ** 2
    )
    return np.flatnonzero(loose)
