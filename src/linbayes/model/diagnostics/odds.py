"""The check of proportional odds: a score test that a term's effect changes with the cut point."""

from __future__ import annotations

from typing import cast

import numpy as np

from linbayes.common.arrays import Indices, Matrix, Vector, dense, or_one
from linbayes.core.families.links import LOGIT, Link
from linbayes.core.families.ordinal import Ordinal
from linbayes.core.fits.fit import linear
from linbayes.core.inference.residual_tests import chi_square_test, score_statistic
from linbayes.core.summaries.blocks import Block
from linbayes.errors import listing
from linbayes.model.diagnostics.examination import MOST_COLUMNS
from linbayes.model.diagnostics.findings import CHANCE, Evidence, Finding, judged
from linbayes.model.diagnostics.remedies import Remedy
from linbayes.model.state import State

_MOST_DEGREE = 3  # of the polynomial in the cut point's rank that an effect may follow
_MATTERS = 0.05**2  # of the statistic for each row


def _score(
    link: Link, eta: Matrix, y: Indices, x: Matrix, weight: Vector, degree: int
) -> tuple[Vector, Matrix]:
    """Return the score and the expected information, given each row's η at each cut point.

    They are in the cut points, and then in each column times each polynomial.
    """
    size = len(eta)
    shapes = np.polynomial.legendre.legvander(np.linspace(-1, 1, size), degree)
    padded = np.vstack([np.ones(len(x)), link.inverse(eta), np.zeros(len(x))])
    densities = np.pad(link.derivatives(eta)[0], ((1, 1), (0, 0)))
    gradient, information = 0.0, 0.0
    for at, chance in enumerate(np.maximum(padded[:-1] - padded[1:], 1e-12)):
        by_cut = np.zeros((size + 2, len(x)))
        by_cut[at : at + 2] = densities[at] / chance, -densities[at + 1] / chance
        by_shape = by_cut[1:-1].T @ shapes
        scores = np.hstack(
            [by_cut[1:-1].T, (by_shape[:, :, None] * x[:, None]).reshape(len(x), -1)]
        )
        gradient += (weight * (y == at)) @ scores
        information += scores.T * (weight * chance) @ scores
    return np.asarray(gradient), np.asarray(information)


def proportional_odds(state: State, rows: Block) -> Finding | None:
    """Test whether each term's effect is the same at every cut point, by a score test.

    The alternative lets the effect follow a polynomial in the cut point's rank.
    """
    fit, layout = linear(state.fit), state.design.layout
    family = cast(Ordinal, fit.whole_family)
    width = min(layout.n_plain, MOST_COLUMNS)
    owners = [owner for owner in layout.owners if owner.columns and owner.columns.stop <= width]
    if family.n_cuts < 2 or not owners:
        return None
    weight = rows.weighted(family.present[rows.y].astype(float))
    eta = fit.predictors()[0].eta(rows)
    x = dense(rows.x[:, :width])
    x = x - weight @ x / weight.sum()
    x /= or_one(np.sqrt(weight @ x**2 / weight.sum()))
    degree = min(family.n_cuts - 1, _MOST_DEGREE)
    n_fitted = family.n_cuts + width
    gradient, information = _score(
        family.link, eta[0] + eta[1:], family.prepared(rows), x, weight, degree
    )
    # The efficient score is what is left once that of the fitted parameters is projected out.
    projection = information[n_fitted:, :n_fitted] @ np.linalg.pinv(
        information[:n_fitted, :n_fitted], 1e-10
    )
    gradient = gradient[n_fitted:] - projection @ gradient[:n_fitted]
    information = information[n_fitted:, n_fitted:] - projection @ information[:n_fitted, n_fitted:]
    evidence = []
    for term in owners:
        places = (np.array(term.columns) + width * np.arange(degree)[:, None]).ravel()
        statistic, dof = score_statistic(
            gradient[places], information[np.ix_(places, places)], weight.sum()
        )
        claim = f"the effect of {term.name} differs between cut points"
        is_large = statistic - dof > _MATTERS * weight.sum()
        test = chi_square_test(statistic, dof)
        evidence.append(Evidence(term.name, claim, test, statistic, is_large))

    def explain(faults: list[Evidence]) -> tuple[str, Remedy]:
        names = listing([fault.about for fault in faults], most=3)
        text = (
            f"The effect of {names} differs between cut points, so one coefficient misstates the "
            "chances of some classes."
        )
        return text, unordered_classes_remedy(state)

    return judged(
        "proportional odds" if family.link is LOGIT else "parallel slopes",
        evidence,
        CHANCE,
        if_clear="No term is seen to act differently between cut points.",
        if_fault=explain,
    )


def unordered_classes_remedy(state: State) -> Remedy:
    """Advise `bayes-logistic`, which for over two classes has only the logit link."""
    if state.method.response_family.link is LOGIT:
        return Remedy.setting(model="bayes-logistic")
    return Remedy.setting(model="bayes-logistic", link="logit")
