"""The model file: versioned JSON with a checksum."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from linbayes import __version__
from linbayes.core.common.notices import Notice, announce
from linbayes.core.fits.fit import of_classes, of_numbers
from linbayes.core.methods import registry
from linbayes.core.summaries.blocks import blank_row
from linbayes.errors import InputError
from linbayes.model.file.migrations import MIGRATIONS
from linbayes.model.file.schema import FORMAT, MODEL, VERSION
from linbayes.model.file.shapes import COUNT
from linbayes.model.state import State
from linbayes.sources.output import replacing

Path = str | os.PathLike[str]

_ANY_SPELLING = 3  # the first format whose checksum is of numbers, and not of their spelling


def _leaves(content: Any) -> Iterator[Any]:
    if isinstance(content, dict | list):
        for part in content.values() if isinstance(content, dict) else content:
            yield from _leaves(part)
    else:
        yield content


def _one_spelling(content: Any) -> Any:
    """JSON has one kind of number, so a tool may write 120.0 as 120, and -0.0 as 0."""
    if isinstance(content, dict):
        return {key: _one_spelling(part) for key, part in content.items()}
    if isinstance(content, list):
        return [part + 0.0 if type(part) is float else _one_spelling(part) for part in content]
    return content + 0.0 if type(content) in (int, float) else content


def checksum(content: Any, version: int = VERSION) -> str:
    """Of the content, so that re-indenting the file or respelling its numbers does no harm."""
    content = content if version < _ANY_SPELLING else _one_spelling(content)
    # Each form replaces the last, since a model may be large.
    content = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(content.encode()).hexdigest()


def _respelled(content: Any) -> bool:
    """We write some whole numbers with a point and some without. A JSON tool writes one way."""
    numbers = (leaf for leaf in _leaves(content) if type(leaf) in (int, float))
    return len({type(number) for number in numbers if abs(number) < 1e15 and number % 1 == 0}) == 1


def write(state: State, path: Path) -> None:
    content = MODEL.write(state)
    document = {
        "format": FORMAT,
        "version": VERSION,
        "written_by": f"linbayes {__version__}",
        "checksum": checksum(content),
        "model": content,
    }
    with replacing(path) as file:
        file.write(json.dumps(document, allow_nan=False).encode())
        file.write(b"\n")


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
    version: Any = document.get("version")
    if type(version) in (int, float) and version > VERSION:
        raise InputError(
            f"{path} was saved by a newer linbayes (format version {version}; this one reads up to "
            f"{VERSION}). Upgrade linbayes."
        )
    with damage_reported(path):
        model: Any = document.get("model")
        version = COUNT.read(version)
        intact = document.get("checksum") == checksum(model, version)
        unchecked = not intact and version < _ANY_SPELLING and _respelled(model)
    if unchecked:
        text = (
            f"A JSON tool has respelled the numbers in {path}, so the checksum of format {version} "
            "can't show whether it was edited too. Save it again for one that can."
        )
        announce([Notice("data", text)])
    elif not intact:
        raise InputError(
            f"{path} was edited or damaged after it was saved: its checksum doesn't match."
        )
    with damage_reported(path):
        for earlier in range(version, VERSION):
            model = MIGRATIONS[earlier](model)
        state: State = MODEL.read(model)
        _try_out(state)
    return state


def _try_out(state: State) -> None:
    """Use every part once, so that parts which don't fit together fail now."""
    design, rows = state.design, blank_row(state.design.layout)
    if design.classes:
        n_outcomes = of_classes(state.fit).log_proba(rows).shape[1]
    else:
        n_outcomes = len(
            [(law.std(), law.interval(0.9)) for law in of_numbers(state.fit).laws(rows)]
        )
    consistent = (
        registry.MODELS[state.name].classifies == bool(state.classes)
        and n_outcomes == len(state.layout.outcomes)
        and state.labelled_kinds(state.weights).keys() == design.kinds.keys()
        and all(node.text in design.extents for node in design.arguments())
        and state.reach.keys() <= set(design.measured)
    )
    if not consistent:
        raise ValueError("inconsistent parts")
