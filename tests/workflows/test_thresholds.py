"""Thresholds, precision and recall, and rows reweighted to other class frequencies."""

import json
import pickle

import dask.dataframe as dd
import numpy as np
import polars as pl
import pytest
from scipy import stats
from scipy.special import expit, logit
from sklearn import metrics
from statsmodels.stats.proportion import proportion_confint

import linbayes as lb
from linbayes.core.decision.proportions import precision_and_recall
from linbayes.core.decision.ranking import Ranking
from linbayes.core.decision.thresholds import threshold_for
from tests.support import CLASSIFIERS, close, run, table

DATA, RARE = table(400), {"no": 0.9, "yes": 0.1}
LOSS = {"no": {"wait": 0, "act": 1}, "yes": {"wait": 6, "act": 0}}


def population(n, width, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, width))
    return pl.DataFrame(x).with_columns(y=rng.logistic(size=n) < x[:, :3].sum(axis=1) - 1)


def attained(model, new, cut):
    flagged, y = model.predict(new)["p_True"].to_numpy() >= cut, new["y"].to_numpy()
    return {"recall": flagged[y].mean(), "precision": y[flagged].mean()}


@pytest.mark.calibration
@pytest.mark.parametrize(
    ("model", "width", "repeats"), [("auto", 4, 200), ("auto", 50, 60), ("logistic", 30, 25)]
)
def test_targets_hold_on_new_rows_from_the_training_rows(model, width, repeats):
    new, found = population(4000, width, 10**6), []
    for seed in range(repeats):
        rows = population(320, width, seed)
        fitted = lb.fit("y ~ .", rows, model)
        asked = {"recall": 0.8}, {"precision": 0.55}, {"recall": 0.8, "confidence": 0.8}
        each = [attained(fitted, new, fitted.threshold(rows, **own)) for own in asked]
        found.append([each[0]["recall"], each[1]["precision"], each[2]["recall"] >= 0.8])
    (recall, precision, held), errors = np.mean(found, axis=0), stats.sem(found, axis=0)
    assert 0.8 - 3 * errors[0] < recall < 0.82 + 3 * errors[0]
    assert 0.55 - 3 * errors[1] < precision < 0.57 + 3 * errors[1]
    assert held > 0.8 - 3 * np.sqrt(0.16 / repeats)


@pytest.mark.parametrize("sharpness", [1, 3])
@pytest.mark.parametrize("kept", [1.0, 0.2])
def test_precision_holds_on_average_and_at_its_confidence(sharpness, kept):
    """The model may be three times too sure, and the other rows may have been thinned."""
    grid = np.linspace(-6, 6, 2001)
    mass = stats.norm.pdf(grid)[::-1]
    truth = (np.cumsum(mass * expit(2 * grid[::-1] - 2)) / np.cumsum(mass))[::-1]
    found = {None: [], 0.9: []}
    for seed in range(300):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=4000)
        y = rng.logistic(size=4000) < 2 * x - 2
        sampled = y | (rng.random(4000) < kept)
        ranking = Ranking.of(
            expit(sharpness * (2 * x - 2))[sampled], y[sampled], np.ones(sampled.sum())
        )
        for confidence, each in found.items():
            cut = threshold_for(ranking, 0.6, None, confidence, np.array([1 / kept, 1.0]))
            each.append(np.interp((logit(cut) / sharpness + 2) / 2, grid, truth))
    close(np.mean(found[None]), 0.6, 0, 0.01)
    assert 0.03 < np.mean(np.array(found[0.9]) < 0.6) < 0.14


@pytest.mark.parametrize(("n", "confidence"), [(9, None), (50, None), (29, 0.95), (200, 0.95)])
def test_recall_takes_the_order_statistic(n, confidence):
    scores = np.arange(1, n + 1) / (n + 1)
    ranking = Ranking.of(scores, np.ones(n, dtype=bool), np.ones(n))
    ranks = np.arange(1, n + 1)
    holds = ranks <= (n + 1) / 10 + 1e-9
    if confidence:
        holds = stats.binom.cdf(ranks - 1, n, 0.1) <= 1 - confidence
    cut = threshold_for(ranking, None, 0.9, confidence)
    close(cut, scores[holds][-1])
    assert (cut.n_events, cut.n_flagged) == (n, n + 1 - holds.sum())
    assert pickle.loads(pickle.dumps(cut)).n_events == n


