"""The outcomes of a time to an event, whose hazard is a baseline times exp(η)."""

from __future__ import annotations

import math
from abc import abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np

from linbayes.common.arrays import (
    Array,
    Indices,
    Matrix,
    Vector,
    capped_exp,
    dense,
    or_one,
    row_squares,
)
from linbayes.core.fits.outcome import Outcome
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.integration.mixture import Mixture
from linbayes.core.posterior.shared_basis import SharedBasis
from linbayes.core.predictive.protocol import Predictive
from linbayes.core.predictive.span_errors import SpanErrors
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.bounds import is_exact
from linbayes.core.summaries.clock import Clock, Pieces
from linbayes.core.summaries.varying import VaryingRatios, by_owner, in_baseline

if TYPE_CHECKING:
    from linbayes.core.predictive.cox import StepBaseline
    from linbayes.core.summaries.risk_sets import RowGradients

_STEP = 1e-3  # of central differences in a log hazard
_SPLIT_CELLS = 2**21  # of the spans that some rows are cut into, at one time


class Baseline(Outcome):
    """A baseline hazard for each stratum, which a row's exp(η) multiplies.

    In the methods that take draws, `coefficients` are the dense ones about the fit's centre, with
    shape (draws, coefficients). `eta`, `hazards` and the results are (rows, draws).
    """

    varying: VaryingRatios | None  # the ratios that vary with time, which shift η in each period

    @property
    def baseline(self) -> Self:
        return self

    @property
    def steps(self) -> CoxBaseline | None:
        """The baseline's jumps at the event times, if it is made of those."""
        return None

    @property
    def piecewise(self) -> PiecewiseBaseline | None:
        """The baseline's pieces, if it is constant within spans of time."""
        return None

    @property
    @abstractmethod
    def last_times(self) -> Vector:
        """The longest time for which a row was watched, by stratum."""

    @property
    @abstractmethod
    def first_times(self) -> Vector:
        """The earliest entry in each stratum. All chances are given survival until then."""

    @abstractmethod
    def _proportional_log_likelihood(
        self, fit: RegressionFit, rows: Block, eta: Matrix, coefficients: Matrix
    ) -> Matrix:
        """Return the log likelihood by draw, of rows throughout which η holds."""

    def log_likelihood(
        self, fit: RegressionFit, rows: Block, eta: Matrix, coefficients: Matrix
    ) -> Matrix:
        """Return each row's log likelihood by draw."""
        if (varying := self.varying) is None:
            return self._proportional_log_likelihood(fit, rows, eta, coefficients)
        logs = np.empty_like(eta)
        width = varying.n_periods * (len(coefficients) + len(fit.centre))
        for run in rows.spans(_SPLIT_CELLS, width=width):
            spans, owners = varying.split(rows.piece(run))
            shifts = spans.x[:, varying.columns] @ coefficients[:, varying.places].T
            of_spans = self._proportional_log_likelihood(
                fit, spans, eta[run][owners] + shifts, coefficients
            )
            logs[run] = by_owner(of_spans, owners)
        return logs

    def row_terms(self, fit: RegressionFit, rows: Block, eta: Matrix) -> tuple[Matrix, Array]:
        """Return each row's gradient and Hessian of the loss in η, by central differences."""
        steps = eta.T + _STEP * np.array([-1.0, 0.0, 1.0])
        coefficients = np.tile(fit.responses[0].centred, (3, 1))
        below, middle, above = self.log_likelihood(fit, rows, steps, coefficients).T
        gradients = (below - above) / (2 * _STEP)
        curvatures = (2 * middle - above - below) / _STEP**2
        return gradients[:, None], curvatures[:, None, None]

    @abstractmethod
    def times_at(
        self, fit: RegressionFit, rows: Block, hazards: Matrix, coefficients: Matrix
    ) -> Matrix:
        """Return when each row's cumulative hazard is exp(η) × `hazards`, or NaN if it never is."""

    def predict(self, fit: RegressionFit, rows: Block) -> Matrix:
        """Return η, the log of the factor on the baseline hazard."""
        return fit.eta(rows)

    def typical_values(
        self, fit: RegressionFit, rows: Block, eta: Array, dense: Matrix, dispersions: Vector
    ) -> Matrix:
        """Return each row's median time by draw."""
        return self.times_at(fit, rows, math.log(2) * capped_exp(-eta[0]), dense)

    def n_held_fixed(self, fit: RegressionFit) -> float:
        return math.inf


