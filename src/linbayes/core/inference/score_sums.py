"""This module sums the rows' scores in one pass, for a sandwich covariance.

A score is the gradient of a row's log likelihood along some directions of the coefficients.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import add

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from linbayes.common.arrays import (
    Array,
    Indices,
    Mask,
    Matrix,
    Numbers,
    Rows,
    Vector,
    dense,
    or_one,
    shifted,
)
from linbayes.common.columns import Categories
from linbayes.common.row_design import RowDesign
from linbayes.core.inference.influence import Derivatives, Influence
from linbayes.core.summaries.blocks import TILE_CELLS, Block
from linbayes.core.summaries.varying import VaryingRatios, by_owner

_FULL_LEVERAGE = 1 - 1e-8  # a leverage of 1, but for rounding


@dataclass(frozen=True)
class Units:
    """Some rows, and how they were sampled."""

    rows: Block
    copies: Vector  # the identical and independent rows that each stands for
    power: Vector  # on the likelihood of one copy: a sampling weight, or a count of trials
    starts: Indices | None = None  # of the runs of rows that are one row's trials
    clusters: Categories | None = None
    strata: Categories | None = None
    sampling_weights: Vector | None = None  # where they are a part of `power`

    @staticmethod
    def of(row_design: RowDesign, rows: Block) -> Units:
        """Take each row as a unit of its own."""
        ones = np.ones(len(rows))
        weights = ones if rows.weight is None or row_design.precisions else rows.weight
        if row_design.sampled:
            return Units(rows, ones, weights, sampling_weights=weights)
        return Units(rows, weights, ones)

    def count(self) -> float:
        """Count the independent units, of which a row of trials is one."""
        return float((self.copies if self.starts is None else self.copies[self.starts]).sum())


@dataclass(frozen=True)
class LabelledSums:
    """A row of sums for each of some labels. They merge by `+`."""

    labels: NDArray[np.object_] = field(default_factory=lambda: np.zeros(0, object))
    sums: Matrix = field(default_factory=lambda: np.zeros((0, 0)))

    @staticmethod
    def of(labels: Categories, values: Rows, weights: Vector) -> LabelledSums:
        """Return the weighted sum of the rows of `values` that have each label."""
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
    information: Numbers  # between those directions and the whitening ones
    with_last: Rows  # each unit's information between each direction and the last
    stand_in: Numbers = 0.0  # the model's own variance, for what the residuals can't show
    n_alone: int = 0  # of the units that alone fix a coefficient


@dataclass(frozen=True)
class ScoreSums:
    """The sums of some units' `RowScores`, which merge by `+`. A 0 stands for a matrix of zeros."""

    n_units: float
    information: Numbers
    total: Vector  # of the scores
    scatter: Numbers = 0.0  # of the scores about zero, where each row is a unit
    stand_in: Numbers = 0.0
    n_alone: int = 0
    by_label: LabelledSums = field(default_factory=LabelledSums)  # scores, by cluster or stratum
    with_last: LabelledSums = field(default_factory=LabelledSums)  # by cluster
    # With clusters: the units' sums of squares of the last column of `scores` and of `with_last`.
    squares: Vector = field(default_factory=lambda: np.zeros(2))

    def __add__(self, other: ScoreSums) -> ScoreSums:
        return ScoreSums(
            n_units=self.n_units + other.n_units,
            information=self.information + other.information,
            total=self.total + other.total,
            scatter=self.scatter + other.scatter,
            stand_in=self.stand_in + other.stand_in,
            n_alone=self.n_alone + other.n_alone,
            by_label=self.by_label + other.by_label,
            with_last=self.with_last + other.with_last,
            squares=self.squares + other.squares,
        )

    def in_directions(self, directions: Matrix) -> ScoreSums:
        """Take sums in the design's own columns to those along these directions, by column."""

        def of_square(square: Numbers) -> Numbers:
            return directions.T @ square @ directions if isinstance(square, np.ndarray) else square

        def of_labelled(sums: LabelledSums) -> LabelledSums:
            return LabelledSums(sums.labels, sums.sums @ directions) if len(sums.labels) else sums

        return replace(
            self,
            information=of_square(self.information),
            total=self.total @ directions,
            scatter=of_square(self.scatter),
            stand_in=of_square(self.stand_in),
            by_label=of_labelled(self.by_label),
            with_last=of_labelled(self.with_last),
        )


def _scaled(rows: Rows, factors: Vector) -> Rows:
    """Multiply each row of a dense or sparse matrix by its factor."""
    if sparse.issparse(rows):
        return sparse.csr_array(rows.multiply(factors[:, None]))
    return rows * factors[:, None]


def _column(rows: Rows, index: int) -> Vector:
    return dense(rows[:, [index]])[:, 0]


