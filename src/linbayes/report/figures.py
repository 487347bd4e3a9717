"""The plots that suit a model, each with a caption that says how to read it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from matplotlib.axes import Axes

from linbayes import plot
from linbayes.common.arrays import Vector
from linbayes.core.decision.loss import Loss, cost_columns
from linbayes.core.fits.causes import about
from linbayes.errors import InputError
from linbayes.io.tables import Table
from linbayes.model.fitted import Fitted
from linbayes.model.predicting.request import Request
from linbayes.model.state import State
from linbayes.model.views.axis import continuous_columns
from linbayes.model.views.coefficients import MOST_TERMS
from linbayes.model.views.components import components_of
from linbayes.model.views.sample import Thinned, thinned
from linbayes.plot.over_time import draw_components
from linbayes.plot.scores import observed_against_fitted, stated_probabilities
from linbayes.report.svg import as_image

Drawing = tuple[str, str, Callable[..., Axes]]
"""A title, a caption, and what draws on the axes that it is given as `ax`."""

_WIDTH, _HEIGHT = 4.7, 3.8  # inches
_OF_ESTIMATES = "Each mark is an estimate, and each line is its interval."


@dataclass(frozen=True)
class Picture:
    """A plot of the report. Its `source` is a data URL of the SVG."""

    title: str
    caption: str
    source: str


def pictures(
    model: Fitted, request: Request, table: Table, level: float, columns: list[str]
) -> Iterator[Picture]:
    """Draw each plot that suits the model. `columns` are those with the largest effects."""
    state = request.state
    if state.causes:
        yield from _of_causes(model, state, table, level, list(dict.fromkeys(columns)))
        return
    sample = thinned(state, table)
    few = Thinned(sample)
    axes = dict.fromkeys([*columns, *continuous_columns(state, sample)])
    # The parts over time show the calendar terms.
    axes = dict.fromkeys(name for name in axes if name in state.design.predictors)
    drawings: list[Drawing] = [
        *_for_times(model, request, table, level, [name for name in columns if name in axes]),
        *_for_series_and_surfaces(model, request, few, level),
        *(
            _fit_along(model, request, few, name, level)
            for name in sorted(axes, key=lambda name: len(set(sample[name])) < 3)[:3]
        ),
        *_for_terms(model, state, level),
        *(
            _for_classes(model, request, table, few)
            if state.design.classes
            else _for_regression(model, request, few)
        ),
        *_against_simulations(model, state, table),
    ]
    for drawing in drawings:
        yield from if_it_suits(drawing, _HEIGHT)
    if any(node.is_series or node.is_calendar for node in state.design.factors):
        yield from _over_time(state, level)
    estimates = (
        state.fit.estimates,
        _OF_ESTIMATES,
        partial(plot.coefficients, model, few, level=level),
    )
    priors = (
        "Priors and posteriors",
        "Where the blue line is far shorter than the grey one, the rows have decided.",
        partial(plot.prior, model, level=level),
    )
    height = max(_HEIGHT, 1.2 + 0.28 * min(state.design.layout.n_plain, MOST_TERMS))
    yield from if_it_suits(priors, height)
    yield from if_it_suits(estimates, height)


def pictures_of(
    model: Fitted, request: Request, table: Table, level: float, column: str, *, is_set: bool
) -> Iterator[Picture]:
    """Draw the plots of one column's effect, and those that check the model.

    If another column `is_set` for the effect, the fit at typical values would show another one.
    """
    state, few = request.state, Thinned(thinned(request.state, table))
    named = [column] if column in state.design.predictors else []
    drawings: list[Drawing] = []
    if state.method.response_family.of_times:
        name = "Cumulative incidence" if state.causes else "Survival"
        drawings += _curves(model, table, level, named, name)[-1:]
    elif not is_set:
        drawings += [_fit_along(model, request, few, name, level) for name in named]
    for cause, of_one in zip(state.cause_names, state.causes, strict=True):
        of_hazard = _for_ratios(Fitted(of_one), of_one, table, level, column)
        drawings += [(about(cause, title), caption, draw) for title, caption, draw in of_hazard]
    if not state.causes:
        drawings += _for_ratios(model, state, table, level, column)
        drawings += _against_simulations(model, state, table)
        if state.design.classes:
            drawings += _for_scores(model, table, None, request.priors)[:1]
        else:
            drawings += _for_regression(model, request, few)[1:2]
    for drawing in drawings:
        yield from if_it_suits(drawing, _HEIGHT)


def _fit_along(model: Fitted, request: Request, few: Thinned, name: str, level: float) -> Drawing:
    return (
        f"The fit along {name}",
        "Bands show what the model is unsure of. Adjusted dots are moved to where they would be "
        "at the values above the plot.",
        partial(plot.curve, model, few, name, units=request.units, level=level),
    )


def _against_simulations(model: Fitted, state: State, table: Table) -> list[Drawing]:
    """Return the checks of the response's distribution, which two plain classes don't need."""
    if len(state.design.classes) == 2 and not state.design.has_trials:
        return []
    return [
        (
            "The data against the model's simulations",
            "If the model is right, nearly every bar ends within its line.",
            partial(plot.simulations, model, table),
        ),
        (
            "Quantile residuals",
            "If the model is right, the dots keep near the line.",
            partial(plot.quantile_residuals, model, table),
        ),
    ]


def _of_causes(
    model: Fitted, state: State, table: Table, level: float, columns: list[str]
) -> Iterator[Picture]:
    """Draw the incidences, then the terms of each cause's hazard, and last all the ratios."""
    named = [name for name in columns if name in state.design.predictors]
    drawings = _curves(model, table, level, named, "Cumulative incidence")
    for name, cause in zip(state.cause_names, state.causes, strict=True):
        one = Fitted(cause)
        of_hazard = [*_for_terms(one, cause, level), *_for_ratios(one, cause, table, level)]
        drawings += [(about(name, title), caption, draw) for title, caption, draw in of_hazard]
    estimates = partial(plot.coefficients, model, Thinned(thinned(state, table)), level=level)
    drawings.append((state.fit.estimates, _OF_ESTIMATES, estimates))
    for drawing in drawings:
        yield from if_it_suits(drawing, _HEIGHT)


