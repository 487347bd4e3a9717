"""The rows of a latent Gaussian model, and the passes over them that every solver shares."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np

from linbayes.core.families.family import Family, RowTerms
from linbayes.core.latent.designs import Designs
from linbayes.core.latent.pieces import PieceDesign
from linbayes.core.latent.sites import Sites
from linbayes.core.linalg.arrays import Array, Vector
from linbayes.core.summaries.blocks import Block, Source, add_each, with_flat_response
from linbayes.core.summaries.cross import Coefficients, CrossProducts

Pass = Callable[[Designs, Block], tuple[Any, ...]]
"""From a tile of arranged rows to sums. It travels to the rows, so it must hold none."""


@dataclass(frozen=True)
class LatentRows:
    source: Source
    designs: Designs
    arranged: bool = False  # otherwise each pass arranges them, a tile at a time

    def kept(self) -> LatentRows:
        """For many passes. Its tiles know their first rows."""
        source = self.source.numbered().map(partial(_arranged, self.designs)).kept()
        return replace(self, source=source, arranged=True)

    def total(self, n_nodes: int, work: Pass) -> tuple[Any, ...]:
        return self.source.total(partial(_by_tiles, self.designs, self.arranged, n_nodes, work))

    def first_sites(self, family: Family) -> Sites:
        """From the responses alone."""
        return self.total(1, partial(_at_start, family))[0]

    def log_saturated(self, family: Family, n_nodes: int) -> Vector:
        return self.total(n_nodes, partial(_saturated, family))[0]

    def log_likelihoods(self, family: Family, coefficients: Coefficients) -> Vector:
        work = partial(_log_likelihoods, family, coefficients)
        return self.total(len(coefficients.border), work)[0]


def _arranged(designs: Designs, rows: Block) -> Block:
    return designs.arranged(with_flat_response(rows))


def _by_tiles(
    designs: Designs, arranged: bool, n_nodes: int, work: Pass, block: Block
) -> tuple[Any, ...]:
    tiles = designs.tiles(block, n_nodes)
    tiles = tiles if arranged else map(partial(_arranged, designs), tiles)
    with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
        return reduce(add_each, (work(designs, tile) for tile in tiles))


def summed_terms(
    designs: Designs, rows: Block, family: Family, terms: RowTerms
) -> tuple[Vector, Coefficients, CrossProducts]:
    """The loss, the log likelihood's gradient in the coefficients, and its curvature."""
    loss, gradient, curvatures = terms
    assert curvatures is not None
    uphill = designs.summed(rows, rows.weighted(-gradient))
    return rows.weighted(loss).sum(axis=-1), uphill, designs.cross(rows, family, curvatures)


def sites_of(
    designs: Designs, rows: Block, family: Family, precision: Array, natural: Array, constant: Array
) -> Sites:
    """From each row's site on its one predictor, with the offset still in it."""
    if rows.offset is not None:
        constant = constant + rows.offset * (natural[0] - precision[0] * rows.offset / 2)
        natural = natural - precision * rows.offset
    return Sites(
        designs.cross(rows, family, precision),
        designs.summed(rows, rows.weighted(natural)),
        rows.weighted(constant).sum(axis=-1),
    )


def _at_start(family: Family, designs: Designs, rows: Block) -> tuple[Sites]:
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
    each = family.log_likelihood(rows.y, designs.eta(rows, coefficients))
    return (rows.weighted(each).sum(axis=-1),)
