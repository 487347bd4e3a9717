"""The `Method` protocol: a way of fitting, with its options. The registry checks and sets them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar, runtime_checkable

import numpy as np

from linbayes.core.common.row_design import RowDesign
from linbayes.core.families.binomial import Binomial
from linbayes.core.families.family import Family
from linbayes.core.families.gaussian import Gaussian
from linbayes.core.fits.fit import Fit
from linbayes.core.fits.regression import PenaltyPath, RegressionFit
from linbayes.core.fits.repeats import Repeats, track_repeats
from linbayes.core.inference.check import PosteriorCheck
from linbayes.core.linalg.arrays import Vector
from linbayes.core.methods import registry
from linbayes.core.methods.aliased import aliased_in_fit
from linbayes.core.priors.registry import process_of
from linbayes.core.solvers.absorbed import Absorbed
from linbayes.core.solvers.problem import Problem
from linbayes.core.solvers.start import Tally
from linbayes.core.summaries.blocks import Block, Source, less_offset
from linbayes.core.summaries.bounds import is_exact
from linbayes.core.summaries.fingerprints import Fingerprints, fingerprints, first_copies
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.levels import summarise_levels
from linbayes.core.summaries.moments import Moments, summarise
from linbayes.errors import InputError, listing, quoted

F = TypeVar("F", bound=Fit)

BY_LAPLACE = "maximise the likelihood, by Laplace's approximation"


@dataclass(frozen=True)
class Method(ABC, Generic[F]):
    name: str
    errors: str = field(default="classical", kw_only=True)
    row_design: RowDesign = field(default=RowDesign(), kw_only=True)

    # The models to use for groups and smooths, with the most general last.
    with_scales: ClassVar[tuple[str, ...]] = ("reml", "bayes-linear")
    has_baseline: ClassVar[bool] = False  # of the hazard, in place of an intercept
    has_pieces: ClassVar[bool] = False  # of time, within which that is level
    is_ordinal: ClassVar[bool] = False

    @property
    @abstractmethod
    def response_family(self) -> Family: ...

    @property
    def entry(self) -> registry.Entry:
        """What the registry says of its model."""
        return registry.MODELS[self.name]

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
        """For a row of weight 1."""
        return None

    def n_predictors(self, layout: Layout) -> int:
        """Count the linear predictors whose coefficients share one dense matrix."""
        return 1

    def takes_scales(self) -> bool:
        return False

    def learns_scales(self, fit: F, layout: Layout) -> bool:
        """Whether some of its prior is learned from the rows."""
        return layout.has_scales

    def _require_errors(self, layout: Layout) -> None:
        """Refuse the errors that these terms, or another option, rule out."""
        rows = self.row_design
        if self.errors == "classical" and self.asks_for_sandwich:
            raise InputError(
                'errors="classical" are the model\'s own, so cluster and survey_strata would have '
                "no effect. Drop one or the other."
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
        if layout.has_scales and not self.takes_scales():
            instead = " or ".join(self.with_scales)
            what = "series" if layout.paths else "groups or smooths"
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
        """About how many numbers it will hold. 0 if the fit has a way for any width."""
        return layout.n_slopes**2

    @abstractmethod
    def fit(self, source: Source, previous: F | None = None) -> F:
        """With `previous`, the fit that has also seen these rows."""

    def run(self, source: Source, previous: F | None = None, *, loo: bool = False, **how: Any) -> F:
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

    def _with_aliases_named(self, fit: Any, source: Source) -> Any:
        if fit.regression is None or any(notice.kind == "rank" for notice in fit.notices):
            return fit
        named = tuple(aliased_in_fit(fit, source))
        return replace(fit, notices=(*fit.notices, *named)) if named else fit

    @property
    def precisions(self) -> bool:
        """Whether its weights are precisions, where by default they are counts."""
        return self.row_design.precisions

    def _fits_noise_to_rows(self, layout: Layout) -> bool:
        """Whether it learns the spread of a measurement from the rows, and keeps no summary.

        A classical model without groups is left out, since it gives the textbook's numbers.
        """
        family = self.response_family
        measured = getattr(family, "spread", None) and not (
            family.response.whole or layout.censored
        )
        return bool(measured and (self.bayesian or layout.has_scales))

    def _fit_distinct_rows(self, source: Source, **how: Any) -> Any:
        """Fit with repeats counted once, if they would otherwise show that there is no noise."""
        layout, distinct = source.layout, fingerprints(source)
        if distinct is not None and distinct.has_repeats(self.precisions):
            rows = first_copies(source, distinct, distinct.counted_once(self.precisions)).kept()
            if layout.has_scales or _spans_rows(Problem(summarise(rows), layout), len(distinct)):
                fit: Any = self.fit(rows, None, **how)
                return fit.counting_repeats_once(distinct)
        return self.fit(source, None, **how)

    def describe(self, fit: F, layout: Layout) -> list[str]:
        """The penalty, the prior and whatever else a summary should say in words."""
        return []

    def for_classes(self, classes: Sequence[str]) -> Self:
        """With its options in a form that needs no labels, which a model file can hold."""
        return self

    def for_censored(self, written: str) -> Method[Any]:
        """The method for a response that is written with `Surv` or `between`."""
        instead = "bayes-hazard, cox" if written == "Surv" else "bayes-linear, tobit"
        raise InputError(
            f"The {self.name} model takes no {written}(). Use {instead}, weibull or lognormal."
        )

    def for_terms(self, layout: Layout) -> Method[Any]:
        """The method for a formula that has these terms."""
        return self

    def rereads(self) -> bool:
        """Whether the caller should keep blocks that are costly to make, for a further pass."""
        return False

    def centres_powers(self, layout: Layout) -> bool:
        """Whether the fit is the same in centred powers as in raw ones."""
        return False

    def uses_cross_products(self, layout: Layout) -> bool:
        """Whether it squares the design's condition number, as every latent model does."""
        return self.takes_scales() or self.has_baseline

    def has_leave_one_out(self) -> bool:
        return False

    def _with_leave_one_out(self, fit: Any, source: Source) -> Any:
        from linbayes.core.inference.leave_one_out import with_leave_one_out

        if self.row_design.sampled:
            raise InputError(
                "Under sampling weights, leave-one-out has no exact form. Use validate."
            )
        if source.layout.noise:
            raise InputError("With a model of the noise, leave-one-out has no exact form.")
        if not self.has_leave_one_out():
            raise InputError("Exact leave-one-out exists for ols, ridge and bayes-linear only.")
        return with_leave_one_out(fit, source)


