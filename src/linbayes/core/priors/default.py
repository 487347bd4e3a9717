"""The shape of the default prior on slopes, which every Bayesian model shares."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from linbayes.core.linalg.arrays import Array, Indices, Mask, Matrix, Vector, column_norms, or_one
from linbayes.core.linalg.factor import triangularise
from linbayes.core.linalg.span import find_span, rounding_norms
from linbayes.core.priors.centring import Columns, centred_effects
from linbayes.core.priors.collinear import flooring, flooring_between, variance_floor, whitening
from linbayes.core.priors.stated import Prior, by_coefficient
from linbayes.core.summaries.layout import Layout, TermPrior
from linbayes.core.summaries.moments import MAX_COLUMNS, Moments, check_square_fits
from linbayes.errors import InputError, listing

SLOPE_SD = 2.5
LEVEL_SD = SLOPE_SD / math.sqrt(2)  # which puts SLOPE_SD on the difference of any two levels
DECISIVE = 5.0  # a log Bayes factor, about 150 to 1, for which a default prior gives way

_MOST_COMPARED = 1000  # coordinates, up to which numbers are compared with categories
_MOST_CANCELLING = 3e7  # about one over the root of EPS
_NUMBERS = "numbers"


@dataclass(frozen=True)
class _Block:
    """Some coordinates of the prior: the slopes at `places` gain `root` @ z."""

    places: Indices
    root: Matrix
    terms: list[str]  # by coordinate
    kind: Hashable  # what it is floored with. None for bumps, whose overlap is their smoothness.


def unit_root(moments: Moments, layout: Layout, n_informative: float | None = None) -> Array:
    """Return W such that slopes W @ z, with z ~ N(0, I), have unit sd in standardised terms.

    A vector stands for a diagonal W. A constant column gets no variance, so its slope stays
    zero, unless it does the work of a missing intercept. `n_informative` counts the rows, the
    events or the rarer class, and is the total weight by default.
    """
    return owned_root(moments, layout, n_informative)[0]


def owned_root(
    moments: Moments, layout: Layout, n_informative: float | None = None
) -> tuple[Array, list[str]]:
    """Return `unit_root`, and the term that each of its columns belongs to."""
    n_slopes, n = layout.n_slopes, moments.weight if n_informative is None else n_informative
    root, mean = moments.factor[:, :n_slopes] / math.sqrt(moments.weight), moments.mean[:n_slopes]
    columns = Columns(root, mean, rounding_norms(root, mean))
    in_model = columns if layout.intercept else columns.about_zero()
    diagonal, names = _inverse_sd(columns, layout.intercept), [""] * n_slopes
    in_basis = np.zeros(n_slopes, bool)
    for owner in (owner for owner in layout.owners if owner.columns.stop <= n_slopes):
        place = slice(owner.columns.start, owner.columns.stop)
        names[place], in_basis[place] = [owner.name] * len(owner.columns), owner.basis
    if layout.priors is None:
        return _floored_diagonal(diagonal, names, in_basis, in_model, n)

    check_square_fits(n_slopes, "The default prior on categories, interactions or powers")
    terms = layout.priors()
    alone = (diagonal > 0) & ~np.isin(names, [term.term for term in terms])
    blocks = [
        _Block(np.flatnonzero(own), np.diag(diagonal[own]), list(compress(names, own)), kind)
        for own, kind in ((alone & ~in_basis, _NUMBERS), (alone & in_basis, None))
    ]
    blocks += [_block_of(alike, columns, layout.intercept) for alike in _made_alike(terms)]
    return _floored_blocks(blocks, in_model, n), [name for own in blocks for name in own.terms]


def _inverse_sd(columns: Columns, intercept: bool) -> Vector:
    sd = column_norms(columns.root)
    size = np.where(sd > columns.rounding, sd, 0.0 if intercept else np.abs(columns.mean))
    return (size > columns.rounding) / or_one(size)


def _floored_diagonal(
    diagonal: Vector, names: list[str], in_basis: Mask, columns: Columns, n: float
) -> tuple[Array, list[str]]:
    """Floor a prior of one sd for each column. It stays a vector unless some nearly agree."""
    live = diagonal > 0
    numbers = live & ~in_basis
    floor = variance_floor(n, int(numbers.sum()))
    if not floor or len(diagonal) > MAX_COLUMNS:
        return diagonal, names
    scales = diagonal[numbers]
    parts = columns.root, columns.mean, columns.rounding
    stretch = flooring(Columns(*(part[..., numbers] * scales for part in parts)), floor)
    if stretch is None:
        return diagonal, names
    root = np.diag(diagonal)
    root[np.ix_(numbers, numbers)] = scales[:, None] * stretch
    return root[:, live], list(compress(names, live))


def _made_alike(terms: Sequence[TermPrior]) -> list[list[TermPrior]]:
    """Gather the terms that are made from the same numbers, as x and I(x**2) are."""
    alike = defaultdict(list)
    for term in terms:
        alike[term.term if term.basis else (term.sources, term.categories)].append(term)
    return list(alike.values())


def _block_of(alike: Sequence[TermPrior], columns: Columns, intercept: bool) -> _Block:
    first, effects = alike[0], centred_effects(alike, columns)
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
    kind: Hashable = first.sources if first.categories else _NUMBERS
    is_bumps = first.basis and not first.whiten
    return _Block(effects.columns, root, [first.term] * root.shape[1], None if is_bumps else kind)


def _floored_blocks(blocks: Sequence[_Block], columns: Columns, n: float) -> Matrix:
    """Join the blocks, floor the numbers, and then floor whatever cancels between kinds of term.

    The second floor is for a number that a category nearly determines, as a city does a latitude,
    and for numbers that nearly agree within an interaction.
    """
    root = np.zeros((len(columns.mean), sum(len(block.terms) for block in blocks)))
    by_kind: dict[Hashable, list[int]] = defaultdict(list)
    start = 0
    for block in blocks:
        coordinates = range(start, start := start + len(block.terms))
        root[block.places, coordinates.start : coordinates.stop] = block.root
        by_kind[block.kind] += coordinates
    every, numbers = np.arange(len(root)), by_kind[_NUMBERS]
    if floor := variance_floor(n, len(numbers)):
        stretch = flooring(columns.combined(every, root[:, numbers]), floor)
        if stretch is not None:
            root[:, numbers] = root[:, numbers] @ stretch
    kinds = [np.array(own) for kind, own in by_kind.items() if own and kind is not None]
    if len(kinds) < 2 or root.shape[1] > _MOST_COMPARED:
        return root
    # Half the floor leaves alone any number of which categories explain less than 85%.
    floor = variance_floor(n, len(root)) / 2
    stretch = flooring_between(columns.combined(every, root), kinds, floor) if floor else None
    return root if stretch is None else root @ stretch


def require_digits(root: Array, terms: Sequence[str], moments: Moments, layout: Layout) -> None:
    """Refuse plain terms whose combinations cancel by more than cross-products can hold."""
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
    check_square_fits(len(root), "A Prior")
    return np.diag(root)[:, root > 0] if root.ndim == 1 else root


def with_stated(
    prior: Prior, layout: Layout, centre: Vector, default_root: Matrix
) -> tuple[Vector, Matrix, bool]:
    """The mean and root over [value at the centre, slopes] once named terms replace their default.

    Also whether the intercept keeps its default.
    """
    named, named_mean, named_root = by_coefficient(prior, layout)
    mean = np.zeros(layout.n_slopes + 1)
    mean[named] = named_mean
    rest = default_root.copy()
    rest[named] = 0.0
    rest = triangularise(rest.T).T if rest.shape[1] > len(rest) else rest
    stated = np.zeros((len(mean), len(named)))
    stated[named] = named_root
    root = np.hstack([stated, rest[:, rest.any(axis=0)]])
    if 0 in named:  # a named intercept is the raw one
        raw = layout.mixed_rows(centre)[1][0, 1:]
        mean[0] -= raw @ mean[1:]
        root[0] -= raw @ root[1:]
        # That row may be huge. With all of it in one column, the others keep their digits.
        root = triangularise(root.T).T
    return mean, root, 0 not in named
