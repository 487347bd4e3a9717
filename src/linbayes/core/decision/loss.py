"""This module holds losses and class priors, and finds the action of least risk.

For a loss L[true class k, action i], the risk of action i is Σₖ L[k, i] P(k | x). The Bayes action
is the one of least risk.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from linbayes.common import checks, markup
from linbayes.common.arrays import (
    EPS,
    Array,
    Indices,
    Matrix,
    Vector,
    finite_array,
    log_softmax,
)
from linbayes.common.labels import find_label, label_of
from linbayes.errors import InputError, listing, quoted

Cost = float | str
"""A cost is a number, or the text of an expression in the data's columns."""

# A class label may be of any type, and a mapping is invariant in the type of its keys.
ClassPriors = Mapping[Any, float] | Sequence[float] | Vector


class HasCosts(Protocol):
    """A table of costs, such as a `Loss` or a `UnitLoss`."""

    @property
    def costs(self) -> Sequence[Sequence[Cost]]: ...


@dataclass(frozen=True, init=False)
class Loss:
    """The cost of each action when each class is the true one.

    Parameters
    ----------
    table : mapping or array
        ``{true class: {action: cost}}``, or a matrix with a row for each true class and a column
        for each action. Actions needn't be classes, and there may be any number.
        A cost is a number, a column's name, or arithmetic of columns such as ``"0.4 * amount"``. Of
        actions that tie, the one listed first is taken.
    classes, actions : sequence
        The labels of a matrix's rows and columns. By default the actions are the classes.

    Examples
    --------
    >>> loss = Loss({0: {"home": 0, "monitor": 1}, 1: {"home": 8, "monitor": 1}})
    >>> loss.actions
    ('home', 'monitor')
    >>> loss.threshold()
    0.125
    >>> loss == Loss([[0, 1], [8, 1]], classes=[0, 1], actions=["home", "monitor"])
    True
    """

    classes: tuple[Hashable, ...]
    actions: tuple[Hashable, ...]
    costs: tuple[tuple[Cost, ...], ...]

    def __init__(
        self,
        table: Mapping[Any, Mapping[Any, Cost]] | ArrayLike,
        classes: Iterable[Hashable] | None = None,
        actions: Iterable[Hashable] | None = None,
    ) -> None:
        """Check a mapping, or a matrix with labels, and store its costs by class and action."""
        if classes is not None and not isinstance(table, Mapping):
            table = _labelled_matrix(table, classes, actions)
        elif isinstance(table, Mapping) and not (classes is None and actions is None):
            raise InputError("classes and actions label a matrix. A mapping has its own labels.")
        rows = list(table.values()) if isinstance(table, Mapping) else []
        if not (isinstance(table, Mapping) and rows) or not all(
            isinstance(row, Mapping) and row for row in rows
        ):
            raise InputError(
                "A loss is labelled by class and action: {true class: {action: cost}}, or "
                "Loss(matrix, classes=..., actions=...) with a row for each true class."
            )
        actions = tuple(dict.fromkeys(action for row in rows for action in row))
        costs = tuple(
            tuple(_cost(row.get(action), label, action) for action in actions)
            for label, row in table.items()
        )
        object.__setattr__(self, "classes", tuple(table))
        object.__setattr__(self, "actions", actions)
        object.__setattr__(self, "costs", costs)

    def __repr__(self) -> str:
        rows = (dict(zip(self.actions, row, strict=True)) for row in self.costs)
        return f"Loss({dict(zip(self.classes, rows, strict=True))})"

    def _repr_html_(self) -> str:
        costs = ([c if isinstance(c, str) else f"{c:g}" for c in row] for row in self.costs)
        rows = [[str(label), *row] for label, row in zip(self.classes, costs, strict=True)]
        header = ["true class", *map(str, self.actions)]
        is_text = [True] + [False] * len(self.actions)
        table = markup.table("The cost of each action", [header, *rows], is_text)
        return markup.for_notebook(table)

    def threshold(self, event: Hashable | None = None) -> float:
        """Return the probability of `event` at which the action of least risk changes.

        The event is by default the second class. The loss needs two classes and two actions.
        """
        place = 1 if event is None else find_label(event, [label_of(name) for name in self.classes])
        regrets = switching_costs(self, self.classes)
        if place is None:
            raise InputError(f"The loss has no class {quoted(event)}.")
        return float(regrets[1 - place] / regrets.sum())

    def scorer(self) -> Callable[..., float]:
        """Give a scorer for scikit-learn's ``scoring=``: minus the mean cost of least-risk actions.

        It serves any estimator with `predict_proba`, and takes `sample_weight`. Costs that name
        columns are read from X.

        Examples
        --------
        >>> from linbayes import GaussianClassifier
        >>> scorer = Loss([[0, 1], [5, 0]], classes=[0, 1]).scorer()
        >>> scorer(GaussianClassifier.from_params([0, 1], 1), [[-3], [0]], [0, 0])
        -0.5
        """
        from linbayes.core.decision.scorer import LossScorer  # which imports this module

        return LossScorer(self)


