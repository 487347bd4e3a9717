"""These parts live on Dask workers, and only their summaries come back."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from itertools import accumulate
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeGuard, TypeVar

from linbayes.errors import InputError
from linbayes.parallel.parts import Parts, merge_all

if TYPE_CHECKING:
    from dask.delayed import Delayed

T = TypeVar("T")
U = TypeVar("U")

_FAN_IN = 8  # how many summaries one task merges


def is_dask(value: object) -> TypeGuard[Any]:
    """Say whether a value is a Dask collection, without importing Dask."""
    return "dask" in sys.modules and hasattr(value, "__dask_graph__")


def has_cluster() -> bool:
    """Say whether a `distributed` client is the current scheduler."""
    dask = sys.modules.get("dask")
    return dask is not None and dask.config.get("scheduler", None) == "dask.distributed"


def import_dask(module: str = "dask") -> ModuleType:
    """Import Dask or one of its modules, or raise an error that says how to install it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(
            'This needs the "dask" extra. From a copy of linbayes, run: pip install ".[dask]"'
        ) from error


def task(function: Callable[..., object], *arguments: object) -> Delayed:
    """Make a lazy call. The function is hidden from Dask, which would search and hash it."""
    return import_dask().delayed(_Opaque(function), pure=False, traverse=False)(*arguments)


class _Opaque:
    """This wraps a function, so that Dask can't look into the arguments bound to it."""

    __name__ = "linbayes"

    def __init__(self, function: Callable[..., object]) -> None:
        self.function = function

    def __call__(self, *arguments: object) -> object:
        return self.function(*arguments)


def _merge_group(merge: Callable[[U, U], U], *summaries: U | None) -> U | None:
    return merge_all(merge, summaries)


Pieces = Callable[[Any], Iterable[T]]
"""A function that turns the result of one task, which may be anything, into parts."""


def _as_list(part: T | None) -> list[T]:
    """Return a list of this one part, or an empty one if an earlier task has dropped it."""
    return [] if part is None else [part]


def _each_split(
    parts_of: Pieces[T], pieces: Callable[[T], Iterable[U]], value: object
) -> Iterator[U]:
    """Yield the pieces of each part of a task's result."""
    for part in parts_of(value):
        yield from pieces(part)


def _changed(change: Callable[[T], U | None], part: T) -> list[U]:
    return _as_list(change(part))


def _placed(
    parts_of: Pieces[T],
    size: Callable[[T], int],
    place: Callable[[T, int], U],
    pair: tuple[object, int],
) -> Iterator[U]:
    """Yield `place(part, start)` for each part of a task's result.

    `pair` holds that result, and the total size of the parts of all earlier tasks.
    """
    value, start = pair
    for part in parts_of(value):
        yield place(part, start)
        start += size(part)


def _paired(value: object, start: int) -> tuple[object, int]:
    return value, start


def _reduced(pieces: Pieces[T], reduce: Callable[[Iterable[T]], U], value: object) -> U:
    return reduce(pieces(value))


@dataclass(frozen=True)
class DaskParts(Parts[T]):
    """These parts come from delayed values, each of which a task turns into parts, one at a time.

    Tasks are pure, so a lost worker's share is simply made again.
    """

    delayed: Sequence[Delayed]
    pieces: Pieces[T] = _as_list

    def _tasks(self, reduce: Callable[[Iterable[T]], object]) -> list[Delayed]:
        """Make one task for each delayed value, which applies `reduce` to its parts."""
        return [task(partial(_reduced, self.pieces, reduce), value) for value in self.delayed]

    def fold(self, summarise: Callable[[T], U | None], merge: Callable[[U, U], U]) -> U | None:
        """Summarise the parts on the workers, and merge the summaries there in a tree."""
        level = self.map(summarise)._tasks(partial(merge_all, merge))
        while len(level) > 1:
            groups = (level[start : start + _FAN_IN] for start in range(0, len(level), _FAN_IN))
            level = [task(partial(_merge_group, merge), *group) for group in groups]
        return level[0].compute() if level else None

    def map(self, change: Callable[[T], U | None]) -> DaskParts[U]:
        return DaskParts(self.delayed, partial(_each_split, self.pieces, partial(_changed, change)))

    def split(self, pieces: Callable[[T], Iterable[T]]) -> DaskParts[T]:
        return DaskParts(self.delayed, partial(_each_split, self.pieces, pieces))

    def numbered(self, size: Callable[[T], int], place: Callable[[T, int], U]) -> DaskParts[U]:
        parts = self.kept()
        starts = accumulate(import_dask().compute(*parts.map(size)._tasks(sum)), initial=0)
        pairs = [task(_paired, *pair) for pair in zip(parts.delayed, starts, strict=False)]
        return DaskParts(pairs, partial(_placed, parts.pieces, size, place))

    def kept(self) -> DaskParts[T]:
        # Workers spill what they keep to disk. Dask's local schedulers can't, so they read again.
        if not has_cluster():
            return self
        return DaskParts(import_dask().persist(*self._tasks(list)), iter)
