"""`Outcome` is the part of a regression fit that depends on what kind of thing the response is."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from linbayes.common.arrays import Array, Matrix, Vector
from linbayes.core.families.family import Family, Responses
from linbayes.core.families.joint import CompoundFamily
from linbayes.core.fits import draws, tables
from linbayes.core.fits.fit import Columns, stacked
from linbayes.core.integration.mixture import Mixture
from linbayes.core.posterior.predictor import Precision, Predictor
from linbayes.core.predictive.protocol import Predictive
from linbayes.core.summaries.blocks import Block, one_response
from linbayes.core.summaries.layout import Layout

if TYPE_CHECKING:
    from linbayes.core.families.ordinal import Ordinal
    from linbayes.core.families.softmax import Softmax
    from linbayes.core.fits.classes import Classes
    from linbayes.core.fits.hazards import Baseline
    from linbayes.core.fits.regression import RegressionFit
    from linbayes.core.fits.visit_noise import VisitNoise
    from linbayes.core.predictive.noise_shape import NoiseShape


class Outcome(ABC):
    """The rule that turns a fit's predictors into predictions, and names their coefficients.

    An outcome holds only what the predictors don't, so its methods take the fit. The defaults here
    suit any family.
    """

    @property
    def classes(self) -> Classes | None:
        """The classifier, if the response is a class."""
        return None

    @property
    def baseline(self) -> Baseline | None:
        """The baseline hazard, if the predictor multiplies one."""
        return None

    @property
    def noise(self) -> RegressionFit | None:
        """A separate fit of the log of the noise sd, if there is one."""
        return None

    @property
    def visit_noise(self) -> VisitNoise | None:
        """The covariance of repeated visits, if that stands in the place of σ."""
        return None

    @abstractmethod
    def predict(self, fit: RegressionFit, rows: Block) -> Matrix:
        """Return the mean of each response, or the log probability of each class."""

    @abstractmethod
    def predictives(self, fit: RegressionFit, rows: Block, pooled: bool) -> list[Predictive]:
        """Return the predictive distribution of each response."""

    def whole_family(self, fit: RegressionFit) -> Family:
        """Return the family that takes all the fit's predictors."""
        return fit.family

    def contrasts(self) -> Matrix:
        """Return the matrix that takes the predictors of the first formula to the reported ones."""
        return np.ones((1, 1))

    def width(self, fit: RegressionFit) -> int:
        """Return about how many numbers a prediction works with, for each row."""
        if fit.n_predictors > 1:
            return len(fit.posterior.weights) * (len(fit.centre) + 8 * fit.n_predictors)
        n_nodes = (len(r.posterior.dispersions) for r in fit.responses if r.posterior)
        return max(len(fit.levels.shift if fit.levels else fit.centre), 32, *n_nodes)

    @property
    def noise_shape(self) -> NoiseShape | None:
        """The shape of a Gaussian fit's noise, where its residuals give that."""
        return None

    @property
    def sentences(self) -> list[str]:
        """What a summary says of it, beyond what the method does."""
        return []

    def row_precisions(self, fit: RegressionFit, rows: Block) -> Precision:
        """Return what each row divides the posterior's dispersion by."""
        return fit.weight_precisions(rows)

    def typical_values(
        self, fit: RegressionFit, rows: Block, eta: Array, dense: Matrix, dispersions: Vector
    ) -> Matrix:
        """Return each row's mean by draw, or no columns if it has several means.

        `eta` has shape (predictors, rows, draws), and `dense` has each draw's coefficients.
        """
        family = fit.whole_family.at(fit.row_dispersions(dispersions, rows))
        if fit.n_predictors == 1:
            return np.asarray(family.link.inverse(eta[0] + family.mean_shift()))
        means = cast("CompoundFamily | Ordinal | Softmax", family).means(eta)
        return np.asarray(means[0]) if len(means) == 1 else np.zeros((len(rows), 0))

    def row_terms(self, fit: RegressionFit, rows: Block, eta: Matrix) -> tuple[Matrix, Array]:
        """Return the gradient of each row's loss in its predictors, and its Hessian."""
        return fit.predictors()[0].row_terms(one_response(rows, 0))

    def gaussian_rows(
        self, fit: RegressionFit, predictor: Predictor, rows: Block
    ) -> tuple[Vector, Mixture, Matrix]:
        """Return, for a Gaussian response, each row's mean, its posterior and σ² by node."""
        posterior = predictor.require_posterior()
        errors = posterior.of_rows(rows, predictor.centre)
        precision = np.reshape(predictor.precision(rows), (-1, 1))
        return predictor.eta(rows)[0], errors, posterior.dispersions / precision

    def n_held_fixed(self, fit: RegressionFit) -> float:
        """Count the estimates that leave-one-out holds fixed, or infinity if it needs refits."""
        if fit.scales is None:
            plugs_in = (
                fit.classical and fit.family.dispersion_parameter and not fit.family.link.linear
            )
            return 1.0 if plugs_in or fit.dispersion_root is not None else 0.0
        if fit.n_predictors > 1:
            return math.inf
        return len(fit.scales.estimates) + len(fit.scales.edf) if fit.classical else 0.0

    def recentred(self, fit: RegressionFit, gap: Vector, coefficients: Matrix) -> Matrix:
        """Return columns of dense coefficients about a centre that lies `gap` from the fit's."""
        moved = coefficients.copy()
        for place in fit.stacking.places:
            moved[place.start] += gap[place.start : place.stop - 1] @ moved[place][1:]
        return moved

    def has_tests(self, fit: RegressionFit) -> bool:
        """Say whether the coefficients have classical tests."""
        return fit.classical

    def coefficient_errors(self, fit: RegressionFit, errors: Mixture) -> Mixture:
        """Return the raw coefficients' errors as they are to be reported."""
        return errors

    def coefficients(self, fit: RegressionFit, layout: Layout, level: float) -> Columns:
        """Return the table of coefficients."""
        layout = fit.stacking.whole(layout)
        by_response = []
        for response in fit.responses:
            table = tables.estimates(fit, layout, response, level, fit.family.link.ratio)
            by_response.append({name: column[layout.reported] for name, column in table.items()})
        return stacked(layout.terms, by_response, "response", layout.outcomes)

    def parts(self, fit: RegressionFit, layout: Layout, level: float) -> dict[str, Columns]:
        """Return the coefficients of each further formula, by the option that gave it."""
        return {}

    def statistics(
        self, fit: RegressionFit, layout: Layout, stats: dict[str, Any]
    ) -> dict[str, Any]:
        """Return one response's statistics, with any that the outcome adds."""
        return stats

    def sample(
        self, fit: RegressionFit, layout: Layout, n: int, rng: np.random.Generator
    ) -> Columns:
        """Return a table of draws from the posterior."""
        return draws.sample(fit, fit.stacking.whole(layout), n, rng)

    def further_draws(
        self,
        fit: RegressionFit,
        layout: Layout,
        raw: Matrix,
        dispersions: Vector,
        rng: np.random.Generator,
    ) -> Columns:
        """Return draws of the parameters besides the mean's, given those of every coefficient."""
        return draws.named_dispersions(fit, dispersions)


def joint_terms(family: Family, y: Responses, eta: Matrix) -> tuple[Matrix, Array]:
    """Return the gradient and the Hessian of each row's loss, with the rows on the first axis."""
    _, gradients, curvatures = family.terms(y, eta, True)
    assert curvatures is not None
    return gradients.T, family.row_hessians(curvatures)
