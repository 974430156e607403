"""The result of a trace, from which checks, memory estimates and real runs are all read."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property, wraps
from typing import Any, TypeVar

from ..core.layout import Layout
from ..core.memory_annotations import MemoryAnnotations
from ..core.tape import Node, Value
from ..runtime.errors import SizeError
from ..runtime.locations import Scope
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


@dataclass(slots=True)
class ModuleCall:
    """One call of a module: the stretch of nodes that it covers, and the first tensor that it returned."""

    scope: Scope
    start: int
    end: int
    output: Value | None


@dataclass(eq=False, repr=False)
class Graph:
    """One path through a function: its operators, every tensor's layout, and what the path assumes."""

    name: str
    inputs: list[GraphInput]
    nodes: list[Node]
    # The function's result, with `Value`s in place of tensors.
    result: Any
    # The guards: what the trace took to be true, in the order in which it did.
    conditions: list[Condition]
    # Conditions that only strides and copies depend on.
    layout_choices: list[Cond]
    symbols: dict[str, Symbol]
    # The least and the most of each size that depends on values.
    value_ranges: dict[str, tuple[Size | None, Size | None]]
    # A value for each symbol that meets all the conditions.
    witness: dict[str, Any]
    memory: MemoryAnnotations = field(default_factory=MemoryAnnotations)
    module_calls: list[ModuleCall] = field(default_factory=list)
    # The class of every module, called or not, by its path.
    module_types: dict[str, str] = field(default_factory=dict)
    # Only a saved graph has these. For a live one they are worked out from the model when they are needed.
    checkpoint_formats: Sequence[CheckpointFormat] = ()

    @property
    def user_inputs(self) -> list[GraphInput]:
        """The tensors among the function's arguments, as against weights and constants."""
        return [each for each in self.inputs if each.role is Role.INPUT]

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
        return [each for each in self.conditions if each.kind is not Kind.VALUE and not each.reads_values]

    @property
    def value_limits(self) -> list[Truth]:
        """`value_ranges` as conditions."""
        return list(within_ranges(self.symbols, self.value_ranges))

    @cached_property
    def binders(self) -> dict[str, Node]:
        """The first call that decides each symbol that depends on values."""
        return {each.name: node for node in reversed(self.nodes) for each in node.call.binds}

    def bind_sizes(self, sizes: Mapping[Any, Any], partial: bool = False) -> dict[str, int]:
        """`checked_sizes` for this graph's symbols, with a short cut for the usual case."""
        if list(map(type, map(sizes.get, self.size_names))) == [int] * len(sizes):
            return dict(sizes)
        return checked_sizes(self.symbols, sizes, partial)


def free_size_names(symbols: Iterable[Symbol]) -> list[str]:
    return [each.name for each in symbols if not each.from_data]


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
        raise SizeError(f"no value for {', '.join(missing)}; {advice}")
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
