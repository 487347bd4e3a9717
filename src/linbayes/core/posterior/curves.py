"""The predictor of a curve, which can evaluate the curve itself at a draw of its coefficients.

As a `Predictor`, it is that of the tangent design. That is right for a classical fit, and for a
posterior too narrow or too large to need more. Two things still need the curve itself: a posterior
that is held as a sample, and the effects of groups that are new.
"""

from __future__ import annotations

from collections.abc import Sequence, Sized
from dataclasses import dataclass
from typing import ClassVar, Self, cast

import numpy as np

from linbayes.common.arrays import Array, Indices, Matrix, capped_exp
from linbayes.core.factors.kept_levels import USUAL_DRAWS
from linbayes.core.families.curves.tangent import CurveBlock
from linbayes.core.integration.several import lower_roots
from linbayes.core.posterior.components import VarianceComponents
from linbayes.core.posterior.predictor import Predictor
from linbayes.core.summaries.blocks import Block


@dataclass(frozen=True)
class CurveSample:
    """Draws of equal weight from a curve's exact posterior. Any first few are spread evenly."""

    coefficients: Matrix  # (draws, flat vector), with no new levels
    components: VarianceComponents

    def __len__(self) -> int:
        return len(self.coefficients)


@dataclass(frozen=True, kw_only=True)
class CurvePredictor(Predictor):
    """The predictor of a tangent design, whose point is the mean of the flat vector."""

    sample: CurveSample | None = None

    is_curved: ClassVar[bool] = True

    def is_linear_in(self, rows: Block) -> bool:
        return self.sample is None and not np.any(cast(CurveBlock, rows).new_rows())

    def expecting(
        self,
        new: Sequence[Sized],
        levels: Sequence[Indices] | None = None,
        n_draws: int = USUAL_DRAWS,
    ) -> Self:
        return super().expecting(new, levels if self.sample is None else None, n_draws)

    def draws(self, n: int, rng: np.random.Generator) -> tuple[Matrix, VarianceComponents]:
        if self.sample is None:
            return super().draws(n, rng)
        # No draw comes twice before every other has come once.
        size = len(self.sample)
        chosen = np.concatenate([rng.permutation(size) for _ in range(-(-n // size))])[:n]
        return self.sampled(chosen, rng)

    def sampled(
        self, chosen: Indices, rng: np.random.Generator
    ) -> tuple[Matrix, VarianceComponents]:
        """Return some of the sample's draws as `draws` does, with effects for any new levels."""
        assert self.sample is not None
        flat, components = self.sample.coefficients[chosen], self.sample.components.take(chosen)
        if any(self.n_new):
            parts, start = [flat[:, : self.centred.size]], self.centred.size
            groupings = zip(self.level_means, self.n_new, components.groups, strict=True)
            for means, n_new, covariances in groupings:
                n_terms, n_known = len(means), means.shape[1] - n_new
                known = flat[:, start : start + n_terms * n_known].reshape(-1, n_terms, n_known)
                new = lower_roots(covariances) @ rng.standard_normal((len(flat), n_terms, n_new))
                parts.append(np.concatenate([known, new], axis=2).reshape(len(flat), -1))
                start += n_terms * n_known
            flat = np.hstack(parts)
        return (flat - self.mean).T, components

    def theta_at(self, rows: CurveBlock, offsets: Matrix, *, only_new: bool = False) -> Array:
        """Return the parameters at columns of offsets from the mean: (parameters, rows, offsets).

        With `only_new`, nothing moves but the effects of new levels.
        """
        curve, point = rows.curve, rows.fitted_point
        theta = np.repeat(rows.theta()[:, :, None], offsets.shape[1], axis=2)
        if not only_new:
            x = rows.own_x - point.shift
            for number, is_own in enumerate(curve.selector > 0):
                theta[number] += x[:, is_own] @ offsets[1 : 1 + len(is_own)][is_own]
        if not rows.groups:
            return theta
        own = rows.with_slopes(np.ones(theta.shape[:2]))
        of_mean = (part for part in self._group_rows(own) if part[0] == 0)
        owned = [at for at, owners in enumerate(curve.term_owners) if (owners >= 0).any()]
        for at, (_, group, n_levels, place) in zip(owned, of_mean, strict=True):
            owners = curve.term_owners[at]
            effects = offsets[place].reshape(len(owners), n_levels, -1)
            z = group.z * rows.new_rows()[at][:, None] if only_new else group.z
            for term in np.flatnonzero(owners >= 0):
                theta[owners[term]] += effects[term, group.codes] * z[:, term, None]
        return theta

    def curved(self, rows: CurveBlock, offsets: Matrix) -> tuple[Array, Array]:
        """Return the parameters at some offsets, and what those add to the predictors besides.

        Unless the posterior is a sample, only new levels move the parameters, and all else moves
        η along the tangent. The second result holds the whole of any further predictor.
        """
        offsets = offsets[: len(self.mean)]
        theta = self.theta_at(rows, offsets, only_new=self.sample is None)
        if self.sample is None:
            rest = self.times(rows.without_effects(rows.new_rows()), offsets)
        else:
            rest = self.times(rows, offsets) if self.n_predictors > 1 else np.empty(theta[:1].shape)
            # What is left of η is a move of its level, which no draw has but a question may try.
            size = len(rows.curve.owners)
            rest[0] = offsets[0] - self.centre[:size] @ offsets[1 : 1 + size]
        if self.n_predictors > 1:
            rest[1:] += self.eta(rows)[1:, :, None]
        return theta, rest

    def eta_at(self, rows: Block, offsets: Matrix) -> Array:
        if self.is_linear_in(rows):
            return super().eta_at(rows, offsets)
        rows = cast(CurveBlock, rows)
        theta, eta = self.curved(rows, offsets)
        eta[0] += defined_eta(rows, theta)
        return eta

    def dispersions(self, rows: Block, eta: Array, components: VarianceComponents) -> Matrix:
        """Return the dispersion by row and draw, given the predictors. One row may serve all."""
        dispersions = components.dispersions / np.reshape(self.precision(rows), (-1, 1))
        return dispersions if len(eta) == 1 else dispersions * capped_exp(2 * eta[1])


def defined_eta(rows: CurveBlock, theta: Array) -> Matrix:
    """Return η at parameters of shape (parameters, rows, draws).

    A draw under which a new row has no mean, such as a negative count, gives it the nearest that
    any draw does. The rows that were fitted have one under every draw.
    """
    eta = rows.curve.function.eta(theta, list(rows.inputs.T[:, :, None]))
    if (is_defined := np.isfinite(eta)).all():
        return eta
    at_point = rows.curve.function.eta(rows.theta(), list(rows.inputs.T))[:, None]
    known = np.where(is_defined, eta, at_point)
    low, high = known.min(axis=1, keepdims=True), known.max(axis=1, keepdims=True)
    with np.errstate(all="ignore"):
        mean = rows.curve.function.mean(theta, list(rows.inputs.T[:, :, None]), slopes=False)[0]
    nearest = np.where(np.isnan(mean), at_point, np.where(mean > 0, high, low))
    return np.where(is_defined, eta, nearest)


def as_curved(predictor: Predictor, sample: CurveSample | None) -> CurvePredictor:
    """Return a tangent design's predictor as a curve's."""
    return CurvePredictor(**vars(predictor), sample=sample)
