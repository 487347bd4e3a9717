"""`validate`: the scores of `evaluate`, out of sample."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from linbayes.core.common import checks
from linbayes.core.common.columns import Categories, Chunk, Kind, resolve_name
from linbayes.core.common.notices import Notice, announce
from linbayes.core.inference.calibration import calibration_figures
from linbayes.core.linalg.arrays import Vector
from linbayes.display.evaluation import Scores
from linbayes.display.results import plain
from linbayes.engine.parts import merge_all
from linbayes.errors import InputError, counted, quoted
from linbayes.formula.evaluate import label_places
from linbayes.formula.knots import Counts
from linbayes.model.checking import scoring
from linbayes.model.checking.dealing import FOLD, Clusters, Deck, RowCounts, by_subject, with_column
from linbayes.model.checking.held_out import DEALT_FOLDS, HeldOut, effective_tally, ranking_scores
from linbayes.model.checking.refitting import refitted
from linbayes.model.predicting.request import Request
from linbayes.model.rows import UsableRows, label_kind, ordered_kind
from linbayes.model.subjects.spans import as_subjects, count_subjects, has_spans
from linbayes.sources.tables import Table

_MOST_FOLDS, _WITH_HOLES, _IN_TIME = 1000, 10, 5
_FEWEST_TO_RANK = 10  # rows in a fold


def _in_random_folds(held: HeldOut[Any], folds: int, seed: int, *, or_fewer: bool = False) -> int:
    """Deal the rows' counts to folds, and return the number of those."""
    state, rows = held.request.state, held.rows
    if clusters := Clusters.of(state, rows):
        count = _fold_count(
            min(folds, len(clusters)) if or_fewer else folds, len(clusters), "clusters", rows
        )
        held.in_folds(count, rows.parts.map(partial(clusters.in_folds, count, seed)))
        return count
    if has_spans(rows):
        n_subjects = count_subjects(rows)
        count = _fold_count(
            min(folds, n_subjects) if or_fewer else folds, n_subjects, "subjects", rows
        )
        held.in_folds(count, rows.parts.map(partial(by_subject, Deck(n_subjects, count, seed))))
        return count
    counts = RowCounts(state.design, rows.weights, rows.row_design.copies)
    n_cards = rows.parts.fold(counts.n_cards, operator.add) or 0
    count = _fold_count(min(folds, n_cards) if or_fewer else folds, n_cards, "rows", rows)
    deal = partial(counts.in_folds, Deck(n_cards, count, seed))
    held.in_folds(count, rows.parts.numbered(counts.n_cards, deal))
    return count


def _by_label(by: str, folds: Mapping[str, int], chunk: Chunk) -> Chunk:
    labels = Categories.of(chunk.columns[by], boolean=False)
    return with_column(chunk, FOLD, label_places(labels.labels, folds)[labels.codes])


def _by_time(after: str, starts: Vector, chunk: Chunk) -> Chunk:
    times = np.asarray(chunk.columns[after])
    return with_column(chunk, FOLD, np.searchsorted(starts, times, "right") - 1)


def _from_time(after: str, start: float, chunk: Chunk) -> Chunk | None:
    rows = chunk.filter(np.asarray(chunk.columns[after]) >= start)
    return rows if len(rows) else None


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


def _has_holes(rows: UsableRows) -> bool:
    if not rows.optional:
        return False
    return bool(rows.parts.fold(lambda chunk: not chunk.complete().all(), operator.or_))


def leave_each_out(held: HeldOut[Any], seed: int = 0, *, refits: bool = True) -> int | str:
    """Score each row by a fit without it. Return "loo", or the number of folds that stood in."""
    rows, state = held.rows, held.request.state
    if _has_holes(rows):
        count = _in_random_folds(held, _WITH_HOLES, seed, or_fewer=True)
        text = (
            f"Holes are filled anew in each fold, so {count} folds take the place of leave-one-out."
        )
        announce([Notice("data", text)])
        return count
    if refits:
        own = refitted(state, rows)
        if own.design.classes != state.design.classes:
            absent = set(state.design.classes) - set(own.design.classes)
            raise InputError(f"No row to fit on has the class {quoted(min(absent))}.")
        held.request = replace(held.request, state=own)
    held.one_by_one(refits=refits)
    return "loo"


