"""einx's elementwise functions, as in `einx.where("b n, b n d, -> b n d", mask, x, 0.0)`.

einx compiles each call for plain sizes, which pins them all. Where a description has only names, 1 and `...`, the call
is a transpose of each operand and one of PyTorch's functions. Any other call is left to einx.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...core.checks import branch
from ...runtime.patching import Patch
from ..engine.symbols import term_of
from ..engine.trace_state import trace_state

LIBRARY = "einx"
# They have the same names in PyTorch.
_BINARY = (
    "add subtract multiply divide true_divide floor_divide maximum minimum logical_and logical_or logaddexp "
    "less less_equal greater greater_equal not_equal"
)
_NAME = re.compile(r"[A-Za-z_]\w*")


def _axes(text: str, spread: int) -> list[str] | None:
    """Name an operand's axes, with `spread` of them for a `...`. None if the text says more than that."""
    axes: list[str] = []
    for word in text.split():
        if word not in ("...", "1") and not _NAME.fullmatch(word):
            return None
        axes += [f"...{index}" for index in range(spread)] if word == "..." else [word]
    named = [axis for axis in axes if axis != "1"]
    return axes if len(set(named)) == len(named) else None


def _parsed(description: str, shapes: Sequence[Sequence[object]]) -> tuple[list[list[str]], list[str]] | None:
    """The axes of each operand and of the result, if the description is simple and fits the numbers of axes."""
    left, arrow, right = description.partition("->")
    texts = left.split(",")
    spreads = {len(shape) - len(text.split()) + 1 for text, shape in zip(texts, shapes) if "..." in text}
    if len(texts) != len(shapes) or len(spreads) > 1 or min(spreads, default=0) < 0 or ("..." in right and not spreads):
        return None
    spread = min(spreads, default=0)
    operands = [axes for text in texts if (axes := _axes(text, spread)) is not None]
    if list(map(len, operands)) != list(map(len, shapes)):
        return None
    names = {axis for axes in operands for axis in axes} - {"1"}
    # Without an arrow, the result is like the one operand that has all the axes.
    results = [_axes(right, spread)] if arrow else operands
    fitting = [axes for axes in results if axes is not None and set(axes) - {"1"} == names]
    return (operands, fitting[0]) if fitting and all(axes == fitting[0] for axes in fitting) else None


def _sizes_agree(operands: Sequence[Sequence[str]], shapes: Sequence[Sequence[object]]) -> bool:
    """Whether each name has one size, and that is positive. einx stretches no axis of size 1."""
    sizes: dict[str, Any] = {"1": 1}
    pairs = [(axis, term_of(size)) for axes, shape in zip(operands, shapes) for axis, size in zip(axes, shape)]
    return all(branch((sizes.setdefault(axis, size) == size) & (size > 0), prefer=True) for axis, size in pairs)


def _aligned(operand: Tensor, axes: Sequence[str], result: Sequence[str]) -> Tensor:
    """View an operand with the result's axes, of size 1 where it lacks one."""
    named = [axis for axis in axes if axis != "1"]
    operand = operand.squeeze([place for place, axis in enumerate(axes) if axis == "1"])
    operand = operand.permute([named.index(axis) for axis in result if axis in named])
    return operand[tuple(slice(None) if axis in named else None for axis in result)]


def _elementwise(name: str, original: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    description, given = args[0] if args else "", args[1:]
    is_usual = isinstance(description, str) and len(given) == (3 if name == "where" else 2) and not options
    if not is_usual or trace_state().machine or not isinstance(given[0], Tensor):
        return original(*args, **options)
    # PyTorch's `maximum` and its like take no plain number.
    kinds = (Tensor, int, float) if name in ("where", "add", "subtract", "multiply", "divide") else Tensor
    shapes = [getattr(operand, "shape", ()) for operand in given]
    parsed = _parsed(description, shapes) if all(isinstance(operand, kinds) for operand in given) else None
    if parsed is None:
        return original(*args)
    operands, result = parsed
    if not _sizes_agree(operands, shapes):
        raise ValueError(f"einx.{name}: the shapes {[list(shape) for shape in shapes]} do not fit {description!r}")
    aligned = [_aligned(operand, axes, result) if axes else operand for operand, axes in zip(given, operands)]
    computed = getattr(torch, "eq" if name == "equal" else name)(*aligned)
    return computed if computed.ndim == len(result) else computed.view([1] * len(result))


def patches() -> list[Patch]:
    """Patch the functions that this release of einx has."""
    einx, names = sys.modules[LIBRARY], [*_BINARY.split(), "equal", "where"]
    return [Patch(einx, name, partial(_elementwise, name)) for name in names if hasattr(einx, name)]
