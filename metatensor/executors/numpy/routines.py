"""The operators that stand for NumPy's own routines."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from .accumulation import summed
from .registry import Array, kernel

_DISTRIBUTIONS = ("random_sample", "standard_normal", "normal", "uniform", "randint")


def find_ufunc(name: str) -> np.ufunc | None:
    """Look up a ufunc by a name such as `add` or `special.gamma`, which may come from a file."""
    family, _, own = name.rpartition(".")
    # `scipy.special` itself has wrappers in place of some ufuncs when the array API is on.
    module = importlib.import_module("scipy.special._ufuncs") if family == "special" else np
    function = vars(module).get(own)
    return function if isinstance(function, np.ufunc) else None


def _ufunc(name: str) -> np.ufunc:
    if (function := find_ufunc(name)) is None:
        raise ValueError(f"there is no ufunc named {name!r}")
    return function


@kernel("_numpy_ufunc")
def ufunc(out: Sequence[Array], name: str, operands: Sequence[Array], dtypes: Any) -> None:
    _ufunc(name)(*operands, out=tuple(out))


@kernel("_numpy_reduce")
def reduce(
    out: Array,
    name: str,
    x: Array,
    dim: Sequence[int],
    keepdim: bool,
    dtype: Any,
    initial: Array | None,
    where: Array | None,
) -> Any:
    if name == "add" and initial is None and where is None and out.dtype.kind in "fc":
        return summed(x.astype(out.dtype, copy=False), dim, keepdim)
    options: dict[str, Any] = {} if initial is None else {"initial": initial[()]}
    options["where"] = True if where is None else where
    return _ufunc(name).reduce(x, axis=tuple(dim), dtype=out.dtype, keepdims=keepdim, **options)


@kernel("_numpy_accumulate")
def accumulate(out: Array, name: str, x: Array, dim: int, dtype: Any) -> Any:
    return _ufunc(name).accumulate(x, dim, out.dtype)


@kernel("_numpy_reduceat")
def reduceat(out: Array, name: str, x: Array, indices: Array, dim: int, dtype: Any) -> Any:
    return _ufunc(name).reduceat(x, indices, dim, out.dtype)


@kernel("_numpy_at")
def at(out: Array, name: str, x: Array, positions: Array, others: Sequence[Array]) -> Any:
    elements = x.flatten()
    _ufunc(name).at(elements, positions, *others)
    return elements.reshape(x.shape)


@kernel("_numpy_unique")
def unique(out: None, x: Array, equal_nan: bool) -> Any:
    values, inverse, counts = np.unique(x, return_inverse=True, return_counts=True, equal_nan=equal_nan)
    return values, inverse.reshape(x.shape), counts


def packed_state(state: Any) -> Array:
    """What `RandomState.get_state` returns as one array. float64 holds each part exactly."""
    _, key, position, has_gauss, gauss = state
    return np.array([*key, position, has_gauss, gauss], np.float64)


@kernel("_numpy_draw")
def draw(
    out: Any, state: Array, distribution: str, parameters: Sequence[Array], size: Sequence[int], dtype: Any
) -> Any:
    *key, position, has_gauss, gauss = state
    if not 0 <= position <= len(key):
        raise ValueError("the state of the generator is damaged")
    source = np.random.RandomState()
    source.set_state(("MT19937", np.array(key, np.uint32), int(position), int(has_gauss), gauss))
    if distribution == "permutation":
        drawn = source.permutation(*size)
    elif distribution in _DISTRIBUTIONS:
        drawn = getattr(source, distribution)(*parameters, size=tuple(size))
    else:
        raise ValueError(f"there is no distribution named {distribution!r}")
    return drawn, packed_state(source.get_state())