def summed(
    scores: RowScores,
    copies: Vector,
    clusters: Categories | None,
    strata: Categories | None,
    stratum_factors: Mapping[str, float],
    last: int = -1,
) -> ScoreSums:
    """Add up some units' scores: by cluster if they have any, and otherwise into their scatter.

    `stratum_factors` multiply each stratum's scatter. `last` is the column that moves the linear
    predictor alone.
    """
    total = np.asarray(copies @ scores.scores)
    sums = ScoreSums(float(copies.sum()), scores.information, total, stand_in=scores.stand_in)
    if clusters is not None:
        squares = [copies @ _column(rows, last) ** 2 for rows in (scores.scores, scores.with_last)]
        return replace(
            sums,
            by_label=LabelledSums.of(clusters, scores.scores, copies),
            with_last=LabelledSums.of(clusters, scores.with_last, copies),
            squares=np.array(squares),
        )
    weights = copies
    if strata is not None:
        sums = replace(sums, by_label=LabelledSums.of(strata, scores.scores, copies))
        factors = np.array([stratum_factors.get(label, 0.0) for label in strata.labels])
        weights = copies * factors[strata.codes]
    scatter = dense(_scaled(scores.scores, weights).T @ scores.scores)
    return replace(sums, scatter=scatter, n_alone=scores.n_alone)


@dataclass(frozen=True)
class Scorer:
    """A function from units to the sums of their scores: HC3's, without clusters or strata."""

    influence: Influence
    directions: Matrix | None  # None for the design's own columns, which may be sparse
    whitening: Matrix | None = None  # where it is other than the directions, as with groups
    stratum_factors: Mapping[str, float] = field(default_factory=dict)
    crowding: float = 0.0  # as in `Sandwich.crowding`

    def __call__(self, units: Units) -> ScoreSums:
        return reduce(add, self._of_tiles(units))

    def _derivatives(self, rows: Block) -> Derivatives:
        """Return the derivatives of each row's loss.

        In a Bayesian fit with groups they are averaged over η ± its sd, which makes them marginal.
        """
        predictor = self.influence.predictor
        if predictor.classical or not rows.groups or predictor.family.link.linear:
            return self.influence.derivatives(rows)
        sds = np.sqrt(np.concatenate(list(map(predictor.first_variances, rows.pieces(width=512)))))
        down, up = (self.influence.derivatives(rows, side * sds) for side in (-1, 1))
        return Derivatives((down.gradients + up.gradients) / 2, (down.hessians + up.hessians) / 2)

    def _of_tiles(self, units: Units) -> Iterator[ScoreSums]:
        """Yield the sums of a few units at a time. The rows of one row's trials are one unit."""
        rows = units.rows
        derivatives = self._derivatives(rows)
        gradients = derivatives.gradients * units.power[:, None]
        hessians = derivatives.hessians * units.power[:, None, None]
        firsts: Indices | slice = slice(None)
        if units.starts is not None:
            firsts = units.starts
            gradients = np.add.reduceat(gradients, firsts)
            hessians = np.add.reduceat(hessians, firsts)
            rows = rows.take(firsts)
        if self.directions is None:
            score, width, last = self._in_columns, 0, 0
        else:
            score, last = self._in_directions, -1
            width = self.directions.shape[1] * gradients.shape[1]
        is_hc3 = units.clusters is None and units.strata is None
        weights = units.sampling_weights
        weights = np.ones(len(rows)) if weights is None else weights[firsts]
        for span in rows.spans(4 * TILE_CELLS, width=width):
            copies = units.copies[firsts][span]
            of_span = Derivatives(gradients[span], hessians[span])
            scores = score(rows.piece(span), of_span, copies, weights[span], is_hc3)
            clusters, strata = (
                None if labels is None else labels[firsts][span]
                for labels in (units.clusters, units.strata)
            )
            yield summed(scores, copies, clusters, strata, self.stratum_factors, last)

    def _allowing_for_leverage(
        self, gradients: Matrix, leverages: Array, copies: Vector, weights: Vector, is_hc3: bool
    ) -> tuple[Matrix, Array, int]:
        """Return the gradients, the factors on the information that stands in, and the units alone.

        HC3 multiplies a unit's gradient by (I - leverage)⁻¹. A unit of leverage 1 has no residual,
        so its information stands in for the variance of its score.

        In a crowded fit HC3 takes a leverage only up to 1 - crowding, and the information stands
        in for the rest. At a crowding of 1, a squared residual e² thus becomes e² + h σ², whose
        mean is σ² at any leverage h. That of HC3's is σ² / (1 - h). `weights` are sampling weights,
        whose square is in a score's variance, where the information has them once.
        """
        identity = np.eye(gradients.shape[1])
        leverages = leverages * np.minimum(copies, 1.0)[:, None, None]
        if self.crowding:
            largest = np.linalg.eigvals(leverages).real.max(axis=1)[:, None, None]
            most = 1 - self.crowding if is_hc3 else 0.0
            whole = leverages / np.maximum(largest, 1.0)  # an approximate posterior can pass 1
            leverages = leverages * (most / or_one(np.maximum(largest, most)))
            share = 1 / self.crowding if is_hc3 else self.crowding
            factors = (whole - leverages) * (share * copies * weights)[:, None, None]
            n_alone = 0
        else:
            alone = _fixes_a_coefficient(leverages)
            leverages = leverages * ~alone[:, None, None]
            factors, n_alone = identity * alone[:, None, None], int(alone.sum())
        if len(identity) == 1:
            return gradients / (1 - leverages[:, 0]), factors, n_alone
        corrected = np.linalg.solve(identity - leverages, gradients[:, :, None])[:, :, 0]
        return np.asarray(corrected, float), factors, n_alone

    def _in_directions(
        self, rows: Block, derivatives: Derivatives, copies: Vector, weights: Vector, is_hc3: bool
    ) -> RowScores:
        """Return the units' scores along `directions`, from their loss's derivatives."""
        assert self.directions is not None
        gradients, hessians = derivatives.gradients, derivatives.hessians
        whitening = self.directions if self.whitening is None else self.whitening
        left = self.influence.loadings(rows, self.directions)
        right = left if self.whitening is None else self.influence.loadings(rows, whitening)
        weighted = hessians @ right if right.shape[1] > 1 else hessians * right
        flat = (left * copies[:, None, None]).reshape(-1, left.shape[2])
        information = flat.T @ weighted.reshape(len(flat), -1)
        information += self.influence.information_within_rows(rows, self.directions, whitening)
        stand_in: Numbers = 0.0
        n_alone = 0
        if is_hc3 or self.crowding:
            leverages = weighted[:, :, :-1] @ left[:, :, :-1].swapaxes(1, 2)
            gradients, factors, n_alone = self._allowing_for_leverage(
                gradients, leverages, copies, weights, is_hc3
            )
            used = factors.any(axis=(1, 2))
            stand_in = np.tensordot(left[used], factors[used] @ weighted[used], ((0, 1), (0, 1)))
        scores = np.einsum("rk,rkd->rd", -gradients, left)
        with_last = np.einsum("rk,rkd->rd", weighted[:, :, -1], left)
        return RowScores(scores, information, with_last, stand_in, n_alone)

    def _in_columns(
        self, rows: Block, derivatives: Derivatives, copies: Vector, weights: Vector, is_hc3: bool
    ) -> RowScores:
        """Return the same in the design's own columns, for a single predictor.

        A large category gives a row few entries in these columns, and many in any others.
        """
        predictor = self.influence.predictor
        gradients, hessians = derivatives.gradients, derivatives.hessians
        centred = sparse.csr_array(shifted(rows.x, predictor.centre))
        columns = sparse.csr_array(sparse.hstack([np.ones((len(rows), 1)), centred]))
        with_last = _scaled(columns, hessians[:, 0, 0])
        factors, n_alone = np.zeros_like(hessians), 0
        if is_hc3 or self.crowding:
            gradients, factors, n_alone = self._allowing_for_leverage(
                gradients, hessians * predictor.covariances(rows), copies, weights, is_hc3
            )
        information, stand_in = (
            dense(_scaled(with_last, each).T @ columns) for each in (copies, factors[:, 0, 0])
        )
        scores = _scaled(columns, -gradients[:, 0])
        return RowScores(scores, information, with_last, stand_in, n_alone)


