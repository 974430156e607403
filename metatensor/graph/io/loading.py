"""Reading a saved program. Every entry is checked, and nothing in the file is evaluated."""

from __future__ import annotations

import math
from collections import namedtuple
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from ...core import forms
from ...core.calls import find_roles
from ...core.cards import Card
from ...core.dataflow import note_contents
from ...core.devices import Device, as_device
from ...core.dtypes import as_dtype
from ...core.layout import Layout, lies_within
from ...core.memory_annotations import CUDNN, Label, MemoryAnnotations, ModelledBuffer, Overhead, Transfer
from ...core.registry import find, operator
from ...core.tape import Call, ModuleCall, Node, Source, Storage, Value, next_serial
from ...core.trees import layouts_in
from ...runtime.collector import collector_paused
from ...runtime.errors import FormatError
from ...runtime.locations import Scope, SourceLocation
from ...symbolic import (
    Cond,
    Condition,
    Dim,
    Expr,
    Kind,
    MetaTensorError,
    Size,
    Substitution,
    Symbol,
    Term,
    product,
    reals,
    total,
)
from ...symbolic.sizes import declare, of_atom, terms_of
from ...symbolic.substitution import rebuild
from ..graph import Graph, GraphInput, Role
from ..recipes import CheckpointFormat, recipe_from_json
from ..sparse import JaggedArray, SparseArray
from ..structure import Fields
from . import positions
from .outputs import FilePath

if TYPE_CHECKING:
    import numpy
    from numpy.typing import NDArray

T = TypeVar("T")
MAX_NESTING = 64
MAX_AXES = 64
MAX_INTEGER_BITS = 256
_TRACED_ON_THE_CPU = "The kernels are the CPU's, on which the program was traced; trace it again for the GPU's."


@dataclass(frozen=True, eq=False)
class StoredSource(Source):
    """Bytes from the file's data."""

    data: memoryview
    is_literal: bool

    def read(self) -> NDArray[numpy.uint8]:
        import numpy

        return numpy.frombuffer(self.data, numpy.uint8)


def _typed(item: Any, kind: type[T] | Any) -> T:
    if not isinstance(item, kind):
        raise ValueError(f"a {type(item).__name__} stands in the wrong place")
    return item


def _at(table: Sequence[T], position: Any) -> T:
    if type(position) is not int or not 0 <= position < len(table):
        raise ValueError("a reference leads nowhere")
    return table[position]


def _small(size: Any) -> Any:
    if isinstance(size, int | Expr) and any(factor.bit_length() > MAX_INTEGER_BITS for _, factor in terms_of(size)):
        raise ValueError(f"an integer has more than {MAX_INTEGER_BITS} bits")
    return size


