"""A file's graphs as lists of steps, checked and prepared once for all the traces that walk them."""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx_ir as ir
from onnx.defs import OpSchema

from ..runtime.collector import collector_paused
from ..runtime.errors import FormatError
from ..runtime.foreign_text import printable
from ..runtime.locations import SourceLocation
from ..symbolic.limits import require_at_most
from .files import ExternalData, read_model
from .operators import find_operator
from .operators.registry import OnnxOperator
from .places import Places
from .specification import definition_of, type_of
from .weights import Weight

# Graphs within graphs and calls of functions, together. Exported models nest about ten deep.
_DEEPEST = 64
_CONSTANT_DTYPES = {"value_int": "int64", "value_ints": "int64", "value_float": "float32", "value_floats": "float32"}
FunctionId: TypeAlias = tuple[str, str, str]


class Reference(NamedTuple):
    """An attribute in a function's body that stands for one of the call's."""

    name: str


@dataclass(eq=False, slots=True)
class Step:
    """One node. A tensor among its attributes is a `Weight`, and a graph is a `Body`."""

    domain: str
    name: str
    opset: int
    inputs: Sequence[ir.Value | None]
    outputs: Sequence[ir.Value]
    attributes: Mapping[str, Any]
    place: SourceLocation
    # What carries it out: a function of ours, or one of the file's. With neither, the specification may have one.
    operator: OnnxOperator | None
    function: Body | None
    # Whether a size is computed from its results, so that they should stay formulas.
    feeds_sizes: bool = False
    # The values that no later step reads.
    frees: list[ir.Value] = field(default_factory=list)

    @property
    def label(self) -> str:
        return printable(f"{self.domain}.{self.name}" if self.domain else self.name)


@dataclass(eq=False)
class Body:
    """A graph or a function."""

    graph: ir.Graph
    inputs: Sequence[ir.Value]
    outputs: Sequence[ir.Value]
    steps: Sequence[Step]
    # The values of enclosing graphs that it reads.
    captures: set[ir.Value]
    # How many nodes it has with all its calls spelled out, and how deeply those and its subgraphs nest.
    size: int
    depth: int
    # A function's attributes that a call may leave out.
    defaults: Mapping[str, Any] = field(default_factory=dict)


