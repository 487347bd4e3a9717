"""An unstructured covariance of each subject's visits, whose entries are hyperparameters.

Given that covariance, the rows are generalised least squares, and the evidence stays exact. This is
the mixed model for repeated measures (MMRM). It holds under dropout that depends on what was seen.
"""

from __future__ import annotations

import operator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from linbayes.common.arrays import Array, Indices, Matrix, Vector, dense, or_one, row_squares
from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.factors.dense import plain_information
from linbayes.core.factors.protocol import Gaussians, Information
from linbayes.core.factors.structure import Structure
from linbayes.core.integration.mode import Mode
from linbayes.core.latent.gaussian_evidence import GaussianRows
from linbayes.core.latent.problem import differenced
from linbayes.core.latent.sites import Sites
from linbayes.core.priors.learned import PredictorPrior
from linbayes.core.summaries.blocks import Block, Source
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.patterns import PatternSums
from linbayes.core.summaries.visits import VisitRows, Visits
from linbayes.errors import InputError, counted, quoted

_EM_STEPS = 20  # towards a start
_SETTLED = 0.5  # a change in the log ratios of the visits' variances, at which that start will do
_SINGULAR = 1e-10  # a visit's variance given the others, over the mean one, that counts as none
_LEAST_CURVATURE = 0.2  # in the coordinates below, to which each subject adds about 1


@dataclass(frozen=True)
class Bartlett:
    """Coordinates of a covariance Σ, in which a normal sample's likelihood nearly factorises.

    Σ⁻¹ = UᵀU for U = A U₀, where A is lower triangular (Bartlett's decomposition). A point holds
    the logs of A's diagonal, and then its other entries, so it is 0 at the origin's covariance. Row
    j of U regresses a visit on those that more subjects have, which is how dropout factorises too.
    """

    origin: Matrix  # U₀, whose columns are in the visits' own order
    order: Indices  # the visit of each row

    @staticmethod
    def about(covariance: Matrix, order: Indices) -> Bartlett:
        root = np.linalg.cholesky(covariance[np.ix_(order, order)])
        return Bartlett(np.linalg.inv(root)[:, np.argsort(order)], order)

    @property
    def size(self) -> int:
        return len(self.order) * (len(self.order) + 1) // 2

    def roots(self, points: Matrix) -> Array:
        """Return U⁻¹ at each point, which is a root of Σ."""
        count = len(self.order)
        triangles = np.exp(points[:, :count, None]) * np.eye(count)
        triangles[:, *np.tril_indices(count, -1)] = points[:, count:]
        return np.asarray(np.linalg.inv(triangles @ self.origin))

    def covariances(self, points: Matrix) -> Array:
        roots = self.roots(points)
        return roots @ roots.swapaxes(1, 2)


