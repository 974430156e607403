"""In-place, `out=` and `_copy` operators, derived from a functional rule or a view's rule."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import wraps
from typing import Any

from ..runtime.errors import ArgumentError, DeviceError, DTypeError
from ..symbolic import all_of, negate
from .checks import require
from .layout import Layout, contiguous
from .operands import require_shape
from .operators import Operator, Returns
from .promotion import can_cast
from .strides import CONTIGUOUS, like, self_overlaps
from .trees import layouts_in, map_layouts


def require_writable(target: Layout) -> None:
    """Refuse to write to a tensor in which several elements are one place in memory."""
    reason = "cannot write to a tensor whose elements share memory, as after expand; clone it first"
    require(negate(self_overlaps(target)), reason, error=ArgumentError)


def require_storable(result: Layout, target: Layout, casts: bool) -> None:
    """Refuse a `target` whose dtype or device cannot take `result`."""
    fits = can_cast(result.dtype, target.dtype) if casts else result.dtype is target.dtype
    require(fits, "the result is {} and cannot be stored as {}", result.dtype, target.dtype, error=DTypeError)
    reason = "the result is on {} and cannot be stored on {}"
    require(result.device == target.device, reason, result.device, target.device, error=DeviceError)


def _with_suffix(name: str, suffix: str) -> str:
    stem, dot, overload = name.partition(".")
    return stem + suffix + dot + overload


def inplace_form(base: Operator) -> Operator:
    """Derive an in-place operator, as `add_` from `add`. For a view, the tensor takes the view's layout."""
    name = _with_suffix(base.name, "_")
    if base.returns is Returns.VIEW:
        return base.replace(name=name, returns=Returns.SELF)

    @wraps(base.rule)
    def rule(target: Layout, /, *args: Any, **kwargs: Any) -> Layout:
        result = base.rule(target, *args, **kwargs)
        require_shape(result, target.shape, "the result of an in-place operator")
        require_storable(result, target, base.casts)
        if not base.writes_to_expanded:
            require_writable(target)
        return target

    mutates = (base.schema.positional[0], *base.mutates)
    return base.replace(name=name, rule=rule, returns=Returns.SELF, mutates=mutates, base=base)


def out_form(base: Operator, name: str | None = None) -> Operator:
    """Derive an `out=` operator, as `add.out` from `add`. It takes a tensor, or a sequence with one for each result."""

    def fitted(result: Layout, target: Layout) -> Layout:
        require_storable(result, target, base.casts)
        if base.checks_out_before_resizing:
            require_writable(target)
        if target.ndim == result.ndim and all_of(a == b for a, b in zip(target.shape, result.shape)):
            require_writable(target)
            return target
        resized = like(result, memory_format=CONTIGUOUS if base.copies_into_out else None)
        return target.viewed(resized.shape, resized.strides)

    @wraps(base.rule)
    def rule(*args: Any, out: Any, **kwargs: Any) -> Any:
        result, targets = base.rule(*args, **kwargs), layouts_in(out)
        count = len(layouts_in(result))
        require(len(targets) == count, "out needs {} tensors, not {}", count, len(targets), error=ArgumentError)
        return map_layouts(lambda each: fitted(each, targets.pop(0)), result)

    name = name or base.name + ("_out" if "." in base.name else ".out")
    return base.replace(
        name=name, rule=rule, returns=Returns.OUT, unchecked_layout=False, mutates=("out", *base.mutates), base=base
    )


def copy_form(base: Operator) -> Operator:
    """Derive a copying operator, as `permute_copy` from `permute`: the view's elements in a new contiguous tensor."""

    @wraps(base.rule)
    def rule(*args: Any, **kwargs: Any) -> Any:
        return map_layouts(lambda view: contiguous(view.shape, view.dtype, view.device), base.rule(*args, **kwargs))

    return base.replace(name=_with_suffix(base.name, "_copy"), rule=rule, returns=Returns.NEW, base=base)


def member_calls(
    member: Operator, args: Sequence[Any], kwargs: dict[str, Any]
) -> Iterator[tuple[list[Any], dict[str, Any]]]:
    """The arguments that a `_foreach` operator gives to `member`, for each member of its lists.

    The tensors may be layouts or an executor's arrays.
    """
    count = next(len(arg) for arg in args if isinstance(arg, list))
    for position in range(count):
        own = [arg[position] if isinstance(arg, list) else arg for arg in args]
        if len(own) == len(member.foreach_parameters):
            *operands, option = own
            yield operands, {member.foreach_parameters[-1]: _option_at(option, position)}
        else:
            yield own, kwargs


def _option_at(option: Any, position: int) -> Any:
    """One member's option, where those of all members may come packed in a tensor."""
    if isinstance(option, Layout):
        # A rule cannot see the values, and any number gives the same layout.
        return 1
    return option[position] if getattr(option, "shape", ()) else option
