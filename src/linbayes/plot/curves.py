"""The fit along one column."""

from __future__ import annotations

from typing import Any, Unpack

from matplotlib.axes import Axes

from linbayes.display.figure_text import label
from linbayes.io.declared_options import ReadingOptions
from linbayes.io.interop import Data
from linbayes.model.fitted import Fitted, state_of
from linbayes.model.views.bands import Curve
from linbayes.model.views.curves import CurveOptions, Layer, fit_along
from linbayes.model.views.doses import Mark
from linbayes.model.views.residuals import errors_along
from linbayes.model.views.sample import Values
from linbayes.plot.inputs import opened, takes_reading_options
from linbayes.plot.style import (
    BLUE,
    GREY,
    ORANGE,
    axes,
    colour,
    dots,
    finish,
    line_style,
    mark_axis,
    marker,
)

# For the narrower band, and then the wider one.
_BAND_ALPHAS = (0.25, 0.12)
_BAR_WIDTHS = (4, 12)
_MOST_THICK = 700  # points of a line, past which its turns would run together


@takes_reading_options
def curve(
    model: Fitted,
    data: Data,
    x: str | None = None,
    *,
    by: str | None = None,
    level: float = 0.95,
    draws: int = 12,
    response: str | None = None,
    groups: str = "population",
    units: str | None = None,
    ahead: float | None = None,
    ax: Axes | None = None,
    **reading: Unpack[ReadingOptions],
) -> Axes:
    """Draw the fit along one column, with its bands, posterior draws and the data.

    Other predictors are held at their median or commonest value, and the data is adjusted to
    match. For a classifier, the curves are the class probabilities. `by` gives a curve for each
    level of another predictor, or for a low, a middle and a high value of a number; for ratings,
    each is then the chance of the middle rating or a higher one. `groups` and `units` are as in
    `Model.means`, except that "known" draws an average group. A model with no predictors, such as
    ``y ~ 1``, is drawn along any numeric column, or the row number. A named curve has its ED50
    or other position marked, and doses that span a factor of ten are drawn in logs.

    Along the time of a series term, it draws the longest series, or several with `by`, and a
    forecast for `ahead` units of time: by default a fifth of the time seen. Along any time,
    calendar terms follow it, and so does a column that the rows show to be made from it, such as a
    month. `x` and `by` may be calendar terms too, as in ``x="hour(when)", by="weekday(when)"``.

    Examples
    --------
    >>> import linbayes as lb
    >>> data = {"x": [1, 2, 3, 4, 5, 6], "y": [1.2, 3.9, 9.3, 15.8, 25.1, 36.2]}
    >>> curve(lb.fit("y ~ poly(x, 2)", data), data).get_xlabel()
    'x'
    """
    options = CurveOptions(
        by=by, level=level, draws=draws, response=response, groups=groups, units=units, ahead=ahead
    )
    view = fit_along(state_of(model), opened(model, data, reading), x, options)
    ax = axes(ax)
    mark_axis(ax, view.axis)
    discrete = bool(view.axis.levels)
    for index, layer in enumerate(view.layers):
        if (rows := layer.dots) is not None:
            if rows.name is None:
                dots(ax, rows.positions, rows.heights, color=colour(index))
            else:
                dots(ax, rows.positions, rows.heights, rows.name)
        n_curves = len(view.layers) * len(layer.curves)
        for rank, line in enumerate(layer.curves, start=index):
            positions = layer.positions
            if discrete:  # the marks at one level stand side by side
                positions = positions + 0.6 * ((rank + 0.5) / n_curves - 0.5)
            _draw_curve(ax, positions, line, rank, names_bands=view.names_bands, discrete=discrete)
        _draw_posterior(ax, layer)
        if layer.mark is not None:
            _draw_mark(ax, layer.mark, index, is_named=index == len(view.layers) - 1)
    if view.forecast_from is not None:
        ax.axvline(view.forecast_from, color=GREY, linestyle=":", label="Forecast from here")  # type: ignore[arg-type]
    if view.of_probabilities:
        ax.set_ylim(-0.04, 1.04)
    return finish(ax, label(view.axis.name, 50), view.height_name, view.note)


