"""The record of a fit's strategy. Only the approximation and its reason need be there."""

from __future__ import annotations

from enum import StrEnum

from linbayes.core.fits.strategy import Approximation, Reason, Refinement, Strategy
from linbayes.model.file.shapes import COUNT, FLAG, NUMBER, TEXT, Key, Shape, record


def _member_of(choices: type[StrEnum]) -> Shape:
    return Shape(str, choices, {"enum": list(map(str, choices))})


STRATEGY = record(
    "strategy",
    Strategy,
    approximation=_member_of(Approximation),
    reason=_member_of(Reason),
    factor=Key("factor", TEXT, False),
    starts_on_sample=Key("starts_on_sample", FLAG, False),
    mends_overshoot=Key("mends_overshoot", FLAG, False),
    longest_correction=Key("longest_correction", NUMBER, False),
    tolerated_bias=Key("tolerated_bias", NUMBER, False),
    averages_others=Key("averages_others", FLAG, False),
    refinement=Key("refinement", _member_of(Refinement), False),
    importance_points=Key("importance_points", COUNT, False),
    free_noise_level=Key("free_noise_level", FLAG, False),
    holds_sites=Key("holds_sites", FLAG, False),
    cheap_factors=Key("cheap_factors", FLAG, False),
    stops_early=Key("stops_early", FLAG, False),
    most_nodes=Key("most_nodes", NUMBER, False),
    most_refits=Key("most_refits", NUMBER, False),
    most_kept_nodes=Key("most_kept_nodes", COUNT, False),
    most_informations=Key("most_informations", COUNT, False),
    copula_from=Key("copula_from", COUNT, False),
    evidence_series=Key("evidence_series", FLAG, False),
    samples_large_series=Key("samples_large_series", FLAG, False),
    samples_variational=Key("samples_variational", FLAG, False),
)
