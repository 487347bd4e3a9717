"""Every kind of factor against plain dense matrices, at fixed hyperparameters.

The dense side orders the coefficients as the plain ones and then each grouping, term by term.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pytest
from scipy.linalg import block_diag

from linbayes.core.factors import kept_levels
from linbayes.core.factors.moved import with_moves
from linbayes.core.factors.protocol import ConstantProducts, joined_information
from linbayes.core.factors.registry import KINDS, kind_of, structure_for
from linbayes.core.linalg.chains import transposed
from linbayes.core.priors import ar1
from linbayes.core.priors.roots import ColumnRoot, LevelRoot, Roots, StateSpaceRoot
from linbayes.core.summaries.blocks import Block, LevelRows
from linbayes.core.summaries.layout import Grouping, Layout
from linbayes.core.summaries.stacking import Stacking
from linbayes.core.summaries.timeline import Timeline

N_ROWS, N_PLAIN, N_NODES = 90, 4, 2
PRECISION = np.array([0.0, 1, 1, 1, 1])  # of the plain coordinates, which outnumber the columns
TIMES = np.array([0.0, 1, 2, 5, 6, 10, 11, 13])


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-10, atol=1e-10)


@dataclass(frozen=True)
class Independent:
    """Levels with one covariance root, whose entries are the parameters."""

    n_levels: int
    n_terms: int = 1

    def parameters(self, rng):
        return np.eye(self.n_terms).ravel() + rng.uniform(-0.3, 0.3, (N_NODES, self.n_terms**2))

    def root(self, parameters):
        return LevelRoot(parameters.reshape(-1, self.n_terms, self.n_terms), self.n_levels)

    def dense_root(self, parameters):
        return np.kron(parameters.reshape(self.n_terms, -1), np.eye(self.n_levels))


@dataclass(frozen=True)
class Autoregression(Independent):
    """AR(1) series at `TIMES`. The last parameter is atanh of the correlation, of either sign."""

    def parameters(self, rng):
        return np.column_stack([super().parameters(rng), [0.9, -0.5]])

    def root(self, parameters):
        correlations = np.tanh(parameters[:, -1])
        rates = np.copysign(np.log(np.abs(correlations)), correlations)
        gaps = np.tile(np.diff(TIMES, prepend=-np.inf), self.n_levels // len(TIMES))
        values = super().root(parameters[:, :-1]).values
        return ar1.Autoregression().root(values, ar1.Dynamics.stationary(rates), gaps)

    def dense_root(self, parameters):
        rho, lags = np.tanh(parameters[-1]), np.abs(TIMES[:, None] - TIMES).astype(int)
        innovations = np.append(1, np.sqrt(1 - rho ** (2 * lags.diagonal(1))))
        series = np.kron(np.eye(self.n_levels // len(TIMES)), np.tril(rho**lags) * innovations)
        return np.kron(parameters[:-1].reshape(self.n_terms, -1), series)


@dataclass(frozen=True)
class TrendRoot(StateSpaceRoot):
    """A local linear trend, whose transition is no multiple of the identity."""

    @property
    def transition_matrices(self):
        matrices = np.tile(np.eye(2)[:, :, None], (len(self.values), 1, 1, self.n_levels))
        matrices[:, 0, 1, 1:] = np.diff(TIMES) / 4
        matrices[..., 0] = 0.0
        return matrices

    @property
    def innovation_roots(self):
        return np.repeat(self.values[..., None], self.n_levels, axis=3)

    def gradient_from_moments(self, squares, with_earlier):
        return self.gradient_from_squares(squares.sum(axis=3))

    def stretched(self, changes, u):
        return LevelRoot.stretched(self, changes, u)


@dataclass(frozen=True)
class Trend(Independent):
    def root(self, parameters):
        return TrendRoot(parameters.reshape(-1, 2, 2), self.n_levels)

    def dense_root(self, parameters):
        sums = np.tri(len(TIMES))
        carried = np.block([[sums, np.tril(TIMES[:, None] - TIMES) / 4], [0 * sums, sums]])
        return carried @ super().dense_root(parameters)


# The groupings' priors, and whether each of the first few is nested in the next.
CASES = {
    "plain": ([], 0),
    "intercepts": ([Independent(70)], 0),
    "slopes": ([Independent(7, 2)], 0),
    "nested": ([Independent(24, 2), Independent(6), Independent(2, 2)], 2),
    "crossed": ([Independent(5), Independent(9, 2)], 0),
    "crossed and sparse": ([Independent(40, 2), Independent(65)], 0),
    "nested and crossed": ([Independent(12), Independent(3, 2), Independent(5)], 1),
    "ar1": ([Autoregression(8)], 0),
    "ar1 by group": ([Autoregression(24, 2)], 0),
    "ar1 within groups": ([Autoregression(24), Independent(3, 2)], 1),
    "ar1 beside a grouping": ([Independent(5), Autoregression(16)], 0),
    "ar1 beside a larger one": ([Independent(20), Autoregression(8)], 0),
    "ar1 beside many levels": ([Independent(65), Autoregression(40, 2)], 0),
    "ar1 within groups, beside many levels": (
        [Autoregression(64), Independent(4, 2), Independent(61)],
        1,
    ),
    "ar1 beside another": ([Autoregression(72), Autoregression(64)], 0),
    "trend": ([Trend(8, 2), Independent(3)], 0),
    "three crossed": ([Independent(26), Independent(15, 2), Independent(13, 2)], 0),
    "crossed beside ar1": ([Independent(9), Autoregression(8), Independent(6, 2)], 0),
}


def can_hold(kind, case):
    priors, _ = CASES[case]
    if kind == "kalman":  # whose cases are in test_kalman.py
        return False
    if kind == "iterative" and "many levels" in case:
        return False
    return kind != "iterative" or sum(type(prior) is Independent for prior in priors) > 1


def even(grouping):
    n = len(grouping.levels)
    return Timeline(np.zeros(n, int), np.arange(float(n)), 1.0)


class Problem:
    """Random rows and priors, both as a factor takes them and as dense matrices."""

    def __init__(self, kind, priors, n_nested):
        self.rng = rng = np.random.default_rng(0)
        self.priors, self.sizes = priors, [prior.n_levels for prior in priors]
        self.basis = rng.normal(size=(N_PLAIN, len(PRECISION)))
        sds = rng.uniform(0.5, 1.5, (N_NODES, len(PRECISION)))
        self.parameters = [sds, *(prior.parameters(rng) for prior in priors)]
        of_groups = (prior.root(p) for prior, p in zip(priors, self.parameters[1:], strict=True))
        self.roots = Roots((ColumnRoot(sds, PRECISION, self.basis), *of_groups))

        codes, nesting = [rng.integers(size, size=N_ROWS) for size in self.sizes], {}
        for inner in range(n_nested):
            outer = np.arange(self.sizes[inner]) * self.sizes[inner + 1] // self.sizes[inner]
            nesting[inner, inner + 1], codes[inner + 1] = outer, outer[codes[inner]]
        x = rng.normal(size=(N_ROWS, N_PLAIN - 1))
        codes, zs = self.level_rows(codes)
        groupings = tuple(
            Grouping("g", ("",) * prior.n_levels, ("",) * prior.n_terms, (), np.zeros(1))
            for prior in priors
        )
        groupings = tuple(
            grouping if type(prior) is Independent else replace(grouping, timeline=even(grouping))
            for grouping, prior in zip(groupings, priors, strict=True)
        )
        layout = Layout(("a", "b", "c"), groups=self.described(groupings), nesting=lambda: nesting)
        self.structure = structure_for(layout, False, kind=kind)
        if (crossing := self.structure.crossing) is not None:
            # With one cluster its estimates are exact. Other preconditioners have their own tests.
            crossing = replace(crossing, clusters=0 * crossing.clusters)
            self.structure = replace(self.structure, crossing=crossing)
        self.kind = kind_of(self.structure)
        self.block = Block(x, np.zeros(N_ROWS), groups=tuple(map(LevelRows, codes, zs)))
        self.rows = self.structure.arranged(self.block, np.zeros(N_PLAIN - 1))
        indicators = (
            (z[:, :, None] * np.eye(size)[levels][:, None]).reshape(N_ROWS, -1)
            for z, levels, size in zip(zs, codes, self.sizes, strict=True)
        )
        self.design = np.hstack([np.ones((N_ROWS, 1)), x, *indicators])
        self.weights = rng.uniform(0.2, 2, (N_NODES, N_ROWS))
        self.residuals = rng.normal(size=(N_NODES, N_ROWS))

        self.hessians = self.design.T * self.weights[:, None] @ self.design
        self.dense_roots = np.array([self.dense_root(node) for node in range(N_NODES)])
        self.prior_precision = np.diag(
            np.append(PRECISION, np.ones(self.design.shape[1] - N_PLAIN))
        )
        roots = self.dense_roots
        self.precisions = transposed(roots) @ self.hessians @ roots + self.prior_precision
        self.inverses = np.linalg.inv(self.precisions)
        self.covariances = roots @ self.inverses @ transposed(roots)
        self.gradients = self.residuals @ self.design
        self.means = times(self.inverses @ transposed(roots), self.gradients)  # of u

        self.information = self.kind.information(self.structure, self.rows, self.weights)
        self.gradient = self.structure.summed(self.rows, self.residuals)

    def level_rows(self, codes):
        """Return each grouping's levels and columns."""
        return codes, [self.rng.normal(size=(N_ROWS, prior.n_terms)) for prior in self.priors]

    def described(self, groupings):
        return groupings

    def dense_root(self, node, changes=None):
        parameters = [of_term[node] for of_term in self.parameters]
        sds, *others = parameters if changes is None else map(np.add, parameters, changes)
        of_groups = (prior.dense_root(p) for prior, p in zip(self.priors, others, strict=True))
        return block_diag(self.basis * sds, *of_groups)

    def changes(self):
        """Yield a tiny imaginary step in each parameter, for derivatives that are exact."""
        sizes = [of_term.shape[1] for of_term in self.parameters]
        for step in 1e-30j * np.eye(sum(sizes)):
            yield np.split(step, np.cumsum(sizes)[:-1])

    def to_dense(self, vector, n_plain=N_PLAIN, structure=None):
        effects = (structure or self.structure).effects(vector)
        return np.hstack([vector.plain(n_plain), *(e.reshape(len(e), -1) for e in effects)])

    def from_dense(self, matrix, n_plain=N_PLAIN):
        edges = np.cumsum([n_plain, *(p.n_terms * p.n_levels for p in self.priors)])
        plain, *groups = np.hsplit(matrix, edges[:-1])
        shaped = [g.reshape(len(g), -1, size) for g, size in zip(groups, self.sizes, strict=True)]
        return self.structure.coefficients(plain, shaped)

    def matrices(self, information):
        """Return an information as a dense matrix for each node."""
        identity = self.from_dense(np.eye(self.design.shape[1]))
        by_node = (information.take(node) for node in np.arange(information.n_nodes)[:, None])
        return np.array([self.to_dense(one.times(identity, self.structure)) for one in by_node])

    @cached_property
    def factor(self):
        return self.information.factor(self.structure, self.roots)

    @cached_property
    def point(self):
        return self.factor.solve(self.gradient).move

    @cached_property
    def gaussians(self):
        return self.factor.gaussians(self.point)

    def first_node(self):
        first = np.zeros(1, np.intp)
        return self.information.take(first).factor(self.structure, self.roots.take(first))


