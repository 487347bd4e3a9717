"""No code asks which class of fit it has: it asks the fit for what it needs."""

import ast
import re

import pytest

from tests.support import ROOT

SOURCE = ROOT / "src" / "linbayes"
BASES = {"Fit", "Outcome", "Predictor", "MeanResponse"}


def asked_classes(tree):
    """Yield the line and name of each class in an isinstance, an issubclass or a match."""
    for node in ast.walk(tree):
        if isinstance(node, ast.MatchClass):
            asked = node.cls
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("isinstance", "issubclass"):
            asked = node.args[1]
        else:
            continue
        for part in ast.walk(asked):
            if isinstance(part, ast.Name | ast.Attribute):
                yield node.lineno, ast.unparse(part).rpartition(".")[2]


def descendants(trees):
    classes = [node for tree in trees for node in tree.body if isinstance(node, ast.ClassDef)]
    names = set(BASES)
    while more := {c.name for c in classes if names & set(map(ast.unparse, c.bases))} - names:
        names |= more
    return names


def test_no_code_asks_the_class_of_a_fit():
    texts = {path: path.read_text(encoding="utf-8") for path in SOURCE.rglob("*.py")}
    defining = [text for path, text in texts.items() if path.parent.name in ("fits", "inference")]
    forbidden = descendants(map(ast.parse, defining))
    assert {"RegressionFit", "GaussianFit", "TwoClasses", "StackedMeans"} <= forbidden
    may_ask = re.compile(
        rf"(isinstance|issubclass|case)\b[\s\S]{{,300}}?\b({'|'.join(forbidden)})\b"
    )
    questions = [
        f"{path.relative_to(SOURCE)}:{line} {name}"
        for path, text in texts.items()
        if may_ask.search(text)
        for line, name in asked_classes(ast.parse(text))
        if name in forbidden
    ]
    assert not questions


@pytest.mark.parametrize(
    "code",
    [
        "isinstance(fit, int | Fit)",
        "issubclass(kind, (int, fits.Fit))",
        "match fit:\n case Fit(): pass",
    ],
)
def test_each_way_of_asking_is_noticed(code):
    assert "Fit" in {name for _, name in asked_classes(ast.parse(code))}
