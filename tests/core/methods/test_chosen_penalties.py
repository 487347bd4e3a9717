"""A chosen penalty has no units, can be repeated, and says when it lies at a limit."""

import ast
import re

import numpy as np
import polars as pl
import pytest
from scipy import sparse
from sklearn import linear_model
from sklearn.metrics import log_loss
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.utils.estimator_checks import check_estimator

import linbayes as lb
from linbayes.formula import design
from tests.support import close, run

UNITS = np.array([1e6, 1e-4, 1.0, 30.0, 1e-2, 7.0])
CHOSEN = {
    "ridge": ("ridge", {"alpha": "loo"}, 0),
    "lasso": ("lasso", {"alpha": "cv"}, 0),
    "elastic net": ("lasso", {"alpha": "cv", "l1_ratio": 0.3}, 0),
    "logistic": ("logistic", {"C": "cv"}, 2),
    "logistic L1": ("logistic", {"C": "cv", "l1_ratio": 1.0}, 2),
    "softmax": ("logistic", {"C": "cv"}, 3),
    "softmax elastic net": ("logistic", {"C": "cv", "l1_ratio": 0.5}, 3),
}


def arrays(n_classes=0, n=90, p=6, seed=0, noise=1.5):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, p))
    y = x[:, 1] - x[:, 2] + noise * rng.normal(size=n)
    return x, np.digitize(y, [0.0, 1.2][: n_classes - 1]) if n_classes else y


def table(x, y):
    return pl.DataFrame(x, [f"x{at}" for at in range(x.shape[1])], orient="row").with_columns(y=y)


def estimates(model):
    return model.coefficients()["estimate"].to_numpy()


def printed_options(model):
    text = re.search(
        r"To repeat this fit, give (.*?)\.(\s|$)", " ".join(str(model.summary()).split())
    )
    pairs = (pair.split("=") for pair in text[1].split(", "))
    return {name: ast.literal_eval(value) for name, value in pairs}


@pytest.mark.parametrize("name", CHOSEN)
def test_units_and_origins_do_not_matter(name):
    model, options, n_classes = CHOSEN[name]
    (x, y), unit = arrays(n_classes), 1 if n_classes else 1e5
    plain = lb.fit("y ~ .", table(x, y), model, **options)
    mixed = lb.fit("y ~ .", table((x + 50) * UNITS, y * unit), model, **options)
    slopes = [estimates(each).reshape(-1, 7)[:, 1:] for each in (plain, mixed)]
    assert np.abs(slopes[0]).max() > 0.2
    close(slopes[1] * UNITS / unit, slopes[0], 0, 1e-5)


@pytest.mark.parametrize("standardize", [None, False])
@pytest.mark.parametrize("name", CHOSEN)
def test_the_printed_options_repeat_the_fit_after_saving(name, standardize, tmp_path):
    model, options, n_classes = CHOSEN[name]
    x, y = arrays(n_classes)
    data = table(x * [1, 5, 0.2, 1, 1, 3], y).with_columns(w=1 + np.arange(len(y)) % 3)
    lb.fit(
        "y ~ .", data, model, weights="w", weight_type="count", standardize=standardize, **options
    ).save(tmp_path / "m")
    chosen, key = lb.load(tmp_path / "m"), next(iter(options))
    assert (key in chosen.stats) == (standardize is False)
    assert (f"standardized_{key}" in chosen.stats) == (standardize is None)
    again = lb.fit(
        "y ~ .", data, model, weights="w", weight_type="count", **printed_options(chosen)
    )
    close(estimates(again), estimates(chosen), 1e-7, 1e-7)


