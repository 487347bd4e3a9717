"""The hat matrix H = √W X Σ Xᵀ √W of one predictor, which takes the rows to their own fit.

Here Σ is the posterior covariance of all the coefficients, and W is each row's information, which
is the square of its `sharpness`. The standardised residuals have the covariance I - H.
"""

from __future__ import annotations

from typing import cast

import numpy as np

from linbayes.common.arrays import Matrix, Vector, runs
from linbayes.core.families.univariate import UnivariateFamily
from linbayes.core.integration.curve_mixture import CurveMixture
from linbayes.core.integration.mixture import Mixture
from linbayes.core.posterior.predictor import Predictor
from linbayes.core.summaries.blocks import Block

# Under a link W is only a linearisation, which can overstate H. Taking all of it gave binary groups
# nine times the false alarms that were due, which this share does not.
_TRUSTED_UNDER_A_LINK = 0.7
_MOST_CELLS = 2**18  # sums times coefficients, that are worked on at once


def leverages(predictor: Predictor, rows: Block, sharpness: Vector, width: int) -> Vector:
    """Return the diagonal of H. A row takes about `width` numbers to work with."""
    posterior = predictor.require_posterior()
    pieces = (posterior.of_rows(piece, predictor.centre) for piece in rows.pieces(width=width))
    return np.concatenate([_variances(predictor, errors) for errors in pieces]) * sharpness**2


def hat_form(predictor: Predictor, rows: Block, sharpness: Vector, axes: Matrix) -> Matrix:
    """Return AᵀHA for the columns A of `axes`, from the variances of their sums in pairs."""
    weights = predictor.gradient_of(rows, (axes.T * sharpness)[:, None])
    first, second = np.triu_indices(len(weights))
    of_pairs = np.zeros((len(weights), len(weights)))
    for some in runs(np.arange(len(first)), _MOST_CELLS // weights.shape[1] + 1):
        j, k = first[some], second[some]
        errors = predictor.error_distribution(weights[j] + weights[k])
        of_pairs[j, k] = of_pairs[k, j] = _variances(predictor, errors)
    alone = of_pairs.diagonal() / 4
    trusted = 1.0 if predictor.family.link.linear else _TRUSTED_UNDER_A_LINK
    return trusted * (of_pairs - alone - alone[:, None]) / 2


def _variances(predictor: Predictor, errors: Mixture) -> Vector:
    """Average some variances over the nodes, with 0 for one that is undetermined.

    Where η is in the response's units, each node's is set against that node's own noise. A
    leverage could otherwise pass 1.
    """
    dispersions = predictor.require_posterior().dispersions
    if predictor.family.link.linear and dispersions.all():
        typical = cast(UnivariateFamily, predictor.family).dispersion
        # The variance of a monotone curve lies between the components, each of which is one curve.
        squares = errors.squares + isinstance(errors, CurveMixture) * errors.offsets**2
        return np.nan_to_num(squares @ (errors.weights * typical / dispersions))
    return np.nan_to_num((errors.squares + errors.offsets**2) @ errors.weights)
