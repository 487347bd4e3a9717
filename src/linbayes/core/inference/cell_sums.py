"""Sums of a mean response over each of many runs of rows, such as the areas of a census."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from linbayes.common.arrays import Indices
from linbayes.core.inference.averages import MeanResponse, Totals, WeightedRows

_MOST_ROWS = 256  # of a run that is summed together with others. Longer ones take short cuts.
_MOST_RUNS = 64  # that are summed together, each of which has a gradient in every row
_CELLS_AT_ONCE = 2**19  # rows times draws


def summed_by_run(mean: MeanResponse, part: WeightedRows, edges: Indices) -> Iterator[Totals]:
    """Yield `mean.summed` of the rows between each two edges.

    Where a row's mean is a function of its one predictor, short runs are summed several at a time.
    """
    is_simple = type(mean) is MeanResponse and mean.predictor.n_predictors == 1
    is_simple &= mean.follows_eta or mean.draws is None
    most_rows = _CELLS_AT_ONCE // (1 if mean.draws is None else mean.draws.shape[1])
    is_short = is_simple & (np.diff(edges) <= _MOST_ROWS)
    first = 0
    while first < len(is_short):
        last = first + 1
        while (
            last < min(len(is_short), first + _MOST_RUNS)
            and is_short[first]
            and is_short[last]
            and edges[last + 1] - edges[first] <= most_rows
        ):
            last += 1
        rows = part.piece(slice(edges[first], edges[last]))
        if last == first + 1:
            yield mean.summed([rows])
        else:
            yield from _summed_together(mean, rows, edges[first : last + 1] - edges[first])
        first = last


def _summed_together(mean: MeanResponse, part: WeightedRows, edges: Indices) -> Iterator[Totals]:
    predictor, link = mean.predictor, mean.link
    weights = np.zeros((len(edges) - 1, len(part.rows)))
    for run, (start, stop) in enumerate(pairwise(edges)):
        weights[run, start:stop] = part.weight[start:stop]
    eta = predictor.eta(part.rows)[0]
    variance = np.ravel(typical := mean.averaged_variances(part, mean.typical))
    slopes, bends = link.derivatives(eta, variance)
    slopes = mean.slopes_past_edge(part.rows, eta, slopes)
    value = weights @ link.mean(eta, variance)
    gradient = predictor.gradient_of(part.rows, (weights * slopes)[:, None])
    totals = Totals(value, gradient, np.zeros((len(value), 0)))
    if mean.varied is not None:
        changes = mean.averaged_variances(part, mean.varied) - typical
        totals = Totals(value, gradient, weights * bends / 2 @ changes)
    if mean.draws is not None:
        drawn = predictor.times(part.rows, mean.draws)[0]
        drawn += eta[:, None]
        totals = Totals.of_draws(value, gradient, mean.draws, weights @ link.inverse(drawn))
    yield from map(totals.only, range(len(value)))
