"""The stages of `torch.distributed.pipelining`. Each learns the shapes of its inputs from the one before."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import distributed

from ... import torch_private
from ...runtime.patching import replace
from ..hooks import when_imported
from .exchange import Exchange

_Function = Callable[..., Any]


def install(exchange: Exchange) -> None:
    when_imported("torch.distributed.pipelining", partial(_patch, exchange))


def _patch(exchange: Exchange, module: Any) -> None:
    def start_stage(original: _Function, stage: Any, /, *args: Any, **options: Any) -> None:
        original(stage, *args, **options)
        exchange.history.stages = distributed.get_process_group_ranks(stage.group or distributed.group.WORLD)

    replace(module.PipelineStage, "__init__", start_stage)
    if (handshake := torch_private.pipeline_handshake(module.PipelineStage)) is not None:
        send, receive, *votes = handshake
        replace(*send, _send_shapes)
        replace(*receive, _receive_shapes)
        for vote in votes:
            # A vote of 0 has the stages infer their shapes, which always works.
            replace(*vote, lambda original, *_, **__: torch.zeros(1, dtype=torch.int32, device="cpu"))


def _send_shapes(original: _Function, stage: Any, shapes: object, target: int) -> None:
    """The stage before works out for itself what it gets back."""
    if target > stage.stage_index:
        original(stage, shapes, target)


def _receive_shapes(original: _Function, stage: Any, source: int) -> Any:
    """The next stage has not run yet. The gradients that it sends back have the shapes of this one's outputs."""
    return torch_private.gradients_of_outputs(stage) if source > stage.stage_index else original(stage, source)
