"""`best`, `suggest` and `plan`, against closed forms and against collecting the rows."""

import datetime as dt
import json

import numpy as np
import polars as pl
import pytest
from scipy import integrate, stats
from scipy.special import expit

import linbayes as lb
from tests.support import SEVERAL, close, no_warnings, run, same_tables, wide_table

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")

ARMS, SIZES, MEANS, SIGMA = list("abcd"), np.array([6, 3, 10, 2]), [1.0, 1.5, 1.2, 0.2], 2.0
OPTIONS = {"arm": ARMS}


@pytest.fixture(scope="module")
def arms():
    """Independent arms with known noise: the model, and each arm's posterior mean and sd."""
    data = {"arm": np.repeat(ARMS, SIZES), "y": np.repeat(MEANS, SIZES)}
    prior = lb.Prior({f"arm[{arm}]": (0, 5) for arm in ARMS})
    variances = 1 / (1 / 25 + SIZES / SIGMA**2)
    model = lb.fit("y ~ 0 + arm", data, prior=prior, sigma=SIGMA)
    return model, variances * SIZES * MEANS / SIGMA**2, np.sqrt(variances)


def mean_of_largest(means, sds):
    """Of independent Gaussians, by the integral of the survival function."""
    grid = np.linspace(-15, 15, 300_001)
    below = stats.norm.cdf(grid[:, None], means, np.maximum(sds, 1e-9)).prod(axis=1)
    return -15 + integrate.trapezoid(1 - below, grid)


def gain_of(counts, means, sds):
    shifts = np.sqrt(sds**2 - 1 / (1 / sds**2 + counts / SIGMA**2) + 1e-15)
    return mean_of_largest(means, shifts) - means.max()


@pytest.mark.parametrize("goal, sign", [("max", 1), ("min", -1)])
def test_best_of_gaussian_arms(arms, goal, sign):
    model, means, sds = arms
    found, grid = model.best(OPTIONS, goal=goal), np.linspace(-15, 15, 3001)[:, None]
    assert found["regret"].is_sorted()
    found, below = found.sort("arm"), stats.norm.logcdf(grid, sign * means, sds)
    each = stats.norm.pdf(grid, sign * means, sds) * np.exp(below.sum(axis=1)[:, None] - below)
    close(found["p_best"], integrate.trapezoid(each, grid, axis=0), rtol=0, atol=0.003)
    close(found["regret"], mean_of_largest(sign * means, sds) - sign * means, rtol=0.01)
    close(found["estimate", "lower"], np.c_[means, stats.norm.ppf(0.025, means, sds)], rtol=1e-6)


def test_a_cost_and_a_target(arms):
    model, means, sds = arms
    price = np.array([0.0, 1.0, 0.1, -0.5])
    found = model.best({"arm": ARMS, "price": price}, cost="price").sort("arm")
    close(found["regret"], mean_of_largest(means - price, sds) - means + price, rtol=0.01)
    close(found["estimate"], means, rtol=1e-6)
    values = -np.abs(np.random.default_rng(1).normal(means, sds, (10**6, 4)) - 0.5)
    found = model.best(OPTIONS, goal=0.5).sort("arm")
    close(found["regret"], values.max(axis=1).mean() - values.mean(axis=0), rtol=0.01)
    endless = model.plan(OPTIONS, 10**9, options=OPTIONS, goal=0.5)["gain"][0]
    close(endless, found["regret"].min(), rtol=0.02)


def test_the_gains_of_gaussian_arms(arms):
    model, means, sds = arms
    found, counts = model.suggest(OPTIONS, 4, goal="max"), np.zeros(4)
    for arm, gain in found["arm", "gain"].rows():
        now = gain_of(counts, means, sds)
        each = [gain_of(counts + one, means, sds) - now for one in np.eye(4)]
        assert arm == ARMS[np.argmax(each)]
        close(gain, max(each), rtol=0.02)
        counts[ARMS.index(arm)] += 1
    found, variances = model.suggest(OPTIONS, 6), sds**2
    for arm, gain in found["arm", "gain"].rows():
        falls = variances**2 / (variances + SIGMA**2)
        assert arm == ARMS[falls.argmax()]
        close(gain, falls.max() / 4, rtol=1e-6)
        variances[falls.argmax()] -= falls.max()


