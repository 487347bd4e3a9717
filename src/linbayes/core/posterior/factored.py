"""A posterior that is a mixture of Gaussians, one at each of a few nodes of the scales."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self, cast

import numpy as np

from linbayes.core.integration.mixture import Mixture, Satterthwaite
from linbayes.core.linalg.arrays import Array, Indices, Matrix, Vector, row_squares
from linbayes.core.linalg.factor import triangularise
from linbayes.core.posterior.components import VarianceComponents
from linbayes.core.posterior.conditionals import Conditionals, NodeLaws
from linbayes.core.posterior.forecast import Forecast
from linbayes.core.posterior.gaussians import Gaussians
from linbayes.core.posterior.imputations import Imputations, allowing_for_imputations
from linbayes.core.summaries.blocks import SERIAL_COLUMNS, Block, LevelRows
from linbayes.core.summaries.cross import Coefficients
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.structure import BlockStructure
from linbayes.core.summaries.timeline import Neighbours, NewPoints
from linbayes.engine.threads import serial_blas


@dataclass(frozen=True)
class Stretch:
    """The linear map that takes a posterior's own covariance to a sandwich.

    The border's root gains `matrix` times the dense coefficients' rows of it.
    """

    matrix: Matrix
    dof: float  # of a classical fit's t

    def of(self, gaussians: Gaussians) -> Gaussians:
        gain = self.matrix @ gaussians.root[:, : self.matrix.shape[1]]
        return replace(gaussians, root=gaussians.root + gain)


@dataclass(frozen=True)
class Factored:
    structure: BlockStructure
    weights: Vector
    dispersions: Vector
    nodes: NodeLaws
    # After imputation: more columns for the border's root, and what widens each nested grouping.
    further: Matrix | None = field(default=None, kw_only=True)
    level_factors: tuple[float, ...] = field(default=(), kw_only=True)
    imputations: Imputations | None = field(default=None, kw_only=True)
    # By the place of a path: the points that its levels past the known ones are, in flat vectors.
    ahead: Mapping[int, NewPoints] = field(default_factory=dict, kw_only=True)
    # Of a classical fit with a path or a surface: the same model with its scales integrated out.
    integrated: Factored | None = field(default=None, kw_only=True)
    stretch: Stretch | None = field(default=None, kw_only=True)

    @cached_property
    def gaussians(self) -> Gaussians:
        with serial_blas() if self.structure.width < SERIAL_COLUMNS else nullcontext():
            found = self._of_complete_rows()
        found = found if self.stretch is None else self.stretch.of(found)
        return (
            found if self.further is None else found.with_further(self.further, self.level_factors)
        )

    def _of_complete_rows(self) -> Gaussians:
        return self.nodes.gaussians(self.structure)

    @cached_property
    def imputed_pair(self) -> tuple[Self, Self]:
        assert self.imputations is not None and self.further is not None
        root, pooled = self.imputations.root, replace(self, imputations=None)
        more = np.pad(root, ((0, len(self.further) - len(root)), (0, 0)))
        return pooled, replace(pooled, further=np.hstack([self.further, more]))

    @property
    def for_errors(self) -> Factored:
        """The posterior whose scales the errors are taken at."""
        return self

    @property
    def design_dof(self) -> float:
        """The degrees of freedom of a sandwich, if its errors are one."""
        return math.inf if self.stretch is None else self.stretch.dof

    @property
    def likeliest(self) -> Factored:
        """A cheap stand-in, with the same mean and the spread at the likeliest of its nodes."""
        if len(self.weights) == 1 or not isinstance(self.nodes, Conditionals):
            return self
        node = np.array([self.weights.argmax()])
        nodes = self.nodes.take(node).with_mean(self.mean)
        return replace(self, weights=np.ones(1), dispersions=self.dispersions[node], nodes=nodes)

    @cached_property
    def group_roots(self) -> tuple[Array, ...]:
        return self.nodes.group_roots

    @property
    def pooled(self) -> Factored:
        return self

    @cached_property
    def mean(self) -> Coefficients:
        return self.nodes.mean.averaged(self.weights)

    @cached_property
    def offsets(self) -> Coefficients:
        return self.nodes.mean - self.mean

    def by_grouping(self, effects: Coefficients) -> list[Array]:
        """Each of shape (nodes or draws, terms, levels)."""
        order = self.structure
        found = dict(zip(order.nest, effects.levels, strict=True))
        for at, place in order.places.items():
            found[at] = effects.border[:, place].reshape(-1, order.n_terms[at], order.n_levels[at])
        return [found[at] for at in range(len(found))]

    def expecting(self, ahead: Mapping[int, NewPoints]) -> Self:
        return replace(self, ahead=ahead) if ahead else self

    def forecast(self, at: int, new: NewPoints) -> Forecast:
        return Forecast(new, self.nodes.dynamics[at])

    def between(self, at: int, group: LevelRows) -> Neighbours:
        """Of one path's rows."""
        assert isinstance(group.new, NewPoints)
        (places, z), order, starts = self._new_rows(at, group), self.structure, None
        weights = self.forecast(at, group.new).of_points(places)[0][:, :, None] * z.T
        if at in order.places:
            starts = order.places[at].start + order.n_levels[at] * np.arange(z.shape[1])
        return Neighbours(group.new.neighbours[:, places], weights, starts)

    def _between(self, rows: Block) -> tuple[Neighbours, ...]:
        each = enumerate(rows.groups)
        return tuple(self.between(at, own) for at, own in each if isinstance(own.new, NewPoints))

    def _new_rows(self, at: int, group: LevelRows) -> tuple[Indices, Matrix]:
        """Each row's place among the new levels, and its columns if it is in one."""
        places = group.codes - self.structure.n_levels[at]
        return np.maximum(places, 0), np.where(places[:, None] >= 0, group.z, 0.0)

    def arranged(self, rows: Block, centre: Vector, one: float = 1.0) -> Block:
        return replace(self.structure.arranged(rows, centre, one), between=self._between(rows))

    def forecasts(self, between: Sequence[Neighbours]) -> tuple[Vector | float, Matrix | float]:
        """What the seen points add to rows at new times: its mean, and each node's offset."""
        if not between:
            return 0.0, 0.0
        means = self.nodes.mean
        each = np.sum([near.read(means.border, means.levels) for near in between], axis=0)
        mean = self.weights @ each[: len(self.weights)]
        return mean, each[: len(self.weights)] - mean

    def offsets_of(self, arranged: Block, columns: slice | Indices = slice(None)) -> Matrix:
        """Each node's mean η less the whole's, for rows of these columns of the border."""
        levels = self.offsets.levels if arranged.groups else ()
        own = Coefficients(self.offsets.border[:, columns], levels).eta(arranged)
        return own + self.forecasts(arranged.between)[1]

    def group_eta(self, rows: Block) -> Vector | float:
        total = self.forecasts(self._between(rows))[0]
        for at, (effects,) in enumerate(self.by_grouping(self.mean)):
            group = rows.groups[at]
            codes = np.minimum(group.codes, effects.shape[1] - 1)
            total += (effects[:, codes] * group.z.T).sum(axis=0) * (codes == group.codes)
        return total

    def _mixture(self, offsets: Matrix, squares: Matrix) -> Mixture:
        return Mixture(self.weights, offsets, squares, self.design_dof)

    @allowing_for_imputations
    def of_rows(self, rows: Block, centre: Vector, one: float = 1.0) -> Mixture:
        arranged = self.arranged(rows, centre, one)
        squares = self.gaussians.variances(arranged) + self.new_variances(rows)
        return self._mixture(self.offsets_of(arranged).T, squares.T)

    def new_loadings(self, rows: Block) -> Iterator[tuple[int, Matrix, Array]]:
        """For each grouping that has new levels: its place, those rows' columns, and its roots.

        Along a path the columns differ by node, as the seen points leave only a share of its sd.
        """
        for at, (group, root) in enumerate(zip(rows.groups, self.group_roots, strict=True)):
            if group.new:
                places, z = self._new_rows(at, group)
                if isinstance(group.new, NewPoints):
                    z = z * self.forecast(at, group.new).of_points(places)[1][:, :, None]
                yield at, z, root

    def new_variances(self, rows: Block) -> Any:
        """What the rows' new groups add, by node."""
        return sum(row_squares(z @ root) for _, z, root in self.new_loadings(rows))

    def _means_ahead(self, at: int, new: NewPoints) -> Array:
        """By node."""
        first = np.arange(len(self.weights))
        return self.forecast(at, new).take(first).means(self.by_grouping(self.nodes.mean)[at])

    def mean_at(self, at: int, new: NewPoints) -> Matrix:
        """Of a path's effects at new points, by term."""
        return np.tensordot(self.weights, self._means_ahead(at, new), 1)

    @property
    def level_means(self) -> list[Matrix]:
        found = [effects[0] for effects in self.by_grouping(self.mean)]
        for at, new in self.ahead.items():
            found[at] = np.hstack([found[at], self.mean_at(at, new)])
        return found

    def _as_coefficients(self, dense: Matrix, known: Sequence[Array]) -> Coefficients:
        order = self.structure
        border = np.hstack([dense, *(known[at].reshape(len(dense), -1) for at in order.places)])
        return Coefficients(border, tuple(known[at] for at in order.nest))

    def _offsets_of_sums(self, dense: Matrix, groups: Sequence[Array]) -> Matrix:
        """By sum and node."""
        sizes, offsets = self.structure.n_levels, self.offsets
        known = [own[:, :, :size] for own, size in zip(groups, sizes, strict=True)]
        weights = self._as_coefficients(dense, known)
        means = weights.border @ offsets.border.T
        for own, moves in zip(weights.levels, offsets.levels, strict=True):
            means += own.reshape(len(dense), -1) @ moves.reshape(len(moves), -1).T
        for at, points in self.ahead.items():
            moves = self._means_ahead(at, points) - self.mean_at(at, points)
            means += np.tensordot(groups[at][:, :, sizes[at] :], moves, ((1, 2), (1, 2)))
        return means

    def _loadings_of_sums(self, dense: Matrix, groups: Sequence[Array]) -> Iterator[list[Matrix]]:
        """At each node: how the sums load on several sets of independent normals."""
        sizes = self.structure.n_levels
        known = [own[:, :, :size] for own, size in zip(groups, sizes, strict=True)]
        new = [own[:, :, size:] for own, size in zip(groups, sizes, strict=True)]
        weights = self._as_coefficients(dense, known)
        for node in range(len(self.gaussians.root)):
            seen, rest = list(known), list(new)
            for at, points in self.ahead.items():
                forecast = self.forecast(at, points).take(np.array([node]))
                seen[at] = known[at] + forecast.onto_known(new[at], sizes[at])
                rest[at] = forecast.transposed_rests(new[at])
            whole = self._as_coefficients(dense, seen) if self.ahead else weights
            found = self.gaussians.sum_loadings(node, whole)
            pairs = zip(self.group_roots, rest, strict=True)
            unseen = (root[node].T @ each for root, each in pairs)
            yield [own.reshape(len(dense), -1) for own in (found.border, *found.levels, *unseen)]

    @allowing_for_imputations
    def of_sums(self, dense: Matrix, groups: Sequence[Array]) -> Mixture:
        squares = [sum(map(row_squares, each)) for each in self._loadings_of_sums(dense, groups)]
        return self._mixture(self._offsets_of_sums(dense, groups), np.array(squares).T)

    def covariance_of_sums(self, dense: Matrix, groups: Sequence[Array]) -> Matrix:
        between = self._offsets_of_sums(dense, groups)[:, : len(self.weights)]
        found = (between * self.weights) @ between.T
        for weight, each in zip(self.weights, self._loadings_of_sums(dense, groups), strict=False):
            for own in each if weight else ():
                found += weight * (own @ own.T)
        return found

    def drawn_at(
        self,
        at: int,
        new: NewPoints,
        effects: Coefficients,
        nodes: Indices,
        rng: np.random.Generator,
    ) -> Array:
        """Offsets of a path from its mean at new points, that go with these draws."""
        forecast, known = self.forecast(at, new).take(nodes), self.by_grouping(effects)[at]
        z = self.group_roots[at][nodes] @ rng.standard_normal((*known.shape[:2], len(new)))
        return forecast.means(known) + forecast.rests(z) - self.mean_at(at, new)

    def draw_with_levels(
        self, n: int, rng: np.random.Generator, n_levels: Sequence[int]
    ) -> tuple[list[Array], VarianceComponents]:
        effects, nodes = self.draw_all(n, rng)
        offsets = effects - self.mean
        found = [offsets.border[:, : self.structure.n_dense]]
        for at, (known, size) in enumerate(zip(self.by_grouping(offsets), n_levels, strict=True)):
            if at in self.ahead:
                new = self.drawn_at(at, self.ahead[at], effects, nodes, rng)
            else:
                z = rng.standard_normal((n, known.shape[1], size - known.shape[2]))
                new = self.group_roots[at][nodes] @ z
            found.append(np.concatenate([known, new], axis=2))
        return found, self.estimated_components().take(nodes)

    def estimated_components(self) -> VarianceComponents:
        groups = tuple(root @ root.swapaxes(-1, -2) for root in self.group_roots)
        return VarianceComponents(self.dispersions, groups)

    @allowing_for_imputations
    def of_coefficients(self, layout: Layout, centre: Vector) -> Mixture:
        size = self.structure.n_dense
        offsets = layout.raw(self.offsets.border[:, :size].T, centre)
        squares = [row_squares(layout.raw(root[:size], centre)) for root in self.gaussians.root]
        return self._mixture(offsets, np.array(squares).T)

    def root(self, *, classical: bool) -> Matrix:
        size, sds = self.structure.n_dense, np.sqrt(self.weights)
        if len(sds) == 1:
            return self.gaussians.root[0, :size]
        within = self.gaussians.root[:, :size].swapaxes(-1, -2) * sds[:, None, None]
        between = self.offsets.border[:, :size] * sds[:, None]
        return triangularise(*within, between).T

    def draw_all(self, n: int, rng: np.random.Generator) -> tuple[Coefficients, Indices]:
        """Every coefficient, and the node of each draw."""
        nodes = rng.choice(len(self.weights), size=n, p=self.weights)
        found = self.mean.take(np.zeros(n, np.intp))
        for node in np.unique(nodes):
            at = np.flatnonzero(nodes == node)
            drawn = self.gaussians.draws(node, len(at), rng)
            found.border[at] = drawn.border
            for whole, part in zip(found.levels, drawn.levels, strict=True):
                whole[at] = part
        return found, nodes

    def draw(self, n: int, rng: np.random.Generator) -> tuple[Matrix, Vector]:
        found, nodes = self.draw_all(n, rng)
        offsets = (found.border - self.mean.border)[:, : self.structure.n_dense]
        return offsets.T, self.dispersions[nodes]


