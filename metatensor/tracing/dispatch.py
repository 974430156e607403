"""Dispatch: look the call up, make its outputs, and put it on the tape.

This is the hot path. A model repeats a few dozen distinct calls thousands of times, so a repeated call
costs one dictionary look-up and a few small objects.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from sys import _getframe
from types import CodeType
from typing import TYPE_CHECKING, Any

from ..core import explain, mutation
from ..core.calls import ONE_NEW, ONE_VIEW, SEVERAL_NEW, may_follow_default, resolve
from ..core.dataflow import note_contents
from ..core.dtypes import default_dtype
from ..core.layout import Layout
from ..core.memory_annotations import NO_MEMORY, Label, MemoryAnnotations
from ..core.operators import Operator, Returns
from ..core.tape import (
    Call,
    Context,
    Handle,
    ModuleCall,
    Node,
    OwningHandle,
    Storage,
    Value,
    annotate,
    has_handle,
    next_serial,
)
from ..core.trace_assumptions import TraceAssumptions
from ..core.trees import map_leaves, with_tensors
from ..runtime.errors import OperatorError
from ..runtime.locations import Scope, SourceLocation, here, user_frame
from ..symbolic import Assumptions, Size, Steering, Term, scope
from ..symbolic.limits import LimitError, current_limits
from ..values import on_demand
from .adapter import TensorAdapter

if TYPE_CHECKING:
    from numpy.typing import NDArray

_CACHED_CALLS = 1 << 14
_CALLS_BETWEEN_CLOCKS = 256
_PLAIN = frozenset([int, str, type(None)])


class Recorder:
    """The state of one trace. With no `tape` it only computes layouts, as outside a trace."""

    def __init__(
        self, tape: list[Node] | None, decider: scope.Decider, folder: on_demand.ConstantFolder | None = None
    ) -> None:
        """A tape needs a `folder`, for the tensors that it takes over from other traces."""
        assert (tape is None) == (folder is None)
        self._folder = folder
        self.tape = tape
        self.decider = decider
        # What the next node is stamped with.
        self.scope: Scope | None = None
        # Set by a front end that walks a file, where no Python frame tells the place.
        self.location: SourceLocation | None = None
        self.context = Context()
        self.module_call: ModuleCall | None = None
        self._steady_step: list[Node] = []
        # A rule's conditions are recorded when it first runs, so answers are shared within a trace only.
        self.calls: dict[tuple[Any, ...], Call] = {}
        self._answers: dict[tuple[Any, ...], bool] = {}
        # Storages from outside the trace: the local storage for each, kept alive to the end.
        self.adopted: dict[Storage, Handle] = {}
        # Whatever a front end keeps for the length of the trace. Nothing below the front ends looks inside.
        self.frontend_state: object = None
        self.in_backward = False
        # Whether the newest calls may yet give way to others, as a compiled region's do.
        self.has_draft = False
        self.memory = MemoryAnnotations()
        self._most_operators = current_limits().operators
        self._next_look_at_limits = 0

    @classmethod
    def with_assumptions(
        cls, tape: list[Node] | None, steering: Steering | None = None, folder: on_demand.ConstantFolder | None = None
    ) -> Recorder:
        """One that records the conditions which it has to assume."""
        recorder = cls(tape, scope.OUTSIDE, folder)
        if tape is None:
            recorder.decider = Assumptions(recorder.place, steering)
        else:
            recorder.decider = TraceAssumptions(recorder.place, tape, steering)
        return recorder

    def cross_backward(self) -> None:
        """Note that a backward pass begins or ends here."""
        if self.tape is not None:
            self.in_backward = not self.in_backward
            self.context = self.context._replace(phase=self.context.phase + 1)

    @property
    def last_node(self) -> Node | None:
        return self.tape[-1] if self.tape else None

    def set_steady_step(self, start: int, end: int | None = None) -> None:
        """Say which stretch of the tape is the step that repeats, in place of any earlier choice."""
        annotate(self._steady_step, is_steady=False)
        self._steady_step = (self.tape or [])[start:end]
        annotate(self._steady_step, is_steady=True)

    def label(self, tensor: object, kind: str, name: str) -> None:
        """Say what a tensor is for, such as a gradient."""
        if self.tape is not None and has_handle(tensor):
            self.memory.labels[self.own(tensor._handle).value.storage] = Label(kind, name)

    def label_of(self, tensor: object) -> Label | None:
        """What `label` has said of a tensor's storage."""
        return self.memory.labels.get(tensor._handle.value.storage) if has_handle(tensor) else None

    @contextmanager
    def fused(self) -> Iterator[None]:
        """A block whose calls spell out one of eager's kernels. Only what outlives the block takes memory."""
        start = len(self.tape or ())
        yield
        nodes = (self.tape or [])[start:]
        annotate(nodes, is_fused=True)
        made: set[Storage] = set()
        for node in nodes:
            made |= {value.storage for value in node.outputs} - {value.storage for value in node.inputs}
            self.memory.labels |= dict.fromkeys(made.intersection(node.frees), Label(NO_MEMORY, ""))

    def take_back(self, position: int) -> list[Node]:
        """Remove the draft's calls from a position on, and return them."""
        assert self.tape is not None
        nodes = self.tape[position:]
        del self.tape[position:]
        return nodes

    def append(self, node: Node) -> None:
        """Record a call that takes memory and time in the place of others, and says nothing of values."""
        assert self.tape is not None
        self.tape.append(node)

    def exact_array(self, value: Value) -> NDArray[Any] | None:
        """A tensor's values, if they follow from constants and real data alone."""
        return None if self._folder is None else on_demand.constant_array(value, self.decider, self._folder)

    def likely_array(self, value: Value) -> NDArray[Any] | None:
        """A tensor's values, for a cost that depends on them. A recorder that makes values up may give those."""
        return self.exact_array(value)

    def once(self, question: Callable[..., bool], *arguments: Layout | Size | str | None) -> bool:
        """`question(*arguments)`, whose answer is kept as a rule's is."""
        answer = self._answers.get(key := (question, *arguments))
        if answer is None:
            if len(self._answers) >= _CACHED_CALLS:
                self._answers.clear()
            answer = self._answers[key] = question(*arguments)
        return answer

    def forget_answers(self) -> None:
        """Have every rule and question asked anew."""
        self.calls.clear()
        self._answers.clear()

    def before_each_call(self, listener: Callable[[], None]) -> None:
        """From now on, tell the listener of each call. Other recorders pay nothing for that."""
        dispatch = self.dispatch

        def announced(*args: Any) -> Any:
            listener()
            return dispatch(*args)

        vars(self)["dispatch"] = announced

    def place(self) -> SourceLocation:
        return self.location or here(self.scope)

    @contextmanager
    def activated(self) -> Iterator[None]:
        own, deciding = active.set(self), scope.active.set(self.decider)
        try:
            yield
        finally:
            scope.active.reset(deciding)
            active.reset(own)

    def dispatch(
        self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any] | None, adapter: TensorAdapter
    ) -> Any:
        """Carry out one call on a front end's tensors, and return its result in that front end's types."""
        tensor_type, tape = adapter.tensor_type, self.tape
        key: list[Any] = [operator]
        tensors: list[Any] = []
        for arg in args:
            kind = type(arg)
            if kind is tensor_type:
                tensors.append(arg)
                key.append(arg._handle.value.layout)
            elif kind is int or arg is None:
                key.append(arg)
            else:
                _flatten(arg, key, tensors, adapter)
        if kwargs:
            for name, arg in kwargs.items():
                key += dict, name
                _flatten(arg, key, tensors, adapter)

        inputs = []
        known = True
        for tensor in tensors:
            value = tensor._handle.value
            if value.storage.tape is not tape:
                value = self.own(tensor._handle).value
            if not value.storage.known:
                known = False
            inputs.append(value)

        call = self.calls.get(signature := tuple(key))
        if call is None:
            call = self._resolve(signature, args, kwargs or {}, inputs, adapter)

        code: CodeType | SourceLocation | None = self.location
        offset = 0
        if tape is not None:
            if len(tape) >= self._next_look_at_limits:
                self._require_limits(len(tape))
            if code is None and (frame := user_frame(_getframe(1))) is not None:
                code, offset = frame.f_code, frame.f_lasti

        path, context, module_call = call.path, self.context, self.module_call
        if path == ONE_NEW:
            storage = Storage(call.nbytes, tape)
            value = Value(call.result, storage)
            if known or tape is not None:
                node = Node(call, inputs, (value,), next_serial(), code, offset, self.scope, context, module_call)
                if known:
                    storage.known, storage.history = True, (node,)
                if tape is not None:
                    tape.append(node)
            return adapter.wrap(OwningHandle(value, None))
        if path == ONE_VIEW:
            value = Value(call.result, inputs[0].storage)
            if tape is not None:
                tape.append(Node(call, inputs, (value,), next_serial(), code, offset, self.scope, context, module_call))
            base = tensors[0]._handle
            return adapter.wrap(Handle(value, base.owner or base))
        if path == SEVERAL_NEW and not known:
            outputs = [Value(layout, Storage(layout.storage_bytes, tape)) for layout in call.layouts]
            if tape is not None:
                tape.append(Node(call, inputs, outputs, next_serial(), code, offset, self.scope, context, module_call))
            return tuple([adapter.wrap(OwningHandle(value, None)) for value in outputs])
        node = Node(call, inputs, (), next_serial(), code, offset, self.scope, context, module_call)
        return self._apply(node, tensors, adapter)

    def _require_limits(self, count: int) -> None:
        if count >= self._most_operators:
            raise LimitError.of(f"the trace passed {self._most_operators:,} operators", "operators")
        if isinstance(self.decider, TraceAssumptions):
            self.decider.require_time()
        self._next_look_at_limits = min(count + _CALLS_BETWEEN_CLOCKS, self._most_operators)

    def note_contiguous(self, handle: Handle) -> None:
        """Note that a tensor was not copied only because of its strides."""
        if self.tape is not None:
            self.memory.found_contiguous.add(handle.value.storage)

    def own(self, handle: Handle) -> Handle:
        """The handle as this trace sees it. A tensor from outside becomes a constant, and stays as it is."""
        storage = handle.value.storage
        if self._folder is None or storage.tape is self.tape:
            return handle
        owner = self.adopted.get(storage)
        if owner is None:
            local = Storage(storage.nbytes, self.tape, on_demand.source_of(storage, self._folder))
            owner = self.adopted[storage] = Handle(Value(handle.value.layout, local), None)
            return owner
        return Handle(Value(handle.value.layout, owner.value.storage), owner)

    def _resolve(
        self,
        key: tuple[Any, ...],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        inputs: list[Value],
        adapter: TensorAdapter,
    ) -> Call:
        operator: Operator = key[0]
        # An answer that may follow from a setting is kept under the settings, where only this slower path looks.
        default, is_deterministic = default_dtype(), adapter.is_deterministic()
        if (call := self.calls.get(with_settings := (default, is_deterministic, *key))) is not None:
            return call
        rule_args = tuple([_for_rule(arg, adapter) for arg in args])
        rule_kwargs = {name: _for_rule(arg, adapter) for name, arg in kwargs.items()}
        try:
            call = resolve(operator, rule_args, rule_kwargs, self.decider)
            follows_mode = adapter.require_kernel(call, is_deterministic)
        except OperatorError as error:
            explain.add_context(error, operator, rule_args, rule_kwargs, inputs, self.tape or [], self.scope)
            raise error.with_traceback(None) from None
        if (operator.indexing or operator.checks_values) and isinstance(self.decider, TraceAssumptions):
            call.in_try = self.decider.is_in_try()
        if not call.binds and operator.returns is not Returns.NUMBER:
            if len(self.calls) >= _CACHED_CALLS:
                self.calls.clear()
            self.calls[with_settings if follows_mode or may_follow_default(call, inputs, default) else key] = call
        return call

    def _apply(self, node: Node, tensors: list[Any], adapter: TensorAdapter) -> Any:
        """Any call but the commonest kinds. The node's outputs are filled in here."""
        call, inputs = node.call, node.inputs
        operator, tape = call.operator, self.tape
        handles: list[Handle]
        try:
            if call.written:
                mutation.check_overlap(call, inputs)
            if call.targets:
                handles = mutation.returned_handles(call, [self.own(tensor._handle) for tensor in tensors])
            elif operator.returns is Returns.VIEW:
                base = tensors[0]._handle
                handles = [Handle(Value(layout, inputs[0].storage), base.owner or base) for layout in call.layouts]
            else:
                handles = [OwningHandle(Value(each, Storage(each.storage_bytes, tape)), None) for each in call.layouts]
            if operator.unchecked_layout:
                mutation.check_inside_storage(call, inputs)
        except OperatorError as error:
            explain.add_context(error, operator, call.args, call.kwargs, inputs, tape or [], self.scope)
            raise error.with_traceback(None) from None
        node.outputs = [handle.value for handle in handles]
        note_contents(node)
        if tape is not None:
            tape.append(node)
        if operator.returns is Returns.NUMBER:
            return adapter.number(on_demand.read_number(node, self.decider, adapter.folder))
        if call.binds:
            on_demand.read_sizes(node, self.decider, adapter.folder)
        if call.targets:
            results = [tensors[index] for index in call.targets]
            for tensor, index, handle in zip(results, call.targets, handles):
                if handle.value.layout is not inputs[index].layout or handle.value.storage is not inputs[index].storage:
                    adapter.rebind(tensor, handle)
        else:
            results = [adapter.wrap(handle) for handle in handles]
        if type(call.result) is Layout:
            return results[0]
        if type(call.result) is list and len(call.result) == len(results):
            return results
        numbered = map_leaves(lambda leaf: adapter.number(leaf) if isinstance(leaf, Term) else leaf, call.result)
        return with_tensors(numbered, results)


