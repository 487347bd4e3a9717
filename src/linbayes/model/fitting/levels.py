"""Putting levels and classes in order, and saying when they look like a mistake."""

from __future__ import annotations

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from linbayes.common.columns import resolve_name
from linbayes.common.labels import as_number, find_label, label_of, sorted_labels
from linbayes.core.summaries.visits import MOST_VISITS
from linbayes.errors import InputError, counted, listing, quoted
from linbayes.formula.expressions import Node
from linbayes.formula.terms.visit_order import in_order_of_time
from linbayes.io.columns.infer import Schema

MAX_CLASSES = 200
_WORDS_FOR_MISSING = {"na", "n/a", "nan", "null", "#n/a"}


class TooManyClasses(InputError):
    """A response has so many values that it must be a measurement."""


class Ordered(NamedTuple):
    """The levels of a category or the classes of a response, and any warnings about them."""

    labels: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


def baselines(stated: Mapping[str, str], factors: list[Node]) -> dict[Node, object]:
    """Return the first level of each factor for which the formula or `stated` chooses one."""
    factors = [factor for factor in factors if not (factor.is_grouping or factor.is_visits)]
    if stated and not factors:
        raise InputError("baseline needs a categorical term, and the formula has none.")
    firsts = {node: node.options["baseline"] for node in factors if "baseline" in node.options}
    by_name = {name: factor for factor in factors for name in (factor.name, *factor.columns())}
    for name, level in stated.items():
        firsts[by_name[resolve_name(name, by_name, " among the formula's categories")]] = level
    return firsts


@dataclass(frozen=True)
class Ordering:
    """What decides the order of levels: the table's declared order, sorting, and any baseline."""

    schema: Schema
    present: Mapping[Node, set[str]]  # the labels that the rows have. A boolean may be absent.
    n_rows: float
    firsts: Mapping[Node, object]  # the baselines

    def levels(self, factor: Node, *, swept: bool) -> Ordered:
        """Return a factor's levels, baseline first. `swept` says that only "." brought it in."""
        levels, warnings = self._sorted(factor)
        if factor.is_visits:
            _require_few_visits(factor, len(levels), len(self.present.get(factor.value, ())))
            if not has_order_of_visits(self.schema, factor.labelled_part.name):
                levels = tuple(in_order_of_time(levels))
        if factor.is_column and len(levels) > max(0.9 * self.n_rows, 7):
            finding = (
                f"{factor.name} has {len(levels):,} different values in "
                f"{counted(self.n_rows, 'row')}, and looks like an identifier."
            )
            if swept:
                raise InputError(
                    f'{finding} Leave it out with ". - {factor.text}", or name it in the formula '
                    "to keep it."
                )
            warnings += (finding,)
        if len(levels) == 1 and not factor.is_grouping:
            warnings += (f"{factor.name} has only one level, so it can have no effect.",)
        return Ordered(levels, warnings)

    def classes(self, response: Node, event: str | None) -> Ordered:
        """Return a response's unordered classes. Of two, the event comes second."""
        classes, warnings = self._present_classes(response)
        if len(classes) > 2 and self._declared_order(response):
            warnings += (
                f"{response.name} is an ordered category, and this model ignores its order. To use "
                "it, fit bayes-ordinal or ordinal.",
            )
        if event is None:
            return Ordered(classes, warnings)
        if len(classes) > 2:
            raise InputError(
                f"event is for two classes, and {response.name} has {len(classes)}. Use baseline."
            )
        is_first = _place(event, classes, response, "event") == 0
        if is_first and response in self.firsts:
            raise InputError(f"{quoted(event)} can't be both the event and the baseline.")
        return Ordered(classes[::-1] if is_first else classes, warnings)

    def ratings(self, response: Node, order: Iterable[object] | None, event: str | None) -> Ordered:
        """Return ordered classes from the lowest up, with any listed one that has no rows."""
        if event is not None or response in self.firsts:
            raise InputError("Ordered classes have no event or baseline. Give order instead.")
        present, warnings = self._present_classes(response)
        if order is None and not (order := self._declared_order(response)):
            return Ordered(_by_size(response, present), warnings)
        classes = []
        for value in order:
            place = find_label(value, present)
            classes.append(label_of(value) if place is None else present[place])
        if lacking := [label for label in present if label not in classes]:
            raise InputError(
                f"order lacks {listing(map(quoted, lacking))}, which {response.name} has."
            )
        if len(set(classes)) < len(classes) or len(classes) > MAX_CLASSES:
            raise InputError(f"order must name each class once, and at most {MAX_CLASSES} of them.")
        return Ordered(tuple(classes), warnings)

    def outcomes_of_trials(self, response: Node, event: str | None) -> Ordered:
        """Return the two classes of a trial: failure, and then success."""
        classes: tuple[str, ...] = ("0", "1")
        if response.is_trials:
            classes = tuple(node.name for node in reversed(response.children))
        if response in self.firsts or (event is not None and find_label(event, classes) != 1):
            raise InputError(
                "With trials, the event is the proportion itself or the first column of cbind(). "
                "For the other outcome, change the response."
            )
        return Ordered(classes)

    def _declared_order(self, response: Node) -> list[str]:
        """Return the order that the table gives the classes, if it says that they have one."""
        name = response.labelled_part.name
        declared = () if name in self.schema.unordered else self.schema.orders.get(name, ())
        return list(response.labelled_part.bands or map(label_of, declared))

    def _present_classes(self, response: Node) -> Ordered:
        """Return the classes that the rows have, and refuse too many or too few."""
        classes, warnings = self._sorted(response)
        is_number = self.schema.kinds.get(response.name) == "number"
        has_fractions = is_number and any("." in label for label in classes)
        most = min(MAX_CLASSES, max(10, self.n_rows / 4)) if has_fractions else MAX_CLASSES
        if len(classes) > most:
            raise TooManyClasses(
                f"{response.name} has {len(classes):,} different values, too many for classes "
                f"(the limit is {most:.0f}). If it is a measurement, use a regression model, such "
                "as bayes-beta for a share."
            )
        if len(classes) < 2:
            raise InputError(
                f"{response.name} has only one class, {quoted(classes[0])}, among the rows used. "
                "A classifier needs at least two."
            )
        return Ordered(classes, warnings)

    def _sorted(self, node: Node) -> Ordered:
        """Return the labels in the table's declared order or else sorted, after any baseline."""
        present = self.present.get(node, {"False", "True"})
        part = node.children[0] if node.is_grouping and len(node.children) == 1 else node
        part, for_holes = part.labelled_part, set()
        if part.fills_with_label:  # whose label comes last, so that it is not the baseline
            part, for_holes = part.children[0].bare, {part.options["label"]}
        declared = part.ordered_labels or map(label_of, self.schema.orders.get(part.name, ()))
        in_order = dict.fromkeys([*declared, *sorted_labels(present - for_holes), *for_holes])
        levels = [level for level in in_order if level in present]
        spelled = [level for level in levels if level not in for_holes]
        warnings = tuple(_spelling_warnings(node.name, spelled))
        if node in self.firsts:
            levels.insert(0, levels.pop(_place(self.firsts[node], levels, node, "baseline")))
        return Ordered(tuple(levels), warnings)


