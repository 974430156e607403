"""A recurrent layer spelled out step by step, for a backward pass that is itself differentiated."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from ...tracing.dispatch import current


def differentiable_backward(
    gradients: Sequence[Tensor], tensors: Sequence[Tensor | None], kind: str, reverse: bool, taken: Tensor | None
) -> list[Tensor | None]:
    """Compute the gradients of a layer's `tensors` with a graph. Like eager's LSTM, this runs the steps again.

    `tensors` are the input, the two states, the two weights, the two biases and the projection.
    """
    current().memory.assume("The second derivative of a recurrent layer is sized as its separate steps.")
    # Views keep this use of a weight apart from an earlier one that the input came from.
    operands = [None if tensor is None else tensor.view_as(tensor) for tensor in tensors]
    wanted = {index: tensor for index, tensor in enumerate(operands) if tensor is not None and tensor.requires_grad}
    results = _run_steps(operands, kind, reverse, taken)
    outputs, output_gradients = zip(*[pair for pair in zip(results, gradients) if pair[0].requires_grad])
    found = torch.autograd.grad(outputs, list(wanted.values()), output_gradients, create_graph=True, allow_unused=True)
    by_index = dict(zip(wanted, found))
    return [by_index.get(index) for index in range(len(operands))]


def _run_steps(operands: Sequence[Any], kind: str, reverse: bool, taken: Tensor | None) -> list[Tensor]:
    """Return the outputs of all steps, and then the final states."""
    input, hidden, cell, input_weight, hidden_weight, input_bias, hidden_bias, projection = operands
    states = [hidden] if cell is None else [hidden, cell]
    steps = list(enumerate(linear(input, input_weight, input_bias).unbind()))
    outputs = []
    for time, from_input in reversed(steps) if reverse else steps:
        updated = _step(kind, from_input, linear(states[0], hidden_weight, hidden_bias), states)
        if projection is not None:
            updated[0] = linear(updated[0], projection)
        if taken is not None:
            updated = [torch.where(taken[time, :, None], new, old) for new, old in zip(updated, states)]
        states = updated
        outputs.append(states[0])
    return [torch.stack(outputs[::-1] if reverse else outputs), *states]


def _step(kind: str, from_input: Tensor, from_state: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
    """Return the states after one step."""
    if kind == "lstm":
        input_gate, forget_gate, candidate, output_gate = (from_input + from_state).chunk(4, 1)
        cell = forget_gate.sigmoid() * states[1] + input_gate.sigmoid() * candidate.tanh()
        return [output_gate.sigmoid() * cell.tanh(), cell]
    if kind == "gru":
        input_parts, state_parts = from_input.chunk(3, 1), from_state.chunk(3, 1)
        reset, update = (input_parts[0] + state_parts[0]).sigmoid(), (input_parts[1] + state_parts[1]).sigmoid()
        candidate = (input_parts[2] + reset * state_parts[2]).tanh()
        return [candidate + update * (states[0] - candidate)]
    return [(from_input + from_state).tanh() if kind == "rnn_tanh" else (from_input + from_state).relu()]
