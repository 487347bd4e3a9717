"""Stata, SPSS and SAS attach value labels to a column's codes."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import polars as pl

from linbayes.common.labels import label_of
from linbayes.common.notices import Notice
from linbayes.errors import InputError, listing, quoted
from linbayes.io.columns.numbers import unnamed, without_marks

_PHRASE = (
    r"(missing|refused|refusal|declined|unknown|(do ?n[o'’]?t|does ?n[o'’]?t) know"
    r"|not (applicable|answered|asked|ascertained|available|known|stated|reported|in universe)"
    r"|no (answer|response)|inapplicable|keine angabe|weiß nicht|verweigert|ne sait pas|no sabe"
    r"|no contesta|n/?a|dk|niu|iap|缺失|不知道|拒绝回答|不适用)( to (answer|say))?"
)
# The whole label must say so: "Refused treatment" is an answer.
_NO_ANSWER = re.compile(rf"^\W*{_PHRASE}((\W+| or ){_PHRASE})*( \(-?\d+\))?\W*$", re.IGNORECASE)


@dataclass(frozen=True)
class ValueLabels:
    """The labels of one column's codes.

    The column keeps its codes. It gives labels where a model wants levels, and otherwise numbers.
    """

    names: dict[float | str, str]  # by code
    present: dict[str, float | str]  # the codes in the column, in order and by label
    are_levels: bool  # and not remarks on a few values of a measurement

    @staticmethod
    def of(
        values: pl.Series, written: Mapping[float | str, str], marks: Sequence[str]
    ) -> ValueLabels:
        """Match the labels that a file has `written` to the codes that occur in `values`.

        They are levels if most of those codes have one, leaving aside codes that mean no answer.
        `marks` are the values and labels that the user says are missing.
        """
        names = {code: label_of(name) for code, name in written.items() if label_of(name)}
        codes = without_marks(unnamed(values), marks).drop_nulls().unique().sort().to_list()
        codes = [code for code in codes if code == code and code != ""]
        counts = Counter(names.values())
        for code, name in names.items():
            if counts[name] > 1 and name not in marks:  # two codes are two levels
                names[code] = f"{name} ({label_of(code)})"
        answers = [code for code in codes if not _NO_ANSWER.search(names.get(code, ""))]
        are_levels = 2 * sum(code in names for code in answers) > len(answers)
        shown = codes if are_levels else [code for code in codes if code in names]
        return ValueLabels(
            names, {names.get(code, label_of(code)): code for code in shown}, are_levels
        )

    def levels(self, codes: pl.Series) -> pl.Series:
        """Replace each code by its label. One that has none stands for itself."""
        distinct = (codes.drop_nans() if codes.dtype.is_float() else codes).drop_nulls().unique()
        labels = pl.Series(
            [self.names.get(code, label_of(code)) for code in distinct], dtype=pl.String
        )
        return codes.replace_strict(distinct, labels, default=None, return_dtype=pl.String)

    def numbers(self, column: str, codes: pl.Series, marks: Sequence[str]) -> pl.Series:
        """Null the codes whose labels are among `marks`, and refuse one like 999 for "Refused"."""
        marked = [label_of(code) for code, name in self.names.items() if name in marks]
        codes = without_marks(codes, marked)
        doubtful = {
            name: code
            for code, name in self.names.items()
            if _NO_ANSWER.search(name) and code in self.present.values() and (codes == code).any()
        }
        if doubtful:
            shown = listing(f"{label_of(code)} ({quoted(name)})" for name, code in doubtful.items())
            raise InputError(
                f"{column} is used as a number, but {shown} may stand for no answer. Give such "
                "labels to --missing (missing in Python), or use the column as levels, with C()."
            )
        return codes

    def notices(self, column: str) -> list[Notice]:
        """Say which labelled codes count as they are when the column is read as numbers."""
        labelled = [
            f"{label_of(code)} ({quoted(name)})"
            for name, code in self.present.items()
            if not _NO_ANSWER.search(name)
        ]
        if self.are_levels or not labelled:
            return []
        text = (
            f"Most values of {column} have no label, so it is read as numbers, with "
            f"{listing(labelled, most=5)} among them. Give any code that means missing to "
            "--missing (missing in Python)."
        )
        return [Notice("data", text)]
