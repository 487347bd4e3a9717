"""Colours, fonts and labels that all plots share."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from matplotlib import font_manager, rcParams
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.ticker import MaxNLocator

from linbayes.display.text import width
from linbayes.errors import visible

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


def colour(at: int) -> str:
    return COLOURS[at % len(COLOURS)]


def marker(at: int) -> str:
    return _MARKERS[at % len(_MARKERS)]


def line_style(at: int) -> dict[str, Any]:
    return {"color": colour(at), "linestyle": _DASHES[at // len(COLOURS) % len(_DASHES)]}


def label(text: object, most: int = 36) -> str:
    """A user's text, shortened, and kept from being read as mathematics or hidden from a legend."""
    shown = visible(str(text))
    if len(shown) > most:
        shown = f"{shown[: most // 2]}…{shown[1 - most // 2 :]}"
    if shown.startswith("_"):
        shown = f" {shown}"
    return shown.replace("$", r"\$")


@cache
def _chinese_font() -> list[str]:
    installed = {font.name for font in font_manager.fontManager.ttflist}
    return [name for name in _CHINESE_FONTS if name in installed][:1]


def font_family() -> list[str]:
    return [*rcParams["font.family"], *_chinese_font()]


def axes(ax: Axes | None, height: float = 4.2) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.figure(figsize=(6.4, height), layout="constrained").add_subplot()


def finish(ax: Axes, x: str, y: str, title: str = "", legend: Sequence[Any] | None = None) -> Axes:
    """The legend goes under the axes, where it can't hide any data."""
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
        longest = max(len(str(handle.get_label())) for handle in handles)
        ax.legend(
            handles=handles,
            prop={"family": family, "size": "small"},
            frameon=False,
            loc="upper center",
            bbox_to_anchor=(0.5, 0),
            borderaxespad=4,
            columnspacing=1.2,
            ncols=max(1, min(48 // (longest + 6), 4)) if longest > 22 or len(handles) > 2 else 2,
        )
    return ax


def date_axis(ax: Axes) -> None:
    locator = AutoDateLocator(minticks=3, maxticks=6)  # type: ignore[no-untyped-call]
    ax.xaxis.set_major_locator(locator)
    ax.xaxis.set_major_formatter(ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]


def dots(ax: Axes, x: Any, y: Any, name: str | None = None, color: str = "#222222") -> None:
    size, alpha = (8, 0.35) if len(x) > 500 else (14, 0.7)
    ax.scatter(x, y, s=size, color=color, alpha=alpha, linewidths=0, label=name, zorder=3)


def local_average(ax: Axes, x: Any, y: Any) -> None:
    if len(x) >= 30 and np.ptp(x) > 0:
        groups = np.array_split(np.argsort(x), min(len(x) // 10, 12))
        means = np.array([[x[group].mean(), y[group].mean()] for group in groups])
        ax.plot(*means.T, color=ORANGE, linewidth=2, label="Local average", zorder=4)


def _room(ax: Axes) -> float:
    """About how many characters fit along the axes."""
    return 9.5 * ax.get_position().width / 0.775 * ax.figure.bbox.width / ax.figure.dpi


def named_ticks(ax: Axes, names: Sequence[str], *, every: bool = True) -> None:
    """At 0, 1 and so on. Where they would collide, they are turned, or else some are left out."""
    step = math.ceil(len(names) * (max(map(width, names)) + 2) / _room(ax))
    if every:
        ax.set_xticks(range(len(names)), names, rotation=90 if step > 1 else 0)
        return
    shown = [*range(0, len(names) - step, step), len(names) - 1]
    ax.set_xticks(shown, [names[at] for at in shown])


def _space_out(ax: Axes) -> None:
    """Matplotlib allows about three characters for a number, and prices need more."""
    if isinstance(locator := ax.xaxis.get_major_locator(), MaxNLocator):
        longest = max(
            map(len, ax.xaxis.get_major_formatter().format_ticks(list(locator()))), default=0
        )
        if longest > 3:
            locator.set_params(nbins=int(np.clip(0.8 * _room(ax) / (longest + 2), 2, 6)))
