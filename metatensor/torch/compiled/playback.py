"""Putting a schedule on the tape: the forward pass at once, and the backward pass when autograd comes to it."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ... import torch_private
from ...core.calls import resolve
from ...core.devices import Device
from ...core.dtypes import as_dtype, uint8
from ...core.layout import Layout
from ...core.memory_annotations import Transfer
from ...core.operators import Operator
from ...core.registry import canonical_name, find
from ...core.tape import Call, Handle, Node, OwningHandle, Storage, Value, next_serial
from ...core.trees import layouts_in
from ...hardware.fusion import ALLOCATION, FUSED_KERNEL, GRAPH_STREAM
from ...inductor import messages
from ...inductor.messages import COMPLEX, TENSOR, TORCH, Event, Schedule
from ...runtime.errors import OperatorError
from ...runtime.locations import user_frame
from ...tracing.dispatch import current
from ..engine.fake_tensor import constant, wrap
from ..engine.trace_state import cross_backward, trace_state
from .wrappers import Wrap, fake_within


@dataclass(frozen=True)
class CompiledRegion:
    """A schedule, and what ties it to the trace."""

    schedule: Schedule
    device: Device
    # The calls that it replaces, with those of the backward pass last.
    origins: Sequence[Node]
    # With CUDA graphs: the positions of the inputs that are used where they lie. Otherwise None.
    static_inputs: frozenset[int] | None
    # Of the backward pass: how to make a tensor of each gradient, and its collectives.
    wraps: Sequence[Wrap]
    transfers: Sequence[Transfer]


class _Player:
    """Holds a handle for each buffer that is alive, so that letting go of it frees the buffer on the tape."""

    def __init__(self, region: CompiledRegion) -> None:
        self._region, self._recorder = region, current()
        self._state = trace_state(self._recorder)
        self.handles: dict[int, Handle] = {}
        # The handles that the buffers of the outputs get. Their tensors exist already.
        self.outputs: dict[int, Handle] = {}
        self._context = self._recorder.context
        if region.static_inputs is not None:
            self._context = self._context.with_stream(region.device, GRAPH_STREAM)
        frame = user_frame(sys._getframe())
        self._site = (None, 0) if frame is None else (frame.f_code, frame.f_lasti)
        # The call whose line and module the next nodes get.
        self._origin: Node | None = None

    def play(self, events: Sequence[Event], is_forward: bool) -> None:
        for event in events:
            self._origin = self._region.origins[event.origin] if is_forward else None
            if event.kind == messages.FREE:
                self.handles.pop(event.details, None)
            elif event.kind == messages.ALLOCATE:
                self._allocation(event.results[0])
            elif event.kind == messages.FUSED:
                self._fused(event.details)
            elif event.kind == messages.OPAQUE:
                self._opaque(event)
            else:
                self._library_call(event)

    def take(self, buffer: int, handle: Handle, is_static: bool = False) -> None:
        """Begin with a buffer from outside. A CUDA graph copies it to its pool, unless it lies there or never moves."""
        self.handles[buffer], value = handle, handle.value
        if self._region.static_inputs is not None and not is_static and value.storage not in self._state.graph_pool:
            del self.handles[buffer]
            self.allocate(buffer)
            self._append(self._call(FUSED_KERNEL, [value.layout] * 2), [value, self.handles[buffer].value])

    def allocate(self, buffer: int) -> None:
        """Make a buffer that no event has made."""
        self._allocation(messages.Tensor([self._region.schedule.buffer_bytes[buffer]], [1], 0, str(uint8), buffer))

    def _allocation(self, tensor: Sequence[Any]) -> None:
        made = self.layout(tensor)
        self._append(self._call(ALLOCATION, made.shape, made.strides, made.dtype, made.device), [], [tensor])

    def layout(self, tensor: Sequence[Any]) -> Layout:
        shape, strides, offset, dtype, _ = tensor
        return Layout(shape, strides, as_dtype(dtype), self._region.device, offset)

    def handle(self, tensor: Sequence[Any]) -> Handle:
        """A view of a buffer. One that is met first as an operand is a constant of the compiled code's."""
        if tensor[-1] not in self.handles:
            self.allocate(tensor[-1])
        base = self.handles[tensor[-1]]
        return Handle(Value(self.layout(tensor), base.value.storage), base.owner or base)

    def _call(self, operator: Operator, *args: Any, **kwargs: Any) -> Call:
        key = operator, repr((args, kwargs)), *layouts_in((args, kwargs))
        if key not in self._state.compiled_calls:
            self._state.compiled_calls[key] = resolve(operator, args, kwargs, self._recorder.decider)
        return self._state.compiled_calls[key]

    def _fused(self, moved: Sequence[Sequence[int]], results: Sequence[Any] = ()) -> None:
        values = [self.handle(([nbytes], [1], 0, str(uint8), buffer)).value for buffer, nbytes in moved]
        self._append(self._call(FUSED_KERNEL, [value.layout for value in values]), values, results)

    def _opaque(self, event: Event) -> None:
        original = self._region.origins[event.origin]
        read, *written = (iter([self.handle(operand[TENSOR]).value for operand in group]) for group in event.details)
        inputs = [next(written[0] if index in original.call.written else read) for index in range(len(original.inputs))]
        self._append(original.call, inputs, event.results)

    def _library_call(self, event: Event) -> None:
        """A product, a convolution, attention and the like keep their scratch and their FLOPs."""
        name, args, kwargs = event.details
        if "out" in kwargs:
            name, kwargs = name.partition(".")[0], {key: arg for key, arg in kwargs.items() if key != "out"}
        operands: list[Any] = []
        args, kwargs = self._decoded(args, operands), {key: self._decoded(arg, operands) for key, arg in kwargs.items()}
        try:
            operator = find(canonical_name(name))
            call = None if operator is None else self._call(operator, *args, **kwargs)
        except OperatorError:
            call = None
        if call is None or call.binds:
            tensors = [*operands, *event.results]
            sized = [(tensor[-1], int(self.layout(tensor).nbytes)) for tensor in tensors if tensor[-1] in self.handles]
            self._fused(sized, event.results)
        else:
            self._append(call, [self.handle(operand).value for operand in operands], event.results)

    def _decoded(self, arg: Any, operands: list[Any]) -> Any:
        """An argument as rules take it. Its tensors are added to `operands`."""
        if isinstance(arg, list):
            return [self._decoded(item, operands) for item in arg]
        if not isinstance(arg, dict):
            return arg
        if TENSOR in arg:
            operands.append(arg[TENSOR])
            return self.layout(arg[TENSOR])
        if TORCH in arg:
            return as_dtype(arg[TORCH]) if isinstance(getattr(torch, arg[TORCH]), torch.dtype) else arg[TORCH]
        return complex(*arg[COMPLEX]) if COMPLEX in arg else self._region.device

    def _append(self, call: Call, inputs: Sequence[Value], results: Sequence[Any] = ()) -> None:
        outputs = [self._result(tensor) for tensor in results]
        origin = self._origin
        code, offset = self._site if origin is None else (origin.code, origin.offset)
        within = self._recorder if origin is None else origin
        node = Node(call, inputs, outputs, next_serial(), code, offset, within.scope, self._context, within.module_call)
        self._recorder.append(node)

    def _result(self, tensor: Sequence[Any]) -> Value:
        buffer, layout = tensor[-1], self.layout(tensor)
        if buffer in self.handles:
            return self.handle(tensor).value
        nbytes = self._region.schedule.buffer_bytes[buffer]
        handle = self.outputs.pop(buffer, None) or OwningHandle(Value(layout, Storage(0, self._recorder.tape)), None)
        self.handles[buffer], handle.value.storage.nbytes = handle, max(nbytes, int(handle.value.storage.nbytes))
        if self._region.static_inputs is not None:
            self._state.graph_pool.add(handle.value.storage)
        return handle.value


