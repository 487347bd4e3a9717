"""Random effects, as in (1 + x | g): every level's are independent, with one covariance.

The effects of the standardised columns have half-t sds. Their correlation matrix has the LKJ prior
of Lewandowski, Kurowicka and Joe (2009), which is built from independent partial correlations.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import ClassVar

import numpy as np
from scipy.special import betaln

from linbayes.common.arrays import Array, Indices, Matrix, Vector, or_one, row_squares
from linbayes.core.priors.groups import GroupColumns, GroupPrior, Parameters, Reported
from linbayes.core.priors.hyperparameters import Sd
from linbayes.core.priors.roots import LevelRoot
from linbayes.core.priors.scale import Hyperparameter
from linbayes.core.summaries.layout import Grouping

_LKJ = 2.0  # the prior's shape, which makes correlations of ±1 unlikely


class Exchangeable:
    """The kind of grouping whose levels have no order. Its methods are those of `GroupKind`."""

    mimics_noise = False

    def prior(self, grouping: Grouping, columns: GroupColumns) -> ExchangeablePrior:
        return ExchangeablePrior(grouping, columns)

    def reported(self, grouping: Grouping) -> list[Reported]:
        """Name each term's sd, and then the correlation of each pair."""
        name, terms = grouping.name, grouping.terms
        sds = [
            Reported(name, term, None, True, f"sd({term})", f"sd({term} | {name})")
            for term in terms
        ]
        pairs = [(terms[first], terms[second]) for first, second in _pairs(grouping)]
        correlations = [
            Reported(name, a, b, False, f"cor({a}, {b})", f"cor({a}, {b} | {name})")
            for a, b in pairs
        ]
        return sds + correlations

    def reported_values(
        self, grouping: Grouping, roots: Array, dynamics: Parameters
    ) -> list[Vector]:
        """Return the sds and then the correlations of the effects of the raw columns."""
        raw = grouping.to_raw @ roots
        sds = np.sqrt(row_squares(raw))
        directions = raw / np.where(sds > 0, sds, np.nan)[:, :, None]
        correlations = [
            np.clip((directions[:, first] * directions[:, second]).sum(axis=1), -1, 1)
            for first, second in _pairs(grouping)
        ]
        return [*sds.T, *correlations]


def _pairs(grouping: Grouping) -> list[tuple[int, int]]:
    """Return the places of every two terms that are correlated."""
    return [pair for places in grouping.sets for pair in combinations(places, 2)]


@dataclass(frozen=True)
class PartialCorrelation:
    """A partial correlation r = tanh θ, with a density in proportion to (1 - r²)^(shape - 1)."""

    name: str
    shape: float

    is_sd: ClassVar[bool] = False

    def log_density(self, theta: Vector) -> Vector:
        log_sech = math.log(2) - np.logaddexp(theta, -theta)
        return np.asarray(2 * self.shape * log_sech - betaln(self.shape, 0.5))


@dataclass(frozen=True)
class _CorrelatedSet:
    """Some effects of one grouping, and where their sds and partial correlations stand in θ."""

    terms: Indices
    sds: slice
    pairs: slice

    @cached_property
    def below(self) -> tuple[Indices, Indices]:
        """The row and the column of each pair in the Cholesky factor."""
        rows, columns = np.tril_indices(len(self.terms), -1)
        return rows, columns

    def correlation_root(self, theta: Matrix) -> Array:
        """Return the Cholesky factor of the correlation matrix, by node.

        Entry (i, j) is r[i, j] times the root of the product of 1 - r[i, k]² over k < j.
        """
        partials = np.tile(np.eye(len(self.terms)), (len(theta), 1, 1))
        partials[:, *self.below] = np.tanh(theta[:, self.pairs])
        unexplained = np.ones_like(partials)
        unexplained[:, :, 1:] = np.sqrt(np.cumprod(1 - partials[:, :, :-1] ** 2, axis=2))
        return partials * unexplained


