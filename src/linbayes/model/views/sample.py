"""A sample of the data that is small enough to draw, as a plain array for each column."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from linbayes.common.columns import Categories, Chunk, Column, Kind
from linbayes.formula import evaluate
from linbayes.formula.calendar_variables import calendar_variables
from linbayes.formula.design import Design
from linbayes.formula.expressions import column_node
from linbayes.formula.nulls import hole_name
from linbayes.io.interop import Data
from linbayes.io.tables import Table
from linbayes.model.data.subsample import sample_rows
from linbayes.model.predicting.request import Request
from linbayes.model.scoring.evaluation import labelled_rows
from linbayes.model.state import State
from linbayes.model.subjects.spans import as_subjects

MOST_POINTS = 2000
MOST_CURVES = 8  # as many as there are colours that stay distinct

Values: TypeAlias = NDArray[Any]
"""One column: numbers, dates, or labels as objects, among which "" is an empty cell."""

Sample: TypeAlias = dict[str, Values]


@dataclass(frozen=True)
class Thinned:
    """Rows that are already thinned, so that several plots can share one pass over the data."""

    columns: Sample


def thinned(state: State, data: Data) -> Sample:
    """Return the model's columns and calendar terms in at most `MOST_POINTS` rows of the data."""
    if isinstance(data, Thinned):
        return data.columns
    chunk = thinned_chunk(state, state.table(data))
    parts = calendar_variables(state.design).items()
    labels = {name: part.labels(chunk) for name, part in parts}
    return as_sample(replace(chunk, columns={**labels, **chunk.columns}))


def thinned_chunk(state: State, table: Table, also: Mapping[str, Kind] | None = None) -> Chunk:
    """Sample the rows to draw, with the model's columns and those in `also`."""
    rows = as_subjects(labelled_rows(Request(state), table, also))
    pieces = rows.pieces(state.design, state.method.response_family)
    sampled = sample_rows(pieces if state.design.has_trials else rows.parts, MOST_POINTS)
    if sampled is None:
        raise rows.none_left()
    return _with_fallbacks(state.design, sampled[0])


def _with_fallbacks(design: Design, rows: Chunk) -> Chunk:
    """Give the empty cells that a formula covers a value, so that their columns can be axes.

    That is the value of fill(x) or coalesce(x, ...), if it is the only use of x. Otherwise it is
    the median, and a column of marks tells the formula that those cells are still empty.
    """
    nullable, flexible = design.nullable, [node for node in design.factors if node.is_flexible]
    columns = dict(rows.columns)
    for name in nullable.columns & design.predictors.keys() & columns.keys():
        call, *other_uses = (
            call for call in (*nullable.calls, *flexible) if name in call.columns()
        )
        column, present = columns[name], rows.complete([name])
        is_first = call.children[0].bare == column_node(name)
        if isinstance(column, Categories):
            for use in (call, *other_uses):
                if use.fills_with_label and use.children[0].bare.is_column:
                    columns[name] = evaluate.categories(use, rows, design.extents, design.kinds)
        elif is_first and not (
            other_uses or call.is_null_flag or call.gives_labels or call.is_flexible
        ):
            columns[name] = evaluate.numbers(call, rows, design.extents)
            continue
        else:
            middle = np.quantile(column[present], 0.5, method="nearest") if present.any() else 0.0
            columns[name] = np.where(present, column, middle)
        if not present.all():
            columns[hole_name(name)] = np.where(present, 0.0, 1.0)
    return replace(rows, columns=columns)


def as_sample(chunk: Chunk) -> Sample:
    """Return the chunk's columns, with each category's codes replaced by its labels."""

    def as_values(column: Column) -> Values:
        if isinstance(column, Categories):
            return np.array([*column.labels, ""], dtype=object)[column.codes]
        return column

    return {name: as_values(column) for name, column in chunk.columns.items()}


def as_chunk(sample: Sample) -> Chunk:
    """Return the columns in the form that a design encodes. This undoes `as_sample`."""

    def as_column(values: Values) -> Column:
        if values.dtype != object:
            return values
        labels, codes = np.unique(values, return_inverse=True)
        return Categories(np.where(values == "", -1, codes), tuple(labels))

    n_rows = len(next(iter(sample.values())))
    columns = {name: as_column(values) for name, values in sample.items()}
    return Chunk(columns, np.arange(1, n_rows + 1))
