"""Finding the effects that a report tells of: a contrast for each column, and a curve's shape."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import polars as pl

from linbayes.common.arrays import Vector, or_one
from linbayes.common.columns import Categories, Chunk
from linbayes.common.labels import sorted_labels
from linbayes.core.fits.fit import Columns, linear
from linbayes.display.results import as_frame
from linbayes.errors import InputError
from linbayes.io.tables import Table
from linbayes.model.data.subsample import SampledTable
from linbayes.model.predicting.prediction import predicted_frames
from linbayes.model.predicting.request import Request
from linbayes.model.questions import effects
from linbayes.model.questions.averaging import counting
from linbayes.model.questions.coefficients import p_value_of_smooths
from linbayes.model.questions.effects import Question
from linbayes.model.questions.explain import Explanation
from linbayes.model.questions.hazard_ratios import hazard_ratios
from linbayes.model.questions.settings import FocalVariable
from linbayes.model.subjects.asking import first_spans_of
from linbayes.report.wording import has_interval

Row = dict[str, Any]
"""One row of the table of `effects`."""

_MOST_TRIED, _MOST_SHOWN, _MOST_LEVELS = 12, 5, 20
_MOST_HOLIDAYS = 3  # that are tried, of those with the largest coefficients
_AVERAGED_ROWS = 300
_CURVE_SHARES = np.linspace(0.025, 0.975, 21)  # the quantiles at which a curve is read
_CLEAR = 0.05  # the p-value under which a smooth is said to have a shape
_TURN_LEVEL = 0.995  # high, as the turns were picked from the same curve
_LEAST_TURN = 0.1  # of the curve's range
MOST_LEGS = 4
_PLACE = " place"  # no column of a table can have this name


@dataclass(frozen=True)
class Contrast:
    """The change in the mean as a column goes from one value to another."""

    start: Any  # both are numbers, or both are levels' labels, as the column is
    end: Any
    row: Row


@dataclass(frozen=True)
class Shape:
    """A curve over all but the rarest values of its column."""

    turns: Vector  # the two ends, and the peaks and troughs between them that the rows support
    legs: list[Contrast]  # from each turn to the next or, of many, between the lowest and highest
    halfway: float  # the value by which half of the change from end to end has come
    p_value: float | None  # of the smooth's own test

    @property
    def is_clear(self) -> bool:
        return self.p_value is None or self.p_value < _CLEAR

    @property
    def has_turns(self) -> bool:
        return self.is_clear and len(self.turns) > 2


@dataclass(frozen=True)
class Effect:
    """What the report says of one column."""

    variable: FocalVariable
    contrast: Contrast  # between usual values
    size: float  # by which it is ranked
    shape: Shape | None = None
    hazard_ratios: Sequence[Row] = ()  # one, or one for each of a few times
    n_pairs: int = 1  # of a category's levels, of which the contrast is the largest
    was_asked: bool = False  # and not picked from the rows, so that its p-value means what it says


def with_a_time(request: Request, table: SampledTable) -> Request:
    """Give survival a time to be told at: about the median time of an event, unless it has one."""
    design = request.state.design
    if request.times or not (design.censored and request.state.method.response_family.of_times):
        return request
    rows = table.rows.filter(
        design.nullable.complete(table.rows, design.formula.responses[0].columns())
    )
    bounds = design.bounds(rows)
    assert bounds is not None
    ends = bounds["high"][np.isfinite(bounds["high"]) & (bounds["high"] > 0)]
    if not len(ends):
        raise InputError(
            "These rows have no events, so give times at which to tell their survival."
        )
    if (last := request.state.fit.last_times) is None:
        last = np.array([np.inf])
    rounded_median = float(f"{np.median(ends):.2g}")
    return replace(request, times=(min(rounded_median, float(last[last > 0].min())),))


def _rounded(values: Vector) -> Vector:
    """Round to three figures of the values' spacing, and never so far that one nears zero."""
    scales = np.minimum(np.abs(values), np.ptp(values) or 1.0)
    digits = 2 - np.floor(np.log10(or_one(scales))).astype(int)
    return np.unique([round(v, int(n)) for v, n in zip(values.tolist(), digits, strict=True)])


