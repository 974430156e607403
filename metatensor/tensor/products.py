"""`matmul`, `einsum` and their kin, lowered to matrix products as PyTorch lowers them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

from ..core.checks import known, require
from ..core.operands import axes_of, broadcast_shapes
from ..runtime.errors import ArgumentValueError
from ..symbolic import Size, product
from .adapter import ADAPTER, tensor_from
from .shaping import expand, permute, reshape, squeeze, unsqueeze, view

if TYPE_CHECKING:
    from .tensor import MetaTensor

Labels = list[Hashable]


def matmul(input: MetaTensor, other: MetaTensor) -> MetaTensor:
    """The matrix product. A vector counts as a row or a column, and axes before the last two broadcast."""
    if not isinstance(other, ADAPTER.tensor_type):
        other = ADAPTER.lift(other)
    left, right = input.shape, other.shape
    if len(left) <= 2 and len(right) <= 2 and (len(left), len(right)) != (1, 2):
        if len(right) == 2:
            return tensor_from("mm", input, other)
        return tensor_from("mv" if len(left) == 2 else "dot", input, other)
    require(bool(left and right), "matmul: a 0-d tensor is no matrix")
    if len(right) <= 2:
        rows = reshape(input, (product(left[:-1]), left[-1]))
        return view(matmul(rows, other), (*left[:-1], *right[1:]))
    if len(left) == 1:
        return squeeze(matmul(unsqueeze(input, 0), other), -2)
    batch = broadcast_shapes(left[:-2], right[:-2])
    stacks = [
        reshape(_expand_batch(operand, batch), (product(batch), *operand.shape[-2:])) for operand in (input, other)
    ]
    return view(tensor_from("bmm", *stacks), (*batch, left[-2], right[-1]))


def _expand_batch(matrices: MetaTensor, batch: tuple[Size, ...]) -> MetaTensor:
    own = matrices.shape[:-2]
    is_whole = len(own) == len(batch) and all(a is b or known(a == b) for a, b in zip(own, batch))
    return matrices if is_whole else expand(matrices, (*batch, *matrices.shape[-2:]))


def outer(input: MetaTensor, vec2: MetaTensor) -> MetaTensor:
    """The matrix of all products of two vectors' elements."""
    require(input.ndim == vec2.ndim == 1, "outer: both operands must be vectors")
    return unsqueeze(input, 1) * vec2


def tensordot(a: MetaTensor, b: MetaTensor, dims: int | Sequence[Sequence[int]] = 2) -> MetaTensor:
    """Products summed over the last `dims` axes of `a` and the first of `b`, or over two lists of axes."""
    own, others = (range(a.ndim - dims, a.ndim), range(dims)) if isinstance(dims, int) else dims
    require(len(own) == len(others), "tensordot: {} axes do not go with {}", len(own), len(others))
    shared = dict(zip(axes_of(others, b.ndim), axes_of(own, a.ndim)))
    labels: list[Labels] = [list(range(a.ndim)), [shared.get(axis, a.ndim + axis) for axis in range(b.ndim)]]
    return contract([a, b], labels, [label for label in labels[0] + labels[1] if label not in shared.values()])


def einsum(equation: str, *operands: MetaTensor | Sequence[MetaTensor]) -> MetaTensor:
    """Products summed as an equation such as "bij,bjk->bik" says.

    Operands are multiplied from left to right, without a search for a cheaper order.
    """
    tensors: list[Any] = list(operands[0] if len(operands) == 1 and isinstance(operands[0], list | tuple) else operands)
    return contract(tensors, *parse_equation(equation, [tensor.ndim for tensor in tensors]))


