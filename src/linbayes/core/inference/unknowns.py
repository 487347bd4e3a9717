"""All that some rows leave unknown, as a standard normal vector ξ, and how things load on it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from linbayes.core.decision.goals import Goal, Prospects
from linbayes.core.families.ordinal import Ordinal
from linbayes.core.fits.fit import Fit, NewRows, linear
from linbayes.core.inference.averages import MeanResponse, Part
from linbayes.core.inference.information import information_roots, roots_with_scale
from linbayes.core.integration.mixture import t_variance
from linbayes.core.integration.rules import hermite
from linbayes.core.linalg.arrays import (
    Array,
    Indices,
    Mask,
    Matrix,
    Vector,
    capped_exp,
    or_one,
    row_squares,
)
from linbayes.core.linalg.stacks import by_level
from linbayes.core.posterior.components import VarianceComponents
from linbayes.core.posterior.directions import dispersion_loadings, normals_for
from linbayes.core.posterior.predictor import Predictor
from linbayes.core.summaries.blocks import Block
from linbayes.errors import InputError

MOST_CELLS = 5e7
_STEP = 1e-3  # of differences along ξ


def typical_components(predictor: Predictor) -> VarianceComponents:
    if predictor.classical:
        assert predictor.posterior is not None
        return predictor.posterior.estimated_components().take(slice(1))
    count = int(np.clip(2**21 // len(predictor.mean), 16, 2048))
    return predictor.draws(count, np.random.default_rng(0))[1].median()


def touched(predictor: Predictor, rows: Block) -> Mask:
    """The places in the flat vector that these rows' predictors depend on."""
    weights = np.random.default_rng(0).uniform(1, 2, (1, *predictor.eta(rows).shape))
    dense, *groups = predictor.split(predictor.gradient_of(rows, weights))
    whole_levels = (np.broadcast_to(own[0].any(axis=0), own.shape[1:]).ravel() for own in groups)
    return np.concatenate([np.ones(dense.size, bool), *whole_levels])


@dataclass(frozen=True)
class Unknowns:
    mean: MeanResponse
    root: Matrix  # the offsets of the flat vector, and then of any further normals, are root @ ξ
    spans: tuple[slice, ...]  # of ξ, for each of some independent sets of places
    scale: Vector | None = None  # the log dispersion's loadings, where new rows are to teach it

    @staticmethod
    def of(
        mean: MeanResponse, sets: Sequence[Mask], n_rows: int, *, censored: Fit | None = None
    ) -> Unknowns:
        """The first set has the dense coefficients, and any further normals join it.

        What censored rows tell of the coefficients is entangled with what they tell of the
        dispersion, so that of a `censored` fit joins it too.
        """
        predictor, extra = mean.predictor, mean.n_further
        size, count = len(predictor.mean), int(sum(own.sum() for own in sets))
        if count * max(size, n_rows, 8 * count) > MOST_CELLS:
            raise InputError(
                f"These {n_rows:,} rows involve {count:,} of the model's {size:,} effects, which "
                "is too many to weigh together. Give fewer rows, or rows of fewer groups."
            )
        blocks = []
        for places in map(np.flatnonzero, sets):
            weights = np.zeros((len(places), size))
            weights[np.arange(len(places)), places] = 1.0
            own = predictor.loadings(weights) if len(places) else np.zeros((0, 0))
            blocks.append(np.zeros((size + extra, own.shape[1])))
            blocks[-1][places] = own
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
        edges = np.cumsum([0, *(own.shape[1] for own in blocks)])
        return Unknowns(mean, root, tuple(map(slice, edges[:-1], edges[1:])), scale)

    @cached_property
    def components(self) -> VarianceComponents:
        return typical_components(self.mean.predictor)

    @property
    def dispersion(self) -> float:
        """Its posterior mean, as in the covariance that new rows are to lower."""
        predictor = self.mean.predictor
        assert predictor.posterior is not None
        if predictor.classical:
            return float(getattr(predictor.family, "dispersion", self.components.dispersions[0]))
        inflation = t_variance(getattr(predictor.posterior, "dof", np.inf))
        return float(predictor.posterior.weights @ predictor.posterior.dispersions * inflation)

    def _secants(self, mean: MeanResponse, part: Part, scale: Any) -> tuple[Vector, Matrix]:
        """Of the rows' means on some scale: the centres, and their loadings."""
        offsets = _STEP * np.hstack([0 * self.root[:, :1], self.root])
        found = scale(mean.moved(part, offsets, self.components))
        return found[:, 0], (found[:, 1:] - found[:, :1]) / _STEP

    def prospects(self, part: Part, goal: Goal, cost: Vector) -> Prospects:
        mean, link = self.mean, self.mean.link
        if mean.follows_eta:
            centre, loadings = mean.predictor.eta(part.rows)[0], self._of_eta(part.rows)[0]
        else:
            centre, loadings = self._secants(mean, part, link)
        shared = loadings[:, self.spans[0]]
        return Prospects(centre, shared, cost, goal, None if link.linear else link.inverse)

    def _of_eta(self, rows: Block) -> Array:
        return self.mean.predictor.times(rows, self.root[: len(self.mean.predictor.mean)])

    def _of_hazard(self, lasting: MeanResponse, rows: Block) -> tuple[Vector, Matrix]:
        """Of the log of the cumulative hazard."""

        def scale(chances: Matrix) -> Matrix:
            return np.log(-np.log(np.clip(chances, 1e-300, 1 - 1e-16)))

        return self._secants(lasting, Part(rows, np.ones(len(rows))), scale)

    def of_scores(self, rows: Block, lasting: MeanResponse | None) -> Matrix:
        """The loadings of η, with the baseline or the cut points that stand for its intercept."""
        if lasting is not None:
            return self._of_hazard(lasting, rows)[1][:, self.spans[0]]
        found, predictor = self._of_eta(rows)[:, :, self.spans[0]], self.mean.predictor
        return (
            found[0] + found[1:].mean(axis=0) if isinstance(predictor.family, Ordinal) else found[0]
        )

    def measured(self, rows: Block, lasting: MeanResponse | None, watched: float | None) -> Array:
        """What each row would measure with a noise of sd 1: shape (rows, quantities, ξ).

        In a hazard model, `lasting` is the chance to outlast the time that a row is watched for.
        """
        if lasting is not None:
            centre, loadings = self._of_hazard(lasting, rows)
            nodes, weights = hermite(9)
            logs = centre + nodes[:, None] * np.sqrt(row_squares(loadings))
            events = weights @ -np.expm1(-capped_exp(logs))
            return (np.sqrt(events)[:, None] * loadings)[:, None]
        loadings = self._of_eta(rows).swapaxes(0, 1)
        predictor = self.mean.predictor
        if self.scale is not None and watched is not None:
            both = np.hstack([loadings, np.broadcast_to(self.scale, loadings.shape)])
            return roots_with_scale(predictor, rows, self.dispersion, watched) @ both
        variances = row_squares(loadings[:, 0])
        return information_roots(predictor, rows, variances, self.dispersion, watched) @ loadings

    def with_cluster_effect(self, sd: float) -> Unknowns:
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
