"""Smooths that have a shape."""

import numpy as np
import polars as pl
import pytest
from scipy.interpolate import BSpline
from scipy.optimize import lsq_linear
from sklearn.isotonic import IsotonicRegression

import linbayes as lb
from tests.rates import assert_covers, holds
from tests.support import close, no_warnings, run, same_tables

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")

RISING, FALLING = 's(x, shape="increasing")', 's(x, shape="decreasing")'
TRUTHS = {
    "line": lambda x: 2 * x,
    "sigmoid": lambda x: 2 / (1 + np.exp(-12 * (x - 0.5))),
    "hinge": lambda x: 4 * np.maximum(x - 0.6, 0),
    "step": lambda x: 2.0 * (x > 0.5),
    "flat": lambda x: 0 * x,
}


def scattered(truth, n=300, noise=0.5, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.random(n)
    return pl.DataFrame({"x": x, "y": truth(x) + noise * rng.normal(size=n)})


def every_response(n=200):
    """Return rows whose predictor rises to x = 0.5, and is then flat."""
    rng = np.random.default_rng(1)
    x, z, group = rng.random(n), rng.normal(size=n), rng.integers(0, 8, n)
    eta = 3 * np.minimum(x, 0.5) - 0.5 + 0.3 * z
    time = rng.weibull(1.5, n) * np.exp(eta)
    return pl.DataFrame(
        {
            "x": x,
            "z": z,
            "g": [f"g{level}" for level in group],
            "h": np.where(group % 2, "a", "b"),
            "day": np.arange(n),
            "holed": np.where(rng.random(n) < 0.1, np.nan, x),
            "y": eta + 0.5 * rng.normal(size=n),
            "yes": 2 * eta + rng.logistic(size=n) > 0,
            "count": rng.poisson(np.exp(eta)),
            "sparse": rng.poisson(np.exp(eta + 1)) * (rng.random(n) > 0.3),
            "amount": rng.gamma(3, np.exp(eta)),
            "paid": rng.gamma(rng.poisson(np.exp(eta))),
            "share": rng.beta(5 * np.exp(eta), 5),
            "rating": np.digitize(2 * eta + rng.logistic(size=n), [0, 1, 2]),
            "time": np.minimum(time, 3),
            "event": time < 3,
        }
    ).fill_nan(None)


DATA = every_response()
ALONG = pl.DataFrame({"x": np.r_[-20, -5, np.linspace(-1, 2, 16), 6, 20]}).with_columns(
    z=0.0, g=pl.lit("new"), h=pl.lit("a"), day=210
)
MODELS = {
    "linear": (f"y ~ z + {RISING}", "bayes-linear", {}),
    "logistic": (f"yes ~ z + {RISING}", "bayes-logistic", {}),
    "groups": (f"count ~ {RISING} + (1 | g)", "bayes-poisson", {}),
    "zeros": (f"sparse ~ {RISING}", "bayes-negbin", {"zeros": "~ z"}),
    "hurdle": (f"paid ~ {RISING}", "bayes-gamma", {"hurdle": "~ z"}),
    "gamma": (f"amount ~ {RISING}", "bayes-gamma", {}),
    "tweedie": (f"paid ~ {RISING}", "bayes-tweedie", {}),
    "beta": (f"share ~ {RISING}", "bayes-beta", {}),
    "student": (f"y ~ {RISING}", "bayes-student", {}),
    "ordinal": (f"rating ~ {RISING}", "bayes-ordinal", {}),
    "weibull": (f"Surv(time, event) ~ {RISING}", "bayes-weibull", {}),
    "hazard": (f"Surv(time, event) ~ {FALLING}", "bayes-hazard", {}),
    "noise": (f"y ~ {RISING}", "bayes-linear", {"noise": "~ z"}),
    "series": (f"y ~ {RISING} + ar1(day)", "bayes-linear", {}),
    "trend": (f"y ~ {RISING} + trend(day) + (1 | g)", "bayes-linear", {}),
    "by": ('y ~ s(x, by=h, shape="increasing")', "bayes-linear", {}),
    "clustered": (f"y ~ {RISING}", "bayes-linear", {"cluster": "g"}),
}


def assert_rises(values):
    values = np.asarray(values, float)
    values = values[~np.isnan(values)]
    assert (np.diff(values) >= 0).all(), np.diff(values).min()


def assert_rises_to_rounding(values):
    values = np.asarray(values, float)
    values = values[np.isfinite(values)]
    assert (np.diff(values) >= -1e-7 * np.abs(values[1:])).all(), np.diff(values).min()


@pytest.mark.parametrize("name", MODELS)
def test_every_answer_keeps_the_shape(name, tmp_path):
    formula, kind, options = MODELS[name]
    model = lb.fit(formula, DATA, kind, **options)
    of_times = "Surv" in formula
    asked = {"time": 1.0} if of_times else {}
    along = ALONG[::3] if name == "tweedie" else ALONG
    predicted = model.predict(along, level=0.9, **({"times": [1.0]} if of_times else {}))
    if name == "logistic":
        columns = ["p_True", "lower_True", "upper_True"]
    elif name == "ordinal":
        columns = ["p_3", "lower_3", "upper_3"]
    elif of_times:
        columns = [
            "median" if name == "hazard" else "mean",
            "p_after_1",
            "lower_after_1",
            "upper_after_1",
        ]
    else:
        columns = ["mean", "mean_lower", "mean_upper", "lower", "upper"]
    for column in columns:
        assert_rises_to_rounding(predicted[column])
    assert predicted[columns[0]].n_unique() > 3

    at = [-1, 0, 0.3, 0.6, 0.7, 0.8, 0.9, 1, 2]
    means = model.means("x", DATA[:20], at=at, **asked)[-len(at) :]
    assert_rises(means["estimate"])
    effects = model.effects("x", DATA[:20], at=at[3:7], pairs=True, **asked)[-6:]
    assert effects["estimate"].min() >= 0 and effects["lower"].min() >= 0
    assert model.effects("x", DATA, **asked)["lower"][-1] > 0
    parts = model.explain(ALONG)
    (term,) = (column for column in parts.columns if "shape" in column)
    assert_rises(parts[term] * (-1 if name == "hazard" else 1))

    model.save(tmp_path / "model.json")
    assert lb.load(tmp_path / "model.json").predict(along[:3]).equals(model.predict(along[:3]))


def test_a_free_smooth_of_those_rows_does_turn_back():
    assert np.diff(lb.fit("yes ~ z + s(x)", DATA).predict(ALONG)["p_True"]).min() < -0.01


@pytest.mark.parametrize("name", ["linear", "logistic", "groups", "series"])
def test_draws_keep_the_shape_and_agree_with_predictions(name):
    formula, kind, options = MODELS[name]
    model, along = lb.fit(formula, DATA, kind, **options), ALONG[7:13]
    draws = model.sample(4000, data=along, seed=0)[:, -1].to_numpy().reshape(4000, -1)
    assert np.diff(draws, axis=1).min() >= -1e-12
    predicted = model.predict(along)["p_True" if name == "logistic" else "mean"]
    assert (np.abs(draws.mean(axis=0) - predicted.to_numpy()) < 0.06 * draws.std(axis=0)).all()


def test_the_best_option_is_at_the_high_end():
    best = lb.fit(f"y ~ {RISING}", DATA).best(pl.DataFrame({"x": [0.2, 0.6, 0.8, 1.0]}))
    assert best["x"][0] == 1.0 and best["p_best"][0] > 0.999


@pytest.mark.parametrize("truth", [np.log, np.sqrt, lambda x: x / 10, lambda x: np.minimum(x, 1)])
def test_knots_that_follow_the_ranks(truth):
    rng = np.random.default_rng(0)
    x = np.exp(1.5 * rng.normal(size=600))
    rows = pl.DataFrame({"x": x, "y": truth(x) + 0.3 * rng.normal(size=600)})
    with no_warnings():
        model = lb.fit(f"y ~ {RISING}", rows)
    assert_rises(model.predict({"x": np.r_[-100, -1, np.geomspace(1e-4, 1e4, 500)]})["mean"])
    errors = [
        np.std(fitted.predict(rows)["mean"].to_numpy() - truth(x))
        for fitted in (model, lb.fit("y ~ s(x)", rows))
    ]
    assert errors[0] < 1.2 * errors[1]


def test_a_grown_basis_follows_a_step_and_goes_on_gently():
    rows = scattered(TRUTHS["step"], 2000, 0.1)
    with no_warnings():
        model = lb.fit(f"y ~ {RISING}", rows)
    grid = np.linspace(-0.5, 1.5, 2001)
    mean = model.predict({"x": grid})["mean"].to_numpy()
    assert_rises(mean)
    errors, distance = np.abs(mean - TRUTHS["step"](grid)), np.abs(grid - 0.5)
    assert errors[(distance > 0.02) & (distance < 0.5)].max() < 0.1
    assert errors[distance > 0.5].max() < 0.3
    scorer = model.scorer()
    close([scorer({"x": x}) for x in grid[::100]], mean[::100], 0, 1e-9)


def test_it_tends_to_isotonic_regression_as_the_noise_falls():
    rows = scattered(lambda x: x + 0.25 * np.sin(12 * x), 3000, 0.01)
    with pytest.warns(lb.DataWarning, match=r"flat for x from about 0\.\d+ to 0\.\d+ and from"):
        model = lb.fit(f"y ~ {RISING}", rows)
    isotonic = IsotonicRegression().fit_transform(rows["x"], rows["y"])
    assert np.std(model.predict(rows)["mean"].to_numpy() - isotonic) < 0.02
    close(model.stats["sigma"], np.std(rows["y"].to_numpy() - isotonic), 0.05)


def test_each_draw_is_the_monotone_spline_that_is_nearest_a_free_draw():
    rows = scattered(TRUTHS["hinge"], 400)
    x, grid = rows["x"].to_numpy(), np.linspace(0.02, 0.98, 13)
    knots = x.min() + np.ptp(x) * np.arange(-3, 21) / 17
    at_rows, at_grid = (
        BSpline.design_matrix(values, knots, 3, extrapolate=True) @ np.tri(20)
        for values in (x, grid)
    )
    free = lb.fit("y ~ s(x)", rows).sample(1500, data=rows, seed=0)["mean"].to_numpy()
    rotation, factor = np.linalg.qr(at_rows)
    bounds = np.append(-np.inf, np.zeros(19)), np.inf
    targets = free.reshape(1500, -1) @ rotation
    expected = [at_grid @ lsq_linear(factor, y, bounds, "bvls").x for y in targets]
    sd = np.std(expected, axis=0)
    found = lb.fit(f"y ~ {RISING}", rows).predict({"x": grid})
    assert (np.abs(found["mean"].to_numpy() - np.mean(expected, axis=0)) < 0.12 * sd).all()
    ends = found.select("mean_lower", "mean_upper").to_numpy().T
    assert (np.abs(ends - np.quantile(expected, [0.025, 0.975], axis=0)) < 0.4 * sd).all()


def test_a_shape_that_the_rows_plainly_have_changes_nothing():
    rows = scattered(lambda x: 8 * x + x**2)
    free, shaped = (lb.fit(f"y ~ {term}", rows).predict(rows) for term in ("s(x)", RISING))
    width = (free["mean_upper"] - free["mean_lower"]).to_numpy()
    close(shaped["mean"], free["mean"], 0, 0.002 * width.min())
    assert (np.abs(shaped["mean_lower"] - free["mean_lower"]).to_numpy() < 0.08 * width).all()


def test_like_columns_share_their_effect_without_adding_to_it():
    rows = scattered(TRUTHS["line"])
    rows = rows.with_columns(z=rows["x"] + np.random.default_rng(1).normal(0, 0.005, 300))
    model = lb.fit(f'y ~ {RISING} + s(z, shape="increasing")', rows)
    assert np.std(model.predict(rows)["mean"].to_numpy() - 2 * rows["x"].to_numpy()) < 0.08


def test_a_shape_that_never_binds_leaves_the_band_of_a_free_smooth():
    """On a straight truth both cover about 97%, as they allow for a bend that isn't there."""
    grid = {"x": np.linspace(0.03, 0.97, 20)}
    for seed in range(10):
        rows = scattered(TRUTHS["line"], 200, seed=seed)
        shaped, free = (
            lb.fit(f"y ~ {term}", rows).predict(grid)["mean_lower", "mean_upper"].to_numpy()
            for term in (RISING, "s(x)")
        )
        close(np.diff(shaped).mean(), np.diff(free).mean(), 0.05)
        # The drawn curves place an end to about a tenth of an sd, and a band is four sds wide.
        assert np.sqrt(np.mean(((shaped - free) / np.diff(free)) ** 2)) < 0.05


@pytest.mark.parametrize(
    ("name", "n_fits"),
    [(name, 60) for name in TRUTHS]
    + [pytest.param(name, 400, marks=pytest.mark.calibration) for name in TRUTHS if name != "line"],
)
def test_bands_cover_and_no_rise_is_invented(name, n_fits):
    truth, grid = TRUTHS[name], np.linspace(0.03, 0.97, 20)
    if name == "step":  # no spline can follow the jump itself
        grid = grid[np.abs(grid - 0.5) > 0.1]
    bands, effects, alarms = [], [], []
    for seed in range(n_fits):
        model = lb.fit(f"y ~ {RISING}", rows := scattered(truth, 200, seed=seed))
        alarms.append("plainly go against" in str(model.summary()))
        bands.append(holds(model.predict({"x": grid}), truth(grid), "mean_"))
        effect = model.effects("x", rows[:1], at=[0.1, 0.3])
        effects.append(holds(effect, np.diff(truth(np.array([0.1, 0.3])))))
    assert_covers(bands)
    assert np.mean(effects) >= 0.9
    assert np.mean(alarms) <= 0.01


@pytest.mark.parametrize(
    ("response", "kind"),
    [("y", "bayes-linear"), ("yes", "bayes-logistic"), ("count", "bayes-poisson")],
)
def test_rows_that_go_the_other_way_give_a_flat_fit(response, kind):
    rng = np.random.default_rng(1)
    rows = scattered(TRUTHS["line"], 1000)
    eta = 2 * rows["x"].to_numpy()
    rows = rows.with_columns(yes=eta + rng.logistic(size=1000) > 1, count=rng.poisson(np.exp(eta)))
    with pytest.warns(lb.DataWarning, match="plainly go against .* flat for x throughout"):
        model = lb.fit(f"{response} ~ {FALLING}", rows, kind, errors="classical")
    constant = lb.fit(f"{response} ~ 1", rows, kind, errors="classical")
    same_tables(model.predict(ALONG), constant.predict(ALONG), 0.01)
    assert "plainly go against" in str(model.summary())
    assert list(model.stats["edf"].values()) == [0]
    for effect in model.effects("x", DATA), model.effects("x", DATA, at=[0, 1]):
        assert effect.select("estimate", "lower", "upper", "p_positive").row(0) == (0, 0, 0, 0.5)


def test_a_count_is_flat_at_the_mean_of_the_rows_that_fall():
    rng = np.random.default_rng(0)
    x = rng.random(4000)
    rows = pl.DataFrame({"x": x, "y": rng.poisson(np.exp(10 * (x - 0.45) ** 2))})
    with pytest.warns(lb.DataWarning, match=r"flat for x from about 0 to 0\.[67]"):
        model = lb.fit(f"y ~ {RISING}", rows, "bayes-poisson")
    isotonic = IsotonicRegression().fit(x, rows["y"]).predict(grid := [0.1, 0.3, 0.6])
    close(model.predict({"x": [*grid, 0.9]})["mean"], [*isotonic, np.exp(10 * 0.45**2)], 0.03)


@pytest.mark.parametrize("name", ["ordinal", "hazard", "zeros", "by", "trend"])
def test_other_models_are_flat_against_the_rows(name):
    formula, kind, options = MODELS[name]
    with pytest.warns(lb.DataWarning, match="plainly go against"):
        model = lb.fit(formula, DATA.with_columns(x=1 - pl.col("x")), kind, **options)
    parts = model.explain(ALONG[9:13])
    (term,) = (column for column in parts.columns if "shape" in column)
    assert np.ptp(parts[term].to_numpy()) < 0.02


@pytest.mark.parametrize("truth", [TRUTHS["hinge"], lambda x: 8 * (x - 0.4) ** 2])
def test_an_update_is_a_refit(truth):
    rows = scattered(truth)
    first = pl.concat([rows.sort("x")[[0, -1]], rows.sort("x")[1:-1:2]])
    model = lb.fit(f"y ~ {RISING}", first).update(rows.join(first, on="x", how="anti"))
    same_tables(model.predict(rows), lb.fit(f"y ~ {RISING}", rows).predict(rows), 1e-4)


def test_columns_with_holes_or_two_values(few_imputations):
    along = pl.DataFrame({"holed": np.linspace(-1, 2, 40)})
    filled = lb.fit('yes ~ isna(holed) + s(fill(holed), shape="increasing")', DATA)
    imputed = lb.fit('yes ~ s(holed, shape="increasing")', DATA, impute=True)
    for model in filled, imputed:
        assert_rises(model.predict(along)["p_True"])
        assert model.predict(DATA)["p_True"].null_count() == 0
    flags = DATA.with_columns(x=(pl.col("x") > 0.4).cast(float))
    close(lb.fit(f"y ~ {FALLING}", flags).effects("x", flags, at=[0, 1])["estimate"], [0])
    assert lb.fit(f"y ~ {RISING}", flags).effects("x", flags, at=[0, 1])["lower"][0] > 0.5


def test_checks_scores_and_the_command_line(tmp_path):
    DATA.write_csv(rows := tmp_path / "rows.csv")
    run("fit", rows, f"y ~ {RISING} + (1 | g)", "-o", saved := tmp_path / "model.json")
    model = lb.load(saved)
    assert "shape='increasing'" in str(model.summary())
    model.diagnose(DATA)
    for axes in lb.plot.curve(model, DATA, "x"), lb.plot.smooth(model, "x"):
        assert_rises(max((line.get_ydata() for line in axes.lines), key=len))
    model.report(DATA, page := tmp_path / "page.html")
    assert "increasing" in page.read_text("utf-8")
    assert model.validate(DATA, folds=3)["rmse"] < 0.65
    assert len(lb.compare([model.formula, "y ~ x"], DATA)) == 2


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ('y ~ s(x, shape="convex")', {}, "increasing"),
        ('y ~ s(x, shape="increasing", period=1)', {}, "Drop period or shape"),
        (f"y ~ {RISING}:z", {}, "turns with the sign of z"),
        (f"y ~ {RISING} + x:z", {}, "x is also in x:z"),
        (f"y ~ {RISING} + log(x)", {}, r"x is also in log\(x\)"),
        (f"y ~ {RISING} + te(x, z)", {}, r"x is also in te\(x, z\)"),
        (f"y ~ {RISING} + {FALLING}", {}, "x is also in s"),
        (f"y ~ {RISING} + offset(x)", {}, "x is also in offset"),
        (f"y ~ {RISING} + (x | g)", {}, r"x is also in \(1 \+ x \| g\)"),
        ('y ~ s(day, shape="increasing") + ar1(day)', {}, "day is also in ar1"),
        (f"sparse ~ {RISING}", {"model": "bayes-poisson", "zeros": "~ x"}, "formula of zeros"),
        ("y ~ z", {"noise": f"~ {RISING}"}, "can't have a shape in noise"),
        (f"y ~ {RISING}", {"model": "reml"}, "Use bayes-linear"),
        (f"yes ~ {RISING}", {"model": "logistic"}, "Use bayes-logistic"),
        (f"count ~ {RISING}", {"model": "poisson"}, "Use bayes-poisson"),
        (f"Surv(time, event) ~ {RISING}", {"model": "cox"}, "Use bayes-hazard"),
        (f"g ~ {RISING}", {}, "classes that have no order"),
        (f"y ~ {RISING}", {"loo": True}, "Use validate"),
    ],
)
def test_what_would_break_a_shape_is_refused(formula, options, message):
    with pytest.raises(lb.InputError, match=message):
        lb.fit(formula, DATA, **options)


def test_terms_that_leave_the_shape_alone_are_taken():
    expected = lb.fit(f"y ~ z + {RISING}", DATA).predict(ALONG)
    same_tables(lb.fit(f"y ~ . + {RISING}", DATA["y", "z", "x"]).predict(ALONG), expected, 1e-6)
    assert_rises(lb.fit(f"y ~ {RISING}", DATA, noise="~ x").predict(ALONG)["mean"])
