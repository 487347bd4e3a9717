"""A model, and what was asked of it: a level, a loss, class priors, ranges or units."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy.special import expit, logit

from linbayes.core.common import checks
from linbayes.core.common.columns import Chunk, Kind, match_name, resolve_name
from linbayes.core.common.notices import Notice, announce
from linbayes.core.decision import loss as losses
from linbayes.core.decision.amounts import Ranges, UnitLoss, number_list
from linbayes.core.decision.loss import ClassPriors, Loss, reweight
from linbayes.core.families.links import Log
from linbayes.core.fits.fit import of_classes, of_numbers, with_proba_intervals
from linbayes.core.inference.averages import MeanResponse
from linbayes.core.inference.smearing import Smearing
from linbayes.core.linalg.arrays import Array, Mask, Matrix, Vector, dense
from linbayes.core.predictive.exponential import ExponentialLaw, SmearedLaw
from linbayes.core.predictive.mixed import MixedLaw, Shares
from linbayes.core.predictive.protocol import Law
from linbayes.core.summaries.blocks import Block
from linbayes.errors import InputError, listing
from linbayes.model.predicting import costs
from linbayes.model.predicting.denied_means import (
    denial_of_mean,
    denied_rows,
    denies_all_rows,
    require_mean,
)
from linbayes.model.state import State
from linbayes.sources.loss_file import read_loss
from linbayes.sources.reading import Reading
from linbayes.sources.tables import Table

LossLike = Loss | UnitLoss | Mapping[Any, Mapping[Any, losses.Cost]] | str | os.PathLike[str]


@dataclass(frozen=True)
class Request:
    state: State
    level: float | None = None
    loss: Loss | None = None
    priors: Vector | None = None
    threshold: float | None = None
    unit_loss: UnitLoss | None = None
    quantiles: tuple[float, ...] = ()
    ranges: Ranges | None = None
    shift: float | None = None  # where the response is log(y + shift), and answers are to be of y
    times: tuple[float, ...] = ()  # at which to give the chance of lasting
    since: str | None = None  # the column of times that the rows have already lasted
    worth: tuple[str, ...] = ()  # the predictors whose measurement is to be valued
    row_factors: Vector | None = None  # by class: they bring the rows being scored to the priors

    @staticmethod
    def checked(
        state: State,
        level: float | None = None,
        loss: LossLike | None = None,
        priors: ClassPriors | None = None,
        threshold: float | None = None,
        reading: Reading | None = None,
        worth: Any = None,
        **of_numbers: Any,
    ) -> Request:
        if worth is not None:
            found = Request.checked(state, level, loss, priors, threshold, reading, **of_numbers)
            return replace(found, worth=_measurable(found, worth))
        classes = state.design.classes
        level = None if level is None else checks.interval_level(level)
        given = [name for name, value in of_numbers.items() if value is not None]
        if not classes:
            if not (priors is None and threshold is None):
                raise InputError(
                    "Class priors and a threshold are for classifiers, and this is a regression."
                )
            return Request(state, level or 0.95)._about_a_number(loss, reading, **of_numbers)
        if isinstance(loss, UnitLoss):
            given.append("a UnitLoss")
        if given:
            raise InputError(f"This model is a classifier, so it can't take {listing(given)}.")
        if loss is not None and threshold is not None:
            raise InputError("A loss implies its own threshold. Give one or the other.")
        losses.predicted_class(np.zeros((0, len(classes))), threshold)
        shares = None if priors is None else losses.class_priors(priors, classes)
        return Request(state, level, _loss_over(classes, loss, reading), shares, threshold)

    def _about_a_number(
        self,
        loss: LossLike | None,
        reading: Reading | None,
        quantiles: Any = None,
        cuts: Any = None,
        labels: Sequence[Any] | None = None,
        units: str | None = None,
        times: Any = None,
        since: str | None = None,
    ) -> Request:
        found, fit = self, self.state.fit
        if times is not None or since is not None:
            require_times(self.state, "times" if since is None else "since")
            wanted = [] if times is None else number_list("times", times).tolist()
            checked = (checks.number("Each time", time, strict=True) for time in wanted)
            if since is not None and not isinstance(since, str):
                raise InputError("since must be the name of one column.")
            found = replace(found, times=tuple(dict.fromkeys(checked)), since=since)
        if fit.no_intervals and not (
            loss is None and quantiles is None and cuts is None and units is None
        ):
            raise InputError(
                f"That needs the law of a new row, and this fit has none. {fit.no_intervals}"
            )
        if quantiles is not None:
            values = number_list("quantiles", quantiles).tolist()
            each = (checks.number("Each quantile", q, high=1.0, strict=True) for q in values)
            found = replace(found, quantiles=tuple(dict.fromkeys(each)))
        if cuts is not None:
            found = replace(found, ranges=Ranges.of(cuts, labels))
        elif labels is not None:
            raise InputError("labels name the ranges between cuts, and no cuts were given.")
        if units is not None:
            checks.choice("units", units, ("original",))
            if (logged := self.state.design.logged) is None:
                raise InputError(
                    'units="original" is for one response written as log(y) or log(y + 1).'
                )
            found = replace(found, shift=logged[1])
        if isinstance(loss, UnitLoss):
            if (logged := self.state.design.logged) is not None and units is None:
                text = (
                    f"The amount and its costs are on the log scale, and not in units of "
                    f'{logged[0]}. For those, give units="original" (--units original).'
                )
                announce([Notice("data", text)])
            if denies_all_rows(self.state):
                found.require_mean()
            return replace(found, unit_loss=loss)
        if loss is not None and cuts is None:
            raise InputError(
                "A table of losses is for classifiers, or for the ranges between cuts. To choose "
                "an amount, give a UnitLoss."
            )
        return replace(found, loss=_loss_over(found.classes, loss, reading))

    @property
    def classes(self) -> tuple[str, ...]:
        """The model's, or the ranges of a number."""
        return self.ranges.labels if self.ranges else self.state.design.classes

    @property
    def units(self) -> str | None:
        return None if self.shift is None else "original"

    def as_response(self, fitted: Vector) -> Vector:
        """From values of the response as the formula writes it, to those that answers are of."""
        return fitted if self.shift is None else Log(self.shift).inverse(fitted)

    def in_units(self, laws: list[Law]) -> list[Law]:
        if self.shift is None:
            return laws
        known = self.state.method.known_sigma or not self.state.fit.n
        if isinstance(mixed := laws[0], MixedLaw):
            return [replace(mixed, each=self.in_units([mixed.each])[0])]
        law = laws[0], self.shift, math.inf if known else self.state.fit.n
        if (own := self.state.own_means) is None or own.smeared_noise is None:
            # The few degrees of freedom of clustered errors say nothing of the noise.
            return [ExponentialLaw(*law, plug_in=own is not None and self.state.method.sandwiched)]
        change = own.smeared_variance - own.level_variance
        return [SmearedLaw(*law, residuals=own.smeared_noise, level_change=change)]

    @property
    def smearing(self) -> Smearing | None:
        """What averages the answers over the residuals' own distribution, if they need that."""
        return None if self.shift is None else Smearing.of(self.state.own_means, self.state.average)

    def smeared(self, mean: MeanResponse) -> MeanResponse:
        return mean if (smearing := self.smearing) is None else smearing.applied(mean)

    @property
    def _means_come_from_logs(self) -> bool:
        return self.shift is not None or not self.state.design.logged

    @cached_property
    def denied_mean(self) -> str | None:
        """Why a row has no mean in the units that were asked for, if the training rows deny it."""
        return denial_of_mean(self.state) if self._means_come_from_logs else None

    def null_means(self) -> list[Notice]:
        """Say which rows of a prediction have no mean, and why."""
        if not self.denied_mean:
            return []
        rows = "every row" if denies_all_rows(self.state) else "rows like those that deny it"
        return [Notice("data", f"The mean is null in {rows}. {self.denied_mean}")]

    def denied_rows(self, rows: Chunk) -> Mask:
        """Return which of these rows have no mean, for that reason."""
        return denied_rows(self.state, rows) if self.denied_mean else np.zeros(len(rows), bool)

    def require_mean(
        self, columns: Iterable[str] | None = None, *, effects_of: Iterable[str] = ()
    ) -> None:
        """Refuse means that the training rows deny along these columns, or by default any."""
        if self._means_come_from_logs:
            require_mean(self.state, columns, effects_of=effects_of)

    def _filled(self, rows: Block) -> tuple[Block, Shares]:
        state = self.state
        assert state.imputation is not None and rows.incomplete is not None
        filled, shares = state.imputation.fillings(state.design, rows.incomplete)
        weight = None if rows.weight is None else rows.weight[shares.owners]
        return replace(state.design.encode(filled), weight=weight), shares

    def laws(self, rows: Block) -> list[Law]:
        """For each response, in the units that were asked for, and over what the rows lack."""
        fit, method = of_numbers(self.state.fit), self.state.method
        if rows.incomplete is None:
            return self.in_units(fit.laws(rows))
        filled, shares = self._filled(rows)
        whole = method.response_family.response.whole
        each: Any = self.in_units(fit.laws(filled))
        return [
            MixedLaw(law, shares, whole, law.last if method.has_baseline else None) for law in each
        ]

    def log_proba(self, rows: Block) -> Matrix:
        fit = self.state.fit
        if rows.incomplete is None:
            return of_classes(fit).log_proba(rows, self.priors)
        if fit.densities is not None:
            return fit.densities.log_proba_without(
                dense(rows.x), self.lacking(rows.incomplete), self.priors
            )
        if self.priors is not None:  # they reweight each row's average, and not its versions
            own = replace(self, priors=None).log_proba(rows)
            return reweight(own, self.priors, self.class_weights)
        each = map(self._filled, rows.pieces(width=2**11))
        return np.vstack([shares.log_mean(of_classes(fit).log_proba(own)) for own, shares in each])

    @property
    def class_weights(self) -> Vector:
        """In training. A class that had no rows still has a little."""
        return np.maximum(self.state.fit.class_weights, 0.1)

    @property
    def middle_rating(self) -> int | None:
        """The rating that splits the training rows most evenly, with those above it."""
        if not self.state.has_ratings:
            return None
        shares = self.class_weights.cumsum()[:-1] / self.class_weights.sum()
        return int(np.abs(shares - 0.5).argmin()) + 1

    def lacking(self, rows: Chunk) -> Mask:
        """By row and column of the design."""
        return np.column_stack([~rows.complete(names) for names in self.state.design.sources()])

    def proba_interval(self, rows: Block, level: float) -> Array:
        fit = with_proba_intervals(self.state.fit)
        if rows.incomplete is None:
            return fit.proba_interval(rows, level, self.priors)
        filled, shares = self._filled(rows)
        by_class = logit(np.clip(fit.proba_interval(filled, level, self.priors), 1e-300, 1 - 1e-16))
        ends = [shares.interval((own[:, 0], own[:, 1]), level) for own in by_class.swapaxes(0, 1)]
        return expit(np.transpose(ends, (2, 0, 1)))

    def cost_kinds(self, table: Table) -> dict[str, Kind]:
        loss = self.loss or self.unit_loss
        return costs.cost_kinds(losses.cost_columns(loss), self.state.design, table) if loss else {}

    def cost_table(self, chunk: Chunk) -> Any:
        loss = self.loss or losses.zero_one(self.classes)
        return losses.cost_table(loss, self.classes, partial(costs.cost_values, chunk=chunk))

    def weights_in(self, table: Table) -> str | None:
        name = self.state.weights
        return name if name and match_name(name, table.schema.kinds) else None

    def assumed_weight(self) -> list[Notice]:
        """For rows that lack the column of precisions."""
        if not self.state.precisions or self.state.fit.no_intervals or self.state.fit.known_errors:
            return []
        text = (
            f"The weights are precisions, and these rows have no column {self.state.weights}, so "
            "intervals are for a row of weight 1."
        )
        return [Notice("data", text)]

    def present(self, kinds: Mapping[str, Kind], table: Table) -> dict[str, Kind]:
        """Without the columns of groups that the table lacks."""
        optional = self.state.design.dispensable | set(self.worth)
        return {
            k: v for k, v in kinds.items() if k not in optional or match_name(k, table.schema.kinds)
        }


def _measurable(request: Request, worth: Any) -> tuple[str, ...]:
    names, state = [worth] if isinstance(worth, str) else worth, request.state
    if not (isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)):
        raise InputError('worth takes the names of predictors, as in worth=["marker"].')
    if not (request.loss or request.unit_loss):
        raise InputError("worth is a fall in the risk of a decision, so it needs a loss.")
    if state.imputation is None:
        raise InputError("worth needs the law of the predictors. Fit with impute=True (--impute).")
    known = dict.fromkeys(state.fillable)
    return tuple(
        dict.fromkeys(resolve_name(n, known, " among those that the model fills in") for n in names)
    )


def _loss_over(classes: Sequence[str], loss: Any, reading: Reading | None) -> Loss | None:
    if loss is None:
        return None
    what = "The loss"
    if isinstance(loss, str | os.PathLike):
        loss, what = read_loss(loss, reading or Reading()), "The first column of the loss table"
    found = losses.as_loss(loss)
    losses.match_classes(what, found.classes, classes)
    return found


def require_times(state: State, option: str) -> None:
    if not state.method.response_family.of_times:
        raise InputError(
            f"{option} is for a model of times: bayes-hazard, cox, weibull or lognormal. This is "
            f"{state.name}."
        )
