"""Labels give each level or class one spelling as text, whatever type it arrived as."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from numbers import Integral, Real

import numpy as np

# How files spell a boolean in several languages, in lower case.
TRUE_WORDS = ("true", "wahr", "vrai", "verdadero", "vero", "waar", "t")
FALSE_WORDS = ("false", "falsch", "faux", "falso", "onwaar", "f")
YES_WORDS = ("yes", "y", "ja", "oui", "sí", "si", "是")
NO_WORDS = ("no", "n", "nein", "nee", "non", "否")


def label_of(value: object) -> str:
    """Return the label of a value. For example, 1, 1.0 and np.int8(1) all have the label "1"."""
    if type(value) is str:  # the common case, ahead of the slow checks
        return unicodedata.normalize("NFC", value.strip())
    if isinstance(value, bool | np.bool_):
        return str(bool(value))
    if isinstance(value, Integral):
        return str(int(value))
    if isinstance(value, Real):
        number = float(value)
        return str(int(number)) if number.is_integer() and abs(number) < 1e18 else repr(number)
    return unicodedata.normalize("NFC", str(value).strip())


def as_number(label: str) -> float | None:
    """Return the finite number that a label spells, or None. Python's "1_000" doesn't count."""
    try:
        number = float(label)
    except ValueError:
        return None
    return number if math.isfinite(number) and "_" not in label else None


def sorted_labels(labels: Iterable[str]) -> list[str]:
    """Sort labels by value if they are all numbers, and otherwise by Unicode code point."""
    ordered = sorted(labels)
    return ordered if None in map(as_number, ordered) else sorted(ordered, key=float)


def _meaning(label: str) -> float | str:
    """Return a key that is equal for labels that mean the same, such as "TRUE", "1" and "1.0"."""
    folded = label.casefold()
    if folded in TRUE_WORDS or folded in FALSE_WORDS:
        return float(folded in TRUE_WORDS)
    number = as_number(label)
    return folded if number is None else number


def find_label(value: object, labels: Sequence[str]) -> int | None:
    """Return the position among `labels` of a value that a user gave, or None if it has none.

    The same spelling comes first. Failing that, the same meaning serves if just one label has it.
    """
    label = label_of(value)
    if label in labels:
        return labels.index(label)
    matches = [place for place, known in enumerate(labels) if _meaning(known) == _meaning(label)]
    return matches[0] if len(matches) == 1 else None


def separate_names(text: str, known: Collection[str] = ()) -> list[str]:
    """Split a text at its commas, unless it is a known name as it stands."""
    if not isinstance(text, str) or text in known:
        return [text]
    return [name.strip() for name in re.split("[,，]", text)]
