"""`predict(total=True)`: the sum of the rows' responses, whole or for each value of `by`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import polars as pl

from linbayes.core.common.columns import Categories, Chunk, typed_labels
from linbayes.core.common.labels import sorted_labels
from linbayes.core.common.notices import Notice, announce
from linbayes.core.common.row_design import RowDesign
from linbayes.core.decision.loss import cost_columns
from linbayes.core.factors.kept_levels import levels_in
from linbayes.core.fits.fit import linear, of_numbers
from linbayes.core.inference.sums import laws_of_sums
from linbayes.core.linalg.arrays import Array, Indices
from linbayes.core.predictive.lifetimes import MedianOfMean
from linbayes.core.predictive.protocol import Law
from linbayes.errors import InputError, counted
from linbayes.model.imputation.missing_values import COARSE
from linbayes.model.predicting.costs import cost_values, costed, unit_costs
from linbayes.model.predicting.denied_means import FEW_ROWS
from linbayes.model.predicting.outside import Outside
from linbayes.model.predicting.prediction import Prediction
from linbayes.model.predicting.request import Request
from linbayes.model.rows import label_kind
from linbayes.model.sampling import all_rows, in_own_order
from linbayes.sources.tables import Table

MOST_ROWS, MOST_TOTALS = 5_000_000, 10_000


def _require_summable(request: Request) -> None:
    state = request.state
    if state.design.classes or state.method.has_baseline:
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


def totals(
    request: Request, table: Table, by: str | None, *, total: bool, keep: Sequence[str]
) -> pl.DataFrame:
    if not total:
        raise InputError("by splits a total, so it needs total=True (--total).")
    if keep:
        raise InputError("A total has no row to keep columns of. To split it by one, give by.")
    _require_summable(request)
    state, answer = request.state, Prediction(request)
    kinds, counted_by = answer.kinds(table), None if state.precisions else request.weights_in(table)
    if counted_by and state.row_design.sampled:
        raise InputError(
            f"A total is of the rows as they stand, and {counted_by} holds sampling weights, whose "
            "size means nothing. Drop that column to count each row once, or multiply a weighted "
            "mean, from means, by the size of the population."
        )
    if counted_by:
        kinds[counted_by] = "number"
    if by is not None:
        by, kind = label_kind(table, by, kinds, "by")
        kinds[by] = kind
    rows = all_rows(table.chunks(kinds), MOST_ROWS, "A total")
    labels, cells = _cells(rows, by, by is not None and kinds[by] == "boolean", table)
    needed = (state.design.predictors.keys() | {counted_by}) - set(state.fillable)
    complete = state.design.nullable.complete(rows, (n for n in rows.columns if n in needed))
    if not complete.all():
        lacking = counted(int((~complete).sum()), "row")
        announce([Notice("data", f"A total is null if any of its rows is incomplete: {lacking}.")])
    unknown = np.bincount(cells, ~complete, len(labels)) > 0
    order = in_own_order(rows)
    order = order[~unknown[cells[order]]]
    order = order[np.argsort(cells[order], kind="stable")]
    if counted_by:
        order = np.repeat(order, _copies(state.row_design, rows.take(order)))
    if request.denied_mean:
        denied = np.bincount(cells[order], request.denied_rows(rows)[order] - FEW_ROWS)
        if (denied > 0).any():  # in some total, more than a few rows have no mean
            request.require_mean()
    announce(Outside.of(state, state.standing_in(rows.take(order))).notices(state))
    present, starts = np.unique(cells[order], return_index=True)
    frame, repeats = _frame(answer, rows.take(order), np.append(starts, len(order)))
    places = np.full((len(labels), repeats), None)
    places[present] = np.arange(frame.height).reshape(-1, repeats)
    frame = frame.select(pl.all().gather(pl.Series(places.ravel().tolist(), dtype=pl.UInt32)))
    if repeats > 1:
        frame = frame.with_columns(response=pl.Series(state.layout.outcomes * len(labels)))
    if by is None:
        return frame
    if by in frame.columns:
        raise InputError(f"by can't be {by}, because the output has a column of that name.")
    known = [label for label in labels if label is not None]
    values = [*typed_labels(known, kinds[by]), None][: len(labels)]
    return frame.insert_column(
        0, pl.Series(by, [value for value in values for _ in range(repeats)])
    )


def _cells(
    rows: Chunk, by: str | None, boolean: bool, table: Table
) -> tuple[list[str | None], Indices]:
    """The values of `by` in order, with None last if some rows have none, and each row's place."""
    if by is None:
        return [""], np.zeros(len(rows), np.intp)
    labelled = rows.complete([by])
    values = Categories.of(rows.columns[by][labelled], boolean=boolean)
    present = values.present()
    if len(present) > MOST_TOTALS:
        raise InputError(f"by takes at most {MOST_TOTALS:,} values, and {by} has {len(present):,}.")
    declared = (label for label in table.schema.orders.get(by, ()) if label in present)
    places = {
        label: at for at, label in enumerate(dict.fromkeys([*declared, *sorted_labels(present)]))
    }
    cells = np.full(len(rows), len(places))
    cells[labelled] = np.array([places.get(label, 0) for label in values.labels], np.intp)[
        values.codes
    ]
    return [*places, *([] if labelled.all() else [None])], cells


