"""The record of a model's specification, and the reading of its options."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, Literal, Self

import msgspec

from linbayes.common.labels import label_of
from linbayes.common.row_design import ROW_OPTIONS
from linbayes.core.methods import registry
from linbayes.model.spec import Search, Spec
from linbayes.model.storage.priors import NormalInverseGammaRecord, StatedPriorRecord
from linbayes.model.storage.records import Record, Scalar, to_value

SavedOptions = dict[str, Scalar | list[Scalar] | StatedPriorRecord | NormalInverseGammaRecord]

_COUNTS = {
    option.name
    for entry in registry.MODELS.values()
    for option in entry.options
    if option.typed is int
}


def option_values(saved: SavedOptions) -> dict[str, Any]:
    """Return saved options as `fit` takes them."""
    options: dict[str, Any] = to_value(saved)
    for name, value in options.items():
        if value == "inf" and name not in ROW_OPTIONS:  # those name columns
            options[name] = math.inf
        elif value is not None and name in _COUNTS:  # a JSON tool may write 5 as 5.0
            options[name] = msgspec.convert(value, int, strict=False)
    return options


class SearchRecord(Record):
    """The arguments of the `search` that found the formula."""

    holds = Search

    formula: str
    focus: tuple[str, ...]
    shapes: dict[str, Literal["increasing", "decreasing"]]
    pairs: bool


class SpecRecord(Record):
    """The arguments of `fit` as they were given, with levels and classes as labels.

    `priors` that were given by class stand in `priors_by_class`. A migrated file names the model,
    options, baselines and event that it was fitted with.
    """

    holds = Spec

    formula: str
    model: str
    weights: str | None
    options: SavedOptions
    priors_by_class: dict[str, float] | None
    fit_intercept: bool
    baseline: dict[str, str]
    event: str | None
    censored: tuple[str, ...] | None
    impute: bool
    loo: bool
    check: bool
    search: SearchRecord | None = None
    start: dict[str, float] = {}
    parameters: dict[str, str] = {}

    @classmethod
    def of(cls, spec: Spec) -> Self:
        options, priors_by_class = dict(spec.options), None
        if hasattr(options.get("priors"), "items"):  # a mapping, or a pandas series
            priors: Mapping[object, float] = options.pop("priors")
            priors_by_class = {label_of(label): float(share) for label, share in priors.items()}
        for name, value in options.items():
            if isinstance(value, Iterable) and not isinstance(value, str):
                options[name] = list(map(label_of, value) if name == "order" else value)
        return cls.copy_of(spec, options=options, priors_by_class=priors_by_class)

    def value(self) -> Spec:
        options = option_values(self.options)
        if self.priors_by_class is not None:
            options["priors"] = self.priors_by_class
        return Spec(options=options, **self.arguments("options", "priors_by_class"))
