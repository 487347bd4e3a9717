"""What a lifetime fit reads from its times carries into files and checks."""

import pytest

import linbayes as lb
from tests.core.methods.test_lifetime_defaults import few_events, months
from tests.support import close


@pytest.mark.parametrize("options", [{}, {"noise": "~ x"}])
def test_periods_and_medians_are_saved(options, tmp_path):
    for formula, rows in [
        ("Surv(month, ended) ~ x", months("weibull", 300)),
        ("Surv(hours, failed) ~ x", few_events(4)),
    ]:
        fit = lb.fit(formula, rows, "bayes-weibull", **options)
        fit.save(tmp_path / "model.json")
        loaded = lb.load(tmp_path / "model.json")
        close(loaded.predict(rows)["mean"], fit.predict(rows)["mean"], 1e-9)
        close(loaded.evaluate(rows)["log_score"], fit.evaluate(rows)["log_score"], 1e-9)


def test_a_true_model_of_whole_months_passes_its_checks():
    rows = months("weibull", 300)
    fit = lb.fit("Surv(month, ended) ~ x", rows, "bayes-weibull")
    assert all(row[1] for row in fit.diagnose(rows).rows())
    assert 0 < fit.evaluate(rows)["log_score"] - fit.validate(rows)["log_score"] < 0.02
