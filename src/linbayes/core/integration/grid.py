"""The integral of a density of one variable, on an even grid that follows its mass."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from linbayes.common.arrays import EPS, Vector, log_sum_exp

LogDensity = Callable[[Vector], Vector]

_NEGLIGIBLE = 28.0  # the grid ends this far below the peak's log density: exp(-28) is 7e-13
_WIDEST_STEP = 0.45  # of the first rule that is tried


class GridRule(NamedTuple):
    """Nodes, their shares of an integral, and the log of that integral."""

    nodes: Vector
    weights: Vector
    log_integral: float


def integrate(log_density: LogDensity, low: float, high: float) -> GridRule:
    """Integrate exp(log_density) from `low` to `high` by the trapezium rule.

    For a smooth density that vanishes at both ends, this rule converges geometrically. The grid
    grows by 40% at a time until the log integral changes by under 1e-10.
    """
    low, high = _range_of_mass(log_density, low, high)
    rule = _trapezium(log_density, low, high, max(int((high - low) / _WIDEST_STEP), 20))
    for _ in range(12):
        finer = _trapezium(log_density, low, high, int(1.4 * len(rule.nodes)))
        change = abs(finer.log_integral - rule.log_integral)
        if change < 1e-10 + 100 * EPS * abs(finer.log_integral):
            break
        rule = finer
    has_weight = rule.weights > 0
    return GridRule(rule.nodes[has_weight], rule.weights[has_weight], rule.log_integral)


def _range_of_mass(log_density: LogDensity, low: float, high: float) -> tuple[float, float]:
    """Narrow the range to where the density is not negligible, until that spans 24 grid steps."""
    nodes = np.linspace(low, high, max(int(2 * (high - low)), 32))
    while True:
        values = log_density(nodes)
        with_mass = np.flatnonzero(values >= values.max() - _NEGLIGIBLE)
        first, last = with_mass[0], with_mass[-1]
        low, high = nodes[max(first - 1, 0)], nodes[min(last + 1, len(nodes) - 1)]
        if last - first >= 24 or high - low < 1e-11:
            return low, high
        nodes = np.linspace(low, high, 64)


def _trapezium(log_density: LogDensity, low: float, high: float, n_nodes: int) -> GridRule:
    """Apply the trapezium rule. The ends have no mass, so their weights need no halving."""
    nodes = np.linspace(low, high, n_nodes)
    values = log_density(nodes)
    log_total = float(log_sum_exp(values))
    weights = np.exp(values - log_total)
    return GridRule(nodes, weights / weights.sum(), log_total + float(np.log(nodes[1] - nodes[0])))
