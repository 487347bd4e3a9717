"""Simulated responses, quantile residuals and the export to ArviZ, in every family."""

import warnings
from functools import cache

import numpy as np
import polars as pl
import pytest
from scipy import stats
from scipy.signal import lfilter

import linbayes as lb
from linbayes.model.data.subsample import all_rows
from linbayes.model.diagnostics.residuals import spans_of
from linbayes.model.fitted import state_of
from linbayes.model.predicting.request import Request
from linbayes.model.scoring.evaluation import labelled_rows
from tests.support import SEVERAL, close, wide_table

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")

DATA = wide_table(200).with_columns(n=pl.col("m") + pl.col("o") + 1)
CASES = {
    "linear": ("y", " + (1 | h)", "auto", {}),
    "ols": ("y", "", "ols", {}),
    "logistic": ("c", "", "auto", {}),
    "classes": ("k", "", "auto", {}),
    "trials": ("cbind(m, n - m)", "", "auto", {}),
    "negbin": ("o", "", "bayes-negbin", {}),
    "gamma": ("v", "", "bayes-gamma", {}),
    "cox": ("Surv(u, e)", "", "cox", {}),
    "hazard": ("Surv(u, e)", "", "auto", {}),
    "weibull": ("Surv(u, e)", "", "bayes-weibull", {}),
    "bounds": ("between(lo, hi)", "", "auto", {}),
} | {name: SEVERAL[name] for name in ("bayes-ordinal", "inflated", "tweedie", "ends", "spread")}


@cache
def fitted(case):
    response, more, model, options = CASES[case]
    return lb.fit(f"{response} ~ a + b + g{more}", DATA, model, **options)


