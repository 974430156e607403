"""A region as an FX graph that Inductor takes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch.fx import traceback as fx_traceback
from torch.utils.checkpoint import CheckpointPolicy

from ..core.trees import leaves
from ..executors.aten import find_overload
from .messages import COMPLEX, DEVICE, NUMBER, TENSOR, TORCH, Operation, Region, Tensor

NAMESPACE = "metatensor_opaque"
ORIGIN = "metatensor_origin"
_LIBRARY = torch.library.Library(NAMESPACE, "DEF")
# The layouts of the results of the present region's opaque calls, by their positions.
_opaque_results: dict[int, Sequence[Tensor]] = {}
# The traced strides may have allowed a view where those of another device's kernel do not.
_RESHAPES = ("view", "_unsafe_view")
# These read a tensor of factors on the host, which a fake one cannot give.
_WITH_HOST_SCALARS = {"_foreach_addcdiv_.Tensor": torch._foreach_div, "_foreach_addcmul_.Tensor": torch._foreach_mul}


def blank(layout: Sequence[Any], device: torch.device | str) -> torch.Tensor:
    """An uninitialised tensor with a layout from a message."""
    shape, strides, offset, dtype, _ = layout
    made = torch.empty_strided(shape, strides, dtype=getattr(torch, dtype), device=device)
    if not offset:
        return made
    length = offset + made.untyped_storage().nbytes() // made.itemsize
    return made.new_empty(length).as_strided(shape, strides, offset).detach()


def graph_of(region: Region) -> torch.fx.GraphModule:
    """A graph of the region's inputs, and then of one tensor for each gradient, which is there only to get that.

    The region brings its own backward pass, with the formulas of custom functions and of the modelled device.
    """
    forward, backward = ([Operation(*row) for row in rows] for rows in (region.forward, region.backward))

    class Replayed(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
            tensors = context.tensors = {number: tensor for (number, _), tensor in zip(region.inputs, inputs)}
            _run(forward, tensors, first=0)
            outputs = [tensors[number] for number in region.outputs]
            context.mark_non_differentiable(*[out for out, tangent in zip(outputs, region.tangents) if tangent is None])
            return tuple(outputs)

        @staticmethod
        def backward(context: Any, *tangents: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
            tensors = context.tensors | dict(zip(region.tangents, tangents))
            _run(backward, tensors, first=len(forward))
            return *[None] * len(region.inputs), *[tensors[number] for number, _ in region.gradients]

    def replayed(*inputs: torch.Tensor) -> Any:
        return Replayed.apply(*inputs)  # type: ignore[no-untyped-call]

    graph = torch.fx.Graph()
    inputs = [graph.placeholder(f"input{index}") for index in range(len(region.inputs) + len(region.gradients))]
    results = torch.fx.Proxy(graph.call_function(replayed, tuple(inputs)))
    graph.output(tuple(results[index].node for index in range(len(region.outputs))))  # type: ignore[index]
    torch.fx.node.has_side_effect(replayed)
    return torch.fx.GraphModule(torch.nn.Module(), graph)


def _run(operations: Sequence[Operation], tensors: dict[int, torch.Tensor], first: int) -> None:
    for origin, operation in enumerate(operations, first):
        # New nodes of the traced graph take these, as under `torch.utils.checkpoint`.
        notes = fx_traceback.get_current_meta()
        notes["custom"] = {ORIGIN: origin}
        if operation.checkpoint is not None:
            notes["ac_graph_id"], policy = operation.checkpoint
            notes["recompute"] = CheckpointPolicy[policy]
        try:
            result = _call(operation, origin, tensors)
        finally:
            for key in "custom", "ac_graph_id", "recompute":
                notes.pop(key, None)
        tensors.update(zip(operation.results, [leaf for leaf in leaves(result) if isinstance(leaf, torch.Tensor)]))


def _call(operation: Operation, origin: int, tensors: dict[int, torch.Tensor]) -> Any:
    if operation.name is None:
        read, written, _opaque_results[origin] = operation.args
        operands = [_decoded(read, tensors), *([_decoded(written, tensors)] if written else [])]
        return _opaque(len(operation.results), bool(written))(origin, *operands)
    if operation.name in _WITH_HOST_SCALARS:
        targets, firsts, seconds, scalars = _decoded(operation.args, tensors)
        combined = _WITH_HOST_SCALARS[operation.name](firsts, seconds)
        return torch._foreach_add_(targets, torch._foreach_mul(combined, scalars.unbind()))
    overload = find_overload("reshape" if operation.name in _RESHAPES else operation.name)
    assert overload is not None
    kwargs = {name: _decoded(arg, tensors) for name, arg in operation.kwargs.items()}
    return overload(*_decoded(operation.args, tensors), **kwargs)


def _decoded(arg: Any, tensors: dict[int, torch.Tensor]) -> Any:
    if isinstance(arg, list):
        return [_decoded(item, tensors) for item in arg]
    if not isinstance(arg, dict):
        return arg
    if DEVICE in arg:
        return torch.device("cpu")
    if NUMBER in arg:
        return arg[NUMBER]
    if COMPLEX in arg:
        return complex(*arg[COMPLEX])
    return tensors[arg[TENSOR]] if TENSOR in arg else getattr(torch, arg[TORCH])


@cache
def _opaque(result_count: int, writes: bool) -> Callable[..., Any]:
    """Define a custom operator of this form."""
    name = f"{'writing' if writes else 'reading'}{result_count}"
    written = ", Tensor(a!)[] written" if writes else ""
    _LIBRARY.define(f"{name}(int origin, Tensor[] read{written}) -> ({', '.join(['Tensor'] * result_count)})")

    def fake(origin: int, read: list[torch.Tensor], written: Sequence[torch.Tensor] = ()) -> Any:
        results = tuple(blank(layout, (*read, *written)[0].device) for layout in _opaque_results[origin])
        return results[0] if result_count == 1 else results or None

    torch.library.register_fake(f"{NAMESPACE}::{name}", fake, lib=_LIBRARY)
    operator: Callable[..., Any] = getattr(getattr(torch.ops, NAMESPACE), name).default
    return operator
