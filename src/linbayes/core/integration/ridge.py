"""A proposal that follows a narrow, curved ridge of the hyperparameters' density.

Many rows may pin the sum of two variances and say little of its parts, as when a grouping has
nearly a level for each row. In the logs of the sds that is a curve, which a proposal with straight
axes soon leaves. So the other coordinates are measured from their mode given one of the two,
and that one is spread as the ridge's own height and width say.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from linbayes.common.arrays import Mask, Matrix, Vector
from linbayes.core.integration.lattice import Nodes, Proposal
from linbayes.core.integration.mode import Batched, Mode

_SHARP = 0.08  # a conditional sd, under which an axis is narrow enough to be left behind
_OFF_RIDGE = 0.7  # in conditional sds
_LONGEST_SPACING = 0.3  # of the knots
_MOST_MISS = (
    6.0  # of a guess at a knot, in sds. A spline through the knots is about 30 times closer.
)
_MOST_KNOTS, _MOST_STEPS = 30, 6  # each way; and Newton's steps at each
_NEGLIGIBLE = 9.0  # a fall in log density
_STEEP = 1.5  # and one from knot to knot, under which their spacing doubles
_TAIL, _LEAST_TAIL_SLOPE = 12.0, 0.5  # of the log density past the last knot, which is a line
_STILL = 0.1  # in conditional sds: a ridge that moves less from knot to knot has stopped


class _Section(NamedTuple):
    """The density across the ridge, at one value of the coordinate that it runs along."""

    along: float
    centre: Vector  # on each sharp axis, in the sds that those have at the mode
    log_sds: Vector  # likewise
    height: float

    @property
    def log_mass(self) -> float:
        return self.height + float(self.log_sds.sum())


@dataclass(frozen=True)
class RidgeProposal(Proposal):
    """A proposal in straightened coordinates, which are then bent and scaled along the ridge.

    In those, the coordinate that the ridge runs along is a normal score, plus the mode's.
    """

    coordinate: int
    origin: Vector  # the mode
    sharp_axes: Matrix  # as columns, each one conditional sd long there
    knots: Vector  # moves of that coordinate from the mode
    sections: Matrix  # at each knot: the sharp axes' centres, and then the logs of their sds
    margin: Matrix  # three rows: a fine grid of moves, their scores, and log(d move / d score)

    @staticmethod
    def along(
        log_density: Batched, mode: Mode, signs: Mask, known: float, coordinate: int
    ) -> RidgeProposal | None:
        """Trace the ridge along one coordinate, or return None if straight axes will do."""
        root = Proposal.around(mode, signs).axes
        covariances = root @ root[coordinate]
        sd = float(np.sqrt(covariances[coordinate]))
        is_other = np.arange(len(mode.point)) != coordinate
        curvature = mode.curvature * np.outer(is_other, is_other) + np.diag(1.0 * ~is_other)
        values, axes = np.linalg.eigh(curvature)
        is_sharp = values > _SHARP**-2
        if not is_sharp.any():
            return None
        sharp_axes = axes[:, is_sharp] / np.sqrt(values[is_sharp])
        tracer = _Tracer(log_density, mode.point, coordinate, sharp_axes)
        slopes = np.linalg.pinv(sharp_axes) @ covariances / sd**2
        if not tracer.bends(slopes, min(2.5 * sd, 1.0)):
            return None
        sections = tracer.traced(slopes, min(sd, _LONGEST_SPACING))
        if len(sections) < 3:
            return None
        knots = np.array([section.along for section in sections])
        return RidgeProposal(
            **vars(Proposal.around(replace(mode, curvature=curvature), signs, known)),
            coordinate=coordinate,
            origin=mode.point,
            sharp_axes=sharp_axes,
            knots=knots,
            sections=np.array([np.append(section.centre, section.log_sds) for section in sections]),
            margin=_margin(knots, np.array([section.log_mass for section in sections])),
        )

    def _across(self, moves: Matrix) -> tuple[Matrix, Matrix, Matrix]:
        """Return some moves' places on the sharp axes, and the ridge's centres and log sds."""
        from scipy.interpolate import CubicSpline

        along = np.clip(moves[:, self.coordinate], self.knots[0], self.knots[-1])
        centres, log_sds = np.hsplit(CubicSpline(self.knots, self.sections)(along), 2)
        return moves @ np.linalg.pinv(self.sharp_axes).T, centres, log_sds

    def _bent(self, points: Matrix) -> tuple[Matrix, Vector]:
        """Take points to the ridge, and return the log of that map's Jacobian too."""
        (grid, scores, log_slopes), moves = self.margin, points - self.origin
        log_jacobians = np.interp(moves[:, self.coordinate], scores, log_slopes, -np.inf, -np.inf)
        moves[:, self.coordinate] = np.interp(moves[:, self.coordinate], scores, grid)
        places, centres, log_sds = self._across(moves)
        moves += (centres + places * np.expm1(log_sds)) @ self.sharp_axes.T
        return self.origin + moves, log_jacobians + log_sds.sum(axis=1)

    def _straightened(self, nodes: Nodes) -> Nodes:
        (grid, scores, _), moves = self.margin, nodes.points - self.origin
        places, centres, log_sds = self._across(moves)
        moves += ((places - centres) * np.exp(-log_sds) - places) @ self.sharp_axes.T
        moves[:, self.coordinate] = np.interp(moves[:, self.coordinate], grid, scores)
        return replace(nodes, points=self.origin + moves)

    def placed(self, n: int) -> tuple[Matrix, Vector]:
        points, log_volumes = super().placed(n)
        bent, log_jacobians = self._bent(points)
        is_within = np.isfinite(log_jacobians)
        return bent[is_within], (log_volumes + log_jacobians)[is_within]

    def adapted(self, nodes: Nodes) -> Proposal | None:
        return super().adapted(self._straightened(nodes))

    def filled_in(self, nodes: Nodes) -> Nodes:
        fine = super().filled_in(self._straightened(nodes))
        return replace(fine, points=self._bent(fine.points)[0])


