"""The predictive distribution of a Cox model, whose cumulative baseline is a step function."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from linbayes.common.arrays import Indices, Matrix, Vector, capped_exp, row_squares
from linbayes.core.families.jet import Values
from linbayes.core.integration.mixture import t_quantile
from linbayes.core.predictive.areas import SteppedHazard
from linbayes.core.predictive.hazards import (
    LOG_HAZARD_AT_MEDIAN,
    LOWER,
    PEAK_MARGIN,
    UPPER,
    HazardPredictive,
    Peaks,
    RisingFunction,
    by_stratum,
)
from linbayes.core.predictive.span_errors import SpanErrors

_MOST_PEAKS = 64  # in a stratum, since each costs an interval for every row
_STEPS_BEFORE_BISECTION = 6
_MOST_KEPT = 16  # levels, whose peaks a baseline remembers
_SHARP_CHANGE = 0.3  # in the log of the total risk, from one event time to the next


def _thinned(places: Indices) -> Indices:
    """Return at most `_MOST_PEAKS` places, preferring those early in a run of successive ones."""
    starts_run = np.diff(places, prepend=-2) > 1
    depths = np.arange(len(places)) - np.flatnonzero(starts_run)[starts_run.cumsum() - 1]
    # This is the greatest power of 2 that divides a depth. Far into a run, every second place
    # therefore comes first, or every fourth, and so on.
    spacings = np.maximum(depths & -depths, 1)
    return np.sort(places[np.argsort(depths / spacings, kind="stable")[:_MOST_PEAKS]])


@dataclass(frozen=True)
class StepBaseline:
    """One stratum's cumulative baseline hazard H₀ in a Cox model, at each time of an event."""

    times: Vector
    hazards: Vector  # H₀, which is the cumulative hazard of a row at the fit's centre
    variances: Vector  # of H₀, given the coefficients
    # (times, coefficients): minus the regression of H₀'s error on those of the coefficients. Under
    # the model's own errors, that is its derivative in them.
    slopes: Matrix
    last: float  # the longest time that was watched
    rounding: float = 0.0  # the share by which a time may fall short of an event, and be tied to it
    first: float = 0.0  # the earliest entry, until which a row is taken to have lasted

    def passed(self, times: Vector) -> Indices:
        """Return how many times of events come at or before each of these."""
        return np.searchsorted(self.times, times * (1 + self.rounding), side="right")

    def at(self, times: Vector) -> tuple[Vector, Vector, Matrix]:
        """Return the `hazards`, `variances` and `slopes` at any times."""
        places = self.passed(times)
        hazards, variances, slopes = self._from_zero
        return hazards[places], variances[places], slopes[places]

    def peaks(self, z: float, *, from_start: bool) -> Vector:
        """Return the event times after which an end of log H ± z standard errors may fall.

        For H from time 0, those are where the error changes by more than log H rises. For H from a
        later time, they are wherever the total risk of the rows at risk changes sharply.
        """
        if (z, from_start) in self._peaks:
            return self._peaks[z, from_start]
        if from_start:
            errors = np.sqrt(self.variances) / self.hazards
            may_fall = PEAK_MARGIN * z * np.abs(np.diff(errors)) > np.diff(np.log(self.hazards))
        else:
            inverse_risks = np.diff(self.variances, prepend=0.0) / np.diff(
                self.hazards, prepend=0.0
            )
            may_fall = np.abs(np.diff(np.log(inverse_risks))) > _SHARP_CHANGE
        peaks = self.times[_thinned(np.flatnonzero(may_fall))]
        if len(self._peaks) < _MOST_KEPT:
            self._peaks[z, from_start] = peaks
        return peaks

    @cached_property
    def _peaks(self) -> dict[tuple[float, bool], Vector]:
        """The `peaks` found so far. They take a pass over all the times, however few the rows."""
        return {}

    @cached_property
    def stepped(self) -> SteppedHazard:
        """H₀ from time 0 to `last`."""
        times = np.concatenate([[0.0], self.times, [self.last]])
        return SteppedHazard(np.maximum.accumulate(times), self._from_zero[0])

    @cached_property
    def _from_zero(self) -> tuple[Vector, Vector, Matrix]:
        """The three arrays, each led by its zeros for the time before the first event."""
        slopes = np.pad(self.slopes, ((1, 0), (0, 0)))
        return np.append(0.0, self.hazards), np.append(0.0, self.variances), slopes