class Identity:
    """A generator whose normals are the columns of an identity, so that draws show their map."""

    def __init__(self, size):
        self.columns = np.eye(size)

    def standard_normal(self, shape):
        count = int(np.prod(shape[1:]))
        taken, self.columns = self.columns[:, :count], self.columns[:, count:]
        return taken.reshape(shape)


def times(matrices, vectors):
    return np.einsum("nij,nj->ni", matrices, vectors)


def conditional(covariance, given):
    gain = covariance[:, given] @ np.linalg.inv(covariance[given][:, given])
    return covariance - gain @ covariance[given]


def covariance_of_sums(gaussians, node, weights):
    return sum(part @ part.T for part in gaussians.sum_loadings(node, weights))


PAIRS = [(kind, case) for kind in KINDS for case in CASES if can_hold(kind, case)]


@pytest.fixture(scope="module", params=PAIRS, ids=": ".join)
def problem(request):
    kind, case = request.param
    return Problem(kind, *CASES[case])


def test_the_information_of_parts_merges_to_that_of_the_rows(problem):
    def of_rows(chosen):
        rows = problem.structure.arranged(problem.block.take(chosen), np.zeros(N_PLAIN - 1))
        return problem.kind.information(problem.structure, rows, problem.weights[:, chosen])

    merged = of_rows(np.arange(31)) + of_rows(np.arange(31, N_ROWS))
    close(problem.matrices(merged), problem.hessians)
    both = joined_information([merged, problem.information]).summed(np.array([1.0, 2, -3, 4]))
    close(problem.matrices(both)[0], np.tensordot([-2, 6], problem.hessians, 1))
    close(problem.to_dense(problem.gradient), problem.gradients)
    close(merged.plain_diagonal(N_PLAIN), np.einsum("nii->ni", problem.hessians)[:, :N_PLAIN])
    by_grouping = problem.structure.effects(problem.from_dense(problem.hessians[0, :N_PLAIN]))
    for grouping, totals in enumerate(by_grouping):
        close(merged.level_totals(problem.structure, grouping), totals[:, 0])


