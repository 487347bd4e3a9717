"""How far the rows lie from a regression's fit."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from linbayes.common.arrays import Matrix, Vector
from linbayes.core.fits.fit import of_numbers
from linbayes.errors import InputError
from linbayes.io.interop import Data
from linbayes.model.predicting.request import Request
from linbayes.model.state import State
from linbayes.model.views.adjusted import adjusted_responses, dots_name
from linbayes.model.views.axis import (
    AxisGrid,
    grid_along,
    outcome_index,
    response_label,
    sample_along,
)
from linbayes.model.views.sample import Sample, as_chunk, thinned
from linbayes.model.views.typical import TypicalRows

_FEWEST_TO_AVERAGE = 30
_MOST_BINS = 12
_FEWEST_IN_BIN = 10


def local_average(x: Vector, y: Vector) -> Matrix | None:
    """Return the mean x and y in bins of equal size along x, as (2, bins), or None for few rows."""
    if len(x) < _FEWEST_TO_AVERAGE or not np.ptp(x) > 0:
        return None
    bins = np.array_split(np.argsort(x), min(len(x) // _FEWEST_IN_BIN, _MOST_BINS))
    return np.array([[x[rows].mean(), y[rows].mean()] for rows in bins]).T


@dataclass(frozen=True)
class ResidualsByFitted:
    """Each sampled row's residual, against its fitted value."""

    response_name: str
    fitted: Vector
    residuals: Vector
    standardised: bool  # each is then divided by its row's predictive sd
    local_average: Matrix | None


def residuals_against_fitted(state: State, data: Data, response: str | None) -> ResidualsByFitted:
    """Return the residuals by fitted value, standardised if the model's variance changes."""
    design, fit = state.design, state.fit
    if design.classes:
        raise InputError("Residuals are for regression. For a classifier, plot its calibration.")
    if design.censored:
        raise InputError("A censored row has no residual to draw. Use plot.quantile_residuals.")
    rows = as_chunk(thinned(state, data))
    outcome = outcome_index(state, response)
    block = design.encode(rows)
    fitted = fit.predict(block)[:, outcome]
    residuals = design.response(rows)[:, outcome] - fitted
    # Where the model itself expects a funnel, only what is left of one is news.
    heteroscedastic = not state.method.response_family.link.linear or bool(state.layout.noise)
    standardised = heteroscedastic and not fit.no_intervals
    if standardised:
        residuals /= of_numbers(fit).predictives(block)[outcome].std()
    name = response_label(Request(state), outcome)
    return ResidualsByFitted(
        name, fitted, residuals, standardised, local_average(fitted, residuals)
    )


@dataclass(frozen=True)
class ObservedAndFitted:
    """Each sampled row's first response and its predicted mean, in the units asked for."""

    response_name: str
    fitted: Vector
    observed: Vector


def observed_and_fitted(state: State, data: Data, units: str | None) -> ObservedAndFitted:
    request = Request.checked(state, units=units)
    rows = as_chunk(thinned(state, data))
    fitted = request.in_units(of_numbers(state.fit).predictives(state.design.encode(rows)))[0].mean
    observed = request.as_response(state.design.response(rows)[:, 0])
    return ObservedAndFitted(response_label(request), fitted, observed)


@dataclass(frozen=True, kw_only=True)
class ErrorsAlong:
    """The fit along one column, and the two ends of each row's error."""

    grid: AxisGrid
    curve: Vector  # at the grid's values
    fitted: Vector
    observed: Vector
    root_mean_square: float
    dots_name: str
    response_name: str
    note: str


def errors_along(state: State, data: Data, x: str | None, response: str | None) -> ErrorsAlong:
    """Return the errors, with the other predictors held and the data adjusted to match."""
    request = Request.checked(state)
    if state.design.classes or state.design.censored:
        raise InputError("This plot is for a response of numbers that are not censored.")
    sample, x = sample_along(state, data, x)
    typical = TypicalRows(state.design, sample)
    outcome = outcome_index(state, response)
    grid = grid_along(state, sample, x)
    name = grid.axis.name
    varied = {name: sample[name]}

    def mean_at(columns: Sample) -> Vector:
        predictive = of_numbers(state.fit).predictives(typical.in_average_group(columns))
        return request.in_units(predictive)[outcome].mean

    typical_rows = typical.in_average_group(varied)
    observed = adjusted_responses(request, as_chunk(sample), typical_rows, outcome)
    assert observed is not None
    fitted = mean_at(varied)
    mean_square = np.average((observed - fitted) ** 2, weights=sample.get(state.weights or ""))
    note = typical.note(varied)
    return ErrorsAlong(
        grid=grid,
        curve=mean_at({name: grid.values}),
        fitted=fitted,
        observed=observed,
        root_mean_square=float(np.sqrt(mean_square)),
        dots_name=dots_name(adjusted=bool(note)),
        response_name=response_label(request, outcome),
        note=note,
    )
