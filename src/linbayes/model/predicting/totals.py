"""`predict(total=True)`: the sum of the rows' responses, overall or for each value of `by`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np
import polars as pl

from linbayes.common import checks
from linbayes.common.arrays import Array, Indices, Mask, Matrix, Vector
from linbayes.common.columns import Categories, Chunk, Kind, match_name, typed_labels
from linbayes.common.labels import sorted_labels
from linbayes.common.notices import Notice, announce
from linbayes.core.decision.loss import cost_columns
from linbayes.core.factors.kept_levels import levels_in
from linbayes.core.families.gaussian import Gaussian
from linbayes.core.fits.fit import linear, of_numbers
from linbayes.core.inference.group_totals import over_many_groups
from linbayes.core.inference.sums import Addends, predictives_of_sums
from linbayes.core.predictive.lifetimes import MedianOfMean
from linbayes.core.predictive.protocol import Predictive
from linbayes.core.summaries.blocks import Block
from linbayes.errors import InputError, counted, listing
from linbayes.formula.design import Design
from linbayes.formula.knots import Counts
from linbayes.formula.responses import trials
from linbayes.io.tables import Table
from linbayes.model.data.complete_rows import label_kind
from linbayes.model.data.subsample import all_rows, in_own_order
from linbayes.model.imputation.missing_values import COARSE
from linbayes.model.predicting.costs import cost_values
from linbayes.model.predicting.denied_means import FEW_ROWS
from linbayes.model.predicting.outside import Outside
from linbayes.model.predicting.prediction import Prediction
from linbayes.model.predicting.request import Request
from linbayes.model.responses.number_columns import (
    MEDIAN_COLUMNS,
    named_summaries,
    summaries,
    summary_names,
)

MOST_ROWS, MOST_TOTALS = 5_000_000, 10_000
_MOST_TRIALS = 10**15
_TOTALS_AT_ONCE = 256  # whose closed forms share one marginal posterior
_TRIALS = " trials"


def totals(
    request: Request,
    table: Table,
    by: str | Sequence[str] | None,
    *,
    total: bool,
    keep: Sequence[str],
    weights: str | None = None,
) -> pl.DataFrame:
    """Return the columns of `predict`, with a row for each total and response.

    Of two classes, a total is the number of events. `weights` counts the copies of each row.
    """
    if not total:
        what = "by splits" if by is not None else "weights counts the rows of"
        raise InputError(f"{what} a total, so it needs total=True (--total).")
    if keep:
        raise InputError("A total has no row to keep columns of. To split it by one, give by.")
    _require_summable(request)
    state = request.state
    kinds = Prediction(request).kinds(table)
    counts, counted_by = _counting(request, table, weights)
    kinds |= dict.fromkeys(counted_by, "number")
    by_kinds = dict(label_kind(table, name, kinds, "by") for name in checks.column_names("by", by))
    kinds |= by_kinds
    rows = all_rows(table.chunks(kinds), MOST_ROWS, "A total")
    labels, total_of_row = _split(rows, by_kinds, table)
    rows = request.with_empty_groups_named(rows)
    is_null = np.bincount(total_of_row, ~_complete(request, rows, counted_by), len(labels)) > 0
    # An order that the values decide makes the sums the same from any source.
    order = in_own_order(rows)
    order = order[~is_null[total_of_row[order]]]
    order = order[np.argsort(total_of_row[order], kind="stable")]
    if counted_by:
        copies = np.zeros(len(rows))
        copies[order] = _whole(
            counts(rows.take(order)), counted_by, is_held=not state.design.classes
        )
        if state.design.classes:  # the copies of a row are then its trials
            rows = replace(rows, columns={**rows.columns, _TRIALS: copies})
        else:
            order = np.repeat(order, copies[order].astype(np.intp))
    if request.denied_mean:
        excess = np.bincount(total_of_row[order], request.denied_rows(rows)[order] - FEW_ROWS)
        if (excess > 0).any():  # in some total, more than a few rows have no mean
            request.require_mean()
    announce(Outside.of(state, state.standing_in(rows.take(order))).notices(state))
    present, starts = np.unique(total_of_row[order], return_index=True)
    frame, n_responses = _frame(request, rows.take(order), np.append(starts, len(order)))
    places = np.full((len(labels), n_responses), None)
    places[present] = np.arange(frame.height).reshape(-1, n_responses)
    frame = frame.select(pl.all().gather(pl.Series(places.ravel().tolist(), dtype=pl.UInt32)))
    if n_responses > 1:
        frame = frame.with_columns(response=pl.Series(state.layout.outcomes * len(labels)))
    for place, (name, kind) in enumerate(by_kinds.items()):
        if name in frame.columns:
            raise InputError(f"by can't be {name}, because the output has a column of that name.")
        column = _typed(name, kind, [of_total[place] for of_total in labels], n_responses)
        frame = frame.insert_column(place, column)
    return frame


def _require_summable(request: Request) -> None:
    """Refuse a model or an option that gives no total, and warn of a sum of logs."""
    state = request.state
    if not request.response.has_total:
        raise InputError(
            "A total is for a regression of numbers that have means, of two classes or of trials, "
            f"and this {state.name} model is none of those."
        )
    if request.times or request.worth or request.since is not None:
        raise InputError(
            "times, since and worth are about single rows, so a total can't take them."
        )
    if state.fit.no_intervals:
        raise InputError(
            f"A total needs intervals, and this fit has none. {state.fit.no_intervals}"
        )
    if (cluster := state.row_design.cluster) is not None:
        raise InputError(
            f"A total's interval needs to know how alike the rows of one {cluster} are, and "
            f"clustered errors don't say. Fit a group term, (1 | {cluster}), in place of cluster."
        )
    if state.design.logged and request.shift is None:
        text = (
            f"This total is a sum of logs. For the total of {state.design.logged[0]}, give "
            'units="original" (--units original).'
        )
        announce([Notice("data", text)])


def _counting(request: Request, table: Table, given: str | None) -> tuple[Counts, list[str]]:
    """Return what says how many copies or trials each row stands for, and the columns it reads."""
    if given is not None:
        name = request.column_of_counts(given, table)
        return partial(trials.given_counts, name), [name]
    response, names = request.state.design.formula.responses[0], request.response.trial_columns
    if lacking := [name for name in names if not match_name(name, table.names)]:
        raise InputError(
            f"A total of successes needs each row's trials, and these rows have no "
            f"{listing(lacking)}. Add that, or name the column of trials with weights=."
        )
    weights = _column_of_counts(request, table)
    count = trials.number_of(response) if response.is_trials else None
    read = list(dict.fromkeys([*names, *filter(None, [weights])]))
    return partial(trials.row_counts, count, weights), read


def _column_of_counts(request: Request, table: Table) -> str | None:
    """Return the table's column of weights, if those say how many copies of each row there are."""
    name = None if request.state.precisions else request.weights_in(table)
    if name and request.state.row_design.sampled:
        raise InputError(
            f"A total is of the rows as they stand, and {name} holds sampling weights, whose "
            "size means nothing. Drop that column to count each row once, name a column of counts "
            "with weights=, or multiply a weighted mean, from means, by the size of the population."
        )
    return name


