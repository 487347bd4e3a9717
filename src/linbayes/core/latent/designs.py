"""How a row's linear predictors read the coefficients: one design, a design each, or one for all.

Rows here are arranged. η has shape (predictors, nodes, rows).
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce
from typing import Protocol, cast

import numpy as np

from linbayes.core.families.family import Family, Skewed
from linbayes.core.linalg.arrays import Array, Matrix, Vector, combine_rows
from linbayes.core.linalg.stacks import by_level
from linbayes.core.posterior.gaussians import Gaussians
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.bounds import are_bounds
from linbayes.core.summaries.cross import (
    Coefficients,
    CrossProducts,
    NestProducts,
    coupling,
    innermost,
    products,
)
from linbayes.core.summaries.precisions import packed, unpacked
from linbayes.core.summaries.stacking import Owners
from linbayes.core.summaries.structure import BlockStructure


class Designs(Protocol):
    @property
    def structure(self) -> BlockStructure:
        """Of the first predictor's coefficients, which come first."""

    @property
    def width(self) -> int:
        """Of the whole border."""

    def arranged(self, rows: Block) -> Block: ...

    def tiles(self, rows: Block, n_nodes: int) -> Iterator[Block]: ...

    def eta(self, rows: Block, coefficients: Coefficients) -> Array:
        """With the offsets."""

    def summed(self, rows: Block, values: Array) -> Coefficients:
        """Each predictor's columns times its values."""

    def cross(self, rows: Block, family: Family, curvatures: Array) -> CrossProducts:
        """The sum of Xⱼᵀ Wⱼₖ Xₖ over the predictors j and k, for each row's weighted Hessian W."""

    def covariances(self, rows: Block, gaussians: Gaussians) -> Array:
        """Of each row's predictors: shape (nodes, rows, predictors, predictors)."""

    def skew_gradient(
        self, rows: Block, family: Family, gaussians: Gaussians, whole: bool
    ) -> Coefficients:
        """Return minus half the gradient of trace(Hessian @ S), with the covariance S held fixed.

        Unless it is wanted `whole`, a row whose η is loose may count for less.
        """


class SkewByRow:
    """A design whose rows' losses depend only on their own predictors takes their skew from it."""

    def skew_gradient(
        self: Designs, rows: Block, family: Family, gaussians: Gaussians, whole: bool
    ) -> Coefficients:
        eta, covariances = self.eta(rows, gaussians.mean), self.covariances(rows, gaussians)
        if not (whole or family.link.linear):
            covariances = covariances * 2 / np.sqrt(np.maximum(covariances[..., :1, :1], 4.0))
        skew = cast(Skewed, family).skew(rows.y, eta, covariances)
        return self.summed(rows, rows.weighted(skew / -2))


def _with_offset(eta: Array, rows: Block) -> Array:
    return eta if rows.offset is None else np.add(eta, rows.offset, out=eta)


@dataclass(frozen=True)
class OneDesign(SkewByRow):
    structure: BlockStructure
    shift: Vector
    prior_mean: Vector  # of [1, slopes], which goes into the offset
    linear: bool = False  # the offset then comes off the response, so a far origin costs no digits

    @property
    def width(self) -> int:
        return self.structure.width

    def arranged(self, rows: Block) -> Block:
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
        return Coefficients.summed(rows, self.structure, values[0])

    def cross(self, rows: Block, family: Family, curvatures: Array) -> CrossProducts:
        return CrossProducts.of(rows, self.structure, rows.weighted(curvatures[0]))

    def covariances(self, rows: Block, gaussians: Gaussians) -> Array:
        return gaussians.variances(rows)[:, :, None, None]


