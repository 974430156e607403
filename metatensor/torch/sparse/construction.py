"""Making sparse tensors, reading their parts, and converting them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ... import torch_private
from ...core.checks import require
from ...core.kernels import BAG_MAX, BAG_MEAN
from ...core.operands import valid_shape
from ...graph.sparse import COO, CSC, CSR, SparseArray
from ...runtime.errors import ArgumentError, DeviceError, DTypeError
from ...runtime.patching import Patch
from ..engine.overrides import composite
from ..engine.symbols import term_of
from .entries import (
    Sizes,
    add_into,
    by_rule,
    coalesced,
    counted,
    in_layout,
    nbytes_of,
    owners_of,
    require_layout,
    require_shape,
    sparse_axes,
    with_values,
)
from .tensor import not_modelled, operator, scratch, with_parts

aten = torch.ops.aten


def _layout_named(layout: torch.layout) -> str:
    name = str(layout).removeprefix("torch.")
    if name not in (COO, CSR, CSC):
        not_modelled(f"a sparse operator that gives the {name} layout")
    return name


def _require_one_device(*parts: Tensor) -> None:
    devices = sorted({str(part.device) for part in parts})
    require(len(devices) == 1, "the parts of a sparse tensor lie on {}", " and ".join(devices), error=DeviceError)


# ---- Constructors


@operator("_sparse_coo_tensor_with_dims_and_tensors")
def _coo(
    sparse_dim: int,
    dense_dim: int,
    size: Sizes,
    indices: Tensor,
    values: Tensor,
    *,
    is_coalesced: bool | None = None,
    **_: object,
) -> SparseArray:
    shape = list(valid_shape([term_of(length) for length in size]))
    require(indices.dtype is torch.int64, "the indices must be int64, not {}", indices.dtype, error=DTypeError)
    reason = "the shape {} does not have {} sparse axes, as the indices say, and {} dense ones, as the values say"
    require(len(shape) == sparse_dim + dense_dim, reason, shape, sparse_dim, dense_dim)
    count, value_count = term_of(indices.shape[1]), term_of(values.shape[0])
    require(count == value_count, "there are indices for {} entries and values for {}", count, value_count)
    require_shape(values.shape[1:], size[sparse_dim:])
    _require_one_device(indices, values)
    return SparseArray(COO, tuple(size), aten.alias(indices), aten.alias(values), None, bool(is_coalesced))


@operator("sparse_compressed_tensor.comp_plain_value_size")
def _compressed(
    offsets: Tensor, indices: Tensor, values: Tensor, size: Sizes, *, layout: torch.layout, **_: object
) -> SparseArray:
    name, batch = _layout_named(layout), offsets.ndim - 1
    _require_one_device(offsets, indices, values)
    fits = 0 <= batch == indices.ndim - 1 and len(size) == values.ndim + 1 and offsets.dtype is indices.dtype
    if fits:
        lines = size[batch if name == CSR else batch + 1]
        shapes = (*offsets.shape, *indices.shape), (*size[:batch], lines + 1, *values.shape[: batch + 1])
        fits = all(own == wanted for own, wanted in zip(*shapes))
    if not fits:
        # Eager does not look, and what its kernels then do is undefined.
        not_modelled(f"a {name} tensor whose parts do not fit its shape")
    return SparseArray(name, tuple(size), aten.alias(indices), aten.alias(values), aten.alias(offsets))


def _empty(
    size: Sizes, layout: str, sparse_dim: int, like: Tensor, index_dtype: torch.dtype = torch.int64
) -> SparseArray:
    if layout == COO:
        indices = like.new_empty((sparse_dim, 0), dtype=index_dtype)
        return SparseArray(COO, tuple(size), indices, like.new_empty((0, *size[sparse_dim:])))
    batch, lines = size[: sparse_dim - 2], size[sparse_dim - (2 if layout == CSR else 1)]
    offsets = like.new_zeros((*batch, lines + 1), dtype=index_dtype)
    return SparseArray(
        layout, tuple(size), offsets.new_empty((*batch, 0)), like.new_empty((*batch, 0, *size[sparse_dim:])), offsets
    )


@operator("sparse_coo_tensor.size", "zeros", "empty.memory_format")
def _zeros(size: Sizes, *, layout: torch.layout = torch.sparse_coo, **options: Any) -> SparseArray:
    like = torch.empty(0, dtype=options.get("dtype"), device=options.get("device"))
    if layout is not torch.sparse_coo and len(size) != 2:
        not_modelled("an empty batch of compressed matrices")
    return _empty(size, _layout_named(layout), len(size), like)


@operator("zeros_like", "zero_")
def _zeros_like(input: SparseArray | Tensor, *, layout: torch.layout | None = None, **options: Any) -> Any:
    options = {"dtype": options.get("dtype"), "device": options.get("device")}
    if isinstance(input, Tensor):
        return _zeros(
            input.shape,
            layout=layout or torch.sparse_coo,
            dtype=options["dtype"] or input.dtype,
            device=options["device"] or input.device,
        )
    if layout is torch.strided:
        return input.values.new_zeros(input.shape, **options)
    if layout is not None and _layout_named(layout) != input.layout:
        not_modelled("zeros_like in another sparse layout")
    like = input.values.new_empty(0, **options)
    return _empty(input.shape, input.layout, sparse_axes(input), like, input.indices.dtype)


@operator("empty_like")
def _empty_like(input: SparseArray, **options: Any) -> Any:
    if input.layout != COO:
        not_modelled("empty_like of a compressed tensor")
    return _zeros_like(input, **options)


def _as_tensor(data: Any, dtype: torch.dtype | None, device: Any) -> Tensor:
    tensor = data if isinstance(data, Tensor) else torch.as_tensor(data, dtype=dtype)
    return tensor.to(device=device or tensor.device, dtype=dtype or tensor.dtype)


def _extent(indices: Tensor) -> Any:
    """The least size that holds the indices."""
    return indices.max().clamp_min(0).item() + 1 if indices.numel() > 0 else 0


def _coo_tensor(
    original: Callable[..., Tensor], indices: Any = None, values: Any = None, size: Sizes | None = None, **options: Any
) -> Tensor:
    """Build a COO tensor with free sizes. PyTorch's own takes plain ones, or reads the indices' memory to find them."""
    if values is None:
        given = {"size": size} if indices is None else {}
        return original(*([] if indices is None else [indices]), **given, **options)
    values = _as_tensor(values, options.get("dtype"), options.get("device"))
    values = values if values.ndim else values.expand(1)
    indices = _as_tensor(indices, torch.int64, values.device)
    require(indices.ndim == 2, "the indices need a row for each sparse axis, but have {} axes", indices.ndim)
    if size is None:
        size = [*map(_extent, indices.unbind()), *values.shape[1:]]
    made: Tensor = torch_private.coo_from_parts(
        int(indices.shape[0]),
        values.ndim - 1,
        size,
        indices,
        values,
        dtype=values.dtype,
        layout=torch.sparse_coo,
        device=torch_private.base_device(values),
        is_coalesced=options.get("is_coalesced"),
    )
    return made.requires_grad_() if options.get("requires_grad") else made


def _compressed_tensor(
    layout: torch.layout | None, names: Sequence[str], original: object, *args: Any, **options: Any
) -> Tensor:
    """Build a CSR or CSC tensor. `names` are those that PyTorch gives the offsets and the indices in this layout."""
    given = dict(zip([*names, "values", "size"], args)) | options
    values = _as_tensor(given["values"], given.get("dtype"), given.get("device"))
    offsets, indices = (_as_tensor(given[name], None, values.device) for name in names)
    layout, size = layout or given["layout"], given.get("size")
    if size is None:
        matrix = [offsets.shape[-1] - 1, _extent(indices)]
        size = [
            *offsets.shape[:-1],
            *(matrix if layout is torch.sparse_csr else matrix[::-1]),
            *values.shape[offsets.ndim :],
        ]
    made = _from_compressed_parts(offsets, indices, values, size, layout=layout)
    return made.requires_grad_() if given.get("requires_grad") else made


# These would put fake parts into a real tensor, past dispatch.
@composite("_sparse_compressed_tensor_unsafe", always=True)
def _from_compressed_parts(
    offsets: Tensor, indices: Tensor, values: Tensor, size: Sizes, *, layout: torch.layout, **_: object
) -> Tensor:
    options = {"dtype": values.dtype, "layout": layout, "device": torch_private.base_device(values)}
    made: Tensor = aten.sparse_compressed_tensor.comp_plain_value_size(offsets, indices, values, size, **options)
    return made


@composite("_sparse_csr_tensor_unsafe", always=True)
def _from_csr_parts(offsets: Tensor, indices: Tensor, values: Tensor, size: Sizes, **_: object) -> Tensor:
    return _from_compressed_parts(offsets, indices, values, size, layout=torch.sparse_csr)


# ---- Parts and counts

operator("sparse_dim")(lambda input: 0 if isinstance(input, Tensor) else _sparse_dim(input))
operator("dense_dim")(lambda input: input.ndim if isinstance(input, Tensor) else len(input.shape) - sparse_axes(input))
operator("_nnz")(lambda input: int(input.nnz))


def _sparse_dim(input: SparseArray) -> int:
    return sparse_axes(input) if input.layout == COO else 2


@operator("is_coalesced")
def _is_coalesced(input: SparseArray | Tensor) -> bool:
    require(isinstance(input, SparseArray), "only a sparse tensor can be coalesced", error=ArgumentError)
    assert isinstance(input, SparseArray)
    require_layout(input, COO)
    return input.is_coalesced


operator("_coalesce")(coalesced)
operator("_coalesced_")(lambda input, is_coalesced: replace(input, is_coalesced=is_coalesced))


def _part(field: str, layouts: Sequence[str], needs_order: bool, copies: bool, input: SparseArray) -> Tensor:
    require_layout(input, *layouts)
    if needs_order and not input.is_coalesced:
        reason = "the entries may be out of order or repeated; call coalesce() first"
        require(term_of(input.nnz) < 2, reason, error=ArgumentError)
    part: Tensor = getattr(input, field)
    return part.clone(memory_format=torch.contiguous_format) if copies else aten.alias(part)


for _name, _field, _layouts in [
    ("_indices", "indices", [COO]),
    ("_values", "values", [COO]),
    ("indices", "indices", [COO]),
    ("values", "values", [COO, CSR, CSC]),
    ("crow_indices", "offsets", [CSR]),
    ("col_indices", "indices", [CSR]),
    ("ccol_indices", "offsets", [CSC]),
    ("row_indices", "indices", [CSC]),
]:
    operator(_name)(partial(_part, _field, _layouts, not _name.startswith("_"), False))
    if _layouts != [COO]:
        # Eager has no such form for COO.
        operator(f"{_name}_copy")(partial(_part, _field, _layouts, not _name.startswith("_"), True))

# ---- Copies and conversions

operator("detach", "alias")(replace)
operator("detach_")(replace)


@operator("clone")
def _clone(input: SparseArray, *, memory_format: torch.memory_format | None = None) -> SparseArray:
    is_plain = memory_format in (None, torch.preserve_format)
    require(is_plain, "a sparse tensor has no memory format to choose", error=ArgumentError)
    return with_values(input, input.values.clone(memory_format=torch.contiguous_format))


@operator("_to_copy")
def _to_copy(
    input: SparseArray, *, dtype: torch.dtype | None = None, device: Any = None, layout: Any = None, **_: object
) -> SparseArray:
    if not isinstance(input, SparseArray) or (layout is not None and _layout_named(layout) != input.layout):
        not_modelled("changing the layout by `to`")
    return with_parts(
        input, lambda part, name: part.to(device or part.device, dtype if name == "values" else None, copy=True)
    )


@operator("copy_")
def _copy_into(target: SparseArray | Tensor, source: SparseArray | Tensor, non_blocking: bool = False) -> SparseArray:
    if isinstance(target, Tensor) or isinstance(source, Tensor) or not target.layout == source.layout == COO:
        not_modelled("copy_ between these layouts")
    if len(target.shape) != len(source.shape) or any(a != b for a, b in zip(target.shape, source.shape)):
        not_modelled("resizing a sparse tensor by copy_")
    return _to_copy(source, dtype=target.dtype, device=target.values.device)


@operator("_to_dense")
def to_dense(input: SparseArray, dtype: torch.dtype | None = None, masked_grad: bool | None = None) -> Tensor:
    """The tensor with its zeros filled in."""
    require(dtype is None, "to_dense cannot change the dtype of a sparse tensor", error=ArgumentError)
    if input.layout != COO:
        scratch(input.values, 64 * input.indices.numel())
    return add_into(input.values.new_zeros(input.shape), input)


def _from_dense(input: Tensor, sparse_dim: int) -> SparseArray:
    is_valid = 0 < sparse_dim <= input.ndim or sparse_dim == input.ndim
    require(is_valid, "{} of {} axes cannot be sparse", sparse_dim, input.ndim, error=ArgumentError)
    if not input.ndim:
        not_modelled("to_sparse of a tensor with no axes")
    is_set = input if sparse_dim == input.ndim else (input != 0).flatten(sparse_dim).any(-1)
    (indices,) = counted(lambda count: [(is_set.nonzero() if count is None else is_set.nonzero_static(size=count)).T])
    values = input[indices.unbind()].contiguous()
    scratch(input, nbytes_of(indices, values))
    return SparseArray(COO, tuple(input.shape), indices, values)


@operator("_to_sparse.sparse_dim")
def _to_coo(input: SparseArray | Tensor, sparse_dim: int) -> SparseArray:
    if isinstance(input, Tensor):
        return _from_dense(input, sparse_dim)
    reason = "the tensor has {} sparse axes, which cannot become {}"
    require(sparse_dim == _sparse_dim(input), reason, _sparse_dim(input), sparse_dim, error=ArgumentError)
    return _to_sparse(input)


@operator("_to_sparse")
def _to_sparse(
    input: SparseArray | Tensor,
    dense_dim: int | None = None,
    *,
    layout: torch.layout | None = None,
    blocksize: object = None,
) -> SparseArray:
    name = _layout_named(layout or torch.sparse_coo)
    require(blocksize is None, "the {} layout has no blocks", name, error=ArgumentError)
    if isinstance(input, Tensor):
        if name != COO:
            scratch(input, input.numel())
        input = _from_dense(input, input.ndim - (dense_dim or 0))
        require(name == COO or sparse_axes(input) >= 2, "{} needs two sparse axes", name, error=ArgumentError)
    return in_layout(input, name)


operator("_to_sparse_csr")(partial(_to_sparse, layout=torch.sparse_csr))
operator("_to_sparse_csc")(partial(_to_sparse, layout=torch.sparse_csc))


def _compress_indices(original: object, input: Tensor, size: Any, **options: bool) -> Any:
    """Compress sorted indices to offsets by our rule, since PyTorch's parser would pin the size."""
    return by_rule(torch_private.COMPRESS_INDICES.name, input, size, **options)