def _flatten(arg: Any, key: list[Any], tensors: list[Any], adapter: TensorAdapter) -> None:
    """Add an argument to a cache key. Types go in too, because 1, 1.0 and True are equal."""
    kind = type(arg)
    if kind is list or kind is tuple:
        key += list, len(arg)
        for item in arg:
            if type(item) is int:
                key.append(item)
            else:
                _flatten(item, key, tensors, adapter)
    elif kind is adapter.tensor_type:
        tensors.append(arg)
        key.append(arg._handle.value.layout)
    elif kind is float or kind is complex:
        # 0.0 equals -0.0, and NaN equals nothing.
        key += kind, arg if arg and arg == arg else repr(arg)
    elif kind is bool:
        key += kind, arg
    elif kind in _PLAIN:
        key.append(arg)
    else:
        convert = adapter.converters.get(kind)
        lifted = adapter.lift(arg) if convert is None else convert(arg)
        if isinstance(lifted, (Term, str)):
            key.append(lifted)
        elif isinstance(lifted, adapter.tensor_type):
            tensors.append(lifted)
            key.append(lifted._handle.value.layout)
        elif type(lifted) is kind:
            key += kind, lifted
        else:
            _flatten(lifted, key, tensors, adapter)


def _for_rule(arg: Any, adapter: TensorAdapter) -> Any:
    def convert(leaf: Any) -> Any:
        kind = type(leaf)
        if kind in _PLAIN or kind is float or kind is bool or kind is complex:
            return leaf
        if kind is not adapter.tensor_type:
            lift: Callable[[Any], Any] = adapter.converters.get(kind, adapter.lift)
            leaf = lift(leaf)
            if isinstance(leaf, list | tuple):
                return map_leaves(convert, list(leaf))
        return leaf._handle.value.layout if isinstance(leaf, adapter.tensor_type) else leaf

    return map_leaves(convert, arg)


OUTSIDE = Recorder(None, scope.OUTSIDE)
active: ContextVar[Recorder] = ContextVar("metatensor_recorder", default=OUTSIDE)
current = active.get