@runtime_checkable
class Checkable(Protocol):
    def check(self, fit: Any, source: Source, draws: int, seed: int | None) -> PosteriorCheck: ...


@runtime_checkable
class Penalised(Protocol):
    def path(self, fit: Any, layout: Layout) -> tuple[PenaltyPath, Vector]:
        """The first response's slopes against the penalty, and the sd of each column."""

    @property
    def alpha_name(self) -> str:
        """The statistic that holds the fit's own penalty, in the units of the path's."""


def checkable(method: Method[Any]) -> Checkable:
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


@dataclass(frozen=True)
class ClassMethod(Method[F]):
    """A response of classes."""

    @property
    def response_family(self) -> Family:
        return Binomial()  # more classes have the same link and the same kind of response


@dataclass(frozen=True)
class LinearMethod(Method[RegressionFit]):
    """A Gaussian response, fitted from the moments of the rows."""

    @property
    def se(self) -> str | None:
        """The column of known standard errors, which makes the rows' weights 1 / se²."""
        return self.row_design.weights if self.row_design.weight_type == "se" else None

    @property
    def known_sigma(self) -> float | None:
        return None if self.se is None else 1.0

    def require_one_noise(self, **others: object) -> None:
        given = [name for name, value in others.items() if value is not None]
        if self.se is not None and given:
            raise InputError(f"se gives each row's noise, so it can't go with {listing(given)}.")

    @property
    def response_family(self) -> Family:
        return Gaussian()

    def run(self, source: Source, previous: Any = None, *, loo: bool = False, **how: Any) -> Any:
        source = source.map(less_offset) if source.layout.offset else source
        found = super().run(source, previous, loo=loo, **how)
        return found if self.se is None else _with_known_errors(found)

    def largest_array(self, layout: Layout, n_rows: int | None) -> int:
        return layout.n_slopes**2 if self.takes_scales() else 0

    def _fits_noise_to_rows(self, layout: Layout) -> bool:
        return layout.noise is not None and super()._fits_noise_to_rows(layout)

    def absorbed(self, source: Source, previous: RegressionFit | None) -> Absorbed | None:
        if (large := source.layout.large) is None or (previous and previous.levels is None):
            return None
        levels = summarise_levels(source, large, previous.levels if previous else None)
        return Absorbed(levels, source.layout, large, self.precisions)

    def summarised(
        self, source: Source, previous: RegressionFit | None, absorbed: Absorbed | None = None
    ) -> Problem:
        if absorbed:
            return Problem(absorbed.levels.expanded(), source.layout, self.precisions)
        earlier = previous.moments_of_all_rows() if previous else None
        return Problem(summarise(source, earlier), source.layout, self.precisions)

    def with_repeats(
        self,
        source: Source,
        previous: RegressionFit | None,
        distinct: Fingerprints | None,
        all_rows: Callable[[], Moments],
    ) -> Repeats | None:
        """Track the repeats among the earlier fit's rows and the source's `distinct` ones."""
        if previous is not None and previous.repeats is None:
            return None
        return track_repeats(
            source,
            distinct,
            summarise,
            precisions=self.precisions,
            all_rows=all_rows,
            earlier=previous.repeats if previous else None,
            earlier_summary=lambda: previous and previous.moments_of_all_rows(),
        )

    def interpolated(self, repeats: Repeats | None, layout: Layout) -> Problem | None:
        """Return the distinct rows' problem, if some repeat and the terms can fit them all."""
        if repeats is None or not isinstance(repeats.distinct_rows, Moments):
            return None
        problem = Problem(repeats.distinct_rows, layout, self.precisions)
        return problem if _spans_rows(problem, len(repeats.fingerprints)) else None

    def has_leave_one_out(self) -> bool:
        return True

    def describe(self, fit: RegressionFit, layout: Layout) -> list[str]:
        sentences = []
        if self.se is not None:
            sentences.append(
                f"Each row has the known standard error in {self.se}. A new row without one is a "
                "true value."
            )
        elif fit.precisions:
            sentences.append("Weights are precisions, so sigma is that of a row of weight 1.")
        if "r_squared" in fit.responses[0].stats and not (layout.intercept or fit.spans_constant):
            sentences.append(
                "With no intercept, R-squared is uncentred: it compares the fit with zero."
            )
        return sentences


