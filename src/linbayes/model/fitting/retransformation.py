"""The pass over the training rows of a model of logs, which finds their residuals and own means."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.special import ndtr, ndtri

from linbayes.common.arrays import Matrix, Vector
from linbayes.common.columns import Categories, Chunk, Column, Kind
from linbayes.core.families.gaussian import Gaussian
from linbayes.core.families.links import Link
from linbayes.core.families.lognormal import LogNormal
from linbayes.core.families.normal import Normal
from linbayes.core.fits.fit import linear
from linbayes.core.inference.retransformation import ColumnCells, LoggedRows, Retransformation
from linbayes.core.inference.smearing import at_average_row, noise_sds
from linbayes.core.integration.rules import hermite
from linbayes.core.linalg.stacks import by_level
from linbayes.core.posterior.predictor import Predictor
from linbayes.core.predictive.residuals import ResidualDistribution
from linbayes.core.summaries.bounds import Bounds, is_exact
from linbayes.core.summaries.quantiles import Bins
from linbayes.model.data.complete_rows import Census, UsableRows
from linbayes.model.state import State

_FIFTHS = np.array([0.2, 0.4, 0.6, 0.8])
_FEW_VALUES, _MOST_LEVELS = 5, 1000  # up to which each value of a number, or level, has a cell
# Shares of a number's range, among which its fifths are sought. They suit a long upper tail too.
_GRID = np.union1d(np.linspace(0.0, 1.0, 256), np.geomspace(1e-9, 1.0, 512))
_POINTS = 15  # that stand for the range of a censored row
_NO_NOISE = 1e-7  # an sd of the logs, below which the residuals are rounding


def with_retransformation(state: State, rows: UsableRows, census: Census) -> State:
    """Return the state with these rows added to its `retransformation`, if it has one."""
    if not _has_means_from_logs(state):
        return state
    assert state.average is not None
    earlier = state.retransformation
    (predictor,) = linear(state.fit).predictors()
    spread = predictor.error_distribution(at_average_row(predictor, state.average)[None])
    level_variance = float((spread.squares + spread.offsets**2)[0] @ spread.weights)
    if not level_variance > 0:
        return state
    kinds = _compared_columns(state)
    pieces = rows.parts.split(partial(Chunk.pieces, most_rows=state.design.block_rows))
    examined = pieces.map(partial(_examined, state, predictor, rows.weights, list(kinds))).kept()
    ranges = {} if earlier else _ranges(kinds, census)
    if (survey := examined.fold(partial(_Survey.of, ranges), _Survey.merge)) is None:
        return state
    if earlier:
        distribution = earlier.residuals.merge(survey.distribution)
        edges = {name: cells.edges for name, cells in earlier.columns.items() if not cells.labels}
    else:
        distribution = survey.distribution
        edges = {name: _edges(bins, ranges[name]) for name, bins in survey.bins.items()}
    # Where rows come in clusters, chance moves their sums by as much more as it does their level.
    in_clusters = state.row_design.cluster or state.design.visits
    inflation = max(level_variance / survey.level_variance, 1.0) if in_clusters else 1
    columns = examined.fold(partial(_cells, distribution, kinds, edges, inflation), _merged) or {}
    family, logged = state.method.response_family, state.design.logged
    retransformation = Retransformation(
        residuals=distribution,
        columns=_merged(earlier.columns, columns) if earlier else columns,
        shift=logged[1] if logged else 0.0,
        least=min(survey.least, earlier.least if earlier else math.inf),
        level_variance=level_variance,
        gaussian_fit=isinstance(family, Gaussian | Normal),
        centred=state.layout.intercept and isinstance(family, Gaussian | Normal),
        can_smear=bool(logged) and not (state.design.censored or predictor.is_curved),
    )
    return replace(state, retransformation=retransformation)


def _has_means_from_logs(state: State) -> bool:
    """Say whether a model's means come from a model of logs, by an assumed shape of the noise."""
    family, response = state.method.response_family, state.design.formula.responses[0]
    from_logs = family.link.linear if state.design.logged else isinstance(family, LogNormal)
    # Beside known errors a new row has no noise, and rows that enter late are no sample of times.
    exempt = state.fit.known_errors or len(response.children) == 3
    return from_logs and not (exempt or state.fit.no_intervals or state.average is None)


def _compared_columns(state: State) -> dict[str, Kind]:
    """Return the columns that divide the rows: the predictors, and any precisions."""
    design = state.design
    names = [name for name in design.predictors if name in design.moving]
    names += [state.weights] if state.precisions and state.weights else []
    few = (name for name in names if len(design.levels.get(name, ())) <= _MOST_LEVELS)
    return {name: design.kinds[name] for name in few}


def _ranges(kinds: dict[str, Kind], census: Census) -> dict[str, Vector]:
    """Return for each number the edges of fine bins over its range."""
    numbers = (name for name in kinds if kinds[name] in ("number", "date"))
    extents = {name: census.extents[name] for name in numbers if name in census.extents}
    return {name: x.low + (x.high - x.low) * _GRID for name, x in extents.items()}


@dataclass(frozen=True)
class _Examined:
    """Some rows, with only their residuals and the columns that divide them."""

    residuals: LoggedRows
    columns: dict[str, Column]
    least: float  # the smallest response, on its own scale


