"""Graphs, and what was worked out from them, as bytes that only this very installation reads back.

The cache of traces uses this in place of the file format. It keeps every field, so an answer from it equals a fresh
one, and it loads several times faster. Reading builds nothing but the package's own data classes.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Mapping
from typing import Any

from ...core import forms
from ...core.dtypes import as_dtype
from ...core.layout import Layout
from ...core.operators import Operator
from ...core.registry import find, operator
from ...core.tape import Node, Source, Storage, Value
from ...runtime.collector import collector_paused
from ...runtime.locations import SourceLocation
from ...symbolic import Expr, Symbol, Term
from ...symbolic.sizes import polynomial
from ...symbolic.term import make, symbol
from ...values.on_demand import ComputedSource
from ..graph import Graph
from .loading import StoredSource

# The folders whose classes a pickle may name.
_FOLDERS = ("symbolic", "runtime", "core", "values", "graph", "hardware", "executors.folding", "analysis")
_LAYERS = tuple(f"metatensor.{folder}." for folder in _FOLDERS)
_MOST_CONSTANT_BYTES = 8 << 20


def _derived_operator(base: str, name: str) -> Operator:
    return forms.out_form(operator(base), name)


def _stored_source(data: bytes, is_literal: bool) -> Source:
    return StoredSource(memoryview(data), is_literal)


def _blank_graph() -> Graph:
    return object.__new__(Graph)


def _storage(nbytes: Any, source: Source | None, known: bool | None) -> Storage:
    made = Storage(nbytes, None, source)
    made.known = known
    return made


_BUILDERS: tuple[Any, ...] = (
    *(_derived_operator, _stored_source, _blank_graph, _storage),
    *(as_dtype, make, operator, polynomial, symbol, complex, slice),
)
_BUILDERS_BY_NAME = {(builder.__module__, builder.__name__): builder for builder in _BUILDERS}


class _Writer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, unregistered: Mapping[str, Operator]) -> None:
        super().__init__(file, protocol=5)
        self._unregistered = unregistered
        # Written afterwards. Within its storage, each history would nest the pickle as deep as the graph is long.
        self.histories: list[tuple[Storage, object]] = []
        self._places: dict[object, SourceLocation] = {}

    def reducer_override(self, item: Any) -> Any:
        kind = type(item)
        if kind is Value:
            return Value, (item.layout, item.storage)
        if kind is Node:
            site = self._place(item), item.offset, item.scope, item.context, item.module_call
            return Node, (item.call, item.inputs, item.outputs, item.serial, *site, item.frees)
        if kind is Storage:
            if item.history:
                self.histories.append((item, item.history))
            return _storage, (item.nbytes, item.source, item.known)
        if kind is Layout:
            return Layout, (item.shape, item.strides, item.dtype, item.device, item.offset, item.conj, item.neg)
        if isinstance(item, Term):
            return _reduced_term(item)
        if kind is Operator:
            return (operator, (item.name,)) if item.name in self._unregistered else _reduced_operator(item)
        if isinstance(item, Source) and kind is not ComputedSource:
            return _reduced_source(item)
        if kind is Graph:
            # The result may hold a library's objects, and only its tensors are needed.
            return _blank_graph, (), vars(item) | {"output_values": item.output_values, "result": None}
        if hasattr(item, "__qualname__") and not _is_allowed(item):
            raise pickle.PicklingError(f"{item.__qualname__} could not be read back")
        return NotImplemented

    def _place(self, node: Node) -> SourceLocation:
        key = id(node.code), node.offset, node.scope
        if key not in self._places:
            self._places[key] = node.place
        return self._places[key]


def _reduced_term(term: Term) -> tuple[Any, ...]:
    if isinstance(term, Symbol):
        return symbol, (term.name, term.low, term.high, term.multiple, term.example, term.from_data, term.origin)
    if isinstance(term, Expr):
        return polynomial, (term.terms,)
    return make, (type(term), term.kind, term.args)


def _reduced_operator(used: Operator) -> tuple[Any, ...]:
    if find(used.name) is not None:
        return operator, (used.name,)
    if used.base is None:
        raise pickle.PicklingError(f"{used.name} has no rule outside PyTorch")
    return _derived_operator, (used.base.name, used.name)


def _reduced_source(source: Source) -> tuple[Any, ...]:
    data = source.read()
    if source.sizes or data.nbytes > _MOST_CONSTANT_BYTES:
        raise pickle.PicklingError("an example or a large constant is not kept")
    return _stored_source, (data.tobytes(), source.is_literal)


def _is_allowed(found: Any) -> bool:
    is_ours = isinstance(found, type) and f"{found.__module__}.".startswith(_LAYERS)
    return is_ours or found in _BUILDERS


class _Reader(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, unregistered: Mapping[str, Operator]) -> None:
        super().__init__(file)
        self._unregistered = unregistered

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (operator.__module__, operator.__name__):
            return lambda used: self._unregistered.get(used) or operator(used)
        if (module, name) in _BUILDERS_BY_NAME:
            return _BUILDERS_BY_NAME[module, name]
        if f"{module}.".startswith(_LAYERS) and "." not in name:
            found = super().find_class(module, name)
            if _is_allowed(found):
                return found
        raise pickle.UnpicklingError(f"{module}.{name} is no data class of this package")


@collector_paused()
def to_bytes(item: object, unregistered: Mapping[str, Operator]) -> bytes:
    """Raises `PicklingError` if it holds something that could not be read back without a framework.

    `unregistered` has the operators that both sides know beside the registered ones.
    """
    file = io.BytesIO()
    writer = _Writer(file, unregistered)
    writer.dump(item)
    while True:
        histories, writer.histories = writer.histories, []
        writer.dump(histories)
        if not histories:
            return file.getvalue()


@collector_paused()
def from_bytes(data: bytes, unregistered: Mapping[str, Operator]) -> Any:
    reader = _Reader(io.BytesIO(data), unregistered)
    item = reader.load()
    while histories := reader.load():
        for storage, history in histories:
            storage.history = history
    return item
