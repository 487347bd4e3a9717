"""Checks of the zeros of a count or an amount: their number, and how they go with each column."""

from __future__ import annotations

import math

import numpy as np
from scipy.special import ndtr

from linbayes.common.arrays import Vector
from linbayes.core.fits.fit import of_numbers
from linbayes.core.inference.residual_tests import Residuals, ResidualTest
from linbayes.errors import counted, listing
from linbayes.model.diagnostics.examination import MOST_COLUMNS, Examination
from linbayes.model.diagnostics.findings import USUAL_CHANCE, Evidence, Finding, judged
from linbayes.model.diagnostics.remedies import Remedy
from linbayes.model.fitting.counts import looks_like_count

_FEWEST_ZEROS, _MORE_ZEROS, _LEAST_SHARE = 5, 1.1, 0.02
_MOST_LEVELS = 30
_IN_LOG_ODDS = 0.1  # the least pattern in the chance of a zero that matters


def _predictors(one: Examination) -> str:
    """Return a formula of the mean's columns, so that the zeros may follow them as it does."""
    design = one.design
    names = {name for term in design.coding.terms for f in term for name in f.node.columns()}
    return "~ " + (" + ".join(one.written(n) for n in design.predictors if n in names) or "1")


def model_of_amounts(one: Examination) -> str:
    """Name the model for the mean of a response from zero up."""
    y = one.block.y[:, one.which]
    is_count = not (y % 1).any() and looks_like_count(
        one.subject, y.min(), np.average(y, weights=one.counts), y.max()
    )
    return f"{'bayes-' if one.state.bayesian else ''}{'negbin' if is_count else 'gamma'}"


def remedy_for_amounts(one: Examination) -> Remedy:
    """Return that model, with a part for any zeros."""
    if one.block.y[:, one.which].min() > 0:
        return Remedy.setting(model=model_of_amounts(one))
    return Remedy.setting(hurdle=_predictors(one), model=model_of_amounts(one))


def _chances_of_zero(one: Examination) -> Vector | None:
    """Return each row's chance of a zero. The result is None where zeros are not in question."""
    state, design = one.state, one.design
    if not one.response.is_exact_number or design.logged or state.fit.no_intervals:
        return None
    y = one.block.y[:, one.which]
    if y.min() != 0 or one.family.response.high < math.inf or state.fit.known_errors:
        return None
    # Under a Gaussian, a zero stands for all that would be rounded to it, or lie below.
    top = np.diff(np.unique(y)).min(initial=1.0) / 2 if one.in_units else 0.0
    return np.concatenate(
        [
            of_numbers(state.fit)
            .predictives(piece)[one.which]
            .cdf_and_sf(np.full(len(piece), top))[0]
            for piece in one.block.pieces(width=state.fit.width)
        ]
    )


def _zero_part(one: Examination) -> str | None:
    return next((name for name in ("zeros", "hurdle") if name in one.design.further), None)


def _new_zero_part(one: Examination) -> Remedy:
    if one.family.response.whole:
        return Remedy.setting(zeros=_predictors(one))
    return remedy_for_amounts(one)


def _number_of_zeros(one: Examination, is_zero: Vector, chances: Vector) -> Finding | None:
    seen, expected = float(one.counts @ is_zero), float(one.counts @ chances)
    score = (seen - 0.5 - expected) / max(math.sqrt(one.counts @ (chances * (1 - chances))), 1e-9)
    least = max(_FEWEST_ZEROS, _MORE_ZEROS * expected, _LEAST_SHARE * float(one.counts.sum()))
    claim = (
        f"{one.subject} has {counted(round(seen), 'zero')}, where the model expects about "
        f"{expected:,.0f}"
    )
    test = ResidualTest(float(score), float(ndtr(-score)), "One-sided z")
    text = f"{claim}. It understates the chance of a zero, and so misstates the rest."
    return judged(
        "zeros",
        [Evidence("zeros", f"zeros are too many: {claim}", test, score, seen >= least)],
        one.chance,
        if_clear="Zeros are no commoner than the model expects.",
        if_fault=lambda _: (
            text,
            Remedy(advice="Refit on rows like these.") if _zero_part(one) else _new_zero_part(one),
        ),
    )


def _zeros_by_predictor(one: Examination, is_zero: Vector, chances: Vector) -> Finding | None:
    """Test each column as an addition to a logistic model of the zeros, by its score."""
    n_zeros = one.counts @ is_zero
    if one.in_units or min(n_zeros, one.counts.sum() - n_zeros) < _FEWEST_ZEROS:
        return None
    chances = chances.clip(1e-9, 1 - 1e-9)
    sds = np.sqrt(chances * (1 - chances))
    residuals = Residuals(
        (is_zero - chances) / sds, sds, one.counts, least_variance=1.0, clusters=one.clusters
    )
    constant, evidence = residuals.span(np.zeros((len(sds), 0))), []
    for name in [name for name in one.design.predictors if name in one.moving][:MOST_COLUMNS]:
        if (contrasts := one.contrasts(name, _MOST_LEVELS)) is not None:
            pattern = residuals.pattern(contrasts, constant)
            claim = f"the share of zeros changes with {name} in a way that the model misses"
            is_large = residuals.in_eta(pattern.share) > _IN_LOG_ODDS
            evidence.append(Evidence(name, claim, pattern.test, pattern.share, is_large))
    part = _zero_part(one)
    so_far = one.design.further[part] if part else ""

    def fault(faults: list[Evidence]) -> tuple[str, Remedy]:
        names = [each.about for each in faults]
        text = (
            f"The share of zeros changes with {listing(names, most=3)} in a way that the model "
            f"misses, so it misstates the effect on the mean of {one.subject}."
        )
        if part is None:
            return text, _new_zero_part(one)
        kept = [] if so_far.replace(" ", "") == "~1" else [so_far.removeprefix("~").strip()]
        return text, Remedy(options={part: "~ " + " + ".join([*kept, *map(one.written, names)])})

    # A constant chance of a zero assumes away part of every effect, so less evidence will do.
    chance = USUAL_CHANCE if so_far.replace(" ", "") == "~1" else one.chance
    clear = "The share of zeros follows each column as the model expects."
    return judged("zeros by predictor", evidence, chance, if_clear=clear, if_fault=fault)


def zeros(one: Examination) -> list[Finding | None]:
    if (chances := _chances_of_zero(one)) is None:
        return []
    is_zero = (one.block.y[:, one.which] == 0).astype(float)
    number = _number_of_zeros(one, is_zero, chances)
    if number is not None and not number.passed:  # its remedy has the columns already
        return [number]
    return [number, _zeros_by_predictor(one, is_zero, chances)]
