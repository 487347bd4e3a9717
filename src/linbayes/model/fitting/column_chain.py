"""Imputation one column at a time, for rows in groups or series and for columns with a heap.

Each column with holes has its own regression on the other predictors and on their group means,
with an effect for every grouping and a path for every series. A trait has one value for each of
its groups. A hole is drawn from that regression times the model's likelihood.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from linbayes.core.common.columns import Chunk
from linbayes.core.families.predictors import MOST_LEVELS, dummies
from linbayes.core.linalg.arrays import Indices, Mask, Matrix, Vector, runs
from linbayes.core.methods.mixed_draws import ClassDraw, Covariates, LevelIndex, MixedDraw
from linbayes.formula import evaluate
from linbayes.formula.design import Design
from linbayes.model.fitting.belonging import Belonging
from linbayes.model.fitting.chain import MOST_AT_ONCE, Filling, slice_angles, turned_by
from linbayes.model.fitting.joint_moves import Move, Responses
from linbayes.model.fitting.likelihood import Likelihood

_FIRST_ROUNDS, _CLASS_ROUNDS = 15, 2  # of a regression's own chain: at the start, and in a sweep
_CUTS = 0.0, 0.4  # the shares of a gap's times that are held still, to cut it into shorter ones
_LOGIT_SD = 2.5  # of the prior on a standardised slope; that of a number is 1


class ColumnChain:
    """The state of the chain: what stands in the holes, and a draw of each column's regression."""

    def __init__(
        self,
        design: Design,
        start: Filling,
        belonging: Belonging,
        weight: Vector,
        rng: np.random.Generator,
    ) -> None:
        self.filling = replace(start, codes=start.codes.copy(), values=start.values.copy())
        self.belonging, self.weight, self.filled = belonging, weight, start.filled
        self.responses = Responses(belonging.clusters, weight)
        self._columns = [
            _Column(self, at, rng)
            for at, name in enumerate(start.fillables.names)
            if not start.rows.complete([name]).all()
        ]
        for column in self._columns:
            column.begin(design)

    def sweep(self, likelihood: Likelihood, rng: np.random.Generator) -> None:
        """Draw every column's regression again, and then its holes."""
        self.responses.begin(likelihood, self.filled, rng)
        for column in self._columns:
            column.sweep()


