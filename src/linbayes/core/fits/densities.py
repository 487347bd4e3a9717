"""The fit of a Gaussian classifier, in which each class has a mean and a factored covariance."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np

from linbayes.common.arrays import (
    Array,
    Indices,
    Mask,
    Matrix,
    Rows,
    Vector,
    column_norms,
    dense,
    log_softmax,
    row_squares,
)
from linbayes.core.decision.loss import log_of
from linbayes.core.fits.fit import ClassLabels, Columns, Fit, stacked
from linbayes.core.fits.tuning import Tuning
from linbayes.core.integration.mixture import Mixture, t_log_density
from linbayes.core.linalg.factor import (
    invert,
    log_determinant,
    singular_decomposition,
    triangularise,
)
from linbayes.core.linalg.low_rank import LowRankCovariance
from linbayes.core.posterior.posterior import estimate_table
from linbayes.core.summaries.blocks import Block, map_rows
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.moments import Moments, check_square_fits
from linbayes.errors import InputError

_PANEL = 16  # whitened coordinates of every class that are computed in one product
STRUCTURES = {
    "full": "Each class has its own covariance (QDA).",
    "shared": "The classes share one covariance (LDA).",
    "diagonal": "Each class has its own variances, and no correlations.",
    "spherical": "All classes and columns share one variance.",
}


@dataclass(frozen=True)
class Student:
    """The predictive distribution that allows for estimated means and covariances."""

    dof: Vector
    stretch: Vector  # of each class's covariance


@dataclass(frozen=True)
class FourthMoments:
    """The moments of [d, d²], with d = x - origin, which Ledoit-Wolf shrinkage needs."""

    origin: Vector
    moments: Moments


@dataclass(frozen=True)
class GaussianFit(Fit):
    """A Gaussian or Student density for the columns in each class, and Bayes' rule over them."""

    covariance: str
    means: Matrix
    factors: Array  # R with R.T @ R the covariance: one for each class, or one for all
    class_priors: Vector
    student: Student | None = None
    groups: tuple[Moments | None, ...] = ()  # of each class's rows, if it was fitted to any
    tails: tuple[FourthMoments | None, ...] = ()
    stats: dict[str, float] = field(default_factory=dict)
    independent_sds: Matrix | None = (
        None  # with few rows the factors are short, and these sds add a diagonal
    )
    observed: Matrix | None = None  # where rows had holes: their weight, by class and column
    tuning: Tuning | None = None  # where the covariances and their power were chosen

    estimates = "Class means"

    @property
    def densities(self) -> Self:
        return self

    @property
    def classifies(self) -> bool:
        return True

    def with_statistics(self, added: Sequence[dict[str, float]]) -> Self:
        return replace(self, stats=self.stats | added[0])

    def statistics(self, layout: Layout) -> list[dict[str, Any]]:
        chosen = self.tuning.statistics() if self.tuning else {}
        return [{**self.stats, **chosen, "covariance": self.nearest_kind}]

    @property
    def nearest_kind(self) -> str:
        """The named covariance that this is or, if it was chosen, is most like."""
        return self.covariance if self.tuning is None else self.tuning.nearest_kind

    @property
    def power(self) -> float:
        return 1.0 if self.tuning is None else self.tuning.power

    @property
    def offsets(self) -> Vector:
        return np.zeros(len(self.means)) if self.tuning is None else self.tuning.offsets

    def coefficients(self, layout: Layout, level: float) -> Columns:
        """Tabulate each class's means, with their t intervals and the columns' sds."""
        tables = []
        for number, (mean, sd) in enumerate(zip(self.means, self.sds(), strict=True)):
            errors = Mixture.single(np.full(len(mean), np.nan))
            if self.groups and (group := self.groups[number]) is not None and group.weight > 1:
                seen = (
                    group.weight
                    if self.observed is None
                    else np.maximum(self.observed[number], 1.5)
                )
                errors = Mixture.single(group.sd**2 / (seen - 1), float(np.min(seen)) - 1)
            table = estimate_table(mean, errors, level)
            tables.append(table | {"std_error": np.sqrt(errors.squares[:, 0]), "sd": sd})
        return stacked(layout.names, tables, "class", layout.outcomes)

    def tables(self, layout: Layout, level: float) -> dict[str, Columns]:
        """Return the classes with their priors, and each covariance structure with its BIC."""
        counts = {"count": self.class_weights} if self.groups else {}
        bics = {
            name: self.stats[f"bic_{name}"] for name in STRUCTURES if f"bic_{name}" in self.stats
        }
        used = None if self.tuning else self.covariance
        verdicts = [
            "used" if name == used else "singular" if math.isnan(bics[name]) else ""
            for name in bics
        ]
        compared = {"covariance": list(bics), "BIC": list(bics.values()), "": verdicts}
        return {
            "Classes": {"class": layout.outcomes, **counts, "prior": self.class_priors},
            "The named covariances as densities (lower BIC is better)": compared,
        }

    def sample(self, layout: Layout, n: int, rng: np.random.Generator) -> Columns:
        """Return a table of new rows and their classes."""
        x, numbers = self.draws(n, rng)
        classes = ClassLabels(layout.outcomes[number] for number in numbers.tolist())
        return {**dict(zip(layout.names, x.T, strict=True)), layout.response: classes}

    def predict(self, rows: Block) -> Matrix:
        return self.log_proba(rows)

    @property
    def class_weights(self) -> Vector:
        return np.array([group.weight if group else 0.0 for group in self.groups])

    @property
    def shared(self) -> bool:
        """Whether the classes have one covariance."""
        return len(self.factors) == 1

    def factor(self, number: int) -> Matrix:
        """Return the triangular R of a class, whose covariance is RᵀR."""
        if self.shared:
            number = 0
        factor: Matrix = self.factors[number]
        if self.independent_sds is None:
            return factor
        check_square_fits(factor.shape[1], "A covariance matrix")
        return triangularise(factor, np.diag(self.independent_sds[number]))

    @cached_property
    def _low_rank(self) -> list[LowRankCovariance]:
        """The low-rank covariance of each class, or nothing where the factors are square."""
        if self.independent_sds is None:
            return []
        covariances = list(map(LowRankCovariance, self.independent_sds, self.factors))
        return covariances * len(self.means) if self.shared else covariances

    @cached_property
    def inverses(self) -> Array:
        return np.stack([invert(factor) for factor in self.factors])

    @cached_property
    def _log_volumes(self) -> Vector:
        """Half the log determinant of each class's covariance."""
        if self._low_rank:
            return np.array([low_rank.log_determinant / 2 for low_rank in self._low_rank])
        return np.array(
            [log_determinant(self.factor(number)) / 2 for number in range(len(self.means))]
        )

    def _whitened(self, x: Matrix, number: int) -> Matrix:
        """Return the rows in coordinates in which this class is standard normal."""
        if self._low_rank:
            return self._low_rank[number].whitened(x - self.means[number])
        inverse = self.inverses[0 if self.shared else number]
        if self.covariance in ("diagonal", "spherical"):
            return (x - self.means[number]) * inverse.diagonal()
        whitened: Matrix = (x - self.means[number]) @ inverse
        return whitened

    def _distances(self, tile: Rows) -> Matrix:
        """Return the squared Mahalanobis distances from the classes: (rows, classes)."""
        x = dense(tile)
        n_columns = self.means.shape[1]
        classes = range(len(self.means))
        if self.covariance != "full" or n_columns < 2 * _PANEL or not len(x) or self._low_rank:
            return np.column_stack([row_squares(self._whitened(x, number)) for number in classes])
        centred = np.ones((len(x), n_columns + 1))
        np.subtract(x, self.means[0], out=centred[:, 1:])
        distances = np.zeros((len(self.means), len(x)))
        for panel in self._panels:
            z = (panel @ centred[:, : panel.shape[1]].T).reshape(len(self.means), -1, len(x))
            distances += np.einsum("kjn,kjn->kn", z, z)
        return distances.T

    @cached_property
    def _panels(self) -> list[Matrix]:
        """Maps from [1, x - first mean] to a few whitened coordinates of every class at once.

        Inverse factors are triangular, so each panel leaves out the columns that it doesn't need.
        """
        offsets = (self.means[0] - self.means)[:, None, :] @ self.inverses
        maps = np.concatenate([offsets, self.inverses], axis=1).transpose(0, 2, 1)
        edges = [*range(0, maps.shape[1] - _PANEL // 2, _PANEL), maps.shape[1]]
        return [np.concatenate(maps[:, start:stop, : stop + 1]) for start, stop in pairwise(edges)]

    def squared_distances(self, rows: Block) -> Matrix:
        return map_rows(lambda piece: self._distances(piece.x), rows, width=rows.x.shape[1])

    def _eta(self, tile: Rows) -> Matrix:
        """Return the log densities, up to a term that all classes share."""
        if self.student is not None or not self.shared:
            return self.class_log_densities(tile)
        centre, slopes, levels = self.linear_scores
        return (dense(tile) - centre) @ slopes + levels

    def class_log_densities(self, tile: Rows) -> Matrix:
        """Return each row's Gaussian or Student log density in each class."""
        n_columns = self.means.shape[1]
        if self.student is None:
            return (
                -(self._distances(tile) + n_columns * math.log(2 * math.pi)) / 2 - self._log_volumes
            )
        x = dense(tile)
        columns = []
        for number, (dof, stretch) in enumerate(
            zip(self.student.dof, self.student.stretch, strict=True)
        ):
            squares = self._whitened(x, number) ** 2 / stretch
            if self.covariance == "diagonal":
                columns.append(t_log_density(squares, dof).sum(axis=1))
            else:
                columns.append(t_log_density(squares.sum(axis=1), dof, n_columns))
        volumes = self._log_volumes + n_columns * np.log(self.student.stretch) / 2
        densities: Matrix = np.column_stack(columns) - volumes
        return densities

    @cached_property
    def linear_scores(self) -> tuple[Vector, Matrix, Vector]:
        """The centre, slopes and levels of (x - centre) @ slopes + levels.

        With one covariance, those are the log densities up to a term that all classes share.
        """
        centre = self.class_priors @ self.means
        whiten, slopes = self._whitening(np.ones(1))
        whitened = whiten(self.means - centre)
        return centre, slopes(whitened.T), -row_squares(whitened) / 2

    def _whitening(self, shares: Vector) -> tuple[Callable[[Matrix], Matrix], ...]:
        """Return products with W from the right and left, where W whitens these covariances."""
        root = np.vstack(list(shares[:, None, None] * self.factors))
        if self.independent_sds is not None:
            low_rank = LowRankCovariance(column_norms(shares[:, None] * self.independent_sds), root)
            return low_rank.whitened, low_rank.slopes
        inverse = self.inverses[0] if self.shared else invert(triangularise(root))
        return inverse.__rmatmul__, inverse.__matmul__

    def log_proba(self, rows: Block, priors: Vector | None = None) -> Matrix:
        """Return the log probability of each class by Bayes' rule, as (rows, classes).

        A tuned fit first raises the densities to its `power`.
        """
        log_priors = log_of(self.class_priors if priors is None else priors)
        if self.groups:
            log_priors[self.class_weights == 0] = -math.inf
        log_priors += self.offsets

        def of_piece(piece: Block) -> Matrix:
            with np.errstate(invalid="ignore", over="ignore"):
                eta = self._eta(piece.x) if self.tuning is None else self.power * self._eta(piece.x)
                by_class = np.ascontiguousarray((eta + log_priors).T)
                return log_softmax(by_class, axis=0).T

        return map_rows(of_piece, rows, width=rows.x.shape[1])

    @cached_property
    def projection(self) -> tuple[Vector, Matrix, Vector]:
        """Fisher's directions: the centre, the scalings, and each one's share of the separation."""
        counts = self.class_weights if self.groups else self.class_priors
        whiten, slopes = self._whitening(
            np.ones(1) if self.shared else np.sqrt(counts / counts.sum())
        )
        centre = self.class_priors @ self.means
        between = whiten(np.sqrt(self.class_priors)[:, None] * (self.means - centre))
        left, values, right = singular_decomposition(between)
        kept = slice(min(len(self.means) - 1, len(centre)))
        # Signs are fixed by the classes, so that they don't depend on units.
        signs = np.where(left[-1, kept] < 0, -1.0, 1.0)
        return centre, slopes(right[:, kept]) * signs, values[kept] ** 2 / (values @ values or 1.0)

    def of_columns(self, kept: Indices) -> GaussianFit:
        """Return the same classes, seen in these coordinates alone.

        Offsets fade with the share of coordinates, so that a row with none gets the priors.
        """
        factors = np.stack(
            [triangularise(self.factor(number)[:, kept]) for number in range(len(self.factors))]
        )
        offsets = self.offsets * len(kept) / self.means.shape[1]
        tuning = None if self.tuning is None else replace(self.tuning, offsets=offsets)
        return replace(
            self, means=self.means[:, kept], factors=factors, independent_sds=None, tuning=tuning
        )

    def log_proba_without(self, x: Matrix, lacking: Mask, priors: Vector | None) -> Matrix:
        """Return the log probabilities of rows that each lack some coordinates."""
        logs = np.tile(log_of(self.class_priors if priors is None else priors), (len(x), 1))
        patterns, which = np.unique(lacking, axis=0, return_inverse=True)
        for number, pattern in enumerate(patterns):
            if len(kept := np.flatnonzero(~pattern)):
                rows = which.ravel() == number
                logs[rows] = self.of_columns(kept).log_proba(Block.of(x[rows][:, kept]), priors)
        return logs

    def sds(self) -> Matrix:
        """Return the sd of each column in each class."""
        sds = np.hypot(
            np.linalg.norm(self.factors, axis=1),
            0.0 if self.independent_sds is None else self.independent_sds,
        )
        return np.array(np.broadcast_to(sds, self.means.shape))

    def draws(self, n: int, rng: np.random.Generator) -> tuple[Matrix, Indices]:
        """Draw new rows and their classes' numbers."""
        labels = rng.choice(len(self.means), size=n, p=self.class_priors)
        width = self.means.shape[1]
        x = rng.standard_normal((n, width + (self.factors.shape[1] if self._low_rank else 0)))
        if self.student is not None:
            dof = self.student.dof[labels, None]
            shape = x.shape if self.covariance == "diagonal" else (n, 1)
            x *= np.sqrt(self.student.stretch[labels, None] * dof / rng.chisquare(dof, shape))
        for number, mean in enumerate(self.means):
            z = x[labels == number]
            if self._low_rank:
                low_rank = self._low_rank[number]
                moves = z[:, :width] * low_rank.independent_sds + z[:, width:] @ low_rank.root
            else:
                moves = z @ self.factor(number)
            x[labels == number, :width] = mean + moves
        return x[:, :width], labels


def densities(fit: Fit) -> GaussianFit:
    """Return a fit as a Gaussian classifier, and refuse any other."""
    if fit.densities is None:
        raise InputError("This needs a Gaussian classifier: gaussian, lda or qda.")
    return fit.densities
