"""Curves against NIST's certified values and against R."""

import json

import pytest

import linbayes as lb
from tests.support import close, shared


@pytest.mark.parametrize("start", [0, 1])
def test_nist_certified_values_are_reached_from_either_start(start):
    certified = json.loads(shared("curves/certified.json").read_text())
    for name, case in certified.items():
        data = shared(f"curves/{name}.csv")
        model = lb.fit(case["formula"], data, "ols", start=case["starts"][start])
        table = model.coefficients()
        # The residuals of Lanczos1 are rounding errors, so its standard errors have few digits.
        rtol = 1e-2 if name == "lanczos1" else 1e-6
        close(table["estimate"], list(case["coef"].values()), 1e-7)
        close(table["std_error"], list(case["stderr"].values()), rtol)
        close(model.stats["sigma"], case["sigma"], rtol)
