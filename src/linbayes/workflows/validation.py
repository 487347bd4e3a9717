"""`validate`: the scores of `evaluate`, by cross-validation."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np

from linbayes.common import checks
from linbayes.common.arrays import Vector
from linbayes.common.columns import Categories, Chunk, Kind, resolve_name
from linbayes.common.notices import Notice, announce
from linbayes.core.decision.scores import Report
from linbayes.display.evaluation import Scores
from linbayes.errors import InputError, counted, quoted
from linbayes.formula.evaluate import label_places
from linbayes.formula.knots import Counts
from linbayes.io.tables import Table
from linbayes.model.data.complete_rows import UsableRows, label_kind, ordered_kind
from linbayes.model.predicting.request import Request
from linbayes.model.scoring import evaluation
from linbayes.model.scoring.dealing import FOLD, Clusters, Deck, RowCounts, by_subject, with_column
from linbayes.model.scoring.held_out import DEALT_FOLDS, HeldOut, effective_tally
from linbayes.model.scoring.refitting import refitted, repeats_search
from linbayes.model.state import State
from linbayes.model.subjects.spans import as_subjects, count_subjects, has_spans

S = TypeVar("S")

_MOST_FOLDS = 1000
# These numbers of folds take the place of leave-one-out.
_FOLDS_WITH_IMPUTATION, _FOLDS_IN_TIME = 10, 5
FOLDS_WITH_SEARCH = 5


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
    """Score each row by a fit that never saw it.

    `folds` is a number or "loo". No level of `by` is split between folds. With `after`, later rows
    are predicted from earlier ones. Without `refits`, leave-one-out uses its formula alone.
    """
    state = request.state
    evaluation.require_one_to_decide(request)
    if folds != "loo":
        checks.whole_number('folds, unless "loo",', folds, low=2, high=_MOST_FOLDS)
    if seed is None:
        seed = int(np.random.default_rng().integers(2**32))
    seed = checks.whole_number("seed", seed, low=0)
    by, after, also = _splitting_columns(state, table, by, after)
    rows = evaluation.labelled_rows(request, table, also, holes=True, to_search=True)
    rows.keep()
    scored = rows
    if after is not None:
        starts = _starts_in_time(as_subjects(rows), rows.row_counts(state.design), after, folds)
        scored = rows.within(rows.parts.map(partial(_from_time, after, starts[0])))
    request = evaluation.with_row_factors(request, scored)
    held_out = HeldOut(request, rows, effective_tally(scored), evaluation.Tally.merge)
    if after is not None:
        folds = len(starts)
        held_out.in_folds(folds, rows.parts.map(partial(_by_time, after, starts)), forward=True)
    elif by is not None:
        _in_folds_by(held_out, by, folds, seed)
    elif folds != "loo":
        _in_random_folds(held_out, int(folds), seed)
    else:
        folds = leave_each_out(held_out, seed, refits=refits)
    total = _announced_total(held_out)
    further: Report = {
        "folds": held_out.n_batches or folds,
        "by": by,
        "n_unpredicted": held_out.n_unpredicted,
    }
    if after is not None:
        further["after"] = after
    if request.response.is_ranked(request):
        as_scored = after is not None or not refits or held_out.in_large_folds
        by_fit = held_out.by_fit if as_scored else _fits_to_rank(held_out, folds, by, seed)
        further |= evaluation.ranking_scores(request, by_fit, total)
    scores = evaluation.finished(request, rows, total, further)
    if after is not None:  # of any rows of trials, only the later ones were split by outcome
        scores["n_rows"] = total.n_rows - scored.trials(state.design).n_split
    elif by is None and folds != "loo":  # several folds may share a row of many counts
        n_rows = (rows.parts.fold(len, operator.add) or 0) - rows.trials(state.design).n_empty
        scores["n_rows"] = n_rows - held_out.n_unpredicted
        if "n_subjects" in scores and not has_spans(rows):
            scores["n_subjects"] = scores["n_rows"]
    return scores


def _splitting_columns(
    state: State, table: Table, by: str | None, after: str | None
) -> tuple[str | None, str | None, dict[str, Kind]]:
    """Return the table's names for `by` and `after`, and how to read what decides the folds."""
    kinds: dict[str, Kind] = {}
    if by is not None:
        by, kind = label_kind(table, by, state.design.kinds, "by")
        kinds[by] = kind
    if after is not None:
        if by is not None:
            raise InputError("by and after are two ways to split the rows. Give one at a time.")
        after, kind = ordered_kind(table, after, state.design.kinds, "after")
        kinds[after] = kind
    for name in state.design.dispensable:
        resolve_name(name, table.schema.kinds, ", which fitting needs")
    return by, after, kinds or evaluation.cluster_kinds(state, table)


