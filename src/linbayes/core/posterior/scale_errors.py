"""The errors of a classical fit's predictions along a series, over a surface or in few groups.

Their hyperparameters are often poorly known, and an estimate may lie at a limit: an sd at 0, or a
slight curve taken for none. Errors taken at those estimates are then far too small, and derivatives
there say nothing. So the predictions stay, and their errors are averaged over the hyperparameters:
each squared error is the posterior variance, plus the squared distance from the posterior mean.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self, TypeVar, cast

import numpy as np

from linbayes.common.arrays import Array, Matrix, Vector
from linbayes.core.factors.protocol import Gaussians
from linbayes.core.integration.mixture import Mixture
from linbayes.core.posterior.components import VarianceComponents
from linbayes.core.posterior.conditionals import Conditionals
from linbayes.core.posterior.gaussian_mixture import GaussianMixture
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.timeline import NewPoints

P = TypeVar("P")


@dataclass(frozen=True)
class AboutEstimate(GaussianMixture):
    """A posterior over the hyperparameters too, whose errors are about a classical estimate."""

    estimate: GaussianMixture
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
        """The posterior mean less the estimate: of the plain coefficients, then of each
        grouping.
        """
        dense = (self.mean - self.estimate.mean).plain(self.structure.n_columns)[0]
        return [dense, *map(np.subtract, super().level_means, self.estimate.level_means)]

    def of_rows(self, rows: Block, centre: Vector, intercept: float = 1.0) -> Mixture:
        """Return the rows' posterior errors, widened by their squared distance from the
        estimate.
        """
        integrated, estimated = (
            posterior.arranged(rows, centre, intercept) for posterior in (self, self.estimate)
        )
        gaps = (self.mean - self.estimate.mean).eta(integrated)[0]
        gaps += (
            self.forecasts(integrated.between)[0] - self.estimate.forecasts(estimated.between)[0]
        )
        return super().of_rows(rows, centre, intercept).plus_noise(gaps[:, None] ** 2)

    def _gaps_of_sums(self, dense: Matrix, groups: Sequence[Array]) -> Array:
        of_dense, *of_groups = self._gaps
        gaps = dense @ of_dense
        for weights, gap in zip(groups, of_groups, strict=True):
            gaps += np.tensordot(weights[:, :, : gap.shape[1]], gap)
        return np.asarray(gaps)

    def of_sums(self, dense: Matrix, groups: Sequence[Array]) -> Mixture:
        gaps = self._gaps_of_sums(dense, groups)
        return super().of_sums(dense, groups).plus_noise(gaps[:, None] ** 2)

    def covariance_of_sums(self, dense: Matrix, groups: Sequence[Array]) -> Matrix:
        gaps = self._gaps_of_sums(dense, groups)
        return super().covariance_of_sums(dense, groups) + np.outer(gaps, gaps)

    def draw_with_levels(
        self, n: int, rng: np.random.Generator, n_levels: Sequence[int]
    ) -> tuple[list[Array], VarianceComponents]:
        drawn, components = super().draw_with_levels(n, rng, n_levels)
        sizes = rng.standard_normal(n)
        for part, gap in zip(drawn, self._gaps, strict=True):
            part[..., : gap.shape[-1]] += np.multiply.outer(sizes, gap)
        return drawn, components


def for_new_rows(posterior: P) -> P:
    """Return the posterior that says how far predictions err, which is most often this one."""
    if not isinstance(posterior, GaussianMixture) or posterior.integrated is None:
        return posterior
    integrated = posterior.integrated
    # A family at its limit, as a negative binomial that is Poisson, stays there.
    dispersions = integrated.dispersions * posterior.dispersions.any()
    about = AboutEstimate(
        structure=integrated.structure,
        weights=integrated.weights,
        dispersions=dispersions,
        nodes=integrated.nodes,
        estimate=posterior,
        ahead=posterior.ahead,
    )
    return cast(P, about)


def _average_known_groups(posterior: GaussianMixture, groups: Sequence[Array]) -> bool:
    """Say whether some sums average over several known groups, and hold no new one or series."""
    if posterior.nodes.series:
        return False
    sized = list(zip(groups, posterior.structure.n_levels, strict=True))
    if any(weights[:, :, size:].any() for weights, size in sized):
        return False
    return any(((weights > 0).sum(axis=2) > 1).any() for weights in groups)


def for_sums(posterior: P, dense: Matrix, groups: Sequence[Array], *, curved: bool = False) -> P:
    """Return the posterior that says how far weighted sums err.

    Sums that involve no smooth, series or group keep the classical errors. So does a `curved`
    average of known groups, which moves with their variance: the rows fix it at any variance, and
    only the classical errors know that the effects move the other way.
    """
    if not isinstance(posterior, GaussianMixture) or posterior.integrated is None:
        return posterior
    if curved and _average_known_groups(posterior, groups):
        return cast(P, posterior)
    nodes = posterior.nodes
    assert isinstance(nodes, Conditionals)
    columns = nodes.roots.columns
    assert columns.basis is not None
    in_smooths = dense[:, 1:] @ columns.basis[1:, columns.precision > 0]
    if in_smooths.any() or any(weights.any() for weights in groups):
        return cast(P, for_new_rows(posterior))
    return cast(P, posterior)
