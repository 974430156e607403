"""From a stretch of the tape to the message that describes it to Inductor."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from ...core.devices import Device
from ...core.dtypes import DType
from ...core.layout import Layout
from ...core.operators import Returns
from ...core.tape import Node, Storage, Value
from ...executors.aten import find_overload
from ...inductor.client import NoScheduleError
from ...inductor.messages import COMPLEX, DEVICE, NUMBER, TENSOR, TORCH, Operation, Tensor
from ...symbolic import Term
from ...torch_private import schema_of

# Which checkpoint a call lies in, and what that says of its results.
Checkpoints = Mapping[Node, tuple[int, str]]
# Inductor turns a power up to this into products.
_LARGEST_EXPONENT = 32
_FROM_VALUES = "values decide the size of a tensor in a compiled region"


def message_of(layout: Layout) -> Tensor:
    """A layout as Inductor's process takes it."""
    if layout.symbols:
        raise NoScheduleError(_FROM_VALUES)
    numbers: Any = layout.shape, layout.strides, layout.offset
    return Tensor(numbers[0], numbers[1], numbers[2], str(layout.dtype))


class Numbering:
    """Numbers a region's tensors in the order in which it meets them, so that equal blocks give equal messages."""

    def __init__(self, made: Collection[Storage]) -> None:
        self._made = made
        # The tensors that the region finds, with their numbers.
        self.inputs: list[tuple[int, Value]] = []
        self._numbers: dict[tuple[Storage, Layout], int] = {}
        self._count = 0

    def define(self, value: Value) -> int:
        """Give a result its number."""
        self._count += 1
        self._numbers[value.storage, value.layout] = self._count
        return self._count

    def of(self, value: Value) -> int:
        """The number of an operand. One that no call has made is an input."""
        if (value.storage, value.layout) not in self._numbers:
            if value.storage in self._made:
                raise NoScheduleError("a compiled region changes a tensor's layout without an operator")
            self.inputs.append((self.define(value), value))
        return self._numbers[value.storage, value.layout]

    def operation(self, node: Node, checkpoints: Checkpoints) -> Operation:
        """Describe the next call."""
        operator = node.call.operator
        overload = None if operator.library else find_overload(operator.name)
        if overload is None:
            if operator.returns not in (Returns.NEW, Returns.SELF) or not node.inputs:
                raise NoScheduleError(f"Inductor cannot be told of {operator.name}")
            operands = list(enumerate(map(self._encoded, node.inputs)))
            results = opaque_results(node)
            args = [
                [operand for position, operand in operands if position not in node.call.written],
                [operand for position, operand in operands if position in node.call.written],
                [message_of(value.layout) for value in results],
            ]
            return Operation(None, args, {}, list(map(self.define, results)), checkpoints.get(node))
        parameters = schema_of(overload).arguments
        types = {parameter.name: str(parameter.real_type) for parameter in parameters}
        args = [self._encoded(arg, types[parameter.name]) for arg, parameter in zip(node.args, parameters)]
        if operator.promotion is not None and all(value.dtype.is_floating_point for value in node.outputs):
            args = [
                {NUMBER: arg} if isinstance(arg, int | float) and abs(arg) > _LARGEST_EXPONENT else arg for arg in args
            ]
        kwargs = {name: self._encoded(arg, types.get(name, "")) for name, arg in node.kwargs.items()}
        outs = [parameter.name for parameter in parameters if parameter.is_out]
        if outs and outs != ["out"]:
            kwargs |= dict(zip(outs, kwargs.pop("out")))
        if "pin_memory" in kwargs:
            kwargs["pin_memory"] = False
        return Operation(operator.name, args, kwargs, list(map(self.define, node.outputs)), checkpoints.get(node))

    def copy(self, number: int) -> Operation:
        """A call that is not on the tape, and that copies a tensor."""
        self._count += 1
        return Operation("clone", [{TENSOR: number}], {}, [self._count], None)

    def _encoded(self, arg: object, kind: str = "") -> Any:
        if isinstance(arg, Value):
            message_of(arg.layout)
            return {TENSOR: self.of(arg)}
        if isinstance(arg, list | tuple):
            return [self._encoded(item) for item in arg]
        if isinstance(arg, Device):
            return {DEVICE: None}
        if isinstance(arg, DType) or (isinstance(arg, str) and "str" not in kind and hasattr(torch, arg)):
            return {TORCH: str(arg)}
        if isinstance(arg, complex):
            return {COMPLEX: (arg.real, arg.imag)}
        if isinstance(arg, Term):
            # A number that was read from a tensor. Inductor would get it as an argument.
            if "Scalar" not in kind and kind not in ("Tensor", "number", "float"):
                raise NoScheduleError(_FROM_VALUES)
            return 2
        return arg


def opaque_results(node: Node) -> Sequence[Value]:
    """The new tensors of a call that Inductor cannot look into."""
    return node.outputs if node.call.operator.returns is Returns.NEW else ()
