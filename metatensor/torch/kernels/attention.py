"""FlashAttention 2 and 3, by what they allocate and save. The figures are from flash-attn 2.8's flash_api.cpp."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ... import torch_private
from ...hardware.cards import current_card
from ...hardware.fused_kernels import FLASH, FLASH_BACKWARD
from ...hardware.occupancy import multiprocessors
from ...runtime.errors import ArgumentError, DeviceError, DTypeError, ShapeError
from ..engine.conversion import is_on_modelled_gpu
from .launches import record

NO_WINDOW = (-1, -1)
_WIDEST_HEAD, _ROW_TILE = 256, 128
# Takes the tensors that were given, or their gradients, apart into those of the query, the key and the value.
Unpack = Callable[..., Sequence[Tensor]]


@dataclass(frozen=True)
class FlashCall:
    """The options of one call. `lengths` has the longest sequence of queries and of keys, if those are not the axes."""

    version: int = 2
    dropout: float = 0.0
    scale: float | None = None
    causal: bool = False
    window: Sequence[Any] = NO_WINDOW
    deterministic: bool = False
    # Whether something changes the scores, such as a cap or ALiBi.
    changes_scores: bool = False
    lengths: tuple[Any, Any] | None = None


def as_given(*tensors: Tensor) -> Sequence[Tensor]:
    return tensors


def attend(call: FlashCall, *tensors: Tensor, unpack: Unpack = as_given) -> tuple[Tensor, Tensor]:
    """Return the result and each query's log-sum-exp. Unpacked, the tensors are (batch, position, head, feature)."""
    query, key, value = unpack(*tensors)
    _require_kernel(call.version, query, key, value)
    if call.lengths is None and query.shape[0] != key.shape[0]:
        raise ShapeError("FlashAttention takes queries and keys of the same batch size")
    width = query.shape[-1]
    if width % 8:
        tensors, unpack = (
            tuple(torch.nn.functional.pad(part, (0, -width % 8)) for part in (query, key, value)),
            as_given,
        )
    if unpack is as_given and _is_pytorchs(call, query, key):
        by_head = [_with_dense_rows(operand).transpose(1, 2) for operand in tensors]
        scale = width**-0.5 if call.scale is None else call.scale
        # Its causal mask ends at the last key, so one query sees all keys.
        causal = bool(call.causal) and bool(query.shape[1] > 1)
        result, sums, *_ = torch_private.flash_attention(*by_head, call.dropout, causal, scale=scale)
        result = result.transpose(1, 2)
    else:
        result, sums = _Flash.apply(call, unpack, *tensors)  # type: ignore[no-untyped-call]
    return result[..., :width] if width % 8 else result, sums


def _is_pytorchs(call: FlashCall, query: Tensor, key: Tensor) -> bool:
    """Whether PyTorch's own copy of FlashAttention 2 does the same. Such a trace has values, and can be run."""
    has_window = not all(type(side) is int and side < 0 for side in call.window)
    if call.version > 2 or has_window or call.changes_scores or call.deterministic or call.lengths is not None:
        return False
    return not call.causal or bool(query.shape[1] == 1) or bool(query.shape[1] == key.shape[1])


def _with_dense_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _require_kernel(version: int, query: Tensor, key: Tensor, value: Tensor) -> None:
    card, name = current_card(), f"FlashAttention {version}"
    if not is_on_modelled_gpu(query):
        raise DeviceError(f"{name} runs only on a GPU; add --gpu CARD or --device cuda")
    major, minor = card.capability
    if major < 8 or (version == 3 and major > 9):
        needed = "Ampere (compute capability 8.0) or later" if major < 8 else "Ampere, Ada or Hopper"
        raise DeviceError(f"{name} needs {needed}, but {card.name} has compute capability {major}.{minor}")
    dtypes = sorted({str(operand.dtype).removeprefix("torch.") for operand in (query, key, value)})
    if dtypes not in (["float16"], ["bfloat16"]) and (version, major, dtypes) != (3, 9, ["float8_e4m3fn"]):
        raise DTypeError(
            f"{name} takes float16 or bfloat16, not {' and '.join(dtypes)}; choose one with --dtype or --autocast"
        )
    if query.ndim != 4:
        raise ShapeError(f"{name} takes (batch, position, head, feature), without the batch for packed sequences")
    if query.shape[-1] > _WIDEST_HEAD:
        raise ShapeError(f"{name} takes heads of up to {_WIDEST_HEAD} features, not {query.shape[-1]}")
    if version == 2 and value.shape[-1] != query.shape[-1]:
        raise ShapeError(f"{name} takes values as wide as the queries")


