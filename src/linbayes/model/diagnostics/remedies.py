"""A change to a model that would mend a fault, as a value. Its words are written last."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from linbayes.core.methods import registry
from linbayes.errors import listing
from linbayes.formula.rewriting import left_side, right_side
from linbayes.model.spec import Spec


@dataclass(frozen=True)
class Remedy:
    """Terms to add or remove, a new response, options to set, or else advice for a person."""

    add: tuple[str, ...] = ()
    remove: tuple[str, ...] = ()
    response: str | None = None
    options: Mapping[str, str] = field(default_factory=dict)
    advice: str = ""
    without: tuple[str, ...] = ()  # the options of the first call that must go

    @staticmethod
    def setting(**options: str) -> Remedy:
        return Remedy(options=options)

    def for_spec(self, spec: Spec) -> Remedy:
        """Return the remedy, without any option of this call that its new model doesn't take."""
        if (model := self.options.get("model")) is None:
            return self
        given = (name for name, value in spec.options.items() if value is not None)
        foreign = (name for name in given if model not in registry.owners(name))
        return replace(self, without=(*self.without, *foreign))

    def applied_to(self, formula: str) -> str:
        """Return the formula with this change made."""
        changes = [*(f"- {term}" for term in self.remove), *(f"+ {term}" for term in self.add)]
        if not (changes or self.response):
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
        if not self.without:
            return text
        names = (f"--{name.replace('_', '-')}" if as_flags else name for name in self.without)
        return f"{text}, and without {listing(names)}"
