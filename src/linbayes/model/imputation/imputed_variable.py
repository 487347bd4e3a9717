"""One column with holes: its regression on the other predictors, and the draws of its holes."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from linbayes.common.arrays import Array, Indices, Mask, Matrix, Vector, runs
from linbayes.common.columns import Chunk
from linbayes.core.families.covariate_model import MOST_LEVELS, dummies
from linbayes.core.methods.joint_effects import (
    CovariateRegression,
    ResponseRegression,
    draw_with_effects,
)
from linbayes.core.methods.level_index import LevelIndex
from linbayes.core.methods.mixed_draws import ClassDraw, Covariates, MixedDraw
from linbayes.formula import evaluate
from linbayes.formula.design import Design
from linbayes.model.imputation.belonging import Belonging
from linbayes.model.imputation.gaussian_response import GaussianLikelihood
from linbayes.model.imputation.joint_chain import MOST_AT_ONCE, Filling, slice_angles, turned_by
from linbayes.model.imputation.joint_moves import Move, Responses
from linbayes.model.imputation.lent_effects import LentEffects
from linbayes.model.imputation.matching import donors, is_main_effect
from linbayes.model.imputation.shape_draws import Shaping

_FIRST_ROUNDS, _CLASS_ROUNDS = 15, 2  # of a regression's own chain: at the start, and in a sweep
_CUTS = 0.0, 0.4  # the shares of a gap's times that are held still, to cut it into shorter ones
_LOGIT_SD = 2.5  # of the prior on a standardised slope; that of a number is 1


def shaping_of(
    filling: Filling, belonging: Belonging, at: int, rows: Indices | slice = slice(None)
) -> Shaping | None:
    """Return what is unknown of a number's shape, judged from these rows. A category has none."""
    shape = filling.fillables.columns[at]
    if not shape.is_number:
        return None
    x = np.asarray(filling.rows.columns[shape.name])[rows]
    return Shaping(shape, x[~np.isnan(shape.standardised(x))], is_independent=not belonging.terms)


def _in_sds(x: Array) -> Array:
    """Standardise each column to a mean of 0 and an sd of 1."""
    return (x - x.mean(axis=0)) / x.std(axis=0)


@dataclass
class CompletedTable:
    """What the columns of one chain share. Each of them writes its own holes here."""

    filling: Filling
    filled: Chunk
    belonging: Belonging
    weight: Vector
    responses: Responses = field(init=False)  # the model's view of the rows in this sweep


