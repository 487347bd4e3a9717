"""What holds for every family alike."""

import numpy as np
import pytest

import linbayes as lb
from tests.support import close

FORMULA = "y ~ gauss(x, centres=[-2, -1, 0, 1, 2], width=1)"


def rows_without_signal():
    rng = np.random.default_rng(0)
    return {"x": rng.uniform(-2, 2, 80), "y": rng.poisson(20, 80)}


def errors(model, **options):
    fit = lb.fit(FORMULA, rows_without_signal(), model=model, **options)
    return fit.coefficients()["std_error"].to_numpy()


def test_a_student_of_many_degrees_learns_a_basis_scale_as_a_gaussian_does():
    close(errors("bayes-student", df=1000), errors("bayes-linear"), 0.05)


@pytest.mark.filterwarnings("ignore:The counts show no overdispersion")
@pytest.mark.parametrize("family", ["poisson", "negbin", "gamma"])
def test_a_basis_without_signal_learns_a_small_scale(family):
    """A fixed weak prior would leave over 0.8 of the classical errors."""
    assert np.linalg.norm(errors(f"bayes-{family}")) < 0.25 * np.linalg.norm(errors("poisson"))


def test_a_learned_scale_is_not_carried_through_an_update():
    rows = rows_without_signal()
    with pytest.raises(lb.InputError, match="each basis term's scale"):
        lb.fit(FORMULA, rows, model="bayes-poisson").update(rows)
