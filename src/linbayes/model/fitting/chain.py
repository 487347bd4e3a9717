"""Imputations that respect the response: each hole is drawn from its law times the likelihood.

This is the chain of Bartlett, Seaman, White and Carpenter (2015). A category is drawn exactly. A
row's numbers move together by elliptical slice sampling, which needs no tuning.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass, replace

import numpy as np

from linbayes.core.common.columns import Chunk
from linbayes.core.families.predictors import PredictorLaw
from linbayes.core.fits.fit import Fit, linear
from linbayes.core.inference.simulation import Simulation
from linbayes.core.linalg.arrays import Indices, Mask, Matrix, Vector, runs
from linbayes.core.summaries.blocks import one_response
from linbayes.formula import evaluate
from linbayes.formula.design import Design
from linbayes.model.holes import Fillables

_OWNER = " owner"
_BATCH, _MOST_AT_ONCE, _MOST_ROUNDS = 4000, 2**17, 30  # rows that a step may as well try


@dataclass(frozen=True)
class Likelihood:
    """Of each row's response, at one draw of a fit's parameters."""

    design: Design
    weights: str | None
    fit: Fit
    draws: list[Simulation]

    @staticmethod
    def drawn(
        design: Design,
        weights: str | None,
        fit: Fit,
        rng: np.random.Generator,
        new: Sequence[Sized] = (),
    ) -> Likelihood:
        draws = [
            Simulation.of(predictor.expecting(new), 1, rng)
            for predictor in linear(fit).predictors()
        ]
        return Likelihood(design, weights, fit, draws)

    def __call__(self, rows: Chunk) -> Vector:
        """Minus infinity where the formula is undefined."""
        design = self.design
        possible = evaluate.defined(design.partial_functions, rows, design.extents)
        numbered = replace(
            rows, columns={**rows.columns, _OWNER: np.arange(len(rows), dtype=float)}
        )
        split = design.by_outcome(numbered.filter(possible), self.weights)
        if not len(split):
            return np.where(possible, 0.0, -np.inf)
        block = design.encode(split, self.weights, labelled=True)
        with np.errstate(all="ignore"):
            logs = sum(
                own.log_likelihood(self.fit, one_response(block, at))[:, 0]
                for at, own in enumerate(self.draws)
            )
        owners = np.asarray(split.columns[_OWNER]).astype(np.intp)
        found = np.bincount(
            owners, block.weighted(np.asarray(logs)) if design.has_trials else logs, len(rows)
        )
        return np.where(possible & ~np.isnan(found), found, -np.inf)


@dataclass(frozen=True)
class Filling:
    """Some rows with their holes, and what now stands in those."""

    fillables: Fillables
    rows: Chunk
    codes: Indices
    values: Matrix
    lacks_code: Mask
    lacks_value: Mask

    @staticmethod
    def of(fillables: Fillables, rows: Chunk, filled: Chunk) -> Filling:
        codes, values = fillables.read(rows)
        return Filling(fillables, rows, *fillables.read(filled), codes < 0, np.isnan(values))

    @property
    def filled(self) -> Chunk:
        return self.fillables.written(self.rows, self.codes, self.values)

    def swept(self, law: PredictorLaw, likelihood: Likelihood, rng: np.random.Generator) -> Filling:
        """With every hole drawn again."""
        codes, values = self.codes.copy(), self.values.copy()

        def of_rows(at: Indices, codes: Indices, values: Matrix) -> Vector:
            return likelihood(self.fillables.written(self.rows.take(at), codes, values))

        for column, count in enumerate(law.n_levels):
            for rows in runs(
                np.flatnonzero(self.lacks_code[:, column]), _MOST_AT_ONCE // count + 1
            ):
                tried = codes[at := np.repeat(rows, count)]
                tried[:, column] = np.tile(np.arange(count), len(rows))
                logs = law.log_density(tried, values[at]) + of_rows(at, tried, values[at])
                codes[rows, column] = (
                    (logs + rng.gumbel(size=len(at))).reshape(-1, count).argmax(axis=1)
                )
        for rows in runs(np.flatnonzero(self.lacks_value.any(axis=1)), _MOST_AT_ONCE):
            centre, fresh = values[rows], np.zeros((len(rows), values.shape[1]))
            for each in law.conditionals(codes[rows], values[rows], self.lacks_value[rows]):
                places = each.rows[:, None], each.columns
                centre[places] = each.mean
                fresh[places] = np.einsum(
                    "nij,nj->ni", each.root, rng.standard_normal(each.mean.shape)
                )

            def tried_at(at: Indices, tried: Matrix, rows: Indices = rows) -> Vector:
                return of_rows(rows[at], codes[rows[at]], tried)

            values[rows] = _along_ellipses(tried_at, values[rows], centre, fresh, rng)
        return replace(self, codes=codes, values=values)


def _along_ellipses(
    log_likelihood: Callable[[Indices, Matrix], Vector],
    now: Matrix,
    centre: Matrix,
    fresh: Matrix,
    rng: np.random.Generator,
) -> Matrix:
    """One step for each row, under a Gaussian prior of this centre, from which `fresh` is drawn."""
    waiting, found = np.arange(len(now)), now.copy()
    heights = log_likelihood(waiting, now) - rng.exponential(size=len(now))
    angle = rng.uniform(0, math.tau, len(now))
    low, high = angle - math.tau, angle
    for _ in range(_MOST_ROUNDS):
        # The angles that would follow refusals are known ahead, so few rows try several at once.
        angles = np.empty((len(waiting), int(np.clip(_BATCH // len(waiting), 1, 10))))
        for column in angles.T:
            column[:] = angle
            low, high = np.where(angle < 0, angle, low), np.where(angle < 0, high, angle)
            angle = rng.uniform(low, high)
        at, turn = np.repeat(waiting, angles.shape[1]), angles.reshape(-1, 1)
        tried = centre[at] + (now - centre)[at] * np.cos(turn) + fresh[at] * np.sin(turn)
        accepted = (log_likelihood(at, tried) > heights[at]).reshape(angles.shape)
        done, firsts = accepted.any(axis=1), accepted.argmax(axis=1)
        found[waiting[done]] = tried.reshape(*angles.shape, -1)[done, firsts[done]]
        waiting, angle, low, high = waiting[~done], angle[~done], low[~done], high[~done]
        if not len(waiting):
            break
    return found