def _labelled_matrix(
    matrix: Any, classes: Iterable[Hashable], actions: Iterable[Hashable] | None
) -> dict[Hashable, dict[Hashable, Cost]]:
    """Turn an array, nested lists or a pandas frame into {true class: {action: cost}}."""
    rows = _distinct_labels("classes", classes)
    columns = rows if actions is None else _distinct_labels("actions", actions)
    if hasattr(matrix, "loc"):  # where a frame has these very labels, they say which cell is which
        matrix = matrix.loc[rows] if set(matrix.index) == set(rows) else matrix
        matrix = matrix[columns] if set(matrix.columns) == set(columns) else matrix
    cells = np.asarray(matrix, dtype=object)
    if cells.shape != (len(rows), len(columns)):
        raise InputError(
            f"The loss needs a row for each of {len(rows)} true classes and a column for each of "
            f"{len(columns)} actions, but its shape is {cells.shape}."
            + (" Name the columns in actions." if actions is None else "")
        )
    return {
        label: dict(zip(columns, row, strict=True)) for label, row in zip(rows, cells, strict=True)
    }


def _distinct_labels(name: str, given: Iterable[Hashable]) -> list[Hashable]:
    """Return the argument called `name` as a list of plain labels, in order and with no repeat."""
    if isinstance(given, str | set | frozenset) or not isinstance(given, Iterable):
        raise InputError(f"{name} must be a list of labels in order, not {given!r}.")
    labels = [label.item() if isinstance(label, np.generic) else label for label in given]
    for place, label in enumerate(labels):
        if label in labels[:place]:
            raise InputError(f"{name} lists {quoted(label)} twice.")
    return labels


def _cost(value: object, label: object, action: object) -> Cost:
    """Check one cell of a loss table, and return it as a float or as text."""
    if isinstance(value, str) and value:
        return value
    if isinstance(value, Real | Decimal) and math.isfinite(value):
        return float(value)
    fault = "no cost" if value is None or value == "" else f"the cost {value!r}"
    raise InputError(
        f"The loss has {fault} for action {quoted(action)} when the true class is {quoted(label)}. "
        "Each cell must be a finite number or the name of a column."
    )


def as_loss(loss: object) -> Loss:
    return loss if isinstance(loss, Loss) else Loss(loss)  # type: ignore[arg-type]


def zero_one(classes: Sequence[Hashable]) -> Loss:
    """Return the 0-1 loss, whose risk is the chance of naming the wrong class."""
    return Loss({true: {named: float(named != true) for named in classes} for true in classes})


def predicted_class(log_proba: Matrix, threshold: float | None = None) -> Indices:
    """Return each row's most probable class, or the first of those that tie.

    With a threshold, return 1 where the second of two classes has at least that probability.
    """
    if threshold is None:
        return log_proba.argmax(axis=1)
    if log_proba.shape[1] != 2:
        raise InputError(f"A threshold is for two classes, and there are {log_proba.shape[1]}.")
    reached = np.exp(log_proba[:, 1]) >= checks.number("threshold", threshold, high=1.0)
    return reached.astype(np.intp)


def match_classes(what: str, given: Sequence[object], classes: Collection[object]) -> list[int]:
    """Return the position in `given` of each class. It must name every class exactly once."""
    labels = [label_of(label) for label in classes]
    places = [find_label(label, labels) for label in given]
    unknown = [quoted(label) for label, place in zip(given, places, strict=True) if place is None]
    missing = [quoted(label) for place, label in enumerate(labels) if place not in places]
    if unknown or missing or len(given) > len(labels):
        faults = []
        if unknown:
            faults.append(f"names {listing(unknown)}")
        if missing:
            faults.append(f"lacks {listing(missing)}")
        raise InputError(
            f"{what} {' and '.join(faults) or 'names a class twice'}, but the model's classes "
            f"are {listing(map(quoted, labels))}."
        )
    return [places.index(place) for place in range(len(labels))]


def cost_columns(loss: HasCosts) -> list[str]:
    """Return the distinct costs that are text, and so must be read from the data's columns."""
    return list(dict.fromkeys(cost for row in loss.costs for cost in row if isinstance(cost, str)))


