"""Gaussian classifiers on 500,000 x 100 with 5 classes."""

from functools import partial

import numpy as np
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis

import linbayes as lb
from benchmarks.harness import columns, fastest, header, labels, row, seconds


def run() -> None:
    header()
    x, z = columns(500_000, 100)
    y = labels(z, 5)
    # Its default tolerance is absolute, and rejects columns in small units.
    quadratic = {s: QuadraticDiscriminantAnalysis(solver=s, tol=1e-12) for s in ("svd", "eigen")}
    linear = {s: LinearDiscriminantAnalysis(solver=s) for s in ("svd", "lsqr", "eigen")}
    for name, covariance, peers, target in [
        ("LDA", "shared", linear, 5),
        ("QDA", "full", quadratic, 5),
    ]:
        model = lb.GaussianClassifier(covariance=covariance)
        ours, expected = seconds(partial(model.fit, x, y)), model.predict_proba(x[:100])
        found = fastest(
            {f"{name}, {solver}": [partial(peer.fit, x, y)] for solver, peer in peers.items()},
            lambda peer, expected=expected: np.allclose(
                peer.predict_proba(x[:100]), expected, atol=1e-4
            ),
        )
        row(f"{name} fit", ours, *found, target)
    theirs = min(seconds(partial(peer.predict_proba, x)) for peer in quadratic.values())
    row("QDA `predict_proba`", seconds(lambda: model.predict_proba(x)), "QDA", theirs, 6)
