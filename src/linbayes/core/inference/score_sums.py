"""One pass's sums of the rows' scores, from which a sandwich is made."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from functools import reduce
from operator import add
from typing import Any

import numpy as np
from scipy import sparse

from linbayes.core.common.columns import Categories
from linbayes.core.common.row_design import RowDesign
from linbayes.core.inference.influence import Derivatives, Influence
from linbayes.core.linalg.arrays import Array, Indices, Mask, Matrix, Rows, Vector, dense, shifted
from linbayes.core.summaries.blocks import TILE_CELLS, Block

_FULL_LEVERAGE = 1 - 1e-8


@dataclass(frozen=True)
class Units:
    """Some rows, and how they were sampled."""

    rows: Block
    copies: Vector  # the identical and independent rows that each stands for
    power: Any  # on the likelihood of one copy: a sampling weight, or a count of trials
    starts: Indices | None = None  # of the runs of rows that are one row's trials
    clusters: Categories | None = None
    strata: Categories | None = None

    @staticmethod
    def of(row_design: RowDesign, rows: Block) -> Units:
        """Take each row as a unit of its own."""
        ones = np.ones(len(rows))
        weights = ones if rows.weight is None or row_design.precisions else rows.weight
        return Units(rows, ones, weights) if row_design.sampled else Units(rows, weights, ones)


@dataclass(frozen=True)
class LabelledSums:
    labels: Any = field(default_factory=lambda: np.zeros(0, object))
    sums: Matrix = field(default_factory=lambda: np.zeros((0, 0)))

    @staticmethod
    def of(labels: Categories, values: Rows, weights: Vector) -> LabelledSums:
        used, codes = np.unique(labels.codes, return_inverse=True)
        members = sparse.csr_array((weights, (codes, np.arange(len(codes)))))
        return LabelledSums(np.array(labels.labels, dtype=object)[used], dense(members @ values))

    def __add__(self, other: LabelledSums) -> LabelledSums:
        if not (len(self.labels) and len(other.labels)):
            return self if len(self.labels) else other
        labels, codes = np.unique(np.append(self.labels, other.labels), return_inverse=True)
        sums = np.zeros((len(labels), self.sums.shape[1]))
        sums[codes[: len(self.labels)]] = self.sums
        sums[codes[len(self.labels) :]] += other.sums
        return LabelledSums(labels, sums)


@dataclass(frozen=True)
class RowScores:
    """The scores of one copy of each unit, and the information of them all.

    The last direction moves the linear predictor alone, as an effect of the unit's cluster would.
    """

    scores: Rows  # (units, directions)
    information: Any  # between those directions and the whitening ones
    pulls: Rows  # the information of each unit, between each direction and the last
    alone: Any = 0.0  # the information of the units that alone fix a coefficient
    n_alone: int = 0


@dataclass(frozen=True)
class ScoreSums:
    n_units: float
    information: Any
    total: Vector  # of the scores
    scatter: Any = 0.0  # of the scores about zero, where each row is a unit
    n_alone: int = 0
    by_label: LabelledSums = field(default_factory=LabelledSums)  # by cluster, or else by stratum
    pulls: LabelledSums = field(default_factory=LabelledSums)  # by cluster
    squares: Any = 0.0  # of each unit's last score, and of its last pull

    def __add__(self, other: ScoreSums) -> ScoreSums:
        return ScoreSums(*(getattr(self, f.name) + getattr(other, f.name) for f in fields(self)))

    def turned(self, turn: Matrix) -> ScoreSums:
        """Take sums in the design's own columns to those in the directions that are `turn`'s."""

        def both(square: Any) -> Any:
            return turn.T @ square @ turn if np.ndim(square) else square

        by_label, pulls = (
            LabelledSums(own.labels, own.sums @ turn) if len(own.labels) else own
            for own in (self.by_label, self.pulls)
        )
        parts = both(self.information), self.total @ turn, both(self.scatter), self.n_alone
        return ScoreSums(self.n_units, *parts, by_label, pulls, self.squares)


def _scaled(rows: Rows, factors: Vector) -> Rows:
    if sparse.issparse(rows):
        return sparse.csr_array(rows.multiply(factors[:, None]))
    return rows * factors[:, None]


def _column(rows: Rows, at: int) -> Vector:
    return dense(rows[:, [at]])[:, 0]


def summed(
    scores: RowScores,
    copies: Vector,
    clusters: Categories | None,
    strata: Categories | None,
    stratum_factors: Mapping[str, float],
    last: int = -1,
) -> ScoreSums:
    """Add up some units' scores. `last` is the column that moves the linear predictor alone."""
    head = float(copies.sum()), scores.information, np.asarray(copies @ scores.scores)
    if clusters is not None:
        squares = [copies @ _column(own, last) ** 2 for own in (scores.scores, scores.pulls)]
        by_cluster = (
            LabelledSums.of(clusters, own, copies) for own in (scores.scores, scores.pulls)
        )
        return ScoreSums(*head, 0.0, 0, next(by_cluster), next(by_cluster), np.array(squares))
    by_stratum, weights = LabelledSums(), copies
    if strata is not None:
        by_stratum = LabelledSums.of(strata, scores.scores, copies)
        factors = np.array([stratum_factors.get(label, 0.0) for label in strata.labels])
        weights = copies * factors[strata.codes]
    scatter = dense(_scaled(scores.scores, weights).T @ scores.scores) + scores.alone
    return ScoreSums(*head, scatter, scores.n_alone, by_stratum)


