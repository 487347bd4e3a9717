"""The incidences of competing causes, beside R's, dense sums and the truth."""

import numpy as np
import polars as pl
import pytest
from scipy.special import logit

import linbayes as lb
from linbayes.core.inference import cause_hazards
from tests.cohorts import (
    CAUSES,
    SHAPES,
    chances,
    chances_from,
    cohort,
    fit,
    held,
    log_risks,
    true_chances,
)
from tests.rates import assert_covers, holds
from tests.support import HAZARDS, cases, close, quick_and_long, shared

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")
NEW = pl.DataFrame({"x": [-1.0, 0.0, 1.2], "arm": ["a", "b", "b"], "site": [0, 1, 2]})
OF_GAMMOPATHY = ["death", "progression"]


@pytest.mark.parametrize(
    "case",
    cases("designs/classical.json", lambda all_: [c for c in all_ if "incidence" in c["result"]]),
)
def test_gammopathy_agrees_with_r(case):
    """The file's incidence of death is not used, as R's is wrong under Efron's rule for ties.

    That `survfit` of a multi-state `coxph` has a fifth less hazard than the same cause's fit alone,
    and than itself once the ties are broken. These come from R's survival 3.8 in two other ways.
    """
    data, result = pl.read_csv(shared("designs") / case["file"]), case["result"]
    model = lb.fit(case["formula"], data, case["model"], **case["options"])
    for cause, expected in result["parts"].items():
        table = model.coefficients(part=cause)
        assert table["term"].to_list() == list(expected["coef"])
        close(table["estimate"], list(expected["coef"].values()), 1e-7)
        close(table["std_error"], list(expected["stderr"].values()), 1e-6)
    table = model.predict(data[result["rows"]], times=[result["time"]])
    death, progression, _ = chances(table, result["time"], causes=OF_GAMMOPATHY)
    close(progression, result["incidence"]["progression"], 0, 0.001)
    # The multi-state fit with its default, Breslow's rule.
    close(death, [0.9611564, 0.8801280, 0.7229996, 0.7446466], 0, 0.002)
    close(progression, [0.03226503, 0.11824882, 0.06158039, 0.13978505], 0, 0.0002)
    # The integral of each cause's own curve under Efron's rule.
    close(death, [0.96170957, 0.88117309, 0.72435891, 0.74607168], 0, 0.001)


@pytest.mark.parametrize(("model", "gap"), [("cox", 0.05), ("bayes-hazard", 1.0)])
def test_without_columns_it_is_r_s_aalen_johansen_estimate(model, gap):
    """R's `survfit` gives these for death, progression and neither. `gap` is in standard errors."""
    estimates = {
        12: ([0.12170717, 0.0094766463, 0.868816179], [0.0088263908, 0.0026158663, 0.0091141021]),
        60: ([0.31916988, 0.0343624247, 0.646467692], [0.0126024018, 0.0049256701, 0.0129260170]),
        240: ([0.72323648, 0.1002904086, 0.176473107], [0.0156438967, 0.0098213328, 0.0145693996]),
    }
    data = pl.read_csv(shared("designs/gammopathy.csv"))
    fitted = lb.fit("Surv(t, status) ~ 1", data, model, censored="none")
    table = fitted.predict(data[:1], times=list(estimates))
    for time, (expected, errors) in estimates.items():
        p, lower, upper = (
            chances(table, time, e, OF_GAMMOPATHY)[:, 0] for e in ("p", "lower", "upper")
        )
        close((p - expected) / errors, 0, 0, gap)
        ratios = p * (1 - p) * (logit(upper) - logit(lower)) / 3.92 / errors
        # A smooth baseline borrows from the times on either side, so its errors are smaller.
        assert (ratios < 1.03).all() and (ratios > (0.97 if model == "cox" else 0.7)).all()


