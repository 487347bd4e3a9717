"""Averages of mean responses over rows, as functions of the coefficients.

A classical fit takes the delta method. A Bayesian one under a curved link takes draws that all rows
share, but only for rows whose predictor is loose: for the others, the expansion is as good.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, ClassVar

import numpy as np

from linbayes.core.families.links import Link, Log
from linbayes.core.families.softmax import Softmax
from linbayes.core.linalg.arrays import Array, Indices, Mask, Matrix, Vector, runs
from linbayes.core.posterior.components import VarianceComponents
from linbayes.core.posterior.predictor import Predictor
from linbayes.core.summaries.blocks import Block

_LOOSE = 0.0025  # the variance of a row's linear predictor
_MOST_DRAWN_CELLS = 2**24
_DRAWS = ((100, 32_768), (2000, 8192), (50_000, 2048), (math.inf, 512))  # by the number of rows


@dataclass(frozen=True)
class Part:
    """Rows to sum over, with their weights."""

    rows: Block
    weight: Vector
    # For each grouping, the columns of the rows that stand for its population. `rows` has 0 there.
    population: tuple[Matrix, ...] = ()

    def piece(self, span: slice) -> Part:
        population = tuple(z[span] for z in self.population)
        return Part(self.rows.piece(span), self.weight[span], population)

    def take(self, chosen: Indices) -> Part:
        rows = self.rows.take(chosen).piece(slice(None))
        return Part(rows, self.weight[chosen], tuple(z[chosen] for z in self.population))


@dataclass(frozen=True)
class Totals:
    """Some functions of the coefficients: at a draw, each is value + gradient @ draw + rest.

    In a classical fit, `rest` is the change as each variance component moves by its error.
    """

    value: Vector
    gradient: Matrix
    rest: Matrix  # (functions, draws or moves)

    def __add__(self, other: Totals) -> Totals:
        parts = self.value + other.value, self.gradient + other.gradient, self.rest + other.rest
        return Totals(*parts)

    def __mul__(self, factor: float) -> Totals:
        return Totals(factor * self.value, factor * self.gradient, factor * self.rest)

    def __sub__(self, other: Totals) -> Totals:
        return self + other * -1.0

    def added_from(self, first: int) -> Totals:
        """One function: the sum of this one and those after it."""
        parts = self.value, self.gradient, self.rest
        return Totals(*(own[first:].sum(axis=0, keepdims=True) for own in parts))


@dataclass(frozen=True)
class MeanResponse:
    """A row's mean, over its population's groups and, for a logged response, over its noise."""

    predictor: Predictor
    link: Link
    logged: bool
    draws: Matrix | None = None  # of the coefficients, by column
    typical: VarianceComponents | None = None  # None where the mean depends on none
    others: VarianceComponents | None = None  # those of the draws, or the moves of an estimate
    of_draw: Indices | None = None  # each draw's place among those
    # With several predictors: the function of the family and of them that is averaged.
    function: Callable[[Any, Array], Array] | None = None

    aligned: ClassVar[bool] = True  # a classical `rest` has a column for each of those moves

    @staticmethod
    def of(
        predictor: Predictor,
        n_rows: Callable[[], int],
        *,
        shift: float | None = None,
        population: bool = False,
        ratio: bool = False,
    ) -> MeanResponse:
        """With `shift`, the predictor is of log(y + shift) and the mean is of y."""
        logged = shift is not None
        link = predictor.family.link if shift is None else Log(shift)
        needs_variances = (logged or population) and not link.linear
        if predictor.posterior is None or (link.linear and not ratio):
            return MeanResponse(predictor, link, logged)
        if predictor.classical:
            if not needs_variances:
                return MeanResponse(predictor, link, logged)
            found = predictor.posterior.estimated_components()
            estimate, moves = found.take(slice(1)), found.take(slice(1, None))
            return MeanResponse(predictor, link, logged, None, estimate, moves)
        wanted = next(count for most, count in _DRAWS if n_rows() <= most)
        count = max(min(wanted, _MOST_DRAWN_CELLS // len(predictor.mean)), 128)
        draws, components = predictor.draws_in_batches(count, np.random.default_rng(0))
        if not needs_variances:
            return MeanResponse(predictor, link, logged, draws)
        return MeanResponse(
            predictor, link, logged, draws, components.median(), *components.distinct()
        )

    def drawn(self, totals: Totals) -> Matrix | None:
        if self.draws is None:
            return None
        return totals.value[:, None] + totals.gradient @ self.draws + totals.rest

    def summed(self, parts: Sequence[Part]) -> Totals:
        """Σ weight × mean, over versions of the same rows that each have their weights."""
        width = self.predictor.centred.size * len(self.predictor.centred)
        spans = parts[0].rows.spans(width=width)
        tiles = ([part.piece(span) for part in parts] for span in spans)
        return reduce(operator.add, map(self._of_tile, tiles))

    def _variances(self, part: Part, components: VarianceComponents | None) -> Matrix | float:
        """Of what is averaged out of each row's linear predictor, by row and value."""
        if components is None:
            return 0.0
        found = np.zeros((len(part.rows), len(components)))
        for z, covariance in zip(part.population, components.groups, strict=False):
            products = (z[:, :, None] * z[:, None, :]).reshape(len(z), -1)
            found += products @ covariance.reshape(len(covariance), z.shape[1] ** 2).T
        if self.logged:
            noise = self.predictor.family.at(components.dispersions).link_variance(found)
            found += noise / np.reshape(self.predictor.precision(part.rows), (-1, 1))
        return np.maximum(found, 0.0)

    def _means(self, eta: Array, variance: Array | float) -> Array:
        family = self.predictor.family
        return family.means(eta) if isinstance(family, Softmax) else self.link.mean(eta, variance)

    def _expansion(
        self, eta: Matrix, variance: Vector | float, covariances: Array
    ) -> tuple[Array, Matrix]:
        """Of each mean: its slope in each predictor, and what a little spread in them adds."""
        if isinstance(family := self.predictor.family, Softmax):
            return family.mean_derivatives(eta, covariances)
        first, second = self.link.derivatives(eta, variance)
        return first[None], second * covariances[:, 0, 0] / 2

    def _of_tile(self, parts: list[Part]) -> Totals:
        n_rows, size = len(parts[0].rows), len(self.predictor.centred)
        covariances = [np.zeros((n_rows, size, size))] * len(parts)
        loose = np.zeros(n_rows, dtype=bool)
        if self.draws is not None and not self.link.linear:
            covariances = [self.predictor.covariances(part.rows) for part in parts]
            for part, covariance in zip(parts, covariances, strict=True):
                loose |= covariance.trace(axis1=1, axis2=2) > _LOOSE
                for group in part.rows.groups:
                    loose |= group.z.any(axis=1)
        found = (self._of_part(*each, loose) for each in zip(parts, covariances, strict=True))
        return reduce(operator.add, found)

    def _of_part(self, part: Part, covariances: Array, loose: Mask) -> Totals:
        predictor, rows, weight = self.predictor, part.rows, part.weight
        eta, typical = predictor.eta(rows), self._variances(part, self.typical)
        variance = typical if isinstance(typical, float) else typical[:, 0]
        means = self._means(eta, variance)
        slopes, rises = self._expansion(eta, variance, covariances)
        if self.draws is not None:
            rest = np.zeros((len(means), self.draws.shape[1]))
            rest += (rises @ (weight * ~loose))[:, None]
            if self.others is not None:
                rest += self._by_components(part, eta, means, ~loose)[:, self.of_draw]
            if loose.any():
                rest += self._by_draws(part, eta, loose) - (means @ (weight * loose))[:, None]
                rest -= predictor.gradient_of(rows, slopes * (weight * loose)) @ self.draws
        elif self.others is not None:
            moves = self._variances(part, self.others) - typical
            rest = weight * self.link.derivatives(eta, variance)[1] / 2 @ moves
        else:
            rest = np.zeros((len(means), 0))
        return Totals(means @ weight, predictor.gradient_of(rows, slopes * weight), rest)

    def _by_components(self, part: Part, eta: Matrix, means: Matrix, tight: Mask) -> Matrix:
        """What each value of the variance components adds, where η is as good as known."""
        assert self.others is not None
        found = np.zeros((len(means), len(self.others)))
        for at in runs(np.flatnonzero(tight), 2**17 // found.size):
            moved = self._means(eta[:, at, None], self._variances(part.take(at), self.others))
            found += part.weight[at] @ (moved - means[:, at, None])
        return found

    def _by_draws(self, part: Part, eta: Matrix, loose: Mask) -> Matrix:
        assert self.draws is not None
        size = 2**17 // (len(eta) * self.draws.shape[1])
        each = (
            part.weight[at] @ self.of_rows(part.take(at), eta[:, at])
            for at in runs(np.flatnonzero(loose), size)
        )
        return reduce(operator.add, each)

    @property
    def n_further(self) -> int:
        """The standard normals that its means rest on, beside the coefficients and the scales."""
        return 0

    @property
    def follows_eta(self) -> bool:
        """Whether a row's mean is the link's inverse of its first predictor, and nothing more."""
        return self.typical is None

    @property
    def effort(self) -> int:
        """About how many evaluations of a link one row's mean takes."""
        return 1 if self.follows_eta or self.link.mean_can_diverge else 8

    def moved(self, part: Part, offsets: Matrix, components: VarianceComponents) -> Matrix:
        """Each row's mean, at each column of offsets from the coefficients and further normals.

        There is one value of the components, or one for each column.
        """
        variances = self._variances(part, None if self.follows_eta else components)
        return self._means(self.predictor.eta_at(part.rows, offsets), variances)[0]

    def of_rows(self, part: Part, eta: Matrix) -> Array:
        """Draws of each row's means, given its mean η: shape (means, rows, draws)."""
        assert self.draws is not None
        moves, variances = (
            self.predictor.times(part.rows, self.draws),
            self._variances(part, self.others),
        )
        moves += eta[:, :, None]
        if isinstance(variances, float):
            return self._means(moves, variances)
        alike = (variances == variances[:1]).all()
        return self._means(moves, variances[: 1 if alike else None, self.of_draw])