class _Reader:
    def __init__(self, document: dict[str, Any], data: memoryview) -> None:
        self._data = data
        self.terms: list[Any] = []
        self.layouts: list[Layout] = []
        self.values: list[Value] = []
        for row in document.get("terms", []):
            self.terms.append(_small(self._term(*row)))
        self._freed_at: dict[Storage, int] = {}
        self.storages = [self._storage(*row) for row in document.get("storages", [])]
        self._read_tensors(document, None)
        self._results = [self.item(row["result"]) for row in document["paths"]]
        # Version 1 traced a step over several GPUs on the CPU, and named the device that the CPU stood for.
        if device := next((row["device"] for row in document["paths"]), None):
            self._read_tensors(document, _typed(self.item(device), Device))
        self.scopes = [Scope(_typed(path, str), _typed(kind, str)) for path, kind in document.get("scopes", [])]
        self.places = [
            SourceLocation(
                _typed(file, str | None),
                _typed(line, int | None),
                None if scope is None else _at(self.scopes, scope),
                is_saved=True,
                node=_typed(node[0], str) if node else None,
            )
            for file, line, scope, *node in document.get("places", [])
        ]

    def _read_tensors(self, document: dict[str, Any], device: Device | None) -> None:
        """Read the layouts, and the tables that refer to them. With a `device`, all lie on that one."""
        rows = [[*row[:4], device or row[4], *row[5:]] for row in document.get("layouts", [])]
        self.layouts = [self._layout(*row) for row in rows]
        self.values = [
            Value(_at(self.layouts, layout), _at(self.storages, storage))
            for layout, storage in document.get("values", [])
        ]
        self.calls = [self._call(*row) for row in document.get("calls", [])]
        self._operand_counts = [len(layouts_in((call.args, call.kwargs))) for call in self.calls]

    def item(self, item: Any, depth: int = 0) -> Any:
        if depth > MAX_NESTING:
            raise ValueError(f"an entry nests deeper than {MAX_NESTING}")
        if isinstance(item, list):
            return [self.item(part, depth + 1) for part in item]
        if not isinstance(item, dict):
            return _small(_typed(item, int | str | None))
        ((tag, body),) = item.items()
        if tag in ("term", "layout", "value"):
            return _at(getattr(self, f"{tag}s"), body)
        if tag == "complex":
            return complex(*map(float.fromhex, body))
        return _BUILDERS[tag](self.item(body, depth + 1) if isinstance(body, list) else body)

    def size(self, item: Any) -> Size:
        return _typed(self.item(item), Size)

    def _term(self, family: str, *parts: Any) -> Any:
        if family == "symbol":
            name, low, high, multiple, example, from_data = parts
            if not name.isidentifier() or _typed(multiple, int) < 1:
                raise ValueError("a size is declared wrongly")
            ends = (
                -math.inf if low is None else _typed(_small(low), int),
                math.inf if high is None else _typed(_small(high), int),
            )
            return of_atom(declare(name, *ends, multiple, _typed(example, int | None), _typed(from_data, bool)))
        if family == "sum":
            return total(product(map(self.size, term)) for term in parts)
        kind, args = parts[0], self.item(list(parts[1:]))
        for arg in args:
            _typed(arg, int | float | Term)
        if kind == "value":
            return reals.of_symbol(_typed(args[0], Dim).symbol)
        return rebuild(family, kind, [float(arg) if kind == "pow" and isinstance(arg, int) else arg for arg in args])

    def _layout(self, shape: Any, strides: Any, offset: Any, dtype: Any, device: Any, conj: Any, neg: Any) -> Layout:
        if not len(shape) == len(strides) <= MAX_AXES:
            raise ValueError(f"a layout has unequal numbers of sizes and strides, or more than {MAX_AXES}")
        flags: tuple[bool, bool] = _typed(conj, bool), _typed(neg, bool)
        return Layout(
            map(self.size, shape),
            map(self.size, strides),
            as_dtype(dtype),
            as_device(device),
            self.size(offset),
            *flags,
        )

    def _storage(self, nbytes: Any, freed: Any, extent: Any, is_literal: Any) -> Storage:
        source = None
        if extent is not None:
            start, length = extent
            if not 0 <= start <= start + length <= len(self._data) or length != nbytes:
                raise ValueError("a constant lies outside the file's data")
            source = StoredSource(self._data[start : start + length], _typed(is_literal, bool))
        storage = Storage(self.size(nbytes), None, source)
        if freed is not None:
            self._freed_at[storage] = _typed(freed, int)
        return storage

    def _call(self, name: Any, base: Any, *parts: Any) -> Call:
        call = Call()
        call.operator = find(_typed(name, str)) or (
            operator(name) if base is None else forms.out_form(operator(base), name)
        )
        args, kwargs, call.result, call.computed, scratch, binds, writes = self.item(list(parts))
        call.args, call.kwargs, call.scratch = (_typed(args, tuple), _typed(kwargs, dict), _typed(scratch, Size))
        call.binds, call.layouts = (tuple(_typed(size, Dim).symbol for size in binds), tuple(layouts_in(call.result)))
        find_roles(call, _typed(writes, bool))
        return call

    def _node(self, call: Any, inputs: Any, outputs: Any, place: Any) -> Node:
        made, where = _at(self.calls, call), _at(self.places, place)
        read, written = ([_at(self.values, position) for position in group] for group in (inputs, outputs))
        if len(read) != self._operand_counts[call] or len(written) != len(made.layouts):
            raise ValueError(f"a call of {made.operator.name} has the wrong number of tensors")
        node = Node(made, read, written, next_serial(), where, 0, where.scope)
        note_contents(node)
        return node

    def path(self, row: dict[str, Any], formats: Sequence[CheckpointFormat]) -> Graph:
        """The graph of the file's next path."""
        symbols: list[Symbol] = [_typed(size, Dim).symbol for size in self.item(row["symbols"])]
        nodes = [self._node(*entry) for entry in row["nodes"]]
        module_calls = self._annotate(nodes, row)
        graph = Graph(
            name=_typed(row["name"], str),
            inputs=[
                GraphInput([_typed(name, str) for name in (names[0], *names[1:])], _at(self.values, value), Role(role))
                for names, value, role in row["given"]
            ],
            nodes=nodes,
            result=self._results.pop(0),
            conditions=[
                Condition(Kind(kind), test, _at(self.places, place), _typed(reason, str))
                for kind, saved, place, reason in row["conditions"]
                if (test := self.item(saved)) is not True and _typed(test, Cond) is test
            ],
            layout_choices=[choice for choice in self.item(row["layout_choices"]) if isinstance(choice, Cond)],
            symbols={symbol.name: symbol for symbol in symbols},
            value_ranges={
                name: (_typed(low, Size | None), _typed(high, Size | None))
                for name, (low, high) in self.item(row["value_ranges"]).items()
            },
            witness={name: _typed(number, int | float) for name, number in self.item(row["witness"]).items()},
            memory=self._memory(row, nodes),
            module_calls=module_calls,
            module_types={path: _typed(name, str) for path, name in row.get("module_types", {}).items()},
            checkpoint_formats=formats,
        )
        for given, is_trainable in zip(graph.inputs, row.get("trainable", [None] * len(graph.inputs)), strict=True):
            given.is_trainable = _typed(is_trainable, bool | None)
        _require_consistent(graph)
        return graph

    def _annotate(self, nodes: list[Node], row: dict[str, Any]) -> list[ModuleCall]:
        """Put on the nodes what the file says by their positions, and return the calls of modules."""
        steps = range(len(nodes) + 1)
        for step, node in enumerate(nodes):
            for value in node.outputs:
                if (freed := self._freed_at.pop(value.storage, None)) is not None:
                    last = nodes[min(max(freed - 1, step), len(nodes) - 1)]
                    last.frees = last.frees or []
                    last.frees.append(value.storage)
        # Version 1 has no `fused`, `step` or `streams`.
        flags = [("is_setup", (0, row["start"])), ("is_steady", row.get("step") or (0, 0))]
        flags += [("is_fused", span) for span in row.get("fused", [])]
        positions.set_contexts(
            nodes,
            [_at(steps, step) for step in row["backward"]],
            [
                (_at(steps, step), as_device(device), _typed(stream, int))
                for step, device, stream in row.get("streams", [])
            ],
            [(flag, (_at(steps, start), _at(steps, end))) for flag, (start, end) in flags],
        )
        spans = {}
        for scope, start, end, output in row["modules"]:
            call = ModuleCall(_at(self.scopes, scope), None, _typed(self.item(output), Value | None))
            spans[call] = _at(steps, start), _at(steps, end)
        return positions.nest_module_calls(nodes, spans)

    def _memory(self, row: dict[str, Any], nodes: list[Node]) -> MemoryAnnotations:
        before = [None, *nodes]
        assumptions = row.get("assumptions", []) + [_TRACED_ON_THE_CPU] * bool(row["device"])
        return MemoryAnnotations(
            labels={
                _at(self.storages, storage): Label(_typed(kind, str), _typed(name, str))
                for storage, kind, name in row["labels"]
            },
            modelled_buffers=[
                ModelledBuffer(_typed(name, str), _typed(kind, str), _typed(size, Size), as_device(device))
                for name, kind, size, device in self.item(row["modelled"])
            ],
            library=_typed(row["library"], str | None),
            # Version 1 has none of the keys below.
            transfers=[
                Transfer(_at(before, step), _typed(size, Size), max(_typed(ranks, int), 1), _typed(overlaps, bool))
                for step, size, ranks, overlaps in (self.item(row["transfers"]) if "transfers" in row else [])
            ],
            tf32=tuple(_typed(library, str) for library in row.get("tf32", [CUDNN])),
            card=None if row.get("card") is None else _card(**self.item(row["card"])),
            assumptions=[_typed(sentence, str) for sentence in assumptions],
            overheads=[
                Overhead(_typed(name, str), _typed(_small(nbytes), int), _typed(source, str))
                for name, nbytes, source in row.get("overheads", [])
            ],
            position_limits={name: _typed(most, int) for name, most in row.get("position_limits", {}).items()},
        )


