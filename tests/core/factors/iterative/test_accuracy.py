"""The iterative factor against the exact one, for every level of designs that are hard for it."""

from dataclasses import replace

import numpy as np
import pytest

from linbayes.core.factors.iterative import covariance, refinement
from linbayes.core.factors.registry import kind_of, settled_structure, structure_for
from linbayes.core.linalg import krylov
from linbayes.core.priors.roots import ColumnRoot, LevelRoot, Roots
from linbayes.core.summaries.blocks import Block, LevelRows
from linbayes.core.summaries.layout import Grouping, Layout
from linbayes.errors import InputError

N_ROWS, N_FIRST, N_SECOND = 12_000, 1200, 600


def popular(rng, count, n):
    share = 1 / np.arange(10, count + 10) ** 0.8
    return rng.choice(count, n, p=share / share.sum())


def regions(rng, count, crossing):
    first, size = rng.integers(N_FIRST, size=N_ROWS), N_SECOND // count
    at_home = first % count * size + rng.integers(size, size=N_ROWS)
    return first, np.where(
        rng.random(N_ROWS) < crossing, rng.integers(N_SECOND, size=N_ROWS), at_home
    )


def on_a_map(rng):
    customer = rng.integers(2400, size=9000)
    places = rng.uniform(0, 25, (2400, 2))[customer] + rng.normal(0, 0.7, (9000, 2))
    return customer, np.clip(places, 0, 24.9).astype(int) @ [25, 1]


def movers(rng):
    worker, year = np.divmod(np.arange(N_ROWS), 5)
    first, second = popular(rng, N_SECOND, (2, 2400))[:, worker]
    return worker, np.where((rng.random(2400) < 0.2)[worker] & (year > 2), second, first)


