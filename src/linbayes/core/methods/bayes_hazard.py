"""Bayesian proportional hazards regression, with a baseline that is constant within pieces of time.

This is the piecewise exponential model. The pieces' log hazards are coefficients, whose prior is
the random walk of `baseline.py`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import numpy as np

from linbayes.core.families.piecewise import Hazard
from linbayes.core.fits.hazards import PiecewiseBaseline
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.inference.check import PosteriorCheck
from linbayes.core.latent.designs import Designs, OneDesign
from linbayes.core.latent.pieces import PieceDesign
from linbayes.core.latent.varying_pieces import VaryingPieceDesign
from linbayes.core.methods.baseline import (
    PieceTotals,
    baseline_clock,
    require_one_stretch,
    with_random_walk,
)
from linbayes.core.methods.default_rules import WIDENING
from linbayes.core.methods.event_counts import as_seen, count_events
from linbayes.core.methods.hazards import HazardMethod, first_entry_sentences, last_times
from linbayes.core.methods.latent import LatentModel
from linbayes.core.methods.latent_prior import prior_for_rows
from linbayes.core.methods.method import refuse_update, scale_sentences
from linbayes.core.methods.prior_sentences import prior_sentence
from linbayes.core.methods.strategy_sentences import strategy_sentences
from linbayes.core.priors.stated import Prior, names_a_power
from linbayes.core.summaries.blocks import Block, Source
from linbayes.core.summaries.clock import Clock, Pieces
from linbayes.core.summaries.layout import Layout
from linbayes.errors import InputError, listing, quoted

_STRONG_DRIFT = 1.5  # of the mean risk over time, past which the walk holds the slopes back
_WIDEST = 400.0  # the largest size of a log risk that serves as a weight, so that sums stay finite


@dataclass(frozen=True)
class BayesHazard(HazardMethod):
    """The `bayes-hazard` model. With no stated `prior`, it takes the default weak one."""

    prior: Prior | None

    has_pieces = True

    def takes_scales(self) -> bool:
        return True

    def learns_scales(self, fit: RegressionFit, layout: Layout) -> bool:
        return True

    def centres_powers(self, layout: Layout) -> bool:
        return self.prior is None or not names_a_power(self.prior, layout)

    def describe(self, fit: RegressionFit, layout: Layout) -> list[str]:
        """Return the summary's sentences on the baseline, the priors and the approximation."""
        n_pieces = len(layout.breaks or ()) + 1
        return [
            *super().describe(fit, layout),
            f"The baseline is level in each of {n_pieces} spans, and a random walk across them.",
            *_clock_sentences(cast(PiecewiseBaseline, fit.outcome).clock),
            *first_entry_sentences(fit.outcome.baseline),
            prior_sentence(self.prior, fit=fit),
            *scale_sentences(layout),
            *strategy_sentences(fit.strategy),
        ]

    def _model(
        self,
        source: Source,
        pieces: Pieces,
        pilot: RegressionFit | None = None,
        *,
        steep: bool = False,
    ) -> tuple[LatentModel, PieceTotals]:
        """Return the latent Gaussian model, and the rows' totals by stratum and piece.

        The random walk is on the log hazard of the average row at risk in each piece. A `pilot`
        fit weights that average by its risks. Failing that, `steep` takes one average for all the
        pieces, since slopes too large for the weak prior come with far rows that drag it about.
        """
        layout = source.layout
        if self.prior is not None and "Intercept" in self.prior.terms:
            raise InputError(
                "bayes-hazard has a baseline hazard, and no Intercept to take a prior."
            )
        prior = prior_for_rows(Hazard(), source, self.prior)
        totals = PieceTotals.of(source, pieces, prior.shift)
        _require_finite_hazards(totals, layout)
        seen = totals
        if self.row_design.sampled:
            seen = PieceTotals.of(as_seen(source, self.row_design), pieces, prior.shift)
        require_one_stretch(pieces, seen, last_times(source))
        family = totals.likelihood(pieces)
        if pilot is not None:
            by_risk = source.map(partial(_weighted_by_risk, pilot))
            for_walk = totals.with_averages(PieceTotals.of(by_risk, pieces, prior.shift).averages)
        elif steep:
            for_walk = totals.with_one_average()
        else:
            for_walk = totals
        dense_prior = with_random_walk(prior, pieces, for_walk, seen)
        # A `PieceDesign` makes each pass's sums itself, so it needs only a part of `Designs`.
        piece_design: Callable[[OneDesign], PieceDesign]
        piece_design = partial(PieceDesign, family=family, columns=layout.constants)
        if (varying := layout.varying) is not None:
            constants = range(varying.first_column, layout.constants.stop)
            piece_design = partial(
                VaryingPieceDesign, family=family, columns=constants, varying=varying
            )
        designs = cast("Callable[[OneDesign], Designs]", piece_design)
        model = LatentModel.under(
            family, source, [replace(prior, dense=dense_prior)], "corrected", designs
        )
        return model, totals

    def fit(self, source: Source, previous: RegressionFit | None = None) -> RegressionFit:
        """Return the posterior, from a second fit if the first shows that the risks drift far."""
        if previous is not None:
            raise refuse_update(self.name, "the baseline's scale is")
        source = source.kept()
        counts = count_events(source)
        pieces = Pieces(
            np.array(source.layout.breaks), baseline_clock(as_seen(source, self.row_design))
        )
        fit, drift = self._fitted(source, pieces)
        if drift >= _STRONG_DRIFT:
            fit, _ = self._fitted(source, pieces, fit)
        baseline = PiecewiseBaseline(
            pieces.breaks, last_times(source), pieces.clock, drift, source.layout.varying
        )
        return replace(fit.with_statistics([counts]), family=Hazard(), outcome=baseline)

    def _fitted(
        self, source: Source, pieces: Pieces, pilot: RegressionFit | None = None
    ) -> tuple[RegressionFit, float]:
        """Return the fit, and how far the mean risk of those at risk drifts over time.

        Where it drifts far, the hazard of the plain average row is the rougher the larger the
        slopes are, so a walk on it holds them back. The average that is weighted by a `pilot`
        fit's risks has a hazard that the slopes, near the pilot's, don't move.
        """
        weak, totals = self._model(source, pieces, pilot)
        if self.prior is None:
            _, fit = weak.fit_or_widen(lambda: self._model(source, pieces, pilot, steep=True)[0])
        else:
            fit = weak.fit()
        centred = fit.responses[0].centred
        log_hazards = centred[-totals.events.size :].reshape(totals.events.shape)
        if (varying := source.layout.varying) is not None:
            log_hazards = log_hazards + varying.shifts(fit.centre[None], centred)
        return fit, totals.risk_drift(log_hazards)

    def check(
        self, fit: RegressionFit, source: Source, draws: int, seed: int | None
    ) -> PosteriorCheck:
        """Rebuild the model that gave this fit, and check the fit's posterior against it."""
        pieces = cast(PiecewiseBaseline, fit.outcome).pieces
        source = source.kept()
        first, drift = self._fitted(source, pieces)
        pilot = first if drift >= _STRONG_DRIFT else None
        model, _ = self._model(source, pieces, pilot, steep=WIDENING in fit.responses[0].stats)
        return model.check(fit, draws, seed)


