"""A far row that agrees with the rest changes no classical fit, and isn't taken for separation."""

import numpy as np
import polars as pl
import pytest
from scipy.optimize import minimize_scalar
from scipy.special import logsumexp

import linbayes as lb
from tests.support import close, no_warnings


def rows_with(*far, n=200):
    """Return rows in which x has a slope of -1, and whose first values of x are these."""
    rng = np.random.default_rng(1)
    x, u, group = rng.normal(1.5, 1, n), rng.normal(size=n), np.arange(n) % 8
    x[: len(far)] = far
    eta = np.clip(1.5 - x + 0.5 * u, -30, 30)
    liking = eta + rng.logistic(size=n)
    life = rng.exponential(np.exp(-eta))
    return pl.DataFrame(
        {
            "x": x,
            "u": u,
            "group": group,
            "event": liking + rng.normal(size=8)[group] > 0,
            "grade": np.digitize(liking, [-1, 1]),
            "visits": (1 + rng.poisson(2, n)) * (liking > 0),
            "inflated": rng.poisson(np.exp(np.minimum(1 + eta, 5))) * (rng.random(n) < 0.7),
            "low": np.where(liking > 0, liking, -np.inf),
            "high": np.maximum(liking, 0),
            "entry": rng.uniform(0, 0.5, n) * np.minimum(life, 3),
            "time": np.minimum(life, 3),
            "died": life < 3,
        }
    )


def slopes(model, part=None):
    table = model.coefficients(part=part).filter(pl.col("term").is_in(["x", "u"]))
    return table["estimate", "std_error"].to_numpy()


def partial_maximum(rows, late):
    """Maximise the partial likelihood as it is defined, with each risk set summed in logs."""
    x, time, died = rows["x", "u"].to_numpy(), rows["time"].to_numpy(), rows["died"].to_numpy()
    at_risk = (time >= time[died, None]) & (late * rows["entry"].to_numpy() < time[died, None])

    def loss(beta):
        eta = x @ beta
        return logsumexp(np.where(at_risk, eta - eta[died, None], -np.inf), axis=1).sum()

    def given(of_x):
        return minimize_scalar(lambda of_u: loss([of_x, of_u]), tol=1e-5)

    of_x = minimize_scalar(lambda of_x: given(of_x).fun, (-1, -0.5), tol=1e-5).x
    return [of_x, given(of_x).x], -given(of_x).fun


def first_row(rows, **values):
    is_first = pl.int_range(pl.len()) == 0
    return rows.with_columns(
        pl.when(is_first).then(value).otherwise(name).alias(name) for name, value in values.items()
    )


COX_ROWS = {
    "never fails": rows_with(1e5),
    "several never fail": rows_with(1e3, 1e5, 1e6),
    "fails at once": rows_with(-1e5),
    "fails last": first_row(rows_with(1e5), time=4.0, died=True),
    "disagrees": first_row(rows_with(1e5), entry=0.0, time=0.5, died=True),
    "enters and fails": first_row(rows_with(-1e5), entry=0.499999, time=0.5),
}


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("case", COX_ROWS)
def test_cox_finds_the_maximum(case, late):
    rows = COX_ROWS[case]
    fit = lb.fit(f"Surv({'entry, ' if late else ''}time, died) ~ x + u", rows, "cox")
    best, log_likelihood = partial_maximum(rows, late)
    close(slopes(fit)[:, 0], best, 0, 1e-4)
    close(fit.stats["log_likelihood"], log_likelihood, 0, 1e-4)


@pytest.mark.parametrize("errors", ["classical", "robust"])
@pytest.mark.parametrize(
    ("case", "times"),
    [("never fails", "time"), ("fails at once", "time"), ("enters and fails", "entry, time")],
)
def test_cox_has_the_errors_and_medians_of_the_other_rows(case, times, errors):
    rows = COX_ROWS[case]
    whole, near = (
        lb.fit(f"Surv({times}, died) ~ x + u", each, "cox", errors=errors)
        for each in (rows, rows[1:])
    )
    close(slopes(whole), slopes(near), 5e-3)
    assert whole.predict(rows[1:20])[:, 0].equals(near.predict(rows[1:20])[:, 0])


@pytest.mark.parametrize("rows", [rows_with(1e9), first_row(rows_with(-2e5, -1e5), time=1e-20)])
def test_cox_refuses_what_floats_cannot_hold(rows):
    with pytest.raises(lb.InputError, match="a few values of x lie too far"):
        lb.fit("Surv(time, died) ~ x + u", rows, "cox")


@pytest.mark.parametrize(
    ("formula", "model", "options", "part"),
    [
        ("grade ~ x + u", "ordinal", {}, None),
        ("Surv(time, died) ~ x + u", "weibull", {}, None),
        ("between(low, high) ~ x + u", "tobit", {}, None),
        ("visits ~ u", "poisson", {"hurdle": "~ x"}, "hurdle"),
        ("inflated ~ x + u", "poisson", {"zeros": "~ 1"}, None),
        ("visits ~ u", "poisson", {"zeros": "~ x"}, "zeros"),
        ("event ~ x + u + (1 | group)", "logistic", {}, None),
    ],
)
@pytest.mark.parametrize("far", [1e5, 1e6])
def test_a_finite_maximum_is_found(formula, model, options, part, far):
    rows = rows_with(far)
    whole, near = (lb.fit(formula, each, model, **options) for each in (rows, rows[1:]))
    close(slopes(whole, part), slopes(near, part), 0.01)


def test_a_far_row_is_not_taken_for_a_lack_of_extra_zeros():
    with no_warnings():
        lb.fit("visits ~ u", rows_with(1e6), "poisson", zeros="~ x")


@pytest.mark.parametrize(
    ("formula", "model"),
    [
        ("ranked ~ x", "ordinal"),
        ("Surv(exp_rank, died) ~ x", "cox"),
        ("Surv(time, died) ~ u + spared", "cox"),
        ("Surv(time, died) ~ u + spared", "weibull"),
        ("Surv(time, died) ~ u + twin", "weibull"),
        ("Surv(time, died) ~ by_group + strata(group)", "cox"),
        ("parted ~ x + (1 | group)", "logistic"),
    ],
)
def test_separation_by_a_skewed_column_is_still_refused(formula, model):
    x = pl.col("x")
    rows = rows_with(1e5).with_columns(
        ranked=(x > 1).cast(int) + (x > 2).cast(int),
        parted=x > 1.5,
        exp_rank=x.rank(),
        spared=x.abs() * ~pl.col("died"),
        twin=pl.col("u") + x * (x > 100),
        by_group=pl.col("group").replace(7, 100_000),
    )
    with pytest.raises(lb.SeparationError):
        lb.fit(formula, rows, model)
