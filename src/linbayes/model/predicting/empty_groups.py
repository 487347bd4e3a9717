"""A row whose group is not known is predicted as one of a new group."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from linbayes.common.columns import Categories, Chunk
from linbayes.formula.terms.group import EMPTY
from linbayes.model.state import State


def with_empty_groups_named(state: State, rows: Chunk, apart: Collection[str] = ()) -> Chunk:
    """Label the empty cells of each column that only names groups, but for those `apart`."""
    design = state.design
    if not (design.groups or design.visits) or rows.complete().all():
        return rows
    of_series = (group.levels.node.columns() for group in design.groups if group.is_series)
    names = design.dispensable.difference(state.fillable, apart, *of_series) & rows.columns.keys()
    for group in design.groups:
        for part in group.levels.node.children:
            names -= set() if part.is_column else set(part.columns())
    named = {}
    for name in names:
        if design.kinds[name] != "date" and not (is_known := rows.complete([name])).all():
            known = Categories.of(
                rows.columns[name][is_known], boolean=design.kinds[name] == "boolean"
            )
            labels = tuple(dict.fromkeys((*known.labels, EMPTY)))
            codes = np.full(len(rows), labels.index(EMPTY))
            codes[is_known] = known.codes
            named[name] = Categories(codes, labels)
    return replace(rows, columns={**rows.columns, **named}) if named else rows
