"""This module makes a loss a scorer, by scikit-learn's protocol but without importing it."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from linbayes.common.arrays import Indices, finite_array
from linbayes.common.labels import find_label, label_of
from linbayes.core.decision.loss import Loss, cost_reader, cost_table, least_risk, mean_cost
from linbayes.errors import InputError, listing, quoted


@dataclass(eq=False)
class LossScorer:
    """A scorer that gives minus the mean cost of the Bayes actions under `predict_proba`.

    The estimator and its X may be of any type that scikit-learn accepts.
    """

    loss: Loss
    weight_request: bool | str | None = True  # what `set_score_request` was told

    def __call__(
        self, estimator: Any, X: object, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> float:
        """Return minus the weighted mean cost, on these rows, of the actions of least risk."""
        if not hasattr(estimator, "predict_proba"):
            raise InputError("The estimator has no predict_proba, and risk needs probabilities.")
        stated = finite_array("The estimator's predict_proba", estimator.predict_proba(X))
        truth = self._places(y, "y")
        if len(truth) != len(stated):
            raise InputError(f"X has {len(stated)} rows, and y has {len(truth)}.")
        # A class that the training fold lacked has probability 0, and its rows still cost.
        proba = np.zeros((len(stated), len(self.loss.classes)))
        proba[:, self._places(estimator.classes_, "The estimator")] = stated
        table = cost_table(self.loss, self.loss.classes, cost_reader(X, len(truth), "X"))
        weight = np.ones(len(truth))
        if sample_weight is not None:
            weight = finite_array("sample_weight", sample_weight)
        if weight.shape != truth.shape or (weight < 0).any() or not weight.any():
            raise InputError(
                f"sample_weight needs a weight for each of the {len(truth)} rows, with none "
                "negative and not all zero."
            )
        return -mean_cost(table, truth, least_risk(proba, table)[0], weight)

    def _places(self, labels: ArrayLike, owner: str) -> Indices:
        """Return each label's place among the classes of the loss. `owner` is for messages."""
        known = list(map(label_of, self.loss.classes))
        given = np.ravel(labels).tolist()
        places = {label: find_label(label, known) for label in dict.fromkeys(given)}
        if unknown := [quoted(label) for label, place in places.items() if place is None]:
            raise InputError(
                f"{owner} has {listing(unknown)}, but the classes of the loss are "
                f"{listing(map(quoted, known))}."
            )
        return np.array([places[label] for label in given], dtype=np.intp)

    def set_score_request(self, *, sample_weight: bool | str | None) -> Self:
        """Say whether routing passes weights here, as it does by default, or give their alias."""
        self.weight_request = sample_weight
        return self

    def get_metadata_routing(self) -> object:
        """Tell scikit-learn, which is the only caller and so is loaded, about the weights."""
        request = sys.modules["sklearn.utils.metadata_routing"].MetadataRequest(owner=repr(self))
        request.score.add_request(param="sample_weight", alias=self.weight_request)
        return request

    def _accept_sample_weight(self) -> bool:
        """Say that weights are taken. A search with several scorers asks, where routing is off."""
        return True
