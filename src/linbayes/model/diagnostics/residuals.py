"""Quantile residuals (Dunn and Smyth, 1996): standard normal in any family, if the model is right.

A row's response takes up a span of its distribution's cumulative probability. The span is a point
for a measurement, and wider for a count, a class or a censored value.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from linbayes.common.arrays import Vector
from linbayes.common.columns import Chunk
from linbayes.model.predicting.request import Request
from linbayes.model.responses.registry import response_of
from linbayes.model.state import State

_EDGE = 1e-12  # the nearest to 0 or 1 that a probability comes, so that its residual is finite
_POINT = 1e-9  # the width below which a span is taken for a point


@dataclass(frozen=True)
class CumulativeSpans:
    """For each row, P(Y < y) and P(Y ≤ y) under its predictive distribution."""

    low: Vector
    high: Vector

    def drawn(self, rng: np.random.Generator) -> Vector:
        """Draw a point in each span. The points are uniform from 0 to 1 if the model is right."""
        points = self.low + rng.random(len(self.low)) * (self.high - self.low)
        return np.clip(points, _EDGE, 1 - _EDGE)

    def mean_scores(self) -> Vector:
        """Return each residual's mean over its span, so that a check needs no seed.

        That is the mean of a truncated normal: (φ(a) - φ(b)) / (Φ(b) - Φ(a)).
        """
        a, b = ndtri(np.clip([self.low, self.high], _EDGE, 1 - _EDGE))
        width = self.high - self.low
        density_gap = (np.exp(-(a**2) / 2) - np.exp(-(b**2) / 2)) / np.sqrt(2 * np.pi)
        return np.where(width > _POINT, density_gap / np.maximum(width, _POINT), (a + b) / 2)


def observed(state: State, rows: Chunk) -> Vector:
    """Return each row's response in the form of a simulated one. A censored one is NaN."""
    return response_of(state).observed(rows)


def spans_of(
    state: State, rows: Chunk, which: int = 0, *, held_out: bool = False
) -> CumulativeSpans:
    """Return the spans of complete rows. Training rows can be `held_out` in turn, by a formula."""
    request = Request(state)
    spans = request.response.cumulative_spans(request, rows, which, held_out=held_out)
    low, high = np.clip(spans, 0.0, 1.0)
    return CumulativeSpans(low, high)
