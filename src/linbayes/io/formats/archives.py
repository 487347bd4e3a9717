"""Compressed files and zip archives are unpacked as they are read, up to a limit on their size."""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import IO, TYPE_CHECKING, cast

from linbayes.errors import InputError, listing, quoted

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

# Tables shrink to between a half and a fiftieth of their size, and gzip can't pass a thousandth.
MOST_BYTES, MOST_RATIO = 200 * 10**6, 200
_PROBED_BYTES = 2**18  # of the packed file: under gzip, the fewest that can pass MOST_BYTES


def require_bounded(name: str, unpacked: int, packed: float) -> None:
    """Refuse a file that grows past both limits, before it fills the memory or the disk."""
    if unpacked > max(MOST_BYTES, MOST_RATIO * packed):
        raise InputError(
            f"{name} unpacks to over {MOST_BYTES // 10**6} MB and over {MOST_RATIO} times its "
            "size, which is the limit. If you trust it, unpack it or save it as CSV first."
        )


def _only_member(name: str, file: IO[bytes]) -> io.BufferedIOBase:
    """Open the one file of a zip archive, passing over those that macOS adds."""
    archive = zipfile.ZipFile(file)
    members = [
        member
        for member in archive.infolist()
        if not member.is_dir()
        and not PurePosixPath(member.filename).name.startswith(".")
        and not member.filename.startswith("__MACOSX/")
    ]
    if len(members) != 1:
        names = listing((quoted(member.filename) for member in members), most=5) or "no file"
        raise InputError(
            f"{name} is a zip archive that holds {names}, and only one of a single table is read. "
            "Unpack it, and name a file, a pattern or a folder."
        )
    if members[0].flag_bits & 1:  # the bit that marks encryption
        raise InputError(f"{name} is a zip archive with a password. Unpack it first.")
    return cast(io.BufferedIOBase, archive.open(members[0]))


UNPACKERS: dict[str, Callable[[str, IO[bytes]], io.BufferedIOBase]] = {
    "gzip": lambda _, file: gzip.open(file),  # noqa: SIM115
    "bz2": lambda _, file: bz2.open(file),  # noqa: SIM115
    "xz": lambda _, file: lzma.open(file),  # noqa: SIM115
    "zip": _only_member,
}


class _Counted(io.RawIOBase):
    """This stream passes on another's bytes, and tells `check` how many it has given so far."""

    def __init__(self, stream: io.BufferedIOBase, check: Callable[[int], None]) -> None:
        self._stream = stream
        self._check = check
        self._total = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: WriteableBuffer) -> int:
        count = self._stream.readinto(buffer)
        self._total += count
        self._check(self._total)
        return count


@dataclass(frozen=True)
class Content:
    """A file's content, as bytes that can be read from their start any number of times."""

    name: str
    opener: Callable[[], IO[bytes]]
    packing: str | None = None  # a key of UNPACKERS
    path: str | None = None  # where a library can find these very bytes
    shrinkage: float = 1.0  # by an archive around the file, which counts towards the limit

    @contextmanager
    def open(self) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
        """Give the stored file, whose position shows the progress, and its unpacked bytes."""
        with self.opener() as file:
            if self.packing is None:
                yield file, file
                return

            def check(unpacked: int) -> None:
                require_bounded(self.name, unpacked, file.tell() * self.shrinkage)

            try:
                with UNPACKERS[self.packing](self.name, file) as stream:
                    yield file, io.BufferedReader(_Counted(stream, check), 2**16)
            except NotImplementedError as error:
                raise InputError(f"{self.name} can't be unpacked: {error}.") from error
            except (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
                if getattr(error, "errno", None):  # the disk is at fault, and not the content
                    raise
                raise InputError(
                    f"{self.name} is a damaged or incomplete {self.packing} file."
                ) from error

    def head(self) -> bytes:
        """Return the first 512 unpacked bytes.

        A packed file is read a little further, so that one that passes the limit on size from its
        start is refused at once.
        """
        with self.open() as (file, stream):
            head = stream.read(512)
            while self.packing and file.tell() < _PROBED_BYTES and stream.read(2**18):
                pass
            return head

    def source(self) -> str | bytes:
        """Return the path if there is one, and otherwise all the bytes."""
        return self.path or self.read()

    def read(self) -> bytes:
        with self.open() as (_, stream):
            return stream.read()
