"""The wider responses and terms against R's results and long runs of NUTS."""

import pytest

from tests.references import by_key, wider_errors, wider_fit
from tests.support import cases, close

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")
BUILT = ("mcycle-bayes-linear-noise", "sleepstudy-reml-groups-noise")


def built(every):
    return [case for case in every if case["id"] in BUILT]


@pytest.mark.parametrize("case", cases("wider/classical.json", built))
def test_classical_fits_agree_with_r(case):
    """R's optimisers stop early, which sets the tolerances."""
    (model, data), result = wider_fit(case), case["result"]
    for key, estimate in result.get("coef", {}).items():
        row = by_key(model, key)
        close(row["estimate"], estimate, 0, 0.01 * row["std_error"])
    for key, error in result.get("stderr", {}).items():
        close(by_key(model, key)["std_error"], error, 0.02 if "scales" in result else 0.005)
    for name in result.keys() & {"log_likelihood", "reml_log_likelihood", "concordance"}:
        close(model.stats[name], result[name], 0, 1e-3)
    for name in result.keys() & {"sigma", "theta", "shape", "precision", "dispersion", "power"}:
        close(model.stats[name], result[name], 2e-3)
    for row in result.get("scales", ()):
        found = model.scales().filter(group=row["group"], term=row["term"])
        close(found["estimate"], [row["estimate"]], 5e-3)
    if "mean" in result:
        close(model.predict(data[result["rows"]])["mean"], result["mean"], 1e-3)


@pytest.mark.parametrize("case", cases("wider/posterior.json", built))
def test_posteriors_agree_with_nuts(case):
    limits = {"mean": 0.1, "ends": 0.08, "scale": 0.08, "p_below": 0.015}
    errors = wider_errors(case, *wider_fit(case))
    assert all(errors[kind] < limits[kind] for kind in errors), errors
