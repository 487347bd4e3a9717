"""Gibbs steps for a regression with random intercepts and AR(1) processes.

The model is y = X β + Σ Z b + ε, with a vector b of Gaussian effects for each term. An imputation
needs one posterior draw of such a regression for every column at every sweep, and each draw is
close to the last. So these steps carry on from the last draw, where a fit would start afresh.
The priors suit a response and covariates whose sds are about 1.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from linbayes.common.arrays import Indices, Matrix, Vector, log_softmax, or_one, row_squares
from linbayes.core.linalg.factor import damped_cholesky, solve
from linbayes.core.linalg.tridiagonal import Tridiagonal
from linbayes.core.methods.level_index import LevelIndex, log_half_cauchy

# The width of a slice sampler's first bracket. It is several posterior sds of a log sd or of a
# Fisher z, even where only a few levels inform it.
_BRACKET = 3.0


@dataclass(frozen=True)
class Covariates:
    """The right-hand side of a regression, with the prior of its coefficients."""

    x: Matrix  # (rows, coefficients)
    prior_precisions: Vector  # of independent Gaussian priors with mean 0
    terms: Sequence[LevelIndex]
    weight: Vector  # the power to which each row's likelihood is raised

    @cached_property
    def ridge(self) -> Matrix:
        """Return what the prior adds to the cross-products of [X, y].

        The last entry keeps them positive definite where y is fitted exactly.
        """
        return np.diag(np.append(self.prior_precisions, 1e-12))


@dataclass(frozen=True)
class CoefficientPosterior:
    """The Gaussian posterior of β given the hyperparameters, with a term's effects integrated out.

    `root` is the upper Cholesky factor of [X, y]ᵀ V⁻¹ [X, y] plus the prior's ridge, where V is the
    covariance of y given β. Its leading block R has RᵀR as the precision of β, the column beside
    that block is R E[β], and the square of its last entry is the penalised sum of squares.
    """

    root: Matrix

    @property
    def log_evidence(self) -> float:
        """Return log p(y) with β integrated out, but for -log|V| / 2 and a constant."""
        diagonal = self.root.diagonal()
        return float(-np.log(diagonal[:-1]).sum() - diagonal[-1] ** 2 / 2)

    @property
    def mean(self) -> Vector:
        return solve(self.root[:-1, :-1], self.root[:-1, -1])

    @property
    def variances(self) -> Vector:
        return row_squares(solve(self.root[:-1, :-1], np.eye(len(self.root) - 1)))

    def draw(self, rng: np.random.Generator) -> Vector:
        normals = rng.standard_normal(len(self.root) - 1)
        return solve(self.root[:-1, :-1], self.root[:-1, -1] + normals)


@dataclass(frozen=True)
class _CollapsedTerm:
    """The sufficient statistics of a regression that has one term, whose effects integrate out.

    Its hyperparameters are a vector of three: the log sd of the noise, the log sd of the term's
    innovations, and the Fisher z of their autocorrelation.
    """

    index: LevelIndex
    ridge: Matrix
    n_rows: float  # the sum of the weights
    level_precisions: Vector  # the sum over each level's rows, at a noise sd of 1
    level_powers: Vector  # of each level's whole likelihood, which is its mean sampling weight
    level_means: Matrix  # of [X, y]: (levels, coefficients + 1)
    within_scatter: Matrix  # of [X, y] about those means

    @staticmethod
    def of(
        index: LevelIndex, covariates: Covariates, y: Vector, row_precisions: Vector
    ) -> _CollapsedTerm:
        """Reduce the rows to their levels' weighted means, and the scatter about those."""
        columns = np.column_stack([covariates.x, y])
        weight = covariates.weight * row_precisions
        level_means = index.means(columns, weight)
        deviations = columns - level_means[index.codes]
        if index.is_series:
            level_powers = np.ones(len(index))
        else:
            level_powers = or_one(index.sums(covariates.weight) / or_one(index.sums(weight > 0)))
        return _CollapsedTerm(
            index=index,
            ridge=covariates.ridge,
            n_rows=float(covariates.weight.sum()),
            level_precisions=index.sums(weight),
            level_powers=level_powers,
            level_means=level_means,
            within_scatter=(deviations.T * weight) @ deviations,
        )

    def _factorised(
        self, hyperparameters: Vector
    ) -> tuple[Tridiagonal, float, CoefficientPosterior]:
        """Return the effects' precision Q + D given β, log|Q + D| - log|Q|, and β's posterior.

        Q is the effects' prior precision, and the diagonal D is the rows' information on them.
        The levels' means then have the precision (Q⁻¹ + D⁻¹)⁻¹ = D (Q + D)⁻¹ Q. The second form
        takes no differences, and so keeps its digits where either matrix is far the larger.
        """
        log_noise, log_innovation, fisher_z = hyperparameters.tolist()
        noise_precision = math.exp(-2 * log_noise)
        information = self.level_precisions * noise_precision
        if self.index.is_series:
            prior = self.index.precision(log_innovation, fisher_z)
            posterior = Tridiagonal(prior.diagonal + information, prior.links)
            shrunk_means = posterior.solve(prior.times(self.level_means))
            log_ratio = (posterior.log_pivots - prior.log_pivots).sum()
        else:
            prior_diagonal = self.level_powers * math.exp(-2 * log_innovation)
            posterior = Tridiagonal(prior_diagonal + information, np.zeros(len(information)))
            shrinkage = prior_diagonal / posterior.diagonal
            shrunk_means = self.level_means * shrinkage[:, None]
            log_ratio = -self.level_powers @ np.log(shrinkage)
        between = (self.level_means.T * information) @ shrunk_means
        root = damped_cholesky(self.within_scatter * noise_precision + between + self.ridge)
        return posterior, float(log_ratio), CoefficientPosterior(root)

    def log_posterior(self, hyperparameters: Vector) -> float:
        """Return the log marginal posterior density of the hyperparameters, but for a constant."""
        log_noise, log_innovation, fisher_z = hyperparameters.tolist()
        log_prior = log_half_cauchy(log_noise) + self.index.log_prior(log_innovation, fisher_z)
        if log_prior == -math.inf:
            return log_prior
        _, log_ratio, coefficients = self._factorised(hyperparameters)
        return log_prior - log_ratio / 2 - self.n_rows * log_noise + coefficients.log_evidence

    def draw(
        self, hyperparameters: Vector, rng: np.random.Generator
    ) -> tuple[CoefficientPosterior, Vector, Vector]:
        """Return the coefficients' posterior, a draw of them, and the effects given that draw."""
        precision, _, posterior = self._factorised(hyperparameters)
        coefficients = posterior.draw(rng)
        residuals = self.level_means[:, -1] - self.level_means[:, :-1] @ coefficients
        information = self.level_precisions * math.exp(-2 * hyperparameters[0])
        # A level's weight says how many levels it stands for, and must not narrow its own effect.
        noise = np.sqrt(self.level_powers) * precision.noise(rng)
        return posterior, coefficients, precision.solve(information * residuals) + noise


