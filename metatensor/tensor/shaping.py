"""Changing shapes, joining and splitting. These are MetaTensor's methods too."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ..core.checks import require
from ..core.cutting import chunk_lengths, section_starts
from ..core.dtypes import as_dtype
from ..core.layout import Layout
from ..core.operands import axes_of, axis_of, broadcast_shapes
from ..core.reshaping import infer_shape, reshape_strides
from ..core.strides import CONTIGUOUS, is_contiguous
from ..runtime.errors import OperatorError
from ..symbolic import Dim, Expr, Size, SpecError, product
from ..symbolic.from_sympy import is_sympy, size_from_sympy
from ..tracing.dispatch import current
from . import decompositions
from .adapter import call, tensor_from
from .aliases import Axes, Axis, MemoryFormat, ShapeLike

if TYPE_CHECKING:
    from .tensor import MetaTensor

Tensors = Sequence["MetaTensor"]

_SIZE_TYPES = frozenset([int, Expr, Dim])


def as_sizes(shape: ShapeLike, what: str = "a shape") -> tuple[Size, ...]:
    """A size or a sequence of sizes as a tuple, with NumPy's integers made Python's."""
    items = shape if isinstance(shape, (tuple, list, Sequence)) and not isinstance(shape, str) else [shape]
    try:
        return tuple([size if isinstance(size, Expr) else _as_size(size) for size in items])
    except TypeError:
        raise SpecError(f"{what} is made of integers, Dims and sympy expressions, not {shape!r}") from None


def _as_size(size: Any) -> Size:
    return size_from_sympy(size) if is_sympy(size) else operator.index(size)


def size_list(arguments: Sequence[Any]) -> list[Any]:
    """Sizes or axes that were passed one by one, or as one sequence."""
    given = arguments[0] if len(arguments) == 1 else arguments
    # Every view and reshape comes this way, nearly always with sizes that need no conversion.
    if type(given) is tuple and _SIZE_TYPES.issuperset(map(type, given)):
        return list(given)
    return list(as_sizes(given))


def view(input: MetaTensor, *shape: ShapeLike | str) -> MetaTensor:
    """The same storage under another shape, where one size may be -1, or as the dtype that a string names.

    It fails if the strides allow no such view.
    """
    if len(shape) == 1 and isinstance(shape[0], str):
        return tensor_from("view.dtype", input, as_dtype(shape[0]))
    return tensor_from("view", input, size_list(shape))


def reshape(input: MetaTensor, *shape: ShapeLike) -> MetaTensor:
    """The elements under another shape, where one size may be -1: a view if the strides allow one, else a copy."""
    wanted = size_list(shape)
    copies = current().once(_needs_copy, input._layout, *wanted)
    return tensor_from("view", clone(input, memory_format=CONTIGUOUS) if copies else input, wanted)


def _needs_copy(layout: Layout, *wanted: Size) -> bool:
    try:
        return not is_contiguous(layout) and reshape_strides(layout, infer_shape(wanted, layout)) is None
    except OperatorError:
        # Dispatch raises it again, with the operands and the line.
        return False


def clone(input: MetaTensor, *, memory_format: MemoryFormat | None = None) -> MetaTensor:
    """A copy in a new storage. A dense tensor keeps its order of strides, unless `memory_format` names another."""
    return tensor_from("clone", input, memory_format=format_name(memory_format))


def format_name(memory_format: MemoryFormat | None) -> str | None:
    """A memory format as rules take it: `torch.channels_last` becomes "channels_last"."""
    return None if memory_format is None else str(memory_format).removeprefix("torch.")


def contiguous(input: MetaTensor, memory_format: MemoryFormat = CONTIGUOUS) -> MetaTensor:
    """The tensor itself if it is laid out in `memory_format`, else a copy that is."""
    if is_contiguous(input._layout, format_name(memory_format)):
        current().note_contiguous(input._handle)
        return input
    return clone(input, memory_format=memory_format)


def flatten(input: MetaTensor, start_dim: int = 0, end_dim: int = -1) -> MetaTensor:
    """The axes from `start_dim` to `end_dim`, both included, merged into one. A view if the strides allow one."""
    first, last, shape = axis_of(start_dim, input.ndim), axis_of(end_dim, input.ndim), input.shape
    require(first <= last, "flatten: axis {} comes after axis {}", start_dim, end_dim)
    return reshape(input, (*shape[:first], product(shape[first : last + 1]), *shape[last + 1 :]))


def ravel(input: MetaTensor) -> MetaTensor:
    """All elements as a contiguous vector. A view if the tensor is contiguous."""
    return flatten(contiguous(input))


def unflatten(input: MetaTensor, dim: int, sizes: Sequence[Size]) -> MetaTensor:
    """A view in which the axis `dim` is split into `sizes`, one of which may be -1."""
    axis = axis_of(dim, input.ndim)
    return view(input, (*input.shape[:axis], *sizes, *input.shape[axis + 1 :]))


def permute(input: MetaTensor, *dims: Axes) -> MetaTensor:
    """A view with the axes in the order `dims`."""
    return tensor_from("permute", input, size_list(dims))


def transpose(input: MetaTensor, dim0: Axis, dim1: Axis) -> MetaTensor:
    """A view with two axes swapped."""
    return tensor_from("transpose.int", input, dim0, dim1)


def movedim(input: MetaTensor, source: Axes, destination: Axes) -> MetaTensor:
    """A view in which the `source` axes stand at `destination`, and the others keep their order."""
    sources, targets = (axes_of(size_list([dims]), input.ndim) for dims in (source, destination))
    require(len(sources) == len(targets), "movedim: {} axes cannot go to {} places", len(sources), len(targets))
    order = [axis for axis in range(input.ndim) if axis not in sources]
    for target, axis in sorted(zip(targets, sources)):
        order.insert(target, axis)
    return permute(input, order[: input.ndim])


def squeeze(input: MetaTensor, *dims: Axes, dim: Axes | None = None) -> MetaTensor:
    """A view without the axes of size 1, among those given or among all. A symbolic size that may be 1 is a branch."""
    dims = dims if dim is None else (dim,)
    return tensor_from("squeeze.dims", input, size_list(dims) if dims else list(range(input.ndim)))


def unsqueeze(input: MetaTensor, dim: int) -> MetaTensor:
    """A view with a new axis of size 1 at `dim`."""
    return tensor_from("unsqueeze", input, dim)


def expand(input: MetaTensor, *sizes: ShapeLike) -> MetaTensor:
    """A view that repeats axes of size 1, and new leading axes, with stride 0. A size of -1 stays as it is."""
    return tensor_from("expand", input, size_list(sizes))


def broadcast_tensors(*tensors: MetaTensor) -> list[MetaTensor]:
    """A list of views of the tensors, all expanded to their common shape."""
    shape = broadcast_shapes(*[tensor.shape for tensor in tensors])
    return [expand(tensor, shape) for tensor in tensors]


def repeat(input: MetaTensor, *repeats: ShapeLike) -> MetaTensor:
    """A copy in which the whole tensor is repeated so many times along each axis."""
    return tensor_from("repeat", input, size_list(repeats))


def tile(input: MetaTensor, *dims: ShapeLike) -> MetaTensor:
    """Like `repeat`, but leading axes for which no count is given are not repeated."""
    repeats = size_list(dims)
    return repeat(input, [1] * (input.ndim - len(repeats)) + repeats)


def repeat_interleave(
    input: MetaTensor, repeats: Size | MetaTensor, dim: int | None = None, *, output_size: Size | None = None
) -> MetaTensor:
    """A copy with each element repeated along `dim`, or in the flattened tensor.

    With a tensor of counts, their values decide the new size, unless `output_size` states it.
    """
    input, axis = (flatten(input), 0) if dim is None else (input, axis_of(dim, input.ndim))
    if not isinstance(repeats, int | Expr):
        index = call("repeat_interleave.Tensor", expand(repeats, input.shape[axis]), output_size=output_size)
        return tensor_from("index_select", input, axis, index)
    spread = expand(unsqueeze(input, axis + 1), (*input.shape[: axis + 1], repeats, *input.shape[axis + 1 :]))
    return flatten(clone(spread, memory_format=CONTIGUOUS), axis, axis + 1)


def narrow(input: MetaTensor, dim: Axis, start: Size, length: Size) -> MetaTensor:
    """A view of `length` elements along `dim`, from `start`. Unlike a slice, it must fit."""
    size = input.size(dim)
    start = start + size if start < 0 else start
    require(
        (start >= 0) & (length >= 0) & (start + length <= size),
        "narrow: {} elements from {} exceed size {}",
        length,
        start,
        size,
    )
    return tensor_from("slice.Tensor", input, dim, start, start + length)


def select(input: MetaTensor, dim: Axis, index: Size) -> MetaTensor:
    """A view of the slice at `index` along `dim`, without that axis."""
    return tensor_from("select.int", input, dim, index)


def split(input: MetaTensor, split_size_or_sections: ShapeLike, dim: Axis = 0) -> tuple[MetaTensor, ...]:
    """A tuple of views along `dim`: of one length, where the last may be shorter, or of the listed lengths."""
    if isinstance(split_size_or_sections, list | tuple):
        return tuple(call("split_with_sizes", input, list(split_size_or_sections), dim))
    return tuple(call("split.Tensor", input, split_size_or_sections, dim))


def chunk(input: MetaTensor, chunks: int, dim: Axis = 0) -> tuple[MetaTensor, ...]:
    """A tuple of at most `chunks` views along `dim`, of one length except for the last."""
    require(chunks > 0, "chunk: the number of chunks must be positive, not {}", chunks)
    return split(input, chunk_lengths(input.size(dim), chunks), dim)


def tensor_split(input: MetaTensor, indices_or_sections: int | Sequence[Size], dim: Axis = 0) -> tuple[MetaTensor, ...]:
    """A tuple of views along `dim`: exactly so many of nearly one length, or cut at the listed positions."""
    cuts, size = indices_or_sections, input.size(dim)
    if isinstance(cuts, int):
        require(cuts > 0, "tensor_split: the number of sections must be positive, not {}", cuts)
        cuts = section_starts(size, cuts)
    return tuple(call("slice.Tensor", input, dim, start, end) for start, end in zip([0, *cuts], [*cuts, None]))


def unbind(input: MetaTensor, dim: Axis = 0) -> tuple[MetaTensor, ...]:
    """A tuple of views, one for each position along `dim`. A symbolic size of that axis gets pinned."""
    return tuple(call("unbind.int", input, dim))


def flip(input: MetaTensor, *axes: Axes, dims: Axes | None = None) -> MetaTensor:
    """A copy with the given axes reversed."""
    return tensor_from("flip", input, size_list(axes if dims is None else [dims]))


def roll(input: MetaTensor, shifts: ShapeLike, dims: Axes = ()) -> MetaTensor:
    """A copy with the elements shifted cyclically along `dims`, or in flattened order if there are none."""
    return tensor_from("roll", input, size_list([shifts]), size_list([dims]))


def diag(input: MetaTensor, diagonal: int = 0) -> MetaTensor:
    """A matrix with a vector on its diagonal, or a copy of a matrix's diagonal. A positive `diagonal` lies above."""
    require(input.ndim in (1, 2), "diag: the input must be 1-D or 2-D, not {}-D", input.ndim)
    return tensor_from("diag_embed" if input.ndim == 1 else "diagonal_copy", input, diagonal)


