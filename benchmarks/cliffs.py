"""Models that one change makes far harder, each beside its plainer neighbour."""

from functools import partial
from importlib import import_module

import linbayes as lb
from benchmarks.harness import seconds
from benchmarks.scales import FOLDER, workloads
from benchmarks.shapes import within

# By workload: its neighbour's model and options, and how many times as long it may take.
NEIGHBOURS = {
    "premiums": ("bayes-gamma", {"hurdle": "~ x0 + x1"}, 5),
    "classical_counts": ("bayes-poisson", {}, 2),
    "every_part": ("negbin", {}, 4),
    "imputed_series": ("bayes-linear", {}, 40),
}


def run() -> None:
    if not FOLDER.is_dir():
        print("Skipped: the workloads are not in ../shared/benchmarks.")
        return
    workloads()  # which puts their folder on the path
    large = import_module("large")
    print("| Work | Time | Beside our own | Its time | Ratio | At most |")
    print("|---|---|---|---|---|---|")
    for name, (model, options, most) in NEIGHBOURS.items():
        work = large.WORK[name]
        fit = partial(lb.fit, work.formula, large.table(name))
        ours = seconds(partial(fit, work.model, **work.options), 1.5)
        theirs = seconds(partial(fit, model, **options), 0.5)
        beside = f"`{model}` with " + (f"`{'`, `'.join(options)}`" if options else "no options")
        within(f"`{name}`", ours, beside, theirs, most)
