"""The columns of `predict` that summarise the predictive distribution of a number or a time."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, cast

import numpy as np

from linbayes.common.arrays import Array, Matrix, Vector
from linbayes.common.columns import Chunk
from linbayes.common.labels import label_of
from linbayes.core.decision.amounts import best_amount
from linbayes.core.fits.fit import Columns
from linbayes.core.predictive.conditional_survival import ConditionalSurvival
from linbayes.core.predictive.mixed import MixedPredictive
from linbayes.core.predictive.protocol import Lifetime, Predictive
from linbayes.core.summaries.blocks import TILE_CELLS, Block, map_rows
from linbayes.model.responses.decisions import decision_columns

if TYPE_CHECKING:
    from linbayes.model.predicting.request import Request

_NEEDING_A_MEAN = ("mean", "std", "mean_lower", "mean_upper")
MEDIAN_COLUMNS = ("median", "median_lower", "median_upper")
_WIDE = 64  # numbers for each row, above which a tile of the usual size has few rows


def number_columns(request: Request, rows: Chunk, block: Block) -> tuple[Columns, int]:
    """Return the columns for these rows, and the number of responses, which each take a row."""
    costs, since = request.unit_costs(rows), request.times_lasted(rows)
    # Intervals take many short array steps. On short tiles, threads only wait for each other.
    width = request.state.fit.width
    cells = TILE_CELLS * min(-(-width // _WIDE), 8)
    work = partial(_summarise_tile, request, costs, None if since is None else np.nan_to_num(since))
    values = map_rows(work, block, width=width, cells=cells)
    if since is not None:
        values[np.isnan(since)] = np.nan
    columns = named_summaries(request, values, rows, with_median=request.response.adds_median)
    if request.denied_mean:
        denied = request.denied_rows(rows)
        for name in (*_NEEDING_A_MEAN, "risk") if request.unit_loss else _NEEDING_A_MEAN:
            columns[name] = np.where(denied, np.nan, columns[name])
    return columns, values.shape[1]


def _summarise_tile(
    request: Request, costs: Matrix | None, since: Vector | None, tile: Block
) -> Array:
    """Return a tile's (rows, responses, summaries). `costs` and `since` are of the whole block."""
    span = slice(tile.first, tile.first + len(tile))
    costs = None if costs is None else costs[:, span]
    since = None if since is None else since[span]
    by_response = [
        summaries(request, predictive, costs, since, with_median=request.response.adds_median)
        for predictive in request.predictives(tile)
    ]
    return np.stack(by_response, axis=1)


def summaries(
    request: Request,
    predictive: Predictive,
    costs: Matrix | None,
    since: Vector | None = None,
    *,
    with_median: bool = False,
) -> Matrix:
    """Return all that is asked of a distribution, as `summary_names` lists it: (rows, summaries).

    `costs` are the unit costs of too little and of too much: (2, rows). With `since`, the
    distribution is conditioned on survival until those times.
    """
    level = request.level or 0.95
    survivors = None if since is None else _given_survival(predictive, since)
    if survivors is not None:
        predictive = survivors
    values = [predictive.mean]
    if request.response.typical_name == "mean":
        values.append(predictive.std())
    values += [*predictive.interval(level), *predictive.mean_interval(level)]
    n_rows = len(values[0])
    if with_median or request.times:
        survivors = survivors or _given_survival(predictive, np.zeros(n_rows))
        if with_median:
            values += [predictive.quantile(0.5), *survivors.median_interval(level)]
        for time in request.times:
            values.append(np.minimum(predictive.cdf_and_sf(np.full(n_rows, time))[1], 1.0))
            values += survivors.survival_interval(time, level)
    values += map(predictive.quantile, request.quantiles)
    if request.ranges:
        values += list(request.ranges.probabilities(predictive).T)
    if costs is not None:
        values += best_amount(predictive, *costs)
    return np.array(values).T


def summary_names(request: Request, with_median: bool = False) -> list[str]:
    """List the names of the `summaries`. A median has no standard deviation beside it."""
    typical = request.response.typical_name
    names = ["mean", "std"] if typical == "mean" else [str(typical)]
    names += ["lower", "upper", f"{typical}_lower", f"{typical}_upper"]
    if with_median:
        names += MEDIAN_COLUMNS
    for time in map(label_of, request.times):
        names += [f"p_after_{time}", f"lower_after_{time}", f"upper_after_{time}"]
    names += [f"q_{label_of(probability)}" for probability in request.quantiles]
    if request.ranges:
        names += [f"p_{label}" for label in request.ranges.labels]
    if request.unit_loss is not None:
        names += ["action", "risk"]
    return names


def named_summaries(
    request: Request, values: Array, rows: Chunk, *, with_median: bool = False
) -> Columns:
    """Turn (rows, responses, summaries) into columns, with any decision among the ranges."""
    names = summary_names(request, with_median)
    table = values.reshape(-1, len(names))
    columns: Columns = dict(zip(names, table.T, strict=True))
    if request.loss is not None:
        repeated = rows.take(np.repeat(np.arange(len(rows)), values.shape[1]))
        columns |= decision_columns(request, table[:, -len(request.classes) :], repeated)
    return columns


def _given_survival(predictive: Predictive, since: Vector) -> ConditionalSurvival | MixedPredictive:
    return (
        predictive.lasted(since)
        if isinstance(predictive, MixedPredictive)
        else ConditionalSurvival(cast(Lifetime, predictive), since)
    )