def test_constants_without_columns_get_their_information(problem):
    columns = problem.rows.x[:, np.delete(np.arange(problem.structure.width), [1, 2])]
    weighted = problem.design[:, 1:3].T * problem.weights[:, None]
    constants = ConstantProducts(
        range(1, 3),
        problem.hessians[:, 1:3, 1:3],
        lambda others: np.array([of_node @ others for of_node in weighted]),
    )
    information = problem.kind.information_with_constants(
        problem.structure, replace(problem.rows, x=columns), problem.weights, constants
    )
    close(problem.matrices(information), problem.hessians)


def test_log_determinant(problem):
    close(problem.factor.log_determinant, np.linalg.slogdet(problem.precisions)[1])


def test_newtons_step(problem):
    start = problem.rng.normal(size=problem.means.shape)
    at, prior = problem.from_dense(start, len(PRECISION)), problem.factor.prior
    close(problem.to_dense(prior.coefficients(at)), times(problem.dense_roots, start))
    close(prior.penalty(at), start**2 @ problem.prior_precision.diagonal() / 2)
    close(problem.to_dense(problem.point, len(PRECISION)), problem.means)
    expected = problem.means - times(problem.inverses, start @ problem.prior_precision)
    step = problem.factor.solve(problem.gradient, at)
    close(problem.to_dense(step.move, len(PRECISION)), expected)
    close(step.squared_length, (expected * times(problem.precisions, expected)).sum(axis=1))


