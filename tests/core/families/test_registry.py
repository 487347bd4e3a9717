"""Models under the probit link, and under the complementary log-log, which is not symmetric."""

import json
import math
from dataclasses import dataclass

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from scipy import optimize, special, stats
from statsmodels.miscmodels.ordinal_model import OrderedModel
from statsmodels.othermod.betareg import BetaModel

import linbayes as lb
from linbayes.core.families.probability_link import ProbabilityLink
from linbayes.core.families.registry import PROBABILITY_LINKS, probability_link
from tests.support import cases, close, run, same_models, same_tables, shared, wide_table

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")
NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(40)
WEIGHTS = WEIGHTS / WEIGHTS.sum()
# By link: the distribution F, that of minus its variable, and the link in statsmodels.
PEERS = {
    "probit": (stats.norm, stats.norm, sm.families.links.Probit()),
    "cloglog": (stats.gumbel_l, stats.gumbel_r, sm.families.links.CLogLog()),
}
DATA = wide_table(200, 1).with_columns(event=(pl.col("c") == "yes").cast(int))
X = sm.add_constant(DATA.select("a", "b").to_numpy())
Y = DATA["event"].to_numpy()


@pytest.fixture(params=list(PEERS))
def link(request):
    return request.param


def glm(link, x=X, **options):
    return sm.GLM(Y, x, sm.families.Binomial(PEERS[link][2]), **options)


def log_likelihoods(link, eta, y=Y):
    latent = PEERS[link][0]
    return np.where(y == 1, latent.logcdf(eta), latent.logsf(eta))


def same_estimates(model, estimates, errors, rtol):
    table = model.coefficients()
    close(table["estimate"], estimates, rtol, rtol)
    close(table["std_error"], errors, rtol)
    assert not any("ratio" in name for name in table.columns)


@pytest.mark.parametrize("solver", ["auto", "gd"])
def test_two_classes_with_counts_and_an_offset(link, solver):
    how = {"weights": "w", "weight_type": "count", "solver": solver}
    model = lb.fit("c ~ a + b + offset(s)", DATA, "logistic", link=link, **how)
    given = {"freq_weights": DATA["w"].to_numpy(), "offset": DATA["s"].to_numpy()}
    peer = glm(link, **given).fit(tol=1e-13)
    null = glm(link, X[:, :1], **given).fit(tol=1e-13)
    same_estimates(model, peer.params, peer.bse, 1e-6)
    close([model.stats["log_likelihood"], model.stats["null_log_likelihood"]], [peer.llf, null.llf])
    prediction = peer.get_prediction(X, offset=given["offset"])
    rows = model.predict(DATA, level=0.95)
    close(rows["p_yes"], prediction.predicted_mean, 1e-5)
    close(rows.select("lower_yes", "upper_yes"), prediction.conf_int(), 1e-5)


def test_the_null_model_without_an_intercept(link):
    model = lb.fit("c ~ 0 + a", DATA, "logistic", link=link)
    close(model.stats["null_log_likelihood"], log_likelihoods(link, np.zeros(len(Y))).sum())


@pytest.mark.parametrize(
    "case",
    cases(
        "designs/classical.json",
        lambda every: [c for c in every if "link" in c["options"]],
    ),
)
def test_trials_match_r(case):
    model = lb.fit(
        case["formula"], shared(f"designs/{case['file']}"), "logistic", **case["options"]
    )
    terms = model.coefficients()["term"]
    expected = ([case["result"][key][term] for term in terms] for key in ("coef", "stderr"))
    same_estimates(model, *expected, 1e-5)


@pytest.mark.parametrize("l1_ratio", [0.0, 0.5, 1.0])
def test_a_penalised_fit_meets_the_conditions_for_a_minimum(link, l1_ratio):
    model = lb.LogisticRegression(C=0.05, l1_ratio=l1_ratio, link=link).fit(X[:, 1:], Y)
    slopes = model.coef_[0]
    assert slopes.all()
    penalty = (l1_ratio * np.sign(slopes) + (1 - l1_ratio) * slopes) / 0.05
    close(glm(link).score(np.append(model.intercept_, slopes)), np.append(0, penalty), 0, 1e-6)


