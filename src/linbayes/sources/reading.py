"""The options that settle how a file is read."""

from __future__ import annotations

import codecs
from dataclasses import dataclass
from typing import Any

from linbayes.core.common import checks
from linbayes.core.methods.options import Option
from linbayes.errors import InputError, quoted, suggestion


@dataclass(frozen=True)
class Reading:
    """Whatever is left as None is worked out from the file."""

    sheet: str | int | None = None
    encoding: str | None = None
    separator: str | None = None
    decimal: str | None = None
    date_format: str | None = None
    skip_rows: int | None = None

    def __post_init__(self) -> None:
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
            "".encode(codecs.lookup(self.encoding or "utf-8").name)
        except LookupError as error:
            raise InputError(f"There is no encoding called {quoted(self.encoding)}.") from error

    @staticmethod
    def take_from(options: dict[str, Any]) -> Reading:
        """Remove the reading options from among others."""
        return Reading(**{name: options.pop(name) for name in READING_OPTIONS if name in options})

    @staticmethod
    def of(options: dict[str, Any]) -> Reading:
        for name in options.keys() - set(READING_OPTIONS):
            raise InputError(
                f"There is no option {quoted(name)}. {suggestion(name, READING_OPTIONS)}"
            )
        return Reading(**options)


READING = (
    Option("sheet", None, "The sheet of a workbook, by name or by number from 1."),
    Option("encoding", None, "The text encoding, such as cp1252 or gb18030."),
    Option("separator", None, 'The field separator: one character, or "tab".'),
    Option("decimal", None, 'The decimal mark: "." or ",".'),
    Option("date_format", None, "How dates are written, such as %d/%m/%Y."),
    Option("skip_rows", None, "The number of lines above the header.", typed=int),
)
READING_OPTIONS = tuple(option.name for option in READING)
