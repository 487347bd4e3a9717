"""The outcome of a numeric response whose family has one linear predictor."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from linbayes.core.families.averaged import AveragedLaw
from linbayes.core.families.family import Law, Regression
from linbayes.core.families.lifetime_laws import InPeriods, MeanAtEstimates, MedianOfMean
from linbayes.core.fits.outcome import Outcome
from linbayes.core.integration.mixture import Mixture
from linbayes.core.linalg.arrays import Array, Matrix, Vector, affine, is_sparse
from linbayes.core.posterior.scale_errors import for_new_rows
from linbayes.core.summaries.blocks import Block, map_rows

if TYPE_CHECKING:
    from linbayes.core.fits.regression import RegressionFit


@dataclass(frozen=True)
class Numbers(Outcome):
    """A new response follows the family, averaged over the posterior of its predictor."""

    def predict(self, fit: RegressionFit, rows: Block) -> Matrix:
        link = fit.family.link
        plugs_in = link.linear or (fit.classical and not rows.groups)
        if fit.of_times or not plugs_in:
            return self.means_of_laws(fit, rows)
        eta = map_rows(fit.eta, rows)
        # An infinite column must show in the result, where the estimators look for it.
        return link.inverse(eta if link.linear else eta + 0 * eta)

    def means_of_laws(self, fit: RegressionFit, rows: Block) -> Matrix:
        """Return the means of the rows' predictive distributions, as one column."""
        return map_rows(lambda piece: fit.laws(piece)[0].mean[:, None], rows, width=fit.width)

    def laws(self, fit: RegressionFit, rows: Block, pooled: bool) -> list[Law]:
        laws: list[Any] = self.family_laws(fit, rows, pooled)
        if fit.row_effects is not None:
            family = fit.predictors()[0].family
            dispersions = fit.require_posteriors()[0].dispersions
            widened = fit.row_effects.law(
                family, fit.row_gaussians(rows), dispersions, fit.row_precisions(rows), laws[0]
            )
            return [widened]
        if self.has_errors_at_estimates(fit) and (averaged := fit.over_scales) is not None:
            laws = [MeanAtEstimates(averaged.laws(rows)[0], laws[0])]
        if fit.periods is not None:
            laws = [InPeriods(laws[0], fit.periods)]
        return [MedianOfMean(laws[0])] if fit.median_of_mean else laws

    def has_errors_at_estimates(self, fit: RegressionFit) -> bool:
        """Say whether `family_laws` takes a classical fit's hyperparameters as known."""
        return fit.of_times

    def family_laws(self, fit: RegressionFit, rows: Block, pooled: bool) -> list[Law]:
        """Return the predictive distributions that the family itself gives."""
        centre = fit.centre
        if not is_sparse(rows.x):  # dense rows are centred once, for the mean and the variance
            rows = replace(rows, x=rows.x - centre)
            centre = 0 * centre
        laws = []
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
            laws.append(self.law(fit, rows, eta, errors, fit.row_dispersions(dispersions, rows)))
        return laws

    def law(
        self, fit: RegressionFit, rows: Block, eta: Vector, errors: Mixture, dispersions: Array
    ) -> Law:
        """Return one response's distribution, given η's mean and errors and each dispersion."""
        family = cast(Regression, fit.family)
        law: Any
        if fit.of_times and fit.dispersion_root is not None:
            # As in a Cox model, probabilities are at the estimates. But a new group is unknown.
            unknown = errors if rows.groups else Mixture.single(0 * errors.squares[:, 0])
            law = family.law(eta, unknown, dispersions, plug_in=not rows.groups)
            law = replace(law, errors=_joint_errors(fit, rows, errors, dispersions))
        else:
            law = family.law(eta, errors, dispersions, plug_in=fit.classical)
        if fit.scales is not None and isinstance(law, AveragedLaw) and law.plug_in:
            law = replace(law, unseen=np.ravel(fit.posterior.new_variances(rows)))
        return cast(Law, law)


def _joint_errors(
    fit: RegressionFit, rows: Block, errors: Mixture, dispersions: Array
) -> tuple[Mixture, Vector]:
    """Return two components that have the joint errors of η and of the log dispersion.

    They put the log dispersion one standard error either side of its estimate, and η at its
    conditional mean and variance there.
    """
    assert fit.dispersion_root is not None
    sd = float(np.linalg.norm(fit.dispersion_root))
    signs = np.array([-1.0, 1.0])
    root = fit.require_posteriors()[0].root(classical=True)[:, : len(fit.dispersion_root)]
    centre = fit.centre if is_sparse(rows.x) else 0 * fit.centre
    shifts = affine(rows.x, centre, root @ fit.dispersion_root / sd)[:, None]
    squares = np.repeat(np.maximum(errors.squares - shifts**2, 0.0), 2, axis=1)
    of_eta = Mixture(np.full(2, 0.5), shifts * signs, squares, errors.dof)
    return of_eta, dispersions * np.exp(sd * signs)
