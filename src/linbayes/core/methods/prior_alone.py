"""The fit of a stated prior to no rows, which shows what that prior predicts."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from linbayes.core.common.notices import Notice
from linbayes.core.families.family import Family
from linbayes.core.families.softmax import class_family
from linbayes.core.fits.classes import Normal
from linbayes.core.fits.fit import Fit
from linbayes.core.fits.logistic import gaussian_posterior, logistic_fit, unordered_classes
from linbayes.core.fits.regression import RegressionFit, ResponseFit
from linbayes.core.integration.mixture import t_quantile
from linbayes.core.linalg.arrays import Vector
from linbayes.core.methods import registry
from linbayes.core.methods.method import require_one_response
from linbayes.core.posterior.several import for_each_predictor
from linbayes.core.posterior.shared_basis import SharedBasis
from linbayes.core.priors.stated import NormalInverseGamma, by_coefficient, conjugate_rows
from linbayes.core.summaries.layout import Layout
from linbayes.errors import InputError, listing

_DISPERSIONS = 24


def prior_alone(method: Any, layout: Layout) -> Fit:
    if layout.censored:
        raise InputError("A censored response needs rows. For a prior alone, name a plain one.")
    if layout.has_scales or layout.formulas:
        raise InputError(
            "Groups, smooths and a model of the noise or zeros need rows to learn from."
        )
    if method.is_ordinal or method.response_family.flat_spread:
        raise InputError(f"The {method.name} model needs rows to learn from.")
    if not (classifies := registry.MODELS[method.name].classifies):
        require_one_response(layout, "A prior alone")
    places = np.arange(layout.n_slopes + 1)[layout.reported]
    sigma, dof, scale = getattr(method, "sigma", None), math.inf, 1.0
    if isinstance(prior := method.prior, NormalInverseGamma):
        named, rows = conjugate_rows(prior, layout)
        if len(rows) < len(places) or not (sigma or min(prior.shape, prior.scale)):
            raise InputError("With no rows, the prior must be proper: no zero precision or scale.")
        dof = dof if sigma else 2 * prior.shape
        scale = sigma = sigma or math.sqrt(prior.scale / prior.shape)
        factor = np.linalg.inv(rows)
    else:
        places, named, factor = by_coefficient(prior, layout)
        every = ("Intercept", *layout.names)
        if lacking := [every[at] for at in range(len(every))[layout.reported] if at not in places]:
            raise InputError(
                "With no rows there are no defaults, so the prior must name every term. It lacks "
                f"{listing(lacking)}."
            )
    mean, root = np.zeros(layout.n_slopes + 1), np.zeros((layout.n_slopes + 1, len(places)))
    mean[places], root[places] = named, scale * factor
    centre, stats = np.zeros(layout.n_slopes), {"log_evidence": 0.0}
    if classifies:
        method.check_classes(n_classes := len(layout.outcomes))
        first = Normal(np.tile(mean, n_classes - 1), for_each_predictor(root, n_classes - 1))
        outcome = unordered_classes(
            class_family(n_classes).coding,
            class_weights=np.zeros(n_classes),
            predictive=method.predictive,
            prior=first,
        )
        centred = first.mean.reshape(n_classes - 1, -1)
        posterior = gaussian_posterior(first.root)
        return logistic_fit(
            layout, outcome, centre, centred, posterior, stats, method="prior", n_rows=0
        )
    family, notices = method.response_family, []
    dispersions = _dispersions(family, sigma)
    if np.isnan(dispersions).any():
        text = (
            "The noise has no stated size, so there are intervals for the mean but not a new row."
        )
        if hasattr(method, "sigma"):
            text += " Give sigma for those."
        notices.append(Notice("data", text))
    size = len(dispersions), len(places)
    spread = SharedBasis(
        root, np.full(size[0], 1 / size[0]), np.zeros(size), np.ones(size), dispersions, dof
    )
    conjugate = prior if isinstance(prior, NormalInverseGamma) else None
    response = ResponseFit(mean, mean, stats, spread, conjugate=conjugate)
    return RegressionFit(
        centre,
        (response,),
        None,
        family,
        method="prior",
        n_rows=0,
        weight=0.0,
        notices=tuple(notices),
    )


def _dispersions(family: Family, sigma: float | None) -> Vector:
    """Equally likely values."""
    if family.link.linear:
        return np.array([(sigma or math.nan) ** 2])
    if family.spread is None:
        return np.ones(1)
    return t_quantile(0.5 + (np.arange(_DISPERSIONS) + 0.5) / (2 * _DISPERSIONS), 3.0) ** 2
