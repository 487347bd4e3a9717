"""Parts that live on Dask workers. Only summaries come back."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from itertools import accumulate
from typing import Any, TypeVar

from linbayes.engine.parts import Parts, merge_all, then, unchanged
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


@dataclass(frozen=True)
class DaskParts(Parts[T]):
    """Delayed parts. Tasks are pure, so a lost worker's share is simply made again."""

    delayed: Sequence[Any]
    change: Callable[[Any], T | None] = unchanged

    def tasks(self, work: Callable[[T], Any] = unchanged) -> list[Any]:
        # An earlier task may have dropped its part, which `then` passes on as None.
        step = partial(then, unchanged, partial(then, self.change, work))
        return [task(step, part) for part in self.delayed]

    def fold(self, summarise: Callable[[T], U | None], merge: Callable[[U, U], U]) -> U | None:
        level = self.tasks(summarise)
        while len(level) > 1:
            groups = (level[at : at + _FAN_IN] for at in range(0, len(level), _FAN_IN))
            level = [task(partial(_merge_group, merge), *group) for group in groups]
        return level[0].compute() if level else None

    def map(self, change: Callable[[T], U | None]) -> DaskParts[U]:
        return DaskParts(self.delayed, partial(then, self.change, change))

    def numbered(self, size: Callable[[T], int], place: Callable[[T, int], U]) -> DaskParts[U]:
        parts = self.kept()
        sizes = import_dask().compute(*parts.tasks(size))
        starts = accumulate((count or 0 for count in sizes), initial=0)
        placed = [
            task(place, part, start)
            for part, start, count in zip(parts.tasks(), starts, sizes, strict=False)
            if count is not None
        ]
        return DaskParts(placed)

    def kept(self) -> DaskParts[T]:
        # Workers spill what they keep to disk. Dask's local schedulers can't, so they read again.
        return DaskParts(import_dask().persist(*self.tasks())) if has_cluster() else self

    def split(self, pieces: Callable[[T], Iterable[T]]) -> DaskParts[T]:
        return self
