"""`ResponseKind` is all that depends on what a model's response is.

Kinds import what only scores and checks need inside those methods, so that `predict` starts fast.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, Protocol, Self, TypeVar

import numpy as np
import polars as pl

from linbayes.common.arrays import Indices, Matrix, Vector
from linbayes.common.columns import Chunk
from linbayes.core.fits.fit import Columns, Fit
from linbayes.core.predictive.protocol import Predictive
from linbayes.core.summaries.blocks import Block
from linbayes.errors import InputError
from linbayes.formula.design import Design
from linbayes.model.responses.options import Options
from linbayes.model.state import State

if TYPE_CHECKING:
    from linbayes.core.decision.scores import Report
    from linbayes.core.inference.residual_tests import Residuals
    from linbayes.core.inference.simulation import Simulation
    from linbayes.core.summaries.risk_sets import RiskSums
    from linbayes.model.predicting.request import Request

FEWEST_TO_RANK = 10  # rows in a fold, below which it has too few pairs for an AUC or a concordance
FILLED_WIDTH = 2**11  # about how many numbers a row with missing values takes, over its imputations


class Mergeable(Protocol):
    """Sums over some scored rows, which can be combined with those over other rows."""

    def merge(self, other: Self) -> Self: ...


Forecast = TypeVar("Forecast")
Sums = TypeVar("Sums", bound=Mergeable)


class ScoreResiduals(NamedTuple):
    """The residuals that `diagnose` examines, for one response or one class against the rest."""

    subject: str  # what they are of, as a finding names it
    residuals: Residuals
    fitted: Vector
    predictor: int | None = None  # the linear predictor whose leverage applies to them, if one does
    trials: Vector | None = None


def tile_spans(fit: Fit, block: Block) -> Iterable[slice]:
    """Split labelled rows into runs whose predictive distributions are small enough to hold."""
    if block.incomplete is not None:
        return block.spans(width=FILLED_WIDTH)
    if block.y.ndim > 1:
        return block.spans(width=fit.width)
    return block.spans(2**20, width=fit.width)


@dataclass(frozen=True)
class ResponseKind(ABC, Generic[Forecast, Sums]):
    """The response of one fitted model.

    A `Forecast` is the predictive distribution of some rows, in the form that this kind scores.
    `Sums` is what it keeps of scored rows.
    """

    state: State

    has_classes: ClassVar[bool] = False  # it is predicted by a probability for each class
    is_censored: ClassVar[bool] = False  # a row may give only bounds on it
    is_exact_number: ClassVar[bool] = False  # every row gives it as a number, so it has errors
    is_ordered: ClassVar[bool] = True  # one value is higher than another
    has_total: ClassVar[bool] = False  # `predict` can give its sum over rows

    @staticmethod
    @abstractmethod
    def describes(state: State) -> bool:
        """Say whether a model's response is of this kind, or of a special case of it."""

    @property
    def design(self) -> Design:
        return self.state.design

    # Labelled rows

    def encode(self, rows: Chunk, weights: str | None = None) -> Block:
        """Return complete, labelled rows as a block that has one row for each of them."""
        return self.design.encode(rows, weights, labelled=True)

    def values(self, rows: Chunk) -> Vector:
        """Return one number for each row that stands for its response, or for its first one."""
        values: Vector = self.design.response(rows).reshape(len(rows), -1)[:, 0]
        return values

    def observed(self, rows: Chunk) -> Vector:
        """Return each row's response in the form of a simulated one, or NaN if it is unknown."""
        return self.values(rows).astype(float)

    @abstractmethod
    def categories(self, rows: Chunk) -> Indices | None:
        """Return the discrete part of each row's response, such as its class or its status."""

    def row_counts(self, rows: Chunk, weights: str | None) -> Vector:
        """Return the number of observations that each row stands for."""
        if weights is None or self.state.precisions:
            return np.ones(len(rows))
        return np.asarray(rows.columns[weights])

    def trials(self, rows: Chunk) -> Vector | None:
        """Return each row's number of trials, if the response counts successes."""
        return None

    def with_a_response(self, rows: Chunk) -> Chunk:
        """Return the rows without those that have no trials, and so no response."""
        trials = self.trials(rows)
        return rows if trials is None else rows.filter(trials > 0)

    def require_weights(self, weights: str | None) -> None:
        """Refuse labelled rows without a column of weights, if the response means nothing then."""
        if self.state.fit.known_errors and weights is None:
            raise InputError(f"These rows need their standard errors, in {self.state.weights}.")

    # Predictions

    @abstractmethod
    def accept(self, request: Request, options: Options) -> Request:
        """Return the request with these options checked and set. Refuse any that don't apply."""

    @abstractmethod
    def columns(self, request: Request, rows: Chunk, block: Block) -> tuple[Columns, int]:
        """Return the columns of `predict`, and how many of their rows each row of input gives."""

    @abstractmethod
    def output_row_labels(self, repeats: int) -> pl.Series:
        """Return the column that tells apart the several rows of output for one row of input."""

    @property
    def outcomes(self) -> tuple[str, ...]:
        """The labels of the outcomes that a loss table can be over, unless cuts give them."""
        return ()

    @abstractmethod
    def outcome_probabilities(self, request: Request, block: Block) -> list[Matrix]:
        """Return, for each response, the probabilities of `request.classes`: (rows, classes)."""

    def last_times(self, predictive: Predictive) -> Vector | None:
        """Return each row's end of follow-up, past which a baseline hazard is unknown."""
        return None

    def middle_rating(self, class_weights: Vector) -> int | None:
        """Return the lowest rating of the upper half, if effects are on the chance of that half."""
        return None

    # Simulation

    @property
    def typical_name(self) -> str | None:
        """The name of the one number that sums up a row's distribution, if there is one."""
        return "mean"

    @property
    def adds_median(self) -> bool:
        """Whether `predict` gives a median, with its interval, beside the mean."""
        return False

    @property
    def trial_columns(self) -> list[str]:
        """The columns that `trials` reads."""
        return []

    def simulated(
        self, simulation: Simulation, rows: Chunk, block: Block, rng: np.random.Generator
    ) -> tuple[Matrix, Matrix]:
        """Return draws of each row's typical value and of its response: each (rows, draws)."""
        return simulation.responses(self.state.fit, block, rng)

    def typed(self, simulated: Vector) -> pl.Series:
        """Return simulated responses in the type that the response had."""
        return pl.Series(simulated, nan_to_null=True)

    @abstractmethod
    def log_likelihood(
        self, simulation: Simulation, design: Design, rows: Chunk, weights: str | None
    ) -> Matrix:
        """Return the log likelihood of one count of each row: (rows, draws).

        The `design` numbers new levels as the simulation does.
        """

    # Scores

    def require_scorable(self, request: Request) -> None:
        """Refuse options that `predict` takes, but whose answers these rows can't score."""
        return

    def scoring_spans(self, block: Block) -> Iterable[slice]:
        """Split labelled rows into the runs that `evaluate` scores at once."""
        return tile_spans(self.state.fit, block)

    @abstractmethod
    def forecast(self, request: Request, block: Block) -> Forecast:
        """Return the rows' predictive distribution, on the scale that the formula writes."""

    @abstractmethod
    def score_sums(self, request: Request, rows: Chunk, block: Block, forecast: Forecast) -> Sums:
        """Score a forecast against the rows' responses."""

    @abstractmethod
    def scores(self, request: Request, sums: Sums) -> Report:
        """Return the scores of `evaluate`, by name."""

    def n_subjects(self, sums: Sums) -> int | None:
        """Count the subjects that were scored, if one can have several rows."""
        return None

    def is_ranked(self, request: Request) -> bool:
        """Say whether some of the scores compare pairs of rows, as the AUC does."""
        return True

    def has_pairs(self, by_fit: Sequence[Sums], n_rows: int) -> bool:
        """Say whether the folds, of `n_rows` in all, are large enough to rank rows within each."""
        return n_rows >= FEWEST_TO_RANK * len(by_fit)

    @abstractmethod
    def ranking_scores(self, request: Request, by_fit: Sequence[Sums], total: Sums) -> Report:
        """Return the scores that compare rows, from the pairs that one and the same fit scored.

        Each refit is tilted against the rows that it lacks, so pairs across refits are misordered.
        """

    # Residuals

    @property
    def has_quantile_residuals(self) -> bool:
        """Whether a row's place in its distribution is free of any arbitrary order of classes."""
        return True

    def cumulative_spans(
        self, request: Request, rows: Chunk, which: int, *, held_out: bool
    ) -> Matrix:
        """Return P(Y < y) and P(Y ≤ y) for response number `which` of complete rows: (2, rows).

        Training rows can be `held_out` in turn, wherever a formula gives that.
        """
        from linbayes.core.inference.leave_one_out import fixed_parameters, left_out

        state, fit = self.state, self.state.fit
        held_out = held_out and math.isfinite(fixed_parameters(fit)) and not state.method.sandwiched
        pieces = []
        for piece in state.with_precisions(self.encode(rows), rows).pieces(width=fit.width):
            spans = self.spans_under(self.forecast(request, piece), piece, which)
            if held_out:
                without_row = self.spans_under(left_out(fit, piece).forecast, piece, which)
                spans = np.where(np.isfinite(without_row).all(axis=0), without_row, spans)
            pieces.append(spans)
        return np.hstack(pieces)

    @abstractmethod
    def spans_under(self, forecast: Forecast, block: Block, which: int) -> Matrix:
        """Return the `cumulative_spans` of some rows under one forecast."""

    @abstractmethod
    def score_residuals(
        self, rows: Chunk, block: Block, weights: str | None, *, in_training: bool
    ) -> list[ScoreResiduals]:
        """Return standardised scores in the linear predictor, for each response or class."""

    def linear_predictor(self, fitted: Vector) -> Vector:
        """Put the `fitted` values of score residuals on a scale that is linear in the columns."""
        return fitted

    def risk_sums(self, block: Block) -> RiskSums | None:
        """Return sums over the risk sets, if hazards are proportional and the rows have events."""
        return None

    # Words

    @property
    @abstractmethod
    def name(self) -> str:
        """The response as the formula writes it, or the first of several."""

    @property
    def axis_label(self) -> str:
        return self.name

    @property
    @abstractmethod
    def subject(self) -> str:
        """The words that complete "The model predicts ..."."""

    @property
    def assumptions(self) -> list[str]:
        """The sentences in which a report says what is assumed of the response."""
        return []

    @property
    def weights_phrase(self) -> str:
        """The clause that follows the number of training rows, if their weights are counts."""
        fit = self.state.fit
        if self.state.weights and fit.n != fit.n_rows:
            return f", whose weights count as {fit.n:,.12g}"
        return ""

    @property
    def dated_columns(self) -> list[str]:
        """The columns of dates whose origin matters to the coefficients."""
        return [name for name, kind in self.design.kinds.items() if kind == "date"]

    def has_effects_on_chances(self, request: Request) -> bool:
        """Say whether an effect is a difference between two probabilities."""
        return self.has_classes or bool(request.times)

    @abstractmethod
    def effect_subject(self, request: Request, effect: Mapping[str, Any]) -> str:
        """Return the words for what one row of the table of `effects` is an effect on."""

    @abstractmethod
    def how_well(
        self, request: Request, scores: Report, level: float, baselines: Sequence[float]
    ) -> list[str]:
        """Tell the scores in sentences. Any `baselines` are the errors of guessing each mean."""


AnyKind = ResponseKind[Any, Any]
