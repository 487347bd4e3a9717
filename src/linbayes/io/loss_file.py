"""A loss table's file has true classes down its first column, and actions across its header."""

from __future__ import annotations

import math
import os
import re
from dataclasses import replace

import polars as pl

from linbayes.common.columns import Categories
from linbayes.common.labels import label_of
from linbayes.core.decision.loss import Cost, Loss
from linbayes.errors import InputError, quoted, visible
from linbayes.io.columns.numbers import Spelling, is_missing
from linbayes.io.header import UNNAMED, empty_rows
from linbayes.io.options import Reading
from linbayes.io.paths import find_files
from linbayes.io.tables import FileTable
from linbayes.parallel.forks import require_polars

_ACTION_WORD = re.compile(
    r"y?pred(s|ict\w*)?|y?hat|actions?|decisions?|decid\w+|guess\w*|forecast\w*|choices?|chosen"
    r"|assign\w*|classified|estimated?|output|vorher\w+|entscheidung\w*|aktion\w*|pr[ée]di[tc]\w*"
    r"|décisions?|decisión|acción|预测.*|預測.*|决策.*|決策.*|行动.*"
)
_TRUTH_WORD = re.compile(
    r"y?true|truth|actuals?|real|reality|observed|obs|reference|state|wahr\w*|tatsächlich\w*"
    r"|réel\w*|vraie?|verdader\w|真实.*|真實.*|实际.*|實際.*"
)
_ACROSS = re.compile(r"→|->|\b(columns?|cols?|across)\b", re.I)
_MOST_SHOWN = 6


def read_loss(path: str | os.PathLike[str], reading: Reading) -> Loss:
    """Read a loss table, and refuse one whose headings say that it is transposed."""
    require_polars()
    # The data's sheet, layout and encoding say nothing about this file, but its locale may.
    table = FileTable(find_files(path)[:1], Reading(decimal=reading.decimal))
    frames = list(table.first.frames(list(table.schema.kinds), set()))
    raw = pl.concat(frames) if frames else table.first.sample
    raw = raw.filter(~empty_rows(raw))
    table_columns = [
        column
        for column in raw
        if not (column.name.startswith(UNNAMED) and column.null_count() == len(column))
    ]
    if len(table_columns) < 2 or not raw.height:
        raise InputError(
            f"{path} is not a loss table. It needs the true classes down its first column, and a "
            "column of costs for each action."
        )
    first, *columns = table_columns
    if _rows_are_actions(first.name, [values.name for values in columns]):
        raise InputError(
            f"The heading of {path} says that its rows are predictions or actions. A loss table "
            "has the true classes down its first column, and the actions across its header:\n"
            f"{_transposed(first, columns)}\n"
            'If its rows are the true classes already, head the first column "true".'
        )
    classes = table.converter({first.name: "text"}, ()).chunk(raw, 0).columns[first.name]
    assert isinstance(classes, Categories)
    if classes.codes.min() < 0:
        raise InputError(
            f"In {path}, row {classes.codes.argmin() + 1} has no class in its first column."
        )
    labels = [classes.labels[code] for code in classes.codes]
    for label in labels:
        if labels.count(label) > 1:
            raise InputError(f"{path} lists the class {quoted(label)} twice.")
    costs = {values.name: _costs(table, values) for values in columns}
    return Loss(
        {
            label: {action: cells[row] for action, cells in costs.items()}
            for row, label in enumerate(labels)
        }
    )


def _words(heading: str) -> list[str]:
    """Split a heading into lower-case words, at punctuation and at the capitals of camelCase."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", heading)
    return re.findall(r"[^\W_]+", spaced.casefold())


def _is_about_actions(heading: str) -> bool | None:
    """Say whether a heading names actions before the truth, or None if it names neither."""
    for word in _words(heading):
        if _ACTION_WORD.fullmatch(word) or _TRUTH_WORD.fullmatch(word):
            return not _TRUTH_WORD.fullmatch(word)
    return None


def _rows_are_actions(corner: str, headings: list[str]) -> bool:
    """Say whether the headings show that the rows are actions, and not true classes.

    The corner cell is read as "rows / columns", unless it says which way one of its parts runs.
    """
    for part in re.split(r"[\\/|,;]", corner):
        about_actions = _is_about_actions(part)
        if about_actions and re.match(r"\s*(cost|loss)\w* (of|per|by|for) ", part, re.I):
            continue  # "cost of each action" describes the cells
        if about_actions is not None:
            return about_actions != bool(_ACROSS.search(part))
    # Headings such as "true bad" and "true good" leave the rows to be the actions.
    return all(len(_words(name)) > 1 and _is_about_actions(name) is False for name in headings)


def _transposed(first: pl.Series, columns: list[pl.Series]) -> str:
    """Write the start of the table as it should be, with its rows and columns exchanged."""
    lines = [["true", *first], *([values.name, *values] for values in columns)]
    shown = [
        [*line[:_MOST_SHOWN], "..."] if len(line) > _MOST_SHOWN else line
        for line in lines[:_MOST_SHOWN]
    ]
    if len(lines) > _MOST_SHOWN:
        shown.append(["..."])
    cells = (("" if cell is None else visible(label_of(cell)) for cell in line) for line in shown)
    return "\n".join(f"  {','.join(line)}" for line in cells)


def _costs(table: FileTable, values: pl.Series) -> list[Cost]:
    """Read one action's costs: each a number, the name of a column, or "" for an empty cell."""
    names: list[str | None] = [None] * len(values)
    if values.dtype == pl.String:
        named = ~Spelling.of(values).readable & ~is_missing(values)
        names = values.str.strip_chars().set(~named, None).to_list()
        values = values.set(named, None)
    converter = replace(table.converter({values.name: "number"}, ()), where=f" of {table.paths[0]}")
    numbers = converter.chunk(values.to_frame(), 0).columns[values.name]
    assert not isinstance(numbers, Categories)
    return [
        name or ("" if math.isnan(cost) else cost)
        for name, cost in zip(names, numbers.tolist(), strict=True)
    ]
