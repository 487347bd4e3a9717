"""What the methods for a response of classes share, and the link of those that have one."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from linbayes.core.families.binomial import Binomial
from linbayes.core.families.family import Family
from linbayes.core.families.links import LOGIT
from linbayes.core.families.probability_link import ProbabilityLink
from linbayes.core.families.softmax import Softmax, class_family
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.methods.edges import require_inside, separation_as_edge
from linbayes.core.methods.method import F, Method
from linbayes.core.solvers.start import ClassTally
from linbayes.core.summaries.blocks import Source
from linbayes.core.summaries.layout import Layout
from linbayes.errors import InputError, quoted

_TITLES = {"log": "log-binomial", "identity": "identity-link binomial"}
_MEANINGS = {
    "log": "logs of risk ratios, each of which is the factor on its chance for one unit",
    "identity": "risk differences, each of which is the change in its chance for one unit",
}


@dataclass(frozen=True)
class ClassMethod(Method[F]):
    """A method whose response is a class."""

    @property
    def response_family(self) -> Family:
        return Binomial()  # more classes have the same link and the same kind of response


@dataclass(frozen=True)
class ClassRegression(ClassMethod[RegressionFit]):
    """A method that gives the classes' probabilities by a link from linear predictors."""

    link: ProbabilityLink = field(kw_only=True)

    @property
    def response_family(self) -> Family:
        return Binomial(link=self.link)


@dataclass(frozen=True)
class NominalRegression(ClassRegression):
    """A regression of classes that have no order. Beyond two, only the logit link is defined."""

    @property
    def title(self) -> str:
        if self.link is LOGIT:
            return super().title
        name = _TITLES.get(self.link.name, self.link.scale)
        return super().title.replace("logistic", name).replace("Logistic", name.capitalize())

    def run(
        self, source: Source, previous: RegressionFit | None = None, **how: Any
    ) -> RegressionFit:
        if self.link.is_latent:
            return super().run(source, previous, **how)
        source = source.kept()
        weights = ClassTally.of(source).weights
        unit = float(weights[-1] / weights.sum()) if previous is None else previous.link_unit
        method = replace(self, link=self.link.in_units(unit))
        with separation_as_edge(self.link, source):
            fit = ClassRegression.run(method, source, previous, **how)
        if self.refuses_edges:
            require_inside(fit, source)
        return replace(fit, link_unit=unit)

    def require_terms(self, layout: Layout) -> None:
        self._require_link(layout)
        super().require_terms(layout)

    def _require_link(self, layout: Layout) -> None:
        if len(layout.outcomes) > 2 and self.link is not LOGIT:
            ordinal = "bayes-ordinal" if self.bayesian else "ordinal"
            raise InputError(  # scikit-learn looks for the second sentence
                f'link="{self.link.name}" is for two classes, and there are '
                f"{len(layout.outcomes)}. Only binary classification is supported. Drop link or, "
                f"if the classes have an order, use {ordinal}."
            )

    def family_for(self, layout: Layout) -> Binomial | Softmax:
        """Return the family of a layout's classes, under the method's link."""
        self._require_link(layout)
        return class_family(len(layout.outcomes), self.link)

    def scale_sentence(self, layout: Layout, *, class_scores: bool = False) -> str:
        """Say what the coefficients are. With `class_scores`, no class is the baseline."""
        first, second, *others = map(quoted, layout.outcomes)
        if self.link is not LOGIT:
            on_scale = f"on the {self.link.scale} scale of its chance"
            meaning = _MEANINGS.get(self.link.name, on_scale)
            return f"The event is {second}: coefficients are {meaning}."
        if not others:
            return f"The event is {second}: coefficients are log odds of {second} against {first}."
        if class_scores:
            return "Coefficients are each class's own score."
        offset = " The offset is added to each." if layout.offset else ""
        return f"Coefficients are log odds of each class against {first}.{offset}"


def require_two_classes(source: Source, tally: ClassTally) -> None:
    """Refuse rows that are all of one class."""
    present = np.flatnonzero(tally.weights)
    if len(present) < 2:
        raise InputError(
            f"The response has only one class, {quoted(source.layout.outcomes[present[0]])}, "
            "among the rows used. A classifier needs at least two."
        )