@dataclass(frozen=True)
class _Distribution:
    """A column's values in order, each with the weight that it has in an average."""

    values: Vector
    weights: Vector

    @staticmethod
    def of(request: Request, table: SampledTable, name: str) -> _Distribution:
        counts, kinds = counting(request, table)
        rows = table.rows.filter(table.rows.complete([name, *kinds]))
        values, weights = np.asarray(rows.columns[name]), counts(rows)
        weights = np.ones(len(rows)) if weights is None else weights
        order = np.argsort(values)
        order = order[weights[order] > 0]
        return _Distribution(values[order], weights[order])

    def quantiles(self, shares: Sequence[float] | Vector) -> Vector:
        """Return the distinct ones, which are all values that the column has."""
        running = np.cumsum(self.weights)
        return np.unique(self.values[np.searchsorted(running, np.multiply(shares, running[-1]))])

    def usual_pair(self) -> Vector:
        """Return the quartiles or, if they are one value, that and the median of those beyond."""
        quartiles = self.quantiles([0.25, 0.75])
        if len(quartiles) > 1:
            return quartiles
        sides = self.values > quartiles[0], self.values < quartiles[0]
        beyond = max(sides, key=lambda side: self.weights[side].sum())
        if not beyond.any():
            raise InputError("The column has one value in these rows.")
        others = _Distribution(self.values[beyond], self.weights[beyond])
        return np.sort(np.append(quartiles, others.quantiles([0.5])))


def question_for(
    request: Request, variable: FocalVariable, values: Vector | Sequence[str], level: float
) -> Question:
    """Return the question of a column at some values, in the request's units and at its time."""
    return Question(
        variable.name,
        values,
        level=level,
        units=request.units,
        time=next(iter(request.times), None),
        at_least=request.middle_rating,
        holds_calendar=variable.kind == "date",
    )


@dataclass(frozen=True)
class _Asker:
    """The questions of one report, averaged over one table."""

    request: Request
    table: Table
    level: float
    outcome: Row | None = None  # the cause that is asked about, where there are several
    given: Mapping[str, object] | None = None

    def _question(self, variable: FocalVariable, values: Vector | Sequence[str]) -> Question:
        return replace(question_for(self.request, variable, values, self.level), given=self.given)

    def contrast(
        self, variable: FocalVariable, values: Vector | Sequence[str], like: Row | None = None
    ) -> Contrast:
        """Return the largest contrast with the first value, for the outcome that `like` is of."""
        question = self._question(variable, values)
        rows = _of_outcome(
            effects.effects(self.request.state, self.table, question), like or self.outcome
        )
        # For each outcome in turn, the table has a row for each value after the first.
        defined = rows.with_row_index(_PLACE).drop_nans("estimate").drop_nulls("estimate")
        if not len(defined):
            raise InputError(f"{variable.name} has no effect that the rows determine.")
        row = defined.sort(pl.col("estimate").abs()).row(-1, named=True)
        return Contrast(values[0], values[1 + row.pop(_PLACE) % (len(values) - 1)], row)

    def again(self, variable: FocalVariable, contrast: Contrast) -> Contrast:
        return self.contrast(variable, [contrast.start, contrast.end], contrast.row)

    def means(self, variable: FocalVariable, values: Vector | Sequence[str], like: Row) -> Vector:
        table = effects.means(self.request.state, self.table, self._question(variable, values))
        return _of_outcome(table, like)["estimate"].to_numpy()


def _of_outcome(table: Columns, like: Row | None) -> pl.DataFrame:
    """Keep the rows of one class, cause or response, where the table has several."""
    rows = as_frame(table)
    for key in "class", "cause", "response":
        if like is not None and key in like and rows[key].dtype == pl.String:
            rows = rows.filter(pl.col(key) == like[key])
    return rows


def _supported_turns(
    asker: _Asker, variable: FocalVariable, grid: Vector, means: Vector, like: Row
) -> list[int]:
    """Return the places of the ends, and of the turns whose rise and fall are large and clear."""
    strict = replace(asker, level=_TURN_LEVEL)

    def is_supported(start: int, end: int) -> bool:
        leg = means[start : end + 1]
        if np.ptp(leg) < _LEAST_TURN * np.ptp(means):
            return False
        extremes = start + np.sort([leg.argmin(), leg.argmax()])
        row = strict.contrast(variable, grid[extremes], like).row
        return not has_interval(row) or row["lower"] * row["upper"] > 0

    is_rising = np.diff(means) > 0
    turns = [0, *(np.flatnonzero(np.diff(is_rising)) + 1).tolist(), len(grid) - 1]
    while len(turns) > 2:
        legs = sorted(pairwise(turns), key=lambda leg: abs(means[leg[1]] - means[leg[0]]))
        weakest = next((leg for leg in legs if not is_supported(*leg)), None)
        if weakest is None:
            break
        turns = [turn for turn in turns if turn in (0, len(grid) - 1) or turn not in weakest]
    return turns