@dataclass(frozen=True)
class Scorer:
    """Turns units into sums of scores. Without clusters or strata, they are HC3's."""

    influence: Influence
    directions: Matrix | None  # None for the design's own columns, which may be sparse
    whitening: Matrix | None = None  # where it is other than the directions, as with groups
    stratum_factors: Mapping[str, float] = field(default_factory=dict)

    def __call__(self, units: Units) -> ScoreSums:
        return reduce(add, self._of_tiles(units))

    def _derivatives(self, rows: Block) -> Derivatives:
        """With groups, a posterior's scores are averaged over η, which makes them marginal."""
        predictor = self.influence.predictor
        if predictor.classical or not rows.groups or predictor.family.link.linear:
            return self.influence.derivatives(rows)
        sds = np.sqrt(np.concatenate(list(map(predictor.first_variances, rows.pieces(width=512)))))
        down, up = (self.influence.derivatives(rows, side * sds) for side in (-1, 1))
        return Derivatives((down.slopes + up.slopes) / 2, (down.curvatures + up.curvatures) / 2)

    def _of_tiles(self, units: Units) -> Iterator[ScoreSums]:
        rows, terms = units.rows, self._derivatives(units.rows)
        slopes = terms.slopes * units.power[:, None]
        curvatures = terms.curvatures * units.power[:, None, None]
        kept: Any = slice(None)
        if (starts := units.starts) is not None:
            slopes, curvatures = (np.add.reduceat(own, starts) for own in (slopes, curvatures))
            rows, kept = rows.take(starts), starts
        width = 0 if self.directions is None else self.directions.shape[1] * slopes.shape[1]
        corrected = units.clusters is None and units.strata is None
        for span in rows.spans(4 * TILE_CELLS, width=width):
            copies = units.copies[kept][span]
            score = self._in_columns if self.directions is None else self._in_directions
            scores = score(rows.piece(span), slopes[span], curvatures[span], copies, corrected)
            clusters, strata = (own and own[kept][span] for own in (units.clusters, units.strata))
            last = 0 if self.directions is None else -1
            yield summed(scores, copies, clusters, strata, self.stratum_factors, last)

    def _in_directions(
        self, rows: Block, slopes: Matrix, curvatures: Array, copies: Vector, corrected: bool
    ) -> RowScores:
        assert self.directions is not None
        whitening = self.directions if self.whitening is None else self.whitening
        left = self.influence.loadings(rows, self.directions)
        right = left if self.whitening is None else self.influence.loadings(rows, whitening)
        bent = curvatures @ right if right.shape[1] > 1 else curvatures * right
        flat = (left * copies[:, None, None]).reshape(-1, left.shape[2])
        information = flat.T @ bent.reshape(len(flat), -1)
        information += self.influence.information_within_rows(rows, self.directions, whitening)
        of_alone: Any = 0.0
        n_alone = 0
        if corrected:
            leverages = bent[:, :, :-1] @ left[:, :, :-1].swapaxes(1, 2)
            leverages *= np.minimum(copies, 1.0)[:, None, None]
            alone = _fixes_a_coefficient(leverages)
            slack = np.eye(slopes.shape[1]) - leverages * ~alone[:, None, None]
            if slopes.shape[1] > 1:
                slopes = np.asarray(np.linalg.solve(slack, slopes[:, :, None])[:, :, 0], float)
            else:
                slopes = slopes / slack[:, 0]
            of_alone = np.tensordot(left[alone], bent[alone], ((0, 1), (0, 1)))
            n_alone = int(alone.sum())
        scores, pulls = (np.einsum("rk,rkd->rd", own, left) for own in (-slopes, bent[:, :, -1]))
        return RowScores(scores, information, pulls, of_alone, n_alone)

    def _in_columns(
        self, rows: Block, slopes: Matrix, curvatures: Array, copies: Vector, corrected: bool
    ) -> RowScores:
        """A large category gives a row few entries in these columns, and many in any others."""
        predictor, slope, curvature = self.influence.predictor, slopes[:, 0], curvatures[:, 0, 0]
        centred = sparse.csr_array(shifted(rows.x, predictor.centre))
        columns = sparse.csr_array(sparse.hstack([np.ones((len(rows), 1)), centred]))
        pulls, alone = _scaled(columns, curvature), np.zeros(len(rows), bool)
        if corrected:
            leverages = curvature * predictor.covariances(rows)[:, 0, 0] * np.minimum(copies, 1.0)
            alone = leverages > _FULL_LEVERAGE
            slope = slope / (1 - leverages * ~alone)
        information, of_alone = (dense(_scaled(pulls, own).T @ columns) for own in (copies, alone))
        return RowScores(_scaled(columns, -slope), information, pulls, of_alone, int(alone.sum()))


def _fixes_a_coefficient(leverages: Array) -> Mask:
    """Say which rows have a leverage of 1 in some direction, so that no residual is left."""
    if leverages.shape[1] == 1:
        return np.asarray(leverages[:, 0, 0] > _FULL_LEVERAGE)
    alone = np.abs(leverages).sum(axis=(1, 2)) > _FULL_LEVERAGE
    alone[alone] = np.linalg.eigvals(leverages[alone]).real.max(axis=1) > 1 - 1e-4
    return np.asarray(alone)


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
