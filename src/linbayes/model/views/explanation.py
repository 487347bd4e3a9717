"""The steps by which the terms take one row from the baseline to its linear predictor."""

from __future__ import annotations

import operator
from dataclasses import dataclass

import numpy as np

from linbayes.common import checks
from linbayes.common.arrays import Vector
from linbayes.common.columns import Categories, Chunk
from linbayes.core.fits.fit import linear
from linbayes.display.figure_text import label
from linbayes.errors import InputError
from linbayes.io.interop import Data
from linbayes.io.tables import Table
from linbayes.model.predicting.request import Request
from linbayes.model.questions.explain import Explanation, contributions
from linbayes.model.state import State

_MOST_TERMS = 12


@dataclass(frozen=True)
class Waterfall:
    """Each term's contribution, the largest first."""

    predictor_name: str
    terms: list[str]
    steps: Vector
    totals: Vector  # the baseline, and then the running total after each step


def waterfall(state: State, data: Data, row: int) -> Waterfall:
    """Explain one row, counted from 0, for the last class or response."""
    chunk = _complete_row(
        state, row=checks.whole_number("row", row, low=0), table=state.table(data)
    )
    by_term = contributions(state, linear(state.fit).predictors()[-1], state.design.encode(chunk))
    (_, baseline), *terms = ((name, float(part[0, -1])) for name, part in by_term.items())
    terms = [(_with_value(state, chunk, name), step) for name, step in terms]
    terms.sort(key=lambda term: -abs(term[1]))
    if len(rest := terms[_MOST_TERMS - 1 :]) > 1:
        terms[_MOST_TERMS - 1 :] = [(f"{len(rest)} other terms", sum(step for _, step in rest))]
    steps = np.array([step for _, step in terms])
    predictor_name = label(state.layout.outcomes[-1], 24)
    if scale := state.method.response_family.link.scale:
        predictor_name = f"{scale.capitalize()} of {predictor_name}"
    totals = baseline + np.append(0.0, steps.cumsum())
    return Waterfall(predictor_name, [name for name, _ in terms], steps, totals)


def _complete_row(state: State, row: int, table: Table) -> Chunk:
    def wanted(chunk: Chunk, n_before: int) -> list[Chunk]:
        return [chunk.take([row - n_before])] if n_before <= row < n_before + len(chunk) else []

    kinds = Explanation(Request(state)).kinds(table)
    matches = table.chunks(kinds).numbered(len, wanted).fold(list, operator.add)
    if not matches:
        raise InputError(f"Row {row} (from 0) is past the last row.")
    if not state.design.nullable.complete(matches[0]).all():
        raise InputError(f"Row {row} (from 0) is incomplete.")
    return matches[0]


def _with_value(state: State, row: Chunk, term: str) -> str:
    """Return a term's name, as in "age = 54" if the term is a plain column."""
    if term not in row.columns or state.design.kinds[term] == "date":
        return term
    values = row.columns[term]
    if isinstance(values, Categories) or state.design.kinds[term] == "boolean":
        values = Categories.of(values, boolean=True)
        return f"{term} = {values.labels[values.codes[0]]}"
    return f"{term} = {values[0]:.4g}"
