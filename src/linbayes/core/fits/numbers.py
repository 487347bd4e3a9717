"""The outcome of a numeric response whose family has one linear predictor."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, cast

import numpy as np

from linbayes.common.arrays import Array, Matrix, Vector, affine, is_sparse
from linbayes.core.fits.outcome import Outcome
from linbayes.core.integration.mixture import Mixture
from linbayes.core.posterior.scale_errors import for_new_rows
from linbayes.core.predictive.accelerated import AcceleratedPredictive
from linbayes.core.predictive.averaged import AveragedPredictive
from linbayes.core.predictive.lifetimes import InPeriods, MeanAtEstimates, MedianOfMean
from linbayes.core.predictive.of_family import predictive_distribution
from linbayes.core.predictive.protocol import Predictive
from linbayes.core.summaries.blocks import Block, map_rows

if TYPE_CHECKING:
    from linbayes.core.fits.regression import RegressionFit


@dataclass(frozen=True)
class Numbers(Outcome):
    """A new response follows the family, averaged over the posterior of its predictor."""

    def predict(self, fit: RegressionFit, rows: Block) -> Matrix:
        """Return each response's predicted mean, from η alone where that is enough."""
        link = fit.family.link
        is_plug_in = link.linear or (fit.classical and not rows.groups)
        if fit.of_times or not is_plug_in:
            return self.means_of_predictives(fit, rows)
        eta = map_rows(fit.eta, rows)
        # An infinite column must show in the result, where the estimators look for it.
        return link.inverse(eta if link.linear else eta + 0 * eta)

    def means_of_predictives(self, fit: RegressionFit, rows: Block) -> Matrix:
        """Return the means of the rows' predictive distributions, as one column."""
        return map_rows(
            lambda piece: fit.predictives(piece)[0].mean[:, None], rows, width=fit.width
        )

    def predictives(self, fit: RegressionFit, rows: Block, pooled: bool) -> list[Predictive]:
        """Return the family's predictive distributions, with any adjustment that the fit calls for.

        Only a fit of one response has such adjustments.
        """
        predictives = self.family_predictives(fit, rows, pooled)
        if fit.row_effects is not None:
            with_row_effects = fit.row_effects.predictive(
                fit.predictors()[0].family,
                fit.row_gaussians(rows),
                fit.require_posteriors()[0].dispersions,
                fit.row_precisions(rows),
                of_model=predictives[0],
            )
            return [with_row_effects]
        if self.has_errors_at_estimates(fit) and (averaged := fit.over_scales) is not None:
            predictives = [MeanAtEstimates(averaged.predictives(rows)[0], predictives[0])]
        if fit.periods is not None:
            predictives = [InPeriods(predictives[0], fit.periods)]
        if fit.median_of_mean:
            predictives = [MedianOfMean(predictives[0])]
        return predictives

    def has_errors_at_estimates(self, fit: RegressionFit) -> bool:
        """Say whether `family_predictives` takes a classical fit's hyperparameters as known."""
        return fit.of_times

    def family_predictives(self, fit: RegressionFit, rows: Block, pooled: bool) -> list[Predictive]:
        """Return the predictive distributions that the family itself gives, by response."""
        centre = fit.centre
        if not is_sparse(rows.x):  # dense rows are centred once, for the mean and the variance
            rows = replace(rows, x=rows.x - centre)
            centre = 0 * centre
        predictives = []
        for response, eta in zip(fit.responses, fit.eta(rows, centre).T, strict=True):
            if (posterior := response.posterior) is None:
                errors = Mixture.single(np.full(len(rows), np.nan))
                dispersions = np.ones(1)
            else:
                posterior = posterior.pooled if pooled else posterior
                if not self.has_errors_at_estimates(fit):
                    posterior = for_new_rows(posterior)
                errors = posterior.of_rows(rows, centre)
                dispersions = posterior.dispersions
            dispersions = fit.row_dispersions(dispersions, rows)
            predictives.append(self.predictive(fit, rows, eta, errors, dispersions))
        return predictives

    def predictive(
        self, fit: RegressionFit, rows: Block, eta: Vector, errors: Mixture, dispersions: Array
    ) -> Predictive:
        """Return one response's distribution, given η's mean and errors and each dispersion."""
        if fit.of_times and fit.dispersion_root is not None:
            predictive: Predictive = _of_classical_times(fit, rows, eta, errors, dispersions)
        else:
            predictive = predictive_distribution(
                fit.family, eta, errors, dispersions, plug_in=fit.classical
            )
        if (
            fit.scales is not None
            and isinstance(predictive, AveragedPredictive)
            and predictive.plug_in
        ):
            variance = np.ravel(fit.posterior.new_variances(rows))
            return replace(predictive, new_group_variance=variance)
        return predictive


def _of_classical_times(
    fit: RegressionFit, rows: Block, eta: Vector, errors: Mixture, dispersions: Array
) -> AcceleratedPredictive:
    """Return the predictive distribution of a time, for a fit that estimated σ along with η.

    As in a Cox model, probabilities are at the estimates, and the errors enter only the confidence
    intervals. A model with groups is averaged over η's error, since a new group is unknown.
    """
    averaged_over = errors if rows.groups else Mixture.single(0 * errors.squares[:, 0])
    predictive = predictive_distribution(
        fit.family, eta, averaged_over, dispersions, plug_in=not rows.groups
    )
    joint_errors = _joint_errors(fit, rows, errors, dispersions)
    return replace(cast(AcceleratedPredictive, predictive), errors=joint_errors)


def _joint_errors(
    fit: RegressionFit, rows: Block, errors: Mixture, dispersions: Array
) -> tuple[Mixture, Vector]:
    """Return the joint error of η and the dispersion, as a mixture and its two dispersions.

    The components put the log dispersion one standard error either side of its estimate, and η
    at its conditional mean and variance there.
    """
    assert fit.dispersion_root is not None
    sd = float(np.linalg.norm(fit.dispersion_root))
    signs = np.array([-1.0, 1.0])
    root = fit.require_posteriors()[0].root(classical=True)[:, : len(fit.dispersion_root)]
    centre = fit.centre if is_sparse(rows.x) else 0 * fit.centre  # dense rows come centred
    shifts = affine(rows.x, centre, root @ fit.dispersion_root / sd)[:, None]
    squares = np.repeat(np.maximum(errors.squares - shifts**2, 0.0), 2, axis=1)
    of_eta = Mixture(np.full(2, 0.5), shifts * signs, squares, errors.dof)
    return of_eta, dispersions * np.exp(sd * signs)
