"""Patches for NumPy's functions that make arrays, in force while NumPy code is traced."""

from __future__ import annotations

import dis
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, lru_cache, partial, reduce
from types import CodeType, FrameType
from typing import Any

import numpy as np

from ..core.trees import leaves
from ..executors.folding import CONSTANT_FOLDER
from ..runtime.errors import UnsupportedOpError
from ..runtime.locations import Origin, origin_of_frame, package_of
from ..runtime.patching import Patch, Patcher, caller_of_patch, interceptor, replacements_by_id, unpatched
from ..symbolic import Term, reals
from ..tracing.dispatch import current
from ..values.on_demand import constant_array
from .array import FUNCTIONS, Array
from .conversion import as_array, is_traced
from .random import is_ahead_of_numpy, is_unseeded, seeding
from .vectorizing import call_vectorized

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
    "diag_indices",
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
    "broadcast_shapes",
    "ascontiguousarray",
    "asfortranarray",
    "lib.stride_tricks.as_strided",
    "random.rand",
    "random.randn",
    "random.random",
    "random.normal",
    "random.uniform",
    "random.randint",
    "random.permutation",
]
# NumPy looks for look-alikes in its arguments, but not in a list that is one.
_OF_LISTS = [
    *["sum", "prod", "mean", "std", "var", "median", "max", "min", "amax", "amin", "argmax", "argmin", "any", "all"],
    *[
        "nansum",
        "nanmean",
        "nanstd",
        "nanmax",
        "nanmin",
        "nanmedian",
        "average",
        "percentile",
        "quantile",
        "ptp",
        "cov",
        "corrcoef",
    ],
    *["cumsum", "cumprod", "diff", "sort", "argsort", "transpose", "diag", "linalg.norm", "linalg.det", "linalg.inv"],
]
_is_tracing = ContextVar("metatensor_numpy", default=False)


def _is_internal(caller: FrameType, arguments: object = ()) -> bool:
    """Whether the caller needs real arrays. SciPy, which is mostly compiled, does wherever they can be had."""
    if (package := package_of(caller)) == "scipy":
        return not any(map(_lacks_data, leaves(arguments)))
    return package in ("numpy", "ml_dtypes") or origin_of_frame(caller) is Origin.TRACER


def _lacks_data(item: object) -> bool:
    if not isinstance(item, Array):
        return isinstance(item, Term)
    return constant_array(item._handle.value, current().decider, CONSTANT_FOLDER) is None


def _is_users_call(caller: FrameType, name: str, original: object, if_unclear: bool) -> bool:
    """Whether the caller's own line calls the function of this name.

    Compiled code, such as a random generator's, has no frame, so its calls seem to come from the user's line too.
    It would take a look-alike for a real array, and crash.
    """
    spelled = _callee_name(caller.f_code, caller.f_lasti)
    if spelled is None:
        return if_unclear and name != "empty"
    replacement = replacement_for(original)
    is_alias = any(table.get(spelled) is replacement for table in (caller.f_globals, caller.f_locals))
    return is_alias or spelled == name.rpartition(".")[2]


@lru_cache(1024)
def _callee_name(code: CodeType, offset: int) -> str | None:
    """Return `zeros` for the running call `np.zeros(n)`, or None if the callee is itself computed."""
    *earlier, call = [step for step in dis.get_instructions(code) if step.offset <= offset]
    span: Any = call.positions
    # The names of keywords and a call's NULL have the position of the callee too.
    earlier = [step for step in earlier if step.opname not in ("KW_NAMES", "LOAD_CONST", "PUSH_NULL")]
    parts = [step for step in earlier if step.positions != span and step.positions[::2] == span[::2]]  # type: ignore[index]
    return parts[-1].argval if parts and parts[-1].opname.startswith("LOAD") else None


class _Indexed:
    """Replaces `np.r_`, `np.mgrid` and their kin."""

    def __init__(self, name: str) -> None:
        self._name, self._original = name, getattr(np, name)

    def __getitem__(self, key: Any) -> Any:
        parts = key if isinstance(key, tuple) else (key,)
        ends = [(part.start, part.stop, part.step) if isinstance(part, slice) else part for part in parts]
        # A grid is made anew, as `np.arange` is.
        is_new = self._name.endswith("grid") and not _is_internal(sys._getframe(1))
        return FUNCTIONS[self._name](key) if _is_tracing.get() and (is_new or is_traced(ends)) else self._original[key]


