"""The expected value of information: how far measuring a missing predictor lowers a row's risk.

With ℓ the loss and x the measurement, it is minₐ E ℓ(a, Y) - Eₓ minₐ E[ℓ(a, Y) | x].
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from linbayes.common.arrays import Mask, Matrix, Vector, dense, runs
from linbayes.common.columns import Categories, Chunk, Column
from linbayes.core.decision import loss as losses
from linbayes.core.decision.amounts import best_amount
from linbayes.core.families.covariate_model import CovariateModel, normal_grid
from linbayes.core.fits.densities import GaussianFit
from linbayes.core.integration.points import normal_points
from linbayes.core.predictive.mixed import Shares
from linbayes.core.summaries.blocks import Block
from linbayes.model.imputation.missing_values import Fineness
from linbayes.model.predicting.request import Request

# The least risk has corners, so it needs finer steps than a mean does. That of an amount takes a
# search for a quantile at each step, and so gets fewer.
_STEPS_FOR_TABLE, _STEPS_FOR_AMOUNT = Fineness(241, 0, 256), Fineness(25, 0, 64)
_GAUSSIAN_STEPS, _GAUSSIAN_POINTS = 1201, 4096  # for one new column of the design, and for several
_ROWS_AT_ONCE = 4


def with_empty_columns(request: Request, rows: Chunk) -> Chunk:
    """Add an empty column for each measurement that the table lacks, as no row has it yet."""
    empty: dict[str, Column] = {}
    for name in request.worth:
        if name in rows.columns:
            continue
        if request.state.design.kinds[name] in ("text", "code"):
            empty[name] = Categories(np.full(len(rows), -1), ())
        else:
            empty[name] = np.full(len(rows), np.nan)
    return replace(rows, columns={**rows.columns, **empty}) if empty else rows


def worth_of(request: Request, rows: Chunk, name: str, n_responses: int) -> Vector:
    """Return the worth for each row and response: 0 if it is measured, NaN if costs are unknown."""
    has_costs = request.has_costs(rows)
    worth = np.zeros((len(rows), n_responses))
    worth[~has_costs] = np.nan
    for batch in runs(np.flatnonzero(~rows.complete([name]) & has_costs), _ROWS_AT_ONCE):
        worth[batch] = np.maximum(_fall_in_risk(request, rows.take(batch), name), 0.0)
    return worth.ravel()


def _encoded(request: Request, rows: Chunk) -> Block:
    return request.with_precisions(request.state.encode(rows), rows)


def _fall_in_risk(request: Request, rows: Chunk, name: str) -> Matrix:
    """Return the worth in rows that lack the measurement: (rows, responses)."""
    state = request.state
    assert state.imputation is not None
    if state.fit.densities is not None:
        proba, shares = _under_gaussian_classes(request, state.fit.densities, rows, name)
        return _fall_by_table(request, rows, [proba], shares)
    costs = request.unit_costs(rows)
    steps = _STEPS_FOR_TABLE if costs is None else _STEPS_FOR_AMOUNT
    versions, shares = state.imputation.fillings(state.design, rows, steps, only=name)
    measured = _encoded(request, versions)
    if costs is not None:
        covariate_models = zip(
            request.predictives(_encoded(request, rows)), request.predictives(measured), strict=True
        )
        falls = [
            best_amount(before, *costs)[1]
            - shares.mean(best_amount(after, *costs[:, shares.owners])[1])
            for before, after in covariate_models
        ]
        return np.column_stack(falls)
    by_response = request.response.outcome_probabilities(replace(request, priors=None), measured)
    if request.priors is not None:  # they change the distribution of the measurement too
        shifts = losses.prior_shifts(request.priors, request.class_weights)
        proba = by_response[0] * np.exp(shifts)
        by_response = [proba / proba.sum(axis=1, keepdims=True)]
        shares = shares.times(proba.sum(axis=1))
    return _fall_by_table(request, rows, by_response, shares)


def _fall_by_table(
    request: Request, rows: Chunk, by_response: list[Matrix], shares: Shares
) -> Matrix:
    """Return the worth from the outcomes' probabilities at each value that might be measured."""
    table = request.cost_table(rows)
    by_version = table[shares.owners] if table.ndim == 3 else table
    falls = [
        losses.least_risk(shares.mean(proba), table)[1]
        - shares.mean(losses.least_risk(proba, by_version)[1])
        for proba in by_response
    ]
    return np.column_stack(falls)


def _under_gaussian_classes(
    request: Request, fit: GaussianFit, rows: Chunk, name: str
) -> tuple[Matrix, Shares]:
    """Return the classes' probabilities at values that might be measured, and each one's chance.

    The measurement is a mixture over the classes, each of which has its own Gaussian for it.
    """
    block = request.state.encode(rows)
    lacking_now = request.lacking(rows)
    measured = replace(rows, columns={**rows.columns, name: np.zeros(len(rows))})
    lacking_after = request.lacking(measured)
    proba_now = np.exp(request.log_proba(block))
    probabilities, weights = [], []
    for row, x in enumerate(dense(block.x)):
        known_after = np.flatnonzero(~lacking_after[row])
        is_new = lacking_now[row, known_after]
        if not is_new.any():  # it comes only in products with others that the row lacks
            probabilities.append(proba_now[row][None])
            weights.append(np.ones(1))
            continue
        marginal = fit.of_columns(known_after)
        points, point_weights = _possible_rows(marginal, x[known_after], is_new)
        probabilities.append(np.exp(marginal.log_proba(Block.of(points), request.priors)))
        weights.append(np.outer(proba_now[row], point_weights).ravel())
    owners = np.repeat(np.arange(len(rows)), list(map(len, probabilities)))
    return np.vstack(probabilities), Shares(owners, np.concatenate(weights))


def _possible_rows(fit: GaussianFit, x: Vector, is_new: Mask) -> tuple[Matrix, Vector]:
    """Return quadrature points for x's new entries given its others, and the points' weights.

    The points are (classes × weights, columns): each class's conditional Gaussian in turn.
    """
    if (n_new := int(is_new.sum())) == 1:
        z, weights = normal_grid(_GAUSSIAN_STEPS)
    else:
        z = normal_points(_GAUSSIAN_POINTS, n_new)
        weights = np.full(len(z), 1 / len(z))
    by_class = []
    for k, (mean, sd) in enumerate(zip(fit.means, fit.sds(), strict=True)):
        root = fit.factor(k) / sd
        standardised = CovariateModel((), np.zeros((1, len(x))), root.T @ root)
        no_categories = np.zeros((1, 0), np.intp)
        (given,) = standardised.conditionals(no_categories, (x[None] - mean) / sd, is_new[None])
        points = np.tile(x, (len(z), 1))
        points[:, is_new] = mean[is_new] + sd[is_new] * (given.mean + z @ given.root[0].T)
        by_class.append(points)
    return np.vstack(by_class), weights
