"""A smooth whose k is left open grows until it can follow the rows, and no further."""

import numpy as np
import polars as pl
import pytest
from scipy.signal import lfilter
from scipy.special import expit

import linbayes as lb
from linbayes.model.fitted import state_of
from tests.support import no_warnings, same_tables


def sizes(model):
    return state_of(model).design.basis_sizes


def wave(frequency, seed=0, n=600, x=None):
    rng = np.random.default_rng(seed)
    x = rng.random(n) if x is None else x
    truth = np.sin(frequency * np.minimum(x, 1))
    y = truth + rng.normal(0, 0.3, len(x))
    return pl.DataFrame({"x": x, "z": rng.random(len(x)), "truth": truth, "y": y})


def coverage(model, data):
    band, truth = model.predict(data), data["truth"]
    return ((band["mean_lower"] <= truth) & (truth <= band["mean_upper"])).mean()


def responses(frequency, n=900):
    """Return a response of each kind, which all follow one wave in x."""
    rng, data = np.random.default_rng(1), wave(frequency, n=n)
    truth, z, noise = data["truth"].to_numpy(), data["z"].to_numpy(), rng.normal(0, 0.3, n)
    level = rng.choice(["a", "b", "c"], n)
    return data.with_columns(
        level=level,
        sloped=truth * (4 * z - 2) + noise,
        in_one_level=truth * (level == "b") + noise,
        scattered=noise * np.exp(truth),
        count=rng.poisson(np.exp(1 + truth)),
        often_zero=rng.poisson(6, n) * (rng.random(n) < expit(3 * truth)),
        event=rng.random(n) < expit(2 * truth),
        kind=np.array(list("uvw"))[
            (np.outer(truth, [0, 2, -1]) + rng.gumbel(size=(n, 3))).argmax(1)
        ],
        rating=np.digitize(2 * truth + rng.logistic(size=n), [-1, 1]),
        time=rng.exponential(np.exp(truth)),
        seen=rng.random(n) < 0.8,
    )


@pytest.mark.calibration
@pytest.mark.parametrize("model", ["bayes-linear", "reml"])
@pytest.mark.parametrize(
    ("formula", "frequency"),
    [("y ~ s(x)", 5), ("y ~ s(x)", 45), ("y ~ s(x)", 120), ("y ~ te(x, z)", 16)],
)
def test_the_band_covers_plain_and_wiggly_curves(formula, frequency, model):
    tables = [wave(frequency, seed) for seed in range(40 if frequency == 5 else 12)]
    with no_warnings():
        covered = np.mean([coverage(lb.fit(formula, data, model), data) for data in tables])
    assert 0.925 < covered < 0.985


KINDS = [
    ("y ~ s(x, period=1)", "reml", {}, "s(x, period=1)"),
    ("sloped ~ s(x):z", "auto", {}, "s(x):z"),
    ("in_one_level ~ s(x, by=level)", "reml", {}, "s(x, by=level)"),
    ("y ~ s(x) + s(z) + (1 | level)", "reml", {}, "s(x)"),
    ("count ~ s(x)", "poisson", {}, "s(x)"),
    ("count ~ s(x)", "bayes-poisson", {}, "s(x)"),
    ("event ~ s(x)", "auto", {}, "s(x)"),
    ("event ~ s(x)", "logistic", {}, "s(x)"),
    ("kind ~ s(x)", "auto", {}, "s(x)"),
    ("rating ~ s(x)", "bayes-ordinal", {}, "s(x)"),
    ("Surv(time, seen) ~ s(x)", "auto", {}, "s(x)"),
    ("Surv(time, seen) ~ s(x)", "weibull", {}, "s(x)"),
    ("scattered ~ s(x)", "auto", {"noise": "~ s(x)"}, "noise: s(x)"),
    ("often_zero ~ z", "bayes-poisson", {"zeros": "~ s(x)"}, "zeros: s(x)"),
]


@pytest.mark.parametrize(("formula", "model", "options", "name"), KINDS)
def test_every_kind_of_smooth_and_response_grows_only_for_a_wiggly_curve(
    formula, model, options, name
):
    grown = sizes(lb.fit(formula, responses(24 * np.pi), model, **options))
    assert list(grown) == [name]
    assert grown[name] > 24  # a wave needs over two splines a cycle
    assert not sizes(lb.fit(formula, responses(2 * np.pi), model, **options))


