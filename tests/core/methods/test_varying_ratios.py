"""Hazard ratios that vary with time, and smooths in Cox's model."""

from functools import cache

import numpy as np
import polars as pl
import pytest

import linbayes as lb
from linbayes.core.summaries.risk_sets import RiskSets
from linbayes.core.summaries.varying_risk_sets import VaryingRiskSets
from linbayes.model.fitted import state_of
from linbayes.model.views.smooths import smooth_curves
from tests.rates import assert_covers, holds
from tests.support import HAZARDS, close, quick_and_long, run, same_tables

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.errors.DataWarning")
both = pytest.mark.parametrize("name", HAZARDS)

TIMES = np.array([0.1, 0.3, 0.6, 1.0, 1.5, 2.0, 2.5])
SHAPES = {  # a log hazard ratio over time, and a curve in w
    "level": (lambda t: 0.5 + 0 * t, lambda w: 0.5 * w),
    "straight": (lambda t: 1 - 0.7 * t, lambda w: 0.3 * w + 0.1 * w**2),
    "fading": (lambda t: 1.5 * np.exp(-2 * t) - 0.3, lambda w: 0.5 * np.abs(w)),
    "wave": (lambda t: 0.8 * np.sin(2 * t), lambda w: 0.6 * np.sin(2 * w)),
}
GRID = np.linspace(0, 3, 301)


def cumulative_hazards(x, eta, shape):
    rates = np.exp(np.outer(x, SHAPES[shape][0](GRID[1:] - 0.005)) + eta[:, None]) / 2
    return np.pad(rates.cumsum(axis=1) / 100, ((0, 0), (1, 0)))


def lives(n, seed=0, shape="fading", *, frailty=0.0):
    """Rows watched for up to 3. The ratio of x, which is also `arm`, has that shape over time."""
    rng, rows = np.random.default_rng(seed), np.arange(n)
    x, w, site = rng.integers(2, size=n) * 1.0, rng.uniform(-2, 2, n), rng.integers(40, size=n)
    eta = SHAPES[shape][1](w) + frailty * rng.normal(size=40)[site]
    totals, wanted = cumulative_hazards(x, eta, shape), rng.exponential(size=n)
    cell = np.minimum((totals < wanted[:, None]).sum(axis=1) - 1, 299)
    before, after = totals[rows, cell], totals[rows, cell + 1]
    time = GRID[cell] + (wanted - before) / (after - before) / 100
    watched = np.minimum(rng.exponential(6, n), 3)
    columns = {"t": np.minimum(time, watched), "d": time < watched, "x": x, "w": w, "id": rows}
    return pl.DataFrame(columns).with_columns(
        arm=np.where(x > 0, "b", "a"),
        g=rng.choice(["east", "north", "south"], n),
        s=rng.choice(["u", "v"], n),
        site=site.astype(str),
        n=rng.integers(1, 4, n),
        entry=rng.uniform(-1, 1, n).clip(0),
    )


DATA = lives(500)
LATE = DATA.filter(pl.col("t") > pl.col("entry"))
TIED = LATE.with_columns(t=(pl.col("t") * 40).ceil() / 40)
WHOLE = "Surv(entry, t, d) ~ tv(g) + tv(w, k=6) + x + strata(s)"
COUNTED = {"weights": "n", "weight_type": "count"}


@cache
def whole_model(name):
    return lb.fit(WHOLE, LATE, name, subject=False, **COUNTED)


def encoded(model, data):
    state = state_of(model)
    chunks = state.table(data).chunks(state.labelled_kinds(state.weights))
    (rows,) = chunks.fold(lambda chunk: [chunk], list.__add__)
    return state.design.encode(rows, state.weights, labelled=True)


def columns_at(model, block, period):
    """The design's columns as they are in one period, written out."""
    varying, x = state_of(model).layout.varying, np.array(block.x)
    for at, owner in enumerate(varying.owners):
        z = x[:, varying.sources[owner]] - varying.centres[owner]
        x[:, varying.first_column + at] = z * varying.basis[period, at]
    return x


