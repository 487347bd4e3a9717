"""The rows against what the model would have made of them, in any family."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from scipy.special import betaincinv, ndtri

from linbayes.common import checks
from linbayes.common.arrays import Indices, Matrix, Vector
from linbayes.common.columns import Chunk, Kind
from linbayes.core.fits.fit import of_numbers
from linbayes.errors import InputError
from linbayes.io.interop import Data
from linbayes.io.tables import Table
from linbayes.model.data.complete_rows import ordered_kind
from linbayes.model.data.subsample import in_own_order, sample_rows
from linbayes.model.diagnostics.diagnosis import sampled
from linbayes.model.diagnostics.residuals import observed, spans_of
from linbayes.model.predicting.draws import simulated, simulation_for, trials_of
from linbayes.model.predicting.request import Request
from linbayes.model.scoring.evaluation import labelled_rows
from linbayes.model.scoring.training_rows import from_training
from linbayes.model.state import State
from linbayes.model.views.axis import Axis
from linbayes.model.views.residuals import local_average
from linbayes.model.views.sample import MOST_POINTS

RoundEdges: TypeAlias = Callable[[float, float, bool], Vector]
"""Gives round numbers that cover a range, from its ends and whether they must be whole."""

_LEAST_ZEROS = 0.01  # the share of exact zeros that earns them a bin


def _sampled_rows(
    state: State, table: Table, also: dict[str, Kind] | None = None
) -> tuple[Chunk, Vector]:
    """Return some rows, and how often each counts."""
    usable = labelled_rows(Request(state), table, also)
    if (sample := sample_rows(usable.parts, MOST_POINTS)) is None:
        raise usable.none_left()
    rows = sample[0].take(in_own_order(sample[0]))
    if (n_trials := trials_of(state, rows)) is not None:
        rows = rows.filter(n_trials > 0)
    if usable.weights is None or state.precisions or state.design.proportion:
        return rows, np.ones(len(rows))
    return rows, np.asarray(rows.columns[usable.weights])


def _quantile_residuals(
    state: State, table: Table, also: dict[str, Kind], seed: int | None
) -> tuple[Chunk, Vector]:
    """Return some rows and their randomised quantile residuals (Dunn and Smyth, 1996)."""
    rng = np.random.default_rng(seed)
    rows, counts = _sampled_rows(state, table, also)
    if (counts != 1).any():  # each row as often as it counts
        running = np.cumsum(counts)
        size = int(np.clip(running[-1], len(rows), MOST_POINTS))
        rows = rows.take(np.searchsorted(running, (np.arange(size) + 0.5) * running[-1] / size))
    # Groups and series follow their own rows, whose residuals would look too small.
    held_out = state.layout.has_scales and from_training(state, sampled(Request(state), table))
    return rows, ndtri(spans_of(state, rows, held_out=held_out).drawn(rng))


@dataclass(frozen=True)
class NormalQuantiles:
    """Sorted residuals, with the median and 95% interval of each normal order statistic."""

    residuals: Vector
    expected: Vector
    lower: Vector
    upper: Vector


def residuals_against_normal(state: State, data: Data, seed: int | None) -> NormalQuantiles:
    _, residuals = _quantile_residuals(state, state.table(data), {}, seed)
    # The kth smallest of n uniform values is Beta(k, n + 1 - k).
    ranks = np.arange(1, len(residuals) + 1)
    shares = np.array([[0.025], [0.5], [0.975]])
    lower, expected, upper = ndtri(betaincinv(ranks, ranks[::-1], shares))
    return NormalQuantiles(np.sort(residuals), expected, lower, upper)


@dataclass(frozen=True)
class ResidualsAlong:
    """Quantile residuals along a column. Dates are in days since 1970."""

    axis: Axis
    positions: Vector
    residuals: Vector
    local_average: Matrix | None


def residuals_along(state: State, data: Data, x: str, seed: int | None) -> ResidualsAlong:
    table = state.table(data)
    name, kind = ordered_kind(table, x, state.design.kinds, "x")
    rows, residuals = _quantile_residuals(state, table, {name: kind}, seed)
    as_given = np.argsort(rows.numbers, kind="stable")
    positions, residuals = np.asarray(rows.columns[name])[as_given], residuals[as_given]
    axis = Axis(name, is_date=kind == "date")
    return ResidualsAlong(axis, positions, residuals, local_average(positions, residuals))


@dataclass(frozen=True, kw_only=True)
class SimulatedCounts:
    """A posterior predictive check: the rows in each bin, and that count's simulated quantiles."""

    response_name: str
    bins: list[str]
    bins_are_classes: bool
    observed: Vector
    lower: Vector  # 2.5%
    median: Vector
    upper: Vector  # 97.5%
    is_censored: bool