def test_a_surface_grows_only_in_the_direction_that_needs_it():
    data = wave(16)
    assert list(sizes(lb.fit("y ~ te(z, x)", data))) == ["te(z, x) along x"]
    crossed = data.with_columns(y=pl.col("y") + pl.col("truth") * (4 * pl.col("z") - 3))
    assert list(sizes(lb.fit("y ~ te(x, z)", crossed))) == ["te(x, z) along x"]


@pytest.mark.calibration
@pytest.mark.parametrize("few_values", [False, True])
def test_far_values_do_not_hide_the_curve_of_the_rest(few_values):
    def covered(seed):
        rng = np.random.default_rng(seed + 100)
        near = rng.integers(0, 12, 597) / 12 if few_values else rng.random(597)
        data = wave(12 if few_values else 50, seed, x=np.append(near, [50, 200, 1000]))
        return coverage(lb.fit("y ~ s(x)", data), data)

    assert 0.91 < np.mean([covered(seed) for seed in range(12)]) < 0.985


def cycles(n, count, sd, seed):
    x = np.arange(n) / n
    truth = np.sin(2 * np.pi * count * x) + 0.6 * np.sin(7 * x)
    y = truth + np.random.default_rng(seed).normal(0, sd, n)
    return pl.DataFrame({"x": x, "truth": truth, "y": y})


@pytest.mark.parametrize("model", ["bayes-linear", "reml"])
@pytest.mark.parametrize(("n", "count"), [(140, 12), (290, 26)])
def test_growth_goes_past_a_basis_that_only_just_resolves_a_cycle(n, count, model):
    for seed in range(3):
        data = cycles(n, count, 0.5, seed)
        with no_warnings():
            fitted = lb.fit("y ~ s(x)", data, model)
        assert (fitted.predict(data)["mean"] - data["truth"]).std() < 0.35  # the cycle's is 0.71


@pytest.mark.parametrize("model", ["bayes-linear", "reml"])
@pytest.mark.parametrize(("n", "count", "sd"), [(290, 45, 0.3), (200, 20.4, 1.0), (400, 57.7, 1.0)])
def test_a_fast_or_noisy_cycle_is_followed(n, count, sd, model):
    data = cycles(n, count, sd, 0)
    with no_warnings():
        fitted = lb.fit("y ~ s(x)", data, model)
    assert (fitted.predict(data)["mean"] - data["truth"]).std() < 0.3  # the cycle's is 0.71


@pytest.mark.calibration
def test_the_band_of_a_noisy_cycle_covers():
    tables = [cycles(250, 12 + seed / 4, 1.0, seed) for seed in range(30)]
    assert 0.9 < np.mean([coverage(lb.fit("y ~ s(x)", d, "reml"), d) for d in tables]) < 0.99


def test_a_cycle_in_noisy_counts_is_followed():
    data = cycles(300, 31.3, 0.0, 0)
    data = data.with_columns(y=np.random.default_rng(0).poisson(np.exp(data["truth"])))
    means = lb.fit("y ~ s(x)", data, "bayes-poisson").predict(data)["mean"]
    assert (means.log() - data["truth"]).std() < 0.35


def test_a_rough_smooth_is_saved_and_updated(tmp_path):
    first, more = cycles(200, 20.4, 1.0, 0), cycles(200, 20.4, 1.0, 1)
    model = lb.fit("y ~ s(x)", first)
    model.save(tmp_path / "model.json")
    loaded = lb.load(tmp_path / "model.json")
    assert state_of(loaded).design.rough_smooths == {"s(x)": pytest.approx(20.4, abs=0.3)}
    same_tables(loaded.predict(first), model.predict(first), 1e-12)
    assert (loaded.update(more).predict(first)["mean"] - first["truth"]).std() < 0.22


@pytest.mark.parametrize("model", ["bayes-linear", "reml", "bayes-gamma", "gamma"])
def test_the_search_finds_the_mode_that_follows_a_cycle_with_a_given_k(model):
    data = cycles(290, 26, 0.2, 0).with_columns(pl.col("y", "truth") / 10 + 1)
    fitted = lb.fit("y ~ s(x, k=71)", data, model)
    assert (fitted.predict(data)["mean"] - data["truth"]).std() < 0.025  # the cycle's is 0.071


def test_a_given_k_is_kept():
    model = lb.fit("y ~ s(x, k=20)", wave(60))
    assert state_of(model).design.smooths[0].k == 20


