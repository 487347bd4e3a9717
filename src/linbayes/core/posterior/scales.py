"""What is reported of the hyperparameters: groups' sds and correlations, and smooths' edf."""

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
    """Name each hyperparameter by its group, its term, and for a correlation the other term."""
    names: list[tuple[str, str, str | None]] = []
    for group in layout.groups:
        if group.timeline:
            names += [(group.name, "sd", None), (group.name, "correlation", None)]
            continue
        names += [(group.name, term, None) for term in group.terms]
        names += [(group.name, group.terms[a], group.terms[b]) for a, b in _pairs(group)]
    return names


def _pairs(group: Grouping) -> list[tuple[int, int]]:
    return [pair for places in group.sets for pair in combinations(places, 2)]


def scale_values(
    layout: Layout, roots: Sequence[Array], dynamics: Mapping[int, Dynamics]
) -> list[Vector]:
    """Return each named hyperparameter's value at each node, for the raw columns."""
    values = []
    for number, (group, root) in enumerate(zip(layout.groups, roots, strict=True)):
        raw = group.to_raw @ root
        sds = np.sqrt(row_squares(raw))
        if group.timeline:
            values += [sds[:, 0], np.where(sds[:, 0] > 0, dynamics[number].correlations, np.nan)]
            continue
        unit = raw / np.where(sds > 0, sds, np.nan)[:, :, None]
        values += list(sds.T)
        values += [np.clip((unit[:, a] * unit[:, b]).sum(axis=1), -1, 1) for a, b in _pairs(group)]
    return values


@dataclass(frozen=True)
class Scales:
    """The hyperparameters' estimates, and their marginal distributions.

    Each row of `values` is a weighted sample: one for each name, and last the dispersion's.
    """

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
        """Summarise a sample by a fixed number of quantiles, with the medians as estimates."""
        kept = np.diff(ndtr(_EDGES), prepend=0.0, append=1.0)
        places = np.cumsum(kept) - kept / 2
        quantiles = np.array([weighted_quantiles(sample, weights, places) for sample in values])
        return Scales(quantiles[:, len(kept) // 2], quantiles, kept, edf, shares)

    def quantiles(self, number: int, probabilities: Any) -> Vector:
        return weighted_quantiles(self.values[number], self.weights, probabilities)

    def table(self, layout: Layout, level: float) -> dict[str, Any]:
        tail, names = (1 - checks.interval_level(level)) / 2, scale_names(layout)
        ends = np.array([self.quantiles(number, [tail, 1 - tail]) for number in range(len(names))])
        columns = {
            key: [name[part] for name in names]
            for part, key in enumerate(("group", "term", "with"))
        }
        lower, upper = ends.reshape(-1, 2).T
        estimate = self.estimates[: len(names)]
        # An estimate at its boundary lies beyond any quantile.
        lower, upper = np.fmin(lower, estimate), np.fmax(upper, estimate)
        return columns | {"estimate": estimate, "lower": lower, "upper": upper}

    def smoothed(
        self, number: int, values: Vector, weights: Vector, nodes: Indices, u: Vector
    ) -> Vector:
        """Spread draws at the nodes, where a hyperparameter has these values, over its marginal.

        Each draw takes the quantile at its node's rank, and a uniform `u` places it within that.
        """
        order = np.argsort(values)
        below = np.empty(len(values))
        below[order] = np.cumsum(weights[order]) - weights[order]
        return self.quantiles(number, below[nodes] + u * weights[nodes])
