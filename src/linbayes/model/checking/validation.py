"""`validate`: the scores of `evaluate`, out of sample."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from linbayes.core.common import checks
from linbayes.core.common.columns import Categories, Chunk, Kind, resolve_name
from linbayes.core.common.notices import Notice, announce
from linbayes.core.families.family import Law
from linbayes.core.inference.calibration import validation_figures
from linbayes.core.linalg.arrays import Matrix, Vector
from linbayes.core.summaries.blocks import Block
from linbayes.display.evaluation import Scores
from linbayes.display.results import plain
from linbayes.errors import InputError, counted
from linbayes.formula.evaluate import label_places
from linbayes.formula.knots import Counts
from linbayes.model.checking import scoring
from linbayes.model.checking.held_out import FOLD, HeldOut, refitted, with_column
from linbayes.model.predicting.request import Request
from linbayes.model.rows import UsableRows, label_kind, ordered_kind
from linbayes.model.sampling import tickets
from linbayes.sources.tables import Table

_MOST_FOLDS, _WITH_HOLES, _IN_TIME = 1000, 10, 5


def _by_place(count: int, seed: int, chunk: Chunk, before: int) -> Chunk:
    """Each run of `count` rows goes to all the folds, in an order of its own."""
    start = before - before % count
    n_runs = -(-(before + len(chunk) - start) // count)
    folds = (
        tickets(start + np.arange(n_runs * count), seed).reshape(n_runs, count).argsort().ravel()
    )
    return with_column(chunk, FOLD, folds[before - start :][: len(chunk)])


def _by_label(by: str, folds: Mapping[str, int], chunk: Chunk) -> Chunk:
    labels = Categories.of(chunk.columns[by], boolean=False)
    return with_column(chunk, FOLD, label_places(labels.labels, folds)[labels.codes])


def _by_time(after: str, starts: Vector, chunk: Chunk) -> Chunk:
    times = np.asarray(chunk.columns[after])
    return with_column(chunk, FOLD, np.searchsorted(starts, times, "right") - 1)


def _starts_in_time(rows: UsableRows, counts: Counts, after: str, folds: int | str) -> Vector:
    """The first time of each fold. They share the later half of the rows, and split no time."""

    def tallied(times: Vector, weights: Vector | None) -> tuple[Vector, Vector]:
        distinct, places = np.unique(times, return_inverse=True)
        return distinct, np.bincount(places, weights).astype(float)

    found = rows.parts.fold(
        lambda chunk: tallied(np.asarray(chunk.columns[after]), counts(chunk)),
        lambda a, b: tallied(np.append(a[0], b[0]), np.append(a[1], b[1])),
    )
    if found is None:
        raise rows.none_left()
    times, sizes = found
    if len(times) < 2:
        raise InputError(f"{after} has one value, so no row comes after another.")
    first = int(
        np.clip(np.searchsorted(sizes.cumsum() - sizes / 2, sizes.sum() / 2), 1, len(times) - 1)
    )
    later, what = len(times) - first, f"values of {after} in the later half of the rows"
    count = (
        min(_IN_TIME, later) if isinstance(folds, str) else _fold_count(folds, later, what, rows)
    )
    return times[first + np.arange(count) * later // count]


def _has_holes(chunk: Chunk) -> bool:
    return not chunk.complete().all()


def _tally(
    request: Request, chunk: Chunk, block: Block, forecast: Any, logs: Matrix | None
) -> scoring.Tally:
    if logs is not None and not request.state.design.classes:
        forecast = [_KnownDensity(law, own) for law, own in zip(forecast, logs.T, strict=True)]
    return scoring.Tally.of(request, chunk, block, forecast)


@dataclass(frozen=True)
class _KnownDensity:
    """A law whose density at the rows' own responses is known better than it gives it."""

    law: Law
    logs: Vector

    def log_density(self, y: Vector) -> Vector:
        return self.logs

    def __getattr__(self, name: str) -> Any:
        return getattr(self.law, name)


