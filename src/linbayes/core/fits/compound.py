"""A regression of numbers with further predictors: for its noise, its zeros, its ends or power."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from linbayes.core.families.composed import composed
from linbayes.core.families.family import Law
from linbayes.core.families.gaussian import MOST_VARIANCE, TAILS, Gaussian, heteroscedastic_law
from linbayes.core.families.joint import Compound
from linbayes.core.families.joint_law import JointLaw
from linbayes.core.families.normal import Normal
from linbayes.core.families.tweedie import power_of
from linbayes.core.fits.fit import Columns
from linbayes.core.fits.stacked import StackedFit
from linbayes.core.integration.mixture import Mixture
from linbayes.core.integration.several import RowGaussians
from linbayes.core.integration.widening import widening
from linbayes.core.linalg.arrays import Array, Matrix, Vector, capped_exp
from linbayes.core.posterior.predictor import Predictor
from linbayes.core.summaries.blocks import Block, map_rows
from linbayes.core.summaries.layout import Layout, labelled

TITLES = {
    "noise": "Log of the spread",
    "zeros": "Log odds of an extra zero",
    "hurdle": "Log odds of a zero",
}
_OF_GAUSSIAN = "Log of the noise sd"
_SMOOTHED = 0.3  # the share of the variance between nodes that is spread within each


@dataclass(frozen=True, kw_only=True)
class CompoundFit(StackedFit):
    typical: float = 1.0  # the response's unit, where the dispersion is in terms of one

    @property
    def power(self) -> float | None:
        has_one = "power" in self.stacking.names
        return float(power_of(self.responses[0].centred[-1])) if has_one else None

    @cached_property
    def whole_family(self) -> Compound:
        """A power is at its estimate, as the mean doesn't depend on it."""
        base: Any = Normal() if isinstance(self.family, Gaussian) else self.family
        dispersions = self.posterior.dispersions
        if self.power is not None:
            base = replace(base, power=self.power, typical=self.typical)
        if not dispersions.any():
            base = base.limit()[0]
        typical = float(np.exp(self.posterior.weights @ np.log(dispersions + 1e-300)))
        return composed(base.at(typical), [name for name in self.stacking.names if name != "power"])

    def _with_dispersion(self, rows: Block, spread: RowGaussians, *, errors: bool) -> RowGaussians:
        """Its log is the last quantity."""
        size, logs = self.whole_family.n_predictors, np.log(self.posterior.dispersions + 1e-300)
        means = np.pad(spread.means[..., :size], ((0, 0), (0, 0), (0, 1)))
        covariances = np.pad(
            spread.covariances[..., :size, :size], ((0, 0), (0, 0), (0, 1), (0, 1))
        )
        means[..., -1] = logs[:, None]
        if errors and (own := self.dispersion_root) is not None:
            arranged, mixed = self._arranged(rows), np.empty((len(rows), size))
            for at, columns in enumerate(self._owners.columns[:size]):
                of_rows = self._owners.rows_of(arranged, at)
                mixed[:, at] = self.posterior.gaussians.loadings(of_rows, columns)[0][0] @ own
            covariances[0, :, -1, :-1] = covariances[0, :, :-1, -1] = mixed
            covariances[..., -1, -1] = own @ own
        pooled = RowGaussians(spread.weights, means, covariances).merged(self._pools)
        pooled.means[..., -1] -= np.log(self._precision(rows))
        return pooled

    @cached_property
    def _counts(self) -> tuple[int, ...]:
        """How many values each further predictor takes in a law, and then the dispersion."""
        stacking, found = self.stacking, []
        for at, name in enumerate(stacking.names[: self.whole_family.n_predictors - 1], 1):
            grouped = any(at in owners for owners in stacking.of_terms)
            found.append(7 if grouped else 1 if self.classical else 5 if name in TITLES else 3)
        return *found, 3 if np.ptp(self.posterior.dispersions) else 1

    def gaussian_rows(self, rows: Block) -> tuple[Vector, Mixture, Matrix, Array]:
        """Return each row's mean and its spread, σ² by node, and its covariance with log σ."""
        predictors = self._gaussians(rows)[0]
        weights, (means, log_sds) = predictors.weights, predictors.means.T
        eta, squares = means @ weights, predictors.covariances[..., 0, 0].T
        spread = Mixture(weights, means - eta[:, None], squares, math.inf)
        dispersions = capped_exp(2 * log_sds) / np.reshape(self._precision(rows), (-1, 1))
        return eta, spread, dispersions, np.tensordot(weights, predictors.covariances, 1)

    def _gaussian_law(self, rows: Block) -> Law:
        """Return the law in closed form."""
        eta, spread, dispersions, within = self.gaussian_rows(rows)
        covariance, variance = within[:, 1].T
        widened = np.exp(TAILS * np.minimum(variance, MOST_VARIANCE))
        return heteroscedastic_law(eta, spread, dispersions, variance, widened, covariance)

    @property
    def _has_own_errors(self) -> bool:
        return True

    def predictors(self) -> list[Predictor]:
        return [replace(self._stacked, median_of_mean=self.median_of_mean)]

    def _laws(self, rows: Block, pooled: bool) -> list[Law]:
        if isinstance(self.family, Gaussian):
            return [self._gaussian_law(rows)]
        whole, new = self._gaussians(rows)
        if not self.classical:
            spread = self._with_dispersion(rows, whole, errors=False)
            return [JointLaw(self.whole_family, spread, self._counts)]
        # As elsewhere, a new row allows for the error of η. The rest are at their estimates.
        unseen = self._with_dispersion(rows, new, errors=False)
        covariances, dof = unseen.covariances.copy(), self._error_dof(rows)
        if not self.family.of_times:
            covariances[..., 0, 0] = whole.covariances[..., 0, 0] * widening(dof)
        spread, errors = (
            replace(unseen, covariances=covariances),
            self._with_dispersion(rows, whole, errors=True),
        )
        return [JointLaw(self.whole_family, spread, self._counts, unseen, errors, dof)]

    def predict(self, rows: Block) -> Matrix:
        if isinstance(self.family, Gaussian):
            return map_rows(lambda piece: self._eta_of(piece)[:1].T, rows, width=self.width)
        return map_rows(lambda piece: self.laws(piece)[0].mean[:, None], rows, width=self.width)

    def _spread_of(self, layout: Layout, response: Any) -> Mixture:
        """The noise's intercept is a scale, whose few nodes must stand for a smooth law."""
        found = super()._spread_of(layout, response)
        if "noise" in self.stacking.names:
            at = self.stacking.places[1].start
            found.squares[at] += _SMOOTHED * found.weights @ found.offsets[at] ** 2
            found.offsets[at] *= np.sqrt(1 - _SMOOTHED)
        return found

    def parts(self, layout: Layout, level: float) -> dict[str, Columns]:
        return {
            name: self._part_table(layout, level, at, "" if name == "noise" else "odds_ratio")
            for at, name in enumerate(layout.formulas, 1)
        }

    def tables(self, layout: Layout, level: float) -> dict[str, Columns]:
        titles = TITLES | ({"noise": _OF_GAUSSIAN} if isinstance(self.family, Gaussian) else {})
        own = {titles[name]: table for name, table in self.parts(layout, level).items()}
        return super().tables(self.stacking.whole(layout), level) | own

    def statistics(self, layout: Layout) -> list[dict[str, Any]]:
        (found,), raw = super().statistics(layout), self.responses[0].coefficients
        for (name, own), place in zip(
            layout.formulas.items(), self.stacking.places[1:], strict=False
        ):
            found[name] = dict(zip(own.terms, raw[place][own.reported].tolist(), strict=True))
        return [found]

    def _further_draws(
        self, layout: Layout, raw: Matrix, dispersions: Array, rng: np.random.Generator
    ) -> Columns:
        found = {} if layout.noise else self._named(dispersions)
        if self.power is not None:
            found["power"] = power_of(raw[:, -1])
            if not layout.noise:
                found["dispersion"] = found["dispersion"] * self.typical ** (2 - found["power"])
        for (name, own), place in zip(
            layout.formulas.items(), self.stacking.places[1:], strict=False
        ):
            terms = (labelled(name, term) for term in own.terms)
            found |= zip(terms, raw[:, place][:, own.reported].T, strict=True)
        return found
