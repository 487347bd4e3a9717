"""The rows against what the model would have made of them, in any family."""

from __future__ import annotations

from typing import Unpack

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from linbayes.common.arrays import Vector
from linbayes.display.figure_text import label
from linbayes.io.declared_options import ReadingOptions
from linbayes.io.interop import Data
from linbayes.model.fitted import Fitted, state_of
from linbayes.model.views.simulated import (
    NormalQuantiles,
    ResidualsAlong,
    residuals_against_normal,
    residuals_along,
    simulated_counts,
)
from linbayes.plot.inputs import opened, takes_reading_options
from linbayes.plot.style import (
    BLUE,
    GREY,
    ORANGE,
    axes,
    dots,
    finish,
    local_average,
    mark_axis,
    named_ticks,
)

_BINS = 24


@takes_reading_options
def quantile_residuals(
    model: Fitted,
    data: Data,
    x: str | None = None,
    *,
    seed: int | None = 0,
    ax: Axes | None = None,
    **reading: Unpack[ReadingOptions],
) -> Axes:
    """Draw residuals that are standard normal if the model is right, whatever its family.

    They are drawn against the normal distribution's quantiles, or along a column `x`, which the
    model need not use. Those of counts, classes and censored rows are randomised, by the `seed`.

    Examples
    --------
    >>> import linbayes as lb
    >>> data = {"x": [1, 2, 3, 4, 5, 6], "n": [0, 1, 1, 4, 3, 9]}
    >>> quantile_residuals(lb.fit("n ~ x", data, "poisson"), data).get_ylabel()
    'Quantile residual'
    """
    data = opened(model, data, reading)
    if x is None:
        return _against_normal(residuals_against_normal(state_of(model), data, seed), axes(ax))
    return _along_column(residuals_along(state_of(model), data, x, seed), axes(ax))


def _against_normal(view: NormalQuantiles, ax: Axes) -> Axes:
    """Draw the residuals as a normal Q-Q plot, with a pointwise band."""
    text = "95% for each"
    ax.fill_between(
        view.expected, view.lower, view.upper, color=GREY, alpha=0.2, linewidth=0, label=text
    )
    ax.plot(view.expected, view.expected, color=GREY, linewidth=0.8)
    dots(ax, view.expected, view.residuals, color=BLUE)
    return finish(ax, "Expected if the model is right", "Quantile residual")


def _along_column(view: ResidualsAlong, ax: Axes) -> Axes:
    """Draw the residuals along a column, with their local average."""
    ax.axhline(0, color=GREY, linewidth=0.8)
    dots(ax, view.positions, view.residuals, color=BLUE)
    local_average(ax, view.local_average)
    mark_axis(ax, view.axis)  # matplotlib too counts days from 1970
    return finish(ax, label(view.axis.name, 50), "Quantile residual")


@takes_reading_options
def simulations(
    model: Fitted,
    data: Data,
    *,
    n: int = 200,
    seed: int | None = 0,
    ax: Axes | None = None,
    **reading: Unpack[ReadingOptions],
) -> Axes:
    """Draw how often each value of the response occurs, beside the same in `n` simulated tables.

    Examples
    --------
    >>> import linbayes as lb
    >>> data = {"x": [1, 2, 3, 4, 5, 6], "n": [0, 1, 1, 4, 3, 9]}
    >>> simulations(lb.fit("n ~ x", data, "poisson"), data).get_ylabel()
    'Rows'
    """
    view = simulated_counts(state_of(model), opened(model, data, reading), n, seed, _round_edges)
    ax = axes(ax)
    positions = np.arange(len(view.bins))
    ax.bar(positions, view.observed, 0.85, color=BLUE, alpha=0.45, label="Data")
    text = "95% of simulations"
    ax.vlines(positions, view.lower, view.upper, color=ORANGE, linewidth=2, label=text)
    ax.plot(positions, view.median, "o", color=ORANGE, markersize=4)
    named_ticks(ax, [label(name, 16) for name in view.bins], every=view.bins_are_classes)
    note = "Censored rows are drawn within their bounds" if view.is_censored else ""
    return finish(ax, label(view.response_name, 50), "Rows", note)


def _round_edges(low: float, high: float, whole: bool) -> Vector:
    """Return round edges for bins from `low` to `high`, which are integers if `whole`."""
    return np.array(MaxNLocator(_BINS, integer=whole).tick_values(low, high))
