"""Frozen dataclasses to plain JSON values and back, checked against their annotations.

A record's name and fields are part of the file format: renaming one needs a migration.
"""

from __future__ import annotations

import base64
import math
import types
from dataclasses import fields, is_dataclass, replace
from functools import cache
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import numpy as np

from linbayes.core.arrays import Array, Indices
from linbayes.core.moments import Moments
from linbayes.core.priors import NormalInverseGamma, Prior

_MOST_LISTED = 10_000
_ADDED = ("missing", "reach", "spans_constant")
_NOT_FINITE = ("nan", "inf", "-inf")


def contiguous(value: Any) -> Any:
    """Every array in C order, as after loading, so that BLAS rounds alike before and after."""
    if isinstance(value, np.ndarray):
        return np.ascontiguousarray(value)
    if isinstance(value, tuple):
        items = tuple(map(contiguous, value))
        return value if all(a is b for a, b in zip(items, value, strict=True)) else items
    if not is_dataclass(value) or isinstance(value, type | Prior | NormalInverseGamma | Moments):
        return value
    parts = {field.name: contiguous(getattr(value, field.name)) for field in fields(value)}
    changed = {name: part for name, part in parts.items() if part is not getattr(value, name)}
    return replace(value, **changed) if changed else value


def encode(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        if value.size <= _MOST_LISTED or value.dtype.kind != "f":
            return {"shape": list(value.shape), "values": encode(value.ravel().tolist())}
        return {
            "shape": list(value.shape),
            "base64": base64.b64encode(value.astype("<f8").tobytes()).decode(),
        }
    if is_dataclass(value):
        record = value.triangular() if isinstance(value, Moments) else value
        parts = {
            field.name.lstrip("_"): encode(getattr(record, field.name)) for field in fields(record)
        }
        return {"type": type(value).__name__, **parts}
    if isinstance(value, dict):
        return {key: encode(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [encode(item) for item in value]
    value = value.item() if isinstance(value, np.generic) else value
    return repr(value) if isinstance(value, float) and not math.isfinite(value) else value


@cache
def field_types(record: type) -> dict[str, Any]:
    hints = get_type_hints(record)
    return {field.name: hints[field.name] for field in fields(record)}


def decode(value: Any, wanted: Any) -> Any:
    """Raises ValueError, TypeError or KeyError if the value isn't of the wanted type."""
    if wanted in (Array, Indices):  # how NumPy spells these types varies by version
        return _array(value, np.float64 if wanted == Array else np.intp)
    origin, arguments = get_origin(wanted), get_args(wanted)
    if origin in (Union, types.UnionType):
        return decode(
            value, next((option for option in arguments if _could_be(value, option)), None)
        )
    if not _could_be(value, wanted):
        raise TypeError("a value has the wrong type")
    if origin in (tuple, list):
        return origin(decode(item, arguments[0]) for item in value)
    if origin is dict:
        return {key: decode(item, arguments[1]) for key, item in value.items()}
    if isinstance(wanted, type) and is_dataclass(wanted):
        return _record(value, wanted)
    return float(value) if wanted is float and isinstance(value, str) else value


def _could_be(value: Any, wanted: Any) -> bool:
    origin = get_origin(wanted)
    if origin is Literal:
        return isinstance(value, str) and value in get_args(wanted)
    if origin is not None:
        return isinstance(value, list if origin in (tuple, list) else dict)
    if isinstance(wanted, type) and is_dataclass(wanted):
        return isinstance(value, dict) and value.get("type") == wanted.__name__
    if wanted is float:
        return type(value) in (int, float) or value in _NOT_FINITE
    return type(value) is wanted


def _array(value: dict[str, Any], dtype: type) -> np.ndarray:
    if "base64" in value and dtype is np.float64:
        flat = np.frombuffer(base64.b64decode(value["base64"], validate=True), "<f8").astype(
            np.float64
        )
    else:
        flat = np.array(
            decode(value["values"], list[float] if dtype is np.float64 else list[int]), dtype
        )
    shape = decode(value["shape"], list[int])
    if max(shape, default=0) > max(len(flat), 10**6):
        raise ValueError("an array has an impossible shape")
    return flat.reshape(shape)


def _record(value: dict[str, Any], record: type) -> Any:
    parts = {
        name: decode(value[name.lstrip("_")], kind)
        for name, kind in field_types(record).items()
        if name not in _ADDED or name in value
    }
    if record is Prior:
        return Prior.from_covariance(**parts)
    hidden = {field.name: parts.pop(field.name) for field in fields(record) if not field.init}
    built = record(**parts)
    for name, part in hidden.items():
        object.__setattr__(built, name, part)
    return built
