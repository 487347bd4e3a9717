"""Write the golden files of the current format: `python -m tests.model.storage.write_golden`.

A golden file holds a saved model, some new rows, and what the model then said of them. Those that
a release has shipped are listed with their hashes in `golden/released.sha256`, and are never
written again.
"""

import gzip
import hashlib
import json
import re
import tempfile
import warnings
from pathlib import Path

import click

import linbayes as lb
from linbayes.model.forecasting import storage as forecaster_storage
from linbayes.model.storage import schema
from tests.model.storage.catalogue import CASES, FORECASTS, N_NEW_ROWS, ForecastCase

GOLDEN = Path(__file__).parent / "golden"
RELEASED = "released.sha256"
# Each case by its file's path within the folder. A forecaster's format has a version of its own.
FILES = {f"{schema.VERSION}/{name}.json.gz": case for name, case in CASES.items()} | {
    f"forecasters/{forecaster_storage.VERSION}/{name}.json.gz": case
    for name, case in FORECASTS.items()
}


def digest(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def released(folder):
    """Return the hash of each released file, by its path within the folder."""
    lines = (folder / RELEASED).read_text().splitlines()
    return {name: found for found, name in map(str.split, lines)}


def _saved(model):
    """Return a model's file as JSON, and the model that loading it gives."""
    with tempfile.TemporaryDirectory() as folder:
        model.save(path := Path(folder, "model.json"))
        return json.loads(path.read_text()), lb.load(path)


def _can_update(model, rows):
    try:
        model.update(rows)
    except lb.InputError:
        return False
    return True


def _of_model(case):
    model = case.fitted()
    file, loaded = _saved(model)
    table = case.table(seed=1).head(N_NEW_ROWS)
    words = re.findall(r"\w+", f"{case.formula} {case.options}")
    rows = table.select(name for name in table.columns if name in words).to_dict(as_series=False)
    return {
        "file": file,
        "rows": rows,
        "predicted": model.predict(rows).to_dict(as_series=False),
        "terms": model.coefficients().to_dict(as_series=False),
        "statistics": list(model.stats),
        "updates": _can_update(loaded, rows),
    }


def _of_forecaster(case):
    forecaster, future = case.fitted(), case.future()
    predicted = forecaster.predict(N_NEW_ROWS, data=future).drop("day")
    return {
        "file": _saved(forecaster)[0],
        "ahead": N_NEW_ROWS,
        "rows": future,
        "predicted": predicted.to_dict(as_series=False),
    }


def write(folder, name):
    """Fit one case and write its file, unless a release has shipped that file."""
    if name in released(folder):
        raise click.ClickException(f"{name} was released, so it must stay as it is.")
    case = FILES[name]
    with warnings.catch_warnings(action="ignore", category=lb.DataWarning):
        golden = _of_forecaster(case) if isinstance(case, ForecastCase) else _of_model(case)
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    text = json.dumps(golden, separators=(",", ":"))
    (folder / name).write_bytes(gzip.compress(text.encode(), mtime=0))


def mark_released(folder):
    """Add every file that isn't listed to the released ones. Those that are keep their hashes."""
    found = {path.relative_to(folder).as_posix(): digest(path) for path in folder.rglob("*.*")}
    hashes = found | released(folder)
    del hashes[RELEASED]
    (folder / RELEASED).write_text("".join(f"{hashes[name]}  {name}\n" for name in sorted(hashes)))


@click.command()
@click.argument("names", nargs=-1, type=click.Choice([*CASES, *FORECASTS]), metavar="[CASE]...")
@click.option("--release", is_flag=True, help="Write nothing, and mark the files as released.")
def main(names, release):
    """Write the files of these cases, or else of all the cases that have not been released."""
    if release:
        mark_released(GOLDEN)
        return
    for file in FILES:
        is_named = Path(file).name.removesuffix(".json.gz") in names
        if is_named or not (names or file in released(GOLDEN)):
            write(GOLDEN, file)
            click.echo(f"{file}: {(GOLDEN / file).stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
