"""From a prior for each of several predictors, one latent model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import numpy as np
from scipy.linalg import block_diag

from linbayes.core.families.family import Family
from linbayes.core.families.ordinal import Ordinal
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.latent.designs import Designs, OneDesign, OwnDesigns
from linbayes.core.latent.shifted import ShiftedDesign
from linbayes.core.linalg.arrays import Vector
from linbayes.core.methods.finite import FlatDesign
from linbayes.core.methods.laplace import Maximum
from linbayes.core.methods.latent import LatentModel, summarise_columns
from linbayes.core.priors.learned import DensePrior, PredictorPrior, relabelled
from linbayes.core.summaries.blocks import Source
from linbayes.core.summaries.level_sums import ColumnSummary
from linbayes.core.summaries.stacking import Stacking, class_mixing


@dataclass(frozen=True)
class Part:
    """One predictor's dense coefficients, the smooths' last."""

    dense: DensePrior
    shift: Vector
    n_smooth: int = 0  # of its coordinates
    design: FlatDesign | None = None  # of its plain columns, in a classical fit
    columns: ColumnSummary | None = None

    @staticmethod
    def of(prior: PredictorPrior, design: FlatDesign | None = None, *, level: bool = True) -> Part:
        dense = prior.dense if level else prior.dense.without_level()
        return Part(
            dense,
            prior.shift,
            sum(own.root.shape[1] for own in prior.layout.smooths),
            design,
            prior.column_summary,
        )

    @staticmethod
    def constant(sd: float, *, flat: bool) -> Part:
        dense = DensePrior(
            np.zeros(1), np.full((1, 1), 1.0 if flat else sd), np.full(1, 1.0 - flat), (None,)
        )
        return Part(dense, np.zeros(0))


def _joined(stacking: Stacking, parts: Sequence[Part]) -> DensePrior:
    """With all the smooths' coordinates last. Classes share their scales."""
    each, labels = [part.dense for part in parts], ("", *stacking.names)
    basis = block_diag(*(own.basis for own in each))
    if stacking.shared:
        basis, labels = np.kron(class_mixing(len(each)), each[0].basis), ("",) * len(each)
    pairs = zip(labels, each, strict=True)
    owners = [relabelled(label, name) for label, own in pairs for name in own.owners]
    smooth = [np.arange(len(p.dense.owners))[::-1] < p.n_smooth for p in parts]
    order = np.argsort(np.concatenate(smooth), kind="stable")
    mean, precision = (
        np.concatenate([getattr(own, name) for own in each]) for name in ("mean", "precision")
    )
    fewest = min((part.dense.n_informative for part in parts if len(part.shift)), default=0.0)
    ordered = tuple(owners[at] for at in order)
    return DensePrior(mean, basis[:, order], precision[order], ordered, fewest)


def _own(stacking: Stacking, plain: OneDesign) -> Designs:
    return OwnDesigns(plain, plain.structure.owners(stacking), stacking.shared)


@dataclass(frozen=True)
class StackedModel:
    model: LatentModel
    stacking: Stacking
    parts: Sequence[Part]

    @staticmethod
    def of(
        family: Family,
        source: Source,
        stacking: Stacking,
        parts: Sequence[Part],
        method: str,
        unit: float = 1.0,
    ) -> StackedModel:
        layout = stacking.whole(source.layout)
        rows = replace(source.map(stacking.joined), layout=layout) if stacking.names else source
        columns = summarise_columns(rows) if stacking.names else parts[0].columns
        assert columns is not None
        shift = np.concatenate([np.append(0.0, part.shift) for part in parts])[1:]
        prior = PredictorPrior(_joined(stacking, parts), layout, columns, shift, unit)
        designs: Any = partial(_own, stacking)
        if not stacking.names:
            designs = None
        elif layout.relative:  # a row of ordered classes reads only the two cut points around it
            designs = partial(
                ShiftedDesign,
                family=cast(Ordinal, family),
                columns=layout.constants,
            )
        model = LatentModel.under(family, rows, [prior], method, designs)
        n_copies = len(parts) if stacking.shared else 1
        return StackedModel(replace(model, n_copies=n_copies), stacking, parts)

    def maximum(self, **changed: Any) -> Maximum:
        return Maximum.of(self.model, **changed)

    def estimated(self, name: str, maximum: Maximum) -> RegressionFit:
        each = zip(self.stacking.places, ("", *self.stacking.names), self.parts, strict=True)
        designs = {place.start: (label, part.design) for place, label, part in each if part.design}
        return maximum.fit(name, designs)
