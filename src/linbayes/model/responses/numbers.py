"""A response that is a number, or several: a measurement, a count, an amount or a share."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
import polars as pl

from linbayes.common import checks
from linbayes.common.arrays import Indices, Matrix, Vector, or_one
from linbayes.common.columns import Chunk
from linbayes.common.notices import Notice, announce
from linbayes.core.decision.amounts import Ranges, UnitLoss, best_amount, number_list, realised_cost
from linbayes.core.families.joint import CompoundFamily
from linbayes.core.families.response import Response
from linbayes.core.families.univariate import OnePredictor, UnivariateFamily
from linbayes.core.fits.fit import Columns, linear
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.predictive.protocol import Predictive
from linbayes.core.summaries.blocks import Block, one_response, weighted_sum
from linbayes.display.results import by_response, plain
from linbayes.display.rounding import number
from linbayes.errors import InputError, listing
from linbayes.formula import evaluate
from linbayes.formula.design import Design
from linbayes.formula.responses.logs import logged_amount
from linbayes.model.responses.classes import class_ranking_scores, has_mixed_folds
from linbayes.model.responses.kind import ResponseKind, ScoreResiduals, Sums
from linbayes.model.responses.number_columns import number_columns
from linbayes.model.responses.options import Options, loss_over, require_times
from linbayes.model.state import State

if TYPE_CHECKING:
    from linbayes.core.decision.lift import Lift
    from linbayes.core.decision.scores import ClassScores, Report
    from linbayes.core.inference.residual_tests import Residuals
    from linbayes.core.inference.simulation import Simulation
    from linbayes.model.predicting.request import Request

_LEAST_CHANCE = 1e-300  # that a range is given, so that its log is finite
_STEP = 1e-4  # in the linear predictor, for the mean's slope by a forward difference


class Numeric(ResponseKind[list[Predictive], Sums]):
    """What numbers share, censored or not. The forecast is a distribution for each response."""

    has_total = True

    def accept(self, request: Request, options: Options) -> Request:
        """Check the options for a regression, and return the request with them."""
        if options.priors is not None or options.threshold is not None:
            raise InputError(
                "Class priors and a threshold are for classifiers, and this is a regression."
            )
        request = self._with_times(replace(request, level=request.level or 0.95), options)
        reason = self.state.fit.no_intervals
        if reason and options.given_besides("labels", "times", "since"):
            raise InputError(
                "That needs the predictive distribution of a new row, and this fit has none. "
                f"{reason}"
            )
        if options.quantiles is not None:
            given = number_list("quantiles", options.quantiles).tolist()
            quantiles = (checks.number("Each quantile", q, high=1.0, strict=True) for q in given)
            request = replace(request, quantiles=tuple(dict.fromkeys(quantiles)))
        if options.cuts is not None:
            request = replace(request, ranges=Ranges.of(options.cuts, options.labels))
        elif options.labels is not None:
            raise InputError("labels name the ranges between cuts, and no cuts were given.")
        if options.units is not None:
            checks.choice("units", options.units, ("original",))
            if (logged := self.design.logged) is None:
                raise InputError(
                    'units="original" is for one response written as log(y) or log(y + 1).'
                )
            request = replace(request, shift=logged[1])
        return self._with_loss(request, options)

    def _with_times(self, request: Request, options: Options) -> Request:
        """Set the options about survival, which any family of lifetimes takes."""
        times, since = options.times, options.since
        if times is None and since is None:
            return request
        require_times(self.state, "times" if since is None else "since")
        given = [] if times is None else number_list("times", times).tolist()
        if since is not None and not isinstance(since, str):
            raise InputError("since must be the name of one column.")
        checked = (checks.number("Each time", time, strict=True) for time in given)
        return replace(request, times=tuple(dict.fromkeys(checked)), since=since)

    def _with_loss(self, request: Request, options: Options) -> Request:
        """Set the costs of choosing an amount, or a table of losses over the ranges."""
        loss = options.loss
        if loss is None:
            return request
        if isinstance(loss, UnitLoss):
            if (logged := self.design.logged) is not None and options.units is None:
                text = (
                    f"The amount and its costs are on the log scale, and not in units of "
                    f'{logged[0]}. For those, give units="original" (--units original).'
                )
                announce([Notice("data", text)])
            return replace(request, unit_loss=loss)
        if request.ranges is None:
            raise InputError(
                "A table of losses is for classifiers, or for the ranges between cuts. To choose "
                "an amount, give a UnitLoss."
            )
        return replace(request, loss=loss_over(request.ranges.labels, loss, options.reading))

    def columns(self, request: Request, rows: Chunk, block: Block) -> tuple[Columns, int]:
        return number_columns(request, rows, block)

    def output_row_labels(self, repeats: int) -> pl.Series:
        return pl.Series("response", self.state.layout.outcomes)

    def outcome_probabilities(self, request: Request, block: Block) -> list[Matrix]:
        assert request.ranges is not None
        return [
            request.ranges.probabilities(predictive) for predictive in request.predictives(block)
        ]

    def log_likelihood(
        self, simulation: Simulation, design: Design, rows: Chunk, weights: str | None
    ) -> Matrix:
        block = design.encode(rows, weights, labelled=True)
        return simulation.log_likelihood(self.state.fit, one_response(block, 0))

    def forecast(self, request: Request, block: Block) -> list[Predictive]:
        return replace(request, shift=None).predictives(block)

    def cumulative_spans(
        self, request: Request, rows: Chunk, which: int, *, held_out: bool
    ) -> Matrix:
        if reason := self.state.fit.no_intervals:
            raise InputError(
                f"That needs the predictive distribution of a row, and this fit has none. {reason}"
            )
        return super().cumulative_spans(request, rows, which, held_out=held_out)

    @property
    def support(self) -> Response:
        """The values that the response can take."""
        return self.state.method.response_family.response.under(self.design.further)

    def spans_between(self, predictive: Predictive, low: Vector, high: Vector) -> Matrix:
        """Return P(Y ≤ low) and P(Y ≤ high). Where those are one value, the first is P(Y < low)."""
        just_under = low - 1 if self.support.whole else np.nextafter(low, -np.inf)
        start = np.where(low == high, just_under, low)
        return np.array([self.at_most(predictive, start), self.at_most(predictive, high)])

    def at_most(self, predictive: Predictive, values: Vector) -> Vector:
        """Return P(Y ≤ value), for values that may lie outside the distribution's support."""
        support = self.support
        inside = np.isfinite(values) & ~support.invalid(values) & (values < support.high)
        valid = np.where(inside, values, 0.0 if support.whole else 0.5)
        last = getattr(predictive, "last", support.high)
        chance = predictive.cdf_and_sf(np.minimum(valid, last))[0]
        return np.where(inside, chance, values > support.low)

    def score_residuals(
        self, rows: Chunk, block: Block, weights: str | None, *, in_training: bool
    ) -> list[ScoreResiduals]:
        """Return each response's score residuals: the score in η over √information."""
        from linbayes.core.inference.residual_tests import Residuals

        fit, names = linear(self.state.fit), self.state.layout.outcomes
        counts = self.row_counts(rows, weights)
        if fit.n_predictors > 1:
            residuals, eta = _distributional_residuals(fit, one_response(block, 0), counts)
            return [ScoreResiduals(names[0], residuals, eta)]
        by_response = []
        for which, predictor in enumerate(fit.predictors()):
            if fit.no_intervals or not getattr(predictor.family, "dispersion", 1.0) > 0:
                predictor = replace(predictor, family=predictor.family.at(1.0))
            gradient, information = predictor.row_terms(one_response(block, which))
            sharpness = np.sqrt(information[:, 0, 0])
            is_observed = self.is_censored or predictor.family.of_times
            z = -gradient[:, 0] / or_one(sharpness)
            residuals = Residuals(z, sharpness, counts, is_observed=is_observed)
            eta = predictor.eta(block)[0]
            by_response.append(ScoreResiduals(names[which], residuals, eta, predictor=which))
        return by_response

    @property
    def name(self) -> str:
        return self.state.layout.outcomes[0]

    @property
    def subject(self) -> str:
        responses = listing(self.state.layout.outcomes)
        noun = self.state.method.response_family.response.noun
        return f"the {noun} {responses}" if noun else responses

    def effect_subject(self, request: Request, effect: Mapping[str, Any]) -> str:
        return self.name_in_units(request, effect.get("response", self.name))

    def name_in_units(self, request: Request, written: str) -> str:
        """Return the name of what answers are of, which is y if a log(y) has been undone."""
        logged = self.design.logged
        return logged[0] if logged and request.shift is not None else written


