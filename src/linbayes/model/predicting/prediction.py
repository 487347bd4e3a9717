"""Predictions for a chunk of rows: one row out for each row in, null where it is incomplete."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, cast

import numpy as np
import polars as pl

from linbayes.core.common.columns import Chunk, Kind, match_name, resolve_name
from linbayes.core.common.labels import label_of
from linbayes.core.common.notices import announce
from linbayes.core.decision import loss as losses
from linbayes.core.decision.amounts import best_amount
from linbayes.core.decision.loss import Loss
from linbayes.core.fits.fit import Columns
from linbayes.core.linalg.arrays import Array, Matrix, Vector, runs
from linbayes.core.predictive.conditional_survival import Lasted
from linbayes.core.predictive.mixed import MixedLaw
from linbayes.core.predictive.protocol import Law, Lifetime
from linbayes.core.summaries.blocks import TILE_CELLS, Block, map_rows
from linbayes.engine.parts import LocalParts
from linbayes.errors import InputError
from linbayes.model.imputation.traits import sharing_of
from linbayes.model.predicting.costs import costed, unit_costs
from linbayes.model.predicting.outside import Outside
from linbayes.model.predicting.request import Request
from linbayes.model.predicting.worth import with_empty_columns, worth_of
from linbayes.sources.frames import to_pandas, to_polars
from linbayes.sources.tables import Table

_WITH_HOLES = 64
_HAZARD_COLUMNS = ("median", "lower", "upper", "median_lower", "median_upper")
_REGRESSION_COLUMNS = ("mean", "std", "lower", "upper", "mean_lower", "mean_upper")
_OF_MEANS = {"mean", "std", "mean_lower", "mean_upper"}


@dataclass(frozen=True)
class Prediction:
    """The columns of `predict`."""

    request: Request

    def kinds(self, table: Table) -> dict[str, Kind]:
        request, state = self.request, self.request.state
        kinds = request.cost_kinds(table) | request.present(state.design.predictors, table)
        if (weights := request.weights_in(table)) is None:
            announce(request.assumed_weight())
        elif state.precisions:
            kinds[weights] = "number"
        if request.since is not None:
            name = self._since(kinds) or resolve_name(
                request.since, table.schema.kinds, " for since"
            )
            if kinds.setdefault(name, "number") not in ("number", "date"):
                raise InputError(f"since takes a column of times, and {name} is a category.")
        return kinds

    def _since(self, names: Mapping[str, Any]) -> str | None:
        return next(iter(match_name(self.request.since or "", names)), None)

    def columns(self, rows: Chunk) -> tuple[Columns, int]:
        """For rows that have all that the model can't fill in. Also how many rows each gives."""
        request, state = self.request, self.request.state
        block = replace(state.encode(rows), weight=self.precisions(rows))
        if state.design.classes:
            return self._of_classes(block, rows), 1
        costs = None if request.unit_loss is None else unit_costs(request.unit_loss, rows)
        # Intervals take many short array steps. On short tiles, threads only wait for each other.
        width = state.fit.width
        cells = TILE_CELLS * (2 if width > 64 else 1)
        since = self._lasted(rows)
        work = partial(self._of_numbers, costs, None if since is None else np.nan_to_num(since))
        values = map_rows(work, block, width=width, cells=cells)
        if since is not None:
            values[np.isnan(since)] = np.nan
        columns, repeats = self.named(values, rows)
        if request.denied_mean:
            denied = request.denied_rows(rows)
            for name in [*_OF_MEANS, "risk"] if request.unit_loss else _OF_MEANS:
                columns[name] = np.where(denied, np.nan, columns[name])
        return columns, repeats

    def named(self, values: Array, rows: Chunk) -> tuple[Columns, int]:
        """From `figures`, by row and response."""
        request = self.request
        names = list(_HAZARD_COLUMNS if request.state.method.has_baseline else _REGRESSION_COLUMNS)
        names += [
            f"{what}_after_{label_of(t)}" for t in request.times for what in ("p", "lower", "upper")
        ]
        names += [f"q_{label_of(q)}" for q in request.quantiles]
        names += [f"p_{label}" for label in request.classes]
        names += [] if request.unit_loss is None else ["action", "risk"]
        repeats, flat = values.shape[1], values.reshape(-1, len(names))
        columns: Columns = dict(zip(names, flat.T, strict=True))
        if request.loss is not None:
            each = rows.take(np.repeat(np.arange(len(rows)), repeats))
            columns |= self._decided(flat[:, -len(request.classes) :], each)
        return columns, repeats

    def _lasted(self, rows: Chunk) -> Vector | None:
        if self.request.since is None:
            return None
        name = str(self._since(rows.columns))
        since = np.asarray(rows.columns[name])
        if (bad := (since < 0) | np.isinf(since)).any():
            at = int(bad.argmax())
            raise InputError(
                f"{name} is {since[at]:g} in {rows.row(at)}, but a time is finite and not negative."
            )
        return since

    def precisions(self, rows: Chunk) -> Vector | None:
        """A row with no precision, or none above zero, has a mean but no interval of its own."""
        state = self.request.state
        if (weight := state.precisions_of(rows)) is None:
            return None
        return np.where(weight > 0, weight, np.inf if state.fit.known_errors else np.nan)

    def _of_numbers(self, costs: Matrix | None, since: Vector | None, rows: Block) -> Array:
        span = slice(rows.first, rows.first + len(rows))
        laws = self.request.laws(rows)
        own = None if costs is None else costs[:, span], None if since is None else since[span]
        return np.stack([self.figures(law, *own) for law in laws], axis=1)

    def figures(self, whole: Law, costs: Matrix | None, since: Vector | None = None) -> Matrix:
        """By row."""
        request, level = self.request, self.request.level or 0.95
        law = whole if since is None else _lasted(whole, since)
        mean, spread = law.mean, [] if request.state.method.has_baseline else [law.std()]
        found = [mean, *spread, *law.interval(level), *law.mean_interval(level)]
        for time in request.times:
            lasted: Any = _lasted(whole, np.zeros(len(mean))) if since is None else law
            found += [
                np.minimum(law.cdf_and_sf(np.full(len(mean), time))[1], 1.0),
                *lasted.survival_interval(time, level),
            ]
        found += map(law.quantile, request.quantiles)
        found += list(request.ranges.probabilities(law).T) if request.ranges else []
        if costs is not None:
            found += best_amount(law, *costs)
        return np.array(found).T

    def _of_classes(self, block: Block, rows: Chunk) -> Columns:
        request, state = self.request, self.request.state
        labels, log_proba = state.design.classes, request.log_proba(block)
        proba = np.exp(np.minimum(log_proba, 0.0))  # rounding can pass 1
        chosen = losses.predicted_class(log_proba, request.threshold)
        columns: Columns = {"predicted": pl.Series(state.classes).gather(chosen)}
        columns |= {f"p_{label}": values for label, values in zip(labels, proba.T, strict=True)}
        if request.level is not None:
            ends = request.proba_interval(block, request.level)
            for at, label in enumerate(labels):
                columns |= {f"lower_{label}": ends[:, at, 0], f"upper_{label}": ends[:, at, 1]}
        return columns if request.loss is None else columns | self._decided(proba, rows)

    def _decided(self, proba: Matrix, rows: Chunk) -> Columns:
        loss = cast(Loss, self.request.loss)
        known, found = (
            costed(loss, rows) & np.isfinite(proba[:, 0]),
            np.full((2, len(rows)), np.nan),
        )
        found[:, known] = losses.least_risk(
            proba[known], self.request.cost_table(rows.filter(known))
        )
        return {"action": gathered(self._actions(loss), found[0]), "risk": found[1]}

    def _actions(self, loss: Loss) -> list[Any]:
        """In one type, as a column must be: the classes' own, if the actions are the classes."""
        state, labels = self.request.state, [label_of(action) for action in loss.actions]
        if set(labels) <= set(state.design.classes):
            return state.typed(labels)
        same = len({type(action) for action in loss.actions}) == 1
        return list(loss.actions) if same and isinstance(loss.actions[0], int | float) else labels


