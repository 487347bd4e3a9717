"""The records of the coefficients' posterior, or of their errors in a classical fit."""

from typing import ClassVar, Self

import numpy as np

from linbayes.core.posterior.components import VarianceComponents
from linbayes.core.posterior.conditionals import Conditionals
from linbayes.core.posterior.gaussian_mixture import GaussianMixture, Stretch
from linbayes.core.posterior.imputations import Imputations
from linbayes.core.posterior.levels import LevelCovariance
from linbayes.core.posterior.monotone import Curves, MonotoneMixture
from linbayes.core.posterior.shared_basis import NullSpace, SharedBasis
from linbayes.core.priors.roots import Roots
from linbayes.model.storage.factors import (
    CoefficientsRecord,
    Information,
    StoredFactorsRecord,
    StructureRecord,
)
from linbayes.model.storage.priors import TermPrior
from linbayes.model.storage.records import Floats, Integers, Record, to_value


class HyperparametersRecord(Record):
    """The rows of `scales()` and then the dispersion, each with an estimate and a weighted sample.

    `edf` and `test_ranks` are by smooth, and `variance_shares` by grouping.
    """

    holds = "linbayes.core.posterior.hyperparameters:Hyperparameters"
    attributes = {"variance_shares": "shares"}

    estimates: Floats
    values: Floats
    weights: Floats
    edf: dict[str, float]
    variance_shares: dict[str, float]
    test_ranks: dict[str, float] = {}


class NullSpaceRecord(Record):
    """The directions that the rows don't span, which are those orthogonal to `row_space`.

    That is in standardised slopes, which `scale` multiplies. `variances` are the prior's there.
    """

    holds = NullSpace
    attributes = {"row_space": "seen"}

    scale: Floats
    row_space: Floats
    variances: Floats | None


class BetweenImputationsRecord(Record):
    """A root of what imputation adds to a classical covariance, for Barnard and Rubin's rule."""

    holds = Imputations
    attributes = {"complete_degrees_of_freedom": "complete_dof"}

    root: Floats
    complete_degrees_of_freedom: float


class SharedBasisRecord(Record, tag_field="kind", tag="shared_basis"):
    """A posterior in which the centred coefficients vary by basis z, for a mixture z of t's.

    In each component the coordinates of z have these offsets and variances. A dispersion is the
    noise's variance, 1 / theta or 1 / shape.
    """

    holds = SharedBasis
    attributes = {"degrees_of_freedom": "dof"}

    basis: Floats
    weights: Floats
    offsets: Floats
    variances: Floats
    dispersions: Floats
    degrees_of_freedom: float
    null_space: NullSpaceRecord | None
    imputations: BetweenImputationsRecord | None = None


class LowRankRecord(Record, tag_field="kind", tag="low_rank_plus_diagonal"):
    """A posterior with a large category.

    In each component the centred coefficients vary by offset + root u + independent_sds v, for
    standard normal u and v.
    """

    holds = LevelCovariance
    attributes = {"degrees_of_freedom": "dof"}

    weights: Floats
    dispersions: Floats
    offsets: Floats
    roots: Floats
    independent_sds: Floats
    degrees_of_freedom: float


class FromInformationRecord(Record, tag_field="kind", tag="from_information"):
    """Components that share the rows' information J, as cross-products or as a factor.

    With the prior's root W, whose blocks are `priors`, a component has covariance
    unit^2 W (P + W'JW)^-1 W', where P is the prior's precision. Of several informations,
    `information_of` says which each component has. With none, it is that of the fit's
    `level_sums`. `hyperparameter_errors` are further columns of the covariance's root. Their
    rows are in the order of `means`. If they end with its dense block, the eliminated levels follow
    that block by regression.
    """

    holds = Conditionals
    attributes = {
        "information_of": "shared",
        "units": "unit",
        "means": "mean",
        "hyperparameter_errors": "moves",
    }

    information: Information | None
    information_factor: Floats | None
    information_of: Integers | None
    priors: tuple[TermPrior, ...]
    units: Floats
    means: CoefficientsRecord
    hyperparameter_errors: Floats | None = None

    @classmethod
    def of(cls, nodes: Conditionals) -> Self:
        is_factor = isinstance(nodes.information, np.ndarray)
        return cls.copy_of(
            nodes,
            information=None if is_factor else nodes.information,
            information_factor=nodes.information if is_factor else None,
            priors=nodes.roots.blocks,
        )

    def value(self) -> Conditionals:
        return Conditionals(
            information=to_value(self.information_factor or self.information),
            roots=Roots(to_value(self.priors)),
            **self.arguments("information", "information_factor", "priors"),
        )


