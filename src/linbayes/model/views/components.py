"""The parts of a fit over time: its trend, seasons, other series, calendar terms and holidays.

They are parts of the linear predictor. The trend carries the level, so on any date they add up to
the predictor of an average row.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

import numpy as np

from linbayes.common import checks
from linbayes.common.arrays import Mask, Matrix, Vector, dense
from linbayes.common.columns import Categories, Chunk
from linbayes.common.labels import find_label
from linbayes.core.fits.fit import linear
from linbayes.core.posterior.predictor import Predictor
from linbayes.display.figure_text import label, percent
from linbayes.errors import InputError, listing, quoted
from linbayes.formula import evaluate
from linbayes.formula.calendar_parts import PARTS
from linbayes.formula.calendar_variables import CalendarVariable
from linbayes.formula.design import Design
from linbayes.formula.expressions import Node
from linbayes.formula.terms.holiday import Holiday
from linbayes.formula.terms.interaction import Factors
from linbayes.formula.terms.series import Times
from linbayes.model.questions.settings import FocalVariable
from linbayes.model.state import State
from linbayes.model.views.axis import Axis, on_axis
from linbayes.model.views.sample import Values

_MOST_POINTS = 400  # of a line
_MOST_DAYS = 1500  # of holidays, which are drawn day by day
_MOST_CYCLES, _CYCLES_SHOWN = 12, 4  # more would be a blur, so only the last few are drawn


@dataclass(frozen=True)
class Component:
    """One panel: a part of the fit with its band, along the time or at the levels of its axis."""

    name: str
    axis: Axis
    positions: Values  # dates as datetime64, numbers, or 0, 1 and so on for levels
    mean: Vector
    lower: Vector  # NaN where the fit has no intervals
    upper: Vector
    is_centred: bool = True  # it is a move up or down from the trend, so 0 is marked


@dataclass(frozen=True)
class Components:
    """The picture of a fit's parts. It holds only arrays and text, so any forecast can make one."""

    panels: Sequence[Component]
    note: str
    forecast_from: np.datetime64 | float | None = None


def components_of(state: State, time: str | None, series: object, level: float) -> Components:
    """Return the parts along the column `time`, for one series if the model has several."""
    design, level = state.design, checks.interval_level(level)
    predictors = linear(state.fit).predictors()
    if len(predictors) > 1 or (len(design.classes) > 2 and not state.has_ratings):
        raise InputError("components needs one response: a number, two classes or ordered ones.")
    name = _time_column(design) if time is None else FocalVariable.of(state, time).name
    if design.kinds.get(name) not in ("number", "date"):
        raise InputError(f"time takes a column of numbers or dates, and {name} is not one.")
    parts = _Parts(state, predictors[0], name, series, level)
    panels = [*parts.trend(), *parts.paths(), *parts.cycles(), *parts.holidays()]
    if not panels:
        raise InputError(f"No term of the formula follows {name}.")
    return Components(panels, parts.note())


def _time_column(design: Design) -> str:
    """Return the time of a series, or else the only date, or else the only smoothed column."""
    factors = design.formula.factors()
    choices = (
        [name for node in factors if node.is_series for name in node.children[0].columns()],
        [name for node in factors for name in node.columns() if design.kinds[name] == "date"],
        [name for node in factors if node.is_smooth for name in node.children[0].columns()],
    )
    names = next((list(dict.fromkeys(names)) for names in choices if names), [])
    if len(names) != 1:
        which = f", which may be {listing(names, last='or')}" if names else ""
        raise InputError(f"components needs the column of times{which}. Give it as time.")
    return names[0]


