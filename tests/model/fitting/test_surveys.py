"""Sampling weights, strata and clusters, against R, the jackknife and informative samples."""

import dask.dataframe as dd
import numpy as np
import polars as pl
import pytest
from scipy import stats
from scipy.special import expit, ndtr

import linbayes as lb
from linbayes.formula import design
from tests.rates import assert_covers, holds
from tests.support import (
    CENSORED,
    MODELS,
    SEVERAL,
    cases,
    close,
    formula_for,
    run,
    same_models,
    same_tables,
    shared,
    wide_table,
)

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")
SAMPLED = {"weights": "sw", "weight_type": "sampling"}
DESIGN = SAMPLED | {"cluster": "psu", "survey_strata": "area"}
WITHOUT_INTERVALS = ["ridge", "lasso", "gaussian", "lda", "qda"]
ROUTES = {
    **{name: (formula_for(name, "a + g"), name, {}) for name in [*MODELS, *CENSORED]},
    **{name: (f"{y} ~ a + g{more}", *rest) for name, (y, more, *rest) in SEVERAL.items()},
    "classes": ("k ~ a", "bayes-logistic", {}),
    "noise": ("y ~ a", "bayes-linear", {"noise": "~ b"}),
    "reml-noise": ("y ~ a", "reml", {"noise": "~ b"}),
    "smooth": ("y ~ s(a)", "reml", {}),
    "slopes": ("y ~ a + (a | h)", "bayes-linear", {}),
}
GROUPED = [name for name, route in ROUTES.items() if "|" in str(route)]
CLUSTERED = [name for name in ROUTES if name not in (*GROUPED, *WITHOUT_INTERVALS)]


