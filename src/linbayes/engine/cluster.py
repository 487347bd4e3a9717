"""Parts that live on Dask workers. Only summaries come back."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from itertools import accumulate
from typing import Any, TypeVar

from linbayes.engine.parts import Parts, merge_all
from linbayes.errors import InputError

T = TypeVar("T")
U = TypeVar("U")

_FAN_IN = 8


def is_dask(value: object) -> bool:
    return "dask" in sys.modules and hasattr(value, "__dask_graph__")


def has_cluster() -> bool:
    """Whether a `distributed` client is the current scheduler."""
    dask = sys.modules.get("dask")
    return dask is not None and dask.config.get("scheduler", None) == "dask.distributed"


def import_dask(module: str = "dask") -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(
            'This needs the "dask" extra. From a copy of linbayes, run: pip install ".[dask]"'
        ) from error


def task(function: Callable[..., Any], *arguments: Any) -> Any:
    """A lazy call. The function is hidden from Dask, which would search and hash its contents."""
    return import_dask().delayed(_Opaque(function), pure=False, traverse=False)(*arguments)


class _Opaque:
    __name__ = "linbayes"

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)


def _merge_group(merge: Callable[[U, U], U], *summaries: U | None) -> U | None:
    return merge_all(merge, summaries)


Pieces = Callable[[Any], Iterable[T]]


def _alone(part: T | None) -> list[T]:
    """An earlier task may have dropped its part, and left None."""
    return [] if part is None else [part]


def _each_split(before: Pieces[T], pieces: Callable[[T], Iterable[U]], value: Any) -> Iterator[U]:
    for part in before(value):
        yield from pieces(part)


def _changed(change: Callable[[T], U | None], part: T) -> list[U]:
    return _alone(change(part))


def _placed(
    before: Pieces[T], size: Callable[[T], int], place: Callable[[T, int], U], pair: tuple[Any, int]
) -> Iterator[U]:
    value, start = pair
    for part in before(value):
        yield place(part, start)
        start += size(part)


def _paired(value: Any, start: int) -> tuple[Any, int]:
    return value, start


def _reduced(pieces: Pieces[T], reduce: Callable[[Iterable[T]], U], value: Any) -> U:
    return reduce(pieces(value))


@dataclass(frozen=True)
class DaskParts(Parts[T]):
    """Delayed values, each of which a task turns into parts, one at a time.

    Tasks are pure, so a lost worker's share is simply made again.
    """

    delayed: Sequence[Any]
    pieces: Pieces[T] = _alone

    def _tasks(self, reduce: Callable[[Iterable[T]], Any]) -> list[Any]:
        return [task(partial(_reduced, self.pieces, reduce), value) for value in self.delayed]

    def fold(self, summarise: Callable[[T], U | None], merge: Callable[[U, U], U]) -> U | None:
        level = self.map(summarise)._tasks(partial(merge_all, merge))
        while len(level) > 1:
            groups = (level[at : at + _FAN_IN] for at in range(0, len(level), _FAN_IN))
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
