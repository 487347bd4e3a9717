"""Every call that takes data accepts these options, which settle how a file is read."""

from collections.abc import Sequence
from typing import Annotated, TypedDict

from linbayes.common.flags import Flag


class ReadingOptions(TypedDict, total=False):
    """The options of reading, each with its type and the help for its flag."""

    sheet: Annotated[
        str | int | None, Flag("The sheet of a workbook, by name or by number from 1.")
    ]
    encoding: Annotated[str | None, Flag("The text encoding, such as cp1252 or gb18030.")]
    separator: Annotated[str | None, Flag('The field separator: one character, "tab" or "space".')]
    decimal: Annotated[str | None, Flag('The decimal mark: "." or ",".')]
    date_format: Annotated[str | None, Flag("How dates are written, such as %d/%m/%Y.")]
    skip_rows: Annotated[int | None, Flag("The number of lines above the header.", int)]
    missing: Annotated[
        Sequence[str | float] | None,
        Flag("Marks for a missing value, such as -999.", metavar="MARKS", many=True),
    ]
    names: Annotated[Sequence[str] | None, Flag("The column names of a file that has no header.")]
    comment: Annotated[str | None, Flag('What starts a line that is to be skipped, such as "#".')]
