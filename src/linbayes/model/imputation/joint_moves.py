"""The likelihood of changing several rows' holes at once, with the model's effects giving way.

A group's effect has absorbed whatever stands in its holes. Held fixed, it would pin them there,
and so would a path at a time that has one row. So when a block of rows changes its linear
predictor by d, the effects that belong to that block alone change by -λd, and their prior has its
say. That is a change of variables with a unit Jacobian, so any λ is valid. With λ the rows' share
of the effect's precision, a Gaussian model's hole moves as if the effect were integrated out.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from linbayes.common.arrays import Indices, Matrix, Vector, or_one
from linbayes.common.columns import Chunk
from linbayes.core.linalg.tridiagonal import Tridiagonal
from linbayes.core.methods.level_index import LevelIndex
from linbayes.model.imputation.lent_effects import FamilyLender, GaussianLender, LentEffects
from linbayes.model.imputation.likelihood import DrawnLikelihood, Encoded, RowLikelihood


def _effects_in(
    likelihood: DrawnLikelihood, response: int, rows: Chunk, rng: np.random.Generator
) -> Iterator[LentEffects]:
    """Yield the effects that are added to the first linear predictor and to nothing else."""
    for group, drawn in zip(likelihood.design.groups, likelihood.effects(response), strict=True):
        values, covariance = drawn.values, drawn.covariance
        grouping, codes = group.grouping, group.levels.codes(rows)[0]
        plain = values.shape == (len(grouping.terms), grouping.n_levels) and not grouping.labels[0]
        if not (plain and grouping.is_intercept(0) and codes.max() < grouping.n_levels):
            continue
        if not (covariance[0, 0] > 0 and values[0].any()):
            continue
        if (timeline := grouping.timeline) is None:
            index = LevelIndex.of_groups(codes, grouping.n_levels)
            ridge = np.diag(1e-9 * or_one(covariance.diagonal()))
            inverse = np.linalg.inv(covariance + ridge)[0]
            precision = Tridiagonal(np.full(len(index), inverse[0]), np.zeros(len(index)))
            yield LentEffects(index, precision, inverse @ values)
        elif len(values) == 1:
            index = LevelIndex(codes, timeline.gaps, timeline.has_whole_steps)
            precision = index.precision_given(values[0], rng)
            yield LentEffects.of(index, precision, values[0])


@dataclass(frozen=True)
class Responses:
    """The model's view of all the rows during one sweep. Moves change its effects and shifts."""

    likelihood: RowLikelihood
    effects: list[list[LentEffects]]  # by response: those that may give way
    shifts: Matrix  # by response and row: what is added to the likelihood's own linear predictor
    information: list[float]  # by response: that of a typical row about its linear predictor

    @staticmethod
    def of_draw(
        likelihood: DrawnLikelihood,
        rows: Chunk,
        lender: GaussianLender | FamilyLender | None,
        rng: np.random.Generator,
    ) -> Responses:
        """Return the view of one draw from a fit, with any effects that are lent to it."""
        responses = range(len(likelihood.draws))
        effects = [list(_effects_in(likelihood, response, rows, rng)) for response in responses]
        shifts = np.zeros((len(responses), len(rows)))
        if lender is None and not any(effects):
            return Responses(likelihood, effects, shifts, [0.0] * len(responses))
        encoded = likelihood.encoded(rows)
        if lender is not None:
            likelihood, shifts, lent = lender.lend(likelihood, encoded, rng)
            if likelihood.stretch != 1:
                # The model's own effects are then stretched too, and so are left where they are.
                effects = [[]]
                encoded = likelihood.encoded(rows)
            effects = list(map(operator.add, effects, lent))
        information = [likelihood.information(encoded, shifts, response) for response in responses]
        return Responses(likelihood, effects, shifts, information)