@dataclass(frozen=True)
class KnappHartung:
    """The correction of a meta-analysis for its estimated spread."""

    q: float  # the factor on the covariance of the coefficients
    new_study_dof: float


@dataclass(frozen=True)
class Estimated(Factored):
    """A posterior at estimated scales. Further nodes, of no weight, serve for derivatives in those.

    Each is `difference_step` standard errors away, along one of the scales' independent axes. Or,
    with `axes`, that matrix takes the derivatives towards the nodes to those along such axes.
    """

    difference_step: float
    noise_changes: Vector
    degrees: Vector  # of freedom, of each raw coefficient; with `axes`, the most that it may have
    smooth_moves: Matrix | None = None  # how far each of those moves takes each smooth's scale
    axes: Matrix | None = None
    studies: KnappHartung | None = None
    # Whether an F test has lmerTest's degrees of freedom. Up to format 3, a mean variance's served.
    tests_by_axis: bool = False

    def changes(self, by_node: Array) -> Array:
        """Return the changes in some values as the scales move. Nodes are on the first axis."""
        changes = (by_node[1:] - by_node[:1]) / self.difference_step
        return changes if self.axes is None else np.tensordot(self.axes.T, changes, 1)

    def estimated_components(self) -> VarianceComponents:
        groups = super().estimated_components().groups
        moved = tuple(np.concatenate([each[:1], each[:1] + self.changes(each)]) for each in groups)
        changes = np.append(0.0, self.noise_changes)[: len(self.gaussians.root)]
        return VarianceComponents(self.dispersions * (1 + changes), moved)

    def _of_complete_rows(self) -> Gaussians:
        gaussians = super()._of_complete_rows()
        if self.studies is None:
            return gaussians
        return replace(gaussians, root=gaussians.root * math.sqrt(self.studies.q))

    @cached_property
    def mean(self) -> Coefficients:
        return self.nodes.mean.take(np.zeros(1, np.intp))

    def of_variances(self, squares: Matrix) -> Mixture:
        """Return the t laws of some errors, from their variances by row and node."""
        if self.stretch is not None:
            return Mixture.single(squares[:, 0], self.design_dof)
        most = float(np.nanmax(self.degrees))
        # A fit too large to keep the others has scales that are well known.
        if squares.shape[1] == 1:
            return Mixture.single(squares[:, 0], most)
        spread = Satterthwaite.of(squares[:, 0], self.changes(squares.T).T, self.noise_changes)
        dof = spread.dof if self.axes is None else np.minimum(spread.dof, most)
        return replace(spread, dof=dof, smooth_moves=self.smooth_moves)

    def _mixture(self, offsets: Matrix, squares: Matrix) -> Mixture:
        return self.of_variances(squares)

    def _with_new_studies(self, spread: Mixture, is_new: Any) -> Mixture:
        """Give a new study's true value t on k - 2, after Higgins, Thompson and Spiegelhalter."""
        if self.studies is None or not np.any(is_new):
            return spread
        dof = np.where(is_new, self.studies.new_study_dof, spread.dof)
        changes = spread.squares * np.sqrt(2 / dof)[:, None]
        return replace(Satterthwaite.of(spread.squares[:, 0], changes, np.zeros(1)), dof=dof)

    def of_rows(self, rows: Block, centre: Vector, one: float = 1.0) -> Mixture:
        spread = super().of_rows(rows, centre, one)
        if self.studies is None:
            return spread
        return self._with_new_studies(spread, self._new_rows(0, rows.groups[0])[1].any(axis=1))

    def of_sums(self, dense: Matrix, groups: Sequence[Array]) -> Mixture:
        spread = super().of_sums(dense, groups)
        if self.studies is None:
            return spread
        new = groups[0][:, :, self.structure.n_levels[0] :]
        return self._with_new_studies(spread, new.any(axis=(1, 2)))

    def of_coefficients(self, layout: Layout, centre: Vector) -> Mixture:
        spread, unknown = super().of_coefficients(layout, centre), np.isnan(self.degrees)
        squares = np.where(unknown, np.nan, spread.squares[:, 0])
        from_nodes = any(own is not None for own in (self.axes, self.imputations, self.stretch))
        dof = np.where(unknown, np.nan, spread.dof) if from_nodes else self.degrees
        return replace(Satterthwaite.of(squares, np.zeros((len(squares), 0)), np.zeros(0)), dof=dof)

    def root(self, *, classical: bool) -> Matrix:
        return self.gaussians.root[0, : self.structure.n_dense]


