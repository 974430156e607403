"""Joining, repeating and rearranging."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from .accumulation import accumulator_dtype
from .registry import Array, kernel, widened


def _at(axis: int, ndim: int, index: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * (axis % ndim), index, ...)


@kernel("cat")
def cat(out: Array, parts: Sequence[Array], dim: int = 0) -> None:
    start = 0
    for part in parts:
        if part.size:
            out[_at(dim, out.ndim, slice(start, start + part.shape[dim]))] = part
            start += part.shape[dim]


@kernel("stack")
def stack(out: Array, parts: Sequence[Array], dim: int = 0) -> None:
    for position, part in enumerate(parts):
        out[_at(dim, out.ndim, position)] = part


@kernel("_chunk_cat")
def chunk_cat(out: Array, parts: Sequence[Array], dim: int, count: int) -> Array:
    axis = out.ndim - 2
    padded = [
        np.pad(part, [(0, -size % count if at == axis else 0) for at, size in enumerate(part.shape)]) for part in parts
    ]
    return np.concatenate([part.reshape(*out.shape[:-1], -1) for part in padded], -1)


@kernel("block_diag")
def block_diag(out: Array, blocks: Sequence[Array]) -> None:
    out[...] = row = column = 0
    for block in map(np.atleast_2d, blocks):
        out[row : row + block.shape[0], column : column + block.shape[1]] = block
        row, column = row + block.shape[0], column + block.shape[1]


kernel("repeat")(lambda out, x, repeats: np.tile(x, repeats))
kernel("flip")(lambda out, x, dims: np.flip(x, dims) if x.ndim else x)
kernel("roll")(lambda out, x, shifts, dims=(): np.roll(x, shifts, dims or None))
kernel("rot90")(lambda out, x, k=1, dims=(0, 1): np.rot90(x, k, dims))
kernel("tril")(lambda out, x, diagonal=0: np.tril(x, diagonal))
kernel("triu")(lambda out, x, diagonal=0: np.triu(x, diagonal))
kernel("narrow_copy")(lambda out, x, dim, start, length: x.take(np.arange(start, start + length), dim))


def _slice(x: Array, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Array:
    return x[_at(dim, x.ndim, slice(start, end, step))]


def _select(x: Array, dim: int, index: int) -> Array:
    return x[_at(dim, x.ndim, index)]


def _diagonal(x: Array, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Array:
    view = np.diagonal(x, offset, dim1, dim2)
    view.flags.writeable = True
    return view


def _scatter(view: Callable[..., Array], out: Array, base: Any, source: Array, *args: Any, **kwargs: Any) -> None:
    out[...] = base
    view(out, *args, **kwargs)[...] = source


def _backward(view: Callable[..., Array], out: Array, grad: Array, sizes: Any, *args: Any) -> None:
    _scatter(view, out, 0, grad, *args)


for _name, _view in dict(slice=_slice, select=_select, diagonal=_diagonal).items():
    kernel(f"{_name}_scatter")(partial(_scatter, _view))  # type: ignore[arg-type]
    kernel(f"{_name}_backward")(partial(_backward, _view))  # type: ignore[arg-type]


@kernel("diag_embed")
def diag_embed(out: Array, x: Array, offset: int = 0, dim1: int = -2, dim2: int = -1) -> None:
    _scatter(_diagonal, out, 0, x, offset, dim1, dim2)


@kernel("as_strided_scatter")
def as_strided_scatter(
    out: Array, base: Array, source: Array, size: Any, stride: Any, offset: int | None = None
) -> None:
    out[...] = base
    own_offset = out.ctypes.data - out.base.ctypes.data
    start = own_offset if offset is None else offset * out.itemsize
    np.ndarray(size, out.dtype, out.base, start, [step * out.itemsize for step in stride])[...] = source


@kernel("unfold_backward")
def unfold_backward(out: Array, grad: Array, sizes: Any, dim: int, size: int, step: int) -> Array:
    if not out.ndim:
        return widened(grad).sum()
    total = np.zeros(out.shape, accumulator_dtype(out.dtype, size // step))
    for position in range(size):
        _slice(total, dim, position, position + step * grad.shape[dim % out.ndim], step)[...] += grad[..., position]
    return total


@kernel("pixel_shuffle")
def pixel_shuffle(out: Array, x: Array, factor: int) -> Array:
    return x.reshape(-1, factor, factor, *x.shape[-2:]).transpose(0, 3, 1, 4, 2).reshape(out.shape)


@kernel("pixel_unshuffle")
def pixel_unshuffle(out: Array, x: Array, factor: int) -> Array:
    return x.reshape(-1, out.shape[-2], factor, out.shape[-1], factor).transpose(0, 2, 4, 1, 3).reshape(out.shape)


@kernel("channel_shuffle", "native_channel_shuffle")
def channel_shuffle(out: Array, x: Array, groups: int) -> Array:
    return x.reshape(len(x), groups, -1, *x.shape[2:]).swapaxes(1, 2).reshape(out.shape)
