"""The fit along one column."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from linbayes.core.common import checks
from linbayes.core.common.columns import Chunk
from linbayes.core.fits.fit import Columns, linear, of_classes, of_numbers, with_proba_intervals
from linbayes.core.inference.averages import Part
from linbayes.core.inference.quantities import Quantity
from linbayes.core.inference.stacked_means import mean_response
from linbayes.core.linalg.arrays import Matrix, Vector, or_one
from linbayes.core.predictive.exponential import ExponentialLaw
from linbayes.core.summaries.blocks import Block
from linbayes.errors import InputError
from linbayes.formula.terms.series import Times
from linbayes.model.fitted import Fitted, state_of
from linbayes.model.predicting.request import Request
from linbayes.model.questions.settings import Lever
from linbayes.model.state import State
from linbayes.plot import rows
from linbayes.plot.axis import STEPS, Axis, chosen_values, nearest, sample_along, value_names
from linbayes.plot.style import (
    BLUE,
    COLOURS,
    GREY,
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

_MOST_SERIES = 4
_ADJUSTED = "Data, adjusted"


def curve(
    model: Fitted,
    data: Data,
    x: str | None = None,
    *,
    by: str | None = None,
    level: float = 0.95,
    draws: int = 12,
    response: str | None = None,
    groups: str = "population",
    units: str | None = None,
    ahead: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The fit along one column, with its bands, posterior draws and the data.

    Other predictors are held at their median or commonest value, and the data is adjusted to
    match. For a classifier, the curves are the class probabilities. `by` gives a curve for each
    level of another predictor, or for a low, a middle and a high value of a number; for ratings,
    each is then the chance of the middle rating or a higher one. `groups` and `units` are as in
    `Model.means`, except that "known" draws an average group. A model with no predictors, such as
    ``y ~ 1``, is drawn along any numeric column, or the row number.

    Along the time of a series term, it draws the longest series, or several with `by`, and a
    forecast for `ahead` units of time: by default a fifth of the time seen.

    Examples
    --------
    >>> import linbayes as lb
    >>> data = {"x": [1, 2, 3, 4, 5, 6], "y": [1.2, 3.9, 9.3, 15.8, 25.1, 36.2]}
    >>> curve(lb.fit("y ~ poly(x, 2)", data), data).get_xlabel()
    'x'
    """
    state = state_of(model)
    request = Request.checked(state, units=units)
    checks.choice("groups", groups, ("population", "known"))
    design, (sample, x) = state.design, sample_along(state, data, x)
    if (time := _time_of_series(state, x)) is not None:
        request.require_mean([])
        return _along_series(request, sample, time, by, ahead, (level, draws, response), axes(ax))
    if ahead is not None:
        raise InputError("ahead is for a plot along the time of a series term.")
    ax = axes(ax)
    axis = Axis.laid(state, sample, x, ax)
    name, grid, at, seen, discrete = axis.name, axis.grid, axis.at, axis.seen, axis.discrete
    varied, series = {name: sample[name]}, {"Fit": {name: grid}}
    members = np.zeros(len(seen))
    if by is not None:
        lever = Lever.of(state, by)
        if lever.name == name or (len(design.classes) > 2 and not state.has_ratings):
            raise InputError(
                "by needs another column than the axis, and two classes or ordered ones."
            )
        values = chosen_values(state, sample, lever.name, len(COLOURS))
        members = nearest(sample[lever.name], values, exact=lever.is_category)
        varied[lever.name] = values[np.nan_to_num(members).astype(int)]
        series = {
            f"{label(lever.name, 14)} = {text}": {
                name: grid,
                lever.name: np.repeat(values[[i]], len(grid)),
            }
            for i, text in enumerate(value_names(state, lever.name, values))
        }
    request.require_mean(varied)
    which = 0 if design.classes else rows.response_place(state, response)
    # Under a curved link, the population's mean is not that of an average group.
    curved = (
        request.shift is not None
        or bool(design.classes)
        or not state.method.response_family.link.linear
    )
    # A series, or a level for each row or two, takes up scatter that the dots must keep.
    absorbs = any(g.is_path or 3 * g.grouping.n_levels > state.fit.n_rows for g in design.groups)
    averaged = any(not set(g.levels.node.columns()) <= varied.keys() for g in design.groups)
    of_times = state.method.response_family.of_times
    population = groups == "population" and (curved or absorbs) and averaged and not of_times
    note = rows.held_note(
        design, sample, varied, groups="All groups" if population else "An average group"
    )
    heights = _heights(request, sample, varied, which, population)
    upper = request.middle_rating if by is not None else None
    for number, (text, columns) in enumerate(series.items()):
        alone = by is None
        if heights is not None:
            own = (members == number) & ~np.isnan(seen.astype(float))
            caption = _ADJUSTED if note and not design.classes else "Data"
            dots(ax, seen[own], heights[own], *((caption,) if alone else (None, colour(number))))
        n_draws = draws if alone and not discrete else 0
        if upper is not None:
            curves = [(text, *_of_upper_ratings(request, sample, columns, level, population))]
            drawn = np.zeros((len(at), 0))
        elif population:
            curves, drawn = _of_population(request, sample, columns, level, text, n_draws)
        else:
            along = rows.design_at(design, sample, columns)
            curves = _curves(request, along, which, level, text)
            drawn = _drawn_means(request, along, which, n_draws)
        for place, (caption, mean, bands) in enumerate(curves):
            count, rank = len(series) * len(curves), number + place
            places = at + 0.6 * ((rank + 0.5) / count - 0.5) if discrete else at
            _draw(ax, places, rank, caption, mean, bands[: 2 if alone else 1], count == 1, discrete)
        _draws(ax, at, drawn)
    if by is not None and note and heights is not None and not design.classes:
        note += ". Dots are data, adjusted to match"
    side = _side(request, which, ax)
    if upper is not None:
        side = f"Probability of {label(design.classes[upper], 20)} or above"
    return finish(ax, label(name, 50), side, note)


