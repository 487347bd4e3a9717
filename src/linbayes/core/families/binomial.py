"""The family of two classes. The link's inverse at η is the probability of the second."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from linbayes.common.arrays import Array, Indices, Matrix, Vector
from linbayes.core.families.family import EvidenceDerivatives, Family, RowTerms
from linbayes.core.families.jet import Jet
from linbayes.core.families.links import LOGIT
from linbayes.core.families.probability_link import ProbabilityLink
from linbayes.core.families.registry import probability_links
from linbayes.core.families.response import CLASS


@dataclass(frozen=True)
class Binomial(Family):
    """A row of class 1 has the probability F(η), and a row of class 0 the mirrored link's F(-η).

    So each method works with sign × η, where the sign is 2y - 1.
    """

    link: ProbabilityLink = field(default=LOGIT, kw_only=True)
    expected: bool = field(default=False, kw_only=True)  # which information `terms` gives

    response = CLASS

    @property
    def links(self) -> tuple[ProbabilityLink, ...]:
        return probability_links()

    def at(self, dispersion: object, curvature: str = "observed") -> Self:
        expected = curvature == "expected" and not self.link.canonical
        return self if expected == self.expected else replace(self, expected=expected)

    def link_variance(self, eta: Array) -> float:
        return self.link.latent_variance

    @property
    def coding(self) -> Matrix:
        """The matrix that takes the free predictors to the two classes' η."""
        return np.array([[0.0], [1.0]])

    def _by_class(
        self, y: Indices, evaluate: Callable[[ProbabilityLink], Sequence[Array] | Matrix]
    ) -> Sequence[Array] | Matrix:
        """Evaluate some terms with the link in rows of class 1, and its mirror in the others."""
        if self.link.mirrored is self.link:
            return evaluate(self.link)
        return np.where(y == 1, evaluate(self.link), evaluate(self.link.mirrored))

    def _signed_terms(self, y: Indices, signed: Array, order: int) -> Sequence[Array] | Matrix:
        return self._by_class(y, lambda link: link.log_inverse_terms(signed, order))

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
            y, lambda link: link.mean_log_derivatives(sign * eta[0], covariances[..., 0, 0])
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
        signed = sign * mean

        def with_link(link: ProbabilityLink) -> Matrix:
            terms = link.log_mean_terms(signed, variance)
            if isinstance(power, np.ndarray) and (rows := power < 1).any():
                terms[:, rows] = link.log_mean_power_terms(
                    signed[rows], variance[rows], power[rows]
                )
            return terms

        terms = np.asarray(self._by_class(y, with_link))
        terms[1] *= sign
        return terms

    def log_likelihood(self, y: Indices, eta: Array) -> Matrix:
        signed = (2.0 * y - 1.0) * eta[0]
        return self._by_class(y, lambda link: [link.log_inverse(signed)])[0]
