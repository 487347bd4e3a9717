"""Telling whether some rows are those that a model was fitted on."""

from __future__ import annotations

from functools import partial

from linbayes.common.columns import Chunk
from linbayes.core.summaries.blocks import add_each
from linbayes.io.tables import Table
from linbayes.model.data.subsample import SampledTable
from linbayes.model.predicting.request import Request
from linbayes.model.scoring.evaluation import labelled_rows
from linbayes.model.state import State


def from_training(state: State, table: Table) -> bool:
    """Say whether the table has the training rows' average. For a sample, their count has to do."""
    if isinstance(table, SampledTable) and table.n_read > len(table.rows):
        allowed = 0 if state.weights is None else table.n_read / 2
        n_fitted = state.fit.statistics(state.layout)[0].get("n_spans", state.fit.n_rows)
        return abs(table.n_read - n_fitted - state.n_dropped) <= allowed
    if state.imputation and state.imputation.n_filled:  # its average row has filled values
        filled = state.imputation.n_filled
        rows = labelled_rows(Request(state), table, holes=True)
        n_rows, *holes = rows.parts.fold(partial(_holes, list(filled)), add_each) or (0,)
        return n_rows >= state.fit.n_rows and holes == list(filled.values())
    rows = labelled_rows(Request(state), table)
    if state.average is None or rows.new_levels(state.design):
        return False
    return state.average.matches(rows.average(state.design, state.method.response_family))


def _holes(names: list[str], chunk: Chunk) -> tuple[int, ...]:
    """Count the rows, and then each column's holes."""
    return len(chunk), *(int((~chunk.complete([name])).sum()) for name in names)
