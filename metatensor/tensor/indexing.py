"""`x[...]`, with PyTorch's meaning."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ..runtime.errors import OutOfRangeError
from ..symbolic import Dim, Expr
from ..symbolic.from_sympy import is_sympy, size_from_sympy
from .adapter import ADAPTER, call, tensor_from
from .aliases import Index, TensorLike
from .creation import tensor

if TYPE_CHECKING:
    from .tensor import MetaTensor


def _is_named(item: object) -> bool:
    return type(item) is Dim or (
        isinstance(item, tuple | list) and bool(item) and all(type(leaf) is Dim for leaf in item)
    )


def _as_item(item: Any) -> Any:
    if (
        item is None
        or item is ...
        or type(item) in (int, bool, slice)
        or isinstance(item, Expr | ADAPTER.tensor_type)
        or _is_named(item)
    ):
        return item
    if isinstance(item, list | tuple | range) or bool(getattr(item, "shape", ())):
        return tensor(item, dtype=None if len(item) else "int64")
    if is_sympy(item):
        return size_from_sympy(item)
    if not hasattr(item, "__index__"):
        raise OutOfRangeError(f"a {type(item).__name__} cannot be an index")
    return item.__index__()


def _slice_arguments(part: slice) -> list[Any]:
    """Start, stop and step. A tensor among them stands for its value."""
    ends = part.start, part.stop, 1 if part.step is None else part.step
    return [end.item() if isinstance(end, ADAPTER.tensor_type) else end for end in ends]


def _axes_taken(item: Any) -> int:
    if item is None or item is ... or type(item) is bool:
        return 0
    return item.ndim if getattr(item, "dtype", None) in ("bool", "uint8") else 1


def _viewed(x: MetaTensor, key: Index) -> tuple[MetaTensor, list[MetaTensor | None]]:
    """Apply all but the tensors in the key, and return those with one entry for each axis up to the last."""
    items = [_as_item(item) for item in (key if isinstance(key, tuple) else (key,))]
    spare = x.ndim - sum(map(_axes_taken, items))
    if spare < 0:
        raise OutOfRangeError(f"{x.ndim - spare} indices are too many for {x!r}")
    axis = 0
    indices: list[MetaTensor | None] = []
    names: dict[int, Dim | Sequence[Dim]] = {}
    for item in items:
        if item is ...:
            indices += [None] * spare
            axis += spare
            spare = 0
        elif _is_named(item):
            names[axis] = item
            axis += 1
        elif type(item) is int or isinstance(item, Expr):
            x = call("select.int", x, axis, item)
        elif type(item) is slice:
            if item.start is not None or item.stop is not None or item.step is not None:
                x = call("slice.Tensor", x, axis, *_slice_arguments(item))
            indices.append(None)
            axis += 1
        elif item is None or type(item) is bool:
            x = call("unsqueeze", x, axis)
            indices.append(None if item is None else tensor([item]))
            axis += 1
        else:
            indices.append(item)
            axis += _axes_taken(item)
    while indices and indices[-1] is None:
        indices.pop()
    if names:
        from .named import bind

        x = bind(x, names)
    return x, indices


def get_item(input: MetaTensor, key: Index) -> MetaTensor:
    """`input[key]`: a view for integers and slices, a copy for tensors and lists. A Dim binds its axis to that name."""
    view, indices = _viewed(input, key)
    if indices:
        return tensor_from("index.Tensor", view, indices)
    return tensor_from("alias", view) if view is input else view


def set_item(input: MetaTensor, key: Index, value: TensorLike) -> None:
    """`input[key] = value`, where the value broadcasts to what the key selects."""
    view, indices = _viewed(input, key)
    if isinstance(value, list | tuple) or (hasattr(value, "ndim") and not isinstance(value, ADAPTER.tensor_type)):
        value = tensor(value, dtype=view.dtype, device=view.device)
    if not isinstance(value, ADAPTER.tensor_type):
        if not indices:
            call("fill_.Scalar", view, value)
            return
        value = call("scalar_tensor", value, dtype=view.dtype)
    if indices:
        call("index_put_", view, indices, value)
        return
    source: Any = value
    while source.ndim > view.ndim and source.shape[0] == 1:
        source = call("select.int", source, 0, 0)
    call("copy_", view, source)
