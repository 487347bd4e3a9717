"""Fitting a family of numbers with its further predictors, by its posterior or its likelihood."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple, cast

import numpy as np

from linbayes.common.arrays import row_squares
from linbayes.common.notices import Notice
from linbayes.core.families.additive import Additive
from linbayes.core.families.composed import composed
from linbayes.core.families.edges import Edged
from linbayes.core.families.joint import CompoundFamily
from linbayes.core.families.ordinal import LOWER_CUT, UPPER_CUT
from linbayes.core.families.precisions import WithPrecisions
from linbayes.core.families.response import Response
from linbayes.core.families.tweedie import Tweedie
from linbayes.core.families.univariate import OnePredictor, UnivariateFamily
from linbayes.core.fits.distributional import Distributional, tweedie_power
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.methods.aliased import further_rows
from linbayes.core.methods.finite import UNBOUNDED
from linbayes.core.methods.laplace import (
    flat_prior,
    likelihood_statistics,
    without_scales,
)
from linbayes.core.methods.latent_prior import (
    prior_for_rows,
    summarise_columns,
    with_smooths_and_shift,
)
from linbayes.core.methods.stacked import PlainPrior, StackedModel
from linbayes.core.posterior.classical import is_maximum_likelihood
from linbayes.core.posterior.conditionals import Conditionals
from linbayes.core.posterior.gaussian_mixture import GaussianMixture
from linbayes.core.priors.default import SLOPE_SD
from linbayes.core.priors.learned import weak_prior
from linbayes.core.priors.stated import Prior
from linbayes.core.summaries.blocks import Block, Source
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.stacking import Stacking
from linbayes.errors import InputError, listing

# The sds of a slope and of the intercept. Rows say little about a rate of extra zeros near 0.
_SDS = {"noise": (SLOPE_SD, math.inf), "hurdle": (SLOPE_SD, 10.0), "zeros": (1.5, 1.5)}
_POWER_SD = 1.7  # which makes the power nearly uniform
_LEAST_FIRST_DISPERSION = 1e-4
_NO_DISPERSION = 1e-5  # the share that it adds to a typical count's variance


class _Sums(NamedTuple):
    """The weight of all rows and of those at each end of the response's range, and its totals."""

    weight: float
    at_low: float
    at_high: float
    total: float
    squares: float

    @property
    def mean(self) -> float:
        return self.total / self.weight


def _block_sums(response: Response, block: Block) -> tuple[float, ...]:
    y = block.y.reshape(len(block))
    terms = np.array([np.ones(len(y)), y == response.low, y == response.high, y, y * y])
    return tuple(block.weighted(terms).sum(axis=1).tolist())


