"""Widening the weak prior along the coordinates in which it would overrule the rows.

That happens where classes lie far apart, and where a few far rows set a column's sd while its
effect lies among the rest. Each wider prior is judged by a refit, since a Gaussian posterior
understates what steeper slopes would gain.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Generic, TypeVar

import numpy as np

from linbayes.common.arrays import (
    Indices,
    Mask,
    Matrix,
    Vector,
    column_norms,
    or_one,
    row_squares,
)
from linbayes.core.methods.default_rules import WIDENING
from linbayes.core.priors.default import DECISIVE
from linbayes.core.summaries.blocks import Source
from linbayes.core.summaries.bulk import SKEWED, most_skewed, spread_over_bulk
from linbayes.core.summaries.layout import Layout
from linbayes.errors import InputError

T = TypeVar("T")

_FELT = 0.1  # posterior sds by which the prior moves a coordinate, below which the rows decide
_MATERIAL = 0.3  # posterior sds by which the prior may move what plenty of rows determine
_DETERMINED = 0.2  # a posterior sd in prior sds, below which the rows alone bound a coordinate
_MOSTLY_ROWS = 0.6  # the same under the weak prior, below which they give most of the precision
_PLENTY, _PLENTY_FOR_EACH = 100, 20  # informative rows in all, and for each coordinate
_STILL_STRAINED = 1.25  # prior sds; the evidence is greatest at about 1
_HIDDEN = 100.0  # a column's sd over its bulk's, past which the weak prior hides any effect there
_LEVEL_SLACK = 4.0  # an intercept's weak sd over a slope's
_WIDEST = 2.0**22  # past this, cross-products lose the bulk of the rows in rounding
_MOST_FITS = 10
_NO_GAIN = 0.05  # in log evidence, from a widening that changes no prediction to speak of
_ROWS_FOR_EACH = 5  # informative rows for each coordinate that is kept out of a shared scale
_RIDGE = 1e-11  # which picks the shortest of redundant coordinates, as a category has


@dataclass(frozen=True)
class PriorTrial(Generic[T]):
    """A fit under one prior. Its coefficients are the prior's mean + move + root @ ξ."""

    result: T
    log_evidence: float
    converged: bool
    move: Vector
    root: Matrix