class SandwichRecord(Record):
    """A sandwich estimate: a component's root gains `matrix` times its rows for the columns."""

    holds = Stretch
    attributes = {"degrees_of_freedom": "dof"}

    matrix: Floats
    degrees_of_freedom: float


class MixtureRecord(Record, tag_field="kind", tag="mixture", kw_only=True):
    """A posterior with a Gaussian for each of a few values of the hyperparameters.

    After imputation its root has the further columns `between_imputations`, and each eliminated
    grouping is widened by one of `level_factors`.
    """

    holds: ClassVar[type | str] = GaussianMixture
    attributes = {"components": "nodes", "between_imputations": "further", "sandwich": "stretch"}

    structure: StructureRecord
    weights: Floats
    dispersions: Floats
    components: FromInformationRecord | StoredFactorsRecord
    between_imputations: Floats | None = None
    level_factors: tuple[float, ...] = ()
    imputations: BetweenImputationsRecord | None = None
    sandwich: SandwichRecord | None = None


class SatterthwaiteRecord(Record):
    """What Satterthwaite's degrees of freedom are found from.

    Each component after the first is `difference_step` standard errors along one axis of the
    hyperparameters' error, or else `axes` takes their differences to such axes. `noise_changes`
    and `smooth_changes` are those of the noise's log variance and each smooth's sd along them.
    With `tests_by_axis`, an F test has lmerTest's degrees of freedom. With `kenward_roger`, the
    first component's root has those further columns, and the differences are from the second.
    `least_dof` is that of the least known mean square, which bounds the tails of groups' effects.
    """

    holds = "linbayes.core.posterior.classical:SatterthwaiteNodes"
    attributes = {
        "difference_step": "step",
        "degrees_of_freedom": "degrees",
        "smooth_changes": "smooth_moves",
    }

    difference_step: float
    noise_changes: Floats
    degrees_of_freedom: Floats
    smooth_changes: Floats | None
    tests_by_axis: bool
    axes: Floats | None = None
    kenward_roger: Floats | None = None
    least_dof: float | None = None


class KnappHartungRecord(Record):
    """Knapp and Hartung's factor q on the coefficients' covariance, in a meta-analysis."""

    holds = "linbayes.core.posterior.classical:KnappHartung"
    attributes = {"new_study_degrees_of_freedom": "new_study_dof"}

    q: float
    new_study_degrees_of_freedom: float


class VarianceComponentsRecord(Record):
    """The variance components at their estimate, and then one standard error along each axis."""

    holds = VarianceComponents

    dispersions: Floats
    groups: tuple[Floats, ...]


class AtEstimateRecord(MixtureRecord, tag="at_estimate", kw_only=True):
    """A `mixture` at the ML or REML estimate of the hyperparameters.

    Only ML has `variance_components`, and with few groups it takes its errors from `restricted`,
    the result by REML. Where the scales are in doubt, predictions take theirs from `integrated`,
    the mixture over all hyperparameters. `undetermined` lists raw coefficients. The `integral`
    over the effects is "laplace", or "quadrature" or "ep" for thin groups. Under the first,
    `skew_shifts` are the effects' means less their modes, and how that changes along each axis.
    """

    holds = "linbayes.core.posterior.classical:ClassicalEstimate"
    attributes = MixtureRecord.attributes | {
        "undetermined": "unknown",
        "knapp_hartung": "studies",
        "variance_components": "components",
    }

    integral: str
    undetermined: Integers
    satterthwaite: SatterthwaiteRecord | None = None
    knapp_hartung: KnappHartungRecord | None = None
    variance_components: VarianceComponentsRecord | None = None
    restricted: "AtEstimateRecord | None" = None
    integrated: MixtureRecord | None = None
    skew_shifts: CoefficientsRecord | None = None


class MonotoneRecord(Record, tag_field="kind", tag="monotone"):
    """A posterior with a component for each of many drawn monotone curves.

    Each row of `rises` is a weighted sum of the centred coefficients that is never negative, and
    the prior holds the last `n_tied` at zero. A curve's rises are their mean under `free` plus its
    row of `moves`. Given those, the coefficients follow that curve's `component` of `free`, whose
    weight its curves share.
    """

    holds = MonotoneMixture
    attributes = {"component": "node_of"}

    free: MixtureRecord
    rises: Floats
    n_tied: int
    moves: Floats
    component: Integers

    @classmethod
    def of(cls, posterior: MonotoneMixture) -> Self:
        return cls.copy_of(posterior.nodes)

    def value(self) -> MonotoneMixture:
        return MonotoneMixture.of(Curves(**self.arguments()))


Posterior = SharedBasisRecord | LowRankRecord | MixtureRecord | AtEstimateRecord | MonotoneRecord
