"""Records that name their classes in text."""

import pkgutil

from linbayes.model.storage import model  # noqa: F401
from linbayes.model.storage.records import _RECORDS


def test_each_name_is_where_its_class_is_defined():
    named = [name for name, record in _RECORDS.items() if isinstance(record.holds, str)]
    assert named
    for name in named:
        held = pkgutil.resolve_name(name)
        assert f"{held.__module__}:{held.__qualname__}" == name
