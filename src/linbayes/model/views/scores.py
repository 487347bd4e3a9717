"""Whether a classifier's probabilities can be believed, and what each threshold costs."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from linbayes.common.arrays import Matrix, Vector
from linbayes.common.columns import Chunk
from linbayes.core.decision.loss import ClassPriors, cost_columns, least_risk, zero_one
from linbayes.core.decision.proportions import wilson
from linbayes.core.decision.ranking import Ranking
from linbayes.core.decision.scores import prior_factors
from linbayes.core.fits.fit import of_classes
from linbayes.core.summaries.blocks import Block, add_each
from linbayes.errors import InputError
from linbayes.io.interop import Data
from linbayes.io.options import Reading
from linbayes.model.predicting.request import LossLike, Request
from linbayes.model.scoring.evaluation import (
    evaluate,
    event_ranking,
    fold_labelled,
    labelled_rows,
    row_weights,
    with_row_factors,
)
from linbayes.model.state import State
from linbayes.model.views.sample import MOST_CURVES, MOST_POINTS, as_chunk, thinned


def _event(state: State) -> str | None:
    """Return the second of two classes, or None if there are more."""
    classes = state.design.classes
    return classes[1] if len(classes) == 2 else None


@dataclass(frozen=True)
class Calibration:
    """By bin of stated probability, how often the event happened, with a 95% Wilson interval."""

    event: str | None  # None where the event is that the predicted class is right
    stated: Vector
    observed: Vector
    lower: Vector
    upper: Vector


def calibration_bins(state: State, data: Data, priors: ClassPriors | None) -> Calibration:
    if not state.design.classes:
        raise InputError("Calibration is for classifiers. For a regression, plot its residuals.")
    request = Request.checked(state, 0.95, priors=priors)
    bins = evaluate(request, state.table(data))["calibration"]
    stated, observed = (np.array([row[key] for row in bins]) for key in ("predicted", "observed"))
    counts = np.array([row.get("effective_count", row["count"]) for row in bins])
    _, lower, upper = wilson(observed * counts, counts, 0.95)
    return Calibration(_event(state), stated, observed, lower, upper)


@dataclass(frozen=True)
class LossByThreshold:
    """The mean loss on some rows of acting wherever the event's probability reaches a threshold."""

    event: str
    thresholds: Vector
    mean_loss: Vector
    implied_threshold: float | None  # by the loss; None where costs differ by row
    least_risk_loss: float  # the mean loss when each row takes its own action of least risk


def loss_by_threshold(
    state: State, data: Data, loss: LossLike | None, priors: ClassPriors | None, reading: Reading
) -> LossByThreshold:
    """Return the realised loss, or the error rate if there is no loss, in one pass."""
    request = Request.checked(state, loss=loss, priors=priors, reading=reading)
    classes = state.design.classes
    costs = request.loss or zero_one(classes)
    if len(classes) != 2 or len(costs.actions) != 2:
        raise InputError("This needs a loss with exactly two classes and two actions.")
    implied = None if cost_columns(costs) else costs.threshold(classes[1])
    thresholds = np.linspace(0, 1, 501)
    labelled = labelled_rows(request, state.table(data), holes=True)
    request = with_row_factors(request, labelled)

    def sums(chunk: Chunk, block: Block) -> tuple[Matrix, Vector, float, float]:
        """Sum each action's cost by step and were all rows events, least risk's, and the weight."""
        proba = np.exp(request.log_proba(block))
        table = request.cost_table(chunk)
        weight = row_weights(request, block)
        rows = np.arange(len(block))
        table_by_row = np.broadcast_to(table, (len(block), 2, 2))
        by_action = table_by_row[rows, block.y].T * weight
        steps = np.searchsorted(thresholds, proba[:, 1], side="right") - 1
        by_step = np.array([np.bincount(steps, cost, len(thresholds)) for cost in by_action], float)
        of_least_risk = by_action[least_risk(proba, table)[0], rows].sum()
        return by_step, weight @ table_by_row[:, 1], of_least_risk, weight.sum()

    by_step, on_events, of_least_risk, total = fold_labelled(request, labelled, sums, add_each)[1]
    act = int(on_events.argmin())  # the action that suits an event
    wait = 1 - act
    at_or_above = np.cumsum(by_step[:, ::-1], axis=1)[:, ::-1]
    mean_loss = (at_or_above[act] + by_step[wait].sum() - at_or_above[wait]) / total
    return LossByThreshold(classes[1], thresholds, mean_loss, implied, of_least_risk / total)


