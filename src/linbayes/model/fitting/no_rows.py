"""A model from a stated prior, where there are no rows to learn levels or classes from."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import is_dataclass, replace
from itertools import pairwise
from typing import Any

import polars as pl

from linbayes.core.common.labels import label_of
from linbayes.core.methods import registry
from linbayes.core.methods.options import SHARED
from linbayes.errors import InputError
from linbayes.formula.evaluate import Extent, is_boolean, is_categorical
from linbayes.formula.expressions import GROUPINGS, LABELLERS, SMOOTHS, STANDARDISERS
from linbayes.formula.survey import Survey
from linbayes.formula.tokens import tokenise
from linbayes.model.fitting.levels import Ordering, baselines
from linbayes.model.fitting.planning import Plan, trial_classes
from linbayes.model.state import State
from linbayes.sources.tables import Table


def blank_table(formula: str, options: Mapping[str, Any]) -> pl.DataFrame:
    """For `data=None`: no rows, and a column of numbers for each name in the formula."""
    if not is_dataclass(options.get("prior")):
        raise InputError("There is no data. Only a model with a stated prior can do without.")
    tokens = tokenise(formula)
    names = (
        token.value
        for token, following in pairwise(tokens)
        if token.kind in ("name", "quoted") and following.kind not in ("(", "=")
    )
    return pl.DataFrame(schema={name: pl.Float64 for name in names if name != "pi"})


def has_no_rows(table: Table) -> bool:
    head = table.head({})
    return head is not None and not len(head)


def from_prior(plan: Plan, name: str, options: Mapping[str, Any]) -> State:
    from linbayes.core.methods.prior_alone import prior_alone

    classify, options = registry.classifies(name, options), dict(options)
    baseline, event, *idle = (options.pop(option.name, option.default) for option in SHARED)
    if any(idle):
        raise InputError("loo, impute and check need rows, and the data has none.")
    design, schema = plan.blank(), plan.table.schema
    response = design.formula.responses[0]
    classify = is_categorical(response, design.kinds) if classify is None else classify
    for node in (node for factor in (*design.factors, response) for node in factor.walk()):
        bumps = node.op in ("gauss", "sigmoid") and "centres" not in node.options
        if bumps or node.op in (*STANDARDISERS, *SMOOTHS, *GROUPINGS):
            raise InputError(f"{node.name} is learned from rows, and the data has none.")
    factors = [node for term in design.factors.values() for node in term.labelled()]
    categorical = [*factors, response] if classify and not design.has_trials else factors
    declared = {}
    for node in categorical:
        inner = (node.children[0] if node.op in LABELLERS else node).bare
        declared[node] = set(map(label_of, schema.orders.get(inner.name, ())))
        if is_boolean(node, design.kinds):
            declared[node] = {"False", "True"}
        elif node is response and not is_categorical(node, design.kinds):
            declared[node] = {"0", "1"}
        elif not declared[node]:
            raise InputError(
                f"With no rows, the levels of {node.name} are unknown. Declare them, with a polars "
                "Enum or a pandas Categorical."
            )
    firsts = baselines(baseline or {}, list(declared))
    ordering = Ordering(schema, Survey(10**9, {}, declared, set()), firsts)
    classes: tuple[str, ...] = ()
    if design.has_trials:
        classes = trial_classes(response, event, False)
    elif classify:
        classes = ordering.classes(response, event)
    design = replace(
        design,
        levels={node.text: ordering.levels(node, swept=False) for node in factors},
        extents={node.text: Extent(0.0, 1.0, 0.0, 1.0) for node in design.arguments()},
        classes=classes,
    )
    name = registry.AUTO[classify] if name == "auto" else name
    method = registry.make_method(name, options, plan.row_design)
    method.require_terms(design.layout)
    return State(design, method, prior_alone(method, design.layout), 0, (), None)
