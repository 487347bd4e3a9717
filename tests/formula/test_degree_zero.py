"""The polynomial of degree 0 is the constant."""

import pytest

import linbayes as lb
from tests.support import close, table

DATA = table()


@pytest.mark.parametrize(
    ("formula", "same"),
    [
        ("y ~ poly(a, 0)", "y ~ 1"),
        ("y ~ g * poly(a, 0) + b", "y ~ g + b"),
        ("c ~ poly(a, 0)", "c ~ 1"),
    ],
)
def test_it_adds_nothing_to_the_intercept(formula, same, tmp_path):
    lb.fit(formula, DATA).save(tmp_path / "model.json")
    assert lb.load(tmp_path / "model.json").predict(DATA).equals(lb.fit(same, DATA).predict(DATA))


def test_compare_can_start_from_it():
    degrees = lb.compare([f"y ~ poly(a, {degree})" for degree in range(3)], DATA, "ols")
    y = DATA["y"].to_numpy()
    close(degrees["loo_rmse"][0], y.std() * len(y) / (len(y) - 1))


def test_without_an_intercept_nothing_is_left():
    with pytest.raises(lb.InputError, match="nothing to fit"):
        lb.fit("y ~ poly(a, 0) - 1", DATA)
