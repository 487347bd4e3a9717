"""The decision that a report opens with: its actions, their counts, and what they cost or earn."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import polars as pl

from linbayes.core.decision.amounts import UnitLoss
from linbayes.core.decision.loss import Loss, cost_columns, cost_table, least_risk
from linbayes.core.decision.scores import Report
from linbayes.display.rounding import number
from linbayes.errors import listing, quoted
from linbayes.model.data.subsample import SampledTable
from linbayes.model.predicting.prediction import Prediction, predicted_frames
from linbayes.model.predicting.request import Request
from linbayes.model.scoring.evaluation import evaluate
from linbayes.report.scores import Harder


def decision(
    request: Request, table: SampledTable, scores: Report, harder: Sequence[Harder]
) -> list[str]:
    """Return the sentences of the decision, or none if no loss was given."""
    if request.unit_loss is not None:
        sentences = [_total_amount(request, table), _amount_rule(request.unit_loss)]
    elif request.loss is not None:
        sentences = [_action_counts(request, table), _action_rule(request.loss, request.classes)]
    else:
        return []
    cases: list[tuple[str, Report | None]] = [
        ("On rows like these, expect" if harder else "Expect", scores),
        *((f"{test.case}, expect", test.scores) for test in harder),
    ]
    for opening, case_scores in cases:
        if case_scores is None:
            sentences.append(f"{opening} it to do worse.")
        else:
            outcome = _cost_or_profit(case_scores["loss"])
            sentences.append(f"{opening} that to {outcome} a row. {_rivals(case_scores)}")
    return sentences


def _cost_or_profit(loss: float) -> str:
    return f"cost {number(loss)}" if loss >= 0 else f"make a profit of {number(-loss)}"


def _scaling(table: SampledTable) -> tuple[float, str]:
    """Return the factor from the sampled rows to all, and the word that admits to it."""
    factor = table.n_read / len(table.rows)
    return factor, "about " if factor > 1 else ""


def _action_counts(request: Request, table: SampledTable) -> str:
    """Say how often each action is the cheapest, the rarest first."""
    factor, about = _scaling(table)
    scores = evaluate(request, table)
    by_class = list(scores["actions"].values())
    counts = {action: factor * sum(row[action] for row in by_class) for action in by_class[0]}
    total = sum(counts.values())
    if request.state.design.has_trials:
        noun = "trials"
    elif "n_subjects" in scores:
        noun = "subjects"
    else:
        noun = "rows" if round(total) == round(factor * scores["n_rows"]) else "weighted cases"
    chosen = sorted((action for action in counts if counts[action]), key=counts.__getitem__)
    if len(chosen) == 1:
        return f"Choose {quoted(chosen[0])} for all {about}{total:,.0f} of these {noun}."
    phrases = [f"{quoted(action)} for {about}{counts[action]:,.0f}" for action in chosen]
    phrases[0] += f" of {total:,.0f} {noun}"
    return f"Choose {listing(phrases, most=len(phrases))}."


def _total_amount(request: Request, table: SampledTable) -> str:
    factor, about = _scaling(table)
    amounts = pl.concat(predicted_frames(Prediction(request), table, ()))["action"].drop_nulls()
    return (
        f"Choose {about}{number(factor * float(amounts.sum()))} in all for these "
        f"{factor * len(amounts):,.0f} rows, from {number(amounts.to_numpy().min())} to "
        f"{number(amounts.to_numpy().max())} a row."
    )


def _rivals(scores: Report) -> str:
    if "loss_at_mean" in scores:
        return f"Choosing the predicted mean would {_cost_or_profit(scores['loss_at_mean'])}."
    return (
        f"Acting on the most probable class would {_cost_or_profit(scores['loss_most_probable'])}, "
        f"and always choosing {quoted(scores['best_constant_action'])} would "
        f"{_cost_or_profit(scores['loss_best_constant'])}."
    )


def _amount_rule(unit: UnitLoss) -> str:
    if isinstance(unit.under, str) or isinstance(unit.over, str):
        return (
            "For each row, choose the amount that balances its own costs of too few and too many."
        )
    return (
        f"Each unit too few costs {unit.under:g}, and each unit too many {unit.over:g}. So choose "
        f"the amount that is enough {unit.under / (unit.under + unit.over):.0%} of the time."
    )


def _action_rule(loss: Loss, classes: Sequence[str]) -> str:
    """Write the rule of least expected loss: for two classes, the chances where it changes."""
    if len(classes) > 2 or cost_columns(loss):
        return (
            "For each row, weigh each action's costs by the chances of the classes, "
            "and take the cheapest."
        )
    table = cost_table(loss, classes)
    first, second = (costs[:, None] - costs for costs in table)
    ties = np.divide(first, first - second, out=np.zeros_like(first), where=first * second < 0)
    edges = np.unique([0, *ties.ravel(), 1])
    middles = (edges[1:] + edges[:-1]) / 2
    best = least_risk(np.column_stack([1 - middles, middles]), table)[0]
    steps = [
        f"from {100 * edges[change]:.3g}%, {quoted(loss.actions[best[change]])}"
        for change in np.flatnonzero(np.diff(best)) + 1
    ]
    start = quoted(loss.actions[best[0]])
    if not steps:
        return f"Always choose {start}."
    return f"While the chance of {quoted(classes[1])} is low, choose {start}; {'; '.join(steps)}."