@dataclass(frozen=True)
class VisitModel:
    """The rows of a model of repeated visits, in a structure that eliminates no grouping."""

    layout: Layout
    structure: Structure
    sums: PatternSums  # of the structure's columns, and the response less the prior's mean

    @staticmethod
    def of(source: Source, prior: PredictorPrior, structure: Structure) -> VisitModel:
        """Reduce the rows, and refuse a covariance that they plainly can't determine."""
        layout = source.layout
        assert layout.visits is not None
        arrange = partial(_arranged, structure, prior.shift, prior.dense.mean)
        sums = PatternSums.of(layout.visits, source.fold(arrange, operator.add))
        model = VisitModel(layout, structure, sums)
        model._require_pairs()
        model._require_subjects()
        return model

    @property
    def visits(self) -> Visits:
        assert self.layout.visits is not None
        return self.layout.visits

    def mean_variances(self, covariances: Array) -> Vector:
        """Return the variance of the noise at each node, on average over the rows."""
        attendance = self.sums.attendance
        return np.asarray(np.einsum("nii->ni", covariances) @ attendance / attendance.sum())

    def sites(self, precisions: Array) -> Sites:
        """Return the rows' information at each node, given each pattern's precision there."""
        products = self.sums.products(precisions)
        natural = Coefficients.of_plain(products[:, -1, :-1])
        information = plain_information(np.ascontiguousarray(products[:, :-1, :-1]))
        return Sites(information, natural, products[:, -1, -1] / -2)

    def gradients(self, precisions: Array, gaussians: Gaussians, sigma: float = 1.0) -> Array:
        """Return the evidence's gradient in Σ, for noise of σ² Σ and `gaussians` for a σ of 1."""
        root = gaussians.plain_root(self.structure.width)
        residual_roots = np.pad(root, ((0, 0), (0, 1), (0, 1)))
        residual_roots[:, :-1, -1] = -gaussians.mean.flat / sigma
        residual_roots[:, -1, -1] = 1 / sigma
        return self.sums.gradients(precisions, residual_roots)

    def _least_squares(self, variances: Vector) -> tuple[Vector, Vector]:
        """Fit independent visits of these variances, and return each one's sum of leverages too.

        The fit is the combination of [columns, response] that gives the residuals.
        """
        stand_ins, size = self.sums.stand_ins, self.layout.n_plain + 1
        rows = (stand_ins / np.sqrt(variances)[:, None]).reshape(-1, stand_ins.shape[2])
        sizes = or_one(np.linalg.norm(rows[:, :size], axis=0))
        left, values, right = np.linalg.svd(rows[:, :size] / sizes, full_matrices=False)
        spanned = values > 1e-9 * values[0]
        residual = np.eye(rows.shape[1])[-1]
        residual[:size] = (
            -(rows[:, -1] @ left[:, spanned] / values[spanned]) @ right[spanned] / sizes
        )
        return residual, row_squares(left[:, spanned]).reshape(-1, len(variances)).sum(axis=0)

    def coordinates(self) -> Bartlett:
        """Return coordinates about the covariance of least squares' residuals, as EM finds it.

        The visits are weighted, or a shared slope would hide that one has little noise.
        """
        sums, variances = self.sums, np.ones(len(self.visits.labels))
        for _ in range(_EM_STEPS):
            residual, leverages = self._least_squares(variances)
            squares = ((sums.stand_ins @ residual) ** 2).sum(axis=0)
            if squares.sum() <= 1e-14 * (sums.stand_ins[:, :, -1] ** 2).sum():
                raise InputError(
                    f"The formula fits {self.layout.outcomes[0]} exactly, which leaves "
                    f"{self.visits.name} no covariance to learn. Drop that term."
                )
            found = squares / np.maximum(sums.attendance - leverages, 1.0)
            found = np.maximum(found / found.max(), _SINGULAR)
            if np.ptp(np.log(found / variances)) < _SETTLED:
                break
            variances = found
        covariance = np.diag(squares / sums.attendance)
        floor = np.diag(
            1e-8 * covariance.diagonal() + _SINGULAR * covariance.diagonal().mean() / 10
        )
        for _ in range(_EM_STEPS):
            precisions, _ = sums.precisions((covariance + floor)[None])
            (gradient,) = sums.gradients(precisions, residual[None, :, None])
            step = (covariance + floor) @ gradient @ (covariance + floor)
            covariance = covariance + floor + (step + step.T) / sums.counts.sum()
        self.require_regular(covariance + floor)
        return Bartlett.about(covariance + floor, np.argsort(-sums.attendance, kind="stable"))

    def _require_pairs(self) -> None:
        visits, together = self.visits, self.sums.together
        if together.all():
            return
        first, second = (quoted(visits.labels[at]) for at in np.argwhere(together == 0)[0])
        raise InputError(
            f"No {visits.subject} has both the {visits.column} {first} and {second}, so "
            f"{visits.name} can't learn their correlation. Join those visits, leave one out, or "
            f"use (1 | {visits.subject}) in its place."
        )

    def _require_subjects(self) -> None:
        """Refuse a visit that its own coefficients and the subjects' other visits fit exactly."""
        sums, visits = self.sums, self.visits
        plain = sums.stand_ins[:, :, : self.layout.n_plain + 1].swapaxes(0, 1)
        grams = plain.swapaxes(1, 2) @ plain
        sizes = or_one(np.sqrt(grams.sum(axis=0).diagonal()))
        grams /= np.outer(sizes, sizes)
        whole = grams.sum(axis=0)
        rank, *ranks_without = (np.linalg.eigvalsh([whole, *(whole - grams)]) > 1e-11).sum(axis=1)
        # Each visit that all of a visit's subjects have, itself included, takes up one of them.
        needed = rank - ranks_without + (sums.together == sums.attendance[:, None]).sum(axis=1)
        if (lacking := needed - sums.attendance).max() > 0:
            visit = len(lacking) - 1 - int(lacking[::-1].argmax())
            raise InputError(
                f"There are too few subjects for {visits.name}: the {visits.column} "
                f"{quoted(visits.labels[visit])} has {counted(sums.attendance[visit], 'subject')}, "
                f"and needs at least {needed[visit]} for its coefficients, its sd and its "
                f"correlations. Leave out or join some visits, or use (1 | {visits.subject})."
            )

    def _own_shares(self, covariance: Matrix) -> Vector:
        """Return each visit's variance given all the others, over the mean variance."""
        return 1 / np.linalg.inv(covariance).diagonal() / self.mean_variances(covariance[None])

    def require_regular(self, covariance: Matrix) -> None:
        """Refuse a covariance that a search is taking to a singular one."""
        if not self._own_shares(covariance).min() > _SINGULAR:
            raise self._undetermined(covariance)

    def require_peak(self, mode: Mode, count: int, covariance: Matrix) -> None:
        """Refuse the end of a search that is no peak in its first `count` coordinates."""
        least = np.linalg.eigvalsh(mode.curvature[:count, :count])[0]
        if not (mode.converged and least > _LEAST_CURVATURE):
            raise self._undetermined(covariance)

    def _undetermined(self, covariance: Matrix) -> InputError:
        """Name the visit with the fewest subjects, of those that the others all but determine."""
        visits, attendance = self.visits, self.sums.attendance
        shares = np.abs(self._own_shares(covariance))
        suspects = np.flatnonzero(shares <= 1000 * shares.min())[::-1]
        visit = suspects[attendance[suspects].argmin()]
        return InputError(
            f"These rows don't determine the covariance in {visits.name}. At the {visits.column} "
            f"{quoted(visits.labels[visit])}, with {counted(attendance[visit], 'subject')}, the "
            f"formula and the other visits fit {self.layout.outcomes[0]} exactly, or nearly so. "
            "Either there are too few subjects, or that visit repeats another or a covariate, as a "
            f"baseline does. Leave it out, or use (1 | {visits.subject})."
        )


