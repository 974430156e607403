"""A file states annotations by positions in the list of nodes. This converts them from and to the nodes' own."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import groupby, pairwise

from ...core.tape import Context, ModuleCall, Node, annotate
from ..graph import Graph

Span = tuple[int, int]
# From this position on, a device's operators run on this stream.
StreamSwitch = tuple[int, str, int]


def fused_spans(nodes: Sequence[Node]) -> list[Span]:
    runs = groupby(range(len(nodes)), lambda step: nodes[step].context.is_fused)
    return [(steps[0], steps[-1] + 1) for steps in (list(run) for is_fused, run in runs if is_fused)]


def stream_switches(nodes: Sequence[Node]) -> list[StreamSwitch]:
    changes = enumerate(pairwise([(), *(node.context.streams for node in nodes)]))
    return [(step, *switch) for step, (before, after) in changes for switch in after if switch not in before]


def module_spans(graph: Graph) -> dict[ModuleCall, Span]:
    """The nodes that each call covers. One that computes nothing stands where the next call begins."""
    spans: dict[ModuleCall, Span] = {}
    for step, node in enumerate(graph.nodes):
        for call in node.enclosing_calls():
            spans[call] = spans.get(call, (step, step))[0], step + 1
    start = len(graph.nodes)
    for call in reversed(graph.module_calls):
        start, _ = spans.setdefault(call, (start, start))
    return {call: spans[call] for call in graph.module_calls}


def set_contexts(
    nodes: Sequence[Node],
    boundaries: Sequence[int],
    switches: Iterable[StreamSwitch],
    flags: Iterable[tuple[str, Span]],
) -> None:
    """Give each node its phase and streams. `flags` has fields of `Context`, each with a span in which it is true."""
    context, waiting = Context(), sorted(switches, key=lambda switch: switch[0])[::-1]
    for step, node in enumerate(nodes):
        while waiting and waiting[-1][0] <= step:
            context = context.with_stream(*waiting.pop()[1:])
        if (phase := bisect_right(boundaries, step)) != context.phase:
            context = context._replace(phase=phase)
        node.context = context
    for flag, (start, end) in flags:
        annotate(nodes[start:end], **{flag: True})


def nest_module_calls(nodes: Sequence[Node], spans: dict[ModuleCall, Span]) -> list[ModuleCall]:
    """Give each node its innermost call, and each call its caller. Return the calls in the order of their starts."""

    def entry_order(call: ModuleCall) -> tuple[int, ...]:
        start, end = spans[call]
        return (start, 1, -end, len(call.scope.path)) if end > start else (start, 0)

    calls = sorted(spans, key=entry_order)
    running, waiting = None, [call for call in reversed(calls) if spans[call][1] > spans[call][0]]
    for step, node in enumerate(nodes):
        while running is not None and spans[running][1] <= step:
            running = running.caller
        while waiting and spans[waiting[-1]][0] <= step:
            waiting[-1].caller = running
            running = waiting.pop()
        node.module_call = running
    return calls
