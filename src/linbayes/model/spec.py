"""The specification of a model: all that was asked for, before any row is read."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, is_dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from linbayes.common import checks
from linbayes.common.labels import label_of
from linbayes.common.row_design import RowDesign
from linbayes.core.methods import registry
from linbayes.core.methods.options import FORMULAS, SE, SHARED
from linbayes.errors import InputError, quoted, suggestion
from linbayes.formula.responses.censoring import labels_listed
from linbayes.io.options import READING_OPTIONS

Options: TypeAlias = Mapping[str, Any]
"""Options by name, with whatever values a user gave them."""

_OF_EVERY_MODEL = (*(option.name for option in SHARED), "fit_intercept")
_SHAPES = ("increasing", "decreasing")
_CHOSEN_BY_AUTO = (*registry.AUTO.values(), "bayes-hazard", "bayes-ordinal")


@dataclass(frozen=True)
class Search:
    """What a search was asked for. The formula that it finds is its specification's own."""

    formula: str
    focus: tuple[str, ...] = ()
    shapes: Mapping[str, str] = field(default_factory=dict)
    pairs: bool = True

    @staticmethod
    def of(formula: str, focus: object, shapes: object, pairs: object) -> Search:
        """Gather the arguments of `search`, and refuse those that no table could make right."""
        names = () if focus is None else [focus] if isinstance(focus, str) else focus
        if not isinstance(names, Collection) or not all(isinstance(name, str) for name in names):
            raise InputError('focus takes the names of columns, as in focus=["treatment"].')
        by_column = {} if shapes is None else shapes
        if not isinstance(by_column, Mapping) or not all(
            isinstance(name, str) and shape in _SHAPES for name, shape in by_column.items()
        ):
            raise InputError(
                'shapes gives "increasing" or "decreasing" by column, as in '
                'shapes={"debt": "increasing"}.'
            )
        has_pairs = _switch({"pairs": pairs}, "pairs", default=True)
        return Search(formula, tuple(names), dict(by_column), has_pairs)


@dataclass(frozen=True)
class Spec:
    """A formula, a model's name and its options. It holds nothing that was learned from rows.

    A fitted model keeps its specification, so the same model can be asked of other rows.
    """

    formula: str
    model: str = "auto"
    weights: str | None = None  # the column
    options: Options = field(default_factory=dict)  # those of the registry that were given
    fit_intercept: bool = True
    baseline: Mapping[str, str] = field(default_factory=dict)  # the first level, by category
    event: str | None = None  # the second of two classes
    censored: tuple[str, ...] | None = None  # the labels of a status that mean censored
    impute: bool = False
    loo: bool = False  # add the leave-one-out statistics
    check: bool = False  # test the posterior by importance sampling
    search: Search | None = None  # that found the formula, and that a fold repeats
    start: Mapping[str, float] = field(default_factory=dict)  # by parameter of a curve
    parameters: Mapping[str, str] = field(default_factory=dict)  # their formulas

    @staticmethod
    def of(formula: str, model: str, weights: str | None, given: Options) -> Spec:
        """Gather the arguments of `fit`, and refuse those that no table could make right.

        The registry checks the values of a model's own options, when it builds the method.
        """
        require_known_options(given, [model])
        options = {
            name: _kept(value) for name, value in given.items() if name not in _OF_EVERY_MODEL
        }
        _require_one_weighting(weights, options)
        _require_no_idle_options(model, weights, options)
        event = given.get("event")
        return Spec(
            formula,
            model,
            weights,
            options,
            fit_intercept=_switch(given, "fit_intercept", default=True),
            baseline=_baseline_labels(given.get("baseline")),
            event=None if event is None else label_of(event),
            censored=labels_listed(given.get("censored")),
            impute=_switch(given, "impute"),
            loo=_switch(given, "loo"),
            check=_switch(given, "check"),
            start=_starting_values(given.get("start")),
            parameters=_parameter_formulas(given.get("parameters")),
        )

    @property
    def order(self) -> Iterable[object] | None:
        """The classes from the lowest up, if they were listed."""
        return self.options.get("order")

    @property
    def named_model(self) -> str | None:
        """The model's name in the registry, or None if the response is to decide it."""
        if self.model != "auto":
            return self.model
        return None if self.order is None else "bayes-ordinal"

    @property
    def classifies(self) -> bool | None:
        """Whether the response is to be taken as a class, or None if no option says."""
        hints = {"event": self.event, "loo": self.loo, "check": self.check}
        return registry.classifies(self.named_model or "auto", {**self.options, **hints})

    @property
    def is_logistic(self) -> bool:
        return self.named_model is not None and registry.MODELS[self.named_model].logistic

    @property
    def is_ordinal(self) -> bool:
        return self.named_model is not None and registry.MODELS[self.named_model].ordinal

    @property
    def row_design(self) -> RowDesign:
        """The weights, clusters, strata and subjects, with their columns spelled as given."""
        return RowDesign.of(self.weights, self.options)

    @property
    def has_untyped_weights(self) -> bool:
        """Whether there are weights, and no word of what they mean."""
        return self.weights is not None and self.options.get("weight_type") is None

    @property
    def further_formulas(self) -> dict[str, str]:
        """The formulas of the noise and the zeros, by their option."""
        texts = {option.name: self.options.get(option.name) for option in FORMULAS}
        return {name: text for name, text in texts.items() if isinstance(text, str)}

    @property
    def states_a_prior(self) -> bool:
        return is_dataclass(self.options.get("prior"))

    def without_checks(self) -> Spec:
        """Return the same model, without the extras that only a first fit reports."""
        return replace(self, loo=False, check=False)


