"""Groups of options that several commands share, and how their text becomes values."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import click

from linbayes.errors import InputError, quoted

Decorator = Callable[[Any], Any]

MODELS = "ols, ridge, lasso, bayes-linear, logistic, bayes-logistic, gaussian, lda, qda"


def _together(*decorators: Decorator) -> Decorator:
    def apply(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def _number_or_word(_: Any, __: Any, text: str | None) -> float | str | None:
    try:
        return None if text is None else float(text)
    except ValueError:
        return text


reading = _together(
    click.option("--sheet", help="The sheet of a workbook, by name or by number from 1."),
    click.option("--encoding", help="The text encoding, such as cp1252 or gb18030."),
    click.option(
        "--separator", metavar="CHAR", help='The field separator: one character, or "tab".'
    ),
    click.option("--decimal", metavar="MARK", help='The decimal mark: "." or ",".'),
    click.option(
        "--date-format", metavar="FORMAT", help="How dates are written, such as %d/%m/%Y."
    ),
    click.option(
        "--skip-rows", type=int, metavar="N", help="The number of lines above the header."
    ),
)
cluster = _together(
    click.option(
        "--workers", type=click.IntRange(1, 256), metavar="N", help="Start a local Dask cluster."
    ),
    click.option("--scheduler", metavar="ADDRESS", help="Join a Dask cluster that can reach DATA."),
)
model = _together(
    click.option(
        "--model",
        default="auto",
        metavar="NAME",
        help=f"One of {MODELS}. The default is Bayesian, to suit the response.",
    ),
    click.option("--weights", metavar="COLUMN", help="The column of weights."),
    click.option("--weight-type", metavar="TYPE", help="count (the default) or precision."),
    click.option(
        "--baseline",
        multiple=True,
        metavar="COLUMN=LEVEL",
        help="A column's baseline level. Repeatable.",
    ),
    click.option("--event", metavar="CLASS", help="Which of two classes is the event."),
    click.option(
        "--prior",
        multiple=True,
        metavar="TERM=MEAN,SD",
        help="A prior on one term. Repeatable. bayes-linear also takes weak or shrink.",
    ),
    click.option("--sigma", type=float, help="bayes-linear: the noise sd, if it is known."),
    click.option(
        "--alpha",
        callback=_number_or_word,
        help="ridge, lasso: the penalty, or loo (ridge), or cv (lasso).",
    ),
    click.option("--cv", type=int, help="lasso: the number of folds."),
    click.option("--l1-ratio", type=float, help="lasso, logistic: the L1 share of the penalty."),
    click.option("--C", "--c", "-C", "C", type=float, help="logistic: the inverse of the penalty."),
    click.option("--solver", help="logistic: auto, newton or gd."),
    click.option("--tol", type=float, help="logistic: the relative Newton decrement to reach."),
    click.option("--max-iter", type=int, help="logistic: the most iterations."),
    click.option("--method", help="bayes-logistic: auto, ep, corrected or laplace."),
    click.option(
        "--predictive",
        help="bayes-logistic: quadrature, probit or plugin. Gaussian: plugin or student.",
    ),
    click.option("--covariance", help="gaussian: auto, full, shared, diagonal or spherical."),
    click.option(
        "--shrinkage",
        callback=_number_or_word,
        help="Gaussian: if-singular, auto, or an amount from 0 to 1.",
    ),
    click.option("--ddof", type=float, help="Gaussian: 1 for unbiased covariances."),
    click.option("--class-priors", "priors", metavar="A=P,B=P", help="Gaussian: the class priors."),
)
loss = click.option(
    "--loss",
    metavar="FILE",
    help="Costs: true classes down the first column, actions across the header.",
)
decision = _together(
    loss,
    click.option(
        "--class-priors",
        "priors",
        metavar="A=P,B=P",
        help="The class frequencies where the model is used.",
    ),
    click.option("--threshold", type=float, help="Predict the event at this probability or more."),
)
level = click.option(
    "--level",
    type=float,
    default=0.95,
    help="The probability of each interval. The default is 0.95.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def given(options: dict[str, Any]) -> dict[str, Any]:
    """The options that were typed, as the Python interface takes them."""
    typed = {
        name: value
        for name, value in options.items()
        if value is not None and value is not False and value != ()
    }
    for name, read in (("prior", _prior), ("priors", _class_priors), ("baseline", _baselines)):
        if name in typed:
            typed[name] = read(typed[name])
    return typed


def _prior(texts: Sequence[str]) -> Any:
    from linbayes.core.priors import Prior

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