def test_a_fast_wave_is_not_taken_for_a_line_where_the_given_k_can_follow_it():
    data = wave(90, n=2000).with_columns(y=5 * pl.col("y") - 4 * pl.col("truth"))
    model = lb.fit("y ~ s(x, k=70)", data, "reml")
    assert state_of(model).design.smooths[0].k == 70
    assert np.corrcoef(model.predict(data)["mean"], data["truth"])[0, 1] > 0.9


@pytest.mark.calibration
@pytest.mark.parametrize("noise", ["even", "uneven", "heavy"])
def test_noise_seldom_makes_a_basis_grow(noise):
    def grows(seed):
        rng = np.random.default_rng(seed)
        x = rng.random(400)
        errors = rng.standard_t(2, 400) if noise == "heavy" else rng.normal(size=400)
        y = np.sin(5 * x) + errors * (np.exp(5 * x - 4) if noise == "uneven" else 0.3)
        return bool(sizes(lb.fit("y ~ s(x)", {"x": x, "y": y}, "reml")))

    assert sum(map(grows, range(30))) <= 2


@pytest.mark.slow
@pytest.mark.parametrize("correlation", [0.8, -0.7])
def test_a_basis_leaves_serial_correlation_to_the_path(correlation):
    for seed in range(3):
        path = lfilter([1], [1, -correlation], np.random.default_rng(seed).normal(0, 0.3, 300))
        data = {"t": np.arange(300), "y": np.sin(np.arange(300) / 60) + path}
        assert not sizes(lb.fit("y ~ s(t) + ar1(t)", data, "reml"))


def test_past_the_limit_the_fit_says_what_to_do():
    with pytest.warns(lb.DataWarning, match=r"s\(x\) can't follow the rows with 275.*ar1\(x\)"):
        lb.fit("y ~ s(x)", wave(760, n=4000), "reml")


def test_a_cycle_that_no_basis_could_resolve_gets_a_warning_whose_remedy_works():
    data = cycles(1000, 170, 0.5, 0)
    with pytest.warns(lb.DataWarning, match=r"s\(x\) takes a fast pattern along x for noise"):
        lb.fit("y ~ s(x)", data, "reml")
    with no_warnings():
        fitted = lb.fit(f"y ~ s(x) + s(x, period={1 / 170})", data, "reml")
    assert (fitted.predict(data)["mean"] - data["truth"]).std() < 0.1


def test_a_grown_basis_is_saved(tmp_path):
    data = responses(70)
    model = lb.fit("y ~ s(x) + te(z, scattered)", data)
    model.save(tmp_path / "model.json")
    loaded = lb.load(tmp_path / "model.json")
    assert sizes(loaded) == sizes(model) != {}
    same_tables(loaded.predict(data), model.predict(data), 1e-12)


def test_frames_files_dask_and_counted_rows_grow_alike(tmp_path):
    data = wave(70).with_columns(w=pl.lit(2))
    twice = pl.concat([data, data.reverse()])
    twice.write_csv(tmp_path / "rows.csv")
    expected = lb.fit("y ~ s(x)", data, "reml", weights="w", weight_type="count")
    assert sizes(expected)["s(x)"] <= 71  # a repeated row's noise is no bend
    dask = pytest.importorskip("dask.dataframe").from_pandas(twice.to_pandas(), npartitions=3)
    for source in twice, tmp_path / "rows.csv", dask:
        model = lb.fit("y ~ s(x)", source, "reml")
        assert sizes(model) == sizes(expected) != {}
        same_tables(model.predict(data), expected.predict(data), 1e-5)


@pytest.mark.slow
def test_folds_and_imputations_have_the_grown_basis():
    data = wave(70)
    assert lb.fit("y ~ s(x)", data, "reml").validate(data, folds=3)["rmse"] < 0.35
    holed = data.with_columns(z=pl.when(pl.col("z") > 0.1).then(pl.col("z")))
    imputed = lb.fit("y ~ s(x) + z", holed, "reml", impute=True)
    assert (imputed.predict(data)["mean"] - data["truth"]).std() < 0.12


def test_an_update_keeps_a_grown_basis_and_refuses_rows_that_need_a_finer_one():
    model = lb.fit("y ~ s(x)", wave(70), "reml")
    assert sizes(model.update(wave(70, seed=1))) == sizes(model) != {}
    few = wave(70, x=np.linspace(0, 1, 12))
    with pytest.raises(lb.InputError, match="Refit on all the rows"):
        lb.fit("y ~ s(x)", few, "reml").update(wave(70, seed=1))
