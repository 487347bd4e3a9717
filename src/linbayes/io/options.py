"""The options that settle how a file is read are checked and held here."""

from __future__ import annotations

import codecs
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from linbayes.common import checks
from linbayes.common.flags import flags_of
from linbayes.errors import InputError, quoted
from linbayes.io.declared_options import ReadingOptions


@dataclass(frozen=True)
class ParsingOptions:
    """These options record how a model's training data was written, to settle new files."""

    decimal: str | None = None
    date_formats: dict[str, str] = field(default_factory=dict)  # by column
    missing: tuple[str, ...] = ()
    spelled: tuple[str, ...] = ()  # columns whose codes, such as 2.1 and 2.10, go by their spelling


def _texts(name: str, values: object) -> tuple[str, ...]:
    """Spell the option `name`, which is one value or a list of them, as a tuple of labels."""
    given = [values] if isinstance(values, str | Real) else values
    if not isinstance(given, Iterable) or isinstance(given, Mapping):
        raise InputError(f"{name} takes a list.")
    from linbayes.common.labels import label_of  # the help loads this file, without NumPy

    return tuple(map(label_of, given))


@dataclass(frozen=True)
class Reading:
    """These options settle how a file is read. One that is None is worked out from the file."""

    sheet: str | int | None = None
    encoding: str | None = None
    separator: str | None = None
    decimal: str | None = None
    date_format: str | None = None
    skip_rows: int | None = None
    missing: tuple[str, ...] | None = None
    names: tuple[str, ...] | None = None
    comment: str | None = None
    parsing: ParsingOptions = field(default_factory=ParsingOptions)

    @property
    def marks(self) -> tuple[str, ...]:
        """Return the marks for missing values, beyond the usual words."""
        return self.parsing.missing if self.missing is None else self.missing

    def __post_init__(self) -> None:
        """Check the options, and put each in one form, as when "tab" becomes the character."""
        if isinstance(self.names, str):
            object.__setattr__(self, "names", self.names.split(","))
        for name in ("missing", "names"):
            if (values := getattr(self, name)) is not None:
                object.__setattr__(self, name, _texts(name, values))
        if self.comment is not None and not (
            isinstance(self.comment, str) and self.comment.strip()
        ):
            raise InputError('comment must be the text that starts a comment line, such as "#".')
        if self.separator == "space":
            object.__setattr__(self, "separator", " ")
        if self.decimal is not None:
            checks.choice("decimal", self.decimal, (".", ","))
        if self.skip_rows is not None:
            checks.whole_number("skip_rows", self.skip_rows, low=0)
        if self.separator in ("tab", "\\t"):
            object.__setattr__(self, "separator", "\t")
        if self.separator is not None and not (
            len(self.separator) == 1 and self.separator.isascii() and self.separator not in '"\r\n'
        ):
            raise InputError('separator must be one character, such as ";", or "tab".')
        try:
            if self.encoding:
                "".encode(codecs.lookup(self.encoding).name)
        except LookupError as error:
            raise InputError(f"There is no encoding called {quoted(self.encoding)}.") from error

    @staticmethod
    def split(options: Mapping[str, Any]) -> tuple[Reading, dict[str, Any]]:
        """Separate the options of reading from all the others."""
        for_reading = {name: value for name, value in options.items() if name in READING_OPTIONS}
        others = {name: value for name, value in options.items() if name not in for_reading}
        return Reading(**for_reading), others


READING_OPTIONS = tuple(flags_of(ReadingOptions))
