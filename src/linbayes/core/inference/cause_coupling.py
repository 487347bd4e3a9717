"""The covariance between the errors of several causes' fits, under a sampling design.

Independent rows leave those errors uncorrelated. But a cluster that is frail in every way moves
all the hazards together, and so does a row of large weight. That is measured as for a Poisson
regression of the events on some `Features`, whose sandwich over the units' martingale residuals
has a block for each two causes. Only the blocks between different causes are used, as each fit has
its own errors.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import block_diag

from linbayes.common.arrays import Array, Indices, Matrix, Numbers, Vector, dense, or_one
from linbayes.common.row_design import APART
from linbayes.core.fits.causes import CompetingFit
from linbayes.core.fits.hazards import cox_baseline
from linbayes.core.inference.score_sums import LabelledSums, Units
from linbayes.core.predictive.incidence import Cells
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.bounds import ROUNDING, is_exact

_MOST_STRATA, _MOST_COLUMNS = 25, 100  # that have features of their own
_MOST_CORRELATION = 0.95  # as the covariance and the variances are estimated apart
_CUTS = np.array([0.12, 0.3, 0.6])  # shares of the events, as frailty matters most early on


def _cuts(fit: CompetingFit) -> Vector:
    """Return a few times that divide the events, by their own times or by a baseline's breaks."""
    steps = [own.times for cox in map(cox_baseline, fit.fits) if cox for own in cox.baselines]
    times = np.concatenate([*steps, *(layout.breaks or () for layout in fit.layouts)])
    places = (_CUTS * len(times)).astype(np.intp)
    return np.unique(np.partition(times, places)[places]) if len(times) else times


@dataclass(frozen=True)
class Features:
    """A level for each stratum in each of a few periods, and the plain columns about a centre."""

    cuts: Vector  # the times between the periods
    strata: Matrix  # (rows, strata): indicators
    x: Matrix
    periods: Indices | None = None  # of each of some cells of time

    @staticmethod
    def of(fit: CompetingFit, rows: Block) -> Features:
        layout = fit.layouts[0]
        n_plain, n_strata = min(layout.n_plain, _MOST_COLUMNS), len(layout.strata)
        are_few = 0 < n_strata <= _MOST_STRATA
        strata = np.eye(n_strata)[rows.stratum] if are_few else np.ones((len(rows), 1))
        x = dense(rows.x[:, :n_plain]) - fit.fits[0].centre[:n_plain]
        return Features(_cuts(fit), strata, x)

    def period_of(self, times: Vector) -> Indices:
        return np.searchsorted(self.cuts * (1 + ROUNDING), times)

    def in_cells(self, cells: Cells) -> Features:
        return replace(self, periods=self.period_of(cells.times[cells.edges[1:]]))

    def summed(self, weights: Array) -> Array:
        """Return each row's Σ weight × features, for weights that are (..., rows, periods)."""
        levels = (weights[..., None] * self.strata[:, None]).reshape(*weights.shape[:-1], -1)
        return np.concatenate([levels, weights.sum(axis=-1)[..., None] * self.x], axis=-1)

    def gradients(self, weights: Array) -> Array:
        """Return the same for weights that are (..., rows, cells)."""
        return self.summed(weights @ np.eye(len(self.cuts) + 1)[self.periods])


@dataclass(frozen=True)
class UnitResiduals:
    """Sums over some labelled rows, which merge by `+`.

    A row's products are its features times its events, and times those expected, by cause.
    """

    # Of the products and then the units: by cluster or, if each row is a unit, by survey stratum.
    by_label: LabelledSums
    scatter: Numbers  # of the rows' products, or 0 with clusters
    information: Array  # (causes, features, features)
    totals: Matrix  # (2, causes): the events, and those expected

    @staticmethod
    def of(fit: CompetingFit, units: Units) -> UnitResiduals:
        rows, features = units.rows, Features.of(fit, units.rows)
        periods = np.eye(len(features.cuts) + 1)
        counts = np.empty((2, len(fit.fits), len(rows), len(periods)))
        for cause, (own, block) in enumerate(zip(fit.fits, rows.further, strict=True)):
            assert block.bounds is not None
            (predictive,) = own.predictives(block)
            entry, stop = block.bounds["entry"], block.bounds["low"]
            ends = (np.clip(cut, entry, stop) for cut in (-1.0, *features.cuts, np.inf))
            lasting = np.array([predictive.cdf_and_sf(np.maximum(end, 0.0))[1] for end in ends])
            lasting[0, entry <= 0] = 1.0
            counts[0, cause] = periods[features.period_of(stop)] * is_exact(block.bounds)[:, None]
            counts[1, cause] = -np.diff(np.log(lasting.T + 1e-300))
        counts *= units.power[:, None]
        products = np.moveaxis(features.summed(counts), 2, 0).reshape(len(rows), -1)
        counts *= units.copies[:, None]
        information = np.zeros(())
        for period, expected in zip(periods, np.moveaxis(counts[1], 2, 0), strict=True):
            x = features.summed(np.tile(period, (len(rows), 1)))
            information = information + (x.T * expected[:, None]) @ x
        labels = units.strata if units.clusters is None else units.clusters
        assert labels is not None
        by_label = LabelledSums.of(
            labels, np.column_stack([products, np.ones(len(rows))]), units.copies
        )
        scatter = (products.T * units.copies) @ products if units.clusters is None else 0.0
        return UnitResiduals(by_label, scatter, information, counts.sum(axis=(2, 3)))

    def __add__(self, other: UnitResiduals) -> UnitResiduals:
        return UnitResiduals(
            self.by_label + other.by_label,
            self.scatter + other.scatter,
            self.information + other.information,
            self.totals + other.totals,
        )

    def _variance(self) -> Matrix:
        """Return the variance of the products' total, from their scatter within survey strata."""
        sums, n_units = self.by_label.sums[:, :-1], self.by_label.sums[:, -1]
        if isinstance(self.scatter, np.ndarray):
            return np.asarray(self.scatter - (sums.T / n_units) @ sums)
        names = [label.partition(APART)[0] for label in self.by_label.labels]
        _, strata, sizes = np.unique(names, return_inverse=True, return_counts=True)
        totals = np.zeros((len(sizes), sums.shape[1]))
        np.add.at(totals, strata, sums)
        gaps = sums - (totals / sizes[:, None])[strata]
        return np.asarray((gaps.T * (sizes / np.maximum(sizes - 1, 1))[strata]) @ gaps)

    def coupling(self) -> Matrix:
        """Return the covariance of all the causes' coefficients of the features."""
        sds = or_one(np.sqrt(np.maximum(np.einsum("cff->cf", self.information), 0.0)))
        scales = sds[:, :, None] * sds[:, None]
        inverses = np.linalg.pinv(self.information / scales, 1e-10, hermitian=True) / scales
        # With many ties, the cumulative hazards add up to more than the events.
        ratios = (self.totals[0] / self.totals[1])[:, None, None]
        moves = np.vstack([block_diag(*inverses / ratios), -block_diag(*inverses)])
        return np.asarray(moves.T @ self._variance() @ moves)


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
