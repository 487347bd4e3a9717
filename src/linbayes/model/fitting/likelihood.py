"""The likelihood of rows' responses at one draw of a fit, for weighing what might fill a hole."""

from __future__ import annotations

from collections.abc import Sequence, Sized
from dataclasses import dataclass, replace

import numpy as np

from linbayes.core.common.columns import Chunk
from linbayes.core.fits.fit import Fit, linear
from linbayes.core.inference.simulation import Simulation
from linbayes.core.linalg.arrays import Array, Indices, Mask, Matrix, Vector
from linbayes.core.summaries.blocks import Block, one_response
from linbayes.formula import evaluate
from linbayes.formula.design import Design

_OWNER = " owner"


@dataclass(frozen=True)
class _AtEta(Simulation):
    """A draw whose linear predictors are already known."""

    known: Array

    def eta(self, rows: Block) -> Array:
        return self.known


@dataclass(frozen=True)
class Encoded:
    """Some rows as the model sees them. A row of trials is several rows of the block."""

    possible: Mask  # where the formula is defined
    owners: Indices
    block: Block | None
    etas: list[Array]  # by response: of shape (predictors, rows of the block, 1)

    def eta(self, response: int) -> Vector:
        """Return each row's first linear predictor, or 0 if it has none."""
        eta = np.zeros(len(self.possible))
        if self.block is not None:
            eta[self.owners] = self.etas[response][0, :, 0]
        return eta


@dataclass(frozen=True)
class Likelihood:
    """Each row's own, counted once: its `weights` are precisions or numbers of trials."""

    design: Design
    weights: str | None
    fit: Fit
    draws: list[Simulation]  # by response
    stretch: float = 1.0  # a factor on the first linear predictor

    @staticmethod
    def drawn(
        design: Design,
        weights: str | None,
        fit: Fit,
        rng: np.random.Generator,
        new: Sequence[Sized] = (),
    ) -> Likelihood:
        draws = [
            Simulation.of(predictor.expecting(new), 1, rng)
            for predictor in linear(fit).predictors()
        ]
        own_weights = weights if fit.precisions or design.proportion else None
        return Likelihood(design, own_weights, fit, draws)

    def __call__(self, rows: Chunk) -> Vector:
        """Return each row's log likelihood: minus infinity where the formula is undefined."""
        return self.logs(self.encoded(rows))

    def encoded(self, rows: Chunk) -> Encoded:
        design = self.design
        possible = evaluate.defined(design.partial_functions, rows, design.extents)
        numbered = replace(
            rows, columns={**rows.columns, _OWNER: np.arange(len(rows), dtype=float)}
        )
        split = design.by_outcome(numbered.filter(possible), self.weights)
        owners = np.asarray(split.columns[_OWNER]).astype(np.intp)
        if not len(split):
            return Encoded(possible, owners, None, [])
        block = design.encode(split, self.weights, labelled=True)
        with np.errstate(all="ignore"):
            etas = [draw.eta(one_response(block, at)) for at, draw in enumerate(self.draws)]
        etas[0][0] *= self.stretch
        return Encoded(possible, owners, block, etas)

    def derivatives(self, rows: Encoded, shifts: Matrix, response: int) -> tuple[Vector, Vector]:
        """Difference each row's log likelihood in its linear predictor: score and information."""
        step = np.zeros((len(shifts), 1))
        step[response] = size = 0.02 * (rows.eta(response).std() or 1.0)
        logs = np.array([self.logs(rows, shifts + k * step) for k in (-1, 0, 1)])
        down, here, up = np.where(np.isfinite(logs).all(axis=0), logs, 0.0)
        return (up - down) / (2 * size), (2 * here - up - down) / size**2

    def information(self, rows: Encoded, shifts: Matrix, response: int) -> float:
        """Return a typical row's information about its linear predictor."""
        return max(float(self.derivatives(rows, shifts, response)[1].mean()), 0.0)

    def logs(self, rows: Encoded, shifts: Matrix | None = None) -> Vector:
        """The `shifts`, by response and row, are added to the first linear predictors."""
        if (block := rows.block) is None:
            return np.where(rows.possible, 0.0, -np.inf)
        logs = np.zeros(len(block))
        for at, (draw, eta) in enumerate(zip(self.draws, rows.etas, strict=True)):
            if shifts is not None:
                eta = eta.copy()
                eta[0, :, 0] += shifts[at, rows.owners]
            known = _AtEta(draw.predictor, draw.offsets, draw.components, eta)
            with np.errstate(all="ignore"):
                logs += known.log_likelihood(self.fit, one_response(block, at))[:, 0]
        if self.design.has_trials:
            logs = block.weighted(logs)
        totals = np.bincount(rows.owners, logs, len(rows.possible))
        return np.where(rows.possible & ~np.isnan(totals), totals, -np.inf)