def _ranking(state: State, data: Data, priors: ClassPriors | None) -> Ranking:
    """Rank the rows by the event's probability, weighted to have any class frequencies given."""
    request = Request.checked(state, priors=priors)
    ranking = event_ranking(request, state.table(data))
    if not (counts := ranking.weights.sum(axis=1)).all():
        raise InputError("This plot needs rows of both classes.")
    if request.priors is None:
        return ranking
    factors = prior_factors(request.priors, counts, request.classes)
    return Ranking(ranking.scores, ranking.weights * factors[:, None])


def _flagged(ranking: Ranking) -> Matrix:
    """Return each class's weight at or above each score, and then 0, as (2, scores + 1)."""
    return np.pad(ranking.at_or_above(), ((0, 0), (0, 1)))


@dataclass(frozen=True)
class RocCurve:
    """The receiver operating characteristic, and the area under it."""

    classes: tuple[str, ...]
    false_positive_rate: Vector
    true_positive_rate: Vector
    auc: float


def roc_curve(state: State, data: Data, priors: ClassPriors | None) -> RocCurve:
    ranking = _ranking(state, data, priors)
    rates = _flagged(ranking) / ranking.weights.sum(axis=1)[:, None]
    shown = np.unique(np.linspace(0, rates.shape[1] - 1, MOST_POINTS).round()).astype(int)
    return RocCurve(state.design.classes, rates[0, shown], rates[1, shown], ranking.auc())


@dataclass(frozen=True)
class DecisionCurve:
    """The net benefit at a threshold t: (true positives - false positives t / (1 - t)) / rows."""

    event: str
    thresholds: Vector
    of_model: Vector
    of_acting_on_all: Vector
    prevalence: float


def decision_curve(state: State, data: Data, priors: ClassPriors | None) -> DecisionCurve:
    """Return the net benefit of acting at each threshold t (decision curve analysis).

    As shares of all the rows, it is true positives - false positives × t / (1 - t).
    """
    ranking = _ranking(state, data, priors)
    thresholds = np.linspace(0, min(max(1.2 * ranking.scores[-1], 1e-9), 0.99), 397)
    shares = _flagged(ranking) / ranking.weights.sum()
    alarms, caught = shares[:, np.searchsorted(ranking.scores, thresholds)]
    odds = thresholds / (1 - thresholds)
    return DecisionCurve(
        event=state.design.classes[1],
        thresholds=thresholds,
        of_model=caught - odds * alarms,
        of_acting_on_all=caught[0] - odds * alarms[0],
        prevalence=caught[0],
    )


@dataclass(frozen=True)
class ProbabilitiesByClass:
    """For the rows of each true class, a histogram of the probability that the model stated."""

    event: str | None  # the class whose probability it is, or None for each row's true class
    edges: Vector
    counts: dict[str, Vector]


def probabilities_by_class(state: State, data: Data) -> ProbabilitiesByClass:
    """Return, for the rows of each true class, a histogram of the stated probabilities.

    Those are of the event or, past two classes, of the row's own class.
    """
    design = state.design
    rows = as_chunk(thinned(state, data))
    block = design.encode(rows)
    proba = np.exp(of_classes(state.fit).log_proba(block))
    true_classes = design.response(rows)
    event = _event(state)
    edges = np.linspace(0, 1, 21)
    counts = {}
    for index, name in enumerate(design.classes[:MOST_CURVES]):
        in_class = true_classes == index
        stated = proba[in_class, index if event is None else 1]
        weights = None if block.weight is None else block.weight[in_class]
        counts[name] = np.histogram(stated, edges, weights=weights)[0].astype(float)
    return ProbabilitiesByClass(event, edges, counts)
