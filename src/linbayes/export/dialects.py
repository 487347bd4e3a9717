"""What differs between databases: quoting, types, a few functions, and how a cell is read.

sqlglot quotes names and labels, and spells types and functions. In a template, {0} is the argument.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import sqlglot
from sqlglot import exp
from sqlglot.generator import Generator

from linbayes.errors import InputError, quoted, suggestion

_CONTROL = re.compile(r"([\x00-\x1f\x7f-\x9f])")
_SPACES = (32, 9, 10, 13, 160, 12288)  # which a label is stripped of, as it is when a table is read
_A_NUMBER = r"'^[[:space:]]*[-+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([eE][-+]?[0-9]{{1,2}})?[[:space:]]*$'"
_TRUE, _FALSE = "'true', 't', 'yes', 'y', '1', '1.0'", "'false', 'f', 'no', 'n', '0', '0.0'"


def _since_1970(function: str, timestamp: str) -> str:
    """Return the template of a date, where a function gives the seconds between two times."""
    start, stop = (f"CAST({time} AS {timestamp})" for time in ("'1970-01-01'", "{0}"))
    return f"({function}{start}, {stop}) / 864e2)"


def _sqlite_days(time: str) -> str:
    return f"(ROUND((JULIANDAY({time}) - 2440587.5) * 864e5) / 864e5)"


_SQLITE_CLOCK = (
    "CASE WHEN {0} GLOB '*[+-][0-9][0-9]:[0-9][0-9]' THEN SUBSTR({0}, 1, LENGTH({0}) - 6) "
    "ELSE {0} END"
)
_CHR_SPACES = " || ".join(f"CHR({code})" for code in _SPACES)


@dataclass(frozen=True)
class Dialect:
    """A dialect is sqlglot's of the same name, with the templates that it must have otherwise."""

    name: str
    own_templates: Mapping[str, str] = field(hash=False)

    @cached_property
    def _generator(self) -> Generator:
        return sqlglot.Dialect.get_or_raise(self.name).generator()

    def _spelled(self, template: str) -> str:
        """Translate a template from DuckDB's dialect."""
        tree = sqlglot.parse_one(template.format("_0", "_1"), read="duckdb")
        return re.sub(r"_(\d)\b", r"{\1}", self._generator.generate(tree))

    @cached_property
    def templates(self) -> dict[str, str]:
        """The SQL of each function, and of each way to read a cell."""
        translated = {
            "number": "CAST({0} AS DOUBLE)",
            "text": "TRIM(CAST({0} AS TEXT))",
            "code": "TRY_CAST(CAST({0} AS TEXT) AS DOUBLE)",
            "log": "LN({0})",
            "power": "POWER({0}, {1})",
            "character": "CHR({0})",
            "joined": "{0} || {1}",
        }
        needed = translated.keys() - self.own_templates.keys()
        templates = {name: self._spelled(translated[name]) for name in needed}
        plain = ("abs", "floor", "exp", "sqrt", "sin", "cos", "atan")
        templates |= {name: f"{name.upper()}({{0}})" for name in plain}
        word = f"LOWER({self._spelled(translated['text'])})"
        templates |= {
            "min": "LEAST({0}, {1})",
            "max": "GREATEST({0}, {1})",
            "boolean": f"CASE WHEN {word} IN ({_TRUE}) THEN 1e0 "
            f"WHEN {word} IN ({_FALSE}) THEN 0e0 END",
            "subquery": "({0})",
            **self.own_templates,
        }
        # An infinity fails this test, and so does NaN, which some take as the largest number.
        finite = f"ABS({templates['number']}) <= 1.79e308"
        return {"local date": templates["date"], "has number": finite} | templates

    def column(self, name: str) -> str:
        # SQLite takes a name in double quotes for text, if the table has no such column.
        generator = DIALECTS["mysql"]._generator if self.name == "sqlite" else self._generator
        return generator.generate(exp.to_identifier(name, quoted=True))

    def label(self, text: str) -> str:
        """Quote a label. A control character is written by its number, so that it survives."""
        first, *rest = _CONTROL.split(text)
        written = self._literal(first)
        for control, following in zip(rest[::2], rest[1::2], strict=True):
            for piece in self.templates["character"].format(ord(control)), self._literal(following):
                written = self.templates["joined"].format(written, piece)
        return f"({written})" if rest else written

    def _literal(self, text: str) -> str:
        if self.name == "postgres" and "\\" in text:  # whose meaning a setting decides
            return "E" + self._plain_literal(text.replace("\\", "\\\\"))
        return ("N" if self.name == "tsql" else "") + self._plain_literal(text)

    def _plain_literal(self, text: str) -> str:
        return self._generator.generate(exp.Literal.string(text), copy=False)


