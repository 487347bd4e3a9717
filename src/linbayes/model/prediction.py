"""Predictions for a chunk of rows: one row out for each row in, null where it is incomplete."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np
import polars as pl

from linbayes.core.common import checks
from linbayes.core.common.columns import Chunk, Kind, match_name
from linbayes.core.common.labels import label_of
from linbayes.core.common.notices import Notice, announce
from linbayes.core.decision import loss as losses
from linbayes.core.decision.loss import ClassPriors, Loss
from linbayes.core.fits.fit import Columns
from linbayes.core.linalg.arrays import Array, Indices, Mask, Matrix, Vector
from linbayes.core.summaries.blocks import Block, map_rows
from linbayes.engine.parts import LocalParts
from linbayes.errors import InputError, quoted
from linbayes.formula.evaluate import require_finite
from linbayes.formula.expressions import column_node
from linbayes.model.outside import Outside
from linbayes.model.rows import checked_weights
from linbayes.model.state import State
from linbayes.sources.frames import to_pandas, to_polars
from linbayes.sources.loss_file import read_loss
from linbayes.sources.reading import Reading
from linbayes.sources.tables import Table

LossLike = Loss | Mapping[Any, Mapping[Any, losses.Cost]] | str | os.PathLike[str]

_REGRESSION_COLUMNS = ("mean", "std", "lower", "upper", "mean_lower", "mean_upper")


@dataclass(frozen=True)
class Request:
    """A model, and what was asked of it."""

    state: State
    level: float | None = None
    loss: Loss | None = None
    priors: Vector | None = None
    threshold: float | None = None

    @staticmethod
    def checked(
        state: State,
        level: float | None = None,
        loss: LossLike | None = None,
        priors: ClassPriors | None = None,
        threshold: float | None = None,
        reading: Reading | None = None,
    ) -> Request:
        classes = state.design.classes
        level = None if level is None else checks.interval_level(level)
        if not classes:
            if not (loss is None and priors is None and threshold is None):
                raise InputError(
                    "A loss, class priors and a threshold are for classifiers, and this is a "
                    "regression."
                )
            return Request(state, level or 0.95)
        if loss is not None and threshold is not None:
            raise InputError("A loss implies its own threshold. Give one or the other.")
        losses.predicted_class(np.zeros((0, len(classes))), threshold)
        if loss is not None:
            what = "The loss"
            if isinstance(loss, str | os.PathLike):
                loss, what = (
                    read_loss(loss, reading or Reading()),
                    "The first column of the loss table",
                )
            loss = losses.as_loss(loss)
            losses.match_classes(what, loss.classes, classes)
        shares = None if priors is None else losses.class_priors(priors, classes)
        return Request(state, level, loss, shares, threshold)

    def cost_kinds(self, table: Table) -> dict[str, Kind]:
        names = losses.cost_columns(self.loss) if self.loss else []
        for name in names:
            if not match_name(name, table.schema.kinds):
                raise InputError(
                    f"The loss has the cost {quoted(name)}, which is neither a number nor a column "
                    "of the data."
                )
            if self.state.design.kinds.get(name) in ("text", "code"):
                raise InputError(
                    f"The loss takes a cost from {name}, which the model uses as a category."
                )
        return dict.fromkeys(names, "number")

    def log_proba(self, rows: Block) -> Matrix:
        return self.state.fit.log_proba(rows, self.priors)

    def cost_table(self, chunk: Chunk) -> Any:
        classes = self.state.design.classes

        def column(name: str) -> Vector:
            require_finite(column_node(name), chunk.columns[name], chunk)
            return np.asarray(chunk.columns[name])

        return losses.cost_table(self.loss or losses.zero_one(classes), classes, column)

    def weights_in(self, table: Table) -> str | None:
        name = self.state.weights
        return name if name and match_name(name, table.schema.kinds) else None

    def assumed_weight(self) -> list[Notice]:
        """For rows that lack the column of precisions."""
        if not self.state.precisions or self.state.fit.no_intervals:
            return []
        text = (
            f"The weights are precisions, and these rows have no column {self.state.weights}, so "
            "intervals are for a row of weight 1."
        )
        return [Notice("data", text)]

    def _precisions(self, rows: Chunk) -> Vector | None:
        """A row with no precision, or none above zero, has a mean but no interval of its own."""
        if not self.state.precisions or self.state.weights not in rows.columns:
            return None
        weight = checked_weights(str(self.state.weights), rows)
        return np.where(weight > 0, weight, np.nan)

    def predicted(self, chunk: Chunk) -> tuple[pl.DataFrame, Outside]:
        complete = chunk.complete(self.state.design.predictors.keys() & chunk.columns.keys())
        rows = chunk.filter(complete)
        return self._frame(chunk, complete, rows), Outside.of(self.state, rows)

    def columns(self, complete: Mask, rows: Chunk) -> tuple[Columns, int]:
        """Given the complete rows. Also how many rows of output each row of input has."""
        design = self.state.design
        block = replace(design.encode(rows), weight=self._precisions(rows))
        if design.classes:
            return self._classify(block, rows, np.flatnonzero(complete), len(complete)), 1
        repeats = len(design.layout.outcomes)
        values = np.full((len(complete), repeats, len(_REGRESSION_COLUMNS)), np.nan)
        values[complete] = map_rows(self._intervals, block, width=self.state.fit.width)
        flat = values.reshape(-1, len(_REGRESSION_COLUMNS)).T
        columns: Columns = dict(zip(_REGRESSION_COLUMNS, flat, strict=True))
        if repeats > 1:
            places = np.tile(np.arange(repeats), len(complete))
            columns["response"] = pl.Series(design.layout.outcomes).gather(places)
        return columns, repeats

    def _frame(self, chunk: Chunk, complete: Mask, rows: Chunk) -> pl.DataFrame:
        columns, repeats = self.columns(complete, rows)
        frame = pl.DataFrame(columns, nan_to_null=True)
        if chunk.kept is None:
            return frame
        if clash := set(chunk.kept.columns) & set(frame.columns):
            raise InputError(
                f"The column {min(clash)} can't be kept, because the output has one of that name."
            )
        kept: pl.DataFrame = (
            chunk.kept if repeats == 1 else chunk.kept[np.repeat(np.arange(len(chunk)), repeats)]
        )
        return kept.hstack(frame)

    def _intervals(self, rows: Block) -> Array:
        level = self.level or 0.95
        each = [
            [law.mean, law.std(), *law.interval(level), *law.mean_interval(level)]
            for law in self.state.fit.laws(rows)
        ]
        return np.array(each).transpose(2, 0, 1)

    def _classify(self, block: Block, rows: Chunk, places: Indices, n_rows: int) -> dict[str, Any]:
        def spread(values: Array, at: Indices = places) -> Vector:
            full = np.full(n_rows, np.nan)
            full[at] = values
            return full

        def labelled(labels: Sequence[Any], chosen: Any, at: Indices = places) -> pl.Series:
            numbers = pl.Series(spread(chosen, at), nan_to_null=True).cast(pl.UInt32)
            return pl.Series(labels).gather(numbers)

        labels, log_proba = self.state.design.classes, self.log_proba(block)
        proba = np.exp(log_proba)
        columns: dict[str, Any] = {
            "predicted": labelled(
                self.state.classes, losses.predicted_class(log_proba, self.threshold)
            )
        }
        columns |= {
            f"p_{label}": spread(values) for label, values in zip(labels, proba.T, strict=True)
        }
        if self.level is not None:
            ends = self.state.fit.proba_interval(block, self.level, self.priors)
            for at, label in enumerate(labels):
                columns |= {
                    f"lower_{label}": spread(ends[:, at, 0]),
                    f"upper_{label}": spread(ends[:, at, 1]),
                }
        if self.loss is not None:
            costed = rows.complete()
            action, risk = losses.least_risk(proba[costed], self.cost_table(rows.filter(costed)))
            columns["action"] = labelled(self._actions(self.loss), action, places[costed])
            columns["risk"] = spread(risk, places[costed])
        return columns

    def _actions(self, loss: Loss) -> list[Any]:
        """In one type, as a column must be: the classes' own, if the actions are the classes."""
        labels = [label_of(action) for action in loss.actions]
        if set(labels) <= set(self.state.design.classes):
            return self.state.typed(labels)
        same = len({type(action) for action in loss.actions}) == 1 and isinstance(
            loss.actions[0], int | float
        )
        return list(loss.actions) if same else labels

    def present(self, kinds: Mapping[str, Kind], table: Table) -> dict[str, Kind]:
        """Without the columns of groups that the table lacks."""
        optional = self.state.design.dispensable
        return {
            k: v for k, v in kinds.items() if k not in optional or match_name(k, table.schema.kinds)
        }

    def kinds(self, table: Table) -> dict[str, Kind]:
        """What prediction reads."""
        kinds = self.cost_kinds(table) | self.present(self.state.design.predictors, table)
        if (weights := self.weights_in(table)) is None:
            announce(self.assumed_weight())
        elif self.state.precisions:
            kinds[weights] = "number"
        return kinds