def _with_shape(asker: _Asker, effect: Effect, distribution: _Distribution) -> Effect:
    """Add the shape of a smooth, or of any other term that turns within the column's range."""
    variable, like = effect.variable, effect.contrast.row
    grid = _rounded(distribution.quantiles(_CURVE_SHARES))
    if len(grid) < 3:
        return effect
    means = asker.means(variable, grid, like)
    if not np.isfinite(means).all():
        return effect
    turns = _supported_turns(asker, variable, grid, means, like)
    state = asker.request.state  # an incidence has no one smooth to test
    p_value = None if state.causes else p_value_of_smooths(state, variable.name)
    if p_value is None and len(turns) == 2:
        return effect
    if len(turns) > 2:
        # The first and last legs were found clear between their extremes, which may not be ends.
        turns[0] = int(np.abs(means[: turns[1]] - means[turns[1]]).argmax())
        turns[-1] = turns[-2] + int(np.abs(means[turns[-2] :] - means[turns[-2]]).argmax())
    leg_ends = turns
    if len(turns) > MOST_LEGS + 1:  # too many to tell, so the extremes stand for them
        leg_ends = sorted([int(means.argmin()), int(means.argmax())])
    legs = [asker.contrast(variable, grid[list(leg)], like) for leg in pairwise(leg_ends)]
    halfway = grid[np.abs(means - (means[0] + means[-1]) / 2).argmin()]
    shape = Shape(grid[turns], legs, float(halfway), p_value)
    usual = means[(grid >= effect.contrast.start) & (grid <= effect.contrast.end)]
    if shape.has_turns and len(usual):
        effect = replace(effect, size=max(effect.size, float(np.ptp(usual))))
    return replace(effect, shape=shape)


def _levels_to_try(variable: FocalVariable, rows: Chunk) -> list[str]:
    """Return a category's first levels, or all those of a calendar term that the rows have."""
    if (part := variable.calendar) is None:
        column = rows.columns[variable.name][rows.complete([variable.name])]
        seen = Categories.of(column, boolean=variable.kind == "boolean")
        return [*(variable.levels or sorted_labels(seen.present()))][:_MOST_LEVELS]
    present = part.labels(rows.filter(rows.complete(part.node.columns()))).present()
    in_order = variable.levels or sorted_labels(present)
    return [level for level in in_order if level in present]


def _holiday_effect(asker: _Asker, variable: FocalVariable, levels: list[str]) -> Effect:
    """Return the holiday that differs most from an ordinary day, which is the first level."""
    state, (ordinary, *days) = asker.request.state, levels
    slopes = np.abs(linear(state.fit).predictors()[0].centred[:, 1:]).max(axis=0)
    sizes = dict(zip(state.layout.names, slopes, strict=False))
    days.sort(key=lambda day: -sizes.get(f"{variable.name}[{day}]", 0.0))
    contrast = asker.contrast(variable, [ordinary, *days[:_MOST_HOLIDAYS]])
    if not contrast.row["estimate"]:  # as where a classical fit puts their scale at 0
        raise InputError("The holidays have no effect.")
    return Effect(variable, contrast, abs(contrast.row["estimate"]), n_pairs=len(days))


def _effect_of(asker: _Asker, variable: FocalVariable, all_rows: SampledTable) -> Effect:
    """Return a column's contrast between usual values, and its shape if it may be curved."""
    if variable.is_category:
        levels = _levels_to_try(variable, all_rows.rows)
        if variable.calendar and variable.calendar.node.is_holiday:
            return _holiday_effect(asker, variable, levels)
        contrast = asker.contrast(variable, levels)
        if len(levels) > 2:  # the first need not be one of the two that differ most
            means = asker.means(variable, levels, contrast.row)
            extremes = sorted({int(np.nanargmin(means)), int(np.nanargmax(means))})
            if extremes[0] > 0:
                contrast = asker.contrast(variable, [levels[at] for at in extremes], contrast.row)
        n_pairs = math.comb(len(levels), 2)
        return Effect(variable, contrast, abs(contrast.row["estimate"]), n_pairs=n_pairs)
    distribution = _Distribution.of(asker.request, all_rows, variable.name)
    contrast = asker.contrast(variable, _rounded(distribution.usual_pair()))
    effect = Effect(variable, contrast, abs(contrast.row["estimate"]))
    if all(node.is_column for node in variable.nodes):
        return effect
    return _with_shape(asker, effect, distribution)


