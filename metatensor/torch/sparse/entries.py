"""What the sparse operators share: entries by their coordinates, sorted, compressed and looked up."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...core.checks import require
from ...core.registry import operator
from ...graph.sparse import COO, CSC, CSR, SparseArray
from ...runtime.errors import NotSupportedError
from ...symbolic import Assumptions, Dim
from ...tracing.dispatch import current
from ..engine.fake_tensor import ADAPTER
from ..engine.symbols import term_of
from .tensor import not_modelled, scratch, with_parts

Sizes = Sequence[Any]


def by_rule(name: str, *args: Any, **kwargs: Any) -> Any:
    """Call an operator past PyTorch, which does not know those of `rules/sparse.py`."""
    return current().dispatch(operator(name), args, kwargs, ADAPTER)


def counted(make: Callable[[int | None], Sequence[Tensor]]) -> Sequence[Tensor]:
    """The indices and values that `make(None)` gives, with a number of entries that values decide.

    While a model is being built that number is computed if it can be, and `make` is told, so that no weight has a
    symbol for a size.
    """
    made, recorder = make(None), current()
    count, decider = term_of(made[0].shape[-1]), recorder.decider
    if recorder.tape is not None or not isinstance(decider, Assumptions) or not isinstance(count, Dim):
        return made
    is_constant = count.name in decider.computed and all(symbol.from_data for symbol in decider.symbols.values())
    return make(decider.witness[count.name]) if is_constant else made


def nbytes_of(*tensors: Tensor) -> Any:
    """The bytes of the tensors' elements. `Tensor.nbytes` takes only plain sizes."""
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def sparse_axes(array: SparseArray) -> int:
    """How many of the first axes the entries are spread over, those of a batch included."""
    return int(array.indices.shape[0] if array.layout == COO else array.offsets.ndim + 1)


def require_layout(array: SparseArray, *layouts: str) -> None:
    """Refuse the other layouts, as eager does."""
    reason = "this needs the {} layout, not {}"
    require(array.layout in layouts, reason, " or ".join(layouts), array.layout, error=NotSupportedError)


def require_shape(shape: Sizes, wanted: Sizes) -> None:
    """Refuse two shapes that differ, since sparse operators seldom broadcast."""
    own, other = [term_of(size) for size in shape], [term_of(size) for size in wanted]
    reason = "with a sparse operand, the shapes {} and {} must be the same"
    require(len(own) == len(other), reason, own, other)
    for size, other_size in zip(own, other):
        require(size == other_size, reason, own, other)


def with_values(array: SparseArray, values: Tensor) -> SparseArray:
    """Other values at the same positions. As in eager, the result has its own copy of the indices."""
    return with_parts(array, lambda part, name: values if name == "values" else part.clone())


def positions_along(size: Any, like: Tensor) -> Tensor:
    """The numbers from 0 up to `size`, with the dtype and the device of a tensor of indices."""
    return torch.ops.aten.arange(size, dtype=like.dtype, device=like.device)  # type: ignore[no-any-return]


def offsets_of(sorted_indices: Tensor, size: Any) -> Tensor:
    """Where the run of each index below `size` begins, and where the last ends."""
    return torch.searchsorted(sorted_indices.contiguous(), positions_along(size + 1, sorted_indices))


def owners_of(offsets: Tensor, indices: Tensor) -> Tensor:
    """The row of each entry of CSR, or the column of each of CSC."""
    entries = positions_along(indices.shape[-1], offsets).expand(indices.shape).contiguous()
    return torch.searchsorted(offsets.contiguous(), entries, right=True) - 1


def as_coo(array: SparseArray) -> SparseArray:
    """Convert to COO with the same entries in the same order. The values are shared."""
    if array.layout == COO:
        return array
    plain = array.indices.long()
    pair = [owners_of(array.offsets, array.indices), plain]
    batch = [
        positions_along(size, plain).view(size, *[1] * (plain.ndim - axis - 1)).expand(plain.shape)
        for axis, size in enumerate(plain.shape[:-1])
    ]
    indices = torch.stack(batch + (pair if array.layout == CSR else pair[::-1])).flatten(1)
    return SparseArray(COO, array.shape, indices, array.values.flatten(0, len(batch)), None, array.layout == CSR)


def coalesced(array: SparseArray) -> SparseArray:
    """Sort a COO array's entries and add up those at one position, unless it is known to be coalesced."""
    if array.is_coalesced:
        return array
    # Eager sorts one number for each position, and holds the sorted ones and two orders.
    scratch(array.indices, (32 if sparse_axes(array) > 1 else 24) * array.nnz)
    indices, values = counted(lambda count: by_rule("sparse_coalesce", array.indices, array.values, count))
    return SparseArray(COO, array.shape, indices, values)


def in_layout(array: SparseArray, layout: str) -> SparseArray:
    """The same tensor in one of the three layouts."""
    if layout == array.layout:
        return array
    array = as_coo(array)
    if layout == COO:
        return array
    if sparse_axes(array) != 2:
        not_modelled(f"converting a tensor with {sparse_axes(array)} sparse axes to {layout}")
    if layout == CSC:
        array = replace(array, indices=array.indices.flip(0), is_coalesced=False)
    array = coalesced(array)
    offsets = offsets_of(array.indices[0], array.shape[0 if layout == CSR else 1])
    return SparseArray(layout, array.shape, array.indices[1], array.values, offsets)


def elements_at(source: SparseArray | Tensor, indices: Tensor) -> Tensor:
    """The elements of a tensor at the positions of some entries."""
    if isinstance(source, Tensor):
        return source[indices.unbind()] if indices.shape[0] else source.expand(indices.shape[1], *source.shape).clone()
    source = as_coo(source)
    if sparse_axes(source) != indices.shape[0]:
        not_modelled("an operator on tensors with different numbers of sparse axes")
    found: Tensor = by_rule("sparse_lookup", source.indices, source.values, indices)
    return found


def at_entries_of(pattern: SparseArray, values: Tensor) -> SparseArray:
    """A tensor with the pattern's positions. `values` has one element for each entry of `as_coo(pattern)`."""
    if pattern.layout != COO:
        values = values.reshape(*pattern.indices.shape, *values.shape[1:])
    return with_values(pattern, values)


def add_into(dense: Tensor, array: SparseArray, values: Tensor | None = None) -> Tensor:
    """Add the entries to a dense tensor, in place. `values` may take the place of their own."""
    array = as_coo(array)
    values = (array.values if values is None else values).to(dense.dtype)
    if not sparse_axes(array):
        return dense.add_(values.sum(0).to(dense.dtype))
    return dense.index_put_(array.indices.unbind(), values, accumulate=True)
