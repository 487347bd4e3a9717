"""The default classifiers on six public tables, beside scikit-learn's, tuned in five folds."""

import runpy
from pathlib import Path

import numpy as np

SHARED = Path(__file__).resolve().parents[2] / "shared"


def run() -> None:
    if not (SHARED / "data" / "classes").is_dir():
        print("(The tables are not in ../shared/data/classes.)")
        return
    class_scores = runpy.run_path(str(SHARED / "benchmarks" / "accuracy.py"))["class_scores"]
    print("| Model | Table | Log loss | The peer's | Ratio | Overstated | Time | The peer's |")
    print("|---|---|---|---|---|---|---|---|")
    for model in ("gaussian", "bayes-logistic"):
        # The first run pays for both sides' imports.
        runs = [class_scores(SHARED / "data" / "classes", model) for _ in range(3)]
        scores = runs[0].assign(
            **{k: np.min([r[k] for r in runs], 0) for k in ("ours_s", "peer_s")}
        )
        scores["ratio"] = scores["ours"] / scores["peer"]
        for name, row in scores.iterrows():
            figures = "{ours:.3f} | {peer:.3f} | {ratio:.2f} | {overstated:.3f}".format(**row)
            print(
                f"| {model} | {name} | {figures} | {row['ours_s']:.3f} s | {row['peer_s']:.2f} s |"
            )
        mean = np.exp(np.log(scores["ratio"]).mean())
        ours, peer = scores[["ours_s", "peer_s"]].sum()
        print(f"| {model} | all | | | {mean:.3f} | | {ours:.2f} s | {peer:.2f} s |")
