"""No code outside `core.factors` reads a factor's blocks, but for the model file's record."""

import ast
from pathlib import Path

import linbayes

SOURCE = Path(linbayes.__file__).parent
BLOCKS = {
    *("dense_block", "level_blocks", "of_dense_block", "of_level_blocks", "dense_places"),
    *("eliminated", "eliminated_levels", "eliminated_shape", "eliminated_roots", "outer_levels"),
    *("dense_roots", "dense_precision", "dense_times", "dense_transposed_times", "on_both_sides"),
}
BUILT_FROM_BLOCKS = {"Coefficients", "Structure", "Owners", "ArrangedPrior"}


def names_of_blocks(text):
    """Return the attributes, keywords and constructors in some code that show blocks."""
    names = set()
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Attribute):
            names |= {node.attr} & BLOCKS
        elif isinstance(node, ast.Call):
            names |= {keyword.arg for keyword in node.keywords} & BLOCKS
            names |= {getattr(node.func, "id", None)} & BUILT_FROM_BLOCKS
    return names


def test_only_the_package_sees_blocks():
    inside, outside = set(), {}
    for path in SOURCE.rglob("*.py"):
        text, name = path.read_text(encoding="utf-8"), path.relative_to(SOURCE).as_posix()
        if not any(word in text for word in BLOCKS | BUILT_FROM_BLOCKS):
            continue
        names = names_of_blocks(text)
        if name.startswith("core/factors/") or name == "model/storage/factors.py":
            inside |= names
        elif names:
            outside[name] = names
    assert not outside
    assert inside == BLOCKS | BUILT_FROM_BLOCKS  # so a renamed block can't slip out unseen
