"""The degrees of freedom that groups leave for testing a curve that varies only between them."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from linbayes.core.linalg.arrays import or_one
from linbayes.core.posterior.conditionals import Conditionals
from linbayes.core.posterior.factored import Factored
from linbayes.core.summaries.layout import Layout

_CONSTANT = 1e-8  # the share of a column's squares within levels, below which it is rounding


def between_group_dofs(
    posterior: object, layout: Layout, ranks: Mapping[str, float]
) -> dict[str, float]:
    """Return the error degrees of freedom of each smooth that is constant within some groups.

    Satterthwaite's are too many there: a curve that follows the groups by chance takes their
    variance with it, and seems to be judged against the rows. These are the groups, less the
    plain columns that vary only between them, less two for each direction in which such a curve
    bends, since the rows choose its smoothness too.
    """
    dofs: dict[str, float] = {}
    if not (isinstance(posterior, Factored) and isinstance(posterior.nodes, Conditionals)):
        return dofs
    cross, size = posterior.nodes.information, layout.n_own + 1
    if isinstance(cross, np.ndarray):
        return dofs
    for at, group in enumerate(layout.groups):
        if group.timeline or not group.is_intercept(0) or any(group.labels[:1]):
            continue
        totals = cross.level_totals(posterior.structure, at)[:size]
        squares = cross.plain_diagonal(size)[0]
        is_between = totals**2 @ (1 / or_one(totals[0])) >= (1 - _CONSTANT) * squares
        smooths = [s for s in layout.smooths if s.columns and s.columns.stop < size]
        smooths = [s for s in smooths if is_between[1:][s.columns].all()]
        used = is_between[: layout.n_plain + 1].sum()
        used += 2 * sum(max(ranks[s.name] - len(s.lines), 0.0) for s in smooths)
        for smooth in smooths:
            dof = max(np.count_nonzero(totals[0]) - used, 1.0)
            dofs[smooth.name] = min(dofs.get(smooth.name, math.inf), float(dof))
    return dofs