def test_a_step_and_a_covariance_with_some_coordinates_profiled(problem):
    held, extra = np.array([0, 2]), problem.rng.normal(size=problem.gradients.shape)
    origin = problem.point.scaled(np.zeros(N_NODES))
    step = problem.factor.solve_profiled(problem.gradient, origin, problem.from_dense(extra), held)
    given = problem.factor.gaussians(problem.point, held)
    identity = problem.from_dense(np.eye(problem.design.shape[1]))
    for node, (inverse, root) in enumerate(zip(problem.inverses, problem.dense_roots, strict=True)):
        rest = conditional(inverse, held)
        expected = problem.means[node] + (inverse - rest) @ root.T @ extra[node]
        close(problem.to_dense(step.move, len(PRECISION))[node], expected)
        close(covariance_of_sums(given, node, identity), root @ rest @ root.T)


def test_roots_of_the_plain_coordinates(problem):
    size, sds = len(PRECISION), problem.parameters[0]
    expected = problem.inverses[:, :size, :size]
    root, scaled = problem.factor.plain_root(), problem.factor.basis_root()
    close(root @ transposed(root), expected)
    close(scaled @ transposed(scaled), expected * sds[:, None] * sds[:, :, None])
    close(problem.factor.learned_shares(), 1 - PRECISION * np.einsum("nii->ni", expected))


