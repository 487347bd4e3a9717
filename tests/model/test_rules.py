"""The rules that every model keeps."""

import re
import warnings

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from threadpoolctl import threadpool_limits

import linbayes as lb
from linbayes.formula import design
from tests.support import (
    AMOUNTS,
    CLASSIFIERS,
    COUNTS,
    LINEAR,
    MODELS,
    REGRESSIONS,
    close,
    formula_for,
    no_warnings,
    numbers,
    same_models,
    same_tables,
    table,
)

DATA = table()
UNPENALISED = ("ols", "reml", "logistic", "poisson", "negbin", "gamma")
every_model = pytest.mark.parametrize(
    ("model", "classes"), [(m, "c") for m in MODELS] + [(m, "k") for m in CLASSIFIERS]
)
few = settings(max_examples=6)
units = st.tuples(st.integers(-12, 12), st.sampled_from([1, -1.7]), st.sampled_from([0, 1e3, -1e6]))


def fit(model, classes, data, terms="a + b + g", **options):
    return lb.fit(formula_for(model, terms, classes), data, model, **options)


def _columns_named(warning):
    return frozenset(re.findall(r"\b[abz]\b", str(warning).split(":")[1].split(".")[0]))


def rescaled(name, change):
    unit = 10.0 ** change[0] * change[1]
    return (pl.col(name) + change[2]) * unit, unit


@every_model
@few
@given(units, units, units)
def test_units_and_offsets_do_not_matter(model, classes, for_a, for_b, for_y):
    if model in ("ridge", "lasso"):  # a penalty has units, but no origin
        for_a, for_b, for_y = ((0, 1, change[2]) for change in (for_a, for_b, for_y))
    new_y, unit = rescaled("y", (for_y[0], abs(for_y[1]), for_y[2]))
    changed = DATA.with_columns(
        rescaled("a", for_a)[0], rescaled("b", for_b)[0], new_y, pl.col("v") * unit
    )
    found = fit(model, classes, changed).predict(changed)
    if model in REGRESSIONS and model not in COUNTS:
        origin = for_y[2] * (model not in AMOUNTS)
        found = found.with_columns(pl.exclude("std") / unit - origin, pl.col("std") / unit)
    same_tables(found, fit(model, classes, DATA).predict(DATA), 2e-8)


@every_model
@pytest.mark.parametrize("dtype", [pl.Int8, pl.UInt8, pl.Int32, pl.Float32, pl.Decimal(10, 2)])
def test_number_types_do_not_matter(model, classes, dtype):
    whole = DATA.with_columns((pl.col("a", "b") * 12 + 60).round())
    narrow, terms = whole.with_columns(pl.col("a", "b").cast(dtype)), "a * b + I(a**2 - b**3)"
    same_models(
        fit(model, classes, narrow, terms), fit(model, classes, whole, terms), narrow, 1e-12
    )


@every_model
def test_weights_are_counts(model, classes):
    # A row of weight 0 is no row, whatever it holds.
    data = DATA.with_columns(
        pl.when(pl.col("w") > 0).then(pl.col("g", "c", "k")).otherwise(pl.lit("x")).name.keep()
    )
    repeated, terms = data[np.repeat(np.arange(150), data["w"])], "scale(a) + gauss(b, 3) + g"
    weighted, plain = (
        fit(model, classes, data, terms, weights="w"),
        fit(model, classes, repeated, terms),
    )
    same_models(weighted, plain, repeated)
    figures = [name for name, value in plain.stats.items() if isinstance(value, float)]
    assert len(figures) > 1 and weighted.stats.keys() == plain.stats.keys()
    for name in set(figures) - {"optimality_gap"}:
        close(weighted.stats[name], plain.stats[name], 1e-8 if name.endswith("p_value") else 1e-9)


@every_model
@pytest.mark.parametrize("extra", [pl.lit(0.1), pl.lit(0.0), 2 * pl.col("a") + 1])
def test_degenerate_columns_leave_predictions_finite_and_are_named(model, classes, extra):
    data = DATA.with_columns(z=extra)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = fit(model, classes, data, "a + b + z").predict(data)
    assert np.isfinite(numbers(found)[:, : 1 if model == "lasso" else None]).all()
    if model in (*UNPENALISED, "lda", "qda"):
        (named,) = {_columns_named(w.message) for w in caught if w.category is lb.RankWarning}
        assert named == ({"z"} if data["z"].n_unique() == 1 else {"a", "z"})
    if data["z"].n_unique() == 1 or model in UNPENALISED:
        same_tables(found, fit(model, classes, data, "a + b").predict(data))


