"""What holds a peak, and by how much the usual changes would lower it.

Each change is modelled as other sizes and lifetimes for the buffers that it concerns. The peak is then worked out again
over the whole run, since it may move to another place.
"""

from __future__ import annotations

import math
import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

from ...core.memory_annotations import ACTIVATIONS, INPUTS, PARAMETERS, STATE, TEMPORARIES
from ...core.operators import Family
from ...core.tape import Node
from ...graph.graph import Role
from ...hardware.allocator import Allocation
from ...runtime.locations import SourceLocation
from .breakdown import MemoryAtSizes
from .lifetimes import Buffer
from .uses import Uses, is_blank, storage_of, uses_of

# A change that frees a smaller share of the peak is not named.
_LEAST_SHARE = 0.03
_LEAST_CLASSES, _CHUNKS_OF_LOSS = 1000, 8
# bitsandbytes keeps small tensors whole, and a float32 scale for each block of the others.
_LEAST_8_BIT_ELEMENTS, _ELEMENTS_OF_BLOCK = 4096, 256
# The path of a block, such as `model.layers.3`, at the start of a module's.
_NUMBERED = re.compile(r"(?:[^.]+\.)*?\d+(?=\.|$)")

# Each cause in words, and what removes it.
CAUSES = {
    "no_grad": ("activations kept for a backward pass that never comes", "call the model under torch.no_grad()"),
    "predictions": (
        "predictions gathered from many batches",
        "move each batch's to the CPU (in Trainer, eval_accumulation_steps=1)",
    ),
    "copies": (
        "copies of the weights",
        "keep them on the CPU (for a full state dict, StateDictOptions(cpu_offload=True))",
    ),
    "logits": (
        "logits and their copies in the loss",
        f"checkpoint the last layer with the loss in {_CHUNKS_OF_LOSS} chunks, or use a fused loss such as Liger's",
    ),
    "activations": ("activations saved inside blocks", "checkpoint each block (in Trainer, gradient_checkpointing)"),
    "batch": ("tensors that grow with the batch", "halve the batch; in training, add up the gradients of two"),
    "optimizer state": ("optimizer state", "use an 8-bit optimizer, such as bitsandbytes' AdamW8bit"),
    "optimizer step": (
        "the optimizer's temporaries",
        "give the optimizer fused=True, or if it lacks that, foreach=False",
    ),
    "fragmentation": ("gaps in the allocator's segments", "set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"),
}


class Remedy(NamedTuple):
    """One of `CAUSES`, the bytes that it holds at the peak, and those by which its remedy lowers the run's peak."""

    cause: str
    held: int
    freed: int
    # The line that made the most of it.
    place: SourceLocation


class ModelCall(NamedTuple):
    """The step at which a script called a model, and whether autograd recorded the call."""

    start: int
    builds_graph: bool


# What each buffer that a change concerns would be replaced with.
_Change = dict[Buffer, list[Allocation]]


def remedies(at: MemoryAtSizes, calls: Sequence[ModelCall] = (), counts_gaps: bool = False) -> list[Remedy]:
    """Return the changes that would lower the peak, each on its own, from the one that frees the most.

    `counts_gaps` says that the limit is on what the allocator reserves, and that it has its usual segments.
    """
    run = _Run(at, calls)
    changes = {
        "no_grad": run.without_unused_graphs(),
        "predictions": run.without_gathered_predictions(),
        "copies": run.without_copies_of_weights(),
        "logits": run.with_chunked_loss(),
        "activations": run.with_checkpointed_blocks(),
        "optimizer state": run.with_8_bit_state(),
        "optimizer step": run.with_fused_optimizer(),
    }
    found = [run.remedy(cause, change) for cause, change in changes.items() if change]
    found = [remedy for remedy in found if remedy.freed >= _LEAST_SHARE * at.peak]
    # What piles up over many batches does not shrink with their size.
    if not any(remedy.cause in ("no_grad", "predictions") for remedy in found):
        found.append(run.remedy("batch", run.with_half_the_batch()))
    found = [remedy for remedy in found if remedy.freed >= max(_LEAST_SHARE * at.peak, 1)]
    gaps = at.total() - at.total(expandable_segments=True) if counts_gaps else 0
    # Gaps are the cheapest to remove, so even a few count where that is enough.
    if gaps > 0 and (gaps >= _LEAST_SHARE * at.peak or at.fits_on_card(expandable_segments=True)):
        found.append(Remedy("fragmentation", at.allocator().reserved - at.peak, gaps, SourceLocation()))
    return sorted(found, key=lambda remedy: -remedy.freed)


