"""What stands in for NumPy's functions that make arrays, while NumPy code is traced."""

from __future__ import annotations

import dis
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, lru_cache, reduce, wraps
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np

from ..core.trees import leaves
from ..executors.folding import CONSTANT_FOLDER
from ..runtime.errors import UnsupportedOpError
from ..runtime.locations import Origin, origin_of_frame, package_of
from ..runtime.patching import Patch, Patcher, unpatched
from ..symbolic import Term, reals
from ..tracing.dispatch import current
from ..values.on_demand import constant_array
from .array import FUNCTIONS, Array
from .conversion import as_array, is_traced
from .random import is_ahead_of_numpy, is_unseeded, note_one_draw, seeding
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
    """SciPy is mostly compiled, so it gets look-alikes only where no real array can be had."""
    if (package := package_of(caller)) == "scipy":
        return not any(map(_lacks_data, leaves(arguments)))
    return package in ("numpy", "ml_dtypes") or origin_of_frame(caller) is Origin.TRACER


def _lacks_data(item: object) -> bool:
    if not isinstance(item, Array):
        return isinstance(item, Term)
    return constant_array(item._handle.value, current().decider, CONSTANT_FOLDER) is None


def _is_users_call(caller: FrameType, name: str, stand_in: Any, if_unclear: bool) -> bool:
    """Compiled code, such as a random generator's, has no frame, so its calls seem to come from the user's line.

    It would take a look-alike for a real array, and crash.
    """
    spelled = _callee_name(caller.f_code, caller.f_lasti)
    if spelled is None:
        return if_unclear and name != "empty"
    return spelled == name or any(stand_in is table.get(spelled) for table in (caller.f_globals, caller.f_locals))


@lru_cache(1024)
def _callee_name(code: CodeType, offset: int) -> str | None:
    """Such as `zeros` for the running call `np.zeros(n)`, or None if the callee is itself computed."""
    *earlier, call = [each for each in dis.get_instructions(code) if each.offset <= offset]
    span: Any = call.positions
    # The names of keywords and a call's NULL have the position of the callee too.
    earlier = [each for each in earlier if each.opname not in ("KW_NAMES", "LOAD_CONST", "PUSH_NULL")]
    parts = [each for each in earlier if each.positions != span and each.positions[::2] == span[::2]]  # type: ignore[index]
    return parts[-1].argval if parts and parts[-1].opname.startswith("LOAD") else None


class _Indexed:
    """Stands in for `np.r_`, `np.mgrid` and their kin."""

    def __init__(self, name: str) -> None:
        self._name, self._original = name, getattr(np, name)

    def __getitem__(self, key: Any) -> Any:
        parts = key if isinstance(key, tuple) else (key,)
        ends = [(each.start, each.stop, each.step) if isinstance(each, slice) else each for each in parts]
        # A grid is made anew, as `np.arange` is.
        is_new = self._name.endswith("grid") and not _is_internal(sys._getframe(1))
        return FUNCTIONS[self._name](key) if _is_tracing.get() and (is_new or is_traced(ends)) else self._original[key]


@cache
def _with_symbolic_root(original: Callable[[Any], float]) -> Callable[[Any], object]:
    """`math.sqrt` for symbolic sizes too. The PyTorch front end may have put its own in the original's place."""

    def square_root(number: object, /) -> object:
        if isinstance(number, Array) and not number.shape and number.dtype.kind != "c":
            number = number.item()
        return reals.square_root(number) if isinstance(number, Term) else original(number)

    vars(square_root)["stands_in_for"] = unpatched(math, "sqrt")
    return square_root


def _with_look_alikes(original: Callable[..., object]) -> Callable[..., object]:
    """For a call of a function that `np.vectorize` has wrapped."""

    def either(self: object, /, *args: Any, **kwargs: Any) -> object:
        if _is_tracing.get() and is_traced((args, kwargs)):
            return call_vectorized(self, args, kwargs)
        return original(self, *args, **kwargs)

    return either


class _StandIn(NamedTuple):
    """What takes the place of one of NumPy's functions, under whatever name that is found."""

    module: object
    original: object
    replacement: object


