"""Reading and writing at indices or under masks."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import partial
from itertools import zip_longest

from metatensor.core.axis_flows import across_dim, axis_flow
from metatensor.core.checks import known, require, value_dependent_size
from metatensor.core.devices import CPU
from metatensor.core.dtypes import BOOLS, INDICES, NUMBERS, ORDERED, REALS, STANDARD, DType, bool_, int64, uint8
from metatensor.core.kernels import length_beside_masks
from metatensor.core.layout import Layout, contiguous
from metatensor.core.operands import (
    axes,
    axis_of,
    broadcast_shapes,
    require_argument,
    require_dtype,
    require_expandable,
    require_kind,
    require_rank,
    require_shape,
    same_device,
    same_dtype,
    size_at,
    with_size,
)
from metatensor.core.operators import Family
from metatensor.core.promotion import Operand, Scalar, require_fits
from metatensor.core.registry import rule
from metatensor.core.strides import elementwise_strides, fresh, like
from metatensor.core.traits import AxisFlow, Labels, Lookup, MaskedWrite
from metatensor.runtime.errors import DeviceError, OperatorError, OutOfRangeError, ShapeError
from metatensor.symbolic import Cond, Size, Truth, all_of, any_of, minimum, product
from metatensor.values import transfers

Indices = Sequence[Layout | None]
_REDUCTIONS = ("sum", "prod", "mean", "amax", "amin")


def _indexes_along_dim(input: Layout, dim: int) -> list[Lookup]:
    return [Lookup("index", size_at(input, dim))]


def _writes_slices(input: Layout, dim: int) -> list[Lookup]:
    return [Lookup("index", size_at(input, dim), is_void=_has_empty_slices(input, dim))]


def _indexes_from_either_end(input: Layout, dim: int) -> list[Lookup]:
    return [Lookup("index", size_at(input, dim), counts_from_end=True, is_void=_has_empty_slices(input, dim))]


def _has_empty_slices(input: Layout, dim: int) -> Truth:
    return any_of([size == 0 for axis, size in enumerate(input.shape) if axis != axis_of(dim, input.ndim)])


def _indexes_elements(input: Layout) -> list[Lookup]:
    return [Lookup("index", input.numel, counts_from_end=True)]


def _indexes_each_axis(input: Layout, indices: Indices) -> list[Lookup]:
    """The lookups that integer indices make on their axes. Indices that stand beside a mask are not checked."""
    if _masks(indices):
        return []
    sizes = [size for size, index in zip_longest(input.shape, indices) if index is None]
    is_void = any_of([*[size == 0 for size in sizes], *[index.numel == 0 for index in indices if index is not None]])
    return [
        Lookup("indices", input.shape[axis], counts_from_end=True, is_void=is_void, position=axis)
        for axis, index in enumerate(indices)
        if index is not None
    ]


def _indexes_or_masks(input: Layout, indices: Indices, values: Layout) -> Sequence[Lookup | MaskedWrite]:
    """The lookups of a write, or for a lone mask the demand that it selects as many elements as there are values."""
    if not _masks(indices):
        return _indexes_each_axis(input, indices)
    *skipped, mask = indices
    if mask is None or any(index is not None for index in skipped):
        return []
    from_end = input.ndim - len(skipped) - mask.ndim + 1
    if values.ndim < from_end or (values.shape[-from_end] == 1) is True:
        return []
    return [MaskedWrite("indices", values.shape[-from_end], position=len(skipped))]


def _masks_source(source: Layout) -> list[MaskedWrite]:
    return [MaskedWrite("mask", source.numel, allows_surplus=True)]


# Writes `source` into a copy of `input`, at `index` along `dim`.
scattering = partial(
    rule, inplace=True, out=True, indexing=_indexes_along_dim, needs_separate_target=True, out_may_be_first=True
)


def _masks(indices: Indices) -> list[Layout]:
    return [index for index in indices if index is not None and index.dtype not in INDICES]


def _integer_indices(input: Layout, indices: Indices, selected: Size) -> list[Layout | None]:
    """List the indices with one entry for each axis. A mask becomes an index on each of its axes, `selected` long."""
    result: list[Layout | None] = []
    for index in indices:
        if index is not None:
            reason = "an index must be int64, int32, bool or uint8, not {}"
            require(index.dtype in (*INDICES, bool_, uint8), reason, index.dtype, error=OutOfRangeError)
            if index.device not in (CPU, input.device):
                raise DeviceError(f"an index on {index.device} cannot address a tensor on {input.device}")
        if index is None or index.dtype in INDICES:
            result.append(index)
            continue
        covered = input.shape[len(result) : len(result) + index.ndim]
        fits = len(covered) == index.ndim and all_of(a == b for a, b in zip(covered, index.shape))
        require(
            fits, "a mask of shape {} does not match sizes {}", list(index.shape), list(covered), error=OutOfRangeError
        )
        count = 0 if known(index.numel == 0) else selected
        result += [fresh(index, [count], int64)] * index.ndim
    reason = "{} indices are too many for {} axes"
    require(len(result) <= input.ndim, reason, len(result), input.ndim, error=OutOfRangeError)
    return result + [None] * (input.ndim - len(result))


def _masked_axes(indices: Indices) -> list[int]:
    is_masked: list[bool] = []
    for index in indices:
        is_masked += [False] if index is None or index.dtype in INDICES else [True] * index.ndim
    return [axis for axis, masked in enumerate(is_masked) if masked]


def _can_be_indexed(size: Size, picked: Sequence[Size]) -> Truth:
    """The condition that an axis has positions, or that the indices of this shape are none.

    It is settled where they are none whenever the axis is empty, as the positions of a top k are.
    """
    for count in picked:
        # `min(n, 100) == 0` reads `n == 0`.
        is_none = count == 0
        decisive = is_none.args[0] if isinstance(is_none, Cond) and is_none.kind == "eq" else count
        if count is size or (known(decisive >= 0) and known(decisive <= size)):
            return True
    return any_of([size > 0, product(picked) == 0])


def _indexed(input: Layout, indices: Indices, masked: Collection[int]) -> Layout:
    """The result of indexing with integer tensors, one entry for each axis. Those from masks are always in range."""
    used = {axis: index for axis, index in enumerate(indices) if index is not None}
    require(bool(used), "at least one index is needed", error=OutOfRangeError)
    try:
        picked = broadcast_shapes(*[index.shape for index in used.values()])
    except ShapeError as error:
        raise OutOfRangeError(f"the indices do not broadcast: {error.reason}") from None
    for axis in [axis for axis in used if axis not in masked]:
        has_room = _can_be_indexed(input.shape[axis], picked)
        require(has_room, "axis {} is empty and cannot be indexed", axis, error=OutOfRangeError)
    kept = [axis for axis in range(input.ndim) if axis not in used]
    # Indices that stand apart put their axes first.
    at = min(used) if max(used) - min(used) < len(used) else 0
    sizes, steps = [input.shape[axis] for axis in kept], [input.strides[axis] for axis in kept]
    shape = (*sizes[:at], *picked, *sizes[at:])
    operands = [input.viewed(shape, (*steps[:at], *[0] * len(picked), *steps[at:]))]
    after = len(kept) - at
    operands += [index.viewed((*index.shape, *[1] * after), (*index.strides, *[0] * after)) for index in used.values()]
    return Layout(shape, elementwise_strides(shape, operands), input.dtype, input.device)


def _lookup_labels(input: Layout, indices: Indices) -> tuple[Labels, Labels, Labels]:
    """For integer indices: the labels of the input, of the indices, and of the elements that they address."""
    used = {axis: index for axis, index in enumerate(indices) if index is not None}
    picked = [("index", axis) for axis in range(max(index.ndim for index in used.values()))]
    kept = [axis for axis in range(input.ndim) if axis not in used]
    at = min(used) if max(used) - min(used) < len(used) else 0
    return range(input.ndim), picked, [*kept[:at], *picked, *kept[at:]]


def _lookups(indices: Indices) -> dict[int, tuple[str, int | None]]:
    return {axis: ("indices", axis) for axis, index in enumerate(indices) if index is not None}


def _index_axes(input: Layout, indices: Indices) -> AxisFlow | None:
    if _masks(indices):
        return None
    own, picked, addressed = _lookup_labels(input, indices)
    return AxisFlow({"input": own, "indices": picked}, [addressed], lookups=_lookups(indices))


def _index_put_axes(input: Layout, indices: Indices, values: Layout) -> AxisFlow | None:
    if not _masks(indices):
        own, picked, addressed = _lookup_labels(input, indices)
        return AxisFlow({"input": own, "indices": picked, "values": addressed}, [own], lookups=_lookups(indices))
    *skipped, mask = indices
    if mask is None or any(index is not None for index in skipped):
        return None
    own, end = range(input.ndim), len(skipped) + mask.ndim
    # Values that differ from one selected element to the next would be dealt out in order.
    if values.ndim > input.ndim - end and (values.numel == 1) is not True:
        return None
    return AxisFlow({"input": own, "indices": own[len(skipped) : end], "values": own[end:]}, [own])


@rule(
    "index.Tensor",
    family=Family.INDEX,
    out=True,
    indexing=_indexes_each_axis,
    axes=_index_axes,
    values=transfers.selected,
)
@rule("_unsafe_index.Tensor", out=True, axes=_index_axes)
def index(input: Layout, indices: Indices) -> Layout:
    selected = length_beside_masks(indices)
    if selected is None:
        limits = [mask.numel for mask in _masks(indices)]
        is_void = not limits or known(minimum(*limits) == 0)
        selected = 0 if is_void else value_dependent_size(minimum(*limits))
    return _indexed(input, _integer_indices(input, indices, selected), _masked_axes(indices))


@rule(
    "index_put",
    family=Family.INDEX_PUT,
    inplace=True,
    indexing=_indexes_or_masks,
    needs_separate_target=True,
    writes_to_expanded=True,
    axes=_index_put_axes,
    values=transfers.put,
)
@rule("_unsafe_index_put", "_index_put_impl", inplace=True, writes_to_expanded=True, axes=_index_put_axes)
def index_put(
    input: Layout, indices: Indices, values: Layout, accumulate: bool = False, unsafe: bool = False
) -> Layout:
    selected = length_beside_masks(indices)
    expanded = _integer_indices(input, indices, 1 if selected is None else selected)
    shape = list(_indexed(input, expanded, _masked_axes(indices)).shape)
    if selected is None and _masks(indices):
        # How many elements a mask selects shows only in a run, so it is taken to fit the values.
        used = [axis for axis, index in enumerate(expanded) if index is not None]
        rank = len(shape) - (input.ndim - len(used))
        from_end = (used[0] if used[-1] - used[0] < len(used) else 0) + rank - 1 - len(shape)
        if values.ndim >= -from_end:
            shape[from_end] = values.shape[from_end]
    extra = max(values.ndim - len(shape), 0)
    require_expandable(values.shape, [1] * extra + shape, "the values")
    same_dtype(input, values)
    same_device(input, values, cpu_scalars=True)
    return like(input)


@rule("_unsafe_masked_index")
def masked_index(input: Layout, mask: Layout, indices: Indices, fill: Scalar) -> Layout:
    shape = [
        1 if known(size == 0) and index is not None else size
        for size, index in zip(input.shape, [*indices, *[None] * input.ndim])
    ]
    return fresh(input, broadcast_shapes(index(fresh(input, shape), indices).shape, mask.shape))


@rule("_unsafe_masked_index_put_accumulate")
def masked_accumulate(input: Layout, mask: Layout, indices: Indices, values: Layout) -> Layout:
    return like(input)


def _index_length(index: Layout, allowed: Collection[DType] = INDICES) -> Size:
    require(index.ndim <= 1, "the index must be a vector, not have shape {}", list(index.shape), error=OutOfRangeError)
    require_kind(index, allowed, "the index")
    return index.numel


def _selected_axes(input: Layout, dim: int) -> AxisFlow:
    own, axis = range(input.ndim), axis_of(dim, input.ndim)
    selected = ["index" if at == axis else at for at in own]
    return AxisFlow({"input": own, "index": ["index"]}, [selected], lookups={axis: ("index", None)})


def _slices_axes(input: Layout, dim: int) -> AxisFlow:
    """The axis flow of an operator whose index is a vector that serves every position of the other axes."""
    axis, own = axis_of(dim, input.ndim), range(input.ndim)
    slices = ["index" if at == axis else at for at in own]
    return AxisFlow({"input": own, "index": ["index"]}, [own], others=slices, lookups={axis: ("index", None)})


@rule(
    "index_select",
    family=Family.GATHER,
    out=True,
    indexing=_indexes_along_dim,
    needs_separate_target=True,
    checks_out_before_resizing=True,
    axes=_selected_axes,
    values=transfers.selected,
)
def index_select(input: Layout, dim: int, index: Layout) -> Layout:
    axis, count = axis_of(dim, input.ndim), _index_length(index)
    require(input.ndim > 0 or count == 1, "a 0-d tensor takes one index, not {}", count)
    require(_can_be_indexed(size_at(input, axis), [count]), "axis {} is empty and cannot be indexed", axis)
    return contiguous(with_size(input.shape, axis, count), input.dtype, same_device(input, index))


def _written_along(
    input: Layout, dim: int, index: Layout, source: Layout, allowed: Collection[DType], error: type[OperatorError]
) -> Layout:
    axis, count = axis_of(dim, input.ndim), _index_length(index, allowed)
    if input.ndim and source.ndim:
        require(input.ndim == source.ndim, "the source has {} axes, the input {}", source.ndim, input.ndim, error=error)
    require(
        size_at(source, axis) == count, "{} indices do not go with {} slices", count, size_at(source, axis), error=error
    )
    if max(input.ndim, source.ndim) > 1:
        require_shape(source, with_size(input.shape, axis, count), "the source")
    return contiguous(input.shape, same_dtype(input, source), same_device(input, index, source))


@scattering("index_add", indexing=_writes_slices, axes=_slices_axes)
def index_add(input: Layout, dim: int, index: Layout, source: Layout, *, alpha: Scalar = 1) -> Layout:
    return _written_along(input, dim, index, source, INDICES, ShapeError)


@scattering("index_copy", indexing=_writes_slices, axes=_slices_axes)
def index_copy(input: Layout, dim: int, index: Layout, source: Layout) -> Layout:
    return _written_along(input, dim, index, source, [int64], OutOfRangeError)


@rule("index_reduce", inplace=True, out=True, indexing=_indexes_along_dim, axes=_slices_axes)
def index_reduce(
    input: Layout, dim: int, index: Layout, source: Layout, reduce: str, *, include_self: bool = True
) -> Layout:
    require_argument(reduce in _REDUCTIONS[1:], "reduce is one of {}, not {!r}", _REDUCTIONS[1:], reduce)
    require_dtype(input.dtype, REALS)
    return index_add(input, dim, index, source)


@rule(
    "index_fill.int_Scalar",
    "index_fill.int_Tensor",
    inplace=True,
    writes_to_expanded=True,
    indexing=_indexes_from_either_end,
    axes=_slices_axes,
)
def index_fill(input: Layout, dim: int, index: Layout, value: Operand) -> Layout:
    axis_of(dim, input.ndim)
    require(index.dtype is int64, "the index must be int64, not {}", index.dtype, error=OutOfRangeError)
    require_rank(index, (0, 1), "the index")
    if isinstance(value, Layout):
        axes(value, 0, "the value")
    else:
        require_fits(value, input.dtype)
    same_device(input, index)
    return like(input)


def _require_within(index: Layout, other: Layout, name: str, except_axis: int | None) -> None:
    if known(index.numel == 0):
        return
    require_kind(index, INDICES, "the index")
    require(max(index.ndim, 1) == max(other.ndim, 1), "the index has {} axes, {} has {}", index.ndim, name, other.ndim)
    for axis in range(index.ndim):
        fits = size_at(other, axis) > 0 if axis == except_axis else index.shape[axis] <= size_at(other, axis)
        reason = "the index of shape {} is larger than {} of shape {} on axis {}"
        require(any_of([fits, index.numel == 0]), reason, list(index.shape), name, list(other.shape), axis)


@rule(
    "gather",
    out=True,
    indexing=_indexes_along_dim,
    needs_separate_target=True,
    axes=across_dim,
    values=transfers.selected,
)
def gather(input: Layout, dim: int, index: Layout, *, sparse_grad: bool = False) -> Layout:
    _require_within(index, input, "the input", axis_of(dim, input.ndim))
    return contiguous(index.shape, input.dtype, same_device(input, index))


def _scattered_axes(input: Layout, dim: int) -> AxisFlow:
    """A scatter's axis flow. An index that is smaller than the input leaves the rest of it alone."""
    return across_dim(input, dim)._replace(broadcasts=False)


