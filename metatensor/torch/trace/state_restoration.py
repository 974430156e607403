"""Putting back the state of PyTorch's own that a trace changes. `tracing.snapshot` does the same for Python objects."""

from __future__ import annotations

import functools
import types
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch

from ...runtime.threads import OtherThreads
from ...torch_private import chosen_device
from ...tracing.frontend import Modes
from ...tracing.saved_state import SavedDict

_MAX_DEPTH = 3


def reachable_modules(function: Any, depth: int = _MAX_DEPTH) -> Iterator[torch.nn.Module]:
    """The modules that a function names through its closure, its globals or the functions that those hold."""
    if isinstance(function, torch.nn.Module):
        yield function
        return
    held: list[Any] = []
    if isinstance(function, types.FunctionType):
        codes = [function.__code__, *[code for code in function.__code__.co_consts if isinstance(code, types.CodeType)]]
        held += [function.__globals__.get(name) for code in codes for name in code.co_names]
        for cell in function.__closure__ or ():
            with suppress(ValueError):
                held.append(cell.cell_contents)
    elif isinstance(function, functools.partial):
        held += [function.func, *function.args, *function.keywords.values()]
    elif isinstance(function, types.MethodType):
        held += [function.__func__, *getattr(function.__self__, "__dict__", {}).values()]
    elif type(function) in (list, tuple, dict) and len(function) < 256:
        held += function.values() if isinstance(function, dict) else function
    if depth:
        for item in held:
            yield from reachable_modules(item, depth - 1)


def keep_optimizer(optimizer: torch.optim.Optimizer, undo: ExitStack) -> None:
    """When `undo` closes, give the optimizer its present state and settings again."""
    tables: list[dict[Any, Any]] = [vars(optimizer), optimizer.state, *optimizer.state.values()]
    for table in (*tables, *optimizer.param_groups):
        undo.callback(SavedDict(table).restore)


@contextmanager
def kept_global_state(other_threads: OtherThreads) -> Iterator[ExitStack]:
    """Puts the random state and the default dtype back, and whatever else is added to the stack."""
    generator, dtype = torch.default_generator, torch.get_default_dtype()
    seed, random_state = generator.initial_seed(), generator.get_state()
    with ExitStack() as undo:
        try:
            yield undo
        finally:
            if not other_threads.may_have_run():
                # Traced operators draw nothing, so draws are another thread's. But the model may seed the generator.
                if generator.initial_seed() != seed:
                    generator.set_state(random_state)
                torch.set_default_dtype(dtype)


@contextmanager
def default_device(device: torch.device | str | None) -> Iterator[None]:
    """`torch.set_default_device` for a block."""
    earlier = chosen_device()
    torch.set_default_device(device)
    try:
        yield
    finally:
        torch.set_default_device(earlier)


@dataclass(frozen=True)
class _Modes:
    inference: bool
    gradients: bool
    cpu_autocast: torch.dtype | None
    device: torch.device | None

    @classmethod
    def now(cls) -> _Modes:
        autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
        return cls(torch.is_inference_mode_enabled(), torch.is_grad_enabled(), autocast, chosen_device())

    @contextmanager
    def entered(self) -> Iterator[None]:
        now = _Modes.now()
        with ExitStack() as undo:
            if self.inference != now.inference:
                undo.enter_context(torch.inference_mode(self.inference))
            undo.enter_context(torch.set_grad_enabled(self.gradients))
            if self.device != now.device:
                undo.enter_context(default_device(self.device))
            if self.cpu_autocast != now.cpu_autocast:
                undo.enter_context(torch.autocast("cpu", self.cpu_autocast, enabled=self.cpu_autocast is not None))
            if self.cpu_autocast is not None:
                # The cache would hold on to fake weights.
                undo.callback(torch.clear_autocast_cache)
            yield


def capture_modes() -> Modes:
    """PyTorch's present gradient, inference and autocast modes, and its default device."""
    return _Modes.now().entered
