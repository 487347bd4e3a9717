"""The kinds of hyperparameter that several terms share. A term may define further ones."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np

from linbayes.common.arrays import Vector, capped_exp
from linbayes.core.priors.scale import Hyperparameter, log_half_t

# A likelihood may be greatest at a limit. A classical search stops this many prior sds out.
_FARTHEST = 5.0
_VANISHING = 0.15  # the shape of that gamma distribution, whose mean is 1


class Transformed(Hyperparameter, Protocol):
    """A hyperparameter whose value is a function of its own coordinate alone."""

    def value(self, theta: Vector) -> Vector:
        """Return its value at each coordinate. That of an sd is in units that the caller sets."""

    def free_value(self, theta: Vector) -> Vector:
        """Return its value at each coordinate of a classical search, which has no hyperprior."""


@dataclass(frozen=True)
class Sd:
    """A standard deviation, which is `scale` times a half-t variable on 3 degrees of freedom."""

    name: str
    scale: float = 1.0

    is_sd: ClassVar[bool] = True

    def log_density(self, theta: Vector) -> Vector:
        return log_half_t(theta)

    def value(self, theta: Vector) -> Vector:
        return self.scale * np.exp(theta)

    def free_value(self, theta: Vector) -> Vector:
        return self.scale * np.sinh(theta)


@dataclass(frozen=True)
class VanishingSd(Sd):
    """The sd of a term that may well be idle. Its square is gamma, with much of its mass near 0.

    This is the normal-gamma prior of Griffin and Brown (2010). At the mode of its log, a term that
    the rows say nothing of keeps about 2 `_VANISHING` degrees of freedom.
    """

    def log_density(self, theta: Vector) -> Vector:
        logs = 2 * theta + math.log(_VANISHING)
        return _VANISHING * logs - capped_exp(logs) + math.log(2) - math.lgamma(_VANISHING)


@dataclass(frozen=True)
class Positive:
    """A positive number without the response's unit, such as a memory in steps. It is lognormal."""

    name: str
    median: float
    log_sd: float = 1.0

    is_sd: ClassVar[bool] = False

    def log_density(self, theta: Vector) -> Vector:
        return -(theta**2 + math.log(math.tau)) / 2

    def value(self, theta: Vector) -> Vector:
        return self.median * np.exp(self.log_sd * theta)

    def free_value(self, theta: Vector) -> Vector:
        return self.value(np.clip(theta, -_FARTHEST, _FARTHEST))