@scattering(
    "scatter.src", "scatter.value", "scatter.reduce", "scatter.value_reduce", "scatter_add", axes=_scattered_axes
)
def scatter(input: Layout, dim: int, index: Layout, src: Operand, *, reduce: str = "add") -> Layout:
    require_argument(reduce in ("add", "multiply"), "reduce is add or multiply, not {!r}", reduce)
    _require_within(index, input, "the input", axis_of(dim, input.ndim))
    if isinstance(src, Layout):
        same_dtype(input, src)
        _require_within(index, src, "the source", None)
    else:
        require_fits(src, input.dtype)
    return contiguous(input.shape, input.dtype, same_device(input, index, src))


@rule("scatter_reduce.two", inplace=True, out=True, indexing=_indexes_along_dim, axes=_scattered_axes)
def scatter_reduce(
    input: Layout, dim: int, index: Layout, src: Layout, reduce: str, *, include_self: bool = True
) -> Layout:
    require_argument(reduce in (*_REDUCTIONS, "max", "min"), "reduce is one of {}, not {!r}", _REDUCTIONS, reduce)
    require_dtype(input.dtype, {"sum": STANDARD, "prod": STANDARD, "mean": NUMBERS}.get(reduce, ORDERED))
    return scatter(input, dim, index, src)


