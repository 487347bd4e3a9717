"""Joining the priors of several predictors into one latent model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import numpy as np
from scipy.linalg import block_diag

from linbayes.common.arrays import Mask, Vector
from linbayes.core.families.family import Family
from linbayes.core.families.ordinal import Ordinal
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.latent.carried import Maxima
from linbayes.core.latent.designs import Designs, OneDesign, OwnDesigns
from linbayes.core.latent.shifted import ShiftedDesign
from linbayes.core.methods.finite import FlatDesign
from linbayes.core.methods.laplace import likelihood_fit, maximise_likelihood
from linbayes.core.methods.latent import LatentModel
from linbayes.core.methods.latent_prior import summarise_columns
from linbayes.core.priors.learned import DensePrior, PredictorPrior, relabelled
from linbayes.core.summaries.blocks import Source
from linbayes.core.summaries.layout import labelled
from linbayes.core.summaries.level_sums import ColumnSummary
from linbayes.core.summaries.stacking import Stacking, class_mixing


@dataclass(frozen=True)
class PlainPrior:
    """The prior of one predictor's plain coefficients, in which the smooths come last."""

    dense: DensePrior
    shift: Vector
    n_smooth: int = 0  # of its coordinates
    design: FlatDesign | None = None  # of its plain columns, in a classical fit
    columns: ColumnSummary | None = None

    @staticmethod
    def of(
        prior: PredictorPrior, design: FlatDesign | None = None, *, level: bool = True
    ) -> PlainPrior:
        """Return a formula's part. Without `level`, another parameter serves as its intercept."""
        dense = prior.dense if level else prior.dense.without_level()
        n_smooth = sum(smooth.root.shape[1] for smooth in prior.layout.smooths)
        return PlainPrior(dense, prior.shift, n_smooth, design, prior.column_summary)

    @staticmethod
    def constant(sd: float, *, flat: bool) -> PlainPrior:
        """Return the part of a predictor that is the same in every row, such as a cut point."""
        basis = np.full((1, 1), 1.0 if flat else sd)
        precision = np.zeros(1) if flat else np.ones(1)
        return PlainPrior(DensePrior(np.zeros(1), basis, precision, (None,)), np.zeros(0))

    @property
    def is_smooth(self) -> Mask:
        """Mark the prior's coordinates that belong to smooths."""
        n_coordinates = len(self.dense.owners)
        return np.arange(n_coordinates) >= n_coordinates - self.n_smooth


def _joined(stacking: Stacking, parts: Sequence[PlainPrior]) -> DensePrior:
    """Return one prior, with all the smooths' coordinates last. Classes share their scales."""
    if stacking.shared:
        basis = np.kron(class_mixing(len(parts)), parts[0].dense.basis)
        labels = ("",) * len(parts)
    else:
        basis = block_diag(*(part.dense.basis for part in parts))
        labels = ("", *stacking.names)
    owners = [
        relabelled(label, owner)
        for label, part in zip(labels, parts, strict=True)
        for owner in part.dense.owners
    ]
    order = np.argsort(np.concatenate([part.is_smooth for part in parts]), kind="stable")
    with_slopes = (part for part in parts if len(part.shift))
    return DensePrior(
        np.concatenate([part.dense.mean for part in parts]),
        np.asarray(basis[:, order], np.float64),
        np.concatenate([part.dense.precision for part in parts])[order],
        tuple(owners[coordinate] for coordinate in order),
        min((part.dense.n_informative for part in with_slopes), default=0.0),
        frozenset(
            labelled(label, name)
            for label, part in zip(labels, parts, strict=True)
            for name in part.dense.vanishing
        ),
    )


def _design_for_each(stacking: Stacking, plain: OneDesign) -> Designs:
    return OwnDesigns(plain, plain.structure.owners(stacking), stacking.shared)


@dataclass(frozen=True)
class StackedModel:
    """A latent model whose predictors' columns stand side by side in one design."""

    model: LatentModel
    stacking: Stacking
    parts: Sequence[PlainPrior]

    @staticmethod
    def of(
        family: Family,
        source: Source,
        stacking: Stacking,
        parts: Sequence[PlainPrior],
        method: str,
        unit: float = 1.0,
        *,
        free_noise_level: bool = False,
    ) -> StackedModel:
        """Return the model that has one part for each predictor. `unit` is that of the first."""
        layout = stacking.whole(source.layout)
        rows = replace(source.map(stacking.joined), layout=layout) if stacking.names else source
        columns = summarise_columns(rows) if stacking.names else parts[0].columns
        assert columns is not None
        shift = np.concatenate([np.append(0.0, part.shift) for part in parts])[1:]
        prior = PredictorPrior(_joined(stacking, parts), layout, columns, shift, unit)
        to_designs: Callable[[OneDesign], Designs] | None = None
        if stacking.names and layout.relative:  # ordered classes read only two cut points a row
            ordinal = cast(Ordinal, family)
            to_designs = partial(ShiftedDesign, family=ordinal, columns=layout.constants)
        elif stacking.names:
            to_designs = partial(_design_for_each, stacking)
        model = LatentModel.under(
            family, rows, [prior], method, to_designs, free_noise_level=free_noise_level
        )
        n_copies = len(parts) if stacking.shared else 1
        return StackedModel(replace(model, n_copies=n_copies), stacking, parts)

    def maximum(self, **changed: Any) -> Maxima:
        """Return the likelihood's maximum. The arguments are those of `maximise_likelihood`."""
        return maximise_likelihood(self.model, **changed)

    def estimated(self, name: str, maximum: Maxima, errors: str) -> RegressionFit:
        """Return the classical fit at that maximum."""
        predictors = zip(self.stacking.places, ("", *self.stacking.names), self.parts, strict=True)
        designs = {
            place.start: (label, part.design) for place, label, part in predictors if part.design
        }
        return likelihood_fit(maximum, name, designs, errors)
