"""Running an export in each of the engines that it is written for."""

import sqlite3
from datetime import date

import duckdb
import numpy as np
import polars as pl

from tests.support import close

_DUCKDB = duckdb.connect(config={"threads": 1})
_TYPES = {pl.Int64: "BIGINT", pl.Float64: "DOUBLE", pl.Boolean: "BOOLEAN", pl.Date: "DATE"}


def _scores(connection, sql, rows, types, values):
    quoted = ['"' + name.replace('"', '""') + '"' for name in rows.columns]
    columns = ", ".join(f"{name} {kind}" for name, kind in zip(quoted, types, strict=True))
    connection.execute("DROP TABLE IF EXISTS t")
    connection.execute(f"CREATE TABLE t (place_ INTEGER, {columns})")
    marks = ", ".join([f"({', '.join('?' * (rows.width + 1))})"] * len(rows))
    cells = [cell for at, row in enumerate(values) for cell in (at, *row)]
    connection.execute(f"INSERT INTO t VALUES {marks}", cells)
    answers = connection.execute(f"SELECT {sql} FROM t ORDER BY place_").fetchall()
    return np.array(answers, float).ravel()


def in_sqlite(sql, rows, text="TEXT"):
    types = [text if dtype == pl.String else "" for dtype in rows.dtypes]
    values = [[str(v) if isinstance(v, date) else v for v in row] for row in rows.rows()]
    return _scores(sqlite3.connect(":memory:"), sql, rows, types, values)


def in_duckdb(sql, rows, text="TEXT"):
    known = _TYPES | {pl.Datetime: "TIMESTAMP"}
    types = [known.get(dtype.base_type(), text) for dtype in rows.dtypes]
    return _scores(_DUCKDB, sql, rows, types, rows.rows())


def scores(model, rows, **options):
    """Return the scorer's answers, once the module and both databases have given the same."""
    module = {}
    exec(model.to_python(**options), module)
    own, of_module = (
        np.array(list(map(score, rows.to_dicts())), float)
        for score in (model.scorer(**options), module["score"])
    )
    close(of_module, own, 0)
    close(in_sqlite(model.to_sql("sqlite", **options), rows), own, 1e-10, 1e-11)
    close(in_duckdb(model.to_sql("duckdb", **options), rows), own, 1e-10, 1e-11)
    return own
