"""The rules that every model keeps."""

import re
import warnings
from dataclasses import dataclass
from functools import cache

import numpy as np
import polars as pl
import pytest
from threadpoolctl import threadpool_limits

import linbayes as lb
from linbayes.formula import design
from tests.model.curves.assays import CURVES, curve_call, with_readings
from tests.rates import assert_covers, holds
from tests.support import (
    AMOUNTS,
    CENSORED,
    CLASSIFIERS,
    COMPETING,
    COUNTS,
    GAUSSIAN_CLASSIFIERS,
    HAZARDS,
    LINEAR,
    MODELS,
    REGRESSIONS,
    SEVERAL,
    SHARES,
    TIMES,
    close,
    formula_for,
    no_warnings,
    numbers,
    quick_and_long,
    response_for,
    same_models,
    same_tables,
    table,
    wide_table,
    with_bounds,
)

# A risk must stay between 0 and 1, so its response is one that the columns hardly move.
RISKS = {
    "risk-ratio": ("rarer", "", "logistic", {"link": "log"}),
    "risk-difference": ("coin", "", "logistic", {"link": "identity"}),
}
ROUTES = SEVERAL | COMPETING | RISKS
UNPENALISED = ("ols", "reml", "logistic", "poisson", "negbin", "gamma", "beta")
UNPENALISED += ("cox", "weibull", "lognormal", "tobit", "ordinal", "tweedie")


def rows_with_t(seed=0):
    """The usual table, and a column t along which every response bends. Days are t, rounded."""
    data, rng = with_readings(wide_table(seed=seed), seed), np.random.default_rng([seed, 1])
    t = (pl.col("y") / 3 + rng.normal(size=150)).arctan()
    days = pl.Series(19_680 + rng.integers(70, size=150)).cast(pl.Date)  # around Christmas 2023
    subjects = pl.int_range(pl.len()).over("g")
    coin, x = rng.random(150), rng.normal(size=150)
    return data.with_columns(
        t=t, day=(5 * t).round(), date=days, id=subjects, coin=coin < 0.5, rarer=coin < 0.4, x=x
    )


DATA = rows_with_t()


@dataclass(frozen=True)
class Case:
    """A model, with any group, smooth or noise that it adds to the terms of a rule."""

    model: str
    classes: str = "c"
    structure: str | None = None
    noise: str | None = None

    def __str__(self):
        noise = self.noise and f"noise {self.noise}"
        classes = self.classes if self.model in CLASSIFIERS else None
        return "-".join(filter(None, [self.model, classes, self.structure, noise]))

    def fit(self, data, terms="a + b + g", **options):
        if self.structure:
            terms = f"{terms} + {self.structure}"
        if self.noise:
            options["noise"] = self.noise
        return lb.fit(formula_for(self.model, terms, self.classes), data, self.model, **options)

    def tolerance(self, exact=1e-8):
        """Where scales are searched for, two fits agree only as far as the search goes."""
        return 1e-6 if self.structure or self.noise else exact


PLAIN = [Case(model) for model in MODELS] + [Case(model, "k") for model in CLASSIFIERS]
# One for each route to the scales. test_groups.py takes every family through fewer rules.
STRUCTURED = [
    Case("bayes-linear", structure="(1 | h)"),
    Case("reml", structure="s(t, k=5)"),
    Case("bayes-poisson", structure="(1 | h)"),
    Case("bayes-logistic", structure="s(t, k=5)"),
    Case("bayes-logistic", structure="s(t, k=5, shape='increasing')"),
    Case("bayes-linear", structure="s(t, k=6, shape='increasing')"),
    Case("bayes-linear", noise="~ t"),
    Case("bayes-linear", structure="ar1(day | h)"),
    Case("bayes-linear", structure="trend(day) + season(day, 4)"),
    Case("reml", structure="te(t, day, k=4)"),
    Case("cox", structure="tv(x, k=4)"),
    Case("bayes-linear", structure="month(date) + holiday(date, 'US', before=1, after=0)"),
]


