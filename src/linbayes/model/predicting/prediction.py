"""Predictions for a table: one row out for each row in, null where that is incomplete."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np
import polars as pl

from linbayes.common.arrays import Indices, runs
from linbayes.common.columns import Chunk, Kind, match_name, resolve_name
from linbayes.common.notices import announce
from linbayes.core.fits.fit import Columns
from linbayes.errors import InputError
from linbayes.io.interop import to_pandas, to_polars
from linbayes.io.tables import Table
from linbayes.model.imputation.traits import sharing_of
from linbayes.model.predicting.outside import Outside
from linbayes.model.predicting.request import Request
from linbayes.model.responses.decisions import gathered
from linbayes.parallel.parts import LocalParts

# An incomplete row is predicted at many values of what it lacks, so such rows go a few at a time.
_INCOMPLETE_AT_ONCE = 64
_MOST_AT_ONCE = 2**16

# The frames of pandas and of Dask, which are optional and so can't be named.
PandasFrame = Any
DaskFrame = Any


@dataclass(frozen=True)
class Prediction:
    """The answer of `predict` for each row: the columns that it reads, and those that it gives."""

    request: Request

    def kinds(self, table: Table) -> dict[str, Kind]:
        """Return how to read each column that the answer needs."""
        request, state = self.request, self.request.state
        kinds = request.cost_kinds(table) | request.present(state.design.predictors, table)
        if (weights := request.weights_in(table)) is None:
            announce(request.assumed_weight())
        elif state.precisions:
            kinds[weights] = "number"
        if request.since is not None:
            if already_read := match_name(request.since, kinds):
                name = already_read[0]
            else:
                name = resolve_name(request.since, table.names, " for since")
            if kinds.setdefault(name, "number") not in ("number", "date"):
                raise InputError(f"since takes a column of times, and {name} is a category.")
        return kinds

    def columns(self, rows: Chunk) -> tuple[Columns, int]:
        """Return the answer's columns, and how many of their rows each of these rows gives.

        The rows may lack only what the model can impute.
        """
        request = self.request
        block = request.with_precisions(request.encode(rows), rows)
        return request.response.columns(request, rows, block)


def _answered(answer: Prediction, rows: Chunk) -> tuple[pl.DataFrame, int]:
    columns, repeats = answer.columns(rows)
    if answer.request.worth:
        from linbayes.model.predicting.value_of_information import worth_of

        for name in answer.request.worth:
            columns[f"worth_{name}"] = worth_of(answer.request, rows, name, repeats)
    series = [pl.Series(name, values, nan_to_null=True) for name, values in columns.items()]
    return pl.DataFrame(series), repeats


def _in_input_order(
    frame: pl.DataFrame, answered: Indices, n_rows: int, repeats: int
) -> pl.DataFrame:
    """Put the answers for some rows in those rows' places, with nulls for the other rows."""
    places = np.full((n_rows, repeats), np.nan)
    places[answered] = np.arange(frame.height).reshape(-1, repeats)
    return pl.DataFrame([gathered(column, places.ravel()) for column in frame])


def _with_kept_columns(frame: pl.DataFrame, chunk: Chunk, repeats: int) -> pl.DataFrame:
    """Put the columns that `keep` named before the answer's."""
    if chunk.kept is None:
        return frame
    if clash := set(chunk.kept.columns) & set(frame.columns):
        raise InputError(
            f"The column {min(clash)} can't be kept, because the output has one of that name."
        )
    kept = chunk.kept if repeats == 1 else chunk.kept[np.repeat(np.arange(len(chunk)), repeats)]
    with_both: pl.DataFrame = kept.hstack(frame)
    return with_both


def _frame(answer: Prediction, chunk: Chunk) -> tuple[pl.DataFrame, Outside]:
    """Answer for a chunk, and note which of its rows are unlike the training rows."""
    request, state = answer.request, answer.request.state
    if request.worth:
        from linbayes.model.predicting.value_of_information import with_empty_columns

        chunk = with_empty_columns(request, chunk)
    chunk = request.with_empty_groups_named(chunk)
    needed = state.design.predictors.keys() & chunk.columns.keys()
    complete = state.design.nullable.complete(chunk, needed)
    unseen = np.zeros(len(chunk), dtype=bool)
    if request.unseen:
        unseen |= request.unseen_levels.marks(chunk).any(axis=1)
        complete &= ~unseen
    rows = chunk.filter(complete)
    frame, repeats = _answered(answer, rows)
    if rows is not chunk:
        usable = state.design.nullable.complete(chunk, needed - set(state.fillable))
        batches = list(runs(np.flatnonzero(usable & ~complete & ~unseen), _INCOMPLETE_AT_ONCE))
        if request.unseen == "average" and (averaged := usable & unseen).any():
            at_once = request.unseen_levels.rows_at_once(chunk.filter(averaged))
            batches += runs(np.flatnonzero(averaged), at_once)
        frames = [frame, *(_answered(answer, chunk.take(batch))[0] for batch in batches)]
        answered = np.concatenate([np.flatnonzero(complete), *batches])
        frame = pl.concat(frames, how="vertical_relaxed")
        frame = _in_input_order(frame, answered, len(chunk), repeats)
        rows = state.standing_in(chunk.filter(usable & ~unseen))
    if repeats > 1:
        labels = request.response.output_row_labels(repeats)
        frame = frame.with_columns(labels.gather(np.tile(np.arange(repeats), len(chunk))))
    return _with_kept_columns(frame, chunk, repeats), Outside.of(state, rows)


def _pieces(answer: Prediction, chunk: Chunk) -> Iterator[Chunk]:
    return chunk.pieces(min(answer.request.state.design.block_rows, _MOST_AT_ONCE))


def predicted_frames(
    answer: Prediction, table: Table, keep: Sequence[str]
) -> Iterator[pl.DataFrame]:
    """Yield the answer in pieces, in the rows' order. Warnings about the rows come at the end."""
    chunks, request = table.chunks(answer.kinds(table), keep), answer.request
    announce(request.null_means())
    pieces = chunks.split(partial(_pieces, answer)).map(partial(_frame, answer))
    assert isinstance(pieces, LocalParts)
    outside = Outside()
    for frame, of_piece in pieces:
        outside = outside.merge(of_piece)
        yield frame
    announce(outside.notices(request.state))


def aligned_pandas(
    frame: pl.DataFrame, data: PandasFrame, *, nullable: bool = False
) -> PandasFrame:
    """Return the answer as a pandas frame with the data's index, repeated where its rows are."""
    repeats = frame.height // len(data) if len(data) else 1
    index = data.index if repeats == 1 else data.index.repeat(repeats)
    return to_pandas(frame, index, nullable=nullable)


def predicted_lazily(
    answer: Prediction, table: Table, keep: Sequence[str], data: DaskFrame
) -> DaskFrame:
    """Return a Dask frame that answers for each of the data's partitions when it is computed."""
    sharing = sharing_of(table, answer.kinds(table))
    converter = replace(table.converter(sharing.kinds, keep), where=" of a partition")

    announce(answer.request.null_means())

    def of_partition(partition: PandasFrame) -> PandasFrame:
        pieces = _pieces(answer, sharing.applied(converter.chunk(to_polars(partition), 0)))
        frames, outside = zip(*(_frame(answer, piece) for piece in pieces), strict=True)
        announce(reduce(Outside.merge, outside).notices(answer.request.state))
        frame = pl.concat(frames, how="vertical_relaxed")
        return aligned_pandas(frame, partition, nullable=True)

    return data.map_partitions(of_partition, meta=of_partition(data._meta))
