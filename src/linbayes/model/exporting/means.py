"""What a model answers for one row: `predict`'s mean or probability, at the estimates."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple, NoReturn, cast

import numpy as np

from linbayes.common.arrays import Vector
from linbayes.common.labels import find_label
from linbayes.common.notices import Notice, announce
from linbayes.core.families.joint import CompoundFamily
from linbayes.core.families.lognormal import LogNormal
from linbayes.core.families.negbin import NegativeBinomial
from linbayes.core.families.ordinal import LOWER_CUT, UPPER_CUT, Ordinal
from linbayes.core.families.softmax import Softmax
from linbayes.core.families.univariate import UnivariateFamily
from linbayes.core.families.weibull import Weibull
from linbayes.core.fits.classes import link_of
from linbayes.core.fits.fit import linear
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.predictive.residuals import TABULATED_SDS
from linbayes.errors import InputError, listing, quoted
from linbayes.export import tree
from linbayes.export.tree import Expression, call, shared
from linbayes.formula.exporting.row import Row
from linbayes.formula.exporting.terms import is_usable
from linbayes.model.exporting.averages import (
    MEANS,
    averaged,
    log_factorial,
    mean_under,
    truncated_mean,
)
from linbayes.model.exporting.curves import curve_mean
from linbayes.model.exporting.predictors import Gaussian, RowPredictors
from linbayes.model.predicting.request import Request
from linbayes.model.questions.effects import request_of
from linbayes.model.state import State

_FURTHER = ("noise", "power", "zeros", "hurdle", LOWER_CUT, UPPER_CUT)
_ISO = "%Y-%m-%d"


class Exported(NamedTuple):
    """A row's answer, and the condition without which it has none."""

    value: Expression
    condition: Expression

    @property
    def or_null(self) -> Expression:
        return tree.where(self.condition, self.value, tree.NULL)


def exported(state: State, outcome: object, units: str | None, link: bool) -> Exported:
    """Return a model's answer for one class or response, or else its linear predictor."""
    fit, design = linear(state.fit), state.design
    for group in (group for group in design.groups if group.is_series):
        raise InputError(
            f"{group.name} makes a row's mean depend on the rows around it, so this model can't be "
            "exported. Use predict, or write the time as a smooth or as calendar terms."
        )
    for term in design.over_time:
        raise InputError(
            f"With {term.node.name}, a row's hazard ratio changes over time, so this model can't "
            "be exported. Use predict with times. To export one risk score, fit with "
            f"{term.node.children[0].name} in place of that term, and give link=True (--link)."
        )
    if link and units is not None:
        raise InputError("link gives the linear predictor, which takes no units.")
    request, row = request_of(state, units, ratio=False), Row(design)
    chosen = _chosen(state, outcome, link)
    predictors = RowPredictors(row, fit, fit.predictors()[0 if design.classes else chosen])
    conditions = [is_usable(row)]
    if predictors.predictor.is_curved:
        if link or request.shift is not None:
            raise InputError(
                "A curve is exported as its own mean, so it takes no link and no units."
            )
        value, of_curve = curve_mean(predictors)
        value = 1 - value if design.classes and not chosen else value
        conditions += of_curve
    elif link:
        value = _linear_predictor(predictors, chosen)
    elif design.classes:
        value = _probability(predictors, chosen)
    else:
        mean = _Mean(request, predictors)
        value = mean.value()
        conditions += [call(">", cell, 0) for cell in mean.weights_in(value)]
    if state.fillable:
        text = (
            "An export doesn't impute, so it is null for a row that lacks "
            f"{_any_of(state.fillable)}. To give such rows an answer, write fill(x) in the formula."
        )
        announce([Notice("data", text)])
    answer = Exported(value, tree.all_of(conditions))
    for name in tree.date_columns(answer.or_null):
        if not (written := state.parsing.date_formats.get(name, _ISO)).startswith(_ISO):
            text = (
                f"{name} was written as {written}, and an export reads only dates, or text such as "
                "2024-03-01. Convert that column before its rows are scored."
            )
            announce([Notice("data", text)])
    return answer


def _any_of(names: list[str]) -> str:
    return listing(names, last="or")


