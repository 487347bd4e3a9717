"""This module finds the rows' scores in Cox's model, for a sandwich covariance.

Under the partial likelihood a row's score depends on the other rows, through the risk sets.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from linbayes.common.arrays import Indices, Matrix, Vector, capped_exp, dense, or_one
from linbayes.core.fits.hazards import CoxBaseline
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.inference.score_sums import RowScores, ScoreSums, Units, summed
from linbayes.core.posterior.directions import normals_for
from linbayes.core.predictive.cox import StepBaseline
from linbayes.core.predictive.span_errors import SpanErrors
from linbayes.core.summaries.blocks import TILE_CELLS, Block
from linbayes.core.summaries.bounds import is_exact
from linbayes.core.summaries.varying import by_owner

_MOST_APART = 20  # strata with spans of their own; further ones pool theirs with earlier ones'
_MOST_SPANS, _MOST_IN_ALL = 16, 160  # in one stratum, and in all of those
_NEGLIGIBLE = 1e-9  # a variance, as a share of the model's own


def _ends_of_spans(baseline: StepBaseline, n_spans: int) -> Indices:
    """Cut a baseline's steps into spans, and count the steps up to the ends of each.

    The spans are even in the mean of two shares: of the steps, and of the hazard.
    """
    if (n_steps := len(baseline.times)) <= n_spans:
        return np.minimum(np.arange(n_spans + 1), n_steps)
    shares = (np.arange(1, n_steps + 1) / n_steps + baseline.hazards / baseline.hazards[-1]) / 2
    # The margin keeps rounding from moving an end.
    return np.searchsorted(shares, np.arange(n_spans + 1) / n_spans * (1 + 1e-9))


@dataclass(frozen=True)
class CoxScorer:
    """A function from units to the sums of their scores, as `Scorer` is for other models.

    The columns are the slopes' score residuals, in whitened coordinates; then those of the
    baselines' gains in each span of `SpanErrors`; and last the martingale residual.
    """

    fit: RegressionFit
    cox: CoxBaseline
    root: Matrix  # of the model's own covariance
    stratum_factors: Mapping[str, float] = field(default_factory=dict)

    @cached_property
    def _ends(self) -> Indices:
        """The number of steps up to the ends of each span: (strata, spans + 1)."""
        n_spans = min(_MOST_SPANS, _MOST_IN_ALL // min(len(self.cox.baselines), _MOST_APART))
        return np.array([_ends_of_spans(baseline, n_spans) for baseline in self.cox.baselines])

    def _spans_of(self, baselines: Sequence[StepBaseline]) -> SpanErrors:
        """Return the spans, with the errors that these baselines' own variances give them."""
        pairs = zip(baselines, self._ends, strict=True)
        edges = np.array([np.append(0.0, baseline.variances)[ends] for baseline, ends in pairs])
        return SpanErrors(edges, np.eye(min(len(edges), _MOST_APART) * (edges.shape[1] - 1)))

    @cached_property
    def _spans(self) -> SpanErrors:
        return self._spans_of(self.cox.baselines)

    def __call__(self, units: Units) -> ScoreSums:
        """Sum the units' scores: for the slopes, the baselines, and the martingale residual."""
        rows = units.rows
        if (varying := self.cox.varying) is None:
            scores, with_last = self._of_rows(rows)
        else:
            by_run, width = [], len(self.root) + len(self._spans.root)
            for run in rows.pieces(4 * TILE_CELLS, width=varying.n_periods * width):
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
        of_baselines = self._baseline_scores(rows, eta)
        scores = np.column_stack([of_slopes, of_baselines, is_exact(rows.bounds) - expected_events])
        with_last = np.column_stack([x @ self.root[1:], np.ones(len(x))]) * expected_events[:, None]
        return scores, with_last

    def _baseline_scores(self, rows: Block, eta: Vector) -> Matrix:
        """Return each row's share of the error in each span, over the model's sd of that error."""
        assert self.cox.row_gradients is not None and rows.bounds is not None
        spans, strata = self._spans, rows.stratum
        errors = self.cox.row_gradients.on_baseline(self._ends, eta, rows.bounds, strata)
        shares = np.zeros((len(rows), spans.n_apart, spans.n_spans))
        shares[np.arange(len(rows)), strata % spans.n_apart] = errors / spans.scales[strata]
        return shares.reshape(len(rows), -1)

    def _factors_of_pools(self, covariance: Matrix) -> Vector:
        """Return a factor on the variance of each span's steps, where strata pool their errors.

        A stratum then has little of its pool's error. So its own steps are widened, until their
        sums from time 0 vary as the pool's do.
        """
        spans = self._spans
        if len(spans.edges) == spans.n_apart:
            return np.ones(len(covariance))
        factors = []
        for pool in range(spans.n_apart):
            sds = np.sqrt(np.diff(spans.edges[pool :: spans.n_apart])).sum(axis=0)
            block = covariance[spans.places(pool), spans.places(pool)]
            factors.append(block.diagonal() + 2 * np.tril(block, -1) @ sds / or_one(sds))
        return np.maximum(np.concatenate(factors), 1.0)

    def under_design(self, of_slopes: Matrix, between: Matrix, of_spans: Matrix) -> CoxBaseline:
        """Return the baselines with the design's errors, given three blocks of their covariance.

        Those are the whitened slopes', that between them and the spans, and the spans'. The spans'
        regression on the slopes joins each baseline's `slopes`, and what is left is `SpanErrors`.
        """
        spans = self._spans
        # A span with one cluster at risk has no score, so the model's own variance stands in.
        of_spans = of_spans + np.diag(of_spans.diagonal() < _NEGLIGIBLE)
        regression = np.linalg.pinv(of_slopes, _NEGLIGIBLE, hermitian=True) @ between
        values, axes = np.linalg.eigh(of_spans - between.T @ regression)
        root = (axes * np.sqrt(np.maximum(values, 0.0))) @ axes.T
        on_slopes = regression.T @ normals_for(self.root[1:], np.eye(len(self.root) - 1))
        factors = self._factors_of_pools(root @ root.T)
        baselines = []
        for stratum, baseline in enumerate(self.cox.baselines):
            places = spans.places(stratum)
            moves = spans.loadings(stratum, baseline.variances) @ on_slopes[places]
            steps = np.diff(baseline.variances, prepend=0.0)
            steps *= np.repeat(factors[places], np.diff(self._ends[stratum]))
            baselines.append(
                replace(baseline, slopes=baseline.slopes - moves, variances=steps.cumsum())
            )
        errors = replace(self._spans_of(baselines), root=root / np.sqrt(factors)[:, None])
        return CoxBaseline(tuple(baselines), varying=self.cox.varying, design_errors=errors)
