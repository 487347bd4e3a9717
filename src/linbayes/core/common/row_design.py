"""What the rows of a table are: what a weight means, and which rows belong together."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from linbayes.core.common.columns import Chunk
from linbayes.core.linalg.arrays import Vector
from linbayes.errors import InputError

WeightType = Literal["count", "precision", "sampling", "se"]
"""With "se" the column holds known standard errors, whose inverse squares are precisions."""

ROW_OPTIONS = ("weight_type", "se", "cluster", "survey_strata", "subject")
LABEL_OPTIONS = ("cluster", "survey_strata", "subject")

# No column of a table can have this name, as names are stripped.
WORKING_WEIGHT = " weight"


@dataclass(frozen=True)
class RowDesign:
    """The columns that describe the rows themselves. Every fit, average, fold and plot asks it."""

    weights: str | None = None
    weight_type: WeightType = "count"
    cluster: str | None = None
    survey_strata: str | None = None
    subject: str | Literal[False] | None = None  # False says that each row is its own subject

    @staticmethod
    def of(weights: str | None, options: Mapping[str, Any]) -> RowDesign:
        """Gather the row design from the options of a fit."""
        labels = {name: options.get(name) for name in LABEL_OPTIONS}
        if options.get("se") is not None:
            return RowDesign(options["se"], "se", **labels)
        return RowDesign(weights, options.get("weight_type") or "count", **labels)

    @property
    def options(self) -> dict[str, Any]:
        """The options that `of` takes back."""
        known_errors = self.weight_type == "se"
        return {
            "weight_type": "count" if known_errors else self.weight_type,
            "se": self.weights if known_errors else None,
            **{name: getattr(self, name) for name in LABEL_OPTIONS},
        }

    @property
    def label_columns(self) -> dict[str, str]:
        """By option, the columns whose labels say which rows belong together."""
        return {name: getattr(self, name) for name in LABEL_OPTIONS if getattr(self, name)}

    @property
    def columns(self) -> list[str]:
        """Every column that it names. These are never imputed, nor taken in by a formula's dot."""
        return [*filter(None, [self.weights]), *self.label_columns.values()]

    @property
    def copies(self) -> bool:
        """Whether a row of weight 2 is two rows, which a fold may part."""
        return self.weight_type == "count"

    @property
    def precisions(self) -> bool:
        """Whether a weight divides its row's variance, and so has no say in an average."""
        return self.weight_type in ("precision", "se")

    @property
    def sampled(self) -> bool:
        """Whether a weight says how much of a population its row stands for."""
        return self.weight_type == "sampling"

    @property
    def sets_errors(self) -> bool:
        """Whether standard errors must come from the sampling design, and not from the model."""
        return self.sampled or bool(self.cluster or self.survey_strata)

    @property
    def unit(self) -> str | None:
        """The column whose levels are independent of each other, where rows are not."""
        return self.cluster or self.subject or None

    @property
    def working_weights(self) -> str | None:
        """The column in which `with_working_weights` leaves the weights that a fit uses."""
        transformed = self.weights is not None and self.weight_type in ("se", "sampling")
        return WORKING_WEIGHT if transformed else self.weights

    def within(self, columns: Any) -> RowDesign:
        """Return the design without any column that is not among these."""
        names = {"weights": self.weights, **self.label_columns}
        lacking: dict[str, Any] = {key: None for key, name in names.items() if name not in columns}
        return replace(self, **lacking)

    def weights_of(self, chunk: Chunk) -> Vector:
        """Return each row's weight, checked. It is NaN where the cell is empty."""
        assert self.weights is not None
        values, errors = np.asarray(chunk.columns[self.weights]), self.weight_type == "se"
        if (bad := (values <= 0 if errors else values < 0) | np.isinf(values)).any():
            at = int(bad.argmax())
            rule = "Weights must be finite and not negative"
            if errors:
                rule = "A standard error must be finite and above zero"
            raise InputError(f"{rule}, but {self.weights} is {values[at]:g} in {chunk.row(at)}.")
        return 1 / values**2 if errors else values

    def with_working_weights(self, chunk: Chunk, unit: float = 1.0) -> Chunk:
        """Add the weights that a fit uses, which are in multiples of `unit` if they are sampled."""
        if self.working_weights != WORKING_WEIGHT:
            return chunk
        weights = {WORKING_WEIGHT: self.weights_of(chunk) / unit}
        return replace(chunk, columns={**chunk.columns, **weights})


def unknown_weight_type(weights: str) -> InputError:
    """Return the refusal of weights whose kind was not said, since no values can show it."""
    return InputError(
        f"Say what the weights in {weights} are, with weight_type (--weight-type):\n"
        '  "count": the row stands for that many identical rows.\n'
        '  "precision": the row is an average of that many, so its variance is divided by it.\n'
        '  "sampling": a survey or propensity weight, whose size means nothing.'
    )
