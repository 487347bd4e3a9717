"""The choice of a predictive distribution for a family of one linear predictor.

A new subclass of `UnivariateFamily` needs no entry here, since it inherits the nearest one.
"""

from __future__ import annotations

from functools import singledispatch

from linbayes.common.arrays import Array, Vector
from linbayes.core.families.accelerated import Accelerated
from linbayes.core.families.family import Family
from linbayes.core.families.gaussian import Gaussian
from linbayes.core.families.univariate import UnivariateFamily
from linbayes.core.integration.mixture import Mixture
from linbayes.core.predictive.accelerated import AcceleratedPredictive
from linbayes.core.predictive.averaged import AveragedPredictive
from linbayes.core.predictive.gaussian import GaussianPredictive
from linbayes.core.predictive.protocol import Predictive


@singledispatch
def predictive_distribution(
    family: Family, eta: Vector, errors: Mixture, dispersions: Array, *, plug_in: bool
) -> Predictive:
    """Return the distribution of new responses whose linear predictor is `eta` plus `errors`.

    There is a dispersion for each component of that mixture, or for each row and component. With
    `plug_in`, the predicted mean is the family's mean at `eta`, as a classical fit reports it.
    """
    raise TypeError(f"{type(family).__name__} is not a family of numbers with one predictor.")


@predictive_distribution.register(UnivariateFamily)
def _by_quadrature(
    family: UnivariateFamily, eta: Vector, errors: Mixture, dispersions: Array, *, plug_in: bool
) -> Predictive:
    """Average the family over η. At a dispersion of 0, its limiting family takes its place."""
    limit = None if dispersions.any() else family.limit()
    return AveragedPredictive(limit[0] if limit else family.at(dispersions), eta, errors, plug_in)


@predictive_distribution.register(Accelerated)
def _of_times(
    family: Accelerated, eta: Vector, errors: Mixture, dispersions: Array, *, plug_in: bool
) -> Predictive:
    return AcceleratedPredictive(family.at(dispersions), eta, errors, plug_in)


@predictive_distribution.register(Gaussian)
def _in_closed_form(
    family: Gaussian, eta: Vector, errors: Mixture, dispersions: Array, *, plug_in: bool
) -> Predictive:
    return GaussianPredictive(eta, errors, errors.plus_noise(dispersions))
