"""What a dry run has to know of DeepSpeed's engine: when it takes a step, and what its flat buffers are for."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch

from ....core.memory_annotations import GRADIENTS, PARAMETERS
from ....core.trees import leaves
from ....runtime.patching import replace
from ....symbolic import UndecidedError
from ....tracing.dispatch import current
from ...hooks import when_imported
from ...tensors.interception import ScriptInterception
from . import extensions, gradients
from .shards import Shards

_Function = Callable[..., Any]
# The attributes under which DeepSpeed's optimizers keep their buffers. One that a release lacks only loses its name.
_BUFFERS = {
    (PARAMETERS, "flat weights"): (
        *("bit16_groups_flat", "bf16_groups_flat"),
        *("fp16_groups_flat", "fp16_partitioned_groups_flat"),
    ),
    (PARAMETERS, "master weights"): (
        *("single_partition_of_fp32_groups", "fp32_groups_flat_partition"),
        *("fp32_groups_flat", "fp32_partitioned_groups_flat"),
    ),
    (GRADIENTS, "flat gradients"): ("grad_partitions_flat_buffer", "fp32_groups_gradients_flat"),
}
# These gather weights before they write anything. accelerate calls the last one itself.
_SAVING = ("save_checkpoint", "save_16bit_model", "_zero3_consolidated_16bit_state_dict")


class StepCounter(Protocol):
    """What follows the optimizers of a run."""

    def one_step(self, optimizer: torch.optim.Optimizer) -> AbstractContextManager[None]: ...

    def without_steps(self) -> AbstractContextManager[None]: ...

    def forget_optimizers_of(self, model: torch.nn.Module, but: object) -> None: ...


class Engines:
    """Follows each engine of a script."""

    def __init__(
        self,
        mode: ScriptInterception,
        label: Callable[[object, str, str], None],
        steps: StepCounter,
        on_save: Callable[[], None],
    ) -> None:
        """`label` says what a tensor is for, and `on_save` hears that saving begins."""
        self._mode, self._label, self._steps, self._on_save = mode, label, steps, on_save
        self._is_in_step = False

    def install(self) -> None:
        extensions.install()
        Shards().install()
        gradients.install(lambda: self._is_in_step)
        when_imported("deepspeed.runtime.utils", _broadcast_weights_as_they_are)
        when_imported("deepspeed.runtime.engine", self._patch)
        when_imported("deepspeed.runtime.pipe.module", _refuse_pipelines)

    def _patch(self, module: Any) -> None:
        replace(module.DeepSpeedEngine, "__init__", self._start)
        replace(module.DeepSpeedEngine, "step", self._step)
        for name in vars(module.DeepSpeedEngine).keys() & _SAVING:
            replace(module.DeepSpeedEngine, name, self._save)

    def _start(self, original: _Function, engine: Any, /, *args: Any, **options: Any) -> None:
        zero = options["config_class"].zero_config if options.get("config_class") else None
        if getattr(zero, "zenflow", None) or getattr(getattr(zero, "offload_optimizer", None), "super_offload", False):
            raise UndecidedError("ZenFlow and SuperOffload run the optimizer in another process, which is not modelled")
        if isinstance(model := options.get("model"), torch.nn.Module):
            # For offloading, accelerate puts DeepSpeed's optimizer in the place of the script's.
            self._steps.forget_optimizers_of(model, but=options.get("optimizer"))
        with self._mode.handling_weights(), self._steps.without_steps():
            original(engine, *args, **options)
        self._label_buffers(engine)
        _state_assumptions(engine)

    def _save(self, original: _Function, /, *args: Any, **options: Any) -> Any:
        self._on_save()
        with self._mode.handling_weights():
            return original(*args, **options)

    def _step(self, original: _Function, engine: Any, /, *args: Any, **options: Any) -> None:
        """ZeRO calls the optimizer's `step` once for each group of parameters, or each part of a large group."""
        if engine.basic_optimizer is None or not engine.is_gradient_accumulation_boundary():
            original(engine, *args, **options)
            return
        with self._steps.one_step(engine.basic_optimizer):
            self._is_in_step = True
            try:
                with self._mode.handling_weights():
                    original(engine, *args, **options)
            finally:
                self._is_in_step = False
            if not engine.was_step_applied():
                raise UndecidedError("DeepSpeed took made-up gradients for an overflow, and so left out its step")
            self._label_buffers(engine)

    def _label_buffers(self, engine: Any) -> None:
        for (kind, name), attributes in _BUFFERS.items():
            for tensor in leaves([getattr(engine.optimizer, attribute, None) for attribute in attributes]):
                self._label(tensor, kind, f"DeepSpeed's {name}")
        for name, parameter in engine.named_parameters():
            # Under ZeRO 3, this is the rank's share. Those of trained weights are parts of a flat buffer.
            if hasattr(parameter, "ds_tensor") and not parameter.requires_grad:
                self._label(parameter.ds_tensor, PARAMETERS, name)


def _state_assumptions(engine: Any) -> None:
    assume = current().memory.assume
    assume(f"DeepSpeed's own code ran, with ZeRO stage {int(engine.zero_optimization_stage())}.")
    if not torch.cuda.is_available():
        return
    if engine.zero_optimization_stage() == 3 or engine.zero_overlap_comm():
        assume("DeepSpeed's collectives finish at once. On a card, buffers that they still use are freed later.")
    offloads = engine.zero_offload_optimizer(), engine.zero_offload_param()
    if any(offload and offload.device == "cpu" and offload.pin_memory for offload in offloads):
        assume("Pinned memory counts at its size, though PyTorch may round each block up to a power of two.")


def _broadcast_weights_as_they_are(module: Any) -> None:
    """Seen as bytes, weights would be taken for counts, on which a script may branch and which ranks hand over."""
    if hasattr(module, "view_as_uint8"):
        replace(module, "view_as_uint8", lambda original, tensor: tensor)


def _refuse_pipelines(module: Any) -> None:
    def refuse(*_: object, **__: object) -> None:
        raise UndecidedError("DeepSpeed's pipeline engine is not modelled, but its ZeRO and PyTorch's pipelines are")

    replace(module.PipelineModule, "__init__", refuse)
