"""Recording what happens to random generators, so that a run repeats the draws that eager would repeat."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ...core.registry import operator
from ...torch_private import generator_id, no_python_dispatch
from ...tracing.adapter import TensorAdapter
from ...tracing.dispatch import current

CPU = torch.device("cpu")


def record(adapter: TensorAdapter, name: str, *args: object) -> Any:
    """Call one of the operators on the run's generator, which PyTorch does not have."""
    return current().dispatch(operator(name), args, None, adapter)


def saved_state(adapter: TensorAdapter) -> torch.Tensor:
    """A fake tensor with the present state of the run's generator."""
    state: torch.Tensor = record(adapter, "_get_random_state")
    # A few bytes of host memory, which must not give a GPU's estimate a second device.
    current().label(state, "", "")
    return state


class OwnGenerators:
    """The `torch.Generator`s that one trace has drawn from.

    Their methods are compiled and cannot be watched. So each traced draw moves the real generator on by one number,
    and its real state then tells whether the model has seeded it again, or gone back to an earlier state.
    """

    def __init__(self) -> None:
        self._first_states: dict[int, tuple[torch.Generator, torch.Tensor]] = {}
        self._traced_states: dict[tuple[int, bytes], torch.Tensor] = {}

    @contextmanager
    def drawing(self, generator: torch.Generator, adapter: TensorAdapter) -> Iterator[None]:
        """A block whose draws come from this generator, and leave the global one where it is."""
        identity = generator_id(generator)
        self._first_states.setdefault(identity, (generator, generator.get_state()))
        outer, digest = saved_state(adapter), _digest(generator)
        if (identity, digest) in self._traced_states:
            record(adapter, "_set_random_state", self._traced_states[identity, digest], CPU)
        elif digest == _digest(torch.Generator(generator.device).manual_seed(generator.initial_seed())):
            record(adapter, "_manual_seed", generator.initial_seed(), CPU)
        else:
            record(adapter, "_manual_seed", int.from_bytes(digest[:7]), CPU)
        yield
        with no_python_dispatch():
            torch.rand(1, generator=generator, device=generator.device)
        self._traced_states[identity, _digest(generator)] = saved_state(adapter)
        record(adapter, "_set_random_state", outer, CPU)

    def restore(self) -> None:
        """Give each generator the state that it had before its first draw."""
        for generator, state in self._first_states.values():
            generator.set_state(state)
        self._first_states.clear()
        self._traced_states.clear()


def _digest(generator: torch.Generator) -> bytes:
    with no_python_dispatch():
        return hashlib.sha256(generator.get_state().numpy().tobytes()).digest()