def test_a_gain_far_in_the_tail_keeps_its_digits(arms):
    model, means, sds = arms
    options = pl.DataFrame({"arm": ["a", "b"], "price": [4.0, 0.0]})
    shift, gap = sds[1] ** 2 / np.hypot(sds[1], SIGMA), means[1] - means[0] + 4
    exact = shift * stats.norm.pdf(gap / shift) - gap * stats.norm.sf(gap / shift)
    assert exact < 1e-12
    close(model.suggest(options, goal="max", cost="price")["gain"], [exact], rtol=0.02)


def test_a_plan_for_gaussian_arms(arms):
    (model, means, sds), copies = arms, np.array([0, 1, 5, 40, 10**8])
    found = model.plan(OPTIONS, copies, term="arm[b]", options=OPTIONS, goal="max")
    error = (1 / sds[1] ** 2 + copies / SIGMA**2) ** -0.5
    shift, z = np.sqrt(sds[1] ** 2 - error**2 + 1e-15), stats.norm.ppf(0.975)
    clear = stats.norm.sf(z * error, means[1], shift) + stats.norm.cdf(-z * error, means[1], shift)
    close(found["std_error", "p_clear"], np.c_[error, clear], rtol=1e-5)
    close(found["gain"], [gain_of(n, means, sds) for n in copies], rtol=0.01, atol=1e-4)
    close(found["gain"][-1], model.best(OPTIONS)["regret"][0], rtol=0.01)


def trial(kind, rng, eta, sites):
    if kind == "cluster":
        return eta + rng.normal(size=sites.max() + 1)[sites] * 0.7 + rng.normal(size=len(eta))
    return rng.random(len(eta)) < expit(eta) if kind == "logistic" else rng.poisson(np.exp(eta))


def refitted(kind, repeats):
    """The plan, and the gain and error that come of drawing the truth, new rows and refitting."""
    rng, grouped = np.random.default_rng(4), kind == "cluster"
    formula, name = ("y ~ t + (1 | site)", "auto") if grouped else ("y ~ t", f"bayes-{kind}")
    sites = np.repeat(np.arange(16), 5)
    old = pl.DataFrame({"t": sites % 2, "site": sites})
    old = old.with_columns(y=trial(kind, rng, np.full(80, 0.4), sites))
    model, options = lb.fit(formula, old, name), {"t": [0, 1]}
    now = model.best(options).sort("t")["estimate"]
    options = pl.DataFrame({"t": [0, 1], "price": [now[0], now[1] - 0.1 * abs(now[1] - now[0])]})
    copy = {"t": np.repeat([0, 1], 5), "site": np.repeat([98, 99], 5)}
    planned = model.plan(copy, 8, term="t", options=options, goal="max", cost="price")
    gains, errors = [], []
    for truth in model.sample(repeats, 1).to_dicts():
        eta = truth["Intercept"] + truth["t"] * (sites % 2)
        if grouped:
            sd = next(v for key, v in truth.items() if "site" in key and "sd" in key)
            y = eta + sd * rng.normal(size=16)[sites] + truth["sigma"] * rng.normal(size=80)
        else:
            y = trial(kind, rng, eta, sites)
        new = old.with_columns(site=pl.col("site") + 16, y=y)
        after = lb.fit(formula, pl.concat([old, new]), name)
        found = after.predict({"t": [0, 1]})
        gains.append(found["p_True" if kind == "logistic" else "mean"] - options["price"])
        errors.append(after.coefficients()["std_error"][1])
    # Each option's own mean is known, so only the gap between the two is left to chance.
    gaps = np.diff(gains, axis=1)[:, 0]
    gap = float(np.diff(now - options["price"])[0])
    return (
        planned.row(0, named=True),
        np.abs(gaps - gaps.mean() + gap).mean() / 2 - abs(gap) / 2,
        errors,
    )


@pytest.mark.calibration
@pytest.mark.parametrize("kind", ["logistic", "poisson", "cluster"])
def test_a_plan_against_collecting_the_rows(kind):
    planned, gain, errors = refitted(kind, 500)
    print(
        f"{kind}: {planned}; by refitting, an error of {np.mean(errors):.3g}, a gain of {gain:.3g}"
    )
    close(planned["std_error"], np.mean(errors), rtol=0.1)
    close(planned["gain"], gain, rtol=0.17)  # the noise of 500 refits


