"""The scales on which a response may be Gaussian: as it is, its square root, and its log."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from linbayes.common.arrays import Array, Indices, Matrix, Vector

NAMES = ("plain", "square root", "log")
PLAIN, ROOT, LOG = range(3)

# Alone, the root forecast real series best, and the log worst, since it extrapolates growth.
_LOG_PRIOR = np.array([0.0, 0.7, -1.0])
_LEAST, _LARGEST_LOG = 1e-300, 200.0


def transformed(y: Array, scales: Indices) -> Array:
    """Put values on some scales. The root keeps a sign, and the log of 0 or less is far below 0."""
    roots, logs = np.sign(y) * np.sqrt(np.abs(y)), np.log(np.maximum(y, _LEAST))
    return np.where(scales == PLAIN, y, np.where(scales == ROOT, roots, logs))


def restored(z: Array, scales: Indices) -> Array:
    """Undo `transformed`."""
    grown = np.exp(np.minimum(z, _LARGEST_LOG))
    return np.where(scales == PLAIN, z, np.where(scales == ROOT, z * np.abs(z), grown))


@dataclass(frozen=True)
class Scales:
    """What the scales make of one series."""

    unit: float  # the response's mean size, which it is divided by first
    log_jacobians: Vector  # over the rows but one, and -inf for a scale that some value denies

    @staticmethod
    def of(y: Vector, unit: float | None = None) -> Scales:
        unit = unit or float(np.abs(y).mean()) or 1.0
        if y.min() < 0 or y.max() == 0:
            return Scales(unit, np.array([0.0, -np.inf, -np.inf]))
        # The root's slope at 0 is infinite. A zero takes its mean slope up to the least value.
        logs = np.log(np.maximum(y, y[y > 0].min() / 4) / unit).mean()
        by_row = np.array([0.0, -np.log(2) - logs / 2, -logs if y.min() > 0 else -np.inf])
        return Scales(unit, (len(y) - 1) * by_row)

    def columns(self, y: Vector) -> Matrix:
        """Return the values on each scale: (rows, scales). One that a scale denies is put at 1."""
        relative = y[:, None] / self.unit
        denied = (relative <= 0) & (np.arange(len(NAMES)) == LOG)
        return transformed(np.where(denied, 1.0, relative), np.arange(len(NAMES)))


def log_weights(log_evidence: Vector, power: float) -> Vector:
    """Return each scale's log weight, but for a constant, from a power of its evidence."""
    return power * log_evidence + _LOG_PRIOR[: len(log_evidence)]
