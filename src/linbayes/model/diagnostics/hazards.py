"""The check of proportional hazards."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from linbayes.common.arrays import Vector
from linbayes.common.columns import Chunk
from linbayes.core.decision.survival_scores import product_limit
from linbayes.core.inference.residual_tests import chi_square_test, score_statistic
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.bounds import with_ties
from linbayes.core.summaries.risk_sets import RiskSums
from linbayes.errors import listing
from linbayes.formula.expressions import column_node
from linbayes.formula.terms.interaction import name_of
from linbayes.model.diagnostics.findings import Evidence, Finding, chance_for, judged
from linbayes.model.diagnostics.remedies import Remedy
from linbayes.model.state import State

_CHECK = "proportional hazards"
_MOST_LEVELS = 10  # of a category, past which strata are the remedy
_MOST_NAMED = 3  # terms that drift, in a finding and in its remedy
_MATTERS = 0.1  # a drift in the log hazard, as its sd over the rows and the events


def share_ended_before(block: Block, times: Vector) -> Vector:
    """Return one less the Kaplan-Meier curve just before each time: R's scale for `cox.zph`."""
    assert block.bounds is not None
    steps, lasting = product_limit(with_ties(block.bounds), block.weighted(np.ones(len(block))))
    return 1 - np.append(1.0, lasting)[np.searchsorted(steps, times * (1 - 1e-12))]


def n_plain_in(state: State, sums: RiskSums) -> int:
    """Count the design's first columns that the sums have, before any of ratios over time."""
    varying = state.layout.varying
    return sums.sets.n_slopes - (0 if varying is None else len(varying.owners))


def drifts(state: State, block: Block, sums: RiskSums) -> list[Evidence]:
    """Return Grambsch and Therneau's score test of each term, on the Kaplan-Meier time scale.

    A ratio that the model lets vary is not tested, and the other tests allow for it.
    """
    size, varying = n_plain_in(state, sums), state.layout.varying
    owners = [term for term in state.layout.owners if term.columns and term.columns.stop <= size]
    if varying is not None:
        owners = [term for term in owners if term.columns.start not in varying.sources]
    if not owners:
        return []
    counts = sums.efron(0, 0)
    drift = share_ended_before(block, np.concatenate(sums.sets.times.times))
    drift -= counts @ drift / counts.sum()
    mixed = sums.information(drift)
    inverse = np.linalg.pinv(sums.information(), 1e-10, hermitian=True)
    gradient = sums.gradient(drift) - mixed @ inverse @ sums.gradient()
    information = sums.information(drift**2) - mixed @ inverse @ mixed
    evidence = []
    for term in owners:
        places = np.array(term.columns)
        statistic, dof = score_statistic(
            gradient[places], information[np.ix_(places, places)], counts.sum()
        )
        claim = f"the hazard ratio of {term.name} changes over time"
        is_large = (statistic - dof) / counts.sum() > _MATTERS**2
        test = chi_square_test(statistic, dof)
        # A statistic is the larger for having more levels, so terms are ranked by their p-values.
        surprise = -math.log(test.p_value) if test.p_value else statistic
        evidence.append(Evidence(term.name, claim, test, surprise, is_large))
    return evidence


def proportional_hazards(state: State, rows: Chunk, block: Block, sums: RiskSums) -> Finding | None:
    """Judge the tests for a hazard ratio that changes over time, as R's `cox.zph` makes them."""

    def explain(faults: list[Evidence]) -> tuple[str, Remedy]:
        names = [fault.about for fault in faults]
        text = (
            f"The hazard ratio of {listing(names, most=_MOST_NAMED)} changes over time, so one "
            "number is only its average, and the curves are wrong early or late."
        )
        first, *others = (_remedy(state, rows, name) for name in names[:_MOST_NAMED])
        # Strata may take the place of other terms, so they are tried one at a time.
        if first.has_scales:
            further = (term for other in others if other.has_scales for term in other.add)
            first = replace(first, add=(*first.add, *further))
        return text, first

    clear, evidence = "No hazard ratio is seen to drift over time.", drifts(state, block, sums)
    if free := [term.node.children[0].name for term in state.design.over_time]:
        allowed = f"The model lets the hazard ratio of {listing(free, most=3)} change over time."
        if not evidence:
            return Finding(_CHECK, "note", allowed)
        clear = f"{allowed} No other is seen to drift."
    return judged(_CHECK, evidence, chance_for(state), if_clear=clear, if_fault=explain)


def _remedy(state: State, rows: Chunk, name: str) -> Remedy:
    """Return a ratio that varies with time, or strata for a term that can't have one.

    Those take the place of a category, or stand beside a number that is cut at its median.
    """
    term = next(term for term in state.design.coding.terms if name_of(term) == name)
    model = "bayes-hazard" if state.bayesian else "cox"
    options = {} if state.method.has_baseline else {"model": model}
    if len(term) == 1 and not term[0].basis and len(term[0].levels) <= _MOST_LEVELS:
        return Remedy((f"tv({term[0].node.text})",), options=options, has_scales=True)
    column = term[0].node.columns()[0]
    written, values = column_node(column).text, rows.columns[column]
    replaced: tuple[str, ...] = (term[0].node.text,) if len(term) == 1 else ()
    if isinstance(values, np.ndarray) and len(np.unique(values)) > 5:
        written, replaced = f"{written} > {np.median(values):.6g}", ()
    return Remedy((f"strata({written})",), replaced, options=options)
