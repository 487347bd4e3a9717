"""All that a fitted model consists of. This is what a model file holds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from linbayes.common.arrays import Matrix, Vector
from linbayes.common.columns import Chunk, Kind, typed_labels
from linbayes.common.labels import as_number, find_label
from linbayes.common.notices import Notice
from linbayes.common.row_design import RowDesign
from linbayes.core.fits.causes import CompetingFit, notices_once
from linbayes.core.fits.fit import Fit, linear
from linbayes.core.inference.check import PosteriorCheck
from linbayes.core.inference.retransformation import Retransformation
from linbayes.core.methods import registry
from linbayes.core.methods.method import Method
from linbayes.core.priors.stated import NormalInverseGamma, Prior
from linbayes.core.summaries.average import Average
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.moments import Moments
from linbayes.core.summaries.scatter import TrainingRange
from linbayes.errors import InputError, listing, quoted
from linbayes.formula.design import Design
from linbayes.formula.evaluate import is_boolean
from linbayes.io.open import open_table
from linbayes.io.options import ParsingOptions, Reading
from linbayes.io.tables import Table
from linbayes.model.data.batches import Batches
from linbayes.model.data.subsample import SampledTable
from linbayes.model.imputation.missing_values import COARSE, Imputation
from linbayes.model.imputation.traits import TraitTable
from linbayes.model.spec import Spec


@dataclass(frozen=True)
class Findings:
    """What a search found beside its formula."""

    expanded: str  # the formula that was searched, with the columns that any "." stood for
    candidates: dict[str, Kind]  # the columns that it could have used
    sds: dict[str, float]  # of each term's part of the linear predictor, largest first
    left_out: dict[str, str]  # the reason, by column


@dataclass(frozen=True)
class State:
    """A specification, the design and the fit that it led to, and a record of the training rows."""

    spec: Spec
    design: Design
    method: Method[Any]
    fit: Fit
    n_dropped: int = 0
    notices: tuple[Notice, ...] = ()  # besides the fit's own
    check: PosteriorCheck | None = None
    missing: dict[str, int] = field(default_factory=dict)  # dropped rows, by the empty column
    training_ranges: dict[str, TrainingRange] = field(default_factory=dict)  # of numbers, if known
    average: Average | None = None  # of the training rows, if known
    parsing: ParsingOptions = field(default_factory=ParsingOptions)
    imputation: Imputation | None = None
    batches: Batches = field(default_factory=Batches)
    retransformation: Retransformation | None = None  # where means come from logs
    findings: Findings | None = None  # of the search, if there was one
    fitted_on_pandas: bool = False  # a call without data then answers in pandas too
    causes: tuple[State, ...] = ()  # of competing risks: each one's hazard, as a model of its own

    @property
    def cause_names(self) -> tuple[str, ...]:
        return tuple(str(state.cause) for state in self.causes)

    @property
    def cause(self) -> str | None:
        """The cause that this is the hazard of, if it is one of several."""
        return None if self.design.statuses is None else self.design.statuses.cause

    def require_one_hazard(self) -> None:
        """Refuse a question that several causes can't answer together."""
        if self.causes:
            raise InputError(self.fit.why_not_linear)

    def of_cause(self, name: object) -> State:
        """Return one cause's hazard, as a model of its own."""
        if not self.causes:
            raise InputError(
                "This model has no causes. For competing risks, write Surv(time, status) and list "
                "the values of the status that mean censored in censored (--censored)."
            )
        if (place := find_label(name, self.cause_names)) is None:
            raise InputError(
                f"This model has no cause {quoted(name)}. Its rows had events of "
                f"{listing(map(quoted, self.cause_names))}."
            )
        return replace(self.causes[place], fitted_on_pandas=self.fitted_on_pandas)

    def table(self, data: object, reading: Reading | None = None) -> Table:
        """Open new data, read as the model's own was, with its groups' traits filled in."""
        table = open_table(data, replace(reading or Reading(), parsing=self.parsing))
        table = table.by_local_clocks(self.design.local_clocks)
        traits = self.imputation.traits if self.imputation else {}
        if not traits or isinstance(table, TraitTable | SampledTable):
            return table
        return TraitTable(table, traits, self.design.kinds)

    @property
    def fillable(self) -> list[str]:
        """The predictors that a row may lack."""
        return self.imputation.fillables.names if self.imputation else []

    def standing_in(self, rows: Chunk) -> Chunk:
        """Return the rows with a likely value in each hole."""
        if self.imputation is None or not self.imputation.incomplete(rows).any():
            return rows
        filled, shares = self.imputation.fillings(self.design, rows, COARSE)
        return filled.take(np.lexsort((-shares.weights, shares.owners))[shares.starts])

    def encode(self, rows: Chunk, weights: str | None = None, *, labelled: bool = False) -> Block:
        """Encode rows that may have holes. The block then keeps them as they were, too."""
        filled = self.standing_in(rows)
        block = self.design.encode(filled, weights, labelled=labelled)
        return block if filled is rows else replace(block, incomplete=rows)

    @property
    def row_design(self) -> RowDesign:
        return self.method.row_design

    @property
    def weights(self) -> str | None:
        """The table's column of weights, or of standard errors."""
        return self.row_design.weights

    @property
    def precisions(self) -> bool:
        return self.row_design.precisions

    def precisions_of(self, rows: Chunk) -> Vector | None:
        """Return the rows' precisions, if the model has such weights and these rows do too."""
        given = self.precisions and self.weights in rows.columns
        return self.row_design.weights_of(rows) if given else None

    def with_precisions(self, block: Block, rows: Chunk) -> Block:
        """Give the block of some new rows their precisions, if they have any."""
        precisions = self.precisions_of(rows)
        return block if precisions is None else replace(block, weight=precisions)

    @cached_property
    def layout(self) -> Layout:
        return self.fit.laid_out(self.design.layout)

    @property
    def ordinal(self) -> bool:
        return self.method.is_ordinal

    @property
    def has_ratings(self) -> bool:
        """Whether it has over two ordered classes. Two are the same as unordered ones."""
        return self.ordinal and len(self.design.classes) > 2

    @property
    def name(self) -> str:
        return self.method.name

    @property
    def options(self) -> dict[str, Any]:
        """Every option of the method as it was fitted, with the defaults that `spec` lacks."""
        return registry.options_of(self.method)

    @property
    def family(self) -> dict[str, str]:
        """The names of the family and its link, for those who read a model file."""
        entry = self.method.entry
        if not entry.likelihood:
            return {}
        is_multinomial = entry.logistic and len(self.design.classes) > 2
        name = "multinomial" if is_multinomial else entry.likelihood
        return {"name": name, "link": self.method.response_family.link.name}

    def takes(self, option: str) -> bool:
        """Say whether this kind of model has an option."""
        return self.name in registry.owners(option)

    @property
    def bayesian(self) -> bool:
        return self.method.bayesian

    @property
    def estimates(self) -> list[dict[str, object]]:
        """The coefficient table by row, for those who read a model file without linbayes."""
        table = self.fit.every_coefficient(self.layout, 0.95)
        names = "response", "class", "cause", "term", "estimate", "std_error"
        shown = [name for name in names if name in table]
        return [{name: table[name][row] for name in shown} for row in range(len(table["term"]))]

    def typed(self, labels: Sequence[str]) -> list[Any]:
        """Return class labels in the type that the response had."""
        by_label = dict(zip(self.design.classes, self.classes, strict=True))
        return [by_label[label] for label in labels]

    def typed_levels(self, labels: Sequence[str]) -> list[bool | float | str | None]:
        """Return the labels of the groupings' levels, in their columns' type if they share one."""
        columns = [
            group.levels.node.columns() for group in self.design.groups if not group.is_series
        ]
        kinds = {self.design.kinds[names[0]] if len(names) == 1 else "text" for names in columns}
        if kinds <= {"number", "code"}:
            return typed_labels(labels, "number")
        return typed_labels(labels, "boolean") if kinds == {"boolean"} else list(labels)

    @cached_property
    def classes(self) -> list[Any]:
        """The class labels, in the type that the response had."""
        design, labels = self.design, list(self.design.classes)
        response = design.formula.responses[0]
        if is_boolean(response, design.kinds):
            return [label == "True" for label in labels]
        numbers = [as_number(label) for label in labels]
        if (
            response.is_trials
            or "text" in map(design.kinds.get, response.columns())
            or None in numbers
        ):
            return labels
        if all(label.removeprefix("-").isdecimal() and len(label) < 19 for label in labels):
            integers = [int(label) for label in labels]
            return integers if list(map(str, integers)) == labels else labels
        return numbers

    def labelled_kinds(self, weights: str | None) -> dict[str, Kind]:
        """Return how to read the predictors, the responses and these weights."""
        responses = {name for node in self.design.formula.responses for name in node.columns()}
        needed = {*responses, *self.design.predictors, weights}
        return {name: kind for name, kind in self.design.kinds.items() if name in needed}


