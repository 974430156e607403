"""How a trial is run, and how the bytes that it took divide into results and scratch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from functools import partial
from typing import Any

import torch

from ...core.registry import operator
from ...core.trees import leaves
from ...torch_private import schema_of
from ..aten import aten_arguments, find_overload
from .meters import MeteredBytes, Run
from .operands import real_arguments, tensor_for
from .trials import Trial

Bytes = tuple[int, tuple[int | None, ...]]


class CannotRunError(Exception):
    """A call cannot be measured. The message ends the sentence that lists the call."""


class Runner(ABC):
    # How many of the graph's calls one run stands for.
    calls = 1

    @abstractmethod
    def prepare(self) -> Run:
        """Make new operands, so that a call that writes to them never drifts to zero or infinity."""

    @abstractmethod
    def divide(self, usage: MeteredBytes) -> Bytes:
        """Split the latest run's bytes into a `Measurement`'s scratch and results."""


def runner_for(trial: Trial) -> Runner:
    if trial.operator == "recurrent_layer":
        return _RecurrentForward(trial)
    return _RecurrentBackward(trial) if trial.operator == "recurrent_layer_backward" else _Overload(trial)


class _Overload(Runner):
    """One of ATen's operators."""

    def __init__(self, trial: Trial) -> None:
        overload = find_overload(trial.operator)
        if overload is None:
            raise CannotRunError("PyTorch has no such operator")
        self._trial, self._overload = trial, overload
        self._operands_at: set[int] = set()

    def prepare(self) -> Run:
        args, kwargs = real_arguments((self._trial.args, self._trial.kwargs))
        self._operands_at = {_address(tensor) for tensor in leaves((args, kwargs)) if isinstance(tensor, torch.Tensor)}
        out_names = [parameter.name for parameter in schema_of(self._overload).arguments if parameter.is_out]
        if "out" in kwargs and out_names != ["out"]:
            kwargs.update(zip(out_names, leaves(kwargs.pop("out"))))
        first = self._trial.tensors[0]
        args, kwargs = aten_arguments(
            self._overload, args, kwargs, torch.device(first.device), getattr(torch, first.dtype)
        )
        return partial(self._overload, *args, **kwargs)

    def divide(self, usage: MeteredBytes) -> Bytes:
        seen, sizes = set(self._operands_at), list[int | None]()
        returned = iter(leaves(usage.result))
        for expected in self._trial.results:
            tensor = next(returned, None)
            if expected is None:
                continue
            if not isinstance(tensor, torch.Tensor):
                sizes.append(None)
            elif self._trial.binds and tensor.shape != expected.shape:
                raise CannotRunError("values decide the size of the result")
            else:
                is_new = _address(tensor) not in seen
                sizes.append(tensor.untyped_storage().nbytes() if is_new else None)
                seen.add(_address(tensor))
        first = self._trial.tensors[0]
        own = [result for result in self._trial.results if result is not None]
        in_results = sum(size or 0 for size, result in zip(sizes, own) if result.device == first.device)
        return max(usage.peak - in_results, 0), tuple(sizes)


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class _Recurrent(Runner):
    """Our own operators for one direction of a recurrent layer run as a module of one layer, under autograd."""

    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self._arguments = arguments = operator(trial.operator).schema.bind(trial.args, trial.kwargs)
        # Eager holds the steps of both directions until it joins them, unless it has a fused kernel.
        input = arguments["input"]
        is_plain = input.dtype != "float64" and arguments["w_hr"] is None
        self._is_fused = input.device != "cpu" or (arguments["kind"] == "lstm" and is_plain)
        self.calls = 2 if arguments["reverse"] and not self._is_fused else 1

    def _layer(self) -> torch.nn.RNNBase:
        input, hidden, cell, kind = (self._arguments[name] for name in ("input", "hidden", "cell", "kind"))
        options: dict[str, Any] = {
            "input_size": input.shape[-1],
            "hidden_size": (cell or hidden).shape[-1],
            "bias": self._arguments["b_ih"] is not None,
            "bidirectional": self.calls == 2,
            "device": input.device,
            "dtype": getattr(torch, input.dtype),
        }
        if kind == "lstm":
            return torch.nn.LSTM(proj_size=0 if self._arguments["w_hr"] is None else hidden.shape[-1], **options)
        return torch.nn.GRU(**options) if kind == "gru" else torch.nn.RNN(nonlinearity=kind[4:], **options)

    def _forward(self, keeps_steps: bool) -> tuple[Run, list[torch.Tensor]]:
        """The function that gives the outputs and final states, and all that those depend on."""
        layer, input = self._layer(), tensor_for(self._arguments["input"]).requires_grad_(keeps_steps)
        given = [tensor_for(self._arguments[name]) for name in ("hidden", "cell") if self._arguments[name]]
        states = [torch.stack([tensor] * self.calls).requires_grad_(keeps_steps) for tensor in given]
        sequence: Any = input
        if self._arguments["taken"] is not None:
            steps, batch, _ = input.shape
            # The lengths that need the most: one for all gets the fused kernel, and several cost the loop more.
            sizes = [*[batch] * (steps - 1), batch if self._is_fused else max(batch - 1, 1)]
            sequence = torch.nn.utils.rnn.PackedSequence(input.flatten(0, 1)[: sum(sizes)], torch.tensor(sizes))

        def run() -> list[torch.Tensor]:
            with torch.set_grad_enabled(keeps_steps):
                output, finals = layer(sequence, tuple(states) if len(states) > 1 else states[0])
            return [output if isinstance(output, torch.Tensor) else output.data, *leaves(finals)]

        return run, [input, *states, *layer.parameters()]


class _RecurrentForward(_Recurrent):
    def prepare(self) -> Run:
        return self._forward(self._arguments["keeps_steps"])[0]

    def divide(self, usage: MeteredBytes) -> Bytes:
        """Split the bytes. All that autograd keeps beside the outputs and final states counts as the workspace."""
        in_results = sum(tensor.nbytes for tensor in usage.result)
        workspace = max(usage.kept - in_results, 0) // self.calls
        return usage.peak - usage.kept, (*[None] * len(usage.result), workspace)


class _RecurrentBackward(_Recurrent):
    def prepare(self) -> Run:
        forward, sources = self._forward(keeps_steps=True)
        outputs = forward()
        gradients = [torch.full_like(output, 0.5) for output in outputs]
        traced = self._arguments["gradients"][0]
        if traced.shape == outputs[0].shape:
            # The kernel copies one that is not contiguous, as that of a layer with `batch_first` is not.
            gradients[0] = tensor_for(traced)
        return partial(torch.autograd.grad, outputs, sources, gradients)

    def divide(self, usage: MeteredBytes) -> Bytes:
        in_results = sum(tensor.nbytes for tensor in usage.result)
        return max(usage.peak - in_results, 0), tuple(None for result in self._trial.results if result is not None)