@pytest.mark.calibration
def test_p_best_is_calibrated():
    rng, stated, true = np.random.default_rng(0), [], []
    names = [f"v{at}" for at in range(8)]
    for _ in range(300):
        effects = rng.normal(size=8)
        data = {"v": np.repeat(names, 4), "y": effects.repeat(4) + 1.5 * rng.normal(size=32)}
        stated.append(lb.fit("y ~ (1 | v)", data).best({"v": names}).sort("v")["p_best"])
        true.append(effects == effects.max())
    stated, true = np.ravel(stated), np.ravel(true)
    for low, high in (0, 0.1), (0.1, 0.35), (0.35, 1):
        chosen = (stated >= low) & (stated <= high)
        print(f"Stated {stated[chosen].mean():.0%}, and true {true[chosen].mean():.0%}")
        close(stated[chosen].mean(), true[chosen].mean(), rtol=0, atol=0.05)


def test_more_rows_of_known_groups_cannot_do_what_more_groups_do():
    rng, sites = np.random.default_rng(0), np.repeat(np.arange(12), 10)
    data = pl.DataFrame(
        {"t": sites % 2, "site": sites, "y": trial("cluster", rng, 0.0 * sites, sites)}
    )
    model, copies = lb.fit("y ~ t + (1 | site)", data, "reml"), np.array([0, 1, 10**6])
    group, noise = model.scales()["estimate"][0] ** 2, model.stats["sigma"] ** 2
    known = model.plan(data, copies, term="t")["std_error"]
    close(known, np.sqrt((group + noise / 10 / (1 + copies)) / 3), rtol=1e-5)
    fresh = model.plan(data.with_columns(pl.col("site") + 50), copies, term="t")["std_error"]
    close(fresh, np.sqrt((group + noise / 10) / 3 / (1 + copies)), rtol=1e-5)
    with pytest.warns(lb.DataWarning, match="each is taken to bring one of its own"):
        single = model.plan({"t": [0, 1]}, 6, term="t")["std_error"]
    close(single**-2, [known[0] ** -2 + 3 / (group + noise)], rtol=1e-5)


def test_levels_are_ranked_with_shrinkage():
    rng, sizes = np.random.default_rng(0), np.array([1, *[30] * 11])
    means = np.array([2.2, 1.5, *rng.normal(0, 0.5, 10)])
    data = pl.DataFrame({"v": np.repeat(range(12), sizes), "y": np.repeat(means, sizes)})
    model = lb.fit(
        "y ~ (1 | v)",
        data.with_columns(pl.col("y") + np.resize([1.5, -1.5], 331) * (data["v"] > 0).to_numpy()),
    )
    found = model.best({"v": range(12)})
    assert found["v"][0] == 1
    close(found.sort("v")["estimate"], model.predict({"v": list(range(12))})["mean"])


ROUTES = {
    "population": ("c", " + (1 | h)", "auto", {}),
    "logged": ("log(v)", " + (1 + a | h)", "auto", {}),
    "series": ("y", " + ar1(w | h)", "auto", {}),
    "cox": ("Surv(u, e)", "", "cox", {}),
    "hazard": ("Surv(u, e)", " + (1 | h)", "auto", {}),
    "weibull": ("Surv(u, e)", "", "bayes-weibull", {}),
    "ols": ("y", "", "ols", {}),
} | {name: SEVERAL[name] for name in ("inflated", "hurdle", "ends", "spread", "laplace")}


@pytest.mark.parametrize("route", ROUTES)
def test_every_kind_of_model_agrees_with_its_other_answers(route, tmp_path):
    (response, more, name, options), data = ROUTES[route], wide_table(400)
    model = lb.fit(f"{response} ~ a + b + g{more}", data, name, **options)
    model.save(tmp_path / "model.json")
    model, asked = lb.load(tmp_path / "model.json"), {"time": 4.0} if "Surv" in response else {}
    choices = {"a": 0.2, "b": 0.0, "g": ["east", "north", "south"]}
    best = model.best(choices, goal="min", **asked)
    units = {"units": "original"} if route == "logged" else {}
    means = model.means("g", data[:1], given={"a": 0.2, "b": 0}, **asked, **units)
    width, names = (
        (means["upper"] - means["lower"]).to_numpy()[:, None],
        ["estimate", "lower", "upper"],
    )
    close(
        best.sort("g")[names].to_numpy() / width, means[names].to_numpy() / width, rtol=0, atol=0.05
    )
    close(best["p_best"].sum(), 1)
    # The training rows again, in new groups, are as much information again.
    again = data.with_columns(h=pl.col("h") + "'")
    found = model.plan(again, [0, 1, 10**7], term="b", options=choices, goal="min", **asked)
    error = model.coefficients().filter(term="b")["std_error"][0]
    close(found["std_error"][0], error, rtol=1e-6)
    if not asked:  # a new row's time is watched otherwise
        close(found["std_error"][1], error / np.sqrt(2), rtol=0.1)
    close(found["gain"][2], best["regret"][0], rtol=0.15)
    row = model.suggest(choices, **asked)
    close(model.plan(row, 1, options=choices, **asked)["gain"], row["gain"], rtol=0.02)


