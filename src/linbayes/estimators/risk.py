"""Least-risk decisions from any classifier's probabilities."""

from __future__ import annotations

from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, MetaEstimatorMixin, clone
from sklearn.metrics import accuracy_score
from sklearn.model_selection import StratifiedKFold
from sklearn.utils import Tags, _safe_indexing, get_tags, indexable
from sklearn.utils.metadata_routing import MetadataRouter
from sklearn.utils.validation import check_is_fitted

from linbayes.common.arrays import Array, Indices, Matrix, Vector, finite_array
from linbayes.common.labels import find_label, label_of
from linbayes.core.decision import loss as losses
from linbayes.core.decision.loss import ClassPriors, Loss
from linbayes.core.decision.ranking import Ranking
from linbayes.core.decision.scores import ClassScores, prior_factors
from linbayes.core.decision.thresholds import threshold_for
from linbayes.display.evaluation import Scores
from linbayes.errors import InputError, listing, quoted
from linbayes.estimators import inputs, routing
from linbayes.estimators.inputs import Input
from linbayes.estimators.training_priors import assumed_priors, survives_cloning
from linbayes.estimators.training_rows import TrainingRows

_FOLDS = 10


class Decision(NamedTuple):
    """The action of least risk for each row, and that risk (the expected cost)."""

    action: inputs.Labels
    risk: Vector


class _ScoredRows(NamedTuple):
    """The classes and weights of the labelled rows that are scored."""

    numbers: Indices  # of their classes
    counts: Vector
    factors: Vector | None  # by class, which bring them to the priors


