"""The errors of a classical fit's predictions along a path or over a surface.

Their scales are often poorly known, and an estimate may lie at a limit: σ at 0, or a slight bend
taken for none. Errors taken at those estimates are then far too small, and derivatives there say
nothing. So the predictions stay, and their errors are averaged over the scales: each is its
posterior variance, plus the square of its distance from the posterior mean.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self, TypeVar, cast

import numpy as np

from linbayes.core.integration.mixture import Mixture
from linbayes.core.linalg.arrays import Array, Matrix, Vector
from linbayes.core.posterior.components import VarianceComponents
from linbayes.core.posterior.conditionals import Conditionals
from linbayes.core.posterior.factored import Factored
from linbayes.core.posterior.gaussians import Gaussians
from linbayes.core.priors.roots import ColumnRoot
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.timeline import NewPoints

P = TypeVar("P")


@dataclass(frozen=True)
class AboutEstimate(Factored):
    """A posterior with its scales integrated out, whose spreads are about a classical estimate."""

    estimate: Factored
    recentred: bool = False  # whether the fit that holds it has moved to the posterior mean

    @cached_property
    def gaussians(self) -> Gaussians:
        estimate = self.estimate
        assert estimate.integrated is not None
        factors = estimate.integrated.gaussians  # which outlive this view of them
        if estimate.further is None:
            return factors
        return factors.with_further(estimate.further, estimate.level_factors)

    def expecting(self, ahead: Mapping[int, NewPoints]) -> Self:
        return replace(super().expecting(ahead), estimate=self.estimate.expecting(ahead))

    @property
    def level_means(self) -> list[Matrix]:
        return super().level_means if self.recentred else self.estimate.level_means

    @property
    def _gaps(self) -> list[Array]:
        """From the estimate to the posterior mean: the dense part, and then each grouping's."""
        dense = (self.mean - self.estimate.mean).border[0, : self.structure.n_dense]
        return [dense, *map(np.subtract, super().level_means, self.estimate.level_means)]

    def of_rows(self, rows: Block, centre: Vector, one: float = 1.0) -> Mixture:
        ours, theirs = (each.arranged(rows, centre, one) for each in (self, self.estimate))
        gaps = (self.mean - self.estimate.mean).eta(ours)[0]
        gaps += self.forecasts(ours.between)[0] - self.estimate.forecasts(theirs.between)[0]
        return super().of_rows(rows, centre, one).plus_noise(gaps[:, None] ** 2)

    def of_sums(self, dense: Matrix, groups: Sequence[Array]) -> Mixture:
        of_dense, *of_groups = self._gaps
        gaps = dense @ of_dense
        for weights, gap in zip(groups, of_groups, strict=True):
            gaps += np.tensordot(weights[:, :, : gap.shape[1]], gap)
        return super().of_sums(dense, groups).plus_noise(gaps[:, None] ** 2)

    def draw_with_levels(
        self, n: int, rng: np.random.Generator, n_levels: Sequence[int]
    ) -> tuple[list[Array], VarianceComponents]:
        parts, components = super().draw_with_levels(n, rng, n_levels)
        sizes = rng.standard_normal(n)
        for part, gap in zip(parts, self._gaps, strict=True):
            part[..., : gap.shape[-1]] += np.multiply.outer(sizes, gap)
        return parts, components


def for_new_rows(posterior: P) -> P:
    """Return the posterior that says how far predictions err, which is most often this one."""
    if not isinstance(posterior, Factored) or posterior.integrated is None:
        return posterior
    integrated = posterior.integrated
    # A family at its limit, as a negative binomial that is Poisson, stays there.
    dispersions = integrated.dispersions * posterior.dispersions.any()
    parts = integrated.structure, integrated.weights, dispersions, integrated.nodes, posterior
    return cast(P, AboutEstimate(*parts, ahead=posterior.ahead))


def for_sums(posterior: P, dense: Matrix, groups: Sequence[Array]) -> P:
    """Do the same for weighted sums. Those of plain coefficients alone keep their own errors."""
    if not isinstance(posterior, Factored) or posterior.integrated is None:
        return posterior
    nodes = posterior.nodes
    assert isinstance(nodes, Conditionals)
    columns = cast(ColumnRoot, nodes.roots.blocks[0])
    assert columns.basis is not None
    in_smooths = dense[:, 1:] @ columns.basis[1:, columns.precision > 0]
    if in_smooths.any() or any(groups[at].any() for at in nodes.dynamics):
        return cast(P, for_new_rows(posterior))
    return cast(P, posterior)
