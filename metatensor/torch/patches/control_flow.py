"""`torch.cond` and `torch.while_loop`, as the plain branch and the plain loop that they are in eager code.

Eager first has Dynamo capture the functions, which refuses some that plain Python would take. The refusals that
shapes, dtypes and aliases explain are made here too.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ...core.checks import known, require
from ...core.layout import Layout
from ...core.tape import allocate, has_handle
from ...core.trace_assumptions import loop_test
from ...graph.structure import map_instances
from ...runtime.errors import ArgumentError, DTypeError
from ...symbolic import Assumptions, Steering, any_of
from ...torch_private import tree_leaves
from ...tracing.dispatch import Recorder, current
from ..engine.conversion import traced_layout
from ..engine.fake_tensor import wrap
from .captures import Captures

Function = Callable[..., Any]


def cond(pred: Tensor | torch.SymBool | bool, true_fn: Function, false_fn: Function, operands: Sequence[Any]) -> Any:
    """Run the side that `pred` picks. A condition on sizes is a Python bool in eager, which then checks nothing."""
    taken, other = (true_fn, false_fn) if pred else (false_fn, true_fn)
    if not isinstance(pred, Tensor):
        return taken(*operands)
    other_layouts, other_reads = _rehearsed(other, operands)
    result = _call_captured(taken, operands, "a branch of cond")
    tensors = _tensors_in(result)
    if other_layouts is not None:
        _require_mergeable([traced_layout(tensor) for tensor in tensors], other_layouts)
    trainable = [tensor for tensor in other_reads if tensor.requires_grad]
    if not (trainable and torch.is_grad_enabled()):
        return result
    # What only the other side reads gets a gradient of zeros, and not None.
    return map_instances(Tensor, partial(_depending_on, trainable), result)


def _depending_on(others: Sequence[Tensor], result: Tensor) -> object:
    return _WithZeroGradients.apply(result, *others) if result.is_floating_point() else result  # type: ignore[no-untyped-call]


def while_loop(
    cond_fn: Function, body_fn: Function, carried: Sequence[Any], additional: Sequence[Any], **_: object
) -> tuple[Any, ...]:
    """Run the loop, and return the body's results after the last round, in one flat tuple."""
    before = [traced_layout(item) if isinstance(item, Tensor) else None for item in carried]
    is_first = True
    while _goes_on(cond_fn(*carried, *additional)):
        returned = _call_captured(body_fn, (*carried, *additional), "the body of while_loop")
        carried, is_first = tuple(tree_leaves(returned)), False
        _require_unchanged(before, carried)
        del returned
    if is_first:
        return tuple(item.clone() if isinstance(item, Tensor) else item for item in carried)
    return tuple(carried)


def _goes_on(pred: object) -> bool:
    if isinstance(pred, Tensor):
        reason = "the condition of while_loop must be a bool with no axes, not {}"
        require(not pred.ndim and pred.dtype is torch.bool, reason, traced_layout(pred), error=ArgumentError)
    return loop_test(pred)


def _tensors_in(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _call_captured(function: Function, operands: Sequence[Any], what: str) -> Any:
    """Call a function as eager does, which keeps only the operands and calls it again in the backward pass."""
    current().memory.assume("The functions of cond and while_loop are taken to be such that Dynamo can capture them.")
    if not torch.is_grad_enabled():
        return function(*operands)
    tape = current().tape
    start = len(tape or ())
    result = checkpoint(function, *operands, use_reentrant=False, preserve_rng_state=False)
    if tape is None:
        return result
    nodes = tape[start:]
    written = {node.inputs[index].storage for node in nodes for index in node.call.written}
    made = {value.storage for node in nodes for value in node.outputs if not _is_among(value.storage, node.inputs)}
    reason = "while gradients are enabled, {} cannot write to a tensor from outside it"
    require(written <= made, reason, what, error=ArgumentError)
    returned = [tensor._handle.value.storage if has_handle(tensor) else None for tensor in _tensors_in(result)]
    reason = "while gradients are enabled, {} must return tensors of its own, each once; clone the others"
    require(len(made.intersection(returned)) == len(returned), reason, what, error=ArgumentError)
    return result


def _is_among(storage: object, values: Sequence[Any]) -> bool:
    return any(value.storage is storage for value in values)


def _rehearsed(function: Function, operands: Sequence[Any]) -> tuple[list[Layout] | None, list[Tensor]]:
    """Return the layouts that a function would return and the tensors that it would read, without a mark on the trace.

    There are no layouts if it fails. The path that takes this side says why.
    """
    outer = current().decider
    assert isinstance(outer, Assumptions)
    aside = Recorder.with_assumptions(None, Steering(outer.witness))
    assert isinstance(aside.decider, Assumptions)
    aside.decider.declare(outer.symbols.values())
    blanks = Captures(lambda tensor: wrap(allocate(traced_layout(tensor))))
    try:
        with aside.activated(), torch.no_grad():
            own = blanks.replaced(operands)
            with blanks:
                result = function(*own)
    except Exception:
        return None, blanks.originals
    return [traced_layout(tensor) for tensor in _tensors_in(result)], blanks.originals


def _require_mergeable(ours: Sequence[Layout], theirs: Sequence[Layout]) -> None:
    reason = "the branches of cond return different numbers of tensors: {} and {}"
    require(len(ours) == len(theirs), reason, len(ours), len(theirs), error=ArgumentError)
    for own, other in zip(ours, theirs):
        is_alike = (own.dtype, own.ndim, own.device) == (other.dtype, other.ndim, other.device)
        reason = "the branches of cond must agree in dtype, device and number of axes, but give {} and {}"
        require(is_alike, reason, own, other, error=ArgumentError)


def _require_unchanged(before: Sequence[Layout | None], carried: Sequence[Any]) -> None:
    reason = "the body of while_loop gets {} values and returns {}"
    require(len(before) == len(carried), reason, len(before), len(carried), error=ArgumentError)
    for old, item in zip(before, carried):
        if old is None or not isinstance(item, Tensor):
            continue
        new = traced_layout(item)
        reason = "the body of while_loop must keep what it carries alike, but turns {} into {}"
        require((old.dtype, old.device) == (new.dtype, new.device), reason, old, new, error=DTypeError)
        require(old.ndim == new.ndim, reason, old, new)
        for size, other in zip(old.shape, new.shape):
            require(size == other, reason, old, new)
        reason = "the body of while_loop must keep the strides of what it carries, but turns {} into {}"
        for size, stride, other in zip(old.shape, old.strides, new.strides):
            if not known(stride == other):
                require(any_of([size <= 1, stride == other]), reason, list(old.strides), list(new.strides))


class _WithZeroGradients(torch.autograd.Function):
    """A result as it is, which now depends on other tensors too, with a derivative of zero."""

    @staticmethod
    def forward(context: Any, result: Tensor, *others: Tensor) -> Tensor:
        context.others = [(tensor.shape, tensor.dtype, tensor.device) for tensor in others]
        return result.detach()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        return *gradients, *[torch.zeros(shape, dtype=dtype, device=device) for shape, dtype, device in context.others]