def test_the_risk_sums_are_those_of_a_row_for_each_period():
    model = lb.fit(WHOLE, TIED, "cox", subject=False, **COUNTED)
    block, varying = encoded(model, TIED), state_of(model).layout.varying
    edges, spans = np.r_[-np.inf, varying.breaks, np.inf], []
    for period in range(varying.n_periods):
        bounds = block.bounds.copy()
        bounds["high"][bounds["low"] > edges[period + 1]] = np.inf
        bounds["low"] = np.minimum(bounds["low"], edges[period + 1])
        bounds["entry"] = np.maximum(bounds["entry"], edges[period])
        rows = np.flatnonzero(bounds["entry"] < bounds["low"])
        spans.append((columns_at(model, block, period)[rows], bounds[rows], rows))
    x, bounds, rows = map(np.concatenate, zip(*spans, strict=True))
    slopes = np.random.default_rng(0).normal(0, 0.3, x.shape[1])
    expanded = RiskSets.of(x, bounds, block.stratum[rows], 2, block.weight[rows]).at(x @ slopes)

    fixed = block.x[:, : varying.first_column]
    sets = RiskSets.of(fixed, block.bounds, block.stratum, 2, block.weight)
    root = np.eye(len(varying.owners))
    sets = VaryingRiskSets.of(sets, block.stratum, varying, varying.z(block.x), root)
    sums = sets.with_slopes(np.zeros(len(block)), slopes)
    assert len(sets.owners) < 2 * len(block) < len(rows) / 3
    close(sums.log_likelihood, expanded.log_likelihood)
    close(sums.row_expected, np.bincount(rows, expanded.expected()), atol=1e-9)
    for by_time in 1.0, np.cos(np.concatenate(expanded.sets.times.times)):
        close(sums.gradient(by_time), expanded.gradient(by_time), atol=1e-8)
        close(sums.information(by_time), expanded.information(by_time), atol=1e-8)


@pytest.mark.parametrize("options", [{}, {"cluster": "site"}, {"errors": "robust"}, COUNTED])
def test_at_two_times_it_is_coxs_model_with_a_slope_for_each(options):
    data = DATA.with_columns(t=1.0 + (pl.col("t") > 0.7), start=0.0)
    first = data.with_columns(d=pl.col("d") & (pl.col("t") == 1), t=1.0, early="x", late=0.0)
    second = data.filter(t=2).with_columns(start=1.0, early=0.0, late="x")
    formula = "Surv(start, t, d) ~ early + late + w + strata(s)"
    split = lb.fit(formula, pl.concat([first, second]), "cox", subject="id", **options)
    model = lb.fit("Surv(t, d) ~ tv(x) + w + strata(s)", data, "cox", **options)
    table = model.coefficients(times=[1, 2])
    assert table["term", "time"].rows() == [("x", 1), ("x", 2), ("w", 1), ("w", 2)]
    same_tables(table[:3].drop("term", "time"), split.coefficients().drop("term"), 1e-6)
    for statistic in "log_likelihood", "concordance", "aic":
        close(model.stats[statistic], split.stats[statistic])
    for spans, time in (first, 1), (second, 2):
        ours, theirs = (
            fit.predict(spans.head(5), times=[time], since="start").select(pl.col("^.*after.*$"))
            for fit in (model, split)
        )
        # A robust baseline's variance is kept only from time 0, so that of a later span is rough.
        is_exact = time == 1 or options in ({}, COUNTED)
        same_tables(ours, theirs, 1e-6 if is_exact else 0.03)


