"""What is reported of the hyperparameters: those that each grouping names, and smooths' edf."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy.special import ndtr

from linbayes.common import checks
from linbayes.common.arrays import Array, Indices, Matrix, Vector
from linbayes.core.integration.lattice import weighted_quantiles
from linbayes.core.priors.groups import Reported
from linbayes.core.priors.registry import kind_of
from linbayes.core.priors.series import SeriesRoot
from linbayes.core.summaries.layout import Layout

_EDGES = np.linspace(-3.6, 3.6, 120)  # normal scores, between which each kept quantile stands
_KEPT = np.diff(ndtr(_EDGES), prepend=0.0, append=1.0)
_PLACES = np.cumsum(_KEPT) - _KEPT / 2


def reported_hyperparameters(layout: Layout) -> list[Reported]:
    return [named for group in layout.groups for named in kind_of(group).reported(group)]


def scale_names(layout: Layout) -> list[tuple[str, str, str | None]]:
    """Name each hyperparameter by its group, its term, and for a correlation the other term."""
    return [(named.group, named.term, named.other) for named in reported_hyperparameters(layout)]


def scale_values(
    layout: Layout, roots: Sequence[Array], series: Mapping[int, SeriesRoot]
) -> list[Vector]:
    """Return each named hyperparameter's value at each node, from each grouping's root."""
    values = []
    for number, (group, root) in enumerate(zip(layout.groups, roots, strict=True)):
        dynamics = series[number].dynamics if number in series else ()
        values += kind_of(group).reported_values(group, root, dynamics)
    return values


@dataclass(frozen=True)
class Hyperparameters:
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
    ) -> Hyperparameters:
        """Summarise a sample by a fixed number of quantiles, with the medians as estimates."""
        quantiles = np.array([weighted_quantiles(sample, weights, _PLACES) for sample in values])
        return Hyperparameters(quantiles[:, len(_KEPT) // 2], quantiles, _KEPT, edf, shares)

    @staticmethod
    def of_quantiles(estimates: Vector, quantiles: Callable[[Vector], Matrix]) -> Hyperparameters:
        """Summarise distributions whose quantiles, at any probabilities, are a function's rows."""
        return Hyperparameters(estimates, quantiles(_PLACES), _KEPT, {}, {})

    def quantiles(self, number: int, probabilities: Vector | Sequence[float] | float) -> Vector:
        return weighted_quantiles(self.values[number], self.weights, probabilities)

    def table(self, layout: Layout, level: float) -> dict[str, Sequence[str | None] | Vector]:
        """Tabulate each named hyperparameter's estimate and interval."""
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
        return {**columns, "estimate": estimate, "lower": lower, "upper": upper}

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
