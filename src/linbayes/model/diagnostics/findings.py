"""What a check found, and the one rule by which its evidence is judged.

A fault must be unlikely by chance, and large enough to matter. Evidence that falls short of that
bar is still shown, as a doubt.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from linbayes.core.inference.residual_tests import ResidualTest
from linbayes.model.diagnostics.remedies import Remedy
from linbayes.model.state import State

CHANCE = 0.007  # of a false fault in each check, over all that it tries: about 5% in all the checks
USUAL_CHANCE = 0.05


def chance_for(state: State) -> float:
    """Return a check's chance of a false fault, which the hazards of several causes share."""
    statuses = state.design.statuses
    return CHANCE / (len(statuses.events) if statuses and statuses.cause else 1)


@dataclass(frozen=True)
class Evidence:
    """One test that a check made, such as that of a curve in one column."""

    about: str
    claim: str  # what it would show, as a clause: "y bends with x"
    test: ResidualTest
    size: float  # by which the worst is chosen
    is_large: bool
    n_tried: int = 0  # the tests that share its chance, where that is not all of the check's


@dataclass(frozen=True)
class Finding:
    """The result of one check."""

    check: str
    verdict: Literal["fault", "doubt", "clear", "note"]
    text: str
    remedy: Remedy | None = None
    statistic: float | None = None
    p_value: float | None = None
    cause: str | None = None  # of competing risks, the one whose hazard it is about

    @property
    def passed(self) -> bool:
        return self.verdict != "fault"

    @property
    def badness(self) -> tuple[int, float]:
        """A key by which, of several findings of one check, the worst sorts last."""
        rank = ("note", "clear", "doubt", "fault").index(self.verdict)
        return rank, -1.0 if self.p_value is None else -self.p_value


def judged(
    check: str,
    evidence: Sequence[Evidence],
    chance: float,
    *,
    if_clear: str,
    if_fault: Callable[[list[Evidence]], tuple[str, Remedy]],
) -> Finding | None:
    """Judge a check by Bonferroni's rule. The result is None if it could test nothing.

    `if_fault` is given the evidence that passed the bar, largest first, and returns the finding and
    its remedy. The statistic and p-value are those of one test, which the text names.
    """
    evidence = [tested for tested in evidence if tested.test.name]
    if not evidence:
        return None

    def adjusted(tested: Evidence) -> float:
        return tested.test.p_value * (tested.n_tried or len(evidence))

    def finding(
        verdict: Literal["fault", "doubt", "clear"], text: str, of: Evidence, remedy: Remedy | None
    ) -> Finding:
        which = f", for {of.about}, of {len(evidence)} tried" if len(evidence) > 1 else ""
        text = f"{text} ({of.test.name}{which}: {p_value_phrase(of.test.p_value)}.)"
        return Finding(check, verdict, text, remedy, of.test.statistic, of.test.p_value)

    faults = [tested for tested in evidence if tested.is_large and adjusted(tested) < chance]
    if faults:
        faults.sort(key=lambda tested: -tested.size)
        text, remedy = if_fault(faults)
        return finding("fault", text, faults[0], remedy)
    strongest = min(evidence, key=adjusted)
    if adjusted(strongest) >= USUAL_CHANCE:
        return finding("clear", if_clear, strongest, None)
    claim = re.sub(r"^The ", "the ", strongest.claim)  # as its subject may open a sentence
    if strongest.is_large:
        text = f"There is some evidence that {claim}, short of the bar for a fault."
    else:
        text = f"There is evidence that {claim}, but by too little to count as a fault."
    return finding("doubt", text, strongest, None)


def p_value_phrase(p_value: float) -> str:
    return "p < 0.001" if p_value < 0.001 else f"p = {p_value:.2g}"
