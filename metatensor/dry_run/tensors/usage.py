"""The memory of a run that is still going on. Each call is looked at once, however often the script asks."""

from __future__ import annotations

import heapq
import os
import sys
import threading
from collections.abc import Callable, Collection
from dataclasses import replace
from itertools import count
from typing import Any

from torch.utils.data import get_worker_info

from ...analysis.memory.lifetimes import Buffer, BufferFinder
from ...core.calls import ONE_VIEW
from ...core.devices import Device, as_device
from ...core.memory_annotations import NO_MEMORY, TEMPORARIES
from ...core.tape import Call, Storage
from ...core.trees import layouts_in
from ...graph.graph import Graph
from ...hardware.allocator import BIRTH, CALL, FREE, Allocator, Block
from ...hardware.allocator_settings import round_up, text_in_environment
from ...hardware.cards import card_of
from ...hardware.overheads import allocator_for, allocator_room, cublas_workspace_bytes, uses_cublas
from ...hardware.scratch import scratch_of_call
from ...runtime.errors import DeviceError
from ...symbolic import Size
from .recorder import ScriptRecorder

# The step at which a buffer is freed that is still alive.
_NOT_YET = sys.maxsize


def site_of(buffer: Buffer) -> object:
    """What buffers have in common that one call of one instruction has made, in any round of a loop."""
    node = buffer.node
    assert node is not None
    return node.code, node.offset, node.module, node.operator


def counted_bytes(buffer: Buffer) -> int:
    """The buffer's bytes, as its device's allocator rounds them."""
    return round_up(int(buffer.nbytes)) if buffer.device.type == "cuda" else int(buffer.nbytes)


class NoRoomError(Exception):
    """Raised by `Usage.on_full` to leave a request unserved."""


def graph_so_far(recorder: ScriptRecorder, name: str) -> Graph:
    """The script's other threads may go on, so this has its own list of the calls."""
    memory = replace(recorder.memory, labels=dict(recorder.memory.labels))
    return Graph.from_tape(name, list(recorder.tape), memory)


class _ScratchOnCard(dict[Call, Size]):
    """Each call's scratch, worked out when it is first met. That on the host is left for the final estimate."""

    def __init__(self, recorder: ScriptRecorder) -> None:
        super().__init__()
        self._decider = recorder.decider

    def __missing__(self, call: Call) -> Size:
        is_on_card = any(layout.device.type == "cuda" for layout in (*call.layouts, *layouts_in(call.args)))
        nbytes = self[call] = scratch_of_call(call, self._decider) if is_on_card else 0
        return nbytes


