"""A date in a formula counts days since 1970 if it is quoted. Bare, it would be arithmetic."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime

from linbayes.common.columns import Kind
from linbayes.errors import InputError
from linbayes.formula.expressions import CENSORED, COMPARISONS, Node
from linbayes.formula.tokens import tokenise

_YEAR, _PART = r"(?:19|2[01])\d\d", r"\d\d?"
_BARE = re.compile(rf"\b(?:{_YEAR}[-/]{_PART}|{_PART}[-/]{_PART}[-/](?:{_YEAR}|\d\d))\b(?!\.)")
_DIGITS_ALONE = re.compile(rf"{_YEAR}(?:\d\d){{1,2}}")  # as days, these lie past the year 2400
_ZONED = re.compile(r":\d\d[.\d]*(?:Z|[-+]\d\d(?::?\d\d)?)$")
_EXAMPLE = 'Put a date in quotes, year first: "2024-03-01".'


def as_days(text: str, *, local: bool = False) -> float | None:
    """Return an ISO date, with or without a time, in days since 1970, or None for other text.

    A time with a zone is taken to UTC, unless its `local` clock is wanted.
    """
    try:
        moment = datetime.fromisoformat(text.strip())
    except ValueError:
        return None
    return moment.replace(tzinfo=UTC if local else moment.tzinfo or UTC).timestamp() / 86_400


def as_typed_days(label: str, *, local: bool) -> float | None:
    """Read a value that was given for a date column, which may be a month such as 202312."""
    return as_days(f"{label}01" if re.fullmatch(rf"{_YEAR}\d\d", label) else label, local=local)


def require_dates(nodes: Sequence[Node], kinds: Mapping[str, Kind]) -> None:
    """Refuse a calendar term of anything but a date."""
    for part in (part for node in nodes for part in node.walk() if part.is_calendar):
        names = part.children[0].columns_outside(lambda inner: inner.is_calendar)
        if "date" not in map(kinds.get, names):
            raise InputError(
                f"{part.text} needs dates, and {part.children[0].name} holds none. If it does, "
                "give date_format (--date-format). Levels that a column already has are written "
                "C(column)."
            )


def local_clocks(nodes: Sequence[Node], kinds: Mapping[str, Kind]) -> dict[str, str]:
    """Return the date columns that calendar terms or seasons read, which go by their local clocks.

    With each comes any expression that sets it against another time, which would be in UTC.
    """
    parts = [part for node in nodes for part in node.walk()]
    dates = (
        name
        for part in parts
        if part.is_calendar or part.is_season
        for name in part.children[0].columns()
    )
    clocks = {name: "" for name in dates if kinds.get(name) == "date"}
    for part in parts:
        if part.op not in (*COMPARISONS, "-", *CENSORED):
            continue
        names = {n for n in part.columns_outside(lambda p: p.is_calendar) if kinds.get(n) == "date"}
        has_zone = any(child.is_text and _ZONED.search(child.value) for child in part.children)
        if len(names) > 1 or has_zone:
            clocks |= dict.fromkeys(names & clocks.keys(), part.text)
    return clocks


def check_dates(nodes: Sequence[Node], kinds: Mapping[str, Kind]) -> Iterator[str]:
    """Refuse a date that would be misread, and yield a warning for a number that may be one."""
    # The name of a column that "." brought in need not be one that a formula could spell.
    for node in (node for node in nodes if not node.is_column):
        reads_dates = "date" in map(kinds.get, node.columns())
        arithmetic = (
            token.value if token.kind in ("number", "-", "/") else " "
            for token in tokenise(node.text)
        )
        if reads_dates and _BARE.search("".join(arithmetic)):
            raise InputError(f"In {node.name}, a date would be read as arithmetic. {_EXAMPLE}")
        for part in node.walk():
            sides = [child.bare for child in part.children]
            if not any(kinds.get(name) == "date" for side in sides for name in side.columns()):
                if part.op not in ("==", "!=") and any(side.op == "text" for side in sides):
                    raise InputError(
                        f'In {node.name}, a date such as "2024-03-01" needs a date column beside '
                        "it. If that is one, give --date-format (date_format in Python)."
                    )
            elif {side.op for side in sides} == {"column", "number"}:
                number = next(side.text for side in sides if side.op == "number")
                if _DIGITS_ALONE.fullmatch(number):
                    raise InputError(
                        f"In {node.name}, {number} would count days since 1970-01-01, as the "
                        f"column beside it holds dates. {_EXAMPLE}"
                    )
                if part.op in COMPARISONS and re.fullmatch(_YEAR, number):
                    yield f"In {node.name}, {number} counts days since 1970-01-01. {_EXAMPLE}"
