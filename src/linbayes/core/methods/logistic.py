"""Regression of classes by maximum likelihood, plain or with an L2, L1 or elastic-net penalty."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from linbayes.common.arrays import Indices, Vector, is_sparse
from linbayes.core.families.binomial import Binomial
from linbayes.core.families.softmax import Softmax
from linbayes.core.fits.classes import gaussian_root
from linbayes.core.fits.logistic import (
    gaussian_posterior,
    raw_coefficients,
)
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.methods.class_method import NominalRegression, require_two_classes
from linbayes.core.methods.classes import classes_fit, classes_model, needs_stacking
from linbayes.core.methods.laplace import estimated_scale_sentences, with_errors
from linbayes.core.methods.logistic_problem import LogisticProblem
from linbayes.core.methods.penalty import (
    Penalty,
    choice_sentences,
    column_scales,
    repeats_in_wide_table,
)
from linbayes.core.solvers.limits import AT_LIMIT
from linbayes.core.solvers.start import ClassTally
from linbayes.core.summaries.blocks import Block, Source
from linbayes.core.summaries.class_folds import class_folds, given_folds
from linbayes.core.summaries.fingerprints import fingerprints
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.moments import MAX_COLUMNS, column_moments
from linbayes.errors import InputError, counted

_FOLDS = 5  # of C="cv", unless `cv` gives another number


@dataclass(frozen=True)
class Logistic(NominalRegression):
    """The method of `logistic`. With groups or smooths it is a latent model like any other."""

    C: float | str
    cv: int | None
    standardize: bool | None
    l1_ratio: float
    solver: str
    tol: float
    max_iter: int | None

    with_scales = ("bayes-logistic",)

    def takes_scales(self) -> bool:
        return not self.penalised

    def require_terms(self, layout: Layout) -> None:
        if self.penalised and needs_stacking(layout):
            raise InputError(
                "With a penalty, logistic takes no groups or smooths, nor an offset with more than "
                "two classes. Drop C, or use bayes-logistic."
            )
        super().require_terms(layout)

    @property
    def sandwiched(self) -> bool:
        return super().sandwiched and not self.l1_ratio  # an L1 fit has no errors at all

    def __post_init__(self) -> None:
        """Refuse options of the penalty that contradict each other."""
        if self.l1_ratio and not self.penalised:
            raise InputError(
                "l1_ratio divides a penalty between L1 and L2, so it needs a finite C."
            )
        if self.standardize and not self.penalised:
            raise InputError('standardize is about a penalty, so it needs a finite C, or C="cv".')
        if self.cv is not None and self.C != "cv":
            raise InputError('Unless C is "cv", the logistic model has no option "cv".')
        if self.penalised and self.asks_for_sandwich:
            raise InputError("Robust and clustered errors are for a fit with no penalty. Drop C.")
        if self.l1_ratio and self.solver == "gd":
            raise InputError('An L1 penalty has no gradient at zero. Use solver="auto".')

    @property
    def penalised(self) -> bool:
        return math.inf != self.C

    @property
    def penalty(self) -> Penalty:
        return Penalty("C", self.C, self.standardize)

    def centres_powers(self, layout: Layout) -> bool:
        return not self.penalised

    def family_for(self, layout: Layout) -> Binomial | Softmax:
        family = super().family_for(layout)
        if self.l1_ratio and isinstance(family, Softmax):
            # An L1 penalty changes under a rotation of the classes, so each has its own predictor.
            return Softmax(np.eye(len(layout.outcomes)))
        return family

    def describe(self, fit: RegressionFit, layout: Layout) -> list[str]:
        """Say how to read the coefficients, what the penalty was, and if the fit converged."""
        if needs_stacking(layout):
            return [self.scale_sentence(layout), *estimated_scale_sentences(fit, layout)]
        stats = fit.responses[0].stats
        penalty = "none (maximum likelihood)"
        of_choice = []
        if self.penalised:
            kinds = {0.0: "L2", 1.0: "L1"}
            kind = kinds.get(self.l1_ratio, f"elastic net, l1_ratio = {self.l1_ratio:g}")
            name = self.penalty.statistic
            penalty = f"{kind}, {name} = {stats.get(name, self.C):g}"
        if self.C == "cv":
            penalty += ", chosen by cross-validated log loss"
            ratio = {"l1_ratio": self.l1_ratio} if self.l1_ratio else {}
            of_choice = choice_sentences(stats, "C", self.penalty.standardized, "", **ratio)
        ending = "Converged" if fit.classes.converged else "Did not converge"
        steps = counted(stats["n_iter"], "iteration")
        return [
            self.scale_sentence(layout, class_scores=fit.n_predictors == len(layout.outcomes)),
            f"Penalty: {penalty}. {ending} in {steps}.",
            *of_choice,
        ]

    def largest_array(self, layout: Layout, n_rows: int | None) -> int:
        size = (len(layout.outcomes) - 1) * (layout.n_slopes + 1)
        dense = size <= MAX_COLUMNS and (not self.penalised or self.solver == "newton")
        return size**2 if dense else 0

    def fit(
        self,
        source: Source,
        previous: RegressionFit | None = None,
        *,
        fold_of: Indices | None = None,
    ) -> RegressionFit:
        """Fit the rows. For C="cv", `fold_of` gives each row's fold, in place of dealing them."""
        if previous is not None:
            raise InputError(
                "A logistic fit keeps no summary of its rows, so it can't be updated. Refit on "
                'all the rows, or use model="bayes-logistic".'
            )
        source = source.kept()
        tally = ClassTally.of(source)
        require_two_classes(source, tally)
        if needs_stacking(source.layout):
            model = classes_model(self.link, source, None, "laplace", flat=True)
            maximum = model.maximum(errors=self.errors)
            fit = with_errors(model.estimated(self.name, maximum, self.errors), self.errors)
            return classes_fit(fit, model.stacking, tally.weights, "quadrature")
        if not self.penalty.standardized:
            return self._fit_columns(source, tally, fold_of)
        scales = column_scales(*column_moments(source))
        standardized = source.map(partial(_divided, scales)).kept()
        fit = self._fit_columns(standardized, tally, fold_of)
        return _in_original_units(fit, source.layout, scales)

    def _fit_columns(
        self, source: Source, tally: ClassTally, fold_of: Indices | None
    ) -> RegressionFit:
        """Fit with the penalty on the columns as they are here, and report that penalty."""
        problem = LogisticProblem(
            source,
            tally,
            self.family_for(source.layout),
            C=1.0 if self.C == "cv" else float(self.C),
            l1_ratio=self.l1_ratio,
            solver=self.solver,
            tol=self.tol,
            max_iter=self.max_iter,
        )
        name = self.penalty.statistic
        if self.C != "cv":
            fit = problem.fit()
            return fit.with_statistics([{name: problem.C}]) if self.penalty.standardized else fit
        if fold_of is None:
            repeated = repeats_in_wide_table(fingerprints(source), source.layout, precisions=False)
            folds = class_folds(source, self.cv or _FOLDS, repeated)
        else:
            folds = given_folds(source, fold_of)
        choice = problem.cross_validated(folds)
        chosen = replace(problem, C=1 / choice.best.strength)
        stats = {name: chosen.C, "cv_log_loss": choice.best.loss, AT_LIMIT: choice.limit}
        return chosen.fit().with_statistics([stats])


def _divided(scales: Vector, block: Block) -> Block:
    """Divide each column of a block by its scale. Sparse rows stay sparse."""
    x = block.read()
    if is_sparse(x):
        x = type(x)((x.data / scales[x.indices], x.indices, x.indptr), shape=x.shape)
    else:
        x = x / scales
    return replace(block, x=x, rows=None)


def _in_original_units(fit: RegressionFit, layout: Layout, scales: Vector) -> RegressionFit:
    """Convert a fit whose columns were divided by these scales back to the columns' own units."""
    (response,) = fit.responses
    divisors = np.tile(np.append(1.0, scales), fit.n_predictors)
    centre = fit.centre * divisors[1:]
    centred = response.centred / divisors
    root = None if response.posterior is None else gaussian_root(fit) / divisors[:, None]
    response = replace(
        response,
        centred=centred,
        coefficients=raw_coefficients(layout, centre, centred),
        posterior=gaussian_posterior(root),
    )
    return replace(fit, centre=centre, responses=(response,))
