"""Value labels, as Stata, SPSS and SAS attach them to a column's codes."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from linbayes.core.common.labels import label_of
from linbayes.core.common.notices import Notice
from linbayes.errors import listing, quoted
from linbayes.sources.numbers import unnamed, without_marks

_NO_ANSWER = re.compile(
    r"\b(missing|refus\w+|declined|unknown|(do ?n[o'’]?t|does ?n[o'’]?t) know|no (answer|response)"
    r"|not (applicable|answered|asked|ascertained|available|known|stated|reported|in universe)"
    r"|inapplicable|keine angabe|weiß nicht|verweigert|ne sait pas|no sabe|no contesta)\b"
    r"|^(n/?a|dk|niu|iap)$|缺失|不知道|拒绝回答|不适用",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class ValueLabels:
    """A column keeps its codes. It gives labels where a model wants levels, and else numbers."""

    names: dict[Any, str]  # by code
    present: dict[str, Any]  # the codes in the column, in order and by label
    are_levels: bool  # and not remarks on a few values of a measurement

    @staticmethod
    def of(values: pl.Series, written: Mapping[Any, str], marks: Sequence[str]) -> ValueLabels:
        names = {code: label_of(name) for code, name in written.items() if label_of(name)}
        codes = without_marks(unnamed(values), marks).drop_nulls().unique().sort().to_list()
        codes = [code for code in codes if code == code and code != ""]
        counts = Counter(names.values())
        for code, name in names.items():
            if counts[name] > 1:  # two codes are two levels
                names[code] = f"{name} ({label_of(code)})"
        answers = [code for code in codes if not _NO_ANSWER.search(names.get(code, ""))]
        are_levels = 2 * sum(code in names for code in answers) > len(answers)
        shown = codes if are_levels else [code for code in codes if code in names]
        return ValueLabels(names, {names.get(c, label_of(c)): c for c in shown}, are_levels)

    def levels(self, codes: pl.Series) -> pl.Series:
        """Replace each code by its label. One that has none stands for itself."""
        distinct = (codes.drop_nans() if codes.dtype.is_float() else codes).drop_nulls().unique()
        labels = pl.Series([self.names.get(c, label_of(c)) for c in distinct], dtype=pl.String)
        return codes.replace_strict(distinct, labels, default=None, return_dtype=pl.String)

    def numbers(self, codes: pl.Series) -> pl.Series:
        """Null the codes whose labels say that there is no number, as 999 for "Refused" does."""
        unanswered = [label_of(c) for name, c in self.present.items() if _NO_ANSWER.search(name)]
        return without_marks(codes, unanswered)

    def notices(self, column: str) -> list[Notice]:
        """Say what becomes of the labelled codes when the column is read as numbers."""
        missing, kept = [], []
        for name, code in self.present.items():
            if _NO_ANSWER.search(name):
                missing.append(f"{label_of(code)} ({quoted(name)})")
            elif not self.are_levels:
                kept.append(f"{label_of(code)} ({quoted(name)})")
        texts = []
        if missing:
            texts.append(f"As a number, {column} is missing where it is {listing(missing)}.")
        if kept:
            texts.append(
                f"Most values of {column} have no label, so it is read as numbers, with "
                f"{listing(kept, most=5)} among them. Give any code that means missing to "
                "--missing (missing in Python)."
            )
        return [Notice("data", text) for text in texts]
