"""Maximum likelihood for a family of numbers, with classical inference."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, cast

from linbayes.core.families.multiplicative import Multiplicative
from linbayes.core.families.univariate import UnivariateFamily
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.latent.gaussian_evidence import require_replicates
from linbayes.core.methods.event_counts import count_events
from linbayes.core.methods.family_method import FamilyMethod
from linbayes.core.methods.laplace import estimated_scale_sentences, with_errors
from linbayes.core.methods.pearson import PEARSON, with_pearson_errors
from linbayes.core.methods.plain_glm import PlainGlm
from linbayes.core.methods.precisions import pearson_factor
from linbayes.core.summaries.blocks import Source
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.moments import check_square_fits
from linbayes.errors import InputError


@dataclass(frozen=True)
class MaximumLikelihood(FamilyMethod):
    """A classical fit. With one predictor and no groups or smooths, it follows R's `glm`."""

    is_joint: ClassVar[bool] = False  # it always takes the observed information in all parameters
    is_restricted: ClassVar[bool] = False  # the mean's plain coefficients are integrated out too

    @property
    def censors(self) -> bool:
        return self.is_joint and super().censors

    def centres_powers(self, layout: Layout) -> bool:
        return True

    def describe(self, fit: RegressionFit, layout: Layout) -> list[str]:
        scales = estimated_scale_sentences(fit, layout)
        pearson = [PEARSON] if self._takes_pearson_errors(layout) else []
        return [*super().describe(fit, layout), *scales, *pearson]

    def _takes_pearson_errors(self, layout: Layout) -> bool:
        is_plain = not (layout.has_scales or layout.formulas or self.sandwiched)
        return is_plain and (self.power is not None or isinstance(self.family, Multiplicative))

    def fit(self, source: Source, previous: RegressionFit | None = None) -> RegressionFit:
        if not self._takes_pearson_errors(source.layout):
            return super().fit(source, previous)
        source = source.kept()
        fit = super().fit(source, previous)
        return fit if fit.no_intervals else with_pearson_errors(fit, source, self.row_design)

    def fit_family(self, source: Source, previous: RegressionFit | None) -> RegressionFit:
        """Maximise the likelihood: as a plain GLM if it is one, and else as a latent model."""
        if previous is not None:
            raise InputError(
                f"A {self.name} fit keeps no summary of its rows, so it can't be updated. Refit on "
                "all the rows."
            )
        layout, source = source.layout, self.rows(source)
        check_square_fits(layout.n_slopes, f"The {self.name} model")
        n_rows, weight, level = self.checked_sums(source)
        model = self.compound(source)
        if self.is_joint or layout.has_scales or model.stacking.names:
            if self.family.link.linear:
                require_replicates(layout, weight)
            counts = count_events(source)
            fit = model.estimate(restricted=self.is_restricted, errors=self.errors)
            return with_errors(fit.with_statistics([counts]), self.errors)
        plain = PlainGlm(
            name=self.name,
            family=self.family,
            likelihood=cast(UnivariateFamily, self.likelihood_family(layout)),
            sandwiched=self.sandwiched,
            n_rows=n_rows,
            weight=weight,
            pearson_factor=pearson_factor(source) if self.precisions else 1.0,
        )
        return plain.fit(source, level)


@dataclass(frozen=True)
class JointLikelihood(MaximumLikelihood):
    """A classical fit of a family that R's `glm` lacks, or that may be censored."""

    is_joint = True


@dataclass(frozen=True)
class JointRestricted(JointLikelihood):
    """`reml` by Laplace's approximation, for a noise that has groups, smooths or a sandwich."""

    is_restricted = True

    def describe(self, fit: RegressionFit, layout: Layout) -> list[str]:
        how = "maximise the restricted likelihood, by Laplace's approximation"
        scales = estimated_scale_sentences(fit, layout, how)
        return [*FamilyMethod.describe(self, fit, layout), *scales]
