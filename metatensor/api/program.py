"""`trace`, `load`, and the `Program` that they return."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from ..analysis.paths.explorer import Path, PathExplorer
from ..analysis.paths.guards import broken_guard
from ..analysis.paths.index_checks import index_checks, size_guards
from ..core.tape import Handle, Node, Value
from ..executors.discovery import find_executor, numpy_executor_class
from ..executors.protocol import Executor
from ..executors.repeats import Repeats, shapes_of_arrays
from ..graph.graph import Graph, GraphInput
from ..graph.recipes import CheckpointFormat
from ..graph.structure import map_instances
from ..runtime.errors import FormatError, RunError
from ..runtime.interrupts import interruptible
from ..runtime.locations import SourceLocation
from ..symbolic import Cond, Dim, SpecError
from ..symbolic.conditions import conjuncts
from ..tensor.adapter import wrap
from ..tracing.target import TraceTarget
from .frontends import trace_target
from .saved_paths import decode_paths, encode_paths, read_paths

if TYPE_CHECKING:
    import sympy

    from ..executors.bound_weights import BoundWeights, OwnWeights
    from ..executors.file_state import FileState
    from ..executors.weights import Checkpoint


class Program:
    """One path through a function: its operators, every tensor's layout, and what the path assumes.

    `trace`, `load` and `Report.all_paths` make one. The last two may give it other paths as alternatives.
    """

    def __init__(self, paths: Sequence[Path], target: TraceTarget | None) -> None:
        assert not any(path.graph.repeats for path in paths), "an abridged graph is not the whole computation"
        self._paths, self._graph = paths, paths[0].graph
        # The function and its arguments, while they are still at hand.
        self._target = target
        self._repeats = Repeats()
        # The checkpoint that `run` read last, and the state that its files had then.
        self._last_checkpoint: tuple[FileState, BoundWeights] | None = None

    @cached_property
    def outputs(self) -> Any:
        """The function's result, with MetaTensors in it."""
        return outputs_of(self._graph)

    @property
    def constraints(self) -> list[sympy.Basic]:
        """The sympy conditions on sizes under which this trace is right."""
        from ..symbolic.export import to_sympy

        parts = [part for guard in size_guards(self._graph) for part in conjuncts(guard.test)]
        return [to_sympy(part) for part in dict.fromkeys(parts)]

    @cached_property
    def nodes(self) -> list[Node]:
        """The calls in order, each with `operator`, `args`, `kwargs`, `inputs`, `outputs`, `module` and `place`."""
        from ..graph.printing import NodeList

        return NodeList(self._graph.nodes)

    def pretty(self) -> str:
        """The graph as text: inputs, assumptions, and each operator with its shapes, module and line."""
        from ..graph.printing import pretty

        return "\n\n".join(pretty(path.graph) for path in self._paths)

    def holds(self, /, **sizes: int) -> bool:
        """Whether this trace, or one of its alternatives, is right for these sizes."""
        from ..graph.aliasing import spared_copy_that_shows

        bound = self._graph.bind_sizes(sizes)
        return any(
            broken_guard(path.graph, bound) is None
            and index_checks(path.graph).hold(path.graph, bound) is not False
            and index_checks(path.graph).fit_in_every_try(bound)
            and spared_copy_that_shows(path.graph, bound) is None
            for path in self._paths
        )

    def run(
        self,
        /,
        *arrays: Any,
        weights: Mapping[str, Any] | str | os.PathLike[str] | None = None,
        executor: str | Executor = "numpy",
        seed: int | None = None,
        checking: bool = False,
        **arrays_by_name: Any,
    ) -> Any:
        """Compute the function's result for real inputs, in the order or by the names of the traced ones.

        If an input has the name of one of these options, the keyword means the input, unless that came by position.

        Args:
            weights: A mapping from names to arrays, or the path of a checkpoint.
            executor: An `Executor`, or the name of one, such as "numpy" or "torch".
            seed: Makes random operators repeatable.
            checking: Compare each kernel's result with its rule.
        """
        is_plain = weights is None and type(executor) is str and executor == "numpy" and not checking and seed is None
        shapes = shapes_of_arrays(arrays, arrays_by_name) if is_plain else None
        if (repeat := self._repeats.find(shapes)) is not None:
            return repeat((*arrays, *arrays_by_name.values()))

        from ..executors.binding import options_that_are_inputs

        options: dict[str, Any] = {"weights": weights, "executor": executor, "seed": seed, "checking": checking}
        inputs = options_that_are_inputs(self._graph, arrays, options)
        options = {name: value for name, value in options.items() if name not in inputs}
        options["executor"] = find_executor(options.get("executor", "numpy"))
        if options.get("weights") is not None:
            options["weights"] = self._current_weights(options["weights"], options["executor"])
        return self._run(arrays, arrays_by_name | inputs, self._repeats, shapes, options)

    def bind(
        self, weights: Mapping[str, Any] | str | os.PathLike[str] | None = None, executor: str | Executor = "numpy"
    ) -> BoundProgram:
        """Read, fold and lay out the weights once, and return a function that takes inputs as `run` does.

        It has a copy of the weights, so later changes to the file or the arrays do not show in it.

        Args:
            weights: A mapping from names to arrays, or the path of a checkpoint. By default, the program's own.
            executor: An `Executor`, or the name of one, such as "numpy" or "torch".
        """
        from ..executors.bound_weights import OwnWeights
        from ..executors.weights import Checkpoint

        found = find_executor(executor)
        if weights is None:
            bound = self._bound(OwnWeights(path.graph for path in self._paths), found)
        else:
            checkpoint = Checkpoint(weights, self._checkpoint_formats)
            checkpoint.detach()
            bound = self._bound(checkpoint, found)
        if self._paths[0].error is None and not self._graph.memory.lacks_values:
            bound.prepare(self._graph)
        return BoundProgram(self, bound)

    def _current_weights(self, source: object, executor: Executor) -> Checkpoint | BoundWeights:
        """A run's weights. Those of a file are bound once, for as long as the file is as it was."""
        from ..executors.file_state import FileState
        from ..executors.weights import Checkpoint

        # To see that an array is unchanged takes as long as to lay it out again, so a mapping is read in each run.
        if not isinstance(source, str | os.PathLike):
            return Checkpoint(source, self._checkpoint_formats)
        last = self._last_checkpoint
        if last is not None and last[1].serves(executor) and last[0].is_current(source):
            return last[1]
        self._last_checkpoint = last = None
        state = FileState(source)
        checkpoint = Checkpoint(source, self._checkpoint_formats)
        if not state.shows_writes:
            return checkpoint
        bound = self._bound(checkpoint, executor)
        self._last_checkpoint = state, bound
        return bound

    def _bound(self, checkpoint: Checkpoint | OwnWeights, executor: Executor) -> BoundWeights:
        from ..executors.bound_weights import BoundWeights

        # The constants of a live function are its owner's, who may change them.
        is_from_file = self._target is None or self._target.frontend.walks_file
        return BoundWeights(checkpoint, executor, {path.graph for path in self._paths}, is_from_file)

    def _run(
        self,
        arrays: Sequence[Any],
        by_name: Mapping[str, Any],
        repeats: Repeats,
        shapes: Hashable | None,
        options: Mapping[str, Any],
    ) -> Any:
        """Run the long way, and keep the run among `repeats` if it has a key of `shapes`."""
        from .running import run_paths

        if shapes is not None and not any(path.graph.binders for path in self._paths):
            options = {**options, "on_success": partial(repeats.keep, shapes, list(by_name))}
        return run_paths(self._explorer(), arrays, by_name, **options)

    def map(
        self,
        /,
        *arrays: Any,
        over: str | Dim = "batch",
        weights: Mapping[str, Any] | str | os.PathLike[str] | None = None,
        memory: int | str | None = None,
        seed: int | None = None,
        **arrays_by_name: Any,
    ) -> Any:
        """Compute the result as `run` does, but in chunks on Dask. It has lazy Dask arrays in it.

        Raises `RunError`, with the operator and the line, unless the rows are proved independent.

        Args:
            arrays: NumPy, memory-mapped, Dask or Zarr arrays.
            over: The size that is cut into chunks.
            memory: What a chunk may take, as in "1GiB".
        """
        from ..executors.binding import options_that_are_inputs
        from .jobs import GivenWeights
        from .mapping import map_paths

        options: dict[str, Any] = {"over": over, "weights": weights, "memory": memory, "seed": seed}
        inputs = options_that_are_inputs(self._graph, arrays, options)
        options = {name: value for name, value in options.items() if name not in inputs}
        if options.get("weights") is not None:
            options["weights"] = GivenWeights(options["weights"], self._checkpoint_formats)
        return map_paths(self._explorer(), arrays, arrays_by_name | inputs, **options)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the program, with its buffers and constants. Only that of an ONNX model has its parameters too."""
        from ..graph.io.container import PROGRAM_FILE
        from ..graph.io.outputs import replacing

        parts = self._encode(with_parameters=self._target is not None and self._target.frontend.walks_file)
        with replacing(path, PROGRAM_FILE) as file:
            file.writelines(parts)

    @property
    def name(self) -> str:
        """The name of the function, or of the module's class."""
        return self._graph.name

    @property
    def paths(self) -> list[Program]:
        """This program, and then its alternatives."""
        return [self, *self.alternatives]

    @cached_property
    def alternatives(self) -> list[Program]:
        """Other paths through the same function. `run` takes the first whose conditions hold."""
        return [Program([path], self._target) for path in self._paths[1:]]

    @property
    def inputs(self) -> list[GraphInput]:
        """The tensors among the function's arguments."""
        return self._graph.user_inputs

    @property
    def output_values(self) -> dict[str, Value]:
        """The tensors in the result, by their paths in it."""
        return self._graph.output_values

    @property
    def size_names(self) -> list[str]:
        """The free sizes, apart from those that values decide."""
        return self._graph.size_names

    @cached_property
    def layout_choices(self) -> list[Cond]:
        """Conditions that only strides, copies and scratch depend on."""
        from ..hardware.scratch import scratch_of

        return scratch_of(self._graph).layout_choices

    def __repr__(self) -> str:
        inputs = ", ".join(f"{given.name}: {given.value}" for given in self.inputs)
        outputs = ", ".join(map(repr, self.output_values.values()))
        return f"<Program {self.name}({inputs}) -> {outputs or None}, {len(self._graph.nodes)} operators>"

    def _repr_html_(self) -> str:
        from .notebook import graph_table

        return graph_table(self._graph)

    def __reduce__(self) -> tuple[Callable[[bytes], Program], tuple[bytes]]:
        """Pickle as the saved file, with any parameters that the program has, so that the copy runs as it does."""
        return _unpickle, (b"".join(self._encode(with_parameters=True)),)

    def __copy__(self) -> Program:
        """Copy with the function kept, which a copy by way of the file format would lose."""
        return Program(self._paths, self._target)

    def __deepcopy__(self, memo: object) -> Program:
        return self.__copy__()

    def _encode(self, with_parameters: bool) -> list[bytes | memoryview]:
        return encode_paths(self._paths, self._checkpoint_formats, with_parameters)

    @cached_property
    def _checkpoint_formats(self) -> Sequence[CheckpointFormat]:
        if (target := self._target) is None:
            return self._graph.checkpoint_formats
        return target.frontend.builder.checkpoint_formats(target.function, [*target.args, *target.kwargs.values()])

    def _explorer(self) -> PathExplorer:
        return PathExplorer(self._target, self._paths)


