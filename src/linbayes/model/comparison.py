"""`compare`: several formulas on the same rows, in one table."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from linbayes.core.arrays import log_softmax
from linbayes.core.columns import Kind
from linbayes.core.linear.fit import LinearFit
from linbayes.core.notices import announce
from linbayes.errors import InputError
from linbayes.model.fitting import fit_plan
from linbayes.model.kinds import check_name
from linbayes.model.planning import Plan
from linbayes.model.state import State
from linbayes.sources.frames import is_pandas, to_pandas
from linbayes.sources.opening import open_table
from linbayes.sources.reading import Reading


def compare(
    formulas: Sequence[str],
    data: Any,
    model: str = "auto",
    *,
    weights: str | None = None,
    **options: Any,
) -> Any:
    """Fit each formula to the rows that are complete for all of them. Options are as in `fit`.

    The table has one row for each formula, in order: ``formula, n_terms, n_rows, log_evidence,
    probability`` (the posterior's, from equal priors), ``loo_rmse, loo_log_score, aic, bic`` and
    ``note``. Where evidence can't be compared it is null, and the note gives the reason.

    Examples
    --------
    >>> data = {"x": [0, 1, 2, 3, 4, 5, 6], "y": [9.1, 3.9, 1.2, 0.1, 0.9, 4.1, 8.8]}
    >>> compare(["y ~ x", "y ~ poly(x, 2)"], data)["probability"].round(3).to_list()
    [0.0, 1.0]
    """
    check_name(model)
    if isinstance(formulas, str) or not len(formulas):
        raise InputError("compare takes a list of formulas.")
    table = open_table(data, Reading.take_from(options))
    plans = [Plan(formula, table, weights) for formula in formulas]
    needed: dict[str, Kind] = {name: kind for plan in plans for name, kind in plan.kinds.items()}
    states = [fit_plan(plan, model, options, needed) for plan in plans]
    announce(dict.fromkeys(notice for state in states for notice in state.notices))
    for state in states:
        announce(
            replace(notice, text=f"{state.design.text}: {notice.text}")
            for notice in state.fit.notices
        )

    mismatch = _mismatch(states)
    evidence = np.array(
        [math.nan if mismatch else _total(state, "log_evidence") for state in states]
    )
    known, probability = np.isfinite(evidence), np.full(len(states), np.nan)
    if known.any():
        probability[known] = np.exp(log_softmax(evidence[known]))
    frame = pl.DataFrame(
        {
            "formula": [state.design.text for state in states],
            "n_terms": [len(state.design.layout.terms) for state in states],
            "n_rows": [state.fit.n_rows for state in states],
            "log_evidence": evidence,
            "probability": probability,
            "loo_rmse": np.sqrt([_total(state, "loo_rmse", power=2) for state in states]),
            **{
                name: np.array([_total(state, name) for state in states])
                for name in ("loo_log_score", "aic", "bic")
            },
            "note": pl.Series(
                [
                    None if ok else mismatch or _why_none(s)
                    for s, ok in zip(states, known, strict=True)
                ],
                dtype=pl.String,
            ),
        },
        nan_to_null=True,
    )
    return to_pandas(frame) if is_pandas(data) else frame


def _total(state: State, name: str, power: int = 1) -> float:
    """Summed over the responses."""
    parts = state.fit.responses if isinstance(state.fit, LinearFit) else [state.fit]
    return float(sum(part.stats.get(name, math.nan) ** power for part in parts))


def _why_none(state: State) -> str:
    return (
        getattr(state.fit, "no_evidence", None)
        or f"This {state.name} fit has no evidence. Use a Bayesian model."
    )


def _mismatch(states: list[State]) -> str | None:
    if len({(state.name, frozenset(state.design.formula.responses)) for state in states}) > 1:
        return "Evidence can't be compared, because the responses differ."
    if len({getattr(state.fit, "improper", "") for state in states}) > 1:
        return (
            "Evidence can't be compared, because the priors' improper parts differ: some of these "
            "models have a flat intercept and others don't."
        )
    return None
