"""The forest plot of a meta-analysis."""

from __future__ import annotations

import numpy as np
from matplotlib.axes import Axes

from linbayes.display.figure_text import label, percent
from linbayes.model.views.groups import Forest
from linbayes.plot.style import BLUE, GREY, ORANGE, axes, finish

_GAP = 0.17  # from a study's tick to each of its two intervals


def forest(view: Forest, level: float, ax: Axes | None) -> Axes:
    """Draw the studies in order of their estimates, over the mean's diamond and a new study."""
    published, shrunk, overall = view.published, view.shrunk, view.pooled_and_new
    n_studies = len(view.names)
    ax = axes(ax, max(4.2, 2.2 + 0.24 * n_studies))
    order = np.argsort(published.estimate)
    heights = np.argsort(order) + 1.0
    areas = 8 + 60 * view.precisions / view.precisions.max()
    ax.hlines(heights + _GAP, published.lower, published.upper, color=GREY, linewidth=1.2)
    ax.scatter(published.estimate, heights + _GAP, areas, GREY, marker="s", label="As published")
    ax.hlines(heights - _GAP, shrunk.lower, shrunk.upper, color=BLUE, linewidth=2)
    ax.plot(
        shrunk.estimate,
        heights - _GAP,
        "o",
        color=BLUE,
        markersize=4,
        label="Given all the studies",
    )
    mean = overall.estimate[0]
    ax.fill(
        [overall.lower[0], mean, overall.upper[0], mean], [-0.5, -0.15, -0.5, -0.85], color=ORANGE
    )
    ax.hlines(-1.5, overall.lower[1], overall.upper[1], color=ORANGE, linewidth=3)
    ax.axvline(0, color=GREY, linewidth=0.8, zorder=0)
    ticks = ["A new study", "The mean", *(label(view.names[study], 22) for study in order)]
    ax.set_yticks([-1.5, -0.5, *range(1, n_studies + 1)], ticks)
    ax.set_ylim(-2.3, n_studies + 0.8)
    note = "Mean and new study at the average columns" if view.has_moderators else ""
    return finish(
        ax, f"{label(view.response)}, {percent(level)} interval", label(view.grouping), note
    )