@pytest.mark.parametrize("shape", [(90, 6), (20, 60)])
def test_a_standardised_number_is_scikit_learns_on_standardised_columns(shape):
    x, y = arrays(0, *shape)
    x = x * np.resize(UNITS, shape[1])
    sd, data = x.std(axis=0), table(x, y)
    for model, peer in [
        ("ridge", linear_model.Ridge(alpha=0.2)),
        ("lasso", linear_model.Lasso(alpha=0.2, tol=1e-13, max_iter=10**5)),
    ]:
        ours = lb.fit("y ~ .", data[:12], model, alpha=0.2, standardize=True).update(data[12:])
        close(estimates(ours)[1:] * sd, peer.fit(x / sd, y).coef_, 0, 1e-7)
    ours = lb.fit("y ~ .", table(x, y > 0), "logistic", C=0.2, standardize=True)
    peer = lb.LogisticRegression(C=0.2).fit(x / sd, y > 0).coefficients()
    for column in ("estimate", "std_error"):
        close(ours.coefficients()[column].to_numpy() * np.append(1, sd), peer[column], 0, 1e-7)


def test_a_standardised_elastic_net_standardises_the_response_too():
    x, y = arrays()
    ours = lb.fit("y ~ .", table(x, y), "lasso", alpha=0.3, l1_ratio=0.4, standardize=True)
    peer = linear_model.ElasticNet(alpha=0.3 / y.std(), l1_ratio=0.4, tol=1e-13)
    expected = peer.fit(x / x.std(axis=0), y / y.std()).coef_ * y.std() / x.std(axis=0)
    close(estimates(ours)[1:], expected, 0, 1e-8)


@pytest.mark.parametrize("l1_ratio", [1.0, 0.5, 0.0])
def test_the_path_reaches_columns_in_small_units(l1_ratio):
    x, y = arrays(n=400, noise=0.3)
    x = x * [1e5, 0.1, 1, 1, 1, 1]
    model = lb.Lasso(alpha="cv", l1_ratio=l1_ratio).fit(x[:200], y[:200])
    assert np.std(y[200:] - model.predict(x[200:])) < 0.35
    classifier = lb.LogisticRegression(C="cv", l1_ratio=l1_ratio).fit(x[:200], y[:200] > 0)
    assert classifier.score(x[200:], y[200:] > 0) > 0.88


def test_the_path_goes_on_where_the_noise_is_slight():
    x, y = arrays(noise=1e-4)
    model = lb.fit("y ~ .", table(x, y), "lasso", alpha="cv")
    assert model.stats["cv_rmse"] < 1.3e-4 and model.stats["penalty_at_limit"] == 0


@pytest.mark.parametrize("name", ["ridge", "lasso", "elastic net", "logistic", "logistic L1"])
def test_a_limit_is_said(name):
    model, options, n_classes = CHOSEN[name]
    x = np.linspace(1, 2, 40)[:, None] * np.resize([1, -1], (40, 1))
    exact = lb.fit("y ~ .", table(x, x[:, 0] > 0 if n_classes else 3 * x[:, 0]), model, **options)
    assert exact.stats["penalty_at_limit"] == -1 and "limit of zero" in exact.summary()
    # With no slope in the whole table, each fold's slope points away from its held-out rows.
    x, y = arrays(n_classes, p=3)
    centred = y - y.mean()
    x -= np.outer(centred, centred @ x) / (centred @ centred)
    useless = lb.fit("y ~ .", table(x, y), model, **options)
    assert useless.stats["penalty_at_limit"] == 1 and "limit of infinity" in useless.summary()
    assert "limit" not in lb.fit("y ~ .", table(*arrays(n_classes)), model, **options).summary()


@pytest.mark.filterwarnings("ignore:Weights are counts")
def test_ridge_chooses_its_penalty_under_weights_that_sum_to_one():
    x, y = arrays(n=40, p=12, noise=1.0)
    weight = np.geomspace(1, 20, 40) / np.geomspace(1, 20, 40).sum()
    peer = linear_model.RidgeCV(np.geomspace(1e-4, 10, 500)).fit(x, y, sample_weight=weight)
    close(lb.Ridge(alpha="loo").fit(x, y, weight).alpha_, peer.alpha_, 0.03)


