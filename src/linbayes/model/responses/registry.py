"""The list of the kinds of response, from which a fitted model's is chosen."""

from __future__ import annotations

from linbayes.model.responses.causes import CompetingTimes
from linbayes.model.responses.censored import CensoredNumbers
from linbayes.model.responses.classes import Classes
from linbayes.model.responses.kind import AnyKind
from linbayes.model.responses.numbers import Numbers
from linbayes.model.responses.ratings import Ratings
from linbayes.model.responses.times import EventTimes, HazardTimes
from linbayes.model.responses.trials import Proportions, Trials
from linbayes.model.state import State

# The first that describes a model is its kind, so a special case comes before its general one.
KINDS: tuple[type[AnyKind], ...] = (
    Proportions,
    Trials,
    Ratings,
    Classes,
    CompetingTimes,
    HazardTimes,
    EventTimes,
    CensoredNumbers,
    Numbers,
)


def response_of(state: State) -> AnyKind:
    """Return the kind of a fitted model's response."""
    return next(kind for kind in KINDS if kind.describes(state))(state)
