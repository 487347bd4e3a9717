"""All that is known of earlier formats: their checksums, and a step from each to the next.

The steps work on plain JSON, so no class of the engine is involved. They supply whatever an
earlier format lacks, so that the records read only the current one.
"""

from __future__ import annotations

from collections.abc import Iterator

from linbayes.model.storage.checksum import checksum, digest
from linbayes.model.storage.migrations.format_1 import to_format_2
from linbayes.model.storage.migrations.format_2 import to_format_3
from linbayes.model.storage.migrations.format_3 import to_format_4
from linbayes.model.storage.migrations.plain_json import Json
from linbayes.model.storage.schema import VERSION

_STEPS = {1: to_format_2, 2: to_format_3, 3: to_format_4}  # by the version that each starts from
_HASHED_AS_SPELLED = (1, 2)  # the formats whose checksum tells 120 from 120.0
_WRITTEN_IN_FULL = 1e15  # whole numbers below this have no exponent, in any JSON tool


def migrate(version: int, model: Json) -> Json:
    """Return a model of this format in the current one."""
    for earlier in range(version, VERSION):
        model = _STEPS[earlier](model)
    return model


def checksum_in(version: int, model: object) -> str:
    """Return the checksum that a file of this format has for a model."""
    return digest(model) if version in _HASHED_AS_SPELLED else checksum(model)


def checksum_is_void(version: int, model: object) -> bool:
    """Say whether a JSON tool has respelled numbers whose spelling the format's checksum covers.

    We write some whole numbers with a point and some without. A tool writes them all one way.
    """
    if version not in _HASHED_AS_SPELLED:
        return False
    whole = (number for number in _numbers(model) if number % 1 == 0)
    return len({type(number) for number in whole if abs(number) < _WRITTEN_IN_FULL}) == 1


def _numbers(content: object) -> Iterator[float]:
    if isinstance(content, dict | list):
        for entry in content.values() if isinstance(content, dict) else content:
            yield from _numbers(entry)
    elif isinstance(content, int | float) and not isinstance(content, bool):
        yield content
