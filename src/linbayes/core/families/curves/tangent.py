"""The design that is tangent to a curve, which lets any family's method fit that curve.

Each parameter θₖ has a linear predictor of its own, Xₖβₖ + Zₖbₖ. About a point, to first order,

    η = η* + Σₖ ∂η/∂θₖ (θₖ - θₖ*).

That is an ordinary linear predictor with an offset, whose columns are each parameter's own times
∂η/∂θₖ. At the estimate, it has the errors of nonlinear least squares and, with groups, those of
Lindstrom and Bates (1990). Its rows also keep the parameters' own columns, so that an answer which
a first-order expansion would spoil can be found from the curve itself.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from linbayes.common.arrays import Array, Indices, Mask, Matrix, Vector
from linbayes.core.families.curves.function import LINKS, CurveFunction
from linbayes.core.families.links import IDENTITY, Link
from linbayes.core.summaries.blocks import Block, LevelRows
from linbayes.core.summaries.layout import Layout


@dataclass(frozen=True)
class CurvePoint:
    """The values of all the coefficients at which a design touches its curve, and their units.

    θₖ is `origin`[k], plus its columns less their `shift` times its `coefficients`, plus its
    groups' `effects`.
    """

    link: str
    origin: Vector
    coefficients: Vector  # of the tangent design's columns
    effects: tuple[Matrix, ...]  # by grouping: (terms, levels)
    shift: Vector
    units: Vector  # for each parameter, a usual difference between two groups
    response_unit: float  # of η
    standardisers: tuple[Matrix, ...]  # by grouping, as `Grouping.standardiser`
    input_ranges: Matrix  # by input: its least value, its least above 0, and its greatest

    def towards(self, other: CurvePoint, share: float) -> CurvePoint:
        """Return the point that lies this share of the way to another with the same origin."""
        pairs = zip(self.effects, other.effects, strict=True)
        return replace(
            self,
            coefficients=self.coefficients + share * (other.coefficients - self.coefficients),
            effects=tuple(start + share * (end - start) for start, end in pairs),
        )


@dataclass(frozen=True)
class CurveParameter:
    """One parameter's formula, and where its columns stand in the tangent design."""

    name: str
    layout: Layout | None  # None for a parameter that is the same in every row
    plain: slice  # its intercept, if it has one, and then its plain columns
    constant: Vector  # the combination of those that is 1 in every row


@dataclass(frozen=True)
class Curve:
    """A curve, and how its parameters share the coefficients of the tangent design."""

    function: CurveFunction
    parameters: tuple[CurveParameter, ...]
    owners: Indices  # the parameter of each column. The plain ones come first, and smooths last.
    # By grouping: the parameter of each term, or -1 for a term in the formula of the noise.
    term_owners: tuple[Indices, ...]

    @property
    def n_plain(self) -> int:
        return self.parameters[-1].plain.stop

    @cached_property
    def selector(self) -> Matrix:
        """The matrix (parameters, columns) with a 1 where a parameter owns a column."""
        return (self.owners == np.arange(len(self.parameters))[:, None]).astype(float)

    @cached_property
    def constants(self) -> Matrix:
        """For each parameter, the plain coefficients that raise it by 1 in every row."""
        constants = np.zeros((len(self.parameters), self.n_plain))
        for row, parameter in zip(constants, self.parameters, strict=True):
            row[parameter.plain] = parameter.constant
        return constants

    @cached_property
    def reported_scales(self) -> list[Link]:
        """For each plain coefficient, the function whose inverse gives its reported value.

        A parameter without a formula is reported in its own units.
        """
        pairs = zip(self.parameters, self.function.scales, strict=True)
        return [
            scale if parameter.layout is None else IDENTITY
            for parameter, scale in pairs
            for _ in parameter.constant
        ]

    def to_raw(self, point: CurvePoint) -> tuple[Matrix, Vector]:
        """Return M and m, such that the plain coefficients c are M c + m in the user's columns."""
        size = self.n_plain
        shifts = self.selector[:, :size] * point.shift[:size]
        return np.eye(size) - self.constants.T @ shifts, point.origin @ self.constants

    def under(self, link: str) -> Curve:
        """Return the same curve for a family that has the link of this name."""
        return replace(self, function=replace(self.function, link=LINKS[link]))


@dataclass(frozen=True, kw_only=True)
class CurveLayout(Layout):
    """The layout of a tangent design. It has no `point` until the curve has been fitted."""

    curve: Curve
    point: CurvePoint | None = None

    def at(self, point: CurvePoint) -> CurveLayout:
        """Return a layout that had no point at this one, each prior in its parameter's unit."""
        factors = point.units[self.curve.owners] / point.response_unit
        smooths = (
            replace(smooth, root=smooth.root * factors[smooth.columns][:, None])
            for smooth in self.smooths
        )
        pairs = zip(self.groups, point.standardisers, strict=True)
        return replace(
            self,
            curve=self.curve.under(point.link),
            point=point,
            smooths=tuple(smooths),
            groups=tuple(replace(group, standardiser=matrix) for group, matrix in pairs),
            response_unit=point.response_unit,
        )

    @property
    def fitted_point(self) -> CurvePoint:
        assert self.point is not None
        return self.point

    def at_greatest_inputs(self, blank: Block) -> CurveBlock:
        """Return a blank row as the curve's, with each input as great as the fit saw it."""
        point, own_z = self.fitted_point, tuple(group.z for group in blank.groups)
        own = {"inputs": point.input_ranges[None, :, 2], "own_x": point.shift[None], "own_z": own_z}
        return CurveBlock.around(blank, curve=self.curve, point=point, **own)

    def reported_values(self, plain: Matrix) -> dict[str, Vector]:
        """Return draws of each reported coefficient, from columns of the plain ones."""
        matrix, constant = self.curve.to_raw(self.fitted_point)
        raw = matrix @ plain + constant[:, None]
        parts = zip(self.terms, self.curve.reported_scales, raw, strict=True)
        return {term: scale.inverse(values) for term, scale, values in parts}

    @property
    def names_on_scales(self) -> list[str]:
        """The name of each plain coefficient as it is fitted, such as log(ed50)."""
        pairs = zip(self.terms, self.curve.reported_scales, strict=True)
        return [name if scale.linear else f"{scale.name}({name})" for name, scale in pairs]


