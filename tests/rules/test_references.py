"""Families, groups and smooths against R's results and long runs of NUTS."""

import polars as pl
import pytest

import linbayes as lb
from tests.references import posterior_errors, reference_rows
from tests.support import MODELS, cases, close, shared

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")


def classical(chosen):
    def choose(every):
        return [c for c in every if c["model"] in MODELS and chosen(c["model"], c["result"])]

    return cases("structured/classical.json", lambda every: choose(without_options(every)))


def without_options(every):
    return [case for case in every if not case["options"]]


def fitted(case, **options):
    data = reference_rows(case)
    return lb.fit(case["formula"], data, case["model"], **options), data


def same_by_term(model, column, expected, rtol):
    found = dict(model.coefficients()["term", column].rows())
    assert found.keys() == expected.keys()
    close([found[term] for term in expected], list(expected.values()), rtol)


@pytest.mark.parametrize("case", classical(lambda _, result: "log_likelihood" in result))
def test_maximum_likelihood_agrees_with_r(case):
    (model, data), result = fitted(case), case["result"]
    same_by_term(model, "estimate", result["coef"], 1e-5)
    same_by_term(model, "std_error", result["stderr"], 1e-5)
    for name in result.keys() & {"log_likelihood", "theta", "shape"}:
        close(model.stats[name], result[name], 1e-5)
    mean = f"p_{model.classes[1]}" if model.classes else "mean"
    close(model.predict(data[result["rows"]])[mean], result["mean"], 1e-5)


@pytest.mark.parametrize("case", classical(lambda _, result: "scales" in result))
def test_reml_agrees_with_lme4(case):
    (model, data), result = fitted(case), case["result"]
    same_by_term(model, "estimate", result["coef"], 1e-4)
    same_by_term(model, "std_error", result["stderr"], 1e-4)
    same_by_term(model, "df", result["df"], 1e-3)
    for name in ("sigma", "reml_log_likelihood"):
        close(model.stats[name], result[name], 1e-4)
    close(model.predict(data[result["rows"]])["mean"], result["mean"], 1e-4)
    found = {
        (frozenset(group.split(":")), term, other): value
        for group, term, other, value in model.scales()[:, :4].rows()
    }
    assert len(found) == len(result["scales"])
    for row in result["scales"]:
        key = frozenset(row["group"].split(":")), row["term"], row["with"]
        close(found[key], row["estimate"], 1e-3, 1e-8)


@pytest.mark.parametrize("case", classical(lambda _, result: "edf" in result))
def test_reml_agrees_with_mgcv(case):
    (model, data), result = fitted(case), case["result"]
    close(model.stats["sigma"], result["sigma"], 1e-4)
    close(model.stats["edf"]["s(times)"], result["edf"]["s(times)"], 1e-4)
    close(model.predict(data[result["rows"]])["mean"], result["mean"], 1e-4)


@pytest.mark.parametrize(
    "case",
    cases("structured/posterior.json", lambda every: [c for c in every if c["model"] in MODELS]),
)
def test_posteriors_agree_with_nuts(case):
    limits = {"mean": 0.08, "ends": 0.05, "row": 0.09, "new": 0.09, "sd": 0.07, "dispersion": 0.07}
    errors = posterior_errors(case, *fitted(case, errors="classical"))
    assert "row" in errors and all(errors[kind] < limits[kind] for kind in errors), errors


def test_a_proportion_takes_its_trials_as_weights():
    data = pl.read_csv(shared("files/proportions.csv"))
    found = lb.fit("p ~ dose", data, "logistic", weights="n").coefficients()
    close(found["estimate", "std_error"].row(1), [0.8162, 0.136567], 1e-4)


def chosen(wanted):
    return cases("structured/classical.json", lambda every: list(filter(wanted, every)))


@pytest.mark.parametrize("case", chosen(lambda case: case["options"]))
def test_robust_and_clustered_errors_agree_with_sandwich(case):
    model = lb.fit(case["formula"], reference_rows(case), case["model"], **case["options"])
    same_by_term(model, "estimate", case["result"]["coef"], 1e-5)
    same_by_term(model, "std_error", case["result"]["stderr"], 1e-5)


@pytest.mark.parametrize("case", chosen(lambda case: "anova_p" in case["result"]))
def test_questions_agree_with_r(case):
    (model, data), result = fitted(case), case["result"]
    for found, expected in [
        (model.means(result["category"], data), result["means"].values()),
        (model.effects(result["category"], data), result["differences"].values()),
        (model.effects(result["number"], data), [result["slope"]]),
    ]:
        close(found["estimate", "std_error"], [list(row.values()) for row in expected], 1e-5)
    found = dict(model.anova()["term", "p_value"].rows())
    assert found.keys() == result["anova_p"].keys()
    close([found[term] for term in result["anova_p"]], list(result["anova_p"].values()), 1e-5)