class Cumulative(NamedTuple):
    """A cumulative hazard by row, with what `StepBaseline` and `SpanErrors` say of its error."""

    hazard: Vector
    variance: Vector
    slopes: Matrix
    on_spans: Matrix


@dataclass(frozen=True)
class CoxPredictive(HazardPredictive):
    """A Cox model's prediction: probabilities at the estimates, intervals by the delta method."""

    eta: Vector
    last: Vector
    baselines: tuple[StepBaseline, ...]  # by stratum
    spans: SpanErrors
    strata: Indices  # by row
    x: Matrix  # the rows' columns, less the fit's centre
    root: Matrix  # root @ root.T is the covariance of the coefficients
    dof: float

    def _stepped(self, stratum: int) -> SteppedHazard:
        return self.baselines[stratum].stepped

    def _cumulative(self, stratum: int, rows: Indices, times: Vector) -> Cumulative:
        """Return the hazard that some rows' exp(η) multiplies, with its errors."""
        hazard, variance, slopes = self.baselines[stratum].at(times)
        return Cumulative(hazard, variance, slopes, self.spans.loadings(stratum, variance))

    def _in_baseline(self, stratum: int, rows: Indices, hazards: Vector) -> Vector:
        """Return the values of H₀ at which that hazard reaches these values."""
        return hazards

    @property
    def _corners(self) -> Vector:
        """Further times after which an end of an interval may fall."""
        return np.zeros(0)

    def _tails(self, time: Vector) -> tuple[Vector, Vector]:
        hazard = capped_exp(self.eta)
        for stratum, rows in by_stratum(self.strata):
            hazard[rows] *= self._cumulative(stratum, rows, time[rows]).hazard
        return -np.expm1(-hazard), np.exp(-hazard)

    @cached_property
    def _known_peaks(self) -> dict[tuple[bytes, float], Peaks]:
        """The `_peaks` found so far, which the median and every time that is asked for share."""
        return {}

    def _peaks(self, since: Vector, level: float) -> Peaks:
        """Return the times after which an end of a row's interval may fall, and the ends there."""
        if (key := (since.tobytes(), level)) in self._known_peaks:
            return self._known_peaks[key]
        z = float(t_quantile((1 + level) / 2, self.dof))
        peaks = []
        for stratum, rows in by_stratum(self.strata):
            baseline = self.baselines[stratum]
            with np.errstate(divide="ignore", invalid="ignore"):
                from_start = np.append(baseline.peaks(z, from_start=True), self._corners)
                from_later = baseline.peaks(z, from_start=False) if since.any() else from_start
            for time in np.union1d(from_start, from_later):
                affected = rows[(since[rows] < time) & ((since[rows] > 0) | (time in from_start))]
                times = np.full(len(affected), time)
                ends = self._pointwise_interval(since[affected], times, level, affected)
                peaks.append(Peaks(affected, times, ends))
        return self._known_peaks.setdefault(key, Peaks.joined(peaks))

    def _log_hazard_interval(self, since: Vector, time: Vector, level: float) -> Matrix:
        rows = np.arange(len(since))
        ends = self._pointwise_interval(since, time, level, rows)
        return self._peaks(since, level).held(ends, time, rows)

    def _pointwise_interval(
        self, since: Vector, time: Vector, level: float, rows: Indices
    ) -> Matrix:
        """Return the Wald interval for η + log D, where D = H₀(time) - H₀(since), as (2, rows).

        Its variance is gᵀ V g + var(D) / D², where V is the covariance of the coefficients β, and
        g = x + (∂D/∂β) / D.
        """
        ends = np.empty((2, len(rows)))
        z = t_quantile((1 + level) / 2, self.dof)
        for stratum, chosen in by_stratum(self.strata[rows]):
            gained = self._cumulative(stratum, rows[chosen], time[chosen])
            if since[chosen].any():
                # A `since` of 0 sets no condition, so it comes before any event at time 0.
                starts = np.where(since[chosen] > 0, since[chosen], -1.0)
                before = self._cumulative(stratum, rows[chosen], starts)
                gained = Cumulative(*map(np.subtract, gained, before))
            hazard, variance, slopes, on_spans = gained
            if self.spans.n_spans:
                variance = np.maximum(variance + self.spans.excess(stratum, on_spans), 0.0)
            has_events = hazard > 0
            hazard = np.maximum(hazard, 1e-150)
            gradients = (self.x[rows[chosen]] - slopes / hazard[:, None]) * has_events[:, None]
            of_baseline = np.where(has_events, variance, 0.0) / hazard**2
            sd = np.sqrt(row_squares(gradients @ self.root) + of_baseline)
            ends[:, chosen] = self.eta[rows[chosen]] + np.log(hazard) + np.outer([-z, z], sd)
        return ends

    def typical_interval(self, since: Vector, level: float) -> tuple[Vector, Vector]:
        """Return the median's interval. The upper end of the hazard's gives its lower end."""
        n_rows = len(since)
        peaks = self._peaks(since, level).twice(n_rows)

        def miss(time: Vector, places: Indices) -> Vector:
            rows = places % n_rows
            ends = peaks.held(
                self._pointwise_interval(since[rows], time, level, rows), time, places
            )
            return np.where(places < n_rows, ends[UPPER], ends[LOWER]) - LOG_HAZARD_AT_MEDIAN

        lower, upper = self._first_crossings(miss, np.tile(np.arange(n_rows), 2)).reshape(2, -1)
        return lower, upper

    def _first_crossings(self, miss: RisingFunction, of_rows: Indices) -> Vector:
        """Return the first event time at which each of some rows' functions reaches 0, or NaN.

        Each is about log H less its value at the median. So the search starts at the median, and
        steps in log H₀ by what is missed. Bisection is its safeguard.
        """
        crossings = np.full(len(of_rows), np.nan)
        for stratum, places in by_stratum(self.strata[of_rows]):
            rows = of_rows[places]
            times, hazards = self.baselines[stratum].times, self.baselines[stratum].hazards
            low, high = np.zeros(len(rows), np.intp), np.full(len(rows), len(times))
            wanted, attempt = capped_exp(LOG_HAZARD_AT_MEDIAN - self.eta[rows]), 0
            wanted = self._in_baseline(stratum, rows, wanted)
            while len(active := np.flatnonzero(low < high)):
                tried = (low[active] + high[active]) // 2
                if (attempt := attempt + 1) <= _STEPS_BEFORE_BISECTION:
                    tried = np.searchsorted(hazards, wanted[active])
                    tried = np.minimum(np.maximum(tried, low[active]), high[active] - 1)
                missed = miss(times[tried], places[active])
                reached = missed >= 0
                high[active[reached]] = tried[reached]
                low[active[~reached]] = tried[~reached] + 1
                wanted[active] = hazards[tried] * capped_exp(-missed)
            is_found = low < len(times)
            crossings[places[is_found]] = times[low[is_found]]
        return crossings

    def quantile(self, probability: Values) -> Vector:
        """Return the first event time at which H reaches -log(1 - probability), or else NaN."""
        with np.errstate(divide="ignore"):
            # The baseline must reach this. A step that misses it only by rounding counts.
            needed = -np.log1p(-probability) * capped_exp(-self.eta) * (1 - 1e-12)
        quantiles = np.full(len(needed), np.nan)
        for stratum, rows in by_stratum(self.strata):
            baseline = self.baselines[stratum]
            places = np.searchsorted(
                baseline.hazards, self._in_baseline(stratum, rows, needed[rows])
            )
            is_found = places < len(baseline.times)
            quantiles[rows[is_found]] = baseline.times[places[is_found]]
        return quantiles

    def log_density(self, y: Vector) -> Vector:
        """Return NaN, since a step function has no density."""
        return np.full(len(y), np.nan)