def surveyed(n, seed=0):
    weights = np.random.default_rng([seed, 7]).lognormal(3, 0.5, n)
    places = pl.int_range(n)
    return wide_table(n, seed).with_columns(sw=weights, psu=places % 40 // 4, area=places % 4)


DATA = surveyed(240)


def fitted(route, data=DATA, **more):
    formula, model, options = ROUTES[route]
    return lb.fit(formula, data, model, **options, **more)


def survey_cases(reference):
    return [case for case in reference if case["file"].startswith("schools")]


@pytest.mark.parametrize("case", cases("designs/classical.json", survey_cases))
def test_surveys_agree_with_svyglm(case):
    path, expected = shared(f"designs/{case['file']}"), case["result"]
    table = lb.fit(case["formula"], path, case["model"], **case["options"]).coefficients()
    errors = np.array([expected["stderr"][term] for term in table["term"]])
    close(table["std_error"], errors, 1e-4)
    close(
        table["estimate"] / errors, [expected["coef"][t] for t in table["term"]] / errors, 0, 1e-4
    )
    posterior = lb.fit(case["formula"], path, **case["options"]).coefficients()
    close(posterior["upper"] - posterior["lower"], table["upper"] - table["lower"], 0.05)


def test_weights_need_a_kind_unless_they_are_trials(tmp_path):
    for work in (lb.fit, lambda formula, *rest, **options: lb.compare([formula], *rest, **options)):
        with pytest.raises(
            lb.InputError, match=r'(?s)weight_type.*"count".*"precision".*"sampling"'
        ):
            work("y ~ a", DATA, weights="sw")
    with pytest.raises(lb.InputError, match="weight_type"):
        lb.fit("c ~ a", DATA, "logistic", weights="sw")
    shares = DATA.with_columns(n=pl.col("m") + 2)
    assert lb.fit("I(m / n) ~ a", shares, "logistic", weights="n").stats["n_rows"] == len(DATA)
    DATA.write_csv(path := tmp_path / "rows.csv")
    assert "--weight-type" in run("fit", path, "y ~ a", "--weights", "sw", status=2).output
    flags = [
        "--weights",
        "sw",
        "--weight-type",
        "sampling",
        "--cluster",
        "psu",
        "--survey-strata",
        "area",
    ]
    assert "in 40 clusters, within 4 strata" in " ".join(
        run("fit", path, "y ~ a", *flags).output.split()
    )


@pytest.mark.parametrize("route", ROUTES)
def test_the_size_of_sampling_weights_their_source_and_saving_change_nothing(
    route, monkeypatch, tmp_path
):
    options = DESIGN if route in CLUSTERED else SAMPLED
    expected = fitted(route, **options)
    monkeypatch.setattr(design.Design, "block_rows", 100)
    rescaled = DATA.with_columns(pl.col("sw") * 1e-6).reverse().to_pandas()
    fitted(route, dd.from_pandas(rescaled, 2), **options).save(tmp_path / "m.json")
    loaded = lb.load(tmp_path / "m.json")
    same_tables(pl.DataFrame(loaded.predict(DATA[:20])), expected.predict(DATA[:20]), 2e-3)
    assert "sampling weights" in loaded.summary()
    assert loaded.stats.get("log_evidence") is None and loaded.stats.get("aic") is None
    if route not in WITHOUT_INTERVALS:
        close(loaded.coefficients()["std_error"], expected.coefficients()["std_error"], 2e-3)
        with pytest.raises(lb.InputError, match="Refit"):
            loaded.update(surveyed(240, 1))


TWINS = {
    "ordinal": "bayes-ordinal",
    "cox": "bayes-hazard",
    "reml-noise": "noise",
    **{name: f"bayes-{name}" for name in ["weibull", "lognormal", "negbin", "logistic"]},
}


@pytest.mark.parametrize("route", [*TWINS, "tobit", "hurdle", "ends"])
def test_clustered_errors_are_the_jackknifes_and_a_posteriors_are_its_twins(route):
    """The infinitesimal jackknife refits with a little more weight on one cluster at a time."""
    data = surveyed(500).with_columns(psu=pl.int_range(500) % 8)
    table = fitted(route, data, cluster="psu", **SAMPLED).coefficients()
    changed = (
        data.with_columns(pl.col("sw") * (1 + 0.05 * (pl.col("psu") == at))) for at in range(8)
    )
    refits = (fitted(route, rows, errors="classical", **SAMPLED).coefficients() for rows in changed)
    moves = [(refit["estimate"] - table["estimate"]) / 0.05 for refit in refits]
    # As in R, negbin takes the expected information, where the jackknife has the observed.
    close(
        table["std_error"],
        np.std(moves, axis=0, ddof=1) * np.sqrt(8),
        0.12 if route == "negbin" else 0.03,
    )
    if route in TWINS:
        posterior = fitted(TWINS[route], data, cluster="psu", **SAMPLED).coefficients()
        widths = (own["upper"] - own["lower"] for own in (posterior, table))
        close(*widths, 0.12 if route == "negbin" else 0.05)


def informative_sample(rng, n_clusters=80):
    """Return rows whose chance of being sampled depends on their cluster's luck and their own.

    A row's luck is uniform in the population, so each response has just the law it is given.
    """
    cluster = np.repeat(np.arange(4 * n_clusters), 16)
    area, shared_luck = cluster % 4, rng.normal(size=4 * n_clusters)[cluster]
    luck = ndtr(0.4 * shared_luck + np.sqrt(1 - 0.4**2) * rng.normal(size=len(cluster)))
    of_cluster = np.array([0.35, 0.45, 0.55, 0.65])[area] * expit(0.5 * shared_luck)
    of_row = 0.3 + 0.5 * luck
    kept = (rng.random(4 * n_clusters)[cluster] < of_cluster) & (rng.random(len(cluster)) < of_row)
    x, arm = rng.normal(size=len(cluster)), cluster // 4 % 2
    eta = 0.5 * x + 0.4 * arm
    life = -np.log(luck) * np.exp(-eta)
    rows = {
        "y": eta + stats.norm.ppf(luck),
        "event": luck > expit(-eta),
        "amount": np.exp(eta) * stats.gamma.ppf(luck, 2) / 2,
        "time": np.minimum(life, 2.0),
        "died": life < 2,
        **{"x": x, "arm": arm, "psu": cluster, "area": area, "sw": 1 / (of_cluster * of_row)},
    }
    return pl.DataFrame(rows).filter(kept)


# The response, the model, and the mean of a row by its η. Times are asked about at 1.
INFORMATIVE = {
    "ols": ("y", "ols", lambda eta: eta),
    "bayes-linear": ("y", "bayes-linear", lambda eta: eta),
    "bayes-logistic": ("event", "bayes-logistic", expit),
    "bayes-gamma": ("amount", "bayes-gamma", np.exp),
    "cox": ("Surv(time, died)", "cox", lambda eta: np.exp(-np.exp(eta))),
    "bayes-hazard": ("Surv(time, died)", "bayes-hazard", lambda eta: np.exp(-np.exp(eta))),
}


@pytest.mark.calibration
@pytest.mark.parametrize("name", INFORMATIVE)
def test_coefficients_means_and_effects_cover_under_informative_sampling(name):
    (response, model, mean_of), rng = INFORMATIVE[name], np.random.default_rng(1)
    asked, held = {"time": 1} if "Surv" in response else {}, []
    new = {"x": np.array([-1.0, 0.0, 1.0])}
    truth = np.array([mean_of(0.5 * new["x"] + 0.4 * arm).mean() for arm in (0, 1)])
    for _ in range(250 if name in ("ols", "bayes-linear", "cox") else 100):
        fit = lb.fit(f"{response} ~ x + arm", informative_sample(rng), model, **DESIGN)
        means, effect = (ask("arm", new, at=[0, 1], **asked) for ask in (fit.means, fit.effects))
        slopes = holds(fit.coefficients()[-2:], [0.5, 0.4])
        held.append([*slopes, *holds(means, truth), *holds(effect, np.diff(truth))])
    for question in np.split(np.array(held), [2], axis=1):
        assert_covers(question)


@pytest.mark.calibration
@pytest.mark.parametrize("model", ["reml", "bayes-linear"])
def test_groups_that_were_sampled_by_their_effects_are_weighted_back(model):
    rng, held, unweighted = np.random.default_rng(2), [], []
    for _ in range(250):
        data = informative_sample(rng)
        fit = lb.fit("y ~ x + arm + (1 | psu)", data, model, survey_strata="area", **SAMPLED)
        held.append(holds(fit.coefficients(), [0.0, 0.5, 0.4]))
        unweighted.append(data["y"].mean() - 0.2)
    assert_covers(held)
    assert np.mean(unweighted) > 0.15  # which is twice the intercept's standard error


def test_means_and_scores_are_weighted_and_no_fold_shares_a_row():
    model = lb.fit("y ~ a + g", DATA, "ols", **SAMPLED)
    fitted_means = model.predict(DATA.with_columns(g=pl.lit("east")))["mean"]
    close(model.means("g", DATA)["estimate"][0], np.average(fitted_means, weights=DATA["sw"]))
    rows = DATA[:12]
    errors = [
        lb.fit("y ~ a", rows.filter(pl.int_range(12) != at), "ols", **SAMPLED).predict(rows[at])[
            "mean"
        ][0]
        - rows["y"][at]
        for at in range(12)
    ]
    expected, small = (
        np.average(np.square(errors), weights=rows["sw"]),
        lb.fit("y ~ a", rows, "ols", **SAMPLED),
    )
    close(small.validate(rows)["rmse"] ** 2, expected)
    close(small.validate(rows, folds=12)["rmse"] ** 2, expected)


def test_a_true_model_passes_diagnose_under_uneven_sampling_weights():
    rng, faulted = np.random.default_rng(3), []
    for _ in range(20):
        x = rng.normal(size=500)
        data = {"x": x, "y": x + rng.normal(size=500), "sw": rng.lognormal(0, 1, 500)}
        faulted.append(not lb.fit("y ~ x", data, **SAMPLED).diagnose(data)["passed"].all())
    assert np.mean(faulted) <= 0.15


@pytest.mark.parametrize("route", ["ols", "bayes-linear", "bayes-logistic", "bayes-poisson"])
def test_plan_counts_clusters_as_clusters(route):
    rng, cluster = np.random.default_rng(4), np.arange(1200) % 60
    eta = rng.normal(size=60)[cluster]
    rows = {"y": eta + rng.normal(size=1200), "m": rng.poisson(np.exp(eta / 2))}
    data = pl.DataFrame(
        rows | {"c": eta > rng.logistic(size=1200), "a": cluster % 2, "psu": cluster}
    )
    formula = ROUTES[route][0].replace(" + g", "")
    model = lb.fit(formula, data, route, cluster="psu")
    error = model.coefficients()["std_error"][1]

    def left(planned):
        return model.plan(planned, [1], term="a")["std_error"][0] / error

    close(left(data), np.sqrt(1 / 2), 0.02)
    close(left(data.filter(pl.col("psu") < 20)), np.sqrt(3 / 4), 0.02)
    # As many rows tell more in many small clusters, and next to nothing in two large ones.
    assert left(data.with_columns(psu=pl.int_range(1200))) < 0.6
    assert left(data.with_columns(psu="a")) > 0.96


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ a", {"cluster": "psu", "errors": "classical"}, "no effect"),
        ("y ~ a", {"cluster": "area", "survey_strata": "area"}, 'stratum "0" of area has only one'),
        ("y ~ a", {"survey_strata": "sw"}, "has only one row"),
        ("y ~ a + (1 | h)", {"cluster": "psu"}, "no groups"),
        ("y ~ a + (1 | h)", SAMPLED | {"survey_strata": "area"}, "several strata"),
        ("y ~ ar1(a)", SAMPLED, "A series has no"),
        ("y ~ a", SAMPLED | {"loo": True}, "Use validate"),
        ("c ~ a", SAMPLED | {"check": True}, 'errors="classical"'),
        ("c ~ a", {"weights": "sw", "weight_type": "precision", "event": "yes"}, "no dispersion"),
    ],
)
def test_what_has_no_meaning_is_refused(formula, options, message):
    with pytest.raises(lb.InputError, match=message):
        lb.fit(formula, DATA, **options)


