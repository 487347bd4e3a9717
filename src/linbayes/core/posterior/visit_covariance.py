"""The covariance of a subject's visits, as new rows meet it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from linbayes.common.arrays import Array, Mask, Matrix, Numbers, Vector
from linbayes.core.integration.mixture import Mixture, Satterthwaite
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.visits import VisitRows


@dataclass(frozen=True)
class VisitCovariance:
    """The estimate or the posterior mean of that covariance, which a dispersion multiplies."""

    matrix: Matrix
    changes: Array | None = None  # in a classical fit, along each axis of the variances' error

    @property
    def correlations(self) -> Matrix:
        sds = np.sqrt(self.matrix.diagonal())
        return self.matrix / np.outer(sds, sds)

    def variances(self, rows: Block) -> Numbers:
        """Return the variance at each row's visit. Rows that have none get the visits' mean."""
        variances = self.matrix.diagonal()
        if rows.visits is None:
            return float(variances.mean())
        return np.append(variances, np.nan)[rows.visits.visits]

    def precisions(self, seen: Mask) -> Array:
        """Return the precision of the visits that each row of `seen` marks, padded with zeros."""
        patterns, places = np.unique(seen, axis=0, return_inverse=True)
        pairs = patterns[:, :, None] & patterns[:, None]
        padded = np.where(pairs, self.matrix, np.eye(len(self.matrix)))
        return np.asarray((np.linalg.inv(padded) * pairs)[places.ravel()])

    def of_contrasts(
        self, errors: Mixture, weights: Matrix, inflation: Vector
    ) -> tuple[Mixture, Vector]:
        """Return what `of_sums` does, for weighted sums of one subject's visits.

        Weights that were themselves estimated leave fewer degrees of freedom, by `inflation`.
        """
        variances = np.einsum("ri,ij,rj->r", weights, self.matrix, weights)
        if self.changes is not None:
            changes = np.einsum("ri,aij,rj->ra", weights, self.changes, weights, optimize=True)
            errors = _with_noise_changes(errors, changes * (inflation**0.5 / variances)[:, None])
        return errors, variances * inflation

    def with_noise_of_rows(self, errors: Mixture, rows: Block) -> Mixture:
        """Tell the rows' errors how well the variance at each one's visit is known."""
        if self.changes is None or rows.visits is None:
            return errors
        relative = np.einsum("aii->ia", self.changes) / self.matrix.diagonal()[:, None]
        return _with_noise_changes(errors, relative[rows.visits.visits])

    def of_sums(self, errors: Mixture, by_sum: Sequence[Block]) -> tuple[Mixture, Vector]:
        """Return the same for the errors of each block's sum, and the variance of its noise."""
        products = np.array([self._products(rows) for rows in by_sum])
        variances = np.tensordot(products, self.matrix)
        if self.changes is not None:
            changes = np.tensordot(products, self.changes, ((1, 2), (1, 2)))
            errors = _with_noise_changes(errors, changes / variances[:, None])
        return errors, variances

    def _products(self, rows: Block) -> Matrix:
        """Return Σ a aᵀ, where a is what a sum of these rows takes of a subject's visits."""
        assert rows.visits is not None
        rows.visits.require_scheduled()
        subjects = rows.visits.subject_numbers()
        taken = np.zeros((subjects.max() + 1, len(self.matrix)))
        np.add.at(taken, (subjects, rows.visits.visits), rows.weighted(np.ones(len(rows))) ** -0.5)
        return taken.T @ taken

    def drawn(self, rows: VisitRows, n: int, seed: int, rng: np.random.Generator) -> Matrix:
        """Draw each row's standardised noise n times.

        A subject's draws are seeded by its label, so they agree in every block that holds it.
        """
        rows.require_scheduled()
        root, codes = np.linalg.cholesky(self.correlations), rows.subjects.codes
        noise = rng.standard_normal((len(codes), n))
        order = np.argsort(codes, kind="stable")
        distinct, starts = np.unique(codes[order], return_index=True)
        for code, members in zip(distinct, np.split(order, starts[1:]), strict=False):
            if code >= 0:
                label = rows.subjects.labels[code].encode(errors="replace")
                normals = np.random.default_rng([seed, *label]).standard_normal((len(root), n))
                noise[members] = root[rows.visits[members]] @ normals
        return noise

    def innovations(self, rows: VisitRows, residuals: Vector) -> Vector:
        """Turn standardised residuals into what each adds to its subject's earlier ones.

        If the model is right those are independent and standard normal, even after dropout.
        """
        subjects, count = rows.subject_numbers(), len(self.matrix)
        table = rows.by_subject(residuals, count)
        seen = rows.by_subject(np.ones(len(residuals)), count) > 0
        padded = np.where(seen[:, :, None] & seen[:, None], self.correlations, np.eye(count))
        whitened = np.linalg.solve(np.linalg.cholesky(padded), table[:, :, None])
        return np.asarray(whitened[subjects, rows.visits, 0])


def _with_noise_changes(errors: Mixture, changes: Matrix) -> Mixture:
    return replace(errors, noise_changes=changes) if isinstance(errors, Satterthwaite) else errors
