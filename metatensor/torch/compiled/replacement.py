"""Putting Inductor's schedule in the place of a region that has ended, on the tape and in autograd's graph."""

from __future__ import annotations

import time
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ... import torch_private
from ...core.devices import CPU, Device
from ...core.layout import contiguous
from ...core.memory_annotations import EAGER_CHECKPOINTS, Transfer
from ...core.operators import Family, Returns
from ...core.tape import Handle, Node, Storage, Value
from ...core.trace_assumptions import TraceAssumptions
from ...hardware.cards import current_card
from ...inductor.client import NoScheduleError, schedule_of
from ...inductor.messages import Region, Schedule
from ...runtime import log
from ...symbolic.limits import LimitError
from .capture import Capture
from .derivatives import edge_of, gradients_of
from .playback import CompiledFunction, CompiledRegion, play_forward
from .regions import Numbering, message_of
from .settings import properties_of
from .wrappers import Wrap, fake_within, handle_within, wrap_like

_SUBCLASSES = "a compiled region trains sparse tensors, or a subclass that holds several"


@dataclass
class _Backward:
    """A region's backward pass."""

    nodes: list[Node] = field(default_factory=list)
    transfers: list[Transfer] = field(default_factory=list)
    # One for each output that needs a gradient.
    tangents: list[Value] = field(default_factory=list)
    # The tensors outside that get gradients, those gradients, and how to make tensors of them.
    receivers: list[Tensor] = field(default_factory=list)
    gradients: list[Value] = field(default_factory=list)
    wraps: list[Wrap] = field(default_factory=list)


def finish(capture: Capture) -> None:
    """Replace a region's calls with their schedule. If there is none, leave them and say why."""
    forward = capture.tape[capture.start :]
    if all(node.call.operator.returns is Returns.VIEW for node in _for_inductor(forward)):
        return
    try:
        _replace(capture, forward)
    except NoScheduleError as error:
        memory = capture.recorder.memory
        memory.left_eager = memory.left_eager or str(error)
        if capture.checkpoints:
            memory.assume(EAGER_CHECKPOINTS)
        capture.hand_saved_tensors_on()


def _replace(capture: Capture, forward: list[Node]) -> None:
    def has_history_here(tensor: Tensor) -> bool:
        node = tensor.grad_fn
        return node is not None and torch_private.sequence_number_of(node) >= capture.first_autograd_node

    if capture.has_unknown_subclass:
        raise NoScheduleError(_SUBCLASSES)
    if any(has_history_here(_root_of(tensor)) for tensor in capture.found.values()):
        raise NoScheduleError("a compiled region writes to an input that needs a gradient")
    alive = capture.alive()
    differentiable = [(tensor, _root_of(tensor)) for tensor in alive if has_history_here(tensor)]
    roots = list({id(root): root for _, root in differentiable}.values())
    backward = _backward_of(capture, roots)
    roots = roots if backward.receivers else []
    outputs = [*map(handle_within, roots), *_other_outputs(alive, roots, _for_inductor(forward))]
    region, inputs = _scheduled(capture, forward, backward, outputs)

    recorder = capture.recorder
    recorder.take_back(capture.start)
    recorder.has_draft = False
    for storage in capture.storages - {handle.value.storage for handle in outputs}:
        # Its end is no longer news for the tape.
        storage.tape = None
    for node in forward:
        if node.call.operator.returns is Returns.NUMBER:
            recorder.append(replace(node, frees=()))
    saved = play_forward(region, inputs, outputs)
    _move_annotations(capture, forward)
    if roots:
        fresh = [wrap_like(root)(handle_within(root)) for root in roots]
        results = CompiledFunction.apply(region, fresh, saved, *backward.receivers)  # type: ignore[no-untyped-call]
        _take_over_histories(differentiable, dict(zip(map(id, roots), results)))


def _for_inductor(nodes: Sequence[Node]) -> list[Node]:
    """Without the calls that read a number, and those on the meta device, by which DTensor finds shapes."""
    return [
        node
        for node in nodes
        if node.call.operator.returns is not Returns.NUMBER and all(value.device != "meta" for value in node.outputs)
    ]


