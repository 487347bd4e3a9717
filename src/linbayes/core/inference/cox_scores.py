"""This module finds the rows' scores in Cox's model, for a sandwich covariance.

Under the partial likelihood a row's score depends on the other rows, through the risk sets.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from linbayes.common.arrays import Indices, Matrix, Vector, capped_exp, dense, or_one
from linbayes.core.fits.hazards import CoxBaseline
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.inference.score_sums import RowScores, ScoreSums, Units, summed
from linbayes.core.predictive.cox import StepBaseline
from linbayes.core.summaries.blocks import TILE_CELLS, Block
from linbayes.core.summaries.bounds import is_exact
from linbayes.core.summaries.varying import by_owner

# The shares of the event times at which a baseline's variance is estimated.
_SHARES = np.array([0.1, 0.3, 0.5, 0.7, 0.9, 1.0])
_MOST_APART = 20  # strata with columns of their own; further ones share those of earlier ones


def _checkpoints(baseline: StepBaseline) -> Indices:
    """Return the indices of the event times at which a baseline's variance is estimated."""
    return np.ceil(_SHARES * len(baseline.times)).astype(np.intp) - 1


@dataclass(frozen=True)
class CoxScorer:
    """A function from units to the sums of their scores, as `Scorer` is for other models.

    The columns are the slopes' score residuals, in whitened coordinates; then those of each
    cumulative baseline at its checkpoints; and last the martingale residual.
    """

    fit: RegressionFit
    cox: CoxBaseline
    root: Matrix  # of the model's own covariance
    stratum_factors: Mapping[str, float] = field(default_factory=dict)

    @cached_property
    def _n_apart(self) -> int:
        """The number of strata whose baselines have columns of their own."""
        return min(len(self.cox.baselines), _MOST_APART)

    def __call__(self, units: Units) -> ScoreSums:
        """Sum the units' scores: for the slopes, the baselines, and the martingale residual."""
        rows = units.rows
        if (varying := self.cox.varying) is None:
            scores, with_last = self._of_rows(rows)
        else:
            by_run = []
            for run in rows.pieces(4 * TILE_CELLS, width=varying.n_periods * len(self.root)):
                spans, owners = varying.split(run)
                by_run.append([by_owner(values, owners) for values in self._of_rows(spans)])
            scores, with_last = map(np.concatenate, zip(*by_run, strict=True))
        row_scores = RowScores(scores * units.power[:, None], 0.0, with_last * units.power[:, None])
        return summed(row_scores, units.copies, units.clusters, units.strata, self.stratum_factors)

    def _of_rows(self, rows: Block) -> tuple[Matrix, Matrix]:
        """Return the `scores` and `with_last` of rows whose hazards are proportional."""
        fit = self.fit
        assert self.cox.row_gradients is not None and rows.bounds is not None
        x = dense(rows.x) - fit.centre
        eta = fit.linear_predictor(rows, 0)
        expected_events = capped_exp(eta) * self.cox.over_watched_time(
            rows, np.zeros(len(fit.centre))
        )
        of_slopes = self.cox.row_gradients.of(x, eta, rows.bounds, rows.stratum) @ self.root[1:]
        of_baselines = self._baseline_scores(rows, capped_exp(eta))
        scores = np.column_stack([of_slopes, of_baselines, is_exact(rows.bounds) - expected_events])
        with_last = np.column_stack([x @ self.root[1:], np.ones(len(x))]) * expected_events[:, None]
        return scores, with_last

    def _baseline_scores(self, rows: Block, risks: Vector) -> Matrix:
        """Return each row's share of the error of Breslow's estimate, over the model's sd of it.

        Up to time t that is the integral of dM / S, for the row's martingale M and the risk set's
        total risk S. The model's own variance is the integral of dN / S², which it has kept.
        """
        assert rows.bounds is not None
        shares = np.zeros((len(rows), self._n_apart, len(_SHARES)))
        for stratum in np.unique(rows.stratum):
            baseline = self.cox.baselines[stratum]
            if not len(baseline.times):
                continue
            members = np.flatnonzero(rows.stratum == stratum)
            bounds = rows.bounds[members]
            ends = _checkpoints(baseline) + 1
            hazards = np.append(0.0, baseline.hazards)
            variances = np.append(0.0, baseline.variances)
            first, last = (baseline.passed(bounds[key])[:, None] for key in ("entry", "low"))
            inverse_risks = np.append(0.0, np.diff(variances) / or_one(np.diff(hazards)))
            of_event = is_exact(bounds)[:, None] * (last <= ends) * inverse_risks[last]
            exposed = variances[np.minimum(last, ends)] - variances[np.minimum(first, ends)]
            errors = of_event - risks[members, None] * exposed
            shares[members, stratum % self._n_apart] = errors / np.sqrt(or_one(variances[ends]))
        return shares.reshape(len(rows), -1)

    def baselines(self, variances: Vector) -> tuple[StepBaseline, ...]:
        """Return the baselines with the design's variances, given those of their scores.

        Those are ratios to the model's own variance, and are interpolated between checkpoints.
        """
        places = np.arange(len(self.cox.baselines)) % self._n_apart
        n_sharing = np.bincount(
            places, [len(baseline.times) > 0 for baseline in self.cox.baselines]
        )
        ratios = variances.reshape(self._n_apart, -1) / np.maximum(n_sharing, 1)[:, None]
        widened = []
        for baseline, place in zip(self.cox.baselines, places, strict=True):
            if len(baseline.times):
                factors = np.interp(
                    np.arange(len(baseline.times)), _checkpoints(baseline), ratios[place]
                )
                rising = np.maximum.accumulate(baseline.variances * factors)
                baseline = replace(baseline, variances=rising)
            widened.append(baseline)
        return tuple(widened)
