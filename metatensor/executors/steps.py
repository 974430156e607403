"""A plan's steps as functions. For the NumPy executor, all that is the same in each run is worked out once."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from ..core.layout import Layout, lies_within
from ..core.operators import Returns
from ..core.tape import Node, Value
from ..core.trees import leaves
from ..symbolic import Term
from .interpreter import KERNEL_ERRORS, Interpreter, can_run, failure
from .planning import ExecutionPlan

Step = Callable[[Interpreter], None]


def steps_of(plan: ExecutionPlan, interpreter: Interpreter) -> list[Step]:
    """One function for each of `plan.steps`."""
    if not plan.is_for_numpy:
        return [_general(step, interpreter) for step in plan.steps if isinstance(step, Node)]
    if plan.functions is None:
        from .blocks import BlockRunner

        plan.functions = [
            _direct(step, interpreter) or _general(step, interpreter)
            if isinstance(step, Node)
            else BlockRunner(step, interpreter)
            for step in plan.steps
        ]
    return plan.functions


def _general(node: Node, interpreter: Interpreter) -> Step:
    if node.call.operator.checks_values and not can_run(interpreter.executor, node.call.operator):
        # A check of values gives no result, so an executor that lacks its kernel runs without it.
        return lambda _: None
    return partial(Interpreter.step, node=node)


def _direct(node: Node, interpreter: Interpreter) -> Step | None:
    """Make a fast step for the usual call, which has a kernel of its own and one new tensor. None for others."""
    import numpy as np

    from .numpy.executor import view_arguments

    call, executor = node.call, interpreter.executor
    kernel = executor.kernel(call.operator.name)
    is_usual = call.operator.returns is Returns.NEW and type(call.result) is Layout and not call.written
    if kernel is None or not is_usual or call.binds:
        return None
    values = [*node.inputs, *node.outputs]
    parts = leaves((call.args, call.kwargs, call.result, [value.storage.nbytes for value in values]))
    if any(symbol.from_data for part in parts if isinstance(part, Layout | Term) for symbol in part.symbols):
        return None
    if not all(_is_plain(value, interpreter) for value in values):
        return None
    *operands, target = [
        (value.storage, interpreter.evaluate(value.storage.nbytes), *view_arguments(interpreter.concrete(value.layout)))
        for value in values
    ]
    template, tensors = interpreter.template(call), [target, *operands]

    def step(interpreter: Interpreter) -> None:
        buffers = interpreter.buffers
        arrays: list[Any] = []
        try:
            for storage, nbytes, shape, dtype, offset, strides in tensors:
                buffer = buffers.get(storage)
                if buffer is None:
                    buffer = buffers[storage] = np.empty(nbytes, np.uint8)
                arrays.append(np.ndarray(shape, dtype, buffer, offset, strides))
            out = arrays[0]
            args, kwargs = template.filled(arrays[1:])
            returned = kernel(out, *args, **kwargs)
            if returned is not out and returned is not None:
                executor.copy(out, returned)
        except KERNEL_ERRORS as error:
            raise failure(node, error) from error

    return step


def _is_plain(value: Value, interpreter: Interpreter) -> bool:
    layout = interpreter.concrete(value.layout)
    is_inside = lies_within(layout, interpreter.evaluate(value.storage.nbytes))
    return is_inside and 0 not in layout.shape and not layout.conj and not layout.neg
