"""The formula of a single number that was computed from sizes and literals, as in `int(np.ceil(0.25 * n))`.

Ranges know only whole numbers. But a float64 computes as Python's floats do, so such calls can be read as a `Real`.
"""

from __future__ import annotations

import math
from typing import Any

from ..core.dtypes import float64, int64
from ..core.layout import Layout, contiguous
from ..symbolic import Expr, Real, reals, total, where
from ..symbolic.roundings import interval
from . import transfers
from .analysis import RangeAnalysis, Use
from .ranges import FEW_ELEMENTS, ValueRange, position, viewed

_MOST_DEPTH = 8
# By the operator's stem, the kind of `Real` that it computes.
_KINDS = {
    **{stem: stem for stem in ("add", "sub", "mul", "div", "neg", "abs", "sqrt", "log", "log2", "log10")},
    "minimum": "min",
    "maximum": "max",
}
# Where Python raises, a tensor holds an infinity or a NaN. So these need a last operand that is positive.
_PARTIAL = ("div", "sqrt", "log", "log2", "log10")


def _literal_elements(use: Use) -> list[Any] | None:
    """The elements of a literal's whole storage, if they are a few of int64 or float64."""
    source, dtype, nbytes = use.storage.source, use.layout.dtype, use.storage.nbytes
    if use.writer is not None or source is None or not source.is_literal or use.storage.history or use.layout.neg:
        return None
    if dtype not in (float64, int64) or not isinstance(nbytes, int) or not 0 < nbytes <= FEW_ELEMENTS * dtype.itemsize:
        return None
    elements: list[Any] = source.read().view(dtype.name).tolist()
    return elements


class RangesWithLiterals(RangeAnalysis):
    """Also knows the elements of small literals, such as the 2 of `np.prod((h, w, 2))`."""

    def _refined(self, use: Use, found: ValueRange) -> ValueRange:
        elements = _literal_elements(use) if use.layout.dtype is int64 else None
        if elements is None:
            return found
        formula = total(where(position(-1) == index, element, 0) for index, element in enumerate(elements))
        flat = contiguous([len(elements)], int64, use.layout.device)
        return viewed(ValueRange(min(elements), max(elements), formula=formula), flat, use.layout)


def float_formula(analysis: RangeAnalysis, use: Use, depth: int = _MOST_DEPTH) -> Any:
    """A plain number, a size or a `Real` that the tensor's one element equals. None if there is none to be had."""
    node, dtype = use.writer, use.layout.dtype
    if not use.layout.shape and (elements := _literal_elements(use)) is not None and len(elements) == 1:
        return elements[0] if math.isfinite(elements[0]) else None
    if node is None or not depth or dtype not in (float64, int64) or use.layout is not node.outputs[0].layout:
        return None
    if use.layout.shape or use.storage is not node.outputs[0].storage:
        return None
    if (whole := analysis.results(node)[0].formula) is not None:
        return whole if dtype is int64 else reals.apply("float", whole)
    tensors = iter(analysis.operands(node))
    given = [node.call.arguments.get(name) for name in ("input", "other", "value", "fill_value")]
    operands = [
        float_formula(analysis, next(tensors), depth - 1) if isinstance(operand, Layout) else operand
        for operand in given
        if operand is not None and not (use.transfer is transfers.filled and isinstance(operand, Layout))
    ]
    if not operands or not all(
        type(operand) in (int, float) or isinstance(operand, Expr | Real) for operand in operands
    ):
        return None
    stem = node.call.operator.stem
    options = [node.call.arguments.get(name) for name in ("rounding_mode", "decimals")]
    if any(options) or node.call.arguments.get("alpha", 1) != 1:
        return None
    if stem in reals.ROUNDINGS:
        result = reals.rounded(stem, *operands)
    elif use.transfer in (transfers.filled, transfers.same) and len(operands) == 1:
        result = operands[0]
    elif stem in _KINDS and dtype is float64 and (stem not in _PARTIAL or interval(operands[-1])[0] > 0):
        result = reals.apply(_KINDS[stem], *operands)
    else:
        return None
    return reals.rounded("trunc", result) if dtype is int64 else reals.apply("float", result)
