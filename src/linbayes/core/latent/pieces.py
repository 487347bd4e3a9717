"""The sums over the rows that fit a hazard in pieces, without a cell for each row and piece."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from linbayes.common.arrays import Array, Matrix, Rows, Vector, capped_exp, row_squares
from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.factors.protocol import Gaussians, Information
from linbayes.core.families.family import Family
from linbayes.core.families.piecewise import Exposures, PieceLikelihood, event_terms
from linbayes.core.latent.shifted import ConstantsDesign
from linbayes.core.latent.sites import Sites
from linbayes.core.summaries.blocks import Block

# With so few rows for each level, a cell for each row and piece is little more than the result.
_FEW_ROWS_FOR_EACH = 4


@dataclass(frozen=True)
class PieceDesign(ConstantsDesign):
    """The design of a piecewise exponential hazard.

    Row i expects exposure[i, k] exp(ηᵢ) exp(γₖ) events in piece k. That is a product, so every sum
    over the rows and pieces is one product with the exposures. Arrays are by node, and then by row
    or by constant. `risks` are the weighted exp(η), and `rates` are exp(γ).
    """

    family: PieceLikelihood

    def tiles(self, rows: Block, n_nodes: int) -> Iterator[Block]:
        """Yield large tiles, since each builds its sparse exposures."""
        width = n_nodes * (len(self._constants) if self.structure.sparse else self.width)
        return rows.pieces(max(2**20, 8 * self.structure.n_innermost_levels * width), width=width)

    def eta(self, rows: Block, coefficients: Coefficients) -> Array:
        """Return the log of the events that each row expects, and its log hazard at its end."""
        eta, constants = self._eta_and_constants(rows, coefficients)
        spans = self.family.spans(rows.y)
        baselines = spans.over(capped_exp(constants).T).T
        return eta + np.array([np.log(baselines), constants[:, spans.ends]])

    def _expected(
        self, rows: Block, spans: Exposures, risks: Matrix, rates: Matrix, at_events: Matrix
    ) -> Coefficients:
        """Sum the columns times risk x exposure x rate, plus a value at each row's event."""
        by_row = risks * spans.over(rates.T).T + at_events
        by_constant = rates * spans.summed(risks.T).T + (spans.events.T @ at_events.T).T
        return self._gradient(rows, by_row, by_constant)

    def _cross(
        self, rows: Block, spans: Exposures, risks: Matrix, rates: Matrix, at_events: Matrix
    ) -> Information:
        """Return the columns' cross-products under the weights that `_expected` sums them by."""

        def with_constants(columns: Rows) -> Array:
            """Return the columns' products with each piece: (nodes, pieces, columns)."""
            if sparse.issparse(columns) and len(rows) <= _FEW_ROWS_FOR_EACH * columns.shape[1]:
                cells = spans.over(np.eye(rates.shape[1]))[:, None] * risks.T[:, :, None] * rates
                cells[np.arange(len(rows)), :, spans.ends] += at_events.T * spans.seen[:, None]
                sums = columns.T @ cells.reshape(len(rows), -1)
                return np.asarray(sums).reshape(len(sums), *rates.shape).transpose(1, 2, 0)

            def by_node(sums: Rows) -> Array:
                sums = sums.toarray() if sparse.issparse(sums) else sums
                return np.asarray(sums).reshape(len(sums), len(risks), -1).swapaxes(0, 1)

            sums = rates[:, :, None] * by_node(spans.summed(_scaled(columns, risks)))
            if at_events.any():
                sums += by_node(spans.events.T @ _scaled(columns, at_events))
            return sums

        among = with_constants(np.ones((len(rows), 1))) * np.eye(len(self.columns))
        weights = risks * spans.over(rates.T).T + at_events
        return self._information(rows, weights, among, with_constants)

    def first_sites(self, rows: Block) -> Sites:
        """Return sites that hold each piece near the rate that its own rows have."""
        origin = self._gradient(rows, np.zeros((1, len(rows))), np.zeros((1, len(self._constants))))
        eta, constants = self._eta_and_constants(rows, origin)
        spans, rates = self.family.spans(rows.y), self.family.rates[None]
        weight = rows.weighted(np.ones_like(eta))
        # An event within a step weighs as half the step's exposure would.
        within = weight * spans.lengths * rates[:, spans.ends] / 2
        away = np.log(rates) - constants
        natural = self._expected(rows, spans, weight, rates * away, within * away[:, spans.ends])
        natural += self._expected(rows, spans, -weight * eta, rates, -within * eta)
        return Sites(self._cross(rows, spans, weight, rates, within), natural, np.zeros(1))

    def expansion(self, rows: Block, at: Coefficients) -> tuple[Vector, Coefficients, Information]:
        """Return the loss, and the log likelihood's gradient and information."""
        eta, constants = self._eta_and_constants(rows, at)
        spans = self.family.spans(rows.y)
        risks, rates = rows.weighted(capped_exp(eta)), capped_exp(constants)
        seen = rows.weighted(spans.seen)
        log_density, slope, curvature, _ = event_terms(
            eta + constants[:, spans.ends], spans.lengths
        )
        loss = (risks * spans.over(rates.T).T).sum(axis=1)
        loss -= (log_density - self.family.log_rate) @ seen
        gradient = self._expected(rows, spans, -risks, rates, slope * seen)
        return loss, gradient, self._cross(rows, spans, risks, rates, curvature * seen)

    def skew_gradient(
        self, rows: Block, family: Family, gaussians: Gaussians, whole: bool
    ) -> Coefficients:
        """Return minus half the gradient of trace(Hessian @ S), with the covariance S held fixed.

        Each cell counts by the variance of η_i + γ_k, which is the sum of three terms.
        """
        eta, constants = self._eta_and_constants(rows, gaussians.mean)
        spans = self.family.spans(rows.y)
        risks, rates = rows.weighted(capped_exp(eta)), capped_exp(constants)
        loadings, alone = gaussians.loadings(rows, self._others)
        roots = gaussians.plain_root(self._constants)
        of_rows, of_pieces = row_squares(loadings) + alone, row_squares(roots)
        at_events = np.zeros_like(eta)
        if spans.lengths.any():
            third = event_terms(eta + constants[:, spans.ends], spans.lengths)[3]
            variances = row_squares(loadings + roots[:, spans.ends]) + alone
            at_events = rows.weighted(third * variances)
        total = self._expected(rows, spans, risks * of_rows, rates, at_events)
        total += self._expected(rows, spans, risks, rates * of_pieces, np.zeros_like(eta))
        # The nodes' loadings stand side by side, so that one product serves them all.
        of_row, of_piece = loadings.swapaxes(0, 1), (roots * rates[:, :, None]).swapaxes(0, 1)
        over_pieces = spans.over(of_piece.reshape(len(of_piece), -1)).reshape(of_row.shape)
        sums = spans.summed((of_row * risks.T[:, :, None]).reshape(len(rows), -1))
        by_row = np.einsum("rnd,rnd->nr", of_row, over_pieces)
        by_constant = np.einsum("knd,knd->nk", sums.reshape(of_piece.shape), of_piece)
        total += self._gradient(rows, 2 * risks * by_row, 2 * by_constant)
        return total.scaled(np.full(len(eta), -0.5))


def _scaled(columns: Rows, values: Matrix) -> Rows:
    """Return the columns times each node's values, side by side."""
    n_rows, width = columns.shape
    if not sparse.issparse(columns):
        return (values.T[:, :, None] * columns[:, None]).reshape(n_rows, -1)
    columns, n_nodes = sparse.csr_array(columns), len(values)
    entries = columns.data[:, None] * np.repeat(values.T, np.diff(columns.indptr), axis=0)
    places = columns.indices[:, None] + width * np.arange(n_nodes)
    return sparse.csr_array(
        (entries.ravel(), places.ravel(), columns.indptr * n_nodes), (n_rows, width * n_nodes)
    )
