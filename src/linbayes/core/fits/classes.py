"""Fits of several predictors to classes: ordered ones, or unordered with groups and smooths."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import expit

from linbayes.core.common import checks
from linbayes.core.decision.loss import prior_shifts, reweight
from linbayes.core.families.binomial import Binomial
from linbayes.core.families.ordinal import Ordinal
from linbayes.core.families.softmax import Softmax, eta_draws, log_mean_softmax
from linbayes.core.fits.fit import ClassLabels, Columns, stacked
from linbayes.core.fits.logistic import mixed_log_proba
from linbayes.core.fits.stacked import StackedFit
from linbayes.core.integration.points import normal_points
from linbayes.core.integration.several import RowGaussians
from linbayes.core.integration.widening import widening
from linbayes.core.linalg.arrays import Array, Matrix, Vector, log_softmax, log_sum_exp, row_squares
from linbayes.core.summaries.blocks import Block, map_rows
from linbayes.core.summaries.layout import Layout, labelled
from linbayes.errors import InputError

_POINTS = 2048


def against_first(n_classes: int) -> Softmax:
    return Softmax(np.eye(n_classes)[:, 1:])


@dataclass(frozen=True, kw_only=True)
class ClassesFit(StackedFit):
    """Each predictor is the log odds of a class against the first."""

    class_weights: Vector
    predictive: str = "quadrature"
    family: Any = field(default_factory=Binomial)

    @cached_property
    def whole_family(self) -> Any:
        return against_first(len(self.class_weights))

    def laid_out(self, layout: Layout) -> Layout:
        return self.stacking.with_class_groups(layout)

    def _log_proba(self, rows: Block) -> Matrix:
        whole, new = self._gaussians(rows)
        spread = (new if self.classical or self.predictive == "plugin" else whole).merged(
            self._pools
        )
        found = np.empty((len(rows), len(self.class_weights), len(spread.weights)))
        for at, parts in enumerate(zip(spread.means, spread.covariances, strict=True)):
            for run, draws in eta_draws(*parts, self.whole_family.coding, _POINTS):
                found[run, :, at] = log_mean_softmax(draws)
        return log_sum_exp(found + np.log(spread.weights))

    def predict(self, rows: Block) -> Matrix:
        if not len(rows):
            return np.zeros((0, len(self.class_weights)))
        return map_rows(self._log_proba, rows, width=self.width)

    def log_proba(self, rows: Block, priors: Vector | None = None) -> Matrix:
        found = self.predict(rows)
        return found if priors is None else reweight(found, priors, self._seen_weights)

    @property
    def _seen_weights(self) -> Vector:
        return np.maximum(self.class_weights, 0.1)

    def _drawn_proba(self, rows: Block, factors: Matrix) -> Array:
        """Draw at fixed points, with variances times `factors`: (rows, classes, points)."""
        spread, found = (
            self._gaussians(rows)[0].merged(),
            np.empty((len(rows), len(self.class_weights), _POINTS)),
        )
        parts = spread.means[0], spread.covariances[0] * factors[:, None], self.whole_family.coding
        for run, draws in eta_draws(*parts, _POINTS, few_below=-1.0):
            found[run] = np.exp(log_softmax(draws, axis=1))
        return found

    def proba_interval(self, rows: Block, level: float, priors: Vector | None = None) -> Array:
        if self.over_scales is not None:
            return self.over_scales.proba_interval(rows, level, priors)
        tail = (1 - checks.interval_level(level)) / 2

        def of_piece(piece: Block) -> Array:
            factors = np.reshape(widening(self._error_dof(piece), level), (-1, 1))
            drawn = self._drawn_proba(piece, factors)
            if priors is not None:
                drawn *= np.exp(prior_shifts(priors, self._seen_weights))[:, None]
                drawn /= drawn.sum(axis=1, keepdims=True)
            return np.moveaxis(np.quantile(drawn, [tail, 1 - tail], axis=2, method="hazen"), 0, 2)

        return map_rows(of_piece, rows, width=_POINTS * len(self.class_weights) // 8)

    def coefficients(self, layout: Layout, level: float) -> Columns:
        each = range(len(self.stacking.widths))
        tables = [self._part_table(layout, level, at, "odds_ratio") for at in each]
        terms, *_ = [table.pop("term") for table in tables]
        return stacked(terms, tables, "class", layout.outcomes[1:])

    def _further_draws(
        self, layout: Layout, raw: Matrix, dispersions: Array, rng: np.random.Generator
    ) -> Columns:
        parts = zip(self.stacking.names, layout.further, strict=True)
        return {
            labelled(name, term): values
            for name, (own, place) in parts
            for term, values in zip(own.terms, raw[:, place][:, own.reported].T, strict=True)
        }

    def sample(self, layout: Layout, n: int, rng: np.random.Generator) -> Columns:
        """With a row for each class after the first, in each draw."""
        wide, labels = super().sample(layout, n, rng), layout.outcomes[1:]
        found: Columns = {
            term: np.column_stack(
                [wide.pop(labelled(own, term)) for own in ("", *labels[1:])]
            ).ravel()
            for term in layout.terms
        }
        found |= {name: np.repeat(values, len(labels)) for name, values in wide.items()}
        return found | {"class_" if "class" in found else "class": ClassLabels(labels * n)}


@dataclass(frozen=True, kw_only=True)
class OrdinalFit(ClassesFit):
    """Its predictors are η, and then minus each cut point."""

    @cached_property
    def whole_family(self) -> Ordinal:
        return Ordinal(self.class_weights)

    def laid_out(self, layout: Layout) -> Layout:
        return self.stacking.whole(layout)

    def statistics(self, layout: Layout) -> list[dict[str, Any]]:
        event = {"event": layout.outcomes[1]} if len(layout.outcomes) == 2 else {}
        return [stats | event for stats in super().statistics(layout)]

    @property
    def _leading_sums(self) -> Matrix:
        each = np.eye(len(self.stacking.widths))
        return each[:1] + each[1:]

    def _passing(self, rows: Block) -> tuple[Array, Array, Array]:
        """By node, row and cut point: the mean and variance of the log odds of passing it.

        Also the covariance of each with the next.
        """
        posterior, arranged, eta = self.posterior, self._arranged(rows), self._eta_of(rows)
        own, columns = self._owners.rows_of(arranged, 0), self._owners.columns[0]
        cuts, offsets = np.concatenate(self._owners.columns[1:]), posterior.offsets
        moves = posterior.offsets_of(own, columns)
        means = (eta[0] + moves)[:, :, None] + (eta[1:, :1].T + offsets.plain(cuts))[:, None]
        (shared, alone), roots = (
            posterior.gaussians.loadings(own, columns),
            posterior.gaussians.plain_root(cuts),
        )
        new = np.atleast_2d(posterior.for_errors.new_variances(rows))[: len(shared)]
        common = (row_squares(shared) + alone + new)[:, :, None]
        mixed, next_to = shared @ roots.swapaxes(1, 2), (roots[:, 1:] * roots[:, :-1]).sum(axis=2)
        variances = np.maximum(common + 2 * mixed + row_squares(roots)[:, None], 0.0)
        return means, variances, common + mixed[..., 1:] + mixed[..., :-1] + next_to[:, None]

    def _log_proba(self, rows: Block) -> Matrix:
        means, variances, _ = self._passing(rows)
        if self.classical:
            variances = 0 * variances + np.reshape(self.posterior.new_variances(rows), (1, -1, 1))
        flat = (each.reshape(len(each), -1).T for each in (means, variances))
        tails = mixed_log_proba(next(flat), next(flat), self.posterior.weights, "quadrature")
        below, above = tails.T.reshape(2, len(rows), -1)
        # Each class from the tail that it lies in, where its digits are.
        low = below[:, 1:] < above[:, :-1]
        outer = np.where(low, below[:, 1:], above[:, :-1])
        gaps = np.minimum(np.where(low, below[:, :-1], above[:, 1:]) - outer, -1e-9)
        found = np.column_stack([below[:, 0], outer + np.log(-np.expm1(gaps)), above[:, -1]])
        present = self.whole_family.present
        if not present.all():
            found, own = np.log(self.whole_family.with_unseen(np.ones(found.T.shape))).T, found
            found[:, present] += own
        return log_softmax(found)

    def _drawn_proba(self, rows: Block, factors: Matrix) -> Array:
        """Each class has points of its own, for the two cut points around it."""
        means, variances, next_to = self._passing(rows)
        variances, next_to = variances * factors, next_to * factors
        size, found = means.shape[2], []
        for at in range(size + 1):
            pair = [max(at - 1, 0), min(at, size - 1)]
            covariances = variances[..., pair, None] * np.ones(2)
            if 0 < at < size:
                covariances[..., 0, 1] = covariances[..., 1, 0] = next_to[..., at - 1]
            spread = RowGaussians(self.posterior.weights, means[..., pair], covariances)
            lower, upper = spread.merged(self._pools).at(
                normal_points(_POINTS, 2), np.arange(len(rows))
            )
            if 0 < at < size:
                found.append(expit(lower) * expit(-upper) * -np.expm1(np.minimum(upper - lower, 0)))
            else:
                found.append(expit(lower if at else -upper))
        return self.whole_family.with_unseen(np.array(found)).transpose(2, 0, 1)

    def proba_interval(self, rows: Block, level: float, priors: Vector | None = None) -> Array:
        if priors is not None:
            raise InputError("With priors, an ordinal model gives no intervals. Leave out level.")
        return super().proba_interval(rows, level)

    def coefficients(self, layout: Layout, level: float) -> Columns:
        return StackedFit.coefficients(self, layout, level)

    def _further_draws(
        self, layout: Layout, raw: Matrix, dispersions: Array, rng: np.random.Generator
    ) -> Columns:
        return {}

    def sample(self, layout: Layout, n: int, rng: np.random.Generator) -> Columns:
        return StackedFit.sample(self, layout, n, rng)
