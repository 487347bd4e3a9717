"""The opening of a report that is about one effect: its sentences, tables and plots."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import polars as pl

from linbayes import plot
from linbayes.core.methods.hazards import first_entry_sentences
from linbayes.display.summary import Table
from linbayes.errors import InputError, listing
from linbayes.formula.describing import time_with_unit
from linbayes.model.questions.curves import design_of
from linbayes.model.views.survival import baseline_of
from linbayes.report.asked import Asked
from linbayes.report.effect_words import effect_sentences
from linbayes.report.figures import Drawing, Picture, if_it_suits

_MOST_TOLD = 8  # differences that each get their sentences
_MOST_LISTED = 50  # columns
_HEIGHT, _HEIGHT_OF_ROW = 2.2, 0.3  # inches


@dataclass(frozen=True)
class Opening:
    """What a page says of the effect that it was asked for."""

    heading: str
    effects: list[str]
    notes: list[str]  # on where the effect is taken, and how to read it
    tables: list[Table]
    pictures: list[Picture]
    adjustments: list[str]


def opening(asked: Asked) -> Opening:
    """Answer the question, and put the answers into words, tables and plots."""
    contrasts, name, level = asked.contrasts(), asked.variable.name, asked.question.level
    part, ratios = asked.wanted.part, asked.leading_ratios()
    if not contrasts:
        raise InputError(
            f"These rows don't determine the effect of {name}, as it can't be told apart from "
            "other terms. Drop the terms that repeat it."
        )
    told = [
        effect_sentences(
            asked.request, effect, level, asked.parameter, ratios.get(str(effect.contrast.end))
        )
        for effect in contrasts
    ]
    if len(told) > _MOST_TOLD:
        told = [f"The table compares each value of {name} with {asked.values[0]}."]
    return Opening(
        f"The effect of {name}{f' on {part}' if part else ''}{_when(asked)}",
        told,
        _notes(asked),
        _tables(asked),
        _pictures(asked),
        _adjustments(asked),
    )


def _when(asked: Asked) -> str:
    """Write the time and the settings of the effect, to end its heading."""
    places = [f"{name} {value}" for name, value in asked.settings.items()]
    if (time := asked.question.time) is not None:
        places.insert(0, time_with_unit(asked.state.design, time))
    return f" at {listing(places)}" if places else ""


def _notes(asked: Asked) -> list[str]:
    """Say what was chosen for the user, and what the average is over."""
    wanted, visits, name = asked.wanted, asked.state.design.visits, asked.variable.name
    notes = first_entry_sentences(baseline_of(asked.state))
    if (time := asked.question.time) is not None and not asked.has_own_time:
        notes.append(
            f"No time was asked for, so this is at {time_with_unit(asked.state.design, time)}, "
            "about the median time of an event."
        )
    if visits is not None and visits.column in asked.settings:
        visit = f"{visits.column} {asked.settings[visits.column]}"
        is_default = wanted.time is None and visits.column not in (wanted.given or {})
        notes.append(
            f"No visit was asked for, so this is at the last one, {visit}."
            if is_default
            else f"This is at {visit}."
        )
        notes.append(
            "Subjects who had left by then count too. They are taken to have gone on as others "
            "did who had the same columns and the same results so far (missing at random)."
        )
    if asked.is_of_usual_values:
        notes.append(f"No values of {name} were asked for, so these are usual ones in the rows.")
    if asked.state.causes and asked.state.method.has_baseline:
        notes.append("A hazard ratio is of one cause, among those who have had no event yet.")
    if len(asked.values) > 2:
        notes.append("Each interval stands by itself, with no allowance for there being several.")
    notes.append(
        f"Each figure is an average over these rows, with {name} set to each value in turn and "
        "the other columns left as they are."
    )
    return notes


def _tables(asked: Asked) -> list[Table]:
    request = asked.request
    is_chance = asked.parameter is None and request.response.has_effects_on_chances(request)
    frames = {
        "Chances" if is_chance else "Means": asked.means,
        "Differences": asked.differences,
        "Ratios": asked.ratios,
        f"The average change for one unit of {asked.variable.name}": asked.slopes,
        "Differences at every visit": asked.by_visit,
    }
    intervals = f"with {100 * asked.question.level:g}% intervals"
    return [
        Table(f"{title}, {intervals}" if _has_intervals(frame) else title, _shown(frame))
        for title, frame in frames.items()
        if frame is not None
    ]


def _has_intervals(frame: pl.DataFrame) -> bool:
    return frame["lower"].null_count() < len(frame)


def _shown(frame: pl.DataFrame) -> dict[str, list[object]]:
    """Return the columns that hold anything, with those that tell the rows apart first."""
    n_keys = frame.columns.index("estimate")
    figures = "estimate", "std_error", "lower", "upper", "p_value", "p_positive", "df"
    labels = [name for name in frame.columns[n_keys:] if name not in (*figures, "groups")]
    names = [*labels, *frame.columns[:n_keys], *(name for name in figures if name in frame)]
    return {name: frame[name].to_list() for name in names if frame[name].null_count() < len(frame)}


def _pictures(asked: Asked) -> list[Picture]:
    """Draw the differences, at every visit if there are visits."""
    frame = asked.differences if asked.by_visit is None else asked.by_visit
    if not _has_intervals(frame) or len(frame) == 1:
        return []
    title = "The differences" if asked.by_visit is None else "The differences at every visit"
    caption = "Each mark is an estimate, with its interval."
    drawing: Drawing = title, caption, partial(plot.effects, frame)
    return if_it_suits(drawing, _HEIGHT + _HEIGHT_OF_ROW * min(len(frame), 40))


def _adjustments(asked: Asked) -> list[str]:
    """Name the columns that the effect is adjusted for, and those that share a term with it."""
    design, column = asked.state.design, asked.variable.name
    own = set(asked.variable.calendar.node.columns()) if asked.variable.calendar else set()
    own |= {column}
    if asked.parameter is not None:  # only the columns of its own formula adjust it
        design = design_of(asked.state, asked.parameter) or design
    others = [
        name for name in design.predictors if name in design.moving - own - set(asked.settings)
    ]
    together: set[str] = set()
    for formula in (design, *design.of_further.values()):
        for term in formula.formula.terms:
            names = {name for factor in term for name in factor.columns()}
            together |= names if names & own else set()
    sentences = ["The effect is adjusted for no other column."]
    if others:
        sentences = [
            f"The effect is adjusted for {listing(others, most=_MOST_LISTED)}. Coefficients of "
            f"columns other than {column} are not told as effects, since the model was not built "
            "to remove their own confounding."
        ]
    if modifiers := [name for name in others if name in together]:
        sentences.append(
            f"The model lets the effect differ with {listing(modifiers, most=_MOST_LISTED)}, so "
            "the figures are its average over these rows."
        )
    sentences.append(
        f"The effect is a cause if {column} was assigned at random, or if all that drives both it "
        "and the response is in the model. No check of these rows can tell that."
    )
    return sentences
