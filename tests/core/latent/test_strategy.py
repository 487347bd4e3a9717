"""Each switch of the strategy: where it lies, and that the answers on its two sides agree."""

import math

import numpy as np
import polars as pl
import pytest
from scipy.special import expit

import linbayes as lb
from linbayes.core.families.binomial import Binomial
from linbayes.core.fits.strategy import Approximation, Reason, Refinement
from linbayes.core.latent import ep
from linbayes.core.latent.strategy import Sizes, choose_strategy, forced
from tests.support import ROOT

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")

EP, CORRECTED = Approximation.EP, Approximation.CORRECTED
LOGISTIC = "bayes-logistic"


def rows(n, n_columns, *, n_levels=1, group_sd=0.7, signal=1.0):
    """Return a table with a response of each kind, and the sum of its columns as a formula."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n, n_columns))
    eta = x @ rng.normal(size=n_columns) * signal / math.sqrt(n_columns)
    g = np.arange(n) % n_levels
    if n_levels > 1:
        eta += group_sd * rng.normal(size=n_levels)[g]
    mean = np.exp(eta / 2 + 1)
    scores = np.column_stack([0 * eta, eta, (signal * x[:, 0] - eta) / 2])
    columns = {f"x{j}": x[:, j] for j in range(n_columns)}
    responses = {
        "event": rng.random(n) < expit(eta),
        "rare": rng.random(n) < expit(eta - 6),
        "kind": (scores + rng.gumbel(size=(n, 3))).argmax(axis=1).astype(str),
        "count": rng.negative_binomial(3, 3 / (3 + mean)),
        "inflated": rng.poisson(mean) * (rng.random(n) > expit(x[:, 0] / 2 - 1)),
        "y": eta + rng.normal(size=n) * np.exp(0.3 * x[:, 0]),
        "heavy": eta + rng.standard_t(4, n),
    }
    groups = {"g": g} | {name: rng.integers(12, size=n) for name in "hij"}
    return pl.DataFrame(columns | responses | groups), " + ".join(columns)


def strategy_of(model):
    return model._state.fit.strategy


def estimates(model, parts):
    tables = [model.coefficients(), *(model.coefficients(part=part) for part in parts)]
    return np.vstack([table["estimate", "std_error"].to_numpy() for table in tables]).T


def both_sides(formula, data, name, field, chosen, other, **options):
    """Fit as chosen, and with one field forced. The means and the sds must agree."""
    first = lb.fit(formula, data, name, **options)
    with forced(**{field: other}):
        second = lb.fit(formula, data, name, **options)
    assert getattr(strategy_of(first), field) == chosen != other
    assert getattr(strategy_of(second), field) == other
    parts = [part for part in ("zeros", "noise") if part in options]
    (means, sds), (other_means, other_sds) = estimates(first, parts), estimates(second, parts)
    assert np.abs((other_means - means) / sds).max() < 0.05
    assert np.abs(other_sds / sds - 1).max() < 0.05
    return first, second


def differ(first, second):
    return not first.coefficients().equals(second.coefficients())


@pytest.mark.parametrize(
    ("n", "chosen", "other"), [(10_000, EP, CORRECTED), (10_001, CORRECTED, EP)]
)
@pytest.mark.parametrize(
    ("response", "name"), [("event", LOGISTIC), ("rare", LOGISTIC), ("heavy", "bayes-student")]
)
def test_propagation_gives_way_past_ten_thousand_rows(response, name, n, chosen, other):
    data, columns = rows(n, 3)
    assert differ(
        *both_sides(f"{response} ~ {columns}", data, name, "approximation", chosen, other)
    )


def test_propagation_gives_way_at_forty_rows_a_column():
    data, columns = rows(10_040, 250, signal=3.0)
    both_sides(f"event ~ {columns}", data, LOGISTIC, "approximation", CORRECTED, EP)
    sizes = Sizes(weight=10_039, n_rows=10_039, n_coefficients=251)
    assert choose_strategy(Binomial(), sizes).reason is Reason.FEW_ROWS_FOR_EACH


@pytest.mark.parametrize("n", [600, 3000, 20_000])
def test_many_columns_keep_propagation_while_their_rows_are_few(n):
    """At 3,000 rows, the corrected mean lies 0.19 sds from its answer."""
    sizes = Sizes(weight=n, n_rows=n, n_coefficients=501)
    assert choose_strategy(Binomial(), sizes).approximation is EP


@pytest.mark.parametrize(
    ("n", "chosen", "other"), [(10_019, EP, CORRECTED), (10_020, CORRECTED, EP)]
)
def test_groups_keep_propagation_below_thirty_rows_each(n, chosen, other):
    data, columns = rows(n, 2, n_levels=334)
    formula = f"event ~ {columns} + (1 | g)"
    assert differ(*both_sides(formula, data, LOGISTIC, "approximation", chosen, other))


@pytest.mark.parametrize(
    ("formula", "name", "n", "holds"),
    [
        ("event ~ x0 + x1 + (1 | g)", LOGISTIC, 4591, False),
        ("event ~ x0 + x1 + (1 | g)", LOGISTIC, 4592, True),
        ("count ~ x0 + x1 + (1 | g)", "bayes-negbin", 2041, True),
        ("event ~ s(x0) + x1 + (1 | g)", LOGISTIC, 900, True),
    ],
)
def test_holding_the_sites_or_refitting_each_node(formula, name, n, holds):
    data, _ = rows(n, 2, n_levels=40)
    assert differ(*both_sides(formula, data, name, "holds_sites", holds, not holds))


@pytest.mark.parametrize(
    ("group_sd", "other", "methods"),
    [(0.8, 0.05, ["ep", "quadrature"]), (1.0, 0.45, ["quadrature", "ep"])],
)
def test_quadrature_or_propagation_within_a_factor_of_three_of_the_switch(group_sd, other, methods):
    data, _ = rows(900, 1, n_levels=300, group_sd=group_sd)
    fits = both_sides("event ~ x0 + (1 | g)", data, LOGISTIC, "tolerated_bias", 0.15, other)
    assert [fit.stats["method"] for fit in fits] == methods


@pytest.mark.parametrize(("n", "averages"), [(1111, True), (1112, False)])
def test_quadrature_with_the_other_coefficients_averaged_or_at_their_mode(n, averages):
    data, _ = rows(n, 1, n_levels=370, group_sd=2.0)
    formula = "event ~ x0 + (1 | g)"
    fits = both_sides(formula, data, LOGISTIC, "averages_others", averages, not averages)
    assert fits[0].stats["method"] == "quadrature" and differ(*fits)


def test_skew_is_added_up_to_twelve_coefficients():
    data, columns = rows(40, 11)
    skew, none = Refinement.SKEW, Refinement.NONE
    assert differ(
        *both_sides(f"heavy ~ {columns}", data, "bayes-student", "refinement", skew, none)
    )
    data, columns = rows(40, 12)
    assert differ(
        *both_sides(f"heavy ~ {columns}", data, "bayes-student", "refinement", none, skew)
    )


@pytest.mark.parametrize(
    ("n", "n_columns", "samples"),
    [
        (2000, 2, True),
        (2001, 2, False),
        (500, 10, True),
        (501, 10, False),
        (300, 17, True),
        (300, 18, False),
    ],
)
def test_importance_sampling_or_none(n, n_columns, samples):
    data, columns = rows(n, n_columns)
    sides = (Refinement.IMPORTANCE, Refinement.NONE)[:: 1 if samples else -1]
    formula = f"inflated ~ {columns}"
    assert differ(*both_sides(formula, data, "bayes-poisson", "refinement", *sides, zeros="~ x0"))


def test_importance_sampling_takes_more_points_past_twelve_coefficients():
    data, columns = rows(300, 9)
    formula = f"inflated ~ {columns}"
    fits = both_sides(formula, data, "bayes-poisson", "importance_points", 2048, 8192, zeros="~ x0")
    assert differ(*fits)


@pytest.mark.parametrize(("n", "samples"), [(160, True), (161, False)])
def test_gaussian_noise_is_sampled_up_to_forty_rows_a_coefficient(n, samples):
    sides = (Refinement.IMPORTANCE, Refinement.NONE)[:: 1 if samples else -1]
    data, _ = rows(n, 1)
    assert differ(*both_sides("y ~ x0", data, "bayes-linear", "refinement", *sides, noise="~ x0"))


@pytest.mark.parametrize(("n", "is_free"), [(199, False), (200, True)])
def test_the_level_of_the_noise_as_a_coefficient_or_a_hyperparameter(n, is_free):
    data, columns = rows(n, 2)
    sides = "free_noise_level", is_free, not is_free
    assert differ(*both_sides(f"y ~ {columns}", data, "bayes-linear", *sides, noise="~ x0"))


def test_the_closest_gaussian_or_the_correction_where_that_is_about_one_sd():
    data, columns = rows(150, 8, signal=2.0)
    formula = f"kind ~ {columns}"
    natural = lb.fit(formula, data).stats["method"]
    # Halving or doubling the squared length flips the choice, so these rows are near the switch.
    other = 0.5 if natural == "corrected" else 2.0
    fits = both_sides(formula, data, LOGISTIC, "longest_correction", 1.0, other)
    assert {fit.stats["method"] for fit in fits} == {"corrected", "variational"}


@pytest.mark.parametrize(
    ("n", "n_columns", "field", "chosen"),
    [
        (10_000, 2, "evidence_series", True),
        (10_001, 2, "evidence_series", False),
        (200, 14, "samples_large_series", True),
        (200, 15, "samples_large_series", False),
    ],
)
def test_the_closer_evidence_of_classes(n, n_columns, field, chosen):
    data, columns = rows(n, n_columns)
    first, second = both_sides(f"kind ~ {columns}", data, LOGISTIC, field, chosen, not chosen)
    assert 0 < abs(first.stats["log_evidence"] - second.stats["log_evidence"]) < 0.1


def test_the_variational_bound_is_below_the_sampled_evidence():
    data, columns = rows(60, 5, signal=3.0)
    fits = both_sides(f"kind ~ {columns}", data, LOGISTIC, "samples_variational", True, False)
    assert 0 < fits[0].stats["log_evidence"] - fits[1].stats["log_evidence"] < 0.5


def test_the_copula_or_the_t_proposal_at_five_hyperparameters():
    data, _ = rows(300, 1, n_levels=12)
    formula = "y ~ x0 + (1 | g) + (1 | h) + (1 | i) + (1 | j)"
    assert differ(*both_sides(formula, data, "bayes-linear", "copula_from", 5, 6))


@pytest.mark.parametrize(
    ("field", "least"),
    [
        ("most_informations", 1),
        ("most_nodes", 3),
        ("most_refits", 3),
        ("most_kept_nodes", 1),
        ("factor", "dense"),
    ],
)
def test_the_least_budgets_and_another_factor(field, least):
    data, _ = rows(400, 2, n_levels=20)
    formula = "event ~ x0 + x1 + (1 | g)"
    chosen = getattr(strategy_of(lb.fit(formula, data)), field)
    assert differ(*both_sides(formula, data, LOGISTIC, field, chosen, least))


@pytest.mark.parametrize(("response", "name"), [("y", "bayes-linear"), ("event", LOGISTIC)])
def test_the_search_for_cheap_factors_or_for_costly_ones(response, name):
    data, _ = rows(5000, 2, n_levels=20)
    formula = f"{response} ~ x0 + x1 + (1 | g)"
    assert differ(*both_sides(formula, data, name, "cheap_factors", True, False))


@pytest.mark.parametrize(("n", "stops"), [(19_999, False), (20_000, True)])
def test_reml_stops_early_from_twenty_thousand_rows(n, stops):
    data, _ = rows(n, 3, n_levels=6000)
    formula = "y ~ x0 + x1 + x2 + (1 | g)"
    assert differ(*both_sides(formula, data, "reml", "stops_early", stops, not stops))


def test_a_start_on_a_sample_changes_nothing():
    data, columns = rows(12_000, 2)
    first, second = both_sides(
        f"event ~ {columns}", data, LOGISTIC, "starts_on_sample", True, False
    )
    assert first.stats["n_iter"] != second.stats["n_iter"]
    np.testing.assert_allclose(estimates(first, []), estimates(second, []), rtol=1e-5)


def test_the_mode_alone_is_that_of_the_whole_posterior():
    data, columns = rows(2000, 3)
    whole = lb.fit(f"event ~ {columns}", data)
    with forced(approximation=Approximation.MODE), pytest.warns(lb.DataWarning, match="intervals"):
        mode = lb.fit(f"event ~ {columns}", data)
    means, sds = estimates(whole, [])
    assert 0 < np.abs((mode.coefficients()["estimate"].to_numpy() - means) / sds).max() < 0.05
    for n_coefficients, approximation in (6000, EP), (6001, Approximation.MODE):
        sizes = Sizes(weight=1e4, n_rows=10**4, n_coefficients=n_coefficients)
        assert choose_strategy(Binomial(), sizes).approximation is approximation


@pytest.mark.parametrize("formula", ["event ~ x0", "event ~ x0 + (1 | g)"])
def test_propagation_that_does_not_settle_gives_a_changed_strategy(formula, monkeypatch):
    monkeypatch.setattr(ep, "_MOST_PASSES", 1)
    with pytest.warns(lb.ConvergenceWarning, match="did not settle"):
        model = lb.fit(formula, rows(200, 1, n_levels=5)[0])
    assert (model.stats["method"], strategy_of(model).reason) == ("corrected", Reason.EP_FAILED)


@pytest.mark.parametrize(
    ("formula", "name", "n", "options", "words"),
    [
        ("event ~ x0", LOGISTIC, 100, {}, "expectation propagation, since the model is small"),
        ("event ~ x0", LOGISTIC, 100, {"method": "laplace"}, "Laplace approximation, as asked."),
        ("event ~ x0 + (1 | g)", LOGISTIC, 12_000, {}, "since the rows are many. To save time,"),
        ("y ~ x0 + (1 | g)", "bayes-linear", 100, {}, "since the noise is Gaussian."),
        ("inflated ~ x0", "bayes-poisson", 100, {"zeros": "~ 1"}, "importance sampling then"),
    ],
)
def test_the_summary_says_it_and_the_file_keeps_it(formula, name, n, options, words, tmp_path):
    model = lb.fit(formula, rows(n, 1, n_levels=10)[0], name, **options)
    model.save(tmp_path / "model.json")
    loaded = lb.load(tmp_path / "model.json")
    assert strategy_of(loaded) == strategy_of(model)
    assert type(model.stats["method"]) is str
    assert words in " ".join(str(loaded.summary()).split())


@pytest.mark.parametrize(
    ("formula", "name", "n", "words"),
    [
        ("y ~ x0 + x1 + (1 + x0 | g)", "bayes-linear", 20, "the noise sd has a half-t prior"),
        ("heavy ~ x0 + x1 + (1 | g)", "bayes-student", 20, "the noise sd has a half-t prior"),
        ("Surv(exp(y), event) ~ x0", "bayes-weibull", 20, "The events are few"),
        ("y ~ x0 + x1 + x0:x1 + I(x0**2)", "bayes-linear", 7, "columns outnumber half the rows"),
    ],
)
def test_the_summary_says_where_few_rows_change_the_prior(formula, name, n, words):
    for n_rows, is_said in (n, True), (200, False):
        summary = lb.fit(formula, rows(n_rows, 2, n_levels=10)[0], name).summary()
        assert (words in " ".join(str(summary).split())) is is_said


def test_released_files_get_a_strategy_from_their_method():
    seen = set()
    for path in (ROOT / "tests/model/storage/golden").glob("*/bayes-logistic*.json"):
        model = lb.load(path)
        assert strategy_of(model).approximation == model.stats["method"]
        seen.add(strategy_of(model).reason)
    assert seen == {Reason.SMALL_MODEL}
