"""Code under `torch.inference_mode`."""

import pytest
import torch
from torch import nn

import metatensor as mt
from metatensor.torch import fake_mode, function


def views(x):
    with torch.inference_mode():
        made = x + 1
        results = x.t(), x.expand(2, 4, 4), x.flatten(), *x.chunk(2), x[0], x.t().reshape(-1), made.t(), made[0]
    return [(each.is_inference(), each.shape) for each in results]


def test_a_view_is_an_inference_tensor_where_eagers_is():
    real = views(torch.ones(4, 4))
    with fake_mode():
        assert views(torch.ones(4, 4)) == views(torch.ones(4, 4, device="cuda")) == real


@pytest.mark.parametrize("is_enabled", [True, False])
def test_cudas_autocast_acts_as_it_does_without_gradients(is_enabled):
    with fake_mode():
        encoder = nn.TransformerEncoderLayer(16, 2)
        model = nn.Sequential(nn.Conv1d(4, 4, 1), encoder, nn.Linear(16, 16), nn.Softmax(-1)).cuda().eval()

    @function
    def infer(model, x, mode):
        with mode(), torch.autocast("cuda", enabled=is_enabled):
            return model(x).sum() * (x @ x.mT)

    def computed(mode):
        nodes = mt.trace(infer, model, mt.spec("f32[2, 4, 16]@cuda"), mode).nodes
        kinds = "convolution", "addmm", "bmm", "native_layer_norm", "_softmax"
        return [(node.operator, str(node.outputs[0].dtype)) for node in nodes if node.operator in kinds]

    assert computed(torch.inference_mode) == computed(torch.no_grad)
    assert (("convolution", "float16") in computed(torch.inference_mode)) == is_enabled
