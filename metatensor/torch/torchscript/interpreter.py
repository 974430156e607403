"""Running a TorchScript function or method node by node."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ... import torch_private
from ...runtime.errors import own_work
from ...runtime.locations import ERROR_SCOPE, Scope
from ...symbolic import UndecidedError
from ...torch_private import CALL_OVERRIDE, NativeObject
from ...tracing.dispatch import current
from ..engine.trace_state import trace_state
from .primitives import Node, Primitive, primitive_for

_CONTROL = ("prim::If", "prim::Loop", "enter", "exit")
_CALLS = ("prim::CallFunction", "prim::CallMethod")
# In the path of a node, these stand for another method of the same module, and for a function.
_NO_MODULES = ("SELF", "UNKNOWN_INSTANCE")
_NO_GRAD = "torch.autograd.grad_mode.no_grad"


@dataclass
class _Step:
    """A node, with its values by their numbers in the graph."""

    kind: str
    # None for the nodes that the interpreter carries out itself, and for those that nothing does.
    primitive: Primitive | None
    inputs: list[int]
    outputs: list[int]
    blocks: list[_Block]
    # The path from the method's module to the one whose code this is.
    module_path: list[str]
    # The values of its block that nothing needs after it. TorchScript frees each at its last use.
    dropped: list[int]

    def reads(self) -> Iterator[int]:
        yield from self.inputs
        for block in self.blocks:
            yield from block.outputs
            for step in block.steps:
                yield from step.reads()


@dataclass
class _Block:
    inputs: list[int]
    steps: list[_Step]
    outputs: list[int]

    def all_steps(self) -> Iterator[_Step]:
        """Its steps, and those of the blocks inside."""
        for step in self.steps:
            yield step
            for block in step.blocks:
                yield from block.all_steps()


def _numbers(values: Any) -> list[int]:
    return [value.unique() for value in values]


def _inlined_graph(compiled: Any) -> tuple[Any, bool]:
    """Return the graph without calls, and whether its nodes tell truly which module they came from.

    Code that has run with TorchScript's optimizer off is inlined one level in each pass, which loses the outer modules.
    """
    before: list[list[int]] = []
    with torch.jit.optimized_execution(True):  # type: ignore[attr-defined]
        graph, passes = compiled.inlined_graph, 0
        while (calls := [_numbers(call.inputs()) for kind in _CALLS for call in graph.findAllNodes(kind)]) != before:
            before, passes = calls, passes + 1
            torch_private.inline_calls(graph)
    return graph, not passes


def _read_block(block: Any) -> _Block:
    read = _Block(_numbers(block.inputs()), [*map(_read_node, block.nodes())], _numbers(block.outputs()))
    unneeded = {*read.inputs, *[number for step in read.steps for number in step.outputs]} - set(read.outputs)
    for step in reversed(read.steps):
        step.dropped = [*unneeded.intersection([*step.reads(), *step.outputs])]
        unneeded.difference_update(step.dropped)
    return read


def _read_node(node: Node) -> _Step:
    kind, blocks = node.kind(), [*map(_read_block, node.blocks())]
    primitive: Primitive | None = None
    if kind in ("prim::Enter", "prim::Exit") and node.input().type().str().endswith(_NO_GRAD):
        kind = kind.removeprefix("prim::").lower()
    elif kind in _MEMBER_ACCESS:
        primitive = partial(_MEMBER_ACCESS[kind], node.s("name"))
    elif not blocks:
        primitive = primitive_for(node)
    path = [name for name in re.findall(r"(\w+)\(\w*\)", node.getModuleHierarchy()) if name not in _NO_MODULES]
    return _Step(kind, primitive, _numbers(node.inputs()), _numbers(node.outputs()), blocks, path, [])


def _get_attribute(name: str, owner: Any) -> Any:
    if not isinstance(owner, NativeObject):
        return getattr(owner, name)
    changed = trace_state().script_attributes
    if (owner, name) in changed:
        return changed[owner, name]
    value = owner.getattr(name)
    if isinstance(value, list | dict):
        # It is a copy, and the code may change it.
        changed[owner, name] = value
    return value


def _set_attribute(name: str, owner: Any, value: Any) -> None:
    if isinstance(owner, NativeObject):
        trace_state().script_attributes[owner, name] = value
    else:
        setattr(owner, name, value)


def _call_method(name: str, owner: Any, *args: Any) -> Any:
    return getattr(owner, name)(*args)


_MEMBER_ACCESS: dict[str, Callable[..., Any]] = {
    "prim::GetAttr": _get_attribute,
    "prim::SetAttr": _set_attribute,
    "prim::CallMethod": _call_method,
}


def signature_of(compiled: Any) -> inspect.Signature:
    """The parameters of a script function, or those of a script method with `self` first."""
    parameters = []
    for argument in compiled.schema.arguments:
        default = argument.default_value if argument.has_default_value() else inspect.Parameter.empty
        kind = inspect.Parameter.KEYWORD_ONLY if argument.kwarg_only else inspect.Parameter.POSITIONAL_OR_KEYWORD
        parameters.append(inspect.Parameter(argument.name.replace(".", "_"), kind, default=default))
    return inspect.Signature(parameters)


def moved(value: Any, device: torch.device | None) -> Any:
    """Return a tensor on the device if one is given, and any other value as it is."""
    return value.to(device) if device is not None and isinstance(value, torch.Tensor) else value


class Interpreted:
    """A script function or method as a Python callable. A method takes its module first."""

    def __init__(self, compiled: Any, device: torch.device | None = None) -> None:
        """With a `device`, the tensors among the constants move there, as a frozen module's weights are."""
        with own_work():
            # The nodes belong to the graph, which must outlive them.
            self._graph, self._has_paths = _inlined_graph(compiled)
            self._body, self._signature = _read_block(self._graph), signature_of(compiled)
        for step in self._body.all_steps():
            if device is not None and step.kind == "prim::Constant" and step.primitive is not None:
                step.primitive = partial(moved, moved(step.primitive(), device), None)
        self._takes_lists = [value.type().kind() == "ListType" for value in self._graph.inputs()]

    @property
    def is_supported(self) -> bool:
        """Whether every node can be carried out."""
        return all(step.primitive is not None or step.kind in _CONTROL for step in self._body.all_steps())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        # A list is copied on its way in, and may be given as a tuple.
        inputs = [list(arg) if is_list else arg for arg, is_list in zip(bound.arguments.values(), self._takes_lists)]
        with ExitStack() as undo:
            (result,) = _Call(args[0] if args and self._has_paths else None, undo).run(self._body, inputs)
        return result


