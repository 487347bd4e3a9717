"""A binomial response is successes beside failures, or a proportion weighted by its trials."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from scipy.special import betaln

from linbayes.common.arrays import Vector
from linbayes.common.columns import Chunk
from linbayes.errors import InputError
from linbayes.formula import evaluate
from linbayes.formula.evaluate import Extent
from linbayes.formula.expressions import Node, branch

# No column of a table can have these names, as names are stripped.
CLASS, COUNT = " class", " count"


def require_counts(node: Node, values: Vector, chunk: Chunk, remedy: str = "") -> None:
    """Raise an `InputError` that names the first value that is negative or not whole."""
    if (bad := (values < 0) | (values != np.rint(values))).any():
        first = int(bad.argmax())
        raise InputError(
            f"{node.name} is {values[first]:.15g} in {evaluate.row_of(node, chunk, first)}, but a "
            f"count is a whole number, 0 or more.{remedy}"
        )


def _outcomes(
    response: Node, chunk: Chunk, extents: Mapping[str, Extent], weights: str | None
) -> tuple[Vector, Vector, Vector]:
    """Return each row's failures, its successes, and how many times the row counts."""
    if COUNT in chunk.columns:  # the rows are already split by outcome
        successes = np.asarray(chunk.columns[CLASS])
        return 1 - successes, successes, np.asarray(chunk.columns[COUNT])
    weight = np.ones(len(chunk)) if weights is None else np.asarray(chunk.columns[weights])
    if response.op == "cbind":
        successes, failures = (evaluate.numbers(node, chunk, extents) for node in response.children)
        require_counts(response.children[0], successes, chunk)
        remedy = " Are there more successes than trials?" if (failures < 0).any() else ""
        require_counts(response.children[1], failures, chunk, remedy)
        return failures, successes, weight
    share = evaluate.numbers(response, chunk, extents)
    if (bad := (share < 0) | (share > 1)).any():
        first = int(bad.argmax())
        raise InputError(
            f"{response.name} is {share[first]:g} in {evaluate.row_of(response, chunk, first)}, "
            "but a proportion lies from 0 to 1: there can't be more successes than trials, or "
            f"fewer than none. If its values are classes, write C({response.text})."
        )
    return weight * (1 - share), weight * share, np.ones(len(chunk))


def split(
    response: Node, chunk: Chunk, extents: Mapping[str, Extent], weights: str | None
) -> Chunk:
    """Return a row for each outcome that a row has, with the columns `CLASS` and `COUNT`."""
    failures, successes, copies = _outcomes(response, chunk, extents, weights)
    counts = np.column_stack([failures, successes]) * copies[:, None]
    rows, classes = np.nonzero(counts)
    repeated = chunk.take(rows)
    added = {CLASS: classes.astype(np.float64), COUNT: counts[rows, classes]}
    return replace(repeated, columns={**repeated.columns, **added})


def share(response: Node, chunk: Chunk, extents: Mapping[str, Extent]) -> Vector:
    """Return each row's share of successes."""
    failures, successes, _ = _outcomes(response, chunk, extents, None)
    return successes / (failures + successes)


def total(
    response: Node, chunk: Chunk, extents: Mapping[str, Extent], weights: str | None
) -> Vector:
    """Return the number of trials in one copy of each labelled row."""
    failures, successes, _ = _outcomes(response, chunk, extents, weights)
    return failures + successes


def weighted_total(response: Node, weights: str | None, chunk: Chunk) -> Vector:
    """Return the number of trials in all copies of each labelled row."""
    failures, successes, copies = _outcomes(response, chunk, {}, weights)
    return (failures + successes) * copies


def number_of(response: Node) -> Node:
    """Return the trials of cbind(). In cbind(a, n - a) they are n, which needs no column a."""
    successes, failures = (node.bare for node in response.children)
    if failures.op == "-" and failures.children[1].bare == successes:
        return failures.children[0]
    return branch(f"{successes.text} + {failures.text}", "+", successes, failures)


def row_counts(trials: Node | None, weights: str | None, chunk: Chunk) -> Vector | None:
    """Return how much each row counts in an average: its weight, times its trials."""
    weight = None if weights is None else np.asarray(chunk.columns[weights])
    if trials is None:
        return weight
    count = evaluate.numbers(trials, chunk, {})
    require_counts(trials, count, chunk)
    return count if weight is None else count * weight


def given_counts(name: str, chunk: Chunk) -> Vector:
    """Return the column that says how much each row counts, as a census's cells do."""
    counts = np.asarray(chunk.columns[name])
    if (bad := (counts < 0) | np.isinf(counts)).any():
        first = int(bad.argmax())
        raise InputError(
            f"{name} is {counts[first]:g} in {chunk.row(first)}, but a weight is finite and not "
            "negative."
        )
    return counts


def tally(
    response: Node, extents: Mapping[str, Extent], weights: str | None, chunk: Chunk
) -> tuple[int, int, float]:
    """Count the rows that `split` doubles and the empty ones, and sum the log of n choose k."""
    failures, successes, copies = _outcomes(response, chunk, extents, weights)
    log_choose = -np.log1p(failures + successes) - betaln(failures + 1, successes + 1)
    doubled = (failures > 0) & (successes > 0)
    empty = failures + successes == 0
    return int(doubled.sum()), int(empty.sum()), float(copies @ log_choose)


def proportion_signs(
    response: Node, weights: str | None, chunk: Chunk
) -> tuple[int, int, int, int]:
    """Count the evidence on whether a response is a proportion of trials.

    The four counts are of all rows, of those strictly between 0 and 1, of those outside 0 to 1, and
    of those between whose number of successes, share × trials, is not whole.
    """
    share = evaluate.numbers(response, chunk, {})
    within = (share > 0) & (share < 1)
    trials = np.ones(len(chunk)) if weights is None else np.asarray(chunk.columns[weights])
    # A proportion is often typed to two places.
    fractional = np.abs(share * trials - np.rint(share * trials)) > 0.00501 * trials
    outside = (share < 0) | (share > 1)
    return len(chunk), int(within.sum()), int(outside.sum()), int((fractional & within).sum())
