"""The result of a trace, from which checks, memory estimates and real runs are all read."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import Any

from ..core.errors import SizeError
from ..core.frontend import late
from ..core.graph import Handle, Node, Record, Value
from ..symbolic import Cond, Condition, Dim, Kind, Size, Symbol
from .structure import instances, map_instances


class Role(Enum):
    INPUT = "input"
    PARAMETER = "parameter"
    BUFFER = "buffer"
    STATE = "optimizer state"
    CONSTANT = "constant"
    # The data behind `torch.tensor([...])`, which the program copies before use.
    LITERAL = "literal"


@dataclass(eq=False)
class Given:
    """A tensor that exists before the program runs. A tied weight is one of these with several names."""

    names: list[str]
    value: Value
    role: Role

    @property
    def name(self) -> str:
        return self.names[0]


@dataclass(eq=False, repr=False)
class Program:
    """One path through a function: its operators, every tensor's layout, and what the path assumes."""

    name: str
    given: list[Given]
    tape: list[Record]
    # The function's result, with `Value`s in place of tensors.
    result: Any
    conditions: list[Condition]
    # Conditions that only strides and copies depend on.
    layout_choices: list[Cond]
    symbols: dict[str, Symbol]
    # The limits of sizes that depend on values.
    value_ranges: dict[str, tuple[Size | None, Size | None]]
    witness: dict[str, Any]
    # Traces the same function with some sizes fixed, while it is still at hand.
    retrace: Callable[[Mapping[str, int]], Program] | None = None
    # What a front end or an analysis knows besides, such as which storages are gradients.
    notes: dict[str, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        inputs = ", ".join(f"{each.name}: {each.value}" for each in self.inputs)
        outputs = ", ".join(map(repr, self.output_values.values()))
        return f"<Program {self.name}({inputs}) -> {outputs or None}, {len(self.tape)} operators>"

    @cached_property
    def nodes(self) -> list[Node]:
        return list(map(Node._make, self.tape))

    @property
    def inputs(self) -> list[Given]:
        return [each for each in self.given if each.role is Role.INPUT]

    @property
    def size_names(self) -> list[str]:
        """The free sizes, apart from those that values decide."""
        return [name for name, declared in self.symbols.items() if not declared.from_data]

    @cached_property
    def output_values(self) -> dict[str, Value]:
        return instances(Value, self.result)

    @cached_property
    def outputs(self) -> Any:
        """The function's result, with MetaTensors in it."""
        wrap = late("metatensor.tensor.tensor:wrap")
        return map_instances(Value, lambda value: wrap(Handle(value, None)), self.result)

    @property
    def size_conditions(self) -> list[Condition]:
        return [each for each in self.conditions if each.kind is not Kind.VALUE and not each.reads_values]

    @property
    def constraints(self) -> list[Any]:
        """The sympy conditions on sizes under which this trace is right."""
        from ..symbolic.conditions import conjuncts
        from ..symbolic.export import to_sympy

        return [to_sympy(part) for each in self.size_conditions for part in conjuncts(each.test)]

    def holds(self, /, **sizes: int) -> bool:
        """Whether this trace is right for these sizes."""
        from .coverage import follow

        return follow(self, self.bind_sizes(sizes)) is None

    def bind_sizes(self, sizes: Mapping[Any, Any], partial: bool = False) -> dict[str, int]:
        """Check that `sizes` gives an integer for each free size, and for nothing else."""
        named = {key.name if isinstance(key, Dim) else key: value for key, value in sizes.items()}
        free = ", ".join(self.size_names) or "none"
        for name, value in named.items():
            if name not in self.symbols:
                raise SizeError(f"there is no size named {name!r}; the free sizes are: {free}")
            if isinstance(value, bool) or not hasattr(value, "__index__"):
                raise SizeError(f"{name} must be an integer, not {value!r}")
        missing = [name for name in self.size_names if name not in named]
        if missing and not partial:
            raise SizeError(f"no value for {', '.join(missing)}; the free sizes are: {free}")
        return {name: int(value) for name, value in named.items()}

    def run(
        self, /, *arrays: Any, weights: Any = None, executor: Any = "numpy", **arrays_by_name: Any
    ) -> Any:
        """Compute the function's result for real inputs, in the order or by the names of the traced ones."""
        return late("metatensor.executors.running:run")(self, arrays, arrays_by_name, weights, executor)