@pytest.mark.parametrize("model", HAZARDS)
@pytest.mark.parametrize("late", [False, True])
def test_many_rows_in_a_few_periods_give_their_own_shares(model, late):
    """Adding the hazards would here leave four points too many with no event."""
    data = cohort(20_000, late=late)
    data = data.with_columns(t=(2 * pl.col("t")).ceil(), start=(2 * pl.col("start")).floor())
    table = fit("strata(arm)", data, model, "start, t", subject=False).predict(NEW[:2], times=[3])
    for row, arm in enumerate("ab"):
        expected = np.array([0.0, 0.0, 1.0])
        for period in (1, 2, 3):
            at_risk = data.filter(pl.col("start") < period, pl.col("t") >= period, arm=arm)
            shares = [len(at_risk.filter(t=period, status=c)) / len(at_risk) for c in CAUSES]
            expected += expected[2] * np.array([*shares, -sum(shares)])
        close(chances(table, 3)[:, row], expected, 0, 0.002)


def by_each_cause(model, rows, times):
    """The chances from a dense sum over each cause's own survival curve."""
    hazards = []
    for cause in model.causes:
        tables = (model.cause(cause).predict(rows, times=run) for run in np.array_split(times, 4))
        lasting = [table.select(pl.selectors.starts_with("p_after")).to_numpy() for table in tables]
        hazards.append(-np.log(np.hstack(lasting)))
    return chances_from(np.array(hazards))


@pytest.mark.parametrize("terms", ["x + arm", "s(x) + strata(arm)", "tv(x) + arm"])
@pytest.mark.parametrize("since", [0.0, 0.4])
def test_cox_is_the_sum_over_its_steps(terms, since):
    data = cohort(250, late=True)
    model = fit(terms, data, times="start, t")
    events = data.filter(pl.col("t").is_between(since, 1), pl.col("status") != "alive")["t"]
    times = np.unique([max(since, 1e-9), *events, 1.0])
    table = model.predict(NEW.with_columns(age=since), times=[1], since="age")
    close(chances(table, 1), by_each_cause(model, NEW, times), 1e-9)


@pytest.mark.parametrize(
    "terms", ["x + strata(arm)", "s(x) + (1 | site)", "tv(x) + arm", "s(x, shape='increasing')"]
)
def test_a_posterior_mean_is_that_of_the_causes_mean_curves(terms):
    frailty = np.random.default_rng(0).normal(0, 0.7, (2, 8))
    model = fit(terms, cohort(400, frailty=frailty), "bayes-hazard")
    rows = NEW.with_columns(site=pl.Series([0, 1, 99]))
    expected = by_each_cause(model, rows, np.linspace(1e-4, 1, 80) ** 2)
    close(chances(model.predict(rows, times=[1]), 1), expected, 0, 0.002)


def test_runs_of_many_steps_lose_next_to_nothing(monkeypatch):
    model, rows = fit("x + arm", cohort(3000)), NEW.with_columns(x=3 * pl.col("x"))
    by_runs = model.predict(rows, times=[0.1, 1])
    monkeypatch.setattr(cause_hazards, "_MOST_SINGLE_STEPS", 10**6)
    by_steps = model.predict(rows, times=[0.1, 1])
    assert not by_runs.equals(by_steps)
    close(by_runs["median"].fill_null(0), by_steps["median"].fill_null(0), 1e-12)
    for time in (0.1, 1):
        errors = (chances(by_steps, time, "upper") - chances(by_steps, time, "lower")) / 3.92
        for end in ("p", "lower", "upper"):
            close((chances(by_runs, time, end) - chances(by_steps, time, end)) / errors, 0, 0, 0.02)


@pytest.mark.parametrize("model", HAZARDS)
def test_the_chances_sum_to_one_and_rise_even_for_far_rows(model):
    data = cohort(300).with_columns(t=(12 * pl.col("t")).ceil())
    third = pl.when(pl.col("site") < 5, status="death").then(pl.lit("stroke")).otherwise("status")
    fitted = fit("x + arm", data.with_columns(status=third), model)
    rows = pl.DataFrame({"x": [-100.0, -40, -3, 0, 3, 40, 100], "arm": "a"})
    table, times = fitted.predict(rows, times=[0.5, 1, 6, 20, 99]), [0.5, 1, 6, 20]
    p, lower, upper = (
        np.array([chances(table, time, end, fitted.causes) for time in times])
        for end in ("p", "lower", "upper")
    )
    close(p.sum(axis=1), 1, 1e-12)
    assert (np.diff(p[:, :-1], axis=0) >= -1e-15).all() and not p[0, :-1].any()
    assert ((lower >= 0) & (lower <= upper) & (upper <= 1)).all()
    assert ((lower <= p) & (p <= upper))[:, :, 2:5].all()
    assert table.select(pl.selectors.ends_with("_99")).null_count().row(0) == (7,) * 12
    # Hazards past floating point would all be capped alike, and share the chance evenly.
    beyond = fitted.predict({"x": [-2000.0, 2000.0], "arm": ["a", "a"]}, times=[6])
    p = chances(beyond, 6, "p", fitted.causes)
    assert np.isnan(p[:-1]).all() and ((p[-1] >= 0) & (p[-1] <= 1)).all()


