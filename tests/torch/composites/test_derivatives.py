"""Backward passes that a trace takes otherwise than eager does, against eager's memory and values."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import metatensor as mt
from metatensor.torch import fake_mode, function
from tests.memory_oracle import real_peak

pytestmark = pytest.mark.filterwarnings("ignore")
with_logits = F.binary_cross_entropy_with_logits
# Each gets the tensor that is differentiated, and another of its shape.
FORMULAS = {
    "prod": lambda x, y: x.prod(),
    "prod along an axis": lambda x, y: x.prod(1),
    "prod that keeps its axis": lambda x, y: x.prod(0, keepdim=True),
    "cumprod": lambda x, y: x.cumprod(1),
    "max": lambda x, y: x.max(),
    "median": lambda x, y: x.median(),
    "logits with pos_weight": lambda x, y: with_logits(x, y, pos_weight=y[0]),
    "logits with both weights": lambda x, y: with_logits(x, y, y, pos_weight=y[0], reduction="none"),
    "the target of logits": lambda x, y: with_logits(y, x, pos_weight=y[0]),
    "logits and their target": lambda x, y: with_logits(x, x, pos_weight=y[0]),
    "the target of probabilities": lambda x, y: F.binary_cross_entropy(y, x),
    "clamp": lambda x, y: x.clamp(y[0], y[1]),
    "the value of masked_fill": lambda x, y: x.masked_fill(y >= 0, x[0, 0]),
    "take": lambda x, y: x.take(torch.arange(9)),
    "trace": lambda x, y: x.trace(),
}


def gradient_of(formula):
    def gradient(x, y):
        x = x.detach().requires_grad_()
        formula(x, y).sum().backward()
        return x.grad

    return function(gradient)


@pytest.mark.parametrize("name", FORMULAS)
def test_the_peak_is_eagers(name):
    gradient, spec = gradient_of(FORMULAS[name]), mt.spec("float32[n, 64]")
    real = real_peak(gradient, torch.rand(256, 64) / 10 + 0.9, torch.rand(256, 64))
    assert mt.estimate_memory(gradient, spec, spec).at(n=256).peak == pytest.approx(real, rel=0.01)


@pytest.mark.parametrize("name", FORMULAS)
def test_the_values_are_eagers_with_zeros_too(name):
    gradient, x, y = gradient_of(FORMULAS[name]), torch.rand(5, 4), torch.rand(5, 4)
    if "prod" in name:
        x[1, 2] = 0
    program = mt.trace(gradient, *[mt.spec("float32[5, 4]")] * 2)
    np.testing.assert_allclose(program.run(x.numpy(), y.numpy()), gradient(x, y), atol=1e-5)


def penalty_gradients(layer, x, uses_cudnn=False):
    x = x.detach().requires_grad_()
    with torch.backends.cudnn.flags(enabled=uses_cudnn):
        # The weights serve twice, and the second input depends on them.
        score = layer(x + layer(x)[0].sum(-1, keepdim=True))[0]
    (slope,) = torch.autograd.grad(score.sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), list(layer.parameters()))


@pytest.mark.parametrize(
    "layer",
    [nn.LSTM(4, 3, 2, bidirectional=True), nn.LSTM(4, 3, bias=False, proj_size=2), nn.GRU(4, 3), nn.RNN(4, 3)],
    ids=str,
)
def test_a_recurrent_layer_has_eagers_second_derivative(layer):
    x = torch.randn(3, 2, 4)
    found = mt.trace(function(penalty_gradients), layer, mt.spec("float32[3, b, 4]")).run(x.numpy())
    for ours, eagers in zip(found, penalty_gradients(layer, x), strict=True):
        np.testing.assert_allclose(ours, eagers, atol=1e-4)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_on_a_gpu_only_cudnn_lacks_the_second_derivative(kind):
    with fake_mode():
        layer = kind(4, 3).cuda()
    spec = mt.spec("float32[3, b, 4]@cuda")
    assert mt.check(function(penalty_gradients), layer, spec, False).ok
    report = mt.check(function(penalty_gradients), layer, spec, True)
    assert report.verdict == "fault" and "cuDNN has no second derivative" in str(report)
