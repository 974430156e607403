"""One walk through a model's graph, on MetaTensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import onnx_ir as ir

from ..core.dataflow import written_storages
from ..core.memory_annotations import NO_MEMORY, Label, Unfollowed
from ..core.tape import ModuleCall, Node
from ..graph.graph import Role
from ..runtime.errors import DTypeError, NotSupportedError, Operand, OperatorError, UnsupportedOpError
from ..runtime.foreign_text import printable
from ..runtime.locations import ERROR_SCOPE, SourceLocation
from ..symbolic import MetaTensorError, UndecidedError, scope
from ..symbolic.limits import LimitError, current_limits
from ..tensor.adapter import tensor_from, wrap
from ..tensor.tensor import MetaTensor
from ..tracing.builder import GraphBuilder
from ..tracing.dispatch import current
from ..tracing.model_warnings import ModelWarning
from .declarations import DeclaredShapes
from .dtypes import dtype_of
from .elements import Elements, as_elements, is_small
from .model import Body, Model, Reference, Step
from .specification import input_names, require_valid, schema_of
from .weights import Weight

# A tensor of integers that sizes are computed from is read if it has no more elements than a shape.
_MOST_READ = 8
_MOST_SHOWN = 8
_TEMPORARY = Label(NO_MEMORY, "")
# Is told of each result of a node in the main graph.
Observer = Callable[[Step, ir.Value, Any], None]


@dataclass(frozen=True)
class Unknown:
    """A value that the walk could not work out, because of the node at `cause`."""

    cause: SourceLocation


@dataclass
class Frame:
    """The values of a running graph or function. Its subgraphs share them, since no two values are the same object."""

    values: dict[ir.Value, Any]
    # For a function: the attributes of its call.
    attributes: Mapping[str, Any]
    # For the definition of a standard operator: the node that it stands for.
    within: Step | None = None


class Walk:
    """Carries out a model's steps in a builder's trace. Used once."""

    def __init__(self, model: Model, builder: GraphBuilder, observer: Observer | None = None) -> None:
        self._model, self._builder, self._observer = model, builder, observer
        self._memory = builder.recorder.memory
        self._stored: dict[Weight, MetaTensor] = {}
        self._unfollowed: dict[SourceLocation, Unfollowed] = {}
        self._contradictions: dict[str, SourceLocation] = {}
        self._module_calls: dict[str, ModuleCall] = {}
        self._steps_left = current_limits().operators
        self._declared = DeclaredShapes({}, builder.assumptions)

    @property
    def warnings(self) -> list[ModelWarning]:
        """The first declared shape that contradicts the graph, and how many others do."""
        if not self._contradictions:
            return []
        (summary, place), *others = self._contradictions.items()
        return [ModelWarning(summary, place, f"{len(others)} more declared shapes are wrong too" if others else "")]

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The model's outputs by name. Those that depend on what could not be followed are left out."""
        main = self._model.main
        given = {value: inputs[str(value.name)] for value in main.inputs if value.name in inputs}
        self._declared = DeclaredShapes(given, self._builder.assumptions)
        for value in main.inputs:
            if value not in given and value not in self._model.weights:
                given[value] = self._step_over(f"the input {printable(value.name)} holds strings", SourceLocation())
        try:
            results = self._body(main, Frame(given, {}))
        finally:
            self._memory.unfollowed += self._unfollowed.values()
        return {
            str(value.name): _exported(item) for value, item in zip(main.outputs, results) if type(item) is not Unknown
        }

    def _body(self, body: Body, frame: Frame) -> list[Any]:
        values, is_main = frame.values, body is self._model.main
        # A loop over known numbers may put nothing on the tape, whose length has the same limit.
        self._steps_left -= len(body.steps) + 1
        if self._steps_left < 0:
            raise LimitError.of(f"the walk passed {current_limits().operators:,} nodes", "operators")
        self._builder.assumptions.require_time()
        for step in body.steps:
            self._step(step, frame)
            if is_main:
                self._review(step, values)
            for value in step.frees:
                values.pop(value, None)
        results = [self._read(value, frame) for value in body.outputs]
        for value in body.outputs:
            if value not in body.captures:
                values.pop(value, None)
        return results

    def _subgraph(self, body: Body, frame: Frame, *inputs: Any) -> list[Any]:
        if len(inputs) != len(body.inputs):
            raise OperatorError(f"its graph takes {len(body.inputs)} inputs, and gets {len(inputs)}")
        recorder = current()
        outer = recorder.location, recorder.scope
        frame.values.update(zip(body.inputs, inputs))
        results = self._body(body, frame)
        recorder.location, recorder.scope = outer
        if any(type(item) is Unknown for item in results):
            raise UnsupportedOpError("a result of its graph is not known")
        return results

    def _read(self, value: ir.Value | None, frame: Frame) -> Any:
        if value is None:
            return None
        if value in frame.values or value not in self._model.weights:
            return frame.values.get(value)
        try:
            return self._weight(self._model.weights[value], value in self._model.feeding_sizes)
        except UnsupportedOpError as error:
            return self._step_over(error.reason, current().place())

    def _weight(self, weight: Weight, feeds_sizes: bool) -> MetaTensor | Elements:
        if weight.is_small and (feeds_sizes or not (weight.is_external or weight.is_learned)):
            return weight.elements
        if weight not in self._stored:
            role = Role.PARAMETER if weight.is_learned else Role.CONSTANT
            self._stored[weight] = wrap(self._builder.add(weight.name, role, weight.layout, weight))
            # An exporter renames the weights that it transposes, so the node that reads one tells whose it is.
            if (module := current().scope) is not None and module.path and "." not in weight.name:
                self._builder.inputs[-1].names.append(f"{module.path}.{weight.name}")
        return weight.unpacked(self._stored[weight])

    def _step(self, step: Step, frame: Frame) -> None:
        """Carry out one node, and put its results into the frame."""
        recorder = current()
        assert recorder.tape is not None
        if frame.within is None:
            recorder.location, recorder.scope = step.place, step.place.scope
            recorder.module_call = self._module_call(step.place)
        start = len(recorder.tape)
        inputs = [self._read(value, frame) for value in step.inputs]
        cause = next((item for item in inputs if type(item) is Unknown), None)
        try:
            results = self._stand_ins(step, inputs, cause) if cause else self._results(step, inputs, frame)
        except LimitError:
            raise
        except (UnsupportedOpError, UndecidedError) as error:
            if frame.within is not None:
                raise
            results = self._stand_ins(step, inputs, self._step_over(f"{step.label}: {error.reason}", step.place))
        except OperatorError as error:
            if frame.within is None and not hasattr(error, ERROR_SCOPE):
                _explain(error, step, inputs)
            raise
        except MetaTensorError:
            raise
        except Exception as error:
            # Our function for the operator failed, which says nothing against the model.
            reason = f"{step.label}: metatensor cannot follow this node ({type(error).__name__}: {error})"
            results = self._stand_ins(step, inputs, self._step_over(reason, step.place))
        frame.values.update(zip(step.outputs, results))
        del inputs, results
        has_own_nodes = step.function is not None or any(type(item) is Body for item in step.attributes.values())
        if frame.within is None and not has_own_nodes:
            self._hide_temporaries(recorder.tape[start:])

    def _results(self, step: Step, inputs: list[Any], frame: Frame) -> Sequence[Any]:
        attributes = _resolved(step.attributes, frame.attributes)
        if step.function is not None:
            return self._call(step.function, inputs, attributes, frame.within)
        schema = schema_of(step.domain, step.name, step.opset)
        if schema is not None and frame.within is None:
            require_valid(schema, inputs, attributes)
        wanted = [bool(value.name) for value in step.outputs]
        if step.operator is None:
            if schema is None:
                raise UnsupportedOpError("this operator is unknown")
            if (definition := self._model.definition(schema, step.opset, inputs, wanted, attributes)) is None:
                raise UnsupportedOpError("this operator is not supported")
            return self._call(definition, inputs, attributes, frame.within or step)
        if step.feeds_sizes:
            inputs = [as_elements(item) if _is_worth_reading(item) else item for item in inputs]
        for name, item in attributes.items():
            if type(item) is Body:
                attributes[name] = partial(self._subgraph, item, frame)
            elif type(item) is Weight:
                attributes[name] = self._weight(item, feeds_sizes=True)
        try:
            results = step.operator.apply(inputs, attributes, len(wanted))
        except (DTypeError, NotSupportedError) as error:
            # Our rules refuse what PyTorch does, which is more than the specification does.
            is_ours = schema is not None or isinstance(error, NotImplementedError)
            if is_ours and not hasattr(error, ERROR_SCOPE):
                raise UnsupportedOpError(error.reason) from None
            raise
        if any(wanted[len(results) :]):
            raise UnsupportedOpError(f"more than {len(results)} outputs are not supported")
        return results

    def _call(self, function: Body, inputs: list[Any], attributes: Mapping[str, Any], within: Step | None) -> list[Any]:
        frame = Frame(dict(zip(function.inputs, inputs)), {**function.defaults, **attributes}, within)
        return self._body(function, frame)

    def _step_over(self, reason: str, place: SourceLocation) -> Unknown:
        self._unfollowed.setdefault(place, Unfollowed(reason, place, has_results=bool(place.node)))
        self._memory.lacks_values = f"{reason} {place.with_preposition()}".rstrip()
        return Unknown(place)

    def _stand_ins(self, step: Step, inputs: Sequence[Any], unknown: Unknown) -> list[Any]:
        """Tensors of the declared shapes for the results of a node that is not followed, where the file has those."""
        operands = [item for item in inputs if isinstance(item, MetaTensor)]
        results: list[Any] = []
        for value in step.outputs:
            sizes = self._declared.sizes_of(value)
            if sizes is None or value.dtype in (None, ir.DataType.UNDEFINED, ir.DataType.STRING):
                if value.name:
                    self._unfollowed[unknown.cause] = self._unfollowed[unknown.cause]._replace(has_results=False)
                results.append(unknown)
                continue
            tensor = tensor_from("_opaque", operands, sizes, dtype_of(value.dtype))
            self._declared.learn(value, tensor.shape)
            self._memory.assume(f"{printable(value.name)} is taken to be {tensor._layout}, as the file declares.")
            results.append(tensor)
        return results

    def _hide_temporaries(self, nodes: Sequence[Node]) -> None:
        """Only a node's results take memory. What our calls make on the way, a runtime's one kernel does not."""
        if len(nodes) > 1:
            made = {storage for node in nodes for storage in written_storages(node)}
            for node in nodes:
                self._memory.labels.update(dict.fromkeys(made.intersection(node.frees), _TEMPORARY))

    def _review(self, step: Step, values: Mapping[ir.Value, Any]) -> None:
        for value in step.outputs:
            item = values.get(value)
            if value.type is not None and (contradiction := self._declared.contradiction(value, item)):
                self._contradictions[contradiction] = step.place
            if self._observer is not None and value.name:
                self._observer(step, value, item)
        first, call = values.get(step.outputs[0]) if step.outputs else None, current().module_call
        while call is not None and isinstance(first, MetaTensor):
            call.output, call = first._handle.value, call.caller

    def _module_call(self, place: SourceLocation) -> ModuleCall | None:
        """A file does not say where a call of a module ends, so each module counts as called once."""
        return None if place.scope is None else self._call_of(place.scope.path)

    def _call_of(self, path: str) -> ModuleCall:
        if path not in self._module_calls:
            caller = self._call_of(path.rpartition(".")[0]) if "." in path else None
            scope = self._model.places.scope_of(path)
            self._module_calls[path] = ModuleCall(scope, caller)
            self._builder.module_calls.append(self._module_calls[path])
        return self._module_calls[path]


