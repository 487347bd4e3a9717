"""This module splits a formula into tokens, and points at a place in it for an error message."""

from __future__ import annotations

import re
import unicodedata
from dataclasses import dataclass
from typing import NoReturn

from linbayes.display.text import width
from linbayes.errors import InputError, quoted

MAX_LENGTH = 100_000

_SYMBOL = re.compile(r"\*\*|\|\||[<>=!]=|[-+*/:~^(),=<>|\[\]]")
_BACKTICKED = re.compile(r"`((?:[^`]|``)*)`")  # within which a backtick is doubled
_NUMBER = re.compile(r"([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
# As a Chinese keyboard or a word processor types them.
_PUNCTUATION = str.maketrans("｜～＋－−–＊／：（），＝＜＞［］“”‘’", "|~+---*/:(),=<>[]\"\"''")


@dataclass(frozen=True)
class Token:
    """A token is one word, number, string or symbol of a formula."""

    kind: str  # "name", "quoted", "number", "text", "end", or the symbol itself
    value: str
    at: int  # the position of its first character


def fail_at(formula: str, at: int, problem: str) -> NoReturn:
    """Raise an `InputError` that quotes the formula, with a caret under position `at`."""
    start = max(at - 50, 0)
    shown = "".join(c if c.isprintable() else " " for c in formula[start : at + 30])
    before, after = shown[: at - start], shown[at - start :]
    if start:
        before = f"...{before}"
    raise InputError(
        f"The formula is wrong at character {at + 1}: "
        f"{problem}\n  {before}{after}\n  {' ' * width(before)}^"
    )


def in_name(character: str) -> bool:
    """Say whether a character may be part of a name that has no backticks."""
    return character in "._" or unicodedata.category(character)[0] in "LMN"


def tokenise(formula: str) -> list[Token]:
    """Split a formula into tokens, the last of which is of the kind "end"."""
    if not isinstance(formula, str):
        raise InputError(
            f'The formula must be text, such as "y ~ x", not {type(formula).__name__}.'
        )
    if len(formula) > MAX_LENGTH:
        raise InputError(
            f'A formula is limited to {MAX_LENGTH:,} characters. "." means every column.'
        )
    text = formula.translate(_PUNCTUATION)
    tokens = []
    at = 0
    while at < len(text):
        character = text[at]
        end = at + 1
        if backticked := _BACKTICKED.match(formula, at):
            end = backticked.end()
            tokens.append(Token("quoted", backticked[1].replace("``", "`"), at))
        elif character in "`\"'":
            end = text.find(character, end) + 1
            if not end:
                fail_at(formula, at, f"this {character} is never closed.")
            tokens.append(Token("text", formula[at + 1 : end - 1], at))
        elif symbol := _SYMBOL.match(text, at):
            end = symbol.end()
            tokens.append(Token("**" if symbol[0] == "^" else symbol[0], symbol[0], at))
        elif in_name(character):
            number = _NUMBER.match(text, at)
            end = number.end() if number else at
            while end < len(text) and in_name(text[end]):
                end += 1
            if number and number.end() == end:
                kind = "number"
            elif text[at:end] == ".":
                kind = "."
            else:
                kind = "name"
            tokens.append(Token(kind, text[at:end], at))
        elif not character.isspace():
            fail_at(
                formula,
                at,
                f"{quoted(character)} has no meaning here. Put unusual names in `backticks`.",
            )
        at = end
    return [*tokens, Token("end", "", len(text))]
