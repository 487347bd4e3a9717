"""What is reported of the learned scales: groups' sds and correlations, and smooths' freedom."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

import numpy as np
from scipy.special import ndtr

from linbayes.core.common import checks
from linbayes.core.integration.lattice import weighted_quantiles
from linbayes.core.linalg.arrays import Array, Indices, Matrix, Vector, row_squares
from linbayes.core.priors.paths import Dynamics
from linbayes.core.summaries.layout import Grouping, Layout

_EDGES = np.linspace(-3.6, 3.6, 120)  # normal scores, between which each kept quantile stands


def scale_names(layout: Layout) -> list[tuple[str, str, str | None]]:
    """The group, the term, and for a correlation the other term."""
    found: list[tuple[str, str, str | None]] = []
    for group in layout.groups:
        if group.timeline:
            found += [(group.name, "sd", None), (group.name, "correlation", None)]
            continue
        found += [(group.name, term, None) for term in group.terms]
        found += [(group.name, group.terms[a], group.terms[b]) for a, b in _pairs(group)]
    return found


def _pairs(group: Grouping) -> list[tuple[int, int]]:
    return [pair for places in group.sets for pair in combinations(places, 2)]


def scale_values(
    layout: Layout, roots: Sequence[Array], dynamics: Mapping[int, Dynamics]
) -> list[Vector]:
    """For each name, its value at each node. They are those of the raw columns."""
    found = []
    for at, (group, root) in enumerate(zip(layout.groups, roots, strict=True)):
        raw = group.to_raw @ root
        sds = np.sqrt(row_squares(raw))
        if group.timeline:
            found += [sds[:, 0], np.where(sds[:, 0] > 0, dynamics[at].correlations, np.nan)]
            continue
        unit = raw / np.where(sds > 0, sds, np.nan)[:, :, None]
        found += list(sds.T)
        found += [np.clip((unit[:, a] * unit[:, b]).sum(axis=1), -1, 1) for a, b in _pairs(group)]
    return found


@dataclass(frozen=True)
class Scales:
    """Each row of `values` is a weighted sample: one for each name, and last the dispersion's."""

    estimates: Vector
    values: Matrix
    weights: Vector
    edf: dict[str, float]  # by smooth
    shares: dict[str, float]  # of the variance, by grouping
    test_ranks: dict[str, float] = field(default_factory=dict)  # by smooth, in a classical fit

    @staticmethod
    def of_sample(
        values: Matrix, weights: Vector, edf: dict[str, float], shares: dict[str, float]
    ) -> Scales:
        """With the medians as estimates, and a fixed number of quantiles in place of the sample."""
        kept = np.diff(ndtr(_EDGES), prepend=0.0, append=1.0)
        places = np.cumsum(kept) - kept / 2
        found = np.array([weighted_quantiles(each, weights, places) for each in values])
        return Scales(found[:, len(kept) // 2], found, kept, edf, shares)

    def quantiles(self, at: int, probabilities: Any) -> Vector:
        return weighted_quantiles(self.values[at], self.weights, probabilities)

    def table(self, layout: Layout, level: float) -> dict[str, Any]:
        tail, names = (1 - checks.interval_level(level)) / 2, scale_names(layout)
        ends = np.array([self.quantiles(at, [tail, 1 - tail]) for at in range(len(names))])
        columns = {
            key: [name[at] for name in names] for at, key in enumerate(("group", "term", "with"))
        }
        lower, upper = ends.reshape(-1, 2).T
        estimate = self.estimates[: len(names)]
        # An estimate at its boundary lies beyond any quantile.
        lower, upper = np.fmin(lower, estimate), np.fmax(upper, estimate)
        return columns | {"estimate": estimate, "lower": lower, "upper": upper}

    def smoothed(
        self, at: int, values: Vector, weights: Vector, nodes: Indices, u: Vector
    ) -> Vector:
        """For draws at the nodes, where it has these values: the values of the same rank here."""
        order = np.argsort(values)
        below = np.empty(len(values))
        below[order] = np.cumsum(weights[order]) - weights[order]
        return self.quantiles(at, below[nodes] + u * weights[nodes])
