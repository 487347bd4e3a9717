"""A design whose linear predictors are one η plus some constants, such as a baseline's pieces."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import numpy as np

from linbayes.common.arrays import Array, Indices, Matrix, Rows, is_sparse, row_squares
from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.factors.protocol import ConstantProducts, Gaussians, Information
from linbayes.core.factors.registry import kind_of
from linbayes.core.factors.structure import Structure
from linbayes.core.families.family import Family
from linbayes.core.latent.designs import OneDesign, SkewByRow
from linbayes.core.linalg.stacks import by_level
from linbayes.core.summaries.blocks import Block, Responses


class Prepares(Protocol):
    """A family that reads its responses in a form of its own."""

    def prepared(self, rows: Block) -> Responses:
        """Return the responses as the family's other methods take them."""


class WithConstants(Prepares, Protocol):
    """A family each of whose predictors is one η plus a constant, such as a cut point."""

    @property
    def n_predictors(self) -> int: ...

    def constants_of(self, y: Responses) -> Indices:
        """Return which constant each predictor adds: shape (predictors, rows or 1)."""


@dataclass(frozen=True)
class ConstantsDesign:
    """A design with some plain coefficients, the constants, whose columns are 0 in every row.

    Its arranged rows leave those columns out.
    """

    plain: OneDesign
    family: Prepares
    columns: range  # of the slopes

    @property
    def structure(self) -> Structure:
        return self.plain.structure

    @property
    def width(self) -> int:
        return self.plain.width

    @property
    def _places(self) -> range:
        """The constants' places among the plain coefficients."""
        return range(self.columns.start + 1, self.columns.stop + 1)

    @cached_property
    def _constants(self) -> Indices:
        return np.array(self._places)

    @cached_property
    def _others(self) -> Indices:
        """The arranged columns that the rows keep."""
        return np.delete(np.arange(self.width), self._constants)

    def arranged(self, rows: Block) -> Block:
        arranged = self.plain.arranged(rows)
        x = arranged.x[:, self._others]
        return replace(
            arranged, x=x if is_sparse(x) else np.asfortranarray(x), y=self.family.prepared(rows)
        )

    def tiles(self, rows: Block, n_nodes: int) -> Iterator[Block]:
        return self.plain.tiles(rows, n_nodes)

    def _eta_and_constants(self, rows: Block, coefficients: Coefficients) -> tuple[Matrix, Matrix]:
        """Return the rows' shared η and the constants, both by node and with their prior means."""
        shared = coefficients.spliced(self._places.start, self._places.stop)
        constants = coefficients.plain(self._constants) + self.plain.prior_mean[self._constants]
        return self.plain.eta(rows, shared)[0], constants

    def _gradient(self, rows: Block, by_row: Matrix, by_constant: Matrix) -> Coefficients:
        """Return the gradient in the coefficients, from those in the shared η and the constants."""
        start = self._places.start
        return self.structure.summed(rows, by_row).spliced(start, start, by_constant)

    def _information(
        self, rows: Block, weights: Matrix, among: Array, with_columns: Callable[[Rows], Array]
    ) -> Information:
        """Return the information, from the rows' weights in η and the constants' own products."""
        constants = ConstantProducts(self._places, among, with_columns)
        kind = kind_of(self.structure)
        return kind.information_with_constants(self.structure, rows, weights, constants)


@dataclass(frozen=True)
class ShiftedDesign(ConstantsDesign, SkewByRow):
    """The design in which each predictor is η plus one of the constants."""

    family: WithConstants

    def eta(self, rows: Block, coefficients: Coefficients) -> Array:
        shared, constants = self._eta_and_constants(rows, coefficients)
        return shared + constants[:, self.family.constants_of(rows.y)].swapaxes(0, 1)

    def _by_constant(self, rows: Block, values: Array) -> Array:
        """Sum values of shape (predictors, nodes, rows) into (nodes, constants, rows)."""
        places = self.family.constants_of(rows.y)
        if places.shape == (len(self._constants), 1):
            return values.swapaxes(0, 1)
        sums = np.zeros((len(self._constants), *values.shape[1:]))
        every_row = np.arange(len(rows))
        for constants, value in zip(places, values, strict=True):
            sums[constants, :, every_row] += value.T
        return sums.swapaxes(0, 1)

    def summed(self, rows: Block, values: Array) -> Coefficients:
        return self._gradient(rows, values.sum(axis=0), self._by_constant(rows, values).sum(axis=2))

    def cross(self, rows: Block, family: Family, curvatures: Array) -> Information:
        """Return the information. A row's Hessian counts for η and for its constants."""
        n_constants, n_nodes = len(self.columns), curvatures.shape[1]
        among = np.zeros((n_nodes, n_constants, n_constants))
        totals = np.zeros((self.family.n_predictors, *curvatures.shape[1:]))
        places = self.family.constants_of(rows.y)
        for (j, k), entry in family.hessian_entries(rows.weighted(curvatures)).items():
            for a, b in {(j, k), (k, j)}:
                totals[a] += entry
                pairs = np.broadcast_to(places[a] * n_constants + places[b], len(rows))
                among += by_level(pairs, n_constants**2, entry).reshape(among.shape)
        by_constant = self._by_constant(rows, totals).reshape(-1, len(rows))

        def with_columns(columns: Rows) -> Array:
            return np.asarray(by_constant @ columns).reshape(n_nodes, n_constants, -1)

        return self._information(rows, totals.sum(axis=0), among, with_columns)

    def covariances(self, rows: Block, gaussians: Gaussians) -> Array:
        """Return var η + cov(η, γⱼ) + cov(η, γₖ) + cov(γⱼ, γₖ) for each row's constants γ."""
        shared, alone = gaussians.loadings(rows, self._others)
        constants = gaussians.plain_root(self._constants)
        places = self.family.constants_of(rows.y).T
        mixed = np.take_along_axis(shared @ constants.swapaxes(1, 2), places[None], axis=2)
        variances = (row_squares(shared) + alone)[:, :, None]
        among = constants @ constants.swapaxes(1, 2)
        pairs = among[:, places[:, :, None], places[:, None]]
        return (variances + mixed)[..., None] + mixed[:, :, None] + pairs
