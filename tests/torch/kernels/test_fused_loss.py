"""A fused loss gives eager's numbers, and its estimate is the peak of a real run in chunks."""

import copy
import json
from pathlib import Path

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F

import metatensor as mt
from metatensor.torch import train_step
from metatensor.torch.steps.loss_options import with_fused_head
from tests.memory_oracle import real_peak

CLASSES, TOKENS = 50, mt.spec("int64[batch, seq]")
WEIGHTS = torch.linspace(0.5, 2, CLASSES, dtype=torch.float64, device="cpu")


class Net(nn.Module):
    def __init__(self, loss, classes=CLASSES, width=16):
        super().__init__()
        self.embed, self.mix, self.out = (
            nn.Embedding(classes, width),
            nn.Linear(width, width),
            nn.Linear(width, classes),
        )
        self.loss = loss

    def forward(self, tokens):
        return self.loss(self, self.mix(self.embed(tokens)).tanh(), tokens)


def flat(logits, tokens, **options):
    return F.cross_entropy(logits.view(-1, logits.size(-1)), tokens.flatten(), **options)


def plain(net, hidden, tokens):
    return flat(net.out(hidden).float(), tokens)


LOSSES = {
    "ignored": lambda net, h, y: flat(net.out(h), y.where(y > 9, -100), reduction="sum") * 0.3,
    "shifted": lambda net, h, y: flat(net.out(h)[..., :-1, :].contiguous(), y[:, 1:]),
    "tied": lambda net, h, y: flat((h @ net.embed.weight.T + net.out.bias) / 4, y),
    "transposed": lambda net, h, y: nn.CrossEntropyLoss()(F.linear(h, net.embed.weight).transpose(1, 2), y),
    "capped": lambda net, h, y: flat(0.5 * torch.tanh(net.out(h)[..., :45] / 0.5), y % 45),
    "sigmoid": lambda net, h, y: flat(30 * torch.sigmoid((net.out(h) + 5) / 7.5), y),
    "smoothed": lambda net, h, y: flat(net.out(h), y, weight=WEIGHTS, label_smoothing=0.2, ignore_index=3),
    "by row": lambda net, h, y: (F.cross_entropy(net.out(h).permute(0, 2, 1), y, reduction="none") * y).mean(),
    "masked": lambda net, h, y: F.cross_entropy(net.out(h)[y > 20], y[y > 20], label_smoothing=0.1),
    "in two steps": lambda net, h, y: F.nll_loss(F.log_softmax(net.out(h), dim=-1).flatten(0, 1), y.flatten()),
    "two heads": lambda net, h, y: flat(net.out(h), y) + F.cross_entropy(net.out(h * 2)[:, -1], y[:, 0]),
}


@pytest.mark.parametrize("name", LOSSES)
def test_the_loss_and_the_gradients_are_those_of_eager(name):
    torch.manual_seed(0)
    eager, tokens = Net(LOSSES[name]).double(), torch.randint(CLASSES, (3, 7))
    fused = copy.deepcopy(eager)
    expected, found = eager(tokens), with_fused_head(lambda model, x: model(x))(fused, tokens)
    torch.testing.assert_close(found, expected)
    (expected + found).backward()
    torch.testing.assert_close(*[[weight.grad for weight in model.parameters()] for model in (fused, eager)])


def llama():
    config = hf.LlamaConfig(
        vocab_size=2000, hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2
    )
    return hf.LlamaForCausalLM(config)


@pytest.mark.parametrize("build", [lambda: Net(plain, 2000, 250), llama])
def test_the_peak_is_that_of_a_real_run_in_chunks(build):
    model, tokens = build(), torch.randint(2000, (5, 211))
    ours = mt.estimate_memory(train_step(model, fused_loss=True), TOKENS).at(batch=5, seq=211).peak
    real = real_peak(train_step(model, fused_loss=True), tokens, held=[model])
    assert ours == pytest.approx(real, rel=0.01)
    assert real < real_peak(train_step(model), tokens, held=[model]) * 0.6


def test_the_chunks_need_nothing_of_the_sizes():
    report = mt.check(train_step(Net(plain), fused_loss=True, steps=1), TOKENS)
    assert report.ok and not report.constraints


@pytest.mark.parametrize(
    ("loss", "reason"),
    [
        (lambda net, h, y: net.out(h).square().mean(), "it has none"),
        (lambda net, h, y: flat(net.out(h) + net.out(h * 2), y), "not those of one linear layer"),
        (lambda net, h, y: flat(net.out(h).relu(), y), "needs them for relu"),
        (lambda net, h, y: flat(z := net.out(h), y) + z.logsumexp(-1).mean(), "needs them for logsumexp"),
    ],
)
def test_another_loss_is_refused(loss, reason):
    with pytest.raises(mt.SpecError, match=reason):
        mt.estimate_memory(train_step(Net(loss), fused_loss=True), TOKENS)


def test_the_command_fuses_a_named_loss(cli):
    Path("net.py").write_text("from torch import nn\nnet = nn.Sequential(nn.Linear(8, 256), nn.Linear(256, 1024))\n")
    words = "memory", "net.py:net", "--input", "float32[n,8]", "--input", "int64[n]", "--loss", "cross_entropy"
    whole, fused = (
        json.loads(cli(*words, "--train", "--gpu", "h100", "--set", "n=65536", "--json", *flags).stdout)
        for flags in ([], ["--fused-loss"])
    )
    assert fused["peak"] < whole["peak"] / 2 and fused["flops"] == whole["flops"]
