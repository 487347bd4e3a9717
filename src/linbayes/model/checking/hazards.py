"""The check of proportional hazards, and the residuals of a hazard model."""

from __future__ import annotations

import math

import numpy as np

from linbayes.core.common.columns import Chunk
from linbayes.core.decision.survival_scores import product_limit
from linbayes.core.families.weibull import Weibull
from linbayes.core.fits.fit import linear
from linbayes.core.inference.misfit import Residuals, chi_square_test, score_statistic
from linbayes.core.linalg.arrays import Vector, dense, or_one
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.bounds import is_exact, with_ties
from linbayes.core.summaries.risk_sets import RiskSets, RiskSums
from linbayes.errors import listing
from linbayes.formula.expressions import column_node
from linbayes.formula.terms.interaction import name_of
from linbayes.model.checking.examination import MOST_COLUMNS
from linbayes.model.checking.findings import CHANCE, Evidence, Finding, judged
from linbayes.model.checking.remedies import Remedy
from linbayes.model.state import State

_MATTERS = 0.1  # a drift in the log hazard, as its sd over the rows and the events


def risk_sums(state: State, block: Block) -> RiskSums | None:
    """At the model's own hazard ratios. None if it has none, or the rows have no events."""
    (predictor,) = linear(state.fit).predictors()
    if state.design.censored != "Surv" or block.bounds is None or not is_exact(block.bounds).any():
        return None
    eta, weight = predictor.eta(block)[0], block.weighted(np.ones(len(block)))
    if isinstance(predictor.family, Weibull) and not state.precisions:  # which vary its shape
        eta = -eta / math.sqrt(predictor.family.dispersion)
    elif not state.method.has_baseline:
        return None
    x = dense(block.x[:, : min(state.layout.n_plain, 4 * MOST_COLUMNS)])
    x = x - weight @ x / weight.sum()
    x /= or_one(np.sqrt(weight @ x**2 / weight.sum()))
    sets = RiskSets.of(x, block.bounds, block.stratum, len(state.layout.strata) or 1, weight)
    return sets.at(eta - np.median(eta))


def martingale_residuals(sums: RiskSums) -> Residuals:
    """Each row's events less those expected of it."""
    counts, events = sums.sets.weight, np.zeros(len(sums.eta))
    events[sums.sets.spans.events] = 1.0
    expected = np.maximum(sums.expected() / counts, 1e-12)
    return Residuals((events - expected) / np.sqrt(expected), np.sqrt(expected), counts)


def share_ended_before(block: Block, times: Vector) -> Vector:
    """Return one less the Kaplan-Meier curve just before each time: R's scale for `cox.zph`."""
    assert block.bounds is not None
    steps, lasting = product_limit(with_ties(block.bounds), block.weighted(np.ones(len(block))))
    return 1 - np.append(1.0, lasting)[np.searchsorted(steps, times * (1 - 1e-12))]


def drifts(state: State, block: Block, sums: RiskSums) -> list[Evidence]:
    """Return Grambsch and Therneau's score test of each term, on that scale of time."""
    size = len(sums.sets.columns) - 1
    owners = [term for term in state.layout.owners if term.columns and term.columns.stop <= size]
    if not owners:
        return []
    counts = sums.efron(0, 0)
    drift = share_ended_before(block, np.concatenate(sums.sets.times.times))
    drift -= counts @ drift / counts.sum()
    mixed, inverse = (
        sums.information(drift),
        np.linalg.pinv(sums.information(), 1e-10, hermitian=True),
    )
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
    def fault(faults: list[Evidence]) -> tuple[str, Remedy]:
        names = [each.about for each in faults]
        text = (
            f"The hazard ratio of {listing(names, most=3)} changes over time, so one number is "
            "only its average, and the curves are wrong early or late. With strata, ask effects "
            "for its effect on survival at a time."
        )
        return text, _remedy(state, rows, names[0])

    clear = "No hazard ratio is seen to drift over time."
    return judged(
        "proportional hazards", drifts(state, block, sums), CHANCE, if_clear=clear, if_fault=fault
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
