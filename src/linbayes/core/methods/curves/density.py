"""A curve's exact posterior density, in coordinates that straighten its ridges.

The outer coordinates are the plain coefficients that the curve bends in, and the hyperparameters.
Given those, the inner coefficients are close to Gaussian: those that enter linearly, and the
effects of groups and smooths. Gauss-Newton steps find that Gaussian at each outer point, and the
inner coefficients are taken as standard normals about it. So a plateau that must rise as the ED50
does, along a thin curved ridge, follows it by itself.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import combinations_with_replacement
from typing import NamedTuple, cast

import numpy as np

from linbayes.common.arrays import Array, Indices, Mask, Matrix, Vector, dense, row_squares
from linbayes.core.factors.structure import indicator
from linbayes.core.families.curves.named import NamedCurve
from linbayes.core.families.curves.tangent import CurveBlock, CurvePoint
from linbayes.core.families.family import Family, Responses
from linbayes.core.families.gaussian import Gaussian
from linbayes.core.families.normal import Normal
from linbayes.core.families.student import StudentT
from linbayes.core.fits.curves import CurveFit
from linbayes.core.latent.criterion import Bayes
from linbayes.core.methods.aliased import further_rows
from linbayes.core.methods.curves.priors import CurvePrior
from linbayes.core.methods.curves.rows import CurveRows
from linbayes.core.methods.default_rules import FLAT_NOISE
from linbayes.core.methods.latent_prior import summarise_columns, with_smooths_and_shift
from linbayes.core.priors.learned import DensePrior, LearnedPrior, weak_prior
from linbayes.core.summaries.blocks import Block, LevelRows, one_response

_JITTER = 1e-12  # of the diagonal, which keeps a far point's precision positive in rounding


class Points(NamedTuple):
    """Values of all the unknowns, by row, and the log density of their coordinates."""

    coefficients: Matrix  # the tangent design's, and then each grouping's effects by term
    log_density: Vector


class _Table(NamedTuple):
    """All the rows in memory, with a dense column for every coefficient and effect."""

    y: Responses
    counts: Vector
    precisions: Vector
    inputs: Matrix
    columns: Matrix
    noise: Matrix  # the columns of the log noise sd, about their centre


def _table_of(fit: CurveFit, point: CurvePoint, block: Block) -> tuple[list[_Table]]:
    rows, ones = cast(CurveBlock, block), np.ones(len(block))
    parts = zip(rows.groups, rows.own_z, point.effects, strict=True)
    effects = (dense(indicator(LevelRows(g.codes, z), b.shape[1])) for g, z, b in parts)
    noise = np.zeros((len(rows), 0))
    if rows.noise is not None:
        noise = dense(rows.noise.read()) - fit.centre[fit.stacking.places[1].start :]
    table = _Table(
        one_response(rows, 0).y,
        ones if rows.weight is None or fit.precisions else rows.weight,
        ones * fit.weight_precisions(rows),
        rows.inputs,
        np.hstack([rows.own_x - point.shift, *effects]),
        noise,
    )
    return ([table],)


@dataclass(frozen=True)
class CurveDensity:
    """The posterior of a small model, given the fit on its tangent design at `point`.

    An outer point has the plain coefficients in `bent`, the noise's slopes, log σ if that is
    learned, and then the hyperparameters θ of the groups and smooths.
    """

    rows: CurveRows
    fit: CurveFit
    point: CurvePoint
    prior: CurvePrior

    @cached_property
    def _table(self) -> _Table:
        (tables,) = self.rows.source.total(partial(_table_of, self.fit, self.point))
        return _Table(*map(np.concatenate, zip(*tables, strict=True)))

    @cached_property
    def _owners(self) -> Indices:
        """The parameter of each coefficient and effect."""
        curve = self.rows.curve
        pairs = zip(curve.term_owners, self.point.effects, strict=True)
        return np.concatenate([curve.owners, *(np.repeat(o, b.shape[1]) for o, b in pairs)])

    @cached_property
    def _mode(self) -> Vector:
        """The coefficients and the effects at the tangent's point."""
        return np.concatenate([self.point.coefficients, *(b.ravel() for b in self.point.effects)])

    @cached_property
    def bent(self) -> Indices:
        """The places of the plain coefficients that are outer."""
        curve = self.rows.curve
        linear = curve.function.linear if self.rows.link == "identity" else ()
        return np.flatnonzero(~np.isin(curve.owners[: curve.n_plain], linear))

    @cached_property
    def inner(self) -> Indices:
        """The places of all the other coefficients, and of the effects."""
        return np.setdiff1d(np.arange(len(self._owners)), self.bent)

    @cached_property
    def family(self) -> Family:
        family = self.rows.method.response_family
        return (Normal() if isinstance(family, Gaussian) else family).for_responses(self._table.y)

    @cached_property
    def is_exact(self) -> bool:
        """Whether the inner coefficients are exactly Gaussian, given the outer ones."""
        is_linear = np.isin(self._owners[self.inner], self.rows.curve.function.linear).all()
        return bool(is_linear) and type(self.family) is Normal

    @cached_property
    def learned(self) -> LearnedPrior | None:
        """The prior of the groups and smooths, as the tangent design's fit has it."""
        if not self.rows.layout.has_scales:
            return None
        source, size = self.rows.tangent(self.point), self.rows.curve.n_plain
        no_plain = DensePrior(np.zeros(size + 1), np.zeros((size + 1, 0)), np.zeros(0), ())
        prior = with_smooths_and_shift(
            no_plain, source.layout, summarise_columns(source), False, self.point.response_unit
        )
        return LearnedPrior((prior,))

    @cached_property
    def _noise_precision(self) -> Matrix:
        """The precision of the weak prior on the slopes of the log noise sd."""
        layout = self.rows.layout.noise
        assert layout is not None
        source = replace(self.rows.source.map(partial(further_rows, 0)), layout=layout)
        moments = summarise_columns(source).moments
        root = weak_prior(moments, layout, None, n_informative=self.rows.n).basis[1:]
        return np.asarray(np.linalg.inv(root @ root.T))

    @cached_property
    def places(self) -> tuple[slice, slice, slice]:
        """Where the noise's slopes, log σ and θ stand in an outer point."""
        start = len(self.bent)
        middle = start + self._table.noise.shape[1]
        end = middle + (self.rows.known_dispersion is None)
        n_scales = 0 if self.learned is None else len(self.learned.is_sd)
        return slice(start, middle), slice(middle, end), slice(end, end + n_scales)

    def dispersions(self, outer: Matrix) -> Vector:
        """Return the dispersion at each outer point, as the fit's posterior holds it."""
        if (known := self.rows.known_dispersion) is not None:
            return np.full(len(outer), known)
        return np.exp(2 * outer[:, self.places[1].start])

    def _log_outer_prior(self, outer: Matrix) -> Vector:
        """Return the log prior of the noise and of θ."""
        of_noise, of_sigma, of_scales = self.places
        log_sigma = None
        if self.rows.known_dispersion is None:
            table = self._table
            unit = self.point.response_unit * math.sqrt(table.precisions.mean())
            log_sigma = outer[:, of_sigma.start] - math.log(unit)
        criterion = Bayes(proper_dispersion=FLAT_NOISE not in self.fit.improper)
        total = criterion.log_prior(
            self.learned or LearnedPrior(()), outer[:, of_scales], log_sigma
        )
        if (slopes := outer[:, of_noise]).size:
            precision = self._noise_precision
            total = total + np.linalg.slogdet(precision / math.tau)[1] / 2
            total -= ((slopes @ precision) * slopes).sum(axis=1) / 2
        return total

    def _roots(self, outer: Matrix) -> Array | None:
        """Return A, by outer point, such that the inner coefficients are A u.

        The plain ones are their own u. For the others, u is standard normal under the prior.
        """
        if self.learned is None:
            return None
        curve = self.rows.curve
        roots = self.learned.roots(outer[:, self.places[2]], 1.0, np.ones(len(outer)))
        n_linear, of_smooths = curve.n_plain - len(self.bent), roots.columns
        assert of_smooths.basis is not None
        blocks = [
            np.eye(n_linear)[None],
            of_smooths.basis[1 + curve.n_plain :] * of_smooths.values[:, None],
            *(
                np.kron(root.values, np.eye(b.shape[1]))
                for root, b in zip(roots.groups, self.point.effects, strict=True)
            ),
        ]
        whole = np.zeros((len(outer), len(self.inner), self.n_normals))
        row = column = 0
        for block in blocks:
            n_rows, n_columns = block.shape[1:]
            whole[:, row : row + n_rows, column : column + n_columns] = block
            row, column = row + n_rows, column + n_columns
        return whole

    @cached_property
    def n_normals(self) -> int:
        """The number of coordinates of u."""
        smooths = self.rows.layout.smooths
        return len(self.inner) - sum(len(s.columns) - s.root.shape[1] for s in smooths)

    @cached_property
    def _by_parameter(self) -> list[tuple[Indices, Matrix]]:
        """For each parameter, the places of its coefficients, and their columns."""
        places = (np.flatnonzero(self._owners == k) for k in range(len(self.point.origin)))
        return [(at, self._table.columns[:, at]) for at in places]

    def _theta(self, coefficients: Matrix) -> Array:
        """Return the parameters: (parameters, points, rows), or one row where all are alike."""
        is_constant = len(self._owners) == len(self.point.origin)
        if is_constant:
            return (coefficients + self.point.origin).T[:, :, None]
        moves = [coefficients[:, at] @ columns.T for at, columns in self._by_parameter]
        return np.array(moves) + self.point.origin[:, None, None]

    @cached_property
    def _products(self) -> list[tuple[int, int, Indices, Indices, Matrix]]:
        """For each pair of parameters with inner coefficients: their places, and by row xⱼxₖᵀ."""
        owners, columns = self._owners[self.inner], self._table.columns[:, self.inner]
        products = []
        for j, k in combinations_with_replacement(np.unique(owners).tolist(), 2):
            left, right = np.flatnonzero(owners == j), np.flatnonzero(owners == k)
            # Most effects share no row, and their products are left out.
            a, b = np.nonzero((columns[:, left] != 0).T @ (columns[:, right] != 0))
            products.append((j, k, left[a], right[b], columns[:, left[a]] * columns[:, right[b]]))
        return products

    def _sites(self, coefficients: Matrix, family: Family) -> tuple[Array, Matrix]:
        """Return the likelihood's information and natural parameter in the inner coefficients."""
        table, size = self._table, len(self.inner)
        eta, slopes = self.rows.curve.function.tangent(
            self._theta(coefficients), list(table.inputs.T)
        )
        _, gradients, curvatures = family.terms(table.y, eta[None], True)
        assert curvatures is not None
        weights, scores = curvatures[0] * table.counts, gradients[0] * -table.counts
        information = np.zeros((len(coefficients), size, size))
        for j, k, left, right, products in self._products:
            information[:, left, right] = (weights * slopes[j] * slopes[k]) @ products
            information[:, right, left] = information[:, left, right]
        natural = np.einsum("nij,nj->ni", information, coefficients[:, self.inner])
        owners = self._owners[self.inner]
        for k in np.unique(owners):
            natural[:, owners == k] += (scores * slopes[k]) @ table.columns[
                :, self.inner[owners == k]
            ]
        return information, natural

    def _conditional(
        self, coefficients: Matrix, family: Family, roots: Array | None
    ) -> tuple[Array, Matrix]:
        """Return the lower root L of u's precision, and L⁻¹ times its natural parameter."""
        precision, natural = self._sites(coefficients, family)
        if roots is not None:
            precision = roots.swapaxes(1, 2) @ precision @ roots
            natural = np.einsum("ni,nij->nj", natural, roots)
        prior, n_linear = self.prior.envelope, self.rows.curve.n_plain - len(self.bent)
        of_linear = prior.rows[:, self.inner[:n_linear]]
        precision[:, :n_linear, :n_linear] += of_linear.T @ of_linear
        targets = prior.target - coefficients[:, self.bent] @ prior.rows[:, self.bent].T
        natural[:, :n_linear] += targets @ of_linear
        diagonal = np.einsum("nii->ni", precision)
        diagonal[:, n_linear:] += 1.0
        diagonal *= 1 + _JITTER
        is_lost = ~np.isfinite(diagonal.sum(axis=1) + natural.sum(axis=1))
        precision[is_lost], natural[is_lost] = np.eye(self.n_normals), np.nan
        lower = np.asarray(np.linalg.cholesky(precision))
        return lower, _solved(lower, natural)

    def at(self, outer: Matrix, normals: Matrix) -> Points:
        """Return the points that have these outer coordinates, and these inner standard ones."""
        table, start, curve = self._table, self._mode, self.rows.curve
        coefficients = np.tile(start, (len(outer), 1))
        coefficients[:, self.bent] = outer[:, : len(self.bent)]
        with np.errstate(all="ignore"):  # a far point may overflow, and then has no weight
            dispersions = self.dispersions(outer)[:, None]
            if table.noise.size:
                dispersions = dispersions * np.exp(2 * outer[:, self.places[0]] @ table.noise.T)
            if (table.precisions != 1).any():
                dispersions = dispersions / table.precisions
            family, logs = self.family.at(dispersions, "irls"), self._log_outer_prior(outer)
            if self.n_normals:
                logs = logs + self._place_inner(coefficients, family, self._roots(outer), normals)
            theta = self._theta(coefficients)
            eta = curve.function.eta(theta, list(table.inputs.T))
            logs = logs + family.log_likelihood(table.y, eta[None]) @ table.counts
            logs += self.prior.log_density(coefficients[:, : curve.n_plain])
        if (mirrored := curve.function.mirrored) is not None:  # each curve is to count only once
            side = self._theta(start[None])[mirrored].mean()
            logs[theta[mirrored].mean(axis=1) * side < 0] = -np.inf
        elif not isinstance(curve.function, NamedCurve) and curve.function.linear:
            logs[self._is_turned(theta, self._theta(start[None]))] = -np.inf
        return Points(coefficients, np.where(np.isfinite(logs), logs, -np.inf))

    def _is_turned(self, theta: Array, at_mode: Array) -> Mask:
        """Mark the points at which a written curve's linear terms have swapped, or changed sign.

        Those belong to a mirror image of the mode, as when two exponentials trade their rates.
        """
        function, inputs = self.rows.curve.function, list(self._table.inputs.T)
        own, first = (function.tangent(t, inputs)[1][[*function.linear]] for t in (theta, at_mode))
        with np.errstate(all="ignore"):
            return np.asarray(np.linalg.slogdet(own.swapaxes(0, 1) @ first[:, 0].T)[0] < 0)

    def _first_family(self, family: Family) -> Family:
        """Return the likelihood of the first step, which for Student noise has the mode's weights.

        Until the inner coefficients have followed the outer ones, any row may look like an outlier.
        """
        if not isinstance(family, StudentT):
            return family
        table = self._table
        eta = self.rows.curve.function.eta(self._theta(self._mode[None]), list(table.inputs.T))
        return Normal().at(1 / family.irls(table.y, eta)[1], "irls")

    def _place_inner(
        self, coefficients: Matrix, family: Family, roots: Array | None, normals: Matrix
    ) -> Vector:
        """Set the inner coefficients, and return the log of u's prior times the map's Jacobian."""
        families = [family] if self.is_exact else [self._first_family(family), family, family]
        for number, of_step in enumerate(families, start=1):
            is_last = number == len(families)
            lower, whitened = self._conditional(coefficients, of_step, roots)
            u = _solved(
                lower.swapaxes(1, 2)[:, ::-1, ::-1], (whitened + is_last * normals)[:, ::-1]
            )[:, ::-1]
            coefficients[:, self.inner] = u if roots is None else np.einsum("nij,nj->ni", roots, u)
        standard = u[:, self.rows.curve.n_plain - len(self.bent) :]
        of_prior = -(row_squares(standard) + standard.shape[1] * math.log(math.tau)) / 2
        return np.asarray(of_prior - np.log(np.einsum("nii->ni", lower)).sum(axis=1))


def _solved(lower: Array, right: Matrix) -> Matrix:
    """Solve a lower triangular system at each point, by substitution over all points at once."""
    solution = np.empty_like(right)
    for row in range(right.shape[1]):
        known = np.einsum("nj,nj->n", lower[:, row, :row], solution[:, :row])
        solution[:, row] = (right[:, row] - known) / lower[:, row, row]
    return solution
