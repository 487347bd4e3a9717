"""This module finds the predictive distribution of the sum of some new rows' responses.

The rows share the coefficients and their groups' effects, so they are not independent.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise

import numpy as np

from linbayes.common.arrays import Array, Indices, Matrix, Numbers, Vector
from linbayes.core.families.gaussian import Gaussian
from linbayes.core.inference.large_sums import LargeSums, RowNumbers, gradients_of_sums, trial_draws
from linbayes.core.inference.simulation import Simulation
from linbayes.core.inference.smearing import Smearing
from linbayes.core.integration.points import golden_points
from linbayes.core.posterior.predictor import Predictor
from linbayes.core.posterior.scale_errors import for_new_rows
from linbayes.core.predictive.mixed import Shares
from linbayes.core.predictive.of_family import predictive_distribution
from linbayes.core.predictive.protocol import Predictive
from linbayes.core.summaries.blocks import Block
from linbayes.parallel.threads import ordered_map, threaded_pass

_WORK = 6e7  # the budget of rows × draws, which sets the number of draws
_LEAST_DRAWS = 1000
_MOST_DRAWS = 100_000
_CELLS = 2**22  # the numbers that are held at once: 32 MB
_FEW_ROWS = 3000  # up to which every row is simulated at every draw
_LARGE_SUM_DRAWS = 20_000
_N_PAIRS = 24  # of opposite draws, which measure how far draws overstate a sum
_FAR_TAIL = 2e-4  # the share of the draws that come from hyperparameters which no row supports


@dataclass(frozen=True)
class DrawnPredictive:
    """The empirical distributions of some simulated sums: a `Predictive` without a density."""

    mean: Vector
    draws: Matrix  # (sums, draws), sorted
    means: Matrix  # the same of each sum's mean, given the coefficients

    @cached_property
    def _winsorised(self) -> Matrix:
        """The draws with their far tails clipped, so that no single one decides a moment."""
        far = int(_FAR_TAIL * self.draws.shape[1])
        return np.clip(self.draws, self.draws[:, [far]], self.draws[:, [-1 - far]])

    def std(self) -> Vector:
        return self._winsorised.std(axis=1)

    def quantile(self, probability: Numbers) -> Vector:
        """Return the quantiles at one probability, or at one for each sum. NaN gives NaN."""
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
        """Return E max(amount - Y, 0) and E max(Y - amount, 0)."""
        gaps = amount[:, None] - self._winsorised
        return np.maximum(gaps, 0.0).mean(axis=1), np.maximum(-gaps, 0.0).mean(axis=1)


def predictives_of_sums(
    predictor: Predictor,
    rows: Block,
    edges: Indices,
    means: Vector,
    shift: float | None,
    shares: Shares | None,
    smearing: Smearing | None,
) -> Sequence[Predictive | DrawnPredictive]:
    """Return the distributions of the sums of the rows between each two edges, in runs of sums.

    `means` are those sums' means. With `shift`, the model is of log(y + shift) and the sums are of
    y. With `shares`, the rows are versions of fewer rows, and each draw takes one version of each.
    """
    predictor = replace(predictor, posterior=for_new_rows(predictor.posterior))
    spans = [slice(*ends) for ends in pairwise(edges)]
    if shift is not None or shares is not None or not isinstance(predictor.family, Gaussian):
        numbers = partial(_numbers, shift, smearing)
        is_whole = shift is None and predictor.family.response.whole
        of_means, draws = np.sort(_simulated(predictor, numbers, rows, edges, shares))
        if predictor.classical and not predictor.family.link.linear and shares is None:
            excess = _excess_of_draws(predictor, numbers, rows, edges)[:, None]
            of_means, draws = of_means / excess, draws / excess
        return [DrawnPredictive(means, _rounded(draws) if is_whole else draws, of_means)]
    size = max(_CELLS // len(predictor.mean), 1)
    return [
        _exact(
            predictor,
            [rows.piece(span) for span in spans[start : start + size]],
            means[start : start + size],
        )
        for start in range(0, len(spans), size)
    ]


def _exact(predictor: Predictor, by_sum: list[Block], means: Vector) -> Predictive:
    """Return the distribution of each block's sum of Gaussian responses, in closed form."""
    weights = [predictor.gradient_of(rows, np.ones((1, 1, len(rows)))) for rows in by_sum]
    noises = [np.sum(np.ones(len(rows)) / predictor.precision(rows)) for rows in by_sum]
    dispersions = np.outer(noises, predictor.require_posterior().dispersions)
    errors = predictor.error_distribution(np.vstack(weights))
    return predictive_distribution(Gaussian(), means, errors, dispersions, plug_in=False)


def _numbers(
    shift: float | None,
    smearing: Smearing | None,
    simulation: Simulation,
    rows: Block,
    rng: np.random.Generator,
) -> tuple[Matrix, Matrix]:
    """Return the rows' means and simulated responses, by row and draw."""
    if smearing is None:
        return simulation.numbers(rows, rng, shift)
    stretched = smearing.stretched(simulation.predictor, simulation.offsets)
    return smearing.numbers(simulation.predictor, stretched, rows, rng)


