"""Groups and smooths, beside lme4 and mgcv. Reading the table is timed for neither side."""

import shutil
import subprocess
import tempfile
from functools import partial
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

import linbayes as lb
from benchmarks.harness import duration, header, peak_megabytes, row, seconds
from tests.support import SHARED

FOLDER = SHARED.parent / "benchmarks"
RACES = [
    ("slopes", "lmer", "reml", 15),
    ("crossed", "lmer", "reml", 2.5),
    ("binary", "glmer", "bayes-logistic", 8),
    ("smooths", "bam", "reml", 4),
]


def workloads() -> Any:
    spec = spec_from_file_location("workloads", FOLDER / "workloads.py")
    spec.loader.exec_module(module := module_from_spec(spec))
    return module


def by_peer(name: str, peer: str, table: Any) -> list[float] | None:
    """Its seconds, and two estimates. None where R or its package is absent."""
    if not shutil.which("Rscript"):
        return None
    with tempfile.TemporaryDirectory() as folder:
        table.write_csv(path := Path(folder) / f"{name}.csv")
        command = ["Rscript", FOLDER / "peers.R", path, peer]
        done = subprocess.run(command, capture_output=True, text=True)
    return None if done.returncode else list(map(float, done.stdout.split()))


def estimates(model: lb.Model) -> tuple[float, float]:
    if "edf" in model.stats:
        return model.stats["sigma"], 1 + sum(model.stats["edf"].values())
    return model.coefficients().filter(term="x0")["estimate", "std_error"].row(0)


def megabytes(name: str, model: str) -> str:
    """The peak of a whole process, which makes the table too."""
    return peak_megabytes(
        "from benchmarks.multilevel import workloads\n"
        f"lb.fit(workloads().FORMULAS[{name!r}], workloads().table({name!r}), {model!r})"
    )


def run() -> None:
    if not FOLDER.is_dir():
        print("Skipped: the workloads are not in ../shared/benchmarks.")
        return
    made, notes = workloads(), []
    header()
    for name, peer, model, target in RACES:
        table = made.table(name)
        fit = partial(lb.fit, made.FORMULAS[name], table)
        ours, theirs = seconds(partial(fit, model), 4), by_peer(name, peer, table)
        if theirs is None:
            print(
                f"| {name}, `{model}` | {duration(ours)} | skipped: R or its package is absent | | "
                "| |"
            )
        else:
            row(f"{name}, `{model}`", ours, peer, theirs[0], target)
            pairs = zip(estimates(fit(model)), theirs[1:], strict=True)
            notes.append(f"{name}: " + ", ".join(f"{a:.5g} (theirs {b:.5g})" for a, b in pairs))
        notes.append(f"{name}: `{model}` peaks at {megabytes(name, model)}")
        if model == "reml":
            ratio = seconds(partial(fit, "bayes-linear"), 4) / ours
            peak = megabytes(name, "bayes-linear")
            notes.append(
                f"{name}: `bayes-linear` takes {ratio:.2f} x as long (at most 2.5), in {peak}"
            )
    fit = partial(lb.fit, made.FORMULAS["slopes"], model="reml")
    usual = seconds(partial(fit, made.table("slopes")), 4)
    made.SIZES["slopes"] = tuple(10 * size for size in made.SIZES["slopes"])
    ratio = seconds(partial(fit, made.table("slopes")), 12) / usual
    notes.append(f"Ten times the rows and groups of slopes: {ratio:.1f} x the time (at most 12)")
    print("", *(f"- {note}." for note in notes), sep="\n")
