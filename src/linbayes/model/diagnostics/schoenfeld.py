"""Scaled Schoenfeld residuals (Grambsch and Therneau, 1994).

At an event, the residual r is the row's columns less their mean over the rows at risk. With d
events and information I, the mean of β + d I⁻¹ r is about the log hazard ratio at that time.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from linbayes.common.arrays import Vector, dense
from linbayes.common.columns import resolve_name
from linbayes.core.fits.fit import linear
from linbayes.errors import InputError
from linbayes.io.tables import Table
from linbayes.model.data.subsample import sample_rows
from linbayes.model.diagnostics.hazards import drifts, n_plain_in, share_ended_before
from linbayes.model.predicting.request import Request
from linbayes.model.responses.registry import response_of
from linbayes.model.scoring.evaluation import labelled_rows
from linbayes.model.state import State

_MOST_ROWS, _DEGREE = 200_000, 3


@dataclass(frozen=True)
class SchoenfeldResiduals:
    """One coefficient's residuals. Arrays have an entry for each event, in order of time."""

    name: str
    coefficient: Vector  # at that time
    times: Vector
    ranks: Vector  # the share of rows whose event has come before, by Kaplan and Meier
    values: Vector
    weights: Vector
    variance: float  # of each value, if hazards are proportional

    def curve(self, ranks: Vector, level: float) -> tuple[Vector, Vector, Vector]:
        """Return the least-squares cubic in the rank of time, and the ends of its interval."""
        degree = min(_DEGREE, len(np.unique(self.ranks)) - 1)
        seen, wanted = (
            np.polynomial.legendre.legvander(2 * r - 1, degree) for r in (self.ranks, ranks)
        )
        covariance = np.linalg.inv(seen.T * self.weights @ seen)
        curve = wanted @ covariance @ (self.weights * self.values @ seen)
        sds = np.sqrt(self.variance * np.sum(wanted @ covariance * wanted, axis=1))
        half_width = ndtri((1 + level) / 2) * sds
        return curve, curve - half_width, curve + half_width


def schoenfeld_residuals(state: State, table: Table, term: str | None) -> SchoenfeldResiduals:
    """Return the residuals of one coefficient, by default of the term that drifts most."""
    state.require_one_hazard()
    if not state.method.has_baseline or not state.layout.n_plain:
        raise InputError("Schoenfeld residuals need a cox or bayes-hazard model with a predictor.")
    usable = labelled_rows(Request(state), table, effective=True)
    sample = sample_rows(usable.parts, _MOST_ROWS)
    if sample is None:
        raise usable.none_left()
    block = state.design.encode(sample[0], usable.weights, labelled=True)
    sums = response_of(state).risk_sums(block)
    varying = state.layout.varying
    if sums is None or not ((tests := drifts(state, block, sums)) or varying):
        raise InputError("These rows have no events, so they have no Schoenfeld residuals.")
    sets, size = sums.sets, n_plain_in(state, sums)
    names = state.layout.names[:size]
    if term is None and varying is not None and not tests:
        column = int(varying.sources[0])
    elif term is None:
        worst = min(tests, key=lambda evidence: evidence.test.p_value).about
        column = next(owner.columns.start for owner in state.layout.owners if owner.name == worst)
    else:
        column = names.index(resolve_name(term, dict.fromkeys(names), " among the coefficients"))
    events, counts = sets.spans.events, sums.efron(0, 0)
    time_of_event = sets.spans.last[events] - 1
    residuals = (sets.columns[1:, events] - (sums.means(0, 0) / counts)[:, time_of_event])[:size]
    # The risk sets hold standardised columns.
    raw = dense(block.x[:, [column]])[:, 0]
    unit = np.ptp(sets.columns[1 + column]) / (np.ptp(raw) or 1.0)
    information = sums.information()[:size, :size]
    scaling = counts.sum() * np.linalg.pinv(information, 1e-10, hermitian=True)[column]
    table_of_terms = state.fit.coefficients(state.layout, 0.95)
    average = float(table_of_terms["estimate"][table_of_terms["term"].index(names[column])])
    times, weights = np.concatenate(sets.times.times)[time_of_event], sets.weight[events]
    coefficient = np.full(len(times), average)
    if varying is not None and column in varying.sources:
        curves = varying.curves(linear(state.fit).responses[0].centred[varying.places])
        coefficient += curves[varying.sources == column][0, varying.period_of(times)]
    order = np.argsort(times, kind="stable")
    return SchoenfeldResiduals(
        names[column],
        coefficient[order],
        times[order],
        share_ended_before(block, times)[order],
        (coefficient + unit * scaling @ residuals)[order],
        weights[order],
        float(unit**2 * scaling[column]),
    )
