"""What a Gaussian classifier chose by leave-one-out, and the scores that it chose by."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from linbayes.common.arrays import Array, Indices, Vector


@dataclass(frozen=True)
class Scorecard:
    """Sums over left-out rows for every candidate, from which an update chooses again.

    The arrays have shape (poolings, tails, shrinkages, powers, classes).
    """

    weights: Vector  # of the scored rows, by class
    losses: Array  # the log loss of each class's rows
    missed: Array  # the probability that each class's rows gave to other classes
    claimed: Array  # the probability that other classes' rows gave to each class

    @staticmethod
    def blank(shape: tuple[int, ...], n_classes: int) -> Scorecard:
        return Scorecard(np.zeros(n_classes), *np.zeros((3, *shape, n_classes)))

    def placed(self, places: Indices, n_classes: int) -> Scorecard:
        """Return the same sums, with the classes at these places among more."""
        placing = np.eye(n_classes)[places]
        sums = self.weights, self.losses, self.missed, self.claimed
        return (
            self
            if len(places) == n_classes
            else Scorecard(*(by_class @ placing for by_class in sums))
        )

    def __add__(self, other: Scorecard) -> Scorecard:
        return Scorecard(
            self.weights + other.weights,
            self.losses + other.losses,
            self.missed + other.missed,
            self.claimed + other.claimed,
        )

    def scaled_to(self, weights: Vector) -> Scorecard:
        """Return the sums that classes of these total weights would have had."""
        factors = _ratio(weights, self.weights)
        weights = factors * self.weights
        others = _ratio(weights.sum() - weights, self.weights.sum() - self.weights)
        return Scorecard(
            weights, self.losses * factors, self.missed * factors, self.claimed * others
        )


def _ratio(above: Vector, below: Vector) -> Vector:
    """Divide, with 0 wherever the divisor is 0."""
    return np.divide(above, below, out=np.zeros(len(below)), where=below > 0)


@dataclass(frozen=True)
class Tuning:
    """The choices behind P(k | x) ∝ p(x | k)^power exp(offset_k) P(k).

    A class's covariance is first pooled with the others', and then shrunk towards the pooled
    variances, as in Friedman's regularised discriminant analysis. The power mends the confidence of
    densities that aren't really Gaussian. The offsets then keep each class's mean probability at
    its frequency.
    """

    pooling: float
    shrinkage: float  # NaN where the user gave one
    power: float
    offsets: Vector
    tail_dof: float  # of Student's t, or infinite for a Gaussian
    scorecard: Scorecard | None = None
    nearest_kind: str = "full"

    def statistics(self) -> dict[str, float]:
        tails = {"tail_df": self.tail_dof} if math.isfinite(self.tail_dof) else {}
        return {"pooling": self.pooling, "shrinkage": self.shrinkage, "power": self.power, **tails}