def test_a_chosen_penalty_reports_its_own_held_out_loss(link):
    folds = [(np.flatnonzero(np.arange(200) % 3 != k), np.arange(k, 200, 3)) for k in range(3)]
    model = lb.LogisticRegression(C="cv", cv=folds, link=link).fit(X[:, 1:], Y)
    total = 0.0
    for training, held in folds:
        refit = lb.LogisticRegression(C=model.C_, link=link).fit(X[training, 1:], Y[training])
        eta = X[held] @ np.append(refit.intercept_, refit.coef_)
        total -= log_likelihoods(link, eta, Y[held]).sum()
    close(model.stats_["cv_log_loss"], total / 200, 1e-4)


def test_sandwiches_are_those_of_the_textbook(link):
    eta = X @ glm(link).fit(tol=1e-13).params
    chance, density = PEERS[link][0].cdf(eta), PEERS[link][0].pdf(eta)
    information = density**2 / (chance * (1 - chance))
    bread = np.linalg.inv(X.T * information @ X)
    scores = X * ((Y - chance) * information / density)[:, None]
    leverages = information * (X @ bread * X).sum(axis=1)
    clusters = DATA["h"].to_numpy()
    sums = np.array([scores[clusters == name].sum(axis=0) for name in set(clusters)])
    for options, rows in (
        ({"errors": "robust"}, scores / (1 - leverages)[:, None]),
        ({"cluster": "h"}, sums * math.sqrt(10 / 9)),
    ):
        table = lb.fit("c ~ a + b", DATA, "logistic", link=link, **options).coefficients()
        close(table["std_error"], np.linalg.norm(rows @ bread, axis=0), 1e-6)


@pytest.mark.parametrize(
    "event",
    [pl.col("a") > 0, (pl.col("c") == "yes") | (pl.col("g") == "east")],
    ids=["all", "some"],
)
def test_separated_classes_are_refused(link, event):
    with pytest.raises(lb.SeparationError):
        lb.fit("z ~ a + g", DATA.with_columns(z=event), "logistic", link=link)


def test_ordered_classes(link):
    model = lb.fit("r ~ a + b", DATA, "ordinal", link=link)
    ordered = OrderedModel(DATA["r"].to_numpy(), X[:, 1:], distr=PEERS[link][1])
    peer = ordered.fit(method="bfgs", gtol=1e-8, disp=False)
    table = model.coefficients()
    close(table["estimate"][-2:], peer.params[:2], 1e-4)
    close(table["std_error"][-2:], peer.bse[:2], 1e-3)
    close(table["estimate"][:-2], ordered.transform_threshold_params(peer.params)[1:-1], 0, 1e-4)
    close(model.stats["log_likelihood"], peer.llf, 1e-8)
    close(model.predict(DATA).select("^p_.*$"), peer.predict(X[:, 1:]), 0, 1e-4)


def test_shares(link):
    model = lb.fit("s ~ a + b", DATA, "beta", link=link)
    peer = BetaModel(DATA["s"].to_numpy(), X, link=PEERS[link][2]).fit(gtol=1e-9, disp=False)
    same_estimates(model, peer.params[:3], peer.bse[:3], 1e-4)
    close(
        [model.stats["log_likelihood"], model.stats["precision"]],
        [peer.llf, np.exp(peer.params[3])],
        1e-4,
    )


def same_posterior(model, points, log_joint, cell, tolerance):
    """Compare with weighted points, in posterior sds. Each stands for this volume."""
    weights = special.softmax(log_joint)
    mean = weights @ points
    sd = np.sqrt(weights @ (points - mean) ** 2)
    table = model.coefficients()
    close((table["estimate"].to_numpy() - mean) / sd, 0 * sd, 0, tolerance)
    close(table["std_error"], sd, tolerance)
    close(
        model.stats["log_evidence"], special.logsumexp(log_joint) + np.log(cell), 0, 2 * tolerance
    )
    return weights


