"""The columns that must stay in a model though the response gives no evidence for them.

To leave out a column is to claim that its effect is exactly 0. Any column that goes with it then
takes over its effect, and looks surer than it is.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
from scipy.special import fdtrc

from linbayes.common.arrays import Indices, Vector
from linbayes.core.selection.responses import WorkingResponse
from linbayes.core.selection.stepwise import Inputs, Stepwise, Variable
from linbayes.core.selection.working import WorkingModel

_MOST_CONTRASTS = 6  # of a category in focus, that are each searched for
_LENIENCY = 1.0  # in log evidence. A needless adjustment costs little, and a missed one much.
_ALIKE, _SAME = 0.5, 1 - 1e-9  # squared correlations
_CHANCE = 0.001  # with which groups would differ so much, if they had nothing to do with a variable


def predictors_of(
    number: int,
    variables: Sequence[Variable],
    rows: WorkingResponse,
    most_columns: int,
    products: bool,
) -> dict[Inputs, int]:
    """Return the terms that predict one variable, each with the size that its bends need.

    To adjust for those as well as for what predicts the response is the double selection of
    Belloni, Chernozhukov and Hansen (2014).
    """
    numbers = [at for at in range(len(variables)) if at != number]
    others = [replace(variables[at], is_kept=False) for at in numbers]
    terms: dict[Inputs, int] = {}
    for target in _as_numbers(variables[number]):
        model = WorkingModel(WorkingResponse(target, rows.copies, rows.copies, 0 * target))
        for chosen in Stepwise(model, others, most_columns, products, leniency=_LENIENCY).run():
            term = tuple(numbers[at] for at in chosen.inputs)
            size = min(chosen.size, math.ceil(2 * chosen.edf))
            terms[term] = max(terms.get(term, 1), size)
    return terms


def _as_numbers(variable: Variable) -> list[Vector]:
    if variable.margin.labels:
        return list(variable.leading(_MOST_CONTRASTS))
    present = ~np.isnan(variable.values)
    return [np.where(present, variable.values, variable.values[present].mean())]


def is_confounded_by(variable: Variable, codes: Indices) -> bool:
    """Say whether a variable varies within some groups, and plainly more between them.

    One that is constant within them, as in a cluster trial, can't be told from the groups at all.
    """
    codes = np.unique(codes, return_inverse=True)[1]
    counts = np.bincount(codes)
    n_between, n_within = len(counts) - 1, len(codes) - len(counts)
    for x in _as_numbers(variable) if n_between and n_within else ():
        means = (np.bincount(codes, x) / counts)[codes]
        between, within = means.var(), (x - means).var()
        ratio = between * n_within / (within * n_between) if within > 1e-12 * between else 0.0
        if fdtrc(n_between, n_within, ratio) < _CHANCE:
            return True
    return False


def stand_ins(
    variables: Sequence[Variable], used: Collection[int], rows: WorkingResponse
) -> dict[Inputs, int]:
    """Return a line for each variable that is out, and that the rows can hardly tell from one in.

    A mere copy stays out, since no rows could ever tell their effects apart.
    """
    shares = rows.copies / rows.n
    leading = np.array([np.append(v.leading(1), 0 * shares)[: len(shares)] for v in variables])
    leading = leading.reshape(len(variables), len(shares))
    leading -= (leading @ shares)[:, None]
    leading /= np.sqrt(np.maximum(leading**2 @ shares, 1e-300))[:, None]
    squares = ((leading * shares) @ leading.T) ** 2
    kept = list(used)
    for number in sorted(set(range(len(variables))) - set(used)):
        is_small = len(variables[number].margin.labels) <= 2
        if used and is_small and squares[number, list(used)].max() > _ALIKE:
            kept += [number] if squares[number, kept].max() < _SAME else []
    return {(number,): 1 for number in kept[len(used) :]}
