"""`RNN`, `GRU` and `LSTM`. The usual forms are our recurrent layer, and the others a loop over their equations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ...core.checks import require
from ...core.operands import axes, require_shape
from ...symbolic import Size
from ...tensor.adapter import call, tensor_from
from ...tensor.arithmetic import where
from ...tensor.creation import arange
from ...tensor.shaping import cat, stack
from ..elements import as_tensor
from .pointwise import elu, hard_sigmoid, leaky_relu
from .registry import Numbers, Tensor, op, supported
from .rounds import Outcome, run_rounds

Activation = Callable[[Tensor], Tensor]
# Each with the parameters that it takes from `activation_alpha` and `activation_beta`.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[str, ...]]] = {
    "relu": (Tensor.relu, ()),
    "tanh": (Tensor.tanh, ()),
    "sigmoid": (Tensor.sigmoid, ()),
    "softsign": (lambda x: x / (1 + x.abs()), ()),
    "softplus": (partial(tensor_from, "softplus"), ()),
    "elu": (elu, ("alpha",)),
    "leakyrelu": (leaky_relu, ("alpha",)),
    "thresholdedrelu": (lambda x, alpha=1.0: where(x > alpha, x, 0), ("alpha",)),
    "hardsigmoid": (hard_sigmoid, ("alpha", "beta")),
    "affine": (lambda x, alpha=1.0, beta=0.0: x * alpha + beta, ("alpha", "beta")),
    "scaledtanh": (lambda x, alpha=1.0, beta=1.0: (x * beta).tanh() * alpha, ("alpha", "beta")),
}
# For each kind, its usual activations, and where our layer's gates lie in ONNX's weights.
_USUAL = {"rnn_tanh": ["tanh"], "gru": ["sigmoid", "tanh"], "lstm": ["sigmoid", "tanh", "tanh"]}
_GATE_ORDER = {"rnn_tanh": [0], "gru": [1, 0, 2], "lstm": [0, 2, 3, 1]}


@dataclass(frozen=True)
class _Cell:
    """One direction's recurrent weight with its bias, and its settings."""

    r: Tensor
    bias: Tensor
    activations: Sequence[Activation]
    peepholes: Tensor | None
    # `linear_before_reset` for a GRU, and `input_forget` for an LSTM.
    is_variant: bool

    def rnn_tanh(self, x: Tensor, hidden: Tensor) -> list[Tensor]:
        return [self.activations[0](x + hidden @ self.r.t() + self.bias)]

    def gru(self, x: Tensor, hidden: Tensor) -> list[Tensor]:
        f, g = self.activations
        inputs, weights, biases = x.chunk(3, -1), self.r.chunk(3), self.bias.chunk(3)
        update, reset = (f(inputs[gate] + hidden @ weights[gate].t() + biases[gate]) for gate in (0, 1))
        if self.is_variant:
            news = g(inputs[2] + reset * (hidden @ weights[2].t() + biases[2]))
        else:
            news = g(inputs[2] + (reset * hidden) @ weights[2].t() + biases[2])
        return [(1 - update) * news + update * hidden]

    def lstm(self, x: Tensor, hidden: Tensor, cell: Tensor) -> list[Tensor]:
        f, g, h = self.activations
        enter, leave, forget, news = (x + hidden @ self.r.t() + self.bias).chunk(4, -1)
        peep_enter, peep_leave, peep_forget = (0, 0, 0) if self.peepholes is None else self.peepholes.chunk(3)
        enter = f(enter + cell * peep_enter)
        forget = 1 - enter if self.is_variant else f(forget + cell * peep_forget)
        cell = forget * cell + enter * g(news)
        return [f(leave + cell * peep_leave) * h(cell), cell]


def _activations(names: Sequence[str], alphas: Numbers, betas: Numbers) -> list[Activation]:
    unused, made = {"alpha": list(alphas), "beta": list(betas)}, []
    for name in names:
        supported(name in _ACTIVATIONS, f"the activation {name!r}")
        function, parameters = _ACTIVATIONS[name]
        made.append(partial(function, **{key: unused[key].pop(0) for key in parameters if unused[key]}))
    return list(made)


