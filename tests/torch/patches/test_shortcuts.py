"""A repeated linear layer skips PyTorch's dispatch, and must leave the graph as dispatch would have."""

from unittest.mock import Mock

import pytest
import torch
import transformers as hf
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import metatensor as mt
from metatensor.torch import fake_mode, function
from metatensor.torch.patches import shortcuts

SMALL = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=3, num_attention_heads=4, vocab_size=50)


class Layers(nn.Module):
    """Each layer gets an input that is not contiguous."""

    def __init__(self, bias):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4, bias) for _ in range(3))

    def forward(self, x):
        return sum(layer(x.transpose(0, -2) if x.ndim > 1 else x) for layer in self.layers)


CASES = {
    "llama": (lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL)), "int64[b, n]"),
    "static bert": (lambda: hf.BertForMaskedLM(hf.BertConfig(**SMALL)), "int64[2, 7]"),
    "bert on a GPU": (lambda: hf.BertForMaskedLM(hf.BertConfig(**SMALL)).cuda(), "int64[b, n]"),
    **{
        f"{shape}, {bias=}": (lambda bias=bias: Layers(bias), f"float32[{shape}]")
        for shape in ("b, 4", "b, n, 4", "2, 3, 5, 4")
        for bias in (True, False)
    },
}


def described(program):
    """Each call with its line, and each tensor with the number of its storage and the step at which that is freed."""
    numbers, freed = {}, {storage: step for step, node in enumerate(program.nodes) for storage in node.frees}

    def tensor(value):
        return value.layout, numbers.setdefault(value.storage, len(numbers)), freed.get(value.storage)

    return [(repr(node), [*map(tensor, node.inputs)], [*map(tensor, node.outputs)]) for node in program.nodes]


@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_the_graph_and_the_lifetimes_are_those_of_dispatch(name, monkeypatch):
    build, spec = CASES[name]
    with fake_mode():
        model = build().eval()
    x = mt.spec(spec).to("cuda" if "GPU" in name else "cpu")
    monkeypatch.setattr(shortcuts, "_repeat", repeat := Mock(wraps=shortcuts._repeat))
    short = described(mt.trace(model, x))
    assert repeat.call_count >= 2
    monkeypatch.setattr(shortcuts, "_is_undisturbed", lambda _: False)
    assert short == described(mt.trace(model, x))


def test_a_mode_of_the_models_sees_every_layer():
    @torch.no_grad()
    def counted(model, x):
        with FlopCounterMode(display=False) as counter:
            model(x)
        return x.new_empty(counter.get_total_flops())

    model = Layers(bias=True)
    assert mt.trace(counted, model, mt.spec("float32[5, 4]")).outputs.shape == counted(model, torch.ones(5, 4)).shape


def test_autograd_knows_that_a_repeated_layers_result_is_a_view():
    def shifted(model, x):
        with torch.no_grad():
            results = [layer(x) for layer in model.layers]
        return results[-1].add_(model.layers[0].bias)

    model = Layers(bias=True)
    with pytest.raises(RuntimeError, match="no_grad"):
        shifted(model, torch.ones(2, 3, 4))
    assert mt.check(function(shifted), model, mt.spec("float32[b, n, 4]")).verdict == "fault"
