"""The values of the trait `axes` that many operators share, and `axis_flow`, which spells out others."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from .layout import Layout
from .operands import axes_of
from .traits import AxisFlow, Combine, Labels


def labels(text: str) -> Labels:
    """Parse axis labels: a letter for each axis, `_` for one that is worked across, and `...` for leading axes."""
    letters = [None if letter == "_" else letter for letter in text.removeprefix("...")]
    return [..., *letters] if text.startswith("...") else letters


def axis_flow(
    *results: str, combine: Combine | None = None, sizes: tuple[str, ...] = (), others: str = "", **operands: str
) -> AxisFlow:
    """A flow in einsum's notation. That of `mm` is `axis_flow("ij", input="ik", mat2="kj", combine=Combine.SUM)`.

    `_` stands for an axis that the operator works across, and `...` for any leading axes. `others` is for the tensors
    that are not named, and `sizes` names the parameters that only state a shape.
    """
    named = {name: labels(text) for name, text in operands.items()}
    return AxisFlow(named, [labels(text) for text in results], labels(others), combine=[combine], sizes=sizes)


ELEMENTWISE = axis_flow("...", others="...")
# Every element of the result is the same, or is drawn from the same distribution.
FILLED = axis_flow("...", sizes=("size",))
# The elements keep their order, as in `view`.
RESHAPED = AxisFlow({}, [], sizes=("size", "stride"), reshapes=True)


def all_but_last(count: int) -> AxisFlow:
    """The flow of an operator that works across the last `count` axes of each operand and result, as pooling does."""
    return axis_flow("..." + "_" * count, others="..." + "_" * count)


def labels_except(ndim: int, across: Collection[int]) -> Labels:
    """Label each axis with its number, and those that the operator works across with None."""
    return [None if axis in across else axis for axis in range(ndim)]


def across(ndim: int, dims: Sequence[int]) -> AxisFlow:
    """The flow of an operator whose operands and results have `ndim` axes, and which works across `dims`."""
    kept = labels_except(ndim, axes_of(dims, ndim))
    return AxisFlow({}, [kept], others=kept)


def across_dim(input: Layout, dim: int) -> AxisFlow:
    """The flow of an operator that works across the axis `dim`, as `softmax` and `cumsum` do."""
    return across(input.ndim, [dim])


def reducing(*combine: Combine | None) -> Callable[..., AxisFlow]:
    """The trait of a reduction of `input` over `dim`. `combine` is for all its results, or else for each."""

    def flow(input: Layout, dim: Sequence[int] | int | None = None, keepdim: bool = False) -> AxisFlow:
        listed = [dim] if isinstance(dim, int) else dim
        gone = axes_of(listed, input.ndim) if listed else range(input.ndim)
        kept = [label for label in labels_except(input.ndim, gone) if keepdim or label is not None]
        return AxisFlow({"input": range(input.ndim)}, [kept], combine=combine)

    return flow
