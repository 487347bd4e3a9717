"""One spelling for each level or class, whatever type it arrived as."""

from __future__ import annotations

import math
import unicodedata
from collections.abc import Iterable, Sequence
from numbers import Integral, Real

import numpy as np

TRUE_WORDS = ("true", "wahr", "vrai", "verdadero", "vero", "waar", "t")
FALSE_WORDS = ("false", "falsch", "faux", "falso", "onwaar", "f")
YES_WORDS = ("yes", "y", "ja", "oui", "sí", "si", "是")
NO_WORDS = ("no", "n", "nein", "nee", "non", "否")


def label_of(value: object) -> str:
    """The text for a value: 1, 1.0 and np.int8(1) are all "1"."""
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
    try:
        number = float(label)
    except ValueError:
        return None
    return number if math.isfinite(number) and "_" not in label else None


def sorted_labels(labels: Iterable[str]) -> list[str]:
    """By value if all are numbers, else by code point."""
    ordered = sorted(labels)
    return ordered if None in map(as_number, ordered) else sorted(ordered, key=float)


def _meaning(label: str) -> object:
    folded = label.casefold()
    if folded in TRUE_WORDS or folded in FALSE_WORDS:
        return float(folded in TRUE_WORDS)
    number = as_number(label)
    return folded if number is None else number


def find_label(value: object, labels: Sequence[str]) -> int | None:
    """Where a typed label stands: by its spelling, else by its meaning if only one fits."""
    label = label_of(value)
    if label in labels:
        return labels.index(label)
    fits = [at for at, known in enumerate(labels) if _meaning(known) == _meaning(label)]
    return fits[0] if len(fits) == 1 else None