@pytest.mark.parametrize(
    ("n_classes", "l1_ratio", "p"), [(2, 0.0, 6), (3, 0.0, 6), (2, 1.0, 6), (2, 0.0, 720)]
)
def test_the_chosen_c_has_the_least_log_loss_of_refits(n_classes, l1_ratio, p):
    x, y = arrays(n_classes, p=p)
    x[:, 1:3] *= 1 if p == 6 else 5
    folds = np.argsort(np.argsort(y, kind="stable")) % 5

    def refitted_loss(C):
        model, proba = lb.LogisticRegression(C=C, l1_ratio=l1_ratio), np.zeros((90, n_classes))
        for held in (folds == fold for fold in range(5)):
            proba[held] = model.fit(x[~held], y[~held]).predict_proba(x[held])
        return log_loss(y, proba)

    ours = lb.LogisticRegression(C="cv", l1_ratio=l1_ratio).fit(x, y)
    close(ours.stats_["cv_log_loss"], refitted_loss(ours.C_), 2e-4)
    others = [refitted_loss(ours.C_ * factor) for factor in (0.1, 0.6, 1.6, 10)]
    assert ours.stats_["cv_log_loss"] < min(others) * 1.001


def test_counts_blocks_and_storage_do_not_change_the_chosen_c(monkeypatch):
    x, y = arrays(3)
    x, counts = x.clip(0), np.arange(90) % 4
    expected = lb.LogisticRegression(C="cv").fit(x.repeat(counts, axis=0), y.repeat(counts)).C_
    close(lb.LogisticRegression(C="cv").fit(sparse.csr_array(x), y, counts).C_, expected, 1e-6)
    monkeypatch.setattr(design.Design, "block_rows", 13)
    data = table(x, y).with_columns(w=counts)
    in_blocks = lb.fit(
        "y ~ .", data, "logistic", C="cv", weights="w", weight_type="count", standardize=False
    )
    close(in_blocks.stats["C"], expected, 1e-6)


@pytest.mark.slow
def test_dask_chooses_the_same_c():
    frames = pytest.importorskip("dask.dataframe")
    data = table(*arrays(2, n=30))
    parts = frames.from_pandas(data.to_pandas(), npartitions=3)
    chosen = [lb.fit("y ~ .", rows, "logistic", C="cv", cv=2).stats for rows in (data, parts)]
    close(chosen[1]["standardized_C"], chosen[0]["standardized_C"], 1e-6)


def test_a_class_of_one_row_does_not_stop_cross_validation():
    x, y = arrays(2)
    y[0] = 2
    assert lb.LogisticRegression(C="cv").fit(x, y).stats_["cv_log_loss"] < 0.69
    with pytest.raises(lb.InputError, match="Give C a number"):
        lb.LogisticRegression(C="cv").fit(x[:4], [0, 1, 0, 1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"standardize": True}, "finite C"),
        ({"C": 1, "standardize": "yes"}, "True or False"),
        ({"C": 1, "cv": 3}, "no option"),
        ({"C": "loo"}, "cv"),
    ],
)
def test_options_that_do_not_apply_are_refused(options, message):
    with pytest.raises(lb.InputError, match=message):
        lb.fit("y ~ .", table(*arrays(2)), "logistic", **options)


def test_the_command_line_chooses_and_repeats(tmp_path):
    table(*arrays(2)).write_csv(data := tmp_path / "rows.csv")

    def fitted(*flags):
        words = ["fit", str(data), "y ~ .", "--model", "logistic", "-o", str(tmp_path / "m.json")]
        run(*words, *flags)
        return lb.load(tmp_path / "m.json")

    chosen = fitted("--C", "cv", "--cv", "3")
    again = fitted("--C", repr(chosen.stats["standardized_C"]), "--standardize")
    close(estimates(again), estimates(chosen))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_chosen_c_passes_scikit_learns_checks():
    check_estimator(lb.LogisticRegression(C="cv", cv=2))


def test_a_splitter_gives_the_folds():
    x, y = arrays(3)
    folds = StratifiedKFold(3, shuffle=True, random_state=0)
    ours = lb.LogisticRegression(C="cv", cv=folds).fit(x, y)
    refits = cross_val_predict(
        lb.LogisticRegression(C=ours.C_), x, y, cv=folds, method="predict_proba"
    )
    close(ours.stats_["cv_log_loss"], log_loss(y, refits), 2e-4)
