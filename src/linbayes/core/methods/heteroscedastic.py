"""Heteroscedastic Gaussian regression, in which the log of the noise sd has a formula, `noise=`."""

from __future__ import annotations

from dataclasses import replace

from linbayes.core.families.gaussian import Gaussian
from linbayes.core.families.normal import Normal
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.inference.check import PosteriorCheck
from linbayes.core.latent.gaussian_evidence import require_replicates
from linbayes.core.latent.problem import needs_proper_noise
from linbayes.core.latent.strategy import frees_noise_level
from linbayes.core.methods.compound import CompoundModel
from linbayes.core.methods.method import require_one_response
from linbayes.core.methods.precisions import as_precisions, fit_with_precisions, rows_and_weight
from linbayes.core.priors.stated import Prior
from linbayes.core.summaries.blocks import Source, less_offset
from linbayes.core.summaries.layout import Layout
from linbayes.errors import InputError, counted


def require_rows(layout: Layout, n: float) -> None:
    """Refuse several responses, or too few rows to estimate both the mean and the noise."""
    assert layout.noise is not None
    require_one_response(layout, "A model of the noise")
    require_replicates(layout, n)
    if n <= len(layout.terms) + len(layout.noise.terms):
        raise InputError(
            f"{counted(n, 'row')} is too few for {len(layout.terms)} coefficients of the mean and "
            f"{len(layout.noise.terms)} of the noise."
        )


def fit_uneven(name: str, source: Source, stated: Prior | None, precisions: bool) -> RegressionFit:
    """Return the joint posterior of the mean and the noise, by the route that all families share.

    `name` is the model's, and `stated` is the user's prior. With `precisions`, each row's weight
    divides its noise variance, and otherwise it counts the row so many times.
    """
    n_rows, weight = rows_and_weight(source)
    n = n_rows if precisions else weight
    require_rows(source.layout, n)
    free_level = frees_noise_level(n) and not needs_proper_noise(source.layout, n / 2)

    def posterior(rows: Source) -> RegressionFit:
        rows = as_precisions(rows).kept() if precisions else rows
        model = CompoundModel(name, Normal(), Normal(), rows, free_level, precisions)
        # The fit needs the derivatives of `Normal`. With `Gaussian`, it predicts in closed form.
        return replace(model.posterior(stated, "auto"), family=Gaussian())

    return fit_with_precisions(posterior, source) if precisions else posterior(source)


def check_uneven(
    name: str,
    fit: RegressionFit,
    source: Source,
    stated: Prior | None,
    draws: int,
    seed: int | None,
) -> PosteriorCheck:
    """Test a fit of `fit_uneven` by importance sampling on its training rows."""
    source = source.map(less_offset) if source.layout.offset else source
    rows = (as_precisions(source) if fit.precisions else source).kept()
    model = CompoundModel(name, Normal(), Normal(), rows, precisions=fit.precisions)
    return model.model(stated, "auto").model.check(fit, draws, seed)