@every_model
@pytest.mark.filterwarnings("ignore::linbayes.DataWarning")
@pytest.mark.parametrize("n_rows", [0, 1, 2, 3, 5])
@pytest.mark.parametrize("terms", ["a + b + g", "1", "0 + a", "poly(a, 6)"])
def test_too_few_rows_give_a_result_or_a_message(model, classes, n_rows, terms, tmp_path):
    try:
        found = fit(model, classes, DATA.head(n_rows), terms)
    except lb.ConvergenceWarning as warning:  # a few rows under heavy tails have several modes
        assert model in ("bayes-student", "bayes-negbin") and n_rows <= 3
        assert "may be too few" in str(warning)
        return
    except lb.InputError as error:
        causes = "only one class|separated|one predictor|no intercept"
        causes = (
            causes if model in CLASSIFIERS else "too few|is constant|all zero|zero in every row"
        )
        assert re.search(causes if n_rows else "no rows", str(error))
        assert model not in LINEAR or not n_rows
        assert model != "bayes-logistic" or DATA.head(n_rows)[classes].n_unique() < 2
        return
    assert np.isfinite(numbers(found.predict(DATA.head(1)))[0, 0])
    assert found.evaluate(DATA.head(n_rows))["n_rows"] == n_rows
    found.save(tmp_path / "m.json")
    assert "nan" not in lb.load(tmp_path / "m.json").summary()


@every_model
def test_names_not_positions(model, classes):
    holes = pl.DataFrame(
        {"a": [None, np.nan, 1.0], "b": [1.0, 2.0, 3.0], "g": ["west", "east", None]}
    )
    data = pl.concat([holes, DATA], how="diagonal")
    found = fit(model, classes, data)
    assert (found.stats["n_rows"], found.stats["n_dropped"]) == (150, 3)
    predicted = found.predict(data.select(reversed(data.columns)))
    assert all(value is None for row in predicted.head(3).rows() for value in row)
    same_tables(predicted.slice(3), fit(model, classes, DATA).predict(DATA))
    assert found.predict(holes).schema == found.predict(DATA.clear()).schema == predicted.schema
    with pytest.raises(lb.InputError, match='level "west"'):
        found.predict(holes.fill_null(0.0))
    with pytest.raises(lb.InputError, match="b is infinite in row 2"):
        found.predict({"a": [1, 1], "b": [0, np.inf], "g": ["east"] * 2})


@pytest.mark.parametrize("model", CLASSIFIERS)
@pytest.mark.parametrize("classes", "ck")
def test_tails_are_computed_in_log_space(model, classes):
    found = fit(
        model, classes, DATA, "a", **({"predictive": "plugin"} if model == "bayes-logistic" else {})
    )
    far = [
        found.evaluate(
            {"a": [a, -a] * 2, classes: [found.classes[0]] * 2 + [found.classes[-1]] * 2}
        )["log_loss"]
        for a in (1e4, 1e5)
    ]
    assert 800 < 9 * far[0] < far[1] < np.inf


@every_model
@few
@given(st.integers(0, 2**31), st.integers(8, 60), st.integers(1, 4))
def test_any_split_order_or_thread_count_gives_the_whole(model, classes, seed, rows, threads):
    terms = "poly(a, 2) + scale(b) + g"
    expected = fit(model, classes, DATA, terms, weights="w")
    shuffled = DATA.sample(fraction=1, shuffle=True, seed=seed).sort(classes if seed % 2 else "g")
    with pytest.MonkeyPatch.context() as patch, threadpool_limits(threads):
        patch.setattr(design.Design, "block_rows", rows)
        same_models(fit(model, classes, shuffled, terms, weights="w"), expected, DATA)


