import math
import tracemalloc

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from scipy import sparse
from sklearn import linear_model

import linbayes as lb
from linbayes.core.methods import logistic_problem
from tests.support import classification, close, r_cases, shared, table


def unpenalised(**options):
    return lb.LogisticRegression(C=math.inf, **options)


@pytest.mark.parametrize("solver", ["auto", "newton", "gd"])
@pytest.mark.parametrize("case", r_cases("glm", "multinom"))
def test_r_glm_and_multinom(case, solver):
    path, expected = shared("real") / case["file"], case["result"]
    model = lb.fit(case["formula"], path, "logistic", solver=solver)
    close(model.stats["log_likelihood"], expected["loglik"], 1e-11)
    proba = model.predict(path).select(pl.selectors.starts_with("p_")).to_numpy()
    close(proba[expected["proba_rows"]], expected["proba"], 0, 1e-6 if solver == "gd" else 2e-8)
    assert [list(row.values()) for row in model.evaluate(path)["confusion"].values()] == expected[
        "confusion"
    ]
    if "coef" in expected:
        close(
            model.coefficients()["estimate"],
            list(expected["coef"].values()),
            1e-5 if solver == "gd" else 1e-10,
        )
        close(model.coefficients()["std_error"], list(expected["stderr"].values()), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("solver", ["auto", "gd"])
@pytest.mark.parametrize("case", r_cases("glm", "multinom", status="separated"))
def test_separated_reference_cases(case, solver):
    with pytest.raises(lb.SeparationError, match="prior") as caught:
        lb.fit(case["formula"], shared("real") / case["file"], "logistic", solver=solver)
    assert any(name in str(caught.value) for name in case["predictors"])
    assert case["file"] != "iris.csv" or '("setosa")' in str(caught.value)
    assert lb.fit(case["formula"], shared("real") / case["file"]).stats["converged"]


@pytest.mark.parametrize("classes", [2, 3])
def test_inference_matches_statsmodels(classes):
    x, y = classification(300, 3, classes)
    ours, theirs = (
        unpenalised().fit(x + 50, y),
        sm.MNLogit(y, sm.add_constant(x + 50)).fit(disp=0, tol=1e-12),
    )
    found, stats = ours.coefficients(), ours.stats_
    close(found["std_error"], theirs.bse.T.ravel(), 1e-7)
    close(found["p_value"], theirs.pvalues.T.ravel(), 1e-6)
    close(found["odds_ratio_lower"], np.exp(theirs.conf_int()[..., 0]).ravel(), 1e-5)
    close(
        [stats[name] for name in ("aic", "bic", "lr_statistic", "lr_p_value")],
        [theirs.aic, theirs.bic, theirs.llr, theirs.llr_pvalue],
        1e-5,
    )


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("l1_ratio", [0.0, 0.5, 1.0])
@pytest.mark.parametrize("intercept", [True, False])
def test_penalties_match_scikit_learn(classes, l1_ratio, intercept):
    x, y = classification(200, 6, classes)
    options = {"C": 0.1, "l1_ratio": l1_ratio, "fit_intercept": intercept}
    theirs = linear_model.LogisticRegression(solver="saga", tol=1e-12, max_iter=10**5, **options)
    if theirs.get_params().get("penalty") == "l2":  # before 1.8, this overrides l1_ratio
        theirs.set_params(penalty="elasticnet")
    theirs.fit(x, y)
    ours = lb.LogisticRegression(**options).fit(x, y)
    close(ours.coef_, theirs.coef_, 1e-6)
    close(ours.intercept_, theirs.intercept_, 0, 1e-7)


@pytest.mark.parametrize(
    "trouble", ["none", "sorted", "rare class", "rare level", "offset", "collinear"]
)
def test_the_sampled_start_reaches_newtons_answer(trouble):
    x, y = classification(60_000, 6)
    if trouble == "rare class":
        y = y * (np.arange(len(y)) % 400 == 0)
    elif trouble == "rare level":
        x[:, 0], y[:6] = np.arange(len(y)) < 6, [0, 1, 0, 1, 1, 0]
    elif trouble == "offset":
        x = x * 10.0 ** np.arange(-3, 3) + 1e5
    elif trouble == "collinear":
        x[:, 0] = x[:, 1] + 1e-6 * x[:, 0]
    order = np.argsort(y) if trouble == "sorted" else slice(None)
    fast, plain = (
        unpenalised(solver=s).fit(x[order], y[order]).coefficients() for s in ("auto", "newton")
    )
    close((fast["estimate"] - plain["estimate"]) / plain["std_error"], 0, 0, 1e-7)
    close(fast["std_error"], plain["std_error"], 1e-6)


@pytest.mark.parametrize("n", [200, 60_000])
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_separation_names_every_culprit_and_no_other(n, form):
    x, y = classification(n, 5)
    x[:, 1] = 1e-6 * (np.arange(n) < 3) * y
    x[:, 3] = 1e9 + (np.arange(n) > n - 9) * (1 - y)
    y[0], x[0, 1] = 1, 1e-6
    with pytest.raises(lb.SeparationError, match="for some rows, by x1 and x3,"):
        unpenalised().fit(form(x), y)
    with pytest.raises(lb.SeparationError, match="separated by x2,"):
        unpenalised().fit(form(x[:, [0, 4, 2]]), x[:, 2] > 0.3)


@pytest.mark.parametrize("overlap", [1e-2, 1e-5, 1e-8])
def test_well_predicted_classes_are_not_called_separated(overlap):
    x = np.concatenate([np.linspace(-50, -1, 200), [overlap, -overlap], np.linspace(1, 50, 200)])
    model = unpenalised().fit(x[:, None], np.arange(402) > 200)
    assert model.converged_
    assert model.coef_[0, 0] > 3


def test_ordinary_data_never_runs_the_linear_programme(monkeypatch):
    monkeypatch.setattr(logistic_problem, "reject_separation", None)
    for n, classes in [(100, 2), (500, 4), (60_000, 2)]:
        x, y = classification(n, 5, classes)
        assert unpenalised().fit(x, y).converged_
        x[:, 0] = x[:, 1] + 1e-3 * x[:, 0]
        assert unpenalised().fit(x, y).converged_


@pytest.mark.parametrize("solver", ["newton", "gd"])
def test_a_fit_that_stops_early_says_so(solver):
    with pytest.warns(lb.ConvergenceWarning, match="did not converge in 1 iter"):
        model = unpenalised(solver=solver, max_iter=1).fit(*classification(300, 4))
    assert not model.converged_
    assert "Did not converge" in model.summary()
    assert (np.diff(model.history_["objective"]) < 0).all()


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("l1_ratio", [0.0, 1.0])
def test_wide_data_needs_no_hessian_and_is_optimal(form, l1_ratio):
    x, y = classification(80, 12_000)
    x[np.abs(x) < 2] = 0
    model = lb.LogisticRegression(l1_ratio=l1_ratio).fit(form(x), y)
    pull, slopes = (y - model.predict_proba(form(x))[:, 1]) @ x, model.coef_[0]
    expected = np.where(slopes == 0, np.clip(pull, -1, 1), np.sign(slopes)) if l1_ratio else slopes
    close(pull, expected, 0, 1e-7)
    with pytest.raises(lb.InputError, match="point estimates"):
        model.predict_proba_interval(x)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_dependent_columns_are_named_and_have_no_errors(form):
    x, y = classification(200, 2, 3)
    with pytest.warns(lb.RankWarning, match="x0 and x2"):
        model = unpenalised().fit(form(x[:, [0, 1, 0]]), y)
    expected = unpenalised().fit(x, y).coefficients()["std_error"].to_numpy().reshape(2, 3)
    close(
        model.coefficients()["std_error"],
        (expected[:, [0, 1, 2, 1]] * [1, np.nan, 1, np.nan]).ravel(),
        1e-7,
    )


def test_many_classes_have_the_covariance_of_few(monkeypatch):
    x, y = classification(1500, 2, 24)
    weight = np.random.default_rng(0).integers(1, 3, len(y))
    found = lb.LogisticRegression().fit(x, y, weight)
    monkeypatch.setattr("linbayes.core.families.softmax._MANY_CLASSES", 100)
    expected = lb.LogisticRegression().fit(x, y, weight)
    close(found.coef_, expected.coef_, 1e-8, 1e-10)
    close(found.covariance_, expected.covariance_, 1e-7, 1e-10)


@pytest.mark.parametrize("sharpness", [1, 6])
def test_the_rough_start_for_many_classes_ends_where_newton_does(sharpness):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, 3))
    y = (sharpness * x @ rng.normal(size=(3, 30)) + rng.gumbel(size=(2000, 30))).argmax(axis=1)
    found, expected = (lb.LogisticRegression(solver=name).fit(x, y) for name in ("auto", "newton"))
    assert len(found.classes_) > 20
    assert found.converged_
    close(found.coef_, expected.coef_, 1e-7, 1e-8)
    close(found.covariance_, expected.covariance_, 1e-6, 1e-8)


