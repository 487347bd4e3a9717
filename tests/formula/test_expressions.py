import ast
from pathlib import Path

import linbayes

PACKAGE = Path(linbayes.__file__).parent


def lines_that_read_op(path):
    nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
    return [node.lineno for node in nodes if isinstance(node, ast.Attribute) and node.attr == "op"]


def test_only_the_formula_package_reads_the_op_of_a_node():
    assert lines_that_read_op(PACKAGE / "formula" / "expressions.py")
    readers = {
        str(path.relative_to(PACKAGE)): lines
        for path in PACKAGE.rglob("*.py")
        if not path.is_relative_to(PACKAGE / "formula") and (lines := lines_that_read_op(path))
    }
    assert not readers