def cox_baseline(fit: RegressionFit) -> CoxBaseline | None:
    """Return a fit's baseline hazard, if it has one that jumps at the event times."""
    return None if fit.outcome.baseline is None else fit.outcome.baseline.steps


def piecewise_baseline(fit: RegressionFit) -> PiecewiseBaseline | None:
    """Return a fit's baseline hazard, if it has one that is piecewise constant."""
    return None if fit.outcome.baseline is None else fit.outcome.baseline.piecewise


def varying_of(fit: RegressionFit) -> VaryingRatios | None:
    """Return a fit's hazard ratios that vary with time, if it has any."""
    return None if fit.outcome.baseline is None else fit.outcome.baseline.varying


def _cumulative_hazards(baseline: StepBaseline, change: Vector) -> Vector:
    """Return a cumulative baseline after a change in the slopes, to first order in its log."""
    return baseline.hazards * np.exp(-(baseline.slopes @ change) / or_one(baseline.hazards))


@dataclass(frozen=True)
class CoxBaseline(Baseline):
    """The step function that goes with the slopes of Cox's partial likelihood."""

    baselines: tuple[StepBaseline, ...]  # by stratum
    # The sums behind the score residuals, for a sandwich covariance. It is computed straight after
    # the fit, so they are not saved.
    row_gradients: RowGradients | None = field(default=None, compare=False)
    # Where smooths are penalised, the sandwich needs the rows' own information about the slopes.
    information: Matrix | None = field(default=None, compare=False)
    varying: VaryingRatios | None = None
    design_errors: SpanErrors | None = None  # with robust errors, clusters or sampling weights

    @property
    def steps(self) -> Self:
        return self

    @cached_property
    def spans(self) -> SpanErrors:
        """The `design_errors`, which have no spans where the errors are the model's own."""
        return self.design_errors or SpanErrors.none(len(self.baselines))

    @property
    def last_times(self) -> Vector:
        return np.array([baseline.last for baseline in self.baselines])

    @property
    def first_times(self) -> Vector:
        return np.array([baseline.first for baseline in self.baselines])

    def over_watched_time(self, rows: Block, change: Vector) -> Vector:
        """Return the cumulative baseline from each row's entry to its end.

        It is evaluated at the fit's slopes plus `change`.
        """
        assert rows.bounds is not None
        totals = np.zeros(len(rows))
        for stratum in np.unique(rows.stratum):
            baseline = self.baselines[stratum]
            members = rows.stratum == stratum
            steps = np.append(0.0, _cumulative_hazards(baseline, change))
            entry, end = (baseline.passed(rows.bounds[key][members]) for key in ("entry", "low"))
            totals[members] = np.maximum(steps[end] - steps[entry], 0.0)
        return totals

    def _proportional_log_likelihood(
        self, fit: RegressionFit, rows: Block, eta: Matrix, coefficients: Matrix
    ) -> Matrix:
        """Return event × η - H₀ exp(η), which leaves out the log of the baseline's jump."""
        assert rows.bounds is not None
        changes = coefficients[:, 1:] - fit.responses[0].centred[1:]
        baselines = np.column_stack([self.over_watched_time(rows, change) for change in changes])
        return is_exact(rows.bounds)[:, None] * eta - baselines * capped_exp(eta)

    def times_at(
        self, fit: RegressionFit, rows: Block, hazards: Matrix, coefficients: Matrix
    ) -> Matrix:
        """Return the first event times at which each draw's baseline reaches what it must."""
        times, strata, varying = np.empty_like(hazards), rows.stratum, self.varying
        changes = coefficients[:, 1:] - fit.responses[0].centred[1:]
        for stratum in np.unique(strata):
            baseline = self.baselines[stratum]
            members = strata == stratum
            if varying is not None:
                z = varying.z(rows.x)[members]
                ends = np.concatenate([[0], baseline.passed(varying.breaks), [-1]])
            for draw, change in enumerate(changes):
                steps = np.maximum.accumulate(_cumulative_hazards(baseline, change))
                wanted = hazards[members, draw]
                if varying is not None:
                    ratios = capped_exp(z @ varying.curves(coefficients[draw, varying.places]))
                    wanted = in_baseline(wanted, ratios, np.append(0.0, steps)[ends])
                places = np.searchsorted(steps, wanted)
                times[members, draw] = np.append(baseline.times, np.nan)[places]
        return times

    def predictives(self, fit: RegressionFit, rows: Block, pooled: bool) -> list[Predictive]:
        """Return the rows' distribution, which is NaN where the data leaves η undetermined."""
        from linbayes.core.predictive.cox import CoxPredictive
        from linbayes.core.predictive.varying import VaryingCoxPredictive

        posterior = fit.responses[0].posterior
        assert isinstance(posterior, SharedBasis)
        eta = fit.linear_predictor(rows, 0)
        if posterior.null_space is not None:
            eta = np.where(np.isnan(posterior.of_rows(rows, fit.centre).squares[:, 0]), np.nan, eta)
        x = dense(rows.x) - fit.centre
        root = posterior.root(classical=True)[1:, : posterior.basis.shape[1]]
        last = self.last_times[rows.stratum]
        shared = eta, last, self.baselines, self.spans, rows.stratum, x, root, posterior.dof
        if (varying := self.varying) is None:
            return [CoxPredictive(*shared)]
        ratios = capped_exp(varying.shifts(rows.x, fit.responses[0].centred))
        return [VaryingCoxPredictive(*shared, varying, varying.z(rows.x), ratios)]

    def width(self, fit: RegressionFit) -> int:
        return super().width(fit) + (0 if self.varying is None else self.varying.n_periods)

    def recentred(self, fit: RegressionFit, gap: Vector, coefficients: Matrix) -> Matrix:
        """Leave the coefficients, since it is the baseline that depends on the centre."""
        return coefficients.copy()