class _Run:
    """The buffers of the fullest device. A stretch is the steps from one call of a model to the next."""

    def __init__(self, at: MemoryAtSizes, calls: Sequence[ModelCall]) -> None:
        self._at, self._nodes, self._nbytes = at, at.graph.nodes, dict(at.sized_buffers())
        weights = {storage for storage, label in at.graph.memory.labels.items() if label.kind == PARAMETERS}
        weights |= {given.value.storage for given in at.graph.inputs if given.role is Role.PARAMETER}
        results = [buffer for buffer in self._nbytes if buffer.kind in (ACTIVATIONS, TEMPORARIES, INPUTS)]
        self._uses = uses_of(self._nodes, results, weights)
        self._calls, self._starts = calls, [call.start for call in calls]
        # Inputs do not tell, since a batch is loaded in the stretch before its own.
        self._trained = {
            self._stretch(buffer)
            for buffer, uses in self._uses.items()
            if (uses.follows_from_module and uses.first_backward >= 0) or self._nodes[buffer.born].context.in_backward
        }

    def _stretch(self, buffer: Buffer) -> int:
        return bisect_right(self._starts, buffer.born) - 1

    def _start_of(self, stretch: int) -> int:
        return self._starts[stretch] if stretch < len(self._starts) else len(self._nodes)

    def _untrained(self, builds_graph: bool) -> Iterator[tuple[Buffer, Uses, int]]:
        """Yield the buffers of the stretches that no backward pass goes through, each with its stretch."""
        for buffer, uses in self._uses.items():
            stretch = self._stretch(buffer)
            is_trained = stretch in self._trained or uses.first_backward >= 0
            if stretch >= 0 and not is_trained and self._calls[stretch].builds_graph == builds_graph:
                yield buffer, uses, stretch

    def _until(self, buffer: Buffer, freed: int) -> list[Allocation]:
        return [Allocation(self._nbytes[buffer], buffer.born, max(min(freed, buffer.freed), buffer.born))]

    def _resized(self, buffer: Buffer, nbytes: int) -> list[Allocation]:
        return [Allocation(nbytes, buffer.born, buffer.freed)]

    def _shape(self, buffer: Buffer) -> list[int]:
        return [] if buffer.layout is None else list(map(self._at.evaluate, buffer.layout.shape))

    def remedy(self, cause: str, change: _Change) -> Remedy:
        step, differences = self._at.step, [0] * (len(self._at.timeline) + 1)
        held: Counter[SourceLocation] = Counter()
        for buffer, replacements in change.items():
            original = Allocation(-self._nbytes[buffer], buffer.born, buffer.freed)
            for allocation in original, *replacements:
                differences[allocation.born] += allocation.nbytes
                differences[allocation.freed] -= allocation.nbytes
            if buffer.born <= step < buffer.freed:
                held[SourceLocation(buffer.place.file, buffer.place.line, None, buffer.place.is_saved)] -= (
                    original.nbytes
                )
        peak = max(live + difference for live, difference in zip(self._at.timeline, accumulate(differences)))
        place = held.most_common(1)[0][0] if held else SourceLocation()
        return Remedy(cause, held.total(), self._at.peak - peak, place)

    def without_unused_graphs(self) -> _Change:
        """Where nothing is saved, a tensor goes after its last use. Variables alone do not keep one for many calls."""
        return {
            buffer: self._until(buffer, max(uses.last_forward, buffer.born - is_blank(buffer)) + 1)
            for buffer, uses, _ in self._untrained(builds_graph=True)
            if buffer.freed > uses.last_forward + 1 and (uses.follows_from_module or uses.is_read_by_module)
        }

    def without_gathered_predictions(self) -> _Change:
        """Results that outlast the next batch leave with their own, and what is joined from them is not made."""
        change: _Change = {}
        gathered = set()
        for buffer, uses, stretch in self._untrained(builds_graph=False):
            assert buffer.node is not None
            is_joined = buffer.node.scope is None and any(value.storage in gathered for value in buffer.node.inputs)
            following = self._start_of(stretch + 1)
            outlasts = uses.last_forward >= following or buffer.freed > self._start_of(stretch + 2)
            # A dry run lengthens what each round appends to by putting a blank tensor in its place.
            outlasts |= is_blank(buffer) and self._nodes[uses.last_forward].call.operator.family is Family.CONCATENATION
            is_result = (uses.follows_from_module or is_blank(buffer)) and not uses.is_read_by_module
            if is_joined or (is_result and outlasts and stretch + 1 not in self._trained):
                gathered.add(storage_of(buffer))
                change[buffer] = [] if is_joined or is_blank(buffer) else self._until(buffer, following)
        return change

    def without_copies_of_weights(self) -> _Change:
        """Those that no pass uses, as in a state dict, are on the card only until they have been moved."""
        return {
            buffer: self._until(buffer, buffer.born + 1)
            for buffer, uses in self._uses.items()
            if uses.follows_from_weights
            and not (uses.follows_from_module or uses.is_read_by_module or _is_of_optimizer(buffer))
            and uses.first_backward < 0
        }

    def with_chunked_loss(self) -> _Change:
        """The logits are known by a softmax over many classes. Their casts, shifts and gradients have their shape."""
        sizes = {
            buffer: shape for buffer in self._uses if (shape := self._shape(buffer)) and shape[-1] >= _LEAST_CLASSES
        }
        rows_by_classes: defaultdict[int, set[int]] = defaultdict(set)
        for buffer, shape in sizes.items():
            if buffer.node is not None and buffer.node.call.operator.family is Family.LOG_SOFTMAX:
                rows_by_classes[shape[-1]].add(math.prod(shape[:-1]))
        return {
            buffer: self._resized(buffer, self._nbytes[buffer] // _CHUNKS_OF_LOSS)
            for buffer, shape in sizes.items()
            # A shift by one token takes a row from each sequence.
            if any(0.9 * rows <= math.prod(shape[:-1]) <= 1.1 * rows for rows in rows_by_classes[shape[-1]])
            and not self._uses[buffer].follows_from_weights
        }

    def with_checkpointed_blocks(self) -> _Change:
        """What a block saves goes after its last use there, and is made again when backward reaches the block."""
        blocks = _blocks_of(self._nodes)
        saved: defaultdict[range, list[Buffer]] = defaultdict(list)
        for buffer, uses in self._uses.items():
            block = blocks[buffer.born]
            is_kept = self._nodes[buffer.freed - 1].context.in_backward
            if block is not None and is_kept and uses.last_forward < block.stop:
                saved[block].append(buffer)
        change: _Change = {}
        for members in saved.values():
            reads = [self._uses[buffer].first_backward for buffer in members]
            again = min([step for step in reads if step >= 0] + [buffer.freed - 1 for buffer in members])
            for buffer in members:
                first = self._until(buffer, max(self._uses[buffer].last_forward, buffer.born) + 1)
                change[buffer] = [*first, Allocation(self._nbytes[buffer], again, buffer.freed)]
        return change

    def with_half_the_batch(self) -> _Change:
        """The results in a pass that do not have the shape of a weight, as its casts and gradients do."""
        weights = {tuple(sorted(self._shape(buffer))) for buffer in self._nbytes if buffer.kind == PARAMETERS}
        return {
            buffer: self._resized(buffer, self._nbytes[buffer] // 2)
            for buffer, uses in self._uses.items()
            if uses.follows_from_module
            and not uses.follows_from_weights
            and not _is_of_optimizer(buffer)
            and tuple(sorted(self._shape(buffer))) not in weights
        }

    def with_8_bit_state(self) -> _Change:
        """Such an optimizer has fused kernels too."""
        change: _Change = {}
        for buffer, nbytes in self._nbytes.items():
            elements = math.prod(self._shape(buffer)) if buffer.kind == STATE else 0
            # The scales of a state that has 8 bits already are flat, and too few to matter.
            if elements >= _LEAST_8_BIT_ELEMENTS and nbytes > elements:
                change[buffer] = self._resized(buffer, elements + 4 * elements // _ELEMENTS_OF_BLOCK)
        return change and change | self.with_fused_optimizer()

    def with_fused_optimizer(self) -> _Change:
        return {buffer: [] for buffer in self._uses if _is_of_optimizer(buffer)}


def _is_of_optimizer(buffer: Buffer) -> bool:
    return buffer.node is not None and buffer.node.call.operator.member is not None


def _blocks_of(nodes: Sequence[Node]) -> list[range | None]:
    """Return, for each step of a forward pass, the steps of the outermost numbered module with parts that runs it."""
    blocks: list[range | None] = [None] * len(nodes)
    for path, group in groupby(range(len(nodes)), lambda step: _block_path(nodes[step])):
        steps = list(group)
        if path is not None and any(nodes[step].module != path for step in steps):
            blocks[steps[0] : steps[-1] + 1] = [range(steps[0], steps[-1] + 1)] * len(steps)
    return blocks


def _block_path(node: Node) -> str | None:
    found = None if node.context.in_backward else _NUMBERED.match(node.module or "")
    return found[0] if found else None
