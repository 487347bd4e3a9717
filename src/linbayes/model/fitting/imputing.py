"""`impute=True`: one layer above the engine, which fits each of many completed tables."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from linbayes.core.common.columns import Chunk
from linbayes.core.families.predictors import PredictorLaw
from linbayes.core.fits.densities import densities
from linbayes.core.fits.fit import Fit, linear
from linbayes.core.inference.excess_variance import has_variance_function
from linbayes.core.inference.pooling import (
    cost_of_memory,
    estimates_about,
    missing_information,
    pooled,
)
from linbayes.core.linalg.arrays import Matrix, Vector
from linbayes.core.methods.em import by_em
from linbayes.core.methods.gaussian import GaussianClasses
from linbayes.core.methods.method import Method
from linbayes.core.methods.mixed_draws import LevelIndex
from linbayes.core.summaries.average import Average
from linbayes.engine.parts import LocalParts
from linbayes.engine.progress import report_step
from linbayes.errors import InputError
from linbayes.formula.design import Design
from linbayes.model.fitting.belonging import Belonging
from linbayes.model.fitting.chain import Filling, JointChain
from linbayes.model.fitting.column_chain import ColumnChain, needs_columns
from linbayes.model.fitting.fillables import fillables_of, first_filling
from linbayes.model.fitting.kept_law import law_with_levels, merged_laws
from linbayes.model.fitting.lent_effects import is_overdispersed
from linbayes.model.fitting.likelihood import Likelihood
from linbayes.model.holes import Imputation
from linbayes.model.rows import UsableRows
from linbayes.model.sampling import all_rows, in_own_order
from linbayes.model.state import State

MOST_ROWS, MOST_COLUMNS = 1_000_000, 500
IMPUTATIONS, FOR_A_FOLD = 40, 6
_WARM_UP = 12  # sweeps, or twice the imputations if that is less
_OUTGROWN = 2  # imputations that join the warm-up when their spacing doubles
_WIDEST_SPACING = 8  # sweeps between imputations
_BEARABLE_MEMORY = 0.1  # with 40 imputations, a further error of 0.05 sds

FitTo = Callable[[UsableRows], tuple[Fit, Average | None]]


class Imputed(NamedTuple):
    fit: Fit
    imputation: Imputation
    average: Average | None


@dataclass(frozen=True)
class Imputer:
    """A table's usable rows, in an order of their own, with a first filling of their holes."""

    whole: UsableRows
    start: Filling
    belonging: Belonging
    weight: Vector  # of each row in the law of the predictors
    n_rows: int  # before any were repeated
    n_filled: dict[str, int]

    @staticmethod
    def of(design: Design, rows: UsableRows, *, counts: bool) -> Imputer:
        """Its weights may be `counts` of rows, each of which has its own holes."""
        rows.keep()
        if not rows.parts.fold(len, max):
            raise rows.none_left()
        table, names = all_rows(rows.parts, MOST_ROWS, "impute"), list(rows.optional)
        table, n_rows, weight = table.take(in_own_order(table)), len(table), np.ones(len(table))
        n_filled = {name: n for name in names if (n := int((~table.complete([name])).sum()))}
        if counts and rows.weights is not None:
            weight = np.asarray(table.columns[rows.weights])
            if n_filled and not (weight % 1).any() and weight.sum() <= MOST_ROWS:
                table = table.take(np.repeat(np.arange(n_rows), weight.astype(np.intp)))
                weight = np.ones(len(table))
                table = replace(table, columns={**table.columns, rows.weights: weight})
                table = table.take(in_own_order(table))
        elif rows.row_design.sampled and rows.weights is not None:
            weight = np.asarray(table.columns[rows.weights])
            weight = weight * weight.sum() / (weight @ weight)  # Kish's effective number of rows
        belonging = Belonging.of(design, rows.row_design, table, names)
        fillables = fillables_of(design, table, names, belonging.traits)
        table, rng = belonging.with_traits_shared(table), np.random.default_rng(0)
        filled = first_filling(design, table, list(n_filled), belonging.traits, rng)
        start = Filling.of(fillables, table, filled)
        return Imputer(rows, start, belonging, weight, n_rows, n_filled)

    @property
    def rows(self) -> UsableRows:
        """For the design to learn from."""
        return self.completed_rows(self.start.filled) if self.n_filled else self.whole

    def completed_rows(self, filled: Chunk) -> UsableRows:
        return self.whole.within(LocalParts.of([filled]))

    def kept_law(
        self, design: Design, filling: Filling, law: PredictorLaw | None = None
    ) -> Imputation:
        """Learn from one completed table what new rows need. A subject's spans count as one row."""
        weight, subjects = self.weight, self.belonging.subjects
        if subjects is not None:
            weight = weight / subjects.sizes[subjects.codes]
        return law_with_levels(design, filling, law or filling.law(weight), self.belonging.traits)

    def fitted(
        self,
        design: Design,
        method: Method[Any],
        fit_to: FitTo,
        count: int = IMPUTATIONS,
    ) -> Imputed:
        """`fit_to` fits complete rows, and gives their average too."""
        if design.layout.n_slopes > MOST_COLUMNS:
            raise InputError(
                f"impute takes at most {MOST_COLUMNS} columns, and this design has "
                f"{design.layout.n_slopes:,}. For a category of many levels, use a group term."
            )
        fit, average = fit_to(self.rows)
        if isinstance(method, GaussianClasses) and self.n_filled:
            rows, filled = (
                self.start.rows,
                design.encode(self.start.filled, self.whole.weights, labelled=True),
            )
            lacking = np.column_stack([~rows.complete(names) for names in design.sources()])
            fit = replace(
                by_em(method, design.layout, filled, lacking, densities(fit)), n_rows=self.n_rows
            )
        elif fit.no_intervals:
            raise InputError(f"impute is for a fit that has intervals. {fit.no_intervals}")
        elif not self.start.rows.complete(self.n_filled).all():
            return self._by_chain(design, fit, fit_to, count)
        else:  # any holes were traits that other rows of their groups had
            fit = self._of_given_rows(fit)
        law = merged_laws([self.kept_law(design, self.start)])
        return Imputed(fit, replace(law, n_filled=self.n_filled), average)

    def _of_given_rows(self, fit: Any) -> Fit:
        """Count the rows as they were before any were repeated."""
        return replace(fit, n_rows=fit.n_rows - len(self.start.rows) + self.n_rows)

    def _by_chain(self, design: Design, fit: Fit, fit_to: FitTo, count: int) -> Imputed:
        run, layout = _Run(self, design, fit, fit_to), fit.laid_out(design.layout)
        run.warm_up(min(_WARM_UP, 2 * count))
        kept, spacing = run.imputations(count, 1), 1
        while (
            count == IMPUTATIONS
            and spacing < _WIDEST_SPACING
            and cost_of_memory([each.fit for each in kept], layout, spacing) > _BEARABLE_MEMORY
        ):
            # Every other fit so far is already that far apart. A long memory needs a longer
            # warm-up too, so the first of them go.
            spacing, kept = 2 * spacing, kept[1::2][_OUTGROWN:]
            kept += run.imputations(count - len(kept), spacing)
        fits, laws, averages = zip(*kept, strict=True)
        imputation = replace(
            merged_laws(laws),
            n_filled=self.n_filled,
            n_imputations=count,
            missing_information=missing_information(fits, layout),
        )
        # The sweeps between imputations were fitted too. Groups' effects are averaged over the
        # imputations alone, so there the coefficients that go with them must be.
        estimates = None if design.groups else run.mean_of_last(count * spacing)
        average = averages[0] and replace(
            reduce(Average.merge, averages), weight=averages[0].weight
        )
        fit = pooled(fits, design.layout, estimates)
        return Imputed(self._of_given_rows(fit), imputation, average)


