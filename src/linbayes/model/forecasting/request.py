"""What is asked of the forecasts, checked once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from linbayes.common import checks
from linbayes.common.arrays import Matrix, Vector
from linbayes.common.columns import match_name
from linbayes.common.labels import label_of, separate_names
from linbayes.core.decision.amounts import UnitLoss, best_amount, number_list
from linbayes.core.forecasting.predictive import Forecast
from linbayes.errors import InputError, listing, quoted
from linbayes.model.forecasting.histories import Question

MOST_AHEAD = 20_000


@dataclass(frozen=True)
class ForecastRequest:
    ahead: int
    level: float = 0.95
    quantiles: tuple[float, ...] = ()
    loss: UnitLoss | None = None
    summed: tuple[str, ...] = ()  # the columns that a total runs over: of `by`, or the time
    naive: bool = False

    @staticmethod
    def checked(
        question: Question,
        ahead: object,
        *,
        level: object = 0.95,
        quantiles: Any = None,
        loss: object = None,
        total: object = False,
        naive: object = False,
    ) -> ForecastRequest:
        if loss is not None and not isinstance(loss, UnitLoss):
            raise InputError("A forecast's loss is a UnitLoss, as in UnitLoss(under=5, over=1).")
        if not isinstance(naive, bool | np.bool_):
            raise InputError(f"naive must be True or False, not {naive!r}.")
        probabilities = [] if quantiles is None else number_list("quantiles", quantiles).tolist()
        for probability in probabilities:
            checks.number("A quantile", probability, high=1.0, strict=True)
        request = ForecastRequest(
            checks.whole_number("ahead", ahead, high=MOST_AHEAD),
            checks.interval_level(level),
            tuple(dict.fromkeys(probabilities)),
            loss,
            _summed(question, total),
            bool(naive),
        )
        if taken := set(request.names) & {question.time, *question.by}:
            raise InputError(f"The forecast has a column {min(taken)} of its own. Rename yours.")
        return request

    @property
    def names(self) -> list[str]:
        """The columns of numbers that the answer has."""
        names = ["mean", "median", "lower", "upper"]
        names += [f"q_{label_of(probability)}" for probability in self.quantiles]
        if self.loss is not None:
            names += ["action", "risk"]
        return [*names, "naive"] if self.naive else names

    def summaries(self, forecast: Forecast, costs: Matrix | None, naive: Vector) -> Matrix:
        """Return those columns: (names, rows). `costs` are of a unit too few and one too many."""
        probabilities = (0.5, (1 - self.level) / 2, (1 + self.level) / 2, *self.quantiles)
        values = [forecast.mean, *map(forecast.quantile, probabilities)]
        if costs is not None:
            values += best_amount(forecast, *costs)  # type: ignore[arg-type]
        return np.array([*values, naive] if self.naive else values)


def _summed(question: Question, total: object) -> tuple[str, ...]:
    """Read `total`, which is True for the time or else names the columns to add up over."""
    known = (*question.by, question.time)
    if total is None or isinstance(total, bool | np.bool_):
        return (question.time,) if total else ()
    names = separate_names(total, known) if isinstance(total, str) else total
    for name in names if isinstance(names, Sequence) else [total]:
        if not isinstance(name, str) or not match_name(name, known):
            raise InputError(
                f"total can't be {quoted(name)}. Give True for a sum over the times ahead, or the "
                f"columns to sum over, from {listing(known)}."
            )
    assert isinstance(names, Sequence)
    return tuple(dict.fromkeys(match_name(name, known)[0] for name in names))
