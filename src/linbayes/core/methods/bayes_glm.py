"""Bayesian regression in any family, with its dispersion and other scales integrated out."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from linbayes.core.common.notices import Notice
from linbayes.core.families.scalar import Scalar
from linbayes.core.fits.fit import with_constant
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.fits.scaled import ScaledFit
from linbayes.core.inference.check import PosteriorCheck
from linbayes.core.linalg.arrays import capped_exp
from linbayes.core.linalg.span import varies
from linbayes.core.methods.glm import FamilyMethod
from linbayes.core.methods.latent import (
    WAYS,
    Posed,
    outline_of,
    prior_sentence,
    with_level_columns,
)
from linbayes.core.methods.method import refuse_update, scale_sentences
from linbayes.core.priors.learned import DensePrior, LearnedPrior
from linbayes.core.priors.stated import Prior, names_a_power, prior_positions
from linbayes.core.solvers.family_scales import FamilyScales
from linbayes.core.solvers.gaussian_scales import require_replicates
from linbayes.core.summaries.blocks import (
    Block,
    Source,
    less_offset,
    weighted_sum,
    with_flat_response,
)
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.levels import summarise_levels
from linbayes.errors import InputError, counted, listing

_LOOSE = 6.0  # the variance of a training row's log mean, past which a Gaussian describes it badly


@dataclass(frozen=True)
class BayesFamily(FamilyMethod):
    prior: Prior | None
    method: str

    def takes_scales(self) -> bool:
        return True

    def centres_powers(self, layout: Layout) -> bool:
        return self.prior is None or not names_a_power(self.prior, layout)

    def describe(self, fit: RegressionFit, layout: Layout) -> list[str]:
        return [
            *super().describe(fit, layout),
            prior_sentence(self.prior, " and response" * (not self.family.log_link)),
            *scale_sentences(layout),
            f"The posterior is given by {WAYS[fit.method]}.",
        ]

    def largest_array(self, layout: Layout, n_rows: int | None) -> int:
        return 0 if layout.large and self.prior is None else layout.n_slopes**2

    def _rows(self, source: Source) -> Source:
        in_units = source.layout.offset and not self.family.log_link
        return (source.map(less_offset) if in_units else source).kept()

    def check(
        self, fit: RegressionFit, source: Source, draws: int, seed: int | None
    ) -> PosteriorCheck:
        if fit.levels is not None:
            posed = Posed.by_level(self.family, self._rows(source), fit.method)
            return posed.check(replace(posed.fit(), moments=fit.levels.pooled()), draws, seed)
        posed = Posed.of(self.family, self._rows(source), self.prior, fit.method)
        return posed.check(fit, draws, seed)

    def fit(self, source: Source, previous: RegressionFit | None = None) -> RegressionFit:
        layout = source.layout
        if previous is not None and (layout.has_scales or self.family.dispersion_name):
            raise refuse_update(self.name, f"{self.family.dispersion_name or 'each scale'} is")
        source = self._rows(source)
        names_intercept = self.prior is not None and 0 in prior_positions(self.prior, layout)
        self.checked_sums(source, zeros=previous is not None or names_intercept)
        if previous is not None:
            return self._updated(source, previous)
        if layout.large and self.prior is None:
            fit = with_level_columns(Posed.by_level(self.family, source, self.method).fit(), layout)
            levels = summarise_levels(source, layout.large)
            return self._with_doubts(replace(fit, moments=None, levels=levels), source)
        posed = Posed.of(self.family, source, self.prior, self.method)
        if not self.family.log_link:
            require_replicates(layout, posed.problem.n)
        return self._with_doubts(posed.fit(), source)

    def _updated(self, source: Source, previous: RegressionFit) -> RegressionFit:
        """The posterior so far is the prior."""
        layout, outline = source.layout, outline_of(source)
        root = previous.require_posteriors()[0].root(classical=False)
        moments = previous.require_moments("can't be updated").merge(outline.moments)
        woken = (
            ~root[1:].any(axis=1) & varies(moments.factor, moments.mean * moments.weight**0.5)[:-1]
        )
        if woken.any():
            raise InputError(
                f"{listing(np.array(layout.names)[woken])} didn't vary in the earlier rows, and so "
                "has "
                "no prior to update. Refit on all the rows."
            )
        size = root.shape[1]
        dense = DensePrior(previous.responses[0].centred, root, np.ones(size), (None,) * size)
        prior = LearnedPrior(dense, layout, outline)
        problem = FamilyScales.of(self.family, source, prior, previous.centre, self.method, 1.0)
        fit = self._with_doubts(Posed(problem, previous.centre).fit(), source)
        (response,), earlier = fit.responses, previous.responses[0].stats["log_evidence"]
        return replace(
            fit,
            responses=(replace(response, stats=with_constant(response.stats, earlier)),),
            moments=moments,
            n_rows=moments.n_rows,
            weight=moments.weight,
            improper=previous.improper,
        )

    def _with_doubts(self, fit: ScaledFit, source: Source) -> ScaledFit:
        if not self.family.counts:
            return fit
        *sums, loose = source.total(partial(_doubt_sums, self.family, fit))
        texts = [self.family.doubt(*sums)]
        limit = self.family.limit()
        if limit and sums[0] <= 0 and not source.layout.groups:
            texts.append("The counts show no overdispersion, so this is close to the Poisson fit.")
        if loose:
            texts.append(
                f"The terms single out {counted(loose, 'row')} whose counts are all zero. The "
                "posterior "
                "is far from Gaussian there, so their means and upper ends are too high. State a "
                "tighter Prior for those terms."
            )
        return replace(fit, notices=(*fit.notices, *(Notice("data", t) for t in texts if t)))


def _doubt_sums(family: Scalar, fit: ScaledFit, block: Block) -> tuple[float, ...]:
    totals = np.zeros(4)
    for rows in with_flat_response(block).pieces(width=fit.width):
        mean = capped_exp(fit.score(rows, 0))
        terms = np.column_stack([*family.excess(rows.y, mean), mean])
        totals[:3] += weighted_sum(terms, rows.weight)
        if not rows.groups and len(suspects := np.flatnonzero((rows.y == 0) & (mean < 0.05))):
            spread = fit.posterior.of_rows(rows.take(suspects), fit.centre)
            totals[3] += (spread.std() ** 2 > _LOOSE).sum()
    return tuple(totals.tolist())
