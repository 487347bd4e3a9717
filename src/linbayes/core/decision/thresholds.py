"""This module finds thresholds that meet a wanted recall or precision on new rows.

A row is flagged if its probability reaches the threshold. Recall is the share of events that are
flagged, and precision is the share of flagged rows that are events.
"""

from __future__ import annotations

import math

import numpy as np
from scipy.special import betainc

from linbayes.common import checks
from linbayes.common.arrays import Vector
from linbayes.core.decision.proportions import as_count
from linbayes.core.decision.ranking import Ranking
from linbayes.errors import InputError, counted

_ROUNDING = 1e-9  # slack in a count, so that rounding doesn't take it below a whole number
_FEWEST_FLAGGED = 10  # rows, below which their precision is mostly luck


class Threshold(float):
    """A threshold on the event's probability: a float that also says what it rests on.

    Attributes
    ----------
    n_events : float
        The number of events among the rows that set it.
    n_flagged : float
        The number of those rows, events or not, that reach it.

    Examples
    --------
    >>> from linbayes import fit
    >>> data = {"x": range(40), "y": [0, 0, 0, 1] * 5 + [1, 1, 1, 0] * 5}
    >>> cut = fit("y ~ x", data).threshold(data, recall=0.9)
    >>> round(cut, 2), cut.n_events
    (0.22, 20)
    """

    n_events: float
    n_flagged: float


def threshold_for(
    ranking: Ranking,
    precision: float | None,
    recall: float | None,
    confidence: float | None,
    factors: Vector | None = None,
) -> Threshold:
    """Return the threshold that holds on new rows: on average, or with some `confidence`.

    The ranking is by probability, of rows that the model never saw, and its weights are counts.
    `factors` bring the two classes to the frequencies that new rows will have.
    """
    if (precision is None) == (recall is None):
        raise InputError("Give either a wanted precision or a wanted recall.")
    if confidence is not None:
        confidence = _checked_share("confidence", confidence)
    others, events = ranking.at_or_above()
    if not events[0]:
        raise InputError("These rows hold no event, so precision and recall are undefined.")
    if recall is not None:
        place = _for_recall(events, _checked_share("recall", recall), confidence)
    else:
        place = _for_precision(ranking, _checked_share("precision", precision), confidence, factors)
    # The row that set the threshold must still reach it after a rounding error.
    threshold = Threshold(float(ranking.scores[place]) * (1 - 1e-13))
    threshold.n_events = as_count(events[0])
    threshold.n_flagged = as_count(events[place] + others[place])
    return threshold


def _checked_share(name: str, value: object) -> float:
    """Return the argument called `name`, which must lie strictly between 0 and 1."""
    if value == 1:
        raise InputError(f"No number of rows can promise a {name} of 1 on new ones. Ask for less.")
    return checks.number(name, value, high=1.0, strict=True)


def _assurance(confidence: float | None) -> str:
    return "on average" if confidence is None else f"with {100 * confidence:g}% confidence"


def _for_recall(events: Vector, wanted: float, confidence: float | None) -> int:
    """Return the place, among the ranking's scores, of the j-th least probability of n events.

    A new event falls below it with a chance that is Beta(j, n + 1 - j), whatever the model. So j is
    the greatest for which that chance is at most 1 - wanted: in its mean, or with the confidence.
    `events` is the count at or above each score.
    """
    n = math.floor(events[0] + _ROUNDING)
    if confidence is None:
        rank = math.floor((n + 1) * (1 - wanted) + _ROUNDING)
        needed = wanted / (1 - wanted)
    else:
        rank, above = 0, n + 1
        while above - rank > 1:
            middle = (rank + above) // 2
            if betainc(middle, n + 1 - middle, 1 - wanted) >= confidence:
                rank = middle
            else:
                above = middle
        needed = math.log1p(-confidence) / math.log(wanted)
    if rank < 1:
        raise InputError(
            f"A recall of {wanted:g} {_assurance(confidence)} needs at least "
            f"{counted(math.ceil(needed - _ROUNDING), 'event')}, and these rows have "
            f"{events[0]:,.6g}. Give more rows, or ask for less."
        )
    missed = events[0] - events
    return int(np.flatnonzero((missed <= rank - 1 + _ROUNDING) & (events > 0))[-1])


