"""The sums over the rows that fit a hazard in pieces, where some ratios vary with time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from linbayes.common.arrays import Array, Indices, Matrix, Rows, Vector, capped_exp, row_squares
from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.factors.protocol import Gaussians, Information
from linbayes.core.families.family import Family
from linbayes.core.families.piecewise import N_PREPARED, event_terms
from linbayes.core.latent.pieces import PieceDesign
from linbayes.core.latent.sites import Sites
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.varying import VaryingRatios

_CELLS_AT_ONCE = 2**18  # nodes times rows times pieces


class _Tile(NamedTuple):
    """What some rows' cells need. A cell is one row in one piece of its own stratum."""

    z: Matrix
    strata: Matrix  # (rows, strata): 1 for each row's own
    exposures: Matrix  # (rows, pieces)
    ends: tuple[slice, Indices, Indices]  # indexes each row's last cell, at every node
    seen: Vector  # the row's weight if it ends in an event, and otherwise 0
    lengths: Vector  # of the step that the event came within

    @property
    def factors(self) -> Matrix:
        """What multiplies each curve over the pieces: the ratios', and then the baselines'."""
        return np.hstack([self.z, self.strata])


@dataclass(frozen=True)
class VaryingPieceDesign(PieceDesign):
    """The design in which row i has the log hazard ηᵢ + zᵢ βₖ + γₖ in piece k.

    That is no product of a row's part and a piece's, so each tile of rows takes a number for every
    cell. Its constants are θ, the coefficients of β, and then γ. Arrays of cells have the shape
    (nodes, rows, pieces).
    """

    varying: VaryingRatios

    def arranged(self, rows: Block) -> Block:
        """Arrange the rows, with z after their prepared responses."""
        arranged = super().arranged(rows)
        return replace(arranged, y=np.hstack([arranged.y, self.varying.z(rows.read())]))

    def tiles(self, rows: Block, n_nodes: int) -> Iterator[Block]:
        width = n_nodes * len(self.columns)
        cells = max(_CELLS_AT_ONCE, self.structure.n_innermost_levels * width)
        return rows.pieces(cells, width=width)

    def _tile(self, rows: Block) -> _Tile:
        n_pieces = self.varying.n_periods
        exposures, ends, seen, lengths = self.family.by_piece(rows.y)
        strata, last = np.divmod(ends, n_pieces)
        return _Tile(
            rows.y[:, N_PREPARED:],
            np.eye(len(self.family.rates) // n_pieces)[strata],
            exposures,
            (slice(None), np.arange(len(rows)), last),
            rows.weighted(seen),
            lengths,
        )

    def _curves(self, constants: Array) -> Array:
        """Turn constants on the last axis into curves: shape (..., factors, pieces)."""
        theta, gamma = np.split(constants, [len(self.varying.owners)], axis=-1)
        baselines = gamma.reshape(*gamma.shape[:-1], -1, self.varying.n_periods)
        return np.concatenate([self.varying.curves(theta), baselines], axis=-2)

    def _log_hazards(self, rows: Block, tile: _Tile, at: Coefficients) -> Array:
        eta, constants = self._eta_and_constants(rows, at)
        logs = tile.factors @ self._curves(constants)
        logs += eta[:, :, None]
        return logs

    def eta(self, rows: Block, coefficients: Coefficients) -> Array:
        tile = self._tile(rows)
        logs = self._log_hazards(rows, tile, coefficients)
        expected = np.einsum("nrk,rk->nr", capped_exp(logs), tile.exposures)
        return np.array([np.log(expected), logs[tile.ends]])

    def _in_constants(self, by_curve: Array) -> Array:
        """Turn sums by factor and piece, on the last two axes, into sums by constant."""
        varying = self.varying
        of_theta = (by_curve[..., varying.owners, :] * varying.basis.T).sum(axis=-1)
        of_gamma = by_curve[..., len(varying.sources) :, :]
        return np.concatenate([of_theta, of_gamma.reshape(*of_theta.shape[:-1], -1)], axis=-1)

    def _summed_cells(self, rows: Block, tile: _Tile, cells: Array) -> Coefficients:
        """Sum each cell's columns times its value."""
        by_row = cells @ np.ones(cells.shape[2])
        return self._gradient(rows, by_row, self._in_constants(tile.factors.T @ cells))

    def _cross_cells(self, rows: Block, tile: _Tile, cells: Array) -> Information:
        """Return the cross-products of the cells' columns, under these weights."""
        varying, (n_nodes, n_rows, n_pieces) = self.varying, cells.shape
        n_theta, n_sources = len(varying.owners), len(varying.sources)
        pairs = (tile.z[:, :, None] * tile.factors[:, None]).reshape(n_rows, -1)
        products = (pairs.T @ cells).reshape(n_nodes, n_sources, -1, n_pieces)
        mixed = products[:, varying.owners, n_sources:] * varying.basis.T[:, None]
        mixed = mixed.reshape(n_nodes, n_theta, -1)
        of_gamma = (tile.strata.T @ cells).reshape(n_nodes, -1, 1) * np.eye(mixed.shape[2])
        of_theta = varying.among(products[:, :, :n_sources])
        among = np.block([[of_theta, mixed], [mixed.swapaxes(1, 2), of_gamma]])

        in_strata = cells
        if tile.strata.shape[1] > 1:
            in_strata = (cells[:, :, None] * tile.strata[:, :, None]).reshape(n_nodes, n_rows, -1)
        by_row = varying.summed(tile.z, cells), in_strata

        def with_constants(columns: Rows) -> Array:
            by_node = ([columns.T @ of_node for of_node in part] for part in by_row)
            return np.concatenate(list(by_node), axis=2).swapaxes(1, 2)

        return self._information(rows, cells @ np.ones(n_pieces), among, with_constants)

    def first_sites(self, rows: Block) -> Sites:
        """Return sites that hold each cell near the rate that its piece's own rows have."""
        tile = self._tile(rows)
        origin = self._gradient(rows, np.zeros((1, len(rows))), np.zeros((1, len(self._constants))))
        rates = tile.strata @ self.family.rates.reshape(-1, self.varying.n_periods)
        weights = rows.weighted(tile.exposures.T).T[None] + 0.0
        # An event within a step weighs as half the step's exposure would.
        weights[tile.ends] += tile.seen * tile.lengths / 2
        weights *= rates
        away = np.log(rates) - self._log_hazards(rows, tile, origin)
        natural = self._summed_cells(rows, tile, weights * away)
        return Sites(self._cross_cells(rows, tile, weights), natural, np.zeros(1))

    def _expected_cells(self, rows: Block, tile: _Tile, at: Coefficients) -> tuple[Array, Matrix]:
        """Return the events that each cell expects, and each row's log hazard at its end."""
        logs = self._log_hazards(rows, tile, at)
        expected = capped_exp(logs)
        expected *= rows.weighted(tile.exposures.T).T
        return expected, logs[tile.ends]

    def expansion(self, rows: Block, at: Coefficients) -> tuple[Vector, Coefficients, Information]:
        tile = self._tile(rows)
        cells, at_ends = self._expected_cells(rows, tile, at)
        log_density, slope, curvature, _ = event_terms(at_ends, tile.lengths)
        loss = cells.sum(axis=(1, 2)) - (log_density - self.family.log_rate) @ tile.seen
        scores = -cells
        scores[tile.ends] += slope * tile.seen
        cells[tile.ends] += curvature * tile.seen
        return loss, self._summed_cells(rows, tile, scores), self._cross_cells(rows, tile, cells)

    def skew_gradient(
        self, rows: Block, family: Family, gaussians: Gaussians, whole: bool
    ) -> Coefficients:
        """Return minus half the gradient of trace(Hessian @ S), with the covariance S held fixed.

        Each cell counts by the variance of its log hazard.
        """
        tile = self._tile(rows)
        cells, at_ends = self._expected_cells(rows, tile, gaussians.mean)
        cells[tile.ends] += event_terms(at_ends, tile.lengths)[3] * tile.seen
        loadings, alone = gaussians.loadings(rows, self._others)
        # The shape of these is (nodes, normals, factors, pieces).
        roots = self._curves(gaussians.plain_root(self._constants).swapaxes(1, 2))
        by_piece = roots.transpose(0, 3, 2, 1)
        covariances = (by_piece @ by_piece.swapaxes(2, 3)).transpose(0, 2, 3, 1)
        variances = np.zeros_like(cells) + (row_squares(loadings) + alone)[:, :, None]
        factors = tile.factors
        for factor, values in enumerate(factors.T):
            having = slice(None) if values.all() else np.flatnonzero(values)
            with_all = 2 * loadings[:, having] @ roots[:, :, factor]
            with_all += factors[having] @ covariances[:, factor]
            variances[:, having] += values[having, None] * with_all
        return self._summed_cells(rows, tile, cells * variances / -2)