def test_a_total_is_not_taken_over_sampling_weights():
    model = lb.fit("y ~ a", DATA, **SAMPLED)
    with pytest.raises(lb.InputError, match="size of the population"):
        model.predict(DATA, total=True)
    close(model.predict(DATA.drop("sw"), total=True)["mean"], model.predict(DATA)["mean"].sum())


def test_classical_errors_under_sampling_weights_are_those_of_counts_that_average_one():
    scaled = DATA.with_columns(pl.col("sw") / pl.col("sw").mean())
    expected = lb.fit("y ~ a", scaled, "ols", weights="sw", weight_type="count")
    same_models(lb.fit("y ~ a", DATA, "ols", errors="classical", **SAMPLED), expected, DATA)


def test_folds_hold_out_whole_clusters_unless_a_term_is_nested_in_them():
    data = DATA.with_columns(unit=pl.int_range(240) % 40)
    model = lb.fit("y ~ a", data, "ols", **DESIGN)
    expected = lb.fit("y ~ a", data, "ols", **SAMPLED).validate(data, by="unit")["rmse"]
    close(model.validate(data)["rmse"], expected)
    close(model.validate(data, folds=40)["rmse"], expected)
    close(lb.compare(["y ~ a", "y ~ b"], data, "ols", **DESIGN)["loo_rmse"][0], expected)
    nested, plain = (lb.fit("y ~ a + h", data, "ols", **own) for own in ({"cluster": "h"}, {}))
    close(nested.validate(data)["rmse"], plain.validate(data)["rmse"])


