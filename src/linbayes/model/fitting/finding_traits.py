"""Finding a table's traits before anything else is learned from its rows."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from linbayes.formula.design import Design
from linbayes.formula.expressions import GROUPINGS
from linbayes.model.imputation.belonging import Belonging
from linbayes.model.imputation.imputer import MOST_ROWS
from linbayes.model.imputation.traits import TraitTable
from linbayes.model.rows import UsableRows, usable
from linbayes.model.sampling import all_rows
from linbayes.model.subjects.spans import gathered


def with_traits_shared(
    design: Design, rows: UsableRows
) -> tuple[UsableRows, dict[str, tuple[str, ...]], dict[str, int]]:
    """Return the filled rows, each trait's labels, and the number of its holes that were filled.

    A row that lacks its response may still be the one that has its group's traits.
    """
    grouped = any(node.op in GROUPINGS for node in design.factors)
    if not (rows.optional and (grouped or rows.row_design.unit)):
        return rows, {}, {}
    rows.keep()
    if not rows.parts.fold(len, max):
        raise rows.none_left()
    before = all_rows(rows.parts, MOST_ROWS, "impute")
    needed = {*design.predictors, *rows.row_design.columns}
    placed = partial(usable, rows.row_design, rows.nullable, optional=rows.optional)
    kinds = {name: kind for name, kind in rows.kinds.items() if name in needed}
    every = gathered(rows.table.chunks(kinds).map(placed)) if rows.census().n_dropped else before
    traits = Belonging.of(design, rows.row_design, every or before, rows.optional).trait_labels
    if (every or before).complete(traits).all():
        return rows, traits, {}
    rows = replace(rows, table=TraitTable(rows.table, traits, rows.kinds), _counts={})
    rows.keep()
    after = all_rows(rows.parts, MOST_ROWS, "impute")
    counts = {n: int(after.complete([n]).sum() - before.complete([n]).sum()) for n in traits}
    return rows, traits, {name: count for name, count in counts.items() if count}