def has_order_of_visits(schema: Schema, name: str) -> bool:
    """Say whether a table gives visits an order, as pandas' sorting of their names does not."""
    declared = list(map(label_of, schema.orders.get(name, ())))
    return bool(declared) and not (name in schema.unordered and declared == sorted(declared))


def _require_few_visits(term: Node, count: int, n_subjects: int) -> None:
    visit, subject = term.labelled_part.text, term.value.name
    if count > MOST_VISITS >= n_subjects > 1:
        raise InputError(
            f"{visit} has {count:,} values and {subject} has {n_subjects}, and {term.text} takes "
            f"at most {MOST_VISITS} visits. The visit comes before the bar. Did you mean "
            f"us({subject} | {visit})? For many times of a few subjects, use (1 | {subject}) + "
            f"ar1({visit} | {subject})."
        )
    if count > MOST_VISITS:
        raise InputError(
            f"{visit} has {count:,} values, and {term.text} takes at most {MOST_VISITS} visits. "
            "Give it the scheduled visit, and not the day on which a subject came. For many times, "
            f"use (1 | {subject}) + ar1({visit} | {subject}), or (1 + {visit} | {subject})."
        )
    if count < 2:
        raise InputError(f"{visit} has only one value, so {term.text} has nothing to do. Drop it.")


def _by_size(response: Node, labels: Sequence[str]) -> tuple[str, ...]:
    """Sort classes that are numbers or booleans. Words have no order of their own."""
    truths = {"False": 0.0, "True": 1.0}
    numbers = [truths[label] if label in truths else as_number(label) for label in labels]
    if None in numbers:
        raise InputError(
            f"{response.name} holds words, whose order is never guessed. List them from "
            f"the lowest up, in order= (--order): it has {listing(map(quoted, labels))}."
        )
    return tuple(label for _, label in sorted(zip(numbers, labels, strict=True)))


def _spelling_warnings(name: str, levels: list[str]) -> Iterator[str]:
    """Warn of levels that may be one level spelled twice, or a word for a missing value."""
    folds = [unicodedata.normalize("NFKC", level).casefold().rstrip(".,; 。") for level in levels]
    if len(set(folds) - _WORDS_FOR_MISSING) == len(levels):
        return
    alike = defaultdict(list)
    for level, folded in zip(levels, folds, strict=True):
        alike[folded].append(level)
    if clashes := [" and ".join(map(quoted, group)) for group in alike.values() if len(group) > 1]:
        yield (
            f"{name} has levels that differ only by letter case, width or a final stop: "
            f"{'; '.join(clashes[:5])}. They are kept apart."
        )
    for word in sorted(alike.keys() & _WORDS_FOR_MISSING):
        yield (
            f"{name} has a level {quoted(alike[word][0])}, which is kept as a level. "
            "If it means missing, empty those cells."
        )


def _place(value: object, levels: Sequence[str], node: Node, role: str) -> int:
    place = find_label(value, levels)
    if place is None:
        raise InputError(
            f"The {role} {quoted(value)} is not a value of {node.name}. It has {listing(levels)}."
        )
    return place