def grid_about(model, n_steps):
    """Return a grid that reaches six sds either side of each estimate, and a cell's volume."""
    table = model.coefficients()
    steps = np.linspace(-6, 6, n_steps)
    axes = [mean + sd * steps for mean, sd in table.select("estimate", "std_error").iter_rows()]
    points = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, len(axes))
    return points, math.prod(axis[1] - axis[0] for axis in axes)


@pytest.mark.parametrize(("method", "tolerance"), [("ep", 0.02), ("corrected", 0.05)])
def test_the_posterior_of_two_classes_matches_quadrature(link, method, tolerance):
    rows, x, y = DATA.head(60), X[:60, :2], Y[:60]
    model = lb.fit("c ~ a", rows, link=link, method=method, check=True)
    points, cell = grid_about(model, 41)
    unit = probability_link(link).unit
    log_joint = log_likelihoods(link, points @ x.T, y).sum(axis=1)
    log_joint += stats.norm.logpdf(points @ x.mean(axis=0), 0, 10 * unit)
    log_joint += stats.norm.logpdf(points[:, 1], 0, 2.5 * unit / x[:, 1].std())
    weights = same_posterior(model, points, log_joint, cell, tolerance)
    close(model.predict(rows)["p_yes"], weights @ PEERS[link][0].cdf(points @ x.T), 0, 0.006)
    close(
        model.stats["check"]["log_evidence"], special.logsumexp(log_joint) + np.log(cell), 0, 0.02
    )
    by_row = np.exp(log_likelihoods(link, points @ x.T, y))
    close(model.validate(rows)["log_loss"], np.log(weights @ (1 / by_row)).mean(), 0.005)
    assert f"sd {2.5 * unit:.3g} on the slopes" in model.summary()


def test_the_posterior_of_ordered_classes_matches_quadrature(link):
    rows = DATA.head(80).with_columns(pl.col("r").sign())
    model = lb.fit("r ~ a", rows, "bayes-ordinal", link=link)
    points, cell = grid_about(model, 17)
    points = points[points[:, 0] < points[:, 1]]
    a, y = rows["a"].to_numpy(), rows["r"].to_numpy().astype(int) + 1
    cuts = np.pad(points[:, :2], ((0, 0), (1, 1)), constant_values=(-np.inf, np.inf))
    eta, latent, unit = points[:, 2:] * a, PEERS[link][0], probability_link(link).unit
    chances = latent.cdf(eta - cuts[:, y]) - latent.cdf(eta - cuts[:, y + 1])
    log_joint = np.log(np.maximum(chances, 1e-300)).sum(axis=1) + math.log(2)
    centred_cuts = points[:, :2] - points[:, 2:] * a.mean()
    log_joint += stats.norm.logpdf(centred_cuts, 0, 10 * unit).sum(axis=1)
    log_joint += stats.norm.logpdf(points[:, 2], 0, 2.5 * unit / a.std())
    same_posterior(model, points, log_joint, cell, 0.05)


def test_the_posterior_of_shares_matches_quadrature(link):
    rows, x = DATA.head(40), X[:40, :2]
    model = lb.fit("s ~ a", rows, "bayes-beta", link=link)
    points, cell = grid_about(model, 21)
    unit, mean = probability_link(link).unit, PEERS[link][0].cdf(points @ x.T)
    sds = np.geomspace(0.15, 0.8, 25)  # one over the root of the precision, with a half-t prior
    shares = rows["s"].to_numpy()
    by_sd = [stats.beta.logpdf(shares, mean / sd**2, (1 - mean) / sd**2).sum(axis=1) for sd in sds]
    masses = 2 * stats.t.pdf(sds, 3) * sds * np.log(sds[1] / sds[0])
    log_joint = special.logsumexp(by_sd, axis=0, b=masses[:, None])
    log_joint += stats.norm.logpdf(points @ x.mean(axis=0), 0, 10 * unit)
    log_joint += stats.norm.logpdf(points[:, 1], 0, 2.5 * unit / x[:, 1].std())
    same_posterior(model, points, log_joint, cell, 0.03)