@dataclass(frozen=True)
class PiecewiseBaseline(Baseline):
    """The log hazard in each piece of time is one of the fit's last dense coefficients."""

    breaks: Vector  # the times between the pieces
    longest: Vector  # the longest time for which a row was watched, by stratum
    clock: Clock = field(default_factory=Clock)
    # See `PieceTotals.risk_drift`. It decides straight after the fit whether the pieces must be
    # finer, so it is not saved.
    risk_drift: float = field(default=0.0, compare=False)
    varying: VaryingRatios | None = None  # whose periods are the pieces

    @property
    def piecewise(self) -> Self:
        return self

    @property
    def last_times(self) -> Vector:
        return self.longest

    @property
    def first_times(self) -> Vector:
        strata, _, stops = self.clock.unwatched[self.clock.unwatched[:, 1] < 0].T
        return np.asarray(np.bincount(strata.astype(np.intp), stops, len(self.longest)), float)

    @property
    def pieces(self) -> Pieces:
        return Pieces(self.breaks, self.clock)

    def width(self, fit: RegressionFit) -> int:
        width = len(fit.posterior.weights) * (len(self.breaks) + 1)
        # Where ratios vary, a row may have a covariance of the pieces to itself.
        return width if self.varying is None else width * (1 + len(self.breaks) // 4)

    def places(self, fit: RegressionFit) -> Indices:
        """Return the places of the log hazards among the coefficients, by stratum and piece."""
        size = len(fit.centre) + 1
        count = len(self.longest) * (len(self.breaks) + 1)
        return np.arange(size - count, size).reshape(len(self.longest), -1)

    def _proportional_log_likelihood(
        self, fit: RegressionFit, rows: Block, eta: Matrix, coefficients: Matrix
    ) -> Matrix:
        """Return the log density of each row's event, if it has one, less its cumulative hazard."""
        from linbayes.core.families.piecewise import event_terms, survived

        assert rows.bounds is not None
        pieces, strata = self.pieces, rows.stratum
        places = self.places(fit)
        start, stop, lengths = survived(pieces, rows.bounds, strata)
        exposures = pieces.exposures(start, stop, strata)
        baselines = np.empty_like(eta)
        for stratum in np.unique(strata):
            rates = capped_exp(coefficients[:, places[stratum]])
            baselines[strata == stratum] = exposures[strata == stratum] @ rates.T
        of_events = places[strata, pieces.of_events(rows.bounds["low"])]
        at_event = event_terms(eta + coefficients[:, of_events].T, lengths[:, None])[0]
        return is_exact(rows.bounds)[:, None] * at_event - baselines * capped_exp(eta)

    def predictives(self, fit: RegressionFit, rows: Block, pooled: bool) -> list[Predictive]:
        """Return the rows' distribution, from the joint posterior of η and the log hazards."""
        from linbayes.core.predictive.piecewise import PiecewisePredictive
        from linbayes.core.predictive.varying import piece_moments

        posterior, strata = fit.posterior, rows.stratum
        places = self.places(fit)
        nodes = posterior.gaussians
        # The log hazards and η are these two matrices times one standard normal vector.
        roots = nodes.plain_root(places)
        arranged = posterior.arranged(rows, fit.centre)
        loadings, unshared = nodes.loadings(arranged, slice(None))
        if fit.classical:
            eta_mixture = posterior.of_rows(rows, fit.centre)
        else:  # the same, without finding the loadings again
            variances = row_squares(loadings) + unshared + posterior.new_variances(rows)
            offsets = posterior.offsets_of(arranged)
            eta_mixture = Mixture(posterior.weights, offsets.T, variances.T, np.inf)
        means, own_curves = nodes.mean.plain(places), None
        if (varying := self.varying) is not None:
            of_gamma, of_theta = (
                np.concatenate([nodes.mean.plain(at)[..., None], nodes.plain_root(at)], axis=-1)
                for at in (places, varying.places)
            )
            own_curves, means, covariances, with_eta = piece_moments(
                varying, varying.z(rows.x), strata, of_gamma, of_theta, loadings
            )
        else:
            covariances = roots @ roots.swapaxes(2, 3)
            with_eta = loadings @ roots[:, strata[0] if len(strata) else 0].swapaxes(1, 2)
            for stratum in np.unique(strata[strata != strata[:1]]):
                members = strata == stratum
                with_eta[:, members] = loadings[:, members] @ roots[:, stratum].swapaxes(1, 2)
        predictive = PiecewisePredictive(
            eta=fit.linear_predictor(rows, 0),
            last=self.longest[strata],
            eta_mixture=eta_mixture,
            pieces=self.pieces,
            strata=strata,
            piece_means=means,
            piece_covariances=covariances,
            cross_covariances=with_eta,
            own_curves=own_curves,
        )
        return [predictive]

    def times_at(
        self, fit: RegressionFit, rows: Block, hazards: Matrix, coefficients: Matrix
    ) -> Matrix:
        """Invert each draw's cumulative baseline, which is piecewise linear in clock readings."""
        readings, strata, varying = np.empty_like(hazards), rows.stratum, self.varying
        for stratum in np.unique(strata):
            members = strata == stratum
            last = self.clock.read(self.longest[[stratum]], np.array([stratum]))
            edges = np.minimum(self.pieces.edges(stratum), last)
            rates = capped_exp(coefficients[:, self.places(fit)[stratum]])
            totals = np.pad((rates * np.diff(edges)).cumsum(axis=1), ((0, 0), (1, 0)))
            z = np.zeros((0, 0)) if varying is None else varying.z(rows.x)[members]
            for draw, wanted in enumerate(hazards[members].T):
                if varying is not None:
                    ratios = capped_exp(z @ varying.curves(coefficients[draw, varying.places]))
                    wanted = in_baseline(wanted, ratios, totals[draw])
                readings[members, draw] = np.interp(wanted, totals[draw], edges, right=np.nan)
        by_draw = np.repeat(strata, readings.shape[1])
        return self.clock.time_at(readings.ravel(), by_draw).reshape(readings.shape)