@dataclass(frozen=True)
class CompoundModel:
    """A family's rows, with a predictor for the mean and for each further formula or constant."""

    name: str
    family: UnivariateFamily
    likelihood: OnePredictor  # that family, or its censored form
    source: Source
    # Whether the level of the noise is a coefficient with a flat prior, in place of a scale.
    free_level: bool = False
    precisions: bool = False  # whether the rows have them

    @cached_property
    def _sums(self) -> _Sums:
        return _Sums(*self.source.total(partial(_block_sums, self.family.response)))

    @cached_property
    def stacking(self) -> Stacking:
        """The predictors. An end of the response's range has a cut point only if it has rows."""
        closed = self.family.response.closed
        constants = self.family.constants(
            closed and self._sums.at_low > 0, closed and self._sums.at_high > 0
        )
        return Stacking.of(
            self.source.layout, constants, len({LOWER_CUT, UPPER_CUT} & set(constants))
        )

    @property
    def _typical(self) -> float:
        """The response about which a Tweedie dispersion is held while its power moves, or 1."""
        return self._sums.mean if isinstance(self.family, Tweedie) else 1.0

    @property
    def _first_dispersion(self) -> float | None:
        """A Tweedie dispersion that would explain all the variance, or all the zeros.

        At one that is too small the power falls towards 1, where the density has many peaks.
        """
        if not isinstance(self.family, Tweedie):
            return None
        weight, zeros, _, total, squares = self._sums
        by_variance = max(weight * squares / total**2 - 1, _LEAST_FIRST_DISPERSION)
        return min(by_variance, 2 / math.log(weight / zeros)) if zeros else by_variance

    def _require_rows(self) -> None:
        """Refuse rows that leave some predictor nothing to be fitted to."""
        weight, low, high, *_ = self._sums
        layout = self.source.layout
        for option in {"zeros", "hurdle"} & layout.formulas.keys():
            if not low:
                raise InputError(
                    f"{layout.outcomes[0]} has no zeros, so {option}= has nothing to model. "
                    "Drop it."
                )
        if isinstance(link := self.family.link, Edged) and self.stacking.n_cuts:
            raise InputError(
                f'{layout.outcomes[0]} is exactly 0 or 1 in some rows, and link="{link.name}" '
                "can't say how likely that is. Drop link, and ask effects for the effect."
            )
        if self.precisions and self.stacking.n_cuts:
            raise InputError(
                f"{layout.outcomes[0]} is exactly 0 or 1 in some rows, and a precision can't say "
                "how likely that is. For successes out of trials, give cbind(successes, failures) "
                'to bayes-logistic. Otherwise drop the weights, and put their log in noise="...".'
            )
        if low + high >= weight and self.stacking.names:
            what = "0 or 1" if high else "zero"
            raise InputError(
                f"{layout.outcomes[0]} is {what} in every row, so {self.name} has nothing to fit."
            )

    def model(self, stated: Prior | None, method: str, *, flat: bool = False) -> StackedModel:
        """Return the latent model, with `flat` priors if it is to be maximised."""
        self._require_rows()
        source = self.source
        base = self.likelihood
        design = None
        if flat:
            mean, design = flat_prior(
                source, in_units=base.link.linear or isinstance(base, Additive)
            )
        else:
            mean = prior_for_rows(base, source, stated)
        parts = [PlainPrior.of(mean, design)]
        parts += (
            self._part(number, name, formula, flat, mean.unit)
            for number, (name, formula) in enumerate(source.layout.formulas.items())
        )
        for name in self.stacking.names[len(parts) - 1 :]:
            sd = _POWER_SD if name == "power" else base.link.intercept_sd  # else it is a cut point
            is_learned = not (isinstance(base, Tweedie) and base.has_given_power)
            part = PlainPrior.constant(sd, flat=flat)
            parts.append(part if is_learned else replace(part, dense=part.dense.without_level()))
        if isinstance(base, Tweedie):
            base = replace(base, typical=self._typical)
        if self.precisions:
            base = WithPrecisions(base=base)
        # Alone, a family gives only the positive part of its curvature.
        family = (
            composed(base, self.stacking.names) if len(parts) > 1 or not base.log_concave else base
        )
        if "noise" in self.stacking.names and not flat:
            noise_unit = mean.unit if base.link.linear else 1.0
            family = replace(cast(CompoundFamily, family), noise_unit=noise_unit)
        stacked = StackedModel.of(
            family,
            source,
            self.stacking,
            parts,
            method,
            mean.unit,
            free_noise_level=self.free_level,
        )
        problem = replace(stacked.model.problem, first_dispersion=self._first_dispersion)
        return replace(stacked, model=replace(stacked.model, problem=problem))

    def _part(self, number: int, name: str, layout: Layout, flat: bool, unit: float) -> PlainPrior:
        """Return the prior of a further formula, given the `unit` of the mean's predictor.

        The intercept of the noise is the family's own dispersion, which has its own prior.
        """
        rows = replace(self.source.map(partial(further_rows, number)), layout=layout)
        design = None
        if flat:
            prior, design = flat_prior(rows)
        else:
            columns = summarise_columns(rows)
            slope_sd, intercept_sd = _SDS[name]
            weight, zeros = self._sums.weight, self._sums.at_low
            dense = weak_prior(
                columns.moments,
                layout.plain,
                None,
                size=slope_sd / SLOPE_SD,
                intercept_sd=intercept_sd,
                n_informative=weight if name == "noise" else min(zeros, weight - zeros),
            )
            prior = with_smooths_and_shift(dense, layout, columns, rows.sparse)
            # All the learned scales are multiplied by the mean's unit, which isn't this one's.
            units = [1.0 if owner is None else unit for owner in prior.dense.owners]
            prior = replace(prior, dense=replace(prior.dense, basis=prior.dense.basis / units))
        return PlainPrior.of(prior, design, level=name != "noise" or self.free_level)

    def posterior(self, stated: Prior | None, method: str) -> RegressionFit:
        """Return the Bayesian fit."""
        stacked = self.model(stated, method)
        fit = stacked.model.fit(widen=stated is None)
        return self._finished(_as_if_a_scale(fit, stacked) if self.free_level else fit)

    def estimate(self, *, restricted: bool = False, errors: str = "") -> RegressionFit:
        """Return the fit by maximum likelihood or, if `restricted`, by REML."""
        stacked = self.model(None, "laplace", flat=True)
        limit = self.family.limit()
        if limit is None:
            n_flat = int((stacked.parts[0].dense.precision == 0).sum())
            maximum = stacked.maximum(integrated=n_flat if restricted else 0, errors=errors)
        else:
            least = math.log(_NO_DISPERSION / (1 + self._sums.mean)) / 2
            maximum = stacked.maximum(exact=least, errors=errors)
            if maximum.mode.point[0] < least + 1:
                return self._at_limit(*limit, errors)
        fit = replace(stacked.estimated(self.name, maximum, errors), family=self.family)
        if restricted:  # its likelihood is then in units of its own, and compares with no other
            sigma = {"sigma": fit.responses[0].stats["sigma"]}
            fit = replace(fit, responses=(replace(fit.responses[0], stats=sigma),))
        if self.stacking.names:
            fit = replace(fit, notices=(*fit.notices, *self._boundaries(fit, stacked)))
            return self._finished(fit)
        return fit if self.source.layout.has_scales else without_scales(fit)

    def _at_limit(self, family: UnivariateFamily, text: str, errors: str) -> RegressionFit:
        """Fit the family that this one becomes with no dispersion, and warn with `text`."""
        if "noise" in self.stacking.names:
            raise InputError("The counts show no overdispersion, so noise= has nothing to model.")
        fit = replace(self, family=family, likelihood=family).estimate(errors=errors)
        (response,) = fit.responses
        posterior = replace(fit.posterior, dispersions=np.zeros(1))
        assert self.family.dispersion_parameter is not None
        stats = response.stats | {self.family.dispersion_parameter.name: math.inf}
        stats |= likelihood_statistics(
            stats["log_likelihood"], int(stats["n_parameters"]) + 1, fit.n
        )
        return replace(
            fit,
            responses=(replace(response, posterior=posterior, stats=stats),),
            family=self.family,
            dispersion_root=np.zeros(posterior.root(classical=True).shape[1]),
            notices=(*fit.notices, Notice("data", text)),
        )

    def _boundaries(self, fit: RegressionFit, stacked: StackedModel) -> Iterator[Notice]:
        """Warn of a power or a rate of extra zeros whose estimate is at an end of its range."""
        root = fit.posterior.root(classical=True)
        for name, place, part in zip(
            self.stacking.names, self.stacking.places[1:], stacked.parts[1:], strict=True
        ):
            if name == "power" and row_squares(root[place.start]) > UNBOUNDED**2:
                yield Notice(
                    "data",
                    "The power is at an end of its range. Try another model.",
                )
            if name == "zeros" and part.design is not None:
                columns = np.array(part.design.layout.names)[
                    part.design.unbounded(root[place], 1.0)
                ]
                if len(columns) or part.design.has_unbounded_intercept(root[place]):
                    yield Notice(
                        "data",
                        "The fit lands on no extra zeros"
                        + (f" for some or all values of {listing(columns)}" if len(columns) else "")
                        + ", so the coefficients of zeros= have no finite estimate. Drop or "
                        f"shorten that formula, or use bayes-{self.name}.",
                    )

    def _finished(self, fit: RegressionFit) -> RegressionFit:
        """Give a latent fit its outcome and statistics, with the dispersion in the user's units."""
        names = self.stacking.names
        typical = self._typical
        outcome = Distributional(1.0 if "noise" in names else typical)
        fit = replace(fit, family=self.family, several=self.stacking, outcome=outcome)
        stats = {}
        factor = 1.0
        if (power := tweedie_power(fit)) is not None:
            factor = typical ** (2 - power)
            stats = {
                "dispersion": factor * fit.responses[0].stats["dispersion"],
                "power": power,
            }
        if names != ("noise",) and (count := self._sums.at_low + self._sums.at_high):
            stats["n_at_ends" if self._sums.at_high else "n_zeros"] = (
                int(count) if count.is_integer() else count
            )
        fit = fit.with_statistics([stats])
        if "noise" not in names:
            return fit
        return _with_noise_level(fit, self.stacking.whole(self.source.layout), factor)


