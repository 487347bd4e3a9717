import numpy as np
import pytest

import linbayes as lb
from linbayes.core.latent import newton
from linbayes.core.latent.profile import Profile
from linbayes.core.latent.sites import Solution
from linbayes.core.latent.strategy import forced
from tests.support import close, same_tables

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")


def test_nodes_that_are_finished_apart_end_where_they_would_together(monkeypatch):
    rng, g = np.random.default_rng(0), np.arange(80) % 8
    x = rng.normal(size=80)
    data = {"x": x, "g": g, "y": x + rng.normal(size=8)[g] + rng.normal(0, np.exp(g / 8))}
    joins, with_nodes = [], Solution.with_nodes
    monkeypatch.setattr(
        Solution, "with_nodes", lambda *given: joins.append(1) or with_nodes(*given)
    )
    apart = lb.fit("y ~ x + (1 | g)", data, "bayes-linear", noise="~ (1 | g)")
    assert joins
    monkeypatch.setattr(newton, "_MANY_NODES", 10**6)
    together = lb.fit("y ~ x + (1 | g)", data, "bayes-linear", noise="~ (1 | g)")
    same_tables(apart.coefficients(), together.coefficients(), 1e-3)
    close(apart.stats["log_evidence"], together.stats["log_evidence"], 0, 1e-3)


def test_a_search_turns_back_from_a_noise_so_rough_that_it_has_no_fit(monkeypatch):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, 100))
    data = {"a": a, "b": b, "y": rng.gamma(3, np.exp(a / 2)), "event": rng.random(100) < 0.6}
    expected = lb.fit("Surv(y, event) ~ s(a)", data, "weibull", noise="~ s(b)")
    monkeypatch.setattr(Profile, "rough_start", lambda _, point: np.append(point[0], [12.0, 12.0]))
    found = lb.fit("Surv(y, event) ~ s(a)", data, "weibull", noise="~ s(b)")
    assert found.stats["converged"]
    same_tables(found.coefficients(), expected.coefficients())


def test_held_sites_give_no_weight_to_a_smooth_that_chases_a_lone_outlier():
    rng = np.random.default_rng(0)
    data = {
        "x": np.append(rng.uniform(-1, 1, 58), [-5, 5]),
        "y": np.append(rng.normal(size=58), [4, 4]),
    }
    fits = []
    for holds_sites in True, False:
        with forced(holds_sites=holds_sites):
            fits.append(lb.fit("y ~ s(x)", data, "bayes-student", method="corrected"))
    held, refitted = (fit.predict({"x": [-5, 0, 5]}) for fit in fits)
    close(fits[0].stats["log_evidence"], fits[1].stats["log_evidence"], 0, 0.3)
    close(held["mean"], refitted["mean"], 0, 0.3)


def test_a_node_that_is_stuck_does_not_hold_up_the_others(monkeypatch):
    rng, g = np.random.default_rng(0), np.arange(80) % 8
    x = rng.normal(size=80)
    data = {"x": x, "g": g, "y": rng.gamma(3, np.exp(x / 2 + rng.normal(0, 0.5, 8)[g]))}
    expected = lb.fit("y ~ x + (1 | g)", data, "bayes-gamma", method="corrected")
    expand, passes = newton.expansion, []

    def with_a_stuck_node(*given):
        loss, *rest = expand(*given)
        if len(loss) > 100:  # among so many, no step helps this one
            passes.append(1)
            loss[7] += 10 * len(passes)
        return loss, *rest

    monkeypatch.setattr(newton, "expansion", with_a_stuck_node)
    found = lb.fit("y ~ x + (1 | g)", data, "bayes-gamma", method="corrected")
    assert 0 < len(passes) < 40
    same_tables(found.coefficients(), expected.coefficients(), 1e-3)
