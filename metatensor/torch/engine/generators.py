"""Recording what happens to random generators, so that a run repeats the draws that eager would repeat."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ...core.checks import known
from ...core.registry import operator
from ...runtime.errors import DeviceError
from ...torch_private import generator_id, no_python_dispatch
from ...tracing.adapter import TensorAdapter
from ...tracing.dispatch import current
from .symbols import term_of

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


def given_generator(args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> torch.Generator | None:
    """Return the generator among the arguments of a random operator."""
    given = (kwargs or {}).get("generator", args[-1] if args else None)
    return given if isinstance(given, torch.Generator) else None


def require_generator_for(args: tuple[Any, ...], kwargs: dict[str, Any] | None, generator_type: str) -> None:
    """Refuse a call that draws on one kind of device from a generator of another kind."""
    tensors = [arg for arg in (*args, (kwargs or {}).get("out")) if isinstance(arg, torch.Tensor)]
    if any(known(term_of(tensor.numel()) == 0) for tensor in tensors):
        # Some kernels return before they look at the generator.
        return
    device = (kwargs or {}).get("device") or next((tensor.device for tensor in tensors), CPU)
    # PyTorch's C++ sees a modelled GPU as the meta device with an index.
    kind = "cuda" if device.type == "meta" and device.index is not None else device.type
    if kind not in (generator_type, "meta"):
        raise DeviceError(
            f"the generator is on {generator_type}, and the numbers are drawn on {kind}; "
            f'make it with torch.Generator("{kind}")'
        )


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