class Usage:
    """Follows the tape with the buffers that are alive, and with the first card's allocator.

    It is the `Machine` that `torch.cuda`'s functions ask.
    """

    def __init__(self, recorder: ScriptRecorder, expandable_segments: bool) -> None:
        self._recorder, self._memory, self._expandable_segments = recorder, recorder.memory, expandable_segments
        self.gpu_count: Callable[[], int] = lambda: 0
        self.current_gpu = 0
        # The card that is followed: the first that the script uses.
        self._card, self._has_used_a_card = as_device("cuda:0"), False
        # Hears of a buffer for which the card has no room.
        self.on_full: Callable[[Buffer], None] = lambda buffer: None
        self._graph = Graph.from_tape("", recorder.tape, recorder.memory)
        self._finder, self._scratch = BufferFinder(self._graph, _NOT_YET), _ScratchOnCard(recorder)
        self._lock = threading.RLock()
        self._allocator, self._has_started = Allocator(), False
        self._environment_read = ""
        self._process_with_cuda: int | None = None
        # How far the tape, the allocator's calls and the overheads have been followed.
        self._steps_followed = self._calls_followed = self._overheads_followed = 0
        # What the allocator has yet to do, as a heap of (step, kind, serial, buffer or call).
        self._due: list[tuple[int, int, int, Any]] = []
        self._serials = count()
        self._blocks: dict[Buffer, Block] = {}
        # The threads that have a workspace of cuBLAS's, by whether it is autograd's.
        self._workspaces: set[bool] = set()

    def require_gpu(self, device: Device) -> None:
        """Refuse a GPU that the modelled machine does not have, as the driver would."""
        self._require_no_forked_worker()
        if (device.index or 0) >= (count := self.gpu_count()):
            has = f"{count}; --world-size gives it more" if count else "none, as --device cpu says"
            raise DeviceError(f"the script asks for {device}, and of GPUs this machine has {has}")
        if not self._has_used_a_card:
            self._card, self._has_used_a_card = device, True

    def _require_no_forked_worker(self) -> None:
        """A process that is forked after CUDA has started cannot use it."""
        self._process_with_cuda = self._process_with_cuda or os.getpid()
        if self._process_with_cuda != os.getpid() and get_worker_info() is not None:
            raise DeviceError(
                "a DataLoader's forked worker cannot use CUDA; move the batch to the GPU in the training loop, "
                'or pass multiprocessing_context="spawn"'
            )

    def has_started_cuda(self) -> bool:
        return self._has_started or self._has_used_a_card

    def start_cuda(self) -> None:
        """PyTorch reads the allocator's variables here, and not when it is imported."""
        if not self._has_started:
            self._first_settings()
            self._allocator, self._has_started = allocator_for(self._graph), True
            self._allocator.on_full = lambda nbytes: self.on_full(self._serving)

    def add_to_first_settings(self, text: str) -> bool:
        """Settings that the script gives before CUDA starts. False if that is too late."""
        if not self._has_started:
            self._first_settings().append(text)
        return not self._has_started

    def _first_settings(self) -> list[str]:
        if self._memory.allocator_settings is None:
            text = self._environment_read = text_in_environment()
            flag = "expandable_segments:True" if self._expandable_segments else ""
            self._memory.allocator_settings = [",".join(filter(None, [text.rstrip(", "), flag]))]
        return self._memory.allocator_settings

    @property
    def settings_came_too_late(self) -> bool:
        """Whether the script changed the allocator's variables after PyTorch had read them."""
        return self._memory.allocator_settings is not None and text_in_environment() != self._environment_read

    @property
    def has_run_out(self) -> bool:
        """Whether the run, as far as it was followed, has taken more than the card has."""
        return self._allocator.has_run_out

    def allocator(self) -> Allocator:
        """As it is after all calls so far."""
        with self._lock:
            self._follow(may_wait=False)
        return self._allocator

    def alive(self, without: Collection[str] = ()) -> dict[Storage, Buffer]:
        """On all devices but the meta device. `without` are kinds of memory to leave out."""
        labels, left_out, freed_at = self._memory.labels, (NO_MEMORY, *without), self._finder.freed_at
        with self._lock:
            self._follow(may_wait=False)
            # One on the card stays until the allocator has heard that it is freed.
            self._finder.by_storage = {
                storage: buffer
                for storage, buffer in self._finder.by_storage.items()
                if storage not in freed_at or (buffer.device == self._card and buffer.freed == _NOT_YET)
            }
            return {
                storage: buffer
                for storage, buffer in self._finder.by_storage.items()
                if storage not in freed_at
                and buffer.device != "meta"
                and (storage not in labels or labels[storage].kind not in left_out)
            }

    def storage_of(self, buffer: Buffer) -> Storage:
        """For a result of the call that is being followed."""
        assert buffer.node is not None
        storages = [value.storage for value in buffer.node.outputs]
        return next(storage for storage in storages if self._finder.by_storage.get(storage) is buffer)

    def keep_up(self) -> None:
        """Follow the newest calls, unless another thread is at it."""
        if self._lock.acquire(blocking=False):
            try:
                self._follow(may_wait=True)
            finally:
                self._lock.release()

    def _follow(self, may_wait: bool) -> None:
        """With `may_wait`, stop before a call of which only the next ones tell whether eager works in place."""
        if self._recorder.has_draft:
            return
        tape = self._recorder.tape
        end = len(tape)
        self._note_annotations()
        for step in range(self._steps_followed, end):
            if tape[step].call.path == ONE_VIEW:
                continue
            if may_wait and self._finder.is_undecided(step):
                self._steps_followed = step
                return
            self._steps_followed = step + 1
            self._schedule_buffers(step)
            self._serve(step)
        self._steps_followed = end
        self._serve(end)

    def _note_annotations(self) -> None:
        """Take in what has happened beside the tape."""
        memory, finder, tape = self._memory, self._finder, self._recorder.tape
        for storage in finder.note_frees():
            if (buffer := finder.by_storage.get(storage)) is not None:
                buffer.freed = min(buffer.freed, max(finder.freed_at[storage], buffer.born + 1))
                self._schedule(buffer.freed, FREE, buffer)
        if self._has_started and len(memory.overheads) != self._overheads_followed:
            self._overheads_followed, self._allocator.room = len(memory.overheads), allocator_room(self._graph)
        while self._calls_followed < len(memory.allocator_calls):
            call = memory.allocator_calls[self._calls_followed]
            self._calls_followed += 1
            step = next((step for step in range(len(tape), 0, -1) if tape[step - 1] is call.after), 0)
            heapq.heappush(self._due, (step, CALL, next(self._serials), call))

    def _schedule_buffers(self, step: int) -> None:
        finder, node = self._finder, self._recorder.tape[step]
        finder.follow(range(step, step + 1), self._scratch)
        if uses_cublas(node.call.operator) and node.inputs[0].device == self._card:
            is_autograds = node.context.in_backward
            if is_autograds not in self._workspaces:
                self._workspaces.add(is_autograds)
                nbytes = cublas_workspace_bytes(card_of(self._graph))
                finder.found.append(Buffer(nbytes, self._card, TEMPORARIES, step, _NOT_YET, None))
        for buffer in finder.found:
            self._schedule(buffer.born, BIRTH, buffer)
        for buffer in finder.found + finder.cut_short:
            if buffer.freed != _NOT_YET:
                self._schedule(buffer.freed, FREE, buffer)
        finder.found.clear()
        finder.cut_short.clear()

    def _schedule(self, step: int, kind: int, buffer: Buffer) -> None:
        if buffer.device == self._card:
            heapq.heappush(self._due, (step, kind, next(self._serials), buffer))

    def _serve(self, step: int) -> None:
        """Do all that is due by this step."""
        while self._due and self._due[0][0] <= step:
            _, kind, _, item = heapq.heappop(self._due)
            if kind == CALL:
                self._allocator.apply(item)
            elif kind == BIRTH:
                self._allocate(item)
            elif (block := self._blocks.pop(item, None)) is not None:
                self._allocator.free(block)

    def _allocate(self, buffer: Buffer) -> None:
        self.start_cuda()
        if not buffer.nbytes or buffer.born >= buffer.freed:
            return
        self._serving = buffer
        try:
            self._blocks[buffer] = self._allocator.allocate(int(buffer.nbytes), buffer.stream)
        except NoRoomError:
            return