@rule(
    "take",
    out=True,
    indexing=_indexes_elements,
    needs_separate_target=True,
    axes=axis_flow("...", index="..."),
    values=transfers.selected,
)
def take(input: Layout, index: Layout) -> Layout:
    require_kind(index, [int64], "the index")
    require(any_of([input.numel > 0, index.numel == 0]), "an empty tensor cannot be indexed", error=OutOfRangeError)
    return contiguous(index.shape, input.dtype, same_device(input, index))


@rule("put", inplace=True, needs_separate_target=True)
def put(input: Layout, index: Layout, source: Layout, accumulate: bool = False) -> Layout:
    take(input, index)
    require(
        index.numel == source.numel,
        "{} indices do not go with {} values",
        index.numel,
        source.numel,
        error=OutOfRangeError,
    )
    return like(input, same_dtype(input, source))


@rule(
    "masked_select",
    family=Family.MASKED_SELECT,
    out=True,
    needs_separate_target=True,
    checks_out_before_resizing=True,
    values=transfers.selected,
)
def masked_select(input: Layout, mask: Layout) -> Layout:
    require_kind(mask, BOOLS, "the mask")
    limit = product(broadcast_shapes(input.shape, mask.shape))
    return contiguous([0 if known(limit == 0) else value_dependent_size(limit)], input.dtype, same_device(input, mask))


@rule("masked_scatter", inplace=True, indexing=_masks_source)
def masked_scatter(input: Layout, mask: Layout, source: Layout) -> Layout:
    require_kind(mask, BOOLS, "the mask")
    shape = broadcast_shapes(input.shape, mask.shape)
    return contiguous(shape, same_dtype(input, source), same_device(input, mask, source))


@rule("masked_scatter_backward")
def masked_scatter_backward(grad_output: Layout, mask: Layout, sizes: Sequence[Size]) -> Layout:
    return fresh(grad_output, sizes)