def _examined(
    state: State, predictor: Predictor, weights: str | None, names: list[str], chunk: Chunk
) -> _Examined | None:
    """Return the rows' standardised residuals on the log scale, or None if they have none."""
    design, link = state.design, predictor.family.link
    chunk = chunk.filter(chunk.complete(state.fillable))
    if "hurdle" in design.further:  # the family describes the rows above zero alone
        chunk = chunk.filter(design.response(chunk)[:, 0] > 0)
    if not len(chunk):
        return None
    block = state.fit.as_fitted(design.encode(chunk, weights, labelled=True))
    eta = predictor.eta(block)
    if not ((sd := noise_sds(predictor, block, eta)) > _NO_NOISE).all():
        return None
    if block.bounds is None:
        logs = link(block.y[:, 0])
        z, shares = ((logs - eta[0]) / sd)[:, None], np.ones(1)
    else:
        logs = link(block.bounds["low"])
        z, shares = _within_bounds(block.bounds, link, eta[0], sd)
    weight = np.ones(len(block)) if state.precisions else block.weighted(np.ones(len(block)))
    chance = weight**2 if state.row_design.sampled else weight
    shift = design.logged[1] if design.logged else 0.0
    least = math.exp(logs[np.isfinite(logs)].min(initial=300.0)) - shift
    columns = {name: chunk.columns[name] for name in names}
    residuals = LoggedRows(weight, chance, eta[0], sd, z, shares)
    return _Examined(residuals, columns, 0.0 if abs(least) < 1e-9 * shift else least)


def _within_bounds(bounds: Bounds, link: Link, eta: Vector, sd: Vector) -> tuple[Matrix, Vector]:
    """Return quantiles of each row's Gaussian residual, given its bounds, and their weights."""
    nodes, shares = hermite(_POINTS)
    low, high = (((link(bounds[end]) - eta) / sd)[:, None] for end in ("low", "high"))
    side = np.where(low > 0, -1.0, 1.0)  # the lower tail is where the digits are
    start, stop = ndtr(side * low), ndtr(side * high)
    z = side * ndtri(np.clip(start + (stop - start) * ndtr(nodes), 1e-300, 1 - 1e-16))
    return np.where(is_exact(bounds)[:, None], low, np.clip(z, low, high)), shares


@dataclass(frozen=True)
class _Survey:
    """What must be known of all the rows, before they can be put in cells."""

    distribution: ResidualDistribution
    bins: dict[str, Bins]
    least: float
    noise: float  # the variance of the weighted sum of the logs, for independent rows

    @staticmethod
    def of(ranges: dict[str, Vector], rows: _Examined) -> _Survey:
        residuals = rows.residuals
        weight = None if (residuals.weight == 1).all() else residuals.weight
        bins = {
            name: _bins(edges, np.asarray(rows.columns[name]), weight)
            for name, edges in ranges.items()
        }
        return _Survey(
            residuals.distribution(), bins, rows.least, float(residuals.chance @ residuals.sd**2)
        )

    def merge(self, other: _Survey) -> _Survey:
        bins = {name: self.bins[name].merge(other.bins[name]) for name in self.bins}
        least = min(self.least, other.least)
        return _Survey(
            self.distribution.merge(other.distribution), bins, least, self.noise + other.noise
        )

    @property
    def level_variance(self) -> float:
        return self.noise / float(self.distribution.weights.sum()) ** 2


def _bins(edges: Vector, values: Vector, weight: Vector | None) -> Bins:
    """Count the values. An empty cell, which a formula may cover, counts as the lowest."""
    return Bins.of(edges, np.where(np.isnan(values), edges[0], values), weight)


def _edges(bins: Bins, grid: Vector) -> Vector:
    """Return where each fifth of a number but the first begins, or each of its few values."""
    filled = np.isfinite(bins.lows)
    starts, weights = bins.lows[filled][1:], bins.weights[filled]
    if len(starts) < _FEW_VALUES:
        return starts
    below = weights.cumsum()[:-1] / weights.sum()
    # Rounding lets equal distances tie, whatever order the rows were summed in.
    starts = starts[np.abs(below - _FIFTHS[:, None]).round(9).argmin(axis=1)]
    # The edges are saved, so they must not be the rows' own values.
    floors = grid[np.maximum(np.searchsorted(grid, starts, side="right") - 1, 0)]
    return np.unique([_roundest(low, high) for low, high in zip(floors, starts, strict=True)])


def _roundest(low: float, high: float) -> float:
    """Return a number between these, with as few digits as can be."""
    first = math.floor(math.log10(abs(high))) if high else 0
    for power in range(first, first - 12, -1):
        if low <= (rounded := float(f"{math.floor(high / 10.0**power)}e{power}")) <= high:
            return rounded
    return min(low, high)


def _cells(
    distribution: ResidualDistribution,
    kinds: dict[str, Kind],
    edges: dict[str, Vector],
    inflation: float,
    rows: _Examined,
) -> dict[str, ColumnCells]:
    """Sum the residuals by each column's levels or fifths, and over all the rows under ""."""
    summands = replace(rows.residuals, chance=inflation * rows.residuals.chance).summands(
        distribution
    )
    cells = {"": ColumnCells((), np.zeros(0), summands.sum(axis=1, keepdims=True))}
    for name, values in rows.columns.items():
        if name in edges:
            reached = np.asarray(values) >= np.r_[-np.inf, edges[name], np.inf][:, None]
            members = (reached[:-1] & ~reached[1:]).astype(float)
            cells[name] = ColumnCells((), edges[name], summands @ members.T)
        else:
            present = Chunk({name: values}, np.arange(summands.shape[1])).complete()
            levels = Categories.of(values[present], boolean=kinds[name] == "boolean")
            order = sorted(np.unique(levels.codes), key=levels.labels.__getitem__)
            sums = by_level(levels.codes, len(levels.labels), summands[:, present])[:, order]
            cells[name] = ColumnCells(
                tuple(levels.labels[code] for code in order), np.zeros(0), sums
            )
    return cells


def _merged(left: dict[str, ColumnCells], right: dict[str, ColumnCells]) -> dict[str, ColumnCells]:
    return {name: cells.merge(right[name]) for name, cells in left.items()}
