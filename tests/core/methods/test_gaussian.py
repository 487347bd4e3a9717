import numpy as np
import polars as pl
import pytest
from scipy import stats
from scipy.special import softmax
from sklearn.base import clone
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.naive_bayes import GaussianNB

import linbayes as lb
from tests.support import (
    classification,
    close,
    no_warnings,
    r_cases,
    same_tables,
    shared,
    table,
)


@pytest.mark.parametrize("case", r_cases("lda", "qda"))
def test_r_lda_and_qda(case):
    path, expected = shared("real") / case["file"], case["result"]
    with no_warnings():
        model = lb.fit(case["formula"], path, case["model"])
    proba = model.predict(path).select(pl.selectors.starts_with("p_")).to_numpy()
    close(proba[expected["proba_rows"]], expected["proba"], 1e-9, 1e-300)
    assert [list(row.values()) for row in model.evaluate(path)["confusion"].values()] == expected[
        "confusion"
    ]


@pytest.mark.parametrize("case", r_cases("qda", status="error"))
def test_a_singular_class_is_named_and_shrunk_free_of_units(case):
    data = pl.read_csv(shared("real") / case["file"], infer_schema_length=None)
    changed = data.with_columns(pl.col("K") * 1e6 + 5, pl.col("RI") * 1e-5)
    with pytest.warns(lb.RankWarning, match=r'"Tabl".*K, Ba and Fe'):
        first, second = (
            lb.fit(case["formula"], d, "qda").predict(d)["p_Tabl"] for d in (data, changed)
        )
    close(first, second, 1e-7, 1e-200)
    with pytest.raises(lb.InputError, match=r'"Tabl".*singular'):
        lb.fit(case["formula"], data, "qda", shrinkage=0)


@pytest.mark.parametrize("shrinkage", [0.3, "auto"])
def test_shrinkage_matches_scikit_learn_also_in_batches(shrinkage):
    x, y = classification(90, 6, 3)
    x = x * np.arange(1, 7) + 100
    theirs = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=shrinkage).fit(x, y)
    ours = lb.GaussianClassifier(covariance="shared", shrinkage=shrinkage)
    close(ours.fit(x, y).covariances_[0], theirs.covariance_)
    close(
        ours.fit(x[:40], y[:40]).partial_fit(x[40:], y[40:]).predict_proba(x),
        theirs.predict_proba(x),
        1e-8,
    )


@pytest.mark.parametrize("width", [3, 70])
def test_each_structure_against_scipy(width):
    x, y = classification(600, width, 3)
    groups = [x[y == k] for k in range(3)]
    own = np.array([np.cov(group.T) for group in groups])
    pooled = np.average(own, axis=0, weights=np.bincount(y) - 1)
    structures = {
        "full": own,
        "shared": [pooled] * 3,
        "diagonal": own * np.eye(width),
        "spherical": [np.eye(width) * pooled.trace() / width] * 3,
    }
    for name, covariances in structures.items():
        model = lb.GaussianClassifier(covariance=name, ddof=1, priors=[0.2, 0.3, 0.5]).fit(x, y)
        densities = [
            stats.multivariate_normal(g.mean(axis=0), c)
            for g, c in zip(groups, covariances, strict=True)
        ]
        logs = np.column_stack([density.logpdf(x) for density in densities])
        close(model.predict_proba(x), softmax(logs + np.log([0.2, 0.3, 0.5]), axis=1), 1e-8)
        close(
            model.predict_proba(x, priors={2: 0.5, 1: 0.5, 0: 0}),
            softmax(logs + np.array([-np.inf, 0, 0]), axis=1),
            1e-8,
        )
        close(model.mahalanobis(x) ** 2, 2 * ([d.logpdf(d.mean) for d in densities] - logs), 1e-8)
    close(
        lb.GaussianClassifier(covariance="diagonal").fit(x, y).predict_proba(x),
        GaussianNB(var_smoothing=0).fit(x, y).predict_proba(x),
        1e-8,
    )