class ImputedVariable:
    """One column with holes. Its units are the rows, or the groups that it is a trait of."""

    def __init__(self, table: CompletedTable, at: int, rng: np.random.Generator) -> None:
        """Start the column that has the place `at` among the table's fillable ones."""
        filling, belonging = table.filling, table.belonging
        self.table = table
        self.rng = rng
        self.at = at
        self.place = filling.fillables.places[at]
        self.shape = filling.fillables.columns[at]
        groups = belonging.traits.get(self.shape.name)
        self.units = groups or LevelIndex.of_groups(np.arange(len(filling.rows)))
        firsts = np.unique(self.units.codes, return_index=True)[1]
        terms = belonging.terms_above(groups) if groups else belonging.terms
        self.firsts = firsts  # the first row of each unit
        self.row_terms = terms
        self.terms = [term.take(firsts) for term in terms]
        self.weight = self.units.sums(table.weight) / self.units.sizes
        self.holes = ~filling.rows.complete([self.shape.name])[firsts]
        codes, values = self.place.parts(filling.codes, filling.values)
        self.codes, self.values = codes[firsts], values[firsts]
        self.shaping = shaping_of(filling, belonging, at, firsts)
        if self.shaping is not None:
            self.shape = self.shaping.start
            self.seen = np.asarray(filling.rows.columns[self.shape.name])[firsts]
            filled = np.asarray(table.filled.columns[self.shape.name])[firsts]
            self.values = np.where(self._off_heap, self.shape.scaled(filled), 0.0)
        self.number_regression = MixedDraw.first(self.terms, len(firsts))
        self.class_regression: ClassDraw | None = None
        self._x: Matrix | None = None
        self.is_matched = False  # its holes take the values of like rows, and ignore the model

    @property
    def _off_heap(self) -> Mask:
        """Which units are not at the heap, the one value (often zero) that many of them share."""
        return (self.codes != 0) | (self.shape.heap is None)

    def _unscaled_others(self) -> list[Vector]:
        """Return, standardised on their own scales, the other numbers that are kept on curved ones.

        A number on its own scale may follow the others on theirs, as well as by their logs.
        """
        if not self.is_matched and (not self.shape.is_number or self.shape.side):
            return []
        shapes = self.table.filling.fillables.columns
        curved = (shape.name for shape in shapes if shape.side or shape.width)
        columns = self.table.filled.columns
        return [_in_sds(np.asarray(columns[name])) for name in curved if name != self.shape.name]

    def _covariates(self, *further: Matrix) -> Matrix:
        """Return a constant and, standardised, the other predictors and their group means."""
        filling = self.table.filling
        fillables = filling.fillables
        categories = [at for at in range(len(fillables.n_levels)) if at != self.place.code]
        numbers = [at for at in range(filling.values.shape[1]) if at != self.place.value]
        levels = tuple(fillables.n_levels[at] for at in categories)
        amounts = (filling.values * fillables.off_heap(filling.codes))[:, numbers]
        indicators = dummies(filling.codes[:, categories], levels)[:, 1:]
        others = np.column_stack([indicators, amounts, *self._unscaled_others(), *further])
        if len(self.units) < len(others):
            others = self.units.means(others)
        columns = [others]
        for term in (term for term in self.terms if not term.is_series):
            means = term.means(others)[term.codes]
            columns.append(means[:, np.abs(means - others).max(axis=0) > 1e-9])
        x = np.hstack(columns)
        return np.column_stack([np.ones(len(x)), _in_sds(x[:, x.std(axis=0) > 1e-9])])

    def _given(self, x: Matrix, counted: Mask, slope_sd: float) -> Covariates:
        """Return the covariates with their prior, which narrows if the units are few for them."""
        crowding = max(1.0, 5 * x.shape[1] / counted.sum())
        prior = np.append(0.01, np.full(x.shape[1] - 1, crowding / slope_sd**2))
        return Covariates(x, prior, self.terms, self.weight * counted)

    def _reshape(self) -> None:
        """Draw how skewed the number is, and where its whole values lie on that scale."""
        if (shaping := self.shaping) is None or not (shaping.is_curved or shaping.is_rounded):
            return
        shape, off_heap = self.shape, self._off_heap
        drawn = shape.numbers(self.values) if shaping.is_rounded else shape.unscaled(self.values)
        x = np.where(self.holes, drawn, self.seen)[off_heap]
        means = self.number_regression.mean(self.terms)[off_heap]
        sd = math.exp(self.number_regression.log_noise)
        self.shape, self.values[off_heap] = shaping.redrawn(
            shape, x, means, sd, self.weight[off_heap], self.rng
        )

    def _learn(self, x: Matrix, counted: Mask, rounds: int) -> tuple[Matrix, Vector]:
        """Redraw the regressions on the `counted` units, in so many rounds.

        Return each hole's log chance of each level, and a fresh draw of its number.
        """
        rng, n_levels = self.rng, self.shape.n_levels
        logs = np.zeros((self.holes.sum(), 1))
        fresh = self.values[self.holes]
        if self.shape.is_number:
            given = self._given(x, counted & self._off_heap, 1.0)
            for _ in range(rounds):
                self.number_regression = self.number_regression.redrawn(given, self.values, rng)
            fresh = self.number_regression.mean(self.terms)[self.holes] + self._noise()
        if n_levels > MOST_LEVELS:
            counts = np.bincount(self.codes, self.weight * counted, n_levels)
            logs = np.broadcast_to(np.log(rng.gamma(counts + 0.5)), (len(logs), n_levels))
        elif n_levels > 1:
            given = self._given(x, counted, _LOGIT_SD)
            if self.class_regression is None:
                self.class_regression = ClassDraw.first(given, self.codes, n_levels)
            for _ in range(rounds * _CLASS_ROUNDS):
                self.class_regression = self.class_regression.redrawn(given, self.codes, rng)
            logs = self.class_regression.log_probabilities(self.terms)[self.holes]
        return logs, fresh

    def _noise(self) -> Vector:
        """Draw a residual of the column's regression for each hole."""
        sd = math.exp(self.number_regression.log_noise)
        return sd * self.rng.standard_normal(self.holes.sum())

    def _tried(self, rows: Indices, codes: Indices, values: Vector) -> Chunk:
        """Return these rows of the table with other values in this column."""
        name = self.shape.name
        taken = self.table.filled.take(rows)
        column = self.shape.filled(taken.columns[name], np.ones(len(rows), bool), codes, values)
        return replace(taken, columns={**taken.columns, name: column})

    def _write(self) -> None:
        """Put the holes' values in the table, and in what the other columns are regressed on."""
        table, filling = self.table, self.table.filling
        name, units = self.shape.name, self.units.codes
        codes, holes = self.codes[units], self.holes[units]
        column = self.shape.filled(table.filled.columns[name], holes, codes, self.values[units])
        table.filled = replace(table.filled, columns={**table.filled.columns, name: column})
        if self.place.code is not None:
            filling.codes[:, self.place.code] = codes
        if self.place.value is not None:
            values = filling.fillables.columns[self.at].standardised(np.asarray(column)[holes])
            filling.values[holes, self.place.value] = np.nan_to_num(values)

    def begin(self, design: Design, response: Matrix) -> None:
        """Start from a regression on the response too, in the units that have a value.

        That is close to where the chain is bound. A unit stays as it was if the formula would be
        undefined in it.
        """
        logs, fresh = self._learn(self._covariates(response), ~self.holes, _FIRST_ROUNDS)
        codes, values = self.codes.copy(), self.values.copy()
        units = self.units.codes
        codes[self.holes] = (logs + self.rng.gumbel(size=logs.shape)).argmax(axis=1)
        values[self.holes] = fresh
        tried = self._tried(np.arange(len(units)), codes[units], values[units])
        undefined = ~evaluate.defined(design.partial_functions, tried, design.extents)
        allowed = self.units.sums(undefined) == 0
        allowed &= self.holes
        self.codes[allowed], self.values[allowed] = codes[allowed], values[allowed]
        self._write()
        self._learn(self._covariates(), np.ones(len(self.holes), bool), _FIRST_ROUNDS // 3)

    def can_be_matched(self, design: Design) -> bool:
        """Say whether matching would guard it. A Gaussian column's draws keep its slope anyway."""
        shape = self.shape
        is_gaussian = shape.is_number and not (shape.side or shape.width) and shape.heap is None
        has_series = any(term.is_series for term in self.terms)
        return not (is_gaussian or has_series) and is_main_effect(design, shape.name)

    def _responses_beside_other_terms(self, design: Design) -> Matrix:
        """Return each response, and what is left of it once the model's other terms are taken out.

        Those terms may be offsets, products or curves, which the other columns alone don't give.
        """
        responses, filled = self.table.responses, self.table.filled
        name, n_rows = self.shape.name, len(filled)
        constant = filled.columns[name][np.zeros(n_rows, np.intp)]
        encoded = responses.likelihood.encoded(
            replace(filled, columns={**filled.columns, name: constant})
        )
        y = design.response(filled).reshape(n_rows, -1)
        of_others = [encoded.eta(which) + shifts for which, shifts in enumerate(responses.shifts)]
        return np.hstack([y, y - np.column_stack(of_others)])

    def match(self, design: Design) -> None:
        """Fill the holes from a regression on the response too, in the units that have a value.

        A category is drawn from that regression. A number is taken from a unit of like mean.
        """
        x = self._covariates(self._responses_beside_other_terms(design))
        has_value, rng = ~self.holes, self.rng
        if not self.shape.is_number:
            logs, _ = self._learn(x, has_value, 1)
            self.codes[self.holes] = (logs + rng.gumbel(size=logs.shape)).argmax(axis=1)
            self._write()
            return
        name = self.shape.name
        values = np.asarray(self.table.filled.columns[name])[self.firsts]
        is_logged = any(node.is_log and name in node.columns() for node in design.factors)
        if is_logged:
            values = np.log(values)
        # The means of the holes and of the donors are of different draws, which allows for the
        # regression's own error.
        given = self._given(x, has_value, 1.0)
        means = [self._drawn_means(given, _in_sds(values)) for _ in range(2)]
        chosen = np.flatnonzero(has_value)[donors(means[0][self.holes], means[1][has_value], rng)]
        self.codes[self.holes], self.values[self.holes] = self.codes[chosen], self.values[chosen]
        # In a long tail even the nearest donors are far off, so each lends only its residual
        # (Schenker and Taylor, 1996), wherever that gives a value that the column could have.
        moved = values[chosen] + (means[0][self.holes] - means[1][chosen]) * values.std()
        moved = np.exp(moved) if is_logged else moved
        is_possible = self._off_heap[self.holes] & self._could_be(moved)
        self.values[np.flatnonzero(self.holes)[is_possible]] = self.shape.scaled(moved[is_possible])
        self._write()

    def _drawn_means(self, given: Covariates, values: Vector) -> Vector:
        """Redraw the regression of these values, and return each unit's mean under that draw.

        A mean strays by at most one noise sd from its estimate. At a level that only holes have,
        the prior alone would otherwise send it far off.
        """
        regression = self.number_regression = self.number_regression.redrawn(
            given, values, self.rng
        )
        assert regression.posterior is not None
        errors = regression.fixed - given.x @ regression.posterior.mean
        noise = math.exp(regression.log_noise)
        return regression.mean(self.terms) - errors + errors.clip(-noise, noise)

    def _could_be(self, values: Vector) -> Mask:
        """Mark the numbers that lie among those that were seen, or beyond them in the long tail."""
        shape, seen = self.shape, self.seen[~self.holes & self._off_heap]
        low = shape.low if shape.side < 0 else seen.min()
        high = shape.high if shape.side > 0 else seen.max()
        return (values >= low) & (values <= high)

    def sweep(self, *, others_move: bool) -> None:
        """Draw the column's regression and its holes.

        A skewed or heaped column is drawn twice, as the chain is slow to explore its tails.
        """
        if others_move or self._x is None:
            self._x = self._covariates()
        x = self._x
        is_curved = self.shape.side or (self.shaping is not None and self.shaping.is_curved)
        for _ in range(2 if is_curved or self.shape.heap is not None else 1):
            self._reshape()
            self._draw_holes(*self._learn(x, np.ones(len(self.holes), bool), 1))

    def _draw_holes(self, logs: Matrix, fresh: Vector) -> None:
        """Draw the holes given the response, from the log chances and fresh numbers of `_learn`."""
        # At the heap a number has no bearing on anything, so its regression alone gives it.
        self.values[self.holes & ~self._off_heap] = fresh[~self._off_heap[self.holes]]
        hole_of_unit = np.where(self.holes, self.holes.cumsum() - 1, -1)
        if self.shape.n_levels > 1:
            self._draw_codes(hole_of_unit, logs)
        if not self.shape.is_number:
            return
        drawn_exactly = self._exact_terms()
        for effects in drawn_exactly:
            self._draw_with_effects(effects)
        if not drawn_exactly or len(drawn_exactly) < len(self.table.responses.effects[0]):
            self._turn_each_hole()
        for at, term in enumerate(self.row_terms):
            if not any(effects.index is term for effects in drawn_exactly):
                for cut in _CUTS if term.is_series else _CUTS[:1]:
                    self._move_unseen_levels(at, cut)

    def _exact_terms(self) -> list[LentEffects]:
        """Return the model's terms whose effects are jointly Gaussian with the holes.

        The response must be Gaussian and linear in the column's standardised values, and each
        unit must lie within one level.
        """
        responses, shape = self.table.responses, self.shape
        is_straight = not (shape.side or shape.width or shape.whole) and shape.heap is None
        likelihood = responses.likelihood
        if not (is_straight and isinstance(likelihood, GaussianLikelihood)):
            return []
        if not likelihood.is_linear_in(shape.name):
            return []
        return [term for term in responses.effects[0] if self.units.is_constant(term.index.codes)]

    def _draw_with_effects(self, effects: LentEffects) -> None:
        """Draw all the holes at once, with one term's effects on this column and the response."""
        responses, filled = self.table.responses, self.table.filled
        regression = self.number_regression
        likelihood, term, name = responses.likelihood, effects.index, self.shape.name
        assert isinstance(likelihood, GaussianLikelihood)
        # Unlike the table's own values, these are not reflected at a bound.
        straight = self.shape.unscaled(self.values)[self.units.codes]
        here, raised = (
            likelihood.encoded(replace(filled, columns={**filled.columns, name: values}))
            for values in (straight, straight + self.shape.sd)
        )
        assert here.block is not None
        other_effects = responses.shifts[0] - effects.values[term.codes]
        response = ResponseRegression(
            residuals=here.block.y[:, 0] - here.eta(0) - other_effects,
            slopes=raised.eta(0) - here.eta(0),
            precisions=likelihood.precisions(here.block),
            effects_precision=effects.precision,
        )
        levels = term.take(self.firsts)
        mean = regression.mean(self.terms)
        precision = None
        place = next((at for at, other in enumerate(self.row_terms) if other is term), None)
        if place is not None:
            mean = mean - regression.effects[place][levels.codes]
            precision = term.precision(*regression.hyperparameters[place])
        column = CovariateRegression(
            self.values - mean, self.holes, math.exp(regression.log_noise), precision
        )
        draw = draw_with_effects(column, response, self.units, levels, self.rng)
        self.values[self.holes] = (mean + draw.deviations)[self.holes]
        self._write()
        if place is not None:
            self._set_effects(place, draw.predictor_effects)
        effects.gradient = effects.precision.times(draw.response_effects)
        responses.shifts[0] = other_effects + draw.response_effects[term.codes]

    def _set_effects(self, term: int, values: Vector) -> None:
        effects = list(self.number_regression.effects)
        effects[term] = values
        self.number_regression = replace(self.number_regression, effects=tuple(effects))

    def _turn_each_hole(self) -> None:
        """Move each missing number on its own. Those at a heap have just been drawn afresh."""
        moving = self.holes & self._off_heap
        if not moving.any():
            return
        noise = np.zeros(len(self.holes))
        noise[self.holes] = self._noise()
        deviations = self.values - self.number_regression.mean(self.terms)
        self._turn(np.where(moving, moving.cumsum() - 1, -1), deviations, noise)

    def _move(self, block_of_unit: Indices) -> Move:
        """Return a move of the rows in blocks, given each unit's block, or -1 if it stays."""
        table = self.table
        return Move(table.responses, table.filled, block_of_unit[self.units.codes], self.rng)

    def _draw_codes(self, hole_of_unit: Indices, log_chances: Matrix) -> None:
        """Draw each hole's level exactly, from its chance times the response's likelihood.

        Adding Gumbel noise to the logs and taking the largest is such a draw.
        """
        move = self._move(hole_of_unit)
        holes = np.flatnonzero(self.holes)
        count = self.shape.n_levels
        at_once = int(MOST_AT_ONCE / (count * move.sizes.mean())) + 1
        for some in runs(np.arange(len(holes)), at_once):
            blocks, codes = np.repeat(some, count), np.tile(np.arange(count), len(some))
            trials, rows = move.rows_of(blocks)
            tried = self._tried(rows, codes[trials], self.values[self.units.codes[rows]])
            logs = move.log_likelihood(trials, rows, tried).reshape(-1, count)
            logs += log_chances[some] + self.rng.gumbel(size=logs.shape)
            self.codes[holes[some]] = logs.argmax(axis=1)
        self._write()
        move.accept(self.table.filled)

    def _turn(self, block_of_unit: Indices, deviations: Vector, fresh: Vector) -> Vector:
        """Turn each block's deviations towards fresh ones, by elliptical slice sampling.

        Both are by unit, and have the same Gaussian distribution. Return each block's angle.
        """
        move = self._move(block_of_unit)
        values_at = partial(turned_by, self.values - deviations, deviations, fresh)
        angles = slice_angles(
            partial(self._log_likelihood, move, values_at), len(move.sizes), self.rng, move.sizes
        )
        moved = np.flatnonzero(block_of_unit >= 0)
        self.values[moved] = values_at(moved, angles[block_of_unit[moved]])
        self._write()
        move.accept(self.table.filled)
        return angles

    def _log_likelihood(
        self,
        move: Move,
        values_at: Callable[[Indices, Vector], Vector],
        blocks: Indices,
        angles: Vector,
    ) -> Vector:
        """Return the response's log likelihood for each of these blocks, turned by its angle."""
        trials, rows = move.rows_of(blocks)
        units = self.units.codes[rows]
        tried = self._tried(rows, self.codes[units], values_at(units, angles[trials]))
        return move.log_likelihood(trials, rows, tried)

    def _move_unseen_levels(self, at: int, cut: float) -> None:
        """Move the effects of the levels in which no number was seen, and their holes with them.

        Such an effect and its holes would otherwise hold each other in place. A gap in a series
        moves as one block, between the times on either side of it.
        """
        term, regression = self.terms[at], self.number_regression
        seen = term.sums(~self.holes & self._off_heap)
        free = (seen == 0) & (term.sums(self.holes) > 0)
        if cut and not (free & term.linked & np.roll(free, 1)).any():
            return
        free = free & (self.rng.random(len(term)) >= cut)
        if not free.any():
            return
        starts = free & ~(term.linked & np.roll(free, 1))
        block = np.where(free, starts.cumsum() - 1, -1)
        prior = term.precision(*regression.hyperparameters[at])
        effects = regression.effects[at]
        given_rest = prior.among(free)
        centre = given_rest.solve(np.where(free, -prior.times(effects * ~free), effects))
        deviations = effects - centre
        fresh = given_rest.noise(self.rng) * free
        block_of_unit = np.where(self.holes, block[term.codes], -1)
        angles = self._turn(block_of_unit, deviations[term.codes], fresh[term.codes])
        moved = turned_by(centre, deviations, fresh, np.arange(len(term)), angles[block])
        self._set_effects(at, moved)