def diff(input: MetaTensor, n: int = 1, dim: int = -1) -> MetaTensor:
    """Each element minus the one before it along `dim`, `n` times over.

    Unlike PyTorch's, it has no `prepend` or `append`.
    """
    bool_operator = "bitwise_xor.Tensor" if input.dtype == "bool" else None
    for _ in range(n):
        input = decompositions.diff(tensor_from, input, dim, bool_operator=bool_operator)
    return input


def rot90(input: MetaTensor, k: int = 1, dims: Sequence[int] = (0, 1)) -> MetaTensor:
    """A copy that is turned `k` quarter turns, from the first of `dims` towards the second."""
    flipped = flip(input, decompositions.rot90_flips(k, dims))
    return transpose(flipped, *dims) if k % 2 else flipped


def take_along_dim(input: MetaTensor, indices: MetaTensor, dim: int | None = None) -> MetaTensor:
    """The elements at `indices` along `dim`, or in the flattened tensor.

    Unlike in `gather`, the other axes broadcast.
    """
    if dim is None:
        return tensor_from("gather", flatten(input), 0, flatten(indices))
    axis = axis_of(dim, input.ndim)
    shape = decompositions.take_along_shape(input.shape, indices.shape, axis)
    return tensor_from("gather", expand(input, shape), axis, expand(indices, shape))


