"""The evidence with more than two classes and few rows, where Laplace's is too low."""

from __future__ import annotations

import math
from functools import partial, reduce

import numpy as np

from linbayes.common.arrays import Array, log_sum_exp, row_squares
from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.factors.protocol import Gaussians
from linbayes.core.families.softmax import Softmax
from linbayes.core.fits.strategy import Strategy
from linbayes.core.integration.mixture import t_log_density
from linbayes.core.integration.points import normal_points
from linbayes.core.latent.designs import Designs
from linbayes.core.latent.rows import LatentRows
from linbayes.core.latent.sites import Solution
from linbayes.core.summaries.blocks import Block, add_each

_LARGE_TERM = 0.3  # of the series, past which it overshoots
_PROPOSAL_DOF = 7.0  # of the t that importance sampling draws from
_POINTS = 8192


def closer_evidence(
    rows: LatentRows, family: Softmax, mode: Solution, posterior: Solution, strategy: Strategy
) -> float:
    """Return a log evidence that is closer than Laplace's, where the strategy affords one.

    With T and Q for the loss's third and fourth derivatives in standard coordinates, the next term
    of Laplace's series is (|Σⱼ Tᵢⱼⱼ|² - Σ Qᵢᵢⱼⱼ) / 8 + Σ Tᵢⱼₖ² / 12. Where that is large, or the
    posterior is variational, importance sampling or the variational bound serves instead.
    """
    mean = posterior.point
    laplace = float(mode.log_mass[0])
    if posterior.variational and strategy.samples_variational:
        return _sampled(rows, family, posterior, mean)
    if posterior.variational:
        return max(laplace, float(posterior.log_mass[0]))
    if not strategy.evidence_series:
        return laplace
    third, fourth = rows.total(1, partial(_cumulants, family, mode.gaussians))
    skew = np.einsum("ijj->i", third)
    term = float((skew @ skew - fourth) / 8 + np.sum(third**2) / 12)
    if abs(term) > _LARGE_TERM and strategy.samples_large_series:
        return _sampled(rows, family, mode, mean)
    return laplace + term


def _cumulants(
    family: Softmax, mode: Gaussians, designs: Designs, rows: Block
) -> tuple[Array | float, ...]:
    """Return T and Σ Qᵢᵢⱼⱼ for some rows."""
    by_predictor = mode.plain_root(designs.width)[0].reshape(
        family.n_predictors, rows.x.shape[1], -1
    )

    def of_piece(piece: Block) -> tuple[Array | float, ...]:
        loadings = np.stack([piece.x @ root for root in by_predictor], axis=1)
        eta = designs.eta(piece, mode.mean)[:, 0]
        return family.cumulants(eta, loadings, piece.weighted(np.ones(len(piece))))

    return reduce(add_each, map(of_piece, rows.pieces(width=by_predictor[:, 0].size)))


def _sampled(rows: LatentRows, family: Softmax, mode: Solution, mean: Coefficients) -> float:
    """Estimate the log evidence by importance sampling, from a t about the mean of u.

    The points are fixed and lie along the posterior's own axes, so no label, unit or order of
    columns moves them.
    """
    (centre,) = mean.flat
    axes, sds, _ = np.linalg.svd(mode.factor.plain_root()[0])
    root = (axes * sds * np.copysign(1.0, centre @ axes))[:, ::-1]
    size = len(centre)
    z = normal_points(_POINTS, size)
    shares = np.random.default_rng(0).chisquare(_PROPOSAL_DOF, len(z) // 2) / _PROPOSAL_DOF
    z = z / np.sqrt(np.tile(shares, 2))[:, None]
    points = centre + z @ root.T
    logs = rows.log_likelihoods(
        family, mode.factor.prior.coefficients(Coefficients.of_plain(points))
    )
    logs += t_log_density(row_squares(points), math.inf, size)
    logs -= t_log_density(row_squares(z), _PROPOSAL_DOF, size) - np.log(sds).sum()
    return float(log_sum_exp(logs)) - math.log(len(z))
