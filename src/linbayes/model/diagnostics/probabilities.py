"""The check of a classifier's probabilities: do things happen as often as it says?"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from linbayes.common.arrays import Matrix
from linbayes.common.columns import Chunk
from linbayes.core.decision.ranking import Ranking
from linbayes.core.inference.calibration import Miscalibration, miscalibration
from linbayes.core.inference.leave_one_out import fixed_parameters
from linbayes.core.inference.residual_tests import chi_square_test
from linbayes.core.summaries.blocks import Block, add_each
from linbayes.errors import quoted
from linbayes.formula.expressions import column_node
from linbayes.model.data.complete_rows import UsableRows
from linbayes.model.diagnostics.findings import CHANCE, Evidence, Finding, judged
from linbayes.model.diagnostics.odds import unordered_classes_remedy
from linbayes.model.diagnostics.remedies import Remedy
from linbayes.model.predicting.request import Request
from linbayes.model.scoring import evaluation
from linbayes.model.scoring.held_out import HeldOut
from linbayes.model.state import State

# What recalibrating must save, of the log loss of the frequencies alone. Timidity costs less.
_IF_TOO_SURE, _IF_TIMID = 0.005, 0.03
_DEVIANCE_DOF = 4  # the terms of the correction that `miscalibration` fits
_PREDICTED = "the chance that the predicted class is right"
_SLIGHT_OPTIMISM = 0.02  # coefficients for each row outside the commonest class


def calibration(
    state: State, rows: UsableRows, *, in_training: bool, whole: bool, dispersion: float
) -> Finding | None:
    """Test the calibration of the probabilities, by what recalibrating them saves in deviance.

    The complete `rows` may be the model's training rows and, of those, the `whole` set. Training
    rows flatter a model, so they are left out in turn wherever that could matter. The `dispersion`
    of trials about their probabilities is another check's finding.
    """
    request = Request(replace(state, imputation=None))
    if in_training and state.fit.densities:  # it may have been given other priors
        request = replace(request, priors=state.fit.class_weights / state.fit.weight)
    as_fitted = evaluation.fold_labelled(
        request, rows, lambda c, b: _rankings(request, c, b, request.log_proba(b), None), add_each
    )[1]
    rankings: tuple[Ranking, ...] | None = as_fitted
    if in_training and _is_flattered(state):
        rankings = _left_out(request, rows, whole=whole)
    if rankings is None and state.design.groups:
        return None  # on their own rows, group effects make a model look more timid than it is
    tests = _tests(request.classes, rankings or as_fitted)

    def explain(faults: list[Evidence]) -> tuple[str, Remedy]:
        worst = faults[0]
        text = (
            f"T{worst.claim[1:]}. So its risks are wrong, and decisions that rest on it cost more "
            "than they should."
        )
        flattered = rankings is not as_fitted and not any(
            tested.is_large and tested.test.p_value * tested.n_tried < CHANCE
            for tested in _evidence(_tests(request.classes, as_fitted), dispersion)
        )
        by_prior = flattered or not tests[worst.about].too_sure
        return text, _remedy(state, in_training=in_training, by_prior=by_prior)

    clear = "Things happen about as often as the stated probabilities say."
    evidence = _evidence(tests, dispersion)
    return judged("calibration", evidence, CHANCE, if_clear=clear, if_fault=explain)


def _rankings(
    request: Request, chunk: Chunk, block: Block, log_proba: Matrix, _: object
) -> tuple[Ranking, ...]:
    """Rank by the event's probability; or by each class's, and last by the predicted class's."""
    if log_proba.shape[1] == 2:
        return (evaluation.ranked_events(block, log_proba),)
    proba, weight = np.exp(log_proba), block.weighted(np.ones(len(block)))
    by_class = [Ranking.of(chance, block.y == k, weight) for k, chance in enumerate(proba.T)]
    return *by_class, Ranking.of(proba.max(axis=1), block.y == proba.argmax(axis=1), weight)


def _is_flattered(state: State) -> bool:
    """Say whether the model has enough parameters to look better on its training rows."""
    layout, weights = state.layout, Request(state).class_weights
    size = (len(weights) - 1) * (layout.n_slopes + 1)
    if state.fit.densities and not state.fit.densities.shared:
        size *= layout.n_slopes
    return layout.has_scales or size > _SLIGHT_OPTIMISM * (weights.sum() - weights.max())


def _left_out(request: Request, rows: UsableRows, *, whole: bool) -> tuple[Ranking, ...] | None:
    """Rank the rows by fits that never saw them. Return None where that would cost too much."""
    state = request.state
    held_out = HeldOut(request, rows, _rankings, add_each)
    binary = len(request.classes) == 2
    by_formula = math.isfinite(fixed_parameters(state.fit)) and not state.method.sandwiched
    if by_formula and ((binary and state.bayesian) or not whole):
        held_out.one_by_one(refits=False)
    elif whole and not state.layout.has_scales:  # with scales, ten refits would take too long
        held_out.in_dealt_folds()
    return held_out.total


def _tests(classes: tuple[str, ...], rankings: tuple[Ranking, ...]) -> dict[str, Miscalibration]:
    """Test each ranking, under the name of the chance that it ranks by."""
    names = [f"the chance of {quoted(label)}" for label in classes]
    names = names[1:] if len(classes) == 2 else [*names, _PREDICTED]
    return dict(zip(names, map(miscalibration, rankings), strict=True))


def _evidence(tests: dict[str, Miscalibration], dispersion: float) -> list[Evidence]:
    """Turn each ranking's miscalibration into a chi-square test of its deviance."""
    evidence = []
    for name, result in tests.items():
        # The predicted class has half of the chance, and the classes share the rest.
        n_tried = 2 if name == _PREDICTED else max(2 * (len(tests) - 1), 1)
        manner, least = ("sure", _IF_TOO_SURE) if result.too_sure else ("timid", _IF_TIMID)
        claim = f"{name} is not what the model states: it is too {manner}"
        test = chi_square_test(result.deviance / dispersion, _DEVIANCE_DOF, "Deviance")
        is_large = result.share > least
        evidence.append(Evidence(name, claim, test, result.deviance, is_large, n_tried))
    return evidence


def _remedy(state: State, *, in_training: bool, by_prior: bool) -> Remedy:
    """Return the change that is likeliest to mend the probabilities.

    A fault is `by_prior` if the training rows hide it or the model is timid. It then comes from the
    size of the slopes, and not from a missing term.
    """
    if state.fit.densities and by_prior and state.fit.densities.tuning is None and in_training:
        return Remedy.setting(model="gaussian")
    if not state.method.entry.logistic:
        return unordered_classes_remedy(state)
    if not in_training:
        return Remedy(advice="Refit on rows like these.")
    if by_prior and not state.method.learns_scales(state.fit, state.layout):
        if state.bayesian:
            return Remedy.setting(prior="shrink")
        return Remedy.setting(prior="shrink", model="bayes-logistic")
    terms = " + ".join(column_node(name).text for name in sorted(state.design.moving))
    return Remedy((f"({terms})**2" if len(state.design.moving) > 1 else f"s({terms})",))
