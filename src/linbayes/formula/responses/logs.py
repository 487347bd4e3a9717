"""This module recognises a response that is written as a logarithm."""

from __future__ import annotations

from linbayes.formula.expressions import CENSORED, Node


def logged_response(response: Node) -> tuple[str, float] | None:
    """Return y's name and the shift, for log(y + shift) or for bounds that are both logged so."""
    if response.op == "Surv":
        return _logged(response.children[-2].bare)
    if response.op != "between":
        return _logged(response.bare)
    lower, upper = (_logged(side.bare) for side in response.children)
    if lower is None or upper is None or lower[1] != upper[1]:
        return None
    return lower if lower == upper else (f"the value from {lower[0]} to {upper[0]}", lower[1])


def _logged(node: Node) -> tuple[str, float] | None:
    """Return y's name and the shift for log(y + shift), or None for any other expression."""
    if node.op != "log":
        return None
    amount, shift = _amount(node)
    return amount.name, shift


def _amount(node: Node) -> tuple[Node, float]:
    """Return y and the shift, of log(y + shift)."""
    inner = node.children[0].bare
    parts = {part.bare.op: part.bare for part in inner.children}
    if inner.op == "+" and "number" in parts and len(parts) == 2:
        return next(operand for op, operand in parts.items() if op != "number"), parts[
            "number"
        ].value
    return inner, 0.0


def unlogged_response(response: Node) -> str:
    """Return the response as it would be written without its logs, if it has any."""
    if logged_response(response) is None:
        return response.text
    if response.op not in CENSORED:
        amount = _amount(response.bare)[0]
        return amount.text if amount.op == "column" else f"I({amount.text})"
    parts = (
        _amount(child.bare)[0] if child.bare.op == "log" else child for child in response.children
    )
    return f"{response.op}({', '.join(part.text for part in parts)})"


def logged_amount(response: Node) -> Node:
    """Return y, of an uncensored response that is written as log(y + shift)."""
    return _amount(response.bare)[0]