def competing(causes: Sequence[State], coupling: Matrix | None = None) -> State:
    """Return the model of competing risks that has these hazards, which are fits to one table."""
    from linbayes.formula.competing import CompetingDesign

    causes = contiguous(tuple(causes))
    names = [str(state.cause) for state in causes]
    fits, layouts = [linear(state.fit) for state in causes], [state.layout for state in causes]
    return replace(
        causes[0],
        design=CompetingDesign.of([state.design for state in causes]),
        fit=CompetingFit.of(names, fits, layouts, coupling),
        notices=notices_once(names, [state.notices for state in causes]),
        check=None,
        causes=tuple(causes),
    )


def contiguous(value: Any) -> Any:
    """Put every array within a value in C order, as loading does, so that BLAS rounds alike."""
    if isinstance(value, np.ndarray):
        return np.ascontiguousarray(value)
    if isinstance(value, tuple):
        items = tuple(map(contiguous, value))
        return value if all(a is b for a, b in zip(items, value, strict=True)) else items
    kind: type = type(value)
    changed = {}
    for name in _fields_with_arrays(kind):
        part = getattr(value, name)
        if part is not None and (ordered := contiguous(part)) is not part:
            changed[name] = ordered
    return replace(value, **changed) if changed else value


@cache
def _fields_with_arrays(kind: type) -> tuple[str, ...]:
    """Name the fields of a class in which `contiguous` looks. Most classes have none."""
    if not is_dataclass(kind) or issubclass(kind, Prior | NormalInverseGamma | Moments):
        return ()
    return tuple(part.name for part in fields(kind))
