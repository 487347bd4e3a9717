"""Parts that were costly to make are kept in a temporary file for later passes."""

from __future__ import annotations

import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from typing import IO, Generic, TypeVar

from linbayes.errors import InputError

T = TypeVar("T")


def scratch_file(owner: object) -> IO[bytes]:
    """Open a temporary file, which is closed when `owner` is collected.

    It has no name, so the system removes it however the process ends.
    """
    file = tempfile.TemporaryFile(prefix="linbayes-")  # noqa: SIM115
    weakref.finalize(owner, file.close)
    return file


class Spill(Generic[T]):
    """A spill yields parts as they are made on the first whole pass, and from disk after that."""

    def __init__(self, parts: Iterable[T]) -> None:
        self._parts: Iterable[T] | None = parts
        self._first: list[T] = []  # stays in memory, so small data never touches the disk
        self._file: IO[bytes] | None = None
        self._n_spilled = 0

    def __iter__(self) -> Iterator[T]:
        return self._replay() if self._parts is None else self._record(self._parts)

    def _record(self, parts: Iterable[T]) -> Iterator[T]:
        """Yield the parts and store each. A pass that is left unfinished starts again next time."""
        self._first = []
        self._file = None
        self._n_spilled = 0
        for part in parts:
            if self._first:
                self._write(part)
            else:
                self._first.append(part)
            yield part
        self._parts = None

    def _write(self, part: T) -> None:
        """Append one part to the temporary file, which is made when it is first needed."""
        try:
            self._file = self._file or scratch_file(self)
            # Only this process can reach the file, so nothing foreign is ever unpickled.
            pickle.dump(part, self._file, protocol=5)
        except OSError as error:
            raise InputError(
                f"The rows can't be kept in {tempfile.gettempdir()} for the next pass "
                f"({error.strerror}). Set TMPDIR to a folder with more room."
            ) from error
        self._n_spilled += 1

    def _replay(self) -> Iterator[T]:
        yield from self._first
        if self._file is not None:
            self._file.seek(0)
            for _ in range(self._n_spilled):
                yield pickle.load(self._file)
