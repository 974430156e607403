"""A function with its arguments, ready to be traced any number of times."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import CodeType, FunctionType
from typing import Any

from ..core.cards import Card, choosing, chosen_card
from ..core.memory_annotations import MemoryAnnotations
from ..core.tape import Node
from ..graph.graph import GraphInput
from ..runtime import log
from ..runtime.bytecode_hooks import Hooks
from ..runtime.errors import NeedsNumbersError, UnsupportedOpError
from ..runtime.locations import SourceLocation, is_own_file, location_of_error
from ..runtime.own_code import looks_up_in_silence, own_functions
from ..runtime.redirection import CONVERSIONS, IS_SUPPORTED, TYPE_TESTS, calls_any, functions_running, redirected
from ..symbolic import Kind, Steering, UndecidedError
from .builder import GraphBuilder, ResultCheck, Specialization, TraceResult
from .frontend import Frontend, Modes
from .loops.assumptions import NotProvedError
from .loops.hooks import LOOP_HOOKS


class TraceAgain(UndecidedError):
    """Raised by a step that has changed how it calls the model, to restart the trace."""


@dataclass
class RetraceHints:
    """What earlier traces of a function have shown that later ones must do."""

    # The functions whose calls of builtins are redirected, and all code that was considered for that, by `id`.
    redirected: list[FunctionType] = field(default_factory=list)
    considered: dict[int, CodeType] = field(default_factory=dict)
    # The hooks that some of the redirected functions get as well, and all code that was considered for them.
    hooks: dict[FunctionType, tuple[Hooks, ...]] = field(default_factory=dict)
    offered_hooks: set[tuple[Hooks, str, int, str]] = field(default_factory=set)
    takes_hooks: bool = IS_SUPPORTED
    # Lines at which the model catches an operator's refusal.
    caught_at: set[str] = field(default_factory=set)
    # What only seemed to grow in a loop's first rounds; see `Induction.steady`.
    steady_in_loops: set[tuple[str, str]] = field(default_factory=set)
    # Whether the model may look a size up in a set or a dict.
    may_hash: bool = False
    # Whether the model's warnings are kept for a report, and not printed.
    keeps_warnings: bool = False
    # Whether an answer is about the values of the inputs' examples, and not about any that a program may get later.
    holds_examples: bool = False
    # Sizes that the function must get as plain numbers, since it tells a symbol from one.
    plain_sizes: list[Specialization] = field(default_factory=list)

    def specialize(self, sizes: Mapping[str, int], place: SourceLocation) -> None:
        """Pin these sizes in every later trace, because of what the code does at `place`."""
        log.debug(__name__, "restart: %s tells a symbol from a number, so %s are pinned", place, dict(sizes))
        self.plain_sizes += [Specialization(name, size, Kind.PIN, place) for name, size in sizes.items()]

    def redirect(self, codes: Iterable[CodeType], builtins: frozenset[str]) -> bool:
        """Redirect the functions that run this code, if it calls one of the builtins. True if any is new."""
        new = [code for code in codes if id(code) not in self.considered and calls_any(code, builtins)]
        self.considered.update({id(code): code for code in new})
        functions = [function for function in functions_running(new) if function not in self.redirected]
        self.redirected += functions
        return bool(functions)

    def add_hooks(self, functions: Iterable[FunctionType], hooks: Hooks) -> bool:
        """Give the functions these hooks. True if any did not have them."""
        new = [function for function in dict.fromkeys(functions) if hooks not in self.hooks.get(function, ())]
        for function in new:
            # Those for loops come last, so that the others see the callees as they are.
            self.hooks[function] = tuple(sorted([*self.hooks.get(function, ()), hooks], key=LOOP_HOOKS.__eq__))
        self.redirected += [function for function in new if function not in self.redirected]
        return bool(new)


@dataclass(frozen=True)
class TraceTarget:
    """What to call, and with which front end's tensors."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    frontend: Frontend
    modes: Modes
    check_result: ResultCheck | None = None
    hints: RetraceHints = field(default_factory=RetraceHints)
    # Later traces are for the card of the first.
    card: Card | None = field(default_factory=chosen_card)
    # What was chosen for the user when the function was put together.
    assumptions: Sequence[str] = ()
    position_limits: Mapping[str, int] = field(default_factory=dict)
    # The sizes that the model is meant for, as its config says. That it works only at those is no sign of a bug.
    stated_sizes: Mapping[str, int] = field(default_factory=dict)
    passes: int | None = None
    # Whether compiled code gives way to Inductor's schedules. Such a trace tells memory and time, and cannot be run.
    schedules_regions: bool = False
    # For one run's inputs: makes a trace's `real_results` from its inputs and its tape.
    lockstep: Callable[[Sequence[GraphInput], Sequence[Node]], Callable[[], list[Any] | None]] | None = None

    # Whether loops over a size are traced by induction.
    has_general_rounds: bool = False
    # Whether that goes for loops over a count and rounds that read values too. Their memory is not that of all rounds.
    rounds_follow_values: bool = False

    def __post_init__(self) -> None:
        log.require_valid_request()
        # A test of a type leaves no sign in a trace, so the user's functions that make one are redirected at once.
        functions = self.own_functions()
        self.hints.redirected += [
            function
            for function in functions
            if function not in self.hints.redirected and calls_any(function.__code__, TYPE_TESTS)
        ]
        self.hints.may_hash |= any(looks_up_in_silence(function.__code__) for function in functions)

    def with_general_rounds(self, follows_values: bool) -> TraceTarget:
        """The target with hooks for loops, and with hints of its own, so that this one's traces stay as they are."""
        hints = replace(
            self.hints,
            redirected=list(self.hints.redirected),
            considered=dict(self.hints.considered),
            hooks=dict(self.hints.hooks),
            offered_hooks=set(self.hints.offered_hooks),
            caught_at=set(self.hints.caught_at),
            steady_in_loops=set(),
            plain_sizes=list(self.hints.plain_sizes),
        )
        if hints.takes_hooks:
            hints.add_hooks(self.own_functions(), LOOP_HOOKS)
        return replace(self, hints=hints, has_general_rounds=True, rounds_follow_values=follows_values)

    def own_functions(self) -> list[FunctionType]:
        """Return the functions in the user's own files that the call may reach."""
        roots = [self.function, *self.args, *self.kwargs.values()]
        return own_functions([*roots, *self.frontend.builder.classes_in(roots)])

    def trace(self, steering: Steering | None, specialized: Mapping[str, int]) -> TraceResult:
        """Trace one path, with the `specialized` sizes as plain numbers, and any more that the code insists on."""
        specializations = [Specialization(name, size) for name, size in specialized.items()]
        witness = {} if steering is None else steering.witness
        for plain in self.hints.plain_sizes:
            if plain.name not in specialized:
                specializations.append(replace(plain, size=witness.get(plain.name, plain.size)))
        # The hooks of the last trace that came to its end, which is better than none even if it pinned a size.
        working_hooks = None
        was_repeated = False
        while True:
            steady = len(self.hints.steady_in_loops)
            with self.modes(), choosing(self.card), redirected(self.hints.redirected, self.hints.hooks):
                builder = self.frontend.builder(steering, specializations)
                if self.has_general_rounds:
                    builder.use_general_rounds(self.hints.steady_in_loops, self.rounds_follow_values)
                builder.assumptions.caught_at = self.hints.caught_at
                builder.assumptions.holds_examples = self.hints.holds_examples
                if self.lockstep is not None:
                    builder.assumptions.real_results = self.lockstep(builder.inputs, builder.tape)
                self._annotate(builder.recorder.memory)
                builder.watches_hashes, builder.keeps_warnings = self.hints.may_hash, self.hints.keeps_warnings
                traced = builder.build(self.function, self.args, self.kwargs, self.check_result)
                if traced.error is None:
                    working_hooks = dict(self.hints.hooks)
                # Only within this block do the functions have the code that the trace saw.
                hooks_more = self._hooks_more(builder)
            if self._redirects_more(builder) or hooks_more:
                cause = "need hooks" if hooks_more else "convert a size or test a type"
                names = ", ".join(function.__qualname__ for function in self.hints.redirected)
                log.debug(__name__, "restart: more functions %s, so these are redirected: %s", cause, names)
                continue
            if isinstance(traced.error, TraceAgain) or len(self.hints.steady_in_loops) > steady:
                continue
            if builder.wants_another_trace and not was_repeated:
                log.debug(__name__, "restart: the model imported a library that was not patched yet")
                was_repeated = True
                continue
            if isinstance(traced.error, NotProvedError):
                return traced
            is_refused = isinstance(traced.error, UndecidedError | UnsupportedOpError)
            if is_refused and working_hooks is not None and working_hooks != self.hints.hooks:
                log.debug(__name__, "restart: without the latest hooks, which led to: %s", traced.error)
                self.hints.hooks, self.hints.takes_hooks = working_hooks, False
                continue
            more = _required_specializations(traced.error, specializations)
            if not more:
                return traced
            log.debug(__name__, "restart: %s needs plain %s", more[0].place, ", ".join(size.name for size in more))
            specializations += more

    def _annotate(self, memory: MemoryAnnotations) -> None:
        memory.card, memory.passes = self.card, self.passes
        memory.schedules_regions = self.schedules_regions
        memory.assumptions += self.assumptions
        memory.position_limits |= self.position_limits

    def _hooks_more(self, builder: GraphBuilder) -> bool:
        """Add the hooks that a trace wants, and tell if any is new. Whole files get them, which spares traces."""
        is_new = False
        for hooks, codes in builder.wanted_hooks.items() if self.hints.takes_hooks else ():
            # By where the code is written, since each trace may make its closures, and so their code, anew.
            places = {(hooks, code.co_filename, code.co_firstlineno, code.co_qualname): code for code in codes}
            new = [code for place, code in places.items() if place not in self.hints.offered_hooks]
            self.hints.offered_hooks.update(places)
            files = {code.co_filename for code in codes}
            own = self.own_functions()
            if not hooks.is_for_all_own_code:
                own = [function for function in own if function.__code__.co_filename in files]
            others = [code for code in new if all(code is not function.__code__ for function in own)]
            is_new |= self.hints.add_hooks([*own, *functions_running(others)], hooks)
        return is_new

    def _redirects_more(self, builder: GraphBuilder) -> bool:
        """Redirect code whose conversion may have pinned a size, or that tests a type. True if any is new."""
        pins = self.hints.redirect(builder.assumptions.pinning_code.values(), CONVERSIONS)
        callers = {id(node.code): node.code for node in builder.tape}.values()
        own = [code for code in callers if isinstance(code, CodeType) and is_own_file(code.co_filename)]
        return self.hints.redirect(own, TYPE_TESTS) or pins


def _required_specializations(error: Exception | None, done: list[Specialization]) -> list[Specialization]:
    if not isinstance(error, NeedsNumbersError):
        return []
    names = {plain.name for plain in done}
    kind = Kind.PIN if error.pins else Kind.BRANCH
    place = location_of_error(error.__cause__ or error)
    return [Specialization(name, size, kind, place) for name, size in error.sizes.items() if name not in names]
