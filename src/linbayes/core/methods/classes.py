"""Latent models of classes: ordered ones, and any with groups, smooths or offsets."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import compress, pairwise
from typing import Self, cast

from linbayes.common.arrays import Vector
from linbayes.common.notices import Notice
from linbayes.core.families.binomial import Binomial
from linbayes.core.families.family import Family
from linbayes.core.families.ordinal import Ordinal
from linbayes.core.families.probability_link import ProbabilityLink
from linbayes.core.fits.classes import LATENT_POINTS, link_of
from linbayes.core.fits.logistic import unordered_classes
from linbayes.core.fits.many_classes import against_first
from linbayes.core.fits.ordered_classes import OrderedClasses
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.inference.check import PosteriorCheck
from linbayes.core.methods.class_method import ClassRegression, require_two_classes
from linbayes.core.methods.class_prior import (
    ClassPrior,
    outside_commonest,
    shrinks,
)
from linbayes.core.methods.laplace import estimated_scale_sentences, flat_prior, with_errors
from linbayes.core.methods.latent_prior import prior_for_rows, with_skewed_apart
from linbayes.core.methods.method import (
    refuse_update,
    scale_sentences,
)
from linbayes.core.methods.prior_sentences import class_prior_sentence, has_shrunk
from linbayes.core.methods.response_summary import ResponseSummary
from linbayes.core.methods.stacked import PlainPrior, StackedModel
from linbayes.core.methods.strategy_sentences import strategy_sentences
from linbayes.core.priors.learned import SHARED_SCALE, with_one_scale
from linbayes.core.priors.stated import Prior, names_a_power
from linbayes.core.solvers.start import ClassTally
from linbayes.core.summaries.blocks import Source
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.stacking import Stacking
from linbayes.errors import InputError, listing, quoted


def class_summary(family: Family, class_weights: Vector) -> ResponseSummary:
    """Return the link's unit, and the rows outside the commonest class for each set of slopes."""
    n_predictors = 1 if isinstance(family, Ordinal) else family.n_predictors
    return ResponseSummary(outside_commonest(class_weights) / n_predictors, family.link.unit)


def _first_part(
    family: Family, source: Source, asked: ClassPrior, *, flat: bool, level: bool
) -> PlainPrior:
    """Return the prior of the formula's coefficients. Without `level` they have no intercept."""
    if flat:
        return PlainPrior.of(*flat_prior(source), level=level)
    stated = asked if isinstance(asked, Prior) else None
    weights = ClassTally.of(source).weights
    summary = class_summary(family, weights)
    prior = prior_for_rows(family, source, stated, summary)
    if shrinks(asked, source.layout, weights):
        prior = replace(prior, dense=with_one_scale(prior.dense, level=source.layout.intercept))
        if asked is None:
            prior = with_skewed_apart(prior, source, summary.n_informative)
        # A learned sd is multiplied by the unit, which the weak prior's columns hold already.
        units = [prior.unit if owner == SHARED_SCALE else 1.0 for owner in prior.dense.owners]
        prior = replace(prior, dense=replace(prior.dense, basis=prior.dense.basis / units))
    return PlainPrior.of(prior, level=level)


def needs_stacking(layout: Layout) -> bool:
    """Say whether unordered classes need a latent model, with a design for each predictor."""
    return layout.has_scales or (layout.offset and len(layout.outcomes) > 2)


def classes_model(
    link: ProbabilityLink, source: Source, asked: ClassPrior, method: str, *, flat: bool = False
) -> StackedModel:
    """Return the latent model of unordered classes. With `flat` priors, it is for a maximum."""
    n_classes = len(source.layout.outcomes)
    family = Binomial(link=link) if n_classes == 2 else against_first(n_classes)
    parts = [_first_part(family, source, asked, flat=flat, level=True)] * (n_classes - 1)
    stacking = Stacking.of_classes(source.layout)
    return StackedModel.of(family, source, stacking, parts, method, 1.0 if flat else link.unit)


