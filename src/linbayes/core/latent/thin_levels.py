"""Groupings whose levels say little about their effects, such as a few binary rows each.

Expectation propagation, and Laplace's approximation still more, then shrinks the grouping's sd, and
the slopes with it. Where that would show, the fit is made again by quadrature over each level.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from linbayes.common.arrays import Matrix, Vector, or_one, row_squares, runs
from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.fits.strategy import Approximation
from linbayes.core.integration.lattice import Nodes
from linbayes.core.integration.mode import FromGradients, Mode, maximise
from linbayes.core.integration.points import normal_points
from linbayes.core.latent import ep
from linbayes.core.latent.expanded_sites import Refitted, expanded_at_mode
from linbayes.core.latent.family_evidence import FamilyEvidence, conditionals_of, rounded
from linbayes.core.latent.integral import Integrated, integrate_scales, reported_scales
from linbayes.core.latent.level_quadrature import NormalRule, integrate_levels
from linbayes.core.latent.problem import CELLS, HyperparameterDensity, chained, differenced
from linbayes.core.latent.sites import Sites, Solution
from linbayes.core.latent.strategy import with_quadrature
from linbayes.core.latent.thin_series import require_rows_along_paths
from linbayes.core.latent.variance_errors import coordinates_of
from linbayes.core.posterior.conditionals import Conditionals
from linbayes.core.posterior.hyperparameters import Hyperparameters
from linbayes.core.summaries.layout import Grouping
from linbayes.errors import InputError

_MISLEADING, _MISLEADING_SHARE = 1.0, 0.03  # a bias that is refused: in those sds, and of the sd
_FEWEST_MISLEADING, _MOST_MISLEADING_ROWS = 100, 50  # levels, and rows in each, for such a bias
_MODE_SHARE = 0.05  # of another grouping's sd: the bias at which its mode no longer serves
_MOST_EFFECTS = 8  # of a level, which a few hundred points can still integrate over
_SPACING = 0.04  # of differences in the log scales
_FEW_NODES = 61  # up to which they have too few in the tails to read an interval from


@dataclass(frozen=True, kw_only=True)
class ByQuadrature(FamilyEvidence):
    """A problem that places a rule on each innermost level, at each node."""

    rule: NormalRule

    def batches(self, points: Matrix) -> Iterator[Matrix]:
        sums = len(self.rule.weights) * self.structure.n_innermost_levels
        for batch in super().batches(points):
            yield from runs(batch, CELLS // sums)


@dataclass(frozen=True, kw_only=True)
class ThinEvidence(ByQuadrature):
    """The hyperparameters' density, with the innermost levels integrated by quadrature."""

    @property
    def moves_coefficients(self) -> bool:
        return True

    def solve(
        self,
        points: Matrix,
        rest: Vector,
        tolerance: float = 0.0,
        ep_tolerance: float = ep.TOLERANCE,
    ) -> Solution:
        family = self.family.at(self.dispersions(points)[:, None])
        start = self.first_guess(points)
        averages = self.strategy.averages_others
        return integrate_levels(self.rows, family, self.rule, start, rest, averages=averages)

    def refitted(self, points: Matrix, warm: Sites | None) -> Refitted:
        """Fit the rows at some points, starting from these sites."""
        problem = replace(self, warm=warm)
        values, solutions = zip(*problem.solved(points), strict=True)
        in_roots = (solution.factor.evidence_gradients(solution.point) for solution in solutions)
        by_batch = map(partial(chained, self.roots), self.batches(points), in_roots)
        gradient = np.vstack(list(by_batch)) + differenced(self.log_prior, points)
        if self.learns_dispersion:
            move = _SPACING * np.eye(points.shape[1])[0]
            up, down = np.split(problem.log_density(np.vstack([points + move, points - move])), 2)
            gradient[:, 0] = (up - down) / (2 * _SPACING)
        means = [solution.factor.prior.coefficients(solution.point) for solution in solutions]
        return Refitted(
            np.concatenate(values),
            gradient,
            Coefficients.joined(means),
            solutions[0].sites.take(np.zeros(1, np.intp)),
            all(solution.converged.all() for solution in solutions),
        )

    def climbed(self, start: Vector) -> tuple[ThinEvidence, Mode]:
        """Return the mode, and this problem with the sites near there to start from."""
        problem = self

        def slopes(points: Matrix) -> tuple[Vector, Matrix]:
            nonlocal problem  # each step starts from the sites of the last
            refitted = problem.refitted(points, problem.warm)
            problem = replace(problem, warm=refitted.sites)
            return refitted.values, refitted.gradients

        mode = maximise(FromGradients(slopes, len(start) <= 3, _SPACING), start, 0.05, _SPACING / 4)
        return problem, rounded(mode)


