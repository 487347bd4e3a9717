"""The chain that alternates between the holes and the model, and the imputations it keeps."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from linbayes.common.arrays import Matrix, Vector, or_one
from linbayes.common.columns import Chunk
from linbayes.core.families.covariate_model import CovariateModel
from linbayes.core.fits.fit import Fit, linear
from linbayes.core.inference.excess_variance import has_variance_function
from linbayes.core.inference.pooling import (
    autocorrelation_penalty,
    estimates_about,
    missing_information,
)
from linbayes.core.methods.level_index import LevelIndex
from linbayes.core.summaries.average import Average
from linbayes.core.summaries.layout import Layout
from linbayes.formula.design import Design
from linbayes.model.imputation.belonging import Belonging
from linbayes.model.imputation.column_chain import ColumnChain, needs_columns
from linbayes.model.imputation.gaussian_response import GaussianResponse
from linbayes.model.imputation.joint_chain import Filling, JointChain
from linbayes.model.imputation.joint_moves import Responses
from linbayes.model.imputation.lent_effects import is_overdispersed
from linbayes.model.imputation.likelihood import DrawnLikelihood
from linbayes.model.imputation.matching import denies_gaussian_noise
from linbayes.model.imputation.missing_values import Imputation
from linbayes.parallel.progress import report_step

IMPUTATIONS = 40
WARM_UP = 12  # sweeps, or as many as the imputations if that is less

_FEWEST_IMPUTATIONS, _MOST_IMPUTATIONS = 20, 80
# With a share γ of the information missing, the mean of m fits errs by √(γ / m) standard errors.
_IMPUTATIONS_FOR_ALL_MISSING = 80  # so that this is 0.11
_OUTGROWN = 2  # imputations that join the warm-up when their spacing doubles
_WIDEST_SPACING = 8  # sweeps between imputations
_BEARABLE_PENALTY = 0.1  # for autocorrelation: with 40 imputations, a further error of 0.05 sds
_KEPT_CELLS = 2**24  # of the completed tables: 128 MB
_STEP = "Filling in the missing values"


class Imputed(NamedTuple):
    """A fit to completed rows, what it keeps for new rows with holes, and the average row."""

    fit: Fit
    imputation: Imputation
    average: Average | None
    table: Chunk | None = None  # one imputation's completed rows, if there is room to keep them


class Imputations(NamedTuple):
    """The fits to pool, and a better mean of their coefficients if the chain gives one."""

    kept: list[Imputed]
    estimates: Matrix | None = None  # about the centre of the last fit


@dataclass(frozen=True)
class Task:
    """A table with holes, and what is to be learned from each completed one."""

    design: Design
    start: Filling
    belonging: Belonging
    weight: Vector  # of each row in the covariate model
    weights: str | None  # the column that the model is fitted with
    fit_to: Callable[[Chunk], tuple[Fit, Average | None]]
    kept_model: Callable[[Filling, CovariateModel | None], Imputation]
    has_gaussian_noise: bool  # of one sd, about a mean that is the linear predictor

    def kept_table(self, number: int, filled: Chunk) -> Chunk | None:
        """Return the table of every so many imputations, so that all of those fit in memory."""
        cells = len(filled) * len(self.start.fillables.names)
        return None if number % math.ceil(IMPUTATIONS * cells / _KEPT_CELLS) else filled


def _matching_chain(task: Task, responses: Responses, filled: Chunk) -> ColumnChain | None:
    """Return a chain that matches, if the rows deny its Gaussian noise and a column needs it."""
    is_complete = task.start.rows.complete(task.start.fillables.names)
    if not denies_gaussian_noise(task.design, responses, filled, is_complete):
        return None
    rng = np.random.default_rng(2)
    chain = ColumnChain(task.design, task.start, task.belonging, task.weight, rng, matches=True)
    return chain if chain.matches else None


def by_gibbs_steps(task: Task, most: int) -> Imputations:
    """Run a chain that fits only the imputations it keeps, for a model with steps of its own.

    A pilot run says how many to keep and how far apart. It is then left out, so that the choice
    doesn't depend on the imputations whose variance is reported.
    """
    rng = np.random.default_rng(1)
    chain = ColumnChain(task.design, task.start, task.belonging, task.weight, rng)
    response = GaussianResponse(task.design, task.weights, task.belonging.modelled, chain.filled)

    def sweep() -> None:
        chain.sweep_given(response.redrawn(chain.filled, rng))

    report_step(_STEP, 0.0)
    for _ in range(WARM_UP):
        sweep()
    if matching := _matching_chain(task, chain.responses, chain.filled):
        chain = matching
        for _ in range(WARM_UP):
            sweep()
    means, variances = [], []
    for _ in range(most):
        sweep()
        means.append(response.posterior.mean)
        variances.append(response.posterior.variances)
    chain.settle()
    count, spacing = count_and_spacing(np.array(means), np.array(variances), most)
    kept = []
    for number in range(count):
        report_step(_STEP, number / count)
        for _ in range(spacing):
            sweep()
        fit, average = task.fit_to(chain.filled)
        table = task.kept_table(number, chain.filled)
        kept.append(Imputed(fit, task.kept_model(chain.filling, None), average, table))
    return Imputations(kept)


def count_and_spacing(means: Matrix, variances: Matrix, most: int) -> tuple[int, int]:
    """Choose how many imputations to keep, and the number of sweeps between them.

    The arrays hold the coefficients' complete-data moments in a run of sweeps: (sweeps,
    coefficients). If a share γ of the information is missing and the imputations have the
    autocorrelation r, then that adds 2 γ r / (1 - r) / m to the variance of the mean of m fits,
    as a share of the coefficient's own.
    """
    deviations = means - means.mean(axis=0)
    squares = (deviations**2).sum(axis=0)
    between = squares / max(len(means) - 1, 1)
    shares = between / or_one(between + variances.mean(axis=0))
    share = float(shares.max(initial=0.0))
    count = min(max(math.ceil(_IMPUTATIONS_FOR_ALL_MISSING * share), _FEWEST_IMPUTATIONS), most)
    if share < 1e-6:
        return count, 1
    correlations = (deviations[1:] * deviations[:-1]).sum(axis=0) / or_one(squares)
    # Each is noisy, so they are averaged. A short run understates them, so theory sets a floor:
    # a sweep remembers at least the share of the information that is missing.
    correlation = min(max(float(np.average(correlations, weights=shares**2)), share), 0.99)
    for spacing in range(1, _WIDEST_SPACING):
        remembered = correlation**spacing
        if 2 * share * remembered / (1 - remembered) <= _BEARABLE_PENALTY:
            return count, spacing
    return count, _WIDEST_SPACING


def by_refitting(task: Task, first: Fit, count: int) -> Imputations:
    """Run a chain that fits the model at every sweep, and draws from that fit."""
    run = _RefittingRun(task, first)
    layout = first.laid_out(task.design.layout)
    run.warm_up(min(WARM_UP, count))
    spacing = 1
    kept = run.imputations(count, spacing)
    while count == IMPUTATIONS and (wanted := _enough(kept, layout, spacing)) > len(kept):
        if wanted > _MOST_IMPUTATIONS:
            if spacing == _WIDEST_SPACING:
                break
            # Every other fit so far is already twice as far apart. A long memory needs a longer
            # warm-up too, so the first of them go.
            spacing, wanted = 2 * spacing, count
            kept = kept[1 - len(kept) % 2 :: 2][_OUTGROWN:]
        kept += run.imputations(wanted - len(kept), spacing)
    # The sweeps between imputations were fitted too. Groups' effects are averaged over the
    # imputations alone, so there the coefficients that go with them must be.
    if task.design.groups:
        return Imputations(kept)
    return Imputations(kept, run.mean_of_last(len(kept) * spacing))


def _enough(kept: list[Imputed], layout: Layout, spacing: int) -> int:
    """Return how many imputations so far apart make up for their autocorrelation.

    The variance of the mean of m is (γ + the penalty for autocorrelation) / m.
    """
    fits = [imputed.fit for imputed in kept]
    if (penalty := autocorrelation_penalty(fits, layout, spacing)) <= _BEARABLE_PENALTY:
        return IMPUTATIONS
    share = np.nanmax(list(missing_information(fits, layout).values()))
    return math.ceil(IMPUTATIONS * (share + penalty) / (share + _BEARABLE_PENALTY))


class _RefittingRun:
    """The state of a chain that refits: the holes, the latest fit, and every fit's coefficients."""

    def __init__(self, task: Task, first: Fit) -> None:
        self.task = task
        self.first = self.fit = first
        self.average: Average | None = None
        self.rng = np.random.default_rng(1)
        self.estimates: list[Matrix] = []
        self.chain: JointChain | ColumnChain = JointChain(task.start, task.weight)
        if needs_columns(task.start, task.belonging):
            self._start_by_columns(task.belonging)

    def _start_by_columns(self, belonging: Belonging) -> None:
        task = self.task
        self.chain = ColumnChain(task.design, task.start, belonging, task.weight, self.rng)
        self._refit()

    def _refit(self) -> None:
        self.fit, self.average = self.task.fit_to(self.chain.filled)
        self.estimates.append(estimates_about(self.fit, self.first))

    def _likelihood(self) -> DrawnLikelihood:
        return DrawnLikelihood.drawn(self.task.design, self.task.weights, self.fit, self.rng)

    def _sweep(self, count: int) -> None:
        for _ in range(count):
            self.chain.sweep(self._likelihood(), self.rng)
            self._refit()

    def warm_up(self, count: int) -> None:
        """Sweep, and start again in another way if the rows deny the model.

        Counts that vary too much are lent an effect for each row. Under Gaussian noise, columns
        that are far from Gaussian are matched.
        """
        report_step(_STEP, 0.0)
        self._sweep(count)
        start, belonging = self.task.start, self.task.belonging
        complete = self.chain.filled.filter(start.rows.complete(start.fillables.names))
        if has_variance_function(linear(self.fit).predictors()[0].family) and (
            self.fit.is_widened or is_overdispersed(self._likelihood(), complete)
        ):
            each_row = LevelIndex.of_groups(np.arange(len(start.rows)))
            self._start_by_columns(replace(belonging, clusters=(*belonging.clusters, each_row)))
            self._sweep(count)
        elif self.task.has_gaussian_noise:
            self._match_if_denied(count)
        if isinstance(self.chain, ColumnChain):
            self.chain.settle()

    def _match_if_denied(self, n_sweeps: int) -> None:
        filled = self.chain.filled
        if isinstance(self.chain, ColumnChain):
            responses = self.chain.responses
        else:
            rng = np.random.default_rng(2)  # so that a sound model's chain goes on undisturbed
            likelihood = DrawnLikelihood.drawn(self.task.design, self.task.weights, self.fit, rng)
            responses = Responses.of_draw(likelihood, filled, None, rng)
        if matching := _matching_chain(self.task, responses, filled):
            self.chain = matching
            self._refit()
            self._sweep(n_sweeps)

    def imputations(self, count: int, spacing: int) -> list[Imputed]:
        """Return the fit to each of the next imputations, which are so many sweeps apart."""
        chain = self.chain
        kept = []
        for number in range(count):
            report_step(_STEP, number / count)
            self._sweep(spacing)
            drawn = chain.covariate_model if isinstance(chain, JointChain) else None
            imputation = self.task.kept_model(chain.filling, drawn)
            table = self.task.kept_table(number, chain.filled)
            kept.append(Imputed(self.fit, imputation, self.average, table))
        return kept

    def mean_of_last(self, count: int) -> Matrix:
        """Average the estimates of so many sweeps, about the centre of the last."""
        return estimates_about(self.first, self.fit, np.mean(self.estimates[-count:], axis=0))