def test_rows_variances_and_their_covariance_with_plain_coefficients(problem):
    gaussians, with_all = problem.gaussians, problem.design @ problem.covariances
    expected = (with_all * problem.design).sum(axis=2)
    close(
        gaussians.mean.eta(problem.rows),
        times(problem.dense_roots, problem.means) @ problem.design.T,
    )
    close(gaussians.variances(problem.rows), expected)
    close(gaussians.widened(np.array([2, 0.5])).variances(problem.rows), [[4], [0.25]] * expected)
    loadings, rest = gaussians.loadings(problem.rows, slice(None))
    close((loadings**2).sum(axis=2) + rest, expected)
    close(loadings @ transposed(gaussians.plain_root(N_PLAIN)), with_all[:, :, :N_PLAIN])


def test_covariance_of_sums(problem):
    identity = problem.from_dense(np.eye(problem.design.shape[1]))
    given = problem.gaussians.given_plain(N_PLAIN)
    for node, expected in enumerate(problem.covariances):
        close(covariance_of_sums(problem.gaussians, node, identity), expected)
        close(covariance_of_sums(given, node, identity), conditional(expected, np.arange(N_PLAIN)))


def test_the_linear_map_of_draws(problem):
    size = problem.means.shape[1] + problem.structure.n_innermost_effects  # or more than it needs
    for node, expected in enumerate(problem.covariances):
        drawn = problem.to_dense(problem.gaussians.draws(node, size, Identity(size)))
        offsets = drawn - problem.dense_roots[node] @ problem.means[node]
        close(offsets.T @ offsets, expected)
    steps = problem.first_node().random_steps(size, Identity(size))
    moves = problem.to_dense(steps.move, len(PRECISION))
    close(moves.T @ moves, problem.inverses[0])
    close(steps.squared_length, np.diag(moves @ problem.precisions[0] @ moves.T))


def test_the_marginal_of_some_levels(problem, monkeypatch):
    monkeypatch.setattr(kept_levels, "MOST_DRAWN_CELLS", -1)
    wanted = [np.array([1, size - 1]) for size in problem.sizes]
    kept = kept_levels.KeptLevels.of(problem.structure, wanted, [()] * len(wanted), 1)
    marginal = problem.gaussians.of_levels(kept)
    identity = kept.coefficients(problem.from_dense(np.eye(problem.design.shape[1])))
    is_kept = identity.squared_length > 0
    assert is_kept.all() == (problem.structure.innermost is None)
    means = times(problem.dense_roots, problem.means)
    close(problem.to_dense(marginal.mean, structure=kept.structure), means[:, is_kept])
    for node, expected in enumerate(problem.covariances):
        close(covariance_of_sums(marginal, node, identity), expected * np.outer(is_kept, is_kept))


def test_moves_of_every_coefficient_add_their_outer_products(problem):
    rng, size, design = np.random.default_rng(1), problem.design.shape[1], problem.design
    columns, sigma = rng.normal(size=(2, size)), np.array([2, 0.5])
    moved = with_moves(problem.gaussians, problem.from_dense(columns).flat.T).widened(sigma)
    covariances = (problem.covariances + columns.T @ columns) * sigma[:, None, None] ** 2
    variances = np.sum(design @ covariances * design, axis=2)
    close(moved.variances(problem.rows), variances)
    loadings, rest = moved.loadings(problem.rows, slice(None))
    close((loadings**2).sum(axis=2) + rest, variances)

    of_terms = tuple((np.arange(p.n_terms) + at) % 2 for at, p in enumerate(problem.priors))
    owners = problem.structure.owners(Stacking(("second",), (1, 1), of_terms))
    of_columns = np.concatenate([[0, 0, 1, 1], *map(np.repeat, of_terms, problem.sizes)])
    designs = np.array([design * (of_columns == predictor) for predictor in (0, 1)])
    expected = np.einsum("njrc,krc->nrjk", designs @ covariances[:, None], designs)
    close(moved.covariances(problem.rows, owners), expected)

    identity, given = problem.from_dense(np.eye(size)), moved.given_plain(N_PLAIN)
    n = 2 * size + problem.structure.n_innermost_effects + 10  # or more than a draw needs
    for node, expected in enumerate(covariances):
        close(covariance_of_sums(moved, node, identity), expected)
        close(covariance_of_sums(given, node, identity), conditional(expected, np.arange(N_PLAIN)))
        offsets = problem.to_dense(moved.draws(node, n, Identity(n)) - moved.mean.take([node]))
        close(offsets.T @ offsets, expected)


