"""This module reads a table as one history for each series."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from linbayes.common.arrays import Mask, Vector
from linbayes.common.columns import (
    Categories,
    Chunk,
    Column,
    Kind,
    match_name,
    resolve_name,
    typed_labels,
)
from linbayes.common.labels import separate_names, sorted_labels
from linbayes.common.notices import Notice, announce
from linbayes.errors import InputError, counted, listing, quoted
from linbayes.formula.describing import is_row_arithmetic
from linbayes.formula.expressions import Node, column_node
from linbayes.formula.parser import parse
from linbayes.formula.uses import column_kinds
from linbayes.io.interop import Data
from linbayes.io.tables import Table
from linbayes.model.data.complete_rows import label_kind, ordered_kind
from linbayes.model.data.subsample import all_rows
from linbayes.model.forecasting.clock import Clock

_MOST_ROWS = 200_000_000

_MONTH, _DAY = "(?:0[1-9]|1[0-2])", "(?:0[1-9]|[12][0-9]|3[01])"
_GIVE = 'Give --date-format "{}" (date_format in Python)'
# What may follow the year, and how to have it read.
_DATES_IN_DIGITS = (
    ("0?[1-4]", "If they are quarters, write them as 2023Q1"),
    (_MONTH, _GIVE.format("%Y%m")),
    ("(?:0[1-9]|[1-4][0-9]|5[0-3])", _GIVE.format("%G%V")),
    (_MONTH + _DAY, _GIVE.format("%Y%m%d")),
    (_MONTH + _DAY + "[0-2][0-9](?:[0-5][0-9]){0,2}", "Write them as 2023-12-01 09:00"),
)

Key = tuple[str, ...]
"""A series' label in each column of `by`."""


@dataclass(frozen=True)
class Question:
    """What is forecast, and how the columns that it needs are read."""

    formula: str  # the response, and any regressors
    time: str
    by: tuple[str, ...]
    kinds: dict[str, Kind]
    holidays: str | None
    clock: Clock

    @staticmethod
    def of(table: Table, response: object, time: object, by: object, holidays: object) -> Question:
        """Check a user's arguments against a table. Its clock is set as the rows are read."""
        stored = table.schema.kinds
        if not isinstance(response, str):
            raise InputError('response must name a column, or be a formula such as "sold ~ price".')
        if holidays is not None and not isinstance(holidays, str):
            raise InputError('holidays must be the code of a country, such as "US" or "DE-BY".')
        with table.hinting():
            time_name, time_kind = ordered_kind(table, time, {}, "time")  # type: ignore[arg-type]
            names = by if isinstance(by, list | tuple) else separate_names(by, stored) if by else []  # type: ignore[arg-type]
            labels = dict(label_kind(table, name, {}, "by") for name in names)
            if "~" not in response or match_name(response, stored):
                response = f"{column_node(resolve_name(response, stored)).text} ~ 1"
            y, regressors = _parts(response, tuple(stored), (time_name, *labels))
        kinds = column_kinds(regressors, stored)
        if len({y, time_name, *labels}) < 2 + len(labels) or kinds.keys() & {y, *labels}:
            raise InputError(
                "The response, time, by and the regressors must be different columns. Each series "
                "is fitted by itself, so by is no regressor."
            )
        if stored[y] == "date":
            raise InputError(f"The response must be numbers, and {y} holds dates.")
        if holidays is not None and time_kind != "date":
            raise InputError(f"holidays needs dates, and {time_name} holds numbers.")
        written = " + ".join(node.text for node in regressors) or "1"
        kinds |= {
            y: "boolean" if stored[y] == "boolean" else "number",
            time_name: time_kind,
            **labels,
        }
        formula = f"{column_node(y).text} ~ {written}"
        return Question(formula, time_name, tuple(labels), kinds, holidays, Clock(dated=False))

    @cached_property
    def _parsed(self) -> tuple[str, list[Node]]:
        return _parts(self.formula, tuple(self.kinds), ())

    @property
    def response(self) -> str:
        return self._parsed[0]

    @property
    def regressors(self) -> list[Node]:
        return self._parsed[1]

    def name(self, key: Key) -> str:
        """Name a series for a message, as in: shop "Leeds"."""
        parts = [f"{column} {quoted(label)}" for column, label in zip(self.by, key, strict=True)]
        return ", ".join(parts) or self.response

    def labels(self, keys: Sequence[Key], columns: Sequence[str]) -> list[pl.Series]:
        """Return keys of these columns as columns of a table, in the types that they had."""
        return [
            pl.Series(name, typed_labels([key[at] for key in keys], self.kinds[name]), strict=False)
            for at, name in enumerate(columns)
        ]


def _parts(text: str, columns: Sequence[str], not_in_dot: Sequence[str]) -> tuple[str, list[Node]]:
    """Return a formula's response and its regressors, and refuse whatever else it has."""
    formula = parse(text, columns, not_in_dot)
    if len(formula.responses) > 1 or not formula.responses[0].is_column:
        raise InputError(
            "A forecast's response is one plain column. It finds the scale itself, so leave out "
            "any log or root."
        )
    regressors = [term[0] for term in formula.terms if len(term) == 1]
    plain = [node for node in regressors if is_row_arithmetic(node.labelled_part)]
    others = formula.offsets or formula.varying or formula.strata or formula.visits
    if len(plain) < len(formula.terms) or others or not formula.intercept:
        raise InputError(
            "A forecast's regressors are columns, or arithmetic of them such as log(price) or "
            "I(price * promotion). It adds the trend, seasons and holidays itself. For other "
            "terms, use fit with trend() and season()."
        )
    return formula.responses[0].name, regressors


