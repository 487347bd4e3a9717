"""Survival curves and incidences under clusters, sampling weights and survey strata."""

import numpy as np
import polars as pl
import pytest
from scipy import stats

import linbayes as lb
from tests.cohorts import chances, chances_from
from tests.rates import assert_covers, holds
from tests.support import HAZARDS, close, quick_and_long

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")
WEIGHTS = {"weights": "w", "weight_type": "sampling"}
DESIGNS = {
    "weights": WEIGHTS,
    "cluster": {"cluster": "site"},
    "survey": {**WEIGHTS, "cluster": "site", "survey_strata": "region"},
}
ARMS = pl.DataFrame({"arm": [0, 1], "x": [0.5, 0.5], "age": 0.4})
RATES = np.array([0.7, 0.3])  # of the causes, at a frailty of 1


def study(design, seed, n=900, n_sites=60):
    """Arms that don't differ. One is rare and has uneven weights, or sites are frail in both."""
    rng = np.random.default_rng([seed, 3])
    site, x, hidden = np.arange(n) % n_sites, *rng.normal(size=(2, n))
    chance = 1 / (1 + np.exp(1.3 - 0.6 * hidden))
    arm, frailty = rng.random(n) < chance, rng.gamma(2, 0.5, n_sites)[site]
    w = np.where(arm, 1 / chance, 1 / (1 - chance))
    if design == "weights":
        frailty = rng.gamma(2, 0.5, n)
    elif design == "cluster":
        arm = site % 2
    ends = np.vstack(
        [rng.exponential(size=(2, n)) / frailty / RATES[:, None], rng.uniform(1, 4, n)]
    )
    status = np.array(["death", "relapse", "alive"])[ends.argmin(axis=0)]
    rows = {"t": ends.min(axis=0), "status": status, "d": status != "alive", "arm": 1 * arm}
    return pl.DataFrame(rows | {"x": x, "w": w, "site": site, "region": site % 5})


def lasting(time):
    """The true chance of no event, over the gamma frailties."""
    return (1 + time / 2) ** -2.0


def sd_of_log_hazard(table, time, dof):
    """Recover the standard error of log H from a prediction's interval."""
    lower, upper = (np.log(-np.log(table[f"{end}_after_{time}"])) for end in ("lower", "upper"))
    return np.asarray(lower - upper) / (2 * stats.t.ppf(0.975, dof))


def by_reweighting(answer, data, terms, response="Surv(t, d)", n_regions=1, **options):
    """Return the standard errors of some answers, from their derivatives in each site's weight."""
    moves = []
    for site in range(data["site"].max() + 1):
        moved = data.with_columns(w=pl.col("w") * (1 + 1e-5 * (pl.col("site") == site)))
        moves.append(answer(lb.fit(f"{response} ~ {terms}", moved, "cox", weights="w", **options)))
    whole = answer(lb.fit(f"{response} ~ {terms}", data, "cox", weights="w", **options))
    moves = ((np.array(moves) - whole) / 1e-5).reshape(-1, n_regions, len(whole))
    return np.sqrt(len(moves) * moves.var(axis=0, ddof=1).sum(axis=0))


@pytest.mark.parametrize(
    "terms, periods, n_regions",
    [("strata(arm)", 0, 1), ("arm + x", 0, 1), ("x + strata(arm)", 5, 5), ("arm + x", 3, 1)],
)
def test_cox_curves_have_the_errors_of_reweighting_each_cluster(terms, periods, n_regions):
    """That is the infinitesimal jackknife. It is exact if times are few, and else near."""
    data = study("survey", 0, 600, 20).with_columns(start=0.5 * (pl.col("x") > 1) * pl.col("t"))
    if periods:
        data = data.with_columns(t=(periods * pl.col("t")).ceil() / periods)
    response, rows = "Surv(start, t, d)", data[:9]

    def asked(model):
        return pl.concat(
            question("arm", rows.drop("w"), at=[0, 1], **horizon).select("estimate", "std_error")
            for question in (model.means, model.effects)
            for horizon in ({"time": 1}, {"within": 2})
        )

    def answer(model):
        plain, given = (model.predict(ARMS, times=[1.5], since=s) for s in (None, "age"))
        logs = np.log(-np.log([*plain["p_after_1.5"], *given["p_after_1.5"]]))
        return np.append(logs, asked(model)["estimate"])

    options = DESIGNS["survey"] | {"survey_strata": "region" if n_regions > 1 else None}
    model = lb.fit(f"{response} ~ {terms}", data, "cox", subject=False, **options)
    tables = (model.predict(ARMS, times=[1.5], since=since) for since in (None, "age"))
    sds = [sd_of_log_hazard(table, 1.5, 20 - n_regions) for table in tables]
    expected = by_reweighting(
        answer, data, terms, response, n_regions, weight_type="count", subject=False
    )
    ratios = np.concatenate([*sds, asked(model)["std_error"]]) / expected
    close(ratios, 1, 0, 1e-3 if periods == 3 else 0.08)


