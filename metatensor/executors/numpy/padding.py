"""Padding."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from .accumulation import accumulator_dtype
from .pointwise import cast
from .registry import Array, kernel


@kernel("constant_pad_nd")
def constant_pad(out: Array, x: Array, pad: Sequence[int], value: Any = 0) -> None:
    pairs = list(zip(pad[::2], pad[1::2]))[::-1]
    for axis, (before, after) in enumerate(pairs, out.ndim - len(pairs)):
        along_axis = out.swapaxes(axis, 0)
        along_axis[: max(before, 0)] = along_axis[max(len(along_axis) - after, 0) :] = cast(value, out.dtype)

    def trimmed(array: Array, sign: int) -> Array:
        sizes = array.shape[array.ndim - len(pairs) :]
        return array[(..., *[slice(max(sign * a, 0), n - max(sign * b, 0)) for n, (a, b) in zip(sizes, pairs)])]

    trimmed(out, 1)[...] = trimmed(x, -1)


def _sources(reflects: bool, inner: Array, outer: Array, padding: Sequence[int]) -> tuple[Any, ...]:
    """Where each element of the padded tensor comes from."""
    count, indices = len(padding) // 2, []
    for size, padded, before in zip(inner.shape[-count:], outer.shape[-count:], padding[-2::-2]):
        at = np.arange(padded) - before
        indices.append(size - 1 - np.abs(size - 1 - np.abs(at)) if reflects else np.clip(at, 0, size - 1))
    return (..., *np.ix_(*indices))


def _pad(reflects: bool, out: Array, x: Array, padding: Sequence[int]) -> Array:
    return x[_sources(reflects, x, out, padding)]


def _backward(reflects: bool, out: Array, grad: Array, x: Array, padding: Sequence[int]) -> Array:
    total = np.zeros(out.shape, accumulator_dtype(out.dtype))
    np.add.at(total, _sources(reflects, x, grad, padding), grad.astype(total.dtype))
    return total


for _kind, _count in itertools.product(("reflection", "replication"), (1, 2, 3)):
    kernel(f"{_kind}_pad{_count}d")(partial(_pad, _kind == "reflection"))
    kernel(f"{_kind}_pad{_count}d_backward")(partial(_backward, _kind == "reflection"))