@dataclass(frozen=True)
class History:
    """The rows of one series in the order of their times, with any that have no response."""

    key: Key
    times: Vector
    y: Vector
    others: Chunk  # the columns of the regressors, or of costs

    def __getitem__(self, rows: Mask | slice) -> History:
        return History(self.key, self.times[rows], self.y[rows], self.others.take(rows))

    def until(self, origin: float) -> History:
        """Return it as it was known at a time. The later regressors stay."""
        return replace(self, y=np.where(self.times <= origin, self.y, np.nan))


def read_histories(data: Data, table: Table, question: Question) -> tuple[Question, list[History]]:
    """Return the question with its clock set, and each series in the order of their labels."""
    rows = all_rows(table.chunks(question.kinds), _MOST_ROWS, "A forecast")
    if question.kinds[time := question.time] == "date":
        chunks = table.by_local_clocks({time: ""}).chunks({time: "date"})
        local = np.asarray(all_rows(chunks, _MOST_ROWS, "A forecast").columns[time])
        clock = Clock.of(data, table, time, np.asarray(rows.columns[time]), local)
        question = replace(question, clock=clock)
        if clock.is_local:
            rows = replace(rows, columns={**rows.columns, time: local})
    else:
        _require_no_dates(time, np.asarray(rows.columns[time]))
    needed = [name for node in question.regressors for name in node.columns()]
    return question, _split(rows, question, needed, table.schema.orders)


def _require_no_dates(name: str, times: Vector) -> None:
    """Refuse numbers that are dates in digits, as 202312 is, since their steps would be false."""
    cells = pl.Series(np.unique(times[np.isfinite(times)])).cast(pl.String).str.strip_suffix(".0")
    for pattern, remedy in _DATES_IN_DIGITS:
        if len(cells) > 2 and cells.str.contains(
            f"^(?:19|20)[0-9][0-9]{pattern}$"
        ).sum() > 0.9 * len(cells):
            raise InputError(
                f"{name} holds numbers that look like dates, such as {cells[len(cells) // 2]}. "
                f"{remedy}. If they are plain numbers, count them from 0."
            )


def read_later(table: Table, question: Question, costs: Mapping[str, Kind]) -> dict[Key, History]:
    """Read the regressors and costs of each series. Columns of `by` that it lacks are left out."""
    needed = [*(name for node in question.regressors for name in node.columns()), *costs]
    by = tuple(name for name in question.by if match_name(name, table.schema.kinds))
    kinds = {**costs, **question.kinds}
    kinds = {name: kinds[name] for name in (question.time, *by, *needed)}
    rows = all_rows(
        question.clock.reading(table, question.time).chunks(kinds), _MOST_ROWS, "A forecast"
    )
    places = [question.by.index(name) for name in by]

    def whole(key: Key) -> Key:
        labels = dict(zip(places, key, strict=True))
        return tuple(labels.get(place, "") for place in range(len(question.by)))

    return {whole(one.key): one for one in _split(rows, replace(question, by=by), needed, {})}


def _split(
    rows: Chunk, question: Question, others: Sequence[str], orders: Mapping[str, Sequence[str]]
) -> list[History]:
    """Split rows by their labels, and say which have no label or no time."""
    if not (is_labelled := rows.complete(question.by)).all():
        lacking = counted(int((~is_labelled).sum()), "row")
        text = (
            f"{listing(question.by, last='or')} is missing in {lacking}, such as "
            f"{rows.row(is_labelled.argmin())}. Those belong to no series, and are left out."
        )
        announce([Notice("data", text)])
        rows = rows.filter(is_labelled)
    if not len(rows):
        raise InputError(f"No row has a value of {listing(question.by)}.")
    labels, ranks = [], [np.zeros(len(rows), np.intp)]
    for name in question.by:
        values = Categories.of(rows.columns[name], boolean=question.kinds[name] == "boolean")
        in_order = list(dict.fromkeys([*orders.get(name, ()), *sorted_labels(values.labels)]))
        places = {label: place for place, label in enumerate(in_order)}
        labels.append(in_order)
        ranks.append(np.array([places[label] for label in values.labels])[values.codes])
    times = np.asarray(rows.columns[question.time])
    y = np.asarray(rows.columns.get(question.response, np.full(len(rows), np.nan)))
    order = np.lexsort([times, *ranks[::-1]])
    starts = np.flatnonzero(np.diff(np.array(ranks)[:, order]).any(axis=0)) + 1
    rest = Chunk({name: rows.columns[name] for name in others}, rows.numbers)
    return [
        History(
            tuple(known[rank[run[0]]] for known, rank in zip(labels, ranks[1:], strict=True)),
            times[run],
            y[run],
            _with_own_labels(rest.take(run)),
        )
        for run in np.split(order, starts)
    ]


def _with_own_labels(rows: Chunk) -> Chunk:
    """Keep only the labels that these rows have, and sort them, so other series don't matter."""

    def own(values: Column) -> Column:
        if not isinstance(values, Categories):
            return values
        labels = sorted_labels(values.present())
        codes = [labels.index(label) if label in labels else -1 for label in values.labels]
        return Categories(np.array([*codes, -1])[values.codes], tuple(labels))

    return replace(rows, columns={name: own(values) for name, values in rows.columns.items()})