def standardiser(grouping: Grouping, mean: Vector, sd: Vector) -> Matrix:
    """Return the matrix that takes effects on standardised columns to those with these moments."""
    matrix = np.diag(1 / or_one(np.where(sd > 0, sd, np.abs(mean + grouping.shift))))
    for first, *others in grouping.sets:
        if grouping.is_intercept(first):
            slopes = [term for term in others if not grouping.is_intercept(term)]
            matrix[first, slopes] = -mean[slopes] * matrix.diagonal()[slopes]
    return matrix


class ExchangeablePrior(GroupPrior):
    """The prior of such a grouping. θ holds each correlated set's sds, and then its pairs."""

    @cached_property
    def _sets(self) -> list[_CorrelatedSet]:
        """The sets that have hyperparameters. Any further classes share the first one's."""
        grouping, sets, start = self.grouping, [], 0
        for places in grouping.sets:
            if places.start >= grouping.n_distinct_terms:
                continue
            # Partial correlations depend on the terms' order, so the formula's is not used.
            order = sorted(places, key=lambda t: (not grouping.is_intercept(t), grouping.terms[t]))
            middle = start + len(order)
            end = middle + math.comb(len(order), 2)
            sets.append(_CorrelatedSet(np.array(order), slice(start, middle), slice(middle, end)))
            start = end
        return sets

    @cached_property
    def hyperparameters(self) -> list[Hyperparameter]:
        """The sds, and partial correlations with the shapes that make the matrix's prior LKJ."""
        parameters: list[Hyperparameter] = []
        for correlated in self._sets:
            names = [self.grouping.terms[term] for term in correlated.terms]
            parameters += map(Sd, names)
            for row, column in zip(*correlated.below, strict=True):
                shape = _LKJ + (len(names) - 2 - column) / 2
                parameters.append(PartialCorrelation(f"{names[column]}, {names[row]}", shape))
        return parameters

    @cached_property
    def _standardiser(self) -> Matrix:
        """The matrix that takes effects on the standardised columns to those on the design's."""
        if self.grouping.standardiser is not None:
            return self.grouping.standardiser
        return standardiser(self.grouping, self.columns.mean, self.columns.sd)

    def root(self, theta: Matrix, unit: float, fixed: Vector) -> LevelRoot:
        factors, units = [], self.units(unit)
        for correlated in self._sets:
            factor = units[correlated.terms, None] * np.exp(theta[:, correlated.sds, None])
            if len(correlated.terms) > 1:
                factor = factor * correlated.correlation_root(theta)
            factors.append(factor)
        return self._assembled(factors, len(theta), unit * self.grouping.known_sd)

    def free_root(self, theta: Matrix, resolution: float, fixed: Vector) -> LevelRoot:
        """Return the root whose Cholesky factor has the entries resolution × sinh θ.

        Those below the diagonal also grow with their row's diagonal entry, so that a step in θ
        changes a correlation by about as much at any sd.
        """
        entries, factors = resolution * np.sinh(theta), []
        for correlated in self._sets:
            factor = entries[:, correlated.sds, None] * np.eye(len(correlated.terms))
            stretch = np.cosh(theta[:, correlated.sds])[:, correlated.below[0]]
            factor[:, *correlated.below] = entries[:, correlated.pairs] * stretch
            factors.append(factor)
        return self._assembled(factors, len(theta), 0.0)

    def _assembled(self, factors: list[Array], n_nodes: int, known_sd: float) -> LevelRoot:
        """Put each set's Cholesky factor in its place, and undo the standardisation."""
        size = self.grouping.n_distinct_terms
        whole = np.zeros((n_nodes, size, size))
        for correlated, factor in zip(self._sets, factors, strict=True):
            whole[:, correlated.terms[:, None], correlated.terms] = factor
        values = self._standardiser @ self.for_each_class(whole) + known_sd
        return LevelRoot(values, self.grouping.n_levels)