def test_a_sandwich_takes_each_subject_whole():
    whole = DATA.with_row_index("id")
    first = whole.with_columns(start=0.0, u=pl.col("u") / 2, e=False)
    spans = pl.concat([first, whole.with_columns(start=pl.col("u") / 2)])
    for model in "cox", "bayes-weibull":
        expected = lb.fit("Surv(u, e) ~ a", whole, model, **SAMPLED).coefficients()
        fit = lb.fit("Surv(start, u, e) ~ a", spans, model, subject="id", **SAMPLED)
        same_tables(fit.coefficients(), expected, 1e-6)
    with pytest.raises(lb.InputError, match='subject="'):
        lb.fit("Surv(start, u, e) ~ a", spans, "cox", errors="robust")


@pytest.mark.parametrize(
    ("response", "plain", "penalised"),
    [
        ("y", {"model": "ols"}, {"model": "ridge", "alpha": 1e-3}),
        ("I(y > 0)", {"model": "logistic"}, {"model": "logistic", "C": 1e3}),
    ],
)
def test_a_slight_penalty_keeps_the_errors_of_sampling_weights(response, plain, penalised):
    rng = np.random.default_rng(0)
    x, weight = rng.normal(size=2000), rng.lognormal(0, 1.5, 2000)
    rows = {"x": x, "y": x + rng.logistic(size=2000), "sw": weight}

    expected, found = (
        lb.fit(f"{response} ~ x", rows, **options, **SAMPLED).coefficients()["std_error"]
        for options in (plain, penalised)
    )
    np.testing.assert_allclose(found, expected, rtol=0.01)