def _for_precision(
    ranking: Ranking, wanted: float, confidence: float | None, factors: Vector | None
) -> int:
    """Return the place, among the ranking's scores, of the lowest threshold shown to be so precise.

    If there is none, the error says what precision the rows allow, or about how many events it
    would take.
    """
    others, events = ranking.at_or_above()
    odds_factor = 1.0 if factors is None else float(factors[0] / factors[1])
    # Among these rows, as they were sampled, the target is this share of events.
    share = wanted * odds_factor / (wanted * odds_factor + 1 - wanted)
    if confidence is None:
        # The extra false alarm offsets the luck that the lowest passing threshold has had.
        holds = (events >= share * (events + others + 1)) & (events + others >= _FEWEST_FLAGGED)
        place = int(holds.argmax()) if holds.any() else None
    else:
        place = _last_in_sequence(ranking, share, 1 - confidence, odds_factor)
    if place is not None:
        return place
    flagged = events + others
    reached = events / flagged
    best = int(((reached - share) * np.sqrt(flagged)).argmax())
    if reached[best] <= share:
        most = (events / (events + odds_factor * others)).max()
        raise InputError(
            f"No threshold passes a precision of {wanted:g} on these rows. The most is {most:.3g}."
        )
    growth = _rows_needed(reached[best], share, confidence) / flagged[best]
    raise InputError(
        f"These rows are too few to show a precision of {wanted:g} {_assurance(confidence)}. "
        f"They have {events[0]:,.6g} events, and it would take about "
        f"{math.ceil(max(growth, 1.25) * events[0]):,}. Give more rows, or ask for less."
    )


def _p_values(events: Vector | float, others: Vector | float, share: float) -> Vector:
    """Return the binomial chance of at least so many events, were the precision just this share."""
    return np.where(events > 0, betainc(np.maximum(events, 1e-9), others + 1, share), 1.0)


def _last_in_sequence(
    ranking: Ranking, share: float, alpha: float, odds_factor: float
) -> int | None:
    """Test ever lower thresholds in turn, and return the last before the first that fails.

    This is fixed-sequence testing at the level alpha, which needs no allowance for the number of
    tests. It starts where the stated probabilities promise most, which takes no look at the
    classes. If they were too hopeful it tries half as many rows, and each such start spends half of
    the alpha that is left. The result is None if no start passes.

    `odds_factor` turns the event's odds in new rows into its odds in these rows.
    """
    others, events = ranking.at_or_above()
    p_values = _p_values(events, others, share)
    flagged = events + others
    promised = ranking.scores * odds_factor / (ranking.scores * odds_factor + 1 - ranking.scores)
    surplus = np.cumsum(((promised - share) * ranking.weights.sum(axis=0))[::-1])[::-1]
    fewest = math.log(alpha / 2) / math.log(share)  # rows that would pass if all were events
    size = max(flagged[int((surplus / np.sqrt(flagged)).argmax())], fewest)
    allowed = alpha / 2
    while size >= fewest:
        start = max(int(np.count_nonzero(flagged >= size)) - 1, 0)
        if p_values[start] <= allowed:
            failed = np.flatnonzero(p_values[:start] > alpha)
            return int(failed[-1]) + 1 if len(failed) else 0
        size, allowed = size / 2, allowed / 2
    return None


def _rows_needed(precision: float, share: float, confidence: float | None) -> float:
    """Return how many flagged rows of this precision would show that it passes the share."""
    if confidence is None:
        return max(share / (precision - share), _FEWEST_FLAGGED)
    sizes = np.geomspace(1, 1e12, 600)
    p_values = _p_values(precision * sizes, (1 - precision) * sizes, share)
    return float(sizes[min(int((p_values > (1 - confidence) / 2).sum()), len(sizes) - 1)])
