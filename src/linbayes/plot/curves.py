"""The fit along one column."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from linbayes.core.common.labels import label_of
from linbayes.core.fits.fit import Columns
from linbayes.core.linalg.arrays import Vector
from linbayes.core.summaries.blocks import Block
from linbayes.errors import InputError
from linbayes.model.model import Model, state_of
from linbayes.model.questions.settings import Lever
from linbayes.model.state import State
from linbayes.plot import rows
from linbayes.plot.style import (
    COLOURS,
    ORANGE,
    axes,
    colour,
    date_axis,
    dots,
    finish,
    label,
    line_style,
    marker,
)
from linbayes.sources.frames import Data

_STEPS, _MOST_LEVELS = 300, 25


def curve(
    model: Model,
    data: Data,
    x: str | None = None,
    *,
    by: str | None = None,
    level: float = 0.95,
    draws: int = 12,
    response: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The fit along one column, with its bands, posterior draws and the data.

    Other predictors are held at their median or commonest value, and the data is adjusted to
    match. For a classifier, the curves are the class probabilities. `by` gives a curve for each
    level of another predictor, or for a low, a middle and a high value of a number.

    Examples
    --------
    >>> import linbayes as lb
    >>> data = {"x": [1, 2, 3, 4, 5, 6], "y": [1.2, 3.9, 9.3, 15.8, 25.1, 36.2]}
    >>> curve(lb.fit("y ~ poly(x, 2)", data), data).get_xlabel()
    'x'
    """
    state = state_of(model)
    design, sample = state.design, rows.thinned(state, data)
    name, ax = _axis(state, sample, x), axes(ax)
    discrete = Lever.of(state, name).is_category
    if discrete:
        grid = _values(state, sample, name, _MOST_LEVELS)
        at, seen = np.arange(len(grid)), _nearest(sample[name], grid, exact=True)
        seen = seen + np.random.default_rng(0).uniform(-0.3, 0.3, len(seen))
        ax.set_xticks(at, _named(state, name, grid), rotation=90 * (len(grid) > 6))
    else:
        grid = np.linspace(sample[name].min(), sample[name].max(), _STEPS)
        at, seen = rows.on_axis(design, name, grid), rows.on_axis(design, name, sample[name])
        if design.kinds[name] == "date":
            date_axis(ax)
    varied, series = {name: sample[name]}, {"Fit": {name: grid}}
    members = np.zeros(len(seen))
    if by is not None:
        lever = Lever.of(state, by)
        if lever.name == name or len(design.classes) > 2:
            raise InputError("by needs another column than the axis, and at most two classes.")
        values = _values(state, sample, lever.name, len(COLOURS))
        members = _nearest(sample[lever.name], values, exact=lever.is_category)
        varied[lever.name] = values[np.nan_to_num(members).astype(int)]
        series = {
            f"{label(lever.name, 14)} = {text}": {
                name: grid,
                lever.name: np.repeat(values[[i]], len(grid)),
            }
            for i, text in enumerate(_named(state, lever.name, values))
        }
    which, note = (
        0 if design.classes else rows.response_place(state, response),
        rows.held_note(design, varied),
    )
    heights = _heights(state, sample, varied, which)
    for number, (text, columns) in enumerate(series.items()):
        along, alone = rows.design_at(design, sample, columns), by is None
        if heights is not None:
            own = (members == number) & ~np.isnan(seen.astype(float))
            caption = "Data, adjusted" if note and not design.classes else "Data"
            dots(ax, seen[own], heights[own], *((caption,) if alone else (None, colour(number))))
        curves = _curves(state, along, which, level, text)
        for place, (caption, mean, bands) in enumerate(curves):
            count, rank = len(series) * len(curves), number + place
            places = at + 0.6 * ((rank + 0.5) / count - 0.5) if discrete else at
            _draw(ax, places, rank, caption, mean, bands[: 2 if alone else 1], count == 1, discrete)
        if alone and not discrete:
            _draws(ax, at, state.fit.curves(along, which, draws, np.random.default_rng(0)))
    side = rows.response_label(state, which)
    if design.classes:
        ax.set_ylim(-0.04, 1.04)
        side = "Probability" + f" of {label(design.classes[1], 20)}" * (len(design.classes) == 2)
    return finish(ax, label(name, 50), side, note)


