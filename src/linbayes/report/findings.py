"""What the report opens with, in plain words."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

import numpy as np
import polars as pl

from linbayes.core.common.labels import label_of
from linbayes.core.decision.loss import Loss, cost_columns, cost_table, least_risk
from linbayes.core.linalg.arrays import Vector, or_one
from linbayes.display.results import as_frame
from linbayes.errors import InputError, counted, listing, quoted
from linbayes.model.predicting.denied_means import denial_of_mean
from linbayes.model.predicting.prediction import predicted_frames
from linbayes.model.predicting.request import Request
from linbayes.model.questions import effects
from linbayes.model.questions.averaging import counting
from linbayes.model.questions.effects import Question
from linbayes.model.questions.explain import Explanation
from linbayes.model.questions.settings import Lever
from linbayes.model.sampling import SampledTable
from linbayes.model.state import State
from linbayes.model.subjects.asking import first_spans_of
from linbayes.model.summary import holes_sentence, statistics_of
from linbayes.report.scores import Harder

_MOST_TRIED, _MOST_SHOWN, _MOST_LEVELS = 12, 5, 20
_AVERAGED_ROWS, _PROBABLE = 300, 0.85


def number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value + 0.0:.3g}"


def _chance(state: State, label: str) -> str:
    if state.design.has_trials:
        return f"the chance of {quoted(label) if not state.design.proportion else 'a success'}"
    return f"the chance that {state.layout.response} is {quoted(label)}"


def _subject(state: State) -> str:
    classes, family = state.design.classes, state.method.response_family
    if classes and state.design.has_trials:
        return _chance(state, classes[1])
    if classes:
        events = map(quoted, classes[1:] if len(classes) == 2 else classes)
        return f"the chance that {state.layout.response} is {listing(events, last='or')}"
    if state.design.censored == "Surv":
        return "survival (the time until an event)"
    responses = listing(state.layout.outcomes)
    return f"the {noun} {responses}" if (noun := family.response.noun) else responses


def what_was_fitted(state: State) -> list[str]:
    design, stats = state.design, statistics_of(state)
    used = [name for name in design.predictors if name in design.moving]
    source = f" from {listing(used, most=8)}" if used else ""
    rows = counted(state.fit.n_rows, "row")
    if "n_subjects" in stats:
        rows = f"{counted(stats['n_subjects'], 'subject')} in {counted(stats['n_spans'], 'span')}"
    if state.row_design.sampled:
        rows += f", weighted by {state.weights} to stand for the population that they came from"
    elif state.weights and not design.has_trials and state.fit.n != state.fit.n_rows:
        rows += f", whose weights count as {state.fit.n:,.12g}"
    sentences = [f"The model predicts {_subject(state)}{source}. It learned from {rows}."]
    if state.n_dropped:
        sentences[0] += f" Another {state.n_dropped:,} had missing values, and could not be used."
    sentences += holes_sentence(state)
    if lost := {k: v for k, v in stats.get("missing_information", {}).items() if v is not None}:
        term = max(lost, key=lost.__getitem__)
        sentences.append(f"The holes cost most for {term}: {lost[term]:.0%} of its information.")
    if "n_events" in stats:
        sentences.append(
            f"They hold {counted(stats['n_events'], 'event')}. The other rows count for as long as "
            "they were watched."
        )
    for node in (term.node for term in design.smooths if term.node.op != "s"):
        x, z = (each.name for each in node.children)
        sentences.append(
            f"It lets {x} and {z} act together, as a smooth surface."
            if node.op == "te"
            else f"It lets the slope of {z} change smoothly with {x}."
        )
    if cluster := state.row_design.cluster:
        sentences.append(f"Its intervals allow for the rows of one {cluster} being alike.")
    if "variance_ratio" in stats:
        sentences.append(
            f"The rows vary {stats['variance_ratio']:.2g} times as much as this kind of model "
            "expects, and its intervals are widened to match."
        )
    if state.fit.known_errors:
        sentences.append(f"Each row is an estimate, with the standard error in {state.weights}.")
    for group in (group for group in design.groups if group.is_path):
        sentences.append(
            f"It allows for rows near in {group.levels.node.children[0].name} being alike."
        )
    if curves := [term.node.children[0].name for term in design.smooths if term.node.op == "s"]:
        sentences.append(
            f"It lets the effect of {listing(dict.fromkeys(curves))} bend, "
            "as far as the rows support."
        )
    for name in stats.get("n_groups", {}):
        share = stats["variance_share"][name]
        sentences.append(
            f"It allows for differences between the {stats['n_groups'][name]:,} levels of {name}."
        )
        if share is not None:
            sentences[-1] += (
                f" They make up about {share:.0%} of the variation that the other columns leave."
            )
    if "n_groups" in stats:
        sentences.append("Effects are for the population that those levels come from.")
    if state.ordinal:
        sentences.append("It takes the classes to be in that order, from the lowest up.")
    if design.further.keys() & {"zeros", "hurdle"}:
        sentences.append("It models the zeros apart from the rest. Effects are of both together.")
    if "noise" in design.further:
        sentences.append("It lets the scatter differ from row to row.")
    if design.logged:
        sentences.append("It works on the log scale, where a step of 0.1 is a change of about 10%.")
    if denial := denial_of_mean(state, effects_of=design.predictors):
        sentences.append(f"Any effect on the mean that the rows deny is left out. {denial}")
    return sentences


def _quantiles(request: Request, table: SampledTable, name: str, shares: Any) -> Vector:
    """Values that the column has, with each row counted as in an average."""
    counts, kinds = counting(request, table)
    rows = table.rows.filter(table.rows.complete([name, *kinds]))
    values, weight = np.asarray(rows.columns[name]), counts(rows)
    order = np.argsort(values)
    running = np.cumsum(np.ones(len(rows)) if weight is None else weight[order])
    places = np.searchsorted(running, np.clip(shares, 1e-12, 1 - 1e-12) * running[-1])
    return np.unique(values[order][places])


def _rounded(values: Vector) -> Vector:
    """To three figures of their spacing, and never so far that one nears zero."""
    scales = np.minimum(np.abs(values), np.ptp(values) or 1.0)
    digits = 2 - np.floor(np.log10(or_one(scales))).astype(int)
    return np.unique([round(v, int(n)) for v, n in zip(values.tolist(), digits, strict=True)])


def _as_reported(request: Request, question: Question) -> Question:
    time, at_least = next(iter(request.times), None), _upper_class(request)
    return replace(question, units=request.units, time=time, at_least=at_least)


def _upper_class(request: Request) -> int | None:
    """Ratings are told by the chance of this class or higher, which splits the rows most evenly."""
    if not request.state.has_ratings:
        return None
    shares = request.class_weights.cumsum()[:-1] / request.class_weights.sum()
    return int(np.abs(shares - 0.5).argmin()) + 1


def with_a_time(request: Request, table: SampledTable) -> Request:
    """Survival is told at the first of `times`, or else at about the median time of an event."""
    design = request.state.design
    if request.times or not (design.censored and request.state.method.response_family.of_times):
        return request
    rows = table.rows.filter(
        design.nullable.complete(table.rows, design.formula.responses[0].columns())
    )
    ends = cast(Any, design.bounds(rows))["high"]
    ends = ends[np.isfinite(ends) & (ends > 0)]
    if not len(ends):
        raise InputError(
            "These rows have no events, so give times at which to tell their survival."
        )
    if (last := request.state.fit.last_times) is None:
        last = np.array([np.inf])
    return replace(
        request, times=(min(float(f"{np.median(ends):.2g}"), float(last[last > 0].min())),)
    )


def _compared(request: Request, table: SampledTable, few: SampledTable, name: str) -> Vector:
    """A number's quartiles or, where it may bend, its lowest and highest mean between those."""
    nonlinear = any(node.op != "column" for node in Lever.of(request.state, name).nodes)
    found = _quantiles(
        request, table, name, np.linspace(0.25, 0.75, 7) if nonlinear else [0.25, 0.75]
    )
    found = _rounded(found if len(found) > 1 else _quantiles(request, table, name, [0, 1]))
    if len(found) > 2:
        question = _as_reported(request, Question(name, found))
        means = effects.means(request.state, few, question)["estimate"][-len(found) :]
        found = found[np.unique([np.argmin(means), np.argmax(means)])]
    return found