@dataclass(frozen=True)
class WeakPrior:
    """The weak part of a prior, in which coefficients are basis @ z for a standard normal z.

    With several classes the coordinates come in `n_copies` runs, which are widened alike.
    """

    basis: Matrix
    layout: Layout
    source: Source
    centre: Vector
    n_informative: float  # for each copy: the rows, the events or the rarer class
    n_copies: int = 1

    @property
    def size(self) -> int:
        """The number of coordinates in one copy."""
        return self.basis.shape[1] // self.n_copies

    @property
    def has_plenty_of_rows(self) -> bool:
        return self.n_informative >= max(_PLENTY, _PLENTY_FOR_EACH * self.size)

    @cached_property
    def _is_intercept(self) -> Mask:
        """Mark the coefficients that are intercepts or cut points."""
        starts = [0, *(place.start for _, place in self.layout.further)]
        return np.isin(np.arange(len(self.basis)) % (self.layout.n_slopes + 1), starts)

    @cached_property
    def is_slope(self) -> Mask:
        """Mark the coordinates of one copy that move some slope."""
        return np.any(self.basis[~self._is_intercept, : self.size], axis=0)

    def strain(self, trial: PriorTrial[T], widths: Vector) -> tuple[Vector, Vector]:
        """Return the size of each coordinate's posterior mean and its sd, in widened prior sds."""
        basis = self.basis * np.tile(widths, self.n_copies)
        units = or_one(column_norms(basis.T))[:, None]
        basis /= units
        gram = basis.T @ basis
        gram[np.diag_indices_from(gram)] *= 1 + _RIDGE
        posterior = np.column_stack([trial.move, trial.root]) / units
        z = np.linalg.solve(gram, basis.T @ posterior)
        means, variances = (
            squares.reshape(self.n_copies, -1).mean(axis=0)
            for squares in (z[:, 0] ** 2, row_squares(z[:, 1:]))
        )
        return np.sqrt(means), np.sqrt(variances)

    def overrules(self, weak: PriorTrial[T], wider: PriorTrial[T], widths: Vector) -> bool:
        """Say whether the weak prior moves an estimate that plenty of rows determine without it.

        The evidence can't tell this, as it charges for every coordinate that is widened alike.
        """
        if not self.has_plenty_of_rows:
            return False
        moves, sds = self.strain(replace(wider, move=wider.move - weak.move), widths)
        # The root mean square over copies would hide one class that is separated.
        is_bounded = sds * math.sqrt(self.n_copies) < _DETERMINED
        # Where the weak prior says about as much as the rows, it cuts a long tail of theirs.
        is_bounded &= self.strain(weak, np.ones(self.size))[1] < _MOSTLY_ROWS
        is_moved = self.is_slope & (moves > _MATERIAL * sds)
        return bool(is_bounded[self.is_slope & (widths > 1)].all() and is_moved.any())

    def skews(self, chosen: Mask) -> Vector:
        """Return the widths that standardise the chosen coordinates by the bulk of the rows."""
        ratios = np.ones(self.size)
        places = np.flatnonzero(chosen)
        slopes = self.basis[1 : len(self.centre) + 1, places]
        ratios[places] = spread_over_bulk(self.source, self.centre, slopes)
        return _greatest_by(self._owners[1], np.where(ratios > SKEWED, ratios, 1.0))

    @cached_property
    def _owners(self) -> tuple[Indices, Indices]:
        """Number each coordinate's formula, and its set of terms that interact."""
        formulas = np.zeros(len(self.basis), np.intp)
        sets = np.arange(len(self.basis))
        whole = self.layout, slice(0, self.layout.n_own + 1)
        for number, (layout, place) in enumerate([whole, *self.layout.further]):
            formulas[place] = 0 if place.start in self.layout.cuts else number
            sets[place] = place.start + _interacting(layout)[: place.stop - place.start]
        return formulas[self._main_rows], sets[self._main_rows]

    @cached_property
    def _main_rows(self) -> Indices:
        """Find the coefficient of whose variance each coordinate gives the greatest share."""
        shares = np.abs(self.basis[:, : self.size]) / or_one(column_norms(self.basis.T))[:, None]
        shares[self._is_intercept] *= ~self.is_slope
        return np.asarray(shares.argmax(axis=0))

    def too_skewed(self, coordinate: int) -> InputError:
        name = self.layout.names[(self._main_rows[coordinate] - 1) % (self.layout.n_slopes + 1)]
        return InputError(
            f"A few values of {name} lie so far from the rest that this model can't fit its effect "
            "among them. Check those rows, take a logarithm, or give it a Prior."
        )

    def completed(self, widths: Vector) -> Vector:
        """Widen terms that interact alike, and intercepts, as a slope may act far from the centre.

        The results are powers of two, so that rounding in a fit doesn't change the next prior.
        """
        widths = 2.0 ** np.rint(np.log2(np.minimum(widths, _WIDEST)))
        formulas, sets = self._owners
        widths = _greatest_by(sets, widths)
        widest = _greatest_by(formulas, np.where(self.is_slope, widths, 1.0))
        intercepts = np.where(widest > 1, np.maximum(widths, widest / _LEVEL_SLACK), 1.0)
        return np.where(self.is_slope, widths, intercepts)

    def handicap(self, widths: Vector, is_skewed: Mask) -> float:
        """Return the log evidence that these widths must gain over the weak prior.

        A skewed column's sd is no better a unit than any other, so it is widened at even odds.
        What wider intercepts then cost is given back, as they stand in for moving the centre.
        """
        handicap = DECISIVE if (widths[self.is_slope & ~is_skewed] > 1).any() else 0.0
        if is_skewed.any():
            handicap -= self.n_copies * float(np.log(widths[~self.is_slope]).sum())
        return handicap


