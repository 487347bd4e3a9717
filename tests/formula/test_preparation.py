"""`isna`, `fill`, `clip` and `cut` give what preparing the table by hand would."""

import numpy as np
import polars as pl
import pytest
from matplotlib.figure import Figure

import linbayes as lb
from linbayes import plot
from tests.support import close


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    n = 240
    x, z = rng.gamma(2, 2, n), rng.normal(size=n)
    g, flag = rng.choice(list("npq"), n), rng.random(n) < 0.5
    y = x + z + (g == "p") + rng.normal(size=n)
    table = pl.DataFrame(
        {"x": x, "z": z, "g": g, "flag": flag, "code": rng.integers(1, 4, n), "y": y}
    ).with_columns(
        w=rng.integers(0, 4, n),
        ill=y > 4,
        day=pl.date(2020, 1, 1) + pl.duration(days=pl.Series(rng.integers(0, 700, n))),
    )
    holed = ("x", "g", "flag", "code", "day")
    return table.with_columns(pl.when(pl.Series(rng.random(n) > 0.2)).then(name) for name in holed)


x, z, g, day = map(pl.col, ("x", "z", "g", "day"))
BY_HAND = {
    "fill(x)": x.fill_null(x.median()),
    "fill(x, -1)": x.fill_null(-1),
    "fill(log(x))": x.log().fill_null(x.log().median()),
    "fill(fill(x) + code)": (c := x.fill_null(x.median()) + pl.col("code")).fill_null(c.median()),
    "scale(fill(x, 0))": x.fill_null(0),
    "isna(x)": x.is_null(),
    "isna(g)": g.is_null(),
    "isna(x + code)": (x + pl.col("code")).is_null(),
    'fill(g, "missing")': g.fill_null("missing"),
    'fill(g, "p")': g.fill_null("p"),
    'I(fill(g, "p") == "p")': g.fill_null("p") == "p",
    'fill(flag, "unknown")': pl.col("flag").cast(pl.String).fill_null("unknown"),
    'fill(code, "other")': pl.format("c{}", "code").fill_null("other"),
    "C(fill(code, 0))": pl.col("code").fill_null(0).cast(pl.Utf8) + "c",
    'fill(month(day), "none")': day.dt.strftime("%b").fill_null("none"),
    'fill(day, "2020-06-01")': day.fill_null(pl.date(2020, 6, 1)),
    "clip(z, -1, 0.5)": z.clip(-1, 0.5),
    "cut(code, [1, 2])": pl.format("c{}", "code"),
    'fill(cut(x, [2, 5]), "none")': pl.format("{}{}", x > 2, x > 5).fill_null("none"),
    'cut(day, ["2020-09-01"])': day > pl.date(2020, 9, 1),
}


@pytest.mark.parametrize("term", BY_HAND)
def test_a_function_gives_what_a_prepared_column_does(data, term, tmp_path):
    prepared = data.with_columns(u=BY_HAND[term])
    lb.fit(f"y ~ {term}", data, "ols").save(tmp_path / "m.json")
    model, by_hand = lb.load(tmp_path / "m.json"), lb.fit("y ~ u", prepared, "ols")
    assert model.stats["n_rows"] == prepared["u"].count()
    close(model.predict(data[:40]).fill_null(0), by_hand.predict(prepared[:40]).fill_null(0), 1e-8)


@pytest.mark.parametrize(
    ("term", "shape"),
    [
        ("fill(x)", "s({})"),
        ("fill(x)", "te({}, z, k=4)"),
        ("fill(x)", "poly({}, 2):z"),
        ('fill(g, "missing")', "s(z, by={}, k=5)"),
        ('fill(g, "missing")', "(1 | {})"),
        ("cut(code, [1, 2])", "z + (1 | {})"),
    ],
)
def test_they_work_within_other_terms(data, term, shape):
    prepared = data.with_columns(u=BY_HAND[term])
    model, by_hand = (lb.fit(f"y ~ {shape.format(u)}", prepared, "reml") for u in (term, "u"))
    usable = prepared.drop_nulls("u")
    close(*(each.predict(usable)["mean"] for each in (model, by_hand)), 1e-4, 1e-4)
    assert model.predict(prepared)["mean"].null_count() == prepared["u"].null_count()


def test_the_median_is_weighted_and_free_of_order_and_blocks(data):
    dask = pytest.importorskip("dask.dataframe")
    median = np.median(np.repeat(*data.drop_nulls("x").select("x", "w").get_columns()))
    rows = data.select("x", "y", "w")
    for source in rows, dask.from_pandas(rows.sort("x").to_pandas(), npartitions=7):
        model = lb.fit("y ~ fill(x)", source, "ols", weights="w", weight_type="count")
        hole, middle = model.predict({"x": [None, median]})["mean"]
        assert hole == middle


