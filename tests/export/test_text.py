"""Names and labels stay text in every export, and each dialect's SQL means the same."""

import ast
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
import sqlglot
from scipy.special import expit, ndtr
from sqlglot import exp

import linbayes as lb
from linbayes.export import sql, tree
from linbayes.export.dialects import DIALECTS
from linbayes.model.exporting.averages import MEANS
from linbayes.model.exporting.predictors import Gaussian
from tests.export.engines import in_duckdb, in_sqlite, scores
from tests.support import close, run

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.errors.DataWarning")

LABELS = [
    "O'Brien",
    "'); DROP TABLE t; --",
    'say """hi"""',
    "back\\",
    "\\'",
    "two\nlines\r\nthree",
    "/* {0} %s ? $1 :a",
    "\x1b[31m",
    "café",
    "北京",
    "a",
    "A",
]
NAMES = ['a"b', "c`d]", "e\\", "select", "v1", "f'--{1}"]


@pytest.fixture(scope="module")
def awkward():
    rng = np.random.default_rng(0)
    numbers = {name: rng.normal(size=240) for name in NAMES}
    rows = pl.DataFrame(numbers | {"g */ h": LABELS * 20, "ill": rng.random(240) < 0.5})
    return lb.fit("ill ~ .", rows, "logistic", link="probit"), rows[:12]


def test_awkward_names_and_labels_stay_text(awkward):
    model, rows = awkward
    close(scores(model, rows), model.predict(rows)["p_True"], 1e-9)
    imported = {
        node.module if isinstance(node, ast.ImportFrom) else node.names[0].name
        for node in ast.walk(ast.parse(model.to_python()))
        if isinstance(node, ast.Import | ast.ImportFrom)
    }
    assert imported <= sys.stdlib_module_names


@pytest.mark.parametrize("dialect", DIALECTS)
def test_each_dialect_parses_to_one_expression_of_the_same_names_and_labels(awkward, dialect):
    model, _ = awkward
    (parsed,) = sqlglot.parse(model.to_sql(dialect), read=dialect)
    assert {column.name for column in parsed.find_all(exp.Column)} >= {*NAMES, "g */ h"}
    texts = {node.this for node in parsed.find_all(exp.Literal, exp.National, exp.ByteString)}
    assert texts >= {label for label in LABELS if label.isprintable()}


@pytest.mark.parametrize("dialect", sorted(DIALECTS.keys() - {"sqlite", "duckdb"}))
def test_other_dialects_give_the_same_once_translated(dialect):
    rng = np.random.default_rng(0)
    days = np.datetime64("2020-01-01") + rng.integers(0, 400, 90).astype("m8[D]")
    rows = pl.DataFrame({"k": rng.integers(1, 9, 90), "day": days, "y": rng.poisson(3, 90)})
    model = lb.fit("y ~ I(1 / k) + log(k) + weekday(day) + day", rows, "poisson")
    translated = sqlglot.transpile(model.to_sql(dialect), read=dialect, write="duckdb")[0]
    close(in_duckdb(translated, rows[:9]), model.predict(rows[:9])["mean"], 1e-9)


def test_labels_match_as_in_predict_whatever_the_collation(awkward):
    model, rows = awkward
    labels = ["a", "A", " a\t", "cafe\u0301", "o'brien"]
    rows = rows[:5].with_columns(pl.Series("g */ h", labels))
    expected = model.predict(rows, unseen="null")["p_True"]
    assert expected.null_count() == 1
    close(scores(model, rows), expected, 1e-9)
    close(in_sqlite(model.to_sql("sqlite"), rows, "TEXT COLLATE NOCASE"), expected, 1e-9)
    close(in_duckdb(model.to_sql("duckdb"), rows, "TEXT COLLATE NOCASE"), expected, 1e-9)


def test_a_code_matches_however_it_is_stored():
    model = lb.fit(
        "y ~ C(code)", {"code": [0, 7, 12] * 3, "y": [1.0, 2, 3] * 3}, "ridge", alpha=1e-9
    )
    for codes in [0, 7, 5, None], [0.0, 7.0, 7.5, None], ["0", "007", "other", ""]:
        close(scores(model, pl.DataFrame({"code": codes})), [1, 2, np.nan, np.nan], 1e-6)
    ids = [2**60, 2**60 + 1]
    model = lb.fit("y ~ C(code)", {"code": ids * 3, "y": [1.0, 2] * 3}, "ridge", alpha=1e-9)
    close(scores(model, pl.DataFrame({"code": ids})), [1, 2], 1e-6)