def _for_terms(model: Fitted, state: State, level: float) -> list[Drawing]:
    """Return the smooths' curves and the groups' effects."""
    return [
        *(
            (
                f"The smooth {node.name}",
                "How it raises and lowers the model's score. "
                "The band is what the model is unsure of.",
                partial(plot.smooth, model, node.name, level=level),
            )
            for node in [term.node for term in state.design.smooths if not term.node.is_surface][:6]
        ),
        *(
            (
                f"The levels of {group.name}: {term}",
                "Each study as published, and as the other studies inform it."
                if state.fit.known_errors
                else "How each level differs from an average one. Lines are intervals.",
                partial(plot.groups, model, group.name, term, level=level),
            )
            for group in state.layout.plain_groups
            for term in group.terms[:3]
        ),
    ]


def _over_time(state: State, level: float) -> list[Picture]:
    """Draw the parts over time, unless there is only one, which the fit's own picture shows."""
    try:
        view = components_of(state, None, None, level)
    except InputError:
        return []
    if len(view.panels) < 2:
        return []
    caption = "The trend is the level, and each other panel is what its term adds to that."
    drawing = "The parts over time", caption, partial(draw_components, view)
    return if_it_suits(drawing, 0.8 + 1.3 * len(view.panels))


def if_it_suits(drawing: Drawing, height: float) -> list[Picture]:
    """Return the drawing as a picture, or none if that plot doesn't suit the model."""
    title, caption, draw = drawing
    try:
        return [Picture(title, caption, as_image(draw, _WIDTH, height))]
    except InputError:
        return []


def _for_series_and_surfaces(
    model: Fitted, request: Request, few: Thinned, level: float
) -> list[Drawing]:
    """Return a forecast along each time of a series, and each surface of a te() term."""
    factors = request.state.design.factors
    drawings: list[Drawing] = []
    for time in dict.fromkeys(node.children[0].name for node in factors if node.is_series):
        draw = partial(plot.curve, model, few, time, units=request.units, level=level)
        caption = "Past the dotted line is the forecast, whose bands widen with the distance."
        drawings.append((f"The series along {time}", caption, draw))
    for node in (node for node in factors if node.is_surface):
        x, z = (margin.columns()[0] for margin in node.children)
        draw = partial(plot.surface, model, few, x, z, units=request.units)
        drawings.append(
            (f"The surface over {x} and {z}", "Colour is the mean, and dots are rows.", draw)
        )
    return drawings


