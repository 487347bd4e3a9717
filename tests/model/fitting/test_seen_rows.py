"""An update refuses a table that shares rows with earlier ones, and takes new rows like them."""

import dask.dataframe as dd
import numpy as np
import polars as pl
import pytest
from scipy.special import expit

import linbayes as lb
from linbayes.common.columns import Chunk
from linbayes.model.data.batches import RowsDigest

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")

RESPONSES = ["precise", "rounded", "count", "event"]


def table(n, seed=0, x=None):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=n) if x is None else x
    y = x + rng.normal(size=n)
    responses = {"precise": y, "rounded": y.round(1), "count": rng.poisson(np.exp(x / 2))}
    responses |= {"event": rng.random(n) < expit(x), "rare": rng.random(n) < expit(x - 3.5)}
    return pl.DataFrame({"x": x, **responses}).cast(pl.Float64)


def fit(response, data):
    return lb.fit(f"{response} ~ x", data, "ols")


def shuffled(data):
    return data.sample(fraction=1, shuffle=True, seed=0)


def assert_refused(model, data):
    with pytest.raises(lb.InputError, match="already seen"):
        model.update(data)


@pytest.mark.parametrize("response", RESPONSES)
@pytest.mark.parametrize(("n_old", "n_new"), [(24, 1), (24, 500), (5000, 200)])
def test_a_file_that_grew_is_refused(response, n_old, n_new, tmp_path):
    data = table(n_old + n_new)
    fit(response, data[:n_old]).save(tmp_path / "m.json")
    for grown in data, data.reverse():
        assert_refused(lb.load(tmp_path / "m.json"), grown)


def test_a_file_of_a_few_distinct_rows_that_grew_is_refused():
    data = table(900, x=np.random.default_rng(1).integers(0, 3, 900))
    model = fit("event", data[:300]).update(data[300:600])
    assert_refused(model, data)
    assert_refused(model, data[300:])
    assert_refused(model, dd.from_pandas(data.to_pandas(), npartitions=4))
    assert model.update(data[600:]).stats["n_rows"] == 900


@pytest.mark.parametrize("response", RESPONSES)
@pytest.mark.parametrize("n", [200, 20_000])
def test_shared_rows_are_refused_in_any_order(response, n):
    data = table(2 * n)
    model = fit(response, data[:n])
    for start, stop in (0, 2 * n), (n // 2, 3 * n // 2), (n // 4, 3 * n // 4):
        assert_refused(model, shuffled(data[start:stop]))
    assert_refused(model, dd.from_pandas(shuffled(data).to_pandas(), npartitions=3))
    assert model.update(data[n:]).stats["n_rows"] == 2 * n


@pytest.mark.parametrize("response", [*RESPONSES, "rare"])
@pytest.mark.parametrize("n", [30, 150, 3000])
def test_new_rows_may_equal_old_ones(response, n):
    """Their predictors are the earlier ones again, or are drawn from a few values."""
    for seed in range(3):
        first = table(n, seed)
        again = table(n, seed + 10, first["x"].to_numpy())
        assert fit(response, first).update(again).stats["n_rows"] == 2 * n
        for n_values in 2, n // 3:
            x = np.random.default_rng(seed).integers(0, n_values, 2 * n) / n_values
            data = table(2 * n, seed + 20, x)
            assert fit(response, data[:n]).update(data[n:]).stats["n_rows"] == 2 * n


def test_a_guess_cannot_be_checked_against_a_model():
    """Of 2,000 guesses at ten rows, far more than those ten agree with the sketch."""
    data = table(2000).select("event", "x")
    batches = fit("event", data[:9]).update(data[9:10])._state.batches
    rows = Chunk({name: data[name].to_numpy() for name in data.columns}, np.arange(2000))
    agree = [RowsDigest.of(row).sketch @ batches.sketch > 0 for row in rows.pieces(1)]
    assert sum(agree[:10]) >= 8 and sum(agree[10:]) > 80
    assert batches.checksums[1] == 0
