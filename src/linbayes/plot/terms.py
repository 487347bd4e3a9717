"""One term: a smooth with its band, a grouping's effects in order, or a basis."""

from __future__ import annotations

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from linbayes.display.figure_text import label, percent
from linbayes.model.fitted import Fitted, state_of
from linbayes.model.views.basis import basis_functions
from linbayes.model.views.groups import Forest, RankedLevels, level_effects
from linbayes.model.views.smooths import smooth_curves
from linbayes.plot.forest import forest
from linbayes.plot.inputs import Estimator
from linbayes.plot.style import BLUE, GREY, axes, colour, finish, line_style, mark_axis

_MOST_NAMED = 25
_NAMED_OF_MANY = 15


def smooth(
    model: Fitted, x: str | None = None, *, level: float = 0.95, ax: Axes | None = None
) -> Axes:
    """Draw a smooth's part of the linear predictor, centred over its range, with its band.

    `x` is the smooth or its column, and by default the first. `by=` gives a curve for each level.
    Of ``s(x):z``, it is the slope of z.

    Examples
    --------
    >>> import linbayes as lb
    >>> data = {"x": [1, 2, 3, 4, 5, 6, 7, 8], "y": [0.9, 0.8, 0.2, -0.8, -0.9, -0.2, 0.6, 1.1]}
    >>> smooth(lb.fit("y ~ s(x)", data)).get_ylabel()
    's(x)'
    """
    view = smooth_curves(state_of(model), x, level)
    ax = axes(ax)
    for index, line in enumerate(view.curves):
        band_name = None if line.level_name else f"{percent(level)} interval"
        ax.fill_between(
            view.positions,
            line.lower,
            line.upper,
            color=colour(index),
            alpha=0.2,
            linewidth=0,
            label=band_name,
        )
        name = label(line.level_name, 22) if line.level_name else None
        ax.plot(view.positions, line.mean, linewidth=2, label=name, **line_style(index))
    ax.axhline(0, color=GREY, linewidth=0.8, zorder=0)
    mark_axis(ax, view.axis)
    n_drawn = len(view.curves)
    title = f"{n_drawn} of {view.n_levels:,} levels" if n_drawn < view.n_levels else ""
    return finish(ax, label(view.axis.name, 50), view.height_name, title)


def groups(
    model: Fitted,
    group: str | None = None,
    term: str | None = None,
    *,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """Draw each level's effect with its interval, in order.

    By default the effects are those of the first group's first term. With known errors it is a
    forest plot, which has each study's own estimate too.

    Examples
    --------
    >>> import linbayes as lb
    >>> data = {"g": list("aabbcc"), "y": [5.1, 5.4, 1.2, 0.9, 3.3, 2.8]}
    >>> [text.get_text() for text in groups(lb.fit("y ~ (1 | g)", data)).get_yticklabels()]
    ['b', 'c', 'a']
    """
    view = level_effects(state_of(model), group, term, level)
    if isinstance(view, Forest):
        return forest(view, level, ax)
    return _caterpillar(view, level, axes(ax))


def _caterpillar(view: RankedLevels, level: float, ax: Axes) -> Axes:
    """Draw the levels' effects and intervals by rank, as a caterpillar plot."""
    heights = view.ranks + 1
    all_named = view.n_levels <= _MOST_NAMED
    width = 2 if all_named else 0.6
    ax.hlines(
        heights, view.effects.lower, view.effects.upper, color=BLUE, linewidth=width, alpha=0.6
    )
    ax.plot(view.effects.estimate, heights, "o", color=BLUE, markersize=5 if all_named else 2)
    ax.axvline(0, color=GREY, linewidth=0.8, zorder=0)
    # Of many levels, the first, the last and some between are named.
    n_drawn = len(heights)
    n_named = n_drawn if all_named else _NAMED_OF_MANY
    named = np.linspace(0, n_drawn - 1, n_named).round().astype(int)
    ax.set_yticks(heights[named], [label(view.names[index], 22) for index in named])
    if n_named > _NAMED_OF_MANY:
        ax.tick_params(axis="y", labelsize="x-small")
    side = label(view.grouping)
    if not all_named:
        side += f", by rank: {n_named} of {view.n_levels:,} named"
    title = f"{n_drawn} of {view.n_levels:,} levels" if n_drawn < view.n_levels else ""
    return finish(ax, f"Effect on {label(view.term, 20)}, {percent(level)} interval", side, title)


def basis(model: Fitted | Estimator, x: ArrayLike | None = None, *, ax: Axes | None = None) -> Axes:
    """Draw the functions of a model's first basis term, or a fitted transformer's first column.

    `x` gives the range to draw. By default it is that of the training data, or of the centres.

    Examples
    --------
    >>> import linbayes as lb
    >>> len(basis(lb.GaussianBasis(5).fit([[0], [10]])).lines)
    5
    """
    view = basis_functions(model, x)
    ax = axes(ax)
    for index, function in enumerate(view.values.T):
        ax.plot(view.grid, function, **line_style(index))
    return finish(ax, label(view.column, 50), "Basis function")