@pytest.mark.parametrize("case", CASES)
def test_simulated_responses_follow_the_predictions(case):
    model, row = fitted(case), DATA[3]
    drawn = model.sample(6000, 1, data=row, responses=True)
    if case not in ("ols", "classes", "cox", "tweedie", "ends", "bayes-ordinal"):
        close(drawn[:, 2], model.sample(6000, 1, data=row)[:, 2])
    if case == "trials":
        close(drawn["response"].mean() / row["n"][0], model.predict(row)[0, -1], rtol=0.03)
    elif model.classes:
        shares = [(drawn["response"] == label).mean() for label in model.classes]
        close(shares, model.predict(row).row(0)[1:], rtol=0, atol=0.025)
    else:
        cuts = np.unique(
            drawn["response"].drop_nulls().to_numpy().clip(max=0.999 if case == "ends" else None)
        )
        cuts = np.unique(cuts[[0, len(cuts) // 5, len(cuts) // 2]])
        chances = np.cumsum(model.predict(row, cuts=cuts).row(0)[-len(cuts) - 1 : -1])
        shares = [(drawn["response"].fill_null(np.inf) <= cut).mean() for cut in cuts]
        close(shares, chances, rtol=0, atol=0.03)


@pytest.mark.parametrize("case", CASES)
def test_quantile_residuals_are_uniform_and_both_plots_draw(case):
    model = fitted(case)
    state = state_of(model)
    if case not in ("tweedie", "ends", "trials"):  # which are not how those columns were made
        rows = labelled_rows(Request(state), state.table(wide_table(1500, 1)))
        points = spans_of(state, all_rows(rows.parts, 1500, "")).drawn(np.random.default_rng(0))
        assert stats.kstest(points, "uniform").statistic < 0.09
    drawn = lb.plot.quantile_residuals(model, DATA).collections[-1].get_offsets()
    assert len(drawn) == 200 and np.corrcoef(drawn.T)[0, 1] > 0.95
    assert sum(bar.get_height() for bar in lb.plot.simulations(model, DATA, n=20).patches) == 200


def test_the_residuals_of_a_measurement_are_its_predictions_quantiles():
    model = lb.fit("y ~ a", DATA, "ols")
    found = model.predict(DATA)
    scale = (found["upper"] - found["mean"]) / stats.t.ppf(0.975, 198)
    expected = stats.norm.ppf(stats.t.cdf((DATA["y"] - found["mean"]) / scale, 198))
    drawn = lb.plot.quantile_residuals(model, DATA, "b").collections[0].get_offsets()
    close(drawn, np.c_[DATA["b"], expected], rtol=1e-6)


def test_a_wrong_model_shows_in_its_simulations():
    ax = lb.plot.simulations(lb.fit("mz ~ a + b", DATA, "poisson"), DATA)
    assert ax.patches[0].get_height() == (DATA["mz"] == 0).sum()
    assert ax.patches[0].get_height() > ax.collections[0].get_segments()[0][1, 1]


@pytest.fixture(scope="module")
def arviz():
    with warnings.catch_warnings(action="ignore"):
        return pytest.importorskip("arviz")


@pytest.mark.parametrize("case", ["linear", "logistic", "trials", "hazard", "weibull", "inflated"])
def test_arviz_agrees_on_the_summary_and_leave_one_out(case, arviz, monkeypatch):
    if case not in ("hazard", "inflated"):  # whose fits are costly
        monkeypatch.setattr("linbayes.model.scoring.held_out._BATCHES", 200)  # a refit a row
    model = fitted(case)
    found, ours = model.to_arviz(DATA), model.coefficients()
    summary = arviz.summary(found, round_to="none").loc[ours["term"].to_list()]
    errors = ours["std_error"].to_numpy()
    close(summary["mean"] / errors, ours["estimate"] / errors, rtol=0, atol=0.08)
    close(summary["sd"], errors, rtol=0.06)
    loo, scores = arviz.loo(found), model.validate(DATA)
    elpd = loo.elpd_loo if hasattr(loo, "elpd_loo") else loo.elpd
    if case == "trials":  # where our score is for each trial, in its order
        ways = stats.binom.logpmf(DATA["m"], DATA["n"], 0.5) + DATA["n"].to_numpy() * np.log(2)
        close(elpd, ways.sum() - scores["log_loss"] * DATA["n"].sum(), rtol=0.03)
    else:
        close(elpd / 200, scores.get("log_score") or -scores["log_loss"], rtol=0, atol=0.01)


def test_each_exported_draw_is_one_world(arviz):
    found = lb.fit("y ~ a", DATA).to_arviz(DATA, draws=50)
    draws = {name: found.posterior[name].values[..., None] for name in ("Intercept", "a", "sigma")}
    means = draws["Intercept"] + draws["a"] * DATA["a"].to_numpy()
    close(found.log_likelihood["y"], stats.norm.logpdf(DATA["y"], means, draws["sigma"]))
    close(((found.posterior_predictive["y"].values - means) / draws["sigma"]).std(), 1, rtol=0.02)
    assert fitted("classes").to_arviz(DATA, draws=5).posterior["a"].shape == (4, 5, 2)
    with pytest.raises(lb.InputError, match="needs a Bayesian"):
        fitted("ols").to_arviz(DATA)


def test_a_series_does_not_shrink_the_residuals_of_its_own_rows():
    rng = np.random.default_rng(0)
    data = {
        "t": np.arange(400),
        "y": lfilter([1], [1, -0.8], rng.normal(size=400)) + rng.normal(size=400),
    }
    ax = lb.plot.quantile_residuals(lb.fit("y ~ ar1(t)", data), data)
    close(ax.collections[-1].get_offsets()[:, 1].std(), 1, rtol=0.07)


def test_whole_times_that_outlast_the_study_have_a_bin_of_their_own():
    rng = np.random.default_rng(0)
    x = rng.normal(size=200)
    time = np.ceil(rng.exponential(3 * np.exp(x / 2)))
    data = {"x": x, "time": np.minimum(time, 4), "event": time <= 4}
    ax = lb.plot.simulations(lb.fit("Surv(time, event) ~ x", data, "bayes-hazard"), data, n=20)
    assert sum(bar.get_height() for bar in ax.patches) == 200
    assert ax.patches[-1].get_height() == (time > 4).sum()