_TEMPLATES = {
    "sqlite": {
        "min": "MIN({0}, {1})",
        "max": "MAX({0}, {1})",
        "text": f"TRIM({{0}}, CHAR({', '.join(map(str, _SPACES))}))",
        # A cast makes 0 of any text, and only a well-formed number equals its own cast.
        "code": "CASE WHEN CAST({0} AS REAL) = {0} THEN CAST({0} AS REAL) END",
        "has number": "CAST({0} AS REAL) = {0} AND ABS(CAST({0} AS REAL)) <= 1.79e308",
        "date": _sqlite_days("{0}"),
        "is no date": "TRIM({0}) <> '' AND JULIANDAY({0}) IS NULL",
        "local date": _sqlite_days(_SQLITE_CLOCK),
    },
    "duckdb": {
        "text": f'(TRIM(CAST({{0}} AS TEXT), {_CHR_SPACES}) COLLATE "C")',
        "date": "(CASE WHEN TYPEOF({0}) LIKE '%ZONE' THEN EPOCH(CAST({0} AS TIMESTAMPTZ)) "
        "ELSE EPOCH(CAST({0} AS TIMESTAMP)) END / 864e2)",
        "local date": "(EPOCH(CAST({0} AS TIMESTAMP)) / 864e2)",
    },
    "postgres": {
        "text": f'(BTRIM(CAST({{0}} AS TEXT), {_CHR_SPACES}) COLLATE "C")',
        "code": f'CASE WHEN CAST({{0}} AS TEXT) COLLATE "C" ~ {_A_NUMBER} '
        "THEN CAST(CAST({0} AS TEXT) AS DOUBLE PRECISION) END",
        "date": "(DATE_PART('epoch', {0}) / 864e2)",
        "local date": "(DATE_PART('epoch', CAST({0} AS TIMESTAMP)) / 864e2)",
        "subquery": "({0} OFFSET 0)",  # or the planner writes each named value out at every use
    },
    "mysql": {
        "text": "(TRIM(CAST({0} AS CHAR CHARACTER SET utf8mb4)) COLLATE utf8mb4_bin)",
        "code": f"CASE WHEN CAST({{0}} AS CHAR) REGEXP {_A_NUMBER} THEN CAST({{0}} AS DOUBLE) END",
        "date": _since_1970("TIMESTAMPDIFF(SECOND, ", "DATETIME"),
    },
    "tsql": {
        "number": "CAST({0} AS DOUBLE PRECISION)",
        "text": "(TRIM(CAST({0} AS NVARCHAR(4000))) COLLATE Latin1_General_BIN2)",
        "code": "TRY_CAST(NULLIF(TRIM(CAST({0} AS NVARCHAR(4000))), '') AS FLOAT)",
        "date": _since_1970("DATEDIFF_BIG(SECOND, ", "DATETIME2"),
    },
    "bigquery": {"date": "(UNIX_MILLIS(CAST({0} AS TIMESTAMP)) / 864e5)"},
    "snowflake": {
        "code": "TRY_CAST(CAST({0} AS VARCHAR) AS DOUBLE)",
        "date": _since_1970("DATEDIFF(SECOND, ", "TIMESTAMP_NTZ"),
    },
    "redshift": {"date": _since_1970("DATEDIFF(SECOND, ", "TIMESTAMP")},
    "spark": {"date": _since_1970("TIMESTAMPDIFF(SECOND, ", "TIMESTAMP_NTZ")},
    "trino": {"date": _since_1970("DATE_DIFF('second', ", "TIMESTAMP")},
}
DIALECTS = {name: Dialect(name, templates) for name, templates in _TEMPLATES.items()}
_OTHER_NAMES = {"postgresql": "postgres", "sqlserver": "tsql", "databricks": "spark"}


def dialect_named(name: object) -> Dialect:
    """Return a dialect by its name, in any case."""
    typed = str(name).lower()
    if (dialect := DIALECTS.get(_OTHER_NAMES.get(typed, typed))) is None:
        raise InputError(f"There is no dialect {quoted(name)}. {suggestion(str(name), DIALECTS)}")
    return dialect