# From mgcv's bam(d ~ s(time) + s(time, by = x) + s(w) + offset(log(exposure)), poisson), on rows
# cut into 40 spans: the log ratio at TIMES, and its standard errors.
R_RATIO = np.array(
    [
        [0.191, 0.447, 0.753, 0.685, 0.197, -0.397, -0.794],
        [0.117, 0.091, 0.085, 0.097, 0.135, 0.188, 0.241],
    ]
)
# From mgcv's gam(t ~ x + s(w, bs = "ps", k = 20), cox.ph, weights = d), less its first value.
R_CURVE, R_EDF = [0, -0.739, -0.810, -0.372, 0.317, 0.177, -0.507], 6.416


@both
def test_the_curves_are_near_those_of_r(name):
    data = lives(1500, 1, "wave")
    table = lb.fit("Surv(t, d) ~ tv(x) + s(w)", data, name).coefficients(times=TIMES)
    estimates, errors = table.filter(term="x")["estimate", "std_error"].to_numpy().T
    assert np.abs((estimates - R_RATIO[0]) / R_RATIO[1]).max() < 0.5
    close(errors / R_RATIO[1], np.full(7, 1.12), 0, 0.22)  # as R's take the smoothness as known
    model = lb.fit("Surv(t, d) ~ x + s(w)", data, name)
    curve = model.explain({"x": [0.0] * 7, "w": np.linspace(-1.8, 1.8, 7)})["s(w)"]
    close(curve - curve[0], R_CURVE, 0, 0.03)
    assert abs(model.stats["edf"]["s(w)"] - R_EDF) < 1


@quick_and_long("n_fits, level", (12, 0.8), (60, 0.95))
@both
def test_the_bands_cover(name, n_fits, level):
    of_ratios, of_smooths, of_chances = [], [], []
    for number, (shape, (ratio, curve)) in enumerate(SHAPES.items()):
        truth = np.exp(-cumulative_hazards([0, 1], curve(np.ones(2)), shape)[:, 60])
        for seed in range(n_fits):
            data = lives(600, 100 * number + seed, shape)
            model = lb.fit("Surv(t, d) ~ tv(x) + s(w)", data, name)
            table = model.coefficients(level, times=TIMES).filter(term="x")
            of_ratios.append(holds(table, ratio(TIMES)))
            view = smooth_curves(state_of(model), "w", level)
            centred = curve(view.positions) - curve(view.positions).mean()
            of_smooths.append(holds(vars(view.curves[0]), centred))
            chances = model.predict({"x": [0, 1], "w": [1, 1]}, times=[0.6], level=level)
            ends = {end: chances[f"{end}_after_0.6"] for end in ("lower", "upper")}
            of_chances.append(holds(ends, truth))
    for held in of_ratios, of_smooths, of_chances:
        assert_covers(held, level)


def test_coxs_chances_and_their_intervals_follow_from_breslows_sums():
    model = whole_model("cox")
    block, (predictor,) = encoded(model, LATE), state_of(model).fit.predictors()
    varying, new = state_of(model).layout.varying, np.flatnonzero(block.stratum == 1)[:4]
    bounds, slopes = block.bounds, predictor.mean[1:]
    hazards, variances, gradients = 0.0, 0.0, 0.0
    for row in np.flatnonzero(LATE["d"] & (LATE["s"] == "v") & LATE["t"].is_between(0.3, 1.5)):
        time = bounds["low"][row]
        x = columns_at(model, block, (varying.breaks < time).sum())
        at_risk = (bounds["entry"] < time) & (bounds["low"] >= time) & (block.stratum == 1)
        risks = np.exp(x @ slopes)
        weights = block.weight * at_risk
        for _ in range(int(block.weight[row])):  # by Efron's rule, its copies leave one by one
            total = weights @ risks
            hazards += risks[new] / total
            variances += (risks[new] / total) ** 2
            gradients += risks[new, None] / total * (x[new] - weights * risks @ x / total)
            weights[row] -= 1
    sds = np.sqrt(variances + ((gradients @ predictor.root[1:]) ** 2).sum(axis=1)) / hazards
    table = model.predict(LATE[new].with_columns(since=0.3), times=[1.5], since="since")
    for column, z in ("p", 0), ("lower", 1.959964), ("upper", -1.959964):
        close(table[f"{column}_after_1.5"], np.exp(-hazards * np.exp(z * sds)), 1e-6)


