"""A posterior that is a mixture of Gaussians, one at each of a few nodes of the hyperparameters."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np

from linbayes.common.arrays import Array, Indices, Matrix, Vector, row_squares, runs
from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.factors.kept_levels import MOST_DRAWN_CELLS, KeptLevels
from linbayes.core.factors.protocol import Gaussians
from linbayes.core.factors.structure import Structure
from linbayes.core.integration.mixture import Mixture
from linbayes.core.linalg.factor import triangularise
from linbayes.core.posterior.components import VarianceComponents
from linbayes.core.posterior.conditionals import Conditionals, NodeGaussians
from linbayes.core.posterior.imputations import Imputations, RubinsRules, allowing_for_imputations
from linbayes.core.summaries.blocks import SERIAL_COLUMNS, Block, LevelRows
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.timeline import Neighbours, NewPoints
from linbayes.parallel.threads import serial_blas

if TYPE_CHECKING:
    from linbayes.core.posterior.forecast import Forecast
    from linbayes.core.posterior.posterior import Posterior


@dataclass(frozen=True)
class Stretch:
    """The linear map that takes a posterior's own covariance to a sandwich estimate.

    `matrix` has a root column for each plain coefficient, which that coefficient's offset
    multiplies.
    """

    matrix: Matrix
    dof: float  # of a classical fit's t

    def of(self, gaussians: Gaussians) -> Gaussians:
        return gaussians.stretched(self.matrix)


@dataclass(frozen=True)
class GaussianMixture:
    """The mixture Σₖ weightₖ N(meanₖ, covarianceₖ) over all coefficients, with dispersions.

    Its answers are offsets from the mixture's own mean. A set of weighted sums is given as `dense`,
    of shape (sums, plain coefficients), and `groups`, with an array (sums, terms, levels) for each
    grouping. Levels past the known ones are new.
    """

    structure: Structure
    weights: Vector
    dispersions: Vector
    nodes: NodeGaussians
    # After imputation: the arguments of `Gaussians.with_further`.
    further: Matrix | None = field(default=None, kw_only=True)
    level_factors: tuple[float, ...] = field(default=(), kw_only=True)
    imputations: Imputations | None = field(default=None, kw_only=True)
    # By the number of a series: the new times that its levels past the known ones stand for.
    ahead: Mapping[int, NewPoints] = field(default_factory=dict, kw_only=True)
    # For a classical fit whose scales are in doubt: the same over all hyperparameters.
    integrated: GaussianMixture | None = field(default=None, kw_only=True)
    # Where this is the marginal of some levels: the posterior of them all, and which are kept.
    marginal_of: tuple[GaussianMixture, KeptLevels] | None = field(default=None, kw_only=True)
    stretch: Stretch | None = field(default=None, kw_only=True)

    @cached_property
    def gaussians(self) -> Gaussians:
        """The nodes' Gaussians, with any sandwich or imputation allowed for."""
        gaussians = self._unwidened if self.stretch is None else self.stretch.of(self._unwidened)
        if self.further is None:
            return gaussians
        return gaussians.with_further(self.further, self.level_factors)

    @cached_property
    def _unwidened(self) -> Gaussians:
        """The Gaussians before any sandwich or imputation widens them."""
        if self.marginal_of is not None:
            whole, kept = self.marginal_of
            return whole._unwidened.of_levels(kept)
        with serial_blas() if self.structure.width < SERIAL_COLUMNS else nullcontext():
            return self._of_complete_rows()

    def of_levels(self, kept: KeptLevels) -> Self:
        """Return the marginal posterior without the other levels. It numbers the kept ones anew."""
        return replace(
            self,
            structure=kept.structure,
            nodes=self.nodes.with_mean(kept.coefficients(self.nodes.mean)),
            integrated=self.integrated and self.integrated.of_levels(kept),
            marginal_of=(self, kept),
        )

    def _of_complete_rows(self) -> Gaussians:
        """Return the Gaussians as if no value had been imputed."""
        return self.nodes.gaussians(self.structure)

    @cached_property
    def imputed_pair(self) -> tuple[Self, Self]:
        """This posterior, and the same with the variance between imputations added once more."""
        assert self.imputations is not None and self.further is not None
        pooled = replace(self, imputations=None)
        more = self.structure.plain_root_columns(self.imputations.root)
        return pooled, replace(pooled, further=np.hstack([self.further, more]))

    @property
    def for_errors(self) -> GaussianMixture:
        """The posterior at whose hyperparameters the standard errors are taken."""
        return self

    @property
    def design_dof(self) -> float:
        """The degrees of freedom of a sandwich, if its errors are one."""
        return math.inf if self.stretch is None else self.stretch.dof

    null_space = None
    has_large_root = False

    @property
    def dof(self) -> float:
        return self.design_dof

    @property
    def as_mixture(self) -> Self:
        return self

    @property
    def conditionals(self) -> Conditionals | None:
        """The nodes, if they keep the rows' information and the prior, and not only Gaussians."""
        return self.nodes if isinstance(self.nodes, Conditionals) else None

    def with_effects(self, errors: Mixture, weights: Sequence[Array]) -> Mixture:
        """Return the errors of sums that have these weights on the groups' effects."""
        return errors

    def of_variances(self, squares: Matrix) -> Mixture:
        """Return the distributions of a classical fit's errors, from variances by row and node."""
        return Mixture.single(squares[:, 0], self.design_dof)

    @property
    def likeliest(self) -> GaussianMixture:
        """A cheap stand-in, with the same mean and the covariance of the heaviest node."""
        if len(self.weights) == 1 or not isinstance(self.nodes, Conditionals):
            return self
        node = np.array([self.weights.argmax()])
        nodes = self.nodes.take(node).with_mean(self.mean)
        return replace(self, weights=np.ones(1), dispersions=self.dispersions[node], nodes=nodes)

    @cached_property
    def group_roots(self) -> tuple[Array, ...]:
        return self.nodes.group_roots

    @property
    def pooled(self) -> GaussianMixture:
        return self

    @cached_property
    def mean(self) -> Coefficients:
        return self.nodes.mean.averaged(self.weights)

    @property
    def plain_roots(self) -> Array:
        """A root of the plain coefficients' covariance, by node."""
        return self.gaussians.plain_root(self.structure.n_columns)

    def with_imputations(self, posteriors: Sequence[Posterior], rubin: RubinsRules) -> Self:
        """Pool several imputations' posteriors by Rubin's rules. One is this, or a draft of it."""
        others = [other.as_mixture for other in posteriors if other.as_mixture is not None]
        origin = posteriors[rubin.place].as_mixture or self
        moves, shift, further = rubin.moves, rubin.shift, rubin.further
        structure, count = self.structure, len(others)
        size = structure.n_columns
        to_others = Coefficients.joined([other.mean - origin.mean for other in others])
        to_others = to_others.with_plain(size, moves)
        to_average = to_others.averaged(np.full(count, 1 / count))
        inflation = math.sqrt((1 + 1 / count) / (count - 1))
        gaps = (to_others - to_average).scaled(np.full(count, inflation))
        columns, level_factors = self.gaussians.further_root_for(gaps, self.weights, size)
        return replace(
            self,
            nodes=self.nodes.with_mean(self.nodes.mean + to_average.with_plain(size, shift)),
            further=np.hstack([structure.plain_root_columns(further), columns]),
            level_factors=level_factors,
            dispersions=rubin.dispersions,
            imputations=Imputations(rubin.between) if rubin.classical else None,
        )

    @cached_property
    def offsets(self) -> Coefficients:
        """Each node's mean, less the mixture's."""
        return self.nodes.mean - self.mean

    def by_grouping(self, effects: Coefficients) -> list[Array]:
        """Return each grouping's effects, in the shape (nodes or draws, terms, levels)."""
        return self.structure.effects(effects)

    def expecting(self, ahead: Mapping[int, NewPoints]) -> Self:
        """Return this posterior, told which times the new levels of each series stand for."""
        if not ahead:
            return self
        expecting = replace(self, ahead=ahead)
        if "_unwidened" in vars(self):  # the factors are large, and stay the same
            vars(expecting)["_unwidened"] = self._unwidened
        return expecting

    def forecast(self, grouping: int, new: NewPoints) -> Forecast:
        from linbayes.core.posterior.forecast import Forecast

        root = self.nodes.series[grouping]
        return Forecast(new, root.process, root.dynamics)

    def between(self, grouping: int, group: LevelRows) -> Neighbours:
        """Return the seen points, and their weights, that one series' rows at new times follow."""
        assert isinstance(group.new, NewPoints)
        places, z = self._new_rows(grouping, group)
        weights = self.forecast(grouping, group.new).row_weights(places, z)
        return self.structure.neighbours(grouping, group.new.neighbours[:, places], weights)

    def _between(self, rows: Block) -> tuple[Neighbours, ...]:
        numbered = enumerate(rows.groups)
        return tuple(
            self.between(grouping, group)
            for grouping, group in numbered
            if isinstance(group.new, NewPoints)
        )

    def _new_rows(self, grouping: int, group: LevelRows) -> tuple[Indices, Matrix]:
        """Return each row's place among the new levels, and its columns, or 0 if it is known."""
        places = group.codes - self.structure.n_levels[grouping]
        return np.maximum(places, 0), np.where(places[:, None] >= 0, group.z, 0.0)

    def arranged(self, rows: Block, centre: Vector, intercept: float = 1.0) -> Block:
        """Return the rows as the Gaussians read them, with the neighbours of any new times."""
        return replace(
            self.structure.arranged(rows, centre, intercept), between=self._between(rows)
        )

    def forecasts(self, between: Sequence[Neighbours]) -> tuple[Vector | float, Matrix | float]:
        """Return what the seen points add to rows at new times: the mean, and nodes' offsets."""
        if not between:
            return 0.0, 0.0
        by_node = np.sum([self.nodes.mean.from_neighbours(near) for near in between], axis=0)
        mean = self.weights @ by_node[: len(self.weights)]
        return mean, by_node[: len(self.weights)] - mean

    def offsets_of(self, arranged: Block, columns: slice | Indices = slice(None)) -> Matrix:
        """Return each node's mean η less the mixture's, for rows with these arranged columns."""
        return self.offsets.eta_of_part(arranged, columns) + self.forecasts(arranged.between)[1]

    def group_eta(self, rows: Block) -> Vector | float:
        """Return the posterior mean of what the groupings add to each row's linear predictor."""
        total = self.forecasts(self._between(rows))[0]
        for grouping, (effects,) in enumerate(self.by_grouping(self.mean)):
            group = rows.groups[grouping]
            codes = np.minimum(group.codes, effects.shape[1] - 1)
            total += (effects[:, codes] * group.z.T).sum(axis=0) * (codes == group.codes)
        return total

    def _mixture(self, offsets: Matrix, squares: Matrix) -> Mixture:
        return Mixture(self.weights, offsets, squares, self.design_dof)

    @allowing_for_imputations
    def of_rows(self, rows: Block, centre: Vector, intercept: float = 1.0) -> Mixture:
        """Return the distribution of each row's linear predictor about its mean."""
        arranged = self.arranged(rows, centre, intercept)
        squares = self.gaussians.variances(arranged) + self.new_variances(rows)
        return self._mixture(self.offsets_of(arranged).T, squares.T)

    def new_loadings(self, rows: Block) -> Iterator[tuple[int, Matrix, Array]]:
        """Yield the number, the rows' columns and the prior roots of each grouping with new levels.

        In a series the columns differ by node, as the seen points leave only a share of its sd.
        """
        for grouping, (group, root) in enumerate(zip(rows.groups, self.group_roots, strict=True)):
            if group.new:
                places, z = self._new_rows(grouping, group)
                if isinstance(group.new, NewPoints):
                    z = self.forecast(grouping, group.new).row_loadings(places, z)
                yield grouping, z, root

    def new_variances(self, rows: Block) -> Matrix | float:
        """Return the variance that new levels add to each row, by node."""
        return sum(row_squares(z @ root) for _, z, root in self.new_loadings(rows))

    def _means_ahead(self, grouping: int, new: NewPoints) -> Array:
        """Return a series' mean effects at new points, in the shape (nodes, terms, points)."""
        forecast = self.forecast(grouping, new).take(np.arange(len(self.weights)))
        return forecast.means(self.by_grouping(self.nodes.mean)[grouping])

    def mean_at(self, grouping: int, new: NewPoints) -> Matrix:
        """Return the posterior mean of a series' effects at new points, by term."""
        return np.tensordot(self.weights, self._means_ahead(grouping, new), 1)

    @property
    def level_means(self) -> list[Matrix]:
        """The posterior mean of each grouping's effects, by term and level."""
        means = [effects[0] for effects in self.by_grouping(self.mean)]
        for grouping, new in self.ahead.items():
            means[grouping] = np.hstack([means[grouping], self.mean_at(grouping, new)])
        return means

    def _offsets_of_sums(self, dense: Matrix, groups: Sequence[Array]) -> Matrix:
        """Return each node's mean of some weighted sums less the mixture's: shape (sums, nodes)."""
        sizes, offsets = self.structure.n_levels, self.offsets
        known = [weights[:, :, :size] for weights, size in zip(groups, sizes, strict=True)]
        means = self.structure.coefficients(dense, known).inner_products(offsets)
        for grouping, points in self.ahead.items():
            moves = self._means_ahead(grouping, points) - self.mean_at(grouping, points)
            means += np.tensordot(
                groups[grouping][:, :, sizes[grouping] :], moves, ((1, 2), (1, 2))
            )
        return means

    def _loadings_of_sums(self, dense: Matrix, groups: Sequence[Array]) -> Iterator[list[Matrix]]:
        """Yield, for each node, how the sums load on several sets of independent normals."""
        sizes = self.structure.n_levels
        known = [part[:, :, :size] for part, size in zip(groups, sizes, strict=True)]
        new = [part[:, :, size:] for part, size in zip(groups, sizes, strict=True)]
        weights = self.structure.coefficients(dense, known)
        for node in range(self.gaussians.n_nodes):
            seen, rest = list(known), list(new)
            for grouping, points in self.ahead.items():
                forecast = self.forecast(grouping, points).take(np.array([node]))
                seen[grouping] = known[grouping] + forecast.onto_known(
                    new[grouping], sizes[grouping]
                )
                rest[grouping] = forecast.transposed_deviations(new[grouping])
            whole = self.structure.coefficients(dense, seen) if self.ahead else weights
            loadings = self.gaussians.sum_loadings(node, whole)
            pairs = zip(self.group_roots, rest, strict=True)
            unseen = (root[node].T @ on_new for root, on_new in pairs)
            yield [*loadings, *(part.reshape(len(dense), -1) for part in unseen)]

    @allowing_for_imputations
    def of_sums(self, dense: Matrix, groups: Sequence[Array]) -> Mixture:
        """Return the distribution of each weighted sum about its mean."""
        squares = [
            sum(map(row_squares, loadings)) for loadings in self._loadings_of_sums(dense, groups)
        ]
        return self._mixture(self._offsets_of_sums(dense, groups), np.array(squares).T)

    def covariance_of_sums(self, dense: Matrix, groups: Sequence[Array]) -> Matrix:
        """Return the sums' covariance: that between the nodes, plus the mean of that within."""
        between = self._offsets_of_sums(dense, groups)[:, : len(self.weights)]
        covariance = (between * self.weights) @ between.T
        for weight, loadings in zip(
            self.weights, self._loadings_of_sums(dense, groups), strict=False
        ):
            for part in loadings if weight else ():
                covariance += weight * (part @ part.T)
        return covariance

    def drawn_at(
        self,
        grouping: int,
        new: NewPoints,
        effects: Coefficients,
        nodes: Indices,
        rng: np.random.Generator,
    ) -> Array:
        """Draw a series' offsets from its mean at new points, given draws at the seen ones."""
        forecast = self.forecast(grouping, new).take(nodes)
        known = self.by_grouping(effects)[grouping]
        z = self.group_roots[grouping][nodes] @ rng.standard_normal((*known.shape[:2], len(new)))
        return forecast.means(known) + forecast.deviations(z) - self.mean_at(grouping, new)

    def draw_with_levels(
        self, n: int, rng: np.random.Generator, n_levels: Sequence[int]
    ) -> tuple[list[Array], VarianceComponents]:
        """Draw offsets of the plain coefficients, and of so many levels of each grouping.

        The variance components of each draw come with them.
        """
        effects, nodes = self.draw_all(n, rng)
        offsets = effects - self.mean
        drawn = [offsets.plain(self.structure.n_columns)]
        for grouping, (known, size) in enumerate(
            zip(self.by_grouping(offsets), n_levels, strict=True)
        ):
            if grouping in self.ahead:
                new = self.drawn_at(grouping, self.ahead[grouping], effects, nodes, rng)
            else:
                z = rng.standard_normal((n, known.shape[1], size - known.shape[2]))
                new = self.group_roots[grouping][nodes] @ z
            drawn.append(np.concatenate([known, new], axis=2) if new.size else known)
        return drawn, self.estimated_components().take(nodes)

    def estimated_components(self) -> VarianceComponents:
        """Return the dispersion and each grouping's covariance, by node."""
        groups = tuple(root @ root.swapaxes(-1, -2) for root in self.group_roots)
        return VarianceComponents(self.dispersions, groups)

    @allowing_for_imputations
    def of_coefficients(self, layout: Layout, centre: Vector) -> Mixture:
        """Return the distribution of each coefficient, as users read it, about its mean."""
        size = self.structure.n_columns
        offsets = layout.raw(self.offsets.plain(size).T, centre)
        squares = [row_squares(layout.raw(root, centre)) for root in self.plain_roots]
        return self._mixture(offsets, np.array(squares).T)

    def root(self, *, classical: bool) -> Matrix:
        """Return a root of the plain coefficients' covariance under the whole mixture."""
        size, sds = self.structure.n_columns, np.sqrt(self.weights)
        if len(sds) == 1:
            return self.plain_roots[0]
        within = self.plain_roots.swapaxes(-1, -2) * sds[:, None, None]
        between = self.offsets.plain(size) * sds[:, None]
        return triangularise(*within, between).T

    def draw_all(self, n: int, rng: np.random.Generator) -> tuple[Coefficients, Indices]:
        """Draw every coefficient, and return the node of each draw too."""
        nodes = rng.choice(len(self.weights), size=n, p=self.weights)
        most_at_once = MOST_DRAWN_CELLS // self.mean.flat.size
        batches = (
            (positions, self.gaussians.draws(node, len(positions), rng))
            for node in np.unique(nodes)
            for positions in runs(np.flatnonzero(nodes == node), most_at_once)
        )
        return Coefficients.gathered(self.mean, n, batches), nodes

    def draw(self, n: int, rng: np.random.Generator) -> tuple[Matrix, Vector]:
        """Draw offsets of the plain coefficients, one draw to a column, and their dispersions."""
        drawn, nodes = self.draw_all(n, rng)
        size = self.structure.n_columns
        offsets = drawn.plain(size) - self.mean.plain(size)
        return offsets.T, self.dispersions[nodes]
