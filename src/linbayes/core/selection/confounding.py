"""The columns that must stay in a model though the response gives no evidence for them.

To leave out a column is to claim that its effect is exactly 0. Any column that goes with it then
takes over its effect, and looks surer than it is.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from linbayes.core.selection.responses import WorkingResponse
from linbayes.core.selection.stepwise import Inputs, Stepwise, Variable
from linbayes.core.selection.working import WorkingModel

_MOST_CONTRASTS = 6  # of a category in focus, that are each searched for
_LENIENCY = 1.0  # in log evidence. A needless adjustment costs little, and a missed one much.
_ALIKE, _SAME = 0.5, 1 - 1e-9  # squared correlations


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
    focus = variables[number]
    numbers = [at for at in range(len(variables)) if at != number]
    others = [replace(variables[at], is_kept=False) for at in numbers]
    if focus.margin.labels:
        targets = list(focus.leading(_MOST_CONTRASTS))
    else:
        present = ~np.isnan(focus.values)
        targets = [np.where(present, focus.values, focus.values[present].mean())]
    terms: dict[Inputs, int] = {}
    for target in targets:
        model = WorkingModel(WorkingResponse(target, rows.copies, rows.copies, 0 * target))
        for chosen in Stepwise(model, others, most_columns, products, leniency=_LENIENCY).run():
            term = tuple(numbers[at] for at in chosen.inputs)
            size = min(chosen.size, math.ceil(2 * chosen.edf))
            terms[term] = max(terms.get(term, 1), size)
    return terms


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
