"""The share of the rows that lasts, by the model and by the rows themselves."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from linbayes.core.common import checks
from linbayes.core.common.columns import Categories, Chunk
from linbayes.core.common.labels import sorted_labels
from linbayes.core.decision.survival_scores import product_limit
from linbayes.core.fits.fit import linear
from linbayes.core.inference.averages import Part
from linbayes.core.inference.lifetimes import Horizon
from linbayes.core.inference.quantities import Quantity
from linbayes.core.inference.stacked_means import mean_response
from linbayes.core.linalg.arrays import Matrix, Vector
from linbayes.core.summaries.bounds import Bounds, bounds_of, is_exact, with_ties
from linbayes.errors import InputError
from linbayes.model.checking.scoring import labelled_rows
from linbayes.model.fitted import Fitted, state_of
from linbayes.model.predicting.request import Request, require_times
from linbayes.model.rows import label_kind
from linbayes.model.sampling import sample_rows
from linbayes.model.state import State
from linbayes.model.subjects.spans import as_subjects
from linbayes.plot.style import COLOURS, axes, colour, finish, label, line_style
from linbayes.sources.frames import Data

_MOST_ROWS, _AVERAGED_ROWS, _STEPS = 200_000, 400, 40


def survival(
    model: Fitted, data: Data, by: str | None = None, *, level: float = 0.95, ax: Axes | None = None
) -> Axes:
    """The model's mean chance of lasting with its band, over the Kaplan-Meier steps.

    `by` gives a curve for the rows at each level of a column, or for three ranges of a number.
    The rows still at risk are counted under the curves. A subject with several spans counts once,
    with the columns of its first, until its first event.

    Examples
    --------
    >>> import linbayes as lb
    >>> data = {"days": [3, 5, 8, 9, 12, 15], "died": [1, 1, 0, 1, 1, 0]}
    >>> survival(lb.fit("Surv(days, died) ~ 1", data, "cox"), data).get_xlabel()
    'days'
    """
    state, level = state_of(model), checks.interval_level(level)
    require_times(state, "plot.survival")
    table, also = state.table(data), {}
    if by is not None:
        by, kind = label_kind(table, by, state.design.kinds, "by")
        also = {by: kind}
    usable = as_subjects(labelled_rows(Request(state), table, also))
    found = sample_rows(usable.pieces(state.design, state.method.response_family), _MOST_ROWS)
    if found is None:
        raise usable.none_left()
    (chunk, n_read), ax = found, axes(ax, 4.8)
    series, bounds = _series(state, chunk, by), _bounds(state, chunk)
    counts = None if state.precisions else usable.weights
    weight = np.asarray(chunk.columns[counts]) if counts else np.ones(len(chunk))
    end = float(np.max(np.where(np.isinf(bounds["high"]), bounds["low"], bounds["high"])))
    ticks = np.asarray(MaxNLocator(6).tick_values(0, end))
    ticks = ticks[(ticks >= 0) & (ticks <= end)]
    banded = (~is_exact(bounds) & np.isfinite(bounds["high"])).any()
    for at, (name, rows) in enumerate(series.items()):
        times, (mean, lower, upper) = _curve(state, chunk.take(rows), weight[rows], end, level)
        ax.plot(times, mean, linewidth=2, label=name, **line_style(at))
        text = None if by else f"{100 * level:g}% interval"
        ax.fill_between(times, lower, upper, color=colour(at), alpha=0.18, linewidth=0, label=text)
        if banded:  # such rows have no steps, and no one knows which are at risk
            continue
        steps = np.hstack([[[0.0], [1.0]], product_limit(bounds[rows], weight[rows])])
        text = "Kaplan-Meier" if at == len(series) - 1 else None
        ax.step(*steps, where="post", color=colour(at), linewidth=0.9, label=text)
        for tick in ticks:
            at_risk = (bounds["entry"][rows] <= tick) & (tick <= bounds["low"][rows])
            count = weight[rows] @ at_risk * n_read / len(chunk)
            place: dict[str, Any] = {"ha": "center", "va": "center", "fontsize": "small"}
            ax.text(tick, -0.07 * (at + 1), f"{count:,.0f}", color=colour(at), **place)
    ax.set_xticks(ticks)
    ax.set_xlim(-0.06 * end, 1.04 * end)
    ax.set_yticks(np.linspace(0, 1, 6))
    ax.set_ylim(-0.04 - (0 if banded else 0.07 * len(series)), 1.04)
    response = state.design.formula.responses[0]
    name = response.children[-2].name if response.op == "Surv" else response.name
    title = "" if banded else "The numbers at risk stand under the curves"
    return finish(ax, label(name, 50), "Chance of lasting", title)


def _bounds(state: State, chunk: Chunk) -> Bounds:
    if (bounds := state.design.bounds(chunk)) is not None:
        return with_ties(bounds)
    times = state.design.response(chunk)[:, 0]
    return bounds_of(times, times)


def _series(state: State, chunk: Chunk, by: str | None) -> dict[str, Any]:
    """The rows of each curve, by the text of its legend."""
    if by is None:
        return {"The model": np.arange(len(chunk))}
    values, name = chunk.columns[by], label(by, 14)
    labels = Categories.of(values, boolean=state.design.kinds.get(by) == "boolean")
    if len(present := labels.present()) <= len(COLOURS):
        known = dict.fromkeys([*state.design.levels.get(by, ()), *sorted_labels(present)])
        places = {text: labels.labels.index(text) for text in known if text in present}
        return {
            f"{name} = {label(t, 16)}": np.flatnonzero(labels.codes == at)
            for t, at in places.items()
        }
    if isinstance(values, Categories):
        raise InputError(
            f"by takes at most {len(COLOURS)} levels here, and {by} has {len(present):,}."
        )
    thirds = np.searchsorted(np.quantile(values, [1 / 3, 2 / 3]), values)
    each = (np.flatnonzero(thirds == third) for third in np.unique(thirds))
    return {f"{name} {values[at].min():.4g} to {values[at].max():.4g}": at for at in each}


def _curve(
    state: State, chunk: Chunk, weight: Vector, end: float, level: float
) -> tuple[Vector, Matrix]:
    """Over these rows, each in its own groups."""
    chosen = np.unique(np.linspace(0, len(chunk) - 1, _AVERAGED_ROWS).round().astype(np.intp))
    sample, fit = chunk.take(chosen), linear(state.fit)
    rows = state.with_precisions(state.design.encode(sample), sample)
    (predictor,) = fit.predictors()
    predictor = predictor.for_rows(rows)
    if fit.last_times is not None:
        end = min(end, float(fit.last_times[rows.stratum].min()))
    times, found = end * np.linspace(0, 1, _STEPS + 1) ** 1.5, [np.ones(3)]
    part = Part(rows, weight[chosen] / weight[chosen].sum())
    for time in times[1:]:
        mean = mean_response(fit, predictor, lambda: 10**6, Horizon(time))
        table = Quantity.of(mean.summed([part]), mean, mean.link).table(predictor, level)
        found.append(np.concatenate([table[key] for key in ("estimate", "lower", "upper")]))
    return times, np.transpose(found)