@pytest.mark.parametrize("model", HAZARDS)
@pytest.mark.parametrize("since", [0.0, 0.3])
def test_the_first_events_quantiles_are_where_its_survival_passes_them(model, since):
    fitted, row = fit("x + arm", cohort(1500), model), NEW[1].with_columns(age=since)
    table = fitted.predict(row, since="age", quantiles=[0.2])
    wanted = {"lower": 0.975, "q_0.2": 0.8, "median": 0.5}
    for name, end, chance in (
        *((name, "p", chance) for name, chance in wanted.items()),
        ("median_lower", "lower", 0.5),
        ("median_upper", "upper", 0.5),
    ):
        times = table[name][0] * np.array([1 - 1e-6, 1])
        at = fitted.predict(row, since="age", times=times)
        before, after = at.select(pl.selectors.starts_with(f"{end}_after")).row(0)
        slack = 1e-9 if end == "p" else 2e-4
        assert before + slack >= chance >= after - slack and before - after < 0.003


@pytest.mark.parametrize("model", HAZARDS)
@pytest.mark.parametrize("terms", ["x * arm", "tv(x) + arm"])
def test_means_and_effects_are_those_of_the_predictions(model, terms):
    data = cohort(300)
    fitted, rows = fit(terms, data, model), data[:20]

    def averaged(time=1, **columns):
        return chances(fitted.predict(rows.with_columns(**columns), times=[time]), time)[:2].mean(1)

    by_arm = np.column_stack([averaged(arm=pl.lit(arm)) for arm in "ab"])
    means = fitted.means("arm", rows, time=1)
    assert means["cause"].to_list() == ["death", "death", "relapse", "relapse"]
    close(means["estimate"], by_arm.ravel(), 2e-4)
    close(fitted.means(None, rows, time=1)["estimate"], averaged(), 2e-4)
    close(fitted.effects("arm", rows, time=1)["estimate"], np.diff(by_arm)[:, 0], 0, 1e-4)
    ratios = fitted.effects("arm", rows, time=1, ratio=True)["estimate"]
    close(ratios, by_arm[:, 1] / by_arm[:, 0], 2e-4)
    slopes = (averaged(x=pl.col("x") + 1e-3) - averaged(x=pl.col("x") - 1e-3)) / 2e-3
    close(fitted.effects("x", rows, time=1)["estimate"], slopes, 1e-3)

    one, predicted = (
        fitted.means("arm", NEW[1], at=["b"], time=1),
        fitted.predict(NEW[1], times=[1]),
    )
    for end in ("lower", "upper"):
        close(one[end], chances(predicted, 1, end)[:2, 0], 0, 0.004)
    curves = fitted.predict(NEW[1], times=(np.arange(190) + 0.5) / 190)
    areas = [np.mean(curves.select(pl.selectors.starts_with(f"p_{c}")).row(0)) for c in CAUSES]
    close(fitted.means("arm", NEW[1], at=["b"], within=1)["estimate"], areas, 0.003)


@pytest.mark.parametrize("terms", ["(1 + x | site)", "ar1(year | site)"])
def test_a_mean_over_known_and_new_groups_is_that_of_their_predictions(terms):
    frailty = np.random.default_rng(0).normal(0, 0.7, (2, 10))
    data = cohort(300, frailty=frailty).with_columns(year=pl.int_range(300) % 3)
    model = fit(f"x + arm + {terms}", data, "bayes-hazard")
    rows = NEW.with_columns(site=pl.Series([0, 1, 99]), year=pl.Series([0, 5, 1]))
    means, predicted = (
        model.means(None, rows, time=1, by="x", groups="known").sort("cause", "x"),
        model.predict(rows, times=[1]),
    )
    close(means["estimate"], chances(predicted, 1)[:2].ravel(), 0, 0.001)
    for end in ("lower", "upper"):
        close(means[end], chances(predicted, 1, end)[:2].ravel(), 0, 0.08)


