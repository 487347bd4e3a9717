"""A classical fit's totals over many groups, which take their centre and error from its averages.

Its draws are about the modes of the groups' effects, and take those effects' sds as known.
"""

from __future__ import annotations

from collections.abc import Sequence, Sized
from dataclasses import replace

import numpy as np

from linbayes.common.arrays import or_one, runs
from linbayes.core.factors.kept_levels import MOST_DRAWN_CELLS, levels_in
from linbayes.core.families.response import CLASS
from linbayes.core.fits.fit import Fit
from linbayes.core.inference.averages import Totals, WeightedRows
from linbayes.core.inference.group_errors import GroupErrors
from linbayes.core.inference.quantities import Quantity
from linbayes.core.inference.stacked_means import mean_response
from linbayes.core.inference.sums import Addends
from linbayes.core.posterior.predictor import Predictor

_SUMS_AT_ONCE = 256  # which share one marginal posterior


def over_many_groups(
    fit: Fit, predictor: Predictor, new: Sequence[Sized], addends: Addends
) -> Addends:
    """Give the sums that span several groups the mean and the interval of `GroupErrors`."""
    if (of_fit := GroupErrors.of(predictor)) is None:
        return addends
    weight = np.ones(len(addends.rows)) if addends.shares is None else addends.shares.weights
    if predictor.family.response is CLASS:
        weight = addends.rows.weighted(weight)
    whole, sizes = WeightedRows(addends.rows, weight), or_one(addends.totals(weight))
    weight_of_row = np.repeat(sizes, addends.sizes)
    averages = replace(whole, weight=weight / weight_of_row)
    means, intervals = addends.means.copy(), np.full((len(sizes), 2), np.nan)
    for run in runs(np.arange(len(sizes)), _SUMS_AT_ONCE):
        span = slice(addends.edges[run[0]], addends.edges[run[-1] + 1])
        part, edges = averages.piece(span), addends.edges[run[0] : run[-1] + 2] - span.start
        asked = new, levels_in(part.rows), MOST_DRAWN_CELLS
        errors = of_fit.expecting(*asked)
        shared = errors.shared(list(errors.level_sums(part, edges)))
        if not (has_several := (shared < 1).any(axis=1)).any():
            continue
        mean = mean_response(fit, predictor.expecting(*asked), part.rows.__len__, population=True)
        totals = Totals.joined(errors.summed(mean, [part], edges, shared))
        table = Quantity.of(totals, mean, mean.link).table(mean.predictor, 0.95)
        ends = np.column_stack([table["lower"], table["upper"]]) * sizes[run, None]
        intervals[run[has_several]] = ends[has_several]
        by_row = errors.row_means(mean, part, edges, shared) * weight[span]
        means[span] = np.where(np.isnan(by_row), means[span], by_row)
    return replace(addends, means=means, intervals=intervals)
