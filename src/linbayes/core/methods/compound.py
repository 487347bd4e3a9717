"""Fitting a family of numbers with its further predictors, by its posterior or its likelihood."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, cast

import numpy as np

from linbayes.core.common.notices import Notice
from linbayes.core.families.composed import composed
from linbayes.core.families.joint import Compound
from linbayes.core.families.ordinal import CUT_SD, LOWER_CUT, UPPER_CUT
from linbayes.core.families.precise import WithPrecisions
from linbayes.core.families.response import Response
from linbayes.core.families.scalar import OnePredictor, Scalar
from linbayes.core.families.tweedie import Tweedie
from linbayes.core.fits.distributional import Distributional, tweedie_power
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.linalg.arrays import row_squares
from linbayes.core.methods.aliased import further_rows
from linbayes.core.methods.finite import UNBOUNDED
from linbayes.core.methods.laplace import (
    flat_prior,
    likelihood_statistics,
    without_scales,
)
from linbayes.core.methods.latent_prior import (
    placed,
    prior_for_rows,
    summarise_columns,
)
from linbayes.core.methods.stacked import Part, StackedModel
from linbayes.core.posterior.classical import is_maximum_likelihood
from linbayes.core.posterior.conditionals import Conditionals
from linbayes.core.posterior.factored import Factored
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
_NO_DISPERSION = 1e-5  # the share that it adds to a typical count's variance


def _ends(response: Response, block: Block) -> tuple[float, ...]:
    y = block.y.reshape(len(block))
    each = np.array([np.ones(len(y)), y == response.low, y == response.high, y])
    return tuple(block.weighted(each).sum(axis=1).tolist())


@dataclass(frozen=True)
class CompoundModel:
    name: str
    family: Scalar
    likelihood: OnePredictor  # the same, or censored
    source: Source
    # Whether the level of the noise is a coefficient with a flat prior, in place of a scale.
    free_level: bool = False
    precisions: bool = False  # whether the rows have them

    @cached_property
    def _sums(self) -> tuple[float, ...]:
        """The rows' weight, that at each end of the response's range, and the response's total."""
        return self.source.total(partial(_ends, self.family.response))

    @cached_property
    def stacking(self) -> Stacking:
        has_ends = (
            (bool(n) for n in self._sums[1:3]) if self.family.response.closed else (False, False)
        )
        constants = self.family.constants(*has_ends)
        return Stacking.of(
            self.source.layout, constants, len({LOWER_CUT, UPPER_CUT} & set(constants))
        )

    @property
    def _typical(self) -> float:
        return self._sums[3] / self._sums[0] if isinstance(self.family, Tweedie) else 1.0

    def _require_rows(self) -> None:
        (weight, low, high, _), layout = self._sums, self.source.layout
        for option in {"zeros", "hurdle"} & layout.formulas.keys():
            if not low:
                raise InputError(
                    f"{layout.outcomes[0]} has no zeros, so {option}= has nothing to model. "
                    "Drop it."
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
        self._require_rows()
        source, base, design = self.source, self.likelihood, None
        if flat:
            mean, design = flat_prior(source, in_units=base.link.linear)
        else:
            mean = prior_for_rows(base, source, stated)
        parts = [Part.of(mean, design)]
        parts += (
            self._part(at, *own, flat, mean.unit)
            for at, own in enumerate(source.layout.formulas.items())
        )
        for name in self.stacking.names[len(parts) - 1 :]:
            parts.append(Part.constant(_POWER_SD if name == "power" else CUT_SD, flat=flat))
        if isinstance(base, Tweedie):
            base = replace(base, typical=self._typical)
        if self.precisions:
            base = WithPrecisions(base=base)
        # Alone, a family gives only the positive part of its curvature.
        family = (
            composed(base, self.stacking.names) if len(parts) > 1 or not base.log_concave else base
        )
        if "noise" in self.stacking.names and not flat:
            family = replace(cast(Compound, family), noise_unit=mean.unit)
        return StackedModel.of(
            family,
            source,
            self.stacking,
            parts,
            method,
            mean.unit,
            free_noise_level=self.free_level,
        )

    def _part(self, at: int, name: str, layout: Layout, flat: bool, unit: float) -> Part:
        """The level of the noise is the family's own dispersion, which has its own prior."""
        rows, design = replace(self.source.map(partial(further_rows, at)), layout=layout), None
        if flat:
            prior, design = flat_prior(rows)
        else:
            columns, (slope, intercept) = summarise_columns(rows), _SDS[name]
            weight, zeros = self._sums[:2]
            dense = weak_prior(
                columns.moments,
                layout.plain,
                None,
                size=slope / SLOPE_SD,
                intercept_sd=intercept,
                n_informative=weight if name == "noise" else min(zeros, weight - zeros),
            )
            prior = placed(dense, layout, columns, rows.sparse)
            # All the learned scales are multiplied by the mean's unit, which isn't this one's.
            units = [1.0 if owner is None else unit for owner in prior.dense.owners]
            prior = replace(prior, dense=replace(prior.dense, basis=prior.dense.basis / units))
        return Part.of(prior, design, level=name != "noise" or self.free_level)

    def posterior(self, stated: Prior | None, method: str) -> RegressionFit:
        """Return the Bayesian fit."""
        stacked = self.model(stated, method)
        fit = stacked.model.fit(widen=stated is None)
        return self._finished(_as_if_a_scale(fit, stacked) if self.free_level else fit)

    def estimate(self, *, restricted: bool = False, errors: str = "") -> RegressionFit:
        stacked, limit = self.model(None, "laplace", flat=True), self.family.limit()
        if limit is None:
            found = stacked.maximum(
                integrated=restricted * int((stacked.parts[0].dense.precision == 0).sum()),
                errors=errors,
            )
        else:
            least = math.log(_NO_DISPERSION / (1 + self._sums[3] / self._sums[0])) / 2
            if (found := stacked.maximum(exact=least, errors=errors)).mode.point[0] < least + 1:
                return self._at_limit(*limit, errors)
        fit = replace(stacked.estimated(self.name, found), family=self.family)
        if restricted:  # its likelihood is then in units of its own, and compares with no other
            sigma = {"sigma": fit.responses[0].stats["sigma"]}
            fit = replace(fit, responses=(replace(fit.responses[0], stats=sigma),))
        if self.stacking.names:
            fit = replace(fit, notices=(*fit.notices, *self._boundaries(fit, stacked)))
            return self._finished(fit)
        return fit if self.source.layout.has_scales else without_scales(fit)

    def _at_limit(self, family: Scalar, text: str, errors: str) -> RegressionFit:
        if "noise" in self.stacking.names:
            raise InputError("The counts show no overdispersion, so noise= has nothing to model.")
        fit: Any = replace(self, family=family, likelihood=family).estimate(errors=errors)
        (response,), posterior = fit.responses, replace(fit.posterior, dispersions=np.zeros(1))
        assert self.family.spread is not None
        stats = response.stats | {self.family.spread.name: math.inf}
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
        names, typical = self.stacking.names, self._typical
        outcome = Distributional(1.0 if "noise" in names else typical)
        found = replace(fit, family=self.family, several=self.stacking, outcome=outcome)
        stats, factor = {}, 1.0
        if (power := tweedie_power(found)) is not None:
            factor = typical ** (2 - power)
            stats = {
                "dispersion": factor * fit.responses[0].stats["dispersion"],
                "power": power,
            }
        if names != ("noise",) and (count := self._sums[1] + self._sums[2]):
            stats["n_at_ends" if self._sums[2] else "n_zeros"] = (
                int(count) if count.is_integer() else count
            )
        found = found.with_statistics([stats])
        if "noise" not in names:
            return found
        return _with_noise_level(found, self.stacking.whole(self.source.layout), factor)


def _as_if_a_scale(fit: RegressionFit, stacked: StackedModel) -> RegressionFit:
    """Give a fit with a free level the statistics that it would have with σ as a scale."""
    (response,), noise = fit.responses, stacked.parts[1]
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


def _level_as_intercept(posterior: Factored, at: int, factor: float) -> Factored:
    """Move each node's dispersion, times this factor, into the coefficient at this place."""
    mean, place = posterior.nodes.mean, slice(at, at + 1)
    moved = mean.plain(place) + np.log(factor * posterior.dispersions)[:, None] / 2
    return replace(
        posterior,
        nodes=posterior.nodes.with_mean(mean.with_plain(place, moved)),
        dispersions=np.ones(len(posterior.dispersions)),
        integrated=posterior.integrated and _level_as_intercept(posterior.integrated, at, factor),
    )


def _with_noise_level(fit: RegressionFit, layout: Layout, factor: float) -> RegressionFit:
    """With the dispersion, times this factor, as the intercept of the noise."""
    (response,), at, root = fit.responses, fit.stacking.places[1].start, fit.dispersion_root
    posterior = _level_as_intercept(fit.posterior, at, factor)
    if is_maximum_likelihood(posterior) and isinstance(nodes := posterior.nodes, Conditionals):
        assert nodes.moves is not None and root is not None and posterior.components is not None
        moves, components = nodes.moves.copy(), posterior.components
        moves[at] += root[-moves.shape[1] :] / 2
        components, root = replace(components, dispersions=np.ones(len(components))), 0 * root
        posterior = replace(posterior, nodes=replace(nodes, moves=moves), components=components)
    centred = response.centred.copy()
    centred[at] += posterior.weights @ np.log(factor * fit.posterior.dispersions) / 2
    response = replace(
        response, centred=centred, coefficients=layout.raw(centred, fit.centre), posterior=posterior
    )
    return replace(fit, responses=(response,), dispersion_root=root)
