"""Loops over fake tensors in a trace with general rounds, and their share of a backward pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from types import BuiltinFunctionType
from typing import Any

import torch
from torch import Tensor

from ... import torch_private
from ...core.checks import branch
from ...core.memory_annotations import NO_MEMORY
from ...core.repeats import Repeat
from ...core.tape import Handle, next_serial
from ...symbolic import Size, ceildiv
from ...tensor.loops import MetaLoops, padding_after
from ...tracing.adapter import TensorAdapter
from ...tracing.dispatch import current
from ...tracing.loops.assumptions import TRACED_ROUNDS
from ...tracing.loops.induction import running_induction
from ...tracing.loops.lists import Run, list_of
from ...tracing.loops.sequences import Progression
from ..engine.fake_tensor import FakeTensor
from ..engine.indexing import without_pins
from ..engine.symbols import term_of, to_torch

# That of the nodes which add a gradient to a leaf. They run as soon as it is there.
_NO_SEQUENCE_NUMBER = 2**64 - 1


def _padded(tensor: Tensor, axis: int, extra: Size) -> Tensor:
    """A longer tensor, whose memory takes the place of this one's."""
    current().label(tensor, NO_MEMORY, "")
    return torch.constant_pad_nd(tensor, padding_after(tensor.ndim, axis, to_torch(extra)))


class _Stretch(torch.autograd.Function):
    """Makes the join of the traced items that of all. As in eager, the gradients of the items are views."""

    @staticmethod
    def forward(context: Any, joined: Tensor, axis: int, extra: Size) -> Tensor:
        context.part = axis, 0, joined.shape[axis]
        return _padded(joined, axis, extra)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        return gradients[0].narrow(*context.part), None, None


class _Parts(torch.autograd.Function):
    """The traced parts of a tensor, or with no `lengths` its rows. The skipped ones make up `extra` of the axis."""

    @staticmethod
    def forward(context: Any, whole: Tensor, axis: int, lengths: list[Any] | None, extra: Size) -> tuple[Tensor, ...]:
        context.join, context.axis, context.extra = torch.stack if lengths is None else torch.cat, axis, extra
        traced = whole.narrow(axis, 0, whole.shape[axis] - to_torch(extra))
        return traced.unbind(axis) if lengths is None else traced.split_with_sizes(lengths, axis)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        return _padded(context.join(gradients, context.axis), context.axis, context.extra), None, None, None


def _tensor_of_range(data: object, *, dtype: Any = None, device: Any = None) -> Any:
    if type(data) is not Progression:
        return NotImplemented
    if not branch(data.length > 0, prefer=True):
        return torch.tensor([], dtype=dtype, device=device)
    steps = torch.arange(to_torch(data.length), device=device)
    return (steps * to_torch(data.spacing) + to_torch(data.first)).to(dtype or torch.int64)