def test_groups_maximise_the_integrated_likelihood(link):
    rng = np.random.default_rng(3)
    group, x = np.arange(600) // 30, rng.normal(size=600)
    y = (
        PEERS[link][0].rvs(600 * [0], random_state=rng) < x / 2 + rng.normal(0, 0.6, 20)[group]
    ) * 1
    model = lb.fit("y ~ x + (1 | g)", {"y": y, "x": x, "g": group}, "logistic", link=link)

    def loss(point):
        logs = log_likelihoods(link, point[0] + point[1] * x + point[2] * NODES[:, None], y)
        return -special.logsumexp(logs.reshape(-1, 20, 30).sum(axis=2), 0, WEIGHTS[:, None]).sum()

    best = optimize.minimize(loss, [0, 0.5, 0.6], method="BFGS", tol=1e-3)
    close([*model.coefficients()["estimate"], model.scales()["estimate"][0]], best.x, 0, 0.01)
    close(model.stats["log_likelihood"], -best.fun, 0, 0.15)


LARGE = wide_table(2400, 2).with_columns(
    level=pl.format("l{}", pl.int_range(2400) % 300), t=pl.int_range(2400) // 8
)
HOLES = DATA.with_columns(pl.when(pl.col("w") != 3).then("a"))


@pytest.mark.parametrize(
    ("formula", "rows", "name", "options"),
    [
        ("c ~ a + (1 | h)", DATA, "bayes-logistic", {}),
        ("c ~ s(a) + b", DATA, "bayes-logistic", {}),
        ("c ~ s(a) + b", DATA, "logistic", {}),
        ("c ~ poly(a, 3)", DATA, "bayes-logistic", {}),
        ("c ~ a + ar1(t)", LARGE.head(240), "bayes-logistic", {}),
        ("c ~ a + level", LARGE, "bayes-logistic", {}),
        ("c ~ a + b + g", DATA.head(30), "bayes-logistic", {"prior": "shrink"}),
        ("r ~ a + b + g", DATA.head(30), "bayes-ordinal", {"prior": "shrink"}),
        ("r ~ a + (1 | h)", DATA, "bayes-ordinal", {}),
        ("c ~ a + b", HOLES, "logistic", {"impute": True}),
        ("c ~ a + b", DATA, "bayes-logistic", {"cluster": "h"}),
        ("se ~ a", DATA, "bayes-beta", {"noise": "~ b"}),
    ],
)
def test_a_link_in_other_units_is_the_same_model(formula, rows, name, options, monkeypatch):
    """This holds every route and every default prior to the logit's, which is tested elsewhere."""
    monkeypatch.setitem(PROBABILITY_LINKS, "halved", f"{__name__}.HALVED")
    logit, halved = (lb.fit(formula, rows, name, link=n, **options) for n in ("logit", "halved"))
    expected, actual = logit.coefficients(), halved.coefficients()
    gaps = (2 * actual["estimate"] - expected["estimate"]) / expected["std_error"]
    close(gaps, 0 * gaps, 0, 0.02)
    close(2 * actual["std_error"], expected["std_error"], 0.02)
    new = rows.drop_nulls("a").head(20)
    close(
        *(m.predict(new, level=0.9).select(pl.selectors.float()) for m in (halved, logit)), 0, 0.005
    )
    for key, factor in (("log_evidence", 1), ("slope_sd", 2)):
        if logit.stats.get(key) is not None:
            close(factor * halved.stats[key], logit.stats[key], 0, 0.02)


