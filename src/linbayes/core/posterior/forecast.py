"""An AR(1) process at times that were not seen, given its values at those that were.

The process is Markov, so a new point's mean comes from the two seen points around it. A process of
negative correlation is cos(πt) a(t) + sin(πt) b(t), where t is in steps, and a and b are
independent processes of positive correlation. At whole steps only a is seen, with alternating
signs.

Arrays have the nodes first and the new points last.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from linbayes.core.linalg.arrays import Array, Indices, Matrix, Vector
from linbayes.core.linalg.chains import backwards, forwards
from linbayes.core.linalg.stacks import by_level
from linbayes.core.priors.paths import Dynamics, alternation, kept_and_fresh
from linbayes.core.summaries.timeline import NewPoints


def bridge(rates: Vector, since: Vector, until: Vector) -> tuple[Array, Matrix]:
    """Return the weights of the values before and after a time, and the share of the sd left.

    This is the Ornstein-Uhlenbeck bridge. With correlations a and b to those two values, the
    weights are a(1 - b²) and b(1 - a²), and the variance left is (1 - a²)(1 - b²), all over 1 -
    a²b².
    """
    (before, early), (after, late) = kept_and_fresh(rates, since), kept_and_fresh(rates, until)
    whole = kept_and_fresh(rates, since + until)[1]
    return np.array([before * late**2, after * early**2]) / whole**2, early * late / whole


@dataclass(frozen=True)
class Forecast:
    """The distribution of one series at some new points, given its effects at the seen ones."""

    new: NewPoints
    dynamics: Dynamics

    def take(self, nodes: Indices) -> Forecast:
        return Forecast(self.new, self.dynamics.take(nodes))

    def _bridge(self, since: Vector, chosen: Indices | slice) -> tuple[Array, Matrix]:
        """Bridge to these points as if ρ were positive. A lone point has the sd of its age."""
        until, dynamics = self.new.until[chosen], self.dynamics
        weights, left = bridge(dynamics.rates, since, until)
        left *= dynamics.limiting_sds[:, None]
        alone = np.isinf(since) & np.isinf(until)
        left[:, alone] = dynamics.sds_at(self.new.ages[chosen][alone])
        return weights, left

    def of_points(self, chosen: Indices | slice) -> tuple[Array, Matrix]:
        """Return the weights of the seen points around these, and the share of the sd left."""
        since, rates = self.new.since[chosen], self.dynamics.rates
        weights, left = self._bridge(since, chosen)
        if (negative := rates < 0).any():
            wave = np.cos(np.pi * self.new.phases[chosen])
            weights[:, negative] *= wave
            weights[1] *= alternation(rates, since + self.new.until[chosen])
            left[negative] = np.sqrt(1 - wave**2 + (wave * left[negative]) ** 2)
        return weights, left

    def means(self, known: Array) -> Array:
        """Return the new points' means, given seen effects of shape (nodes, terms, levels)."""
        weights = self.of_points(slice(None))[0]
        return np.einsum("snp,ntsp->ntp", weights, known[:, :, self.new.neighbours])

    def onto_known(self, weights: Array, n_levels: int) -> Array:
        """Apply the transpose of `means` at one node, to weights of shape (sums, terms, points)."""
        pairs = zip(self.new.neighbours, self.of_points(slice(None))[0], strict=True)
        before, after = (by_level(levels, n_levels, weights * share) for levels, share in pairs)
        return before + after

    @cached_property
    def _chain(self) -> tuple[Array, Array]:
        """The autocorrelation and innovation sd that link new points between the same two seen
        ones.
        """
        new = self.new
        (correlations, _), innovation_sds = self._bridge(
            np.minimum(new.since, new.gaps), slice(None)
        )
        return np.where(np.isfinite(new.gaps), correlations, 0.0)[:, None, None], innovation_sds[
            :, None, None
        ]

    @cached_property
    def _factors(self) -> Array:
        """The factors on that chain, which differ from 1 where the correlation is negative.

        Between whole steps, a point has its own variance and the sign of the nearest step.
        """
        new = self.new
        widening = self.of_points(slice(None))[1] / self._bridge(new.since, slice(None))[1]
        return (alternation(self.dynamics.rates, new.phases) * widening)[:, None]

    def rests(self, z: Array) -> Array:
        """Return the new points' deviations from their `means`, given independent innovations z."""
        correlations, innovation_sds = self._chain
        return self._factors * forwards(correlations, innovation_sds * z[:, None])[:, 0]

    def transposed_rests(self, weights: Array) -> Array:
        """Apply the transpose of `rests`."""
        correlations, innovation_sds = self._chain
        return (innovation_sds * backwards(correlations, (self._factors * weights)[:, None]))[:, 0]