def _largest(request: Request, table: SampledTable, question: Question) -> list[dict[str, Any]]:
    """The row of the largest effect, if any is defined."""
    rows = as_frame(effects.effects(request.state, table, _as_reported(request, question)))
    defined = rows.drop_nans("estimate").drop_nulls("estimate")
    return defined.sort(pl.col("estimate").abs()).tail(1).to_dicts()


def largest_effects(request: Request, table: SampledTable, level: float) -> list[dict[str, Any]]:
    """One for each column, largest first. A few rows choose them, and all the rows give them."""
    table = first_spans_of(request.state, table)
    state, few = request.state, SampledTable(table, table.schema.kinds, _AVERAGED_ROWS)
    names = [name for name in state.design.predictors if name in state.design.moving]
    found: list[dict[str, Any]] = []
    if len(names) > _MOST_TRIED:
        with suppress(InputError):
            parts = pl.concat(predicted_frames(Explanation(Request(state)), few, ()))
            sizes = {
                term.name: cast(float, term.std() or 0.0) for term in parts if term.dtype.is_float()
            }
            names.sort(
                key=lambda name: (
                    -sum(
                        v
                        for term, v in sizes.items()
                        if name in re.split(r"[^\w.]+", term) or name == term
                    )
                )
            )
    for name in names[:_MOST_TRIED]:
        lever = Lever.of(state, name)
        with suppress(InputError):
            if lever.is_category:
                at: Any = list(lever.levels[:_MOST_LEVELS]) or None
            else:
                at = _compared(request, table, few, name)
            for row in _largest(request, few, Question(name, at, level=level)):
                found.append(row | {"column": name, "at": _pair(lever, at, row["contrast"])})
    found = sorted(found, key=lambda row: -abs(row["estimate"]))[:_MOST_SHOWN]
    if len(few.rows) < len(table.rows):
        for row in found:
            with suppress(InputError):
                question = Question(row["column"], row["at"], level=level)
                row.update(*_largest(request, table, question))
    return sorted(found, key=lambda row: -abs(row["estimate"]))


