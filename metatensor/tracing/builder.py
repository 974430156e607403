"""Building a graph by one run of a function on tensors without data. Each front end subclasses `GraphBuilder`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from operator import attrgetter
from types import CodeType
from typing import Any

from ..core.layout import Layout
from ..core.tape import Handle, ModuleCall, Node, Source, Storage, TracedTensor, Value
from ..core.trace_assumptions import TraceAssumptions, ValueBranch
from ..graph.aliasing import WRITES_TO_CONTIGUOUS
from ..graph.graph import Graph, GraphInput, Role
from ..graph.recipes import CheckpointFormat
from ..graph.structure import KEEP, Rebuilder, holds_tensors, instances
from ..runtime.bytecode_hooks import Hooks
from ..runtime.collector import collector_paused
from ..runtime.extrema import EXTREMA
from ..runtime.interrupts import interruptible
from ..runtime.locations import USER, SourceLocation, classify
from ..runtime.math_calls import MATH_CALLS, may_call_math
from ..runtime.redirection import Shims, active_shims
from ..runtime.tracebacks import frames_of
from ..symbolic import Kind, Size, SpecError, Steering, Substitution, Term
from ..symbolic.errors import refusals
from ..symbolic.multiples import Multiples
from ..symbolic.sizes import merge_symbols, of_atom
from ..values.on_demand import source_of
from .adapter import TensorAdapter
from .blame import blamed
from .dispatch import Recorder
from .draws import draws_watched
from .loops.assumptions import InductiveAssumptions
from .loops.finishing import GeneralRounds, exported, general_rounds, inducting
from .loops.hooks import LOOP_HOOKS
from .loops.induction import Induction
from .loops.support import LoopSupport
from .model_warnings import ModelWarning, hearing_warnings
from .snapshot import Snapshot, clear_caches_named_by
from .states import State, StateReader

# Tells `runtime.locations` that frames above this module are not the model's.
_IS_TRACE_BOUNDARY = True
# Gets the keyword arguments as the function got them, and its result. It raises if the result is wrong.
ResultCheck = Callable[[Mapping[str, Any], Any], None]


@dataclass(frozen=True)
class TraceResult:
    """A path as far as it got. If the function raised, the graph ends where it did."""

    graph: Graph
    error: Exception | None
    # Symbols whose values were computed rather than guessed.
    computed: frozenset[str]
    # How many of the graph's first conditions come from specializations.
    specialized_conditions: int
    # Where the trace guessed at values, by the keys that `Steering.sides` takes.
    value_branches: Mapping[Hashable, ValueBranch]
    warnings: Sequence[ModelWarning]
    # Lines of installed code that made text or a key of a formula, where eager has a number.
    unpinned_at: Sequence[SourceLocation]
    general_rounds: GeneralRounds | None = None
    # Those at its branches, if the steering asked for them.
    states: Sequence[State] = ()


@dataclass(frozen=True)
class Specialization:
    """A size that the function gets as a plain number, and the kind and line of the condition that says so."""

    name: str
    size: int
    kind: Kind = Kind.BRANCH
    place: SourceLocation | None = None


class GraphBuilder:
    """Turns the arguments into a front end's tensors, calls the function, and collects what it did. Used once."""

    adapter: TensorAdapter
    # The tensors by which users describe inputs.
    spec_type: type[TracedTensor]
    # Types whose tensors are weights rather than inputs.
    holders_of_weights: tuple[type, ...] = ()
    # What redirected builtins say about this front end's values.
    shims = Shims()
    # What an induction over a loop needs to know of them.
    loop_support: type[LoopSupport]
    # Whether this is the front end that a function gets when nothing says which it needs.
    is_default = False
    # Whether to notice a size that the model hashes, where that slows the trace.
    watches_hashes = False
    keeps_warnings = False

    def __init__(self, steering: Steering | None, specializations: Sequence[Specialization]) -> None:
        self.tape: list[Node] = []
        self.recorder = Recorder.with_assumptions(self.tape, steering, self.adapter.folder)
        assert isinstance(self.recorder.decider, TraceAssumptions)
        self.assumptions = self.recorder.decider
        self.specializations = specializations
        self.inputs: list[GraphInput] = []
        self.module_calls: list[ModuleCall] = []
        self.module_types: dict[str, str] = {}
        # Hooks with which another trace might get further, and the code that was running when that showed.
        self.wanted_hooks: dict[Hooks, list[CodeType]] = {}
        # Whether a trace that is simply made again might get further.
        self.wants_another_trace = False
        self.rebuild = Rebuilder(self.convert)
        self.snapshot = Snapshot(self.tape)
        self.warnings: list[ModelWarning] = []
        self._resize = Substitution({})
        # Inputs live to the end of the trace, as the caller's tensors would.
        self._owners: list[Handle] = []
        self._induction: Induction | None = None

    def use_general_rounds(self, steady: set[tuple[str, str]], follows_values: bool) -> None:
        """Trace the loops of hooked code by induction. This must come before all else."""
        assumptions = InductiveAssumptions(self.recorder.place, self.tape, self.assumptions.steering, follows_values)
        assumptions.on_symbol = self.assumptions.on_symbol
        self.assumptions = self.recorder.decider = assumptions
        self._induction = Induction(self.recorder, assumptions, self.loop_support(self.adapter), steady)

    @interruptible
    def build(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        check_result: ResultCheck | None = None,
    ) -> TraceResult:
        """Run the function. What it raises is kept in the result."""
        result, error, states = None, None, list[State]()
        with collector_paused(), self.snapshot, self.recorder.activated(), self.entered(), self._watching() as refused:
            self._declare_sizes((tuple(args), dict(kwargs)))
            specialized_conditions = len(self.assumptions.conditions)
            names = argument_names(self.signature_of(function), len(args))
            callee = self.prepare(function, dict(zip(names, args)) | dict(kwargs))
            self.keep_state(callee, [*args, *kwargs.values()])
            if self.assumptions.steering.notes_states:
                reader = StateReader(self.recorder, self.adapter, self.snapshot, self.wanted_hooks)
                self.assumptions.on_branch, states = reader.note_branch, reader.states
            own_args = [self.rebuild(arg, name) for name, arg in zip(names, args)]
            own_kwargs = {name: self.rebuild(arg, name) for name, arg in kwargs.items()}
            looping = ExitStack()
            try:
                if self._induction is not None:
                    looping.enter_context(inducting(self._induction))
                hearing = hearing_warnings(self.warnings) if self.keeps_warnings else nullcontext()
                with hearing, draws_watched(self.snapshot, self.recorder.memory):
                    returned = self.call(callee, own_args, own_kwargs)
                if self._induction is not None:
                    returned = exported(returned)
                if check_result is not None:
                    check_result(own_kwargs, returned)
                exporter = Rebuilder(lambda item, _: self.export(item))
                # The result may hold a list of the model's, which is about to be put back.
                result = exporter.containers(exporter(returned))
            except Exception as raised:
                error = raised
            finally:
                looping.close()
        clear_caches_named_by(self.assumptions.pinning_globals)
        if codes := [code for code, names in self.assumptions.pinning_globals.items() if may_call_math(code, names)]:
            self.wanted_hooks[MATH_CALLS] = codes
        if self.assumptions.value_branches and self.assumptions.extremum_code:
            # Paths with branches on values are not joined, so each branch that can be spared halves their number.
            self.wanted_hooks.setdefault(EXTREMA, []).extend(self.assumptions.extremum_code.values())
        error = blamed(error, refused, not self.is_default)
        rounds = None
        if (induction := self._induction) is not None:
            rounds = general_rounds(induction)
            error = induction.assumptions.failure or error or induction.assumptions.must_fail
            codes = list(self.assumptions.pinning_code.values())
            if isinstance(error, TypeError) and induction.loops:
                # Code without hooks may have handed a loop's list to a compiled function, which refuses it.
                codes += [frame.f_code for frame in frames_of(error) if classify(frame) == USER][-1:]
            if codes:
                self.wanted_hooks[LOOP_HOOKS] = codes
        self.recorder.calls.clear()
        self.assumptions.on_branch = None
        graph = self._graph(getattr(function, "__name__", type(function).__name__), result if error is None else None)
        computed, branches = frozenset(self.assumptions.computed), self.assumptions.value_branches
        unpinned = list(self.assumptions.unpinned_at)
        return TraceResult(
            graph, error, computed, specialized_conditions, branches, self.warnings, unpinned, rounds, states
        )

    @contextmanager
    def _watching(self) -> Iterator[list[Exception]]:
        """Yields the list in which our own refusals are noted."""
        refused: list[Exception] = []
        noting, shimming = refusals.set(refused), active_shims.set(self.shims)
        try:
            yield refused
        finally:
            active_shims.reset(shimming)
            refusals.reset(noting)

    @staticmethod
    def classes_in(arguments: Sequence[object]) -> Iterable[type]:
        """Classes whose methods the function may call, beyond those of the function and the arguments themselves."""
        return ()

    @staticmethod
    def checkpoint_formats(function: object, arguments: Sequence[object]) -> Sequence[CheckpointFormat]:
        """Return the ways in which the model's library saves weights under other names or cut up differently."""
        return ()

    def entered(self) -> AbstractContextManager[None]:
        """Whatever must be in force while the function runs."""
        return nullcontext()

    def signature_of(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return the callable whose parameters name the inputs."""
        return function

    def prepare(self, function: Callable[..., Any], arguments: Mapping[str, Any]) -> Callable[..., Any]:
        """Return what to call in place of `function`."""
        return function

    def keep_state(self, callee: Callable[..., Any], arguments: list[Any]) -> None:
        """Note the state that the call can reach, so that it is put back when the trace ends."""
        self.snapshot.add([callee, *arguments], copies={}, disposable=())

    def call(self, callee: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Call the function with the converted arguments."""
        return callee(*args, **kwargs)

    def convert(self, item: Any, path: str) -> Any:
        """Return a part of the arguments as the function should see it, or `KEEP`."""
        if isinstance(item, Term):
            return self.adapter.number(self._resize(item))
        if type(item) is self.spec_type:
            return self.adapter.wrap(self.add_user_input(path, item._handle.value))
        return KEEP

    def export(self, item: Any) -> Any:
        """Return a part of the result as the graph keeps it, or `KEEP`."""
        if not isinstance(item, self.adapter.tensor_type) or holds_tensors(item):
            return KEEP
        value = self.recorder.own(item._handle).value
        if not self.assumptions.rewrites_sizes:
            return value
        layout = value.layout.map_sizes(self.assumptions.simplify)
        multiples = Multiples(self.assumptions.symbols.values(), self.assumptions.facts)
        return Value(layout.map_sizes(multiples.shortest) if multiples.steps else layout, value.storage)

    def add(self, name: str, role: Role, layout: Layout, source: Source | None, nbytes: Size | None = None) -> Handle:
        """Add a graph input with a new storage."""
        storage = Storage(layout.storage_bytes if nbytes is None else nbytes, self.tape, source)
        return self.add_view(name, role, Handle(Value(layout, storage), None))

    def add_view(self, name: str, role: Role, handle: Handle) -> Handle:
        """Add a graph input over a storage that exists."""
        self._owners.append(handle)
        self.inputs.append(GraphInput([name], handle.value, role))
        return handle

    def add_user_input(self, name: str, value: Value) -> Handle:
        """Add an input with a storage of its own, since `run` may get unrelated arrays for any two."""
        source = source_of(value.storage, self.adapter.folder)
        layout = value.layout.map_sizes(self._resize)
        handle = self.add(name, Role.INPUT, layout, source, self._resize(value.storage.nbytes))
        self.inputs[-1].declared = value.layout
        return handle

    def _declare_sizes(self, arguments: object) -> None:
        kinds = Term, self.spec_type, self.adapter.tensor_type
        found = instances(kinds, arguments, skip=self.holders_of_weights).values()
        values = [item._handle.value for item in found if not isinstance(item, Term)]
        terms: list[object] = [size for value in values for size in (*value.layout.shape, *value.layout.strides)]
        terms += [size for value in values for size in (value.layout.offset, value.storage.nbytes)]
        terms += found
        formulas = [term for term in terms if isinstance(term, Term)]
        symbols = [symbol for term in formulas for symbol in sorted(term.symbols, key=attrgetter("name"))]
        self.assumptions.declare(symbols, _example_sizes(values))
        sizes = {name: of_atom(symbol) for name, symbol in merge_symbols(symbols).items()}
        for plain in self.specializations:
            if plain.name in sizes:
                self.assumptions.observe(plain.name, plain.size, computed=False)
                self.assumptions.assume(plain.kind, sizes[plain.name] == plain.size, place=plain.place)
                sizes[plain.name] = plain.size
        self._resize = Substitution(sizes)

    def _graph(self, name: str, result: object) -> Graph:
        named = {entry.value.storage for entry in self.inputs}
        for owner in self.recorder.adopted.values():
            if owner.value.storage not in named:
                self.inputs.append(GraphInput([f"constant{len(self.inputs)}"], owner.value, Role.CONSTANT))
        assumed, memory = self.assumptions, self.recorder.memory
        if self.snapshot.unrestored:
            memory.assume(f"What a trace changes in these is not put back: {', '.join(self.snapshot.unrestored)}.")
        uncopied = {given.value.storage for given in self.inputs if given.role is Role.INPUT} & memory.found_contiguous
        if uncopied and any(node.inputs[at].storage in uncopied for node in self.tape for at in node.call.written):
            memory.assume(WRITES_TO_CONTIGUOUS)
        return Graph(
            name=name,
            inputs=self.inputs,
            nodes=self.tape,
            result=result,
            conditions=assumed.conditions,
            layout_choices=list(assumed.layout_choices),
            symbols=assumed.symbols,
            value_ranges=assumed.value_ranges,
            witness=assumed.witness,
            memory=memory,
            module_calls=self.module_calls,
            module_types=self.module_types,
        )


def _example_sizes(values: Sequence[Value]) -> dict[str, int]:
    examples: dict[str, int] = {}
    for value in values:
        for name, size in value.storage.example_sizes.items():
            if examples.setdefault(name, size) != size:
                raise SpecError(f"the examples give {name} two values: {examples[name]} and {size}")
    return examples


def argument_names(function: Callable[..., Any], count: int) -> list[str]:
    """Return the names of the first `count` positional arguments."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [parameter.name for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD][:count]
    return names + [f"arg{position}" for position in range(len(names), count)]
