"""The record of how a solver got to its answer."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from linbayes.common.notices import Notice


@dataclass
class History:
    """A log to which a solver adds each iteration's objective and relative Newton decrement.

    The latter is √(gᵀH⁻¹g / objective), for the gradient g and the Hessian H.
    """

    objective: list[float] = field(default_factory=list)
    decrement: list[float] = field(default_factory=list)

    def record(self, value: float, slope: float) -> float:
        """Record an objective and its slope along the whole step, and return the decrement."""
        decrement = math.sqrt(abs(slope / (value or 1.0)))
        self.objective.append(value)
        self.decrement.append(decrement)
        return decrement

    @property
    def n_iter(self) -> int:
        return len(self.objective) - 1

    def notices(
        self, converged: bool, remedy: str = 'Raise max_iter, or use solver="auto".'
    ) -> list[Notice]:
        """Return the warning for a solver that stopped short, or none."""
        text = (
            f"The solver did not converge in {self.n_iter} iterations (its relative decrement is "
            f"{self.decrement[-1]:.1e}), so these are not the best coefficients. {remedy}"
        )
        return [] if converged else [Notice("convergence", text)]
