"""The log and identity links, the complementary log-log, and a fixed Tweedie power."""

import contextlib
import itertools
import json
import sqlite3
import warnings

import mpmath as mp
import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from scipy import optimize, special, stats

import linbayes as lb
from linbayes.core.families.additive import Additive, Positive
from linbayes.core.families.binomial import Binomial
from linbayes.core.families.family import LOG_DISPERSION
from linbayes.core.families.gamma import Gamma
from linbayes.core.families.negbin import NegativeBinomial
from linbayes.core.families.poisson import Poisson
from linbayes.core.families.registry import probability_link
from tests.rates import assert_covers, holds
from tests.support import close, numbers, run, same_models, same_tables

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")
LINKS = sm.families.links
INVERSES = {
    "log": lambda eta: np.exp(np.minimum(eta, 0)),
    "identity": lambda eta: np.clip(eta, 0, 1),
    "cloglog": lambda eta: -np.expm1(-np.exp(np.minimum(eta, 9))),
}
COMPLEMENTS = {
    "log": lambda eta: -np.expm1(np.minimum(eta, 0)),
    "identity": lambda eta: np.clip(1 - eta, 0, 1),
    "cloglog": lambda eta: np.exp(-np.exp(np.minimum(eta, 9))),
}
# By case: the model, its options, its peer, the intercept and slopes, and the groups' sd.
CASES = {
    "risk-ratio": ("logistic", {"link": "log"}, sm.families.Binomial, [-1.6, 0.5, 0.4], 0.15),
    "risk-difference": (
        "logistic",
        {"link": "identity"},
        sm.families.Binomial,
        [0.3, 0.2, 0.15],
        0.05,
    ),
    "counts": ("poisson", {"link": "identity"}, sm.families.Poisson, [3, 3, 1], 0.5),
    "negbin": ("negbin", {"link": "identity"}, None, [3, 3, 1], 0.5),
    "amounts": ("gamma", {"link": "identity"}, None, [300, 300, 100], 50),
    "shares": ("beta", {"link": "log"}, None, [-1.6, 0.5, 0.4], 0.15),
    "power": ("tweedie", {"power": 1.5}, None, [0.5, 0.8, 0.3], 0.3),
    "claims": ("tweedie", {"link": "identity"}, None, [3, 3, 1], 0.5),
    "measurements": ("reml", {"link": "log"}, sm.families.Gaussian, [0.5, 0.8, 0.3], 0.3),
}


def simulated(case, n=400, seed=0, n_groups=0):
    name, options, _, truth, sd = CASES[case]
    rng = np.random.default_rng(seed)
    x, arm, g = rng.uniform(size=n), rng.integers(2, size=n), np.arange(n) % (n_groups or 10)
    eta = truth[0] + truth[1] * x + truth[2] * arm
    if n_groups:
        eta += rng.normal(0, sd, n_groups)[g]
    mean = eta if options.get("link") == "identity" else np.exp(eta)
    y = {
        "logistic": lambda: (rng.random(n) < mean) * 1,
        "poisson": lambda: rng.poisson(mean),
        "negbin": lambda: rng.poisson(mean * rng.gamma(3, 1 / 3, n)),
        "gamma": lambda: rng.gamma(3, mean / 3),
        "beta": lambda: rng.beta(20 * mean, 20 * (1 - mean)),
        "tweedie": lambda: rng.gamma(rng.poisson(mean**0.5), mean**0.5),
        "reml": lambda: rng.normal(mean, 1.5),
    }[name]()
    return pl.DataFrame({"y": y, "x": x, "arm": arm, "g": g})


def fitted(case, rows, terms="x + arm", *, bayesian=False, **more):
    name, options, *_ = CASES[case]
    twin = "bayes-linear" if name == "reml" else f"bayes-{name}"
    return lb.fit(f"y ~ {terms}", rows, twin if bayesian else name, **options, **more)


