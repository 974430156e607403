"""Measuring many calls: each distinct one once, and none that the cache has."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from ...core.cards import Card
from ...runtime.disk_cache import DiskCache, digest
from ...runtime.errors import RunError
from .machine import Gpu, Machine, gpus_here, this_machine
from .process import WorkerEndedError, ask_worker, end_worker
from .trials import Measurement, NotMeasured, Trial

# Hears how many calls were measured so far, and how many there are to measure.
Progress = Callable[[int, int], None]
# The number rises whenever the way of measuring or the form of an entry changes. One takes about 50 bytes.
_MEASUREMENTS = DiskCache("measurements-3", most_bytes=5 << 20)


@dataclass(frozen=True)
class Bench:
    """This machine as it is set up now, and the GPU that `cuda` means on it."""

    machine: Machine
    gpu: Gpu | None = None

    def __str__(self) -> str:
        if self.gpu is not None:
            return self.gpu.product
        threads = self.machine.threads
        return f"{self.machine.processor}, {'1 thread' if threads == 1 else f'{threads} threads'}"

    def measure(self, trials: Sequence[Trial], progress: Progress) -> list[Measurement | NotMeasured]:
        """Measure each trial, or read it from the cache. Failures are not cached, since they may pass."""
        keys = [digest(f"{self!r} {trial!r}") for trial in trials]
        outcomes: dict[bytes, Measurement | NotMeasured] = {}
        for key, value in _MEASUREMENTS.fetch(set(keys)).items():
            scratch, results, *seconds = json.loads(value)
            outcomes[key] = Measurement(scratch, tuple(results), *seconds)
        missing = {key: trial for key, trial in zip(keys, trials) if key not in outcomes}
        try:
            for done, (key, trial) in enumerate(missing.items()):
                progress(done, len(missing))
                outcomes[key] = self._run(trial)
        finally:
            # What was measured before a Ctrl-C is kept too.
            if new := {key: outcomes[key] for key in missing if isinstance(outcomes.get(key), Measurement)}:
                _MEASUREMENTS.store({key: json.dumps(measurement).encode() for key, measurement in new.items()})
            if self.gpu is not None:
                # The user's next step may need all of the card.
                end_worker()
        return [outcomes[key] for key in keys]

    def _run(self, trial: Trial) -> Measurement | NotMeasured:
        try:
            outcome = ask_worker(self.machine, partial(_measure_in_worker, trial, self.gpu))
        except WorkerEndedError:
            return NotMeasured("the kernel crashed or ran out of memory")
        if self.gpu is not None and isinstance(outcome, NotMeasured) and "CUDA" in outcome.reason:
            # After an error in a kernel, every later call in that process fails too.
            end_worker()
        return outcome


def _measure_in_worker(trial: Trial, gpu: Gpu | None) -> Measurement | NotMeasured:
    """Measure a trial in the worker. The parent names this function, and so need not import PyTorch."""
    from .worker import measure

    return measure(trial, gpu)


def bench_for(card: Card | None) -> Bench:
    """Make the bench for the CPU, or for a card. `RunError` if this machine has no such card."""
    machine = this_machine()
    if card is None:
        return Bench(machine)
    gpus = ask_worker(machine, gpus_here)
    for gpu in gpus:
        if gpu.is_a(card):
            return Bench(machine, gpu)
    if gpus:
        products = " and ".join(dict.fromkeys(gpu.product for gpu in gpus))
        advice = f"this machine has {products}; choose that card, or measure on a machine with the other"
    else:
        advice = "PyTorch finds no CUDA GPU on this machine; measure on one that has the card, or trace for the CPU"
    raise RunError(f"cannot measure: the trace is for {card.name}, and {advice}")
