"""The table of functions, and `coalesce`, for whose sake no row is dropped."""

import numpy as np
import polars as pl
import pytest
from matplotlib.figure import Figure

import linbayes as lb
from linbayes.formula.functions import FUNCTIONS
from tests.support import close, same_tables, shared, table


@pytest.mark.parametrize("name", [name for name, each in FUNCTIONS.items() if each.derivative])
def test_each_derivative_is_that_of_its_value(name):
    function = FUNCTIONS[name]
    point = np.random.default_rng(0).uniform(0.5, 2, (function.n_arguments, 20))
    if function.accepts_nulls:
        point[0, :10] = np.nan
    for step, slope in zip(1e-6 * np.eye(len(point)), function.derivative(*point), strict=True):
        up, down = (function.value(*(point + sign * step[:, None])) for sign in (1, -1))
        close(np.broadcast_to(slope, 20), (up - down) / 2e-6, 1e-6, 1e-8)


@pytest.fixture
def data():
    """Has u or else v in all but the first five rows, and the first of them as f."""
    place = pl.int_range(150)
    return (
        table()
        .with_columns(
            u=pl.when(place % 3 > 0, place >= 5).then("a"),
            v=pl.when(place % 3 < 2, place >= 5).then(pl.col("a") + 1),
        )
        .with_columns(f=pl.coalesce("u", "v"))
    )


@pytest.mark.parametrize(
    ("formula", "name"),
    [
        ("y ~ {} + b + g", "bayes-linear"),
        ("c ~ poly({}, 2) + b", "bayes-logistic"),
        ("{} ~ b", "bayes-linear"),
    ],
)
def test_coalesce_is_the_filled_column(data, formula, name, tmp_path):
    texts = formula.format("coalesce(u, v)"), formula.format("f")
    lb.fit(texts[0], data, name).save(tmp_path / "model.json")
    model, plain = lb.load(tmp_path / "model.json"), lb.fit(texts[1], data, name)
    assert model.stats["n_dropped"] == 5
    questions = [
        lambda m: m.predict(data),
        lambda m: m.effects("b", data),
        lambda m: m.means("b", data, at=[0, 1]),
        lambda m: m.sample(3, 0, data=data),
    ]
    if name == "bayes-linear":
        more = data[5:60].with_columns(pl.col("b") + 0.1)
        questions += [
            lambda m: m.predict(data[5:], total=True),
            lambda m: m.update(more).predict(data[5:]),
        ]
    for ask in questions:
        same_tables(ask(model), ask(plain), 1e-7)
    for key in "rmse", "log_loss", "n_rows":
        assert model.validate(data, folds=3).get(key) == pytest.approx(
            plain.validate(data, folds=3).get(key)
        )
    tables = (lb.compare([text, text.replace("b", "1")], data, name) for text in texts)
    same_tables(*(each.drop("formula") for each in tables), 1e-7)
    model.report(data, tmp_path / "page.html")
    assert "learned from 145 rows" in (tmp_path / "page.html").read_text()


def test_a_column_moves_only_the_rows_that_use_it(data):
    model = lb.fit("y ~ coalesce(u, v)", data, "ols")
    intercept, slope = model.coefficients()["estimate"]
    share = data["u"].count() / 145
    close(
        [model.effects(name, data)["estimate"][0] for name in "uv"],
        [slope * share, slope * (1 - share)],
        1e-6,
    )
    close(model.means("u", data[5:], at=[2])["estimate"], [intercept + 2 * slope])
    line = lb.plot.curve(model, data, "u", ax=Figure().subplots()).lines[0]
    close(line.get_ydata(), intercept + slope * line.get_xdata())
    options = pl.DataFrame({"u": [1.0, None], "v": [None, 2.0]})
    assert model.best(options)["v"][0] == 2
    with pytest.warns(lb.DataWarning, match="Far outside"):
        model.predict(options * 100)


def test_a_hole_is_filled_only_where_every_use_fills_it(data):
    assert lb.fit("y ~ coalesce(u, 0)", data).stats["n_dropped"] == 0
    assert lb.fit("y ~ coalesce(u, 0) + b:u", data).stats["n_rows"] == data["u"].count()
    assert lb.fit("y ~ coalesce(u + v, a)", data).stats["n_dropped"] == 0
    assert lb.fit("y ~ coalesce(n, a)", data.with_columns(n=None)).stats["n_dropped"] == 0
    assert lb.fit("y ~ coalesce(u, v) + b", data, impute=True).stats["n_imputed"] == {}


def test_an_open_bound_stays_open():
    data = table().with_columns(
        exact=pl.when(pl.col("y").abs() < 2).then("y"),
        lo=pl.when(pl.col("y") >= 2).then(2.0),
        hi=pl.when(pl.col("y") <= -2).then(-2.0),
    )
    filled = data.with_columns(lo=pl.coalesce("exact", "lo"), hi=pl.coalesce("exact", "hi"))
    model = lb.fit("between(coalesce(exact, lo), coalesce(exact, hi)) ~ a", data, "tobit")
    same_tables(model.coefficients(), lb.fit("between(lo, hi) ~ a", filled, "tobit").coefficients())


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("coalesce(log(u), 0)", r"infinite or undefined in row \d+, where u is -"),
        ("coalesce(u)", "takes 2 or more values"),
        ("coalesce(g, 0)", "takes numbers and dates, and g holds text"),
        ("coalesce(u, 'none')", "but no text"),
        ("coalesce(scale(u), 0)", r"scale\(\) goes outside"),
        ("log(u, 2)", r"log\(\) takes a column"),
    ],
)
def test_bad_calls_are_refused(data, term, message):
    with pytest.raises(lb.InputError, match=message):
        lb.fit(f"y ~ {term}", data)


def test_the_square_of_an_integer_does_not_overflow():
    data = pl.read_csv(shared("faults/integer_squares.csv"), schema_overrides={"x": pl.Int32})
    close(
        lb.fit("y ~ x + I(x**2)", data, "ols").coefficients()["estimate"].to_numpy(),
        [1.011648, 1.998241e-4, -2.998859e-9],
        1e-6,
    )


def test_a_hole_in_a_centred_column_drops_only_its_row():
    model = lb.fit("y ~ center(x)", shared("faults/missing_in_transform.csv"), "ols")
    assert (model.stats["n_rows"], model.stats["n_dropped"]) == (19, 1)
    close(model.coefficients()["estimate"].to_numpy(), [1.057682, 2.011203], 1e-6)