def peer_of(rows, family, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the link may leave the family's range
        x = sm.add_constant(rows["x", "arm"].to_numpy())
        return sm.GLM(rows["y"].to_numpy(), x, family, **options).fit(tol=1e-13)


def estimates(model):
    return model.coefficients()["estimate", "std_error"].to_numpy().T


@pytest.mark.parametrize("eta", [-700, -38, -4.7, -4.5, -1e-3, 0.3, 3, 6])
def test_the_cloglog_links_tails(eta):
    link = probability_link("cloglog")
    with mp.workdps(400):
        expected = [
            float(mp.diff(lambda x: mp.log(-mp.expm1(-mp.exp(x))), eta, n)) for n in range(4)
        ]
    close(np.ravel(link.log_inverse_terms(np.array([float(eta)]), 3)), expected, 1e-10)
    close(link.log_complement(np.array([float(eta)])), [-np.exp(eta)])


@pytest.mark.parametrize("name", INVERSES)
@pytest.mark.parametrize("power", [1.0, 0.3])
@pytest.mark.parametrize(
    "mean, sd", [(-0.5, 0.05), (0.3, 0.01), (0.02, 0.05), (1.1, 0.1), (-0.1, 0.7), (-3, 2), (2, 9)]
)
def test_averages_over_a_gaussian(name, mean, sd, power):
    link, eta = probability_link(name), mean + sd * np.linspace(-25, 25, 200_001)
    weights = stats.norm.pdf(eta, mean, sd) * (eta[1] - eta[0])
    means, variances = np.full(2, float(mean)), np.full(2, sd**2.0)
    terms = Binomial(link=link).tilted(np.array([1, 0]), means, variances, np.full(2, power))
    for found, chances in zip(terms.T, (INVERSES[name](eta), COMPLEMENTS[name](eta)), strict=True):
        if (mass := weights @ chances**power) > 1e-100:
            tilted, z = weights * chances**power / mass, (eta - mean) / sd
            expected = [np.log(mass), tilted @ z, 1 - tilted @ (z - tilted @ z) ** 2]
            close(found * [1, sd, sd**2], expected, 0, 2e-6 if power == 1 else 2e-3)
    chances = INVERSES[name](eta)
    close(link.mean(means, variances)[0], weights @ chances, 3e-5)
    close(link.moments(means, variances)[1][0], weights @ chances**2, 1e-5)
    close(
        link.derivatives(means, variances)[0][0],
        weights @ (chances * (eta - mean)) / sd**2,
        1e-4,
        1e-9,
    )


@pytest.mark.parametrize("name", ["log", "identity"])
@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_risks_derivatives_are_those_of_its_log_even_past_the_edge(name, is_mirror):
    link = probability_link(name).mirrored if is_mirror else probability_link(name)
    edges = [edge for edge in link.edges if np.isfinite(edge)]
    near = np.add.outer(edges, link.rounding * np.array([-30, -7, -1.0, 0.2, 2, 7, 9])).ravel()
    step = link.rounding / 1e3
    terms, up, down = (np.array(link.log_inverse_terms(near + h, 3)) for h in (0, step, -step))
    units = link.rounding ** np.arange(1, 4)[:, None]
    close(terms[1:] * units, (up - down)[:3] / (2 * step) * units, 1e-4, 1e-4)
    far = np.array([-1e9, -50, -1.5, -0.4, 0.4, 1.5, 50, 1e9])
    assert np.isfinite(link.log_inverse_terms(far, 3)).all()
    close(np.exp([link.log_inverse(far), link.log_complement(far)]).sum(axis=0), np.ones(8))


@pytest.mark.parametrize("base", [Poisson(), NegativeBinomial(), Gamma()], ids=type)
def test_an_additive_familys_derivatives_and_integrals(base):
    def family(log_dispersion=-1.0):
        return Additive(base=base, link=Positive(3.0)).at(np.exp(log_dispersion))

    y, eta = np.array([0.0 if base.response.whole else 0.1, 2, 9]), np.array([0.7, 2.5, 4.0])
    close(family().loss(y, eta), base.at(np.exp(-1.0)).loss(y, np.log(eta)))
    jet = family().log_density_jet(y, eta, 3)
    close(
        [-jet.derivative(*[0] * n) for n in (1, 2, 3)],
        [*family().derivatives(y, eta), family().third(y, eta)],
        1e-9,
        1e-12,
    )
    for key in [(), (0,), (0, 0), (LOG_DISPERSION,), (LOG_DISPERSION, 0)]:
        up, down = (family().log_density_jet(y, eta + h, 2) for h in (1e-5, -1e-5))
        change = up.derivative(*key) - down.derivative(*key) if key else up.value - down.value
        close(jet.derivative(*key, 0) + 0 * y, change / 2e-5 + 0 * y, 1e-5, 1e-7)
    z = np.linspace(-14, 14, 40_001)[:, None]
    for mean, sd in (0.3, 0.5), (-0.5, 0.6), (3, 0.1), (2, 4):
        masses = stats.norm.pdf(z) * (z[1] - z[0]) * np.exp(-family().loss(y, mean + sd * z))
        shift = (masses * z).sum(axis=0) / masses.sum(axis=0)
        spread = (masses * (z - shift) ** 2).sum(axis=0) / masses.sum(axis=0)
        terms = family().tilted(y, np.full(3, float(mean)), np.full(3, sd**2.0), 1.0)
        close(
            terms * [[1], [sd], [sd**2]], [np.log(masses.sum(axis=0)), shift, 1 - spread], 0, 1e-3
        )


@pytest.mark.parametrize("case", ["risk-ratio", "risk-difference", "counts"])
def test_estimates_and_errors_are_those_of_a_glm(case):
    rows, (_, options, family, *_) = simulated(case), CASES[case]
    rows = rows.with_columns(w=pl.col("g") % 3 + 1)
    link = LINKS.Log() if options["link"] == "log" else LINKS.Identity()
    model = fitted(case, rows, weights="w", weight_type="count")
    peer = peer_of(rows, family(link), freq_weights=rows["w"].to_numpy())
    close(estimates(model), [peer.params, peer.bse], 1e-6)
    close(model.stats["log_likelihood"], peer.llf)
    robust = fitted(case, rows, errors="robust")
    close(estimates(robust)[1], peer_of(rows, family(link)).bse, 0.1)


def test_additive_counts_and_amounts_have_their_peers_estimates():
    rows = simulated("amounts")
    model, peer = fitted("amounts", rows), peer_of(rows, sm.families.Gamma(LINKS.Identity()))
    errors = peer.bse / np.sqrt(peer.scale * model.stats["shape"])
    close(estimates(model), [peer.params, errors], 1e-6)
    model = fitted("negbin", rows := simulated("negbin"))
    peer = peer_of(rows, sm.families.NegativeBinomial(LINKS.Identity(), 1 / model.stats["theta"]))
    close(estimates(model), [peer.params, peer.bse], 1e-6)


@pytest.mark.parametrize("power", [1.2, 1.5, 1.9])
@pytest.mark.parametrize(
    "kind, argument", [("count", "freq_weights"), ("precision", "var_weights")]
)
def test_a_fixed_power_gives_the_table_of_a_glm(power, kind, argument):
    rows = simulated("power").with_columns(pl.col("y") * 1e4, w=pl.col("g") % 3 + 1)
    model = lb.fit("y ~ x + arm", rows, "tweedie", power=power, weights="w", weight_type=kind)
    peer = peer_of(rows, sm.families.Tweedie(var_power=power), **{argument: rows["w"].to_numpy()})
    close(estimates(model), [peer.params, peer.bse], 1e-5)
    p_values = 2 * stats.t.sf(np.abs(peer.tvalues), peer.df_resid)
    close(model.coefficients()["p_value"][1:], p_values[1:], 1e-3)
    assert model.stats["power"] == power


def test_the_learned_power_when_fixed_gives_the_same_fit_with_a_parameter_less():
    rows = simulated("power")
    free = lb.fit("y ~ x + arm", rows, "tweedie")
    fixed = lb.fit("y ~ x + arm", rows, "tweedie", power=free.stats["power"])
    for name, change in ("log_likelihood", 0), ("dispersion", 0), ("aic", -2):
        close(fixed.stats[name], free.stats[name] + change, 1e-5)
    estimator = lb.TweedieRegression(power=1.3).fit(
        rows["x", "arm"].to_numpy(), rows["y"].to_numpy()
    )
    close(
        estimator.coef_, estimates(lb.fit("y ~ x + arm", rows, "tweedie", power=1.3))[0, 1:], 1e-6
    )


@pytest.mark.parametrize("bayesian", [False, True])
def test_coefficients_are_the_risk_ratio_and_the_risk_difference(bayesian, tmp_path):
    rows = simulated("risk-ratio")
    ratio, difference = (
        fitted(c, rows, bayesian=bayesian) for c in ("risk-ratio", "risk-difference")
    )
    ends = ["estimate", "lower", "upper"]
    of_ratio = ratio.coefficients()["risk_ratio", "risk_ratio_lower", "risk_ratio_upper"].row(2)
    slack = 0.02 if bayesian else 1e-7  # the mean of a ratio is not the exponential of its log's
    close(ratio.effects("arm", rows, at=[0, 1], ratio=True)[ends].row(0), of_ratio, slack)
    close(
        difference.effects("arm", rows)[ends].row(0), difference.coefficients()[ends].row(2), slack
    )
    assert not [name for name in difference.coefficients().columns if "ratio" in name]
    for model, words in (ratio, "risk ratio"), (difference, "risk difference"):
        assert words in model.summary() and "odds" not in model.summary().lower()
        if not bayesian:
            model.report(rows, tmp_path / "page.html")
            page = (tmp_path / "page.html").read_text()
            assert words.capitalize() in page and "odds" not in page.lower()
    assert (
        "ratio" in fitted("shares", simulated("shares"), bayesian=bayesian).coefficients().columns
    )


@pytest.mark.parametrize("link", ["log", "identity"])
@pytest.mark.parametrize("events", [(3, 9), (24, 28)])
def test_a_small_trials_posterior_matches_quadrature(link, events):
    rows = {"arm": [0, 1], "ill": events}
    model = lb.fit("cbind(ill, 30 - ill) ~ arm", rows, "bayes-logistic", link=link)
    axis = np.linspace(-7, 0, 700) if link == "log" else np.linspace(0, 1, 700)
    first, second = np.meshgrid(axis[1:-1], axis[1:-1])
    unit = probability_link(link).unit
    logs = stats.norm.logpdf((first + second) / 2, 0, 10 * unit)
    logs += stats.norm.logpdf(second - first, 0, 2.5 * unit / 0.5)
    for eta, count in zip((first, second), events, strict=True):
        logs += stats.binom.logpmf(count, 30, INVERSES[link](eta))
    weights, points = (
        special.softmax(logs).ravel(),
        np.array([first, second - first]).reshape(2, -1),
    )
    mean = points @ weights
    sd = np.sqrt((points - mean[:, None]) ** 2 @ weights)
    close((estimates(model) - [mean, sd]) / sd, np.zeros((2, 2)), 0, 0.02)


@pytest.mark.parametrize("case", ["risk-ratio", "risk-difference", "counts"])
def test_groups_maximise_the_integrated_likelihood(case):
    rows = simulated(case, 900, n_groups=15)
    model, z = fitted(case, rows, "x + arm + (1 | g)"), np.linspace(-5, 5, 41)[:, None]
    x, y = sm.add_constant(rows["x", "arm"].to_numpy()), rows["y"].to_numpy()

    def loss(point):
        eta = x @ point[:3] + point[3] * z
        if case == "counts":
            logs = special.xlogy(y, np.maximum(eta, 1e-9)) - np.maximum(eta, 0)
        else:
            chances = INVERSES[CASES[case][1]["link"]](eta)
            logs = np.log(np.where(y, chances, 1 - chances) + 1e-12)
        return -special.logsumexp(logs.reshape(41, -1, 15).sum(axis=1) - z**2 / 2, axis=0).sum()

    found, errors = estimates(model)
    start = np.append(found, model.scales()["estimate"][0])
    best = optimize.minimize(loss, start * 1.05, method="Nelder-Mead", tol=1e-4).x
    close((found - best[:3]) / errors, np.zeros(3), 0, 0.2)
    close(start[3], abs(best[3]), 0, 0.15 * CASES[case][4])


@pytest.mark.parametrize("case", CASES)
def test_where_the_rows_are_plenty_they_decide(case):
    rows = simulated(case, 12_000)
    (classical, errors), posterior = (
        estimates(fitted(case, rows, bayesian=b)) for b in (False, True)
    )
    close((posterior - [classical, errors]) / errors, np.zeros((2, 3)), 0, 0.1)
    close((classical - CASES[case][3]) / errors, np.zeros(3), 0, 3.5)


@pytest.mark.parametrize("bayesian", [False, True])
@pytest.mark.parametrize("terms", ["x + arm", "s(x, k=5) + arm + (1 | g)"])
@pytest.mark.parametrize("unit", [1e-9, 1e7])
def test_an_amounts_units_do_not_matter(terms, bayesian, unit):
    rows = simulated("amounts", 120, n_groups=8)
    scaled = rows.with_columns(pl.col("y") * unit, pl.col("x") / unit + 5 / unit)
    plain, other = (fitted("amounts", r, terms, bayesian=bayesian) for r in (rows, scaled))
    close(numbers(other.predict(scaled[:9])) / unit, numbers(plain.predict(rows[:9])), 1e-4)
    ends = ["estimate", "lower", "upper"]
    expected = plain.effects("arm", rows[:9])  # which a Bayesian fit takes from draws
    close(
        other.effects("arm", scaled[:9])[ends] / unit,
        expected[ends],
        0,
        0.01 * expected["std_error"][0],
    )


@pytest.mark.parametrize("bayesian", [False, True])
@pytest.mark.parametrize("case", [*CASES, "cloglog"])
def test_predictions_stay_in_range_and_exports_and_files_follow(case, bayesian, tmp_path):
    if case == "cloglog":
        rows, name = simulated("risk-ratio", 300, n_groups=6), "bayes-" * bayesian + "logistic"
        model = lb.fit("y ~ x + arm + (1 | g)", rows, name, link=case)
    else:
        rows = simulated(case, 300, n_groups=6)
        model = fitted(case, rows, "x + arm + (1 | g)", bayesian=bayesian)
    new = pl.DataFrame({"x": [-9.0, -1.4, 0.5, 2.6, 9] * 2, "arm": 1, "g": [0] * 5 + [99] * 5})
    predicted = model.predict(new, level=0.9)
    assert numbers(predicted).min() >= 0 or case == "measurements"
    if case in ("risk-ratio", "risk-difference", "shares", "cloglog"):
        assert numbers(predicted).max() <= 1
    model.save(tmp_path / "m.json")
    same_models(lb.load(tmp_path / "m.json"), model, new)
    mean = predicted["p_1" if model.classes else "mean"].to_numpy()
    scored = list(map(model.scorer(), new.iter_rows(named=True)))
    # An export leaves out the coefficients' own uncertainty, which a classical mean lacks too.
    close(
        *(([scored[2], scored[7]], mean[[2, 7]], 0.02) if bayesian else (scored, mean, 1e-4, 1e-6))
    )
    with sqlite3.connect(":memory:") as database:
        database.execute("create table t (x, arm, g)")
        database.executemany("insert into t values (?, ?, ?)", new.rows())
        in_sql = database.execute(f"select {model.to_sql('sqlite')} from t").fetchall()
    close(np.ravel(in_sql), scored, 1e-6, 1e-7)
    if model.classes:
        close(model.scorer(outcome=0)(new.row(7, named=True)), 1 - scored[7], 1e-7)


@pytest.mark.parametrize("case", ["counts", "amounts"])
def test_a_new_rows_distribution_near_the_edge_is_that_of_its_draws(case):
    model = fitted(case, simulated(case, 100), bayesian=True, errors="classical")
    new = pl.DataFrame({"x": [-0.9, 0.5], "arm": 0})
    draws, rng = model.sample(200_000, 0), np.random.default_rng(0)
    mean = np.maximum(draws["Intercept"].to_numpy() + np.outer(new["x"], draws["x"]), 0)
    shape = None if case == "counts" else draws["shape"].to_numpy()
    y = rng.poisson(mean) if shape is None else rng.gamma(shape, mean / shape)
    predicted = model.predict(new, quantiles=[0.9])
    expected = [y.mean(axis=1), y.std(axis=1), np.quantile(y, 0.975, axis=1)]
    close(predicted["mean", "std", "upper"].to_numpy().T, expected, 0.02)


def test_additive_counts_that_vary_more_are_widened():
    rows = simulated("negbin", 3000)
    model = fitted("counts", rows, bayesian=True)
    close(estimates(model)[1], estimates(fitted("counts", rows, errors="robust"))[1], 0.05)
    new = simulated("negbin", 2000, seed=1)
    predicted = model.predict(new, level=0.8)
    assert holds(predicted, new["y"], closed=False).mean() < 0.8 < holds(predicted, new["y"]).mean()
    close(predicted["std"].mean(), (new["y"] - predicted["mean"]).std(), 0.06)


@pytest.mark.parametrize("bayes", ["", "bayes-"])
@pytest.mark.parametrize(
    "response, name, link, counts, message",
    [
        ("cbind(k, 20 - k)", "logistic", "log", [2, 12, 20, 20], "probability of 1.*ratio=True"),
        ("cbind(k, 20 - k)", "logistic", "identity", [0, 0, 3, 15], "probability of 0.*difference"),
        ("k", "poisson", "identity", [0, 0, 3, 15], "mean of 0.*Drop link"),
    ],
)
def test_a_fit_at_the_edge_is_refused(response, name, link, counts, message, bayes):
    with pytest.raises(lb.SeparationError, match=f"at the edge of its range.*{message}"):
        lb.fit(f"{response} ~ x", {"x": range(4), "k": counts}, bayes + name, link=link)


@pytest.mark.parametrize("link", ["log", "identity"])
def test_a_fit_is_refused_only_if_the_constrained_maximum_is_at_the_edge(link):
    rng, x, n_refused = np.random.default_rng(0), np.linspace(0, 1, 60), 0
    for _ in range(25):
        y = (rng.random(60) < 0.1 + 0.8 * x) * 1

        def loss(ends, y=y):  # in the risks at the two ends, which have simple bounds
            risks = np.geomspace(*ends, 60) if link == "log" else np.linspace(*ends, 60)
            return -np.log(np.where(y, risks, 1 - risks)).sum()

        best = optimize.minimize(loss, [0.3, 0.6], bounds=[(1e-9, 1 - 1e-9)] * 2, tol=1e-13)
        try:
            model = lb.fit("y ~ x", {"x": x, "y": y}, "logistic", link=link)
        except lb.SeparationError:
            n_refused += 1
            assert min(best.x.min(), 1 - best.x.max()) < 1e-5
        else:
            close(model.predict({"x": [0, 1]})["p_1"], best.x, 0, 1e-4)
    assert 3 < n_refused < 22


@pytest.mark.parametrize(
    "formula, name, options, message",
    [
        ("g ~ x", "ordinal", {"link": "log"}, "is for two classes"),
        (
            "y ~ x",
            "negbin",
            {"link": "identity", "zeros": "~ 1"},
            "takes no noise, zeros or hurdle",
        ),
        ("y ~ offset(log(x))", "poisson", {"link": "identity"}, "offset would be added"),
        ("Surv(x, arm) ~ y", "bayes-gamma", {"link": "identity"}, "takes no Surv"),
        ("I(g / 9) ~ x", "beta", {"link": "identity"}, "exactly 0 or 1"),
        ("y ~ x", "ridge", {"link": "log"}, "For a log link, use ols"),
        ("y ~ x", "auto", {"link": "log", "sigma": 1}, "takes no sigma"),
        ("y ~ x", "reml", {"link": "log", "noise": "~ x"}, "takes no noise"),
        ("between(y, y + 1) ~ x", "bayes-linear", {"link": "log"}, "takes no between"),
        ("I(-y) ~ x", "ols", {"link": "log"}, "needs a mean above 0"),
        ("I(y - 7 * arm) ~ arm", "ols", {"link": "log"}, "no finite estimate for arm"),
        ("y ~ x", "tweedie", {"power": 2}, "Use gamma"),
        ("y ~ x", "tweedie", {"power": 2.5}, "between 1.01 and 1.99"),
    ],
)
def test_what_has_no_meaning_is_refused(formula, name, options, message):
    with pytest.raises(lb.InputError, match=message):
        lb.fit(formula, simulated("counts", 60), name, **options)


@pytest.mark.parametrize("case", ["risk-ratio", "counts", "power"])
def test_the_command_line_fits_the_same_model(case, tmp_path):
    (name, options, *_), rows = CASES[case], simulated(case)
    rows.write_csv(path := tmp_path / "rows.csv")
    ((option, value),) = options.items()
    printed = run(
        "fit", path, "y ~ x + arm", "--model", name, f"--{option}", value, "--json"
    ).stdout
    found = pl.DataFrame(json.loads(printed)["coefficients"])
    same_tables(found, fitted(case, rows).coefficients(), 1e-6)


@pytest.mark.parametrize("case", ["risk-ratio", "risk-difference", "counts"])
def test_an_update_a_check_and_a_validation_follow_the_link(case):
    rows = simulated(case, 1200)
    whole = fitted(case, rows, bayesian=True, check=True)
    updated = fitted(case, rows[:600], bayesian=True).update(rows[600:])
    errors = estimates(whole)[1]
    close((estimates(updated) - estimates(whole)) / errors, np.zeros((2, 3)), 0, 0.15)
    close(whole.stats["check"]["log_evidence"], whole.stats["log_evidence"], 0, 0.05)
    score = "log_loss" if whole.classes else "log_score"
    close(whole.validate(rows)[score], whole.validate(rows, folds=10)[score], 0.003)
    assert whole.diagnose(rows)["remedy"].is_null().all()


@pytest.mark.calibration
@pytest.mark.parametrize("case", ["risk-ratio", "risk-difference", "counts"])
def test_a_posterior_with_small_groups_covers(case):
    held, n_fits = [], 100
    for seed in range(n_fits):
        rows = simulated(case, 300, seed, n_groups=50)
        try:
            model = fitted(case, rows, "x + arm + (1 | g)", bayesian=True)
        except lb.SeparationError:
            continue
        held.append(holds(model.coefficients(level=0.8), CASES[case][3]))
    assert len(held) >= 0.8 * n_fits
    assert_covers(held, 0.8)


@pytest.mark.parametrize(
    "case, more, family",
    [
        ("measurements", {}, sm.families.Gaussian(LINKS.Log())),
        ("claims", {"power": 1.5}, None),
    ],
)
def test_a_log_gaussian_and_an_additive_tweedie_have_a_glms_table(case, more, family):
    rows = simulated(case)
    with warnings.catch_warnings(action="ignore"):
        family = family or sm.families.Tweedie(LINKS.Identity(), 1.5)
    peer = peer_of(rows, family)
    close(estimates(fitted(case, rows, **more)), [peer.params, peer.bse], 1e-5)


@pytest.mark.parametrize("terms", ["x + arm", "x + arm + (1 | g)"])
@pytest.mark.parametrize("bayesian", [False, True])
@pytest.mark.parametrize("case", ["measurements", "claims"])
def test_their_units_do_not_matter_and_new_rows_are_covered(case, bayesian, terms):
    rows = simulated(case, 1500, n_groups=10 * ("g)" in terms))
    seen, new, found = rows[:300], rows[300:], []
    for unit in 1e-9, 1.0:
        model = fitted(case, seen.with_columns(pl.col("y") * unit), terms, bayesian=bayesian)
        effect = model.effects("arm", seen[:20], at=[0, 1])["estimate", "std_error"]
        found.append(np.append(effect, model.predict(new[:3])["mean", "std", "upper"]) / unit)
    close(*found, 2e-3)
    close(holds(model.predict(new, level=0.6), new["y"]).mean(), 0.6, 0, 0.06)


def test_student_noise_under_the_log_link_ignores_outliers():
    rows = simulated("measurements", 600)
    spoiled = rows.with_columns(pl.col("y") + 40 * (pl.int_range(600) < 12))
    ours = estimates(lb.fit("y ~ x + arm", spoiled, "bayes-student", link="log"))
    clean = estimates(fitted("measurements", rows))
    close((ours[0] - clean[0]) / clean[1], np.zeros(3), 0, 1.0)
    close(ours[1], clean[1], 0.2)


def falling_risks(link):
    """Return rows whose line reaches an edge of the link's range a little past x = 1."""
    rng, x = np.random.default_rng(0), np.linspace(0, 1, 400)
    risks = 0.6 - 0.5 * x if link == "identity" else np.exp(0.8 * x - 0.95)
    return pl.DataFrame({"x": x, "y": (rng.random(400) < risks) * 1})


@pytest.mark.parametrize("name", ["logistic", "bayes-logistic"])
@pytest.mark.parametrize("link", ["identity", "log"])
def test_a_mean_past_the_edge_has_the_interval_of_its_prediction(name, link):
    model = lb.fit("y ~ x", falling_risks(link), name, link=link)
    intercept, slope = estimates(model)[0]
    rows = pl.DataFrame({"x": -intercept / slope + np.array([-0.03, 0.03, 0.08]), "row": range(3)})
    predicted = model.predict(rows, level=0.95)["p_1", "lower_1", "upper_1"].to_numpy()
    assert (predicted[:, 2] - predicted[:, 1] > 0.01).all()
    for table in (
        model.means(None, rows, by="row"),
        model.means("x", rows[:1], at=rows["x"].to_list()),
    ):
        close(table["estimate", "lower", "upper"], predicted, 0, 2e-3)
    assert model.effects("x", rows[2:])["std_error"][0] > 0.05


def test_a_class_that_is_held_impossible_has_an_infinite_log_loss(tmp_path):
    rows = falling_risks("identity")
    model = lb.fit("y ~ x", rows, "logistic", link="identity")
    with pytest.warns(lb.DataWarning, match="log loss is infinite"):
        assert model.evaluate({"x": [0.5, 2.0], "y": [0, 1]})["log_loss"] == np.inf
    # Only its own event keeps the last row inside, so a fold without that row is at the edge.
    rows = pl.concat([rows, pl.DataFrame({"x": [1.45, 1.5], "y": [0, 1]})])
    model = lb.fit("y ~ x", rows, "logistic", link="identity")
    for folds in "loo", 5:
        scores = model.validate(rows, folds=folds)
        assert (scores["log_loss"], scores["n_rows"]) == (np.inf, 402)
        close(scores["brier"], model.evaluate(rows)["brier"], 0.03)
    table = lb.compare(["y ~ x", "y ~ 1"], rows, "logistic", link="identity")
    assert table["loo_difference"].to_list() == [-np.inf, 0]
    model.report(rows, tmp_path / "page.html")
    assert "infinite" in (tmp_path / "page.html").read_text()
    with pytest.raises(lb.SeparationError, match=r"^y ~ x: With link"):
        lb.compare(["y ~ 1", "y ~ x"], rows[:-1], "logistic", link="identity")


@pytest.mark.parametrize("events, n", [((300, 100), 5e7), ((9, 3), 1e6), ((4e5 - 9, 4e5 - 3), 4e5)])
def test_a_difference_of_rare_risks_is_the_textbooks(events, n, tmp_path):
    rows, risks = {"arm": [0, 1], "ill": events, "n": [n, n]}, np.divide(events, n)
    model = lb.fit("cbind(ill, n - ill) ~ arm", rows, "logistic", link="identity")
    expected = [risks[1] - risks[0], np.sqrt((risks * (1 - risks)).sum() / n)]
    close(estimates(model)[:, 1], expected, 1e-4)
    model.save(tmp_path / "m.json")
    effect = lb.load(tmp_path / "m.json").effects("arm", rows, at=[0, 1])
    close(effect["estimate", "std_error"].row(0), expected, 1e-4)
    # The default prior is all but flat here, so each arm's posterior is a beta.
    arms = stats.beta(np.add(events, 1), n - np.array(events) + 1)
    twin = lb.fit("cbind(ill, n - ill) ~ arm", rows, "bayes-logistic", link="identity")
    close(estimates(twin)[:, 1], [np.diff(arms.mean())[0], np.hypot(*arms.std())], 0.12)


@pytest.mark.parametrize(
    "link, events, message",
    [
        ("log", [20, 19], "at the edge.*probability of 1"),
        ("identity", [20, 19], "at the edge"),
        ("log", [0, 5], "no finite maximum"),
    ],
)
def test_separated_arms_are_at_the_edge_if_the_link_has_one_there(link, events, message):
    with pytest.raises(lb.SeparationError, match=message):
        lb.fit("cbind(k, 20 - k) ~ arm", {"arm": [0, 1], "k": events}, "logistic", link=link)


@pytest.mark.calibration
def test_a_bayesian_risk_difference_covers_over_every_outcome_of_two_arms_of_30():
    ends = np.full((31, 31, 2), np.nan)
    for first, second in zip(*np.triu_indices(31), strict=True):
        if first + second > 30:  # which swapping the classes gives
            continue
        rows = {"arm": [0, 1], "k": [first, second]}
        with contextlib.suppress(lb.InputError), warnings.catch_warnings(action="ignore"):
            model = lb.fit("cbind(k, 30 - k) ~ arm", rows, "bayes-logistic", link="identity")
            found = np.array(model.coefficients()["lower", "upper"].row(1))
            ends[first, second] = ends[30 - second, 30 - first] = found
            ends[second, first] = ends[30 - first, 30 - second] = -found[::-1]
    for risks in itertools.combinations_with_replacement(np.arange(2, 9) / 10, 2):
        chances = np.outer(*(stats.binom.pmf(range(31), 30, risk) for risk in risks))
        gap = risks[1] - risks[0]
        coverage = chances[(ends[..., 0] <= gap) & (gap <= ends[..., 1])].sum()
        assert 0.93 < coverage < 0.97


def test_a_row_near_the_edge_has_the_same_sd_alone_as_in_company():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 1, 200)
    rows = {"x": x, "y": (0.05 + 3 * x) * rng.gamma(4, 1 / 4, 200)}
    model = lb.fit("y ~ x", rows, "tweedie", link="identity", power=1.7)
    alone, in_company = (model.predict({"x": at})["std"][0] for at in ([-0.01], [-0.01, 20.0]))
    close(alone, in_company, 1e-10)
