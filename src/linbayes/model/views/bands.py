"""The mean response along some made-up rows, with its bands and posterior draws."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from linbayes.common.arrays import Matrix, Vector
from linbayes.core.fits.fit import linear, of_classes, of_numbers, with_proba_intervals
from linbayes.core.inference.averages import MeanResponse, Totals, WeightedRows
from linbayes.core.inference.quantities import Quantity
from linbayes.core.inference.stacked_means import mean_response
from linbayes.core.predictive.exponential import ExponentialPredictive
from linbayes.core.summaries.blocks import Block
from linbayes.display.figure_text import label, percent
from linbayes.errors import InputError
from linbayes.model.predicting.request import Request
from linbayes.model.views.sample import Sample
from linbayes.model.views.typical import TypicalRows


@dataclass(frozen=True)
class Band:
    """A pointwise interval about a curve."""

    name: str
    lower: Vector
    upper: Vector


@dataclass(frozen=True)
class Curve:
    """A mean or a probability at each point of a grid, with its bands, the narrowest first."""

    name: str
    heights: Vector
    bands: tuple[Band, ...]

    def with_one_band(self) -> Curve:
        return replace(self, bands=self.bands[:1])


def predicted_curves(
    request: Request, rows: Block, outcome: int, level: float, name: str
) -> list[Curve]:
    """Return what `predict` gives for the rows: one curve, or one for each of over two classes."""
    state = request.state
    if state.design.classes:
        return _probability_curves(request, rows, level, name)
    predictive = request.in_units(of_numbers(state.fit).predictives(rows))[outcome]
    if state.fit.no_intervals:
        return [Curve(name, predictive.mean, ())]
    if state.method.has_baseline:  # a new row's interval often ends past the last time
        bands = [Band(f"{percent(level)} for the median", *predictive.mean_interval(level))]
    else:
        bands = [
            Band(f"{percent(level)} for the mean", *predictive.mean_interval(level)),
            Band(f"{percent(level)} for a new row", *predictive.interval(level)),
        ]
    return [Curve(name, predictive.mean, tuple(bands))]


def _probability_curves(request: Request, rows: Block, level: float, name: str) -> list[Curve]:
    """Return the curve of the event's probability or, past two classes, one for each class."""
    fit = request.state.fit
    proba = np.exp(of_classes(fit).log_proba(rows))
    try:
        intervals = with_proba_intervals(fit).proba_interval(rows, level)
    except InputError:  # this kind of classifier has none
        intervals = None

    def curve_of(class_index: int, text: str) -> Curve:
        if intervals is None:
            return Curve(text, proba[:, class_index], ())
        band = Band(f"{percent(level)} interval", *intervals[:, class_index].T)
        return Curve(text, proba[:, class_index], (band,))

    classes = request.state.design.classes
    if len(classes) == 2:
        return [curve_of(1, name)]
    return [curve_of(index, label(text, 24)) for index, text in enumerate(classes)]


def posterior_curves(request: Request, rows: Block, outcome: int, n_draws: int) -> Matrix:
    """Draw the mean of the rows from its posterior. The shape is (rows, draws)."""
    fit = request.state.fit
    if not n_draws:
        return np.zeros((len(rows), 0))
    draws = fit.curves(rows, outcome, n_draws, np.random.default_rng(0))
    if request.shift is None:
        return draws
    # The mean of a logged response exceeds the exponential of its mean log.
    noise_variance = ExponentialPredictive(of_numbers(fit).predictives(rows)[0], 0, 1).noise[
        :, None
    ]
    if (smearing := request.smearing) is None:
        return request.as_response(draws + noise_variance / 2)
    return request.as_response(draws + smearing.noise.log_factor(np.sqrt(noise_variance)))


def _totals_by_row(
    request: Request, typical: TypicalRows, varied: Sample, *, population: bool
) -> tuple[MeanResponse, list[Totals]]:
    """Return the mean response as `means` takes it, and its totals for each made-up row."""
    fit = request.state.fit
    part = typical.in_population(varied)
    n_rows = len(part.rows)
    (predictor,) = linear(fit).predictors()
    predictor = predictor.for_rows(part.rows)
    if not population:
        part = WeightedRows(part.rows, np.ones(n_rows))
    mean = request.smeared(
        mean_response(
            fit, predictor, lambda: 10 * n_rows, shift=request.shift, population=population
        )
    )
    return mean, [mean.summed([part.take(np.array([row]))]) for row in range(n_rows)]


def _estimates_and_ends(mean: MeanResponse, by_row: list[Totals], level: float) -> list[Vector]:
    tables = [Quantity.of(sums, mean, mean.link).table(mean.predictor, level) for sums in by_row]
    keys = "estimate", "lower", "upper"
    return [np.concatenate([table[key] for table in tables]) for key in keys]


def upper_ratings_curve(
    request: Request,
    typical: TypicalRows,
    varied: Sample,
    level: float,
    name: str,
    *,
    population: bool,
) -> Curve:
    """Return the chance of the middle rating or a higher one."""
    middle = request.middle_rating
    assert middle is not None
    mean, by_row = _totals_by_row(request, typical, varied, population=population)
    by_row = [totals.added_from(middle) for totals in by_row]
    estimate, lower, upper = _estimates_and_ends(mean, by_row, level)
    return Curve(name, estimate, (Band(f"{percent(level)} interval", lower, upper),))


def population_curves(
    request: Request, typical: TypicalRows, varied: Sample, level: float, name: str, n_draws: int
) -> tuple[list[Curve], Matrix]:
    """Return the mean over all groups, as `means` gives it, and draws of shape (rows, draws)."""
    design = request.state.design
    mean, by_row = _totals_by_row(request, typical, varied, population=True)
    estimate, lower, upper = _estimates_and_ends(mean, by_row, level)
    no_draws = np.zeros((len(by_row), 0))
    interval = f"{percent(level)} interval"
    if (n_classes := len(design.classes)) > 2:
        curves = []
        for index, text in enumerate(design.classes):
            of_class = slice(index, None, n_classes)
            band = Band(interval, lower[of_class], upper[of_class])
            curves.append(Curve(label(text, 24), estimate[of_class], (band,)))
        return curves, no_draws
    row_draws = [drawn[0, :n_draws] for drawn in map(mean.drawn, by_row) if drawn is not None]
    draws = np.array(row_draws) if row_draws else no_draws
    if design.classes:
        return [Curve(name, estimate, (Band(interval, lower, upper),))], draws
    rows = typical.chunk(varied)
    without_groups = {
        column: values
        for column, values in rows.columns.items()
        if column in varied or column not in design.dispensable
    }
    in_new_group = design.encode(replace(rows, columns=without_groups))
    (predictive,) = request.in_units(of_numbers(request.state.fit).predictives(in_new_group))
    bands = (
        Band(f"{percent(level)} for the mean", lower, upper),
        Band(f"{percent(level)} for a new group's row", *predictive.interval(level)),
    )
    return [Curve(name, estimate, bands)], draws
