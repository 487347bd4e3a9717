"""The fit along one column, with its bands, posterior draws and the data."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from linbayes.common import checks
from linbayes.common.arrays import Matrix, Vector
from linbayes.display.figure_text import label
from linbayes.errors import InputError
from linbayes.formula.curves.design import CurveDesign
from linbayes.formula.design import Design
from linbayes.formula.terms.series import Times
from linbayes.io.interop import Data
from linbayes.model.diagnostics.roles import is_named_as_time
from linbayes.model.predicting.request import Request
from linbayes.model.questions.settings import FocalVariable
from linbayes.model.state import State
from linbayes.model.views.adjusted import adjusted_responses, dots_name
from linbayes.model.views.axis import (
    STEPS,
    Axis,
    chosen_values,
    grid_along,
    index_among,
    on_axis,
    outcome_index,
    response_label,
    sample_along,
    value_names,
)
from linbayes.model.views.bands import (
    Curve,
    population_curves,
    posterior_curves,
    predicted_curves,
    upper_ratings_curve,
)
from linbayes.model.views.doses import Mark, mark_of
from linbayes.model.views.following import Following
from linbayes.model.views.sample import MOST_CURVES, Sample, Values, as_chunk
from linbayes.model.views.typical import TypicalRows

_MOST_SERIES = 4
_FORECAST_STEPS = 40


@dataclass(frozen=True, kw_only=True)
class CurveOptions:
    """The arguments of `plot.curve`, which describes them."""

    by: str | None
    level: float
    draws: int
    response: str | None
    groups: str
    units: str | None
    ahead: float | None


@dataclass(frozen=True)
class Dots:
    """Rows of the data. They have no name where they take the colour of their curve."""

    positions: Values
    heights: Vector
    name: str | None


@dataclass(frozen=True)
class Layer:
    """What is drawn for one value of `by`, or for the whole fit."""

    dots: Dots | None
    positions: Values
    curves: list[Curve]
    draw_positions: Values
    draws: Matrix  # (draw_positions, draws)
    mark: Mark | None = None


@dataclass(frozen=True, kw_only=True)
class FitAlong:
    """The picture of a fit along one column."""

    axis: Axis
    layers: list[Layer]
    height_name: str
    of_probabilities: bool
    names_bands: bool  # only a lone curve's bands are in the legend
    note: str
    forecast_from: np.datetime64 | float | None = None


def fit_along(state: State, data: Data, x: str | None, options: CurveOptions) -> FitAlong:
    """Return the fit along the column `x`, with a forecast if that is the time of a series."""
    request = Request.checked(state, units=options.units)
    checks.choice("groups", options.groups, ("population", "known"))
    sample, x = sample_along(state, data, x)
    if (term := _series_along(state, x)) is not None:
        request.require_mean([])
        return _along_time(request, sample, term, options)
    if options.ahead is not None:
        raise InputError("ahead is for a plot along the time of a series term.")
    return _along_column(request, sample, x, options)


@dataclass(frozen=True)
class _Split:
    """The layers that `by` makes."""

    names: list[str]
    settings: list[Sample]  # for each layer, the value of `by` as an array of one
    layer_of_row: Vector  # NaN for a row whose level is not drawn
    row_settings: Sample  # for each row, the value of `by` in its layer


def _split_by(state: State, sample: Sample, by: str | None, axis_name: str) -> _Split:
    """Split the rows into layers by a column. A number's rows go to the nearest chosen value."""
    if by is None:
        return _Split(["Fit"], [{}], np.zeros(len(sample[axis_name])), {})
    variable = FocalVariable.of(state, by)
    name = variable.name
    if name == axis_name or (len(state.design.classes) > 2 and not state.has_ratings):
        raise InputError("by needs another column than the axis, and two classes or ordered ones.")
    values = chosen_values(state, sample, name, MOST_CURVES)
    if variable.is_category:
        layer_of_row = index_among(sample[name], values)
    else:
        layer_of_row = np.abs(sample[name][:, None] - values).argmin(axis=1).astype(float)
    return _Split(
        [f"{label(name, 14)} = {text}" for text in value_names(state.design, name, values)],
        [{name: values[[index]]} for index in range(len(values))],
        layer_of_row,
        {name: values[np.nan_to_num(layer_of_row).astype(int)]},
    )


