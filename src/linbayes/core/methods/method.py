"""A `Method` is a way of fitting, with its options. The registry checks and sets those."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar, cast, runtime_checkable

from linbayes.common.arrays import Vector
from linbayes.common.row_design import RowDesign
from linbayes.core.families.family import Family
from linbayes.core.fits.fit import Fit, linear
from linbayes.core.fits.regression import PenaltyPath
from linbayes.core.inference.check import PosteriorCheck
from linbayes.core.methods import registry
from linbayes.core.methods.aliased import aliased_in_fit
from linbayes.core.methods.options import KENWARD_ROGER
from linbayes.core.priors.flexible import FLEX
from linbayes.core.priors.registry import process_of
from linbayes.core.solvers.problem import LeastSquaresProblem
from linbayes.core.summaries.blocks import Source
from linbayes.core.summaries.fingerprints import fingerprints, first_copies
from linbayes.core.summaries.layout import OVER_TIME, Layout
from linbayes.core.summaries.moments import summarise
from linbayes.errors import InputError, listing, quoted

F = TypeVar("F", bound=Fit)

BY_LAPLACE = "maximise the likelihood, by Laplace's approximation"


@dataclass(frozen=True)
class Method(ABC, Generic[F]):
    """A model with its options, which turns rows into a fit of type F.

    Callers use `run`, which adds what all methods share to a subclass's `fit`.
    """

    name: str
    errors: str = field(default="classical", kw_only=True)
    row_design: RowDesign = field(default=RowDesign(), kw_only=True)
    # At the edge of a link's range the coefficients lose their sense, but predictions keep theirs.
    refuses_edges: bool = field(default=True, kw_only=True)

    # The models to use for groups and smooths, with the most general last.
    with_scales: ClassVar[tuple[str, ...]] = ("reml", "bayes-linear")
    has_baseline: ClassVar[bool] = False  # whether a baseline hazard takes the intercept's place
    has_pieces: ClassVar[bool] = False  # whether that hazard is constant within pieces of time
    is_ordinal: ClassVar[bool] = False
    takes_visits: ClassVar[bool] = False  # whether it fits us(visit | id)

    @property
    @abstractmethod
    def response_family(self) -> Family:
        """The family of the first predictor, which says what a response may be."""

    @property
    def entry(self) -> registry.Entry:
        """What the registry says of its model."""
        return registry.MODELS[self.name]

    @property
    def title(self) -> str:
        """The heading of a summary."""
        return self.entry.title

    @property
    def bayesian(self) -> bool:
        return self.entry.bayesian

    @property
    def asks_for_sandwich(self) -> bool:
        """Whether an option names robust or clustered errors."""
        rows = self.row_design
        return self.errors == "robust" or bool(rows.cluster or rows.survey_strata)

    @property
    def sandwiched(self) -> bool:
        """Whether its errors are a sandwich, as they are by default under sampling weights."""
        return self.asks_for_sandwich or (self.row_design.sampled and self.errors == "auto")

    @property
    def known_sigma(self) -> float | None:
        """The noise sd of a row of weight 1, if it is given and not estimated."""
        return None

    def n_predictors(self, layout: Layout) -> int:
        """Count the linear predictors whose coefficients share one dense matrix."""
        return 1

    def takes_scales(self) -> bool:
        """Say whether it fits terms that have hyperparameters: groups, smooths and series."""
        return False

    def takes_smooths(self) -> bool:
        """Say whether it fits smooths, as some do that fit no other term with hyperparameters."""
        return self.takes_scales()

    def learns_scales(self, fit: F, layout: Layout) -> bool:
        """Say whether some of its prior is learned from the rows."""
        return layout.has_scales

    def _require_errors(self, layout: Layout) -> None:
        """Refuse the errors that these terms, or another option, rule out."""
        rows = self.row_design
        if self.errors == "classical" and self.asks_for_sandwich:
            raise InputError(
                'errors="classical" are the model\'s own, so cluster and survey_strata would have '
                "no effect. Drop one or the other."
            )
        if self.errors == KENWARD_ROGER and rows.sets_errors:
            raise InputError(
                f"errors=\"{KENWARD_ROGER}\" are the model's own, so they can't go with cluster, "
                "survey_strata or sampling weights. Drop one or the other."
            )
        if layout.paths and self.sandwiched:
            raise InputError(
                "A series has no robust, clustered or survey errors. For many series, drop "
                f"{layout.paths[0].process}() and give their column as cluster."
            )
        if layout.groups and (rows.cluster or (self.asks_for_sandwich and not rows.sampled)):
            raise InputError(
                "Robust and clustered errors are for a model with no groups. For rows that are "
                "alike, use group terms or cluster, but not both."
            )

    def require_terms(self, layout: Layout) -> None:
        """Refuse the terms that it can't fit."""
        if layout.visits and not self.takes_visits:
            raise InputError(
                f"{layout.visits.name} is for reml and bayes-linear, with a measurement that is "
                "not censored and no model of its noise. Otherwise use "
                f"(1 | {layout.visits.subject})."
            )
        kinds = {smooth.kind for smooth in layout.smooths}
        has_only_smooths = not layout.groups and kinds <= {"smooths", OVER_TIME}
        takes_them = self.takes_smooths() if has_only_smooths else self.takes_scales()
        if layout.has_scales and not takes_them:
            instead = " or ".join(self.with_scales)
            what = "groups" if self.takes_smooths() else "groups or smooths"
            what = "series" if layout.paths else what
            if any(smooth.kind == "holidays" for smooth in layout.smooths):
                what = "holidays, whose effects are shrunk"
            if any(smooth.kind == FLEX for smooth in layout.smooths):
                what = "flex terms, which are shrunk"
            raise InputError(f"The {self.name} model takes no {what}. Use {instead}.")
        self._require_errors(layout)
        if layout.strata and not self.has_baseline:
            raise InputError(
                f"strata() is for cox and bayes-hazard. In {self.name}, name the column as a "
                "category."
            )
        for group in layout.plain_groups:
            if len(group.levels) < 2:
                raise InputError(
                    f"{group.name} has only one level, {quoted(group.levels[0])}, so nothing can "
                    "be learned of how groups differ. Drop that group term."
                )

    def largest_array(self, layout: Layout, n_rows: int | None) -> int:
        """Return about how many numbers it will hold at once, or 0 if it can fit any width."""
        return layout.n_slopes**2

    @abstractmethod
    def fit(self, source: Source, previous: F | None = None) -> F:
        """Fit the rows or, given a `previous` fit, update that with them."""

    def run(self, source: Source, previous: F | None = None, *, loo: bool = False, **how: Any) -> F:
        """Check the terms, fit, and name any aliased columns. `how` is passed on to `fit`."""
        self.require_terms(source.layout)
        if previous is not None and self.sandwiched:
            raise InputError(
                "Robust, clustered and survey errors need all the rows at once. Refit on them."
            )
        with source.blas_threads(self.n_predictors(source.layout)):
            if previous is None and self._fits_noise_to_rows(source.layout):
                fit = self._fit_distinct_rows(source.kept(), **how)
            else:
                fit = self.fit(source, previous, **how)
            fit = self._with_aliases_named(fit, source)
            return self._with_leave_one_out(fit, source) if loo else fit

    def _with_aliases_named(self, fit: F, source: Source) -> F:
        """Add notices of aliased columns, unless the fit has given its own."""
        if fit.regression is None or any(notice.kind == "rank" for notice in fit.notices):
            return fit
        named = tuple(aliased_in_fit(fit.regression, source))
        return replace(fit, notices=(*fit.notices, *named)) if named else fit

    @property
    def precisions(self) -> bool:
        """Whether its weights are precisions, where by default they are counts."""
        return self.row_design.precisions

    @property
    def weights_repeat(self) -> bool:
        """Whether a weight above 1 repeats its row, as no precision or sampling weight does."""
        return self.row_design.copies

    def _fits_noise_to_rows(self, layout: Layout) -> bool:
        """Say whether it learns the noise of a measurement from the rows, and keeps no summary.

        A classical model without groups is left out, since it gives the textbook's numbers.
        """
        family = self.response_family
        if family.dispersion_parameter is None or family.response.whole or layout.censored:
            return False
        return self.bayesian or layout.has_scales

    def _fit_distinct_rows(self, source: Source, **how: Any) -> F:
        """Fit with repeats counted once, if they would otherwise show that there is no noise."""
        layout = source.layout
        distinct = fingerprints(source)
        if distinct is not None and distinct.has_repeats(not self.weights_repeat):
            weights = distinct.counted_once(not self.weights_repeat)
            rows = first_copies(source, distinct, weights).kept()
            if layout.has_scales or spans_rows(
                LeastSquaresProblem(summarise(rows), layout), len(distinct)
            ):
                fit = linear(self.fit(rows, None, **how))
                return cast(F, fit.counting_repeats_once(distinct))
        return self.fit(source, None, **how)

    def describe(self, fit: F, layout: Layout) -> list[str]:
        """Return a summary's sentences about the penalty, the prior and the like."""
        return []

    def for_classes(self, classes: Sequence[str]) -> Self:
        """Return the method with options that name no classes, as a model file holds them."""
        return self

    def for_censored(self, written: str) -> Method[Any]:
        """Return the method for a response that is written with `Surv` or `between`."""
        instead = "bayes-hazard, cox" if written == "Surv" else "bayes-linear, tobit"
        raise InputError(
            f"The {self.name} model takes no {written}(). Use {instead}, weibull or lognormal."
        )

    def for_terms(self, layout: Layout) -> Method[Any]:
        """Return the method for a formula that has these terms."""
        return self

    def rereads(self) -> bool:
        """Say whether the caller should keep blocks that are costly to make, for a further pass."""
        return False

    def centres_powers(self, layout: Layout) -> bool:
        """Say whether the fit is the same in centred powers as in raw ones."""
        return False

    def uses_cross_products(self, layout: Layout) -> bool:
        """Say whether it squares the design's condition number, as every latent model does."""
        return self.takes_scales() or self.has_baseline

    def has_leave_one_out(self) -> bool:
        return False

    def _with_leave_one_out(self, fit: F, source: Source) -> F:
        """Add the exact leave-one-out statistics, or say why there are none."""
        from linbayes.core.inference.leave_one_out import with_leave_one_out

        if self.row_design.sampled:
            raise InputError(
                "Under sampling weights, leave-one-out has no exact form. Use validate."
            )
        if visits := source.layout.visits:
            raise InputError(f"With {visits.name}, a subject is left out whole. Use validate.")
        if source.layout.noise:
            raise InputError("With a model of the noise, leave-one-out has no exact form.")
        if not self.has_leave_one_out():
            raise InputError("Exact leave-one-out exists for ols, ridge and bayes-linear only.")
        return cast(F, with_leave_one_out(linear(fit), source))