def test_sqlite_takes_neither_a_blank_nor_an_absent_column_for_zero():
    text = lb.fit("y ~ x", {"x": [1, 2, 3], "y": [2, 4, 6.0]}, "ridge", alpha=1e-9).to_sql("sqlite")
    close(in_sqlite(text, pl.DataFrame({"x": ["1.5", "", "NA"]})), [3, np.nan, np.nan], 1e-6)
    with pytest.raises(Exception, match="no such column"):
        in_sqlite(text, pl.DataFrame({"z": [1.0]}))


def test_thousands_of_levels_and_terms_stay_within_the_limits_of_depth():
    rng = np.random.default_rng(0)
    levels = [f"l{at}" for at in range(2500)] * 2
    rows = pl.DataFrame({"g": levels, "x": rng.normal(size=5000), "y": rng.normal(size=5000)})
    model = lb.fit("y ~ x + g", rows, "ols")
    close(scores(model, rows[2490:2510]), model.predict(rows[2490:2510])["mean"], 1e-9)
    wide = pl.DataFrame(rng.normal(size=(20, 1200)))
    model = lb.fit("column_0 ~ .", wide, "ridge", alpha=1.0)
    close(scores(model, wide[:2]), model.predict(wide[:2])["mean"], 1e-9)


def test_the_normal_distribution_and_the_mean_of_a_logistic_are_accurate():
    def of_x(function, values):
        x = tree.Expression("cell", value=tree.Cell("x", "number"))
        text = sql.expression_text(function(x), tree.ALWAYS, DIALECTS["sqlite"])
        return in_sqlite(text, pl.DataFrame({"x": values}))

    points = np.linspace(-20, 8, 57)
    close(of_x(lambda x: tree.call("normal_cdf", x), points), ndtr(points), 1e-11)
    z = np.linspace(-12, 12, 4001)
    for sd in 0.01, 1.0, 12.0:
        exact = expit(points[:, None] + sd * z) @ np.exp(-z * z / 2) / np.exp(-z * z / 2).sum()
        variance = tree.constant(sd**2)
        close(of_x(lambda x, v=variance: MEANS["logit"](Gaussian(x, v)), points), exact, 1e-7, 1e-9)


def test_a_scorer_names_what_it_cannot_read():
    data = {"x": [1, 2, 3, 4], "ok": [True, False] * 2, "y": [2, 4, 6.0, 9]}
    score = lb.fit("y ~ x + ok", data, "ols").scorer()
    assert score({"x": "2", "ok": "yes"}) == score({"x": np.float32(2), "ok": np.True_})
    for row, message in [
        ({"ok": True}, "no 'x'"),
        ({"x": "two", "ok": True}, "'x' has 'two', which is not a number"),
        ({"x": 1, "ok": 2}, "not true or false"),
        ([1, True], "as a dict"),
    ]:
        with pytest.raises(lb.InputError, match=message):
            score(row)


def test_the_command_writes_what_runs_without_the_package(awkward, tmp_path):
    model, rows = awkward
    model.save(path := tmp_path / "m.json")

    export = "export", path, "--to"
    assert run(*export, "sql", "--dialect", "duckdb").stdout == model.to_sql("duckdb") + "\n"
    run(*export, "python", "--link", "-o", tmp_path / "scoring.py")
    program = f"import scoring; print(scoring.score({rows.row(0, named=True)!a}))"
    command = [sys.executable, "-S", "-E", "-c", program]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stdout
    close(ndtr(float(printed)), model.predict(rows)["p_True"][0], 1e-9)
    assert "There is no dialect" in run(*export, "sql", "--dialect", "postgre", status=2).stderr
    assert "would be overwritten" in run(*export, "sql", "-o", path, status=2).stderr


def test_a_date_that_sqlite_cannot_read_is_not_taken_for_an_empty_one():
    months = np.tile(np.arange(1, 13), 20)
    written = [f"19/{month:02}/2019" for month in months]
    y = np.sin(months) + np.random.default_rng(0).normal(size=240) / 4
    model = lb.fit("y ~ flex(month(t))", {"t": written, "y": y})
    with pytest.warns(UserWarning, match="t was written as %d/%m/%Y"):
        text = model.to_sql("sqlite")
    unread, read, empty = in_sqlite(text, pl.DataFrame({"t": [written[0], "2019-01-19", None]}))
    assert np.isnan(unread)
    close([read, empty], model.predict({"t": [written[0], None]})["mean"], 1e-9)
