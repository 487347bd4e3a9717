"""A date in a formula counts days since 1970 if it is quoted. Bare, it would be arithmetic."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime

from linbayes.common.columns import Kind
from linbayes.errors import InputError
from linbayes.formula.expressions import COMPARISONS, Node
from linbayes.formula.tokens import tokenise

_YEAR, _PART = r"(?:19|2[01])\d\d", r"\d\d?"
_BARE = re.compile(rf"\b(?:{_YEAR}[-/]{_PART}|{_PART}[-/]{_PART}[-/](?:{_YEAR}|\d\d))\b(?!\.)")
_DIGITS_ALONE = re.compile(rf"{_YEAR}(?:\d\d){{1,2}}")  # as days, these lie past the year 2400
_EXAMPLE = 'Put a date in quotes, year first: "2024-03-01".'


def as_days(text: str) -> float | None:
    """Return an ISO date, with or without a time, in days since 1970, or None for other text."""
    try:
        moment = datetime.fromisoformat(text.strip())
    except ValueError:
        return None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() / 86_400


def as_typed_days(label: str) -> float | None:
    """Read a value that was given for a date column, which may be a month such as 202312."""
    return as_days(f"{label}01" if re.fullmatch(rf"{_YEAR}\d\d", label) else label)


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


def check_dates(nodes: Sequence[Node], kinds: Mapping[str, Kind]) -> Iterator[str]:
    """Refuse a date that would be misread, and yield a warning for a number that may be one."""
    for node in nodes:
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