@pytest.mark.parametrize(
    ("structure", "covariances"),
    [
        ("shared", [[1, 0.7], [0.7, 1]]),
        ("diagonal", [np.diag([1, 4]), np.diag([3, 1])]),
        ("full", [[[1, 0.7], [0.7, 1]], [[2, -1], [-1, 1]]]),
    ],
)
def test_auto_is_nearest_to_the_structure_that_was_sampled(structure, covariances):
    truth = lb.GaussianClassifier.from_params([[0, 0], [1, 2]], covariances, [0.3, 0.7], ["b", "a"])
    model = lb.GaussianClassifier().fit(*truth.sample(20_000, seed=0))
    assert model.covariance_type_ == structure
    close(model.covariances_[::-1], truth.covariances_, 0, 0.12)
    close(model.priors_, [0.7, 0.3], 0, 0.01)
    assert "Box's M" in model.summary()


def test_boxs_m_on_iris():
    found = lb.fit("Species ~ .", shared("real/iris.csv"), "gaussian").stats
    close([found["box_m"], stats.chi2.isf(found["box_m_p_value"], 20)], [146.663, 140.943], 1e-5)


def test_the_projection_matches_scikit_learn():
    x, y = classification(300, 5, 3)
    theirs = LinearDiscriminantAnalysis(solver="eigen").fit(x, y).transform(x)
    ours = lb.GaussianClassifier(covariance="full").fit(x, y).transform(x)
    close(np.abs(ours), np.abs(theirs - theirs.mean(axis=0)), 1e-8)


def test_the_student_predictive_against_scipy():
    x, y = classification(16, 2)
    logs = []
    for group in (x[y == 0], x[y == 1]):
        n = len(group)
        shape = np.cov(group.T) * (n - 1) * (n + 1) / (n * (n - 2))
        logs.append(stats.multivariate_t(group.mean(axis=0), shape, n - 2).logpdf(x) + np.log(n))
    model = lb.GaussianClassifier(covariance="full", predictive="student").fit(x, y)
    close(model.predict_proba(x), softmax(np.transpose(logs), axis=1))


def test_batches_sorted_by_class_equal_one_fit():
    x, y = classification(200, 3, 3)
    model = lb.GaussianClassifier(covariance="full")
    for rows in np.array_split(np.argsort(y), 4):
        model.partial_fit(x[rows], y[rows], classes=[0, 1, 2])
    close(model.predict_proba(x), clone(model).fit(x, y).predict_proba(x))


@pytest.mark.parametrize(
    ("covariance", "priors", "message"),
    [
        (np.eye(2), [0.5, 0.6], "sum to 1"),
        (np.eye(2), [1.5, -0.5], "negative"),
        ([[1, 0.5], [0.2, 1]], None, "symmetric"),
        ([np.eye(2), [[1, 2], [2, 1]]], None, 'class "1" must be positive definite'),
    ],
)
def test_bad_parameters_are_refused(covariance, priors, message):
    with pytest.raises(lb.InputError, match=message):
        lb.GaussianClassifier.from_params([[0, 0], [1, 1]], covariance, priors)


@pytest.mark.parametrize("model", ["lda", "qda", "gaussian"])
@pytest.mark.parametrize("tiny", [1e-200, 1e-160, 5e-324])
def test_a_column_that_is_constant_but_for_a_speck(model, tiny):
    data = table().with_columns(z=pl.when(pl.int_range(150) == 3).then(tiny).otherwise(0.0))
    with pytest.warns(lb.RankWarning, match="no use to the classifier: z"):
        found = lb.fit(
            "c ~ a + z", data, model, **({"covariance": "diagonal"} if model == "gaussian" else {})
        )
    expected = lb.fit("c ~ a", data, "qda" if model == "gaussian" else model).predict(data)
    same_tables(found.predict(data), expected)


def test_a_small_spread_is_not_taken_for_none():
    with no_warnings():
        model = lb.fit("y ~ x1 + x2", shared("faults/small_spread.csv"), "qda")
    close(model.evaluate(shared("faults/small_spread.csv"))["accuracy"], 0.94)


def test_a_column_that_is_the_label_is_named():
    with pytest.warns(lb.RankWarning, match="flag is constant"):
        model = lb.fit("y ~ x1 + x2 + flag", shared("faults/label_as_column.csv"), "lda")
    assert model.evaluate(shared("faults/label_as_column.csv"))["accuracy"] == 1