def classes_fit(
    fit: RegressionFit, stacking: Stacking, weights: Vector, predictive: str
) -> RegressionFit:
    """Make a latent fit a classifier, whose predictors set each class against the first."""
    coding = against_first(len(weights)).coding
    outcome = unordered_classes(
        coding, n_points=LATENT_POINTS, class_weights=weights, predictive=predictive
    )
    several = stacking if stacking.names else None
    return replace(fit, family=Binomial(link=link_of(fit)), outcome=outcome, several=several)


@dataclass(frozen=True)
class OrdinalLikelihood(ClassRegression):
    """The method of `ordinal`, which fits the cumulative link model by maximum likelihood."""

    order: Collection[object] | None  # the labels from the lowest up, until the design has them

    is_ordinal = True

    def __post_init__(self) -> None:
        if not self.link.is_latent:
            raise InputError(
                f'link="{self.link.name}" is for two classes. Between cut points it would give '
                'chances below 0. Use "logit", "probit" or "cloglog", and ask effects for '
                "differences or ratios."
            )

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
        if self.link.ratio:
            meaning = "Each odds ratio is the factor on the odds of a higher class for one unit"
        else:
            scale = self.link.scale
            meaning = f"Coefficients are on the {scale} scale of the chance of a higher class"
        return [
            f"The order is {' < '.join(map(quoted, layout.outcomes))}.",
            f"{meaning}, at any cut point.",
            *(estimated_scale_sentences(fit, layout) if fit.classical else ()),
        ]

    def _model(self, source: Source, asked: ClassPrior, method: str, *, flat: bool) -> StackedModel:
        """Return the latent model, whose predictors are η and a constant for each cut point."""
        tally = ClassTally.of(source)
        require_two_classes(source, tally)
        family = Ordinal(tally.weights, link=self.link)
        cuts = [
            "|".join(pair) for pair in pairwise(compress(source.layout.outcomes, family.present))
        ]
        parts = [_first_part(family, source, asked, flat=flat, level=False)]
        parts += [PlainPrior.constant(self.link.intercept_sd, flat=flat)] * len(cuts)
        stacking = Stacking.of(source.layout, cuts, len(cuts))
        unit = 1.0 if flat else self.link.unit
        return StackedModel.of(family, source, stacking, parts, method, unit)

    def _fitted(self, source: Source) -> tuple[RegressionFit, StackedModel]:
        """Return the latent fit, which has no outcome yet, and its model."""
        model = self._model(source, None, "laplace", flat=True)
        fit = model.estimated(self.name, model.maximum(errors=self.errors), self.errors)
        return with_errors(fit, self.errors), model

    def fit(self, source: Source, previous: RegressionFit | None = None) -> RegressionFit:
        """Fit the slopes and the cut points, and note any class that no row has."""
        if previous is not None:
            raise refuse_update(self.name, "each cut point is")
        fit, model = self._fitted(source.kept())
        family = cast(Ordinal, fit.family)
        notices = fit.notices
        if absent := [quoted(label) for label in compress(source.layout.outcomes, ~family.present)]:
            text = (
                f"No row has the class {listing(absent)}, so its probability is taken as nearly 0."
            )
            notices += (Notice("data", text),)
        outcome = OrderedClasses(class_weights=family.class_weights)
        return replace(
            fit,
            family=self.response_family,
            outcome=outcome,
            several=model.stacking,
            notices=notices,
        )


@dataclass(frozen=True)
class BayesOrdinal(OrdinalLikelihood):
    """The method of `bayes-ordinal`."""

    prior: ClassPrior

    def centres_powers(self, layout: Layout) -> bool:
        return not (isinstance(self.prior, Prior) and names_a_power(self.prior, layout))

    def learns_scales(self, fit: RegressionFit, layout: Layout) -> bool:
        return layout.has_scales or has_shrunk(fit)

    def describe(self, fit: RegressionFit, layout: Layout) -> list[str]:
        return [
            *super().describe(fit, layout),
            class_prior_sentence(self.prior, fit),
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
        check = self._model(source.kept(), self.prior, "corrected", flat=False).model.check(
            fit, draws, seed
        )
        return replace(
            check, log_evidence=check.log_evidence + math.lgamma(fit.stacking.n_cuts + 1)
        )