class MinimumRiskClassifier(MetaEstimatorMixin, ClassifierMixin, BaseEstimator):
    """The action of least expected cost, from any estimator with `predict_proba`.

    Parameters
    ----------
    estimator : classifier
        `fit` clones it. To keep one that is already fitted, wrap it in `FrozenEstimator`.
    loss : Loss or None
        By default the 0-1 loss. Of actions that tie, the one listed first is taken.
    priors : sequence, mapping by class, or None
        The class frequencies where the model is used. Changing them needs no refit. Rows that are
        scored, or that set a threshold, are reweighted to them.
    training_priors : sequence, mapping by class, or None
        Those that the estimator's probabilities assume: by default its own class priors, or else
        the frequencies that `fit` saw, times a logistic regression's `class_weight`. Pipelines and
        searches are looked into. Any other weighting of classes needs them to be given, and so
        does a frozen estimator that keeps no record of them.

    Examples
    --------
    >>> from linbayes import LogisticRegression
    >>> loss = Loss({0: {"pass": 0, "refer": 1, "stop": 4}, 1: {"pass": 4, "refer": 1, "stop": 0}})
    >>> model = MinimumRiskClassifier(LogisticRegression(), loss)
    >>> model.fit([[0], [1], [2], [3]], [0, 0, 1, 1]).decide([[0], [1.5], [3]]).action.tolist()
    ['pass', 'refer', 'stop']
    """

    # With metadata routing, it is the inner estimator that asks for weights.
    __metadata_request__fit: ClassVar[dict[str, bool]] = {"sample_weight": False}

    def __init__(
        self,
        estimator: BaseEstimator,
        loss: Loss | None = None,
        priors: ClassPriors | None = None,
        training_priors: ClassPriors | None = None,
    ) -> None:
        self.estimator = estimator
        self.loss = loss
        self.priors = priors
        self.training_priors = training_priors

    def __sklearn_tags__(self) -> Tags:
        tags, inner = super().__sklearn_tags__(), get_tags(self.estimator).input_tags
        tags.input_tags.sparse, tags.input_tags.allow_nan = inner.sparse, inner.allow_nan
        return tags

    def get_metadata_routing(self) -> MetadataRouter:
        """Tell scikit-learn that `fit` passes metadata, such as weights and groups, inwards."""
        return routing.router(self, "fit", estimator=self.estimator)

    def fit(self, X: Input, y: Input, sample_weight: Input = None, **fit_params: Any) -> Self:
        """Fit a clone of the estimator, and note the class frequencies."""
        if not hasattr(self.estimator, "predict_proba"):
            raise InputError("The estimator has no predict_proba, and risk needs probabilities.")
        y = inputs.checked_labels(y)
        params = routing.inner_fit_params(self, sample_weight, fit_params)
        self.estimator_ = clone(self.estimator).fit(X, y, **params)
        self.classes_ = np.asarray(self.estimator_.classes_)
        weight = routing.training_weight(self.estimator, params)
        numbers, weight = self._numbered(y, weight if params else sample_weight)
        counts = np.bincount(numbers, weight, len(self.classes_))
        if self.training_priors is None:
            assumed = assumed_priors(self.estimator_, self.classes_, counts / counts.sum())
        else:
            assumed = losses.class_priors(self.training_priors, self.classes_, "training_priors")
        self.training_priors_ = np.full(len(counts), np.nan) if assumed is None else assumed
        if self.priors is not None:
            self._new_priors()  # so that bad priors are refused now
        losses.match_classes("The loss table", self._loss().classes, self.classes_)
        frozen = survives_cloning(self.estimator)
        self._training_rows = None if frozen else TrainingRows.of(X, numbers)
        self._fit_params = list(params)
        return self

    @property
    def n_features_in_(self) -> int:
        """The number of columns that the estimator was fitted on."""
        return int(self.estimator_.n_features_in_)

    @property
    def feature_names_in_(self) -> inputs.Labels:
        """The names of the columns that the estimator was fitted on."""
        return self.estimator_.feature_names_in_

    def _numbered(self, y: Input, sample_weight: Input) -> tuple[Indices, Vector]:
        """Return each row's place among the classes, and its weight, which is 1 by default."""
        y = np.asarray(inputs.checked_labels(y))
        weight = inputs.checked_weights(sample_weight, len(y))
        numbers = inputs.class_numbers(self.classes_, y, weight)
        return numbers, np.ones(len(y)) if weight is None else weight

    def _scored_rows(self, y: Input, sample_weight: Input, n_rows: int) -> _ScoredRows:
        """Check the labels and weights of `n_rows` rows, and work out how to reweight them."""
        numbers, weight = self._numbered(y, sample_weight)
        if len(numbers) != n_rows:
            raise InputError(f"X has {n_rows} rows, and y has {len(numbers)}.")
        if not weight.any():
            raise InputError("No rows are left: every weight is zero.")
        if self.priors is None:
            return _ScoredRows(numbers, weight, None)
        counts = np.bincount(numbers, weight, len(self.classes_)).astype(np.float64)
        return _ScoredRows(
            numbers, weight, prior_factors(self._new_priors(), counts, list(self.classes_))
        )

    def _loss(self) -> Loss:
        check_is_fitted(self)
        if self.loss is None:
            return losses.zero_one(self.classes_.tolist())
        return losses.as_loss(self.loss)

    def _log_proba(self, X: Input) -> Matrix:
        """Return the estimator's log probabilities, under `priors` if they are given."""
        check_is_fitted(self)
        inner = self.estimator_
        with np.errstate(divide="ignore"):
            if hasattr(inner, "predict_log_proba"):
                log_proba = inner.predict_log_proba(X)
            else:
                log_proba = np.log(inner.predict_proba(X))
        log_proba = np.asarray(log_proba, dtype=np.float64)
        if self.priors is None:
            return log_proba
        return losses.reweight(log_proba, self._new_priors(), self.training_priors_)

    def _new_priors(self) -> Vector:
        """Return `priors` by class. Refuse them if the training priors are unknown."""
        if np.isnan(self.training_priors_).any():
            raise InputError(
                "The estimator was fitted on other rows, or weights or resamples its classes, so "
                "the priors behind its probabilities are unknown. Give them as training_priors, or "
                "calibrate it with CalibratedClassifierCV."
            )
        return losses.class_priors(self.priors, self.classes_)

    @property
    def priors_(self) -> Vector:
        """The class priors that `predict_proba` assumes."""
        check_is_fitted(self)
        return self.training_priors_ if self.priors is None else self._new_priors()

    def predict_proba(self, X: Input) -> Matrix:
        """Return the estimator's probabilities, under `priors` if they are given."""
        check_is_fitted(self)
        if self.priors is None:
            return np.asarray(self.estimator_.predict_proba(X), dtype=np.float64)
        return np.exp(self._log_proba(X))

    def _cost_table(self, X: Input, costs: Input, n_rows: int) -> Array:
        """Return the costs as (classes, actions), or (rows, classes, actions) if they vary."""
        loss = self._loss()
        if costs is not None and not losses.cost_columns(loss):
            table = finite_array("costs (as the loss names no columns)", costs)
            shape = (n_rows, len(self.classes_), len(loss.actions))
            if table.shape not in (shape, shape[1:]):
                raise InputError(f"costs must have shape {shape}: rows, classes and actions.")
            return table
        read_column = losses.cost_reader(X if costs is None else costs, n_rows, "costs")
        return losses.cost_table(loss, self.classes_, read_column)

    def _choose(self, X: Input, costs: Input) -> tuple[Indices, Vector]:
        """Return the number of each row's action of least risk, and that risk."""
        proba = self.predict_proba(X)
        return losses.least_risk(proba, self._cost_table(X, costs, len(proba)))

    def decide(self, X: Input, costs: Input = None) -> Decision:
        """Return the action of least risk for each row, and that risk.

        `costs` is a frame or dict with the columns that the loss names (by default X itself),
        or an array of shape (rows, classes, actions) in place of the loss's numbers.
        """
        chosen, risk = self._choose(X, costs)
        actions = self._loss().actions
        mixed = len({type(action) for action in actions}) > 1
        return Decision(np.array(actions, dtype=object if mixed else None)[chosen], risk)

    def _classes_of_actions(self) -> list[int | None]:
        """Return each action's place among the classes, or None for one that isn't a class."""
        actions, labels = self._loss().actions, list(map(label_of, self.classes_))
        return [find_label(action, labels) for action in actions]

    def predict(self, X: Input) -> inputs.Labels:
        """Return each row's class of least risk. This needs a loss whose actions are classes."""
        actions, places = self._loss().actions, self._classes_of_actions()
        if None in places:
            others = (
                quoted(action)
                for action, place in zip(actions, places, strict=True)
                if place is None
            )
            raise InputError(
                f"The loss has actions that aren't classes ({listing(others)}). Use decide."
            )
        chosen, _ = self._choose(X, None)
        return np.asarray(self.classes_[np.array(places)[chosen]])

    def score(self, X: Input, y: Input, sample_weight: Input = None) -> float:
        """Give the accuracy of `predict` or, if some actions aren't classes, minus the mean cost.

        To choose among models by cost whatever the actions are, use `Loss.scorer`.
        """
        proba, places = self.predict_proba(X), self._classes_of_actions()
        table = self._cost_table(X, None, len(proba))
        chosen = losses.least_risk(proba, table)[0]
        if None not in places and self.priors is None:  # y may then hold a class that fit never saw
            predicted = self.classes_[np.array(places)[chosen]]
            labels = inputs.checked_labels(y)
            return float(accuracy_score(labels, predicted, sample_weight=sample_weight))
        numbers, weight, factors = self._scored_rows(y, sample_weight, len(proba))
        weight = weight if factors is None else weight * factors[numbers]
        if None in places:
            return -losses.mean_cost(table, numbers, chosen, weight)
        return float(np.average(np.array(places)[chosen] == numbers, weights=weight))

    def threshold(
        self,
        X: Input = None,
        y: Input = None,
        *,
        precision: float | None = None,
        recall: float | None = None,
        confidence: float | None = None,
        sample_weight: Input = None,
    ) -> float:
        """Return a threshold on the second class's probability.

        With no arguments, it is the one that the loss implies. With rows, it is a `Threshold` that
        gives new rows the wanted precision or recall: on average, or with that `confidence`. The
        rows that `fit` saw are scored by refits that leave them out. A frozen estimator needs new
        rows. Weights are counts.
        """
        loss = self._loss()
        if len(self.classes_) != 2:
            raise InputError(f"A threshold is for two classes, and there are {len(self.classes_)}.")
        if X is None and precision is None and recall is None and confidence is None:
            return loss.threshold(self.classes_[1])
        if X is None:
            raise InputError("A threshold for a precision or a recall needs rows, X and y.")
        proba = self.predict_proba(X)
        numbers, counts, factors = self._scored_rows(y, sample_weight, len(proba))
        if self._training_rows is not None and self._training_rows.are(X, numbers):
            proba = self._left_out_proba(X, numbers)
        ranking = Ranking.of(proba[:, 1], numbers == 1, counts)
        return threshold_for(ranking, precision, recall, confidence, factors)

    def _left_out_proba(self, X: Input, numbers: Indices) -> Matrix:
        """Give the probabilities of the training rows, each from a refit that never saw it."""
        n_folds = min(_FOLDS, int(np.bincount(numbers, minlength=2).min()))
        if self._fit_params or n_folds < 2:
            reason = f"without {listing(self._fit_params)}" if self._fit_params else "on so few"
            raise InputError(
                "These are the rows that the estimator was fitted on, so a threshold from them "
                f"would fall short on new ones, and it can't be refitted {reason}. Give other rows."
            )
        folds = StratifiedKFold(n_folds, shuffle=True, random_state=0)
        labels = self.classes_[numbers]
        (X,) = indexable(X)
        proba = np.empty((len(numbers), 2))
        # Not cross_val_predict, which recodes the labels that the loss and the priors name.
        for train, test in folds.split(numbers, numbers):
            refit = clone(self).fit(_safe_indexing(X, train), labels[train])
            proba[test] = refit.predict_proba(_safe_indexing(X, test))
        return proba

    def evaluate(
        self, X: Input, y: Input, sample_weight: Input = None, *, costs: Input = None
    ) -> dict[str, Any]:
        """Score the decisions on labelled rows, as `Model.evaluate` does."""
        log_proba = self._log_proba(X)
        numbers, weight, factors = self._scored_rows(y, sample_weight, len(log_proba))
        table, used = self._cost_table(X, costs, len(numbers)), weight > 0
        table = table[used] if table.ndim == 3 else table
        scores = ClassScores.of(log_proba[used], numbers[used], weight[used], table, None, factors)
        return Scores(n_rows=int(used.sum()), **scores.report(self.classes_.tolist(), self._loss()))
