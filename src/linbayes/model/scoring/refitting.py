"""Fitting the same model again to some of its rows, to predict the others."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from enum import Enum, IntEnum, auto
from itertools import compress
from typing import Any

from linbayes.common.labels import find_label, sorted_labels
from linbayes.core.families.gaussian import Gaussian
from linbayes.core.latent.drafts import Drafts
from linbayes.core.methods import registry
from linbayes.core.methods.method import Method
from linbayes.core.posterior.hyperparameters import reported_hyperparameters
from linbayes.errors import InputError
from linbayes.formula.design import Design
from linbayes.formula.evaluate import is_boolean
from linbayes.formula.expressions import Node
from linbayes.formula.learning import survey
from linbayes.model.data.complete_rows import UsableRows
from linbayes.model.fitting.causes import refit_causes
from linbayes.model.fitting.events import with_baseline
from linbayes.model.fitting.fit import fit
from linbayes.model.fitting.margins import with_margins
from linbayes.model.fitting.nesting import with_nesting
from linbayes.model.fitting.series import with_timelines
from linbayes.model.fitting.solving import Problem, SolvedDesign
from linbayes.model.scoring.fold_table import FoldTable
from linbayes.model.searching.search import search_table
from linbayes.model.state import State

_MANY_HYPERPARAMETERS = 3  # from which a whole fit takes hundreds of nodes


class OneClassLeft(InputError):
    """The rows to fit on have fewer than two classes."""


class Keeps(Enum):
    """How much of the whole model's design a fold keeps. Each keeps all that those above it do."""

    CHOICES = auto()  # the kind of response, the order of levels, and the sizes of the bases
    LEVELS = auto()  # which levels, classes and times there are, and a baseline's pieces
    DESIGN = auto()  # the knots, centres and scalings too


def refitted(state: State, rows: UsableRows, keeps: Keeps = Keeps.CHOICES) -> State:
    """Fit the same model to these rows, for its predictions.

    Only a fold that learns its own levels may have holes, or lack some of the classes.
    """
    if state.causes:
        return refit_causes(state, rows, lambda cause: refitted(cause, rows, keeps))
    if keeps is Keeps.CHOICES and repeats_search(state, rows):
        assert state.findings is not None and state.spec.search is not None
        search = replace(state.spec.search, formula=state.findings.expanded)
        spec = replace(state.spec.without_checks(), model=state.name, search=search)
        return search_table(spec, FoldTable(rows, state.findings.candidates))
    imputes = keeps is Keeps.CHOICES and state.imputation is not None
    return fit(replace(state.spec.without_checks(), impute=imputes), rows, Fold(state, keeps))


def repeats_search(state: State, rows: UsableRows) -> bool:
    """Say whether a model came from a search, all of whose candidates these rows have."""
    return state.findings is not None and state.findings.candidates.keys() <= rows.kinds.keys()


class RefitCost(IntEnum):
    """How slow a model's refits are, as far as its structure tells."""

    LOW = auto()
    HIGH = auto()  # whole ones take hundreds of nodes
    VERY_HIGH = auto()  # even a draft takes a chain, or many passes over a series or a noise


def refit_cost(state: State) -> RefitCost:
    layout, family = state.fit.laid_out(state.layout), state.method.response_family
    count = len(reported_hyperparameters(layout)) + len(layout.smooths)
    count += family.dispersion_parameter is not None
    has_many = count >= _MANY_HYPERPARAMETERS
    is_exact = isinstance(family, Gaussian) and not layout.censored
    if state.imputation and state.imputation.n_filled:
        return RefitCost.VERY_HIGH
    if not is_exact and (layout.paths or (has_many and layout.noise)):
        return RefitCost.VERY_HIGH
    if layout.visits and state.bayesian:
        return RefitCost.HIGH
    is_high = layout.paths or (has_many and (layout.formulas or not is_exact))
    return RefitCost.HIGH if is_high else RefitCost.LOW


