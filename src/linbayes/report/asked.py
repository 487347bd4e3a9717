"""The one effect that a report was asked for: at which values, time and visit, and its answers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from linbayes.common import checks
from linbayes.common.labels import as_number, find_label
from linbayes.display.results import as_frame
from linbayes.errors import InputError, listing, quoted
from linbayes.formula.curves.design import CurveDesign
from linbayes.io.tables import Table
from linbayes.model.data.subsample import SampledTable
from linbayes.model.fitting.levels import has_order_of_visits
from linbayes.model.predicting.request import Request
from linbayes.model.questions import effects
from linbayes.model.questions.curves import parameter_of
from linbayes.model.questions.effects import Question
from linbayes.model.questions.hazard_ratios import hazard_ratios
from linbayes.model.questions.settings import FocalVariable, Setting
from linbayes.model.state import State
from linbayes.model.subjects.asking import first_spans_of
from linbayes.report.effects import Contrast, Effect, Row, curves_of, question_for, usual_values


@dataclass(frozen=True)
class Wanted:
    """The options that ask a report for one effect, as the user gave them."""

    of: str
    time: float | str | None
    at: object
    given: Mapping[str, object] | None
    part: str | None  # a curve's parameter, in place of the response, or one of several causes

    @staticmethod
    def checked(options: Mapping[str, Any]) -> Wanted | None:
        """Pick these from a report's options, or return None if those ask for no effect."""
        wanted = Wanted(**{option.name: options[option.name] for option in fields(Wanted)})
        if options["of"] is not None:
            if not isinstance(options["of"], str):
                raise InputError('of takes the name of one column, as in of="arm".')
            if not isinstance(options["given"], Mapping | None):
                raise InputError('given takes a value by column, as in given={"week": 19}.')
            return wanted
        for name in (name for name, value in vars(wanted).items() if value is not None):
            instead = " To score the chance of lasting, give times." if name == "time" else ""
            raise InputError(
                f'{name} is for a report of one effect. Name its column, as in of="arm".{instead}'
            )
        return None

    def timed(self, request: Request) -> Request:
        """Put the time first among the request's, if the model is of times to an event."""
        state = request.state
        if self.time is None or state.design.visits:
            return request
        if not (state.design.censored and state.method.response_family.of_times):
            raise InputError(
                "time is for a Surv() response, or a model with us(visit | id). For the "
                'effect at one value of a column, use given, as in given={"week": 12}.'
            )
        written = as_number(self.time) if isinstance(self.time, str) else None
        time = checks.number("time", self.time if written is None else written, strict=True)
        return replace(request, times=tuple(dict.fromkeys([time, *request.times])))

    def settings(self, state: State, variable: FocalVariable, data: Table) -> dict[str, str]:
        """Return the label of each column that is set: those given, and any visit."""
        labels = {}
        for name, value in (self.given or {}).items():
            fixed = FocalVariable.of(state, name)
            labels[fixed.name] = fixed.label(value, "given")
        if (visits := state.design.visits) is None:
            return labels
        if visits.column in (variable.name, *labels):
            if self.time is not None:
                raise InputError(f"{visits.column} is the visit, and is set already. Drop time.")
            return labels
        if self.time is None and not (
            visits.is_ordered or has_order_of_visits(data.schema, visits.column)
        ):
            raise InputError(
                f"The names in {visits.column} don't say which visit is the last: it has "
                f"{listing(map(quoted, visits.levels), most=12)}. Name the one that you want in "
                "time (--time), or fit with the visits as an ordered category."
            )
        place = -1 if self.time is None else find_label(self.time, visits.levels)
        if place is None:
            raise InputError(
                f"time names a visit, and {visits.column} has no {quoted(self.time)}. It knows "
                f"{listing(visits.levels, most=12)}."
            )
        return labels | {visits.column: visits.levels[place]}


def _require_in_mean(state: State, variable: FocalVariable) -> None:
    """Refuse a column that is only in the formula of the noise, where that can't move the mean."""
    design, family = state.design, state.method.response_family
    if design.further.keys() != {"noise"} or design.logged or family.of_times:
        return
    parameters = design.of_parameters.values() if isinstance(design, CurveDesign) else ()
    nodes = [node for own in (design, *parameters) for node in own.formula.factors()]
    of_mean = {name for node in nodes for name in node.columns()}
    if variable.name in design.of_further["noise"].moving - of_mean:
        raise InputError(
            f"{variable.name} is only in the formula of the noise, so this model assumes that it "
            "has no effect on the mean. To estimate one, add it to the mean's formula too."
        )