@dataclass(frozen=True)
class Several(Case):
    """One of several predictors, or a classical one with groups."""

    name: str = ""

    def __str__(self):
        return self.name

    def fit(self, data, terms="a + b + g", **options):
        response, more, model, own = ROUTES[self.name]
        return lb.fit(f"{response} ~ {terms}{more}", data, model, **own, **options)

    def tolerance(self, exact=1e-8):
        return 1e-6


STACKED = [Several(own[2], "k", own[1] or None, name=name) for name, own in ROUTES.items()]


@dataclass(frozen=True)
class Curve(Several):
    """A curve, one of whose parameters has the terms."""

    def fit(self, data, terms="a + b + g", **options):
        formula, model, own = curve_call(self.name, terms)
        return lb.fit(formula, data, model, **own, **options)


CURVED = [Curve(own[2], name=name) for name, own in CURVES.items()]
BOUNDED = [Case(model) for model in CENSORED]


def has_scales(case):
    return bool(case.structure) or case.model == "bayes-hazard"


def parameters(cases):
    return pytest.mark.parametrize("case", cases, ids=str)


EVERY = PLAIN + BOUNDED + STRUCTURED + STACKED + CURVED
every_case = parameters(EVERY)
# A subject has one row at a visit, so these take no counts.
VISITS = [Case(model, structure="us(g | id)") for model in ("reml", "bayes-linear")]
with_visits = parameters(EVERY + VISITS)


@cache
def fitted(case, terms="a + b + g", **options):
    """To DATA, once for all the rules that compare with it."""
    return case.fit(DATA, terms, **options)


@cache
def many_rows():
    return wide_table(60_000)


def _columns_named(warning):
    return frozenset(re.findall(r"\b[abz]\b", str(warning).split(":")[1].split(".")[0]))


# For a, b and y: the power of ten in its unit, a further factor, and its offset.
UNITS = {
    "tiny a": ((-12, -1.7, -1e6), (12, 1, 1e3), (11, 1.7, -1e6)),
    "huge a": ((12, 1, 1e3), (-11, -1.7, -1e6), (-12, 1, 1e3)),
}


def rescaled(name, change):
    unit = 10.0 ** change[0] * change[1]
    return (pl.col(name) + change[2]) * unit, unit


@with_visits
@pytest.mark.parametrize("units", UNITS)
def test_units_and_offsets_do_not_matter(case, units):
    for_a, for_b, for_y = UNITS[units]
    if case.model in ("ridge", "lasso"):  # a penalty has units, but no origin
        for_a, for_b, for_y = ((0, 1, change[2]) for change in (for_a, for_b, for_y))
    tolerance = case.tolerance(2e-8)
    if str(case) == "bayes-named":
        # Other signs would get other draws, and the offsets' rounding may swap one of the 4,096.
        tolerance = 1e-3
        for_a, for_b = ((power, abs(factor), offset) for power, factor, offset in (for_a, for_b))
    # To turn t round is to ask for the other shape.
    for_t = (for_a[0], abs(for_a[1]), for_a[2]) if "shape" in str(case) else for_a
    new_y, unit = rescaled("y", for_y)
    changed = DATA.with_columns(
        rescaled("a", for_a)[0],
        rescaled("b", for_b)[0],
        rescaled("t", for_t)[0],
        rescaled("x", for_a)[0],
        new_y,
        pl.col("v", "vz", "u", "least", "most") * unit,
        (pl.col("lo", "hi", "reading") + for_y[2]) * unit,
    )
    found = case.fit(changed).predict(changed)
    if case.model in [*REGRESSIONS, *CENSORED, "tweedie"] and case.model not in COUNTS + SHARES:
        is_from_zero = case.model in [*AMOUNTS, *TIMES, "tweedie"] or str(case) == "log-link"
        origin = 0 if is_from_zero else for_y[2]
        found = found.with_columns(pl.exclude("std") / unit - origin, pl.col("^std$") / unit)
    same_tables(found, fitted(case).predict(DATA), tolerance)


