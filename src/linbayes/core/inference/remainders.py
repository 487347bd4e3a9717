"""The sample of many rows from which an average takes its remainder.

An average's value and gradient come from every row. Its remainder, the small part that is not
linear in the coefficients, costs hundreds of draws for each row, and a sample is enough for it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from linbayes.common.arrays import Array, Matrix, Vector, capped_exp, or_one
from linbayes.core.inference.averages import MeanResponse, Totals, WeightedRows
from linbayes.core.inference.systematic import LEAST_SAMPLE, sample_weights

_TRIALS = 16  # the draws that measure how much each row's predictors move
_ERROR = 0.03  # in sds of the average, for a random sample; a systematic one does better


@dataclass(frozen=True)
class Bending:
    """How much some rows could add to the remainders of the averages under each setting."""

    sizes: Vector  # by row, for a weight of 1
    keys: Vector  # by row: close for rows that are alike
    by_setting: Vector  # Σ weight × size
    moves: Matrix  # of each sum's linear part: (settings, predictors × trial draws)

    @staticmethod
    def of(
        mean: MeanResponse, settings: Iterable[Sequence[WeightedRows]], weight: Vector
    ) -> Bending:
        """Measure rows that have one version under each setting, or two for a slope."""
        assert mean.draws is not None
        predictor, draws = mean.predictor, mean.draws[:, :_TRIALS]
        sizes, keys, moves = [], np.zeros(len(weight)), []
        for versions in settings:
            rows = versions[0].rows
            # A slope's step depends on the other rows, and drops out of the mean of its two sides.
            etas = np.array([predictor.eta(part.rows) for part in versions])
            eta = etas.mean(axis=0)
            rates = np.ones(len(rows))  # of the row's term in its predictors, roughly
            if len(versions) > 1:
                rates = np.abs(etas[0] - etas[1]).max(axis=0) * np.abs(versions[0].weight) / weight
            if mean.grows_exponentially:
                rates = rates * capped_exp(eta[0])
            squares, move = np.empty(len(rows)), np.zeros((len(eta), _TRIALS))
            for span in rows.spans(width=_TRIALS):
                sides = [predictor.times(part.rows.piece(span), draws) for part in versions]
                moved: Array = sides[0] if len(sides) == 1 else (sides[0] + sides[1]) / 2
                squares[span] = np.einsum("prd,prd->r", moved, moved) / move.size
                move += (weight * rates)[span] @ moved
            sizes.append(rates * squares / 2)
            moves.append(move.ravel())
            keys += eta[0] + 1e-3 * eta[1:].sum(axis=0) + 1e3 * rows.stratum + 1e-6 * squares
            # This only tells apart rows that tie in all else.
            others = sum(z.sum(axis=1) for z in versions[0].population) + predictor.precision(rows)
            keys += 1e-9 * np.arctan(others)
        return Bending(np.sum(sizes, axis=0), keys, np.array(sizes) @ weight, np.array(moves))

    @staticmethod
    def joined(parts: Sequence[Bending]) -> Bending:
        return Bending(
            np.concatenate([part.sizes for part in parts]),
            np.concatenate([part.keys for part in parts]),
            np.sum([part.by_setting for part in parts], axis=0),
            np.sum([part.moves for part in parts], axis=0),
        )

    def factors(self, weight: Vector) -> Vector:
        """Return what multiplies each row's weight in the sample, which may hold them all."""
        sds = np.sqrt((self.moves**2).mean(axis=1))
        n = max((self.by_setting / or_one(sds)).max() ** 2 / _ERROR**2, LEAST_SAMPLE)
        if not (2 * n < len(weight) and self.by_setting.all()):
            return np.ones(len(weight))
        return sample_weights(self.sizes, weight, np.argsort(self.keys), n) / weight


def summed_by_sample(mean: MeanResponse, parts: Sequence[WeightedRows], factors: Vector) -> Totals:
    """Return `mean.summed(parts)`, with the remainder of the rows' weights times `factors`."""
    assert mean.draws is not None
    if (factors == 1).all():
        return mean.summed(parts)
    linear = mean.with_draws(np.zeros(1, np.intp)).summed(parts)
    remainder = np.zeros((len(linear.value), mean.draws.shape[1]))
    if len(chosen := np.flatnonzero(factors)):
        sample = [replace(part, weight=part.weight * factors).take(chosen) for part in parts]
        remainder = mean.summed(sample).remainder
    return replace(linear, remainder=remainder)
