"""The records of a curve: its parameters' formulas, its tangent's point, and its sample."""

from linbayes.core.families.curves.tangent import CurvePoint
from linbayes.model.storage.posteriors import VarianceComponentsRecord
from linbayes.model.storage.records import Floats, Record


class CurvePointRecord(Record):
    """The point at which a curve's design is tangent to it, which is the fit's estimate.

    On its own scale, a parameter is its `origin`, plus its columns less their `shift` times its
    `coefficients`, plus its groups' `effects`. The linear predictor is `link` of the curve. The
    priors of smooths and groups are in the parameters' `units`, which `standardisers` hold too.
    `input_ranges` has each input's least value, its least above 0, and its greatest.
    """

    holds = CurvePoint

    link: str
    origin: Floats
    coefficients: Floats
    effects: tuple[Floats, ...]
    shift: Floats
    units: Floats
    response_unit: float
    standardisers: tuple[Floats, ...]
    input_ranges: Floats


class CurveSampleRecord(Record):
    """Draws of equal weight from a curve's posterior: of all its coefficients, by row."""

    holds = "linbayes.core.posterior.curves:CurveSample"

    coefficients: Floats
    components: VarianceComponentsRecord


class CurveRecord(Record):
    """What a curve adds to the `design` and the `fit`, which are those of its tangent.

    Each column of the tangent is a parameter's own, times the linear predictor's derivative in that
    parameter. `start` lists the parameters of a written curve in their order. `prior_moments` has
    the prior mean and sd of each plain coefficient. A `sample` stands in for the fit's posterior.
    """

    start: tuple[tuple[str, float], ...]
    parameters: tuple[tuple[str, str], ...]
    point: CurvePointRecord
    prior_moments: Floats | None
    sample: CurveSampleRecord | None
