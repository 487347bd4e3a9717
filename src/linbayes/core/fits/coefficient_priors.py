"""This module tabulates the marginal prior of each coefficient that a fit reports."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from linbayes.common.arrays import Matrix
from linbayes.core.fits.fit import Columns, stacked
from linbayes.core.priors.marginals import MarginalPriors
from linbayes.core.summaries.layout import Layout

if TYPE_CHECKING:
    from linbayes.core.fits.classes import MultivariateNormal
    from linbayes.core.fits.regression import RegressionFit
    from linbayes.core.posterior.gaussian_mixture import GaussianMixture
    from linbayes.core.priors.learned import PredictorPrior


def table(fit: RegressionFit, layout: Layout) -> Columns | None:
    """Return the prior `mean` and `sd` for each row of `fit.coefficients`, if they are known."""
    classes = fit.outcome.classes
    if classes is not None and classes.prior is not None:
        priors = _of_plain_classifier(fit, layout, classes.prior)
    elif not fit.n_rows:  # the posterior is still the prior
        errors = fit.require_posteriors()[0].of_coefficients(layout, fit.centre)
        sd = np.nan_to_num(errors.std(), nan=np.inf)  # a t may have no variance
        priors = [MarginalPriors(fit.responses[0].coefficients, sd)]
    else:
        priors = [response.prior for response in fit.responses if response.prior is not None]
        if len(priors) < len(fit.responses):
            return None
        if fit.stacking.shared:
            (joint,) = priors
            priors = [MarginalPriors(joint.mean[p], joint.sd[p]) for p in fit.stacking.places]
        else:
            layout = fit.stacking.whole(layout)
    reported = layout.reported
    tables = [{"mean": prior.mean[reported], "sd": prior.sd[reported]} for prior in priors]
    if classes is None:
        return stacked(layout.terms, tables, "response", layout.outcomes)
    return stacked(layout.terms, tables, "class", layout.outcomes[-len(tables) :])


def _of_plain_classifier(
    fit: RegressionFit, layout: Layout, prior: MultivariateNormal
) -> list[MarginalPriors]:
    """Return the priors of each reported predictor, from the joint one of the free predictors."""
    (predictor,) = fit.predictors()
    shape = predictor.centred.shape
    means = predictor.contrasts @ prior.mean.reshape(shape)
    roots = np.tensordot(predictor.contrasts, prior.root.reshape(*shape, prior.root.shape[1]), 1)
    priors = [
        MarginalPriors.of(layout, predictor.centre, mean, root)
        for mean, root in zip(means, roots, strict=True)
    ]
    if prior.independent_sds is None:
        return priors
    # The levels of a large category have independent parts too, in columns that aren't centred.
    return [
        MarginalPriors(shared.mean, np.hypot(shared.sd, prior.independent_sds)) for shared in priors
    ]


def of_latent_model(prior: PredictorPrior, posterior: GaussianMixture) -> MarginalPriors:
    """Return a latent model's priors, with each learned sd at its posterior geometric mean."""
    dense = prior.dense
    root: Matrix = dense.basis
    if (nodes := posterior.conditionals) is not None:  # a model without them learns no sd
        sds = nodes.roots.columns.values * nodes.unit[:, None]
        root = root * np.exp(posterior.weights @ np.log(sds))
    is_flat = dense.precision == 0
    return MarginalPriors.of(
        prior.layout, prior.shift, dense.mean, root[:, ~is_flat], dense.basis[:, is_flat]
    )