def _stand_in(name: str) -> _StandIn:
    *parents, attribute = name.split(".")
    owner = reduce(getattr, parents, np)
    original = getattr(owner, attribute)

    @wraps(original)
    def either(*args: Any, **kwargs: Any) -> Any:
        has_traced = _is_tracing.get() and is_traced((args, kwargs))
        caller = sys._getframe(1)
        if not _is_tracing.get() or _is_internal(caller, (args, kwargs)):
            return original(*args, **kwargs)
        if not _is_users_call(caller, attribute, either, has_traced):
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

    return _StandIn(owner, original, either)


def _fresh_draw(name: str, original: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """An array of random numbers that each run draws anew. One number stays real, since it often serves as a size."""
    with suppress(UnsupportedOpError, TypeError):
        if name != "random.permutation" and (drawn := FUNCTIONS[name](*args, **kwargs)).ndim:
            return drawn
    return original(*args, **kwargs)


def _generator_maker(original: Callable[..., Any]) -> _StandIn:
    """For `np.random.default_rng`, which without a seed gives other numbers in each call."""

    @wraps(original)
    def either(seed: Any = None) -> Any:
        if seed is None and seeding.get() is not None and not _is_internal(sys._getframe(1)):
            note_one_draw()
        return original(seed)

    return _StandIn(np.random, original, either)


def _is_scalar(element: object) -> bool:
    if isinstance(element, Array):
        return element._is_scalar
    return isinstance(element, Term) or _ISSCALAR(element)


def _reseeding(original: Callable[..., None]) -> _StandIn:
    """For `np.random.seed` and `set_state`."""

    @wraps(original)
    def either(*args: Any, **kwargs: Any) -> None:
        own = seeding.get()
        if own is None:
            original(*args, **kwargs)
        else:
            is_repeatable = any(each is not None for each in (*args, *kwargs.values()))
            own.reseed(lambda: original(*args, **kwargs), is_repeatable)

    return _StandIn(np.random, original, either)


def _random_state(*args: Any, **kwargs: Any) -> Any:
    if is_ahead_of_numpy():
        raise UnsupportedOpError("np.random.get_state cannot be traced after a seeded draw of a symbolic size")
    return _GET_STATE(*args, **kwargs)


_ISSCALAR, _GET_STATE = np.isscalar, np.random.get_state
_STAND_INS = [
    _StandIn(np, _ISSCALAR, _is_scalar),
    _StandIn(np.random, _GET_STATE, _random_state),
    _generator_maker(np.random.default_rng),
    _reseeding(np.random.seed),
    _reseeding(np.random.set_state),
    *map(_stand_in, _CREATORS + _ON_DEMAND + _OF_LISTS),
    *[_StandIn(np, getattr(np, name), _Indexed(name)) for name in ("r_", "c_", "mgrid", "ogrid")],
]
# By the original's `id`, since a module's other globals need not be hashable.
_REPLACEMENTS = {id(each.original): each.replacement for each in _STAND_INS}
_SQRT = unpatched(math, "sqrt")
_REPLACEMENTS[id(_SQRT)] = _with_symbolic_root(_SQRT)


def replacement_for(found: object) -> object:
    """Anything else stays, such as a function that the user has put in the place of NumPy's."""
    return _REPLACEMENTS.get(id(found), found)


def _patches_for(namespace: dict[str, Any]) -> list[Patch]:
    # A copy, since another thread may define a global meanwhile.
    names = [name for name, each in namespace.copy().items() if id(each) in _REPLACEMENTS]
    return [Patch(namespace, name, replacement_for) for name in names]


_MODULES = {each.module for each in _STAND_INS}
_NUMPY_PATCHES = [patch for module in _MODULES for patch in _patches_for(vars(module))]
_PATCHER = Patcher(
    [*_NUMPY_PATCHES, Patch(math, "sqrt", _with_symbolic_root), Patch(np.vectorize, "__call__", _with_look_alikes)]
)


@contextmanager
def creators_replaced(namespace: dict[str, Any]) -> Iterator[None]:
    """Put the stand-ins into NumPy, and among a function's globals for the sake of `from numpy import zeros`."""
    token = _is_tracing.set(True)
    try:
        with _PATCHER.applied():
            _PATCHER.add(_patches_for(namespace))
            yield
    finally:
        _is_tracing.reset(token)
