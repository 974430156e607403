"""Counting the optimizers' steps, and telling when training is in steady state."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ... import torch_private
from ...runtime.patching import replace
from ..tensors.interception import ScriptInterception
from .leaks import Leaks
from .models import Models

# The first step makes the optimizer's state, and the second is the first that has it.
_STEADY_STEPS = 2
# How long one optimizer may go on while another has not yet taken its steps, as a GAN's critic does.
_MOST_EXTRA_STEPS = 24
# Without an optimizer of PyTorch's, this many backward passes stand for the steps.
_PASSES_WITHOUT_OPTIMIZER = 4
# More than scripts accumulate. By then, an optimizer that has not stepped never will.
_MOST_PASSES_WITHOUT_A_STEP = 1024


@dataclass
class _Count:
    # The steps that the script had taken when this optimizer was made.
    earlier: int = 0
    steps: int = 0
    # Above 1 where one `step` calls another, as a subclass calls its base's.
    depth: int = 0


class Progress:
    """With `--steps`, calls `stop` where the step after the last would begin, so that the last one's logging runs."""

    def __init__(
        self, steps: int | None, models: Models, leaks: Leaks, stop: Callable[[], None], give_up: Callable[[str], None]
    ) -> None:
        self._wanted, self._models, self._leaks = steps, models, leaks
        self._stop, self._give_up = stop, give_up
        self._counts: WeakKeyDictionary[Optimizer, _Count] = WeakKeyDictionary()
        # The class of the last optimizer that was made.
        self._newest: str | None = None
        self._is_done, self._counts_steps = False, True
        # These hear of a backward pass that begins, of one that ends, and of each step with whether it is a new one.
        self.on_backward: Callable[[], None] = lambda: None
        self.on_accumulation: Callable[[], None] = lambda: None
        self.on_step: Callable[[bool], None] = lambda is_new: None
        self.backward_passes = self._optimizer_steps = 0
        # Optimizers that work side by side count once.
        self.steps = 0

    def install(self, mode: ScriptInterception) -> None:
        self._mode = mode
        replace(Optimizer, "__init__", self._new_optimizer)
        replace(torch.autograd, "backward", self._backward)
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)

    def warnings(self) -> Iterator[str]:
        """Of optimizers whose state is not yet all there."""
        if self._newest and self.backward_passes and not self.steps:
            yield f"{self._newest} never took a step, so its state is not counted. Does the script call step()?"
        for optimizer, count in self._counts.items():
            name = type(optimizer).__name__
            if count.steps < min(self.steps, _STEADY_STEPS):
                yield f"One {name} did not take two steps, so its state may not be counted in full."
            elif isinstance(optimizer, torch.optim.LBFGS):
                yield "LBFGS keeps two more copies of the weights for each iteration, up to its history_size."

    @property
    def is_steady(self) -> bool:
        """Whether each optimizer has all its state, and it is clear whether memory grows with each step."""
        return self._is_done

    @property
    def is_training(self) -> bool:
        """Whether the present call may be part of a step that the run still waits for."""
        is_in_step = torch.is_grad_enabled() or torch_private.backward_task_id() >= 0 or self._mode.is_optimizing
        has_begun = bool(self._counts or self.backward_passes) or torch_private.backward_task_id() >= 0
        return is_in_step and has_begun and not self._is_done

    @property
    def training_done(self) -> int:
        """A number that rises with each step, or without an optimizer with each backward pass."""
        return self._optimizer_steps if self._newest else self.backward_passes

    def abandon_step(self) -> None:
        """An exception is about to leave any optimizer's step that is running."""
        self._mode.is_optimizing = False
        for count in self._counts.values():
            count.depth = 0

    def _new_optimizer(self, original: Callable[..., None], optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        self._counts[optimizer], self._newest = _Count(earlier=self.steps), type(optimizer).__name__
        # Another phase of training begins, which may well need more.
        self._is_done = self._is_done and self._is_overdue

    @property
    def _is_overdue(self) -> bool:
        return self.steps >= (self._wanted or _STEADY_STEPS) + _MOST_EXTRA_STEPS

    def stop_if_done(self) -> None:
        """Another step is about to begin."""
        if self._is_done and self._wanted is not None:
            self._stop()

    def _backward(self, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        self.stop_if_done()
        self.on_backward()
        original(*args, **kwargs)
        self._models.on_backward_end()
        self.backward_passes += 1
        if self.steps:
            self.on_accumulation()
            return
        if self.backward_passes <= _PASSES_WITHOUT_OPTIMIZER:
            self._leaks.survey()
        if not self._counts:
            self._is_done = self.backward_passes >= (self._wanted or _PASSES_WITHOUT_OPTIMIZER)
            self.on_step(True)
        elif self.backward_passes >= _MOST_PASSES_WITHOUT_A_STEP:
            self._give_up(f"no optimizer took a step in {self.backward_passes:,} backward passes")

    def forget_optimizers_of(self, model: torch.nn.Module, but: object) -> None:
        """Stop waiting for the steps of a model's other optimizers."""
        weights = set(map(id, model.parameters()))
        for optimizer in list(self._counts):
            held = (id(weight) for group in optimizer.param_groups for weight in group["params"])
            if optimizer is not but and not weights.isdisjoint(held):
                del self._counts[optimizer]

    @contextmanager
    def without_steps(self) -> Iterator[None]:
        """A block in which a call of `step` only makes an optimizer's state, and is no step of training."""
        self._counts_steps = False
        try:
            yield
        finally:
            self._counts_steps = True

    @contextmanager
    def one_step(self, optimizer: Optimizer) -> Iterator[None]:
        """A block that counts as one step of an optimizer, however often it calls that one's `step`."""
        self._before_step(optimizer)
        yield
        self._after_step(optimizer)

    def _before_step(self, optimizer: Optimizer, *_: object) -> None:
        if not self._counts_steps:
            return
        count = self._counts.setdefault(optimizer, _Count())
        if not count.depth and not self.steps:
            self._models.name_all()
            self._leaks.forget()
        count.depth += 1
        self._mode.is_optimizing = True

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        if not self._counts_steps:
            return
        count = self._counts[optimizer]
        count.depth -= 1
        if count.depth:
            return
        self._mode.is_optimizing = False
        self._models.label_state(optimizer)
        count.steps += 1
        self._optimizer_steps += 1
        if is_new := count.earlier + count.steps > self.steps:
            self.steps = count.earlier + count.steps
            self._leaks.survey()
        wanted = self._wanted or _STEADY_STEPS
        has_all = self.steps >= wanted and all(
            count.steps >= min(wanted, _STEADY_STEPS) for count in self._counts.values()
        )
        is_in_doubt = self._wanted is None and self._leaks.is_in_doubt
        self._is_done = (has_all and not is_in_doubt) or self._is_overdue
        self.on_step(is_new)
