"""The shape of the default prior on slopes, which regression and logistic models share."""

from __future__ import annotations

import math
from itertools import compress

import numpy as np

from linbayes.core.linalg.arrays import Array, Matrix, Vector, column_norms, or_one
from linbayes.core.linalg.factor import triangularise
from linbayes.core.linalg.span import find_span, varies
from linbayes.core.priors.stated import Prior, by_coefficient
from linbayes.core.summaries.layout import Layout, TermPrior
from linbayes.core.summaries.moments import Moments, check_square_fits

SLOPE_SD = 2.5
LEVEL_SD = SLOPE_SD / math.sqrt(2)  # which puts SLOPE_SD on the difference of any two levels


def unit_root(moments: Moments, layout: Layout) -> Array:
    """W such that slopes W @ z, with z ~ N(0, I), have unit sd in standardised terms.

    A vector stands for a diagonal W. A constant column gets no variance, so its slope stays
    zero, unless it does the work of a missing intercept.
    """
    return owned_root(moments, layout)[0]


def owned_root(moments: Moments, layout: Layout) -> tuple[Array, list[str]]:
    """The same and, where there is a formula, the term that each column of W belongs to."""
    n_slopes, size = layout.n_slopes, math.sqrt(moments.weight)
    root, mean = moments.factor[:, :n_slopes] / size, moments.mean[:n_slopes]
    diagonal = _inverse_sd(root, mean, layout.intercept)
    owners = [owner.name for owner in layout.owners for _ in owner.columns][:n_slopes]
    if layout.priors is None:
        return diagonal, owners
    check_square_fits(n_slopes, "The default prior on categories or powers")
    groups = layout.priors()
    for group in groups:
        diagonal[group.columns] = 0.0
    pieces, owners = [np.diag(diagonal)[:, diagonal > 0]], list(compress(owners, diagonal > 0))
    for group in groups:
        effects = _group_root(group, root[:, group.columns], mean[group.columns], layout.intercept)
        pieces.append(np.zeros((n_slopes, effects.shape[1])))
        pieces[-1][group.columns] = effects
        owners += [group.term] * effects.shape[1]
    return np.hstack(pieces), owners


def _inverse_sd(root: Matrix, mean: Vector, intercept: bool) -> Vector:
    sd = np.where(varies(root, mean), column_norms(root), 0.0 if intercept else np.abs(mean))
    return (sd > 0) / or_one(sd)


def _group_root(group: TermPrior, root: Matrix, mean: Vector, intercept: bool) -> Matrix:
    numeric, numeric_mean = root @ group.numeric, mean @ group.numeric
    if not group.numeric.shape[1]:
        standardise = np.ones((1, 1))
    elif group.whiten:
        standardise = find_span(numeric, numeric_mean).basis
    else:
        standardise = np.diag(_inverse_sd(numeric, numeric_mean, intercept))
    effects = np.einsum("ikc,kj->ijc", group.cells, standardise).reshape(len(group.columns), -1)
    # Independent effects of variance 1/2 put unit sd on the difference of any two cells.
    result: Matrix = effects / math.sqrt(2) if group.cells.shape[2] > 1 else effects
    return result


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
