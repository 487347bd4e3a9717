"""The check of proportional odds: a score test that a term's effect changes with the cut point."""

from __future__ import annotations

import numpy as np
from scipy.special import chdtrc, expit

from linbayes.core.fits.fit import linear
from linbayes.core.inference.misfit import score_statistic
from linbayes.core.linalg.arrays import Indices, Matrix, Vector, dense, or_one
from linbayes.core.summaries.blocks import Block
from linbayes.errors import listing
from linbayes.model.checking.examination import CHANCE, MOST_COLUMNS, Finding
from linbayes.model.state import State

_MOST_DEGREE = 3  # of the polynomial in the cut point's rank that an effect may follow
_MATTERS = 0.05**2  # of the statistic for each row


def _score(
    above: Matrix, y: Indices, x: Matrix, weight: Vector, degree: int
) -> tuple[Vector, Matrix]:
    """And the expected information: in the cut points, then each column times each polynomial."""
    size = len(above)
    shapes = np.polynomial.legendre.legvander(np.linspace(-1, 1, size), degree)
    padded = np.vstack([np.ones(len(x)), above, np.zeros(len(x))])
    densities, gradient, information = padded * (1 - padded), 0.0, 0.0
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
    fit, layout = linear(state.fit), state.design.layout
    family, width = fit.whole_family, min(layout.n_plain, MOST_COLUMNS)
    owners = [own for own in layout.owners if own.columns and own.columns.stop <= width]
    if family.n_cuts < 2 or not owners:
        return None
    weight = rows.weighted(family.present[rows.y].astype(float))
    x, eta = dense(rows.x[:, :width]), fit.predictors()[0].eta(rows)
    x = x - weight @ x / weight.sum()
    x /= or_one(np.sqrt(weight @ x**2 / weight.sum()))
    degree, fitted = min(family.n_cuts - 1, _MOST_DEGREE), family.n_cuts + width
    gradient, information = _score(
        expit(eta[0] + eta[1:]), family.prepared(rows), x, weight, degree
    )
    taken = information[fitted:, :fitted] @ np.linalg.pinv(information[:fitted, :fitted], 1e-10)
    gradient = gradient[fitted:] - taken @ gradient[:fitted]
    information = information[fitted:, fitted:] - taken @ information[:fitted, fitted:]
    found = {}
    for own in owners:
        at = (np.array(own.columns) + width * np.arange(degree)[:, None]).ravel()
        statistic, df = score_statistic(gradient[at], information[np.ix_(at, at)], weight.sum())
        if (
            df
            and chdtrc(df, statistic) * len(owners) < CHANCE
            and statistic - df > _MATTERS * weight.sum()
        ):
            found[own.name] = statistic
    if not found:
        return "proportional odds", True, "Each term acts alike at every cut point.", None
    names = listing(sorted(found, key=lambda name: -found[name]), most=3)
    text = (
        f"The effect of {names} differs between cut points, so one odds ratio misstates the "
        "chances of some classes."
    )
    return "proportional odds", False, text, 'model="bayes-logistic"'