class _Column:
    """One column with holes. Its units are the rows, or the groups that it is a trait of."""

    def __init__(self, chain: ColumnChain, at: int, rng: np.random.Generator) -> None:
        filling, belonging = chain.filling, chain.belonging
        self.chain, self.rng = chain, rng
        self.shape, self.place = filling.fillables.columns[at], filling.fillables.places[at]
        groups = belonging.traits.get(self.shape.name)
        self.units = groups or LevelIndex.of_groups(np.arange(len(filling.rows)))
        firsts = np.unique(self.units.codes, return_index=True)[1]
        terms = belonging.terms_above(groups) if groups else belonging.terms
        self.terms = [term.take(firsts) for term in terms]
        self.weight = self.units.sums(chain.weight) / self.units.sizes
        self.holes = ~filling.rows.complete([self.shape.name])[firsts]
        codes, values = self.place.parts(filling.codes, filling.values)
        self.codes, self.values = codes[firsts], values[firsts]
        self.number_law = MixedDraw.first(self.terms, len(firsts))
        self.class_law: ClassDraw | None = None

    @property
    def _off_heap(self) -> Mask:
        return (self.codes != 0) | (self.shape.heap is None)

    def _covariates(self) -> Matrix:
        """A constant and, standardised, the other predictors and their means in each grouping."""
        filling = self.chain.filling
        fillables = filling.fillables
        categories = [at for at in range(len(fillables.n_levels)) if at != self.place.code]
        numbers = [at for at in range(filling.values.shape[1]) if at != self.place.value]
        levels = tuple(fillables.n_levels[at] for at in categories)
        amounts = (filling.values * fillables.off_heap(filling.codes))[:, numbers]
        others = np.hstack([dummies(filling.codes[:, categories], levels)[:, 1:], amounts])
        if len(self.units) < len(others):
            others = self.units.means(others)
        columns = [others]
        for term in (term for term in self.terms if not term.is_path):
            means = term.means(others)[term.codes]
            columns.append(means[:, np.abs(means - others).max(axis=0) > 1e-9])
        x = np.hstack(columns)
        x = x[:, x.std(axis=0) > 1e-9]
        return np.column_stack([np.ones(len(x)), (x - x.mean(axis=0)) / x.std(axis=0)])

    def _given(self, x: Matrix, counted: Mask, slope_sd: float) -> Covariates:
        """Where the units are few for the covariates, the slopes' prior narrows."""
        crowding = max(1.0, 5 * x.shape[1] / counted.sum())
        prior = np.append(0.01, np.full(x.shape[1] - 1, crowding / slope_sd**2))
        return Covariates(x, prior, self.terms, self.weight * counted)

    def _learn(self, counted: Mask, rounds: int) -> tuple[Matrix, Vector]:
        """Redraw the regressions. Give the holes' log chances, and a fresh number for each."""
        x, rng, n_levels = self._covariates(), self.rng, self.shape.n_levels
        logs, fresh = np.zeros((self.holes.sum(), 1)), self.values[self.holes]
        if self.shape.is_number:
            given = self._given(x, counted & self._off_heap, 1.0)
            for _ in range(rounds):
                self.number_law = self.number_law.redrawn(given, self.values, rng)
            fresh = self.number_law.mean(self.terms)[self.holes] + self._noise()
        if n_levels > MOST_LEVELS:
            counts = np.bincount(self.codes, self.weight * counted, n_levels)
            logs = np.broadcast_to(np.log(rng.gamma(counts + 0.5)), (len(logs), n_levels))
        elif n_levels > 1:
            given = self._given(x, counted, _LOGIT_SD)
            self.class_law = self.class_law or ClassDraw.first(given, self.codes, n_levels)
            for _ in range(rounds * _CLASS_ROUNDS):
                self.class_law = self.class_law.redrawn(given, self.codes, rng)
            logs = self.class_law.log_chances(self.terms)[self.holes]
        return logs, fresh

    def _noise(self) -> Vector:
        return math.exp(self.number_law.log_noise) * self.rng.standard_normal(self.holes.sum())

    def _tried(self, rows: Indices, codes: Indices, values: Vector) -> Chunk:
        """Give these rows of the table with other values in this column."""
        name, table = self.shape.name, self.chain.filled.take(rows)
        column = self.shape.filled(table.columns[name], np.ones(len(rows), bool), codes, values)
        return replace(table, columns={**table.columns, name: column})

    def _write(self) -> None:
        chain, name, units = self.chain, self.shape.name, self.units.codes
        codes, values = self.codes[units], self.values[units]
        if self.place.code is not None:
            chain.filling.codes[:, self.place.code] = codes
        if self.place.value is not None:
            chain.filling.values[:, self.place.value] = values
        column = self.shape.filled(chain.filled.columns[name], self.holes[units], codes, values)
        chain.filled = replace(chain.filled, columns={**chain.filled.columns, name: column})

    def begin(self, design: Design) -> None:
        """Start from the law of the units that have a value, wherever the formula allows."""
        logs, fresh = self._learn(~self.holes, _FIRST_ROUNDS)
        codes, values, units = self.codes.copy(), self.values.copy(), self.units.codes
        codes[self.holes] = (logs + self.rng.gumbel(size=logs.shape)).argmax(axis=1)
        values[self.holes] = fresh
        tried = self._tried(np.arange(len(units)), codes[units], values[units])
        undefined = ~evaluate.defined(design.partial_functions, tried, design.extents)
        allowed = self.units.sums(1.0 * undefined) == 0
        self.codes[allowed], self.values[allowed] = codes[allowed], values[allowed]
        self._write()

    def sweep(self) -> None:
        logs, fresh = self._learn(np.ones(len(self.holes), bool), 1)
        # At the heap a number has no bearing on anything, so it is drawn from its law alone.
        self.values[self.holes & ~self._off_heap] = fresh[~self._off_heap[self.holes]]
        each_hole = np.where(self.holes, self.holes.cumsum() - 1, -1)
        if self.shape.n_levels > 1:
            self._draw_codes(each_hole, logs)
        if not self.shape.is_number:
            return
        noise = np.zeros(len(self.holes))
        noise[self.holes] = self._noise()
        self._turn(each_hole, self.values - self.number_law.mean(self.terms), noise)
        for at, term in enumerate(self.terms):
            for cut in _CUTS if term.is_path else _CUTS[:1]:
                self._move_unseen_levels(at, cut)

    def _move(self, block_of_unit: Indices) -> Move:
        chain = self.chain
        return Move(chain.responses, chain.filled, block_of_unit[self.units.codes], self.rng)

    def _draw_codes(self, each_hole: Indices, log_chances: Matrix) -> None:
        move, holes, count = self._move(each_hole), np.flatnonzero(self.holes), self.shape.n_levels
        at_once = int(MOST_AT_ONCE / (count * move.sizes.mean())) + 1
        for some in runs(np.arange(len(holes)), at_once):
            blocks, codes = np.repeat(some, count), np.tile(np.arange(count), len(some))
            trials, rows = move.rows_of(blocks)
            tried = self._tried(rows, codes[trials], self.values[self.units.codes[rows]])
            logs = move.log_likelihood(blocks, trials, rows, tried).reshape(-1, count)
            logs += log_chances[some] + self.rng.gumbel(size=logs.shape)
            self.codes[holes[some]] = logs.argmax(axis=1)
        self._write()
        move.accept(self.chain.filled)

    def _turn(self, block_of_unit: Indices, deviations: Vector, fresh: Vector) -> Vector:
        """Turn each block's deviations towards fresh ones, by elliptical slice sampling.

        Both are by unit, and have the same Gaussian law. Return each block's angle.
        """
        move = self._move(block_of_unit)
        values_at = partial(turned_by, self.values - deviations, deviations, fresh)
        angles = slice_angles(
            partial(self._log_likelihood, move, values_at), len(move.sizes), self.rng, move.sizes
        )
        moved = np.flatnonzero(block_of_unit >= 0)
        self.values[moved] = values_at(moved, angles[block_of_unit[moved]])
        self._write()
        move.accept(self.chain.filled)
        return angles

    def _log_likelihood(
        self,
        move: Move,
        values_at: Callable[[Indices, Vector], Vector],
        blocks: Indices,
        angles: Vector,
    ) -> Vector:
        trials, rows = move.rows_of(blocks)
        units = self.units.codes[rows]
        tried = self._tried(rows, self.codes[units], values_at(units, angles[trials]))
        return move.log_likelihood(blocks, trials, rows, tried)

    def _move_unseen_levels(self, at: int, cut: float) -> None:
        """Move the effects of the levels in which no number was seen, and their holes with them.

        Such an effect and its holes would otherwise hold each other in place. A gap in a series
        moves as one block, between the times on either side of it.
        """
        term, law = self.terms[at], self.number_law
        seen = term.sums(1.0 * (~self.holes & self._off_heap))
        free = (seen == 0) & (term.sums(1.0 * self.holes) > 0)
        if cut and not (free & term.linked & np.roll(free, 1)).any():
            return
        if not (free := free & (self.rng.random(len(term)) >= cut)).any():
            return
        starts = free & ~(term.linked & np.roll(free, 1))
        block = np.where(free, starts.cumsum() - 1, -1)
        prior, effects = term.precision(*law.scales[at]), law.effects[at]
        given_rest = prior.among(free)
        centre = given_rest.solve(np.where(free, -prior.times(effects * ~free), effects))
        deviations, fresh = effects - centre, given_rest.noise(self.rng) * free
        block_of_unit = np.where(self.holes, block[term.codes], -1)
        angles = self._turn(block_of_unit, deviations[term.codes], fresh[term.codes])
        moved = turned_by(centre, deviations, fresh, np.arange(len(term)), angles[block])
        self.number_law = replace(law, effects=(*law.effects[:at], moved, *law.effects[at + 1 :]))
