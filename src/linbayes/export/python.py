"""A tree is written as one Python function from a row to a number.

Its code holds only names of our own and numbers. Columns' names, labels and tables are kept apart
from it as data, so nothing that a formula or a model file holds is ever compiled.
"""

from __future__ import annotations

import inspect
from collections import ChainMap, Counter
from collections.abc import Callable, Mapping
from itertools import count
from pprint import pformat
from typing import Any, NamedTuple

from linbayes.errors import InputError
from linbayes.export import runtime
from linbayes.export.tree import ALWAYS, COMPARISONS, Cell, Expression, n_slots

Scorer = Callable[[Mapping[str, Any]], float | None]

_DEEPEST = 24  # brackets within one line
_OPERATORS = ("+", "-", "*", "and", "or", *COMPARISONS)
_CALLS = ("abs", "exp", "log", "sqrt", "sin", "cos", "atan", "power")


class _Code(NamedTuple):
    text: str
    depth: int = 0  # which is 0 for a name or a number


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


class _Writer:
    """This writes the function's lines. What is used twice is given a variable."""

    def __init__(self, root: Expression) -> None:
        self.data: dict[str, object] = {}
        self._numbers = count(1)
        self._lines: list[str] = []
        self._known: ChainMap[Expression, _Code] = ChainMap()
        nodes = list(root.walk())
        self._uses = Counter(part for node in nodes for part in node.arguments)
        reading = self._reading([node for node in nodes if node.op == "cell"])
        answer = self._code(root).text
        body = [*reading, *self._lines, f"return {answer}"]
        self.source = "\n".join(["def score(row):", *_indented(body), ""])

    def _datum(self, kind: str, value: object) -> str:
        name = f"{kind}_{next(self._numbers)}"
        self.data[name] = value
        return name

    def _reading(self, cells: list[Expression]) -> list[str]:
        """Return the lines that take each cell from the row."""
        fetching, converting = [], []
        for node in cells:
            cell: Cell = node.value
            column, variable = self._datum("COLUMN", cell.column), f"x{next(self._numbers)}"
            self._known[node] = _Code(variable)
            fetching.append(
                f"{variable} = row.get({column})"
                if cell.optional
                else f"{variable} = row[{column}]"
            )
            line = f"{variable} = {_READERS[cell.reading]}({variable}, {column})"
            if cell.reading == "number":  # x - x is NaN, and so true, unless x is finite
                unready = f"type({variable}) is not float or {variable} - {variable}"
                converting += [f"if {unready}:", *_indented([line])]
            else:
                converting.append(line)
        if not fetching:
            return []
        absent = 'raise ValueError(f"The row has no {error}. Give None for an empty cell.")'
        handler = ["except KeyError as error:", *_indented([f"{absent} from None"])]
        return ["try:", *_indented(fetching), *handler, *converting]

    def _variable(self, node: Expression) -> str:
        """Return a name or a number that holds the node's value from here on."""
        code = self._code(node)
        return self._assigned(node, code).text if code.depth else code.text

    def _assigned(self, node: Expression, code: _Code) -> _Code:
        self._known[node] = variable = _Code(f"v{next(self._numbers)}")
        self._lines.append(f"{variable.text} = {code.text}")
        return variable

    def _code(self, node: Expression) -> _Code:
        if node in self._known:
            return self._known[node]
        code = self._new_code(node)
        if code.depth and (self._uses[node] > 1 or code.depth > _DEEPEST):
            return self._assigned(node, code)
        self._known[node] = code
        return code

    def _new_code(self, node: Expression) -> _Code:
        op, arguments = node.op, node.arguments
        if node is ALWAYS or op == "null":
            return _Code("True" if node is ALWAYS else "None")
        if op == "constant":
            return _Code(repr(float(node.value)))
        if op in ("shared", "cases"):
            return self._code(arguments[0])
        if op == "if":
            return self._choice(*arguments)
        if op in ("min", "max"):
            a, b = map(self._variable, arguments)
            return _Code(f"({a} if {a} {'<' if op == 'min' else '>'} {b} else {b})", 1)
        if op == "present":
            cell = self._variable(arguments[0])
            is_text = arguments[0].value.reading == "text"
            return _Code(f'({cell} != "")' if is_text else f"({cell} == {cell})", 1)
        codes = list(map(self._code, arguments))
        text = self._applied(node, [code.text for code in codes])
        return _Code(text, 1 + max(code.depth for code in codes))

    def _applied(self, node: Expression, texts: list[str]) -> str:
        """Write an operation on arguments that are already written."""
        op, first = node.op, texts[0]
        if op in _OPERATORS:
            return f"({f' {op} '.join(texts)})"
        if op in _CALLS:
            return f"{op}({', '.join(texts)})"
        if op == "/":
            divisor = node.arguments[1]
            is_safe = divisor.is_constant and not divisor.equals(0)
            return f"({first} / {texts[1]})" if is_safe else f"({first} / ({texts[1]} or nan))"
        if op == "floor":
            return f"({first} // 1.0)"
        if op == "normal_cdf":
            return f"(0.5 * erfc({-(0.5**0.5)!r} * {first}))"
        if op == "table":
            return self._datum("TABLE", node.value.tolist()) + "".join(f"[{at}]" for at in texts)
        last = n_slots(node) - 1
        if op == "cross":
            return f"{self._datum('SLOTS', node.value)}.get(({', '.join(texts)},), {last})"
        if op == "interval":
            side = "left" if node.value.edge_is_below else "right"
            slot = f"bisect_{side}({self._datum('EDGES', node.value.edges)}, {first})"
        else:
            assert op == "match"
            slots = {key: at for at, key in enumerate(node.value)}
            slot = f"{self._datum('SLOTS', slots)}.get({first}, {last - 1})"
        return slot if node.arguments[1] is ALWAYS else f"({slot} if {texts[1]} else {last})"

    def _choice(self, condition: Expression, then: Expression, otherwise: Expression) -> _Code:
        """Write a choice, which computes only what its chosen branch needs."""
        test = self._code(condition)
        of_otherwise = set(otherwise.walk())
        for part in then.walk():
            if part in of_otherwise and self._uses[part] > 1:
                self._code(part)
        (first_lines, first), (second_lines, second) = map(self._branch, (then, otherwise))
        if not first_lines and not second_lines:
            depth = 1 + max(test.depth, first.depth, second.depth)
            return _Code(f"({first.text} if {test.text} else {second.text})", depth)
        variable = f"v{next(self._numbers)}"
        self._lines += [
            f"if {test.text}:",
            *_indented([*first_lines, f"{variable} = {first.text}"]),
            "else:",
            *_indented([*second_lines, f"{variable} = {second.text}"]),
        ]
        return _Code(variable)

    def _branch(self, node: Expression) -> tuple[list[str], _Code]:
        """Write one branch apart, since its variables exist only if it is taken."""
        outer = self._lines, self._known
        self._lines, self._known = [], self._known.new_child()
        code, lines = self._code(node), self._lines
        self._lines, self._known = outer
        return lines, code


