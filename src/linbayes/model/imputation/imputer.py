"""`impute=True`: one layer above the engine, which fits each of many completed tables."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np

from linbayes.common.arrays import Vector
from linbayes.common.columns import Chunk
from linbayes.core.families.covariate_model import CovariateModel
from linbayes.core.fits.densities import densities
from linbayes.core.fits.fit import Fit
from linbayes.core.inference.pooling import (
    by_typicality,
    missing_information,
    pooled,
)
from linbayes.core.latent.drafts import Anchors, Drafts, current_drafts, is_draft
from linbayes.core.methods.em import by_em
from linbayes.core.methods.gaussian import GaussianClasses
from linbayes.core.methods.method import Method
from linbayes.core.summaries.average import Average
from linbayes.errors import InputError
from linbayes.formula.design import Design
from linbayes.model.data.complete_rows import UsableRows
from linbayes.model.data.subsample import all_rows, in_own_order
from linbayes.model.imputation.belonging import Belonging
from linbayes.model.imputation.covariate_model import merged_models, model_with_levels
from linbayes.model.imputation.gaussian_response import has_gaussian_noise, has_gibbs_steps
from linbayes.model.imputation.joint_chain import Filling
from linbayes.model.imputation.missing_values import Imputation
from linbayes.model.imputation.runs import (
    IMPUTATIONS,
    Imputed,
    Task,
    by_gibbs_steps,
    by_refitting,
)
from linbayes.model.imputation.shapes import fillables_of, first_filling
from linbayes.parallel.parts import LocalParts

MOST_ROWS, MOST_COLUMNS = 1_000_000, 500
FOR_A_FOLD, FOR_A_DRAFT_FOLD = 6, 3  # imputations

FitTo = Callable[[UsableRows], tuple[Fit, Average | None]]


def _with_intervals(fit: Fit) -> Fit:
    if fit.no_intervals:
        raise InputError(f"impute is for a fit that has intervals. {fit.no_intervals}")
    return fit


@dataclass(frozen=True)
class Imputer:
    """A table's usable rows, in an order of their own, with a first filling of their holes."""

    whole: UsableRows
    start: Filling
    belonging: Belonging
    weight: Vector  # of each row in the covariate model
    n_rows: int  # before any were repeated
    n_filled: dict[str, int]

    @staticmethod
    def of(design: Design, rows: UsableRows, *, counts: bool) -> Imputer:
        """Gather the usable rows in memory, and give each hole a first value.

        The weights may be `counts` of rows, each of which has its own holes.
        """
        rows.keep()
        if not rows.parts.fold(len, max):
            raise rows.none_left()
        table = all_rows(rows.parts, MOST_ROWS, "impute")
        table = table.take(in_own_order(table))
        names = list(rows.optional)
        n_rows = len(table)
        weight = np.ones(n_rows)
        n_holes = {name: int((~table.complete([name])).sum()) for name in names}
        n_filled = {name: count for name, count in n_holes.items() if count}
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
        table = belonging.with_traits_shared(table)
        rng = np.random.default_rng(0)
        filled = first_filling(design, table, list(n_filled), belonging.traits, rng)
        start = Filling.of(fillables, table, filled)
        return Imputer(rows, start, belonging, weight, n_rows, n_filled)

    @property
    def rows(self) -> UsableRows:
        """The rows with their first filling, from which the design learns."""
        return self.completed_rows(self.start.filled) if self.n_filled else self.whole

    def completed_rows(self, filled: Chunk) -> UsableRows:
        """Return a completed table as rows to fit on."""
        return self.whole.within(LocalParts.of([filled]))

    def kept_model(
        self, design: Design, filling: Filling, covariate_model: CovariateModel | None = None
    ) -> Imputation:
        """Learn from one completed table what new rows need. A subject's spans count as one row."""
        weight, subjects = self.weight, self.belonging.subjects
        if subjects is not None:
            weight = weight / subjects.sizes[subjects.codes]
        return model_with_levels(
            design,
            filling,
            covariate_model or filling.covariate_model(weight),
            self.belonging.traits,
        )

    def fitted(
        self,
        design: Design,
        method: Method[Any],
        fit_to: FitTo,
        count: int = IMPUTATIONS,
    ) -> Imputed:
        """Pool at most `count` imputations. `fit_to` fits complete rows, and averages them too."""
        if design.layout.n_slopes > MOST_COLUMNS:
            raise InputError(
                f"impute takes at most {MOST_COLUMNS} columns, and this design has "
                f"{design.layout.n_slopes:,}. For a category of many levels, use a group term."
            )
        has_holes = not self.start.rows.complete(self.n_filled).all()
        if has_holes and not isinstance(method, GaussianClasses):
            return self._by_chain(design, method, fit_to, count)
        fit, average = fit_to(self.rows)
        if isinstance(method, GaussianClasses) and self.n_filled:
            rows = self.start.rows
            filled = design.encode(self.start.filled, self.whole.weights, labelled=True)
            lacking = np.column_stack([~rows.complete(names) for names in design.sources()])
            fit = replace(
                by_em(method, design.layout, filled, lacking, densities(fit)), n_rows=self.n_rows
            )
        else:  # any holes were traits that other rows of their groups had
            fit = self._of_given_rows(_with_intervals(fit))
        imputation = merged_models([self.kept_model(design, self.start)])
        return Imputed(fit, replace(imputation, n_filled=self.n_filled), average)

    def _of_given_rows(self, fit: Fit) -> Fit:
        """Count the rows as they were before any were repeated."""
        return replace(fit, n_rows=fit.n_rows - len(self.start.rows) + self.n_rows)

    def _by_chain(self, design: Design, method: Method[Any], fit_to: FitTo, count: int) -> Imputed:
        """Draw imputations by a Markov chain, and pool their drafts about one whole fit."""
        anchors = Anchors()
        drafts = replace(current_drafts() or Drafts(), anchors=anchors)

        def draft(filled: Chunk) -> tuple[Fit, Average | None]:
            with drafts.drafting():
                return fit_to(self.completed_rows(filled))

        first = _with_intervals(draft(self.start.filled)[0])
        task = Task(
            design=design,
            start=self.start,
            belonging=self.belonging,
            weight=self.weight,
            weights=self.whole.weights,
            fit_to=draft,
            kept_model=partial(self.kept_model, design),
            has_gaussian_noise=has_gaussian_noise(design, method),
        )
        if has_gibbs_steps(design, method, self.whole.row_design, self.belonging, self.n_rows):
            kept, estimates = by_gibbs_steps(task, count)
        else:
            kept, estimates = by_refitting(task, first, count)
        fits, imputations, averages, tables = zip(*kept, strict=True)
        imputation = replace(
            merged_models(imputations),
            n_filled=self.n_filled,
            n_imputations=len(fits),
            missing_information=missing_information(fits, first.laid_out(design.layout)),
        )
        average = None
        if averages[0] is not None:
            average = replace(reduce(Average.merge, averages), weight=averages[0].weight)
        place = next(place for place in by_typicality(fits) if tables[place] is not None)
        whole = fits[place]
        if not is_draft():
            if anchors.slots:  # a carried draft has errors of its own, which are no correction
                anchors.slots.clear()
                fits = (*fits[:place], draft(tables[place])[0], *fits[place + 1 :])
            whole = fit_to(self.completed_rows(tables[place]))[0]
        fit = pooled(fits, design.layout, estimates, (place, whole))
        return Imputed(self._of_given_rows(fit), imputation, average)
