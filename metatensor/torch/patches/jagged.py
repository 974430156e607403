"""Jagged nested tensors. PyTorch writes them in Python over dense tensors, which in a trace are fake.

The ragged axis keeps PyTorch's own opaque size, such as `j1`. These patches are for the places that would pin a
size, keep a fake tensor for good, or loop over the batch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from ... import torch_private
from ...core.checks import require
from ...executors.sparse import as_jagged_array
from ...graph.sparse import JaggedArray
from ...runtime.errors import ArgumentError, UnsupportedOpError
from ...runtime.patching import Patch
from ...tracing.dispatch import current
from ..engine.symbols import TermNode, term_of, to_torch


def jagged_tensor(array: JaggedArray) -> Tensor:
    """Make a nested tensor over these parts."""
    extremes = {"min_seqlen": array.shortest, "max_seqlen": array.longest}
    cache = {name: length for name, length in extremes.items() if length is not None}
    return torch_private.make_jagged(array.values, array.offsets, array.lengths, array.axis, cache)


def _real_dummy(original: Callable[[], Tensor]) -> Tensor:
    """Make PyTorch's dummy a real tensor, since it is kept for the whole process."""
    with torch_private.no_modes():
        return original()


def _new(original: Callable[..., Tensor], cls: type, values: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Make a nested tensor, but not on a GPU, for which PyTorch would need a real one."""
    if values.is_cuda:
        raise UnsupportedOpError("jagged nested tensors are modelled on the CPU, and not on a GPU")
    return original(cls, values, *args, **kwargs)


def _extreme_length(pick: Callable[[Tensor], Tensor], key: str, original: object, tensor: Tensor) -> Any:
    """Return the shortest or the longest of the sequences, as a size. It is kept, as PyTorch's is."""
    cache, array = torch_private.jagged_cache(tensor), as_jagged_array(tensor)
    assert array is not None
    if cache.get(key) is None:
        lengths = array.offsets.diff() if array.lengths is None else array.lengths
        cache[key] = torch.zeros(pick(lengths).clamp(0, array.values.shape[array.axis - 1]).item(), 0)  # type: ignore[arg-type]
    return cache[key].shape[0]


def _multiple(original: Callable[..., Any], ragged: Any, factor: Any) -> Any:
    """Return the ragged size times a symbolic stride."""
    if not isinstance(factor, TermNode):
        return original(ragged, factor)
    return type(ragged)(ragged.nested_int(), ragged.nested_int_coeff() * to_torch(factor.term))


def _extreme(of_two: Callable[[Any, Any], Any], sizes: Iterable[Any]) -> Any:
    """Return the least or greatest size. Python's `min` and `max` would branch on their order."""
    return reduce(of_two, sizes)


def attention(
    original: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attend over (batch, head, ragged, feature) by way of padding. Eager's CPU form loops over the batch."""
    arrays = [array for array in map(as_jagged_array, (query, key, value)) if array is not None]
    if len(arrays) < 3 or attn_mask is not None or any(array.axis != 2 or array.values.ndim != 3 for array in arrays):
        return original(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    if enable_gqa or any(array.lengths is not None for array in arrays):
        raise UnsupportedOpError("attention over jagged tensors is not modelled with gaps or with grouped heads")
    require(not is_causal, "the CPU has no causal attention over jagged tensors", error=ArgumentError)
    require(term_of(query.shape[0] == key.shape[0]), "the queries and the keys must have one batch size")
    current().memory.assume("Attention over jagged tensors is sized as though all were padded to the longest.")
    own, keys, _ = arrays
    rows, columns = torch_private.longest_sequence(query), torch_private.longest_sequence(key)
    # PyTorch can differentiate the padding only where the ragged axis follows the batch.
    padded_query, padded_key, padded_value = (
        tensor.transpose(1, 2).to_padded_tensor(0.0, [tensor.shape[0], length, *tensor.shape[1::2]]).transpose(1, 2)
        for tensor, length in ((query, rows), (key, columns), (value, columns))
    )
    positions = torch.arange(columns, device=own.values.device)
    hidden = positions >= keys.offsets.diff()[:, None, None, None]
    scores = padded_query @ padded_key.mT * (query.shape[3] ** -0.5 if scale is None else scale)
    weights = torch_private.safe_softmax(scores.masked_fill(hidden, -math.inf), -1)
    padded = (torch.dropout(weights, dropout_p, True) @ padded_value).transpose(1, 2)
    shortest = None if own.shortest is None else own.shortest.shape[0]
    result: Tensor = torch_private.jagged_from_padded(padded, own.offsets, 1, shortest, rows, own.values.shape[1])
    return result.transpose(1, 2)


PATCHES = [
    Patch(*torch_private.NEW_JAGGED, _new),
    Patch(*torch_private.JAGGED_DUMMY, _real_dummy),
    Patch(*torch_private.JAGGED_SHORTEST, partial(_extreme_length, torch.min, "min_seqlen")),
    Patch(*torch_private.JAGGED_LONGEST, partial(_extreme_length, torch.max, "max_seqlen")),
    Patch(*torch_private.RAGGED_TIMES, _multiple),
    Patch.fixed(vars(torch_private.JAGGED_DUMMY.owner), "min", partial(_extreme, torch.sym_min)),
    Patch.fixed(vars(torch_private.JAGGED_DUMMY.owner), "max", partial(_extreme, torch.sym_max)),
]
