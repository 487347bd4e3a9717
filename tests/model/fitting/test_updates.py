"""An update is near one fit to all the rows, or it is refused."""

import numpy as np
import polars as pl
import pytest
from scipy import sparse

import linbayes as lb
from tests.support import close, no_warnings, run

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")


def table(n, seed=0, intercept=0.0, slope=1.0):
    rng = np.random.default_rng(seed)
    x, z = rng.normal(size=(2, n))
    eta = intercept + slope * x
    return pl.DataFrame(
        {
            "x": x,
            "z": z,
            "g": np.resize(["a", "b"], n),
            "y": (eta + rng.normal(size=n)).round(1),
            "c": rng.logistic(size=n) < eta,
            "k": np.digitize(eta + rng.logistic(size=n), [-1, 1]).astype(str),
            "m": rng.poisson(np.exp(np.minimum(eta / 2, 3))),
        }
    )


def streamed(formula, data, first, size, model="auto"):
    fitted = lb.fit(formula, data[:first], model)
    for batch in data[first:].iter_slices(size):
        fitted = fitted.update(batch)
    return fitted


def sds_apart(updated, whole):
    ours, theirs = updated.coefficients(), whole.coefficients()
    return ((ours["estimate"] - theirs["estimate"]) / theirs["std_error"]).abs().max()


def saved(model, folder):
    model.save(folder / "m.json")
    return lb.load(folder / "m.json")


@pytest.mark.parametrize(
    ("formula", "model"),
    [
        ("y ~ x + g", "auto"),
        ("y ~ x", "ols"),
        ("y ~ x + (1 | g)", "auto"),
        ("c ~ x", "auto"),
        ("c ~ x", "lda"),
        ("m ~ x", "bayes-poisson"),
    ],
)
def test_rows_that_were_seen_are_refused_in_any_order(formula, model, tmp_path):
    data = table(150)
    fitted = saved(streamed(formula, data, 50, 50, model), tmp_path)
    for again in data[:50], data[50:100], data[100:], data:
        with pytest.raises(lb.InputError, match="already seen"):
            fitted.update(again.sample(fraction=1, shuffle=True, seed=0))
    replicate = table(50, seed=1).with_columns(data[:50]["x"])
    assert fitted.update(replicate).stats["n_rows"] == 200


def test_the_command_refuses_a_file_that_was_fitted_from_a_frame(tmp_path):
    (data := table(40)).reverse().write_csv(tmp_path / "rows.csv")
    lb.fit("y ~ x + g", data).save(tmp_path / "m.json")
    result = run("update", tmp_path / "m.json", tmp_path / "rows.csv", status=2)
    assert "already seen" in result.stderr


@pytest.mark.parametrize("size", [1, 8])
def test_coarse_batches_may_coincide(size):
    assert streamed("c ~ g", table(40 + 40 * size), 40, size).stats["n_rows"] == 40 + 40 * size


def wave(t, seed=0):
    rng = np.random.default_rng(seed)
    noise, z = rng.normal(size=(2, len(t)))
    return pl.DataFrame({"t": t, "z": z, "y": np.cos(t / 12) + 0.2 * noise})


@pytest.mark.parametrize(
    "term", ["s(t)", "te(t, z, k=5)", "s(t):z", "gauss(t, 8)", "sigmoid(t, 8)"]
)
def test_rows_beyond_a_basis_are_refused(term, tmp_path):
    data = wave(np.arange(200.0))
    model = saved(lb.fit(f"y ~ {term}", data[:100]), tmp_path)
    with pytest.raises(lb.InputError, match="curve in t"):
        model.update(data[100:])
    assert model.update(data[100:103]).stats["n_rows"] == 103


def test_one_row_at_a_time_does_not_creep_past_a_basis(tmp_path):
    data = wave(np.arange(120.0))
    model = lb.fit("y ~ s(t)", data[:100])
    with pytest.raises(lb.InputError, match="curve in t"):
        for row in data[100:].iter_slices(1):
            model = saved(model.update(row), tmp_path)
    with no_warnings():
        model.predict(data[100:103])


@pytest.mark.parametrize(
    "term", ["s(t, period=75)", "gauss(t, centres=[0, 70, 140])", "poly(t, 3)"]
)
def test_a_basis_with_no_learned_range_goes_on(term):
    assert streamed(f"y ~ {term}", wave(np.arange(200.0)), 100, 100).stats["n_rows"] == 200


def test_a_shuffled_stream_of_a_smooth_stays_near_one_fit():
    data = wave(np.random.default_rng(1).normal(0, 15, 300))
    ours, theirs = (
        streamed("y ~ s(t)", data, 40, 20).predict(data),
        lb.fit("y ~ s(t)", data).predict(data),
    )
    gaps = (ours["mean"] - theirs["mean"]) / (theirs["mean_upper"] - theirs["mean_lower"])
    assert gaps.abs().quantile(0.95) < 0.25


