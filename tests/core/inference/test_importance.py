from dataclasses import replace

import numpy as np
import pytest

import linbayes as lb


def ratings(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=200)
    return {"x": x, "y": np.digitize(x + rng.logistic(size=200), [-1, 0, 1])}


def reversed_rows(data):
    return {name: values[::-1] for name, values in data.items()}


@pytest.mark.parametrize(("seed", "unit"), [(0, 1.0), (1, 1e-9), (2, 1e9)])
def test_the_intercept_that_cut_points_replace_is_not_judged(seed, unit):
    data = ratings(seed)
    data["x"] *= unit
    model = lb.fit("y ~ x", data, "bayes-ordinal")
    in_order, backwards = (model.check(rows, draws=2000) for rows in (data, reversed_rows(data)))
    assert backwards.reliable
    assert backwards.sd_error == pytest.approx(in_order.sd_error, abs=1e-6)


def test_a_slope_that_its_prior_pins_is_not_judged():
    data = ratings(0) | {"z": np.random.default_rng(1).normal(size=200)}
    model = lb.fit("y ~ x + z", data, "bayes-poisson", prior=lb.Prior({"z": (0.01, 1e-20)}))
    assert model.check(data, draws=2000).reliable


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_a_wrong_slope_is_still_found_in_any_units(unit):
    data = ratings(0)
    data["x"] *= unit
    model = lb.fit("y ~ x", data, "bayes-ordinal")
    fit = model._state.fit
    (response,) = fit.responses
    centred = response.centred.copy()
    centred[1] += model.coefficients()["std_error"][-1]
    wrong = replace(fit, responses=(replace(response, centred=centred),))
    check = lb.Model(replace(model._state, fit=wrong)).check(data, draws=2000)
    assert not check.reliable
    assert check.mean_shift == pytest.approx(1.0, abs=0.15)