@dataclass(frozen=True)
class _Slack:
    """How far the levels of one term give way to the blocks that hold them."""

    effects: LentEffects
    shares: Vector  # λ, by level

    @staticmethod
    def of(
        effects: LentEffects, block_of_row: Indices, information: float, rng: np.random.Generator
    ) -> _Slack:
        """Find λ for each level that lies within one block. The other levels stay still."""
        index, prior = effects.index, effects.precision
        block = np.full(len(index), -1)
        block[index.codes] = block_of_row
        block[index.sums(block[index.codes] != block_of_row) > 0] = -1
        # Blocks move independently, so of two neighbours on a path in two blocks, one stays.
        before = np.roll(block, 1)
        clashes = np.flatnonzero(index.linked & (block >= 0) & (before >= 0) & (block != before))
        block[clashes - (clashes + rng.integers(2)) % 2] = -1
        in_a_block = block >= 0
        shares = np.zeros(len(index))
        stiffness = prior.diagonal + 2 * prior.links * (block == np.roll(block, 1))
        of_rows = np.bincount(block[in_a_block], information * index.sizes[in_a_block]).astype(
            float
        )
        of_prior = np.bincount(block[in_a_block], stiffness[in_a_block])
        shares[in_a_block] = (of_rows / or_one(of_rows + of_prior))[block[in_a_block]]
        return _Slack(effects, shares)

    def moves(self, trials: Indices, rows: Indices, changes: Vector) -> tuple[Vector, Vector]:
        """Return each row's shift, and each trial's change in the log prior of the effects."""
        index, prior = self.effects.index, self.effects.precision
        cells, places = np.unique(trials * len(index) + index.codes[rows], return_inverse=True)
        owners, levels = np.divmod(cells, len(index))
        moves = -self.shares[levels] * np.bincount(places, changes) / index.sizes[levels]
        before = np.where(np.diff(cells, prepend=-2) == 1, np.roll(moves, 1), 0.0)
        slopes = self.effects.gradient[levels] + prior.diagonal[levels] * moves / 2
        rises = np.bincount(owners, moves * (slopes + prior.links[levels] * before))
        return moves[places], -rises.astype(float)


class Move:
    """A change to some blocks of rows, each of which is accepted or refused on its own."""

    def __init__(
        self, responses: Responses, now: Chunk, block_of_row: Indices, rng: np.random.Generator
    ) -> None:
        """Prepare a move of the table `now`, in which one term for each response gives way.

        Blocks are numbered from 0, and a row that is in none has -1.
        """
        self.responses = responses
        rows = np.flatnonzero(block_of_row >= 0)
        self.rows = rows[np.argsort(block_of_row[rows], kind="stable")]
        self.blocks = block_of_row[self.rows]
        self.sizes = np.bincount(self.blocks)
        self._starts = self.sizes.cumsum() - self.sizes
        self._slacks: dict[int, _Slack] = {}
        for response, effects in enumerate(responses.effects):
            information = responses.information[response]
            slacks = [_Slack.of(term, block_of_row, information, rng) for term in effects]
            total_shares = [slack.shares @ slack.effects.index.sizes for slack in slacks]
            if any(total_shares):
                self._slacks[response] = slacks[int(np.argmax(total_shares))]
        self._etas = np.zeros_like(responses.shifts)
        if self._slacks:
            encoded = responses.likelihood.encoded(now.take(self.rows))
            self._etas[:, self.rows] = [encoded.eta(at) for at in range(len(self._etas))]

    def rows_of(self, blocks: Indices) -> tuple[Indices, Indices]:
        """Lay out a trial of each of these blocks: the trial of each row, and that row."""
        sizes = self.sizes[blocks]
        trials = np.repeat(np.arange(len(blocks)), sizes)
        jumps = self._starts[blocks] - (sizes.cumsum() - sizes)
        return trials, self.rows[np.arange(len(trials)) + jumps[trials]]

    def _shifts(self, trials: Indices, rows: Indices, tried: Encoded) -> tuple[Matrix, Vector]:
        """Return the rows' shifts once the effects give way, and each trial's gain in log prior."""
        shifts = self.responses.shifts[:, rows]
        log_priors = np.zeros(trials[-1] + 1)
        for response, slack in self._slacks.items():
            changes = tried.eta(response) - self._etas[response, rows]
            with np.errstate(all="ignore"):  # a wild trial is refused
                moves, logs = slack.moves(trials, rows, changes)
            shifts[response] += moves
            log_priors += logs
        return shifts, log_priors

    def log_likelihood(self, trials: Indices, rows: Indices, tried: Chunk) -> Vector:
        """Weigh each trial, as `rows_of` laid them out, if its rows were as in `tried`."""
        encoded = self.responses.likelihood.encoded(tried)
        shifts, log_priors = self._shifts(trials, rows, encoded)
        logs = np.bincount(trials, self.responses.likelihood.logs(encoded, shifts))
        totals = logs + log_priors
        return np.where(np.isnan(totals), -np.inf, totals)

    def accept(self, now: Chunk) -> None:
        """Move the effects to go with the table as it now is."""
        if not self._slacks:
            return
        encoded = self.responses.likelihood.encoded(now.take(self.rows))
        shifts = self._shifts(self.blocks, self.rows, encoded)[0]
        for response, slack in self._slacks.items():
            effects = slack.effects
            moves = np.zeros(len(slack.shares))
            moved = shifts[response] - self.responses.shifts[response, self.rows]
            moves[effects.index.codes[self.rows]] = moved
            effects.gradient = effects.gradient + effects.precision.times(moves)
        self.responses.shifts[:, self.rows] = shifts
