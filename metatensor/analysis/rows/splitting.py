"""Splitting a graph whose rows are independent into a stage for each chunk and a final stage after the reductions."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...core.calls import named_arguments
from ...core.dataflow import read_storages, written_storages
from ...core.operators import Returns
from ...core.tape import Node, Storage, Value
from ...core.trees import map_leaves
from ...executors.chunk_reductions import Reductions
from ...executors.planning import plan_for
from ...executors.stages import RandomStream, Stage
from ...graph.graph import Graph, GraphInput, Role
from ...runtime.errors import RunError
from ...symbolic import Substitution, Term
from .following import RowFlow, number_names, numbers_used_by


@dataclass(frozen=True)
class Split:
    """`chunk` gives the outputs that have rows, and then its part of each reduction. `final` gives the others."""

    chunk: Stage
    reductions: Reductions
    final: Stage
    # The names of the lengths of selections, and those that the final stage needs added up.
    selections: Sequence[str]
    counted: Sequence[str]

    def peak(self, sizes: Mapping[str, Any]) -> int:
        """The most bytes that the stage for a chunk holds at these sizes, with its inputs but without the weights."""
        graph = self.chunk.graph
        sizes = with_longest(graph, self.selections, sizes)
        at_sizes = Substitution(sizes)
        return plan_for(graph).peak(sizes) + int(sum(at_sizes(each.value.storage.nbytes) for each in graph.user_inputs))


def with_longest(graph: Graph, selections: Iterable[str], sizes: Mapping[str, Any]) -> dict[str, Any]:
    """The sizes, with each selection as long as it can be."""
    sizes = dict(sizes)
    for name in selections:
        _, most = graph.value_ranges[name]
        if most is not None and isinstance(length := Substitution(sizes)(most), int):
            sizes[name] = length
    return sizes


def split_for_numbers(flow: RowFlow, sizes: Mapping[str, int]) -> Split | None:
    """The stages that find the numbers which the graph reads from tensors, and check its branches on them.

    None if there is nothing of the kind.
    """
    graph = flow.graph
    counted = [name for name in flow.count.selections if name in flow.numbers]
    kept = {graph.binders[name] for name in flow.numbers if name in graph.binders and name not in counted}
    kept |= {node for node, is_reduced in flow.checks.items() if is_reduced}
    return _Splitter(flow, sizes).split([], (), [], kept, counted) if kept or counted else None


def split_for_outputs(flow: RowFlow, sizes_and_numbers: Mapping[str, Any]) -> Split:
    """The stages that compute the outputs, once every number is known."""
    others = [each for each in dict.fromkeys(flow.graph.output_values.values()) if each not in flow.outputs]
    checks = {node for node, is_reduced in flow.checks.items() if not is_reduced}
    return _Splitter(flow, sizes_and_numbers).split(list(flow.outputs), checks, others, (), ())


class _Splitter:
    def __init__(self, flow: RowFlow, known: Mapping[str, Any]) -> None:
        self._flow, self._graph, self._known = flow, flow.graph, known
        self._whole = Substitution({name: known[name] for name in flow.count.names})

    def split(
        self,
        row_results: Sequence[Value],
        row_calls: Collection[Node],
        final_results: Sequence[Value],
        final_calls: Collection[Node],
        counted: Sequence[str],
    ) -> Split:
        """Each stage gives its results, and makes its calls whether a result needs them or not."""
        known, selections = self._known.keys(), self._flow.count.selections.keys()
        needed, read = self._slice(final_results, final_calls, self._flow.reductions, known | selections)
        reducers = [node for node in needed if node in self._flow.reductions]
        parts = [
            (value, combine)
            for node in reducers
            for value, combine in zip(node.outputs, self._flow.reductions[node])
            if combine is not None
        ]
        reduced = [value for value, _ in parts]
        final = self._stage(
            [node for node in needed if node not in self._flow.reductions], read, final_results, reduced
        )
        if final_calls:
            # The lengths are all known at the start, so their conditions would be checked out of turn.
            conditions = [
                condition
                for condition in self._graph.conditions
                if condition.reads_values and not number_names(condition.test) <= selections
            ]
            final = replace(final, graph=replace(final.graph, conditions=conditions))
        calls = {*row_calls, *reducers, *[self._graph.binders[name] for name in counted]}
        chunk = self._stage(*self._slice(row_results, calls, (), known - selections), [*row_results, *reduced], [])
        return Split(chunk, Reductions(reduced, [combine for _, combine in parts]), final, list(selections), counted)

    def _slice(
        self, results: Sequence[Value], calls: Collection[Node], stop_at: Collection[Node], known: set[str]
    ) -> tuple[list[Node], set[Storage]]:
        """The calls that these depend on, and the storages that they read. What `stop_at` read is left out."""
        storages = {value.storage for value in results}
        numbers = number_names([value.layout for value in results]) - known
        nodes = []
        for node in reversed(self._graph.nodes):
            if node.call.operator.returns is Returns.VIEW:
                continue
            binds_number = any(symbol.name in numbers for symbol in node.call.binds)
            if node in calls or binds_number or not storages.isdisjoint(written_storages(node)):
                nodes.append(node)
                if node not in stop_at:
                    storages.update(read_storages(node))
                    storages.update(node.inputs[at].storage for at in node.call.written)
                    if self._graph.binders:
                        numbers |= numbers_used_by(node.call) - known
        return nodes[::-1], storages

    def _stage(
        self, nodes: Sequence[Node], read: set[Storage], results: Sequence[Value], reduced: Iterable[Value]
    ) -> Stage:
        graph = self._graph
        inputs = [given for given in graph.inputs if given.value.storage in read]
        inputs += [GraphInput(["a reduction"], value, Role.INPUT) for value in reduced]
        draws = [node for node in nodes if node.call.operator.random]
        setting = next((node for node in graph.nodes if node.call.operator.sets_random_state), None)
        if draws and setting is not None:
            reason = (
                "the program sets the state of the random generator, and chunks cannot repeat the draws that follow"
            )
            raise RunError(f"{reason}\n  {setting.place.with_source()}".rstrip())
        own = {node: self._for_chunks(node) for node in nodes}
        positions = {node: position for position, node in enumerate(graph.nodes)} if draws else {}
        streams = {own[node]: RandomStream(positions[node], node in self._flow.row_calls) for node in draws}
        return Stage(
            replace(graph, inputs=inputs, nodes=list(own.values()), result=list(results), conditions=[]), streams
        )

    def _for_chunks(self, node: Node) -> Node:
        """The call with the number of all rows wherever it computes with that, as `x / n` does."""
        call, shapes = node.call, self._flow.row_calls.get(node, ())
        if call.operator.ignores_first and call.operator.returns is Returns.NEW:
            # Only the layout of the model for `zeros_like` counted, so it need not exist in this stage.
            result = node.outputs[0].layout
            stand_in = Value(result.viewed(result.shape, [0] * result.ndim, 0), Storage(result.dtype.itemsize, None))
            node = replace(node, inputs=[stand_in, *node.inputs[1:]])
        arguments = [
            argument if name in shapes else map_leaves(self._at_whole, argument)
            for name, argument in named_arguments(call.operator, call.args, call.kwargs)
        ]
        whole = copy.copy(call)
        whole.args = tuple(arguments[: len(call.args)])
        whole.kwargs = dict(zip(call.kwargs, arguments[len(call.args) :]))
        return replace(node, call=whole)

    def _at_whole(self, leaf: object) -> object:
        return self._whole(leaf) if isinstance(leaf, Term) else leaf
