import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats

import linbayes as lb
from tests.support import (
    close,
    formula_for,
    run,
    same_models,
    same_tables,
    shared,
    table,
)

DATA = table()


@pytest.mark.parametrize(
    ("response", "kind", "classes"),
    [
        ("y", "bayes-linear", None),
        ("w", "bayes-linear", None),
        ("c", "bayes-logistic", ["no", "yes"]),
        ("I(y > 0)", "bayes-logistic", [False, True]),
        ("I(1 + (y > 0))", "bayes-logistic", [1, 2]),
        ("C(w)", "bayes-logistic", [0, 1, 2, 3]),
    ],
)
def test_auto_follows_the_response(response, kind, classes):
    model = lb.fit(f"{response} ~ a", DATA)
    assert (model.kind, repr(model.classes)) == (kind, repr(classes))


def test_pandas_in_gives_pandas_out_on_the_same_index():
    data = DATA.to_pandas().set_axis(np.arange(150)[::-1] * 2)
    model = lb.fit("y + w ~ a + g", data)
    predicted = model.predict(data, keep=["g"])
    assert isinstance(model.coefficients(), pd.DataFrame)
    alone = lb.fit("w ~ a + g", DATA).predict(data)
    pd.testing.assert_frame_equal(predicted[predicted["response"] == "w"][alone.columns], alone)
    assert model.stats["sigma"].keys() == {"y", "w"}


@pytest.mark.parametrize(
    "form",
    [
        pl.DataFrame.to_arrow,
        pl.DataFrame.lazy,
        pl.DataFrame.to_dicts,
        lambda d: d.to_pandas().convert_dtypes(),
    ],
)
def test_other_frames(form):
    close(
        lb.fit("y ~ a + g", form(DATA)).coefficients()["estimate"],
        lb.fit("y ~ a + g", DATA).coefficients()["estimate"],
    )


def test_pandas_categories_keep_their_type_and_a_loss_may_go_by_position():
    data = DATA.to_pandas().assign(c=lambda d: pd.Categorical((d["y"] > 0) * 5, [5, 0]))
    found = lb.fit("c ~ a", data).predict(data, loss={0: {0: 0, 5: 1}, 5: {0: 1, 5: 0}})
    assert list(found) == ["predicted", "p_5", "p_0", "action", "risk"]
    assert set(found["predicted"]) == set(found["action"]) == {0, 5}


def test_decisions_with_costs_by_row_priors_and_thresholds():
    model = lb.fit("c ~ a + b", DATA, "logistic")
    data = DATA.with_columns(pl.col("w").replace(0, None))
    found = model.predict(data, loss={"yes": {"wait": "w", "act": 1}, "no": {"wait": 0, "act": 1}})
    close(found["risk"], np.minimum((found["p_yes"] * data["w"]).to_numpy(), 1))
    assert found["action"].is_null().equals(data["w"].is_null())
    share = (DATA["c"] == "yes").mean()
    odds = found["p_yes"] / found["p_no"] * (1 - share) / share / 9
    close(model.predict(data, priors={"yes": 0.1, "no": 0.9})["p_yes"], odds / (1 + odds))
    cut = model.threshold(DATA, recall=0.9)
    hits = model.evaluate(DATA, threshold=cut)["confusion"]["yes"]
    # A threshold for new rows may miss 6 of 75 left-out events, which the fit itself scores higher.
    assert 4 <= hits["no"] <= 6 and hits["yes"] + hits["no"] == cut.n_events == 75
    assert (model.predict(DATA, threshold=cut)["predicted"] == "yes").equals(found["p_yes"] >= cut)


def test_regression_scores():
    model, new = lb.fit("y ~ a + b", DATA, "ols"), table(400, seed=1)
    predicted, found = model.predict(new, level=0.8), model.evaluate(new, level=0.8)
    scale = predicted["std"] * np.sqrt(145 / 147)
    close(found["rmse"], np.sqrt(((predicted["mean"] - new["y"]) ** 2).mean()))
    close(found["log_score"], stats.t.logpdf(new["y"], 147, predicted["mean"], scale).mean())
    close(
        found["coverage"],
        ((predicted["lower"] < new["y"]) & (new["y"] < predicted["upper"])).mean(),
    )


def test_compare_uses_jointly_complete_rows():
    data = DATA.with_columns(pl.when(pl.col("w") > 0).then("b").alias("b"))
    found = lb.compare(["y ~ a", "y ~ a + b", "y ~ poly(a, 5) + b"], data)
    alone = lb.fit("y ~ a", data.drop_nulls(), loo=True).stats
    close(found["log_evidence", "loo_rmse"].row(0), [alone["log_evidence"], alone["loo_rmse"]])
    assert found["probability"].arg_max() == 1
    close(found["probability"].sum(), 1)
    assert lb.compare(["k ~ 1", "k ~ a + b"], data)["probability"][1] > 0.99


