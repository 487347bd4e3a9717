"""One variable, integrated on an even grid."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from linbayes.core.linalg.arrays import EPS, Vector, log_sum_exp

_NEGLIGIBLE = 28.0  # log density below the peak at which the grid ends
_WIDEST_STEP = 0.45


def integrate(
    log_density: Callable[[Vector], Vector], low: float, high: float
) -> tuple[Vector, Vector, float]:
    """Nodes, weights and the log integral, by the trapezium rule on a grid that follows the mass.

    For a smooth density that vanishes at both ends, this rule converges geometrically.
    """
    nodes = np.linspace(low, high, max(int(2 * (high - low)), 32))
    while True:
        values = log_density(nodes)
        mass = np.flatnonzero(values >= values.max() - _NEGLIGIBLE)
        low, high = nodes[max(mass[0] - 1, 0)], nodes[min(mass[-1] + 1, len(nodes) - 1)]
        if mass[-1] - mass[0] >= 24 or high - low < 1e-11:
            break
        nodes = np.linspace(low, high, 64)

    def rule(count: int) -> tuple[Vector, Vector, float]:
        grid = np.linspace(low, high, count)
        values = log_density(grid)
        total = float(log_sum_exp(values))
        weights = np.exp(values - total)
        return grid, weights / weights.sum(), total + float(np.log(grid[1] - grid[0]))

    coarse = rule(max(int((high - low) / _WIDEST_STEP), 20))
    for _ in range(12):
        fine = rule(int(1.4 * len(coarse[0])))
        if abs(fine[2] - coarse[2]) < 1e-10 + 100 * EPS * abs(fine[2]):
            break
        coarse = fine
    grid, weights, total = coarse
    return grid[weights > 0], weights[weights > 0], total
