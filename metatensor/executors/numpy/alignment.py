"""The CTC loss: the probability of all alignments of a target, summed step by step in logarithms."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from .registry import Array, kernel, require_values


def _samples(
    log_probs: Array, targets: Array, input_lengths: Any, target_lengths: Any, blank: int
) -> Iterator[tuple[Array, Array]]:
    """Each sample's scores, and its target with blanks around and between the labels."""
    starts = np.cumsum([0, *target_lengths])
    for index, (steps, length) in enumerate(zip(input_lengths, target_lengths)):
        require_values(0 <= steps <= len(log_probs) and length >= 0, "a length is negative or exceeds the input's")
        states = np.full(2 * length + 1, blank)
        states[1::2] = targets[index, :length] if targets.ndim == 2 else targets[starts[index] : starts[index + 1]]
        yield log_probs[:steps, index].astype(float), states


def _reaching(scores: Array, states: Array) -> Array:
    """For each step and state, the probability of all alignments that are there then."""
    table = np.full((len(scores), len(states)), -np.inf)
    table[:1, :2] = scores[:1, states[:2]]
    may_skip = np.where(states[2:] != states[:-2], 0, -np.inf)
    for step in range(1, len(scores)):
        before, now = table[step - 1], table[step]
        now[:] = before
        now[1:] = np.logaddexp(now[1:], before[:-1])
        now[2:] = np.logaddexp(now[2:], before[:-2] + may_skip)
        now += scores[step, states]
    return table


@kernel("_ctc_loss", "_ctc_loss.Tensor")
def ctc_loss(
    outs: Any, log_probs: Array, targets: Array, input_lengths: Any, target_lengths: Any, blank: int = 0, *_: Any
) -> tuple[Array, Array]:
    widest = 2 * int(max(target_lengths, default=0)) + 1
    losses = np.zeros(log_probs.shape[1])
    tables = np.full((len(losses), len(log_probs), widest if outs is None else outs[1].shape[2]), -np.inf)
    for index, (scores, states) in enumerate(_samples(log_probs, targets, input_lengths, target_lengths, blank)):
        table = tables[index, : len(scores), : len(states)] = _reaching(scores, states)
        losses[index] = -np.logaddexp.reduce(table[-1, -2:]) if len(scores) else np.inf if len(states) > 1 else 0
    return losses, tables


@kernel("_ctc_loss_backward", "_ctc_loss_backward.Tensor")
def ctc_loss_backward(
    out: Array,
    grad: Array,
    log_probs: Array,
    targets: Array,
    input_lengths: Any,
    target_lengths: Any,
    losses: Array,
    tables: Array,
    blank: int,
    zero_infinity: bool = False,
) -> None:
    """Compute CTC's gradient. As in eager, it is that for the scores before their softmax."""
    out[...] = 0
    for index, (scores, states) in enumerate(_samples(log_probs, targets, input_lengths, target_lengths, blank)):
        if not (zero_infinity and np.isinf(losses[index])):
            through = tables[index, : len(scores), : len(states)] + _reaching(scores[::-1], states[::-1])[::-1, ::-1]
            by_class = np.full(scores.shape, -np.inf)
            np.logaddexp.at(by_class.T, states, through.T)
            out[: len(scores), index] = (np.exp(scores) - np.exp(by_class + losses[index] - scores)) * grad[index]