@dataclass(frozen=True, kw_only=True)
class CurveBlock(Block):
    """Rows of a tangent design, with what it takes to evaluate the curve itself in them.

    Without a `point`, `x` and `groups` are the parameters' own columns.
    """

    curve: Curve
    inputs: Matrix  # (rows, inputs)
    own_x: Matrix  # the parameters' columns, in the order of `x`
    own_z: tuple[Matrix, ...]  # the same for each grouping
    point: CurvePoint | None = None

    @staticmethod
    def around(block: Block, **more: Any) -> CurveBlock:
        """Return a plain block as one of these, with the further fields and any changed ones."""
        plain = {part.name: getattr(block, part.name) for part in fields(Block)}
        return CurveBlock(**plain | more)

    def _chosen(self, block: Block, rows: slice | Indices) -> CurveBlock:
        return CurveBlock.around(
            block,
            curve=self.curve,
            inputs=self.inputs[rows],
            own_x=self.own_x[rows],
            own_z=tuple(z[rows] for z in self.own_z),
            point=self.point,
        )

    def take(self, chosen: Indices) -> CurveBlock:
        return self._chosen(super().take(chosen), chosen)

    def piece(self, span: slice) -> CurveBlock:
        return self._chosen(super().piece(span), span)

    @property
    def fitted_point(self) -> CurvePoint:
        assert self.point is not None
        return self.point

    def new_rows(self) -> list[Mask]:
        """Mark, for each grouping, the rows in which the curve has an effect of an unseen level."""
        parts = zip(
            self.groups, self.fitted_point.effects, self.own_z, self.curve.term_owners, strict=True
        )
        return [
            (group.codes >= effects.shape[1]) & z[:, owners >= 0].any(axis=1)
            for group, effects, z, owners in parts
        ]

    def moves(self, point: CurvePoint) -> Matrix:
        """Return how far the parameters lie from their origin at a point: (parameters, rows)."""
        moves = (self.curve.selector * point.coefficients) @ (self.own_x - point.shift).T
        parts = zip(self.groups, point.effects, self.own_z, self.curve.term_owners, strict=True)
        for group, effects, z, owners in parts:
            with_unseen = np.zeros((len(effects), effects.shape[1] + 1))
            with_unseen[:, :-1] = effects
            for owner, of_term, column in zip(owners.tolist(), with_unseen, z.T, strict=True):
                if owner >= 0:
                    moves[owner] += of_term.take(group.codes, mode="clip") * column
        return moves

    def theta(self, point: CurvePoint | None = None) -> Matrix:
        """Return the parameters at a point, by default its own. An unseen level adds nothing."""
        point = point or self.fitted_point
        return self.moves(point) + point.origin[:, None]

    def with_slopes(self, slopes: Array, point: CurvePoint | None = None, **more: object) -> Self:
        """Return the rows with each parameter's columns multiplied by its row of `slopes`."""
        point = point or self.fitted_point
        x = (self.own_x - point.shift) * slopes[self.curve.owners].T
        groups = []
        for group, z, owners in zip(self.groups, self.own_z, self.curve.term_owners, strict=True):
            factors = np.where(owners >= 0, slopes[owners].T, 1.0)
            groups.append(LevelRows(group.codes, z * factors, group.new))
        return replace(self, x=x, rows=None, groups=tuple(groups), point=point, **more)  # type: ignore[arg-type]

    def tangent(self, point: CurvePoint, curve: Curve | None = None) -> Self:
        """Return the rows of the design that touches the curve at this point."""
        curve, moves = curve or self.curve, self.moves(point)
        eta, slopes = curve.function.tangent(moves + point.origin[:, None], list(self.inputs.T))
        with np.errstate(invalid="ignore", over="ignore"):  # callers look for what isn't finite
            offset = eta - np.einsum("kr,kr->r", slopes, moves)
            return self.with_slopes(slopes, point, offset=offset, curve=curve)

    def without_effects(self, masks: Sequence[Mask]) -> Self:
        """Return the rows as those of a typical level, where each grouping's mask says so."""
        parts = list(zip(self.groups, self.own_z, masks, strict=True))
        groups = tuple(LevelRows(np.where(mask, 0, g.codes), g.z, g.new) for g, _, mask in parts)
        own_z = tuple(np.where(mask[:, None], 0.0, z) for _, z, mask in parts)
        return replace(self, groups=groups, own_z=own_z).tangent(self.fitted_point)