@both
def test_every_answer_follows_the_one_curve(name):
    model, rows = whole_model(name), LATE.head(40).with_columns(n=1)
    grid = np.arange(0.005, 1.9, 0.01)
    table = model.predict(rows, times=grid, quantiles=[0.3])
    lasting, lower, upper = (
        table.select(pl.col(f"^{end}_after.*$")).to_numpy() for end in ("p", "lower", "upper")
    )
    assert (lower <= lasting).all() and (lasting <= upper).all()
    assert max(np.diff(values).max() for values in (lasting, lower, upper)) < 2e-3
    for time, curve, share in (("median", lasting, 0.5), ("median_lower", lower, 0.5)):
        crossed = curve[:, -1] < share
        close(table[time].filter(crossed), grid[(curve[crossed] < share).argmax(axis=1)], 0, 0.011)

    chances = model.predict(rows.with_columns(g=pl.lit("north")), times=[1])
    mean = model.means("g", rows, at="north", time=1)
    close(mean["estimate"], [chances["p_after_1"].mean()], 3e-3)
    alone = model.means("g", rows.head(1), at="north", time=1)
    close(alone["lower", "upper"], chances["lower_after_1", "upper_after_1"].head(1), 0, 0.02)
    best = model.best(rows.head(1).select("g", "w", "x", "s"), goal="max", time=1)
    close(best["estimate", "lower"], model.predict(rows[0], times=[1])[:, -3:-1], 0, 0.02)
    for row in range(2):
        area = model.means("w", rows[row], at=rows["w"][row], within=1.9)
        close(area["estimate"], [lasting[row].sum() / 100], 5e-3)
    predictive = state_of(model).fit.predictives(encoded(model, rows))[0]
    close(
        predictive.partial_expectations(np.full(40, 1.9))[0], 1.9 - lasting.sum(axis=1) / 100, 6e-3
    )

    drawn = model.sample(3000, 0, data=rows.head(3), responses=True)
    outlasts = drawn.group_by("row").agg((pl.col("response").fill_null(9) > 1.005).mean())
    close(outlasts.sort("row")["response"], lasting[:3, 100], 0, 0.03)


@both
def test_the_concordance_compares_risks_at_the_time_of_each_event(name):
    model = whole_model(name)
    block, fit = encoded(model, TIED), state_of(model).fit
    breaks, bounds, counts = state_of(model).layout.varying.breaks, block.bounds, np.zeros(2)
    for row in np.flatnonzero(TIED["d"]):
        time = bounds["low"][row]
        risks = columns_at(model, block, (breaks < time).sum()) @ fit.responses[0].centred[1:]
        outlasts = (bounds["low"] > time) | ((bounds["low"] == time) & ~TIED["d"].to_numpy())
        pairs = block.weight * outlasts * (bounds["entry"] < time)
        pairs *= block.weight[row] * (block.stratum == block.stratum[row])
        counts += pairs @ (1 + np.sign(risks[row] - risks)) / 2, pairs.sum()
    close(model.evaluate(TIED)["concordance"], counts[0] / counts[1])


