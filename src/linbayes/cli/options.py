"""Groups of options that several commands share, and how their text becomes values."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import Any

import click

import linbayes as lb
from linbayes.api.options import QUESTIONS, Level, Predict, Times
from linbayes.common.flags import Flag, flags_of
from linbayes.core.methods import registry
from linbayes.core.methods.options import SHARED, Option
from linbayes.errors import InputError, quoted
from linbayes.io.declared_options import ReadingOptions

Callback = Callable[..., None]
Decorator = Callable[[Callback], Callback]


def together(*decorators: Decorator) -> Decorator:
    """Combine decorators into one, as if they were written above a command in this order."""

    def apply(command: Callback) -> Callback:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def _number_or_word(text: str) -> float | str:
    """Return the text as a number if it spells one, and otherwise as it is."""
    try:
        return float(text)
    except ValueError:
        return text


def _read_number_or_word(
    _: click.Context, __: click.Parameter, text: str | None
) -> float | str | None:
    return None if text is None else _number_or_word(text)


def _spelling(name: str) -> tuple[list[str], dict[str, Any]]:
    """Return the ways in which an option's flag is written, and any settings for click."""
    return _SPELLINGS.get(name, ([f"--{name.replace('_', '-')}"], {}))


def _model_flag(forms: Sequence[Option]) -> Decorator:
    """Return one flag for the options of one name. Its help says which models have each form."""
    name, typed = forms[0].name, forms[0].typed
    models_by_help: dict[str, list[str]] = {option.help: [] for option in forms if option.help}
    for model, entry in registry.MODELS.items():
        for option in entry.options:
            if option.name == name and option.help:
                models_by_help[option.help].append(model)
    sentences = [
        f"{', '.join(models)}: {text}" if models else text
        for text, models in models_by_help.items()
    ]
    reader = _READERS.get(typed, {"type": typed})
    spellings, settings = _spelling(name)
    return click.option(*spellings, name, help=" ".join(sentences), **reader, **settings)


def _model_flags(options: Iterable[Option]) -> list[Decorator]:
    """Return a flag for each distinct name among the models' options."""
    by_name = defaultdict(list)
    for option in options:
        by_name[option.name].append(option)
    return [_model_flag(forms) for forms in by_name.values()]


_READ_LATER = ("keep", "missing", "by")  # a comma may be part of a name, or of a number
_READERS: dict[type, dict[str, Any]] = {
    bool: {"is_flag": True},
    object: {"callback": _read_number_or_word},
}
# Where a flag isn't simply its option's name, or its text needs reading.
_SPELLINGS: dict[str, tuple[list[str], dict[str, Any]]] = {
    "C": (["--C", "--c", "-C"], {}),
    "standardize": (["--standardize/--no-standardize"], {"default": None}),
    "priors": (["--class-priors"], {"metavar": "A=P,B=P"}),
    "prior": (["--prior"], {"multiple": True, "metavar": "TERM=MEAN,SD"}),
    "output": (["-o", "--output"], {}),
    "n": (["-n", "--n"], {}),
    "at": (["--at"], {"multiple": True}),
    "given": (["--given"], {"multiple": True}),
    "options": (["--options"], {"multiple": True}),
    "censored": (["--censored"], {"multiple": True, "metavar": "VALUES"}),
    "baseline": (["--baseline"], {"multiple": True, "metavar": "COLUMN=LEVEL"}),
    "start": (["--start"], {"multiple": True, "metavar": "NAME=VALUE"}),
    "parameters": (["--parameters", "--parameter"], {"multiple": True, "metavar": "NAME~TERMS"}),
}


def _declared_flag(name: str, flag: Flag) -> Decorator:
    """Return the flag of one option of a question, with its default in its help."""
    spellings, settings = _spelling(name)
    settings = {"metavar": flag.metavar} | settings
    if flag.many:
        settings |= {"multiple": True, "metavar": flag.metavar or "VALUES"}
        settings["callback"] = partial(_read_list, flag.typed) if name not in _READ_LATER else None
    else:
        settings |= _READERS.get(flag.typed, {"type": flag.typed})
    default = f" The default is {flag.default}." if flag.default else ""
    return click.option(*spellings, name, help=flag.help + default, **settings)


def _read_list(
    typed: type, _: click.Context, __: click.Parameter, texts: Sequence[str]
) -> Sequence[float | str] | None:
    """Return the values of a repeatable flag, as numbers if it takes those, or None for none."""
    values = listed(texts)
    if not values:
        return None
    return [_number_or_word(value) for value in values] if typed is float else values


def declared(*records: type) -> Decorator:
    """Return the flags of some sets of options."""
    flags = flags_of(*records).items()
    return together(*(_declared_flag(name, flag) for name, flag in flags if not flag.python_only))


def of(question: str) -> Decorator:
    """Return the flags of a method of `Model`. A `UnitLoss` is given by two of its own."""
    records = QUESTIONS[question]
    takes_amounts = {"loss", "cuts"} <= flags_of(*records).keys()
    if takes_amounts:
        return together(declared(*records), unit_costs)
    return declared(*records)


