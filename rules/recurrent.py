"""One direction of one recurrent layer over a whole sequence. ATen has no such operator for all kinds."""

from __future__ import annotations

from metatensor.core.axis_flows import axis_flow
from metatensor.core.checks import require
from metatensor.core.devices import CPU
from metatensor.core.dtypes import INEXACT
from metatensor.core.kernels import GATES
from metatensor.core.layout import Layout
from metatensor.core.operands import axes, require_dtype, require_shape, same_device, same_dtype
from metatensor.core.operators import Family
from metatensor.core.registry import rule
from metatensor.core.strides import fresh, packed
from metatensor.symbolic import Size, maximum, product, total

Maybe = Layout | None
# For each step and hidden unit, the numbers that eager keeps on the CPU until the backward pass.
_KEPT = {"lstm": 8, "gru": 7, "rnn_tanh": 1, "rnn_relu": 1}
# The same for cuDNN's reserve, beside inner layers' outputs. The sizes in pytorch/pytorch#2895 come to just these.
_RESERVED = {"lstm": 5, "gru": 6, "rnn_tanh": 1, "rnn_relu": 1}
_RECURRENT_AXES = axis_flow("_b_", "b_", "b_", input="_b_", hidden="b_", cell="b_", taken="_b")


def _flops(input: Layout, w_ih: Layout, w_hh: Layout, w_hr: Maybe) -> Size:
    """A recurrent layer's FLOPs: each weight is applied once for each step of each sequence."""
    steps, batch, _ = input.shape
    return 2 * product([steps, batch, total(weight.numel for weight in (w_ih, w_hh, w_hr) if weight is not None)])


def _backward_flops(input: Layout, w_ih: Layout, w_hh: Layout, w_hr: Maybe) -> Size:
    return 2 * _flops(input, w_ih, w_hh, w_hr)


@rule("recurrent_layer", family=Family.RECURRENT, flops=_flops, axes=_RECURRENT_AXES)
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
    """The outputs, the final states, and a workspace for the backward pass, which is empty unless `keeps_steps`.

    `taken` says which steps each sequence takes. At the others its state stays as it is.
    """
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
    if not keeps_steps:
        kept: Size = 0
    elif input.device != CPU:
        kept = steps * batch * units * _RESERVED[kind]
    elif kind == "lstm":
        # oneDNN pads its states to the wider of the input and the output, and has those before the first step too.
        kept = (steps + 1) * batch * (units * _KEPT[kind] + 7 * maximum(features, units))
    else:
        kept = steps * batch * units * _KEPT[kind]
    finals = [packed(state) for state in (hidden, cell) if state is not None]
    return fresh(input, (steps, batch, width)), *finals, fresh(input, [kept])


@rule("recurrent_layer_backward", family=Family.RECURRENT, flops=_backward_flops)
def recurrent_layer_backward(
    gradients: list[Layout],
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
    taken: Maybe = None,
) -> tuple[Maybe, ...]:
    """The gradient of each of a layer's tensors, from the `gradients` of its outputs and final states."""
    tensors = input, hidden, cell, w_ih, w_hh, b_ih, b_hh, w_hr
    return tuple(None if tensor is None else packed(tensor) for tensor in tensors)
