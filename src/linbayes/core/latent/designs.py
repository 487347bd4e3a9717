"""How a row's linear predictors read the coefficients: one design, a design each, or one for all.

Rows here are arranged. η has shape (predictors, nodes, rows).
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Protocol, cast

import numpy as np

from linbayes.common.arrays import Array, Matrix, Vector, combine_rows
from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.factors.dense import plain_information
from linbayes.core.factors.owners import Owners
from linbayes.core.factors.protocol import Gaussians, Information
from linbayes.core.factors.registry import kind_of
from linbayes.core.factors.structure import Structure
from linbayes.core.families.edges import Edged
from linbayes.core.families.family import Family, Skewed
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.bounds import are_bounds
from linbayes.core.summaries.precisions import packed, unpacked

_LOOSE_SD = 2.0  # of a linear predictor; see `damped_where_loose`


class Designs(Protocol):
    """The map from the coefficients to each row's linear predictors, and its transpose."""

    @property
    def structure(self) -> Structure:
        """The arrangement of the coefficients, or of one predictor's where all share a design."""

    @property
    def width(self) -> int:
        """The number of arranged columns, over all the predictors."""

    def arranged(self, rows: Block) -> Block: ...

    def tiles(self, rows: Block, n_nodes: int) -> Iterator[Block]: ...

    def eta(self, rows: Block, coefficients: Coefficients) -> Array:
        """Return the linear predictors, offsets included."""

    def summed(self, rows: Block, values: Array) -> Coefficients:
        """Return the sum of Xⱼᵀvⱼ over the predictors j, for values v in the shape of η."""

    def cross(self, rows: Block, family: Family, curvatures: Array) -> Information:
        """Return the sum of XⱼᵀWⱼₖXₖ over predictors j and k, for each row's weighted Hessian W."""

    def covariances(self, rows: Block, gaussians: Gaussians) -> Array:
        """Return the covariance of each row's predictors: (nodes, rows, predictors, predictors)."""

    def skew_gradient(
        self, rows: Block, family: Family, gaussians: Gaussians, whole: bool
    ) -> Coefficients:
        """Return minus half the gradient of trace(Hessian @ S), with the covariance S held fixed.

        Unless it is wanted `whole`, rows are `damped_where_loose`.
        """


def damped_where_loose(covariances: Array) -> Array:
    """Shrink the covariances of a row whose first predictor has an sd over 2, for the skew's sake.

    The first-order correction replaces E g(η + sZ) - g(η) by s² g''(η) / 2, where g is the loss's
    slope and s the predictor's sd. That holds while s is under the width over which g bends, which
    is about 2 for the logistic curve, whose density has an sd of 1.8. For larger s, g is like a
    step or a hinge, and the shift in η that offsets the averaging grows as s, not as s². So s²
    becomes 2s = s² · 2 / s past s = 2, where the two meet. The form follows from this argument; the
    exact threshold is a choice. The shape is (nodes, rows, predictors, predictors).
    """
    return covariances * _LOOSE_SD / np.sqrt(np.maximum(covariances[..., :1, :1], _LOOSE_SD**2))


class SkewByRow:
    """The skew gradient of a design in which a row's loss depends only on its own predictors."""

    def skew_gradient(
        self: Designs, rows: Block, family: Family, gaussians: Gaussians, whole: bool
    ) -> Coefficients:
        eta, covariances = self.eta(rows, gaussians.mean), self.covariances(rows, gaussians)
        if not (whole or family.link.linear):
            # Only under a link with an edge can the unit of η be far from a logit.
            square = family.link.unit**2 if isinstance(family.link, Edged) else 1.0
            covariances = damped_where_loose(covariances / square) * square
        skew = cast(Skewed, family).skew(rows.y, eta, covariances)
        return self.summed(rows, rows.weighted(skew / -2))


def _with_offset(eta: Array, rows: Block) -> Array:
    """Add the rows' offset to η, in place."""
    return eta if rows.offset is None else np.add(eta, rows.offset, out=eta)