class BoundProgram:
    """A program with its weights, as `Program.bind` returns it. Several threads may call it at once."""

    def __init__(self, program: Program, weights: BoundWeights) -> None:
        self._program, self._weights, self._repeats = program, weights, Repeats()
        self._uses_numpy = type(weights.executor) is numpy_executor_class()

    def __call__(self, /, *arrays: Any, seed: int | None = None, checking: bool = False, **arrays_by_name: Any) -> Any:
        """Compute the function's result. The inputs, `seed` and `checking` are those of `Program.run`."""
        is_plain = self._uses_numpy and checking is False and seed is None
        shapes = shapes_of_arrays(arrays, arrays_by_name) if is_plain else None
        if (repeat := self._repeats.find(shapes)) is not None:
            return repeat((*arrays, *arrays_by_name.values()))

        from ..executors.binding import options_that_are_inputs

        options: dict[str, Any] = {"seed": seed, "checking": checking}
        inputs = options_that_are_inputs(self._program._graph, arrays, options)
        options = {name: value for name, value in options.items() if name not in inputs}
        options |= {"weights": self._weights, "executor": self._weights.executor}
        names = {given.name.partition(".")[0] for given in self._program.inputs}
        if fixed := sorted({"weights", "executor"} & arrays_by_name.keys() - names):
            raise RunError(f"`{fixed[0]}` was given to bind; bind again to change it")
        return self._program._run(arrays, arrays_by_name | inputs, self._repeats, shapes, options)

    def __repr__(self) -> str:
        return f"<BoundProgram {self._program.name}, for the {self._weights.executor.name} executor>"


