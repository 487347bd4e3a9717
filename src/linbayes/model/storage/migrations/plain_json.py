"""The operations on plain JSON that the migrations share."""

from __future__ import annotations

from typing import Any

import msgspec

from linbayes.common.arrays import Array
from linbayes.model.storage.records import Floats

Json = dict[str, Any]


def array(values: Array) -> Json:
    """Return an array of floats as every format has spelled it."""
    return msgspec.to_builtins(Floats.of(values))


def values_of(saved: Json) -> Array:
    """Return the floats of a saved array."""
    return msgspec.convert(saved, Floats, strict=False).value()


def without(record: Json, *keys: str) -> Json:
    return {key: entry for key, entry in record.items() if key not in keys}


def renamed(record: Json, new_keys: dict[str, str]) -> Json:
    return {new_keys.get(key, key): entry for key, entry in record.items()}
