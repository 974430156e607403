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
from .handover import Handover, put_in_place
from .history import Collective, Group, History, SkippedRounds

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
        self._recorder, self._handover = recorder, Handover(isolation)
        self.history = History()
        self.earlier: Sequence[History] = ()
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

    def start_keeping_files(self) -> None:
        self._handover.install()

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
            if call.kind == "recv" and _may_decide(tensor):
                self.miss_data()
            return
        elements = sum(part.numel() for part in call.tensors)
        size = f"{str(tensor.dtype).removeprefix('torch.')}[{elements}]" if call.has_one_size else ""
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
        # A rank outside a group has a number in its place. Another thread's calls have no fixed order among these.
        is_outside = not isinstance(process_group, distributed.ProcessGroup | None)
        if is_outside or threading.current_thread() is not threading.main_thread():
            return None
        process_group = process_group or distributed.group.WORLD
        if process_group is None:
            raise ValueError(f"{kind} needs a process group; call init_process_group first")
        group, place = tuple(distributed.get_process_group_ranks(process_group)), own_place(sys._getframe())
        site, number = hash((kind, group, *_stack())), len(self._calls[group])
        card = self._card_of(tensor) if "nccl" in self.backend_of(process_group) else None
        call = Collective(kind, group, size, place, site, source, data, card, self.history.doubt)
        self.history.events.append(call)
        self._calls[group].append(call)
        self._totals[site] += 1
        self._sleeps = 0
        self._groups[site] = group
        is_followed = not self.earlier and self.history.processes > 1
        if is_followed and (written := self._handover.written(is_barrier=kind == "barrier")):
            self.history.written[group, number] = written
        for other in self.earlier:
            put_in_place(other.written.pop((group, number), []))
        return self._sent_for(call, number) if kind.startswith("broadcast") else None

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
        own, theirs = (
            [event for event in history.events if isinstance(event, SkippedRounds)] for history in (self.history, other)
        )
        return own == theirs[: len(own)]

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