@dataclass(frozen=True)
class Asked:
    """One column's effect, with the answers that `means` and `effects` give on the whole table."""

    wanted: Wanted
    request: Request
    data: Table
    sample: SampledTable  # with each subject's first span alone
    variable: FocalVariable
    question: Question
    has_own_time: bool  # whether the user chose the time of a model of times

    @staticmethod
    def of(
        wanted: Wanted,
        request: Request,
        data: Table,
        sample: SampledTable,
        level: float,
        *,
        has_own_time: bool,
    ) -> Asked:
        """Check the column, and choose the values to compare if the user has not."""
        state = request.state
        variable, sample = FocalVariable.of(state, wanted.of), first_spans_of(state, sample)
        at = usual_values(request, sample, variable) if wanted.at is None else wanted.at
        question = question_for(request, variable, variable.checked(at), level)
        question = replace(question, given=wanted.settings(state, variable, data))
        _require_in_mean(state, variable)
        if wanted.part is not None:
            question = replace(question, part=wanted.part, units=None)
        return Asked(wanted, request, data, sample, variable, question, has_own_time)

    @property
    def state(self) -> State:
        return self.request.state

    @property
    def parameter(self) -> str | None:
        """The parameter of a curve that the effect is on, if it is not on the response."""
        return None if self.state.causes else self.wanted.part

    @property
    def values(self) -> list[str]:
        """The labels that are compared. Each is set against the first."""
        return self.variable.checked(self.question.at)

    @property
    def settings(self) -> Mapping[str, object]:
        return self.question.given or {}

    @cached_property
    def is_of_usual_values(self) -> bool:
        """Whether two values were picked for the user, from a number that has more."""
        if self.wanted.at is not None or self.variable.is_category:
            return False
        rows, name = self.sample.rows, self.variable.name
        return len(np.unique(np.asarray(rows.columns[name])[rows.complete([name])])) > 2

    @cached_property
    def means(self) -> pl.DataFrame:
        return as_frame(effects.means(self.state, self.data, self.question))

    @cached_property
    def differences(self) -> pl.DataFrame:
        return as_frame(effects.effects(self.state, self.data, self.question))

    @cached_property
    def ratios(self) -> pl.DataFrame | None:
        """The ratios of means that can't be negative, such as risks and counts."""
        family = self.state.method.response_family
        is_signed = family.link.linear and self.request.shift is None
        if self.parameter is not None:
            is_signed = not (self.means["lower"] > 0).all()
        if is_signed:
            return None
        with suppress(InputError):
            return as_frame(effects.effects(self.state, self.data, self.question, ratio=True))
        return None

    @cached_property
    def slopes(self) -> pl.DataFrame | None:
        """A number's average slope, unless the user chose its values or it has only those."""
        if not self.is_of_usual_values:
            return None
        with suppress(InputError):
            question = replace(self.question, at=None)
            return as_frame(effects.effects(self.state, self.data, question))
        return None

    @cached_property
    def by_visit(self) -> pl.DataFrame | None:
        """The differences at every visit, if the model has visits."""
        visits = self.state.design.visits
        if visits is None or visits.column not in self.settings:
            return None
        given = {name: value for name, value in self.settings.items() if name != visits.column}
        question = replace(self.question, by=visits.column, given=given)
        return as_frame(effects.effects(self.state, self.data, question))

    def contrasts(self) -> list[Effect]:
        """Return an effect for each difference. A number whose curve has a shape is told by it."""
        first, *others = self.values
        told = [
            Effect(self.variable, Contrast(first, others[place % len(others)], row), 0.0)
            for place, row in enumerate(self.differences.rows(named=True))
            if row["estimate"] is not None
        ]
        is_curve = self.wanted.at is None and not (self.variable.is_category or self.wanted.part)
        if is_curve and told:
            curves = curves_of(self.request, self.data, self.sample, self.variable, self.question)
            told = curves or told
        return [
            replace(effect, hazard_ratios=self._hazard_ratios(effect), was_asked=True)
            for effect in told
        ]

    def leading_ratios(self) -> dict[str, Row]:
        """Return the ratio for each value, if the parameter is one that is compared by ratios."""
        if self.parameter is None or self.ratios is None:
            return {}
        if parameter_of(self.state, self.parameter)[1].name != "log":
            return {}
        return dict(zip(self.values[1:], self.ratios.rows(named=True), strict=True))

    def _hazard_ratios(self, effect: Effect) -> Sequence[dict[str, float]]:
        state, contrast = self.state, effect.contrast
        if not state.method.has_baseline:
            return ()
        fixed = [(FocalVariable.of(state, name), str(v)) for name, v in self.settings.items()]
        rows = Setting(tuple(fixed)).applied(self.sample.rows)
        state = state.of_cause(contrast.row["cause"]) if state.causes else state
        values = contrast.start, contrast.end
        return hazard_ratios(state, rows, self.variable, values, self.question.level)
