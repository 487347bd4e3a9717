"""The log likelihood of many rows at thousands of draws, from a sample of the rows.

Near the mode, the log likelihood is a quadratic and a small remainder. The quadratic is summed over
every row, once. Only the remainder is taken from a sample, in which a row's chance follows the size
of its own remainder, so that the rows which bend the posterior are all kept. This is the difference
estimator of survey sampling.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from linbayes.common.arrays import Indices, Matrix, Vector
from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.families.family import Family
from linbayes.core.families.univariate import OnePredictor
from linbayes.core.inference.systematic import LEAST_SAMPLE, sample_weights
from linbayes.core.latent.designs import Designs
from linbayes.core.latent.newton import expansion
from linbayes.core.latent.rows import LatentRows
from linbayes.core.summaries.blocks import Block

# A trial move is a draw of the posterior less its centre. The first few design the sample, and the
# others measure its error.
N_TRIALS, _DESIGNING = 10, 4
_FEW_ROWS = 4000  # up to which all are kept
# The sd of the error in a log likelihood. It spreads over the coefficients, so each may add a
# little, within these limits. The sd of the log weights themselves is 0.5 or more.
_ERROR_OF_EACH, _ERRORS = 0.005, (0.02, 0.1)
_MOST_ERRORS = 5  # at a trial move, past which the sample is not used


def _tolerance(centre: Coefficients) -> float:
    return float(np.clip(_ERROR_OF_EACH * math.sqrt(centre.flat.size), *_ERRORS))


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
        by_row = np.hstack(by_tile)
        weights = _sample_weights(by_row[0], by_row[1], by_row[2:], _tolerance(centre))
        if weights is None:
            return ThinnedRows(rows, None)
        chosen = np.flatnonzero(weights)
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
        trials = Coefficients.joined([centre, centre + moves.take(slice(_DESIGNING))])

        def but_for_a_constant(points: Coefficients) -> Vector:
            offsets = points - centre
            return sample.log_likelihoods(family, points) + of_all(offsets) - of_sample(offsets)

        gaps = exact(trials) - but_for_a_constant(trials)
        if not np.abs(gaps - gaps[0]).max() <= _MOST_ERRORS * _tolerance(centre):
            return exact
        return lambda points: but_for_a_constant(points) + gaps[0]


def _remainders(
    family: Family, points: Coefficients, designs: Designs, rows: Block
) -> tuple[list[Matrix]]:
    """Return each row's weight, its group, and its remainder at each move.

    The points are the centre, and then -1, -1/2, 1/2 and 1 times each move. Differences over those
    give the third and fourth terms of Taylor's series.
    """
    logs = family.log_likelihood(rows.y, designs.eta(rows, points))
    far_down, down, up, far_up = (logs[1:] - logs[0]).reshape(4, -1, len(rows))
    third = (far_up - far_down - 2 * (up - down)) / 1.5
    fourth = (far_up + far_down - 4 * (up + down)) / 1.5
    groups = rows.groups[0].codes if rows.groups else np.zeros(len(rows))
    return ([np.vstack([rows.weighted(np.ones(len(rows))), groups, third + fourth])],)


def _sample_weights(
    weights: Vector, groups: Vector, remainders: Matrix, tolerance: float
) -> Vector | None:
    """Return the weights of the least sample that is good enough, or None if that is no saving."""
    sizes = np.sqrt((remainders[:_DESIGNING] ** 2).mean(axis=0))
    if len(sizes) <= _FEW_ROWS or not 0 < weights @ sizes < np.inf:
        return None
    order = np.lexsort((remainders[0], groups))  # a group's rows move together
    n = float(LEAST_SAMPLE)
    while n < len(sizes) / 2:
        sampled = sample_weights(sizes, weights, order, n)
        if ((remainders[_DESIGNING:] @ (sampled - weights)) ** 2).mean() <= tolerance**2:
            return sampled
        n *= 1.5
    return None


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
