"""Gaussian classes whose pooling, shrinkage and power are chosen by leaving rows out."""

import dask.dataframe as dd
import numpy as np
import polars as pl
import pytest
from scipy import stats
from scipy.special import softmax
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import linbayes as lb
from linbayes.core.methods import tuned_classes
from linbayes.core.solvers.blends import Blends
from linbayes.core.solvers.covariance import scatters
from linbayes.core.summaries.class_rows import ClassRows, stand_ins
from linbayes.formula import design
from tests.support import classification, close, no_warnings, shared


def skewed(n, p=4, classes=3, seed=0):
    """Log-normal columns, whose classes differ in their means and their spreads."""
    rng = np.random.default_rng(seed)
    y, truth = rng.integers(classes, size=n), np.random.default_rng(99)
    means, sds = truth.normal(0, 0.6, (classes, p)), truth.uniform(0.4, 0.9, (classes, p))
    return np.exp(means[y] + sds[y] * rng.normal(size=(n, p))), y


def log_loss(model, x, y):
    return -model.predict_log_proba(x)[np.arange(len(y)), y].mean()


def frame(x, y):
    return pl.DataFrame(x).with_columns(y=pl.Series(y).cast(pl.String))


def blended(x, y, pooling, shrinkage, variances):
    own = [(x[y == k] - x[y == k].mean(axis=0)) for k in range(3)]
    whole = sum(rows.T @ rows for rows in own)
    for rows in own:
        scatter = (1 - pooling) * rows.T @ rows + pooling / 3 * whole
        divisor = (1 - pooling) * len(rows) + pooling / 3 * len(x)
        yield (1 - shrinkage) * scatter / divisor + shrinkage * np.diag(variances)


@pytest.mark.parametrize("width", [3, 40])
@pytest.mark.parametrize("pooling", [0.0, 0.4, 1.0])
def test_left_out_distances_are_those_of_refits(width, pooling):
    x, y = skewed(24, width)
    x, y = x[np.argsort(y)], np.sort(y)
    groups = list(lb.GaussianClassifier().fit(x, y)._fitted.groups)
    means, sd = np.array([group.mean for group in groups]), x.std(axis=0)
    blends = Blends(means, scatters(groups, "full"), np.ones(3), sd, 0, width)
    rows = ClassRows(x, y, *np.ones((3, 24)))
    distances, volumes = blends.left_out(rows, pooling, np.array([1e-3, 0.3]))
    for at, shrinkage in enumerate([1e-3, 0.3]):
        for row in range(0, 24, 5):
            rest, labels = np.delete(x, row, axis=0), np.delete(y, row)
            for k, covariance in enumerate(blended(rest, labels, pooling, shrinkage, sd**2)):
                gap = x[row] - rest[labels == k].mean(axis=0)
                close(distances[at, k, row], gap @ np.linalg.solve(covariance, gap), 1e-7)
                close(volumes[at, k, row], np.linalg.slogdet(covariance)[1], 1e-8)


def test_the_probabilities_are_those_of_the_stated_choices():
    x, y = skewed(300)
    model = lb.GaussianClassifier().fit(x, y)
    chosen, pooled = model.stats_, lb.GaussianClassifier(covariance="shared").fit(x, y)
    variances = pooled.covariances_[0].diagonal()
    expected = list(blended(x, y, chosen["pooling"], chosen["shrinkage"], variances))
    close(model.covariances_, expected, 1e-9, 1e-12)
    laws = map(stats.multivariate_normal, model.means_, expected)
    logs = chosen["power"] * np.column_stack([law.logpdf(x) for law in laws])
    scores = logs + model._fitted.offsets + np.log(model.priors_)
    close(model.predict_proba(x), softmax(scores, axis=1), 1e-8)
    assert "left-out rows chose" in model.summary() and chosen["bic"] is None


def test_the_boundary_is_a_conic_on_which_the_classes_tie():
    rng, y = np.random.default_rng(0), np.arange(400) % 2
    x = rng.standard_t(6, (400, 2)) * np.where(y, 4, 1)[:, None] + y[:, None]
    model = lb.GaussianClassifier().fit(x, y)
    boundary = model.boundary(1, 0)
    assert model.stats_["power"] != 1 and boundary.kind in ("ellipse", "hyperbola")
    close(boundary(x), model.decision_function(x), 1e-8, 1e-9)
    by_terms = ((x @ boundary.quadratic) * x).sum(axis=1) + x @ boundary.linear + boundary.constant
    close(by_terms, model.decision_function(x), 1e-8, 1e-9)
    gaussians = lb.GaussianClassifier.from_params(model.means_, model.covariances_, model.priors_)
    close(model.bayes_error(), gaussians.bayes_error(), 1e-6)