@dataclass(frozen=True)
class OwnDesigns(SkewByRow):
    """Each coefficient belongs to one predictor."""

    plain: OneDesign
    owners: Owners
    shares_offset: bool = False  # otherwise it is the first predictor's

    @property
    def structure(self) -> BlockStructure:
        return self.plain.structure

    @property
    def width(self) -> int:
        return len(self.owners.border)

    def arranged(self, rows: Block) -> Block:
        return self.plain.arranged(rows)

    def tiles(self, rows: Block, n_nodes: int) -> Iterator[Block]:
        return self.structure.tiles(rows, n_nodes * len(self.owners.columns))

    def eta(self, rows: Block, coefficients: Coefficients) -> Array:
        found = self.owners.eta(rows, coefficients)
        if self.shares_offset:
            return _with_offset(found, rows)
        _with_offset(found[0], rows)
        return found

    def summed(self, rows: Block, values: Array) -> Coefficients:
        border = np.empty((values.shape[1], self.width))
        for at, columns in enumerate(self.owners.columns):
            border[:, columns] = values[at] @ self.owners.rows_of(rows, at).x
        parts = zip(rows.groups, self.owners.nest, self.structure.nest_levels, strict=True)
        levels = (by_level(g.codes, n, values[own].swapaxes(0, 1) * g.z.T) for g, own, n in parts)
        return Coefficients(border, tuple(levels))

    def cross(self, rows: Block, family: Family, curvatures: Array) -> CrossProducts:
        columns, n_nodes = self.owners.columns, curvatures.shape[1]
        each = [self.owners.rows_of(rows, at) for at in range(len(columns))]
        border, weights = np.zeros((n_nodes, self.width, self.width)), {}
        for (j, k), entry in family.hessian_entries(curvatures).items():
            weights[j, k] = weights[k, j] = rows.weighted(entry)
            block = products(each[j].x, each[k].x, weights[j, k])
            border[:, columns[j][:, None], columns[k]] = block
            border[:, columns[k][:, None], columns[j]] = block.swapaxes(1, 2)
        if not rows.groups:
            return CrossProducts(border)
        nest, terms, none = innermost(rows), np.concatenate(self.owners.nest), 0 * curvatures[0]
        pairs = np.array([[weights.get((j, k), none) for k in terms] for j in terms])
        squares = np.moveaxis(pairs, 2, 0) * (nest.z.T[:, None] * nest.z.T)
        own = by_level(nest.codes, self.structure.nest_shape[1], squares)
        first, *others = (
            reduce(
                operator.add,
                (
                    coupling(mine.x, each[k], self.structure, weights.get((j, k), none))
                    for k in np.unique(terms)
                ),
            )
            for j, mine in enumerate(each)
        )
        joins = first.over(others).of_rows(np.argsort(np.concatenate(columns)))
        return CrossProducts(border, NestProducts(own, joins))

    def covariances(self, rows: Block, gaussians: Gaussians) -> Array:
        return gaussians.covariances(rows, self.owners)


@dataclass(frozen=True)
class SharedDesign(SkewByRow):
    """The same columns for every predictor, as with classes. It has no groups or scales."""

    structure: BlockStructure
    shift: Vector
    prior_mean: Matrix  # by predictor

    @property
    def width(self) -> int:
        return self.prior_mean.size

    def arranged(self, rows: Block) -> Block:
        return self.structure.arranged(rows, self.shift)

    def tiles(self, rows: Block, n_nodes: int) -> Iterator[Block]:
        """Each tile adds to every sum, so it needs rows enough to pay its way."""
        return rows.pieces(max(2**19, 2 * self.width**2), width=self.width * n_nodes)

    def eta(self, rows: Block, coefficients: Coefficients) -> Array:
        whole = coefficients.border.reshape(-1, *self.prior_mean.shape) + self.prior_mean
        by_predictor = whole.swapaxes(0, 1).reshape(-1, self.structure.width)
        return (by_predictor @ rows.x.T).reshape(len(self.prior_mean), -1, len(rows))

    def summed(self, rows: Block, values: Array) -> Coefficients:
        return Coefficients(combine_rows(values[:, 0], rows.x).reshape(1, -1))

    def cross(self, rows: Block, family: Family, curvatures: Array) -> CrossProducts:
        grams = family.grams(rows.x[:, 1:], curvatures[:, 0], rows.weight)
        return CrossProducts(family.hessian(grams)[None])

    def covariances(self, rows: Block, gaussians: Gaussians) -> Array:
        by_predictor = gaussians.root[0].reshape(*self.prior_mean.shape, -1)
        by_column = by_predictor.swapaxes(0, 1).reshape(self.structure.width, -1)
        found = []
        for piece in rows.pieces(width=by_column.shape[1]):
            z = (piece.x @ by_column).reshape(len(piece), len(self.prior_mean), -1)
            found.append(z @ z.swapaxes(1, 2))
        return np.concatenate(found)[None]
