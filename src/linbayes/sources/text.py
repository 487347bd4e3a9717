"""From a file's bytes to its text: the first lines, and then runs of whole rows."""

from __future__ import annotations

import gzip
import io
import math
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any

from charset_normalizer import from_bytes

from linbayes.engine.progress import report_progress
from linbayes.errors import InputError

SAMPLE_BYTES = 2**20
_ENCODINGS = ["utf_8", "utf_16", "gb18030", "cp1252"]

_NO_CELLS = re.compile(rb'[\s,;|"]*')
Opener = Callable[[], IO[bytes]]


@contextmanager
def reading_errors(name: str, encoding: str = "text") -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise InputError(
            f"{name} is not valid {encoding} throughout. Give its encoding with --encoding "
            "(encoding in Python), for example cp1252 or gb18030."
        ) from error
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{name} is a damaged or incomplete gzip file.") from error


class TextFile:
    def __init__(self, name: str, opener: Opener, encoding: str | None, *, gzipped: bool) -> None:
        self.name, self._opener, self._gzipped = name, opener, gzipped
        with reading_errors(name, encoding or "text"), self._open() as (_, stream):
            head = stream.read(SAMPLE_BYTES)
            while (
                head.count(b"\n") + head.count(b"\r") < 20
                and len(head) < 64 * SAMPLE_BYTES
                and (more := stream.read(SAMPLE_BYTES))
            ):
                head += more
            whole = not stream.read(1)
            head = head if whole else _whole_characters(head)
            self.encoding, self._head_size = encoding or _encoding(head), max(len(head), 1)
            text = head.decode(self.encoding).removeprefix("\ufeff")
        # Whether the bytes can go to the parser untouched.
        self.as_is = (
            not gzipped and self.encoding in ("utf_8", "utf-8") and not re.search("\r[^\n]", text)
        )
        self.lines = io.StringIO(text, newline=None).readlines()[: None if whole else -1]

    @contextmanager
    def _open(self) -> Iterator[tuple[IO[bytes], Any]]:
        with self._opener() as file:
            yield file, gzip.GzipFile(fileobj=file) if self._gzipped else file

    def runs(self, n_skipped: int, run_size: int) -> Iterator[tuple[int, bytes, bool]]:
        """Whole rows as UTF-8, their offset (if read as is), and whether they are the last."""
        with reading_errors(self.name, self.encoding), self._open() as (file, stream):
            size = file.seek(0, io.SEEK_END)
            file.seek(0)
            stream = stream if self.as_is else io.TextIOWrapper(stream, self.encoding)
            offset = sum(len(stream.readline()) for _ in range(n_skipped))
            run = self._run(stream, min(self._head_size, run_size))
            while run:
                following = self._run(stream, run_size)
                while following and _NO_CELLS.fullmatch(following):  # so that the end is seen whole
                    run, following = run + following, self._run(stream, run_size)
                report_progress(self.name, file.tell() / size)
                yield offset, run, not following
                offset, run = offset + len(run), following

    def _run(self, stream: Any, wanted: int) -> bytes:
        if self.as_is:  # finding the line's end first saves copying the run
            start = stream.tell()
            stream.seek(start + wanted)
            wanted += len(stream.readline())
            stream.seek(start)
            run = stream.read(wanted)
        else:
            run = (stream.read(wanted) + stream.readline()).encode()
        # An odd number of quotes means that a value with a line break has been cut.
        open_quote = b'"' in run and run.count(b'"') % 2
        extra: list[bytes] = []
        while open_quote and len(extra) < 1000 and (line := stream.readline()):
            extra.append(line if self.as_is else line.encode())
            open_quote ^= extra[-1].count(b'"') % 2
        return b"".join([run, *extra]) if extra else run


def _whole_characters(head: bytes) -> bytes:
    """Cut at a byte that can't be in the middle of a character."""
    return head[: next((at for at in range(len(head) - 2 & ~1, 0, -2) if head[at] < 0x30), None)]


def _encoding(head: bytes) -> str:
    # Tables look like noise beside prose, so the library's bar is lifted, and UTF-8 ranks first.
    fits = from_bytes(head, 1, 2**14, math.inf, _ENCODINGS, preemptive_behaviour=False)
    if not fits:
        raise UnicodeError
    return min((fit.encoding for fit in fits), key=lambda encoding: encoding != "utf_8")