@runtime_checkable
class Checkable(Protocol):
    """A method whose approximate posterior can be tested by importance sampling."""

    def check(self, fit: Any, source: Source, draws: int, seed: int | None) -> PosteriorCheck: ...


@runtime_checkable
class Penalised(Protocol):
    """A method that has a regularisation path."""

    def path(self, fit: Any, layout: Layout) -> tuple[PenaltyPath, Vector]:
        """Return the first response's slopes against the penalty, and the sd of each column."""

    @property
    def alpha_name(self) -> str:
        """The statistic that holds the fit's own penalty, in the units of the path's."""


def checkable(method: Method[Any]) -> Checkable:
    """Return the method if its posterior can be checked, and otherwise say why not."""
    if not isinstance(method, Checkable):
        raise InputError(f"check tests an approximate posterior, and {method.name} has none.")
    if method.sandwiched:
        raise InputError(
            "check tests the model's own posterior, and this one has a sandwich in its place. "
            'Check the fit that has errors="classical".'
        )
    return method


def penalised(method: Method[Any]) -> Penalised:
    if not isinstance(method, Penalised):
        raise InputError("Only ridge and lasso have a regularisation path.")
    return method


def spans_rows(problem: LeastSquaresProblem, n_rows: int) -> bool:
    """Say whether the terms can fit this many distinct rows exactly."""
    return problem.span.rank + problem.layout.intercept >= n_rows


