"""`impute=True`: one layer above the engine, which fits each of many completed tables."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from linbayes.core.common.columns import Chunk
from linbayes.core.families.predictors import PredictorLaw, averaged
from linbayes.core.fits.densities import densities
from linbayes.core.fits.fit import Fit
from linbayes.core.inference.pooling import cost_of_memory, missing_information, pooled
from linbayes.core.linalg.arrays import Vector
from linbayes.core.methods.em import by_em
from linbayes.core.methods.gaussian import GaussianClasses
from linbayes.core.methods.method import Method
from linbayes.core.methods.predictor_law import learn_law
from linbayes.core.summaries.average import Average
from linbayes.engine.parts import LocalParts
from linbayes.engine.progress import report_step
from linbayes.errors import InputError
from linbayes.formula.design import Design
from linbayes.model.fitting.chain import Filling, Likelihood
from linbayes.model.fitting.fillables import fillables_of, first_filling
from linbayes.model.holes import Imputation
from linbayes.model.rows import UsableRows
from linbayes.model.sampling import all_rows, in_own_order
from linbayes.model.state import State

MOST_ROWS, MOST_COLUMNS = 1_000_000, 500
IMPUTATIONS, FOR_A_FOLD = 40, 6
_WARM_UP = 12  # sweeps, or twice the imputations if that is less
_WIDEST_SPACING = 8  # sweeps between imputations
_BEARABLE_MEMORY = 0.1  # with 40 imputations, a further error of 0.05 sds


class Imputed(NamedTuple):
    fit: Fit
    imputation: Imputation
    average: Average | None


@dataclass(frozen=True)
class Imputer:
    """A table's usable rows, in an order of their own, with a first filling of their holes."""

    whole: UsableRows
    start: Filling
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
        fillables = fillables_of(design, table, names)
        filled = first_filling(design, table, list(n_filled), np.random.default_rng(0))
        return Imputer(rows, Filling.of(fillables, table, filled), weight, n_rows, n_filled)

    @property
    def rows(self) -> UsableRows:
        """For the design to learn from."""
        return self._completed(self.start) if self.n_filled else self.whole

    def _completed(self, filling: Filling) -> UsableRows:
        return self.whole.within(LocalParts.of([filling.filled]))

    def _law(self, filling: Filling, rng: np.random.Generator | None = None) -> PredictorLaw:
        levels = filling.fillables.n_levels
        return learn_law(filling.codes, levels, filling.values, self.weight, rng)

    def fitted(
        self,
        design: Design,
        method: Method[Any],
        fit_to: Callable[[UsableRows], tuple[Fit, Average | None]],
        count: int = IMPUTATIONS,
    ) -> Imputed:
        """`fit_to` fits complete rows, and gives their average too."""
        if design.layout.n_slopes > MOST_COLUMNS:
            raise InputError(
                f"impute takes at most {MOST_COLUMNS} columns, and this design has "
                f"{design.layout.n_slopes:,}. For a category of many levels, use a group term."
            )
        columns, (fit, average) = self.start.fillables.columns, fit_to(self.rows)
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
        elif self.n_filled:
            return self._by_chain(design, fit, fit_to, count)
        return Imputed(fit, Imputation(columns, self._law(self.start), self.n_filled), average)

    def _by_chain(
        self, design: Design, fit: Fit, fit_to: Callable[[UsableRows], tuple[Fit, Any]], count: int
    ) -> Imputed:
        rng, filling, layout = np.random.default_rng(1), self.start, fit.laid_out(design.layout)

        def run(n_kept: int, spacing: int) -> list[tuple[Fit, Average, PredictorLaw]]:
            nonlocal filling, fit
            found = []
            for step in range(n_kept * spacing):
                report_step("Filling in the missing values", step / (n_kept * spacing))
                law = self._law(filling, rng)
                filling = filling.swept(
                    law, Likelihood.drawn(design, self.whole.weights, fit, rng), rng
                )
                fit, average = fit_to(self._completed(filling))
                if (step + 1) % spacing == 0:
                    found.append((fit, average, law))
            return found

        run(1, min(_WARM_UP, 2 * count))
        kept, spacing = run(count, 1), 1
        while (
            count == IMPUTATIONS
            and spacing < _WIDEST_SPACING
            and cost_of_memory([each[0] for each in kept], layout, spacing) > _BEARABLE_MEMORY
        ):
            spacing *= 2  # every other fit so far is already that far apart
            kept = kept[1::2] + run(count // 2, spacing)
        fits, averages, laws = zip(*kept, strict=True)
        shares = missing_information(fits, layout)
        found = pooled(fits, design.layout)
        found = replace(found, n_rows=found.n_rows - len(self.start.rows) + self.n_rows)
        law = averaged(list(laws))
        imputation = Imputation(filling.fillables.columns, law, self.n_filled, count, shares)
        average = averages[0] and replace(
            reduce(Average.merge, averages), weight=averages[0].weight
        )
        return Imputed(found, imputation, average)


def completed(state: State, rows: Chunk, weights: str | None) -> Chunk:
    """One imputation under a fitted model, as the complete rows alone would mislead a check."""
    if state.imputation is None or not state.imputation.incomplete(rows).any():
        return rows
    filling = Filling.of(state.imputation.fillables, rows, state.standing_in(rows))
    rng = np.random.default_rng(0)
    design, new = state.design.foreseeing(state.design.new_levels(rows))
    likelihood = Likelihood.drawn(design, weights, state.fit, rng, new)
    for _ in range(_WARM_UP):
        filling = filling.swept(state.imputation.law, likelihood, rng)
    return filling.filled
