"""The result of a trace, from which checks, memory estimates and real runs are all read."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property, wraps
from typing import Any, TypeVar

from ..core.layout import Layout
from ..core.memory_annotations import MemoryAnnotations
from ..core.repeats import Repeat
from ..core.tape import ModuleCall, Node, Value
from ..runtime.errors import SizeError
from ..symbolic import Cond, Condition, Kind, Size, Symbol, Truth
from ..symbolic.assumptions import within_ranges
from .recipes import CheckpointFormat
from .structure import instances

T = TypeVar("T")


class Role(Enum):
    """What a graph input is to the model. The values stand in saved files."""

    INPUT = "input"
    PARAMETER = "parameter"
    BUFFER = "buffer"
    STATE = "optimizer state"
    CONSTANT = "constant"


@dataclass(eq=False)
class GraphInput:
    """A tensor that exists before the first call. A tied weight is one of these with several names."""

    names: list[str]
    value: Value
    role: Role
    # For an argument of a live trace, its layout before any size was specialized.
    declared: Layout | None = None
    # Whether a weight requires a gradient. A file of version 1 does not say.
    is_trainable: bool | None = False

    @property
    def name(self) -> str:
        return self.names[0]


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """One path through a function: its operators, every tensor's layout, and what the path assumes.

    A graph never changes. `dataclasses.replace` makes one with other fields.
    """

    name: str
    inputs: Sequence[GraphInput]
    nodes: Sequence[Node]
    # The function's result, with `Value`s in place of tensors.
    result: Any = None
    # The guards: what the trace took to be true, in the order in which it did.
    conditions: Sequence[Condition] = ()
    # Conditions that only strides and copies depend on.
    layout_choices: Sequence[Cond] = ()
    symbols: Mapping[str, Symbol] = field(default_factory=dict)
    # The least and the most of each size that depends on values.
    value_ranges: Mapping[str, tuple[Size | None, Size | None]] = field(default_factory=dict)
    # A value for each symbol that meets all the conditions.
    witness: Mapping[str, Any] = field(default_factory=dict)
    memory: MemoryAnnotations = field(default_factory=MemoryAnnotations)
    # In the order in which they began.
    module_calls: Sequence[ModuleCall] = ()
    # The class of every module, called or not, by its path.
    module_types: Mapping[str, str] = field(default_factory=dict)
    # Only a saved graph has these. For a live one they are worked out from the model when they are needed.
    checkpoint_formats: Sequence[CheckpointFormat] = ()
    # The rounds of loops that the nodes leave out. A graph with any is abridged, and must not be run or saved.
    repeats: Sequence[Repeat] = ()

    @classmethod
    def from_tape(cls, name: str, tape: Sequence[Node], memory: MemoryAnnotations) -> Graph:
        """The graph of calls that had no inputs, result or free sizes, as a script's."""
        return cls(name, (), tape, memory=memory)

    @cached_property
    def step_after(self) -> dict[Node | None, int]:
        """The position that follows each node, and 0 for None."""
        return {node: step for step, node in enumerate([None, *self.nodes])}

    @cached_property
    def backward_boundaries(self) -> list[int]:
        """The positions at which a backward pass begins or ends, in turn."""
        boundaries: list[int] = []
        for step, node in enumerate(self.nodes):
            boundaries += [step] * (node.context.phase - len(boundaries))
        return [*boundaries, len(self.nodes)] if len(boundaries) % 2 else boundaries

    @cached_property
    def setup_end(self) -> int:
        """How many of the first nodes only set the model up."""
        return next((step for step, node in enumerate(self.nodes) if not node.context.is_setup), len(self.nodes))

    @cached_property
    def steady_step(self) -> tuple[int, int] | None:
        """The positions at which the last of several equal steps begins and ends."""
        steps = [step for step, node in enumerate(self.nodes) if node.context.is_steady]
        return (steps[0], steps[-1] + 1) if steps else None

    @property
    def user_inputs(self) -> list[GraphInput]:
        """The tensors among the function's arguments, as against weights and constants."""
        return [given for given in self.inputs if given.role is Role.INPUT]

    @cached_property
    def output_values(self) -> dict[str, Value]:
        """The tensors in the result, by their paths in it."""
        return instances(Value, self.result)

    @cached_property
    def size_names(self) -> list[str]:
        """The free sizes, apart from those that values decide."""
        return free_size_names(self.symbols.values())

    @property
    def size_witness(self) -> dict[str, int]:
        """Values of the free sizes that take this path."""
        return {name: self.witness[name] for name in self.size_names}

    @property
    def size_conditions(self) -> list[Condition]:
        """The conditions that the free sizes alone settle."""
        return [
            condition
            for condition in self.conditions
            if condition.kind is not Kind.VALUE and not condition.reads_values
        ]

    @property
    def value_limits(self) -> list[Truth]:
        """`value_ranges` as conditions."""
        return list(within_ranges(self.symbols, self.value_ranges))

    @cached_property
    def binders(self) -> dict[str, Node]:
        """The first call that decides each symbol that depends on values."""
        return {symbol.name: node for node in reversed(self.nodes) for symbol in node.call.binds}

    def bind_sizes(self, sizes: Mapping[Any, Any], partial: bool = False) -> dict[str, int]:
        """`checked_sizes` for this graph's symbols, with a short cut for the usual case."""
        if list(map(type, map(sizes.get, self.size_names))) == [int] * len(sizes):
            return dict(sizes)
        return checked_sizes(self.symbols, sizes, partial)


def free_size_names(symbols: Iterable[Symbol]) -> list[str]:
    return [symbol.name for symbol in symbols if not symbol.from_data]


def checked_sizes(symbols: Mapping[str, Symbol], sizes: Mapping[Any, Any], partial: bool = False) -> dict[str, int]:
    """The user's sizes by name. They must be integers, and unless `partial` there must be one for each free size."""
    named = {getattr(key, "name", key): value for key, value in sizes.items()}
    free = free_size_names(symbols.values())
    advice = f"the free sizes are: {', '.join(free) or 'none'}"
    for name, value in named.items():
        if name not in symbols:
            raise SizeError(f"there is no size named {name!r}; {advice}")
        if isinstance(value, bool) or not hasattr(value, "__index__"):
            raise SizeError(f"{name} must be an integer, not {value!r}")
    missing = [name for name in free if name not in named]
    if missing and not partial:
        flag = f"--set {','.join(f'{name}=N' for name in missing)}"
        raise SizeError(f"no value for {', '.join(missing)}; give each by name, in a command as {flag}")
    return {name: int(value) for name, value in named.items()}


def show_sizes(sizes: Mapping[str, int]) -> str:
    """Such as `batch=2, seq=8`."""
    return ", ".join(f"{name}={size}" for name, size in sizes.items())


def cached_per_graph(analysis: Callable[[Graph], T]) -> Callable[[Graph], T]:
    """Keep a function's result for as long as its graph lives. The result must not refer to the graph."""
    # Kept in the graph itself, since a weak table's callback would swallow a Ctrl-C that lands in it.
    key = f"{analysis.__module__}.{analysis.__qualname__}"

    @wraps(analysis)
    def cached(graph: Graph) -> T:
        results: dict[str, T] = vars(graph)
        return results[key] if key in results else results.setdefault(key, analysis(graph))

    return cached
