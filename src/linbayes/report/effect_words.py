"""The sentences in which a report tells each effect."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from linbayes.common.labels import label_of
from linbayes.display.rounding import number
from linbayes.errors import counted, listing
from linbayes.formula.describing import time_with_unit
from linbayes.formula.design import Design
from linbayes.model.diagnostics.findings import p_value_phrase
from linbayes.model.predicting.request import Request
from linbayes.report.effects import MOST_LEGS, Contrast, Effect, Row, Shape
from linbayes.report.wording import has_interval, signed_interval

_PROBABLE = 0.85  # the chance of an effect's sign, from which it is worth telling


def _doubt(row: Row) -> str:
    """Say how far to believe the sign of an effect whose interval holds zero."""
    if not (has_interval(row) and row["lower"] < 0 < row["upper"]):
        return ""
    if (above := row.get("p_positive")) is not None:
        chance, way = (above, "higher") if row["estimate"] >= 0 else (1 - above, "lower")
        if chance >= _PROBABLE:
            return f" It is probably {way}, with a chance of {chance:.0%}, but that is not settled."
    elif (row.get("p_value") or 1.0) / 2 <= 1 - _PROBABLE:
        return " The rows lean that way, but don't rule out no effect."
    return " It may well be the other way, or nothing."


@dataclass(frozen=True)
class _Teller:
    """One effect, and how its values and differences are written."""

    effect: Effect
    subject: str
    is_chance: bool
    level: float
    design: Design

    def value(self, value: float | str) -> str:
        """Write one of the column's values. A date is kept as a number of days."""
        variable = self.effect.variable
        if variable.kind == "date" and not variable.is_category:
            return str(np.datetime64(round(float(value)), "D"))
        return label_of(value)

    def difference(self, contrast: Contrast) -> str:
        """Write a difference as "2.4 lower", with its interval."""
        factor, unit = (100, " percentage points") if self.is_chance else (1, "")
        estimate = factor * contrast.row["estimate"]
        way = "higher" if estimate >= 0 else "lower"
        interval = signed_interval(contrast.row, factor, self.level)
        return f"{number(abs(estimate))}{unit} {way}{interval}"

    def _doubt_of_the_largest(self) -> str:
        """Say so if chance could give a difference this large among so many pairs (Bonferroni)."""
        row, n_pairs = self.effect.contrast.row, self.effect.n_pairs
        if n_pairs < 2 or not has_interval(row):
            return ""
        p_value = row.get("p_value")
        if p_value is None:
            p_value = 2 * min(row["p_positive"], 1 - row["p_positive"])
        if p_value * n_pairs < 1 - self.level:
            return ""
        return f" That is the largest of {n_pairs} differences between levels, and may be chance."

    def main_contrast(self) -> str:
        """Tell the difference between the column's quartiles, or its two most different levels."""
        contrast = self.effect.contrast
        text = (
            f"Where {self.effect.variable.name} is {self.value(contrast.end)} rather than "
            f"{self.value(contrast.start)}, {self.subject} is {self.difference(contrast)}."
            f"{self._doubt_of_the_largest() or _doubt(contrast.row)}"
        )
        if self.effect.was_asked and (p_value := contrast.row.get("p_value")) is not None:
            text += f" The test of no difference gives {p_value_phrase(p_value)}."
        if not (ratios := self.effect.hazard_ratios):
            return text
        told = [
            f"{number(ratio['estimate'])} ({100 * self.level:g}% interval: "
            f"{number(ratio['lower'])} to {number(ratio['upper'])})"
            + (f" at {time_with_unit(self.design, ratio['time'])}" if "time" in ratio else "")
            for ratio in ratios
        ]
        if "least" in ratios[0] and len(told) == 1:
            return (
                f"{text} The hazard ratio differs between the rows, from "
                f"{number(ratios[0]['least'])} to {number(ratios[0]['most'])}. Its geometric mean "
                f"over them is {told[0]}."
            )
        if "least" in ratios[0]:
            return (
                f"{text} The hazard ratio differs between the rows, and may change over time. Its "
                f"geometric mean over them is {listing(told)}."
            )
        opening = "may change over time in this model. It is" if len(told) > 1 else "is"
        return f"{text} The hazard ratio {opening} {listing(told)}."

    def by_ratio(self, ratio: Row) -> str:
        """Tell a ratio, such as a relative potency, with its test, and then the difference."""
        contrast = self.effect.contrast
        text = (
            f"Where {self.effect.variable.name} is {self.value(contrast.end)} rather than "
            f"{self.value(contrast.start)}, {self.subject} is {number(ratio['estimate'])} times as "
            f"large ({100 * self.level:g}% interval: {number(ratio['lower'])} to "
            f"{number(ratio['upper'])})."
        )
        text += _doubt({**ratio, **{key: ratio[key] - 1 for key in ("estimate", "lower", "upper")}})
        if (p_value := ratio.get("p_value")) is not None:
            text += f" The test of no difference gives {p_value_phrase(p_value)}."
        return f"{text} As a difference, {self.subject} is {self.difference(contrast)}."

    def _leg(self, leg: Contrast) -> str:
        start, end = self.value(leg.start), self.value(leg.end)
        return f"At {end} rather than {start}, it is {self.difference(leg)}."

    def turning(self, shape: Shape) -> str:
        """Describe a curve that has peaks or troughs, leg by leg."""
        first, last = self.value(shape.turns[0]), self.value(shape.turns[-1])
        opening = f"As {self.effect.variable.name} goes from {first} to {last}, {self.subject}"
        if len(shape.turns) > MOST_LEGS + 1:
            course = (
                f"rises and falls, with {counted(len(shape.turns) - 2, 'clear turn')}. These are "
                "its highest and lowest points."
            )
        else:
            ways = ("rises" if leg.row["estimate"] > 0 else "falls" for leg in shape.legs)
            course = f"{', then '.join(ways)}."
        return " ".join([opening, course, *map(self._leg, shape.legs)])

    def one_way(self, shape: Shape) -> str:
        """Describe a curve in which no turn is clear."""
        (leg,) = shape.legs
        if _doubt(leg.row):
            return "The curve has no one rise or fall that is clear, so see its plot."
        return (
            f"Over nearly all of its range, the curve has no clear turn. {self._leg(leg)} Half of "
            f"that has come by about {self.value(shape.halfway)}."
        )


def effect_sentences(
    request: Request,
    effect: Effect,
    level: float,
    part: str | None = None,
    ratio: Row | None = None,
) -> str:
    """Return the few sentences that tell one effect: on the response, or on a curve's `part`."""
    subject = part or request.response.effect_subject(request, effect.contrast.row)
    is_chance = part is None and request.response.has_effects_on_chances(request)
    teller = _Teller(effect, subject, is_chance, level, request.state.design)
    if ratio is not None and has_interval(ratio):
        return teller.by_ratio(ratio)
    shape = effect.shape
    if shape is None:
        return teller.main_contrast()
    if shape.p_value is None:
        return teller.turning(shape)
    test = f"The test of the whole curve gives {p_value_phrase(shape.p_value)}."
    if shape.has_turns:
        return f"{teller.turning(shape)} {test}"
    if shape.is_clear:
        return f"{teller.main_contrast()} {teller.one_way(shape)} {test}"
    return f"The rows show no clear effect of {effect.variable.name}, straight or curved. {test}"
