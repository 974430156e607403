"""This rank's side of the collectives: it notes each one, and receives what earlier ranks have sent."""

from __future__ import annotations

import os
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import distributed

from ... import torch_private
from ...runtime.errors import DeviceError
from ...runtime.locations import frames_outward, is_our_frame, module_of
from ...torch.distributed.collectives import CollectiveCall
from ...torch.engine.conversion import is_on_modelled_gpu
from ...torch.engine.fake_tensor import FakeTensor
from ..isolation import Isolation
from ..tensors.host import is_real, is_stale
from ..tensors.recorder import ScriptRecorder
from ..unseen import own_place
from .history import Collective, Group, History, Message, Objects, Route, SkippedRounds
from .shared_files import SharedFiles, put_in_place

# The most elements whose values are noted: of a broadcast, such as a batch, and of the counts that ranks combine.
_MOST_BROADCAST, _MOST_COMBINED = 1 << 20, 1 << 10
_MOST_METRICS = 16
# A rank that sleeps this often between two collectives is taken to wait for a file.
_SLEEPS_OF_POLLING = 3
# PyTorch's own modules between a caller and the operator.
_PLUMBING = ("torch.distributed.distributed_c10d", "torch.distributed.c10d_logger", "torch._", "torch.utils._")


@dataclass
class _Loop:
    """The collectives of a loop's last two rounds, by site."""

    totals: Counter[int]
    skips: int
    rounds: list[Counter[int]] = field(default_factory=lambda: [Counter(), Counter()])
    has_inner_skips: bool = False


