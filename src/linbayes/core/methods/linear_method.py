"""What the methods for a Gaussian response share, all of which work from the rows' moments."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from linbayes.core.families.family import Family
from linbayes.core.families.gaussian import Gaussian
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.fits.repeats import Repeats, track_repeats
from linbayes.core.methods.method import Method, spans_rows
from linbayes.core.solvers.absorbed import Absorbed
from linbayes.core.solvers.problem import LeastSquaresProblem
from linbayes.core.summaries.blocks import Source, less_offset
from linbayes.core.summaries.fingerprints import Fingerprints
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.levels import summarise_levels
from linbayes.core.summaries.moments import Moments, summarise
from linbayes.errors import InputError, listing


@dataclass(frozen=True)
class LinearMethod(Method[RegressionFit]):
    """A method that fits a Gaussian response from the moments of the rows."""

    @property
    def se(self) -> str | None:
        """The column of known standard errors, which makes the rows' weights 1 / se²."""
        return self.row_design.weights if self.row_design.weight_type == "se" else None

    @property
    def known_sigma(self) -> float | None:
        return None if self.se is None else 1.0

    def require_one_noise(self, **others: object) -> None:
        """Refuse known standard errors beside any of these other options about the noise."""
        given = [name for name, value in others.items() if value is not None]
        if self.se is not None and given:
            raise InputError(f"se gives each row's noise, so it can't go with {listing(given)}.")

    def require_beside_visits(self, layout: Layout) -> None:
        """Refuse the options and the terms that can't go with us(visit | id), if it has that."""
        if layout.visits:
            from linbayes.core.methods.visits import require_beside_visits

            require_beside_visits(self, layout)

    @property
    def response_family(self) -> Family:
        return Gaussian()

    def run(
        self,
        source: Source,
        previous: RegressionFit | None = None,
        *,
        loo: bool = False,
        **how: Any,
    ) -> RegressionFit:
        source = source.map(less_offset) if source.layout.offset else source
        fit = super().run(source, previous, loo=loo, **how)
        return fit if self.se is None else _with_known_errors(fit)

    def largest_array(self, layout: Layout, n_rows: int | None) -> int:
        return layout.n_slopes**2 if self.takes_scales() else 0

    def _fits_noise_to_rows(self, layout: Layout) -> bool:
        return layout.noise is not None and super()._fits_noise_to_rows(layout)

    def absorbed(self, source: Source, previous: RegressionFit | None) -> Absorbed | None:
        """Summarise all the rows by the levels of a large category, if there is one to absorb."""
        if (large := source.layout.large) is None or (previous and previous.levels is None):
            return None
        levels = summarise_levels(source, large, previous.levels if previous else None)
        return Absorbed(levels, source.layout, large, self.precisions)

    def summarised(
        self, source: Source, previous: RegressionFit | None, absorbed: Absorbed | None = None
    ) -> LeastSquaresProblem:
        """Return the least-squares problem of these rows and those of any earlier fit."""
        if absorbed:
            return LeastSquaresProblem(absorbed.levels.expanded(), source.layout, self.precisions)
        earlier = previous.moments_of_all_rows() if previous else None
        return LeastSquaresProblem(summarise(source, earlier), source.layout, self.precisions)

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
            precisions=not self.weights_repeat,
            all_rows=all_rows,
            earlier=previous.repeats if previous else None,
            earlier_summary=lambda: previous and previous.moments_of_all_rows(),
        )

    def interpolated(self, repeats: Repeats | None, layout: Layout) -> LeastSquaresProblem | None:
        """Return the distinct rows' problem, if some repeat and the terms can fit them all."""
        if repeats is None or not isinstance(repeats.distinct_rows, Moments):
            return None
        problem = LeastSquaresProblem(repeats.distinct_rows, layout, self.precisions)
        return problem if spans_rows(problem, len(repeats.fingerprints)) else None

    def has_leave_one_out(self) -> bool:
        return True

    def describe(self, fit: RegressionFit, layout: Layout) -> list[str]:
        """Say what known errors or precisions mean for sigma, and if R-squared is uncentred."""
        sentences = []
        if visits := layout.visits:
            sentences.append(
                f"The rows of each {visits.subject} have an unstructured covariance (an MMRM). "
                "Whether a visit is missed may depend on the subject's earlier responses, but not "
                "on the missed one. A row is predicted from its own columns, unless predict is "
                "given its subject's other visits as history."
            )
        if self.se is not None:
            sentences.append(
                f"Each row has the known standard error in {self.se}. A new row without one is a "
                "true value."
            )
        elif fit.precisions:
            spread = "each visit's sd" if layout.visits else "sigma"
            sentences.append(f"Weights are precisions, so {spread} is that of a row of weight 1.")
        if "r_squared" in fit.responses[0].stats and not (layout.intercept or fit.spans_constant):
            sentences.append(
                "With no intercept, R-squared is uncentred: it compares the fit with zero."
            )
        return sentences


def _with_known_errors(fit: RegressionFit) -> RegressionFit:
    """Mark a fit whose rows have known standard errors, and so no σ to report."""
    responses = (
        replace(
            response, stats={key: value for key, value in response.stats.items() if key != "sigma"}
        )
        for response in fit.responses
    )
    return replace(fit, responses=tuple(responses), known_errors=True)
