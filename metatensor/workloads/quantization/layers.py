"""Modules that hold packed tensors in place of a weight. They have the real layers' memory, and not their values."""

from __future__ import annotations

from functools import cache
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...core.memory_annotations import PackedOperand
from ...torch.trace.packed_parameters import note_unpacking, packed_parameter
from ...tracing.dispatch import current
from .formats import Format, Matrix
from .weights import LayerKind, Weight


class Packing(NamedTuple):
    """How a module's weight was packed, and what it was before."""

    format: Format
    shape: tuple[int, ...]
    dtype: torch.dtype
    kind: LayerKind
    operand: PackedOperand


class PackedModule(nn.Module):
    """A weight such as `down_proj` is stored as `down_proj_packed`, `down_proj_scale` and so on.

    Code that asks for `down_proj` itself gets a dense tensor that takes no memory.
    """

    packings: dict[str, Packing]

    def matrix(self, name: str) -> Matrix:
        packing = self.packings[name]
        return Matrix(getattr(self, f"{name}_packed"), packing.shape, packing.dtype, packing.operand)

    def keep_shard(self, name: str, axis: int, count: int) -> None:
        """Keep the first of `count` parts of a weight along an axis, as a tensor-parallel rank does."""
        packing = self.packings[name]
        shape = tuple(-(-size // count) if index == axis else size for index, size in enumerate(packing.shape))
        # The dict may be that of the module from which a trace copied this one.
        vars(self)["packings"] = {**self.packings, name: packing._replace(shape=shape)}
        for key, stored in packing.format.stored(shape[-2], shape[-1], packing.dtype).items():
            whole = getattr(self, f"{name}_{key}")
            part = (shape[0], *whole.shape[1:]) if packing.kind is LayerKind.EXPERTS else stored.shape
            setattr(self, f"{name}_{key}", packed_parameter(whole.new_empty(part), 0))

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("packings", ()):
            return super().__getattr__(name)
        matrix = self.matrix(name)
        device = matrix.packed.device.type
        # Autocast would otherwise make a real copy.
        is_cast = device != "meta" and torch.is_autocast_enabled(device)
        if isinstance(self, QuantizedLinear) and current().scope is not None:
            current().memory.assume(
                "The model reads a quantised layer's weight itself. That is taken to work, and may fail for real."
            )
        return matrix.unpacked_in_kernel(torch.get_autocast_dtype(device) if is_cast else matrix.dtype)


class QuantizedLinear(PackedModule, nn.Linear):
    """Stands for a linear layer of any quantisation library."""

    def forward(self, input: Tensor) -> Tensor:
        format = self.packings["weight"].format
        x = input.to(format.compute_dtype(input.dtype)) if input.is_floating_point() else input
        bias = None if self.bias is None else self.bias.to(x.dtype)
        result: Tensor = _Product.apply(x, bias, self)  # type: ignore[no-untyped-call]
        return result.to(input.dtype)


class _Product(torch.autograd.Function):
    """Autograd would save the dequantised weight. The real layers make it again in the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, layer: QuantizedLinear) -> Tensor:
        format = layer.packings["weight"].format
        ctx.layer = layer
        if format.keeps_input and ctx.needs_input_grad[0]:
            ctx.input = x
        product = format.forward if layer.training or ctx.needs_input_grad[0] else format.infer
        # A view that is made in here could not be written to afterwards.
        return product(x, layer.matrix("weight"), bias).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        layer: QuantizedLinear = ctx.layer
        for_input = for_bias = None
        if ctx.needs_input_grad[0]:
            for_input = layer.packings["weight"].format.backward(gradient, layer.matrix("weight"))
        if ctx.needs_input_grad[1]:
            for_bias = gradient.reshape(-1, gradient.shape[-1]).sum(0)
        return for_input, for_bias, None


class _OwnForward(PackedModule):
    """A packed module with code of its own, such as experts. One matrix's scratch is held while that runs."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        held = self._scratch(in_backward=False)
        has_backward = torch.is_grad_enabled() and bool(args) and isinstance(args[0], Tensor) and args[0].requires_grad
        if has_backward:
            args = args[0].view_as(args[0]), *args[1:]
            args[0].register_hook(lambda _: held.clear())
        result = super().forward(*args, **kwargs)
        held.clear()
        if has_backward and isinstance(result, Tensor) and result.requires_grad:
            result.register_hook(lambda _: held.extend(self._scratch(in_backward=True)))
        return result

    def _scratch(self, in_backward: bool) -> list[Tensor]:
        name, packing = max(self.packings.items(), key=lambda item: prod(item[1].shape))
        if packing.kind is LayerKind.EMBEDDING or not (in_backward or packing.format.dequantizes):
            return []
        if in_backward or torch.is_grad_enabled():
            # A batch for training reaches every expert, so all are unpacked in turn.
            for matrix in map(self.matrix, self.packings):
                note_unpacking(matrix.packed, matrix.unpacked_in_kernel(matrix.dtype))
        *experts, rows, columns = packing.shape
        chunk = packing.format.expert_chunk_bytes // (rows * columns * packing.dtype.itemsize) if in_backward else 1
        count = max(1, min(chunk, prod(experts)))
        return [self.matrix(name).packed.new_empty((count, rows, columns), dtype=packing.dtype)]


@cache
def _with_packed_weights(original: type) -> type[PackedModule]:
    """A subclass under the same name, by which plans for sharding and adapters know a module."""
    return type(original.__name__, (_OwnForward, original), {"__module__": original.__module__})


def pack(weight: Weight, format: Format) -> None:
    """Replace a weight by the format's tensors. Its module changes class in place, so references and hooks stay."""
    module, name = weight.module, weight.attribute
    dense: Tensor = getattr(module, name)
    delattr(module, name)
    shape = tuple(dense.shape)
    if weight.is_plain_layer:
        module.__class__ = QuantizedLinear
        shape = weight.rows, weight.columns
        vars(module).update(out_features=weight.rows, in_features=weight.columns)
    elif not isinstance(module, PackedModule):
        module.__class__ = _with_packed_weights(type(module))  # type: ignore[arg-type]
    tensors = format.stored(weight.rows, weight.columns, dense.dtype)
    nbytes = sum(prod(stored.shape) * stored.dtype.itemsize for stored in tensors.values())
    operand = PackedOperand(nbytes / max(weight.rows * weight.columns, 1), format.product_dtype)
    packing = Packing(format, shape, dense.dtype, weight.kind, operand)
    vars(module)["packings"] = {**vars(module).get("packings", {}), name: packing}
    for key, stored in tensors.items():
        blank = torch.empty((*weight.stack, *stored.shape), dtype=stored.dtype, device=dense.device)
        module.register_parameter(f"{name}_{key}", packed_parameter(blank, prod(shape) if key == "packed" else 0))