def _copies(row_design: RowDesign, rows: Chunk) -> Indices:
    counts, weights = row_design.weights_of(rows), row_design.weights
    if (counts % 1).any() or counts.sum() > MOST_ROWS:
        raise InputError(
            f"In a total, {weights} counts the copies of each row, so it needs whole numbers that "
            f"add up to at most {MOST_ROWS:,}. Drop that column to count each row once."
        )
    return counts.astype(np.intp)


def _require_one_cost(request: Request, rows: Chunk, firsts: Indices) -> None:
    for text in cost_columns(loss) if (loss := request.loss or request.unit_loss) else ():
        values = cost_values(text, rows) if loss and costed(loss, rows).all() else None
        if values is None or (values != values[firsts]).any():
            raise InputError(f"A total needs one value of the cost {text}, in all of its rows.")


def _frame(answer: Prediction, rows: Chunk, edges: Indices) -> tuple[pl.DataFrame, int]:
    """The rows between each two edges are one total."""
    request, sizes = answer.request, np.diff(edges)
    firsts = rows.take(edges[:-1])
    _require_one_cost(request, rows, np.repeat(edges[:-1], sizes))
    # A total of one row is that row's own prediction.
    columns, repeats = answer.columns(firsts)
    frame = pl.DataFrame(columns, nan_to_null=True)
    if not (several := sizes > 1).any():
        return frame, repeats
    firsts, rows = firsts.filter(several), rows.filter(np.repeat(several, sizes))
    values = _figures(answer, rows, firsts, np.append(0, sizes[several].cumsum()))
    summed = pl.DataFrame(answer.named(values, firsts)[0], nan_to_null=True)
    places, chosen = np.arange(frame.height), np.repeat(several, repeats)
    places[chosen] = frame.height + np.arange(summed.height)
    return pl.concat([frame, summed], how="vertical_relaxed")[places], repeats


def _figures(answer: Prediction, rows: Chunk, firsts: Chunk, edges: Indices) -> Array:
    request, state = answer.request, answer.request.state
    shares = None
    if state.imputation and state.imputation.incomplete(rows).any():
        rows, shares = state.imputation.fillings(state.design, rows, COARSE)
        edges = np.append(shares.starts, len(rows))[edges]
    design, new = state.design.foreseeing(state.design.new_levels(rows))
    block, plain = (
        replace(each.encode(rows), weight=answer.precisions(rows))
        for each in (design, state.design)
    )
    laws = (
        request.in_units(of_numbers(state.fit).laws(p)) for p in plain.pieces(width=state.fit.width)
    )
    by_row = np.hstack([[law.mean for law in each] for each in laws])
    means = np.add.reduceat(
        by_row * (1.0 if shares is None else shares.weights), edges[:-1], axis=1
    )
    costs: Any = None if request.unit_loss is None else unit_costs(request.unit_loss, firsts)
    found = []
    for predictor, own in zip(linear(state.fit).predictors(), means, strict=True):
        parts, start = [], 0
        asked = predictor.expecting(new, levels_in(block))
        how = request.shift, shares, request.smearing
        for law in laws_of_sums(asked, block, edges, own, *how):
            span = slice(start, start + len(law.mean))
            reported = cast(Law, law)
            if predictor.median_of_mean:
                reported = MedianOfMean(reported)
            parts.append(answer.figures(reported, None if costs is None else costs[:, span]))
            start = span.stop
        found.append(np.vstack(parts))
    return np.stack(found, axis=1)