# Columns become floats before any model sees them, so a few models stand for all.
@pytest.mark.parametrize(
    "case", [Case("ols"), Case("qda", "k"), Case("poisson"), STRUCTURED[0]], ids=str
)
@pytest.mark.parametrize("dtype", [pl.Int8, pl.UInt8, pl.Int32, pl.Float32, pl.Decimal(10, 2)])
def test_number_types_do_not_matter(case, dtype):
    whole = DATA.with_columns((pl.col("a", "b") * 12 + 60).round())
    narrow, terms = whole.with_columns(pl.col("a", "b").cast(dtype)), "a * b + I(a**2 - b**3)"
    same_models(case.fit(narrow, terms), case.fit(whole, terms), narrow, 1e-12)


@every_case
def test_weights_are_counts(case):
    # A row of weight 0 is no row, whatever it holds.
    data = DATA.with_columns(
        pl.when(pl.col("w") > 0).then(pl.col("g", "c", "k")).otherwise(pl.lit("x")).name.keep()
    )
    repeated, terms = data[np.repeat(np.arange(150), data["w"])], "scale(a) + gauss(b, 3) + g"
    weighted, plain = (
        case.fit(data, terms, weights="w", weight_type="count"),
        case.fit(repeated, terms),
    )
    same_models(weighted, plain, repeated, case.tolerance())
    figures = [name for name, value in plain.stats.items() if isinstance(value, float)]
    assert len(figures) > 1 and weighted.stats.keys() == plain.stats.keys()
    for name in set(figures) - {"optimality_gap"}:
        exact = 1e-8 if name.endswith("p_value") else 1e-9
        close(weighted.stats[name], plain.stats[name], case.tolerance(exact))


degenerate = pytest.mark.parametrize("extra", [pl.lit(0.1), pl.lit(0.0), 2 * pl.col("a") + 1])


@parameters(CURVED)
@degenerate
def test_a_curve_names_a_degenerate_column(case, extra):
    with warnings.catch_warnings():
        warnings.simplefilter("error", lb.RankWarning)
        with pytest.raises((lb.InputError, lb.RankWarning), match=r"\bz\b"):
            case.fit(DATA.with_columns(z=extra), "a + b + z")


@parameters([case for case in EVERY + VISITS if case not in CURVED])
@degenerate
def test_degenerate_columns_leave_predictions_finite_and_are_named(case, extra):
    data = DATA.with_columns(z=extra)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = case.fit(data, "a + b + z").predict(data)
    # A hazard model knows no time past its last, which leaves it the lower end.
    known = {"lasso": ["mean"]} | dict.fromkeys(HAZARDS, ("lower",))
    assert np.isfinite(numbers(found.select(known.get(case.model, found.columns)))).all()
    if case.model in (*UNPENALISED, "lda", "qda"):
        (named,) = {_columns_named(w.message) for w in caught if w.category is lb.RankWarning}
        assert named == ({"z"} if data["z"].n_unique() == 1 else {"a", "z"})
    if data["z"].n_unique() == 1 or case.model in UNPENALISED:
        same_tables(found, fitted(case, "a + b").predict(data), case.tolerance())


COLUMNS = {"a + b + g": 5, "1": 1, "0 + a": 1, "poly(a, 6)": 7}
# By model, the (rows, terms) whose posterior is too flat, or has too many modes, to settle.
UNSETTLED = {
    "bayes-student": {(2, "1"), (2, "0 + a")},
    "bayes-negbin": {(1, "a + b + g"), (1, "1"), (1, "poly(a, 6)")},
}


