"""What a search has to say beside its formula: what matters, what is out, and what is suspect."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from linbayes.common.arrays import runs, with_ties
from linbayes.core.fits.fit import linear
from linbayes.core.selection.stepwise import unexplained_by
from linbayes.formula.design import Design
from linbayes.formula.expressions import column_node
from linbayes.model.questions.explain import contributions
from linbayes.model.searching.examples import Examples
from linbayes.model.state import State

# Of the response's variance, the most that a column leaves if it gives the answer away.
_GIVEN_AWAY = 0.02
_GIVEN_AWAY_CLASS = 0.1


def giveaways(examples: Examples) -> Iterator[str]:
    """Yield a warning for each column that alone says nearly all that there is to say."""
    response = examples.candidates.response
    most = _GIVEN_AWAY_CLASS if examples.design.classes else _GIVEN_AWAY
    for node, variable in zip(examples.nodes, examples.variables, strict=True):
        left = max(unexplained_by(variable, rows) for rows in examples.responses)
        if left <= most:
            column = column_node(node.columns()[0]).text
            yield (
                f"{node.name} gives the answer away: alone it explains {1 - left:.1%} of "
                f"{response}. If it is known only once {response} is, the model will fail on new "
                f'rows. Then leave it out: "- {column}".'
            )


def ranked_terms(state: State, examples: Examples) -> dict[str, float]:
    """Return the sd over the rows of each term's part of the linear predictor, largest first."""
    rows, (predictor,) = examples.rows, linear(state.fit).predictors()
    by_run = [
        contributions(state, predictor, state.design.encode(rows.take(run)))
        for run in runs(np.arange(len(rows)), state.design.block_rows)
    ]
    sds = {}
    idle = {node.name for node in state.design.formula.factors() if node.is_only_doubt}
    for name in list(by_run[0])[1:]:  # the first is the baseline
        if name in idle:
            continue
        parts = np.vstack([by_term[name] for by_term in by_run])
        variances = np.average(parts**2, axis=0, weights=examples.shares)
        sds[name] = float(np.sqrt(variances.mean()))
    return dict(sorted(sds.items(), key=lambda pair: -float(with_ties(pair[1]))))


def reasons_left_out(examples: Examples, design: Design) -> dict[str, str]:
    """Say of each candidate that is in no term why it is not."""
    out = (name for name in examples.candidates.columns if name not in design.predictors)
    tried = {name for node in examples.nodes for name in node.columns()}
    return {name: "no evidence" if name in tried else examples.set_aside[name] for name in out}
