"""What all records of a model file share, and the records of arrays.

A record is a `msgspec.Struct` whose fields are keys of the file. msgspec checks them, turns them
to and from JSON's types, and describes them. The code here only copies them to and from the
engine's values. A record's docstring is its description in the published schema.
"""

import inspect
import math
import pkgutil
import zlib
from typing import Any, ClassVar, Self

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

_MOST_LISTED = 10_000  # numbers in an array, beyond which nobody would read them as text
_MOST_UNPACKED = 100_000  # floats, which take 1 MB
_LONGEST_EMPTY_AXIS = 10**6  # an array of no values could otherwise claim any size

# These may hold counts, which stay whole numbers. The entries of a union with `str` keep "inf".
Statistics = dict[str, int | float]
Scalar = bool | int | float | str | None

_RECORDS: dict[str, type["Record"]] = {}  # by the full name of the class that each holds


def _full_name(held: type | str) -> str:
    return held if isinstance(held, str) else f"{held.__module__}:{held.__qualname__}"


class Record(Struct):
    """The saved form of one class of the engine.

    `holds` is that class, and each key is its attribute and argument of the same name, except
    those in `attributes`. A record that is not so direct overrides `of` and `value`. A class that
    is slow to import, and that few files have, is given by its full name.
    """

    holds: ClassVar[type | str]
    attributes: ClassVar[dict[str, str]] = {}

    def __init_subclass__(cls) -> None:
        if "holds" in vars(cls):
            _RECORDS[_full_name(cls.holds)] = cls

    @classmethod
    def of(cls, value: Any) -> Self:
        """Return the record of a value."""
        return cls.copy_of(value)

    @classmethod
    def copy_of(cls, value: object, /, **given: object) -> Self:
        """Return the record that has the given keys, and a value's attributes for the others."""
        for key in cls.__struct_fields__:
            if key not in given:
                given[key] = getattr(value, cls.attributes.get(key, key))
        return cls(**{key: to_record(entry) for key, entry in given.items()})

    def value(self) -> Any:
        """Return the value that this record holds."""
        held = pkgutil.resolve_name(self.holds) if isinstance(self.holds, str) else self.holds
        return held(**self.arguments())

    def arguments(self, *left_out: str) -> dict[str, Any]:
        """Return the value of each key that is not left out, under its attribute's name."""
        keys = (key for key in self.__struct_fields__ if key not in left_out)
        return {self.attributes.get(key, key): to_value(getattr(self, key)) for key in keys}


class Floats(Record, omit_defaults=True):
    """An array of floats, by row.

    It has `values`, or else `base64` of little-endian float64 if there are over 10,000 of them or
    some are not finite. Over 100,000 are `packed`: the first byte of every number, then the second
    and so on, compressed by zlib.
    """

    shape: tuple[int, ...]
    values: list[float] | None = None
    base64: bytes | None = None
    packed: bytes | None = None

    @classmethod
    def of(cls, array: NDArray[np.float64]) -> Self:
        if array.size > _MOST_UNPACKED:
            return cls(array.shape, packed=_packed(array.astype("<f8")))
        if array.size <= _MOST_LISTED and np.isfinite(array).all():
            return cls(array.shape, values=array.ravel().tolist())
        return cls(array.shape, base64=array.astype("<f8").tobytes())

    def value(self) -> NDArray[np.float64]:
        raw = self.base64 if self.packed is None else _unpacked(self.packed, self.shape)
        if raw is not None:
            return _shaped(np.frombuffer(raw, "<f8").astype(np.float64), self.shape)
        if self.values is None:
            raise ValueError("an array has no values")
        return _shaped(np.array(self.values, np.float64), self.shape)


class Integers(Record, omit_defaults=True):
    """An array of whole numbers, by row.

    It has `values`, or else over 10,000 little-endian int64 that are `packed` as floats are.
    """

    shape: tuple[int, ...]
    values: list[int] | None = None
    packed: bytes | None = None

    @classmethod
    def of(cls, array: NDArray[np.intp]) -> Self:
        if array.size > _MOST_LISTED:
            return cls(array.shape, packed=_packed(array.astype("<i8")))
        return cls(array.shape, values=array.ravel().tolist())

    def value(self) -> NDArray[np.intp]:
        if self.packed is not None:
            raw = _unpacked(self.packed, self.shape)
            return _shaped(np.frombuffer(raw, "<i8").astype(np.intp), self.shape)
        if self.values is None:
            raise ValueError("an array has no values")
        return _shaped(np.array(self.values, np.intp), self.shape)


def _packed(array: NDArray[Any]) -> bytes:
    """Compress numbers of 8 bytes. Their like bytes go together, as those often repeat."""
    return zlib.compress(array.ravel().view(np.uint8).reshape(-1, 8).T.tobytes(), level=1)


def _unpacked(packed: bytes, shape: tuple[int, ...]) -> bytes:
    try:
        raw = zlib.decompressobj().decompress(packed, max(8 * math.prod(shape), 1))
    except (zlib.error, OverflowError) as error:
        raise ValueError("an array is damaged") from error
    return np.frombuffer(raw, np.uint8).reshape(8, -1).T.tobytes()


def _shaped(flat: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    if max(shape, default=0) > max(len(flat), _LONGEST_EMPTY_AXIS):
        raise ValueError("an array has an impossible shape")
    return flat.reshape(shape)


def to_record(value: object) -> object:
    """Return a value as a file holds it, with a record for each array and object within it."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float):
        # JSON has no number for these. They are spelled "inf", "-inf" and "nan".
        return value if math.isfinite(value) else repr(value)
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, list | tuple):
        return [to_record(entry) for entry in value]
    if isinstance(value, dict):
        return {name: to_record(entry) for name, entry in value.items()}
    if isinstance(value, np.ndarray):
        return Integers.of(value) if value.dtype.kind in "iu" else Floats.of(value)
    return value if isinstance(value, Record) else _record_for(type(value)).of(value)


def _record_for(value_type: type) -> type[Record]:
    """Find a class's record. A base's serves only if it is abstract, lest a subclass be lost."""
    for candidate in value_type.__mro__:
        record = _RECORDS.get(_full_name(candidate))
        if record and (candidate is value_type or inspect.isabstract(candidate)):
            return record
    raise TypeError(f"The model file has no record for {value_type.__qualname__}.")


def to_value(saved: object) -> Any:
    """Return the engine's value for a record, or for each record in a collection."""
    if isinstance(saved, Record):
        return saved.value()
    if isinstance(saved, list | tuple):
        return type(saved)(map(to_value, saved))
    if isinstance(saved, dict):
        return {name: to_value(entry) for name, entry in saved.items()}
    return saved