# ---- The gradients of embeddings with `sparse=True`


@composite("embedding_backward")
def _embedding_gradient(
    grad: Tensor, indices: Tensor, rows: int, padding_idx: int, by_frequency: bool, sparse: bool
) -> Any:
    if not sparse:
        return NotImplemented
    return torch.sparse_coo_tensor(*_rows_of_gradient(grad, indices, padding_idx, by_frequency), (rows, grad.shape[-1]))


def _rows_of_gradient(grad: Tensor, indices: Tensor, padding_idx: int, by_frequency: bool) -> tuple[Tensor, Tensor]:
    require(not by_frequency, "a sparse gradient cannot be scaled by frequency", error=ArgumentError)
    indices, grad = indices.reshape(-1), grad.reshape(indices.numel(), grad.shape[-1])
    if padding_idx != -1:
        kept = (indices != padding_idx).nonzero().squeeze(1)
        indices, grad = indices[kept], grad[kept]
    return indices[None].long(), grad


@operator("_embedding_bag_backward")
def _bag_gradient(
    grad: Tensor,
    indices: Tensor,
    offsets: Tensor,
    owners: Tensor,
    sizes: Tensor,
    winners: Tensor,
    rows: int,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    sample_weights: Tensor | None,
    padding_idx: int = -1,
) -> SparseArray:
    if mode == BAG_MAX:
        not_modelled("a sparse gradient of a bag's maximum")
    # The clamp changes no value, and shows the analysis of values that each entry has a bag.
    bags = owners_of(offsets, indices).clamp_(0, grad.shape[0] - 1)
    shares = grad.index_select(0, bags)
    if mode == BAG_MEAN:
        shares.div_(sizes.index_select(0, bags).clamp_min(1)[:, None])
    if sample_weights is not None:
        shares.mul_(sample_weights[:, None])
    return SparseArray(
        COO, (rows, grad.shape[-1]), *_rows_of_gradient(shares, indices, padding_idx, by_frequency), None, False
    )


PATCHES = [
    Patch(torch, "sparse_coo_tensor", _coo_tensor),
    Patch(torch, "sparse_csr_tensor", partial(_compressed_tensor, torch.sparse_csr, ["crow_indices", "col_indices"])),
    Patch(torch, "sparse_csc_tensor", partial(_compressed_tensor, torch.sparse_csc, ["ccol_indices", "row_indices"])),
    Patch(
        torch, "sparse_compressed_tensor", partial(_compressed_tensor, None, ["compressed_indices", "plain_indices"])
    ),
    Patch(*torch_private.COMPRESS_INDICES, _compress_indices),
]
