"""The fit of a stated prior to no rows, which shows what that prior predicts."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from linbayes.common.arrays import Indices, Vector
from linbayes.common.notices import Notice
from linbayes.core.families.family import Family
from linbayes.core.fits.classes import MultivariateNormal
from linbayes.core.fits.fit import Fit
from linbayes.core.fits.logistic import gaussian_posterior, logistic_fit, unordered_classes
from linbayes.core.fits.regression import RegressionFit, ResponseFit
from linbayes.core.integration.mixture import t_quantile
from linbayes.core.methods import registry
from linbayes.core.methods.method import require_one_response
from linbayes.core.posterior.several import for_each_predictor
from linbayes.core.posterior.shared_basis import SharedBasis
from linbayes.core.priors.stated import NormalInverseGamma, Prior, by_coefficient, conjugate_rows
from linbayes.core.summaries.layout import Layout
from linbayes.errors import InputError, listing

if TYPE_CHECKING:
    from linbayes.core.methods.bayes_logistic import BayesLogistic

_DISPERSIONS = 24  # quantiles, which stand for the prior of a dispersion


def prior_alone(method: Any, layout: Layout) -> Fit:
    """Return the fit whose posterior is the prior. The method is any that has a `prior` option."""
    if layout.censored:
        raise InputError("A censored response needs rows. For a prior alone, name a plain one.")
    if layout.has_scales or layout.formulas:
        raise InputError(
            "Groups, smooths and a model of the noise or zeros need rows to learn from."
        )
    if method.is_ordinal or method.response_family.flat_dispersion:
        raise InputError(f"The {method.name} model needs rows to learn from.")
    if method.entry.classifies:
        return _of_classes(method, layout)
    require_one_response(layout, "A prior alone")
    takes_sigma = method.name in registry.owners("sigma")
    sigma = method.sigma if takes_sigma else None
    dof = math.inf
    conjugate = None
    if isinstance(method.prior, NormalInverseGamma):
        conjugate = method.prior
        coefficients, sigma, dof = _from_conjugate(conjugate, sigma, layout)
    else:
        coefficients = _from_stated(method.prior, layout)
    dispersions = _dispersions(method.response_family, sigma)
    notices = []
    if np.isnan(dispersions).any():
        text = (
            "The noise has no stated size, so there are intervals for the mean but not a new row."
        )
        if takes_sigma:
            text += " Give sigma for those."
        notices.append(Notice("data", text))
    shape = len(dispersions), coefficients.root.shape[1]
    weights = np.full(len(dispersions), 1 / len(dispersions))
    posterior = SharedBasis(
        coefficients.root, weights, np.zeros(shape), np.ones(shape), dispersions, dof
    )
    mean = coefficients.mean
    return RegressionFit(
        np.zeros(layout.n_slopes),
        (ResponseFit(mean, mean, {"log_evidence": 0.0}, posterior, conjugate=conjugate),),
        None,
        method.response_family,
        method="prior",
        n_rows=0,
        weight=0.0,
        notices=tuple(notices),
    )


def _of_classes(method: BayesLogistic, layout: Layout) -> RegressionFit:
    """Return the classifier in which each free predictor has the stated prior."""
    of_one = _from_stated(cast(Prior, method.prior), layout)
    method.check_classes(len(layout.outcomes))
    family = method.family_for(layout)
    count = family.n_predictors
    prior = MultivariateNormal(np.tile(of_one.mean, count), for_each_predictor(of_one.root, count))
    outcome = unordered_classes(
        family.coding,
        class_weights=np.zeros(len(layout.outcomes)),
        predictive=method.predictive,
        prior=prior,
    )
    return logistic_fit(
        layout,
        outcome,
        np.zeros(layout.n_slopes),
        prior.mean.reshape(count, -1),
        gaussian_posterior(prior.root),
        {"log_evidence": 0.0},
        link=family.link,
        method="prior",
        n_rows=0,
    )


def _from_stated(prior: Prior, layout: Layout) -> MultivariateNormal:
    """Return a stated prior over [intercept, slopes]. It must name every term."""
    places, mean, root = by_coefficient(prior, layout)
    names = ("Intercept", *layout.names)
    reported = range(len(names))[layout.reported]
    if lacking := [names[place] for place in reported if place not in places]:
        raise InputError(
            "With no rows there are no defaults, so the prior must name every term. It lacks "
            f"{listing(lacking)}."
        )
    return _placed(MultivariateNormal(mean, root), places, layout)


def _from_conjugate(
    prior: NormalInverseGamma, sigma: float | None, layout: Layout
) -> tuple[MultivariateNormal, float, float]:
    """Return the coefficients' location and scale, σ, and the degrees of freedom of their t.

    A known `sigma` makes them Gaussian.
    """
    places = np.arange(layout.n_slopes + 1)[layout.reported]
    mean, precision_root = conjugate_rows(prior, layout)
    if len(precision_root) < len(places) or not (sigma or min(prior.shape, prior.scale)):
        raise InputError("With no rows, the prior must be proper: no zero precision or scale.")
    dof = math.inf if sigma else 2 * prior.shape
    sigma = sigma or math.sqrt(prior.scale / prior.shape)
    root = sigma * np.linalg.inv(precision_root)
    return _placed(MultivariateNormal(mean, root), places, layout), sigma, dof


def _placed(named: MultivariateNormal, places: Indices, layout: Layout) -> MultivariateNormal:
    """Put a prior at its places among [intercept, slopes], with any other coefficient held at 0."""
    mean = np.zeros(layout.n_slopes + 1)
    mean[places] = named.mean
    root = np.zeros((len(mean), len(places)))
    root[places] = named.root
    return MultivariateNormal(mean, root)


def _dispersions(family: Family, sigma: float | None) -> Vector:
    """Return equally likely dispersions: σ², 1, or the squared quantiles of a half-t(3) prior."""
    if family.link.linear:
        return np.array([(sigma or math.nan) ** 2])
    if family.dispersion_parameter is None:
        return np.ones(1)
    return t_quantile(0.5 + (np.arange(_DISPERSIONS) + 0.5) / (2 * _DISPERSIONS), 3.0) ** 2
