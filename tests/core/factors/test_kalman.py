"""The factor of a stack of series, against the dense matrices that every kind is held to."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

from linbayes.core.factors.kalman import gaussians
from linbayes.core.factors.kept_levels import KeptLevels
from linbayes.core.priors.roots import Roots
from linbayes.core.priors.season import Season
from linbayes.core.priors.state_space import StateSpace
from linbayes.core.priors.trend import Trend
from linbayes.core.summaries.stacking import Stacking
from tests.core.factors import test_protocol as shared
from tests.core.factors.test_protocol import (
    N_NODES,
    N_ROWS,
    PRECISION,
    TIMES,
    Autoregression,
    Identity,
    Independent,
    close,
    covariance_of_sums,
    times,
)


@dataclass(frozen=True)
class Structural:
    """Series at `TIMES`, with a copy of a process's states for each class."""

    process: StateSpace
    n_levels: int
    n_classes: int = 1

    @property
    def n_terms(self):
        return self.n_classes * len(self.process.states)

    def parameters(self, rng):
        return rng.uniform(0.2, 0.8, (N_NODES, 4 if self.process.name == "trend" else 3))

    def root(self, parameters):
        gaps = np.tile(np.diff(TIMES, prepend=-np.inf), self.n_levels // len(TIMES))
        mixing = np.kron(np.tri(self.n_classes), np.eye(len(self.process.states)))
        return self.process.root(np.array([mixing] * len(parameters)), tuple(parameters.T), gaps)

    def dense_root(self, parameters):
        """Run the chain one level at a time."""
        root, size = self.root(parameters[None]), self.n_terms
        matrix = np.zeros((size, self.n_levels, size, self.n_levels))
        for level in range(self.n_levels):
            step = root.transition_matrices[0, ..., level]
            matrix[:, level] = np.tensordot(step, matrix[:, level - 1], 1)
            matrix[:, level, :, level] = root.innovation_roots[0, ..., level]
        return matrix.reshape(size * self.n_levels, -1)


def is_series(prior):
    return type(prior) is not Independent


def loadings(prior):
    return list(prior.process.states.values()) if isinstance(prior, Structural) else [1.0]


class Stacked(shared.Problem):
    """A problem whose series share their points and their readings."""

    def level_rows(self, codes):
        first = next(at for at, prior in enumerate(self.priors) if is_series(prior))
        self.n_classes = self.priors[first].n_terms // len(loadings(self.priors[first]))
        readings = self.rng.normal(size=(N_ROWS, self.n_classes))
        codes, zs = super().level_rows(codes)
        for at, prior in enumerate(self.priors):
            if is_series(prior):
                codes[at], zs[at] = codes[first], np.kron(readings, loadings(prior))
        return codes, zs

    def described(self, groupings):
        def described(grouping, prior):
            if isinstance(prior, Structural):
                options = {"period": 5} if prior.process.name == "season" else {}
                return replace(grouping, process=prior.process.name, options=options)
            return replace(grouping, process="ar1" if is_series(prior) else "")

        return tuple(map(described, groupings, self.priors))


AUTOREGRESSIONS = {
    "two ar1": [Autoregression(72), Independent(3, 2), Autoregression(72)],
    "of two classes": [Autoregression(40, 2), Autoregression(40, 2)],
}
STRUCTURAL = {
    "one span": [Structural(Trend(), 8), Structural(Season(5), 8)],
    "three processes": [Structural(Season(5), 72), Autoregression(72), Structural(Trend(), 72)],
    "classes, beside many levels": [Independent(65), Structural(Trend(), 40, 2)],
}
CASES = AUTOREGRESSIONS | STRUCTURAL


@pytest.fixture(scope="module", params=CASES)
def problem(request):
    problem = Stacked("kalman", CASES[request.param], 0)
    assert problem.structure.readings is not None
    return problem


@pytest.mark.parametrize(
    "check",
    [
        shared.test_the_information_of_parts_merges_to_that_of_the_rows,
        shared.test_constants_without_columns_get_their_information,
        shared.test_log_determinant,
        shared.test_newtons_step,
        shared.test_a_step_and_a_covariance_with_some_coordinates_profiled,
        shared.test_roots_of_the_plain_coordinates,
        shared.test_rows_variances_and_their_covariance_with_plain_coefficients,
        shared.test_covariance_of_sums,
        shared.test_the_linear_map_of_draws,
        shared.test_the_information_about_another_shift,
    ],
)
def test_it_does_what_every_factor_does(problem, check):
    check(problem)


@pytest.mark.parametrize("case", AUTOREGRESSIONS)
def test_derivatives_in_autoregressions(case):
    problem = Stacked("kalman", CASES[case], 0)
    shared.test_gradients_of_the_evidence(problem)
    shared.test_average_information(problem)


@pytest.mark.parametrize("case", STRUCTURAL)
def test_gradients_in_the_hyperparameters(case):
    problem = Stacked("kalman", CASES[case], 0)
    gradients = problem.factor.evidence_gradients(problem.point)

    def at(term, move):
        blocks = list(problem.roots.blocks)
        blocks[term] = problem.priors[term - 1].root(problem.parameters[term] + move)
        factor = problem.information.factor(problem.structure, Roots(tuple(blocks)))
        evidence = factor.solve(problem.gradient).squared_length - factor.log_determinant
        return evidence / 2, blocks[term].parameters

    for term in range(1, len(gradients)):
        for move in 1e-5 * np.eye(problem.parameters[term].shape[1]):
            rise, change = map(np.subtract, at(term, move), at(term, -move))
            slopes = (gradients[term] * change).reshape(N_NODES, -1).sum(axis=1)
            np.testing.assert_allclose(slopes / 2e-5, rise / 2e-5, 1e-6, 1e-6)


@pytest.mark.parametrize("levels", [[0, 7], [0, 3, 4, 38], list(range(7))])
def test_the_marginal_of_few_levels_and_of_most(problem, levels):
    n_levels = problem.structure.n_innermost_levels
    wanted = np.unique(np.minimum(levels, n_levels - 1))
    kept = KeptLevels(problem.structure, dict.fromkeys(problem.structure.eliminated, wanted))
    marginal = problem.gaussians.of_levels(kept)
    identity = kept.coefficients(problem.from_dense(np.eye(problem.design.shape[1])))
    is_kept, size = identity.squared_length > 0, 2 * problem.design.shape[1]
    for node, covariance in enumerate(problem.covariances):
        expected = covariance[is_kept][:, is_kept]
        close(covariance_of_sums(marginal, node, identity)[is_kept][:, is_kept], expected)
        offsets = marginal.draws(node, size, Identity(size)) - marginal.mean.take([node])
        offsets = problem.to_dense(offsets, structure=kept.structure)
        close(offsets.T @ offsets, expected)


def test_rows_that_read_any_states(problem, monkeypatch):
    monkeypatch.setattr(gaussians, "_MOST_CELLS", 2**12)
    groups = [replace(g, z=problem.rng.normal(size=g.z.shape)) for g in problem.block.groups]
    rows = problem.structure.arranged(replace(problem.block, groups=tuple(groups)), np.zeros(3))
    design = problem.from_dense(np.eye(problem.design.shape[1])).eta(rows).T
    close(problem.gaussians.variances(rows), (design @ problem.covariances * design).sum(axis=2))


def test_each_class_reads_its_own_copy():
    problem = Stacked("kalman", CASES["classes, beside many levels"], 0)
    of_terms = (np.zeros(1, np.intp), np.repeat([0, 1], 3))
    owners = problem.structure.owners(Stacking(("second",), (1, 1), of_terms))
    of_columns = np.concatenate([[0, 0, 1, 1], *map(np.repeat, of_terms, problem.sizes)])
    designs = np.array([problem.design * (of_columns == predictor) for predictor in (0, 1)])
    weights = {(0, 0): problem.weights, (1, 1): problem.weights, (0, 1): -problem.weights / 3}
    information = problem.kind.information_of_predictors(
        problem.structure, problem.rows, owners, weights
    )
    pairs = ((j, k, weights[min(j, k), max(j, k)]) for j in (0, 1) for k in (0, 1))
    close(
        problem.matrices(information),
        sum(designs[j].T * w[:, None] @ designs[k] for j, k, w in pairs),
    )
    expected = np.einsum("njrc,krc->nrjk", designs @ problem.covariances[:, None], designs)
    close(problem.gaussians.covariances(problem.rows, owners), expected)


def test_a_gradient_that_no_row_could_give(problem):
    gradients = problem.rng.normal(size=problem.gradients.shape)
    expected = times(problem.inverses @ problem.dense_roots.swapaxes(1, 2), gradients)
    move = problem.factor.solve(problem.from_dense(gradients)).move
    close(problem.to_dense(move, len(PRECISION)), expected)