@pytest.mark.parametrize(
    ("n", "asked", "message"),
    [
        (12, {"recall": 0.9}, "at least 9 events"),
        (40, {"recall": 0.9, "confidence": 0.95}, "at least 29 events"),
        (40, {"precision": 0.8, "confidence": 0.99}, "it would take about"),
        (400, {"recall": 1}, "No number of rows"),
        (400, {"recall": 0.9, "confidence": 95}, "confidence"),
        (400, {"recall": 0.9, "precision": 0.9}, "either"),
    ],
)
def test_too_few_rows_are_refused_with_the_number_needed(n, asked, message):
    with pytest.raises(lb.InputError, match=message):
        lb.fit("c ~ a + b", DATA).threshold(table(n, seed=3), **asked)


@pytest.mark.parametrize("priors", [None, RARE])
def test_training_rows_are_scored_as_refits_would_score_them(priors):
    rows = DATA[:60]
    refits = [
        lb.fit("c ~ a + b", rows.filter(np.arange(60) != at), "lda").predict(
            rows[at], priors=priors
        )
        for at in np.flatnonzero(rows["c"] == "yes").tolist()
    ]
    left_out = np.sort([each["p_yes"][0] for each in refits])
    cut = lb.fit("c ~ a + b", rows, "lda").threshold(rows.reverse(), recall=0.8, priors=priors)
    close(cut, left_out[(len(left_out) + 1) // 5 - 1])


def test_counts_trials_and_dask_give_one_threshold():
    repeated = DATA[np.repeat(np.arange(400), DATA["w"])]
    expected = lb.fit("c ~ a + b", repeated).threshold(repeated, recall=0.9)
    weighted = lb.fit("c ~ a + b", DATA, weights="w", weight_type="count")
    trials = DATA.with_columns(s=pl.col("w") * (pl.col("c") == "yes"))
    trials = trials.with_columns(f=pl.col("w") - pl.col("s")).filter(pl.col("w") > 0)
    for cut in (
        weighted.threshold(DATA, recall=0.9),
        weighted.threshold(dd.from_pandas(DATA.to_pandas(), 3), recall=0.9),
        lb.fit("cbind(s, f) ~ a + b", trials).threshold(trials, recall=0.9),
    ):
        close(cut, expected, 1e-4)
        assert cut.n_events == expected.n_events


@pytest.mark.parametrize("classes", ["c", "k"])
def test_precision_and_recall_against_peers(classes):
    model = lb.fit(f"{classes} ~ a + b", DATA)
    scores, said = model.evaluate(DATA, level=0.9), model.predict(DATA)["predicted"]
    for own in scores.get("by_class") or [{"class": "yes", **scores}]:
        truth, flagged = (
            (DATA[classes] == own["class"]).to_numpy(),
            (said == own["class"]).to_numpy(),
        )
        close(own["precision"], metrics.precision_score(truth, flagged, zero_division=np.nan))
        close(own["recall"], metrics.recall_score(truth, flagged))
        for name, total in (("precision", flagged.sum()), ("recall", truth.sum())):
            hits = (truth & flagged).sum()
            ends = proportion_confint(hits, total, 0.1, "wilson") if total else [np.nan] * 2
            close([own[f"{name}_lower"], own[f"{name}_upper"]], ends, 1e-9, 1e-12)
    assert "Precision and recall" in scores._repr_html_()


@pytest.mark.parametrize("alarms", [0.02, 0.2])
def test_the_interval_of_a_reweighted_precision_covers(alarms):
    rng, priors, covered = np.random.default_rng(0), np.array([0.97, 0.03]), []
    truth = 0.03 * 0.7 / (0.03 * 0.7 + 0.97 * alarms)
    for _ in range(2000):
        flagged = rng.binomial(200, [alarms, 0.7])
        found = precision_and_recall(np.column_stack([200 - flagged, flagged]), 1, 0.95, priors)
        covered.append(found["precision_lower"] <= truth <= found["precision_upper"])
    assert 0.93 < np.mean(covered) < 0.975


@pytest.mark.parametrize("model", [*CLASSIFIERS, "bayes-ordinal"])
def test_priors_reweight_the_rows_as_weights_would(model):
    order = {"order": ["no", "yes"]} if "ordinal" in model else {}
    fitted = lb.fit("c ~ a + b", DATA, model, **order)
    y, p = (DATA["c"] == "yes").to_numpy(), fitted.predict(DATA, priors=RARE)["p_yes"].to_numpy()
    weight = np.where(y, 0.1 / y.mean(), 0.9 / (1 - y.mean()))
    found = fitted.evaluate(DATA, LOSS, priors=RARE)
    close(found["log_loss"], metrics.log_loss(y, p, sample_weight=weight))
    precision = fitted.evaluate(DATA, threshold=0.2, priors=RARE)["precision"]
    close(precision, metrics.precision_score(y, p >= 0.2, sample_weight=weight))
    close(found["loss"], np.average(np.where(p > 1 / 7, ~y, 6 * y), weights=weight))
    close(found["loss_best_constant"], 0.6)
    validated = fitted.validate(DATA, loss=LOSS, priors=RARE)
    close(validated["loss_best_constant"], 0.6)
    close(validated["log_loss"], found["log_loss"], 0.06)
    assert abs(validated["calibration_intercept"]) < 0.15
    plain = fitted.validate(DATA)
    close([validated[key] for key in ("auc", "auc_lower")], [plain["auc"], plain["auc_lower"]])


def test_priors_need_rows_of_every_class():
    with pytest.raises(lb.InputError, match='none of "yes"'):
        lb.fit("c ~ a", DATA).evaluate(DATA.filter(pl.col("c") == "no"), priors=RARE)


def test_the_report_and_its_plots_take_priors(tmp_path):
    model = lb.fit("c ~ a + b", DATA)
    model.report(DATA, tmp_path / "r.html", loss=LOSS, priors=RARE)
    page, scores = (tmp_path / "r.html").read_text(), model.evaluate(DATA, LOSS, priors=RARE)
    assert "90% &#34;no&#34; and 10% &#34;yes&#34;" in page and "would cost 0.6" in page
    curve = lb.plot.thresholds(model, DATA, LOSS, priors=RARE).lines[0].get_xydata()
    close(curve[[0, -1], 1], [0.9, 0.6])
    close(lb.plot.net_benefit(model, DATA, priors=RARE).lines[0].get_ydata()[0], 0.1)
    stated = lb.plot.calibration(model, DATA, priors=RARE).lines[1].get_xdata()
    close(stated, [row["predicted"] for row in scores["calibration"]])


def test_the_command_line(tmp_path):
    data, saved = tmp_path / "d.csv", tmp_path / "m.json"
    DATA.write_csv(data)
    (model := lb.fit("c ~ a + b", data)).save(saved)
    flags = "--recall", 0.9, "--confidence", 0.9, "--class-priors", "no=0.9,yes=0.1"
    cut = model.threshold(data, recall=0.9, confidence=0.9, priors=RARE)
    found = json.loads(run("threshold", saved, data, *flags, "--json").stdout)
    assert found == {"threshold": cut, "n_events": cut.n_events, "n_flagged": cut.n_flagged}
    plain = run("threshold", saved, data, *flags)
    assert float(plain.stdout) == cut and f"{cut.n_events} events" in plain.stderr
    assert json.loads(run("evaluate", saved, data, *flags, "--json").stdout)["threshold"] == cut
    found = json.loads(
        run("validate", saved, data, *flags[4:], "--threshold", cut, "--json").stdout
    )
    close(found["recall"], model.validate(data, priors=RARE, threshold=cut)["recall"])
    assert found["recall"] >= 0.9