def _clipped(activation: Activation, limit: float) -> Activation:
    return lambda x: activation(x.clamp(-limit, limit))


def _step_by_step(
    step: Callable[..., list[Tensor]], x: Tensor, state: Sequence[Tensor], taken: Tensor | None, reverse: bool
) -> Sequence[Tensor]:
    """The hidden states of all steps, and then the last state."""

    def one_round(index: Size, carried: Sequence[Any]) -> Outcome:
        at = x.shape[0] - 1 - index if reverse else index
        following = step(x.select(0, at), *carried)
        if taken is not None:
            following = [where(taken.select(0, at).unsqueeze(1), new, old) for new, old in zip(following, carried)]
        return Outcome(None, following, following[:1])

    last, (states,) = run_rounds(one_round, x.shape[0], state)
    return [as_tensor(states).flip(0) if reverse else as_tensor(states), *last]


def recurrent(
    kind: str,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    activation_alpha: Numbers = (),
    activation_beta: Numbers = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> tuple[Tensor, ...]:
    axes(x._layout, 3, "X")
    x = x.transpose(0, 1) if layout else x
    (steps, batch, features), units = x.shape, axes(r._layout, 3, "R")[2]
    reversals, order = [False, True] if direction == "bidirectional" else [direction == "reverse"], _GATE_ORDER[kind]
    require_shape(w._layout, [len(reversals), len(order) * units, features], "W")
    require(hidden_size is None or hidden_size == units, "R has {} units, not {}", units, hidden_size)
    biases = w.new_zeros(len(reversals), 2 * len(order) * units) if bias is None else bias
    initial = []
    for given in [initial_h, initial_c][: 2 if kind == "lstm" else 1]:
        initial.append(x.new_zeros(len(reversals), batch, units) if given is None else given.movedim(layout, 0))
        require_shape(initial[-1]._layout, [len(reversals), batch, units], "an initial state")
    taken = None if lengths is None else arange(steps).unsqueeze(1) < lengths
    usual, is_variant = _USUAL[kind], bool(linear_before_reset or input_forget)
    names = [name.lower() for name in activations][: len(usual) * len(reversals)] or usual * len(reversals)
    is_usual = names == usual * len(reversals) and clip is None and peepholes is None and is_variant == (kind == "gru")
    functions = _activations(names, activation_alpha, activation_beta)
    results = []
    for way, reverse in enumerate(reversals):
        state, (input_bias, state_bias) = [tensor[way] for tensor in initial], biases[way].chunk(2)
        if is_usual:
            weights = [_reordered(tensor, order) for tensor in (w[way], r[way], input_bias, state_bias)]
            cell = state[1] if kind == "lstm" else None
            made = call("recurrent_layer", x, state[0], cell, *weights, None, kind, reverse, False, taken)
            results.append(made[: 1 + len(state)])
        else:
            own = functions[way * len(usual) : (way + 1) * len(usual)]
            if clip is not None:
                own[:2] = [_clipped(function, clip) for function in own[:2]]
            equations = _Cell(r[way], state_bias, own, None if peepholes is None else peepholes[way], is_variant)
            results.append(_step_by_step(getattr(equations, kind), x @ w[way].t() + input_bias, state, taken, reverse))
    y, *last = (stack(parts, 0) for parts in zip(*results))
    if taken is not None:
        y = where(taken.unsqueeze(-1), y, 0)
    return y.permute(2, 1, 0, 3) if layout else y.transpose(0, 1), *[state.movedim(0, layout) for state in last]


def _reordered(gates: Tensor, order: Sequence[int]) -> Tensor:
    parts = gates.chunk(len(order))
    return cat([parts[gate] for gate in order])


op("RNN")(partial(recurrent, "rnn_tanh"))
op("GRU")(partial(recurrent, "gru"))
op("LSTM")(partial(recurrent, "lstm"))
