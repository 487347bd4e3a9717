"""The row design says what a table's weights mean, and which of its rows belong together."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from linbayes.common.arrays import Vector
from linbayes.common.columns import Categories, Chunk
from linbayes.errors import InputError

WeightType = Literal["count", "precision", "sampling", "se"]
"""With "se" the column holds known standard errors, whose inverse squares are precisions."""

ROW_OPTIONS = ("weight_type", "se", "cluster", "survey_strata", "subject")
LABEL_OPTIONS = ("cluster", "survey_strata", "subject")

# No column of a table can have this name, as names are stripped.
WORKING_WEIGHT = " weight"
APART = "\x1f"  # ASCII's unit separator, between a stratum's label and its cluster's


@dataclass(frozen=True)
class RowDesign:
    """The names of the columns that hold the weights, clusters, survey strata and subjects.

    Every fit, average, fold and plot learns from it how to treat the rows.
    """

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
        """Return the options of a fit from which `of` would make this design again."""
        known_errors = self.weight_type == "se"
        return {
            "weight_type": "count" if known_errors else self.weight_type,
            "se": self.weights if known_errors else None,
            **{name: getattr(self, name) for name in LABEL_OPTIONS},
        }

    @property
    def label_columns(self) -> dict[str, str]:
        """Return the columns whose labels group the rows, keyed by the option that named each."""
        return {name: getattr(self, name) for name in LABEL_OPTIONS if getattr(self, name)}

    @property
    def columns(self) -> list[str]:
        """List the design's columns, which are never imputed nor taken in by a formula's dot."""
        return [*filter(None, [self.weights]), *self.label_columns.values()]

    @property
    def copies(self) -> bool:
        """Say whether a row of weight 2 is two rows, which cross-validation may part."""
        return self.weight_type == "count"

    @property
    def precisions(self) -> bool:
        """Say whether a weight divides its row's variance, and so has no say in an average."""
        return self.weight_type in ("precision", "se")

    @property
    def sampled(self) -> bool:
        """Say whether a weight is how much of a population its row stands for."""
        return self.weight_type == "sampling"

    @property
    def sets_errors(self) -> bool:
        """Say whether standard errors must come from the sampling design, not from the model."""
        return self.sampled or bool(self.cluster or self.survey_strata)

    @property
    def unit(self) -> str | None:
        """Name the column whose levels are independent units, or None if the rows are."""
        return self.cluster or self.subject or None

    @property
    def working_weights(self) -> str | None:
        """Name the column that holds the weights that a fit uses, after `with_working_weights`."""
        transformed = self.weights is not None and self.weight_type in ("se", "sampling")
        return WORKING_WEIGHT if transformed else self.weights

    def within(self, columns: Container[str]) -> RowDesign:
        """Return the design without any column that is not among these."""
        names = {"weights": self.weights, **self.label_columns}
        lacking: dict[str, Any] = {key: None for key, name in names.items() if name not in columns}
        return replace(self, **lacking)

    def strata_of(self, chunk: Chunk) -> Categories:
        """Return each row's stratum. Without any, all the rows are in one."""
        if self.survey_strata is None:
            return Categories(np.zeros(len(chunk), np.intp), ("",))
        return Categories.of(chunk.columns[self.survey_strata], boolean=False)

    def clusters_of(self, chunk: Chunk, units: Categories | None = None) -> Categories:
        """Return each row's cluster, which is its pair of stratum and unit.

        Surveys number their units afresh in each stratum. `units` replaces the design's column.
        """
        if units is None:
            units = Categories.of(chunk.columns[str(self.unit)], boolean=False)
        strata = self.strata_of(chunk)
        n_units = len(units.labels)
        pairs, codes = np.unique(strata.codes * n_units + units.codes, return_inverse=True)
        labels = (
            f"{strata.labels[stratum]}{APART}{units.labels[unit].replace(APART, ' ')}"
            for stratum, unit in zip(*np.divmod(pairs, n_units), strict=True)
        )
        return Categories(codes, tuple(labels))

    def weights_of(self, chunk: Chunk) -> Vector:
        """Return each row's weight, which is 1 / se² for a standard error and NaN if missing."""
        assert self.weights is not None
        values = np.asarray(chunk.columns[self.weights])
        are_errors = self.weight_type == "se"
        invalid = (values <= 0 if are_errors else values < 0) | np.isinf(values)
        if invalid.any():
            row = int(invalid.argmax())
            rule = "Weights must be finite and not negative"
            if are_errors:
                rule = "A standard error must be finite and above zero"
            raise InputError(f"{rule}, but {self.weights} is {values[row]:g} in {chunk.row(row)}.")
        return 1 / values**2 if are_errors else values

    def with_working_weights(self, chunk: Chunk, unit: float = 1.0) -> Chunk:
        """Add a column of the weights that a fit uses, where they are not the table's own.

        Standard errors become precisions, and sampling weights are divided by `unit`.
        """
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
