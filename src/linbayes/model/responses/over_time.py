"""A hazard model's coefficients at given times, where some of them vary with time."""

from __future__ import annotations

import numpy as np

from linbayes.common import checks
from linbayes.common.arrays import Indices, Vector
from linbayes.core.fits.fit import Columns, linear
from linbayes.core.fits.tables import without_idle_ratios
from linbayes.core.posterior.posterior import estimate_table
from linbayes.core.summaries.bounds import ROUNDING
from linbayes.errors import InputError
from linbayes.formula.terms.varying import curves_of
from linbayes.model.state import State

_MOST_CELLS = 2**24  # rows of the table, times coefficients
_USUAL_SHARES = np.array([0.1, 0.5, 0.9])  # of the events, by the times at which a ratio is told


def varying_columns(state: State) -> Indices:
    """Return the plain columns whose coefficients vary with time, or refuse a model with none."""
    if (varying := state.layout.varying) is None:
        raise InputError(
            "No coefficient of this model varies with time. In cox or bayes-hazard, write tv(x) "
            "for a hazard ratio that does."
        )
    return varying.sources


def usual_times(state: State) -> Vector:
    """Return round times by which about a tenth, a half and nine tenths of the events had come."""
    events, last = state.design.events, state.fit.last_times
    assert events is not None and last is not None
    times = events.quantiles(_USUAL_SHARES)
    digits = 1 - np.floor(np.log10(np.minimum(times, np.ptp(events.times)) + 1e-300))
    rounded = [round(time, int(n)) for time, n in zip(times.tolist(), digits, strict=True)]
    return np.unique(np.minimum(rounded, last.max()))


def coefficients_at(state: State, times: object, level: float) -> Columns:
    """Return the table of coefficients, with a row for each term at each of a user's times."""
    varying_columns(state)
    listed = list(times) if np.iterable(times) and not isinstance(times, str) else [times]
    wanted = np.array([checks.number("Each of times", time) for time in listed], float)
    layout, last = state.layout, state.fit.last_times
    most = _MOST_CELLS // (layout.n_plain * layout.n_slopes) or 1
    if not 0 < len(wanted) <= most:
        raise InputError(f"times takes from 1 to {most:,} times in this model.")
    assert last is not None
    if wanted.max() > last.max() * (1 + ROUNDING):
        raise InputError(
            f"No row was watched for longer than {last.max():g}, so nothing is known at "
            f"{wanted.max():g}."
        )
    return without_idle_ratios(log_ratios(state, np.arange(layout.n_plain), wanted, level), layout)


def log_ratios(
    state: State, columns: Indices, times: Vector, level: float, *, of_change: bool = False
) -> Columns:
    """Tabulate the coefficients of some plain columns, with the time changing fastest.

    With `of_change` each is less its average over the events. That alone has a meaning where the
    column is the straight part of a smooth.
    """
    layout, fit = state.layout, linear(state.fit)
    raw = np.zeros((len(columns), len(times), layout.n_slopes + 1))
    raw[np.arange(len(columns)), :, columns + 1] = not of_change
    for term, column, start in curves_of(state.design.coding.pieces):
        raw[columns == column, :, start + 1 : start + 1 + term.n_functions] = term.functions(times)
    (predictor,) = fit.predictors()
    weights = predictor.of_raw(layout, raw.reshape(-1, raw.shape[2]))
    errors = predictor.error_distribution(weights)
    test = ""
    if fit.classical:
        test = "t" if np.isfinite(errors.dof).any() else "z"
    table = estimate_table(
        weights @ predictor.mean, errors, level, test=test, ratio=fit.family.link.ratio
    )
    terms = [layout.names[column] for column in columns for _ in times]
    return {"term": terms, "time": np.tile(times, len(columns)), **table}