def parse_equation(equation: str, ranks: Sequence[int]) -> tuple[list[Labels], Labels]:
    """Each operand's labels, and the result's. The axes of an ellipsis get negative numbers."""

    def labelled(term: str, spare: int) -> Labels:
        before, dots, after = term.partition("...")
        if not (before + after + "a").isalpha() or spare < 0:
            raise EquationError(f"einsum: {term!r} does not describe its operand in {equation!r}")
        return [*before, *range(-spare if dots else 0, 0), *after]

    given, arrow, result = "".join(equation.split()).partition("->")
    terms = given.split(",")
    if len(terms) != len(ranks):
        raise EquationError(f"einsum: {equation!r} has {len(terms)} terms for {len(ranks)} operands")
    spares = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks)]
    if any(spare and "..." not in term for term, spare in zip(terms, spares)):
        raise EquationError(f"einsum: {equation!r} does not describe operands with {list(ranks)} axes")
    counts = Counter(letter for letter in given if letter.isalpha())
    result = result if arrow else "..." + "".join(sorted(letter for letter in counts if counts[letter] == 1))
    labels, wanted = list(map(labelled, terms, spares)), labelled(result, max(0, *spares))
    if len(set(wanted)) < len(wanted) or any(isinstance(label, str) and label not in counts for label in wanted):
        raise EquationError(f"einsum: the result of {equation!r} repeats a label or has a new one")
    return labels, wanted


class EquationError(ArgumentValueError, RuntimeError):
    """A bad einsum equation. NumPy raises `ValueError` for one, and PyTorch `RuntimeError`."""


def contract(tensors: Sequence[MetaTensor], labels: Sequence[Labels], wanted: Labels) -> MetaTensor:
    """Multiply from left to right, and sum over each label as soon as nothing else needs it."""
    terms = [_take_diagonals(tensor, list(own)) for tensor, own in zip(tensors, labels)]
    result, held = terms[0]
    for position, (tensor, own) in enumerate(terms[1:], 2):
        needed = {*wanted, *[label for _, later in terms[position:] for label in later]}
        result, held = _contract_pair(
            *_sum_unneeded(result, held, {*needed, *own}), *_sum_unneeded(tensor, own, {*needed, *held}), needed
        )
    result, held = _sum_unneeded(result, held, set(wanted))
    return permute(result, [held.index(label) for label in wanted])


def _take_diagonals(tensor: MetaTensor, labels: Labels) -> tuple[MetaTensor, Labels]:
    """Take the diagonal of the axes that share a label, as in "ii", and return it with its labels."""
    for label in dict.fromkeys(labels):
        while labels.count(label) > 1:
            first = labels.index(label)
            second = labels.index(label, first + 1)
            sizes = tensor.shape[first], tensor.shape[second]
            require(sizes[0] == sizes[1], "einsum: {} stands for sizes {} and {}", label, *sizes)
            tensor = tensor_from("diagonal", tensor, 0, first, second)
            labels = [label for axis, label in enumerate(labels) if axis not in (first, second)] + [label]
    return tensor, labels


def _sum_unneeded(tensor: MetaTensor, labels: Labels, needed: set[Hashable]) -> tuple[MetaTensor, Labels]:
    gone = [axis for axis, label in enumerate(labels) if label not in needed]
    total = tensor_from("sum.dim_IntList", tensor, gone, dtype=tensor.dtype) if gone else tensor
    return total, [label for label in labels if label in needed]


def _contract_pair(
    left: MetaTensor, left_labels: Labels, right: MetaTensor, right_labels: Labels, needed: set[Hashable]
) -> tuple[MetaTensor, Labels]:
    """One matrix product that sums over the shared labels which are not needed later."""
    sizes = dict(zip(left_labels, left.shape))
    for label, size in zip(right_labels, right.shape):
        (sizes[label],) = broadcast_shapes([sizes.get(label, 1)], [size])
    shared = [label for label in left_labels if label in right_labels]
    batch, inner = ([label for label in shared if label in needed], [label for label in shared if label not in needed])
    rows, columns = ([label for label in own if label not in shared] for own in (left_labels, right_labels))

    def grouped(tensor: MetaTensor, own: Labels, *groups: Labels) -> MetaTensor:
        order = [label for group in groups for label in group]
        whole = expand(permute(tensor, [own.index(label) for label in order]), [sizes[label] for label in order])
        return reshape(whole, [product(sizes[label] for label in group) for group in groups])

    leading = [batch] if batch else []
    first, second = (
        grouped(left, left_labels, *leading, rows, inner),
        grouped(right, right_labels, *leading, inner, columns),
    )
    result = tensor_from("bmm" if batch else "mm", first, second) if inner else first * second
    return view(result, [sizes[label] for label in batch + rows + columns]), batch + rows + columns