def test_simultaneous_intervals_allow_for_both_causes():
    model = fit("x + arm", data := cohort())
    each, joint = (model.effects("arm", data, time=1, simultaneous=s) for s in (False, True))
    factors = (joint["upper"] - joint["estimate"]) / each["std_error"]
    assert (factors > 2.1).all() and (factors < 2.242).all()  # which is Bonferroni's


def _plain(seed, model):
    data = cohort(250, seed, late=True)
    return fit("x + arm", data, model, "start, t"), true_chances(log_risks(NEW))


def _in_periods(seed, model):
    """Times are in quarters, and no row is lost in the first year."""
    data = cohort(400, seed, watched=(1, 3)).with_columns(t=(4 * pl.col("t")).ceil() / 4)
    return fit("x + arm", data, model), true_chances(log_risks(NEW))


def _sampled(seed, model):
    data = cohort(800, seed).with_columns(w=pl.when(status="alive").then(4.0).otherwise(2.0))
    kept = data.filter(np.random.default_rng(seed).random(len(data)) < 1 / data["w"].to_numpy())
    fitted = fit("x + arm", kept, model, weights="w", weight_type="sampling")
    return fitted, true_chances(log_risks(NEW))


def _smooth(seed, model):
    """The hazards bend with x as it is recorded. About a line, a smooth's band is too wide."""
    data = cohort(300, seed).with_columns(x=2 * (pl.col("x") / 2).exp() - 2)
    truth = true_chances(log_risks(NEW.with_columns(x=2 * (pl.col("x") / 2).log1p())))
    return fit("s(x) + arm", data, model), truth


def _drifting(seed, model):
    """Arm b's relapses have the deaths' shape, so its ratio rises with time."""
    data, rng = cohort(500, seed), np.random.default_rng(seed)
    shapes = np.where(data["arm"].to_numpy() == "b", [[1.5], [1.2]], SHAPES[:, None])
    times = (rng.exponential(size=shapes.shape) / np.exp(log_risks(data))) ** (1 / shapes)
    ends = np.vstack([times, rng.uniform(0.5, 3, len(data))])
    data = data.with_columns(t=ends.min(0), status=np.array([*CAUSES, "alive"])[ends.argmin(0)])
    shapes = np.where(NEW["arm"].to_numpy() == "b", [[1.5], [1.2]], SHAPES[:, None])
    hazards = np.exp(log_risks(NEW))[..., None] * (np.linspace(0, 1, 800) ** 2) ** shapes[..., None]
    return fit("x + tv(arm)", data, model), chances_from(hazards)


STUDIES = {"plain": _plain, "periods": _in_periods, "sampled": _sampled}
STUDIES |= {"smooth": _smooth, "drifting": _drifting}


def assert_study_covers(study, model, n_fits, level):
    of_rows, of_means = [], []
    for seed in range(n_fits):
        fitted, truth = STUDIES[study](seed, model)
        of_rows.append(held(fitted.predict(NEW, times=[1], level=level), 1, truth))
        means = fitted.means("arm", NEW[1:], at=["b"], time=1, level=level)
        of_means.append(holds(means, truth[:2, 1:].mean(axis=1)))
    print(study, model, np.mean(of_rows, axis=(0, 2)), np.mean(of_means, axis=0))
    assert_covers(np.array(of_rows)[:, :2], level)
    assert_covers(np.array(of_rows)[:, 2], level)
    assert_covers(of_means, level)


@quick_and_long("n_fits, level", [20, 0.7], [400, 0.95])
@pytest.mark.parametrize("model", HAZARDS)
def test_coverage(model, n_fits, level):
    assert_study_covers("plain", model, n_fits, level)


@pytest.mark.calibration
@pytest.mark.parametrize("model", HAZARDS)
@pytest.mark.parametrize("study", list(STUDIES)[1:])
def test_coverage_of_other_studies(study, model):
    assert_study_covers(study, model, 150, 0.95)


