"""The right thing is sized: the returned loss, a compiled model's state, every GPU, and weights made on the way."""

import copy
import subprocess
import sys

import pytest
import torch
import transformers as hf
from torch import nn

import metatensor as mt
from metatensor.torch import function, train_step
from tests.memory_oracle import real_peak

pytestmark = pytest.mark.filterwarnings("ignore")
ROWS = mt.spec("float32[n, 8]")


def net():
    return nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 2))


def count_of(model):
    return sum(each.numel() for each in model.parameters())


class WithLoss(nn.Module):
    def __init__(self, pack):
        super().__init__()
        self.net, self.pack = net(), pack

    def forward(self, x):
        logits = self.net(x)
        return self.pack(logits, logits.abs().mean(), logits.max())


@pytest.mark.parametrize(
    ("pack", "expected"),
    [
        (lambda logits, loss, top: (logits, loss), lambda out: out[1]),
        (lambda logits, loss, top: [loss, logits, top], lambda out: out[0]),
        (lambda logits, loss, top: {"top": top, "aux_loss": top, "loss": loss}, lambda out: out["loss"]),
        (lambda logits, loss, top: (logits, {"loss_a": loss, "loss_b": top}), lambda out: sum(out[1].values())),
        (lambda logits, loss, top: (logits, None, top.detach()), lambda out: out[0].square().mean()),
    ],
)
def test_the_loss_that_the_model_returns_is_used(pack, expected):
    model, x = WithLoss(pack), torch.randn(5, 8)
    (loss,) = mt.trace(train_step(model, "sgd", steps=1), ROWS).run(x, executor="torch")
    torch.testing.assert_close(loss, expected(model(x)))


def test_a_loss_that_stands_in_is_listed():
    for model, is_listed in (net(), True), (WithLoss(lambda logits, loss, top: loss), False):
        assumptions = mt.estimate_memory(train_step(model), ROWS).at(n=2).assumptions
        assert any("mean square of its output" in sentence for sentence in assumptions) == is_listed


def test_a_model_with_the_eager_backend_is_sized_as_the_model_itself():
    model = net()
    plain, compiled = (
        mt.estimate_memory(train_step(each), ROWS) for each in (model, torch.compile(model, backend="eager"))
    )
    assert compiled.at(n=4).by_kind == plain.at(n=4).by_kind
    assert compiled.at(n=4).by_kind["optimizer state"] >= 8 * count_of(model)
    assert all(each.grad is None for each in model.parameters())


COND_AFTERWARDS = """
import torch, metatensor as mt
from metatensor.torch import function
def choose(x):
    return torch.cond(x.sum() > 0, lambda x: x + 1, lambda x: x - 1, (x,))
print(mt.check(function(choose), mt.spec("f32[n]")).verdict, choose(torch.ones(1)).item())
"""


def test_cond_works_after_a_trace_in_which_it_imported_the_compiler():
    assert subprocess.check_output([sys.executable, "-c", COND_AFTERWARDS], text=True).split() == ["ok", "2.0"]


def tied():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model[1].weight = model[0].weight
    return model


@pytest.mark.parametrize("build", [net, tied, lambda: copy.deepcopy(net()), lambda: net().double().float()])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_model_that_is_built_in_the_trace_has_parameters(build, device):
    def step(x):
        model = build().to(x.device)
        model(x).sum().backward()

    memory, count = mt.estimate_memory(function(step), mt.spec(f"f32[n, 8]@{device}")), count_of(build())
    assert (memory.parameter_count, memory.at(n=4096).by_kind["parameters"]) == (count, 4 * count)


def test_a_parameter_that_gets_new_data_counts_once():
    def step(model, x):
        model.double()(x.double()).sum().backward()
        for each in model.parameters():
            each.data = each.data - each.grad

    assert mt.estimate_memory(step, net(), ROWS).parameter_count == count_of(net())


def test_the_summary_has_weights_that_forward_makes():
    class Late(nn.Module):
        def forward(self, x):
            self.gain, self.head = nn.Parameter(torch.ones(x.shape[1])), nn.Linear(x.shape[1], 3)
            return self.head(x * self.gain)

    lines = mt.check(nn.Sequential(Late()), ROWS).summary().splitlines()
    assert [line.split()[-2] for line in lines[1:3]] == ["35", "35"]


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_a_checkpoint_that_is_loaded_in_the_trace_counts(tmp_path, device):
    saved = hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=100, n_positions=32))
    saved.save_pretrained(tmp_path)

    def step(ids):
        model = hf.GPT2LMHeadModel.from_pretrained(tmp_path).to(ids.device)
        model(ids, labels=ids).loss.backward()

    memory = mt.estimate_memory(function(step), mt.spec(f"int64[batch, 8]@{device}"))
    at = memory.at(batch=64)
    assert at.device == device and "meta" not in at.by_device
    assert (memory.parameter_count, at.by_kind["parameters"]) == (count_of(saved), 4 * count_of(saved))


def test_a_retained_graph_leaves_no_room_for_a_recurrent_layers_gradients():
    def step(layer, x):
        layer(x)[0].sum().backward(retain_graph=True)

    estimate = mt.estimate_memory(step, nn.GRU(32, 64), mt.spec("f32[t, b, 32]")).at(t=20, b=32).peak
    assert estimate == pytest.approx(real_peak(step, nn.GRU(32, 64), torch.randn(20, 32, 32)), rel=0.05)


def test_each_gpu_must_fit():
    def spread(x):
        return x.to("cuda:1").repeat(1, 100), x.new_empty(1 << 18)

    memory = mt.estimate_memory(function(spread), mt.spec("f32[n, 8]@cuda"))
    assert (memory.at(n=1).device, memory.at(n=1).peak) == ("cuda:0", 32 + (1 << 20))
    assert (memory.at(n=1000).device, memory.at(n=1000).peak) == ("cuda:1", 3232 * 1000)
    assert eval(memory.formula, {"n": 1000}) == 3232 * 1000 and "cuda:0, cuda:1" in repr(memory)
    assert memory.largest("n", 10**7) == 10**7 // 3232
    assert not memory.fit({"n": 10**4}, budget=10**7).fits and not memory.fit({"n": 10**8}, gpu="h100").fits


def test_a_repeated_call_follows_the_default_dtype():
    def make(x):
        return torch.zeros(3), x / 2, torch.full((2,), 1j)

    def twice(x):
        before = make(x)
        torch.set_default_dtype(torch.float64)
        try:
            return *before, *make(x), mt.zeros(3)
        finally:
            torch.set_default_dtype(torch.float32)

    mt.zeros(3)
    *expected, outside = twice(torch.ones(2, dtype=torch.int64))
    traced = mt.trace(function(lambda x: twice(x)[:-1]), mt.spec("int64[n]")).outputs
    assert [f"torch.{each.dtype}" for each in traced] == [str(each.dtype) for each in expected]
    assert str(outside.dtype) == "float64"
