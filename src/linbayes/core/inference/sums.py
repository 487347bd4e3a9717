"""This module finds the predictive distribution of the sum of some new rows' responses.

The rows share the coefficients and their groups' effects, so they are not independent.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise, starmap

import numpy as np

from linbayes.common.arrays import Array, Indices, Mask, Matrix, Numbers, Vector, or_one, runs
from linbayes.core.families.gaussian import Gaussian
from linbayes.core.families.response import CLASS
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
from linbayes.errors import InputError
from linbayes.parallel.threads import ordered_map, threaded_pass

_WORK = 6e7  # the budget of rows × draws, which sets the number of draws
_LEAST_DRAWS = 1000
_MOST_DRAWS = 100_000
_CELLS = 2**22  # the numbers that are held at once: 32 MB
_FEW_ROWS = 3000  # up to which every row is simulated at every draw
_LARGE_SUM_DRAWS = 20_000
_TIERS = np.array([16, 256])  # the most rows of the small sums that share a budget
_N_PAIRS = 24  # of opposite draws, which measure how far draws overstate a sum
_FAR_TAIL = 2e-4  # the share of the draws that come from hyperparameters which no row supports


def _winsorised(draws: Matrix) -> Matrix:
    """Clip the far tails of sorted draws, so that no single one decides a moment."""
    far = int(_FAR_TAIL * draws.shape[1])
    return np.clip(draws, draws[:, [far]], draws[:, [-1 - far]])


@dataclass(frozen=True)
class DrawnPredictive:
    """The empirical distributions of some simulated sums: a `Predictive` without a density."""

    mean: Vector
    draws: Matrix  # (sums, draws), sorted
    means: Matrix  # the same of each sum's mean, given the coefficients
    # Where they are known: the sum of the rows' own variances, and the share of the variance of a
    # sum's mean that is from the covariances of its rows.
    own_variances: Vector | None = None
    shared: Vector | float = 0.0

    @cached_property
    def _winsorised(self) -> Matrix:
        return _winsorised(self.draws)

    def std(self) -> Vector:
        """Return the sd. Draws give that of a few skewed rows poorly, so their own are used."""
        of_draws = self._winsorised.std(axis=1)
        if self.own_variances is None:
            return of_draws
        variances = self.own_variances + self.shared * _winsorised(self.means).var(axis=1)
        return np.where(variances > 0, np.sqrt(np.abs(variances)), of_draws)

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


@dataclass(frozen=True)
class Addends:
    """Rows to be summed between each two edges, with what is known of each."""

    rows: Block
    edges: Indices
    means: Vector
    variances: Vector | None = None  # of the rows' own predictive distributions
    # With these the rows are versions of fewer rows, and each draw takes one version of each.
    shares: Shares | None = None
    # (sums, 2): the 95% interval of a sum's mean, where a classical fit's draws can't give that.
    intervals: Matrix | None = None

    @property
    def sizes(self) -> Indices:
        return np.diff(self.edges)

    def totals(self, values: Vector) -> Vector:
        return np.add.reduceat(values, self.edges[:-1])

    def of_sums(self, chosen: Mask) -> Addends:
        """Return the rows of some of the sums. Rows with versions can only be chosen whole."""
        if chosen.all():
            return self
        rows = np.flatnonzero(np.repeat(chosen, self.sizes))
        return Addends(
            self.rows.take(rows).piece(slice(None)),
            np.append(0, self.sizes[chosen].cumsum()),
            self.means[rows],
            None if self.variances is None else self.variances[rows],
            intervals=None if self.intervals is None else self.intervals[chosen],
        )


def predictives_of_sums(
    predictor: Predictor, addends: Addends, shift: float | None, smearing: Smearing | None
) -> Iterator[tuple[Indices, Predictive | DrawnPredictive]]:
    """Yield the numbers of some of the sums with their distributions, until each has had its own.

    With `shift`, the model is of log(y + shift) and the sums are of y. For two classes, a sum
    counts the events, and the weight of a row is its number of trials.
    """
    predictor = replace(predictor, posterior=for_new_rows(predictor.posterior))
    is_gaussian = isinstance(predictor.family, Gaussian) and predictor.is_linear_in(addends.rows)
    if shift is None and addends.shares is None and is_gaussian:
        means, spans = addends.totals(addends.means), list(starmap(slice, pairwise(addends.edges)))
        for run in runs(np.arange(len(spans)), _CELLS // len(predictor.mean)):
            yield run, _exact(predictor, [addends.rows.piece(spans[at]) for at in run], means[run])
        return
    if _has_related_rows(addends.rows):
        if smearing is not None:
            raise InputError(
                "The noise of these logs is not Gaussian, so nothing says how a subject's visits "
                "add up in the original units. Total one visit at a time, or fit the response."
            )
        addends = replace(addends, variances=None)  # which would add up as if independent
    # A small sum is skewed and needs many draws, which large ones would leave it no budget for.
    tiers = _TIERS.searchsorted(addends.sizes) * (addends.shares is None)
    for tier in np.unique(tiers):
        some = addends.of_sums(tiers == tier)
        if some.sizes.max() > _TIERS[-1]:
            some = replace(some, variances=None)
        yield np.flatnonzero(tiers == tier), _drawn(predictor, some, shift, smearing)


def _drawn(
    predictor: Predictor, addends: Addends, shift: float | None, smearing: Smearing | None
) -> DrawnPredictive:
    """Return the distributions of some sums, from a simulation that they share."""
    rows, edges, shares = addends.rows, addends.edges, addends.shares
    is_binary = predictor.family.response is CLASS
    numbers = _events if is_binary else partial(_numbers, shift, smearing)
    sums, shared = _simulated(predictor, numbers, rows, edges, shares)
    if predictor.classical and not predictor.family.link.linear and shares is None:
        sums /= _excess_of_draws(predictor, numbers, rows, edges)[:, None]
    if addends.intervals is not None:
        _move_to(addends.intervals, sums, stretches=shares is None)
    sums.sort()
    if is_binary:  # a scaled or a gamma draw can pass the counts that are possible
        trials = rows.weighted(np.ones(len(rows))) * (1.0 if shares is None else shares.weights)
        np.clip(sums, 0.0, np.rint(addends.totals(trials))[:, None], out=sums)
    of_means, draws = sums
    is_whole = shift is None and predictor.family.response.whole
    own = None if addends.variances is None else addends.totals(addends.variances)
    return DrawnPredictive(
        addends.totals(addends.means), _rounded(draws) if is_whole else draws, of_means, own, shared
    )


def _has_related_rows(rows: Block) -> bool:
    """Say whether some of these rows are visits of one subject."""
    return rows.visits is not None and rows.visits.subject_numbers().max(initial=0) + 1 < len(rows)


def _move_to(intervals: Matrix, sums: Array, *, stretches: bool) -> None:
    """Move the logs of the sums' means to these intervals, in place. Their responses follow.

    Unless it `stretches`, only their centre moves, as they vary in ways that the intervals don't.
    """
    for number in np.flatnonzero((intervals > 0).all(axis=1) & (sums[0] > 0).all(axis=1)):
        logs, wanted = np.log(sums[0, number]), np.log(intervals[number])
        ends = np.quantile(logs, [0.025, 0.975])
        stretch = np.ptp(wanted) / np.ptp(ends) if stretches else 1.0
        sums[:, number] *= np.exp(wanted.mean() + stretch * (logs - ends.mean()) - logs)


def _exact(predictor: Predictor, by_sum: list[Block], means: Vector) -> Predictive:
    """Return the distribution of each block's sum of Gaussian responses, in closed form."""
    weights = [predictor.gradient_of(rows, np.ones((1, 1, len(rows)))) for rows in by_sum]
    errors = predictor.error_distribution(np.vstack(weights))
    if predictor.visits is None:
        noises = np.array([np.sum(np.ones(len(r)) / predictor.precision(r)) for r in by_sum])
    else:
        errors, noises = predictor.visits.of_sums(errors, by_sum)
    dispersions = np.outer(noises, predictor.require_posterior().dispersions)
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