def _resolved(attributes: Mapping[str, Any], of_call: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes with the call's in place of references. One that the call leaves out is left out."""
    return {
        name: of_call[item.name] if type(item) is Reference else item
        for name, item in attributes.items()
        if type(item) is not Reference or item.name in of_call
    }


def _is_worth_reading(item: object) -> bool:
    return isinstance(item, MetaTensor) and item.dtype.is_integer and is_small(item.shape, _MOST_READ)


def _exported(item: Any) -> Any:
    if isinstance(item, list):
        return list(map(_exported, item))
    return item.tensor() if isinstance(item, Elements) else item


def _explain(error: OperatorError, step: Step, inputs: Sequence[Any]) -> None:
    """Put a refusal in the model's terms: the node, its operator, and its inputs with the nodes that made them."""
    names = input_names(schema_of(step.domain, step.name, step.opset), len(inputs))
    given = [(name, value, item) for name, value, item in zip(names, step.inputs, inputs) if value is not None]
    error.operator, error.place = step.label, step.place
    error.operands = tuple(Operand(name, describe(item), _origin(value)) for name, value, item in given[:_MOST_SHOWN])
    setattr(error, ERROR_SCOPE, step.place.scope)


def describe(item: object) -> str:
    """A value as text, such as `float32[batch, 8]`, with the elements if they are known and few."""
    if isinstance(item, list):
        return f"[{', '.join([*map(describe, item[:_MOST_SHOWN]), *['...'] * (len(item) > _MOST_SHOWN)])}]"
    if not isinstance(item, MetaTensor | Elements):
        return "nothing" if item is None else "unknown"
    text = f"{item.dtype}{list(map(scope.current().simplify, item.shape))}"
    if isinstance(item, Elements) and item.ndim <= 1 and item.numel() <= _MOST_SHOWN:
        return f"{text} = {item.items if item.ndim else item.items[0]}"
    return text


def _origin(value: ir.Value) -> str:
    maker = value.producer()
    if maker is None:
        return f"the {'initializer' if value.is_initializer() else 'input'} {printable(value.name)}"
    return f"from {printable(maker.op_type)} {printable(maker.name or '')}".rstrip()