def _root_of(tensor: Tensor) -> Tensor:
    """The tensor of which autograd takes this one for a view, or else itself."""
    base = torch_private.view_base(tensor)
    return base if base is not None and base.requires_grad else tensor


def _other_outputs(alive: Sequence[Tensor], roots: Sequence[Tensor], nodes: Sequence[Node]) -> list[Handle]:
    """For each storage that outlives the region and is no root's, the tensor as which it was made."""
    owners = {handle.value.storage: handle.owner or handle for handle in map(handle_within, alive)}
    for root in roots:
        owners.pop(handle_within(root).value.storage, None)
    made = [value for node in nodes for value in node.outputs]
    return [Handle(value, owner) for value in made if (owner := owners.pop(value.storage, None)) is not None]


def _backward_of(capture: Capture, outputs: Sequence[Tensor]) -> _Backward:
    """Trace the backward pass, for gradients in the order in memory that compiled code asks for, and take it back."""
    if not outputs:
        return _Backward()
    recorder, transfers = capture.recorder, capture.recorder.memory.transfers
    context, in_backward = recorder.context, recorder.in_backward
    end, transfer_count = len(capture.tape), len(transfers)
    tangents = [torch.empty_like(out, memory_format=torch_private.suggested_memory_format(out)) for out in outputs]
    start = len(capture.tape)
    try:
        found = gradients_of(outputs, tangents, capture.first_autograd_node)
    except LimitError:
        raise
    except Exception as error:
        log.debug(__name__, "the backward pass failed: %s", traceback.format_exc())
        summary = str(error).partition("\n")[0]
        raise NoScheduleError(f"the backward pass of a compiled region cannot be traced ({summary})") from None
    finally:
        recorder.context, recorder.in_backward = context, in_backward
        nodes, own_transfers = recorder.take_back(end)[start - end :], transfers[transfer_count:]
        del transfers[transfer_count:]
    if not found:
        return _Backward()
    by_edge = {edge_of(tensor): tensor for given in capture.found.values() for tensor in (given, _root_of(given))}
    receivers: list[Any] = [getattr(edge[0], "variable", by_edge.get(edge)) for edge in found]
    if any(tensor is None for tensor in (*receivers, *map(fake_within, found.values()))):
        raise NoScheduleError(_SUBCLASSES)
    return _Backward(
        nodes,
        own_transfers,
        tangents=[handle_within(tangent).value for tangent in tangents],
        receivers=receivers,
        gradients=[handle_within(gradient).value for gradient in found.values()],
        wraps=list(map(wrap_like, found.values())),
    )


def _scheduled(
    capture: Capture, forward: Sequence[Node], backward: _Backward, outputs: Sequence[Handle]
) -> tuple[CompiledRegion, list[Handle]]:
    """Ask Inductor. Return its answer, and the tensors that the region finds."""
    numbering = Numbering(capture.storages)
    first, second = _for_inductor(forward), _for_inductor(backward.nodes)
    device, overwritten = _device_of(first), _written_by(second)
    calls = [numbering.operation(node, capture.checkpoints) for node in first]
    results = [numbering.of(handle.value) for handle in outputs]
    for position, handle in enumerate(outputs):
        if handle.value.storage in overwritten:
            # The partitioner would take the output for what the backward pass has made of it.
            calls.append(numbering.copy(results[position]))
            results[position] = calls[-1].results[0]
            first.append(first[-1])
    tangents: list[int | None] = list(map(numbering.define, backward.tangents))
    derivatives = [numbering.operation(node, {}) for node in second]
    gradients = [
        (numbering.of(value), message_of(contiguous(value.shape, value.dtype, device))) for value in backward.gradients
    ]
    inputs, weights = _inputs_of(capture, [value for _, value in numbering.inputs])
    # Each batch may be another slice of one tensor, and that is no new region.
    needs_offsets = any(node.call.operator.unchecked_layout for node in (*first, *second))
    layouts = [
        (number, value.layout if needs_offsets else value.layout.replace(offset=0))
        for number, value in numbering.inputs
    ]
    region = Region(
        inputs=[(number, message_of(layout)) for number, layout in layouts],
        weights=weights,
        forward=calls,
        outputs=results,
        tangents=tangents + [None] * (len(results) - len(tangents)),
        backward=derivatives,
        gradients=gradients,
        card=None if device == CPU else properties_of(capture.recorder.memory.card or current_card()),
        settings=capture.settings.by_module(),
    )
    schedule, static = _waited_for(region, capture.recorder.decider), None
    capture.settings.state_assumptions(capture.recorder.memory, on_card=device != CPU)
    if device != CPU and capture.settings.has_cuda_graphs:
        written = _written_by(first)
        static = frozenset(weights).union(index for index, given in enumerate(inputs) if given.value.storage in written)
    return CompiledRegion(schedule, device, [*first, *second], static, backward.wraps, backward.transfers), inputs


