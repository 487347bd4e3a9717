"""Losses, class priors, and the action of least risk."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from linbayes.core.common import checks, markup
from linbayes.core.common.labels import find_label, label_of
from linbayes.core.linalg.arrays import EPS, Indices, Matrix, Vector, finite_array, log_softmax
from linbayes.errors import InputError, listing, quoted

Cost = float | str
ClassPriors = Mapping[Any, float] | Sequence[float] | Vector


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
        header, words = (
            ["true class", *map(str, self.actions)],
            [True] + [False] * len(self.actions),
        )
        return markup.for_notebook(markup.table("The cost of each action", [header, *rows], words))

    def threshold(self, event: Hashable | None = None) -> float:
        """The probability of `event` (by default the second class) at which the action changes.

        It needs two classes and two actions.
        """
        at = 1 if event is None else find_label(event, [label_of(name) for name in self.classes])
        regrets = switching_costs(self, self.classes)
        if at is None:
            raise InputError(f"The loss has no class {quoted(event)}.")
        return float(regrets[1 - at] / regrets.sum())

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
) -> dict[Any, dict[Any, Cost]]:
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
    if isinstance(given, str | set | frozenset) or not isinstance(given, Iterable):
        raise InputError(f"{name} must be a list of labels in order, not {given!r}.")
    labels = [label.item() if isinstance(label, np.generic) else label for label in given]
    for at, label in enumerate(labels):
        if label in labels[:at]:
            raise InputError(f"{name} lists {quoted(label)} twice.")
    return labels


def _cost(value: object, label: object, action: object) -> Cost:
    if isinstance(value, str) and value:
        return value
    if isinstance(value, Real | Decimal) and math.isfinite(value):
        return float(value)
    found = "no cost" if value is None or value == "" else f"the cost {value!r}"
    raise InputError(
        f"The loss has {found} for action {quoted(action)} when the true class is {quoted(label)}. "
        "Each cell must be a finite number or the name of a column."
    )


def as_loss(loss: object) -> Loss:
    return loss if isinstance(loss, Loss) else Loss(loss)  # type: ignore[arg-type]


def zero_one(classes: Sequence[Hashable]) -> Loss:
    return Loss({true: {said: float(said != true) for said in classes} for true in classes})


def predicted_class(log_proba: Matrix, threshold: float | None = None) -> Indices:
    """The most probable class (the first, in a tie), or the event at or above a threshold."""
    if threshold is None:
        return log_proba.argmax(axis=1)
    if log_proba.shape[1] != 2:
        raise InputError(f"A threshold is for two classes, and there are {log_proba.shape[1]}.")
    reached = np.exp(log_proba[:, 1]) >= checks.number("threshold", threshold, high=1.0)
    return reached.astype(np.intp)


def match_classes(what: str, given: Sequence[object], classes: Collection[object]) -> list[int]:
    """For each class, the position of its entry in `given`."""
    labels = [label_of(label) for label in classes]
    places = [find_label(label, labels) for label in given]
    unknown = [quoted(label) for label, at in zip(given, places, strict=True) if at is None]
    missing = [quoted(label) for at, label in enumerate(labels) if at not in places]
    if unknown or missing or len(given) > len(labels):
        faults = [f"names {listing(unknown)}"] if unknown else []
        faults += [f"lacks {listing(missing)}"] if missing else []
        raise InputError(
            f"{what} {' and '.join(faults) or 'names a class twice'}, but the model's classes "
            f"are {listing(map(quoted, labels))}."
        )
    return [places.index(at) for at in range(len(labels))]


def cost_columns(loss: Any) -> list[str]:
    return list(dict.fromkeys(cost for row in loss.costs for cost in row if isinstance(cost, str)))


def cost_reader(source: Any, n_rows: int, argument: str) -> Callable[[str], Vector]:
    """Give the `column` of `cost_table`, for a frame or dict that was passed as `argument`."""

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
) -> Any:
    """Shape (classes, actions), or (rows, classes, actions) where costs differ by row."""
    rows = [loss.costs[at] for at in match_classes("The loss table", loss.classes, classes)]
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
    """For each of two classes, what it costs to take the other class's best action."""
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


def least_risk(proba: Matrix, table: Any) -> tuple[Indices, Vector]:
    """The action for each row, and its risk. Ties, to rounding, go to the first action."""
    # Regrets are not negative, so a tiny probability isn't lost beside a large common cost.
    floor = table.min(axis=-1, keepdims=True)
    regrets = (proba[:, None, :] @ (table - floor))[:, 0]
    best = (regrets <= regrets.min(axis=1, keepdims=True) * (1 + 8 * EPS)).argmax(axis=1)
    return best, regrets[np.arange(len(best)), best] + (proba * floor[..., 0]).sum(axis=1)


def mean_cost(table: Any, truth: Indices, action: Indices, weight: Vector) -> float:
    """Average what the actions cost, given each row's true class."""
    costs = table[truth, action] if table.ndim == 2 else table[np.arange(len(truth)), truth, action]
    return float(np.average(costs, weights=weight))


def class_priors(priors: object, classes: Collection[object], name: str = "priors") -> Vector:
    """Priors by label, or in the order of the classes, as checked probabilities."""
    if hasattr(priors, "items"):
        by_label = dict(priors.items())
        labels, values = list(by_label), list(by_label.values())
        priors = [values[at] for at in match_classes(f"The list of {name}", labels, classes)]
    found = finite_array(name, priors)
    if found.shape != (len(classes),):
        raise InputError(f"{name} needs one probability for each of the {len(classes)} classes.")
    if (found < 0).any():
        raise InputError(f"Class {name} can't be negative, but one is {found.min():g}.")
    if abs(found.sum() - 1) > 1e-5:
        raise InputError(f"Class {name} must sum to 1, but they sum to {found.sum():.6g}.")
    return found / found.sum()


def log_of(probabilities: Any) -> Any:
    with np.errstate(divide="ignore"):
        return np.log(probabilities)


def prior_shifts(priors: Vector | None, training: Vector) -> Vector:
    """What other class priors add to each class's score. `training` may be counts."""
    if priors is None:
        return np.zeros(len(training))
    if ((training == 0) & (priors > 0)).any():
        raise InputError("A class with a training prior of 0 can't be given another prior.")
    return log_of(priors / np.where(training > 0, training / training.sum(), 1.0))


def reweight(log_proba: Matrix, priors: Vector, training: Vector) -> Matrix:
    """The posteriors that other class priors would have given."""
    return log_softmax(log_proba + prior_shifts(priors, training))