def errors(
    model: Fitted,
    data: Data,
    x: str | None = None,
    *,
    response: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw each row's error as a segment from the fitted curve to the row.

    Least squares makes the sum of their squared lengths as small as it can be. Other predictors
    are held, and the data is adjusted to match, as in `curve`.

    Examples
    --------
    >>> import linbayes as lb
    >>> data = {"x": [0, 1, 2], "y": [0.5, 3.5, 0.5]}
    >>> errors(lb.fit("y ~ x", data, "ols"), data).get_legend().get_texts()[-1].get_text()
    'Errors (root mean square 1.41)'
    """
    state = state_of(model)
    request, design = Request.checked(state), state.design
    if design.classes or design.censored:
        raise InputError("This plot is for a response of numbers that are not censored.")
    sample, x = sample_along(state, data, x)
    ax, which = axes(ax), rows.response_place(state, response)
    axis = Axis.laid(state, sample, x, ax)
    varied = {axis.name: sample[axis.name]}

    def mean_at(columns: Columns) -> Vector:
        laws = of_numbers(state.fit).laws(rows.design_at(design, sample, columns))
        return request.in_units(laws)[which].mean

    heights, fitted = _heights(request, sample, varied, which, False), mean_at(varied)
    assert heights is not None
    note = rows.held_note(design, sample, varied)
    if axis.discrete:
        ends = axis.at - 0.4, axis.at + 0.4
        ax.hlines(mean_at({axis.name: axis.grid}), *ends, color=BLUE, linewidth=2, label="Fit")
    else:
        ax.plot(axis.at, mean_at({axis.name: axis.grid}), color=BLUE, linewidth=2, label="Fit")
    dots(ax, axis.seen, heights, _ADJUSTED if note else "Data")
    size = np.sqrt(np.average((heights - fitted) ** 2, weights=sample.get(state.weights or "")))
    text, width = f"Errors (root mean square {size:.3g})", 1.2 if len(heights) < 200 else 0.4
    ax.vlines(axis.seen, fitted, heights, color=ORANGE, linewidth=width, label=text, zorder=1)
    return finish(ax, label(axis.name, 50), rows.response_label(request, which), note)


def _time_of_series(state: State, x: str | None) -> Times | None:
    """The series term whose time is the axis. That is the default, where there is one."""
    terms = [term for term in state.design.factors.values() if isinstance(term, Times)]
    plain = [term for term in terms if term.node.children[0].op == "column"]
    if not plain:
        return None
    name = x and Lever.of(state, x).name
    chosen = [term for term in plain if name in (None, term.node.children[0].name)]
    return max(chosen, key=lambda term: len(term.node.children), default=None)


def _along_series(
    request: Request,
    sample: Columns,
    term: Times,
    by: str | None,
    ahead: float | None,
    shown: tuple[float, int, str | None],
    ax: Axes,
) -> Axes:
    state, design, (level, draws, response) = request.state, request.state.design, shown
    name, *labels = term.node.columns()
    if by is not None and (Lever.of(state, by).name not in labels or len(design.classes) > 2):
        raise InputError(
            f"Along {name}, by takes the column of its series, and at most two classes."
        )
    numbers = term.points(rows.as_chunk(sample))[0].real.astype(np.intp)
    longest = np.argsort(-np.bincount(numbers), kind="stable")[: _MOST_SERIES if by else 1]
    which, end = 0 if design.classes else rows.response_place(state, response), sample[name].max()
    ahead = np.ptp(sample[name]) / 5 if ahead is None else checks.number("ahead", ahead)
    for rank, number in enumerate(np.sort(longest[np.isin(longest, numbers)])):
        own = {column: values[numbers == number] for column, values in sample.items()}
        later = np.linspace(own[name].max(), end + ahead, 40)
        grid = np.unique(
            np.concatenate([own[name], np.linspace(own[name].min(), end, STEPS), later])
        )

        def at(times: Vector, own: Columns = own) -> Block:
            return design.encode(rows.typical_rows(design, own, {name: times}))

        text = label(term.levels[min(number, len(term.levels) - 1)], 22) if by else "Fit"
        if (heights := _moved_to(request, rows.as_chunk(own), at(own[name]), which)) is not None:
            caption = _ADJUSTED if design.moving - {name} and not design.classes else "Data"
            dots(
                ax,
                rows.on_axis(design, name, own[name]),
                heights,
                *((None, colour(rank)) if by else (caption,)),
            )
        places, curves = (
            rows.on_axis(design, name, grid),
            _curves(request, at(grid), which, level, text),
        )
        for place, (caption, mean, bands) in enumerate(curves):
            alone = by is None and len(curves) == 1
            _draw(ax, places, rank + place, caption, mean, bands[: 2 if alone else 1], alone, False)
        if by is None:
            _draws(
                ax,
                rows.on_axis(design, name, later),
                _drawn_means(request, at(later), which, draws // 3),
            )
    ax.axvline(
        rows.on_axis(design, name, np.array([end]))[0],
        color=GREY,
        linestyle=":",
        label="Forecast from here",
    )
    if design.kinds[name] == "date":
        date_axis(ax)
    notes = (
        [f"{label(term.series.node.name)} = {label(term.levels[longest[0]], 22)}"]
        if term.series and not by
        else []
    )
    notes += [held] if (held := rows.held_values(design, own, [name])) else []
    if by is not None and design.moving - {name} and not design.classes:
        notes = ["Each series at its own median or commonest values. Dots are adjusted to match"]
    return finish(ax, label(name, 50), _side(request, which, ax), ", ".join(notes))


def _side(request: Request, which: int, ax: Axes) -> str:
    if not (classes := request.state.design.classes):
        return rows.response_label(request, which)
    ax.set_ylim(-0.04, 1.04)
    return f"Probability of {label(classes[1], 20)}" if len(classes) == 2 else "Probability"


def _heights(
    request: Request, sample: Columns, varied: Columns, which: int, population: bool
) -> Vector | None:
    """Of the data, as it would be with the other predictors held.

    In a population the rows keep their groups' effects.
    """
    design = request.state.design
    held = rows.design_at(design, sample, varied)
    if population:
        labels = {name: sample[name] for name in design.dispensable & sample.keys()}
        held = design.encode(rows.typical_rows(design, sample, labels | varied))
    return _moved_to(request, rows.as_chunk(sample), held, which)


def _moved_to(request: Request, chunk: Chunk, held: Block, which: int) -> Vector | None:
    """The rows' responses, moved by what the model makes of the change to these columns."""
    state, design, fit = request.state, request.state.design, request.state.fit
    if design.classes:
        return design.observed_share(chunk) if len(design.classes) == 2 else None
    if design.censored:
        return None
    y, encoded = design.response(chunk), design.encode(chunk)
    family = state.method.response_family
    if family.link.linear and "noise" not in design.further:
        return request.as_response((y + fit.predict(held) - fit.predict(encoded))[:, which])
    # A ratio of means would blow up the rows that expect little, and leave every zero at zero.
    # So each row keeps its standardised residual.
    here, there = (of_numbers(fit).laws(block)[which] for block in (encoded, held))
    ratios = np.nan_to_num(there.std() / or_one(here.std()), nan=1.0, posinf=1.0)
    moved = there.mean + (y[:, which] - here.mean) * ratios
    return request.as_response(np.clip(moved, family.response.low, family.response.high))


def _means_by_row(
    request: Request, sample: Columns, columns: Columns, population: bool = True
) -> tuple[Any, list[Any]]:
    """Return the mean response as `means` takes it, and its totals for each made-up row."""
    state = request.state
    part = rows.part_at(state.design, sample, columns)
    (predictor,) = linear(state.fit).predictors()
    n_rows, predictor = len(part.rows), predictor.for_rows(part.rows)
    part = part if population else Part(part.rows, np.ones(n_rows))
    mean = mean_response(
        state.fit, predictor, lambda: 10 * n_rows, shift=request.shift, population=population
    )
    mean = request.smeared(mean)
    return mean, [mean.summed([part.take(np.array([row]))]) for row in range(n_rows)]


def _estimates_and_ends(mean: Any, by_row: list[Any], level: float) -> list[Vector]:
    tables = [Quantity.of(sums, mean, mean.link).table(mean.predictor, level) for sums in by_row]
    keys = "estimate", "lower", "upper"
    return [np.concatenate([table[key] for table in tables]) for key in keys]


def _of_upper_ratings(
    request: Request, sample: Columns, columns: Columns, level: float, population: bool
) -> tuple[Vector, list[Any]]:
    """Return the chance of the middle rating or a higher one, and its band."""
    mean, by_row = _means_by_row(request, sample, columns, population)
    by_row = [totals.added_from(request.middle_rating) for totals in by_row]
    estimate, lower, upper = _estimates_and_ends(mean, by_row, level)
    return estimate, [(f"{100 * level:g}% interval", (lower, upper))]


def _of_population(
    request: Request, sample: Columns, columns: Columns, level: float, name: str, n_draws: int
) -> tuple[list[Any], Matrix]:
    """One curve, whose every point is what `means` gives for that row, and draws of it."""
    state, design = request.state, request.state.design
    mean, each = _means_by_row(request, sample, columns)
    n_rows = len(each)
    estimate, lower, upper = _estimates_and_ends(mean, each, level)
    draws = [found[0, :n_draws] for found in map(mean.drawn, each) if found is not None]
    percent, drawn = f"{100 * level:g}%", np.array(draws) if draws else np.zeros((n_rows, 0))
    if len(design.classes) > 2:
        by_class = (own.reshape(n_rows, -1).T for own in (estimate, lower, upper))
        found = zip(design.classes, *by_class, strict=True)
        each_class = [(label(c, 24), p, [(f"{percent} interval", ends)]) for c, p, *ends in found]
        return each_class, drawn[:, :0]
    if design.classes:
        return [(name, estimate, [(f"{percent} interval", (lower, upper))])], drawn
    typical = rows.typical_rows(design, sample, columns)
    kept = {k: v for k, v in typical.columns.items() if k in columns or k not in design.dispensable}
    (law,) = request.in_units(
        of_numbers(state.fit).laws(design.encode(replace(typical, columns=kept)))
    )
    bands = [
        (f"{percent} for the mean", (lower, upper)),
        (f"{percent} for a new group's row", law.interval(level)),
    ]
    return [(name, estimate, bands)], drawn


def _drawn_means(request: Request, along: Block, which: int, n: int) -> Matrix:
    fit = request.state.fit
    if not n:
        return np.zeros((len(along), 0))
    found = fit.curves(along, which, n, np.random.default_rng(0))
    if request.shift is None:
        return found
    noise = ExponentialLaw(of_numbers(fit).laws(along)[0], 0, 1).noise[:, None]
    if (smearing := request.smearing) is None:
        return request.as_response(found + noise / 2)
    return request.as_response(found + smearing.noise.log_factor(np.sqrt(noise)))


def _curves(request: Request, along: Block, which: int, level: float, name: str) -> list[Any]:
    """Each has its name, its heights and its bands, narrowest first."""
    fit, classes, percent = request.state.fit, request.state.design.classes, f"{100 * level:g}%"
    if not classes:
        law = request.in_units(of_numbers(fit).laws(along))[which]
        typical = "median" if request.state.method.has_baseline else "mean"
        bands = [
            (f"{percent} for the {typical}", law.mean_interval),
            (f"{percent} for a new row", law.interval),
        ]
        if request.state.method.has_baseline:  # a new row's often ends past the last time
            bands.pop()
        return [
            (name, law.mean, [(text, ends(level)) for text, ends in bands if not fit.no_intervals])
        ]
    proba, found = np.exp(of_classes(fit).log_proba(along)), []
    with suppress(InputError):
        found = [with_proba_intervals(fit).proba_interval(along, level)]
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
