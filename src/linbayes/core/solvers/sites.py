"""Any family's coefficients given the scales, at many nodes at once.

Each pass over the rows puts a Gaussian site in the place of each row's likelihood: its expansion
for Newton's method, or what matches its moments for expectation propagation.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from typing import Any

import numpy as np

from linbayes.core.families.family import Family
from linbayes.core.linalg.arrays import Array, Indices, Matrix, Vector, or_one
from linbayes.core.posterior.factored import Gaussians
from linbayes.core.priors.learned import Roots
from linbayes.core.solvers.elimination import Factor, factorise, squared_length
from linbayes.core.solvers.ep import opening_sites, powers_and_copies, refit_sites
from linbayes.core.summaries.blocks import Block, Source, add_each, weighted_sum
from linbayes.core.summaries.cross import Arrangement, Cross, Effects

_ROUNDING = 2e-14
_EP_TOLERANCE = 3e-3  # for the last change in any row's score, in its sds
_MOST_GAIN = 50.0  # in log density over Laplace's, beyond what the best node gains
_NEAR = 0.05  # the gain in log density below which Newton's steps need no steadying


@dataclass(frozen=True)
class Sites:
    """Their log density is constant + pull·coefficients - coefficients·cross·coefficients / 2."""

    cross: Cross
    pull: Effects
    constant: Vector

    @staticmethod
    def of(rows: Block, n_levels: int, precision: Matrix, pull: Matrix, constant: Matrix) -> Sites:
        """From each row's site on its score, with the offset still in it."""
        if rows.offset is not None:
            constant = constant + rows.offset * (pull - precision * rows.offset / 2)
            pull = pull - precision * rows.offset
        cross = Cross.of(rows, n_levels, precision)
        return Sites(cross, Effects.summed(rows, n_levels, pull), constant.sum(axis=1))

    def __add__(self, other: Sites) -> Sites:
        return Sites(
            self.cross + other.cross, self.pull + other.pull, self.constant + other.constant
        )

    def take(self, nodes: Indices) -> Sites:
        return Sites(self.cross.take(nodes), self.pull.take(nodes), self.constant[nodes])


@dataclass(frozen=True)
class Solution:
    sites: Sites
    factor: Factor
    point: Effects
    explained: Vector
    settled: Any = True  # by node

    @staticmethod
    def of(arrangement: Arrangement, roots: Roots, sites: Sites) -> Solution:
        factor = factorise(arrangement, roots, sites.cross)
        whitened = factor.whitened(sites.pull)
        return Solution(sites, factor, factor.point(whitened), squared_length(whitened) / 2)

    @property
    def log_mass(self) -> Vector:
        """The evidence, less the family's peaks and the volume of any flat prior."""
        return self.sites.constant + self.explained - self.factor.log_determinant / 2

    @cached_property
    def gaussians(self) -> Gaussians:
        return self.factor.gaussians(self.point)


def _expansion(family: Family, rows: Block, n_levels: int, scores: Matrix) -> tuple[Sites, Vector]:
    loss, slope, curvature = family.terms(rows.y, scores[None], True)
    assert curvature is not None
    weight = 1.0 if rows.weight is None else rows.weight
    loss, slope, precision = loss * weight, slope[0] * weight, curvature[0] * weight
    pull = precision * scores - slope
    constant = (slope - pull) * scores / 2 - loss
    return Sites.of(rows, n_levels, precision, pull, constant), loss.sum(axis=1)


def _scores(coefficients: Effects, rows: Block) -> Matrix:
    return rows.plus_offset(coefficients.scores(rows).T).T


