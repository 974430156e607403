"""`Program.run`: check the inputs, then carry out the plan."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..core.tape import Node, Value
from ..graph.aliasing import spared_copy_that_shows, writes_to_copies
from ..graph.graph import Graph, GraphInput, Role
from ..graph.overlaps import order_dependent_write
from ..graph.sparse import JaggedArray, SparseArray
from ..graph.structure import map_instances
from ..runtime.errors import RunError
from ..symbolic import Condition, Substitution, Term
from ..symbolic.sizes import admits
from ..symbolic.substitution import satisfies
from .binding import bind_sizes, match_inputs, require_traced_order
from .bound_weights import BoundWeights
from .discovery import numpy_executor_class
from .interpreter import Interpreter, require_kernels
from .planning import ExecutionPlan, plan_for
from .protocol import Executor
from .shared_inputs import SharedInputs, sharing_groups
from .steps import steps_of
from .weights import Checkpoint


class OffPathError(RunError):
    """The inputs do not take this path. Another may fit."""

    def __init__(self, message: str, values: Mapping[str, float] | None = None) -> None:
        super().__init__(message)
        # The symbols that the run had bound by then.
        self.values = values or {}


class PreparedRun:
    """One path for inputs of given shapes. All that does not depend on their values has been checked."""

    def __init__(
        self,
        graph: Graph,
        index_conditions: Sequence[Condition],
        supplied: Mapping[GraphInput, Any],
        executor: Executor,
        checking: bool,
        weights: BoundWeights | None = None,
    ) -> None:
        """Bind the sizes and find the plan. Raises `OffPathError` if the shapes do not take this path."""
        try:
            sizes = bind_sizes(graph, supplied)
        except RunError as error:
            raise OffPathError(str(error)) from None
        for name, size in sizes.items():
            if not admits(graph.symbols[name], size):
                raise RunError(f"{name} = {size} lies outside what was declared for it")
        self.graph, self._sizes, self._executor, self._checking = graph, sizes, executor, checking
        interpreter = Interpreter(executor, sizes)
        self._pending = check_conditions([*graph.conditions, *index_conditions], interpreter)
        _require_traced_copies(graph, interpreter)
        _require_defined_writes(graph, interpreter)
        # A subclass may have kernels that cannot be given blocks, and checking is for whole results.
        for_numpy = type(executor) is numpy_executor_class() and not checking
        self._bound = None if weights is None else weights.bound_to(graph, for_numpy)
        self.plan = plan_for(graph, for_numpy) if self._bound is None else self._bound.plan
        self._shares_memo = not any(symbol.from_data for symbol in graph.symbols.values())
        self._memo = self.plan.memo_at(sizes)
        require_kernels(executor, self.plan.operators)
        self._functions = steps_of(self.plan, self._interpreter())

    def _interpreter(self) -> Interpreter:
        interpreter = Interpreter(self._executor, self._sizes, self._checking)
        if self._shares_memo:
            interpreter.memo = self._memo
        return interpreter

    def run(self, supplied: Mapping[GraphInput, Any]) -> Any:
        """Run on the inputs, and any weights that replace the graph's own. The executor must be `running`."""
        graph, plan, executor, pending = self.graph, self.plan, self._executor, self._pending
        require_traced_order(graph, supplied, self._sizes)
        interpreter = self._interpreter()
        # While an assumption may still break, writes go to copies, so that a refused run changes nothing.
        may_refuse = bool(pending) or (not self._shares_memo and writes_to_copies(graph))
        written_back, shared = self._store(interpreter, supplied, may_refuse)
        if self._bound is not None:
            self._bound.load(interpreter)
        load_constants(graph, interpreter, plan)
        for step, function, releases in zip(plan.steps, self._functions, plan.releases):
            function(interpreter)
            # No chain writes to an input.
            if shared and isinstance(step, Node):
                for group in shared:
                    group.pass_on(step, interpreter)
            if type(step) is Node and step.call.binds:
                pending = check_conditions(pending, interpreter)
                _require_traced_copies(graph, interpreter)
                _require_defined_writes(graph, interpreter)
            for storage, heir in releases:
                interpreter.release(storage, heir)
        for given, array in written_back.items():
            executor.copy(array, interpreter.read(given.value))
        return self._result(interpreter, supplied)

    def _store(
        self, interpreter: Interpreter, supplied: Mapping[GraphInput, Any], may_refuse: bool
    ) -> tuple[dict[GraphInput, Any], list[SharedInputs]]:
        """Bring in the caller's arrays. Returns those to write back at the end, and the groups that share memory."""
        executor, written = self._executor, self.plan.written
        arrays = {given: executor.as_array(data) for given, data in supplied.items()}
        copied = set()
        for given, array in arrays.items():
            is_private = given.value.storage in written and (may_refuse or not executor.is_writable(array))
            if not interpreter.store(given.value, array, is_private):
                copied.add(given)
        # Inputs that are all used where they lie share their memory by themselves.
        shared = [SharedInputs(group, supplied) for group in sharing_groups(supplied, written) if copied & group.keys()]
        for given in [given for group in shared for given in group.views if given not in copied]:
            interpreter.release(given.value.storage, None)
            interpreter.store(given.value, arrays[given], private=True)
            copied.add(given)
        changed = {
            given: array for given, array in arrays.items() if given in copied and given.value.storage in written
        }
        return {given: array for given, array in changed.items() if executor.is_writable(array)}, shared

    def _result(self, interpreter: Interpreter, supplied: Mapping[GraphInput, Any]) -> Any:
        graph, written = self.graph, self.plan.written
        if type(graph.result) is Value and graph.result.storage in written:
            return interpreter.read(graph.result)
        constants = {given.value.storage for given in graph.inputs if given not in supplied} - written

        def result(leaf: Any) -> Any:
            if isinstance(leaf, JaggedArray):
                return self._executor.jagged(replace(leaf, **{name: result(part) for name, part in leaf.parts.items()}))
            if isinstance(leaf, SparseArray):
                parts = {name: result(part) for name, part in leaf.parts.items()}
                shape = tuple(map(interpreter.evaluate, leaf.shape))
                return self._executor.sparse(replace(leaf, shape=shape, **parts))
            if not isinstance(leaf, Value):
                return interpreter.evaluate(leaf)
            # The caller must not be able to change the program's own constants.
            return interpreter.copied(leaf) if leaf.storage in constants else interpreter.read(leaf)

        return map_instances((Value, Term, SparseArray, JaggedArray), result, graph.result)