def test_the_bayesian_predictions_are_the_averages_over_its_draws():
    model = whole_model("bayes-hazard")
    fit, block = state_of(model).fit, encoded(model, LATE.head(50))
    (predictor,) = fit.predictors()
    draws = predictor.mean[:, None] + predictor.draws(8000, np.random.default_rng(0))[0]
    baseline, bounds = fit.outcome, block.bounds
    starts, stops = (baseline.clock.read(bounds[end], block.stratum) for end in ("entry", "low"))
    exposures, logs = baseline.pieces.exposures(starts, stops, block.stratum), 0.0
    for piece, places in enumerate(baseline.places(fit).T):
        x = columns_at(model, block, piece) - fit.centre
        log_hazards = draws[0] + x @ draws[1:] + draws[places[block.stratum]]
        has_event = LATE["d"][:50].to_numpy() & (baseline.pieces.of_events(bounds["low"]) == piece)
        logs += has_event[:, None] * log_hazards - exposures[:, [piece]] * np.exp(log_hazards)
    eta = predictor.eta_at(block, draws[:, :5] - predictor.mean[:, None])[0]
    close(baseline.log_likelihood(fit, block, eta, draws[:, :5].T), logs[:, :5], 1e-7, 1e-7)
    ours = fit.predictives(block)[0].log_density(bounds)
    close(ours, np.log(np.exp(logs).mean(axis=1)), 0.01, 0.02)


@pytest.mark.parametrize("terms", ["tv(arm) + w + strata(s)", "tv(w, k=5) + x + (1 | site)"])
@pytest.mark.parametrize("data", [LATE, LATE.with_columns(pl.col("t").mul(4).ceil() / 4, entry=0)])
def test_the_posterior_passes_its_check(terms, data):
    model = lb.fit(f"Surv(entry, t, d) ~ {terms}", data, subject=False)
    check = model.check(data, draws=3000)
    assert check.reliable


@both
def test_with_plenty_of_rows_each_arm_has_its_own_curve(name):
    data = lives(12_000, 2, "wave").filter(pl.col("t") > pl.col("entry"))
    rows, times = {"arm": ["a", "b"]}, [0.2, 0.7, 1.5, 2.5]
    ours, apart, level = (
        lb.fit(f"Surv(entry, t, d) ~ {terms}", data, model, subject=False)
        .predict(rows, times=times)
        .select(pl.col("^p_after.*$"))
        .to_numpy()
        for terms, model in (("tv(arm)", name), ("strata(arm)", "cox"), ("arm", "cox"))
    )
    assert np.abs(ours - apart).max() < 0.008 < 0.03 < np.abs(level - apart).max()


def test_groups_take_what_would_pass_for_a_fading_ratio():
    data = lives(5000, 3, "level", frailty=1.0)
    model = lb.fit("Surv(t, d) ~ tv(x) + w + (1 | site)", data)
    assert holds(model.coefficients(times=[0.1, 2]).filter(term="x"), 0.5).all()
    assert holds(model.scales(), 1.0).all()
    by_row = [model.predict(data.drop("site").with_columns(x=x), times=[1]) for x in (0, 1)]
    means = [table["p_after_1"].mean() for table in by_row]
    close(model.means("x", data, time=1)["estimate"], means, 0, 0.005)


@both
def test_units_origins_baselines_counts_and_spans_change_nothing(name):
    def answers(data, formula="Surv(t, d) ~ tv(g) + tv(w) + x", unit=1.0, **options):
        model = lb.fit(formula, data, name, **options)
        table = model.predict(data.unique("id").sort("id").head(8), times=[unit])
        return table[:, -3:].to_numpy()

    data = DATA.head(300)
    plain = answers(data)
    moved = data.with_columns(w=pl.col("w") * 1e6 + 1e9, t=pl.col("t") * 1e4)
    close(answers(moved, unit=1e4), plain, 0, 2e-4)
    close(answers(data, baseline={"g": "south"}), plain, 0, 2e-4)
    close(answers(data, "Surv(t, d) ~ x + w + tv(C(g)) + tv(w)"), plain, 0, 2e-3)
    repeated = data[np.repeat(np.arange(300), data["n"])]
    close(answers(data, **COUNTED), answers(repeated), 0, 2e-4)
    early = data.with_columns(entry=0.0, t=pl.col("t").clip(0, 1), d=pl.col("d") & (data["t"] <= 1))
    spans = pl.concat([early, data.filter(pl.col("t") > 1).with_columns(entry=1.0)])
    close(answers(spans, "Surv(entry, t, d) ~ tv(g) + tv(w) + x", subject="id"), plain, 0, 2e-4)


