"""Writing the terms that a search chose as a formula."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from linbayes.core.priors.flexible import DEFAULT_SIZES
from linbayes.core.selection.stepwise import Inputs
from linbayes.core.summaries.margin import MOST_LEVELS
from linbayes.errors import InputError
from linbayes.model.searching.candidates import formula_of, with_label_for_holes
from linbayes.model.searching.examples import Examples

_MOST_PLAIN_LEVELS = 40  # of a category, past which it is written as a group


@dataclass(frozen=True)
class Selection:
    """The terms that were chosen, each with its size."""

    fixed: Mapping[Inputs, int]
    shrunk: Mapping[Inputs, int]

    @property
    def used(self) -> list[int]:
        """The variables that are in any term."""
        return sorted({number for term in (*self.fixed, *self.shrunk) for number in term})

    def with_fixed(self, terms: Mapping[Inputs, int], examples: Examples) -> Selection:
        """Add terms that are not to be shrunk. A column with a shape keeps its own smooth."""
        variables = examples.variables
        allowed = {t: k for t, k in terms.items() if all(variables[at].in_products for at in t)}
        for number in (term[0] for term in allowed if len(term) == 1):
            if variables[number].margin.labels and variables[number].margin.shares[-2]:
                name = examples.nodes[number].text
                raise InputError(
                    f"{name} predicts a column in focus, and has over {MOST_LEVELS:,} levels. To "
                    f"adjust for it, write C({name}) in the formula."
                )
        return replace(self, fixed=_larger_of(self.fixed, allowed))

    def with_shrunk(self, terms: Mapping[Inputs, int]) -> Selection:
        return replace(self, shrunk=_larger_of(self.shrunk, terms))

    def formula(self, examples: Examples) -> str:
        """Write the formula, with single columns before their products, in the table's order."""
        terms = [
            *(_call("fixed", term, self.fixed[term], examples) for term in _in_order(self.fixed)),
            *examples.candidates.written,
            *(text for term in _in_order(self.shrunk) for text in self._texts(term, examples)),
            *self._doubts(examples),
        ]
        return formula_of(examples.candidates.response, terms)

    def _doubts(self, examples: Examples) -> Iterator[str]:
        """Yield a term for each input that is fixed or shaped, and may yet be empty or new."""
        for number in self.used:
            node, margin = examples.nodes[number], examples.variables[number].margin
            is_shaped = node.name in examples.candidates.search.shapes
            has_curve = (number,) in self.shrunk and not margin.labels  # which has that doubt
            if (is_shaped or ((number,) in self.fixed and not has_curve)) and 0 in margin.shares:
                yield f"flex({node.text}, k=0)"

    def _texts(self, term: Inputs, examples: Examples) -> Iterator[str]:
        node, margin = examples.nodes[term[0]], examples.variables[term[0]].margin
        if shape := examples.candidates.search.shapes.get(node.name):
            yield f"s(fill({node.text}), shape='{shape}')"
            if margin.has_holes:
                yield f"isna({node.text})"
        elif len(term) == 1 and len(margin.labels) > _MOST_PLAIN_LEVELS:
            yield f"(1 | {node.text if node.fills_with_label else with_label_for_holes(node.text)})"
        else:
            yield _call("flex", term, self.shrunk[term], examples)


def _larger_of(first: Mapping[Inputs, int], second: Mapping[Inputs, int]) -> dict[Inputs, int]:
    return {term: max(first.get(term, 0), second.get(term, 0)) for term in (*first, *second)}


def _in_order(terms: Mapping[Inputs, int]) -> list[Inputs]:
    return sorted(terms, key=lambda term: (len(term), term))


def _call(function: str, term: Inputs, size: int, examples: Examples) -> str:
    """Write one term, with its k only where that says something."""
    inputs = [examples.nodes[number].text for number in term]
    margin = examples.variables[term[0]].margin
    default = 1 if function == "fixed" and len(term) == 1 else DEFAULT_SIZES[len(term)]
    has_one_size = len(term) == 1 and (bool(margin.labels) or margin.n_values <= 2)
    inputs += [] if has_one_size or size == default else [f"k={size}"]
    return f"{function}({', '.join(inputs)})"
