"""The degrees of freedom of a mean that holds a group's effect, where the groups are few."""

import numpy as np
import pytest

import linbayes as lb
from tests.rates import assert_covers, holds
from tests.support import close, same_tables

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")


def sloped(seed):
    """Return the rows of 8 groups, those with 8 new groups' added, and all their true means."""
    rng = np.random.default_rng(seed)
    g, x = np.append(np.repeat(np.arange(8), 7), np.arange(8, 16)), rng.uniform(-1, 1, 64)
    mean = rng.normal(size=16)[g] + 0.5 * rng.normal(size=16)[g] * x
    return {"g": g[:56], "x": x[:56], "y": mean[:56] + rng.normal(size=56)}, {"g": g, "x": x}, mean


@pytest.mark.parametrize("errors", ["classical", "kenward-roger"])
def test_a_mean_is_never_less_certain_than_a_response(errors):
    for seed in range(15):
        data, new, _ = sloped(seed)
        found = lb.fit("y ~ x + (x | g)", data, "reml", errors=errors).predict(new)
        assert (found["mean_upper"] <= found["upper"]).all()


@pytest.mark.calibration
def test_kenward_and_rogers_intervals_cover_the_groups_means():
    held = []
    for seed in range(300):
        data, new, mean = sloped(seed)
        model = lb.fit("y ~ x + (x | g)", data, "reml", errors="kenward-roger")
        held.append(holds(model.predict(new), mean, "mean_"))
    assert_covers(held)


@pytest.mark.parametrize("errors", ["classical", "kenward-roger"])
def test_means_and_a_saved_model_take_the_same_degrees(errors, tmp_path):
    data = sloped(0)[0]
    data["y"] += np.random.default_rng(0).normal(0, 4, 56)  # which leaves the groups hard to see
    model = lb.fit("y ~ x + (x | g)", data, "reml", errors=errors)
    model.save(tmp_path / "m.json")
    row = {"g": [0], "x": [0.9]}
    found = lb.load(tmp_path / "m.json").means(None, row, by="g")
    close(found["lower", "upper"], model.predict(row)["mean_lower", "mean_upper"], 1e-6)
    same_tables(lb.load(tmp_path / "m.json").groups(), model.groups())
    degrees = model.groups()["df"]
    assert 1.1 < degrees.min() < 5 if errors == "classical" else degrees.is_null().all()
