"""Giving up the weak prior for a learned scale, where the rows show that it holds a slope back."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from linbayes.core.fits.scaled import ScaledFit
from linbayes.core.latent.slope_scale import DECISIVE
from linbayes.core.linalg.arrays import column_norms, or_one
from linbayes.core.methods.latent import LatentModel

_FAR = 2.0  # prior sds
_MOST_COEFFICIENTS = 1000


def _is_strained(model: LatentModel, fit: ScaledFit) -> bool:
    predictor = model.problem.prior.predictors[0]
    prior, layout = predictor.dense, predictor.layout
    weak = np.array([owner is None for owner in prior.owners], bool)
    if not 0 < weak.sum() <= _MOST_COEFFICIENTS:
        return False
    # A baseline hazard's constants follow a random walk, which says nothing of the slopes' prior.
    judged = slice(None) if layout.breaks is None else slice(1, layout.constants.start + 1)
    basis = prior.basis[judged, weak]
    units = or_one(column_norms(basis.T))
    moves = (fit.responses[0].centred[: len(prior.mean)] - prior.mean)[judged]
    z = np.linalg.lstsq(basis / units[:, None], moves / units, rcond=1e-12)[0]
    return bool((np.abs(z) * np.sqrt(prior.precision[weak]) > _FAR).any())


def fit_or_widen(weak: LatentModel, learned: Callable[[], LatentModel]) -> ScaledFit:
    """Fit under the weak prior, or under one `learned` scale if that has decisively more evidence.

    That is tried only where some slope lies far out in the weak prior.
    """
    fit = weak.fit()
    if "slope_sd" in fit.responses[0].stats or not _is_strained(weak, fit):
        return fit
    wider = learned().fit()
    gain = wider.responses[0].stats["log_evidence"] - fit.responses[0].stats["log_evidence"]
    is_sound = all(notice.kind != "convergence" for notice in wider.notices)
    return wider if is_sound and gain > DECISIVE else fit