def schools(rng):
    pupil, teacher = regions(rng, 30, 0.03)
    is_visit = rng.random(N_ROWS) < 0.02
    return pupil, teacher, np.where(is_visit, rng.integers(30, size=N_ROWS), teacher // 20)


def departments(rng):
    lecturer = rng.integers(2500, size=2 * N_ROWS) % 1000
    return rng.integers(N_FIRST, size=2 * N_ROWS), lecturer, lecturer // 40


DESIGNS = {
    "random": lambda rng: rng.integers([[N_FIRST], [N_SECOND]], size=(2, N_ROWS)),
    "fewer": lambda rng: rng.integers([[800], [N_SECOND]], size=(2, N_ROWS)),
    "popular": lambda rng: (popular(rng, 2000, N_ROWS), popular(rng, N_SECOND, N_ROWS)),
    "sparse": lambda rng: rng.integers([[N_FIRST], [N_SECOND]], size=(2, 3000)),
    "islands": lambda rng: regions(rng, 6, 0.0),
    "regions": lambda rng: regions(rng, 8, 0.02),
    "small regions": lambda rng: regions(rng, 100, 0.01),
    "a map": on_a_map,
    "movers": movers,
    "schools": schools,
    "departments": departments,
    "three": lambda rng: rng.integers([[N_FIRST], [400], [200]], size=(3, N_ROWS)),
}


class Design:
    """One design's rows, in each kind of factor. With `slopes`, later groupings have two terms."""

    def __init__(self, name, sd, slopes=False):
        self.rng = rng = np.random.default_rng(0)
        codes = [np.unique(labels, return_inverse=True)[1] for labels in DESIGNS[name](rng)]
        self.sizes = [int(labels.max()) + 1 for labels in codes]
        self.n_terms = [1] + [1 + slopes] * (len(codes) - 1)
        self.train = self.rows(codes)
        groupings = tuple(
            Grouping("g", ("",) * size, ("Intercept", "x")[:count], (), np.zeros(count))
            for size, count in zip(self.sizes, self.n_terms, strict=True)
        )
        self.layout = Layout(("x",), groups=groupings, nesting=dict)
        root = sd * np.array([[1.0, 0.0], [0.3, 0.5]])
        pairs = zip(self.sizes, self.n_terms, strict=True)
        priors = [LevelRoot(root[None, :count, :count], size) for size, count in pairs]
        self.roots = Roots((ColumnRoot(np.ones((1, 2)), np.zeros(2), None), *priors))
        self.y = rng.normal(size=len(self.train))
        for prior, group in zip(priors, self.train.groups, strict=True):
            effects = prior.values[0] @ rng.normal(size=(group.z.shape[1], prior.n_levels))
            self.y += (effects[:, group.codes] * group.z.T).sum(axis=0)

    def rows(self, codes):
        x = self.rng.normal(size=(len(codes[0]), 1))
        z = np.column_stack([np.ones(len(x)), x])
        groups = (LevelRows(c, z[:, :count]) for c, count in zip(codes, self.n_terms, strict=True))
        return Block(x, np.zeros(len(x)), groups=tuple(groups))

    def each_effect(self):
        """Return a row for each effect, which has nothing else."""
        counts = np.multiply(self.sizes, self.n_terms)
        starts, places = np.cumsum(counts) - counts, np.arange(counts.sum())
        groups = []
        for start, size, count in zip(starts, self.sizes, self.n_terms, strict=True):
            terms, levels = np.divmod(places - start, size)
            groups.append(LevelRows(levels, 1.0 * (terms[:, None] == np.arange(count))))
        return Block(np.zeros((len(places), 1)), np.zeros(len(places)), groups=tuple(groups))

    def solved(self, kind):
        structure = structure_for(self.layout, False, kind=kind)
        rows = structure.arranged(self.train, np.zeros(1))
        information = kind_of(structure).information(structure, rows, None)
        structure = settled_structure(
            structure, self.layout, False, lambda: (information, len(rows)), True
        )
        factor = information.factor(structure, self.roots)
        return structure, factor, factor.solve(structure.summed(rows, self.y[None]))

    def answers(self, kind, new):
        structure, factor, step = self.solved(kind)
        gaussians = factor.about(factor.prior.coefficients(step.move))
        effects = structure.arranged(self.each_effect(), np.zeros(1), intercept=0.0)
        seen, new = (structure.arranged(rows, np.zeros(1)) for rows in (self.train, new))
        gradients = factor.evidence_gradients(step.move)[1:]
        return {
            "means": gaussians.mean.eta(effects)[0],
            "effects": np.sqrt(gaussians.variances(effects)[0]),
            "seen": np.sqrt(gaussians.variances(seen)[0]),
            "new": np.sqrt(gaussians.variances(new)[0]),
            "in the fit": factor.gaussians(step.move).variances(seen).mean(),
            "plain": np.linalg.norm(gaussians.plain_root(2)[0], axis=1),
            "log determinant": factor.log_determinant[0],
            "squares": step.squared_length[0],
            "gradients": np.array([gradient[0, 0, 0] for gradient in gradients]),
        }


CASES = [(name, sd, False) for name in DESIGNS for sd in (0.7, 4.0)]
CASES += [("regions", 30.0, False), ("schools", 0.7, True), ("sparse", 2.0, True)]
CASES += [("fewer", 0.7, True)]  # in which the grouping with slopes is the innermost


@pytest.mark.parametrize(("name", "sd", "slopes"), CASES)
def test_every_level_and_row_agrees_with_the_exact_factor(name, sd, slopes):
    design = Design(name, sd, slopes)
    new = design.rows([design.rng.integers(size, size=2000) for size in design.sizes])
    exact, found = design.answers("elimination", new), design.answers("iterative", new)
    assert np.abs((found["means"] - exact["means"]) / exact["effects"]).max() < 1e-3
    for sds in "effects", "seen", "new":
        np.testing.assert_allclose(found[sds], exact[sds], rtol=0.05, err_msg=sds)
    np.testing.assert_allclose(found["plain"], exact["plain"], rtol=1e-7)
    assert found["in the fit"] == pytest.approx(exact["in the fit"], rel=0.02)
    assert found["squares"] == pytest.approx(exact["squares"], abs=1e-4)
    assert found["log determinant"] == pytest.approx(exact["log determinant"], abs=1 + sd / 2)
    # A log sd's score has the variance 2 Σ (1 - posterior variance / prior variance)².
    counts = np.multiply(design.sizes, design.n_terms)
    by_grouping = zip(np.split(exact["effects"], np.cumsum(counts)), design.sizes, strict=False)
    spreads = [np.linalg.norm(1 - (sds[:size] / sd) ** 2) * 2**0.5 for sds, size in by_grouping]
    assert np.abs((found["gradients"] - exact["gradients"]) * sd / spreads).max() < 0.05


def test_the_gradient_stays_right_as_a_correlation_nears_one():
    design = Design("schools", 0.7, slopes=True)
    *others, last = design.roots.blocks
    design.roots = Roots((*others, replace(last, values=np.array([[[0.3, 0.0], [0.2, 1e-6]]]))))
    exact, found = (
        factor.evidence_gradients(step.move)[-1]
        for _, factor, step in map(design.solved, ("elimination", "iterative"))
    )
    assert np.abs(found - exact).max() < 0.02 * np.abs(exact).max()


@pytest.mark.parametrize("idle", [1, 2, 3])
def test_the_gradient_vanishes_with_an_sd_as_it_should(idle):
    design = Design("schools", 0.7)
    blocks = list(design.roots.blocks)
    blocks[idle] = replace(blocks[idle], values=np.full((1, 1, 1), 1e-4))
    design.roots = Roots(tuple(blocks))
    exact, found = (
        factor.evidence_gradients(step.move)[idle]
        for _, factor, step in map(design.solved, ("elimination", "iterative"))
    )
    np.testing.assert_allclose(found, exact, rtol=0.02)


def test_an_idle_outer_groupings_likelihood_is_as_flat_as_it_should_be():
    """A parent's rows say far more than is left once its children can offset it."""
    design, curves = Design("departments", 0.7), []
    for kind in "elimination", "iterative":
        curve = []
        for sd in 0.003, 0.03, 0.1:
            *others, last = design.roots.blocks
            design.roots = Roots((*others, replace(last, values=np.full((1, 1, 1), sd))))
            curve.append(design.solved(kind)[1].log_determinant[0])
        curves.append(np.diff(curve))
    np.testing.assert_allclose(curves[1], curves[0], atol=0.05)


@pytest.mark.parametrize("most_work", [2**25, 0], ids=["by solves", "approximate"])
def test_sums_and_draws_have_the_exact_covariance(most_work, monkeypatch):
    monkeypatch.setattr(covariance, "_MOST_EXACT_WORK", most_work)
    design, variances = Design("regions", 2.0), []
    in_region = (np.arange(N_SECOND) < N_SECOND // 8) * 8 / N_SECOND
    second = np.array([in_region, np.eye(N_SECOND)[0] - np.eye(N_SECOND)[1], np.zeros(N_SECOND)])
    first = np.outer([0, 0, 1], np.ones(design.sizes[0]) / design.sizes[0])
    for kind in "elimination", "iterative":
        structure, factor, step = design.solved(kind)
        gaussians = factor.about(step.move.scaled(np.zeros(1)))
        weights = structure.coefficients(np.zeros((3, 2)), [first[:, None], second[:, None]])
        variances.append(sum((part**2).sum(axis=1) for part in gaussians.sum_loadings(0, weights)))
    np.testing.assert_allclose(variances[1], variances[0], rtol=1e-6 if most_work else 0.06)
    drawn = gaussians.draws(0, 4000, np.random.default_rng(0)).inner_products(weights)
    np.testing.assert_allclose(drawn.var(axis=0), variances[0], rtol=0.1)


def test_sds_that_fail_their_check_are_refused(monkeypatch):
    monkeypatch.setattr(refinement, "_MOST_CELLS", 0)
    design = Design("movers", 10.0)
    structure, factor, step = design.solved("iterative")
    gaussians = factor.about(step.move)
    assert np.isfinite(gaussians.plain_root(2)).all()
    with pytest.raises(InputError, match=r"their sds would be up to \d+% off"):
        gaussians.variances(structure.arranged(design.train, np.zeros(1)))


def test_a_solve_that_does_not_converge_is_refused(monkeypatch):
    monkeypatch.setattr(krylov, "MOST_STEPS", 3)
    with pytest.raises(InputError, match="can't be told apart"):
        Design("a map", 4.0).solved("iterative")