def _as_if_a_scale(fit: RegressionFit, stacked: StackedModel) -> RegressionFit:
    """Give a fit with a free level the statistics that it would have with σ as a scale."""
    (response,) = fit.responses
    noise = stacked.parts[1]
    layout = stacked.model.problem.layout.further[0][0]
    assert noise.columns is not None and fit.scales is not None
    level, *slopes = response.centred[stacked.stacking.places[1]]
    ratio = math.exp(level + (noise.columns.means(layout) - noise.shift) @ slopes)
    between = sum(fit.scales.shares.values())
    total = between + (1 - between) * ratio**2
    shares = {name: share / total for name, share in fit.scales.shares.items()}
    stats = {
        "sigma": ratio * response.stats["sigma"],
        "log_evidence": response.stats["log_evidence"] + math.log(2),  # dσ²/σ² = 2 d log σ
    }
    improper = " and ".join(filter(None, [fit.improper, "a 1/σ² prior on the noise"]))
    fit = replace(fit, scales=replace(fit.scales, shares=shares), improper=improper)
    return fit.with_statistics([stats])


def _level_as_intercept(
    posterior: GaussianMixture, intercept: int, factor: float
) -> GaussianMixture:
    """Move each node's dispersion, times this factor, into the coefficient at `intercept`."""
    mean = posterior.nodes.mean
    place = slice(intercept, intercept + 1)
    moved = mean.plain(place) + np.log(factor * posterior.dispersions)[:, None] / 2
    integrated = posterior.integrated
    if integrated is not None:
        integrated = _level_as_intercept(integrated, intercept, factor)
    return replace(
        posterior,
        nodes=posterior.nodes.with_mean(mean.with_plain(place, moved)),
        dispersions=np.ones(len(posterior.dispersions)),
        integrated=integrated,
    )


def _with_noise_level(fit: RegressionFit, layout: Layout, factor: float) -> RegressionFit:
    """Return the fit with its dispersion, times this factor, as the intercept of the noise."""
    (response,) = fit.responses
    intercept = fit.stacking.places[1].start
    root = fit.dispersion_root
    posterior = _level_as_intercept(fit.posterior, intercept, factor)
    if is_maximum_likelihood(posterior) and isinstance(nodes := posterior.nodes, Conditionals):
        assert nodes.moves is not None and root is not None and posterior.components is not None
        moves = nodes.moves.copy()
        moves[intercept] += root[-moves.shape[1] :] / 2
        root = np.zeros_like(root)
        components = replace(posterior.components, dispersions=np.ones(len(posterior.components)))
        posterior = replace(posterior, nodes=replace(nodes, moves=moves), components=components)
    centred = response.centred.copy()
    centred[intercept] += posterior.weights @ np.log(factor * fit.posterior.dispersions) / 2
    response = replace(
        response, centred=centred, coefficients=layout.raw(centred, fit.centre), posterior=posterior
    )
    return replace(fit, responses=(response,), dispersion_root=root)
