"""The `Family` protocol: all that solvers and predictions know about a response."""

from __future__ import annotations

from typing import Any, Protocol

import numpy as np

from linbayes.core.integration.mixture import Mixture
from linbayes.core.linalg.arrays import Array, Matrix, Vector

RowTerms = tuple[Vector, Matrix, Matrix | None]
"""By row: the loss, its derivative in each score and, if asked, its curvatures."""


class Law(Protocol):
    """Of a new response, at each of some rows. What is undefined is NaN."""

    @property
    def mean(self) -> Vector: ...

    def std(self) -> Vector: ...

    def interval(self, level: float) -> tuple[Vector, Vector]: ...

    def mean_interval(self, level: float) -> tuple[Vector, Vector]: ...

    def log_density(self, y: Vector) -> Vector: ...


class Family:
    """A row has one score, its linear predictor, unless there are more than two classes.

    Scores have shape (scores, rows). A family overrides what its ways of fitting use.
    """

    @property
    def couplings(self) -> Array:
        """A row's Hessian in its scores is the sum of these matrices, times its curvatures."""
        return np.ones((1, 1, 1))

    def terms(self, y: Any, scores: Matrix, hessian: bool) -> RowTerms:
        """The loss is minus the log density, up to a term free of the scores, and is positive."""
        raise NotImplementedError

    def mean_terms(self, y: Any, scores: Matrix, covariances: Array, hessian: bool) -> RowTerms:
        """The same, averaged over Gaussian scores."""
        raise NotImplementedError

    def skew(self, y: Any, scores: Matrix, covariances: Array) -> Matrix:
        """The derivative in each score of trace(Hessian @ covariance)."""
        raise NotImplementedError

    def tilted(self, y: Any, mean: Vector, variance: Vector, power: Vector | float) -> Matrix:
        """Three rows: log E density ** power, its derivative in the mean, and minus its second."""
        raise NotImplementedError

    def log_likelihood(self, y: Any, scores: Array) -> Matrix:
        """By row and draw, for scores of shape (scores, rows, draws)."""
        raise NotImplementedError

    def law(self, score: Vector, spread: Mixture, dispersion: Array) -> Law:
        """Of a new row, given its score's mean and spread and each component's dispersion."""
        raise NotImplementedError

    def left_out(
        self, residuals: Vector, spread: Mixture, dispersion: Vector, removed: Any, own: Any
    ) -> tuple[Vector, Vector]:
        """Each row's error and log density, once `removed` of its weight is out of the fit."""
        raise NotImplementedError
