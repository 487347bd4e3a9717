"""This module finds sandwich covariances: HC3 for rows, and the design's for clusters or a survey.

All is done in coordinates where the model's own covariance is the identity. There the rows have an
information H, whose scores have a variance J, and a prior or a penalty has the rest, P = I - H.
The sandwich is (H + P)⁻¹ (J + P) (H + P)⁻¹, which for a fit without either is H⁻¹ J H⁻¹.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from operator import add

import numpy as np

from linbayes.common.arrays import Indices, Matrix, Vector
from linbayes.common.row_design import APART
from linbayes.core.families.gaussian import Gaussian
from linbayes.core.fits.fit import Fit, NewRows, linear
from linbayes.core.fits.hazards import cox_baseline, piecewise_baseline, varying_of
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.inference.cox_scores import CoxScorer
from linbayes.core.inference.influence import HazardInfluence, Influence
from linbayes.core.inference.score_sums import Scorer, ScoreSums, Units, VaryingScorer
from linbayes.core.inference.stretched_pieces import shift_of_pieces
from linbayes.core.inference.visit_scores import VisitInfluence, VisitScorer
from linbayes.core.integration.widening import widening
from linbayes.core.posterior.classical import is_maximum_likelihood
from linbayes.core.posterior.directions import Directions, dispersion_loadings, symmetric_root
from linbayes.core.posterior.gaussian_mixture import GaussianMixture
from linbayes.core.posterior.predictor import Predictor
from linbayes.core.summaries.blocks import one_response
from linbayes.core.summaries.layout import Layout
from linbayes.parallel.parts import Parts

_MOST_CORRELATION = 0.95  # the cap on that of two rows of one cluster
# The coefficients for each unit at which the crowding is 0, a half and 1. Up to the second, few
# rows lose any of HC3's correction, which uneven noise needs whole.
_CROWDED = 0.2, 0.4, 1.0


@dataclass(frozen=True)
class Sampling:
    """What is known of the units before their scores are."""

    units: Parts[Units]
    # Where the units are rows within strata: how many each stratum has.
    stratum_sizes: Mapping[str, float] = field(default_factory=dict)
    # By grouping that the clusters hold whole: the mean sampling weight in each of its levels.
    level_weights: Mapping[int, Vector] = field(default_factory=dict)
    # The clusters with rows outside the subpopulation. They were sampled, even if all are outside.
    outside: frozenset[str] = frozenset()


def at_least(covariance: Matrix, floor: float) -> Matrix:
    """Return a symmetric matrix with every eigenvalue raised to the floor."""
    values, axes = np.linalg.eigh((covariance + covariance.T) / 2)
    return np.asarray((axes * np.maximum(values, floor)) @ axes.T)


def at_own_scales(fit: Fit) -> Fit:
    """Drop a maximum likelihood fit's allowance for few groups, as the sandwich has its own."""
    if (regression := fit.regression) is None:
        return fit
    posterior = regression.responses[0].posterior
    if not is_maximum_likelihood(posterior):
        return fit
    return regression.with_posterior(replace(posterior, restricted=None))


