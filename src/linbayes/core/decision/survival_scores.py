"""How good the predictions of a censored response were. It keeps a few numbers for each row."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from linbayes.core.common.labels import label_of
from linbayes.core.families.family import Law
from linbayes.core.linalg.arrays import Mask, Matrix, Vector, or_one
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.bounds import ROUNDING, Bounds, is_exact, with_ties
from linbayes.core.summaries.concordance import concordance


class FollowUp(NamedTuple):
    """Which rows are their subject's first span, and for those, the subject's own bounds."""

    first: Mask
    bounds: Bounds


@dataclass(frozen=True)
class CensoredScores:
    """A subject's log score is the sum over its spans. Its Brier score is from its first span."""

    # By run of rows: bounds, strata, weights, risks, log scores, chances to outlast each time,
    # and the parts of a `FollowUp`.
    runs: tuple[tuple[Any, ...], ...]

    @staticmethod
    def of(
        law: Law,
        risk: Vector,
        rows: Block,
        times: Sequence[float],
        follow_up: FollowUp | None = None,
        *,
        unlogged: bool = False,
    ) -> CensoredScores:
        """Score the rows. With `unlogged`, the law is of a log, and densities are of its exp."""
        assert rows.bounds is not None
        entry, lasting = rows.bounds["entry"], np.zeros((len(rows), len(times)))
        for at, time in enumerate(times):
            lasting[:, at] = law.cdf_and_sf(np.full(len(rows), time))[1]
        if times and (late := entry > 0).any():
            lasting[late] /= or_one(law.cdf_and_sf(np.maximum(entry, 0.0))[1][late, None])
        weight, logs = rows.weighted(np.ones(len(rows))), law.log_density(rows.bounds)
        if unlogged:
            logs = logs - np.where(is_exact(rows.bounds), rows.bounds["low"], 0.0)
        subjects = follow_up or FollowUp(np.ones(len(rows), dtype=bool), rows.bounds)
        run = rows.bounds, rows.stratum, weight, risk, logs, lasting, *subjects
        return CensoredScores((run,))

    @property
    def n_subjects(self) -> int:
        return sum(int(first.sum()) for *_, first, _ in self.runs)

    def merge(self, other: CensoredScores) -> CensoredScores:
        return CensoredScores(self.runs + other.runs)

    def report(self, times: Sequence[float], *, events: bool) -> dict[str, float]:
        bounds, strata, weight, risk, logs, lasting, first, followed = map(
            np.concatenate, zip(*self.runs, strict=True)
        )
        count = float(weight @ (is_exact(bounds) == events))
        found = {
            "n_events" if events else "n_censored": int(count) if count.is_integer() else count,
            "log_score": float(weight @ logs / weight[first].sum()),
            "concordance": concordance(risk, bounds, strata, weight),
        }
        for time, chances in zip(times, lasting[first].T, strict=True):
            found[f"brier_{label_of(time)}"] = brier(time, chances, followed[first], weight[first])
        return found


def concordance_within(fits: Sequence[CensoredScores]) -> float:
    """Return the concordance of the pairs of rows that one and the same fit scored."""
    runs = [(at, *run[:4]) for at, fit in enumerate(fits) for run in fit.runs]
    places, bounds, strata, weights, risks = zip(*runs, strict=True)
    apart = [own * len(fits) + at for at, own in zip(places, strata, strict=True)]
    return concordance(*map(np.concatenate, (risks, bounds, apart, weights)))


def product_limit(bounds: Bounds, weight: Vector, *, of_censoring: bool = False) -> Matrix:
    """Kaplan and Meier's: each time at which a row ends, and the share that outlasts it.

    An event comes just before a censoring at the same time.
    """
    times, places = np.unique(bounds["low"], return_inverse=True)
    ending, events = np.bincount(places, weight), np.bincount(places, weight * is_exact(bounds))
    entering = np.bincount(
        np.searchsorted(times, bounds["entry"], side="right"), weight, len(times) + 1
    )
    at_risk = entering[:-1].cumsum() - ending.cumsum() + ending
    lost, among = (ending - events, at_risk - events) if of_censoring else (events, at_risk)
    return np.array([times, np.cumprod(np.maximum(1 - lost / or_one(among), 0.0))])


def brier(time: float, lasting: Vector, bounds: Bounds, weight: Vector) -> float:
    """Each row whose state is known stands in for those like it that were censored (Graf, 1999).

    It is undefined where an event is known only to lie in a band, or no row is watched so long.
    """
    bounds = with_ties(bounds)
    seen, stop = is_exact(bounds), bounds["low"]
    ends = np.append(stop, bounds["entry"])
    if len(tied := ends[np.abs(ends - time) <= ROUNDING * time]):
        time = tied.min()
    if (~seen & np.isfinite(bounds["high"])).any() or not (stop >= time).any():
        return math.nan
    times, watched = product_limit(bounds, weight, of_censoring=True)
    watched = np.append(1.0, watched)
    failed = seen & (stop <= time)
    known = (failed | (stop >= time)) & (bounds["entry"] < time)
    at_entry = watched[np.searchsorted(times, bounds["entry"], side="right")]
    shares = (weight * at_entry / or_one(watched[np.searchsorted(times, np.minimum(stop, time))]))[
        known
    ]
    errors = np.where(failed, lasting, 1 - lasting)[known] ** 2
    return float(shares @ errors / shares.sum()) if shares.any() else math.nan
