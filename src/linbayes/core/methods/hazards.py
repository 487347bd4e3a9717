"""Models of a hazard ratio: Cox's, and a Bayesian one whose baseline is in pieces."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self, cast

import numpy as np
from scipy.special import chdtrc

from linbayes.core.common.notices import dependent_columns
from linbayes.core.families.family import Family
from linbayes.core.families.hazard_laws import StepBaseline
from linbayes.core.families.piecewise import Hazard
from linbayes.core.fits.hazards import CoxBaseline, PiecewiseBaseline
from linbayes.core.fits.history import History
from linbayes.core.fits.regression import RegressionFit, ResponseFit
from linbayes.core.inference.check import PosteriorCheck
from linbayes.core.latent.pieces import PieceDesign
from linbayes.core.linalg.arrays import Matrix, Vector, dense
from linbayes.core.linalg.factor import damped_cholesky, invert, solve_gram
from linbayes.core.methods.baseline import (
    PieceTotals,
    baseline_clock,
    require_one_stretch,
    with_random_walk,
)
from linbayes.core.methods.finite import FlatDesign
from linbayes.core.methods.laplace import likelihood_statistics
from linbayes.core.methods.latent import (
    WAYS,
    LatentModel,
    prior_for_rows,
    prior_sentence,
    summarise_columns,
)
from linbayes.core.methods.method import Method, count_events, refuse_update, scale_sentences
from linbayes.core.methods.wider_prior import WIDENING
from linbayes.core.posterior.shared_basis import SharedBasis
from linbayes.core.priors.stated import Prior, names_a_power
from linbayes.core.summaries.blocks import Block, Source
from linbayes.core.summaries.bounds import ROUNDING
from linbayes.core.summaries.clock import Clock, Pieces
from linbayes.core.summaries.concordance import concordance
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.risk_sets import FARTHEST, RiskSets, RiskSums
from linbayes.engine.parts import LocalParts
from linbayes.errors import InputError, listing, quoted

MOST_CELLS = 50_000_000  # rows x (columns + 5), which cox holds in memory
_STRONG_DRIFT = 1.5  # of the mean risk over time, past which the walk holds the slopes back
_MOST_STEPS, _MOST_HALVINGS = 60, 40
_OFF_CENTRE = 10.0  # a log hazard ratio between the average row and the median one
_WIDEST = 400.0  # a log hazard ratio between two rows that have events
_RATIOS = "Each hazard ratio is the factor on the rate of events for one unit, at any time."


@dataclass(frozen=True)
class HazardMethod(Method[RegressionFit]):
    has_baseline = True

    @property
    def response_family(self) -> Family:
        return Hazard()

    def for_censored(self, written: str) -> Self:
        if written != "Surv":
            raise InputError(
                f"The {self.name} model takes Surv(). For between(), use weibull or lognormal."
            )
        return self

    def require_terms(self, layout: Layout) -> None:
        super().require_terms(layout)
        if not layout.censored:
            raise InputError(
                f"The {self.name} model needs a response such as Surv({layout.outcomes[0]}, event)."
            )
        if not layout.intercept:
            raise InputError(
                f"The {self.name} model has a baseline hazard, and no intercept to remove."
            )

    def describe(self, fit: RegressionFit, layout: Layout) -> list[str]:
        if not layout.strata:
            return [_RATIOS]
        return [_RATIOS, f"Each of {len(layout.strata):,} strata has a baseline hazard of its own."]


def _last_times(source: Source) -> Vector:
    """By stratum. -1 where it has no rows."""
    return source.fold(partial(_longest, len(source.layout.strata) or 1), np.maximum)


def _longest(n_strata: int, block: Block) -> Vector:
    found = np.full(n_strata, -1.0)
    np.maximum.at(found, block.stratum, block.y[:, 0])
    return found


@dataclass(frozen=True)
class Cox(HazardMethod):
    with_scales = ("bayes-hazard",)

    def centres_powers(self, layout: Layout) -> bool:
        return True

    def describe(self, fit: RegressionFit, layout: Layout) -> list[str]:
        return [
            *super().describe(fit, layout),
            "The likelihood is the partial one, with Efron's rule for ties.",
        ]

    def fit(self, source: Source, previous: RegressionFit | None = None) -> RegressionFit:
        if previous is not None:
            raise refuse_update(self.name, "the order of the events is")
        layout, rows = source.layout, _in_memory(source)
        held = replace(source, parts=LocalParts.of([rows]))
        counts = count_events(held)
        design = FlatDesign(summarise_columns(held).moments, layout, source=held)
        basis = design.span.basis * math.sqrt(design.moments.weight)
        # One far row can drag the mean so far that every other row's risk would overflow.
        median = np.median(rows.x, axis=0)
        x, weight = (rows.x - median) @ basis, rows.weighted(np.ones(len(rows)))
        assert rows.bounds is not None
        sets = RiskSets.of(x, rows.bounds, rows.stratum, len(layout.strata) or 1, weight)
        offset, history = rows.plus_offset(np.zeros(len(rows))), History()
        point, sums, null, information, converged = _maximised(
            sets, offset - (level := weight @ offset / weight.sum()), history
        )
        root = np.pad(basis @ invert(damped_cholesky(information)), ((1, 0), (0, 0)))
        centred, size = np.append(-level, basis @ point), len(point)
        if not converged and np.abs(sums.eta).max() > FARTHEST - 1:
            # Only the range of a float has stopped the column with the largest effect.
            root[1 + np.abs(centred[1:] * design.moments.sd[: layout.n_slopes]).argmax()] = np.inf
        design.require_finite(self.name, root, 1.0, converged=converged)
        stats = counts | likelihood_statistics(sums.log_likelihood, size, counts["n_events"])
        statistic = max(2 * (sums.log_likelihood - null), 0.0)
        stats |= {
            "concordance": concordance(sums.eta, rows.bounds, rows.stratum, weight),
            "lr_statistic": statistic,
            "lr_df": size,
            "lr_p_value": float(chdtrc(size, statistic)) if size else math.nan,
        }
        notices = list(history.notices(converged, "Try bayes-hazard."))
        if design.span.directions is not None:
            notices.append(dependent_columns(np.array(layout.names)[design.span.dependent]))
        sds = design.moments.sd[: layout.n_slopes]
        to_columns = dense(np.linalg.pinv(basis * sds[:, None])) * sds
        centre, gap = design.centre, (median - design.centre) @ basis
        if abs(gap @ point) > _OFF_CENTRE:
            centre = centre + gap @ to_columns
        else:  # the baselines are those of the average row
            about_mean = replace(sets, columns=sets.columns + np.append(0.0, gap)[:, None])
            sums = about_mean.at(sums.eta + gap @ point)
        posterior = SharedBasis.single(root, 1.0, math.inf, design.null_space)
        row_gradients = sums.row_gradients().in_columns(to_columns) if self.sandwiched else None
        return RegressionFit(
            centre,
            (ResponseFit(centred, layout.raw(centred, centre), stats, posterior),),
            None,
            Hazard(),
            CoxBaseline(_baselines(sums, to_columns, _last_times(held)), row_gradients),
            method="maximum partial likelihood",
            n_rows=len(rows),
            weight=float(weight.sum()),
            notices=tuple(notices),
            classical=True,
        )


def _in_memory(source: Source) -> Block:
    width = source.layout.n_slopes + 5

    def merge(left: list[Block], right: list[Block]) -> list[Block]:
        if sum(map(len, left + right)) * width > MOST_CELLS:
            raise InputError(
                f"cox holds its rows in memory, and with {width - 5:,} columns the limit is "
                f"{MOST_CELLS // width:,} rows. bayes-hazard takes any number."
            )
        return left + right

    blocks = merge(source.fold(lambda block: [block], merge), [])

    def joined(name: str) -> Any:
        each = [getattr(block, name) for block in blocks]
        return None if each[0] is None else np.concatenate(each)

    parts = {name: joined(name) for name in ("y", "weight", "offset", "bounds", "strata")}
    return Block(np.concatenate([dense(block.read()) for block in blocks]), **parts)


def _maximised(
    sets: RiskSets, offset: Vector, history: History
) -> tuple[Vector, RiskSums, float, Matrix, bool]:
    """Return the maximum by Newton's method, and the sums there.

    After them come the log likelihood with no slopes, the information, and whether it converged.
    """
    x, point, sums = sets.columns[1:], np.zeros(len(sets.columns) - 1), sets.at(offset)
    null = value = sums.log_likelihood
    # For a column that no risk set varies in.
    ridge = 1e-13 * sets.counts.sum() * np.eye(len(point))
    for _ in range(_MOST_STEPS):
        gradient, information = sums.gradient(), sums.information() + ridge
        step = solve_gram(damped_cholesky(information), gradient)
        history.record(-value, gain := float(step @ gradient))
        if gain < 1e-18 * sets.counts.sum():
            return point, sums, null, information, True
        least = value - 1e-11 * abs(value)
        for _ in range(_MOST_HALVINGS):
            if (trial := sets.at(offset + (point + step) @ x)).log_likelihood >= least:
                break
            step /= 2
        else:
            break
        point, sums, value = point + step, trial, trial.log_likelihood
    return point, sums, null, information, False


def _baselines(sums: RiskSums, to_columns: Matrix, last_times: Vector) -> tuple[StepBaseline, ...]:
    times = sums.sets.times
    steps = np.vstack([sums.efron(0, 1), sums.efron(0, 2), to_columns.T @ sums.means(0, 1)])
    parts = np.split(times.running(steps), times.edges[1:-1], axis=1)
    each = zip(times.times, parts, last_times.tolist(), strict=True)
    return tuple(
        StepBaseline(own, part[0], part[1], part[2:].T, last, ROUNDING) for own, part, last in each
    )


@dataclass(frozen=True)
class BayesHazard(HazardMethod):
    prior: Prior | None

    has_pieces = True

    def takes_scales(self) -> bool:
        return True

    def learns_scales(self, fit: RegressionFit, layout: Layout) -> bool:
        return True

    def centres_powers(self, layout: Layout) -> bool:
        return self.prior is None or not names_a_power(self.prior, layout)

    def describe(self, fit: RegressionFit, layout: Layout) -> list[str]:
        pieces = len(layout.breaks or ()) + 1
        return [
            *super().describe(fit, layout),
            f"The baseline is level in each of {pieces} spans, and a random walk across them.",
            *_clock_sentences(cast(PiecewiseBaseline, fit.outcome).clock, layout),
            prior_sentence(self.prior, fit=fit),
            *scale_sentences(layout),
            f"The posterior is given by {WAYS[fit.method]}.",
        ]

    def _model(
        self,
        source: Source,
        pieces: Pieces,
        pilot: RegressionFit | None = None,
        *,
        steep: bool = False,
    ) -> tuple[LatentModel, PieceTotals]:
        layout = source.layout
        if self.prior is not None and "Intercept" in self.prior.terms:
            raise InputError(
                "bayes-hazard has a baseline hazard, and no Intercept to take a prior."
            )
        prior = prior_for_rows(Hazard(), source, self.prior)
        totals = PieceTotals.of(source, pieces, prior.shift)
        events = totals.events.sum(axis=1)
        for at in np.flatnonzero(events == 0) if layout.strata else ():
            raise InputError(
                f"The stratum {quoted(layout.strata[at])} has no events, so its hazard has no "
                "estimate above 0. Join it to another."
            )
        for at in np.flatnonzero(totals.survived.sum(axis=1) <= 1e-9 * totals.exposure.sum(axis=1)):
            where = f" of the stratum {quoted(layout.strata[at])}" if layout.strata else ""
            raise InputError(
                f"Every row{where} has its event at the first time that it could, so the hazard "
                "has no finite estimate. Record finer times, or add rows that lasted longer."
            )
        require_one_stretch(pieces, totals, _last_times(source))
        family = totals.likelihood(pieces)
        # Slopes too large for the weak prior come with far rows, which drag the average row about.
        walked = totals.with_one_average() if steep else totals
        if pilot is not None:
            at_risk = source.map(partial(_weighted_by_risk, pilot))
            walked = totals.with_averages(PieceTotals.of(at_risk, pieces, prior.shift).averages)
        dense_prior = with_random_walk(prior, pieces, walked)
        # It makes each pass's sums itself, so it needs only a part of `Designs`.
        designs: Any = partial(PieceDesign, family=family, columns=layout.constants)
        model = LatentModel.under(
            family, source, [replace(prior, dense=dense_prior)], "corrected", designs
        )
        return model, totals

    def fit(self, source: Source, previous: RegressionFit | None = None) -> RegressionFit:
        if previous is not None:
            raise refuse_update(self.name, "the baseline's scale is")
        counts = count_events(source := source.kept())
        pieces = Pieces(np.array(source.layout.breaks), baseline_clock(source))
        fit, drift = self._fitted(source, pieces)
        if drift >= _STRONG_DRIFT:
            fit, _ = self._fitted(source, pieces, fit)
        baseline = PiecewiseBaseline(pieces.breaks, _last_times(source), pieces.clock, drift)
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
        constants = fit.responses[0].centred[-totals.events.size :].reshape(totals.events.shape)
        return fit, totals.risk_drift(constants)

    def check(
        self, fit: RegressionFit, source: Source, draws: int, seed: int | None
    ) -> PosteriorCheck:
        pieces, source = cast(PiecewiseBaseline, fit.outcome).pieces, source.kept()
        first, drift = self._fitted(source, pieces)
        pilot = first if drift >= _STRONG_DRIFT else None
        model, _ = self._model(source, pieces, pilot, steep=WIDENING in fit.responses[0].stats)
        return model.check(fit, draws, seed)


def _weighted_by_risk(fit: RegressionFit, block: Block) -> Block:
    eta = fit.linear_predictor(block, 0) - fit.responses[0].centred[0]
    return replace(block, weight=block.weighted(np.exp(np.clip(eta, -_WIDEST, _WIDEST))))


def _clock_sentences(clock: Clock, layout: Layout) -> list[str]:
    sentences = []
    if not clock.continuous:
        sentences.append(
            "The times are whole periods, so an event is taken to have come within its period, as "
            "in a complementary log-log model."
        )
    elif len(clock.steps):
        times = listing([f"{time:g}" for time in clock.steps])
        sentences.append(f"Many events are tied at {times}, where the curves drop at once.")
    starts, stops = clock.unwatched[:, 1:].T
    if (starts < 0).any():
        where = " in each stratum" if layout.strata else f", at {stops[0]:g}"
        sentences.append(f"Chances and times are given survival to the first entry{where}.")
    if gaps := [f"{start:g} to {stop:g}" for _, start, stop in clock.unwatched[starts >= 0]]:
        sentences.append(
            f"No row was at risk from {listing(gaps)}, so chances are given survival through that."
        )
    return sentences