def _chosen(state: State, outcome: object, link: bool) -> int:
    """Return the number of the class or response that is asked for. Of two classes, the event."""
    names, is_class = state.design.layout.outcomes, bool(state.design.classes)
    if link and is_class and (len(names) == 2 or state.ordinal):
        if outcome is not None:
            raise InputError("This model has one linear predictor, so link takes no outcome.")
        return 1
    if outcome is None and len(names) == 1 + is_class:
        return len(names) - 1
    if len(names) == 1:
        raise InputError(f"outcome chooses a class or a response, and {names[0]} is one number.")
    if outcome is None or (place := find_label(outcome, names)) is None:
        what = "class whose probability" if is_class else "response whose mean"
        raise InputError(
            f"An export gives one number. As outcome (--outcome), name the {what} it is to be: "
            f"{_any_of(list(map(quoted, names)))}."
        )
    return place


def _class_scores(predictors: RowPredictors, softmax: Softmax, chosen: int) -> list[Expression]:
    """Return each class's log odds against the chosen one."""
    free = [shared(predictors[at].mean) for at in range(softmax.coding.shape[1])]
    contrasts = softmax.coding - softmax.coding[chosen]
    return [tree.total(map(Expression.__mul__, free, weights)) for weights in contrasts]


def _linear_predictor(predictors: RowPredictors, chosen: int) -> Expression:
    """Return what the parts of `explain` add up to."""
    predictor, design = predictors.predictor, predictors.row.design
    if isinstance(softmax := predictor.family, Softmax):
        weights = (
            softmax.coding[chosen]
            - (len(predictor.contrasts) < len(softmax.coding)) * (softmax.coding[0])
        )
        return tree.total(w * predictors[at].mean for at, w in enumerate(weights) if w)
    if not isinstance(predictor.family, Ordinal):
        return predictors[0].mean
    size = design.layout.n_slopes  # the cut points are reported beside the raw columns
    raw = design.layout.raw(predictor.centred.T[: size + 1], predictor.centre[:size])
    return predictors[0].mean - raw[0, 0]


def _probability(predictors: RowPredictors, chosen: int) -> Expression:
    family, fit = predictors.predictor.family, predictors.fit
    if isinstance(family, Softmax):
        if predictors.row.design.groups:
            raise InputError(
                "With groups, the probabilities of three or more classes can't be exported. Export "
                "their log odds with link=True (--link), or model one class against the rest."
            )
        return 1 / tree.total(map(tree.exp, _class_scores(predictors, family, chosen)))
    mean, variance = predictors[0]
    if fit.classes.predictive == "probit":  # MacKay's approximation
        mean = mean / tree.sqrt(1 + math.pi / 8 * variance)
    if fit.classes.predictive != "quadrature":
        variance = tree.constant(0)
    link = link_of(fit)
    inverse = partial(mean_under, link)
    if not isinstance(family, Ordinal):
        if chosen or link.mirrored is link:
            return inverse(Gaussian(mean if chosen else -mean, variance))
        return 1 - inverse(Gaussian(mean, variance))
    of_absent_classes = family.with_unseen(np.zeros(family.n_cuts + 1))
    if not family.present[chosen]:
        return tree.constant(of_absent_classes[chosen])
    mean, variance, rank = shared(mean), shared(variance), int(family.present[:chosen].sum())

    def passing(cut: int) -> Expression:
        if not 1 <= cut <= family.n_cuts:
            return tree.constant(cut < 1)
        return inverse(Gaussian(mean + predictors[cut].mean, variance))

    return (passing(rank) - passing(rank + 1)) * (1 - of_absent_classes.sum())