def refusal(model, n_rows, terms):
    """The exception and message that the first rows of DATA must get, or None for a fit."""
    if model in CLASSIFIERS and n_rows < 3:
        return lb.InputError, "only one class"
    if model == "logistic" and n_rows <= COLUMNS[terms]:
        return lb.SeparationError, "are separated by"
    if model in GAUSSIAN_CLASSIFIERS and terms == "1":
        return lb.InputError, "at least one predictor"
    if model in GAUSSIAN_CLASSIFIERS and terms == "0 + a":
        return lb.InputError, "no intercept to remove"
    if model == "reml" and n_rows <= COLUMNS[terms]:
        return lb.InputError, "too few to estimate the noise"
    if model == "bayes-student" and n_rows == 1:
        return lb.InputError, "y is constant"
    if (n_rows, terms) in UNSETTLED.get(model, ()):
        return lb.ConvergenceWarning, "did not settle"
    return None


@pytest.mark.filterwarnings("ignore::linbayes.DataWarning")
@pytest.mark.parametrize("case", PLAIN, ids=str)
@pytest.mark.parametrize("n_rows", [1, 2, 3, 5])
@pytest.mark.parametrize("terms", COLUMNS)
def test_too_few_rows_give_a_result_or_a_message(case, n_rows, terms, tmp_path):
    if expected := refusal(case.model, n_rows, terms):
        with pytest.raises(expected[0], match=expected[1]):
            case.fit(DATA.head(n_rows), terms)
        return
    found = case.fit(DATA.head(n_rows), terms)
    assert np.isfinite(numbers(found.predict(DATA.head(1)))[0, 0])
    assert found.evaluate(DATA.head(n_rows))["n_rows"] == n_rows
    found.save(tmp_path / "m.json")
    assert "nan" not in lb.load(tmp_path / "m.json").summary()


@pytest.mark.filterwarnings("ignore::linbayes.DataWarning", "ignore::linbayes.RankWarning")
@pytest.mark.filterwarnings("ignore::linbayes.ConvergenceWarning")
@parameters(BOUNDED)
@pytest.mark.parametrize("n_rows", [1, 2, 3, 5])
@pytest.mark.parametrize("terms", ["a + b + g", "1", "poly(a, 6)"])
def test_too_few_censored_rows_give_a_result_or_a_message(case, n_rows, terms, tmp_path):
    try:
        found = case.fit(DATA.head(n_rows), terms)
    except lb.InputError as error:
        assert re.search("too few|no events|constant|no finite estimate|no row has", str(error))
        assert terms != "1" or n_rows < 3
        return
    assert found.evaluate(DATA.head(n_rows))["n_rows"] == n_rows
    found.save(tmp_path / "m.json")
    assert "nan" not in lb.load(tmp_path / "m.json").summary()


@pytest.mark.filterwarnings("ignore::linbayes.DataWarning")
@pytest.mark.parametrize(
    ("case", "most_refused", "message"),
    [
        (Case("bayes-linear", structure="(1 | h)"), 3, "one row for each level"),
        (Case("reml", structure="s(t, k=5)"), 3, "too few to estimate the noise"),
        (Case("bayes-poisson", structure="(1 | h)"), 1, "only one level"),
        (Case("bayes-logistic", structure="s(t, k=5)"), 2, "only one class"),
        (Case("bayes-linear", noise="~ t"), 3, "2 coefficients of the mean and 2 of the noise"),
    ],
    ids=str,
)
def test_too_few_rows_for_a_group_a_smooth_or_the_noise(case, most_refused, message):
    with pytest.raises(lb.InputError, match=message):
        case.fit(DATA.head(most_refused), "a")
    assert np.isfinite(numbers(case.fit(DATA.head(5), "a").predict(DATA.head(5)))[:, 0]).all()


@with_visits
def test_no_rows_are_refused(case):
    for terms in COLUMNS.keys() - ({"0 + a"} if case.model in HAZARDS or case in CURVED else set()):
        with pytest.raises(lb.InputError, match="no rows"):
            case.fit(DATA.clear(), terms)