def _announced_total(held_out: HeldOut[evaluation.Tally]) -> evaluation.Tally:
    """Return the sums over all folds, and give the warnings of their fits."""
    if (total := held_out.total) is None:
        raise InputError(
            "No row can be predicted from the others: each has a level or a class that only its "
            "fold has, or is needed for the fit. If the folds are by a category of the model, "
            "make it a group term."
        )
    if held_out.n_unpredicted:
        text = (
            "Left out of the scores, as the other rows can't predict them: "
            f"{counted(held_out.n_unpredicted, 'row')}."
        )
        announce([Notice("data", text)])
    announce(dict.fromkeys(held_out.warnings))
    return total


def leave_each_out(held_out: HeldOut[S], seed: int = 0, *, refits: bool = True) -> int | str:
    """Score each row by a fit without it. Return "loo", or the number of folds that stood in."""
    rows, state = held_out.rows, held_out.request.state
    if repeats_search(state, rows):
        count = _in_random_folds(held_out, FOLDS_WITH_SEARCH, seed, or_fewer=True)
        text = f"Each fold repeats the search, so {count} folds take the place of leave-one-out."
        announce([Notice("data", text)])
        return count
    if _has_missing_values(rows):
        count = _in_random_folds(held_out, _FOLDS_WITH_IMPUTATION, seed, or_fewer=True)
        text = (
            f"Holes are filled anew in each fold, so {count} folds take the place of leave-one-out."
        )
        announce([Notice("data", text)])
        return count
    if refits:
        refit = refitted(state, rows)
        if refit.design.classes != state.design.classes:
            absent = set(state.design.classes) - set(refit.design.classes)
            raise InputError(f"No row to fit on has the class {quoted(min(absent))}.")
        held_out.request = replace(held_out.request, state=refit)
    held_out.one_by_one(refits=refits)
    return "loo"


def _has_missing_values(rows: UsableRows) -> bool:
    if not rows.optional:
        return False
    return bool(rows.parts.fold(lambda chunk: not chunk.complete().all(), operator.or_))


def _in_random_folds(held_out: HeldOut[S], folds: int, seed: int, *, or_fewer: bool = False) -> int:
    """Deal the clusters, the subjects or else the rows' counts to folds. Return how many folds."""
    state, rows = held_out.request.state, held_out.rows

    def n_folds_for(n_units: int, units: str) -> int:
        return _fold_count(min(folds, n_units) if or_fewer else folds, n_units, units, rows)

    if clusters := Clusters.of(state, rows):
        count = n_folds_for(len(clusters), "subjects" if state.design.visits else "clusters")
        dealt = rows.parts.map(partial(clusters.in_folds, count, seed))
    elif has_spans(rows):
        n_subjects = count_subjects(rows)
        count = n_folds_for(n_subjects, "subjects")
        dealt = rows.parts.map(partial(by_subject, Deck(n_subjects, count, seed)))
    else:
        counts = RowCounts(state.design, rows.weights, rows.row_design.copies)
        n_cards = rows.parts.fold(counts.n_cards, operator.add) or 0
        count = n_folds_for(n_cards, "rows")
        deal = partial(counts.in_folds, Deck(n_cards, count, seed))
        dealt = rows.parts.numbered(counts.n_cards, deal)
    held_out.in_folds(count, dealt)
    return count


