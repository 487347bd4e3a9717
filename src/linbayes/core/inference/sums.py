"""The law of the sum of some new rows' responses, allowing for all that they share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np

from linbayes.core.families.family import Law
from linbayes.core.families.gaussian import Gaussian
from linbayes.core.families.mixed import Shares
from linbayes.core.inference.simulation import Simulation
from linbayes.core.inference.smearing import Smearing
from linbayes.core.linalg.arrays import Indices, Matrix, Vector
from linbayes.core.posterior.predictor import Predictor
from linbayes.core.posterior.scale_errors import for_new_rows
from linbayes.core.summaries.blocks import Block
from linbayes.engine.threads import ordered_map, threaded_pass

_WORK, _LEAST_DRAWS, _MOST_DRAWS = 6e7, 1000, 100_000  # the first is of rows times draws
_CELLS = 2**22  # that are held at once
_FAR_TAIL = 2e-4  # beyond which draws come from scales that no row supports


@dataclass(frozen=True)
class DrawnLaw:
    """Each row has sorted draws of a sum, and of its mean."""

    mean: Vector
    draws: Matrix
    means: Matrix

    @cached_property
    def _tamed(self) -> Matrix:
        far = int(_FAR_TAIL * self.draws.shape[1])
        return np.clip(self.draws, self.draws[:, [far]], self.draws[:, [-1 - far]])

    def std(self) -> Vector:
        return self._tamed.std(axis=1)

    def quantile(self, probability: Any) -> Vector:
        probability = np.broadcast_to(probability, len(self.draws))
        places = np.ceil(np.nan_to_num(probability) * self.draws.shape[1]).astype(np.intp) - 1
        return self.draws[np.arange(len(places)), np.maximum(places, 0)] + 0 * probability

    def interval(self, level: float) -> tuple[Vector, Vector]:
        return self.quantile((1 - level) / 2), self.quantile((1 + level) / 2)

    def mean_interval(self, level: float) -> tuple[Vector, Vector]:
        return replace(self, draws=self.means).interval(level)

    def cdf_and_sf(self, y: Vector) -> tuple[Vector, Vector]:
        below = (self.draws <= y[:, None]).mean(axis=1)
        return below, 1 - below

    def partial_expectations(self, amount: Vector) -> tuple[Vector, Vector]:
        gaps = amount[:, None] - self._tamed
        return np.maximum(gaps, 0.0).mean(axis=1), np.maximum(-gaps, 0.0).mean(axis=1)


def laws_of_sums(
    predictor: Predictor,
    rows: Block,
    edges: Indices,
    means: Vector,
    shift: float | None,
    shares: Shares | None,
    smearing: Smearing | None,
) -> Sequence[Law | DrawnLaw]:
    """Of the rows between each two edges, a run of sums at a time. `means` are those sums'.

    With `shares`, the rows are versions of fewer, and each draw takes one of each.
    """
    predictor = replace(predictor, posterior=for_new_rows(predictor.posterior))
    cells = [slice(*ends) for ends in pairwise(edges)]
    if shift is not None or shares is not None or not isinstance(predictor.family, Gaussian):
        return [_simulated(predictor, rows, edges, means, shift, shares, smearing)]
    size = max(_CELLS // len(predictor.mean), 1)
    return [
        _exact(
            predictor, [rows.piece(cell) for cell in cells[at : at + size]], means[at : at + size]
        )
        for at in range(0, len(cells), size)
    ]


def _exact(predictor: Predictor, cells: list[Block], means: Vector) -> Law:
    assert predictor.posterior is not None
    weights = [predictor.gradient_of(rows, np.ones((1, 1, len(rows)))) for rows in cells]
    noises = [np.sum(np.ones(len(rows)) / predictor.precision(rows)) for rows in cells]
    dispersions = np.outer(noises, predictor.posterior.dispersions)
    return Gaussian().law(means, predictor.spread(np.vstack(weights)), dispersions, plug_in=False)


def _simulated(
    predictor: Predictor,
    rows: Block,
    edges: Indices,
    means: Vector,
    shift: float | None,
    shares: Shares | None,
    smearing: Smearing | None,
) -> DrawnLaw:
    n = int(np.clip(_WORK / (len(rows) + len(predictor.mean)), _LEAST_DRAWS, _MOST_DRAWS))
    batch = int(
        np.clip(_CELLS // (len(predictor.mean) + (len(rows) if shares else 0)), 1, max(n // 8, 1))
    )
    cell_of = np.repeat(np.arange(len(means)), np.diff(edges))

    def of_batch(seed: int) -> Matrix:
        rng, sums = np.random.default_rng(seed), np.zeros((2, len(means), batch))
        simulation = Simulation.of(predictor, batch, rng)
        numbers = partial(simulation.numbers, shift=shift)
        if smearing is not None:
            offsets = smearing.stretched(predictor, simulation.offsets)
            numbers = partial(smearing.numbers, predictor, offsets)
        taken = np.full((len(rows), batch if shares else 1), shares is None)
        if shares is not None:
            np.put_along_axis(taken, shares.drawn(rng, batch), True, axis=0)
        for span in rows.spans(2**18, width=batch):
            own, starts = np.unique(cell_of[span], return_index=True)
            each = np.where(taken[span], numbers(rows.piece(span), rng), 0.0)
            sums[:, own] += np.add.reduceat(each, starts, axis=1)
        return sums

    with threaded_pass():
        of_means, draws = np.sort(
            np.concatenate(list(ordered_map(of_batch, range(-(-n // batch)))), axis=2)
        )
    return DrawnLaw(means, draws, of_means)