class _RealTensor:
    """A tensor from outside the trace, for the length of one subscript."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def __getitem__(self, index: Any) -> Tensor:
        tensor, rest = without_pins(self._tensor, index)
        return tensor[rest]

    def __setitem__(self, index: Any, value: Any) -> None:
        tensor, rest = without_pins(self._tensor, index)
        tensor[rest] = value


class TorchLoops(MetaLoops):
    packages = ("torch", "metatensor")

    def __init__(self, adapter: TensorAdapter) -> None:
        super().__init__(adapter)
        # For each call of a backward pass: the sequence number of autograd's node, and the serial number before it.
        self._backward_calls: list[tuple[int, int]] = []
        self._is_watching = False
        # Whether a tensor with a gradient got another shape than the one that autograd knows.
        self._has_grown_past_autograd = False

    def term_of(self, item: Any) -> Any:
        return term_of(item)

    def tensor_state(self, item: Any) -> Sequence[object] | None:
        if not isinstance(item, Tensor):
            return None
        # PyTorch keeps a tensor's symbolic sizes in capsules.
        attributes = [value for name, value in vars(item).items() if name != "_handle" and "_capsule" not in name]
        shape = () if isinstance(item, FakeTensor) else tuple(item.shape)
        return item.requires_grad, item.is_leaf, item.grad if item.is_leaf else None, *shape, *attributes

    def indexable(self, item: Any) -> Any:
        return _RealTensor(item) if type(item) in (Tensor, torch.nn.Parameter) else item

    def name_of(self, callee: Any) -> str | None:
        if type(callee) is not BuiltinFunctionType:
            return super().name_of(callee)
        is_ours = isinstance(callee.__self__, FakeTensor) or callee.__module__ == "torch"
        return callee.__name__ if is_ours else None

    def shim_for(self, callee: Any) -> Callable[..., Any] | None:
        return _tensor_of_range if self.name_of(callee) in ("tensor", "as_tensor") else super().shim_for(callee)

    def parts(self, tensor: Any, axis: int, length: Size | None) -> Any:
        """Parts with a gradient come from one call, since eager joins their gradients in one too."""
        induction = running_induction()
        assert induction is not None
        if not tensor.requires_grad:
            return super().parts(tensor, axis, length)
        size, step = term_of(tensor.shape[axis]), 1 if length is None else length
        count = ceildiv(size, step)
        is_long = branch(count >= TRACED_ROUNDS, prefer=True)
        traced = TRACED_ROUNDS if is_long else sum(branch(count > position, prefer=True) for position in range(3))
        lengths = None
        if length is not None:
            lengths = list(map(induction.number, [*[length] * (traced - 1), size - length * (count - 1)]))
        if not is_long:
            return tensor.unbind(axis) if lengths is None else tensor.split_with_sizes(lengths, axis)
        first, earlier, latest, last = _Parts.apply(tensor, axis, lengths, (count - traced) * step)  # type: ignore[no-untyped-call]
        induction.note_made_up([earlier, latest, last])
        parts: Any = list_of(induction, [first, Run([earlier], [latest], count - 2, is_uniform=True), last])
        return parts.fixed()

    def alias_of(self, tensor: Any) -> Any:
        return tensor.detach()

    def stretched(self, tensor: Any, axis: int, extra: Size) -> Any:
        return _Stretch.apply(tensor, axis, extra)  # type: ignore[no-untyped-call]

    def rebind(self, tensor: Any, handle: Handle) -> None:
        self._has_grown_past_autograd |= tensor.requires_grad
        super().rebind(tensor, handle)

    def failure(self) -> str | None:
        if self._has_grown_past_autograd and any(number >= 0 for number, _ in self._backward_calls):
            return "a backward pass goes through a tensor that grows from round to round"
        return None

    def mark(self) -> int:
        if not self._is_watching:
            self._is_watching = True
            current().before_each_call(self._note_backward_call)
        return torch_private.next_sequence_number()

    def _note_backward_call(self) -> None:
        node = torch_private.running_autograd_node()
        number = -1 if node is None else torch_private.sequence_number_of(node)
        if number != _NO_SEQUENCE_NUMBER and (not self._backward_calls or self._backward_calls[-1][0] != number):
            self._backward_calls.append((number, next_serial()))

    def backward_repeats(self, forward: Repeat, marks: Sequence[Any]) -> list[Repeat]:
        """Autograd runs its nodes from the latest to the earliest, so a pass crosses the marks one after the other."""
        first, second, end = marks
        repeats, serials = [], list[int]()
        for number, serial in [*self._backward_calls, (-1, next_serial())]:
            if serial < forward.stop:
                continue
            if len(serials) == 2 and number < first:
                repeats.append(replace(forward, start=serials[0], middle=serials[1], stop=serial))
            if number < first:
                serials = []
            elif (not serials and second <= number < end) or (len(serials) == 1 and number < second):
                serials.append(serial)
        return repeats
