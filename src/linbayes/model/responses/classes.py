"""A response that is one of two or more classes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import polars as pl

from linbayes.common.arrays import Indices, Matrix, Vector
from linbayes.common.columns import Chunk
from linbayes.core.decision import loss as losses
from linbayes.core.decision.amounts import UnitLoss
from linbayes.core.families.edges import without_rounding
from linbayes.core.fits.fit import Columns, of_classes
from linbayes.core.summaries.blocks import Block
from linbayes.display.results import plain
from linbayes.errors import InputError, listing, quoted
from linbayes.formula.design import Design
from linbayes.model.responses.decisions import decision_columns, gathered
from linbayes.model.responses.kind import FEWEST_TO_RANK, ResponseKind, ScoreResiduals
from linbayes.model.responses.options import Options, loss_over
from linbayes.model.state import State
from linbayes.parallel.parts import merge_all

if TYPE_CHECKING:
    from linbayes.core.decision.scores import ClassScores, Report
    from linbayes.core.inference.simulation import Simulation
    from linbayes.model.predicting.request import Request

_EDGE = 1e-9  # the nearest to 0 or 1 that a probability comes, where a residual divides by it
_MOSTLY = 0.8  # the share of the rows that must lie in folds that can be ranked
_SCORED_CELLS = 2**21  # rows times classes that are scored at once


class Classes(ResponseKind[Matrix, "ClassScores"]):
    """Classes that have no order. The forecast is their log probabilities: (rows, classes).

    Of two classes, the second is the event.
    """

    has_classes = True
    is_ordered = False
    scores_the_order: ClassVar[bool] = False  # near misses count for less than far ones

    @staticmethod
    def describes(state: State) -> bool:
        return bool(state.design.classes)

    @property
    def outcomes(self) -> tuple[str, ...]:
        return self.design.classes

    @property
    def is_binary(self) -> bool:
        return len(self.outcomes) == 2

    @property
    def has_total(self) -> bool:  # type: ignore[override]
        return self.is_binary and not self.state.ordinal and self.state.fit.densities is None

    def categories(self, rows: Chunk) -> Indices | None:
        classes: Indices = self.design.response(rows)
        return classes

    def accept(self, request: Request, options: Options) -> Request:
        """Check the options for a classifier, and return the request with them."""
        loss, threshold = options.loss, options.threshold
        refused = options.given_besides("loss", "priors", "threshold")
        if isinstance(loss, UnitLoss):
            refused.append("a UnitLoss")
        if refused or isinstance(loss, UnitLoss):
            raise InputError(f"This model is a classifier, so it can't take {listing(refused)}.")
        if loss is not None and threshold is not None:
            raise InputError("A loss implies its own threshold. Give one or the other.")
        # Classifying no rows checks the threshold.
        losses.predicted_class(np.zeros((0, len(self.outcomes))), threshold)
        if options.priors is not None:
            request = replace(request, priors=losses.class_priors(options.priors, self.outcomes))
        table = loss_over(self.outcomes, loss, options.reading)
        return replace(request, loss=table, threshold=threshold)

    def columns(self, request: Request, rows: Chunk, block: Block) -> tuple[Columns, int]:
        log_proba = request.log_proba(block)
        proba = np.exp(np.minimum(log_proba, 0.0))  # rounding can pass 1
        predicted = losses.predicted_class(log_proba, request.threshold)
        classes = self.state.classes
        if len(predicted) == 1:  # polars takes longer to gather one value than to make it
            columns: Columns = {"predicted": pl.Series([classes[predicted[0]]])}
        else:
            columns = {"predicted": pl.Series(classes)[predicted]}
        for label, chance in zip(self.outcomes, proba.T, strict=True):
            columns[f"p_{label}"] = chance
        if request.level is not None:
            ends = request.proba_interval(block, request.level)
            for k, label in enumerate(self.outcomes):
                columns[f"lower_{label}"], columns[f"upper_{label}"] = ends[:, k].T
        return columns | decision_columns(request, proba, rows), 1

    def output_row_labels(self, repeats: int) -> pl.Series:
        return pl.Series("class", self.state.classes[-repeats:])

    def outcome_probabilities(self, request: Request, block: Block) -> list[Matrix]:
        return [np.exp(request.log_proba(block))]

    @property
    def typical_name(self) -> str | None:
        return "mean" if self.is_binary else None

    def typed(self, simulated: Vector) -> pl.Series:
        return gathered(self.state.classes, simulated)

    def log_likelihood(
        self, simulation: Simulation, design: Design, rows: Chunk, weights: str | None
    ) -> Matrix:
        block = design.encode(rows, weights, labelled=True)
        return simulation.log_likelihood(self.state.fit, block)

    def scoring_spans(self, block: Block) -> Iterable[slice]:
        return block.spans(_SCORED_CELLS, width=len(self.outcomes))

    def forecast(self, request: Request, block: Block) -> Matrix:
        return request.log_proba(block)

    def score_sums(
        self, request: Request, rows: Chunk, block: Block, forecast: Matrix
    ) -> ClassScores:
        from linbayes.core.decision.scores import ClassScores

        counts = None if self.state.fit.precisions else block.weight
        costs = request.cost_table(rows)
        forecast = without_rounding(self.state.method.response_family.link, forecast)
        return ClassScores.of(
            forecast, block.y, counts, costs, request.threshold, request.row_factors
        )

    def scores(self, request: Request, sums: ClassScores) -> Report:
        classes, level = self.state.classes, request.level or 0.95
        scores = sums.report(classes, request.loss, level, ordered=self.scores_the_order)
        if request.priors is not None:
            scores["priors"] = dict(zip(classes, request.priors.tolist(), strict=True))
        if (threshold := request.threshold) is not None:
            # One that was found for a target is a kind of float that says what it rests on.
            scores["threshold"] = threshold if isinstance(threshold, float) else float(threshold)
        return scores

    def has_pairs(self, by_fit: Sequence[ClassScores], n_rows: int) -> bool:
        return has_mixed_folds(by_fit)

    def ranking_scores(
        self, request: Request, by_fit: Sequence[ClassScores], total: ClassScores
    ) -> Report:
        return class_ranking_scores(by_fit, total, request.level or 0.95)

    @property
    def has_quantile_residuals(self) -> bool:
        return self.is_ordered or self.is_binary

    def spans_under(self, forecast: Matrix, block: Block, which: int) -> Matrix:
        proba, true_class = np.exp(forecast), (np.arange(len(block)), block.y)
        up_to = proba.cumsum(axis=1)[true_class]
        return np.array([up_to - proba[true_class], up_to])

    def fitted_probabilities(self, block: Block, *, in_training: bool) -> Matrix:
        """Return the probabilities that residuals are taken from: (rows, classes).

        A Gaussian classifier may have been given other priors than its training rows' frequencies.
        """
        fit = self.state.fit
        priors = fit.class_weights / fit.weight if in_training and fit.densities else None
        proba: Matrix = np.exp(of_classes(fit).log_proba(block, priors)).clip(_EDGE, 1 - _EDGE)
        return proba

    def score_residuals(
        self, rows: Chunk, block: Block, weights: str | None, *, in_training: bool
    ) -> list[ScoreResiduals]:
        proba = self.fitted_probabilities(block, in_training=in_training)
        counts = self.row_counts(rows, weights)
        examined = [1] if self.is_binary else range(len(self.outcomes))
        return [self.pearson_residuals(k, block.y == k, proba[:, k], counts) for k in examined]

    def pearson_residuals(
        self, k: int, share: Vector, chance: Vector, counts: Vector, trials: Vector | None = None
    ) -> ScoreResiduals:
        """Return n (share - p) / √(n p (1 - p)) for class k, where a row has n trials or one."""
        from linbayes.core.inference.residual_tests import Residuals

        n = 1.0 if trials is None else trials
        sd = np.sqrt(n * chance * (1 - chance))
        residuals = Residuals(n * (share - chance) / sd, sd, counts, least_variance=1.0)
        subject = f"The chance of {quoted(self.outcomes[k])}"
        return ScoreResiduals(subject, residuals, chance, predictor=0, trials=trials)

    def linear_predictor(self, fitted: Vector) -> Vector:
        return self.state.method.response_family.link(fitted)

    @property
    def name(self) -> str:
        return self.state.layout.response

    def chance_of(self, label: str) -> str:
        return f"the chance that {self.name} is {quoted(label)}"

    @property
    def subject(self) -> str:
        if self.is_binary:
            return self.chance_of(self.outcomes[1])
        return f"the chance that {self.name} is {listing(map(quoted, self.outcomes), last='or')}"

    def effect_subject(self, request: Request, effect: Mapping[str, Any]) -> str:
        return self.chance_of(effect.get("class", self.outcomes[1]))

    def how_well(
        self, request: Request, scores: Report, level: float, baselines: Sequence[float]
    ) -> list[str]:
        """Tell the accuracy beside that of the commonest class and, for two classes, the AUC."""
        counts = [sum(row.values()) for row in scores["confusion"].values()]
        sentences = [
            f"Its most probable class is right {scores['accuracy']:.1%} of the time. "
            "Always guessing the commonest class would be right "
            f"{max(counts) / sum(counts):.1%} of the time."
        ]
        if len(counts) == 2 and scores["auc"] is not None:
            other, event = map(quoted, self.outcomes)
            sentences.append(
                f"Given one row that is {event} and one that is {other}, it tells which is which "
                f"{scores['auc']:.0%} of the time, where a coin would manage 50%."
            )
        return sentences


def has_mixed_folds(by_fit: Sequence[ClassScores]) -> bool:
    """Say whether most rows lie in folds that have enough rows, of differing classes, to rank."""
    totals = np.array([sums.counts.sum(axis=1) for sums in by_fit])  # (folds, classes)
    is_mixed = (np.count_nonzero(totals, axis=1) > 1) & (totals.sum(axis=1) >= FEWEST_TO_RANK)
    return bool(totals[is_mixed].sum() >= _MOSTLY * totals.sum())


def class_ranking_scores(by_fit: Sequence[ClassScores], total: ClassScores, level: float) -> Report:
    """Return the AUC within fits, and the calibration line of their rows or else of the `total`."""
    from linbayes.core.inference.calibration import calibration_figures, ranking_figures

    pooled = merge_all(type(total).merge, list(by_fit)) or total
    figures = ranking_figures(list(by_fit), level) | calibration_figures(pooled.rankings)
    return {name: plain(value) for name, value in figures.items()}