class Exchange:
    """Writes this rank's `History`."""

    def __init__(self, recorder: ScriptRecorder, isolation: Isolation) -> None:
        self._recorder, self._shared_files = recorder, SharedFiles(isolation)
        self.history = History()
        self.earlier: Sequence[History] = ()
        # What the stages of a pipeline have sent when they were last run.
        self.known_objects: Objects = {}
        # The back end that the script has asked for, by the name of the group. None stands for the default group.
        self.backends: dict[str | None, str] = {}
        self.lacks_data = False
        self._calls: defaultdict[Group, list[Collective]] = defaultdict(list)
        self._totals: Counter[int] = Counter()
        self._groups: dict[int, Group] = {}
        self._loops: dict[int, _Loop] = {}
        # The sites whose calls in skipped rounds were counted, and those for which that failed.
        self._carried: set[int] = set()
        self._irregular: set[int] = set()
        self._skips = self._sleeps = 0
        self._last_object: bytes | None = None

    def start_keeping_files(self) -> None:
        self._shared_files.install()

    def miss_data(self) -> None:
        """Note that the script goes on without something that another rank would have sent."""
        self.lacks_data = True
        self.history.doubt = self.history.doubt or "a rank went on without values that another would have sent"

    def backend_of(self, group: distributed.ProcessGroup | None) -> str:
        return self.backends.get(getattr(group, "group_name", None)) or self.backends.get(None, "")

    def on_operator(self, call: CollectiveCall) -> None:
        """Note one of PyTorch's collective operators."""
        tensor, is_nccl = call.tensors[0], self.backend_of(call.group) in ("nccl", "cuda:nccl")
        if is_nccl and tensor.device.type == "cpu" and not _is_called_by_pytorch():
            raise DeviceError(
                f"{call.kind} got a tensor on the CPU, and the process group's only back end is NCCL; move the tensor "
                'to the card, or start the group with "cpu:gloo,cuda:nccl"'
            )
        if call.kind in ("send", "recv"):
            self._on_message(call)
            return
        size = _size_of(call.tensors) if call.has_one_size else ""
        source = None if call.source is None else distributed.get_global_rank(call.group, call.source)
        is_sent = source in (None, self.history.rank_in_group)
        most = _MOST_COMBINED if source is None else _MOST_BROADCAST
        data = self._bytes_of(call.sent) if is_sent and call.sent.numel() <= most else None
        received = self.note(call.kind, call.group, size, source, data, tensor)
        if received is not None and call.kind == "broadcast":
            self._fill(tensor, received)
        elif not is_sent and _may_decide(tensor):
            self.miss_data()
        if data is None and source is None and _may_decide(call.sent):
            self.history.doubt = self.history.doubt or f"what {call.kind} exchanges is not followed"

    def note(
        self,
        kind: str,
        process_group: distributed.ProcessGroup | None,
        size: str = "",
        source: int | None = None,
        data: bytes | None = None,
        tensor: torch.Tensor | None = None,
    ) -> bytes | None:
        """Note a collective. Return what its `source` has sent, if that is an earlier rank and it is known."""
        if (group := _ranks_of(process_group, kind)) is None:
            return None
        place, site, number = own_place(sys._getframe()), self._count(kind, group), len(self._calls[group])
        card = self._card_of(tensor) if "nccl" in self.backend_of(process_group) else None
        call = Collective(kind, group, size, place, site, source, data, card, self.history.doubt)
        self.history.events.append(call)
        self._calls[group].append(call)
        self._sleeps = 0
        is_followed = not self.earlier and self.history.processes > 1
        if is_followed and (written := self._shared_files.written(is_barrier=kind == "barrier")):
            self.history.written[group, number] = written
        for other in self.earlier:
            put_in_place(other.written.pop((group, number), []))
        return self._sent_for(call, number) if kind.startswith("broadcast") else None

    def _count(self, call: object, group: Group) -> int:
        """Count a call at its site, and return that."""
        site = hash((call, group, *_stack()))
        self._totals[site] += 1
        self._groups[site] = group
        return site

    def _on_message(self, call: CollectiveCall) -> None:
        tensor, is_send = call.tensors[0], call.kind == "send"
        data = self._bytes_of(tensor) if is_send and tensor.numel() <= _MOST_COMBINED else None
        message = self.note_message(is_send, call.group, call.peer, call.tag, call.tensors, data)
        if is_send:
            return
        is_small = tensor.numel() <= _MOST_COMBINED
        if is_small and message is not None and (received := self._sent_as(message)) is not None:
            self._fill(tensor, received)
        elif _may_decide(tensor):
            self.miss_data()

    def note_message(
        self,
        is_send: bool,
        process_group: distributed.ProcessGroup | None,
        peer: int | None,
        tag: int = 0,
        tensors: Sequence[torch.Tensor] = (),
        data: bytes | None = None,
    ) -> Message | None:
        """Note a send or a receive: of tensors, or else of objects. `peer` is a number in the group."""
        if (group := _ranks_of(process_group, "send" if is_send else "recv")) is None:
            return None
        is_nccl = "nccl" in self.backend_of(process_group) and (not tensors or is_on_modelled_gpu(tensors[0]))
        # NCCL ignores tags, and may keep what is sent in a buffer.
        waits = (not tensors or _is_blocking_call()) and not (is_send and is_nccl)
        message = Message(
            is_send=is_send,
            group=group,
            peer=None if peer is None else group[peer],
            tag=0 if is_nccl else tag,
            size=_size_of(tensors) if tensors else "",
            nbytes=sum(tensor.numel() * tensor.itemsize for tensor in tensors),
            waits=waits,
            place=own_place(sys._getframe()),
            site=self._count((is_send, peer, tag), group),
            data=data,
            doubt=self.history.doubt,
        )
        self.history.events.append(message)
        return message

    def _sent_as(self, receive: Message) -> bytes | None:
        """What an earlier rank has sent for this rank's latest receive, if that is known."""
        sender = next((other for other in self.earlier if other.rank_in_group == receive.peer), None)
        if sender is None or not self._has_skipped_like(sender):
            return None
        number = sum(message[:4] == receive[:4] for message in self.history.messages())
        send = True, receive.group, self.history.rank_in_group, receive.tag
        sent = [message for message in sender.messages() if message[:4] == send]
        return sent[number - 1].data if number <= len(sent) else None

    def send_object(self, group: distributed.ProcessGroup | None, peer: int, data: bytes | None) -> None:
        """Send a pickled object to the rank with that number in the group."""
        self.note_message(True, group, peer)
        self.history.sent_objects.setdefault((distributed.get_rank(group), peer), []).append(data)
        self._last_object = data

    def receive_object(self, group: distributed.ProcessGroup | None, peer: int | None) -> bytes | None:
        """The next pickled object from the rank with that number in the group, if it is known."""
        message, route = self.note_message(False, group, peer), (peer or 0, distributed.get_rank(group))
        if self.history.stages and route[0] > route[1]:
            return self._foresee(route)
        # Where the sender was not run, a rank in the same place of another group stands for it.
        senders = sorted(self.earlier, key=lambda other: message is None or other.rank_in_group != message.peer)
        return next((other.sent_objects[route] for other in senders if other.sent_objects.get(route)), [None]).pop(0)

    def _foresee(self, route: Route) -> bytes | None:
        """A stage's input from a later rank. Most stages hand on what they get, so that is the first guess."""
        foreseen, known = self.history.foreseen_objects.setdefault(route, []), self.known_objects.get(route, [])
        is_known = len(foreseen) < len(known)
        self.history.has_guessed |= not is_known
        foreseen.append(known[len(foreseen)] if is_known else self._last_object)
        return foreseen[-1]

    def on_sleep(self) -> None:
        """Give a rank that polls what rank 0 has written next."""
        if threading.current_thread() is threading.main_thread() and self.earlier:
            self._sleeps, written = self._sleeps + 1, self.earlier[0].written
            if self._sleeps >= _SLEEPS_OF_POLLING and written:
                put_in_place(written.pop(next(iter(written))))

    def _sent_for(self, call: Collective, number: int) -> bytes | None:
        sender = next((other for other in self.earlier if other.rank_in_group == call.source), None)
        if call.source is None or sender is None:
            return None
        sent = [other for other in sender.collectives() if other.group == call.group]
        if number < len(sent) and sent[number][:3] == call[:3] and self._has_skipped_like(sender):
            return sent[number].data
        # The ranks are out of step, so the best guess is what the same line sent last.
        self.miss_data()
        return next(
            (other.data for other in reversed(sent) if (other.site, other.size) == (call.site, call.size)), None
        )

    def _has_skipped_like(self, other: History) -> bool:
        own = self.history.skips()
        return own == other.skips()[: len(own)]

    def _card_of(self, tensor: torch.Tensor | None) -> tuple[object, ...] | None:
        if not is_on_modelled_gpu(tensor):
            return None
        return str(tensor.device), os.environ.get("CUDA_VISIBLE_DEVICES"), os.environ.get("GROUP_RANK")

    def _bytes_of(self, tensor: torch.Tensor) -> bytes | None:
        if isinstance(tensor, FakeTensor):
            contents, value = self._recorder.contents, tensor._handle.value
            is_wanted = contents.is_exact(value) or _may_decide(tensor)
            return contents.array(value).tobytes() if is_wanted and not tensor.is_meta else None
        if not is_real(tensor) or is_stale(tensor):
            return None
        with torch_private.no_modes():
            return tensor.detach().reshape(-1).clone().view(torch.uint8).numpy().tobytes()

    def _fill(self, tensor: torch.Tensor, data: bytes) -> None:
        """Give a tensor the values that it receives, without a call on the tape."""
        array = np.frombuffer(data, np.uint8).copy()
        if not data or len(data) != tensor.numel() * tensor.itemsize:
            return
        if (
            isinstance(tensor, FakeTensor)
            and tensor.is_contiguous()
            and len(data) == tensor._handle.value.storage.nbytes
        ):
            self._recorder.contents.note_host_data(tensor._handle.value, array)
        elif is_real(tensor) and not is_stale(tensor):
            with torch_private.no_modes():
                tensor.data.copy_(torch.from_numpy(array).view(tensor.dtype).view(tensor.shape))
        elif _may_decide(tensor):
            self.miss_data()

    def end_round(self, loop: int) -> None:
        """Note that a round of a loop has ended."""
        if not self._totals:
            return
        known = self._loops.setdefault(loop, _Loop(self._totals.copy(), self._skips))
        known.rounds = [known.rounds[-1], self._totals - known.totals]
        known.totals, known.has_inner_skips, known.skips = self._totals.copy(), known.skips != self._skips, self._skips

    def most_steps_skipped(self, step: int) -> int | None:
        """A later rank runs each step that the first has run, so that both meet the same periodic events."""
        if not self.earlier:
            return None
        first = self.earlier[0]
        return None if step >= first.steps else first.next_step_run(step) - step

    def skip_rounds(self, loop: int, rounds: int, steps: tuple[int, int]) -> None:
        """Count the collectives of the rounds that were skipped."""
        known = self._loops.get(loop) or _Loop(Counter(), 0)
        before, last = known.rounds
        if not (before or last or steps[0] != steps[1]):
            return
        for site in before | last:
            # What an inner loop does now and then was not counted in that loop's own skips.
            if before[site] == last[site] and (site in self._carried or not known.has_inner_skips):
                self._totals[site] += last[site] * rounds
                self._carried.add(site)
            else:
                self._irregular.add(site)
        self._skips += 1
        known.totals, known.skips = self._totals.copy(), self._skips
        groups = self._calls.keys() if steps[0] != steps[1] else [self._groups[site] for site in before | last]
        self.history.events.append(SkippedRounds(rounds, frozenset(groups), steps))

    def exact_totals(self) -> Counter[int]:
        exact = self._carried - self._irregular if self._skips else self._totals.keys()
        return Counter({site: self._totals[site] for site in exact})