def drafts_if_costly(state: State) -> AbstractContextManager[None]:
    """Return a context in which refits are drafts, if whole ones of this model would be slow.

    That moves a mean score by a small share of its own error.
    """
    return nullcontext() if refit_cost(state) is RefitCost.LOW else Drafts().drafting()


@dataclass(frozen=True)
class Fold:
    """The start of a fit to some rows that keeps a part of a whole model's design."""

    whole: State
    keeps: Keeps

    @property
    def design(self) -> Design:
        return self.whole.design

    def learn(self, rows: UsableRows) -> Problem:
        """Learn from these rows all that the fold doesn't keep."""
        design, method = self.design, replace(self.whole.method, refuses_edges=False)
        if self.keeps is Keeps.DESIGN:
            return Problem(with_nesting(design, rows), method, only_predicts=True)
        if self.keeps is Keeps.LEVELS:
            design = with_nesting(with_margins(_with_extents_of(design, rows), rows), rows)
            return Problem(design, method, only_predicts=True)
        design, method = _with_levels_of(design, method, rows)
        design = with_timelines(replace(with_margins(design, rows), timelines={}), rows)
        design = with_baseline(with_nesting(design, rows), method, rows)
        return Problem(design, method, refines_baseline=True, only_predicts=True)

    def record(self, problem: Problem, solution: SolvedDesign, rows: UsableRows) -> State:
        """Return the whole model with this fit in place of its own."""
        return replace(
            self.whole,
            design=solution.design,
            method=problem.method,
            # Only the whole fit has worked out whether new rows come in new clusters.
            fit=replace(solution.fit, new_rows=self.whole.fit.new_rows),
            imputation=solution.imputation or self.whole.imputation,
        )


def _with_extents_of(design: Design, rows: UsableRows) -> Design:
    """Return the design with its knots, centres and scalings learned from these rows alone."""
    wanted = replace(design.wanted(), labelled=[])
    if not wanted:
        return design
    seen, extents = survey(rows.parts, design.kinds, rows.row_counts(design), wanted)
    return design if seen is None else replace(design, extents=extents)


def _with_levels_of(
    design: Design, method: Method[Any], rows: UsableRows
) -> tuple[Design, Method[Any]]:
    """Return the design with these rows' extents, levels and classes, and its method."""
    wanted, response = design.wanted(), design.formula.responses[0]
    factors = wanted.labelled
    learns_classes = bool(design.classes) and not (design.has_trials or method.is_ordinal)
    if learns_classes:
        wanted = replace(wanted, labelled=[*factors, response])
    seen, extents = survey(rows.parts, design.kinds, rows.row_counts(design), wanted)
    if seen is None:
        raise rows.none_left()
    if learns_classes:
        design, method = _with_classes(design, method, list(seen.levels[response]))
    levels = {node.text: _levels_among(design, node, seen.levels[node]) for node in factors}
    return replace(design, levels=levels, extents=extents), method


def _levels_among(design: Design, factor: Node, present: set[str]) -> tuple[str, ...]:
    """Return a factor's levels in the whole model's order. A boolean always has both."""
    in_order = dict.fromkeys([*design.levels[factor.text], *sorted_labels(present)])
    if is_boolean(factor, design.kinds):
        return tuple(in_order)
    return tuple(level for level in in_order if level in present)


def _with_classes(
    design: Design, method: Method[Any], present: list[str]
) -> tuple[Design, Method[Any]]:
    """Leave out the classes that no row has, and share any stated priors among the others."""
    is_present = [find_label(label, present) is not None for label in design.classes]
    if all(is_present):
        return design, method
    if sum(is_present) < 2:
        raise OneClassLeft("The rows to fit on have only one class.")
    if (priors := registry.options_of(method).get("priors")) is not None:
        shares = list(compress(priors, is_present))
        changes: dict[str, Any] = {"priors": [share / sum(shares) for share in shares]}
        method = replace(method, **changes)
    return replace(design, classes=tuple(compress(design.classes, is_present))), method
