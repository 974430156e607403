"""`Program.run`: check the inputs, then carry out the calls that matter."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ..core.errors import RunError
from ..core.graph import Node, Storage, Value
from ..core.values import read_storages, written_storages
from ..program.program import Given, Program, Role
from ..program.structure import map_instances
from ..symbolic import Condition, Term
from ..symbolic.sizes import admits
from ..symbolic.substitution import satisfies
from .binding import bind_sizes, match_inputs, require_dtype_and_rank
from .machine import Machine, can_run
from .protocol import Executor, find_executor


def run(
    program: Program, arrays: Sequence[Any], by_name: Mapping[str, Any], weights: Any, choice: str | Executor
) -> Any:
    executor = find_executor(choice)
    supplied = match_inputs(program, arrays, by_name)
    machine = Machine(executor, bind_sizes(program, supplied))
    for name, size in machine.sizes.items():
        if not admits(program.symbols[name], size):
            raise RunError(f"{name} = {size} lies outside what was declared for it")
    pending = _check(program.conditions, machine)
    nodes = _live_nodes(program)
    if missing := sorted(
        {node.call.operator.name for node in nodes if not can_run(executor, node.call.operator)}
    ):
        raise RunError(f"the {executor.name} executor has no kernel for: {', '.join(missing)}")

    supplied |= _match_weights(program, weights)
    written = {storage for node in nodes for storage in written_storages(node)}
    copied = {}
    for given, data in supplied.items():
        array = executor.as_array(data)
        if not machine.store(given.value, array) and given.value.storage in written:
            copied[given] = array
    kept = {value.storage for value in program.output_values.values()}
    _load_constants(program, machine, kept.union(*map(read_storages, nodes)), written)

    kept.update(given.value.storage for given in copied)
    last_use = {value.storage: node for node in nodes for value in (*node.inputs, *node.outputs)}
    with executor.running(seed=None):
        for node in nodes:
            machine.step(node)
            if node.call.binds:
                pending = _check(pending, machine)
            for value in (*node.inputs, *node.outputs):
                if last_use[value.storage] is node and value.storage not in kept:
                    machine.buffers.pop(value.storage, None)
    for given, array in copied.items():
        executor.copy(array, machine.read(given.value))
    return map_instances(
        (Value, Term),
        lambda leaf: machine.read(leaf) if isinstance(leaf, Value) else machine.evaluate(leaf),
        program.result,
    )


def _check(conditions: Sequence[Condition], machine: Machine) -> list[Condition]:
    """Check the conditions whose symbols are bound, and return the others."""
    pending = []
    for condition in conditions:
        names = sorted(each.name for each in condition.test.symbols)
        if not all(name in machine.sizes for name in names):
            pending.append(condition)
        elif not satisfies(machine.evaluate, condition.test):
            found = ", ".join(f"{name} = {machine.sizes[name]}" for name in names)
            message = f"the trace assumed `{condition.test}` ({condition.kind.value}), but here {found}"
            raise RunError(f"{message}\n  {condition.place.with_source()}".rstrip())
    return pending


def _live_nodes(program: Program) -> list[Node]:
    """The calls that the result, a write to the caller's arrays, or an assumption depends on."""
    needed = {each.value.storage for each in program.given} | {
        each.storage for each in program.output_values.values()
    }
    live = []
    for node in reversed(program.nodes):
        if node.call.binds or needed.intersection(written_storages(node)):
            live.append(node)
            needed.update(read_storages(node))
    return live[::-1]


def _match_weights(program: Program, weights: Any) -> dict[Given, Any]:
    if weights is None:
        return {}
    if not isinstance(weights, Mapping):
        raise RunError(f"weights must map names to arrays, not be a {type(weights).__name__}")
    matched = {}
    for given in program.given:
        name = next((name for name in given.names if name in weights), None)
        if name is not None and given.role is not Role.INPUT:
            array = matched[given] = weights[name]
            require_dtype_and_rank(given, array)
            if tuple(array.shape) != given.value.layout.shape:
                raise RunError(f"{name} must be {given.value.layout}, but has shape {list(array.shape)}")
        elif given.role is Role.PARAMETER:
            raise RunError(f"the weights have no {given.name}")
    return matched


def _load_constants(program: Program, machine: Machine, read: set[Storage], written: set[Storage]) -> None:
    for given in program.given:
        storage = given.value.storage
        if storage in read and storage not in machine.buffers:
            if storage.source is None:
                raise RunError(f"{given.name} was traced without data; pass it in `weights`")
            machine.load(storage, private=storage in written)
