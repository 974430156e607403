"""One step in place of the three or four operators of an `nn.Linear`, where no gradient is recorded.

Most of a trace's time is PyTorch's dispatch of each operator to Python. A model's linear layers have a few distinct
layouts, so the first call of each kind goes through PyTorch, and later ones repeat its nodes on the tape.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from ... import torch_private
from ...core.calls import ONE_NEW, ONE_VIEW
from ...core.tape import Call, Handle, Node, OwningHandle, Storage, Value, next_serial
from ...core.trace_assumptions import TraceAssumptions
from ...runtime.locations import user_frame
from ...runtime.patching import Patch
from ...tracing.dispatch import Recorder, current
from ..engine.fake_tensor import FakeTensor, wrap
from ..engine.trace_state import trace_state

_LINEAR = functional.linear
_LAYER_GLOBALS = vars(torch.nn.modules.linear)
# Those of a trace: one on the stack, and one in the slot for fake tensors.
_OWN_MODES = 2


class _Weights(NamedTuple):
    """All that PyTorch's `forward` reads of its layer. Errors name `linear` only if that `forward` has called it."""

    weight: torch.Tensor
    bias: torch.Tensor | None


class _Step(NamedTuple):
    call: Call
    # Positions among the function's tensors, which are followed by the result of each step.
    operands: Sequence[int]
    # Likewise, the temporaries that are freed after the step.
    frees: Sequence[int]
    # Whether it makes the storage of the function's result.
    makes_result: bool


class _Shortcut(NamedTuple):
    steps: Sequence[_Step]
    # The shape of the view that PyTorch returns, if it returns one. Autograd must make that view to know of it.
    final_shape: torch.Size | None
    # The positions of the temporaries that are freed after that view.
    final_frees: Sequence[int]


def _forward(original: Callable[..., Any], module: torch.nn.Linear, input: torch.Tensor) -> Any:
    recorder = current()
    if torch.is_grad_enabled() or not _is_pytorchs(original) or not _is_undisturbed(recorder):
        return original(module, input)
    # A parametrized weight is computed each time that it is read.
    weight, bias = module.weight, module.bias
    tape, decider = recorder.tape, recorder.decider
    assert tape is not None and isinstance(decider, TraceAssumptions)
    values, layouts = [], []
    for tensor in (input, weight) if bias is None else (input, weight, bias):
        if type(tensor) is not FakeTensor or (value := tensor._handle.value).storage.tape is not tape:
            return original(_Weights(weight, bias), input)
        values.append(value)
        layouts.append(value.layout)
    if values[0].storage.known:
        return original(_Weights(weight, bias), input)
    # A new condition on sizes may make PyTorch take other operators.
    key, shortcuts = (len(decider.conditions), *layouts), trace_state(recorder).shortcuts
    if isinstance(shortcut := shortcuts.get(key), _Shortcut):
        return _repeat(shortcut, values, recorder)
    start = len(tape)
    result = original(_Weights(weight, bias), input)
    shortcuts[key] = _learn(tape, start, values, result)
    return result


def _is_pytorchs(forward: Callable[..., Any]) -> bool:
    """Whether nobody has replaced the layer's method, or the function that it calls."""
    return getattr(forward, "__globals__", None) is _LAYER_GLOBALS and functional.linear is _LINEAR


def _is_undisturbed(recorder: Recorder) -> bool:
    """Whether nothing but the trace itself would see the operators, or change them."""
    return (
        type(recorder) is Recorder
        and recorder.tape is not None
        and not recorder.in_backward
        and torch_private.backward_task_id() < 0
        and torch_private.dispatch_mode_count() == _OWN_MODES
        and not torch_private.has_function_mode()
        and not torch_private.has_function_transform()
        and not torch_private.has_dual_level()
        and not torch.is_autocast_enabled("cpu")
        and not torch.is_autocast_enabled("cuda")
        and not torch.is_inference_mode_enabled()
    )


def _learn(tape: list[Node], start: int, operands: list[Value], result: torch.Tensor) -> _Shortcut | None:
    """Note what the call put on the tape, if that is plain enough to repeat."""
    nodes, values = tape[start:], list(operands)
    if not nodes or type(result) is not FakeTensor or result._handle.value is not nodes[-1].outputs[0]:
        return None
    is_view = torch_private.is_view(result)
    if len(set(operands)) < len(operands) or (is_view and nodes[-1].operator != "view"):
        return None
    steps, freed = [], {storage for node in nodes for storage in node.frees}
    for node in nodes[:-1] if is_view else nodes:
        if node.call.path not in (ONE_NEW, ONE_VIEW) or any(value not in values for value in node.inputs):
            return None
        (made,) = node.outputs
        is_new = node.call.path == ONE_NEW
        if is_new and made.storage.known is not False:
            return None
        positions = [values.index(value) for value in node.inputs]
        values.append(made)
        steps.append(_Step(node.call, positions, _freed_among(values, node), is_new and made.storage not in freed))
    if sum(step.makes_result for step in steps) != 1 or (is_view and nodes[-1].inputs[0] is not values[-1]):
        return None
    return _Shortcut(steps, result.shape, _freed_among(values, nodes[-1])) if is_view else _Shortcut(steps, None, ())


def _freed_among(values: list[Value], node: Node) -> list[int]:
    """Return the position of a tensor over each storage that is freed after the node."""
    storages = [value.storage for value in values]
    return [storages.index(storage) for storage in node.frees if storage in storages]


def _repeat(shortcut: _Shortcut, values: list[Value], recorder: Recorder) -> torch.Tensor:
    tape, scope, frame = recorder.tape, recorder.scope, user_frame(sys._getframe(1))
    assert tape is not None
    code, offset = (None, 0) if frame is None else (frame.f_code, frame.f_lasti)
    context, module_call = recorder.context, recorder.module_call
    for call, operands, frees, makes_result in shortcut.steps:
        inputs = [values[position] for position in operands]
        if call.path == ONE_VIEW:
            made = Value(call.result, inputs[0].storage)
        else:
            made = Value(call.result, Storage(call.nbytes, tape))
            if makes_result:
                owner = OwningHandle(made, None)
        values.append(made)
        tape.append(Node(call, inputs, (made,), next_serial(), code, offset, scope, context, module_call))
        if frees:
            tape[-1].frees = [values[position].storage for position in frees]
    result: torch.Tensor = wrap(owner if made is owner.value else Handle(made, owner))
    if shortcut.final_shape is not None:
        result = result.view(shortcut.final_shape)
        tape[-1].frees = [values[position].storage for position in shortcut.final_frees]
    return result


PATCHES = [Patch(torch.nn.Linear, "forward", _forward)]