@dataclass(frozen=True)
class Sandwich:
    """The sandwich covariance of one response's coefficients, in the coordinates `directions`."""

    fit: Fit
    response: int
    sampling: Sampling

    @cached_property
    def predictor(self) -> Predictor:
        return linear(self.fit).predictors()[self.response]

    @property
    def _in_columns(self) -> bool:
        """Whether scores are summed in the design's sparse columns, and whitened afterwards."""
        return self.predictor.require_posterior().has_large_root

    @cached_property
    def _dispersion(self) -> Vector | None:
        """The loadings of the log dispersion, where the coefficients' errors depend on it."""
        family, predictor = self.predictor.family, self.predictor
        if (
            family.dispersion_parameter is None
            or family.flat_dispersion
            or isinstance(family, Gaussian)
        ):
            return None
        if predictor.level_means or self._in_columns:
            return None
        return dispersion_loadings(predictor, linear(self.fit).dispersion_root, predictor.root)

    @cached_property
    def directions(self) -> Directions:
        return Directions.of(self.predictor, self._dispersion)

    @property
    def _is_shrunk(self) -> bool:
        """Whether a prior or a penalty holds the coefficients, so that they may outnumber rows."""
        fit = linear(self.fit)
        penalised = fit.classifies and not fit.classes.has_tests(fit)
        return not fit.classical or penalised

    @cached_property
    def crowding(self) -> float:
        """How far a shrunk fit is from having rows to spare, from 0 to 1.

        Rows that are fitted closely leave residuals that show little of their variance. The
        corrections for that which suit many rows, such as HC3's, then grow without bound.
        """
        size = self.directions.size
        # A row of trials may have been split in two, so half of the rows bound the units below.
        has_plenty = size < _CROWDED[0] * min(self.fit.n_rows / 2, self.fit.n)
        if has_plenty or self.predictor.level_means or not self._is_shrunk:
            return 0.0
        n_units = self.sampling.units.fold(Units.count, add)
        assert n_units is not None
        return float(np.interp(size / n_units, _CROWDED, (0, 0.5, 1)))

    @property
    def n_spent(self) -> float:
        """The degrees of freedom that the coefficients take, where nothing stands in for them."""
        return (1 - self.crowding) * self.directions.size

    @property
    def _is_textbook(self) -> bool:
        """Whether the fit's own covariance is the inverse of the rows' expected information."""
        joint = linear(self.fit).dispersion_root is not None
        return not self._is_shrunk and not joint and self.predictor.as_mixture is None

    @cached_property
    def _scorer(self) -> Callable[[Units], ScoreSums]:
        """The function from units to the sums of their scores. Its last direction moves η alone."""
        directions = self.directions
        sizes = self.sampling.stratum_sizes
        factors = {label: size / (size - 1) for label, size in sizes.items()}
        fit = linear(self.fit)
        if (cox := cox_baseline(fit)) is not None:
            return CoxScorer(fit, cox, directions.root[:-1], factors)
        influence = Influence(self.predictor, self._is_textbook, self._dispersion is not None)
        if (baseline := piecewise_baseline(fit)) is not None:
            influence = HazardInfluence(
                self.predictor, pieces=baseline.pieces, places=baseline.places(fit).ravel()
            )
        if self.predictor.visits is not None:
            with_level = np.hstack([directions.root, np.eye(len(directions.root), 1)])
            return VisitScorer(VisitInfluence(self.predictor), with_level, crowding=self.crowding)
        if self._in_columns:
            return Scorer(influence, None, None, factors, self.crowding)
        whitening = directions.flat()
        of_level = np.eye(len(whitening), 1)
        varying = varying_of(fit)
        scorer = Scorer if varying is None else partial(VaryingScorer, varying=varying)
        if not (weights := self.sampling.level_weights):
            return scorer(influence, np.hstack([whitening, of_level]), None, factors, self.crowding)
        # A cluster's score is marginal over its own effects, whose prior takes their weight.
        groupings = range(len(self.predictor.level_means))
        weighted = directions.flat([1 - weights.get(number, 0.0) for number in groupings])
        unweighted = directions.flat([float(number not in weights) for number in groupings])
        scored = np.hstack([weighted, unweighted, of_level])
        return scorer(influence, scored, np.hstack([whitening, of_level]), factors)

    @cached_property
    def sums(self) -> ScoreSums:
        """The sums of all the units' scores, from one pass over the rows."""
        # Workers get these three, and not the whole sandwich.
        scorer, response, fit = self._scorer, self.response, self.fit

        def of_part(units: Units) -> ScoreSums:
            return scorer(replace(units, rows=one_response(fit.as_fitted(units.rows), response)))

        sums = self.sampling.units.fold(of_part, add)
        assert sums is not None
        if self._in_columns:
            root = self.directions.root[:-1]
            return sums.in_directions(np.hstack([root, np.eye(len(root), 1)]))
        return sums

    @property
    def n_clusters(self) -> int:
        return len(self.sums.with_last.labels)

    @cached_property
    def clusters_by_stratum(self) -> dict[str, Indices]:
        """The places of each stratum's clusters among the sums."""
        strata = np.array(
            [label.rpartition(APART)[0] for label in self.sums.by_label.labels], object
        )
        names, codes = np.unique(strata, return_inverse=True)
        places = np.split(np.argsort(codes, kind="stable"), np.bincount(codes).cumsum()[:-1])
        return dict(zip(names, places, strict=True))

    @cached_property
    def n_sampled(self) -> dict[str, int]:
        """The number of clusters in each stratum, with those that have no row to fit."""
        empty = self.sampling.outside.difference(self.sums.by_label.labels)
        counts = Counter(label.rpartition(APART)[0] for label in empty)
        return {
            name: len(places) + counts[name] for name, places in self.clusters_by_stratum.items()
        }

    @property
    def design_dof(self) -> float:
        """The units less the strata or, for HC3, the rows less the coefficients."""
        if self.n_clusters:
            return self.n_clusters - len(self.clusters_by_stratum)
        if self.predictor.visits is not None:  # the units are subjects
            return self.sums.n_units - 1
        return self.sums.n_units - (len(self.sampling.stratum_sizes) or self.n_spent)

    @cached_property
    def _variance_of_scores(self) -> Matrix:
        """The variance of the total score, in every direction that was scored.

        Each stratum adds n / (n - 1) times the scatter of its units' scores about their mean.
        """
        sums = self.sums.by_label
        if self.n_clusters:
            by_stratum = []
            for name, places in self.clusters_by_stratum.items():
                count = self.n_sampled[name]
                scores = np.pad(sums.sums[places], ((0, count - len(places)), (0, 0)))
                by_stratum.append((scores - scores.mean(axis=0)) * math.sqrt(count / (count - 1)))
            gaps = np.vstack(by_stratum)
            return np.asarray(gaps.T @ gaps)
        if not len(sums.labels):
            return np.asarray(self.sums.scatter)
        sizes = np.array([self.sampling.stratum_sizes[label] for label in sums.labels])
        return np.asarray(self.sums.scatter - (sums.sums.T / (sizes - 1)) @ sums.sums)

    @property
    def meat(self) -> Matrix:
        """J, the variance of the total score along `directions`."""
        size = self.directions.size
        return self._variance_of_scores[:size, :size] + self.stand_in

    @property
    def stand_in(self) -> Matrix:
        """The part of J that is the model's own, since the residuals can't show it."""
        size, stand_in = self.directions.size, self.sums.stand_in
        return (
            stand_in[:size, :size] if isinstance(stand_in, np.ndarray) else np.zeros((size, size))
        )

    @cached_property
    def unmeasured(self) -> Matrix:
        """The directions that no cluster's score has a part in, as orthonormal columns.

        A prior leaves the scores of a cluster's own coefficient a little way from zero.
        """
        values, vectors = np.linalg.eigh(self.meat - self.stand_in)
        return vectors[
            :, values <= (1e-11 * values.max(initial=1.0) if self.fit.classical else 1e-2)
        ]

    def with_own_variance(self, meat: Matrix) -> Matrix:
        """Return J with the rows' information in the `unmeasured` directions."""
        within = self.unmeasured @ self.unmeasured.T
        lacking = np.eye(len(meat)) - self._information[1] - self.stand_in
        return np.asarray(meat + within @ at_least(lacking, 0.0) @ within)

    @cached_property
    def _information(self) -> tuple[Matrix, Matrix]:
        """The derivative of the estimating equations, H + P, and the prior's part of it, P."""
        size = self.directions.size
        cox = cox_baseline(linear(self.fit))
        if cox is not None and cox.information is not None:
            root = self.directions.root[1:-1]
            of_rows = root.T @ cox.information @ root
            prior = at_least(np.eye(size) - of_rows, 0.0)
            return of_rows + prior, prior
        if self._is_textbook:
            return np.eye(size), np.zeros((size, size))
        information = np.asarray(self.sums.information)[:-1, :size]
        prior = at_least(np.eye(size) - information[-size:], 0.0)
        return information[:size] + prior, prior

    def covariance(self, meat: Matrix) -> Matrix:
        """Return (H + P)⁻¹ (J + P) (H + P)⁻¹, where J is `meat`."""
        slope, prior = self._information
        return np.asarray(np.linalg.solve(slope, np.linalg.solve(slope, meat + prior).T))

    @property
    def shift(self) -> Vector | None:
        """The Newton step to the estimate that weights each group's prior as its rows are."""
        if not self.sampling.level_weights:
            return None
        weighted, unweighted = np.split(self.sums.total[:-1], 2)
        return np.asarray(np.linalg.solve(self._information[0], weighted - unweighted), float)

    def new_rows(self) -> NewRows:
        """Return what `plan` needs to count new rows as these were counted.

        The rows of a cluster are taken to share an effect on the linear predictor, which is
        integrated out of the information.
        """
        size = self.directions.size
        precision = at_least(self._information[0], 1e-6)
        variance = largest = 0.0
        if self.n_clusters:
            with_effect = self.sums.with_last.sums[:, :size]
            of_effect = self.sums.with_last.sums[:, -1]
            if (total := of_effect.sum()) > 0:
                largest = float(self.sums.n_units * of_effect.max() / total)
            variance = self._cluster_variance()
            shares = variance / (1 + variance * np.maximum(of_effect, 0.0))
            precision = at_least(precision - (with_effect.T * shares) @ with_effect, 1e-6)
        root = self.directions.root[:-1] @ np.linalg.inv(symmetric_root(precision))
        return NewRows(root, math.sqrt(variance), largest_cluster=largest)

    def _cluster_variance(self) -> float:
        """Estimate the variance of a cluster's effect, from the products of its rows' scores.

        Those give the correlation ρ of two rows. For rows of information w it is ρ / ((1 - ρ) w).
        """
        scores = self.sums.by_label.sums[:, -1]
        information = self.sums.with_last.sums[:, -1]
        squared_scores, squared_information = self.sums.squares
        of_pairs = information @ information - squared_information
        if not (of_pairs > 1e-9 * squared_information and squared_scores > 0):
            return 0.0
        typical_information = squared_information / information.sum()
        dispersion = squared_scores / information.sum()
        covariance = (scores @ scores - squared_scores) / of_pairs
        correlation = min(max(covariance * typical_information / dispersion, 0), _MOST_CORRELATION)
        return float(correlation / (1 - correlation) / typical_information)

    def applied(
        self, fit: Fit, covariance: Matrix, dof: float | None, layout: Layout
    ) -> RegressionFit:
        """Give a fit this covariance, in the coordinates of `directions`, and t on `dof`.

        A posterior keeps its own shape, and is widened to the 95% interval of that t.
        """
        fit = linear(fit)
        posterior, directions = self.predictor.require_posterior(), self.directions
        if not fit.classical and dof is not None:
            factor = widening(dof) / widening(posterior.dof)
            covariance, dof = covariance * max(float(factor), 1.0), None
        change = directions.change_to(covariance)
        root = directions.root @ change
        if posterior.as_mixture is not None:
            fit = self._stretched(fit, posterior.as_mixture, change, dof or math.inf, layout)
        else:
            fit = fit.with_root(self.response, root[:-1], dof)
        if fit.classical and self._dispersion is not None:
            fit = replace(fit, dispersion_root=self._dispersion_root(fit, root))
        if isinstance(scorer := self._scorer, CoxScorer):
            size, variance = directions.size, self._variance_of_scores
            between = np.asarray(np.linalg.solve(self._information[0], variance[:size, size:-1]))
            outcome = scorer.under_design(covariance, between, variance[size:-1, size:-1])
            fit = replace(fit, outcome=outcome)
        return fit

    def _dispersion_root(self, fit: RegressionFit, root: Matrix) -> Vector:
        """Return the log dispersion's row, for the columns of the root that the fit now has."""
        if self.predictor.as_mixture is None:
            return root[-1]
        assert fit.dispersion_root is not None
        # A stretch leaves the columns as they were, so the whitened ones are turned back to those.
        whole = np.vstack([self.predictor.root, np.zeros(self.predictor.root.shape[1])])
        whole[-1, : len(fit.dispersion_root)] = fit.dispersion_root
        return np.asarray(root[-1] @ self.directions.coordinates(whole))

    def _stretched(
        self,
        fit: RegressionFit,
        posterior: GaussianMixture,
        change: Matrix,
        dof: float,
        layout: Layout,
    ) -> RegressionFit:
        """Give a latent model the covariance change @ change.T, and any `shift` of its mean."""
        (response,) = fit.responses
        stretched = self.directions.stretched(posterior, change, dof)
        shift = self.shift
        if (baseline := piecewise_baseline(fit)) is not None:
            of_pieces = shift_of_pieces(baseline.places(fit), self.directions.root[:-1], change)
            shift = of_pieces if shift is None else shift + of_pieces
        if shift is not None:
            stretched = self.directions.moved(stretched, shift[None])
            whole = fit.stacking.whole(layout)
            centred = response.centred + self.directions.root[:-1] @ shift
            response = replace(
                response, centred=centred, coefficients=whole.raw(centred, fit.centre)
            )
        if stretched.integrated is not None:
            assert stretched.stretch is not None
            integrated = replace(
                stretched.integrated, stretch=replace(stretched.stretch, dof=math.inf)
            )
            if shift is not None:
                integrated = self.directions.moved(integrated, shift[None])
            stretched = replace(stretched, integrated=integrated)
        return replace(fit, responses=(replace(response, posterior=stretched),))
