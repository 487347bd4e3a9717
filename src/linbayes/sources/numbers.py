"""Numbers as people write them: either decimal mark, thousands separators, signs and symbols."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import polars as pl

from linbayes.core.common.labels import as_number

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
    thousands = rf"[1-9][0-9]{{0,2}}(?:[{group}][0-9]{{3}})+"
    lakhs = rf"[1-9][0-9]?(?:[{group}][0-9]{{2}})+[{group}][0-9]{{3}}"
    plain = rf"(?:[0-9]+[{mark}][0-9]*|[{mark}][0-9]+){_EXPONENT}?"
    return rf"^(?:(?:{thousands}|{lakhs})(?:[{mark}][0-9]*)?|{plain})$"


_PATTERNS = {".": _written_with(".", ","), ",": _written_with(",", ".")}


def unnamed(values: pl.Series) -> pl.Series:
    """Polars reads a name such as "*" or "^x$" as a pattern, even in a method of the series."""
    return values.alias("")


def is_missing(text: pl.Series) -> pl.Series:
    return text.to_frame("cell").select(_missing_cells()).to_series().alias(text.name)


@cache
def _missing_cells() -> pl.Expr:
    """Return the test as one expression, since on a short column each step costs a whole query."""
    return pl.col("cell").str.strip_chars().str.to_lowercase().is_in(MISSING_WORDS).fill_null(True)


def without_marks(values: pl.Series, marks: Sequence[str]) -> pl.Series:
    """Null at the user's marks for missing values. A number matches however it is written."""
    if not marks:
        return values
    numbers = [number for number in map(as_number, marks) if number is not None]
    if values.dtype.is_numeric():
        exact = pl.Float32 if values.dtype == pl.Float32 else pl.Float64
        marked = values.cast(exact).is_in(pl.Series(numbers, dtype=exact).implode())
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
    """Each cell less its sign, symbols and spacing, and the marks under which it reads."""

    digits: pl.Series
    factor: pl.Series  # -1, or 1
    percent: pl.Series
    either: pl.Series
    point: pl.Series
    comma: pl.Series

    @staticmethod
    def of(text: pl.Series) -> Spelling:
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
        """Such as 1,234."""
        return self.point & self.comma

    def evidence(self) -> str | None:
        """The decimal mark that most of the unambiguous cells use."""
        points, commas = (self.point & ~self.comma).sum(), (self.comma & ~self.point).sum()
        return None if not (points or commas) else "." if points >= commas else ","

    def values(self, mark: str) -> pl.Series:
        """Null where a cell doesn't read under this mark."""
        fits, group = (self.point, ",") if mark == "." else (self.comma, ".")
        plain = self.digits.str.replace_all(group, "", literal=True).str.replace(
            ",", ".", literal=True
        )
        plain = plain.zip_with(fits, self.digits.set(~self.either, None))
        found = plain.cast(pl.Float64, strict=False) * self.factor
        return (found / 100).zip_with(self.percent, found)
