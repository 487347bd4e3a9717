"""Gibbs steps for a Gaussian model with random intercepts or series, in place of refitting it.

The chain needs one posterior draw of the model at each sweep. A whole fit gives far more than
that, and a classical one gives less, since it holds the variances at their estimates. These steps
draw the coefficients, the effects and all the hyperparameters, and they read nothing from a fit.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from linbayes.common.arrays import Matrix, Vector, dense, or_one
from linbayes.common.columns import Chunk
from linbayes.common.row_design import RowDesign
from linbayes.core.families.gaussian import Gaussian
from linbayes.core.methods.level_index import LevelIndex
from linbayes.core.methods.method import Method
from linbayes.core.methods.mixed_draws import CoefficientPosterior, Covariates, MixedDraw
from linbayes.core.summaries.blocks import Block
from linbayes.formula import evaluate
from linbayes.formula.design import Design
from linbayes.formula.expressions import column_node
from linbayes.model.imputation.belonging import Belonging
from linbayes.model.imputation.joint_moves import Responses
from linbayes.model.imputation.lent_effects import LentEffects
from linbayes.model.imputation.likelihood import Encoded

_COEFFICIENT_SD = 25.0  # on standardised columns: ten times the default prior's, so all but flat
_ROWS_FOR_A_COLUMN = 5  # with fewer, the model's own prior has a say
_MOST_CELLS = 20_000_000  # of the dense design, which is 160 MB
_FIRST_ROUNDS = 10  # of Gibbs steps, from a start that knows nothing


def has_gaussian_noise(design: Design, method: Method[Any]) -> bool:
    """Say whether each row gives its response exactly, with Gaussian noise that has no formula."""
    return isinstance(method.response_family, Gaussian) and not (design.censored or design.further)


def has_gibbs_steps(
    design: Design, method: Method[Any], row_design: RowDesign, belonging: Belonging, n_rows: int
) -> bool:
    """Say whether the model is a Gaussian regression with random intercepts or series, no more."""
    layout = design.layout
    prior = getattr(method, "prior", None)
    rows_count_once = row_design.weights is None or row_design.precisions
    has_only_intercepts = all(
        len(group.terms) == 1 and group.is_intercept(0) for group in layout.groups
    )
    learns_bases = prior is not None and any(owner.basis for owner in layout.owners)
    has_flat_prior = prior in (None, "weak") and not (layout.smooths or learns_bases)
    width = layout.n_slopes + 1
    return (
        has_gaussian_noise(design, method)
        and method.known_sigma is None
        and rows_count_once
        and has_only_intercepts
        and has_flat_prior
        and len(belonging.modelled) == len(layout.groups) > 0
        and not belonging.clusters
        and _ROWS_FOR_A_COLUMN * width <= n_rows <= _MOST_CELLS / width
    )


@dataclass(frozen=True)
class GaussianLikelihood:
    """The rows' likelihood at one draw of the coefficients. The effects come in as shifts."""

    design: Design  # without its group terms
    weights: str | None  # precisions
    intercept: float
    slopes: Vector
    noise_precision: float

    def encoded(self, rows: Chunk) -> Encoded:
        """Encode the rows in which the formula is defined, and find their linear predictor."""
        possible = evaluate.defined(self.design.partial_functions, rows, self.design.extents)
        owners = np.flatnonzero(possible)
        if not len(owners):
            return Encoded(possible, owners, None, [])
        block = self.design.encode(rows.filter(possible), self.weights, labelled=True)
        with np.errstate(all="ignore"):  # a wild trial is refused
            eta = self.intercept + block.x @ self.slopes
        if block.offset is not None:
            eta += block.offset
        return Encoded(possible, owners, block, [eta[None, :, None]])

    def precisions(self, block: Block) -> Vector:
        return block.weighted(np.full(len(block), self.noise_precision))

    def logs(self, rows: Encoded, shifts: Matrix) -> Vector:
        """Return each row's log likelihood, but for a constant."""
        logs = np.full(len(rows.possible), -np.inf)
        if (block := rows.block) is not None:
            with np.errstate(all="ignore"):
                residuals = block.y[:, 0] - rows.etas[0][0, :, 0] - shifts[0, rows.owners]
                logs[rows.owners] = -self.precisions(block) * residuals**2 / 2
        return logs

    def is_linear_in(self, name: str) -> bool:
        """Say whether the formula takes this column only as it is, alone or in interactions."""
        uses = [node for node in self.design.factors if name in node.columns()]
        return uses == [column_node(name)]


