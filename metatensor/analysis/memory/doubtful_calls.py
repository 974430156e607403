"""The calls whose real scratch could move a peak on the CPU, and so are worth measuring."""

from __future__ import annotations

import os
from itertools import accumulate

from ...core.devices import CPU
from ...core.operators import Family
from ...core.tape import Call
from ...symbolic import Substitution
from .estimate import Peak

# The share of a peak by which it may be off without being measured.
TOLERANCE = 0.02


def doubtful_calls(peak: Peak, plain: dict[Call, Call]) -> list[Call]:
    """Those among `plain` that could raise the peak by more than the tolerance above what its tensors alone take.

    `plain` has each call that runs a kernel, with its copy at the peak's sizes. The one that could add most is first.
    """
    from ...hardware.scratch.margins import most_scratch

    path, threads = peak.path, os.cpu_count() or 1
    at_sizes = Substitution({**path.graph.witness, **peak.sizes})
    live = live_without_scratch(peak, CPU)
    floor = max(live)
    beside: dict[Call, int] = {}
    for node, nbytes in zip(path.graph.nodes, live):
        beside[node.call] = max(beside.get(node.call, 0), nbytes)
    highest = {}
    for call, sized in plain.items():
        # A recurrent layer's workspace is one of its results, which may last until the peak.
        held = floor if call.operator.family is Family.RECURRENT else beside[call]
        highest[call] = held + most_scratch(sized, at_sizes(path.scratch[call]), threads)
    doubtful = [call for call in plain if highest[call] > floor * (1 + TOLERANCE)]
    return sorted(doubtful, key=lambda call: -highest[call])


def live_without_scratch(peak: Peak, device: str) -> list[int]:
    """The bytes of a device's tensors during each call."""
    own = peak.path.on_device(device)
    changes = [0] * (max(len(peak.path.graph.nodes), 1) + 1)
    for buffer, nbytes in zip(own.buffers, own.nbytes(Substitution(peak.sizes))):
        if not buffer.is_scratch:
            changes[buffer.born] += nbytes
            changes[buffer.freed] -= nbytes
    return list(accumulate(changes))
