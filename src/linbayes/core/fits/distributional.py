"""The outcome of a number with further predictors: for its noise, its zeros, its ends or power."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from linbayes.common.arrays import Array, Indices, Matrix, Vector, capped_exp
from linbayes.core.families.composed import composed
from linbayes.core.families.gaussian import Gaussian
from linbayes.core.families.joint import CompoundFamily
from linbayes.core.families.normal import Normal
from linbayes.core.families.tweedie import Tweedie
from linbayes.core.families.univariate import UnivariateFamily
from linbayes.core.fits.draws import named_dispersions
from linbayes.core.fits.fit import Columns
from linbayes.core.fits.numbers import Numbers
from linbayes.core.fits.outcome import joint_terms
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.fits.tables import PART_TITLES, predictor_table
from linbayes.core.integration.curve_mixture import CurveMixture, binned
from linbayes.core.integration.mixture import Mixture
from linbayes.core.integration.several import RowGaussians
from linbayes.core.integration.widening import widening
from linbayes.core.posterior.monotone import MonotoneMixture
from linbayes.core.posterior.predictor import Predictor
from linbayes.core.predictive.distributional import JointPredictive
from linbayes.core.predictive.gaussian import MOST_VARIANCE, TAILS, heteroscedastic_predictive
from linbayes.core.predictive.lifetimes import MeanByCurve
from linbayes.core.predictive.protocol import Predictive
from linbayes.core.summaries.blocks import Block, map_rows, one_response
from linbayes.core.summaries.layout import Layout, labelled

_SMOOTHED = 0.3  # the share of the variance between nodes that is moved to within each
_FEW_ROWS = 2000  # in a fit, up to which its predictions try no short cuts


def tweedie_power(fit: RegressionFit) -> float | None:
    """Return the estimate of a Tweedie family's power, which is the last coefficient."""
    if "power" not in fit.stacking.names:
        return None
    return float(cast(Tweedie, fit.family).power_at(fit.responses[0].centred[-1]))


@dataclass(frozen=True)
class Distributional(Numbers):
    """A new response follows the family, averaged over the joint posterior of its predictors."""

    response_unit: float = 1.0  # the typical response, in whose units a Tweedie dispersion is held

    def whole_family(self, fit: RegressionFit) -> CompoundFamily:
        """Return the family of all the predictors, at the posterior's geometric mean dispersion.

        A Tweedie power is fixed at its estimate, as the mean doesn't depend on it.
        """
        base = Normal() if _is_gaussian(fit) else cast(UnivariateFamily, fit.family)
        dispersions = fit.posterior.dispersions
        if (power := tweedie_power(fit)) is not None:
            base = replace(cast(Tweedie, base), power=power, typical=self.response_unit)
        if not dispersions.any() and (limit := base.limit()) is not None:
            base = limit[0]
        typical = float(np.exp(fit.posterior.weights @ np.log(dispersions + 1e-300)))
        return composed(base.at(typical), [name for name in fit.stacking.names if name != "power"])

    def predict(self, fit: RegressionFit, rows: Block) -> Matrix:
        if _is_gaussian(fit):
            return map_rows(lambda piece: fit.joint.eta(piece)[:1].T, rows, width=fit.width)
        return self.means_of_predictives(fit, rows)

    def has_errors_at_estimates(self, fit: RegressionFit) -> bool:
        return True

    def family_predictives(self, fit: RegressionFit, rows: Block, pooled: bool) -> list[Predictive]:
        """Return the one response's predictive distribution, averaged over all its predictors."""
        if _is_gaussian(fit):
            return [_gaussian_predictive(fit, rows)]
        if fit.classical:
            return [_classical_predictive(fit, rows)]
        by_node = fit.joint.of_rows(rows)[0]
        if isinstance(fit.posterior, MonotoneMixture):
            return [_predictive_by_curve(fit, rows, by_node)]
        predictors = _with_dispersion(fit, rows, by_node)
        family, sizes = cast(CompoundFamily, fit.whole_family), _rule_sizes(fit)
        return [JointPredictive(family, predictors, sizes, is_well_known=fit.n > _FEW_ROWS)]

    def row_terms(self, fit: RegressionFit, rows: Block, eta: Matrix) -> tuple[Matrix, Array]:
        """Return each row's gradient and Hessian of the loss, in all predictors but a power."""
        rows = one_response(rows, 0)
        family = fit.whole_family.with_precisions(fit.row_precisions(rows))
        return joint_terms(family.for_responses(rows.y), rows.y, eta[: family.n_predictors])

    def gaussian_rows(
        self, fit: RegressionFit, predictor: Predictor, rows: Block
    ) -> tuple[Vector, Mixture, Matrix]:
        return _gaussian_moments(fit, rows)[:3]

    def n_held_fixed(self, fit: RegressionFit) -> float:
        """Count a Gaussian's noise coefficients. In other families, leave-one-out needs refits."""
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
        """Return each further formula's coefficients, with odds ratios except for the noise's."""
        tables = {}
        for number, name in enumerate(layout.formulas, 1):
            ratio = "" if name == "noise" else "odds_ratio"
            tables[name] = predictor_table(fit, layout, level, number, ratio)
        return tables

    def statistics(
        self, fit: RegressionFit, layout: Layout, stats: dict[str, Any]
    ) -> dict[str, Any]:
        """Add each further formula's estimates by term, under that formula's name."""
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
        """Return draws of the dispersion, any power, and the further formulas' coefficients.

        With a formula for the noise, its intercept stands for the dispersion.
        """
        columns = {} if layout.noise else named_dispersions(fit, dispersions)
        if "power" in fit.stacking.names:
            columns["power"] = power = cast(Tweedie, fit.family).power_at(raw[:, -1])
            if not layout.noise:  # var(Y) = φ μᵖ, so φ has the unit of Y to the power 2 - p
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
    """Return each row's mean η, its posterior, σ² by row and node, and a covariance by row.

    The last is that of η and log σ within a node, averaged over the nodes: (rows, 2, 2).
    """
    predictors = fit.row_gaussians(rows)
    weights = predictors.weights
    means, log_sds = predictors.means.T
    eta = means @ weights
    errors = Mixture(weights, means - eta[:, None], predictors.covariances[..., 0, 0].T, math.inf)
    if isinstance(fit.posterior, MonotoneMixture):
        errors = CurveMixture(**vars(errors), pools=fit.posterior.pools)
    dispersions = capped_exp(2 * log_sds) / np.reshape(fit.row_precisions(rows), (-1, 1))
    return eta, errors, dispersions, np.tensordot(weights, predictors.covariances, 1)


