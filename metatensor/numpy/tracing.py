"""Tracing NumPy code."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import reduce, wraps
from types import FrameType
from typing import Any

import numpy as np

from ..core.errors import UnsupportedOpError
from ..core.explain import called_name
from ..core.frontend import Frontend
from ..program.tracer import marked
from ..program.tracing import Tracing
from ..tensor.frontend import wrap
from .array import Array
from .conversion import FUNCTIONS, as_array, is_traced

# These have no array among their arguments to dispatch on.
_CREATORS = [
    "zeros",
    "ones",
    "empty",
    "full",
    "arange",
    "linspace",
    "logspace",
    "geomspace",
    "eye",
    "identity",
    "tri",
    "tril_indices",
    "triu_indices",
    "indices",
    "array",
    "hanning",
    "hamming",
    "blackman",
    "bartlett",
    "kaiser",
    "fft.fftfreq",
    "fft.rfftfreq",
    "zeros_like",
    "ones_like",
    "empty_like",
    "full_like",
]
# These stay NumPy's own unless they are given a look-alike or a symbolic size.
_ON_DEMAND = [
    "asarray",
    "asanyarray",
    "ascontiguousarray",
    "asfortranarray",
    "lib.stride_tricks.as_strided",
    "random.rand",
    "random.randn",
    "random.random",
    "random.normal",
    "random.uniform",
    "random.randint",
]
_INTERNAL = ("metatensor", "numpy", "scipy", "ml_dtypes", "sympy", "mpmath")
_is_tracing = ContextVar("metatensor_numpy", default=False)
_patching = threading.Lock()
_patches = ExitStack()
_users: set[object] = set()


def function(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a function as NumPy code, so that it is traced with look-alikes of `ndarray`."""
    return marked(fn, f"{__name__}:NumpyTracing")


def _is_internal(caller: FrameType) -> bool:
    return str(caller.f_globals.get("__name__")).partition(".")[0] in _INTERNAL


def _is_users_call(caller: FrameType, name: str, stand_in: Any) -> bool:
    """Compiled code, such as a random generator's, has no frame, so its calls seem to come from the user's line."""
    if _is_internal(caller):
        return False
    spelled = called_name(caller)
    if spelled is None:
        return name in caller.f_code.co_names
    return spelled == name or stand_in is caller.f_globals.get(spelled)


def _stand_in(name: str) -> tuple[Any, str, Any, Callable[..., Any]]:
    *parents, attribute = name.split(".")
    owner = reduce(getattr, parents, np)
    original = getattr(owner, attribute)

    @wraps(original)
    def either(*args: Any, **kwargs: Any) -> Any:
        if _is_tracing.get() and is_traced((args, kwargs)) and not _is_internal(sys._getframe(1)):
            return FUNCTIONS[name](*args, **kwargs)
        if not _is_tracing.get() or not _is_users_call(sys._getframe(1), attribute, either):
            return original(*args, **kwargs)
        try:
            return (FUNCTIONS[name] if name in _CREATORS else original)(*args, **kwargs)
        except UnsupportedOpError:
            # Such as an array of strings.
            return original(*args, **kwargs)

    return owner, attribute, original, either


_STAND_INS = list(map(_stand_in, _CREATORS + _ON_DEMAND))


@contextmanager
def _creators_replaced(namespace: dict[str, Any]) -> Iterator[None]:
    """In NumPy, and among the function's globals for `from numpy import zeros`. The last user restores them."""
    user, by_original = object(), {id(original): either for _, _, original, either in _STAND_INS}
    token = _is_tracing.set(True)
    try:
        with _patching:
            _users.add(user)
            tables: list[Any] = [*map(vars, {owner for owner, *_ in _STAND_INS}), namespace]
            for table in tables:
                for key in [key for key, each in table.items() if id(each) in by_original]:
                    _patches.callback(table.__setitem__, key, table[key])
                    table[key] = by_original[id(table[key])]
        yield
    finally:
        _is_tracing.reset(token)
        with _patching:
            _users.discard(user)
            if not _users:
                _patches.close()


class _NumpyFrontend(Frontend):
    tensor_type = Array

    def __init__(self) -> None:
        self.wrap = lambda handle: Array(wrap(handle))


class NumpyTracing(Tracing):
    frontend = _NumpyFrontend()

    def call(self, callee: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
        self.notes["library"] = "numpy"
        with _creators_replaced(getattr(getattr(callee, "_marks", callee), "__globals__", {})):
            return callee(*args, **kwargs)

    def export(self, item: Any) -> Any:
        return super().export(as_array(item) if isinstance(item, np.ndarray) else item)
