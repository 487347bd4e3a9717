"""Deciding whether a response is a number, a class, or a proportion of trials."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from linbayes.core.summaries.blocks import add_each
from linbayes.errors import InputError, counted
from linbayes.formula import evaluate
from linbayes.formula.responses import trials
from linbayes.formula.terms.term import standardised
from linbayes.model.data.complete_rows import UsableRows, usable
from linbayes.model.fitting.binding import BoundFormula


def with_proportion_found(bound: BoundFormula, rows: UsableRows) -> BoundFormula:
    """Say of a logistic model's response whether it is a share of trials, or a numbered class."""
    response, weights = bound.response, bound.row_design.weights
    if not bound.spec.is_logistic or response.is_censored or standardised(response):
        return bound
    if evaluate.is_categorical(response, bound.kinds):
        return bound
    rows.keep()
    signs = rows.parts.fold(partial(trials.proportion_signs, response, weights), add_each)
    n_rows, n_within, n_outside, n_not_whole = signs or (0, 0, 0, 0)
    # A few values beyond 0 to 1, among good shares of trials, are errors for the fit to name.
    is_slip = weights is not None and not n_not_whole and 3 * n_outside <= n_rows
    if not n_within or (n_outside and not is_slip):
        return bound
    if weights is None:
        return bound.with_notice(
            f"{response.name} looks like a proportion, and each of its values is taken as a "
            "class. For a proportion, give its number of trials as weights."
        )
    if n_not_whole:
        bound = bound.with_notice(
            f"{response.name} is taken as a proportion of {weights} trials, but that is "
            f"no whole number of successes in {counted(n_not_whole, 'row')}."
        )
    return replace(bound, proportion=True)


def is_class(bound: BoundFormula) -> bool | None:
    """Say whether the response is a class. Return None if only all of the rows can tell.

    A response that doesn't suit the model that was asked for is refused.
    """
    responses, classifies = bound.formula.responses, bound.spec.classifies
    if bound.response.is_censored:
        if bound.spec.without_checks().classifies:  # a censored fit can be checked too
            raise InputError(
                f"A classifier takes no {bound.design.censored}(). Leave the model to auto."
            )
        return False
    categorical = [node for node in responses if evaluate.is_categorical(node, bound.kinds)]
    if classifies is None and (categorical or len(responses) > 1 or _has_third_value(bound)):
        classifies = bool(categorical)
    if classifies and len(responses) > 1:
        raise InputError("A classifier takes one response. Several need to be numbers.")
    if bound.response.is_trials and not classifies:
        raise InputError(
            "cbind(successes, failures) is for logistic and bayes-logistic. For two responses "
            "of a regression, write y1 + y2 ~ ..."
        )
    words = [node for node in categorical if not evaluate.is_boolean(node, bound.kinds)]
    if words and not classifies:
        raise InputError(
            f"{words[0].name} holds categories, and regression needs numbers. "
            "Use a classifier, such as bayes-logistic."
        )
    if bound.response.is_trials and bound.spec.is_ordinal:
        raise InputError(
            "An ordinal model takes one class a row. For counts of each, give weights."
        )
    return classifies


def are_two_classes(values: set[float]) -> bool:
    """Say whether a response with only these values is a class: 0 or 1, or two whole numbers."""
    two_whole = len(values) == 2 and all(value.is_integer() for value in values)
    return two_whole or values <= {0.0, 1.0}


def _has_third_value(bound: BoundFormula) -> bool:
    """Say whether the first rows hold over two responses, which spares most regressions a pass."""
    head = None if standardised(bound.response) else bound.table.head(bound.kinds)
    rows = None if head is None else usable(bound.row_design, bound.nullable, head)
    return rows is not None and len(np.unique(evaluate.numbers(bound.response, rows, {}))) > 2