def test_on_gaussian_classes_it_loses_next_to_nothing_to_the_truth():
    covariances = [[[1, 0.7], [0.7, 1]], [[2, -1], [-1, 1]]]
    truth = lb.GaussianClassifier.from_params([[0, 0], [1, 1]], covariances, [0.8, 0.2])
    model, new = lb.GaussianClassifier().fit(*truth.sample(2000, seed=0)), truth.sample(20_000, 1)
    assert log_loss(model, *new) < 1.01 * log_loss(truth, *new)
    assert 0.85 < model.stats_["power"] < 1.15


def test_columns_of_pure_noise_leave_the_class_frequencies():
    rng, y = np.random.default_rng(0), (np.arange(60) % 4 == 0) * 1
    model = lb.GaussianClassifier().fit(rng.normal(size=(60, 300)), y)
    close(model.predict_proba(rng.normal(size=(500, 300)))[:, 1].mean(), 0.25, 0, 0.05)
    assert log_loss(model, rng.normal(size=(2000, 300)), (np.arange(2000) % 4 == 0) * 1) < 0.6


def test_student_tails_are_chosen_where_they_are_heavy():
    rng, y = np.random.default_rng(0), np.arange(6000) % 2
    x = rng.normal(size=(6000, 5)) / np.sqrt(rng.chisquare(3, (6000, 1)) / 3) + y[:, None]
    heavy = lb.GaussianClassifier(predictive="student").fit(x[:1000], y[:1000])
    plain = lb.GaussianClassifier().fit(x[:1000], y[:1000])
    assert heavy.stats_["tail_df"] <= 5
    assert log_loss(heavy, x[1000:], y[1000:]) < 0.97 * log_loss(plain, x[1000:], y[1000:])


@pytest.mark.parametrize("shrinkage", [0, 0.3, "auto"])
def test_a_given_shrinkage_is_kept(shrinkage):
    x, y = classification(60, 8, 2)
    model = lb.GaussianClassifier(shrinkage=shrinkage).fit(x, y)
    named = lb.GaussianClassifier(covariance="full", shrinkage=shrinkage).fit(x, y)
    pooling, counts = model.stats_["pooling"], np.bincount(y)
    shares = (1 - pooling) * np.diag(counts) + pooling / 2 * counts
    shares /= shares.sum(axis=1, keepdims=True)
    close(model.covariances_, np.tensordot(shares, named.covariances_, 1), 1e-9, 1e-12)


@pytest.mark.parametrize("classes", [2, 4])
def test_coef_of_a_shared_covariance_gives_the_scores(classes):
    x, y = classification(200, 3, classes)
    model = lb.GaussianClassifier(covariance="shared").fit(x + 50, y)
    theirs = LinearDiscriminantAnalysis().fit(x + 50, y)
    if classes == 2:  # scikit-learn's versions differ in the covariance's divisor
        close(model.coef_, theirs.coef_, 0.011)
    scores = (x + 50) @ model.coef_.T + model.intercept_
    scores = np.column_stack([0 * scores, scores]) if classes == 2 else scores
    close(softmax(scores, axis=1), model.predict_proba(x + 50), 1e-8)
    assert not hasattr(lb.GaussianClassifier(covariance="full").fit(x, y), "coef_")


@pytest.mark.slow
def test_many_small_batches_end_near_one_fit(tmp_path):
    (x, y), new, ratios = skewed(1500), skewed(5000, seed=1), []
    whole = log_loss(lb.GaussianClassifier().fit(x, y), *new)
    for seed in range(3):
        model = lb.GaussianClassifier()
        for rows in np.array_split(np.random.default_rng(seed).permutation(1500), 50):
            model.partial_fit(x[rows], y[rows], classes=[0, 1, 2])
        ratios.append(log_loss(model, *new) / whole)
    assert max(ratios) < 1.05
    data, first = frame(x, y), lb.fit("y ~ .", frame(x, y)[:700], "gaussian")
    first.save(tmp_path / "m.json")
    later = (
        each.update(data[700:]).predict(data) for each in (first, lb.load(tmp_path / "m.json"))
    )
    assert next(later).equals(next(later))


def test_batches_sorted_by_class_are_not_overconfident():
    (x, y), (new, truth), model = skewed(900), skewed(5000, seed=1), lb.GaussianClassifier()
    with pytest.warns(lb.DataWarning, match="all came before"):
        for k in range(3):
            model.partial_fit(x[y == k], y[y == k], classes=[0, 1, 2])
    proba = model.predict_proba(new)
    assert -0.1 < proba.max(axis=1).mean() - np.mean(proba.argmax(axis=1) == truth) < 0.03
    close(model.means_, lb.GaussianClassifier().fit(x, y).means_)


