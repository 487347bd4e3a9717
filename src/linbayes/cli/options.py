"""Groups of options that several commands share, and how their text becomes values."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import Any

import click

import linbayes as lb
from linbayes.api.options import QUESTIONS, Level, Times
from linbayes.common.flags import Flag, flags_of
from linbayes.core.methods import registry
from linbayes.core.methods.options import SHARED, Option
from linbayes.errors import InputError, quoted
from linbayes.io.declared_options import ReadingOptions

Decorator = Callable[[Any], Any]


def together(*decorators: Decorator) -> Decorator:
    def apply(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def number_or_word(_: Any, __: Any, text: str | None) -> float | str | None:
    try:
        return None if text is None else float(text)
    except ValueError:
        return text


def _flag(same: Sequence[Option]) -> Decorator:
    """One flag for the options of one name, with the models that each form belongs to."""
    name, typed = same[0].name, same[0].typed
    helps: dict[str, list[str]] = {option.help: [] for option in same if option.help}
    for model, entry in registry.MODELS.items():
        for option in entry.options:
            helps.get(option.help if option.name == name else "", []).append(model)
    how = _READERS.get(typed, {"type": typed})
    flags, more = _SPELLINGS.get(name, ([f"--{name.replace('_', '-')}"], {}))
    text = " ".join(f"{', '.join(models)}: {h}" if models else h for h, models in helps.items())
    return click.option(*flags, name, help=text, **how, **more)


def _flags(options: Iterable[Option]) -> list[Decorator]:
    by_name = defaultdict(list)
    for option in options:
        by_name[option.name].append(option)
    return list(map(_flag, by_name.values()))


_READ_LATER = ("keep", "missing")  # a comma may be part of a name, or of a number
_READERS: dict[type, dict[str, Any]] = {
    bool: {"is_flag": True},
    object: {"callback": number_or_word},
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
}


def _declared_flag(name: str, flag: Flag) -> Decorator:
    spellings, how = _SPELLINGS.get(name, ([f"--{name.replace('_', '-')}"], {}))
    how = {"metavar": flag.metavar} | how
    if flag.many:
        how |= {"multiple": True, "metavar": flag.metavar or "VALUES"}
        how["callback"] = partial(_read_list, flag.typed) if name not in _READ_LATER else None
    else:
        how |= _READERS.get(flag.typed, {"type": flag.typed})
    default = f" The default is {flag.default}." if flag.default else ""
    return click.option(*spellings, name, help=flag.help + default, **how)


def _read_list(typed: type, _: Any, __: Any, texts: Sequence[str]) -> list[Any] | None:
    values: list[Any] = listed(texts)
    return [number_or_word(None, None, v) if typed is float else v for v in values] or None


def declared(*records: type) -> Decorator:
    """Return the flags of some sets of options."""
    flags = flags_of(*records).items()
    return together(*(_declared_flag(name, flag) for name, flag in flags if not flag.python_only))


def of(question: str) -> Decorator:
    """Return the flags of a method of `Model`. A `UnitLoss` is given by two of its own."""
    records = QUESTIONS[question]
    takes_amounts = {"loss", "cuts"} <= flags_of(*records).keys()
    return together(declared(*records), *([_UNIT_COSTS] if takes_amounts else []))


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
    *_flags([*SHARED, *(option for entry in registry.MODELS.values() for option in entry.options)]),
)
_UNIT_COSTS = together(
    click.option(
        "--under", metavar="COST", help="The cost of each unit too few: a number or a column."
    ),
    click.option("--over", metavar="COST", help="The cost of each unit too many."),
)
times = declared(Times)
level = declared(Level)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def listed(texts: Sequence[str], known: Collection[str] = ()) -> list[str]:
    """The values of a repeatable flag, which commas also separate unless they are in a name."""
    from linbayes.common.labels import separate_names  # the help loads no NumPy

    return [value for text in texts for value in separate_names(text, known)]


def given(options: dict[str, Any]) -> dict[str, Any]:
    """The options that were typed, as the Python interface takes them."""
    typed = {
        name: value
        for name, value in options.items()
        if value is not None and (value is not False or name == "standardize") and value != ()
    }
    for name, read in (("prior", _prior), ("priors", _class_priors), ("baseline", _baselines)):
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
        if doubtful := [
            text for text in typed["missing"] if re.fullmatch(r"\d+,\d+|-\d+,0+", text)
        ]:
            raise InputError(
                f"--missing {doubtful[0]} could be one number or two. Give each its own --missing, "
                "with a decimal point."
            )
        typed["missing"] = listed(typed["missing"])
    if costs := {name: typed.pop(name) for name in ("under", "over") if name in typed}:
        if len(costs) < 2 or "loss" in typed:
            raise InputError("Give --under and --over together, and then no --loss.")
        typed["loss"] = lb.UnitLoss(*(_cost(text) for text in costs.values()))
    return typed


def _cost(text: str) -> Any:
    return number_or_word(None, None, text)


def _prior(texts: Sequence[str]) -> Any:
    from linbayes.core.priors.stated import Prior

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
    return Prior(terms)


def _class_priors(text: str) -> dict[str, float]:
    entry = r"\s*(.+?)\s*=\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*(?:[,，;]|$)"
    pairs = re.findall(entry, text[:5000])
    if not pairs or re.sub(entry, "", text[:5000]).strip() or len(dict(pairs)) < len(pairs):
        raise InputError(
            f"--class-priors takes each class once, as in a=0.9,b=0.1. It got {quoted(text)}."
        )
    return {label: float(share) for label, share in pairs}


def _baselines(texts: Sequence[str]) -> dict[str, str]:
    for text in texts:
        if "=" not in text:
            raise InputError(
                f"--baseline takes a column and a level, as in race=white. It got {quoted(text)}."
            )
    pairs = {
        (column.strip(), level) for column, _, level in (text.partition("=") for text in texts)
    }
    if len(dict(pairs)) < len(pairs):
        raise InputError("--baseline gives one column two levels.")
    return dict(sorted(pairs))