def _for_times(
    model: Fitted, request: Request, table: Table, level: float, columns: list[str]
) -> list[Drawing]:
    """Return the survival curves and the check of proportional hazards, for a model of times."""
    if not request.state.method.response_family.of_times:
        return []
    curves = _curves(model, table, level, columns, "Survival")
    return [*curves, *_for_ratios(model, request.state, table, level)]


def _curves(
    model: Fitted, table: Table, level: float, columns: list[str], name: str
) -> list[Drawing]:
    """Return the curves over time: of all the rows, and by each of the first two columns."""
    caption = "Thick lines and bands are the model's, and thin steps are what the rows alone show."
    titles = {name: None} | {f"{name} by {column}": column for column in columns[:2]}
    return [
        (title, caption, partial(plot.survival, model, table, by, level=level))
        for title, by in titles.items()
    ]


def _for_ratios(
    model: Fitted, state: State, table: Table, level: float, column: str | None = None
) -> list[Drawing]:
    """Return each hazard ratio that varies with time, or one column's, and the check of all."""
    terms = [term for term in state.design.over_time if column in (None, *term.node.columns())]
    drawings: list[Drawing] = [
        (
            f"The hazard ratio of {term.node.children[0].name} over time",
            "The band is what the model is unsure of. Marks show when the events came.",
            partial(plot.hazard_ratio, model, term.node.name, level=level),
        )
        for term in terms[:6]
    ]
    drift = (
        "Does the hazard ratio hold over time?",
        "For the term that drifts most. If the model is right, the curve keeps to the dashes.",
        partial(plot.schoenfeld, model, table, level=level),
    )
    return [*drawings, drift]


def _for_regression(model: Fitted, request: Request, few: Thinned) -> list[Drawing]:
    """Return the plots of a numeric response that is not censored."""
    if request.state.design.censored:
        return []
    return [
        (
            "Observed against fitted",
            "A perfect fit would lie on the dashed line.",
            partial(observed_against_fitted, model, few, request.units),
        ),
        (
            "Residuals",
            "A curve or a funnel here means that the model misses something.",
            partial(plot.residuals, model, few),
        ),
        (
            "Regularisation path",
            "How each slope shrinks as the penalty grows.",
            partial(plot.path, model),
        ),
    ]


def _for_classes(model: Fitted, request: Request, table: Table, few: Thinned) -> list[Drawing]:
    """Return the plots of a classifier."""
    loss, priors = request.loss, request.priors
    fixed = None if loss is None or cost_columns(loss) else loss
    if priors is not None:  # those two plots would show the choices under other frequencies
        return _for_scores(model, table, loss, priors)
    return [
        (
            "Decision regions",
            "Shading is the choice that the model makes at each point.",
            partial(plot.regions, model, few, loss=fixed),
        ),
        (
            "Class densities",
            "Vertical lines are where the choice changes.",
            partial(plot.densities, model, loss=fixed),
        ),
        *_for_scores(model, table, loss, None),
        (
            "Probabilities by true class",
            "The less the classes overlap, the better they can be told apart.",
            partial(stated_probabilities, model, few),
        ),
    ]


def _for_scores(
    model: Fitted, table: Table, loss: Loss | None, priors: Vector | None
) -> list[Drawing]:
    """Return the plots that score a classifier's probabilities on all the rows."""
    return [
        (
            "Calibration",
            "Probabilities can be believed where the intervals reach the dashed line.",
            partial(plot.calibration, model, table, priors=priors),
        ),
        (
            "Events caught against false alarms",
            "The nearer the curve comes to the top left corner, the better.",
            partial(plot.roc, model, table, priors=priors),
        ),
        (
            "Net benefit",
            "The model is worth using at thresholds where its line is above both others.",
            partial(plot.net_benefit, model, table, priors=priors),
        ),
        (
            "Loss against threshold",
            "What each threshold would have cost on these rows.",
            partial(plot.thresholds, model, table, loss, priors=priors),
        ),
    ]