def require_one_response(layout: Layout, what: str) -> None:
    if len(layout.outcomes) > 1:
        raise InputError(
            f"{what} takes one response. Fit {listing(layout.outcomes)} one at a time."
        )


def scale_sentences(
    layout: Layout, how: str = "have half-t priors, and are integrated out"
) -> list[str]:
    """Return a summary's sentences about the hyperparameters. `how` says how they are fitted."""
    terms = {"groups": layout.plain_groups, "series": layout.paths}
    kinds = [kind for kind, present in terms.items() if present]
    kinds += dict.fromkeys(smooth.kind for smooth in layout.smooths)
    how = "are learned from the rows" if FLEX in kinds else how
    sentences = [f"The scales of the {listing(kinds)} {how}."] if kinds else []
    of_series = (sentence for series in layout.paths for sentence in process_of(series).sentences)
    sentences += dict.fromkeys(of_series)
    if layout.lines:
        sentences.append(
            "A smooth's own column is only its straight part. Plot it to see the whole."
        )
    return sentences


def refuse_update(name: str, why: str) -> InputError:
    """Return the error for an update. `why` names what is learned, as in "each scale is"."""
    return InputError(
        f"This {name} fit can't be updated: {why} learned from all the rows at once, and it keeps "
        "no summary of them. Refit on all the rows."
    )