def _distributional_residuals(
    fit: RegressionFit, block: Block, counts: Vector
) -> tuple[Residuals, Vector]:
    """Return the residuals of a family with several linear predictors, and its first predictor.

    They are Pearson's or, where the noise alone has a formula, the scores of each row's family.
    """
    from linbayes.core.inference.residual_tests import Residuals

    (predictor,) = fit.predictors()
    eta = predictor.eta(block)
    family = cast(CompoundFamily, fit.whole_family).with_precisions(predictor.precision(block))
    if fit.stacking.names == ("noise",):
        by_row = family.univariate(eta)
        for_rows = cast(OnePredictor, by_row.for_responses(block.y))
        gradient = for_rows.derivatives(block.y, eta[0])[0]
        sharpness = np.sqrt(by_row.information(eta[0]))
        return Residuals(-gradient / sharpness, sharpness, counts), eta[0]
    mean, variance = family.moments(eta)
    slope = (family.moments(eta + _STEP * np.eye(len(eta), 1))[0] - mean) / _STEP
    sd = or_one(np.sqrt(variance))
    return Residuals((block.y - mean) / sd, slope / sd, counts), eta[0]


class ErrorSums(NamedTuple):
    """Weighted sums over scored rows of numbers."""

    weight: float
    errors: Matrix  # from `score_sums`, for each response
    costs: dict[str, float]  # of choosing an amount, by the name of the score
    ranges: ClassScores | None  # of the ranges between cuts, as if they were classes
    lift: Lift | None = None

    def merge(self, other: ErrorSums) -> ErrorSums:
        ranges = self.ranges.merge(other.ranges) if self.ranges and other.ranges else None
        costs = {name: cost + other.costs[name] for name, cost in self.costs.items()}
        lift = self.lift.merge(other.lift) if self.lift and other.lift else None
        errors = self.errors + other.errors
        return ErrorSums(self.weight + other.weight, errors, costs, ranges, lift)