class _Run:
    """A chain that alternates between filling the holes and fitting the model."""

    def __init__(self, imputer: Imputer, design: Design, fit: Fit, fit_to: FitTo) -> None:
        self.imputer, self.design, self.fit_to = imputer, design, fit_to
        self.first = self.fit = fit
        self.rng, self.estimates = np.random.default_rng(1), list[Matrix]()
        self.chain: JointChain | ColumnChain = JointChain(imputer.start, imputer.weight)
        if needs_columns(imputer.start, imputer.belonging):
            self._by_columns(imputer.belonging)

    def _by_columns(self, belonging: Belonging) -> None:
        start, weight = self.imputer.start, self.imputer.weight
        self.chain = ColumnChain(self.design, start, belonging, weight, self.rng)
        self._refit()

    def _refit(self) -> None:
        self.fit, self.average = self.fit_to(self.imputer.completed_rows(self.chain.filled))
        self.estimates.append(estimates_about(self.fit, self.first))

    def _likelihood(self) -> Likelihood:
        return Likelihood.drawn(self.design, self.imputer.whole.weights, self.fit, self.rng)

    def _sweeps(self, count: int) -> Iterator[int]:
        for step in range(count):
            report_step("Filling in the missing values", step / count)
            self.chain.sweep(self._likelihood(), self.rng)
            self._refit()
            yield step + 1

    def warm_up(self, count: int) -> None:
        """Sweep, and start again with an effect lent to each row if the rows deny the variance."""
        list(self._sweeps(count))
        rows, belonging = self.imputer.start.rows, self.imputer.belonging
        complete = self.chain.filled.filter(rows.complete(self.imputer.n_filled))
        if has_variance_function(linear(self.fit).predictors()[0].family) and (
            self.fit.is_widened or is_overdispersed(self._likelihood(), complete)
        ):
            each_row = LevelIndex.of_groups(np.arange(len(rows)))
            self._by_columns(replace(belonging, clusters=(*belonging.clusters, each_row)))
            list(self._sweeps(count))
        if isinstance(self.chain, ColumnChain):
            self.chain.settle()

    def imputations(self, count: int, spacing: int) -> list[Imputed]:
        """Give the fit to each of the next imputations, which are so many sweeps apart."""
        kept, chain = [], self.chain
        for step in self._sweeps(count * spacing):
            if step % spacing == 0:
                drawn = chain.law if isinstance(chain, JointChain) else None
                law = self.imputer.kept_law(self.design, chain.filling, drawn)
                kept.append(Imputed(self.fit, law, self.average))
        return kept

    def mean_of_last(self, count: int) -> Matrix:
        """Average the estimates of so many sweeps, about the centre of the last."""
        return estimates_about(self.first, self.fit, np.mean(self.estimates[-count:], axis=0))


def completed(state: State, rows: Chunk, weights: str | None) -> Chunk:
    """One imputation under a fitted model, as the complete rows alone would mislead a check."""
    if state.imputation is None or not state.imputation.incomplete(rows).any():
        return rows
    # In an order of their own, the same rows meet the same random numbers from any source.
    modelled = {name: rows.columns[name] for name in state.design.kinds if name in rows.columns}
    rows = rows.take(order := in_own_order(replace(rows, columns=modelled)))
    filling = Filling.of(state.imputation.fillables, rows, state.standing_in(rows))
    rng = np.random.default_rng(0)
    design, new = state.design.foreseeing(state.design.new_levels(rows))
    likelihood = Likelihood.drawn(design, weights, state.fit, rng, new)
    for _ in range(_WARM_UP):
        filling = filling.swept(state.imputation.law, likelihood, rng)
    return filling.filled.take(np.argsort(order))