def cat(tensors: Tensors, dim: Axis = 0) -> MetaTensor:
    """The tensors joined along an axis that they have. Their dtypes promote."""
    return tensor_from("cat", list(tensors), dim)


def stack(tensors: Tensors, dim: int = 0) -> MetaTensor:
    """Tensors of one shape, joined along a new axis at `dim`."""
    return tensor_from("stack", list(tensors), dim)


def _at_least(rank: int, input: MetaTensor) -> MetaTensor:
    return input if input.ndim >= rank else view(input, (*[1] * (rank - input.ndim), *input.shape))


def hstack(tensors: Tensors) -> MetaTensor:
    """The tensors joined along axis 1, or end to end if they are vectors."""
    return cat([_at_least(1, tensor) for tensor in tensors], 1 if tensors[0].ndim > 1 else 0)


def vstack(tensors: Tensors) -> MetaTensor:
    """The tensors joined along axis 0. A vector counts as a row."""
    return cat([_at_least(2, tensor) for tensor in tensors])


def dstack(tensors: Tensors) -> MetaTensor:
    """The tensors joined along axis 2, which is added to those that lack it."""
    return cat([tensor if tensor.ndim > 2 else unsqueeze(_at_least(2, tensor), 2) for tensor in tensors], 2)


def meshgrid(*tensors: MetaTensor, indexing: str = "ij") -> tuple[MetaTensor, ...]:
    """One grid of coordinates for each vector, as views. With `indexing="xy"`, the first two axes are swapped."""
    lines = [
        view(tensor, [-1 if axis == own else 1 for axis in range(len(tensors))]) for own, tensor in enumerate(tensors)
    ]
    grids = broadcast_tensors(*lines)
    return tuple(transpose(grid, 0, 1) if indexing == "xy" and len(grids) > 1 else grid for grid in grids)
