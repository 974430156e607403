"""The memory and the time of one run of a function, on the CPU and on a GPU."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch.autograd.profiler import profile, record_function

Run = Callable[[], Any]
# Makes new operands, and returns the function that runs the call on them.
Prepare = Callable[[], Run]
_MARK = "metatensor's trial"
# Overwriting this many bytes keeps a GPU busy for longer than the host takes to launch a call.
_BUSY_BYTES = 1 << 28


class MeteredBytes(NamedTuple):
    """Bytes above those that were alive before a run: at their most, and while only its result was left."""

    peak: int
    kept: int
    result: Any


def usage_on_cpu(prepare: Prepare) -> MeteredBytes:
    # The profiler reports a free only if it saw the allocation, so it watches the preparation too.
    with profile(profile_memory=True, use_kineto=True) as profiler:
        run = prepare()
        with record_function(_MARK):
            result = run()
    assert profiler.kineto_results is not None
    events = sorted(profiler.kineto_results.events(), key=lambda event: event.start_ns())
    start = next(event.start_ns() for event in events if event.name() == _MARK)
    changes = [
        event.nbytes()
        for event in events
        if event.name() == "[memory]" and event.start_ns() >= start and event.device_type().name == "CPU"
    ]
    return MeteredBytes(max(accumulate(changes, initial=0)), sum(changes), result)


def usage_on_gpu(prepare: Prepare) -> MeteredBytes:
    """Measure a call's GPU memory in requested bytes, since the model of the allocator does the rounding."""
    # The first run sets up cuBLAS's workspace, which counts apart, and lets cuDNN try its algorithms.
    prepare()()
    run = prepare()
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    result = run()
    torch.cuda.synchronize()
    after = torch.cuda.memory_stats()
    return MeteredBytes(
        after["requested_bytes.all.peak"] - before, after["requested_bytes.all.current"] - before, result
    )


def seconds_on_cpu(prepare: Prepare) -> tuple[float, float]:
    """Time a call on the host, with 0 for a card. The processor's time leaves out the waits on a busy machine."""
    run = prepare()
    processor, wall = time.process_time(), time.perf_counter()
    run()
    wall, processor = time.perf_counter() - wall, time.process_time() - processor
    # Windows counts a process's time only in ticks of 16 ms.
    return wall if sys.platform == "win32" or not processor else min(wall, processor), 0.0


def seconds_on_gpu(prepare: Prepare) -> tuple[float, float]:
    """Time how long the host takes to launch a call on an idle card, and how long the card takes to run it."""
    run = prepare()
    torch.cuda.synchronize()
    started = time.perf_counter()
    run()
    host = time.perf_counter() - started
    del run
    run = prepare()
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    # Otherwise the card would wait for the launch between the two events.
    torch.zeros(_BUSY_BYTES, dtype=torch.uint8, device="cuda")
    start.record()
    run()
    end.record()
    end.synchronize()
    return host, start.elapsed_time(end) / 1000