def _waited_for(region: Region, decider: object) -> Schedule:
    started = time.monotonic()
    try:
        return schedule_of(region)
    finally:
        if isinstance(decider, TraceAssumptions):
            decider.allow_seconds(time.monotonic() - started)


def _inputs_of(capture: Capture, values: Sequence[Value]) -> tuple[list[Handle], list[int]]:
    """A handle for each input, and the positions of the weights. A real tensor was never found, and counts as one."""
    owners: dict[Storage, Handle] = {}
    weights = set()
    for tensor in capture.found.values():
        handle = capture.recorder.own(handle_within(tensor))
        owners[handle.value.storage] = handle.owner or handle
        if isinstance(tensor, torch.nn.Parameter):
            weights.add(handle.value.storage)
    positions = [index for index, value in enumerate(values) if value.storage in weights or value.storage not in owners]
    return [Handle(value, owners.get(value.storage)) for value in values], positions


def _written_by(nodes: Sequence[Node]) -> set[Storage]:
    return {node.inputs[index].storage for node in nodes for index in node.call.written}


def _device_of(nodes: Sequence[Node]) -> Device:
    """The card that a region runs on, or else the CPU. A few numbers on the host count as on the card."""
    cards = {value.device for node in nodes for value in (*node.inputs, *node.outputs)} - {CPU}
    if len(cards) > 1 or "meta" in cards:
        raise NoScheduleError(f"a compiled region runs on {' and '.join(sorted(cards))}")
    return next(iter(cards), CPU)


def _move_annotations(capture: Capture, replaced: Sequence[Node]) -> None:
    """What followed one of the eager calls follows the compiled code, and so do the ends of others' tensors."""
    memory, gone, last = capture.recorder.memory, set(replaced), capture.recorder.last_node
    memory.compiled_regions += 1
    memory.lacks_values = "Inductor's schedule has taken the place of its operators"
    lookups = (node.inputs[1].layout for node in replaced if node.call.operator.family is Family.EMBEDDING)
    memory.compiled_lookup = memory.compiled_lookup or next(lookups, None)
    for notes in memory.transfers, memory.allocator_calls:
        notes[:] = [note._replace(after=last) if note.after in gone else note for note in notes]  # type: ignore[misc]
    freed = [storage for node in replaced for storage in node.frees if storage not in capture.storages]
    if last is not None and freed:
        last.frees = [*last.frees, *freed]


def _take_over_histories(tensors: Sequence[tuple[Tensor, Tensor]], results: dict[int, Tensor]) -> None:
    """Give each tensor the history of the result for its root, by that root's `id`. This ends the eager history."""
    with torch.enable_grad():
        views = [
            (view, torch_private.view_again(view, results[id(root)])) for view, root in tensors if view is not root
        ]
    roots = {id(root): root for _, root in tensors}
    for old, new in (*views, *[(root, results[identity]) for identity, root in roots.items()]):
        torch_private.swap_contents(old, new)
