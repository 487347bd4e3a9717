"""The records of what a model remembers of its training rows, apart from its fit."""

from linbayes.core.inference.check import PosteriorCheck
from linbayes.core.inference.retransformation import ColumnCells, Retransformation
from linbayes.core.predictive.residuals import ResidualDistribution
from linbayes.core.summaries.average import Average
from linbayes.core.summaries.scatter import TrainingRange
from linbayes.model.data.batches import Batches
from linbayes.model.storage.records import Floats, Integers, Record


class TrainingRangeRecord(Record):
    """A predictor's range, and the limits past which a value is far outside it."""

    holds = TrainingRange

    low: float
    high: float
    far_below: float
    far_above: float


class AverageRowRecord(Record):
    """The mean of each column of the design. Those of a grouping are by term and level."""

    holds = Average
    attributes = {"total_weight": "weight"}

    total_weight: float
    slopes: Floats
    offset: float
    responses: Floats
    groups: tuple[Floats, ...]


class DriftRecord(Record):
    """How far updates have moved the coefficients b from where each batch was approximated.

    A batch added the precision H at the coefficients a. `gradient` sums H (b - a), and
    `squared_distance` sums (b - a)' H (b - a), which shuffled rows would make `by_chance`.
    """

    holds = "linbayes.core.inference.drift:Drift"
    attributes = {"squared_distance": "strain"}

    gradient: Floats
    squared_distance: float
    by_chance: float


class BatchesRecord(Record):
    """The rows of the first fit and of each update, as a count and a sum of hashes.

    That sum is 0 for one or two rows. `n_beyond_basis` counts later rows outside a basis's range.
    The `sketch` has 1,024 counters, to one of which each row adds 1 or -1. So do 128 made-up rows,
    so that it can't confirm a guess at a row.
    """

    holds = Batches
    attributes = {"n_beyond_basis": "n_beyond"}

    sizes: tuple[int, ...] = ()
    checksums: tuple[int, ...] = ()
    n_beyond_basis: int = 0
    drift: DriftRecord | None = None
    sketch: Integers | None = None


class ResidualHistogramRecord(Record):
    """A histogram of the standardised residuals, with each bin's mean and its weight."""

    holds = ResidualDistribution

    values: Floats
    weights: Floats


class CellsRecord(Record):
    """Sums over the rows in each level of a column, or between each two of its edges.

    The rows of `sums` are the fields of `Sums` in `core/inference/retransformation.py`.
    """

    holds = ColumnCells

    labels: tuple[str, ...]
    edges: Floats
    sums: Floats


class RetransformationRecord(Record):
    """What smears a mean that comes from logs, or shows that the rows deny it.

    The logs are of the response plus `shift`. Without this record their noise is taken to be
    Gaussian.
    """

    holds = Retransformation
    attributes = {"least_response": "least", "variance_at_average_row": "level_variance"}

    residuals: ResidualHistogramRecord
    columns: dict[str, CellsRecord]
    shift: float
    least_response: float
    variance_at_average_row: float
    gaussian_fit: bool
    centred: bool
    can_smear: bool


class PosteriorCheckRecord(Record):
    """What importance sampling said of the approximate posterior."""

    holds = PosteriorCheck

    pareto_k: float
    effective_draws: float
    log_evidence: float
    mean_shift: float
    sd_error: float
    reliable: bool
    n_effects: int = 0
