"""Finding a table's traits before anything else is learned from its rows.

A trait is a predictor that is constant within each group, so any row of a group can fill it in.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import NamedTuple

from linbayes.formula.design import Design
from linbayes.model.data.complete_rows import UsableRows, usable
from linbayes.model.data.subsample import all_rows
from linbayes.model.imputation.traits import TraitTable
from linbayes.model.subjects.spans import gathered


class SharedTraits(NamedTuple):
    """The columns that label each trait's groups, and the number of its holes that were filled."""

    labels: dict[str, tuple[str, ...]]
    n_filled: dict[str, int]


def with_traits_shared(design: Design, rows: UsableRows) -> tuple[UsableRows, SharedTraits]:
    """Fill each trait's holes from the other rows of the same group.

    A row that lacks its response may still be the one that has its group's traits.
    """
    # A fit that doesn't impute has no need to load these.
    from linbayes.model.imputation.belonging import Belonging
    from linbayes.model.imputation.imputer import MOST_ROWS

    row_design = rows.row_design
    if not (rows.optional and (design.formula.varying or row_design.unit)):
        return rows, SharedTraits({}, {})
    rows.keep()
    if not rows.parts.fold(len, max):
        raise rows.none_left()
    before = donors = all_rows(rows.parts, MOST_ROWS, "impute")
    if rows.census().n_dropped:
        needed = {*design.predictors, *row_design.columns}
        kinds = {name: kind for name, kind in rows.kinds.items() if name in needed}
        usable_rows = partial(usable, row_design, rows.nullable, optional=rows.optional)
        donors = gathered(rows.table.chunks(kinds).map(usable_rows)) or before
    traits = Belonging.of(design, row_design, donors, rows.optional).trait_labels
    if donors.complete(traits).all():
        return rows, SharedTraits(traits, {})
    rows = replace(rows, table=TraitTable(rows.table, traits, rows.kinds))
    rows.keep()
    after = all_rows(rows.parts, MOST_ROWS, "impute")
    gains = {n: int(after.complete([n]).sum() - before.complete([n]).sum()) for n in traits}
    return rows, SharedTraits(traits, {name: gain for name, gain in gains.items() if gain})