def test_a_link_in_other_units_makes_the_same_choices(monkeypatch):
    monkeypatch.setitem(PROBABILITY_LINKS, "halved", f"{__name__}.HALVED")
    logit, halved = (lb.fit("c ~ a + b", DATA, link=name) for name in ("logit", "halved"))
    options = DATA.select("a", "b").head(12)
    for ask in (
        lambda model: model.suggest(options, 3).select("a", "b"),  # its gain is in units of η²
        lambda model: model.suggest(options, 2, goal="max"),
        lambda model: model.best(options, goal="max"),
    ):
        same_tables(ask(halved), ask(logit), 0.01)
    close(*(float(model.threshold(DATA, recall=0.8)) for model in (halved, logit)), 1e-4)


@dataclass(frozen=True)
class Halved(ProbabilityLink):
    """Half the log odds."""

    name = scale = "halved"
    unit = 0.5
    latent_variance = math.pi**2 / 12

    @property
    def mirrored(self):
        return self

    def __call__(self, mean):
        return LOGIT(mean) / 2

    def inverse(self, eta):
        return LOGIT.inverse(2 * eta)

    def log_inverse(self, eta):
        return LOGIT.log_inverse(2 * eta)

    def log_inverse_terms(self, eta, order):
        return [2**n * term for n, term in enumerate(LOGIT.log_inverse_terms(2 * eta, order))]

    def log_mean_terms(self, mean, variance):
        return LOGIT.log_mean_terms(2 * mean, 4 * variance) * np.array([[1], [2], [4]])

    def mean(self, eta, variance):
        return LOGIT.mean(2 * eta, 4 * variance)

    def derivatives(self, eta, variance=0.0):
        first, second = LOGIT.derivatives(2 * eta, 4 * variance)
        return 2 * first, 4 * second

    def moments(self, eta, variance):
        return LOGIT.moments(2 * eta, 4 * variance)


LOGIT, HALVED = probability_link("logit"), Halved()


def test_an_update_takes_the_posterior_as_its_prior(link):
    first, later = lb.fit("c ~ a + b", LARGE.head(300), link=link), LARGE[300:600]
    table, covariance = first.coefficients(), first.covariance().drop("term").to_numpy()
    prior = lb.Prior.from_covariance(list(table["term"]), table["estimate"], covariance)
    same_models(
        first.update(later), lb.fit("c ~ a + b", later, prior=prior, link=link), later, 1e-4
    )


def test_a_prior_alone_predicts_through_the_link(link):
    prior = lb.Prior({"Intercept": (0.3, 0.5), "a": (1, 0.2)})
    model = lb.fit(
        "c ~ a", DATA.head(0).with_columns(c=pl.lit(True)), "bayes-logistic", prior=prior, link=link
    )
    expected = PEERS[link][0].cdf(1.3 + math.hypot(0.5, 0.2) * NODES) @ WEIGHTS
    close(model.predict({"a": [1.0]})["p_True"], [expected], 1e-6)


def test_questions_follow_the_link(link):
    model = lb.fit("c ~ a + b", DATA, "logistic", link=link)
    latent, chances = PEERS[link][0], model.predict(DATA)["p_yes"].to_numpy()
    close(latent.cdf(model.explain(DATA).sum_horizontal()), chances)
    slope = model.coefficients()["estimate"][1]
    close(
        model.effects("a", DATA)["estimate"], [slope * latent.pdf(latent.ppf(chances)).mean()], 1e-4
    )
    odds = chances / (1 - chances) * (0.2 / 0.8) / (Y.mean() / (1 - Y.mean()))
    close(model.predict(DATA, priors={"yes": 0.2, "no": 0.8})["p_yes"], odds / (1 + odds))
    loss = {"no": {"no": 0, "yes": 1}, "yes": {"no": 4, "yes": 0}}
    for pair, sign in ((("yes", "no"), 1), (("no", "yes"), -1)):
        close(
            model.boundary(*pair, loss=loss)(X[:, 1:]),
            sign * (latent.ppf(chances) - latent.ppf(0.2)),
            1e-7,
        )
    close(model.boundary()(X[:, 1:]), latent.ppf(chances) - latent.ppf(0.5), 1e-7)


