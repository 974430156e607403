"""Between NumPy's arguments and results and MetaTensors, and the decorator that registers a NumPy function."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, wraps
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np

from ..core.checks import require
from ..core.operands import axes_of, require_shape
from ..core.promotion import Scalar, scalar_category
from ..core.trees import leaves, map_leaves
from ..runtime import errors
from ..symbolic import Size, Term
from ..tensor import shaping
from ..tensor.adapter import call, constant, tensor_from
from ..tensor.tensor import MetaTensor
from ..tracing.dispatch import current
from .array import FUNCTIONS, Array, ArrayLike
from .blame import ERRORS, numpys_own, raise_if_gap
from .dtypes import DTypeLike, from_numpy_dtype
from .errors import AxisError, RealArrayWriteError, with_numpy_errors

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])
Axes: TypeAlias = int | Sequence[int]
# In the order of the dtype categories.
PYTHON_TYPES: tuple[type[complex], ...] = bool, int, float, complex
# There is one device, and one type of array.
_IGNORED = ("device", "like", "subok")
_SMALL_BYTES = 256


def implements(*names: str, scalars: bool = True) -> Callable[[FunctionT], FunctionT]:
    """Register a function that may return MetaTensors. With `scalars`, a 0-d result acts as a NumPy scalar."""

    def decorate(function: FunctionT) -> FunctionT:
        signature, real = inspect.signature(function), numpys_own(names[0])

        @cache
        def accepts(count: int, keywords: tuple[str, ...]) -> bool:
            with suppress(TypeError):
                signature.bind(*range(count), **dict.fromkeys(keywords))
                return True
            return False

        @with_numpy_errors
        def traced(*args: Any, **kwargs: Any) -> Any:
            kwargs = {name: item for name, item in kwargs.items() if item is not np._NoValue and name not in _IGNORED}
            out = None
            if not accepts(len(args), tuple(kwargs)):
                args, kwargs, out = _respelled(names[0], real, signature, args, kwargs)
            result = wrap_result(function(*args, **kwargs), scalars)
            if out is None:
                return result
            if not isinstance(out, Array):
                raise RealArrayWriteError(f"np.{names[0]} cannot write a traced result into a real array")
            require_shape(out._tensor._layout, result.shape, "out")
            out[...] = result
            return out

        @wraps(function)
        def entry(*args: Any, **kwargs: Any) -> Any:
            try:
                return traced(*args, **kwargs)
            except ERRORS as error:
                raise_if_gap(error, names[0], real, args, kwargs)
                raise

        FUNCTIONS.update(dict.fromkeys(names, entry))
        return function

    return decorate


def _respelled(
    name: str, real: Callable[..., Any] | None, ours: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any], Any]:
    """A call in the form that our function takes, and its `out`. NumPy's has more parameters, often left at default."""
    out = kwargs.pop("out", None)
    with suppress(TypeError):
        ours.bind(*args, **kwargs)
        return args, kwargs, out
    try:
        theirs = inspect.signature(real) if real else ours
        (_, first), *others = theirs.bind(*args, **kwargs).arguments.items()
        named = {key: argument for key, argument in others if not _is_default(argument, theirs.parameters[key].default)}
        out = named.pop("out", out)
        ours.bind(first, **named)
    except (TypeError, ValueError) as error:
        raise errors.UnsupportedOpError(f"np.{name} cannot be traced with these arguments: {error}") from None
    return (first,), named, out


def _is_default(value: object, default: object) -> bool:
    return value is default or (isinstance(value, str | int) and type(value) is type(default) and value == default)


def check_in_run(holds: ArrayLike, reason: str) -> None:
    """Make `run` raise unless every element is true, where NumPy refuses certain values."""
    truth = as_tensor(holds)
    verdict = truth.all()
    for tensor in truth, verdict:
        exclude_from_memory(tensor)
    call("_assert_async.msg", verdict, reason)


def exclude_from_memory(tensor: MetaTensor) -> MetaTensor:
    """Mark a tensor to be left out of memory estimates, because NumPy itself would not make it."""
    current().label(tensor, "", "")
    return tensor


