import ast
from pathlib import Path

import linbayes

PACKAGE = Path(linbayes.__file__).parent


def lines_that_read_op(path):
    nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
    return [node.lineno for node in nodes if isinstance(node, ast.Attribute) and node.attr == "op"]


def test_only_the_formula_package_reads_the_op_of_a_node():
    assert lines_that_read_op(PACKAGE / "formula" / "expressions.py")
    # The package `export` has trees of its own, and never sees a formula's.
    exporting = set((PACKAGE / "export").rglob("*.py"))
    assert not any("linbayes.formula" in path.read_text(encoding="utf-8") for path in exporting)
    readers = {
        str(path.relative_to(PACKAGE)): lines
        for path in set(PACKAGE.rglob("*.py")) - exporting
        if not path.is_relative_to(PACKAGE / "formula") and (lines := lines_that_read_op(path))
    }
    assert not readers