def _axis(state: State, sample: Columns, x: str | None) -> str:
    """By default a number, if there is one."""
    levers = [Lever.of(state, name) for name in ([x] if x else sorted(state.design.moving))]
    categories = [lever.name for lever in levers if lever.is_category]
    if categories and (x or not rows.continuous_columns(state, sample)):
        return categories[0]
    return rows.choose_axes(state, sample, [x])[0]


def _values(state: State, sample: Columns, name: str, most: int) -> Any:
    """A category's commonest levels in its own order, or three values of a number."""
    lever, values = Lever.of(state, name), sample[name]
    distinct, counts = np.unique(values, return_counts=True)
    if not lever.is_category and len(distinct) > 3:
        return np.unique(np.quantile(values, [0.1, 0.5, 0.9], method="nearest"))
    distinct = distinct[np.sort(np.argsort(-counts, kind="stable")[:most])]
    places = {level: at for at, level in enumerate(lever.levels)}
    return distinct[
        np.argsort([places.get(label_of(v), len(places)) for v in distinct], kind="stable")
    ]


def _named(state: State, name: str, values: Any) -> list[str]:
    kind = state.design.kinds[name]
    if kind == "date":
        return [str(day)[:10] for day in rows.on_axis(state.design, name, values)]
    texts = (
        v if isinstance(v, str) else bool(v) if kind == "boolean" else f"{v:.4g}" for v in values
    )
    return [label(text, 16) for text in texts]


def _nearest(values: Any, choices: Any, *, exact: bool) -> Vector:
    """Each value's place among the choices, or NaN."""
    if not exact:
        return np.abs(values[:, None] - choices).argmin(axis=1).astype(float)
    same = values[:, None] == choices
    return np.where(same.any(axis=1), same.argmax(axis=1), np.nan)


def _heights(state: State, sample: Columns, varied: Columns, which: int) -> Vector | None:
    """Of the data, as it would be with the other predictors held."""
    design, fit, chunk = state.design, state.fit, rows.as_chunk(sample)
    if design.classes:
        return design.observed_share(chunk) if len(design.classes) == 2 else None
    held = fit.predict(rows.design_at(design, sample, varied))
    y, fitted = design.response(chunk), fit.predict(design.encode(chunk))
    return (y * held / fitted if state.method.response_family.log_link else y + held - fitted)[
        :, which
    ]


def _curves(state: State, along: Block, which: int, level: float, name: str) -> list[Any]:
    """Each has its name, its heights and its bands, narrowest first."""
    fit, classes, percent = state.fit, state.design.classes, f"{100 * level:g}%"
    if not classes:
        law = fit.laws(along)[which]
        bands = [
            (f"{percent} for the mean", law.mean_interval),
            (f"{percent} for a new row", law.interval),
        ]
        return [
            (name, law.mean, [(text, ends(level)) for text, ends in bands if not fit.no_intervals])
        ]
    proba, found = np.exp(fit.log_proba(along)), []
    with suppress(InputError):
        found = [fit.proba_interval(along, level)]
    names = {1: name} if len(classes) == 2 else {at: label(c, 24) for at, c in enumerate(classes)}
    return [
        (text, proba[:, at], [(f"{percent} interval", ends[:, at].T) for ends in found])
        for at, text in names.items()
    ]


def _draw(
    ax: Axes,
    at: Any,
    rank: int,
    name: str,
    mean: Vector,
    bands: list[Any],
    alone: bool,
    discrete: bool,
) -> None:
    style = (
        {"color": colour(rank), "marker": marker(rank), "linestyle": ""}
        if discrete
        else line_style(rank)
    )
    ax.plot(at, mean, linewidth=2, label=name, zorder=5, **style)
    for (text, ends), alpha, width in zip(bands, (0.25, 0.12), (4, 12), strict=False):
        shared: Any = {"color": colour(rank), "label": text if alone else None}
        if discrete:
            ax.vlines(at, *ends, linewidth=width, alpha=3 * alpha - 0.15, zorder=4, **shared)
        else:
            ax.fill_between(at, *ends, alpha=alpha, linewidth=0, **shared)


def _draws(ax: Axes, at: Any, curves: Any) -> None:
    for number, values in enumerate(curves.T):
        text = None if number else "Posterior draws"
        ax.plot(at, values, color=ORANGE, linewidth=0.6, alpha=0.8, label=text)
