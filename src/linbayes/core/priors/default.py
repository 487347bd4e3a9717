"""This module builds the shape of the default prior on slopes, which all Bayesian models share.

A Gaussian prior is held as a root W, (slopes, coordinates): the slopes are W z for a standard
normal z, so their covariance is W Wᵀ. A vector stands for a diagonal W. "Default priors" in
docs/mathematics.md states the rules, and the module `collinear` says what a floor is.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from linbayes.common.arrays import Array, Indices, Mask, Matrix, Vector, column_norms, or_one
from linbayes.core.linalg.factor import triangularise
from linbayes.core.linalg.span import find_span, rounding_norms
from linbayes.core.priors.centring import Columns, centred_effects
from linbayes.core.priors.collinear import flooring, flooring_between, variance_floor, whitening
from linbayes.core.priors.stated import Prior, by_coefficient
from linbayes.core.summaries.layout import Layout, TermPrior
from linbayes.core.summaries.moments import MAX_COLUMNS, Moments, check_square_fits
from linbayes.errors import InputError, listing

SLOPE_SD = 2.5  # the prior sd of a standardised slope, in units of the response's scale
LEVEL_SD = SLOPE_SD / math.sqrt(2)  # which puts SLOPE_SD on the difference of any two levels
DECISIVE = 5.0  # a log Bayes factor, about 150 to 1, for which a default prior gives way

_MOST_COMPARED = 1000  # coordinates, up to which the floor between kinds of term is applied
_MOST_CANCELLING = 3e7  # about 1 / sqrt(EPS), past which cross-products lose a combination
_NUMBERS = "numbers"  # the kind of every term that holds no category


@dataclass(frozen=True)
class _PriorBlock:
    """Some coordinates z of the prior, which add `root @ z` to the slopes at `places`."""

    places: Indices
    root: Matrix  # (places, coordinates)
    terms: list[str]  # the term of each coordinate
    # Blocks of one kind are floored together: the numbers, or the terms with categories that are
    # made from the same numbers. A basis of bumps has None and no floor, as overlap makes it
    # smooth.
    kind: Hashable


def unit_root(moments: Moments, layout: Layout, n_informative: float | None = None) -> Array:
    """Return the root W that gives standardised slopes an sd of 1, widened where columns cancel.

    A constant column gets no variance, so its slope stays zero, unless it does the work of a
    missing intercept. `n_informative` counts the rows, the events or the rarer class, and is the
    total weight by default.
    """
    return owned_root(moments, layout, n_informative)[0]


def owned_root(
    moments: Moments, layout: Layout, n_informative: float | None = None
) -> tuple[Array, list[str]]:
    """Return `unit_root`, and the term that each of its columns belongs to."""
    n_slopes = layout.n_slopes
    n = moments.weight if n_informative is None else n_informative
    covariance_root = moments.factor[:, :n_slopes] / math.sqrt(moments.weight)
    mean = moments.mean[:n_slopes]
    columns = Columns(covariance_root, mean, rounding_norms(covariance_root, mean))
    in_model = columns if layout.intercept else columns.about_zero()
    diagonal = _inverse_sd(columns, layout.intercept)
    names = [""] * n_slopes
    in_basis = np.zeros(n_slopes, bool)
    for owner in layout.owners:
        if owner.columns.stop <= n_slopes:
            span = slice(owner.columns.start, owner.columns.stop)
            names[span] = [owner.name] * len(owner.columns)
            in_basis[span] = owner.basis
    if layout.priors is None:
        return _floored_diagonal(diagonal, names, in_basis, in_model, n)

    check_square_fits(n_slopes, "The default prior on categories, interactions or powers")
    terms = layout.priors()
    simple = (diagonal > 0) & ~np.isin(names, [term.term for term in terms])
    blocks = [
        _PriorBlock(
            np.flatnonzero(mask), np.diag(diagonal[mask]), list(compress(names, mask)), kind
        )
        for mask, kind in ((simple & ~in_basis, _NUMBERS), (simple & in_basis, None))
    ]
    blocks += [_block_of(alike, columns, layout.intercept) for alike in _by_source(terms)]
    owners = [name for block in blocks for name in block.terms]
    return _floored_blocks(blocks, in_model, n), owners


def _inverse_sd(columns: Columns, intercept: bool) -> Vector:
    """Return 1 / sd for each column. A constant gets 0, or 1 / |mean| if there is no intercept."""
    sd = column_norms(columns.root)
    size = np.where(sd > columns.rounding, sd, 0.0 if intercept else np.abs(columns.mean))
    return np.where(size > columns.rounding, 1 / or_one(size), 0.0)


def _floored_diagonal(
    diagonal: Vector, names: list[str], in_basis: Mask, columns: Columns, n: float
) -> tuple[Array, list[str]]:
    """Floor a prior that has one sd for each column, and return it with its coordinates' terms.

    The root stays a vector unless some columns nearly agree.
    """
    live = diagonal > 0
    numbers = live & ~in_basis
    floor = variance_floor(n, int(numbers.sum()))
    if not floor or len(diagonal) > MAX_COLUMNS:
        return diagonal, names
    scales = diagonal[numbers]
    standardised = Columns(
        columns.root[:, numbers] * scales,
        columns.mean[numbers] * scales,
        columns.rounding[numbers] * scales,
    )
    stretch = flooring(standardised, floor)
    if stretch is None:
        return diagonal, names
    root = np.diag(diagonal)
    root[np.ix_(numbers, numbers)] = scales[:, None] * stretch
    return root[:, live], list(compress(names, live))


def _by_source(terms: Sequence[TermPrior]) -> list[list[TermPrior]]:
    """Group the terms made from the same numbers and categories, as x and I(x**2) are.

    A basis is a group by itself.
    """
    alike = defaultdict(list)
    for term in terms:
        alike[term.term if term.basis else (term.sources, term.categories)].append(term)
    return list(alike.values())


def _block_of(alike: Sequence[TermPrior], columns: Columns, intercept: bool) -> _PriorBlock:
    """Return the prior of one such group of terms, in the design's columns.

    Their centred numeric products are standardised, and whitened together if they are powers or
    there are several terms. Each cell of their categories then gets independent effects on those.
    """
    first = alike[0]
    effects = centred_effects(alike, columns)
    numeric = columns.combined(effects.columns, effects.numeric)
    if not first.factors:
        standardise = np.eye(len(alike))
    elif first.whiten:
        offsets = np.abs(columns.mean[effects.columns]) @ np.abs(effects.numeric)
        standardise = find_span(numeric.root, offsets).basis
    else:
        scales = _inverse_sd(numeric, intercept)
        standardise = np.diag(scales)[:, scales > 0]
        if len(alike) > 1 and scales.any():
            standardised = numeric.combined(np.arange(len(scales)), standardise)
            standardise = standardise @ whitening(standardised)
    n_places, _, n_cells = effects.cells.shape
    root = np.einsum("ikc,kj->ijc", effects.cells, standardise)
    root = root.reshape(n_places, standardise.shape[1] * n_cells)
    if n_cells > 1:  # independent effects of variance 1/2 put unit sd on the difference of any two
        root = root / math.sqrt(2)
    kind: Hashable = _NUMBERS
    if first.basis and not first.whiten:
        kind = None
    elif first.categories:
        kind = first.sources
    return _PriorBlock(effects.columns, root, [first.term] * root.shape[1], kind)


def _floored_blocks(blocks: Sequence[_PriorBlock], columns: Columns, n: float) -> Matrix:
    """Join the blocks, floor the numbers, and then floor whatever cancels between kinds of term.

    The second floor is for a number that a category nearly determines, as a city does a latitude,
    and for numbers that nearly agree within an interaction.
    """
    root = np.zeros((len(columns.mean), sum(len(block.terms) for block in blocks)))
    by_kind: dict[Hashable, list[int]] = defaultdict(list)
    start = 0
    for block in blocks:
        stop = start + len(block.terms)
        root[block.places, start:stop] = block.root
        by_kind[block.kind] += range(start, stop)
        start = stop
    all_slopes = np.arange(len(root))
    numbers = by_kind[_NUMBERS]
    if floor := variance_floor(n, len(numbers)):
        stretch = flooring(columns.combined(all_slopes, root[:, numbers]), floor)
        if stretch is not None:
            root[:, numbers] = root[:, numbers] @ stretch
    kinds = [np.array(members) for kind, members in by_kind.items() if members and kind is not None]
    if len(kinds) < 2 or root.shape[1] > _MOST_COMPARED:
        return root
    # Half the floor leaves alone any number of which categories explain less than 85%.
    floor = variance_floor(n, len(root)) / 2
    stretch = flooring_between(columns.combined(all_slopes, root), kinds, floor) if floor else None
    return root if stretch is None else root @ stretch


def require_digits(root: Array, terms: Sequence[str], moments: Moments, layout: Layout) -> None:
    """Refuse plain terms whose combinations cancel by more than cross-products can hold.

    `root` and `terms` are from `owned_root`. A coordinate moves η by about 1, so if its parts in
    single columns are vast, they cancel by that much.
    """
    if root.ndim == 1:
        return
    bases = {owner.name for owner in layout.owners if owner.basis}
    cancelling = column_norms(moments.sd[: len(root), None] * root) > _MOST_CANCELLING
    if lost := [term for term in dict.fromkeys(compress(terms, cancelling)) if term not in bases]:
        raise InputError(
            f"The columns made from {listing(lost)} agree to over seven digits, which is more than "
            "this model can tell apart. Write powers as poly(x, degree), or use center(x) for x."
        )


def as_matrix(root: Array) -> Matrix:
    """Return a root as a matrix. A diagonal one loses the coordinates that have no variance."""
    check_square_fits(len(root), "A Prior")
    return np.diag(root)[:, root > 0] if root.ndim == 1 else root


def with_stated(
    prior: Prior, layout: Layout, centre: Vector, default_root: Matrix
) -> tuple[Vector, Matrix, bool]:
    """Put a user's prior on its named terms in place of their default, which has a mean of 0.

    The result is the mean and root over [η at the centre, slopes], and whether the intercept keeps
    its default. `default_root` is (1 + slopes, coordinates).
    """
    named, named_mean, named_root = by_coefficient(prior, layout)
    mean = np.zeros(layout.n_slopes + 1)
    mean[named] = named_mean
    default = default_root.copy()
    default[named] = 0.0
    default = triangularise(default.T).T if default.shape[1] > len(default) else default
    stated = np.zeros((len(mean), len(named)))
    stated[named] = named_root
    root = np.hstack([stated, default[:, default.any(axis=0)]])
    if 0 in named:  # a named intercept is the raw one: η at the centre + raw @ slopes
        raw = layout.mixed_rows(centre)[1][0, 1:]
        mean[0] -= raw @ mean[1:]
        root[0] -= raw @ root[1:]
        # That row may be huge. With all of it in one column, the others keep their digits.
        root = triangularise(root.T).T
    return mean, root, 0 not in named
