"""Real arrays and compiled functions that meet traced values, as in `table[ids]`, `W.dot(x)` and `np.float32(x)`.

NumPy offers the look-alike no say in these. So after a trace that they stopped or pinned, the code is given hooks.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType
from typing import Any, cast

import numpy as np

from ..core.dataflow import written_storages
from ..core.tape import Node, Storage
from ..core.trees import leaves
from ..runtime.bytecode_hooks import Hook, Hooks
from ..runtime.call_sites import model_frames
from ..runtime.errors import UnsupportedOpError
from ..runtime.locations import SourceLocation
from ..runtime.patching import unpatched
from ..symbolic import Expr, Term, reals
from ..tracing.dispatch import current
from . import array_api
from .array import FUNCTIONS, Array, registered_name
from .conversion import as_array, is_traced
from .errors import RealArrayWriteError
from .patches import replacement_for

# The first argument of these is a list of arrays, and not an array that is spelled as a list.
_TAKE_SEQUENCES = frozenset(
    [
        *["concatenate", "concat", "stack", "vstack", "hstack", "dstack", "column_stack", "block"],
        *["select", "lexsort", "linalg.multi_dot", "ravel_multi_index"],
    ]
)
_DISPATCHER = type(np.concatenate)
_GENERATORS = np.random.RandomState, np.random.Generator


@dataclass
class Loan:
    """A real array whose copy the trace uses. That is right only while neither of the two changes."""

    array: Any
    storage: Storage
    place: SourceLocation
    # What the array held, if the code got a view of the copy, in which later changes should show.
    contents: bytes | None


@dataclass
class Meetings:
    """What real arrays did in one trace."""

    loans: list[Loan] = field(default_factory=list)
    has_write: bool = False
    # Code that asked for the array API's namespace, and may find later that a real array has another.
    namespace_users: dict[int, CodeType] = field(default_factory=dict)

    def require_unchanged(self, tape: list[Node]) -> None:
        """Refuse if a real array and its copy have parted."""
        written = {storage for node in tape for storage in written_storages(node)} if self.loans else set()
        for loan in self.loans:
            if loan.storage in written or (loan.contents is not None and loan.contents != loan.array.tobytes()):
                raise RealArrayWriteError("a real array that met a traced value here is written to", loan.place)


_meetings: ContextVar[Meetings | None] = ContextVar("metatensor_real_arrays", default=None)


@contextmanager
def hooks_active(meetings: Meetings) -> Iterator[None]:
    """Turn the hooks on for this block. Outside it, as in another thread, they change nothing."""
    token = _meetings.set(meetings)
    try:
        yield
    finally:
        _meetings.reset(token)


def note_namespace_request(caller: FrameType) -> None:
    """Note the callers that ask for an array namespace. They have returned by the time that answers are compared."""
    if (meetings := _meetings.get()) is not None:
        meetings.namespace_users |= {id(frame.f_code): frame.f_code for frame in islice(model_frames(caller), 3)}


def _is_numeric(item: object) -> bool:
    """Whether this is a plain or mapped array of numbers. Other subclasses, such as masked arrays, mean more."""
    return isinstance(item, np.ndarray) and type(item) in (np.ndarray, np.memmap) and item.dtype.kind in "biufc"


def _on_copy(array: Any, use: Callable[[Any], Any]) -> Any:
    copy, meetings = as_array(array), _meetings.get()
    result = use(copy)
    storage = current().own(copy._handle).value.storage
    has_view = any(
        isinstance(leaf, Array) and current().own(leaf._handle).value.storage is storage for leaf in leaves(result)
    )
    assert meetings is not None
    meetings.loans.append(Loan(array, storage, current().place(), array.tobytes() if has_view else None))
    return result


def _is_traced_key(key: object) -> bool:
    return is_traced([(leaf.start, leaf.stop, leaf.step) if type(leaf) is slice else leaf for leaf in leaves(key)])


def _holds_values(item: object) -> bool:
    return isinstance(item, Array) or (isinstance(item, Term) and any(symbol.from_data for symbol in item.symbols))


class _Indexed:
    """A real array, for the length of one subscript."""

    def __init__(self, array: Any, meetings: Meetings) -> None:
        self._array, self._meetings = array, meetings

    def __getitem__(self, key: object) -> Any:
        return _on_copy(self._array, lambda copy: copy[key]) if _is_traced_key(key) else self._array[key]

    def __setitem__(self, key: object, value: object) -> None:
        # A size that is stored gets pinned instead. In an array it would turn into a value that nothing is known of.
        self._meetings.has_write |= any(map(_holds_values, leaves((key, value))))
        self._array[key] = value


def _container(item: object) -> object:
    meetings = _meetings.get()
    return _Indexed(item, meetings) if meetings is not None and _is_numeric(item) else item


def _method(array: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    return _on_copy(array, lambda copy: getattr(copy, name)(*args, **kwargs))


def _function(name: str, *args: Any, **kwargs: Any) -> Any:
    function = FUNCTIONS[name]
    if args and _is_numeric(args[0]):
        return _on_copy(args[0], lambda copy: function(copy, *args[1:], **kwargs))
    if args and isinstance(args[0], list | tuple) and name not in _TAKE_SEQUENCES:
        return function(as_array(args[0]), *args[1:], **kwargs)
    return function(*args, **kwargs)


def _ufunc(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a ufunc with lists of look-alikes made arrays, since NumPy does not look for them inside a list."""
    # The second argument of `at` is a key, in which a tuple is no array.
    kinds = list if call.__name__ == "at" else list | tuple
    return call(*[as_array(arg) if isinstance(arg, kinds) and is_traced(arg) else arg for arg in args], **kwargs)


