"""This module sums mean responses over rows, as functions of the coefficients.

A classical fit takes the delta method. A Bayesian one under a nonlinear link takes posterior draws
that all rows share. It evaluates them only in rows whose linear predictor η is loose, which means
poorly known. In the others a second-order expansion in η is as good.

A mean is conditional on a row's own groups, or marginal over a population of groups.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Self, TypeAlias

import numpy as np

from linbayes.common.arrays import Array, Indices, Mask, Matrix, Vector, or_one, runs
from linbayes.core.families.edges import Edged
from linbayes.core.families.joint import CompoundFamily
from linbayes.core.families.links import Link, Log
from linbayes.core.families.softmax import Softmax
from linbayes.core.posterior.components import VarianceComponents
from linbayes.core.posterior.predictor import Predictor
from linbayes.core.summaries.blocks import Block

RowFunction: TypeAlias = Callable[[CompoundFamily, Array], Array]
"""It takes a family and η, of shape (predictors, ...), to values of shape (means, ...)."""

LOOSE = 0.0025  # the variance of a row's η, an sd of 0.05, above which the row takes draws
_MOST_DRAWN_CELLS = 2**24  # draws times coefficients: 128 MB
_FEWEST_DRAWS = 128
_NEAR_EDGE = 5.0  # in sds of a row's η: within that of a link's edge, the row takes draws
_Z = 1.959963984540054  # sds, to the end of a 95% interval
_ROWS_PAST_EDGE = 256  # whose errors are found at once
_POOL, _MOST_POOLED_CELLS = 32_768, 2**20  # draws, and those times the coefficients
_LONG_TAIL = 0.7  # in logs: an interval for a mean that ends at twice its median
_DRAWS_FOR_LONG_TAIL = 2048
_DRAWS = ((100, 32_768), (2000, 8192), (50_000, 2048), (math.inf, 512))  # (most rows, draws)
_CELLS_AT_ONCE = 2**17  # rows times draws, so that they stay in the cache


def shared_draws(predictor: Predictor, wanted: float) -> tuple[Matrix, VarianceComponents]:
    """Draw the offsets of the coefficients that all rows share, and their variance components.

    There are `wanted` columns of them, or as many as memory allows. The seed is fixed, so that a
    question always has the same answer.
    """
    count = max(min(int(wanted), _MOST_DRAWN_CELLS // len(predictor.mean)), _FEWEST_DRAWS)
    family, pool = predictor.family, min(_POOL, _MOST_POOLED_CELLS // len(predictor.mean))
    if (
        count < pool
        and predictor.level_means
        and family.link.mean_can_diverge
        and not family.of_times
    ):
        return _stratified(predictor, count, pool)
    return predictor.draws_in_batches(count, np.random.default_rng(0))


def _stratified(predictor: Predictor, count: int, pool: int) -> tuple[Matrix, VarianceComponents]:
    """Choose draws from a larger pool, at even ranks of the log of a typical row's population mean.

    With few groups that has a long tail, which a few hundred plain draws would give to a quarter.
    """
    rng = np.random.default_rng(0)
    offsets, components = predictor.draws_in_batches(pool, rng)
    logs = offsets[0] + sum(covariance[:, 0, 0] for covariance in components.groups) / 2
    if np.ptp(np.quantile(logs, [0.5, 0.975])) > _LONG_TAIL:
        count = min(max(count, _DRAWS_FOR_LONG_TAIL), pool)
    ranks = ((np.arange(count) + 0.5) * pool / count).astype(np.intp)
    chosen = rng.permutation(np.argsort(logs)[ranks])  # so that the first few are a fair sample
    return offsets[:, chosen], components.take(chosen)


def estimate_and_moves(predictor: Predictor) -> tuple[VarianceComponents, VarianceComponents]:
    """Return a classical fit's variance components, and the same moved by each of their errors."""
    components = predictor.require_posterior().estimated_components()
    return components.take(slice(1)), components.take(slice(1, None))


@dataclass(frozen=True)
class WeightedRows:
    """Rows to sum over, with their weights."""

    rows: Block
    weight: Vector
    # For each grouping, the columns of the rows that stand for its population. `rows` has 0 there.
    population: tuple[Matrix, ...] = ()

    def piece(self, span: slice) -> WeightedRows:
        population = tuple(z[span] for z in self.population)
        return WeightedRows(self.rows.piece(span), self.weight[span], population)

    def take(self, chosen: Indices) -> WeightedRows:
        rows = self.rows.take(chosen).piece(slice(None))
        return WeightedRows(rows, self.weight[chosen], tuple(z[chosen] for z in self.population))