_READERS = {
    reading: f"read_{reading.replace(' ', '_')}"
    for reading in ("number", "boolean", "date", "local date", "text", "code")
}


def scorer(root: Expression) -> Scorer:
    """Compile the function, and hand it its data."""
    writer = _Writer(root)
    namespace: dict[str, Any] = vars(runtime) | writer.data
    exec(compile(writer.source, "<linbayes scorer>", "exec"), namespace)
    compiled: Scorer = namespace["score"]

    def score(row: Mapping[str, Any]) -> float | None:
        """Return the model's answer for a row, which gives a value for each column."""
        try:
            return compiled(row)
        except ValueError as error:
            raise InputError(str(error)) from None
        except (TypeError, AttributeError):
            raise InputError('A scorer takes one row as a dict, such as {"age": 54}.') from None

    return score


def module_text(root: Expression, about: Mapping[str, str]) -> str:
    """Write a module that needs only the standard library. `about` describes the model."""
    writer = _Writer(root)
    summary = '"""score(row) gives a fitted model\'s answer for a dict, or None if it has none."""'
    helpers = inspect.getsource(runtime).partition("\n")[2].strip()
    data = (
        f"{name} = {pformat(value, width=90, compact=True, sort_dicts=False)}"
        for name, value in {"MODEL": dict(about), **writer.data}.items()
    )
    return "\n\n\n".join([f"{summary}\n\n{helpers}", "\n".join(data), writer.source])
