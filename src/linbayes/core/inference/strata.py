"""This module finds the degrees of freedom for testing a curve that varies only between groups."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from linbayes.common.arrays import or_one
from linbayes.core.posterior.posterior import Posterior
from linbayes.core.summaries.layout import Layout

_CONSTANT = 1e-8  # the share of a column's squares within levels, below which it is rounding


def between_group_dofs(
    posterior: Posterior | None, layout: Layout, ranks: Mapping[str, float]
) -> dict[str, float]:
    """Return the error degrees of freedom of each smooth that is constant within some groups.

    Satterthwaite's are too many there: a curve that follows the groups by chance takes their
    variance with it, and seems to be judged against the rows. These are the groups, less the
    plain columns that vary only between them, less two for each direction in which such a curve
    bends, since the rows choose its smoothness too.
    """
    dofs: dict[str, float] = {}
    mixture = None if posterior is None else posterior.as_mixture
    if mixture is None or mixture.conditionals is None:
        return dofs
    information = mixture.conditionals.information
    if isinstance(information, np.ndarray):  # the model then has no groups
        return dofs
    size = layout.n_own + 1
    for grouping, group in enumerate(layout.groups):
        if group.timeline or not group.is_intercept(0) or any(group.labels[:1]):
            continue
        totals = information.level_totals(mixture.structure, grouping)[:size]
        squares = information.plain_diagonal(size)[0]
        # A column is constant within the levels if their means explain all its sum of squares.
        is_between = totals**2 @ (1 / or_one(totals[0])) >= (1 - _CONSTANT) * squares
        smooths = [s for s in layout.smooths if s.columns and s.columns.stop < size]
        smooths = [s for s in smooths if is_between[1:][s.columns].all()]
        used = is_between[: layout.n_plain + 1].sum()
        used += 2 * sum(max(ranks[s.name] - len(s.lines), 0.0) for s in smooths)
        for smooth in smooths:
            dof = max(np.count_nonzero(totals[0]) - used, 1.0)
            dofs[smooth.name] = min(dofs.get(smooth.name, math.inf), float(dof))
    return dofs