@dataclass(frozen=True)
class Totals:
    """Some functions of the coefficients, each split into a linear part and a remainder.

    At a draw of the coefficients' offsets, a function is value + gradient @ draw + remainder. In a
    classical fit, `remainder` is the change as each variance component moves by its error.
    """

    value: Vector  # at the posterior mean
    gradient: Matrix  # (functions, coefficients)
    remainder: Matrix  # (functions, draws or moves)

    @staticmethod
    def of_draws(value: Vector, gradient: Matrix, draws: Matrix, at_draws: Array) -> Totals:
        """Return the functions that take the values `at_draws` at these draws of the offsets."""
        return Totals(value, gradient, at_draws - value[:, None] - gradient @ draws)

    @staticmethod
    def joined(parts: Sequence[Totals]) -> Totals:
        """Return the functions of all these parts, in order."""
        return Totals(
            np.concatenate([part.value for part in parts]),
            np.vstack([part.gradient for part in parts]),
            np.vstack([part.remainder for part in parts]),
        )

    def __add__(self, other: Totals) -> Totals:
        return Totals(
            self.value + other.value,
            self.gradient + other.gradient,
            self.remainder + other.remainder,
        )

    def __mul__(self, factor: float) -> Totals:
        return Totals(factor * self.value, factor * self.gradient, factor * self.remainder)

    def __sub__(self, other: Totals) -> Totals:
        return self + other * -1.0

    def only(self, index: int) -> Totals:
        """Return the one function with this index."""
        return Totals(self.value[[index]], self.gradient[[index]], self.remainder[[index]])

    def added_from(self, first: int) -> Totals:
        """Return one function: the sum of the one with this index and all those after it."""
        return Totals(
            self.value[first:].sum(keepdims=True),
            self.gradient[first:].sum(axis=0, keepdims=True),
            self.remainder[first:].sum(axis=0, keepdims=True),
        )


