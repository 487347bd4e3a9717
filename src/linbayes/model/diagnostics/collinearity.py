"""The check for columns so alike that their effects can't be told apart."""

from __future__ import annotations

import numpy as np

from linbayes.common.arrays import column_norms, or_one, with_ties
from linbayes.formula.terms.interaction import name_of
from linbayes.model.diagnostics.examination import Examination
from linbayes.model.diagnostics.findings import Finding
from linbayes.model.diagnostics.remedies import Remedy

_INFLATED = 10.0  # the usual bar for a variance inflation factor
_TOLD_APART = 4.0  # standard errors in the slope that a column would have alone
_MOST_INFLATION = 1e12


def _main_effects(exam: Examination) -> dict[str, tuple[str, range]]:
    """Return the text and the columns of each predictor's first term, by that term's name.

    Powers and products are alike by construction, which says nothing against the model.
    """
    columns = {owner.name: owner.columns for owner in exam.design.layout.owners}
    terms = {}
    seen: set[str] = set()
    for term in exam.design.coding.terms:
        sources = set(term[0].node.columns())
        places = columns.get(name_of(term))
        is_main_effect = len(term) == 1 and not term[0].basis and not sources & seen
        if is_main_effect and places and places.stop <= exam.plain_columns.shape[1]:
            terms[name_of(term)] = term[0].node.text, places
            seen |= sources
    return terms


def collinearity(exam: Examination) -> Finding | None:
    """Find a column whose variance inflation is so large that its own effect is lost.

    That is where its standard error is over a quarter of the slope that it would have alone. With
    rows enough, columns that are much alike can still be told apart, and that is no fault.
    """
    state = exam.state
    terms = _main_effects(exam)
    if len(terms) < 2 or state.fit.no_intervals or state.fit.densities:
        return None
    places = [place for _, columns in terms.values() for place in columns]
    names = [name for name, (_, columns) in terms.items() for _ in columns]
    information = exam.counts * exam.residuals.sharpness**2
    x = exam.plain_columns[:, places]
    x = (x - information @ x / information.sum()) * np.sqrt(information)[:, None]
    x /= or_one(column_norms(x))
    correlations = x.T @ x
    ridge = np.eye(len(places)) / _MOST_INFLATION
    inflation = np.linalg.inv(correlations + ridge).diagonal() * correlations.diagonal()
    # A category's own levels are alike by construction too.
    is_single_column = np.array([len(terms[name][1]) == 1 for name in names])
    inflation *= is_single_column
    if not inflation.any():
        return None
    z_alone = np.abs((np.sqrt(information) * exam.response.linear_predictor(exam.fitted)) @ x)
    is_lost = (inflation > _INFLATED) & (z_alone < _TOLD_APART * np.sqrt(inflation))
    # Two columns always tie, so rounding error must not choose between them.
    worst = int(np.argmax(with_ties(inflation * is_lost if is_lost.any() else inflation)))
    largest = float(inflation[worst])
    measure = f"(The variance inflation factor of {names[worst]} is {largest:.3g}.)"
    if not is_lost.any():
        text = f"The columns differ enough to tell their effects apart. {measure}"
        return Finding("collinearity", "clear", text, statistic=largest)
    is_other_term = np.array([name != names[worst] for name in names])
    likeness = np.abs(correlations[worst]) * is_other_term
    partner = int(likeness.argmax())
    # The later of the two goes, since a formula tends to start with the question.
    dropped = names[max(worst, partner)] if is_lost[partner] else names[worst]
    text = (
        f"{names[worst]} is so nearly given by the other columns, most of all {names[partner]} "
        f"(a correlation of {correlations[worst, partner]:.3g}), that their effects can't be told "
        f"apart. Predictions are not harmed. Without {dropped}, the others take up its effect. "
        f"{measure}"
    )
    return Finding("collinearity", "fault", text, Remedy(remove=(terms[dropped][0],)), largest)
