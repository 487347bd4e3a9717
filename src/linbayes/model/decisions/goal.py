"""A question about options, checked against a model, and its rows in that model's design."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from numbers import Real

import numpy as np

from linbayes.common import checks
from linbayes.common.arrays import Mask, Matrix
from linbayes.common.columns import Chunk
from linbayes.common.notices import Notice, announce
from linbayes.core.decision.goals import Goal
from linbayes.core.factors.kept_levels import levels_in
from linbayes.core.fits.fit import linear
from linbayes.core.inference.averages import MeanResponse, WeightedRows
from linbayes.core.inference.lifetimes import Horizon
from linbayes.core.inference.probability_best import eta_errors, offset_draws, winsorised
from linbayes.core.inference.stacked_means import mean_response
from linbayes.core.inference.whitened_parameters import typical_components
from linbayes.core.summaries.blocks import Block
from linbayes.errors import InputError
from linbayes.formula.design import Design
from linbayes.io.interop import Data
from linbayes.io.options import Reading
from linbayes.io.tables import Table
from linbayes.model.data.complete_rows import merge_levels
from linbayes.model.decisions import optimise
from linbayes.model.decisions.candidates import Listed, Space, listed, space_of
from linbayes.model.decisions.valuation import (
    ONE_ROW,
    Population,
    Valuation,
    crossed,
    first_of_each,
)
from linbayes.model.decisions.valued_options import Averager, ValuedOptions
from linbayes.model.predicting.outside import new_groups
from linbayes.model.predicting.request import Request
from linbayes.model.questions.effects import horizon_of, request_of
from linbayes.model.questions.population import GroupRule, as_part
from linbayes.model.state import State

# A first look over a range takes so many rows of the data at the estimate, and so many at a draw.
_ROUGH_ROWS, _ROUGH_SAMPLE, _FINE_SAMPLE = 512, 8, 32


@dataclass(frozen=True)
class Choice:
    """The arguments that `best`, `suggest` and `plan` share."""

    request: Request
    reading: Reading
    goal: Goal | None
    cost: str | None
    horizon: Horizon
    valuation: Valuation | None = None
    # The rows of the valuation's data, by the columns that were set instead.
    populations: dict[frozenset[str], Population] = field(default_factory=dict, compare=False)

    @staticmethod
    def of(
        state: State,
        reading: Reading,
        goal: object,
        cost: str | None,
        time: float | None,
        within: float | None,
        value: str | None = None,
        data: Table | None = None,
    ) -> Choice:
        """Check that the model can answer for this goal, cost and horizon."""
        predictor, *others = linear(state.fit).predictors()
        if state.fit.no_intervals:
            raise InputError(
                f"That needs intervals, and this fit has none. {state.fit.no_intervals}"
            )
        if others:
            raise InputError(
                "That needs a model of one response. Fit the one that you will choose by."
            )
        if len(state.design.classes) > 2 and (goal is not None or not state.ordinal):
            name, label = state.layout.response, state.design.classes[-1]
            raise InputError(
                f"{name} has {len(state.design.classes)} classes, so it has no one mean or "
                f"probability to aim for. Model the outcome that matters, as in "
                f'I({name} == "{label}").'
            )
        if cost is not None and (goal is None or not isinstance(cost, str)):
            raise InputError("cost names a column of the options, and counts against a goal.")
        in_own_units = state.design.logged and predictor.family.link.linear
        request = request_of(state, "original" if in_own_units else None, False)
        if state.design.censored == "Surv" and time is None and within is None and goal is None:
            raise InputError(
                "What a new row tells depends on how long it is watched. Give that as time=."
            )
        horizon = horizon_of(state, time, within)
        if goal is not None and horizon == Horizon():
            request.require_mean(effects_of=state.design.predictors)
        aim = _goal(request, horizon, goal, is_of_mean=value is None)
        valuation = None if value is None and data is None else Valuation(request, value, data)
        return Choice(request, reading, aim, cost, horizon, valuation)

    @property
    def state(self) -> State:
        return self.request.state

    def listed(self, data: Data) -> Listed:
        return listed(self.request, data, self.reading, self.cost, self.valuation)

    def population(self, rows: Chunk) -> Population:
        """Return the rows of the data, in the columns that these rows don't set."""
        names = frozenset(rows.columns)
        if self.valuation is not None and names not in self.populations:
            self.populations[names] = self.valuation.population(names)
        return self.populations.get(names, ONE_ROW)

    def in_every_group(self, options: Chunk) -> Chunk:
        """Return whole rows that have each group that the options have, in any row of the data."""
        if (population := self.population(options)) is ONE_ROW:
            return options
        names = {name for g in self.state.design.groups for name in g.levels.node.columns()}
        return crossed(
            *(each.take(first_of_each(each, names)) for each in (options, population.rows))
        )

    def at(self, space: Space, points: optimise.Points) -> Listed:
        """Return some points of a search as options, each point once."""
        return self.listed(space.frame(points.chosen, points.shares).unique(maintain_order=True))

    @property
    def _expressions(self) -> str | None:
        value = self.valuation.text if self.valuation else None
        return " ".join(filter(None, [self.cost, value])) or None

    def options(self, given: Data) -> tuple[Listed, Space | None]:
        """Return the options, and the ranges that were searched for them, if any."""
        space = space_of(self.request, given, self._expressions)
        if space is None or not space.ranges:
            return self.listed(given if space is None else space.combinations), None
        sizes = space.n_combinations, len(space.ranges)
        middles = self.at(space, optimise.evenly(1, *sizes))
        whole_rows = self.in_every_group(middles.rows)
        space.require_defined(self.request, whole_rows)
        if self.goal is None:
            return self.at(space, optimise.evenly(1024, *sizes)), space
        grid = ReferenceGrid.of(self, whole_rows)
        fine = int(np.clip(4096 // grid.mean.effort, 64, 2**22 // len(grid.mean.predictor.mean)))
        rough = self._values(grid, space, max(min(fine // 2, 256), 16), middles.rows, rough=True)
        exact = self._values(grid, space, max(fine, 16), middles.rows, rough=False)
        return self.at(space, optimise.searched(rough, exact, *sizes)), space

    def _values(
        self, grid: ReferenceGrid, space: Space, n_draws: int, like: Chunk, *, rough: bool
    ) -> optimise.Values:
        """Return what gives points' values under the goal, less their costs, at fixed draws."""
        mean, goal = grid.mean, self.goal or Goal()
        half = offset_draws(mean, n_draws // 2, np.random.default_rng(0))[0]
        offsets, components = np.hstack([half, -half]), typical_components(mean.predictor)
        if (averager := grid.averager(like)) is not None and rough:
            averager = replace(averager, population=averager.population.thinned(_ROUGH_ROWS))

        def values(points: optimise.Points) -> Matrix:
            options = self.listed(space.frame(points.chosen, points.shares, rounded=False))
            if averager is None:
                drawn = winsorised(mean, mean.moved(grid.part(options.rows), offsets, components))
            else:
                size = _ROUGH_SAMPLE if rough else _FINE_SAMPLE
                drawn = ValuedOptions.of(averager, options.rows, size).moved(offsets, components)
                drawn = winsorised(mean, drawn, are_means=False)
            return goal.value(drawn) - options.cost[:, None]

        return values

    def outside(self, rows: Chunk) -> dict[str, Mask]:
        """Say, by column, which rows lie beyond its training range."""
        beyond = {}
        for name, training_range in self.state.training_ranges.items():
            if name in rows.columns:
                values = np.asarray(rows.columns[name])
                beyond[name] = (values < training_range.low) | (values > training_range.high)
        return beyond


def _goal(request: Request, horizon: Horizon, goal: object, *, is_of_mean: bool) -> Goal | None:
    """Return "max", "min" or a target as a goal. A target for a mean must be a possible one."""
    if goal is None:
        return None
    if isinstance(goal, bool) or not isinstance(goal, Real):
        if not isinstance(goal, str) or goal not in ("max", "min"):
            raise InputError(f'goal must be "max", "min" or a number to aim for, not {goal!r}.')
        return Goal(1.0 if goal == "max" else -1.0)
    if not is_of_mean:
        return Goal(target=checks.number("A goal", goal, low=-math.inf))
    response = request.state.method.response_family.response
    low, high = response.low, horizon.within or response.high
    if request.state.design.classes or horizon.time:
        low, high = 0.0, 1.0
    elif request.shift is not None:
        low = 0.0 - request.shift
    if request.state.fit.of_times:
        low = 0.0
    return Goal(target=checks.number("For this model, a goal", goal, low=low, high=high))


@dataclass(frozen=True)
class ReferenceGrid:
    """The model as it is evaluated at options or planned rows, with room for their new groups."""

    choice: Choice
    design: Design
    mean: MeanResponse

    @staticmethod
    def of(choice: Choice, valued: Chunk | None, *others: Chunk) -> ReferenceGrid:
        """Make room for the groups of the options that are `valued`, and of any other rows."""
        state = choice.state
        every = [rows for rows in (valued, *others) if rows is not None]
        new = reduce(merge_levels, map(state.design.new_levels, every))
        design, room = state.design.foreseeing(new)
        (predictor,) = linear(state.fit).predictors()
        mean = mean_response(
            state.fit,
            predictor.expecting(room, levels_in(*map(design.encode, every))),
            lambda: 10**9,  # so that it makes few draws of its own, which go unused
            choice.horizon,
            shift=choice.request.shift,
            population=valued is not None and not all(named_groups(design, valued)),
        )
        return ReferenceGrid(choice, design, choice.request.smeared(mean))

    def averager(self, options: Chunk) -> Averager | None:
        """Return what values options like these, if their value is more than a row's mean."""
        if (valuation := self.choice.valuation) is None:
            return None
        return Averager(self.mean, self.part, valuation, self.choice.population(options))

    def block(self, rows: Chunk) -> Block:
        return self.choice.state.with_precisions(self.design.encode(rows), rows)

    def part(self, rows: Chunk) -> WeightedRows:
        """Encode the rows. The groups that they don't name stand for their population."""
        averaged = [np.full(len(rows), not named) for named in named_groups(self.design, rows)]
        return as_part(self.block(rows), np.ones(len(rows)), averaged)

    def require_determined(self, rows: Chunk) -> None:
        """Refuse rows whose mean is not estimable."""
        predictor = self.mean.predictor
        if predictor.null_space is None:
            return
        spreads = eta_errors(predictor, self.part(rows).rows)
        if (loose := np.concatenate([np.isnan(piece.squares[:, 0]) for piece in spreads])).any():
            raise InputError(
                f"The fit leaves the mean undetermined in {rows.row(loose.argmax())}, as no "
                "training rows were like it. Leave that row out, or use a Bayesian model."
            )

    def announce(self, valued: Chunk | None, more: Sequence[Notice] = ()) -> None:
        """Give notice of new groups among the options, of a classical fit, and of `more`."""
        state, notices = self.choice.state, list(more)
        if valued is not None:
            pairs = zip(self.design.groups, named_groups(self.design, valued), strict=True)
            named = {group.name for group, is_named in pairs if is_named}
            new = state.design.new_groups(state.design.new_levels(valued))
            notices += new_groups({name: levels for name, levels in new.items() if name in named})
        if state.fit.classical:
            text = (
                f"{state.name} is a classical fit, so the sampling distribution of its estimates "
                "stands in for a posterior here. Any new rows are taken to follow the model."
            )
            notices.append(Notice("data", text))
        announce(notices)


def named_groups(design: Design, rows: Chunk) -> tuple[bool, ...]:
    """Say for each grouping whether the rows have its columns."""
    return GroupRule.of(design, (), rows.columns.keys(), population=True).keeps_effects
