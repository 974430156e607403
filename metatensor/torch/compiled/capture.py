"""One region: watching its eager run, and then putting Inductor's schedule in its place."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ... import torch_private
from ...core.devices import CPU, Device
from ...core.layout import contiguous
from ...core.memory_annotations import EAGER_CHECKPOINTS
from ...core.operators import Operator, Returns
from ...core.tape import Handle, Node, Storage, Value
from ...core.trees import leaves
from ...hardware.cards import current_card
from ...inductor.client import NoScheduleError, schedule_of
from ...inductor.messages import Region
from ...symbolic.limits import LimitError
from ...tracing.adapter import TensorAdapter
from ...tracing.dispatch import Recorder
from ..engine.fake_tensor import FakeTensor, wrap
from .derivatives import edge_of, gradients_of
from .playback import CompiledFunction, CompiledRegion, play_forward
from .regions import Numbering, message_of
from .settings import Settings, properties_of


@dataclass(slots=True)
class _Saved:
    """What autograd saves in a region. It holds no fake tensor, so that only the code keeps those alive."""

    packed: Any
    unpack: Callable[[Any], Tensor]


@dataclass
class _Backward:
    """A region's backward pass on the tape."""

    # One for each output that needs a gradient.
    tangents: list[Value]
    # The tensors outside that get gradients, and those gradients.
    receivers: list[Tensor]
    gradients: list[Value]
    nodes: list[Node]


