"""`predict(total=True)`: the sum of the rows' responses, overall or for each value of `by`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import numpy as np
import polars as pl

from linbayes.common.arrays import Array, Indices, Mask, Matrix
from linbayes.common.columns import Categories, Chunk, Kind, typed_labels
from linbayes.common.labels import sorted_labels
from linbayes.common.notices import Notice, announce
from linbayes.common.row_design import RowDesign
from linbayes.core.decision.loss import cost_columns
from linbayes.core.factors.kept_levels import levels_in
from linbayes.core.fits.fit import linear, of_numbers
from linbayes.core.inference.sums import predictives_of_sums
from linbayes.core.predictive.lifetimes import MedianOfMean
from linbayes.core.predictive.protocol import Predictive
from linbayes.errors import InputError, counted
from linbayes.io.tables import Table
from linbayes.model.data.complete_rows import label_kind
from linbayes.model.data.subsample import all_rows, in_own_order
from linbayes.model.imputation.missing_values import COARSE
from linbayes.model.predicting.costs import cost_values
from linbayes.model.predicting.denied_means import FEW_ROWS
from linbayes.model.predicting.outside import Outside
from linbayes.model.predicting.prediction import Prediction
from linbayes.model.predicting.request import Request
from linbayes.model.responses.number_columns import MEDIAN_COLUMNS, named_summaries, summaries

MOST_ROWS, MOST_TOTALS = 5_000_000, 10_000


def totals(
    request: Request, table: Table, by: str | None, *, total: bool, keep: Sequence[str]
) -> pl.DataFrame:
    """Return the columns of `predict`, with a row for each total and response."""
    if not total:
        raise InputError("by splits a total, so it needs total=True (--total).")
    if keep:
        raise InputError("A total has no row to keep columns of. To split it by one, give by.")
    _require_summable(request)
    state = request.state
    kinds = Prediction(request).kinds(table)
    if counts := _column_of_counts(request, table):
        kinds[counts] = "number"
    if by is not None:
        by, kind = label_kind(table, by, kinds, "by")
        kinds[by] = kind
    rows = all_rows(table.chunks(kinds), MOST_ROWS, "A total")
    labels, total_of_row = _split(rows, by, by is not None and kinds[by] == "boolean", table)
    rows = request.with_empty_groups_named(rows)
    is_null = np.bincount(total_of_row, ~_complete(request, rows, counts), len(labels)) > 0
    # An order that the values decide makes the sums the same from any source.
    order = in_own_order(rows)
    order = order[~is_null[total_of_row[order]]]
    order = order[np.argsort(total_of_row[order], kind="stable")]
    if counts:
        order = np.repeat(order, _copies(state.row_design, rows.take(order)))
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
    return frame if by is None else _with_labels(frame, by, kinds[by], labels, n_responses)


def _require_summable(request: Request) -> None:
    """Refuse a model or an option that gives no total, and warn of a sum of logs."""
    state = request.state
    if not request.response.has_total:
        raise InputError(
            f"A total is for a model of numbers that have means, and this is {state.name}."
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


def _column_of_counts(request: Request, table: Table) -> str | None:
    """Return the table's column of weights, if those say how many copies of each row there are."""
    name = None if request.state.precisions else request.weights_in(table)
    if name and request.state.row_design.sampled:
        raise InputError(
            f"A total is of the rows as they stand, and {name} holds sampling weights, whose "
            "size means nothing. Drop that column to count each row once, or multiply a weighted "
            "mean, from means, by the size of the population."
        )
    return name


def _complete(request: Request, rows: Chunk, counts: str | None) -> Mask:
    """Mark the rows that have all that the model can't impute, and warn of any others."""
    design = request.state.design
    needed = (design.predictors.keys() | {counts}) - set(request.state.fillable)
    complete = design.nullable.complete(rows, (name for name in rows.columns if name in needed))
    if not complete.all():
        lacking = counted(int((~complete).sum()), "row")
        announce([Notice("data", f"A total is null if any of its rows is incomplete: {lacking}.")])
    return complete