def _lasted(law: Law, since: Vector) -> Law:
    return law.lasted(since) if isinstance(law, MixedLaw) else Lasted(cast(Lifetime, law), since)


def gathered(values: Any, places: Vector) -> pl.Series:
    return pl.Series(values).gather(pl.Series(places, nan_to_null=True).cast(pl.UInt32))


def _answered(answer: Prediction, rows: Chunk) -> tuple[pl.DataFrame, int]:
    columns, repeats = answer.columns(rows)
    for name in answer.request.worth:
        columns[f"worth_{name}"] = worth_of(answer.request, rows, name, answer.precisions, repeats)
    return pl.DataFrame(columns, nan_to_null=True), repeats


def _frame(answer: Prediction, chunk: Chunk) -> tuple[pl.DataFrame, Outside]:
    state = answer.request.state
    chunk = with_empty_columns(answer.request, chunk)
    needed = state.design.predictors.keys() & chunk.columns.keys()
    complete = state.design.nullable.complete(chunk, needed)
    usable = state.design.nullable.complete(chunk, needed - set(state.fillable))
    # A row with holes is predicted at many values of them, so such rows go a few at a time.
    parts = list(runs(np.flatnonzero(usable & ~complete), _WITH_HOLES))
    rows = chunk.filter(complete)
    frame, repeats = _answered(answer, rows)
    if rows is not chunk:
        frames = [frame, *(_answered(answer, chunk.take(at))[0] for at in parts)]
        frame, places = (
            pl.concat(frames, how="vertical_relaxed"),
            np.full((len(chunk), repeats), np.nan),
        )
        places[np.concatenate([np.flatnonzero(complete), *parts])] = np.arange(
            frame.height
        ).reshape(-1, repeats)
        frame = pl.DataFrame([gathered(values, places.ravel()) for values in frame])
        rows = state.standing_in(chunk.filter(usable))
    if repeats > 1:
        names = state.classes[-repeats:] if state.design.classes else state.layout.outcomes
        key, places = (
            "class" if state.design.classes else "response",
            np.tile(np.arange(repeats), len(chunk)),
        )
        frame = frame.with_columns(pl.Series(key, names).gather(places))
    if chunk.kept is not None:
        if clash := set(chunk.kept.columns) & set(frame.columns):
            raise InputError(
                f"The column {min(clash)} can't be kept, because the output has one of that name."
            )
        kept = chunk.kept if repeats == 1 else chunk.kept[np.repeat(np.arange(len(chunk)), repeats)]
        frame = kept.hstack(frame)
    return frame, Outside.of(state, rows)