def _spans_rows(problem: Problem, n_rows: int) -> bool:
    return problem.span.rank + problem.layout.intercept >= n_rows


def _with_known_errors(fit: RegressionFit) -> RegressionFit:
    """It has no σ to report."""
    each = (
        replace(r, stats={k: v for k, v in r.stats.items() if k != "sigma"}) for r in fit.responses
    )
    return replace(fit, responses=tuple(each), known_errors=True)


def require_one_response(layout: Layout, what: str) -> None:
    if len(layout.outcomes) > 1:
        raise InputError(
            f"{what} takes one response. Fit {listing(layout.outcomes)} one at a time."
        )


def require_two_classes(source: Source, tally: Tally) -> None:
    present = np.flatnonzero(tally.weights)
    if len(present) < 2:
        raise InputError(
            f"The response has only one class, {quoted(source.layout.outcomes[present[0]])}, "
            "among the rows used. A classifier needs at least two."
        )


def scale_sentences(
    layout: Layout, how: str = "have half-t priors, and are integrated out"
) -> list[str]:
    terms = {"groups": layout.plain_groups, "series": layout.paths, "smooths": layout.smooths}
    kinds = [kind for kind, present in terms.items() if present]
    sentences = [f"The scales of the {listing(kinds)} {how}."] if kinds else []
    of_series = (sentence for series in layout.paths for sentence in process_of(series).sentences)
    sentences += dict.fromkeys(of_series)
    if layout.lines:
        sentences.append(
            "A smooth's own column is only its straight part. Plot it to see the whole."
        )
    return sentences


def refuse_update(name: str, why: str) -> InputError:
    return InputError(
        f"This {name} fit can't be updated: {why} learned from all the rows at once, and it keeps "
        "no summary of them. Refit on all the rows."
    )


def count_events(source: Source) -> dict[str, float]:
    """Of a censored response. It is refused if every row is open on one and the same side."""
    if not source.layout.censored:
        return {}
    weight, exact, closed_above, closed_below = source.total(_closed_sides)
    name, counts = source.layout.outcomes[0], source.layout.censored == "Surv"
    if not closed_above and counts:
        raise InputError(
            f"{name} has no events: every row is censored, so there is nothing to fit."
        )
    if not (closed_above and closed_below):
        raise InputError(
            f"{name} is open on the same side in every row, so there is nothing to fit."
        )
    count = exact if counts else weight - exact
    return {"n_events" if counts else "n_censored": int(count) if count.is_integer() else count}


def _closed_sides(block: Block) -> tuple[float, ...]:
    assert block.bounds is not None
    bounds = block.bounds
    each = [
        np.ones(len(block)),
        is_exact(bounds),
        np.isfinite(bounds["high"]),
        np.isfinite(bounds["low"]),
    ]
    return tuple(block.weighted(np.array(each, float)).sum(axis=1).tolist())