def play_forward(region: CompiledRegion, inputs: Sequence[Handle], outputs: Sequence[Handle]) -> list[Handle]:
    """Put the forward pass on the tape, so that it makes the storages of `outputs`. Return what it saves."""
    player, schedule = _Player(region), region.schedule
    for position, handle in enumerate(inputs):
        player.take(position, handle, is_static=position in (region.static_inputs or ()))
    player.outputs = {
        tensor[-1]: handle for tensor, handle in zip(schedule.outputs, outputs) if tensor[-1] >= len(inputs)
    }
    player.play(schedule.forward, is_forward=True)
    made = {handle.value.storage for handle in player.handles.values()}
    for tensor, handle in zip(schedule.outputs, outputs):
        if handle.value.storage not in made:
            # Inductor has found it equal to another tensor, and the trace's tensors cannot be made to share.
            other = _Player(region)
            other.outputs = {tensor[-1]: handle}
            other.allocate(tensor[-1])
    return [player.handles[buffer] for buffer in schedule.saved]


class CompiledFunction(torch.autograd.Function):
    """A compiled region in autograd's graph. It saves what the schedule saves, so that outer hooks see that."""

    # The backward pass gets its gradients in a list, and so can free them halfway.
    boxed_grads_call = True

    @staticmethod
    def forward(
        context: Any, region: CompiledRegion, outputs: list[Tensor], saved: list[Handle], *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        context.region, context.devices = region, [tensor.device for tensor in inputs]
        context.formats = list(map(torch_private.suggested_memory_format, outputs))
        context.save_for_backward(*map(wrap, saved))
        saved.clear()
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, tangents: list[Tensor]) -> tuple[Tensor | None, ...]:
        recorder, region = current(), context.region
        if not recorder.in_backward:
            cross_backward(recorder)
        saved = list(map(_handle_of, context.saved_tensors))
        context.maybe_clear_saved_tensors()
        given = [_handle_of(tangents.pop(0).contiguous(memory_format=order)) for order in context.formats]
        player = _Player(region)
        for buffer in region.schedule.saved:
            player.take(buffer, saved.pop(0), is_static=True)
        for buffer in region.schedule.tangents:
            player.take(buffer, given.pop(0))
        player.play(region.schedule.backward, is_forward=False)
        recorder.memory.transfers += [transfer._replace(after=recorder.last_node) for transfer in region.transfers]
        handles = map(player.handle, region.schedule.gradients)
        return (
            None,
            None,
            None,
            *[make(handle).to(device) for make, handle, device in zip(region.wraps, handles, context.devices)],
        )


def _handle_of(tensor: Tensor) -> Handle:
    fake = fake_within(tensor)
    return current().own((constant(tensor) if fake is None else fake)._handle)
