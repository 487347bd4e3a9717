"""Errors that don't assume the model's own variance: HC3 for rows, and the sandwich for clusters.

Rows are seen in the coordinates where the model's own covariance is the identity.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from linbayes.core.common.columns import Categories
from linbayes.core.linalg.arrays import (
    Array,
    Indices,
    Mask,
    Matrix,
    Rows,
    Vector,
    dense,
    gram,
    shifted,
)
from linbayes.core.linalg.stacks import by_level
from linbayes.core.posterior.levels import LevelSpread
from linbayes.core.posterior.predictor import Predictor
from linbayes.core.summaries.blocks import TILE_CELLS, Block
from linbayes.core.summaries.risk_sets import RowGradients

_FULL_LEVERAGE = 1 - 1e-8


def _loadings(predictor: Predictor, rows: Block) -> Array:
    """Shape (rows, predictors, coordinates)."""
    return predictor.times(rows, predictor.root).transpose(1, 0, 2)


def _tiles(predictor: Predictor, rows: Block) -> Iterator[tuple[slice, Array]]:
    for span in rows.spans(4 * TILE_CELLS, width=predictor.root.shape[1] * len(predictor.centred)):
        yield span, _loadings(predictor, rows.piece(span))


def row_meat(
    predictor: Predictor, rows: Block, copies: Vector, starts: Indices | None
) -> tuple[Matrix, int]:
    """Also the count of rows that alone fix a coefficient, for which the model's variance stands.

    Each row counts `copies` times. Given `starts`, each run of rows is one row's trials.
    """
    slopes, bends = predictor.row_terms(rows)
    if starts is not None:
        trials = np.asarray(rows.weight) / copies
        slopes = np.add.reduceat(slopes * trials[:, None], starts)
        bends = np.add.reduceat(bends * trials[:, None, None], starts)
        rows, copies = rows.take(starts), copies[starts]
    if isinstance(predictor.posterior, LevelSpread):
        return _meat_of_sparse(predictor, rows, slopes[:, 0], bends[:, 0, 0], copies)
    meat, n_alone = np.zeros((predictor.root.shape[1],) * 2), 0
    for span, z in _tiles(predictor, rows):
        leverage = (
            bends[span] @ (z @ z.swapaxes(-1, -2)) * np.minimum(copies[span], 1.0)[:, None, None]
        )
        alone = leverage.trace(axis1=1, axis2=2) > _FULL_LEVERAGE * z.shape[1]
        slack = np.eye(z.shape[1]) - leverage * ~alone[:, None, None]
        own = slopes[span, :, None]
        gradients = own / slack if z.shape[1] == 1 else np.linalg.solve(slack, own)
        moves = (gradients * z).sum(axis=1) * np.sqrt(copies[span])[:, None]
        meat += moves.T @ moves + np.einsum(
            "nki,nkl,nlj->ij", z[alone], bends[span][alone], z[alone], optimize=True
        )
        n_alone += int(alone.sum())
    return meat, n_alone


def _meat_of_sparse(
    predictor: Predictor, rows: Block, slopes: Vector, bends: Vector, copies: Vector
) -> tuple[Matrix, int]:
    """Summed in the design's own columns, where a row has few entries, and only then turned."""
    leverage = bends * predictor.covariances(rows)[:, 0, 0] * np.minimum(copies, 1.0)
    alone = leverage > _FULL_LEVERAGE
    weights = copies * (slopes / (1 - leverage * ~alone)) ** 2 + bends * alone
    sums = gram(shifted(rows.read(), predictor.centre), weights)
    return predictor.root.T @ sums @ predictor.root, int(alone.sum())


@dataclass(frozen=True)
class ClusterSums:
    labels: Any
    sums: Matrix

    @staticmethod
    def of(predictor: Predictor, rows: Block, copies: Vector, clusters: Categories) -> ClusterSums:
        from scipy.sparse import csr_array

        used, codes = np.unique(clusters.codes, return_inverse=True)
        slopes = predictor.row_terms(rows)[0] * copies[:, None]
        labels = np.array(clusters.labels, dtype=object)[used]
        if isinstance(predictor.posterior, LevelSpread):
            gradients = csr_array((slopes[:, 0], (codes, np.arange(len(rows)))))
            by_column = gradients @ shifted(rows.read(), predictor.centre) @ predictor.root[1:]
            return ClusterSums(
                labels, by_column + np.outer(gradients.sum(axis=1), predictor.root[0])
            )
        sums = np.zeros((len(used), predictor.root.shape[1]))
        for span, z in _tiles(predictor, rows):
            here, places = np.unique(codes[span], return_inverse=True)
            members = csr_array((np.ones(len(z)), (places, np.arange(len(z)))))
            sums[here] += members @ (slopes[span, :, None] * z).sum(axis=1)
        return ClusterSums(labels, sums)

    @staticmethod
    def of_risk_sets(
        own: RowGradients, predictor: Predictor, rows: Block, copies: Vector, clusters: Categories
    ) -> ClusterSums:
        """For a partial likelihood, in which a row's gradient depends on the others."""
        used, codes = np.unique(clusters.codes, return_inverse=True)
        each = own.of(
            dense(rows.x) - predictor.centre, predictor.eta(rows)[0], rows.y, rows.stratum
        )
        sums = by_level(codes, len(used), each.T * copies).T @ predictor.root[1:]
        return ClusterSums(np.array(clusters.labels, dtype=object)[used], sums)

    def __add__(self, other: ClusterSums) -> ClusterSums:
        labels, codes = np.unique(np.append(self.labels, other.labels), return_inverse=True)
        sums = np.zeros((len(labels), self.sums.shape[1]))
        sums[codes[: len(self.labels)]] = self.sums
        sums[codes[len(self.labels) :]] += other.sums
        return ClusterSums(labels, sums)


def sandwich_root(predictor: Predictor, meat: Matrix) -> Matrix:
    values, vectors = np.linalg.eigh(meat)
    return predictor.root @ (
        vectors * np.sqrt(np.where(values > 1e-13 * values.max(), values, 0.0))
    )


def unmeasured(meat: Matrix) -> Matrix:
    """The directions that no cluster's gradient has a part in, as orthonormal columns."""
    values, vectors = np.linalg.eigh(meat)
    return vectors[:, values <= 1e-11 * max(values.max(), 1.0)]


@dataclass(frozen=True)
class ClusterRange:
    """For each of some columns, the least and the greatest cluster in which it is not zero."""

    low: Vector
    high: Vector

    @staticmethod
    def of(columns: Rows, clusters: Categories) -> ClusterRange:
        # A number for each label, which is the same in every block.
        numbers = np.array(
            [zlib.crc32(label.encode(errors="replace")) for label in clusters.labels]
        )
        rows, places = columns.nonzero()
        low, high = np.full((2, columns.shape[1]), [[np.inf], [-np.inf]])
        np.minimum.at(low, places, numbers[clusters.codes[rows]])
        np.maximum.at(high, places, numbers[clusters.codes[rows]])
        return ClusterRange(low, high)

    def __add__(self, other: ClusterRange) -> ClusterRange:
        return ClusterRange(np.minimum(self.low, other.low), np.maximum(self.high, other.high))

    @property
    def confined(self) -> Mask:
        return self.low == self.high