@dataclass(frozen=True)
class InnermostLevels:
    """How much the rows say about each level of one grouping."""

    variances: Vector  # that its effects leave in a linear predictor
    shares: Vector  # of its effects' precision that the rows gave, summed over those effects

    @staticmethod
    def of(
        problem: FamilyEvidence, node: Conditionals, grouping: int, variances: Matrix
    ) -> InnermostLevels:
        """Summarise the posterior variances of a grouping's effects, by term and level."""
        group = problem.prior.predictors[0].groups[grouping]
        prior = row_squares(node.group_roots[grouping][0])
        n_predictors = max(len(set(group.grouping.labels)), 1)
        shares = np.maximum(prior[:, None] - variances, 0.0) / or_one(prior[:, None])
        return InnermostLevels(
            (group.columns.mean**2 + group.columns.sd**2) @ variances / n_predictors,
            shares.sum(axis=0),
        )

    @property
    def precision(self) -> float:
        """About one over the posterior sd of the log of the grouping's sd."""
        return math.sqrt(2 * self.shares @ self.shares + 1)

    def bias(self, approximation: Approximation) -> float:
        """Estimate an approximation's bias in the grouping's sd, in its posterior sds.

        The factors were measured against quadrature for binary, ordinal and count rows, with 2 to
        50 to a level. They are mostly right within a factor of two.
        """
        factors = np.full(len(self.variances), 0.025)
        if approximation is Approximation.CORRECTED:
            factors = 0.09 * np.minimum(3 * self.variances, 1.0)
        return float((factors * self.variances) @ self.shares / self.precision)

    def misleads(self, approximation: Approximation) -> bool:
        """Say whether that bias is too large to leave, even where nothing can mend it."""
        return self.bias(approximation) > max(_MISLEADING, _MISLEADING_SHARE * self.precision)


def innermost_variances(node: Conditionals, grouping: int) -> Matrix:
    """Return the innermost effects' variances given all else, which need no factor."""
    information = node.information
    assert not isinstance(information, np.ndarray)
    if node.shared is not None:
        information = information.take(node.shared)
    return information.innermost_variances(node.roots, grouping)[0] * node.unit[0] ** 2


def innermost_of(problem: HyperparameterDensity) -> int:
    """Return the number of the innermost grouping, for a problem that has one."""
    assert problem.structure.innermost is not None
    return problem.structure.innermost


def other_thin_levels(problem: FamilyEvidence, node: Conditionals) -> dict[str, InnermostLevels]:
    """Summarise, by name, each grouping but the innermost that has many levels of few rows."""
    structure, groups = problem.structure, problem.layout.groups
    suspects = [
        grouping
        for grouping, group in enumerate(groups)
        if grouping != structure.innermost
        and _learns_levels(group)
        and group.n_levels >= _FEWEST_MISLEADING
        and problem.n < _MOST_MISLEADING_ROWS * group.n_levels
    ]
    if not suspects:
        return {}
    gaussians = node.gaussians(structure)
    by_name = {}
    for grouping in suspects:
        by_term = gaussians.rough_variances(structure, grouping)
        by_name[groups[grouping].name] = InnermostLevels.of(problem, node, grouping, by_term)
    return by_name


def needs_averaging(problem: FamilyEvidence, node: Conditionals) -> bool:
    """Say whether another grouping's levels are too thin to be taken at their mode."""
    others = other_thin_levels(problem, node).values()
    return any(
        levels.bias(Approximation.CORRECTED) > _MODE_SHARE * levels.precision for levels in others
    )


def refuse_other_thin_groupings(problem: FamilyEvidence, node: Conditionals) -> None:
    """Refuse what averaging leaves biased. Only the innermost levels can have quadrature."""
    inner = problem.layout.groups[innermost_of(problem)].name
    for name, levels in other_thin_levels(problem, node).items():
        if levels.misleads(problem.strategy.approximation):
            raise InputError(
                f"The levels of {name} differ widely and have too few rows each. Beside {inner}, "
                f"their sd and the slopes would come out too small. Drop {name} or {inner} from "
                f"the formula, or merge the levels of {name} into larger ones."
            )


def _learns_levels(grouping: Grouping) -> bool:
    return grouping.timeline is None and bool(grouping.sets)