@pytest.mark.parametrize("terms", ["arm + x", "x + strata(arm)"])
def test_incidences_have_the_errors_of_reweighting_each_cluster(terms):
    data, options = study("survey", 1, 900, 20), {"censored": "alive"}

    def asked(model):
        means = model.means("arm", ARMS, at=[0, 1], time=0.6)
        effects = model.effects("arm", ARMS, at=[0, 1], within=1.5)
        return pl.concat(table.select("estimate", "std_error") for table in (means, effects))

    def answer(model):
        first_event = np.log(-np.log(model.predict(ARMS, times=[0.6])["p_after_0.6"]))
        return np.append(asked(model)["estimate"], first_event)

    response = "Surv(t, status)"
    model = lb.fit(f"{response} ~ {terms}", data, "cox", cluster="site", **WEIGHTS, **options)
    sds = sd_of_log_hazard(model.predict(ARMS, times=[0.6]), 0.6, 19)
    expected = by_reweighting(answer, data, terms, response, weight_type="count", **options)
    close(np.append(asked(model)["std_error"], sds) / expected, 1, 0, 0.1)


@pytest.mark.parametrize("terms", ["strata(arm)", "tv(x) + arm"])
def test_every_question_has_the_same_clustered_error(terms, tmp_path):
    data = study("cluster", 2)
    lb.fit(f"Surv(t, d) ~ {terms}", data, "cox", cluster="site").save(tmp_path / "m.json")
    model = lb.load(tmp_path / "m.json")
    table, means = model.predict(ARMS, times=[1]), model.means("arm", ARMS, at=[0, 1], time=1)
    p = table["p_after_1"].to_numpy()
    close(means["std_error"], -p * np.log(p) * sd_of_log_hazard(table, 1, 59), 1e-3)
    plain = lb.fit(f"Surv(t, d) ~ {terms}", data, "cox").means("arm", ARMS, at=[0, 1], time=1)
    assert (means["std_error"] > 1.4 * plain["std_error"]).all()


@pytest.mark.parametrize("model", HAZARDS)
def test_a_stratum_in_one_cluster_keeps_the_models_own_errors(model):
    data, rows = study("cluster", 0, 600, 6), {"site": [0, 3], "x": [0, 0]}
    own, clustered = (
        lb.fit("Surv(t, d) ~ x + strata(site)", data, model, **options).predict(rows, times=[1])
        for options in ({}, {"cluster": "site"})
    )
    close(sd_of_log_hazard(clustered, 1, 5), sd_of_log_hazard(own, 1, np.inf), 0.1)


def test_many_strata_pool_their_clustered_errors():
    data = study("cluster", 0, 12_000, 1200).with_columns(arm=pl.col("site") % 60)
    model = lb.fit("Surv(t, d) ~ strata(arm)", data, "cox", cluster="site")
    # A stratum's share that lasts is the mean of 20 sites', each of which has 10 rows.
    of_a_site = lasting(2) - lasting(1) ** 2 + (lasting(1) - lasting(2)) / 10
    close(model.means("arm", data[:1], time=1)["std_error"].mean(), (of_a_site / 20) ** 0.5, 0.08)
    pooled = lb.fit("Surv(t, d) ~ 1", data, "cox", cluster="site")
    close(*(m.means(None, data, time=1)["std_error"] for m in (model, pooled)), 0.15)