@both
def test_clustered_errors_see_through_copies(name):
    formula, data = "Surv(t, d) ~ tv(x, k=4) + s(w, k=5)", lives(1500, 4)

    def errors(rows, **options):
        model = lb.fit(formula, rows, name, **options)
        return model.coefficients(times=[0.2, 1, 2]).filter(term="x")["std_error"]

    close(errors(data, errors="robust"), errors(data), 0.08)
    copies = pl.concat([data] * 3).with_columns(t=pl.col("t") + pl.int_range(4500) * 1e-7)
    close(errors(copies, cluster="id"), errors(copies) * np.sqrt(3), 0.12)


@both
def test_it_is_the_remedy_for_a_drift_and_only_for_its_own(name):
    def finding(terms):
        model = lb.fit(f"Surv(t, d) ~ {terms}", data, name)
        return model.diagnose(data).row(by_predicate=pl.col("check") == "proportional hazards")

    data = lives(1500, 5).select("t", "d", "arm", "w", "g")
    assert finding("arm + s(w)")[1::2][:2] == (False, "tv(arm)")
    assert finding("arm + s(w) + tv(arm)")[1] and finding("tv(arm)")[1]
    assert finding("arm + s(w) + tv(g)")[1::2][:2] == (False, "tv(arm)")


def test_a_bend_is_mended_within_coxs_model_and_a_fast_one_gets_more_knots():
    data = lives(1500, 6, "wave")
    faults = lb.fit("Surv(t, d) ~ tv(x) + w", data, "cox").diagnose(data).filter(check="curve")
    assert faults["remedy"].to_list() == ["s(w)"]
    rng = np.random.default_rng(0)
    w = rng.uniform(0, 1, 3000)
    fast = {"w": w, "t": rng.exponential(np.exp(-np.sin(70 * w))), "d": np.ones(3000)}
    curve = lb.fit("Surv(t, d) ~ s(w)", fast, "cox").explain(fast)["s(w)"]
    assert np.std(curve.to_numpy() - np.sin(70 * w)) < 0.2


@quick_and_long("n_fits, size", (40, 0.2), (400, 0.05))
def test_the_test_of_a_constant_ratio_has_its_size(n_fits, size):
    def p_value(seed, shape):
        model = lb.fit("Surv(t, d) ~ tv(arm) + w", lives(400, seed, shape), "cox")
        return model.anova().filter(term="tv(arm)")["p_value"].item()

    assert_covers([p_value(seed, "level") > size for seed in range(n_fits)], 1 - size)
    assert p_value(0, "fading") < 0.05


@both
def test_scores_out_of_sample_and_comparisons_prefer_the_true_model(name):
    data, formulas = lives(800, 7, "wave"), ["x + w", "x + s(w, k=8)", "tv(x) + s(w, k=8)"]
    formulas = [f"Surv(t, d) ~ {terms}" for terms in formulas]
    scores = [
        lb.fit(formula, data, name).validate(data, folds=3, times=[0.7]) for formula in formulas
    ]
    assert np.all(np.diff([score["concordance"] for score in scores]) > 0)
    assert np.all(np.diff([score["brier_0.7"] for score in scores]) < 0)
    if name == "cox":
        table = lb.compare(formulas, data, name)
        assert table.sort("aic")["formula"].to_list() == formulas[::-1]
    else:
        evidence = [lb.fit(formula, data).stats["log_evidence"] for formula in formulas]
        assert np.all(np.diff(evidence) > 0)


