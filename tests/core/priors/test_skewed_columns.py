"""A column whose sd is set by a few far rows, while its effect lies among the rest."""

import numpy as np
import polars as pl
import pytest
from scipy.special import expit

import linbayes as lb
from linbayes.model.fitted import state_of
from tests.support import close, no_warnings

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")


def skewed_rows(n=1500):
    rng = np.random.default_rng(0)
    x, group = rng.lognormal(0, 2.5, n), rng.integers(12, size=n)
    liking = 1 - x + rng.logistic(size=n)
    return pl.DataFrame(
        {
            "x": x,
            "group": group,
            "event": liking > 0,
            "grade": np.digitize(liking, [-1, 1]),
            "count": rng.poisson(np.exp(0.5 - x)),
            "visits": rng.poisson(3, n) * (liking > 0),
            "inflated": rng.poisson(np.exp(2 - x)) * (rng.random(n) < 0.7),
            "low": np.where(liking > 0, liking, -np.inf),
            "high": np.maximum(liking, 0),
            "time": np.minimum(lifetime := rng.exponential(np.exp(np.minimum(x, 50))), 3),
            "died": lifetime < 3,
            "arm": rng.choice(["a", "b"], n),
            "store": [f"s{at // 5}" for at in range(n)],
            **{name: rng.normal(size=n) for name in "uvw"},
        }
    )


@pytest.mark.parametrize(
    ("formula", "model"),
    [
        ("event ~ x", "logistic"),
        ("event ~ x + (1 | group)", "logistic"),
        ("grade ~ x", "ordinal"),
        ("count ~ x", "poisson"),
        ("count ~ x", "negbin"),
    ],
)
def test_the_default_prior_yields(formula, model, tmp_path):
    rows = skewed_rows()
    fit = lb.fit(formula, rows, f"bayes-{model}")
    ours, classical = (
        each.coefficients().filter(term="x")["estimate", "std_error"].row(0)
        for each in (fit, lb.fit(formula, rows, model))
    )
    assert abs(ours[0] - classical[0]) < 0.5 * classical[1]
    fit.save(tmp_path / "m.json")
    assert "steeper slopes" in " ".join(lb.load(tmp_path / "m.json").summary().split())


@pytest.mark.parametrize("model", ["bayes-poisson", "poisson", "bayes-negbin"])
def test_a_far_row_whose_interval_is_at_zero_has_a_mean_there(model):
    rows = skewed_rows()
    far = pl.DataFrame({"x": [1e3, 1e5]})
    fit = lb.fit("count ~ x", rows, model)
    assert fit.predict(far)["mean", "std"].to_numpy().max() < 1e-6
    close(fit.predict(rows)["mean"].sum(), rows["count"].sum(), 0.01)


def slope(model, part=None):
    return model.coefficients(part=part).filter(term="x")["estimate", "std_error"].row(0)


@pytest.mark.parametrize(
    ("formula", "ours", "classical", "options", "part"),
    [
        ("visits ~ u", "bayes-poisson", "poisson", {"hurdle": "~ x"}, "hurdle"),
        ("inflated ~ x", "bayes-poisson", "poisson", {"zeros": "~ 1"}, None),
        ("between(low, high) ~ x", "bayes-linear", "tobit", {}, None),
        ("Surv(time, died) ~ x", "bayes-hazard", "cox", {}, None),
        ("event ~ x * arm", "bayes-logistic", "logistic", {}, None),
    ],
)
def test_it_yields_in_every_formula_and_family(formula, ours, classical, options, part):
    rows = skewed_rows(600)
    estimate, error = slope(lb.fit(formula, rows, classical, **options), part)
    assert abs(slope(lb.fit(formula, rows, ours, **options), part)[0] - estimate) < 0.5 * error


@pytest.mark.parametrize(("response", "model"), [("event", "auto"), ("count", "bayes-poisson")])
def test_it_yields_beside_a_large_category(response, model):
    fit = lb.fit(f"{response} ~ x + store", skewed_rows(2600), model)
    assert state_of(fit).layout.large
    assert -1.6 < slope(fit)[0] < -0.85  # 520 levels of five rows inflate the true -1