def packed_lengths(query: Tensor, key: Tensor, offsets: Sequence[Tensor], longest: Sequence[Any]) -> tuple[Any, Any]:
    """The `lengths` of a call on packed sequences. Where only values tell the longest, the mean stands for it."""
    if any(offset.dtype != torch.int32 for offset in offsets):
        raise ArgumentError("FlashAttention takes the offsets of packed sequences as int32")
    lengths = [
        torch.sym_min(most, rows.shape[0])
        if type(most) is int
        else rows.shape[0] // torch.sym_max(offset.shape[0] - 1, 1)
        for rows, offset, most in zip((query, key), offsets, longest)
    ]
    return lengths[0], lengths[1]


def _reach(call: FlashCall, query: Tensor, key: Tensor) -> tuple[Any, ...]:
    """The last arguments of `FLASH`. A window in a tensor is not read, and counts as none."""
    queries, keys = call.lengths or (query.shape[1], key.shape[1])
    left, right = (side if type(side) is int else -1 for side in call.window)
    right = 0 if call.causal else right
    seen = keys if min(left, right) < 0 else torch.sym_min(keys, left + right + 1)
    return seen, torch.sym_min(seen, queries) if right == 0 else 0, keys, call.version


class _Flash(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: FlashCall, unpack: Unpack, *tensors: Tensor) -> Any:
        query, key, value = map(_with_dense_rows, unpack(*tensors))
        ctx.call, ctx.unpack, ctx.reach = call, unpack, _reach(call, query, key)
        ctx.shapes = [tensor.shape for tensor in tensors]
        result, sums = record(FLASH, query, key, value, *ctx.reach)
        ctx.save_for_backward(query, key, value, result, sums)
        ctx.mark_non_differentiable(sums)
        ctx.set_materialize_grads(False)
        return result, sums

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: None) -> Any:
        query, key, value, result, sums = ctx.saved_tensors
        gradients = [query.new_empty(shape) for shape in ctx.shapes]
        written = [*ctx.unpack(*gradients), *_backward_scratch(ctx.call, query, key, value)]
        record(FLASH_BACKWARD, written, [_with_dense_rows(gradient), key, result, sums], query, value, *ctx.reach)
        return None, None, *gradients


def _backward_scratch(call: FlashCall, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """The queries' gradient is summed in float32. Shared keys get one for each head in 2, and one in float32 in 3."""
    batch, length, heads, width = query.shape
    rows, step = (length + _ROW_TILE - 1) // _ROW_TILE * _ROW_TILE, 32 if width <= 128 else 64
    # To add up in a fixed order, each group of multiprocessors has sums of its own.
    parts = -(-multiprocessors(current_card()) // (batch * heads)) if call.deterministic and call.version == 2 else 1
    shapes = [(parts, batch, rows, heads, (width + step - 1) // step * step), (call.version - 1, batch, heads, rows)]
    scratch = [query.new_empty(shape, dtype=torch.float32) for shape in shapes]
    if key.shape[2] == heads:
        return scratch
    if call.version == 2:
        return scratch + [shared.new_empty(*shared.shape[:2], heads, width) for shared in (key, value)]
    return scratch + [shared.new_empty(shared.shape, dtype=torch.float32) for shared in (key, value)]