def slice_sample(
    log_density: Callable[[Vector], float],
    point: Vector,
    coordinates: Sequence[int],
    rng: np.random.Generator,
) -> Vector:
    """Move each of these coordinates in turn by slice sampling (Neal 2003).

    The bracket is placed at random about the point and then shrunk, with no stepping out.
    """
    if not coordinates:
        return point
    current = log_density(point)
    for coordinate in coordinates:
        height = current - rng.exponential()
        low = point[coordinate] - _BRACKET * rng.random()
        high = low + _BRACKET
        trial = point.copy()
        while high - low > 1e-9:
            trial[coordinate] = low + (high - low) * rng.random()
            if (value := log_density(trial)) > height:
                point, current = trial, value
                break
            if trial[coordinate] < point[coordinate]:
                low = trial[coordinate]
            else:
                high = trial[coordinate]
    return point


@dataclass(frozen=True)
class MixedDraw:
    """One posterior draw of a mixed regression."""

    fixed: Vector  # X β, by row
    effects: tuple[Vector, ...]  # by term and level
    # By term: the log sd of its innovations, and the Fisher z of their autocorrelation.
    hyperparameters: tuple[tuple[float, float], ...]
    log_noise: float = 0.0
    coefficients: Vector | None = None  # β, which a starting value lacks
    posterior: CoefficientPosterior | None = None  # from which β was drawn

    @staticmethod
    def first(terms: Sequence[LevelIndex], n_rows: int, intercept: float = 0.0) -> MixedDraw:
        """Return a starting value: no effects, sds of 1/e, and an autocorrelation of 0.76."""
        return MixedDraw(
            fixed=np.full(n_rows, intercept),
            effects=tuple(np.zeros(len(term)) for term in terms),
            hyperparameters=tuple((-1.0, 1.0 if term.is_series else 0.0) for term in terms),
        )

    def mean(self, terms: Sequence[LevelIndex]) -> Vector:
        """Return X β + Σ Z b, by row."""
        pairs = zip(self.effects, terms, strict=True)
        return sum((effects[term.codes] for effects, term in pairs), self.fixed)

    def redrawn(
        self,
        covariates: Covariates,
        y: Vector,
        rng: np.random.Generator,
        row_precisions: Vector | None = None,
        *,
        known_noise: bool = False,
    ) -> MixedDraw:
        """Take one sweep of a blocked Gibbs sampler.

        Given the other terms' effects, each term's hyperparameters and the noise move with β and
        that term's effects integrated out, and those two are then drawn exactly. A row's noise has
        the variance exp(2 log_noise) / its precision.
        """
        if row_precisions is None:
            row_precisions = np.ones(len(y))
        noise_coordinates = [] if known_noise else [0]
        if not covariates.terms:
            return self._without_terms(covariates, y, row_precisions, noise_coordinates, rng)
        effects = list(self.effects)
        hyperparameters = list(self.hyperparameters)
        log_noise = self.log_noise
        less_effects = y - self.mean(covariates.terms) + self.fixed
        for number, term in enumerate(covariates.terms):
            partial_residuals = less_effects + effects[number][term.codes]
            collapsed = _CollapsedTerm.of(term, covariates, partial_residuals, row_precisions)
            free = [*noise_coordinates, 1, 2] if term.is_series else [*noise_coordinates, 1]
            start = np.array([log_noise, *hyperparameters[number]])
            point = slice_sample(collapsed.log_posterior, start, free, rng)
            log_noise = point[0]
            hyperparameters[number] = (point[1], point[2])
            posterior, coefficients, effects[number] = collapsed.draw(point, rng)
            less_effects = partial_residuals - effects[number][term.codes]
        fixed = covariates.x @ coefficients
        return MixedDraw(
            fixed, tuple(effects), tuple(hyperparameters), log_noise, coefficients, posterior
        )

    def _without_terms(
        self,
        covariates: Covariates,
        y: Vector,
        row_precisions: Vector,
        noise_coordinates: Sequence[int],
        rng: np.random.Generator,
    ) -> MixedDraw:
        """Draw the noise of a plain regression with β integrated out, and then β."""
        columns = np.column_stack([covariates.x, y])
        cross_products = (columns.T * (covariates.weight * row_precisions)) @ columns
        n_rows = float(covariates.weight.sum())

        def given_noise(log_noise: float) -> CoefficientPosterior:
            precision = math.exp(-2 * log_noise)
            return CoefficientPosterior(
                damped_cholesky(cross_products * precision + covariates.ridge)
            )

        def log_posterior(point: Vector) -> float:
            log_noise = float(point[0])
            log_prior = log_half_cauchy(log_noise)
            return log_prior - n_rows * log_noise + given_noise(log_noise).log_evidence

        start = np.array([self.log_noise])
        (log_noise,) = slice_sample(log_posterior, start, noise_coordinates, rng)
        posterior = given_noise(log_noise)
        coefficients = posterior.draw(rng)
        return MixedDraw(covariates.x @ coefficients, (), (), log_noise, coefficients, posterior)


