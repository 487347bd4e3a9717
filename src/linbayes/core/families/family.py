"""The `Family` protocol: all that solvers and predictions know about a response."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, Protocol, Self

import numpy as np

from linbayes.core.families.links import IDENTITY, Link
from linbayes.core.integration.mixture import Mixture
from linbayes.core.linalg.arrays import Array, Matrix, Rows, Vector, gram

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

    def quantile(self, probability: Any) -> Vector:
        """At one probability, or one for each row."""

    def tails(self, y: Vector) -> tuple[Vector, Vector]:
        """The probabilities of at most y and of more, each with its own digits."""

    def misses(self, amount: Vector) -> tuple[Vector, Vector]:
        """The mean distances of a response below an amount and above it, each 0 on the far side."""


class Family:
    """A row has one score, its linear predictor, unless there are more than two classes.

    Scores have shape (scores, rows). A family overrides what its ways of fitting use.
    """

    link: ClassVar[Link] = IDENTITY
    log_link: ClassVar[bool] = False
    log_concave: ClassVar[bool] = True
    counts: ClassVar[bool] = False  # its responses are whole, so its density is a probability
    ratio: ClassVar[str] = ""  # what the exponential of a coefficient is called
    dispersion_name: ClassVar[str] = ""  # of the parameter that users know, if there is one

    def at(self, dispersion: Any, curvature: str = "observed") -> Self:
        """With a dispersion, which broadcasts against the rows and grows as a variance does."""
        return self

    def reported(self, dispersion: Array) -> Array:
        """The parameter that `dispersion_name` names."""
        with np.errstate(divide="ignore"):
            return 1 / dispersion if self.log_link else np.sqrt(dispersion)

    def require_valid(self, y: Vector, name: str, row: Callable[[int], str]) -> None:
        """Refuse a response that has no density."""

    def guess(self, y: Any) -> Vector:
        """A finite score that suits each response."""
        return np.zeros(len(y))

    def inverse_link(self, scores: Array) -> Array:
        return self.link.inverse(scores)

    def link_variance(self, scores: Array) -> Any:
        """The scatter of a row about its score, on the score's scale."""
        raise NotImplementedError

    def log_peak(self, y: Any) -> Any:
        """The log density plus the loss, which is free of the scores."""
        return np.zeros(len(y))

    @property
    def n_scores(self) -> int:
        return 1

    @property
    def crowded(self) -> bool:
        """Whether it has too many scores for a row's Hessian in them to be cheap."""
        return False

    def uncoded(self) -> tuple[Family, Matrix]:
        """If crowded: the same family in scores that it needn't convert, and the map to those."""
        raise NotImplementedError

    def rough(self) -> Family:
        """If crowded: the same loss, with a cheap Hessian that is good enough to steer by."""
        raise NotImplementedError

    def grams(self, x: Rows, curvatures: Matrix, weight: Vector | None) -> Array:
        """The sums over the rows from which `hessian` is made."""
        return gram(x, curvatures[0] if weight is None else curvatures[0] * weight)[None]

    def hessian(self, grams: Array) -> Matrix:
        """In [intercept, slopes] of each score in turn."""
        return grams[0]

    def row_hessians(self, curvatures: Matrix) -> Array:
        """In each row's scores."""
        return curvatures.T[:, :, None]

    def terms(self, y: Any, scores: Matrix, hessian: bool) -> RowTerms:
        """The loss is minus the log density, up to a term free of the scores, and is positive."""
        raise NotImplementedError

    def mean_terms(self, y: Any, scores: Matrix, covariances: Array) -> tuple[Matrix, Matrix]:
        """The derivatives and the curvatures, averaged over Gaussian scores."""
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

    def law(self, score: Vector, spread: Mixture, dispersion: Array, *, plug_in: bool) -> Law:
        """Of a new row, given its score's mean and spread and each component's dispersion.

        With `plug_in`, its mean is that at the score's mean, as in any classical fit.
        """
        raise NotImplementedError
