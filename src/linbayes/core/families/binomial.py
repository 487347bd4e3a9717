"""The family of two classes. The link's inverse at η is the probability of the second."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from linbayes.common.arrays import Array, Indices, Matrix, Vector
from linbayes.core.families.family import EvidenceDerivatives, Family, Responses, RowTerms
from linbayes.core.families.jet import Jet, Values
from linbayes.core.families.links import LOGIT
from linbayes.core.families.probability_link import ProbabilityLink
from linbayes.core.families.registry import probability_links
from linbayes.core.families.response import CLASS

_OfLink = Callable[..., Sequence[Array] | Matrix]
"""It takes a link and some arrays of one shape, and gives several terms of that shape."""


@dataclass(frozen=True)
class Binomial(Family):
    """A row of class 1 has the probability F(η), and a row of class 0 the mirrored link's F(-η).

    So each method works with sign × η, where the sign is 2y - 1.
    """

    link: ProbabilityLink = field(default=LOGIT, kw_only=True)
    expected: bool = field(default=False, kw_only=True)  # which information `terms` gives

    response = CLASS

    def __post_init__(self) -> None:
        if not isinstance(self.link, ProbabilityLink):  # any is right, so none need be imported
            super().__post_init__()

    @property
    def links(self) -> tuple[ProbabilityLink, ...]:
        return probability_links()

    def at(self, dispersion: object, curvature: str = "observed") -> Self:
        # Under the log link an event has no observed curvature, from which a search could start.
        expected = curvature == "expected" or (curvature == "irls" and not self.link.is_latent)
        expected = expected and not self.link.canonical
        return self if expected == self.expected else replace(self, expected=expected)

    def in_units(self, unit: float) -> Self:
        return replace(self, link=self.link.in_units(unit))

    def starting_eta(self, y: Responses) -> Array:
        """Return 0, unless that is an edge. A share of events is then taken as it is."""
        if self.link.is_latent:
            return super().starting_eta(y)
        return self.link(np.where((y > 0) & (y < 1), y, 0.5))

    def link_variance(self, eta: Array) -> Values:
        return self.link.latent_variance if self.link.is_latent else 1 / self.information(eta)

    @property
    def coding(self) -> Matrix:
        """The matrix that takes the free predictors to the two classes' η."""
        return np.array([[0.0], [1.0]])

    def _by_class(self, y: Indices, evaluate: _OfLink, *arrays: Array) -> Sequence[Array] | Matrix:
        """Evaluate some terms with the link in rows of class 1, and its mirror in the others."""
        if self.link.mirrored is self.link:
            return evaluate(self.link, *arrays)
        is_event, *whole = np.broadcast_arrays(y == 1, *arrays)
        of_events = evaluate(self.link, *(array[is_event] for array in whole))
        terms = np.empty((len(of_events), *is_event.shape))
        terms[:, is_event] = of_events
        terms[:, ~is_event] = evaluate(self.link.mirrored, *(array[~is_event] for array in whole))
        return terms

    def _signed_terms(self, y: Indices, signed: Array, order: int) -> Sequence[Array] | Matrix:
        return self._by_class(y, lambda link, eta: link.log_inverse_terms(eta, order), signed)

    def terms(self, y: Indices, eta: Matrix, hessian: bool) -> RowTerms:
        sign = 2.0 * y - 1.0
        terms = self._signed_terms(y, sign * eta[0], 2 if hessian else 1)
        curvatures = None
        if hessian:
            curvatures = self.information(eta[:1]) if self.expected else -terms[2][None]
        return -terms[0], (-sign * terms[1])[None], curvatures

    def information(self, eta: Array) -> Array:
        """Return the expected information F'² / (F (1 - F)), as a product of two hazards."""
        of_class_1 = self.link.log_inverse_terms(eta, 1)[1]
        return of_class_1 * self.link.mirrored.log_inverse_terms(-eta, 1)[1]

    def mean_terms(self, y: Indices, eta: Matrix, covariances: Array) -> tuple[Matrix, Matrix]:
        sign = 2.0 * y - 1.0
        first, second = self._by_class(
            y,
            lambda link, *moments: link.mean_log_derivatives(*moments),
            sign * eta[0],
            covariances[..., 0, 0],
        )
        return (-sign * first)[None], -second[None]

    def skew(self, y: Indices, eta: Matrix, covariances: Array) -> Matrix:
        sign = 2.0 * y - 1.0
        return -sign * self._signed_terms(y, sign * eta, 3)[3] * covariances[..., 0, 0]

    def evidence_derivatives(self, y: Indices, eta: Array) -> EvidenceDerivatives:
        sign = 2.0 * y - 1.0
        signed = Jet.variable(eta[0], 0, 3) * sign
        return EvidenceDerivatives.of(signed.chain(*self._signed_terms(y, signed.value, 3)), 1)

    def tilted(self, y: Indices, mean: Vector, variance: Vector, power: Vector | float) -> Matrix:
        """Return log E p(y | η) ** power, its derivative in the mean, and minus its second.

        The expectation is over η ~ N(mean, variance). Class 0 is class 1 of the mirrored link at
        -η, so its first derivative changes sign.
        """
        if mean.ndim > 1:
            y = y if y.size == mean.size else np.broadcast_to(y, mean.shape)
            power = np.broadcast_to(power, mean.shape).ravel() if np.ndim(power) else power
            flat = self.tilted(y.ravel(), mean.ravel(), variance.ravel(), power)
            return flat.reshape(3, *mean.shape)
        sign = 2.0 * y - 1.0
        terms = np.asarray(self._by_class(y, _tilted, sign * mean, variance, np.asarray(power)))
        terms[1] *= sign
        return terms

    def log_likelihood(self, y: Indices, eta: Array) -> Matrix:
        signed = (2.0 * y - 1.0) * eta[0]
        return self._by_class(y, lambda link, eta: [link.log_inverse(eta)], signed)[0]


def _tilted(link: ProbabilityLink, mean: Vector, variance: Vector, power: Vector) -> Matrix:
    terms = link.log_mean_terms(mean, variance)
    if power.ndim and (rows := power < 1).any():
        terms[:, rows] = link.log_mean_power_terms(mean[rows], variance[rows], power[rows])
    return terms