@dataclass(frozen=True)
class _Parts:
    """A model's terms, sorted by how they follow one column of times."""

    state: State
    predictor: Predictor
    time: str
    series: object
    level: float

    @property
    def design(self) -> Design:
        return self.state.design

    # Which term goes in which panel

    @cached_property
    def _paths(self) -> dict[int, Times]:
        """The main formula's series terms along this time, by the number of their grouping."""
        return {
            number: group.levels
            for number, group in enumerate(self.design.groups)
            if isinstance(group.levels, Times)
            and not group.labels[0]
            and group.levels.node.children[0].name == self.time
        }

    @cached_property
    def _terms(self) -> list[Factors]:
        """The terms with columns of their own that read the time."""
        terms = self.design.coding.terms
        return [term for term in terms if any(self.time in f.node.columns() for f in term)]

    def _cycles_in(self, term: Factors) -> frozenset[Node]:
        """Return the months, weekdays and hours, or the periodic smooth, that a term repeats by.

        There are none if the term also moves with the time in another way.
        """
        nodes = [factor.node for factor in term if self.time in factor.node.columns()]
        if not any(self.time in node.columns_outside(lambda p: p.labels) for node in nodes):
            parts = (part for node in nodes for part in node.walk())
            return frozenset(p for p in parts if p.labels and self.time in p.columns())
        return frozenset(node for node in nodes if node.is_smooth and "period" in node.options)

    @cached_property
    def _cycles(self) -> dict[frozenset[Node], list[Factors]]:
        """The terms that repeat, by what they repeat with. An interaction joins its factors."""
        joined: dict[frozenset[Node], list[Factors]] = {}
        for term in self._terms:
            if cycles := self._cycles_in(term):
                linked = [key for key in joined if key & cycles]
                terms = [other for key in linked for other in joined.pop(key)]
                joined[cycles.union(*linked)] = [*terms, term]
        return joined

    def _columns_of(self, terms: Sequence[Factors]) -> Mask:
        """Mark these terms' places in the predictor's flat vector of plain coefficients."""
        marked = np.zeros(self.predictor.centred.size, dtype=bool)
        for piece in self.design.coding.pieces:
            marked[1 + piece.start : 1 + piece.start + piece.size] = piece.owner in terms
        return marked

    # The rows at which they are evaluated

    @cached_property
    def _series_labels(self) -> dict[str, str]:
        """The labels of the chosen series, or else of the longest, by their columns."""
        terms = [term for term in self._paths.values() if term.series]
        if not terms:
            if self.series is not None:
                raise InputError("series is for a model with a series term by group.")
            return {}
        term = max(terms, key=lambda term: len(term.node.children))
        place: int | None = int(np.bincount(term.timeline.series).argmax())
        if self.series is not None:
            place = find_label(self.series, term.levels)
        if place is None:
            known = listing(term.levels, most=6)
            raise InputError(f"There is no series {quoted(self.series)}. The model has {known}.")
        columns = term.node.children[1:]
        if len(columns) == 1:
            return {columns[0].name: term.levels[place]}
        return {
            column.name: evaluate.parts_of_labels([term.levels[place]], len(columns), [at])[0]
            for at, column in enumerate(columns)
        }

    def _held_label(self, variable: FocalVariable) -> str:
        """Return the series' own label, a category's first, or the middle of a number's range."""
        if variable.name in self._series_labels or variable.levels:
            return self._series_labels.get(variable.name) or variable.levels[0]
        trained = self.state.training_ranges.get(variable.name)
        return "1" if trained is None else f"{(trained.low + trained.high) / 2:.6g}"

    @cached_property
    def _held(self) -> dict[str, tuple[FocalVariable, str]]:
        names = (name for name in self.design.predictors if name != self.time)
        variables = (FocalVariable.of(self.state, name) for name in names)
        return {variable.name: (variable, self._held_label(variable)) for variable in variables}

    @cached_property
    def _companions(self) -> list[str]:
        """The other columns that are in a term with the time, and so shape its parts."""
        names = (name for term in self._terms for f in term for name in f.node.columns())
        return [name for name in dict.fromkeys(names) if name != self.time]

    def _rows(self, times: Vector) -> Chunk:
        """Return rows at these times. Each month, weekday and hour is the first that is known."""
        chunk = Chunk({self.time: times}, np.arange(1, len(times) + 1))
        for variable, text in self._held.values():
            chunk = variable.set_to(text, chunk)
        for node in (node for cycles in self._cycles for node in cycles if node.labels):
            part = CalendarVariable(self.design, node)
            chunk = part.set_to(Categories(np.zeros(len(times), np.intp), part.levels[:1]), chunk)
        return chunk

    @cached_property
    def _seen(self) -> Vector:
        """The times of the series. Without one, they are evenly spread over the training range."""
        for term in self._paths.values():
            in_series = term.points(self._rows(term.timeline.times[:1]))[0].real[0]
            if (is_chosen := term.timeline.series == in_series).any():
                return term.timeline.times[is_chosen]
        known = self.state.training_ranges.get(self.time) or self.design.extents.get(self.time)
        return np.zeros(1) if known is None else np.linspace(known.low, known.high, _MOST_POINTS)

    def _last_cycles(self, period: float) -> Vector:
        """Return the seen times, or the last few cycles of them where there are many."""
        seen = self._seen
        if np.ptp(seen) > _MOST_CYCLES * period:
            seen = seen[seen >= seen[-1] - _CYCLES_SHOWN * period]
        return _thinned(seen)

    def _cycle_rows(self, cycles: frozenset[Node]) -> tuple[Chunk, Axis, Values]:
        """Return rows through one whole cycle, and their axis with their positions on it."""
        if smooths := [node for node in cycles if not node.labels]:
            end, period = self._seen[-1], smooths[0].options["period"]
            times = np.linspace(end - period, end, _MOST_POINTS // 2, endpoint=False)
            return self._rows(times), *self._along(times)
        in_order = [part.labels for part in PARTS.values()]
        slowest_first = sorted(cycles, key=lambda node: (in_order.index(node.labels), node.text))
        parts = [CalendarVariable(self.design, node) for node in slowest_first]
        cells = list(product(*(part.levels for part in parts)))
        chunk = self._rows(np.full(len(cells), self._seen[-1]))
        for part, labels in zip(parts, zip(*cells, strict=True), strict=True):
            chunk = part.set_to(Categories(np.arange(len(cells)), labels), chunk)
        return chunk, Axis("", levels=tuple(map(" ".join, cells))), np.arange(len(cells))

    # The panels

    def _weights(self, chunk: Chunk, groupings: Sequence[int] = ()) -> tuple[Predictor, Matrix]:
        """Return each row's weights on all coefficients, with the effects of these groupings."""
        rows = self.design.encode(chunk)
        numbered = enumerate(rows.groups)
        groups = (replace(group, z=group.z * (number in groupings)) for number, group in numbered)
        rows = replace(rows, groups=tuple(groups))
        predictor = self.predictor.for_rows(rows)
        each_row = np.zeros((len(rows), predictor.n_predictors, len(rows)))
        each_row[:, 0] = np.eye(len(rows))
        return predictor, predictor.gradient_of(rows, each_row)

    def _plain_weights(self, chunk: Chunk) -> Matrix:
        """Return each row's columns as weights on the plain coefficients, about their centre."""
        x = dense(self.design.encode(chunk).x)
        weights = np.zeros((len(x), self.predictor.centred.size))
        weights[:, 0], weights[:, 1 : 1 + x.shape[1]] = 1.0, x - self.predictor.centre[: x.shape[1]]
        return weights

    def _estimates(self, predictor: Predictor, weights: Matrix) -> tuple[Vector, Vector, Vector]:
        mean = weights @ predictor.mean
        return mean, *predictor.error_distribution(weights).interval(self.level, mean)

    def _plain_estimates(self, weights: Matrix) -> tuple[Vector, Vector, Vector]:
        distinct, places = np.unique(weights, axis=0, return_inverse=True)
        nowhere = [np.zeros(1, np.intp)] * len(self.design.groups)
        predictor = self.predictor.expecting([()] * len(nowhere), nowhere)
        mean, lower, upper = self._estimates(predictor, predictor.padded(distinct))
        return mean[places.ravel()], lower[places.ravel()], upper[places.ravel()]

    def _along(self, times: Vector) -> tuple[Axis, Values]:
        axis = Axis(self.time, is_date=self.design.kinds[self.time] == "date")
        return axis, on_axis(self.design, self.time, times)

    def trend(self) -> Iterator[Component]:
        """Yield the level with all that moves it without repeating, unless nothing does."""
        holidays = [term for term in self._terms if term[0].node.is_holiday]
        moving = [
            term for term in self._terms if not self._cycles_in(term) and term not in holidays
        ]
        trends = [number for number, term in self._paths.items() if term.node.is_trend]
        if not (moving or trends):
            return
        times = _thinned(self._seen)
        predictor, weights = self._weights(self._rows(times), trends)
        plain, centre = weights[:, : predictor.centred.size], self.predictor.centre
        shaping = {self.time, *self._companions}
        others = [
            term
            for term in self.design.coding.terms
            if shaping.isdisjoint(name for factor in term for name in factor.node.columns())
        ]
        if (average := self.state.average) is not None:
            places = np.flatnonzero(self._columns_of(others))
            plain[:, places] = average.slopes[places - 1] - centre[places - 1]
        places = np.flatnonzero(self._columns_of(holidays))
        plain[:, places] = -centre[places - 1]
        for cycles, terms in self._cycles.items():
            columns = self._columns_of(terms)
            plain[:, columns] = self._plain_weights(self._cycle_rows(cycles)[0]).mean(axis=0)[
                columns
            ]
        estimates = self._estimates(predictor, weights)
        yield Component("Trend", *self._along(times), *estimates, is_centred=False)

    def paths(self) -> Iterator[Component]:
        """Yield each season, and each other series term but a trend."""
        for number, term in self._paths.items():
            if not term.node.is_trend:
                steps = self.design.layout.groups[number].options.get("period", np.inf)
                times = self._last_cycles(steps * term.timeline.step)
                predictor, weights = self._weights(self._rows(times), [number])
                weights[:, : predictor.centred.size] = 0.0
                estimates = self._estimates(predictor, weights)
                yield Component(term.node.name, *self._along(times), *estimates)

    def cycles(self) -> Iterator[Component]:
        """Yield each calendar term and periodic smooth, about its mean over a cycle."""
        for cycles, terms in self._cycles.items():
            chunk, axis, positions = self._cycle_rows(cycles)
            weights = self._plain_weights(chunk) * self._columns_of(terms)
            estimates = self._plain_estimates(weights - weights.mean(axis=0))
            name = " and ".join(sorted((node.name for node in cycles), reverse=True))
            yield Component(name, axis, positions, *estimates)

    def holidays(self) -> Iterator[Component]:
        """Yield what the holidays add to an ordinary day, on each of the latest days."""
        for (term,) in (term for term in self._terms if term[0].node.is_holiday):
            assert isinstance(term, Holiday)
            step = abs(term.columns.span)
            times = np.arange(self._seen[-1], self._seen[0] - 1e-9, -step)[:_MOST_DAYS][::-1]
            weights = self._plain_weights(self._rows(times))
            weights[:, 1 : 1 + len(self.predictor.centre)] += self.predictor.centre
            estimates = self._plain_estimates(weights * self._columns_of([(term,)]))
            name = f"Holidays ({term.columns.calendar.place})"
            yield Component(name, *self._along(times), *estimates)

    def note(self) -> str:
        """Say what the heights are, and which series and values they are for."""
        link, layout = self.state.method.response_family.link, self.state.layout
        text = f"Parts of {label(layout.response)}"
        if not link.linear:
            text += f" on the {link.scale} scale"
        if not self.state.fit.no_intervals:
            text += f", with {percent(self.level)} bands"
        names = dict.fromkeys([*self._series_labels, *self._companions])
        held = [
            f"{label(n, 14)}\xa0=\xa0{label(self._held[n][1], 22)}"
            for n in names
            if n in self._held
        ]
        return f"{text}, at {', '.join(held)}" if held else text


def _thinned(times: Vector) -> Vector:
    return times[np.unique(np.linspace(0, len(times) - 1, _MOST_POINTS).round().astype(np.intp))]
