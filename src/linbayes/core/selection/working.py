"""A Gaussian working model whose terms can be tried, added and dropped without fitting it again.

The likelihood is that of iteratively reweighted least squares. Each term's coefficients are
independent with one prior sd, so what a term adds to the log evidence has a closed form, as in
Tipping and Faul's (2003) sparse Bayesian learning. Columns are held as (columns, rows).
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from linbayes.common.arrays import Indices, Matrix, Vector
from linbayes.core.selection.responses import WorkingResponse

WIDE_SD = 10.0  # of a coefficient that is not shrunk, in the unit of η
_SDS = np.geomspace(1e-4, 5.0, 56)  # that are tried for a term, in the same unit
_LEAST_DISPERSION = 1e-7  # over that of the response, which keeps an exact fit's digits
_LONGEST_STEP = 4.0  # that one round of reweighting may move a row's η by, on average in squares
_SETTLED = 0.5  # the change in deviance at which reweighting stops


class Evidence(NamedTuple):
    """What a term adds to the log evidence, at the prior sd that suits it best."""

    gain: float
    sd: float


@dataclass(frozen=True)
class _Term:
    width: int
    sd: float
    is_learned: bool


@dataclass
class WorkingModel:
    """The posterior of the present terms, given the rows' working weights."""

    response: WorkingResponse
    terms: dict[Hashable, _Term] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.response, n = self.response.standardised(), len(self.response.y)
        self.columns: Matrix = np.zeros((0, n))
        self.mean: Vector = np.zeros(0)
        self.covariance: Matrix = np.zeros((0, 0))
        self.dispersion = 1.0
        self._eta = np.zeros(n)  # about which the rows were last expanded, less their offset
        self._weights, self._target = self.response.working(self._eta)
        self._gram: Matrix = np.zeros((0, 0))  # under those weights
        self.add("intercept", np.ones((1, n)), 10 * WIDE_SD, is_learned=False)
        self.refit()

    @property
    def width(self) -> int:
        return len(self.mean)

    @property
    def weights(self) -> Vector:
        """The precision of each row's working response."""
        return self._weights / self.dispersion

    @property
    def scores(self) -> Vector:
        """The derivative of each row's log likelihood in its η."""
        return self.weights * (self._target - self.mean @ self.columns)

    @property
    def standardised_residuals(self) -> Vector:
        """Each row's working residual, over its own sd."""
        return np.asarray(self.scores / np.sqrt(self.weights * self.response.copies))

    def places(self, name: Hashable) -> slice:
        start = 0
        for other, term in self.terms.items():
            if other == name:
                return slice(start, start + term.width)
            start += term.width
        raise KeyError(name)

    def edf(self, name: Hashable) -> float:
        """Return a term's effective degrees of freedom."""
        term = self.terms[name]
        return float(term.width - self.covariance.diagonal()[self.places(name)].sum() / term.sd**2)

    def gain_of(self, name: Hashable) -> float:
        """Return what the log evidence would lose without a term, by the Savage-Dickey ratio."""
        at = self.places(name)
        variances, axes = np.linalg.eigh(self.covariance[at, at])
        variances = np.maximum(variances, 1e-14 * variances.max())
        squares = (self.mean[at] @ axes) ** 2 / variances
        return float((squares + np.log(variances / self.terms[name].sd ** 2)).sum() / 2)

    def tried(self, candidates: Sequence[Matrix], instead_of: Hashable = None) -> list[Evidence]:
        """Return the evidence for each candidate alone, perhaps in the place of a present term.

        A new term's score is divided by its sandwich variance where that is the larger, so that a
        few outlying rows, or uneven noise, can't speak for it.
        """
        weights, scores = self.weights, self.scores
        weighted = np.vstack(candidates) * weights
        cross = weighted @ self.columns.T
        explained = cross @ self.covariance
        results, start = [], 0
        for columns in candidates:
            own = slice(start, start := start + len(columns))
            information = weighted[own] @ columns.T - explained[own] @ cross[own].T
            score = columns @ scores
            if instead_of is not None:
                at = self.places(instead_of)
                loadings = np.linalg.solve(self.covariance[at, at], explained[own, at].T).T
                information += loadings @ explained[own, at].T
                score += loadings @ self.mean[at]
            precisions, axes = np.linalg.eigh(information)
            precisions, along = np.maximum(precisions, 0.0), score @ axes
            evidence = _best(precisions, along**2)
            if instead_of is None and evidence.gain > 0:
                sds = (precisions + evidence.sd**-2) ** -0.5
                if (excess := self._excess((axes * sds).T @ columns, along * sds, scores)) > 1:
                    evidence = evidence._replace(gain=_best(precisions, along**2 / excess).gain)
            results.append(evidence)
        return results

    def _excess(self, loadings: Matrix, mean: Vector, scores: Vector) -> float:
        """Return the sandwich variance of a new term's score, over what the model says it is.

        `loadings` are its columns and `mean` its coefficients, in units of their posterior sds. The
        residuals are those without the term or, if less, those that leave each row out of its fit.
        """
        weights, copies, fitted = self.weights, self.response.copies, mean @ loadings
        leverage = np.minimum(weights / copies * (loadings**2).sum(axis=0), 0.99)
        left_out = (scores - weights * fitted) / (1 - leverage)
        least = min(fitted**2 @ (residuals**2 / copies) for residuals in (scores, left_out))
        return float(least / (fitted**2 @ weights))

    def add(self, name: Hashable, columns: Matrix, sd: float, *, is_learned: bool = True) -> None:
        """Add a term, by the inverse of a bordered matrix."""
        weighted = columns * self._weights
        cross, own = weighted @ self.columns.T, weighted @ columns.T
        explained = cross @ self.covariance / self.dispersion
        precisions, axes = np.linalg.eigh((own - explained @ cross.T) / self.dispersion)
        covariance = axes / (np.maximum(precisions, 0.0) + sd**-2) @ axes.T
        mean = covariance @ (columns @ self.scores)
        between = -covariance @ explained
        self.covariance = np.block(
            [[self.covariance - explained.T @ between, between.T], [between, covariance]]
        )
        self.mean = np.append(self.mean - mean @ explained, mean)
        self._gram = np.block([[self._gram, cross.T], [cross, own]])
        self.columns = np.vstack([self.columns, columns])
        self.terms[name] = _Term(len(columns), sd, is_learned)

    def drop(self, name: Hashable) -> None:
        """Remove a term, by conditioning on its coefficients being 0."""
        at = self.places(name)
        rest = np.delete(np.arange(self.width), at)
        between = self.covariance[at, rest]
        loadings = np.linalg.solve(self.covariance[at, at], between)
        self.mean = self.mean[rest] - self.mean[at] @ loadings
        self.covariance = _without(self.covariance, rest) - between.T @ loadings
        self._gram, self.columns = _without(self._gram, rest), self.columns[rest]
        del self.terms[name]

    def refit(self, n_steps: int = 2) -> None:
        """Expand the rows about the present fit, and move the scales towards their best."""
        for _ in range(0 if self.response.is_gaussian else 4):
            if self._reweight() < _SETTLED:
                break
        for _ in range(n_steps):
            self._rescale()
            self._solve()

    def _reweight(self) -> float:
        """Take a step of Newton's method, and return about how much deviance was left to gain."""
        step = self.mean @ self.columns - self._eta
        gain = float(self.weights @ step**2)
        if gain >= _SETTLED:
            self._eta = self._eta + step.clip(-_LONGEST_STEP, _LONGEST_STEP)
            self._weights, self._target = self.response.working(self._eta)
            rooted = self.columns * np.sqrt(self._weights)
            self._gram = rooted @ rooted.T
            self._solve()
        return gain / max(self.width / 20, 1.0)

    def _rescale(self) -> None:
        """Take MacKay's step: a variance is the sum of squares over the degrees of freedom."""
        n_used = 0.0
        for name, term in self.terms.items():
            n_used += (edf := self.edf(name))
            if term.is_learned:
                mean = self.mean[self.places(name)]
                sd = math.sqrt(mean @ mean / max(edf, 1e-9))
                self.terms[name] = _Term(term.width, min(max(sd, _SDS[0]), _SDS[-1]), True)
        if self.response.learns_dispersion:
            squares = float(self._weights @ (self._target - self.mean @ self.columns) ** 2)
            self.dispersion = max(squares / max(self.response.n - n_used, 1.0), _LEAST_DISPERSION)

    def _solve(self) -> None:
        terms = self.terms.values()
        prior = np.repeat([term.sd**-2 for term in terms], [term.width for term in terms])
        precision = self._gram / self.dispersion
        # The second part keeps columns that repeat one another apart, in a nearly exact fit.
        precision[np.diag_indices(self.width)] += prior + 1e-11 * precision.diagonal()
        upper = np.triu(lapack.dpotri(lapack.dpotrf(precision.T, overwrite_a=True)[0])[0])
        self.covariance = upper + np.triu(upper, 1).T
        self.mean = self.covariance @ (self.columns @ (self.weights * self._target))


def _without(matrix: Matrix, rest: Indices) -> Matrix:
    return matrix.take(rest, axis=0).take(rest, axis=1)


def _best(precisions: Vector, squares: Vector) -> Evidence:
    """Maximise the gain over the prior variance v, given the score's squares along some axes.

    An axis with information s and squared score q adds (q v / (1 + s v) - log(1 + s v)) / 2.
    """
    ratios = 1 + np.outer(_SDS**2, precisions)
    gains = (_SDS**2 * (squares / ratios).sum(axis=1) - np.log(ratios).sum(axis=1)) / 2
    best = gains.argmax()
    return Evidence(float(gains[best]), float(_SDS[best]))