def _simulated(
    predictor: Predictor, numbers: RowNumbers, rows: Block, edges: Indices, shares: Shares | None
) -> Array:
    """Draw the sums of the rows' means and of their responses: (2, sums, draws)."""
    size, sizes = len(predictor.mean), np.diff(edges)
    n = int(np.clip(_WORK / (len(rows) + size), _LEAST_DRAWS, _MOST_DRAWS))
    large = None
    if shares is None and len(rows) > _FEW_ROWS and len(sizes) * size <= _CELLS:
        large = _large_sums(predictor, numbers, rows, edges, n)
    is_large = np.zeros(len(sizes), dtype=bool) if large is None else large.holds
    if is_large.any():
        rows = rows.take(np.flatnonzero(np.repeat(~is_large, sizes))).piece(slice(None))
        affordable = int(_WORK / (len(rows) + size))
        n = max(n, min(_LARGE_SUM_DRAWS, affordable, _CELLS // (size + len(sizes))))
    sum_of_row = np.repeat(np.flatnonzero(~is_large), sizes[~is_large])
    batch = int(np.clip(_CELLS // (size + (len(rows) if shares else 0)), 1, max(n // 8, 1)))

    def of_batch(seed: int) -> Array:
        """Each batch of draws has its own seed, so threads change nothing."""
        rng = np.random.default_rng(seed)
        simulation = Simulation.of(predictor, batch, rng)
        is_included = np.full((len(rows), batch if shares else 1), shares is None)
        if shares is not None:
            np.put_along_axis(is_included, shares.drawn(rng, batch), True, axis=0)
        sums = np.zeros((2, len(sizes), batch))
        for span in rows.spans(2**18, width=batch):
            values = np.where(is_included[span], numbers(simulation, rows.piece(span), rng), 0.0)
            _add_by_sum(sums, sum_of_row[span], values)
        if large is not None:
            sums[:, is_large] = large.drawn(simulation, rng)
        return sums

    with threaded_pass():
        return np.concatenate(list(ordered_map(of_batch, range(-(-n // batch)))), axis=2)


def _rounded(draws: Matrix) -> Matrix:
    """Round draws up or down in proportion. To the nearest, a slight scaling would narrow them."""
    return np.sort(np.floor(draws + golden_points(draws.shape[-1], 0.5)))


def _excess_of_draws(
    predictor: Predictor, numbers: RowNumbers, rows: Block, edges: Indices
) -> Vector:
    """Return the factor by which a classical fit's draws overstate each sum.

    They are centred on the estimates of η, so under a curved link each level's error raises its
    mean. Over many levels those errors cancel in the sum, and that rise doesn't. It is measured by
    opposite pairs of draws, so a sum whose rows all share one error has none under the log link.
    New levels are left at 0, since their spread truly raises the mean.
    """
    rng = np.random.default_rng(0)
    drawn = Simulation.of(predictor, _N_PAIRS, rng)
    is_known = [np.ones(predictor.centred.size, dtype=bool)]
    if (mixture := predictor.as_mixture) is not None:
        for means, count in zip(predictor.level_means, mixture.structure.n_levels, strict=True):
            is_known.append(np.tile(np.arange(means.shape[1]) < count, len(means)))
    errors = drawn.offsets * np.concatenate(is_known)[:, None]
    offsets = np.hstack([errors, -errors, np.zeros_like(errors[:, :1])])
    components = drawn.components.median().take(np.zeros(offsets.shape[1], np.intp))
    simulation = replace(drawn, offsets=offsets, components=components)
    sum_of_row = np.repeat(np.arange(len(edges) - 1), np.diff(edges))
    sums = np.zeros((1, len(edges) - 1, offsets.shape[1]))
    for span in rows.spans(2**18, width=offsets.shape[1]):
        _add_by_sum(sums, sum_of_row[span], numbers(simulation, rows.piece(span), rng)[0][None])
    with np.errstate(divide="ignore", invalid="ignore"):
        logs = np.log(sums[0, :, :-1]).mean(axis=1) - np.log(sums[0, :, -1])
    return np.exp(np.where(np.isfinite(logs), logs, 0.0))


def _add_by_sum(sums: Array, sum_of_row: Indices, values: Array) -> None:
    """Add values to their rows' sums. The rows, which are in order, are on the second axis."""
    present, starts = np.unique(sum_of_row, return_index=True)
    sums[:, present] += np.add.reduceat(values, starts, axis=1)


def _large_sums(
    predictor: Predictor, numbers: RowNumbers, rows: Block, edges: Indices, n_draws: int
) -> LargeSums | None:
    """Simulate every row a few times, and learn from that how to draw the large sums."""
    n_trials, sizes = trial_draws(len(rows)), np.diff(edges)
    trial = Simulation.of(predictor, n_trials, np.random.default_rng(0))
    sum_of_row = np.repeat(np.arange(len(sizes)), sizes)
    sums = np.zeros((4, len(sizes), n_trials))

    def of_span(span: slice) -> Array:
        means, drawn = numbers(trial, rows.piece(span), np.random.default_rng([1, span.start]))
        noise = drawn - means
        squares = noise * noise
        return np.array([means, noise, squares, squares * noise])

    spans = rows.spans(2**16, width=n_trials)
    with threaded_pass():
        for span, values in zip(spans, ordered_map(of_span, spans), strict=True):
            _add_by_sum(sums, sum_of_row[span], values)
    gradients = gradients_of_sums(trial, numbers, rows, edges)
    if not (np.abs(sums).max() < 1e150 and np.isfinite(gradients).all()):
        return None
    return LargeSums.of(trial, gradients, sums, n_draws)
