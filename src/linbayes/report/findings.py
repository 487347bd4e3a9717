"""What a report says of the model that was fitted, and of how well it predicts."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from linbayes.common.arrays import Array, Matrix, Vector
from linbayes.common.columns import Chunk
from linbayes.core.decision.scores import Report
from linbayes.core.methods.hazards import first_entry_sentences
from linbayes.errors import counted, listing
from linbayes.formula.describing import acting_together, curved_columns, joint_smooths
from linbayes.model.data.subsample import SampledTable, concatenated
from linbayes.model.predicting.denied_means import denial_of_mean
from linbayes.model.predicting.request import Request
from linbayes.model.questions.averaging import counting
from linbayes.model.responses.registry import response_of
from linbayes.model.scoring.evaluation import labelled_rows
from linbayes.model.state import State
from linbayes.model.summary import holes_sentence, statistics_of
from linbayes.model.views.survival import baseline_of
from linbayes.report.scores import Harder

_OF_ANY_SERIES = "It allows for rows near in {} being alike."
_OF_SERIES = {
    "trend": "It follows a trend along {}, whose level and slope may change.",
    "season": "It follows a pattern that repeats along {}, and may slowly change.",
}


def what_was_fitted(state: State) -> list[str]:
    """Describe the model for a reader who knows no statistics."""
    stats = statistics_of(state)
    return [*_about_rows(state, stats), *_about_terms(state, stats), *_about_response(state)]


def _about_rows(state: State, stats: Mapping[str, Any]) -> list[str]:
    """Say what is predicted, and from which columns and rows."""
    design, response = state.design, response_of(state)
    used = [name for name in design.predictors if name in design.moving]
    source = f" from {listing(used, most=8)}" if used else ""
    rows = counted(state.fit.n_rows, "row")
    if "n_visits" in stats:
        rows = f"{rows} of {counted(stats['n_subjects'], 'subject')}"
    if "n_spans" in stats:
        rows = f"{counted(stats['n_subjects'], 'subject')} in {counted(stats['n_spans'], 'span')}"
    if state.row_design.sampled:
        rows += f", weighted by {state.weights} to stand for the population that they came from"
    else:
        rows += response.weights_phrase
    sentences = [f"The model predicts {response.subject}{source}. It learned from {rows}."]
    if state.n_dropped:
        sentences[0] += f" Another {state.n_dropped:,} had missing values, and could not be used."
    sentences += holes_sentence(state)
    missing_information = stats.get("missing_information", {})
    if lost := {term: share for term, share in missing_information.items() if share is not None}:
        term = max(lost, key=lost.__getitem__)
        sentences.append(f"The holes cost most for {term}: {lost[term]:.0%} of its information.")
    if "n_events" in stats:
        sentences.append(
            f"They hold {counted(stats['n_events'], 'event')}. The other rows count for as long as "
            "they were watched."
        )
    return [*sentences, *first_entry_sentences(baseline_of(state))]


def _about_terms(state: State, stats: Mapping[str, Any]) -> list[str]:
    """Say what the model allows for beyond straight lines and independent rows."""
    design = state.design
    sentences = []
    if (findings := state.findings) is not None:
        n_tried, n_out = len(findings.candidates), len(findings.left_out)
        sentences.append(f"A search tried {counted(n_tried, 'column')}, and left out {n_out}.")
    for x, z, is_surface in joint_smooths(design):
        if is_surface:
            sentences.append(f"It lets {x} and {z} act together, as a smooth surface.")
        else:
            sentences.append(f"It lets the slope of {z} change smoothly with {x}.")
    if together := acting_together(design):
        sentences.append(
            f"It lets these columns act together: {'; '.join(map(listing, together))}."
        )
    if exposures := sorted({name for node in design.formula.offsets for name in node.columns()}):
        sentences.append(f"It takes the effect of {listing(exposures)} as given, by an offset.")
    if cluster := state.row_design.cluster:
        sentences.append(f"Its intervals allow for the rows of one {cluster} being alike.")
    if "variance_ratio" in stats:
        sentences.append(
            f"The rows vary {stats['variance_ratio']:.2g} times as much as this kind of model "
            "expects, and its intervals are widened to match."
        )
    if state.fit.known_errors:
        sentences.append(f"Each row is an estimate, with the standard error in {state.weights}.")
    series = (group.levels.node for group in design.groups if group.is_series)
    sentences += dict.fromkeys(
        _OF_SERIES.get(node.value, _OF_ANY_SERIES).format(node.children[0].name) for node in series
    )
    for calendar in design.calendars.values():
        sentences.append(
            f"It allows for the public holidays of {calendar.place}, as far as the rows support."
        )
    if curves := curved_columns(design):
        sentences.append(
            f"It lets the effect of {listing(curves)} bend, as far as the rows support."
        )
    if varying := [term.node.children[0].name for term in design.over_time]:
        sentences.append(
            f"It lets the hazard ratio of {listing(varying)} change over time, as far as the rows "
            "support."
        )
    for name, n_levels in stats.get("n_groups", {}).items():
        text = f"It allows for differences between the {n_levels:,} levels of {name}."
        if (share := stats["variance_share"][name]) is not None:
            text += (
                f" They make up about {share:.0%} of the variation that the other columns leave."
            )
        sentences.append(text)
    if "n_groups" in stats:
        sentences.append("Effects are for the population that those levels come from.")
    return sentences


def _about_response(state: State) -> list[str]:
    """Say what is assumed of the response, and on which scale it is modelled."""
    design, sentences = state.design, [*response_of(state).assumptions]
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
    if not request.response.is_exact_number:
        return []
    usable = labelled_rows(request, table, holes=True)
    rows = concatenated(usable.parts.fold(lambda chunk: [chunk], operator.add) or [])
    values = request.as_response(request.state.design.response(rows))
    weights = counting(request, table)[0](rows)
    gaps = values - _simplest_guesses(request, rows, values, weights)
    return np.sqrt(np.average(gaps**2, axis=0, weights=weights)).tolist()


def _simplest_guesses(
    request: Request, rows: Chunk, values: Matrix, weights: Vector | None
) -> Array:
    """Return the mean response or, with an offset, what one common rate would give each row."""
    state = request.state
    # A curve's rows have an offset too, which is the fitted curve itself.
    offset = state.encode(rows).offset if state.design.formula.offsets else None
    if offset is None:
        return np.average(values, axis=0, weights=weights)
    if state.method.response_family.link.linear and request.shift is None:
        return offset[:, None] + np.average(values - offset[:, None], axis=0, weights=weights)
    exposure = np.exp(offset - offset.max())
    rate = np.average(values, axis=0, weights=weights) / np.average(exposure, weights=weights)
    return exposure[:, None] * rate


def how_well_when(request: Request, harder: Harder, level: float) -> str:
    """Tell the scores of a harder test, or why there are none."""
    if harder.scores is None or not (sentences := how_well(request, harder.scores, level)):
        return harder.how
    first, *others = sentences
    return " ".join([f"{harder.case}, {first[0].lower()}{first[1:]}", *others, harder.how])


def how_well(
    request: Request, scores: Report, level: float, baselines: Sequence[float] = ()
) -> list[str]:
    """Tell the scores in sentences. Any `baselines` are from `baseline_errors`."""
    return request.response.how_well(request, scores, level, baselines)