def _card(capability: Any, flops: Any, sources: Any, **others: Any) -> Card:
    major, minor = capability
    return Card(
        name=_typed(others["name"], str),
        product=_typed(others["product"], str),
        capability=(_typed(major, int), _typed(minor, int)),
        usable_bytes=_typed(others["usable_bytes"], int),
        multiprocessors=_typed(others["multiprocessors"], int | None),
        bandwidth=_typed(others["bandwidth"], float | None),
        link_bandwidth=_typed(others["link_bandwidth"], float | None),
        flops={_typed(dtype, str): _typed(rate, float) for dtype, rate in flops.items()},
        sources={_typed(key, str): _typed(source, str) for key, source in sources.items()},
    )


def _named(pairs: list[Any]) -> Any:
    return namedtuple("Result", [name for name, _ in pairs], rename=True)(*[part for _, part in pairs])


_BUILDERS: dict[str, Callable[[Any], Any]] = {
    "dtype": as_dtype,
    "device": as_device,
    "float": float.fromhex,
    "tuple": tuple,
    "dict": dict,
    "fields": Fields,
    "named": _named,
    "jagged": lambda fields: JaggedArray(*fields),
    "sparse": lambda fields: SparseArray(*fields),
}


def _require_consistent(graph: Graph) -> None:
    """At the sizes of the trace. A run checks its own sizes again."""
    tensors = [given.value for given in graph.inputs] + [
        value for node in graph.nodes for value in (*node.inputs, *node.outputs)
    ]
    at_witness = Substitution(graph.witness)
    used = {
        symbol.name for condition in graph.conditions for symbol in condition.test.symbols
    } | graph.value_ranges.keys()
    for layout, nbytes in {(value.layout, value.storage.nbytes): None for value in tensors}:
        used |= {symbol.name for symbol in layout.symbols}
        if not any(symbol.from_data for symbol in layout.symbols) and not lies_within(
            layout.map_sizes(at_witness), at_witness(nbytes)
        ):
            raise ValueError(f"the tensor {layout} reaches outside its buffer")
    if not used <= graph.symbols.keys() <= graph.witness.keys():
        raise ValueError("a size is used but not declared")


@collector_paused()
def decode(
    document: dict[str, Any], data: memoryview, path: FilePath, validate: Callable[[Graph], object]
) -> list[Graph]:
    """The paths in a file. What `validate` raises for one of them counts as damage too."""
    try:
        formats = [
            {name: recipe_from_json(recipe) for name, recipe in recipes.items()}
            for recipes in document.get("checkpoint_formats", [])
        ]
        reader = _Reader(document, data)
        graphs = [reader.path(row, formats) for row in document["paths"]]
        if not graphs:
            raise ValueError("it has no path")
        for graph in graphs:
            validate(graph)
    except (
        MetaTensorError,
        ArithmeticError,
        AssertionError,
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        raise FormatError(f"{path} holds no valid program: {str(error)[:300]}") from error
    return graphs
