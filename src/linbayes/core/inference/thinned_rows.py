"""The log likelihood of many rows at thousands of draws, from a sample of the rows.

Near the mode, the log likelihood is a quadratic and a small remainder. The quadratic is summed over
every row, once. Only the remainder is taken from a sample, in which a row's chance follows the size
of its own remainder, so that the rows which bend the posterior are all kept. This is the difference
estimator of survey sampling.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from linbayes.common.arrays import Indices, Matrix, Vector
from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.families.family import Family
from linbayes.core.families.univariate import OnePredictor
from linbayes.core.latent.designs import Designs
from linbayes.core.latent.newton import expansion
from linbayes.core.latent.rows import LatentRows
from linbayes.core.summaries.blocks import Block

N_TRIALS = 4  # the moves, each a draw of the posterior less its centre, that measure an error
_FEW_ROWS = 4000  # up to which all are kept
_LEAST_SAMPLE = 500
_ERROR = 0.02  # the sd of the error in a log likelihood, which sets the size of the sample
_MOST_ERROR = 0.08  # at a trial move, past which the sample is not used


@dataclass(frozen=True)
class ThinnedRows:
    """Some rows and, if it would save work, a weighted sample of them."""

    whole: LatentRows
    sample: LatentRows | None

    @staticmethod
    def of(
        rows: LatentRows, family: Family, centre: Coefficients, moves: Coefficients
    ) -> ThinnedRows:
        """Choose the sample, given the posterior's centre and some trial moves from it."""
        multiples = (moves.scaled(np.full(moves.n_nodes, k)) for k in (-1.0, -0.5, 0.5, 1.0))
        points = Coefficients.joined([centre, *(centre + move for move in multiples)])
        (by_tile,) = rows.total(points.n_nodes, partial(_remainders, family, points))
        sizes, keys, weights = np.hstack(by_tile)
        if len(sizes) <= _FEW_ROWS or not 0 < weights @ sizes < np.inf:
            return ThinnedRows(rows, None)
        weights = _sample_weights(sizes, keys, weights)
        if len(chosen := np.flatnonzero(weights)) > len(weights) / 2:
            return ThinnedRows(rows, None)
        sample = rows.source.numbered().map(partial(_chosen_rows, chosen, weights[chosen]))
        sampled = replace(rows, source=sample.kept())
        return ThinnedRows(rows, sampled if rows.arranged else sampled.kept())

    def log_likelihood(
        self, family: Family, centre: Coefficients, moves: Coefficients
    ) -> Callable[[Coefficients], Vector]:
        """Return the log likelihood as a function of the coefficients, for use near this centre.

        It takes every row, unless the sample agrees with them at these trial moves.
        """
        exact = partial(self.whole.log_likelihoods, family)
        if (sample := self.sample) is None:
            return exact
        of_all, of_sample = (_quadratic(rows, family, centre) for rows in (self.whole, sample))
        trials = Coefficients.joined([centre, centre + moves])

        def but_for_a_constant(points: Coefficients) -> Vector:
            offsets = points - centre
            return sample.log_likelihoods(family, points) + of_all(offsets) - of_sample(offsets)

        gaps = exact(trials) - but_for_a_constant(trials)
        if not np.abs(gaps - gaps[0]).max() <= _MOST_ERROR:
            return exact
        return lambda points: but_for_a_constant(points) + gaps[0]


def _remainders(
    family: Family, points: Coefficients, designs: Designs, rows: Block
) -> tuple[list[Matrix]]:
    """Return each row's typical remainder, a number to order the rows by, and its weight.

    The points are the centre, and then -1, -1/2, 1/2 and 1 times each move. Differences over those
    give the third and fourth terms of Taylor's series.
    """
    logs = family.log_likelihood(rows.y, designs.eta(rows, points))
    far_down, down, up, far_up = (logs[1:] - logs[0]).reshape(4, -1, len(rows))
    third = (far_up - far_down - 2 * (up - down)) / 1.5
    fourth = (far_up + far_down - 4 * (up + down)) / 1.5
    sizes = np.sqrt((third**2 + fourth**2).mean(axis=0))
    return ([np.array([sizes, logs[-1], rows.weighted(np.ones(len(rows)))])],)


def _sample_weights(sizes: Vector, keys: Vector, weights: Vector) -> Vector:
    """Return each row's weight in a systematic sample, with chances in proportion to size.

    A row is picked once for each `unit` of size, so the error's variance is unit × Σ size. The
    rows are taken in the order of their keys, which makes their own order play no part.
    """
    total = weights @ sizes
    unit = min(_ERROR**2 / total, total / _LEAST_SAMPLE)
    order = np.argsort(keys)
    order = order[(sizes[order] > 0) & (sizes[order] < unit)]
    passed = np.floor((weights * sizes)[order].cumsum() / unit + 0.5)
    sampled = np.where(sizes >= unit, weights, 0.0)
    sampled[order] = np.diff(passed, prepend=0.0) * unit / sizes[order]
    return sampled


def _chosen_rows(numbers: Indices, weights: Vector, block: Block) -> Block | None:
    """Keep a block's rows that have these sorted numbers in the table, with these weights."""
    start, stop = np.searchsorted(numbers, [block.first, block.first + len(block)])
    if start == stop:
        return None
    rows = block.take(numbers[start:stop] - block.first).piece(slice(None))
    return replace(rows, weight=weights[start:stop])


def _quadratic(
    rows: LatentRows, family: Family, centre: Coefficients
) -> Callable[[Coefficients], Vector]:
    """Return the first two terms of the log likelihood's series, as a function of the offsets."""
    structure = rows.designs.structure
    _, gradient, information = rows.total(1, partial(expansion, family, None, centre))
    upwards = None
    if isinstance(family, OnePredictor) and not family.log_concave:  # it gives the signs apart
        negative = family.at(family.dispersion, "negative")
        upwards = rows.total(1, partial(expansion, negative, None, centre))[2]

    def terms(offsets: Coefficients) -> Vector:
        curvature = offsets.dot(information.times(offsets, structure))
        if upwards is not None:
            curvature = curvature - offsets.dot(upwards.times(offsets, structure))
        return np.asarray(offsets.dot(gradient) - curvature / 2)

    return terms
