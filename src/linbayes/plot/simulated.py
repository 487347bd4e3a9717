"""The rows against what the model would have made of them, in any family."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from scipy.special import betaincinv, ndtri

from linbayes.core.common import checks
from linbayes.core.common.columns import Chunk
from linbayes.core.fits.fit import of_numbers
from linbayes.core.linalg.arrays import Indices, Matrix, Vector
from linbayes.errors import InputError
from linbayes.model.checking.diagnosis import sampled
from linbayes.model.checking.residuals import observed, spans_of
from linbayes.model.checking.scoring import labelled_rows
from linbayes.model.checking.training_rows import from_training
from linbayes.model.fitted import Fitted, state_of
from linbayes.model.predicting.draws import simulated, simulation_for, trials_of
from linbayes.model.predicting.request import Request
from linbayes.model.rows import ordered_kind
from linbayes.model.sampling import in_own_order, sample_rows
from linbayes.model.state import State
from linbayes.plot.rows import MOST_POINTS
from linbayes.plot.style import (
    BLUE,
    GREY,
    ORANGE,
    axes,
    date_axis,
    dots,
    finish,
    label,
    local_average,
    named_ticks,
)
from linbayes.sources.frames import Data
from linbayes.sources.tables import Table

_BINS = 24


def _rows(state: State, table: Table, also: dict[str, Any] | None = None) -> tuple[Chunk, Vector]:
    """Some rows, and how often each counts."""
    usable = labelled_rows(Request(state), table, also)
    if (found := sample_rows(usable.parts, MOST_POINTS)) is None:
        raise usable.none_left()
    rows = found[0].take(in_own_order(found[0]))
    size = trials_of(state, rows)
    rows = rows if size is None else rows.filter(size > 0)
    if usable.weights is None or state.precisions or state.design.proportion:
        return rows, np.ones(len(rows))
    return rows, np.asarray(rows.columns[usable.weights])


def quantile_residuals(
    model: Fitted, data: Data, x: str | None = None, *, seed: int | None = 0, ax: Axes | None = None
) -> Axes:
    """Residuals that are standard normal if the model is right, whatever its family.

    They are drawn against the normal law's quantiles, or along a column `x`, which the model need
    not use. Those of counts, classes and censored rows are randomised, by the `seed`.

    Examples
    --------
    >>> import linbayes as lb
    >>> data = {"x": [1, 2, 3, 4, 5, 6], "n": [0, 1, 1, 4, 3, 9]}
    >>> quantile_residuals(lb.fit("n ~ x", data, "poisson"), data).get_ylabel()
    'Quantile residual'
    """
    state, rng = state_of(model), np.random.default_rng(seed)
    table = state.table(data)
    also = {} if x is None else dict([ordered_kind(table, x, state.design.kinds, "x")])
    rows, counts = _rows(state, table, also)
    if (counts != 1).any():  # each row as often as it counts
        running = np.cumsum(counts)
        size = int(np.clip(running[-1], len(rows), MOST_POINTS))
        rows = rows.take(np.searchsorted(running, (np.arange(size) + 0.5) * running[-1] / size))
    # Groups and series follow their own rows, whose residuals would look too small.
    own = state.layout.has_scales and from_training(state, sampled(Request(state), table))
    z, ax = ndtri(spans_of(state, rows, held_out=own).drawn(rng)), axes(ax)
    if also:
        ((name, kind),) = also.items()
        as_given = np.argsort(rows.numbers, kind="stable")
        at, z = np.asarray(rows.columns[name])[as_given], z[as_given]
        ax.axhline(0, color=GREY, linewidth=0.8)
        dots(ax, at, z, color=BLUE)
        local_average(ax, at, z)
        if kind == "date":  # matplotlib too counts days from 1970
            date_axis(ax)
        return finish(ax, label(name, 50), "Quantile residual")
    ranks = np.arange(1, len(z) + 1)
    low, middle, high = ndtri(betaincinv(ranks, ranks[::-1], np.array([[0.025], [0.5], [0.975]])))
    ax.fill_between(middle, low, high, color=GREY, alpha=0.2, linewidth=0, label="95% for each")
    ax.plot(middle, middle, color=GREY, linewidth=0.8)
    dots(ax, middle, np.sort(z), color=BLUE)
    return finish(ax, "Expected if the model is right", "Quantile residual")


def _completed(state: State, rows: Chunk, rng: np.random.Generator) -> Vector:
    """A censored response is drawn from the model, between its bounds."""
    y, block = (
        observed(state, rows),
        state.design.encode(rows, labelled=not state.design.has_trials),
    )
    if block.bounds is None:
        return y
    if (block.bounds["entry"] > 0).any():
        raise InputError("Rows that enter late have no one law to simulate. Use plot.survival.")
    (law,) = of_numbers(state.fit).laws(block)
    return np.where(np.isnan(y), law.quantile(spans_of(state, rows).drawn(rng)), y)


def _binned(state: State, values: Matrix) -> tuple[Indices, list[str]]:
    """The first column is the data. Exact zeros get a bin, and the outer bins are open."""
    design = state.design
    if design.classes and not design.has_trials:
        return values.astype(np.intp), list(design.classes)
    known = values[np.isfinite(values)]
    if not len(known):
        raise InputError("These rows have no times within those that the model watched.")
    low, high = np.quantile(known, [0.005, 0.985])
    whole = not (known % 1).any()
    edges = np.array(MaxNLocator(_BINS, integer=whole).tick_values(low, max(high, low + whole)))
    if whole and edges[1] - edges[0] <= 1:
        edges = np.arange(np.floor(low), np.ceil(high) + 1)
        names = [f"{edge:g}" for edge in edges]
        names[0] = f"≤{names[0]}" if known.min() < edges[0] else names[0]
        names[-1] += "+" if known.max() > edges[-1] else ""
        return np.clip(values - edges[0], 0, len(edges) - 1).astype(np.intp), names
    spike = (known == 0).mean() > 0.01 and known.min() == 0
    edges = np.unique([0.0, *edges[edges > 0]]) if spike else edges
    names = [f"{edge:.4g}–" for edge in edges[:-1]]
    places = np.clip(np.searchsorted(edges, values, "right") - 1, 0, len(names) - 1)
    if np.isnan(values).any():
        places, names = np.where(np.isnan(values), len(names), places), [*names, "Later"]
    return (
        (np.where(values == 0, 0, places + 1), ["0", ">0", *names[1:]])
        if spike
        else (places, names)
    )


def simulations(
    model: Fitted, data: Data, *, n: int = 200, seed: int | None = 0, ax: Axes | None = None
) -> Axes:
    """How often each value of the response occurs, beside the same in `n` simulated tables.

    Examples
    --------
    >>> import linbayes as lb
    >>> data = {"x": [1, 2, 3, 4, 5, 6], "n": [0, 1, 1, 4, 3, 9]}
    >>> simulations(lb.fit("n ~ x", data, "poisson"), data).get_ylabel()
    'Rows'
    """
    state, rng = state_of(model), np.random.default_rng(seed)
    n, (rows, counts) = (
        checks.whole_number("n", n, low=20, high=5000),
        _rows(state, state.table(data)),
    )
    design, simulation = simulation_for(state, rows, n, rng)
    drawn = simulated(state, design, simulation, rows, rng)[1]
    places, names = _binned(state, np.column_stack([_completed(state, rows, rng), drawn]))
    seen, *others = (np.bincount(own, counts, len(names)) for own in places.T)
    low, middle, high = np.quantile(others, [0.025, 0.5, 0.975], axis=0)
    ax, at = axes(ax), np.arange(len(names))
    ax.bar(at, seen, 0.85, color=BLUE, alpha=0.45, label="Data")
    ax.vlines(at, low, high, color=ORANGE, linewidth=2, label="95% of simulations")
    ax.plot(at, middle, "o", color=ORANGE, markersize=4)
    named_ticks(
        ax,
        [label(name, 16) for name in names],
        every=bool(design.classes) and not design.has_trials,
    )
    name = state.layout.response if design.classes else state.layout.outcomes[0]
    note = "Censored rows are drawn within their bounds" if design.censored else ""
    return finish(ax, label("Time" if design.censored == "Surv" else name, 50), "Rows", note)
