"""One direction of one recurrent layer over a whole sequence. ATen has no such operator for all kinds."""

from __future__ import annotations

from typing import Any

from metatensor.core.checks import require, scratch
from metatensor.core.dtypes import INEXACT
from metatensor.core.layout import Layout
from metatensor.core.operands import axes, require_dtype, require_shape, same_device, same_dtype
from metatensor.core.operators import rule
from metatensor.core.strides import copied_unless_contiguous, fresh, packed
from metatensor.symbolic import maximum

Maybe = Layout | None
GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}
# For each step and hidden unit, the numbers that eager holds on the CPU: while it runs, and until the backward pass.
_PASSING = {"lstm": 2, "gru": 4, "rnn_tanh": 2, "rnn_relu": 2}
_KEPT = {"lstm": 8, "gru": 7, "rnn_tanh": 1, "rnn_relu": 1}


@rule("recurrent_layer")
def recurrent_layer(
    input: Layout,
    hidden: Layout,
    cell: Maybe,
    w_ih: Layout,
    w_hh: Layout,
    b_ih: Maybe,
    b_hh: Maybe,
    w_hr: Maybe,
    kind: str,
    reverse: bool,
    keeps_steps: bool,
    taken: Maybe = None,
) -> tuple[Layout, ...]:
    """`taken` says which steps each sequence takes. At the others its state stays as it is."""
    steps, batch, features = axes(input, 3, "the input")
    (rows, expected), width = axes(w_ih, 2, "the input's weight"), axes(w_hh, 2, "the state's weight")[1]
    units = rows // GATES[kind]
    if taken is None:
        require(steps > 0, "the sequence is empty")
    else:
        require_shape(taken, (steps, batch), "the mask of steps")
    require(features == expected, "the input has {} features, the layer expects {}", features, expected)
    require_shape(hidden, (batch, width), "the hidden state")
    if cell is not None:
        require_shape(cell, (batch, units), "the cell state")
    operands = input, hidden, cell, w_ih, w_hh, b_ih, b_hh, w_hr
    require_dtype(same_dtype(*operands), INEXACT)
    same_device(*operands)
    copied_unless_contiguous(input)
    passing, kept = units * (_PASSING[kind] - keeps_steps), units * _KEPT[kind]
    places = steps
    if kind == "lstm":
        # oneDNN reorders both weights, and pads its states to the wider of the input and the output.
        widest = maximum(features, units)
        passing, kept = 4 * units if keeps_steps else passing + 2 * widest, kept + 7 * widest
        scratch(w_ih, w_hh)
        # The states before the first step have a place too.
        places = steps + 1
    elif reverse:
        # The gates, and the single steps of both directions, last until the two are joined.
        passing = units * (GATES[kind] + 2 + 2 * (not keeps_steps))
    scratch(places * batch * passing * input.dtype.itemsize)
    finals = [packed(each) for each in (hidden, cell) if each is not None]
    return (fresh(input, (steps, batch, width)), *finals, fresh(input, [places * batch * kept * keeps_steps]))


@rule("recurrent_layer_backward")
def recurrent_layer_backward(gradients: list[Layout], *arguments: Any) -> tuple[Maybe, ...]:
    tensors, kind = arguments[:8], arguments[8]
    if kind == "lstm":
        # The others free each step as they pass it, which makes room for its gradients.
        scratch(gradients[0].nbytes * GATES[kind], *tensors[3:5] * 2)
    return tuple(each and packed(each) for each in tensors)