def _in_folds_by(held_out: HeldOut[S], by: str, folds: int | str, seed: int) -> None:
    """Deal the levels of a column to folds at random, and score each fold."""
    rows = held_out.rows
    present = as_subjects(rows).parts.fold(
        lambda chunk: Categories.of(chunk.columns[by], boolean=False).present(), operator.or_
    )
    labels = sorted(present or ())
    count = _fold_count(folds, len(labels), f"levels of {by}", rows)
    dealt = np.random.default_rng(seed).permutation(len(labels)) % count
    fold_of_label = dict(zip(labels, dealt.tolist(), strict=True))
    held_out.in_folds(count, rows.parts.map(partial(_by_label, by, fold_of_label)))


def _by_label(by: str, fold_of_label: Mapping[str, int], chunk: Chunk) -> Chunk:
    """Give each row the fold of its label."""
    labels = Categories.of(chunk.columns[by], boolean=False)
    return with_column(chunk, FOLD, label_places(labels.labels, fold_of_label)[labels.codes])


def _by_time(after: str, starts: Vector, chunk: Chunk) -> Chunk:
    """Give each row the fold in which its time lies. A row before the first has fold -1."""
    times = np.asarray(chunk.columns[after])
    return with_column(chunk, FOLD, np.searchsorted(starts, times, "right") - 1)


def _from_time(after: str, start: float, chunk: Chunk) -> Chunk | None:
    """Return the rows from this time on, or None if there are none."""
    rows = chunk.filter(np.asarray(chunk.columns[after]) >= start)
    return rows if len(rows) else None


def _starts_in_time(rows: UsableRows, counts: Counts, after: str, folds: int | str) -> Vector:
    """Return each fold's first time. Folds share the later half of the rows, and split no time."""

    def by_time(times: Vector, weights: Vector | None) -> tuple[Vector, Vector]:
        distinct, places = np.unique(times, return_inverse=True)
        return distinct, np.bincount(places, weights).astype(float)

    tallied = rows.parts.fold(
        lambda chunk: by_time(np.asarray(chunk.columns[after]), counts(chunk)),
        lambda a, b: by_time(np.append(a[0], b[0]), np.append(a[1], b[1])),
    )
    if tallied is None:
        raise rows.none_left()
    times, sizes = tallied
    if len(times) < 2:
        raise InputError(f"{after} has one value, so no row comes after another.")
    median = np.searchsorted(sizes.cumsum() - sizes / 2, sizes.sum() / 2)
    first = int(np.clip(median, 1, len(times) - 1))
    n_later = len(times) - first
    if isinstance(folds, str):
        count = min(_FOLDS_IN_TIME, n_later)
    else:
        units = f"values of {after} in the later half of the rows"
        count = _fold_count(folds, n_later, units, rows)
    return times[first + np.arange(count) * n_later // count]


def _fits_to_rank(
    held_out: HeldOut[evaluation.Tally], folds: int | str, by: str | None, seed: int
) -> list[evaluation.Tally]:
    """Return tallies that each hold the rows of one fit: these folds' own, or fewer and larger."""
    if folds != "loo" or by is not None:
        sums = [tally.sums for tally in held_out.by_fit]
        n_rows = sum(tally.n_rows for tally in held_out.by_fit)
        if len(sums) <= DEALT_FOLDS or held_out.request.response.has_pairs(sums, n_rows):
            return held_out.by_fit
    request = replace(held_out.request, only_ranks=True)
    larger = replace(held_out, request=request, by_fit=[], warnings=[])
    if by is not None:
        _in_folds_by(larger, by, DEALT_FOLDS, seed)
    elif _has_missing_values(held_out.rows) or held_out.request.state.findings:
        _in_random_folds(larger, DEALT_FOLDS, seed, or_fewer=True)
    else:
        larger.in_dealt_folds(seed)
    return larger.by_fit


def _fold_count(folds: int | str, n_units: int, units: str, rows: UsableRows) -> int:
    """Return the number of folds, which for "loo" is one for each unit. Refuse too few or many."""
    if not n_units:
        raise rows.none_left()
    count = n_units if isinstance(folds, str) else folds
    if not 2 <= count <= n_units:
        raise InputError(f"There are {n_units:,} {units}, too few for {max(count, 2)} folds.")
    if count > _MOST_FOLDS:
        raise InputError(
            f"There are {n_units:,} {units}, too many to leave out in turn. Give folds=10."
        )
    return count
