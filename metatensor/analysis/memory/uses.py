"""When each buffer is read, as against how long something keeps it alive."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ...core.tape import Node, Storage
from .lifetimes import Buffer


@dataclass(slots=True)
class Uses:
    """The steps that read a storage. -1 says that there is none."""

    last_forward: int = -1
    first_backward: int = -1
    is_read_by_module: bool = False
    # Whether a module made it, or it was computed from what one made.
    follows_from_module: bool = False
    # Whether it was computed from parameters alone, as autocast's copy of a weight is.
    follows_from_weights: bool = False


def is_blank(buffer: Buffer) -> bool:
    """Whether it was allocated without contents. A dry run counts the tensors of skipped rounds so."""
    return buffer.node is not None and buffer.node.call.operator.uninitialized and not buffer.node.inputs


def storage_of(buffer: Buffer) -> Storage | None:
    """Return the storage of a call's result. Of results with one layout, that is the first."""
    outputs = () if buffer.node is None else buffer.node.outputs
    return next((value.storage for value in outputs if value.layout is buffer.layout), None)


def uses_of(nodes: Sequence[Node], buffers: Iterable[Buffer], weights: set[Storage]) -> dict[Buffer, Uses]:
    """Return the uses of each buffer that a call has made. A blank one that nothing reads has those of its line's."""
    by_storage: defaultdict[Storage, Uses] = defaultdict(Uses)
    for step, node in enumerate(nodes):
        follows_from_module = node.scope is not None
        for value in node.inputs:
            uses = by_storage[value.storage]
            follows_from_module |= uses.follows_from_module and value.storage not in weights
            if not node.context.in_backward:
                uses.last_forward = step
                uses.is_read_by_module |= node.scope is not None
            elif uses.first_backward < 0:
                uses.first_backward = step
        follows_from_weights = bool(node.inputs) and all(
            value.storage in weights or by_storage[value.storage].follows_from_weights for value in node.inputs
        )
        for value in node.outputs:
            if value.storage not in by_storage:
                by_storage[value.storage] = Uses(-1, -1, False, follows_from_module, follows_from_weights)
    found: dict[Buffer, Uses] = {}
    by_site: defaultdict[object, list[Buffer]] = defaultdict(list)
    for buffer in buffers:
        if buffer.node is None or (storage := storage_of(buffer)) is None:
            continue
        uses, site = by_storage[storage], by_site[buffer.node.code, buffer.node.offset, buffer.node.scope]
        if not is_blank(buffer):
            site.append(buffer)
        elif uses.last_forward == uses.first_backward == -1:
            uses = next((found[other] for other in site if other.freed > buffer.born), uses)
        found[buffer] = uses
    return found