@interruptible
def trace(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Program:
    """Run `function` once on tensors without data, and return what it did.

    Tensors among the arguments are the program's inputs; other values pass through.
    """
    return first_program(trace_target(function, args, kwargs))


def outputs_of(graph: Graph) -> Any:
    """A graph's result, with MetaTensors in it."""
    return map_instances(Value, lambda value: wrap(Handle(value, None)), graph.result)


def graph_of(program: Program) -> Graph:
    """The graph of a program's first path, for the layers that print or run it."""
    return program._graph


def first_program(source: TraceTarget | Program) -> Program:
    """A program as it is, or the first path through a target that works."""
    return source if isinstance(source, Program) else Program([PathExplorer(source).first_working()], source)


def loops_on_values(program: Program) -> list[SourceLocation]:
    """The tests of the loops that only values end. A program holds a few rounds of each."""
    branches = [branch for path in program._paths for branch in path.value_branches.values()]
    return list(dict.fromkeys(branch.place for branch in branches if branch.span is not None))


def is_onnx(path: object) -> bool:
    """Whether a path names an ONNX model."""
    return isinstance(path, str | os.PathLike) and str(os.fspath(path)).lower().endswith(".onnx")


@interruptible
def load(path: str | os.PathLike[str], inputs: Mapping[str, Any] | None = None) -> Program:
    """Read a program that `Program.save` or `metatensor trace` wrote, or an `.onnx` file.

    Args:
        inputs: For an ONNX model, tensors such as `spec` makes, by name, in place of the inputs that it declares.
    """
    if is_onnx(path):
        from ..onnx.graph_builder import onnx_target
        from ..onnx.model import Model

        target = onnx_target(Model(path), inputs or {})
        return Program([PathExplorer(target).first_working_or_first()], target)
    if os.fspath(path).lower().endswith(".pt2"):
        raise FormatError(
            f"{path} is a program of torch.export; `metatensor trace {path} -o model.mtp` makes one that can be "
            "loaded, and run with the model's state dict as its weights"
        )
    if inputs:
        raise SpecError("a saved program cannot be traced again, so it takes no inputs")
    return Program(read_paths(path), None)


def _unpickle(data: bytes) -> Program:
    """Decode a pickled program. Pickles name this function, so it must keep its name and its module."""
    return Program(decode_paths(data), None)