reading = declared(ReadingOptions)
cluster = together(
    click.option(
        "--workers", type=click.IntRange(1, 256), metavar="N", help="Start a local Dask cluster."
    ),
    click.option("--scheduler", metavar="ADDRESS", help="Join a Dask cluster that can reach DATA."),
)
model = together(
    click.option(
        "--model",
        default="auto",
        metavar="NAME",
        help=f"One of {', '.join(registry.MODELS)}. The default is Bayesian, to suit the response.",
    ),
    click.option("--weights", metavar="COLUMN", help="The column of weights."),
    *_model_flags(
        [*SHARED, *(option for entry in registry.MODELS.values() for option in entry.options)]
    ),
)
unit_costs = together(
    click.option(
        "--under", metavar="COST", help="The cost of each unit too few: a number or a column."
    ),
    click.option("--over", metavar="COST", help="The cost of each unit too many."),
)
times = declared(Times)
level = declared(Level)
quantiles = _declared_flag("quantiles", flags_of(Predict)["quantiles"])
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def listed(texts: Sequence[str], known: Collection[str] = ()) -> list[str]:
    """Return the values of a repeatable flag. Commas separate them too, except in a known name."""
    from linbayes.common.labels import separate_names  # the help loads no NumPy

    return [value for text in texts for value in separate_names(text, known)]


def _was_typed(name: str, value: object) -> bool:
    """Say whether click's value for an option shows that its flag was given."""
    if value is False:
        return name == "standardize"  # the only flag that has a --no- form
    return value is not None and value != ()


def given(options: dict[str, Any]) -> dict[str, Any]:
    """Return the options that were typed, as the Python interface takes them."""
    typed = {name: value for name, value in options.items() if _was_typed(name, value)}
    readers: dict[str, Callable[[Any], object]] = {
        "prior": _prior,
        "priors": _class_priors,
        "baseline": _baselines,
        "start": _starting_values,
        "parameters": _parameter_formulas,
    }
    for name, read in readers.items():
        if name in typed:
            typed[name] = read(typed[name])
    if "censored" in typed:
        typed["censored"] = listed(typed["censored"])
    if isinstance(folds := typed.get("folds"), float) and folds.is_integer():
        typed["folds"] = int(folds)
    if typed.get("subject") in ("false", "False"):
        typed["subject"] = False
    if "order" in typed:
        typed["order"] = listed([typed["order"]])
    if "missing" in typed:
        typed["missing"] = _missing_values(typed["missing"])
    if costs := {name: typed.pop(name) for name in ("under", "over") if name in typed}:
        if len(costs) < 2 or "loss" in typed:
            raise InputError("Give --under and --over together, and then no --loss.")
        typed["loss"] = lb.UnitLoss(*(_number_or_word(text) for text in costs.values()))
    return typed


def _missing_values(texts: Sequence[str]) -> list[str]:
    """Read --missing, and refuse a comma that could be either a separator or a decimal mark."""
    for text in texts:
        if re.fullmatch(r"\d+,\d+|-\d+,0+", text):
            raise InputError(
                f"--missing {text} could be one number or two. Give each its own --missing, "
                "with a decimal point."
            )
    return listed(texts)


def _prior(texts: Sequence[str]) -> lb.Prior | str:
    """Read --prior: the name of a default prior, or each term's mean and sd, as in speed=3,0.5."""
    if len(texts) == 1 and texts[0] in ("weak", "shrink"):
        return texts[0]
    terms = {}
    for text in texts:
        term, _, numbers = text.rpartition("=")
        try:
            mean, sd = map(float, numbers.replace("，", ",").split(","))
        except ValueError:
            term = ""
        if not term.strip() or term.strip() in terms:
            raise InputError(
                '--prior takes each term once, with a mean and sd, as in "speed=3,0.5". '
                f"It got {quoted(text)}."
            )
        terms[term.strip()] = (mean, sd)
    return lb.Prior(terms)


def _class_priors(text: str) -> dict[str, float]:
    """Read class frequencies, as in a=0.9,b=0.1."""
    entry = r"\s*(.+?)\s*=\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*(?:[,，;]|$)"
    pairs = re.findall(entry, text[:5000])
    if not pairs or re.sub(entry, "", text[:5000]).strip() or len(dict(pairs)) < len(pairs):
        raise InputError(
            f"--class-priors takes each class once, as in a=0.9,b=0.1. It got {quoted(text)}."
        )
    return {label: float(share) for label, share in pairs}


def _starting_values(texts: Sequence[str]) -> dict[str, float | str]:
    """Read --start, as in a=100,b=0.5, into each parameter's value."""
    pairs = [text.partition("=") for text in listed(texts)]
    start = {name.strip(): _number_or_word(value) for name, equals, value in pairs if equals}
    if len(start) < len(pairs):
        raise InputError("--start takes each parameter once, with its value, as in a=100,b=0.5.")
    return start


def _parameter_formulas(texts: Sequence[str]) -> dict[str, str]:
    """Read --parameters, as in "ed50 ~ drug" or "ed50=~ drug", into each parameter's formula."""
    matches = (re.fullmatch(r"([^=~]+)(?:=\s*~?|~)(.+)", text, re.DOTALL) for text in texts)
    formulas = {match[1].strip(): f"~ {match[2].strip()}" for match in matches if match}
    if len(formulas) < len(texts):
        raise InputError('--parameters takes each parameter once, as in "ed50 ~ drug".')
    return formulas


def _baselines(texts: Sequence[str]) -> dict[str, str]:
    """Read --baseline, as in race=white, into each column's level."""
    pairs = set()
    for text in texts:
        column, equals, level = text.partition("=")
        if not equals:
            raise InputError(
                f"--baseline takes a column and a level, as in race=white. It got {quoted(text)}."
            )
        pairs.add((column.strip(), level))
    if len(dict(pairs)) < len(pairs):
        raise InputError("--baseline gives one column two levels.")
    return dict(sorted(pairs))