@pytest.mark.parametrize("name", ["cox", "bayes-hazard", "bayes-weibull"])
def test_new_rows_are_watched_for_the_time_that_is_asked_about(name):
    rng = np.random.default_rng(0)
    x = rng.normal(size=1000)
    time = np.exp(1 + x / 4) * rng.weibull(2, len(x))
    data = {"x": x, "t": np.minimum(time, 2), "e": time < 2}
    errors = lb.fit("Surv(t, e) ~ x", data, name).plan(data, [0, 3], term="x", time=2)["std_error"]
    close(errors[1], errors[0] / 2, rtol=0.06)


def test_trials_and_weights_are_counts_and_ratings_can_be_planned():
    data = wide_table()
    model = lb.fit("cbind(m, o) ~ a", data)
    once = model.plan({"a": [-1, 1], "m": [4, 4], "o": [6, 6]}, 1, term="a")
    same_tables(once.drop("copies"), model.plan({"a": [-1, 1]}, 10, term="a").drop("copies"))
    model = lb.fit("r ~ a", data, "ordinal", weights="w", weight_type="count")
    error = model.coefficients().filter(term="a")["std_error"][0]
    close(model.plan(data, 3, term="a")["std_error"], [error / 2], rtol=0.03)


@pytest.mark.parametrize("size", [2, 6])
def test_ranges_find_the_top_of_a_tilted_ridge(size):
    rng = np.random.default_rng(size)
    x, top = rng.uniform(-1, 1, (300, size)), rng.uniform(-0.6, 0.6, size)
    y = -((x - top) ** 2).sum(axis=1) - 3 * (x - top).sum(axis=1) ** 2 + 0.02 * rng.normal(size=300)
    names = [f"x{at}" for at in range(size)]
    data = pl.DataFrame(1000 + 50 * x, names).with_columns(y=y, g=np.resize(["p", "q"], 300))
    terms = " + ".join([f"({' + '.join(names)})**2", *(f"I({name}**2)" for name in names)])
    model = lb.fit(f"y ~ g + {terms}", data.with_columns(pl.col("y") + (pl.col("g") == "q")), "ols")
    found = model.best(dict.fromkeys(names, (950, 1050)) | {"g": ["p", "q"]})
    assert found.height <= 300 and found["g"][0] == "q" and not found["on_edge"][0]
    close(found[names].row(0), 1000 + 50 * top, rtol=0, atol=1.0)


@pytest.mark.slow
def test_edges_and_options_outside_the_rows_are_marked():
    data = {"x": [1, 2, 3, 4, 5, 6], "y": [1.2, 1.9, 3.3, 3.8, 5.1, 6.2]}
    model = lb.fit("y ~ x", data)
    with pytest.warns(lb.DataWarning, match="on the edge of the range of x"):
        assert model.best({"x": (2, 5)})["x", "outside", "on_edge"].row(0) == (5, False, True)
    with pytest.warns(lb.DataWarning, match="outside the training rows in x"):
        assert model.best({"x": [2, 9]})["outside"].to_list() == [True, False]
    with no_warnings():
        close(model.best({"x": (1, 6)}, goal=3.58)["x"][0], 3.5, rtol=0.01)
        assert sorted(model.suggest({"x": (1, 6)}, 4)["x"]) == [1, 1, 6, 6]
    with pytest.warns(lb.DataWarning, match="sampling distribution"):
        lb.fit("y ~ x", data, "ols").best({"x": [2, 3]})
    days = [dt.date(2026, 3, day) for day in (1, 6, 11, 16, 21, 26)]
    model = lb.fit("y ~ x", data | {"x": days})
    assert model.best({"x": (days[0], days[-1])})["x"][0] == days[-1]