def _interacting(layout: Layout) -> Indices:
    """Label the coefficients, alike for those of one term and of terms that share a factor."""
    labels = np.arange(layout.n_slopes + 1)
    first_with: dict[str, int] = {}
    for term in (term for term in layout.owners if term.columns):
        start, stop = term.columns.start + 1, term.columns.stop + 1
        labels[start:stop] = start
        for factor in term.name.split(":"):
            labels[labels == labels[start]] = labels[first_with.setdefault(factor, start)]
    return labels


def _greatest_by(labels: Indices, widths: Vector) -> Vector:
    """Replace each width by the greatest of those that have its label."""
    greatest = np.ones(labels.max() + 1)
    np.maximum.at(greatest, labels, widths)
    return greatest[labels]


def kept_apart(source: Source, centre: Vector, slopes: Matrix, n_informative: float) -> Mask:
    """Mark the coordinates that keep the weak prior where the default learns one scale.

    A skewed column's standardised slope may be thousands of times the others', so a shared scale
    would hide it. Only as many are kept apart as the rows can bear.
    """
    return most_skewed(source, centre, slopes, max(int(n_informative / _ROWS_FOR_EACH), 1))


def _if_converged(
    fit_under: Callable[[Vector], PriorTrial[T]], widths: Vector
) -> PriorTrial[T] | None:
    """Fit under a wider prior, in which a far row's predictor may overflow."""
    with suppress(FloatingPointError), np.errstate(all="ignore"):
        if (trial := fit_under(widths)).converged:
            return trial
    return None


def fit_or_widen(
    prior: WeakPrior, weak: PriorTrial[T], fit_under: Callable[[Vector], PriorTrial[T]]
) -> tuple[T, dict[str, float]]:
    """Return the `weak` fit or a better one under a wider prior, and the statistic that says so.

    `fit_under` takes a factor for each coordinate of one copy. The evidence says whether to widen,
    or else plenty of rows do, and the prior then widens until it holds nothing back.
    """
    if not prior.is_slope.any():
        return weak.result, {}
    widths = np.ones(prior.size)
    sizes, sds = prior.strain(weak, widths)
    if not (is_felt := prior.is_slope & (sds * np.maximum(sizes, 1.0) > _FELT)).any():
        return weak.result, {}
    skews = prior.skews(is_felt)
    # A coordinate that lies this many prior sds from 0 is tried wider.
    far = np.full(prior.size, 1 + 1 / math.sqrt(prior.n_copies))
    if prior.has_plenty_of_rows:
        is_held = prior.is_slope & (sizes * sds > _MATERIAL) & (sds < _MOSTLY_ROWS)
        far = np.where(is_held, 0.0, far)
    trial = weak
    is_better = False
    for _ in range(_MOST_FITS):
        strained = (sizes > np.where(widths > 1, _STILL_STRAINED, far)) & (sizes * sds > _FELT)
        wider = prior.completed(np.maximum(skews, widths * np.where(strained, 2.5 * sizes, 1.0)))
        if (wider == widths).all():
            break
        if (again := _if_converged(fit_under, wider)) is None:
            if trial is weak and weak.converged and skews.max() > _HIDDEN:
                raise prior.too_skewed(int(skews.argmax()))
            break
        # Under complete separation the posterior only grows with the prior, and stays strained.
        is_level = trial is not weak and abs(again.log_evidence - trial.log_evidence) < _NO_GAIN
        widths, trial = wider, again
        is_better |= trial.log_evidence - weak.log_evidence > prior.handicap(widths, skews > 1)
        sizes, sds = prior.strain(trial, widths)
        if is_level:
            break
    if trial is weak or not (is_better or prior.overrules(weak, trial, widths)):
        return weak.result, {}
    if (is_held_back := (skews > _WIDEST) & (sizes > _STILL_STRAINED)).any():
        raise prior.too_skewed(int(is_held_back.argmax()))
    return trial.result, {WIDENING: float(widths[prior.is_slope].max())}
