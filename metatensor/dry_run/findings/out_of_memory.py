"""Running out of memory in a script that catches it. Any other goes on, so that its full need is found."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from ...analysis.memory.budgets import show_bytes
from ...analysis.memory.lifetimes import Buffer
from ...core.memory_annotations import NO_MEMORY, AllocatorCall, Label
from ...core.operators import Returns
from ...core.tape import Node, Storage, annotate
from ...runtime.locations import SourceLocation
from ..tensors.recorder import ScriptRecorder
from ..tensors.usage import NoRoomError, Usage
from .catching import would_go_on_after
from .progress import Progress

# A script that fails this often without getting on is not backing off.
_MOST_IN_A_ROW = 64


@dataclass
class _Failure:
    """One error that the script was given."""

    node: Node
    step: int
    nbytes: int
    # `Progress.training_done` by then, or None if it came outside training.
    training_done: int | None
    # What was not allocated: results, and the nodes whose scratch was not.
    storages: list[Storage] = field(default_factory=list)
    without_scratch: list[Node] = field(default_factory=list)


class OutOfMemory:
    """Raises PyTorch's error where the card is full and the script would go on, and tells whether it then did."""

    def __init__(self, recorder: ScriptRecorder, usage: Usage, progress: Progress) -> None:
        self._recorder, self._usage, self._progress = recorder, usage, progress
        self._is_checking = False
        self._new: _Failure | None = None
        self._last: _Failure | None = None
        self._first_place = SourceLocation()
        self._count = self._in_a_row = 0
        self.has_given_up = False

    def install(self, may_raise: bool) -> None:
        """A search for the largest value that fits must not let the script back off, or every value would."""
        self._recorder.after_call = self._check
        if may_raise:
            self._usage.on_full = self._on_full

    def _check(self) -> None:
        if self._usage.has_run_out or self._recorder.tape[-1].call.operator.returns is Returns.VIEW:
            return
        self._is_checking = True
        try:
            self._usage.keep_up()
        finally:
            self._is_checking = False
        if self._new is not None:
            failure, self._new = self._new, None
            self._note(failure)
            # accelerate and Lightning know the error by its first sentence.
            raise torch.OutOfMemoryError(
                f"CUDA out of memory. The modelled card has no room for {show_bytes(failure.nbytes)} more."
            )

    def _on_full(self, buffer: Buffer) -> None:
        """Leave the buffer out of the run, if the script is to get the error."""
        node, memory = buffer.node, self._recorder.memory
        if node is None or node.call.operator.resizes_storage or not self._is_checking or self._usage.has_run_out:
            return
        if self._new is None:
            is_stuck = self._in_a_row >= _MOST_IN_A_ROW and self.is_unrecovered
            if is_stuck or not would_go_on_after(torch.OutOfMemoryError, sys._getframe()):
                self._last = None
                return
            training_done = self._progress.training_done if self._progress.is_training else None
            self._new = _Failure(node, buffer.born, int(buffer.nbytes), training_done)
            # The allocator has handed back its cache for this request.
            memory.allocator_calls.append(AllocatorCall(self._recorder.tape[buffer.born - 1] if buffer.born else None))
        if buffer.is_scratch:
            self._new.without_scratch.append(node)
            annotate([node], is_fused=True)
        else:
            storage = self._usage.storage_of(buffer)
            self._new.storages.append(storage)
            memory.labels[storage] = Label(NO_MEMORY, "")
        raise NoRoomError

    def _note(self, failure: _Failure) -> None:
        self._in_a_row = self._in_a_row + 1 if self.is_unrecovered else 1
        if not self._count:
            self._first_place = failure.node.place
        self._count, self._last = self._count + 1, failure
        self._progress.abandon_step()

    @property
    def is_unrecovered(self) -> bool:
        """Whether the script has not done work like that which last failed: a step of training, or else such a call."""
        failure = self._last
        if failure is None:
            return False
        if failure.training_done is not None:
            return self._progress.training_done == failure.training_done
        later = self._recorder.tape[failure.step + 1 :]
        return not any(node.call.operator.flops or node.operator == failure.node.operator for node in later)

    def count_last_failure(self) -> None:
        """The script has not got past its last error, so what it asked for there is part of its need."""
        assert self._last is not None
        memory, self.has_given_up = self._recorder.memory, True
        for storage in self._last.storages:
            del memory.labels[storage]
        annotate(self._last.without_scratch, is_fused=False)

    def warnings(self) -> Iterator[str]:
        if not self._count:
            return
        times = "once" if self._count == 1 else f"{self._count:,} times"
        if self.has_given_up:
            outcome = "It did not get past that, so it may need more than is counted here"
        elif self._usage.has_run_out:
            outcome = "Later it ran out for good"
        else:
            outcome = "It then got on, and the peak includes its failed tries"
        where = self._first_place.with_source()
        yield f"The script ran out of memory {times}, and was given the error to catch. {outcome}. It began\n  {where}"
