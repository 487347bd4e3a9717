"""The colours, fonts and finishing touches that all plots share."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from matplotlib import font_manager, rcParams
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.ticker import MaxNLocator

from linbayes.common.arrays import Matrix
from linbayes.display.text import width
from linbayes.model.views.axis import Axis
from linbayes.model.views.sample import Values

# Okabe and Ito's palette, which stays distinct under the common colour blindnesses.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000", "#F0E442")
BLUE, ORANGE, GREY = COLOURS[0], COLOURS[1], "#666666"
_MARKERS = "o^sDvP*X<"
_DASHES = ("-", "--", "-.", ":")
_CHINESE_FONTS = (
    "Noto Sans CJK SC",
    "Noto Sans CJK JP",
    "Noto Sans SC",
    "Source Han Sans SC",
    "PingFang SC",
    "Hiragino Sans GB",
    "Heiti TC",
    "Microsoft YaHei",
    "SimHei",
    "WenQuanYi Micro Hei",
    "WenQuanYi Zen Hei",
    "Arial Unicode MS",
)


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def marker(index: int) -> str:
    return _MARKERS[index % len(_MARKERS)]


def line_style(index: int) -> dict[str, Any]:
    """Return a series' colour and dashes. The dashes change once the colours run out."""
    return {"color": colour(index), "linestyle": _DASHES[index // len(COLOURS) % len(_DASHES)]}


@cache
def _chinese_font() -> list[str]:
    """Return a list of the first installed font that has Chinese characters, if there is one."""
    installed = {font.name for font in font_manager.fontManager.ttflist}
    return [name for name in _CHINESE_FONTS if name in installed][:1]


def font_family() -> list[str]:
    """Return matplotlib's fonts, and after them one for Chinese."""
    return [*rcParams["font.family"], *_chinese_font()]


def axes(ax: Axes | None, height: float = 4.2) -> Axes:
    """Return the axes that were given, or those of a new figure of this height in inches."""
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.figure(figsize=(6.4, height), layout="constrained").add_subplot()


def finish(
    ax: Axes, x: str, y: str, title: str = "", legend: Sequence[Artist] | None = None
) -> Axes:
    """Add the labels, the title and a legend, which goes under the axes so as to hide no data."""
    family = font_family()
    ax.set_xlabel(x, family=family)
    ax.set_ylabel(y, family=family)
    _space_out(ax)
    title = "\n".join(textwrap.fill(line, max(int(_room(ax)), 24)) for line in title.split("\n"))
    ax.set_title(title, family=family, loc="left", fontsize="medium")
    ax.tick_params(labelfontfamily=family)
    ax.spines[["top", "right"]].set_visible(False)
    handles = list(ax.get_legend_handles_labels()[0] if legend is None else legend)[:15]
    if handles:
        ax.legend(
            handles=handles,
            prop={"family": family, "size": "small"},
            frameon=False,
            loc="upper center",
            bbox_to_anchor=(0.5, 0),
            borderaxespad=4,
            columnspacing=1.2,
            ncols=_legend_columns(handles),
        )
    return ax


def _legend_columns(handles: Sequence[Artist]) -> int:
    """Return how many columns of these entries fit under the axes, from one to four."""
    longest = max(len(str(handle.get_label())) for handle in handles)
    if longest <= 22 and len(handles) <= 2:
        return 2
    return max(1, min(48 // (longest + 6), 4))


def date_axis(ax: Axes) -> None:
    """Give the horizontal axis a few concise dates as its ticks."""
    locator = AutoDateLocator(minticks=3, maxticks=6)  # type: ignore[no-untyped-call]
    ax.xaxis.set_major_locator(locator)
    ax.xaxis.set_major_formatter(ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]


def dots(ax: Axes, x: Values, y: Values, name: str | None = None, color: str = "#222222") -> None:
    """Draw rows as dots, which are smaller and fainter if there are many."""
    size, alpha = (8, 0.35) if len(x) > 500 else (14, 0.7)
    ax.scatter(x, y, s=size, color=color, alpha=alpha, linewidths=0, label=name, zorder=3)


def local_average(ax: Axes, means: Matrix | None) -> None:
    """Draw a line through local means, given as their positions and heights, if there are any."""
    if means is not None:
        ax.plot(*means, color=ORANGE, linewidth=2, label="Local average", zorder=4)


def mark_axis(ax: Axes, axis: Axis) -> None:
    """Give the horizontal axis the ticks of a category, of dates or of doses in logs."""
    if axis.levels:
        named_ticks(ax, axis.levels)
        ax.set_xlim(-0.5, len(axis.levels) - 0.5)
    elif axis.is_date:
        date_axis(ax)
    elif axis.least_in_logs is not None:
        if axis.has_zero:  # which stands a little way before the least power of ten
            least = 10.0 ** math.floor(math.log10(axis.least_in_logs))
            ax.set_xscale("symlog", linthresh=least, linscale=0.6)
        else:
            ax.set_xscale("log")
        ax.xaxis.set_major_formatter("{x:g}")


def _room(ax: Axes) -> float:
    """Return about how many characters fit along the axes."""
    return 9.5 * ax.get_position().width / 0.775 * ax.figure.bbox.width / ax.figure.dpi


def named_ticks(ax: Axes, names: Sequence[str], *, every: bool = True) -> None:
    """Put names at 0, 1 and so on. If they would collide, turn them, or else leave some out."""
    step = math.ceil(len(names) * (max(map(width, names)) + 2) / _room(ax))
    if every:
        ax.set_xticks(range(len(names)), names, rotation=90 if step > 1 else 0)
        return
    shown = [*range(0, len(names) - step, step), len(names) - 1]
    ax.set_xticks(shown, [names[index] for index in shown])


def _space_out(ax: Axes) -> None:
    """Use fewer ticks for long numbers, such as prices: matplotlib allows for three digits."""
    if isinstance(locator := ax.xaxis.get_major_locator(), MaxNLocator):
        texts = ax.xaxis.get_major_formatter().format_ticks(list(locator()))
        longest = max(map(len, texts), default=0)
        if longest > 3:
            locator.set_params(nbins=int(np.clip(0.8 * _room(ax) / (longest + 2), 2, 6)))