def _in_folds_by(held: HeldOut[Any], by: str, folds: int | str, seed: int) -> None:
    rows = held.rows
    labels = as_subjects(rows).parts.fold(
        lambda c: Categories.of(c.columns[by], boolean=False).present(), operator.or_
    )
    count = _fold_count(folds, len(labels or ()), f"levels of {by}", rows)
    order = np.random.default_rng(seed).permutation(len(labels or ())) % count
    by_label = dict(zip(sorted(labels or ()), order.tolist(), strict=True))
    held.in_folds(count, rows.parts.map(partial(_by_label, by, by_label)))


def _mostly_paired(fits: list[scoring.Tally]) -> bool:
    """Say whether folds hold enough rows of differing classes, or with events, to rank them."""
    if all(fit.classes is None for fit in fits):
        return sum(fit.n_rows for fit in fits) >= _FEWEST_TO_RANK * len(fits)
    totals = np.array([fit.classes.counts.sum(axis=1) for fit in fits if fit.classes])
    mixed = (np.count_nonzero(totals, axis=1) > 1) & (totals.sum(axis=1) >= _FEWEST_TO_RANK)
    return bool(totals[mixed].sum() >= 0.8 * totals.sum())


def _ranked_fits(
    held: HeldOut[scoring.Tally], folds: int | str, by: str | None, seed: int
) -> list[scoring.Tally]:
    """Return tallies that each hold the rows of one fit: these folds' own, or fewer and larger."""
    each_alone = folds == "loo" and by is None
    if not each_alone and (len(held.by_fit) <= DEALT_FOLDS or _mostly_paired(held.by_fit)):
        return held.by_fit
    larger = replace(held, by_fit=[], warnings=[])
    if by is not None:
        _in_folds_by(larger, by, DEALT_FOLDS, seed)
    elif _has_holes(held.rows):
        _in_random_folds(larger, DEALT_FOLDS, seed, or_fewer=True)
    else:
        larger.in_dealt_folds(seed)
    return larger.by_fit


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
    also |= {} if by or after else scoring.cluster_kinds(state, table)
    rows = scoring.labelled_rows(request, table, also, holes=True)
    rows.keep()
    scored = rows
    if after is not None:
        counts = rows.row_counts(state.design)
        starts = _starts_in_time(as_subjects(rows), counts, after, folds)
        scored = rows.within(rows.parts.map(partial(_from_time, after, starts[0])))
    request = scoring.with_row_factors(request, scored)
    held = HeldOut(request, rows, effective_tally(scored), scoring.Tally.merge)
    if after is not None:
        folds = len(starts)
        held.in_folds(folds, rows.parts.map(partial(_by_time, after, starts)), forward=True)
    elif by is not None:
        _in_folds_by(held, by, folds, seed)
    elif folds != "loo":
        _in_random_folds(held, int(folds), seed)
    else:
        folds = leave_each_out(held, seed, refits=refits)
    if (total := held.total) is None:
        raise InputError(
            "No row can be predicted from the others: each has a level or a class that only its "
            "fold has, or is needed for the fit. If the folds are by a category of the model, "
            "make it a group term."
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
    if total.classes is not None or total.censored is not None:
        as_scored = after is not None or not refits
        fits = held.by_fit if as_scored else _ranked_fits(held, folds, by, seed)
        more |= ranking_scores(
            fits, censored=total.censored is not None, level=request.level or 0.95
        )
        if (ranked := (merge_all(scoring.Tally.merge, fits) or total).classes) is not None:
            more |= {k: plain(v) for k, v in calibration_figures(ranked.rankings).items()}
    scores = scoring.finished(request, rows, total, **more)
    if after is not None and state.design.has_trials:  # only the later rows were split by outcome
        scores["n_rows"] = total.n_rows - scored.trials(state.design)[0]
    elif after is None and by is None and folds != "loo":  # folds may share a row of many counts
        n_rows = (rows.parts.fold(len, operator.add) or 0) - rows.trials(state.design)[1]
        scores["n_rows"] = n_rows - held.n_unpredicted
        if "n_subjects" in scores and not has_spans(rows):
            scores["n_subjects"] = scores["n_rows"]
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
