"""Nesting that is found in the rows changes a fit's cost, and none of its answers."""

import numpy as np
import polars as pl
import pytest

import linbayes as lb
from linbayes.core.factors.cholesky import kinds
from linbayes.core.latent.strategy import forced
from linbayes.model.fitted import state_of
from linbayes.model.fitting import nesting

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.errors.DataWarning")

CHAIN = "y ~ x + (1 + x | pupil) + (1 | town) + (1 | school)"


def table(n=360, seed=0, first=0):
    rng = np.random.default_rng(seed)
    pupil, x = first + np.arange(n) % 36, rng.normal(size=n)
    effects = np.random.default_rng(9).normal(size=(4, 100))
    eta = 0.5 * x + 0.6 * (effects[0, pupil] + effects[1, pupil // 3] + effects[2, pupil // 9])
    eta += 0.4 * x * effects[3, pupil]
    columns = {"pupil": pupil, "school": pupil // 3, "town": pupil // 9, "t": np.arange(n) // 36}
    responses = {"y": eta + rng.normal(size=n), "count": rng.poisson(np.exp(eta / 2))}
    classes = {"kind": np.digitize(eta + rng.logistic(size=n), [-1, 1]).astype(str)}
    return pl.DataFrame({"x": x} | columns | responses | classes)


# In turn: at home, in another school, in another town too, then with new levels in every place.
MOVED = pl.DataFrame(
    {
        "pupil": [4, 4, 4, 4, 4, 4, 99, 99, 35],
        "school": [1, 2, 7, 7, 1, 99, 3, 3, 0],
        "town": [0, 0, 2, 0, 3, 1, 1, 2, 99],
        "x": np.linspace(-1, 2, 9),
        "t": [0.5, 3, 12, 4.5, 2, 11, 1, 2, 9],
    }
)


def chain_of(model):
    state = state_of(model)
    structure = state.fit.predictors()[0].as_mixture.structure
    return [state.layout.groups[grouping].name for grouping in structure.nested_with(0)]


def dense_fit(*arguments, **options):
    with forced(factor="dense"):
        return lb.fit(*arguments, **options)


def assert_same(first, second, tolerance=1e-5):
    inverted = 1 / pl.col("^df$")  # which is as good as infinite where an sd is 0
    first, second = (frame.with_columns(inverted.name.keep()) for frame in (first, second))
    first, second = (frame.select(pl.selectors.float()).to_numpy() for frame in (first, second))
    assert first.size
    np.testing.assert_allclose(first, second, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("formula", "name", "options"),
    [
        (CHAIN, "reml", {}),
        ("y ~ x + (1 | pupil) + (1 | school)", "bayes-linear", {}),
        ("y ~ ar1(t | pupil) + (1 | school) + (1 | town)", "reml", {}),
        ("y ~ x + (1 | pupil) + (1 | town)", "reml", {"noise": "~ x"}),
    ],
)
def test_rows_that_leave_the_nest_get_the_crossed_answers(formula, name, options, tmp_path):
    data = table()
    # The budgets follow a factor's size, and would otherwise give the two different nodes.
    with forced(most_nodes=100.0, most_kept_nodes=100, cheap_factors=False):
        model, dense = (fit(formula, data, name, **options) for fit in (lb.fit, dense_fit))
    assert len(chain_of(dense)) == 1
    assert len(chain_of(model)) == formula.count("|")
    model.save(tmp_path / "model.json")
    loaded = lb.load(tmp_path / "model.json")
    assert state_of(loaded).layout.nesting().keys() == state_of(model).layout.nesting().keys()
    for rows in MOVED, MOVED.drop("school", "town"), MOVED.drop("pupil"):
        assert_same(model.predict(rows), dense.predict(rows))
        assert_same(loaded.predict(rows), model.predict(rows), 1e-10)
    assert_same(model.groups(), dense.groups())
    if name == "reml":
        outer = "school" if "school" in formula else "town"
        asked = {"column": outer, "data": data, "at": [0, 3], "groups": "known"}
        assert_same(model.effects(**asked), dense.effects(**asked))
        assert_same(model.means(**asked), dense.means(**asked))


@pytest.mark.parametrize(
    ("formula", "name", "options"),
    [
        ("kind ~ (1 | pupil) + (1 | school) + (1 | town)", "bayes-logistic", {}),
        ("count ~ x + (1 | pupil)", "bayes-negbin", {"zeros": "~ (1 | school)"}),
    ],
)
def test_several_predictors_have_the_covariances_of_their_coefficients(formula, name, options):
    model = lb.fit(formula, table(144), name, **options)
    assert len(chain_of(model)) > 1
    state = state_of(model)
    (chunk,) = state.table(MOVED.head(5)).chunks(state.design.predictors)
    joint = state.fit.joint
    rows, gaussians = joint.arranged(state.design.encode(chunk)), joint.posterior.gaussians
    covariances = gaussians.covariances(rows, joint.owners)[0]
    size = covariances.shape[1]
    for row, covariance in enumerate(covariances):
        values = np.zeros((size, size, len(rows)))
        values[:, :, row] = np.eye(size)
        root = np.hstack(gaussians.sum_loadings(0, joint.owners.summed(rows, values)))
        np.testing.assert_allclose(covariance, root @ root.T, rtol=1e-8, atol=1e-10)


def test_best_ranks_pairs_that_no_row_had():
    data, options = table(), MOVED.head(5)
    fits = (fit(CHAIN, data, "reml", errors="classical") for fit in (lb.fit, dense_fit))
    ranked = (model.best(options) for model in fits)
    found, dense = (frame.sort("x") for frame in ranked)
    assert_same(found.drop("p_best", "regret"), dense.drop("p_best", "regret"))
    np.testing.assert_allclose(found["p_best"], dense["p_best"], atol=0.03)


def test_the_two_spellings_are_one_model():
    data = table()
    found = lb.fit("count ~ x + (1 | school) + (1 | pupil)", data, "bayes-poisson")
    written = lb.fit("count ~ x + (1 | school/pupil)", data, "bayes-poisson")
    assert_same(found.predict(data), written.predict(data), 1e-8)


def test_a_row_that_counts_for_nothing_breaks_no_nest():
    stray = table(3).with_columns(school=pl.lit(5, pl.Int64), w=pl.Series([0.0, 1.0, 1.0]))
    stray = stray.with_columns(x=pl.Series([0.0, None, 1.0]))
    data = pl.concat([table().with_columns(w=1.0), stray])
    for n_rows, nested in (362, True), (363, False):
        formula = "y ~ x + (1 | pupil) + (1 | school)"
        model = lb.fit(formula, data.head(n_rows), "reml", weights="w", weight_type="count")
        assert bool(state_of(model).layout.nesting()) == nested


def test_a_contradiction_is_found_past_the_first_rows_and_between_files(tmp_path, monkeypatch):
    monkeypatch.setattr(nesting, "_GLANCE", 10)
    parts = table(), table(36, 1).with_columns(pl.col("school").reverse())
    for at, part in enumerate(parts):
        part.write_csv(tmp_path / f"{at}.csv")
    for data in pl.concat(parts), str(tmp_path / "*.csv"):
        model = lb.fit("y ~ (1 | pupil) + (1 | school) + (1 | town)", data, "reml")
        assert state_of(model).layout.nesting().keys() == {(0, 2)}


@pytest.mark.parametrize(
    ("changed", "chain"),
    [
        ((), ["pupil", "school", "town"]),
        (("school",), ["pupil", "town"]),
        (("town",), ["pupil", "school"]),
        (("school", "town"), ["pupil"]),
    ],
)
@pytest.mark.parametrize(("errors", "tolerance"), [("classical", 1e-5), ("auto", 0.05)])
def test_an_update_is_the_refit_whether_or_not_it_breaks_the_nest(
    changed, chain, errors, tolerance
):
    """The default's errors here are averaged over a few nodes, which the two place differently."""
    later = table(72, 1, first=12).with_columns(pl.col(*changed).reverse() if changed else [])
    updated = lb.fit(CHAIN, table(), "reml", errors=errors).update(later)
    refitted = dense_fit(CHAIN, pl.concat([table(), later]), "reml", errors=errors)
    assert chain_of(updated) == chain
    assert_same(updated.predict(MOVED), refitted.predict(MOVED), tolerance)


def test_an_update_that_crosses_too_many_levels_says_to_refit(monkeypatch):
    monkeypatch.setattr(kinds, "MOST_DENSE_COEFFICIENTS", 8)
    model = lb.fit(CHAIN, table(), "reml")
    with pytest.raises(lb.InputError, match=r"The new rows cross them.*Refit"):
        model.update(table(36, 1).with_columns(pl.col("school").reverse()))


def test_folds_find_their_own_nesting():
    formula = "y ~ x + (1 | pupil) + (1 | school)"
    crossed = pl.concat([table(), table(2, 1).with_columns(pl.col("school") + 1)])
    model = lb.fit(formula, table(), "reml")
    with forced(factor="dense"):
        expected = model.validate(crossed, folds=3)
    assert model.validate(crossed, folds=3)["rmse"] == pytest.approx(expected["rmse"], rel=1e-6)
