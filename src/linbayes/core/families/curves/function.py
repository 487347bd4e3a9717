"""`CurveFunction`: a family's mean as a function of some parameters and of a row's inputs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from linbayes.common.arrays import Array
from linbayes.core.families.jet import Values
from linbayes.core.families.links import IDENTITY, LOG, LOGIT, Link

LINKS: Mapping[str, Link] = {link.name: link for link in (IDENTITY, LOG, LOGIT)}
"""The link of each range that a mean may have: any number, one above 0, or a share."""

# A mean of exactly 0 or 1, as at a dose of 0, is moved this far inside its range.
_LEAST_MEAN, _GREATEST_SHARE = 1e-30, 1 - 1e-15


@dataclass(frozen=True)
class CurveFunction(ABC):
    """A curve, which gives the mean itself. The family reads η, which is `link` of that mean.

    θ holds the parameters on its first axis, each on the scale that it is fitted on. The inputs
    are arrays that broadcast against the rest of θ. Where the curve is undefined, η is NaN.
    """

    link: Link = field(default=IDENTITY, kw_only=True)

    @property
    @abstractmethod
    def names(self) -> tuple[str, ...]:
        """The names of the parameters."""

    @property
    @abstractmethod
    def scales(self) -> tuple[Link, ...]:
        """For each parameter, the function that takes it to the scale that it is fitted on."""

    @property
    @abstractmethod
    def linear(self) -> tuple[int, ...]:
        """Some parameters in which the mean is jointly linear, given the others."""

    @property
    def has_corners(self) -> bool:
        """Whether its derivatives can jump, so that the best fit may lie at a jump."""
        return False

    @property
    def mirrored(self) -> int | None:
        """A parameter whose sign can be reversed without a change in the curve, if others swap."""
        return None

    @abstractmethod
    def mean(
        self, theta: Array, inputs: Sequence[Array], *, slopes: bool
    ) -> tuple[Array, Sequence[Values]]:
        """Return the mean and, if `slopes` are wanted, its derivative in each parameter."""

    def eta(self, theta: Array, inputs: Sequence[Array]) -> Array:
        """Return the link of the mean."""
        with np.errstate(all="ignore"):
            return self._linked(self.mean(theta, inputs, slopes=False)[0])[0]

    def tangent(self, theta: Array, inputs: Sequence[Array]) -> tuple[Array, Array]:
        """Return η, and its exact derivative in each parameter: shape (parameters, ...)."""
        with np.errstate(all="ignore"):
            mean, of_mean = self.mean(theta, inputs, slopes=True)
            eta, rate = self._linked(mean)
            slopes = np.empty((len(theta), *eta.shape))
            for number, slope in enumerate(of_mean):
                slopes[number] = slope
            if not self.link.linear:
                slopes *= rate
        return eta, slopes

    def _linked(self, mean: Array) -> tuple[Array, Values]:
        """Return η and its derivative in the mean. Beyond the mean's range, η is NaN."""
        if self.link.linear:
            return mean, 1.0
        is_share = self.link is LOGIT
        inside = np.clip(mean, _LEAST_MEAN, _GREATEST_SHARE if is_share else np.inf)
        is_possible = (mean >= 0) & (mean <= (1.0 + 1e-12 if is_share else np.inf))
        rate = (inside == mean) / (inside * (1 - inside) if is_share else inside)
        return np.where(is_possible, self.link(inside), np.nan), rate
