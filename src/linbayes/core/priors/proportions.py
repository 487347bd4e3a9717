"""A prior that knows the proportions of a process's sds, and leaves their overall size to the rows.

Each sd is a common size times a lognormal factor. How much a slope varies beside a level's step is
much the same from one series to the next, whereas the size of both beside the response is not.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from linbayes.common.arrays import Matrix, Vector
from linbayes.core.priors.groups import GroupColumns
from linbayes.core.priors.scale import log_half_t
from linbayes.core.priors.state_space import StateSpace, StateSpacePrior
from linbayes.core.summaries.layout import Grouping


@dataclass(frozen=True)
class RelativeSd:
    """A standard deviation that is lognormal about `median` times the common size."""

    name: str
    median: float
    log_sd: float = 1.0

    is_sd: ClassVar[bool] = True

    def log_density(self, theta: Vector) -> Vector:
        """Return the log density of its coordinate where the common size is 1."""
        return -((theta / self.log_sd) ** 2 + math.log(math.tau * self.log_sd**2)) / 2

    def value(self, theta: Vector) -> Vector:
        return self.median * np.exp(theta)

    def free_value(self, theta: Vector) -> Vector:
        return self.median * np.sinh(theta)


class ProportionalPrior(StateSpacePrior):
    """The prior under which the relative sds' common size is half-t, as a lone sd would be."""

    def log_density(self, theta: Matrix) -> Vector:
        """Split their logs into a weighted mean, which is the size, and Gaussian contrasts."""
        precisions = np.array(
            [p.log_sd**-2 if isinstance(p, RelativeSd) else 0.0 for p in self.hyperparameters]
        )
        log_size = theta @ precisions / precisions.sum()
        contrasts = theta - np.outer(log_size, precisions > 0)
        of_mean = math.log(precisions.sum() / math.tau) / 2
        return super().log_density(contrasts) - of_mean + log_half_t(log_size)


class Proportional(StateSpace):
    """A process with such a prior."""

    def prior(self, grouping: Grouping, columns: GroupColumns) -> ProportionalPrior:
        return ProportionalPrior(grouping, columns, self)
