"""The checksum that shows whether a model file was edited or damaged."""

from __future__ import annotations

import hashlib
import json


def checksum(content: object) -> str:
    """Return a hash of some JSON that re-indenting it or respelling its numbers doesn't change."""
    return digest(_with_one_spelling(content))


def digest(content: object) -> str:
    """Return the SHA-256 of some JSON, written with sorted keys and no spaces."""
    # Each form replaces the last, since a model may be large.
    content = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(content.encode()).hexdigest()


def _with_one_spelling(content: object) -> object:
    """Make every number a float and drop the sign of zero, since a tool may write 120.0 as 120."""
    if isinstance(content, dict):
        return {key: _with_one_spelling(entry) for key, entry in content.items()}
    if isinstance(content, list | tuple):
        return [
            entry + 0.0 if type(entry) is float else _with_one_spelling(entry) for entry in content
        ]
    if isinstance(content, int | float) and not isinstance(content, bool):
        return content + 0.0
    return content