def _pair(lever: Lever, at: Any, contrast: str) -> list[Any]:
    """The two values that a contrast compares."""
    if not lever.is_category:
        return list(at)
    first = at[0] if at else contrast.rpartition(" - ")[2]
    return [first, contrast.removesuffix(f" - {first}")]


def _change(lever: Lever, pair: Sequence[Any]) -> str:
    dated = lever.kind == "date" and not lever.is_category
    low, high = (str(np.datetime64(round(v), "D")) if dated else label_of(v) for v in pair)
    return f"{high} rather than {low}"


def effect_sentence(request: Request, row: Mapping[str, Any], level: float) -> str:
    state = request.state
    classes, unit, factor = state.design.classes, "", 1
    subject, change = state.layout.outcomes[0], _change(Lever.of(state, row["column"]), row["at"])
    if state.design.logged and request.shift is not None:
        subject = state.design.logged[0]
    subject = row.get("response", subject)
    if classes:
        subject, unit, factor = (
            _chance(state, row.get("class", classes[1])),
            " percentage points",
            100,
        )
    if (upper := _upper_class(request)) is not None:
        subject = _chance(state, classes[upper]) + (" or above" if upper + 1 < len(classes) else "")
    if request.times:
        subject, unit, factor = (
            f"the chance of surviving past {request.times[0]:g}",
            " percentage points",
            100,
        )
    sign = math.copysign(factor, row["estimate"])
    text = (
        f"Where {row['column']} is {change}, {subject} is {number(sign * row['estimate'])}"
        f"{unit} {'higher' if sign > 0 else 'lower'}"
    )
    if row["lower"] is None or math.isnan(row["lower"]):
        return f"{text}."
    low, high = sorted([sign * row["lower"], sign * row["upper"]])
    text += f" ({100 * level:g}% interval: {number(low)} to {number(high)})."
    return text + _doubt(row, sign) if low < 0 else text


def _doubt(row: Mapping[str, Any], sign: float) -> str:
    """For an interval that holds zero."""
    if (above := row.get("p_positive")) is not None:
        chance, way = (above, "higher") if sign > 0 else (1 - above, "lower")
        if chance >= _PROBABLE:
            return f" It is probably {way}, with a chance of {chance:.0%}, but that is not settled."
    elif (row.get("p_value") or 1.0) / 2 <= 1 - _PROBABLE:
        return " The rows lean that way, but don't rule out no effect."
    return " It may well be the other way, or nothing."