def cost_reader(source: Any, n_rows: int, argument: str) -> Callable[[str], Vector]:
    """Return a function that reads a cost for each row, by name, from a frame or dict of any kind.

    `argument` is the name under which the user passed that source, for messages.
    """

    def column(name: str) -> Vector:
        if name not in getattr(source, "columns", source if isinstance(source, dict) else ()):
            raise InputError(f"The loss takes a cost from {quoted(name)}. Pass it in {argument}.")
        values = finite_array(f"The cost {quoted(name)}", source[name])
        if values.shape not in ((), (n_rows,)):
            raise InputError(f"The cost {quoted(name)} needs one value for each of {n_rows} rows.")
        return np.broadcast_to(values, n_rows)

    return column


def cost_table(
    loss: Loss, classes: Collection[object], column: Callable[[str], Vector] | None = None
) -> Array:
    """Return the loss as an array, with the classes in the order of `classes`.

    It is (classes, actions), or (rows, classes, actions) if some costs are read by `column`.
    """
    rows = [loss.costs[place] for place in match_classes("The loss table", loss.classes, classes)]
    names = cost_columns(loss)
    if not names:
        return np.array(rows, dtype=np.float64)
    if column is None:
        raise InputError(f"The loss takes costs from {listing(names)}, and none were given.")
    values = {name: column(name) for name in names}
    cells = np.broadcast_arrays(
        *(values[c] if isinstance(c, str) else c for row in rows for c in row)
    )
    return np.stack(cells, axis=-1).reshape(-1, len(rows), len(loss.actions))


def switching_costs(loss: Loss, classes: Collection[object]) -> Vector:
    """Return, for each of two true classes, the extra cost of the other class's best action."""
    if len(classes) != 2 or len(loss.actions) != 2 or len(loss.classes) != 2:
        raise InputError("This needs a loss with exactly two classes and two actions.")
    table = cost_table(loss, classes)
    gaps = table[:, 1] - table[:, 0]
    if gaps[0] * gaps[1] >= 0:
        better = loss.actions[int(gaps.sum() < 0)]
        raise InputError(
            f"Under this loss {quoted(better)} is never worse, so there is no boundary."
        )
    regrets: Vector = np.abs(gaps)
    return regrets


def least_risk(proba: Matrix, table: Array) -> tuple[Indices, Vector]:
    """Return each row's Bayes action and its risk. Ties, to rounding, go to the first action.

    `proba` is (rows, classes), and `table` is from `cost_table`.
    """
    # Regrets are not negative, so a tiny probability isn't lost beside a large common cost.
    least_costs = table.min(axis=-1, keepdims=True)
    regrets = (proba[:, None, :] @ (table - least_costs))[:, 0]
    best = (regrets <= regrets.min(axis=1, keepdims=True) * (1 + 8 * EPS)).argmax(axis=1)
    return best, regrets[np.arange(len(best)), best] + (proba * least_costs[..., 0]).sum(axis=1)


def mean_cost(table: Array, truth: Indices, action: Indices, weight: Vector) -> float:
    """Average what the actions cost, given each row's true class."""
    costs = table[truth, action] if table.ndim == 2 else table[np.arange(len(truth)), truth, action]
    return float(np.average(costs, weights=weight))


def class_priors(priors: object, classes: Collection[object], name: str = "priors") -> Vector:
    """Check priors that are given by label or in the order of the classes, and return a vector."""
    if hasattr(priors, "items"):
        by_label = dict(priors.items())
        labels, values = list(by_label), list(by_label.values())
        priors = [values[place] for place in match_classes(f"The list of {name}", labels, classes)]
    shares = finite_array(name, priors)
    if shares.shape != (len(classes),):
        raise InputError(f"{name} needs one probability for each of the {len(classes)} classes.")
    if (shares < 0).any():
        raise InputError(f"Class {name} can't be negative, but one is {shares.min():g}.")
    if abs(shares.sum() - 1) > 1e-5:
        raise InputError(f"Class {name} must sum to 1, but they sum to {shares.sum():.6g}.")
    return shares / shares.sum()


def log_of(probabilities: ArrayLike) -> Array:
    """Return the logarithm, which is -inf at 0, without a warning."""
    with np.errstate(divide="ignore"):
        return np.log(probabilities)


def prior_shifts(priors: Vector | None, training: Vector) -> Vector:
    """Return log(new prior / training prior) for each class. `training` may be counts."""
    if priors is None:
        return np.zeros(len(training))
    if ((training == 0) & (priors > 0)).any():
        raise InputError("A class with a training prior of 0 can't be given another prior.")
    return log_of(priors / np.where(training > 0, training / training.sum(), 1.0))


def reweight(log_proba: Matrix, priors: Vector, training: Vector) -> Matrix:
    """Return the log probabilities under other class priors.

    By Bayes' rule each is multiplied by new prior / training prior, and each row is normalised.
    """
    return log_softmax(log_proba + prior_shifts(priors, training))