@pytest.mark.parametrize("shift", [0.0, 1.5])
def test_sorted_classes_that_cannot_share_a_covariance_are_refused(shift):
    rng = np.random.default_rng(0)
    tight, wide = rng.normal(size=(300, 4)), rng.normal(shift, 3, (300, 4))

    def in_turn(**options):
        model = lb.GaussianClassifier(**options).partial_fit(tight, [0] * 300, classes=[0, 1])
        return model.partial_fit(wide, [1] * 300)

    with pytest.raises(lb.InputError, match='name covariance="full"'):
        in_turn()
    assert in_turn(covariance="full").score(np.vstack([tight, wide]), np.repeat([0, 1], 300)) > 0.9


def test_stand_ins_have_their_classes_moments(monkeypatch):
    monkeypatch.setattr("linbayes.core.summaries.class_rows._STAND_INS", 100_000)
    x, y = skewed(30, 3, 2)
    rows = stand_ins(lb.GaussianClassifier().fit(x, y)._fitted.groups, np.array([0.0, 1.0]))
    close(np.cov(rows.x.T), np.cov(x[y == 1].T, ddof=0), 0, 0.02 * x[y == 1].var(axis=0).max())


@pytest.mark.parametrize("rounded", [False, True])
def test_a_sample_of_many_rows_depends_on_their_values_alone(rounded, monkeypatch):
    x, y = skewed(6000, 3, 2)
    data = frame(np.minimum(x.round(), 3) if rounded else x, y)
    whole = lb.fit("y ~ .", data, "gaussian")
    monkeypatch.setattr(tuned_classes, "_MOST_ROWS", 1500)
    expected = lb.fit("y ~ .", data, "gaussian")
    close(expected.evaluate(data)["log_loss"], whole.evaluate(data)["log_loss"], 0.01)
    monkeypatch.setattr(design.Design, "block_rows", 700)
    rescaled = data.with_columns(pl.col("column_0") * 1000 + 5)
    for rows, asked in (
        (dd.from_pandas(data.reverse().to_pandas(), 3), data),
        (rescaled, rescaled),
    ):
        found = lb.fit("y ~ .", rows, "gaussian").predict(asked)["p_1"]
        close(found, expected.predict(data)["p_1"], 1e-6, 1e-9)


def test_holes_leave_it_calibrated():
    (x, y), (new, truth), rng = skewed(600), skewed(3000, seed=1), np.random.default_rng(2)
    holed = [
        frame(np.where(rng.random(own.shape) < 0.2, np.nan, own), labels)
        for own, labels in ((x, y), (new, truth))
    ]
    scores = lb.fit("y ~ .", holed[0], "gaussian", impute=True).evaluate(holed[1])
    textbook = lb.fit("y ~ .", holed[0], "qda", impute=True).evaluate(holed[1])
    assert scores["log_loss"] < 0.95 * textbook["log_loss"] and scores["calibration_error"] < 0.08


@pytest.mark.parametrize(
    ("covariance", "sizes", "width"),
    [("full", (300, 34), 30), ("full", (40, 20), 30), ("shared", (60, 12), 400)],
)
def test_no_class_takes_every_row_for_want_of_rows(covariance, sizes, width):
    rng = np.random.default_rng(0)

    def rows(counts):
        y = np.repeat([0, 1], counts)
        return rng.normal(size=(len(y), width)) + y[:, None] * 2.2 / width**0.3, y

    with pytest.warns(lb.RankWarning, match='singular.*"gaussian"'):
        model = lb.GaussianClassifier(covariance=covariance).fit(*rows(sizes))
    new, truth = rows((500, 500))
    assert min(np.mean(model.predict(new[truth == k]) == k) for k in (0, 1)) > 0.7


def test_a_narrow_class_keeps_the_textbooks_covariance_where_that_serves():
    rng, y = np.random.default_rng(0), np.arange(400) % 2
    x = rng.normal(size=(400, 2)) * np.where(y, 1, 0.001)[:, None]
    with no_warnings():
        model = lb.GaussianClassifier(covariance="full").fit(x, y)
    close(model.covariances_[0], np.cov(x[y == 0].T, ddof=0))


def test_qda_on_a_real_table_of_few_rows():
    data = pl.read_parquet(shared("classes/alzheimer.parquet")).drop("held")
    with pytest.warns(lb.RankWarning):
        by_class = lb.fit("y ~ .", data[:200], "qda").evaluate(data[200:])["confusion"]
    assert min(row[label] / sum(row.values()) for label, row in by_class.items()) > 0.5
