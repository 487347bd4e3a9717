"""The function that solvers minimise: a likelihood in some coordinates, plus a quadratic."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from linbayes.core.linalg.arrays import Array, Indices, Matrix, Vector
from linbayes.core.solvers.likelihood import Likelihood
from linbayes.core.summaries.blocks import Source


@dataclass(frozen=True)
class Evaluation:
    point: Vector
    value: float
    loss: float  # the value without the penalty
    gradient: Vector
    hessian: Matrix | None


@dataclass(frozen=True)
class Objective:
    """loss(origin + push_forward(point)) + Σ precision point² / 2.

    That map is a matrix, or the positions of the coefficients that are free to move.
    """

    source: Source
    likelihood: Likelihood
    coordinates: Matrix | Indices
    precision: Vector
    origin: Vector | float = 0.0
    floor: float = 0.0  # added to the value, so that a perfect fit still has a relative decrement

    def push_forward(self, points: Array) -> Array:
        """From the solver's coordinates (on the first axis) to flattened coefficients."""
        if self.coordinates.ndim == 2:
            return self.coordinates @ points
        n_predictors, size = self.likelihood.shape
        pushed = np.zeros((n_predictors * size, *points.shape[1:]))
        pushed[self.coordinates.astype(np.intp, copy=False)] = points
        return pushed

    def pull_back(self, gradient: Array) -> Array:
        """The transpose of `push`."""
        if self.coordinates.ndim == 2:
            return self.coordinates.T @ gradient
        if len(self.coordinates) == len(gradient):
            return gradient
        return gradient[self.coordinates.astype(np.intp, copy=False)]

    def coefficients(self, point: Vector) -> Matrix:
        return (self.origin + self.push_forward(point)).reshape(self.likelihood.shape)

    def at(self, point: Vector, *, hessian: bool = False) -> Evaluation:
        loss, gradient, curvature = self.likelihood.evaluate(
            self.source, self.coefficients(point), hessian=hessian
        )
        if curvature is not None:
            curvature = self.pull_back(self.pull_back(curvature).T)
            curvature.flat[:: len(point) + 1] += self.precision
        of_penalty = self.precision * point
        value = self.floor + loss + float(of_penalty @ point) / 2
        return Evaluation(
            point, value, loss, self.pull_back(gradient.ravel()) + of_penalty, curvature
        )

    def value_and_gradient(self, point: Vector) -> tuple[float, Vector]:
        found = self.at(point)
        return found.value, found.gradient

    def hessian_on(self, point: Vector, coordinates: Indices) -> Matrix:
        """A part of the Hessian, from only the columns that it involves."""
        predictor, place = np.divmod(
            self.coordinates[coordinates].astype(np.intp), self.likelihood.shape[1]
        )
        places = np.union1d([0], place)
        _, _, curvature = self.likelihood.evaluate(
            self.source, self.coefficients(point), hessian=True, columns=places[1:] - 1
        )
        assert curvature is not None
        wanted = predictor * len(places) + np.searchsorted(places, place)
        return curvature[np.ix_(wanted, wanted)] + np.diag(self.precision[coordinates])