@pytest.mark.slow
def test_separation_is_found_among_many_classes():
    x, y = classification(500, 2, 24)
    with pytest.raises(lb.InputError, match="separat"):
        lb.LogisticRegression(C=np.inf).fit(np.column_stack([x, y == 3]), y)


def test_two_hundred_classes_take_little_memory():
    x, y = classification(2000, 2, 200)
    tracemalloc.start()
    found = lb.LogisticRegression().fit(x, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e8
    theirs = linear_model.LogisticRegression(solver="newton-cg", tol=1e-10).fit(x, y)
    close(found.predict_proba(x), theirs.predict_proba(x), 0, 1e-6)


@pytest.mark.parametrize("wild", [1e12, -1e12, 1e8, -1e14])
@pytest.mark.parametrize("options", [{}, {"C": 1e6}, {"C": 1e6, "l1_ratio": 1.0}])
def test_one_wild_value_is_no_separation(wild, options):
    x, y = table()["a", "b"].to_numpy().copy(), (table()["c"] == "yes").to_numpy()
    x[0, 0] = wild
    # On its class's side the row says nothing. On the other, it holds the slope at nil.
    agrees = (wild > 0) == y[0]
    peer = sm.Logit(y[1:], sm.add_constant(x[1:, 1 - agrees :])).fit(disp=0)
    found = lb.fit("y ~ a + b", {"a": x[:, 0], "b": x[:, 1], "y": y}, "logistic", **options)
    close(
        found.coefficients()["estimate"],
        peer.params if agrees else np.insert(peer.params, 1, 0),
        0,
        1e-5,
    )


def test_separation_is_still_found_beside_a_wild_value():
    data = table().with_columns(a=pl.when(pl.int_range(150) == 0).then(1e12).otherwise("a"))
    with pytest.raises(lb.SeparationError, match="by a,"):
        lb.fit("I(a > 0) ~ a + b", data, "logistic")


def test_quasi_separation_is_named_and_a_prior_mends_it():
    with pytest.raises(lb.SeparationError, match="by flag,"):
        lb.fit("y ~ z + flag", shared("faults/quasi_separation.csv"), "logistic")
    assert (
        1
        < lb.fit("y ~ z + flag", shared("faults/quasi_separation.csv"))
        .coefficients()["estimate"]
        .to_numpy()[2]
        < 15
    )


def test_the_event_of_a_boolean_response_is_true():
    model = lb.fit("y ~ x", shared("faults/boolean_response.csv"), "logistic")
    close(model.coefficients()["estimate"].to_numpy()[1], 2.257144, 1e-6)
    assert model.stats["event"] is True


@pytest.mark.parametrize(
    "model", [lb.LogisticRegression(C=np.inf), lb.GaussianClassifier(covariance="shared")]
)
def test_a_far_log_probability_keeps_its_digits(model):
    data = pl.read_csv(shared("faults/tails.csv"))
    model.fit(data[["x1"]].to_numpy(), data["y"])
    at_zero, at_one = model.decision_function([[0], [1]])
    close(model.predict_log_proba([[30]])[0, 0], -(at_zero + 30 * (at_one - at_zero)))
    assert -80 < model.predict_log_proba([[30]])[0, 0] < -40
