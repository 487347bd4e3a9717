"""One small quadrature rule for each row, in place of one for each component of its mixture.

The nodes are Gauss-Hermite's for the row's own mean and variance, crossed with Gauss's for the
root of the dispersion. The weights bring in the mixture's shape.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from linbayes.common.arrays import Array, Indices, Matrix, Vector
from linbayes.core.integration.mixture import Mixture
from linbayes.core.integration.rules import hermite

FEW_COMPONENTS = 24
"""The most components that a posterior keeps, unless it has about as many hyperparameters."""

# Up to each sharpness, this many nodes average a distribution function to 2e-5.
_ENOUGH = [(0.05, 3), (0.25, 5), (0.5, 7), (1.2, 11), (2.5, 18), (5.0, 32)]
_MISMATCH = 5e-4  # in a rule's first moments, at a sharpness of 1


@dataclass(frozen=True)
class RowRule:
    """A quadrature rule over η and the dispersion, for some rows that need as many nodes."""

    rows: Indices
    offsets: Matrix  # of η from its mean: (rows, nodes)
    dispersions: Vector
    weights: Array  # (rows, dispersions, nodes)


@lru_cache(maxsize=16)  # since every prediction of a model asks for the same rule
def _gauss_rule(support: tuple[float, ...], masses: tuple[float, ...]) -> tuple[Vector, Matrix]:
    """Return the Gauss rule of at most three nodes for a discrete distribution (Golub and Welsch).

    The second result, with shape (nodes, values), shares each value's weight among the nodes.
    """
    values, weights = np.array(support), np.array(masses)
    mean = weights @ values
    sd = np.sqrt(weights @ (values - mean) ** 2)
    size = min(int(np.searchsorted([1e-6, 0.04, 0.17], sd / mean)) + 1, len(np.unique(values)))
    if size == 1:
        return np.array([mean]), weights[None]
    z = (values - mean) / sd
    basis = np.linalg.qr(np.sqrt(weights)[:, None] * np.vander(z, size, increasing=True))[0]
    nodes, vectors = np.linalg.eigh(basis.T * z @ basis)
    lagrange = (basis @ vectors) * (np.sqrt(weights) @ basis @ vectors)
    return mean + sd * nodes, lagrange.T * np.sqrt(weights)


def row_rules(eta_mixture: Mixture, dispersions: Vector, sharpness: Vector) -> list[RowRule]:
    """Return rules for the rows that one small rule serves well, and leave out the others.

    A row's `sharpness` is η's variance over the squared width of the function to be averaged.
    """
    roots, shares = _gauss_rule(tuple(np.sqrt(dispersions)), tuple(eta_mixture.weights))
    sd = eta_mixture.std()
    rules = []
    waiting = eta_mixture.squares.min(axis=1) > 0
    for most, n in _ENOUGH:
        rows = np.flatnonzero(waiting & (sharpness < most))
        if not len(rows):
            continue
        nodes, standard = hermite(n)
        # By component, node and row, so that each step runs along the rows.
        narrowness = (sd[rows] / np.sqrt(eta_mixture.squares[rows].T))[:, None]
        ratios = (nodes[:, None] - (eta_mixture.offsets[rows].T / sd[rows])[:, None]) * narrowness
        ratios *= ratios
        ratios -= nodes[:, None] ** 2
        ratios *= -0.5
        np.exp(ratios, out=ratios)
        ratios *= narrowness
        weights = np.tensordot(shares, ratios, 1) * standard[:, None]
        # What the weights miss of the first three moments shows whether to trust them.
        means, variances = eta_mixture.offsets[rows].T / sd[rows], narrowness[:, 0] ** -2
        moments = np.array([np.ones_like(means), means, means**2 + variances - 1])
        polynomials = np.array([np.ones(n), nodes, nodes**2 - 1])
        missed = (shares @ moments).swapaxes(0, 1) - polynomials @ weights
        weights += (polynomials.T * standard[:, None] / [1, 1, 2]) @ missed
        good = np.abs(missed).sum(axis=(0, 1)) * np.minimum(sharpness[rows], 1.0) < _MISMATCH
        weights, rows = weights[:, :, good].transpose(2, 0, 1), rows[good]
        rules.append(RowRule(rows, sd[rows, None] * nodes, roots**2, np.ascontiguousarray(weights)))
        waiting[rows] = False
        if not waiting.any():
            break
    return rules
