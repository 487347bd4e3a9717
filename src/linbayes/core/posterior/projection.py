"""Projecting a posterior on the monotone curves.

Each draw of the rises is moved to the monotone curves whose fit to the rows is nearest its own,
with the other terms free to follow. That is an isotonic regression of the draw. So the result can
be exactly flat, where a prior that is truncated to rising curves must always find some rise.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from linbayes.common.arrays import Matrix, Vector, column_norms, or_one, row_squares
from linbayes.core.linalg.factor import solve, triangularise
from linbayes.core.linalg.orthant import nearest_non_negative
from linbayes.core.posterior.gaussian_mixture import GaussianMixture
from linbayes.core.posterior.monotone import Curves, MonotoneMixture, sd_at_centre
from linbayes.core.priors.roots import Roots
from linbayes.core.summaries.layout import Layout

# Curves are drawn in pairs that mirror each other. So many put the end of a 95% interval within
# about a tenth of an sd. A model of very many levels takes fewer, as each curve has their means.
_PAIRS, _FEWEST_PAIRS = 256, 32
_KEPT_CELLS = 2**24  # curves times coefficients: 128 MB
_RIDGE = 1e-6  # in sds of each rise, which lets a singular covariance be factored
# In posterior sds of the predictor at the centre. It keeps rounding from turning a flat stretch.
_LEAST_RISE = 1e-9
_WITHOUT_ROWS = 0.01  # the weight of a B-spline that covers no rows, against an average one's


def unsmoothed_root(free: GaussianMixture, layout: Layout, names: Collection[str]) -> Matrix:
    """Return a root of the plain coefficients' covariance, without the penalty of these smooths.

    Its inverse measures a change in their curves by the rows alone. Under the penalty, the nearest
    monotone curve would rather tilt than bend, and a flat truth would seldom be covered.
    """
    assert free.conditionals is not None
    node = free.conditionals.take(np.array([free.weights.argmax()]))
    cross, columns = node.information, node.roots.columns
    assert not isinstance(cross, np.ndarray)
    cross = cross if node.shared is None else cross.take(node.shared)
    (weights,) = cross.plain_diagonal(free.structure.n_columns)
    sds = columns.values.copy()
    start = sds.shape[1] - sum(smooth.root.shape[1] for smooth in layout.smooths)
    for smooth in layout.smooths:
        stop = start + smooth.root.shape[1]
        if smooth.name in names and smooth.columns:
            weight = _WITHOUT_ROWS * np.abs(weights[1:][smooth.columns]).mean()
            sds[0, start:stop] = 1 / (column_norms(smooth.root) * math.sqrt(weight or 1.0))
        start = stop
    roots = Roots((replace(columns, values=sds), *node.roots.groups))
    gaussians = replace(node, roots=roots).gaussians(free.structure)
    return np.asarray(gaussians.plain_root(free.structure.n_columns)[0])


def root_of_rises(free: GaussianMixture, rises: Matrix) -> Matrix:
    """Return a square root of the rises' covariance under the whole free mixture."""
    sds = np.sqrt(free.weights)
    within = (rises @ free.plain_roots).swapaxes(1, 2) * sds[:, None, None]
    between = free.offsets.plain(rises.shape[1]) @ rises.T * sds[:, None]
    return triangularise(*within, between).T


def _standard_factor(loadings: Matrix) -> tuple[Vector, Matrix]:
    """Return the sds of some rises, and the Cholesky factor of their correlations."""
    sds = or_one(np.sqrt(row_squares(loadings)))
    factor = triangularise(loadings.T / sds, _RIDGE * np.eye(len(sds)))
    return sds, factor * np.sign(factor.diagonal())[:, None]


def nearest_rises(rises: Matrix, loadings: Matrix) -> Matrix:
    """Return the nearest rises to each row that are not negative, under this covariance's root."""
    sds, factor = _standard_factor(loadings)
    return sds * nearest_non_negative(rises / sds, factor)


def misfits(mean: Vector, loadings: Matrix) -> Vector:
    """Return each rise's part of the squared distance from a posterior to the monotone curves.

    The parts of a flat stretch add up to about a chi-square for the rows' evidence against it.
    """
    sds, factor = _standard_factor(loadings)
    (nearest,) = nearest_non_negative((mean / sds)[None], factor)
    gaps = nearest - mean / sds
    multipliers = solve(factor, solve(factor, gaps, transposed=True))
    return np.where(nearest > 0, 0.0, multipliers * gaps)


def _balanced_normals(n_pairs: int, size: int, dof: float) -> Matrix:
    """Return fixed normals, by row, whose second moments are exact if there are enough of them.

    With finite degrees of freedom they are multivariate t.
    """
    rng = np.random.default_rng(0)
    left, _, right = np.linalg.svd(rng.standard_normal((n_pairs, size)), full_matrices=False)
    normals: Matrix = left @ right * math.sqrt(max(n_pairs, size))
    if math.isinf(dof):
        return normals
    from scipy.special import chdtri

    return normals * np.sqrt(dof / chdtri(dof, (rng.permutation(n_pairs) + 0.5) / n_pairs))[:, None]


def _drawn_by_node(free: GaussianMixture, coefficients: Vector, rises: Matrix) -> list[Matrix]:
    """Draw the rises at each node of the free posterior, as often as its weight calls for."""
    if not len(rises):
        return [np.zeros((1, 0))] * len(free.weights)
    n_pairs = int(np.clip(_KEPT_CELLS // (2 * free.mean.flat.size), _FEWEST_PAIRS, _PAIRS))
    counts = np.maximum(np.rint(free.weights * n_pairs), 1).astype(np.intp)
    # The normals don't depend on the counts, so a slight change in the weights moves few of them.
    normals = _balanced_normals(n_pairs, len(rises), free.design_dof)
    starts = np.rint(n_pairs * (free.weights.cumsum() - free.weights)).astype(np.intp)
    means = (coefficients + free.offsets.plain(len(coefficients))) @ rises.T
    by_node = []
    for mean, root, start, count in zip(means, free.plain_roots, starts, counts, strict=True):
        sds, factor = _standard_factor(rises @ root)
        errors = normals.take(start + np.arange(count), axis=0, mode="wrap") @ factor * sds
        by_node.append(mean + np.vstack([errors, -errors]))
    return by_node


def projected(
    free: GaussianMixture, coefficients: Vector, untied: Matrix, tied: Matrix, metric: Matrix
) -> MonotoneMixture:
    """Return the posterior in which no rise is negative.

    `coefficients` is the mean of the plain ones under `free`, whose prior holds the `tied` rises
    at zero. `metric` is from `unsmoothed_root`.
    """
    by_node = _drawn_by_node(free, coefficients, untied)
    node_of = np.repeat(np.arange(len(by_node)), list(map(len, by_node)))
    drawn = np.vstack(by_node)
    if (drawn < 0).any():
        drawn = nearest_rises(drawn, untied @ metric)
    drawn = np.pad(drawn, ((0, 0), (0, len(tied)))) + _LEAST_RISE * sd_at_centre(free)
    rises = np.vstack([untied, tied])
    return MonotoneMixture.of(Curves(free, rises, len(tied), drawn - rises @ coefficients, node_of))