def _ranked_by_rate(by_fit: Sequence[Lift]) -> Report:
    """Return the Gini coefficient within fits, and the table of actual against expected."""
    from linbayes.core.decision.lift import Lift, gini

    if not by_fit:
        return {"gini": None, "lift": []}
    bands = reduce(Lift.merge, by_fit).bands()
    table = [{name: plain(value) for name, value in band.items()} for band in bands]
    return {"gini": plain(gini(by_fit)), "lift": table}


class Numbers(Numeric[ErrorSums]):
    """One or several numbers that each row gives exactly."""

    is_exact_number = True

    @staticmethod
    def describes(state: State) -> bool:
        return not state.design.classes and not state.design.censored

    def categories(self, rows: Chunk) -> Indices:
        """Mark the exact zeros."""
        return (self.values(rows) == 0).astype(np.intp)

    def require_scorable(self, request: Request) -> None:
        if request.times:
            raise InputError("times scores a censored response. For this one, give cuts.")
        if (request.unit_loss or request.ranges) and len(self.design.formula.responses) > 1:
            raise InputError("Scoring a decision needs a model of one response.")

    def score_sums(
        self, request: Request, rows: Chunk, block: Block, forecast: list[Predictive]
    ) -> ErrorSums:
        """Sum the predictions' errors, and their losses if the request has costs or cuts."""
        from linbayes.core.decision.regression_scores import score_sums
        from linbayes.core.decision.scores import ClassScores

        counts = None if self.state.fit.precisions else block.weight
        predictives = request.in_units(forecast)
        y = block.y if request.shift is None else self._unlogged(rows)
        costs = {}
        ranges = None
        if (prices := request.unit_costs(rows)) is not None:
            amount, risk = best_amount(predictives[0], *prices)
            costs = {
                "loss": weighted_sum(realised_cost(amount, y[:, 0], *prices), counts),
                "loss_at_mean": weighted_sum(
                    realised_cost(predictives[0].mean, y[:, 0], *prices), counts
                ),
                "risk": weighted_sum(risk, counts),
            }
        if request.ranges is not None:
            log_proba = np.log(
                np.maximum(request.ranges.probabilities(predictives[0]), _LEAST_CHANCE)
            )
            true_ranges = request.ranges.of_values(y[:, 0])
            ranges = ClassScores.of(log_proba, true_ranges, counts, request.cost_table(rows))
        weight, errors = 0.0, np.zeros((0, 0))
        if not request.only_ranks:  # as intervals and densities cost the most
            weight, errors = score_sums(predictives, y, counts, request.level or 0.95)
        lift = self._lift(block, y[:, 0], predictives[0].mean) if self._has_lift(request) else None
        return ErrorSums(weight, errors, costs, ranges, lift)

    def _has_lift(self, request: Request) -> bool:
        """Say whether the scores that insurers use were asked for, of a count or an amount."""
        is_amount = self.support.low == 0 and self.support.high == math.inf
        return request.lift and (is_amount or request.shift is not None)

    def _lift(self, block: Block, y: Vector, mean: Vector) -> Lift:
        """Summarise rows by their predicted rates. A weight of any kind counts as exposure."""
        from linbayes.core.decision.lift import Lift, unit_deviances

        family = None
        if not self.design.further.keys() & {"zeros", "hurdle"}:
            whole = linear(self.state.fit).predictors()[0].family
            family = cast(
                UnivariateFamily, whole.base if isinstance(whole, CompoundFamily) else whole
            )
        ones = np.ones(len(y))
        offset = 0 * ones if block.offset is None else block.offset
        return Lift.of(y, mean, unit_deviances(family, y, mean), block.weighted(ones), offset)

    def _unlogged(self, rows: Chunk) -> Matrix:
        """Read y from its column and not from log(y), so that a value on a cut stays on it."""
        amount = logged_amount(self.design.formula.responses[0])
        return evaluate.numbers(amount, rows, self.design.extents)[:, None]

    def scores(self, request: Request, sums: ErrorSums) -> Report:
        from linbayes.core.decision.regression_scores import score_report

        scores = by_response(score_report(sums.weight, sums.errors), self.state.layout.outcomes)
        scores["level"] = request.level
        if sums.ranges is not None:
            scores |= sums.ranges.report(request.classes, request.loss, request.level or 0.95)
        if sums.lift is not None:
            scores |= {name: plain(value) for name, value in sums.lift.figures().items()}
            scores |= _ranked_by_rate([sums.lift])
        return scores | {name: plain(cost / sums.weight) for name, cost in sums.costs.items()}

    def is_ranked(self, request: Request) -> bool:
        return request.ranges is not None or self._has_lift(request)

    def has_pairs(self, by_fit: Sequence[ErrorSums], n_rows: int) -> bool:
        if ranges := [sums.ranges for sums in by_fit if sums.ranges]:
            return has_mixed_folds(ranges)
        return super().has_pairs(by_fit, n_rows)

    def ranking_scores(
        self, request: Request, by_fit: Sequence[ErrorSums], total: ErrorSums
    ) -> Report:
        scores = _ranked_by_rate([sums.lift for sums in by_fit if sums.lift]) if total.lift else {}
        if total.ranges is None:
            return scores
        ranges = [sums.ranges for sums in by_fit if sums.ranges]
        return scores | class_ranking_scores(ranges, total.ranges, request.level or 0.95)

    def spans_under(self, forecast: list[Predictive], block: Block, which: int) -> Matrix:
        y = block.y[:, which]
        return self.spans_between(forecast[which], y, y)

    def how_well(
        self, request: Request, scores: Report, level: float, baselines: Sequence[float]
    ) -> list[str]:
        """Tell each response's typical error, and how often its intervals hold the value."""
        responses = self.state.layout.outcomes
        sentences = []
        for which, name in enumerate(responses):
            rmse, coverage = scores["rmse"], scores["coverage"]
            if len(responses) > 1:
                rmse, coverage = rmse[name], coverage[name]
            text = f"Predictions of {self.name_in_units(request, name)} typically miss by "
            text += number(rmse)
            if coverage is not None:
                text += f", and {coverage:.1%} of the values lie in their {100 * level:g}% interval"
            sentences.append(f"{text}.")
            if baselines:
                guessing = number(baselines[which])
                if self.design.formula.offsets:
                    sentences.append(f"The offset with one common rate would miss by {guessing}.")
                else:
                    sentences.append(f"Always guessing the mean would miss by {guessing}.")
        return sentences
