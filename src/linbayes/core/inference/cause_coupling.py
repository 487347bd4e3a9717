"""The covariance between the errors of several causes' fits, where rows come in clusters.

Independent rows leave those errors uncorrelated. But a cluster that is frail in every way moves
all the hazards together. That is measured as for a Poisson regression of each row's events on its
`features`, whose sandwich over the clusters' martingale residuals has a block for each two causes.
Only the blocks between different causes are used, as each fit has its own errors.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from linbayes.common.arrays import Array, Matrix, dense, or_one
from linbayes.common.columns import Categories
from linbayes.common.row_design import APART
from linbayes.core.fits.causes import CompetingFit
from linbayes.core.inference.score_sums import LabelledSums
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.bounds import is_exact

_MOST_STRATA, _MOST_COLUMNS = 25, 100  # that have features of their own
_MOST_CORRELATION = 0.95  # as the covariance and the variances are estimated apart


def features(fit: CompetingFit, rows: Block) -> Matrix:
    """Return a column for each stratum's level, and then the plain columns about their centre."""
    layout = fit.layouts[0]
    n_plain, n_strata = min(layout.n_plain, _MOST_COLUMNS), len(layout.strata)
    levels = np.eye(n_strata)[rows.stratum] if 0 < n_strata <= _MOST_STRATA else np.ones(len(rows))
    return np.column_stack([levels, dense(rows.x[:, :n_plain]) - fit.fits[0].centre[:n_plain]])


@dataclass(frozen=True)
class ClusterResiduals:
    """Sums over some labelled rows, which merge by `+`."""

    by_cluster: LabelledSums  # of the features times the events, and the expected ones, by cause
    information: Array  # (causes, features, features)
    totals: Matrix  # (2, causes): the events, and those expected

    @staticmethod
    def of(fit: CompetingFit, rows: Block, clusters: Categories) -> ClusterResiduals:
        counts = np.empty((2, len(fit.fits), len(rows)))
        for cause, (own, block) in enumerate(zip(fit.fits, rows.further, strict=True)):
            assert block.bounds is not None
            (predictive,) = own.predictives(block)
            entry, stop = block.bounds["entry"], block.bounds["low"]
            reached = np.where(entry > 0, predictive.cdf_and_sf(np.maximum(entry, 0.0))[1], 1.0)
            expected = np.log((reached + 1e-300) / (predictive.cdf_and_sf(stop)[1] + 1e-300))
            counts[:, cause] = is_exact(block.bounds), expected
        counts, x = rows.weighted(counts), features(fit, rows)
        products = np.einsum("kcr,rf->rkcf", counts, x).reshape(len(rows), -1)
        information = np.array([(x.T * expected) @ x for expected in counts[1]])
        by_cluster = LabelledSums.of(clusters, products, np.ones(len(rows)))
        return ClusterResiduals(by_cluster, information, counts.sum(axis=2))

    def __add__(self, other: ClusterResiduals) -> ClusterResiduals:
        return ClusterResiduals(
            self.by_cluster + other.by_cluster,
            self.information + other.information,
            self.totals + other.totals,
        )

    def coupling(self) -> Matrix:
        """Return the covariance of all the causes' coefficients of the features."""
        n_causes, size, _ = self.information.shape
        events, expected = np.moveaxis(self.by_cluster.sums.reshape(-1, 2, n_causes, size), 1, 0)
        # With many ties, the cumulative hazards add up to more than the events.
        ratios = (self.totals[0] / self.totals[1])[:, None]
        sds = or_one(np.sqrt(np.einsum("cff->cf", self.information)))
        scales = sds[:, :, None] * sds[:, None]
        inverses = np.linalg.pinv(self.information / scales, 1e-10, hermitian=True) / scales
        moves = np.einsum("gcf,cfe->gce", events / ratios - expected, inverses)
        moves = moves.reshape(len(moves), -1)
        names = [label.partition(APART)[0] for label in self.by_cluster.labels]
        _, strata, sizes = np.unique(names, return_inverse=True, return_counts=True)
        sums = np.zeros((len(sizes), moves.shape[1]))
        np.add.at(sums, strata, moves)
        moves -= (sums / sizes[:, None])[strata]
        return np.asarray((moves.T * (sizes / np.maximum(sizes - 1, 1))[strata]) @ moves)


def covariances(variances: Matrix, on_features: Array | None, coupling: Matrix | None) -> Array:
    """Return the covariances of some functions of each cause's fit: (functions, causes, causes).

    `variances` is (causes, functions). `on_features` has their gradients, with a last axis of
    features, and is given where there is a `coupling`.
    """
    n_causes = len(variances)
    identity = np.eye(n_causes)
    if coupling is None or on_features is None:
        return variances.T[:, :, None] * identity
    blocks = coupling.reshape(n_causes, -1, n_causes, on_features.shape[2])
    between = np.einsum("cnf,cfde,dne->ncd", on_features, blocks, on_features, optimize=True)
    sds = np.sqrt(variances.T)
    products = sds[:, :, None] * sds[:, None]
    most = _MOST_CORRELATION * products
    return np.where(identity > 0, products, np.clip(between, -most, most))
