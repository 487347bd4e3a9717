"""Data comes in parts, and models ask one operation of it: the fold, or map-reduce."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from linbayes.parallel.spill import Spill
from linbayes.parallel.threads import ordered_map, threaded_pass

S = TypeVar("S")
T = TypeVar("T")
U = TypeVar("U")


class Parts(ABC, Generic[T]):
    """Parts are an ordered collection that may be too large, or too far away, to look at.

    A function that returns None for a part drops that part.
    """

    @abstractmethod
    def fold(self, summarise: Callable[[T], U | None], merge: Callable[[U, U], U]) -> U | None:
        """Summarise each part and merge the summaries in order. Return None if there are none."""

    @abstractmethod
    def map(self, change: Callable[[T], U | None]) -> Parts[U]:
        """Change each part, lazily."""

    @abstractmethod
    def numbered(self, size: Callable[[T], int], place: Callable[[T, int], U]) -> Parts[U]:
        """Replace each part by `place(part, start)`, where `start` is the size of those before."""

    @abstractmethod
    def kept(self) -> Parts[T]:
        """Return the same parts, cached so that they are made once however many passes follow."""

    @abstractmethod
    def split(self, pieces: Callable[[T], Iterable[T]]) -> Parts[T]:
        """Put any number of parts in the place of each, lazily."""


def then(first: Callable[[S], T | None], second: Callable[[T], U], part: S) -> U | None:
    """Apply `first` and then `second` to a part, unless `first` drops it by returning None."""
    changed = first(part)
    return None if changed is None else second(changed)


def merge_all(merge: Callable[[U, U], U], summaries: Iterable[U | None]) -> U | None:
    """Merge in order the summaries that aren't None. Return None if there are none."""
    merged = None
    for summary in summaries:
        if summary is not None:
            merged = summary if merged is None else merge(merged, summary)
    return merged


def unchanged(part: T) -> T:
    return part


@dataclass(frozen=True)
class LocalParts(Parts[T]):
    """This process reads these parts in order, and works on them in threads.

    `read` starts a pass over the raw items, which may be of any type, and `change` turns each into
    a part.
    """

    read: Callable[[], Iterable[Any]]
    change: Callable[[Any], T | None] = unchanged
    in_memory: bool = False

    @staticmethod
    def of(parts: Sequence[U]) -> LocalParts[U]:
        """Hold a sequence that is in memory as parts."""
        return LocalParts(lambda: parts, in_memory=True)

    def __iter__(self) -> Iterator[T]:
        if self.change is unchanged:
            return iter(self.read())
        return (part for part in ordered_map(self.change, self.read()) if part is not None)

    def fold(self, summarise: Callable[[T], U | None], merge: Callable[[U, U], U]) -> U | None:
        with threaded_pass():
            return merge_all(merge, ordered_map(partial(then, self.change, summarise), self.read()))

    def map(self, change: Callable[[T], U | None]) -> LocalParts[U]:
        return LocalParts(self.read, partial(then, self.change, change), self.in_memory)

    def numbered(self, size: Callable[[T], int], place: Callable[[T, int], U]) -> LocalParts[U]:
        def read() -> Iterator[U]:
            before = 0
            for part in self:
                yield place(part, before)
                before += size(part)

        return LocalParts(read, in_memory=self.in_memory)

    def split(self, pieces: Callable[[T], Iterable[T]]) -> LocalParts[T]:
        return LocalParts(
            lambda: (piece for part in self for piece in pieces(part)), in_memory=self.in_memory
        )

    def kept(self) -> LocalParts[T]:
        if self.in_memory:
            return LocalParts.of(list(self))
        return LocalParts(Spill(self).__iter__)
