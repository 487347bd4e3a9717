"""Refusing a mean that comes from logs where the training rows deny it, with a model that won't."""

from __future__ import annotations

import json
from collections.abc import Iterable

import numpy as np

from linbayes.common.arrays import Mask
from linbayes.common.columns import Chunk
from linbayes.core.inference.retransformation import ColumnCells, Denial
from linbayes.errors import InputError, quoted
from linbayes.formula.expressions import column_node
from linbayes.formula.responses.logs import unlogged_response
from linbayes.model.responses.registry import response_of
from linbayes.model.state import State

_FIFTHS = 4  # a number with this many cells has values enough for a smooth
FEW_ROWS = 0.1  # the share of the rows that may deny their mean, and leave the others theirs


def denial_of_mean(
    state: State, columns: Iterable[str] | None = None, *, effects_of: Iterable[str] = ()
) -> str | None:
    """Return why means have no answer, if the rows deny them in all or along one of the columns.

    By default those are all the model's. The differences along `effects_of` must be right too.
    """
    if (retransformation := state.retransformation) is None:
        return None
    # The empty name stands for all the rows together.
    names = retransformation.columns if columns is None else ["", *columns]
    compared = set(effects_of)
    denials = (retransformation.denial(name, of_effect=name in compared) for name in names)
    if (denial := max(filter(None, denials), key=lambda d: bool(d.column), default=None)) is None:
        return None
    response = unlogged_response(state.design.formula.responses[0])
    where = _where(retransformation.columns, denial)
    return (
        f"The rows deny this model's mean of {response}: {where}, "
        f"theirs is {denial.observed:.4g} and the model's is {denial.expected:.4g}. A mean that is "
        "worked out from logs needs them to fit, with the same noise in every row. Medians and "
        f"quantiles stand. For means, use {_remedy(state, response)}."
    )


def require_mean(
    state: State, columns: Iterable[str] | None = None, *, effects_of: Iterable[str] = ()
) -> None:
    """Refuse what `denial_of_mean` finds."""
    if (text := denial_of_mean(state, columns, effects_of=effects_of)) is not None:
        raise InputError(text)


def denies_all_rows(state: State) -> bool:
    """Say whether so many training rows deny their means that no row is to have one."""
    return state.retransformation is not None and state.retransformation.denied_share > FEW_ROWS


def denied_rows(state: State, rows: Chunk) -> Mask:
    """Return which of these rows are like the training rows that deny their mean."""
    retransformation, denied = state.retransformation, np.full(len(rows), denies_all_rows(state))
    if retransformation is None or not retransformation.denied_share or denied.all():
        return denied
    for name in retransformation.columns.keys() & rows.columns.keys():
        if (chosen := retransformation.denied_cells(name)).any():
            known, boolean = rows.complete([name]), state.design.kinds[name] == "boolean"
            values = rows.columns[name][known]
            denied[known] |= retransformation.columns[name].holding(values, chosen, boolean=boolean)
    return denied


def _where(columns: dict[str, ColumnCells], denial: Denial) -> str:
    """Describe the training rows whose mean is unlike the model's."""
    cells, cell = columns[denial.column], denial.cell
    if cells.labels:
        return f"where {denial.column} is {quoted(cells.labels[cell])}"
    ends = []
    if cell > 0:
        ends.append(f"at least {cells.edges[cell - 1]:.4g}")
    if cell < len(cells.edges):
        ends.append(f"under {cells.edges[cell]:.4g}")
    return f"where {denial.column} is {' and '.join(ends)}" if ends else "over all of them"


def _remedy(state: State, response: str) -> str:
    """Return a call that fits the mean itself, with the same terms and the same rows."""
    retransformation, design, row_design = state.retransformation, state.design, state.row_design
    assert retransformation is not None
    is_censored = response_of(state).is_censored
    denied = [name for name in design.predictors if retransformation.denial(name, of_effect=True)]
    smoothed = {name for term in design.smooths for name in term.node.columns()}
    smooths = [
        f" + s({column_node(name).text})"
        for name in denied
        if len(retransformation.columns[name].edges) + 1 >= _FIFTHS and name not in smoothed
    ]
    terms = design.text.partition("~")[2].strip()
    if not state.method.sandwiched:
        terms += "".join(smooths)
    options: dict[str, object] = dict(design.further)
    if is_censored and denied:  # what a bound hides is then filled in with the right variance
        options.setdefault("noise", " + ".join(column_node(name).text for name in denied))
    if row_design.weights is not None:
        options |= {"weights": row_design.weights, "weight_type": row_design.weight_type}
    options |= row_design.label_columns
    model = "bayes-gamma"
    if retransformation.least <= 0:
        model = "bayes-linear" if retransformation.least < 0 or is_censored else "bayes-tweedie"
    given = [f"{name}={_literal(value)}" for name, value in options.items()]
    if state.imputation:
        given.append("impute=True")
    arguments = [_literal(f"{response} ~ {terms}"), "data", _literal(model), *given]
    return f"lb.fit({', '.join(arguments)})"


def _literal(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
