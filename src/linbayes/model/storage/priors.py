"""The records of priors: those that a user states, and those that the terms have."""

from dataclasses import asdict
from typing import Self

from linbayes.core.fits.classes import MultivariateNormal
from linbayes.core.priors.marginals import MarginalPriors
from linbayes.core.priors.registry import PROCESSES
from linbayes.core.priors.roots import ColumnRoot, LevelRoot
from linbayes.core.priors.series import SeriesRoot
from linbayes.core.priors.stated import NormalInverseGamma, Prior
from linbayes.model.storage.records import Floats, Record, to_value


class StatedPriorRecord(Record, tag_field="kind", tag="prior"):
    """A Gaussian prior on named terms, as the user stated it."""

    holds = Prior

    terms: tuple[str, ...]
    mean: Floats
    covariance: Floats

    def value(self) -> Prior:
        return Prior.from_covariance(**self.arguments())


class NormalInverseGammaRecord(Record, tag_field="kind", tag="normal_inverse_gamma"):
    """A conjugate prior or posterior. A posterior also has a factor of its precision."""

    holds = NormalInverseGamma
    attributes = {"precision_factor": "_root"}

    mean: Floats
    precision: Floats
    shape: float
    scale: float
    precision_factor: Floats | None

    def value(self) -> NormalInverseGamma:
        prior = NormalInverseGamma(**self.arguments("precision_factor"))
        # The public constructor takes no factor.
        object.__setattr__(prior, "_root", to_value(self.precision_factor))
        return prior


class NormalPriorRecord(Record):
    """A classifier's first prior: mean + root u + independent_sds v, for standard normal u, v."""

    holds = MultivariateNormal

    mean: Floats
    root: Floats
    independent_sds: Floats | None = None


class MarginalPriorsRecord(Record):
    """The prior of each raw coefficient, at the fitted hyperparameters. A flat one has sd inf."""

    holds = MarginalPriors

    mean: Floats
    sd: Floats


class ColumnPriorRecord(Record, tag_field="kind", tag="column_prior"):
    """The root of the prior on the design's columns: the basis times each component's sds.

    A null basis is the identity, and a flat coordinate has precision 0.
    """

    holds = ColumnRoot
    attributes = {"sds": "values"}

    basis: Floats | None
    sds: Floats
    precision: Floats


class GroupPriorRecord(Record, tag_field="kind", tag="group_prior"):
    """The root of a grouping's prior, by component. Every level has it, and so does a new one."""

    holds = LevelRoot
    attributes = {"roots": "values"}

    roots: Floats
    n_levels: int


class SeriesPriorRecord(Record, tag_field="kind", tag="series_prior"):
    """The prior of a series term, whose function in the formula is `process`.

    `roots` holds its typical sd, `gaps` the steps back from each level, and `parameters` how it
    moves, by component. Those of an AR(1) process are a rate and two sds. It keeps
    exp(-rate x gap) of the level before, and a negative rate decays by its size and changes sign
    at each step. The sds, at a series' start and long after, are multiples of the root.
    """

    holds = SeriesRoot
    attributes = {"roots": "values", "parameters": "dynamics"}

    process: str
    options: dict[str, int | float]
    roots: Floats
    parameters: tuple[Floats, ...]
    gaps: Floats

    @classmethod
    def of(cls, root: SeriesRoot) -> Self:
        return cls.copy_of(root, process=root.process.name, options=asdict(root.process))

    def value(self) -> SeriesRoot:
        process = PROCESSES[self.process](**self.options)
        return process.root(self.roots.value(), to_value(self.parameters), self.gaps.value())


TermPrior = ColumnPriorRecord | GroupPriorRecord | SeriesPriorRecord