@both
def test_imputed_rows_keep_the_curve(name):
    data, formula = lives(400, 8, "straight"), "Surv(t, d) ~ tv(x, k=5) + w"
    holed = data.with_columns(x=pl.when(pl.col("id") % 6 > 0).then("x"))
    whole, filled = (
        lb.fit(formula, rows, name, impute=True).coefficients(times=[0.2, 2]).filter(term="x")
        for rows in (data, holed)
    )
    assert ((filled["estimate"] - whole["estimate"]).abs() < whole["std_error"]).all()
    assert (filled["std_error"] / whole["std_error"]).is_between(0.98, 1.35).all()


@pytest.mark.parametrize(
    ("formula", "name", "message"),
    [
        ("t ~ tv(x)", "auto", "needs a Surv"),
        ("Surv(t, d) ~ tv(x)", "weibull", "cox or bayes-hazard"),
        ("Surv(t, d) ~ tv(x):w", "cox", "can't be in an interaction"),
        ("Surv(t, d) ~ tv(g) + strata(g)", "cox", "both tv"),
        ("Surv(t, d) ~ tv(x) + tv(x, k=5)", "cox", "Keep one"),
        ("Surv(t, d) ~ tv(site)", "cox", "39 curves"),
        ("Surv(t, d) ~ tv(x, k=2)", "cox", "from 4 to 30"),
        ("Surv(t, d) ~ tv(s(w))", "cox", "several columns"),
        ("Surv(t * 0 + 1, d) ~ tv(x)", "auto", "two or more different times"),
        ("Surv(t, d) ~ tv(x) + (1 | site)", "cox", "takes no groups. Use bayes-hazard"),
        ("Surv(t, d) ~ s(w, shape='increasing')", "cox", "takes no shape"),
        ("Surv(t, d) ~ tv(x * 0)", "cox", r"no finite estimate for tv\(x \* 0\)"),
    ],
)
def test_what_cannot_be_fitted_is_named(formula, name, message):
    with pytest.raises(lb.InputError, match=message):
        lb.fit(formula, DATA, name)


@both
def test_what_cannot_be_asked_is_named(name):
    model, rows = whole_model(name), LATE.head(4)
    for ask, message in [
        (lambda: model.coefficients(times=[4]), "longer than 3"),
        (lambda: model.coefficients(times=[-1]), "times"),
        (lambda: model.coefficients(times=[]), "from 1 to"),
        (lambda: lb.fit("Surv(t, d) ~ x", DATA, name).coefficients(times=[1]), r"write tv\(x\)"),
        (lambda: model.suggest(rows, time=1), "no ratio that varies"),
        (lambda: model.plan(rows, [2], time=1, term="x"), "no ratio that varies"),
        (lambda: model.update(rows), "can't be updated"),
        (lambda: model.scorer(link=True), "can't be exported"),
        (lambda: lb.plot.hazard_ratio(model, "x"), r"among the tv\(\) terms"),
    ]:
        with pytest.raises(lb.InputError, match=message):
            ask()


@both
def test_a_saved_model_and_the_plot_give_the_same_ratios(name, tmp_path):
    model = whole_model(name)
    model.save(tmp_path / "model.json")
    loaded = lb.load(tmp_path / "model.json")
    assert loaded.predict(LATE, times=[1]).equals(model.predict(LATE, times=[1]))
    north, south = lb.plot.hazard_ratio(loaded, "g").lines[:2]
    table = model.coefficients(times=south.get_xdata())
    for line in north, south:
        close(line.get_ydata(), table.filter(term=line.get_label())["hazard_ratio"])
    printed = run("coefficients", tmp_path / "model.json", "--times", "0.5,2").stdout
    same_tables(pl.read_csv(printed.encode()), model.coefficients(times=[0.5, 2]))
    # The plain coefficient is the curve's average over the events.
    events = LATE.filter("d")
    at_events = model.coefficients(times=events["t"]).filter(term="w")["estimate"]
    average = model.coefficients().filter(term="w")["estimate"]
    close(average, [np.average(at_events, weights=events["n"])], 0, 1e-3)
