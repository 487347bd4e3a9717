"""Errors that don't assume the model's own variance: HC3 for rows, and the design's for a survey.

All is done in coordinates where the model's own covariance is the identity. There the rows have an
information H, whose scores have a variance J, and a prior or a penalty has the rest, P = I - H.
The sandwich is (H + P)⁻¹ (J + P) (H + P)⁻¹, which for a fit without either is H⁻¹ J H⁻¹.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import add
from typing import Any

import numpy as np

from linbayes.core.common.row_design import APART
from linbayes.core.families.gaussian import Gaussian
from linbayes.core.fits.fit import Fit, NewRows, linear
from linbayes.core.fits.hazards import CoxBaseline, cox_baseline, piecewise_baseline
from linbayes.core.inference.cox_scores import CoxScorer
from linbayes.core.inference.influence import HazardInfluence, Influence
from linbayes.core.inference.score_sums import Scorer, ScoreSums, Units
from linbayes.core.integration.widening import widening
from linbayes.core.linalg.arrays import Matrix, Vector
from linbayes.core.posterior.classical import Maximised
from linbayes.core.posterior.directions import Directions, dispersion_loadings, symmetric_root
from linbayes.core.posterior.factored import Factored
from linbayes.core.posterior.levels import LevelSpread
from linbayes.core.posterior.predictor import Predictor
from linbayes.core.summaries.blocks import one_response
from linbayes.core.summaries.layout import Layout
from linbayes.engine.parts import Parts

_MOST_CORRELATION = 0.95  # of two rows of one cluster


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
    """Drop a classical fit's allowance for few groups, whose place the sandwich's own takes."""
    regression = fit.regression
    if regression is None or not isinstance(regression.posterior, Maximised):
        return fit
    return regression.with_posterior(replace(regression.posterior, restricted=None))


@dataclass(frozen=True)
class Sandwich:
    """The sandwich of one response's coefficients."""

    fit: Fit
    at: int
    sampling: Sampling

    @cached_property
    def predictor(self) -> Predictor:
        return linear(self.fit).predictors()[self.at]

    @cached_property
    def _dispersion(self) -> Vector | None:
        """The loadings of the log dispersion, where the coefficients' errors depend on it."""
        family, predictor = self.predictor.family, self.predictor
        if family.spread is None or family.flat_spread or isinstance(family, Gaussian):
            return None
        if predictor.level_means or isinstance(predictor.posterior, LevelSpread):
            return None
        return dispersion_loadings(predictor, linear(self.fit).dispersion_root, predictor.root)

    @cached_property
    def directions(self) -> Directions:
        return Directions.of(self.predictor, self._dispersion)

    @property
    def _is_textbook(self) -> bool:
        """Whether its own covariance is the inverse of the rows' expected information."""
        joint = linear(self.fit).dispersion_root is not None
        return self.fit.classical and not (joint or isinstance(self.predictor.posterior, Factored))

    @cached_property
    def _scorer(self) -> Callable[[Units], ScoreSums]:
        sizes, directions = self.sampling.stratum_sizes, self.directions
        factors = {label: size / (size - 1) for label, size in sizes.items()}
        fit = linear(self.fit)
        if (cox := cox_baseline(fit)) is not None:
            return CoxScorer(fit, cox, directions.root[:-1], factors)
        influence = Influence(self.predictor, self._is_textbook, self._dispersion is not None)
        if (baseline := piecewise_baseline(fit)) is not None:
            influence = HazardInfluence(
                self.predictor, pieces=baseline.pieces, places=baseline.places(fit).ravel()
            )
        if isinstance(self.predictor.posterior, LevelSpread):
            return Scorer(influence, None, None, factors)
        whitening = directions.flat()
        last = np.eye(len(whitening), 1)
        if not (weights := self.sampling.level_weights):
            return Scorer(influence, np.hstack([whitening, last]), None, factors)
        # A cluster's score is marginal over its own effects, whose prior takes their weight.
        groupings = range(len(self.predictor.level_means))
        weighted = directions.flat([1 - weights.get(at, 0.0) for at in groupings])
        unweighted = directions.flat([float(at not in weights) for at in groupings])
        scored = np.hstack([weighted, unweighted, last])
        return Scorer(influence, scored, np.hstack([whitening, last]), factors)

    @cached_property
    def sums(self) -> ScoreSums:
        scorer, at, fit = self._scorer, self.at, self.fit

        def of_part(units: Units) -> ScoreSums:
            return scorer(replace(units, rows=one_response(fit.as_fitted(units.rows), at)))

        sums = self.sampling.units.fold(of_part, add)
        assert sums is not None
        if isinstance(self.predictor.posterior, LevelSpread):
            root = self.directions.root[:-1]
            return sums.turned(np.hstack([root, np.eye(len(root), 1)]))
        return sums

    @property
    def n_clusters(self) -> int:
        return len(self.sums.pulls.labels)

    @cached_property
    def clusters_by_stratum(self) -> dict[str, Any]:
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
        return {name: len(own) + counts[name] for name, own in self.clusters_by_stratum.items()}

    @property
    def design_dof(self) -> float:
        """The units less the strata or, for HC3, the rows less the coefficients."""
        if self.n_clusters:
            return self.n_clusters - len(self.clusters_by_stratum)
        return self.sums.n_units - (len(self.sampling.stratum_sizes) or self.directions.size)

    @cached_property
    def _variance_of_scores(self) -> Matrix:
        """In each stratum, n / (n - 1) times the scatter of its units' scores about their mean."""
        sums = self.sums.by_label
        if self.n_clusters:
            each = []
            for name, places in self.clusters_by_stratum.items():
                count = self.n_sampled[name]
                own = np.pad(sums.sums[places], ((0, count - len(places)), (0, 0)))
                each.append((own - own.mean(axis=0)) * math.sqrt(count / (count - 1)))
            gaps = np.vstack(each)
            return np.asarray(gaps.T @ gaps)
        if not len(sums.labels):
            return np.asarray(self.sums.scatter)
        sizes = np.array([self.sampling.stratum_sizes[label] for label in sums.labels])
        return np.asarray(self.sums.scatter - (sums.sums.T / (sizes - 1)) @ sums.sums)

    @property
    def meat(self) -> Matrix:
        size = self.directions.size
        return self._variance_of_scores[:size, :size]

    @cached_property
    def _information(self) -> tuple[Matrix, Matrix]:
        """The slope of the estimating equations, H + P, and the prior's part of it."""
        size = self.directions.size
        if self._is_textbook:
            return np.eye(size), np.zeros((size, size))
        information = self.sums.information[:-1, :size]
        prior = at_least(np.eye(size) - information[-size:], 0.0)
        return information[:size] + prior, prior

    def covariance(self, meat: Matrix) -> Matrix:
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

        The rows of a cluster are taken to share an effect on the linear predictor, whose variance
        is estimated from the products of their scores.
        """
        size, sums = self.directions.size, self.sums
        precision, variance, largest = at_least(self._information[0], 1e-6), 0.0, 0.0
        if self.n_clusters:
            scores, pulls = sums.by_label.sums[:, -1], sums.pulls.sums
            pairs, total = pulls[:, -1] @ pulls[:, -1] - sums.squares[1], pulls[:, -1].sum()
            largest = float(sums.n_units * pulls[:, -1].max() / total) if total > 0 else 0.0
            if pairs > 1e-9 * sums.squares[1] and sums.squares[0] > 0:
                typical, scale = sums.squares[1] / total, sums.squares[0] / total
                correlation = (scores @ scores - sums.squares[0]) / pairs * typical / scale
                correlation = min(max(correlation, 0.0), _MOST_CORRELATION)
                variance = correlation / (1 - correlation) / typical
            shares = variance / (1 + variance * np.maximum(pulls[:, -1], 0.0))
            precision = at_least(precision - (pulls[:, :size].T * shares) @ pulls[:, :size], 1e-6)
        root = self.directions.root[:-1] @ np.linalg.inv(symmetric_root(precision))
        return NewRows(root, math.sqrt(variance), largest_cluster=largest)

    def applied(self, fit: Any, covariance: Matrix, dof: float | None, layout: Layout) -> Any:
        """Give a fit this covariance, in the coordinates of `directions`, and t on `dof`.

        A posterior keeps its own shape, and is widened to the 95% interval of that t.
        """
        posterior, directions = self.predictor.posterior, self.directions
        if not fit.classical and dof is not None:
            factor = widening(dof) / widening(getattr(posterior, "dof", math.inf))
            covariance, dof = covariance * max(float(factor), 1.0), None
        change = directions.change_to(covariance)
        root = directions.root @ change
        if isinstance(posterior, Factored):
            fit = self._stretched(fit, posterior, change, dof or math.inf, layout)
        else:
            fit = fit.with_root(self.at, root[:-1], dof)
        if fit.classical and self._dispersion is not None:
            fit = replace(fit, dispersion_root=self._dispersion_root(fit, root))
        if isinstance(scorer := self._scorer, CoxScorer):
            variances = self._variance_of_scores.diagonal()[directions.size : -1]
            fit = replace(fit, outcome=CoxBaseline(scorer.baselines(variances)))
        return fit

    def _dispersion_root(self, fit: Any, root: Matrix) -> Vector:
        """Return the log dispersion's row, for the columns of the root that the fit now has."""
        if not isinstance(self.predictor.posterior, Factored):
            return root[-1]
        # A stretch leaves the columns as they were, so the whitened ones are turned back to those.
        whole = np.vstack([self.predictor.root, np.zeros(self.predictor.root.shape[1])])
        whole[-1, : len(fit.dispersion_root)] = fit.dispersion_root
        return np.asarray(root[-1] @ self.directions.coordinates(whole))

    def _stretched(
        self, fit: Any, posterior: Factored, change: Matrix, dof: float, layout: Layout
    ) -> Any:
        (response,), stretched = fit.responses, self.directions.stretched(posterior, change, dof)
        if (shift := self.shift) is not None:
            stretched, step = (
                self.directions.moved(stretched, shift[None]),
                self.directions.root[:-1] @ shift,
            )
            whole = fit.stacking.whole(layout)
            centred = response.centred + step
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


def unmeasured(meat: Matrix, *, classical: bool) -> Matrix:
    """Return the directions that no cluster's score has a part in, as orthonormal columns.

    A prior's pull leaves the scores of a cluster's own coefficient a little way from zero.
    """
    values, vectors = np.linalg.eigh(meat)
    return vectors[:, values <= (1e-11 * max(values.max(), 1.0) if classical else 1e-2)]