def test_an_update_keeps_the_median_and_a_fold_learns_its_own(data):
    model = lb.fit("y ~ fill(x)", data[:100], "ols")
    hole, middle = model.update(data[100:]).predict({"x": [None, data["x"][:100].median()]})["mean"]
    assert hole == middle
    halves = data.with_columns(half=pl.int_range(len(data)) % 2)
    a, b = halves.partition_by("half")
    errors = [lb.fit("y ~ fill(x)", p, "ols").evaluate(q)["rmse"] for p, q in ((a, b), (b, a))]
    whole = lb.fit("y ~ fill(x)", halves, "ols")
    close(whole.validate(halves, by="half")["rmse"], np.sqrt(np.mean(np.square(errors))))


def test_effects_and_means_agree_with_the_coefficients(data):
    model = lb.fit('y ~ fill(x) + isna(x) + fill(g, "missing") + fill(flag, "no")', data, "ols")
    estimates = dict(model.coefficients().select("term", "estimate").rows())
    for options in {}, {"at": [1, 2]}:
        close(model.effects("x", data, **options)["estimate"], [estimates["fill(x)"]], 1e-6)
    effects = model.effects("g", data)
    assert effects["contrast"].to_list() == ["p - n", "q - n", "missing - n"]
    close(effects["estimate"], [value for term, value in estimates.items() if "(g" in term])
    means = model.means("flag", data)
    assert means["flag"].to_list() == ["False", "True", "no"]
    close(means["estimate"][2] - means["estimate"][0], estimates["fill(flag, 'no')[T.no]"])


def test_a_cap_has_no_slope_or_warning_beyond_it_and_bands_have_none_at_all(data):
    model = lb.fit("y ~ clip(z, -1, 1) + cut(code, [1])", data, "ols")
    rows = data.drop_nulls("code")
    slope = model.coefficients()["estimate"][1] * (rows["z"].abs() < 1).mean()
    close(model.effects("z", rows)["estimate"], [slope], 1e-6)
    far, edge = model.predict({"z": [1e6, 1], "code": [1, 1]})["mean"]
    assert far == edge
    with pytest.raises(lb.InputError, match="no slope"):
        model.effects("code", rows)


def test_imputation_leaves_filled_columns_to_the_formula(data):
    holed = data.with_columns(pl.when(pl.int_range(len(data)) % 9 > 0).then("z"))
    model = lb.fit("y ~ fill(x) + z", holed, impute=True)
    assert model.stats["n_rows"] == len(data)
    hole, middle = model.predict({"x": [None, data["x"].median()], "z": [0, 0]})["mean"]
    assert hole == middle
    assert model.predict(holed)["mean"].null_count() == 0


def test_a_curve_is_drawn_over_the_values_that_rows_have(data):
    model = lb.fit("y ~ fill(x) + isna(x)", data, "ols")
    intercept, slope, _ = model.coefficients()["estimate"]
    line = plot.curve(model, data, ax=Figure().subplots()).lines[0]
    close(line.get_ydata(), intercept + slope * line.get_xdata())


@pytest.mark.parametrize("response", ["y", "ill"])
def test_a_report_is_whole(data, response, tmp_path):
    right = (
        'fill(log(x)) + isna(x) + fill(g, "missing") + cut(z, [0]) + isna(day) + fill(flag, "?")'
    )
    lb.fit(f"{response} ~ {right}", data).report(data, tmp_path / "r.html")
    assert "nan" not in (tmp_path / "r.html").read_text().split()


def test_columns_may_have_the_functions_names(data):
    named = data.select("y", fill="z", cut="w", clip="ill", isna=z**2, median=z**3)
    model = lb.fit("y ~ fill + isna + median + (1 | cut) + s(fill, by=clip, k=4)", named, "reml")
    assert set(model.columns) == set(named.columns)


@pytest.mark.parametrize(
    ("right", "message"),
    [
        ("x + isna(x)", "never be true"),
        ("fill(g)", r'write fill\(g, "missing"\)'),
        ("fill(month(day))", "missing"),
        ('fill(g, " ")', "not blank"),
        ("fill(scale(x))", "goes outside"),
        ("fill(x, 1, 2)", r"as in fill\(x\)"),
        ("s(cut(x, [1]))", "is a category"),
        ('log(fill(g, "a"))', "is a category"),
        ("cut(x, [2, 1])", "rise"),
        ('cut(x, ["a"])', "numbers or dates"),
        ("cut(x, 3)", "a list of cuts"),
        ('I(cut(x, [1]) == "low")', "one of to_1, above_1"),
        ("clip(x, 1, -1)", "lower bound first"),
        ("clip(x, 1)", "3 values"),
    ],
)
def test_a_misuse_is_refused_with_a_remedy(data, right, message):
    with pytest.raises(lb.InputError, match=message):
        lb.fit(f"y ~ {right}", data)
