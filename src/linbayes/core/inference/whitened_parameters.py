"""This module whitens the parameters that some rows depend on, to value new measurements.

The parameters' offsets from their means are root @ ξ, for a standard normal vector ξ. A quantity's
loadings are its derivatives in ξ, so the covariance of two quantities is the product of theirs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from linbayes.common.arrays import (
    Array,
    Indices,
    Mask,
    Matrix,
    Vector,
    capped_exp,
    or_one,
    row_squares,
)
from linbayes.core.decision.goals import CURVE_POINTS, Goal, Prospects
from linbayes.core.families.ordinal import Ordinal
from linbayes.core.fits.fit import Fit, NewRows, linear
from linbayes.core.inference.averages import MeanResponse, WeightedRows, estimate_and_moves
from linbayes.core.inference.information import information_roots, roots_with_scale
from linbayes.core.integration.mixture import t_variance
from linbayes.core.integration.rules import hermite
from linbayes.core.linalg.stacks import by_level
from linbayes.core.posterior.components import VarianceComponents
from linbayes.core.posterior.directions import dispersion_loadings, normals_for
from linbayes.core.posterior.predictor import Predictor
from linbayes.core.summaries.blocks import Block
from linbayes.errors import InputError

MOST_CELLS = 5e7  # in any one array of loadings: 400 MB
_STEP = 1e-3  # of differences along ξ
_SMALL = 0.5  # the same for a value, which may have a corner or a jump. It is in `CURVE_POINTS`.


def typical_components(predictor: Predictor) -> VarianceComponents:
    """Return the variance components' estimate, or their posterior median."""
    if predictor.classical:
        return estimate_and_moves(predictor)[0]
    count = int(np.clip(2**21 // len(predictor.mean), 16, 2048))
    return predictor.draws(count, np.random.default_rng(0))[1].median()


def touched(predictor: Predictor, rows: Block) -> Mask:
    """Mark the dense coefficients in the flat vector, and all effects of these rows' levels."""
    weights = np.random.default_rng(0).uniform(1, 2, (1, *predictor.eta(rows).shape))
    # Random weights keep the rows' parts from cancelling.
    dense, *groups = predictor.split(predictor.gradient_of(rows, weights))
    whole_levels = (
        np.broadcast_to(effects[0].any(axis=0), effects.shape[1:]).ravel() for effects in groups
    )
    return np.concatenate([np.ones(dense.size, bool), *whole_levels])


@dataclass(frozen=True)
class WhitenedParameters:
    """The whitened parameters ξ of a mean response, with the loadings that a design needs."""

    mean: MeanResponse
    root: Matrix  # the offsets of the flat vector, and then of any further normals, are root @ ξ
    spans: tuple[slice, ...]  # of ξ, for each of some independent sets of places
    scale: Vector | None = None  # the log dispersion's loadings, where new rows are to teach it

    @staticmethod
    def of(
        mean: MeanResponse, sets: Sequence[Mask], n_rows: int, *, censored: Fit | None = None
    ) -> WhitenedParameters:
        """Whiten some sets of places in the flat vector, each as if independent of the others.

        The first set has the dense coefficients, and any further normals join it. What censored
        rows tell of the coefficients is entangled with what they tell of the dispersion, so that of
        a `censored` fit joins it too.
        """
        predictor, extra = mean.predictor, mean.n_further
        size = len(predictor.mean)
        count = int(sum(places.sum() for places in sets))
        if count * max(size, n_rows, 8 * count) > MOST_CELLS:
            raise InputError(
                f"These {n_rows:,} rows involve {count:,} of the model's {size:,} effects, which "
                "is too many to weigh together. Give fewer rows, or rows of fewer groups."
            )
        blocks = []
        for places in map(np.flatnonzero, sets):
            weights = np.zeros((len(places), size))
            weights[np.arange(len(places)), places] = 1.0
            loadings = predictor.loadings(weights) if len(places) else np.zeros((0, 0))
            blocks.append(np.zeros((size + extra, loadings.shape[1])))
            blocks[-1][places] = loadings
        blocks[0] = np.hstack([blocks[0], np.eye(size + extra, extra, -size)])
        if not np.isfinite(root := np.hstack(blocks)).all():
            raise InputError("The model has seen too few rows for its errors to have a variance.")
        scale = None
        if censored is not None and predictor.n_predictors == 1:
            estimated = linear(censored).dispersion_root
            scale = dispersion_loadings(predictor, estimated, blocks[0])
        if scale is not None:
            blocks[0] = np.pad(blocks[0], ((0, 0), (0, 1)))
            root = np.hstack(blocks)
            scale = np.pad(scale, (0, root.shape[1] - len(scale)))
        edges = np.cumsum([0, *(block.shape[1] for block in blocks)])
        return WhitenedParameters(mean, root, tuple(map(slice, edges[:-1], edges[1:])), scale)

    @cached_property
    def components(self) -> VarianceComponents:
        return typical_components(self.mean.predictor)

    @property
    def dispersion(self) -> float:
        """The dispersion's estimate or posterior mean, as in the covariance that rows lower."""
        predictor = self.mean.predictor
        if predictor.classical:
            return float(getattr(predictor.family, "dispersion", self.components.dispersions[0]))
        posterior = predictor.require_posterior()
        return float(posterior.weights @ posterior.dispersions * t_variance(posterior.dof))

    def _linearised(
        self, mean: MeanResponse, part: WeightedRows, scale: Callable[[Matrix], Matrix]
    ) -> tuple[Vector, Matrix]:
        """Return the rows' means on some scale, and their loadings, by forward differences."""
        offsets = _STEP * np.hstack([0 * self.root[:, :1], self.root])
        values = scale(mean.moved(part, offsets, self.components))
        return values[:, 0], (values[:, 1:] - values[:, :1]) / _STEP

    def prospects(self, part: WeightedRows, goal: Goal, cost: Vector) -> Prospects:
        """Return the options' means on the link's scale, as linear in the first set of ξ."""
        mean, link = self.mean, self.mean.link
        if mean.follows_eta:
            centre, loadings = mean.predictor.eta(part.rows)[0], self._eta_loadings(part.rows)[0]
        else:
            centre, loadings = self._linearised(mean, part, link)
        shared = loadings[:, self.spans[0]]
        return Prospects(centre, shared, cost, goal, None if link.linear else link.inverse)

    def prospects_of_values(
        self, moved: Callable[..., Matrix], goal: Goal, cost: Vector
    ) -> Prospects:
        """Return options whose values are each a curve along their own gradient in ξ.

        `moved` takes offsets, components and perhaps a range of options. What a value's curvature
        across that direction adds on average is a constant, which central differences give.
        """
        root, components = self.root[:, self.spans[0]], self.components
        values = moved(np.hstack([0 * root[:, :1], _SMALL * root, -_SMALL * root]), components)
        at_estimate, (up, down) = values[:, 0], np.split(values[:, 1:], 2, axis=1)
        directions = (up - down) / or_one(np.sqrt(row_squares(up - down)))[:, None]
        curves = np.vstack(
            [
                moved(np.outer(root @ direction, CURVE_POINTS), components, range(at, at + 1))
                for at, direction in enumerate(directions)
            ]
        )
        along = curves[:, np.isclose(np.abs(CURVE_POINTS), _SMALL)].mean(axis=1) - at_estimate
        in_all = ((up + down) / 2 - at_estimate[:, None]).sum(axis=1)
        curves += (in_all - along)[:, None] / _SMALL**2
        return Prospects(np.zeros(len(cost)), directions, cost, goal, None, curves)

    def _eta_loadings(self, rows: Block) -> Array:
        """Return the loadings of the linear predictors: shape (predictors, rows, ξ)."""
        return self.mean.predictor.times(rows, self.root[: len(self.mean.predictor.mean)])

    def _log_hazards(self, lasting: MeanResponse, rows: Block) -> tuple[Vector, Matrix]:
        """Return the rows' log cumulative hazards and their loadings, from their survival."""

        def scale(chances: Matrix) -> Matrix:
            return np.log(-np.log(np.clip(chances, 1e-300, 1 - 1e-16)))

        return self._linearised(lasting, WeightedRows(rows, np.ones(len(rows))), scale)

    def of_scores(self, rows: Block, lasting: MeanResponse | None) -> Matrix:
        """Return the loadings of each row's η on the first set of ξ.

        They include the baseline hazard, or the mean cut point, where that stands for an intercept.
        """
        if lasting is not None:
            return self._log_hazards(lasting, rows)[1][:, self.spans[0]]
        loadings = self._eta_loadings(rows)[:, :, self.spans[0]]
        if isinstance(self.mean.predictor.family, Ordinal):
            return loadings[0] + loadings[1:].mean(axis=0)
        return loadings[0]

    def measured(self, rows: Block, lasting: MeanResponse | None, watched: float | None) -> Array:
        """Return the loadings A of what each row would measure with a noise of sd 1.

        The shape is (rows, quantities, ξ), and AᵀA is the row's expected information about ξ. In a
        hazard model, `lasting` is the chance to outlast the time that a row is watched for.
        """
        if lasting is not None:  # the information in a log hazard is the chance of an event
            centre, loadings = self._log_hazards(lasting, rows)
            nodes, weights = hermite(9)
            logs = centre + nodes[:, None] * np.sqrt(row_squares(loadings))
            events = weights @ -np.expm1(-capped_exp(logs))
            return (np.sqrt(events)[:, None] * loadings)[:, None]
        loadings = self._eta_loadings(rows).swapaxes(0, 1)
        predictor = self.mean.predictor
        if self.scale is not None and watched is not None:
            both = np.hstack([loadings, np.broadcast_to(self.scale, loadings.shape)])
            return roots_with_scale(predictor, rows, self.dispersion, watched) @ both
        variances = row_squares(loadings[:, 0])
        return information_roots(predictor, rows, variances, self.dispersion, watched) @ loadings

    def with_cluster_effect(self, sd: float) -> WhitenedParameters:
        """Add a last unknown: a small share of an effect of this sd on every row's predictor."""
        column = _STEP * sd * np.eye(len(self.root), 1)
        scale = None if self.scale is None else np.append(self.scale, 0.0)
        return replace(self, root=np.hstack([self.root, column]), scale=scale)

    def as_counted(
        self, measured: Array, clusters: Indices, counts: Vector, new_rows: NewRows
    ) -> Array:
        """Discount what rows measure `with_cluster_effect` as the training rows' was discounted.

        Each cluster's effect is integrated out, as in generalised least squares. The result is
        scaled so that as many rows again, like the first, halve the sandwich. What the sandwich
        adds to the model's variance may be each cluster's own slopes, so more rows in one cluster
        don't lessen that part, past the size of the largest that was fitted.
        """
        measured, effect = measured[:, :, :-1], measured[:, :, -1] / _STEP
        n_clusters = int(clusters.max()) + 1
        sizes = by_level(clusters, n_clusters, row_squares(effect))
        shares = (1 - 1 / np.sqrt(1 + sizes)) / or_one(sizes)
        means = by_level(clusters, n_clusters, np.einsum("rq,rqd->dr", effect, measured)) * shares
        measured = measured - effect[:, :, None] * means.T[clusters, None]
        if new_rows.root is None:
            return measured * np.sqrt(new_rows.share)
        in_own = normals_for(new_rows.root, self.root[: len(new_rows.root)])
        _, stretches, axes = np.linalg.svd(in_own, full_matrices=False)
        axes, stretches = axes[stretches > 1e-6], stretches[stretches > 1e-6]
        factors = 1 / stretches
        if new_rows.largest_cluster:
            excess = np.maximum(np.bincount(clusters, counts) / new_rows.largest_cluster - 1, 0.0)
            beyond = excess[clusters, None, None] * np.maximum(1 - stretches**-2.0, 0.0)
            factors = factors / np.sqrt(1 + beyond)
        return np.asarray(measured + (measured @ axes.T * (factors - 1)) @ axes)
