"""The decorator that gives a method of `Model` the options that are declared for it."""

from __future__ import annotations

import inspect
import textwrap
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from linbayes.api.options import QUESTIONS
from linbayes.common import checks
from linbayes.common.flags import Flag, flags_of
from linbayes.io.options import READING_OPTIONS

Method = TypeVar("Method", bound=Callable[..., Any])


def _with_parameters(docstring: str, flags: dict[str, Flag]) -> str:
    """Return a numpydoc docstring with a section for these options, before any example."""
    lines = []
    for name, flag in flags.items():
        if name not in READING_OPTIONS:
            lines += [name, textwrap.indent(flag.help, "    ")]
    if "sheet" in flags:
        lines += [", ".join(READING_OPTIONS), "    How a file is read, as in `fit`."]
    if not lines:
        return docstring
    text, heading, examples = inspect.cleandoc(docstring).partition("\n\nExamples\n")
    return "\n".join([text, "", "Parameters", "----------", *lines]) + heading + examples


def question(method: Method) -> Method:
    """Show a method's options in its help, fill in their defaults, and refuse any others."""
    flags, signature = flags_of(*QUESTIONS[method.__name__]), inspect.signature(method)
    named = [
        parameter
        for parameter in signature.parameters.values()
        if parameter.kind is not parameter.VAR_KEYWORD
    ]
    in_signature = [parameter.name for parameter in named[1:]]
    defaults = {name: flag.default for name, flag in flags.items() if name not in in_signature}
    known = dict.fromkeys([*in_signature, *flags])

    @wraps(method)
    def asked(self: object, *arguments: object, **options: object) -> object:
        checks.known_options(method.__name__, options, known)
        return method(self, *arguments, **defaults | options)

    keywords = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
        for name, default in defaults.items()
    ]
    asked.__signature__ = signature.replace(parameters=[*named, *keywords])  # type: ignore[attr-defined]
    asked.__doc__ = _with_parameters(method.__doc__ or "", flags)
    return cast(Method, asked)
