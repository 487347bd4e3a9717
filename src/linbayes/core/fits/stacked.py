"""A fit of several linear predictors, whose coefficients share one posterior."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np

from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.factors.owners import Owners
from linbayes.core.families.family import Family
from linbayes.core.fits.fit import Columns
from linbayes.core.fits.scaled import ScaledFit
from linbayes.core.integration.mixture import Mixture
from linbayes.core.integration.several import RowGaussians
from linbayes.core.linalg.arrays import Array, Indices, Matrix, row_squares
from linbayes.core.posterior.classical import Estimated
from linbayes.core.posterior.factored import Factored
from linbayes.core.posterior.imputations import allowing_for_imputations
from linbayes.core.posterior.predictor import Predictor
from linbayes.core.posterior.stacked import StackedPredictor
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.stacking import Stacking
from linbayes.core.summaries.timeline import NewPoints

_POOLS = 5


@dataclass(frozen=True, kw_only=True)
class StackedFit(ScaledFit):
    """Its centre and its coefficients are those of the one design."""

    stacking: Stacking

    @property
    @abstractmethod
    def whole_family(self) -> Family:
        """Whose `means` take all the predictors."""

    def laid_out(self, layout: Layout) -> Layout:
        return self.stacking.whole(layout)

    @property
    def width(self) -> int:
        return len(self.posterior.weights) * (len(self.centre) + 8 * len(self.stacking.widths))

    @cached_property
    def _stacked(self) -> StackedPredictor:
        (response,), stacking = self.responses, self.stacking
        count = len(stacking.widths) if stacking.shared else 1
        centred = response.centred.reshape(count, -1)
        return StackedPredictor(
            self.whole_family,
            self.centre[: centred.shape[1] - 1],
            centred,
            self.posterior,
            self.classical,
            np.eye(count),
            self.null_space,
            self._precision,
            stacking=stacking,
            shift=self.centre,
            row_effects=self.row_effects,
        )

    def predictors(self) -> list[Predictor]:
        return [self._stacked]

    def statistics(self, layout: Layout) -> list[dict[str, Any]]:
        return super().statistics(self.stacking.whole(layout))

    def group_effects(self, layout: Layout, level: float) -> Columns:
        return super().group_effects(self.stacking.whole(layout), level)

    def coefficients(self, layout: Layout, level: float) -> Columns:
        return super().coefficients(self.stacking.whole(layout), level)

    def covariance(self, layout: Layout) -> Array:
        return super().covariance(self.stacking.whole(layout))

    def draws(self, layout: Layout, n: int, rng: np.random.Generator) -> tuple[Array, Matrix]:
        return super().draws(self.stacking.whole(layout), n, rng)

    def sample(self, layout: Layout, n: int, rng: np.random.Generator) -> Columns:
        return super().sample(self.stacking.whole(layout), n, rng)

    @cached_property
    def _owners(self) -> Owners:
        return self.posterior.structure.owners(self.stacking)

    def _arranged(self, rows: Block) -> Block:
        return self.posterior.arranged(self.stacking.joined(rows), self.centre)

    def _eta_of(self, rows: Block) -> Matrix:
        """The mean of each predictor."""
        eta, groups = self._stacked.eta(rows), self.stacking.groups(rows)
        for at, group in enumerate(groups):
            if isinstance(group.new, NewPoints):
                between = self.posterior.between(at, group)
                for owner in np.unique(owners := self.stacking.of_terms[at]):
                    eta[owner] += self.posterior.forecasts([between.of_terms(owners == owner)])[0]
        return eta

    def _new_covariances(self, rows: Block, posterior: Factored) -> Array:
        """What the rows' new groups add: shape (nodes, rows, predictors, predictors)."""
        size = len(self.stacking.widths)
        found = np.zeros((posterior.gaussians.n_nodes, len(rows), size, size))
        for at, z, root in posterior.new_loadings(self.stacking.joined(rows)):
            masks = self.stacking.of_terms[at] == np.arange(size)[:, None]
            loadings = (z[..., None, :] * masks) @ root[:, None]
            found += loadings @ loadings.swapaxes(2, 3)
        return found

    def _gaussians(self, rows: Block) -> tuple[RowGaussians, RowGaussians]:
        """Of each row's predictors: whole, and for its new groups alone. Like nodes are pooled."""
        posterior, arranged = self.posterior, self._arranged(rows)
        each = enumerate(self._owners.columns)
        moves = [posterior.offsets_of(self._owners.rows_of(arranged, at), own) for at, own in each]
        means, new = (
            self._eta_of(rows).T + np.stack(moves, axis=2),
            self._new_covariances(rows, posterior),
        )
        weights = posterior.weights
        whole = posterior.gaussians.covariances(arranged, self._owners)
        whole += self._new_covariances(rows, posterior.for_errors)[: len(weights)]
        return RowGaussians(weights, means, whole), RowGaussians(weights, means, new)

    def row_gaussians(self, rows: Block) -> RowGaussians:
        return self._gaussians(rows)[0]

    @property
    def _leading_sums(self) -> Matrix:
        """The sums of predictors, by row, whose errors make a row's interval."""
        return np.eye(len(self.stacking.widths))

    def _error_dof(self, rows: Block) -> Any:
        """Return each row's degrees of freedom: the least of any of those sums."""
        errors, sums = self.posterior.for_errors, self._leading_sums
        if errors.imputations is None and not isinstance(errors, Estimated):
            return errors.design_dof
        dof = _spread_of_sums(errors, self, rows, sums).dof
        return np.broadcast_to(dof, len(rows) * len(sums)).reshape(len(rows), len(sums)).min(axis=1)

    @cached_property
    def _pools(self) -> Indices:
        """By the spread of the groups, which a new one has."""
        posterior = self.posterior
        size = sum(row_squares(root).sum(axis=1) for root in posterior.group_roots)
        if not posterior.group_roots:
            return np.zeros(len(posterior.weights), np.intp)
        order = np.argsort(size)
        middles = posterior.weights[order].cumsum() - posterior.weights[order] / 2
        # The last pools are the smallest, as the tail is there.
        pools = (-np.log2(1 - middles * (1 - 2.0**-_POOLS))).astype(np.intp)
        return np.unique(pools, return_inverse=True)[1][np.argsort(order)]

    def _drawn_eta(self, rows: Block, at: int, effects: Coefficients, new: Any) -> Array:
        offsets = effects - self.posterior.mean
        eta = self._owners.eta(self._arranged(rows), offsets).swapaxes(1, 2)
        for number, chosen, effect in new:
            z = self.stacking.tiled(rows.groups[number].z[chosen])
            for term, owner in enumerate(self.stacking.of_terms[number]):
                eta[owner, chosen] += z[:, term, None] * effect[:, term].T
        return eta + self._eta_of(rows)[:, :, None]

    def _typical(self, eta: Matrix, rows: Block, effects: Coefficients, nodes: Indices) -> Array:
        dispersions = self._row_dispersions(self.posterior.dispersions[nodes], rows)
        means = cast(Any, self.whole_family).at(dispersions).means(eta)
        return np.asarray(means[0] if len(means) == 1 else np.zeros((len(rows), 0)))

    def _part_table(self, layout: Layout, level: float, at: int, ratio: str) -> Columns:
        """Of one predictor, counted from the first."""
        whole, place = self.stacking.whole(layout), self.stacking.places[at]
        own = whole.further[at - 1][0] if at else layout.plain
        places = np.arange(place.start, place.stop)[own.reported]
        table = self._estimates(whole, self.responses[0], level, ratio)
        return {"term": list(own.terms)} | {name: table[name][places] for name in table}


@allowing_for_imputations
def _spread_of_sums(posterior: Factored, fit: StackedFit, rows: Block, sums: Matrix) -> Mixture:
    """Return the errors of some sums of a classical fit's predictors, row by row."""
    covariances = posterior.gaussians.covariances(fit._arranged(rows), fit._owners)
    covariances += fit._new_covariances(rows, posterior)
    squares = np.einsum("sj,nrjk,sk->rsn", sums, covariances, sums).reshape(-1, len(covariances))
    if isinstance(posterior, Estimated):
        return posterior.of_variances(squares)
    return Mixture.single(squares[:, 0], posterior.design_dof)
