"""What a report says of the model that was fitted, and of how well it predicts."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from linbayes.errors import counted, listing, quoted
from linbayes.model.checking.scoring import labelled_rows
from linbayes.model.predicting.denied_means import denial_of_mean
from linbayes.model.predicting.request import Request
from linbayes.model.questions.averaging import counting
from linbayes.model.sampling import SampledTable, concatenated
from linbayes.model.state import State
from linbayes.model.summary import holes_sentence, statistics_of
from linbayes.report.scores import Harder
from linbayes.report.wording import chance_of, number


def _subject(state: State) -> str:
    classes, family = state.design.classes, state.method.response_family
    if classes and state.design.has_trials:
        return chance_of(state, classes[1])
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


def baseline_errors(request: Request, table: SampledTable) -> list[float]:
    """Return, for each response of numbers, the root mean square error of guessing its mean."""
    design = request.state.design
    if design.classes or design.censored:
        return []
    usable = labelled_rows(request, table, holes=True)
    rows = concatenated(usable.parts.fold(lambda chunk: [chunk], operator.add) or [])
    values, weights = request.as_response(design.response(rows)), counting(request, table)[0](rows)
    gaps = values - np.average(values, axis=0, weights=weights)
    return np.sqrt(np.average(gaps**2, axis=0, weights=weights)).tolist()


def how_well_when(request: Request, harder: Harder, level: float) -> str:
    if harder.scores is None or not (sentences := how_well(request, harder.scores, level)):
        return harder.how
    first, *others = sentences
    return " ".join([f"{harder.case}, {first[0].lower()}{first[1:]}", *others, harder.how])


def how_well(
    request: Request, scores: Mapping[str, Any], level: float, baselines: Sequence[float] = ()
) -> list[str]:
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
                f"{scores['auc']:.0%} of the time, where a coin would manage 50%."
            )
        return sentences
    if state.design.censored:
        if scores["concordance"] is None:
            return []
        which = "has its event first" if state.design.censored == "Surv" else "is the lower"
        return [
            f"Given two rows, it tells which {which} {scores['concordance']:.0%} of the time, "
            "where a coin would manage 50%."
        ]
    sentences, outcomes = [], state.layout.outcomes
    for place, name in enumerate(outcomes):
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
        if baselines:
            sentences.append(f"Always guessing the mean would miss by {number(baselines[place])}.")
    return sentences
