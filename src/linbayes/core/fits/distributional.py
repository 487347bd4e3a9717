"""The outcome of a number with further predictors: for its noise, its zeros, its ends or power."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from linbayes.core.families.composed import composed
from linbayes.core.families.family import Law
from linbayes.core.families.gaussian import MOST_VARIANCE, TAILS, Gaussian, heteroscedastic_law
from linbayes.core.families.joint import Compound
from linbayes.core.families.joint_law import JointLaw
from linbayes.core.families.normal import Normal
from linbayes.core.families.tweedie import power_of
from linbayes.core.fits.draws import named_dispersions
from linbayes.core.fits.fit import Columns
from linbayes.core.fits.numbers import Numbers
from linbayes.core.fits.outcome import joint_terms
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.fits.tables import PART_TITLES, predictor_table
from linbayes.core.integration.mixture import Mixture
from linbayes.core.integration.several import RowGaussians
from linbayes.core.integration.widening import widening
from linbayes.core.linalg.arrays import Array, Matrix, Vector, capped_exp
from linbayes.core.posterior.predictor import Predictor
from linbayes.core.summaries.blocks import Block, map_rows, one_response
from linbayes.core.summaries.layout import Layout, labelled

_SMOOTHED = 0.3  # the share of the variance between nodes that is moved to within each


def tweedie_power(fit: RegressionFit) -> float | None:
    """Return the estimate of a Tweedie family's power, which is the last coefficient."""
    if "power" not in fit.stacking.names:
        return None
    return float(power_of(fit.responses[0].centred[-1]))


@dataclass(frozen=True)
class Distributional(Numbers):
    """A new response follows the family, averaged over the joint posterior of its predictors."""

    response_unit: float = 1.0  # where the dispersion is stated in terms of one

    def whole_family(self, fit: RegressionFit) -> Compound:
        """Return the family with any power at its estimate, as the mean doesn't depend on that."""
        base: Any = Normal() if _is_gaussian(fit) else fit.family
        dispersions = fit.posterior.dispersions
        if (power := tweedie_power(fit)) is not None:
            base = replace(base, power=power, typical=self.response_unit)
        if not dispersions.any():
            base = base.limit()[0]
        typical = float(np.exp(fit.posterior.weights @ np.log(dispersions + 1e-300)))
        return composed(base.at(typical), [name for name in fit.stacking.names if name != "power"])

    def predict(self, fit: RegressionFit, rows: Block) -> Matrix:
        if _is_gaussian(fit):
            return map_rows(lambda piece: fit.joint.eta(piece)[:1].T, rows, width=fit.width)
        return self.means_of_laws(fit, rows)

    def has_errors_at_estimates(self, fit: RegressionFit) -> bool:
        return True

    def family_laws(self, fit: RegressionFit, rows: Block, pooled: bool) -> list[Law]:
        if _is_gaussian(fit):
            eta, errors, dispersions, within = _gaussian_moments(fit, rows)
            covariance, variance = within[:, 1].T
            widened = np.exp(TAILS * np.minimum(variance, MOST_VARIANCE))
            return [heteroscedastic_law(eta, errors, dispersions, variance, widened, covariance)]
        whole, of_new_groups = fit.joint.of_rows(rows)
        counts = _rule_sizes(fit)
        if not fit.classical:
            return [JointLaw(fit.whole_family, _with_dispersion(fit, rows, whole), counts)]
        # As elsewhere, a new row allows for the error of η. The rest are at their estimates.
        unseen = _with_dispersion(fit, rows, of_new_groups)
        covariances = unseen.covariances.copy()
        dof = fit.joint.error_dof(rows, np.eye(fit.n_predictors))
        if not fit.of_times:
            covariances[..., 0, 0] = whole.covariances[..., 0, 0] * widening(dof)
        of_new_row = replace(unseen, covariances=covariances)
        of_estimates = _with_dispersion(fit, rows, whole, fit.dispersion_root)
        return [JointLaw(fit.whole_family, of_new_row, counts, unseen, of_estimates, dof)]

    def row_terms(self, fit: RegressionFit, rows: Block, eta: Matrix) -> tuple[Matrix, Array]:
        rows = one_response(rows, 0)
        family = fit.whole_family.with_precisions(fit.row_precisions(rows))
        return joint_terms(family.for_responses(rows.y), rows.y, eta[: family.n_predictors])

    def gaussian_rows(
        self, fit: RegressionFit, predictor: Predictor, rows: Block
    ) -> tuple[Vector, Mixture, Matrix]:
        return _gaussian_moments(fit, rows)[:3]

    def n_held_fixed(self, fit: RegressionFit) -> float:
        return fit.stacking.widths[1] + 1 if _is_gaussian(fit) else math.inf

    def coefficient_errors(self, fit: RegressionFit, errors: Mixture) -> Mixture:
        """Smooth the noise's intercept, which is a hyperparameter and so has only a few nodes."""
        if "noise" not in fit.stacking.names:
            return errors
        intercept = fit.stacking.places[1].start
        squares, offsets = errors.squares.copy(), errors.offsets.copy()
        squares[intercept] += _SMOOTHED * errors.weights @ offsets[intercept] ** 2
        offsets[intercept] *= np.sqrt(1 - _SMOOTHED)
        return replace(errors, squares=squares, offsets=offsets)

    def parts(self, fit: RegressionFit, layout: Layout, level: float) -> dict[str, Columns]:
        return {
            name: predictor_table(
                fit, layout, level, number, "" if name == "noise" else "odds_ratio"
            )
            for number, name in enumerate(layout.formulas, 1)
        }

    def statistics(
        self, fit: RegressionFit, layout: Layout, stats: dict[str, Any]
    ) -> dict[str, Any]:
        raw = fit.responses[0].coefficients
        formulas = zip(layout.formulas.items(), fit.stacking.places[1:], strict=False)
        return stats | {
            name: dict(zip(formula.terms, raw[place][formula.reported].tolist(), strict=True))
            for (name, formula), place in formulas
        }

    def further_draws(
        self,
        fit: RegressionFit,
        layout: Layout,
        raw: Matrix,
        dispersions: Vector,
        rng: np.random.Generator,
    ) -> Columns:
        columns = {} if layout.noise else named_dispersions(fit, dispersions)
        if "power" in fit.stacking.names:
            columns["power"] = power = power_of(raw[:, -1])
            if not layout.noise:
                columns["dispersion"] = columns["dispersion"] * self.response_unit ** (2 - power)
        formulas = zip(layout.formulas.items(), fit.stacking.places[1:], strict=False)
        for (name, formula), place in formulas:
            terms = (labelled(name, term) for term in formula.terms)
            columns |= zip(terms, raw[:, place][:, formula.reported].T, strict=True)
        return columns