class _Call:
    """The state of one call."""

    def __init__(self, owner: object, undo: ExitStack) -> None:
        self._owner, self._undo, self._recorder = owner, undo, current()
        self._live: dict[int, Any] = {}
        self._contexts: list[ExitStack] = []
        self._outer_scope = self._recorder.scope
        undo.callback(setattr, self._recorder, "scope", self._outer_scope)

    def run(self, block: _Block, inputs: list[Any]) -> list[Any]:
        """Run a block and return its outputs. `inputs` is emptied, so that it keeps no tensor alive."""
        values = self._live
        values.update(zip(block.inputs, inputs))
        inputs.clear()
        for step in block.steps:
            values.update(zip(step.outputs, self._results_of(step)))
            for number in step.dropped:
                del values[number]
        outputs = [values[number] for number in block.outputs]
        for number in (*block.inputs, *[number for step in block.steps for number in step.outputs]):
            values.pop(number, None)
        return outputs

    def _results_of(self, step: _Step) -> Sequence[Any]:
        inputs = [self._live[number] for number in step.inputs]
        if step.primitive is not None:
            scope = self._recorder.scope = self._scope_of(step)
            try:
                result = step.primitive(*inputs)
            except Exception as error:
                if scope is not None:
                    vars(error).setdefault(ERROR_SCOPE, scope)
                raise
            return [result] if len(step.outputs) <= 1 else result
        if step.kind == "prim::If":
            return self.run(step.blocks[0 if inputs[0] else 1], [])
        if step.kind == "prim::Loop":
            return self._loop(step, inputs)
        if step.kind == "enter":
            self._contexts.append(self._undo.enter_context(ExitStack()))
            self._contexts[-1].enter_context(torch.no_grad())
        elif step.kind == "exit":
            self._contexts.pop().close()
        else:
            raise UndecidedError(f"TorchScript's {step.kind} cannot be traced; use the model as it is before compiling")
        return [None]

    def _loop(self, step: _Step, carried: list[Any]) -> list[Any]:
        most_rounds, goes_on = carried.pop(0), carried.pop(0)
        for index in range(most_rounds):
            if not goes_on:
                break
            carried.insert(0, index)
            goes_on, *carried = self.run(step.blocks[0], carried)
        return carried

    def _scope_of(self, step: _Step) -> Scope | None:
        """The scope of the submodule whose code was inlined here, if the trace has a copy of it."""
        module = self._owner
        for name in step.module_path:
            module = getattr(module, torch_private.CHILD_TABLE, {}).get(name) if _is_module(module) else None
        call = vars(module).get(CALL_OVERRIDE) if _is_module(module) else None
        scope: Scope | None = getattr(call, "scope", self._outer_scope)
        return scope


def _is_module(item: object) -> bool:
    return isinstance(item, torch.nn.Module) and not isinstance(item, torch.jit.ScriptModule)


def call_compiled(original: Callable[..., Any], compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a script function, or a method of a module that was not copied, such as one that a function closes over."""
    known = trace_state().interpreted
    if id(compiled) not in known:
        known[id(compiled)] = compiled, Interpreted(compiled) if hasattr(compiled, "inlined_graph") else None
    _, interpreted = known[id(compiled)]
    if interpreted is None or not interpreted.is_supported:
        return original(compiled, *args, **kwargs)
    return interpreted(compiled.owner, *args, **kwargs) if hasattr(compiled, "owner") else interpreted(*args, **kwargs)
