"""The rows of a latent Gaussian model, and the passes over them that every solver shares."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np

from linbayes.common.arrays import Array, Vector, runs
from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.factors.protocol import Information
from linbayes.core.families.family import Family, RowTerms
from linbayes.core.latent.designs import Designs
from linbayes.core.latent.pieces import PieceDesign
from linbayes.core.latent.sites import Sites
from linbayes.core.summaries.blocks import Block, Source, add_each, with_flat_response

_CELLS_AT_ONCE = 2**17  # draws times rows, which then stay in the processor's cache

Pass = Callable[[Designs, Block], tuple[Any, ...]]
"""A function from arranged rows to sums. It is sent to workers, so it holds no rows."""


@dataclass(frozen=True)
class LatentRows:
    """A source of rows, with the design that maps the coefficients to their linear predictors."""

    source: Source
    designs: Designs
    arranged: bool = False  # otherwise each pass arranges them, a tile at a time

    def kept(self) -> LatentRows:
        """Arrange the rows once and keep them, for many passes. Each tile knows its first row."""
        source = self.source.numbered().map(partial(_arranged, self.designs)).kept()
        return replace(self, source=source, arranged=True)

    def total(self, n_nodes: int, work: Pass) -> tuple[Any, ...]:
        """Add up each result of `work` over all the tiles, whose size `n_nodes` sets."""
        return self.source.total(partial(_by_tiles, self.designs, self.arranged, n_nodes, work))

    def first_sites(self, family: Family) -> Sites:
        """Return sites to start from, which come from the responses alone."""
        return self.total(1, partial(_at_start, family))[0]

    def log_saturated(self, family: Family, n_nodes: int) -> Vector:
        """Return the log likelihood of the saturated model, by node."""
        return self.total(n_nodes, partial(_saturated, family))[0]

    def log_likelihoods(self, family: Family, coefficients: Coefficients) -> Vector:
        """Return the log likelihood at each of some vectors of coefficients, at one dispersion."""
        work = partial(_log_likelihoods, family, coefficients)
        return self.total(coefficients.n_nodes, work)[0]


def _arranged(designs: Designs, rows: Block) -> Block:
    return designs.arranged(with_flat_response(rows))


def _by_tiles(
    designs: Designs, arranged: bool, n_nodes: int, work: Pass, block: Block
) -> tuple[Any, ...]:
    """Add up `work` over one block's tiles. A far node may overflow, which its caller handles."""
    tiles = designs.tiles(block, n_nodes)
    tiles = tiles if arranged else map(partial(_arranged, designs), tiles)
    with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
        return reduce(add_each, (work(designs, tile) for tile in tiles))


def summed_terms(
    designs: Designs, rows: Block, family: Family, terms: RowTerms
) -> tuple[Vector, Coefficients, Information]:
    """Sum the rows' terms into the loss, and the log likelihood's gradient and information."""
    loss, gradient, curvatures = terms
    assert curvatures is not None
    score = designs.summed(rows, rows.weighted(-gradient))
    return rows.weighted(loss).sum(axis=-1), score, designs.cross(rows, family, curvatures)


def sites_of(
    designs: Designs, rows: Block, family: Family, precision: Array, natural: Array, constant: Array
) -> Sites:
    """Sum each row's site, constant + natural η - precision η² / 2, into sites on the coefficients.

    There is one predictor, and η includes the offset.
    """
    if rows.offset is not None:
        constant = constant + rows.offset * (natural[0] - precision[0] * rows.offset / 2)
        natural = natural - precision * rows.offset
    return Sites(
        designs.cross(rows, family, precision),
        designs.summed(rows, rows.weighted(natural)),
        rows.weighted(constant).sum(axis=-1),
    )


def _at_start(family: Family, designs: Designs, rows: Block) -> tuple[Sites]:
    """Return sites from the loss's expansion about each row's starting η, as in IRLS."""
    if isinstance(designs, PieceDesign):
        return (designs.first_sites(rows),)
    eta = family.starting_eta(rows.y).reshape(-1, 1, len(rows))
    _, gradient, curvatures = family.terms(rows.y, eta, True)
    assert curvatures is not None
    # Several predictors simply come as near as they can to their starting values.
    natural = -gradient if len(eta) == 1 else np.zeros_like(eta)
    away = eta - designs.eta(rows, designs.summed(rows, np.zeros_like(eta)))
    for (j, k), entry in family.hessian_entries(curvatures).items():
        for a, b in {(j, k), (k, j)}:
            natural[a] += entry * away[b]
    cross = designs.cross(rows, family, curvatures)
    return (Sites(cross, designs.summed(rows, rows.weighted(natural)), np.zeros(1)),)


def _saturated(family: Family, designs: Designs, rows: Block) -> tuple[Vector]:
    return (rows.weighted(family.log_saturated(rows.y)).sum(axis=-1),)


def _log_likelihoods(
    family: Family, coefficients: Coefficients, designs: Designs, rows: Block
) -> tuple[Vector]:
    """Take the draws a few at a time, since a tile that is sized for sums by level is large."""
    sums = []
    for run in runs(np.arange(coefficients.n_nodes), _CELLS_AT_ONCE // max(len(rows), 1)):
        by_row = family.log_likelihood(rows.y, designs.eta(rows, coefficients.take(run)))
        sums.append(rows.weighted(by_row).sum(axis=-1))
    return (np.concatenate(sums),)