def _complete(request: Request, rows: Chunk, counted_by: list[str]) -> Mask:
    """Mark the rows that have all that the model can't impute, and warn of any others."""
    design = request.state.design
    needed = (design.predictors.keys() | set(counted_by)) - set(request.state.fillable)
    complete = design.nullable.complete(rows, (name for name in rows.columns if name in needed))
    if not complete.all():
        lacking = counted(int((~complete).sum()), "row")
        announce([Notice("data", f"A total is null if any of its rows is incomplete: {lacking}.")])
    return complete


def _split(
    rows: Chunk, by: Mapping[str, Kind], table: Table
) -> tuple[list[tuple[str | None, ...]], Indices]:
    """Return the combinations of `by` that the rows have, in order, and each row's place."""
    totals: list[tuple[str | None, ...]] = [()]
    total_of_row = np.zeros(len(rows), np.intp)
    for name, kind in by.items():
        labels, places = _values_of(rows, name, kind == "boolean", table)
        found, total_of_row = np.unique(total_of_row * len(labels) + places, return_inverse=True)
        if len(found) > MOST_TOTALS + (None in labels):
            raise InputError(
                f"by takes at most {MOST_TOTALS:,} values, and {' by '.join(by)} has "
                f"{len(found):,}{' or more' if len(by) > 1 else ''}."
            )
        totals = [(*totals[code // len(labels)], labels[code % len(labels)]) for code in found]
    return totals, total_of_row


def _values_of(
    rows: Chunk, by: str, boolean: bool, table: Table
) -> tuple[list[str | None], Indices]:
    """Return a column's values in order, None last if a row has none, and each row's place."""
    labelled = rows.complete([by])
    values = Categories.of(rows.columns[by][labelled], boolean=boolean)
    present = values.present()
    declared = (label for label in table.schema.orders.get(by, ()) if label in present)
    in_order = dict.fromkeys([*declared, *sorted_labels(present)])
    places = {label: place for place, label in enumerate(in_order)}
    place_of_code = np.array([places.get(label, 0) for label in values.labels], np.intp)
    total_of_row = np.full(len(rows), len(places))
    total_of_row[labelled] = place_of_code[values.codes]
    return [*places] if labelled.all() else [*places, None], total_of_row


def _typed(name: str, kind: Kind, labels: list[str | None], n_responses: int) -> pl.Series:
    """Return a column of `by` in the type that it had, with each value once for each response."""
    typed = iter(typed_labels([label for label in labels if label is not None], kind))
    values = [None if label is None else next(typed) for label in labels]
    return pl.Series(name, [value for value in values for _ in range(n_responses)])


def _whole(counts: Vector | None, names: list[str], *, is_held: bool) -> Vector:
    """Return the copies of each row, which must be whole, and not too many if each `is_held`."""
    assert counts is not None
    most = MOST_ROWS if is_held else _MOST_TRIALS
    if not ((counts >= 0) & (counts % 1 == 0)).all() or counts.sum() > most:
        raise InputError(
            f"In a total, {listing(names)} counts the copies of each row, so it needs whole "
            f"numbers that add up to at most {most:,}. Drop that column to count each row once, or "
            "use means with no column for an average."
        )
    return counts


def _require_one_cost(request: Request, rows: Chunk, first_of_total: Indices) -> None:
    """Refuse a cost that is missing, or that differs among the rows of one total."""
    if (loss := request.loss or request.unit_loss) is None:
        return
    for cost in cost_columns(loss):
        values = cost_values(cost, rows) if request.has_costs(rows).all() else None
        if values is None or (values != values[first_of_total]).any():
            raise InputError(f"A total needs one value of the cost {cost}, in all of its rows.")


def _frame(request: Request, rows: Chunk, edges: Indices) -> tuple[pl.DataFrame, int]:
    """Answer for the rows between each two edges as one total. Count the responses too."""
    sizes, first_rows = np.diff(edges), rows.take(edges[:-1])
    _require_one_cost(request, rows, np.repeat(edges[:-1], sizes))
    if request.state.design.classes:
        values = _summaries_of_sums(request, rows, edges, request.unit_costs(first_rows))
        return pl.DataFrame(named_summaries(request, values, first_rows), nan_to_null=True), 1
    # A total of one row is that row's own prediction.
    columns, n_responses = Prediction(request).columns(first_rows)
    frame = pl.DataFrame(columns, nan_to_null=True).drop(MEDIAN_COLUMNS, strict=False)
    if not (has_several := sizes > 1).any():
        return frame, n_responses
    first_rows = first_rows.filter(has_several)
    rows = rows.filter(np.repeat(has_several, sizes))
    edges = np.append(0, sizes[has_several].cumsum())
    values = _summaries_of_sums(request, rows, edges, request.unit_costs(first_rows))
    summed = pl.DataFrame(named_summaries(request, values, first_rows), nan_to_null=True)
    places = np.arange(frame.height)
    places[np.repeat(has_several, n_responses)] = frame.height + np.arange(summed.height)
    return pl.concat([frame, summed], how="vertical_relaxed")[places], n_responses


def _row_moments(request: Request, rows: Chunk, *, with_variances: bool) -> Array:
    """Return the predictive means of complete rows and perhaps their variances, by response.

    The shape is (responses, 1 or 2, rows). Of two classes, the mean is that of a row's events.
    """
    block = _encoded(request, request.state.design, rows)
    if request.state.design.classes:
        return block.weighted(np.exp(request.log_proba(block)[:, 1]))[None, None]
    fit = of_numbers(request.state.fit)
    by_piece = (request.in_units(fit.predictives(piece)) for piece in block.pieces(width=fit.width))
    moments = [
        [[each.mean, each.std() ** 2] if with_variances else [each.mean] for each in predictives]
        for predictives in by_piece
    ]
    return np.concatenate(moments, axis=2)


def _encoded(request: Request, design: Design, rows: Chunk) -> Block:
    """Encode rows with their precisions or, for two classes, their trials as weights."""
    block = request.with_precisions(design.encode(rows), rows)
    return (
        replace(block, weight=np.asarray(rows.columns[_TRIALS]))
        if _TRIALS in rows.columns
        else block
    )


def _summaries_of_sums(
    request: Request, rows: Chunk, edges: Indices, costs: Matrix | None
) -> Array:
    """Summarise the distribution of each total: (totals, responses, summaries).

    Its mean is the sum of the rows' own. An incomplete row enters as a mixture of its versions.
    """
    state, shares = request.state, None
    if not len(rows):
        return np.zeros((0, 1, len(summary_names(request))))
    predictors = linear(state.fit).predictors()
    if state.imputation and state.imputation.incomplete(rows).any():
        rows, shares = state.imputation.fillings(state.design, rows, COARSE)
        edges = np.append(shares.starts, len(rows))[edges]
    is_exact = isinstance(predictors[0].family, Gaussian) and request.shift is None and not shares
    if is_exact and len(edges) - 1 > _TOTALS_AT_ONCE and state.design.groups:
        # Each closed form has a weight for every level in play, so those are kept few.
        batches = []
        for first in range(0, len(edges) - 1, _TOTALS_AT_ONCE):
            some = edges[first : first + _TOTALS_AT_ONCE + 1]
            own_costs = None if costs is None else costs[:, first : first + _TOTALS_AT_ONCE]
            own_rows = rows.take(slice(some[0], some[-1]))
            batches.append(_summaries_of_sums(request, own_rows, some - some[0], own_costs))
        return np.concatenate(batches)
    with_variances = not (is_exact or shares or predictors[0].median_of_mean)
    moments = _row_moments(request, rows, with_variances=with_variances)
    if shares is not None:
        moments = moments * shares.weights
    # Rows of one new group share its effect, so the design must number such groups.
    design, new_levels = state.design.foreseeing(state.design.new_levels(rows))
    block = _encoded(request, design, rows)
    values = np.empty((len(edges) - 1, len(predictors), len(summary_names(request))))
    for response, (predictor, (means, *variances)) in enumerate(
        zip(predictors, moments, strict=True)
    ):
        expecting = predictor.expecting(new_levels, levels_in(block))
        addends = Addends(block, edges, means, next(iter(variances), None), shares)
        if not predictor.family.link.linear:
            addends = over_many_groups(state.fit, predictor, new_levels, addends)
        for chosen, predictive in predictives_of_sums(
            expecting, addends, request.shift, request.smearing
        ):
            reported = cast(Predictive, predictive)
            if predictor.median_of_mean:
                reported = MedianOfMean(reported)
            own_costs = None if costs is None else costs[:, chosen]
            values[chosen, response] = summaries(request, reported, own_costs)
    return values