def integrated_closely(
    problem: FamilyEvidence, searched: HyperparameterDensity, mode: Mode
) -> tuple[FamilyEvidence, Integrated]:
    """Return a problem and its posterior: by quadrature, unless the approximation will do.

    `searched` and `mode` are what the search under that approximation gave.
    """
    if (
        problem.structure.innermost is None
        or not problem.family.response.whole
        or problem.strategy.approximation is Approximation.LAPLACE
    ):
        return problem, integrate_scales(searched, mode)
    require_rows_along_paths(problem, mode)
    rule = None
    start = mode.point
    if isinstance(searched, FamilyEvidence):  # refitting every node would be wasted on thin levels
        rule = _rule_for(problem, conditionals_of(searched.first_guess(start[None])))
    if rule is None:
        integrated = integrate_scales(searched, mode)
        rule = _rule_for(problem, _likeliest(integrated))
        start = integrated.nodes.weights @ integrated.nodes.points
    if rule is not None:
        warm = problem.using(Approximation.LAPLACE).solve(start[None], np.zeros(1), 0.05).sites
        strategy = with_quadrature(problem.strategy, problem.n, len(rule.weights))
        evidence = problem.as_kind(ThinEvidence, strategy=strategy, warm=warm, rule=rule)
        problem, integrated = _by_quadrature(evidence, start, mode.curvature)
    refuse_other_thin_groupings(problem, _likeliest(integrated))
    return problem, integrated


def _by_quadrature(
    problem: ThinEvidence, start: Vector, curvature: Matrix
) -> tuple[ThinEvidence, Integrated]:
    """Integrate over the hyperparameters, given an approximation to their posterior's curvature.

    The rows are fitted again at every node, unless those that change the sites are well known.
    """
    values, axes = np.linalg.eigh(curvature)
    sds = np.sqrt(axes**2 @ (1 / np.maximum(values, 1.0)))
    is_sharp = sds < problem.strategy.sharp_scale
    innermost = problem.layout.groups[innermost_of(problem)]
    of_innermost = coordinates_of(problem.prior, lambda group: group.grouping is innermost)
    density: HyperparameterDensity
    if is_sharp[np.append(np.ones(int(problem.learns_dispersion), bool), of_innermost)].all():
        density, mode = expanded_at_mode(problem, problem.refitted, start, sds, is_sharp)
        problem = replace(problem, warm=density.sites)
    else:
        problem, mode = problem.climbed(start)
        density = problem
    return problem, _with_smooth_scales(problem, integrate_scales(density, mode))


def _likeliest(integrated: Integrated) -> Conditionals:
    posterior = integrated.posterior
    assert isinstance(posterior.nodes, Conditionals)
    return posterior.nodes.take(np.array([posterior.weights.argmax()]))


def _with_smooth_scales(problem: ThinEvidence, integrated: Integrated) -> Integrated:
    """Read the hyperparameters' intervals from a kernel estimate, where the nodes are few.

    Each node is drawn towards the mean and given a Gaussian kernel, so the covariance is kept.
    """
    points, weights = integrated.sample.points, integrated.sample.weights
    if len(points) > _FEW_NODES:
        return integrated
    mean = weights @ points
    variances, axes = np.linalg.eigh(((points - mean).T * weights) @ (points - mean))
    kernel = normal_points(64, len(mean)) @ (axes * np.sqrt(np.maximum(variances, 0.0)) @ axes.T)
    scattered = mean + ((points - mean)[:, None] + kernel) / math.sqrt(2)
    repeated = np.repeat(weights, len(kernel)) / len(kernel)
    sample = Nodes(scattered.reshape(-1, len(mean)), repeated, integrated.log_evidence)
    values, shares = reported_scales(problem, sample)
    scales = Hyperparameters.of_sample(values, sample.weights, integrated.scales.edf, shares)
    return replace(integrated, scales=scales, sample=sample)


def _rule_for(problem: FamilyEvidence, node: Conditionals) -> NormalRule | None:
    """Return a rule for the innermost grouping, if it needs one."""
    innermost = innermost_of(problem)
    approximation = problem.strategy.approximation
    if not _learns_levels(grouping := problem.layout.groups[innermost]):
        return None
    levels = InnermostLevels.of(problem, node, innermost, innermost_variances(node, innermost))
    n_effects = len(grouping.terms)
    if n_effects > _MOST_EFFECTS and levels.misleads(approximation):
        raise InputError(
            f"Each level of {grouping.name} has {n_effects} effects and too few rows for them, so "
            f"their sds and the slopes would come out too small. Such levels can have at most "
            f"{_MOST_EFFECTS} effects. Use fewer varying slopes, or merge classes."
        )
    if n_effects > _MOST_EFFECTS:
        return None
    is_biased = levels.bias(approximation) > problem.strategy.tolerated_bias * n_effects
    is_corrected = approximation is Approximation.CORRECTED
    if not (is_biased or (is_corrected and needs_averaging(problem, node))):
        return None
    # The approximation makes the levels seem narrower than they are.
    return NormalRule.of(n_effects, 1.6 * math.sqrt(np.quantile(levels.variances, 0.9)))
