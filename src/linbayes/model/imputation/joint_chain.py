"""Imputations that respect the response, drawn from the covariate model times the likelihood.

This is the chain of Bartlett, Seaman, White and Carpenter (2015). A category is drawn exactly. A
row's numbers move together by elliptical slice sampling, which needs no tuning.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from linbayes.common.arrays import Array, Indices, Mask, Matrix, Vector, runs
from linbayes.common.columns import Chunk
from linbayes.core.families.covariate_model import CovariateModel
from linbayes.core.methods.covariate_model import learn_covariate_model
from linbayes.formula.fillable import Fillables
from linbayes.model.imputation.likelihood import DrawnLikelihood

MOST_AT_ONCE = 2**17
"""The most rows that are tried in one step."""

_BATCH = 4000  # rows that a step of slice sampling may as well try
_MOST_ROUNDS = 30  # of shrinking a slice, after which the point stays where it was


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
        """Pair some rows that have holes with a `filled` version of them."""
        codes, values = fillables.read(rows)
        filled_codes, filled_values = fillables.read(filled)
        filled_values[~fillables.off_heap(filled_codes)] = 0.0
        return Filling(fillables, rows, filled_codes, filled_values, codes < 0, np.isnan(values))

    @property
    def filled(self) -> Chunk:
        return self.fillables.written(self.rows, self.codes, self.values)

    def covariate_model(
        self,
        weight: Vector,
        rng: np.random.Generator | None = None,
        earlier: CovariateModel | None = None,
    ) -> CovariateModel:
        """Learn the predictors' joint distribution: a draw of it, or without `rng` an estimate.

        The categories before the first with a hole keep the logits of an `earlier` model.
        """
        n_settled = int(np.append(self.lacks_code.any(axis=0), True).argmax())
        settled = earlier.logits[:n_settled] if earlier else ()
        values = np.where(self.fillables.off_heap(self.codes), self.values, np.nan)
        return learn_covariate_model(
            self.codes, self.fillables.n_levels, values, weight, rng, settled
        )

    def swept(
        self, covariate_model: CovariateModel, likelihood: DrawnLikelihood, rng: np.random.Generator
    ) -> Filling:
        """Draw every hole again: each category in turn, and then each row's numbers together."""
        codes, values = self.codes.copy(), self.values.copy()

        def log_likelihood(at: Indices, codes: Indices, values: Matrix) -> Vector:
            return likelihood(self.fillables.written(self.rows.take(at), codes, values))

        for column, count in enumerate(covariate_model.n_levels):
            for rows in runs(np.flatnonzero(self.lacks_code[:, column]), MOST_AT_ONCE // count + 1):
                at = np.repeat(rows, count)
                tried = codes[at]
                tried[:, column] = np.tile(np.arange(count), len(rows))
                log_prior = covariate_model.log_density(tried, values[at])
                logs = log_prior + log_likelihood(at, tried, values[at])
                # With Gumbel noise, the largest is a draw in proportion to the chances.
                noisy = logs + rng.gumbel(size=len(at))
                codes[rows, column] = noisy.reshape(-1, count).argmax(axis=1)
        for rows in runs(np.flatnonzero(self.lacks_value.any(axis=1)), MOST_AT_ONCE):
            centre = values[rows]
            fresh = np.zeros((len(rows), values.shape[1]))
            for conditional in covariate_model.conditionals(
                codes[rows], values[rows], self.lacks_value[rows]
            ):
                places = conditional.rows[:, None], conditional.columns
                centre[places] = conditional.mean
                z = rng.standard_normal(conditional.mean.shape)
                fresh[places] = np.einsum("nij,nj->ni", conditional.root, z)
            turned = partial(turned_by, centre, values[rows] - centre, fresh)

            def at_angles(
                at: Indices, angles: Vector, rows: Indices = rows, turned: Turned = turned
            ) -> Vector:
                return log_likelihood(rows[at], codes[rows[at]], turned(at, angles))

            values[rows] = turned(np.arange(len(rows)), slice_angles(at_angles, len(rows), rng))
        return replace(self, codes=codes, values=values)


class JointChain:
    """The state of the chain for independent rows, whose predictors have one joint distribution."""

    def __init__(self, start: Filling, weight: Vector) -> None:
        self.filling = start
        self.weight = weight
        self.filled = start.filled
        self.covariate_model: CovariateModel | None = None

    def sweep(self, likelihood: DrawnLikelihood, rng: np.random.Generator) -> None:
        """Draw the covariate model again, and then every hole."""
        self.covariate_model = self.filling.covariate_model(self.weight, rng, self.covariate_model)
        self.filling = self.filling.swept(self.covariate_model, likelihood, rng)
        self.filled = self.filling.filled


Turned = Callable[[Indices, Vector], Matrix]


def turned_by(centre: Array, deviations: Array, fresh: Array, at: Indices, angles: Vector) -> Array:
    """Return centre + deviations cos(angle) + fresh sin(angle), for the ellipses `at`.

    The ellipses are along the first axis.
    """
    return centre[at] + (deviations[at].T * np.cos(angles) + fresh[at].T * np.sin(angles)).T


def slice_angles(
    log_likelihood: Callable[[Indices, Vector], Vector],
    count: int,
    rng: np.random.Generator,
    sizes: Indices | None = None,
    most_tries: int = 10,
) -> Vector:
    """Take a step of elliptical slice sampling on each of `count` ellipses, from an angle of 0.

    `log_likelihood` takes some of them and an angle for each. `sizes` counts the rows of each.
    """

    def at_angles(ellipses: Indices, angles: Matrix) -> Matrix:
        logs = log_likelihood(np.repeat(ellipses, angles.shape[1]), angles.ravel())
        return logs.reshape(angles.shape)

    waiting = np.arange(count)
    chosen = np.zeros(count)
    drops = rng.exponential(size=count)
    angle = rng.uniform(0, math.tau, count)
    low, high = angle - math.tau, angle
    heights: Vector | None = None
    for _ in range(_MOST_ROUNDS):
        # The angles that would follow refusals are known ahead, so few rows try several at once.
        n_rows = len(waiting) if sizes is None else int(sizes[waiting].sum())
        n_tries = min(max(_BATCH // n_rows, 1), most_tries)
        angles = np.empty((len(waiting), n_tries))
        for column, uniforms in zip(angles.T, rng.random((n_tries, len(waiting))), strict=True):
            column[:] = angle
            is_below = angle < 0
            low, high = np.where(is_below, angle, low), np.where(is_below, high, angle)
            angle = low + (high - low) * uniforms
        if heights is not None:
            logs = at_angles(waiting, angles)
        elif n_tries > 1:  # a call costs more than its rows do, so the starts share this one
            logs = at_angles(waiting, np.column_stack([chosen, angles]))
            heights = logs[:, 0] - drops
            logs = logs[:, 1:]
        else:
            heights = log_likelihood(waiting, chosen) - drops
            logs = at_angles(waiting, angles)
        accepted = logs > heights[waiting, None]
        done, firsts = accepted.any(axis=1), accepted.argmax(axis=1)
        chosen[waiting[done]] = angles[done, firsts[done]]
        waiting, angle, low, high = waiting[~done], angle[~done], low[~done], high[~done]
        if not len(waiting):
            break
    return chosen