def simulated_counts(
    state: State, data: Data, n_tables: int, seed: int | None, round_edges: RoundEdges
) -> SimulatedCounts:
    """Return the response's histogram, and its range in simulated tables: a predictive check."""
    rng = np.random.default_rng(seed)
    n_tables = checks.whole_number("n", n_tables, low=20, high=5000)
    rows, counts = _sampled_rows(state, state.table(data))
    design, simulation = simulation_for(state, rows, n_tables, rng)
    replicates = simulated(state, design, simulation, rows, rng)[1]
    responses = np.column_stack([_completed(state, rows, rng), replicates])
    bins_are_classes = bool(design.classes) and not design.has_trials
    if bins_are_classes:
        bin_indices, bins = responses.astype(np.intp), list(design.classes)
    else:
        bin_indices, bins = _binned(responses, round_edges)
    in_data, *in_replicates = (np.bincount(table, counts, len(bins)) for table in bin_indices.T)
    lower, median, upper = np.quantile(in_replicates, [0.025, 0.5, 0.975], axis=0)
    name = state.layout.response if design.classes else state.layout.outcomes[0]
    return SimulatedCounts(
        response_name="Time" if design.formula.responses[0].is_survival else name,
        bins=bins,
        bins_are_classes=bins_are_classes,
        observed=np.asarray(in_data, float),
        lower=lower,
        median=median,
        upper=upper,
        is_censored=bool(design.censored),
    )


def _completed(state: State, rows: Chunk, rng: np.random.Generator) -> Vector:
    """Return the responses. A censored one is drawn from the model, between its bounds."""
    y = observed(state, rows)
    block = state.design.encode(rows, labelled=not state.design.has_trials)
    if block.bounds is None:
        return y
    if (block.bounds["entry"] > 0).any():
        raise InputError(
            "Rows that enter late have no one distribution to simulate. Use plot.survival."
        )
    (predictive,) = of_numbers(state.fit).predictives(block)
    return np.where(np.isnan(y), predictive.quantile(spans_of(state, rows).drawn(rng)), y)


def _binned(values: Matrix, round_edges: RoundEdges) -> tuple[Indices, list[str]]:
    """Return each value's bin, and the bins' names. The outer bins are open.

    Exact zeros get a bin if there are many, and so do times past the study's end (NaN).
    """
    known = values[np.isfinite(values)]
    if not len(known):
        raise InputError("These rows have no times within those that the model watched.")
    low, high = np.quantile(known, [0.005, 0.985])
    are_whole = not (known % 1).any()
    edges = round_edges(low, max(high, low + 1) if are_whole else high, are_whole)
    if are_whole and edges[1] - edges[0] <= 1:
        edges = np.arange(np.floor(low), np.ceil(high) + 1)
        names = [f"{edge:g}" for edge in edges]
        if known.min() < edges[0]:
            names[0] = f"≤{names[0]}"
        if known.max() > edges[-1]:
            names[-1] += "+"
        places = np.clip(np.nan_to_num(values - edges[0]), 0, len(edges) - 1).astype(np.intp)
        return _with_later(values, places, names)
    has_zero_bin = (known == 0).mean() > _LEAST_ZEROS and known.min() == 0
    if has_zero_bin:
        edges = np.unique([0.0, *edges[edges > 0]])
    names = [f"{edge:.4g}–" for edge in edges[:-1]]
    indices = np.clip(np.searchsorted(edges, values, "right") - 1, 0, len(names) - 1)
    indices, names = _with_later(values, indices, names)
    if has_zero_bin:
        return np.where(values == 0, 0, indices + 1), ["0", ">0", *names[1:]]
    return indices, names


def _with_later(values: Matrix, places: Indices, names: list[str]) -> tuple[Indices, list[str]]:
    if not np.isnan(values).any():
        return places, names
    return np.where(np.isnan(values), len(names), places), [*names, "Later"]