def _events(simulation: Simulation, rows: Block, rng: np.random.Generator) -> tuple[Matrix, Matrix]:
    """Return the same for the events among the rows' trials."""
    chances = simulation.predictor.family.link.inverse(simulation.eta(rows)[0])
    if rows.weight is None:
        return chances, (rng.random(chances.shape) < chances).astype(float)
    trials = rows.weight[:, None]
    return trials * chances, rng.binomial(trials.astype(np.int64), chances).astype(float)


def _simulated(
    predictor: Predictor, numbers: RowNumbers, rows: Block, edges: Indices, shares: Shares | None
) -> tuple[Array, Vector]:
    """Draw the sums of the rows' means and of their responses: (2, sums, draws).

    Also return `DrawnPredictive.shared`, which is NaN for a sum whose rows are not all drawn.
    """
    size, sizes = len(predictor.mean), np.diff(edges)
    n = int(
        np.clip(min(_WORK / (len(rows) + size), 2 * _CELLS / len(sizes)), _LEAST_DRAWS, _MOST_DRAWS)
    )
    if (
        numbers is _events
        and np.add.reduceat(rows.weighted(np.ones(len(rows))), edges[:-1]).min() > _TIERS[-1]
    ):
        n = min(n, _LARGE_SUM_DRAWS)  # a few rows of many trials are a large sum, and slow to draw
    large = None
    is_worth_trying = len(rows) > _FEW_ROWS and sizes.max() > _TIERS[0]
    is_worth_trying = is_worth_trying and not _has_related_rows(rows)
    if shares is None and is_worth_trying and len(sizes) * size <= _CELLS:
        large = _large_sums(predictor, numbers, rows, edges, n)
    is_large = np.zeros(len(sizes), dtype=bool) if large is None else large.holds
    if is_large.any():
        rows = rows.take(np.flatnonzero(np.repeat(~is_large, sizes))).piece(slice(None))
        affordable = int(_WORK / (len(rows) + size))
        n = max(n, min(_LARGE_SUM_DRAWS, affordable, _CELLS // (size + len(sizes))))
    sum_of_row = np.repeat(np.flatnonzero(~is_large), sizes[~is_large])
    batch = int(np.clip(_CELLS // (size + (len(rows) if shares else 0)), 1, max(n // 8, 1)))

    def of_batch(seed: int) -> tuple[Array, Array]:
        """Each batch of draws has its own seed, so threads change nothing."""
        rng = np.random.default_rng(seed)
        simulation = Simulation.of(predictor, batch, rng)
        is_included = np.full((len(rows), batch if shares else 1), shares is None)
        if shares is not None:
            np.put_along_axis(is_included, shares.drawn(rng, batch), True, axis=0)
        sums = np.zeros((2, len(sizes), batch))
        variances = np.zeros((2, len(sizes)))  # of the rows' means, summed, and of their sum
        for span in rows.spans(2**18, width=batch):
            values = np.where(is_included[span], numbers(simulation, rows.piece(span), rng), 0.0)
            _add_by_sum(sums, sum_of_row[span], values)
            _add_by_sum(variances[:1], sum_of_row[span], values[:1].var(axis=2))
        if large is not None:
            sums[:, is_large] = large.drawn(simulation, rng)
        variances[1] = sums[0].var(axis=1)
        return sums, variances

    with threaded_pass():
        by_batch, variances = zip(*ordered_map(of_batch, range(-(-n // batch))), strict=True)
    of_rows, of_sums = np.sum(variances, axis=0)
    return np.concatenate(by_batch, axis=2), np.where(
        is_large, np.nan, 1 - of_rows / or_one(of_sums)
    )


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