class GaussianResponse:
    """The state of the Gibbs sampler for the model of the response."""

    def __init__(
        self, design: Design, weights: str | None, terms: Sequence[LevelIndex], filled: Chunk
    ) -> None:
        """Start the sampler on a first filling, from which it takes the units to standardise by."""
        groupings = (varying.grouping.name for varying in design.formula.varying)
        self._design = replace(design, redundant=(*design.redundant, *groupings))
        self._weights, self._terms = weights, terms
        # The units come from the first filling and then stay, as a prior can't follow the holes.
        x, y, _ = self._columns(filled)
        self._has_intercept = design.layout.intercept
        self._x_centre = x.mean(axis=0) if self._has_intercept else np.zeros(x.shape[1])
        self._y_centre = float(y.mean()) if self._has_intercept else 0.0
        self._x_unit = or_one(np.sqrt(((x - self._x_centre) ** 2).mean(axis=0)))
        self._y_unit = math.sqrt(((y - self._y_centre) ** 2).mean()) or 1.0
        self._draw = MixedDraw.first(terms, len(y))
        self._responses: Responses | None = None

    def _columns(self, filled: Chunk) -> tuple[Matrix, Vector, Vector]:
        """Return the design, the response less any offset, and the rows' precisions."""
        block = self._design.encode(filled, self._weights, labelled=True)
        y = block.y[:, 0] if block.offset is None else block.y[:, 0] - block.offset
        return dense(block.x), y, block.weighted(np.ones(len(y)))

    @property
    def posterior(self) -> CoefficientPosterior:
        """The posterior of the standardised coefficients, given the latest table and variances."""
        assert self._draw.posterior is not None
        return self._draw.posterior

    def redrawn(self, filled: Chunk, rng: np.random.Generator) -> Responses:
        """Draw the model given this completed table, and return its view of the rows."""
        x, y, precisions = self._columns(filled)
        x = (x - self._x_centre) / self._x_unit
        if self._has_intercept:
            x = np.column_stack([np.ones(len(y)), x])
        prior = np.full(x.shape[1], _COEFFICIENT_SD**-2)
        covariates = Covariates(x, prior, self._terms, np.ones(len(y)))
        y = (y - self._y_centre) / self._y_unit
        rounds = _FIRST_ROUNDS
        if self._responses is not None:  # whose effects have since moved with the holes
            moved = tuple(term.values / self._y_unit for term in self._responses.effects[0])
            self._draw = replace(self._draw, effects=moved)
            rounds = 1
        for _ in range(rounds):
            self._draw = self._draw.redrawn(covariates, y, rng, precisions / precisions.mean())
        self._responses = self._in_own_units(float(precisions.mean()))
        return self._responses

    def _in_own_units(self, mean_precision: float) -> Responses:
        """Return the latest draw's view of the rows, with the standardisation undone."""
        draw, unit = self._draw, self._y_unit
        assert draw.coefficients is not None
        coefficients = unit * draw.coefficients
        if not self._has_intercept:
            coefficients = np.append(0.0, coefficients)
        slopes = coefficients[1:] / self._x_unit
        intercept = self._y_centre + coefficients[0] - self._x_centre @ slopes
        information = (unit * math.exp(draw.log_noise)) ** -2
        likelihood = GaussianLikelihood(
            self._design, self._weights, intercept, slopes, information / mean_precision
        )
        effects = [
            LentEffects.of(term, term.precision(log_sd + math.log(unit), fisher_z), unit * values)
            for term, (log_sd, fisher_z), values in zip(
                self._terms, draw.hyperparameters, draw.effects, strict=True
            )
        ]
        shifts = unit * (draw.mean(self._terms) - draw.fixed)
        return Responses(likelihood, [effects], shifts[None], [information])
