"""The record of how a latent model was approximated."""

from linbayes.core.fits.strategy import Approximation, Reason, Refinement, Strategy
from linbayes.model.storage.records import Record


class StrategyRecord(Record):
    """How the posterior was approximated and why, with each limit and short cut that applied.

    A null key was not recorded, and stands for no limit or short cut.
    """

    holds = Strategy

    approximation: Approximation
    reason: Reason
    factor: str | None = None
    starts_on_sample: bool | None = None
    mends_overshoot: bool | None = None
    longest_correction: float | None = None
    tolerated_bias: float | None = None
    averages_others: bool | None = None
    refinement: Refinement | None = None
    importance_points: int | None = None
    free_noise_level: bool | None = None
    takes_mode: bool | None = None
    holds_sites: bool | None = None
    sharp_scale: float | None = None
    cheap_factors: bool | None = None
    stops_early: bool | None = None
    most_nodes: float | None = None
    most_refits: float | None = None
    most_kept_nodes: int | None = None
    most_informations: int | None = None
    copula_from: int | None = None
    evidence_series: bool | None = None
    samples_large_series: bool | None = None
    samples_variational: bool | None = None

    def value(self) -> Strategy:
        recorded = {name: value for name, value in self.arguments().items() if value is not None}
        return Strategy(**recorded)
