"""A proposal for many scales, which follows each one's own skew.

Over many dimensions a small mismatch in each leaves all the weight on a few nodes. So each
coordinate gets the density that is found along it, and a Gaussian copula joins them.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri, stdtrit

from linbayes.core.integration.lattice import SIZES, Nodes, Proposal, lattice
from linbayes.core.integration.mixture import t_log_density
from linbayes.core.integration.mode import Batched, Mode
from linbayes.core.linalg.arrays import Mask, Matrix, Vector

_TRIED = np.array([-4.5, -1.7, 1.3, 2.8])  # along each coordinate, in its sds given the others
_GRID = np.linspace(-20, 12, 257)
_WIDEST = 1.0  # such an sd


@dataclass(frozen=True)
class Profiled(Proposal):
    """Its axes are a root of the copula's correlation."""

    offsets: Matrix  # from the centre, by coordinate and place on the grid
    normal_scores: Matrix  # of those
    log_slopes: Matrix  # of the offset in its normal score

    @staticmethod
    def of(log_density: Batched, mode: Mode, signs: Mask) -> Profiled:
        size, root = len(mode.point), Proposal.around(mode, signs).axes
        covariance = root @ root.T
        sds, given = np.sqrt(covariance.diagonal()), np.linalg.inv(covariance).diagonal() ** -0.5
        widening, given = sds / given, np.minimum(given, _WIDEST)
        moves = (_TRIED[:, None, None] * np.diag(given)).reshape(-1, size)
        values = log_density(mode.point + np.vstack([np.zeros(size), moves]))
        falls = np.nan_to_num(values[0] - values[1:], nan=50.0, posinf=50.0).reshape(-1, size).T
        scores, log_slopes = map(np.array, zip(*map(_as_normal, falls), strict=True))
        stretch = given * np.minimum(widening, 3.0)
        variances, axes = np.linalg.eigh(covariance / np.outer(sds, sds))
        # The widest come first, so that the order of the terms is immaterial.
        axes = ((axes * np.sqrt(np.abs(variances))) @ axes.T)[:, np.argsort(-sds)]
        tables = np.outer(stretch, _GRID), scores, log_slopes + np.log(stretch)[:, None]
        return Profiled(mode.point, axes, size, signs, *tables)

    def size(self, most: float) -> int:
        least = next((n for n in SIZES if n > max(3 * self.n_free, 100)), SIZES[-1])
        return max([least, *(n for n in SIZES if n <= min(most, 251))])

    def placed(self, n: int) -> tuple[Matrix, Vector]:
        dof = self.n_free + 2.0
        z = stdtrit(dof, lattice(n, self.n_free))
        log_volumes = np.linalg.slogdet(self.axes)[1] - t_log_density(z**2, dof).sum(axis=1)
        points = np.empty_like(z)
        for at, scores in enumerate(self.axes @ z.T):
            known = self.normal_scores[at]
            points[:, at] = self.centre[at] + np.interp(scores, known, self.offsets[at])
            log_volumes += np.interp(scores, known, self.log_slopes[at])
        return points, log_volumes - np.log(n)

    def adapted(self, nodes: Nodes) -> None:
        return None


def _as_normal(falls: Vector) -> tuple[Vector, Vector]:
    """From how far the log density falls at the points tried: normal scores over the grid.

    Also the log of the grid's slope in those. The signed root of twice the fall is nearly straight.
    """
    falls = np.maximum(falls, 0.2 * np.abs(_TRIED))
    falls[[0, -1]] = np.maximum(falls[[0, -1]], falls[[1, -2]] + 0.5)
    knots, roots = (
        np.insert(_TRIED, 2, 0.0),
        np.insert(np.sign(_TRIED) * np.sqrt(2 * falls), 2, 0.0),
    )
    fall = np.interp(_GRID, knots, roots) ** 2 / 2
    # Beyond the points tried it goes on as a line, as the density of a small log sd does.
    fall += np.maximum(_TRIED[0] - _GRID, 0.0) * (falls[0] - falls[1]) / (_TRIED[1] - _TRIED[0])
    fall += np.maximum(_GRID - _TRIED[-1], 0.0) * (falls[3] - falls[2]) / (_TRIED[3] - _TRIED[2])
    masses = np.exp(-np.minimum(fall, 300.0))
    masses /= masses.sum()
    below, above = (np.cumsum(each) - each / 2 for each in (masses, masses[::-1]))
    scores = np.where(below < 0.5, ndtri(below), -ndtri(above[::-1]))
    return scores, t_log_density(scores**2, np.inf) - np.log(masses / (_GRID[1] - _GRID[0]))