def modest_interaction(n, seed):
    """Return rows in which a skewed column interacts, and its far rows are all of one class."""
    rng = np.random.default_rng(seed)
    x, u = rng.lognormal(0, 0.8, n), rng.normal(size=n)
    x[: n // 50] = rng.normal(70, 5, n // 50)
    liking = u - (0.7 + 0.1 * u) * x + rng.logistic(size=n)
    return pl.DataFrame({"x": x, "u": u, "event": liking > 0, "grade": np.digitize(liking, [0, 1])})


@pytest.mark.parametrize(("response", "model"), [("event", "logistic"), ("grade", "ordinal")])
def test_plenty_of_rows_need_no_gain_in_evidence(response, model):
    rows, formula = modest_interaction(1500, 0), f"{response} ~ x * u"
    ours, classical, weak = (
        lb.fit(formula, rows, name, **options)
        for name, options in [
            (f"bayes-{model}", {}),
            (model, {}),
            (f"bayes-{model}", {"prior": "weak"}),
        ]
    )
    estimates, errors = classical.coefficients()["estimate", "std_error"].to_numpy().T
    assert np.abs((ours.coefficients()["estimate"] - estimates) / errors).max() < 0.3
    assert np.abs((weak.coefficients()["estimate"] - estimates) / errors).max() > 0.5
    assert ours.stats["log_evidence"] < weak.stats["log_evidence"]


def test_plenty_of_rows_leave_a_small_separated_level_to_the_weak_prior():
    rng = np.random.default_rng(0)
    level = np.repeat(list("abc"), [500, 500, 8])
    rows = {"level": level, "event": (rng.random(len(level)) < 0.5) & (level != "c")}
    assert "prior_widening" not in lb.fit("event ~ level", rows).stats


def body_sizes():
    """Return few rows, of which two dwarf the rest, and classes that part among the smallest."""
    rng = np.random.default_rng(3)
    x = np.append(rng.lognormal(1, 2.5, 58), [2500, 6500])
    others = {name: rng.normal(size=60) for name in "uv"}
    return pl.DataFrame({"x": x, "y": 1.5 * (x - 3) + rng.logistic(size=60) > 0, **others})


@pytest.mark.parametrize("formula", ["y ~ x", "y ~ x + u + v"])
def test_it_yields_to_few_rows_and_beside_other_columns(formula):
    rows = body_sizes()
    with no_warnings():
        fit = lb.fit(formula, rows)
    estimate, error = slope(lb.fit(formula, rows, "logistic"))
    assert abs(slope(fit)[0] - estimate) < error
    assert (
        np.abs(
            fit.predict(rows)["p_True"].to_numpy() - expit(1.5 * (rows["x"].to_numpy() - 3))
        ).mean()
        < 0.07
    )
    assert slope(lb.fit(formula, rows, prior="weak"))[0] < 0.05 * estimate


def with_one_far_value(far):
    rows = skewed_rows(600).filter(pl.col("x") < 5)
    return pl.concat([rows, skewed_rows(600).sort("x").tail(1).with_columns(x=far)]), rows


@pytest.mark.parametrize(
    ("formula", "model"),
    [("event ~ x + u", "auto"), ("grade ~ x", "bayes-ordinal"), ("count ~ x", "bayes-poisson")],
)
def test_one_far_row_that_agrees_with_the_rest_changes_nothing(formula, model):
    whole, near = (slope(lb.fit(formula, rows, model)) for rows in with_one_far_value(1e6))
    assert abs(whole[0] - near[0]) < 0.2 * near[1]
    close(whole[1], near[1], 0.05)


def test_a_row_too_far_for_the_widest_prior_is_refused():
    with pytest.raises(lb.InputError, match="A few values of x lie so far"):
        lb.fit("event ~ x + u", with_one_far_value(2e9)[0])


def test_a_far_row_that_overflows_a_baseline_hazard_is_refused():
    with pytest.raises(lb.InputError, match="A few values of x lie so far"):
        lb.fit("Surv(time, died) ~ x", with_one_far_value(1e6)[0].tail(100))


@pytest.mark.parametrize(
    ("formula", "baseline"),
    [("event ~ x * arm", {"arm": "b"}), ("C(grade) ~ x + u", {"grade": "2"})],
)
def test_a_widened_prior_has_no_units_origin_baseline_or_row_order(formula, baseline):
    rows = skewed_rows(400)
    moved = rows.with_columns(x=2000 - 7 * pl.col("x"))
    fit, other = (
        lb.fit(formula, rows),
        lb.fit(formula, moved.reverse(), baseline=baseline),
    )
    assert fit.stats["prior_widening"] == other.stats["prior_widening"]
    expected = fit.predict(rows).drop("predicted")
    close(other.predict(moved)[expected.columns].to_numpy(), expected.to_numpy(), 0, 2e-3)


@pytest.mark.parametrize(
    ("formula", "model"), [("event ~ x", "auto"), ("count ~ x", "bayes-poisson")]
)
def test_the_check_samples_under_the_widened_prior(formula, model):
    rows = skewed_rows(400)
    fit = lb.fit(formula, rows, model)
    close(fit.check(rows, draws=2000).log_evidence, fit.stats["log_evidence"], 0, 0.2)


def few_rows_and_many_columns():
    rng, rows = np.random.default_rng(4), body_sizes()["x", "y"]
    x = rows["x"].to_numpy()
    return rows.with_columns(
        grade=np.digitize(1.5 * (x - 3) + rng.logistic(size=60), [-2, 2]),
        count=rng.poisson(np.exp(2 - 1.5 * x)),
        arm=rng.choice(["a", "b", "c"], 60),
        **{f"z{at}": rng.normal(size=60) for at in range(18)},
    )


@pytest.mark.parametrize(
    ("response", "model", "truth"),
    [
        ("y", "bayes-logistic", 1.5),
        ("grade", "bayes-ordinal", 1.5),
        ("count", "bayes-poisson", -1.5),
    ],
)
def test_a_scale_that_the_default_shares_does_not_hide_a_skewed_column(response, model, truth):
    rows = few_rows_and_many_columns()
    fit = lb.fit(f"{response} ~ x + arm + " + " + ".join(rows.columns[5:]), rows, model)
    estimate, error = slope(fit)
    assert fit.stats["slope_sd"] < 1
    assert abs(estimate - truth) < 2.5 * error < 1.5 * abs(estimate)


def test_a_skewed_column_keeps_its_slope_in_any_units_and_through_saving(tmp_path):
    rows = few_rows_and_many_columns().drop("grade", "count")
    lb.fit("y ~ .", rows.with_columns(x=2000 - 7 * pl.col("x"))).save(tmp_path / "m.json")
    close(-7 * slope(lb.load(tmp_path / "m.json"))[0], slope(lb.fit("y ~ .", rows))[0], 0.01)


def test_several_classes_keep_a_skewed_column_apart():
    rows = few_rows_and_many_columns().drop("y", "count")
    fit = lb.fit("C(grade) ~ .", rows)
    assert "slope_sd" in fit.stats
    assert (fit.predict(rows)["predicted"].cast(str) == rows["grade"].cast(str)).mean() > 0.8
    assert fit.coefficients().filter(term="x")["estimate"].max() > 1
