"""A plan's steps as functions. For the NumPy executor, all that is the same in each run is worked out once."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from ..core.layout import Layout
from ..core.operators import Returns
from ..core.tape import Node
from ..core.trees import leaves
from ..symbolic import Substitution, Term
from .arrays import numpy_dtype
from .interpreter import KERNEL_ERRORS, Interpreter, can_run, depends_on_data, failure
from .planning import ExecutionPlan

if TYPE_CHECKING:
    from .chains import Chain

Step = Callable[[Interpreter], None]


def steps_of(plan: ExecutionPlan, interpreter: Interpreter) -> list[Step]:
    """One function for each of `plan.steps`."""
    if not plan.is_for_numpy:
        return [_general(step, interpreter) for step in plan.steps if isinstance(step, Node)]
    if plan.functions is None:
        from .chains import Chain

        functions: list[Step] = []
        for step in plan.steps:
            if isinstance(step, Node):
                functions.append(_direct(step, interpreter))
            else:
                functions.append(_chained(step, interpreter) if isinstance(step, Chain) else step.run)
        plan.functions = functions
    return plan.functions


def _general(node: Node, interpreter: Interpreter) -> Step:
    if node.call.operator.checks_values and not can_run(interpreter.executor, node.call.operator):
        # A check of values gives no result, so an executor that lacks its kernel runs without it.
        return lambda _: None
    return partial(Interpreter.step, node=node)


def _chained(chain: Chain, interpreter: Interpreter) -> Step:
    """Make a step that goes through a large chain in blocks, and through a small one call by call."""
    from .blocks import BlockRunner
    from .numpy.threads import BLOCK_ELEMENTS

    in_blocks, count = BlockRunner(chain, interpreter), chain.layout.numel
    last_users = {value.storage: node for node in chain.nodes for value in (*node.outputs, *node.inputs)}
    calls = [
        (_direct(node, interpreter), [storage for storage in chain.registers if last_users[storage] is node])
        for node in chain.nodes
    ]

    def step(interpreter: Interpreter) -> None:
        if interpreter.evaluate(count) > BLOCK_ELEMENTS:
            in_blocks(interpreter)
            return
        for call, ended in calls:
            call(interpreter)
            for storage in ended:
                interpreter.buffers.pop(storage, None)

    return step


def _direct(node: Node, interpreter: Interpreter) -> Step:
    """Make a fast step for the usual call, which has a kernel of its own and new tensors, and else a general one."""
    import numpy as np

    call, executor, general = node.call, interpreter.executor, _general(node, interpreter)
    kernel = executor.kernel(call.operator.name)
    is_single = type(call.result) is Layout
    is_flat = is_single or (type(call.result) in (list, tuple) and {*map(type, call.result)} == {Layout})
    is_usual = call.operator.returns is Returns.NEW and is_flat and not call.written and not call.binds
    values = [*node.outputs, *node.inputs]
    if kernel is None or not is_usual or depends_on_data(node) or any(v.layout.conj or v.layout.neg for v in values):
        return general
    tensors, results = [(value.storage, value.layout, (value.layout,)) for value in values], len(node.outputs)
    has_sizes = any(isinstance(leaf, Term) for leaf in leaves((call.args, call.kwargs)))
    fixed_template = None if has_sizes else interpreter.template(call)

    def step(interpreter: Interpreter) -> None:
        buffers, memo = interpreter.buffers, interpreter.memo
        arrays: list[Any] = []
        try:
            for storage, layout, key in tensors:
                view = memo.get(key)
                if view is None:
                    view = memo[key] = _view_at(layout, interpreter.evaluate)
                buffer = buffers.get(storage)
                if buffer is None:
                    buffer = buffers[storage] = np.empty(interpreter.evaluate(storage.nbytes), np.uint8)
                # NumPy refuses a view that reaches outside its buffer, unless the buffer is empty.
                if not view or not len(buffer):
                    break
                shape, dtype, offset, strides = view
                arrays.append(np.ndarray(shape, dtype, buffer, offset, strides))
        except KERNEL_ERRORS:
            arrays.clear()
        if len(arrays) < len(tensors):
            # It skips empty results, and words the errors.
            return general(interpreter)
        try:
            args, kwargs = (fixed_template or interpreter.template(call)).filled(arrays[results:])
            if is_single:
                returned = kernel(arrays[0], *args, **kwargs)
                if returned is not arrays[0] and returned is not None:
                    executor.copy(arrays[0], returned)
            elif (returned := kernel(type(call.result)(arrays[:results]), *args, **kwargs)) is not None:
                for out, result in zip(arrays[:results], returned, strict=True):
                    if result is not out:
                        executor.copy(out, result)
        except KERNEL_ERRORS as error:
            raise failure(node, error) from error

    return step


def _view_at(layout: Layout, at_sizes: Substitution) -> tuple[Any, ...]:
    """A layout at some sizes, as `np.ndarray` takes it. For an empty one it is the empty tuple."""
    dtype, shape = numpy_dtype(layout.dtype), tuple(map(at_sizes, layout.shape))
    if min(shape, default=1) <= 0:
        return ()
    strides = tuple([at_sizes(stride) * dtype.itemsize for stride in layout.strides])
    return shape, dtype, at_sizes(layout.offset) * dtype.itemsize, strides
