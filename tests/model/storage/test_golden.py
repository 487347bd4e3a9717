"""The golden files cover all that can be saved, and the released ones never change.

`test_files.py` opens each model's file, and compares its answers with those that were kept.
"""

import dataclasses
import gzip
import json
import re
from functools import cache

import click
import msgspec
import polars as pl
import pytest

import linbayes as lb
from linbayes.core.factors.registry import KINDS
from linbayes.core.families.curves.named import NAMED_CURVES
from linbayes.core.families.registry import PROBABILITY_LINKS
from linbayes.core.methods.registry import MODELS
from linbayes.core.priors.registry import PROCESSES
from linbayes.formula.terms.kinds import TERMS
from linbayes.model.forecasting import storage as forecaster_storage
from linbayes.model.storage import schema
from linbayes.model.storage.model import ModelRecord
from tests.model.storage.write_golden import (
    FILES,
    GOLDEN,
    RELEASED,
    digest,
    mark_released,
    released,
    write,
)
from tests.support import same_tables

REMEDY = "Add a case to catalogue.py, and run `python -m tests.model.storage.write_golden`."
pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")


def opened(path):
    return json.loads(gzip.decompress(path.read_bytes()))


def parts(value):
    """Yield a record and every record within it."""
    if isinstance(value, msgspec.Struct):
        yield value
        value = msgspec.structs.astuple(value)
    elif dataclasses.is_dataclass(value):
        yield value
        value = vars(value)
    if isinstance(value, dict | list | tuple):
        for entry in value.values() if isinstance(value, dict) else value:
            if not isinstance(entry, int | float):
                yield from parts(entry)


@cache
def records_in(folder, outermost):
    """Return every record in the golden files of one folder."""
    contents = [opened(path)["file"]["model"] for path in (GOLDEN / folder).glob("*.json.gz")]
    return list(parts(msgspec.convert(contents, list[outermost], strict=False)))


def saved(key):
    """Return the words that this key holds in any record of the current format."""
    values = (getattr(record, key, None) for record in records_in(str(schema.VERSION), ModelRecord))
    return {value for value in values if isinstance(value, str)}


def test_every_case_has_its_file():
    assert [name for name in FILES if not (GOLDEN / name).exists()] == [], REMEDY


@pytest.mark.parametrize(
    ("folder", "outermost"),
    [
        (str(schema.VERSION), ModelRecord),
        (f"forecasters/{forecaster_storage.VERSION}", forecaster_storage._File),
    ],
    ids=["models", "forecasters"],
)
def test_every_record_has_a_file(folder, outermost):
    definitions = msgspec.json.schema(outermost)["$defs"]
    names = {name for name, definition in definitions.items() if "properties" in definition}
    assert outermost.__name__ in names
    assert names - {type(each).__name__ for each in records_in(folder, outermost)} == set(), REMEDY


def test_every_model_link_and_kind_of_factor_has_a_file():
    assert MODELS.keys() - saved("name") == set(), REMEDY
    assert PROBABILITY_LINKS.keys() - saved("link") == set(), REMEDY
    assert KINDS.keys() - saved("factor") == set(), REMEDY


def test_every_term_has_a_file():
    called = set(re.findall(r"(\w+)\(", " ".join(saved("formula"))))
    # The parser makes some terms of others, and those have no function of their own.
    functions = {name for name in [*TERMS, *PROCESSES, *NAMED_CURVES] if name.isidentifier()}
    assert functions - called == set(), REMEDY


@pytest.mark.parametrize(
    "path",
    sorted(GOLDEN.glob("forecasters/*/*")),
    ids=lambda path: f"{path.parent.name}-{path.name}",
)
def test_a_forecasters_file_still_opens_whole(path, tmp_path):
    golden = opened(path)
    (tmp_path / "f.json").write_text(json.dumps(golden["file"]))
    found = lb.load(tmp_path / "f.json").predict(golden["ahead"], data=golden["rows"])
    then = found.select(list(golden["predicted"]))
    same_tables(then, pl.DataFrame(golden["predicted"], schema=then.schema), 1e-7)


def test_the_released_files_are_as_they_were():
    hashes = released(GOLDEN)
    assert {name: digest(GOLDEN / name) for name in hashes} == hashes
    for version in range(1, schema.VERSION):
        files = {f"{version}/{path.name}" for path in (GOLDEN / str(version)).iterdir()}
        assert files <= hashes.keys()


def test_a_file_is_written_again_only_until_it_is_released(tmp_path):
    name = f"{schema.VERSION}/ols.json.gz"
    (tmp_path / RELEASED).touch()
    write(tmp_path, name)
    write(tmp_path, name)
    mark_released(tmp_path)
    (tmp_path / name).write_text("edited")
    with pytest.raises(click.ClickException, match="was released"):
        write(tmp_path, name)
    assert (tmp_path / name).read_text() == "edited"
    mark_released(tmp_path)  # which must not bless the edit
    assert released(tmp_path)[name] != digest(tmp_path / name)
