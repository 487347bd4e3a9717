"""The prior of a curve's plain coefficients: a default from the rows, or what the user states.

Each parameter has a Gaussian prior at the centre of its own columns, on the scale that it is fitted
on. The terms of its formula have the weak prior of any regression, scaled so that a difference
between two categories is at least as uncertain as the parameter itself.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import cast

import numpy as np
from scipy.linalg import block_diag, solve_triangular

from linbayes.common.arrays import Mask, Matrix, Vector, row_squares
from linbayes.core.families.curves.tangent import Curve, CurveBlock, CurveParameter, CurvePoint
from linbayes.core.methods.curves.rows import CurveRows
from linbayes.core.methods.curves.search import Penalty
from linbayes.core.priors.default import SLOPE_SD
from linbayes.core.priors.learned import weak_prior
from linbayes.core.priors.stated import Prior, by_coefficient
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.moments import summarise
from linbayes.errors import InputError

_FREE = 1e60  # times a prior's sd, which then holds nothing back
_FAR = 2.0  # prior sds, past which the rows have overruled a default


@dataclass(frozen=True)
class Stated:
    """A user's prior: rows @ coefficients is Gaussian, with this mean and lower root."""

    is_named: Mask
    rows: Matrix  # in the order of the coefficients that it names
    mean: Vector
    root: Matrix

    @staticmethod
    def of(prior: Prior, rows: CurveRows, point: CurvePoint) -> Stated:
        """Match a prior to the coefficients. It names a parameter by its scale, as in log(ed50)."""
        curve = rows.curve
        names = replace(rows.layout, curve=curve).names_on_scales
        for plain, name in zip(rows.layout.terms, names, strict=True):
            if plain != name and plain in prior.terms:
                raise InputError(
                    f"{plain} is fitted as {name}, so give its prior that name, with the mean and "
                    "sd on that scale."
                )
        layout = Layout(tuple(names), intercept=False, owners=rows.layout.owners)
        places, mean, root = by_coefficient(prior, layout)
        order = np.argsort(places)
        matrix, constant = curve.to_raw(point)
        named = places[order] - 1
        return Stated(
            np.isin(np.arange(len(names)), named),
            matrix[named],
            mean[order] - constant[named],
            _lower_root(root[order]),
        )

    @property
    def penalty(self) -> Penalty:
        solved = solve_triangular(self.root, np.column_stack([self.rows, self.mean]), lower=True)
        return Penalty(solved[:, :-1], solved[:, -1])


def _lower_root(root: Matrix) -> Matrix:
    """Return the square lower triangular root of the same covariance."""
    lower = np.asarray(np.linalg.qr(root.T, mode="r")).T
    return np.asarray(lower * np.sign(lower.diagonal()))


@dataclass(frozen=True)
class CurvePrior:
    """The Gaussian prior of the plain coefficients: a default, but for any part that is stated."""

    default_mean: Vector
    default_root: Matrix
    stated: Stated | None

    @staticmethod
    def of(
        rows: CurveRows, point: CurvePoint, centres: Vector, sds: Vector, stated: Stated | None
    ) -> CurvePrior:
        """Return the prior that gives each parameter this centre and sd, and its terms theirs."""
        curve, roots = rows.curve, []
        for parameter, sd, unit in zip(curve.parameters, sds, point.units, strict=True):
            roots.append(sd * parameter.constant[:, None])
            if len(parameter.constant) > 1:
                of_terms = _root_of_terms(rows, parameter, max(unit, sd / SLOPE_SD))
                roots[-1] = np.hstack([roots[-1], of_terms])
        root = block_diag(*roots) if curve.n_plain > len(sds) else np.diag(sds)
        return CurvePrior((centres - point.origin) @ curve.constants, root, stated)

    def moments(self) -> tuple[Vector, Matrix]:
        """Return the mean, and a square lower triangular root of the covariance."""
        if (stated := self.stated) is None:
            return self.default_mean, _lower_root(self.default_root)
        named, size = stated.is_named, len(self.default_mean)
        mixing, mean = np.eye(size), self.default_mean.copy()
        mixing[named], mean[named] = stated.rows, stated.mean
        of_stated = np.zeros((size, len(stated.root)))
        of_stated[named] = stated.root
        root = np.hstack([of_stated, self.default_root * ~named[:, None]])
        unmixed = np.asarray(np.linalg.solve(mixing, np.column_stack([mean, root])))
        return unmixed[:, 0], _lower_root(unmixed[:, 1:])

    @cached_property
    def penalty(self) -> Penalty:
        mean, root = self.moments()
        inverse = solve_triangular(root, np.eye(len(mean)), lower=True, check_finite=False)
        return Penalty(inverse, inverse @ mean)

    @property
    def envelope(self) -> Penalty:
        """A Gaussian that covers the prior, by which a sampler may be guided."""
        return self.penalty

    def log_density(self, coefficients: Matrix) -> Vector:
        """Return the log density at rows of coefficients."""
        rows, target = self.penalty
        constant = np.log(rows.diagonal()).sum() - len(rows) * math.log(math.tau) / 2
        return np.asarray(constant - row_squares(target - coefficients @ rows.T) / 2)

    def without_initial(self, curve: Curve) -> CurvePrior:
        """Return the prior with a decay's mean at 0 left free, however far from the rows it is."""
        root = self.default_root.copy()
        root[curve.parameters[0].plain] *= _FREE
        return replace(self, default_root=root)

    def as_stated(self, layout: Layout) -> Prior:
        """Return it as a prior on the tangent design's terms, which any Bayesian method takes."""
        mean, root = self.moments()
        return Prior.from_covariance(layout.terms, mean, root @ root.T)

    def widened(self, point: CurvePoint) -> CurvePrior | None:
        """Widen each default that the rows have plainly overruled, or return None if none is."""
        gaps = point.coefficients[: len(self.default_mean)] - self.default_mean
        distances = np.abs(gaps) / np.sqrt(row_squares(self.default_root))
        is_far = distances > _FAR
        if self.stated is not None:
            is_far &= ~self.stated.is_named
        if not is_far.any():
            return None
        factors = np.where(is_far, distances, 1.0)
        return replace(self, default_root=self.default_root * factors[:, None])


def _root_of_terms(rows: CurveRows, parameter: CurveParameter, unit: float) -> Matrix:
    """Return a root of the weak prior on the plain terms of one parameter's formula."""
    assert parameter.layout is not None
    layout = replace(parameter.layout.plain, outcomes=("y",), censored="")
    columns = slice(parameter.plain.stop - layout.n_slopes, parameter.plain.stop)
    source = replace(rows.source.map(partial(_own_rows, columns)), layout=layout)
    prior = weak_prior(summarise(source), layout, None, size=unit, n_informative=rows.n)
    root = prior.basis[:, 1:] if layout.intercept else prior.basis[1:]
    if not (is_learned := (row_squares(root) + parameter.constant) > 0).all():
        name = np.array(layout.terms)[~is_learned][0]
        raise InputError(
            f"{name} is constant, so its effect on {parameter.name} can't be told apart from the "
            "intercept. Drop it."
        )
    return root


def _own_rows(columns: slice, block: Block) -> Block:
    x = cast(CurveBlock, block).own_x[:, columns]
    return Block(x, np.zeros((len(block), 1)), block.weight)
