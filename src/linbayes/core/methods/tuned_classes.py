"""This module tunes Gaussian classes by the log loss of rows that are left out one at a time.

It chooses the pooling and shrinkage of the covariances, the power on the densities and each class's
offset. An update can leave out only its own rows, so it adds their scores to a scorecard that the
earlier fit kept.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from linbayes.common.arrays import Indices, Matrix, Vector
from linbayes.common.notices import Notice
from linbayes.core.fits.densities import GaussianFit
from linbayes.core.fits.tuning import Scorecard, Tuning
from linbayes.core.solvers.blends import Blends
from linbayes.core.solvers.tuning import (
    Candidates,
    best_tuning,
    calibrated,
    left_out_log_densities,
    scorecard,
)
from linbayes.core.summaries.blocks import Source
from linbayes.core.summaries.class_rows import ClassRows, sample_by_value, stand_ins
from linbayes.core.summaries.moments import Groups, Moments
from linbayes.errors import InputError

# A large table is sampled down to so many rows, and so many rows × classes, but the sample may
# always have so many rows for each class.
_MOST_ROWS = 10_000
_MOST_SCORES = 400_000
_ROWS_PER_CLASS = 20
# An update scales earlier scores by (rows then / rows now) to this power, since they came from a
# fit to fewer rows. Small batches then leave scores for 1 / (1 + _FADING) of each class's rows.
_FADING = 3.0
_SORTED_ROWS = 8  # in a shuffled stream, a class of this many rows lacks scores 1 time in 500
# The log loss that a shared covariance may cost such classes: for each row, or else in all.
_MOST_LOSS_FOR_A_ROW = 0.15
_LOSS_BY_CHANCE = 10.0
_SORTED = Notice(
    "data",
    "Some classes' rows all came before the others', so they could not be scored against them, "
    "and only the simplest covariance could be trusted. One fit to all the rows may be sharper.",
)


@dataclass(frozen=True)
class Tuner:
    """A tuner for one batch of rows. Within it, only the classes that have rows are numbered."""

    source: Source
    batch: Groups  # each class's moments in the source's rows
    groups: Groups  # those of all the rows so far
    blends: Blends
    previous: GaussianFit | None

    @cached_property
    def _present(self) -> Indices:
        """Return the model's numbers for the classes that have rows."""
        return np.flatnonzero([group is not None for group in self.groups])

    @cached_property
    def _present_moments(self) -> list[Moments]:
        return [group for group in self.groups if group]

    @property
    def _shares(self) -> Vector:
        """Return each class's share of the weight of all the rows so far."""
        return self.blends.weights / self.blends.weights.sum()

    @cached_property
    def _newest(self) -> ClassRows:
        """Return the batch's rows to score, or a sample with each class's true total weight."""
        n_classes = len(self._present)
        most = max(min(_MOST_ROWS, _MOST_SCORES // n_classes), _ROWS_PER_CLASS * n_classes)
        rows = sample_by_value(self.source, self.batch, self.blends.sd, most)
        y = np.searchsorted(self._present, rows.y)
        totals = np.array([group.weight if group else 0.0 for group in self.batch])[self._present]
        weight = rows.weight * totals[y] / np.bincount(y, rows.weight)[y]
        return self._scorable(replace(rows, y=y, weight=weight))

    def _scorable(self, rows: ClassRows) -> ClassRows:
        """Sort rows by class, and drop any whose class would be empty without it."""
        order = np.argsort(rows.y, kind="stable")
        leaves_some = self.blends.weights[rows.y] > rows.count * (1 + 1e-6)
        return rows.take(order[leaves_some[order]])

    def tuning(self, candidates: Candidates) -> tuple[Tuning, list[Notice]]:
        """Return the best candidate with its power, offsets and scorecard, and any notices."""
        n_classes = len(self._present)
        rows = self._newest
        card = Scorecard.blank(candidates.shape, n_classes)
        notices: list[Notice] = []
        if n_classes > 1 and len(rows):
            card = scorecard(self.blends, rows, candidates)
        if n_classes > 1 and self.previous is not None:
            card += self._earlier_scores(self.previous, candidates)
            tuning, notices = self._from_scores(card, candidates)
        elif card.weights.any():
            tuning = best_tuning(card, candidates)
            tuning = calibrated(tuning, self._log_densities(rows, tuning), rows, self._shares)
        else:  # no row can be left out, so nothing speaks for more than the simplest
            tuning = Tuning(
                pooling=candidates.poolings[0],
                shrinkage=candidates.shrinkages[-1],
                power=1.0,
                offsets=np.zeros(n_classes),
                tail_dof=candidates.tail_dofs[0],
            )
        offsets = np.zeros(len(self.groups))
        offsets[self._present] = tuning.offsets
        return replace(tuning, offsets=offsets, scorecard=card), notices

    def _log_densities(self, rows: ClassRows, tuning: Tuning) -> Matrix:
        """Return leave-one-out log densities, (rows, classes), up to a constant for each row."""
        chosen = Candidates((tuning.pooling,), (tuning.tail_dof,), (tuning.shrinkage,))
        return next(left_out_log_densities(self.blends, rows, tuning.pooling, chosen))[0].T

    def _earlier_scores(self, previous: GaussianFit, candidates: Candidates) -> Scorecard:
        """Return the previous fit's scorecard, faded by how much the classes have grown since.

        It is blank if that fit kept none for these candidates.
        """
        card = previous.tuning.scorecard if previous.tuning else None
        if card is None or card.losses.shape[:-1] != candidates.shape:
            return Scorecard.blank(candidates.shape, len(self._present))
        places = np.searchsorted(self._present, np.flatnonzero(previous.class_weights))
        before = previous.class_weights[self._present]
        growth = self._shares @ ((self.blends.weights + 1) / (before + 1))
        return card.scaled_to(card.weights / growth**_FADING).placed(places, len(self._present))

    def _from_scores(self, card: Scorecard, candidates: Candidates) -> tuple[Tuning, list[Notice]]:
        """Choose a tuning from the scores of several batches.

        A class whose rows all came early has next to no scores, so simulated Gaussian rows stand in
        for them. If such a class is too large for that to be chance, the rows were sorted. Then
        only the most pooled covariance is trusted, and the update is refused if that costs too
        much.
        """
        weights = self.blends.weights
        usual = weights / (1 + _FADING)
        lacking = (card.weights < usual / 10) & (weights > 1 + 1e-6)
        if lacking.any():
            card += scorecard(
                self.blends, stand_ins(self._present_moments, usual * lacking), candidates
            )
        # Faded scores are as precise as about twice their weight in rows.
        card = card.scaled_to(self._shares * min(2 * card.weights.sum(), weights.sum()))
        if not (weights[lacking] >= _SORTED_ROWS).any():
            return best_tuning(card, candidates), []
        # Stand-ins flatter a class's own covariance, and say nothing sound of the offsets.
        losses = card.losses.sum(axis=-1)
        allowed = max(_MOST_LOSS_FOR_A_ROW * card.weights.sum(), _LOSS_BY_CHANCE)
        if losses[0].min() - losses.min() > allowed:
            raise InputError(
                "Some classes' rows all came before the others', so no covariance can be chosen "
                "for them, and they differ too much in spread to share one. Refit on all the rows, "
                'shuffle them before they are split into batches, or name covariance="full".'
            )
        # With as much probability claimed as missed, every offset is 0.
        most_pooled = Scorecard(card.weights, card.losses[:1], card.missed[:1], card.missed[:1])
        return best_tuning(most_pooled, candidates), [_SORTED]

    def textbook_confusion(self, pooling: float) -> Matrix:
        """Return the leave-one-out confusion of the untuned rule, as shares of each true class.

        It is (true class, predicted class). Simulated rows stand in for those of earlier batches.
        """
        rows = self._newest
        if self.previous is not None:
            earlier = self.previous.class_weights[self._present]
            rows = self._scorable(rows + stand_ins(self._present_moments, earlier))
        textbook = Tuning(pooling, math.nan, 1.0, np.zeros(len(self._present)), math.inf)
        predicted = (self._log_densities(rows, textbook) + np.log(self._shares)).argmax(axis=1)
        counts = np.zeros((len(self._present),) * 2)
        np.add.at(counts, (rows.y, predicted), rows.weight)
        return counts / self.blends.weights[:, None]