def require_known_options(
    names: Iterable[str], models: Sequence[str], others: Sequence[str] = ()
) -> None:
    """Refuse a name that is no model's option, and offer the nearest one that this call takes.

    `others` are the call's own arguments, besides those of `fit`.
    """
    for name in names:
        if name in _OF_EVERY_MODEL or name in others or registry.owners(name):
            continue
        known = [
            option.name
            for model in models
            for candidate in (_CHOSEN_BY_AUTO if model == "auto" else [model])
            for option in registry.MODELS[candidate].options
        ]
        known += ["model", "weights", *_OF_EVERY_MODEL, *others, *READING_OPTIONS]
        is_named = len(set(models)) == 1 and models[0] != "auto"
        opening = f"The {models[0]} model has" if is_named else "There is"
        raise InputError(f"{opening} no option {quoted(name)}. {suggestion(name, known)}")


def _kept(value: object) -> object:
    """Return an option as Python's own number, or as a copy that the caller can't go on to edit."""
    if isinstance(value, np.generic):
        return value.item()
    return value.copy() if isinstance(value, list | dict | np.ndarray) else value


def _switch(given: Options, name: str, *, default: bool = False) -> bool:
    """Return an option that is on or off. Text is refused, as "False" would count as true."""
    value = given.get(name)
    if value is None:
        return default
    if not isinstance(value, int | np.integer | np.bool_):
        raise InputError(f"{name} must be True or False.")
    return bool(value)


def _baseline_labels(baseline: object) -> dict[str, str]:
    if baseline is None:
        return {}
    if not hasattr(baseline, "items"):  # which a mapping has, and so does a pandas series
        raise InputError('baseline gives a level by column: {"race": "white"}.')
    return {str(name): label_of(level) for name, level in baseline.items()}


def _starting_values(start: object) -> dict[str, float]:
    if start is None:
        return {}
    if not hasattr(start, "items") or not all(isinstance(name, str) for name, _ in start.items()):
        raise InputError('start gives a value by parameter: {"a": 100, "b": 0.5}.')
    return {
        name: checks.number(f"The start of {name}", value, low=-math.inf)
        for name, value in start.items()
    }


def _parameter_formulas(parameters: object) -> dict[str, str]:
    if parameters is None:
        return {}
    if not isinstance(parameters, Mapping) or not all(
        isinstance(part, str) for pair in parameters.items() for part in pair
    ):
        raise InputError('parameters gives a formula by parameter: {"ed50": "~ drug"}.')
    return dict(parameters)


def _require_one_weighting(weights: str | None, options: Options) -> None:
    if (errors := options.get(SE.name)) is None:
        return
    SE.check(SE.name, errors)
    if weights is not None:
        raise InputError("se already says how much each row counts. Give it or weights, not both.")


def _require_no_idle_options(model: str, weights: str | None, options: Options) -> None:
    """Refuse an option that the model takes, but that can do nothing beside the others."""
    alpha = options.get("alpha")
    chooses_alpha = isinstance(alpha, str) and alpha == "cv"
    has_both = model in registry.owners("cv") and model in registry.owners("alpha")
    if has_both and options.get("cv") is not None and not chooses_alpha:
        raise InputError('cv has no effect unless alpha is "cv". Give alpha="cv", or leave cv out.')
    # Unweighted rows do count once each, and known standard errors do give precisions.
    true_anyway = [None, "count"] if options.get(SE.name) is None else [None, "count", "precision"]
    if weights is None and options.get("weight_type") not in true_anyway:
        raise InputError(
            "weight_type has no effect without weights. Name their column in weights "
            "(--weights), or leave weight_type out."
        )