@with_visits
def test_names_not_positions(case):
    holes = pl.DataFrame(
        {"a": [None, np.nan, 1.0], "b": [1.0, 2.0, 3.0], "g": ["west", "east", None]}
    ).with_columns(h=pl.lit("h1"), t=0.0, x=0.0, dose=1.0, day=0.0, date=DATA["date"][0])
    data = pl.concat([holes, DATA], how="diagonal")
    found = case.fit(data)
    assert (found.stats["n_rows"], found.stats["n_dropped"]) == (150, 3)
    predicted = found.predict(data.select(reversed(data.columns)))
    assert all(value is None for row in predicted.head(3).rows() for value in row)
    same_tables(predicted.slice(3), fitted(case).predict(DATA), case.tolerance())
    assert found.predict(holes).schema == found.predict(DATA.clear()).schema == predicted.schema
    with pytest.raises(lb.InputError, match='level "west"'):
        found.predict(holes.fill_null(0.0))
    with pytest.raises(lb.InputError, match="b is infinite in row 2"):
        found.predict(DATA.head(2).with_columns(b=pl.Series([0.0, np.inf])))


@pytest.mark.parametrize("model", CLASSIFIERS)
@pytest.mark.parametrize("classes", "ck")
def test_tails_are_computed_in_log_space(model, classes):
    options = {"predictive": "plugin"} if model == "bayes-logistic" else {}
    found = Case(model, classes).fit(DATA, "a", **options)
    far = [
        found.evaluate(
            {"a": [a, -a] * 2, classes: [found.classes[0]] * 2 + [found.classes[-1]] * 2}
        )["log_loss"]
        for a in (1e4, 1e5)
    ]
    assert 800 < 9 * far[0] < far[1] < np.inf


@pytest.mark.parametrize(
    ("case", "order", "rows", "threads"),
    [
        # Sorted by class, the first block lacks a class. Sorted by g, it lacks a level.
        *((case, case.classes, 37, 3) for case in EVERY),
        # Blocks with fewer rows than columns take long where a fit makes hundreds of passes.
        *((case, "g", 5, 1) for case in PLAIN if case.model in [*LINEAR, *CLASSIFIERS, "poisson"]),
    ],
    ids=str,
)
def test_any_split_order_or_thread_count_gives_the_whole(case, order, rows, threads):
    terms = "poly(a, 2) + scale(b) + g"
    expected = fitted(case, terms, weights="w", weight_type="count")
    shuffled = DATA.sample(fraction=1, shuffle=True, seed=0).sort(order)
    with pytest.MonkeyPatch.context() as patch, threadpool_limits(threads):
        patch.setattr(design.Design, "block_rows", rows)
        same_models(
            case.fit(shuffled, terms, weights="w", weight_type="count"),
            expected,
            DATA,
            case.tolerance(),
        )


@parameters(
    [
        *map(Case, ["ols", "bayes-linear", "logistic", "bayes-logistic", "qda", "poisson"]),
        Case("reml", structure="(1 | h)"),
        Case("bayes-poisson", structure="(1 | h)"),
        Case("bayes-hazard"),
    ]
)
def test_order_and_threads_change_nothing_where_large_data_has_its_own_route(case):
    """With so many rows, fits start from a sample, search coarsely, and share out their passes."""
    data = many_rows()
    with threadpool_limits(1):
        expected = case.fit(data)
    with pytest.MonkeyPatch.context() as patch, threadpool_limits(3):
        patch.setattr(design.Design, "block_rows", 7001)
        actual = case.fit(data.sort("c", "g"))
    close(
        actual.coefficients()["estimate"], expected.coefficients()["estimate"], 0, case.tolerance()
    )
    # Poisson's errors come from the Hessian one step before the end, where the start still shows.
    same_models(actual, expected, DATA, 1e-6 if case.model == "poisson" else case.tolerance())


