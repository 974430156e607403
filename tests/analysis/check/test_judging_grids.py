"""`report.holds` against eager at every point of a grid."""

import itertools
import math
import re

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import metatensor as mt
from metatensor.torch import function

pytestmark = pytest.mark.filterwarnings("ignore")


class UNet(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.down = nn.Conv2d(1, 1, 3, padding=1)
        self.inner = UNet(depth - 1) if depth > 1 else nn.Identity()
        self.up, self.merge = nn.ConvTranspose2d(1, 1, 2, stride=2), nn.Conv2d(2, 1, 1)

    def forward(self, x):
        skip = self.down(x)
        return self.merge(torch.cat([skip, self.up(self.inner(F.max_pool2d(skip, 2)))], 1))


def lenet():
    return nn.Sequential(
        nn.Conv2d(1, 2, 5), nn.MaxPool2d(2), nn.Conv2d(2, 16, 5), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(400, 10)
    )


def window_attention(x):
    batch, height, width, channels = x.shape
    windows = x.view(batch, height // 4, 4, width // 4, 4, channels).transpose(2, 3).reshape(-1, 16, channels)
    return (windows @ windows.mT).softmax(-1) @ windows


def asserts(x):
    assert x.shape[0] % 3 != 1, "no remainders of one"
    return x


def falls_back(x):
    try:
        return x.view(-1, 4)
    except RuntimeError:
        return x


def chunked(x):
    first, _, third = x.chunk(3)
    return first + third


def shifted_sum(x):
    """Eager sees the overlap only where both slices have no gaps, which is with one row."""
    x[:, 1:] += x[:, :-1]


def writes_to_a_copy(x):
    """At size 1 there is no copy, and autograd refuses."""
    x.requires_grad_().T.contiguous().add_(1)


def overwrites_what_backward_needs(x):
    x.requires_grad_().exp().mul_(2).sum().backward()


IMAGE, MATRIX, VECTOR = "f32[1, 1, h, w]", "f32[h, w]", "f32[n]"
PROGRAMS = {
    "unet": (UNet(2), IMAGE),
    "deep unet": (UNet(4), "f32[1, 1, n, 16]"),
    "flatten into linear": (lenet(), "f32[2, 1, 32, n]"),
    "flatten, both axes free": (nn.Sequential(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(12, 3)), IMAGE),
    "patch embedding": (lambda x: F.conv2d(x, torch.ones(2, 1, 4, 4), stride=4).flatten(2) + torch.ones(6), IMAGE),
    "window attention": (window_attention, "f32[2, h, w, 3]"),
    "upsample and add": (lambda x: x + F.interpolate(F.avg_pool2d(x, 2), scale_factor=2), IMAGE),
    "pixel unshuffle": (nn.PixelUnshuffle(3), IMAGE),
    "reflection": (nn.ReflectionPad2d(3), IMAGE),
    "ceil pooling": (lambda x: F.max_pool2d(x, 3, 2, ceil_mode=True).view(1, 4, -1), IMAGE),
    "batch norm in training": (nn.BatchNorm1d(2), "f32[h, 2, w]"),
    "size branch": (lambda x: x.view(-1, 2) if x.shape[0] > 10 else x.view(-1, 3), VECTOR),
    "nested branches": (lambda x: (x @ x if x.shape[1] < 5 else x[7]) if x.shape[0] % 2 else x.T @ x, MATRIX),
    "squeeze": (lambda x: x.squeeze().transpose(0, 1), MATRIX),
    "broadcast": (lambda x: x + x.T, MATRIX),
    "broadcast in place": (lambda x: x.clone().add_(x.T), MATRIX),
    "view after transpose": (lambda x: x.T.view(-1), MATRIX),
    "view after slice": (lambda x: x[:, :5].view(-1), MATRIX),
    "slices": (lambda x: x[::2] + x[1::2], VECTOR),
    "top k": (lambda x: x.topk(4).values[2], MATRIX),
    "positions": (lambda x: x[:, None] + F.embedding(torch.arange(x.shape[0]) + 2, torch.ones(12, 3)), VECTOR),
    "relative positions": (
        lambda x: torch.ones(15)[torch.arange(x.shape[0])[:, None] - torch.arange(x.shape[1]) + 7],
        MATRIX,
    ),
    "squared positions": (lambda x: torch.ones(50)[torch.arange(x.shape[0]) ** 2], VECTOR),
    "assert": (asserts, VECTOR),
    "unpacked chunks": (chunked, VECTOR),
    "split heads": (lambda x: x.view(x.shape[0], 4, x.shape[1] // 4), MATRIX),
    "unfold": (lambda x: x.unfold(0, 5, 3) @ torch.ones(5, 2), VECTOR),
    "empty slice": (lambda x: x[3:].max(), VECTOR),
    "attention": (nn.TransformerEncoderLayer(8, 2, 16), "f32[h, 2, w]"),
    "lstm": (nn.LSTM(3, 4), "f32[h, 2, w]"),
    "class targets": (lambda x: F.cross_entropy(x, torch.arange(x.shape[0])), MATRIX),
    "sorted columns": (lambda x: x[:, x[:, 0].argsort()], MATRIX),
    "upper triangle": (lambda x: x[tuple(torch.triu_indices(x.shape[0], x.shape[0], 1))], MATRIX),
    "mask from sizes": (lambda x: x[torch.arange(x.shape[0]) < 3].view(3, -1), MATRIX),
    "values for a mask": (lambda x: x.clone().index_put_((torch.arange(x.shape[0]) < 2,), torch.ones(2, 1)), MATRIX),
    "source for a mask": (lambda x: x.masked_scatter(torch.arange(x.shape[1]) > 1, torch.ones(9)), MATRIX),
    "attention mask": (lambda x: F.scaled_dot_product_attention(x, x, x, torch.ones(3, 1)), MATRIX),
    "truth of a tensor": (lambda x: bool(x[2:]), VECTOR),
    "linspace": (lambda x: x[::2] * torch.linspace(0, 1, steps=x.shape[0] - 2), VECTOR),
    "padded sequences": (lambda x: nn.utils.rnn.pad_sequence([x[:3], x[5:]]).view(8), VECTOR),
    "division by a size": (lambda x: (x.long() // (x.shape[0] - 3), x * (1 / (x.shape[0] - 5))), VECTOR),
    "logarithm of a size": (lambda x: x / (math.log(x.shape[0] - 2, 2) + 1), VECTOR),
    "over a logarithm": (lambda x: x * (1 / math.log(x.shape[0])), VECTOR),
    "over a root": (lambda x: x * (1 / (math.sqrt(x.shape[0]) - 2)), VECTOR),
    "divmod": (lambda x: x.view(divmod(x.shape[0], 3)[0], 3), VECTOR),
    "root of a size": (lambda x: x * math.sqrt(x.shape[0] - 3), VECTOR),
    "size in a byte": (lambda x: torch.full((), 5 * x.shape[0], dtype=torch.uint8), VECTOR),
    "overlap with one row": (shifted_sum, MATRIX),
    "no copy at size 1": (writes_to_a_copy, MATRIX),
    "saved tensor overwritten": (overwrites_what_backward_needs, MATRIX),
    "mask": (lambda x: x[x > 0].sum() + x[6], VECTOR),
}


def verdicts(model, spec):
    """Pairs of our answer and eager's."""
    report = mt.check(model if isinstance(model, nn.Module) else function(model), mt.spec(spec))
    names = sorted(set(re.findall(r"\b[hwn]\b", spec)))
    for point in itertools.product(range(1, 14 if len(names) > 1 else 70), repeat=len(names)):
        sizes = dict(zip(names, point))
        try:
            model(torch.ones([sizes.get(size) or int(size) for size in spec[4:-1].split(", ")]))
        except Exception:
            yield sizes, report.holds(**sizes), False
        else:
            yield sizes, report.holds(**sizes), True


@pytest.mark.parametrize("name", PROGRAMS)
def test_every_verdict_is_eagers(name):
    assert not [each for each in verdicts(*PROGRAMS[name]) if each[1] is not each[2]]


def test_a_caught_refusal_is_never_called_a_failure():
    assert all(ours is not False for _, ours, _ in verdicts(falls_back, VECTOR))


@pytest.mark.parametrize("name", ["squared positions", "upper triangle", "mask from sizes", "source for a mask"])
def test_values_without_a_formula_are_never_called_fine(name):
    model, spec = PROGRAMS[name]
    report = mt.check(function(model), mt.spec(spec))
    assert report.verdict == "undecided"
    assert "the model fails at" in str(report)


def test_a_model_that_works_only_for_a_batch_of_one_is_decided():
    recurrent = nn.GRU(8, 4, bidirectional=True, batch_first=True)
    last_states = function(lambda x: recurrent(x)[1].transpose(0, 1).view(x.shape[0], -1))
    report = mt.check(last_states, mt.spec("f32[batch, seq, 8]"))
    assert report.ok and [each.text for each in report.requirements] == ["batch == 1"]


def test_both_sides_of_a_branch_on_computed_values_are_covered():
    def rescales(x):
        return x / 2 if torch.arange(x.shape[0]).max() > 20 else x

    assert mt.check(function(rescales), mt.spec(VECTOR)).ok
    assert all(ours is True for _, ours, _ in verdicts(rescales, VECTOR))


STEPS = st.sampled_from(
    [
        lambda x: x.transpose(0, -1),
        lambda x: x.squeeze(),
        lambda x: x[None],
        lambda x: x[1:],
        lambda x: x[..., ::2],
        lambda x: x[..., :4],
        lambda x: x[2],
        lambda x: x.view(-1, 2),
        lambda x: x.reshape(3, -1),
        lambda x: x + x.transpose(0, -1),
        lambda x: x @ x,
        lambda x: torch.cat([x, x[:1]]),
        lambda x: x.amax(-1),
        lambda x: x + torch.ones(4),
        lambda x: F.pad(x, (1, -2)),
        lambda x: x.unfold(-1, 3, 2),
        lambda x: x.flatten() if x.shape[-1] > 5 else x,
    ]
)


@settings(max_examples=60)
@given(st.lists(STEPS, min_size=1, max_size=4))
def test_random_programs_get_no_wrong_verdict(steps):
    def program(x):
        for step in steps:
            x = step(x)
        return x

    assert not [each for each in verdicts(program, MATRIX) if each[1] is (not each[2])]


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("deep unet", ["n % 16 == 0"]),
        ("flatten into linear", ["32 <= n <= 35"]),
        ("positions", ["n <= 10"]),
        ("assert", ["n % 3 != 1"]),
        ("window attention", ["h % 4 == 0", "w % 4 == 0"]),
    ],
)
def test_constraints_read_as_a_person_would_write_them(name, written):
    model, spec = PROGRAMS[name]
    report = mt.check(model if isinstance(model, nn.Module) else function(model), mt.spec(spec))
    assert report.ok
    assert sorted(each.text for each in report.requirements) == written
    for each in report.requirements:
        assert each.error is not None
        assert not report.holds(**each.counterexample)
        assert each.nearest
        assert all(report.holds(**sizes) for sizes in each.nearest)
