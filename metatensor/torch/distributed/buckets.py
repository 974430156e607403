"""DDP's buckets, which hold a second copy of every gradient. Its own reducer is compiled, and reads data."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from torch import Tensor

from ...core.memory_annotations import GRADIENTS
from ...tracing.dispatch import current
from .collectives import note_communicator


def allocate_buckets(parameters: Sequence[Tensor], group_name: str) -> list[Tensor]:
    """Return each parameter's flat part of its bucket. The buckets last as long as their parts.

    There is one for each dtype and device, as in DDP's first step. Those of later steps add up to the same.
    """
    buckets = defaultdict(list)
    for index, parameter in enumerate(parameters):
        buckets[parameter.dtype, parameter.device].append(index)
    parts: dict[int, Tensor] = {}
    for indices in buckets.values():
        sizes = [parameters[index].numel() for index in indices]
        bucket = parameters[indices[0]].detach().new_empty(sum(sizes))
        current().label(bucket, GRADIENTS, "DDP buckets")
        parts.update(zip(indices, bucket.split(sizes)))
        if bucket.is_cuda:
            note_communicator(group_name)
    return [parts[index] for index in range(len(parameters))]
