import numpy as np
import pytest

import linbayes as lb
from linbayes.core.latent import integral
from linbayes.core.latent.rescaling import Held
from linbayes.core.latent.strategy import forced
from tests.support import close


@pytest.mark.parametrize("model", ["bayes-linear", "bayes-poisson", "bayes-negbin"])
@pytest.mark.filterwarnings("ignore::linbayes.DataWarning")
def test_the_density_after_one_sd_has_changed_is_that_from_a_new_factor(model, monkeypatch):
    rng = np.random.default_rng(0)
    data = {name: rng.uniform(size=400) for name in "abcdef"} | {"g": np.arange(400) % 10}
    data["y"] = rng.poisson(rng.gamma(5, np.exp(np.sin(6 * data["a"]) + data["g"] / 10) / 5))
    seen, first_proposal, gain = [], integral._first_proposal, Held.gain
    monkeypatch.setattr(
        integral, "_first_proposal", lambda *given: seen.append(given) or first_proposal(*given)
    )
    with forced(cheap_factors=False, holds_sites=True):
        lb.fit("y ~ s(a) + s(b) + s(c) + s(d) + te(e, f, k=4) + (1 | g)", data, model)
    problem, mode = seen[0]
    size = len(mode.point)
    points = mode.point + np.vstack([np.zeros(size), np.eye(size), -4 * np.eye(size)])
    updates = []
    monkeypatch.setattr(Held, "gain", lambda *given: updates.append(1) or gain(*given))
    close(problem.log_density_about_first(points), problem.log_density(points), 0, 1e-7)
    assert len(updates) >= 12
