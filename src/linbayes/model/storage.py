"""The model file: versioned JSON with a checksum."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from linbayes.core.linear.fit import LinearFit
from linbayes.errors import InputError
from linbayes.formula.survey import transform_arguments
from linbayes.model.kinds import CLASSIFIERS, METHODS
from linbayes.model.records import decode, encode
from linbayes.model.state import State
from linbayes.sources.output import replacing

FORMAT = "linbayes-model"
VERSION = 1

Path = str | os.PathLike[str]


def checksum(content: Any) -> str:
    """Of the content, so that re-indenting the file or changing its line ends does no harm."""
    return hashlib.sha256(
        json.dumps(content, sort_keys=True, separators=(",", ":")).encode()
    ).hexdigest()


def write(state: State, path: Path) -> None:
    content = encode(state)
    document = {
        "format": FORMAT,
        "version": VERSION,
        "checksum": checksum(content),
        "model": content,
    }
    with replacing(path) as file:
        file.write(json.dumps(document, allow_nan=False).encode() + b"\n")


@contextmanager
def damage_reported(path: Path) -> Iterator[None]:
    """Whatever goes wrong while a file's content is first used, the file is at fault."""
    try:
        with np.errstate(all="ignore"):
            yield
    except Exception as error:
        raise InputError(
            f"{path} is damaged: its parts don't fit together. Fit the model again."
        ) from error


def read(path: Path) -> State:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            # A data file given by mistake may be huge, so look before reading it all.
            content = file.read(4096)
            document = json.loads(content + file.read() if b"{" in content[:64] else b"null")
    except FileNotFoundError as error:
        raise InputError(f'There is no model file "{path}".') from error
    except OSError as error:
        raise InputError(f"{path} can't be read: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is not a whole model file: it is truncated, or not JSON."
        ) from error
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InputError(
            f"{path} is not a linbayes model file{'' if content else ': it is empty'}."
        )
    version = document.get("version")
    if type(version) is int and version > VERSION:
        raise InputError(
            f"{path} was saved by a newer linbayes (format version {version}; this one reads up to "
            f"{VERSION}). Upgrade linbayes."
        )
    with damage_reported(path):
        intact = (
            type(version) is int
            and version == VERSION
            and document.get("checksum") == checksum(document.get("model"))
        )
    if not intact:
        raise InputError(
            f"{path} was edited or damaged after it was saved: its checksum doesn't match."
        )
    with damage_reported(path):
        state: State = decode(document["model"], State)
    return state


def try_out(state: State) -> None:
    """Use every part once, so that parts which don't fit together fail now."""
    design, fit = state.design, state.fit
    x = np.zeros((1, design.layout.n_slopes))
    if isinstance(fit, LinearFit):
        n_outcomes = fit.predictive(x, ("std", "interval")).shape[1]
    else:
        n_outcomes = fit.log_proba(x).shape[1]
    consistent = (
        type(state.method) is METHODS[state.name]
        and (state.name in CLASSIFIERS) == bool(state.classes) != isinstance(fit, LinearFit)
        and n_outcomes == len(design.layout.outcomes)
        and state.labelled_kinds(state.weights).keys() == design.kinds.keys()
        and all(
            node.text in design.extents
            for node in transform_arguments([*design.formula.factors(), *design.formula.responses])
        )
    )
    if not consistent:
        raise ValueError("inconsistent parts")
