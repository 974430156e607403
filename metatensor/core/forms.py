"""In-place, `out=` and `_copy` operators, derived from a functional rule or a view's rule."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, wraps
from typing import Any

from ..symbolic import all_of, negate
from .checks import require
from .errors import ArgumentError, DeviceError, DTypeError
from .layout import Layout, contiguous
from .operands import require_shape
from .operators import Operator, Returns, Rule
from .promotion import can_cast
from .strides import CONTIGUOUS, like, self_overlaps
from .trees import layouts_in, map_layouts

# Eager computes these apart and copies the result, so a resized `out` is contiguous.
_COPIED_INTO_OUT = "_fft_", "cholesky_solve"


@lru_cache(4096)
def parameter_names(rule: Rule) -> tuple[str, ...]:
    """The names of the parameters that can be passed by position."""
    parameters = inspect.signature(rule).parameters.values()
    return tuple(each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD)


def require_writable(target: Layout) -> None:
    reason = "cannot write to a tensor whose elements share memory, as after expand; clone it first"
    require(negate(self_overlaps(target)), reason, error=ArgumentError)


def require_storable(result: Layout, target: Layout, casts: bool) -> None:
    """The dtype and device of `target` must be able to take `result`."""
    fits = can_cast(result.dtype, target.dtype) if casts else result.dtype is target.dtype
    require(fits, "the result is {} and cannot be stored as {}", result.dtype, target.dtype, error=DTypeError)
    reason = "the result is on {} and cannot be stored on {}"
    require(result.device == target.device, reason, result.device, target.device, error=DeviceError)


def _with_suffix(name: str, suffix: str) -> str:
    stem, dot, overload = name.partition(".")
    return stem + suffix + dot + overload


def inplace_form(base: Operator) -> Operator:
    """For a view, such as `transpose_`, the tensor takes the view's layout."""
    name = _with_suffix(base.name, "_")
    if base.returns is Returns.VIEW:
        return replace(base, name=name, returns=Returns.SELF)

    @wraps(base.rule)
    def rule(target: Layout, /, *args: Any, **kwargs: Any) -> Layout:
        result = base.rule(target, *args, **kwargs)
        require_shape(result, target.shape, "the result of an in-place operator")
        require_storable(result, target, base.casts)
        require_writable(target)
        return target

    mutates = (parameter_names(base.rule)[0], *base.mutates)
    return replace(base, name=name, rule=rule, returns=Returns.SELF, mutates=mutates, base=base)


def out_form(base: Operator, name: str | None = None) -> Operator:
    """Takes `out=`: one tensor, or a sequence with one for each result."""

    def fitted(result: Layout, target: Layout) -> Layout:
        require_storable(result, target, base.casts)
        if base.name in ("index_select", "masked_select"):
            require_writable(target)
        if target.ndim == result.ndim and all_of(a == b for a, b in zip(target.shape, result.shape)):
            require_writable(target)
            return target
        is_copied_in = base.name.startswith(_COPIED_INTO_OUT)
        return target.viewed(result.shape, like(result, memory_format=CONTIGUOUS if is_copied_in else None).strides)

    @wraps(base.rule)
    def rule(*args: Any, out: Any, **kwargs: Any) -> Any:
        result, targets = base.rule(*args, **kwargs), layouts_in(out)
        count = len(layouts_in(result))
        require(len(targets) == count, "out needs {} tensors, not {}", count, len(targets), error=ArgumentError)
        return map_layouts(lambda each: fitted(each, targets.pop(0)), result)

    name = name or base.name + ("_out" if "." in base.name else ".out")
    return replace(
        base,
        name=name,
        rule=rule,
        returns=Returns.OUT,
        unchecked_layout=False,
        mutates=("out", *base.mutates),
        base=base,
    )


def copy_form(base: Operator) -> Operator:
    @wraps(base.rule)
    def rule(*args: Any, **kwargs: Any) -> Any:
        return map_layouts(lambda view: contiguous(view.shape, view.dtype, view.device), base.rule(*args, **kwargs))

    return replace(base, name=_with_suffix(base.name, "_copy"), rule=rule, returns=Returns.NEW, base=base)


def member_calls(
    member: str, args: Sequence[Any], kwargs: dict[str, Any]
) -> Iterator[tuple[list[Any], dict[str, Any]]]:
    """The arguments that a `_foreach` operator gives to the operator `member`, for each member of its lists."""
    count = next(len(arg) for arg in args if isinstance(arg, list))
    for position in range(count):
        own = [arg[position] if isinstance(arg, list) else arg for arg in args]
        if member in ("addcmul", "addcdiv") and len(own) == 4:
            factor = own.pop()
            is_packed = bool(getattr(factor, "shape", ()))
            yield (own, {"value": 1 if isinstance(factor, Layout) else factor[position] if is_packed else factor})
        elif member in ("linalg_vector_norm", "linalg__powsum") and len(own) == 3:
            yield own[:2], {"dtype": own[2]}
        else:
            yield own, kwargs