def validate(
    request: Request,
    table: Table,
    folds: int | str,
    by: str | None,
    seed: int | None,
    *,
    after: str | None = None,
    refits: bool = True,
) -> Scores:
    state = request.state
    also: dict[str, Kind] = {}
    scoring.require_one_to_decide(request)
    if folds != "loo":
        checks.whole_number('folds, unless "loo",', folds, low=2, high=_MOST_FOLDS)
    seed = (
        int(np.random.default_rng().integers(2**32))
        if seed is None
        else checks.whole_number("seed", seed, low=0)
    )
    if by is not None:
        by, kind = label_kind(table, by, state.design.kinds, "by")
        also = {by: kind}
    if after is not None:
        if by is not None:
            raise InputError("by and after are two ways to split the rows. Give one at a time.")
        after, kind = ordered_kind(table, after, state.design.kinds, "after")
        also = {after: kind}
    for name in state.design.dispensable:
        resolve_name(name, table.schema.kinds, ", which fitting needs")
    rows = scoring.labelled_rows(request, table, also, holes=True)
    rows.keep()
    if folds == "loo" and not also and rows.optional and rows.parts.fold(_has_holes, operator.or_):
        folds = min(_WITH_HOLES, rows.parts.fold(len, operator.add) or 0)
        text = (
            f"Holes are filled anew in each fold, so {folds} folds take the place of leave-one-out."
        )
        announce([Notice("data", text)])
    held = HeldOut(request, rows, _tally, scoring.Tally.merge)
    if after is not None:
        counts = state.design.row_counts(None if state.precisions else rows.weights)
        starts = _starts_in_time(rows, counts, after, folds)
        folds = len(starts)
        held.in_folds(folds, rows.parts.map(partial(_by_time, after, starts)), forward=True)
    elif by is not None:
        labels = rows.parts.fold(
            lambda c: Categories.of(c.columns[by], boolean=False).present(), operator.or_
        )
        count = _fold_count(folds, len(labels or ()), f"levels of {by}", rows)
        order = np.random.default_rng(seed).permutation(len(labels or ())) % count
        held.in_folds(
            count,
            rows.parts.map(
                partial(_by_label, by, dict(zip(sorted(labels or ()), order.tolist(), strict=True)))
            ),
        )
    elif folds != "loo":
        count = _fold_count(folds, rows.parts.fold(len, operator.add) or 0, "rows", rows)
        held.in_folds(count, rows.parts.numbered(len, partial(_by_place, count, seed)))
    else:
        held.request = replace(request, state=refitted(state, rows)) if refits else request
        held.one_by_one(refits=refits)
    if held.total is None:
        raise InputError(
            "No row can be predicted from the others: each has a level of its own, or is needed "
            "for the fit. If the folds are by a category of the model, make it a group term."
        )
    if held.n_unpredicted:
        text = (
            "Left out of the scores, as the other rows can't predict them: "
            f"{counted(held.n_unpredicted, 'row')}."
        )
        announce([Notice("data", text)])
    announce(dict.fromkeys(held.warnings))
    more: dict[str, Any] = {"folds": folds, "by": by, "n_unpredicted": held.n_unpredicted}
    if after is not None:
        more["after"] = after
    if held.total.classes is not None:
        more |= {k: plain(v) for k, v in validation_figures(held.total.classes.rankings).items()}
    scores = scoring.finished(request, rows, held.total, **more)
    if after is not None and state.design.has_trials:  # only the later rows were split by outcome
        later = rows.parts.map(lambda c: c.filter(c.columns[after] >= starts[0]))
        scores["n_rows"] = held.total.n_rows - rows.within(later).trials(state.design)[0]
    return scores


def _fold_count(folds: int | str, most: int, what: str, rows: UsableRows) -> int:
    if not most:
        raise rows.none_left()
    count = most if isinstance(folds, str) else folds
    if not 2 <= count <= most:
        raise InputError(f"There are {most:,} {what}, too few for {max(count, 2)} folds.")
    if count > _MOST_FOLDS:
        raise InputError(
            f"There are {most:,} {what}, too many to leave out in turn. Give folds=10."
        )
    return count