def _margin(knots: Vector, log_masses: Vector) -> Matrix:
    """Tabulate the distribution whose log density is interpolated between the knots."""
    from scipy.interpolate import PchipInterpolator

    slopes = np.diff(log_masses)[[0, -1]] / np.diff(knots)[[0, -1]] * [1, -1]
    before, after = _TAIL / np.maximum(slopes, _LEAST_TAIL_SLOPE)
    knots = np.concatenate([[knots[0] - before], knots, [knots[-1] + after]])
    log_masses = np.concatenate([[log_masses[0] - _TAIL], log_masses, [log_masses[-1] - _TAIL]])
    edges = np.interp(np.arange(32 * len(knots) - 31) / 32, np.arange(len(knots)), knots)
    grid = (edges[1:] + edges[:-1]) / 2
    log_density = PchipInterpolator(knots, log_masses)(grid) - log_masses.max()
    masses = np.exp(log_density) * np.diff(edges)
    below, above = np.cumsum(masses) - masses / 2, np.cumsum(masses[::-1])[::-1] - masses / 2
    scores = np.where(below < above, 1, -1) * ndtri(np.minimum(below, above) / masses.sum())
    log_slopes = np.log(masses.sum() / math.sqrt(math.tau)) - scores**2 / 2 - log_density
    return np.array([grid, scores, log_slopes])


@dataclass(frozen=True)
class _Tracer:
    """Finds the ridge's sections, by Newton's method on differences of values."""

    log_density: Batched
    origin: Vector
    coordinate: int
    axes: Matrix

    def _stepped(self, guess: _Section) -> tuple[_Section, float]:
        """Take one step along each sharp axis, and return the longest too, in its sds."""
        sds, size = np.exp(guess.log_sds), len(guess.centre)
        places = guess.centre + np.vstack([np.zeros(size), np.diag(sds), -np.diag(sds)])
        points = self.origin + places @ self.axes.T
        points[:, self.coordinate] += guess.along
        values = self.log_density(points)
        if not np.isfinite(values).all():
            return guess._replace(height=-np.inf), 0.0
        up, down = (values[1:] - values[0]).reshape(2, size)
        curvatures = np.clip(-(up + down), 0.25, None)
        steps = (up - down) / (2 * curvatures)
        height = values[0] + steps**2 @ curvatures / 2
        log_sds = guess.log_sds - np.log(curvatures) / 2
        section = _Section(guess.along, guess.centre + steps * sds, log_sds, float(height))
        return section, float(np.abs(steps * np.sqrt(curvatures)).max())

    def bends(self, slopes: Vector, reach: float) -> bool:
        """Say whether the ridge has left its tangent at the mode, so far along either way."""
        guesses = (_Section(along, along * slopes, 0 * slopes, 0.0) for along in (reach, -reach))
        return any(self._stepped(guess)[1] > _OFF_RIDGE for guess in guesses)

    def _settled(self, guess: _Section) -> _Section:
        for _ in range(_MOST_STEPS):
            guess, length = self._stepped(guess)
            if length < 2 * _OFF_RIDGE:
                break
        return guess

    def traced(self, slopes: Vector, spacing: float) -> list[_Section]:
        """Return sections in order, out to where the density is negligible or the ridge still."""
        middle = self._settled(_Section(0.0, 0 * slopes, 0 * slopes, 0.0))
        sections = [middle]
        for step in spacing, -spacing:
            sections += self._onwards(middle, slopes, step)
        return sorted(sections, key=lambda section: section.along)

    def _onwards(self, middle: _Section, slope: Vector, step: float) -> Iterator[_Section]:
        """Follow the ridge one way. Each section is guessed by the parabola that the last gave."""
        last, bend = middle, 0 * slope
        for _ in range(_MOST_KNOTS):
            guess = last.centre + step * (slope + step * bend / 2)
            section = self._settled(last._replace(along=last.along + step, centre=guess))
            miss = np.abs((section.centre - guess) * np.exp(-section.log_sds)).max()
            if not np.isfinite(section.height) or (miss > _MOST_MISS and bend.any()):
                step /= 2
                continue
            yield section
            change, fall = section.centre - last.centre, last.log_mass - section.log_mass
            is_still = bend.any() and np.abs(change).max() < _STILL
            if is_still or section.log_mass < middle.log_mass - _NEGLIGIBLE:
                return
            bend = 2 * (change / step - slope) / step
            last, slope = section, slope + step * bend
            if fall < _STEEP and miss < _MOST_MISS / 8:
                step = math.copysign(min(2 * abs(step), _LONGEST_SPACING), step)