def _require_finite_hazards(totals: PieceTotals, layout: Layout) -> None:
    """Refuse a stratum whose hazard would be estimated as 0 or as infinite."""
    without_events = np.flatnonzero(totals.events.sum(axis=1) == 0)
    if layout.strata and len(without_events):
        raise InputError(
            f"The stratum {quoted(layout.strata[without_events[0]])} has no events, so its hazard "
            "has no estimate above 0. Join it to another."
        )
    immediate = np.flatnonzero(totals.survived.sum(axis=1) <= 1e-9 * totals.exposure.sum(axis=1))
    if len(immediate):
        where = f" of the stratum {quoted(layout.strata[immediate[0]])}" if layout.strata else ""
        raise InputError(
            f"Every row{where} has its event at the first time that it could, so the hazard "
            "has no finite estimate. Record finer times, or add rows that lasted longer."
        )


def _weighted_by_risk(fit: RegressionFit, block: Block) -> Block:
    """Multiply each row's weight by its fitted hazard ratio to a row at the centre."""
    eta = fit.linear_predictor(block, 0) - fit.responses[0].centred[0]
    return replace(block, weight=block.weighted(np.exp(np.clip(eta, -_WIDEST, _WIDEST))))


def _clock_sentences(clock: Clock) -> list[str]:
    """Return the summary's sentences on tied times, and on spans with nobody at risk."""
    sentences = []
    if not clock.continuous:
        sentences.append(
            "The times are whole periods, so an event is taken to have come within its period, as "
            "in a complementary log-log model."
        )
    elif len(clock.steps):
        times = listing([f"{time:g}" for time in clock.steps])
        sentences.append(f"Many events are tied at {times}, where the curves drop at once.")
    starts = clock.unwatched[:, 1]
    if gaps := [f"{start:g} to {stop:g}" for _, start, stop in clock.unwatched[starts >= 0]]:
        sentences.append(
            f"No row was at risk from {listing(gaps)}, so chances are given survival through that."
        )
    return sentences