def _gaussian_predictive(fit: RegressionFit, rows: Block) -> Predictive:
    """Return the predictive distribution of a Gaussian response with a formula for its noise."""
    eta, errors, dispersions, covariances = _gaussian_moments(fit, rows)
    covariance, log_sd_variance = covariances[:, 1].T
    widened = np.exp(TAILS * np.minimum(log_sd_variance, MOST_VARIANCE))
    return heteroscedastic_predictive(
        eta, errors, dispersions, log_sd_variance, widened, covariance
    )


def _classical_predictive(fit: RegressionFit, rows: Block) -> JointPredictive:
    """Return a classical fit's predictive distribution.

    A new response is averaged over the effects of new groups and, unless it is a time, over the
    error of η. The further predictors' coefficients stay at their estimates.
    """
    with_errors, of_new_groups = fit.joint.of_rows(rows)
    of_new_groups = _with_dispersion(fit, rows, of_new_groups)
    dof = fit.joint.error_dof(rows, np.eye(fit.n_predictors))
    covariances = of_new_groups.covariances.copy()
    if not fit.of_times:
        covariances[..., 0, 0] = with_errors.covariances[..., 0, 0] * widening(dof)
    return JointPredictive(
        cast(CompoundFamily, fit.whole_family),
        predictors=replace(of_new_groups, covariances=covariances),
        rule_sizes=_rule_sizes(fit),
        of_new_groups=of_new_groups,
        errors=_with_dispersion(fit, rows, with_errors, fit.dispersion_root),
        dof=dof,
        is_well_known=fit.n > _FEW_ROWS,
    )


def _predictive_by_curve(fit: RegressionFit, rows: Block, by_curve: RowGaussians) -> Predictive:
    """Return the distribution under monotone curves, which one Gaussian would not keep monotone.

    The mean is over every curve. Quantiles would be slow to find so, and take the curves in bins.
    """
    family, sizes = cast(CompoundFamily, fit.whole_family), _rule_sizes(fit)
    variables = _with_dispersion(fit, rows, by_curve, pools=np.arange(len(by_curve.weights)))
    unpooled = JointPredictive(family, variables, (*sizes[:-1], 1))  # each has one dispersion
    bins = binned(variables, fit.joint.pools, coarsely=not fit.of_times)
    return MeanByCurve(JointPredictive(family, bins, sizes), unpooled)


def _with_dispersion(
    fit: RegressionFit,
    rows: Block,
    predictors: RowGaussians,
    dispersion_root: Vector | None = None,
    pools: Indices | None = None,
) -> RowGaussians:
    """Append the log dispersion to each row's predictors, and pool nodes that are alike.

    The log dispersion is known at each node, unless `dispersion_root` gives its row of the root of
    the estimates' covariance. Each row's dispersion is divided by its precision.
    """
    size = fit.whole_family.n_predictors
    means = np.empty((*predictors.means.shape[:2], size + 1))
    covariances = np.zeros((*means.shape, size + 1))
    means[..., :size] = predictors.means[..., :size]
    covariances[..., :size, :size] = predictors.covariances[..., :size, :size]
    means[..., -1] = np.log(fit.posterior.dispersions + 1e-300)[:, None]
    if dispersion_root is not None:
        with_predictors = fit.joint.covariances_with(rows, dispersion_root, size)
        covariances[0, :, -1, :-1] = covariances[0, :, :-1, -1] = with_predictors
        covariances[..., -1, -1] = dispersion_root @ dispersion_root
    pools = fit.joint.pools if pools is None else pools
    pooled = RowGaussians(predictors.weights, means, covariances).merged(pools)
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
