"""The records of the sufficient statistics from which an update starts."""

from typing import Self

from linbayes.core.factors.level_sums import LevelSums
from linbayes.core.fits.repeats import Repeats
from linbayes.core.summaries.fingerprints import Fingerprints
from linbayes.core.summaries.level_sums import ColumnSummary
from linbayes.core.summaries.levels import LevelMoments
from linbayes.core.summaries.moments import Moments
from linbayes.model.storage.factors import Information, StructureRecord
from linbayes.model.storage.records import Floats, Record


class MomentsRecord(Record, tag_field="kind", tag="moments"):
    """The weighted mean of some rows, and a factor of their scatter about it.

    The true mean is `mean` + `mean_remainder`, which holds what rounding took from it.
    """

    holds = Moments
    attributes = {
        "total_weight": "weight",
        "sum_of_log_weights": "log_weights",
        "mean_remainder": "mean_low",
    }

    n_rows: int
    total_weight: float
    sum_of_log_weights: float
    mean: Floats
    mean_remainder: Floats
    factor: Floats

    @classmethod
    def of(cls, moments: Moments) -> Self:
        # A wide factor gives the rows themselves away until it is made triangular.
        return cls.copy_of(moments.triangular())


class LevelMomentsRecord(Record):
    """The moments of a design with a large category, whose first slope is number `start`.

    Each level has a weight, and its means of the other columns less `shift`. `within` has the
    moments about those means.
    """

    holds = LevelMoments

    start: int
    weights: Floats
    shift: Floats
    means: Floats
    within: MomentsRecord


class ColumnSummaryRecord(Record):
    """The moments of the plain columns and the response, and the sums of the other columns."""

    holds = ColumnSummary

    moments: MomentsRecord
    totals: Floats


class LevelSumsRecord(Record, tag_field="kind", tag="level_sums"):
    """The sufficient statistics of a Gaussian response with groups or smooths.

    Its sums are about `shift`, with the response after the design's columns. With known errors,
    `reweighted_moments` has the moments under no weights and under the weights' squares.
    """

    holds = LevelSums
    attributes = {"cross_products": "cross", "reweighted_moments": "reweighted"}

    column_summary: ColumnSummaryRecord
    shift: Floats
    structure: StructureRecord
    cross_products: Information
    reweighted_moments: tuple[MomentsRecord, ...] = ()


class FingerprintsRecord(Record):
    """The distinct rows, each with its total weight and its number of copies.

    `columns` has a 52-bit hash of each one's columns, and `responses` one of its responses
    together with its columns.
    """

    holds = Fingerprints

    columns: Floats
    responses: Floats
    weights: Floats
    copies: Floats

    def value(self) -> Fingerprints:
        return Fingerprints.in_any_order(**self.arguments())


class RepeatsRecord(Record):
    """What lets an update tell a row that comes again, while the terms could interpolate the rows.

    Once a row has repeated, there are summaries with and without the repeats.
    """

    holds = Repeats

    fingerprints: FingerprintsRecord
    all_rows: MomentsRecord | LevelSumsRecord | None
    distinct_rows: MomentsRecord | LevelSumsRecord | None
