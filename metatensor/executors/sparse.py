"""Real sparse and jagged tensors, of PyTorch or SciPy, as their dense parts. Neither library is loaded for this."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ..graph.sparse import COO, CSC, CSR, JaggedArray, SparseArray
from .arrays import is_torch_tensor

if TYPE_CHECKING:
    import torch


def as_sparse_array(item: Any) -> SparseArray | None:
    """The parts of a COO, CSR or CSC tensor, without a copy where that is possible. None for anything else."""
    if isinstance(item, SparseArray):
        return item
    if is_torch_tensor(item):
        layout = str(item.layout).removeprefix("torch.")
        return _from_torch(item, layout) if layout in (COO, CSR, CSC) else None
    scipy = sys.modules.get("scipy.sparse")
    if scipy is None or not scipy.issparse(item) or f"sparse_{item.format}" not in (COO, CSR, CSC):
        return None
    import numpy as np

    if item.format == "coo":
        return SparseArray(COO, item.shape, np.array(item.coords, "int64"), item.data, None, item.has_canonical_format)
    return SparseArray(
        f"sparse_{item.format}", item.shape, item.indices.astype("int64"), item.data, item.indptr.astype("int64")
    )


def as_jagged_array(item: Any) -> JaggedArray | None:
    """The parts of a jagged nested tensor, real or over fake tensors. None for anything else."""
    if not is_torch_tensor(item) or not item.is_nested or str(item.layout) != "torch.jagged":
        return item if isinstance(item, JaggedArray) else None
    from ..torch_private import jagged_cache, jagged_fields

    cache = jagged_cache(item)
    return JaggedArray(*jagged_fields(item), cache.get("min_seqlen"), cache.get("max_seqlen"))


def with_sparse_parts(weights: Mapping[str, Any]) -> dict[str, Any]:
    """Each sparse weight as its parts, under the names that a program has for them, such as `adjacency.values`."""
    found: dict[str, Any] = {}
    for key, weight in weights.items():
        sparse = as_sparse_array(weight)
        found |= {key: weight} if sparse is None else {f"{key}.{name}": part for name, part in sparse.parts.items()}
    return found


def _from_torch(tensor: torch.Tensor, layout: str) -> SparseArray:
    from ..torch_private import no_python_dispatch, raw_indices, raw_values

    # A trace may be running, whose mode would turn these calls into fake ones.
    with no_python_dispatch():
        plain, shape = tensor.detach(), tuple(tensor.shape)
        if layout == COO:
            return SparseArray(COO, shape, raw_indices(plain), raw_values(plain), None, plain.is_coalesced())
        if layout == CSR:
            return SparseArray(CSR, shape, plain.col_indices(), plain.values(), plain.crow_indices())
        return SparseArray(CSC, shape, plain.row_indices(), plain.values(), plain.ccol_indices())
