"""Several typed files are given one schema, though their types and categories may differ."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

import polars as pl

from linbayes.common.labels import sorted_labels
from linbayes.errors import listing
from linbayes.io.columns.infer import Schema


def join(joint: Schema, files: Mapping[str, Schema]) -> None:
    """Change `joint`, the first file's schema, so that it describes all the files.

    A column that can't be joined is recorded as a conflict, and is an error only if it is used.
    """
    for name in joint.kinds:
        holders = {
            path: schema
            for path, schema in files.items()
            if name in schema.kinds and name not in schema.undecided
        }
        if not holders:
            continue
        if name in joint.undecided:
            joint.adopt(name, next(iter(holders.values())))
        if conflict := _join_types(name, joint, holders) or _join_orders(name, joint, holders):
            joint.conflicts[name] = conflict
    for schema in files.values():
        schema.casts = joint.casts


def _family(name: str, schema: Schema) -> str:
    """Name the family of a column's stored type, within which files may differ freely."""
    dtype, labels = schema.dtypes[name], schema.value_labels.get(name)
    if labels and labels.are_levels:
        return "labels"
    if dtype.is_numeric():
        return "numbers"
    if isinstance(dtype, pl.Datetime) and dtype.time_zone:
        return "times with a zone"
    if dtype in (pl.Date, pl.Datetime):
        return "dates"
    if dtype in (pl.String, pl.Categorical, pl.Enum):
        return "text"
    names = {pl.Time: "times of day", pl.Duration: "durations", pl.Boolean: "booleans"}
    return next((word for stored, word in names.items() if dtype == stored), str(dtype))


def _join_types(name: str, joint: Schema, holders: Mapping[str, Schema]) -> str | None:
    """Settle a column's type in `joint`. Return a message if its files conflict, or else None.

    `holders` has the schema of each file that has values in the column, by path.
    """
    dtypes = {schema.dtypes[name] for schema in holders.values()}
    families = {_family(name, schema): path for path, schema in reversed(list(holders.items()))}
    if len(families) == 1:
        if len(dtypes) > 1 and families.keys() <= {"dates", "times with a zone"}:
            joint.casts[name] = pl.Datetime("us", None if "dates" in families else "UTC")
        return None
    kinds = {
        "number" if name in schema.digits_as_text else schema.kinds[name]
        for schema in holders.values()
    }
    # Text joins one other type if it spells values of that type.
    if len(kinds) == 1 and families.keys() - {"text"} in (
        {"numbers"},
        {"dates"},
        {"booleans"},
        {"labels"},
    ):
        joint.kinds[name] = kinds.pop()
        joint.digits_as_text.discard(name)
        return None
    conflict = listing(f"{family} in {path}" for family, path in sorted(families.items()))
    return f"{name} holds {conflict}. Give it one type in every file."


def _join_orders(name: str, joint: Schema, holders: Mapping[str, Schema]) -> str | None:
    """Settle the order of a column's levels in `joint`. Return a message if its files conflict."""
    listed = {path: schema for path, schema in holders.items() if name in schema.orders}
    if not listed:
        return None
    if all(name in schema.value_labels for schema in listed.values()):
        codes = {
            label: code
            for file in listed.values()
            for label, code in file.value_labels[name].present.items()
        }
        joint.orders[name] = sorted(
            codes, key=lambda label: (isinstance(codes[label], str), codes[label])
        )
        return None
    ordered = {
        path: file.orders[name] for path, file in listed.items() if name not in file.unordered
    }
    orders = list(ordered.values()) or [schema.orders[name] for schema in listed.values()]
    merged = merged_order(orders, strict=bool(ordered))
    joint.orders[name] = merged or sorted_labels({level for order in orders for level in order})
    if ordered:
        joint.unordered = joint.unordered - {name}
    else:
        joint.unordered = joint.unordered | {name}
    if merged is not None or not ordered:
        return None
    distinct = {tuple(order): path for path, order in ordered.items()}
    shown = [f"{' < '.join(order[:12])} in {path}" for order, path in distinct.items()]
    return (
        f"{name} is an ordered category, and its files don't settle one order: it has "
        f"{listing(shown, most=3)}. Save each file with all the levels."
    )


def merged_order(orders: Sequence[Sequence[str]], *, strict: bool) -> list[str] | None:
    """Return an order of all the levels that agrees with each of `orders`, or None if none does.

    This is a topological sort. Levels whose order is left open are sorted, or with `strict` make
    the result None.
    """
    distinct = set(map(tuple, orders))
    if len(distinct) == 1:
        return list(distinct.pop())
    sorter = TopologicalSorter[str]({level: () for order in distinct for level in order})
    for order in distinct:
        for lower, higher in pairwise(order):
            sorter.add(higher, lower)
    try:
        sorter.prepare()
    except CycleError:
        return None
    merged: list[str] = []
    ready: list[str] = []
    while ready := sorted_labels([*ready, *sorter.get_ready()]):
        if strict and len(ready) > 1:
            return None
        merged.append(ready.pop(0))
        sorter.done(merged[-1])
    return merged
