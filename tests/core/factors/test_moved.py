"""A classical fit's levels allow for its scales' error, whichever grouping is eliminated."""

import numpy as np
import polars as pl
import pytest

import linbayes as lb
from linbayes.model.fitted import state_of
from tests.support import close


@pytest.mark.parametrize("model", ["poisson", "gamma"])
def test_intervals_are_the_same_whichever_grouping_is_eliminated(model, tmp_path):
    rng, (a, b) = np.random.default_rng(0), np.indices((12, 12)).reshape(2, -1)
    y = 1 + rng.poisson(np.exp(1 + 0.3 * rng.normal(size=12)[a] + 0.3 * rng.normal(size=12)[b]))
    data = pl.DataFrame({"a": a, "b": b, "y": y})
    first, second = (lb.fit(f"y ~ (1 | {g}) + (1 | {h})", data, model) for g, h in ("ab", "ba"))
    for fitted in first, second:
        assert state_of(fitted).fit.posterior.structure.eliminated == (0,)
    second.save(tmp_path / "m.json")
    second, ends = lb.load(tmp_path / "m.json"), ["lower", "upper"]
    close(*(fitted.groups().sort("group", "level")[ends] for fitted in (first, second)), 0, 2e-4)
    close(first.predict(data)["mean"], second.predict(data)["mean"], 2e-4)
    close(*(fitted.means("a", data)[ends] for fitted in (first, second)), 2e-4)