@pytest.mark.parametrize("model", [*LINEAR, "reml", "lda", "qda"])
def test_an_update_equals_one_fit(model, tmp_path):
    terms = "poly(a, 3) + gauss(b, centres=[-1, 1]) + g"
    first = Case(model, "k").fit(DATA.head(90), terms)
    first.save(tmp_path / "m.json")
    same_models(
        lb.load(tmp_path / "m.json").update(DATA.slice(90)), Case(model, "k").fit(DATA, terms), DATA
    )
    assert first.stats["n_rows"] == 90


@pytest.mark.parametrize(
    ("model", "options"),
    [
        *(
            (name, {})
            for name in ["logistic", "poisson", "negbin", "bayes-negbin", "bayes-student", *AMOUNTS]
        ),
        *((name, {}) for name in CENSORED),
        ("ridge", {"alpha": "loo"}),
        ("lasso", {"alpha": "cv"}),
    ],
)
def test_models_that_need_their_rows_refuse_an_update(model, options):
    with pytest.raises(lb.InputError, match="Refit"):
        Case(model).fit(DATA, **options).update(DATA)


def test_cv_folds_go_by_row_number_not_by_block(monkeypatch):
    expected = Case("lasso").fit(DATA, alpha="cv", weights="w", weight_type="count").stats
    monkeypatch.setattr(design.Design, "block_rows", 13)
    close(
        Case("lasso").fit(DATA, alpha="cv", weights="w", weight_type="count").stats["cv_rmse"],
        expected["cv_rmse"],
    )


@parameters([*PLAIN, *BOUNDED, *STRUCTURED, *(c for c in STACKED if not ROUTES[c.name][3])])
def test_a_columns_name_changes_nothing(case):
    data = DATA.with_columns(pl.col("a") * 8 + 2000)

    def predicted(rows, b, a, g):
        options = {"prior": lb.Prior({b: (0, 1)})} if case.model.startswith("bayes") else {}
        degree = 4 if case.model.startswith("bayes") or case.model in UNPENALISED else 1
        return case.fit(rows, f"poly({a}, {degree}) + {b} + {g}", **options).predict(rows)

    expected = predicted(data, "b", "a", "g")
    for names in ("polyps", "intercept", "gauss"), ("z", "sd", "C"):
        renamed = data.rename(dict(zip(("b", "a", "g"), names, strict=True)))
        same_tables(predicted(renamed, *names), expected, case.tolerance())


@parameters(CURVED)
def test_a_columns_name_changes_no_curve(case):
    """A column may have the name of one of a named curve's parameters."""
    renamed = DATA.rename({"a": "slope", "b": "intercept", "g": "top"})
    found = case.fit(renamed, "slope + intercept + top").predict(renamed)
    same_tables(found, fitted(case).predict(DATA), case.tolerance())


def has_groups(case):
    return isinstance(case, Several) and "|" in str((ROUTES | CURVES)[case.name])


@parameters([c for c in EVERY if not (has_scales(c) or has_groups(c))])
def test_huge_weights_are_still_counts(case):
    heavy, huge = (DATA.with_columns(pl.col("w") * size) for size in (1e12, 1e16))
    found, expected = (case.fit(rows, weights="w", weight_type="count") for rows in (huge, heavy))
    close(found.coefficients()["estimate"], expected.coefficients()["estimate"], 1e-6)


@parameters([c for c in EVERY if has_scales(c) or has_groups(c)])
def test_large_weights_are_counts_beside_a_group_or_a_smooth(case):
    """The prior's pull falls as 1 / weight. Far beyond these, rounding hides the scales."""
    heavy, heavier = (DATA.with_columns(pl.col("w") * size) for size in (1e4, 1e6))
    found, expected = (
        case.fit(rows, weights="w", weight_type="count") for rows in (heavier, heavy)
    )
    close(found.coefficients()["estimate"], expected.coefficients()["estimate"], 1e-3)


