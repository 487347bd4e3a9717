"""The keys that every kind of fit has."""

from typing import Literal

from linbayes.common.notices import Notice
from linbayes.core.fits.fit import NewRows
from linbayes.model.storage.records import Floats, Record


class WarningRecord(Record):
    """A warning that the fit gave."""

    holds = Notice

    kind: Literal["data", "rank", "convergence"]
    text: str


class NewRowsRecord(Record):
    """How `plan` counts new rows under a sandwich.

    `root` is of the covariance that the model would give the training rows if each cluster had an
    effect of sd `cluster_sd`. With groups, only a `share` of their information counts. With
    `new_clusters`, folds hold out whole clusters.
    """

    holds = NewRows

    root: Floats | None
    cluster_sd: float
    share: float
    new_clusters: bool
    largest_cluster: float


class FitRecord(Record, tag_field="kind", kw_only=True):
    """Any kind of fit."""

    attributes = {
        "total_weight": "weight",
        "weights_are_precisions": "precisions",
        "warnings": "notices",
        "why_no_intervals": "no_intervals",
        "why_no_evidence": "no_evidence",
        "improper_prior": "improper",
    }

    n_rows: int
    total_weight: float
    weights_are_precisions: bool
    classical: bool
    warnings: tuple[WarningRecord, ...]
    why_no_intervals: str | None = None
    why_no_evidence: str | None = None
    improper_prior: str = ""
    new_rows: NewRowsRecord | None = None