class Model:
    """An ONNX file that is ready to be walked. Raises `FormatError` if it is not well formed."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fspath(path)
        self.external = ExternalData(self.path)
        self.places = Places()
        # The initializers and constants of all graphs, and the values that sizes are computed from.
        self.weights: dict[ir.Value, Weight] = {}
        self.feeding_sizes: set[ir.Value] = set()
        self._functions: dict[FunctionId, Body | None] = {}
        self._definitions: dict[Hashable, Body | None] = {}
        self._numbers = count()
        with collector_paused():
            self.file = read_model(self.path)
            try:
                self.main = self.prepare(self.file.graph, self.file.opset_imports)
                _require_defined(self.main.captures)
            except (ValueError, TypeError) as error:
                raise FormatError(f"cannot use {self.path}: {error}") from None
        require_at_most("operators", self.main.size, "the number of nodes")

    def prepare(self, graph: ir.Graph, opsets: Mapping[str, int], depth: int = 0) -> Body:
        """Make the steps of a graph, in an order in which each comes after those that it reads."""
        _require_shallow(depth)
        for value in graph.initializers.values():
            assert value.const_value is not None
            self.weights[value] = Weight(value.name or "", value.const_value, self.external)
        steps = [step for node in graph if (step := self._step(node, opsets, depth)) is not None]
        reads = {step: _read_by(step) for step in steps}
        steps = _in_order(reads)
        own = {*graph.inputs, *[value for step in steps for value in step.outputs]}
        captures = {*graph.outputs}.union(*reads.values()) - own - self.weights.keys()
        read_later = set(graph.outputs)
        for step in reversed(steps):
            step.frees = [value for value in (*reads[step], *step.outputs) if value in own and value not in read_later]
            read_later.update(step.frees)
            self._note_sizes(step)
        inner = [body for step in steps for body in _bodies_in(step)]
        size, height = len(steps) + sum(body.size for body in inner), max([body.depth + 1 for body in inner], default=0)
        _require_shallow(height)
        return Body(graph, list(graph.inputs), list(graph.outputs), steps, captures, size, height)

    def prepare_function(self, function: ir.Function, depth: int = 0) -> Body:
        """The body of a function of the file's, or of one that defines an operator in the specification."""
        opsets = {**self.file.opset_imports, **function.opset_imports}
        body = self.prepare(function.graph, opsets, depth)
        _require_defined(body.captures)
        given = [attribute for attribute in function.attributes.values() if attribute.value is not None]
        body.defaults = {attribute.name: self._attribute(attribute, opsets, depth) for attribute in given}
        return body

    def definition(
        self,
        schema: OpSchema,
        opset: int,
        inputs: Sequence[Any],
        outputs: Sequence[bool],
        attributes: Mapping[str, Any],
    ) -> Body | None:
        """The body by which the specification defines such a node, if it has one."""
        types = tuple(map(type_of, inputs))
        key = schema, opset, types, tuple(outputs), tuple((name, _hashable(item)) for name, item in attributes.items())
        if key not in self._definitions:
            plain = {name: ir.to_proto(item.graph) if type(item) is Body else item for name, item in attributes.items()}
            function = definition_of(schema, opset, types, outputs, plain)
            self._definitions[key] = None if function is None else self.prepare_function(function)
        return self._definitions[key]

    def _step(self, node: ir.Node, opsets: Mapping[str, int], depth: int) -> Step | None:
        """The step for a node, or None for a constant, which joins the weights."""
        number, domain, name = next(self._numbers), node.domain, node.op_type
        if name == "Constant" and not domain and (weight := self._constant(node)) is not None:
            self.weights[node.outputs[0]] = weight
            return None
        attributes = {key: self._attribute(attribute, opsets, depth) for key, attribute in node.attributes.items()}
        inputs = list(node.inputs)
        while inputs and inputs[-1] is None:
            inputs.pop()
        opset = opsets.get(domain) or opsets.get(domain or "ai.onnx", 1)
        function = self._function(node.op_identifier(), depth) if self.file.functions else None
        operator = None if function else find_operator(domain, name, opset)
        place = self.places.of(node, number)
        return Step(domain, name, opset, inputs, node.outputs, attributes, place, operator, function)

    def _constant(self, node: ir.Node) -> Weight | None:
        if len(node.attributes) != 1 or len(node.outputs) != 1:
            return None
        ((key, attribute),) = node.attributes.items()
        if attribute.is_ref():
            return None
        stored = ir.tensor(np.array(attribute.value, _CONSTANT_DTYPES[key])) if key in _CONSTANT_DTYPES else None
        stored = attribute.value if attribute.type == ir.AttributeType.TENSOR else stored
        return None if stored is None else Weight(node.outputs[0].name or "", stored, self.external)

    def _attribute(self, attribute: ir.Attr, opsets: Mapping[str, int], depth: int) -> Any:
        if attribute.ref_attr_name is not None:
            return Reference(attribute.ref_attr_name)
        if attribute.type == ir.AttributeType.GRAPH:
            return self.prepare(attribute.value, opsets, depth + 1)
        if attribute.type == ir.AttributeType.TENSOR:
            return Weight(attribute.name, attribute.value, self.external)
        return attribute.value

    def _function(self, identifier: FunctionId, depth: int) -> Body | None:
        if identifier not in self.file.functions:
            return None
        if identifier not in self._functions:
            self._functions[identifier] = None
            self._functions[identifier] = self.prepare_function(self.file.functions[identifier], depth + 1)
        if self._functions[identifier] is None:
            raise FormatError(f"the function {printable(identifier[1])} calls itself")
        return self._functions[identifier]

    def _note_sizes(self, step: Step) -> None:
        """Mark the inputs that sizes are computed from. The steps that follow must have been noted."""
        if (operator := step.operator) is not None:
            step.feeds_sizes = operator.folds and not self.feeding_sizes.isdisjoint(step.outputs)
            for position, value in enumerate(step.inputs):
                if value is not None and (step.feeds_sizes or operator.reads(position)):
                    self.feeding_sizes.add(value)
        elif step.function is not None:
            passed = zip(step.inputs, step.function.inputs)
            self.feeding_sizes.update(value for value, inner in passed if value and inner in self.feeding_sizes)


def _hashable(attribute: Any) -> Hashable:
    return tuple(attribute) if isinstance(attribute, list) else attribute


def _require_shallow(depth: int) -> None:
    if depth > _DEEPEST:
        raise FormatError(f"its graphs and functions nest more than {_DEEPEST} deep")


def _require_defined(captures: Iterable[ir.Value]) -> None:
    if names := sorted(printable(value.name) for value in captures):
        raise FormatError(f"the tensor {names[0]} is read, but no node, input or initializer gives it")


def _bodies_in(step: Step) -> Iterator[Body]:
    return (item for item in (step.function, *step.attributes.values()) if isinstance(item, Body))


def _read_by(step: Step) -> set[ir.Value]:
    """The inputs of a step, and what its subgraphs capture."""
    return {value for value in step.inputs if value is not None}.union(*[body.captures for body in _bodies_in(step)])


def _in_order(reads: Mapping[Step, set[ir.Value]]) -> list[Step]:
    """The steps in the file's order, but with each after those that it reads, as runtimes take them."""
    makers = {value: step for step in reads for value in step.outputs}
    done: dict[Step, None] = {}
    begun: set[Step] = set()
    for last in reads:
        pending = [last]
        while pending:
            step = pending[-1]
            earlier = [makers[value] for value in reads[step] if value in makers and makers[value] not in done]
            if not earlier:
                done[pending.pop()] = None
            elif step in begun:
                raise FormatError(f"its nodes form a cycle through {step.place.node}")
            else:
                begun.add(step)
                pending += sorted(earlier, key=lambda maker: str(maker.place.node))
    return list(done)
