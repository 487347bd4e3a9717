"""The current format: its version, its conversion to and from JSON's types, and its JSON Schema.

docs/model-file.schema.json is `json_schema()`.
"""

from __future__ import annotations

import json
from typing import Any

import msgspec

from linbayes.model.state import State
from linbayes.model.storage.model import ModelRecord

Json = dict[str, Any]

FORMAT = "linbayes-model"
VERSION = 4


def to_json(state: State) -> Json:
    """Return a model as the value of a file's key `model`."""
    return msgspec.to_builtins(ModelRecord.of(state))


def from_json(model: Json) -> State:
    """Return the model that such a value holds. A `ValidationError` names any key that is wrong."""
    # Without strictness "inf" is a float, and 120.0, as a JSON tool may write it, is a count.
    return msgspec.convert(model, ModelRecord, strict=False).value()


def json_schema() -> Json:
    """Return the JSON Schema of a whole file."""
    generated = json.dumps(msgspec.json.schema(ModelRecord))
    model = json.loads(generated, object_hook=_as_published)
    number = {"anyOf": [{"type": "number"}, {"enum": ["nan", "inf", "-inf"]}]}
    envelope = {
        "format": {"const": FORMAT},
        "version": {"const": VERSION},
        "written_by": {"type": "string"},
        "checksum": {"type": "string"},
        "model": {"$ref": model["$ref"]},
    }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "type": "object",
        "properties": envelope,
        "required": list(envelope),
        "$defs": {"Number": number} | dict(sorted(model["$defs"].items())),
    }


def _as_published(part: Json) -> Json:
    """Let a number in a generated schema be spelled out, and put a description on one line."""
    if part.get("type") == "number":
        del part["type"]
        part["$ref"] = "#/$defs/Number"
    if "anyOf" in part:  # whose order differs between versions of msgspec
        part["anyOf"].sort(key=json.dumps)
    if "description" in part:
        part["description"] = " ".join(part["description"].split())
    return part
