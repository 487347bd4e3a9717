"""The sums over the rows that fit a hazard in pieces, without a cell for each row and piece."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from linbayes.core.families.family import Family
from linbayes.core.families.piecewise import PieceLikelihood, Spans, event_terms
from linbayes.core.latent.shifted import ConstantsDesign
from linbayes.core.latent.sites import Sites
from linbayes.core.linalg.arrays import Array, Matrix, Vector, capped_exp, row_squares
from linbayes.core.posterior.gaussians import Gaussians
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.cross import Coefficients, CrossProducts, innermost


@dataclass(frozen=True)
class PieceDesign(ConstantsDesign):
    """Row i expects exposure[i, k] exp(η_i) exp(γ_k) events in piece k.

    That is a product, so every sum over the rows and pieces is one product with the exposures.
    Arrays are by node, and then by row or by constant.
    """

    family: PieceLikelihood

    def tiles(self, rows: Block, n_nodes: int) -> Iterator[Block]:
        """Each tile builds its sparse exposures, so it needs rows enough to pay for that."""
        width = n_nodes * (len(self._own) if self.structure.sparse else self.width)
        return rows.pieces(max(2**20, 8 * self.structure.nest_shape[1] * width), width=width)

    def _parts(self, rows: Block, coefficients: Coefficients) -> tuple[Matrix, Matrix]:
        """Return the rows' η and the pieces' γ."""
        shared = replace(coefficients, border=coefficients.border[:, self._others])
        constants = coefficients.border[:, self._own] + self.plain.prior_mean[self._own]
        return self.plain.eta(rows, shared)[0], constants

    def eta(self, rows: Block, coefficients: Coefficients) -> Array:
        """Return the log of the events that each row expects, and its log hazard at its end."""
        (eta, constants), spans = self._parts(rows, coefficients), self.family.spans(rows.y)
        baselines = spans.over(capped_exp(constants).T).T
        return eta + np.array([np.log(baselines), constants[:, spans.ends]])

    def _gradient(self, rows: Block, by_row: Matrix, by_constant: Matrix) -> Coefficients:
        shared = Coefficients.summed(rows, self.structure, by_row)
        border = np.empty((len(by_row), self.width))
        border[:, self._others], border[:, self._own] = shared.border, by_constant
        return Coefficients(border, shared.levels)

    def _expected(
        self, rows: Block, spans: Spans, risks: Matrix, rates: Matrix, at_events: Matrix
    ) -> Coefficients:
        """Sum the columns times risk x exposure x rate, plus a value at each row's event."""
        by_row = risks * spans.over(rates.T).T + at_events
        by_constant = rates * spans.summed(risks.T).T + (spans.events.T @ at_events.T).T
        return self._gradient(rows, by_row, by_constant)

    def _cross(
        self, rows: Block, spans: Spans, risks: Matrix, rates: Matrix, at_events: Matrix
    ) -> CrossProducts:
        """Do the same for the products of the columns."""

        def with_constants(columns: Any) -> Array:
            def by_node(sums: Any) -> Array:
                sums = sums.toarray() if sparse.issparse(sums) else sums
                return np.asarray(sums).reshape(len(sums), len(risks), -1).swapaxes(0, 1)

            sums = rates[:, :, None] * by_node(spans.summed(_scaled(columns, risks)))
            if at_events.any():
                sums += by_node(spans.events.T @ _scaled(columns, at_events))
            return sums

        shared = CrossProducts.of(rows, self.structure, risks * spans.over(rates.T).T + at_events)
        border = np.zeros((len(risks), self.width, self.width))
        border[:, self._own, self._own] = with_constants(np.ones((len(rows), 1)))[:, :, 0]
        levels = None
        if shared.nest is not None:
            nest, n_levels = innermost(rows), self.structure.nest_shape[1]
            n_terms = nest.z.shape[1]
            places = nest.codes[:, None] + n_levels * np.arange(n_terms)
            entries = nest.z.ravel(), places.ravel(), n_terms * np.arange(len(rows) + 1)
            levels = with_constants(sparse.csr_array(entries, (len(rows), n_terms * n_levels)))
        return self._assembled(border, shared, with_constants(rows.x), levels)

    def first_sites(self, rows: Block) -> Sites:
        """Return sites that hold each piece near the rate that its own rows have."""
        origin = self._gradient(rows, np.zeros((1, len(rows))), np.zeros((1, len(self._own))))
        eta, constants = self._parts(rows, origin)
        spans, rates = self.family.spans(rows.y), self.family.rates[None]
        weight = rows.weighted(np.ones_like(eta))
        # An event within a step weighs as half the step's exposure would.
        within = weight * spans.lengths * rates[:, spans.ends] / 2
        away = np.log(rates) - constants
        natural = self._expected(rows, spans, weight, rates * away, within * away[:, spans.ends])
        natural += self._expected(rows, spans, -weight * eta, rates, -within * eta)
        return Sites(self._cross(rows, spans, weight, rates, within), natural, np.zeros(1))

    def expansion(
        self, rows: Block, at: Coefficients
    ) -> tuple[Vector, Coefficients, CrossProducts]:
        """Return the loss, the log likelihood's gradient, and its curvature."""
        (eta, constants), spans = self._parts(rows, at), self.family.spans(rows.y)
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
        (eta, constants), spans = self._parts(rows, gaussians.mean), self.family.spans(rows.y)
        risks, rates = rows.weighted(capped_exp(eta)), capped_exp(constants)
        (loadings, alone), roots = (
            gaussians.loadings(rows, self._others),
            gaussians.root[:, self._own],
        )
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
        spread = spans.over(of_piece.reshape(len(of_piece), -1)).reshape(of_row.shape)
        sums = spans.summed((of_row * risks.T[:, :, None]).reshape(len(rows), -1))
        by_row = np.einsum("rnd,rnd->nr", of_row, spread)
        by_constant = np.einsum("knd,knd->nk", sums.reshape(of_piece.shape), of_piece)
        total += self._gradient(rows, 2 * risks * by_row, 2 * by_constant)
        return total.scaled(np.full(len(eta), -0.5))


def _scaled(columns: Any, values: Matrix) -> Any:
    """Return the columns times each node's values, side by side."""
    n_rows, width = columns.shape
    if not sparse.issparse(columns):
        return (values.T[:, :, None] * columns[:, None]).reshape(n_rows, -1)
    columns, n_nodes = sparse.csr_array(columns), len(values)
    entries = columns.data[:, None] * np.repeat(values.T, np.diff(columns.indptr), axis=0)
    places = columns.indices[:, None] + width * np.arange(n_nodes)
    parts = entries.ravel(), places.ravel(), columns.indptr * n_nodes
    return sparse.csr_array(parts, (n_rows, width * n_nodes))
