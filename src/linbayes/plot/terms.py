"""One term: a smooth with its band, a grouping's effects in order, or a basis."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from linbayes.core.common import checks
from linbayes.core.common.columns import resolve_name
from linbayes.core.fits.fit import grouped, linear
from linbayes.core.linalg.arrays import dense
from linbayes.core.summaries.layout import INTERCEPT
from linbayes.display.results import as_frame
from linbayes.errors import InputError
from linbayes.formula.terms.basis import Basis
from linbayes.formula.terms.smooth import Smooth
from linbayes.formula.terms.surface import Surface, VaryingSlope
from linbayes.model.fitted import Fitted, state_of
from linbayes.plot import rows
from linbayes.plot.forest import forest
from linbayes.plot.style import BLUE, GREY, axes, colour, date_axis, finish, label, line_style

_STEPS, _MOST_STUDIES = 200, 120
_MOST_NAMED, _MOST_DRAWN, _MOST_CURVES = 25, 400, 8


def smooth(
    model: Fitted, x: str | None = None, *, level: float = 0.95, ax: Axes | None = None
) -> Axes:
    """A smooth's part of the linear predictor, centred over its range, with its band.

    `x` is the smooth or its column, and by default the first. `by=` gives a curve for each level.
    Of ``s(x):z``, it is the slope of z.

    Examples
    --------
    >>> import linbayes as lb
    >>> data = {"x": [1, 2, 3, 4, 5, 6, 7, 8], "y": [0.9, 0.8, 0.2, -0.8, -0.9, -0.2, 0.6, 1.1]}
    >>> smooth(lb.fit("y ~ s(x)", data)).get_ylabel()
    's(x)'
    """
    state = state_of(model)
    smooths = [term for term in state.design.smooths if not isinstance(term, Surface)]
    if not smooths:
        raise InputError(
            "The formula has no smooth of one column, such as s(x). For te(), use plot.surface."
        )
    by_name = {n: s for s in smooths[::-1] for n in (s.node.name, s.node.children[0].name)}
    term = smooths[0] if x is None else by_name[resolve_name(x, by_name, " among the smooths")]
    argument, grid = term.node.children[0], term.grid(_STEPS)
    dated = argument.op == "column" and state.design.kinds[argument.name] == "date"
    at, ax = rows.on_axis(state.design, argument.name, grid) if dated else grid, axes(ax)
    slope, by = isinstance(term, VaryingSlope), term.by if isinstance(term, Smooth) else None
    levels, predictor = by.levels if by else (None,), linear(state.fit).predictors()[0]
    for number, name in enumerate(levels[:_MOST_CURVES]):
        columns = state.design.smooth_columns(term, grid, number)
        weights = predictor.padded(
            np.pad(columns if slope else columns - columns.mean(axis=0), ((0, 0), (1, 0)))
        )
        mean = weights @ predictor.mean
        band = predictor.spread(weights).interval(checks.interval_level(level), mean)
        text = None if name else f"{100 * level:g}% interval"
        ax.fill_between(at, *band, color=colour(number), alpha=0.2, linewidth=0, label=text)
        ax.plot(at, mean, linewidth=2, label=name and label(name, 22), **line_style(number))
    ax.axhline(0, color=GREY, linewidth=0.8, zorder=0)
    if dated:
        date_axis(ax)
    link = state.method.response_family.link
    scale = "" if link.linear else f" ({link.scale} scale)"
    title = f"{_MOST_CURVES} of {len(levels):,} levels" if len(levels) > _MOST_CURVES else ""
    side = f"Slope of {label(term.node.children[1].name)}" if slope else label(term.node.name)
    return finish(ax, label(argument.name, 50), side + scale, title)


def groups(
    model: Fitted,
    group: str | None = None,
    term: str | None = None,
    *,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """Each level's effect with its interval, in order. By default, the first group's first term.

    With known errors it is a forest plot, which has each study's own estimate too.

    Examples
    --------
    >>> import linbayes as lb
    >>> data = {"g": list("aabbcc"), "y": [5.1, 5.4, 1.2, 0.9, 3.3, 2.8]}
    >>> [text.get_text() for text in groups(lb.fit("y ~ (1 | g)", data)).get_yticklabels()]
    ['b', 'c', 'a']
    """
    state = state_of(model)
    table = as_frame(grouped(state.fit, state.layout).group_effects(state.layout, level))
    for column, wanted in (("group", group), ("term", term)):
        known = dict.fromkeys(table[column])
        name = (
            table[column][0] if wanted is None else resolve_name(wanted, known, f" as a {column}")
        )
        table = table.filter(table[column] == name)
    if state.fit.known_errors and table["term"][0] == INTERCEPT and table.height <= _MOST_STUDIES:
        return forest(state, table["group"][0], level, ax)
    count, table = table.height, table.sort("estimate")
    places = np.unique(np.linspace(0, count - 1, _MOST_DRAWN).round()).astype(int)
    table, named, ax = table[places], count <= _MOST_NAMED, axes(ax)
    ax.hlines(
        places + 1,
        table["lower"],
        table["upper"],
        color=BLUE,
        linewidth=2 if named else 0.6,
        alpha=0.6,
    )
    ax.plot(table["estimate"], places + 1, "o", color=BLUE, markersize=5 if named else 2)
    ax.axvline(0, color=GREY, linewidth=0.8, zorder=0)
    # Of many levels, the first, the last and some between are named.
    ticked = np.unique(
        np.linspace(0, len(places) - 1, min(len(places), _MOST_NAMED if named else 15)).round()
    ).astype(int)
    ax.set_yticks(places[ticked] + 1, [label(name, 22) for name in table["level"].gather(ticked)])
    if len(ticked) > 15:
        ax.tick_params(axis="y", labelsize="x-small")
    grouping = label(table["group"][0])
    return finish(
        ax,
        f"Effect on {label(table['term'][0], 20)}, {100 * level:g}% interval",
        grouping if named else f"{grouping}, by rank: {len(ticked)} of {count:,} named",
        f"{len(places)} of {count:,} levels" if len(places) < count else "",
    )


def basis(model: Any, x: Any = None, *, ax: Axes | None = None) -> Axes:
    """The functions of a model's first basis term, or of a fitted transformer's first column.

    `x` gives the range to draw. By default it is that of the training data, or of the centres.

    Examples
    --------
    >>> import linbayes as lb
    >>> len(basis(lb.GaussianBasis(5).fit([[0], [10]])).lines)
    5
    """
    if isinstance(model, Fitted):
        terms = state_of(model).design.factors.values()
        term = next((term for term in terms if isinstance(term, Basis)), None)
        if term is None:
            raise InputError("The formula has no poly(), gauss() or sigmoid() term.")
        grid = _span([term.extent.low, term.extent.high] if x is None else x)
        values, name = term.functions(grid), term.node.children[0].name
    elif hasattr(model, "_expand") and hasattr(model, "n_features_in_"):
        default = [-1.0, 1.0]
        if hasattr(model, "centres_"):
            default = [
                model.centres_[0].min() - model.width_[0],
                model.centres_[0].max() + model.width_[0],
            ]
        grid, name = (
            _span(default if x is None else x),
            getattr(model, "feature_names_in_", ["x"])[0],
        )
        values = model._expand(grid, 0)
    else:
        raise InputError(
            "This plot needs a model with a basis term, or a fitted basis transformer."
        )
    ax = axes(ax)
    for at, column in enumerate(dense(values).T):
        ax.plot(grid, column, **line_style(at))
    return finish(ax, label(name, 50), "Basis function")


def _span(values: Any) -> Any:
    found = np.asarray(values, dtype=np.float64)
    return np.linspace(found.min(), found.max(), _STEPS)
