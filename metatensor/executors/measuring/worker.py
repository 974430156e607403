"""The process that runs trials. It reads pickled functions from its parent's pipe, and writes back their results."""

from __future__ import annotations

import os
import pickle
import queue
import statistics
import sys
import threading
import time
from collections.abc import Callable

import torch

from ...runtime.children import open_answers
from .machine import Gpu
from .meters import seconds_on_cpu, seconds_on_gpu, usage_on_cpu, usage_on_gpu
from .runners import CannotRunError, runner_for
from .trials import Measurement, NotMeasured, Trial

# Starting takes seconds, so it waits this long for more work before it gives its memory back.
_IDLE_SECONDS = 20
# A call is timed again until it has had this many runs, or taken this long.
_MOST_RUNS, _ENOUGH_SECONDS = 5, 0.1


def measure(trial: Trial, gpu: Gpu | None) -> Measurement | NotMeasured:
    """Run one call alone, and measure its memory and time."""
    try:
        if gpu is not None:
            torch.cuda.set_device(gpu.ordinal)
        return _measure(trial)
    except CannotRunError as error:
        return NotMeasured(str(error))
    except Exception as error:
        # Kernels refuse with errors of every kind.
        return NotMeasured(f"the kernel failed ({(str(error).strip() or type(error).__name__).splitlines()[0][:120]})")


def _measure(trial: Trial) -> Measurement:
    runner = runner_for(trial)
    usage_of = usage_on_gpu if trial.tensors[0].device == "cuda" else usage_on_cpu
    seconds_of = seconds_on_gpu if any(tensor.device == "cuda" for tensor in trial.tensors) else seconds_on_cpu
    # This first run also has oneDNN compile its kernel, which a step in steady state does not pay for.
    scratch, results = runner.divide(usage_of(runner.prepare))
    if not trial.is_timed:
        return Measurement(scratch, results, 0.0)
    started, times = time.perf_counter(), [seconds_of(runner.prepare)]
    while len(times) < _MOST_RUNS and time.perf_counter() - started < _ENOUGH_SECONDS:
        times.append(seconds_of(runner.prepare))
    host, device = (statistics.median_low(seconds) / runner.calls for seconds in zip(*times))
    return Measurement(scratch, results, host, device)


def serve() -> None:
    """Answer requests until none comes for a while, or the parent is gone."""
    answers = open_answers()
    requests = queue.SimpleQueue[Callable[[], object]]()

    def listen() -> None:
        try:
            while True:
                requests.put(pickle.load(sys.stdin.buffer))
        finally:
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    while True:
        try:
            request = requests.get(timeout=_IDLE_SECONDS)
        except queue.Empty:
            os._exit(0)
        pickle.dump(request(), answers)
        answers.flush()
