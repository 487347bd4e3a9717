"""What a summary says of a prior, including whatever the default chose from the data's size."""

from __future__ import annotations

from collections.abc import Mapping

from linbayes.core.fits.regression import RegressionFit
from linbayes.core.methods.default_rules import (
    FLAT_NOISE,
    WIDENING,
    WIDEST_WITH_BASES,
    n_basis_columns,
)
from linbayes.core.priors.stated import Prior, stated_sentence
from linbayes.core.summaries.layout import Layout

SHRINK = "Prior: shrink, which learns one scale for all the slopes."


def has_shrunk(fit: RegressionFit) -> bool:
    """Say whether a latent model or a classifier has learned one scale for its slopes."""
    return "slope_sd" in fit.responses[0].stats


def prior_sentence(prior: Prior | None, fit: RegressionFit, of: str = "") -> str:
    """Describe the prior of a model of numbers or times. `of` says what else is standardised."""
    stats = fit.responses[0].stats
    if has_shrunk(fit):
        why = "The default does so where the rows say little for so many columns."
        return f"{SHRINK} {why}{_widening(stats)}"
    return _weak_or_stated(prior, of) + _widening(stats)


def class_prior_sentence(prior: Prior | str | None, stats: Mapping[str, float]) -> str:
    """Describe the prior of a classifier that has these statistics."""
    if "slope_sd" not in stats:
        return _weak_or_stated(prior if isinstance(prior, Prior) else None) + _widening(stats)
    if prior is not None:
        return SHRINK
    why = "the columns outnumber half the rows outside the commonest class"
    return f"{SHRINK} It was chosen as {why}.{_widening(stats)}"


def basis_sentence(layout: Layout, *, learned: bool) -> str:
    """Return what follows a default prior's sentence where the formula has basis terms."""
    if not n_basis_columns(layout):
        return ""
    if learned:
        return " Each basis term learns its own scale."
    if layout.n_slopes > WIDEST_WITH_BASES:
        return f" With over {WIDEST_WITH_BASES} columns, basis terms have that prior too."
    return ""


def noise_sentence(fit: RegressionFit, layout: Layout) -> str:
    """Return what follows a prior's sentence, if few rows have made a learned σ's prior proper."""
    if FLAT_NOISE in fit.improper or layout.paths or layout.censored or not fit.n_rows:
        return ""
    return " The rows are few for so many terms, so the noise sd has a half-t prior."


def _weak_or_stated(prior: Prior | None, of: str = "") -> str:
    if prior is not None:
        return stated_sentence(prior)
    return f"Prior: the default, sd 2.5 on the slopes of standardised columns{of}."


def _widening(stats: Mapping[str, float]) -> str:
    if WIDENING not in stats:
        return ""
    return (
        f" The rows show steeper slopes than that allows, so for those it is up to "
        f"{stats[WIDENING]:,.0f} times as wide."
    )
