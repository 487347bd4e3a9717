"""Files of Stata, SPSS and SAS are read by pyreadstat, which nulls their missing-value codes."""

from __future__ import annotations

import io
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import polars as pl

from linbayes.common.notices import Notice
from linbayes.errors import InputError
from linbayes.io.columns.dates import from_days, from_months, from_seconds
from linbayes.io.formats.archives import Content
from linbayes.io.formats.detect import import_reader
from linbayes.io.formats.whole import WholeFile
from linbayes.io.interop import with_tidy_names
from linbayes.io.options import Reading

if TYPE_CHECKING:
    from pyreadstat import metadata_container as Metadata

Cells = dict[str, list[object]]  # by column

PACKAGES = {"dta": "Stata", "sav": "SPSS", "por": "SPSS", "sas7bdat": "SAS", "xport": "SAS"}

_CELLS = 2**23  # how many cells are read at a time, since the library holds each as a Python object
_DAY = 86_400  # in seconds
_DAYS_FROM_1960, _DAYS_FROM_1582 = 3653, 141_428  # to 1970, from the packages' origins
_MONTHS_FROM_1960 = 120
_XPORT_RECORD = 80  # bytes; a SAS transport file is a whole number of such records


def _stata_weeks(weeks: pl.Series) -> pl.Series:
    """Convert Stata's weeks since 1960 to dates. Each year has 52, starting on 1 January."""
    years = from_months(weeks // 52 * 12 - _MONTHS_FROM_1960)
    return from_days(years.to_physical() + weeks % 52 * 7)


def _duration(seconds: pl.Series) -> pl.Series:
    return from_seconds(seconds).to_physical().cast(pl.Duration("us"))


# Only its display format makes a number a date. The library knows few of these formats: it would
# leave Stata's %tm and %tdnn/dd/CCYY, SPSS's MOYR and SAS's MONYY as counts from their origins.
_CLOCKS: dict[str, dict[str, Callable[[pl.Series], pl.Series]]] = {
    "Stata": {
        r"%-?t[cC].*": lambda ms: from_seconds(ms / 1000 - _DAYS_FROM_1960 * _DAY),
        r"%-?t?d.*": lambda days: from_days(days - _DAYS_FROM_1960),
        r"%-?tw.*": _stata_weeks,
        r"%-?tm.*": lambda months: from_months(months - _MONTHS_FROM_1960),
        r"%-?tq.*": lambda quarters: from_months(3 * quarters - _MONTHS_FROM_1960),
        r"%-?th.*": lambda halves: from_months(6 * halves - _MONTHS_FROM_1960),
    },
    "SPSS": {
        r"DATETIME|YMDHMS": lambda seconds: from_seconds(seconds - _DAYS_FROM_1582 * _DAY),
        r"[AEJS]?DATE|MOYR|QYR|WKYR": lambda seconds: from_days(seconds / _DAY - _DAYS_FROM_1582),
        r"[DM]?TIME": _duration,
    },
    "SAS": {
        r"DATETIME|DATEAMPM|MDYAMPM|DT(DATE|MONYY|WKDATX|YEAR|YYQC)|NLDATM\w*|EURDFDT"
        r"|(E|B|IS)8601(D[TNZX]|LX)": lambda seconds: from_seconds(
            seconds - _DAYS_FROM_1960 * _DAY
        ),
        r"DATE|(DDMMYY|MMDDYY|YYMMDD|MMYY|YYMM|YYQR?)[BCDNPS]?|YYMON|MONYY|MONNAME|DOWNAME|JULIAN"
        r"|(WEEK|WORD)DAT[EX]|WEEK[UVW]|NLDATE\w*|EURDF\w+|(E|B|IS)8601DA": lambda days: from_days(
            days - _DAYS_FROM_1960
        ),
        r"TIME|TIMEAMPM|TOD|HHMM|MMSS|(E|B|IS)8601T[MZ]": _duration,
    },
}
_DTYPES = {"string": pl.String, "float": pl.Float32, "double": pl.Float64}


def read_stat_file(content: Content, kind: str, reading: Reading) -> WholeFile:
    """Read a whole file, with its dates and its value labels. `kind` is a key of `PACKAGES`."""
    name = content.name
    package = PACKAGES[kind]
    library = import_reader("pyreadstat", name, f"a file of {package}")
    source = content.source()
    options: dict[str, str | None] = {"output_format": "dict"}
    if kind != "por":  # which is always ASCII
        options["encoding"] = reading.encoding

    def read(**limits: int) -> tuple[Cells, Metadata]:
        file = source if isinstance(source, str) else io.BytesIO(source)
        return getattr(library, f"read_{kind}")(
            file, disable_datetime_conversion=True, **options, **limits
        )

    try:
        if kind == "xport" and _size(source) % _XPORT_RECORD:  # it keeps no count of its rows
            raise library.ReadstatError("its last record is cut off")
        frame, metadata = _all_rows(read, package)
        labels = metadata.variable_value_labels
        if package == "SAS" and (catalog := _catalog_beside(content.path)):
            formats = library.read_sas7bcat(catalog, **options)[1].value_labels
            labels = {
                column: formats.get(_without_width(written), {})
                for column, written in metadata.variable_to_label.items()
            }
    except (library.ReadstatError, library.PyreadstatError, UnicodeError) as error:
        raise InputError(
            f"{name} can't be read as a file of {package}: {error}. It may be damaged or "
            "incomplete, or need --encoding (encoding in Python)."
        ) from error
    table = WholeFile(frame, ("encoding",) if "encoding" in options else (), labels=labels)
    if kind == "dta" and not reading.encoding and _predates_unicode(content):
        guesses = _assumed_encoding(table, name)
        table.notices += guesses
        table.hints = tuple(notice.text for notice in guesses)
    return table


def _size(source: str | bytes) -> int:
    return Path(source).stat().st_size if isinstance(source, str) else len(source)


def _without_width(display_format: str) -> str:
    """Reduce a display format such as date9. to its name, in capitals."""
    return display_format.rstrip("0123456789.").upper()


def _all_rows(
    read: Callable[..., tuple[Cells, Metadata]], package: str
) -> tuple[pl.DataFrame, Metadata]:
    """Read all the rows, a span at a time, and return them with the file's metadata."""
    metadata = read(metadataonly=True)[1]
    n_rows, step = metadata.number_rows or 0, max(_CELLS // (metadata.number_columns or 1), 1)
    no_limit = [(0, 0)]
    spans = [(start, step) for start in range(0, n_rows, step)] if n_rows > step else no_limit
    typed = partial(_typed, metadata=metadata, package=package)
    frames = [
        pl.DataFrame(list(map(typed, read(row_offset=start, row_limit=count)[0].items())))
        for start, count in spans
    ]
    return with_tidy_names(pl.concat(frames)), metadata


def _typed(column: tuple[str, list[object]], metadata: Metadata, package: str) -> pl.Series:
    """Make a series of a column's name and cells, as dates if its display format says so."""
    name, cells = column
    dtype = _DTYPES.get(metadata.readstat_variable_types[name], pl.Int64)
    values = pl.Series(cells, dtype=dtype)
    if dtype == pl.String:  # these packages have no other missing text
        return values.replace("", None).alias(name)
    display_format = metadata.original_variable_types[name] or ""
    for pattern, convert in _CLOCKS[package].items():
        if re.fullmatch(
            pattern, display_format if package == "Stata" else _without_width(display_format)
        ):
            return convert(values.cast(pl.Float64)).alias(name)
    return values.alias(name)


def _catalog_beside(path: str | None) -> str | None:
    """Find the file in which SAS keeps value labels, under the table's name or its usual one."""
    if path is None:
        return None
    places = (Path(path).with_suffix(".sas7bcat"), Path(path).with_name("formats.sas7bcat"))
    return next((str(place) for place in places if place.is_file()), None)


def _predates_unicode(content: Content) -> bool:
    """Say whether a Stata file is older than format 118, the first whose text is UTF-8."""
    return not re.search(rb"<release>1(1[89]|[2-9]\d)<", content.head())


def _assumed_encoding(table: WholeFile, name: str) -> list[Notice]:
    """Return a notice that the encoding was assumed, if any text is not ASCII.

    Before version 14, Stata wrote text in the computer's encoding, and didn't record which.
    """
    labels = (label for names in table.labels.values() for label in names.values())
    texts = [pl.Series([*table.frame.columns, *labels]), *table.frame.select(pl.col(pl.String))]
    if not any(text.alias("").str.contains(r"[^\x00-\x7f]").any() for text in texts):
        return []
    text = (
        f"{name} doesn't say how its text is encoded, and was read as cp1252. If words come out "
        "garbled, give --encoding (encoding= in Python)."
    )
    return [Notice("data", text)]