@dataclass(frozen=True)
class Approximation:
    """The source's rows are arranged, numbered, and have the prior's mean in their offset."""

    source: Source
    arrangement: Arrangement

    def _total(self, n_nodes: int, work: Callable[[Block], tuple[Any, ...]]) -> tuple[Any, ...]:
        return self.source.total(partial(_by_tiles, self.arrangement, n_nodes, work))

    def first_sites(self, family: Family) -> Sites:
        """From the responses alone."""
        work = partial(_at_guess, family, self.arrangement.lead_shape[1])
        return self._total(1, work)[0]

    def log_peaks(self, family: Family, n_nodes: int) -> Vector:
        return self._total(n_nodes, partial(_peaks, family))[0]

    def log_likelihoods(self, family: Family, coefficients: Effects) -> Vector:
        work = partial(_log_likelihoods, family, coefficients)
        return self._total(len(coefficients.border), work)[0]

    def newton(
        self, family: Family, dispersions: Vector, roots: Roots, start: Sites, tolerance: float
    ) -> Solution:
        """The Laplace approximation. A node that overshoots shortens its step; the rest wait."""
        found = Solution.of(self.arrangement, roots, start)
        point, n_nodes = found.point, len(dispersions)
        origin, least = point.scaled(np.zeros(n_nodes)), np.full(n_nodes, np.inf)
        curvature = "observed" if family.log_concave else "steady"
        gain, settled = least, np.zeros(n_nodes, dtype=bool)
        for _ in range(150):
            work = partial(
                _at_point,
                family.at(dispersions[:, None], curvature),
                self.arrangement.lead_shape[1],
                found.factor.coefficients(point),
            )
            sites, loss = self._total(n_nodes, work)
            value = loss + found.factor.penalty(point)
            worse = ~(value <= np.minimum(least + 1e-3 + 1e-9 * np.abs(least), 1e100))
            if worse.any():
                point = point.scaled(1 - 0.7 * worse) + origin.scaled(0.7 * worse)
                continue
            found = Solution.of(self.arrangement, roots, sites)
            gain = value + sites.constant + found.explained
            settled = gain <= tolerance + _ROUNDING * (found.explained + np.abs(value))
            if curvature == "observed" and settled.all():
                break
            if (gain < _NEAR + _ROUNDING * found.explained).all():
                curvature = "observed"
            origin, least, point = point, value, found.point
        return replace(found, settled=settled | (gain < 1e-2))

    def corrected(self, family: Family, mode: Solution) -> Solution:
        """With its mean moved by the first-order effect of the likelihood's skew."""
        work = partial(_skew, family, self.arrangement.lead_shape[1], mode.gaussians)
        (pull,) = self._total(len(mode.explained), work)
        return replace(mode, point=mode.point + mode.factor.point(mode.factor.whitened(pull)))

    def propagate(self, family: Family, found: Solution, log_prior: Vector) -> Solution:
        """Expectation propagation. Nodes that `log_prior` leaves no weight needn't settle."""
        n_nodes = len(log_prior)
        damping, last = np.ones(n_nodes), np.full(n_nodes, np.inf)
        kept: dict[int, Array] = {}
        laplace = found.log_mass + log_prior
        best, lost = np.nan_to_num(laplace, nan=-np.inf).argmax(), np.zeros(n_nodes, dtype=bool)
        for _ in range(100):
            work = partial(
                _sweep, family, self.arrangement.lead_shape[1], found.gaussians, kept, damping
            )
            sites, rows = self._total(n_nodes, work)
            change = np.max([moved for _, _, moved in rows], axis=0) / damping
            kept = {first: state for first, state, _ in rows}
            found = Solution.of(self.arrangement, found.factor.roots, sites)
            logs = found.log_mass + log_prior
            # A far node can diverge, and must not then take the weight from the others.
            gain = logs - laplace - (logs - laplace)[best]
            lost |= ~(gain <= _MOST_GAIN + (laplace[best] - laplace) / 2)
            lost[best], logs[lost] = False, -np.inf
            weighted = np.where(lost, 0.0, change) * np.exp((logs - logs.max()) / 2)
            if weighted.max() < _EP_TOLERANCE:
                break
            # Rows that share a level overshoot together, and shorter steps cure that.
            damping = np.clip(damping * np.where(change > last, 0.6, 1.1), 0.05, 1.0)
            last = change
        sites = replace(sites, constant=np.where(lost, -np.inf, sites.constant))
        return replace(found, sites=sites, settled=weighted < 10 * _EP_TOLERANCE)


def _by_tiles(
    arrangement: Arrangement, n_nodes: int, work: Callable[[Block], tuple[Any, ...]], block: Block
) -> tuple[Any, ...]:
    with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
        return reduce(add_each, map(work, arrangement.tiles(block, n_nodes)))


def _peaks(family: Family, rows: Block) -> tuple[Vector]:
    return (weighted_sum(family.log_peak(rows.y).T, rows.weight),)


def _log_likelihoods(family: Family, coefficients: Effects, rows: Block) -> tuple[Vector]:
    loss = family.terms(rows.y, _scores(coefficients, rows)[None], False)[0]
    return (weighted_sum((family.log_peak(rows.y) - loss).T, rows.weight),)


def _at_guess(family: Family, n_levels: int, rows: Block) -> tuple[Sites, Vector]:
    return _expansion(family, rows, n_levels, family.guess(rows.y)[None])


def _at_point(family: Family, n_levels: int, point: Effects, rows: Block) -> tuple[Sites, Vector]:
    return _expansion(family, rows, n_levels, _scores(point, rows))


def _skew(family: Family, n_levels: int, gaussians: Gaussians, rows: Block) -> tuple[Effects]:
    variances = gaussians.variances(rows)
    if family.ratio:  # scores have no units, and the expansion overshoots where they are loose
        variances = np.minimum(variances, 2 * np.sqrt(variances))
    skew = family.skew(rows.y, _scores(gaussians.mean, rows)[None], variances[..., None, None])[0]
    return (
        Effects.summed(rows, n_levels, skew * (-0.5 if rows.weight is None else -rows.weight / 2)),
    )


def _sweep(
    family: Family,
    n_levels: int,
    gaussians: Gaussians,
    kept: Mapping[int, Array],
    damping: Vector,
    rows: Block,
) -> tuple[Sites, list[tuple[int, Array, Vector]]]:
    mean, variance = _scores(gaussians.mean, rows), gaussians.variances(rows)
    power, copies = powers_and_copies(rows)
    if rows.first in kept:
        precision, pull, old_mean, old_sd = kept[rows.first]
        moved = np.hypot(mean - old_mean, np.sqrt(variance) - old_sd) / or_one(old_sd)
    else:
        precision, pull = opening_sites(family, rows.y, mean, variance, power)
        moved = np.full_like(mean, 1e100)
    found = refit_sites(
        family, rows.y, power, (mean, variance), (precision, pull), damping[:, None]
    )
    state = np.array([*found[:2], mean, np.sqrt(variance)])
    sites = Sites.of(rows, n_levels, *(copies * each for each in found))
    return sites, [(rows.first, state, moved.max(axis=1))]
