"""PyTorch models that trace without edits."""

import copy
import functools
import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import transformers as hf
from torch import nn

import metatensor as mt
from metatensor.torch import fake_mode, function
from tests.analysis.check.test_judging import MODELS, TINY, TOKENS

pytestmark = pytest.mark.filterwarnings("ignore")


def test_constructors_may_read_values_copy_and_convert():
    with fake_mode():
        rates = [each.item() for each in torch.linspace(0, 0.5, 3)], torch.arange(3).tolist()
        model = nn.Sequential(nn.Linear(np.int64(4), 4), nn.Linear(4, 4))
        model[1].weight = model[0].weight
        twin = copy.deepcopy(model).half().cuda()
        twin.load_state_dict(model.state_dict())
    assert rates == ([0, 0.25, 0.5], [0, 1, 2])
    assert twin[0].weight is twin[1].weight
    assert repr(mt.check(twin, mt.spec("f16[n, 4]@cuda")).outputs) == "MetaTensor(float16[n, 4]@cuda:0)"


def test_square_roots_and_log_messages_pin_no_size():
    def scaled(x):
        print(f"{x.shape[0]:d} rows, mean {x.mean().item():.2f}")
        # Dynamo switches the validation off for the whole process, if another test has used it.
        return torch.distributions.Normal(x / math.sqrt(x.shape[0]), 1, validate_args=True).log_prob(x)

    report = mt.check(function(scaled), mt.spec("f32[n]"))
    assert report.ok and str(report.outputs.shape) == "(n,)"


def test_lazy_modules_stay_lazy():
    model = nn.Sequential(
        nn.LazyConv1d(4, 3), nn.LazyBatchNorm1d(), nn.AdaptiveAvgPool1d(2), nn.Flatten(), nn.LazyLinear(5)
    )
    assert str(mt.check(model.eval(), mt.spec("f32[n, 3, length]")).outputs.shape) == "(n, 5)"
    assert model[0].has_uninitialized_params()
    assert model(torch.ones(2, 3, 9)).shape == (2, 5)


def test_an_optimizer_gets_the_weights_that_a_lazy_layer_makes_later():
    def step(model, x):
        optimizer = torch.optim.AdamW(model.parameters())
        model(x).sum().backward()
        optimizer.step()

    lazy, built = (
        mt.estimate_memory(function(step), model, mt.spec("f32[2, 64]")).at().by_kind["optimizer state"]
        for model in (nn.LazyLinear(64), nn.Linear(64, 64))
    )
    assert lazy == built > 0


def test_a_constant_that_the_model_cached_serves_real_code_afterwards():
    table = functools.cache(lambda length: torch.arange(length) * 2.0)
    assert mt.check(function(lambda x: x + table(3)), mt.spec("f32[n, 3]")).ok
    result = torch.ones(3) + table(3)
    assert (type(result), result.tolist()) == (torch.Tensor, [1, 3, 5])


def test_cond_is_a_branch_on_values_and_still_compiles_afterwards():
    import torch._dynamo

    def choose(x):
        return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))

    program, x = mt.check(function(choose), mt.spec("f32[n]")).all_paths(), torch.ones(3)
    for each in x, -x:
        assert torch.allclose(program.run(each, executor="torch"), choose(each))


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_cells_and_numpy_functions_of_sizes_pin_nothing(kind):
    assert mt.trace(lambda cell, x: cell(x / np.sqrt(x.shape[0])), kind(3, 4), mt.spec("f32[n, 3]")).constraints == []


def test_dataclasses_and_nested_inputs():
    @dataclass
    class Batch:
        parts: dict

    program = mt.trace(
        function(lambda batch: Batch({"sum": sum(batch.parts["xs"])})),
        Batch({"xs": [mt.spec("f32[n]"), mt.spec("f32[n]")]}),
    )
    assert program.run(Batch({"xs": [np.ones(2, "f4")] * 2})).parts["sum"].tolist() == [2, 2]


def test_a_cache_with_a_symbolic_past():
    def step(model, tokens, keys):
        cache = hf.DynamicCache([(keys, keys)] * 2)
        return model(tokens, None, None, cache).logits, cache.layers[0].keys

    report = mt.check(function(step), MODELS["llama"]().eval(), TOKENS, mt.spec("f32[batch, 4, past, 4]"))
    assert report.ok and str(report.outputs[1].shape) == "(batch, 4, past + seq, 4)"


@pytest.mark.parametrize("kernel", ["eager", "grouped_mm"])
def test_mixture_of_experts(kernel):
    model = hf.MixtralForCausalLM(
        hf.MixtralConfig(**TINY, num_key_value_heads=2, num_local_experts=4, experts_implementation=kernel)
    )
    report = mt.check(model.eval().requires_grad_(False), TOKENS)
    assert report.ok and str(report.outputs.logits.shape) == "(batch, seq, 50)"


@pytest.mark.parametrize(
    "layer",
    [
        nn.LSTM(3, 4, 2, bidirectional=True),
        nn.LSTM(3, 4, proj_size=2),
        nn.GRU(3, 4, 2, batch_first=True),
        nn.RNN(3, 4, bias=False),
        nn.RNN(3, 4, nonlinearity="relu"),
    ],
)
def test_recurrent_layers_keep_time_free_and_give_eagers_gradients(layer):
    def step(layer, x):
        output, state = layer(x)
        return output, torch.autograd.grad(output.sin().sum() + state[-1].sum(), list(layer.parameters()))

    program, x = mt.trace(function(step), layer, mt.spec("f32[a, b, 3]")), torch.randn(7, 5, 3)
    assert program.constraints == [] and len(program._graph.nodes) < 80
    torch.testing.assert_close(program.run(x, executor="torch"), step(layer, x), atol=1e-4, rtol=1e-4)