def _population_differs(request: Request) -> bool:
    """Say whether a picture of the population of groups differs from that of an average group."""
    state = request.state
    family = state.method.response_family
    if family.of_times:
        return False
    # Under a curved link, the population's mean is not that of an average group.
    if request.shift is not None or state.design.classes or not family.link.linear:
        return True
    if isinstance(state.design, CurveDesign):
        return True
    # A series, or a level for each row or two, takes up scatter that the dots must keep.
    return any(
        group.is_series or 3 * group.grouping.n_levels > state.fit.n_rows
        for group in state.design.groups
        if group.is_scatter
    )


def _along_column(
    request: Request, sample: Sample, x: str | None, options: CurveOptions
) -> FitAlong:
    """Return the fit along one predictor, with the others typical and the data adjusted."""
    state, design = request.state, request.state.design
    typical = TypicalRows(design, sample)
    grid = grid_along(state, sample, x)
    name = grid.axis.name
    is_split = options.by is not None
    split = _split_by(state, sample, options.by, name)
    along, positions = {name: grid.values}, grid.positions
    if _is_time(design, grid.axis) and (following := _following(design, sample, name, split)).jumps:
        along = following.at(typical, np.unique(sample[name]))
        positions = on_axis(design, name, along[name])
    varied = {column: sample[column] for column in along} | split.row_settings
    request.require_mean(varied)
    outcome = 0 if design.classes else outcome_index(state, options.response)
    population = (
        options.groups == "population"
        and _population_differs(request)
        and any(typical.averaged_groupings(varied))
    )
    note = typical.note(varied, population=population)
    if population:  # the rows then keep their groups' effects
        groups = {column: sample[column] for column in design.dispensable & sample.keys()}
        typical_rows = typical.in_typical_group(groups | varied)
    else:
        typical_rows = typical.in_average_group(varied)
    heights = adjusted_responses(request, as_chunk(sample), typical_rows, outcome)
    adjusted = bool(note) and heights is not None and not design.classes
    middle_rating = request.middle_rating if is_split else None
    n_draws = options.draws if positions is grid.positions and not grid.axis.levels else 0
    n_draws = 0 if is_split else n_draws

    def curves_and_draws(text: str, along: Sample) -> tuple[list[Curve], Matrix]:
        level = options.level
        if middle_rating is not None:
            curve = upper_ratings_curve(request, typical, along, level, text, population=population)
            return [curve], np.zeros((len(positions), 0))
        if population:
            return population_curves(request, typical, along, level, text, n_draws)
        rows = typical.in_average_group(along)
        curves = predicted_curves(request, rows, outcome, level, text)
        return curves, posterior_curves(request, rows, outcome, n_draws)

    layers = []
    for index, (text, setting) in enumerate(zip(split.names, split.settings, strict=True)):
        dots = None
        if heights is not None:
            shown = (split.layer_of_row == index) & ~np.isnan(grid.row_positions.astype(float))
            caption = None if is_split else dots_name(adjusted=adjusted)
            dots = Dots(grid.row_positions[shown], heights[shown], caption)
        repeated = {column: np.repeat(value, len(positions)) for column, value in setting.items()}
        curves, draws = curves_and_draws(text, along | repeated)
        if is_split:
            curves = [curve.with_one_band() for curve in curves]
        mark = None
        if isinstance(design, CurveDesign):
            rows, drawn = typical.in_average_group(along | repeated), curves[0].heights
            mark = mark_of(state, name, rows, options.level, positions, drawn)
        layers.append(Layer(dots, positions, curves, positions, draws, mark))
    if is_split and adjusted:
        note += ". Dots are data, adjusted to match"
    return FitAlong(
        axis=grid.axis,
        layers=layers,
        height_name=_height_name(request, outcome, middle_rating),
        of_probabilities=bool(design.classes),
        names_bands=len(layers) == len(layers[0].curves) == 1,
        note=note,
    )


def _is_time(design: Design, axis: Axis) -> bool:
    is_number = axis.name in design.predictors and not axis.levels
    return is_number and (axis.is_date or is_named_as_time(axis.name))


def _following(design: Design, sample: Sample, time: str, split: _Split) -> Following:
    """Return what follows the time, other than the column that splits the picture."""
    unsplit = {name: values for name, values in sample.items() if name not in split.row_settings}
    return Following.of(design, unsplit, time)


