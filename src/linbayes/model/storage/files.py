"""Reading and writing the model file, which is versioned JSON with a checksum."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import msgspec
import numpy as np

from linbayes import __version__
from linbayes.common.notices import Notice, announce
from linbayes.core.families.curves.tangent import CurveLayout
from linbayes.core.fits.fit import of_classes, of_numbers
from linbayes.core.methods import registry
from linbayes.core.summaries.blocks import blank_row
from linbayes.errors import InputError
from linbayes.io.write import replacing
from linbayes.model.responses.causes import CompetingTimes
from linbayes.model.responses.registry import response_of
from linbayes.model.state import State
from linbayes.model.storage.checksum import checksum
from linbayes.model.storage.schema import FORMAT, VERSION, Json, from_json, to_json

Path = str | os.PathLike[str]

FORECASTER = "linbayes-forecaster"  # the format of the other kind of file


def write(state: State, path: Path) -> None:
    """Save a model. An existing file is replaced only once the new one is whole."""
    write_document(to_json(state), path, FORMAT, VERSION)


def write_document(model: Json, path: Path, format_name: str, version: int) -> None:
    """Write some content in the envelope that says what it is, and whether it is whole."""
    document = {
        "format": format_name,
        "version": version,
        "written_by": f"linbayes {__version__}",
        "checksum": checksum(model),
        "model": model,
    }
    with replacing(path) as file:
        file.write(json.dumps(document, allow_nan=False).encode())
        file.write(b"\n")


def read(path: Path) -> State:
    """Open a model that was saved in any format up to the current one."""
    return state_in(read_document(path), path)


def version_of(document: Json, path: Path, newest: int) -> int:
    """Return the version of a file's format, unless it is newer than we can read."""
    with damage_reported(path):
        version = msgspec.convert(document.get("version"), int, strict=False)
    if version > newest:
        raise InputError(
            f"{path} was saved by a newer linbayes (format version {version}; this one reads up to "
            f"{newest}). Upgrade linbayes."
        )
    return version


def state_in(document: Json, path: Path) -> State:
    """Return the model that a parsed file holds."""
    version = version_of(document, path, VERSION)
    model = checked(document, path) if version == VERSION else _migrated(document, version, path)
    with damage_reported(path):
        state = from_json(model)
        _try_out(state)
    return state


@contextmanager
def damage_reported(path: Path) -> Iterator[None]:
    """Blame the file for whatever goes wrong while its content is first used."""
    try:
        with np.errstate(all="ignore"):
            yield
    except msgspec.ValidationError as error:
        raise InputError(f"{path} is damaged. {error}. Fit the model again.") from error
    except Exception as error:
        raise InputError(
            f"{path} is damaged: its parts don't fit together. Fit the model again."
        ) from error


def read_document(path: Path) -> Json:
    """Parse a file, and make sure that it claims to be a model file."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            # A data file given by mistake may be huge, so look before reading it all.
            start = file.read(4096)
            # Unlike msgspec's parser, this one takes the encodings that an editor may save in.
            document = json.loads(start + file.read()) if b"{" in start[:64] else None
    except FileNotFoundError as error:
        raise InputError(f'There is no model file "{path}".') from error
    except OSError as error:
        raise InputError(f"{path} can't be read: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is not a whole model file: it is truncated, or not JSON."
        ) from error
    if not isinstance(document, dict) or document.get("format") not in (FORMAT, FORECASTER):
        raise InputError(f"{path} is not a linbayes model file{'' if start else ': it is empty'}.")
    return document


def _edited(path: Path) -> InputError:
    return InputError(
        f"{path} was edited or damaged after it was saved: its checksum doesn't match."
    )


def checked(document: Json, path: Path) -> Json:
    """Return the model in a file of the current format, if its checksum matches."""
    with damage_reported(path):
        if document.get("checksum") == checksum(document.get("model")):
            return document["model"]
    raise _edited(path)


def _migrated(document: Json, version: int, path: Path) -> Json:
    """Check a file of an earlier format, and return its model in the current one."""
    from linbayes.model.storage import migrations

    model = document.get("model")
    with damage_reported(path):
        is_intact = document.get("checksum") == migrations.checksum_in(version, model)
        may_be_intact = is_intact or migrations.checksum_is_void(version, model)
    if not may_be_intact:
        raise _edited(path)
    if not is_intact:
        text = (
            f"A JSON tool has respelled the numbers in {path}, so the checksum of format {version} "
            "can't show whether it was edited too. Save it again for one that can."
        )
        announce([Notice("data", text)])
    with damage_reported(path):
        return migrations.migrate(version, document["model"])


def _try_out(state: State) -> None:
    """Use every part once, so that parts which don't fit together fail now."""
    if state.causes:
        _try_out_causes(state)
        return
    design, rows = state.design, blank_row(state.design.layout)
    if isinstance(layout := design.layout, CurveLayout):
        rows = layout.at_greatest_inputs(rows)
    if design.classes:
        n_outcomes = of_classes(state.fit).log_proba(rows).shape[1]
    else:
        predictives = of_numbers(state.fit).predictives(rows)
        for predictive in predictives:
            predictive.std()
            predictive.interval(0.9)
        n_outcomes = len(predictives)
    consistent = (
        registry.MODELS[state.name].classifies == bool(state.classes)
        and response_of(state).has_classes == bool(design.classes)
        and n_outcomes == len(state.layout.outcomes)
        and state.labelled_kinds(state.weights).keys() == design.kinds.keys()
        and all(node.text in design.extents for node in design.arguments())
        and state.training_ranges.keys() <= set(design.measured)
    )
    if not consistent:
        raise ValueError("inconsistent parts")


def _try_out_causes(state: State) -> None:
    """Use each cause's hazard, and then all of them together."""
    for cause in state.causes:
        _try_out(cause)
    if state.design.statuses is None or state.cause_names != state.design.statuses.events:
        raise ValueError("inconsistent causes")
    blanks = tuple(blank_row(cause.design.layout) for cause in state.causes)
    for _, incidences in CompetingTimes(state).hazards.tiles(replace(blanks[0], further=blanks)):
        incidences.intervals(np.zeros(1), np.ones(1), 0.9)
