"""Latent models of classes: ordered ones, and any with groups, smooths or offsets."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress, pairwise
from typing import Any, Self, cast

from linbayes.core.common.notices import Notice
from linbayes.core.families.binomial import Binomial
from linbayes.core.families.ordinal import CUT_SD, Ordinal
from linbayes.core.fits.logistic import unordered_classes
from linbayes.core.fits.many_classes import against_first
from linbayes.core.fits.ordered_classes import OrderedClasses
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.inference.check import PosteriorCheck
from linbayes.core.linalg.arrays import Vector
from linbayes.core.methods.class_prior import (
    ClassPrior,
    outside_commonest,
    shrinks,
)
from linbayes.core.methods.laplace import estimated_scale_sentences, flat_prior, with_errors
from linbayes.core.methods.latent_prior import prior_for_rows, with_skewed_apart
from linbayes.core.methods.method import (
    ClassMethod,
    refuse_update,
    require_two_classes,
    scale_sentences,
)
from linbayes.core.methods.prior_sentences import class_prior_sentence, has_shrunk
from linbayes.core.methods.response_summary import ResponseSummary
from linbayes.core.methods.stacked import Part, StackedModel
from linbayes.core.methods.strategy_sentences import strategy_sentences
from linbayes.core.priors.learned import with_one_scale
from linbayes.core.priors.stated import Prior, names_a_power
from linbayes.core.solvers.start import Tally
from linbayes.core.summaries.blocks import Source
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.stacking import Stacking
from linbayes.errors import InputError, listing, quoted


def class_summary(class_weights: Vector, n_predictors: int = 1) -> ResponseSummary:
    """Count the rows outside the commonest class that there are for each set of slopes."""
    return ResponseSummary(outside_commonest(class_weights) / n_predictors)


def _first_part(family: Any, source: Source, asked: ClassPrior, *, flat: bool, level: bool) -> Part:
    if flat:
        return Part.of(*flat_prior(source), level=level)
    stated = asked if isinstance(asked, Prior) else None
    weights = Tally.of(source).weights
    n_predictors = 1 if isinstance(family, Ordinal) else len(weights) - 1
    summary = class_summary(weights, n_predictors)
    prior = prior_for_rows(family, source, stated, summary)
    if shrinks(asked, source.layout, weights):
        prior = replace(prior, dense=with_one_scale(prior.dense, level=source.layout.intercept))
        if asked is None:
            prior = with_skewed_apart(prior, source, summary.n_informative)
    return Part.of(prior, level=level)


def needs_stacking(layout: Layout) -> bool:
    return layout.has_scales or (layout.offset and len(layout.outcomes) > 2)


def classes_model(
    source: Source, asked: ClassPrior, method: str, *, flat: bool = False
) -> StackedModel:
    size = len(source.layout.outcomes)
    family = Binomial() if size == 2 else against_first(size)
    parts = [_first_part(family, source, asked, flat=flat, level=True)] * (size - 1)
    return StackedModel.of(family, source, Stacking.of_classes(source.layout), parts, method)


def classes_fit(
    fit: RegressionFit, stacking: Stacking, weights: Vector, predictive: str
) -> RegressionFit:
    """Make a latent fit a classifier, whose predictors are log odds against the first class."""
    coding = against_first(len(weights)).coding
    outcome = unordered_classes(coding, class_weights=weights, predictive=predictive)
    several = stacking if stacking.names else None
    return replace(fit, family=Binomial(), outcome=outcome, several=several)


@dataclass(frozen=True)
class OrdinalLikelihood(ClassMethod[RegressionFit]):
    order: Any

    is_ordinal = True

    def takes_scales(self) -> bool:
        return True

    def centres_powers(self, layout: Layout) -> bool:
        return True

    def for_classes(self, classes: Sequence[str]) -> Self:
        return replace(self, order=None)

    def require_terms(self, layout: Layout) -> None:
        super().require_terms(layout)
        if not layout.intercept:
            raise InputError(f"The {self.name} model has cut points, and no intercept to remove.")

    def describe(self, fit: RegressionFit, layout: Layout) -> list[str]:
        return [
            f"The order is {' < '.join(map(quoted, layout.outcomes))}.",
            "Each odds ratio is the factor on the odds of a higher class for one unit, at any cut "
            "point.",
            *(estimated_scale_sentences(fit, layout) if fit.classical else ()),
        ]

    def _model(self, source: Source, asked: ClassPrior, method: str, *, flat: bool) -> StackedModel:
        require_two_classes(source, tally := Tally.of(source))
        family = Ordinal(tally.weights)
        cuts = [
            "|".join(pair) for pair in pairwise(compress(source.layout.outcomes, family.present))
        ]
        parts = [_first_part(family, source, asked, flat=flat, level=False)]
        parts += [Part.constant(CUT_SD, flat=flat)] * len(cuts)
        return StackedModel.of(
            family, source, Stacking.of(source.layout, cuts, len(cuts)), parts, method
        )

    def _fitted(self, source: Source) -> tuple[RegressionFit, StackedModel]:
        model = self._model(source, None, "laplace", flat=True)
        fit = model.estimated(self.name, model.maximum(errors=self.errors))
        return with_errors(fit, self.errors), model

    def fit(self, source: Source, previous: RegressionFit | None = None) -> RegressionFit:
        if previous is not None:
            raise refuse_update(self.name, "each cut point is")
        fit, model = self._fitted(source.kept())
        family, notices = cast(Ordinal, fit.family), fit.notices
        if absent := [quoted(label) for label in compress(source.layout.outcomes, ~family.present)]:
            text = (
                f"No row has the class {listing(absent)}, so its probability is taken as nearly 0."
            )
            notices += (Notice("data", text),)
        outcome = OrderedClasses(class_weights=family.class_weights)
        return replace(
            fit, family=Binomial(), outcome=outcome, several=model.stacking, notices=notices
        )


@dataclass(frozen=True)
class BayesOrdinal(OrdinalLikelihood):
    prior: ClassPrior

    def centres_powers(self, layout: Layout) -> bool:
        return not (isinstance(self.prior, Prior) and names_a_power(self.prior, layout))

    def learns_scales(self, fit: RegressionFit, layout: Layout) -> bool:
        return layout.has_scales or has_shrunk(fit)

    def describe(self, fit: RegressionFit, layout: Layout) -> list[str]:
        return [
            *super().describe(fit, layout),
            class_prior_sentence(self.prior, fit.responses[0].stats),
            *scale_sentences(layout),
            *strategy_sentences(fit.strategy),
        ]

    def _fitted(self, source: Source) -> tuple[RegressionFit, StackedModel]:
        model = self._model(source, self.prior, "corrected", flat=False)
        fit = model.model.fit(widen=self.prior is None)
        # The prior is of cut points in order, which is one of their arrangements.
        evidence = fit.responses[0].stats["log_evidence"] + math.lgamma(model.stacking.n_cuts + 1)
        return fit.with_statistics([{"log_evidence": evidence}]), model

    def check(
        self, fit: RegressionFit, source: Source, draws: int, seed: int | None
    ) -> PosteriorCheck:
        found = self._model(source.kept(), self.prior, "corrected", flat=False).model.check(
            fit, draws, seed
        )
        return replace(
            found, log_evidence=found.log_evidence + math.lgamma(fit.stacking.n_cuts + 1)
        )