@pytest.mark.parametrize(
    "formula, call, message",
    [
        ("y ~ a + b", lambda m: m.best({"a": [1, 2]}), "lack b"),
        ("y ~ a", lambda m: m.best({"a": [1], "z": [1]}), '"z" is not a predictor'),
        ("y ~ a", lambda m: m.best({"a": (2, 2)}), "range of a.*is empty"),
        ("y ~ a", lambda m: m.best({"a": []}), "for a is empty"),
        ("y ~ a", lambda m: m.best({"a": [1, None]}), "a is empty in row 2"),
        ("y ~ log(v)", lambda m: m.best({"v": (0, 1)}), "once v is set to 0"),
        ("y ~ g", lambda m: m.best({"g": ["west"]}), "never saw"),
        ("y ~ a", lambda m: m.best({"a": [1]}, goal="most"), "goal must be"),
        ("y ~ a", lambda m: m.best({"a": [1]}, cost="price"), "price"),
        ("y ~ a", lambda m: m.best({"a": [1]}, time=3), "model of times"),
        ("c ~ a", lambda m: m.best({"a": [1]}, goal=1.5), "between 0 and 1"),
        ("k ~ a", lambda m: m.best({"a": [1]}), "3 classes"),
        ("Surv(u, e) ~ a", lambda m: m.best({"a": [1]}), "Give time="),
        ("Surv(u, e) ~ a", lambda m: m.plan({"a": [1]}, 1, term="a"), "how long"),
        ("y ~ a + b", lambda m: m.best({"a": range(10**9), "b": range(999)}), "too many options"),
        ("y ~ a", lambda m: m.suggest({"a": [1]}, 0), "n must be"),
        ("y ~ a", lambda m: m.suggest({"a": [1]}, cost="a"), "against a goal"),
        ("y ~ a", lambda m: m.plan({"a": [1]}, [1]), "needs a term"),
        ("y ~ a", lambda m: m.plan({"a": [1]}, [1.5], term="a"), "copies must be"),
        ("y ~ a", lambda m: m.plan({"a": [1]}, [1], term="z"), "z"),
    ],
)
def test_bad_questions(formula, call, message):
    with pytest.raises(lb.InputError, match=message):
        call(lb.fit(formula, wide_table()))


@pytest.mark.slow
def test_a_loop_of_experiments_on_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    wide_table(60).write_csv("runs.csv")
    run("fit", "runs.csv", "y ~ a + g + (1 | h)", "-o", "m.json")
    choices = "a=-1..1", "g=east,north"
    found = json.loads(run("best", "m.json", *choices, "--goal", "-2", "--json").stdout)
    expected = lb.load("m.json").best({"a": (-1, 1), "g": ["east", "north"]}, goal=-2)
    assert found == expected.to_dicts()
    run("suggest", "m.json", *choices, "-n", 3, "-o", "next.csv")
    run("suggest", "m.json", *choices, "-n", 2, "--goal", "max", "-o", "next.csv")
    sheet = pl.read_csv("next.csv")
    assert sheet["h", "y"].rows() == [(None, None)] * 2
    sheet.with_columns(y=pl.Series([1.0, 2.0]), h=pl.lit("h1")).write_csv("next.csv")
    assert "would be lost" in run("suggest", "m.json", *choices, "-o", "next.csv", status=2).stderr
    run("update", "m.json", "next.csv", "-o", "m.json")
    assert lb.load("m.json").stats["n_rows"] == 62
    arguments = "a=-1,1", "g=east", "--copies", "1,10", "--term", "a", "--options", "runs.csv"
    assert run("plan", "m.json", *arguments).stdout.startswith("copies,std_error,p_clear,gain\n1,")


def test_the_plots_show_the_tables():
    data, choices = wide_table(), {"a": (-1, 1), "b": (-1, 1), "g": ["east", "south"]}
    model = lb.fit("y ~ a * b + g", data)
    best, runs = model.best(choices), model.suggest(choices, 3)
    ax = lb.plot.surface(model, data, "a", "b", best=best, suggested=runs)
    marks = {each.get_label(): each.get_offsets() for each in ax.collections}
    close(marks["Best"], best["a", "b"][:1])
    close(marks["Suggested"], runs["a", "b"])
    assert best["g"][0] in ax.get_title("left")
    segments = lb.plot.best(best, most=4).collections[0].get_segments()
    close([each[:, 0] for each in segments], best["lower", "upper"][:4])
    planned = model.plan(runs, [1, 10], term="a:b")
    close(lb.plot.plan(planned).lines[0].get_xydata(), planned["copies", "p_clear"])
