"""A measurement's worth: a row's least risk now, less its mean least risk once it is known."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from linbayes.core.common.columns import Categories, Chunk
from linbayes.core.decision import loss as losses
from linbayes.core.decision.amounts import best_amount
from linbayes.core.families.predictors import PredictorLaw, normal_grid
from linbayes.core.fits.densities import GaussianFit
from linbayes.core.integration.points import normal_points
from linbayes.core.linalg.arrays import Matrix, Vector, dense, runs
from linbayes.core.predictive.mixed import Shares
from linbayes.core.summaries.blocks import Block
from linbayes.model.imputation.missing_values import Fineness
from linbayes.model.predicting.costs import costed, unit_costs
from linbayes.model.predicting.request import Request

# The least risk has corners, so it needs finer steps than a mean does: by whether it is cheap.
_STEPS = {True: Fineness(241, 0, 256), False: Fineness(25, 0, 64)}
_GAUSSIAN_STEPS, _GAUSSIAN_POINTS = 1201, 4096


def with_empty_columns(request: Request, rows: Chunk) -> Chunk:
    """A measurement that no row has yet may have no column."""
    kinds, none = request.state.design.kinds, np.full(len(rows), -1)
    absent = {
        name: Categories(none, ()) if kinds[name] in ("text", "code") else np.nan * none
        for name in request.worth
        if name not in rows.columns
    }
    return replace(rows, columns={**rows.columns, **absent}) if absent else rows


def worth_of(
    request: Request,
    rows: Chunk,
    name: str,
    precisions: Callable[[Chunk], Vector | None],
    repeats: int,
) -> Vector:
    """For each row and response. NaN where its costs are unknown."""
    loss = request.loss or request.unit_loss
    assert loss is not None
    found = np.where(costed(loss, rows), 0.0, np.nan)[:, None] * np.ones(repeats)
    for at in runs(np.flatnonzero(~rows.complete([name]) & costed(loss, rows)), 4):
        found[at] = np.maximum(_fall_in_risk(request, rows.take(at), name, precisions), 0.0)
    return found.ravel()


def _fall_in_risk(
    request: Request, rows: Chunk, name: str, precisions: Callable[[Chunk], Vector | None]
) -> Matrix:
    state = request.state
    assert state.imputation is not None
    if state.fit.densities is not None:
        proba, shares = _of_gaussian_classes(request, state.fit.densities, rows, name)
        return _by_table(request, rows, [proba], shares)
    steps = _STEPS[request.unit_loss is None]
    known, shares = state.imputation.fillings(state.design, rows, steps, only=name)
    block = replace(state.encode(known), weight=precisions(known))
    if state.design.classes:
        proba = np.exp(replace(request, priors=None).log_proba(block))
        if request.priors is not None:  # which change the law of the measurement too
            proba *= np.exp(losses.prior_shifts(request.priors, request.class_weights))
            proba, shares = (
                proba / proba.sum(axis=1, keepdims=True),
                shares.times(proba.sum(axis=1)),
            )
        return _by_table(request, rows, [proba], shares)
    if request.unit_loss is None:
        assert request.ranges is not None
        return _by_table(
            request, rows, list(map(request.ranges.probabilities, request.laws(block))), shares
        )
    now, costs = (
        replace(state.encode(rows), weight=precisions(rows)),
        unit_costs(request.unit_loss, rows),
    )
    each = [
        best_amount(before, *costs)[1]
        - shares.mean(best_amount(after, *costs[:, shares.owners])[1])
        for before, after in zip(request.laws(now), request.laws(block), strict=True)
    ]
    return np.column_stack(each)


def _by_table(request: Request, rows: Chunk, each: list[Matrix], shares: Shares) -> Matrix:
    """From each response's probabilities, at each value that the measurement might have."""
    table = request.cost_table(rows)
    later = table[shares.owners] if table.ndim == 3 else table
    falls = (
        losses.least_risk(shares.mean(proba), table)[1]
        - shares.mean(losses.least_risk(proba, later)[1])
        for proba in each
    )
    return np.column_stack(list(falls))


def _of_gaussian_classes(
    request: Request, fit: GaussianFit, rows: Chunk, name: str
) -> tuple[Matrix, Shares]:
    """Each class has its own law of the coordinates that the measurement would give."""
    state, found, weights = request.state, [], []
    block, lacking = state.encode(rows), request.lacking(rows)
    after = request.lacking(replace(rows, columns={**rows.columns, name: np.zeros(len(rows))}))
    for x, before, left, now in zip(
        dense(block.x), lacking, after, np.exp(request.log_proba(block)), strict=True
    ):
        kept, new, points = np.flatnonzero(~left), before[~left], []
        if not new.any():  # it comes only in products with others that the row lacks
            found.append(now[None])
            weights.append(np.ones(1))
            continue
        z, own = normal_grid(_GAUSSIAN_STEPS)
        if new.sum() > 1:
            z = normal_points(_GAUSSIAN_POINTS, int(new.sum()))
            own = np.full(len(z), 1 / len(z))
        seen = fit.of_columns(kept)
        for at, (mean, sd) in enumerate(zip(seen.means, seen.sds(), strict=True)):
            law = PredictorLaw(
                (), np.zeros((1, len(kept))), (seen.factor(at) / sd).T @ (seen.factor(at) / sd)
            )
            (given,) = law.conditionals(
                np.zeros((1, 0), np.intp), (x[None, kept] - mean) / sd, new[None]
            )
            points.append(np.tile(x[kept], (len(z), 1)))
            points[-1][:, new] = mean[new] + sd[new] * (given.mean + z @ given.root[0].T)
        found.append(np.exp(seen.log_proba(Block.of(np.vstack(points)), request.priors)))
        weights.append(np.outer(now, own).ravel())
    owners = np.repeat(np.arange(len(rows)), list(map(len, found)))
    return np.vstack(found), Shares(owners, np.concatenate(weights))
