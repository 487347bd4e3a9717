"""Questions to a model, beside its own predictions."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

import linbayes as lb
from benchmarks.harness import columns, header, labels, peak_megabytes, row, seconds


def run() -> None:
    x, z = columns(1_000_000, 20)
    table = pl.DataFrame(x, [f"x{at}" for at in range(20)]).with_columns(y=labels(z))
    header()
    for name in ("logistic", "bayes-logistic"):
        model = lb.fit("y ~ .", table, name)
        theirs = seconds(partial(model.predict, table, level=0.95))
        for what, options in (
            ("a slope", {}),
            ("two values", {"at": np.quantile(x[:, 0], [0.25, 0.75])}),
        ):
            ours = seconds(partial(model.effects, "x0", table, **options))
            row(f"`effects`, {what}, `{name}`", ours, "`predict` with `level`", theirs, 1 / 3)
    with tempfile.TemporaryDirectory() as folder:
        model.save(saved := Path(folder, "m.json"))
        for copies in (1, 4):
            pl.concat([table] * copies).write_csv(
                path := Path(folder, "rows.csv"), float_precision=4
            )
            peak = peak_megabytes(f"lb.load({str(saved)!r}).effects('x0', {str(path)!r})")
            print(f"\n- From a CSV of {copies},000,000 rows, the process peaks at {peak}.", end="")
    print()
