"""A series' history, and the fan of its forecast."""

from __future__ import annotations

from typing import Any, Unpack

import numpy as np
from matplotlib.axes import Axes

from linbayes.display.figure_text import label, percent
from linbayes.io.declared_options import ReadingOptions
from linbayes.io.interop import Data
from linbayes.io.open import optional_table
from linbayes.model.views.forecasts import FittedForecasts, fan_of
from linbayes.plot.inputs import takes_reading_options
from linbayes.plot.style import BLUE, ORANGE, axes, finish, mark_axis

_INK = "#222222"
_SHADES = (0.15, 0.3, 0.45)  # from the widest band inwards


@takes_reading_options
def forecast(
    forecaster: FittedForecasts,
    ahead: int | None = None,
    *,
    series: object = None,
    data: Data = None,
    level: float = 0.95,
    history: int | None = None,
    ax: Axes | None = None,
    **reading: Unpack[ReadingOptions],
) -> Axes:
    """Draw the latest rows of a `Forecaster`'s series, and then its median within a fan.

    The fan has the interval at `level`, and within it those of 80% and 50%. `series` names one of
    several, `history` counts the rows to show, and `data` gives future regressors as in `predict`.
    An outlier is a cross, which stands at the edge if it is far from the other rows.

    Examples
    --------
    >>> import linbayes as lb
    >>> data = {"year": range(2015, 2025), "sold": [52, 55, 61, 60, 66, 71, 70, 77, 80, 84]}
    >>> forecast(lb.Forecaster(data, "sold", time="year"), 3).get_ylabel()
    'sold'
    """
    table = optional_table(data, reading)
    fan, ax = fan_of(forecaster, ahead, series, table, level, history), axes(ax)
    usual = np.where(fan.is_outlier, np.nan, fan.y)
    ax.plot(fan.times, usual, color=_INK, linewidth=0.9, marker=".", markersize=2, label="Past")
    is_one_step = len(fan.later) == 1
    ax.plot(fan.later, fan.median, color=BLUE, marker="o" if is_one_step else "", label="Median")
    for (probability, ends), shade in zip(fan.bands.items(), _SHADES, strict=False):
        style: dict[str, Any] = {"color": BLUE, "alpha": shade, "label": percent(probability)}
        if is_one_step:
            ax.vlines(fan.later, *ends, linewidth=8, **style)
        else:
            ax.fill_between(fan.later, *ends, linewidth=0, **style)
    if fan.is_outlier.any():
        limits = ax.get_ylim()
        crosses = fan.times[fan.is_outlier], np.clip(fan.y[fan.is_outlier], *limits)
        ax.plot(*crosses, "x", color=ORANGE, clip_on=False, label="Left out")
        ax.set_ylim(limits)
    mark_axis(ax, fan.axis)
    return finish(ax, label(fan.axis.name), label(fan.response), label(fan.name, 70))
