"""How a row's linear predictors read the coefficients: one design, a design each, or one for all.

Rows here are arranged. η has shape (predictors, nodes, rows).
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, combinations, pairwise
from typing import Protocol

import numpy as np

from linbayes.core.families.family import Family
from linbayes.core.linalg.arrays import Array, Matrix, Vector, combine_rows
from linbayes.core.posterior.gaussians import Gaussians
from linbayes.core.posterior.nest import Nest
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.bounds import are_bounds
from linbayes.core.summaries.cross import (
    Coefficients,
    CrossProducts,
    NestProducts,
    coupling,
    products,
)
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


def _with_offset(eta: Array, rows: Block) -> Array:
    return eta if rows.offset is None else np.add(eta, rows.offset, out=eta)


@dataclass(frozen=True)
class OneDesign:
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
        if self.linear and not are_bounds(rows.y):
            return replace(rows, y=rows.y - offset, offset=None)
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
class OwnDesigns:
    """A formula for each parameter. Only the first has groups, and the next is `Block.noise`."""

    parts: tuple[OneDesign, ...]

    @property
    def structure(self) -> BlockStructure:
        return self.parts[0].structure

    @cached_property
    def places(self) -> list[slice]:
        edges = accumulate((part.width for part in self.parts), initial=0)
        return [slice(*ends) for ends in pairwise(edges)]

    @property
    def width(self) -> int:
        return self.places[-1].stop

    def arranged(self, rows: Block) -> Block:
        found = None
        for part, own in reversed(list(zip(self.parts, rows.by_predictor(), strict=True))):
            found = replace(part.arranged(own), noise=found)
        assert found is not None
        return found

    def tiles(self, rows: Block, n_nodes: int) -> Iterator[Block]:
        return self.structure.tiles(rows, n_nodes * len(self.parts))

    def eta(self, rows: Block, coefficients: Coefficients) -> Array:
        found: list[Array] = []
        for own, place in zip(rows.by_predictor(), self.places, strict=True):
            part = Coefficients(coefficients.border[:, place], () if found else coefficients.levels)
            found.append(_with_offset(part.eta(own), own))
        return np.array(found)

    def summed(self, rows: Block, values: Array) -> Coefficients:
        each = [
            Coefficients.summed(own, part.structure, value)
            for part, own, value in zip(self.parts, rows.by_predictor(), values, strict=True)
        ]
        return Coefficients(np.hstack([sums.border for sums in each]), each[0].levels)

    def cross(self, rows: Block, family: Family, curvatures: Array) -> CrossProducts:
        hessians = {at: rows.weighted(w) for at, w in family.hessian_entries(curvatures).items()}
        n_nodes, each, places = curvatures.shape[1], rows.by_predictor(), self.places
        border, own = np.zeros((n_nodes, self.width, self.width)), []
        for at, part in enumerate(self.parts):
            own.append(CrossProducts.of(each[at], part.structure, hessians[at, at]))
            border[:, places[at], places[at]] = own[at].border
        for j, k in hessians.keys() & combinations(range(len(each)), 2):
            border[:, places[j], places[k]] = block = products(each[j].x, each[k].x, hessians[j, k])
            border[:, places[k], places[j]] = block.swapaxes(1, 2)
        if (nest := own[0].nest) is None:
            return CrossProducts(border)
        none = np.zeros((n_nodes, len(rows)))
        further = [
            coupling(each[k].x, rows, self.structure, hessians.get((0, k), none))
            for k in range(1, len(each))
        ]
        return CrossProducts(border, NestProducts(nest.own, nest.coupling.over(further)))

    def covariances(self, rows: Block, gaussians: Gaussians) -> Array:
        each, size = rows.by_predictor(), len(self.parts)
        found = np.empty((len(gaussians.root), len(rows), size, size))
        first, own = gaussians.loadings(rows, self.places[0])
        further = Gaussians(gaussians.mean, gaussians.root, Nest((), ()))
        loadings = [first, *(further.loadings(each[k], self.places[k])[0] for k in range(1, size))]
        for j in range(size):
            for k in range(j + 1):
                found[..., j, k] = np.einsum("nrc,nrc->nr", loadings[j], loadings[k])
                found[..., k, j] = found[..., j, k]
        found[..., 0, 0] += own
        return found


@dataclass(frozen=True)
class SharedDesign:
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
