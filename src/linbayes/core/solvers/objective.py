"""The function that solvers minimise, which is a model's loss plus a quadratic penalty."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from linbayes.common.arrays import Array, Indices, Matrix, Vector
from linbayes.core.solvers.likelihood import GlmLikelihood
from linbayes.core.summaries.blocks import Source


@dataclass(frozen=True)
class Evaluation:
    """An objective's value and derivatives at one point."""

    point: Vector
    value: float
    loss: float  # the value without the penalty and the floor
    gradient: Vector
    hessian: Matrix | None


@dataclass(frozen=True)
class Objective:
    """The function floor + loss(origin + M point) + Σ precision × point² / 2.

    A point is in the solver's own coordinates, and M maps it to the flattened coefficients.
    `coordinates` is the matrix M, or else the ascending positions of the coefficients that are free
    to move. The penalty is that of a Gaussian prior or of ridge regression.
    """

    source: Source
    likelihood: GlmLikelihood
    coordinates: Matrix | Indices
    precision: Vector
    origin: Vector | float = 0.0
    floor: float = 0.0  # added to the value, so that a perfect fit still has a relative decrement

    def push_forward(self, points: Array) -> Array:
        """Return M @ points, which takes the solver's coordinates to flattened coefficients."""
        if self.coordinates.ndim == 2:
            return self.coordinates @ points
        n_predictors, size = self.likelihood.shape
        pushed = np.zeros((n_predictors * size, *points.shape[1:]))
        pushed[self.coordinates.astype(np.intp, copy=False)] = points
        return pushed

    def pull_back(self, gradient: Array) -> Array:
        """Return Mᵀ @ gradient, which takes a gradient in the coefficients to the solver's."""
        if self.coordinates.ndim == 2:
            return self.coordinates.T @ gradient
        if len(self.coordinates) == len(gradient):
            return gradient
        return gradient[self.coordinates.astype(np.intp, copy=False)]

    def coefficients(self, point: Vector) -> Matrix:
        """Return the coefficients at a point, with a row for each linear predictor."""
        return (self.origin + self.push_forward(point)).reshape(self.likelihood.shape)

    def at(self, point: Vector, *, hessian: bool = False) -> Evaluation:
        """Evaluate the objective, in one pass over the rows."""
        loss, loss_gradient, curvature = self.likelihood.evaluate(
            self.source, self.coefficients(point), hessian=hessian
        )
        if curvature is not None:
            curvature = self.pull_back(self.pull_back(curvature).T)
            curvature.flat[:: len(point) + 1] += self.precision
        penalty_gradient = self.precision * point
        value = self.floor + loss + float(penalty_gradient @ point) / 2
        gradient = self.pull_back(loss_gradient.ravel()) + penalty_gradient
        return Evaluation(point, value, loss, gradient, curvature)

    def value_and_gradient(self, point: Vector) -> tuple[float, Vector]:
        evaluation = self.at(point)
        return evaluation.value, evaluation.gradient

    def hessian_on(self, point: Vector, coordinates: Indices) -> Matrix:
        """Return the Hessian in some coordinates, computed from only the columns that they use.

        The objective's own `coordinates` must be positions, and not a matrix.
        """
        predictor, term = np.divmod(
            self.coordinates[coordinates].astype(np.intp), self.likelihood.shape[1]
        )
        terms = np.union1d([0], term)  # term 0 is the intercept, and term j is column j - 1
        _, _, curvature = self.likelihood.evaluate(
            self.source, self.coefficients(point), hessian=True, columns=terms[1:] - 1
        )
        assert curvature is not None
        wanted = predictor * len(terms) + np.searchsorted(terms, term)
        return curvature[np.ix_(wanted, wanted)] + np.diag(self.precision[coordinates])
