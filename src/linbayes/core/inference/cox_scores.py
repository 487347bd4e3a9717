"""The scores of Cox's partial likelihood, in which each row's depends on the other rows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from linbayes.core.families.hazard_laws import StepBaseline
from linbayes.core.fits.hazards import CoxBaseline
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.inference.score_sums import RowScores, ScoreSums, Units, summed
from linbayes.core.linalg.arrays import Indices, Matrix, Vector, capped_exp, dense, or_one
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.bounds import is_exact

_SHARES = np.array(
    [0.1, 0.3, 0.5, 0.7, 0.9, 1.0]
)  # of the event times, at which a baseline is tried
_MOST_APART = 20  # strata; further ones share their columns with earlier ones


def _tried(baseline: StepBaseline) -> Indices:
    return np.ceil(_SHARES * len(baseline.times)).astype(np.intp) - 1


@dataclass(frozen=True)
class CoxScorer:
    """Its scores are the slopes', the cumulative baseline's at a few times, and the martingale."""

    fit: RegressionFit
    cox: CoxBaseline
    root: Matrix  # of the model's own covariance
    stratum_factors: Mapping[str, float] = field(default_factory=dict)

    @cached_property
    def _n_apart(self) -> int:
        return min(len(self.cox.baselines), _MOST_APART)

    def __call__(self, units: Units) -> ScoreSums:
        fit, rows = self.fit, units.rows
        assert self.cox.row_gradients is not None and rows.bounds is not None
        x, eta = dense(rows.x) - fit.centre, fit.linear_predictor(rows, 0)
        expected = capped_exp(eta) * self.cox.over_watched_time(rows, np.zeros(len(fit.centre)))
        of_slopes = self.cox.row_gradients.of(x, eta, rows.bounds, rows.stratum) @ self.root[1:]
        of_baselines = self._of_baselines(rows, capped_exp(eta))
        scores = np.column_stack([of_slopes, of_baselines, is_exact(rows.bounds) - expected])
        pulls = np.column_stack([x @ self.root[1:], np.ones(len(x))]) * expected[:, None]
        each = RowScores(scores * units.power[:, None], 0.0, pulls * units.power[:, None])
        return summed(each, units.copies, units.clusters, units.strata, self.stratum_factors)

    def _of_baselines(self, rows: Block, risks: Vector) -> Matrix:
        """Return each row's share of the error of Breslow's estimate, over the model's sd of it.

        Up to time t that is the integral of dM / S, for the row's martingale M and the risk set's
        total risk S. The model's own variance is the integral of dN / S², which it has kept.
        """
        assert rows.bounds is not None
        shares = np.zeros((len(rows), self._n_apart, len(_SHARES)))
        for stratum in np.unique(rows.stratum):
            baseline, at = self.cox.baselines[stratum], np.flatnonzero(rows.stratum == stratum)
            if not len(baseline.times):
                continue
            bounds, tried = rows.bounds[at], _tried(baseline) + 1
            hazards, variances = (
                np.append(0.0, own) for own in (baseline.hazards, baseline.variances)
            )
            first, last = (baseline.passed(bounds[key])[:, None] for key in ("entry", "low"))
            inverse_risks = np.append(0.0, np.diff(variances) / or_one(np.diff(hazards)))
            seen = is_exact(bounds)[:, None] * (last <= tried) * inverse_risks[last]
            exposed = variances[np.minimum(last, tried)] - variances[np.minimum(first, tried)]
            errors = seen - risks[at, None] * exposed
            shares[at, stratum % self._n_apart] = errors / np.sqrt(or_one(variances[tried]))
        return shares.reshape(len(rows), -1)

    def baselines(self, variances: Vector) -> tuple[StepBaseline, ...]:
        """Return the baselines with the design's variances, given those of their scores."""
        places = np.arange(len(self.cox.baselines)) % self._n_apart
        sharing = np.bincount(places, [len(own.times) > 0 for own in self.cox.baselines])
        ratios = variances.reshape(self._n_apart, -1) / np.maximum(sharing, 1)[:, None]
        widened = []
        for baseline, place in zip(self.cox.baselines, places, strict=True):
            if len(baseline.times):
                factors = np.interp(np.arange(len(baseline.times)), _tried(baseline), ratios[place])
                rising = np.maximum.accumulate(baseline.variances * factors)
                baseline = replace(baseline, variances=rising)
            widened.append(baseline)
        return tuple(widened)