def run(
    paths: Mapping[Graph, Sequence[Condition]],
    arrays: Sequence[Any],
    by_name: Mapping[str, Any],
    *,
    executor: Executor,
    weights: Checkpoint | BoundWeights | None = None,
    seed: int | None = None,
    checking: bool = False,
    on_success: Callable[[PreparedRun], None] = lambda prepared: None,
) -> Any:
    """Run the first graph whose conditions hold. Each comes with the conditions that its indices add."""
    refusals = []
    for graph, index_conditions in paths.items():
        if graph.memory.lacks_values:
            raise RunError(f"this program cannot be run: {graph.memory.lacks_values}")
        try:
            supplied = match_inputs(graph, arrays, by_name)
            bound = weights if isinstance(weights, BoundWeights) else None
            prepared = PreparedRun(graph, index_conditions, supplied, executor, checking, bound)
            if isinstance(weights, Checkpoint):
                supplied |= weights.match(graph, prepared.plan.read | prepared.plan.written)
            with executor.running(seed):
                result = prepared.run(supplied)
        except OffPathError as refusal:
            refusals.append(refusal)
        else:
            on_success(prepared)
            return result
    raise refusals[0]


def check_conditions(conditions: Sequence[Condition], interpreter: Interpreter) -> list[Condition]:
    """Check the conditions whose symbols are bound, and return the others."""
    pending = []
    for condition in conditions:
        names = sorted(symbol.name for symbol in condition.test.symbols)
        if not all(name in interpreter.sizes for name in names):
            pending.append(condition)
        elif not satisfies(interpreter.evaluate, condition.test):
            found = ", ".join(f"{name} = {interpreter.sizes[name]}" for name in names)
            message = f"the trace assumed `{condition.test}` ({condition.kind.value}), but here {found}"
            raise OffPathError(f"{message}\n  {condition.place.with_source()}".rstrip(), interpreter.sizes)
    return pending


def _require_traced_copies(graph: Graph, interpreter: Interpreter) -> None:
    if (copy := spared_copy_that_shows(graph, interpreter.sizes)) is not None:
        message = "at these sizes eager makes no copy here, so a later write reaches both tensors; trace with them"
        raise OffPathError(f"{message}\n  {copy.place.with_source()}".rstrip(), interpreter.sizes)


def _require_defined_writes(graph: Graph, interpreter: Interpreter) -> None:
    write = order_dependent_write(graph, lambda layout: layout.map_sizes(Substitution(interpreter.sizes)))
    if write is not None:
        message = "this writes in place to memory that it also reads, so that eager defines no result; clone it first"
        raise RunError(f"{message}\n  {write.place.with_source()}".rstrip())


def load_constants(graph: Graph, interpreter: Interpreter, plan: ExecutionPlan) -> None:
    """Bring in the weights and constants that the plan reads and the caller did not give."""
    for given in graph.inputs:
        storage = given.value.storage
        if storage in plan.read and storage not in interpreter.buffers and given.role is not Role.INPUT:
            if storage.source is None:
                raise RunError(f"the program has no data for {given.name}; pass it in the weights")
            if plan.is_for_numpy and storage not in plan.written and len(data := storage.source.read()):
                # A source's bytes are a buffer of that executor's as they are.
                interpreter.buffers[storage] = data
            else:
                interpreter.load(storage, private=storage in plan.written)