@dataclass(frozen=True, kw_only=True)
class VaryingScorer(Scorer):
    """The same for a hazard whose ratios vary with time. A row's score is the sum of its spans'."""

    varying: VaryingRatios

    def _of_tiles(self, units: Units) -> Iterator[ScoreSums]:
        assert self.directions is not None
        width = self.varying.n_periods * self.directions.shape[1]
        for run in units.rows.spans(4 * TILE_CELLS, width=width):
            spans, owners = self.varying.split(units.rows.piece(run))
            derivatives, power = self._derivatives(spans), units.power[run][owners, None]
            gradients = derivatives.gradients * power
            hessians, copies = derivatives.hessians * power[:, None], units.copies[run]
            weights = units.sampling_weights
            weights = np.ones(len(spans)) if weights is None else weights[run][owners]
            of_spans = self._in_directions(
                spans, Derivatives(gradients, hessians), copies[owners], weights, False
            )
            scores = replace(
                of_spans,
                scores=by_owner(of_spans.scores, owners),
                with_last=by_owner(of_spans.with_last, owners),
            )
            clusters, strata = (
                None if labels is None else labels[run] for labels in (units.clusters, units.strata)
            )
            yield summed(scores, copies, clusters, strata, self.stratum_factors)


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
        """Return the ranges of these rows' columns. Ranges merge by `+`."""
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
        """Which columns are nonzero in one cluster alone."""
        return self.low == self.high