def _is_gaussian(fit: RegressionFit) -> bool:
    """Say whether the predictive distribution has a closed form, given the noise."""
    return isinstance(fit.family, Gaussian)


def _gaussian_moments(fit: RegressionFit, rows: Block) -> tuple[Vector, Mixture, Matrix, Array]:
    """Return each row's mean, its posterior, σ² by node, and the covariance of it and log σ."""
    predictors = fit.row_gaussians(rows)
    weights = predictors.weights
    means, log_sds = predictors.means.T
    eta = means @ weights
    errors = Mixture(weights, means - eta[:, None], predictors.covariances[..., 0, 0].T, math.inf)
    dispersions = capped_exp(2 * log_sds) / np.reshape(fit.row_precisions(rows), (-1, 1))
    return eta, errors, dispersions, np.tensordot(weights, predictors.covariances, 1)


def _with_dispersion(
    fit: RegressionFit, rows: Block, predictors: RowGaussians, dispersion_root: Vector | None = None
) -> RowGaussians:
    """Append the log dispersion to each row's predictors, and pool nodes that are alike.

    Given its row of the covariance's root, the log dispersion has an error too.
    """
    size = fit.whole_family.n_predictors
    means = np.pad(predictors.means[..., :size], ((0, 0), (0, 0), (0, 1)))
    covariances = np.pad(
        predictors.covariances[..., :size, :size], ((0, 0), (0, 0), (0, 1), (0, 1))
    )
    means[..., -1] = np.log(fit.posterior.dispersions + 1e-300)[:, None]
    if dispersion_root is not None:
        with_predictors = fit.joint.covariances_with(rows, dispersion_root, size)
        covariances[0, :, -1, :-1] = covariances[0, :, :-1, -1] = with_predictors
        covariances[..., -1, -1] = dispersion_root @ dispersion_root
    pooled = RowGaussians(predictors.weights, means, covariances).merged(fit.joint.pools)
    pooled.means[..., -1] -= np.log(fit.row_precisions(rows))
    return pooled


def _rule_sizes(fit: RegressionFit) -> tuple[int, ...]:
    """Return the number of quadrature nodes for each further predictor, and for the dispersion."""
    sizes = []
    for number, name in enumerate(fit.stacking.names[: fit.whole_family.n_predictors - 1], 1):
        if any(number in owners for owners in fit.stacking.of_terms):
            sizes.append(7)  # a new group's effect is wide
        elif fit.classical:
            sizes.append(1)
        else:
            sizes.append(5 if name in PART_TITLES else 3)  # a formula, or a constant
    return *sizes, 3 if np.ptp(fit.posterior.dispersions) else 1
