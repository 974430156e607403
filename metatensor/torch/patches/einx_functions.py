"""einx's functions, as in `einx.mean("b [n] (h d)", x, h=4)` or `einx.where("b n, b n d, -> b n d", mask, x, 0.0)`.

einx compiles each call for plain sizes, which pins them all. Most calls take the operands' groups apart, call one of
PyTorch's functions, and put the result's groups together. Any other call is left to einx.
"""

from __future__ import annotations

import string
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...runtime.patching import Patch
from ...symbolic import Size, product
from ..engine.symbols import term_of, to_torch
from ..engine.trace_state import trace_state
from .einx_notation import Description, Groups, names_in, parsed, sizes_of, solving_order

LIBRARY = "einx"
# PyTorch's `maximum` and its like take no plain number.
_TAKE_NUMBERS = ("where", "add", "subtract", "multiply", "divide")
_ELEMENTWISE = (
    *_TAKE_NUMBERS,
    *("true_divide", "floor_divide", "maximum", "minimum", "logical_and", "logical_or", "logaddexp"),
    *("less", "less_equal", "greater", "greater_equal", "equal", "not_equal"),
)
_REDUCTIONS = ("sum", "mean", "var", "std", "prod", "count_nonzero", "any", "all", "max", "min", "logsumexp")
_ALONG_AN_AXIS = ("softmax", "log_softmax", "flip")
_REARRANGING = ("id", "rearrange")
_NAMES_IN_TORCH = {"equal": "eq", "max": "amax", "min": "amin"}


class _Named(NamedTuple):
    """A tensor without groups, or a number, and the names of its axes."""

    value: Any
    axes: list[str]


def _result_of(name: str, description: Description) -> Groups | None:
    """The groups of a call's result, also where no arrow gives them. None if the call is left to einx."""
    operands, result, marked, _ = description
    names = {axis for groups in operands for axis in names_in(groups)}
    if name != "dot" and len(operands) != (3 if name == "where" else 2 if name in _ELEMENTWISE else 1):
        return None
    if result is None and name in _REDUCTIONS:
        # Whether a group that loses all its axes stays as a 1 depends on where the brackets stand.
        if any(len(group) > 1 and marked.issuperset(group) for group in operands[0]):
            return None
        kept = [group for group in operands[0] if not group or not marked.issuperset(group)]
        result = [[axis for axis in group if axis not in marked] for group in kept]
    elif result is None:
        result = next((groups for groups in operands if names.issubset(names_in(groups))), None)
    if result is None:
        return None
    dropped = names.difference(names_in(result))
    if name in (*_REDUCTIONS, "dot"):
        is_plain = marked in (dropped, set()) and (bool(dropped) or name == "dot")
        # On PyTorch, einx refuses most products over several axes, and without brackets a 1 counts as one.
        is_plain = is_plain and (name != "prod" or len(marked) == 1)
    else:
        is_plain = not dropped and len(marked) == (name in _ALONG_AN_AXIS)
    return result if is_plain and len(names) <= len(string.ascii_letters) else None


@lru_cache(1024)
def _planned(
    name: str, original: Callable[..., Any], text: str, ranks: tuple[int, ...], given: tuple[str, ...]
) -> Description | None:
    """A call's description with its result. None unless einx itself takes the call for arrays of some sizes."""
    description = parsed(text, ranks)
    result = description and _result_of(name, description)
    if description is None or result is None or solving_order(description, given) is None:
        return None
    names = dict.fromkeys([*given, *[axis for groups in description.operands for axis in names_in(groups)]])
    sizes = {axis: 2 + index % 2 for index, axis in enumerate(names)} | description.literals
    *shapes, wanted = (
        [prod(map(sizes.__getitem__, group)) for group in groups] for groups in (*description.operands, result)
    )
    try:
        arrays = [np.ones(shape, bool if name == "where" else np.float32) for shape in shapes]
        example = original(text, *arrays, **{axis: sizes[axis] for axis in given})
    except Exception:
        return None
    return description._replace(result=result) if list(np.shape(example)) == wanted else None