def usual_values(request: Request, table: SampledTable, variable: FocalVariable) -> list[Any]:
    """Return the values to compare: all a category's levels, or two usual ones of a number."""
    if not variable.is_category:
        return list(_rounded(_Distribution.of(request, table, variable.name).usual_pair()))
    if variable.levels and variable.calendar is None:
        return list(variable.levels)
    return _levels_to_try(variable, table.rows)


def curves_of(
    request: Request, data: Table, sample: SampledTable, variable: FocalVariable, like: Question
) -> list[Effect]:
    """Return a number's effect on each cause, or its one effect, if any of them has a shape."""
    askers = (_Asker(request, data, like.level, one, like.given) for one in _causes(request))
    curves = [_effect_of(asker, variable, sample) for asker in askers]
    return curves if any(effect.shape for effect in curves) else []


def _causes(request: Request) -> list[Row | None]:
    """Return what picks out each competing cause's rows, or one None if there are none."""
    return [{"cause": name} for name in request.state.cause_names] or [None]


def _over_all_rows(asker: _Asker, effect: Effect) -> Effect:
    variable, shape = effect.variable, effect.shape
    contrast = asker.again(variable, effect.contrast)
    if shape is not None:
        shape = replace(shape, legs=[asker.again(variable, leg) for leg in shape.legs])
    size = effect.size if shape and shape.has_turns else abs(contrast.row["estimate"])
    return replace(effect, contrast=contrast, size=size, shape=shape)


def _strongest_columns(request: Request, few: SampledTable) -> list[str]:
    """Return the columns worth asking about: of many, those whose terms vary most."""
    design = request.state.design
    # A date is told of through its calendar terms, and by itself only if it has a trend too.
    fixed = [node for node in design.factors if not (node.is_grouping or node.is_series)]
    plain = {name for node in fixed for name in node.columns_outside(lambda p: p.is_calendar)}
    names = [name for name in design.predictors if name in design.moving & plain]
    names += dict.fromkeys(p.text for node in fixed for p in node.walk() if p.is_calendar)
    if len(names) <= _MOST_TRIED:
        return names
    with suppress(InputError):
        parts = pl.concat(predicted_frames(Explanation(Request(request.state)), few, ()))
        sds = parts.select(pl.selectors.float().std().fill_null(0.0)).row(0, named=True)

        def sway(name: str) -> float:
            return sum(
                sd for term, sd in sds.items() if name in (term, *re.split(r"[^\w.]+", term))
            )

        names.sort(key=sway, reverse=True)
    return names[:_MOST_TRIED]


def largest_effects(request: Request, table: SampledTable, level: float) -> list[Effect]:
    """Return the largest effects, one a column, for each cause if there are several."""
    table = first_spans_of(request.state, table)
    askers = (_Asker(request, table, level, outcome) for outcome in _causes(request))
    return [effect for asker in askers for effect in _largest(asker, table)]


def _largest(asker: _Asker, table: SampledTable) -> list[Effect]:
    """Return the largest effects on one outcome. A few rows choose them, and all give them."""
    request, level = asker.request, asker.level
    state = request.state.of_cause(asker.outcome["cause"]) if asker.outcome else request.state
    few = SampledTable(table, table.schema.kinds, _AVERAGED_ROWS)
    candidates = []
    for name in _strongest_columns(request, few):
        with suppress(InputError):
            candidates.append(
                _effect_of(replace(asker, table=few), FocalVariable.of(state, name), table)
            )
    chosen = []
    for effect in sorted(candidates, key=lambda effect: -effect.size)[:_MOST_SHOWN]:
        if len(few.rows) < len(table.rows):
            with suppress(InputError):
                effect = _over_all_rows(asker, effect)
        if state.method.has_baseline:
            values = effect.contrast.start, effect.contrast.end
            ratios = hazard_ratios(state, table.rows, effect.variable, values, level)
            effect = replace(effect, hazard_ratios=ratios)
        chosen.append(effect)
    return sorted(chosen, key=lambda effect: -effect.size)
