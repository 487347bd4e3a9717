"""Errors and warnings, and the phrases that their messages share."""

from __future__ import annotations

import re
from collections.abc import Iterable
from difflib import get_close_matches

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class InputError(ValueError):
    """The data, formula, options or file can't be used. The message names the cause."""


class ArgumentError(InputError, TypeError):
    """A call's arguments don't fit together. It is also what Python raises for that."""


class UnknownColumnError(InputError):
    """A name matches no column of the data."""


class AbsentError(InputError, AttributeError):
    """The model lacks what a property would give. It is also what Python raises for that."""


class SeparationError(InputError):
    """The classes are separated, so no finite maximum-likelihood estimate exists."""


class DataWarning(UserWarning):
    """The result stands, but something about the data limits what it means."""


class RankWarning(DataWarning):
    """Some columns are constant or depend on others, so their effects can't be told apart."""


class ConvergenceWarning(UserWarning):
    """A solver stopped before it reached the optimum."""


def visible(text: str) -> str:
    """Control characters are spelled out, so that no label can move the cursor or recolour."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def listing(items: Iterable[object], *, most: int = 12, last: str = "and") -> str:
    """Join items as a sentence would: "a, b and c"."""
    words = [visible(str(item)) for item in items]
    if len(words) > most:
        words = [*words[:most], f"{len(words) - most:,} more"]
    if len(words) < 2:
        return "".join(words)
    return f"{', '.join(words[:-1])} {last} {words[-1]}"


def counted(number: float, noun: str) -> str:
    """A number with its noun: "1 row", "1,200 rows"."""
    digits = f"{number:,.0f}" if number >= 1e6 else f"{number:,.6g}"
    return f"{digits} {noun}" if digits == "1" else f"{digits} {noun}s"


def quoted(value: object) -> str:
    """A user's value in quotes, cut short if it would swamp the message."""
    text = visible(str(value))
    return f'"{text[:57]}..."' if len(text) > 60 else f'"{text}"'


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or lists them all."""
    by_folded = {candidate.casefold(): candidate for candidate in known}
    close = get_close_matches(name.casefold()[:200], list(by_folded), n=1)
    if close:
        return f"Did you mean {quoted(by_folded[close[0]])}?"
    return f"Choose from {listing(by_folded.values())}."
