"""Robust and clustered errors, from one more pass over the rows."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from linbayes.core.common.columns import Categories, Chunk
from linbayes.core.common.notices import Notice
from linbayes.core.fits.fit import Fit, linear
from linbayes.core.fits.hazards import CoxFit
from linbayes.core.inference.sandwich import (
    ClusterRange,
    ClusterSums,
    row_meat,
    sandwich_root,
    unmeasured,
)
from linbayes.core.inference.wald import wald
from linbayes.core.methods.method import Method
from linbayes.core.posterior.predictor import Predictor
from linbayes.core.summaries.blocks import add_each, one_response
from linbayes.core.summaries.risk_sets import RowGradients
from linbayes.errors import InputError, counted, listing
from linbayes.formula.design import Design
from linbayes.model.rows import UsableRows

_FEW_CLUSTERS = 30


def with_robust_errors(fit: Fit, method: Method[Any], design: Design, rows: UsableRows) -> Fit:
    if fit.no_intervals:
        raise InputError(f"This fit can have no robust or clustered errors. {fit.no_intervals}")
    predictors = linear(fit).predictors()
    if not all(predictor.root.any() for predictor in predictors):
        return fit  # it is exact, and its errors are zero by any rule
    own = fit.row_gradients if isinstance(fit, CoxFit) else None
    work = partial(
        _sums, own, predictors, design, rows.weights, fit.precisions, method.row_design.cluster
    )
    sums = rows.pieces(design, method.response_family).fold(work, add_each) or ()
    dof, stats = None, {}
    if method.row_design.cluster is None:
        meats, n_alone = sums[::2], sums[1]
        texts = []
        if n_alone:
            texts.append(
                f"Robust errors are undefined for {counted(n_alone, 'row')} that alone fix a "
                "coefficient, so the model's own variance stands in there."
            )
    else:
        count = stats["n_clusters"] = len(sums[0].labels)
        texts, dof, factor = (
            _few_clusters(method.row_design.cluster, count),
            count - 1,
            count / (count - 1),
        )
        if predictors[0].family.link.linear:
            factor *= (fit.n - 1) / fit.statistics(design.layout)[0]["df_residual"]
        meats = tuple(factor * each.sums.T @ each.sums for each in sums)
        lacking = list(map(unmeasured, meats))
        if lacking[0].size and (names := _within_one_cluster(method, design, rows)):
            # In these coordinates the model's own covariance is the identity.
            meats = tuple(m + axes @ axes.T for m, axes in zip(meats, lacking, strict=True))
            texts.append(
                f"{listing(names)} is nested in the clusters of {method.row_design.cluster}: "
                "some of its "
                "coefficients rest on one cluster alone, and have no clustered error. The "
                "model's own variance stands in there, so don't rely on their tests."
            )
    fit = linear(fit).with_roots(list(map(sandwich_root, predictors, meats)), dof)
    notices = (*fit.notices, *(Notice("data", text) for text in texts))
    each = [
        stats | _overall_test(p, old | stats, design)
        for p, old in zip(linear(fit).predictors(), fit.statistics(design.layout), strict=True)
    ]
    return replace(linear(fit).with_statistics(each), notices=notices)


def _within_one_cluster(method: Method[Any], design: Design, rows: UsableRows) -> list[str]:
    """The terms with a column, or a baseline, that only one cluster has."""
    work = partial(_cluster_ranges, design, str(method.row_design.cluster))
    found = rows.pieces(design, method.response_family).fold(work, add_each) or ()
    columns, baselines = (each.confined for each in found)
    owners = zip(design.layout.owners, baselines, strict=True)
    return [owner.name for owner, alone in owners if alone or columns[owner.columns].any()]


def _cluster_ranges(design: Design, cluster: str, chunk: Chunk) -> tuple[ClusterRange, ...]:
    x, labels = design.encode(chunk).x, Categories.of(chunk.columns[cluster], boolean=False)
    baselines = np.zeros((len(chunk), len(design.layout.owners)), dtype=bool)
    for at, owner in enumerate(design.layout.owners):
        own = x[:, owner.columns.start : owner.columns.stop]
        if (own != 0).sum() == (own == 1).sum():  # dummies, and not a measurement
            baselines[:, at] = np.ravel((own != 0).sum(axis=1)) == 0
    return ClusterRange.of(x, labels), ClusterRange.of(baselines, labels)


def _few_clusters(name: str, count: int) -> list[str]:
    if count < 2:
        raise InputError(f"{name} has only one level, and clustered errors need many clusters.")
    if count >= _FEW_CLUSTERS:
        return []
    text = (
        f"{name} has only {count} clusters. With fewer than {_FEW_CLUSTERS}, clustered errors tend "
        f"to be too small. A group term, (1 | {name}), suits few clusters better."
    )
    return [text]


def _overall_test(predictor: Predictor, stats: dict[str, Any], design: Design) -> dict[str, float]:
    """The F test of all the slopes, under the new errors."""
    if "f_statistic" not in stats:
        return {}
    if stats.get("n_clusters", math.inf) < stats["rank"]:  # too few to test every slope
        return {"f_statistic": math.nan, "f_p_value": math.nan}
    slopes = np.eye(design.layout.n_slopes)
    test = wald(predictor, slopes, slopes[:0])
    if not test.df or stats.get("r_squared_centred"):  # then the constant is among the slopes
        return {"f_statistic": math.nan, "f_p_value": math.nan}
    return {"f_statistic": test.chi_square / test.df, "f_p_value": test.p_value}


def _sums(
    own: RowGradients | None,
    predictors: list[Predictor],
    design: Design,
    weights: str | None,
    precisions: bool,
    cluster: str | None,
    chunk: Chunk,
) -> tuple[Any, ...]:
    block = design.encode(chunk, weights, labelled=True)
    found: list[Any] = []
    copies, starts = np.ones(len(block)), None
    if design.has_trials and cluster is None:
        starts = np.flatnonzero(np.diff(chunk.numbers, prepend=-1))
        copies = (
            copies if design.proportion or weights is None else np.asarray(chunk.columns[weights])
        )
    elif block.weight is not None and not precisions:
        copies = block.weight
    for at, predictor in enumerate(predictors):
        rows = one_response(block, at)
        if cluster is None:
            found += row_meat(predictor, rows, copies, starts)
        else:
            labels = Categories.of(chunk.columns[cluster], boolean=False)
            if own is None:
                found.append(ClusterSums.of(predictor, rows, copies, labels))
            else:
                found.append(ClusterSums.of_risk_sets(own, predictor, rows, copies, labels))
    return tuple(found)
