"""What a response is: which values it can take, and whether it has probabilities or a density."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from linbayes.common.arrays import Mask, Vector
from linbayes.errors import InputError


@dataclass(frozen=True)
class Response:
    """The range of a response. It excludes `low` and `high`, unless it is whole or closed."""

    noun: str = ""  # as in "the count y"
    low: float = -math.inf
    high: float = math.inf
    whole: bool = False
    requirement: str = ""  # those limits in words, with a remedy
    closed: bool = False

    @property
    def bounded(self) -> bool:
        return math.isfinite(self.low) or math.isfinite(self.high)

    def invalid(self, y: Vector) -> Mask:
        if self.whole or self.closed:
            return (y < self.low) | (y > self.high)
        return (y <= self.low) | (y >= self.high)

    def under(self, options: Collection[str]) -> Response:
        """Return the range under a model's further formulas, of which a hurdle admits zeros."""
        return replace(self, closed=True) if "hurdle" in options else self

    def require_valid(self, y: Vector, name: str, row: Callable[[int], str]) -> None:
        if self.bounded and (bad := self.invalid(y)).any():
            first = int(bad.argmax())
            raise InputError(f"{name} is {y[first]:.15g} in {row(first)}, but {self.requirement}")


NUMBER = Response()
COUNT = Response("count", low=0.0, whole=True, requirement="a count can't be negative.")
CLASS = Response("class", whole=True)
TIME = Response("time", low=0.0, requirement="this model needs times or amounts above zero.")
EVENT_TIME = Response("time", low=-math.ulp(0.0), requirement="a time can't be negative.")