def test_diagnose_passes_the_model_that_made_the_rows_and_faults_another(link):
    rng = np.random.default_rng(5)
    x, noise = rng.normal(size=600), PEERS[link][0].rvs(size=600, random_state=rng)
    rows = pl.DataFrame({"x": x, "r": np.digitize(x - noise, [-0.7, 0.7]), "c": x > noise})
    for formula, name in ("c ~ x", "logistic"), ("r ~ x", "ordinal"):
        assert lb.fit(formula, rows, name, link=link).diagnose(rows)["remedy"].is_null().all()
    rows = rows.with_columns(r=np.where(x > noise, 1 + (rng.random(600) > special.expit(2 * x)), 0))
    findings = lb.fit("r ~ x", rows, "ordinal", link=link).diagnose(rows)
    remedy = findings.filter(check="parallel slopes")["remedy"].item()
    assert 'model="bayes-logistic"' in remedy and 'link="logit"' in remedy


def test_the_report_has_no_odds(link, tmp_path):
    lb.fit("c ~ a", DATA, link=link).report(DATA, tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert f"{probability_link(link).scale} scale" in page and "odds" not in page.lower()


def test_a_plan_counts_the_expected_information(link):
    model = lb.fit("c ~ a + b", LARGE, "logistic", link=link)
    plan = model.plan(LARGE.drop("c"), 1, term="a")
    close(plan["std_error"][-1], model.coefficients()["std_error"][1] / math.sqrt(2), 0.01)


@pytest.mark.parametrize(
    ("formula", "name", "family", "estimator"),
    [
        ("c ~ a + b", "bayes-logistic", "binomial", "BayesianLogisticRegression"),
        ("r ~ a + b", "ordinal", "ordinal", "OrdinalRegression"),
        ("r ~ a + b", "bayes-ordinal", "ordinal", "BayesianOrdinalRegression"),
        ("s ~ a + b", "beta", "beta", "BetaRegression"),
        ("s ~ a + b", "bayes-beta", "beta", "BayesianBetaRegression"),
    ],
)
def test_every_interface_gives_one_model(formula, name, family, estimator, tmp_path):
    model = lb.fit(formula, DATA, name, link="probit")
    DATA.write_parquet(rows := tmp_path / "rows.parquet")
    saved = tmp_path / "model.json"
    printed = run("fit", rows, formula, "--model", name, "--link", "probit", "-o", saved).stdout
    assert "probit scale" in printed and "odds" not in printed
    same_models(lb.load(saved), model, DATA)
    in_file = json.loads(saved.read_text())["model"]
    assert (in_file["family"], in_file["link"]) == (family, "probit")
    fitted = getattr(lb, estimator)(link="probit").fit(X[:, 1:], DATA[formula[0]].to_numpy())
    close(fitted.coefficients()["estimate"], model.coefficients()["estimate"], 1e-6)


@pytest.mark.parametrize(
    ("formula", "name", "options", "message"),
    [
        ("k ~ a", "logistic", {}, 'link="probit" is for two classes, and there are 3'),
        ("k ~ a + (1 | h)", "auto", {}, "use bayes-ordinal"),
        ("c ~ a", "bayes-logistic", {"predictive": "probit"}, 'predictive="probit" is a shortcut'),
        ("m ~ a", "poisson", {}, 'link must be "log" or "identity"'),
        ("y ~ a", "ridge", {}, "has no option .link.*is the identity"),
        ("c ~ a", "logistic", {"link": "cauchit"}, "link must be"),
    ],
)
def test_what_has_no_meaning_is_refused(formula, name, options, message):
    with pytest.raises(lb.InputError, match=message):
        lb.fit(formula, DATA, name, **{"link": "probit"} | options)
