"""Putting a rule's refusal in the user's terms."""

from __future__ import annotations

import ast
import re
import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any

from ..runtime.call_sites import callee_name, running_expression
from ..runtime.errors import Operand, OperatorError
from ..runtime.locations import BOUNDARY, USER, Scope, classify, location_of_frame, module_of, user_frame
from .calls import named_arguments
from .layout import Layout
from .operators import Family, Operator, Returns
from .tape import Node, Value
from .trees import layouts_in

_MAX_OPERANDS = 8
_SYNTAX = {ast.MatMult: "matmul", ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div"}
_REARRANGEMENTS = (Family.CLONE, Family.CONVERSION)


def add_context(
    error: OperatorError,
    operator: Operator,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    inputs: Sequence[Value],
    tape: Sequence[Node],
    scope: Scope | None,
) -> None:
    if error.operator is not None:
        return
    caller = _caller(sys._getframe(1))
    frame = user_frame(caller) or caller
    names = [
        name if type(arg) is Layout else f"{name}[{position}]"
        for name, arg in named_arguments(operator, args, kwargs)
        for position in range(len(layouts_in(arg)))
    ]
    error.operator = operator.name.partition(".")[0]
    error.place = location_of_frame(frame, scope)
    # Composite functions reach a product with its operands reshaped, transposed or copied.
    if operator.is_product and caller is not None and (called := called_name(caller)):
        inputs = [_as_passed(value, tape, frame, scope) for value in inputs]
        if called == "linear" and len(inputs) > 1:
            error.operator, names, inputs = called, ["input", "weight"], inputs[-2:]
            given, expected = inputs[0].layout.shape[-1], inputs[1].layout.shape[-1]
            if "inner sizes" in error.reason:
                error.reason = f"the input has {given} features, the weight expects {expected}"
        elif called in ("matmul", "einsum", "tensordot", "scaled_dot_product_attention"):
            error.operator = called
    shown = list(zip(names, inputs))[:_MAX_OPERANDS]
    error.operands = tuple(Operand(name, repr(value.layout), _origin(value, tape)) for name, value in shown)


def _caller(frame: FrameType | None) -> FrameType | None:
    """The innermost frame outside this package: the user's, or a framework's."""
    while frame is not None and classify(frame) != USER:
        if classify(frame) == BOUNDARY:
            return None
        if not module_of(frame).startswith(("metatensor.", "torch._")):
            break
        frame = frame.f_back
    return frame


def called_name(frame: FrameType) -> str | None:
    """The function or operator that a frame is calling, as its source spells it."""
    running = running_expression(frame)
    if isinstance(running, ast.BinOp):
        return _SYNTAX.get(type(running.op))
    return None if running is None else callee_name(running)


def _maker(value: Value, tape: Sequence[Node]) -> Node | None:
    for node in reversed(tape):
        if value in node.outputs and value not in node.inputs:
            return node
    return None


def _as_passed(value: Value, tape: Sequence[Node], frame: FrameType | None, scope: Scope | None) -> Value:
    """Undo what the failing function itself did to an operand before it reached the operator."""
    is_users = frame is not None and classify(frame) == USER
    site = (frame.f_code, frame.f_lasti, scope) if frame is not None and is_users else (None, 0, scope)
    while (node := _maker(value, tape)) is not None and (node.code, node.offset, node.scope) == site:
        operator = node.call.operator
        if operator.returns is not Returns.VIEW and operator.family not in _REARRANGEMENTS:
            break
        value = node.inputs[0]
    return value


def _origin(value: Value, tape: Sequence[Node]) -> str:
    """The last call that gave the operand its shape or dtype."""
    while (node := _maker(value, tape)) is not None:
        layout = value.layout
        same = [operand for operand in node.inputs if repr(operand.layout) == repr(layout)]
        if not same:
            return _describe(node, layout)
        value = same[0]
    return ""


def _describe(node: Node, layout: Layout) -> str:
    name = node.call.operator.name.partition(".")[0].lstrip("_").removeprefix("unsafe_")
    # `flatten` and `reshape` reach dispatch as `view`.
    is_view, spelled = name == "view", re.search(r"\b(flatten|reshape|Flatten)\b", f"{node.place.source} {node.scope}")
    name = spelled[1].lower() if is_view and spelled else name
    origin = f"from {name} at {node.place.position}" if node.place.position else f"from {name} in {node.place}"
    if is_view and layout.shape:
        merged = node.inputs[0].layout.shape[layout.ndim - 1 :]
        size = layout.shape[-1]
        if len(merged) > 1 and (Layout(merged, merged, layout.dtype, layout.device).numel == size) is True:
            factors = [f"({size})" if " " in repr(size) else repr(size) for size in merged]
            return f"{size} = {'*'.join(factors)}, {origin}"
    return origin