class Capture:
    """Begins a region at the end of the tape. `finish` or `abandon` ends it."""

    def __init__(self, recorder: Recorder, settings: Settings) -> None:
        assert recorder.tape is not None
        self._recorder, self._tape, self._settings = recorder, recorder.tape, settings
        self._start, self._first_node = len(recorder.tape), torch_private.next_sequence_number()
        self._storages: set[Storage] = set()
        # By their `id`: the tensors that the region has made, and those that it has found.
        self._made: dict[int, weakref.ref[FakeTensor]] = {}
        self._found: dict[int, FakeTensor] = {}
        self._saved: list[_Saved] = []
        self.checkpoints: dict[Node, tuple[int, str]] = {}
        # Why it cannot be scheduled, once that is known.
        self.refusal: str | None = None
        self._had_forward_gradients = torch_private.has_forward_gradients()
        self._had_autocast_cache = torch.is_autocast_cache_enabled()
        # A cached cast would outlive the region.
        torch.set_autocast_cache_enabled(False)
        self._hooks = torch.autograd.graph.saved_tensors_hooks(self._pack, lambda saved: saved.unpack(saved.packed))
        self._hooks.__enter__()
        recorder.begin_draft()
        self._dispatch = recorder.dispatch
        vars(recorder)["dispatch"] = self._watched

    @property
    def can_end(self) -> bool:
        """Not inside a custom function, whose edges are fixed by then, nor under hooks that the region has set."""
        is_in_function = self._had_forward_gradients and not torch_private.has_forward_gradients()
        if (is_in_function and not torch.is_inference_mode_enabled()) or torch_private.has_function_transform():
            return False
        return bool(torch_private.saved_tensor_hooks()[0] == self._pack)

    def is_from_outside(self, item: object) -> bool:
        """Whether this is a tensor that needs a gradient, over a storage from before the region."""
        return isinstance(item, FakeTensor) and item.requires_grad and item._handle.value.storage not in self._storages

    def _pack(self, tensor: Tensor) -> _Saved:
        saved = (
            _Saved(tensor._handle, wrap) if type(tensor) is FakeTensor else _Saved(tensor.detach(), lambda kept: kept)
        )
        self._saved.append(saved)
        return saved

    def _watched(self, operator: Operator, args: Sequence[Any], kwargs: Any, adapter: TensorAdapter) -> Any:
        given = [leaf for leaf in leaves((tuple(args), kwargs)) if isinstance(leaf, FakeTensor)]
        for tensor in given:
            if id(tensor) not in self._made or self._made[id(tensor)]() is not tensor:
                if tensor._handle.value.storage in self._storages:
                    self._made[id(tensor)] = weakref.ref(tensor)
                else:
                    self._found[id(tensor)] = tensor
        result = self._dispatch(operator, args, kwargs, adapter)
        for tensor in leaves(result):
            if isinstance(tensor, FakeTensor) and id(tensor) not in self._found:
                self._made[id(tensor)] = weakref.ref(tensor)
                if operator.returns is Returns.NEW:
                    self._storages.add(tensor._handle.value.storage)
        return result

    def undo_since(self, position: int) -> None:
        """Forget the calls from a position of the tape on, as they are about to be made again."""
        dropped = {value.storage for node in self._recorder.take_back(position) for value in node.outputs}
        kept = {value.storage for node in self._tape[self._start :] for value in node.outputs}
        self._storages -= dropped - kept

    def _stop_watching(self) -> None:
        vars(self._recorder).pop("dispatch", None)
        self._hooks.__exit__()
        torch.set_autocast_cache_enabled(self._had_autocast_cache)

    def abandon(self) -> None:
        """Leave the calls as they are, as after an error."""
        self._stop_watching()
        self._forget()
        self._recorder.end_draft()

    def _forget(self) -> None:
        self._saved, self._made, self._found = [], {}, {}

    def finish(self) -> None:
        """Replace the calls with their schedule. If there is none, leave them and say why."""
        self._stop_watching()
        end = len(self._tape)
        try:
            if any(
                node.call.operator.returns not in (Returns.VIEW, Returns.NUMBER) for node in self._tape[self._start :]
            ):
                self._replace()
        except NoScheduleError as error:
            self._recorder.take_back(end)
            self._stay_eager(str(error))
        finally:
            self._forget()
            self._recorder.end_draft()

    def _stay_eager(self, reason: str) -> None:
        memory = self._recorder.memory
        memory.left_eager = memory.left_eager or reason
        if self.checkpoints:
            memory.assume(EAGER_CHECKPOINTS)
        if (hooks := torch_private.saved_tensor_hooks()) is not None:
            # The region lies in a checkpoint, say, which has not heard of these yet.
            for saved in self._saved:
                saved.packed, saved.unpack = hooks[0](saved.unpack(saved.packed)), hooks[1]

    def _replace(self) -> None:
        if self.refusal is not None:
            raise NoScheduleError(self.refusal)
        if any(map(self._has_history_here, self._found.values())):
            raise NoScheduleError("a compiled region writes to an input that needs a gradient")
        forward = self._tape[self._start :]
        alive = [tensor for reference in self._made.values() if (tensor := reference()) is not None]
        alive = [tensor for tensor in alive if tensor._handle.value.storage in self._storages]
        differentiable = list(filter(self._has_history_here, alive))
        bases = {id(tensor): _differentiable_base(tensor) for tensor in differentiable}
        roots = [tensor for tensor in differentiable if bases[id(tensor)] is None]
        backward = self._backward(roots)
        roots = roots if backward.receivers else []
        outputs = [root._handle for root in roots] + _wholes(alive, roots, forward)
        region, inputs = self._scheduled(forward, backward, outputs)

        self._recorder.take_back(self._start)
        self._recorder.end_draft()
        kept = {handle.value.storage for handle in outputs}
        for storage in self._storages - kept:
            # Its end is no longer news for the tape.
            storage.tape = None
        for node in forward:
            if node.call.operator.returns is Returns.NUMBER:
                self._recorder.append(_without_frees(node))
        saved = play_forward(region, inputs, outputs)
        self._move_annotations(forward)
        self._recorder.memory.compiled_regions += 1
        self._recorder.memory.lacks_values = "Inductor's schedule has taken the place of its operators"
        if roots:
            results = CompiledFunction.apply(region, outputs[: len(roots)], saved, *backward.receivers)  # type: ignore[no-untyped-call]
            _take_over_histories(roots, results, [(view, bases[id(view)]) for view in differentiable])

    def _has_history_here(self, tensor: Tensor) -> bool:
        """Whether a call of the region's, other than a view of what it found, is the last in the tensor's history."""
        if id(tensor) in self._found and (base := _differentiable_base(tensor)) is not None:
            tensor = base
        return tensor.grad_fn is not None and torch_private.sequence_number(tensor.grad_fn) >= self._first_node

    def _backward(self, outputs: Sequence[Tensor]) -> _Backward:
        """Put the backward pass on the tape, for gradients in the order in memory that compiled code asks for."""
        recorder = self._recorder
        if not outputs:
            return _Backward([], [], [], [])
        context, in_backward = recorder.context, recorder.in_backward
        tangents = [torch.empty_like(out, memory_format=torch_private.suggested_memory_format(out)) for out in outputs]
        start = len(self._tape)
        try:
            found = gradients_of(outputs, tangents, self._first_node)
        except LimitError:
            raise
        except Exception as error:
            summary = str(error).partition("\n")[0]
            raise NoScheduleError(f"the backward pass of a compiled region cannot be traced ({summary})") from None
        finally:
            recorder.context, recorder.in_backward = context, in_backward
        outside = [*self._found.values(), *filter(_is_tensor, map(_differentiable_base, self._found.values()))]
        by_edge = {edge_of(tensor): tensor for tensor in outside}
        receivers: list[Any] = [getattr(node, "variable", by_edge.get((node, position))) for node, position in found]
        if not all(map(_is_tensor, receivers)) or not all(type(item) is FakeTensor for item in found.values()):
            raise NoScheduleError("a compiled region has gradients that are sparse or of a subclass, such as DTensor")
        gradients = [gradient._handle.value for gradient in found.values()]  # type: ignore[attr-defined]
        values = [tangent._handle.value for tangent in tangents]  # type: ignore[attr-defined]
        return _Backward(values, receivers, gradients, self._tape[start:])

    def _scheduled(
        self, forward: Sequence[Node], backward: _Backward, outputs: Sequence[Handle]
    ) -> tuple[CompiledRegion, list[Handle]]:
        """Ask Inductor. Return its answer, and the tensors that the region finds."""
        numbering = Numbering(self._storages)
        first, second = (
            [node for node in nodes if node.call.operator.returns is not Returns.NUMBER]
            for nodes in (forward, backward.nodes)
        )
        calls = [numbering.operation(node, self.checkpoints) for node in first]
        results = [numbering.of(handle.value) for handle in outputs]
        overwritten = _written_by(second)
        for position, handle in enumerate(outputs):
            if handle.value.storage in overwritten:
                # The partitioner would take the output for what the backward pass has made of it.
                calls.append(numbering.copy(results[position]))
                results[position] = calls[-1].results[0]
                first.append(first[-1])
        tangents: list[int | None] = [numbering.define(value) for value in backward.tangents if backward.receivers]
        derivatives = [numbering.operation(node, {}) for node in second if backward.receivers]
        gradients = [(numbering.of(value), _dense(value)) for value in backward.gradients]

        owned = {self._recorder.own(tensor._handle).value.storage: tensor for tensor in self._found.values()}
        values = [value for _, value in numbering.inputs]
        finders = [owned.get(value.storage) for value in values]
        weights = [index for index, tensor in enumerate(finders) if isinstance(tensor, torch.nn.Parameter | None)]
        device = _device_of(first)
        schedule = schedule_of(
            Region(
                inputs=[(number, message_of(value.layout)) for number, value in numbering.inputs],
                weights=weights,
                forward=calls,
                outputs=results,
                tangents=tangents + [None] * (len(results) - len(tangents)),
                backward=derivatives,
                gradients=gradients,
                card=None if device == CPU else properties_of(self._recorder.memory.card or current_card()),
                settings=self._settings.by_module(),
            )
        )
        static = None
        if device != CPU and self._settings.is_on("triton.cudagraphs"):
            written = _written_by(first)
            static = frozenset(weights).union(index for index, value in enumerate(values) if value.storage in written)
        handles = [
            Handle(value, None if tensor is None else tensor._handle.owner or tensor._handle)
            for value, tensor in zip(values, finders)
        ]
        return CompiledRegion(schedule, device, [*first, *second], static), handles

    def _move_annotations(self, replaced: Sequence[Node]) -> None:
        """What followed one of the eager calls follows the compiled code, and so do the ends of others' tensors."""
        memory, gone, last = self._recorder.memory, set(replaced), self._recorder.last_node
        for notes in memory.transfers, memory.allocator_calls:
            notes[:] = [note._replace(after=last) if note.after in gone else note for note in notes]  # type: ignore[misc]
        if last is not None:
            last.frees = [
                *last.frees,
                *[freed for node in replaced for freed in node.frees if freed not in self._storages],
            ]


