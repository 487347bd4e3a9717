"""The test of a curve that varies only between groups has the groups' degrees of freedom."""

import numpy as np
import pytest

import linbayes as lb
from tests.rates import assert_covers


def grouped_rows(n_groups, seed, bend=0.0):
    rng, group = np.random.default_rng(seed), np.repeat(np.arange(n_groups), 6)
    x, within = rng.random(n_groups)[group], rng.random(len(group))
    y = bend * np.sin(6 * x) + rng.normal(size=n_groups)[group] + rng.normal(size=len(group))
    return {"x": x, "within": within, "y": y, "count": rng.poisson(np.exp(y / 3 + 2)), "g": group}


@pytest.mark.parametrize(("response", "model"), [("y", "reml"), ("count", "poisson")])
def test_only_a_curve_between_groups_is_held_to_their_number(response, model):
    fit = lb.fit(f"{response} ~ s(x) + s(within) + (1 | g)", grouped_rows(16, 0, bend=4), model)
    between, within = fit.anova().rows(named=True)
    assert between["df"] > 2 and between["p_value"] < 0.01
    assert between["df_error"] <= 16 - 2 * between["df"] + 1e-9
    assert within["df_error"] > 16


@pytest.mark.calibration
def test_it_keeps_its_size_with_eight_groups():
    fits = (lb.fit("y ~ s(x) + (1 | g)", grouped_rows(8, seed), "reml") for seed in range(500))
    assert_covers([fit.anova()["p_value"].item() >= 0.05 for fit in fits])
