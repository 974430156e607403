"""Which inputs of integers a model reads as Python numbers, as it does a table of image grids."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ..core.dataflow import read_storages, written_storages
from ..core.operators import Returns
from ..core.tape import Node, Value


def read_as_numbers(nodes: Sequence[Node], inputs: Mapping[str, Value]) -> list[str]:
    """The names of the inputs without known values from which integers that the model reads are computed."""
    unknown = {name: value for name, value in inputs.items() if value.dtype.is_integer and not value.storage.known}
    sources = {value.storage: {name} for name, value in unknown.items()}
    read = set[str]()
    for node in nodes:
        names = {name for storage in read_storages(node) for name in sources.get(storage, ())}
        if not names or not any(value.dtype.is_integer for value in node.outputs):
            continue
        if node.call.operator.returns is Returns.NUMBER:
            read |= names
        for storage in written_storages(node):
            sources.setdefault(storage, set()).update(names)
    return [name for name in unknown if name in read]
