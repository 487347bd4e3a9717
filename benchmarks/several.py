"""Ratings and extra zeros with groups, beside R's clmm and glmmTMB."""

from benchmarks.scales import race


def run() -> None:
    race({"ordinal": 100, "zeros": 30})