@dataclass(frozen=True)
class Maximised(Factored):
    """A posterior at the greatest likelihood. Its root ends with a column for each scale's move.

    With few groups their scales come out too small. The estimates then stay where they are, and
    their errors are those of `restricted`, which is at the greatest restricted likelihood.
    """

    components: VarianceComponents  # the estimate, and then after each of those moves
    unknown: Indices  # the raw coefficients that the rows leave undetermined
    restricted: Estimated | None = None

    @cached_property
    def for_errors(self) -> Factored:
        if self.restricted is None:
            return self
        ours, theirs = cast(Conditionals, self.nodes), cast(Conditionals, self.restricted.nodes)
        return replace(
            self.restricted,
            nodes=replace(theirs, mean=ours.mean, moves=ours.moves),
            further=self.further,
            level_factors=self.level_factors,
            imputations=self.imputations,
            ahead=self.ahead,
        )

    def _of_complete_rows(self) -> Gaussians:
        nodes = self.for_errors.nodes
        if isinstance(nodes, Conditionals) and self.restricted is not None:
            nodes = replace(nodes.take(np.zeros(1, np.intp)), moves=nodes.moves)
        return nodes.gaussians(self.structure)

    def estimated_components(self) -> VarianceComponents:
        return self.components

    def of_rows(self, rows: Block, centre: Vector, one: float = 1.0) -> Mixture:
        return Factored.of_rows(self.for_errors, rows, centre, one)

    def of_sums(self, dense: Matrix, groups: Sequence[Array]) -> Mixture:
        return Factored.of_sums(self.for_errors, dense, groups)

    def covariance_of_sums(self, dense: Matrix, groups: Sequence[Array]) -> Matrix:
        return Factored.covariance_of_sums(self.for_errors, dense, groups)

    def of_coefficients(self, layout: Layout, centre: Vector) -> Mixture:
        spread = Factored.of_coefficients(self.for_errors, layout, centre)
        spread.squares[self.unknown] = np.nan
        return spread

    def with_moves(self, dense: Matrix) -> Matrix:
        """Return how weighted sums of the dense coefficients change in each move."""
        root = self.root(classical=True)
        return dense @ root[:, root.shape[1] + 1 - len(self.components) :]
