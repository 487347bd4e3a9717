"""A `Request` is a fitted model and what was asked of it: a level, a loss, priors or units."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy.special import expit, logit

from linbayes.common import checks
from linbayes.common.arrays import Array, Mask, Matrix, Vector, dense
from linbayes.common.columns import Chunk, Kind, match_name, resolve_name
from linbayes.common.notices import Notice
from linbayes.core.decision import loss as losses
from linbayes.core.decision.amounts import Ranges, UnitLoss
from linbayes.core.decision.loss import Loss, reweight
from linbayes.core.families.links import Log
from linbayes.core.fits.fit import of_classes, of_numbers, with_proba_intervals
from linbayes.core.inference.averages import MeanResponse
from linbayes.core.inference.smearing import Smearing
from linbayes.core.predictive.exponential import ExponentialPredictive, SmearedPredictive
from linbayes.core.predictive.mixed import MixedPredictive, Shares
from linbayes.core.predictive.protocol import Predictive
from linbayes.core.summaries.blocks import Block
from linbayes.errors import InputError
from linbayes.io.tables import Table
from linbayes.model.predicting import costs
from linbayes.model.predicting.denied_means import (
    denial_of_mean,
    denied_rows,
    denies_all_rows,
    require_mean,
)
from linbayes.model.predicting.empty_groups import with_empty_groups_named
from linbayes.model.predicting.history import History
from linbayes.model.predicting.unseen import UnseenLevels
from linbayes.model.responses.kind import FILLED_WIDTH, AnyKind
from linbayes.model.responses.numbers import Numbers
from linbayes.model.responses.options import LossTable, Options
from linbayes.model.responses.registry import response_of
from linbayes.model.state import State

LossLike = LossTable | UnitLoss

_LEAST_CLASS_WEIGHT = 0.1  # of a class with no training rows, so that a prior can be divided by it


@dataclass(frozen=True)
class Request:
    """A model with checked options. It gives the predictive distributions that those imply."""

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
    unseen: str | None = None  # what a row gets if a category's level is new: "null" or "average"
    history: History | None = None  # the visits so far of the rows' subjects
    lift: bool = False  # counts and amounts are scored by deviance, Gini and their totals too
    only_ranks: bool = False  # no score is wanted but those that compare rows
    row_factors: Vector | None = None  # by class: they bring the rows being scored to the priors

    @staticmethod
    def checked(
        state: State,
        level: float | None = None,
        *,
        worth: object = None,
        unseen: str | None = None,
        total: bool = False,
        **options: Any,
    ) -> Request:
        """Check a user's options, which are those of `Options`, against the kind of response."""
        request = Request(state, None if level is None else checks.interval_level(level))
        given, kind = Options(**options), request.response
        if total and kind.has_classes and kind.has_total:  # it is a number, of events
            if given.priors is not None or given.threshold is not None:
                raise InputError("A total counts the events, so it takes no priors or threshold.")
            kind = Numbers(state)
        request = kind.accept(request, given)
        if request.unit_loss is not None and denies_all_rows(state):
            request.require_mean()
        if unseen is not None:
            checks.choice("unseen", unseen, ("null", "average"))
            if unseen == "average" and worth is not None:
                raise InputError('worth needs known levels. Give unseen="null" with it.')
            request = replace(request, unseen=unseen)
        return request if worth is None else replace(request, worth=_measurable(request, worth))

    def given_history(self, history: Table, new: Table, *, total: bool) -> Request:
        """Return the request for the `new` rows' visits, given their subjects' other ones."""
        known = History.of(self.state, history, new)
        if total or self.unseen == "average":
            option = "total" if total else 'unseen="average"'
            raise InputError(f"history can't go with {option}. Drop one or the other.")
        if self.smearing is not None:
            raise InputError(
                "The noise of these logs is not Gaussian, so nothing says what history implies in "
                "the original units. Leave units out, or fit the response itself."
            )
        return replace(self, history=known)

    @cached_property
    def response(self) -> AnyKind:
        return response_of(self.state)

    @property
    def classes(self) -> tuple[str, ...]:
        """The labels that a loss table is over: the model's classes, or the ranges of a number."""
        return self.ranges.labels if self.ranges else self.response.outcomes

    @property
    def class_weights(self) -> Vector:
        """Each class's weight in training. One that had no rows still has a little."""
        return np.maximum(self.state.fit.class_weights, _LEAST_CLASS_WEIGHT)

    @property
    def middle_rating(self) -> int | None:
        """The rating that, with those above it, splits the training rows most evenly."""
        return self.response.middle_rating(self.class_weights)

    # Units

    @property
    def units(self) -> str | None:
        return None if self.shift is None else "original"

    def as_response(self, fitted: Vector) -> Vector:
        """Convert values of the response as the formula writes it to the units of the answers."""
        return fitted if self.shift is None else Log(self.shift).inverse(fitted)

    def in_units(self, predictives: list[Predictive]) -> list[Predictive]:
        """Convert the distribution of log(y + shift) to that of y, if that was asked for."""
        if self.shift is None:
            return predictives
        state, (predictive,) = self.state, predictives
        if isinstance(predictive, MixedPredictive):
            return [replace(predictive, versions=self.in_units([predictive.versions])[0])]
        n = math.inf if state.method.known_sigma or not state.fit.n else state.fit.n
        if (means := state.retransformation) is None or means.smeared_noise is None:
            # The few degrees of freedom of clustered errors say nothing of the noise.
            plug_in = means is not None and state.method.sandwiched
            return [ExponentialPredictive(predictive, self.shift, n, plug_in=plug_in)]
        change = means.smeared_variance - means.level_variance
        return [
            SmearedPredictive(
                predictive, self.shift, n, residuals=means.smeared_noise, level_change=change
            )
        ]

    @property
    def smearing(self) -> Smearing | None:
        """Duan's average over the residuals' own distribution, if the answers need that."""
        return (
            None
            if self.shift is None
            else Smearing.of(self.state.retransformation, self.state.average)
        )

    def smeared(self, mean: MeanResponse) -> MeanResponse:
        return mean if (smearing := self.smearing) is None else smearing.applied(mean)

    # Means that the training rows deny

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

    # Predictive distributions

    @cached_property
    def unseen_levels(self) -> UnseenLevels:
        return UnseenLevels(self.state)

    def _averages(self, rows: Chunk) -> bool:
        """Say whether any of these rows is to be averaged over the levels of a category."""
        return self.unseen == "average" and bool(self.unseen_levels.marks(rows).any())

    def encode(self, rows: Chunk) -> Block:
        """Encode rows that may have holes, or unseen levels that are to be averaged over."""
        if not self._averages(rows):
            return self.state.encode(rows)
        return replace(self.state.encode(self.unseen_levels.standing_in(rows)), incomplete=rows)

    def _imputed(self, rows: Block) -> tuple[Block, Shares]:
        """Return several completed versions of each incomplete row, and their probabilities."""
        state, versions = self.state, rows.incomplete
        assert versions is not None
        shares = Shares(np.arange(len(rows)), np.ones(len(rows)))
        if self._averages(versions):
            versions, shares = self.unseen_levels.versions(versions)
        if state.imputation is not None:
            versions, within = state.imputation.fillings(state.design, versions)
            weights = shares.weights[within.owners] * within.weights
            shares = Shares(shares.owners[within.owners], weights)
        weight = None if rows.weight is None else rows.weight[shares.owners]
        return replace(state.design.encode(versions), weight=weight), shares

    def predictives(self, rows: Block) -> list[Predictive]:
        """Return each response's distribution, in the answers' units, mixed over missing values."""
        fit = of_numbers(self.state.fit)
        if self.history is not None and len(rows):
            return self.in_units([self.history.predictive(rows)])
        if rows.incomplete is None:
            return self.in_units(fit.predictives(rows))
        versions, shares = self._imputed(rows)
        is_integer = self.state.method.response_family.response.whole
        return [
            MixedPredictive(predictive, shares, is_integer, self.response.last_times(predictive))
            for predictive in self.in_units(fit.predictives(versions))
        ]

    def log_proba(self, rows: Block) -> Matrix:
        """Return the classes' log probabilities under any priors, mixed over missing values."""
        fit = of_classes(self.state.fit)
        if rows.incomplete is None:
            return fit.log_proba(rows, self.priors)
        if fit.densities is not None:
            lacking = self.lacking(rows.incomplete)
            return fit.densities.log_proba_without(dense(rows.x), lacking, self.priors)
        if self.priors is not None:  # they reweight each row's average, and not its versions
            as_trained = replace(self, priors=None).log_proba(rows)
            return reweight(as_trained, self.priors, self.class_weights)
        pieces = map(self._imputed, rows.pieces(width=FILLED_WIDTH))
        return np.vstack([shares.log_mean(fit.log_proba(versions)) for versions, shares in pieces])

    def lacking(self, rows: Chunk) -> Mask:
        """Mark the entries of the design matrix that rest on a missing value: (rows, columns)."""
        sources = self.state.design.sources()
        lacking = np.column_stack([~rows.complete(names) for names in sources])
        return lacking | self.unseen_levels.entries(rows) if self._averages(rows) else lacking

    def proba_interval(self, rows: Block, level: float) -> Array:
        """Return the ends of each probability's interval: (rows, classes, 2).

        The versions of an incomplete row are pooled on the scale of the log odds.
        """
        fit = with_proba_intervals(self.state.fit)
        if rows.incomplete is None:
            return fit.proba_interval(rows, level, self.priors)
        versions, shares = self._imputed(rows)
        by_version = fit.proba_interval(versions, level, self.priors)
        by_class = logit(np.clip(by_version, 1e-300, 1 - 1e-16)).swapaxes(0, 1)
        pooled = [shares.interval((ends[:, 0], ends[:, 1]), level) for ends in by_class]
        return expit(np.transpose(pooled, (2, 0, 1)))

    # Columns that the options read

    def present(self, kinds: Mapping[str, Kind], table: Table) -> dict[str, Kind]:
        """Leave out the columns that the table lacks, of those that a row can do without."""
        optional = self.state.design.dispensable | set(self.worth)
        return {
            name: kind
            for name, kind in kinds.items()
            if name not in optional or match_name(name, table.names)
        }

    def cost_kinds(self, table: Table) -> dict[str, Kind]:
        """Return how to read the columns that costs come from."""
        loss = self.loss or self.unit_loss
        return costs.cost_kinds(losses.cost_columns(loss), self.state.design, table) if loss else {}

    def with_empty_groups_named(self, rows: Chunk) -> Chunk:
        """Put the rows whose group is empty in a new one, unless a cost is read from its column."""
        loss = self.loss or self.unit_loss
        return with_empty_groups_named(self.state, rows, losses.cost_columns(loss) if loss else ())

    def has_costs(self, rows: Chunk) -> Mask:
        """Mark the rows that have every column that the loss takes a cost from."""
        loss = self.loss or self.unit_loss
        return np.ones(len(rows), dtype=bool) if loss is None else costs.has_costs(loss, rows)

    def cost_table(self, rows: Chunk) -> Array:
        """Return the costs, (classes, actions), with the rows first if they differ by row."""
        loss = self.loss or losses.zero_one(self.classes)
        return losses.cost_table(loss, self.classes, partial(costs.cost_values, chunk=rows))

    def unit_costs(self, rows: Chunk) -> Matrix | None:
        """Return the costs of a unit too little and of one too much, if any: (2, rows)."""
        return None if self.unit_loss is None else costs.unit_costs(self.unit_loss, rows)

    def times_lasted(self, rows: Chunk) -> Vector | None:
        """Return the checked values of the column `since`, if one was named."""
        if self.since is None:
            return None
        name = match_name(self.since, rows.columns)[0]
        since = np.asarray(rows.columns[name])
        if (bad := (since < 0) | np.isinf(since)).any():
            first = int(bad.argmax())
            raise InputError(
                f"{name} is {since[first]:g} in {rows.row(first)}, but a time is finite and not "
                "negative."
            )
        return since

    def weights_in(self, table: Table) -> str | None:
        """Return the name of the model's column of weights, if the table has it."""
        name = self.state.weights
        return name if name and match_name(name, table.names) else None

    def column_of_counts(self, given: object, table: Table) -> str:
        """Return the column that a question's own option `weights` names."""
        if not isinstance(given, str):
            raise InputError("weights must be the name of one column, such as a census's counts.")
        kinds = self.state.design.kinds
        name = next(iter(match_name(given, kinds)), None) or resolve_name(
            given, table.names, " for weights"
        )
        if kinds.get(name, "number") != "number":
            raise InputError(f"weights needs a column of numbers, and {name} is not read as one.")
        return name

    def with_precisions(self, block: Block, rows: Chunk) -> Block:
        """Give the block of some new rows their precisions.

        A row with no precision, or none above zero, has a mean but no interval of its own.
        """
        if (weight := self.state.precisions_of(rows)) is None:
            return block
        if_unknown = np.inf if self.state.fit.known_errors else np.nan
        return replace(block, weight=np.where(weight > 0, weight, if_unknown))

    def assumed_weight(self) -> list[Notice]:
        """Say what is assumed of rows that lack the column of precisions."""
        if not self.state.precisions or self.state.fit.no_intervals or self.state.fit.known_errors:
            return []
        text = (
            f"The weights are precisions, and these rows have no column {self.state.weights}, so "
            "intervals are for a row of weight 1."
        )
        return [Notice("data", text)]


def _measurable(request: Request, worth: object) -> tuple[str, ...]:
    """Return the predictors that `worth` names, which must be ones that the model can impute."""
    state = request.state
    names: Sequence[str]
    if isinstance(worth, str):
        names = [worth]
    elif isinstance(worth, list | tuple) and all(isinstance(name, str) for name in worth):
        names = worth
    else:
        raise InputError('worth takes the names of predictors, as in worth=["marker"].')
    if not (request.loss or request.unit_loss):
        raise InputError("worth is a fall in the risk of a decision, so it needs a loss.")
    if state.imputation is None:
        raise InputError(
            "worth needs the distribution of the predictors. Fit with impute=True (--impute)."
        )
    role = " among those that the model fills in"
    return tuple(dict.fromkeys(resolve_name(name, state.fillable, role) for name in names))
