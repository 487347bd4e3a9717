"""`predict(unseen=)` gives a row with a new level nulls, or the mixture over the known levels."""

from itertools import product

import numpy as np
import polars as pl
import pytest
from scipy import stats

import linbayes as lb
from tests.support import close, run

NEW = pl.DataFrame({"x": [0.5] * 4, "g": ["a", "new", None, "new"], "h": ["u", "u", "u", "new"]})


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    x, g = rng.normal(size=300), rng.choice(list("abc"), 300, p=[0.6, 0.3, 0.1])
    h = rng.choice(list("uv"), 300, p=[0.3, 0.7])
    y = x + 2 * (g == "b") + (h == "v") + rng.normal(size=300)
    return pl.DataFrame({"x": x, "g": g, "h": h, "y": y, "ill": y > 1, "n": rng.poisson(y**2)})


def test_the_default_names_the_options_and_null_keeps_every_row(data):
    model = lb.fit("y ~ x + g + h", data)
    with pytest.raises(lb.InputError, match=r'never saw.*unseen="null" or unseen="average"'):
        model.predict(NEW)
    means = model.predict(NEW, unseen="null")["mean"].to_list()
    assert means == [model.predict(NEW[:1])["mean"][0], None, None, None]
    for options in {"unseen": "zero"}, {"unseen": "null", "total": True}:
        with pytest.raises(lb.InputError, match="unseen"):
            model.predict(NEW, **options)


@pytest.mark.parametrize(
    ("formula", "name", "column"),
    [
        ("y ~ x * g + h", "auto", "mean"),
        ('y ~ x + fill(g, "a") + C(h, baseline="v")', "ols", "mean"),
        ("n ~ x + g * h", "negbin", "mean"),
        ("ill ~ s(x, by=g, k=5) + h", "auto", "p_True"),
    ],
)
def test_the_average_weighs_the_levels_by_their_rows(data, formula, name, column):
    model = lb.fit(formula, data, name)

    def average(gs, hs):
        rows = pl.DataFrame(list(product([0.5], gs, hs)), ["x", "g", "h"], orient="row")
        weights = [(data["g"] == g).mean() * (data["h"] == h).mean() for _, g, h in rows.rows()]
        return np.average(model.predict(rows)[column], weights=weights)

    averaged = model.predict(NEW, unseen="average")[column].gather([0, 1, 3])
    close(averaged, [average("a", "u"), average("abc", "u"), average("abc", "uv")], 1e-7)


def test_the_interval_holds_the_spread_between_levels(data):
    model = lb.fit("y ~ x + g", data, "ols")
    row = model.predict(NEW[1], unseen="average").row(0, named=True)
    known = model.predict({"x": [0.5] * 3, "g": list("abc")})
    scale = (known["upper"] - known["mean"]) / stats.t.ppf(0.975, 296)
    shares = [(data["g"] == g).mean() for g in "abc"]
    ends = [stats.t.cdf(row[end], 296, known["mean"], scale) @ shares for end in ("lower", "upper")]
    close(ends, [0.025, 0.975], 1e-5)


def test_many_unseen_categories_are_sampled_evenly():
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 15, (3, 600))
    rows = {name: [f"l{code}" for code in row] for name, row in zip("abc", codes, strict=True)}
    y = codes.sum(axis=0) + rng.normal(size=600)
    model = lb.fit("y ~ a + b + c", rows | {"y": y}, "ols")
    close(model.predict(dict.fromkeys("abc", "new"), unseen="average")["mean"], [y.mean()], 1e-3)


@pytest.mark.parametrize("name", ["auto", "lda"])
def test_it_works_beside_imputation(data, name):
    holed = data.with_columns(pl.when(pl.int_range(300) % 9 > 0).then("x"))
    model = lb.fit("ill ~ x + g", holed, name, impute=True)
    rows = {"x": [None] * 5, "g": ["a", "b", "c", "new", None]}
    *known, new, _ = model.predict(rows, unseen="average")["p_True"]
    assert min(known) < new < max(known)


def test_the_command_line_has_it(data, tmp_path):
    model = lb.fit("y ~ x + g", data)
    model.save(tmp_path / "m.json")
    NEW.write_csv(tmp_path / "new.csv")
    paths = [str(tmp_path / name) for name in ("m.json", "new.csv")]
    result = run("predict", *paths, "--unseen", "average")
    expected = model.predict(NEW, unseen="average")["mean"].drop_nulls()
    close(pl.read_csv(result.stdout.encode())["mean"].drop_nulls(), expected)
