"""The check that a group's effects on competing causes are independent, as the model takes them."""

from __future__ import annotations

from itertools import combinations

import numpy as np

from linbayes.common.arrays import Vector
from linbayes.core.fits.fit import linear
from linbayes.core.inference.residual_tests import chi_square_test
from linbayes.errors import quoted
from linbayes.model.diagnostics.findings import CHANCE, Evidence, Finding, judged
from linbayes.model.diagnostics.remedies import Remedy
from linbayes.model.state import State

_MATTERS = 0.04  # a covariance of two log hazards, which moves a chance by up to half a point


def _effects(state: State, grouping: int) -> Vector:
    """Return the posterior mean of each level's first effect, about the mean of those."""
    means: Vector = linear(state.fit).posterior.level_means[grouping][0]
    return means - means.mean()


def shared_groups(state: State) -> Finding | None:
    """Test whether the levels that have a high rate of one cause have a high rate of another."""
    evidence = []
    for grouping, group in enumerate(state.layout.groups):
        for first, second in () if group.timeline else combinations(state.causes, 2):
            products = _effects(first, grouping) * _effects(second, grouping)
            statistic = products.sum() ** 2 / max(products @ products, np.finfo(float).tiny)
            claim = (
                f"the effects of {group.name} on {quoted(first.cause)} and "
                f"{quoted(second.cause)} go together"
            )
            size = abs(float(products.mean()))
            test = chi_square_test(float(statistic), 1)
            evidence.append(Evidence(group.name, claim, test, size, size > _MATTERS))

    def explain(faults: list[Evidence]) -> tuple[str, Remedy]:
        text = (
            f"The rows show that {faults[0].claim}, and the model takes them to be independent. "
            "Answers for known levels stand, but those for the population or for a new level are "
            "a little off."
        )
        advice = (
            'Give groups="known" to means and effects, or fit with '
            f"cluster={quoted(faults[0].about)} in place of the group term"
        )
        return text, Remedy(advice=advice)

    clear = "No group's effects on different causes are seen to go together."
    return judged("shared groups", evidence, CHANCE, if_clear=clear, if_fault=explain)