def over_sites(logs, sd, *, shared):
    """Average the true chances over Gaussian effects, which the causes share or have apart."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(9)
    effects, weights = np.array([nodes, nodes]), weights / weights.sum()
    if not shared:
        effects, weights = np.reshape(np.meshgrid(nodes, nodes), (2, -1)), np.kron(weights, weights)
    return true_chances(logs[..., None] + sd * effects[:, None]) @ weights


@quick_and_long("n_fits, level", [40, 0.8], [200, 0.95])
@pytest.mark.parametrize(
    "model", ["cox", pytest.param("bayes-hazard", marks=pytest.mark.calibration)]
)
def test_coverage_where_clusters_are_frail_in_both_ways(model, n_fits, level):
    """Taken apart, the causes' errors would be too wide for each, and too narrow for their sum."""
    truth, of_rows, of_means = over_sites(log_risks(NEW[1]), 0.6, shared=True), [], []
    for seed in range(n_fits):
        frailty = np.tile(np.random.default_rng(seed).normal(0, 0.6, 40), (2, 1))
        fitted = fit("x + arm", cohort(1000, seed, frailty), model, cluster="site")
        of_rows.append(held(fitted.predict(NEW[1], times=[1], level=level), 1, truth)[:, 0])
        means = fitted.means("arm", NEW[1], at=["b"], time=1, level=level)
        of_means.append(holds(means, truth[:2, 0]))
    print("clusters", model, np.mean(of_rows, axis=0), np.mean(of_means, axis=0))
    for of_some in (np.array(of_rows)[:, :2], np.array(of_rows)[:, 2], of_means):
        assert_covers(of_some, level)


def test_intervals_for_known_and_new_groups_are_those_of_posterior_draws():
    frailty = np.random.default_rng(0).normal(0, 0.6, (2, 20))
    model = fit("x + arm + (1 | site)", cohort(500, 0, frailty), "bayes-hazard")
    rows, times = NEW.with_columns(site=pl.Series([0, 20, 21])), np.linspace(0, 1, 80) ** 2
    hazards = []
    for seed, state in enumerate(model._state.causes):
        (chunk,) = state.table(rows).chunks(state.design.predictors)
        block, baseline = state.design.encode(chunk), state.fit.outcome
        predictor, (places,) = state.fit.predictors()[0].for_rows(block), baseline.places(state.fit)
        draws, _ = predictor.draws(8000, np.random.default_rng(seed))
        exposures = baseline.pieces.exposures(0 * times, times, np.zeros(len(times), int))
        baselines = exposures @ np.exp(predictor.mean[places, None] + draws[places])
        hazards.append(np.exp(predictor.eta_at(block, draws)[0])[:, :, None] * baselines.T)
    drawn, table = chances_from(np.array(hazards)), model.predict(rows, times=[1])
    close(chances(table, 1), drawn.mean(axis=2), 0, 0.005)
    close((drawn < chances(table, 1, "lower")[:, :, None]).mean(axis=2), 0.025, 0, 0.01)
    close((drawn > chances(table, 1, "upper")[:, :, None]).mean(axis=2), 0.025, 0, 0.01)


@pytest.mark.calibration
def test_coverage_with_groups(n_fits=150, level=0.95):
    """For known sites, for new ones, and for the mean over their population."""
    population, rows = over_sites(log_risks(NEW[1]), 0.6, shared=False), pl.concat([NEW, NEW])
    rows = rows.with_columns(site=pl.Series([0, 1, 2, 20, 21, 22]))
    of_rows, of_means = [], []
    for seed in range(n_fits):
        frailty = np.random.default_rng(seed).normal(0, 0.6, (2, 23))
        fitted = fit("x + arm + (1 | site)", cohort(500, seed, frailty[:, :20]), "bayes-hazard")
        truth = true_chances(log_risks(rows) + frailty[:, rows["site"]])
        of_rows.append(held(fitted.predict(rows, times=[1], level=level), 1, truth))
        means = fitted.means("arm", NEW[1], at=["b"], time=1, level=level)
        of_means.append(holds(means, population[:2, 0]))
    known, new = np.split(np.array(of_rows), 2, axis=2)
    print("groups", known.mean(axis=(0, 2)), new.mean(axis=(0, 2)), np.mean(of_means, axis=0))
    for of_some in (known, new, of_means):
        assert_covers(of_some, level)