def _arranged(
    structure: Structure, shift: Vector, prior_mean: Vector, block: Block
) -> list[tuple[VisitRows, Matrix]]:
    """Return a block's visits, and its [columns, response] times the roots of any precisions."""
    assert block.visits is not None
    columns = dense(structure.arranged(block, shift).x)
    values = np.column_stack([columns, block.y[:, 0] - columns[:, : len(prior_mean)] @ prior_mean])
    return [(block.visits, values * np.sqrt(block.weighted(np.ones(len(block))))[:, None])]


@dataclass(frozen=True)
class Unstructured:
    """The `Noise` of repeated visits, whose covariance is σ² times a shape of mean variance 1.

    That protocol says what its methods return. The slopes are Bartlett's coordinates but the first.
    """

    model: VisitModel
    coordinates: Bartlett

    @property
    def n_slopes(self) -> int:
        return self.coordinates.size - 1

    def shapes(self, slopes: Matrix) -> Array:
        covariances = self.coordinates.covariances(np.pad(slopes, ((0, 0), (1, 0))))
        return covariances / self.model.mean_variances(covariances)[:, None, None]

    def about(self, slopes: Vector) -> Unstructured:
        """Return the same noise in coordinates whose origin is at these slopes."""
        (shape,) = self.shapes(slopes[None])
        self.model.require_regular(shape)
        return Unstructured(self.model, Bartlett.about(shape, self.coordinates.order))

    @cached_property
    def _latest(self) -> dict[bytes, tuple[Array, Vector]]:
        """The precisions at the last slopes, which each step asks for several times."""
        return {}

    def _precisions(self, slopes: Vector) -> tuple[Array, Vector]:
        if (key := slopes.tobytes()) not in self._latest:
            shapes = self.shapes(slopes[None])
            self.model.require_regular(shapes[0])
            self._latest.clear()
            self._latest[key] = self.model.sums.precisions(shapes)
        return self._latest[key]

    def summed(self, slopes: Vector, prior: PredictorPrior, structure: Structure) -> GaussianRows:
        return GaussianRows(structure, self.model.sites(self._precisions(slopes)[0]))

    def log_determinant(self, slopes: Vector) -> float:
        return float(self._precisions(slopes)[1][0])

    def gradient(
        self,
        slopes: Vector,
        prior: PredictorPrior,
        structure: Structure,
        gaussians: Gaussians,
        sigma: float,
    ) -> Vector:
        (gradient,) = self.model.gradients(self._precisions(slopes)[0], gaussians, sigma)
        return np.tensordot(differenced(self.shapes, slopes[None])[0], gradient)

    def information(self, slopes: Vector, dof: float) -> Matrix:
        """Return Fisher's information, Σ tr(K dΣ K dΣ) / 2, less what σ takes of it."""
        (precisions,), sums = self._precisions(slopes)[0], self.model.sums
        changes = differenced(self.shapes, slopes[None])[0].reshape(len(slopes), -1)
        weighted = sums.counts[:, None, None] * precisions
        pairs = np.tensordot(weighted, precisions, (0, 0)).swapaxes(1, 2)
        with_sigma = changes @ weighted.sum(axis=0).ravel()
        information = changes @ pairs.reshape(changes.shape[1], -1) @ changes.T
        return (information - np.outer(with_sigma, with_sigma) / sums.attendance.sum()) / 2

    def second_order(
        self, slopes: Vector, axes: Matrix, prior: PredictorPrior, structure: Structure
    ) -> Information:
        (precisions,) = self._precisions(slopes)[0]
        changes = np.tensordot(axes.T, differenced(self.shapes, slopes[None])[0], 1)
        inner = sum(change @ precisions @ change for change in changes)
        return self.model.sites((precisions @ inner @ precisions)[None]).cross

    def require_determined(self, mode: Mode) -> None:
        (shape,) = self.shapes(mode.point[None, : self.n_slopes])
        self.model.require_peak(mode, self.n_slopes, shape)
