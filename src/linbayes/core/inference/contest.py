"""Which of some options is best, by joint draws of their means."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import astuple

import numpy as np

from linbayes.core.decision.goals import Goal
from linbayes.core.fits.fit import Columns
from linbayes.core.inference.averages import MeanResponse, Part, Totals
from linbayes.core.inference.quantities import Quantity
from linbayes.core.inference.unknowns import typical_components
from linbayes.core.integration.mixture import Mixture
from linbayes.core.linalg.arrays import Matrix, Vector, runs
from linbayes.core.posterior.components import VarianceComponents
from linbayes.core.posterior.predictor import Predictor
from linbayes.core.summaries.blocks import Block

_CELLS, _BATCH_CELLS = 2**24, 2**20
_FEWEST_DRAWS, _MOST_DRAWS, _DRAWS_FOR_ENDS = 2048, 2**20, 2**15
_TAIL = 1e-3


def offset_draws(
    mean: MeanResponse, n: int, rng: np.random.Generator
) -> tuple[Matrix, VarianceComponents]:
    offsets, components = mean.predictor.draws(n, rng)
    return np.vstack([offsets, rng.standard_normal((mean.n_further, n))]), components


def eta_spreads(predictor: Predictor, rows: Block) -> Iterator[Mixture]:
    """Of the first predictor, for some rows at a time."""
    n_predictors = len(predictor.eta(rows.piece(slice(1))))
    for at in runs(np.arange(len(rows)), min(256, 2**22 // len(predictor.mean))):
        chosen = np.zeros((len(at), n_predictors, len(at)))
        chosen[:, 0] = np.eye(len(at))
        yield predictor.spread(predictor.gradient_of(rows.piece(slice(at[0], at[-1] + 1)), chosen))


def tamed(mean: MeanResponse, means: Matrix) -> Matrix:
    """The exponential of a heavy tail has no mean, so the farthest draws are scaled down whole."""
    if not mean.link.mean_can_diverge:
        return means
    floor = mean.link.inverse(np.array(-np.inf))
    tops = means.max(axis=0) - floor
    limit = np.quantile(tops, 1 - _TAIL)
    scaled = means - floor
    scaled *= limit / np.maximum(tops, limit)
    return np.add(scaled, floor, out=scaled)


def _drawn_means(
    mean: MeanResponse, part: Part, n: int, held: VarianceComponents | None
) -> tuple[Matrix, Vector]:
    """By option and draw, at any held components. Also the mean of the draws' offsets."""
    rng, size = np.random.default_rng(0), len(mean.predictor.mean)
    found, total = np.empty((len(part.rows), n)), np.zeros(size + mean.n_further)
    for at in runs(np.arange(n), max(_BATCH_CELLS // max(len(found), size // 4), 16)):
        offsets, components = offset_draws(mean, len(at), rng)
        found[:, at[0] : at[-1] + 1] = mean.moved(part, offsets, held or components)
        total += offsets.sum(axis=1)
    return found, total / n


def _ends(mean: MeanResponse, part: Part, means: Matrix, level: float) -> Matrix:
    if mean.follows_eta:
        spreads = eta_spreads(mean.predictor, part.rows)
        ends = np.hstack([own.interval(level, np.zeros(len(own.squares))) for own in spreads])
        return mean.link.inverse(mean.predictor.eta(part.rows)[0] + ends)
    if not mean.predictor.classical:
        return np.quantile(means[:, :_DRAWS_FOR_ENDS], [(1 - level) / 2, (1 + level) / 2], axis=1)
    found = []
    for some in runs(np.arange(len(means)), 2**22 // len(mean.predictor.mean)):
        each = (astuple(mean.summed([part.take(at)])) for at in some[:, None])
        totals = Totals(*map(np.concatenate, zip(*each, strict=True)))
        table = Quantity.of(totals, mean, mean.link).table(mean.predictor, level)
        found.append([table["lower"], table["upper"]])
    return np.hstack(found)


def contest(mean: MeanResponse, part: Part, goal: Goal, cost: Vector, level: float) -> Columns:
    """estimate, lower, upper, p_best and regret, by option."""
    predictor, typical = mean.predictor, typical_components(mean.predictor)
    work = len(part.rows) * mean.effort + 2 * len(predictor.mean)
    n = int(np.clip(_CELLS // work, _FEWEST_DRAWS // min(mean.effort, 4), _MOST_DRAWS))
    # Where the scales' own tail would make every mean infinite, they enter the intervals alone.
    heavy = mean.typical is not None and mean.link.mean_can_diverge and not predictor.classical
    means, drift = _drawn_means(mean, part, n, typical if heavy else None)
    whole = _drawn_means(mean, part, min(n, _DRAWS_FOR_ENDS), None)[0] if heavy else means
    lower, upper = _ends(mean, part, whole, level)
    central, drifted = mean.moved(part, np.outer(drift, [0.0, 1.0]), typical).T
    medians = np.array([np.median(draws) for draws in whole]) if heavy else None
    del whole  # as large as the draws, of which two copies are enough
    means = tamed(mean, means)
    # The draws' own mean is a little off, which would decide between options that nearly tie.
    error = drifted - central
    estimate = means.mean(axis=1) - error if medians is None else medians
    if mean.link.linear:
        means -= error[:, None]
    values = goal.value(means)
    values -= cost[:, None]
    top = values.max(axis=0)
    wins = values >= top - 1e-9 * np.median(top - values.min(axis=0)) - 1e-14 * np.abs(top)
    expected = values.mean(axis=1)
    if goal.target is None and not mean.link.linear:
        expected -= goal.sign * (error - error[expected.argmax()])
    return {
        "estimate": central if predictor.classical or mean.link.linear else estimate,
        "lower": lower,
        "upper": upper,
        "p_best": np.minimum(np.einsum("on,n->o", wins, 1 / wins.sum(axis=0)) / n, 1.0),
        "regret": np.maximum(top.mean() - expected, 0.0),
    }