@dataclass(frozen=True)
class ClassDraw:
    """One posterior draw of a multinomial logistic regression with the same terms."""

    log_odds: tuple[MixedDraw, ...]  # of each later class against the first

    @staticmethod
    def first(covariates: Covariates, codes: Indices, n_classes: int) -> ClassDraw:
        """Return a starting value at which each class has its share of the rows."""
        log_counts = np.log(np.bincount(codes, covariates.weight, n_classes) + 0.5)
        intercepts = log_counts[1:] - log_counts[0]
        return ClassDraw(
            tuple(MixedDraw.first(covariates.terms, len(codes), value) for value in intercepts)
        )

    def _logits(self, terms: Sequence[LevelIndex]) -> Matrix:
        later = [draw.mean(terms) for draw in self.log_odds]
        return np.column_stack([np.zeros(len(later[0])), *later])

    def log_probabilities(self, terms: Sequence[LevelIndex]) -> Matrix:
        """Return the log probability of each class: (rows, classes)."""
        return log_softmax(self._logits(terms))

    def redrawn(
        self, covariates: Covariates, codes: Indices, rng: np.random.Generator
    ) -> ClassDraw:
        """Draw each class against the rest, as Polson, Scott and Windle (2013) do.

        Given ω ~ PG(1, ψ) for a row's log odds ψ, its likelihood is that of a Gaussian response
        (y - 1/2) / ω with mean ψ and precision ω.
        """
        logits = self._logits(covariates.terms)
        draws = []
        for label, draw in enumerate(self.log_odds, start=1):
            log_of_rest = np.logaddexp.reduce(np.delete(logits, label, axis=1), axis=1)
            precisions = _polya_gamma(logits[:, label] - log_of_rest, rng)
            working = log_of_rest + np.where(codes == label, 0.5, -0.5) / precisions
            draws.append(draw.redrawn(covariates, working, rng, precisions, known_noise=True))
            logits[:, label] = draws[-1].mean(covariates.terms)
        return ClassDraw(tuple(draws))


def _polya_gamma(z: Vector, rng: np.random.Generator) -> Vector:
    """Draw approximately from the Pólya-gamma distribution PG(1, z).

    It is a weighted sum of exponentials, whose first has the weight 2 / (π² + z²). That one is
    drawn as it is, and the rest as one gamma that has their mean and variance.
    """
    z = np.maximum(np.abs(z), 0.01)  # nearer to 0, the variance loses its digits
    tanh = np.tanh(z / 2)
    first = 2 / (math.pi**2 + z**2)
    mean = tanh / (2 * z) - first
    variance = (2 * tanh - z * (1 - tanh**2)) / (4 * z * z * z) - first**2
    return first * rng.exponential(size=len(z)) + rng.gamma(mean**2 / variance, variance / mean)
