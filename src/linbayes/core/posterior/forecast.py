"""A path at times that were not seen: a mean from the two seen points around each, and the rest.

Arrays have the nodes first and the new points last.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from linbayes.core.linalg.arrays import Array, Indices, Matrix, Vector
from linbayes.core.linalg.chains import backwards, forwards
from linbayes.core.linalg.stacks import by_level
from linbayes.core.priors.paths import kept_and_fresh
from linbayes.core.summaries.timeline import NewPoints


def bridge(rates: Vector, since: Vector, until: Vector) -> tuple[Array, Matrix]:
    """The weights of a path's values before and after a time, and the share of its sd left."""
    (before, early), (after, late) = kept_and_fresh(rates, since), kept_and_fresh(rates, until)
    whole = kept_and_fresh(rates, since + until)[1]
    return np.array([before * late**2, after * early**2]) / whole**2, early * late / whole


@dataclass(frozen=True)
class Forecast:
    new: NewPoints
    rates: Vector

    def take(self, nodes: Indices) -> Forecast:
        return Forecast(self.new, self.rates[nodes])

    def of_points(self, chosen: Indices | slice) -> tuple[Array, Matrix]:
        return bridge(self.rates, self.new.since[chosen], self.new.until[chosen])

    def means(self, known: Array) -> Array:
        """Given the effects at the seen points: shape (nodes, terms, levels)."""
        weights = self.of_points(slice(None))[0]
        return np.einsum("snp,ntsp->ntp", weights, known[:, :, self.new.neighbours])

    def onto_known(self, weights: Array, n_levels: int) -> Array:
        """At one node: the transpose of `means`."""
        pairs = zip(self.new.neighbours, self.of_points(slice(None))[0], strict=True)
        before, after = (by_level(levels, n_levels, weights * own) for levels, own in pairs)
        return before + after

    @cached_property
    def _chain(self) -> tuple[Array, Array]:
        """Given the seen points, each new one follows the last new one between the same two."""
        new = self.new
        (kept, _), fresh = bridge(self.rates, np.minimum(new.since, new.gaps), new.until)
        return np.where(np.isfinite(new.gaps), kept, 0.0)[:, None, None], fresh[:, None, None]

    def rests(self, z: Array) -> Array:
        """From independent values, what the new points have beyond their `means`."""
        kept, fresh = self._chain
        return forwards(kept, fresh * z[:, None])[:, 0]

    def transposed_rests(self, weights: Array) -> Array:
        kept, fresh = self._chain
        return (fresh * backwards(kept, weights[:, None]))[:, 0]
