"""A family gets its predictive distribution from its base class, with no entry of its own."""

from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from linbayes.core.families.gamma import Gamma
from linbayes.core.families.lognormal import LogNormal
from linbayes.core.families.negbin import NegativeBinomial
from linbayes.core.families.piecewise import Hazard
from linbayes.core.integration.mixture import Mixture
from linbayes.core.predictive.of_family import predictive_distribution

ETA = np.array([-0.5, 0.3, 2.0])
KNOWN = Mixture.single(np.zeros(3))


def test_a_new_family_of_amounts_needs_no_entry():
    @dataclass(frozen=True)
    class Amounts(Gamma):
        pass

    predictive = predictive_distribution(Amounts(), ETA, KNOWN, np.array([0.25]), plug_in=True)
    assert_allclose(predictive.quantile(0.9), stats.gamma(4, scale=np.exp(ETA) / 4).ppf(0.9), 1e-6)


def test_a_new_family_of_times_answers_given_survival():
    @dataclass(frozen=True)
    class Times(LogNormal):
        pass

    errors = Mixture.single(np.full(3, 0.01))
    predictive = predictive_distribution(Times(), ETA, errors, np.array([0.48]), plug_in=False)
    # The variances of η and of the noise add up to 0.7².
    exact = [stats.lognorm(0.7, scale=np.exp(eta)).expect(lb=1, conditional=True) for eta in ETA]
    assert_allclose(predictive.typical(np.ones(3))[0], exact, 1e-4)


def test_no_dispersion_gives_the_limiting_family():
    predictive = predictive_distribution(NegativeBinomial(), ETA, KNOWN, np.zeros(1), plug_in=True)
    assert_allclose(predictive.cdf_and_sf(np.full(3, 2.0))[0], stats.poisson(np.exp(ETA)).cdf(2))


def test_a_family_without_a_distribution_of_its_own_is_refused():
    with pytest.raises(TypeError, match="Hazard"):
        predictive_distribution(Hazard(), ETA, KNOWN, np.ones(1), plug_in=True)
