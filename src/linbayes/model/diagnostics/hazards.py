"""The check of proportional hazards."""

from __future__ import annotations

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
from linbayes.model.diagnostics.findings import CHANCE, Evidence, Finding, judged
from linbayes.model.diagnostics.remedies import Remedy
from linbayes.model.state import State

_MATTERS = 0.1  # a drift in the log hazard, as its sd over the rows and the events


def share_ended_before(block: Block, times: Vector) -> Vector:
    """Return one less the Kaplan-Meier curve just before each time: R's scale for `cox.zph`."""
    assert block.bounds is not None
    steps, lasting = product_limit(with_ties(block.bounds), block.weighted(np.ones(len(block))))
    return 1 - np.append(1.0, lasting)[np.searchsorted(steps, times * (1 - 1e-12))]


def drifts(state: State, block: Block, sums: RiskSums) -> list[Evidence]:
    """Return Grambsch and Therneau's score test of each term, on the Kaplan-Meier time scale."""
    size = len(sums.sets.columns) - 1
    owners = [term for term in state.layout.owners if term.columns and term.columns.stop <= size]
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
        evidence.append(Evidence(term.name, claim, test, statistic, is_large))
    return evidence


def proportional_hazards(state: State, rows: Chunk, block: Block, sums: RiskSums) -> Finding | None:
    """Judge the tests for a hazard ratio that changes over time, as R's `cox.zph` makes them."""

    def explain(faults: list[Evidence]) -> tuple[str, Remedy]:
        names = [fault.about for fault in faults]
        text = (
            f"The hazard ratio of {listing(names, most=3)} changes over time, so one number is "
            "only its average, and the curves are wrong early or late. With strata, ask effects "
            "for its effect on survival at a time."
        )
        return text, _remedy(state, rows, names[0])

    clear = "No hazard ratio is seen to drift over time."
    return judged(
        "proportional hazards", drifts(state, block, sums), CHANCE, if_clear=clear, if_fault=explain
    )


def _remedy(state: State, rows: Chunk, name: str) -> Remedy:
    """Return strata in place of a category, or beside a number that is cut at its median."""
    term = next(term for term in state.design.coding.terms if name_of(term) == name)
    column = term[0].node.columns()[0]
    written, values = column_node(column).text, rows.columns[column]
    replaced: tuple[str, ...] = (term[0].node.text,) if len(term) == 1 else ()
    if isinstance(values, np.ndarray) and len(np.unique(values)) > 5:
        written, replaced = f"{written} > {np.median(values):.6g}", ()
    model = "bayes-hazard" if state.bayesian else "cox"
    options = {} if state.method.has_baseline else {"model": model}
    return Remedy((f"strata({written})",), replaced, options=options)