@pytest.mark.parametrize(
    ("other", "options", "reason"),
    [
        ("y ~ a - 1", {}, "improper parts"),
        ("w ~ a", {}, "responses differ"),
        ("y ~ b", {"model": "ols"}, "no prior"),
        ("y ~ b", {"prior": lb.NormalInverseGamma(0, [0, 1], 1, 1)}, "improper"),
    ],
)
def test_evidence_that_cannot_be_compared_is_null_with_the_reason(other, options, reason):
    found = lb.compare(["y ~ a", other], DATA, **options)
    assert found["log_evidence"].is_null().all() and found["probability"].is_null().all()
    assert reason in found["note"][0]


@pytest.mark.parametrize(
    "model", ["ols", "ridge", "lasso", "bayes-linear", "bayes-logistic", "lda"]
)
def test_many_levels_are_sparse_and_give_the_dense_answer(model, monkeypatch):
    data = table(3000).with_columns(site=pl.int_range(3000) // 15, a=pl.col("a") + 1e4)
    formula = formula_for(model, "a + C(site)")
    found = lb.fit(formula, data, model)
    assert found._state.design.sparse
    predicted = found.predict(data)
    monkeypatch.setattr("linbayes.formula.terms.coding._SPARSE_FROM", 10**6)
    expected = lb.fit(formula, data, model)
    same_models(found, expected, data.head(50), 1e-7)
    same_tables(predicted, expected.predict(data), 1e-7)


def test_many_levels_build_no_dense_table():
    data = table(200_000).with_columns(site=pl.int_range(200_000) % 1000)
    tracemalloc.start()
    lb.fit("y ~ a + C(site)", data, "ols")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200_000 * 1000 * 8 / 10


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "olz"}, 'Did you mean "ols"'),
        ({"model": "ols", "alpha": 1}, "belongs to ridge and lasso"),
        ({"model": "logistic", "l1_ratio": 0.5}, "finite C"),
        ({"model": "logistic"}, "too many for classes"),
        ({"weights": "a", "weight_type": "count"}, r"a is -[\d.]+ in row \d"),
        ({"baseline": {"g": "west"}}, "not a value of g"),
    ],
)
def test_bad_options_get_a_message(options, message):
    with pytest.raises(lb.InputError, match=message):
        lb.fit("y ~ b + g", DATA, **options)


@pytest.mark.parametrize(
    ("values", "options", "kind"),
    [
        ((1.2, 3.4), {}, "bayes-linear"),
        ((1, 2.5), {}, "bayes-linear"),
        ((1.0, 3.0), {}, "bayes-logistic"),
        ((0, 1), {"sigma": 1}, "bayes-linear"),
        ((0, 1), {"prior": "shrink"}, "bayes-logistic"),
        ((0, 1), {"prior": lb.Prior({"a": (0, 1)})}, "bayes-logistic"),
        ((1.2, 3.4), {"event": 1.2}, "bayes-logistic"),
        ((1.2, 3.4), {"method": "ep"}, "bayes-logistic"),
    ],
)
def test_auto_with_two_values(values, options, kind):
    data = DATA.with_columns(z=np.where(DATA["y"] > 0, *values))
    assert lb.fit("z ~ a", data, **options).kind == kind


def test_an_argument_given_twice(tmp_path):
    model = lb.fit("y ~ a", DATA)
    model.save(tmp_path / "m.json")
    assert (
        "--level was given twice"
        in run("summary", tmp_path / "m.json", "--level", 0.5, "--level", 0.9).stderr
    )


@pytest.mark.parametrize("first", [np.int64(1), np.uint8(1), np.float32(1), np.True_, 1])
@pytest.mark.parametrize("form", [list, tuple, lambda cells: np.array(cells, dtype=object)])
def test_mixed_number_types_in_a_column(first, form):
    x, y = [first, 2.5, np.int8(4), np.float64(5.1)], [3, 6, 9, 11.2]
    for data in ({"x": form(x), "y": y}, [{"x": a, "y": b} for a, b in zip(x, y, strict=True)]):
        close(lb.fit("y ~ x", data, "ols").coefficients()["estimate"], [1, 2])


@pytest.mark.parametrize(
    ("options", "idle"),
    [({"cv": 3}, "cv"), ({"weight_type": "precision"}, "weight_type"), ({"sheet": 2}, "sheet")],
)
def test_an_option_with_no_effect_is_refused(options, idle):
    with pytest.raises(lb.InputError, match=f"{idle} .*no effect"):
        lb.fit("y ~ a", DATA, "lasso", **options)


def test_an_unseen_level_is_named_with_its_row():
    with pytest.raises(
        lb.InputError, match=r'g has a level "west" \(row 2\).*east, north and south'
    ):
        lb.fit("y ~ g", shared("faults/unseen_level.csv"), "ols").predict({"g": ["east", "west"]})


def test_new_columns_are_matched_by_name():
    model = lb.fit("y ~ rooms + area", shared("faults/column_order.csv"), "ols")
    close(model.predict({"area": [50], "rooms": [5]})["mean"], 100.006, 1e-5)