def _series_along(state: State, x: str | None) -> Times | None:
    """Return the series term whose time is the axis. That is the default, where there is one."""
    terms = [
        term
        for term in state.design.factors.values()
        if isinstance(term, Times) and term.node.children[0].is_column
    ]
    if terms and x is not None:
        name = FocalVariable.of(state, x).name if x else x
        terms = [term for term in terms if term.node.children[0].name == name]
    return max(terms, key=lambda term: len(term.node.children), default=None)


def _along_time(request: Request, sample: Sample, term: Times, options: CurveOptions) -> FitAlong:
    """Return the longest series, or several with `by`, each carried on into a forecast."""
    state, design = request.state, request.state.design
    name, *series_columns = term.node.columns()
    is_split = options.by is not None
    if options.by is not None and (
        FocalVariable.of(state, options.by).name not in series_columns or len(design.classes) > 2
    ):
        raise InputError(
            f"Along {name}, by takes the column of its series, and at most two classes."
        )
    series_of_row = term.points(as_chunk(sample))[0].real.astype(np.intp)
    longest = np.argsort(-np.bincount(series_of_row), kind="stable")
    longest = longest[: _MOST_SERIES if is_split else 1]
    outcome = 0 if design.classes else outcome_index(state, options.response)
    end = sample[name].max()
    if options.ahead is None:
        horizon = end + (np.ptp(sample[name]) / 5 if term.timeline.end is None else 0.0)
    else:
        horizon = end + checks.number("ahead", options.ahead)
    following = Following.of(design, sample, name)
    varied = [name, *following.rules]
    adjusted = bool(design.moving - set(varied)) and not design.classes
    n_draws = 0 if is_split else options.draws // 3

    layers = []
    for series in np.sort(longest[np.isin(longest, series_of_row)]):
        rows = {column: values[series_of_row == series] for column, values in sample.items()}
        typical = TypicalRows(design, rows)
        seen = rows[name]
        future = np.linspace(seen.max(), horizon, _FORECAST_STEPS)
        between = np.linspace(seen.min(), end, STEPS)
        if following.jumps:
            future, between = following.steps(seen, horizon), seen
        whole = following.at(typical, np.unique(np.concatenate([seen, between, future])))
        ahead = following.at(typical, future)
        typical_rows = typical.in_typical_group({column: rows[column] for column in varied})
        dots = None
        if (
            heights := adjusted_responses(request, as_chunk(rows), typical_rows, outcome)
        ) is not None:
            caption = None if is_split else dots_name(adjusted=adjusted)
            dots = Dots(on_axis(design, name, seen), heights, caption)
        text = label(term.levels[min(series, len(term.levels) - 1)], 22) if is_split else "Fit"
        along = typical.in_typical_group(whole)
        curves = predicted_curves(request, along, outcome, options.level, text)
        if is_split:
            curves = [curve.with_one_band() for curve in curves]
        draws = posterior_curves(request, typical.in_typical_group(ahead), outcome, n_draws)
        positions, drawn_at = (on_axis(design, name, part[name]) for part in (whole, ahead))
        layers.append(Layer(dots, positions, curves, drawn_at, draws))

    notes = []
    if term.series and not is_split:
        notes.append(f"{label(term.series.node.name)} = {label(term.levels[longest[0]], 22)}")
    if is_split and adjusted:
        notes.append(
            "Each series at its own median or commonest values. Dots are adjusted to match"
        )
    elif held_values := typical.held_values(varied):
        notes.append(held_values)
    return FitAlong(
        axis=Axis(name, is_date=design.kinds[name] == "date"),
        layers=layers,
        height_name=_height_name(request, outcome),
        of_probabilities=bool(design.classes),
        names_bands=not is_split and len(layers[0].curves) == 1,
        note=", ".join(notes),
        forecast_from=on_axis(design, name, np.array([end]))[0] if horizon > end else None,
    )


def _height_name(request: Request, outcome: int, lowest_rating: int | None = None) -> str:
    classes = request.state.design.classes
    if not classes:
        return response_label(request, outcome)
    if lowest_rating is not None:
        return f"Probability of {label(classes[lowest_rating], 20)} or above"
    return f"Probability of {label(classes[1], 20)}" if len(classes) == 2 else "Probability"
