"""Ordinary inputs that trip established tools, each with its right value."""

import numpy as np
import polars as pl
import pytest

import linbayes as lb
from tests.support import close, no_warnings, numbers, shared


def fault(name):
    return shared(f"faults/{name}.csv")


def estimates(model):
    return model.coefficients()["estimate"].to_numpy()


def test_column_units():
    close(
        estimates(lb.fit("y ~ x1 + x2", fault("column_units"), "ols"))[1:],
        [1.002598e-5, 200.1272],
        1e-6,
    )


def test_timestamps():
    close(estimates(lb.fit("y ~ x1", fault("timestamps"), "ols"))[1], 8.335497e-4, 1e-6)


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_response_units(unit):
    data = pl.read_csv(fault("response_units"))
    scaled = lb.fit("y ~ .", data.with_columns(pl.col("y") * unit))
    close(numbers(scaled.coefficients()), unit * numbers(lb.fit("y ~ .", data).coefficients()))


def test_small_spread():
    with no_warnings():
        model = lb.fit("y ~ x1 + x2", fault("small_spread"), "qda")
    close(model.evaluate(fault("small_spread"))["accuracy"], 0.94)


def test_integer_squares():
    data = pl.read_csv(fault("integer_squares"), schema_overrides={"x": pl.Int32})
    close(
        estimates(lb.fit("y ~ x + I(x**2)", data, "ols")),
        [1.011648, 1.998241e-4, -2.998859e-9],
        1e-6,
    )


def test_zero_weights():
    model = lb.fit("y ~ x1", fault("zero_weights"), "ols", weights="w", weight_type="count")
    close(model.coefficients()["std_error"][1], 0.278135, 1e-5)
    assert model.stats["df_residual"] == 18


@pytest.mark.parametrize("model", ["ols", "bayes-linear"])
def test_unit_total_weights(model):
    with pytest.warns(lb.DataWarning, match="total 1 row"):
        counted = lb.fit(
            "y ~ x1 + x2", fault("unit_total_weights"), model, weights="w", weight_type="count"
        )
    assert counted.coefficients()["std_error"].is_null().all()
    precise = lb.fit(
        "y ~ x1 + x2", fault("unit_total_weights"), model, weights="w", weight_type="precision"
    )
    close(estimates(precise)[1:], [0.9588, -1.0622], 1e-4 if model == "ols" else 0.02)


def test_all_dummies():
    with pytest.warns(lb.RankWarning, match="x1, x2 and x3"):
        model = lb.fit("y ~ x1 + x2 + x3", fault("all_dummies"), "ols")
    assert model.coefficients()["p_value"].is_null().all()


@pytest.mark.filterwarnings("ignore::linbayes.DataWarning")
@pytest.mark.parametrize("name", ["ols", "bayes-linear"])
def test_constant_response(name):
    model = lb.fit("y ~ x1 + x2", fault("constant_response"), name)
    assert estimates(model).tolist() == [0.1, 0, 0]
    assert (model.predict(fault("constant_response"))["mean"] == 0.1).all()
    assert model.stats["r_squared"] is None
    assert name != "ols" or model.coefficients()["p_value"].is_null().all()


def test_quasi_separation():
    with pytest.raises(lb.SeparationError, match="by flag,"):
        lb.fit("y ~ z + flag", fault("quasi_separation"), "logistic")
    assert 1 < estimates(lb.fit("y ~ z + flag", fault("quasi_separation")))[2] < 15


def test_label_as_column():
    with pytest.warns(lb.RankWarning, match="flag is constant"):
        model = lb.fit("y ~ x1 + x2 + flag", fault("label_as_column"), "lda")
    assert model.evaluate(fault("label_as_column"))["accuracy"] == 1


def test_boolean_response():
    model = lb.fit("y ~ x", fault("boolean_response"), "logistic")
    close(estimates(model)[1], 2.257144, 1e-6)
    assert model.stats["event"] is True


def test_unseen_level():
    with pytest.raises(
        lb.InputError, match=r'g has a level "west" \(row 2\).*east, north and south'
    ):
        lb.fit("y ~ g", fault("unseen_level"), "ols").predict({"g": ["east", "west"]})


def test_missing_in_transform():
    model = lb.fit("y ~ center(x)", fault("missing_in_transform"), "ols")
    assert (model.stats["n_rows"], model.stats["n_dropped"]) == (19, 1)
    close(estimates(model), [1.057682, 2.011203], 1e-6)


def test_column_order():
    model = lb.fit("y ~ rooms + area", fault("column_order"), "ols")
    close(model.predict({"area": [50], "rooms": [5]})["mean"], 100.006, 1e-5)


@pytest.mark.parametrize(
    "model", [lb.LogisticRegression(C=np.inf), lb.GaussianClassifier(covariance="shared")]
)
def test_tails(model):
    data = pl.read_csv(fault("tails"))
    model.fit(data[["x1"]].to_numpy(), data["y"])
    at_zero, at_one = model.decision_function([[0], [1]])
    close(model.predict_log_proba([[30]])[0, 0], -(at_zero + 30 * (at_one - at_zero)))
    assert -80 < model.predict_log_proba([[30]])[0, 0] < -40