def _draw_curve(
    ax: Axes, positions: Values, line: Curve, rank: int, *, names_bands: bool, discrete: bool
) -> None:
    """Draw a line with shaded bands or, at a category's levels, marks with bars."""
    style = line_style(rank)
    if discrete:
        style |= {"marker": marker(rank), "linestyle": ""}
    thickness = 2 if len(positions) <= _MOST_THICK else 0.8
    ax.plot(positions, line.heights, linewidth=thickness, label=line.name, zorder=5, **style)
    for band, alpha, width in zip(line.bands, _BAND_ALPHAS, _BAR_WIDTHS, strict=False):
        shared: dict[str, Any] = {
            "color": colour(rank),
            "label": band.name if names_bands else None,
        }
        ends = band.lower, band.upper
        if discrete:
            ax.vlines(positions, *ends, linewidth=width, alpha=3 * alpha - 0.15, zorder=4, **shared)
        else:
            ax.fill_between(positions, *ends, alpha=alpha, linewidth=0, **shared)


def _draw_mark(ax: Axes, mark: Mark, rank: int, *, is_named: bool) -> None:
    """Draw a named curve's position as a diamond on the curve, with its interval as a bar."""
    shared: dict[str, Any] = {"color": colour(rank), "zorder": 6}
    ax.axvline(mark.estimate, linestyle=":", linewidth=1, **shared)
    ax.plot([mark.lower, mark.upper], [mark.height] * 2, linewidth=2.5, **shared)
    name = f"{mark.name}, with its interval" if is_named else None
    ax.plot(mark.estimate, mark.height, "D", markeredgecolor="white", label=name, **shared)


def _draw_posterior(ax: Axes, layer: Layer) -> None:
    """Draw a thin line for each of a layer's posterior draws."""
    for index, heights in enumerate(layer.draws.T):
        text = None if index else "Posterior draws"
        ax.plot(layer.draw_positions, heights, color=ORANGE, linewidth=0.6, alpha=0.8, label=text)


@takes_reading_options
def errors(
    model: Fitted,
    data: Data,
    x: str | None = None,
    *,
    response: str | None = None,
    ax: Axes | None = None,
    **reading: Unpack[ReadingOptions],
) -> Axes:
    """Draw each row's error as a segment from the fitted curve to the row.

    Least squares makes the sum of their squared lengths as small as it can be. Other predictors
    are held, and the data is adjusted to match, as in `curve`.

    Examples
    --------
    >>> import linbayes as lb
    >>> data = {"x": [0, 1, 2], "y": [0.5, 3.5, 0.5]}
    >>> errors(lb.fit("y ~ x", data, "ols"), data).get_legend().get_texts()[-1].get_text()
    'Errors (root mean square 1.41)'
    """
    view = errors_along(state_of(model), opened(model, data, reading), x, response)
    grid = view.grid
    ax = axes(ax)
    mark_axis(ax, grid.axis)
    if grid.axis.levels:
        ends = grid.positions - 0.4, grid.positions + 0.4
        ax.hlines(view.curve, *ends, color=BLUE, linewidth=2, label="Fit")
    else:
        ax.plot(grid.positions, view.curve, color=BLUE, linewidth=2, label="Fit")
    dots(ax, grid.row_positions, view.observed, view.dots_name)
    ax.vlines(
        grid.row_positions,
        view.fitted,
        view.observed,
        color=ORANGE,
        linewidth=1.2 if len(view.observed) < 200 else 0.4,
        label=f"Errors (root mean square {view.root_mean_square:.3g})",
        zorder=1,
    )
    return finish(ax, label(grid.axis.name, 50), view.response_name, view.note)
