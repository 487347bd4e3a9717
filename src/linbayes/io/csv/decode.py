"""A file's bytes are decoded as text: first its opening lines, and then runs of whole rows."""

from __future__ import annotations

import codecs
import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

import numpy as np

from linbayes.common.notices import Notice
from linbayes.errors import InputError, quoted
from linbayes.io.formats.archives import Content
from linbayes.parallel.progress import report_progress

SAMPLE_BYTES = 2**20  # how much is read to work out the encoding and the dialect

_NO_CELLS = re.compile(rb'[\s,;|"]*')
_GIVE_ENCODING = "--encoding (encoding= in Python)"


@contextmanager
def reading_errors(name: str, encoding: str) -> Iterator[None]:
    """Report a failure to decode within the block as an error that asks for the encoding."""
    try:
        yield
    except UnicodeError as error:
        raise InputError(
            f"{name} is not valid {encoding} throughout. Give its encoding with "
            f"{_GIVE_ENCODING}, for example cp1252 or gb18030."
        ) from error


def count_byte(run: bytes, byte: bytes) -> int:
    """Count one byte, several times as fast as bytes.count, in pieces that stay in the cache."""
    codes = np.frombuffer(run, np.uint8)
    step = 2**17
    pieces = (codes[start : start + step] for start in range(0, len(codes), step))
    return sum(int(np.count_nonzero(piece == byte[0])) for piece in pieces)


class TextFile:
    """A text file whose encoding is given or guessed. `lines` holds its first whole lines."""

    def __init__(self, content: Content, encoding: str | None) -> None:
        """Read the start of the file, and settle its encoding from that unless one is given."""
        self.name = content.name
        self._content = content
        with content.open() as (_, stream):
            head = stream.read(SAMPLE_BYTES)
            while (
                count_byte(head, b"\n") + count_byte(head, b"\r") < 20
                and len(head) < 64 * SAMPLE_BYTES
                and (more := stream.read(SAMPLE_BYTES))
            ):
                head += more
            whole = not stream.read(1)
        with reading_errors(self.name, encoding or "text"):
            self.encoding = codecs.lookup(encoding or _encoding(head, whole=whole)).name
            text = _decoded(head, self.encoding, whole=whole).removeprefix("\ufeff")
        self._head_size = max(len(head), 1)
        # Python's own names for these two are those of text with a byte order mark.
        certain = encoding or self.encoding in ("utf-8", "utf-16", "utf-32")
        self.notices = [] if certain else [self._guessed(text)]
        self._is_plain = self.encoding == "utf-8" and not re.search("\r[^\n]", text)
        self.as_is = self._is_plain and content.packing is None  # so it can be read by offsets
        self.lines = io.StringIO(text, newline=None).readlines()[: None if whole else -1]

    def _guessed(self, text: str) -> Notice:
        """Return the notice of a guessed encoding, with a word by which to judge the guess."""
        word = re.search(r"\w{0,20}[^\0-\x7f][\w ]{0,20}", text)
        example = f", which gives {quoted(word[0])}" if word else ""
        return Notice(
            "data",
            f"{self.name} is not UTF-8, and was read as {self.encoding}{example}. If that is "
            f"wrong, or to confirm it, give {_GIVE_ENCODING}.",
        )

    def runs(self, n_skipped: int, run_size: int) -> Iterator[tuple[int, bytes, bool]]:
        """Yield the text after `n_skipped` lines, in runs of whole rows of about `run_size` bytes.

        Each comes as (offset, UTF-8 bytes, whether it is the last). The offset is a position in the
        file only if `as_is` is true.
        """
        with reading_errors(self.name, self.encoding), self._content.open() as (file, raw):
            size = os.fstat(file.fileno()).st_size
            stream = raw if self._is_plain else io.TextIOWrapper(raw, self.encoding)
            offset = sum(len(stream.readline()) for _ in range(n_skipped))
            run = self._run(stream, min(self._head_size, run_size))
            while run:
                following = self._run(stream, run_size)
                while following and _NO_CELLS.fullmatch(following):  # so that the end is seen whole
                    run, following = run + following, self._run(stream, run_size)
                report_progress(self.name, file.tell() / size)
                yield offset, run, not following
                offset, run = offset + len(run), following

    def _run(self, stream: IO[Any], wanted: int) -> bytes:
        """Read about `wanted` bytes, and on to the end of a row.

        The stream gives bytes if the file is plain UTF-8, and otherwise text.
        """
        if self.as_is:  # finding the line's end first saves copying the run
            start = stream.tell()
            stream.seek(start + wanted)
            wanted += len(stream.readline())
            stream.seek(start)
            run = stream.read(wanted)
        else:
            run = stream.read(wanted) + stream.readline()
            run = run if self._is_plain else run.encode()
        # An odd number of quotes means that a value with a line break has been cut.
        open_quote = b'"' in run and count_byte(run, b'"') % 2
        extra: list[bytes] = []
        while open_quote and len(extra) < 1000 and (line := stream.readline()):
            extra.append(line if self._is_plain else line.encode())
            open_quote ^= extra[-1].count(b'"') % 2
        return b"".join([run, *extra]) if extra else run


def _decoded(head: bytes, encoding: str, *, whole: bool) -> str:
    """Decode the start of a file, which may end within a character."""
    return codecs.getincrementaldecoder(encoding)().decode(head, whole)


def _encoding(head: bytes, *, whole: bool) -> str:
    """Return UTF-8 for all that is valid as such, and otherwise the library's guess."""
    is_wide = 10 * count_byte(head, b"\0") > len(head)  # as UTF-16 is, whose ASCII is valid UTF-8
    if not is_wide:
        with suppress(UnicodeError):
            _decoded(head, "utf-8", whole=whole)
            return "utf-8"
    import chardet

    if not is_wide and not head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        # The library expects prose, and is misled by numbers and by a label that repeats.
        cells = dict.fromkeys(re.split(rb"[,;\t\r\n]", head))
        head = b"\n".join(cell for cell in cells if not cell.isascii())
    guess = chardet.detect(head, prefer_superset=True)
    if guess["encoding"] is None:
        raise UnicodeError
    return guess["encoding"]