@pytest.mark.parametrize("model", HAZARDS)
def test_a_weighted_curve_is_the_weighted_kaplan_meier_in_each_stratum(model):
    """No row is lost before time 1, so that is the weighted share which lasts."""
    gaps = []
    for seed in range(3):
        rng = np.random.default_rng(seed)
        chance, t = 1 / (1 + np.exp(2 - rng.normal(size=3000))), rng.exponential(size=3000)
        arm = rng.random(3000) < chance
        w = np.where(arm, 1 / chance, 1 / (1 - chance))
        data = pl.DataFrame({"t": t.clip(0, 2), "d": t < 2, "arm": 1 * arm, "w": w})
        fitted = lb.fit("Surv(t, d) ~ strata(arm)", data, model, **WEIGHTS)
        assert "tied at" not in str(fitted.summary())
        for time in (0.3, 0.7, 1.5):
            shares = [np.average(t[arm == a] > time, weights=w[arm == a]) for a in (0, 1)]
            gaps.append(fitted.predict(ARMS, times=[time])[f"p_after_{time}"].to_numpy() - shares)
    close(np.mean(gaps, axis=0), 0, 0, 0.002 if model == "cox" else 0.008)


def held_in_one_study(model, design, terms, seed, level):
    """Say whether each kind of interval holds the truth, in the two arms."""
    data, asked = study(design, seed), {"at": [0, 1], "level": level}
    fitted = lb.fit(f"Surv(t, d) ~ {terms}", data, model, **DESIGNS[design])
    curve, given = (fitted.predict(ARMS, times=[1], since=s, level=level) for s in (None, "age"))
    curve, given = (
        table.with_columns(lower="lower_after_1", upper="upper_after_1").fill_null(np.inf)
        for table in (curve, given)
    )
    return {
        "curve": holds(curve, lasting(1)),
        "since": holds(given, lasting(1) / lasting(0.4)),
        "median": holds(curve, 2 * (2**0.5 - 1), "median_"),
        "mean": holds(fitted.means("arm", ARMS, within=1.5, **asked), 1.5 / 1.75),
        "effect": holds(fitted.effects("arm", ARMS, time=1, **asked), 0),
    }


def held_by_causes(model, design, terms, seed, level):
    data, asked = study(design, seed), {"at": [0, 1], "level": level}
    fitted = lb.fit(f"Surv(t, status) ~ {terms}", data, model, censored="alive", **DESIGNS[design])
    truth = chances_from(RATES[:, None, None] * -np.log(lasting(np.array([[0, 0.7]]))))
    table = fitted.predict(ARMS, times=[0.7], level=level)
    held = (chances(table, 0.7, "lower") <= truth) & (truth <= chances(table, 0.7, "upper"))
    effects = fitted.effects("arm", ARMS, time=0.7, **asked)
    return {"incidence": held[:2], "none": held[2], "effect": holds(effects, 0)}


def assert_all_cover(held_in, model, terms, n_fits, level):
    """Each design in turn gives a third of the studies."""
    designs = list(DESIGNS)
    held = [held_in(model, designs[seed % 3], terms, seed, level) for seed in range(n_fits)]
    for kind in held[0]:
        shares = np.array([np.mean(of_fit[kind]) for of_fit in held])
        print(model, terms, kind, shares.mean().round(3), shares.reshape(-1, 3).mean(0).round(2))
    for kind in held[0]:
        assert_covers([of_fit[kind] for of_fit in held], level, confidence=0.999)


MODELS = ["cox", pytest.param("bayes-hazard", marks=pytest.mark.calibration)]


@quick_and_long("n_fits, level", [36, 0.6], [240, 0.95])
@pytest.mark.parametrize("terms", ["strata(arm)", "arm + x"])
@pytest.mark.parametrize("model", MODELS)
def test_coverage(model, terms, n_fits, level):
    assert_all_cover(held_in_one_study, model, terms, n_fits, level)


@pytest.mark.calibration
@pytest.mark.parametrize("terms", ["strata(arm)", "arm + x"])
@pytest.mark.parametrize("model", HAZARDS)
def test_coverage_of_incidences(model, terms):
    assert_all_cover(held_by_causes, model, terms, 180, 0.95)
