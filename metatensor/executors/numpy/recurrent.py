"""Recurrent layers. The backward pass runs the steps again instead of reading the workspace."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from .accumulation import accumulator_dtype, matmul, summed
from .pointwise import sigmoid
from .registry import Array, kernel, widened

# From the gradients of a step's hidden and cell state: those of its two sums, and of the states before it.
Pullback = Callable[[Array, Any], tuple[Array, Array, Any, Any]]


def _lstm(from_input: Array, from_state: Array, hidden: Array, cell: Array) -> tuple[Array, Any, Pullback]:
    sums = np.split(from_input + from_state, 4, -1)
    enter, forget, news, leave = sigmoid(sums[0]), sigmoid(sums[1]), np.tanh(sums[2]), sigmoid(sums[3])
    new_cell = forget * cell + enter * news
    squashed = np.tanh(new_cell)

    def pullback(by_hidden: Array, by_cell: Array) -> Any:
        by_cell = by_cell + by_hidden * leave * (1 - squashed**2)
        gates = news * enter * (1 - enter), cell * forget * (1 - forget), enter * (1 - news**2)
        by_sums = np.concatenate([*[by_cell * gate for gate in gates], by_hidden * squashed * leave * (1 - leave)], -1)
        return by_sums, by_sums, 0, by_cell * forget

    return leave * squashed, new_cell, pullback


def _gru(from_input: Array, from_state: Array, hidden: Array, cell: None) -> tuple[Array, Any, Pullback]:
    inputs, states = np.split(from_input, 3, -1), np.split(from_state, 3, -1)
    reset, update = sigmoid(inputs[0] + states[0]), sigmoid(inputs[1] + states[1])
    news = np.tanh(inputs[2] + reset * states[2])

    def pullback(by_hidden: Array, by_cell: None) -> Any:
        by_news = by_hidden * (1 - update) * (1 - news**2)
        gates = [by_news * states[2] * reset * (1 - reset), by_hidden * (hidden - news) * update * (1 - update)]
        return (
            np.concatenate([*gates, by_news], -1),
            np.concatenate([*gates, by_news * reset], -1),
            by_hidden * update,
            None,
        )

    return news + update * (hidden - news), None, pullback


def _plain(
    is_tanh: bool, from_input: Array, from_state: Array, hidden: Array, cell: None
) -> tuple[Array, Any, Pullback]:
    result = np.tanh(from_input + from_state) if is_tanh else np.maximum(from_input + from_state, 0)
    slope = 1 - result**2 if is_tanh else result > 0
    return result, None, lambda by_hidden, _: (by_hidden * slope, by_hidden * slope, 0, None)


_CELLS: dict[str, Any] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": partial(_plain, True),
    "rnn_relu": partial(_plain, False),
}


def _where_taken(taken: Array, time: int, new: Sequence[Array], old: Sequence[Array]) -> Sequence[Array]:
    if taken is None:
        return new
    return [None if a is None else np.where(taken[time, :, None], a, b) for a, b in zip(new, old)]


def _steps(tensors: Sequence[Array], kind: str, reverse: bool, taken: Array = None) -> Iterator[tuple[Any, ...]]:
    """For each step: its time, the hidden state before it, before projection and after it, the cell, the pullback."""
    wide: list[Array] = [None if tensor is None else widened(tensor) for tensor in tensors]
    x, hidden, cell, w_ih, w_hh, b_ih, b_hh, w_hr = wide
    from_input: Array = np.matmul(x, np.transpose(w_ih)) + (0 if b_ih is None else b_ih)
    for time in range(len(from_input))[:: -1 if reverse else 1]:
        from_state = hidden @ w_hh.T + (0 if b_hh is None else b_hh)
        raw, new_cell, pullback = _CELLS[kind](from_input[time], from_state, hidden, cell)
        before = hidden
        hidden, cell = _where_taken(taken, time, (raw if w_hr is None else raw @ w_hr.T, new_cell), (hidden, cell))
        yield time, before, raw, hidden, cell, pullback


@kernel("recurrent_layer")
def recurrent_layer(out: Any, *arguments: Any) -> None:
    for time, _, _, hidden, cell, _ in _steps(arguments[:8], *arguments[8:10], *arguments[11:]):
        out[0][time] = out[1][...] = hidden
        if cell is not None:
            out[2][...] = cell


@kernel("recurrent_layer_backward")
def recurrent_layer_backward(out: Any, gradients: Sequence[Array], *arguments: Any) -> Any:
    x, _, _, w_ih, w_hh, _, _, w_hr = arguments[:8]
    taken = arguments[10] if len(arguments) > 10 else None
    given: list[Array] = [*map(widened, gradients), None]
    by_output, by_hidden, by_cell = given[:3]
    by_input = np.empty(x.shape, by_output.dtype)
    totals: list[Any] = [np.zeros((), accumulator_dtype(x.dtype, len(x)))] * 5
    for time, before, raw, _, _, pullback in reversed(list(_steps(arguments[:8], *arguments[8:]))):
        after = by_hidden + by_output[time], by_cell
        by_hidden, by_cell = _where_taken(taken, time, after, (0, 0))
        by_inputs, by_states, direct, by_cell = pullback(by_hidden if w_hr is None else by_hidden @ w_hr, by_cell)
        parts = (
            matmul(by_inputs.T, x[time]),
            matmul(by_states.T, before),
            summed(by_inputs, 0),
            summed(by_states, 0),
            0 if w_hr is None else matmul(by_hidden.T, raw),
        )
        totals = [total + part for total, part in zip(totals, parts)]
        by_input[time], by_hidden = by_inputs @ w_ih, by_states @ w_hh + direct
        by_hidden, by_cell = _where_taken(taken, time, (by_hidden, by_cell), after)
    return by_input, by_hidden, by_cell, *totals