def test_gradients_of_the_evidence(problem):
    def log_evidence_slope(node, changes):
        root = problem.dense_root(node, changes)
        precision = root.T @ problem.hessians[node] @ root + problem.prior_precision
        natural = root.T @ problem.gradients[node]
        inverse = problem.inverses[node]
        fit = natural @ np.linalg.solve(precision, natural)
        return (fit.imag - np.sum(inverse * precision.imag)) / 2e-30

    gradients = problem.factor.evidence_gradients(problem.point)
    expected = [[log_evidence_slope(n, step) for step in problem.changes()] for n in range(N_NODES)]
    close(np.hstack([gradient.reshape(N_NODES, -1) for gradient in gradients]), expected)


def test_average_information(problem):
    """It is aᵀ dC (H - HΣH) dC a / 2, for changes dC in the prior covariance and a = g - Hβ."""
    root, hessian = problem.dense_roots[0], problem.hessians[0]
    left = problem.gradients[0] - hessian @ root @ problem.means[0]
    roots = (problem.dense_root(0, step) for step in problem.changes())
    moves = np.array([(r @ problem.prior_precision @ r.T).imag @ left for r in roots]) / 1e-30
    expected = moves @ (hessian - hessian @ problem.covariances[0] @ hessian) @ moves.T / 2
    steps = map(np.imag, map(np.array, zip(*problem.changes(), strict=True)))
    changes = [
        1e30 * step.reshape(-1, *term.parameters.shape[1:])
        for step, term in zip(steps, problem.roots.blocks, strict=True)
    ]
    point = problem.point.take(np.zeros(1, np.intp))
    information, on_squares = problem.first_node().average_information(point, changes)
    close(information, expected)
    close(on_squares, moves @ left)


def test_several_predictors(problem):
    of_terms = tuple((np.arange(p.n_terms) + at) % 2 for at, p in enumerate(problem.priors))
    owners = problem.structure.owners(Stacking(("second",), (1, 1), of_terms))
    of_columns = np.concatenate([[0, 0, 1, 1], *map(np.repeat, of_terms, problem.sizes)])
    designs = np.array([problem.design * (of_columns == predictor) for predictor in (0, 1)])
    mixed = problem.rng.uniform(-0.1, 0.1, problem.weights.shape)
    weights = {(0, 0): problem.weights, (1, 1): problem.weights[::-1], (0, 1): mixed}
    whole = np.array([[weights[0, 0], mixed], [mixed, weights[1, 1]]])
    information = problem.kind.information_of_predictors(
        problem.structure, problem.rows, owners, weights
    )
    expected = sum(designs[j].T * whole[j, k][:, None] @ designs[k] for j in (0, 1) for k in (0, 1))
    close(problem.matrices(information), expected)
    values = problem.rng.normal(size=(2, N_NODES, N_ROWS))
    close(problem.to_dense(owners.summed(problem.rows, values)), (values @ designs).sum(axis=0))
    close(owners.eta(problem.rows, problem.gradient), problem.gradients @ transposed(designs))
    expected = np.einsum("njrc,krc->nrjk", designs @ problem.covariances[:, None], designs)
    close(problem.gaussians.covariances(problem.rows, owners), expected)


