"""The order in time that the names of visits imply, as "Week 2" comes before "Week 12"."""

from __future__ import annotations

import math
import re
from collections.abc import Collection

from linbayes.common.labels import as_number

_NUMBER = re.compile(r"((?:(?<!\S)-)?\d+(?:\.\d+)?)")  # the hyphen of "week-2" is no minus
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_START = {"screening": -math.inf, "baseline": 0.0}
_DAYS = {
    **dict.fromkeys(["minute", "min"], 1 / 1440),
    **dict.fromkeys(["hour", "hr", "h"], 1 / 24),
    **dict.fromkeys(["day", "d"], 1.0),
    **dict.fromkeys(["week", "wk", "w"], 7.0),
    **dict.fromkeys(["month", "mo"], 365.25 / 12),
    **dict.fromkeys(["year", "yr", "y"], 365.25),
}


def _numbers(label: str) -> tuple[float, ...]:
    return tuple(map(float, _NUMBER.findall(label)))


def _words(label: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^\W\d_]+", label.casefold()))


def _days(label: str) -> float | None:
    """Return the length of a time such as "Week 2" or "3 months", or None for any other label."""
    numbers, unit = _numbers(label), "".join(_words(label)).removesuffix("s")
    return numbers[0] * _DAYS[unit] if len(numbers) == 1 and unit in _DAYS else None


def _is_numbered(label: str) -> bool:
    """Say whether a label has numbers, of which the first counts most. "03/01/2024" may not."""
    count = len(_numbers(label))
    return count == 1 or (count > 1 and bool(_words(label) or _ISO_DATE.match(label)))


def _times(labels: Collection[str]) -> dict[str, tuple[float, ...]] | None:
    """Return a key by which to sort each label in time, or None unless they all say their time."""
    starts = {label: _START[label.casefold()] for label in labels if label.casefold() in _START}
    others = [label for label in labels if label not in starts]
    # The baseline is at a time of 0, just before any other visit that is.
    keys: dict[str, tuple[float, ...]] = {label: (at, 0.0) for label, at in starts.items()}
    for read in as_number, _days:
        times = {label: time for label in others if (time := read(label)) is not None}
        if len(times) == len(others):
            return keys | {label: (time, 1.0) for label, time in times.items()}
    if len(set(map(_words, others))) == 1 and all(map(_is_numbered, others)):
        return keys | {label: (*_numbers(label), 1.0) for label in others}
    return None


def tell_their_order(labels: Collection[str]) -> bool:
    """Say whether the names of these visits say which comes after which."""
    return _times(labels) is not None


def in_order_of_time(labels: Collection[str]) -> list[str]:
    """Sort visits by their times or, if their names don't tell those, by words and then numbers."""
    keys = _times(labels)
    if keys is None:
        return sorted(labels, key=lambda label: (_words(label), _numbers(label), label))
    return sorted(labels, key=lambda label: (keys[label], label))