def _call(name: str, original: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    text, operands = args[0] if args else None, args[1:]
    kinds = (Tensor, int, float) if name in _TAKE_NUMBERS else Tensor
    is_usual = (
        isinstance(text, str)
        and bool(operands)
        and isinstance(operands[0], Tensor)
        and all(isinstance(operand, kinds) for operand in operands)
        and all(type(size) in (int, torch.SymInt) for size in options.values())
    )
    if not is_usual or trace_state().machine:
        return original(*args, **options)
    shapes = [list(map(term_of, getattr(operand, "shape", ()))) for operand in operands]
    description = _planned(name, original, text, tuple(map(len, shapes)), tuple(options))
    if description is None or description.result is None:
        return original(*args, **options)
    sizes = sizes_of(description, shapes, {axis: term_of(size) for axis, size in options.items()})
    if sizes is None:
        raise ValueError(f"einx.{name}: the shapes {shapes} do not fit {text!r}")
    named = [_taken_apart(*pair, sizes) for pair in zip(operands, description.operands)]
    return _put_together(_computed(name, named, description), description.result, sizes)


def _computed(name: str, operands: Sequence[_Named], description: Description) -> _Named:
    """Apply a function to operands without groups."""
    kept = [axis for axis in names_in(description.result or []) if any(axis in own.axes for own in operands)]
    if name in _REARRANGING:
        return operands[0]
    if name == "dot":
        letters = dict(zip(dict.fromkeys(axis for own in operands for axis in own.axes), string.ascii_letters))
        *terms, result = ("".join(map(letters.__getitem__, axes)) for axes in (*[own.axes for own in operands], kept))
        return _Named(torch.einsum(f"{','.join(terms)}->{result}", *[own.value for own in operands]), kept)
    function = getattr(torch, _NAMES_IN_TORCH.get(name, name))
    if name in _ELEMENTWISE:
        return _Named(function(*[_aligned(own, kept) if own.axes else own.value for own in operands]), kept)
    tensor, axes = operands[0]
    if name in _ALONG_AN_AXIS:
        (place,) = map(axes.index, description.marked)
        return _Named(function(tensor, [place] if name == "flip" else place), axes)
    reduced = [place for place, axis in enumerate(axes) if axis not in kept]
    tensor = function(tensor, reduced[0] if name == "prod" else reduced)
    return _Named(tensor, [axis for axis in axes if axis in kept])


def _taken_apart(operand: Any, groups: Groups, sizes: Mapping[str, Size]) -> _Named:
    axes = names_in(groups)
    if any(len(group) != 1 for group in groups):
        operand = operand.reshape([to_torch(sizes[axis]) for axis in axes])
    return _Named(operand, axes)


def _aligned(operand: _Named, axes: Sequence[str]) -> Tensor:
    """View an operand with these axes, of size 1 where it lacks one."""
    tensor: Tensor = operand.value.permute([operand.axes.index(axis) for axis in axes if axis in operand.axes])
    return tensor[tuple(slice(None) if axis in operand.axes else None for axis in axes)]


def _put_together(computed: _Named, groups: Groups, sizes: Mapping[str, Size]) -> Tensor:
    axes = names_in(groups)
    tensor = _aligned(computed, axes)
    if len(axes) > len(computed.axes):
        tensor = tensor.expand([to_torch(sizes[axis]) for axis in axes])
    if any(len(group) != 1 for group in groups):
        tensor = tensor.reshape([to_torch(product(sizes[axis] for axis in group)) for group in groups])
    return tensor


def patches() -> list[Patch]:
    """Patch the functions that this release of einx has."""
    einx, names = sys.modules[LIBRARY], [*_ELEMENTWISE, *_REDUCTIONS, *_ALONG_AN_AXIS, *_REARRANGING, "dot"]
    return [Patch(einx, name, partial(_call, name)) for name in names if hasattr(einx, name)]