@pytest.mark.parametrize("model", [*LINEAR, "reml", "gaussian", "lda", "qda"])
def test_an_update_equals_one_fit(model, tmp_path):
    terms = "poly(a, 3) + gauss(b, centres=[-1, 1]) + g"
    first = fit(model, "k", DATA.head(90), terms)
    first.save(tmp_path / "m.json")
    same_models(
        lb.load(tmp_path / "m.json").update(DATA.slice(90)), fit(model, "k", DATA, terms), DATA
    )
    assert first.stats["n_rows"] == 90


@pytest.mark.parametrize(
    ("model", "options"),
    [
        *(
            (name, {})
            for name in ["logistic", "poisson", "negbin", "bayes-negbin", "bayes-student", *AMOUNTS]
        ),
        ("ridge", {"alpha": "loo"}),
        ("lasso", {"alpha": "cv"}),
    ],
)
def test_models_that_need_their_rows_refuse_an_update(model, options):
    with pytest.raises(lb.InputError, match="Refit"):
        fit(model, "c", DATA, **options).update(DATA)


def test_cv_folds_go_by_row_number_not_by_block(monkeypatch):
    expected = fit("lasso", "", DATA, alpha="cv", weights="w").stats
    monkeypatch.setattr(design.Design, "block_rows", 13)
    close(fit("lasso", "", DATA, alpha="cv", weights="w").stats["cv_rmse"], expected["cv_rmse"])


@every_model
@pytest.mark.parametrize("names", [("polyps", "intercept", "gauss"), ("z", "sd", "C")])
def test_a_columns_name_changes_nothing(model, classes, names):
    data = DATA.with_columns(pl.col("a") * 8 + 2000)
    renamed = data.rename(dict(zip(("b", "a", "g"), names, strict=True)))

    def predicted(rows, b, a, g):
        options = {"prior": lb.Prior({b: (0, 1)})} if model.startswith("bayes") else {}
        degree = 4 if model.startswith("bayes") or model in UNPENALISED else 1
        return fit(model, classes, rows, f"poly({a}, {degree}) + {b} + {g}", **options).predict(
            rows
        )

    same_tables(predicted(renamed, *names), predicted(data, "b", "a", "g"))


@every_model
def test_huge_weights_are_still_counts(model, classes):
    heavy, huge = (DATA.with_columns(pl.col("w") * size) for size in (1e12, 1e16))
    found, expected = (fit(model, classes, rows, weights="w") for rows in (huge, heavy))
    close(found.coefficients()["estimate"], expected.coefficients()["estimate"], 1e-6)


@pytest.mark.parametrize("model", [name for name in MODELS if name != "lasso"])
def test_intervals_for_coefficients_cover(model):
    """The truth is the fit to very many rows. A Gaussian classifier's coefficients are means."""
    truth = fit(model, "c", table(200_000)).coefficients()["estimate"]
    found = (fit(model, "c", table(300, seed)).coefficients() for seed in range(1, 201))
    covered = [(each["lower"] < truth) & (truth < each["upper"]) for each in found]
    assert 0.93 <= np.mean(covered) <= 0.97


@every_model
def test_a_prediction_far_outside_the_rows_gets_one_warning(model, classes, tmp_path):
    fit(model, classes, DATA).save(tmp_path / "m.json")
    loaded, new = lb.load(tmp_path / "m.json"), table(seed=1)
    with no_warnings():
        loaded.predict(new)
    far = new.with_columns(pl.col("b") + 100 * (pl.int_range(150) < 2))
    with pytest.warns(lb.DataWarning) as caught:
        loaded.predict(far)
    (warning,) = caught
    span = f"{DATA['b'].min():.6g} to {DATA['b'].max():.6g}"
    assert f"where b ran from {span}: 2 rows of 150" in str(warning.message)


@every_model
def test_what_is_left_out_is_counted_with_its_cause(model, classes):
    row = pl.int_range(150)
    data = DATA.with_columns(pl.when(row >= 3).then("a"), pl.when((row - 3).abs() > 1).then("g"))
    found = fit(model, classes, data)
    assert "5 rows (no value for a in 3 and g in 3)" in found.summary()
    assert found.evaluate(data)["n_dropped"] == 5
    with pytest.raises(lb.InputError, match="no option"):
        fit(
            model,
            classes,
            data,
            **{"sigma" if model == "ridge" else "cv" if model != "lasso" else "ddof": 2},
        )
