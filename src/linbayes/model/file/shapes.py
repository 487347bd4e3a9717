"""The shapes that a model file is made of. Each writes a value, reads it and describes itself.

Reading raises ValueError, TypeError or KeyError if the JSON has another shape.
"""

from __future__ import annotations

import base64
import math
from collections.abc import Callable, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from linbayes.core.linalg.arrays import Indices, Vector
from linbayes.core.linalg.stacks import DenseStack, SparseStack, Stack

_MOST_LISTED = 10_000
_NOT_FINITE = ["nan", "inf", "-inf"]

DEFINITIONS: dict[str, dict[str, Any]] = {}
"""The JSON Schema of each named shape."""


class Shape(NamedTuple):
    write: Callable[[Any], Any]
    read: Callable[[Any], Any]
    schema: dict[str, Any]


class Key(NamedTuple):
    """A record's key, where it holds an attribute of another name or may be absent."""

    attribute: str
    shape: Shape
    required: bool = True


def _must_be(kind: type, value: Any) -> Any:
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}")
    return value


def _named(name: str, schema: dict[str, Any]) -> dict[str, Any]:
    DEFINITIONS[name] = schema
    return {"$ref": f"#/$defs/{name}"}


def _write_number(value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    return repr(value) if isinstance(value, float) and not math.isfinite(value) else value


def _read_number(value: Any) -> float:
    if type(value) is int:
        return value
    return float(value if value in _NOT_FINITE else _must_be(float, value))


def _read_count(value: Any) -> int:
    return int(value) if type(value) is float and value.is_integer() else _must_be(int, value)


TEXT = Shape(str, partial(_must_be, str), {"type": "string"})
FLAG = Shape(bool, partial(_must_be, bool), {"type": "boolean"})
COUNT = Shape(int, _read_count, {"type": "integer"})
NUMBER = Shape(
    _write_number,
    _read_number,
    _named("number", {"anyOf": [{"type": "number"}, {"enum": _NOT_FINITE}]}),
)


def word(*choices: str) -> Shape:
    return Shape(str, lambda value: choices[choices.index(value)], {"enum": list(choices)})


def optional(shape: Shape) -> Shape:
    return Shape(
        lambda value: None if value is None else shape.write(value),
        lambda value: None if value is None else shape.read(value),
        {"anyOf": [shape.schema, {"type": "null"}]},
    )


def listed(shape: Shape, container: type = tuple) -> Shape:
    return Shape(
        lambda values: list(map(shape.write, values)),
        lambda values: container(map(shape.read, _must_be(list, values))),
        {"type": "array", "items": shape.schema},
    )


def by_name(shape: Shape) -> Shape:
    return Shape(
        lambda values: {name: shape.write(value) for name, value in values.items()},
        lambda values: {name: shape.read(value) for name, value in _must_be(dict, values).items()},
        {"type": "object", "additionalProperties": shape.schema},
    )


def _array(name: str, dtype: type, cell: Shape) -> Shape:
    cells, sizes = listed(cell, list), listed(COUNT, list)

    def write(array: Any) -> dict[str, Any]:
        if array.size <= _MOST_LISTED or cell is COUNT:
            return {"shape": list(array.shape), "values": cells.write(array.ravel().tolist())}
        packed = base64.b64encode(array.astype("<f8").tobytes())
        return {"shape": list(array.shape), "base64": packed.decode()}

    def read(value: dict[str, Any]) -> Any:
        shape = sizes.read(value["shape"])
        if "base64" in value and cell is NUMBER:
            flat = np.frombuffer(base64.b64decode(value["base64"], validate=True), "<f8")
        else:
            flat = cells.read(value["values"])
        if max(shape, default=0) > max(len(flat), 10**6):
            raise ValueError("an array has an impossible shape")
        return np.array(flat, dtype).reshape(shape)

    keys = {"shape": sizes.schema, "values": cells.schema, "base64": TEXT.schema}
    return Shape(
        write, read, _named(name, {"type": "object", "properties": keys, "required": ["shape"]})
    )


ARRAY, INDICES = _array("array", np.float64, NUMBER), _array("indices", np.intp, COUNT)


def record(name: str, build: Callable[..., Any], /, **given: Shape | Key) -> Shape:
    """An object with these keys. Reading passes the attributes to `build` by name."""
    keys = {key: part if isinstance(part, Key) else Key(key, part) for key, part in given.items()}

    def write(value: Any) -> dict[str, Any]:
        return {key: shape.write(getattr(value, held)) for key, (held, shape, _) in keys.items()}

    def read(value: dict[str, Any]) -> Any:
        present = (key for key in keys if keys[key].required or key in value)
        return build(**{keys[key].attribute: keys[key].shape.read(value[key]) for key in present})

    schema = {
        "type": "object",
        "properties": {key: part.shape.schema for key, part in keys.items()},
        "required": [key for key, part in keys.items() if part.required],
    }
    return Shape(write, read, _named(name, schema))


def viewed(shape: Shape, view: Callable[[Any], Any]) -> Shape:
    """The same, but written from a view of the value."""
    return shape._replace(write=lambda value: shape.write(view(value)))


def one_of(shapes: Mapping[type, Shape]) -> Shape:
    """Any of these records, with its name under the key "kind"."""
    names = {kind: shape.schema["$ref"].rpartition("/")[2] for kind, shape in shapes.items()}
    by_kind = {names[kind]: shape for kind, shape in shapes.items()}
    tagged = [
        {**shape.schema, "properties": {"kind": {"const": name}}, "required": ["kind"]}
        for name, shape in by_kind.items()
    ]
    return Shape(
        lambda value: {"kind": names[type(value)], **shapes[type(value)].write(value)},
        lambda value: by_kind[value["kind"]].read(value),
        {"oneOf": tagged},
    )


def _sparse(values: Vector, columns: Indices, row_starts: Indices, n_columns: int) -> Any:
    from scipy.sparse import csr_array

    matrix = csr_array((values, columns, row_starts), shape=(len(row_starts) - 1, n_columns))
    matrix.check_format()
    return matrix


_sparse_record = record(
    "sparse", _sparse, values=ARRAY, columns=INDICES, row_starts=INDICES, n_columns=COUNT
)
_SPARSE = viewed(
    _sparse_record,
    lambda m: SimpleNamespace(
        values=m.data, columns=m.indices, row_starts=m.indptr, n_columns=m.shape[1]
    ),
)
_MATRICES = listed(_SPARSE)


def _write_stack(stack: Any) -> Any:
    if isinstance(stack, SparseStack):
        return _MATRICES.write(stack.matrices)
    return ARRAY.write(stack.values)


def _read_stack(value: Any) -> Stack:
    if type(value) is list:
        return SparseStack(_MATRICES.read(value))
    return DenseStack(ARRAY.read(value))


STACK = Shape(_write_stack, _read_stack, {"anyOf": [ARRAY.schema, _MATRICES.schema]})
