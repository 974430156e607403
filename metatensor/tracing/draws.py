"""Noticing random numbers from Python's and NumPy's generators, which a graph holds as constants.

Unless the function seeded the generator, another call would draw other numbers, so the graph serves one run alone.
"""

from __future__ import annotations

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, partial
from types import CodeType
from typing import Any

from ..core.memory_annotations import MemoryAnnotations
from ..runtime.late_imports import LateImport
from ..runtime.locations import Origin, origin_of_frame
from ..runtime.patching import Patch, Patcher, caller_of_patch, unpatched
from .saved_state import Saved
from .snapshot import Snapshot, saved_value


@dataclass
class _Seeds:
    # Each global generator as it was before the function first seeded it.
    earlier_states: dict[object, Saved | None] = field(default_factory=dict)
    # The instructions that took a seed from the operating system.
    unrepeatable: list[tuple[CodeType, int]] = field(default_factory=list)


_seeds: ContextVar[_Seeds | None] = ContextVar("metatensor_seeds", default=None)
# NumPy imports it on first use, which takes as long as a small trace.
_NUMPY_RANDOM = LateImport("numpy.random")


def _note_entropy() -> None:
    """Generators that a library makes for itself, as on import, do not count."""
    caller = caller_of_patch()
    is_import = caller.f_code.co_name == "<module>"
    if (seeds := _seeds.get()) and not is_import and origin_of_frame(caller) in (Origin.USER, Origin.INSTALLED):
        seeds.unrepeatable.append((caller.f_code, caller.f_lasti))


class _Entropy(int):
    """`RandomState(0)` asks the operating system for a seed too, but drops it before the call returns."""

    def __del__(self) -> None:
        seeds, caller = _seeds.get(), sys._getframe().f_back
        if seeds and caller and seeds.unrepeatable[-1:] == [(caller.f_code, caller.f_lasti)]:
            seeds.unrepeatable.pop()


def _numpy_entropy(original: Callable[[int], int], bits: int) -> int:
    _note_entropy()
    return _Entropy(original(bits)) if _seeds.get() else original(bits)


def _new_generator(original: Callable[..., None], generator: random.Random, x: object = None) -> None:
    if x is None:
        _note_entropy()
    original(generator, x)


def note_seed(generator: object, is_repeatable: bool) -> None:
    """Call this before a global generator is seeded."""
    if seeds := _seeds.get():
        seeds.earlier_states.setdefault(generator, saved_value(generator))
        if not is_repeatable:
            seeds.unrepeatable.append((note_seed.__code__, 0))


def _seed(generator: object, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    note_seed(generator, any(given is not None for given in (*args, *kwargs.values())))
    original(*args, **kwargs)


def _global_generator(module: Any) -> object:
    """The generator behind the functions of `random` or `numpy.random`."""
    return unpatched(module, "shuffle").__self__


@cache
def _patcher_of(module: Any) -> Patcher:
    """Make the patches for `random` or `numpy.random`."""
    seeding = Patch(module, "seed", partial(_seed, _global_generator(module)))
    if module is random:
        return Patcher([seeding, Patch(random.Random, "__init__", _new_generator)])
    return Patcher([seeding, Patch(module.bit_generator, "randbits", _numpy_entropy)])


@contextmanager
def draws_watched(snapshot: Snapshot, memory: MemoryAnnotations) -> Iterator[None]:
    """Mark the trace if the block draws numbers that do not follow from a seed of its own."""

    def watch(module: Any) -> None:
        snapshot.follow([_global_generator(module)])
        patches.enter_context(_patcher_of(module).applied())

    token = _seeds.set(seeds := _Seeds())
    try:
        with ExitStack() as patches, _NUMPY_RANDOM.calling(watch):
            watch(random)
            yield
    finally:
        _seeds.reset(token)
        for state in filter(None, seeds.earlier_states.values()):
            state.restore()
        memory.generator_advances = snapshot.moved_generators()
        if memory.generator_advances or seeds.unrepeatable:
            memory.holds_one_draw = True
            memory.assume("Random numbers from Python or NumPy are taken as they were drawn in the trace.")