def wrap_result(result: Any, scalars: bool = True) -> Any:
    """Turn the MetaTensors in a result into Arrays. With `scalars`, a 0-d one acts as a NumPy scalar."""
    if isinstance(result, tuple) and hasattr(result, "_make"):
        return result._make(wrap_result(item, scalars) for item in result)
    return map_leaves(
        lambda leaf: Array(leaf, scalars and not leaf.ndim) if isinstance(leaf, MetaTensor) else leaf, result
    )


def is_traced(item: object) -> bool:
    """Whether an argument is, or holds, a traced array or a symbolic number."""
    return any(isinstance(leaf, Array | Term) for leaf in leaves(item))


def _python_type(term: Term) -> type[complex]:
    return PYTHON_TYPES[scalar_category(cast(Scalar, term))]


def as_tensor(item: ArrayLike, dtype: DTypeLike = None) -> MetaTensor:
    """The MetaTensor for anything that NumPy would make an array of. Real data becomes a constant."""
    if isinstance(item, Array):
        tensor = item._tensor
    elif isinstance(item, MetaTensor):
        tensor = item
    elif isinstance(item, Term):
        return tensor_from("scalar_tensor", item, dtype=from_numpy_dtype(dtype or _python_type(item)))
    elif is_traced(item):
        tensor = shaping.stack(promote_tensors(*cast(Sequence[ArrayLike], item), weak=False))
    else:
        array = np.asarray(item, dtype)
        from_numpy_dtype(array.dtype)
        return _shared_constant(array) if array is item and array.nbytes > _SMALL_BYTES else constant(array)
    return tensor if dtype is None else tensor.to(dtype=from_numpy_dtype(dtype))


def _shared_constant(array: Any) -> MetaTensor:
    """One constant for each real array while it stays the same, since a loop may use its weights many times."""
    decider = current().decider
    if not decider.records:
        return constant(array)
    key = "real array", array.ctypes.data, array.shape, array.strides, array.dtype, hash(array.tobytes())
    if key not in decider.memo:
        decider.memo[key] = constant(array)
    return decider.memo[key]  # type: ignore[no-any-return]


def as_array(item: ArrayLike, dtype: DTypeLike = None) -> Any:
    """`as_tensor` as an Array, on which NumPy's own functions, promotion and indexing apply."""
    return wrap_result(as_tensor(item, dtype), scalars=False)


def weak_number(item: object) -> complex | None:
    """A Python zero of the item's kind if the item is a number whose dtype gives way to an array's, else None."""
    if isinstance(item, Term):
        return _python_type(item)()
    kind: type = type(item)
    return kind() if kind in PYTHON_TYPES else None


def common_type(*items: ArrayLike, weak: bool = True) -> np.dtype[Any]:
    """NumPy's result type. Unless `weak`, Python's numbers count as arrays of their default dtypes."""
    numbers = [weak_number(item) if weak else None for item in items]
    return np.result_type(
        *[np.dtype(as_tensor(item).dtype.name) if number is None else number for item, number in zip(items, numbers)]
    )


def promote_tensors(*items: ArrayLike, weak: bool = True) -> list[MetaTensor]:
    """The items as tensors of their `common_type`."""
    items = tuple(item if weak_number(item) is not None else as_tensor(item) for item in items)
    dtype = common_type(*items, weak=weak)
    return [as_tensor(item, dtype) for item in items]


def normalize_axis(axis: Size, ndim: int) -> int:
    """An axis counted from the front. Unlike in PyTorch, a 0-d array has none."""
    require(-ndim <= axis < ndim, "axis {} does not exist in an array with {} axes", axis, ndim, error=AxisError)
    return int(axis) % ndim


def normalize_axes(axis: Axes | None, ndim: int) -> list[int]:
    """Distinct axes counted from the front, from one, several, or None for all."""
    if axis is None:
        return list(range(ndim))
    listed = axis if isinstance(axis, Sequence) else [axis]
    return axes_of([normalize_axis(dim, ndim) for dim in listed], ndim)