@dataclass(frozen=True)
class MeanResponse:
    """A row's mean, over its population's groups and, for a logged response, over its noise.

    It is E link⁻¹(η + e), for a Gaussian e whose variance those parts make up. A model of several
    classes has a mean for each class.
    """

    predictor: Predictor
    link: Link
    logged: bool
    draws: Matrix | None = None  # of the coefficients' offsets, by column
    # The variance components' estimate or median. It is None where the mean depends on none.
    typical: VarianceComponents | None = None
    # Their values at the draws or, in a classical fit, after each of the estimate's errors.
    varied: VarianceComponents | None = None
    of_draw: Indices | None = None  # each draw's index in `varied`
    function: RowFunction | None = None  # what is averaged, in a latent model of several predictors

    @staticmethod
    def of(
        predictor: Predictor,
        n_rows: Callable[[], int],
        *,
        shift: float | None = None,
        population: bool = False,
        ratio: bool = False,
    ) -> MeanResponse:
        """Return the mean response, with whatever draws or variance components it needs.

        With `shift`, the predictor is of log(y + shift) and the mean is of y. `population` says
        that means will be marginal over groups, and `ratio` that they will be divided.
        """
        logged = shift is not None
        link = predictor.family.link if shift is None else Log(shift)
        needs_variances = (logged or population) and not link.linear
        if predictor.posterior is None or (link.linear and not ratio):
            return MeanResponse(predictor, link, logged)
        if predictor.classical:
            if not needs_variances:
                return MeanResponse(predictor, link, logged)
            estimate, moves = estimate_and_moves(predictor)
            return MeanResponse(predictor, link, logged, typical=estimate, varied=moves)
        wanted = next(count for most_rows, count in _DRAWS if n_rows() <= most_rows)
        draws, components = shared_draws(predictor, wanted)
        if not needs_variances:
            return MeanResponse(predictor, link, logged, draws)
        distinct, of_draw = components.distinct()
        return MeanResponse(predictor, link, logged, draws, components.median(), distinct, of_draw)

    @property
    def aligned(self) -> bool:
        """Whether a classical `Totals.remainder` ends with a column for each component's move."""
        return True

    @property
    def n_further(self) -> int:
        """How many standard normals a mean rests on, beside coefficients and hyperparameters."""
        return 0

    @property
    def is_sampled(self) -> bool:
        """Whether its draws are the posterior itself, and not from the predictor's Gaussians."""
        return False

    @property
    def grows_exponentially(self) -> bool:
        """Whether a row's mean is about proportional to the exponential of its first predictor."""
        return self.link.mean_can_diverge

    def with_draws(self, chosen: Indices) -> Self:
        """Return the same mean with only these of its draws."""
        assert self.draws is not None
        fewer = replace(self, draws=self.draws[:, chosen])
        if self.varied is None:
            return fewer
        if self.of_draw is None:
            return replace(fewer, varied=self.varied.take(chosen))
        varied = self.varied.take(self.of_draw[chosen])
        return replace(fewer, varied=varied, of_draw=np.arange(len(chosen)))

    def for_rows(self, rows: Block) -> Self:
        """Return the mean without any further normals that these rows don't rest on."""
        return self

    @property
    def follows_eta(self) -> bool:
        """Whether a row's mean is the link's inverse of its first predictor, and nothing more."""
        return self.typical is None

    @property
    def effort(self) -> int:
        """About how many evaluations of a link one row's mean takes."""
        return 1 if self.follows_eta or self.link.mean_can_diverge else 8

    def changes(self, remainder: Matrix) -> Matrix:
        """Return a quantity's change with each of some independent errors, if it has no draws."""
        return remainder

    def drawn(self, totals: Totals) -> Matrix | None:
        """Return the totals at each draw, (functions, draws), or None if there are no draws."""
        if self.draws is None:
            return None
        return totals.value[:, None] + totals.gradient @ self.draws + totals.remainder

    def summed(self, parts: Sequence[WeightedRows]) -> Totals:
        """Return Σ weight × mean over all the parts, which are versions of the same rows."""
        width = self.predictor.centred.size * len(self.predictor.centred)
        spans = parts[0].rows.spans(width=width)
        tiles = ([part.piece(span) for part in parts] for span in spans)
        return reduce(operator.add, map(self._sum_tile, tiles))

    def moved(self, part: WeightedRows, offsets: Matrix, components: VarianceComponents) -> Matrix:
        """Return each row's first mean at each column of offsets: shape (rows, columns).

        A column holds the coefficients' offsets, and then `n_further` normals. There is one value
        of the components, or one for each column.
        """
        variances = self.averaged_variances(part, None if self.follows_eta else components)
        return self._means(self.predictor.eta_at(part.rows, offsets), variances)[0]

    def averaged_variances(
        self, part: WeightedRows, components: VarianceComponents | None
    ) -> Matrix | float:
        """Return the variance of what is averaged out of η: (rows, values of the components).

        It is Σ zᵀ G z over the groupings, with covariances G, plus the noise of a logged response.
        """
        if components is None:
            return 0.0
        variances = np.zeros((len(part.rows), len(components)))
        for z, covariance in zip(part.population, components.groups, strict=False):
            products = (z[:, :, None] * z[:, None, :]).reshape(len(z), -1)
            variances += products @ covariance.reshape(len(covariance), z.shape[1] ** 2).T
        if self.logged:
            noise = self.predictor.family.at(components.dispersions).link_variance(variances)
            variances += noise / np.reshape(self.predictor.precision(part.rows), (-1, 1))
        return np.maximum(variances, 0.0)

    def _means(self, eta: Array, variance: Array | float) -> Array:
        """Return the means at η, with a Gaussian of this variance averaged out."""
        family = self.predictor.family
        return family.means(eta) if isinstance(family, Softmax) else self.link.mean(eta, variance)

    def _expansion(
        self, eta: Matrix, variance: Vector | float, covariances: Array
    ) -> tuple[Array, Matrix]:
        """Return each mean's gradient in η, and its second-order term, tr(Hessian covariance) / 2.

        Their shapes are (means, predictors, rows) and (means, rows).
        """
        if isinstance(family := self.predictor.family, Softmax):
            return family.mean_derivatives(eta, covariances)
        first, second = self.link.derivatives(eta, variance)
        return first[None], second * covariances[:, 0, 0] / 2

    def is_near_edge(self, rows: Block, variances: Vector) -> Mask:
        """Mark the rows whose η, of these variances, may lie on either side of a link's edge."""
        if not isinstance(self.link, Edged):
            return np.zeros(len(rows), dtype=bool)
        return self.link.depth(self.predictor.eta(rows)[0]) ** 2 < _NEAR_EDGE**2 * variances

    def slopes_past_edge(self, rows: Block, eta: Vector, slopes: Vector) -> Vector:
        """Return the slopes of the rows' means in η that the delta method is to take.

        Past a link's edge the mean is flat, and yet the row's interval may reach back inside. The
        slope there is that of the line to the end of its 95% interval.
        """
        link, predictor = self.link, self.predictor
        if self.draws is not None or predictor.posterior is None or not isinstance(link, Edged):
            return slopes
        slopes = slopes.copy()
        for run in runs(np.flatnonzero(~link.is_inside(eta)), _ROWS_PAST_EDGE):
            each = np.zeros((len(run), predictor.n_predictors, len(run)))
            each[:, 0] = np.eye(len(run))
            weights = predictor.gradient_of(rows.take(run).piece(slice(None)), each)
            sds = np.sqrt(predictor.error_distribution(weights).squares[:, 0])
            inside = np.minimum(1 + link.depth(eta[run]) / (_Z * or_one(sds)), 1.0)
            slopes[run] = np.fmax(slopes[run], inside)
        return slopes

    def _largest_variance(self, covariances: Array) -> Vector:
        """Return the variance of each row's η or, among classes, the largest of any log odds."""
        if not isinstance(family := self.predictor.family, Softmax):
            return covariances[:, 0, 0]
        by_class = family.coding @ covariances @ family.coding.T
        variances = np.einsum("rcc->rc", by_class)
        of_pairs = variances[:, :, None] + variances[:, None] - 2 * by_class
        return np.asarray(of_pairs.max(axis=(1, 2)))

    def _sum_tile(self, parts: list[WeightedRows]) -> Totals:
        """Sum the versions of a few rows. A row that is loose in one version takes draws in all."""
        n_rows, n_predictors = len(parts[0].rows), len(self.predictor.centred)
        covariances = [np.zeros((n_rows, n_predictors, n_predictors))] * len(parts)
        loose = np.zeros(n_rows, dtype=bool)
        if self.draws is not None and not self.link.linear:
            covariances = [self.predictor.covariances(part.rows) for part in parts]
            for part, covariance in zip(parts, covariances, strict=True):
                variances = self._largest_variance(covariance)
                loose |= (variances > LOOSE) | self.is_near_edge(part.rows, variances)
                for group in part.rows.groups:  # the covariances leave out the groups' effects
                    loose |= group.z.any(axis=1)
        by_part = (
            self._sum_part(part, covariance, loose)
            for part, covariance in zip(parts, covariances, strict=True)
        )
        return reduce(operator.add, by_part)

    def _sum_part(self, part: WeightedRows, covariances: Array, loose: Mask) -> Totals:
        """Sum one version of the rows, given the posterior covariance of each row's η."""
        predictor, rows, weight = self.predictor, part.rows, part.weight
        eta = predictor.eta(rows)
        typical = self.averaged_variances(part, self.typical)
        variance = typical if isinstance(typical, float) else typical[:, 0]
        means = self._means(eta, variance)
        gradients, second_order = self._expansion(eta, variance, covariances)
        gradients[0, 0] = self.slopes_past_edge(rows, eta[0], gradients[0, 0])
        if self.draws is not None:
            remainder = np.zeros((len(means), self.draws.shape[1]))
            remainder += (second_order @ (weight * ~loose))[:, None]
            if self.varied is not None:
                remainder += self._changes_by_components(part, eta, means, ~loose)[:, self.of_draw]
            if loose.any():
                at_mean = means @ (weight * loose)
                remainder += self._sum_at_draws(part, eta, loose) - at_mean[:, None]
                remainder -= predictor.gradient_of(rows, gradients * (weight * loose)) @ self.draws
        elif self.varied is not None:
            # A Gaussian average's derivative in the variance is half its second in the mean.
            changes = self.averaged_variances(part, self.varied) - typical
            remainder = weight * self.link.derivatives(eta, variance)[1] / 2 @ changes
        else:
            remainder = np.zeros((len(means), 0))
        return Totals(means @ weight, predictor.gradient_of(rows, gradients * weight), remainder)

    def _changes_by_components(
        self, part: WeightedRows, eta: Matrix, means: Matrix, tight: Mask
    ) -> Matrix:
        """Return what each value in `varied` adds to the sum over rows whose η is well known."""
        assert self.varied is not None
        changes = np.zeros((len(means), len(self.varied)))
        for run in runs(np.flatnonzero(tight), _CELLS_AT_ONCE // changes.size):
            moved = self._means(
                eta[:, run, None], self.averaged_variances(part.take(run), self.varied)
            )
            changes += part.weight[run] @ (moved - means[:, run, None])
        return changes

    def _sum_at_draws(self, part: WeightedRows, eta: Matrix, loose: Mask) -> Matrix:
        """Return the weighted sum of the loose rows' means at each draw: shape (means, draws)."""
        assert self.draws is not None
        run_length = _CELLS_AT_ONCE // (len(eta) * self.draws.shape[1])
        by_run = (
            part.weight[run] @ self._means_at_draws(part.take(run), eta[:, run])
            for run in runs(np.flatnonzero(loose), run_length)
        )
        return reduce(operator.add, by_run)

    def _means_at_draws(self, part: WeightedRows, eta: Matrix) -> Array:
        """Return each row's means, given its posterior mean η: shape (means, rows, draws)."""
        assert self.draws is not None
        drawn_eta = self.predictor.times(part.rows, self.draws)
        drawn_eta += eta[:, :, None]
        variances = self.averaged_variances(part, self.varied)
        if isinstance(variances, float):
            return self._means(drawn_eta, variances)
        if (variances == variances[:1]).all():  # one row then serves for all, and is quicker
            variances = variances[:1]
        return self._means(drawn_eta, variances[:, self.of_draw])
