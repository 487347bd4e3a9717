"""Fitting any family with a dispersion to rows whose weights are precisions.

A row of precision w has the dispersion φ / w, and counts as one observation. Precisions have units
of their own, on which no prior or search may depend. So the fit is made with each weight divided by
their mean, and its dispersion is then restated for a row of weight 1.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

from linbayes.core.fits.regression import RegressionFit
from linbayes.core.summaries.blocks import Block, Source

F = TypeVar("F", bound=RegressionFit)


def weights_as_precisions(block: Block) -> Block:
    """Return the rows with their weights moved to `precision`, unless that is done already."""
    if block.precision is not None:
        return block
    further = tuple(replace(rows, weight=None) for rows in block.further)
    return replace(block, weight=None, precision=block.weight, further=further)


def rows_and_weight(source: Source) -> tuple[int, float]:
    """Return the number of rows, and the total of their precisions or else of their weights."""
    n_rows, weight = source.total(_rows_and_weight)
    return n_rows, weight


def _rows_and_weight(block: Block) -> tuple[int, float]:
    if block.precision is None:
        return len(block), block.total_weight
    return len(block), float(block.precision.sum())


def as_precisions(source: Source) -> Source:
    """Return the rows with each weight, over the mean of them all, as the row's precision."""
    source = source.map(weights_as_precisions).kept()
    n_rows, weight = rows_and_weight(source)
    return source.map(partial(_in_unit, weight / n_rows))


def _in_unit(unit: float, block: Block) -> Block:
    assert block.precision is not None
    return replace(block, precision=block.precision / unit)


def pearson_factor(source: Source) -> float:
    """Return c such that Pearson's estimate of φ is as noisy as from equal rows of dispersion c φ.

    The rows must be `as_precisions`. For n gamma rows, the estimate's squared relative error is
    (2 + (6 mean(1 / w) - 4) φ) / n, and so c = 3 mean(1 / w) - 2.
    """
    n_rows, total = source.total(_rows_and_inverses)
    return float(3 * total / n_rows - 2)


def _rows_and_inverses(block: Block) -> tuple[int, float]:
    assert block.precision is not None
    return len(block), float((1 / block.precision).sum())


def fit_with_precisions(fit_rows: Callable[[Source], F], source: Source) -> F:
    """Return the fit of `fit_rows`, which takes its rows `as_precisions`, in the weights' units."""
    source = source.kept()
    n_rows, weight = rows_and_weight(source)
    unit = weight / n_rows
    fit = fit_rows(source)
    (response,) = fit.responses
    parameter = fit.family.dispersion_parameter
    assert parameter is not None
    restated = {parameter.name: response.stats[parameter.name] * unit**parameter.power}
    response = replace(response, stats=response.stats | restated)
    if "noise" in fit.stacking.names:
        # The dispersion is then the intercept of the noise, which can take the unit itself.
        centred, raw = response.centred.copy(), response.coefficients.copy()
        for coefficients in centred, raw:
            coefficients[fit.stacking.places[1].start] += math.log(unit) / 2
        response = replace(response, centred=centred, coefficients=raw)
        unit = 1.0
    return replace(fit, responses=(response,), precisions=True, weight=weight, weight_unit=unit)
