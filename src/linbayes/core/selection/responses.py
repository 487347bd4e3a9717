"""A response as a search sees it, which needs only a link and a variance (quasi-likelihood)."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy.special import expit, logit

from linbayes.common.arrays import Vector
from linbayes.core.families.family import Family
from linbayes.core.families.probability_link import ProbabilityLink

_FARTHEST = 12.0  # that η goes from its start, beyond which a row's weight is no more use
_MOST_ZEROS = 0.05  # the share of rows, past which their logs say little of the mean


@dataclass(frozen=True)
class WorkingResponse:
    """Responses, with the weights and the link that turn them into working ones."""

    y: Vector
    weights: Vector
    copies: Vector  # the rows that each stands for, which are 1 unless the weights are counts
    offset: Vector
    link: Literal["identity", "logit", "log"] = "identity"
    power: float = 1.0  # of the mean in the variance, under the log link
    learns_dispersion: bool = True

    @property
    def is_gaussian(self) -> bool:
        return self.link == "identity"

    @property
    def n(self) -> float:
        return float(self.copies.sum())

    def standardised(self) -> WorkingResponse:
        """Return the response in a unit of its own, and with an offset that gives its mean."""
        weights = self.weights * self.n / self.weights.sum()
        if self.link == "logit":
            level = logit(np.average(self.y, weights=weights))
            offset = self.offset - np.average(self.offset, weights=weights) + level
            return replace(self, weights=weights, offset=offset)
        if self.link == "log":
            exposure = np.exp(self.offset - self.offset.max())
            offset = np.log(exposure / np.average(exposure, weights=weights))
            y = self.y / np.average(self.y, weights=weights)
            return replace(self, y=y, weights=weights, offset=offset)
        gaps = self.y - self.offset
        gaps = gaps - np.average(gaps, weights=weights)
        gaps = gaps / (np.abs(gaps).max() or 1.0)  # so that no square overflows
        sd = np.sqrt(np.average(gaps**2, weights=weights))
        return replace(self, y=gaps / (sd or 1.0), weights=weights, offset=0 * gaps)

    def logged(self) -> WorkingResponse | None:
        """Return the logs of counts or amounts as a measurement, unless many are 0."""
        if self.link != "log" or np.average(self.y <= 0, weights=self.copies) > _MOST_ZEROS:
            return None
        logs = np.log(np.maximum(self.y, self.y[self.y > 0].min() / 2))
        return replace(self, y=logs, link="identity", learns_dispersion=True)

    def _mean(self, eta: Vector) -> Vector:
        if self.is_gaussian:
            return eta
        eta = eta.clip(-_FARTHEST, _FARTHEST) + self.offset
        return np.asarray(expit(eta) if self.link == "logit" else np.exp(eta))

    def working(self, eta: Vector) -> tuple[Vector, Vector]:
        """Return the working weights and the working response about η."""
        if self.is_gaussian:
            return self.weights, self.y
        mean = self._mean(eta)
        slope = np.maximum(mean * (1 - mean), 1e-12) if self.link == "logit" else mean
        information = slope if self.link == "logit" else mean ** (2 - self.power)
        return self.weights * information, eta.clip(-_FARTHEST, _FARTHEST) + (self.y - mean) / slope


def for_family(response: WorkingResponse, family: Family) -> WorkingResponse:
    """Give a numeric response the link of a family, and a variance like its own."""
    y = response.y
    if family.link.linear:
        return response
    if isinstance(family.link, ProbabilityLink):
        return replace(response, link="logit")
    if family.of_times and (y > 0).all():
        return replace(response, y=np.log(y))
    # The variance goes as the mean for counts, as its square for amounts, and between with zeros.
    power = 1.0 if family.response.whole else 2.0 if (y > 0).all() else 1.5
    return replace(response, link="log", power=power)


def sizes_of(residuals: Vector, copies: Vector) -> WorkingResponse:
    """Return the response whose η is the log of some residuals' spread."""
    return WorkingResponse(np.abs(residuals), copies, copies, 0 * residuals, "log", power=2.0)
