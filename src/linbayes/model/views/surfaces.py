"""The mean over a grid of two columns, and how far each point of it lies from the rows."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy.spatial import KDTree

from linbayes.common.arrays import Matrix, Vector
from linbayes.common.columns import match_name
from linbayes.core.fits.fit import of_classes, of_numbers
from linbayes.core.summaries.blocks import Block
from linbayes.display.figure_text import label
from linbayes.errors import InputError
from linbayes.io.interop import Data
from linbayes.model.data.subsample import all_rows
from linbayes.model.predicting.request import Request
from linbayes.model.state import State
from linbayes.model.views.axis import Axis, choose_axes, on_axis, outcome_index, response_label
from linbayes.model.views.sample import Sample, Values, as_sample, thinned
from linbayes.model.views.typical import TypicalRows

_STEPS = 70
_MOST_RUNS = 1000
# The least and the greatest distance from every row that may count as far, in sides of the plot.
_FAR_FROM, _FAR_BY = 0.1, 0.4


@dataclass(frozen=True, kw_only=True)
class MeanSurface:
    """The mean over two columns. Each list has the coordinates across and then up, or is empty."""

    across: Axis
    up: Axis
    sides: list[Values]
    heights: Matrix  # (up, across)
    height_name: str
    remoteness: Matrix  # of each point from the nearest row; over 1 is far
    rows: list[Values]
    best: list[Values]
    suggested: list[Values]
    note: str


def mean_surface(
    state: State,
    data: Data,
    named: list[str | None],
    *,
    response: str | None,
    units: str | None,
    best: pl.DataFrame | None,
    suggested: pl.DataFrame | None,
) -> MeanSurface:
    """Return the mean, with other predictors typical, or as in the one row of `best`."""
    design = state.design
    request = Request.checked(state, units=units)
    sample = thinned(state, data)
    names = choose_axes(state, sample, named)
    if names[0] == names[1]:
        raise InputError("This plot needs two different columns.")
    request.require_mean(names)
    best_row = {} if best is None else _predictors_in(state, best, names)
    runs = {} if suggested is None else _predictors_in(state, suggested, names)
    sides = {}
    for name in names:
        values = np.concatenate([points[name] for points in (sample, best_row, runs) if points])
        sides[name] = np.linspace(values.min(), values.max(), _STEPS)
    grid = dict(zip(names, (side.ravel() for side in np.meshgrid(*sides.values())), strict=True))
    as_in_best = {
        name: value.repeat(_STEPS**2) for name, value in best_row.items() if name not in names
    }
    typical = TypicalRows(design, sample)
    heights, height_name = _heights(request, typical.in_average_group(grid | as_in_best), response)

    def coordinates(points: Sample) -> list[Values]:
        return [on_axis(design, name, points[name]) for name in names] if points else []

    across, up = (Axis(name, is_date=design.kinds[name] == "date") for name in names)
    return MeanSurface(
        across=across,
        up=up,
        sides=coordinates(sides),
        heights=heights.reshape(_STEPS, _STEPS),
        height_name=height_name,
        remoteness=_remoteness(sample, grid).reshape(_STEPS, _STEPS),
        rows=coordinates(sample),
        best=coordinates(best_row),
        suggested=coordinates(runs),
        note=typical.note(names, as_in_best),
    )


def _predictors_in(state: State, frame: pl.DataFrame, needed: list[str]) -> Sample:
    """Read the predictors that the frame has, which must include those that are needed."""
    table = state.table(frame)
    kinds = {
        name: state.design.kinds[name]
        for name in state.design.predictors
        if name in needed or match_name(name, table.schema.kinds)
    }
    return as_sample(all_rows(table.chunks(kinds), _MOST_RUNS, "A plot of suggested runs"))


def _heights(request: Request, rows: Block, response: str | None) -> tuple[Vector, str]:
    """Return the rows' mean, or the probability of one class, and its name."""
    state = request.state
    outcome = outcome_index(state, None if response is None else str(response))
    if classes := state.design.classes:
        if response is None:
            outcome = len(classes) - 1
        proba = np.exp(of_classes(state.fit).log_proba(rows)[:, outcome])
        return proba, f"Probability of {label(classes[outcome], 20)}"
    means = [
        request.in_units(of_numbers(state.fit).predictives(piece))[outcome].mean
        for piece in rows.pieces(width=state.fit.width)
    ]
    return np.concatenate(means), response_label(request, outcome)


def _remoteness(sample: Sample, grid: Sample) -> Vector:
    """Return each point's distance to the nearest row, as a multiple of what counts as far.

    That grows with the rows' own spacing, since a design of few points may well have gaps.
    """

    def in_unit_square(points: Sample) -> Matrix:
        return np.column_stack(
            [(points[name] - sample[name].min()) / np.ptp(sample[name]) for name in grid]
        )

    distinct = np.unique(in_unit_square(sample), axis=0)
    tree = KDTree(distinct)
    spacing = np.median(tree.query(distinct, 2)[0][:, 1])
    far = np.clip(0.75 * spacing, _FAR_FROM, _FAR_BY)
    return np.asarray(tree.query(in_unit_square(grid))[0] / far)