def _pieces(answer: Prediction, chunk: Chunk) -> Iterator[Chunk]:
    return chunk.pieces(min(answer.request.state.design.block_rows, 2**16))


def predicted_frames(
    answer: Prediction, table: Table, keep: Sequence[str]
) -> Iterator[pl.DataFrame]:
    chunks, request = table.chunks(answer.kinds(table), keep), answer.request
    announce(request.null_means())
    pieces = chunks.split(partial(_pieces, answer)).map(partial(_frame, answer))
    assert isinstance(pieces, LocalParts)
    outside = Outside()
    for frame, more in pieces:
        outside = outside.merge(more)
        yield frame
    announce(outside.notices(request.state))


def aligned_pandas(frame: pl.DataFrame, data: Any, *, nullable: bool = False) -> Any:
    repeats = frame.height // len(data) if len(data) else 1
    return to_pandas(
        frame, data.index if repeats == 1 else data.index.repeat(repeats), nullable=nullable
    )


def predicted_lazily(answer: Prediction, table: Table, keep: Sequence[str], data: Any) -> Any:
    sharing = sharing_of(table, answer.kinds(table))
    converter = replace(table.converter(sharing.kinds, keep), where=" of a partition")

    announce(answer.request.null_means())

    def of_partition(partition: Any) -> Any:
        pieces = _pieces(answer, sharing.applied(converter.chunk(to_polars(partition), 0)))
        frames, outside = zip(*(_frame(answer, piece) for piece in pieces), strict=True)
        announce(reduce(Outside.merge, outside).notices(answer.request.state))
        frame = pl.concat(frames, how="vertical_relaxed")
        return aligned_pandas(frame, partition, nullable=True)

    return data.map_partitions(of_partition, meta=of_partition(data._meta))
