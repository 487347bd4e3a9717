"""How an option of a question is declared, once, for Python and for the command line.

A set of options is a `TypedDict` whose entries are annotated with a `Flag`. An editor reads the
names and types from it, and the help and the command line's flags are built from it.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Flag:
    """An option's help and default, and how its text is read on the command line."""

    help: str
    typed: type = str  # `object` is a number or a word
    default: object = None
    metavar: str | None = None
    many: bool = False  # it takes a list, which commas separate on the command line
    python_only: bool = False


def flags_of(*records: type) -> dict[str, Flag]:
    """Return the flags of some sets of options, by name."""
    return {
        name: annotation.__metadata__[0]
        for record in records
        for name, annotation in record.__annotations__.items()
    }
