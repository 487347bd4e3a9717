"""Putting levels and classes in order, and saying when they look like a mistake."""

from __future__ import annotations

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from linbayes.core.common.columns import resolve_name
from linbayes.core.common.labels import as_number, find_label, label_of, sorted_labels
from linbayes.errors import InputError, counted, listing, quoted
from linbayes.formula.expressions import LABELLERS, Node
from linbayes.formula.survey import Survey
from linbayes.sources.kinds import Schema

MAX_CLASSES = 200
_MISSING = {"na", "n/a", "nan", "null", "#n/a"}


class TooManyClasses(InputError):
    pass


def baselines(stated: Mapping[str, Any], factors: list[Node]) -> dict[Node, Any]:
    """The first level of each factor that has one chosen, in the formula or by column name."""
    if not isinstance(stated, Mapping):
        raise InputError('baseline gives a level by column: {"race": "white"}.')
    factors = [factor for factor in factors if factor.op != "|"]
    if stated and not factors:
        raise InputError("baseline needs a categorical term, and the formula has none.")
    firsts = {f: f.options["baseline"] for f in factors if "baseline" in f.options}
    by_name = {name: factor for factor in factors for name in (factor.name, *factor.columns())}
    for name, level in stated.items():
        firsts[by_name[resolve_name(name, by_name, " among the formula's categories")]] = level
    return firsts


@dataclass(frozen=True)
class Ordering:
    schema: Schema
    found: Survey
    firsts: Mapping[Node, Any]
    warnings: list[str] = field(default_factory=list)

    def levels(self, factor: Node, *, swept: bool) -> tuple[str, ...]:
        levels = self._ordered(factor)
        if factor.op == "column" and len(levels) > max(0.9 * self.found.n_rows, 7):
            finding = (
                f"{factor.name} has {len(levels):,} different values in "
                f"{counted(self.found.n_rows, 'row')}, and looks like an identifier."
            )
            if swept:
                raise InputError(
                    f'{finding} Leave it out with ". - {factor.text}", or name it in the formula '
                    "to keep it."
                )
            self.warnings.append(finding)
        if len(levels) == 1 and factor.op != "|":
            self.warnings.append(f"{factor.name} has only one level, so it can have no effect.")
        return tuple(levels)

    def _declared(self, response: Node) -> list[str]:
        """The order that the table gives the classes, if it says that they have one."""
        name = (response.children[0] if response.op in LABELLERS else response).bare.name
        declared = () if name in self.schema.unordered else self.schema.orders.get(name, ())
        return list(map(label_of, declared))

    def in_order(self, response: Node, order: Any, event: Any) -> tuple[str, ...]:
        """From the lowest up, with any declared class that has no rows."""
        if event is not None or response in self.firsts:
            raise InputError("Ordered classes have no event or baseline. Give order instead.")
        present = self._counted(response)
        if order is None and not (order := self._declared(response)):
            numbers = [
                float(c == "True") if c in ("False", "True") else as_number(c) for c in present
            ]
            if None in numbers:
                raise InputError(
                    f"{response.name} holds words, whose order is never guessed. List them from "
                    f"the lowest up, in order= (--order): it has {listing(map(quoted, present))}."
                )
            return tuple(label for _, label in sorted(zip(numbers, present, strict=True)))
        places = [(find_label(value, present), value) for value in order]
        classes = [label_of(value) if at is None else present[at] for at, value in places]
        if lacking := [label for label in present if label not in classes]:
            raise InputError(
                f"order lacks {listing(map(quoted, lacking))}, which {response.name} has."
            )
        if len(set(classes)) < len(classes) or len(classes) > MAX_CLASSES:
            raise InputError(f"order must name each class once, and at most {MAX_CLASSES} of them.")
        return tuple(classes)

    def _counted(self, response: Node) -> list[str]:
        classes = self._ordered(response)
        numeric = self.schema.kinds.get(response.name) == "number"
        measured = numeric and any("." in label for label in classes)
        most = min(MAX_CLASSES, max(10, self.found.n_rows / 4)) if measured else MAX_CLASSES
        if len(classes) > most:
            raise TooManyClasses(
                f"{response.name} has {len(classes):,} different values, too many for classes "
                f"(the limit is {most:.0f}). If it is a measurement, use a regression model."
            )
        if len(classes) < 2:
            raise InputError(
                f"{response.name} has only one class, {quoted(classes[0])}, among the rows used. "
                "A classifier needs at least two."
            )
        return classes

    def classes(self, response: Node, event: Any) -> tuple[str, ...]:
        classes = self._counted(response)
        if len(classes) > 2 and self._declared(response):
            self.warnings.append(
                f"{response.name} is an ordered category, and this model ignores its order. To use "
                "it, fit bayes-ordinal or ordinal."
            )
        if event is not None:
            if len(classes) > 2:
                raise InputError(
                    f"event is for two classes, and {response.name} has {len(classes)}. "
                    "Use baseline."
                )
            classes.append(classes.pop(_place(event, classes, response, "event")))
        return tuple(classes)

    def _ordered(self, node: Node) -> list[str]:
        present = self.found.levels.get(node, {"False", "True"})
        inner = (node.children[0] if node.op in LABELLERS else node).bare
        declared = map(label_of, self.schema.orders.get(inner.name, ()))
        in_order = dict.fromkeys([*declared, *sorted_labels(present)])
        levels = [level for level in in_order if level in present]
        self.warnings.extend(_spelling_warnings(node.name, levels))
        if node in self.firsts:
            levels.insert(0, levels.pop(_place(self.firsts[node], levels, node, "baseline")))
        return levels


def _spelling_warnings(name: str, levels: list[str]) -> Iterable[str]:
    folds = [unicodedata.normalize("NFKC", level).casefold().rstrip(".,; 。") for level in levels]
    if len(set(folds) - _MISSING) == len(levels):
        return
    alike = defaultdict(list)
    for level, folded in zip(levels, folds, strict=True):
        alike[folded].append(level)
    if clashes := [" and ".join(map(quoted, group)) for group in alike.values() if len(group) > 1]:
        yield (
            f"{name} has levels that differ only by letter case, width or a final stop: "
            f"{'; '.join(clashes[:5])}. They are kept apart."
        )
    for word in sorted(alike.keys() & _MISSING):
        yield (
            f"{name} has a level {quoted(alike[word][0])}, which is kept as a level. "
            "If it means missing, empty those cells."
        )


def _place(value: Any, levels: list[str], node: Node, role: str) -> int:
    at = find_label(value, levels)
    if at is None:
        raise InputError(
            f"The {role} {quoted(value)} is not a value of {node.name}. It has {listing(levels)}."
        )
    return at