@cache
def _with_symbolic_root(original: Callable[[Any], float]) -> Callable[[Any], object]:
    """Extend `math.sqrt` to symbolic sizes. The PyTorch front end may have put its own in the original's place."""

    def square_root(number: object, /) -> object:
        if isinstance(number, Array) and not number.shape and number.dtype.kind != "c":
            number = number.item()
        return reals.square_root(number) if isinstance(number, Term) else original(number)

    vars(square_root)["replaces"] = unpatched(math, "sqrt")
    return square_root


def _call_vectorized(original: Callable[..., object], self: object, /, *args: Any, **kwargs: Any) -> object:
    """Call a function that `np.vectorize` has wrapped."""
    return call_vectorized(self, args, kwargs) if is_traced((args, kwargs)) else original(self, *args, **kwargs)


def _call(name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Send a call of NumPy's function of this name to our version, where the model makes it and needs that."""
    has_traced, caller = is_traced((args, kwargs)), caller_of_patch()
    if _is_internal(caller, (args, kwargs)) or not _is_users_call(caller, name, original, has_traced):
        return original(*args, **kwargs)
    if name in _OF_LISTS and args and isinstance(args[0], list | tuple) and has_traced:
        args = as_array(args[0]), *args[1:]
    if has_traced or (name.startswith("random.") and is_ahead_of_numpy()):
        return FUNCTIONS[name](*args, **kwargs)
    if name.startswith("random.") and is_unseeded():
        return _fresh_draw(name, original, args, kwargs)
    try:
        return (FUNCTIONS[name] if name in _CREATORS else original)(*args, **kwargs)
    except UnsupportedOpError:
        # Such as an array of strings.
        return original(*args, **kwargs)


def _fresh_draw(name: str, original: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Make an array that each run draws anew. A single number stays real, since it often serves as a size."""
    with suppress(UnsupportedOpError, TypeError):
        if name != "random.permutation" and (drawn := FUNCTIONS[name](*args, **kwargs)).ndim:
            return drawn
    return original(*args, **kwargs)


def _is_scalar(element: object) -> bool:
    if isinstance(element, Array):
        return element._is_scalar
    return isinstance(element, Term) or _ISSCALAR(element)


def _reseed(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    """Call `np.random.seed` or `set_state`, and tell the trace whether later draws repeat."""
    own = seeding.get()
    if own is None:
        original(*args, **kwargs)
    else:
        is_repeatable = any(argument is not None for argument in (*args, *kwargs.values()))
        own.reseed(lambda: original(*args, **kwargs), is_repeatable)


def _random_state(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if is_ahead_of_numpy():
        raise UnsupportedOpError("np.random.get_state cannot be traced after a seeded draw of a symbolic size")
    return original(*args, **kwargs)


def _patch_of(name: str) -> Patch:
    *parents, attribute = name.split(".")
    return Patch(reduce(getattr, parents, np), attribute, partial(_call, name))


_ISSCALAR = np.isscalar
_PATCHES = [
    *map(_patch_of, _CREATORS + _ON_DEMAND + _OF_LISTS),
    *[Patch.fixed(np, name, _Indexed(name)) for name in ("r_", "c_", "mgrid", "ogrid")],
    Patch.fixed(np, "isscalar", _is_scalar),
    Patch(np.random, "get_state", _random_state),
    Patch(np.random, "seed", _reseed),
    Patch(np.random, "set_state", _reseed),
]
_SQRT_PATCH = Patch.made_by(math, "sqrt", _with_symbolic_root)
_while_tracing = partial(interceptor, is_active=_is_tracing.get)
# By the original's `id`, since a module's other globals need not be hashable.
_REPLACEMENTS_BY_ID = replacements_by_id([*_PATCHES, _SQRT_PATCH], _while_tracing)


def replacement_for(found: object) -> object:
    """Return the replacement for a function of NumPy's. One that the user has put in its place stays."""
    return _REPLACEMENTS_BY_ID.get(id(found), found)


_PATCHER = Patcher(
    [
        *[Patch.made_by(patch.owner, patch.name, replacement_for) for patch in _PATCHES],
        # Every trace covers `seed`, so it is not found by its identity.
        Patch(np.random, "seed", _reseed),
        _SQRT_PATCH,
        Patch(np.vectorize, "__call__", _call_vectorized),
    ],
    intercept=_while_tracing,
)


@contextmanager
def creators_replaced(namespace: dict[str, Any]) -> Iterator[None]:
    """Patch NumPy, and a function's globals for the sake of `from numpy import zeros`."""
    token = _is_tracing.set(True)
    try:
        with _PATCHER.applied():
            # A copy, since another thread may define a global meanwhile.
            aliases = [name for name, item in namespace.copy().items() if id(item) in _REPLACEMENTS_BY_ID]
            _PATCHER.add(Patch.made_by(namespace, name, replacement_for) for name in aliases)
            yield
    finally:
        _is_tracing.reset(token)