@dataclass(frozen=True)
class OneDesign(SkewByRow):
    """The design of a single linear predictor, whose columns are taken about `shift`."""

    structure: Structure
    shift: Vector
    prior_mean: Vector  # of [1, slopes], which goes into the offset
    linear: bool = False  # the offset then comes off the response, so a far origin costs no digits

    @property
    def width(self) -> int:
        return self.structure.width

    def arranged(self, rows: Block) -> Block:
        """Arrange the rows, and move the prior mean's η into their offset or their response."""
        rows = self.structure.arranged(rows, self.shift)
        if not self.prior_mean.any():
            return rows
        offset = rows.plus_offset(rows.x[:, : len(self.prior_mean)] @ self.prior_mean)
        y, precision = unpacked(rows.y)
        if self.linear and not are_bounds(y):
            return replace(rows, y=packed(y - offset, precision), offset=None)
        return replace(rows, offset=offset)

    def tiles(self, rows: Block, n_nodes: int) -> Iterator[Block]:
        return self.structure.tiles(rows, n_nodes)

    def eta(self, rows: Block, coefficients: Coefficients) -> Array:
        return _with_offset(coefficients.eta(rows), rows)[None]

    def summed(self, rows: Block, values: Array) -> Coefficients:
        return self.structure.summed(rows, values[0])

    def cross(self, rows: Block, family: Family, curvatures: Array) -> Information:
        weights = rows.weighted(curvatures[0])
        return kind_of(self.structure).information(self.structure, rows, weights)

    def covariances(self, rows: Block, gaussians: Gaussians) -> Array:
        return gaussians.variances(rows)[:, :, None, None]


@dataclass(frozen=True)
class OwnDesigns(SkewByRow):
    """The design of several predictors, in which each coefficient belongs to one of them."""

    plain: OneDesign
    owners: Owners
    shares_offset: bool = False  # otherwise it is the first predictor's

    @property
    def structure(self) -> Structure:
        return self.plain.structure

    @property
    def width(self) -> int:
        return self.structure.width

    def arranged(self, rows: Block) -> Block:
        return self.plain.arranged(rows)

    def tiles(self, rows: Block, n_nodes: int) -> Iterator[Block]:
        return self.structure.tiles(rows, n_nodes * len(self.owners.columns))

    def eta(self, rows: Block, coefficients: Coefficients) -> Array:
        eta = self.owners.eta(rows, coefficients)
        if self.shares_offset:
            return _with_offset(eta, rows)
        _with_offset(eta[0], rows)
        return eta

    def summed(self, rows: Block, values: Array) -> Coefficients:
        return self.owners.summed(rows, values)

    def cross(self, rows: Block, family: Family, curvatures: Array) -> Information:
        entries = family.hessian_entries(curvatures)
        weights = {pair: rows.weighted(entry) for pair, entry in entries.items()}
        kind = kind_of(self.structure)
        return kind.information_of_predictors(self.structure, rows, self.owners, weights)

    def covariances(self, rows: Block, gaussians: Gaussians) -> Array:
        return gaussians.covariances(rows, self.owners)


@dataclass(frozen=True)
class SharedDesign(SkewByRow):
    """A design whose predictors all have the same columns, as classes do.

    It has one node and no groupings. The coefficients run predictor by predictor.
    """

    structure: Structure
    shift: Vector
    prior_mean: Matrix  # by predictor

    @property
    def width(self) -> int:
        return self.prior_mean.size

    def arranged(self, rows: Block) -> Block:
        return self.structure.arranged(rows, self.shift)

    def tiles(self, rows: Block, n_nodes: int) -> Iterator[Block]:
        """Yield large tiles, since each adds to a whole matrix of cross-products."""
        return rows.pieces(max(2**19, 2 * self.width**2), width=self.width * n_nodes)

    def eta(self, rows: Block, coefficients: Coefficients) -> Array:
        whole = coefficients.flat.reshape(-1, *self.prior_mean.shape) + self.prior_mean
        by_predictor = whole.swapaxes(0, 1).reshape(-1, self.structure.width)
        return (by_predictor @ rows.x.T).reshape(len(self.prior_mean), -1, len(rows))

    def summed(self, rows: Block, values: Array) -> Coefficients:
        return Coefficients.of_plain(combine_rows(values[:, 0], rows.x).reshape(1, -1))

    def cross(self, rows: Block, family: Family, curvatures: Array) -> Information:
        grams = family.grams(rows.x[:, 1:], curvatures[:, 0], rows.weight)
        return plain_information(family.hessian(grams)[None])

    def covariances(self, rows: Block, gaussians: Gaussians) -> Array:
        by_predictor = gaussians.plain_root(self.width)[0].reshape(*self.prior_mean.shape, -1)
        by_column = by_predictor.swapaxes(0, 1).reshape(self.structure.width, -1)
        by_piece = []
        for piece in rows.pieces(width=by_column.shape[1]):
            loadings = (piece.x @ by_column).reshape(len(piece), len(self.prior_mean), -1)
            by_piece.append(loadings @ loadings.swapaxes(1, 2))
        return np.concatenate(by_piece)[None]