def _is_tensor(item: object) -> bool:
    return isinstance(item, Tensor)


def _differentiable_base(tensor: Tensor) -> Tensor | None:
    base = torch_private.base_of(tensor)
    return base if base is not None and base.requires_grad else None


def _written_by(nodes: Sequence[Node]) -> set[Storage]:
    return {node.inputs[index].storage for node in nodes for index in node.call.written}


def _dense(value: Value) -> Any:
    return message_of(contiguous(value.shape, value.dtype, value.device))


def _without_frees(node: Node) -> Node:
    return replace(node, frees=())


def _device_of(nodes: Sequence[Node]) -> Device:
    """The card that a region runs on, or else the CPU. A few numbers on the host count as on the card."""
    cards = {value.device for node in nodes for value in (*node.inputs, *node.outputs)} - {CPU}
    if len(cards) > 1 or "meta" in cards:
        raise NoScheduleError(f"a compiled region runs on {' and '.join(sorted(cards))}")
    return next(iter(cards), CPU)


def _wholes(alive: Sequence[FakeTensor], roots: Sequence[FakeTensor], nodes: Sequence[Node]) -> list[Handle]:
    """For each storage that outlives the region and is no root's, the tensor as which it was made."""
    owners = {tensor._handle.value.storage: tensor._handle.owner or tensor._handle for tensor in alive}
    for root in roots:
        owners.pop(root._handle.value.storage, None)
    made = [value for node in nodes for value in node.outputs]
    return [Handle(value, owner) for value in made if (owner := owners.pop(value.storage, None)) is not None]


def _take_over_histories(
    roots: Sequence[Tensor], results: Sequence[Tensor], views: Sequence[tuple[Tensor, Tensor | None]]
) -> None:
    """Give the tensors that the code holds the history of the compiled function's results, and so end the eager one."""
    result_of = {id(root): result for root, result in zip(roots, results)}
    with torch.enable_grad():
        swaps = [
            (view, torch_private.view_again(view, result_of[id(base)])) for view, base in views if base is not None
        ]
    for old, new in (*swaps, *zip(roots, results)):
        torch_private.swap_contents(old, new)