# By response: what `table` draws it from, as the intercept, a, b, g[T.north] and g[T.south].
SIGNAL = np.array([0, 1, -0.7, 0.5, 0])
LOG_MEAN = np.array([1, 0, 0, 0, 0]) + SIGNAL / 2
TRUTH = {"y": 3 * SIGNAL, "c": SIGNAL, "m": LOG_MEAN, "o": LOG_MEAN, "v": LOG_MEAN}
TRUTH["s"] = LOG_MEAN - [np.log(3), 0, 0, 0, 0]
TRUTH |= {"Surv(u, e)": LOG_MEAN, "between(lo, hi)": 3 * SIGNAL, "between(least, most)": SIGNAL / 2}
CLASS_MEANS = np.array([[0, 1, -2], [1, 0.5, 3]])
with_intervals = pytest.mark.parametrize(
    "model", [name for name in MODELS + CENSORED if name != "lasso"]
)


def estimates_and_truth(model, n_rows, seed):
    """Of simulated rows. A Gaussian classifier's coefficients are the means of its classes."""
    if model not in GAUSSIAN_CLASSIFIERS:
        truth = -SIGNAL[1:] if model in HAZARDS else TRUTH[response_for(model)]
        return Case(model).fit(with_bounds(table(n_rows, seed), seed)).coefficients(), truth
    rng = np.random.default_rng(seed)
    c = rng.integers(2, size=n_rows)
    a, b, t = (CLASS_MEANS[c] + rng.normal(size=(n_rows, 3)) * [1, 2, 0.5]).T
    found = Case(model).fit({"a": a, "b": b, "t": t, "c": c}, "a + b + t")
    return found.coefficients(), CLASS_MEANS.ravel()


@pytest.mark.calibration
@with_intervals
def test_intervals_for_coefficients_cover(model):
    assert_covers([holds(*estimates_and_truth(model, 300, seed)) for seed in range(1, 101)])


@with_intervals
@quick_and_long("n_rows", (10_000,), (200_000,))
def test_many_rows_find_the_true_coefficients(model, n_rows):
    found, truth = estimates_and_truth(model, n_rows, seed=0)
    errors = found["std_error"].to_numpy()
    assert (np.abs(found["estimate"].to_numpy() - truth) < 4 * errors).all()
    assert (errors < 7 / np.sqrt(n_rows)).all()


@with_visits
def test_a_prediction_far_outside_the_rows_gets_one_warning(case, tmp_path):
    fitted(case).save(tmp_path / "m.json")
    loaded, new = lb.load(tmp_path / "m.json"), rows_with_t(seed=1)
    new = new.with_columns(pl.col("t").clip(DATA["t"].min(), DATA["t"].max()))
    with no_warnings():
        loaded.predict(new)
    far = new.with_columns(pl.col("b") + 100 * (pl.int_range(150) < 2))
    with pytest.warns(lb.DataWarning) as caught:
        loaded.predict(far)
    (warning,) = caught
    span = f"{DATA['b'].min():.6g} to {DATA['b'].max():.6g}"
    assert f"where b ran from {span}: 2 rows of 150" in str(warning.message)


@with_visits
def test_what_is_left_out_is_counted_with_its_cause(case):
    row = pl.int_range(150)
    data = DATA.with_columns(pl.when(row >= 3).then("a"), pl.when((row - 3).abs() > 1).then("g"))
    found = case.fit(data)
    assert "5 rows (no value for a in 3 and g in 3)" in found.summary()
    assert found.evaluate(data)["n_dropped"] == 5
    foreign_option = {"ridge": "sigma", "lasso": "ddof"}.get(case.model, "cv")
    with pytest.raises(lb.InputError, match="no option"):
        case.fit(data, **{foreign_option: 2})
