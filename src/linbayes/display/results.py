"""A fit's coefficients and statistics as plain columns and dictionaries."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.special import stdtrit

from linbayes.core import checks
from linbayes.core.arrays import Array
from linbayes.core.gaussian.fit import GaussianFit
from linbayes.core.layout import Layout
from linbayes.core.linear.fit import LinearFit
from linbayes.core.linear.least_squares import LeastSquares
from linbayes.core.logistic.fit import LogisticFit
from linbayes.core.methods import Fit, Method

Columns = dict[str, Any]


def coefficient_columns(
    method: Method, fit: Fit, layout: Layout, level: float, *, baseline: bool = True
) -> Columns:
    """One row for each term, repeated for each response or class where there are several."""
    terms, labels, key = layout.terms, layout.outcomes, "class"
    if isinstance(fit, LinearFit):
        table = fit.coefficient_table(layout, level, tests=isinstance(method, LeastSquares))
        key = "response"
    elif isinstance(fit, LogisticFit):
        table = fit.coefficient_table(layout, level, baseline=baseline)
        labels = labels[-len(table["estimate"]) :]
    else:
        table, terms = _class_means(fit, level), layout.names
    columns: Columns = {"term": list(terms) * len(labels)}
    columns |= {name: values.ravel() for name, values in table.items()}
    if len(labels) > 1:
        columns[key] = [label for label in labels for _ in terms]
    return columns


def _class_means(fit: GaussianFit, level: float) -> dict[str, Array]:
    tail = (1 - checks.interval_level(level)) / 2
    error, dof = np.full_like(fit.means, np.nan), np.ones((len(fit.means), 1))
    for at, group in enumerate(fit.groups):
        if group is not None and group.weight > 1:
            dof[at] = group.weight - 1
            error[at] = group.sd / math.sqrt(group.weight - 1)
    half = -stdtrit(dof, tail) * error
    ends = {"lower": fit.means - half, "upper": fit.means + half}
    return {"estimate": fit.means, "std_error": error, **ends, "sd": fit.sds()}


def as_frame(columns: Mapping[str, Any]) -> Any:
    """A polars frame, with null for whatever is undefined."""
    import polars as pl

    return pl.DataFrame(dict(columns), nan_to_null=True)


def plain(value: Any) -> Any:
    """A Python number, or None for one that is undefined."""
    value = value.item() if isinstance(value, np.generic) else value
    return None if isinstance(value, float) and not math.isfinite(value) else value


def by_response(each: Sequence[Mapping[str, Any]], names: Sequence[str]) -> dict[str, Any]:
    """With several responses, each statistic is a dictionary by response."""
    if len(each) == 1:
        return {key: plain(value) for key, value in each[0].items()}
    return {
        key: {name: plain(stats.get(key)) for name, stats in zip(names, each, strict=True)}
        for key in each[0]
    }


def statistics(fit: Fit, layout: Layout) -> dict[str, Any]:
    if isinstance(fit, LinearFit):
        found = by_response([response.stats for response in fit.responses], layout.outcomes)
        found |= {} if layout.intercept else {"r_squared_centred": fit.spans_constant}
        return {"n_rows": fit.n_rows, "total_weight": float(fit.weight), **found}
    found = {"n_rows": fit.n_rows, "total_weight": float(fit.class_weights.sum())}
    found |= {key: plain(value) for key, value in fit.stats.items()}
    if isinstance(fit, GaussianFit):
        return found | {"covariance": fit.covariance}
    event = {"event": layout.outcomes[1]} if len(layout.outcomes) == 2 else {}
    return found | {"converged": fit.converged, "method": fit.method} | event