def test_the_information_about_another_shift(problem):
    gaps, change = np.array([0.5, -1, 2]), np.eye(problem.design.shape[1])
    change[0, 1:N_PLAIN] = gaps
    levels = dict(enumerate(map(np.arange, problem.sizes)))
    first = problem.information.take(np.zeros(1, np.intp))
    moved = first.moved(problem.structure, problem.structure, gaps, levels)
    close(problem.matrices(moved)[0], change.T @ problem.hessians[0] @ change)


def test_negative_curvature_is_flattened():
    problem = Problem("dense", *CASES["slopes"])
    structure, roots = problem.structure, problem.dense_roots
    assert problem.information.concave_part(structure, problem.roots, problem.gradient) is None
    information = problem.kind.information(structure, problem.rows, problem.residuals)
    flattened, gradient = information.concave_part(structure, problem.roots, problem.gradient)
    before, after = problem.matrices(information), problem.matrices(flattened)
    values, axes = np.linalg.eigh(transposed(roots) @ before @ roots)
    expected = axes * np.maximum(values, 0)[:, None] @ transposed(axes)
    close(transposed(roots) @ after @ roots, expected)
    close(problem.to_dense(gradient), times(after - before, problem.gradients))


WITH_INDEPENDENT_LEVELS = [
    *(("elimination", case) for case in ("slopes", "nested", "crossed and sparse")),
    *(("iterative", case) for case in ("crossed", "three crossed")),
]


@pytest.mark.parametrize(("kind", "case"), WITH_INDEPENDENT_LEVELS)
def test_independent_levels_given_the_rest(kind, case):
    problem = Problem(kind, *CASES[case])
    structure, levels = problem.structure, problem.factor.independent_levels()
    numbers = problem.from_dense(np.arange(problem.design.shape[1])[None])
    places = structure.effects(numbers)[structure.innermost][0].astype(int)
    in_u = places + len(PRECISION) - N_PLAIN
    expected = np.linalg.inv(problem.precisions[:, in_u.T[:, :, None], in_u.T[:, None]])
    prior = problem.roots.groups[structure.innermost].values[:, None]
    of_effects = prior @ expected @ prior.swapaxes(2, 3)
    for root, wanted in (levels.coordinate_roots, expected), (levels.effect_roots, of_effects):
        close(np.einsum("nial,njal->nlij", root, root), wanted)
    variances = problem.information.innermost_variances(problem.roots, structure.innermost)
    close(variances, np.einsum("nlii->nil", of_effects))


@pytest.mark.parametrize("case", ["crossed", "crossed and sparse", "three crossed"])
def test_both_kinds_lower_the_levels_information_alike(case):
    lowered, distances, variances = [], [], []
    for kind in "elimination", "iterative":
        problem = Problem(kind, *CASES[case])
        structure, levels = problem.structure, problem.factor.independent_levels()
        given_rest = np.einsum("nial,njal->nijl", *[levels.coordinate_roots] * 2)
        wider = 0.7 * given_rest + 0.3 * np.eye(given_rest.shape[1])[:, :, None]
        information, _ = problem.information.with_level_covariances(
            problem.roots, structure.innermost, wider
        )
        factor = information.factor(structure, problem.roots)
        roots, matrices = problem.dense_roots, problem.matrices(information)
        precisions = transposed(roots) @ matrices @ roots + problem.prior_precision
        close(factor.log_determinant, np.linalg.slogdet(precisions)[1])
        move = problem.to_dense(factor.solve(problem.gradient).move, len(PRECISION))
        close(times(precisions, move), times(transposed(roots), problem.gradients))
        lowered.append(matrices)
        distances.append(factor.marginal_distance(problem.point))
        others = factor.independent_levels().gaussians_of_others(problem.point)
        variances.append(others.variances(problem.rows))
    assert np.abs(lowered[0] - problem.hessians).max() > 0.1
    for exact, iterative in lowered, distances, variances:
        close(iterative, exact)


def test_the_first_kind_that_suits_is_chosen():
    grouping = Grouping("g", ("a", "b"), ("x",), (), np.zeros(1))
    assert structure_for(Layout(("x",)), False).kind == "dense"
    assert structure_for(Layout(("x",), groups=(grouping,)), False).kind == "elimination"