def how_well_when(request: Request, harder: Harder, level: float) -> str:
    if harder.scores is None or not (found := how_well(request, harder.scores, level)):
        return harder.how
    return " ".join([f"{harder.case}, {found[0][0].lower()}{found[0][1:]}", *found[1:], harder.how])


def how_well(request: Request, scores: Mapping[str, Any], level: float) -> list[str]:
    state = request.state
    if state.design.classes:
        counts = [sum(row.values()) for row in scores["confusion"].values()]
        sentences = [
            f"Its most probable class is right {scores['accuracy']:.1%} of the time. "
            "Always guessing the commonest class would be right "
            f"{max(counts) / sum(counts):.1%} of the time."
        ]
        if len(counts) == 2 and scores["auc"] is not None:
            other, event = map(quoted, state.design.classes)
            sentences.append(
                f"Given one row that is {event} and one that is {other}, it tells which is which "
                f"{scores['auc']:.0%} of the time."
            )
        return sentences
    if state.design.censored:
        if scores["concordance"] is None:
            return []
        which = "has its event first" if state.design.censored == "Surv" else "is the lower"
        return [f"Given two rows, it tells which {which} {scores['concordance']:.0%} of the time."]
    sentences, outcomes = [], state.layout.outcomes
    for name in outcomes:
        rmse, coverage = (
            scores[key] if len(outcomes) == 1 else scores[key][name] for key in ("rmse", "coverage")
        )
        covered = (
            ""
            if coverage is None
            else f", and {coverage:.1%} of the values lie in their {100 * level:g}% interval"
        )
        shown = state.design.logged[0] if state.design.logged and request.units else name
        sentences.append(f"Predictions of {shown} typically miss by {number(rmse)}{covered}.")
    return sentences


def decision(request: Request, scores: Mapping[str, Any], harder: Sequence[Harder]) -> list[str]:
    if not (request.unit_loss or request.loss):
        return []
    found = [_rule_in_words(request)]
    usual = "On rows like these, expect" if harder else "Expect"
    for opening, own in (usual, scores), *((f"{h.case}, expect", h.scores) for h in harder):
        if own is None:
            found.append(f"{opening} it to cost more.")
        else:
            found.append(f"{opening} that to cost {number(own['loss'])} a row. {_rivals(own)}")
    return found


def _rivals(scores: Mapping[str, Any]) -> str:
    if "loss_at_mean" in scores:
        return f"Choosing the predicted mean would cost {number(scores['loss_at_mean'])}."
    return (
        f"Acting on the most probable class would cost {number(scores['loss_most_probable'])}, and "
        f"always choosing {quoted(scores['best_constant_action'])} would cost "
        f"{number(scores['loss_best_constant'])}."
    )


def _rule_in_words(request: Request) -> str:
    if (unit := request.unit_loss) is None:
        return _rule(cast(Loss, request.loss), request.classes)
    if isinstance(unit.under, str) or isinstance(unit.over, str):
        return (
            "For each row, choose the amount that balances its own costs of too few and too many."
        )
    return (
        f"Each unit too few costs {unit.under:g}, and each unit too many {unit.over:g}. So choose "
        f"the amount that is enough {unit.under / (unit.under + unit.over):.0%} of the time."
    )


def _rule(loss: Loss, classes: Sequence[str]) -> str:
    if len(classes) > 2 or cost_columns(loss):
        return (
            "For each row, weigh each action's costs by the chances of the classes, "
            "and take the cheapest."
        )
    table = cost_table(loss, classes)
    first, second = (table[at][:, None] - table[at] for at in (0, 1))
    ties = np.divide(first, first - second, out=np.zeros_like(first), where=first * second < 0)
    edges = np.unique([0, *ties.ravel(), 1])
    middles = (edges[1:] + edges[:-1]) / 2
    best = least_risk(np.column_stack([1 - middles, middles]), table)[0]
    steps = [
        f"from {100 * edges[at]:.3g}%, {quoted(loss.actions[best[at]])}"
        for at in np.flatnonzero(np.diff(best)) + 1
    ]
    start = quoted(loss.actions[best[0]])
    if not steps:
        return f"Always choose {start}."
    return f"While the chance of {quoted(classes[1])} is low, choose {start}; {'; '.join(steps)}."
