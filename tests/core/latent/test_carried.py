import numpy as np
import pytest

import linbayes as lb
from linbayes.core.latent import carried
from linbayes.core.latent.drafts import Anchors, Drafts
from linbayes.core.latent.strategy import forced

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")

FORMULA = "y ~ x + (1 | g)"


def amounts(error: float) -> dict:
    """Return one table, whose x is measured with an error of this sd."""
    rng, g = np.random.default_rng(0), np.arange(150) % 15
    x = rng.normal(size=150)
    y = rng.gamma(4, np.exp(x / 2 + rng.normal(0, 0.6, 15)[g]))
    x += error * rng.normal(size=150)
    return {"x": x, "g": g, "y": y}


def drafted(model: str, *tables: dict) -> lb.Model:
    drafts = Drafts(anchors=Anchors())
    for table in tables:
        with drafts.drafting():
            fitted = lb.fit(FORMULA, table, model, errors="classical")
    return fitted


@pytest.fixture
def was_carried(monkeypatch):
    outcomes = []
    for kind in carried.Maxima, carried._Posterior:

        def watched(anchor, other, carry=kind.carried):
            result = carry(anchor, other)
            outcomes.append(result is not None)
            return result

        monkeypatch.setattr(kind, "carried", watched)
    return outcomes


@pytest.mark.parametrize(
    ("model", "holds_sites"), [("gamma", False), ("bayes-gamma", False), ("bayes-gamma", True)]
)
def test_a_carried_draft_moves_with_its_table(model, holds_sites, was_carried):
    with forced(holds_sites=holds_sites):
        tables = amounts(0), amounts(0.2)
        before, after = (lb.fit(FORMULA, table, model, errors="classical") for table in tables)
        anchor, found = drafted(model, tables[0]), drafted(model, *tables)
    assert was_carried == [True]
    move = after.stats["shape"] - before.stats["shape"]
    assert abs(move) > 0.1
    assert found.stats["shape"] - anchor.stats["shape"] == pytest.approx(move, rel=0.15)
    expected, estimates = after.coefficients(), found.coefficients()
    errors = np.asarray(expected["std_error"])
    assert np.abs(np.subtract(estimates["estimate"], expected["estimate"]) / errors).max() < 0.02
    np.testing.assert_allclose(estimates["std_error"], errors, rtol=0.03)


@pytest.mark.parametrize("model", ["gamma", "bayes-gamma"])
def test_a_table_far_from_the_anchor_is_searched(model, was_carried):
    found = drafted(model, amounts(0), amounts(2))
    assert was_carried == [False]
    expected = lb.fit(FORMULA, amounts(2), model, errors="classical")
    assert found.stats["shape"] == pytest.approx(expected.stats["shape"], rel=0.02)


def test_anchors_are_dropped_at_each_doubling():
    anchors, dropped = Anchors(), []
    for number in range(40):
        anchors.slots[int, 1] = None
        anchors.begin_table()
        dropped += [] if anchors.slots else [number]
    assert dropped == [8, 16, 32]
