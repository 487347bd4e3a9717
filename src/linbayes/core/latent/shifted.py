"""A design whose linear predictors are one η plus some constants, such as a baseline's pieces."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from linbayes.core.families.family import Family
from linbayes.core.latent.designs import OneDesign, SkewByRow
from linbayes.core.linalg.arrays import Array, Indices, is_sparse, row_squares
from linbayes.core.linalg.stacks import DenseStack, Stack, by_level, stack_of
from linbayes.core.posterior.gaussians import Gaussians
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.cross import Coefficients, CrossProducts, NestProducts, innermost
from linbayes.core.summaries.structure import BlockStructure


class Prepares(Protocol):
    def prepared(self, rows: Block) -> Any:
        """The responses, as its other methods take them."""


class WithConstants(Prepares, Protocol):
    @property
    def n_predictors(self) -> int: ...

    def constants_of(self, y: Any) -> Indices:
        """Which each predictor adds, by row or once for all rows."""


@dataclass(frozen=True)
class ConstantsDesign:
    """The constants are columns of the border that are 0 in every row. Its rows leave them out."""

    plain: OneDesign
    family: Prepares
    columns: range  # of the slopes

    @property
    def structure(self) -> BlockStructure:
        return self.plain.structure

    @property
    def width(self) -> int:
        return self.plain.width

    @cached_property
    def _own(self) -> Indices:
        return np.array(self.columns) + 1

    @cached_property
    def _others(self) -> Indices:
        return np.delete(np.arange(self.width), self._own)

    def arranged(self, rows: Block) -> Block:
        found = self.plain.arranged(rows)
        x = found.x[:, self._others]
        return replace(
            found, x=x if is_sparse(x) else np.asfortranarray(x), y=self.family.prepared(rows)
        )

    def tiles(self, rows: Block, n_nodes: int) -> Iterator[Block]:
        return self.plain.tiles(rows, n_nodes)

    def _assembled(
        self, border: Array, shared: CrossProducts, mixed: Array, with_levels: Array | None
    ) -> CrossProducts:
        """Fill in a border that has the constants' own block, given their sums with the rest."""
        own, others = self._own, self._others
        border[:, others[:, None], others] = shared.border
        border[:, own[:, None], others] = mixed
        border[:, others[:, None], own] = mixed.swapaxes(1, 2)
        if shared.nest is None or with_levels is None:
            return CrossProducts(border)
        stack: Stack = DenseStack(with_levels)
        if self.structure.sparse:
            first, *rest = (stack_of(each, sparse=True) for each in with_levels)
            stack = first.joined(rest)
        coupling, order = shared.nest.coupling.over([stack]), np.argsort(np.append(others, own))
        return CrossProducts(border, NestProducts(shared.nest.own, coupling.of_rows(order)))


@dataclass(frozen=True)
class ShiftedDesign(ConstantsDesign, SkewByRow):
    """Each predictor is η plus one of the constants."""

    family: WithConstants

    def eta(self, rows: Block, coefficients: Coefficients) -> Array:
        shared = self.plain.eta(
            rows, replace(coefficients, border=coefficients.border[:, self._others])
        )
        constants = coefficients.border[:, self._own] + self.plain.prior_mean[self._own]
        return shared + constants[:, self.family.constants_of(rows.y)].swapaxes(0, 1)

    def _by_constant(self, rows: Block, values: Array) -> Array:
        """From shape (predictors, nodes, rows) to (nodes, constants, rows)."""
        places = self.family.constants_of(rows.y)
        if places.shape == (len(self._own), 1):
            return values.swapaxes(0, 1)
        found, every = np.zeros((len(self._own), *values.shape[1:])), np.arange(len(rows))
        for own, value in zip(places, values, strict=True):
            found[own, :, every] += value.T
        return found.swapaxes(0, 1)

    def summed(self, rows: Block, values: Array) -> Coefficients:
        shared = Coefficients.summed(rows, self.structure, values.sum(axis=0))
        border = np.empty((values.shape[1], self.width))
        border[:, self._others] = shared.border
        border[:, self._own] = self._by_constant(rows, values).sum(axis=2)
        return Coefficients(border, shared.levels)

    def cross(self, rows: Block, family: Family, curvatures: Array) -> CrossProducts:
        own, n_nodes = self._own, curvatures.shape[1]
        border, curvatures = np.zeros((n_nodes, self.width, self.width)), rows.weighted(curvatures)
        totals = np.zeros((self.family.n_predictors, *curvatures.shape[1:]))
        places = self.family.constants_of(rows.y)
        for (j, k), entry in family.hessian_entries(curvatures).items():
            for a, b in {(j, k), (k, j)}:
                totals[a] += entry
                pairs = np.broadcast_to(places[a] * len(own) + places[b], len(rows))
                block = by_level(pairs, len(own) ** 2, entry).reshape(n_nodes, len(own), -1)
                border[:, own[:, None], own] += block
        shared = CrossProducts.of(rows, self.structure, totals.sum(axis=0))
        by_constant = self._by_constant(rows, totals)
        mixed = (by_constant.reshape(-1, len(rows)) @ rows.x).reshape(n_nodes, len(own), -1)
        levels = None if shared.nest is None else self._with_levels(rows, by_constant)
        return self._assembled(border, shared, mixed, levels)

    def _with_levels(self, rows: Block, by_constant: Array) -> Array:
        nest, n_levels = innermost(rows), self.structure.nest_shape[1]
        sums = by_level(nest.codes, n_levels, by_constant[:, :, None] * nest.z.T)
        return sums.reshape(*by_constant.shape[:2], -1)

    def covariances(self, rows: Block, gaussians: Gaussians) -> Array:
        shared, alone = gaussians.loadings(rows, self._others)
        constants, places = gaussians.root[:, self._own], self.family.constants_of(rows.y).T
        mixed = np.take_along_axis(shared @ constants.swapaxes(1, 2), places[None], axis=2)
        variances, among = (
            (row_squares(shared) + alone)[:, :, None],
            constants @ constants.swapaxes(1, 2),
        )
        pairs = among[:, places[:, :, None], places[:, None]]
        return (variances + mixed)[..., None] + mixed[:, :, None] + pairs
