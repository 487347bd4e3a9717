"""Numbers are read as people write them, with either decimal mark, grouping, signs and symbols."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import polars as pl

from linbayes.common.labels import as_number

MISSING_WORDS = [
    *(
        "",
        "na",
        "n/a",
        "n.a.",
        "nan",
        "-nan",
        "null",
        "none",
        "nil",
        "missing",
        "<na>",
        "nat",
        "\\n",
    ),
    *("-", "--", "–", "—", ".", "?", "k.a.", "缺失", "无", "空"),
    *("#n/a", "#na", "#nv", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"),
    *("#spill!", "#calc!", "#field!", "#blocked!", "#connect!", "#busy!", "#unknown!", "#python!"),
    *("#getting_data", "#error!", "#wert!", "#bezug!", "#zahl!", "#valeur!"),
]

_EXPONENT = r"(?:[eE][-+]?[0-9]+)"
_EITHER = rf"^(?:[0-9]+|[0-9]*\.?[0-9]+{_EXPONENT}|(?i:inf|infinity))$"


def _written_with(mark: str, group: str) -> str:
    """Return the pattern of a number with this decimal mark, and `group` between its thousands."""
    thousands = rf"[1-9][0-9]{{0,2}}(?:[{group}][0-9]{{3}})+"
    lakhs = rf"[1-9][0-9]?(?:[{group}][0-9]{{2}})+[{group}][0-9]{{3}}"
    plain = rf"(?:[0-9]+[{mark}][0-9]*|[{mark}][0-9]+){_EXPONENT}?"
    return rf"^(?:(?:{thousands}|{lakhs})(?:[{mark}][0-9]*)?|{plain})$"


_PATTERNS = {".": _written_with(".", ","), ",": _written_with(",", ".")}


def unnamed(values: pl.Series) -> pl.Series:
    """Drop a series' name, since polars reads one such as "*" or "^x$" as a pattern."""
    return values.alias("")


def is_missing(text: pl.Series) -> pl.Series:
    """Mark the cells of text that are null, or hold a usual word for a missing value."""
    return text.to_frame("cell").select(_missing_cells()).to_series().alias(text.name)


@cache
def _missing_cells() -> pl.Expr:
    """Return the test as one expression, since on a short column each step costs a whole query."""
    return pl.col("cell").str.strip_chars().str.to_lowercase().is_in(MISSING_WORDS).fill_null(True)


def without_marks(values: pl.Series, marks: Sequence[str]) -> pl.Series:
    """Put null for the user's marks of missing values. A number matches however it is written."""
    if not marks:
        return values
    numbers = [number for number in map(as_number, marks) if number is not None]
    if values.dtype.is_numeric():
        float_type = pl.Float32 if values.dtype == pl.Float32 else pl.Float64
        marked = values.cast(float_type).is_in(pl.Series(numbers, dtype=float_type).implode())
    elif values.dtype in (pl.String, pl.Categorical, pl.Enum):
        text = values.cast(pl.String).str.strip_chars()
        plain = text.str.replace(r",(\d{1,2}|0+)$", ".${1}").cast(pl.Float64, strict=False)
        marked = text.is_in(list(marks)) | plain.is_in(
            pl.Series(numbers, dtype=pl.Float64).implode()
        )
    else:
        return values
    return values.zip_with(~marked.fill_null(False), values.clear(len(values)))


@dataclass(frozen=True)
class Spelling:
    """A spelling takes cells of text apart, so that they can be read under either decimal mark."""

    digits: pl.Series  # each cell without its sign, symbols and spacing
    factor: pl.Series  # -1, or 1
    percent: pl.Series  # whether it ends in %
    either: pl.Series  # whether it reads without a choice of mark, as 12 does
    point: pl.Series  # whether it otherwise reads with a decimal point
    comma: pl.Series  # whether it otherwise reads with a decimal comma

    @staticmethod
    def of(text: pl.Series) -> Spelling:
        """Take apart cells such as "$1,234.50", "(12)", "1 234,5" and "7%"."""
        body = text.fill_null("").str.replace_all(r"\p{No}", "?")  # or 10² would become 102
        body = body.str.normalize("NFKC").str.replace_all("[−–]", "-")
        body = body.str.replace("∞", "inf").str.replace(r"\p{Sc}", "").str.strip_chars()
        percent = body.str.ends_with("%")
        body = body.str.strip_suffix("%").str.strip_chars()
        negative = body.str.contains(r"^-|^\(.*\)$|-$")
        body = body.str.replace(r"^(?:[-+]\s*(.*)|\((.*)\)|(.*)-)$", "${1}${2}${3}")
        spaced = body.str.contains(r"^[0-9]{1,3}(?:[ '’][0-9]{3})+(?:[.,][0-9]*)?$")
        body = body.str.replace_all(r"[ '’]", "").zip_with(spaced, body)
        either = body.str.contains(_EITHER)
        point, comma = (body.str.contains(_PATTERNS[mark]) & ~either for mark in ".,")
        return Spelling(body, 1.0 - 2.0 * negative.cast(pl.Float64), percent, either, point, comma)

    @property
    def readable(self) -> pl.Series:
        return self.either | self.point | self.comma

    @property
    def ambiguous(self) -> pl.Series:
        """Mark the cells, such as 1,234, that read as different numbers under the two marks."""
        return self.point & self.comma

    def evidence(self) -> str | None:
        """Return the decimal mark that most unambiguous cells use, or None if none shows one."""
        points, commas = (self.point & ~self.comma).sum(), (self.comma & ~self.point).sum()
        if not (points or commas):
            return None
        return "." if points >= commas else ","

    def values(self, mark: str) -> pl.Series:
        """Return the numbers under this decimal mark, with null where a cell doesn't read."""
        fits, group = (self.point, ",") if mark == "." else (self.comma, ".")
        plain = self.digits.str.replace_all(group, "", literal=True).str.replace(
            ",", ".", literal=True
        )
        plain = plain.zip_with(fits, self.digits.set(~self.either, None))
        numbers = plain.cast(pl.Float64, strict=False) * self.factor
        return (numbers / 100).zip_with(self.percent, numbers)
