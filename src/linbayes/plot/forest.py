"""The forest plot of a meta-analysis."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from scipy.special import ndtri

from linbayes.core.inference.studies import pooled_and_new
from linbayes.core.summaries.blocks import Block, LevelRows
from linbayes.model.state import State
from linbayes.plot.style import BLUE, GREY, ORANGE, axes, finish, label


def _own_rows(state: State, at: int) -> Block:
    """For each level, the weighted mean of its rows, in the groupings that it lies within."""
    fit: Any = state.fit
    layout, sums = state.layout, fit.sums.of_levels(at)
    count, outer, groups = len(sums), layout.nesting(), []
    for other, group in enumerate(layout.groups):
        codes = np.arange(count) if other == at else outer.get((at, other))
        z = np.zeros((count, len(group.terms)))
        z[:, 0] = codes is not None and group.is_intercept(0)
        groups.append(LevelRows(np.zeros(count, np.intp) if codes is None else codes, z))
    return replace(Block.of(sums[:, 1:-1]), y=sums[:, -1], weight=sums[:, 0], groups=tuple(groups))


def forest(state: State, name: str, level: float, ax: Axes | None) -> Axes:
    fit: Any = state.fit
    at = [group.name for group in state.layout.groups].index(name)
    rows, names = _own_rows(state, at), state.layout.groups[at].levels
    assert rows.weight is not None and state.average is not None
    (law,), order = fit.laws(replace(rows, weight=None)), np.argsort(rows.y)
    ax, places = axes(ax, max(4.2, 2.2 + 0.24 * len(names))), np.argsort(order) + 1.0
    half, areas = (
        ndtri((1 + level) / 2) / np.sqrt(rows.weight),
        8 + 60 * rows.weight / rows.weight.max(),
    )
    ax.hlines(places + 0.17, rows.y - half, rows.y + half, color=GREY, linewidth=1.2)
    ax.scatter(rows.y, places + 0.17, areas, GREY, marker="s", label="As published")
    ax.hlines(places - 0.17, *law.interval(level), color=BLUE, linewidth=2)
    ax.plot(law.mean, places - 0.17, "o", color=BLUE, markersize=4, label="Given all the studies")
    found = pooled_and_new(fit, state.layout, state.average, level)
    (mean, _), lower, upper = found["estimate"], found["lower"], found["upper"]
    ax.fill([lower[0], mean, upper[0], mean], [-0.5, -0.15, -0.5, -0.85], color=ORANGE)
    ax.hlines(-1.5, lower[1], upper[1], color=ORANGE, linewidth=3)
    ax.axvline(0, color=GREY, linewidth=0.8, zorder=0)
    ticks = ["A new study", "The mean", *(label(names[each], 22) for each in order)]
    ax.set_yticks([-1.5, -0.5, *range(1, len(names) + 1)], ticks)
    ax.set_ylim(-2.3, len(names) + 0.8)
    note = "Mean and new study at the average columns" if state.layout.n_slopes else ""
    return finish(
        ax, f"{label(state.layout.outcomes[0])}, {100 * level:g}% interval", label(name), note
    )
