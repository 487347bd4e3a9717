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

# Zeros matter only from this number, this ratio to those expected, and this share of the rows.
_FEWEST_ZEROS, _MORE_ZEROS, _LEAST_SHARE = 5, 1.1, 0.02
_MOST_LEVELS = 30
_COARSE_STEP = 0.1  # between a response's values, in its sds
_IN_LOG_ODDS = 0.1  # the least pattern in the chance of a zero that matters


def _predictors(exam: Examination) -> str:
    """Return a formula of the mean's columns, so that the zeros may follow them as it does."""
    design = exam.design
    names = {name for term in design.coding.terms for f in term for name in f.node.columns()}
    return "~ " + (" + ".join(exam.written(n) for n in design.predictors if n in names) or "1")


def model_of_amounts(exam: Examination) -> str:
    """Name the model for the mean of a response from zero up."""
    y = exam.block.y[:, exam.which]
    # An average of counts, which is what a row with a precision holds, is no count.
    is_whole = not (y % 1).any() and not exam.state.precisions
    is_count = is_whole and looks_like_count(
        exam.subject, y.min(), np.average(y, weights=exam.counts), y.max()
    )
    return f"{'bayes-' if exam.state.bayesian else ''}{'negbin' if is_count else 'gamma'}"


def remedy_for_amounts(exam: Examination) -> Remedy:
    """Advise the model for a response from zero up, with a hurdle if it has zeros."""
    if exam.block.y[:, exam.which].min() > 0:
        return Remedy.setting(model=model_of_amounts(exam))
    if exam.state.precisions:
        return Remedy.setting(model="bayes-tweedie" if exam.state.bayesian else "tweedie")
    return Remedy.setting(hurdle=_predictors(exam), model=model_of_amounts(exam))


def _chances_of_zero(exam: Examination) -> Vector | None:
    """Return each row's chance of a zero. The result is None where zeros are not in question."""
    state, design = exam.state, exam.design
    if not exam.response.is_exact_number or design.logged or state.fit.no_intervals:
        return None
    y = exam.block.y[:, exam.which]
    if y.min() != 0 or exam.family.response.high < math.inf or state.fit.known_errors:
        return None
    # Under a Gaussian, a zero stands for all that would be rounded to it.
    top = np.diff(np.unique(y)).min(initial=1.0) / 2 if exam.in_units else 0.0
    # A small count's zero stands for all that lies below too, where no one would look for a value.
    is_fine = exam.in_units and 2 * top < _COARSE_STEP * y.std()
    chances = []
    for piece in exam.block.pieces(width=state.fit.width):
        predictive = of_numbers(state.fit).predictives(piece)[exam.which]
        below = predictive.cdf_and_sf(np.full(len(piece), -top))[0] if is_fine else 0.0
        chances.append(predictive.cdf_and_sf(np.full(len(piece), top))[0] - below)
    return np.concatenate(chances)


def _zero_part(exam: Examination) -> str | None:
    """Name the option that gave the model a part for its zeros, if it has one."""
    return next((name for name in ("zeros", "hurdle") if name in exam.design.further), None)


def _new_zero_part(exam: Examination) -> Remedy:
    """Advise zero inflation for a model of counts, and a model of amounts for any other."""
    if exam.family.response.whole:
        return Remedy.setting(zeros=_predictors(exam))
    return remedy_for_amounts(exam)


def _number_of_zeros(exam: Examination, is_zero: Vector, chances: Vector) -> Finding | None:
    """Test for excess zeros: z = (seen - ½ - Σp) / √Σp(1 - p), with p a row's chance of one."""
    seen, expected = float(exam.counts @ is_zero), float(exam.counts @ chances)
    score = (seen - 0.5 - expected) / max(math.sqrt(exam.counts @ (chances * (1 - chances))), 1e-9)
    least = max(_FEWEST_ZEROS, _MORE_ZEROS * expected, _LEAST_SHARE * float(exam.counts.sum()))
    claim = (
        f"{exam.subject} has {counted(round(seen), 'zero')}, where the model expects about "
        f"{expected:,.0f}"
    )
    test = ResidualTest(float(score), float(ndtr(-score)), "One-sided z")
    text = f"{claim}. It understates the chance of a zero, and so misstates the rest."
    counting = ", counting its negative values as zeros" if exam.in_units else ""
    return judged(
        "zeros",
        [Evidence("zeros", f"zeros are too many: {claim}", test, score, seen >= least)],
        exam.chance,
        if_clear=f"Zeros are no commoner than the model expects{counting}.",
        if_fault=lambda _: (
            text,
            Remedy(advice="Refit on rows like these.")
            if _zero_part(exam)
            else _new_zero_part(exam),
        ),
    )


def _zeros_by_predictor(exam: Examination, is_zero: Vector, chances: Vector) -> Finding | None:
    """Test each column as an addition to a logistic model of the zeros, by its score."""
    n_zeros = exam.counts @ is_zero
    if exam.in_units or min(n_zeros, exam.counts.sum() - n_zeros) < _FEWEST_ZEROS:
        return None
    chances = chances.clip(1e-9, 1 - 1e-9)
    sds = np.sqrt(chances * (1 - chances))
    residuals = Residuals(
        (is_zero - chances) / sds, sds, exam.counts, least_variance=1.0, clusters=exam.clusters
    )
    constant = residuals.span(np.zeros((len(sds), 0)))
    evidence = []
    for name in [name for name in exam.design.predictors if name in exam.moving][:MOST_COLUMNS]:
        if (contrasts := exam.contrasts(name, _MOST_LEVELS)) is not None:
            pattern = residuals.pattern(contrasts, constant)
            claim = f"the share of zeros changes with {name} in a way that the model misses"
            is_large = residuals.in_eta(pattern.share) > _IN_LOG_ODDS
            evidence.append(Evidence(name, claim, pattern.test, pattern.share, is_large))
    part = _zero_part(exam)
    so_far = exam.design.further[part] if part else ""
    is_constant = so_far.replace(" ", "") == "~1"

    def explain(faults: list[Evidence]) -> tuple[str, Remedy]:
        names = [fault.about for fault in faults]
        text = (
            f"The share of zeros changes with {listing(names, most=3)} in a way that the model "
            f"misses, so it misstates the effect on the mean of {exam.subject}."
        )
        if part is None:
            return text, _new_zero_part(exam)
        kept = [] if is_constant else [so_far.removeprefix("~").strip()]
        return text, Remedy(options={part: "~ " + " + ".join([*kept, *map(exam.written, names)])})

    # A constant chance of a zero assumes away part of every effect, so less evidence will do.
    chance = USUAL_CHANCE if is_constant else exam.chance
    clear = "The share of zeros follows each column as the model expects."
    return judged("zeros by predictor", evidence, chance, if_clear=clear, if_fault=explain)


def zeros(exam: Examination) -> list[Finding | None]:
    """Check the number of zeros and then, if that passes, how they go with each predictor."""
    if (chances := _chances_of_zero(exam)) is None:
        return []
    is_zero = (exam.block.y[:, exam.which] == 0).astype(float)
    number = _number_of_zeros(exam, is_zero, chances)
    if number is not None and not number.passed:  # its remedy has the columns already
        return [number]
    return [number, _zeros_by_predictor(exam, is_zero, chances)]