def after_a_mixed_start(data):
    return pl.concat([table(12, seed=9), data])


NO_B = pl.when(pl.col("g") == "a").then("m").otherwise(0)
WALLS = {
    "sorted": ("c ~ x", "auto", after_a_mixed_start(table(400).sort("c")), 40, 5),
    "three sorted": ("k ~ x", "auto", after_a_mixed_start(table(400).sort("k")), 100, 100),
    "one class": (
        "c ~ x",
        "auto",
        after_a_mixed_start(pl.concat([table(400, 0, -30), table(400, 1)])),
        412,
        400,
    ),
    "separated": ("c ~ x", "auto", pl.concat([table(200, slope=1e4), table(200, 1)]), 200, 200),
    "sorted counts": ("m ~ x", "bayes-poisson", after_a_mixed_start(table(400).sort("m")), 50, 50),
    "zeros": (
        "m ~ g",
        "bayes-poisson",
        pl.concat([table(200).with_columns(m=NO_B), table(200, 1)]),
        200,
        200,
    ),
}


@pytest.mark.parametrize("name", WALLS)
def test_what_a_gaussian_cannot_carry_is_refused(name):
    formula, model, data, first, size = WALLS[name]
    with pytest.raises(lb.InputError, match=r"far from one fit|differ from one fit"):
        streamed(formula, data, first, size, model)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("formula", "model"), [("c ~ x + z", "auto"), ("k ~ x", "auto"), ("m ~ x + g", "bayes-poisson")]
)
def test_a_shuffled_stream_of_small_batches_stays_near_one_fit(formula, model):
    """The first twenty rows are nearly separated in some of these, and leave their mark."""
    gaps = []
    for data in (table(200, seed) for seed in range(10)):
        try:
            updated = streamed(formula, data, 20, 10, model)
        except lb.InputError as error:
            assert "Refit on all the rows" in str(error)
        else:
            gaps.append(sds_apart(updated, lb.fit(formula, data, model)))
    assert len(gaps) >= 5 and max(gaps) < 0.4, gaps


@pytest.mark.parametrize(("formula", "model"), [("c ~ x + z", "auto"), ("m ~ x", "bayes-poisson")])
def test_a_first_fit_of_a_few_hundred_rows_goes_on(formula, model):
    for data in (table(1000, seed) for seed in range(4)):
        updated = streamed(formula, data, 250, 250, model)
        assert sds_apart(updated, lb.fit(formula, data, model)) < 0.25


def test_partial_fit_of_small_batches_stays_nearer():
    data, model = table(200, seed=2), lb.BayesianLogisticRegression()
    x, y = data["x", "z"].to_numpy(), data["c"].to_numpy()
    for rows in np.array_split(np.arange(200), 40):
        model.partial_fit(x[rows], y[rows], classes=[False, True])
    assert sds_apart(model, lb.BayesianLogisticRegression().fit(x, y)) < 0.2


def test_the_drift_is_saved(tmp_path):
    model = streamed("c ~ x", table(100), 20, 20)
    ours, theirs = (each._state.batches.drift for each in (saved(model, tmp_path), model))
    close([*ours.gradient, ours.strain], [*theirs.gradient, theirs.strain])


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("response", ["c", "k"])
def test_partial_fit_takes_one_class_at_a_time(response, form):
    data = table(600).sort(response)
    x, y = data["x", "z"].to_numpy(), data[response].to_numpy()
    model = lb.BayesianLogisticRegression()
    for rows in np.array_split(np.arange(600), 12):
        model.partial_fit(form(x[rows]), y[rows], classes=np.unique(y))
    assert sds_apart(model, lb.BayesianLogisticRegression().fit(x, y)) < 0.2


def test_partial_fit_takes_a_level_of_zeros():
    data = WALLS["zeros"][2]
    x, y = (data["g"] == "b").to_numpy()[:, None] * 1.0, data["m"].to_numpy()
    model = lb.BayesianPoissonRegression().fit(x[:200], y[:200]).partial_fit(x[200:], y[200:])
    assert sds_apart(model, lb.BayesianPoissonRegression().fit(x, y)) < 0.01


def test_partial_fit_refuses_once_its_rows_are_too_many_to_keep():
    data = table(200_000).sort("c")
    x, y = data[["x"]].to_numpy(), data["c"].to_numpy()
    model = lb.BayesianLogisticRegression().partial_fit(x[:95_000], y[:95_000], [False, True])
    before = model.coef_.copy()
    with pytest.raises(lb.InputError, match="unlike the earlier"):
        model.partial_fit(x[95_000:], y[95_000:])
    close(model.coef_, before)
