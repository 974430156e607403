"""A program as tables of plain data. See docs/file-format.md."""

from __future__ import annotations

import hashlib
import math
import numbers
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from ...core.devices import Device
from ...core.dtypes import DType
from ...core.layout import Layout
from ...core.registry import find
from ...core.tape import Call, Storage, Value
from ...runtime.collector import collector_paused
from ...runtime.errors import FormatError
from ...runtime.locations import Scope, SourceLocation, short_path
from ...symbolic import Expr, Size, Symbol, Term
from ..graph import Graph, Role
from ..recipes import CheckpointFormat, recipe_to_json
from ..sparse import JaggedArray, SparseArray
from ..structure import instances, state_of
from . import container, positions


class _Writer:
    def __init__(self, stored_roles: Collection[Role], scratch: Mapping[Call, Size]) -> None:
        self._scratch = scratch
        self._stored_roles = stored_roles
        self.tables: dict[str, list[Any]] = defaultdict(list)
        self.chunks: list[container.Chunk] = []
        self._positions: dict[Hashable, int] = {}
        self._extents: dict[bytes, list[int]] = {}
        self._stored: set[Storage] = set()
        self._freed_at: dict[Storage, int] = {}
        self._data_bytes = 0

    def _entry(self, table: str, item: Any, encode: Callable[[Any], Any]) -> int:
        """An entry comes after those that it refers to."""
        position = self._positions.get(item)
        if position is None:
            row = encode(item)
            position = self._positions[item] = len(self.tables[table])
            self.tables[table].append(row)
        return position

    def item(self, item: Any) -> Any:
        if isinstance(item, DType | Device):
            return {"dtype" if isinstance(item, DType) else "device": str(item)}
        if item is None or isinstance(item, bool | int | str):
            return item
        if isinstance(item, Term):
            return {"term": self._entry("terms", item, self._term)}
        if isinstance(item, Layout):
            return {"layout": self._entry("layouts", item, self._layout)}
        if isinstance(item, Value):
            return {"value": self.value(item)}
        if isinstance(item, SparseArray | JaggedArray):
            return {
                "sparse" if isinstance(item, SparseArray) else "jagged": [
                    self.item(part) for part in vars(item).values()
                ]
            }
        if isinstance(item, numbers.Integral):
            return int(item)
        if isinstance(item, numbers.Real):
            return {"float": float(item).hex()}
        if isinstance(item, complex):
            return {"complex": [item.real.hex(), item.imag.hex()]}
        if isinstance(item, tuple) and hasattr(item, "_fields"):
            return {"named": [[name, self.item(part)] for name, part in zip(item._fields, item)]}
        if isinstance(item, list | tuple):
            parts = list(map(self.item, item))
            return parts if isinstance(item, list) else {"tuple": parts}
        if isinstance(item, dict):
            return {
                "dict" if type(item) is dict else "fields": [
                    [self.item(key), self.item(part)] for key, part in item.items()
                ]
            }
        # Of any other object, only the attributes with tensors are kept.
        kept = [[name, self.item(part)] for name, part in state_of(item).items() if instances(Value, part)]
        return {"fields": kept} if kept else None

    def _term(self, term: Term) -> list[Any]:
        if isinstance(term, Symbol):
            ends = [None if abs(end) == math.inf else end for end in (term.low, term.high)]
            return ["symbol", term.name, *ends, term.multiple, term.example, term.from_data]
        if isinstance(term, Expr):
            return ["sum", *[[factor, *map(self.item, monomial)] for monomial, factor in term.terms]]
        return [type(term).__name__.lower(), term.kind, *map(self.item, term.args)]

    def _layout(self, layout: Layout) -> list[Any]:
        sizes = list(layout.shape), list(layout.strides), layout.offset
        return [*map(self.item, sizes), str(layout.dtype), str(layout.device), layout.conj, layout.neg]

    def _storage(self, storage: Storage) -> list[Any]:
        extent = None
        if storage in self._stored and storage.source is not None:
            data = storage.source.read().data
            digest = hashlib.sha256(data).digest()
            if digest not in self._extents:
                padding = bytes(-len(data) % 16)
                self._extents[digest] = [self._data_bytes, len(data)]
                self.chunks += data, padding
                self._data_bytes += len(data) + len(padding)
            extent = self._extents[digest]
        return [self.item(storage.nbytes), self._freed_at.get(storage), extent, storage.is_literal]

    def storage(self, storage: Storage) -> int:
        return self._entry("storages", storage, self._storage)

    def value(self, value: Value) -> int:
        return self._entry(
            "values",
            value,
            lambda tensor: [self._entry("layouts", tensor.layout, self._layout), self.storage(tensor.storage)],
        )

    def _call(self, call: Call) -> list[Any]:
        operator = call.operator
        is_derived = find(operator.name) is None and operator.base is not None
        if find(operator.name) is None and not is_derived:
            raise FormatError(
                f"{operator.name} has no rule outside PyTorch, so it cannot be saved; add one with metatensor.rule"
            )
        scratch = self._scratch[call]
        parts = call.args, call.kwargs, call.result, call.computed, scratch, list(call.binds), bool(call.written)
        return [operator.name, operator.base and operator.base.name, *map(self.item, parts)]

    def scope(self, scope: Scope | None) -> int | None:
        return None if scope is None else self._entry("scopes", scope, lambda owner: [owner.path, owner.type_name])

    def place(self, place: SourceLocation | None) -> int:
        return self._entry(
            "places",
            place or SourceLocation(),
            lambda location: [
                location.file and short_path(location.file),
                location.line,
                self.scope(location.scope),
                *filter(None, [location.node]),
            ],
        )

    def path(self, graph: Graph) -> dict[str, Any]:
        self._stored |= {given.value.storage for given in graph.inputs if given.role in self._stored_roles}
        self._freed_at |= {storage: step for step, node in enumerate(graph.nodes, 1) for storage in node.frees}
        memory = graph.memory
        if memory.lacks_values:
            raise FormatError(f"this program cannot be saved to be run: {memory.lacks_values}")
        if memory.holds_one_draw:
            raise FormatError(
                "this program cannot be saved to be run: it draws random numbers that would be the same in every run; "
                "seed the generator in the function, or pass the numbers as an input"
            )
        return {
            "name": graph.name,
            "given": [[given.names, self.value(given.value), given.role.value] for given in graph.inputs],
            "nodes": [
                [
                    self._entry("calls", node.call, self._call),
                    list(map(self.value, node.inputs)),
                    list(map(self.value, node.outputs)),
                    self.place(node.place),
                ]
                for node in graph.nodes
            ],
            "result": self.item(graph.result),
            "conditions": [
                [condition.kind.value, self.item(condition.test), self.place(condition.place), condition.reason]
                for condition in graph.conditions
            ],
            "layout_choices": self.item(list(graph.layout_choices)),
            "symbols": self.item(list(graph.symbols.values())),
            "value_ranges": self.item(graph.value_ranges),
            "witness": self.item(graph.witness),
            "backward": graph.backward_boundaries,
            "labels": [[self.storage(storage), label.kind, label.name] for storage, label in memory.labels.items()],
            "fused": positions.fused_spans(graph.nodes),
            "library": memory.library,
            "start": graph.setup_end,
            "device": None,
            "modelled": self.item(
                [(buffer.name, buffer.kind, buffer.nbytes, buffer.device) for buffer in memory.modelled_buffers]
            ),
            "step": graph.steady_step,
            "transfers": self.item([(graph.step_after[after], *rest) for after, *rest in memory.transfers]),
            "tf32": list(memory.tf32),
            "card": self.item(memory.card and asdict(memory.card)),
            "assumptions": memory.assumptions,
            "overheads": [list(overhead) for overhead in memory.overheads],
            "streams": positions.stream_switches(graph.nodes),
            "position_limits": memory.position_limits,
            "module_types": graph.module_types,
            "trainable": [given.is_trainable for given in graph.inputs],
            "modules": [
                [self.scope(call.scope), *span, self.item(call.output)]
                for call, span in positions.module_spans(graph).items()
            ],
        }


@collector_paused()
def encode(
    graphs: Sequence[Graph],
    scratch: Mapping[Call, Size],
    checkpoint_formats: Sequence[CheckpointFormat] = (),
    *,
    with_parameters: bool = False,
) -> list[container.Chunk]:
    """The bytes of a file with these paths. Buffers and constants are stored in it, and inputs never.

    `scratch` has the bytes for each of their calls.
    """
    stored_roles = {Role.BUFFER, Role.STATE, Role.CONSTANT}
    if with_parameters:
        stored_roles.add(Role.PARAMETER)
    writer = _Writer(stored_roles, scratch)
    paths = [writer.path(graph) for graph in graphs]
    document: dict[str, Any] = {**writer.tables, "paths": paths}
    if checkpoint_formats:
        document["checkpoint_formats"] = [
            {name: recipe_to_json(recipe) for name, recipe in recipes.items()} for recipes in checkpoint_formats
        ]
    return container.pack(document, writer.chunks)