def _scalar(kind: type, value: Any) -> Any:
    array = FUNCTIONS["asarray"](value, kind)
    return array if array.ndim else array[()]


def _blank(shape: Any, dtype: Any = float, *args: Any, order: str | None = None, **kwargs: Any) -> Any:
    if args or kwargs:
        raise UnsupportedOpError("np.ndarray cannot be traced over a buffer")
    return FUNCTIONS["empty"](shape, dtype, order or "C")


def _shuffle(generator: Any, x: Any, axis: int = 0) -> None:
    """Shuffle a look-alike in place. NumPy would swap its rows as those of a list, and so repeat some."""
    if not isinstance(x, Array):
        raise UnsupportedOpError("only an array is shuffled here")
    x[...] = np.take(x, generator.permutation(int(x.shape[axis])), axis)


def _as_float(number: Any) -> Any:
    if isinstance(number, Array) and (number.shape or number.dtype.kind == "c"):
        raise UnsupportedOpError("only a real scalar is a float")
    return reals.apply("float", number.item() if isinstance(number, Array) else number)


def _classify(name: str, number: Any) -> bool:
    if isinstance(number, Expr):
        return name == "isfinite"
    return bool(getattr(np, name)(as_array(_as_float(number))))


def _logarithm(number: Any, base: Any = None) -> Any:
    if base is not None:
        return _logarithm(number) / _logarithm(base)
    return reals.logarithm(_as_float(number)) if isinstance(number, Array | Term) else math.log(number)


def _elementary(name: str, number: Any) -> Any:
    return reals.apply(name, _as_float(number))


_MATH: dict[object, Callable[..., Any]] = {
    **{unpatched(math, name): partial(_classify, name) for name in ("isnan", "isinf", "isfinite")},
    **{unpatched(math, name): partial(_elementary, name) for name in ("exp", "sin", "cos", "tan", "tanh", "atan")},
    unpatched(math, "log"): _logarithm,
}


def _traced_form(callee: Any) -> Callable[..., Any] | None:
    """The function to call in place of `callee` if an argument is traced, or None if it needs none."""
    kind = type(callee)
    if kind is np.ufunc:
        return partial(_ufunc, callee)
    if kind is _DISPATCHER:
        return partial(_function, name) if (name := registered_name(callee)) in FUNCTIONS else None
    if kind is type and issubclass(callee, np.number | np.bool):
        return partial(_scalar, callee)
    if callee is np.ndarray:
        return _blank
    if kind is BuiltinFunctionType:
        if type(callee.__self__) is np.ufunc:
            return partial(_ufunc, callee)
        if _is_numeric(callee.__self__):
            return partial(_method, callee.__self__, callee.__name__)
        if callee.__self__ is math:
            return _MATH.get(callee)
    if kind.__name__ in ("method", "builtin_function_or_method") and isinstance(callee.__self__, _GENERATORS):
        return partial(_shuffle, callee.__self__) if callee.__name__ == "shuffle" else None
    return None


def _namespace(real: Callable[..., object], *arrays: object, **options: object) -> object:
    """Give our namespace for a mix of real arrays and look-alikes, which `array_api_compat` takes for two libraries."""
    others = [array for array in arrays if not isinstance(array, Array | Term | np.number) and not _is_numeric(array)]
    are_numbers = all(item is None or isinstance(item, int | float | complex) for item in others)
    return array_api if are_numbers and len(others) < len(arrays) else real(*arrays, **options)


def _callee(callee: Any) -> object:
    if _meetings.get() is None:
        return callee
    if (
        type(callee) is FunctionType
        and callee.__name__ == "array_namespace"
        and "array_api_compat" in callee.__module__
    ):
        return partial(_namespace, callee)
    if (traced := _traced_form(callee)) is None:
        # As after `from numpy import zeros` in another module than the traced function's.
        return replacement_for(callee)

    def either(*args: Any, **kwargs: Any) -> Any:
        if is_traced((args, kwargs)):
            # The real one may still do, at the price of a pin.
            with suppress(UnsupportedOpError):
                return traced(*args, **kwargs)
        return callee(*args, **kwargs)

    vars(either)["__wrapped__"] = callee
    return either


def _references(item: object) -> int:
    return sys.getrefcount(item)


def _result(item: Any) -> object:
    """Turn a new real array into a look-alike before anything else refers to it, so that it can take traced values."""
    if _meetings.get() is None or not _is_numeric(item) or sys.getrefcount(item) > _ONLY_ON_STACK:
        return item
    is_whole = item.base is None or (type(item.base) is np.ndarray and _holds_its_base_alone(item))
    if is_whole and item.flags.writeable and item.flags.forc and item.dtype.isnative:
        with suppress(UnsupportedOpError):
            return FUNCTIONS["array"](item)
    return item


def _holds_its_base_alone(view: Any) -> bool:
    """Whether nothing but the view refers to its base. The second reference is `getrefcount`'s argument."""
    return view.base.base is None and sys.getrefcount(view.base) == 2


_ONLY_ON_STACK = cast(int, Hook(_references)[np.empty(0)])
READING = Hooks(container=Hook(_container), callee=Hook(_callee))
WRITING = Hooks(result=Hook(_result))