def _ranks_of(process_group: distributed.ProcessGroup | None, kind: str) -> Group | None:
    """None if a call in this group is not followed."""
    # A rank outside a group has a number in its place. Another thread's calls have no fixed order among these.
    is_outside = not isinstance(process_group, distributed.ProcessGroup | None)
    if is_outside or threading.current_thread() is not threading.main_thread():
        return None
    process_group = process_group or distributed.group.WORLD
    if process_group is None:
        raise ValueError(f"{kind} needs a process group; call init_process_group first")
    return tuple(distributed.get_process_group_ranks(process_group))


def _size_of(tensors: Sequence[torch.Tensor]) -> str:
    return f"{str(tensors[0].dtype).removeprefix('torch.')}[{sum(tensor.numel() for tensor in tensors)}]"


def _is_blocking_call() -> bool:
    """Whether PyTorch's `send` or `recv` is running, and not only `isend` or `irecv`."""
    frames = frames_outward(sys._getframe(1))
    return any(module_of(frame) == _PLUMBING[0] and frame.f_code.co_name in ("send", "recv") for frame in frames)


def _may_decide(tensor: torch.Tensor) -> bool:
    """Whether a script may well branch on its values, as on counts or a metric, and not on weights."""
    return not tensor.is_floating_point() or tensor.numel() <= _MOST_METRICS


def _stack() -> list[tuple[str, int]]:
    frames = frames_outward(sys._getframe(1))
    return [(frame.f_code.co_filename, frame.f_lineno) for frame in frames if not is_our_frame(frame)]


def _is_called_by_pytorch() -> bool:
    """PyTorch's own code picks a device that the group takes, and the fake group takes any."""
    modules = (module_of(frame) for frame in frames_outward(sys._getframe(1)) if not is_our_frame(frame))
    return next((name for name in modules if not name.startswith(_PLUMBING)), "").startswith("torch.")
