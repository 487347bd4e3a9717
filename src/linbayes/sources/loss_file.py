"""A loss table from a file: true classes down the first column, actions across the header."""

from __future__ import annotations

import os
from dataclasses import replace

import polars as pl

from linbayes.core.common.columns import Categories
from linbayes.core.decision.loss import Cost, Loss
from linbayes.errors import InputError, quoted
from linbayes.sources.files import find_files
from linbayes.sources.header import UNNAMED, empty_rows
from linbayes.sources.numbers import Spelling, is_missing
from linbayes.sources.reading import Reading
from linbayes.sources.tables import FileTable


def read_loss(path: str | os.PathLike[str], reading: Reading) -> Loss:
    # The data's sheet, layout and encoding say nothing about this file, but its locale may.
    table = FileTable(find_files(path)[:1], Reading(decimal=reading.decimal))
    frames = list(table.first.frames(list(table.schema.kinds), set()))
    raw = pl.concat(frames) if frames else table.first.sample
    raw = raw.filter(~empty_rows(raw))
    used = [v for v in raw if not (v.name.startswith(UNNAMED) and v.null_count() == len(v))]
    if len(used) < 2 or not raw.height:
        raise InputError(
            f"{path} is not a loss table. It needs the true classes down its first column, and a "
            "column of costs for each action."
        )
    first, *columns = used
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
            label: {action: cells[at] for action, cells in costs.items()}
            for at, label in enumerate(labels)
        }
    )


def _costs(table: FileTable, values: pl.Series) -> list[Cost]:
    """Numbers, names of columns, and "" where a cell is empty."""
    names: list[str | None] = [None] * len(values)
    if values.dtype == pl.String:
        named = ~Spelling.of(values).readable & ~is_missing(values)
        names, values = (
            values.str.strip_chars().set(~named, None).to_list(),
            values.set(named, None),
        )
    converter = replace(table.converter({values.name: "number"}, ()), where=f" of {table.paths[0]}")
    numbers = converter.chunk(values.to_frame(), 0).columns[values.name]
    assert not isinstance(numbers, Categories)
    return [
        name or ("" if cost != cost else cost)
        for name, cost in zip(names, numbers.tolist(), strict=True)
    ]
