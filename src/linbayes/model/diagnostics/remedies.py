"""A change to a model that would mend a fault, as a value. Its words are written last."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise

from linbayes.core.methods import registry
from linbayes.core.methods.options import KENWARD_ROGER
from linbayes.core.priors.stated import NormalInverseGamma
from linbayes.errors import listing, quoted
from linbayes.formula.curves.design import CurveDesign
from linbayes.formula.rewriting import left_side, right_side
from linbayes.formula.tokens import tokenise
from linbayes.model.state import State

_FOR_ANY_MODEL = {"errors", "cluster"}  # the options that leave a plain model plain


@dataclass(frozen=True)
class Remedy:
    """Terms to add or remove, a new response, options to set, or else advice for a person."""

    add: tuple[str, ...] = ()
    remove: tuple[str, ...] = ()
    response: str | None = None
    options: Mapping[str, str] = field(default_factory=dict)
    advice: str = ""
    has_scales: bool = False  # it adds a group, a smooth or a series
    without: tuple[str, ...] = ()  # the options of the first call that must go
    new_column: str = ""  # what the column that it adds must hold, if the rows have none yet

    @staticmethod
    def setting(**options: str) -> Remedy:
        return Remedy(options=options)

    def for_model(self, state: State) -> Remedy:
        """Return the remedy, with whatever else of this model's call must change for it to fit."""
        if (visits := state.layout.visits) and self.options.keys() - {"errors", "cluster"}:
            return Remedy(
                advice=f"A transform of the response, as {visits.name} can't go with "
                f"{listing(f'{name}={quoted(value)}' for name, value in self.options.items())}"
            )
        remedy = self._for_curve(state.design) if isinstance(state.design, CurveDesign) else self
        return remedy._without_conflicts(state)

    def _without_conflicts(self, state: State) -> Remedy:
        """Return the remedy, with the options of the first call that it can't go with."""
        given = {name: value for name, value in state.spec.options.items() if value is not None}
        model = self.options.get("model")
        without = [name for name in given if model and model not in registry.owners(name)]
        if model and given.get("errors") == KENWARD_ROGER:
            without.append("errors")
        is_latent = self.has_scales or not self.options.keys() <= _FOR_ANY_MODEL
        prior = given.get("prior")
        # Those priors are for plain models, and their words mean nothing to another family.
        is_plain_prior = isinstance(prior, NormalInverseGamma) or prior == "shrink"
        if (is_plain_prior and is_latent) or (isinstance(prior, str) and model):
            without.append("prior")
        if "sigma" in given and "noise" in self.options:
            without.append("sigma")
        has_several = len(state.design.formula.responses) > 1
        advice = "One fit for each response" if has_several and is_latent else self.advice
        return replace(self, advice=advice, without=tuple(dict.fromkeys([*self.without, *without])))

    def _for_curve(self, design: CurveDesign) -> Remedy:
        """Return the remedy as a curve can take it, with any new term in a parameter's formula."""
        model = self.options.get("model", "")
        if "prior" in self.options:
            return Remedy(advice="Fewer parameters, or a stated prior for them")
        if self.options.keys() & {"zeros", "hurdle", "link"} or model.endswith("tweedie"):
            return Remedy(advice=f"A model of terms, as a curve can't go with {self.written()}")
        if self.remove or self.response:
            return Remedy(
                advice=f"A curve for {self.response}" if self.response else "Another curve"
            )
        if not self.add:
            return self
        terms = " + ".join(self.add)
        named = {
            token.value
            for token, after in pairwise(tokenise(terms))
            if token.kind in ("name", "quoted") and after.kind != "("
        }
        inputs = set(design.formula.node.columns())
        if terms.startswith("ar1(") and not named <= inputs:
            instead = ", in place of the group terms" if design.groups else ""
            return Remedy(advice=f"cluster, naming a column of series or of long runs{instead}")
        if named & inputs:
            return Remedy(advice="Another curve, or more freedom for its parameters")
        example = design.with_terms(terms, named)
        advice = f'{terms} in a parameter\'s formula, as in "{example}"'
        return replace(self, add=(), advice=advice)

    def applied_to(self, formula: str) -> str:
        """Return the formula with this change made."""
        changes = [*(f"- {term}" for term in self.remove), *(f"+ {term}" for term in self.add)]
        if self.new_column or not (changes or self.response):
            return formula
        return " ".join([self.response or left_side(formula), "~", right_side(formula), *changes])

    def _change(self) -> str:
        """Write what is new in the formula. A term that it replaces goes unsaid."""
        if self.add:
            terms = " + ".join(self.add)
            is_bare_name = not any(sign in terms for sign in "(:")
            return f"+ {terms}" if is_bare_name else terms
        return self.response or " ".join(f"- {term}" for term in self.remove)

    def written(self, *, as_flags: bool = False) -> str:
        """Write the remedy for Python or, with `as_flags`, for the command line."""
        if as_flags:
            flags = (f"--{name} {shlex.quote(value)}" for name, value in self.options.items())
            options = [" ".join(flags)]
        else:
            options = [f'{name}="{value}"' for name, value in self.options.items()]
        text = ", with ".join(filter(None, [self.advice, self._change(), *options]))
        text += f", where {self.new_column}" if self.new_column else ""
        if not self.without:
            return text
        names = (f"--{name.replace('_', '-')}" if as_flags else name for name in self.without)
        return f"{text}, and without {listing(names)}"