@dataclass(frozen=True)
class _Mean:
    """The mean of a numeric response, in the units that were asked for."""

    request: Request
    predictors: RowPredictors

    @property
    def _fit(self) -> RegressionFit:
        return self.predictors.fit

    @cached_property
    def _family(self) -> UnivariateFamily:
        """The family of the first predictor, at its typical dispersion."""
        family = self.predictors.predictor.family
        return cast(UnivariateFamily, family.base if isinstance(family, CompoundFamily) else family)

    def _refuse(self, reason: str) -> NoReturn:
        _linear_predictor(self.predictors, 0)  # if that is refused too, it is no remedy
        raise InputError(
            f"The mean of this {self.request.state.name} model can't be exported, as {reason}. Use "
            "predict, or export its linear predictor with link=True (--link)."
        )

    def weights_in(self, value: Expression) -> list[Expression]:
        """Return the cell of the row's precision, if the value rests on it."""
        name = self.request.state.weights
        return [node for node in tree.cells(value) if node.value.column == name]

    def _noise_factor(self) -> Expression:
        """Return the row's dispersion over the typical one."""
        state, factor = self.request.state, tree.constant(self._fit.weight_unit)
        if self._fit.known_errors or self._fit.no_intervals:
            self._refuse("it has no estimate of a new row's noise")
        if state.precisions and state.weights:
            factor = factor / self.predictors.row.cell(state.weights, "number")
        if (term := state.design.visits) and (visits := self._fit.outcome.visit_noise):
            of_visit = self.predictors.row.coded(term.visit.node, term.levels)
            return factor * of_visit.lookup(visits.covariance.matrix.diagonal())
        if (noise := self.predictors.named("noise")) is None:
            return factor
        if not noise.variance.equals(0):
            self._refuse("it depends on a noise that varies by group")
        return factor * tree.exp(2 * noise.mean)

    def _dispersion(self) -> Expression:
        return float(np.ravel(self._family.dispersion)[0]) * self._noise_factor()

    def value(self) -> Expression:
        state, family, predictors = self.request.state, self._family, self.predictors
        if state.method.has_baseline:
            self._refuse("some rows outlast the study, so that it has none")
        if unknown := set(predictors.predictor.stacking.names) - set(_FURTHER):
            self._refuse(f"it has a formula for {listing(sorted(unknown))}")
        self.request.require_mean()
        eta = predictors[0]
        if self.request.shift is not None:
            return self._of_logs(eta) - self.request.shift
        if family.of_times:
            eta = eta._replace(mean=eta.mean + self._log_mean_of_noise())
        lower, upper = predictors.named(LOWER_CUT), predictors.named(UPPER_CUT)
        if lower or upper:
            return averaged(partial(self._with_ends, lower, upper), eta)
        hurdle = predictors.named("hurdle")
        if hurdle and family.response.whole:
            is_dispersed = isinstance(family, NegativeBinomial)
            dispersion = shared(self._dispersion()) if is_dispersed else tree.constant(0)
            mean = averaged(partial(truncated_mean, dispersion), eta)
        else:
            mean = mean_under(family.link, eta)
        if zeros := hurdle or predictors.named("zeros"):
            return mean * MEANS["logit"](zeros._replace(mean=-zeros.mean))
        return mean

    def _log_mean_of_noise(self) -> Expression:
        """Return the log of a mean time, less its linear predictor."""
        if isinstance(self._family, LogNormal):
            return self._dispersion() / 2
        if not isinstance(self._family, Weibull):
            self._refuse("its family has no closed form for it")
        return log_factorial(tree.sqrt(self._dispersion()))

    def _with_ends(
        self, lower: Gaussian | None, upper: Gaussian | None, eta: Expression
    ) -> Expression:
        """Return the mean of a share that can be exactly 0 or 1."""

        def inverse(x: Expression) -> Expression:
            return mean_under(self._family.link, Gaussian(x, tree.constant(0)))

        above_zero = inverse(eta + lower.mean) if lower else tree.constant(1)
        at_one = inverse(eta + upper.mean) if upper else tree.constant(0)
        return (above_zero - at_one) * inverse(eta) + at_one

    def _of_logs(self, eta: Gaussian) -> Expression:
        """Return the mean of the exponential, over Gaussian noise or the fit's own residuals."""
        noise = float(np.ravel(self._family.link_variance(np.zeros(1)))[0]) * self._noise_factor()
        if (smearing := self.request.smearing) is None:
            return MEANS["log"](eta._replace(variance=eta.variance + noise))
        sd = shared(tree.sqrt(noise))
        if sd.is_constant:
            log_factor = tree.constant(float(smearing.noise.log_factor(sd.value)))
        else:
            log_factor = _interpolated(sd, smearing.noise.log_factor(TABULATED_SDS))
        return MEANS["log"](eta._replace(mean=eta.mean + log_factor))


def _interpolated(sd: Expression, values: Vector) -> Expression:
    """Interpolate a function of the noise's sd between the points at which it is tabulated."""
    index = tree.interval(sd, TABULATED_SDS[1:])
    slopes = np.append(np.diff(values) / np.diff(TABULATED_SDS), 0.0)
    starts, levels, slopes_by_slot = (
        tree.table([index], np.append(each, 0.0)) for each in (TABULATED_SDS, values, slopes)
    )
    return tree.by_cases(levels + slopes_by_slot * (sd - starts), [index])
