"""Learning the knots and levels of the columns that flexible terms read."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from linbayes.common.arrays import Vector
from linbayes.common.columns import Chunk
from linbayes.common.labels import sorted_labels
from linbayes.core.fits.fit import Fit, linear
from linbayes.core.summaries.margin import Margin
from linbayes.formula.design import Design
from linbayes.formula.knots import Counts
from linbayes.formula.terms.flex import Axis, Flex, labels_with_holes, numbers_with_holes
from linbayes.formula.terms.interaction import Piece
from linbayes.model.data.complete_rows import UsableRows
from linbayes.model.data.subsample import sample_rows

_MOST_ROWS = 100_000  # that place the knots, which need no more


def with_margins(design: Design, rows: UsableRows) -> Design:
    """Return the design with a margin for each input of its flexible terms."""
    parts = (part for term in design.factors.values() for part in term.parts())
    axes = {part.node.text: part for part in parts if isinstance(part, Axis)}
    if not axes:
        return design
    rows.keep()
    counts = rows.row_counts(design)
    categories = [axis for axis in axes.values() if axis.is_category]
    margins = {}
    if categories:
        tallies = rows.parts.fold(partial(_tallies, categories, counts), _merged)
        if tallies is None:
            raise rows.none_left()
        for axis, tally in zip(categories, tallies, strict=True):
            declared = axis.node.bare.labels or rows.table.schema.orders.get(axis.node.name, ())
            margins[axis.node.text] = _of_tally(tally, declared)
    if numbers := [axis for axis in axes.values() if not axis.is_category]:
        sampled = sample_rows(rows.parts.map(partial(_numbers, numbers, counts)), _MOST_ROWS)
        if sampled is None:
            raise rows.none_left()
        *values, weights = map(np.asarray, sampled[0].columns.values())
        for axis, x in zip(numbers, values, strict=True):
            margins[axis.node.text] = Margin.of_numbers(x[weights > 0], weights[weights > 0])
    return replace(design, margins=margins, hole_sizes={})


def with_hole_sizes(design: Design, fit: Fit) -> Design:
    """Make a new row that lacks a number as uncertain as that number's curve varies over the rows.

    No training row has the column that marks such a hole, so its size can be set after the fit.
    """
    sizes = {}
    for piece in design.coding.pieces if design.margins else ():
        term = piece.owner[0]
        if not (isinstance(term, Flex) and term.shrunk and len(term.margins) == 1):
            continue
        margin = term.margins[0]
        if not term.node.is_only_doubt and (margin.labels or margin.has_holes or term.width < 2):
            continue
        predictor = linear(fit).predictors()[0]
        pieces = design.coding.pieces
        variance = np.mean([_variance(term, pieces, slopes[1:]) for slopes in predictor.centred])
        last = np.zeros((1, len(predictor.mean)))
        last[0, piece.start + piece.size] = 1.0
        prior_sd = float(predictor.error_distribution(last).std()[0])
        sizes[term.node.text] = math.sqrt(variance) / prior_sd if prior_sd > 0 else 1.0
    return replace(design, hole_sizes=sizes) if sizes else design


def _variance(term: Flex, pieces: Sequence[Piece], slopes: Vector) -> float:
    """Return the variance over the rows of those pieces that are functions of the term's input."""
    (margin,) = term.margins
    values = np.zeros(len(margin.shares))
    for piece in (piece for piece in pieces if len(piece.factors) == 1 and not piece.reduced):
        own = slopes[piece.start : piece.start + piece.size]
        values += piece.factors[0].on_margin(term.node, margin, own)
    return float((values - values @ margin.shares) ** 2 @ margin.shares)


def _weights(counts: Counts, chunk: Chunk) -> Vector:
    weights = counts(chunk)
    return np.ones(len(chunk)) if weights is None else weights


def _numbers(axes: Sequence[Axis], counts: Counts, chunk: Chunk) -> Chunk:
    """Return the values of each axis, and last the rows' weights."""
    values = [numbers_with_holes(axis.node, chunk, axis.learned) for axis in axes]
    columns = {str(at): x for at, x in enumerate([*values, _weights(counts, chunk)])}
    return Chunk(columns, chunk.numbers, chunk.where)


_Tally = dict[str | None, float]  # the weight of each label, and under None that of the holes


def _tallies(axes: Sequence[Axis], counts: Counts, chunk: Chunk) -> list[_Tally]:
    tallies = []
    for axis in axes:
        values = labels_with_holes(axis.node, chunk, axis.learned)
        totals = np.bincount(values.codes + 1, _weights(counts, chunk), len(values.labels) + 1)
        pairs = zip((None, *values.labels), totals.tolist(), strict=True)
        tallies.append({label: total for label, total in pairs if total})
    return tallies


def _merged(left: list[_Tally], right: list[_Tally]) -> list[_Tally]:
    return [
        first | {label: total + first.get(label, 0.0) for label, total in second.items()}
        for first, second in zip(left, right, strict=True)
    ]


def _of_tally(tally: _Tally, declared: Sequence[str]) -> Margin:
    """Return a category's margin, with its labels in any order that the table declares."""
    present = sorted_labels({label for label in tally if label is not None})
    labels = [label for label in dict.fromkeys([*declared, *present]) if label in tally] or [""]
    counts = np.array([tally.get(label, 0.0) for label in labels])
    return Margin.of_labels(labels, counts, tally.get(None, 0.0))
