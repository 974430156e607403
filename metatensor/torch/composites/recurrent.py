"""RNN, GRU and LSTM as one operator for each layer and direction, so that the time axis stays free."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...core.registry import operator
from ...runtime.errors import ArgumentError, NotSupportedError
from ...torch_private import backward_keeps_graph
from ...tracing.dispatch import current
from ..engine.fake_tensor import ADAPTER
from ..engine.overrides import composite
from .packing import places_of, steps_taken
from .recurrent_steps import differentiable_backward

# For each step and hidden unit, the numbers that a backward pass holds beside a graph that is retained.
_RETAINED = {"gru": 5, "rnn_tanh": 1, "rnn_relu": 1}


class _Layer(torch.autograd.Function):
    """One layer in one direction, over all time steps, with a backward pass that is one operator too."""

    @staticmethod
    def forward(context: Any, options: tuple[str, bool, bool, bool, bool], taken: Tensor | None, *tensors: Any) -> Any:
        kind, reverse, keeps_steps, is_last, train = options
        *results, workspace = current().dispatch(
            operator("recurrent_layer"), (*tensors, kind, reverse, keeps_steps, taken), None, ADAPTER
        )
        # cuDNN keeps an inner layer's output just once, and the next layer saves that as its input.
        keeps_output = is_last if results[0].is_cuda else kind == "lstm"
        context.save_for_backward(results[0] if keeps_output else None, workspace, *tensors)
        context.options = kind, reverse, taken
        context.uses_cudnn = results[0].is_cuda and torch.backends.cudnn.enabled
        # Whether cuDNN takes bfloat16 depends on the card and the release.
        context.lacks_reserve = context.uses_cudnn and not train and results[0].dtype is not torch.bfloat16
        return tuple(results)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        if context.lacks_reserve:
            raise ArgumentError(
                "cuDNN has no backward pass for a recurrent layer that ran in eval mode; call `train()` on the layer, "
                "or call it inside `with torch.backends.cudnn.flags(enabled=False):`"
            )
        # The output and the workspace, saved first, are there only to hold their memory as eager does.
        tensors = context.saved_tensors[2:]
        if torch.is_grad_enabled() and not context.uses_cudnn:
            return None, None, *differentiable_backward(gradients, tensors, *context.options)
        kind, _, _ = context.options
        if kind != "lstm" and backward_keeps_graph() and not gradients[0].is_cuda:
            # Eager frees each step as it passes it, which makes room for the gradients of its gates. Not so here.
            _room = gradients[0].new_empty((_RETAINED[kind], *gradients[0].shape))
        # `options` and `taken` have no gradient.
        return None, None, *_LayerBackward.apply(context.options, len(gradients), *gradients, *tensors)  # type: ignore[no-untyped-call]


class _LayerBackward(torch.autograd.Function):
    """A layer's backward pass as one operator. As cuDNN's, it has no derivative of its own."""

    @staticmethod
    def forward(context: Any, options: tuple[str, bool, Tensor | None], gradient_count: int, *tensors: Any) -> Any:
        arguments = list(tensors[:gradient_count]), *tensors[gradient_count:], *options
        return current().dispatch(operator("recurrent_layer_backward"), arguments, None, ADAPTER)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        raise NotSupportedError(
            "cuDNN has no second derivative of a recurrent layer; "
            "call the layer inside `with torch.backends.cudnn.flags(enabled=False):`"
        )


def _stack(kind: str) -> Callable[..., tuple[Tensor, ...]]:
    """The composite for all layers of this kind on a padded batch. `taken` marks the steps that each sequence has."""

    def run(
        input: Tensor,
        state: Any,
        weights: list[Any],
        has_biases: bool,
        layers: int,
        dropout: float,
        train: bool,
        bidirectional: bool,
        batch_first: bool,
        taken: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        directions = 2 if bidirectional else 1
        hidden, cells = state if kind == "lstm" else (state, None)
        count = len(weights) // (layers * directions)
        sequence: Any = input.transpose(0, 1) if batch_first else input
        if torch.is_autocast_enabled(device := input.device.type) and (kind == "lstm" or input.is_cuda):
            dtype = torch.float16 if input.is_cuda else torch.get_autocast_dtype(device)
            sequence, hidden, cells, *weights = (
                tensor if tensor is None else tensor.to(dtype) for tensor in (sequence, hidden, cells, *weights)
            )
        if kind == "lstm" or torch.is_grad_enabled():
            # Eager keeps this copy until the last layer is done, or for the backward pass.
            sequence = _copy = sequence.contiguous()
        finals = []
        for layer in range(layers):
            if layer and train and dropout:
                sequence = torch.dropout(sequence, dropout, True)
            outputs = []
            for index in range(layer * directions, (layer + 1) * directions):
                input_weight, hidden_weight, *others = weights[index * count : (index + 1) * count]
                biases = others[:2] if has_biases else (None, None)
                projection = others[-1] if count % 2 else None
                initial = hidden[index], None if cells is None else cells[index]
                tensors = sequence, *initial, input_weight, hidden_weight, *biases, projection
                keeps_steps = torch.is_grad_enabled() and any(
                    tensor is not None and tensor.requires_grad for tensor in tensors
                )
                options = kind, index % directions == 1, keeps_steps, layer == layers - 1, train
                output, *final = _Layer.apply(options, taken, *tensors)  # type: ignore[no-untyped-call]
                outputs.append(output)
                finals.append(final)
            sequence = torch.cat(outputs, 2) if bidirectional else outputs[0]
        states = [torch.stack(states) for states in zip(*finals)]
        return sequence.transpose(0, 1) if batch_first else sequence, *states

    return run


def _packed_stack(kind: str) -> Callable[..., tuple[Tensor, ...]]:
    """The composite for a packed batch, which is padded first and packed again after."""

    def run(data: Tensor, batch_sizes: Tensor, *arguments: object) -> tuple[Tensor, ...]:
        taken = steps_taken(batch_sizes)
        places = places_of(data, taken)
        padded = data.new_zeros((*taken.shape, data.shape[1])).index_put_(places, data)
        output, *states = _stack(kind)(padded, *arguments, False, taken.to(data.device))
        return output[places], *states

    return run


# With plain sizes, eager's own loop is followed for all but the LSTM, which has a fused kernel there too.
composite("lstm.input", always=True)(_stack("lstm"))
for _kind in "gru", "rnn_tanh", "rnn_relu":
    composite(f"{_kind}.input")(_stack(_kind))
for _kind in "lstm", "gru", "rnn_tanh", "rnn_relu":
    composite(f"{_kind}.data", always=True)(_packed_stack(_kind))
