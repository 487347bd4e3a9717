"""The likelihood of rows' responses at one draw of a fit, for weighing what might fill a hole.

No other file of the chain reads a fit's posterior.
"""

from __future__ import annotations

from collections.abc import Sequence, Sized
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from linbayes.common.arrays import Array, Indices, Mask, Matrix, Vector
from linbayes.common.columns import Chunk
from linbayes.core.families.family import Family
from linbayes.core.fits.fit import Fit, linear
from linbayes.core.inference.simulation import Simulation
from linbayes.core.posterior.gaussian_mixture import GaussianMixture
from linbayes.core.posterior.predictor import Predictor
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


class RowLikelihood(Protocol):
    """What a move of the holes asks of the model of the response."""

    def encoded(self, rows: Chunk) -> Encoded: ...

    def logs(self, rows: Encoded, shifts: Matrix) -> Vector:
        """Return each row's log likelihood, with the shifts added to the first linear predictors.

        The shifts are (responses, rows).
        """


@dataclass(frozen=True)
class DrawnEffects:
    """One draw of a grouping's effects, and of their covariance."""

    values: Matrix  # (terms, levels)
    covariance: Matrix


def _over_hyperparameters(predictor: Predictor) -> Predictor:
    """Return the posterior over the hyperparameters, where a classical fit has that at hand.

    Such a fit's own draws are centred on its estimates and widened by their error. That suits an
    interval, but a series drawn so doesn't leave the residuals that its drawn noise calls for.
    """
    posterior = predictor.posterior
    if not isinstance(posterior, GaussianMixture) or (integrated := posterior.integrated) is None:
        return predictor
    if not posterior.dispersions.any():  # the family is at a limit, and stays there
        integrated = replace(integrated, dispersions=np.zeros_like(integrated.dispersions))
    gap = (integrated.mean - posterior.mean).plain(predictor.centred.size)[0]
    centred = predictor.centred + gap.reshape(predictor.centred.shape)
    return replace(predictor, centred=centred, posterior=integrated)


@dataclass(frozen=True)
class DrawnLikelihood:
    """Each row's likelihood at one posterior draw, counted once.

    The `weights` are precisions or numbers of trials.
    """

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
    ) -> DrawnLikelihood:
        """Draw once from the fit's posterior, with effects for each grouping's `new` levels too."""
        draws = [
            Simulation.of(_over_hyperparameters(predictor).expecting(new), 1, rng)
            for predictor in linear(fit).predictors()
        ]
        in_likelihood = weights if fit.precisions or design.proportion else None
        return DrawnLikelihood(design, in_likelihood, fit, draws)

    def __call__(self, rows: Chunk) -> Vector:
        """Return each row's log likelihood: minus infinity where the formula is undefined."""
        return self.logs(self.encoded(rows))

    @property
    def family(self) -> Family:
        return self.draws[0].predictor.family

    def effects(self, response: int) -> list[DrawnEffects]:
        """Return the draw of each of the design's groupings."""
        if not self.design.groups:
            return []
        draw = self.draws[response]
        mean = draw.predictor.mean
        _, *groups = draw.predictor.split((mean + draw.offsets[: len(mean), 0])[None])
        pairs = zip(groups, draw.components.groups, strict=True)
        return [DrawnEffects(values[0], covariances[0]) for values, covariances in pairs]

    def precisions(self, rows: Block, response: int) -> Vector:
        """Return what divides the dispersion in each row."""
        return self.draws[response].predictor.precision(rows) * np.ones(len(rows))

    def with_dispersions(self, dispersions: Sequence[float]) -> DrawnLikelihood:
        """Return the same draw with another dispersion for each response."""
        draws = [
            replace(draw, components=replace(draw.components, dispersions=np.array([dispersion])))
            for draw, dispersion in zip(self.draws, dispersions, strict=True)
        ]
        return replace(self, draws=draws)

    def encoded(self, rows: Chunk) -> Encoded:
        """Encode the rows in which the formula is defined, and find their linear predictors."""
        design = self.design
        possible = evaluate.defined(design.partial_functions, rows, design.extents)
        split, owners = rows.filter(possible), np.flatnonzero(possible)
        if design.has_trials:
            numbered = replace(split, columns={**split.columns, _OWNER: owners.astype(float)})
            split = design.by_outcome(numbered, self.weights)
            owners = np.asarray(split.columns[_OWNER]).astype(np.intp)
        if not len(split):
            return Encoded(possible, owners, None, [])
        block = design.encode(split, self.weights, labelled=True)
        with np.errstate(all="ignore"):
            etas = [draw.eta(one_response(block, at)) for at, draw in enumerate(self.draws)]
        etas[0][0] *= self.stretch
        return Encoded(possible, owners, block, etas)

    def derivatives(self, rows: Encoded, shifts: Matrix, response: int) -> tuple[Vector, Vector]:
        """Return each row's score and information in η, by central differences."""
        step = np.zeros((len(shifts), 1))
        size = 0.02 * (rows.eta(response).std() or 1.0)
        step[response] = size
        logs = np.array([self.logs(rows, shifts + k * step) for k in (-1, 0, 1)])
        down, here, up = np.where(np.isfinite(logs).all(axis=0), logs, 0.0)
        return (up - down) / (2 * size), (2 * here - up - down) / size**2

    def information(self, rows: Encoded, shifts: Matrix, response: int) -> float:
        """Return a typical row's information about its linear predictor."""
        return max(float(self.derivatives(rows, shifts, response)[1].mean()), 0.0)

    def logs(self, rows: Encoded, shifts: Matrix | None = None) -> Vector:
        """Return each row's log likelihood, with any shifts added to the first linear predictors.

        The shifts are (responses, rows).
        """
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