def _split(
    rows: Chunk, by: str | None, boolean: bool, table: Table
) -> tuple[list[str | None], Indices]:
    """Return the values of `by` in order, None last if a row has none, and each row's place."""
    if by is None:
        return [""], np.zeros(len(rows), np.intp)
    labelled = rows.complete([by])
    values = Categories.of(rows.columns[by][labelled], boolean=boolean)
    present = values.present()
    if len(present) > MOST_TOTALS:
        raise InputError(f"by takes at most {MOST_TOTALS:,} values, and {by} has {len(present):,}.")
    declared = (label for label in table.schema.orders.get(by, ()) if label in present)
    in_order = dict.fromkeys([*declared, *sorted_labels(present)])
    places = {label: place for place, label in enumerate(in_order)}
    place_of_code = np.array([places.get(label, 0) for label in values.labels], np.intp)
    total_of_row = np.full(len(rows), len(places))
    total_of_row[labelled] = place_of_code[values.codes]
    return [*places] if labelled.all() else [*places, None], total_of_row


def _with_labels(
    frame: pl.DataFrame, by: str, kind: Kind, labels: list[str | None], n_responses: int
) -> pl.DataFrame:
    """Put the values of `by` in the first column, in the type that they had."""
    if by in frame.columns:
        raise InputError(f"by can't be {by}, because the output has a column of that name.")
    values = typed_labels([label for label in labels if label is not None], kind)
    if None in labels:
        values.append(None)
    column = pl.Series(by, [value for value in values for _ in range(n_responses)])
    return frame.insert_column(0, column)


def _copies(row_design: RowDesign, rows: Chunk) -> Indices:
    """Return the rows' weights, which must be whole numbers."""
    counts, weights = row_design.weights_of(rows), row_design.weights
    if (counts % 1).any() or counts.sum() > MOST_ROWS:
        raise InputError(
            f"In a total, {weights} counts the copies of each row, so it needs whole numbers that "
            f"add up to at most {MOST_ROWS:,}. Drop that column to count each row once."
        )
    return counts.astype(np.intp)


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


def _row_means(request: Request, rows: Chunk) -> Matrix:
    """Return the predictive means of complete rows: (responses, rows)."""
    fit = of_numbers(request.state.fit)
    block = request.with_precisions(request.state.design.encode(rows), rows)
    by_piece = (request.in_units(fit.predictives(piece)) for piece in block.pieces(width=fit.width))
    return np.hstack([[predictive.mean for predictive in predictives] for predictives in by_piece])


def _summaries_of_sums(
    request: Request, rows: Chunk, edges: Indices, costs: Matrix | None
) -> Array:
    """Summarise the distribution of each total: (totals, responses, summaries).

    Its mean is the sum of the rows' own. An incomplete row enters as a mixture of its versions.
    """
    state, shares = request.state, None
    if state.imputation and state.imputation.incomplete(rows).any():
        rows, shares = state.imputation.fillings(state.design, rows, COARSE)
        edges = np.append(shares.starts, len(rows))[edges]
    row_means = _row_means(request, rows)
    if shares is not None:
        row_means = row_means * shares.weights
    total_means = np.add.reduceat(row_means, edges[:-1], axis=1)
    # Rows of one new group share its effect, so the design must number such groups.
    design, new_levels = state.design.foreseeing(state.design.new_levels(rows))
    block = request.with_precisions(design.encode(rows), rows)
    by_response = []
    for predictor, means in zip(linear(state.fit).predictors(), total_means, strict=True):
        expecting = predictor.expecting(new_levels, levels_in(block))
        predictives = predictives_of_sums(
            expecting, block, edges, means, request.shift, shares, request.smearing
        )
        batches, start = [], 0
        for predictive in predictives:
            span = slice(start, start + len(predictive.mean))
            reported = cast(Predictive, predictive)
            if predictor.median_of_mean:
                reported = MedianOfMean(reported)
            batches.append(summaries(request, reported, None if costs is None else costs[:, span]))
            start = span.stop
        by_response.append(np.vstack(batches))
    return np.stack(by_response, axis=1)