def predicted_frames(request: Request, table: Table, keep: Sequence[str]) -> Iterator[pl.DataFrame]:
    chunks = table.chunks(request.kinds(table), keep)
    most_rows = min(request.state.design.block_rows, 2**16)
    pieces = chunks.split(partial(Chunk.pieces, most_rows=most_rows)).map(request.predicted)
    assert isinstance(pieces, LocalParts)
    outside = Outside()
    for frame, more in pieces:
        outside = outside.merge(more)
        yield frame
    announce(outside.notices(request.state))


def drawn_means(state: State, table: Table, n: int, seed: int | None) -> Columns:
    """One row for each draw of each row. Every block gets the same draws of the coefficients."""
    design, entropy = state.design, np.random.SeedSequence(seed).entropy
    chunks = table.chunks(Request(state).present(design.predictors, table))

    def of_chunk(chunk: Chunk) -> list[tuple[Matrix, Outside]]:
        if n * len(chunk) > 1e8:
            raise InputError("sample takes at most 100,000,000 draws times rows. Ask for fewer.")
        complete, means = chunk.complete(), np.full((len(chunk), n), np.nan)
        rows = chunk.filter(complete)
        found = state.fit.curves(design.encode(rows), 0, n, np.random.default_rng(entropy))
        if not found.shape[1] or len(design.formula.responses) > 1:
            raise InputError("Draws for rows need a Bayesian model of one response or two classes.")
        means[complete] = found
        return [(means, Outside.of(state, rows))]

    means, outside = zip(*(chunks.fold(of_chunk, operator.add) or ()), strict=True)
    announce(reduce(Outside.merge, outside).notices(state))
    draws = np.vstack(means).T
    draw, row = np.indices(draws.shape).reshape(2, -1)
    return {"draw": draw, "row": row, "mean": draws.ravel()}


def aligned_pandas(frame: pl.DataFrame, data: Any, *, nullable: bool = False) -> Any:
    repeats = frame.height // len(data) if len(data) else 1
    return to_pandas(
        frame, data.index if repeats == 1 else data.index.repeat(repeats), nullable=nullable
    )


def predicted_lazily(request: Request, table: Table, keep: Sequence[str], data: Any) -> Any:
    converter = replace(table.converter(request.kinds(table), keep), where=" of a partition")

    def of_partition(partition: Any) -> Any:
        frame, outside = request.predicted(converter.chunk(to_polars(partition), 0))
        announce(outside.notices(request.state))
        return aligned_pandas(frame, partition, nullable=True)

    return data.map_partitions(of_partition, meta=of_partition(data._meta))
